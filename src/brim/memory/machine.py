"""What the machine allows this process.

A plan reads limits alone, never what is free, so that neighbours and the page cache cannot move it.
"""

import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # not Linux, or not this version of cgroups
        return ""


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and those above it, in v1 and v2. Each can limit it.

    In a container the first ones may not exist, since its own group is mounted as the top.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (top / each for each in (group, *group.parents))


def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cgroup_bytes(root: Path = _ROOT) -> int | None:
    limits = (
        _read(group / name).strip()
        for group in _groups("memory", root)
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def usable_threads(root: Path = _ROOT) -> int:
    """A quota is rounded down: a thread that is throttled mid-op would hold up the others."""
    masked = hasattr(os, "sched_getaffinity")
    threads = len(os.sched_getaffinity(0)) if masked else os.cpu_count() or 1
    for group in _groups("cpu", root):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        match " ".join(_read(group / name) for name in names).split():
            case [quota, period] if quota.isdigit():
                threads = min(threads, int(quota) // int(period))
    return max(threads, 1)
