"""The order in which a store gets its blocks, and what the waiting ones cost."""

import gc

import pytest

from fd_ops.cache.tiers.backlog import Backlog


def filled(*runs):
    backlog = Backlog(10_000)
    for event, blocks in enumerate(runs):
        for block in blocks:
            backlog.add(block, b"%d" % block, event)
    return backlog


def take(backlog, count):
    blocks = backlog.next_blocks(count)
    assert [backlog.pop(block) for block in blocks] == [b"%d" % block for block in blocks]
    return blocks


def test_the_hurried_go_first_and_then_the_oldest():
    backlog = filled([5, 3], [9, 1, 7], [2])
    assert (backlog.count(), backlog.count(most=3)) == (6, 3)
    backlog.hurry([7, 4, 2, 7])  # 4 is not there
    assert [take(backlog, 3), take(backlog, 5), take(backlog, 1)] == [[7, 2, 5], [3, 9, 1], []]


def test_a_block_that_comes_again_waits_for_its_new_event():
    backlog = filled([5, 3], [5])
    assert (backlog.count(), backlog.written(5), backlog.written(3)) == (2, 1, 0)
    assert take(backlog, 2) == [3, 5]
    with pytest.raises(KeyError):
        backlog.written(5)


def test_clearing_forgets_the_hurried_too():
    backlog = filled([1, 2])
    backlog.hurry([2])
    backlog.clear()
    backlog.add(3, b"3", 1)
    assert 2 not in backlog
    assert take(backlog, 2) == [3]


def test_the_collector_has_no_object_to_walk_for_each_block():
    gc.collect()
    before = len(gc.get_objects())
    backlog = filled(range(10_000))
    assert len(gc.get_objects()) - before < backlog.count() // 10
