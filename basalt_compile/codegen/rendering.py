"""The templates, and the tidying of what they produce."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import jinja2

from basalt_compile.codegen.bytecode import CheckedBytecode
from basalt_compile.kernels import spelling
from basalt_compile.kernels.plan import Helper, Plan
from basalt_compile.sources import TEMPLATES


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2"]),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        bytecode_cache=CheckedBytecode(settings=Path(__file__).read_bytes()),
    )
    environment.filters["comment"] = spelling.comment
    environment.filters["shown"] = spelling.shown
    environment.filters["spelled"] = spelled
    environment.globals["zip"] = zip
    return environment


def render(template: str, /, **values: Any) -> str:
    """A file of templates/, filled in."""
    return _environment().get_template(template).render(values)


def spelled(plan: Plan | Helper) -> str:
    """The C of a plan or a helper, whose template sees its attributes."""
    values = {name: getattr(plan, name) for name in dir(plan) if not name.startswith("_")}
    return render(f"kernels/{plan.template}.c.j2", **values)


def indented(code: str, depth: int = 0) -> str:
    """C indented by its braces, with no blank lines. Templates nest to any depth, so they cannot indent themselves."""
    lines = []
    for line in filter(None, map(str.strip, code.splitlines())):
        lines.append("    " * (depth - line.startswith("}")) + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines)
