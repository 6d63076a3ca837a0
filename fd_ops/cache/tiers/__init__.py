"""Where blocks go when the device is full: host memory and stores, and the moves between them."""

from fd_ops.cache.tiers.tiers import CacheTiers

__all__ = ["CacheTiers"]
