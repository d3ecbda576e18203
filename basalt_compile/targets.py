"""What each instruction set offers, as data."""

from __future__ import annotations

from dataclasses import dataclass

from basalt_compile.errors import ParameterError


@dataclass(frozen=True)
class Tile:
    """The block of a product that is held in registers."""

    rows: int
    columns: int


@dataclass(frozen=True)
class Target:
    """An instruction set. Its code builds on any CPU, and is fast where `macros` are defined."""

    name: str
    lanes: int  # float32 values in a vector
    registers: int
    tiles: tuple[Tile, ...]  # for float32, one for each panel width
    panel_bytes: int  # the piece of a product's right operand that stays in cache while rows stream past it
    cache_bytes: int  # what a core can keep near it: most of its L2
    block_bytes: int  # the sums that one task keeps on its stack
    streamed_block_bytes: int  # the same, where both operands come from beyond L2
    streamed_pass: int = 48  # steps: few, since nothing prefetches the first pass, and strides crowd a cache's sets
    copied_rows: int = 0  # the most that such a pass copies to the stack; an odd number of cache lines, or none
    strip_vectors: range = range(0)  # the widths of strips, which skip a relu's zeros; none where they were not timed
    flags: tuple[str, ...] = ()  # what a compiler needs to use the instructions
    macros: tuple[str, ...] = ()  # what it then defines
    broad_tile: Tile | None = None  # for whole panels only; it is done in the C compiler's widest vectors
    narrow_tile: Tile | None = None  # for less than two of its panels: on more, it was measured to be slower

    def tile_for(self, columns: int) -> Tile:
        """The float32 tile that covers this many columns in the fewest cycles. The last panel may be narrower."""

        def cycles(tile: Tile) -> float:
            whole, rest = divmod(-(-columns // self.lanes), tile.columns // self.lanes)
            panels = whole * _step_cycles(tile.rows, tile.columns // self.lanes)
            return (panels + (_step_cycles(tile.rows, rest) if rest else 0)) / tile.rows

        narrow = [self.narrow_tile] if self.narrow_tile and columns < 2 * self.narrow_tile.columns else []
        return min([*self.tiles, *narrow], key=lambda tile: (cycles(tile), tile.columns))


def _step_cycles(rows: int, vectors: int) -> float:
    """One step of a tile: it takes 8 independent sums to hide the latency of an FMA, and loads are not quite free."""
    return max(rows * vectors, 8) + 0.25 * (rows + vectors)


SCALAR_TILE = Tile(4, 4)  # for every dtype but float32, on every target

TARGETS = {
    target.name: target
    for target in (
        Target(
            "avx512",
            lanes=16,
            registers=32,
            tiles=(Tile(6, 64), Tile(8, 48), Tile(8, 32), Tile(8, 16)),
            panel_bytes=262144,
            cache_bytes=655360,
            block_bytes=24576,
            streamed_block_bytes=73728,
            flags=("-mavx512f", "-mfma"),
            macros=("__AVX512F__", "__FMA__"),
        ),
        Target(
            "avx2",
            lanes=8,
            registers=16,
            tiles=(Tile(6, 16), Tile(8, 8)),
            panel_bytes=16384,
            cache_bytes=327680,
            block_bytes=24576,
            streamed_block_bytes=67584,
            streamed_pass=64,
            copied_rows=144,
            strip_vectors=range(8, 13),
            flags=("-mavx2", "-mfma"),
            macros=("__AVX2__", "__FMA__"),
            narrow_tile=Tile(4, 24),
        ),
        Target(
            "neon",
            lanes=4,
            registers=32,
            tiles=(Tile(8, 12), Tile(6, 16), Tile(8, 8), Tile(8, 4)),
            panel_bytes=16384,
            cache_bytes=327680,
            block_bytes=24576,
            streamed_block_bytes=73728,
            macros=("__ARM_NEON", "__aarch64__"),
        ),
        # A small block, because this is the target of microcontrollers and their small stacks.
        Target(
            "portable",
            lanes=4,
            registers=16,
            tiles=(Tile(6, 8), Tile(8, 4)),
            panel_bytes=16384,
            cache_bytes=262144,
            block_bytes=1536,
            streamed_block_bytes=1536,
            broad_tile=Tile(6, 32),
        ),
    )
}


def target_named(name: str) -> Target:
    """The row of `TARGETS` with this name."""
    if name not in TARGETS:
        raise ParameterError(f"unknown target {name!r}: choose native, {', '.join(TARGETS)}")
    return TARGETS[name]
