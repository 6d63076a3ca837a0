"""The order in which a store gets its blocks, and what the waiting ones cost."""

import gc
from types import SimpleNamespace

import pytest

from fd_ops.cache.manager.tenants import salt_id_of, salted
from fd_ops.cache.tiers.backlog import Backlog


def key(number):
    return number.to_bytes(32, "little")


def event(done):
    return SimpleNamespace(done=lambda: done)


def filled(*runs, salt_id=None):
    backlog = Backlog(10_000)
    for blocks in runs:
        keys = [salted(key(block), salt_id) for block in blocks]
        backlog.add(keys, blocks, backlog.new_ticket(event(done=True)))
    return backlog


def take(backlog, count):
    blocks = backlog.next_blocks(count)
    assert [backlog.pop(block)[0] for block in blocks] == list(map(key, blocks))
    return blocks


def test_the_hurried_go_first_and_then_the_oldest():
    backlog = filled([5, 3], [9, 1, 7], [2])
    backlog.hurry([7, 4, 2, 7])  # 4 is not there
    assert (len(backlog), take(backlog, 3), backlog.first_ticket) == (6, [7, 2, 5], 1)
    assert [take(backlog, 5), take(backlog, 1)] == [[3, 9, 1], []]


def test_a_block_that_comes_again_has_its_new_key_and_waits_for_its_new_event():
    backlog, running = filled([5, 3]), event(done=False)
    backlog.add([key(6), key(3)], [5, 4], backlog.new_ticket(running))
    backlog.new_ticket(event(done=True))
    assert (backlog.writes_of([3]), backlog.writes_of([3, 5])) == ([], [running])
    assert list(map(backlog.pop, backlog.next_blocks(9))) == [(key(3), 1), (key(6), 2)]
    with pytest.raises(ValueError, match="block 5 is not in the queue"):
        backlog.pop(5)


def test_a_block_keeps_its_salt_and_is_dropped_by_it():
    backlog = filled([1, 2, 9999], salt_id="a" * 32)
    backlog.add([salted(key(3), "b" * 32), key(4)], [3, 4], 2)
    backlog.drop_salted("a" * 32, range(2, 20_000))
    salts = [salt_id_of(backlog.pop(block)[0]) for block in backlog.next_blocks(9)]
    assert salts == ["a" * 32, "b" * 32, None]


@pytest.mark.parametrize("count", [3, 5000])
def test_clearing_few_or_many_forgets_the_hurried_too(count):
    backlog = filled(range(count))
    backlog.hurry([2])
    backlog.clear()
    assert not backlog and not backlog.blocks_of(list(map(key, range(count))))
    backlog.add([key(1)], [1], 2)
    assert take(backlog, 2) == [1]


def test_the_collector_has_no_object_to_walk_for_each_block():
    gc.collect()
    before = len(gc.get_objects())
    backlog = filled(*([block] for block in range(10_000)), salt_id="a" * 32)
    assert len(gc.get_objects()) - before < len(backlog) // 10
