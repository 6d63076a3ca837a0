"""`advance` leaves what the single calls leave, and tables that are reused stay right."""

import pickle
import random
from collections import Counter
from dataclasses import asdict, dataclass, fields, replace
from unittest.mock import Mock

import numpy as np
import pytest

from fd_ops.cache import Allocation, CacheLayout, CacheManager, ChunkRule, DiskStore, WindowRule
from fd_ops.cache.manager.advance import Advance
from fd_ops.cache.manager.leases.pace import Pace

from .engine import (
    Engine,
    compute,
    hybrid_layout,
    mixed_layout,
    motley_layout,
    prompt,
    serve,
    small_layout,
)
from .follower import Follower
from .tier_setups import MemoryStore, fill_device, held


@dataclass(frozen=True)
class DraftWindow(WindowRule):
    lookahead, optional = 1, True


def with_a_draft_window():
    *groups, draft = mixed_layout(full=28, window=16, draft=12).groups
    return CacheLayout.from_groups([*groups, replace(draft, rule=DraftWindow(6))])


LAYOUTS = {
    "dense": small_layout(24),
    "drafts": small_layout(30, num_draft_layers=1, draft_block_ratio=0.6),
    "window and drafts": mixed_layout(full=28, window=16, draft=20),
    "chunks": mixed_layout(full=28, window=14, rule=ChunkRule(10)),
    "states": hybrid_layout(full=28, state=10),
    "everything": motley_layout().fit(55_000),
}


class Server:
    """Random traffic in which sequences join, fork, change places, starve and end."""

    def __init__(self, layout, eviction, batched, twins=True, events=None):
        options = dict(eviction=eviction, clock=lambda: 0.0, events=events)
        self.manager = CacheManager.from_layout(layout, **options)
        self.rng, self.batched, self.twins = random.Random(0), batched, twins
        self.running, self.batch, self.num_starved = [], None, 0

    def step(self, ahead, drafts):
        rng, manager, running = self.rng, self.manager, self.running
        if running and rng.random() < 0.1:
            manager.release(running.pop(rng.randrange(len(running))))
        if rng.random() < 0.1:
            rng.shuffle(running)
        if running and not ahead and rng.random() < 0.05:
            manager.commit(running[0], int(self.batch.seq_lens[self.rows.index(running[0])]))
            running.append(manager.fork(running[0]))
        tokens, prefills = {lease: self.token(0.1) for lease in running}, {}
        if len(running) < 6 and rng.random() < 0.3:
            lease = manager.match([self.token(0.3)] * (length := rng.randint(1, 12)))
            room = length + 10 * (length % 3 == 0)  # some have their next blocks early
            if lease.step_end(length) == length and manager.allocate(lease, room):
                prefills[lease] = length
            else:
                manager.release(lease)
        if self.batched:
            options = dict(reuse=self.batch, prefills=prefills, ahead=ahead, drafts=drafts)
            self.batch, starved = manager.advance(tokens, **options)
        else:
            self.batch, starved = self.single_calls(tokens, prefills, ahead, drafts)
        for lease in starved:
            manager.release(lease)
        self.num_starved += len(starved)
        self.running = [lease for lease in (*running, *prefills) if lease not in starved]
        self.rows = self.running.copy()

    def token(self, share_of_ones):
        return int(self.rng.random() < share_of_ones) if self.twins else self.rng.getrandbits(30)

    def single_calls(self, tokens, prefills, ahead, drafts):
        manager, ends = self.manager, {}
        for lease, token in tokens.items():
            known = len(lease._state.chain)
            end = max(known, lease.computed_tokens + ahead)
            if not ahead or known < end:
                manager.append(lease, [token])
            if lease._state.room:
                manager.commit(lease, end, num_draft_tokens=end * drafts)
            ends[lease] = end + 1
        starved = [lease for lease, end in ends.items() if not manager.allocate(lease, end)]
        ends = {lease: end for lease, end in ends.items() if lease not in starved}
        return manager.batch(ends | prefills), starved

    def state(self, caught_up):
        """A lease lags until a call of its own, which also ends its pace."""
        for state in (lease._state for lease in self.running):
            if state.pace:
                state.pace.write_back(state)
        tails = [holding for lease in self.running for holding in lease._state.tails]
        for pool in self.manager._pools.values():
            awaited = Counter(key for h in tails if h.pool is pool for key in h._awaited())
            assert pool.device.ledger.awaited() == awaited
        pools = [
            (
                pool.index.as_dict(),
                set(pool.ledger.awaited()),
                list(map(pool.ledger.references, range(pool.capacity))),
                pool.usage(),
            )
            for pool in (tiered.device for tiered in self.manager._pools.values())
        ]
        leases = [
            (
                state.length,
                state.room,
                state.tails and state.latest[0],
                [(h.table, h.written) for h in state.holdings],
            )
            for state in (lease._state for lease in self.running)
        ]
        leases += [
            (
                state.chain.packed,
                state.batched,
                [(h.length, h.copy_reported) for h in state.holdings],
            )
            for state in map(self.manager._books.state, self.running if caught_up else ())
        ]
        batch = {f.name: getattr(self.batch, f.name) for f in fields(self.batch) if f.repr}
        batch["copies"] = {name: sorted(each) for name, each in self.batch.copies.items()}
        return pools, leases, self.manager.stats(), plain(batch)

    def state_without_ids(self):
        pools = [
            (
                {key: pool.ledger.references(block) for key, block in pool.index.as_dict().items()},
                set(pool.ledger.awaited()),
                pool.usage().held,
            )
            for pool in (tiered.device for tiered in self.manager._pools.values())
        ]
        tables = self.batch.block_tables | self.batch.state_blocks
        keys = [self.keys(name, table) for name, table in tables.items()]
        sources = {n: sorted(self.keys(n, np.array(c)[:, 0])) for n, c in self.batch.copies.items()}
        return pools, keys, sources, self.batch.seq_lens.tolist()

    def keys(self, group, blocks):
        index = self.manager._pools[group].device.index
        return [block >= 0 and index.keys_of([block]) for block in blocks.flat]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return (value.dtype, value.tolist()) if isinstance(value, np.ndarray) else value


def commit_in_turn(advance, filled, passed, alone, commit=Advance._commit):
    """Other blocks are evicted later if a step's blocks are given back together."""
    for row, seat in enumerate(advance._pace.seating(advance._states).seats.tolist()):
        seats = ([seat] * (seat in each) for each in (filled, passed))
        commit(advance, *seats, {row: alone[row]} if row in alone else {})


@pytest.mark.parametrize("mode", ["sampled", "ahead", "drafts"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_equals_the_single_calls(layout, mode, monkeypatch):
    if any(group.rule.span for group in LAYOUTS[layout].groups):
        monkeypatch.setattr(Advance, "_commit", commit_in_turn)
    if LAYOUTS[layout].shared:  # other slabs change hands if a step's blocks are taken together
        monkeypatch.setattr(Pace, "grow", lambda *_: False)
    eviction = "adaptive" if mode == "sampled" else "lru"
    batched, single = (Server(LAYOUTS[layout], eviction, each) for each in (True, False))
    for step in range(300):
        for server in (batched, single):
            server.step(ahead=mode == "ahead", drafts=mode == "drafts" and step % 40 > 6)
        assert batched.state(step % 11 == 0) == single.state(step % 11 == 0), f"step {step}"
    assert batched.num_starved and batched.manager.stats().evicted_blocks


@pytest.mark.parametrize("mode", ["sampled", "ahead", "drafts"])
def test_without_evictions_only_the_ids_differ_from_those_of_the_single_calls(mode):
    layout = motley_layout().fit(4_000_000)
    batched, single = (Server(layout, "lru", each, twins=False) for each in (True, False))
    for step in range(150):
        for server in (batched, single):
            server.step(ahead=mode == "ahead", drafts=mode == "drafts")
        assert batched.state_without_ids() == single.state_without_ids(), f"step {step}"


def test_a_layout_that_no_pace_serves_goes_through_the_single_calls():
    batched, single = (Server(with_a_draft_window(), "lru", each) for each in (True, False))
    for step in range(60):
        for server in (batched, single):
            server.step(ahead=False, drafts=True)
        assert batched.state(caught_up=False) == single.state(caught_up=False), f"step {step}"


@pytest.mark.parametrize("layout", ["window and drafts", "everything"])
def test_events_tell_of_every_block_also_across_a_reset(layout):
    follower = Follower()
    server = Server(LAYOUTS[layout], "lru", batched=True, events=follower.feed)
    pools = server.manager._pools
    for step in range(1, 151):
        server.step(ahead=False, drafts=True)
        if step == 75:
            server.manager.reset("new weights")
        if step % 10 == 0:
            follower.catch_up()
            cached = {(n, "device", k) for n, p in pools.items() for k in p.device.index.as_dict()}
            assert set(follower.blocks) == cached, f"step {step}"
    for lease in server.running:
        server.manager.release(lease)
    assert not any(
        pool.device.ledger.awaited() or pool.usage(False).held for pool in pools.values()
    )


def test_decoded_blocks_are_stored_with_their_salt_until_a_purge(tmp_path):
    with Engine(small_layout(16), tiers={"stores": [DiskStore(tmp_path, 1 << 20)]}) as engine:
        manager, batch = engine.manager, None
        leases = [manager.match([1], cache_salt=salt) for salt in ("a", "b", None)]
        for lease in leases:
            compute(manager, lease, 1)
        for step in range(17):
            batch, _ = manager.advance(dict.fromkeys(leases, 7), reuse=batch)
            if step == 9:
                engine.tiers.flush()
                manager.purge("a")
    assert len(list(tmp_path.rglob("*.kv"))) == 2 * 4


def test_of_twins_that_reach_a_boundary_together_the_first_leaves_the_checkpoint():
    manager, batch = CacheManager.from_layout(hybrid_layout()), None
    twins = [manager.match([1, 2]) for _ in range(2)]
    for lease in twins:
        compute(manager, lease, 2)
    for _ in range(3):
        batch, _ = manager.advance(dict.fromkeys(twins, 3), reuse=batch)
    assert (batch.copies, batch.state_blocks["state"].tolist()) == ({"state": ((0, 2),)}, [2, 1])
    assert manager.peek([1, 2, 3, 3, 3]).cached_tokens == 4


@pytest.mark.parametrize(
    "layout", [mixed_layout().fit(50_000), hybrid_layout().fit(22_000), LAYOUTS["everything"]]
)
def test_sequences_that_fill_a_shared_budget_read_what_they_wrote(layout):
    with Engine(layout, tiers={"num_host_blocks": 8}, batches=True) as engine:
        engine.evict_all()
        running, batch = [engine.match(prompt(0, 3 + n % 3)) for n in range(5)], None
        for request in running:
            engine.compute(request)
        while len(running) > 2:
            tokens = {request.lease: number % 4 for number, request in enumerate(running)}
            batch, starved = engine.manager.advance(tokens, reuse=batch)
            for request in running:
                request.tokens.append(tokens[request.lease])
            for lease in starved:
                engine.manager.release(lease)
            running = [request for request in running if request.lease not in starved]
            engine.write_batch(running, batch)
        for request in running:
            engine.manager.release(request.lease)
        assert batch.seq_lens.min(initial=99) > 12 and not held(engine)


def test_a_lease_that_sits_out_some_steps_or_joins_another_batch_keeps_its_tokens():
    manager = CacheManager(16, 8)
    first, second = prefilled(manager, 1, 1)
    batches = [None, None]
    turns = [(0, [first, second]), (0, [second]), (0, [second, first]), (1, [first])] * 3
    for token, (which, leases) in enumerate(turns):
        batches[which], _ = manager.advance(dict.fromkeys(leases, token), reuse=batches[which])
        assert batches[which].positions.tolist() == [lease.computed_tokens for lease in leases]
    assert manager.peek([0, 0, 2, 3, 4, 6, 7, 8, 99]).cached_tokens == 8
    assert manager.peek([1000, 0, 1, 2, 4, 5, 6, 8, 99]).cached_tokens == 8


def prefilled(manager, *lengths):
    leases = [manager.match(prompt(name, length)) for name, length in enumerate(lengths)]
    for lease, length in zip(leases, lengths, strict=True):
        compute(manager, lease, length)
    return leases


def test_a_sequence_without_room_keeps_its_token_and_goes_on_later():
    manager = CacheManager(4, 4)
    first, second, third = prefilled(manager, 4, 4, 2)
    batch, starved = manager.advance({first: 1, second: 2, third: 3}, reuse=None)
    assert starved == [second]
    assert batch.block_tables["model"].tolist() == [[0, 3], [2, -1]]
    with pytest.raises(ValueError, match=r"commit 5 tokens .* reach only 4"):
        manager.advance({first: 1, second: 2}, reuse=batch)

    manager.release(third)
    assert manager.allocate(second, 5)
    batch, starved = manager.advance({first: 1}, prefills={second: 5}, reuse=batch)
    assert (batch.slots["model"].tolist(), starved) == ([13, 8], [])
    for token in (3, 4, 5):
        batch, _ = manager.advance({second: token}, reuse=batch)
    manager.commit(second, 8)
    assert manager.peek([*prompt(1, 4), 2, 3, 4, 5, 0]).cached_tokens == 8


def test_twins_fill_a_block_that_the_host_has():
    with Engine(small_layout(8), tiers={"num_host_blocks": 16}) as engine:
        manager, batch = engine.manager, None
        serve(manager, [1, 2], answer=[3, 3, 3])
        fill_device(engine)
        assert manager.peek([1, 2, 3, 3, 3]).host_tokens == 4
        twins = [manager.match([1, 2]) for _ in range(2)]
        for lease in twins:
            compute(manager, lease, 2)
        for _ in range(3):
            batch, _ = manager.advance(dict.fromkeys(twins, 3), reuse=batch)
        assert manager.peek([1, 2, 3, 3, 3]).device_tokens == 4
        assert manager.usage("host").held == 0


@pytest.mark.parametrize("aborted", ["waiting", "calm", "prefill"])
def test_a_lease_that_is_released_during_a_wait_for_a_store_is_left_out(aborted, monkeypatch):
    with Engine(small_layout(6), tiers={"stores": [MemoryStore()]}) as engine:
        manager, mover = engine.manager, engine.manager._pools["model"].mover
        leases = dict(zip(["waiting", "calm", "other"], prefilled(manager, 3, 1, 1), strict=True))
        batch, _ = manager.advance(dict.fromkeys(leases.values(), 7), reuse=None)
        tokens, leases["prefill"] = dict.fromkeys(leases.values(), 8), manager.match([5, 6])
        manager.allocate(leases["prefill"], 2)
        monkeypatch.setattr(mover, "may_lose", bool)
        monkeypatch.setattr(mover, "make_room", lambda _: manager.release(leases[aborted]))

        batch, left_out = manager.advance(tokens, reuse=batch, prefills={leases["prefill"]: 2})
        assert left_out == [leases.pop(aborted)]
        ends = {"waiting": 5, "calm": 3, "other": 3, "prefill": 2}
        expected = manager.batch({lease: ends[name] for name, lease in leases.items()})
        for name in ("seq_lens", "slots", "block_tables"):
            assert plain(getattr(batch, name)) == plain(getattr(expected, name))
        for lease in leases.values():
            manager.release(lease)
        assert not held(engine)


@pytest.mark.parametrize(
    ("method", "error"), [("claim", OSError), ("make_room", KeyboardInterrupt)]
)
def test_a_step_that_raised_does_not_count_as_computed(method, error, monkeypatch):
    with Engine(small_layout(6), tiers={"stores": [MemoryStore()]}) as engine:
        manager, mover = engine.manager, engine.manager._pools["model"].mover
        full, calm = prefilled(manager, 3, 1)
        batch, _ = manager.advance({full: 7, calm: 7}, reuse=None)
        monkeypatch.setattr(mover, "may_lose", bool)
        monkeypatch.setattr(mover, method, Mock(side_effect=error))
        with pytest.raises(error):
            manager.advance({full: 8, calm: 8}, reuse=batch)
        manager.release(full)
        with pytest.raises(ValueError, match=r"commit 3 tokens .* reach only 2"):
            manager.advance({calm: 8}, reuse=batch)
        assert manager.batch({calm: 3}, reuse=batch).positions.tolist() == [2]
        assert manager.advance({calm: 9}, reuse=batch)[0].positions.tolist() == [3]


def test_a_step_that_is_half_committed_stops_the_manager(monkeypatch):
    """Or the next batch would copy the first sequence's checkpoint over its newer state."""
    with Engine(hybrid_layout(), tiers={"stores": [MemoryStore()]}) as engine:
        manager, batch = engine.manager, None
        tokens = dict.fromkeys(leases := prefilled(manager, 3, 2), 7)
        for _ in range(2):
            batch, _ = manager.advance(tokens, reuse=batch)
        monkeypatch.setattr(manager._pools["full"].mover, "save", Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            manager.advance(tokens, reuse=batch)
        with pytest.raises(RuntimeError, match=r"MemoryError\(\) in advance stopped"):
            manager.batch({leases[0]: 6})


def test_a_batch_is_pickled_for_a_worker_without_its_manager():
    manager = CacheManager(8, 4)
    (lease,) = prefilled(manager, 5)
    message = pickle.dumps(manager.advance({lease: 1}, reuse=None)[0])
    assert len(message) < 2000
    batch = pickle.loads(message)
    assert batch.block_tables["model"].tolist() == [[0, 1]]
    assert manager.advance({lease: 1}, reuse=batch)[0].slots["model"].tolist() == [6]


def test_bad_input_changes_nothing():
    manager = CacheManager(8, 4)
    good, other, gone = prefilled(manager, 3, 3, 3)
    batch, _ = manager.advance({good: 1, other: 1}, reuse=None)
    manager.release(gone)
    unwritten = manager.match(prompt(9, 6))
    manager.allocate(unwritten, 6)
    for error, message, tokens, options in [
        (ValueError, "already released", {gone: 1}, {}),
        (TypeError, "must be a Lease", {"lease": 1}, {}),
        (ValueError, "fit in 32 bits", {other: 1 << 31}, {}),
        (ValueError, "fit in 32 bits", {other: 1.5}, {}),
        (ValueError, "reach only 0", {unwritten: 1}, {}),
        (ValueError, "room is allocated for 8", {}, {"prefills": {unwritten: 9}}),
        (ValueError, "both in tokens and in prefills", {}, {"prefills": {good: 4}}),
        (ValueError, "drafts excludes ahead", {}, {"ahead": True, "drafts": True}),
        (TypeError, "reuse must be a Batch", {}, {"reuse": True}),
    ]:
        with pytest.raises(error, match=message):
            manager.advance({good: 2} | tokens, **{"reuse": batch} | options)
    batch, _ = manager.advance({good: 3, other: 3}, reuse=batch)
    assert batch.seq_lens.tolist() == [5, 5]


def test_tables_are_updated_in_place_only_when_they_are_given_back():
    manager = CacheManager(16, 4)
    short, long = prefilled(manager, 2, 9)
    first, _ = manager.advance({short: 0, long: 0}, reuse=None)
    apart, _ = manager.advance({long: 0, short: 0}, reuse=None)
    assert first.block_tables["model"].tolist() == [[0, -1, -1], [1, 2, 3]]
    second, _ = manager.advance({short: 0}, reuse=apart)
    third = manager.batch({long: 11}, reuse=second)
    assert third.block_tables["model"].tolist() == [[1, 2, 3]]
    for later in (second, third):
        assert np.shares_memory(later.block_tables["model"], apart.block_tables["model"])


def test_an_allocation_that_is_read_late_shows_the_blocks_of_its_time():
    manager = CacheManager(8, 4)
    lease = manager.match(prompt(0, 12))
    early = manager.allocate(lease, 5)
    manager.allocate(lease, 12)
    manager.release(lease)
    assert early == Allocation(block_ids=(0, 1))
    assert asdict(early)["block_ids"] == (0, 1)
