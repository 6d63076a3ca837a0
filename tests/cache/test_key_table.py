import hashlib
import random
from hashlib import sha256

import numpy as np

from fd_ops._native import BlockQueue
from fd_ops.cache.manager.key_map import key_map
from fd_ops.cache.manager.key_table import KeySet, KeyTable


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


def test_a_set_has_its_keys_at_once_however_they_come():
    seen = KeySet(8)
    keys = [sha256(b"%d" % number).digest() for number in range(600)]
    for start, stop in ((0, 1), (1, 3), (3, 500), (500, 550)):
        seen.add(keys[start:stop])
        assert [key in seen for key in keys] == [True] * stop + [False] * (600 - stop)


def test_a_large_key_map_behaves_as_a_dictionary():
    keys = [sha256(bytes([number])).digest() for number in range(200)]
    large, plain = key_map(1 << 20), key_map(200)
    assert not large and not isinstance(large, dict)
    for each in (large, plain):
        each.update(zip(keys, range(200), strict=True))
        del each[keys[0]]
        assert (each.pop(keys[1]), each.pop(keys[1], None), each.get(keys[0])) == (1, None, None)
        assert each.setdefault_each(keys[1:3], [7, 7]) == [7, 2]
        assert each.pop_each(keys[1:2]) == [7]
        assert keys[2] in each and keys[0] not in each and len(each) == 198
    assert large and dict(large) == plain


def test_the_native_index_behaves_as_a_dictionary():
    """It is small, so that probes collide and wrap around, and keys differ only at their ends."""
    queue, plain, rng = BlockQueue(8), {}, random.Random(0)
    keys = [rng.randbytes(8) + bytes(23) for _ in range(12)]
    keys = [key + last for key in keys for last in (b"a", b"b")]
    for _ in range(2000):
        key, block = rng.choice(keys), rng.randrange(8)
        if key in plain:
            assert queue.pop(plain.pop(key))[0] == key
        else:
            queue.add([key], [None], [block], 0)
            plain = {old: its for old, its in plain.items() if its != block} | {key: block}
        assert queue.index.find_each(keys) == list(map(plain.get, keys))
    assert queue.index.as_dict() == plain
    assert queue.index.count_leading([*plain, bytes(32), *plain]) == len(queue.index) == len(plain)
