"""Finding the longest length at which a sequence can be resumed. Nothing here holds a block."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from fd_ops.cache.manager.answers import Answers
from fd_ops.cache.manager.keys import KeyChain
from fd_ops.cache.manager.pools.tiered_pool import TieredPool
from fd_ops.cache.manager.results import STORED, TIERS, Lookup, StopReason, Tier

_slowest = partial(max, key=TIERS.index)


@dataclass
class Search:
    """Walks down one sequence's lengths in one group, and looks for each block at most once.

    The blocks from position `start` on are known to be in `tiers`. That run reaches the end of
    the longest length that is still in question.
    """

    pool: TieredPool
    keys: list[bytes]
    start: int
    tiers: list[Tier]
    lacked: Sequence[bytes] = ()  # the key, if known, of the last needed block that was nowhere
    answers: Answers = field(default_factory=Answers)

    def longest(self, num_tokens: int) -> int:
        """`num_tokens` if this group can resume there, or else the next block boundary that can."""
        size = self.pool.block_size
        while num_tokens:
            if not self.pool.rule.can_resume(num_tokens, size):
                num_tokens = (num_tokens - 1) // size * size
                continue
            needed = self.pool.needed(num_tokens)
            missing = self._first_missing(needed)
            if missing >= needed.stop:
                break
            if needed.start and not self.lacked:  # one round trip for all the shorter lengths
                self.pool.ask_stores(self.keys[: needed.start], self.answers)
            # Every length that reaches into the missing block needs it too.
            self.lacked, num_tokens = self.keys[missing : missing + 1], missing * size
        return num_tokens

    def longest_known(self) -> int:
        return self.longest(len(self.keys) * self.pool.block_size)

    def _first_missing(self, needed: range) -> int:
        if needed.start < self.start:
            unknown = self.keys[needed.start : min(needed.stop, self.start)]
            found = self.pool.find(unknown, self.answers)
            joins = needed.start + len(found) == self.start
            self.start, self.tiers = needed.start, found + self.tiers if joins else found
        return self.start + len(self.tiers)

    def tiers_at(self, num_tokens: int) -> list[Tier]:
        """Where each block of a match is. Those that the group does not need count as "device"."""
        needed = self.pool.needed(num_tokens)
        unneeded: list[Tier] = ["device"] * needed.start
        return unneeded + self.tiers[needed.start - self.start :][: len(needed)]

    def stored_keys(self, num_tokens: int) -> list[bytes]:
        """Those of a match's blocks that only a store has."""
        pairs = zip(self.keys, self.tiers_at(num_tokens), strict=False)
        return [key for key, tier in pairs if tier in STORED]


def longest_for_all(
    searches: Sequence[Search], num_tokens: int, boundary: Callable[[int], int] = int
) -> int:
    """Each group shortens the length in turn, until none does. `boundary` has a turn too.

    One round is not enough: a group that can resume at some length may be unable to at a shorter.
    """
    while True:
        shortened = boundary(num_tokens)
        for search in searches:
            shortened = search.longest(shortened)
        if shortened == num_tokens:
            return num_tokens
        num_tokens = shortened


class Match(NamedTuple):
    """The longest prefix that every group can resume, and the search of each group that joins."""

    length: int
    stop: StopReason
    searches: list[Search]
    shared: int  # the prefix that the groups which keep every block have, if there are any

    def lookup(self) -> Lookup:
        tiers = {search.pool: search.tiers_at(self.length) for search in self.searches}
        return describe(tiers, self.length, self.stop)


def find_match(
    chain: KeyChain, pools: Collection[TieredPool], caching: bool, answers: Mapping[str, Answers]
) -> Match:
    """`pools` has the groups that keep every block first, and the optional ones last.

    It raises an `Errand` each time that it needs more `answers`, so it changes nothing else.
    """

    def search_in(pool: TieredPool, num_tokens: int) -> Search:
        keys = chain.keys(num_tokens, pool.rule.lookahead)
        return Search(pool, keys, len(keys), [], answers=answers[pool.name])

    limit = (len(chain) - 1) // chain.block_size * chain.block_size if caching else 0
    stop = StopReason.LAST_TOKEN if caching else StopReason.DISABLED
    searches = [search_in(pool, limit) for pool in pools if not pool.rule.optional]
    shared = 0 if searches[0].pool.rule.span else searches[0].longest(limit)
    length = longest_for_all(searches, limit if searches[0].pool.rule.span else shared)
    if length < limit:
        evicted = any(key in search.pool.evicted for search in searches for key in search.lacked)
        unknown = StopReason.NO_CHECKPOINT if length < shared else StopReason.NEVER_SEEN
        stop = StopReason.EVICTED if evicted else unknown
    for pool in pools:
        if pool.rule.optional and pool.capacity:
            if length < shared:  # a checkpoint is of use only where this group can resume too
                shared = search_in(pool, shared).longest_known()
            search = search_in(pool, length)
            own = search.longest_known()
            if _has_room(search, own, len(chain)):  # or it must not shorten the match
                searches.append(search)
                stop = StopReason.DRAFT if own < length else stop
                length = longest_for_all(searches, own)
    if chain.boundary(length) < length:
        length, stop = longest_for_all(searches, length, chain.boundary), StopReason.IMAGE
    return Match(length, stop, searches, shared)


def _has_room(search: Search, matched: int, num_tokens: int) -> bool:
    pool, device = search.pool, search.pool.device
    blocks = device.blocks_of(search.keys[: matched // pool.block_size])
    held = sum(1 for block in blocks if device.ledger.references(block))
    return -(-num_tokens // pool.block_size) - held <= pool.memory.device.room(device)


def describe(found: Mapping[TieredPool, list[Tier]], num_tokens: int, stop: StopReason) -> Lookup:
    """A block's tokens count under the slowest tier that one of the required groups has them in.

    Those that no group needs count under the slowest tier of the rest, on which the hit depends.
    """
    pools = [pool for pool in found if not pool.rule.optional]
    tiers, block_size = found[pools[0]], pools[0].block_size
    for pool in pools[1:]:
        tiers = list(map(_slowest, tiers, found[pool]))
    first = min(pool.needed(num_tokens).start for pool in pools)
    if 0 < first < len(tiers):
        tiers = [_slowest(tiers[first:])] * first + tiers[first:]
    tokens = {f"{tier}_tokens": tiers.count(tier) * block_size for tier in set(tiers)}
    if tiers:
        tokens[f"{tiers[-1]}_tokens"] -= len(tiers) * block_size - num_tokens
    return Lookup(stop=stop, **tokens)
