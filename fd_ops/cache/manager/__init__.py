"""Which block holds what: keys, leases, pools and eviction. Nothing here touches a tensor."""

from fd_ops.cache.manager.manager import CacheManager, PoolName
from fd_ops.cache.manager.mover import SimulatedTiers

__all__ = ["CacheManager", "PoolName", "SimulatedTiers"]
