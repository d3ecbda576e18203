/* What attention does between the calls of its microkernel.
 *
 * Scores lie transposed, as [keys, queries]. Each lane is then one query, so a softmax never works across lanes, and
 * the keys and values are left operands, which are read where they lie. A panel is PANEL queries. */
#ifndef BASALT_ATTENTION_H
#define BASALT_ATTENTION_H

#include "basalt_math.h"
#include "basalt_microkernel.h"

#define PANEL (2 * LANES)
#define LOWEST_SCORE (-3.40282347e38f) /* where a running maximum starts, so that subtracting it from -inf is no NaN */
#define HIDDEN_SCORE (-9e29f) /* the most that a score may be under a bias that hides it; see `survey` */

struct matrix { const float *at; isize row, column; };

/* Some queries of one panel, by some keys. */
struct patch { isize query, queries, key, keys; };

/* A head's scores become `mask ? score : fill`, plus `bias`. Either may be NULL. Both are [queries, keys]. */
struct masks {
    const uint8_t *mask;
    isize mask_row, mask_column;
    float fill;
    struct matrix bias;
};

/* `position` is that of the head's first weight among those of all heads. */
struct dropout { uint64_t key; isize position, keys; float rate, boost; };

INLINE int lanes_left(isize count) { return (int)size_min(count, LANES); }
INLINE struct matrix from_row(struct matrix x, isize row) { x.at += row * x.row; return x; }

INLINE vec load_from(struct matrix x, isize row, isize column, int live)
{
    const float *from = x.at + row * x.row + column * x.column;
    return x.column != 1 ? vec_gather(from, x.column, live) : live == LANES ? vec_load(from) : vec_load_first(from, live);
}

INLINE void store_live(float *to, int live, vec x)
{
    if (live == LANES) vec_store(to, x);
    else vec_store_first(to, live, x);
}

/* e^x for x <= 0, as 2^n * 2^r. At the lower bound 2^n has an exponent field of 0, and so is 0. Each step waits for the
 * last, and a core cannot look far enough ahead to overlap several vectors by itself, so four go through side by side. */
#define EACH_OF_FOUR UNROLLED for (int n = 0; n < 4; n++)
INLINE void decay(vec *x)
{
    vec scale[4], power[4];
    EACH_OF_FOUR x[n] = vec_at_least(x[n], vec_splat(-88));
    EACH_OF_FOUR scale[n] = horner(x[n], vec_splat(1.44269504f), ROUNDER + 127);
    EACH_OF_FOUR x[n] = vec_fma(x[n], vec_splat(1.44269504f), vec_subtract(vec_splat(ROUNDER + 127), scale[n]));
    EACH_OF_FOUR power[n] = vec_splat(POWER_OF_TWO[0]);
    UNROLLED for (int term = 1; term < 7; term++) EACH_OF_FOUR power[n] = horner(power[n], x[n], POWER_OF_TWO[term]);
    EACH_OF_FOUR x[n] = vec_multiply(power[n], vec_from_bits(ivec_shift_left(bits_of(scale[n]), 23)));
}

/* Moving between rows and panels. */

/* Up to PANEL rows, times `scale`, as the columns of a panel. Zeros pad both sides to whole vectors. */
HELPER NOINLINE void rows_to_panel(float *panel, struct matrix x, isize rows, isize columns, float scale)
{
    float square[LANES * LANES] ALIGNED;
    for (isize r = 0; r < PANEL; r += LANES) {
        for (isize c = 0; c < columns; c += LANES) {
            EACH_LANE vec_store(square + lane * LANES, r + lane < rows ? vec_times(load_from(x, r + lane, c, lanes_left(columns - c)), scale) : vec_splat(0));
            transpose_block(panel + c * PANEL + r, PANEL, square, LANES);
        }
    }
}

/* And back, each row times its factor. A factor of 0 gives zeros, even from NaN. */
HELPER NOINLINE void panel_to_rows(float *to, isize stride, const float *panel, isize rows, isize columns, const float *factors)
{
    float square[LANES * LANES] ALIGNED;
    for (isize r = 0; r < rows; r += LANES) {
        for (isize c = 0; c < columns; c += LANES) {
            transpose_block(square, LANES, panel + c * PANEL + r, PANEL);
            for (isize row = r; row < size_min(r + LANES, rows); row++) {
                const vec x = factors[row] == 0 ? vec_splat(0) : vec_times(vec_load(square + (row - r) * LANES), factors[row]);
                store_live(to + row * stride + c, lanes_left(columns - c), x);
            }
        }
    }
}

/* One row times `scale`, padded with zeros to `width`. */
INLINE void scale_row(float *to, isize width, struct matrix x, isize row, isize columns, float scale)
{
    for (isize c = 0; c < width; c += LANES) vec_store(to + c, c < columns ? vec_times(load_from(x, row, c, lanes_left(columns - c)), scale) : vec_splat(0));
}

INLINE void add_rows(float *to, isize stride, const float *from, isize from_stride, isize rows, isize columns)
{
    for (; rows > 0; rows--, to += stride, from += from_stride) {
        for (isize c = 0; c < columns; c += LANES) {
            const int live = lanes_left(columns - c);
            store_live(to + c, live, vec_add(load_from((struct matrix){to, 0, 1}, 0, c, live), vec_load(from + c)));
        }
    }
}

INLINE float dot_rows(struct matrix a, isize a_row, struct matrix b, isize b_row, isize columns)
{
    vec sum = vec_splat(0);
    UNROLLED for (isize c = 0; c < columns; c += LANES) sum = vec_fma(load_from(a, a_row, c, lanes_left(columns - c)), load_from(b, b_row, c, lanes_left(columns - c)), sum);
    return lanes_sum(sum);
}

/* Masks. */

enum { SKIPPED = 1, MASKED = 2, BIASED = 4 };

/* Whether scores up to `ceiling` would all have a weight of zero, given their queries' largest so far. */
INLINE int negligible(float ceiling, const float *peaks, isize queries)
{
    int all = 1;
    for (isize r = 0; r < queries; r++) all &= ceiling - peaks[r] < -88;
    return all;
}

/* What a patch needs. It is skipped if its weights must be zero, given its queries' largest scores so far. So a bias
 * hides keys if it is -inf, or so far below zero that no score (under 1e29) could make up for it. */
HELPER NOINLINE int survey(const struct masks *masks, struct patch patch, const float *peaks)
{
    const vec one = vec_splat(1), zero = vec_splat(0);
    ivec seen = ivec_splat(masks->mask ? 0 : -1), hidden = ivec_splat(0), biased = ivec_splat(0);
    vec most = masks->bias.at ? vec_splat(-INFINITY) : zero;
    for (isize key = patch.key; key < patch.key + patch.keys; key += LANES) {
        const int live = lanes_left(patch.key + patch.keys - key);
        for (isize r = 0; masks->mask && r < (masks->mask_row ? patch.queries : 1); r++) {
            const ivec x = mask_gather(masks->mask + (patch.query + r) * masks->mask_row + key * masks->mask_column, masks->mask_column, live);
            seen = ivec_or(seen, x), hidden = ivec_or(hidden, ivec_xor(x, first_lanes(live)));
        }
        for (isize r = 0; masks->bias.at && r < (masks->bias.row ? patch.queries : 1); r++) {
            const vec x = load_from(masks->bias, patch.query + r, key, live);
            most = vec_maximum(most, vec_select(first_lanes(live), x, most)), biased = ivec_or(biased, vec_not_equal(x, zero));
        }
    }
    const float bias = lanes_max(most), score = bias < -1e30f ? 1e29f : INFINITY;
    const float ceiling = (lanes_sum(vec_select(seen, one, zero)) > 0 ? score : masks->fill) + bias;
    return negligible(ceiling, peaks, patch.queries) ? SKIPPED : MASKED * (lanes_sum(vec_select(hidden, one, zero)) > 0) | BIASED * (lanes_sum(vec_select(biased, one, zero)) > 0);
}

/* The largest of some queries' counts of keys. */
INLINE isize most_shown(struct matrix shown, isize queries)
{
    float most = 0;
    for (isize r = 0; r < queries; r++) most = shown.at[r * shown.row] > most ? shown.at[r * shown.row] : most;
    return (isize)most;
}

/* Puts `fill` in the scores that the mask hides; or with BIASED, adds the bias. */
HELPER NOINLINE void apply_mask(float *scores, isize stride, const struct masks *masks, struct patch patch, int which, float fill)
{
    float rows[LANES * LANES] ALIGNED, columns[LANES * LANES] ALIGNED;
    const int varies = (which == BIASED ? masks->bias.row : masks->mask_row) != 0;
    for (isize j = 0; j < patch.keys; j += LANES) {
        const int live = lanes_left(patch.keys - j);
        for (isize r = 0; r < patch.queries; r += LANES) {
            for (isize line = 0; line < (varies ? LANES : 1); line++) {
                const isize query = patch.query + size_min(r + line, patch.queries - 1), key = patch.key + j;
                if (which == BIASED) vec_store(rows + line * LANES, load_from(masks->bias, query, key, live));
                else vec_store(rows + line * LANES, vec_select(mask_gather(masks->mask + query * masks->mask_row + key * masks->mask_column, masks->mask_column, live), vec_splat(1), vec_splat(0)));
            }
            if (varies) transpose_block(columns, LANES, rows, LANES);
            for (isize line = 0; line < live; line++) {
                float *at = scores + (j + line) * stride + r;
                const vec x = varies ? vec_load(columns + line * LANES) : vec_splat(rows[line]);
                vec_store(at, which == BIASED ? vec_add(vec_load(at), x) : vec_select(vec_equal(x, vec_splat(0)), vec_splat(fill), vec_load(at)));
            }
        }
    }
}

/* Hides from query i the keys after i + offset. */
INLINE void apply_causal_mask(float *scores, isize stride, struct patch patch, isize offset)
{
    const isize diagonal = patch.query + offset - patch.key;
    for (isize j = size_max(diagonal + 1, 0); j < patch.keys; j++) {
        for (isize r = 0; r < PANEL; r += LANES) {
            float *at = scores + j * stride + r;
            vec_store(at, vec_select(first_lanes((int)(j - diagonal - r)), vec_splat(-INFINITY), vec_load(at)));
        }
    }
}

/* What dropout multiplies the weights by, for key j and the queries from r; these are the draws of ops/random.py. */
INLINE vec dropout_factors(const struct dropout *dropout, struct patch patch, isize j, isize r)
{
    const ivec positions = ivec_ramp(dropout->position + (patch.query + r) * dropout->keys + patch.key + j, dropout->keys);
    const vec draws = vec_hash_uniform(positions, ivec_splat((int32_t)(uint32_t)dropout->key), ivec_splat((int32_t)(uint32_t)(dropout->key >> 32)));
    return vec_select(vec_below(draws, dropout->rate), vec_splat(0), vec_splat(dropout->boost));
}

/* The softmax. */

/* Turns a patch's scores into exponentials relative to each query's largest score so far, and rescales to that the
 * totals and the `sums` of earlier patches, which have so many `rows`. */
INLINE void exponentiate(float *scores, struct patch patch, float *peaks, float *totals, float *sums, isize rows, const struct dropout *dropout)
{
    for (isize r = 0; r < patch.queries; r += LANES) {
        const vec before = vec_load(peaks + r);
        vec x[4] = {before, before, before, before}, total = vec_splat(0);
        for (isize j = patch.keys; j % 4; j++) vec_store(scores + j * PANEL + r, vec_splat(-INFINITY));
        for (isize j = 0; j < patch.keys; j += 4) EACH_OF_FOUR x[n] = vec_at_least(x[n], vec_load(scores + (j + n) * PANEL + r));
        const vec peak = vec_at_least(vec_at_least(x[0], x[1]), vec_at_least(x[2], x[3]));
        for (isize j = 0; j < patch.keys; j += 4) {
            EACH_OF_FOUR x[n] = vec_subtract(vec_load(scores + (j + n) * PANEL + r), peak);
            decay(x);
            total = vec_add(total, vec_add(vec_add(x[0], x[1]), vec_add(x[2], x[3])));
            EACH_OF_FOUR vec_store(scores + (j + n) * PANEL + r, dropout ? vec_multiply(x[n], dropout_factors(dropout, patch, j + n, r)) : x[n]);
        }
        const vec shrink = vec_exp(vec_subtract(before, peak));
        vec_store(peaks + r, peak);
        vec_store(totals + r, vec_fma(vec_load(totals + r), shrink, total));
        if (lanes_min(shrink) == 1) continue;
        UNROLLED for (isize row = 0; row < rows; row++) vec_store(sums + row * PANEL + r, vec_multiply(vec_load(sums + row * PANEL + r), shrink));
    }
}

/* Turns scores into exponentials again, and the gradient of the weights into that of the scores:
 * slope = exponential * (gradient - mean), where the mean is weighted. The caller has divided both by the total. */
INLINE void differentiate(float *scores, float *slopes, isize stride, struct patch patch, const float *peaks, const float *means, const struct dropout *dropout)
{
    for (isize j = 0; j < patch.keys; j += 2) { /* tiles have filled an even number of rows */
        vec x[4];
#define AT(n) ((j + (n) / 2) * stride + (n) % 2 * LANES)
        EACH_OF_FOUR x[n] = vec_at_most(vec_subtract(vec_load(scores + AT(n)), vec_load(peaks + n % 2 * LANES)), vec_splat(0));
        decay(x);
        EACH_OF_FOUR {
            const vec kept = dropout ? dropout_factors(dropout, patch, j + n / 2, n % 2 * LANES) : vec_splat(1);
            vec_store(scores + AT(n), vec_multiply(x[n], kept));
            vec_store(slopes + AT(n), vec_multiply(x[n], vec_subtract(vec_multiply(vec_load(slopes + AT(n)), kept), vec_load(means + n % 2 * LANES))));
        }
#undef AT
    }
}

/* A few queries, as in decoding, would leave a tile's lanes idle. These two products go along the rows instead. */

INLINE void score_few(float *scores, struct matrix q, struct matrix k, struct patch patch, isize depth, float scale)
{
    for (isize j = 0; j < patch.keys; j++) {
        for (isize r = 0; r < PANEL; r += LANES) vec_store(scores + j * PANEL + r, vec_splat(0));
        for (isize r = 0; r < patch.queries; r++) scores[j * PANEL + r] = scale * dot_rows(q, patch.query + r, k, patch.key + j, depth);
    }
}

INLINE void gather_few(float *sums, const float *weights, struct matrix v, struct patch patch, isize width)
{
    for (isize r = 0; r < patch.queries; r++) {
        for (isize c = 0; c < width; c += 4 * LANES) {
            vec totals[4] = {vec_splat(0), vec_splat(0), vec_splat(0), vec_splat(0)};
            float spread[4 * LANES];
            for (isize j = 0; j < patch.keys; j++) {
                UNROLLED for (isize part = 0; part < 4; part++) {
                    const isize at = c + part * LANES;
                    if (at < width) totals[part] = vec_fma(vec_splat(weights[j * PANEL + r]), load_from(v, patch.key + j, at, lanes_left(width - at)), totals[part]);
                }
            }
            memcpy(spread, totals, sizeof spread);
            for (isize at = c; at < size_min(c + 4 * LANES, width); at++) sums[at * PANEL + r] += spread[at - c];
        }
    }
}

#endif
