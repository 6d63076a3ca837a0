"""The prefill side of a transfer: sends each layer's blocks while later layers compute."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

import numpy as np

from fd_ops.cache.layout import CacheLayout
from fd_ops.runtime.blocks import as_ids
from fd_ops.runtime.scalars import check_integer
from fd_ops.runtime.streams import Event
from fd_ops.transfer.link.channel import check_size
from fd_ops.transfer.link.ipc import IpcOutgoing
from fd_ops.transfer.link.link import Link
from fd_ops.transfer.link.messages import Abort, Closed, Expect, Message, encode
from fd_ops.transfer.link.mooncake import MooncakeOutgoing
from fd_ops.transfer.link.tables import BlockTables, by_group
from fd_ops.transfer.link.transport import Moves, Outgoing


class Order:
    """The receiver's request for the cache of one prompt, as `CacheSender.poll` gives it.

    `request_id`, `num_tokens` and `payload` are what the receiver gave to `request`. It holds the
    prompt's first `num_held_blocks` blocks already, and wants the other `num_blocks`.
    """

    def __init__(self, message: Expect, num_layers: int) -> None:
        self.request_id = message.request_id
        self.num_tokens = message.num_tokens
        self.payload = message.payload
        self.num_held_blocks = message.num_held_blocks
        self.num_blocks = message.num_blocks
        self._serial = message.serial
        self._wanted = message.groups
        self._sent = [0] * num_layers  # of the wanted blocks
        self._dropped = False

    def __repr__(self) -> str:
        return f"Order({self.request_id!r}, num_tokens={self.num_tokens})"


@dataclass(frozen=True)
class Cancelled:
    """Nobody wants the order any more. Whatever is still sent for it is ignored."""

    order: Order
    cause: str


@dataclass(frozen=True)
class Chunk:
    """A request's part in a step, after which its first `num_tokens` tokens are written.

    `blocks` and `draft_blocks` are this side's block tables, as in `CacheReceiver.request`. An
    entry may be -1 if its block has been sent or is not wanted, and `draft_blocks` is ignored
    without draft layers. Only a prompt's last chunk sends a block that is partly filled.
    """

    order: Order
    blocks: BlockTables
    num_tokens: int
    draft_blocks: Sequence[int] = field(default=(), kw_only=True)


class Step:
    """One forward pass. Leaving the `with` block makes the chunks' blocks safe to reuse."""

    def __init__(self, sender: CacheSender, chunks: Sequence[Chunk]) -> None:
        self._sender = sender
        self._ready = [(chunk.order, _ready(chunk, sender._cache.layout)) for chunk in chunks]

    def send(self, layer: int) -> None:
        """Sends the chunks' new blocks in one layer. Call it after that layer's `write_cache`.

        The copy follows the work now on the framework's current stream. The call does not wait.
        """
        self._sender._send(layer, self._ready)

    def __enter__(self) -> Step:
        return self

    def __exit__(self, *exception: object) -> None:
        self._sender._release_sources()


def _ready(chunk: Chunk, layout: CacheLayout) -> list[Moves]:
    """In each group, the wanted blocks that are complete, including those sent before."""
    order = chunk.order
    tokens = check_integer(chunk.num_tokens, "num_tokens", 0, order.num_tokens)
    count, rest = divmod(tokens, layout.block_size)
    count += bool(rest) and tokens == order.num_tokens
    drafts = chunk.draft_blocks if layout.num_draft_layers else ()
    tables, ready = by_group(layout, chunk.blocks, drafts), []
    for (name, table), group, wanted in zip(tables, layout.groups, order._wanted, strict=True):
        if len(table) < count and not group.rule.optional:
            raise ValueError(f"{tokens} tokens need {count} blocks, got {len(table)} in {name}")
        positions = as_ids(wanted.positions, "positions")
        ids = table[positions[positions < min(count, len(table))]]
        unsent = ids[min(order._sent[layer] for layer in group.layers) :]
        if not order._dropped and len(unsent):
            for block in (unsent.min(), unsent.max()):
                check_integer(block, f"each wanted id of {name}", 0, group.num_blocks - 1)
        serials = np.full_like(ids, order._serial)
        ready.append(np.array([serials, ids, wanted.blocks[: len(ids)]], np.int64))
    return ready


class CacheSender(Link[Order | Cancelled, Outgoing]):
    """Sends blocks of `cache` to the `CacheReceiver` at the other end of `channel`.

    `poll` gives each `Order`. Compute its prompt inside `step`s, then call `finish` or `fail`.

    Args:
        cache: its layout must be the peer's in all but the numbers of blocks. Strides may differ.
        channel: the link owns it from here on.
        transport: "ipc" on one host, or "mooncake" between hosts.
        identity: text that the peer must give too. It should name the weights and the rank.
        connect_timeout: seconds for the peer to appear, after which `TimeoutError` is raised.

    Raises:
        ValueError: the two sides differ. The message names each field, with both values.
        ConnectionError: the peer could not start. The message has its cause.
    """

    _role = "sender"
    _transports = MappingProxyType({"ipc": IpcOutgoing, "mooncake": MooncakeOutgoing})

    def _prepare(self) -> None:
        self._orders: dict[int, Order] = {}  # those that are open, by serial

    def step(self, chunks: Sequence[Chunk]) -> Step:
        """A context manager around a forward pass. Call its `send` after each layer's write."""
        self._transport.check_cache()
        return Step(self, chunks)

    def finish(self, order: Order, payload: bytes = b"") -> None:
        """Tells the receiver, once the blocks are there, that it has the whole prompt.

        Raises `ValueError` if a layer has blocks left to send. Draft layers may: the receiver then
        learns that it has no drafts. `payload` goes to its engine, and may have up to 16 MiB.
        """
        with self._lock:
            if order._serial not in self._orders:
                return
            drafts = []
            for group, wanted in zip(self._cache.layout.groups, order._wanted, strict=True):
                layer = min(group.layers, key=order._sent.__getitem__)
                sent, count = order._sent[layer], len(wanted.blocks)
                if sent < count and not group.rule.optional:
                    raise ValueError(
                        f"{order} is not done: layer {layer} has sent {sent} of {count} blocks"
                    )
                if group.rule.optional and wanted.asked:
                    drafts.append(sent == count)
            has_drafts = bool(drafts) and all(drafts)
            self._close(order, Closed(order._serial, None, bytes(payload), has_drafts))

    def fail(self, order: Order, cause: str) -> None:
        """Gives up on an order. The receiver learns the cause."""
        with self._lock:
            if order._serial in self._orders:
                self._close(order, Closed(order._serial, str(cause)))

    def _send(self, layer: int, ready: list[tuple[Order, list[Moves]]]) -> None:
        group = self._group_of[check_integer(layer, "layer", 0, len(self._group_of) - 1)]
        with self._lock:
            parts = []
            for order, moves in ready:
                unsent = moves[group][:, order._sent[layer] :]
                if unsent.size and order._serial in self._orders:
                    parts.append((order, unsent))
                    order._sent[layer] += unsent.shape[1]
            if not parts:
                return
            job = functools.partial(self._copy, layer, parts, self._current_stream().record())
            if self._transport.inline:
                self._run(job)
            else:
                self._jobs.put(job)

    def _copy(self, layer: int, parts: list[tuple[Order, Moves]], written: Event) -> None:
        wanted = [moves for order, moves in parts if not order._dropped]
        if wanted and self._error is None:
            self._transport.stream.wait(written)
            self._transport.send(layer, np.concatenate(wanted, axis=1))

    def _release_sources(self) -> None:
        if not self._transport.inline:
            self._wait_for_jobs()
        self._current_stream().wait(self._transport.stream.record())

    def _close(self, order: Order, answer: Closed) -> None:
        """The answer is the fence: it leaves only after every copy that was started or queued."""
        data = encode(answer)
        check_size(data)
        del self._orders[order._serial]
        order._dropped = answer.cause is not None
        copied = self._transport.stream.record()

        def answer_when_copied() -> None:
            copied.synchronize()
            if self._error is None:
                self._channel.send(data)

        self._jobs.put(answer_when_copied)

    def _handle(self, message: Message) -> None:
        if isinstance(message, Expect):
            self._orders[message.serial] = Order(message, len(self._cache))
            self._emit(self._orders[message.serial])
        elif not isinstance(message, Abort):
            self._transport.handle(message)
        elif (order := self._orders.get(message.serial)) is not None:
            self._close(order, Closed(order._serial, "aborted"))
            self._emit(Cancelled(order, "the receiver aborted the request"))

    def _fail_all(self, cause: str) -> None:
        for order in self._orders.values():
            order._dropped = True
            self._emit(Cancelled(order, cause))
        self._orders.clear()
