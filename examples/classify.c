/* The C side of demo.py. It reads images, as float32 values, from standard input, and prints the class of each.
 * Its argument is the file of weights, unless it is built with EMBEDDED_WEIGHTS. */
#include <stdio.h>

#include "classifier.h"

static uint64_t workspace[CLASSIFIER_WORKSPACE_BYTES / 8 + 1];

static const void *find_weights(const char *path) {
#ifdef EMBEDDED_WEIGHTS
    (void)path;
    return classifier_weights;
#else
    static uint64_t weights[CLASSIFIER_WEIGHTS_BYTES / 8];
    FILE *file = path ? fopen(path, "rb") : NULL;
    if (!file) return NULL;
    size_t bytes = fread(weights, 1, sizeof weights, file);
    fclose(file);
    return classifier_check_weights(weights, bytes) == CLASSIFIER_STATUS_OK ? weights : NULL;
#endif
}

int main(int argc, char **argv) {
    float image[CLASSIFIER_RUN_IN_IMAGES_COUNT];
    const void *weights = find_weights(argc > 1 ? argv[1] : NULL);
    if (!weights) {
        fputs("give the path of this model's classifier_weights.bin\n", stderr);
        return 1;
    }
    while (fread(image, sizeof image, 1, stdin) == 1) {
        int64_t label;
        int status = classifier_run(weights, NULL, workspace, 1, image, &label);
        if (status != CLASSIFIER_STATUS_OK) {
            fprintf(stderr, "the model failed with status %d\n", status);
            return 1;
        }
        printf("%d\n", (int)label);
    }
    return 0;
}
