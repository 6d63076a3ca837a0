"""The cache manager: match, allocate, commit, release."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Literal, get_args

from fd_ops.cache import display
from fd_ops.cache.batch import Batch
from fd_ops.cache.daemons import Daemons
from fd_ops.cache.layout.layout import CacheLayout
from fd_ops.cache.layout.rules import DraftRule, FullRule, choose_group
from fd_ops.cache.manager.advance import Advance
from fd_ops.cache.manager.books import Books
from fd_ops.cache.manager.clock import checked_clock
from fd_ops.cache.manager.eviction import PolicyFactory, policy_factory
from fd_ops.cache.manager.feed import EventFeed, check_feed
from fd_ops.cache.manager.guard import TURN_S, Guard, exclusive
from fd_ops.cache.manager.keys import Image, KeyChain, TokenIds
from fd_ops.cache.manager.leases.builder import batch_of, checked_span
from fd_ops.cache.manager.leases.lease import Lease
from fd_ops.cache.manager.leases.tables import tables_of
from fd_ops.cache.manager.mover import PoolSpec, Tiers, check_seconds
from fd_ops.cache.manager.pools.pins import pinning
from fd_ops.cache.manager.prefetch import Prefetch
from fd_ops.cache.manager.results import Allocation, CacheStats, Lookup, StopReason, Usage
from fd_ops.cache.manager.retention import Retention
from fd_ops.runtime.scalars import check_integer

PoolName = Literal["device", "host", "draft", "draft_host"]
_PREFETCH_THREADS = 16
_NO_HINT = Retention()


class CacheManager:
    """Hands out block ids, and finds the blocks that already hold a prompt's beginning.

    The constructor serves a model whose layers are all alike; `from_layout` serves any. Every
    method may be called from any thread, and one that waits for a store holds up no other.

    If Ctrl-C stops a call, or the eviction policy raises, later calls raise `RuntimeError`, except
    `release`, `usage` and `stats`: close the tiers, then make new ones and a new manager. After an
    error from a store or a swap, or Ctrl-C in a wait for a store, a lease can be allocated again,
    though its match may be lost.

    Args:
        num_blocks: blocks in each of the model's layers.
        block_size: tokens in a block.
        num_draft_blocks: blocks in each draft layer; these have ids of their own.
        enable_prefix_caching: without it the manager is only an allocator.
        disable_chunked_mm_input: never end a match, or a `Lease.boundary`, inside an image.
        eviction: "adaptive", "lru", or a callable from a capacity to an `EvictionPolicy`.
        identity: names the model and its weights; blocks of another identity never match.
        tiers: the `CacheTiers` that evicted blocks move to.
        events: the `EventFeed` that is told which blocks come and go.
        clock: returns the time in seconds. To replay a log, return the current request's time.
        max_pinned: the share of the device's memory, and of the host's, that a `Retention` can
            pin, from 0 to 1.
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
        events: EventFeed | None = None,
        clock: Callable[[], float] = time.monotonic,
        max_pinned: float = 0.5,
    ) -> None:
        groups = [PoolSpec("model", check_integer(num_blocks, "num_blocks", 1), FullRule())]
        if count := check_integer(num_draft_blocks, "num_draft_blocks"):
            groups.append(PoolSpec("draft", count, DraftRule()))
        self._open(
            groups,
            check_integer(block_size, "block_size", 1),
            caching=enable_prefix_caching,
            whole_images=disable_chunked_mm_input,
            eviction=eviction,
            identity=identity,
            tiers=tiers,
            events=events,
            clock=clock,
            max_pinned=max_pinned,
        )

    @classmethod
    def from_layout(
        cls,
        layout: CacheLayout,
        *,
        enable_prefix_caching: bool = True,
        disable_chunked_mm_input: bool = False,
        eviction: str | PolicyFactory = "adaptive",
        identity: str = "",
        tiers: Tiers | None = None,
        events: EventFeed | None = None,
        clock: Callable[[], float] = time.monotonic,
        max_pinned: float = 0.5,
    ) -> CacheManager:
        """A manager for the blocks of every group of `layout`, with the constructor's options."""
        if not isinstance(layout, CacheLayout):
            raise TypeError(f"layout must be a CacheLayout, got {type(layout).__name__}")
        self = cls.__new__(cls)
        groups = [
            PoolSpec(
                g.name, int(g.num_blocks), g.rule, layout.shared and layout._slabs.pages[g.name]
            )
            for g in layout.groups
        ]
        self._open(
            groups,
            int(layout.block_size),
            caching=enable_prefix_caching,
            whole_images=disable_chunked_mm_input,
            eviction=eviction,
            identity=identity,
            tiers=tiers,
            events=events,
            clock=clock,
            max_pinned=max_pinned,
        )
        return self

    def _open(
        self,
        groups: list[PoolSpec],
        block_size: int,
        *,
        caching: bool,
        whole_images: bool,
        eviction: str | PolicyFactory,
        identity: str,
        tiers: Tiers | None,
        events: EventFeed | None,
        clock: Callable[[], float],
        max_pinned: float,
    ) -> None:
        check_feed(events)
        clock = checked_clock(clock)
        if tiers is not None and not isinstance(tiers, Tiers):
            raise TypeError(f"tiers must be a CacheTiers, got {tiers!r}")
        if tiers is not None and not caching:
            raise ValueError("tiers hold cached prefixes, so they need enable_prefix_caching=True")
        self.block_size, self._whole_images = block_size, whole_images
        self._guard = Guard()
        self._books = Books(
            groups,
            block_size,
            caching=caching,
            identity=identity,
            tiers=tiers or Tiers(0),
            make_policy=pinning(policy_factory(eviction, clock), max_pinned, clock),
            on_failure=self._guard.stop,
        )
        self._pools = self._books.pools
        self._rules = {name: pool.rule for name, pool in self._pools.items()}
        self._prefetchers = Daemons(_PREFETCH_THREADS, "fd-ops prefetch")
        if events:
            self._books.report_to(events, groups, self._guard.lock)

    @property
    def stopped(self) -> bool:
        """Whether Ctrl-C, the eviction policy or an error in `advance` has stopped it for good."""
        return bool(self._guard.stopped_by)

    @property
    def num_blocks(self) -> int:
        """The blocks in each layer of a model whose layers are one group."""
        return self._pools[choose_group(self._rules, None, optional=False)].capacity

    def match(
        self,
        token_ids: TokenIds,
        *,
        images: Iterable[Image] = (),
        cache_salt: str | None = None,
        adapter: str | None = None,
        prefetched: Prefetch | None = None,
        ask_stores: bool = False,
        retention: Retention | None = None,
    ) -> Lease:
        """Finds and holds the longest cached beginning of a prompt, short of its last token.

        That is the longest length at which every group can resume. Nothing is moved or evicted yet.
        Every lease must be released, even if it never runs.

        Args:
            token_ids: the prompt: at least one integer, each of which fits in 32 bits.
            images: the parts of the prompt whose tokens are only placeholders.
            cache_salt: only requests with the same salt share blocks, such as one tenant's.
            adapter: names the request's LoRA adapter, and must change when its weights do. Only
                requests with the same adapter share blocks.
            prefetched: use the blocks that this has read so far, instead of asking the stores.
                Then no call with the lease waits for a store.
            ask_stores: with `prefetched`, ask the stores for the rest after all. The lease then
                hits and waits as if there were no prefetch, but reads no block twice.
            retention: keep the request's blocks for a time or with a priority, or not at all.
        """
        chain = self._chain(token_ids, images, cache_salt, adapter)
        if not isinstance(retention, Retention | None):
            raise TypeError(f"retention must be a Retention, got {retention!r}")
        if not isinstance(prefetched, Prefetch | None):
            raise TypeError(f"prefetched must be a Prefetch from prefetch(), got {prefetched!r}")
        answers = self._books.questions(chain, ask_stores or prefetched is None)
        if prefetched is not None:
            prefetched._hand_over(self._pools, answers)
        return self._guard.run(self._books.admit, chain, answers, retention or _NO_HINT)

    def peek(
        self,
        token_ids: TokenIds,
        *,
        images: Iterable[Image] = (),
        cache_salt: str | None = None,
        adapter: str | None = None,
    ) -> Lookup:
        """What `match` would find now, for a router or a scheduler. It holds and counts nothing.

        The order of eviction stays as it is, but a store takes the question for a use.
        """
        chain = self._chain(token_ids, images, cache_salt, adapter)
        return self._guard.run(self._books.find, chain, self._books.questions(chain)).lookup()

    def prefetch(
        self,
        token_ids: TokenIds,
        *,
        images: Iterable[Image] = (),
        cache_salt: str | None = None,
        adapter: str | None = None,
        timeout: float = 1.0,
    ) -> Prefetch:
        """Starts reading a queued request's stored blocks into host memory, and returns at once.

        It takes the arguments of `match`, and holds no block of the cache. After `timeout` seconds
        it is done with what it has, and the request computes the rest.
        """
        chain = self._chain(token_ids, images, cache_salt, adapter)
        prefetch = Prefetch(self._pools, chain.tenant, check_seconds(timeout, "timeout"))
        if self._books.stored:
            prefetch._start(self._prefetchers, partial(self._guard.run, self._books.find, chain))
        return prefetch

    def _chain(
        self, token_ids: TokenIds, images: Iterable[Image], salt: str | None, adapter: str | None
    ) -> KeyChain:
        chain = KeyChain(self.block_size, token_ids, images, salt, self._whole_images, adapter)
        return self._books.hang(chain)

    def can_fit(self, num_tokens: int, step_tokens: int | None = None) -> bool:
        """Whether a sequence of `num_tokens` tokens could run, if it had the cache to itself.

        If so, None from `allocate` means only that there is no room now. `step_tokens` is the most
        that a step computes, by default all: a window needs fewer blocks with shorter steps.

        In a shared budget the answer allows for a window that is strewn over several slabs. A
        running sequence can still be in its own way: release it, and match it again.
        """
        return self._books.can_fit(num_tokens, step_tokens)

    @exclusive
    def cut(self, lease: Lease, num_tokens: int) -> Lookup:
        """Shortens a match to at most `num_tokens`, such as the shortest among an engine's ranks.

        Possible until the first `commit`. A cut that shortens the match voids earlier allocations.
        A group that does not keep every block may make the match shorter than was asked, so ranks
        cut again until they agree.
        """
        check_integer(num_tokens, "num_tokens")
        state = self._books.state(lease)
        if state.committed:
            raise ValueError("a match cannot be cut after its first commit")
        if num_tokens < state.lookup.cached_tokens:
            self._books.cut(state, num_tokens, StopReason.CUT)
        return state.lookup

    @exclusive
    def allocate(self, lease: Lease, num_tokens: int, *, remote: bool = False) -> Allocation | None:
        """Makes room for the sequence's first `num_tokens` tokens, the cached ones included.

        Returns None if there is no room now. The first allocation starts loading the match from
        lower tiers, and shortens `lease.cached_tokens` if a stored block is bad. Unless the lease
        was prefetched, it waits while the stores are read, and any allocation waits up to 5 s for a
        store rather than overflow its queue. With windows or states, call it before every step, and
        only up to that step's end.

        With `remote`, another process computes the tokens, and a `CacheReceiver` fills the blocks.
        There are then no copies to make, and a window gets blocks only for the prompt's end.
        """
        check_integer(num_tokens, "num_tokens", 1)
        return self._books.allocate(self._books.state(lease), num_tokens, remote)

    @exclusive
    def batch(
        self,
        ends: Mapping[Lease, int],
        *,
        starts: Mapping[Lease, int] | None = None,
        draft: bool = False,
        reuse: Batch | None = None,
    ) -> Batch:
        """The slots, block tables and lengths of a step, to be given to `KVCache.prepare`.

        It includes the copies of the leases' allocations, so those need not be made separately.

        Args:
            ends: each sequence's length after the step, in the order of the batch.
            starts: where a sequence's part starts, if an earlier step is not committed yet.
            draft: describe the draft layers' step instead. Each sequence then starts at its
                committed `num_draft_tokens`.
            reuse: an earlier batch that you no longer need. Its block tables are updated in place,
                so a sequence that is in the same row as before costs the same at any length.

        Raises:
            ValueError: a sequence has no new tokens, or no room is allocated for them.
        """
        if not isinstance(ends, Mapping) or not isinstance(starts, Mapping | None):
            raise TypeError("ends and starts must map each lease to a length, as {lease: 16} does")
        books, tables, starts = self._books, tables_of(reuse), starts or {}
        groups = books.optional if draft else books.required
        spans = [checked_span(books.state(k), starts.get(k), n, groups) for k, n in ends.items()]
        for span in () if draft else spans:
            span.state.plan_step(span.end)
        return batch_of(tables, spans, groups, self.block_size)

    def advance(
        self,
        tokens: Mapping[Lease, int],
        *,
        reuse: Batch | None,
        prefills: Mapping[Lease, int] | None = None,
        ahead: bool = False,
        drafts: bool = False,
    ) -> tuple[Batch, list[Lease]]:
        """Ends a decode step for many sequences, and prepares their next, of one token each.

        Each sequence gets its token, and those before it are committed. Then each gets room for
        the new one, in order, and the batch is made. That is what `append`, `commit`, `allocate`
        and `batch` would do, at a fraction of the cost. It takes and gives back the blocks of
        many sequences at once, so it may choose other blocks than those calls.

        If a store or a swap makes an allocation raise, the tokens are appended and committed all
        the same: go on with `allocate` and `batch`. An error among the commits, as when a save
        cannot be queued, stops the manager.

        Args:
            tokens: the token that each sequence has sampled, in the order of the batch. All its
                earlier tokens must be committed, or in a batch that has been run or queued.
            reuse: the last step's batch, whose block tables are updated in place. With None they
                are built anew. A sequence that moves to another row costs a copy of its table.
            prefills: more sequences for the end of the batch, each with its length after the step,
                as for `batch`. You allocate and commit these.
            ahead: the step is still running, and has sampled nothing yet. Give the last token that
                it computes for each sequence instead. That is appended unless the sequence has
                uncommitted tokens, and committed with them.
            drafts: the draft layers are written as far as the model's, so commit them too.

        Returns:
            The batch, and the leases that it leaves out because there is no room for them. These
            have their token too. Release them, or `allocate` later and give them in `prefills`.
            A lease that another thread releases while this call waits for a store is listed too.

        Raises:
            ValueError: a lease is released or has tokens that no step has computed, or a token is
                no 32-bit integer. Nothing has changed then.
        """
        if not isinstance(tokens, Mapping) or not isinstance(prefills, Mapping | None):
            raise TypeError("tokens and prefills must map leases to numbers, as {lease: 7} does")
        step = Advance(self._books, tokens, prefills or {}, tables_of(reuse), ahead, drafts)
        try:
            return self._guard.run(step.run)
        except BaseException:
            if not self.stopped:
                self._guard.run(step.give_up)
            raise

    @exclusive
    def fork(self, lease: Lease) -> Lease:
        """A second sequence with the same tokens, for a beam or one of several samples.

        Call it between a commit and the next step. The two share all committed blocks. A partly
        filled block or a state is copied when either goes on, so allocate both before their next
        steps. The new lease must be released too, and is not counted in `stats`.

        Raises:
            ValueError: the lease has had no `commit` yet.
        """
        state = self._books.state(lease)
        if not state.committed or not state.length:
            raise ValueError("a lease can be forked only after a commit")
        return self._books.enter(state.fork())

    @exclusive
    def append(self, lease: Lease, token_ids: TokenIds, *, images: Iterable[Image] = ()) -> None:
        """Adds generated tokens to the sequence. Never pass drafts that may yet be rejected.

        `images` lie among the new tokens. Their offsets count from the start of the sequence.
        """
        self._books.state(lease).chain.append(token_ids, images)

    @exclusive
    def commit(self, lease: Lease, num_tokens: int, *, num_draft_tokens: int = 0) -> None:
        """Says that the first `num_tokens` tokens are written in every layer, for good.

        Their full blocks can be matched from now on. The writes may still be queued on the
        current stream. `num_draft_tokens` says the same of the draft layers.

        Blocks that a group's rule no longer needs are given back, and later allocations have -1
        in their place. A state must be the one after exactly `num_tokens` tokens. At a block
        boundary it becomes a checkpoint, unless the step had drafts beyond that boundary.
        """
        state = self._books.state(lease)
        state.check_written("num_tokens", num_tokens)
        state.check_written("num_draft_tokens", num_draft_tokens)
        state.commit(num_tokens, num_draft_tokens)

    def release(self, lease: Lease) -> None:
        """Ends a lease: finished, aborted or preempted. Committed full blocks stay cached."""
        if not self.stopped:  # a refusal from a `finally` would hide the cause
            self._guard.run(self._books.release, lease)

    @exclusive
    def reset(self, identity: str) -> None:
        """Empties the device and host tiers, and from now on matches only `identity`'s blocks.

        Running sequences keep their blocks and publish no more. Matches that have no
        allocation yet become misses.

        A large cache frees its blocks during the next allocations, so that no call takes long.
        """
        self._books.reset(identity)

    def purge(self, cache_salt: str, *, timeout: float = 60.0) -> None:
        """Removes every block of one salt from the device, the host and the stores.

        The salt's requests that have begun, or begin during the purge, cache nothing more. Those
        that have blocks keep them until they are released, and the others become misses. Other
        threads go on meanwhile. Stores drop the salt's blocks of every model, whoever saved them.

        Args:
            cache_salt: as given to `match`.
            timeout: the seconds that the stores get.

        Raises:
            OSError: a store has no `purge` method, failed, or is late. Everything else is purged.
                This manager then neither finds nor caches the salt's blocks until a purge succeeds.
        """
        if not isinstance(cache_salt, str):
            raise TypeError(f"cache_salt must be a string, got {cache_salt!r}")
        seconds = check_seconds(timeout, "timeout", positive=True)
        tenant = self._guard.run(self._books.bar, cache_salt)
        assert tenant.salt_id is not None
        for pool in self._pools.values():  # first, so that no allocation waits for these saves
            pool.mover.cancel_saves(tenant.salt_id)
        while self._guard.run(self._books.discard_some, cache_salt, tenant):
            time.sleep(TURN_S)
        self._books.tiers._purge(tenant.salt_id, seconds)
        self._books.tenants.admit(cache_salt, tenant)

    def usage(self, pool: PoolName = "device", *, group: str | None = None) -> Usage:
        """How one group's blocks on the "device" or the "host" are used.

        `group` is the group's name. It can be left out if the model's layers are one group, and
        the pools "draft" and "draft_host" then mean the draft layers. If the groups share a budget,
        a group's capacity is the memory that it has now, and the memory that no group has yet.
        """
        if pool not in get_args(PoolName):
            raise ValueError(f"pool must be one of {', '.join(get_args(PoolName))}, got {pool!r}")
        optional = pool.startswith("draft")
        if optional and not any(rule.optional for rule in self._rules.values()):
            return Usage(capacity=0, free=0, cached=0, held=0)
        tiered = self._pools[choose_group(self._rules, group, optional)]
        with self._guard.lock:
            return tiered.usage(on_host=pool.endswith("host"))

    def stats(self) -> CacheStats:
        """The totals since the manager was made. Counts of blocks are summed over the groups."""
        with self._guard.lock:
            return self._books.totals.stats(self._pools.values())

    def __repr__(self) -> str:
        with self._guard.lock:
            return display.as_text(*self._books.totals.shown(self._pools.values())[:2])

    def _repr_html_(self) -> str:
        with self._guard.lock:
            return display.as_html(*self._books.totals.shown(self._pools.values()))
