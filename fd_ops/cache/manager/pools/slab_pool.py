"""A group's pool in a shared budget: it has the blocks of the slabs that it owns."""

from collections.abc import Callable, Sequence

from fd_ops.cache.manager.eviction.shared import SharedPolicy
from fd_ops.cache.manager.pools.pool import BlockPool, Taken


class SlabPool(BlockPool):
    """Slab s has the blocks from `s * pages` on.

    A block is *cheap* if it is free, spare or doomed. A slab's weight counts its other cached
    blocks, and only a slab without a held block can leave.

    `vacate` is called with the blocks of slabs that leave, and must finish their copies.
    """

    def __init__(
        self,
        policy: SharedPolicy,
        on_failure: Callable[[str], None],
        capacity: int,
        pages: int,
        vacate: Callable[[Taken], None],
    ) -> None:
        self.share = policy.new_share(self)
        super().__init__(self.share, on_failure, capacity, pages)
        self.pages = pages
        self._vacate = vacate

    def __contains__(self, key: bytes) -> bool:
        return key in self.index

    @property
    def num_unheld(self) -> int:
        """The slabs without a held block."""
        return self.ledger.num_unheld_slabs

    def lightest(self, count: int) -> list[int]:
        """At most so many of those."""
        return self.ledger.lightest_slabs(count, self.pages)

    def idle(self, count: int) -> list[int]:
        """At most so many of the slabs whose blocks are all cheap, oldest first."""
        return self.ledger.lightest_slabs(count, 0)

    def slabs_for(self, count: int) -> int:
        """The slabs that `count` more blocks need, besides those that have a held block."""
        among_held = self.ledger.available - self.num_unheld * self.pages
        return max(0, -(-(count - among_held) // self.pages))

    def gain(self, slabs: Sequence[int]) -> None:
        self.ledger.gain(self.ledger.blocks_in(slabs))

    def surrender(self, slabs: Sequence[int]) -> None:
        """Evicts what these unheld slabs have cached, and lets go of them."""
        ledger, blocks = self.ledger, self.ledger.blocks_in(slabs)
        free, spare, others = ledger.sort_out(blocks)
        keys = self.discard(spare + others)
        self._vacate(Taken(free + spare + others, keys, len(spare)))
        ledger.lose(blocks)
