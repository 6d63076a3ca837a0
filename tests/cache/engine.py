"""A toy engine: each token's cache entry is a hash of all that came before it."""

import hashlib
import itertools
from dataclasses import dataclass

import numpy as np
import pytest

from fd_ops.cache import CacheLayout, CacheManager, CacheTiers, KVCache, Lease
from fd_ops.devices import Device

CPU = Device("cpu", 0)


def serve(manager, tokens, **options):
    """Runs one prompt through a manager without tensors, and returns its lookup."""
    lease = manager.match(tokens, **options)
    assert manager.allocate(lease, len(tokens)) is not None
    manager.commit(lease, len(tokens))
    manager.release(lease)
    return lease.lookup


def prompt(name, length):
    return [1000 * name + position for position in range(length)]


def small_layout(num_blocks, **changes):
    options = dict(num_layers=2, num_kv_heads=1, head_dim=16, block_size=4)
    options |= dict(dtype="uint8", scale_dtype="float32")
    return CacheLayout(num_blocks=num_blocks, **options | changes)


@dataclass(eq=False)
class Request:
    tokens: list
    images: tuple
    seed: tuple
    lease: Lease
    allocation: object = None
    computed: int = 0
    draft_computed: int = 0

    def entries(self, count, draft):
        """[count, 16] bytes. A draft entry also depends on the next token."""
        state, rows = repr(self.seed).encode(), []
        for position, token in enumerate(self.tokens[: count + draft]):
            images = [(i.hash, i.offset) for i in self.images if i.offset <= position < i.end]
            state = hashlib.md5(state + repr((token, images)).encode()).digest()
            rows.append(state)
        return np.frombuffer(b"".join(rows[draft:]), np.uint8).reshape(count, 16)


class Engine:
    def __init__(self, layout, device=CPU, *, tiers=None, identity="weights", **options):
        framework = "numpy" if device.kind == "cpu" else "torch"
        self.layout, self.identity = layout, identity
        self.cache = KVCache(layout, framework=framework, device=device)
        self.tiers = CacheTiers(self.cache, **tiers or {})
        self.manager = CacheManager(
            layout.num_blocks,
            layout.block_size,
            num_draft_blocks=layout.num_draft_blocks,
            identity=identity,
            tiers=self.tiers,
            **{"eviction": "lru"} | options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.tiers.close()

    def match(self, tokens, images=(), salt=None):
        lease = self.manager.match(tokens, images=images, cache_salt=salt)
        return Request(list(tokens), tuple(images), (self.identity, salt), lease)

    def allocate(self, request, count):
        allocation = self.manager.allocate(request.lease, count)
        if allocation is None:
            return False
        if request.allocation is None:
            request.computed = request.draft_computed = request.lease.cached_tokens
        request.allocation = allocation
        for copy in allocation.copies:
            self.cache.copy_block(*copy)
        for copy in allocation.draft_copies:
            self.cache.copy_block(*copy, draft=True)
        return True

    def allocate_with_error(self, request, calls):
        """Lets that many calls to the tiers pass. Returns whether there was one more, to fail."""
        numbers = itertools.count()

        def failing(method):
            def call(*arguments):
                if next(numbers) == calls:
                    raise MemoryError
                return method(*arguments)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for mover in (self.manager._model.mover, self.manager._draft.mover):
                for name in ("claim", "swap_out", "swap_in", "load", "wait"):
                    patch.setattr(mover, name, failing(getattr(mover, name)))
            try:
                self.allocate(request, len(request.tokens))
            except MemoryError:
                return True
        return False

    def forward(self, request, end):
        """Writes the tokens up to `end`, checks every entry of the sequence, and commits."""
        draft_end = min(end, len(request.tokens) - 1)
        self._layers(request, request.allocation.block_ids, request.computed, end, draft=False)
        if blocks := request.allocation.draft_block_ids:
            self._layers(request, blocks, request.draft_computed, draft_end, draft=True)
        request.computed, request.draft_computed = end, draft_end
        self.manager.commit(request.lease, end, num_draft_tokens=draft_end)

    def _layers(self, request, table, start, end, draft):
        framework, device = self.cache.framework, self.cache.device
        places = np.divmod(np.arange(end), self.layout.block_size)
        blocks = framework.from_numpy(np.array(table)[places[0]], device)
        offsets = framework.from_numpy(places[1], device)
        entries = request.entries(end, draft)
        for number, (spec, tensor) in enumerate(self.cache.tensors()):
            if (spec.layer >= self.layout.num_layers) != draft:
                continue
            self.tiers.wait(spec.layer)
            want = entries ^ np.uint8(number)
            want = (want if len(spec.shape) == 4 else want[:, 0]).astype(spec.dtype)
            tensor[blocks[start:], 0, offsets[start:]] = framework.from_numpy(want, device)[start:]
            got = framework.to_numpy(tensor[blocks, 0, offsets])
            assert np.array_equal(got, want), f"wrong contents in {spec}"

    def run(self, tokens, images=(), salt=None):
        request = self.match(tokens, images, salt)
        self.finish(request)
        return request.lease.lookup

    def finish(self, request):
        assert self.allocate(request, len(request.tokens))
        self.forward(request, len(request.tokens))
        self.manager.release(request.lease)

    def evict_all(self, name=99):
        """Fills the device with another prompt."""
        self.run(prompt(name, self.layout.num_blocks * self.layout.block_size))
