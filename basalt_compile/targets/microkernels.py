"""The table of microkernels. Their contract is in runtime_c/basalt_microkernel.h."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from basalt_compile.targets import Target


class Formats(NamedTuple):
    """The dtypes, by name, of a product's operands and of its sums in memory."""

    left: str
    right: str
    sums: str


class Instructions(NamedTuple):
    """A microkernel's operations as C, over registers of the type `accumulator`. Memory is given by its address."""

    name: str
    accumulator: str  # the C type of that name
    lanes: str  # the columns in one register
    zero: str
    load_left: str  # one element, into every lane
    load_right: str
    multiply_add: str  # left, right, sum
    load_sums: str
    add: str
    store_sums: str  # address, sum


@dataclass(frozen=True)
class Microkernel:
    """The innermost loop of a product, which holds a tile of `rows` by `columns` sums in registers."""

    formats: Formats
    features: tuple[str, ...]  # that a target must have
    rows: int
    columns: int  # also the width of a packed panel
    lanes: int  # a tile at the right edge may be narrower, by multiples of this
    instructions: Instructions
    depth: int = 1  # the elements of the depth in one step. They are adjacent in both operands
    registers_across: int = 0  # if not 0, it goes across its columns so many registers at a time, and has no edges
    template: str = "microkernel"
    fixed: bool = False  # it goes by rows, and a tile is written for one length of K-block and one width of block
    widens: bool = False  # its left operand is a copy in int16, which the driver makes; see `widen_run`

    @property
    def scaled(self) -> bool:
        """Whether each step has a scale for each column, which follows its codes of 4 bits."""
        return self.formats == SCALED

    @property
    def step(self) -> int:
        """The elements of the right operand that one column has in a step."""
        return self.depth // 4 + 1 if self.scaled else self.depth

    @property
    def registers(self) -> int:
        """The registers in a row of sums."""
        return self.registers_across or self.columns // self.lanes

    @property
    def ways(self) -> int:
        """The sets of sums that steps take in turn. Each multiply-add waits for the last on its sum."""
        return 4 if self.rows * self.registers <= 2 else 2 if self.rows * self.registers <= 4 else 1

    def cycles(self, columns: int) -> float:
        """The time for one step of one row of so many columns. Hiding an FMA's latency takes 8 independent sums."""

        def step(vectors: int) -> float:
            return max(self.rows * vectors, 8) + 0.25 * (self.rows + vectors) if vectors else 0

        whole, rest = divmod(-(-columns // self.lanes), self.columns // self.lanes)
        return (whole * step(self.columns // self.lanes) + step(rest)) / self.rows


FLOAT32 = Formats("float32", "float32", "float32")
SCALED = Formats("int16", "uint16", "float32")
SCALED_DEPTH = 32

# `vec` is as wide as the target says, so one spelling serves every instruction set; see runtime_c/basalt_simd.h.
VECTORS = Instructions(
    name="vec",
    accumulator="vec",
    lanes="LANES",
    zero="vec_splat(0)",
    load_left="vec_splat(*({0}))",
    load_right="vec_load({0})",
    multiply_add="ordered_fma({0}, {1}, {2})",
    load_sums="vec_load({0})",
    add="vec_add({0}, {1})",
    store_sums="vec_store({0}, {1})",
)
# With one register across, the compiler can fold each broadcast into its multiply-add, if that is not in assembly.
ONE_VECTOR = VECTORS._replace(name="lone", multiply_add="vec_fma({0}, {1}, {2})")
BROAD_VECTORS = Instructions(
    name="broad",
    accumulator="broad_vec",
    lanes="BROAD_LANES",
    zero="broad_splat(0)",
    load_left="broad_splat(*({0}))",
    load_right="broad_load({0})",
    multiply_add="broad_fma({0}, {1}, {2})",
    load_sums="broad_load({0})",
    add="broad_add({0}, {1})",
    store_sums="broad_store({0}, {1})",
)


def _dots(name: str, left_bytes: int, load_right: str, dot: str) -> Instructions:
    """See runtime_c/basalt_dot.h."""
    left, sums = f"splat_bytes({{0}}, {left_bytes})", ("load_bytes({0}, 4 * LANES)", "ivec_add({0}, {1})")
    store = "ivec_scatter({0}, 1, LANES, {1})"
    return Instructions(name, "ivec", "LANES", "ivec_splat(0)", left, load_right, dot + "({0}, {1}, {2})", *sums, store)


# vpmaddubsw, which would take bytes on any x86, can saturate. So without VNNI, activations are stored in 16 bits.
WIDE_BY_BYTES, WIDE, MIXED, SIGNED = (
    Formats(*pair, "int32") for pair in (("int16", "int8"), ("int16", "int16"), ("uint8", "int8"), ("int8", "int8"))
)
WIDENED_PAIRS = _dots("widened_pairs", 4, "widen_pairs({0})", "dot_pairs")
NIBBLE_PAIRS = _dots("nibble_pairs", 4, "nibble_pairs({0}, {1})", "dot_pairs")
PAIRS = _dots("pairs", 4, "load_bytes({0}, 4 * LANES)", "dot_pairs")
MIXED_QUADS = _dots("mixed_quads", 4, "load_bytes({0}, 4 * LANES)", "dot_mixed_quads")
SIGNED_QUADS = _dots("signed_quads", 4, "load_bytes({0}, 4 * LANES)", "dot_signed_quads")
SIGNED_PAIRS = _dots("signed_pairs", 2, "load_bytes({0}, 2 * LANES)", "dot_signed_pairs")


def _dual(rows: int, columns: int, widens: bool) -> Microkernel:
    """Dual multiply-adds of 16 bits, in assembly: a tile takes all 14 registers, and a compiler would spill."""
    instructions = Instructions("widened_duals" if widens else "duals", "uint32_t", "1", *[""] * 7)
    return Microkernel(SIGNED, ("dsp",), rows, columns, columns, instructions, 4, 0, "duals", True, widens)


def _scalar(formats: Formats, element: str, wide: str) -> Microkernel:
    load = "(accumulator)*({0})"
    store = f"*({{0}}) = ({element})({{1}})"
    instructions = Instructions(
        "_".join(dict.fromkeys(formats)), wide, "1", "0", load, load, "{0} * {1} + {2}", load, "{0} + {1}", store
    )
    return Microkernel(formats, (), 4, 4, 1, instructions)


MICROKERNELS = [
    Microkernel(FLOAT32, ("avx512f",), 6, 64, 16, VECTORS),
    Microkernel(FLOAT32, ("avx512f",), 8, 48, 16, VECTORS),
    Microkernel(FLOAT32, ("avx512f",), 8, 32, 16, VECTORS),
    Microkernel(FLOAT32, ("avx512f",), 8, 16, 16, ONE_VECTOR),
    Microkernel(FLOAT32, ("avx2",), 6, 16, 8, VECTORS),
    Microkernel(FLOAT32, ("avx2",), 8, 8, 8, ONE_VECTOR),
    Microkernel(FLOAT32, ("neon",), 8, 12, 4, VECTORS),
    Microkernel(FLOAT32, ("neon",), 6, 16, 4, VECTORS),
    Microkernel(FLOAT32, ("neon",), 8, 8, 4, VECTORS),
    Microkernel(FLOAT32, ("neon",), 8, 4, 4, ONE_VECTOR),
    Microkernel(FLOAT32, ("dsp",), 4, 4, 1, ONE_VECTOR),
    Microkernel(FLOAT32, ("dsp",), 4, 2, 1, ONE_VECTOR),
    Microkernel(FLOAT32, (), 6, 32, 4, BROAD_VECTORS, registers_across=2),
    Microkernel(FLOAT32, (), 6, 8, 4, VECTORS),
    Microkernel(FLOAT32, (), 8, 4, 4, ONE_VECTOR),
    Microkernel(MIXED, ("avx512f", "avx512vnni"), 6, 64, 16, MIXED_QUADS, depth=4),
    Microkernel(MIXED, ("avx512f", "avx512vnni"), 8, 32, 16, MIXED_QUADS, depth=4),
    Microkernel(MIXED, ("avx2", "avxvnni"), 6, 16, 8, MIXED_QUADS, depth=4),
    Microkernel(WIDE_BY_BYTES, ("avx512f",), 6, 64, 16, WIDENED_PAIRS, depth=2),
    Microkernel(WIDE_BY_BYTES, ("avx512f",), 8, 32, 16, WIDENED_PAIRS, depth=2),
    Microkernel(WIDE_BY_BYTES, ("avx2",), 6, 16, 8, WIDENED_PAIRS, depth=2),
    Microkernel(WIDE_BY_BYTES, ("neon",), 6, 12, 4, WIDENED_PAIRS, depth=2),
    Microkernel(WIDE_BY_BYTES, ("simd128",), 6, 8, 4, WIDENED_PAIRS, depth=2),
    Microkernel(WIDE, ("simd128",), 6, 8, 4, PAIRS, depth=2),
    Microkernel(WIDE, ("avx512f",), 6, 64, 16, PAIRS, depth=2),
    Microkernel(WIDE, ("avx2",), 6, 16, 8, PAIRS, depth=2),
    Microkernel(SIGNED, ("neon", "dotprod"), 6, 16, 4, SIGNED_QUADS, depth=4),
    Microkernel(SIGNED, ("neon",), 6, 16, 4, SIGNED_PAIRS, depth=2),
    *(
        Microkernel(SCALED, (feature,), 6, columns, lanes, NIBBLE_PAIRS, SCALED_DEPTH, template="scaled_microkernel")
        for feature, columns, lanes in (("avx512f", 48, 16), ("avx2", 16, 8), ("neon", 12, 4), ("simd128", 8, 4))
    ),
    _dual(3, 2, widens=True),
    _dual(1, 4, widens=False),
    _scalar(Formats(*["float64"] * 3), "double", "double"),
    # Integers are added up unsigned, so that they wrap.
    *(_scalar(formats, "int32_t", "uint32_t") for formats in (SIGNED, WIDE_BY_BYTES)),
    *(
        _scalar(Formats(x, x, x), f"{x}_t", "uint64_t")
        for bits in (8, 16, 32, 64)
        for x in (f"int{bits}", f"uint{bits}")
    ),
]


def microkernels_for(target: Target, formats: Formats) -> list[Microkernel]:
    """The rows for these formats that make the most of a target's features."""
    usable = [row for row in MICROKERNELS if row.formats == formats and set(row.features) <= set(target.features)]
    most = max((len(row.features) for row in usable), default=0)
    return [row for row in usable if len(row.features) == most]


def integer_microkernel(target: Target) -> Microkernel:
    """The quickest for 8-bit weights, or of equals the narrowest. Activations are stored in its left format."""
    usable = (row for formats in (MIXED, SIGNED, WIDE_BY_BYTES) for row in microkernels_for(target, formats))
    return max(usable, key=lambda row: row.depth)


class WeightFormat(NamedTuple):
    """Narrow weights, which a float32 product expands a panel at a time."""

    bits: int
    type: str  # that holds one or more, in C
    load: str  # a vector of floats, from an address and which half of that byte is first


WEIGHT_FORMATS = {
    "uint4": WeightFormat(4, "uint8_t", "vec_from_int(nibbles_load({0}, {1}))"),
    "int8": WeightFormat(8, "int8_t", "vec_from_int(int8_gather({0}, 1, LANES))"),
    "uint8": WeightFormat(8, "uint8_t", "vec_from_int(uint8_gather({0}, 1, LANES))"),
    "float16": WeightFormat(16, "uint16_t", "vec_from_half(half_gather({0}, 1, LANES))"),
    "bfloat16": WeightFormat(16, "uint16_t", "vec_from_bits(ivec_shift_left(half_gather({0}, 1, LANES), 16))"),
}
