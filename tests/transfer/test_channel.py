import contextlib
import os
import signal
import socket
import threading
import time

import pytest
import zmq

from fd_ops.transfer import Channel
from fd_ops.transfer.link.channel import MAX_MESSAGE_BYTES, _resolve, split_address

from .hosts import TOKEN


def greet(a, b):
    a.send(b"from a")
    b.send(b"from b")
    assert (a.receive(10), b.receive(10)) == (b"from b", b"from a")


@pytest.mark.parametrize("token", [None, TOKEN])
def test_messages_arrive_in_order_and_before_the_close(token):
    with (
        Channel.listen(token=token) as server,
        Channel.connect(server.address, token=token) as client,
    ):
        assert server.address.startswith("127.0.0.1:")
        greet(server, client)
        assert server.local_host == client.local_host == "127.0.0.1"
        assert server.receive(0.01) is None
        messages = [b"%d" % n for n in range(3000)] + [bytes(MAX_MESSAGE_BYTES)]
        for message in messages:
            client.send(message)
        client.close()
        assert [server.receive(10) for _ in messages] == messages
        with pytest.raises(ConnectionError, match="the peer has closed"):
            server.receive(10)


@pytest.mark.parametrize("leaving", [0, 1], ids=["server", "client"])
def test_the_local_host_is_known_after_the_connection_has_gone(leaving):
    with Channel.listen("127.0.0.2:0") as server, Channel.connect(server.address) as client:
        with pytest.raises(ConnectionError, match="no peer"):
            server.local_host  # noqa: B018
        greet(server, client)
        ends = (server, client)
        ends[leaving].close()
        time.sleep(0.1)  # ZeroMQ closes the other descriptor by itself
        with contextlib.ExitStack() as stack:
            for _ in range(64):  # take the numbers that are free now
                stack.enter_context(socket.socket())
            assert (server.local_host, client.local_host) == ("127.0.0.2", "127.0.0.1")


def wildcard_listener():
    with Channel.listen("0.0.0.0:0", token=TOKEN) as channel:
        yield channel.address.rpartition(":")[2]
        channel.send(channel.receive(30))
        yield channel.local_host


def caller(address):
    with Channel.connect(address, token=TOKEN) as channel:
        channel.send(b"echo")
        channel.receive(30)
        yield channel.local_host


def test_the_local_host_is_the_address_on_the_way_to_the_peer(hosts, spawn):
    server = spawn(wildcard_listener, prefix=hosts[0].prefix)
    client = spawn(caller, f"{hosts[0].ip}:{server.read()}", prefix=hosts[1].prefix)
    assert (server.ask(), client.read()) == (hosts[0].ip, hosts[1].ip)


@pytest.mark.parametrize("token", [None, TOKEN])
def test_a_message_sent_before_the_connection_stands_survives_the_close(token):
    for _ in range(5):
        with Channel.listen(token=token) as server:
            with Channel.connect(server.address, token=token) as client:
                client.send(b"a last word")
            assert server.receive(10) == b"a last word"


def test_closing_wakes_a_receiver():
    channel = Channel.listen()
    threading.Timer(0.05, channel.close).start()
    with pytest.raises(ConnectionError, match="closed"):
        channel.receive()


@pytest.mark.parametrize("address", ["0.0.0.0:5555", "192.0.2.1:5555", "[::]:5555"])
def test_off_loopback_needs_a_token(address):
    for listening in (True, False):
        with pytest.raises(ValueError, match="need a shared token"):
            _resolve(address, None, listening)


def test_bad_addresses_and_tokens_are_refused():
    for address in ("localhost", "127.0.0.1:65536", "127.0.0.1:x", ""):
        with pytest.raises(ValueError, match="must look like"):
            Channel.listen(address)
    with pytest.raises(ValueError, match="16 or more"):
        Channel.listen(token="short")
    with Channel.listen("0") as taken, pytest.raises(OSError, match="already in use"):
        Channel.listen(taken.address)


@pytest.mark.parametrize("token", [None, "another token, as long"])
def test_a_wrong_token_is_turned_away_and_the_right_one_still_served(token):
    with Channel.listen(token=TOKEN) as server:
        with Channel.connect(server.address, token=token) as stranger:
            stranger.send(b"let me in")
            with pytest.raises(ConnectionError, match="another token"):
                stranger.receive(10)
        with Channel.connect(server.address, token=TOKEN) as client:
            greet(server, client)


@pytest.mark.parametrize("header_bytes", [0, 300])
def test_an_http_request_is_not_taken_for_the_peer(header_bytes):
    with Channel.listen() as server:
        with socket.create_connection(split_address(server.address)) as stray:
            stray.sendall(b"GET /metrics HTTP/1.1\r\nAccept: %s\r\n\r\n" % (b"x" * header_bytes))
            time.sleep(0.1)
        with Channel.connect(server.address) as client:
            time.sleep(0.1)  # both have come before the server looks
            greet(server, client)


def test_later_connections_do_not_disturb_the_pair():
    with Channel.listen() as server, Channel.connect(server.address) as client:
        greet(server, client)
        host, port = server.address.split(":")
        with socket.create_connection((host, int(port))) as stray:
            stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        with Channel.connect(server.address) as second:
            second.send(b"me too")
            assert server.receive(0.2) is None
        greet(server, client)


def test_the_size_limit_holds_on_both_sides():
    with Channel.listen() as server, zmq.Context() as context, context.socket(zmq.PAIR) as peer:
        with pytest.raises(ValueError, match="control message may have"):
            server.send(bytes(MAX_MESSAGE_BYTES + 1))
        peer.linger = 0
        peer.connect(f"tcp://{server.address}")
        peer.send(b"small")
        assert server.receive(10) == b"small"
        peer.send(bytes(MAX_MESSAGE_BYTES + 1024))
        with pytest.raises(ConnectionError):
            server.receive(10)


def listener():
    channel = Channel.listen()
    yield channel.address
    channel.send(channel.receive(30))
    yield None


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_peer_is_noticed(spawn, stop):
    child = spawn(listener)
    with Channel.connect(child.read(), timeout=1) as channel:
        channel.send(b"echo")
        child.ask()
        assert channel.receive(10) == b"echo"
        os.kill(child.process.pid, stop)
        with pytest.raises(ConnectionError, match="has died"):
            channel.receive(10)
