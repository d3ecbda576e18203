/* Contexts and their buffers: every byte is counted, and freed when its context closes.
 * One mutex guards all of it. It is never held while a program runs. */
#ifndef BASALT_MEMORY_H
#define BASALT_MEMORY_H

#include "basalt_pool.h"
#include "basalt_runtime.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { CONTEXT_CLOSED = -4, OUT_OF_MEMORY = -7, MAX_THREADS = 256, HUGE_PAGE = 2 << 20 };

struct buffer {
    struct context *context;
    struct buffer *previous, *next; /* in the context's ring */
    struct buffer *next_idle;       /* among a binding's workspaces */
    void *data;
    int64_t bytes, version;
    int is_tensor, is_idle, readers, writing, waiting_writers;
};

struct team {
    struct pool pool;
    int busy;
    struct worker workers[];
};

struct context {
    struct context *next;
    struct buffer ring;
    struct usage usage;
    int64_t memory_limit, references;
    int closed, running;
    struct team *teams[MAX_THREADS + 1]; /* by number of threads; started on first use */
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct context *contexts;

static void *aligned_memory(size_t bytes)
{
    void *data;
    /* Huge pages spare a kernel that strides through a large buffer most of its TLB misses. */
    if (posix_memalign(&data, bytes >= HUGE_PAGE ? HUGE_PAGE : 64, bytes ? bytes : 1)) return NULL;
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE) madvise(data, bytes, MADV_HUGEPAGE);
#endif
    return data;
}

static void free_data(struct buffer *buffer)
{
    if (!buffer->data) return;
    free(buffer->data);
    buffer->data = NULL;
    buffer->context->usage.live_tensors -= buffer->is_tensor;
    buffer->context->usage.live_bytes -= buffer->bytes;
}

/* Whether the limit leaves room. Workspaces that no call is using are given up first, if that is what it takes. */
static int make_room(struct context *context, int64_t bytes)
{
    struct buffer *buffer = context->ring.next;
    for (; bytes > context->memory_limit - context->usage.live_bytes; buffer = buffer->next) {
        if (buffer == &context->ring) return 0;
        if (buffer->is_idle) free_data(buffer);
    }
    return 1;
}

static struct buffer *allocate(struct context *context, int64_t bytes, int is_tensor)
{
    struct usage *usage = &context->usage;
    struct buffer *buffer = make_room(context, bytes) ? calloc(1, sizeof *buffer) : NULL;
    if (!buffer || !(buffer->data = aligned_memory((size_t)bytes))) {
        free(buffer);
        return NULL;
    }
    buffer->context = context;
    buffer->bytes = bytes;
    buffer->is_tensor = is_tensor;
    buffer->previous = &context->ring;
    buffer->next = context->ring.next;
    buffer->previous->next = buffer->next->previous = buffer;
    context->references++;
    usage->live_tensors += is_tensor;
    usage->live_bytes += bytes;
    if (usage->live_bytes > usage->peak_bytes) usage->peak_bytes = usage->live_bytes;
    return buffer;
}

static void stop_teams(struct context *context)
{
    for (int threads = 0; threads <= MAX_THREADS; threads++) {
        if (context->teams[threads]) pool_stop(&context->teams[threads]->pool);
        free(context->teams[threads]);
        context->teams[threads] = NULL;
    }
}

/* A context's record outlives its buffers and bindings, in whatever order Python lets go of them. */
static void drop_reference(struct context *context)
{
    struct context **link = &contexts;
    if (--context->references) return;
    stop_teams(context);
    while (*link != context) link = &(*link)->next;
    *link = context->next;
    free(context);
}

static void discard(struct buffer *buffer)
{
    free_data(buffer);
    buffer->previous->next = buffer->next;
    buffer->next->previous = buffer->previous;
    drop_reference(buffer->context);
    free(buffer);
}

#endif
