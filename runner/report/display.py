"""HTML for reports and notebooks. Every value passes through the templates' escaping."""

from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("runner.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Displayed:
    """IPython shows such an object as it prints."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)
