"""What a caller sees of one request's hold on the cache."""

from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.results import Lookup
from fd_ops.runtime.scalars import check_integer


class Lease:
    """What `CacheManager.match` returns: one request's hold on its blocks, in every group.

    The blocks that it needs stay put until `CacheManager.release`.
    """

    def __init__(self, state: LeaseState) -> None:
        self._state = state

    @property
    def lookup(self) -> Lookup:
        """Where the reusable tokens were found. A cut or a failed load shortens it."""
        return self._state.lookup

    @property
    def cached_tokens(self) -> int:
        """How many leading tokens need no computing. Read it again after the first `allocate`."""
        return self._state.lookup.cached_tokens

    @property
    def computed_tokens(self) -> int:
        """Where the next step starts: at `cached_tokens`, and later at the last `commit`."""
        return self._state.length

    @property
    def checkpoints(self) -> tuple[int, ...]:
        """The lengths in the prompt at which it will leave windows and states for other requests.

        These are block boundaries near the prompt's end, and where it parts from an earlier one.
        There are none if every group keeps all its blocks.
        """
        return tuple(self._state.checkpoints())

    def boundary(self, position: int) -> int:
        """The last position at or before `position` at which a prefill chunk may end."""
        return self._state.chain.boundary(position)

    def step_end(self, limit: int) -> int:
        """Where the next step should end, if it could go up to `limit`, drafts included.

        That is `boundary(limit)`, unless the model has states. A state can be kept only where a
        step ends, so it then stops at the next of `checkpoints`, or at its last block boundary.
        """
        return self._state.step_end(check_integer(limit, "limit"))
