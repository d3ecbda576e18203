/* Vectors of numbers that take fewer than 32 bits in memory. In a register, each has a whole lane of an ivec. */
#ifndef BASALT_NARROW_H
#define BASALT_NARROW_H

#include "basalt_math.h"
#include "basalt_scalar.h"

#define SIMD_X86 (SIMD_AVX512 || SIMD_AVX2)
#define WHOLE(step, live) ((step) == 1 && (live) == LANES)

#if SIMD_GNU
typedef int16_t short_vec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
#endif

/* Stores, for lanes that the type can hold. */
#if SIMD_AVX2
INLINE short_vec to_shorts(ivec x)
{
    short_vec packed;
    __asm__("vextracti128 $1, %1, %0\n\tvpackssdw %0, %x1, %0" : "=&x"(packed) : "x"(x));
    return packed;
}
INLINE void store_bytes(void *to, ivec x)
{
    short_vec packed = to_shorts(x & 255);
    __asm__("vpackuswb %0, %0, %0" : "+x"(packed));
    memcpy(to, &packed, LANES);
}
INLINE void store_shorts(void *to, ivec x) { *(short_vec *)to = to_shorts(x); }
#elif SIMD_WASM
INLINE v128_t to_shorts(ivec x) { return wasm_i16x8_narrow_i32x4((v128_t)x, (v128_t)x); }
INLINE void store_bytes(void *to, ivec x) { wasm_v128_store32_lane(to, wasm_u8x16_narrow_i16x8(to_shorts(x & 255), to_shorts(x & 255)), 0); }
INLINE void store_shorts(void *to, ivec x) { wasm_v128_store64_lane(to, to_shorts(x), 0); }
#elif SIMD_GNU
INLINE void store_bytes(void *to, ivec x) { *(byte_vec *)to = __builtin_convertvector(x, byte_vec); }
INLINE void store_shorts(void *to, ivec x) { *(short_vec *)to = __builtin_convertvector(x, short_vec); }
#else
INLINE void store_bytes(void *to, ivec x) { EACH_LANE((uint8_t *)to)[lane] = (uint8_t)LANE(x); }
INLINE void store_shorts(void *to, ivec x) { EACH_LANE((int16_t *)to)[lane] = (int16_t)LANE(x); }
#endif

#if SIMD_X86
#define LOAD_WHOLE(type, widening)                                                   \
    if (WHOLE(step, live)) {                                                         \
        ivec wide;                                                                   \
        __asm__(widening " %1, %0" : "=v"(wide) : "m"(*(const type(*)[LANES])from)); \
        return wide;                                                                 \
    }
#elif SIMD_WASM
INLINE v128_t widen_bytes(v128_t x, int is_signed) { return is_signed ? wasm_i16x8_extend_low_i8x16(x) : wasm_u16x8_extend_low_u8x16(x); }
#define LOAD_WHOLE(type, widening)                                                                                          \
    if (WHOLE(step, live)) {                                                                                                \
        const int is_signed = (type)-1 < 1;                                                                                 \
        if (sizeof(type) == 2) return (ivec)(is_signed ? wasm_i32x4_load16x4(from) : wasm_u32x4_load16x4(from));            \
        return (ivec)wasm_i32x4_extend_low_i16x8(widen_bytes(wasm_v128_load32_zero(from), is_signed));                      \
    }
#else
#define LOAD_WHOLE(type, widening)
#endif

/* As vec_gather and vec_scatter. */
#define DEFINE_NARROW(name, type, widening, store_whole)                        \
    INLINE ivec name##_gather(const type *from, isize step, int live)           \
    {                                                                           \
        LOAD_WHOLE(type, widening)                                              \
        LANEWISE(ivec, lane < live ? from[lane * step] : 0);                    \
    }                                                                           \
    INLINE void name##_scatter(type *to, isize step, int live, ivec x)          \
    {                                                                           \
        if (WHOLE(step, live)) store_whole(to, x);                              \
        else EACH_LANE if (lane < live) to[lane * step] = (type)LANE(x);        \
    }
INLINE void store_halves(void *to, ivec x) { EACH_LANE((uint16_t *)to)[lane] = (uint16_t)LANE(x); }
DEFINE_NARROW(int8, int8_t, "vpmovsxbd", store_bytes)
DEFINE_NARROW(uint8, uint8_t, "vpmovzxbd", store_bytes)
DEFINE_NARROW(int16, int16_t, "vpmovsxwd", store_shorts)
DEFINE_NARROW(half, uint16_t, "vpmovzxwd", store_halves)

/* LANES codes of 4 bits, the low half of each byte first. Only a single lane can start at an `odd` one. */
INLINE ivec nibbles_load(const uint8_t *from, int odd)
{
#if SIMD_AVX2
    int32_t word;
    memcpy(&word, from, sizeof word);
    return ivec_splat(word) >> lane_numbers() * 4 & 15;
#elif SIMD_AVX512
    int32_t words[2];
    memcpy(words, from, sizeof words);
    return ivec_select(first_lanes(8), ivec_splat(words[0]), ivec_splat(words[1])) >> (lane_numbers() & 7) * 4 & 15;
#else
    LANEWISE(ivec, from[lane / 2] >> (LANES == 1 ? odd : lane % 2) * 4 & 15);
#endif
}

/* From the bits of a float16. A subnormal is converted as an integer, so that no mode of the CPU can flush it. */
INLINE vec vec_from_half(ivec bits)
{
#if SIMD_AVX2 && defined(__F16C__)
    vec wide;
    __asm__("vcvtph2ps %1, %0" : "=x"(wide) : "x"(to_shorts(bits << 16 >> 16)));
    return wide;
#else
    const ivec size = ivec_and(bits, ivec_splat(0x7FFF)), sign = ivec_shift_left(ivec_xor(bits, size), 16);
    const ivec bias = ivec_select(ivec_less(size, ivec_splat(0x7C00)), ivec_splat(112 << 23), ivec_splat(224 << 23));
    const vec normal = vec_from_bits(ivec_add(ivec_shift_left(size, 13), bias));
    const vec value = vec_select(ivec_less(size, ivec_splat(0x400)), vec_times(vec_from_int(size), 0x1p-24f), normal);
    return vec_from_bits(ivec_or(bits_of(value), sign));
#endif
}

/* The upper half of a * b, plus c. The sum must fit. */
INLINE int32_t multiply_high(int32_t a, int32_t b, int32_t c)
{
#if defined(__GNUC__) && defined(__thumb2__) && defined(__ARM_FEATURE_SIMD32) && !defined(BASALT_PLAIN_C)
    int32_t sum;
    __asm__("smmla %0, %1, %2, %3" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
    return sum;
#else
    return (int32_t)((int64_t)a * b >> 32) + c;
#endif
}

/* For bounds that are constants. A compiler finds Arm's instruction for this only outside loops. */
INLINE int32_t saturate(int32_t x, int32_t low, int32_t high)
{
#if (defined(__clang__) || __GNUC__ + 0 >= 10) && defined(__ARM_FEATURE_SAT) && !defined(BASALT_PLAIN_C)
    if (low >= -128 && high <= 127) {
        x = (int32_t)__builtin_arm_ssat(x, 8);
        return low > -128 && x < low ? low : high < 127 && x > high ? high : x;
    }
#endif
    return x < low ? low : x > high ? high : x;
}

/* The nearest integer between two that are under 2^22 in size; ties go to the even one, and NaN to `low`. */
INLINE int32_t round_between(float x, float low, float high)
{
    return (int32_t)bits_of_float((x > low ? (x < high ? x : high) : low) + ROUNDER) - (int32_t)bits_of_float(ROUNDER);
}

INLINE ivec vec_round_between(vec x, vec low, vec high)
{
#if SIMD_X86
    ivec whole;
    __asm__("vmaxps %2, %1, %0\n\tvminps %3, %0, %0\n\tvcvtps2dq %0, %0" : "=&v"(whole) : "v"(x), "v"(low), "v"(high));
    return whole;
#else
    const vec bounded = vec_at_most(vec_at_least(low, x), high); /* which keeps `low` if x is NaN */
    return ivec_subtract(bits_of(vec_plus(bounded, ROUNDER)), bits_of(vec_splat(ROUNDER)));
#endif
}

#endif
