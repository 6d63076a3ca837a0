"""Continuous batching with chunked prefill and preemption, first come first served."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from fd_ops.cache import BlockCopy, CacheManager, Lease
from runner.config.schema import SchedulerConfig
from runner.engine.batch import Batch, Chunk, Sequence
from runner.engine.drafting import Drafter
from runner.errors import RunnerError
from runner.workload.request import Request


class Scheduler:
    """Call `schedule`, run the batch, and `commit` it, until `schedule` returns None.

    A request is admitted once its whole prompt has room. When decoding then runs out of blocks,
    the youngest request gives its blocks up and later resumes from whatever is still cached.
    Older requests are served first, so the oldest always advances.

    Drafts take only the tokens and blocks that are left over, so they never preempt a request.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        manager: CacheManager,
        requests: Iterable[Request],
        *,
        shares_prefixes: bool,
        stop_tokens: frozenset[int] = frozenset(),
        drafter: Drafter | None = None,
    ) -> None:
        self.manager = manager
        self.preemptions = 0
        self._config = config
        self._requests = iter(requests)
        self._shares_prefixes = shares_prefixes
        self._stop_tokens = stop_tokens
        self._drafter = drafter
        self._waiting: deque[Sequence] = deque()  # the preempted, then new requests
        self._running: dict[Sequence, Lease] = {}  # oldest first
        self._copies: list[tuple[str, BlockCopy]] = []
        # No admission is tried, and no prompt hashed again, until a request finishes.
        self._out_of_blocks = False

    def add(self, request: Request) -> None:
        self._waiting.append(Sequence(request))

    def schedule(self) -> Batch | None:
        chunks: list[Chunk] = []
        budget = self._config.max_num_batched_tokens
        for sequence in list(self._running):
            if sequence in self._running and (chunk := self._continue(sequence, budget)):
                chunks.append(chunk)
                budget -= chunk.end - chunk.start
        continued = len(chunks)
        while budget and (chunk := self._admit(budget)):
            chunks.append(chunk)
            budget -= chunk.end - chunk.start
        if self._drafter is not None:
            for index in range(continued):
                chunks[index] = self._with_drafts(chunks[index], self._drafter, budget)
                budget -= len(chunks[index].drafts)
        if chunks:
            copies, self._copies = self._copies, []
            return Batch(chunks, copies, self.manager.block_size)
        self._check_not_stuck()
        return None

    def _check_not_stuck(self) -> None:
        if stuck := [*self._running, *self._waiting]:
            raise RunnerError(
                f"{stuck[0].request.where}: the request cannot run even alone; "
                "raise cache.num_blocks or scheduler.max_num_batched_tokens"
            )

    def commit(self, batch: Batch, next_tokens: list[int]) -> None:
        """Publish a verified batch. A chunk that samples gains its drafts and its next token."""
        for chunk, token in zip(batch.chunks, next_tokens, strict=True):
            sequence, lease = chunk.sequence, self._running[chunk.sequence]
            sequence.computed = chunk.end
            if chunk.samples:
                gained = [*chunk.drafts, token]
                for new_token in gained:
                    sequence.append(new_token)
                self.manager.append(lease, gained)
                at_limit = sequence.length > sequence.request.max_cached_tokens
                sequence.finished = at_limit or token in self._stop_tokens
            self.manager.commit(lease, chunk.end, num_draft_tokens=sequence.draft_computed)
            if sequence.finished:
                self.manager.release(self._running.pop(sequence))
                self._out_of_blocks = False

    def abort(self) -> None:
        """Release every running request."""
        while self._running:
            self.manager.release(self._running.popitem()[1])

    def _continue(self, sequence: Sequence, budget: int) -> Chunk | None:
        chunk = self._chunk(sequence, self._running[sequence], sequence.computed, budget)
        while chunk and not self._make_room(sequence, self._running[sequence]):
            if self._preempt_youngest() is sequence:
                return None
        return chunk

    def _with_drafts(self, chunk: Chunk, drafter: Drafter, budget: int) -> Chunk:
        sequence, size = chunk.sequence, self.manager.block_size
        limit = min(drafter.max_drafts, budget, sequence.request.max_cached_tokens - chunk.end)
        if not chunk.decodes or not limit:
            return chunk
        drafts = drafter.propose(sequence, limit)
        if chunk.end + len(drafts) > sequence.num_blocks * size:
            self._allocate(sequence, self._running[sequence], chunk.end + len(drafts))
            # That may have failed, or cost the request its draft blocks.
            room = sequence.num_blocks * size - chunk.end
            drafts = drafter.propose(sequence, min(limit, room))
        return chunk._replace(end=chunk.end + len(drafts), drafts=drafts)

    def _preempt_youngest(self) -> Sequence:
        sequence, lease = self._running.popitem()
        self.manager.release(lease)
        sequence.computed, sequence.block_tables = 0, {}
        self._waiting.appendleft(sequence)
        self._out_of_blocks = True
        self.preemptions += 1
        return sequence

    def _admit(self, budget: int) -> Chunk | None:
        if self._running and (
            self._out_of_blocks or len(self._running) >= self._config.max_num_seqs
        ):
            return None
        if not self._waiting:
            if (request := next(self._requests, None)) is None:
                return None
            self.add(request)
        sequence = self._waiting[0]
        lease = self.manager.match(
            np.concatenate([sequence.request.token_ids, sequence.generated]),
            images=sequence.request.images,
            cache_salt=sequence.request.cache_salt,
        )
        chunk = None
        try:
            chunk = self._start(sequence, lease, budget)
        finally:
            if chunk is None:
                self.manager.release(lease)
        if chunk is not None:
            self._running[self._waiting.popleft()] = lease
        return chunk

    def _start(self, sequence: Sequence, lease: Lease, budget: int) -> Chunk | None:
        if not self._chunk(sequence, lease, lease.cached_tokens, budget):
            return None
        if self._longer_hit_is_coming(sequence, lease.cached_tokens):
            return None
        pending = len(self._copies)
        fits = self._make_room(sequence, lease)
        if not fits and not self._running:
            # Copying a partly kept block takes one block more than the request needs.
            self.manager.cut(lease, 0)
            fits = self._make_room(sequence, lease)
        self._out_of_blocks = not fits
        # Allocating loads the hit from lower tiers, which shortens it if a block is damaged.
        chunk = self._chunk(sequence, lease, lease.cached_tokens, budget) if fits else None
        if chunk is None:
            del self._copies[pending:]
            sequence.block_tables = {}
            return None
        sequence.computed = sequence.draft_computed = chunk.start
        if sequence.cached_tokens is None:
            sequence.cached_tokens = chunk.start
        return chunk

    def _chunk(self, sequence: Sequence, lease: Lease, start: int, budget: int) -> Chunk | None:
        """As much of the sequence from `start` as this step may take, if anything."""
        resumed = sequence.length > len(sequence.request.token_ids)
        if start + budget >= sequence.length:
            decodes = resumed and start == sequence.length - 1
            return Chunk(sequence, start, sequence.length, samples=True, decodes=decodes)
        # A preempted request may have outgrown the budget, so it is chunked in any case.
        if not (self._config.enable_chunked_prefill or resumed):
            return None
        end = lease.boundary(start + budget)
        return Chunk(sequence, start, end, samples=False, decodes=False) if end > start else None

    def _make_room(self, sequence: Sequence, lease: Lease) -> bool:
        if sequence.length <= sequence.num_blocks * self.manager.block_size:
            return True
        return self._allocate(sequence, lease, sequence.length)

    def _allocate(self, sequence: Sequence, lease: Lease, num_tokens: int) -> bool:
        allocation = self.manager.allocate(lease, num_tokens)
        if allocation is not None:
            tables, copies = allocation.block_tables.items(), allocation.block_copies.items()
            sequence.block_tables = {group: np.array(ids, np.int32) for group, ids in tables}
            self._copies += [(group, copy) for group, each in copies for copy in each]
        return allocation is not None

    def _longer_hit_is_coming(self, sequence: Sequence, cached_tokens: int) -> bool:
        """Whether a running request is about to write the first block that this one missed."""
        size = self.manager.block_size
        end = (cached_tokens // size + 1) * size
        if not self._shares_prefixes or end >= sequence.length:
            return False
        return any(
            other.computed < end <= other.length
            and other.request.cache_salt == sequence.request.cache_salt
            and np.array_equal(other.tokens[:end], sequence.tokens[:end])
            for other in self._running
        )
