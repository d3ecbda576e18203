/* The contract between a contraction kernel and its tiles.
 *
 * tile_RxC(sums, rows, right, depth) adds up, for r < R and c < C, the products rows[r][i] * right[j + c] at each step
 * of the depth, and writes the total to sums[r * depth->sums_stride + c]. It reads all R pointers and C columns. */
#ifndef BASALT_TILE_H
#define BASALT_TILE_H

#include "basalt_base.h"

/* The steps are `runs` runs of `length`. At step s of run n, i is left_start + n * left_run + s * left_step. */
struct depth {
    isize runs, length;
    isize left_start, left_run, left_step;
    isize right_start, right_run, right_step;
    isize sums_stride;
    int add; /* to what is in the sums; each call starts from zero, so a long sum is a blocked one */
};

#endif
