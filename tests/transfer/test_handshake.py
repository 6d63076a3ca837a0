import dataclasses
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from fd_ops.cache import FullRule, KVCache
from fd_ops.transfer import CacheReceiver, CacheSender, Channel
from fd_ops.transfer.link import ipc, messages

from .ends import PLAIN, mixed, new_cache


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (dict(block_size=32), {}, "block_size is .. here and .. at the"),
        (dict(dtype="float16"), {}, "dtype is"),
        (dict(num_draft_layers=1), {}, "num_draft_layers is"),
        ({}, dict(identity="other weights"), "identity is"),
        ({}, dict(transport="mooncake"), "transport is"),
    ],
)
def test_both_sides_refuse_to_differ(connect, change, options, message):
    other = new_cache(dataclasses.replace(PLAIN, num_blocks=5, **change), "cpu")
    for future in connect(new_cache(PLAIN, "cpu"), other, **options):
        with pytest.raises(ValueError, match=message):
            future.result()


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (dict(num_kv_heads=4), "window.num_kv_heads"),
        (dict(scale_dtype="float16"), "window.scale_dtype"),
        (dict(rule=FullRule()), "window.rule"),
    ],
)
def test_a_mismatch_names_the_group_and_the_field_alone(connect, change, field):
    for future in connect(*(new_cache(x, "cpu") for x in (mixed(), mixed(num_blocks=3, **change)))):
        with pytest.raises(ValueError, match=f"do not agree: {field} is [^;]*$"):
            future.result()


def test_the_terms_of_the_handshake_are_fixed():
    with Channel.listen() as ours, Channel.connect(ours.address) as theirs:
        theirs.send(messages.encode(messages.Goodbye("only looking")))
        with pytest.raises(ConnectionError, match="only looking"):
            CacheSender(new_cache(PLAIN, "cpu"), ours, identity="weights")
        assert messages.decode(theirs.receive(10)).terms == {
            "num_layers": "4",
            "num_draft_layers": "0",
            "num_kv_heads": "2",
            "head_dim": "64",
            "block_size": "16",
            "dtype": "bfloat16",
            "scale_dtype": "None",
            "mla": "False",
            "identity": "weights",
            "transport": "ipc",
            "device": "cpu",
        }


@pytest.mark.parametrize("slow", [False, True])
def test_a_private_cache_is_refused_on_both_sides(connect, monkeypatch, slow):
    """Also if the receiver has left by the time the sender makes its offer."""
    if slow:
        greet = CacheSender._greet
        monkeypatch.setattr(CacheSender, "_greet", lambda *args: (greet(*args), time.sleep(0.2)))
    for future in connect(new_cache(PLAIN, "cpu"), KVCache(PLAIN, framework="numpy")):
        with pytest.raises((ValueError, ConnectionError), match="SharedCache"):
            future.result()


@pytest.mark.parametrize("failing", ["sender", "receiver", "sender and receiver"])
def test_a_side_that_cannot_open_the_transport_tells_the_other_why(connect, monkeypatch, failing):
    def opening(role, real):
        def open_late_or_fail(*args):
            if role in failing:
                raise OSError(f"the {role} has no memory to map")
            time.sleep(0.2)
            real(*args)

        return open_late_or_fail

    sides = {"sender": ipc.IpcOutgoing, "receiver": ipc.IpcIncoming}
    for role, kind in sides.items():
        monkeypatch.setattr(kind, "open", opening(role, kind.open))
    futures = connect(new_cache(PLAIN, "cpu"), new_cache(PLAIN, "cpu"))
    for future in futures:
        culprit = failing.split()[0]  # the sender opens first
        with pytest.raises(OSError, match=f"the {culprit} has no memory"):
            future.result()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x80\x04not a message", "malformed"),
        (messages.encode(messages.Ready()), "out of turn"),
        (messages.encode(messages.Hello(99, "sender", {})), "version 99"),
        (None, "no peer has answered"),
    ],
)
def test_a_peer_that_is_no_sender_is_refused(data, message):
    with Channel.listen() as ours, Channel.connect(ours.address) as theirs:
        if data:
            theirs.send(data)
        with pytest.raises((OSError, ValueError), match=message):
            CacheReceiver(new_cache(PLAIN, "cpu"), ours, connect_timeout=10 if data else 0.05)


def test_a_side_leaves_a_stuck_peer_which_later_learns_of_it(monkeypatch):
    resume, sender_open = threading.Event(), ipc.IpcOutgoing.open
    monkeypatch.setattr(ipc.IpcOutgoing, "open", lambda *args: (resume.wait(), sender_open(*args)))
    ours, theirs = new_cache(PLAIN, "cpu"), new_cache(PLAIN, "cpu")
    with ThreadPoolExecutor(1) as threads, Channel.listen() as listening:
        sender = threads.submit(CacheSender, ours, listening)
        try:
            with pytest.raises(TimeoutError, match="no peer has answered"):
                CacheReceiver(theirs, Channel.connect(listening.address), connect_timeout=1.5)
        finally:
            resume.set()
        with pytest.raises(ValueError, match="the peer has left"):
            sender.result()


@pytest.mark.parametrize("failure", [TimeoutError, KeyboardInterrupt])
def test_a_side_that_gives_up_does_not_reach_a_later_listener(monkeypatch, failure):
    def give_up(_):
        raise failure

    monkeypatch.setattr("fd_ops.transfer.link.channel._FLUSH_MS", 60_000)
    with ThreadPoolExecutor(1) as threads, socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        channel = Channel.connect(f"127.0.0.1:{reserved.getsockname()[1]}")
        monkeypatch.setattr(channel, "receive", give_up)
        receiver = threads.submit(CacheReceiver, new_cache(PLAIN, "cpu"), channel)
        wait([receiver], 10)
        with Channel.listen(channel.address) as later:
            assert later.receive(0.3) is None
        assert isinstance(receiver.exception(), failure)


def test_a_bad_transport_name_reaches_a_peer_that_has_not_answered_yet(connect):
    sender, receiver = connect(new_cache(PLAIN, "cpu"), new_cache(PLAIN, "cpu"), transport="pigeon")
    with pytest.raises(ValueError, match="got 'pigeon'"):
        receiver.result()
    with pytest.raises(ConnectionError, match="got 'pigeon'"):
        sender.result()
