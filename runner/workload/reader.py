"""The requests of a configured workload."""

from __future__ import annotations

import difflib
import logging
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from runner.config.schema import ChatWorkload, FileWorkload, WorkloadConfig
from runner.errors import RunnerError
from runner.files.fields import Fields
from runner.files.json_stream import read_objects
from runner.workload.chat import chat_rows
from runner.workload.request import (
    IMAGES_KEYS,
    OTHER_KEYS,
    PLACE_KEYS,
    PROMPT_KEYS,
    Request,
    RowParser,
)
from runner.workload.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_KNOWN_KEYS = frozenset((*PROMPT_KEYS, *OTHER_KEYS, "timestamp"))
_MAX_NAMED_KEYS = 20


def read_requests(
    workload: WorkloadConfig, tokenizer: Tokenizer, *, warn: bool = True
) -> Iterator[Request]:
    """Yield the requests in order, holding one at a time. `warn` logs the rows' unused keys."""
    unused = _Unused(warn)
    if isinstance(workload, FileWorkload):
        rows = _file_rows(Path(workload.path).expanduser())
        parser = RowParser(tokenizer, workload.max_new_tokens, workload.trace_block_size)
    else:
        assert isinstance(workload, ChatWorkload)
        rows, parser = chat_rows(workload), RowParser(tokenizer, workload.max_new_tokens)
    for index, row in enumerate(islice(rows, workload.max_requests)):
        unused.check_keys(row)
        request = parser.parse(index, row)
        if warn:
            unused.check_images(row)
            unused.check_length(row, request)
        yield request


def _file_rows(path: Path) -> Iterator[Fields]:
    line = None
    for line, value in read_objects(path):
        yield Fields(value, f"{path}:{line}")
    if line is None:
        raise RunnerError(f"{path}: holds no requests")


class _Unused:
    """What rows hold that has no effect. Each key is named at its first row only."""

    def __init__(self, warn: bool) -> None:
        self._warn = warn
        self._named: set[tuple[str, str]] = set()  # the parent's key, or "", and the key
        self._lengths_agree = True

    def check_keys(self, row: Fields) -> None:
        for key in row:
            if key in _KNOWN_KEYS or ("", key) in self._named:
                continue
            if meant := difflib.get_close_matches(key[:64], OTHER_KEYS, n=1, cutoff=0.85):
                raise row.error(f"unknown key {reprlib.repr(key)}; did you mean {meant[0]}?")
            if any(prompt in row for prompt in PROMPT_KEYS):
                self._name(row, "", [key])

    def check_images(self, row: Fields) -> None:
        """Of a row that has been parsed."""
        if "multimodal_inputs" not in row:
            return
        inputs = row.child("multimodal_inputs")
        self._name(row, "multimodal_inputs", (key for key in inputs if key not in IMAGES_KEYS))
        for place in inputs.children("mm_positions") if "mm_positions" in inputs else ():
            self._name(row, "mm_positions", (key for key in place if key not in PLACE_KEYS))

    def check_length(self, row: Fields, request: Request) -> None:
        """Only a trace row takes its length from `input_length`."""
        if "input_length" not in row or not self._lengths_agree:
            return
        with suppress(RunnerError):  # what is no length disagrees too
            if row.integer("input_length") == len(request.token_ids):
                return
        self._lengths_agree = False
        _log.warning(
            "%s: input_length %s is not used: %s gives %d tokens",
            row.where,
            reprlib.repr(row.raw("input_length")),
            request.source,
            len(request.token_ids),
        )

    def _name(self, row: Fields, parent: str, keys: Iterable[str]) -> None:
        for key in keys:
            if (parent, key) not in self._named and len(self._named) < _MAX_NAMED_KEYS:
                self._named.add((parent, key))
                if self._warn:
                    shown = reprlib.repr(key) + (f" in {parent}" if parent else "")
                    _log.warning("%s: the key %s is not used", row.where, shown)
