"""What each kind of CPU offers, as data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from basalt_compile.errors import ParameterError


class Feature(NamedTuple):
    """An extension of an instruction set: the macro that a compiler defines for it, and the flag that turns it on."""

    macro: str
    flag: str = ""


FEATURES = {
    "avx2": Feature("__AVX2__", "-mavx2"),
    "avx512f": Feature("__AVX512F__", "-mavx512f"),
    "avx512bw": Feature("", "-mavx512bw"),  # only integer products are slower without it
    "avx512vnni": Feature("__AVX512VNNI__", "-mavx512vnni"),
    "avxvnni": Feature("__AVXVNNI__", "-mavxvnni"),
    "dotprod": Feature("__ARM_FEATURE_DOTPROD", "-march=armv8.2-a+dotprod"),
    "dsp": Feature(""),  # of Arm's microcontrollers. Any other CPU runs the same C slowly, and so can test it
    "fma": Feature("__FMA__", "-mfma"),
    "neon": Feature("__ARM_NEON"),
    "aarch64": Feature("__aarch64__"),
    "simd128": Feature("__wasm_simd128__", "-msimd128"),
}


@dataclass(frozen=True)
class Target:
    """A kind of CPU. Its code builds anywhere, and is fast where the compiler has its features."""

    name: str
    features: tuple[str, ...]
    lanes: int  # float32 values in a vector
    registers: int
    panel_bytes: int = 16384  # the piece of a product's right operand that stays in cache while rows stream past it
    cache_bytes: int = 327680  # what a core can keep near it: most of its L2
    stack_bytes: int = 73728  # the sums that one task may keep on its stack; it may keep as much again
    minimises: Literal["time", "memory"] = "time"  # only for time are weights enlarged, and loops unrolled
    compiler: tuple[str, ...] = ()  # the usual cross compiler, and the options that choose the machine
    threads: bool = True  # without them, tasks are as large as they can be, and the schedule needs the least memory
    doubles: bool = True  # whether long sums of float32 may be kept in float64
    fixed_point: bool = False  # what lies between codes is computed in integers
    fuses: bool = True  # whether a multiply-add may round once. If not, any CPU that runs its code gives the same bits

    @property
    def macros(self) -> tuple[str, ...]:
        """What a compiler defines when it has the features."""
        return tuple(filter(None, (FEATURES[name].macro for name in self.features)))

    @property
    def flags(self) -> tuple[str, ...]:
        """What gives a compiler the features."""
        return tuple(filter(None, (FEATURES[name].flag for name in self.features)))


TARGETS = {
    target.name: target
    for target in (
        Target(
            "avx512", ("avx512f", "avx512bw", "fma"), lanes=16, registers=32, panel_bytes=262144, cache_bytes=655360
        ),
        Target("avx2", ("avx2", "fma"), lanes=8, registers=16),
        Target("neon", ("neon", "aarch64"), lanes=4, registers=32),
        # This is also the target of microcontrollers that have no FPU, and small stacks.
        Target("portable", (), 4, 16, cache_bytes=262144, stack_bytes=1536, minimises="memory", fixed_point=True),
        Target(
            "cortex-m4",
            ("dsp",),
            lanes=1,
            registers=32,
            stack_bytes=672,
            minimises="memory",
            compiler=("arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"),
            threads=False,
            doubles=False,
            fixed_point=True,
        ),
    )
}
# These differ from their families only in how they multiply bytes.
DOT_TARGETS = {
    name: replace(TARGETS[family], name=name, features=(*TARGETS[family].features, feature))
    for name, family, feature in (
        ("avx512vnni", "avx512", "avx512vnni"),
        ("avxvnni", "avx2", "avxvnni"),
        ("neondot", "neon", "dotprod"),
    )
}
# An engine has x86's 16 registers to give at worst, and a module's stack is 64 KiB unless it is linked with more.
WASM = Target("wasm", ("simd128",), 4, 16, stack_bytes=24576, fuses=False, compiler=("clang", "--target=wasm32-wasi"))
# `native` is the first that the CPU runs.
ALL_TARGETS = {
    target.name: target
    for target in sorted((*DOT_TARGETS.values(), *TARGETS.values(), WASM), key=lambda x: (-x.lanes, -len(x.features)))
}


def target_named(name: str) -> Target:
    """The row of `ALL_TARGETS` with this name."""
    if name not in ALL_TARGETS:
        raise ParameterError(f"unknown target {name!r}: choose native, {', '.join(ALL_TARGETS)}")
    return ALL_TARGETS[name]
