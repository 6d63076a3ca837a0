"""Caches shared between processes, layer signals, and transfer from prefill to decode."""

import importlib
from typing import TYPE_CHECKING, Any

from fd_ops.transfer.names import OwnerGoneError
from fd_ops.transfer.sharing import shared_zeros
from fd_ops.transfer.signals import LayerSignals

if TYPE_CHECKING:
    from fd_ops.transfer.channel import Channel
    from fd_ops.transfer.mooncake_store import MooncakeStore
    from fd_ops.transfer.receiver import Arrived, CacheReceiver, Failed, Released
    from fd_ops.transfer.sender import CacheSender, Cancelled, Chunk, Order, Step
    from fd_ops.transfer.shared_cache import AttachedCache, SharedCache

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
    "channel": ("Channel",),
    "mooncake_store": ("MooncakeStore",),
    "receiver": ("Arrived", "CacheReceiver", "Failed", "Released"),
    "sender": ("CacheSender", "Cancelled", "Chunk", "Order", "Step"),
    "shared_cache": ("AttachedCache", "SharedCache"),
}


def __getattr__(name: str) -> Any:
    for module, exported in _LATER.items():
        if name in exported:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
