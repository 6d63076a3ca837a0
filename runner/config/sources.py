"""Where the YAML files are, and reading them in any encoding with errors that name the line."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from runner.errors import RunnerError
from runner.files.text import UNDECODABLE, open_text

_MAX_CHARS = 1 << 20
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the folder inside the package; a checkout has it at the top.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def read_yaml(path: Path) -> tuple[str, DictConfig]:
    """A file's text and its keys."""
    with open_text(path) as stream:
        text = stream.read(_MAX_CHARS + 1)
    if len(text) > _MAX_CHARS:
        raise RunnerError(f"{path}: is longer than {_MAX_CHARS:,} characters")
    if bad := UNDECODABLE.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise RunnerError(f"{path}:{line}: the text is not valid UTF-8; save the file as UTF-8")
    try:
        keys = OmegaConf.load(io.StringIO(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise RunnerError(f"{path}:{line}: invalid YAML: {error.problem}") from error
    except (yaml.YAMLError, OSError, ValueError, RecursionError) as error:
        raise RunnerError(f"{path}: invalid YAML: {error}") from error
    if not isinstance(keys, DictConfig):
        raise RunnerError(f"{path}: expected keys with values, found a list")
    return text, keys


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's own source reads only UTF-8, and misses a `# @package` line after a BOM.

    Hydra lets a scheme be registered again only by a class of the same name.
    """

    def load_config(self, config_path: str) -> ConfigResult:
        if not self.is_config(config_path):
            return super().load_config(config_path)
        text, keys = read_yaml(Path(self.path, self._normalize_file_name(config_path)))
        return ConfigResult(
            config=keys,
            path=self.full_path(),
            provider=self.provider,
            header=self._get_header_dict(text),
        )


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
