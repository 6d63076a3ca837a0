"""Limits on the user's own YAML files. Hydra has none, and a few aliases can occupy it for days."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.config import CONF_DIR
from runner.errors import RunnerError

MAX_BYTES = 1 << 20
MAX_NESTING = 32
MAX_VALUES = 20_000  # with every alias counted as what it stands for
_FOLDER_FLAG = re.compile(r"--config-dir=?|-cd=?")


def check_own_files(arguments: Sequence[str]) -> None:
    """Looks at every choice for one of our groups, in the folders that the arguments add."""
    for folder in _folders(arguments):
        for group in CONF_DIR.iterdir():
            for path in Path(folder, group.name).rglob("*.yaml"):
                with suppress(OSError, yaml.YAMLError):  # Hydra reports these, if it reads the file
                    _check(path)


def _folders(arguments: Sequence[str]) -> Iterator[str]:
    for argument, following in pairwise([*arguments, ""]):
        if flag := _FOLDER_FLAG.match(argument):
            yield argument[flag.end() :] or following
        elif argument.startswith("hydra.searchpath=["):
            entries = OverridesParser.create().parse_overrides([argument])[0].value()
            for entry in entries if isinstance(entries, list) else ():
                yield str(entry).removeprefix("file://")


def _check(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise RunnerError(f"{path}: is longer than {MAX_BYTES:,} bytes")
    count = 0
    sizes: dict[str | None, int] = {}  # by anchor
    parents: list[tuple[str | None, int]] = []  # each one's anchor, and `count` at its start
    for event in yaml.parse(path.read_bytes(), yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            parents.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = parents.pop()
            sizes[anchor] = count - start
        if isinstance(event, yaml.NodeEvent):
            count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > MAX_VALUES:
            raise RunnerError(f"{path}: holds more than {MAX_VALUES:,} values, aliases included")
        if len(parents) > MAX_NESTING:
            raise RunnerError(f"{path}: is nested more than {MAX_NESTING} deep")
