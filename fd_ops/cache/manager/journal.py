"""Which of a group's blocks have come and gone since its followers were last told."""

import pickle
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import product
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from fd_ops.cache.manager.events import BlocksRemoved, BlocksStored, EventTier
from fd_ops.cache.manager.key_map import KeyMap, key_map
from fd_ops.cache.manager.keys import Image, KeyChain
from fd_ops.cache.manager.mover import PoolSpec

_TURN_KEYS = 512  # that are compared and told at a time, so that a backlog pauses nobody
_TOUCHES = 8  # more than a block gets on its way through both tiers


class _Block(NamedTuple):
    key: bytes
    parent: bytes | None
    start: int
    tokens: bytes
    images: tuple[Image, ...]
    salt: str | None
    adapter: str | None


class Change(NamedTuple):
    tier: EventTier
    removed: list[bytes]
    stored: list[bytes]  # pickled


class Journal:
    """It notes only which keys were touched, and later compares the pools with what it has told.

    So it needs no more memory for a follower that lags. A key counts only once it is `describe`d,
    which keeps out those from before a reset. All but `behind`, `removed` and `stored` need the
    lock.
    """

    def __init__(
        self,
        group: PoolSpec,
        group_index: int,
        block_size: int,
        indexes: Mapping[EventTier, Container[bytes]],
        capacity: int,
        wake: Callable[[], None],
    ) -> None:
        self._group, self._group_index, self._block_size = group, group_index, block_size
        self._indexes, self._capacity, self._wake = indexes, capacity, wake
        self._start(b"")

    def _start(self, root: bytes) -> None:
        self._root = root
        # Each `_Block` is pickled, so that the garbage collector has nothing to walk.
        self._blocks = key_map(self._capacity)
        self._told = {tier: key_map(self._capacity) for tier in self._indexes}
        self._touched = key_map(self._capacity)
        self._backlog: list[KeyMap] = []  # what is being told. None of these is empty.
        self._unchecked: deque[bytes] = deque()  # the touched keys that may be gone, oldest first

    def clear(self, root: bytes) -> list[Callable[[], None]]:
        """Forgets everything, and from now on heeds only the chains that hang from `root`.

        Returns calls that free its old tables, which takes too long to do under the lock.
        """
        old = [self._blocks, self._touched, *self._backlog, *self._told.values()]
        calls = [self._unchecked.clear, *(table.clear for table in old)]
        self._start(root)
        return calls

    def tell_again(self) -> None:
        """For a follower that starts anew. What it has been told becomes backlog."""
        self._backlog += filter(None, self._told.values())
        self._told = {tier: key_map(self._capacity) for tier in self._indexes}

    def describe(self, chain: KeyChain, positions: Iterable[int]) -> None:
        """Learns what these blocks of a sequence hold, just before they are published."""
        self.describe_each([(chain, position) for position in positions])

    def describe_each(self, blocks: Sequence[tuple[KeyChain, int]]) -> None:
        """Of several sequences. The next call may forget those that are not published by then."""
        count = min(len(self._unchecked), _TOUCHES * len(blocks))
        self._drop_gone({self._unchecked.popleft() for _ in range(count)})
        size, lookahead = self._block_size, self._group.rule.lookahead
        for chain, position in blocks:
            if chain.root != self._root:
                continue
            start, end = position * size, (position + 1) * size
            *before, key = chain.keys(end, lookahead, max(0, position - 1))
            if key not in self._blocks:
                parent, contents = next(iter(before), None), chain.part(start, end + lookahead)
                fields = key, parent, start, *contents, chain.salt, chain.adapter
                # A pickle is a remnant of a large `malloc`. Freeing a million of those stalls the
                # next callers of `malloc`, so a copy is kept, in Python's own small-object heap.
                self._blocks[key] = memoryview(pickle.dumps(fields)).tobytes()
                self._touched[key] = None
                self._unchecked.append(key)

    def touch(self, keys: Iterable[bytes]) -> None:
        """These keys may have entered or left a pool."""
        known = dict.fromkeys(filter(self._blocks.__contains__, keys))
        self._touched.update(known)
        self._unchecked += known
        if self._touched:
            self._wake()

    def begin_telling(self) -> None:
        """Adds the keys touched so far to the backlog."""
        if self._touched:
            self._backlog.append(self._touched)
            self._touched = key_map(self._capacity)

    @property
    def behind(self) -> bool:
        return bool(self._backlog)

    def take_changes(self) -> list[Change]:
        """Those of the backlog, or of a part of a long one."""
        touched, changes = self._take_keys(), []
        for tier, index in self._indexes.items():
            told = self._told[tier]
            removed = [key for key in touched if key in told and key not in index]
            stored = [key for key in touched if key in index and key not in told]
            for key in removed:
                del told[key]
            told.update(dict.fromkeys(stored))
            changes.append(Change(tier, removed, [self._blocks[key] for key in stored]))
        self._drop_gone(touched)
        return changes

    def _take_keys(self) -> list[bytes]:
        if sum(map(len, self._backlog)) <= _TURN_KEYS:
            backlog, self._backlog = self._backlog, []
            return [*{key: None for keys in backlog for key in keys}]
        taken: set[bytes] = set()
        while self._backlog[-1] and len(taken) < _TURN_KEYS:
            key, _ = self._backlog[-1].popitem()
            taken.add(key)
            # Its parents come along, so that none is told after it.
            while (key := self._untold_parent(key)) and key not in taken:
                taken.add(key)
        self._strike(taken)
        return list(taken)

    def _untold_parent(self, key: bytes) -> bytes:
        """Empty if it has no parent, or one of which there is nothing to tell."""
        parent = _Block(*pickle.loads(self._blocks[key])).parent
        untold = parent and any(parent in keys for keys in (*self._backlog, self._touched))
        return parent if parent and untold else b""

    def _drop_gone(self, keys: Iterable[bytes]) -> None:
        """Forgets those that no pool has, and that no follower knows of."""
        for place in (*self._indexes.values(), *self._told.values()):
            keys = [key for key in keys if key not in place]
        for key in keys:
            self._blocks.pop(key, None)
            self._touched.pop(key, None)
        self._strike(keys)

    def _strike(self, keys: Iterable[bytes]) -> None:
        """Takes them off the backlog."""
        for part, key in product(self._backlog, keys):
            part.pop(key, None)
        self._backlog = list(filter(None, self._backlog))

    def removed(self, change: Change) -> Iterator[BlocksRemoved]:
        if keys := tuple(change.removed):
            name, index = self._group.name, self._group_index
            yield BlocksRemoved(tier=change.tier, group=name, group_index=index, keys=keys)

    def stored(self, change: Change) -> Iterator[BlocksStored]:
        for run in _runs([_Block(*pickle.loads(block)) for block in change.stored]):
            first, last = run[0], run[-1]
            own = [np.frombuffer(block.tokens, "<i4", self._block_size) for block in run[:-1]]
            yield BlocksStored(
                tier=change.tier,
                group=self._group.name,
                group_index=self._group_index,
                rule=self._group.rule,
                keys=tuple(block.key for block in run),
                parent=first.parent,
                start=first.start,
                block_size=self._block_size,
                token_ids=tuple(np.concatenate([*own, np.frombuffer(last.tokens, "<i4")]).tolist()),
                images=tuple(dict.fromkeys(image for block in run for image in block.images)),
                cache_salt=first.salt,
                adapter=first.adapter,
            )


def _runs(blocks: list[_Block]) -> list[list[_Block]]:
    """Chains of consecutive blocks. A block's parent is in the same one or an earlier one."""
    runs: list[list[_Block]] = []
    by_last_key: dict[bytes | None, list[_Block]] = {}
    for block in sorted(blocks, key=attrgetter("start")):
        if not (run := by_last_key.pop(block.parent, [])):
            runs.append(run)
        run.append(block)
        by_last_key[block.key] = run
    return runs
