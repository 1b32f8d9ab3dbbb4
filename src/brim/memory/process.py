"""This process: its limit on open files, its allocator, and the memory that it uses."""

import resource
from contextlib import suppress


def allow_open_files(wanted: int) -> int:
    """Raises the limit on open files towards `wanted`, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    for count in (wanted, min(wanted, 10240)):  # macOS stops at that, whatever its hard limit
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(count, soft), hard))
            return max(count, soft)
    return soft


def release_freed() -> None:
    """glibc keeps what was freed among what was not: two thirds of a tokenizer's peak."""
    import ctypes

    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def return_large_blocks() -> None:
    """Left alone, glibc learns to keep freed blocks of up to 32 MiB, apart for each thread."""
    import ctypes

    mmap_threshold = -3
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(mmap_threshold, 512 << 10)


def tree_bytes(pid: int | None = None) -> int:
    """The proportional set size of a process and its descendants; off Linux, the resident size."""
    import psutil

    top, total = psutil.Process(pid), 0
    for process in (top, *top.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
    return total
