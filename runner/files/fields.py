"""Typed access to a JSON object, forgiving about spelling and strict about meaning."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.errors import RunnerError
from runner.files.text import UNDECODABLE

_INT64_MAX = 2**63 - 1
_EXACT_FLOAT_MAX = 2**53
_WHOLE = re.compile(r"\s*([+-]?[0-9]{1,20})(\.0)?\s*")
_FLAGS = {"true": True, "false": False, "1": True, "0": False}


@lru_cache(maxsize=256)
def _plain_key(key: str) -> str:
    """Bring "Request ID", "request-id" and "requestId" to "request_id"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key.strip())
    return re.sub(r"[\s_-]+", "_", words).lower()


def _whole_number(value: Any) -> int | None:
    if type(value) is int:
        return value
    if type(value) is float and value.is_integer() and abs(value) <= _EXACT_FLOAT_MAX:
        return int(value)
    match = _WHOLE.fullmatch(value) if isinstance(value, str) else None
    return int(match[1]) if match else None


class Fields:
    """An object's fields. Keys match in any letter case, and null counts as absent.

    A getter without a default requires its field. Errors start with `where`.
    """

    def __init__(self, value: Any, where: str, prefix: str = "") -> None:
        self.where = where
        self._prefix = prefix
        if not isinstance(value, dict):
            raise self.error(f"{prefix.rstrip('.')} must be an object, got {reprlib.repr(value)}")
        self._values: dict[str, Any] = {}
        for spelling, item in value.items():
            key = _plain_key(spelling)
            if key in self._values:
                raise self.error(f"the key {reprlib.repr(key)} appears twice, spelled differently")
            if item is not None:
                self._values[key] = item

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def error(self, cause: str) -> RunnerError:
        return RunnerError(f"{self.where}: {cause}")

    def as_dict(self) -> dict[str, Any]:
        return dict(self._values)

    def is_set(self, key: str) -> bool:
        """Whether the field holds anything but false, zero or nothing."""
        value = self._values.get(key)
        return bool(value) and _FLAGS.get(str(value).strip().lower(), True)

    def raw(self, key: str, default: Any = None) -> Any:
        value = self._values.get(key, default)
        if value is None:
            raise self.error(f"{self._prefix}{key} is missing")
        return value

    def integer(
        self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = _INT64_MAX
    ) -> int:
        return self._integer(key, self.raw(key, default), minimum, maximum)

    def integers(self, key: str, dtype: type[np.integer[Any]], minimum: int = 0) -> NDArray[Any]:
        maximum = int(np.iinfo(dtype).max)
        items = self.items(key)
        if set(map(type, items)) == {int} and minimum <= min(items) and max(items) <= maximum:
            return np.array(items, dtype)
        numbers = [self._integer(f"{key}[{i}]", x, minimum, maximum) for i, x in enumerate(items)]
        return np.array(numbers, dtype)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.raw(key, default)
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, bool) and 0 < float(value) < math.inf:
                return float(value)
        raise self._wrong(key, "a positive number", value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.raw(key, default)
        flag = _FLAGS.get(str(value).strip().lower())
        if flag is None:
            raise self._wrong(key, "true or false", value)
        return flag

    def text(self, key: str, default: str | None = None) -> str:
        return self._text(key, self.raw(key, default))

    def keyword(self, key: str, default: str | None = None) -> str:
        """One of a fixed set of words, so letter case and padding carry no meaning."""
        return self.text(key, default).strip().lower()

    def label(self, key: str, default: str | None = None) -> str:
        """An identifier, which may have been written as a number."""
        return self._label(key, self.raw(key, default))

    def labels(self, key: str) -> list[str]:
        return [self._label(f"{key}[{i}]", item) for i, item in enumerate(self.items(key))]

    def items(self, key: str) -> list[Any]:
        value = self.raw(key)
        if not isinstance(value, list):
            raise self._wrong(key, "a list", value)
        return value

    def child(self, key: str) -> Fields:
        return Fields(self.raw(key), self.where, f"{self._prefix}{key}.")

    def children(self, key: str) -> list[Fields]:
        items = enumerate(self.items(key))
        return [Fields(item, self.where, f"{self._prefix}{key}[{i}].") for i, item in items]

    def _integer(self, key: str, value: Any, minimum: int, maximum: int) -> int:
        number = _whole_number(value)
        if number is None or number < minimum:
            raise self._wrong(key, f"a whole number of at least {minimum}", value)
        if number > maximum:
            raise self._wrong(key, f"at most {maximum:,}", value)
        return number

    def _text(self, key: str, value: Any) -> str:
        if not isinstance(value, str):
            raise self._wrong(key, "text", value)
        if not value.isascii() and UNDECODABLE.search(value):
            raise self.error(f"{self._prefix}{key} holds half of a surrogate pair")
        return value

    def _label(self, key: str, value: Any) -> str:
        number = None if isinstance(value, str) else _whole_number(value)
        return self._text(key, value) if number is None else str(number)

    def _wrong(self, key: str, expected: str, value: Any) -> RunnerError:
        return self.error(f"{self._prefix}{key} must be {expected}, got {reprlib.repr(value)}")
