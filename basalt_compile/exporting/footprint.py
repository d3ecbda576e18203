"""What only a compiler knows of an export: the size of its code, and the depth of its stack."""

from __future__ import annotations

import functools
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from basalt_compile.exporting import files
from basalt_compile.exporting.bundle import Bundle
from basalt_compile.native.toolchain import run_compiler

LIBRARY_STACK = 128  # for the C library's functions, whose frames no compiler reports; it is also x86-64's red zone
CLANG_CALL = 16  # Clang's figure for a frame leaves out the return address and its padding
DISPATCHER = "next_phase"  # the one function that calls through a pointer, which its caller took
_FLAGS = ("-ffunction-sections", "-fdata-sections", "-w")


@dataclass(frozen=True)
class Footprint:
    """Bytes, as a compiler's command builds them."""

    code: int  # with what it links of static libraries, such as `expf` and floats in software
    stack: int
    command: Sequence[str]


def _stem(symbol: str) -> str:
    """GCC's copies of a function have its name and a suffix."""
    return symbol.partition(".")[0]


def _deepest(usage: str, assembly: str, entries: Sequence[str]) -> int:
    """The most stack on any path, given -fstack-usage's report. A function may call all that its assembly names."""
    frames: dict[str, int] = {}
    unreported = CLANG_CALL if "clang version" in assembly else 0
    for name, size in re.findall(r":([\w.]+)\t(\d+)\t", usage):
        frames[_stem(name)] = max(frames.get(_stem(name), 0), int(size) + unreported)
    callees: dict[str, set[str]] = {name: set() for name in frames}
    for name, body in re.findall(r"^([A-Za-z_][\w.]*):(.*?)^\s*\.size\s+\1,", assembly, re.MULTILINE | re.DOTALL):
        if _stem(name) in frames:
            callees[_stem(name)] |= set(re.findall(r"\w+", body)) & frames.keys() - {_stem(name)}

    @functools.cache
    def depth(name: str) -> int:
        return frames[name] + max(map(depth, callees[name] - {DISPATCHER}), default=0)

    return max(map(depth, entries)) + frames.get(DISPATCHER, 0) + LIBRARY_STACK


def _loaded_bytes(program: Path) -> int:
    if program.read_bytes().startswith(b"\0asm"):
        return program.stat().st_size
    text, data, *_ = run_compiler(["size", str(program)]).splitlines()[1].split()
    return int(text) + int(data)


def measure(bundle: Bundle, command: Sequence[str]) -> Footprint:
    """Build an export's functions, with no weights and no start-up code. It raises `CompileError` if that fails."""
    entries = [f"{bundle.name}_{entry.source.name}" for entry in bundle.entries]
    kept = [*entries, *[f"{bundle.name}_state_init"] * bool(bundle.state.bytes)]
    source = [*command, *_FLAGS, f"{bundle.name}.c"]
    link = ["-nostartfiles", f"-Wl,-s,--gc-sections,-e,{kept[0]}", *(f"-Wl,-u,{name}" for name in kept[1:]), "-lm"]
    runs = [[*source, "-S", "-fstack-usage", "-o", "frames.s"], [*source, *link, "-o", "program"]]
    with tempfile.TemporaryDirectory(prefix="basalt") as name, ThreadPoolExecutor(len(runs)) as pool:
        folder = Path(name)
        for file, content in files.code_alone(bundle).items():
            (folder / file).write_bytes(content)
        list(pool.map(lambda run: run_compiler(run, folder), runs))
        usage, assembly = ((folder / f"frames.{kind}").read_text(errors="replace") for kind in ("su", "s"))
        return Footprint(_loaded_bytes(folder / "program"), _deepest(usage, assembly, entries), command)
