"""x86's dot products, which this CPU may lack. Each assembles as Intel's intrinsic does, and means what SIMDe says."""

import platform
import re
from pathlib import Path

import pytest

from basalt_compile.sources import amalgamate
from basalt_compile.targets import ALL_TARGETS
from tests.exporting.building import succeed
from tests.support import needs_program, unavailable

CASES = [
    ("avx512", "dot_pairs", "_mm512_add_epi32(sum, _mm512_madd_epi16(a, b))"),
    ("avx512vnni", "dot_pairs", "_mm512_dpwssd_epi32(sum, a, b)"),
    ("avx512vnni", "dot_mixed_quads", "_mm512_dpbusd_epi32(sum, a, b)"),
    ("avxvnni", "dot_pairs", "_mm256_dpwssd_avx_epi32(sum, a, b)"),
    ("avxvnni", "dot_mixed_quads", "_mm256_dpbusd_avx_epi32(sum, a, b)"),
]
COMPARISON = """
int main(void) {
    uint8_t bytes[3][4 * LANES], edges[] = {0, 127, 128, 255};
    for (int round = 0; round < 1000; round++) {
        for (int at = 0; at < 12 * LANES; at++) bytes[at % 3][at / 3] = rand() % 2 ? edges[rand() % 4] : rand();
        simde__mBITSi a, b, sum;
        memcpy(&a, bytes[0], sizeof a), memcpy(&b, bytes[1], sizeof b), memcpy(&sum, bytes[2], sizeof sum);
        const ivec ours = OURS(load_bytes(&a, sizeof a), load_bytes(&b, sizeof b), load_bytes(&sum, sizeof sum));
        sum = THEIRS;
        if (memcmp(&ours, &sum, sizeof sum)) return 1;
    }
}"""


def preamble(target, *headers):
    includes = "".join(f"#include <{header}>\n" for header in headers)
    return f"{includes}#define LANES {target.lanes}\n{amalgamate('basalt_dot.h')}"


@pytest.mark.parametrize(("name", "ours", "intrinsic"), CASES)
def test_the_instruction_is_that_of_the_intrinsic(name, ours, intrinsic, tmp_path):
    if platform.machine() != "x86_64":
        unavailable("needs an x86-64 compiler")
    target, vector = ALL_TARGETS[name], f"__m{32 * ALL_TARGETS[name].lanes}i"
    source = f"ivec ours(ivec sum, ivec a, ivec b) {{ return {ours}(a, b, sum); }}\n"
    source += f"{vector} theirs({vector} sum, {vector} a, {vector} b) {{ return {intrinsic}; }}\n"
    (tmp_path / "dot.c").write_text(preamble(target, "immintrin.h") + source)
    succeed(needs_program("gcc"), "-O2", *target.flags, "-c", "dot.c", cwd=tmp_path)
    listings = succeed(needs_program("objdump"), "-d", "--no-show-raw-insn", "dot.o", cwd=tmp_path).split("<theirs>:")
    # vpdpbusd's operands differ in sign, so their order counts too.
    pattern = r"(?:\{vex\} )?vpdp.*|vpmaddwd|vpaddd"
    assert re.findall(pattern, listings[0]) == re.findall(pattern, listings[1]) != []


@pytest.mark.parametrize(("name", "ours", "intrinsic"), CASES)
def test_the_loop_that_stands_in_for_it_agrees_with_simde(name, ours, intrinsic, tmp_path):
    if not Path("/usr/include/simde").is_dir():
        unavailable("needs SIMDe's headers")
    target, theirs = ALL_TARGETS[name], re.sub(r"\b_mm", "simde_mm", intrinsic.replace("_avx_", "_"))
    parts = (f"simde/x86/avx512/{part}.h" for part in ("add", "madd", "dpwssd", "dpbusd"))
    main = COMPARISON.replace("BITS", str(32 * target.lanes)).replace("OURS", ours).replace("THEIRS", theirs)
    (tmp_path / "dot.c").write_text(preamble(target, "stdlib.h", *parts) + main)
    succeed("cc", "-fwrapv", "-Wno-psabi", "dot.c", "-lm", cwd=tmp_path)
    succeed(tmp_path / "a.out", cwd=tmp_path)
