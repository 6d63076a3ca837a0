"""Host memory, which every framework takes from the operating system."""

import ctypes
from pathlib import Path

import psutil

# The limit, the usage, and the statistic for reclaimable file pages, in cgroup versions 2 and 1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def resident_bytes() -> int:
    """The memory that this process occupies."""
    return psutil.Process().memory_info().rss


def free_bytes() -> int:
    """What this process can still take: the machine's free memory, or its container's."""
    headrooms = (_cgroup_headroom(Path(folder), *names) for folder, *names in _CGROUPS)
    return min([psutil.virtual_memory().available, *(h for h in headrooms if h is not None)])


def trim() -> None:
    """Hand the C allocator's free pages back to the operating system, where it can."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(0)


def _cgroup_headroom(folder: Path, limit: str, usage: str, reclaimable: str) -> int | None:
    try:
        headroom = int((folder / limit).read_text()) - int((folder / usage).read_text())
        words = (folder / "memory.stat").read_text().split()
        return max(0, headroom + int(words[words.index(reclaimable) + 1]))
    except (OSError, ValueError):  # no such cgroup, or its limit is "max"
        return None
