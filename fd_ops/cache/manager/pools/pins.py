"""Keeps pinned blocks away from an eviction policy, whichever that is."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, groupby, islice
from numbers import Real
from operator import attrgetter

from fd_ops.cache.manager.clock import Clock
from fd_ops.cache.manager.eviction import EvictionPolicy, PolicyFactory
from fd_ops.cache.manager.eviction.shared import Share
from fd_ops.cache.manager.key_map import key_map
from fd_ops.cache.manager.retention import Retention

_WHOLE = 1 << 48  # the pool's memory, in the units of a pin's cost
_STEP = 1024  # ended blocks that one call hands to the policy, unless it needs more


@dataclass(eq=False)
class _Pin:
    """Consecutive blocks of one request, which need not be cached."""

    keys: dict[bytes, None]  # in sequence order
    cost: int  # of each
    tenant: int
    rank: tuple[int, float, int]  # its priority, its end, and a number that is lower for a tail
    end: tuple[float, int]


_RANK, _END = attrgetter("rank"), attrgetter("end")


class Pins:
    """An `EvictionPolicy` that evicts all of `policy`'s blocks before any that is pinned."""

    def __init__(self, policy: EvictionPolicy, capacity: int, share: float, clock: Clock) -> None:
        self.policy, self._clock = policy, clock
        self._room = int(share * _WHOLE)
        self._pin_of = key_map(capacity)
        self._withheld = key_map(capacity)  # the cached blocks that the policy does not have
        self._num_offered = 0  # those that it has
        self._by_rank: list[_Pin] = []
        self._by_end: list[_Pin] = []
        self._numbers = count()
        self._recorded: Sequence[bytes] = ()

    def record(self, keys: Sequence[bytes]) -> None:
        self._recorded = keys
        self.policy.record(keys)

    def pin_recorded(self, retention: Retention, share: float, tenant: int) -> None:
        """Pins the blocks of the last `record`, which together are this share of the memory."""
        if not (keys := self._recorded):
            return
        now, cost = self._clock(), int(share * _WHOLE) // len(keys)
        stretches = [(old, list(run)) for old, run in groupby(keys, self._pin_of.get)]
        for old, run in reversed(stretches):
            priority, until = retention.priority, now + retention._lifetime
            if old is not None:
                self._unpin(old, run)
                if old.end[0] > now:
                    priority, until = max(priority, old.rank[0]), max(until, old.end[0])
            end = until, next(self._numbers)
            self._pin(_Pin(dict.fromkeys(run), cost, tenant, (priority, *end), end))
        while self._room < 0:
            weakest = self._by_end[0] if self._by_end[0].end[0] <= now else self._by_rank[0]
            tail = islice(reversed(weakest.keys), -(self._room // weakest.cost))
            self._lift(weakest, list(tail)[::-1])

    def end_pins(self, tenant: int | None) -> None:
        """Of one tenant, or of all. The next calls lift them."""
        for pin in self._by_end:
            if tenant in (None, pin.tenant):
                pin.end = -math.inf, pin.end[1]
        self._by_end.sort(key=_END)

    def add(self, keys: Sequence[bytes]) -> None:
        if self._by_end:
            self._lift_ended(0)
            self._withheld.update((key, None) for key in keys if key in self._pin_of)
            keys = [key for key in keys if key not in self._pin_of]
        self._offer(keys)

    def remove(self, keys: Sequence[bytes]) -> None:
        if self._by_end:
            keys = [key for key in keys if self._withheld.pop(key, True)]
        self._num_offered -= len(keys)
        self.policy.remove(keys)

    def evict(self, count: int) -> list[bytes]:
        if self._by_end:
            self._lift_ended(count)
        offered = min(count, self._num_offered)
        self._num_offered -= offered
        keys = self.policy.evict(offered) if offered else []
        return keys if offered == count else [*keys, *self._evict_pinned(count - offered)]

    def _evict_pinned(self, count: int) -> list[bytes]:
        chosen: dict[_Pin, list[bytes]] = {}
        for pin in self._by_rank:
            cached = filter(self._withheld.__contains__, reversed(pin.keys))
            chosen[pin] = list(islice(cached, count))
            if not (count := count - len(chosen[pin])):
                break
        for pin, keys in chosen.items():
            self._unpin(pin, keys)
            for key in keys:
                del self._withheld[key]
        return [key for keys in chosen.values() for key in keys]

    def _offer(self, keys: Sequence[bytes]) -> None:
        self._num_offered += len(keys)
        self.policy.add(keys)

    def _lift_ended(self, wanted: int) -> None:
        """A step of them, and more until the policy has `wanted` blocks."""
        now, lifted = self._clock(), 0
        while self._by_end and (pin := self._by_end[0]).end[0] <= now:
            if lifted >= _STEP and self._num_offered >= wanted:
                return
            lifted += len(pin.keys)
            self._lift(pin, list(pin.keys))

    def _lift(self, pin: _Pin, keys: list[bytes]) -> None:
        self._unpin(pin, keys)
        self._offer([key for key in keys if not self._withheld.pop(key, True)])

    def _pin(self, pin: _Pin) -> None:
        self._pin_of.update(dict.fromkeys(pin.keys, pin))
        self._room -= pin.cost * len(pin.keys)
        insort(self._by_rank, pin, key=_RANK)
        insort(self._by_end, pin, key=_END)

    def _unpin(self, pin: _Pin, keys: list[bytes]) -> None:
        for key in keys:
            del pin.keys[key], self._pin_of[key]
        self._room += pin.cost * len(keys)
        if not pin.keys:
            del self._by_rank[bisect_left(self._by_rank, pin.rank, key=_RANK)]
            del self._by_end[bisect_left(self._by_end, pin.end, key=_END)]


def pinning(make_policy: PolicyFactory, share: float, clock: Clock) -> Callable[[int], Pins]:
    if isinstance(share, bool) or not isinstance(share, Real):
        raise TypeError(f"max_pinned must be a number from 0 to 1, got {share!r}")
    if not 0 <= share <= 1:
        raise ValueError(f"max_pinned is a share of the memory, from 0 to 1, got {share}")
    return lambda capacity: Pins(make_policy(capacity), capacity, float(share), clock)


def name_of(policy: EvictionPolicy) -> str:
    """For a message about its faults."""
    return name_of(policy.policy) if isinstance(policy, Pins | Share) else type(policy).__name__
