"""A dictionary of block keys that never pauses to grow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping
from itertools import chain
from math import log2
from typing import Any

_LARGEST_DICT = 1 << 17  # keys, which Python rehashes in a few milliseconds
# A shard's mean. Several maps may grow in one call, each into new pages, and a virtual machine can
# take several milliseconds to map a megabyte.
_SHARD_KEYS = 1 << 14


def key_map(capacity: int) -> KeyMap:
    """An empty mapping for up to `capacity` keys, in no particular order.

    Its methods for many keys spare a large one the cost of a call for each.
    """
    return _Plain() if capacity <= _LARGEST_DICT else _Sharded(min(capacity // _SHARD_KEYS, 256))


class _Plain(dict[bytes, Any]):
    def pop_each(self, keys: Iterable[bytes]) -> list[Any]:
        return list(map(self.pop, keys))

    def setdefault_each(self, keys: Iterable[bytes], values: Iterable[Any]) -> list[Any]:
        return list(map(self.setdefault, keys, values))


class _Sharded(MutableMapping[bytes, Any]):
    """Several dictionaries, among which a key's first byte chooses. That byte is random.

    The fewer they are, the closer together in memory are the keys of one sequence. Their shares
    differ by up to a factor of two, so that they do not all grow at the same time.
    """

    def __init__(self, count: int) -> None:
        self._dicts: list[dict[bytes, Any]] = [{} for _ in range(count)]
        self._shards = [self._dicts[int(count * log2(1 + byte / 256))] for byte in range(256)]

    def __contains__(self, key: Any) -> bool:
        return key in self._shards[key[0]]

    def __getitem__(self, key: bytes) -> Any:
        return self._shards[key[0]][key]

    def __setitem__(self, key: bytes, value: Any) -> None:
        self._shards[key[0]][key] = value

    def __delitem__(self, key: bytes) -> None:
        del self._shards[key[0]][key]

    def __iter__(self) -> Iterator[bytes]:
        return chain.from_iterable(self._dicts)

    def __len__(self) -> int:
        return sum(map(len, self._dicts))

    def __bool__(self) -> bool:
        return any(self._dicts)

    def update(self, entries: Any) -> None:
        for key, value in dict(entries).items():
            self._shards[key[0]][key] = value

    def clear(self) -> None:
        for shard in self._dicts:
            shard.clear()

    def get(self, key: bytes, default: Any = None) -> Any:
        return self._shards[key[0]].get(key, default)

    def pop(self, key: bytes, *default: Any) -> Any:
        return self._shards[key[0]].pop(key, *default)

    def popitem(self) -> tuple[bytes, Any]:
        return next(filter(None, self._dicts), {}).popitem()

    def pop_each(self, keys: Iterable[bytes]) -> list[Any]:
        shards = self._shards
        return [shards[key[0]].pop(key) for key in keys]

    def setdefault_each(self, keys: Iterable[bytes], values: Iterable[Any]) -> list[Any]:
        shards, pairs = self._shards, zip(keys, values, strict=True)
        return [shards[key[0]].setdefault(key, value) for key, value in pairs]


KeyMap = _Plain | _Sharded
