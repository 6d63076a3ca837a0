"""The few tensor operations that Paddle, torch and NumPy spell differently."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Math:
    project: Callable[[Any, Any], Any]  # x @ weight.T
    silu: Callable[[Any], Any]
    cast: Callable[[Any, str], Any]
    take: Callable[[Any, Any], Any]  # the rows of a table, by a 1-D int32 index


def math_of(framework: str) -> Math:
    library = importlib.import_module(framework)
    if framework == "paddle":
        return Math(
            project=lambda x, weight: library.matmul(x, weight, transpose_y=True),
            silu=library.nn.functional.silu,
            cast=library.cast,
            take=lambda table, rows: library.gather(table, rows),
        )
    if framework == "torch":
        return Math(
            project=library.nn.functional.linear,
            silu=library.nn.functional.silu,
            cast=lambda x, dtype: x.to(getattr(library, dtype)),
            take=lambda table, rows: table.index_select(0, rows),
        )
    return Math(
        project=lambda x, weight: x @ weight.T,
        silu=lambda x: 0.5 * x * (1 + np.tanh(0.5 * x)),  # unlike exp, tanh cannot overflow
        cast=lambda x, dtype: x.astype(dtype, copy=False),
        take=lambda table, rows: table.take(rows, axis=0),
    )
