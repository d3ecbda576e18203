/* Sparing a tile the steps in which all its rows are zero, as a causal mask makes half of attention's weights.
 * The sums stay the same if the panel is finite. If it is not, the zeros must still meet it, and give NaN. */
#ifndef BASALT_ZEROS_H
#define BASALT_ZEROS_H

#include "basalt_tile.h"

enum { STRETCH = 16 }; /* steps: whole turns of any tile's loop */

/* Some steps of a run. */
struct span {
    isize first, length;
};

/* Whether `lines` lines of `live` floats, `stride` apart, are all zero; or with `differences`, whether each x - x is. */
INLINE int all_zero(const float *from, isize lines, isize stride, isize live, int differences)
{
    ivec bits = ivec_splat(0);
    for (isize c = 0; c < live; c += LANES) {
        for (isize line = 0; line < lines; line++) {
            const float *at = from + line * stride + c;
            const vec x = c + LANES <= live ? vec_load(at) : vec_load_first(at, (int)(live - c));
            bits = ivec_or(bits, bits_of(differences ? vec_subtract(x, x) : x));
        }
    }
    return lanes_sum(vec_abs(vec_from_bits(bits))) == 0;
}

/* Whether the first `live` columns of a panel are finite throughout a run. */
INLINE int is_finite_panel(const struct depth *depth, const float *right, isize live)
{
    return all_zero(right + depth->right_start, depth->length, depth->right_step, live, 1);
}

/* Either the steps are adjacent, or the rows are. */
INLINE int is_zero_stretch(const struct depth *depth, const float *left, isize rows, isize spacing, isize first)
{
    const float *from = left + depth->left_start + first * depth->left_step;
    const isize steps = size_min(depth->length - first, STRETCH);
    if (*from != 0) return 0;
    return depth->left_step == 1 ? all_zero(from, rows, spacing, steps, 0) : all_zero(from, steps, depth->left_step, rows, 0);
}

/* A run without the stretches at both ends in which all the rows are zero. */
INLINE struct span without_zeros(const struct depth *depth, const float *left, isize rows, isize spacing)
{
    isize first = 0, end = (depth->length + STRETCH - 1) / STRETCH * STRETCH;
    while (end > 0 && is_zero_stretch(depth, left, rows, spacing, end - STRETCH)) end -= STRETCH;
    while (first < end && is_zero_stretch(depth, left, rows, spacing, first)) first += STRETCH;
    return (struct span){first, size_min(end, depth->length) - first};
}

INLINE struct depth only_span(struct depth depth, struct span span)
{
    depth.left_start += span.first * depth.left_step, depth.right_start += span.first * depth.right_step;
    depth.length = span.length;
    return depth;
}

#endif
