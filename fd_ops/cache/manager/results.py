"""What the cache manager answers with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

Tier = Literal["device", "host", "disk", "remote"]


class StopReason(str, Enum):
    """Why a match is no longer than it is."""

    NEVER_SEEN = "never_seen"  # or evicted so long ago that the key is forgotten
    EVICTED = "evicted"
    IMAGE = "image"  # rolled back to the start of an image
    LAST_TOKEN = "last_token"  # every full block hit, short of the token that must be computed
    DRAFT = "draft"  # the draft layers' blocks end here
    CUT = "cut"  # by CacheManager.cut
    LOAD_FAILED = "load_failed"  # a stored block was damaged or gone
    DISABLED = "disabled"  # prefix caching is off


@dataclass(frozen=True, kw_only=True)
class _TokensByTier:
    device_tokens: int = 0
    host_tokens: int = 0
    disk_tokens: int = 0
    remote_tokens: int = 0

    @property
    def cached_tokens(self) -> int:
        return self.device_tokens + self.host_tokens + self.disk_tokens + self.remote_tokens


@dataclass(frozen=True, kw_only=True)
class Lookup(_TokensByTier):
    """Where one prompt's reusable tokens were found."""

    stop: StopReason


@dataclass(frozen=True, kw_only=True)
class CacheStats(_TokensByTier):
    """Totals over the leases that were given blocks, so a retried admission counts once."""

    lookups: int
    prompt_tokens: int
    stops: Mapping[str, int]  # lookups by StopReason value
    evicted_blocks: int  # left the device
    swapped_out_blocks: int
    swapped_in_blocks: int
    load_errors: int
    save_errors: int

    @property
    def hit_token_ratio(self) -> float:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else 0.0


class BlockCopy(NamedTuple):
    """Copy block `source` over block `target`, in every layer of its pool, scales included."""

    source: int
    target: int


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """A sequence's blocks, and the copies to make before its next forward pass writes to them."""

    block_ids: tuple[int, ...]
    copies: tuple[BlockCopy, ...] = ()
    draft_block_ids: tuple[int, ...] | None = None  # None: this sequence runs without drafts
    draft_copies: tuple[BlockCopy, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The blocks of one pool; free + cached + held = capacity."""

    capacity: int
    free: int
    cached: int  # findable, and evicted when room is needed
    held: int  # by at least one lease

    @property
    def available(self) -> int:
        return self.free + self.cached
