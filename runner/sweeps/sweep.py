"""The results of a sweep."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.errors import printable, require
from runner.report.display import Displayed
from runner.sweeps.comparison import Comparison
from runner.sweeps.job import JobRecord, Row
from runner.sweeps.page import render_page
from runner.sweeps.table import render_table


class Sweep(Displayed):
    """What `runner.sweep` returns. It prints as a table, and shows its charts in a notebook."""

    def __init__(self, jobs: Sequence[JobRecord]) -> None:
        self._comparison = Comparison(jobs)

    def rows(self) -> list[Row]:
        """The rows of results.csv: one for each job, or for each size of a capacity job."""
        rows = [line.as_row() for line in self._comparison.lines]
        columns = dict.fromkeys(key for row in rows for key in row)
        return [columns | row for row in rows]

    def to_dataframe(self) -> Any:
        """`rows()` as a pandas DataFrame. It needs the extra `notebook`."""
        return require("pandas", "notebook").DataFrame(self.rows())

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write results.csv and report.html."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        rows = self.rows()
        with (folder / "results.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(
                map(_cell, row) for row in [rows[0], *map(dict.values, rows)]
            )
        (folder / "report.html").write_text(render_page(self._comparison), encoding="utf-8")

    def __str__(self) -> str:
        return render_table(self._comparison)

    def __repr__(self) -> str:
        return f"<Sweep of {len(self._comparison.lines)} rows>"

    def _repr_html_(self) -> str:
        return render_page(self._comparison, whole=False)


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
