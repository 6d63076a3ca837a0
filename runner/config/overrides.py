"""Overrides as people write them, in the form that Hydra needs."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from typing import Any, get_type_hints

from runner.config import CONF_DIR
from runner.config.schema import VARIANTS

_GROUPS = {"+experiment", *(path.name for path in CONF_DIR.iterdir() if path.is_dir())}
_NOT_TEXT = re.compile(
    r"(?<![^,])(null|true|false|nan|[-+]?(inf|[\d._]+(e[-+]?\d+)?))(?![^,])", re.I
)


def keys_of(section: Any, prefix: str = "") -> Iterable[str]:
    for name, kind in get_type_hints(section).items():
        yield prefix + name
        if is_dataclass(kind):
            yield from keys_of(kind, f"{prefix}{name}.")


# The keys that depend on their group's choice, each with the first choice that has it.
OWNERS = {
    key: f"{group}={name}"
    for group, variants in VARIANTS.items()
    for name, variant in reversed(variants.items())
    for key in keys_of(variant, f"{group}.")
}


def for_hydra(overrides: Sequence[str]) -> list[str]:
    pairs = [override.partition("=") for override in overrides]
    swept = {key for key, _, value in pairs if key in VARIANTS and "," in value}
    mended = []
    for key, equals, value in pairs:
        if key in _GROUPS:  # a choice that is not text would get a traceback
            value = _NOT_TEXT.sub(r"'\1'", value)
        if key in ("experiment", "+experiment"):  # as the defaults in conf/config.yaml name it
            key = "experiment@_global_"
        elif key in OWNERS and key.partition(".")[0] in swept:
            key = f"++{key}"  # a choice that lacks it is then a refused job, not the sweep's end
        mended.append(key + equals + value)
    return mended
