"""What `plan_attention` returns."""

from dataclasses import dataclass, field

from fd_ops.runtime.frameworks import Tensor


@dataclass(eq=False)
class AttentionPlan:
    """The schedule and scratch of one step, from `plan_attention`. It serves one stream.

    `buffer` is a uint8 tensor on the device, and `signature` records on the host which shapes and
    options it was made for. The contents of both are private.
    """

    buffer: Tensor = field(repr=False)
    signature: object = field(repr=False)
