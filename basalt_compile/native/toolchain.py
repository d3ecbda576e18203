"""The system's C compiler, as `CC` and `CFLAGS` choose it."""

from __future__ import annotations

import functools
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from basalt_compile import progress
from basalt_compile.errors import CompileError
from basalt_compile.targets import ALL_TARGETS, Target

FLAGS = ("-std=c11", "-O2", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi", "-pipe")
# The parts of fast maths that no macro gives away.
_UNSAFE = {"-funsafe-math-optimizations", "-fassociative-math", "-fno-honor-nans", "-fno-honor-infinities"}
_THIS_CPU = {"x86_64": ("-march=native",), "aarch64": ("-mcpu=native",)}


def run_compiler(command: Sequence[str], directory: Path | None = None) -> str:
    """Run the compiler, and return what it printed."""
    advice = "install gcc or clang, or set CC to a C compiler"
    try:
        done = subprocess.run(
            command, cwd=directory, input="", capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise CompileError(f"cannot run the C compiler {command[0]!r} ({error.strerror}): {advice}") from error
    if done.returncode:
        raise CompileError(
            f"the C compiler failed; check CC and CFLAGS. It ran as: {shlex.join(command)}\n{done.stderr[-3000:]}"
        )
    return done.stdout


@dataclass(frozen=True)
class Toolchain:
    """A compiler with its flags. Its predefined macros tell its version and the features of this CPU."""

    command: tuple[str, ...]
    macros: str

    @property
    def native_target(self) -> Target:
        """The best target that this CPU runs."""
        return next(filter(self.runs, ALL_TARGETS.values()))

    def runs(self, target: Target) -> bool:
        """Whether this CPU has a target's instructions."""
        return all(f"#define {name} " in self.macros for name in target.macros)

    def build(self, units: Sequence[str], library: Path) -> None:
        """Compile C texts side by side, and link them into a shared library."""
        progress.report("compiling C")
        names = [f"unit{index}.c" for index in range(len(units))]
        for name, text in zip(names, units, strict=True):
            (library.parent / name).write_text(text, encoding="utf-8")
        if len(names) > 1:
            with ThreadPoolExecutor(len(names)) as pool:
                jobs = [pool.submit(run_compiler, [*self.command, "-c", name], library.parent) for name in names]
                for done, job in enumerate(as_completed(jobs), 1):
                    job.result()
                    progress.report("compiling C", done, len(jobs))
            names = [f"{name[:-2]}.o" for name in names]
        run_compiler([*self.command, "-shared", *names, "-o", library.name, "-lm"], library.parent)
        for path in library.parent.glob("unit*"):
            path.unlink()


@functools.cache
def _probe(compiler: str, flags: str, search_path: str | None) -> Toolchain:
    try:
        program, *rest = shlex.split(compiler)
        program = os.path.abspath(program) if os.sep in program else program  # it runs in another folder
        command = (program, *rest, *FLAGS, *_THIS_CPU.get(platform.machine(), ()), *shlex.split(flags))
    except ValueError as error:
        raise CompileError(f"CC and CFLAGS must be quoted as in a shell: {error}") from error
    macros = run_compiler([*command, "-dM", "-E", "-x", "c", "-"])
    if (
        "#define __FAST_MATH__ " in macros
        or "#define __FINITE_MATH_ONLY__ 1" in macros
        or _UNSAFE.intersection(command)
    ):
        raise CompileError(
            "CFLAGS turns on fast maths, which gives wrong results at NaN and infinity: remove that flag"
        )
    return Toolchain(command, "".join(sorted(macros.splitlines(keepends=True))))


def toolchain() -> Toolchain:
    """The compiler that the environment names now."""
    return _probe(os.environ.get("CC", "").strip() or "cc", os.environ.get("CFLAGS", ""), os.environ.get("PATH"))
