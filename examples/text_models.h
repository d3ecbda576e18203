/* What generate.c and transcribe.c share. Each runs in the folder of an export called `model`. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static _Alignas(MODEL_ALIGNMENT) char state[MODEL_STATE_BYTES], workspace[MODEL_WORKSPACE_BYTES];
static const void *weights;
static const char *vocabulary; /* where each token starts in this table, and where the last ends; then their UTF-8 */
static model_pool pool;

static _Noreturn void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static void check(int status, const char *what) {
    if (status == MODEL_STATUS_OK) return;
    fprintf(stderr, "%s: status %d\n", what, status);
    exit(1);
}

static void *read_file(const char *path, size_t *bytes) {
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END)) fail(path, "cannot be opened");
    *bytes = (size_t)ftell(file);
    rewind(file);
    void *data = aligned_alloc(MODEL_ALIGNMENT, (*bytes / MODEL_ALIGNMENT + 1) * MODEL_ALIGNMENT);
    if (!data || fread(data, 1, *bytes, file) != *bytes) fail(path, "cannot be read");
    fclose(file);
    return data;
}

static void start_model(void) {
    size_t bytes;
    vocabulary = read_file("vocabulary.bin", &bytes);
#ifdef EMBEDDED_WEIGHTS
    weights = model_weights;
#else
    weights = read_file("model_weights.bin", &bytes);
    check(model_check_weights(weights, bytes), "model_weights.bin is damaged, or another model's");
#endif
    check(model_state_init(weights, state), "the state cannot be set up");
    check(model_pool_start(&pool), "the threads cannot start");
}

static void print_token(int64_t token) {
    const uint32_t *starts = (const uint32_t *)vocabulary;
    fwrite(vocabulary + starts[token], 1, starts[token + 1] - starts[token], stdout);
    fflush(stdout);
}
