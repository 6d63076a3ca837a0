"""Caches shared between processes, layer signals, and transfer from prefill to decode."""

from fd_ops.transfer.names import OwnerGoneError
from fd_ops.transfer.sharing import shared_zeros
from fd_ops.transfer.signals import LayerSignals

__all__ = ["LayerSignals", "OwnerGoneError", "shared_zeros"]
