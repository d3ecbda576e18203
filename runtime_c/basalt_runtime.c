/* Runs compiled programs for Python: it lends each call its buffers, a workspace and a thread pool. */
#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE

#include "basalt_memory.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

struct binding {
    struct context *context;
    routine run, prepare;
    int64_t prepare_bytes;
    int64_t prepared_version; /* the sum of the sources' versions when `prepare` last ran */
    int64_t preparing;        /* the generation of the process in which a thread is preparing, or 0 */
    struct buffer *idle;      /* workspaces */
    struct slot *slots;
    void **stored;
    int slot_count, threads;
};

static int writers;            /* calls and copies that are writing to buffers now */
static int64_t generation = 1; /* goes up in the child of a fork */

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

/* Forking. The child has only the forking thread, so it forgets the others' calls, and starts its own pools. */

static void before_fork(void)
{
    lock();
    while (writers) pthread_cond_wait(&changed, &mutex);
}

static void in_child(void)
{
    generation++;
    for (struct context *context = contexts; context; context = context->next) {
        context->running = 0;
        memset(context->teams, 0, sizeof context->teams);
        for (struct buffer *buffer = context->ring.next; buffer != &context->ring; buffer = buffer->next)
            buffer->readers = buffer->waiting_writers = 0;
    }
    pthread_cond_init(&changed, NULL);
    unlock();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, unlock, in_child); }

/* Borrowing buffers. A call takes all of its buffers at once, so two calls cannot deadlock. */

static int writes_any(const struct slot *slots, int count)
{
    for (int index = 0; index < count; index++)
        if (slots[index].written) return 1;
    return 0;
}

static int available(const struct slot *slots, int count, int writer)
{
    for (int index = 0; index < count; index++) {
        const struct buffer *buffer = slots[index].buffer;
        /* A call that only reads lets waiting writers go first, or a stream of readers would starve them. */
        if (buffer && (buffer->writing || (slots[index].written && buffer->readers) || (!writer && buffer->waiting_writers)))
            return 0;
    }
    return 1;
}

static void count_waiting(const struct slot *slots, int count, int change)
{
    for (int index = 0; index < count; index++)
        if (slots[index].written) slots[index].buffer->waiting_writers += change;
}

static int borrow(struct context *context, const struct slot *slots, int count)
{
    const int writer = writes_any(slots, count);
    while (!context->closed && !available(slots, count, writer)) {
        count_waiting(slots, count, 1);
        pthread_cond_wait(&changed, &mutex);
        count_waiting(slots, count, -1);
    }
    if (context->closed) return CONTEXT_CLOSED;
    for (int index = 0; index < count; index++) {
        if (slots[index].written) slots[index].buffer->writing = 1;
        else if (slots[index].buffer) slots[index].buffer->readers++;
    }
    writers += writer;
    context->running++;
    return 0;
}

static void give_back(struct context *context, const struct slot *slots, int count, int succeeded)
{
    for (int index = 0; index < count; index++) {
        struct buffer *buffer = slots[index].buffer;
        if (slots[index].written) buffer->writing = 0, buffer->version += succeeded;
        else if (buffer) buffer->readers--;
    }
    writers -= writes_any(slots, count);
    context->running--;
    pthread_cond_broadcast(&changed);
}

/* Contexts and buffers. */

struct context *basalt_context_new(int64_t memory_limit)
{
    struct context *context = calloc(1, sizeof *context);
    if (!context) return NULL;
    context->ring.next = context->ring.previous = &context->ring;
    context->memory_limit = memory_limit;
    context->references = 1;
    lock();
    context->next = contexts;
    contexts = context;
    unlock();
    return context;
}

void basalt_context_close(struct context *context)
{
    lock();
    context->closed = 1;
    pthread_cond_broadcast(&changed);
    while (context->running) pthread_cond_wait(&changed, &mutex);
    for (struct buffer *buffer = context->ring.next; buffer != &context->ring; buffer = buffer->next) free_data(buffer);
    stop_teams(context);
    unlock();
}

void basalt_context_release(struct context *context)
{
    lock();
    drop_reference(context);
    unlock();
}

struct usage basalt_context_usage(struct context *context)
{
    lock();
    const struct usage usage = context->usage;
    unlock();
    return usage;
}

void basalt_trim(void)
{
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

int basalt_buffer_new(struct context *context, int64_t bytes, struct buffer **result)
{
    lock();
    const int status = context->closed ? CONTEXT_CLOSED : (*result = allocate(context, bytes, 1)) ? 0 : OUT_OF_MEMORY;
    unlock();
    return status;
}

void basalt_buffer_release(struct buffer *buffer)
{
    lock();
    discard(buffer);
    unlock();
}

int64_t basalt_buffer_version(struct buffer *buffer)
{
    lock();
    const int64_t version = buffer->version;
    unlock();
    return version;
}

int basalt_buffers_copy(struct context *context, struct buffer *const *buffers, void *const *memory, int count,
                        int into_buffers)
{
    struct slot *slots = calloc((size_t)count + 1, sizeof *slots);
    if (!slots) return OUT_OF_MEMORY;
    for (int index = 0; index < count; index++) slots[index] = (struct slot){buffers[index], 0, NULL, into_buffers, 0, 0};
    lock();
    const int status = borrow(context, slots, count);
    if (!status) {
        unlock();
        for (int index = 0; index < count; index++) {
            void *inside = buffers[index]->data, *outside = memory[index];
            memcpy(into_buffers ? inside : outside, into_buffers ? outside : inside, (size_t)buffers[index]->bytes);
        }
        lock();
        give_back(context, slots, count, 1);
    }
    unlock();
    free(slots);
    return status;
}

/* Bindings and calls. */

struct binding *basalt_binding_new(struct context *context, routine run, routine prepare, int64_t prepare_bytes,
                                   const struct slot *slots, int slot_count, int threads)
{
    struct binding *binding = malloc(sizeof *binding + (sizeof *slots + sizeof(void *)) * (size_t)slot_count);
    if (!binding) return NULL;
    struct slot *own = (struct slot *)(binding + 1);
    *binding = (struct binding){context, run, prepare, prepare_bytes, -1, 0, NULL, own, (void **)(own + slot_count),
                                slot_count, threads};
    lock();
    context->references++;
    for (int index = 0; index < slot_count; index++) {
        own[index] = slots[index];
        binding->stored[index] = slots[index].buffer ? (char *)slots[index].buffer->data + slots[index].offset : slots[index].constant;
    }
    unlock();
    return binding;
}

void basalt_binding_release(struct binding *binding)
{
    lock();
    for (struct buffer *workspace = binding->idle, *next; workspace; workspace = next) {
        next = workspace->next_idle;
        discard(workspace);
    }
    drop_reference(binding->context);
    unlock();
    free(binding);
}

static struct buffer *take_workspace(struct binding *binding, int64_t bytes)
{
    struct buffer *workspace = binding->idle;
    if (workspace) {
        binding->idle = workspace->next_idle;
        workspace->is_idle = 0;
        if (workspace->data && workspace->bytes >= bytes) return workspace;
        discard(workspace);
    }
    return allocate(binding->context, bytes, 0);
}

/* The pool with this many threads, or NULL if another call has it: the caller then works alone. */
static struct team *take_team(struct context *context, int threads)
{
    struct team *team = context->teams[threads];
    if (threads < 2 || (team && team->busy)) return NULL;
    if (!team) {
        team = malloc(sizeof *team + sizeof(struct worker) * (size_t)threads);
        if (!team || pool_start(&team->pool, team->workers, threads)) {
            free(team);
            return NULL;
        }
        context->teams[threads] = team;
    }
    team->busy = 1;
    return team;
}

/* An executor for `prepare`. It gives back the pages of the originals after each step, so that memory never holds both
 * all of those and all that is made of them. */
struct preparer {
    struct executor executor, *pool;
    const struct binding *binding;
};

static void run_preparing(struct executor *executor, const struct phase *phase, int worth_sharing)
{
    const struct preparer *preparer = (struct preparer *)executor;
    const struct slot *slots = preparer->binding->slots;
    struct phase part = *phase;
    while (part.first < phase->first + phase->steps) {
        part.steps = part.links ? part.links : 1;
        run_phase(preparer->pool, &part, worth_sharing);
        for (const struct slot *slot = slots; slot < slots + preparer->binding->slot_count; slot++)
            if (slot->pages) madvise(slot->pages, (size_t)slot->paged_bytes, MADV_DONTNEED);
        part.first += part.steps, part.tasks += part.steps;
        part.links = 0, part.slices = 0, part.borders = 0;
    }
}

/* Runs `prepare` if a source has changed. The caller has borrowed the sources, so none can change meanwhile. */
static int refresh(struct binding *binding, struct executor *executor)
{
    int64_t version = 0;
    for (int index = 0; index < binding->slot_count; index++)
        if (binding->slots[index].source) version += binding->slots[index].buffer->version;
    while (binding->preparing == generation) pthread_cond_wait(&changed, &mutex);
    if (version == binding->prepared_version) return 0;
    struct buffer *workspace = allocate(binding->context, binding->prepare_bytes, 0);
    if (!workspace) return OUT_OF_MEMORY;
    binding->preparing = generation;
    unlock();
    struct preparer preparer = {{run_preparing}, executor, binding};
    binding->prepare(&preparer.executor, NULL, binding->stored, NULL, workspace->data);
    lock();
    binding->preparing = 0;
    binding->prepared_version = version;
    discard(workspace);
    pthread_cond_broadcast(&changed);
    return 0;
}

/* An executor that times each task, and passes the phase on. */
struct profiler {
    struct executor executor, *pool;
    const struct phase *phase;
    struct event *events;
    int64_t capacity, count;
};

static void run_timed(const void *frame, int step, isize task, int slot)
{
    struct profiler *profiler = (struct profiler *)frame;
    const int64_t start = nanoseconds();
    profiler->phase->run_task(profiler->phase->frame, step, task, slot);
    const struct event event = {step, (int64_t)(intptr_t)pthread_self(), start, nanoseconds()};
    const int64_t index = __atomic_fetch_add(&profiler->count, 1, __ATOMIC_RELAXED);
    if (index < profiler->capacity) profiler->events[index] = event;
}

static void run_profiled(struct executor *executor, const struct phase *phase, int worth_sharing)
{
    struct profiler *profiler = (struct profiler *)executor;
    struct phase timed = *phase;
    timed.run_task = run_timed, timed.frame = profiler;
    profiler->phase = phase;
    run_phase(profiler->pool, &timed, worth_sharing);
}

static int call(const struct extent *extent, void *const *arrays, struct profiler *profiler)
{
    struct binding *binding = extent->binding;
    lock();
    int status = borrow(binding->context, binding->slots, binding->slot_count);
    if (status) {
        unlock();
        return status;
    }
    struct team *team = take_team(binding->context, binding->threads);
    struct executor *executor = team ? &team->pool.executor : NULL;
    struct buffer *workspace = NULL;
    if (binding->prepare) status = refresh(binding, executor);
    if (!status && !(workspace = take_workspace(binding, extent->workspace_bytes))) status = OUT_OF_MEMORY;
    if (!status) {
        unlock();
        if (profiler) profiler->pool = executor, executor = &profiler->executor;
        status = binding->run(executor, arrays, binding->stored, extent->dims, workspace->data);
        lock();
        workspace->is_idle = 1;
        workspace->next_idle = binding->idle;
        binding->idle = workspace;
    }
    if (team) team->busy = 0;
    give_back(binding->context, binding->slots, binding->slot_count, !status);
    unlock();
    return status;
}

int basalt_call(const struct extent *extent, void *const *arrays) { return call(extent, arrays, NULL); }

int basalt_call_profiled(const struct extent *extent, void *const *arrays, struct event *events, int64_t *count)
{
    struct profiler profiler = {{run_profiled}, NULL, NULL, events, *count, 0};
    const int status = call(extent, arrays, &profiler);
    *count = profiler.count;
    return status;
}
