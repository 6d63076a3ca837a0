"""The memory of one tier: a fixed number of blocks for each group, or slabs that they share."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from fd_ops.cache.manager.eviction.shared import SharedPolicy
from fd_ops.cache.manager.mover import PoolSpec
from fd_ops.cache.manager.pools.pins import Pins
from fd_ops.cache.manager.pools.pool import BlockPool, Taken
from fd_ops.cache.manager.pools.slab_pool import SlabPool
from fd_ops.cache.manager.results import Usage
from fd_ops.cache.manager.retention import Retention

Demands = Mapping[BlockPool, int]  # how many more blocks each pool is to hand out

# A slab with blocks of value is taken from a group only when this share of the group's blocks is
# cheap. Less would move slabs to and fro in steady traffic, and cut a prefix short each time.
_SURPLUS = 1 / 8
# The share of the policy's blocks that is doomed at once. Fewer might have freed a slab already.
_MOST_DOOMED = 1 / 256


class Use(NamedTuple):
    """The blocks of one group that a finished request leaves for others."""

    positions: Sequence[int]
    keys: Sequence[bytes]


class Budget:
    """Each group has blocks of its own, and a policy of its own."""

    def __init__(
        self, make_policy: Callable[[int], Pins], on_failure: Callable[[str], None]
    ) -> None:
        self._make_policy = make_policy
        self._on_failure = on_failure
        self._pins: dict[BlockPool, Pins] = {}

    def new_pool(
        self, group: PoolSpec, capacity: int, vacate: Callable[[Taken], None]
    ) -> BlockPool:
        pool = BlockPool(pins := self._make_policy(capacity), self._on_failure, capacity)
        self._pins[pool] = pins
        pool.ledger.gain(range(capacity))
        return pool

    def usage(self, pool: BlockPool) -> Usage:
        return pool.usage()

    def fullness(self, pool: BlockPool) -> float:
        """From 0 to 1, at which the pool may begin to evict."""
        return 1 - pool.ledger.num_free / pool.capacity

    def room(self, pool: BlockPool) -> int:
        """The most blocks that this pool alone could hand out now."""
        return pool.ledger.available

    def fits(self, demands: Demands) -> bool:
        return all(count <= pool.ledger.available for pool, count in demands.items())

    def could_hold(self, blocks: Demands) -> bool:
        """Whether so many blocks would fit if the pools had no others."""
        return all(count <= pool.capacity for pool, count in blocks.items())

    def provide(self, demands: Demands) -> None:
        """Sees to it that the pools can `take` demands that fit."""

    def record(self, uses: Mapping[BlockPool, Use]) -> None:
        for pool, use in uses.items():
            if pool.capacity:
                pool.record(use.keys)

    def pin(self, uses: Mapping[BlockPool, Use], retention: Retention, tenant: int) -> None:
        """Follows the `record` of the same uses."""
        shares: dict[Pins, float] = defaultdict(float)
        for pool, use in uses.items():
            if pool.capacity:
                shares[self._pins[pool]] += len(use.keys) / pool.capacity
        for pins, share in shares.items():
            next(iter(uses)).ask(partial(pins.pin_recorded, retention, share), tenant)

    def end_pins(self, tenant: int | None = None) -> None:
        for pins in set(self._pins.values()):
            pins.end_pins(tenant)


class Arena(Budget):
    """The groups share slabs, and one policy ranks all their blocks.

    A group that is short takes a slab that nobody owns. Failing that it uses its own cheap blocks,
    then another group's idle slabs, and then the policy dooms blocks until one of these appears.
    """

    def __init__(
        self,
        make_policy: Callable[[int], Pins],
        on_failure: Callable[[str], None],
        groups: Sequence[PoolSpec],
        num_slabs: int,
    ) -> None:
        super().__init__(make_policy, on_failure)
        self._num_slabs = num_slabs
        self._shared_pins = make_policy(num_slabs * max(group.slab_pages for group in groups))
        self._policy = SharedPolicy(self._shared_pins)
        self._unowned = list(reversed(range(num_slabs)))
        self._pools: list[SlabPool] = []

    def new_pool(self, group: PoolSpec, capacity: int, vacate: Callable[[Taken], None]) -> SlabPool:
        pool = SlabPool(self._policy, self._on_failure, capacity, group.slab_pages, vacate)
        self._pools.append(pool)
        self._pins[pool] = self._shared_pins
        return pool

    def usage(self, pool: BlockPool) -> Usage:
        own, unowned = pool.usage(), len(self._unowned) * cast(SlabPool, pool).pages
        return replace(own, capacity=own.capacity + unowned, free=own.free + unowned)

    def fullness(self, pool: BlockPool) -> float:
        return 1 - len(self._unowned) / self._num_slabs

    def room(self, pool: BlockPool) -> int:
        foreign = sum(other.num_unheld for other in self._pools if other is not pool)
        return pool.ledger.available + (foreign + len(self._unowned)) * cast(SlabPool, pool).pages

    def fits(self, demands: Demands) -> bool:
        needed = sum(pool.slabs_for(demands.get(pool, 0)) for pool in self._pools)
        return needed <= len(self._unowned) + sum(pool.num_unheld for pool in self._pools)

    def could_hold(self, blocks: Demands) -> bool:
        return sum(-(-blocks.get(pool, 0) // pool.pages) for pool in self._pools) <= self._num_slabs

    def provide(self, demands: Demands) -> None:
        for pool in self._pools:
            count = demands.get(pool, 0)
            while pool.ledger.num_free < count and self._unowned:
                pool.gain([self._unowned.pop()])
            while pool.ledger.num_cheap < count and self._help(pool, demands):
                pass

    def _help(self, pool: SlabPool, demands: Demands) -> bool:
        """One step towards more cheap blocks. False if it must evict blocks that it awaits."""
        others = [other for other in self._pools if other is not pool and other.num_unheld]
        for other in others:
            surplus = other.ledger.num_cheap - demands.get(other, 0)
            if surplus < other.pages:
                continue
            wanted = -((pool.ledger.num_cheap - demands[pool]) // pool.pages)
            idle = other.idle(min(wanted, surplus // other.pages))
            if idle or surplus >= _SURPLUS * other.ledger.size:
                return self._move(other, pool, idle)
        if ranked := sum(each.ledger.num_ranked for each in self._pools):
            lacking = demands[pool] - pool.ledger.num_cheap
            pool.ask(self._policy.doom, min(lacking, math.ceil(_MOST_DOOMED * ranked)))
            return True
        if pool.ledger.available >= demands[pool]:
            return False
        givers = (
            each for each in others if each.ledger.available - each.pages >= demands.get(each, 0)
        )
        return self._move(next(givers), pool)

    @staticmethod
    def _move(giver: SlabPool, taker: SlabPool, slabs: Sequence[int] = ()) -> bool:
        """These slabs, or else the lightest."""
        giver.surrender(slabs := slabs or giver.lightest(1))
        taker.gain(slabs)
        return True

    def reclaim(self) -> None:
        """Evicts every slab without a held block."""
        for pool in self._pools:
            for slab in sorted(pool.lightest(self._num_slabs), reverse=True):
                pool.surrender([slab])
                self._unowned.append(slab)

    def record(self, uses: Mapping[BlockPool, Use]) -> None:
        shares = [(pool.share, *uses[pool]) for pool in self._pools if pool in uses]
        self._pools[0].ask(self._policy.record, shares)


def new_budget(
    make_policy: Callable[[int], Pins],
    on_failure: Callable[[str], None],
    groups: Sequence[PoolSpec],
    num_blocks: int,
) -> Budget:
    """The budget of a tier in which the first group can have `num_blocks` blocks."""
    if num_blocks and groups[0].slab_pages:
        return Arena(make_policy, on_failure, groups, num_blocks // groups[0].slab_pages)
    return Budget(make_policy, on_failure)


class Memory(NamedTuple):
    """A manager's two budgets."""

    device: Budget
    host: Budget
