"""Caches shared between processes, layer signals, and transfer from prefill to decode."""

import importlib
from typing import TYPE_CHECKING, Any

from fd_ops.transfer.sharing.names import OwnerGoneError
from fd_ops.transfer.sharing.signals import LayerSignals
from fd_ops.transfer.sharing.tensors import shared_zeros

if TYPE_CHECKING:
    from fd_ops.transfer.link.channel import Channel
    from fd_ops.transfer.link.receiver import Arrived, CacheReceiver, Failed, Released
    from fd_ops.transfer.link.sender import CacheSender, Cancelled, Chunk, Order, Step
    from fd_ops.transfer.mooncake_store import MooncakeStore
    from fd_ops.transfer.sharing.shared_cache import AttachedCache, SharedCache

__all__ = [
    "Arrived",
    "AttachedCache",
    "CacheReceiver",
    "CacheSender",
    "Cancelled",
    "Channel",
    "Chunk",
    "Failed",
    "LayerSignals",
    "MooncakeStore",
    "Order",
    "OwnerGoneError",
    "Released",
    "SharedCache",
    "Step",
    "shared_zeros",
]

# Imported at first use, so that `import fd_ops` loads neither ZeroMQ nor the cache manager.
_LATER = {
    "link.channel": ("Channel",),
    "mooncake_store": ("MooncakeStore",),
    "link.receiver": ("Arrived", "CacheReceiver", "Failed", "Released"),
    "link.sender": ("CacheSender", "Cancelled", "Chunk", "Order", "Step"),
    "sharing.shared_cache": ("AttachedCache", "SharedCache"),
}


def __getattr__(name: str) -> Any:
    for module, exported in _LATER.items():
        if name in exported:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
