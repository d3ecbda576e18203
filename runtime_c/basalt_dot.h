/* The instructions of integer microkernels. Each lane gains the dot product of two, or four, neighbours of `a` and `b`,
 * exactly: nothing saturates. Where the compiler lacks the instruction, a loop over the lanes has the same meaning. */
#ifndef BASALT_DOT_H
#define BASALT_DOT_H

#include "basalt_narrow.h"

#define DOT_AVX512 (SIMD_AVX512 && __AVX512BW__ + 0)
#if SIMD_AVX512 && defined(__AVX512VNNI__)
#define DOT_VNNI(instruction) __asm__ volatile(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif SIMD_AVX2 && defined(__AVXVNNI__)
#define DOT_VNNI(instruction) __asm__ volatile("%{vex%} " instruction " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

#define DOT_BY_LANES(left_type, right_type, count)                                                  \
    left_type left[count * LANES];                                                                  \
    right_type right[count * LANES];                                                                \
    uint32_t sums[LANES];                                                                           \
    memcpy(left, &a, sizeof left), memcpy(right, &b, sizeof right), memcpy(sums, &sum, sizeof sums); \
    for (int at = 0; at < count * LANES; at++) sums[at / count] += (uint32_t)(left[at] * right[at]); \
    memcpy(&sum, sums, sizeof sums)

/* Arm's DSP extension, which takes the halves of a general register as two lanes. */
#if defined(__GNUC__) && defined(__thumb2__) && defined(__ARM_FEATURE_SIMD32) && !defined(BASALT_PLAIN_C)
/* GCC would put its stack protector, or a profiler's hooks, even into a naked function, and overwrite the arguments. */
#if defined(__clang__)
#define BARE_ASSEMBLY __attribute__((naked))
#elif __GNUC__ >= 11
#define BARE_ASSEMBLY __attribute__((naked, no_stack_protector, no_instrument_function, no_profile_instrument_function))
#elif __GNUC__ >= 7 && !defined(__SSP_ALL__)
#define BARE_ASSEMBLY __attribute__((naked, no_instrument_function, no_profile_instrument_function))
#endif
#ifdef BARE_ASSEMBLY
#define DOT_DUALS 1
#endif
#endif

/* The same bytes in every group of so many. */
INLINE ivec splat_bytes(const void *from, size_t bytes)
{
    int32_t word;
    uint16_t half;
    if (bytes == 4) memcpy(&word, from, 4);
    else memcpy(&half, from, 2), word = (int32_t)(half * 0x10001u);
    return ivec_splat(word);
}

/* So many bytes, in the low part of a vector. */
INLINE ivec load_bytes(const void *from, size_t bytes)
{
    ivec x = ivec_splat(0);
    memcpy(&x, from, bytes);
    return x;
}

/* A pair of int8 for each lane, as int16. */
INLINE ivec widen_pairs(const int8_t *from)
{
    ivec wide;
#if SIMD_AVX2 || DOT_AVX512
    __asm__("vpmovsxbw %1, %0" : "=v"(wide) : "m"(*(const int8_t(*)[2 * LANES])from));
#elif SIMD_NEON
    __asm__("sxtl %0.8h, %1.8b" : "=w"(wide) : "w"(load_bytes(from, 8)));
#elif SIMD_WASM
    wide = (ivec)wasm_i16x8_load8x8(from);
#else
    int16_t pairs[2 * LANES];
    for (int at = 0; at < 2 * LANES; at++) pairs[at] = from[at];
    memcpy(&wide, pairs, sizeof pairs);
#endif
    return wide;
}

/* From each of 2 * LANES words, its signed 4 bits from bit 4 * `which` on, as int16. */
INLINE ivec nibble_pairs(const uint16_t *from, int which)
{
    ivec wide = load_bytes(from, 4 * LANES);
#if SIMD_GNU
    typedef uint16_t words __attribute__((vector_size(4 * LANES)));
    typedef int16_t signed_words __attribute__((vector_size(4 * LANES)));
    return (ivec)((signed_words)((words)wide << (12 - 4 * which)) >> 12);
#else
    int16_t pairs[2 * LANES];
    for (int at = 0; at < 2 * LANES; at++) pairs[at] = (int16_t)(((from[at] >> 4 * which & 15) ^ 8) - 8);
    memcpy(&wide, pairs, sizeof pairs);
    return wide;
#endif
}

/* int16 by int16. The one sum that overflows, of two products of -32768, wraps as any other would. */
HELPER inline ivec dot_pairs(ivec a, ivec b, ivec sum)
{
#if defined(DOT_VNNI)
    DOT_VNNI("vpdpwssd");
#elif SIMD_AVX2 || DOT_AVX512
    ivec products;
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#elif SIMD_NEON
    ivec low, high;
    __asm__("smull %0.4s, %2.4h, %3.4h\n\tsmull2 %1.4s, %2.8h, %3.8h\n\taddp %0.4s, %0.4s, %1.4s" : "=&w"(low), "=&w"(high) : "w"(a), "w"(b));
    sum = ivec_add(sum, low);
#elif SIMD_WASM
    sum = ivec_add(sum, (ivec)wasm_i32x4_dot_i16x8((v128_t)a, (v128_t)b));
#else
    DOT_BY_LANES(int16_t, int16_t, 2);
#endif
    return sum;
}

/* uint8 by int8. */
HELPER inline ivec dot_mixed_quads(ivec a, ivec b, ivec sum)
{
#if defined(DOT_VNNI)
    DOT_VNNI("vpdpbusd");
#else
    DOT_BY_LANES(uint8_t, int8_t, 4);
#endif
    return sum;
}

/* int8 by int8. */
HELPER inline ivec dot_signed_quads(ivec a, ivec b, ivec sum)
{
#if SIMD_NEON && defined(__ARM_FEATURE_DOTPROD)
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#else
    DOT_BY_LANES(int8_t, int8_t, 4);
#endif
    return sum;
}

/* int8 by int8, from the low halves of the vectors. */
HELPER inline ivec dot_signed_pairs(ivec a, ivec b, ivec sum)
{
#if SIMD_NEON
    ivec products;
    __asm__("smull %1.8h, %2.8b, %3.8b\n\tsadalp %0.4s, %1.8h" : "+w"(sum), "=&w"(products) : "w"(a), "w"(b));
#else
    DOT_BY_LANES(int8_t, int8_t, 2);
#endif
    return sum;
}

#endif
