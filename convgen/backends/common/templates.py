"""Renders the Jinja templates. Cheap to import, as a start that finds its build in the cache renders none."""

import marshal
import sys
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from convgen.runtime.cache import cached_if_possible, compiler_fingerprint
from convgen.util.resources import TEMPLATES

if TYPE_CHECKING:
    import jinja2


@cache
def environment() -> "jinja2.Environment":
    import jinja2

    class Environment(jinja2.Environment):
        def compile(self, *arguments: Any, **options: Any) -> Any:
            """A template takes far longer to compile than to render, so its bytecode is cached."""
            key = arguments, options, self.autoescape, jinja2.__version__, sys.version, compiler_fingerprint()
            code = partial(super().compile, *arguments, **options)
            return marshal.loads(cached_if_possible(key, lambda: marshal.dumps(code())))

    shared = Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    shared.globals["header"] = lambda name: (TEMPLATES / name).read_text(encoding="utf-8")
    shared.filters["array"] = lambda values: "{" + ", ".join(map(str, values)) + "}"
    shared.filters["formatted"] = lambda items, pattern: [pattern.format(item) for item in items]
    return shared


def render(template: str, /, **values: object) -> str:
    return environment().get_template(template).render(values)
