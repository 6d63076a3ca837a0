"""The closing message's quick way to the receiver, which must never say more than the channel."""

import contextlib
import ctypes
import itertools
import os
import select
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fd_ops import frameworks
from fd_ops.runtime.streams import Event, Stream
from fd_ops.transfer import Arrived, Chunk, Failed, Released
from fd_ops.transfer.link import ipc
from fd_ops.transfer.link.shortcut import Shortcut
from fd_ops.transfer.sharing import names
from fd_ops.transfer.sharing.owners import SHARED_MEMORY, Owner

from .ends import events, remote_sender, send, sources
from .helpers import delay, eventually, shared_files


def sent(sender, receiver, request_id="a", block=3):
    """The order of a request whose layers have all been sent."""
    receiver.request(request_id, 16, [block])
    (order,) = events(sender, 1)
    send(sender, order, [5], 16, range(4))
    return order


def hold_back(monkeypatch, sender):
    """What the sender gives its channel from now on ends up in the list."""
    held = []
    monkeypatch.setattr(sender._channel, "send", held.append)
    return held


def count_sleeps(monkeypatch, link):
    sleeps, wait = [], link._wait_for_news
    monkeypatch.setattr(link, "_wait_for_news", lambda timeout: wait(sleeps.append(1) or timeout))
    return sleeps


@pytest.mark.parametrize("size", [3000, 4094, 4095, 1 << 16])
def test_messages_come_whole_and_without_gaps(device, size):
    owner, now = Owner(), Stream.create(device).record()
    ours = Shortcut.create(owner)
    theirs = Shortcut(ours.name)
    flood = [b"first", *(bytes([i % 256]) * size for i in range(300))]
    for message in flood:
        ours.send(message, now)
    kept = list(theirs.receive())
    assert 1 < len(kept) < len(flood) if size <= 4094 else len(kept) == 1
    assert kept == flood[: len(kept)]
    ours.send(b"would overtake those that were left out", now)
    assert list(theirs.receive()) == []
    owner.release()
    assert not shared_files(owner.token)


@pytest.mark.cuda
def test_a_message_waits_for_the_device_and_not_for_the_gil(device):
    owner = Owner()
    shortcut = Shortcut.create(owner)
    delay(device.kind, 0.5)
    copied = Stream.current(frameworks.get("torch"), device).record()
    sending = threading.Thread(target=shortcut.send, args=(b"done", copied))
    sending.start()
    assert not select.select([shortcut], [], [], 0.1)[0] or copied.done()

    # Unlike `select`, a function of a PyDLL keeps the GIL while it waits.
    request = (ctypes.c_int * 2)(shortcut.fileno(), select.POLLIN)
    assert ctypes.PyDLL(None).poll(request, 1, 20_000) == 1
    assert copied.done()
    assert list(shortcut.receive()) == [b"done"]
    sending.join()
    owner.release()


def test_it_wakes_a_sleeping_poll_and_its_late_copy_is_ignored(pair, monkeypatch):
    sender, receiver, cache = pair()
    order = sent(sender, receiver)
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as threads:
        held, sleeps = hold_back(patch, sender), count_sleeps(patch, receiver)
        polled = threads.submit(receiver.poll, 60)
        eventually(lambda: sleeps)
        sender.finish(order, b"out")
        assert polled.result(30) == [Arrived("a", b"out", False)]
        assert len(sleeps) == 1
        eventually(lambda: held)
    assert sources(cache) == [{3: 5}] * 4

    receiver.request("a", 16, [3])  # the same name and block, for another request
    events(sender, 1)
    sender._channel.send(*held)
    sender.finish(sent(sender, receiver, "b", 4), bytes(5000))  # too long, so it follows the copy
    assert events(receiver, 1) == [Arrived("b", bytes(5000), False)]


def test_without_it_in_the_offer_the_channel_serves(pair, monkeypatch):
    opened = ipc.IpcIncoming.open

    def open_without(self, offer, post):
        opened(self, {key: offer[key] for key in ("writer", "pid", "pids")}, post)

    monkeypatch.setattr(ipc.IpcIncoming, "open", open_without)
    sender, receiver, _ = pair()
    for _ in range(40):  # more than an unread pipe holds
        sender.finish(sent(sender, receiver), bytes(3000))
        assert events(receiver, 1) == [Arrived("a", bytes(3000), False)]


def test_a_system_without_named_pipes(pair, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "mkfifo", refuse)
    sender, receiver, _ = pair()
    sender.finish(sent(sender, receiver))
    assert events(receiver, 1) == [Arrived("a", b"", False)]


def test_requests_arrive_in_the_order_that_they_finish(pair, monkeypatch):
    sender, receiver, _ = pair()
    orders = [sent(sender, receiver, name, block) for block, name in enumerate("abc")]
    with monkeypatch.context() as patch:
        held = hold_back(patch, sender)
        for order, size in zip(orders, (0, 5000, 0), strict=True):
            sender.finish(order, bytes(size))
        eventually(lambda: len(held) == 3)
    assert receiver.poll() == [Arrived("a", b"", False)]
    for message in held:
        sender._channel.send(message)
    assert [event.request_id for event in events(receiver, 2)] == ["b", "c"]


def test_ctrl_c_while_poll_reads_it_loses_nothing(pair, monkeypatch):
    """At each call and return in turn, which is where a signal's handler can run."""
    sender, receiver, _ = pair()
    shortcut = receiver._transport.shortcut
    for moment in itertools.count():
        receiver._transport.shortcut = shortcut
        list(shortcut.receive())
        order = sent(sender, receiver)  # refused if the block or the name were still taken
        with monkeypatch.context() as patch:
            held = hold_back(patch, sender)
            sender.finish(order)
            eventually(held.copy)
        moments = iter(range(moment, -1, -1))

        def interrupt(frame, event, argument, moments=moments):
            if event in ("call", "c_return") and next(moments, None) == 0:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            receiver._read_shortcut()
            sys.setprofile(None)
        sender._channel.send(*held)
        assert events(receiver, 1) == [Arrived("a", b"", False)]
        if next(moments, None) is not None:
            break
    assert moment > 10


def test_ctrl_c_keeps_the_order(pair, monkeypatch):
    sender, receiver, _ = pair()
    first, second = sent(sender, receiver, "a", 3), sent(sender, receiver, "b", 4)

    def interrupt(message):
        raise KeyboardInterrupt

    with monkeypatch.context() as outer:
        held = hold_back(outer, sender)
        sender.finish(first)
        eventually(held.copy)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(receiver, "_dispatch", interrupt)
            receiver.poll()
        sender.finish(second)
        eventually(lambda: len(held) == 2)
    assert receiver.poll() == []
    for message in held:
        sender._channel.send(message)
    assert [event.request_id for event in events(receiver, 2)] == ["a", "b"]


def test_an_abort_after_finish_waits_for_the_copies(pair, monkeypatch):
    sender, receiver, _ = pair()
    order, landed = sent(sender, receiver), threading.Event()
    write = Event.synchronize_and_write
    monkeypatch.setattr(Event, "synchronize_and_write", lambda *a: landed.wait(30) and write(*a))
    sender.finish(order)
    assert receiver.poll(0.1) == []
    receiver.abort("a")
    assert receiver.poll(0.1) == []
    landed.set()
    assert events(receiver, 1) == [Released("a")]


@pytest.mark.parametrize("failing", [(ipc.IpcOutgoing, "send"), (Event, "synchronize_and_write")])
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


def test_the_sender_dies_between_the_shortcut_and_the_channel(spawn, device):
    child, receiver, cache = remote_sender(spawn, device)
    with receiver:
        child.ask("setattr(link._channel, 'send', lambda data: None)")
        child.ask("send(link, order, [5], 16, [1, 2, 3]), link.finish(order)")
        assert events(receiver, 1) == [Arrived("a", b"", False)]
        child.kill()
        assert receiver.poll(30) == []
        assert "has died" in receiver.error
        assert sources(cache) == [{3: 5}] * 4
    names.sweep()
    assert not (SHARED_MEMORY / receiver._transport.shortcut.name).exists()


def test_a_damaged_message_ends_the_link(pair):
    sender, receiver, _ = pair()
    receiver.request("a", 16, [3])
    sender._transport.hasten(b"\x80\x04not a message", sender._transport.stream.record())
    failed, released = events(receiver, 2)
    assert "malformed" in failed.cause
    assert released == Released("a")


def test_every_poller_sleeps_until_the_link_ends(pair, monkeypatch):
    sender, receiver, _ = pair()
    sender.finish(sent(sender, receiver))
    events(receiver, 1)
    sleeps = count_sleeps(monkeypatch, receiver)
    with ThreadPoolExecutor(3) as threads:
        polled = [threads.submit(receiver.poll, 60) for _ in range(3)]
        eventually(lambda: len(sleeps) == 3)
        sender.close()
        assert [each.result(30) for each in polled] == [[], [], []]
    assert len(sleeps) == 3
