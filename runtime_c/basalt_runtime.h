/* The runtime as Python sees it. cffi reads this file, so it holds declarations only.
 * A status is 0, a negative ErrorCode, or the positive number of a program's failed check. */

struct executor;
struct context;
struct buffer;
struct binding;

typedef int (*routine)(struct executor *executor, void *const *arrays, void *const *stored, const int64_t *dims,
                       void *workspace);

struct usage {
    int64_t live_tensors, live_bytes, peak_bytes;
};

/* One entry of a routine's `stored` table: a place in a buffer, or else constant data that the caller keeps alive. */
struct slot {
    struct buffer *buffer;
    int64_t offset;
    void *constant;
    int written; /* by `run` */
    int source;  /* a buffer that `prepare` reads */
    void *pages; /* in one slot for each file that constants are mapped from: the mapping, which `prepare` gives back */
    int64_t paged_bytes;
};

/* What the shapes of a call decide. */
struct extent {
    struct binding *binding;
    int64_t workspace_bytes;
    int64_t dims[];
};

/* One task of a profiled call. */
struct event {
    int64_t step, thread, start, end;
};

struct context *basalt_context_new(int64_t memory_limit);
void basalt_context_close(struct context *context);
void basalt_context_release(struct context *context);
struct usage basalt_context_usage(struct context *context);

/* Gives the system the memory that the C library has kept from what was freed. */
void basalt_trim(void);

int basalt_buffer_new(struct context *context, int64_t bytes, struct buffer **result);
void basalt_buffer_release(struct buffer *buffer);
int64_t basalt_buffer_version(struct buffer *buffer);

/* Copies between buffers and the caller's memory, all in one step that no call can come between. */
int basalt_buffers_copy(struct context *context, struct buffer *const *buffers, void *const *memory, int count,
                        int into_buffers);

struct binding *basalt_binding_new(struct context *context, routine run, routine prepare, int64_t prepare_bytes,
                                   const struct slot *slots, int slot_count, int threads);
void basalt_binding_release(struct binding *binding);

int basalt_call(const struct extent *extent, void *const *arrays);

/* The same, with an event for each task, up to `*count`, which becomes the number of tasks that ran. */
int basalt_call_profiled(const struct extent *extent, void *const *arrays, struct event *events, int64_t *count);
