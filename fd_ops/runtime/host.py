"""Host memory, which every framework takes from the operating system."""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_MOUNTS = Path("/sys/fs/cgroup")
# By controller, which version 2 leaves empty: the limit, the usage, and reclaimable file pages.
_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def resident_bytes() -> int:
    """The memory that this process occupies."""
    return psutil.Process().memory_info().rss


def free_bytes() -> int:
    """What this process can still take: the machine's free memory, or less under a cgroup limit.

    A container, a systemd unit and a Slurm job each set such a limit. The tightest one counts.
    """
    return min([psutil.virtual_memory().available, *_cgroup_headrooms()])


def trim() -> None:
    """Hand the C allocator's free pages back to the operating system, where it can."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(0)


def _cgroup_headrooms() -> Iterator[int]:
    """The room left in each cgroup of this process, and in each of their ancestors."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in _NAMES.keys() & controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # not mounted, or no limit
                    yield _headroom(_MOUNTS / controller / group, *_NAMES[controller])


def _headroom(folder: Path, limit: str, usage: str, reclaimable: str) -> int:
    headroom = int((folder / limit).read_text()) - int((folder / usage).read_text())
    words = (folder / "memory.stat").read_text().split()
    return max(0, headroom + int(words[words.index(reclaimable) + 1]))
