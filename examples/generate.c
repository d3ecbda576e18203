/* The C side of generate.py. It reads a prompt, given as token ids, and prints what the model writes after it. */
#include "text_models.h"

enum { FIRST_ID = 4 }; /* among the arguments */

static float logits[MODEL_CHOOSE_IN_LOGITS_COUNT];

static void read_tokens(const int64_t *ids, int64_t count) {
    check(model_read(&pool, weights, state, workspace, count, ids, logits), "a token is unknown, or the cache is full");
}

int main(int argc, char **argv) {
    if (argc <= FIRST_ID) fail("usage", "generate TEMPERATURE SEED MOST_TOKENS ID...");
    const float temperature = strtof(argv[1], NULL);
    srand((unsigned)atol(argv[2]));
    start_model();

    for (int at = FIRST_ID; at < argc;) {
        int64_t ids[MODEL_MAX_TOKENS], count = 0;
        while (at < argc && count < MODEL_MAX_TOKENS) ids[count++] = atol(argv[at++]);
        read_tokens(ids, count);
    }
    for (long left = atol(argv[3]); left > 0; left--) {
        const float chance = (float)rand() / (float)RAND_MAX;
        int64_t token;
        uint8_t ended;
        check(model_choose(&pool, weights, state, workspace, logits, &temperature, &chance, &token, &ended), "sampling");
        if (ended) break;
        print_token(token);
        if (left > 1) read_tokens(&token, 1);
    }
    putchar('\n');
    model_pool_stop(&pool);
    return 0;
}
