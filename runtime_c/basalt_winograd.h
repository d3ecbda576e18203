/* Winograd's method mixes all the pixels of a tile, so a result's error follows the largest of them, and not only those
 * in its own window. A tile with a NaN, or with a marker such as -9999, is therefore convolved directly. */
#ifndef BASALT_WINOGRAD_H
#define BASALT_WINOGRAD_H

#include "basalt_simd.h"

/* sum + x * factor, in whole lanes or in pairs of int16. Integers are exact, so the rest is only for floats. */
INLINE ivec ivec_add_times(ivec sum, ivec x, int factor) { return ivec_add(sum, ivec_multiply(x, ivec_splat(factor))); }

INLINE ivec pairs_add_times(ivec sum, ivec x, int factor)
{
#if SIMD_GNU
    typedef uint16_t pairs __attribute__((vector_size(4 * LANES)));
    return (ivec)((pairs)sum + (pairs)x * (uint16_t)factor);
#else
    int16_t sums[2 * LANES], terms[2 * LANES];
    memcpy(sums, &sum, sizeof sum), memcpy(terms, &x, sizeof x);
    for (int at = 0; at < 2 * LANES; at++) sums[at] = (int16_t)(sums[at] + terms[at] * factor);
    return memcpy(&sum, sums, sizeof sum), sum;
#endif
}

/* Whether each of a tile's windows has at least 2^-16 of its `energy`, the sum of its squares. Each window holds one of
 * four pixels near the centre, so only those are looked at. A pixel of zeros counts as having an energy of 1. */
INLINE int is_even_tile(float energy, const float *pixels, isize down, isize channels, int side, isize rows, isize columns)
{
    int even = 1;
    for (int corner = 0; corner < (side > 2 ? 4 : 1); corner++) {
        const float *pixel = pixels + size_min(2 + corner / 2, rows) * down + size_min(2 + corner % 2, columns) * channels;
        vec squares = vec_splat(0);
        for (isize c = 0; c < channels; c += LANES) {
            const vec x = c + LANES <= channels ? vec_load(pixel + c) : vec_load_first(pixel + c, (int)(channels - c));
            squares = vec_fma(x, x, squares);
        }
        const float own = lanes_sum(squares);
        even &= energy * 0x1p-16f < (own > 0 ? own : 1);
    }
    return even;
}

/* `side` by `side` results. The filter is [3, 3, inputs, outputs] with any strides; the pixels are dense. */
HELPER NOINLINE void convolve_tile(float *to, isize to_down, const float *from, isize down, int side, isize inputs, isize outputs, const float *filter, const isize *strides)
{
    for (isize c = 0; c < outputs; c += LANES) {
        const int live = (int)size_min(outputs - c, LANES);
        vec sums[16];
        for (int at = 0; at < side * side; at++) sums[at] = vec_splat(0);
        for (isize step = 0; step < 9 * inputs; step++) {
            const isize i = step % 9 / 3, j = step % 3, input = step / 9;
            const vec taps = vec_gather(filter + i * strides[0] + j * strides[1] + input * strides[2] + c * strides[3], strides[3], live);
            for (int y = 0; y < side; y++)
                for (int x = 0; x < side; x++)
                    sums[y * side + x] = vec_fma(vec_splat(from[(y + i) * down + (x + j) * inputs + input]), taps, sums[y * side + x]);
        }
        for (int at = 0; at < side * side; at++) vec_store_first(to + at / side * to_down + at % side * outputs + c, live, sums[at]);
    }
}

#endif
