"""The pools of all groups, and the leases that start from them. The caller holds the lock."""

import threading
from collections.abc import Callable, Iterable, Mapping

from fd_ops.cache.layout.rules import most_blocks
from fd_ops.cache.manager.answers import Answers
from fd_ops.cache.manager.feed import EventFeed
from fd_ops.cache.manager.key_table import KeyTable
from fd_ops.cache.manager.keys import KeyChain, fresh_root, root_key
from fd_ops.cache.manager.leases.lease import Lease
from fd_ops.cache.manager.leases.search import Match, find_match
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.leases.stored import StoredLeaseState
from fd_ops.cache.manager.mover import PoolSpec, Tiers
from fd_ops.cache.manager.pools.budget import Memory, new_budget
from fd_ops.cache.manager.pools.pins import Pins
from fd_ops.cache.manager.pools.tiered_pool import TieredPool
from fd_ops.cache.manager.results import Allocation, StopReason
from fd_ops.cache.manager.retention import Retention
from fd_ops.cache.manager.tenants import Tenant, Tenants
from fd_ops.cache.manager.totals import Totals


class Books:
    def __init__(
        self,
        groups: Iterable[PoolSpec],
        block_size: int,
        *,
        caching: bool,
        identity: str,
        tiers: Tiers,
        make_policy: Callable[[int], Pins],
        on_failure: Callable[[str], None],
    ) -> None:
        self.caching, self.tiers, self.stored = caching, tiers, tiers.persistent
        self.block_size, self.on_failure = block_size, on_failure
        self.root = self._root_of(identity)
        # A group that needs every block finds a miss at once, and spares the others their search.
        groups = sorted(groups, key=lambda group: (group.rule.optional, bool(group.rule.span)))
        movers = tiers._attach(groups, block_size)
        self.memory = Memory(
            *(
                new_budget(make_policy, on_failure, groups, blocks)
                for blocks in (groups[0].num_blocks, movers[0].num_host_blocks)
            )
        )
        # The keys of past requests, to tell where prompts branch. Only tails need that.
        self._learns_branches = caching and any(group.rule.span for group in groups)
        self._seen = KeyTable(self._learns_branches * max(group.num_blocks for group in groups))
        self._seen.touch_if_large()
        self.totals = Totals()
        self.tenants = Tenants(self.stored)
        self.pools = {
            group.name: TieredPool(group, block_size, self.memory, mover, self.totals.counts)
            for group, mover in zip(groups, movers, strict=True)
        }
        self.groups = dict(enumerate(self.pools.values()))  # by their place in a lease
        places = self.groups.items()
        self.required = {place: pool for place, pool in places if not pool.rule.optional}
        self.optional = {place: pool for place, pool in places if pool.rule.optional}
        self._leases: dict[Lease, LeaseState] = {}
        self._last_batch: tuple[list[Lease], list[LeaseState]] = [], []  # of `states`
        self._feed: EventFeed | None = None

    def report_to(self, feed: EventFeed, groups: Iterable[PoolSpec], lock: threading.Lock) -> None:
        """`groups` are in the layout's order."""
        journals = [self.pools[g.name].keep_journal(g, n, feed._wake) for n, g in enumerate(groups)]
        self._feed = feed
        feed._attach(journals, lock, self.root)

    def _root_of(self, identity: str) -> bytes:
        if self.stored and identity == "":
            raise ValueError("stored blocks outlive the process: identity must name the weights")
        return root_key(identity, self.block_size)

    def hang(self, chain: KeyChain) -> KeyChain:
        """Starts a prompt's chain and hashes it. This needs no lock."""
        if not len(chain):
            raise ValueError("token_ids must hold at least one token")
        chain.tenant = self.tenants.of(chain.salt)
        chain.start(self.root)
        if self.caching:
            chain.keys(len(chain) - 1)
        return chain

    def questions(self, chain: KeyChain, ask_stores: bool = True) -> dict[str, Answers]:
        stored, pools = ask_stores and self.stored, self.pools.items()
        return {name: Answers(p.mover.find if stored else None, chain.tenant) for name, p in pools}

    def can_fit(self, num_tokens: int, step_tokens: int | None) -> bool:
        blocks = {
            p.device: most_blocks(p.rule, self.block_size, num_tokens, step_tokens, p.slab_pages)
            for p in self.required.values()
        }
        return self.memory.device.could_hold(blocks)

    def find(self, chain: KeyChain, answers: Mapping[str, Answers]) -> Match:
        if chain.root != self.root:
            chain.start(self.root)
        return find_match(chain, self.pools.values(), self._caches(chain), answers)

    def _caches(self, chain: KeyChain) -> bool:
        return self.caching and not chain.tenant.purged

    def admit(self, chain: KeyChain, answers: Mapping[str, Answers], retention: Retention) -> Lease:
        found = self.find(chain, answers)
        if not self._caches(chain):
            retention = Retention(cache=False)
        state = (
            StoredLeaseState(chain, self.memory, retention, answers)
            if self.stored
            else LeaseState(chain, self.memory, retention)
        )
        try:
            state.match(found, (found.shared, self._longest_seen(chain)))
        except BaseException:
            state.release()
            raise
        return self.enter(state)

    def enter(self, state: LeaseState) -> Lease:
        lease = Lease(state)
        self._leases[lease] = state
        return lease

    def state(self, lease: Lease) -> LeaseState:
        if not isinstance(lease, Lease):
            raise TypeError(f"lease must be a Lease from match(), got {lease!r}")
        if (state := self._leases.get(lease)) is None:
            raise ValueError("this lease was already released, or belongs to another manager")
        state.leave_pace()  # the caller may change anything
        return state

    def has(self, lease: Lease) -> bool:
        return lease in self._leases

    def states(self, leases: list[Lease]) -> list[LeaseState]:
        """They keep their pace."""
        if leases != self._last_batch[0]:
            try:
                self._last_batch = leases, list(map(self._leases.__getitem__, leases))
            except KeyError:
                return list(map(self.state, leases))
        return self._last_batch[1]

    def _longest_seen(self, chain: KeyChain) -> int:
        """The prefix that an earlier request had too, whether or not it is still cached."""
        if not self._learns_branches:
            return 0
        seen = self._seen.get(chain.keys(len(chain) - 1)).nonzero()[0]
        return (int(seen[-1]) + 1) * self.block_size if len(seen) else 0

    def _note_seen(self, state: LeaseState) -> None:
        if self._learns_branches and state.publishes:
            self._seen.put(state.chain.keys(len(state.chain)), 1)

    def cut(self, state: LeaseState, num_tokens: int, reason: StopReason) -> None:
        if state.counted:
            self.totals.count(state, -1)
        state.cut(num_tokens, reason)

    def allocate(self, state: LeaseState, num_tokens: int, remote: bool) -> Allocation | None:
        allocation = state.allocate(num_tokens, remote)
        while allocation is None and len(self._leases) == 1 and state.give_way(num_tokens):
            allocation = state.allocate(num_tokens, remote)
        if allocation is not None and not state.counted:
            self.totals.count(state, 1)
            self._note_seen(state)
        return allocation

    def release(self, lease: Lease) -> None:
        state = self.state(lease)
        if state.committed:
            self._note_seen(state)
        state.release()
        del self._leases[lease]
        self._last_batch = [], []

    def reset(self, identity: str) -> None:
        """A pool is emptied over time, and the weights may have changed under the same identity.

        So the keys change in any case, unless there are stores, for which it names the weights.
        """
        root = self._root_of(identity)
        self.root = root if self.stored else fresh_root(root, self.root)
        if self._feed:
            self._feed._clear(self.root)
        for state in self._leases.values():
            if state.running:
                state.go_stale()
            else:
                self.cut(state, 0, StopReason.NEVER_SEEN)
                state.chain.start(self.root)
        for pool in self.pools.values():
            pool.clear()
        for budget in self.memory:
            budget.end_pins()

    def bar(self, salt: str) -> Tenant:
        """Starts a purge. From now on no block of this salt is found, published or saved."""
        tenant = self.tenants.bar(salt)
        for state in self._leases.values():
            if state.chain.tenant is tenant:
                state.go_stale()
                if not state.running:
                    self.cut(state, 0, StopReason.DISABLED)
        for budget in self.memory:
            budget.end_pins(tenant.number)
        return tenant

    def discard_some(self, salt: str, tenant: Tenant) -> bool:
        """A step of a purge. False if nothing is left, as when another has overtaken it."""
        return self.tenants.is_barred(salt, tenant) and any(
            pool.discard_some(tenant.number) for pool in self.pools.values()
        )
