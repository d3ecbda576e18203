/* What every program needs: sizes, the floating-point mode, and the interface to a thread pool. */
#ifndef BASALT_BASE_H
#define BASALT_BASE_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline, unused))
#define HELPER static __attribute__((unused))
#define NOINLINE __attribute__((noinline))
#if LANES + 0 == 1 /* with no vectors, more would only waste stack */
#define ALIGNED __attribute__((aligned(8)))
#else
#define ALIGNED __attribute__((aligned(64)))
#endif
#define WORD_ALIGNED __attribute__((aligned(4)))
#define UNROLLED _Pragma("GCC unroll 8")
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#define ASSUME(fact) ((fact) ? (void)0 : __builtin_unreachable()) /* an index that is not negative divides faster */
#pragma GCC diagnostic ignored "-Wunused-parameter" /* a kernel has the sizes that its plan mentions, used or not */
#else
#define INLINE static inline
#define HELPER static
#define NOINLINE
#define ALIGNED
#define WORD_ALIGNED
#define UNROLLED
#define PREFETCH(address) ((void)(address))
#define ASSUME(fact) ((void)(fact))
#endif

/* A value that is computed twice must have the same bits, so a multiply and an add are fused only on request. */
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#elif defined(__GNUC__) && !defined(__STRICT_ANSI__)
#pragma GCC optimize("fp-contract=off")
#endif

/* A microcontroller has few registers, and these passes would spill them: one splits sums, and one hoists loads. */
#if LANES + 0 == 1 && defined(__GNUC__) && !defined(__clang__) && defined(__thumb2__)
#pragma GCC optimize("no-tree-reassoc", "no-schedule-insns")
#endif

/* Where entry `index` of a routine's `stored` is. An export works that out, and so needs no table on its stack. */
#ifndef STORED
#define STORED(stored, index) (stored)[index]
#endif

typedef ptrdiff_t isize;

INLINE isize size_min(isize a, isize b) { return a < b ? a : b; }
INLINE isize size_max(isize a, isize b) { return a > b ? a : b; }
INLINE isize size_align(isize bytes) { return (bytes + 63) / 64 * 64; }

/* Rounds down, and gives 0 for a divisor of 0. */
INLINE isize size_divide(isize a, isize b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }

/* Lays out temporaries in a workspace, and returns the highest end. For each, `places` has its number, the position of
 * its size in `bytes`, the numbers of those just below it, and -1. */
HELPER NOINLINE isize place_temporaries(isize *starts, isize *ends, const int *places, int count, const isize *bytes)
{
    isize highest = 0;
    for (; count > 0; count--, places++) {
        const int number = *places++, kind = *places++;
        isize start = 0;
        while (*places >= 0) start = size_max(start, ends[*places++]);
        starts[number] = start, ends[number] = start + size_align(bytes[kind]);
        highest = size_max(highest, ends[number]);
    }
    return highest;
}

/* Both modes round to nearest and raise no traps. FLOAT_MODE_FLUSH also takes subnormals as zero. */
#if defined(__GNUC__) && defined(__x86_64__)
enum { FLOAT_MODE_EXACT = 0x1F80, FLOAT_MODE_FLUSH = 0x9FC0 };
INLINE uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
INLINE void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#elif defined(__GNUC__) && defined(__aarch64__)
enum { FLOAT_MODE_EXACT = 0, FLOAT_MODE_FLUSH = 1 << 24 };
INLINE uint64_t float_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
INLINE void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
enum { FLOAT_MODE_EXACT, FLOAT_MODE_FLUSH };
INLINE uint64_t float_mode(void) { return 0; }
INLINE void set_float_mode(uint64_t mode) { (void)mode; }
#endif

/* An address some bytes away, which may be outside the buffer. Only what is inside is ever read through it. */
INLINE void *moved(void *buffer, isize bytes) { return (void *)((uintptr_t)buffer + (uintptr_t)bytes); }

enum { CHAIN_SLOTS = 8 };

/* Steps that do not depend on each other. Step `first + i` has `tasks[i]` tasks, which may run in any order.
 *
 * But the first `links` steps are a chain, and have that many tasks for each of its slices. A slice's steps run in turn,
 * in one slot that no other slice uses meanwhile. There are CHAIN_SLOTS slots, or one for each slice if that is fewer. */
struct phase {
    void (*run_task)(const void *frame, int step, isize task, int slot);
    const void *frame;
    int first, steps, links;
    const isize *tasks;
    isize slices;
    uint32_t borders; /* a bit for each link that only fills in around the next one's result, and so may run beside it */
};

/* Something that runs phases: a thread pool, or a profiler. Where it is NULL, the calling thread does the work. */
struct executor {
    void (*run)(struct executor *self, const struct phase *phase, int worth_sharing);
};

INLINE void run_steps(const struct phase *phase, int step, int end, isize slice, int slot)
{
    for (; step < end; step++)
        for (isize task = 0, count = phase->tasks[step]; task < count; task++)
            phase->run_task(phase->frame, phase->first + step, slice * count + task, slot);
}

INLINE void run_alone(const struct phase *phase)
{
    for (isize slice = 0; slice < phase->slices; slice++) run_steps(phase, 0, phase->links, slice, 0);
    run_steps(phase, phase->links, phase->steps, 0, 0);
}

INLINE void run_phase(struct executor *executor, const struct phase *phase, int worth_sharing)
{
    if (executor) executor->run(executor, phase, worth_sharing);
    else run_alone(phase);
}

/* Runs the `steps` steps that follow those of the last phase. */
HELPER NOINLINE void next_phase(struct executor *executor, struct phase *phase, int steps, int links, isize slices, uint32_t borders, int worth_sharing)
{
    phase->first += phase->steps;
    phase->steps = steps, phase->links = links, phase->slices = slices, phase->borders = borders;
    run_phase(executor, phase, worth_sharing);
}

#endif
