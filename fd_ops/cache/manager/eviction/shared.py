"""One eviction policy for the blocks of several groups, so that all are ranked on one scale."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import compress

from fd_ops.cache.manager.eviction.policy import EvictionPolicy
from fd_ops.cache.manager.key_map import key_map


class SharedPolicy:
    """A group can use only its own blocks, but the policy's next choice may be anybody's.

    So a choice is not evicted at once. It is *doomed*: it waits in its group's queue, where it can
    still hit, until that group needs a block or gives memory away.
    """

    def __init__(self, policy: EvictionPolicy, capacity: int) -> None:
        self.policy = policy
        self.ranked = key_map(capacity)  # the tagged keys that the policy has, and whose they are
        self._shares: list[Share] = []

    def new_share(self, on_doomed: Callable[[list[bytes]], None]) -> Share:
        self._shares.append(Share(self, len(self._shares) + 1, on_doomed))
        return self._shares[-1]

    def doom(self, count: int) -> None:
        choice = self.policy.evict(count)
        owners = [self.ranked.pop(key, None) for key in choice]
        if len(choice) != count or None in owners:
            raise RuntimeError(
                f"the eviction policy's evict({count}) must return as many different keys that "
                "were added and not removed"
            )
        for share in self._shares:
            its = compress(choice, map(share.number.__eq__, owners))
            if keys := [key.translate(share.untag) for key in its]:
                share.doomed.update(dict.fromkeys(keys, True))
                share.on_doomed(keys)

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
        self, shared: SharedPolicy, number: int, on_doomed: Callable[[list[bytes]], None]
    ) -> None:
        self.number = number
        self.on_doomed = on_doomed
        self.doomed: OrderedDict[bytes, bool] = OrderedDict()  # oldest first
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
        tagged = self.tagged(key for key in keys if not self.doomed.pop(key, False))
        for key in tagged:
            del self._shared.ranked[key]
        self._shared.policy.remove(tagged)

    def evict(self, count: int) -> list[bytes]:
        while len(self.doomed) < count:
            self._shared.doom(count - len(self.doomed))
        return [self.doomed.popitem(last=False)[0] for _ in range(count)]
