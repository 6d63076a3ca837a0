"""The interface between a block pool and its eviction policy."""

from collections.abc import Sequence
from typing import Protocol


class EvictionPolicy(Protocol):
    """Chooses which cached blocks of one pool go first. Called under the manager's lock.

    Keys are uniformly random 32-byte strings. They come in sequence order, and a block is of
    no use without the ones before it, so later keys should be evicted first. One call of `add`
    or `remove` may have the blocks that the windows of several sequences have passed.

    If a method raises, the error reaches the manager's caller, and the manager refuses later calls.
    """

    def record(self, keys: Sequence[bytes]) -> None:
        """A request has finished with these blocks, whether they were hits or were computed."""

    def add(self, keys: Sequence[bytes]) -> None:
        """These blocks may now be evicted. None of them is in the policy."""

    def remove(self, keys: Sequence[bytes]) -> None:
        """These blocks may no longer be evicted. All of them are in the policy."""

    def evict(self, count: int) -> list[bytes]:
        """Removes and returns `count` keys, least valuable first. There are enough."""
