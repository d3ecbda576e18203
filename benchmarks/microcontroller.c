/* Measures one call of an export on QEMU's mps2-an386. microcontroller.py writes `call.h`, which has the buffers. */
#include <stdint.h>
#include <stdio.h>

#include "call.h"

enum { PAINTED_WORDS = 1 << 14, PAINT = 0x5A3C96E1 };

int main(void)
{
    volatile uint32_t *const timer = (volatile uint32_t *)0x40000000u; /* control, value, reload */
    volatile uint32_t *top;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    if (SET_UP) return 1;
    for (int depth = 1; depth <= PAINTED_WORDS; depth++) top[-depth] = PAINT;

    timer[2] = timer[1] = UINT32_MAX, timer[0] = 1;
    const uint32_t start = timer[1];
    const int status = CALL;
    const uint32_t ticks = start - timer[1];

    int depth = PAINTED_WORDS;
    while (depth > 0 && top[-depth] == PAINT) depth--;
    printf("%lu %d\n", (unsigned long)ticks, 4 * depth);
    for (size_t at = 0; at < OUTPUT_BYTES; at++) printf("%02x", OUTPUT[at]);
    printf("\n");
    return status;
}
