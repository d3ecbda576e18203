/* Finding the steps at which a strip's sparse operand is not zero. Those of one pass are the bits of an integer. */
#ifndef BASALT_SPARSE_H
#define BASALT_SPARSE_H

#include "basalt_tile.h"

INLINE uint64_t low_bits_set(isize count) { return count < 64 ? ((uint64_t)1 << count) - 1 : UINT64_MAX; }

INLINE isize lowest_set_bit(uint64_t bits)
{
#if SIMD_GNU
    return __builtin_ctzll(bits);
#else
    isize place = 0;
    while (!(bits >> place & 1)) place++;
    return place;
#endif
}

/* A bit for each lane that is not zero. */
INLINE uint64_t nonzero_lanes(vec x)
{
    const ivec mask = vec_not_equal(x, vec_splat(0));
#if SIMD_AVX2
    return (uint64_t)__builtin_ia32_movmskps256(vec_from_bits(mask));
#else
    uint64_t bits = 0;
    EACH_LANE bits |= (uint64_t)(LANE(mask) & 1) << lane;
    return bits;
#endif
}

/* For one strip, whose steps are adjacent. */
INLINE uint64_t nonzero_along(const float *from, isize length)
{
    uint64_t steps = 0;
    isize step = 0;
    UNROLLED for (; step + LANES <= length; step += LANES) steps |= nonzero_lanes(vec_load(from + step)) << step;
    if (step < length) steps |= nonzero_lanes(vec_load_first(from + step, (int)(length - step))) << step;
    return steps;
}

/* For each of `live` adjacent strips, whose steps are `stride` apart. */
INLINE void nonzero_across(uint64_t *steps, const float *from, isize stride, isize length, int live)
{
    ivec halves[2] = {ivec_splat(0), ivec_splat(0)};
    UNROLLED for (isize half = 0; half < 2; half++) {
        ivec bit = ivec_splat(1);
        UNROLLED for (isize step = 32 * half; step < size_min(32 * half + 32, length); step++, bit = ivec_add(bit, bit)) {
            const vec x = live == LANES ? vec_load(from + step * stride) : vec_load_first(from + step * stride, live);
            halves[half] = ivec_or(halves[half], ivec_and(vec_not_equal(x, vec_splat(0)), bit));
        }
    }
    EACH_LANE steps[lane] = (uint32_t)LANE(halves[0]) | (uint64_t)(uint32_t)LANE(halves[1]) << 32;
}

#endif
