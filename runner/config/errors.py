"""Hydra's, OmegaConf's and YAML's errors, each as one line that starts with what to change."""

import difflib
import io
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import MarkedYAMLError, YAMLError

from runner.config.overrides import OWNERS, keys_of
from runner.config.schema import Config
from runner.errors import RunnerError

_LAUNCHERS = ("joblib", "submitit")  # each is an extra


@contextmanager
def hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError, RecursionError) as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        files = [v for f in frames for v in f.f_locals.values() if isinstance(v, io.TextIOWrapper)]
        message = _explain_file(files[0].name, error) if files else _explain(error)
        raise RunnerError(message) from error


def _explain_file(path: str, error: Exception) -> str:
    """Of an error that came while the file was being read."""
    if isinstance(error, UnicodeDecodeError):
        return f"{path}: the text is not valid UTF-8; save the file as UTF-8"
    if isinstance(error, MarkedYAMLError) and error.problem_mark:
        return f"{path}:{error.problem_mark.line + 1}: invalid YAML: {error.problem}"
    return f"{path}: {_explain(error)}"


def _explain(error: BaseException) -> str:
    if not str(error) and error.__cause__:  # a bare wrapper of Hydra's
        return _explain(error.__cause__)
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, OverrideParseException):
        return (
            f"{error.override}: expected key=value; a value with commas, brackets, ~ or letters "
            "outside ASCII needs quotes of its own, as in \"key='value'\""
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and (extra := choice.partition("_")[0]) in _LAUNCHERS:
            return f"{group}={choice}: install it with: pip install 'fd-ops[{extra}]'"
        return f"{group}={choice}: must be one of {', '.join(error.options)}"
    if unknown := re.match(r"Could not override '([^']+)'", first_line):
        return _unknown_key(unknown[1])
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is required"
    if isinstance(error, OmegaConfBaseException) and error.full_key:
        unknown_key = isinstance(error, KeyError | AttributeError)
        return _unknown_key(error.full_key) if unknown_key else f"{error.full_key}: {first_line}"
    if "Ambiguous value" in first_line:
        return f"{first_line}: add -m to sweep over the values, or quote the comma"
    return " ".join(re.split("Config search path|full_key", str(error))[0].split())


def _unknown_key(key: str) -> str:
    if key in (known := list(keys_of(Config))):
        return f"{key}: write a nested key as indented lines, without dots"
    if key in OWNERS:
        return f"{key}: this key needs {OWNERS[key]}"
    meant = difflib.get_close_matches(key.lower(), [*known, *OWNERS], n=1, cutoff=0.75)
    return f"{key}: unknown key" + (f"; did you mean {meant[0]}?" if meant else "")
