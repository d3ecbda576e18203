/* The contract between a contraction kernel and its tiles.
 *
 * tile_RxC(sums, rows, right, depth, fetch) adds up, for r < R and c < C, the products
 * rows[r][i] * right[j + c] at each step of the depth, and writes the total to sums[r * C + c]; tile_RxCofW
 * is part of something wider, and writes to sums[r * W + c]. It reads all R pointers and C columns.
 * Meanwhile it prefetches; see `struct fetch`. */
#ifndef BASALT_TILE_H
#define BASALT_TILE_H

#include "basalt_simd.h"

#if defined(__GNUC__)
#define ASSUME(fact) ((fact) ? (void)0 : __builtin_unreachable()) /* an index that is not negative divides faster */
#define LIKELY(test) __builtin_expect(test, 1)
#define FETCH_SOON(address) __builtin_prefetch((const void *)(address), 1, 3)
#else
#define ASSUME(fact) ((void)(fact))
#define LIKELY(test) (test)
#define FETCH_SOON(address) ((void)(address))
#endif

/* A tile fills the registers, and clang spills its sums if it is free to reorder or unroll the steps. */
#if defined(__clang__)
#define NOT_UNROLLED _Pragma("clang loop unroll(disable)")
#else
#define NOT_UNROLLED
#endif

/* Makes the compiler forget what an index is. Otherwise gcc steps a pointer for each row, on the ports that also
 * multiply; and loads a bias once for many tiles, into registers that they need. */
#if defined(__GNUC__) && defined(__x86_64__)
#define OPAQUE(index) __asm__ volatile("" : "+r"(index))
#else
#define OPAQUE(index) ((void)(index))
#endif

/* In assembly, or else compilers reorder the steps, and run out of registers. */
INLINE vec tile_fma(vec a, vec b, vec sum)
{
#if SIMD_AVX512 || SIMD_AVX2
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return vec_fma(a, b, sum);
#endif
}

/* Portable code has 4 lanes, but its broad tiles use the wider vectors that a compiler's flags allow, to the same bits. */
#if SIMD_GNU && LANES == 4 && defined(__AVX2__) && defined(__FMA__)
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
#define broad_fma tile_fma
#endif

/* The steps are `runs` runs of `length`. At step s of run n, i is left_start + n * left_run + s * left_step. */
struct depth {
    isize runs, length;
    isize left_start, left_run, left_step;
    isize right_start, right_run, right_step;
    int add; /* to what is in the sums; each call starts from zero, so a long sum is a blocked one */
};

/* A core waits once a dozen lines are on their way, so a tile asks for a few at a time, between its multiply-adds. */
struct fetch {
    uintptr_t ahead, ahead_step; /* what later tiles will read: any address, and how far it moves at each step */
    const char *const *soon;     /* what finishing this tile goes through, up to a NULL */
};

/* Fetches one entry's cache lines, which are one or two, and returns the next entry. */
INLINE const char *const *fetch_soon(const char *const *soon, int lines)
{
    FETCH_SOON(*soon);
    if (lines > 1) FETCH_SOON((uintptr_t)*soon + 64);
    return soon + 1;
}

/* Rows of `live` floats, a multiple of LANES, put `width` apart. */
INLINE void copy_panel(float *restrict to, isize width, const float *from, isize step, isize rows, isize live)
{
    for (isize row = 0; row < rows; row++) {
        UNROLLED for (isize c = 0; c < width; c += LANES)
            if (c < live) vec_store(to + row * width + c, vec_load(from + row * step + c));
    }
}

/* Ends a round of a very deep product's passes. The totals lie `offset` after the sums, and both then hold them. */
HELPER NOINLINE void add_round_to_totals(float *sums, isize offset, isize rows, isize live, isize stride, int first)
{
    for (; rows > 0; rows--, sums += stride)
        for (isize c = 0; c < live; c++) sums[offset + c] = sums[c] += first ? 0 : sums[offset + c];
}

/* Where tile number `turn` of a pass starts to fetch its share of a packed panel, at `step_bytes` for each step. */
INLINE uintptr_t share_of_panel(uintptr_t panel, const struct depth *depth, size_t row_bytes, isize turn, size_t step_bytes)
{
    const size_t share = (size_t)turn * step_bytes;
    return panel + (share < row_bytes ? (size_t)(depth->runs * depth->length) * share : 0);
}

#endif
