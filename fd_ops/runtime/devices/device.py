"""The name of one device."""

from __future__ import annotations

from dataclasses import dataclass

KINDS = ("cpu", "cuda", "xpu", "iluvatar")


@dataclass(frozen=True)
class Device:
    """A kind from `KINDS`, and which card of that kind. The CPU's index is 0."""

    kind: str
    index: int = 0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"the device must be one of {', '.join(KINDS)}, got {self.kind!r}")
        if self.index < 0 or (self.kind == "cpu" and self.index != 0):
            raise ValueError(f"there is no {self.kind} device with index {self.index}")

    @classmethod
    def parse(cls, device: Device | str) -> Device:
        """The device written as "cpu", "cuda" or "cuda:1". A `Device` is returned as it is."""
        if isinstance(device, Device):
            return device
        kind, colon, index = str(device).partition(":")
        if colon and not index.isdecimal():
            raise ValueError(f"a device is written like 'cpu' or 'cuda:1', got {device!r}")
        return cls(kind, int(index or 0))

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"


CPU = Device("cpu")
