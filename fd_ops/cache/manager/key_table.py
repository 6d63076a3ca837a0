"""A map from block keys to numbers that forgets instead of growing."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_MIN_SLOTS = 1 << 20
_MAX_SLOTS = 1 << 24
_SLOTS_PER_BLOCK = 64
_MIN_SLOTS_PER_BLOCK = 8
_MOST_WAITING = 256  # keys


class KeyTable:
    """Each key has one slot, and takes it from whichever key had it.

    Keys are uniformly random, so their bytes serve as slot number and as fingerprint. A slot
    is 16 bytes; untouched pages cost nothing. Answers steer eviction and reports, never a hit.
    """

    def __init__(self, capacity: int) -> None:
        slots = min(max(_SLOTS_PER_BLOCK * capacity, _MIN_SLOTS), _MAX_SLOTS)
        slots = max(slots, _MIN_SLOTS_PER_BLOCK * capacity) if capacity else 1
        self._slots = np.zeros((slots, 2), np.int64)
        self._touched = 0

    def touch(self, share: float) -> None:
        """Maps the pages of this share of the table, which the first puts would map all at once."""
        end = int(share * len(self._slots))
        if end > self._touched:
            self._slots[self._touched : end] += 0
            self._touched = end

    def touch_if_large(self) -> None:
        """For a table that the first request writes to, and would pause to map."""
        if len(self._slots) >= 2 * _MIN_SLOTS:
            self.touch(1)

    def _locate(self, keys: Sequence[bytes]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        words = np.frombuffer(b"".join(keys), "<i8")
        return words[::4] % len(self._slots), words[1::4]

    def put(self, keys: Sequence[bytes], values: NDArray[np.int64] | int) -> None:
        slots, fingerprints = self._locate(keys)
        self._slots[slots, 0] = fingerprints
        self._slots[slots, 1] = values

    def __contains__(self, key: bytes) -> bool:
        slot, fingerprint = struct.unpack_from("<qq", key)
        return bool(self._slots.item(slot % len(self._slots), 0) == fingerprint)

    def get(self, keys: Sequence[bytes]) -> NDArray[np.int64]:
        """Each key's value, or 0."""
        slots, fingerprints = self._locate(keys)
        found = self._slots[slots]
        return np.where(found[:, 0] == fingerprints, found[:, 1], 0)


class KeySet:
    """Keys that are added often and seldom asked for, so they enter a `KeyTable` many at a time."""

    def __init__(self, capacity: int) -> None:
        self._table = KeyTable(capacity)
        self._waiting: list[bytes] = []
        self.touch = self._table.touch

    def add(self, keys: Sequence[bytes]) -> None:
        self._waiting += keys
        if len(self._waiting) > _MOST_WAITING:
            self._enter()

    def __contains__(self, key: bytes) -> bool:
        if self._waiting:
            self._enter()
        return key in self._table

    def _enter(self) -> None:
        self._table.put(self._waiting, 1)
        self._waiting = []
