import signal

import pytest


@pytest.fixture
def ctrl_c_raises():
    """A background job starts with SIGINT ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)
