/* Adapts an exported classifier to a new sensor, by training its last layer. All of its memory is static. */
#include "gestures.h"

#include <stdio.h>

enum { BATCH = GESTURES_MAX_BATCH, FEATURES = GESTURES_PREDICT_IN_READINGS_COUNT / BATCH, BATCHES = 16, EPOCHS = 30 };

struct batch {
    float readings[BATCH][FEATURES];
    int64_t labels[BATCH];
};

static struct batch taught[BATCHES], unseen[BATCHES];
static uint64_t state[GESTURES_STATE_BYTES / 8];         /* the last layer, and the optimizer */
static uint64_t workspace[GESTURES_WORKSPACE_BYTES / 8]; /* needed only during a call */

static int report(const char *when)
{
    int right = 0;
    for (int index = 0; index < BATCHES; index++) {
        int64_t guesses[BATCH];
        const int status = gestures_predict(gestures_weights, state, workspace, BATCH, *unseen[index].readings, guesses);
        if (status) return status;
        for (int row = 0; row < BATCH; row++) right += guesses[row] == unseen[index].labels[row];
    }
    printf("accuracy %s fine-tuning in C: %.3f\n", when, (double)right / (BATCHES * BATCH));
    return 0;
}

static int fine_tune(void)
{
    int status = 0;
    for (int step = 0; step < EPOCHS * BATCHES && !status; step++) {
        const struct batch *batch = &taught[step % BATCHES];
        float loss;
        status = gestures_set_learning_rate(state, 0.05f * (1 - (float)step / (EPOCHS * BATCHES)));
        if (!status) status = gestures_train(gestures_weights, state, workspace, BATCH, *batch->readings, batch->labels, &loss);
    }
    return status;
}

int main(void)
{
    FILE *file = fopen("recordings.bin", "rb");
    if (!file || fread(taught, sizeof taught, 1, file) != 1 || fread(unseen, sizeof unseen, 1, file) != 1) {
        fputs("cannot read recordings.bin\n", stderr);
        return 1;
    }
    fclose(file);

    if (gestures_state_init(gestures_weights, state) || report("before") || fine_tune() || report("after")) {
        fputs("a call of the model failed\n", stderr);
        return 1;
    }

    file = gestures_state_seal(state) ? NULL : fopen("state.bin", "wb");
    if (!file || fwrite(state, sizeof state, 1, file) != 1 || fclose(file)) {
        fputs("cannot write state.bin\n", stderr);
        return 1;
    }
    return 0;
}
