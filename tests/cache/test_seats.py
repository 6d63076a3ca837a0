"""The native side of a pace refuses what would make it touch memory that is not its own."""

import numpy as np
import pytest

from fd_ops._native import Seats, StateBlocks, Step, TableBlocks, Tails
from fd_ops.cache import CacheManager
from fd_ops.cache.manager.keys import KeyChain


@pytest.fixture
def seats():
    """Seat 1 has 9 tokens in blocks of 4."""
    seats = Seats(4)
    assert seats.join(KeyChain(4, range(10), (), None).hasher, 9, 100, 12, 0) == 1
    return seats


@pytest.mark.parametrize("seat", [-1, 2])
def test_a_seat_must_exist(seats, seat):
    rows, tables, states = np.array([seat]), TableBlocks(seats), StateBlocks()
    for call, *arguments in (
        (seats.step, rows, np.zeros(1, np.int32)),
        (seats.lack_room, rows),
        (seats.write_back, seat),
        (seats.keys_of, [seat]),
        (Tails(seats).move, [seat], [0]),
        (seats.leave, seat),
        (tables.grow, [seat], [0]),
        (tables.show, rows, np.zeros((1, 3), np.int32), np.zeros((3, 1), np.int64)),
        (states.grow, [seat], [0]),
        (states.show, rows, np.zeros(1, np.int32)),
    ):
        with pytest.raises(IndexError):
            call(*arguments)


def test_a_seat_is_left_once(seats):
    seats.leave(1)
    for seat in (0, 1):
        with pytest.raises(ValueError, match=f"seat {seat} is vacant"):
            seats.leave(seat)


def test_a_table_that_is_shorter_than_the_step_gives_no_slots():
    manager = CacheManager(num_blocks=4, block_size=4)
    lease = manager.match(range(12))
    manager.allocate(lease, 8)
    manager._books.state(lease).room = 12
    with pytest.raises(ValueError, match="lacks blocks for this step"):
        manager.batch({lease: 12})


def test_only_a_full_block_has_a_key(seats):
    assert seats.keys_of([1]) == KeyChain(4, range(10), (), None).keys(8)[1:]
    beyond = seats.join(KeyChain(4, range(7), (), None).hasher, 8, 100, 12, 0)
    with pytest.raises(ValueError, match="block 1 is not full"):
        seats.keys_of([beyond])


def test_each_row_needs_a_token(seats):
    with pytest.raises(ValueError, match="each row needs one token"):
        seats.step(np.array([1, 0]), np.zeros(1, np.int32))
    assert seats.length_of(1) == 9


def test_tables_are_written_in_place_and_only_if_they_are_large_enough(seats):
    rows, marks, tables = np.array([1]), np.zeros((3, 1), np.int64), TableBlocks(seats)
    tables.join(1, 1, 0, [5, 6, 7])
    for shape in ((0, 3), (1, 2)):
        with pytest.raises(ValueError, match="the tables have too few"):
            tables.show(rows, np.zeros(shape, np.int32), marks)
    with pytest.raises(TypeError):
        tables.show(rows, np.zeros((1, 3), np.int16), marks)
    tables.show(rows, entries := np.zeros((1, 3), np.int32), marks)
    assert (entries.tolist(), marks.tolist()) == ([[-1, 6, 7]], [[1], [3], [7]])


def test_a_step_reads_only_what_its_tables_have():
    step = Step(np.array([5]), [(2, 6)], 4)
    entries, lasts = np.array([[1, 2], [3, 4]], np.int32), np.array([2, 4])
    assert step.slots(entries, lasts).tolist() == [9, 14, 15, 16, 17]
    for arguments in ((entries[:1], lasts), (entries[:, :1], lasts), (entries, lasts[:1])):
        with pytest.raises(ValueError, match="the tables are too small"):
            step.slots(*arguments)
    for span in ((-1, 2), (2, 2), (0, 1 << 31), ((1 << 31) - 1, 1 << 31)):
        with pytest.raises(ValueError, match="cannot compute the tokens"):
            Step(np.array([0]), [span], 4)
