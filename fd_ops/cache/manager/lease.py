"""One request's hold on the cache."""

from __future__ import annotations

from collections import Counter

from fd_ops.cache.manager.holding import Holding
from fd_ops.cache.manager.keys import KeyChain
from fd_ops.cache.manager.results import Allocation, Lookup, StopReason


class LeaseState:
    """A sequence's holdings in the model's pool and the draft pool, kept in step.

    Only the manager touches it, under its lock.
    """

    def __init__(
        self,
        chain: KeyChain,
        block_size: int,
        whole_images: bool,
        model: Holding,
        draft: Holding | None,
    ) -> None:
        self.chain = chain
        self.model = model
        self.draft = draft
        self.prompt_tokens = len(chain)
        self.room = 0  # tokens that the blocks have room for; 0 before an allocation, after a cut
        self.committed = False
        self.counted = False  # its lookup is in the manager's totals
        self.stale = False  # the manager was reset while it lived
        self.lookup = Lookup(stop=StopReason.NEVER_SEEN)
        self._block_size = block_size
        self._whole_images = whole_images

    @property
    def holdings(self) -> list[Holding]:
        return [self.model] if self.draft is None else [self.model, self.draft]

    def boundary(self, position: int) -> int:
        return self.chain.outside_images(position) if self._whole_images else position

    def cut(self, num_tokens: int, reason: StopReason) -> None:
        kept = self.boundary(num_tokens)
        for holding in self.holdings:
            holding.cut(kept)
        self.room = 0
        self._describe(kept, StopReason.IMAGE if kept < num_tokens else reason)

    def _describe(self, num_tokens: int, stop: StopReason) -> None:
        tiers, size = self.model.tiers, self._block_size
        tokens = {tier: count * size for tier, count in Counter(tiers).items()}
        if tiers:
            tokens[tiers[-1]] -= len(tiers) * size - num_tokens
        self.lookup = Lookup(stop=stop, **{f"{tier}_tokens": n for tier, n in tokens.items()})

    def allocate(self, num_tokens: int) -> Allocation | None:
        num_tokens = max(num_tokens, self.lookup.cached_tokens)
        if not self.room and not self._load(num_tokens):
            return None
        if not self._reserve(num_tokens):
            return None
        copies = self.model.grow(num_tokens)
        draft_copies = () if self.draft is None else self.draft.grow(num_tokens)
        # Only now, so that an allocation that raised can be made again.
        self.room = len(self.model.blocks) * self._block_size
        for holding in self.holdings:
            holding.copy_reported = True
        return Allocation(
            block_ids=tuple(self.model.blocks),
            copies=copies,
            draft_block_ids=None if self.draft is None else tuple(self.draft.blocks),
            draft_copies=draft_copies,
        )

    def _reserve(self, num_tokens: int) -> bool:
        if not self.model.reserve(num_tokens):
            return False
        if self.draft is not None and not self.draft.reserve(num_tokens):
            self._let_go(self.draft)
            self.draft = None
        return True

    def _load(self, num_tokens: int) -> bool:
        """Starts loading the match, once it is known that the whole allocation will fit."""
        if not self._reserve(num_tokens):
            return False
        for holding in self.holdings:
            unfilled = holding.first_absent  # stands if the load raises
            try:
                unfilled = holding.load(num_tokens)
            finally:
                if unfilled is not None:
                    self.cut(unfilled * self._block_size, StopReason.LOAD_FAILED)
        self._describe(self.lookup.cached_tokens, self.lookup.stop)
        return True

    def release(self) -> None:
        for holding in self.holdings:
            self._let_go(holding)

    def _let_go(self, holding: Holding) -> None:
        if self.room and not self.stale:
            holding.finish()
        else:
            holding.cut(0)


class Lease:
    """What `CacheManager.match` returns. Its blocks stay put until `CacheManager.release`."""

    def __init__(self, state: LeaseState) -> None:
        self._state = state

    @property
    def lookup(self) -> Lookup:
        """Where the reusable tokens were found. A cut or a failed load shortens it."""
        return self._state.lookup

    @property
    def cached_tokens(self) -> int:
        """How many leading tokens need no computing. Read it again after the first `allocate`."""
        return self._state.lookup.cached_tokens

    def boundary(self, position: int) -> int:
        """The last position at or before `position` at which a prefill chunk may end."""
        return self._state.boundary(position)
