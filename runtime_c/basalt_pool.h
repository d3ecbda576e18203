/* A thread pool that runs one phase at a time. It allocates nothing, and needs _POSIX_C_SOURCE of 200809L or more.
 *
 * The calling thread leads. It deals each thread a range of tasks, and a thread that runs out takes from the far end
 * of another's range. The leader waits for tasks, never for threads, so a sleeping or descheduled worker costs nothing. */
#ifndef BASALT_POOL_H
#define BASALT_POOL_H

#include "basalt_base.h"

#include <pthread.h>
#include <sched.h>
#include <time.h>

enum {
    POOL_SPINS = 128,               /* between offers of the CPU to another thread: a few microseconds */
    POOL_IDLE_NANOSECONDS = 400000, /* long enough to span the Python between two calls */
    POOL_STACK_BYTES = 1 << 20
};

struct worker {
    uint64_t range; /* the next task in the low half, and the end in the high half */
    struct pool *pool;
    pthread_t thread;
    char apart[128]; /* keeps each range in a cache line of its own */
};

struct pool {
    struct executor executor;
    struct worker *workers; /* the leader's comes first */
    int threads;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    int stopping, sleepers;
    char apart[64];
    struct phase phase; /* a worker reads this and the next two only while it holds a task, when none can change */
    isize tasks;        /* outside the chain */
    uint64_t mode;
    char also_apart[64];
    isize finished;
};

INLINE int64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* One turn of a waiting loop. Returns whether it offered the CPU to another thread. */
INLINE int pool_pause(unsigned turn)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
    if (turn % POOL_SPINS) return 0;
    sched_yield();
    return 1;
}

INLINE int pool_has_tasks(const struct worker *worker)
{
    const uint64_t range = __atomic_load_n(&worker->range, __ATOMIC_SEQ_CST);
    return (uint32_t)range < range >> 32;
}

/* A task from the front of a range, or from its back for a thief; -1 if it is empty. */
INLINE isize pool_claim(struct worker *owner, int thief)
{
    uint64_t range = __atomic_load_n(&owner->range, __ATOMIC_RELAXED);
    while ((uint32_t)range < range >> 32) {
        const uint64_t rest = thief ? range - ((uint64_t)1 << 32) : range + 1;
        if (__atomic_compare_exchange_n(&owner->range, &range, rest, 1, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
            return (isize)(thief ? rest >> 32 : (uint32_t)range);
    }
    return -1;
}

/* Where a thread's share of so many things begins. */
INLINE isize pool_share(const struct pool *pool, isize total, int thread)
{
    return total ? (isize)(((uint64_t)total * (uint64_t)thread + (uint64_t)pool->threads - 1) / (uint64_t)pool->threads) : 0;
}

/* A thread's range is its share of the slices and then of the other tasks, which are smaller and so even out the end. */
INLINE void pool_do(const struct pool *pool, int owner, isize number, int self)
{
    const struct phase *phase = &pool->phase;
    const isize slice = pool_share(pool, phase->slices, owner) + number, end = pool_share(pool, phase->slices, owner + 1);
    if (slice < end) {
        run_steps(phase, 0, phase->links, slice, self);
        return;
    }
    isize task = pool_share(pool, pool->tasks, owner) + slice - end;
    int step = phase->links;
    while (task >= phase->tasks[step]) task -= phase->tasks[step++];
    phase->run_task(phase->frame, phase->first + step, task, 0);
}

HELPER void pool_work(struct pool *pool, int self)
{
    isize done = 0;
    for (int other = 0; other < pool->threads; other++) {
        const int owner = (self + other) % pool->threads;
        for (isize number; (number = pool_claim(&pool->workers[owner], other != 0)) >= 0; done++) {
            if (self && !done) set_float_mode(pool->mode);
            pool_do(pool, owner, number, self);
        }
    }
    if (done) __atomic_fetch_add(&pool->finished, done, __ATOMIC_RELEASE);
}

/* Waits for tasks, spinning at first. Returns 0 when the pool stops. */
HELPER int pool_await(struct worker *self)
{
    struct pool *pool = self->pool;
    int64_t deadline = 0;
    for (unsigned turn = 1; !pool_has_tasks(self); turn++) {
        if (!pool_pause(turn)) continue;
        if (__atomic_load_n(&pool->stopping, __ATOMIC_RELAXED)) return 0;
        if (!deadline) deadline = nanoseconds() + POOL_IDLE_NANOSECONDS;
        if (nanoseconds() < deadline) continue;
        pthread_mutex_lock(&pool->mutex);
        __atomic_fetch_add(&pool->sleepers, 1, __ATOMIC_SEQ_CST);
        if (!pool_has_tasks(self) && !pool->stopping) pthread_cond_wait(&pool->wake, &pool->mutex);
        else __atomic_fetch_sub(&pool->sleepers, 1, __ATOMIC_SEQ_CST);
        pthread_mutex_unlock(&pool->mutex);
        deadline = 0;
    }
    return 1;
}

HELPER void *pool_serve(void *argument)
{
    struct worker *self = (struct worker *)argument;
    while (pool_await(self)) pool_work(self->pool, (int)(self - self->pool->workers));
    return NULL;
}

HELPER void pool_wake(struct pool *pool, int stopping)
{
    pthread_mutex_lock(&pool->mutex);
    __atomic_store_n(&pool->stopping, stopping, __ATOMIC_RELAXED);
    __atomic_store_n(&pool->sleepers, 0, __ATOMIC_SEQ_CST);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

/* Deals out a phase, and returns when all of it is done. */
HELPER void pool_deal(struct pool *pool, const struct phase *phase)
{
    isize tasks = 0;
    for (int step = phase->links; step < phase->steps; step++) tasks += phase->tasks[step];
    const isize total = phase->slices + tasks;
    if (total < 2 || total > INT32_MAX) {
        run_alone(phase);
        return;
    }
    pool->phase = *phase;
    pool->tasks = tasks;
    pool->mode = float_mode();
    __atomic_store_n(&pool->finished, 0, __ATOMIC_RELAXED);
    for (int index = pool->threads; index-- > 0;) {
        const isize first = pool_share(pool, phase->slices, index) + pool_share(pool, tasks, index);
        const isize end = pool_share(pool, phase->slices, index + 1) + pool_share(pool, tasks, index + 1);
        __atomic_store_n(&pool->workers[index].range, (uint64_t)(end - first) << 32, __ATOMIC_SEQ_CST);
    }
    if (__atomic_load_n(&pool->sleepers, __ATOMIC_SEQ_CST)) pool_wake(pool, 0);
    pool_work(pool, 0);
    for (unsigned turn = 1; __atomic_load_n(&pool->finished, __ATOMIC_ACQUIRE) < total; turn++) pool_pause(turn);
}

/* As many slices of a chain as there are slots, which go through its steps together. */
struct wave {
    const struct phase *chain;
    isize first_slice;
};

HELPER void run_in_wave(const void *frame, int step, isize task, int slot)
{
    const struct wave *wave = (const struct wave *)frame;
    const isize count = wave->chain->tasks[step - wave->chain->first];
    wave->chain->run_task(wave->chain->frame, step, wave->first_slice * count + task, slot + (int)(task / count));
}

HELPER void pool_deal_waves(struct pool *pool, const struct phase *phase)
{
    const int links = phase->links;
    const struct phase rest = {phase->run_task, phase->frame, phase->first + links, phase->steps - links, 0, phase->tasks + links, 0, 0};
    for (struct wave wave = {phase, 0}; wave.first_slice < phase->slices; wave.first_slice += CHAIN_SLOTS) {
        const isize slices = size_min(phase->slices - wave.first_slice, CHAIN_SLOTS);
        for (int step = 0, steps; step < links; step += steps) {
            steps = 1 + (step < 32 && phase->borders >> step & 1);
            const isize tasks[2] = {slices * phase->tasks[step], slices * phase->tasks[step + steps - 1]};
            struct phase some = {run_in_wave, &wave, phase->first + step, steps, 0, tasks, 0, 0};
            if (phase->slices == 1) /* such as a batch of one: workers then read less that the leader has just written */
                some.run_task = phase->run_task, some.frame = phase->frame, some.tasks = phase->tasks + step;
            pool_deal(pool, &some);
        }
    }
    pool_deal(pool, &rest);
}

/* A thread takes whole slices, in the slot of its own number, if they are enough to keep all threads busy. */
HELPER void pool_run(struct executor *executor, const struct phase *phase, int worth_sharing)
{
    struct pool *pool = (struct pool *)(void *)executor;
    const isize slices = phase->slices, threads = pool->threads;
    if (!worth_sharing) run_alone(phase);
    else if (!slices || (threads <= CHAIN_SLOTS && (slices % threads == 0 || slices >= 4 * threads))) pool_deal(pool, phase);
    else pool_deal_waves(pool, phase);
}

HELPER void pool_join(struct pool *pool, int started)
{
    pool_wake(pool, 1);
    for (int index = 1; index < started; index++) pthread_join(pool->workers[index].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
}

HELPER void pool_stop(struct pool *pool) { pool_join(pool, pool->threads); }

/* Starts `threads - 1` threads; `workers` has room for `threads`. Returns 0, or -1 if the system refuses one. */
HELPER int pool_start(struct pool *pool, struct worker *workers, int threads)
{
    pthread_attr_t attributes;
    int started = 1;
    memset(pool, 0, sizeof *pool);
    memset(workers, 0, sizeof *workers * (size_t)threads);
    pool->executor.run = pool_run;
    pool->workers = workers;
    pool->threads = threads;
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, POOL_STACK_BYTES);
    for (; started < threads; started++) {
        workers[started].pool = pool;
        if (pthread_create(&workers[started].thread, &attributes, pool_serve, &workers[started])) break;
    }
    pthread_attr_destroy(&attributes);
    if (started < threads) pool_join(pool, started);
    return started < threads ? -1 : 0;
}

#endif
