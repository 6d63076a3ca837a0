"""The line between bookkeeping and data: what a pool asks of the tiers below the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from threading import TIMEOUT_MAX
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_ops.cache.layout.rules import KeepRule
from fd_ops.cache.manager.results import Tier


class PoolSpec(NamedTuple):
    """All that the manager knows of a `LayerGroup`."""

    name: str
    num_blocks: int
    rule: KeepRule
    slab_pages: int = 0  # its blocks in a slab, if the groups share a budget


class StoredBlock(NamedTuple):
    """A block that has been read into host memory."""

    tier: Tier
    data: NDArray[np.uint8]


class BlockMover:
    """Moves the blocks of one group. Moves take effect in the order of the calls.

    `find`, `read_ahead`, `load`, `make_room` and `cancel_saves` can take long, so they are never
    called under the manager's lock. This base moves nothing and stores nothing, as a simulation
    needs. Keys come as `Tenant.marked` makes them.
    """

    def __init__(self, num_host_blocks: int = 0) -> None:
        self.num_host_blocks = num_host_blocks

    @property
    def load_errors(self) -> int:
        return 0

    @property
    def save_errors(self) -> int:
        return 0

    def swap_out(self, blocks: Sequence[int], host_blocks: Sequence[int]) -> None:
        """Starts copying device blocks to the host."""

    def swap_in(self, host_blocks: Sequence[int], blocks: Sequence[int]) -> None:
        """Starts copying host blocks to the device."""

    def wait(self) -> None:
        """Orders the caller's stream after every move so far."""

    def find(self, keys: Sequence[bytes]) -> list[Tier | None]:
        """The first store that has each key."""
        return [None] * len(keys)

    def save(self, keys: Sequence[bytes], blocks: Sequence[int]) -> None:
        """Starts writing device blocks to the stores."""

    def offer(self, keys: Sequence[bytes], blocks: Sequence[int]) -> None:
        """Lets `refresh` save these device blocks again, in the stores that lack them."""

    def refresh(self, keys: Sequence[bytes]) -> None:
        """Tells the stores that these blocks were used, wherever they were found."""

    def claim(self, blocks: Sequence[int]) -> None:
        """Returns when these device blocks may be overwritten without spoiling a save."""

    def cancel_saves(self, salt_id: str) -> None:
        """Drops a salt's blocks from the stores' queues."""

    def may_lose(self, count: int) -> bool:
        """Whether claiming so many blocks now could cost a store some of its saves."""
        return False

    def make_room(self, blocks: Sequence[int]) -> None:
        """Waits, for a limited time, until claiming these held blocks would cost no save."""

    def read_ahead(self, keys: Sequence[bytes], late: Callable[[], bool]) -> Iterator[StoredBlock]:
        """Reads blocks for a prefetch, while they are intact and it has memory and time."""
        return iter(())

    def load(
        self, keys: Sequence[bytes], blocks: Sequence[int], read: Sequence[StoredBlock] | None
    ) -> list[Tier]:
        """Starts filling device blocks from `read` or the stores, up to the first bad one."""
        return []


class Tiers:
    """What a manager needs of `CacheTiers`. This base is a host tier without tensors."""

    persistent = False  # its blocks outlive the process

    def __init__(self, num_host_blocks: int) -> None:
        self.num_host_blocks = num_host_blocks

    def _attach(self, groups: Sequence[PoolSpec], block_size: int) -> list[BlockMover]:
        """The mover of each of a manager's groups."""
        if groups[0].slab_pages:
            slabs = slabs_for_each(self.num_host_blocks, [group.slab_pages for group in groups])
            return [BlockMover(slabs * group.slab_pages) for group in groups]
        return [BlockMover(self.num_host_blocks if g.num_blocks else 0) for g in groups]

    def _purge(self, salt_id: str, timeout: float) -> None:
        """Deletes a salt's blocks from the stores, after `cancel_saves`. It waits for them."""


def slabs_for_each(num_blocks: int, slab_pages: Iterable[int]) -> int:
    """The slabs that hold so many blocks of each group."""
    return sum(-(-num_blocks // pages) for pages in slab_pages)


def check_seconds(value: object, name: str, positive: bool = False) -> float:
    """A time to wait. Infinity becomes the longest that Python can."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds, got {value!r}")
    if not (seconds := float(value)) >= 0 or (positive and not seconds):
        raise ValueError(f"{name} must be {'above' if positive else 'at least'} 0, got {value}")
    return min(seconds, TIMEOUT_MAX / 10)
