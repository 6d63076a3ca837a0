"""What a cache consists of: its groups of layers, their formats, and their tensors."""

from fd_ops.cache.layout.group import LayerGroup, TensorSpec
from fd_ops.cache.layout.identity import describe_layout
from fd_ops.cache.layout.layout import CacheLayout, heads_per_rank

__all__ = ["CacheLayout", "LayerGroup", "TensorSpec", "describe_layout", "heads_per_rank"]
