"""The decode side of a transfer: asks for prompts' blocks, and knows when each block is safe."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from fd_ops.runtime.blocks import Ids, as_ids
from fd_ops.runtime.scalars import check_integer
from fd_ops.transfer.link.ipc import IpcIncoming
from fd_ops.transfer.link.link import Link
from fd_ops.transfer.link.messages import Abort, Closed, Expect, Message, Piece, Wanted
from fd_ops.transfer.link.mooncake import MooncakeIncoming
from fd_ops.transfer.link.transport import Incoming

__all__ = ["Arrived", "CacheReceiver", "Failed", "Released"]


@dataclass(frozen=True)
class Arrived:
    """Every layer is in place, and the blocks are yours again. `payload` is the sender's."""

    request_id: str
    payload: bytes
    has_drafts: bool  # the draft blocks are filled too


@dataclass(frozen=True)
class Failed:
    """The prompt will not arrive. Its blocks may still be written until `Released`."""

    request_id: str
    cause: str


@dataclass(frozen=True)
class Released:
    """Nothing can write to the blocks of a failed or aborted request any more."""

    request_id: str


@dataclass
class _Transfer:
    request_id: str
    blocks: list[Ids]  # to be filled: the model's, then the draft layers'
    wanted: bool = True


class CacheReceiver(Link[Arrived | Failed | Released, Incoming]):
    """Fills blocks of `cache` from the `CacheSender` at the other end of `channel`.

    The arguments are the sender's. With the ipc transport, a CPU cache must be a `SharedCache`.

    The blocks of a request belong to the transfer until `poll` gives `Arrived` or `Released` for
    it. No timeout releases them: a frozen sender that has the cache mapped could still wake up.
    """

    _role = "receiver"
    _transports = MappingProxyType({"ipc": IpcIncoming, "mooncake": MooncakeIncoming})

    def _prepare(self) -> None:
        self._transfers: dict[int, _Transfer] = {}  # by serial
        self._serials: dict[str, int] = {}
        self._counter = itertools.count()
        layout = self._cache.layout
        self._filling = [np.zeros(n, bool) for n in (layout.num_blocks, layout.num_draft_blocks)]

    def request(
        self,
        request_id: str,
        num_tokens: int,
        blocks: Sequence[int],
        *,
        num_held_blocks: int = 0,
        draft_blocks: Sequence[int] = (),
        num_held_draft_blocks: int = 0,
        payload: bytes = b"",
    ) -> None:
        """Asks for a prompt's cache, once the framework's current stream is done with the blocks.

        `blocks` are this side's, from the prompt's start; the first `num_held_blocks` are already
        filled, and are skipped. Likewise `draft_blocks`, if any. `payload` goes to the sender.
        """
        if not isinstance(request_id, str):
            raise TypeError(f"request_id must be a string, got {request_id!r}")
        num_tokens = check_integer(num_tokens, "num_tokens", 1)
        count = -(-num_tokens // self._cache.layout.block_size)
        model = _wanted(blocks, num_held_blocks, count, "blocks")
        count = count if len(draft_blocks) else 0
        draft = _wanted(draft_blocks, num_held_draft_blocks, count, "draft_blocks")
        transfer = _Transfer(request_id, [as_ids(pool.blocks, "blocks") for pool in (model, draft)])
        self._transport.check_cache()
        self._current_stream().synchronize()
        with self._lock:
            self._check_free(transfer)
            if self._error is not None:
                return self._emit(Failed(request_id, self._error), Released(request_id))
            serial = next(self._counter)
            self._post(Expect(serial, request_id, num_tokens, model, draft, bytes(payload)))
            self._transfers[serial], self._serials[request_id] = transfer, serial
            for filling, ids in zip(self._filling, transfer.blocks, strict=True):
                filling[ids] = True

    def abort(self, request_id: str) -> None:
        """Gives up on a request. `Released` follows, unless its last event is already waiting."""
        with self._lock:
            serial = self._serials.get(request_id)
            if serial is not None and self._transfers[serial].wanted:
                self._post(Abort(serial))
                self._give_up(serial)

    def _check_free(self, transfer: _Transfer) -> None:
        if transfer.request_id in self._serials:
            raise ValueError(f"the request {transfer.request_id!r} is still in transfer")
        names = ("blocks", "draft_blocks")
        for name, filling, ids in zip(names, self._filling, transfer.blocks, strict=True):
            if len(ids) and not 0 <= ids.min() <= ids.max() < len(filling):
                bad = ids.min() if ids.min() < 0 else ids.max()
                raise ValueError(f"{name} has {bad}, but there are {len(filling)} blocks")
            if len(np.unique(ids)) < len(ids) or filling[ids].any():
                raise ValueError(f"{name} must not repeat, or belong to another transfer")

    def _give_up(self, serial: int) -> None:
        self._transfers[serial].wanted = False
        if not self._transport.written_by_sender:
            self._release(serial)

    def _release(self, serial: int) -> None:
        self._remove(serial, Released(self._transfers[serial].request_id))

    def _remove(self, serial: int, *events: Arrived | Failed | Released) -> None:
        transfer = self._transfers[serial]
        for filling, ids in zip(self._filling, transfer.blocks, strict=True):
            filling[ids] = False
        del self._transfers[serial], self._serials[transfer.request_id]
        self._emit(*events)

    def _handle(self, message: Message) -> None:
        if isinstance(message, Piece) and isinstance(self._transport, MooncakeIncoming):
            self._jobs.put(functools.partial(self._take, self._transport, message))
        elif not isinstance(message, Closed):
            self._transport.handle(message)
        elif self._transport.written_by_sender:
            self._settle(message)
        else:
            self._jobs.put(functools.partial(self._settle, message))  # behind its pieces

    def _take(self, transport: MooncakeIncoming, piece: Piece) -> None:
        if self._error is not None:
            return
        transport.fetch(piece)
        pool = int(piece.layer >= self._cache.layout.num_layers)
        staged_ids: list[int] = []
        dst_ids: list[int] = []
        # Under the lock, so that an abort comes wholly before the write or after it.
        with self._lock:
            offset = 0
            for serial, start, count in piece.runs:
                if serial in self._transfers:
                    staged_ids += range(offset, offset + count)
                    dst_ids += self._transfers[serial].blocks[pool][start : start + count].tolist()
                offset += count
            transport.scatter(piece.layer, as_ids(staged_ids, "runs"), as_ids(dst_ids, "runs"))

    def _settle(self, closed: Closed) -> None:
        with self._lock:
            if closed.serial not in self._transfers:  # given up
                return
            transfer = self._transfers[closed.serial]
            name = transfer.request_id
            if not transfer.wanted:
                self._release(closed.serial)
            elif closed.cause is None:
                self._remove(closed.serial, Arrived(name, closed.payload, closed.has_drafts))
            else:
                self._remove(closed.serial, Failed(name, closed.cause), Released(name))

    def _fail_all(self, cause: str) -> None:
        for serial, transfer in list(self._transfers.items()):
            if transfer.wanted:
                self._emit(Failed(transfer.request_id, cause))
                self._give_up(serial)

    def _farewell(self, cause: str) -> None:
        self._wait_for_jobs(self._channel.timeout)  # what came before it may complete requests
        super()._farewell(cause)

    def _finish(self) -> None:
        self._transport.wait_for_sender()
        with self._lock:
            for serial in list(self._transfers):
                self._release(serial)
        super()._finish()


def _wanted(blocks: Sequence[int], held: int, count: int, name: str) -> Wanted:
    if len(blocks) < count:
        raise ValueError(f"{name} must have {count} ids for these tokens, got {len(blocks)}")
    held = check_integer(held, f"num_held_{name}", 0, count)
    return Wanted(held, as_ids(blocks, name)[held:count].tolist())
