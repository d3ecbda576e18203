/* Vectors of LANES floats (vec) or 32-bit integers (ivec). A mask is an ivec whose lanes are 0 or all ones.
 *
 * GNU C compilers get their own vector types, which build for any CPU. Other compilers, a single lane, and
 * -DBASALT_PLAIN_C get structs and loops. <immintrin.h> is avoided, since parsing it takes longer than most programs. */
#ifndef BASALT_SIMD_H
#define BASALT_SIMD_H

#include "basalt_base.h"

#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

#if defined(__GNUC__) && !defined(BASALT_PLAIN_C) && LANES > 1
#define SIMD_GNU 1
#define SIMD_AVX512 (LANES == 16 && __AVX512F__ + 0)
#define SIMD_AVX2 (LANES == 8 && __AVX2__ + 0 && __FMA__ + 0)
#define SIMD_NEON (LANES == 4 && __aarch64__ + 0)
#define SIMD_WASM (LANES == 4 && __wasm_simd128__ + 0)
#if SIMD_WASM
#include <wasm_simd128.h>
#endif
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float loose_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define LANE(v) (v)[lane]
#define REAL(a, operator, b) return a operator b
#define SIGNED(a, operator, b) return (ivec)(a operator b)
#define WRAPPING(a, operator, b) return (ivec)((uvec)a operator(uvec) b)
#else
typedef struct { float lanes[LANES]; } vec;
typedef struct { int32_t lanes[LANES]; } ivec;
#define LANE(v) (v).lanes[lane]
#define REAL(a, operator, b) LANEWISE(vec, LANE(a) operator LANE(b))
#define SIGNED(a, operator, b) LANEWISE(ivec, -(LANE(a) operator LANE(b)))
#define WRAPPING(a, operator, b) LANEWISE(ivec, (int32_t)((uint32_t)LANE(a) operator(uint32_t) LANE(b)))
#endif

#define LANEWISE(type, value)       \
    type result = {0};              \
    EACH_LANE LANE(result) = value; \
    return result

/* Lane numbers, for shuffles and ramps. */
#define FOUR_LANES(f, n) f(n), f(n + 1), f(n + 2), f(n + 3)
#if LANES == 16
#define ALL_LANES(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4), FOUR_LANES(f, 8), FOUR_LANES(f, 12)
#elif LANES == 8
#define ALL_LANES(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4)
#else
#define ALL_LANES(f) FOUR_LANES(f, 0)
#endif

/* Making vectors. SHUFFLE gives lane i the lane pick(i) of a followed by b. */

#if SIMD_GNU
#define SAME(lane) x
#define ITSELF(lane) (lane)
INLINE vec vec_splat(float x) { return (vec){ALL_LANES(SAME)}; }
INLINE ivec ivec_splat(int32_t x) { return (ivec){ALL_LANES(SAME)}; }
INLINE ivec lane_numbers(void) { return (ivec){ALL_LANES(ITSELF)}; }
INLINE ivec bits_of(vec x) { return (ivec)x; }
INLINE vec vec_from_bits(ivec x) { return (vec)x; }
INLINE vec vec_from_int(ivec x) { return __builtin_convertvector(x, vec); }
INLINE vec vec_load(const float *from) { return *(const loose_vec *)from; }
INLINE void vec_store(float *to, vec x) { *(loose_vec *)to = x; }
#if defined(__clang__)
#define SHUFFLE(a, b, pick) return __builtin_shufflevector(a, b, ALL_LANES(pick))
#else
#define SHUFFLE(a, b, pick) return __builtin_shuffle(a, b, (ivec){ALL_LANES(pick)})
#endif
#else
INLINE vec vec_splat(float x) { LANEWISE(vec, x); }
INLINE ivec ivec_splat(int32_t x) { LANEWISE(ivec, x); }
INLINE ivec lane_numbers(void) { LANEWISE(ivec, lane); }
INLINE ivec bits_of(vec x) { ivec bits; memcpy(&bits, &x, sizeof x); return bits; }
INLINE vec vec_from_bits(ivec bits) { vec x; memcpy(&x, &bits, sizeof x); return x; }
INLINE vec vec_from_int(ivec x) { LANEWISE(vec, (float)LANE(x)); }
INLINE vec vec_load(const float *from) { LANEWISE(vec, from[lane]); }
INLINE void vec_store(float *to, vec x) { EACH_LANE to[lane] = LANE(x); }
#define SHUFFLE(a, b, pick) LANEWISE(vec, (pick(lane) < LANES ? a : b).lanes[pick(lane) % LANES])
#endif

/* Arithmetic and comparisons. */

INLINE vec vec_add(vec a, vec b) { REAL(a, +, b); }
INLINE vec vec_subtract(vec a, vec b) { REAL(a, -, b); }
INLINE vec vec_multiply(vec a, vec b) { REAL(a, *, b); }
INLINE vec vec_divide(vec a, vec b) { REAL(a, /, b); }
INLINE ivec vec_less(vec a, vec b) { SIGNED(a, <, b); }
INLINE ivec vec_less_equal(vec a, vec b) { SIGNED(a, <=, b); }
INLINE ivec vec_equal(vec a, vec b) { SIGNED(a, ==, b); }
INLINE ivec vec_not_equal(vec a, vec b) { SIGNED(a, !=, b); }
INLINE ivec ivec_less(ivec a, ivec b) { SIGNED(a, <, b); }
INLINE ivec ivec_less_equal(ivec a, ivec b) { SIGNED(a, <=, b); }
INLINE ivec ivec_equal(ivec a, ivec b) { SIGNED(a, ==, b); }
INLINE ivec ivec_add(ivec a, ivec b) { WRAPPING(a, +, b); }
INLINE ivec ivec_subtract(ivec a, ivec b) { WRAPPING(a, -, b); }
INLINE ivec ivec_multiply(ivec a, ivec b) { WRAPPING(a, *, b); }
INLINE ivec ivec_and(ivec a, ivec b) { WRAPPING(a, &, b); }
INLINE ivec ivec_or(ivec a, ivec b) { WRAPPING(a, |, b); }
INLINE ivec ivec_xor(ivec a, ivec b) { WRAPPING(a, ^, b); }
INLINE ivec ivec_shift_left(ivec a, int bits) { const ivec b = ivec_splat(bits); WRAPPING(a, <<, b); }
INLINE ivec ivec_shift_right(ivec a, int bits) { const ivec b = ivec_splat(bits); WRAPPING(a, >>, b); }
INLINE ivec ivec_not(ivec a) { return ivec_xor(a, ivec_splat(-1)); }
INLINE ivec ivec_select(ivec mask, ivec a, ivec b) { return ivec_or(ivec_and(mask, a), ivec_and(ivec_not(mask), b)); }
INLINE vec vec_select(ivec mask, vec a, vec b) { return vec_from_bits(ivec_select(mask, bits_of(a), bits_of(b))); }
INLINE vec vec_negate(vec x) { return vec_from_bits(ivec_xor(bits_of(x), ivec_splat(INT32_MIN))); }
INLINE vec vec_abs(vec x) { return vec_from_bits(ivec_and(bits_of(x), ivec_splat(INT32_MAX))); }
INLINE ivec first_lanes(int live) { return ivec_less(lane_numbers(), ivec_splat(live)); }

INLINE ivec ivec_ramp(isize first, isize step)
{
    return ivec_add(ivec_splat((int32_t)first), ivec_multiply(lane_numbers(), ivec_splat((int32_t)step)));
}

/* a * b + c, rounded once where the CPU can, even if its vectors are not as wide as ours. */
INLINE vec vec_fma(vec a, vec b, vec c)
{
#if defined(UNFUSED)
    return vec_add(vec_multiply(a, b), c);
#elif SIMD_GNU && (__FMA__ || __aarch64__) && __clang_major__ >= 17
    return __builtin_elementwise_fma(a, b, c);
#elif SIMD_AVX512
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif SIMD_GNU && __FMA__ && LANES == 16
    typedef float half_vec __attribute__((vector_size(32)));
    union { vec whole; half_vec halves[2]; } x = {a}, y = {b}, sum = {c};
    sum.halves[0] = __builtin_ia32_vfmaddps256(x.halves[0], y.halves[0], sum.halves[0]);
    sum.halves[1] = __builtin_ia32_vfmaddps256(x.halves[1], y.halves[1], sum.halves[1]);
    return sum.whole;
#elif SIMD_GNU && __FMA__ && LANES == 8
    return __builtin_ia32_vfmaddps256(a, b, c);
#elif SIMD_GNU && __FMA__
    return __builtin_ia32_vfmaddps(a, b, c);
#elif SIMD_NEON && !defined(__clang__)
    return __builtin_aarch64_fmav4sf(a, b, c);
#elif SIMD_GNU && __aarch64__
    LANEWISE(vec, __builtin_fmaf(LANE(a), LANE(b), LANE(c)));
#elif LANES == 1 && defined(__GNUC__) && (defined(__ARM_FEATURE_FMA) || defined(__FMA__))
    LANEWISE(vec, __builtin_fmaf(LANE(a), LANE(b), LANE(c)));
#else
    return vec_add(vec_multiply(a, b), c);
#endif
}

/* vec_at_least and vec_at_most bound x, and let a NaN in x through. */
#if SIMD_AVX512 || SIMD_AVX2
INLINE vec vec_at_least(vec x, vec low) { __asm__("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(low)); return x; }
INLINE vec vec_at_most(vec x, vec high) { __asm__("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(high)); return x; }
INLINE vec vec_sqrt(vec x) { __asm__("vsqrtps %1, %0" : "=v"(x) : "v"(x)); return x; }
#elif SIMD_WASM
INLINE vec vec_at_least(vec x, vec low) { return (vec)wasm_f32x4_pmax((v128_t)x, (v128_t)low); }
INLINE vec vec_at_most(vec x, vec high) { return (vec)wasm_f32x4_pmin((v128_t)x, (v128_t)high); }
INLINE vec vec_sqrt(vec x) { return (vec)wasm_f32x4_sqrt((v128_t)x); }
#else
INLINE vec vec_at_least(vec x, vec low) { return vec_select(vec_less(x, low), low, x); }
INLINE vec vec_at_most(vec x, vec high) { return vec_select(vec_less(high, x), high, x); }
#if SIMD_NEON
INLINE vec vec_sqrt(vec x) { __asm__("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x)); return x; }
#else
INLINE vec vec_sqrt(vec x) { LANEWISE(vec, sqrtf(LANE(x))); }
#endif
#endif

/* AVX-512 can apply an operation to some lanes only, which saves selecting afterwards. */
#if SIMD_AVX512
enum { NOT_LESS = 5, ORDERED = 7 };
#define lanes_where(a, relation, b) __builtin_ia32_cmpps512_mask(a, b, relation, -1, 4)
#define UNLESS_NAN(a, instruction, b) \
    __asm__(instruction " %1, %0, %0%{%2%}" : "+v"(a) : "v"(b), "Yk"(lanes_where(a, ORDERED, a))); \
    return a
INLINE vec vec_maximum(vec a, vec b) { UNLESS_NAN(a, "vmaxps", b); }
INLINE vec vec_minimum(vec a, vec b) { UNLESS_NAN(a, "vminps", b); }
#else
/* A lane of all ones is a NaN. */
INLINE vec unless_nan(vec a, vec x) { return vec_from_bits(ivec_or(vec_not_equal(a, a), bits_of(x))); }
INLINE vec vec_maximum(vec a, vec b) { return unless_nan(a, vec_at_least(b, a)); }
INLINE vec vec_minimum(vec a, vec b) { return unless_nan(a, vec_at_most(b, a)); }
#endif

/* Memory. These touch only the first `live` lanes' elements, and load zeros into the rest. */

INLINE vec vec_gather(const float *from, isize step, int live) { LANEWISE(vec, lane < live ? from[lane * step] : 0); }
INLINE void vec_scatter(float *to, isize step, int live, vec x) { EACH_LANE if (lane < live) to[lane * step] = LANE(x); }

INLINE vec vec_load_first(const float *from, int live)
{
#if SIMD_AVX512
    return __builtin_ia32_loadups512_mask(from, vec_splat(0), (uint16_t)((1u << live) - 1));
#elif SIMD_AVX2
    return __builtin_ia32_maskloadps256((const vec *)(const void *)from, first_lanes(live));
#else
    return vec_gather(from, 1, live);
#endif
}

INLINE void vec_store_first(float *to, int live, vec x)
{
#if SIMD_AVX512
    __builtin_ia32_storeups512_mask(to, x, (uint16_t)((1u << live) - 1));
#else
    vec_scatter(to, 1, live, x);
#endif
}

INLINE ivec ivec_gather(const void *from, isize step, int live)
{
    ivec x = ivec_splat(0);
    if (step == 1) memcpy(&x, from, 4 * (size_t)live);
    else EACH_LANE if (lane < live) LANE(x) = ((const int32_t *)from)[lane * step];
    return x;
}

INLINE void ivec_scatter(void *to, isize step, int live, ivec x)
{
    if (step == 1) memcpy(to, &x, 4 * (size_t)live);
    else EACH_LANE if (lane < live) ((int32_t *)to)[lane * step] = LANE(x);
}

/* In memory, a bool is a byte. */
#if SIMD_GNU
typedef uint8_t byte_vec __attribute__((vector_size(LANES), aligned(1), may_alias));
#endif

INLINE ivec mask_gather(const uint8_t *from, isize step, int live)
{
#if SIMD_AVX512 || SIMD_AVX2
    if (step == 1 && live == LANES) {
        ivec wide;
        __asm__("vpmovzxbd %1, %0" : "=v"(wide) : "m"(*(const byte_vec *)from));
        return ivec_less(ivec_splat(0), wide);
    }
#endif
    LANEWISE(ivec, lane < live && from[lane * step] ? -1 : 0);
}

INLINE void mask_scatter(uint8_t *to, isize step, int live, ivec mask)
{
#if SIMD_GNU
    if (step == 1 && live == LANES) {
        *(byte_vec *)to = __builtin_convertvector(mask & 1, byte_vec);
        return;
    }
#endif
    EACH_LANE if (lane < live) to[lane * step] = LANE(mask) != 0;
}

/* Across lanes. */

#if LANES == 1
INLINE float lanes_sum(vec x) { return x.lanes[0]; }
#define lanes_max lanes_sum
#define lanes_min lanes_sum
INLINE void transpose_block(float *to, isize to_stride, const float *from, isize from_stride) { *to = *from, (void)to_stride, (void)from_stride; }

/* As below, for a core that has no doubles. The error of n terms then grows as that of n / 256 does. */
typedef struct { float lanes[1]; } wide_vec;
INLINE void wide_add(wide_vec *total, float x) { total->lanes[0] += x; }
INLINE float wide_total(const wide_vec *total, float x) { return total->lanes[0] + x; }
#else
/* Zips stay within each four lanes, since a shuffle that leaves them costs several with AVX2. */
#define ZIP_LOW(lane) ((lane) / 4 * 4 + (lane) % 4 / 2 + (lane) % 2 * LANES)
#define ZIP_HIGH(lane) (ZIP_LOW(lane) + 2)
INLINE vec vec_zip_low(vec a, vec b) { SHUFFLE(a, b, ZIP_LOW); }
INLINE vec vec_zip_high(vec a, vec b) { SHUFFLE(a, b, ZIP_HIGH); }

/* Every other four lanes of a and then of b. */
#define EVEN_FOURS(lane) ((lane) / 4 * 8 + (lane) % 4)
#define ODD_FOURS(lane) (EVEN_FOURS(lane) + 4)
INLINE vec vec_even_fours(vec a, vec b) { SHUFFLE(a, b, EVEN_FOURS); }
INLINE vec vec_odd_fours(vec a, vec b) { SHUFFLE(a, b, ODD_FOURS); }

#define SWAP_1(lane) ((lane) ^ 1)
#define SWAP_2(lane) ((lane) ^ 2)
#define SWAP_4(lane) (((lane) ^ 4) % LANES)
#define SWAP_8(lane) (((lane) ^ 8) % LANES)
INLINE vec vec_swap1(vec x) { SHUFFLE(x, x, SWAP_1); }
INLINE vec vec_swap2(vec x) { SHUFFLE(x, x, SWAP_2); }
INLINE vec vec_swap4(vec x) { SHUFFLE(x, x, SWAP_4); }
INLINE vec vec_swap8(vec x) { SHUFFLE(x, x, SWAP_8); }

#define DEFINE_FOLD(name, combine)                   \
    INLINE float name(vec x)                         \
    {                                                \
        const int lane = 0;                          \
        if (LANES > 8) x = combine(x, vec_swap8(x)); \
        if (LANES > 4) x = combine(x, vec_swap4(x)); \
        x = combine(x, vec_swap2(x));                \
        x = combine(x, vec_swap1(x));                \
        return LANE(x);                              \
    }
DEFINE_FOLD(lanes_sum, vec_add)
DEFINE_FOLD(lanes_max, vec_maximum)
DEFINE_FOLD(lanes_min, vec_minimum)

/* A long sum moves its partial sums into doubles every so often, so that its error does not grow with its length. */
typedef struct { double lanes[LANES]; } wide_vec;

INLINE void wide_add(wide_vec *total, vec x) { EACH_LANE total->lanes[lane] += (double)LANE(x); }
INLINE vec wide_total(const wide_vec *total, vec x) { LANEWISE(vec, (float)(total->lanes[lane] + (double)LANE(x))); }

/* Transposes LANES × LANES floats: first inside each square of 4 × 4, and then the squares. */
HELPER NOINLINE void transpose_block(float *to, isize to_stride, const float *from, isize from_stride)
{
    vec a[LANES], b[LANES];
#define LOAD_ROW(row) a[row] = vec_load(from + (row) * from_stride)
#define ZIPPED(row) a[(row) / 4 * 4 + (row) % 4 / 2], a[(row) / 4 * 4 + (row) % 4 / 2 + 2]
#define ZIP_ROWS(row) b[row] = ((row) % 2 ? vec_zip_high(ZIPPED(row)) : vec_zip_low(ZIPPED(row)))
#define DEALT(row) a[EVEN_FOURS(row) % LANES], a[ODD_FOURS(row) % LANES]
#define DEAL_ROWS(row) b[row] = (2 * (row) < LANES ? vec_even_fours(DEALT(row)) : vec_odd_fours(DEALT(row)))
#define KEEP_ROW(row) a[row] = b[row]
#define STORE_ROW(row) vec_store(to + (row) * to_stride, a[row])
    ALL_LANES(LOAD_ROW);
    for (int done = 1; done < 4; done *= 2) ALL_LANES(ZIP_ROWS), ALL_LANES(KEEP_ROW);
    for (int done = 4; done < LANES; done *= 2) ALL_LANES(DEAL_ROWS), ALL_LANES(KEEP_ROW);
    ALL_LANES(STORE_ROW);
}
#endif

INLINE int any_lane(ivec mask)
{
#if SIMD_AVX2
    return __builtin_ia32_movmskps256((vec)mask) != 0;
#else
    return lanes_sum(vec_from_int(mask)) != 0;
#endif
}

#endif
