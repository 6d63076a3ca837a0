"""A sweep as a table for the terminal."""

from __future__ import annotations

from rich.cells import cell_len

from runner.sweeps.comparison import Comparison


def render_table(comparison: Comparison) -> str:
    """A refused job's reason takes the place of its figures."""
    titles = [("", "job"), *map(_split, comparison.keys)]
    left = len(titles)
    titles += [(metric.name, metric.unit) for metric in comparison.metrics]
    rows = [(list(cells), "") for cells in zip(*titles, strict=True)]
    for line in comparison.lines:
        figures = [line.shown(metric) for metric in comparison.metrics if line.figures]
        rows.append(([str(line.number), *line.values, *figures], line.remark))
    widths = [
        max(cell_len(cells[column]) for cells, _ in rows if column < len(cells))
        for column in range(len(titles))
    ]
    rows.insert(2, (["-" * width for width in widths], ""))

    def padded(column: int, cell: str) -> str:
        space = " " * (widths[column] - cell_len(cell))
        return cell + space if column < left else space + cell

    lines = [
        "  ".join([*(padded(*cell) for cell in enumerate(cells)), remark]).rstrip()
        for cells, remark in rows
    ]
    return "\n".join([*filter(None, lines), *comparison.notes])


def _split(key: str) -> tuple[str, str]:
    """Over the header's two lines."""
    group, dot, name = key.rpartition(".")
    return group + dot, name
