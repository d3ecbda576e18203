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

/* Copies so many codes, which are `stride` apart, as int16. Each step of four is stored in the order 0, 2, 1, 3, in which
 * SXTB16 unpacks a word. Zeros fill the last step. */
INLINE void widen_run(int16_t *restrict to, const int8_t *from, isize stride, isize count)
{
    isize at = 0;
#if DOT_DUALS
    const isize whole = stride == 1 ? count / 4 * 4 : 0;
    UNROLLED for (; at < whole; at += 4) {
        uint32_t even, odd;
        memcpy(&even, from + at, 4);
        __asm__("sxtb16 %1, %0, ror #8\n\tsxtb16 %0, %0" : "+r"(even), "=&r"(odd));
        const uint64_t both = (uint64_t)odd << 32 | even;
        memcpy(__builtin_assume_aligned(to + at, 4), &both, 8);
    }
#endif
    for (; at < count; at += 4) {
        UNROLLED for (int d = 0; d < 4; d++) to[at + d / 2 + d % 2 * 2] = at + d < count ? from[(at + d) * stride] : 0;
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
