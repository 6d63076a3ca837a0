import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

import fd_ops
from fd_ops import frameworks
from fd_ops.ops import current_device
from fd_ops.transfer import CacheReceiver, CacheSender, Channel

from .ends import PLAIN, new_cache
from .helpers import Children, native_framework
from .hosts import two_hosts


@pytest.fixture(autouse=True)
def namespace(monkeypatch):
    """Names of this test's own, which its child processes inherit."""
    name = f"test-{secrets.token_hex(4)}"
    monkeypatch.setenv("FD_OPS_NAMESPACE", name)
    monkeypatch.setattr(current_device, "_chosen", None)
    return name


@pytest.fixture
def framework(device):
    """The usual framework of `device`, which is made the current one."""
    fd_ops.set_device(device)
    return frameworks.get(native_framework(device))


@pytest.fixture
def spawn():
    """`spawn(function, *arguments)` runs a generator in a process that ends with the test."""
    with Children() as children:
        yield children.spawn


@pytest.fixture(scope="module")
def hosts():
    """Two hosts with nothing but a cable between them, for Mooncake."""
    with two_hosts() as pair:
        yield pair


@pytest.fixture
def connect():
    """`connect(from_cache, to_cache)` gives the futures of a sender and a receiver."""
    futures = []

    def both(ours, theirs, **receiver_options):
        listening = Channel.listen()
        with ThreadPoolExecutor(2) as threads:
            futures.append(threads.submit(CacheSender, ours, listening))
            connecting = Channel.connect(listening.address)
            futures.append(threads.submit(CacheReceiver, theirs, connecting, **receiver_options))
        return futures[-2:]

    yield both
    for future in futures:
        if not future.exception():
            future.result().close()


@pytest.fixture
def pair(connect, device):
    def linked(layout=PLAIN, strided=""):
        source = new_cache(layout, device, filled=True, strided="sender" in strided)
        cache = new_cache(layout, device, strided="receiver" in strided)
        sender, receiver = (future.result() for future in connect(source, cache))
        return sender, receiver, cache

    return linked
