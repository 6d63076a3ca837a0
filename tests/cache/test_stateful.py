"""Any order of calls keeps the books balanced and every sequence's contents right."""

import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from fd_ops.cache import DiskStore, Image, Retention

from .engine import Engine, hybrid_layout, mixed_layout, motley_layout, small_layout
from .follower import Follower

LAYOUTS = {
    "dense": small_layout(9),
    "drafts": small_layout(9, num_draft_layers=1, draft_block_ratio=0.8),
    "window": mixed_layout(full=12, window=7),
    "window and drafts": mixed_layout(full=9, window=9, draft=7),
    "states": hybrid_layout(full=12, state=5),
    "shared states": hybrid_layout().fit(8000),
    "shared window": mixed_layout().fit(16_000),
    "everything": motley_layout().fit(30_000),
}
HINTS = [None, None, Retention(priority=1), Retention(seconds=9), Retention(cache=False)]
NUMBERS = st.integers(0, 1000)


def random_prompt(rng):
    """Few enough choices that prompts often share a beginning."""
    tokens = [piece for _ in range(rng.randint(1, 4)) for piece in [int(rng.random() < 0.2)] * 5]
    images = [Image(2, 3, "a"), Image(6, 7, rng.choice("aab")), Image(12, 6, "c")]
    return tokens, [image for image in images if image.end <= len(tokens)]


class Machine(RuleBasedStateMachine):
    def __init__(self, device, eviction, layout, disk):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        stores = [DiskStore(self.folder.name, 1 << 14)] if disk else []
        self.follower, self.disk, self.now = Follower(), disk, 0
        self.engine = Engine(
            LAYOUTS[layout],
            device,
            tiers={"num_host_blocks": 5, "stores": stores},
            eviction=eviction,
            disable_chunked_mm_input=True,
            batches=disk,
            clock=lambda: self.now,
            events=self.follower.feed,
        )
        self.manager = self.engine.manager
        self.live, self.batch = [], None

    def pick(self, number):
        return self.live[number % len(self.live)] if self.live else None

    def step_end(self, request, count):
        limit = min(request.lease.computed_tokens + count, len(request.tokens))
        return max(request.lease.step_end(limit), request.lease.computed_tokens + 1)

    @rule(seed=NUMBERS, salt=st.sampled_from([None, None, "tenant"]), hint=st.sampled_from(HINTS))
    def admit(self, seed, salt, hint):
        if len(self.live) < 3:
            prompt = random_prompt(random.Random(seed))
            self.live.append(self.engine.match(*prompt, salt, retention=hint))

    @rule()
    def purge(self):
        self.manager.purge("tenant")
        self.follower.catch_up()
        assert all(scope[0] is None for *_, scope in self.follower.blocks.values())
        for request in self.live:
            if request.seed[1] and request.allocation is None and not request.committed:
                assert not request.lease.cached_tokens

    @rule(seed=NUMBERS)
    def serve(self, seed):
        tokens, images = random_prompt(random.Random(seed))
        self.engine.tiers.flush()  # or a save could end between the peek and the match
        expected = self.manager.peek(tokens, images=images)
        self.check_prediction(tokens, images, None, expected)
        self.now += 1
        self.live.append(self.engine.match(tokens, images, retention=HINTS[seed % len(HINTS)]))
        assert self.live[-1].lease.lookup == expected
        for _ in range(seed % 6 + 1):
            self.compute(-1, 100)
        self.abort(-1)

    def check_prediction(self, tokens, images, salt, lookup):
        self.follower.catch_up()
        without_drafts, with_drafts = self.follower.predict(
            self.engine.layout, tokens, images, salt
        )
        if self.disk:  # stores have no events
            assert lookup.cached_tokens >= with_drafts
        else:
            assert lookup.cached_tokens in (without_drafts, with_drafts)

    @invariant()
    def a_follower_of_the_events_agrees_with_peek(self):
        self.follower.catch_up()
        for request in self.live[-1:]:
            tokens, images, salt = [*request.tokens, 0], request.images, request.seed[1]
            if not self.disk:  # a store would take the question for a use
                lookup = self.manager.peek(tokens, images=images, cache_salt=salt)
                self.check_prediction(tokens, images, salt, lookup)
        assert self.follower.blocks.keys() == {
            (group, tier, key)
            for group, pool in self.manager._pools.items()
            for tier in ("device", "host")
            for key in getattr(pool, tier).index.as_dict()
        }

    @rule(number=NUMBERS)
    def fork(self, number):
        request = self.pick(number)
        if request and request.committed and len(self.live) < 4:
            self.live.append(self.engine.fork(request))

    @rule(number=NUMBERS, extra=st.integers(0, 6))
    def allocate(self, number, extra):
        if request := self.pick(number):
            self.engine.allocate(request, max(1, request.computed + extra))

    @rule(seed=NUMBERS, calls=st.integers(0, 7))
    def fail_and_retry(self, seed, calls):
        self.live.append(self.engine.match(*random_prompt(random.Random(seed))))
        self.engine.allocate_with_error(self.live[-1], calls)
        self.compute(-1, 100)
        self.abort(-1)

    @rule(number=NUMBERS, count=st.integers(1, 20))
    def compute(self, number, count):
        request = self.pick(number)
        if not request:
            return
        if request.computed == len(request.tokens):
            self.engine.append(request, [count % 2])
        if self.engine.allocate(request, end := self.step_end(request, count)):
            self.engine.forward(request, end)

    @rule(steps=st.integers(1, 9))
    def decode_together(self, steps):
        ready = [r for r in self.live if r.committed and r.computed == len(r.tokens)]
        for step in range(steps):
            tokens = {request.lease: step % 2 for request in ready}
            self.batch, starved = self.manager.advance(tokens, reuse=self.batch)
            for request in ready:
                request.tokens.append(step % 2)
                request.allocation = None
            ready = [request for request in ready if request.lease not in starved]
            self.engine.write_batch(ready, self.batch)
        for request in ready:
            self.manager.commit(request.lease, request.computed)

    @rule(number=NUMBERS, tokens=st.integers(0, 12))
    def cut(self, number, tokens):
        request = self.pick(number)
        if request and not request.committed and tokens < request.lease.cached_tokens:
            assert self.manager.cut(request.lease, tokens).cached_tokens <= tokens
            request.allocation, request.computed = None, 0

    @rule(number=NUMBERS)
    def abort(self, number):
        if request := self.pick(number):
            self.manager.release(request.lease)
            self.live.remove(request)

    @rule(count=st.integers(1, 9))
    def evict(self, count):
        lease = self.manager.match([7])
        groups = [group.name for group in self.engine.layout.groups if not group.rule.optional]
        available = min(self.manager.usage(group=group).available for group in groups)
        self.manager.allocate(lease, 4 * min(count, available or 1))
        self.manager.release(lease)

    @rule(number=NUMBERS)
    def damage(self, number):
        self.engine.tiers.flush()
        if paths := sorted(Path(self.folder.name).rglob("*.kv")):
            paths[number % len(paths)].write_bytes(b"damaged")

    @rule(identity=st.sampled_from(["weights", "new weights"]), really=st.integers(0, 3))
    def reset(self, identity, really):
        if really == 3:
            self.engine.identity = identity
            self.manager.reset(identity)
            for request in self.live:
                if request.allocation is None and not request.committed:
                    request.seed = (identity, request.seed[1])

    @invariant()
    def the_books_balance(self):
        for tier in ("device", "host"):
            pools = [getattr(tiered, tier) for tiered in self.manager._pools.values()]
            slabs = []
            for pool in pools:
                usage, index = pool.usage(), pool.index.as_dict()
                held = [block for block in range(pool.capacity) if pool.ledger.references(block)]
                cached = [block for block in index.values() if not pool.ledger.references(block)]
                assert (usage.cached, usage.held) == (len(set(cached)), len(held))
                assert pool.index.find_each(list(index)) == list(index.values())
                if self.engine.layout.shared:
                    unheld = pool.lightest(pool.capacity)
                    owned = unheld + list({block // pool.pages for block in held})
                    assert {block // pool.pages for block in cached} <= set(owned)
                    assert usage.capacity == len(owned) * pool.pages
                    assert pool.num_unheld == len(unheld)
                    slabs += owned
                else:
                    assert usage.capacity == pool.capacity
            assert len(set(slabs)) == len(slabs)

    @invariant()
    def blocks_to_be_written_are_private(self):
        for request in self.live:
            for group, table in (
                request.allocation.block_tables.items() if request.allocation else ()
            ):
                pool = self.manager._pools[group].device
                stateful = self.engine.layout.group(group).rule.stateful
                if stateful and request.lease.computed_tokens % 4 == 0 and request.committed:
                    continue  # it may have become a checkpoint
                for block in table if stateful else table[request.computed // 4 :]:
                    assert pool.ledger.references(block) == 1 and not pool.index.keys_of([block])

    def teardown(self):
        with self.folder, self.engine:
            for request in self.live:
                self.manager.release(request.lease)
            for group, pool in product(self.engine.layout.groups, ("device", "host")):
                assert self.manager.usage(pool, group=group.name).held == 0
            for tiered in self.manager._pools.values():
                assert not tiered.device.ledger.awaited()


@pytest.mark.parametrize("examples", [6, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("eviction", "layout", "disk"),
    [
        ("lru", "dense", False),
        ("adaptive", "dense", True),
        ("adaptive", "drafts", False),
        ("lru", "drafts", True),
        ("adaptive", "window", False),
        ("lru", "window and drafts", True),
        ("lru", "states", False),
        ("adaptive", "shared states", True),
        ("lru", "shared window", False),
        ("adaptive", "everything", False),
        ("lru", "everything", True),
    ],
)
def test_any_order_of_calls(device, eviction, layout, disk, examples):
    options = settings(
        max_examples=examples,
        stateful_step_count=80,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # shrinking a failure takes many minutes
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(lambda: Machine(device, eviction, layout, disk), settings=options)


def test_several_threads(device, tmp_path):
    tiers = {"num_host_blocks": 6, "stores": [DiskStore(tmp_path, 1 << 20)]}
    options = dict(tiers=tiers, eviction="adaptive", disable_chunked_mm_input=True)

    def work(seed):
        rng = random.Random(seed)
        for _ in range(60):
            engine.run(*random_prompt(rng), salt=rng.choice("abc"))

    interval = sys.getswitchinterval()
    with Engine(small_layout(24), device, **options) as engine, ThreadPoolExecutor(4) as threads:
        sys.setswitchinterval(1e-5)
        try:
            list(threads.map(work, range(4)))
        finally:
            sys.setswitchinterval(interval)
        stats = engine.manager.stats()
        assert stats.lookups == 240
        assert min(stats.device_tokens, stats.host_tokens, stats.disk_tokens) > 0
        assert engine.manager.usage().held == engine.manager.usage("host").held == 0
