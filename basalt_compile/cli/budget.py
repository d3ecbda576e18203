"""The flash and the RAM that an export needs, and the options that limit them."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated

import typer

from basalt_compile.errors import CompileError, ParameterError
from basalt_compile.exporting import costs, footprint
from basalt_compile.exporting.bundle import Bundle
from basalt_compile.exporting.footprint import Footprint
from basalt_compile.observe.tables import table

UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}  # as in data sheets and linker scripts


def _bytes(text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([kmg])i?)?b?", text.strip().lower())):
        raise typer.BadParameter(f"it takes a number of bytes, as in 20000, 64K or 1.5M, not {text!r}")
    return int(Fraction(found[1]) * UNITS[found[2] or ""])


Ram = Annotated[
    int | None, typer.Option(parser=_bytes, metavar="BYTES", help="Fail if it needs more RAM, stack included; as 64K.")
]
Flash = Annotated[
    int | None, typer.Option(parser=_bytes, metavar="BYTES", help="Fail if it needs more flash, code included; as 1M.")
]
Compiler = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="The compiler, with its flags, that measures code and stack.")
]


def measured(bundle: Bundle, cc: str | None) -> Footprint | None:
    """The code and the stack, by the compiler given; or by the target's usual one, if that works here."""
    target = bundle.module.target
    try:
        given, host = shlex.split(cc or ""), shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise typer.BadParameter(f"--cc and CC must be quoted as in a shell: {error}") from error
    command = [*(given or target.compiler or host), *target.flags]
    if not any(word.startswith("-O") for word in command):
        command.append("-Os" if bundle.arduino else "-O2")
    try:
        return footprint.measure(bundle, command)
    except CompileError as error:
        if given:
            raise CompileError(f"--cc cannot build the export: {error}") from error
        return None


def check(bundle: Bundle, built: Footprint | None, ram: int | None, flash: int | None) -> None:
    """Refuse an export that needs more than these."""
    limits = ((costs.ram(bundle, built), ram), (costs.flash(bundle, built), flash))
    if reasons := [reason for cost, limit in limits if limit is not None and (reason := cost.excess(limit))]:
        raise ParameterError(f"the model does not fit, so nothing was written: {' And '.join(reasons)}")


def summary(bundle: Bundle, built: Footprint | None) -> str:
    """A line for each memory."""
    rows: list[Sequence[object]] = []
    for cost, unknown in ((costs.flash(bundle, built), "code"), (costs.ram(bundle, built), "stack")):
        rows.append((cost.memory, cost.total, f"bytes: {cost.itemised}{'' if built else f'; the {unknown} is extra'}"))
    if built:
        rows.append(("stack", built.stack, f"bytes, as built by {shlex.join(built.command)}"))
    return table(rows, right=(1,))
