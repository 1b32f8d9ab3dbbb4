"""Ray probes the network and leaves daemons, so it runs where it can do neither."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

ALONE = "unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"


def can_be_alone():
    tools = all(map(shutil.which, ("unshare", "ip")))
    return tools and subprocess.run([*ALONE, "true"], capture_output=True).returncode == 0


@pytest.mark.skipif(not find_spec("ray"), reason="needs brim[cluster]")
@pytest.mark.skipif(not can_be_alone(), reason="needs unshare, ip and user namespaces")
def test_ranks_on_two_nodes_answer_as_local_ones_and_end_together(mixture):
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")  # of the kernels
    with TemporaryDirectory() as home:  # tmp_path is too long for Ray's sockets
        subprocess.run(
            [*ALONE, sys.executable, "-m", "tests.cluster.two_nodes", mixture, home],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"HOME": home, "XDG_CACHE_HOME": cache, "RAY_TMPDIR": home},
            check=True,
            timeout=280,
        )
