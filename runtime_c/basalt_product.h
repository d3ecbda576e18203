/* What a product does between the calls of its microkernel. */
#ifndef BASALT_PRODUCT_H
#define BASALT_PRODUCT_H

#include "basalt_microkernel.h"

/* Copies `live` floats from each of so many rows, which are `step` apart, to rows that are `width` apart. */
INLINE void copy_rows(float *restrict to, isize width, const float *from, isize step, isize rows, isize live)
{
    for (; rows > 0; rows--, to += width, from += step) {
        isize c = 0;
        UNROLLED for (; c + LANES <= live; c += LANES) {
            OPAQUE(c); /* or else each short row becomes a call of memmove */
            vec_store(to + c, vec_load(from + c));
        }
        if (c < live) vec_store(to + c, vec_load_first(from + c, (int)(live - c)));
    }
}

/* One long sum of K-blocks would lose precision. So after each `period` of them the sums move into totals, which come
 * back before the last. Call this before K-block `number`; it returns whether that one adds to the sums. */
HELPER NOINLINE int carry_sums(float *sums, float *totals, isize rows, isize columns, isize stride, isize number, isize period, int last)
{
    if (number < period || (number % period && !last)) return number > 0;
    for (isize row = 0; row < rows; row++) {
        for (isize at = row * stride; at < row * stride + columns; at++) sums[at] = totals[at] = sums[at] + (number > period ? totals[at] : 0);
    }
    return last;
}

#endif
