"""Each tier on its own, and a store that can be held up."""

import threading

import numpy as np

from fd_ops.cache import DiskStore

TIERS = ["device", "host", "disk"]


def settings(tier, path):
    if tier == "disk":
        return {"stores": [DiskStore(path, 1 << 24)]}
    return {"num_host_blocks": 32 if tier == "host" else 0}


def push_down(engine, tier):
    if tier != "device":
        engine.evict_all()
        engine.tiers.flush()


class MemoryStore:
    tier = "remote"

    def __init__(self):
        self.blocks = {}
        self.gate = threading.Event()
        self.gate.set()

    def contains(self, keys):
        return [key in self.blocks for key in keys]

    def get(self, keys, buffers):
        for key, buffer in zip(keys, buffers, strict=True):
            buffer[:] = self.blocks[key]
        return len(keys)

    def put(self, keys, buffers):
        self.gate.wait()
        self.blocks.update(zip(keys, map(np.copy, buffers), strict=True))

    def close(self):
        pass
