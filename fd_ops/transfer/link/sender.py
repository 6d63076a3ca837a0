"""The prefill side of a transfer: sends each layer's blocks while later layers compute."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from fd_ops.cache.layout.tensors import KVCache
from fd_ops.runtime.blocks import Ids, as_ids
from fd_ops.runtime.scalars import check_integer
from fd_ops.runtime.streams import Event
from fd_ops.transfer.link.channel import check_size
from fd_ops.transfer.link.ipc import IpcOutgoing
from fd_ops.transfer.link.link import Link
from fd_ops.transfer.link.messages import Abort, Closed, Expect, Message, encode
from fd_ops.transfer.link.mooncake import MooncakeOutgoing
from fd_ops.transfer.link.transport import Outgoing, Run

__all__ = ["CacheSender", "Cancelled", "Chunk", "Order", "Step"]


class Order:
    """The receiver's wish for the cache of a prompt of `num_tokens`. `payload` is its engine's.

    It holds the prompt's first `num_held_blocks` blocks already, and wants the other `num_blocks`.
    """

    def __init__(self, message: Expect, num_layers: int) -> None:
        self.request_id = message.request_id
        self.num_tokens = message.num_tokens
        self.payload = message.payload
        self.num_held_blocks = message.model.first
        self.num_blocks = len(message.model.blocks)
        self._serial = message.serial
        pools = (message.model, message.draft)
        self._wanted = [(pool.first, as_ids(pool.blocks, "blocks")) for pool in pools]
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

    `blocks` and `draft_blocks` are this side's, from the prompt's start.
    """

    order: Order
    blocks: Sequence[int]
    num_tokens: int
    draft_blocks: Sequence[int] = field(default=(), kw_only=True)


class Step:
    """One forward pass. Leaving the `with` block makes the chunks' blocks safe to reuse."""

    def __init__(self, sender: CacheSender, chunks: Sequence[Chunk]) -> None:
        self._sender = sender
        self._ready = [(chunk.order, _ready_blocks(chunk, sender._cache)) for chunk in chunks]

    def send(self, layer: int) -> None:
        """Sends a layer once the work now on the framework's current stream, its write included,
        is done. Does not wait for that."""
        self._sender._send(layer, self._ready)

    def __enter__(self) -> Step:
        return self

    def __exit__(self, *exception: object) -> None:
        self._sender._release_sources()


def _ready_blocks(chunk: Chunk, cache: KVCache) -> list[Ids]:
    """Our model and draft blocks that are complete and wanted. A middle chunk's last is not."""
    order, layout = chunk.order, cache.layout
    tokens = check_integer(chunk.num_tokens, "num_tokens", 0, order.num_tokens)
    count, rest = divmod(tokens, layout.block_size)
    count += bool(rest) and tokens == order.num_tokens
    if len(chunk.blocks) < count:
        raise ValueError(f"{tokens} tokens need {count} blocks, got {len(chunk.blocks)}")
    given = (
        (chunk.blocks, "blocks", layout.num_blocks),
        (chunk.draft_blocks, "draft_blocks", layout.num_draft_blocks),
    )
    ready = []
    for (blocks, name, limit), (first, wanted) in zip(given, order._wanted, strict=True):
        ids = as_ids(blocks, name)[first:count][: len(wanted)]
        for block in (ids.min(), ids.max()) if len(ids) else ():
            check_integer(block, f"each of {name}", 0, limit - 1)
        ready.append(ids)
    return ready


class CacheSender(Link[Order | Cancelled, Outgoing]):
    """Sends blocks of `cache` to the `CacheReceiver` at the other end of `channel`.

    `transport` is "ipc" on one host, or "mooncake". The two layouts must agree in all but their
    numbers of blocks, as must `identity`, which should name the weights and the rank. The peer has
    `connect_timeout` seconds to appear. The sender owns the channel from here on.

    `poll` gives each `Order`. Compute its prompt inside `step`s, then call `finish` or `fail`.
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
        """Tells the receiver, once the blocks are there, that it has the whole prompt."""
        layout = self._cache.layout
        with self._lock:
            if order._serial not in self._orders:
                return
            model, draft = (len(wanted) for _, wanted in order._wanted)
            for layer, sent in enumerate(order._sent[: layout.num_layers]):
                if sent < model:
                    raise ValueError(
                        f"{order} is not done: layer {layer} has sent {sent} of {model} blocks"
                    )
            drafts = order._sent[layout.num_layers :]
            has_drafts = bool(drafts) and min(drafts) == draft and draft + order._wanted[1][0] > 0
            self._close(order, Closed(order._serial, None, bytes(payload), has_drafts))

    def fail(self, order: Order, cause: str) -> None:
        """Gives up on an order. The receiver learns the cause."""
        with self._lock:
            if order._serial in self._orders:
                self._close(order, Closed(order._serial, str(cause)))

    def _send(self, layer: int, ready: list[tuple[Order, list[Ids]]]) -> None:
        check_integer(layer, "layer", 0, len(self._cache) - 1)
        pool = int(layer >= self._cache.layout.num_layers)
        with self._lock:
            runs = []
            for order, blocks in ready:
                start, end = order._sent[layer], len(blocks[pool])
                if start < end and order._serial in self._orders:
                    wanted = order._wanted[pool][1]
                    run = Run(order._serial, start, blocks[pool][start:], wanted[start:end])
                    runs.append((order, run))
                    order._sent[layer] = end
            if not runs:
                return
            job = functools.partial(self._copy, layer, runs, self._current_stream().record())
            if self._transport.inline:
                self._run(job)
            else:
                self._jobs.put(job)

    def _copy(self, layer: int, runs: list[tuple[Order, Run]], written: Event) -> None:
        wanted = [run for order, run in runs if not order._dropped]
        if wanted and self._error is None:
            self._transport.stream.wait(written)
            self._transport.send(layer, wanted)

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
        self._emit(*(Cancelled(order, cause) for order in self._orders.values()))
        self._orders.clear()
