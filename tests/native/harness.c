/* Runs a generated program on the runtime, with no Python in the process, so that sanitizers see everything.
 * It reads the stored tensors and the inputs, and writes the first call's outputs. Then several threads call the
 * program, and assign its tensors, until the context closes under them. */
#include "basalt_runtime.c"

#include <assert.h>
#include <stdio.h>

#include "model.h" /* the sizes, which the test writes */

enum { CALLERS = 3, POOL_THREADS = 3 };

int basalt_run(struct executor *, void *const *, void *const *, const int64_t *, void *);
int basalt_prepare(struct executor *, void *const *, void *const *, const int64_t *, void *);

static struct context *context;
static struct extent *extent;
static struct buffer *buffers[SLOTS];
static void *values[SLOTS], *arrays[ARRAYS + 1];
static int calls;

/* Each block has exactly its size, so that a read past the end is caught. */
static void *read_block(size_t bytes)
{
    void *block = malloc(bytes);
    const size_t got = fread(block, 1, bytes, stdin);
    assert(got == bytes);
    return block;
}

/* After the arrays come the limits of the sizes that depend on data, which a call overwrites with those it finds. */
static int call_with(void **given)
{
    int64_t found[sizeof limits / sizeof *limits];
    given[ARRAYS] = memcpy(found, limits, sizeof limits);
    return basalt_call(extent, given);
}

static void *keep_calling(void *assigns)
{
    void *own[ARRAYS + 1];
    int status = 0;
    for (int index = 0; index < ARRAYS; index++) own[index] = index < INPUTS ? arrays[index] : malloc(array_bytes[index]);
    while (!status) {
        status = call_with(own);
        if (!status && assigns) status = basalt_buffers_copy(context, buffers, values, SLOTS, 1);
        __atomic_fetch_add(&calls, 1, __ATOMIC_RELAXED);
    }
    assert(status == CONTEXT_CLOSED);
    for (int index = INPUTS; index < ARRAYS; index++) free(own[index]);
    return NULL;
}

int main(void)
{
    struct slot slots[SLOTS];
    pthread_t callers[CALLERS];
    int status = 0;
    context = basalt_context_new(INT64_MAX);
    for (int index = 0; index < SLOTS; index++) {
        status |= basalt_buffer_new(context, stored[index].bytes, &buffers[index]);
        slots[index] = (struct slot){buffers[index], 0, NULL, stored[index].written, stored[index].source, NULL, 0};
        values[index] = read_block(stored[index].bytes);
    }
    status |= basalt_buffers_copy(context, buffers, values, SLOTS, 1);
    for (int index = 0; index < ARRAYS; index++)
        arrays[index] = index < INPUTS ? read_block(array_bytes[index]) : malloc(array_bytes[index]);
    extent = malloc(sizeof *extent + sizeof dims);
    extent->binding = basalt_binding_new(context, basalt_run, PREPARE, PREPARE_BYTES, slots, SLOTS, POOL_THREADS);
    extent->workspace_bytes = WORKSPACE_BYTES;
    memcpy(extent->dims, dims, sizeof dims);
    status |= call_with(arrays);
    for (int index = INPUTS; index < ARRAYS; index++) fwrite(arrays[index], 1, array_bytes[index], stdout);

    for (int index = 0; index < CALLERS; index++) pthread_create(&callers[index], NULL, keep_calling, index ? NULL : &calls);
    while (__atomic_load_n(&calls, __ATOMIC_RELAXED) < CALLS) nanosleep(&(struct timespec){0, 1000000}, NULL);
    basalt_context_close(context);
    for (int index = 0; index < CALLERS; index++) pthread_join(callers[index], NULL);

    assert(basalt_context_usage(context).live_bytes == 0);
    basalt_context_release(context);
    basalt_binding_release(extent->binding);
    for (int index = 0; index < SLOTS; index++) basalt_buffer_release(buffers[index]), free(values[index]);
    for (int index = 0; index < ARRAYS; index++) free(arrays[index]);
    free(extent);
    assert(!contexts);
    return status;
}
