/* The contract between a contraction kernel and its tiles.
 *
 * tile_RxC(sums, rows, right, depth, ahead, ahead_step) adds up, for r < R and c < C, the products
 * rows[r][i] * right[j + c] at each step of the depth, and writes the total to sums[r * depth->sums_stride + c]. It
 * reads all R pointers and C columns. Meanwhile it prefetches what later tiles will read, from `ahead`, which may be
 * any address, and `ahead_step` bytes further at each step. */
#ifndef BASALT_TILE_H
#define BASALT_TILE_H

#include "basalt_simd.h"

#if defined(__GNUC__)
#define ASSUME(fact) ((fact) ? (void)0 : __builtin_unreachable()) /* an index that is not negative divides faster */
#define UNROLLED _Pragma("GCC unroll 8")
#define FETCH_TO_READ(address) __builtin_prefetch((const void *)(address), 0, 3)
#define FETCH_TO_WRITE(address) __builtin_prefetch((const void *)(address), 1, 3)
#else
#define ASSUME(fact) ((void)(fact))
#define UNROLLED
#define FETCH_TO_READ(address) ((void)(address))
#define FETCH_TO_WRITE(address) ((void)(address))
#endif

/* A tile fills the registers, and clang spills its sums if it is free to reorder or unroll the steps. */
#if defined(__clang__)
#define NOT_UNROLLED _Pragma("clang loop unroll(disable)")
#else
#define NOT_UNROLLED
#endif
#if defined(__GNUC__) && !defined(__clang__)
#define BY_FOURS _Pragma("GCC unroll 4")
#else
#define BY_FOURS NOT_UNROLLED
#endif

INLINE vec tile_fma(vec a, vec b, vec sum)
{
#if defined(__clang__) && (SIMD_AVX512 || SIMD_AVX2)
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
    isize sums_stride;
    int add; /* to what is in the sums; each call starts from zero, so a long sum is a blocked one */
};

/* Packed weights lie in the order of their use. Tile number `turn` of a pass fetches its share of the next pass's. */
INLINE uintptr_t next_panel(const void *panel, const struct depth *depth, size_t row_bytes, isize turn)
{
    const size_t steps = (size_t)(depth->runs * depth->length), share = (size_t)turn * 64;
    return (uintptr_t)panel + steps * (share < row_bytes ? row_bytes + share : 0);
}

#endif
