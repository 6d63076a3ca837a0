"""Writes one group's blocks to one store, in the background."""

import atexit
import logging
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import compress
from time import monotonic, sleep

from fd_ops.cache.daemons import Daemons
from fd_ops.cache.manager.guard import TURN_S
from fd_ops.cache.manager.tenants import salt_id_of, salted
from fd_ops.cache.tiers.backlog import Backlog
from fd_ops.cache.tiers.line import Line
from fd_ops.cache.tiers.store import StoreKeys
from fd_ops.ops.swap import BlockSwapper
from fd_ops.runtime.streams import Event, Stream

_log = logging.getLogger(__name__)

_BATCH = 64  # blocks in a put, unless that is more than a quarter of the slots
_PATIENCE_S = 5.0  # the most that a request waits for saves at a time
_PUT_TIMEOUTS = 3  # a late put costs the whole backlog, and a healthy disk can stall for seconds
_MAX_USES, _USES_BATCH = 1 << 15, 256
_PURGE_STEP = 1 << 15  # blocks, which take a few milliseconds to drop
_CLOSING_S = 20.0  # the most that closing and exiting wait for a store that gets nothing done

# A key and its salt's id. Unlike a `SaltedKey`, the garbage collector soon stops visiting it.
_Name = tuple[bytes, str | None]


def _name_of(key: bytes) -> _Name:
    return bytes(key), salt_id_of(key)


class Saver:
    """A bounded queue and its thread.

    Blocks wait in the device cache itself. One that is evicted before its turn is *staged*: copied
    to one of the `num_slots` host blocks of `swapper`. If none is free, the store does not get it.

    When no block waits, the thread tells the store which were used, and queues those that it
    lacks. `settle` returns when the blocks that were on their way to the device have arrived.
    """

    def __init__(
        self,
        line: Line,
        store_keys: StoreKeys,
        swapper: BlockSwapper,
        num_blocks: int,
        num_slots: int,
        settle: Callable[[], None],
    ) -> None:
        self.errors = 0  # blocks that the store did not get
        self._line, self._store_keys = line, store_keys
        self._swapper, self._num_slots, self._settle = swapper, num_slots, settle
        self._batch = max(1, min(_BATCH, num_slots // 4))
        self._free = list(reversed(range(num_slots)))
        self._num_blocks, self._waiting = num_blocks, Backlog(num_blocks)
        self._copying: set[int] = set()  # device blocks that the thread is reading
        self._staged: OrderedDict[int, bytes] = OrderedDict()  # by slot
        self._taken: dict[bytes, int] = {}  # unsaved keys that have left the backlog, and tickets
        self._lent: dict[int, bytes] = {}  # the slots that a put reads, even a late one
        self._used: OrderedDict[_Name, int | None] = OrderedDict()  # and its block, if offered
        self._offered: dict[int, tuple[_Name, int]] = {}  # those blocks' names and tickets
        self._lock = threading.RLock()  # Ctrl-C in `with self._changed` could leave it locked
        self._changed = threading.Condition(self._lock)
        self._thread = Daemons(1, "fd-ops saver")
        self._busy = False
        self._num_wakes = 0
        self._answered = 0.0  # when the store last did what it was asked
        self._stuck = False  # it has not since a request gave up waiting
        _savers.add(self)

    def save(self, keys: Sequence[bytes], blocks: Sequence[int], written: Event) -> None:
        with self._lock:
            self._queue(keys, blocks, self._waiting.new_ticket(written))
            self._wake()

    def offer(self, keys: Iterable[bytes], blocks: Iterable[int], written: Event) -> None:
        """These blocks are saved if the next `refresh` finds that the store lacks them."""
        with self._lock:
            ticket = self._waiting.new_ticket(written)
            for name, block in zip(map(_name_of, keys), blocks, strict=True):
                self._used[name] = block
                self._offered.setdefault(block, (name, ticket))

    def refresh(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            for name in map(_name_of, reversed(keys)):
                self._used[name] = self._used.pop(name, None)
            while len(self._used) > _MAX_USES:
                if (block := self._used.popitem(last=False)[1]) is not None:
                    self._offered.pop(block, None)
            self._wake()

    def claim(self, blocks: Sequence[int], stream: Callable[[], Stream]) -> None:
        """Lets the current `stream` overwrite these blocks. It waits for no store."""
        with self._lock:
            for block in blocks:
                self._offered.pop(block, None)
            # A sequence is evicted from its end, and its beginning is worth most.
            if leaving := self._waiting.among(blocks)[::-1]:
                self._stage_now(leaving[: len(self._free)], stream())
                late = [self._waiting.pop(block) for block in self._waiting.among(leaving)]
                self._count_lost(len(late), "its queue is full")
            self._changed.wait_for(lambda: self._copying.isdisjoint(blocks))

    def may_lose(self, count: int) -> bool:
        """Whether claiming so many blocks could overflow the queue."""
        with self._lock:
            return min(count, len(self._waiting)) > len(self._free)

    def make_room(self, blocks: Sequence[int]) -> None:
        """Saves these blocks first, and waits until the queue can take the rest of them."""
        waiting = self._waiting
        with self._lock:
            waiting.hurry(leaving := waiting.among(blocks))
            self._await(lambda: len(waiting.among(leaving)) <= len(self._free))

    def is_saving(self, keys: Sequence[bytes]) -> bool:
        with self._lock:
            return bool(self._waiting.blocks_of(keys)) or not self._taken.keys().isdisjoint(keys)

    def await_saves(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            # A sequence's beginning is worth most.
            self._waiting.hurry(reversed(self._waiting.blocks_of(keys)))
            self._await(lambda: not self.is_saving(keys))

    def _await(self, done: Callable[[], bool]) -> None:
        if not self._stuck and not self._line.in_doubt:
            self._stuck = not self._changed.wait_for(done, min(_PATIENCE_S, self._line.timeout))

    def cancel(self, salt_id: str) -> None:
        """Drops a salt's blocks, a step at a time."""
        with self._lock:
            offers = self._offered.items()
            self._offered = {
                b: (name, ticket) for b, (name, ticket) in offers if name[1] != salt_id
            }
        for start in range(0, self._num_blocks, _PURGE_STEP):
            with self._lock:
                self._waiting.drop_salted(salt_id, range(start, start + _PURGE_STEP))
            sleep(TURN_S)
        with self._lock:
            self._unstage(
                [slot for slot, key in self._staged.items() if salt_id_of(key) == salt_id]
            )
            self._changed.notify_all()

    def await_cancelled(self, salt_id: str, timeout: float) -> bool:
        """False if some of the salt's blocks are still being written after `timeout` seconds."""
        with self._lock:
            return self._changed.wait_for(
                lambda: salt_id not in map(salt_id_of, [*self._taken, *self._lent.values()]),
                timeout,
            )

    def flush(self, closing_since: float | None) -> None:
        """Returns when it is idle. While other threads keep it busy, only earlier saves count."""
        with self._lock:
            wakes, ticket = self._num_wakes, self._waiting.last_ticket

            def done() -> bool:
                if not self._busy or self._num_wakes == wakes:
                    return not self._busy
                return min([self._waiting.first_ticket, *self._taken.values()]) > ticket

            while not done():
                if closing_since is None:
                    self._changed.wait()
                elif (left := max(closing_since, self._answered) + _CLOSING_S - monotonic()) > 0:
                    self._changed.wait(left)
                else:
                    return self._drop_all(f"it got nothing done for {_CLOSING_S:g} s")

    def close(self) -> None:
        with self._lock:
            self._drop_all("the tiers were closed first")
            self._changed.wait_for(lambda: not self._copying)
        self._thread.shutdown()
        self._swapper.close()

    def _queue(self, keys: Sequence[bytes], blocks: Sequence[int], ticket: int) -> None:
        new = [key not in self._taken for key in keys]
        self._waiting.add(list(compress(keys, new)), list(compress(blocks, new)), ticket)

    def _take(self, blocks: list[int]) -> dict[int, bytes]:
        """Gives each of these waiting blocks a slot. Returns their keys, by slot."""
        tickets = dict(map(self._waiting.pop, blocks))
        self._taken |= tickets
        return {self._free.pop(): key for key in tickets}

    def _unstage(self, slots: list[int]) -> None:
        self._forget([self._staged.pop(slot) for slot in slots])
        self._free += slots

    def _forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._taken.pop(key, None)

    def _wake(self) -> None:
        self._num_wakes += 1
        if self._line.set_aside:
            self._drop_all("it is set aside")
        elif not self._busy:
            self._busy = True
            try:
                self._thread.submit(self._work)
            except BaseException:
                self._busy = False
                raise

    def _stage_now(self, blocks: list[int], stream: Stream) -> None:
        if not blocks:
            return
        for written in self._waiting.writes_of(blocks):
            stream.wait(written)
        self._swapper.swap_out(blocks, self._free[: -len(blocks) - 1 : -1]).wait()
        self._staged |= self._take(blocks)

    def _work(self) -> None:
        while turn := self._next_turn():
            turn()
            with self._lock:
                self._changed.notify_all()

    def _next_turn(self) -> Callable[[], None] | None:
        with self._lock:
            if self._line.set_aside:
                self._drop_all("it is set aside")
            saves = self._staged or self._waiting
            if len(self._used) > (_MAX_USES // 2 if saves else 0):
                return self._report_uses
            if saves:
                return self._save_batch
            self._busy = False
            self._taken.clear()  # Ctrl-C in a caller may have left some
            self._changed.notify_all()
            return None

    def _save_batch(self) -> None:
        if not self._staged:
            self._stage_batch()
        with self._lock:
            # A put that hangs keeps its slots, so a store in doubt gets a single block.
            count = min(1 if self._line.in_doubt else self._batch, len(self._staged))
            batch = dict(self._staged.popitem(last=False) for _ in range(count))
            self._lent |= batch
        if batch:
            self._put(batch)
            with self._lock:
                self._forget(batch.values())

    def _stage_batch(self) -> None:
        with self._lock:
            if self._staged:
                return
            if not self._free:
                return self._drop_all("its queue is full of writes that never ended")
            blocks = self._waiting.next_blocks(min(self._batch, len(self._free)))
            events = self._waiting.writes_of(blocks)
            batch, self._copying = self._take(blocks), set(blocks)
        try:
            for written in events:
                written.synchronize()
            self._swapper.swap_out(blocks, list(batch)).synchronize()
        except Exception as error:
            self._give_back(batch)
            self._lose(list(batch.values()), error)
            batch = {}
        with self._lock:
            self._staged.update(batch)
            self._copying = set()
            self._changed.notify_all()

    def _put(self, batch: dict[int, bytes]) -> None:
        line, slots, put = self._line, list(batch), None
        try:
            keys = self._store_keys(batch.values())
            missing = [not found for found in line.contains(keys)]
            if slots := list(compress(slots, missing)):
                buffers = [self._swapper.host_block(slot) for slot in slots]
                put = line.start(line.store.put, list(compress(keys, missing)), buffers)
                line.result(put, _PUT_TIMEOUTS)
            self._note_answer()
        except Exception as error:  # nobody is waiting for this thread's result
            self._lose([batch[slot] for slot in slots], error)
        if put is None:
            self._give_back(batch)
        else:  # a late put still reads the slots
            put.add_done_callback(lambda _: self._give_back(batch))

    def _report_uses(self) -> None:
        with self._lock:
            count = min(_USES_BATCH, len(self._used))
            uses = [self._used.popitem(last=False) for _ in range(count)][::-1]
            offers = {b: self._offered[b] for _, b in uses if b in self._offered}
        lacked: set[int | None] = set()
        with suppress(Exception):  # nothing is lost that the next use would not bring back
            keys = self._store_keys(salted(*name) for name, _ in uses)
            found = self._line.contains(keys)
            self._note_answer()
            missing = {block for (_, block), here in zip(uses, found, strict=True) if not here}
            if not missing.isdisjoint(offers):
                self._settle()
            lacked = missing
        self._end_offers(offers, lacked)

    def _end_offers(self, offers: dict[int, tuple[_Name, int]], lacked: set[int | None]) -> None:
        with self._lock:
            for block, (name, ticket) in offers.items():
                if self._offered.get(block) != (name, ticket):  # it has been claimed
                    continue
                if block in lacked:
                    self._queue([salted(*name)], [block], ticket)
                if self._used.get(name) != block:
                    del self._offered[block]

    def _note_answer(self) -> None:
        with self._lock:
            self._answered, self._stuck = monotonic(), False

    def _give_back(self, slots: Iterable[int]) -> None:
        with self._lock:
            for slot in slots:
                self._lent.pop(slot, None)
                self._free.append(slot)
            self._changed.notify_all()

    def _drop_all(self, cause: str) -> None:
        self._count_lost(len(self._staged) + len(self._waiting), cause)
        self._unstage(list(self._staged))
        for queue in (self._waiting, self._used, self._offered):
            queue.clear()

    def _lose(self, keys: list[bytes], cause: object) -> None:
        with self._lock:
            self._count_lost(len(keys), cause)
            self._forget(keys)

    def _count_lost(self, count: int, cause: object) -> None:
        if count and not self.errors:
            _log.warning("%s were lost (see save_errors from now on): %s", self._line.name, cause)
        self.errors += count


_savers: weakref.WeakSet[Saver] = weakref.WeakSet()
os.register_at_fork(after_in_child=_savers.clear)


@atexit.register
def _flush_unclosed() -> None:
    started = monotonic()
    for saver in list(_savers):
        saver.flush(started)
