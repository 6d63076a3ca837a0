import pytest

import fd_ops
from fd_ops import frameworks
from fd_ops.ops import current_device
from tests import stand_in
from tests.transfer.conftest import namespace, spawn  # noqa: F401


@pytest.fixture
def card(device, monkeypatch):
    """The framework of the doubles' card, which counts the vendor's calls and can fail them."""
    if not stand_in.library_of(device.kind) or not hasattr(frameworks.get("stand-in"), "calls"):
        pytest.skip(f"needs --device {device.kind} --stand-in=doubles")
    monkeypatch.setattr(current_device, "_chosen", None)
    fd_ops.set_device(device)
    return frameworks.get("stand-in")
