"""The blocks that one sequence holds in one tiered pool."""

from __future__ import annotations

from collections.abc import Sequence

from fd_ops.cache.manager.results import BlockCopy, Tier
from fd_ops.cache.manager.tiered_pool import TieredPool

_ABSENT = -1  # in a block table: matched in a lower tier, and not loaded yet
_HOST_SLACK = 1 / 32  # of the host's blocks, which may be dropped early to make a hit faster


class Holding:
    """Starts as a match, whose blocks may be in any tier; `grow` brings them to the device."""

    def __init__(
        self, pool: TieredPool, block_size: int, keys: Sequence[bytes], tiers: list[Tier]
    ) -> None:
        self.pool = pool
        self.tiers = tiers  # where each matched block was found
        self.blocks = [_ABSENT] * len(tiers)
        self.written = list(keys[: len(tiers)])  # keys of the leading blocks with final contents
        self._block_size = block_size
        self._partial = False  # the last matched block is kept in part, and will be written to
        self._copy_source: int | None = None  # held until the engine has copied it
        self.copy_reported = False
        self._absent = list(range(len(tiers)))
        self._hold_resident()
        on_host = [position for position in self._absent if tiers[position] == "host"]
        held = pool.host.hold([keys[position] for position in on_host])
        self._host_blocks = dict(zip(on_host, held, strict=True))

    @property
    def first_absent(self) -> int | None:
        """The position of the first matched block that is not on the device."""
        return self._absent[0] if self._absent else None

    def _hold_resident(self) -> None:
        """Holds the absent blocks that are on the device, where another lease may have put them."""
        device = self.pool.device
        resident = [position for position in self._absent if self.written[position] in device.index]
        held = device.hold([self.written[position] for position in resident])
        for position, block in zip(resident, held, strict=True):
            self.blocks[position] = block
        self._absent = [position for position in self._absent if self.blocks[position] == _ABSENT]

    def cut(self, num_tokens: int) -> None:
        """Lets go of everything after the first `num_tokens` tokens, in every tier."""
        keep = -(-num_tokens // self._block_size)
        self.copy_reported = False  # the engine drops the allocations made before a cut
        self.pool.device.release([block for block in self.blocks[keep:] if block != _ABSENT])
        given_up = [position for position in self._host_blocks if position >= keep]
        self.pool.host.release([self._host_blocks.pop(position) for position in given_up])
        self._absent = [position for position in self._absent if position < keep]
        if keep <= len(self.written):
            self.drop_copy_source()
            self._partial = num_tokens % self._block_size != 0
        del self.blocks[keep:], self.tiers[keep:], self.written[keep:]

    def reserve(self, num_tokens: int) -> bool:
        """Whether `load` and `grow` will find the blocks that they need."""
        device = self.pool.device
        if self._absent:
            self._hold_resident()
        needed = len(self._absent) + self._blocks_short_of(num_tokens)
        if self._partial and (shared := self.blocks[len(self.written) - 1]) != _ABSENT:
            if needed == device.available and device.references(shared) == 1:
                # No room for a copy, and no other reader: take the block out of the cache.
                self.pool.mover.claim([shared])
                device.unpublish(shared)
                self._own_last_block()
            else:
                needed += 1
        return needed <= device.available

    def _blocks_short_of(self, num_tokens: int) -> int:
        return max(0, -(-num_tokens // self._block_size) - len(self.blocks))

    def _own_last_block(self) -> None:
        self._partial = False
        self.written.pop()

    def load(self, num_tokens: int) -> int | None:
        """Starts bringing the match to the device, for a sequence of `num_tokens` tokens.

        Returns the position of a stored block that could not be read; the caller cuts there.
        """
        if not self._absent and not self._host_blocks:
            return None
        pool, absent = self.pool, self._absent
        taken = pool.take(len(absent) + self._early_tail(num_tokens))
        for position, block in zip(absent, taken, strict=False):
            self.blocks[position] = block
        self.blocks += taken[len(absent) :]
        self._absent = []
        failed = self._load_stored([p for p in absent if p not in self._host_blocks])
        loaded = [position for position in absent if failed is None or position < failed]
        self._swap_in([position for position in loaded if position in self._host_blocks])
        if self._partial and loaded and loaded[-1] == len(self.written) - 1:
            loaded.pop()  # already a copy of our own
            self._own_last_block()
        pool.publish([self.written[p] for p in loaded], [self.blocks[p] for p in loaded])
        pool.host.release(list(self._host_blocks.values()))
        self._host_blocks = {}
        return failed

    def _early_tail(self, num_tokens: int) -> int:
        """How many blocks after the match to take in the same eviction as the match's own.

        A second eviction's first layer would queue behind the first one's last. But only a
        second one can move its blocks into the room that the match leaves on the host.
        """
        tail, host = self._blocks_short_of(num_tokens), self.pool.host.usage()
        overflow = len(self._absent) + tail - host.free
        room_left_by_match = len(self._host_blocks)
        dropped_early = min(tail, overflow, room_left_by_match)
        return tail if dropped_early <= _HOST_SLACK * host.capacity else 0

    def _load_stored(self, positions: list[int]) -> int | None:
        if not positions:
            return None
        keys = [self.written[position] for position in positions]
        tiers = self.pool.mover.load(keys, [self.blocks[position] for position in positions])
        for position, tier in zip(positions, tiers, strict=False):
            self.tiers[position] = tier
        return positions[len(tiers)] if len(tiers) < len(positions) else None

    def _swap_in(self, positions: list[int]) -> None:
        if positions:
            host_blocks = [self._host_blocks[position] for position in positions]
            self.pool.mover.swap_in(host_blocks, [self.blocks[position] for position in positions])
            self.pool.counters.swapped_in_blocks += len(positions)

    def grow(self, num_tokens: int) -> tuple[BlockCopy, ...]:
        """Makes room for `num_tokens` tokens; returns the copy that the engine has to make."""
        if self._partial:
            last = len(self.written) - 1
            self._copy_source, self.blocks[last] = self.blocks[last], self.pool.take(1)[0]
            self._own_last_block()
        if count := self._blocks_short_of(num_tokens):
            self.blocks += self.pool.take(count)
        if self._copy_source is None or self.copy_reported:
            return ()
        # The engine copies all layers at once, and either block may be part of a running swap.
        self.pool.mover.wait()
        return (BlockCopy(self._copy_source, self.blocks[len(self.written)]),)

    def drop_copy_source(self) -> None:
        if self._copy_source is not None:
            self.pool.device.release([self._copy_source])
            self._copy_source = None

    def publish(self, keys: Sequence[bytes]) -> None:
        """`keys` are those of all the written blocks, from the first on."""
        start = len(self.written)
        if len(keys) > start:
            fresh, blocks = keys[start:], self.blocks[start : len(keys)]
            self.written += fresh
            self.pool.publish(fresh, blocks)
            self.pool.mover.save(fresh, blocks)

    def finish(self) -> None:
        """Releases a sequence that ran, so that all its written blocks count as just used."""
        device, count = self.pool.device, len(self.written)
        self.drop_copy_source()
        self.pool.record(self.written)
        findable = []
        if list(map(device.index.get, self.written)) != self.blocks[:count]:
            # Where a twin was published first, it takes our block's place; if it has been evicted
            # since, ours takes its place.
            self.pool.publish(self.written, self.blocks[:count])
            findable = device.hold(self.written)
        device.release(self.blocks)
        device.release(findable)
        self.blocks, self.written = [], []
