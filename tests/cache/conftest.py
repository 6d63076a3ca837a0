import signal

import pytest

from fd_ops import frameworks


@pytest.fixture(params=[pytest.param("paddle", marks=pytest.mark.paddle), "torch", "numpy"])
def framework(request, device):
    if not frameworks.get(request.param).supports(device):
        pytest.skip(f"{request.param} cannot use {device}")
    return request.param


@pytest.fixture
def ctrl_c_raises():
    """A background job starts with SIGINT ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)
