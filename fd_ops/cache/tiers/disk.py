"""The disk tier: one file per block, in a folder that several processes may share."""

import contextlib
import errno
import os
import struct
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

from filelock import BaseFileLock, FileLock

from fd_ops.cache.tiers.store import Buffer
from fd_ops.runtime.scalars import check_integer

_VERSION = 1
_MAGIC = b"FDOPSKV\n"
_HEADER = struct.Struct("<8sI32sQI")  # magic, version, key, payload bytes, payload CRC-32
_USED = struct.Struct("<Q")
_SUFFIX = ".kv"
_THREADS = 8  # one thread checksums and copies 1.5 GB/s, less than an SSD takes
_TURN_BYTES = 64 << 20  # the most that a writer writes before others get the lock
_LOCK_TIMEOUT_S = 30


def _header(key: bytes, payload: Buffer) -> bytes:
    return _HEADER.pack(_MAGIC, _VERSION, key, payload.nbytes, zlib.crc32(payload.data))


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)  # the blocks give away the prompts


def _in_threads(function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
    """Like `map`. Even after an error no call outlasts this one, for the buffers are only lent."""
    if len(columns[0]) > 1:
        # An interpreter that is exiting starts no threads, but its saves count.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(_THREADS) as threads:
            return list(threads.map(function, *columns))
    return list(map(function, *columns))


class DiskStore:
    """Keeps at most `max_bytes` of blocks under `path`, dropping the least recently used.

    Readers take no lock: a file gets its name only when it is complete, and its checksum
    catches what a power cut or a bad disk leaves. Writers take turns, and keep a count of the
    bytes in use which a crash can only make too high; a sweep of the folder corrects it.

    It is a `BlockStore` for `CacheTiers`, and several processes may share its folder. Opening it
    with a smaller `max_bytes` than before deletes the blocks that no longer fit.
    """

    tier: Literal["disk"] = "disk"

    def __init__(self, path: str | os.PathLike[str], max_bytes: int) -> None:
        check_integer(max_bytes, "max_bytes", 1)
        self.max_bytes = max_bytes
        self._folder = Path(path).expanduser().absolute() / f"fd-ops-blocks-v{_VERSION}"
        self._used = self._folder / "used"
        try:
            with self._turn():
                self._drop_unfinished()
                self._make_room(0)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # `put` tries again, and reports
                raise

    def _path(self, key: bytes) -> str:
        name = key.hex()
        return f"{self._folder}/{name[:2]}/{name}{_SUFFIX}"

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """Whether each key has a file. Those that do count as just used."""
        now = time.time_ns()
        return [self._touch(self._path(key), now - index) for index, key in enumerate(keys)]

    @staticmethod
    def _touch(path: str, time_ns: int) -> bool:
        try:
            os.utime(path, ns=(time_ns, time_ns))
        except OSError:
            return os.path.isfile(path)
        return True

    def get(self, keys: Sequence[bytes], buffers: Sequence[Buffer]) -> int:
        """Reads the blocks, up to eight at a time. Returns how many leading ones were intact."""
        intact = [*_in_threads(self._read, keys, buffers), False]
        return intact.index(False)

    def _read(self, key: bytes, buffer: Buffer) -> bool:
        path = self._path(key)
        try:
            with open(path, "rb") as file:
                header = file.read(_HEADER.size)
                complete = file.readinto(buffer.data) == buffer.nbytes and not file.read(1)
            if complete and header == _header(key, buffer):
                return True
            os.unlink(path)  # so that the recomputed block takes its place
        except OSError:
            pass
        return False

    def put(self, keys: Sequence[bytes], buffers: Sequence[Buffer]) -> None:
        """Writes a file for each block. At the cap, the least recently used tenth goes first."""
        keys, buffers = list(keys), list(buffers)
        sizes = [_HEADER.size + buffer.nbytes for _, buffer in zip(keys, buffers, strict=True)]
        largest = max(sizes, default=1)
        if largest > self.max_bytes:
            raise OSError(f"a block takes {largest} bytes, but max_bytes is {self.max_bytes}")
        count = max(1, min(_TURN_BYTES, self.max_bytes // 10) // largest)
        for start in range(0, len(keys), count):
            turn = slice(start, start + count)
            with self._turn():
                self._make_room(sum(sizes[turn]))
                _in_threads(self._write, keys[turn], buffers[turn], range(count))

    def _turn(self) -> BaseFileLock:
        """The writers' lock. It is made anew, because one from before a fork cannot be used."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # users may have deleted it
        return FileLock(self._folder / "lock", timeout=_LOCK_TIMEOUT_S, mode=0o600)

    def _write(self, key: bytes, payload: Buffer, number: int) -> None:
        path, incoming = self._path(key), self._folder / f"incoming{number}"
        try:
            with open(incoming, "wb", opener=_private) as file:
                file.write(_header(key, payload))
                file.write(payload.data)
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            os.replace(incoming, path)
        except OSError:
            incoming.unlink(missing_ok=True)
            raise

    def _drop_unfinished(self) -> None:
        """What a writer that was killed has left."""
        for path in self._folder.glob("incoming*"):
            path.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """Counts `size` more bytes as used, first deleting blocks if they would pass the cap."""
        with open(_private(str(self._used), os.O_RDWR | os.O_CREAT), "r+b", buffering=0) as file:
            count = file.read(_USED.size)
            used = _USED.unpack(count)[0] if len(count) == _USED.size else self.max_bytes + 1
            if used + size > self.max_bytes:
                used = self._sweep(size)
            file.seek(0)
            file.write(_USED.pack(used + size))

    def _sweep(self, size: int) -> int:
        """Frees a tenth of the cap at once, so that sweeps are rare. Returns the bytes left."""
        self._drop_unfinished()
        files = []
        for path in self._folder.glob(f"??/*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, str(path)))
        used = sum(file_size for _, file_size, _ in files)
        limit = self.max_bytes - max(size, self.max_bytes // 10)
        for _, file_size, name in sorted(files):
            if used <= limit:
                break
            Path(name).unlink(missing_ok=True)
            used -= file_size
        return used

    def close(self) -> None:
        """Does nothing: no file or thread outlasts a call."""
