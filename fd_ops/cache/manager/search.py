"""Finding the longest length at which a sequence can be resumed. Nothing here holds a block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fd_ops.cache.manager.results import Tier
from fd_ops.cache.manager.tiered_pool import TieredPool


@dataclass
class Search:
    """Walks down one sequence's lengths in one group, and looks for each block at most once.

    The blocks from position `start` on are known to be in `tiers`. That run reaches the end of
    the longest length that is still in question.
    """

    pool: TieredPool
    keys: Sequence[bytes]
    start: int
    tiers: list[Tier]
    lacked: Sequence[bytes] = ()  # the key, if known, of the last needed block that was nowhere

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
            # Every length that reaches into the missing block needs it too.
            self.lacked, num_tokens = self.keys[missing : missing + 1], missing * size
        return num_tokens

    def _first_missing(self, needed: range) -> int:
        if needed.start < self.start:
            unknown = self.keys[needed.start : min(needed.stop, self.start)]
            found = self.pool.find(unknown)
            joins = needed.start + len(found) == self.start
            self.start, self.tiers = needed.start, found + self.tiers if joins else found
        return self.start + len(self.tiers)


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
