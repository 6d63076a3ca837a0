"""How a cache and its manager show themselves, as text and in a notebook."""

from collections.abc import Mapping
from html import escape

Rows = list[tuple[str, str]]
_COLOURS = {"held": "#e08a00", "cached": "#3b7dd8", "free": "#8883"}


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def as_text(title: str, rows: Rows) -> str:
    width = max(len(name) for name, _ in rows)
    return "\n".join([title, *(f"  {name:<{width}}  {value}" for name, value in rows)])


def as_html(title: str, rows: Rows, pools: Mapping[str, object]) -> str:
    """A row that is named after a pool gets a bar."""
    cell = '<td style="text-align: left">{}</td>'.format
    lines = [
        cell(escape(name)) + cell(escape(value) + (_bar(pools[name]) if name in pools else ""))
        for name, value in rows
    ]
    return f"<b>{escape(title)}</b><table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _bar(usage: object) -> str:
    parts = "".join(
        f'<div title="{state}" style="flex: {getattr(usage, state)}; background: {colour}"></div>'
        for state, colour in _COLOURS.items()
    )
    return f'<div style="display: flex; height: .7em; margin-top: .2em">{parts}</div>'
