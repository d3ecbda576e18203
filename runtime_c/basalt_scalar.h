/* Functions of single elements that C lacks, or leaves undefined for some operands. */
#ifndef BASALT_SCALAR_H
#define BASALT_SCALAR_H

#include "basalt_base.h"

#define DEFINE_BIT_CAST(name, to, from) \
    INLINE to name(from value)          \
    {                                   \
        to result;                      \
        memcpy(&result, &value, sizeof result); \
        return result;                  \
    }
DEFINE_BIT_CAST(float_from_bits, float, uint32_t)
DEFINE_BIT_CAST(double_from_bits, double, uint64_t)
DEFINE_BIT_CAST(bits_of_float, uint32_t, float)
DEFINE_BIT_CAST(bits_of_double, uint64_t, double)

/* A float16 is held as its bits: a sign, 5 of exponent and 10 of fraction. */
INLINE float float_from_half(uint16_t half)
{
    const uint32_t exponent = half >> 10 & 31u, fraction = half & 1023u;
    const float size = exponent ? float_from_bits((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13)
                                : (float)fraction * 0x1p-24f;
    return half >> 15 ? -size : size;
}

/* A bfloat16 is the upper half of a float's bits. */
INLINE float float_from_bfloat(uint16_t bfloat) { return float_from_bits((uint32_t)bfloat << 16); }

/* Ties go to even. A NaN is made quiet, since its lower half may hold all that tells it from an infinity. */
INLINE uint16_t bfloat_from_float(float value)
{
    const uint32_t bits = bits_of_float(value);
    return (uint16_t)((value != value ? bits | 0x400000u : bits + 0x7FFFu + (bits >> 16 & 1)) >> 16);
}

/* Ties go to even. Adding 0.5 rounds a float that will be subnormal, and leaves the result in the sum's low bits. */
INLINE uint16_t half_from_float(float value)
{
    const uint32_t bits = bits_of_float(value), sign = bits >> 16 & 0x8000u, size = bits & 0x7FFFFFFFu;
    if (size >= 143u << 23) return (uint16_t)(sign | (value != value ? 0x7E00u : 0x7C00u));
    if (size < 113u << 23) return (uint16_t)(sign | (bits_of_float(float_from_bits(size) + 0.5f) & 0x7FFu));
    return (uint16_t)(sign | (size - (112u << 23) + 0xFFFu + (size >> 13 & 1)) >> 13);
}

/* The nearest float of 16 bits, of which `fraction` are the fraction's. Going through float would round twice. */
INLINE uint16_t narrow_from_double(double value, int fraction)
{
    const uint64_t bits = bits_of_double(value), sign = bits >> 48 & 0x8000u, size = bits << 1 >> 1;
    const uint64_t infinity = 0x7FFFu >> fraction << fraction;
    const int bias = 0x3FFF >> fraction, exponent = (int)(size >> 52) - 1023, lowest = 1 - bias;
    if (value != value) return (uint16_t)(sign | infinity | 1u << (fraction - 1));
    if (exponent > bias) return (uint16_t)(sign | infinity);
    if (exponent < -bias - fraction) return (uint16_t)sign;
    const int dropped = 52 - fraction + (exponent < lowest ? lowest - exponent : 0);
    const uint64_t digits = (size & 0xFFFFFFFFFFFFFu) | (uint64_t)1 << 52;
    /* Ties go to even. A carry out of the fraction raises the exponent, as it should. */
    const uint64_t rounded = (digits + ((uint64_t)1 << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
    return (uint16_t)(sign | ((exponent < lowest ? 0 : (uint64_t)(exponent - lowest) << fraction) + rounded));
}

INLINE uint16_t half_from_double(double value) { return narrow_from_double(value, 10); }
INLINE uint16_t bfloat_from_double(double value) { return narrow_from_double(value, 7); }

/* As in NumPy: the quotient is rounded down, and the remainder has the divisor's sign. */
#define DEFINE_REAL_FUNCTIONS(real, f)                                                      \
    INLINE real real_remainder##f(real a, real b)                                           \
    {                                                                                       \
        const real rest = fmod##f(a, b);                                                    \
        return rest == 0 ? copysign##f(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;     \
    }                                                                                       \
    INLINE real real_floor_divide##f(real a, real b)                                        \
    {                                                                                       \
        const real rest = fmod##f(a, b);                                                    \
        const real quotient = (a - rest) / b - (real)(rest != 0 && (rest < 0) != (b < 0));  \
        const real whole = floor##f(quotient);                                              \
        if (b == 0) return a / b;                                                           \
        return quotient == 0 ? copysign##f(0, a / b) : whole + (real)(2 * (quotient - whole) > 1); \
    }                                                                                       \
    INLINE real real_sigmoid##f(real x)                                                     \
    {                                                                                       \
        const real small = exp##f(-fabs##f(x));                                             \
        return (x < 0 ? small : 1) / (1 + small);                                           \
    }                                                                                       \
    INLINE real real_normal_cdf##f(real x) { return erfc##f(x * -0.70710678118654752##f) / 2; } \
    INLINE real real_gelu_slope##f(real x)                                                  \
    {                                                                                       \
        const real held = x < -40 ? -40 : x > 40 ? 40 : x;                                  \
        return real_normal_cdf##f(x) + held * exp##f(held * held / -2) * 0.39894228040143268##f; \
    }
DEFINE_REAL_FUNCTIONS(float, f)
DEFINE_REAL_FUNCTIONS(double, )

/* Dividing by 0 gives 0, and the lowest integer divided by -1 wraps: the hardware would trap on both. */
INLINE int64_t int_floor_divide(int64_t a, int64_t b)
{
    return b == 0 ? 0 : b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

INLINE int64_t int_remainder(int64_t a, int64_t b)
{
    const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE uint64_t uint_power(uint64_t base, uint64_t exponent)
{
    uint64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

INLINE int64_t int_power(int64_t base, int64_t exponent)
{
    return exponent < 0 && base != 1 && base != -1 ? 0 : (int64_t)uint_power((uint64_t)base, (uint64_t)exponent);
}

/* MurmurHash3's finaliser. */
INLINE uint32_t scramble(uint32_t x)
{
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

INLINE float hash_uniform(uint32_t position, uint32_t low, uint32_t high)
{
    return (float)(scramble(scramble(position ^ low) + high) >> 8) * 0x1p-24f;
}

#endif
