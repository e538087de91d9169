"""Renders the Jinja templates."""

from functools import cache

import jinja2

from convgen.util.resources import TEMPLATES


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals["header"] = lambda name: (TEMPLATES / name).read_text(encoding="utf-8")
    environment.filters["array"] = lambda values: "{" + ", ".join(map(str, values)) + "}"
    return environment


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(template).render(values)
