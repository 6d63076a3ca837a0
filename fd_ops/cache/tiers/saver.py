"""Writes published blocks to the stores, in the background."""

import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress

from fd_ops.cache.tiers.store import BlockStore, Buffer
from fd_ops.runtime.streams import Event

_log = logging.getLogger(__name__)

# How long an allocation waits for a store before it gives up on saving the blocks that it needs.
_PATIENCE_S = 5.0


class Saver:
    """Blocks wait in the device cache itself, so a slow store holds up the engine only when
    the cache turns over faster than the store can write.

    `fetch` copies at most `batch` device blocks to the host, and returns their bytes.
    """

    def __init__(
        self, stores: Sequence[BlockStore], fetch: Callable[[list[int]], list[Buffer]], batch: int
    ) -> None:
        self.errors = 0  # blocks that a store did not get
        self._stores = stores
        self._fetch = fetch
        self._batch = batch
        self._backlog: OrderedDict[int, tuple[bytes, Event]] = OrderedDict()
        self._fetching: set[int] = set()
        self._stuck = False  # a wait has timed out, and no batch has been started since
        self._lock = threading.RLock()  # Ctrl-C in `with self._changed` could leave it locked
        self._changed = threading.Condition(self._lock)
        self._thread = ThreadPoolExecutor(1, "fd-ops-saver")
        self._pid = 0  # of the process that used it first

    def _check_process(self) -> None:
        """A forked child lacks the thread, and would wait for it for ever."""
        self._pid = self._pid or os.getpid()
        if self._pid != os.getpid():
            raise RuntimeError("these tiers were used before a fork: make new ones in the child")

    def save(self, keys: Sequence[bytes], blocks: Sequence[int], written: Event) -> None:
        self._check_process()
        with self._lock:
            for key, block in zip(keys, blocks, strict=True):
                self._backlog[block] = (key, written)
        for _ in range(0, len(blocks), self._batch):
            self._thread.submit(self._save_batch)

    def refresh(self, keys: Sequence[bytes]) -> None:
        self._check_process()
        for store in self._stores:
            self._thread.submit(store.contains, keys)

    def claim(self, blocks: Sequence[int]) -> None:
        """Returns when these blocks will not be read any more."""
        self._check_process()
        with self._lock:
            waiting = [block for block in blocks if block in self._backlog]
            for block in waiting:
                self._backlog.move_to_end(block, last=False)
            if not self._stuck:
                backlog = self._backlog.keys()
                self._changed.wait_for(lambda: backlog.isdisjoint(waiting), _PATIENCE_S)
            if late := [block for block in waiting if self._backlog.pop(block, None)]:
                self._stuck = True
                self._fail(len(late), f"the stores took more than {_PATIENCE_S:g} s")
            self._changed.wait_for(lambda: self._fetching.isdisjoint(blocks))

    def flush(self) -> None:
        if self._pid:
            self._check_process()
            self._thread.submit(int).result()

    def close(self) -> None:
        self._thread.shutdown()

    def _save_batch(self) -> None:
        with self._lock:
            count = min(self._batch, len(self._backlog))
            batch = dict(self._backlog.popitem(last=False) for _ in range(count))
            self._fetching, self._stuck = set(batch), False
        if not batch:
            return
        try:
            for _, written in batch.values():
                written.synchronize()
            buffers = self._fetch(list(batch))
        except Exception as error:
            self._fail(len(batch), error)
            return
        finally:
            with self._lock:
                self._fetching = set()
                self._changed.notify_all()
        for store in self._stores:
            self._put(store, [key for key, _ in batch.values()], buffers)

    def _put(self, store: BlockStore, keys: list[bytes], buffers: list[Buffer]) -> None:
        try:
            missing = [not found for found in store.contains(keys)]
            if keys := list(compress(keys, missing)):
                store.put(keys, list(compress(buffers, missing)))
        except Exception as error:  # nobody is waiting for this thread's result
            self._fail(len(keys), error)

    def _fail(self, count: int, cause: object) -> None:
        with self._lock:
            if not self.errors:
                _log.warning("blocks were not stored (see save_errors from now on): %s", cause)
            self.errors += count
