"""The blocks of one group: a pool on the device, with the tiers below it."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from fd_ops.cache.layout.rules import KeepRule
from fd_ops.cache.manager.answers import Answers
from fd_ops.cache.manager.journal import Journal
from fd_ops.cache.manager.key_table import KeySet
from fd_ops.cache.manager.mover import BlockMover, PoolSpec
from fd_ops.cache.manager.pools.budget import Memory
from fd_ops.cache.manager.pools.leftovers import Leftovers
from fd_ops.cache.manager.pools.pool import Taken
from fd_ops.cache.manager.results import NO_BLOCK, Tier, Usage

_PURGE_STEP = 2048  # blocks, which take a few milliseconds to forget
LONGEST = 1 << 31  # no sequence has so many tokens


class TieredPool:
    """A block goes to the host when the device evicts it, and leaves the host when it comes
    back, so the two capacities add up. Stores get a copy as soon as a block is published."""

    def __init__(
        self,
        group: PoolSpec,
        block_size: int,
        memory: Memory,
        mover: BlockMover,
        totals: Counter[str],
    ) -> None:
        self.name, self.capacity, self.rule, self.slab_pages = group
        self.memory = memory
        self.block_size = block_size
        self.mover = mover
        self.totals = totals
        self.device = memory.device.new_pool(group, self.capacity, self._vacate_device)
        self.host = memory.host.new_pool(group, mover.num_host_blocks, self._vacate_host)
        self.evicted = KeySet(self.capacity + self.host.capacity)
        self._left_on_device, self._left_on_host = Leftovers(self.device), Leftovers(self.host)
        self.journal: Journal | None = None
        self.passed_at = cache(partial(_passed_at, self.rule, block_size))
        self.keeps_all = not self.rule.span and self.passed_at(0) == LONGEST
        # The `Tenant.number` for which each block was last taken.
        self._device_tenants = np.zeros(self.capacity, np.int64)
        self._host_tenants = np.zeros(self.host.capacity, np.int64)

    def keep_journal(self, group: PoolSpec, index: int, wake: Callable[[], None]) -> Journal:
        device, host = self.device, self.host
        self.journal = Journal(
            group,
            index,
            self.block_size,
            {"device": device.index, "host": host.index},
            device.capacity + host.capacity,
            wake,
        )
        device.on_change = host.on_change = self.journal.touch
        return self.journal

    def usage(self, on_host: bool) -> Usage:
        if on_host:
            return self._left_on_host.as_free(self.memory.host.usage(self.host))
        return self._left_on_device.as_free(self.memory.device.usage(self.device))

    def needed(self, num_tokens: int) -> range:
        """The positions of the blocks that a sequence of this length needs, by the group's rule."""
        return range(self.first_blocks([num_tokens])[0], -(-num_tokens // self.block_size))

    def first_blocks(self, lengths: Iterable[int]) -> list[int]:
        """Where `needed` starts for each length."""
        first_needed, size, positions = self.rule.first_needed, self.block_size, []
        for length in lengths:
            first = length and first_needed(length)  # so a cut to 0 cannot fail
            if not 0 <= first <= length:
                raise ValueError(
                    f"{type(self.rule).__name__}.first_needed({length}) must be from 0 to "
                    f"{length}, got {first}"
                )
            positions.append(first // size)
        return positions

    def find(self, keys: Sequence[bytes], answers: Answers) -> list[Tier]:
        """The fastest tier of each key, up to the first that is nowhere."""
        self.free_leftovers(keys)
        device, host = self.device.index, self.host.index
        tiers: list[Tier] = ["device"] * device.count_leading(keys)
        for key in keys[len(tiers) :]:
            tier: Tier | None = "device" if key in device else "host" if key in host else None
            if tier is None:
                if key not in answers.tiers:
                    # Doubling batches: few round trips for a long hit, little work for a miss.
                    batch = max(8, len(answers.tiers))
                    self.ask_stores(keys[len(tiers) : len(tiers) + batch], answers)
                tier = answers.tiers.get(key)
                if tier is None:
                    break
            tiers.append(tier)
        return tiers

    def ask_stores(self, keys: Sequence[bytes], answers: Answers) -> None:
        if answers.find:
            device, host = self.device.index, self.host.index
            answers.ask([key for key in keys if key not in device and key not in host])

    def take(self, count: int, tenants: int | NDArray[np.int64], claim: bool = True) -> list[int]:
        """Holds `count` device blocks for one tenant, or each for its own. What they cached moves
        to the host.

        Without `claim` the stores may still be reading them, so they must not be written to.
        """
        self._left_on_device.free(count)
        self._left_on_host.free(count)
        taken = self.device.take(count)
        self._left_on_device.note_taken(taken.blocks)
        try:
            if claim:
                self.mover.claim(taken.blocks)
            self._evict(taken)
        except BaseException:
            self.device.release(taken.blocks)
            raise
        self._device_tenants.put(taken.blocks, tenants)
        self.evicted.touch(self.memory.device.fullness(self.device))
        return taken.blocks

    def give_back(self, blocks: Sequence[int]) -> None:
        """Releases the device blocks among a table's entries."""
        self.device.release([b for b in blocks if b != NO_BLOCK] if NO_BLOCK in blocks else blocks)

    def _evict(self, taken: Taken) -> None:
        if taken.evicted:
            self.totals["evicted_blocks"] += len(taken.evicted)
            self.evicted.add(taken.evicted)
            if self.host.capacity and (keys := taken.evicted[taken.num_spare :]):
                self._swap_out(keys, taken.blocks[-len(keys) :])

    def _vacate_device(self, taken: Taken) -> None:
        """Another group's layers lie elsewhere in the slab, so it must wait for all of ours."""
        self.mover.claim(taken.blocks)
        self._left_on_host.free(len(taken.evicted))
        self._evict(self._left_on_device.strike(taken))
        self.mover.wait()

    def _vacate_host(self, taken: Taken) -> None:
        self.evicted.add(self._left_on_host.strike(taken).evicted)
        self.mover.wait()

    def _swap_out(self, keys: list[bytes], blocks: list[int]) -> None:
        # Most valuable first, which is also sequence order.
        pairs = zip(reversed(keys), reversed(blocks), strict=True)
        moving = [pair for pair in pairs if pair[0] not in self.host.index]
        if not (moving := moving[: self.memory.host.room(self.host)]):
            return
        self.memory.host.provide({self.host: len(moving)})
        host_blocks, dropped, _ = self.host.take(len(moving))
        self._left_on_host.note_taken(host_blocks)
        self.evicted.add(dropped)
        blocks = [block for _, block in moving]
        self._host_tenants[host_blocks] = self._device_tenants[blocks]
        try:
            self.mover.swap_out(blocks, host_blocks)
            self.host.publish([key for key, _ in moving], host_blocks)
        finally:
            self.host.release(host_blocks)
        self.totals["swapped_out_blocks"] += len(moving)

    def publish(self, keys: list[bytes], blocks: Sequence[int], spare: bool = False) -> None:
        """Makes device blocks findable, and frees the host's copies of them."""
        self.free_leftovers(keys)
        self.device.publish(keys, blocks, spare)
        if self.host.index:
            self.host.discard(self.host.blocks_of(keys))

    def discard_some(self, tenant: int) -> bool:
        """Forgets a step of a tenant's blocks, the device's first. False if there were none."""
        for pool, tenants in ((self.device, self._device_tenants), (self.host, self._host_tenants)):
            if blocks := np.flatnonzero(tenants == tenant)[:_PURGE_STEP].tolist():
                pool.discard(blocks)
                tenants[blocks] = 0
                return True
        return False

    def clear(self) -> None:
        """Gives up every block that has a key now."""
        self._left_on_device.adopt_all()
        self._left_on_host.adopt_all()

    def free_leftovers(self, keys: Sequence[bytes]) -> None:
        """Comes before these keys are looked up or published."""
        self._left_on_device.free_among(keys)
        self._left_on_host.free_among(keys)


def _passed_at(rule: KeepRule, block_size: int, position: int) -> int:
    """The first length at which a sequence no longer needs its block at this position."""
    end = (position + 1) * block_size
    longest = end + rule.span if rule.span else LONGEST
    return bisect_left(range(longest), end, end, key=rule.first_needed)
