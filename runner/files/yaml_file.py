"""Reading a YAML file in any encoding, within limits, with errors that name the line."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.errors import RunnerError
from runner.files.text import UNDECODABLE, open_text

MAX_CHARS = 1 << 20
MAX_NESTING = 32
MAX_VALUES = 20_000  # with every alias counted as what it stands for
# YAML 1.1 reads 0100 as 64 and 1:30 as 90.
_OTHER_BASE = re.compile(r"[-+]?(0[0-7_]*[1-7][0-7_]*|[1-9][0-9_]*(:[0-5]?[0-9])+)")


@dataclass(frozen=True)
class YamlFile:
    text: str
    values: dict[Any, Any]
    lines: dict[str, int]  # of each dotted key


def read_yaml(path: Path) -> YamlFile:
    """Readers of the same text share the result, so they must not change it."""
    return _parse(path, _read_text(path))


@lru_cache(maxsize=64)  # a sweep composes each job from the same files, several times
def _parse(path: Path, text: str) -> YamlFile:
    try:
        _check_events(path, text)
        root = yaml.compose(text, yaml.SafeLoader)
        if root is not None and not _is_empty(root) and not isinstance(root, yaml.MappingNode):
            raise RunnerError(f"{path}:{root.start_mark.line + 1}: expected lines of `key: value`")
        lines = dict(_key_lines(root))
        values = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    except yaml.MarkedYAMLError as error:
        line = _line(error.problem_mark)
        cause = ", ".join(filter(None, [error.problem, error.context]))
        raise RunnerError(f"{path}:{line}: invalid YAML: {cause}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise RunnerError(f"{path}:{line}: invalid YAML: {error.reason}") from error
    except OmegaConfBaseException as error:
        cause = str(error).partition("\n")[0]
        raise RunnerError(f"{path}:{lines.get(str(error.full_key), 1)}: {cause}") from error
    except (ValueError, RecursionError) as error:
        raise RunnerError(f"{path}: invalid YAML: {error}") from error
    assert isinstance(values, dict)
    return YamlFile(text, values, lines)


def _line(mark: Any) -> int:
    return mark.line + 1 if mark else 1


def _is_empty(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _read_text(path: Path) -> str:
    with open_text(path) as stream:
        text = stream.read(MAX_CHARS + 1)
    if len(text) > MAX_CHARS:
        raise RunnerError(f"{path}: is longer than {MAX_CHARS:,} characters")
    if bad := UNDECODABLE.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise RunnerError(f"{path}:{line}: the text is not valid UTF-8; save the file as UTF-8")
    return text.removesuffix("\x1a")  # DOS files may end in Ctrl-Z


def _check_events(path: Path, text: str) -> None:
    """Goes through the text once, and builds nothing that an alias could multiply."""
    values = 0
    sizes: dict[str | None, int] = {}  # of the anchors that are complete
    parents: list[tuple[str | None, int]] = []  # each one's anchor, and `values` at its start
    for event in yaml.parse(text, yaml.SafeLoader):
        problem = _misread(event)
        if isinstance(event, yaml.CollectionStartEvent):
            parents.append((event.anchor, values))
            sizes.pop(event.anchor, None)
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = parents.pop()
            sizes[anchor] = values - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1
            values += 1
        elif isinstance(event, yaml.AliasEvent) and event.anchor in sizes:
            values += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            problem = f"the alias *{event.anchor} must come after the whole of its anchor"
        if len(parents) > MAX_NESTING:
            problem = f"nested more than {MAX_NESTING} deep"
        if values > MAX_VALUES:
            problem = f"holds more than {MAX_VALUES:,} values"
        if problem:
            raise RunnerError(f"{path}:{_line(event.start_mark)}: {problem}")


def _misread(event: yaml.Event) -> str | None:
    if (tag := getattr(event, "tag", None)) and not tag.endswith(":str"):
        return f"the tag {tag} is not supported"
    if (
        isinstance(event, yaml.ScalarEvent)
        and not event.style
        and _OTHER_BASE.fullmatch(event.value)
    ):
        return f"YAML reads {event.value[:40]} in base 8 or 60; write a plain number, or quote it"
    return None


def _key_lines(node: yaml.Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                yield prefix + key.value, key.start_mark.line + 1
                yield from _key_lines(value, f"{prefix}{key.value}.")
