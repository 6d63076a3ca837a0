"""Where the YAML files are, and which of their lines a key came from."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, ClassVar, get_type_hints

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from runner.config.schema import Config
from runner.errors import RunnerError
from runner.files.yaml_file import YamlFile, read_yaml

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the folder inside the package; a checkout has it at the top.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_HEADER = re.compile(r"\s*#+\s*@package\s+(\S+)", re.IGNORECASE)
_DEFAULT = re.compile(r"((override|optional) +)*[^\s@]+(@[\w.]*)?")
_SECTIONS = ("hydra", *(key for key, kind in get_type_hints(Config).items() if is_dataclass(kind)))
_ABSENT = object()


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's own source reads only UTF-8, and misses a `# @package` line that is not the first.

    Hydra lets a scheme be registered again only by a class of the same name.
    """

    # The files read so far, the latest last, each with the prefix of its keys.
    files: ClassVar[dict[Path, tuple[str, YamlFile]]] = {}

    def load_config(self, config_path: str) -> ConfigResult:
        if not self.is_config(config_path):
            return super().load_config(config_path)
        path = Path(self.path, self._normalize_file_name(config_path))
        file = read_yaml(path)
        package = _package(file.text)
        if config_path.startswith("experiment/") and package is None:
            raise RunnerError(f"{path}:1: an experiment starts with the line `# @package _global_`")
        prefix = package or config_path.rpartition("/")[0].replace("/", ".")
        prefix = "" if prefix in ("", "_global_") else f"{prefix}."
        for key, problem in _structure_problems(file.values, prefix):
            raise RunnerError(f"{path}:{file.lines.get(key, 1)}: {key}: {problem}")
        self.files.pop(path, None)
        self.files[path] = prefix, file
        return ConfigResult(
            config=OmegaConf.create(file.values),
            path=self.full_path(),
            provider=self.provider,
            header={"package": package},
        )


def _package(text: str) -> str | None:
    for line in text.splitlines():
        if found := _HEADER.match(line):
            return "_global_" if found[1].lower() == "_global_" else found[1]
        if line.strip() not in ("", "---") and not line.lstrip().startswith("#"):
            break
    return None


def _structure_problems(values: dict[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """What Hydra would answer with a traceback, or with a riddle."""
    entries = values.get("defaults", [])
    if not isinstance(entries, list) or not all(map(_is_default, entries)):
        yield "defaults", "must be a list of `- group: choice` lines"
    for key, value in values.items():
        if "." in str(key):
            yield key, "write a nested key as indented lines, without dots"
        if not prefix and key in _SECTIONS and not isinstance(value, dict):
            yield key, f"must hold keys; to choose, put `- override /{key}: NAME` under defaults"


def _is_default(entry: object) -> bool:
    if not isinstance(entry, dict) or len(entry) != 1:
        return isinstance(entry, str) and _DEFAULT.fullmatch(entry) is not None
    [(group, choice)] = entry.items()
    choices = choice if isinstance(choice, list) else [choice]
    return (
        isinstance(group, str)
        and _DEFAULT.fullmatch(group) is not None
        and (choice is None or all(isinstance(name, str) and name for name in choices))
    )


def locate_key(message: str, composed: DictConfig) -> str:
    """Puts file and line before a message that starts with a key, if a file gave its value."""
    key = re.split(r": |[=\[]", message, maxsplit=1)[0]
    value = _value(OmegaConf.to_container(composed), key)
    for path, (prefix, file) in reversed(FileConfigSource.files.items()):
        own = key.removeprefix(prefix)
        same = repr(_value(file.values, own)) == repr(value)  # 64.0 is not the file's 64
        if key.startswith(prefix) and own in file.lines and same:
            return f"{path}:{file.lines[own]}: {message}"
    return message


def locate_choice(message: str, choice: str) -> str:
    """Puts file and line before the message, if a file's defaults name the choice."""
    for path, (_, file) in reversed(FileConfigSource.files.items()):
        if any(
            isinstance(e, dict) and choice in e.values() for e in file.values.get("defaults", [])
        ):
            return f"{path}:{file.lines.get('defaults', 1)}: {message}"
    return message


def locate_config(name: str) -> str:
    """The file that Hydra calls `name`."""
    found = (path for path in reversed(FileConfigSource.files) if path.match(f"{name}.yaml"))
    return str(next(found, name))


def _value(value: object, key: str) -> object:
    for part in key.split("."):
        value = value.get(part, _ABSENT) if isinstance(value, dict) else _ABSENT
    return value


@contextmanager
def tolerant_yaml() -> Iterator[None]:
    """Inside the block, Hydra reads files with `read_yaml`."""
    Plugins.instance()  # registers the source that is replaced here
    sources = SourcesRegistry.instance().types
    original, sources["file"] = sources["file"], FileConfigSource
    try:
        yield
    finally:
        sources["file"] = original
        FileConfigSource.files.clear()
