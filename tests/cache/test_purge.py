"""After a purge no tier has a block of that salt, wherever it was when the purge began."""

import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fd_ops.cache import CacheManager, DiskStore, SaltedKey
from fd_ops.cache.manager.pools import tiered_pool

from .engine import Engine, compute, prompt, serve
from .follower import Follower
from .tier_setups import LAYOUTS, MemoryStore, StallingStore, fill_device, held

DENSE, TOKENS = LAYOUTS["dense"], prompt(0, 13)


class PurgingStore(StallingStore):
    def purge(self, salt_id):
        self._enter("purge")
        for key in list(self.blocks):
            if isinstance(key, SaltedKey) and key.salt_id == salt_id:
                self.blocks.pop(key, None)  # a purge that was given up may be running too


def hits(engine, *salts):
    return [engine.manager.peek(TOKENS, cache_salt=salt).cached_tokens for salt in salts]


def files(folder):
    return set(folder.rglob("*.kv"))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_one_salt_leaves_every_tier(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(tiered_pool, "_PURGE_STEP", 2)
    follower = Follower()
    tiers = {"num_host_blocks": 64, "stores": [DiskStore(tmp_path, 1 << 24)]}
    with Engine(layout, tiers=tiers, events=follower.feed) as engine:
        for salt in (None, "b"):
            engine.run(TOKENS, salt=salt)
        engine.run(TOKENS, salt="a")
        fill_device(engine)
        engine.run(prompt(1, 13), salt="a")
        running = engine.match(prompt(1, 15), salt="a")
        engine.compute(running)
        waiting = engine.match(TOKENS, salt="a")
        assert waiting.lease.lookup.host_tokens == 12
        engine.tiers.flush()
        before = files(tmp_path)

        engine.manager.purge("a")
        kept = files(tmp_path)
        assert len({path.suffixes[0] for path in before - kept}) == 1 and kept < before
        assert waiting.lease.cached_tokens == 0
        engine.answer(running, range(6))
        engine.finish(running)
        engine.finish(waiting)
        engine.tiers.flush()
        follower.catch_up()
        assert files(tmp_path) == kept and not held(engine)
        assert {scope[0] for *_, scope in follower.blocks.values()} == {None, "b"}
        assert hits(engine, None, "b", "a") == [12, 12, 0]
        assert [engine.run(TOKENS, salt="a").cached_tokens for _ in range(2)] == [0, 12]


def test_blocks_of_an_earlier_process_and_of_other_weights_are_deleted(tmp_path):
    for identity in ("weights", "other weights"):
        stores = [DiskStore(tmp_path, 1 << 24)]
        with Engine(DENSE, tiers={"stores": stores}, identity=identity) as engine:
            engine.compute(request := engine.match(TOKENS, salt="a"))
            batch = None
            for token in range(5):
                batch, _ = engine.manager.advance({request.lease: token}, reuse=batch)
    assert len(files(tmp_path)) == 8
    with Engine(DENSE, tiers={"stores": [DiskStore(tmp_path, 1 << 24)]}) as engine:
        assert hits(engine, "a") == [12]
        engine.manager.purge("a")
        assert hits(engine, "a") == [0] and not files(tmp_path)
    assert struct.unpack("<Q", next(tmp_path.rglob("used")).read_bytes()) == (0,)


def test_files_that_do_not_name_their_salt_hit_until_it_is_purged(tmp_path):
    def opened():
        return Engine(DENSE, tiers={"stores": [DiskStore(tmp_path, 1 << 24)]})

    with opened() as engine:
        for salt in "ab":
            engine.run(TOKENS, salt=salt)
    for path in files(tmp_path):
        path.rename(path.with_name(path.name[:64] + ".kv"))  # as the first release named them
    with opened() as engine:
        assert engine.run(TOKENS, salt="a").disk_tokens == 12
        engine.manager.purge("a")
    for expected in (0, 12):
        with opened() as engine:
            assert [engine.run(TOKENS, salt=salt).disk_tokens for salt in "ab"] == [expected, 12]


def test_a_store_that_cannot_purge_is_named_and_never_serves_that_salt(tmp_path):
    plain = MemoryStore()
    with Engine(DENSE, tiers={"stores": [plain, DiskStore(tmp_path, 1 << 24)]}) as engine:
        engine.run(TOKENS, salt="a")
        engine.tiers.flush()
        with pytest.raises(OSError, match=r"stores\[0\] \(MemoryStore\): it has no purge method$"):
            engine.manager.purge("a")
        assert not files(tmp_path) and {type(key) for key in plain.blocks} == {bytes}
        assert [engine.run(TOKENS, salt="a").stop for _ in range(2)] == ["disabled"] * 2
        assert engine.manager.usage().cached == 0
    with pytest.raises(OSError, match="the tiers are closed"):
        engine.manager.purge("a")


@pytest.mark.parametrize(
    ("stalled", "timeout", "message"),
    [("put", 3, "has not ended"), ("purge", 0.4, "not done in 0.4 s")],
)
def test_a_purge_that_a_slow_store_could_undo_fails_until_it_is_repeated(stalled, timeout, message):
    store = PurgingStore()
    with Engine(DENSE, tiers={"stores": [store]}) as engine:
        store.stall(stalled)
        engine.run(TOKENS, salt="a")
        assert stalled == "purge" or store.entered.wait(10)
        engine.run(prompt(1, 13), salt="a")  # in the queue
        with pytest.raises(OSError, match=message):
            engine.manager.purge("a", timeout=timeout)
        store.resume()
        engine.manager.purge("a")
        engine.tiers.flush()
        assert not store.blocks and not engine.manager.stats().save_errors
        assert [engine.run(TOKENS, salt="a").cached_tokens for _ in range(2)] == [0, 12]


def test_blocks_that_are_being_read_or_were_prefetched_are_not_used():
    store = PurgingStore()
    with Engine(DENSE, tiers={"stores": [store]}) as engine:
        engine.run(TOKENS, salt="a")
    store.purge = lambda salt_id: None  # so that the read below succeeds
    with Engine(DENSE, tiers={"stores": [store]}) as engine, ThreadPoolExecutor(1) as thread:
        prefetch = engine.manager.prefetch(TOKENS, cache_salt="a", timeout=10)
        prefetch.wait()
        loading = engine.match(TOKENS, salt="a")
        store.stall("get")
        allocated = thread.submit(engine.allocate, loading, 13)
        assert store.entered.wait(10)
        engine.manager.purge("a")
        store.resume()
        assert allocated.result() and loading.lease.cached_tokens == 0
        engine.finish(loading)
        assert engine.manager.usage().free == 16
        assert engine.run(TOKENS, salt="a", prefetched=prefetch).cached_tokens == 0


def test_a_request_that_begins_between_overlapping_purges_can_be_purged(monkeypatch):
    manager, leases = CacheManager(8, 4), []
    serve(manager, TOKENS, cache_salt="a")

    def overtake(seconds):
        monkeypatch.undo()
        manager.purge("a")
        leases.append(manager.match(TOKENS, cache_salt="a"))
        manager.allocate(leases[0], len(TOKENS))

    monkeypatch.setattr(time, "sleep", overtake)  # where a purge lets other threads in
    manager.purge("a")
    compute(manager, leases[0], len(TOKENS))
    assert manager.peek(TOKENS, cache_salt="a").cached_tokens == 12
    manager.purge("a")
    assert manager.peek(TOKENS, cache_salt="a").cached_tokens == 0


def test_only_a_salt_can_be_purged():
    manager = CacheManager(8, 4)
    for salt in ("", None):
        serve(manager, TOKENS, cache_salt=salt)
    with pytest.raises(TypeError, match="cache_salt must be a string, got None"):
        manager.purge(None)
    manager.purge("")
    assert [manager.peek(TOKENS, cache_salt=salt).cached_tokens for salt in ("", None)] == [0, 12]
