import os
import subprocess
import sys

import pytest

from brim.memory import machine
from brim.memory.process import tree_bytes

GIB = 1 << 30
V1 = "5:cpu,cpuacct:/pod/box\n4:memory:/pod/box\n0::/\n"
V2 = "0::/pod/box\n"


def system(root, membership, files):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **named}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}".strip() + "\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        (V2, {"pod/box/memory.max": 2 * GIB}, 2 * GIB),
        (V2, {"pod/box/memory.max": "max"}, None),
        (V2, {"pod/box/memory.max": 8 * GIB, "pod/memory.max": 2 * GIB}, 2 * GIB),
        (V2, {"pod/other/memory.max": GIB}, None),
        ("0::/", {"memory.max": 4 * GIB, "memory.current": 7 * GIB // 2}, 4 * GIB),
        (V1, {"memory/pod/box/memory.limit_in_bytes": 2 * GIB}, 2 * GIB),
        (V1, {"memory/memory.limit_in_bytes": 2 * GIB}, 2 * GIB),  # mounted as the top
    ],
)
def test_the_memory_limit_is_the_lowest_above_this_process(tmp_path, membership, files, limit):
    assert machine.cgroup_bytes(system(tmp_path, membership, files)) == limit


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        (V2, {"pod/box/cpu.max": "max 100000"}, 8),
        (V2, {"pod/cpu.max": "350000 100000"}, 3),
        (V2, {"pod/box/cpu.max": "50000 100000"}, 1),
        (V2, {"pod/box/cpu.max": "6400000 100000"}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_threads_follow_the_mask_and_the_quota(tmp_path, monkeypatch, membership, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert machine.usable_threads(system(tmp_path, membership, files)) == threads


def test_a_system_without_cgroups_or_masks_has_no_limits(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert machine.cgroup_bytes(tmp_path) is None
    assert machine.usable_threads(tmp_path) == os.cpu_count()


def test_a_childs_memory_counts():
    before = tree_bytes()
    program = "held = b'x' * (200 << 20); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        grown = tree_bytes() - before
        child.kill()
    assert 180 << 20 < grown < 240 << 20
