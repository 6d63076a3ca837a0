"""Signals that a layer's cache has been written, for a process that sends the blocks on.

They travel through a named pipe that the sender owns, so none outlives its engine.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import math
import os
import select
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from fd_ops.runtime import frameworks
from fd_ops.runtime.blocks import describe
from fd_ops.runtime.frameworks import Tensor
from fd_ops.runtime.scalars import check_integer
from fd_ops.runtime.streams import Event, Stream
from fd_ops.transfer.sharing import names
from fd_ops.transfer.sharing.names import OwnerGoneError
from fd_ops.transfer.sharing.owners import SHARED_MEMORY, open_private

MAX_REQUESTS = 512
SIGNAL_LENGTH = 2 + 3 * MAX_REQUESTS
_INT32_MAX = 2**31 - 1
_PIPE_BYTES = 1 << 20  # the most that Linux gives without privileges
_LOOK_FOR_SENDER_S = 0.01


def _name(rank_id: int) -> str:
    engine = os.environ.get("INFERENCE_MSG_QUEUE_ID", "")  # how FastDeploy tells engines apart
    return f"kv_signals{engine}_rank{check_integer(rank_id, 'rank_id', 0)}"


class LayerSignals:
    """The sending end of one rank's signals, which `get_output_kv_signal` reads.

    One live sender holds a rank. Up to 1 MiB of signals wait for a reader; after that a send waits
    `timeout` seconds for room, and then this and every later send fail.
    """

    def __init__(self, rank_id: int, *, timeout: float = 30.0) -> None:
        if not 0 <= timeout < math.inf:
            raise ValueError(f"timeout must be a finite number of seconds from 0, got {timeout}")
        self._timeout = timeout
        path = names.process_owner().new_path()
        os.mkfifo(path, 0o600)
        self._pipe = open_private(path, os.O_RDWR)  # being a reader too keeps unread signals
        self._close_pipe = weakref.finalize(self, _close_pipe, self._pipe, path.name, os.getpid())
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._claim = names.Claim(_name(rank_id), {"pipe": path.name})
        self._thread = ThreadPoolExecutor(1, "fd-ops signals")
        self._last: Future[None] | None = None
        self._failure: Exception | None = None

    def send(
        self, layer: int, requests: Sequence[Sequence[int]], *, after: Tensor | None = None
    ) -> None:
        """Signals that `layer` is written for `requests`, each (slot, cached tokens, chunk tokens).

        `after` is a tensor on the device that does the write. The signal then leaves once the work
        now on the framework's current stream is done, and the call does not wait for that.
        """
        if not self._close_pipe.alive:
            raise RuntimeError("the layer signals are closed")
        if self._failure is not None:
            self._last = None  # so that `close` does not report it again
            raise self._failure
        message = _encode(layer, requests)
        written = None
        if after is not None:
            framework = frameworks.of(after, "after")
            written = Stream.current(framework, framework.describe(after).device).record()
        if (written is None or written.done()) and (self._last is None or self._last.done()):
            self._write(message, None)
        else:
            self._last = self._thread.submit(self._write, message, written)

    def close(self) -> None:
        """Sends what is pending and frees the rank. A reader that has started gets the rest.

        Raises the error of a pending signal that could not leave.
        """
        self._thread.shutdown()
        self._claim.release()
        self._close_pipe()
        last, self._last = self._last, None
        if last is not None:
            last.result()

    def __enter__(self) -> LayerSignals:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write(self, message: bytes, after: Event | None) -> None:
        if self._failure is not None:
            raise self._failure
        try:
            if after is not None:
                after.synchronize()
            while message:
                if not _ready(self._pipe, select.POLLOUT, self._timeout):
                    raise TimeoutError(f"nobody has read the layer signals for {self._timeout} s")
                with contextlib.suppress(BlockingIOError):
                    message = message[os.write(self._pipe, message) :]
        except Exception as error:
            self._failure = error
            raise


def _close_pipe(pipe: int, name: str, creator: int) -> None:
    os.close(pipe)
    if creator == os.getpid():
        (SHARED_MEMORY / name).unlink(missing_ok=True)


def _ready(pipe: int, events: int, timeout: float) -> bool:
    poll = select.poll()
    poll.register(pipe, events)
    return bool(poll.poll(timeout * 1000))


def _encode(layer: int, requests: Sequence[Sequence[int]]) -> bytes:
    check_integer(len(requests), "the number of requests", 1, MAX_REQUESTS)
    words = [len(requests), check_integer(layer, "layer", 0, _INT32_MAX)]
    for request in requests:
        if len(request) != 3:
            raise ValueError(
                f"a request must be (slot, cached tokens, chunk tokens), got {request}"
            )
        words += [check_integer(n, "a slot or token count", 0, _INT32_MAX) for n in request]
    return np.array(words, np.int32).tobytes()


class _Reader:
    def __init__(self, name: str) -> None:
        record, self._owner = names.read(name)
        self._name = name
        self._pipe = io.FileIO(open_private(SHARED_MEMORY / os.path.basename(record["pipe"])))
        weakref.finalize(self, self._pipe.close)
        self._unread = b""  # the start of a long signal, which can come in parts
        self._lock = threading.Lock()

    def read(self, timeout: float) -> NDArray[np.int32] | None:
        _ready(self._pipe.fileno(), select.POLLIN, timeout)
        with self._lock:
            if not self._fill(4) or not self._fill(8 + 12 * self._count()):
                return None
            signal, self._unread = self._unread, b""
        return np.frombuffer(signal, np.int32)

    def _count(self) -> int:
        count = int(np.frombuffer(self._unread, np.int32, 1)[0])
        return check_integer(count, "the number of requests in a signal", 1, MAX_REQUESTS)

    def _fill(self, size: int) -> bool:
        while len(self._unread) < size:
            more = self._pipe.read(size - len(self._unread))  # None if it is empty but open
            if more is None and self._owner.alive():  # or else a forked child keeps it open
                return False
            if not more:
                raise OwnerGoneError(f"the sender of {self._name!r} has closed or is dead")
            self._unread += more
        return True


_readers: dict[str, _Reader] = {}  # by the path of the record


def _next_signal(name: str, wait: bool) -> NDArray[np.int32] | None:
    """A sender that has gone is an error only to a caller who waits, and if none has followed."""
    key = str(names.record_path(name))
    gone: OwnerGoneError | None = None
    while True:
        try:
            reader = _readers.get(key) or _readers.setdefault(key, _Reader(name))
        except (FileNotFoundError, OwnerGoneError):
            if not wait:
                return None
            if gone is not None:
                raise gone from None
            time.sleep(_LOOK_FOR_SENDER_S)
            continue
        try:
            if (signal := reader.read(1.0 if wait else 0)) is not None or not wait:
                return signal
        except OwnerGoneError as error:
            _readers.pop(key, None)
            gone = error


def get_output_kv_signal(x: Tensor, rank_id: int, wait_flag: bool) -> None:
    """Fills the CPU int32 tensor `x` `[1538]` with the rank's oldest unread signal.

    That is `count, layer`, then `slot, cached tokens, chunk tokens` for each request; or `-1, -1`
    if there is none. With `wait_flag` it waits for one, and raises `OwnerGoneError` if the sender
    goes away.
    """
    found = describe(x, "x")
    nbytes = found.shape[0] * found.block_bytes
    if (found.dtype, found.device.kind) != ("int32", "cpu") or nbytes < 4 * SIGNAL_LENGTH:
        raise ValueError(
            f"x must be int32 [{SIGNAL_LENGTH}] on the CPU, "
            f"got {found.dtype} {list(found.shape)} on {found.device}"
        )
    if not found.contiguous:
        raise ValueError("x must be contiguous")
    out = frameworks.get("numpy").wrap(found.address, [SIGNAL_LENGTH], "int32", "cpu", x)
    signal = _next_signal(_name(rank_id), bool(wait_flag))
    if signal is None:
        out[:2] = -1
    else:
        out[: len(signal)] = signal
