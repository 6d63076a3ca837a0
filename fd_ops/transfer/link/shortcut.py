"""A named pipe on which a short message overtakes its own copy on the channel.

The channel hands a message through three threads before the one that waits for it, and waking each
takes time. The pipe wakes that one alone. It promises nothing but order: once a message does not
fit, it carries no more.
"""

from __future__ import annotations

import fcntl
import os
import select
import struct
import weakref
from collections.abc import Iterator

from fd_ops.runtime.streams import Event
from fd_ops.transfer.sharing.owners import SHARED_MEMORY, Owner, open_private

_LENGTH = struct.Struct("H")


class Shortcut:
    """Either end of the pipe `name`. Neither ever waits for the other."""

    def __init__(self, name: str) -> None:
        self.name = os.path.basename(name)
        # For reading and writing, so that the other end's death is neither an error nor an event.
        self._pipe = open_private(SHARED_MEMORY / self.name, os.O_RDWR)
        weakref.finalize(self, os.close, self._pipe).atexit = False
        self._capacity = fcntl.fcntl(self._pipe, fcntl.F_GETPIPE_SZ)
        self._in_step = True  # with the channel: no message has been left out

    @classmethod
    def create(cls, owner: Owner) -> Shortcut:
        path = owner.new_path()
        os.mkfifo(path, 0o600)
        return cls(path.name)

    def fileno(self) -> int:
        """Readable while a message waits."""
        return self._pipe

    def send(self, message: bytes, after: Event) -> None:
        fits = _LENGTH.size + len(message) <= select.PIPE_BUF  # is written whole or not at all
        self._in_step = (
            self._in_step
            and fits
            and after.synchronize_and_write(self._pipe, _LENGTH.pack(len(message)) + message) > 0
        )

    def receive(self) -> Iterator[bytes]:
        """The messages that wait."""
        try:
            data = os.read(self._pipe, self._capacity)  # all at once, so that none is cut
        except BlockingIOError:
            return
        end = 0
        while end < len(data):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            yield data[start:end]
