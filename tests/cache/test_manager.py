from itertools import product

import pytest

from fd_ops._native import TailMoves
from fd_ops.cache import CacheManager, Lookup, StopReason, Usage
from fd_ops.cache.manager.eviction.lru import LruPolicy

from .engine import prompt, serve


@pytest.fixture(params=["lru", "adaptive"])
def manager(request):
    return CacheManager(8, 4, eviction=request.param)


def start(manager, tokens):
    lease = manager.match(tokens)
    return lease, manager.allocate(lease, len(tokens))


def test_a_shared_prefix_shares_blocks(manager):
    first, allocation = start(manager, prompt(1, 10))
    assert allocation.block_ids == (0, 1, 2)
    manager.commit(first, 10)
    second, allocation = start(manager, prompt(1, 9) + prompt(2, 5))
    assert second.lookup == Lookup(device_tokens=8, stop=StopReason.NEVER_SEEN)
    assert (allocation.block_ids, allocation.copies) == ((0, 1, 3, 4), ())
    assert manager.usage() == Usage(capacity=8, free=3, cached=0, held=5)
    manager.release(first)
    manager.release(second)
    assert manager.usage() == Usage(capacity=8, free=6, cached=2, held=0)


def test_only_committed_blocks_are_found(manager):
    aborted, _ = start(manager, prompt(1, 13))
    manager.release(aborted)
    lease, _ = start(manager, prompt(1, 13))
    assert lease.cached_tokens == 0
    manager.commit(lease, 7)
    assert manager.match(prompt(1, 13)).cached_tokens == 4


def test_generated_blocks_are_published(manager):
    lease, _ = start(manager, prompt(1, 3))
    for length, token in enumerate(prompt(2, 6), start=4):
        manager.append(lease, [token])
        manager.allocate(lease, length)
        manager.commit(lease, length)
    manager.release(lease)
    assert serve(manager, prompt(1, 3) + prompt(2, 9)).cached_tokens == 8


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_twins_leave_one_entry(manager, order):
    leases = [start(manager, prompt(1, 8))[0] for _ in range(2)]
    for lease in leases:
        manager.commit(lease, 8)
    for index in order:
        manager.release(leases[index])
    assert manager.usage() == Usage(capacity=8, free=6, cached=2, held=0)
    assert start(manager, prompt(1, 9))[1].block_ids[:2] == (0, 1)


def test_a_twin_takes_the_place_of_an_evicted_block(manager):
    first, second = (start(manager, prompt(1, 8))[0] for _ in range(2))
    manager.commit(first, 8)
    manager.commit(second, 8)
    manager.release(first)
    serve(manager, prompt(2, 24))
    manager.release(second)
    assert start(manager, prompt(1, 9))[1].block_ids[:2] == (2, 3)


def test_tails_are_evicted_first_and_the_lookup_says_so(manager):
    serve(manager, prompt(1, 17))
    serve(manager, prompt(2, 24))
    assert serve(manager, prompt(1, 17)) == Lookup(device_tokens=8, stop=StopReason.EVICTED)


def test_a_refused_allocation_changes_nothing(manager):
    serve(manager, prompt(1, 9))
    holder, _ = start(manager, prompt(2, 20))
    before = manager.usage(), manager.stats()
    lease, allocation = start(manager, prompt(1, 13))
    assert allocation is None
    manager.release(lease)
    assert (manager.usage(), manager.stats()) == before
    manager.release(holder)
    assert serve(manager, prompt(1, 13)).cached_tokens == 8


def test_totals(manager):
    for length in (9, 9, 13):
        serve(manager, prompt(1, length))
    stats = manager.stats()
    assert (stats.lookups, stats.prompt_tokens, stats.device_tokens) == (3, 31, 16)
    assert {reason: n for reason, n in stats.stops.items() if n} == dict(never_seen=2, last_token=1)
    assert stats.hit_token_ratio == 16 / 31


def test_ranks_agree_on_the_shortest_match():
    ranks = [CacheManager(8, 4), CacheManager(8, 4)]
    serve(ranks[0], prompt(1, 13))
    serve(ranks[1], prompt(1, 5))
    leases = [rank.match(prompt(1, 14)) for rank in ranks]
    shortest = min(lease.cached_tokens for lease in leases)
    assert [rank.cut(lease, shortest) for rank, lease in zip(ranks, leases, strict=True)] == [
        Lookup(device_tokens=4, stop=StopReason.CUT),
        Lookup(device_tokens=4, stop=StopReason.NEVER_SEEN),
    ]
    assert ranks[0].usage().held == 1


def test_a_cut_after_allocation_gives_blocks_that_may_be_written(manager):
    serve(manager, prompt(1, 13))
    lease, _ = start(manager, prompt(1, 14))
    manager.cut(lease, 6)
    allocation = manager.allocate(lease, 14)
    assert (allocation.block_ids, allocation.copies) == ((0, 3, 4, 5), ((1, 3),))
    assert manager.allocate(lease, 14).copies == ()
    assert (manager.stats().lookups, manager.stats().device_tokens) == (2, 6)


def test_reset_spares_running_sequences_but_publishes_nothing_of_theirs(manager):
    serve(manager, prompt(1, 9))
    running, _ = start(manager, prompt(1, 13))
    waiting = manager.match(prompt(1, 9))
    manager.reset("")
    manager.commit(running, 13)
    assert waiting.cached_tokens == 0
    manager.release(running)
    manager.release(waiting)
    assert manager.usage().free == 8
    assert serve(manager, prompt(1, 13)).cached_tokens == 0
    assert serve(manager, prompt(1, 13)).cached_tokens == 12


def test_without_prefix_caching_nothing_is_kept():
    manager = CacheManager(8, 4, enable_prefix_caching=False)
    serve(manager, prompt(1, 9))
    assert serve(manager, prompt(1, 9)) == Lookup(stop=StopReason.DISABLED)
    assert manager.usage().free == 8


@pytest.mark.parametrize("collection", [list, dict.fromkeys])
def test_a_policy_of_ones_own(collection):
    class MostRecent(LruPolicy):
        def evict(self, count):
            keys = super().evict(len(self._nodes))[::-1]
            self.add(keys[count:])
            return collection(keys[:count])

    manager = CacheManager(3, 4, eviction=MostRecent)
    for name in range(4):
        serve(manager, prompt(name, 4))
    assert [manager.match(prompt(name, 5)).cached_tokens for name in range(4)] == [4, 4, 0, 4]


@pytest.mark.parametrize("fault", ["held", "unknown", "twice", "too few", "no key"])
def test_a_faulty_policy_cannot_give_away_a_held_block(fault):
    class Faulty(LruPolicy):
        def remove(self, keys):
            held.extend(keys)
            super().remove(keys)

        def evict(self, count):
            first = next(iter(self._nodes))
            wrong = {"held": held[:1], "unknown": [bytes(32)], "twice": [first], "too few": []}
            return [first, *wrong.get(fault, [b"short"])]

    held, manager = [], CacheManager(4, 4, eviction=Faulty)
    for name in range(3):
        serve(manager, prompt(name, 4))
    manager.match(prompt(0, 5))
    before = manager.usage()
    with pytest.raises(RuntimeError, match=r"Faulty\.evict\(2\) must return"):
        manager.allocate(manager.match(prompt(9, 12)), 12)
    assert manager.usage() == before


@pytest.mark.parametrize("after_its_work", [False, True])
@pytest.mark.parametrize("method", ["record", "add", "remove", "evict"])
def test_a_policy_that_raises_stops_the_manager(method, after_its_work):
    def failing(self, argument):
        if after_its_work or not armed:
            result = getattr(LruPolicy, method)(self, argument)
        if armed:
            raise ValueError(armed.pop())
        return result

    armed = []
    manager = CacheManager(4, 16, eviction=type("Faulty", (LruPolicy,), {method: failing}))
    serve(manager, prompt(0, 17))
    (first, _), (_, kept) = start(manager, prompt(0, 17)), start(manager, prompt(0, 17))
    armed.append("once")
    with pytest.raises(ValueError, match="once"):
        manager.release(first)
        serve(manager, prompt(1, 16))
        manager.release(manager.match(prompt(1, 17)))
        serve(manager, prompt(2, 32))
    manager.release(first)
    with pytest.raises(RuntimeError, match=r"ValueError\('once'\) from Faulty stopped an earlier"):
        start(manager, prompt(5, 17))
    assert manager.usage().held >= len(kept.block_ids)


def test_misuse_is_refused_and_loses_nothing(manager):
    lease = manager.match(prompt(1, 6))
    with pytest.raises(ValueError, match="room is allocated for 0 tokens"):
        manager.commit(lease, 4)
    manager.allocate(lease, 6)
    with pytest.raises(ValueError, match="append generated tokens"):
        manager.commit(lease, 8)
    with pytest.raises(ValueError, match="another manager"):
        CacheManager(8, 4).release(lease)
    manager.commit(lease, 6)
    with pytest.raises(ValueError, match="after its first commit"):
        manager.cut(lease, 0)
    manager.release(lease)
    with pytest.raises(ValueError, match="already released"):
        manager.release(lease)
    assert manager.usage() == Usage(capacity=8, free=7, cached=1, held=0)


@pytest.mark.parametrize(
    "options",
    [
        {"num_blocks": 0},
        {"block_size": 1.5},
        {"eviction": "fifo"},
        {"eviction": ["lru"]},
        {"identity": None},
        {"tiers": "/a/folder"},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        CacheManager(**{"num_blocks": 4, "block_size": 4} | options)


def test_the_ledger_refuses_blocks_that_it_lacks():
    ledger = CacheManager(4, 4)._pools["model"].device.ledger
    for call, block in product(
        (ledger.hold, ledger.gain, ledger.unpublish, ledger.index.keys_of), (-1, 4)
    ):
        with pytest.raises(IndexError):
            call([block])
    with pytest.raises(IndexError):
        TailMoves().add([], (0, 0), (0, 1))
    with pytest.raises(ValueError, match="has 4 blocks to give, not 5"):
        ledger.take(5)
    assert ledger.take(4) == ([0, 1, 2, 3], [])
    with pytest.raises(ValueError, match="block ids have 32 bits"):
        CacheManager(1 << 31, 4, eviction=lambda _: LruPolicy(1))
