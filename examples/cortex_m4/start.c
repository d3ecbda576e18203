/* The least that starts a Cortex-M4. Newlib's semihosting does the rest, and hands the exit status to QEMU. */
#include <stdint.h>
#include <stdlib.h>

extern void _start(void);
extern char stack_top[];

static void reset(void)
{
    *(volatile uint32_t *)0xE000ED88u |= 0xFu << 20; /* CPACR: turn the FPU on */
    __asm__ volatile("dsb\n isb");
    _start();
}

static void fault(void) { _Exit(99); }

__attribute__((section(".vectors"), used)) static const struct {
    char *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
