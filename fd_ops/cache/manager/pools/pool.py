"""The blocks of one memory: who holds them, and under which key they can be found."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from fd_ops._native import Ledger, TailMoves
from fd_ops.cache.manager.eviction import EvictionPolicy
from fd_ops.cache.manager.pools.pins import name_of
from fd_ops.cache.manager.results import Usage

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


class Taken(NamedTuple):
    """Blocks to be overwritten. The keys were those of the last of them, least valuable first."""

    blocks: list[int]
    evicted: list[bytes]
    num_spare: int = 0  # so many of the keys are not worth moving to a lower tier


class BlockPool:
    """A block is free, held (it has references), or cached (it has only a key).

    Cached blocks are evicted in three ranks. *Spare* blocks go first: a window or a state only
    passed through them. Then the policy chooses among the *ranked* ones, and its choice is
    *doomed*. Last go *awaited* blocks, which a running sequence will hand to the policy at its end.

    It has the blocks that its budget gives it, whose ids are below `capacity`. Their states and
    keys are in the `ledger`, which is in C++ because a decode step changes hundreds of them.

    If the policy raises, nobody knows what it still has, so `on_failure` is told the cause.
    """

    def __init__(
        self,
        policy: EvictionPolicy,
        on_failure: Callable[[str], None],
        capacity: int,
        slab_pages: int = 0,
    ) -> None:
        self.capacity = capacity
        self.ledger = Ledger(capacity, slab_pages)
        self.index = self.ledger.index
        self.on_change: Callable[[Sequence[bytes]], None] | None = None  # of these keys in `index`
        self._policy = policy
        self._on_failure = on_failure

    def usage(self) -> Usage:
        size, free, available = self.ledger.size, self.ledger.num_free, self.ledger.available
        return Usage(capacity=size, free=free, cached=available - free, held=size - available)

    def record(self, keys: Sequence[bytes]) -> None:
        self.ask(self._policy.record, keys)

    def ask(self, method: Callable[[_Argument], _Result], argument: _Argument) -> _Result:
        try:
            return method(argument)
        except Exception as error:
            self._on_failure(f"{error!r} from {name_of(self._policy)}")
            raise

    def blocks_of(self, keys: Sequence[bytes]) -> list[int]:
        """Those that these keys have here."""
        return [block for block in self.index.find_each(keys) if block is not None]

    def hold(self, keys: Sequence[bytes]) -> list[int]:
        """Takes a reference on the block of each key."""
        self.hold_blocks(blocks := self.index.find_each(keys))
        return blocks

    def hold_blocks(self, blocks: Sequence[int]) -> None:
        if blocks and (ranked := self.ledger.hold(blocks)):
            self.ask(self._policy.remove, ranked)

    def release(self, blocks: Sequence[int]) -> None:
        """Drops a reference on each block, given in sequence order."""
        if blocks and (ranked := self.ledger.release(blocks)):
            self.ask(self._policy.add, ranked)

    def take(self, count: int) -> Taken:
        """Holds `count` blocks without keys; the caller has checked that they are available."""
        ledger = self.ledger
        if (lacking := count - ledger.num_cheap) > 0 and ledger.num_ranked:
            self.ask(self._doom_some, min(lacking, ledger.num_ranked))
        num_spare = ledger.num_spare
        blocks, evicted = ledger.take(count)
        if self.on_change:
            self.on_change(evicted)
        return Taken(blocks, evicted, min(num_spare, len(evicted)))

    def _doom_some(self, count: int) -> None:
        """The policy may be anybody's, and a held block that it gave away would be overwritten."""
        keys = self._policy.evict(count)
        try:
            doomed = self.doom(list(keys))
        except TypeError:  # they are not keys at all
            doomed = 0
        if not len(keys) == doomed == count:
            raise RuntimeError(
                f"{name_of(self._policy)}.evict({count}) must return as many different keys "
                f"that were added and not removed, got {doomed} such among {len(keys)}"
            )

    def doom(self, keys: Sequence[bytes]) -> int:
        """They can still hit until they are taken. Returns how many of them were ranked."""
        return self.ledger.doom(keys)

    def publish(self, keys: list[bytes], blocks: Sequence[int], spare: bool = False) -> None:
        """Makes held blocks findable. A twin of a findable block stays private."""
        self.ledger.publish(keys, blocks, spare)
        if self.on_change:
            self.on_change(keys)

    def discard(self, blocks: Sequence[int]) -> list[bytes]:
        """Forgets the keys of whichever of these blocks have one, and returns them."""
        keys, ranked = self.ledger.unpublish(blocks)
        if ranked:
            self.ask(self._policy.remove, ranked)
        if keys and self.on_change:
            self.on_change(keys)
        return keys

    def keep(self, keys: Sequence[bytes]) -> list[int]:
        """Makes sure that none of their blocks is spare. Returns those that were."""
        self._rank_anew(kept := self.ledger.keep(self.blocks_of(keys)))
        return kept

    def change_awaited(self, old: Sequence[bytes], new: Sequence[bytes]) -> None:
        """Sequences now await the keys `new` instead of `old`, whether they are here or not.

        Keys count as often as they are given.
        """
        self._rank_anew(self.ledger.change_awaited(old, new))

    def move_tails(self, moves: TailMoves) -> None:
        """Sequences now await new ranges of their keys, instead of old ones."""
        self._rank_anew(self.ledger.move_tails(moves))

    def _rank_anew(self, blocks: list[int]) -> None:
        """Those that are cached become the newest of the ranks that they have now."""
        self.hold_blocks(blocks)
        self.release(blocks)
