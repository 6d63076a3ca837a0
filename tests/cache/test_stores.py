"""Stores that hang, lag or lose blocks cost hits, and nothing else."""

import itertools
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from fd_ops.cache import CacheLayout, CacheTiers, DiskStore, KVCache, Lookup, StopReason
from fd_ops.cache.tiers import host_memory, saver
from tests.transfer.helpers import eventually

from .engine import Engine, mixed_layout, prompt, serve, small_layout, state_group
from .tier_setups import LAYOUTS, MemoryStore, StallingStore, held, stored

WINDOW = mixed_layout().group("window")
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@every_layout
def test_no_store_is_called_while_the_manager_is_locked(layout):
    class Asking(MemoryStore):
        def contains(self, keys):
            engine.manager.stats()
            return super().contains(keys)

        def get(self, keys, buffers):
            engine.manager.stats()
            return super().get(keys, buffers)

    store = Asking()
    store.blocks = stored(layout, MemoryStore(), prompt(1, 13), prompt(1, 21)).blocks
    with Engine(layout, tiers={"stores": [store]}) as engine:
        request = engine.match(prompt(1, 22))
        assert request.lease.cached_tokens == 20
        assert engine.manager.cut(request.lease, 12).remote_tokens == 12
        engine.finish(request)
        assert (request.lease.cached_tokens, engine.manager.stats().load_errors) == (12, 0)


@every_layout
@pytest.mark.parametrize("method", ["contains", "get"])
def test_a_call_that_waits_for_a_store_holds_up_no_other(layout, method):
    store = stored(layout, StallingStore(), prompt(1, 13))
    tiers = {"stores": [store], "store_timeout": 60}
    with Engine(layout, tiers=tiers) as engine, ThreadPoolExecutor(1) as thread:
        decoding = engine.match(prompt(2, 5))
        engine.compute(decoding)
        engine.tiers.flush()
        store.stall(method)
        waiting = thread.submit(engine.run, prompt(1, 13))
        assert store.entered.wait(10)
        engine.answer(decoding, prompt(3, 6))
        engine.manager.release(decoding.lease)
        assert not waiting.done()
        store.resume()
        assert waiting.result().remote_tokens == 12


@every_layout
@pytest.mark.parametrize("call", ["release", "cut", "reset"])
def test_a_lease_may_be_ended_in_the_middle_of_its_load(layout, call):
    store = stored(layout, StallingStore(), prompt(1, 13))
    with Engine(layout, tiers={"stores": [store]}) as engine, ThreadPoolExecutor(1) as thread:
        manager, lease = engine.manager, engine.match(prompt(1, 13)).lease
        store.stall("get")
        loading = thread.submit(manager.allocate, lease, 13)
        assert store.entered.wait(10)
        arguments = {"release": [lease], "cut": [lease, 0], "reset": ["weights"]}
        getattr(manager, call)(*arguments[call])
        other = engine.match(prompt(2, 9))
        engine.compute(other)
        store.resume()
        if call == "release":
            assert "already released" in str(loading.exception())
        else:
            assert loading.result() and lease.cached_tokens == 0
            manager.release(lease)
        engine.answer(other, [1, 2])  # its blocks are intact
        manager.release(other.lease)
        assert not held(engine)


@every_layout
@pytest.mark.parametrize("method", ["contains", "get"])
@pytest.mark.parametrize("ever_returns", [True, False])
def test_a_store_that_hangs_is_set_aside_and_comes_back(layout, method, ever_returns, caplog):
    store = stored(layout, StallingStore(), prompt(1, 13), prompt(2, 13))
    with Engine(layout, tiers={"stores": [store], "store_timeout": 0.3}) as engine:
        store.stall(method)
        running = engine.match(prompt(1, 13))
        engine.compute(running)
        assert running.lease.cached_tokens == 0
        assert engine.manager.stats().load_errors == 1
        assert "reads from stores[0] (StallingStore) are set aside" in caplog.text
        store.resume() if ever_returns else store.stall()
        eventually(lambda: engine.manager.peek(prompt(2, 13)).remote_tokens == 12)
        engine.answer(running, [1, 2])  # the late read has reached none of its blocks
        engine.manager.release(running.lease)
        assert engine.run(prompt(2, 13)).remote_tokens == 12


def test_reads_that_end_late_spoil_no_later_load():
    class Scribbling(StallingStore):
        def get(self, keys, buffers):
            if self.stalled:
                lent.extend(buffers)
            count = super().get(keys, buffers)
            for buffer in lent:
                buffer[:] = 0x5A
            return count

    layout, lent = small_layout(4), []
    store = stored(layout, Scribbling(), *(prompt(name, 13) for name in range(6)))
    with Engine(layout, tiers={"stores": [store], "store_timeout": 0.3}) as engine:
        for name in (0, 2, 4):  # until no pinned memory is left to lend
            store.stall("get")
            assert engine.run(prompt(name, 13)).cached_tokens == 0
            store.stall()
            eventually(lambda: not engine.tiers._stores.reads[0].set_aside)
            assert engine.run(prompt(name + 1, 13)).remote_tokens == 12


def test_a_store_that_is_set_aside_is_not_asked_and_the_next_one_serves():
    layout, hung = small_layout(4), StallingStore()
    stores = [hung, stored(layout, MemoryStore(), *(prompt(name, 9) for name in range(5)))]
    with Engine(layout, tiers={"stores": stores, "store_timeout": 0.3}) as engine:
        hung.stall("contains", "get", "put")
        assert [engine.run(prompt(name, 9)).remote_tokens for name in range(5)] == [8] * 5
        assert engine.manager.stats().load_errors == 1


def test_a_hung_writer_costs_the_other_stores_nothing(tmp_path):
    hung, disk = StallingStore(), DiskStore(tmp_path, 1 << 20)
    hung.stall("put")
    with Engine(small_layout(4), tiers={"stores": [hung, disk], "store_timeout": 1}) as engine:
        for name in range(10):
            engine.run(prompt(name, 5))
    assert len(list(tmp_path.rglob("*.kv"))) == engine.manager.stats().save_errors == 10


def test_a_late_write_stores_the_right_bytes_and_saving_goes_on(monkeypatch):
    monkeypatch.setattr(host_memory, "_QUEUE_BLOCKS", 4)
    layout, store = small_layout(4), StallingStore()
    store.stall("put")
    late = store._resumed
    with Engine(layout, tiers={"stores": [store], "store_timeout": 0.3}) as engine:
        engine.run(prompt(1, 5))
        engine.tiers.flush()
        store.stall()
        names = iter(range(2, 10_000))
        eventually(lambda: engine.run(prompt(next(names), 13)) and len(store.blocks) > 12)
    count = len(store.blocks)
    late.set()
    eventually(lambda: len(store.blocks) == count + 1)
    with Engine(layout, tiers={"stores": [store]}) as engine:
        assert engine.run(prompt(1, 5)).remote_tokens == 4


@pytest.mark.parametrize(("method", "direction"), [("put", "writes"), ("get", "reads")])
def test_a_store_that_hangs_in_one_method_is_in_doubt_until_that_answers(method, direction, caplog):
    layout, names = small_layout(4), itertools.count()
    store = stored(layout, StallingStore(), prompt(-1, 13))
    with Engine(layout, tiers={"stores": [store], "store_timeout": 0.5}) as engine:
        (line,) = getattr(engine.tiers._stores, direction)

        def use():
            engine.run(prompt(next(names), 16))
            engine.run(prompt(-1, 13))
            engine.tiers.flush()

        store.stall(method)
        for _ in range(2):
            use()
            eventually(lambda: not line.set_aside)
            assert line.in_doubt
        assert caplog.text.count(f"{line.name} are set aside: no answer") == 1
        store.stall()
        eventually(lambda: use() or not line.in_doubt)


def test_offers_are_forgotten_with_their_uses():
    with Engine(small_layout(16), tiers={"stores": [MemoryStore()]}) as engine:
        assert [engine.run(prompt(1, 41)).cached_tokens for _ in range(2)] == [0, 40]
        engine.tiers.flush()
        assert not engine.tiers._movers["model"]._savers[0]._offered


def test_the_queue_of_a_stuck_store_is_bounded(monkeypatch):
    monkeypatch.setattr(host_memory, "_QUEUE_BLOCKS", 8)
    monkeypatch.setattr(saver, "_PATIENCE_S", 0.01)
    monkeypatch.setattr(saver, "_MAX_USES", 16)
    store = StallingStore()
    store.stall("put")
    with Engine(small_layout(4), tiers={"stores": [store], "store_timeout": 60}) as engine:
        serve(engine.manager, prompt(0, 4))
        assert store.entered.wait(10)
        for name in range(1, 100):
            serve(engine.manager, prompt(name, 16))
        (queue,) = engine.tiers._movers["model"]._savers
        assert (len(queue._waiting), len(queue._taken), len(queue._used)) == (4, 8, 16)
        store.resume()
    assert (len(store.blocks), engine.manager.stats().save_errors) == (12, 397 - 12)


def test_a_quick_store_misses_nothing_when_the_cache_turns_over(monkeypatch):
    monkeypatch.setattr(host_memory, "_QUEUE_BLOCKS", 2)
    store, put = MemoryStore(), MemoryStore.put
    store.put = lambda *arguments: (time.sleep(0.002), put(store, *arguments))
    with Engine(small_layout(8), tiers={"stores": [store]}) as engine:
        hits = [engine.run(prompt(name % 5, 31)).cached_tokens for name in range(10)]
    assert hits == [0] * 5 + [28] * 5
    assert engine.manager.stats().save_errors == 0


class SlowStore(MemoryStore):
    def __init__(self, *delays):
        super().__init__()
        self.delays = itertools.chain(delays, itertools.repeat(delays[-1]))

    def put(self, keys, buffers):
        time.sleep(next(self.delays))
        super().put(keys, buffers)


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
@pytest.mark.parametrize("host", [0, 4])
def test_sequences_that_grow_side_by_side_lose_no_save(monkeypatch, eviction, host):
    monkeypatch.setattr(host_memory, "_QUEUE_BLOCKS", 2)
    store = SlowStore(0.01)
    tiers = {"stores": [store], "num_host_blocks": host}
    with Engine(small_layout(12), tiers=tiers, eviction=eviction) as engine:
        for wave in range(3):
            requests = [engine.match(prompt(3 * wave + name, 3)) for name in range(3)]
            for token, request in itertools.product(range(13), requests):
                engine.answer(request, [token])
            for request in requests:
                engine.manager.release(request.lease)
        assert not held(engine)
    assert (len(store.blocks), engine.manager.stats().save_errors) == (36, 0)
    with Engine(small_layout(12), tiers={"stores": [store]}) as engine:
        for name in range(9):
            assert engine.run([*prompt(name, 3), *range(14)]).remote_tokens == 16


def test_a_write_that_stalls_for_a_while_costs_no_save(monkeypatch):
    monkeypatch.setattr(saver, "_BATCH", 1)
    store = SlowStore(1.2, 0)
    with Engine(small_layout(4), tiers={"stores": [store], "store_timeout": 1}) as engine:
        engine.run(prompt(1, 16))
    assert (len(store.blocks), engine.manager.stats().save_errors) == (4, 0)


def test_a_lookup_does_not_wait_for_a_store_whose_blocks_another_has(monkeypatch):
    monkeypatch.setattr(saver.Saver, "await_saves", lambda *_: pytest.fail("it waited"))
    stuck = StallingStore()
    stuck.stall("put")
    stores = [stuck, stored(small_layout(4), MemoryStore(), prompt(2, 16))]
    with Engine(small_layout(4), tiers={"stores": stores, "store_timeout": 60}) as engine:
        engine.run(prompt(1, 9))
        eventually(lambda: len(stores[1].blocks) == 6)
        engine.run(prompt(2, 16))
        assert engine.manager.peek(prompt(1, 9)).remote_tokens == 8
        stuck.resume()


@pytest.mark.parametrize("group", ["window", "state"])
def test_a_hit_counts_under_its_tier_if_no_group_keeps_every_block(group):
    layout = CacheLayout.from_groups(
        [state_group([0], 6, 8)] if group == "state" else [replace(WINDOW, layers=[0])]
    )
    store = stored(layout, MemoryStore(), prompt(1, 25))
    with Engine(layout, tiers={"stores": [store]}) as engine:
        hit = Lookup(remote_tokens=24, stop=StopReason.LAST_TOKEN)
        assert engine.manager.peek(prompt(1, 25)) == engine.run(prompt(1, 25)) == hit
        assert engine.run(prompt(1, 25)).device_tokens == 24


@every_layout
@pytest.mark.parametrize("fault", ["damaged", "raising"])
def test_a_bad_block_is_taken_from_the_next_store(layout, fault, tmp_path):
    def fail(*arguments):
        raise OSError("injected")

    first, second = (stored(layout, DiskStore(tmp_path / n, 1 << 20), prompt(1, 13)) for n in "ab")
    if fault == "raising":
        first.get = fail
    else:
        for path in (tmp_path / "a").rglob("*.kv"):
            path.write_text("x")
    with Engine(layout, tiers={"stores": [first, second]}) as engine:
        assert engine.run(prompt(1, 13)) == Lookup(disk_tokens=12, stop=StopReason.LAST_TOKEN)
        assert engine.manager.stats().load_errors == len(layout.groups)


@every_layout
def test_a_block_in_use_that_a_store_lacks_is_saved_again(layout, tmp_path):
    with Engine(layout, tiers={"stores": [DiskStore(tmp_path / "d", 1 << 20)]}) as engine:
        engine.run(prompt(1, 13))
        engine.tiers.flush()
        shutil.rmtree(tmp_path / "d")
        assert engine.run(prompt(1, 13)).device_tokens == 12
    with Engine(layout, tiers={"stores": [DiskStore(tmp_path / "d", 1 << 20)]}) as engine:
        assert engine.run(prompt(1, 13)).disk_tokens == 12


def test_a_block_that_was_overwritten_is_not_saved_again():
    layout, store = small_layout(4), StallingStore()
    with Engine(layout, tiers={"stores": [store]}) as engine:
        engine.run(prompt(1, 13))
        engine.tiers.flush()
        store.blocks.clear()
        other = engine.match(prompt(2, 16))
        store.stall("contains")
        engine.run(prompt(1, 13))
        assert store.entered.wait(10)
        engine.finish(other)
        store.resume()
    assert len(store.blocks) == 4


def test_closing_waits_as_long_as_a_store_takes_blocks(monkeypatch):
    monkeypatch.setattr(saver, "_BATCH", 1)
    monkeypatch.setattr(saver, "_CLOSING_S", 1)
    assert len(stored(small_layout(32), SlowStore(0.05), prompt(1, 128)).blocks) == 32


def test_closing_has_a_time_limit(caplog, monkeypatch):
    monkeypatch.setattr(saver, "_CLOSING_S", 0.1)
    store = StallingStore()
    engine = Engine(small_layout(4), tiers={"stores": [store], "store_timeout": 0.5})
    store.stall("put", "close")
    engine.run(prompt(1, 13))
    engine.tiers.close()
    assert "StallingStore did not close within 0.5 s" in caplog.text
    eventually(lambda: engine.manager.stats().save_errors == 3)


def test_closed_tiers_leave_no_threads():
    before = set(threading.enumerate())
    with Engine(small_layout(4), tiers={"stores": [MemoryStore()]}) as engine:
        for name in (1, 2, 1):
            engine.run(prompt(name, 13))
    eventually(lambda: set(threading.enumerate()) <= before)


EXITS_UNCLOSED = """
import sys, time
from fd_ops.cache import DiskStore
from tests.cache.engine import Engine, prompt, small_layout
from tests.cache.tier_setups import StallingStore

class Slow(DiskStore):
    def put(self, *arguments):
        time.sleep(0.2)
        super().put(*arguments)

hung = StallingStore()
hung.stall("put")
tiers = {"stores": [hung, Slow(sys.argv[1], 1 << 20)], "store_timeout": 2}
Engine(small_layout(4), tiers=tiers).run(prompt(1, 13))
"""


def test_exit_waits_for_a_working_store_but_not_for_a_hung_one(tmp_path):
    command = [sys.executable, "-c", EXITS_UNCLOSED, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=60)
    assert len(list(tmp_path.rglob("*.kv"))) == 3


@pytest.mark.parametrize("value", [0, -1, float("nan"), "5", None, True])
def test_a_bad_time_limit_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="store_timeout must be"):
        CacheTiers(KVCache(small_layout(4), framework="numpy"), store_timeout=value)
