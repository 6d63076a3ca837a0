"""Keep rules: what a group of layers needs of a sequence's past."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar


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
    """

    lookahead: ClassVar[int] = 0
    optional: ClassVar[bool] = False

    @property
    @abstractmethod
    def name(self) -> str:
        """The rule with its settings, such as "window 128". It is part of stored blocks' keys."""

    @abstractmethod
    def first_needed(self, num_tokens: int) -> int:
        """The first position that is still read after `num_tokens` tokens.

        It is from 0 to `num_tokens`, and does not fall as `num_tokens` grows.
        """

    def first_written(self, start: int, end: int) -> int:
        """The first position that is written by a step over the tokens from `start` to `end`.

        That is `start`, unless the layers keep only what they have at the end of a step.
        """
        return start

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
