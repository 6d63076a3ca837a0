"""The JSON objects of a file, one at a time, with the line on which each starts."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from runner.errors import RunnerError
from runner.files.text import UNDECODABLE, open_text

MAX_OBJECT_CHARS = 1 << 27  # a million token ids take about 1/16 of this
MAX_NESTING = 64
_READ_CHARS = 1 << 16
_LONGEST_TOKEN = 12  # an escaped surrogate pair; an error this near the end may only be a cut
# Concatenated files have byte order marks in the middle, and DOS files may end in Ctrl-Z.
_BLANK = re.compile(r"[\s\ufeff\x1a]*")


def read_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield (line, object) from JSON Lines, from objects that span lines, or from an array.

    Memory is bounded by the largest object, not by the file.
    """
    with open_text(path) as stream:
        scanner = _Scanner(path, stream)
        while scanner.peek():
            if scanner.skip("["):
                yield from _array_items(scanner)
            else:
                yield scanner.take_object()
                scanner.skip(",")


def read_object(path: Path) -> dict[str, Any]:
    """The object of a file that holds exactly one."""
    found = None
    for line, value in read_objects(path):
        if found is not None:
            raise RunnerError(f"{path}:{line}: expected one JSON object, found a second")
        found = value
    if found is None:
        raise RunnerError(f"{path}: expected a JSON object, found none")
    return found


def line_of_key(path: Path, key: str, preferably_after: str) -> int | None:
    """For a message about a file that was read already: where a key stands, in any letter case."""
    with open_text(path) as stream:
        text = stream.read(MAX_OBJECT_CHARS).lower()
    pattern = re.compile(rf'"{re.escape(key)}"\s*:')
    found = pattern.search(text, text.find(f'"{preferably_after}"') + 1) or pattern.search(text)
    return text.count("\n", 0, found.start()) + 1 if found else None


def _array_items(scanner: _Scanner) -> Iterator[tuple[int, dict[str, Any]]]:
    while not scanner.skip("]"):
        yield scanner.take_object()
        if not scanner.skip(",") and scanner.peek() != "]":
            raise scanner.unexpected("',' or ']'")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) != len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:40]!r} appears twice")
    return value


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in children for item in items if isinstance(item, dict | list)]
    return bool(level)


class _Scanner:
    """A window that slides over the text, and the line of its position."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self._path = path
        self._stream = stream
        self._decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
        self._text = ""
        self._at = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end of the file."""
        while True:
            blank = _BLANK.match(self._text, self._at)
            self._advance(blank.end() if blank else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def take_object(self) -> tuple[int, dict[str, Any]]:
        if self.peek() != "{":
            raise self.unexpected("a JSON object")
        value, end = self._decode()
        brackets = sum(self._text.count(bracket, self._at, end) for bracket in "[{")
        if brackets > MAX_NESTING and _too_deep(value):
            raise self._error(f"nested more than {MAX_NESTING} deep")
        line = self._line
        self._advance(end)
        return line, value

    def unexpected(self, expected: str) -> RunnerError:
        found = self._text[self._at : self._at + 30].partition("\n")[0]
        return self._error(f"expected {expected}, found {repr(found) if found else 'the end'}")

    def _decode(self) -> tuple[dict[str, Any], int]:
        while True:
            try:
                return self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos + _LONGEST_TOKEN >= len(self._text) or "Unterminated" in error.msg
                if not (cut and self._read_more()):
                    where = f"line {self._line_at(error.pos)}"
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self._error(f"invalid JSON: {cause} on {where}") from error
            except RecursionError as error:
                raise self._error(f"nested more than {MAX_NESTING} deep") from error
            except ValueError as error:
                raise self._error(str(error)) from error

    def _read_more(self) -> bool:
        """Double the window, so that an object is parsed a bounded number of times over."""
        held = len(self._text) - self._at
        if held >= MAX_OBJECT_CHARS:
            raise self._error(f"an object is longer than {MAX_OBJECT_CHARS:,} characters")
        more = self._stream.read(min(max(held, _READ_CHARS), MAX_OBJECT_CHARS - held))
        if not more:
            return False
        self._text, self._at = self._text[self._at :] + more, 0
        if not more.isascii() and (bad := UNDECODABLE.search(self._text, held)):
            self._advance(bad.start())
            raise self._error("the text is not valid UTF-8; save the file as UTF-8")
        return True

    def _line_at(self, position: int) -> int:
        return self._line + self._text.count("\n", self._at, position)

    def _advance(self, position: int) -> None:
        self._line, self._at = self._line_at(position), position

    def _error(self, cause: str) -> RunnerError:
        return RunnerError(f"{self._path}:{self._line}: {cause}")
