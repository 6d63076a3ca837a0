import os
import threading

import numpy as np
import pytest

import fd_ops
from fd_ops import frameworks
from fd_ops.runtime.streams import Event
from fd_ops.transfer import LayerSignals, OwnerGoneError

from .helpers import delay, shared_files

FULL = [(slot, 2 * slot, 3 * slot) for slot in range(512)]


def read(rank=0, wait=False):
    x = np.zeros(1538, np.int32)
    fd_ops.get_output_kv_signal(x, rank, wait)
    return x[: 2 + 3 * max(x[0], 0)].tolist()


def test_signals_wait_in_order_for_their_rank(namespace):
    assert read() == [-1, -1]
    with LayerSignals(0) as first, LayerSignals(1) as second:
        first.send(0, [(4, 64, 10), (2, 0, 7)])
        second.send(5, [(1, 2, 3)])
        first.send(1, FULL)
        assert read(1) == [1, 5, 1, 2, 3]
        assert read(0) == [2, 0, 4, 64, 10, 2, 0, 7]
        assert read(0) == [512, 1, *np.ravel(FULL)]
        assert read(0) == [-1, -1]
    assert not shared_files(namespace)


@pytest.mark.parametrize("name", ["torch", pytest.param("paddle", marks=pytest.mark.paddle)])
def test_each_frameworks_tensor_is_filled(name):
    framework = frameworks.get(name)
    x = framework.zeros((1538,), "int32")
    with LayerSignals(0) as signals:
        signals.send(3, [(1, 2, 4)], after=x)
        fd_ops.get_output_kv_signal(x, 0, True)
    assert framework.to_numpy(x)[:5].tolist() == [1, 3, 1, 2, 4]


@pytest.mark.parametrize("variable", ["FD_OPS_NAMESPACE", "INFERENCE_MSG_QUEUE_ID"])
def test_two_engines_do_not_collide(monkeypatch, variable):
    with LayerSignals(0) as ours:
        with pytest.raises(FileExistsError, match="FD_OPS_NAMESPACE"):
            LayerSignals(0)
        with monkeypatch.context() as other_engine:
            other_engine.setenv(variable, str(os.getpid()))
            with LayerSignals(0) as theirs:
                ours.send(1, [(0, 0, 1)])
                theirs.send(2, [(0, 0, 1)])
                assert read() == [1, 2, 0, 0, 1]
        assert read() == [1, 1, 0, 0, 1]


def engine(layers):
    signals = LayerSignals(0)
    for layer in range(layers):
        signals.send(layer, FULL)
    yield "sent"


def test_a_reader_gets_everything_then_learns_that_the_sender_died(spawn):
    child = spawn(engine, 400)  # more than the pipe holds
    for layer in range(400):
        assert read(wait=True) == [512, layer, *np.ravel(FULL)]
    child.read()
    threading.Timer(0.1, child.process.kill).start()
    with pytest.raises(OwnerGoneError, match="is dead"):
        read(wait=True)


def test_a_dead_engines_signals_are_not_delivered(spawn):
    child = spawn(engine, 3)
    child.read()
    child.kill()
    assert read() == [-1, -1]
    with LayerSignals(0) as signals:
        signals.send(7, [(0, 0, 1)])
        assert read() == [1, 7, 0, 0, 1]


@pytest.mark.parametrize("wait", [False, True])
def test_a_reader_goes_on_with_the_next_sender(wait):
    for layer in range(2):
        with LayerSignals(0) as signals:
            signals.send(layer, [(0, 0, 1)])
            assert read(wait=wait) == [1, layer, 0, 0, 1]
    with pytest.raises(OwnerGoneError, match="has closed"):
        read(wait=True)
    assert read() == [-1, -1]


def test_unread_signals_end_in_an_error_not_a_hang():
    with LayerSignals(0, timeout=0.05) as signals, pytest.raises(TimeoutError, match="nobody"):
        for _ in range(1000):
            signals.send(0, FULL)


def test_closing_reports_a_signal_that_could_not_leave(monkeypatch):
    def fail(event):
        raise RuntimeError("the write has failed")

    monkeypatch.setattr(Event, "done", lambda event: False)
    monkeypatch.setattr(Event, "synchronize", fail)
    with pytest.raises(RuntimeError, match="the write has failed"), LayerSignals(0) as signals:
        signals.send(0, FULL, after=np.zeros(1, np.float32))
    LayerSignals(0).close()  # the rank is free all the same


def test_bad_arguments_are_refused():
    for timeout in (-1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="timeout must be"):
            LayerSignals(0, timeout=timeout)
    with LayerSignals(0) as signals:
        for layer, requests in [
            (-1, FULL),
            (0, []),
            (0, FULL * 2),
            (0, [(1, 2)]),
            (0, [(0, 0, -1)]),
        ]:
            with pytest.raises(ValueError, match="must be"):
                signals.send(layer, requests)
        assert read() == [-1, -1]
    for x in (np.zeros(1537, np.int32), np.zeros(1538, np.int64)):
        with pytest.raises(ValueError, match=r"x must be int32 \[1538\]"):
            fd_ops.get_output_kv_signal(x, 0, False)


@pytest.mark.cuda
def test_a_signal_waits_for_the_write_and_the_caller_does_not(framework, device):
    cache = framework.zeros((4,), "float32", device)
    with LayerSignals(0) as signals:
        delay(device, 1.0)
        signals.send(0, [(0, 0, 1)], after=cache)
        signals.send(1, [(0, 0, 1)])
        assert read() == [-1, -1]
        assert [read(wait=True)[1] for _ in range(2)] == [0, 1]
