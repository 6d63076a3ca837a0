"""Errors and Ctrl-C in the middle of a call: it can be made again, or the manager says why not."""

import itertools
import signal
import sys
import threading
from unittest.mock import Mock

import pytest

from fd_ops.cache import CacheManager, CacheTiers, Image, Lookup, StopReason
from fd_ops.cache.tiers import host_memory, saver

from .engine import Engine, mixed_layout, motley_layout, prompt, small_layout
from .tier_setups import TIERS, MemoryStore, StallingStore, held, push_down, settings


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(
    "layout", [small_layout(6, num_draft_layers=1), mixed_layout(6, 6, 6)], ids=["dense", "mixed"]
)
def test_an_allocation_that_raised_can_be_made_again(device, tier, layout, tmp_path):
    images = [Image(6, 7, "ends the match inside a block")]
    for calls in itertools.count():
        tiers = (
            {"num_host_blocks": 8} if tier == "device" else settings(tier, tmp_path / str(calls))
        )
        with Engine(layout, device, tiers=tiers, disable_chunked_mm_input=True) as engine:
            engine.run(prompt(1, 13), images)
            engine.run(prompt(2, 8))
            push_down(engine, tier)
            request = engine.match(prompt(1, 13), images)
            assert request.lease.cached_tokens == 6
            raised = engine.allocate_with_error(request, calls)
            engine.finish(request)
            assert not any(engine.manager.usage(group=g.name).held for g in layout.groups)
        if not raised:
            break
    assert calls >= 4


class CtrlC:
    """Raises once in `fd_ops.cache`, after `count` of the places where Python looks for signals."""

    def __init__(self, count):
        self.count = count

    def __call__(self, frame, event, _):
        if event in ("call", "c_return") and "fd_ops/cache/" in frame.f_code.co_filename:
            self.count -= 1
            if self.count == -1:
                raise KeyboardInterrupt

    def retrying(self, method):
        def call(*args, **kwargs):
            sys.setprofile(self)
            try:
                return method(*args, **kwargs)
            except KeyboardInterrupt:
                return method(*args, **kwargs)
            finally:
                sys.setprofile(None)

        return call


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in generators
@pytest.mark.parametrize("method", ["match", "cut", "allocate", "commit", "release"])
@pytest.mark.parametrize("tier", ["device", "host", "remote"])
@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_place_never_gives_a_wrong_block(method, tier, stride):
    refused = 0
    for count in itertools.count(0, stride):
        tiers = {"stores": [MemoryStore()]} if tier == "remote" else {"num_host_blocks": 8}
        with Engine(small_layout(4, num_layers=1), tiers=tiers) as engine:
            manager, ctrl_c = engine.manager, CtrlC(count)
            engine.run(prompt(1, 9))
            push_down(engine, tier)
            setattr(manager, method, ctrl_c.retrying(getattr(manager, method)))
            try:
                request = engine.match(prompt(1, 13))
                manager.cut(request.lease, 6)
                engine.finish(request)
                lease = manager.match([0])
                assert manager.allocate(lease, 16), "blocks have leaked"
                manager.release(lease)
                engine.run(prompt(1, 13))
            except RuntimeError as error:
                assert "KeyboardInterrupt stopped an earlier call" in str(error)
                refused += 1
        if ctrl_c.count >= 0:
            break
    assert refused


def test_an_interrupted_manager_can_still_be_wound_up():
    with Engine(small_layout(4), tiers={"stores": [store := MemoryStore()]}) as engine:
        engine.run(prompt(1, 9))
        manager, lease = engine.manager, engine.match(prompt(2, 9)).lease
        with pytest.raises(RuntimeError, match="close the tiers, then make new ones"):
            CtrlC(10).retrying(manager.allocate)(lease, 9)
        manager.release(lease)
        assert (manager.stats().lookups, manager.usage().capacity) == (1, 4)
        assert manager.stopped and not CacheManager(4, 4).stopped
    assert len(store.blocks) == 2


def load_with_error(engine, store, error, monkeypatch):
    def failing(*arguments):
        raise error

    engine.run(prompt(1, 13))
    engine.run(prompt(2, 8))
    engine.tiers.flush()
    request = engine.match(prompt(1, 13))
    assert request.lease.lookup.remote_tokens == 4
    monkeypatch.setattr(store, "get", failing)
    with pytest.raises(error):
        engine.allocate(request, 13)
    return request


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_an_error_in_a_load_costs_only_the_match(device, error, monkeypatch):
    with Engine(small_layout(4), device, tiers={"stores": [store := MemoryStore()]}) as engine:
        request = load_with_error(engine, store, error, monkeypatch)
        engine.finish(request)
        assert request.lease.lookup == Lookup(stop=StopReason.LOAD_FAILED)
        assert engine.run(prompt(1, 13)).device_tokens == 12


def test_a_release_that_raised_gives_back_no_block_twice(monkeypatch):
    with Engine(motley_layout().fit(100_000), tiers={"stores": [MemoryStore()]}) as engine:
        manager = engine.manager
        engine.compute(first := engine.match(prompt(0, 3)))
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(manager._pools["mtp"].mover, "refresh", Mock(side_effect=MemoryError))
            manager.release(first.lease)
        engine.compute(second := engine.match(prompt(1, 3)))
        manager.release(first.lease)
        assert manager.usage(group="state").held == 1
        manager.release(second.lease)
        assert not held(engine)


def test_new_tiers_wait_for_the_saves_of_those_that_were_left_open():
    store = StallingStore()
    store.stall("put")
    with Engine(small_layout(4), tiers={"stores": [store]}) as engine:
        engine.run(prompt(1, 4))
        assert store.entered.wait(10)  # so the saver cannot read the next blocks
        engine.run(prompt(2, 9))
        threading.Timer(0.2, store.resume).start()
        old, engine.tiers = engine.tiers, CacheTiers(engine.cache, stores=[store])
        engine.manager = CacheManager(4, 4, identity=engine.identity, tiers=engine.tiers)
        engine.evict_all()
        old.close()
        assert engine.run(prompt(2, 9)).remote_tokens == 8


def press_ctrl_c_in_the_next_wait(condition):
    def wait(timeout):
        del condition.wait
        main = threading.main_thread().ident
        threading.Timer(0.3, signal.pthread_kill, (main, signal.SIGINT)).start()
        return condition.wait(timeout)

    condition.wait = wait


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize("call", ["allocate", "close"])
def test_ctrl_c_while_waiting_for_saves_loses_none(call, monkeypatch):
    monkeypatch.setattr(host_memory, "_QUEUE_BLOCKS", 2)
    monkeypatch.setattr(saver, "_PATIENCE_S", 60)
    store = StallingStore()
    store.stall("put")
    with Engine(small_layout(4), tiers={"stores": [store]}) as engine:
        engine.run(prompt(1, 4))
        assert store.entered.wait(10)
        engine.run(prompt(2, 12))
        request = engine.match(prompt(3, 16))
        wait = engine.tiers.close if call == "close" else lambda: engine.finish(request)
        press_ctrl_c_in_the_next_wait(engine.tiers._movers["model"]._savers[0]._changed)
        with pytest.raises(KeyboardInterrupt):
            wait()
        assert not engine.manager.stopped
        threading.Timer(0.1, store.resume).start()
    assert len(store.blocks) == 4
