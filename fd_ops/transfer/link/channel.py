"""A connection between two processes for small control messages, over ZeroMQ."""

from __future__ import annotations

import contextlib
import hashlib
import ipaddress
import math
import os
import select
import socket
import threading
import time
import weakref

import zmq
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

MAX_MESSAGE_BYTES = 16 << 20
_MIN_TOKEN_LENGTH = 16
_POLLIN, _POLLOUT = int(zmq.POLLIN), int(zmq.POLLOUT)
_RETRY_MS = 50
_FLUSH_MS = 1000
_REFUSED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class Channel:
    """One end of a connection to one peer. Either side may listen; the other connects.

    An address is "host:port", or a port alone for loopback. Any other host needs a `token` of 16
    or more characters that both sides share. The token encrypts the connection and never travels.

    A peer that closes or dies is noticed at once, and one that is frozen or cut off after `timeout`
    seconds. A connection that is lost stays lost. Any thread may send, and one may receive.
    """

    def __init__(self, address: str, token: str | None, timeout: float, listening: bool) -> None:
        """Use `listen` or `connect`."""
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, got {timeout}")
        host, port = _resolve(address, token, listening)
        self.timeout = timeout
        self._listening = listening
        self._lock = threading.Lock()  # ZeroMQ's sockets serve one thread at a time
        self._lost: str | None = None
        # Descriptors serve as names only: ZeroMQ's thread may close one at any moment.
        self._connections: set[int] = set()  # the open ones: strangers may connect too
        self._endpoints: dict[int, str] = {}  # the listener's address in each, open or not
        self._peer: int | None = None
        self._hung_up = False
        self._unsent: list[bytes] = []
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self._wake).atexit = False

        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._socket = context.socket(zmq.PAIR)
        self._monitor = self._socket.get_monitor_socket()
        self._destroy = weakref.finalize(self, _destroy, context, self._socket, self._monitor)
        self._destroy.atexit = False  # a link may still be using it
        self._poll = select.poll()
        for descriptor in (self._socket.FD, self._monitor.FD, self._wake):
            self._poll.register(descriptor, select.POLLIN)
        self._configure(token, ipv6=":" in host)
        endpoint = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        try:
            (self._socket.bind if listening else self._socket.connect)(endpoint)
        except zmq.ZMQError as error:
            self._destroy()
            reason = os.strerror(error.errno or 0)
            raise OSError(error.errno, f"cannot use the address {address}: {reason}") from None
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")

    @classmethod
    def listen(
        cls, address: str = "127.0.0.1:0", *, token: str | None = None, timeout: float = 10.0
    ) -> Channel:
        """Listens for the peer, and returns at once. `OSError` if the address is taken.

        Port 0 picks a free one, which the attribute `address` then shows.
        """
        return cls(address, token, timeout, listening=True)

    @classmethod
    def connect(cls, address: str, *, token: str | None = None, timeout: float = 10.0) -> Channel:
        """Returns at once, and keeps trying until the peer listens."""
        return cls(address, token, timeout, listening=False)

    @property
    def has_peer(self) -> bool:
        """Whether a message has come."""
        return self._peer is not None

    @property
    def local_host(self) -> str:
        """The address of this host as the peer sees it, once a message has come."""
        with self._lock:
            if self._peer is None:
                raise ConnectionError("the channel has no peer")
            host, port = split_address(self._endpoints[self._peer])
        return host if self._listening else _source_towards(host, port)

    def send(self, message: bytes) -> None:
        """Sends up to 16 MiB, and never waits.

        A message to a peer that is lost is dropped. One to a peer that has not connected yet leaves
        during a later `send` or `receive`.
        """
        check_size(message)
        with self._lock:
            if self._lost is None:
                self._unsent.append(message)
                if self._flush():  # which has swallowed the edge on which `receive` sleeps
                    os.eventfd_write(self._wake, 1)

    def receive(self, timeout: float | None = None) -> bytes | None:
        """The next message, or None after `timeout` seconds. `ConnectionError` follows the last."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            with self._lock:
                message = self._try_receive()
                if message is not None:
                    return message
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return None
            if (self._wake, select.POLLIN) in self._poll.poll(min(remaining, 1.0) * 1000):
                os.eventfd_read(self._wake)

    def close(self, *, flush: bool = True) -> None:
        """Ends the connection. With `flush`, what was sent has up to a second to leave."""
        with self._lock:
            self._lose("the channel is closed", flush)
        os.eventfd_write(self._wake, 1)

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _configure(self, token: str | None, ipv6: bool) -> None:
        milliseconds = math.ceil(self.timeout * 1000)
        options = {
            zmq.IPV6: ipv6,
            zmq.MAXMSGSIZE: MAX_MESSAGE_BYTES + 64,  # room for the encryption's header
            zmq.SNDHWM: 0,
            zmq.RCVHWM: 0,  # a full queue would hold up the heartbeats too
            zmq.RECONNECT_IVL: _RETRY_MS,
            zmq.HEARTBEAT_IVL: max(1, milliseconds // 4),
            zmq.HEARTBEAT_TIMEOUT: milliseconds,
            zmq.LINGER: _FLUSH_MS,
        }
        for option, value in options.items():
            self._socket.set(option, value)
        if token is None:
            # Turns off ZMTP 1.0, which has no greeting and would read an HTTP request as a message.
            self._socket.zap_domain = b"fd_ops"
            return
        # CURVE never sends the server's public key and admits only those who know it.
        seed = hashlib.scrypt(token.encode(), salt=b"fd_ops channel 1", n=2**14, r=8, p=1, dklen=32)
        secret = z85.encode(seed)
        if self._listening:
            self._socket.curve_secretkey = secret
            self._socket.curve_server = True
        else:
            self._socket.curve_publickey, self._socket.curve_secretkey = zmq.curve_keypair()
            self._socket.curve_serverkey = zmq.curve_public(secret)

    def _flush(self) -> bool:
        """Hands on what is unsent, unless no peer has come yet. Returns whether a message waits."""
        while (events := _events(self._socket)) & _POLLOUT and self._unsent:
            with contextlib.suppress(zmq.Again):
                self._socket.send(self._unsent[0], zmq.DONTWAIT)
                del self._unsent[0]
        return bool(events & _POLLIN)

    def _try_receive(self) -> bytes | None:
        if self._lost is not None:
            raise ConnectionError(self._lost)
        ended = self._watch()  # first: a peer's last messages come before its departure
        if not self._flush():
            if ended is None:
                return None
            self._lose(ended, flush=False)
            raise ConnectionError(ended)
        frame = self._socket.recv(zmq.DONTWAIT, copy=False)
        if self._peer is None:
            self._watch()
            self._peer = frame.get(zmq.SRCFD)
        return frame.bytes

    def _watch(self) -> str | None:
        """Why the connection has ended, if it has."""
        while _events(self._monitor) & _POLLIN:
            report = parse_monitor_message(self._monitor.recv_multipart())
            event, descriptor = report["event"], int(report["value"])
            if event in (zmq.EVENT_ACCEPTED, zmq.EVENT_CONNECTED) and self._peer is None:
                self._connections.add(descriptor)
                self._endpoints[descriptor] = report["endpoint"].decode()
            elif event == zmq.EVENT_DISCONNECTED:
                self._connections.discard(descriptor)
            if event & (_REFUSED | zmq.EVENT_DISCONNECTED) and not self._listening:
                self._hung_up = True
        if self._peer is not None and self._peer not in self._connections:
            return f"the peer has closed, has died, or has not answered for {self.timeout:g} s"
        if self._peer is None and self._hung_up:
            return f"{self.address} hung up: it has another token, or another peer, or has ended"
        return None

    def _lose(self, cause: str, flush: bool) -> None:
        if self._lost is None:
            if not flush or self._watch() is not None:
                self._socket.set(zmq.LINGER, 0)
            self._lost = cause
            self._destroy()


def _events(zmq_socket: zmq.Socket[bytes]) -> int:
    return int(zmq_socket.get(zmq.EVENTS))


def _source_towards(ip: str, port: int) -> str:
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((ip, port))  # chooses a route, and sends nothing
        return str(probe.getsockname()[0])


def check_size(message: bytes) -> None:
    if len(message) > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"a control message may have {MAX_MESSAGE_BYTES} bytes, got {len(message)}"
        )


def _destroy(context: zmq.Context[zmq.Socket[bytes]], *sockets: zmq.Socket[bytes]) -> None:
    sockets[0].disable_monitor()
    for each in sockets:
        each.close()
    context.term()


def split_address(address: str, lowest_port: int = 1) -> tuple[str, int]:
    host, _, port = str(address).removeprefix("tcp://").rpartition(":")
    if not port.isdecimal() or not lowest_port <= int(port) < 2**16:
        raise ValueError(f"an address must look like 127.0.0.1:5555, got {address!r}")
    return host.strip("[]") or "127.0.0.1", int(port)


def _resolve(address: str, token: str | None, listening: bool) -> tuple[str, int]:
    host, port = split_address(address, 0 if listening else 1)
    if token is not None and len(token) < _MIN_TOKEN_LENGTH:
        raise ValueError(f"the token must have {_MIN_TOKEN_LENGTH} or more characters")
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise ValueError(f"cannot find the host of {address!r}: {error.strerror}") from None
    ip = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    if token is None and not ipaddress.ip_address(ip).is_loopback:
        raise ValueError(f"{address} is not a loopback address, so both sides need a shared token")
    return ip, port
