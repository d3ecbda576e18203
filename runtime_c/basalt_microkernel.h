/* The contract of a microkernel. For a tile of R rows by C columns, it is
 *
 *     void tile(S *sums, const L *const *rows, const T *right, const struct k_block *block);
 *
 * A step covers D elements of the depth; for floats D is 1. For each r < R and c < C, the microkernel adds up
 * rows[r][i + d] * right[j + c * D + d] over d < D and over the steps of the K-block, starting from zero. It
 * stores the total in sums[r * sums_row + c], or adds it to what is there. It does nothing else:
 *
 * - It has no edge cases. It may read all R pointers and C columns, and writes all R by C sums. The caller repeats a
 *   row where the tile overhangs, and pads the columns to whole registers.
 * - It needs no alignment beyond that of the elements, and `sums` overlaps nothing that it reads.
 * - Each term is added, even a zero, so 0 * inf is NaN. With no steps, the total is zero.
 * - Integer sums are exact, modulo 2^32.
 * - Its order of addition depends on the K-block alone, never on addresses or data.
 * - A microkernel that is specialised to strides may ignore those in the K-block, and every row pointer but the first.
 * - A fixed one is also specialised to the number of steps and to `sums_row`. Its runs follow each other with no gap, in
 *   both operands, and `right` is aligned to 4 bytes. If it widens, its rows are those that `widen_run` makes, likewise
 *   aligned, and start at the K-block.
 *
 * A scaled microkernel has weights of 4 bits and float sums. It adds up each step exactly, and adds that total, times
 * the column's scale, to the sums. For each register's LANES columns, a step of `right` is D / 8 vectors and then LANES
 * scales in bfloat16. In vector v, word h of a lane has element 8v + 2p + h of that column, signed, at bit 4p. */
#ifndef BASALT_MICROKERNEL_H
#define BASALT_MICROKERNEL_H

#include "basalt_dot.h"

/* The steps are `runs` runs of `length`. At step s of run n, in elements,
 * i = left_start + n * left_run + s * left_step and j = n * right_run + s * right_step. */
struct k_block {
    isize runs, length;
    isize left_start, left_run, left_step;
    isize right_run, right_step;
    isize sums_row;
    int add;
    uintptr_t ahead, ahead_step; /* a hint: any address that later tiles will read, and its bytes for each step */
};

#if DOT_DUALS /* where assembly finds two of its fields */
#define K_BLOCK_LEFT_START "8"
#define K_BLOCK_ADD "32"
typedef char k_block_fits[offsetof(struct k_block, left_start) == 8 && offsetof(struct k_block, add) == 32 ? 1 : -1];
#endif

/* One run of no steps. For an initialiser gcc would clear the struct with `rep stos`, which takes as long as a small tile. */
INLINE struct k_block empty_k_block(void)
{
    struct k_block block;
    block.runs = 1, block.add = 0, block.ahead = block.ahead_step = 0;
    block.length = block.left_start = block.left_run = block.left_step = block.right_run = block.right_step = block.sums_row = 0;
    return block;
}

/* A tile fills the registers, and clang spills its sums if it is free to reorder or unroll the steps. */
#if defined(__clang__)
#define NOT_UNROLLED _Pragma("clang loop unroll(disable)")
#else
#define NOT_UNROLLED
#endif

/* Makes the compiler forget what an index is. Otherwise gcc steps a pointer for each row. */
#if defined(__GNUC__) && defined(__x86_64__)
#define OPAQUE(index) __asm__ volatile("" : "+r"(index))
#else
#define OPAQUE(index) ((void)(index))
#endif

/* In assembly, or else compilers reorder the steps, and run out of registers. */
INLINE vec ordered_fma(vec a, vec b, vec sum)
{
#if SIMD_AVX512 || SIMD_AVX2
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return vec_fma(a, b, sum);
#endif
}

/* Portable code has 4 lanes, but its broad tiles use the wider vectors that a compiler's flags allow, to the same bits. */
#if SIMD_GNU && LANES == 4 && defined(__AVX2__) && defined(__FMA__) && !defined(UNFUSED)
#if defined(__AVX512F__)
#define BROAD_LANES 16
#else
#define BROAD_LANES 8
#endif
typedef float broad_vec __attribute__((vector_size(4 * BROAD_LANES), aligned(4), may_alias));
#define broad_splat(x) ((float)(x) - (broad_vec){0})
#define broad_load(from) (*(const broad_vec *)(from))
#define broad_store(to, x) (*(broad_vec *)(to) = (x))
#define broad_add(a, b) ((a) + (b))
INLINE broad_vec broad_fma(broad_vec a, broad_vec b, broad_vec sum)
{
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
#define BROAD_LANES LANES
typedef vec broad_vec;
#define broad_splat vec_splat
#define broad_load vec_load
#define broad_store vec_store
#define broad_add vec_add
#define broad_fma ordered_fma
#endif

#endif
