import itertools
import tracemalloc
from hashlib import sha256

import numpy as np
import pytest

from fd_ops.cache import CacheManager
from fd_ops.cache.manager.eviction import history
from fd_ops.cache.manager.eviction.adaptive import AdaptivePolicy
from fd_ops.cache.manager.eviction.ticker import Ticker
from fd_ops.cache.manager.mover import Tiers

from .traffic import agents, blocks_of, chat, documents, hit_ratio

# The prompts, and the blocks that are in use at any one time.
TRAFFIC = {
    "chat": (lambda: chat(1500), 60 * 13),
    "zipf": (lambda: documents(1500), 300 * 14),
    "shifting": (lambda: documents(1500, 60, skew=0.0, phases=4), 60 * 14),
}


def gain(prompts, num_blocks, **options):
    prompts = list(prompts)
    adaptive = hit_ratio(prompts, num_blocks, "adaptive", **options)
    return adaptive / hit_ratio(prompts, num_blocks, "lru", **options)


@pytest.mark.parametrize("share", [0.1, 0.5])
@pytest.mark.parametrize("name", TRAFFIC)
def test_adaptive_keeps_up_with_lru(name, share):
    generate, working_set = TRAFFIC[name]
    assert gain(generate(), int(share * working_set)) >= 0.97


def test_adaptive_keeps_part_of_a_loop_that_is_too_large():
    prompts = [blocks_of(index % 50, 10) for index in range(800)]
    assert hit_ratio(prompts, 250, "lru") == 0
    assert hit_ratio(prompts, 250, "adaptive") > 0.3  # at best 0.41


@pytest.mark.parametrize("host_blocks", [0, 250])
def test_adaptive_is_not_flushed_by_prompts_that_never_return(host_blocks):
    scans = (blocks_of(1000 + index, 30) for index in range(500))
    prompts = [p for pair in zip(documents(500, 30, skew=0.0), scans, strict=True) for p in pair]
    assert gain(prompts, 400 - host_blocks, tiers=Tiers(host_blocks)) > 2


@pytest.mark.parametrize("dropped", [0, 3])
def test_adaptive_keeps_conversations_that_lru_would_evict_just_before_they_return(dropped):
    times, prompts = agents(600, dropped)
    assert gain(prompts, 300, times=times) > 1.5


def test_adaptive_learns_within_a_few_hundred_requests():
    assert gain(chat(400, in_turn=True), 300) > 3


def test_evidence_against_lru_counts_only_where_lru_has_misses():
    policy = AdaptivePolicy(1000, lambda: 0.0)
    for prompt in chat(400, in_turn=True):
        policy.record([sha256(prompt[: end + 1]).digest() for end in range(len(prompt))])
    margin = policy._model.margin  # users return at an age of 60
    assert margin(60, num_blocks=100) < 1.1 < 1.2 < margin(60, num_blocks=100_000)


def test_the_clock_tells_who_is_due_when_the_load_varies():
    """Every user comes back once, after 20 s, which is a varying number of requests."""
    rng = np.random.default_rng(0)
    starts = np.cumsum(rng.exponential(np.resize(np.repeat([0.2, 2], [200, 60]), 500)))
    turns = sorted((start + wait, name) for name, start in enumerate(starts) for wait in (0, 20))
    times, prompts = [time for time, _ in turns], [blocks_of(name, 5) for _, name in turns]
    assert hit_ratio(prompts, 60, "adaptive", times) > 1.1 * hit_ratio(prompts, 60, "adaptive")


def ticks(readings):
    ticker = Ticker(iter(readings).__next__)
    return np.diff([0, *((ticker.tick(), ticker.now)[1] for _ in readings)])


def test_the_clock_has_no_unit_and_no_origin():
    seconds = np.random.default_rng(0).exponential(size=200).cumsum()
    assert ticks(seconds).std() > 0.3
    for readings in (seconds / 1e6, seconds * 1e3 + 1.8e9, seconds - 1e4):
        np.testing.assert_allclose(ticks(readings), ticks(seconds), rtol=1e-6)


@pytest.mark.parametrize(
    "readings",
    [[5.0] * 50, range(50, 0, -1), [*range(25), *range(10**12, 10**12 + 25)], [0, 1e9, *range(48)]],
    ids=["still", "backwards", "jump", "outlier"],
)
def test_every_request_ages_the_cache_a_little_whatever_the_clock_says(readings):
    assert np.all((ticks(readings) >= 0.5) & (ticks(readings) <= 4.5))


def test_a_turn_joins_its_conversation_but_a_branch_does_not():
    rng, past = np.random.default_rng(0), history.History(64)
    system, a, b, c = ([rng.bytes(32) for _ in range(3)] for _ in range(4))

    def run_lengths(*parts):
        keys = [key for part in parts for key in part]
        past.record(keys, past.num_requests)
        return [end - start for start, end in history.stretches(past.runs_of(keys))]

    assert run_lengths(system, a[:1]) == [4]
    assert run_lengths(system, a[:2]) == [5]
    assert run_lengths(system, b) == [3, 3]
    assert run_lengths(system, a) == [3, 3]
    assert run_lengths(system, b[:2], c) == [3, 5]


def test_heads_outlast_their_tails_and_evictions_may_come_singly():
    """With more requests cached than one ranking looks at."""
    rng, twins = np.random.default_rng(0), [AdaptivePolicy(2000, lambda: 0.0) for _ in range(2)]
    prompts = [[rng.bytes(32) for _ in range(4)] for _ in range(500)]
    for policy, keys in itertools.product(twins, prompts):
        policy.record(keys)
        policy.add(keys[2:])  # in two pieces, as the host gets them
        policy.add(keys[:2])
    order = twins[0].evict(2000)
    assert order == [twins[1].evict(1)[0] for _ in range(2000)]
    place = {key: index for index, key in enumerate(order)}
    assert all(sorted(keys, key=place.get) == keys[::-1] for keys in prompts)


def test_adaptive_refuses_keys_that_would_spoil_its_books():
    policy, keys = AdaptivePolicy(3, lambda: 0.0), [bytes([n]) * 32 for n in range(4)]
    policy.add(keys[:2])
    for call, wrong, cause in (
        (policy.add, keys[:1], "has this key already"),
        (policy.add, keys[2:], "no room for 2 keys"),
        (policy.remove, keys[2:], "does not have this key"),
    ):
        with pytest.raises(ValueError, match=cause):
            call(wrong)
    assert policy.evict(2) == [keys[1], keys[0]]


def test_adaptive_forgets_old_traffic_and_stays_within_bounds(monkeypatch):
    monkeypatch.setattr(history, "_MIN_RUNS", 256)
    rng, policy = np.random.default_rng(0), AdaptivePolicy(64, lambda: 0.0)

    def churn(requests):
        for _ in range(requests):
            keys = [rng.bytes(32) for _ in range(16)]
            policy.record(keys)
            policy.add(keys)
            assert policy.evict(16) == keys[::-1]
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        settled = churn(400)
        assert churn(600) - settled < 100_000  # their keys alone would take 600,000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("clock", "error"),
    [(12.5, TypeError), (lambda: None, ValueError), (lambda: float("nan"), ValueError)],
)
def test_a_clock_must_return_seconds(clock, error):
    with pytest.raises(error, match="clock must"):
        CacheManager(4, 16, clock=clock)
