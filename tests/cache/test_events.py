"""Events through a callback and over ZeroMQ. test_stateful.py compares them with `peek`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgspec
import pytest
import zmq

from fd_ops.cache import (
    BlocksCleared,
    BlocksRemoved,
    BlocksStored,
    CacheManager,
    EventFeed,
    Image,
    ZmqPublisher,
)
from fd_ops.cache.manager import journal

from .engine import Engine, compute, motley_layout, prompt, serve, small_layout
from .follower import Follower
from .tier_setups import MemoryStore, stored

ANY_PORT = "tcp://127.0.0.1:*"


def test_a_block_is_stored_moved_and_cleared():
    events = []
    feed = EventFeed(events.extend)

    def news():
        assert feed.flush()
        taken, events[:] = events[:], []
        return taken

    with Engine(small_layout(3), tiers={"num_host_blocks": 4}, events=feed) as engine:
        assert news() == [BlocksCleared()]
        serve(engine.manager, prompt(0, 9), cache_salt="tenant", adapter="sql")
        (first,) = news()
        assert (first.tier, first.parent, first.token_ids) == ("device", None, tuple(range(8)))
        assert (first.cache_salt, first.adapter, len(first.keys)) == ("tenant", "sql", 2)
        engine.manager.allocate(engine.manager.match([7]), 12)
        removed, moved = news()
        assert isinstance(removed, BlocksRemoved) and removed.tier == "device"
        assert set(removed.keys) == set(first.keys)
        assert moved == BlocksStored(**vars(first) | {"tier": "host"})
        engine.manager.reset("new weights")
        assert news() == [BlocksCleared()]


def test_the_leftovers_of_a_large_reset_have_no_events():
    follower = Follower()
    manager = CacheManager(3000, 4, eviction="lru", events=follower.feed)
    serve(manager, prompt(1, 12_000))
    follower.catch_up()
    manager.reset("")
    serve(manager, prompt(1, 9))
    follower.catch_up()
    assert len(follower.blocks) == 2 < len(manager._pools["model"].device.index)


def test_a_follower_keeps_up_with_several_threads():
    follower = Follower()
    with Engine(small_layout(24), tiers={"num_host_blocks": 6}, events=follower.feed) as engine:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda n: serve(engine.manager, prompt(n * n % 23, 17)), range(400)))
        follower.catch_up()
        assert {tier for _, tier, _ in follower.blocks} == {"device", "host"}
        for tokens in (prompt(name, 17) for name in range(23)):
            tiers = [follower.tier("model", key) for key in follower.walk("model", tokens)]
            lookup = engine.manager.peek(tokens)
            assert lookup.device_tokens == 4 * tiers.count("device")
            assert lookup.host_tokens == 4 * tiers.count("host")


def test_stored_blocks_appear_when_they_are_loaded():
    store, follower = stored(small_layout(4), MemoryStore(), prompt(1, 9)), Follower()
    with Engine(small_layout(4), tiers={"stores": [store]}, events=follower.feed) as engine:
        request = engine.match(prompt(1, 9))
        follower.catch_up()
        assert not follower.blocks
        engine.allocate(request, 9)
        follower.catch_up()
        assert len(follower.walk("model", prompt(1, 9))) == 2


def test_a_callback_that_hangs_holds_up_nothing_and_then_catches_up():
    follower, entered, gate = Follower(), threading.Event(), threading.Event()

    def slow(events):
        entered.set()
        gate.wait()
        manager.stats()  # it may call the manager
        follower.apply(events)

    follower.feed = EventFeed(slow)
    manager = CacheManager(4, 4, eviction="lru", events=follower.feed)
    assert entered.wait(30)
    for name in range(200):
        serve(manager, prompt(name, 9))
    assert not follower.feed.flush(0)
    assert len(manager._pools["model"].journal._blocks) < 20
    gate.set()
    follower.catch_up()
    assert len(follower.blocks) == manager.usage().cached == 3
    assert len(follower.walk("model", prompt(199, 9))) == 2


def test_a_follower_that_lags_learns_of_all_the_blocks_that_one_step_fills():
    follower, entered, gate = Follower(), threading.Event(), threading.Event()
    follower.feed = EventFeed(lambda events: (entered.set(), gate.wait(), follower.apply(events)))
    manager, batch = CacheManager(8, 4, eviction="lru", events=follower.feed), None
    assert entered.wait(30)
    for name in range(24):  # what has come and gone is thinned out
        serve(manager, prompt(name, 4))
    leases = [manager.match([token] * 3) for token in range(4)]
    for lease in leases:
        compute(manager, lease, 3)
    for _ in range(2):
        batch, _ = manager.advance(dict.fromkeys(leases, 7), reuse=batch)
    gate.set()
    follower.catch_up()
    assert all(follower.walk("model", [token] * 3 + [7, 7]) for token in range(4))


@pytest.mark.parametrize("capacity", [6000, 200_000])
def test_a_long_backlog_and_a_resend_come_in_several_lists_with_parents_first(capacity):
    follower, entered, gate = Follower(), threading.Event(), threading.Event()
    sizes, orphans, known = [], [], {None}

    def slow(events):
        entered.set()
        gate.wait()
        stored = [event for event in events if isinstance(event, BlocksStored)]
        sizes.append(sum(len(event.keys) for event in stored))
        for event in stored:
            orphans.extend({event.parent} - known)
            known.update(event.keys)
        follower.apply(events)

    follower.feed = EventFeed(slow)
    manager = CacheManager(capacity, 4, eviction="lru", events=follower.feed)
    assert entered.wait(30)
    for name in range(50):
        serve(manager, prompt(name, 401))
    gate.set()
    for _ in range(2):
        follower.catch_up()
        assert len(follower.blocks) == sum(sizes) == 5000 and max(sizes) < 700 and not orphans
        assert all(len(follower.walk("model", prompt(name, 401))) == 100 for name in range(50))
        sizes, known = [], {None}
        follower.feed.resend()
    follower.catch_up()


def test_a_resend_ends_right_while_blocks_move_and_go(monkeypatch):
    monkeypatch.setattr(journal, "_TURN_KEYS", 2)
    follower, names = Follower(), []

    def apply_and_serve(events):
        follower.apply(events)
        if names:
            serve(engine.manager, prompt(names.pop(), 13))

    follower.feed = EventFeed(apply_and_serve)
    with Engine(small_layout(12), tiers={"num_host_blocks": 6}, events=follower.feed) as engine:
        for name in range(6):
            serve(engine.manager, prompt(name, 13))
        follower.catch_up()
        names += [7, 1, 6]
        follower.feed.resend()
        for _ in range(4):
            follower.catch_up()
        pool = engine.manager._pools["model"]
        tiers = {"device": pool.device.index.as_dict(), "host": pool.host.index.as_dict()}
        assert set(follower.blocks) == {("model", t, key) for t in tiers for key in tiers[t]}
        assert not names and len(pool.journal._blocks) == len(follower.blocks)


def test_resend_makes_up_for_a_callback_that_raised(caplog):
    follower, broken = Follower(), True
    follower.feed = EventFeed(lambda events: 1 / 0 if broken else follower.apply(events))
    manager = CacheManager(8, 4, events=follower.feed)
    serve(manager, prompt(1, 9))
    follower.catch_up()
    assert "ZeroDivisionError" in caplog.text and not follower.blocks
    assert serve(manager, prompt(1, 9)).cached_tokens == 8
    broken = False
    follower.feed.resend()
    follower.catch_up()
    assert len(follower.walk("model", prompt(1, 9))) == 2


def test_bad_input():
    with pytest.raises(TypeError, match="callback must be"):
        EventFeed([])
    with pytest.raises(TypeError, match="events must be an EventFeed"):
        CacheManager(1, 1, events=print)
    CacheManager(1, 1, events=(feed := EventFeed(len)))
    with pytest.raises(ValueError, match="another CacheManager"):
        CacheManager(1, 1, events=feed)
    with ZmqPublisher(ANY_PORT) as publisher, pytest.raises(OSError, match="cannot bind tcp"):
        ZmqPublisher(ANY_PORT, replay_endpoint=publisher.endpoint)
    with pytest.raises(ValueError, match="closed"):
        publisher([])
    publisher.close()


@contextmanager
def connected(kind, endpoint):
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.rcvtimeo, socket.linger = 30_000, 0
        socket.connect(endpoint)
        yield socket


def replay(dealer, first):
    dealer.send_multipart([b"", first.to_bytes(8, "big")])
    return list(iter(dealer.recv_multipart, [b"", b"", b"\xff" * 8, b""]))


def published(layout, tokens, **options):
    """The maps of a request that is served, evicted and forgotten."""
    with ZmqPublisher(ANY_PORT, replay_endpoint=ANY_PORT) as publisher:
        manager = CacheManager.from_layout(layout, events=(feed := EventFeed(publisher)))
        lease = manager.match(tokens, **options)
        manager.allocate(lease, len(tokens))
        manager.commit(lease, len(tokens), num_draft_tokens=len(tokens) - 1)
        manager.release(lease)
        feed.flush()
        manager.allocate(manager.match([7]), 16)
        feed.flush()
        with connected(zmq.DEALER, publisher.replay_endpoint) as dealer:
            return [m for frames in replay(dealer, 0) for m in msgspec.msgpack.decode(frames[3])[1]]


def test_the_wire_format():
    options = dict(images=[Image(2, 4, "cat")], cache_salt="tenant", adapter="sql")
    cleared, added, removed = published(small_layout(4), prompt(0, 13), **options)
    hashes = added.pop("block_hashes")
    assert len(set(hashes)) == 3 and all(0 <= each < 1 << 64 for each in hashes)
    assert cleared == {"type": "AllBlocksCleared"}
    assert added == {
        "type": "BlockStored",
        "parent_block_hash": None,
        "token_ids": list(range(12)),
        "block_size": 4,
        "lora_id": None,
        "lora_name": "sql",
        "medium": "GPU",
        "extra_keys": [["sql", ["cat", 2], "tenant"], ["sql", ["cat", -2]], ["sql"]],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }
    assert set(removed.pop("block_hashes")) == set(hashes)
    assert removed == {"type": "BlockRemoved", "medium": "GPU", "group_idx": 0}


def test_a_salt_that_is_not_utf8_is_escaped():
    _, added, _ = published(small_layout(4), prompt(0, 5), cache_salt="\ud800")
    assert added["extra_keys"] == [["\\ud800"]]


def test_each_kind_of_group_on_the_wire():
    layout = motley_layout().fit(100_000)
    maps = {layout.groups[m["group_idx"]].name: m for m in published(layout, prompt(0, 8))[1:]}
    assert {name: each["kv_cache_spec_kind"] for name, each in maps.items()} == {
        "window": "sliding_window",
        "full": "full_attention",
        "chunk": "chunked_local_attention",
        "state": "mamba",
        "mtp": "unknown",
    }
    assert maps["window"]["kv_cache_spec_sliding_window"] == 6
    assert (maps["mtp"]["token_ids"], maps["mtp"]["lookahead_token_ids"]) == ([0, 1, 2, 3], [[4]])
    state, (first, second) = maps["state"], maps["full"]["block_hashes"]
    assert (state["parent_block_hash"], state["block_hashes"]) == (first, [second])


def test_a_subscriber_gets_what_it_missed_from_a_replay():
    options = dict(replay_endpoint=ANY_PORT, replay_messages=3, topic="kv", data_parallel_rank=2)
    with ZmqPublisher(ANY_PORT, **options) as publisher:
        for _ in range(300):
            publisher([])
        with connected(zmq.DEALER, publisher.replay_endpoint) as dealer:
            dealer.send(b"not a request")
            for first, numbers in [(0, [297, 298, 299]), (299, [299]), (300, [])]:
                assert [int.from_bytes(m[2], "big") for m in replay(dealer, first)] == numbers
        with connected(zmq.SUB, publisher.endpoint) as subscriber:
            subscriber.subscribe("kv")
            for _ in range(600):  # until the subscription has arrived
                publisher([BlocksCleared()])
                if subscriber.poll(50):
                    break
            topic, number, payload = subscriber.recv_multipart()
    assert topic == b"kv" and len(number) == 8 and int.from_bytes(number, "big") >= 300
    assert msgspec.msgpack.decode(payload)[1:] == [[{"type": "AllBlocksCleared"}], 2]
