import hashlib

import numpy as np

from fd_ops.cache.manager.key_table import KeyTable


def test_touching_pages_forgets_nothing():
    table, values = KeyTable(8), np.arange(1, 101)
    keys = [hashlib.sha256(bytes([number])).digest() for number in range(100)]
    table.put(keys, values)
    for share in (0, 0.5, 0.25, 1):
        table.touch(share)
        assert table.get(keys).tolist() == values.tolist()


def test_it_contains_what_was_put():
    table = KeyTable(8)
    keys = [hashlib.sha256(bytes([number])).digest() for number in range(100)]
    table.put(keys[:50], 1)
    assert [key in table for key in keys] == [True] * 50 + [False] * 50
