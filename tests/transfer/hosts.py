"""Two network namespaces joined by a virtual cable.

Mooncake listens on every interface, so no test starts it anywhere else.
"""

import contextlib
import functools
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from .helpers import eventually

TOKEN = "a token for the tests"


class Host(NamedTuple):
    ip: str
    prefix: tuple  # runs a command there

    def run(self, command):
        subprocess.run([*self.prefix, *command.split()], check=True, capture_output=True)


@contextlib.contextmanager
def _namespace(ip, unshare):
    """It lasts as long as a process that waits for its input to close."""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    with subprocess.Popen([*unshare, "sh", "-c", "echo; cat"], **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip(f"may not make a network namespace: {holder.stderr.read().decode()}")
        enter = ("nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials")
        yield Host(ip, enter), holder.pid


@functools.cache
def what_to_install():
    """Why Mooncake's tests cannot run here, or None. Its libraries stay out of this process."""
    if not importlib.util.find_spec("mooncake"):
        return "needs Mooncake: pip install 'fd-ops[mooncake]'"
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return "needs unshare, nsenter and ip: apt-get install util-linux iproute2"
    load = [sys.executable, "-c", "import mooncake.engine, mooncake.store"]
    if (loaded := subprocess.run(load, capture_output=True, text=True)).returncode:
        cause = loaded.stderr.strip().rpartition("\n")[2]
        return f"Mooncake cannot be loaded ({cause}): apt-get install libcurl4 libibverbs1 libnuma1"
    return None


@contextlib.contextmanager
def two_hosts():
    if reason := what_to_install():
        pytest.skip(reason)
    with (
        _namespace("10.77.0.1", ("unshare", "--map-root-user", "--net")) as (first, _),
        _namespace("10.77.0.2", (*first.prefix, "unshare", "--net")) as (second, pid),
    ):
        try:
            first.run(f"ip link add cable type veth peer name cable netns {pid}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"may not join network namespaces: {error.stderr.decode()}")
        for host in (first, second):
            host.run(f"ip address add {host.ip}/24 dev cable")
            host.run("ip link set cable up")
            host.run("ip link set lo up")
        yield first, second


@contextlib.contextmanager
def mooncake_master(host):
    """Its process and its address, once it accepts connections."""
    program = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
    options = [f"--rpc_address={host.ip}", "--rpc_port=50051", f"--metrics_host={host.ip}"]
    with subprocess.Popen([*host.prefix, program, *options], stderr=subprocess.DEVNULL) as master:
        try:
            listening = Path(f"/proc/{master.pid}/net/tcp")
            eventually(lambda: f":{50051:X} 00000000:0000 0A" in listening.read_text(), 60)
            yield master, f"{host.ip}:50051"
        finally:
            master.kill()
