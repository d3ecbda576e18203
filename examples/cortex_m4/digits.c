/* The board's side of microcontroller.py. It classifies the images in the host's file `images.bin`, which semihosting
 * lets it read, and prints the class of each and the instructions that it took. */
#include <stdio.h>

#include "model.h"

enum { INSTRUCTIONS_PER_TICK = 40 }; /* of the board's 25 MHz timer, under QEMU's -icount shift=0 */

static uint64_t workspace[MODEL_WORKSPACE_BYTES / 8 + 1];
static float image[MODEL_RUN_IN_IMAGE_COUNT], scores[MODEL_RUN_OUT_SCORES_COUNT];

int main(void)
{
    volatile uint32_t *const timer = (volatile uint32_t *)0x40000000u; /* control, value, reload */
    FILE *file = fopen("images.bin", "rb");
    if (!file) return 1;
    while (fread(image, sizeof image, 1, file) == 1) {
        timer[2] = timer[1] = UINT32_MAX, timer[0] = 1;
        if (model_run(model_weights, NULL, workspace, image, scores) != MODEL_STATUS_OK) return 1;
        const unsigned long ticks = UINT32_MAX - timer[1];
        int best = 0;
        for (int at = 1; at < MODEL_RUN_OUT_SCORES_COUNT; at++) best = scores[at] > scores[best] ? at : best;
        printf("%d %lu\n", best, ticks * INSTRUCTIONS_PER_TICK);
    }
    return fclose(file);
}
