"""HTML for reports and notebooks. Every value passes through the templates' escaping."""

from __future__ import annotations

from functools import cache
from typing import Any

import jinja2


class Displayed:
    """IPython shows such an object as it prints."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("runner.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
