"""One eviction policy for the blocks of several groups, so that all are ranked on one scale."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from fd_ops.cache.manager.eviction.policy import EvictionPolicy


class Owner(Protocol):
    """What a shared policy needs of a group's pool."""

    def __contains__(self, key: bytes) -> bool: ...

    def doom(self, keys: Sequence[bytes]) -> int:
        """Dooms those of them that it has ranked, and counts them."""


class SharedPolicy:
    """A group can use only its own blocks, but the policy's next choice may be anybody's.

    So a choice is not evicted at once. It is *doomed*: it waits in its group's pool, where it can
    still hit, until that group needs a block or gives memory away.
    """

    def __init__(self, policy: EvictionPolicy) -> None:
        self.policy = policy
        self._shares: list[Share] = []

    def new_share(self, owner: Owner) -> Share:
        self._shares.append(Share(self, len(self._shares) + 1, owner))
        return self._shares[-1]

    def doom(self, count: int, but: Share | None = None) -> list[bytes]:
        """Dooms the policy's next choices. Those of one share are returned instead."""
        choice = self.policy.evict(count)
        try:
            spared = [key for key in but.untagged(choice) if key in but.owner] if but else []
            found = len(spared)
            for share in self._shares:
                if found < count and share is not but:
                    found += share.owner.doom(share.untagged(choice))
        except TypeError:  # they are not keys at all
            found = 0
        if not len(choice) == found == count:
            raise RuntimeError(
                f"the eviction policy's evict({count}) must return as many different keys that "
                "were added and not removed"
            )
        return spared

    def record(self, uses: Iterable[tuple[Share, Iterable[int], Sequence[bytes]]]) -> None:
        """Tells the policy of one request, with its blocks of all groups by their positions."""
        placed = [
            (position, share.number, key)
            for share, positions, keys in uses
            for position, key in zip(positions, share.tagged(keys), strict=True)
        ]
        self.policy.record([key for _, _, key in sorted(placed)])


class Share:
    """What one group's pool takes for its policy."""

    def __init__(self, shared: SharedPolicy, number: int, owner: Owner) -> None:
        self.number = number
        self.owner = owner
        self._shared = shared
        self._tag = bytes((byte + number) % 256 for byte in range(256))
        self._untag = bytes.maketrans(self._tag, bytes(range(256)))

    @property
    def policy(self) -> EvictionPolicy:
        return self._shared.policy

    def tagged(self, keys: Iterable[bytes]) -> list[bytes]:
        """Groups have the same keys for the same tokens. These differ, and are as random."""
        return [key.translate(self._tag) for key in keys]

    def untagged(self, keys: Iterable[bytes]) -> list[bytes]:
        """Those of other groups turn into keys that no block has."""
        return [bytes.translate(key, self._untag) for key in keys]

    def record(self, keys: Sequence[bytes]) -> None:
        self.policy.record(self.tagged(keys))

    def add(self, keys: Sequence[bytes]) -> None:
        self.policy.add(self.tagged(keys))

    def remove(self, keys: Sequence[bytes]) -> None:
        self.policy.remove(self.tagged(keys))

    def evict(self, count: int) -> list[bytes]:
        """The policy's choices may be other groups', so it goes on until it has so many."""
        keys: list[bytes] = []
        while len(keys) < count:
            keys += self._shared.doom(count - len(keys), but=self)
        return keys
