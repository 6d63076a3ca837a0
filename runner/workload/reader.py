"""The requests of a configured workload."""

from __future__ import annotations

import difflib
import logging
import reprlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from runner.config.schema import ChatWorkload, FileWorkload, WorkloadConfig
from runner.errors import RunnerError
from runner.files.fields import Fields
from runner.files.json_stream import read_objects
from runner.workload.chat import chat_rows
from runner.workload.request import OTHER_KEYS, PROMPT_KEYS, Request, RowParser
from runner.workload.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_KNOWN_KEYS = frozenset((*PROMPT_KEYS, *OTHER_KEYS, "timestamp"))
_MAX_NAMED_KEYS = 20


def read_requests(
    workload: WorkloadConfig, tokenizer: Tokenizer, *, warn: bool = True
) -> Iterator[Request]:
    """Yield the requests in order, holding one at a time. `warn` logs a file's unused keys."""
    if isinstance(workload, FileWorkload):
        rows = _file_rows(Path(workload.path).expanduser(), warn)
        parser = RowParser(tokenizer, workload.max_new_tokens, workload.trace_block_size)
    else:
        assert isinstance(workload, ChatWorkload)
        rows, parser = chat_rows(workload), RowParser(tokenizer, workload.max_new_tokens)
    for index, row in enumerate(islice(rows, workload.max_requests)):
        yield parser.parse(index, row)


def _file_rows(path: Path, warn: bool) -> Iterator[Fields]:
    unused: set[str] = set()
    row = None
    for line, value in read_objects(path):
        row = Fields(value, f"{path}:{line}")
        for key in row:
            if key in _KNOWN_KEYS or key in unused:
                continue
            if meant := difflib.get_close_matches(key[:64], OTHER_KEYS, n=1, cutoff=0.85):
                raise row.error(f"unknown key {reprlib.repr(key)}; did you mean {meant[0]}?")
            if len(unused) < _MAX_NAMED_KEYS and any(prompt in row for prompt in PROMPT_KEYS):
                unused.add(key)
                if warn:
                    _log.warning("%s: the key %s is not used", row.where, reprlib.repr(key))
        yield row
    if row is None:
        raise RunnerError(f"{path}: holds no requests")
