"""What each kind of CPU offers, as data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from basalt_compile.errors import ParameterError


class Feature(NamedTuple):
    """An extension of an instruction set: the macro that a compiler defines for it, and the flag that turns it on."""

    macro: str
    flag: str = ""


FEATURES = {
    "avx2": Feature("__AVX2__", "-mavx2"),
    "avx512f": Feature("__AVX512F__", "-mavx512f"),
    "fma": Feature("__FMA__", "-mfma"),
    "neon": Feature("__ARM_NEON"),
    "aarch64": Feature("__aarch64__"),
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
    stack_bytes: int = 73728  # the sums that one task may keep on its stack
    minimises: Literal["time", "memory"] = "time"  # only for time are weights enlarged, and loops unrolled

    @property
    def macros(self) -> tuple[str, ...]:
        """What a compiler defines when it has the features."""
        return tuple(FEATURES[name].macro for name in self.features)

    @property
    def flags(self) -> tuple[str, ...]:
        """What gives a compiler the features."""
        return tuple(filter(None, (FEATURES[name].flag for name in self.features)))


# The best comes first: `native` is the first that the CPU runs.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", ("avx512f", "fma"), lanes=16, registers=32, panel_bytes=262144, cache_bytes=655360),
        Target("avx2", ("avx2", "fma"), lanes=8, registers=16),
        Target("neon", ("neon", "aarch64"), lanes=4, registers=32),
        # This is also the target of microcontrollers, whose stacks are small.
        Target("portable", (), lanes=4, registers=16, cache_bytes=262144, stack_bytes=1536, minimises="memory"),
    )
}


def target_named(name: str) -> Target:
    """The row of `TARGETS` with this name."""
    if name not in TARGETS:
        raise ParameterError(f"unknown target {name!r}: choose native, {', '.join(TARGETS)}")
    return TARGETS[name]
