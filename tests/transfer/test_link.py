import gc
import math
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from fd_ops.runtime.streams import Event
from fd_ops.transfer import (
    Arrived,
    AttachedCache,
    CacheReceiver,
    CacheSender,
    Cancelled,
    Channel,
    Chunk,
    Failed,
    Released,
)
from fd_ops.transfer.link import ipc

from .ends import LAYOUTS, PLAIN, end, events, new_cache, remote_sender, send, sources
from .helpers import bits, delay, eventually, shared_files
from .test_sharing import FP8_WITH_DRAFT, cache_owner


@pytest.mark.parametrize("name", ["plain", "fp8_draft", "mla"])
def test_chunks_travel_and_held_blocks_are_skipped(pair, name):
    sender, receiver, cache = pair(LAYOUTS[name])
    layers, drafts = range(len(cache)), cache.layout.num_draft_layers
    ours, theirs = ([8, 7, 6, 5], [0, 1, 2, 3]) if drafts else ((), ())
    receiver.request("a", 50, [9, 4, 11, 0], num_held_blocks=1, draft_blocks=theirs, payload=b"in")
    (order,) = events(sender, 1)
    assert (order.request_id, order.num_tokens, order.payload) == ("a", 50, b"in")

    send(sender, order, [1, 2, 3], 40, layers, ours[:3])
    eventually(lambda: sources(cache) == [{4: 2}] * 4 + [{0: 8, 1: 7}] * drafts)  # full blocks only
    with pytest.raises(ValueError, match="layer 0 has sent 1 of 3 blocks"):
        sender.finish(order)
    send(sender, order, [1, 2, 3, 10], 50, layers, ours)
    sender.finish(order, b"out")
    assert events(receiver, 1) == [Arrived("a", b"out", has_drafts=bool(drafts))]
    assert sources(cache) == [{4: 2, 11: 3, 0: 10}] * 4 + [{0: 8, 1: 7, 2: 6, 3: 5}] * drafts


def test_a_layer_leaves_before_the_next_is_written(pair, device):
    sender, receiver, cache = pair()
    receiver.request("a", 16, [3])
    receiver.request("b", 1, [4])
    chunks = [Chunk(order, [i], order.num_tokens) for i, order in enumerate(events(sender, 2))]
    with sender.step(chunks) as step:
        for layer in range(4):
            delay(device, 0.02)
            sender._cache[layer].k_cache[:2] = layer + 1  # the write that the copy must wait for
            step.send(layer)
            eventually(lambda: (cache[layer].k_cache[3:5] == layer + 1).all())  # noqa: B023


def test_source_blocks_may_be_reused_after_the_step(pair):
    sender, receiver, cache = pair()
    receiver.request("a", 16, [3])
    (order,) = events(sender, 1)
    send(sender, order, [5], 16, range(4))
    sender._cache[3].v_cache[5] = 9
    sender.finish(order)
    sender.close()
    assert events(receiver, 1) == [Arrived("a", b"", False)]
    assert sources(cache) == [{3: 5}] * 4


def test_a_cache_from_a_server_can_receive(connect, framework, device, spawn):
    spawn(cache_owner, device).read()
    cache = AttachedCache(FP8_WITH_DRAFT, 1, framework=framework.name, device=device)
    sender, receiver = (f.result() for f in connect(new_cache(FP8_WITH_DRAFT, device), cache))
    receiver.request("a", 16, [3])
    send(sender, order := events(sender, 1)[0], [5], 16, range(4))
    sender.finish(order)
    events(receiver, 1)
    assert [3 in layer for layer in sources(cache)] == [False, False, False, True]


def test_bad_requests_are_refused_and_the_link_goes_on(pair):
    sender, receiver, _ = pair()
    receiver.request("a", 16, [3])
    for arguments, message in [
        (("a", 16, [4]), "still in transfer"),
        (("b", 16, [3]), "another transfer"),
        (("b", 32, [4, 4]), "must not repeat"),
        (("b", 16, [12]), "there are 12 blocks"),
        (("b", 17, [4]), "must have 2 ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            receiver.request(*arguments)
    (order,) = events(sender, 1)
    for blocks, tokens, message in [
        ([12], 16, "0 to 11"),
        ([], 16, "need 1"),
        ([1], 17, "0 to 16"),
    ]:
        with pytest.raises(ValueError, match=message):
            send(sender, order, blocks, tokens, range(4))
    sender.fail(order, "too long")
    assert events(receiver, 2) == [Failed("a", "too long"), Released("a")]


def test_a_rebuilt_cache_is_refused_on_both_sides(pair):
    """The link would go on copying between the old tensors, and call that an arrival."""
    sender, receiver, cache = pair()
    receiver.request("a", 16, [3])
    (order,) = events(sender, 1)
    for each in (sender._cache, cache):
        each.clear()
        each.allocate()
    with pytest.raises(RuntimeError, match="needs a new link"):
        sender.step([Chunk(order, [1], 16)])
    with pytest.raises(RuntimeError, match="needs a new link"):
        receiver.request("b", 16, [4])


def test_a_link_that_has_ended_does_not_keep_its_cache_alive():
    cache, listening = new_cache(PLAIN, "cpu"), Channel.listen()
    with ThreadPoolExecutor(1) as threads:
        sender = threads.submit(CacheSender, new_cache(PLAIN, "cpu"), listening)
        CacheReceiver(cache, Channel.connect(listening.address))
    sender.result().close()
    watched = weakref.ref(cache)
    del cache

    def collected():
        gc.collect()
        return watched() is None

    eventually(collected)


def test_blocks_are_released_only_after_a_delayed_write(pair, device, monkeypatch):
    sender, receiver, cache = pair()
    receiver.request("first", 16, [3])  # a GPU loads the kernel now, which waits for all its work
    send(sender, order := events(sender, 1)[0], [1], 16, range(4))
    sender.finish(order)
    events(receiver, 1)
    started, go, copy = threading.Event(), threading.Event(), ipc.IpcOutgoing.send

    def slow_copy(*arguments):
        started.set()
        go.wait(30 if device.kind == "cpu" else 0)
        copy(*arguments)

    monkeypatch.setattr(ipc.IpcOutgoing, "send", slow_copy)
    receiver.request("a", 16, [3])
    (order,) = events(sender, 1)
    delay(device, 2.0)
    sender.step([Chunk(order, [5], 16)]).send(0)
    started.wait(30)
    receiver.abort("a")
    assert events(sender, 1) == [Cancelled(order, "the receiver aborted the request")]
    assert receiver.poll(0.2) == []
    go.set()
    assert events(receiver, 1) == [Released("a")]

    receiver.request("a", 16, [3])  # the same name and block, for another request
    send(sender, second := events(sender, 1)[0], [7], 16, range(4))
    sender.finish(second)
    send(sender, order, [5], 16, range(4))
    sender.finish(order)
    assert events(receiver, 1) == [Arrived("a", b"", False)]
    assert sources(cache) == [{3: 7}] * 4


def test_between_two_processes(spawn, device):
    child, receiver, cache = remote_sender(spawn, device)
    with receiver:
        child.ask("send(link, order, [5], 16, [1, 2, 3]), link.finish(order)")
        assert events(receiver, 1) == [Arrived("a", b"", False)]
        assert sources(cache) == [{3: 5}] * 4
        child.finish()
        assert receiver.poll(30) == []
        assert receiver.error == "the sender has closed"


def test_the_sender_dies_after_one_layer_of_four(spawn, device):
    child, receiver, _ = remote_sender(spawn, device)
    with receiver:
        child.process.kill()
        failed, released = events(receiver, 2)
        assert "has died" in failed.cause
        assert released == Released("a")
        receiver.request("b", 16, [3])
        assert events(receiver, 2) == [Failed("b", failed.cause), Released("b")]
    assert not shared_files(receiver._transport.namespace)


def test_a_frozen_sender_fails_the_request_but_keeps_its_blocks(spawn):
    child, receiver, cache = remote_sender(spawn, "cpu", timeout=1)
    with receiver:
        os.kill(child.process.pid, signal.SIGSTOP)
        child.tell("send(link, order, [5], 16, [1, 2, 3])")  # the late write
        assert [type(event) for event in events(receiver, 1)] == [Failed]
        assert receiver.poll(0.3) == []
        os.kill(child.process.pid, signal.SIGCONT)
        assert events(receiver, 1) == [Released("a")]
        for _, tensor in cache.tensors():
            tensor[3] = 0
        child.read()
        child.ask("send(link, order, [5], 16, range(4))")
        assert not any(bits(tensor).any() for _, tensor in cache.tensors())


def test_the_receiver_dies_in_a_step(spawn, device):
    child = spawn(end, "receiver", "plain", device, "127.0.0.1:0")
    channel = Channel.connect(child.read())
    child.tell()
    with CacheSender(new_cache(PLAIN, device, filled=True), channel) as sender:
        child.read()
        child.ask("link.request('a', 16, [3])")
        (order,) = events(sender, 1)
        send(sender, order, [5], 16, [0])
        child.kill()
        send(sender, order, [5], 16, [1, 2, 3])
        (cancelled,) = events(sender, 1)
        assert cancelled.order is order
        assert "has died" in cancelled.cause
        sender.finish(order)


def sent(sender, receiver, request_id="a", block=3):
    """The order of a request whose layers have all been sent."""
    receiver.request(request_id, 16, [block])
    (order,) = events(sender, 1)
    send(sender, order, [5], 16, range(4))
    return order


def test_requests_arrive_in_the_order_that_they_finish(pair):
    sender, receiver, _ = pair()
    orders = {name: sent(sender, receiver, name, block) for block, name in enumerate("abc")}
    for name in "bca":
        sender.finish(orders[name])
    assert [event.request_id for event in events(receiver, 3)] == list("bca")


def test_an_abort_after_finish_waits_for_the_copies(pair, monkeypatch):
    sender, receiver, _ = pair()
    order, landed = sent(sender, receiver), threading.Event()
    monkeypatch.setattr(Event, "synchronize", lambda event: landed.wait(30))
    sender.finish(order)
    receiver.abort("a")
    assert receiver.poll(0.1) == []
    landed.set()
    assert events(receiver, 1) == [Released("a")]


@pytest.mark.parametrize("failing", [(ipc.IpcOutgoing, "send"), (Event, "synchronize")])
def test_a_fault_in_the_copies_is_no_arrival(pair, monkeypatch, failing):
    sender, receiver, _ = pair()
    finished = threading.Event()

    def fault(*arguments):
        finished.wait(0 if sender._transport.inline else 30)
        raise RuntimeError("an illegal address")

    receiver.request("a", 16, [3])
    monkeypatch.setattr(*failing, fault)
    (order,) = events(sender, 1)
    step = sender.step([Chunk(order, [5], 16)])
    for layer in range(4):
        step.send(layer)
    sender.finish(order)
    finished.set()
    cause = "the sender failed: an illegal address"
    assert events(receiver, 2) == [Failed("a", cause), Released("a")]


def test_the_sender_dies_between_finish_and_the_last_copy(spawn, device):
    child, receiver, _ = remote_sender(spawn, device)
    with receiver:
        child.ask("link._jobs.put(lambda: time.sleep(600))")
        child.ask("(step := link.step([Chunk(order, [5], 16)]))")
        child.ask("step.send(1), step.send(2), step.send(3), link.finish(order)")
        assert receiver.poll(0.1) == []
        child.process.kill()
        assert [type(event) for event in events(receiver, 2)] == [Failed, Released]


def test_a_damaged_message_ends_the_link(pair):
    sender, receiver, _ = pair()
    receiver.request("a", 16, [3])
    sender._channel.send(b"\x80\x04not a message")
    failed, released = events(receiver, 2)
    assert "malformed" in failed.cause
    assert released == Released("a")


def test_every_poller_wakes_when_the_link_ends(pair):
    sender, receiver, _ = pair()
    with ThreadPoolExecutor(3) as threads:
        polled = [threads.submit(receiver.poll, timeout) for timeout in (60, None, math.inf)]
        assert not wait(polled, 0.1).done
        sender.close()
        assert [each.result(30) for each in polled] == [[], [], []]
    assert receiver.peer_closed
