"""Who owns a shared thing, and whether they are still there.

An owner holds a lock on a file in /dev/shm. The kernel drops the lock however the process ends, so
nothing relies on process ids or on a clean exit. Files of the user UID are named:

    fd_ops.UID.o.TOKEN            an owner's lock
    fd_ops.UID.o.TOKEN.ANYTHING   memory and pipes that go when the owner does
    fd_ops.UID.n.NAMESPACE.NAME   a record (names.py)
"""

import contextlib
import fcntl
import functools
import itertools
import os
import re
import secrets
import weakref
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")


def user_prefix() -> str:
    return f"fd_ops.{os.geteuid()}."


def lock_path(token: str) -> Path:
    if not re.fullmatch("[0-9a-f]{16}", token):
        raise ValueError(f"{token!r} does not name an owner")
    return SHARED_MEMORY / f"{user_prefix()}o.{token}"


def open_private(path: Path, flags: int = os.O_RDONLY) -> int:
    """Opens a file that must be this user's alone: anybody may create files in /dev/shm."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        os.close(descriptor)
        raise PermissionError(f"{path} is not private to this user")
    return descriptor


def still_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except FileNotFoundError:
        return False


class Owner:
    """A presence that other processes can watch, until `release` or the end of this process."""

    def __init__(self) -> None:
        while True:
            self.token = secrets.token_hex(8)
            self.path = lock_path(self.token)
            descriptor = open_private(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if still_named(descriptor, self.path):
                break
            os.close(descriptor)  # swept away before it was locked
        self._serial = itertools.count()
        self._descriptor = descriptor
        self.release = weakref.finalize(self, _release, descriptor, self.path)
        _local_owners().add(self)

    def new_path(self) -> Path:
        """A name for a file that is removed with this owner."""
        return self.path.with_name(f"{self.path.name}.{next(self._serial)}")


def _release(descriptor: int, path: Path) -> None:
    os.write(descriptor, b"released")
    _remove_owner(path)
    os.close(descriptor)


def _remove_owner(lock: Path) -> None:
    for path in (*SHARED_MEMORY.glob(f"{lock.name}.*"), lock):
        path.unlink(missing_ok=True)


@functools.cache
def _local_owners() -> weakref.WeakSet[Owner]:
    owners: weakref.WeakSet[Owner] = weakref.WeakSet()

    def disown() -> None:
        # A forked child would keep its dead parent's locks held, and remove its files at exit.
        for owner in owners:
            if owner.release.detach():
                os.close(owner._descriptor)

    os.register_at_fork(after_in_child=disown)
    return owners


class OwnerWatch:
    """Another's `Owner`, seen from outside."""

    def __init__(self, token: str) -> None:
        self._descriptor: int | None = None
        with contextlib.suppress(FileNotFoundError):
            self._descriptor = open_private(lock_path(token))
            weakref.finalize(self, os.close, self._descriptor).atexit = False

    def alive(self) -> bool:
        if self._descriptor is None:
            return False
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    def released(self) -> bool:
        """Whether it let go on purpose."""
        return self._descriptor is None or os.fstat(self._descriptor).st_size > 0

    def wait(self) -> None:
        """Returns when the owner is gone."""
        if self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)


def sweep_owners() -> None:
    """Removes the files of this user's dead owners."""
    prefix = f"{user_prefix()}o."
    for token in {p.name[len(prefix) :].split(".")[0] for p in SHARED_MEMORY.glob(f"{prefix}*")}:
        with contextlib.suppress(PermissionError, ValueError):  # not a file of ours
            watch = OwnerWatch(token)
            # The watch keeps a shared lock meanwhile, so an owner that is just starting will retry.
            if not watch.alive():
                _remove_owner(lock_path(token))
