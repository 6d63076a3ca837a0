"""Which kind of device to use when none is named, and why."""

import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fd_ops.runtime.devices import library

_DEVICE_FILES = Path("/dev")
_SMI_TIMEOUT_S = 10


@dataclass(frozen=True)
class _Vendor:
    card: str
    device_files: str  # the pattern of those that its driver makes
    visible: str  # the variable that hides cards
    build: str


# In the order of preference.
_VENDORS = {
    "cuda": _Vendor(
        "an NVIDIA GPU", "nvidia[0-9]*", "CUDA_VISIBLE_DEVICES", "FD_OPS_CUDA=ON and nvcc on PATH"
    ),
    "xpu": _Vendor("an XPU", "xpu[0-9]*", "XPU_VISIBLE_DEVICES", "FD_OPS_XPU=ON"),
    "iluvatar": _Vendor(
        "an Iluvatar card", "iluvatar[0-9]*", "CUDA_VISIBLE_DEVICES", "FD_OPS_ILUVATAR=ON"
    ),
}


@dataclass(frozen=True)
class Choice:
    kind: str
    reason: str
    passed_over: tuple[str, ...]  # for each card that is present but unusable: why, and the fix


def choose(objection: Callable[[str], str | None]) -> Choice:
    """The first accelerator that works, or the CPU. `objection(kind)` may say why one does not."""
    problems: list[str] = []
    for kind, vendor in _VENDORS.items():
        try:
            usable = library.available(kind)
            problem = objection(kind) if usable else _unusable(kind)
        except RuntimeError as error:  # its library is there, but does not load
            usable, problem = False, f"{error}; {_reinstall(kind)}"
        if usable and problem is None:
            return Choice(kind, f"{vendor.card} is present", tuple(problems))
        if usable or _present(kind):
            problems.append(f"{vendor.card} is present, but {problem}")
    return Choice("cpu", "; ".join(problems) or "no accelerator was found", tuple(problems))


def missing_library(kind: str) -> str:
    """Says that the library is not built, and how to build it."""
    return f"this installation has no library for it: {_reinstall(kind)}"


def _reinstall(kind: str) -> str:
    return f"install fd-ops again with {_VENDORS[kind].build} (pip: add --no-cache-dir)"


def _unusable(kind: str) -> str:
    if not library.is_built(kind):
        return missing_library(kind)
    return f"our {kind} library finds none: check that the driver is as new as its toolkit"


def _present(kind: str) -> bool:
    """Whether the driver shows a card, which takes none of our libraries."""
    vendor = _VENDORS[kind]
    if os.environ.get(vendor.visible, "0").strip() in ("", "-1"):
        return False
    return any(_DEVICE_FILES.glob(vendor.device_files)) or (kind == "cuda" and _smi_lists_a_gpu())


def _smi_lists_a_gpu() -> bool:
    """Under WSL there are no device files."""
    smi = shutil.which("nvidia-smi")
    if smi is None:
        return False
    try:
        listing = subprocess.run([smi, "-L"], capture_output=True, timeout=_SMI_TIMEOUT_S).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listing.startswith(b"GPU ")
