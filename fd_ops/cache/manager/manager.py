"""The cache manager: match, allocate, commit, release."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Literal, get_args

from fd_ops.cache import display
from fd_ops.cache.manager.eviction import PolicyFactory, policy_factory
from fd_ops.cache.manager.guard import Guarded, exclusive
from fd_ops.cache.manager.holding import Holding
from fd_ops.cache.manager.keys import Image, KeyChain, TokenIds, root_key
from fd_ops.cache.manager.lease import Lease, LeaseState
from fd_ops.cache.manager.mover import BlockMover, Tiers
from fd_ops.cache.manager.results import Allocation, CacheStats, Lookup, StopReason, Usage
from fd_ops.cache.manager.tiered_pool import Counters, TieredPool
from fd_ops.runtime.scalars import check_integer

PoolName = Literal["device", "host", "draft", "draft_host"]


class CacheManager(Guarded):
    """Hands out block ids, and finds the blocks that already hold a prompt's beginning.

    Every method may be called from any thread.

    Args:
        num_blocks: blocks in each of the model's layers.
        block_size: tokens in a block.
        num_draft_blocks: blocks in each draft layer; these have ids of their own.
        enable_prefix_caching: without it the manager is only an allocator.
        disable_chunked_mm_input: never end a match, or a `Lease.boundary`, inside an image.
        eviction: "adaptive", "lru", or a callable from a capacity to an `EvictionPolicy`.
        identity: names the model and its weights; blocks of another identity never match.
        tiers: the `CacheTiers` that evicted blocks move to.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        *,
        num_draft_blocks: int = 0,
        enable_prefix_caching: bool = True,
        disable_chunked_mm_input: bool = False,
        eviction: str | PolicyFactory = "adaptive",
        identity: str = "",
        tiers: Tiers | None = None,
    ) -> None:
        super().__init__()
        check_integer(num_blocks, "num_blocks", 1)
        check_integer(block_size, "block_size", 1)
        check_integer(num_draft_blocks, "num_draft_blocks")
        if tiers is not None and not hasattr(tiers, "_attach"):
            raise TypeError(f"tiers must be a CacheTiers, got {tiers!r}")
        if tiers is not None and not enable_prefix_caching:
            raise ValueError("tiers hold cached prefixes, so they need enable_prefix_caching=True")
        self.num_blocks = int(num_blocks)
        self.block_size = int(block_size)
        self._caching = enable_prefix_caching
        self._whole_images = disable_chunked_mm_input
        self._tiers = tiers
        self._root = self._root_of(identity)
        make_policy = policy_factory(eviction)
        movers = (BlockMover(), BlockMover())
        if tiers is not None:
            movers = tiers._attach(num_blocks, block_size, num_draft_blocks)
        self._counters = Counters()
        self._model = TieredPool(num_blocks, make_policy, movers[0], self._counters)
        self._draft = TieredPool(num_draft_blocks, make_policy, movers[1], self._counters)
        self._leases: dict[Lease, LeaseState] = {}
        self._tokens: Counter[str] = Counter(prompt_tokens=0)
        self._stops = {reason.value: 0 for reason in StopReason}

    def _root_of(self, identity: str) -> bytes:
        if self._tiers is not None and self._tiers.persistent and identity == "":
            raise ValueError("stored blocks outlive the process: identity must name the weights")
        return root_key(identity, self.block_size)

    def match(
        self, token_ids: TokenIds, *, images: Iterable[Image] = (), cache_salt: str | None = None
    ) -> Lease:
        """Finds and holds the longest cached beginning of a prompt, short of its last token.

        Nothing is moved or evicted yet. Every lease must be released, even if it never runs.
        """
        chain = KeyChain(self.block_size, token_ids, images, cache_salt)
        if not len(chain):
            raise ValueError("token_ids must hold at least one token")
        chain.start(self._root)
        self._keys(chain)  # hash outside the lock
        return self._admit(chain)

    @exclusive
    def _admit(self, chain: KeyChain) -> Lease:
        if chain.root != self._root:
            chain.start(self._root)
        state = self._match(chain)
        lease = Lease(state)
        self._leases[lease] = state
        return lease

    def _keys(self, chain: KeyChain) -> list[bytes]:
        return chain.keys(len(chain) - 1) if self._caching else []

    def _match(self, chain: KeyChain) -> LeaseState:
        keys = self._keys(chain)
        tiers = self._model.find(keys)
        if len(tiers) < len(keys):
            evicted = self._model.was_evicted(keys[len(tiers)])
            stop = StopReason.EVICTED if evicted else StopReason.NEVER_SEEN
        else:
            stop = StopReason.LAST_TOKEN if self._caching else StopReason.DISABLED
        draft = self._match_draft(chain, len(tiers)) if self._draft.capacity else None
        if draft is not None and len(draft.tiers) < len(tiers):
            tiers, stop = tiers[: len(draft.tiers)], StopReason.DRAFT
        model = Holding(self._model, self.block_size, keys, tiers)
        state = LeaseState(chain, self.block_size, self._whole_images, model, draft)
        state.cut(len(tiers) * self.block_size, stop)
        return state

    def _match_draft(self, chain: KeyChain, num_blocks: int) -> Holding | None:
        """A prompt that the draft pool has no room for keeps its whole match instead."""
        keys = chain.draft_keys(num_blocks * self.block_size)
        draft = Holding(self._draft, self.block_size, keys, self._draft.find(keys))
        if draft.reserve(len(chain)):
            return draft
        draft.cut(0)
        return None

    @exclusive
    def cut(self, lease: Lease, num_tokens: int) -> Lookup:
        """Shortens a match to at most `num_tokens`, such as the shortest among an engine's ranks.

        Possible until the first `commit`. A cut that shortens the match voids earlier allocations.
        """
        check_integer(num_tokens, "num_tokens")
        state = self._state(lease)
        if state.committed:
            raise ValueError("a match cannot be cut after its first commit")
        if num_tokens < state.lookup.cached_tokens:
            self._cut(state, num_tokens, StopReason.CUT)
        return state.lookup

    def _cut(self, state: LeaseState, num_tokens: int, reason: StopReason) -> None:
        if state.counted:
            self._count(state, -1)
        state.cut(num_tokens, reason)

    @exclusive
    def allocate(self, lease: Lease, num_tokens: int) -> Allocation | None:
        """Makes room for the sequence's first `num_tokens` tokens, the cached ones included.

        Returns None if there are not enough blocks. The first allocation starts loading the
        match from lower tiers, and shortens `lease.cached_tokens` if a stored block is bad.
        """
        check_integer(num_tokens, "num_tokens", 1)
        state = self._state(lease)
        allocation = state.allocate(num_tokens)
        if allocation is not None and not state.counted:
            self._count(state, 1)
        return allocation

    def _count(self, state: LeaseState, sign: int) -> None:
        state.counted = sign > 0
        fields = dict(vars(state.lookup), prompt_tokens=state.prompt_tokens)
        del fields["stop"]
        self._stops[state.lookup.stop.value] += sign
        for name, tokens in fields.items():
            self._tokens[name] += sign * tokens

    @exclusive
    def append(self, lease: Lease, token_ids: TokenIds) -> None:
        """Adds generated tokens to the sequence. Never pass drafts that may yet be rejected."""
        self._state(lease).chain.append(token_ids)

    @exclusive
    def commit(self, lease: Lease, num_tokens: int, *, num_draft_tokens: int = 0) -> None:
        """Says that the first `num_tokens` tokens are written in every layer, for good.

        Their full blocks can be matched from now on. The writes may still be queued on the
        current stream. `num_draft_tokens` says the same of the draft layers.
        """
        state = self._state(lease)
        self._check_written(state, "num_tokens", num_tokens)
        self._check_written(state, "num_draft_tokens", num_draft_tokens)
        state.committed = True
        if num_tokens > state.lookup.cached_tokens:
            state.model.drop_copy_source()
        if state.draft is not None and num_draft_tokens > state.lookup.cached_tokens:
            state.draft.drop_copy_source()
        if self._caching and not state.stale:
            state.model.publish(state.chain.keys(num_tokens))
            if state.draft is not None:
                state.draft.publish(state.chain.draft_keys(num_draft_tokens))

    @staticmethod
    def _check_written(state: LeaseState, name: str, count: int) -> None:
        check_integer(count, name)
        if not state.room or count > state.room:
            raise ValueError(f"{name} is {count}, but room is allocated for {state.room} tokens")
        if count > len(state.chain):
            raise ValueError(
                f"{name} is {count}, but the sequence has {len(state.chain)} tokens; "
                "append generated tokens before committing them"
            )

    def release(self, lease: Lease) -> None:
        """Ends a lease: finished, aborted or preempted. Committed full blocks stay cached."""
        try:
            self._release(lease)
        except RuntimeError:
            if not self._torn_by:  # an error from a `finally` would hide the interruption
                raise

    @exclusive
    def _release(self, lease: Lease) -> None:
        self._state(lease).release()
        del self._leases[lease]

    @exclusive
    def reset(self, identity: str) -> None:
        """Empties the device and host tiers, and from now on matches only `identity`'s blocks.

        Running sequences keep their blocks and publish no more. Matches that have no
        allocation yet become misses.
        """
        self._root = self._root_of(identity)
        for state in self._leases.values():
            if state.room:
                state.stale = True
            else:
                self._cut(state, 0, StopReason.NEVER_SEEN)
                state.chain.start(self._root)
        self._model.clear()
        self._draft.clear()

    def usage(self, pool: PoolName = "device") -> Usage:
        pools = {
            "device": self._model.device,
            "host": self._model.host,
            "draft": self._draft.device,
            "draft_host": self._draft.host,
        }
        if pool not in pools:
            raise ValueError(f"pool must be one of {', '.join(pools)}, got {pool!r}")
        with self._lock:
            return pools[pool].usage()

    def stats(self) -> CacheStats:
        with self._lock:
            return CacheStats(
                lookups=sum(self._stops.values()),
                stops=dict(self._stops),
                load_errors=self._model.mover.load_errors + self._draft.mover.load_errors,
                save_errors=self._model.mover.save_errors + self._draft.mover.save_errors,
                **self._tokens,
                **asdict(self._counters),
            )

    def __repr__(self) -> str:
        return display.as_text(*self._shown()[:2])

    def _repr_html_(self) -> str:
        return display.as_html(*self._shown())

    def _shown(self) -> tuple[str, display.Rows, dict[str, Usage]]:
        pools = {name: use for name in get_args(PoolName) if (use := self.usage(name)).capacity}
        stats = self.stats()
        hits = f"{stats.hit_token_ratio:.1%} of {stats.prompt_tokens:,} prompt tokens"
        title = f"CacheManager for blocks of {self.block_size} tokens"
        line = "{0.held:,} held, {0.cached:,} cached, {0.free:,} free of {0.capacity:,} blocks"
        return title, [*((n, line.format(u)) for n, u in pools.items()), ("hits", hits)], pools

    def _state(self, lease: Lease) -> LeaseState:
        if not isinstance(lease, Lease):
            raise TypeError(f"lease must be a Lease from match(), got {lease!r}")
        if lease not in self._leases:
            raise ValueError("this lease was already released, or belongs to another manager")
        return self._leases[lease]
