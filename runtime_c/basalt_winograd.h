/* Winograd's method mixes all the pixels of a tile, so a result's error follows the largest of them, and not only those
 * in its own window. A tile with a NaN, or with a marker such as -9999, is therefore convolved directly. */
#ifndef BASALT_WINOGRAD_H
#define BASALT_WINOGRAD_H

#include "basalt_simd.h"

INLINE float larger(float a, float b) { return a > b ? a : b; }

/* Whether no window of these results is 256 times smaller than the tile. A window of zeros counts as being of size 1.
 * `sizes` has the largest magnitude in each pixel, with rows `down` apart. */
INLINE int is_even_tile(const float *sizes, isize down, int span, isize rows, isize columns)
{
    float across[6][4], all = 0, largest = 0, least = INFINITY;
    UNROLLED for (int y = 0; y < span; y++, sizes += down) {
        UNROLLED for (int x = 0; x < span; x++) all += sizes[x];
        UNROLLED for (int x = 0; x < span - 2; x++) across[y][x] = larger(larger(sizes[x], sizes[x + 1]), sizes[x + 2]);
    }
    UNROLLED for (int y = 0; y < span - 2; y++) {
        UNROLLED for (int x = 0; x < span - 2; x++) {
            const float window = larger(larger(across[y][x], across[y + 1][x]), across[y + 2][x]), size = window > 0 ? window : 1;
            largest = larger(largest, window);
            if (y < rows && x < columns) least = least < size ? least : size;
        }
    }
    return all < 1e30f && largest <= 256 * least; /* the transforms enlarge values, and must not overflow */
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
