import pytest

from brim.memory import device, machine
from brim.memory.admission import GIB


@pytest.fixture
def a_24_gib_machine(monkeypatch):
    monkeypatch.setattr(machine, "physical_bytes", lambda: 24 * GIB)
    monkeypatch.setattr(machine, "cgroup_bytes", lambda: None)
    monkeypatch.setattr(machine, "usable_threads", lambda: 2)
    monkeypatch.setattr(device, "find_cards", list)
