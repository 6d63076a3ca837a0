"""Any order of calls keeps the books balanced and every sequence's contents right."""

import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from fd_ops.cache import DiskStore, Image

from .engine import Engine, mixed_layout, small_layout

LAYOUTS = {
    "dense": small_layout(9),
    "drafts": small_layout(9, num_draft_layers=1, draft_block_ratio=0.8),
    "window": mixed_layout(full=12, window=7),
    "window and drafts": mixed_layout(full=9, window=9, draft=7),
}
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
        self.engine = Engine(
            LAYOUTS[layout],
            device,
            tiers={"num_host_blocks": 5, "stores": stores},
            eviction=eviction,
            disable_chunked_mm_input=True,
        )
        self.manager = self.engine.manager
        self.live = []

    def pick(self, number):
        return self.live[number % len(self.live)] if self.live else None

    def step_end(self, request, count):
        return min(max(request.computed, request.lease.cached_tokens) + count, len(request.tokens))

    @rule(seed=NUMBERS, salt=st.sampled_from([None, None, "tenant"]))
    def admit(self, seed, salt):
        if len(self.live) < 3:
            self.live.append(self.engine.match(*random_prompt(random.Random(seed)), salt))

    @rule(seed=NUMBERS)
    def serve(self, seed):
        self.live.append(self.engine.match(*random_prompt(random.Random(seed))))
        self.compute(-1, 100)
        self.abort(-1)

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
        if request and self.engine.allocate(request, self.step_end(request, count)):
            self.engine.forward(request, self.step_end(request, count))
            request.committed = True
            if request.computed == len(request.tokens):
                request.tokens.append(0)
                self.manager.append(request.lease, [0])

    @rule(number=NUMBERS, tokens=st.integers(0, 12))
    def cut(self, number, tokens):
        request = self.pick(number)
        if request and not hasattr(request, "committed") and tokens < request.lease.cached_tokens:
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
                if request.allocation is None:
                    request.seed = (identity, request.seed[1])

    @invariant()
    def the_books_balance(self):
        for tiered in self.manager._pools.values():
            for pool in (tiered.device, tiered.host):
                usage, blocks = pool.usage(), range(pool.capacity)
                held = [block for block in blocks if pool.references(block)]
                cached = [block for block in pool.index.values() if not pool.references(block)]
                assert sorted(pool._free + cached + held) == list(blocks)
                assert (usage.free, usage.cached, usage.held) == tuple(
                    map(len, (pool._free, cached, held))
                )

    @invariant()
    def blocks_to_be_written_are_private(self):
        for request in self.live:
            for group, table in (
                request.allocation.block_tables.items() if request.allocation else ()
            ):
                pool = self.manager._pools[group].device
                for block in table[request.computed // 4 :]:
                    assert pool.references(block) == 1 and block not in pool.index.values()

    def teardown(self):
        with self.folder, self.engine:
            for request in self.live:
                self.manager.release(request.lease)
            for group, pool in product(self.engine.layout.groups, ("device", "host")):
                assert self.manager.usage(pool, group=group.name).held == 0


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
    ],
)
def test_any_order_of_calls(device, eviction, layout, disk, examples):
    options = settings(
        max_examples=examples,
        stateful_step_count=80,
        deadline=None,
        derandomize=True,
        database=None,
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
