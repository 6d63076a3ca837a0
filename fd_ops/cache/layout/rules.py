"""Keep rules: what a group of layers needs of a sequence's past."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from fd_ops.runtime.scalars import check_integer


class KeepRule(ABC):
    """Says which of a sequence's blocks a `LayerGroup` needs.

    The manager gives back the blocks that a running sequence no longer needs, and reuses a prefix
    only if the blocks that it needs are cached. A block table has -1 in the place of the others.

    Write a rule as a frozen dataclass, so that equal layouts compare equal. Positions count tokens
    from 0.

    Attributes:
        lookahead: a token's entry also depends on so many tokens after it. They become part of
            its block's key.
        optional: a sequence can run without this group, and does so when the group has no room
            for it. `CacheManager.commit` is told of such groups by `num_draft_tokens`.
        stateful: a block holds the state after some tokens, not an entry for each of them.
    """

    lookahead: ClassVar[int] = 0
    optional: ClassVar[bool] = False
    stateful: ClassVar[bool] = False

    @property
    @abstractmethod
    def name(self) -> str:
        """The rule with its settings, such as "window 128". It is part of stored blocks' keys."""

    @abstractmethod
    def first_needed(self, num_tokens: int) -> int:
        """The first position that is still read after `num_tokens` tokens.

        It is from 0 to `num_tokens`, and does not fall as `num_tokens` grows.
        """

    @property
    def span(self) -> int | None:
        """The most tokens that a token reads, itself included, or None if there is no limit."""
        return None

    def can_resume(self, num_tokens: int, block_size: int) -> bool:
        """Whether a sequence can go on from this length, if the needed blocks are cached."""
        return True


@dataclass(frozen=True)
class FullRule(KeepRule):
    """Full attention: every token reads all the tokens before it, so every block is kept."""

    @property
    def name(self) -> str:
        return "full"

    def first_needed(self, num_tokens: int) -> int:
        return 0


@dataclass(frozen=True)
class DraftRule(FullRule):
    """The layers that propose tokens in speculative decoding (MTP).

    They keep every block, but a token's entry depends on the next token too. A sequence for which
    they have no room runs without drafts.
    """

    lookahead = 1
    optional = True

    @property
    def name(self) -> str:
        return "draft"


@dataclass(frozen=True)
class WindowRule(KeepRule):
    """A sliding window: a token reads itself and the `window - 1` tokens before it.

    Give `fd_ops.attention` a `window_left` of `window - 1`.
    """

    window: int

    def __post_init__(self) -> None:
        check_integer(self.window, "window", 1)

    @property
    def name(self) -> str:
        return f"window {self.window}"

    @property
    def span(self) -> int:
        return self.window

    def first_needed(self, num_tokens: int) -> int:
        return num_tokens - self.window + 1 if num_tokens >= self.window else 0


@dataclass(frozen=True)
class ChunkRule(KeepRule):
    """Chunked attention: the token at position p reads those with the same `p // chunk_size`."""

    chunk_size: int

    def __post_init__(self) -> None:
        check_integer(self.chunk_size, "chunk_size", 1)

    @property
    def name(self) -> str:
        return f"chunk {self.chunk_size}"

    @property
    def span(self) -> int:
        return self.chunk_size

    def first_needed(self, num_tokens: int) -> int:
        return num_tokens - num_tokens % self.chunk_size


@dataclass(frozen=True)
class StateRule(KeepRule):
    """Recurrent layers, such as Mamba and DeltaNet: one state stands for all the tokens so far.

    A running sequence has one block, which the engine updates in place. When a step ends on a block
    boundary, that block is kept as a checkpoint, and the sequence goes on in a copy. A prefix can
    be resumed only at a checkpoint.
    """

    stateful = True

    @property
    def name(self) -> str:
        return "state"

    @property
    def span(self) -> int:
        return 1

    def first_needed(self, num_tokens: int) -> int:
        return max(0, num_tokens - 1)

    def can_resume(self, num_tokens: int, block_size: int) -> bool:
        return num_tokens % block_size == 0


def most_blocks(
    rule: KeepRule, block_size: int, num_tokens: int, step_tokens: int | None, slab_pages: int
) -> int:
    """The most blocks that a sequence ties up at once, if no step has more than `step_tokens`.

    In a shared budget, each block that a moving window keeps may be left in a slab of its own.
    """
    every = -(-check_integer(num_tokens, "num_tokens", 1) // block_size)
    step = num_tokens if step_tokens is None else check_integer(step_tokens, "step_tokens", 1)
    if rule.stateful:
        return 2  # a checkpoint and its copy
    if not rule.span or rule.span >= num_tokens:
        return every
    kept, peak = (min(every, -(-(rule.span + n - 2) // block_size) + 1) for n in (1, step))
    return max(peak, kept * slab_pages)


def choose_group(rules: Mapping[str, KeepRule], name: str | None, optional: bool) -> str:
    """The group that a caller means: by its name, or as the only one that is optional or is not."""
    names = [group for group, rule in rules.items() if rule.optional == optional]
    if name is None and len(names) == 1:
        return names[0]
    if name is None and names:
        raise ValueError(f"{' and '.join(names)} each have blocks of their own: name the group")
    if optional and name not in names:
        raise ValueError("there are no draft layers" + (f" in group {name!r}" if name else ""))
    if name is None or name not in rules:
        raise ValueError(f"group must be one of {', '.join(rules)}, got {name!r}")
    return name
