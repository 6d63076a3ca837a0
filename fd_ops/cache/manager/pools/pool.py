"""The blocks of one memory: who holds them, and under which key they can be found."""

from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from fd_ops.cache.manager.eviction import EvictionPolicy
from fd_ops.cache.manager.key_map import key_map
from fd_ops.cache.manager.pools.pins import name_of
from fd_ops.cache.manager.results import Usage

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


class Taken(NamedTuple):
    """Blocks to be overwritten. The keys were those of the last of them, least valuable first."""

    blocks: list[int]
    evicted: list[bytes]
    num_spare: int = 0  # so many of the keys are not worth moving to a lower tier


class _Free(Collection[int], Protocol):
    def pop(self) -> int: ...

    def extend(self, blocks: Iterable[int], /) -> None: ...


class BlockPool:
    """A block is free, held (it has references), or cached (it has only a key).

    It has the blocks that its budget gives it, whose ids are below `capacity`.
    The state is flat arrays indexed by block id, which the garbage collector does not walk.

    If the policy raises, nobody knows what it still has, so `on_failure` is told the cause.
    """

    def __init__(
        self, policy: EvictionPolicy, on_failure: Callable[[str], None], capacity: int
    ) -> None:
        self.capacity = capacity
        self.size = 0
        self.index = key_map(capacity)
        self.on_change: Callable[[Sequence[bytes]], None] | None = None  # of these keys in `index`
        self._policy = policy
        self._on_failure = on_failure
        self._free: _Free = array("i")
        self._references = array("i", [0]) * capacity
        self._keys = np.full(capacity, None, object)
        self._num_cached = 0

    def add_free(self, blocks: Sequence[int]) -> None:
        self.size += len(blocks)
        self._free.extend(reversed(blocks))

    @property
    def available(self) -> int:
        return len(self._free) + self._num_cached

    @property
    def num_used(self) -> int:
        return self.size - len(self._free)

    def usage(self) -> Usage:
        free, held = len(self._free), self.size - self.available
        return Usage(capacity=self.size, free=free, cached=self._num_cached, held=held)

    def references(self, block: int) -> int:
        return self._references[block]

    def findable(self, block: int) -> bool:
        return self._keys[block] is not None

    def keys_of(self, blocks: Sequence[int]) -> list[bytes]:
        """Those that these blocks have."""
        return list(filter(None, map(self._keys.item, blocks)))

    def hold_again(self, blocks: Sequence[int]) -> None:
        """Takes one more reference on each of these held blocks."""
        for block in blocks:
            self._references[block] += 1

    def record(self, keys: Sequence[bytes]) -> None:
        self.ask(self._policy.record, keys)

    def ask(self, method: Callable[[_Argument], _Result], argument: _Argument) -> _Result:
        try:
            return method(argument)
        except Exception as error:
            self._on_failure(f"{error!r} from {name_of(self._policy)}")
            raise

    def hold(self, keys: Sequence[bytes]) -> list[int]:
        """Takes a reference on the block of each key."""
        if not keys:
            return []
        references, blocks = self._references, self.index.get_each(keys)
        self._unshelve(cached := [block for block in blocks if not references[block]])
        self._num_cached -= len(cached)
        for block in blocks:
            references[block] += 1
        return blocks

    def take(self, count: int) -> Taken:
        """Holds `count` blocks without keys; the caller has checked that they are available."""
        num_free = min(count, len(self._free))
        evicted = self.ask(self._victims, count - num_free) if count > num_free else []
        blocks = [self._free.pop() for _ in range(num_free)]
        self._num_cached -= len(evicted)
        blocks += self.index.pop_each(evicted)
        references, keys = self._references, self._keys
        for block in blocks:
            references[block] = 1
            keys[block] = None
        if self.on_change:
            self.on_change(evicted)
        return Taken(blocks, evicted)

    def _shelve(self, blocks: list[int]) -> None:
        """These blocks are now cached."""
        if blocks:
            self.ask(self._policy.add, self.keys_of(blocks))

    def _unshelve(self, blocks: list[int]) -> None:
        if blocks:
            self.ask(self._policy.remove, self.keys_of(blocks))

    def _victims(self, count: int) -> list[bytes]:
        """The policy may be anybody's, and a held block that it gave away would be overwritten."""
        keys, index, references = self._policy.evict(count), self.index, self._references
        cached = {b for b in index.get_each(keys) if b is not None and not references[b]}
        if not len(keys) == len(cached) == count:
            raise RuntimeError(
                f"{name_of(self._policy)}.evict({count}) must return as many different keys "
                f"that were added and not removed, got {len(cached)} such among {len(keys)}"
            )
        return keys

    def publish(self, keys: Sequence[bytes], blocks: Sequence[int]) -> None:
        """Makes held blocks findable. A twin of a findable block stays private."""
        found = self.index.setdefault_each(keys, blocks)
        for key, block, first in zip(keys, blocks, found, strict=True):
            if first == block:
                self._keys[block] = key
        if self.on_change:
            self.on_change(keys)

    def release(self, blocks: Sequence[int]) -> None:
        """Drops a reference on each block, given in sequence order."""
        if not blocks:
            return
        references, keys = self._references, self._keys
        cached: list[int] = []
        freed: list[int] = []
        for block in blocks:
            references[block] -= 1
            if not references[block]:
                (cached if keys[block] else freed).append(block)
        self._free.extend(reversed(freed))
        self._num_cached += len(cached)
        self._shelve(cached)

    def discard(self, keys: Sequence[bytes]) -> list[int]:
        """Forgets whichever of these keys are here, and returns their blocks. Keys may repeat."""
        if not (keys := [*{key: None for key in keys if key in self.index}]):
            return []
        blocks = self.index.pop_each(keys)
        self._unshelve(cached := [block for block in blocks if not self._references[block]])
        self._num_cached -= len(cached)
        self._free.extend(reversed(cached))
        self._keys[blocks] = None
        if self.on_change:
            self.on_change(keys)
        return blocks
