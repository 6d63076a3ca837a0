"""The transport on one host: the sender maps the receiver's cache and writes a layer a launch."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Sequence

import numpy as np
import psutil

from fd_ops.runtime.blocks import copy_table
from fd_ops.runtime.memory import Route
from fd_ops.runtime.streams import Event
from fd_ops.transfer.link.messages import Message
from fd_ops.transfer.link.shortcut import Shortcut
from fd_ops.transfer.link.transport import Fields, Incoming, Outgoing, Run
from fd_ops.transfer.sharing import names
from fd_ops.transfer.sharing import tensors as sharing
from fd_ops.transfer.sharing.owners import Owner, OwnerWatch

_EXIT_POLL_S = 0.01
_OTHER_HOST = "the ipc transport needs both sides on one host, with one user and one /dev/shm"


def _pid_namespace() -> str:
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


class IpcOutgoing(Outgoing):
    _writer: Owner | None = None  # held for as long as a write could still land
    _to_receiver: Shortcut | None = None

    @property
    def inline(self) -> bool:
        return self.stream.asynchronous

    def offer(self, local_host: str) -> Fields:
        names.process_owner()  # clears away what dead senders left
        self._writer = Owner()
        offer = {"writer": self._writer.token, "pid": str(os.getpid()), "pids": _pid_namespace()}
        with contextlib.suppress(OSError):  # either side may be without a shortcut
            self._to_receiver = Shortcut.create(self._writer)
            offer["shortcut"] = self._to_receiver.name
        return offer

    def open(self, offer: Fields, post: Callable[[Message], None]) -> None:
        self._attachments: list[list[sharing.Attachment]] = [[] for _ in self.layers]
        for spec in self.cache.layout.specs():
            try:
                name, namespace = spec.shared_name(0, 0), offer["namespace"]
                attachment = sharing.attach(name, (self.cache.device,), namespace=namespace)
            except FileNotFoundError:
                raise ValueError(_OTHER_HOST) from None
            self._attachments[spec.layer].append(attachment)
        self._tables = [
            copy_table(ours, (attachment.tensor for attachment in theirs))
            for ours, theirs in zip(self.layers, self._attachments, strict=True)
        ]

    def send(self, layer: int, runs: Sequence[Run]) -> None:
        src_ids = np.concatenate([run.src_ids for run in runs])
        dst_ids = np.concatenate([run.dst_ids for run in runs])
        group = (self._tables[layer], src_ids, dst_ids)
        self.stream.copy(Route.DEVICE_TO_DEVICE, [group], ("blocks", "the receiver's blocks"))

    def hasten(self, message: bytes, after: Event) -> None:
        if self._to_receiver is not None:
            self._to_receiver.send(message, after)

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # a device that has failed writes no more either
            self.stream.synchronize()
        self._tables, self._attachments = [], []
        if self._writer is not None:
            self._writer.release()
        names.sweep()  # returns the memory of a receiver that was killed


class IpcIncoming(Incoming):
    written_by_sender = True
    _publications: Sequence[sharing.Publication] = ()
    _writer: OwnerWatch | None = None
    _process: psutil.Process | None = None

    def offer(self, local_host: str) -> Fields:
        # Only the names go over the channel. The handles stay in records that one user can read.
        self.namespace = f"link-{secrets.token_hex(8)}"
        named = {spec.shared_name(0, 0): tensor for spec, tensor in self._tensors}
        try:
            self._publications = sharing.publish_all(named, self.namespace)
        except ValueError as error:
            raise ValueError(
                f"the ipc transport needs to receive into a fd_ops.transfer.SharedCache: {error}"
            ) from None
        return {"namespace": self.namespace}

    def open(self, offer: Fields, post: Callable[[Message], None]) -> None:
        self._writer = OwnerWatch(offer["writer"])
        if not self._writer.alive():
            raise ValueError(_OTHER_HOST)
        with contextlib.suppress(KeyError, OSError):
            self.shortcut = Shortcut(offer["shortcut"])
        if self.stream.asynchronous and offer["pids"] == _pid_namespace():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process = psutil.Process(int(offer["pid"]))

    def wait_for_sender(self) -> None:
        if self._writer is None:
            return
        self._writer.wait()
        # A killed process loses its lock a moment before the driver stops its kernels.
        while self._process and not self._writer.released() and not _has_exited(self._process):
            time.sleep(_EXIT_POLL_S)

    def close(self) -> None:
        for publication in self._publications:
            publication.withdraw()
        self._publications = ()


def _has_exited(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.is_running():
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    return True
