import errno
import hashlib
import os
import shutil
import subprocess
import sys
import threading
import time
import zlib
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from fd_ops.cache import DiskStore, Lookup, StopReason
from fd_ops.cache.tiers import disk, sweeper
from tests.transfer.helpers import Children

from .engine import Engine, prompt, small_layout

PAYLOAD = 1 << 16
FILE = PAYLOAD + 56


def key(number):
    return hashlib.sha256(b"%d" % number).digest()


def block(number):
    return np.frombuffer(key(number) * (PAYLOAD // 32), np.uint8)


def files(path):
    return set(path.rglob("*.kv"))


def intact(store, numbers):
    """Those that can be read; fails if one of them is wrong."""
    buffer, found = np.empty(PAYLOAD, np.uint8), []
    for number in numbers:
        if store.get([key(number)], [buffer]):
            assert np.array_equal(buffer, block(number))
            found.append(number)
    return found


def on_disk(path, max_bytes=1 << 20):
    return {"stores": [DiskStore(path, max_bytes)]}


def test_the_file_format(tmp_path):
    DiskStore(tmp_path, 1 << 20).put([key(1)], [block(1)])
    path = tmp_path / "fd-ops-blocks-v1" / key(1).hex()[:2] / f"{key(1).hex()}.kv"
    sizes = PAYLOAD.to_bytes(8, "little") + zlib.crc32(block(1)).to_bytes(4, "little")
    assert path.read_bytes() == b"FDOPSKV\n\1\0\0\0" + key(1) + sizes + block(1).tobytes()
    assert path.stat().st_mode & 0o777 == 0o600


def flip(position):
    def damage(path, neighbour):
        data = bytearray(path.read_bytes())
        data[position] ^= 1
        path.write_bytes(data)

    return damage


DAMAGE = {
    "payload": flip(-100),
    "version": flip(8),
    "truncated": lambda path, _: os.truncate(path, 100),
    "empty": lambda path, _: os.truncate(path, 0),
    "longer": lambda path, _: path.write_bytes(path.read_bytes() + b"\n"),
    "another block": lambda path, neighbour: shutil.copy(neighbour, path),
    "deleted": lambda path, _: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_block_damaged_after_lookup_is_recomputed_and_replaced(device, tmp_path, damage):
    paths = []
    with Engine(small_layout(4), device, tiers=on_disk(tmp_path)) as engine:
        for length in (4, 8, 12):
            engine.run(prompt(1, length))
            engine.tiers.flush()
            paths += files(tmp_path) - set(paths)
    with Engine(small_layout(4), device, tiers=on_disk(tmp_path)) as engine:
        request = engine.match(prompt(1, 13))
        assert request.lease.cached_tokens == 12
        DAMAGE[damage](paths[1], paths[2])
        engine.finish(request)
        assert request.lease.lookup == Lookup(disk_tokens=4, stop=StopReason.LOAD_FAILED)
        stats = engine.manager.stats()
        assert (stats.load_errors, stats.disk_tokens, engine.manager.usage().held) == (1, 4, 0)
    with Engine(small_layout(4), device, tiers=on_disk(tmp_path)) as engine:
        assert engine.run(prompt(1, 13)).disk_tokens == 12


def test_the_cap_drops_the_least_recently_used(tmp_path):
    (tmp_path / "notes.kv.txt").write_text("not ours")
    store = DiskStore(tmp_path, 10 * FILE)
    for number in range(40):
        store.put([key(number)], [block(number)])
        store.contains([key(number), key(0)])
        assert sum(path.stat().st_size for path in files(tmp_path)) <= 10 * FILE
    assert intact(store, range(40)) == [0, *range(31, 40)]
    assert len(intact(DiskStore(tmp_path, 4 * FILE), range(40))) == 3
    assert (tmp_path / "notes.kv.txt").exists()


@pytest.mark.parametrize("room", [1, 7, 35, 200])
def test_many_blocks_at_once_keep_to_the_cap(tmp_path, room):
    store = DiskStore(tmp_path, room * FILE)
    store.put([key(n) for n in range(100)], [block(n) for n in range(100)])
    kept = intact(store, range(100))
    assert len(kept) == len(files(tmp_path))
    assert min(100, 0.8 * room) <= len(kept) <= room


def test_a_failed_put_returns_only_when_its_buffers_are_free(tmp_path, monkeypatch):
    replace, writing, finished = os.replace, threading.Event(), []

    def first_fails(source, target):
        if key(0).hex() in target:
            writing.wait(10)
            raise OSError(errno.EIO, "injected")
        writing.set()
        time.sleep(0.1)
        finished.append(replace(source, target))

    store = DiskStore(tmp_path, 1 << 30)
    monkeypatch.setattr(disk.os, "replace", first_fails)
    with pytest.raises(OSError, match="injected"):
        store.put([key(0), key(1)], [block(0), block(1)])
    assert len(finished) == 1
    assert intact(store, [0, 1]) == [1]


def test_a_prefix_that_hits_on_the_device_stays_on_disk(tmp_path):
    layout = small_layout(8)
    with Engine(layout, tiers=on_disk(tmp_path, 10 * (layout.block_bytes + 56))) as engine:
        for name in range(1, 20):
            engine.run(prompt(0, 8) + prompt(name, 8))
            engine.tiers.flush()
    with Engine(layout, tiers=on_disk(tmp_path)) as engine:
        assert engine.run(prompt(0, 9)).disk_tokens == 8


def test_a_full_disk_costs_only_hits(tmp_path, monkeypatch, caplog):
    def full(source, target):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with Engine(small_layout(4), tiers=on_disk(tmp_path)) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(disk.os, "replace", full)
            engine.run(prompt(1, 13))
            engine.evict_all()
            engine.tiers.flush()
        assert engine.manager.stats().save_errors == 7
        assert caplog.text.count("No space left") == 1
        assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) == 8
        assert engine.run(prompt(1, 13)).cached_tokens == 0
        engine.evict_all()
        engine.tiers.flush()
        assert engine.run(prompt(1, 13)).disk_tokens == 12


def fill_the_disk(folder, before_opening):
    """In a child, for which `folder` is a small file system of its own."""
    ballast = Path(folder, "ballast")
    tiers = None if before_opening else on_disk(folder)
    with pytest.raises(OSError, match="No space left"):
        ballast.write_bytes(bytes(2 << 20))
    with Engine(small_layout(4), tiers=tiers or on_disk(folder)) as engine:
        for _ in ("full", "with room again"):
            for _ in range(2):
                hit = engine.run(prompt(1, 13)).disk_tokens
                engine.evict_all()
                engine.tiers.flush()
            yield hit, engine.manager.stats().save_errors
            ballast.unlink(missing_ok=True)


@pytest.fixture
def on_a_small_disk(tmp_path):
    """Starts a function in a child, for which `tmp_path` is a file system of 1 MiB."""
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount += ['mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], check=False).returncode:
        pytest.skip("needs unshare, and the right to mount a tmpfs")
    with Children() as children:
        yield lambda function, *more: children.spawn(function, tmp_path, *more, prefix=mount)


@pytest.mark.parametrize("before_opening", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_file_system_that_is_really_full(on_a_small_disk, before_opening):
    child = on_a_small_disk(fill_the_disk, before_opening)
    hit, errors = child.read()
    assert (hit, errors) == (0, 14)
    assert child.ask() == [12, errors]


def outgrow_the_disk(folder):
    store = DiskStore(folder, 1 << 30)
    for first in range(0, 60, 3):
        numbers = range(first, first + 3)
        store.put(list(map(key, numbers)), list(map(block, numbers)))
    yield intact(store, range(60))
    subprocess.run(["mount", "-o", "remount,ro", folder], check=True)
    store = DiskStore(folder, 1 << 30)
    with pytest.raises(OSError, match="Read-only"):
        store.put([key(0)], [block(0)])
    yield store.contains([key(0), key(59)]), intact(store, range(60))


def test_a_full_disk_drops_the_oldest_blocks_and_a_read_only_one_serves(on_a_small_disk):
    child = on_a_small_disk(outgrow_the_disk)
    kept = child.read()
    assert kept[-9:] == list(range(51, 60)) and kept[0] >= 42
    assert child.ask() == [[False, True], kept]


def test_a_frozen_writer_stops_neither_the_start_nor_hits(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(disk, "_OPEN_TIMEOUT_S", 0.01)
    with Engine(small_layout(4), tiers=on_disk(tmp_path)) as engine:
        engine.run(prompt(1, 9))
    with FileLock(tmp_path / "fd-ops-blocks-v1" / "lock"):
        tiers = on_disk(tmp_path) | {"store_timeout": 1}
        assert "blocks cannot be saved" in caplog.text
        with Engine(small_layout(4), tiers=tiers) as engine:
            assert engine.run(prompt(1, 13)).disk_tokens == 8
        assert engine.manager.stats().save_errors == 1


def test_a_path_that_cannot_be_a_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        DiskStore(tmp_path / "file", 1 << 20)


def test_files_from_the_future_go_first_unless_they_are_used(tmp_path):
    store, tomorrow = DiskStore(tmp_path, 20 * FILE), time.time() + 86_400
    store.put([key(n) for n in range(20)], [block(n) for n in range(20)])
    for path in files(tmp_path):
        os.utime(path, (tomorrow, tomorrow))
    store.contains([key(7)])
    for number in range(20, 36):
        store.put([key(number)], [block(number)])
    assert {7, *range(20, 36)} <= set(intact(store, range(36)))


def put_small(store, numbers):
    store.put(list(map(key, numbers)), [block(number)[:8] for number in numbers])


def test_a_large_folder_is_swept_in_small_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(sweeper, "_SAMPLE", 400)
    store, scanned, files_in = DiskStore(tmp_path, 2000 * 64), [], sweeper._files_in
    store._sweeper._next = 0  # from a few folders, so small a sample suggests a wrong count
    put_small(store, range(1999, -1, -1))  # the last is the oldest
    monkeypatch.setattr(sweeper, "_files_in", lambda *a: scanned.append(a) or files_in(*a))
    for first in range(2000, 2300, 10):
        scanned.clear()
        put_small(store, range(first, first + 10))
        assert len(scanned) < 128
    assert 1900 < len(files(tmp_path)) <= 2000
    assert all(store.contains([key(number) for number in range(600, 2300)]))

    for path in list(files(tmp_path))[::2]:  # which the count does not know
        path.unlink()
    put_small(store, range(3000, 3800))
    assert 1700 < len(files(tmp_path)) <= 2000


SAVES_AT_EXIT = """
import sys, threading
import numpy as np
from fd_ops.cache import DiskStore

def save():
    threading.main_thread().join()
    store.put([bytes([n]) * 32 for n in range(3)], [np.zeros(8, np.uint8)] * 3)

store = DiskStore(sys.argv[1], 1 << 20)
threading.Thread(target=save).start()
"""


def test_blocks_are_saved_while_the_interpreter_exits(tmp_path):
    subprocess.run([sys.executable, "-c", SAVES_AT_EXIT, tmp_path], check=True)
    assert len(files(tmp_path)) == 3


STORE_AFTER_A_FORK = """
import os, signal, sys
import numpy as np
from fd_ops.cache import DiskStore

store, keys = DiskStore(sys.argv[1], 1 << 20), [bytes([n]) * 32 for n in range(64)]
buffers = list(np.zeros((64, 8), np.uint8))
store.put(keys, buffers)
store.get(keys, buffers)
if not os.fork():
    signal.alarm(10)
    store.put([b"a" * 32, b"b" * 32], buffers[:2])
    os._exit(store.get([keys[0], b"a" * 32, b"b" * 32], buffers[:3]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_forked_child_does_not_wait_for_its_parents_threads(tmp_path):
    assert subprocess.check_output([sys.executable, "-c", STORE_AFTER_A_FORK, tmp_path]) == b"3\n"


TIERS_AFTER_A_FORK = """
import os, signal, sys
from fd_ops.cache import DiskStore
from tests.cache.engine import Engine, prompt, small_layout

with Engine(small_layout(4), tiers={"stores": [DiskStore(sys.argv[1], 1 << 20)]}) as engine:
    for name in (1, 2):
        if not os.fork():
            signal.alarm(10)
            try:
                request = engine.match(prompt(name, 9))
                engine.allocate(request, 9)  # which could wait for a save that nobody makes
                print("allocated", flush=True)
                engine.finish(request)
                engine.tiers.flush()
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(engine.run(prompt(name, 9)).disk_tokens, flush=True)
        engine.tiers.flush()
"""


def test_tiers_work_in_a_forked_child_unless_the_parent_has_used_them(tmp_path):
    command = [sys.executable, "-c", TIERS_AFTER_A_FORK, tmp_path]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()
    refusal = "these tiers were used before a fork: make new ones in the child"
    assert lines == ["allocated", "8", refusal, "0"]


def test_a_batch_need_not_be_a_list(tmp_path):
    store = DiskStore(tmp_path, 1 << 20)
    store.put(deque(map(key, range(3))), deque(map(block, range(3))))
    assert intact(store, range(3)) == [0, 1, 2]


def test_the_folder_may_be_deleted_at_any_time(tmp_path):
    store = DiskStore(tmp_path / "cache", 1 << 20)
    store.put([key(1)], [block(1)])
    shutil.rmtree(tmp_path / "cache")
    store.put([key(2)], [block(2)])
    assert intact(store, [1, 2]) == [2]


WRITER = """
import hashlib, itertools, sys
import numpy as np
from fd_ops.cache import DiskStore

store = DiskStore(sys.argv[1], int(sys.argv[2]))
for count, number in enumerate(itertools.cycle(range(int(sys.argv[3]), 40))):
    keys = [hashlib.sha256(b"%d" % n).digest() for n in (number, 39 - number)]
    store.put(keys, [np.frombuffer(key * 2048, np.uint8) for key in keys])
    if count == 30:
        print("writing", flush=True)
"""


@pytest.mark.parametrize("rounds", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_writers_share_a_folder_and_may_be_killed(tmp_path, rounds):
    command = [sys.executable, "-c", WRITER, tmp_path, str(20 * FILE)]
    for _ in range(rounds):
        writers = [subprocess.Popen([*command, n], stdout=subprocess.PIPE) for n in ("0", "10")]
        try:
            assert [writer.stdout.readline() for writer in writers] == [b"writing\n"] * 2
            intact(DiskStore(tmp_path, 20 * FILE), range(40))
        finally:
            for writer in writers:
                writer.kill()
                writer.communicate()
        assert len(files(tmp_path)) <= 20
        assert len(intact(DiskStore(tmp_path, 20 * FILE), range(40))) == len(files(tmp_path)) > 0
        assert not list(tmp_path.rglob("incoming*"))
