/* Vector maths. Each polynomial is a minimax fit on the range named beside it. docs/numerics.md has the error bounds. */
#ifndef BASALT_MATH_H
#define BASALT_MATH_H

#include "basalt_simd.h"

/* One step of Horner's rule. */
INLINE vec horner(vec sum, vec x, float coefficient) { return vec_fma(sum, x, vec_splat(coefficient)); }
INLINE vec vec_plus(vec x, float y) { return vec_add(x, vec_splat(y)); }
INLINE vec vec_times(vec x, float y) { return vec_multiply(x, vec_splat(y)); }
INLINE ivec vec_below(vec x, float y) { return vec_less(x, vec_splat(y)); }
INLINE vec vec_relu(vec x) { return vec_at_least(x, vec_splat(0)); }

/* `size`, which is not negative, with the sign of x. */
INLINE vec with_sign_of(vec x, vec size)
{
    return vec_from_bits(ivec_or(bits_of(size), ivec_and(bits_of(x), ivec_splat(INT32_MIN))));
}

INLINE vec vec_sign(vec x)
{
    return vec_select(vec_less(vec_splat(0), vec_abs(x)), with_sign_of(x, vec_splat(1)), vec_abs(x));
}

/* From 2^23 up every float is whole, so adding that rounds a smaller one. */
INLINE vec vec_rint(vec x)
{
    const vec size = vec_abs(x);
    return vec_select(vec_below(size, 0x1p23f), with_sign_of(x, vec_plus(vec_plus(size, 0x1p23f), -0x1p23f)), x);
}

INLINE vec vec_floor(vec x)
{
    const vec nearest = vec_rint(x);
    return vec_select(vec_less(x, nearest), vec_plus(nearest, -1), nearest);
}

INLINE vec vec_ceil(vec x) { return vec_negate(vec_floor(vec_negate(x))); }
INLINE vec vec_trunc(vec x) { return with_sign_of(x, vec_floor(vec_abs(x))); }

/* Adding 1.5 * 2^23 rounds a small float to an integer, and leaves that integer in the sum's low bits. */
#define ROUNDER 12582912.0f

/* scale * e^r, for r = x - n * ln(2) with |r| <= ln(2) / 2. ln(2) is in two parts; n times the first is exact. */
INLINE vec exp_of_remainder(vec x, vec n, float scale)
{
    const vec r = vec_fma(n, vec_splat(2.12194440e-4f), vec_fma(n, vec_splat(-0.693359375f), x));
    vec p = horner(horner(vec_splat(scale * 0.0013820995f), r, scale * 0.008368673f), r, scale * 0.041668262f);
    p = horner(horner(p, r, scale * 0.16666521f), r, scale * 0.49999994f);
    return horner(horner(p, r, scale), r, scale);
}

/* e^x = 2^n * e^r. What is far below zero, as a mask leaves it, becomes 0 without underflow, which is slow on some CPUs. */
INLINE vec vec_exp(vec x)
{
    x = vec_at_most(x, vec_splat(89));
#if SIMD_AVX512
    const vec n = vec_plus(horner(x, vec_splat(1.44269504f), ROUNDER), -ROUNDER);
    vec p = exp_of_remainder(x, n, 1);
    __asm__("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(p) : "v"(p), "v"(n), "Yk"(lanes_where(x, NOT_LESS, vec_splat(-104))));
    return p;
#else
    /* 2^n may be out of range, so it is 2^102 times two floats whose exponent fields add up to n + 152. At the lower
     * bound n is -152, and so those floats are 0. */
    x = vec_at_least(x, vec_splat(-105.3f));
    const vec fields = horner(x, vec_splat(1.44269504f), ROUNDER + 152);
    const vec p = exp_of_remainder(x, vec_plus(fields, -(ROUNDER + 152)), 0x1p102f);
    const ivec half = ivec_shift_left(ivec_shift_right(bits_of(fields), 1), 23);
    const ivec rest = ivec_subtract(ivec_shift_left(bits_of(fields), 23), half);
    return vec_multiply(vec_multiply(p, vec_from_bits(half)), vec_from_bits(rest));
#endif
}

/* x = 2^n * (1 + f), with |f| <= 1/3. */
INLINE vec vec_log(vec x)
{
    const ivec subnormal = vec_below(x, 0x1p-126f);
    const ivec bits = bits_of(vec_select(subnormal, vec_times(x, 0x1p23f), x));
    const ivec exponent = ivec_and(ivec_subtract(bits, ivec_splat(0x3F2AAAAB /* 2/3 */)), ivec_splat(-0x800000));
    const vec f = vec_plus(vec_from_bits(ivec_subtract(bits, exponent)), -1);
    const vec n = vec_fma(vec_from_int(exponent), vec_splat(0x1p-23f), vec_select(subnormal, vec_splat(-23), vec_splat(0)));
    vec p = horner(horner(vec_splat(-0.13188902f), f, 0.13961747f), f, -0.121158026f);
    p = horner(horner(horner(p, f, 0.14011076f), f, -0.16685413f), f, 0.20010033f);
    p = horner(horner(horner(p, f, -0.2499969f), f, 0.33333224f), f, -0.5f);
    const vec result = vec_fma(n, vec_splat(0.693147182f), vec_fma(vec_multiply(f, f), p, f));
    const vec edge = vec_select(vec_equal(x, vec_splat(0)), vec_splat(-INFINITY), vec_splat(NAN));
    return vec_select(vec_less_equal(x, vec_splat(0)), edge, vec_select(vec_below(x, INFINITY), result, x));
}

/* log(u) for u = 1 + x, corrected to first order for what rounding u lost. */
INLINE vec vec_log1p(vec x)
{
    const vec u = vec_plus(x, 1), lost = vec_divide(vec_subtract(x, vec_plus(u, -1)), u);
    const vec result = vec_add(vec_log(u), vec_select(vec_equal(lost, lost), lost, vec_splat(0)));
    return vec_select(vec_equal(u, vec_splat(1)), x, result);
}

/* A polynomial below 0.625, and 1 - 2 / (e^2x + 1) above. */
INLINE vec vec_tanh(vec x)
{
    const vec size = vec_abs(x), square = vec_multiply(x, x);
    vec p = horner(horner(vec_splat(-0.005715443f), square, 0.020649062f), square, -0.053742997f);
    p = horner(horner(p, square, 0.13331485f), square, -0.33333284f);
    const vec small = vec_fma(vec_multiply(size, square), p, size);
    const vec power = vec_exp(vec_at_most(vec_add(size, size), vec_splat(20)));
    const vec large = vec_plus(vec_divide(vec_splat(-2), vec_plus(power, 1)), 1);
    return with_sign_of(x, vec_select(vec_below(size, 0.625f), small, large));
}

INLINE vec vec_sigmoid(vec x)
{
    const vec small = vec_exp(vec_negate(vec_abs(x)));
    return vec_divide(vec_select(vec_below(x, 0), small, vec_splat(1)), vec_plus(small, 1));
}

/* A polynomial below 1, and 1 - exp(a polynomial) from 1 to 4, where erf rounds to 1. */
INLINE vec vec_erf(vec x)
{
    const vec size = vec_abs(x), square = vec_multiply(x, x), t = vec_at_most(vec_plus(size, -1), vec_splat(3));
    vec p = horner(horner(vec_splat(7.920368e-05f), square, -0.00080307614f), square, 0.005190734f);
    p = horner(horner(p, square, -0.026855126f), square, 0.11283618f);
    p = horner(horner(p, square, -0.3761263f), square, 0.12837917f);
    vec q = horner(horner(vec_splat(8.992557e-05f), t, -0.0014806809f), t, 0.009452441f);
    q = horner(horner(horner(horner(q, t, -0.041262165f), t, -0.8431724f), t, -2.6389627f), t, -1.8496056f);
    const vec large = vec_subtract(vec_splat(1), vec_exp(q));
    return with_sign_of(x, vec_select(vec_below(size, 1), vec_fma(size, p, size), large));
}

#define LARGEST_ANGLE 32768.0f

HELPER NOINLINE void sines_of_large(float *results, const float *angles, int quarters)
{
    EACH_LANE if (fabsf(angles[lane]) > LARGEST_ANGLE) results[lane] = quarters ? cosf(angles[lane]) : sinf(angles[lane]);
}

/* sin(x + quarters * pi/2), by r = x - n * pi/2 with |r| <= pi/4. pi/2 is in five parts; n times the first four is exact. */
INLINE vec shifted_sine(vec x, int quarters)
{
    const vec counted = horner(x, vec_splat(0.63661977f), ROUNDER), n = vec_plus(counted, -ROUNDER);
    vec r = vec_fma(n, vec_splat(-0x1.fbp-12f), vec_fma(n, vec_splat(-0x1.92p0f), x));
    r = vec_fma(n, vec_splat(-0x1.0bp-34f), vec_fma(n, vec_splat(-0x1.51p-22f), r));
    r = vec_fma(n, vec_splat(-0x1.184698p-44f), r);
    const vec square = vec_multiply(r, r);
    const vec p = horner(horner(vec_splat(-0.00019510621f), square, 0.008332127f), square, -0.16666654f);
    const vec q = horner(horner(vec_splat(2.442783e-05f), square, -0.001388727f), square, 0.041666646f);
    const vec sine = with_sign_of(r, vec_abs(vec_fma(vec_multiply(r, square), p, r)));
    const vec cosine = horner(horner(q, square, -0.5f), square, 1);
    const ivec quadrant = ivec_add(bits_of(counted), ivec_splat(quarters));
    const ivec odd = ivec_less(ivec_shift_left(quadrant, 31), ivec_splat(0));
    const ivec sign = ivec_and(ivec_shift_left(quadrant, 30), ivec_splat(INT32_MIN));
    const vec result = vec_from_bits(ivec_xor(bits_of(vec_select(odd, cosine, sine)), sign));
    if (!any_lane(vec_less(vec_splat(LARGEST_ANGLE), vec_abs(x)))) return result;
    float results[LANES], angles[LANES];
    vec_store(results, result), vec_store(angles, x);
    sines_of_large(results, angles, quarters);
    return vec_load(results);
}

INLINE vec vec_sin(vec x) { return shifted_sine(x, 0); }
INLINE vec vec_cos(vec x) { return shifted_sine(x, 1); }

/* The coefficients of 2^r, for |r| <= 1/2, highest first. */
static const float POWER_OF_TWO[7] = {1.5326471e-4f, 1.3390806e-3f, 9.618506e-3f, 0.0555036f, 0.24022648f, 0.6931472f, 1};

/* The normal distribution's tail beyond t is 2^(a polynomial) for t up to 6. Past that it is under 1e-9, and taken as 0. */
INLINE vec normal_tail(vec size)
{
    const vec t = vec_at_most(size, vec_splat(6));
    vec q = horner(horner(vec_splat(-1.2213445e-06f), t, 2.0610949e-05f), t, -0.00010150361f);
    q = horner(horner(horner(q, t, -0.00032686908f), t, 0.0072884737f), t, -0.052633975f);
    q = horner(horner(horner(q, t, -0.4591689f), t, -1.1511092f), t, -1);
    const vec biased = vec_plus(q, ROUNDER + 127), n = vec_plus(biased, -(ROUNDER + 127)), r = vec_subtract(q, n);
    vec p = vec_splat(POWER_OF_TWO[0]);
    UNROLLED for (int term = 1; term < 7; term++) p = horner(p, r, POWER_OF_TWO[term]);
    /* 2^n is in range, so one factor will do. */
    const vec power = vec_from_bits(ivec_shift_left(bits_of(biased), 23));
    return vec_multiply(p, vec_select(vec_less(vec_splat(6), size), vec_splat(0), power));
}

INLINE vec vec_normal_cdf(vec x)
{
    const vec tail = normal_tail(vec_abs(x));
    return vec_select(vec_below(x, 0), tail, vec_subtract(vec_splat(1), tail));
}

/* The vector form of hash_uniform in basalt_scalar.h. */
INLINE ivec ivec_scramble(ivec x)
{
    x = ivec_multiply(ivec_xor(x, ivec_shift_right(x, 16)), ivec_splat((int32_t)0x85EBCA6Bu));
    x = ivec_multiply(ivec_xor(x, ivec_shift_right(x, 13)), ivec_splat((int32_t)0xC2B2AE35u));
    return ivec_xor(x, ivec_shift_right(x, 16));
}

INLINE vec vec_hash_uniform(ivec position, ivec low, ivec high)
{
    const ivec hash = ivec_scramble(ivec_add(ivec_scramble(ivec_xor(position, low)), high));
    return vec_times(vec_from_int(ivec_shift_right(hash, 8)), 0x1p-24f);
}

#endif
