"""The blocks that one sequence holds in one group."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Iterable, Sequence
from itertools import compress

from fd_ops.cache.batch import BlockCopy
from fd_ops.cache.manager.keys import KeyChain
from fd_ops.cache.manager.leases.search import Search
from fd_ops.cache.manager.pools.budget import Use
from fd_ops.cache.manager.pools.tiered_pool import TieredPool
from fd_ops.cache.manager.results import NO_BLOCK, Tier

_HOST_SLACK = 1 / 32  # of the host's blocks, which may be dropped early to make a hit faster


def no_blocks(count: int) -> array[int]:
    return array("i", [NO_BLOCK]) * count


class Holding:
    """One block table. Its lists are indexed by a block's position in the sequence.

    It starts with the keys of a prompt and no blocks. `resume_at` holds a match, in any tiers,
    `load` brings it to the device, `grow` adds blocks to write to, `publish` makes them findable,
    and `advance` gives back those that the group's rule no longer needs.
    """

    chain: KeyChain  # its lease's

    def __init__(self, pool: TieredPool, keys: list[bytes]) -> None:
        self.pool = pool
        self.length = len(keys) * pool.block_size  # tokens that are matched or committed
        self.blocks = no_blocks(len(keys))
        self.edition = object()  # a new one whenever `table` changes but at its end or at `start`
        self.tiers: list[Tier] = ["device"] * len(keys)  # where each matched block was found
        self.written = keys  # of the leading blocks with final contents, whether held or not
        self.copy_reported = False  # in an allocation
        self.copy_drafted = False  # it is in a batch of the draft layers
        self.start = len(keys)  # no block before this position is needed
        self._absent: list[int] = []  # positions matched in a lower tier, and not loaded yet
        self._host_blocks: dict[int, int] = {}  # by position, held until they are loaded
        self._partial = False  # the last block is shared and partly filled, and will be written to
        self._first_new = 0  # no block before this position is taken for writing
        self._copy_source: int | None = None  # held until the engine has copied it

    @property
    def table(self) -> array[int]:
        return self.blocks

    def room(self, num_tokens: int) -> int:
        """The tokens that there is room for, once it has grown to `num_tokens`."""
        return len(self.blocks) * self.pool.block_size

    def search(self) -> Search:
        """A search for shorter matches, which knows of the blocks that are matched already."""
        return Search(self.pool, self.written, self.start, self.tiers[self.start :])

    def resume_at(self, num_tokens: int, search: Search) -> None:
        """Holds what a match of this length needs, where `search` found it, and nothing else."""
        needed = self.pool.needed(num_tokens)
        self._truncate(num_tokens)
        gained = range(needed.start, self.start)
        if not gained:
            return
        self.start = gained.start
        skipped = gained.start - search.start
        self.tiers[gained.start : gained.stop] = search.tiers[skipped : skipped + len(gained)]
        self._absent[:0] = gained
        self._hold_resident()
        if on_host := [p for p in self._absent if p in gained and self.tiers[p] == "host"]:
            held = self.pool.host.hold([self.written[position] for position in on_host])
            self._host_blocks = dict(zip(on_host, held, strict=True)) | self._host_blocks

    @property
    def loaded(self) -> bool:
        """Whether the match needs nothing more of the lower tiers."""
        return not self._absent and not self._host_blocks

    def _hold_resident(self) -> None:
        """Holds the absent blocks that are on the device, where another lease may have put them."""
        device = self.pool.device
        keys = [self.written[position] for position in self._absent]
        here = [block is not None for block in device.index.find_each(keys)]
        held = device.hold(list(compress(keys, here)))
        for position, block in zip(compress(self._absent, here), held, strict=True):
            self.blocks[position] = block
        self.edition = object()
        self._absent = [] if all(here) else [p for p in self._absent if self.blocks[p] == NO_BLOCK]

    def _truncate(self, num_tokens: int) -> None:
        """Lets go of everything after the first `num_tokens` tokens, in every tier."""
        keep = -(-num_tokens // self.pool.block_size)
        self.length, self.edition = num_tokens, object()
        self.copy_reported = False  # the engine drops the allocations made before a cut
        self.pool.give_back(self.blocks[max(keep, self.start) :])
        self.start = min(self.start, keep)
        if not self.loaded:
            given_up = [position for position in self._host_blocks if position >= keep]
            self.pool.host.release([self._host_blocks.pop(position) for position in given_up])
            self._absent = [position for position in self._absent if position < keep]
        if keep <= len(self.written):
            self.drop_copy_source()
            self._partial = num_tokens % self.pool.block_size != 0
        del self.blocks[keep:], self.tiers[keep:], self.written[keep:]

    def skip_to(self, num_tokens: int) -> None:
        """Takes no block that a sequence of this length has passed: another process computes it."""
        self._first_new = num_tokens and self.pool.needed(num_tokens).start

    def demand(self, num_tokens: int) -> int:
        """How many blocks `load` and `grow` will take."""
        if self._absent:
            self._hold_resident()
        if self._partial:
            self._seize_if_private()
        return len(self._absent) + len(self._lacking(num_tokens)) + (self._to_copy() != NO_BLOCK)

    def _to_copy(self) -> int:
        """The shared device block that `grow` will replace with a copy, if any."""
        return self.blocks[self.length // self.pool.block_size] if self._partial else NO_BLOCK

    @property
    def sole_reader(self) -> bool:
        """Whether `seize` can save that copy."""
        ledger = self.pool.device.ledger
        return (block := self._to_copy()) != NO_BLOCK and ledger.references(block) == 1

    def seize(self) -> None:
        """Takes the shared block out of the cache, to write to it."""
        block = self._to_copy()
        self.pool.mover.claim([block])
        self.pool.device.discard([block])
        self._own_last_block()

    def _seize_if_private(self) -> None:
        """As when the other side of a fork has made its copy, or has ended."""
        if self.sole_reader and not self.pool.device.index.keys_of([self._to_copy()]):
            self.seize()

    def _lacking(self, num_tokens: int) -> Sequence[int]:
        """The positions without a block that a step up to `num_tokens` writes, after the match."""
        if num_tokens <= self.length:
            return ()
        size, blocks = self.pool.block_size, self.blocks
        first = max(self.length // size, len(self.tiers), self._first_new)
        end = -(-num_tokens // size)
        new = range(max(first, len(blocks)), end)
        if NO_BLOCK not in blocks[first:end]:
            return new
        return [*(p for p, block in enumerate(blocks[first:end], first) if block == NO_BLOCK), *new]

    def _take(self, count: int) -> list[int]:
        return self.pool.take(count, self.chain.tenant.number)

    def _place(self, positions: Sequence[int], blocks: list[int]) -> None:
        """Enters blocks in the table, at positions in ascending order."""
        table = self.blocks
        if positions[0] == len(table) and positions[-1] == len(table) + len(blocks) - 1:
            table.extend(blocks)
            return
        table += no_blocks(positions[-1] + 1 - len(table))
        self.edition = object()
        for position, block in zip(positions, blocks, strict=True):
            table[position] = block

    def _own_last_block(self) -> None:
        self._partial = False
        del self.written[self.length // self.pool.block_size :]

    def load(self, num_tokens: int) -> None:
        """Starts bringing the match from the host, for a sequence of `num_tokens` tokens."""
        pool, loaded = self.pool, self._absent
        if positions := [*loaded, *self._early_tail(num_tokens)]:
            self._place(positions, self._take(len(positions)))
        self._absent = []
        self._swap_in(loaded)
        if self._partial and loaded and loaded[-1] == len(self.written) - 1:
            loaded.pop()  # already a copy of our own
            self._own_last_block()
        self._describe(loaded)
        pool.publish([self.written[p] for p in loaded], [self.blocks[p] for p in loaded])
        pool.host.release(list(self._host_blocks.values()))
        self._host_blocks = {}

    def _early_tail(self, num_tokens: int) -> Sequence[int]:
        """The positions after the match to fill in the same eviction as the match's own.

        A second eviction's first layer would queue behind the first one's last. But only a
        second one can move its blocks into the room that the match leaves on the host.
        """
        tail, host = self._lacking(num_tokens), self.pool.memory.host.usage(self.pool.host)
        overflow = len(self._absent) + len(tail) - host.free
        room_left_by_match = len(self._host_blocks)
        dropped_early = min(len(tail), overflow, room_left_by_match)
        return tail if dropped_early <= _HOST_SLACK * host.capacity else ()

    def _swap_in(self, positions: list[int]) -> None:
        if positions:
            host_blocks = [self._host_blocks[position] for position in positions]
            self.pool.mover.swap_in(host_blocks, [self.blocks[position] for position in positions])
            self.pool.totals["swapped_in_blocks"] += len(positions)

    def grow(self, num_tokens: int) -> None:
        """Makes room for `num_tokens` tokens."""
        if self._partial:
            last = self.length // self.pool.block_size
            self._copy_source, self.blocks[last] = self.blocks[last], self._take(1)[0]
            self.copy_reported = self.copy_drafted = False
            self.edition = object()
            self._own_last_block()
        if positions := self._lacking(num_tokens):
            self._place(positions, self._take(len(positions)))
        else:  # a chunk that another process computes to its end needs no block
            self.blocks += no_blocks(-(-num_tokens // self.pool.block_size) - len(self.blocks))

    @property
    def copies(self) -> tuple[BlockCopy, ...]:
        """The copy that the engine has to make before the next step, if any."""
        if self._copy_source is None:
            return ()
        return (BlockCopy(self._copy_source, self.blocks[self.length // self.pool.block_size]),)

    def new_copies(self) -> tuple[BlockCopy, ...]:
        if self.copy_reported or not (copies := self.copies):
            return ()
        # The engine copies all layers at once, and either block may be part of a running swap.
        self.pool.mover.wait()
        return copies

    def drop_copy_source(self) -> None:
        if self._copy_source is not None:
            self.pool.device.release([self._copy_source])
            self._copy_source = None

    def publish(self, keys: list[bytes]) -> None:
        """Makes the next blocks findable, under these keys."""
        start = len(self.written)
        self.written += keys
        keys, blocks = self._held_from(start)
        if keys:
            self._describe(range(start, len(self.written)))
            self._publish(keys, blocks)

    def _describe(self, positions: Iterable[int]) -> None:
        """Comes before these blocks are published, whose events need their tokens."""
        if self.pool.journal:
            self.pool.journal.describe(self.chain, positions)

    def _publish(self, keys: list[bytes], blocks: list[int]) -> None:
        self.pool.publish(keys, blocks)
        self.pool.mover.save(self.chain.tenant.marked(keys), blocks)

    def _held_from(self, start: int) -> tuple[list[bytes], list[int]]:
        """The keys and ids of the written blocks that are in the table, from this position on."""
        keys, blocks = self.written[start:], self.blocks[start : len(self.written)].tolist()
        if NO_BLOCK in blocks:
            keys = [key for key, block in zip(keys, blocks, strict=True) if block != NO_BLOCK]
            blocks = [block for block in blocks if block != NO_BLOCK]
        return keys, blocks

    def advance(self, num_tokens: int) -> bool:
        """Notes that so many tokens are written. Returns whether it has given blocks back."""
        self.length = num_tokens
        if self._copy_source is not None:
            self.drop_copy_source()
        if passed := num_tokens >= self.keeps_until():
            self._pass()
        return passed

    def keeps_until(self) -> int:
        """The first length at which it has a block to give back."""
        return self.pool.passed_at(self.start)

    def _pass(self) -> None:
        start = self.pool.needed(self.length).start
        behind = self.blocks[self.start : start]
        self.start_at(start)
        self.pool.give_back(behind)

    def start_at(self, start: int) -> None:
        """Strikes the blocks before this position from the table. The caller gives them back."""
        behind, self.start = slice(self.start, start), start
        self.blocks[behind] = no_blocks(len(self.blocks[behind]))

    def fork(self, length: int) -> Holding:
        """A second holding of the first `length` tokens, which are committed."""
        child = copy.copy(self)
        child.edition = object()
        child.length, child.written, child.tiers = length, self.written.copy(), self.tiers.copy()
        self._share_with(child, length)
        self.pool.device.hold_blocks([b for b in child.blocks[child.start :] if b != NO_BLOCK])
        return child

    def _share_with(self, child: Holding, length: int) -> None:
        last, filled = divmod(length, self.pool.block_size)
        child.blocks = self.blocks[: last + bool(filled)]
        child._partial, child._copy_source = bool(filled), None
        if filled and last == self.length // self.pool.block_size:
            if self._copy_source is None:
                self._partial = True
            else:  # our copy may not be made yet
                child.blocks[last] = self._copy_source

    def use(self) -> Use:
        """The blocks that it leaves for other requests."""
        return Use(range(len(self.written)), self.written)

    def finish(self) -> None:
        """Releases a sequence that ran, so that all its written blocks count as just used."""
        device = self.pool.device
        self.drop_copy_source()
        keys, blocks = self._held_from(self.start)
        findable = []
        if device.index.find_each(keys) != blocks:
            # Where a twin was published first, it takes our block's place; if it has been evicted
            # since, ours takes its place.
            self._describe(range(self.start, len(self.written)))
            self.pool.publish(keys, blocks)
            findable = device.hold(keys)
        self.pool.give_back(self.blocks[self.start :])
        device.release(findable)
        self.blocks, self.written = no_blocks(0), []

    def abandon(self) -> None:
        """Releases a sequence without counting its blocks as used."""
        self._truncate(0)
