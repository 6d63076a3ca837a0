"""One eviction policy for the blocks of several groups, so that all are ranked on one scale."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from fd_ops.cache.manager.eviction.policy import EvictionPolicy
from fd_ops.cache.manager.key_map import key_map


class SharedPolicy:
    """A group can use only its own blocks, but the policy's next choice may be anybody's.

    So a choice is not evicted at once. It is *doomed*: it waits in its group's pool, where it can
    still hit, until that group needs a block or gives memory away.
    """

    def __init__(self, policy: EvictionPolicy, capacity: int) -> None:
        self.policy = policy
        self.ranked = key_map(capacity)  # the tagged keys that the policy has, and whose they are
        self._shares: list[Share] = []

    def new_share(self, on_doomed: Callable[[list[bytes]], object]) -> Share:
        self._shares.append(Share(self, len(self._shares) + 1, on_doomed))
        return self._shares[-1]

    def doom(self, count: int, but: Share | None = None) -> list[bytes]:
        """Dooms the policy's next choices. Those of one share are returned instead."""
        choice = self.policy.evict(count)
        owners = [self.ranked.pop(key, None) for key in choice]
        if len(choice) != count or None in owners:
            raise RuntimeError(
                f"the eviction policy's evict({count}) must return as many different keys that "
                "were added and not removed"
            )
        chosen: dict[Share | None, list[bytes]] = defaultdict(list)
        for key, owner in zip(choice, owners, strict=True):
            share = self._shares[owner - 1]
            chosen[share].append(key.translate(share.untag))
        for share in self._shares:
            if share is not but and share in chosen:
                share.on_doomed(chosen[share])
        return chosen[but]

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

    def __init__(
        self, shared: SharedPolicy, number: int, on_doomed: Callable[[list[bytes]], object]
    ) -> None:
        self.number = number
        self.on_doomed = on_doomed
        self._shared = shared
        self._tag = bytes((byte + number) % 256 for byte in range(256))
        self.untag = bytes.maketrans(self._tag, bytes(range(256)))

    def tagged(self, keys: Iterable[bytes]) -> list[bytes]:
        """Groups have the same keys for the same tokens. These differ, and are as random."""
        return [key.translate(self._tag) for key in keys]

    def record(self, keys: Sequence[bytes]) -> None:
        self._shared.policy.record(self.tagged(keys))

    def add(self, keys: Sequence[bytes]) -> None:
        tagged = self.tagged(keys)
        self._shared.ranked.update(dict.fromkeys(tagged, self.number))
        self._shared.policy.add(tagged)

    def remove(self, keys: Sequence[bytes]) -> None:
        tagged = self.tagged(keys)
        for key in tagged:
            del self._shared.ranked[key]
        self._shared.policy.remove(tagged)

    def evict(self, count: int) -> list[bytes]:
        """The policy's choices may be other groups', so it goes on until it has so many."""
        keys: list[bytes] = []
        while len(keys) < count:
            keys += self._shared.doom(count - len(keys), but=self)
        return keys
