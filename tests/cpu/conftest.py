import platform

import pytest


@pytest.fixture(params=["native", "avx2"])
def level(request, monkeypatch):
    """Runs a test on this processor's own kernels, then on those that most laptops get."""
    if request.param != "native":
        if platform.machine() != "x86_64":
            pytest.skip("needs an x86 processor")
        monkeypatch.setenv("BRIM_CPU_LEVEL", request.param)
