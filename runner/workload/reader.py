"""The requests of a configured workload."""

import difflib
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from runner.config.schema import ChatWorkload, FileWorkload, WorkloadConfig
from runner.errors import RunnerError, blaming, warn
from runner.files.objects import Object, read_objects
from runner.files.records import convert, plain, plain_key
from runner.workload.chat import chat_rows
from runner.workload.request import Request, RowParser
from runner.workload.rows import PROMPT_KEYS, Images, Place, Row, Trace
from runner.workload.tokenizer import Tokenizer

_KEYS = {*Row.__struct_fields__, *Trace.__struct_fields__}
_MAX_WARNINGS = 20


def read_requests(
    workload: WorkloadConfig, tokenizer: Tokenizer, *, quiet: bool = False
) -> Iterator[Request]:
    """The requests in order. Unless `quiet`, what has no effect is named at its first row."""
    if isinstance(workload, FileWorkload):
        path = Path(workload.path).expanduser()
        rows: Iterator[tuple[str, Object]] = ((f"{path}:{n}", row) for n, row in read_objects(path))
        parser = RowParser(tokenizer, workload.max_new_tokens, workload.trace_block_size)
    else:
        assert isinstance(workload, ChatWorkload)
        rows, parser = chat_rows(workload), RowParser(tokenizer, workload.max_new_tokens)
    request, named = None, set[str]()
    for index, (where, values) in enumerate(islice(rows, workload.max_requests)):
        with blaming(where, RunnerError):
            values = plain({key: _if_used(key, value) for key, value in values.items()})
            request = parser.parse(index, values, where)
            for topic, message in () if quiet else _unused(values, request, named):
                if topic not in named and len(named) < _MAX_WARNINGS:
                    named.add(topic)
                    warn(f"{where}: {message}")
        yield request
    if request is None:
        raise RunnerError(f"{path}: holds no requests")


def _if_used(key: str, value: object) -> object:
    """A log's other keys may hold anything, so only their presence is kept."""
    return value if value is None or plain_key(key) in _KEYS else True


def _unused(row: Object, request: Request, named: set[str]) -> Iterator[tuple[str, str]]:
    """The topic and the text of each warning. A near miss of a key is refused."""
    for key in (key for key in row if key not in {*_KEYS, "timestamp", *named}):
        if meant := difflib.get_close_matches(key[:64], _KEYS - {*PROMPT_KEYS}, n=1, cutoff=0.85):
            raise ValueError(f"unknown key {reprlib.repr(key)}; did you mean {meant[0]}?")
        yield key, f"the key {reprlib.repr(key)} is not used"
    inputs = row.get("multimodal_inputs", {})
    places = [("mm_positions", place, Place) for place in inputs.get("mm_positions", ())]
    for parent, values, kind in [("multimodal_inputs", inputs, Images), *places]:
        for key in (key for key in values if key not in kind.__struct_fields__):
            yield f"{parent}.{key}", f"the key {reprlib.repr(key)} in {parent} is not used"
    stated = row.get("input_length", length := len(request.token_ids))
    with suppress(ValueError):  # what is no length disagrees too
        if convert(stated, int) == length:
            return
    cause = f"{request.source} gives {length} tokens"
    yield "input_length", f"input_length {reprlib.repr(stated)} is not used: {cause}"
