"""Each tier on its own, and a store that can be held up."""

import threading

import numpy as np

from fd_ops.cache import DiskStore

from .engine import Engine, hybrid_layout, mixed_layout, motley_layout, prompt, serve, small_layout

TIERS = ["device", "host", "disk"]
LAYOUTS = {
    "dense": small_layout(16),
    "window and drafts": mixed_layout(16, 16, 16),
    "states": hybrid_layout(),
    "everything": motley_layout().fit(100_000),
}


def stored(layout, store, *prompts):
    """The store, after another engine has served these prompts."""
    with Engine(layout, tiers={"stores": [store]}) as engine:
        for tokens in prompts:
            engine.run(tokens)
    return store


def held(engine):
    usage, groups = engine.manager.usage, engine.layout.groups
    return sum(usage(tier, group=g.name).held for g in groups for tier in ("device", "host"))


def settings(tier, path):
    if tier == "disk":
        return {"stores": [DiskStore(path, 1 << 24)]}
    return {"num_host_blocks": 32 if tier == "host" else 0}


def push_down(engine, tier):
    if tier != "device":
        engine.evict_all()
        engine.tiers.flush()


def fill_device(engine):
    """With the longest prompt that fits."""
    serve(engine.manager, prompt(99, max(filter(engine.manager.can_fit, range(1, 500)))))


class MemoryStore:
    tier = "remote"

    def __init__(self):
        self.blocks = {}

    def contains(self, keys):
        return [key in self.blocks for key in keys]

    def get(self, keys, buffers):
        for key, buffer in zip(keys, buffers, strict=True):
            buffer[:] = self.blocks[key]
        return len(keys)

    def put(self, keys, buffers):
        self.blocks.update(zip(keys, map(np.copy, buffers), strict=True))

    def close(self):
        pass


class StallingStore(MemoryStore):
    """The methods in `stalled` hang until `resume`, and then do their work."""

    def __init__(self):
        super().__init__()
        self.stalled, self.entered, self._resumed = (), threading.Event(), threading.Event()

    def stall(self, *methods):
        self.stalled = methods
        self.entered.clear()
        self._resumed = threading.Event()

    def resume(self):
        self.stalled = ()
        self._resumed.set()

    def _enter(self, method):
        if method in self.stalled:
            resumed = self._resumed
            self.entered.set()
            resumed.wait()

    def contains(self, keys):
        self._enter("contains")
        return super().contains(keys)

    def get(self, keys, buffers):
        self._enter("get")
        return super().get(keys, buffers)

    def put(self, keys, buffers):
        self._enter("put")
        super().put(keys, buffers)

    def close(self):
        self._enter("close")
