/* GELU and its slope. Where a kernel needs both, the compiler shares most of their work. */
#ifndef BASALT_GELU_H
#define BASALT_GELU_H

#include "basalt_math.h"

#if SIMD_AVX512
/* The entry of a table of 32 that each lane's lowest five bits name. */
INLINE vec look_up(const float *table, vec index)
{
    vec entries = vec_load(table);
    __asm__("vpermt2ps %2, %1, %0" : "+v"(entries) : "v"(index), "v"(vec_load(table + LANES)));
    return entries;
}

struct tangent {
    vec value, slope;
};

/* gelu(-t), and its slope along t. Piece n is a polynomial in r = t - n * 25/128, for the nearest n. It is exact at
 * r = 0, and its slope is exact at five Chebyshev points. The last piece, from 5.96 on, is 0. */
INLINE struct tangent gelu_below_zero(vec t)
{
    static const float coefficients[6][32] ALIGNED = {
        {0, -0.082534015f, -0.13595204f, -0.1634524f, -0.16978729f, -0.16053994f, -0.14135581f, -0.11728182f,
         -0.0923205f, -0.06923972f, -0.04961405f, -0.03403019f, -0.022372222f, -0.014110835f, -0.008544761f,
         -0.0049702595f, -0.0027782042f, -0.0014927583f, -7.711878e-4f, -3.8314148e-4f, -1.8308502e-4f, -8.415784e-5f,
         -3.721584e-5f, -1.5833908e-5f, -6.4819383e-6f, -2.5533034e-6f, -9.678345e-7f, -3.530352e-7f, -1.2392748e-7f,
         -4.1866066e-8f, -1.3611693e-8f},
        {-0.5f, -0.34612784f, -0.20364757f, -0.08207505f, 0.012373821f, 0.07744389f, 0.114656374f, 0.12842989f,
         0.124816455f, 0.11020572f, 0.09028582f, 0.06941711f, 0.050433066f, 0.03477641f, 0.022828814f, 0.014296916f,
         0.0085555315f, 0.004897964f, 0.002685033f, 0.0014104773f, 7.104271e-4f, 3.4325544e-4f, 1.5915897e-4f,
         7.0844115e-5f, 3.0280013e-5f, 1.2430563e-5f, 4.9022597e-6f, 1.8575862e-6f, 6.764182e-7f, 2.3673013e-7f,
         7.963704e-8f},
        {0.39894143f, 0.38393897f, 0.34143594f, 0.278334f, 0.20429108f, 0.129557f, 0.06291347f, 0.0102473665f,
         -0.02597574f, -0.046377014f, -0.053744413f, -0.051901296f, -0.044696677f, -0.03531996f, -0.025992118f,
         -0.017968869f, -0.011734902f, -0.007267221f, -0.004279235f, -0.0024007459f, -0.001285214f, -6.573179e-4f,
         -3.2148656e-4f, -1.5047898e-4f, -6.7451816e-5f, -2.8970053e-5f, -1.1927232e-5f, -4.709045e-6f,
         -1.7835011e-6f, -6.4816686e-7f, -2.2609075e-7f},
        {0, -0.050478067f, -0.09258755f, -0.11998981f, -0.12976775f, -0.12278551f, -0.10300201f, -0.07607424f,
         -0.047771417f, -0.022691121f, -0.0035729727f, 0.008749894f, 0.014926291f, 0.016448438f, 0.015039389f,
         0.012216525f, 0.009075649f, 0.0062606325f, 0.00404661f, 0.0024651156f, 0.0014210403f, 7.774326e-4f,
         4.045324e-4f, 2.0054352e-4f, 9.4843184e-5f, 4.2836225e-5f, 1.8492923e-5f, 7.636719e-6f, 3.0184383e-6f,
         1.1425096e-6f, 4.1431952e-7f},
        {-0.066312306f, -0.060747016f, -0.045417126f, -0.023986097f, -0.0012797633f, 0.018120503f, 0.03105743f,
         0.03638834f, 0.034887705f, 0.028623326f, 0.020117765f, 0.011607238f, 0.0045956387f, -2.531738e-4f,
         -0.0029651856f, -0.0039833314f, -0.0038961547f, -0.0032433532f, -0.0024190715f, -0.0016554312f,
         -0.0010530982f, -6.2781264e-4f, -3.5264055e-4f, -1.873372e-4f, -9.4388495e-5f, -4.5200362e-5f,
         -2.0607069e-5f, -8.956149e-6f, -3.7147502e-6f, -1.471745e-6f, -5.5738974e-7f},
        {0, 0.011171326f, 0.019617693f, 0.02347568f, 0.022272872f, 0.016943432f, 0.0093706725f, 0.001682391f,
         -0.004409768f, -0.008002971f, -0.009050951f, -0.008136386f, -0.0061200685f, -0.003819419f, -0.00181045f,
         -3.7222833e-4f, 4.6282497e-4f, 8.108593e-4f, 8.4073003e-4f, 7.079397e-4f, 5.2385754e-4f, 3.5193504e-4f,
         2.1831924e-4f, 1.2631851e-4f, 6.861594e-5f, 3.5150642e-5f, 1.703816e-5f, 7.833826e-6f, 3.423162e-6f,
         1.4238133e-6f, 5.6441064e-7f},
    };
    t = vec_at_most(t, vec_splat(6));
    const vec piece = horner(t, vec_splat(128.0f / 25), ROUNDER);
    const vec r = vec_fma(vec_plus(piece, -ROUNDER), vec_splat(-25.0f / 128), t);
    const vec highest = look_up(coefficients[5], piece);
    struct tangent at = {vec_fma(highest, r, look_up(coefficients[4], piece)), highest};
    UNROLLED for (int power = 3; power >= 0; power--) {
        at.slope = vec_fma(at.slope, r, at.value);
        at.value = vec_fma(at.value, r, look_up(coefficients[power], piece));
    }
    return at;
}

INLINE vec vec_gelu(vec x) { return vec_add(vec_relu(x), gelu_below_zero(vec_abs(x)).value); }

INLINE vec vec_gelu_slope(vec x)
{
    const vec slope = gelu_below_zero(vec_abs(x)).slope;
    return vec_select(vec_below(x, 0), vec_negate(slope), vec_plus(slope, 1));
}
#else
/* x * cdf(x) = relu(x) - |x| * tail(|x|). The bound on |x| keeps inf * 0 out. */
INLINE vec vec_gelu(vec x)
{
    const vec size = vec_abs(x);
    return vec_fma(vec_negate(vec_at_most(size, vec_splat(6))), normal_tail(size), vec_relu(x));
}

/* At -t the slope is tail(t) * (a polynomial), and at t it is 1 less that. */
INLINE vec vec_gelu_slope(vec x)
{
    const vec size = vec_abs(x), t = vec_at_most(size, vec_splat(6));
    vec p = horner(horner(vec_splat(-9.924257e-06f), t, 0.00012693359f), t, -0.00050288544f);
    p = horner(horner(horner(p, t, -0.0010370155f), t, 0.020187918f), t, -0.10948822f);
    p = horner(horner(horner(p, t, -0.6365206f), t, -0.79789084f), t, 1);
    const vec below = vec_multiply(normal_tail(size), p);
    return vec_select(vec_below(x, 0), below, vec_subtract(vec_splat(1), below));
}
#endif

#endif
