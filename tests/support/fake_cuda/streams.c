/* Streams and events. Work is done only when something asks whether it is, and then no more than is
 * asked for, so a missing wait leaves wrong data. */
#include "fake.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* The work that a stream, or without one a GPU, had up to some moment. An event is one of these. */
typedef struct mark {
    int gpu;
    const struct queue *only;
    uint64_t serial;
} mark;

typedef struct work {
    struct work *next;
    uint64_t serial;
    enum { COPY, SET, LAUNCH, WAIT, CALL } kind;
    char *dst;
    const char *src;
    size_t bytes;
    unsigned char value;
    void *snapshot; /* of a pageable source */
    const kernel *kernel;
    tdi_gpu_job job;
    mark awaited;
    void (*run)(void *argument);
    void *argument;
    bool started;
    atomic_bool returned;
} work;

typedef struct queue {
    struct queue *next;
    work *first, *last;
    int gpu;
    bool destroyed;
} queue;

static queue defaults[GPUS] = {{.next = &defaults[1]}, {.gpu = 1}};
static queue *queues = defaults; /* the one last given work is first, and so runs first */
static uint64_t serial, last_call[GPUS];

static void *copy_of(const void *data, size_t bytes)
{
    void *copy = malloc(bytes);
    if (!copy)
        fault("no memory");
    return memcpy(copy, data, bytes);
}

/* Handles 1 and 2 are other names for default streams. */
static queue *queue_of(void *stream)
{
    if ((uintptr_t)stream <= 2)
        return current_gpu() == HOST ? NULL : &defaults[current_gpu()];
    for (queue *q = queues; q; q = q->next)
        if (q == stream && !q->destroyed)
            return q;
    fault("%p is no stream", stream);
}

#define ENTER_QUEUE(q, stream)                                                                     \
    ENTER_CONTEXT();                                                                               \
    queue *q = queue_of(stream); /* NOLINT(*-macro-*) */                                           \
    if ((q)->gpu != current_gpu())                                                                 \
    return INVALID_HANDLE

static int append(queue *q, const work *model)
{
    work *w = copy_of(model, sizeof *model);
    w->serial = ++serial;
    *(q->first ? &q->last->next : &q->first) = w;
    q->last = w;
    queue **link = &queues;
    while (*link != q)
        link = &(*link)->next;
    *link = q->next;
    q->next = queues;
    queues = q;
    return 0;
}

static char *contents(const char *address)
{
    region *r = region_at(address, 1);
    return r ? contents_at(r, address) : (char *)address;
}

static void *call(void *argument)
{
    work *w = argument;
    w->run(w->argument);
    w->returned = true;
    return NULL;
}

static bool advance(mark to);

static bool attempt(work *w, int gpu)
{
    pthread_t thread;
    switch (w->kind) {
    case COPY:
        memcpy(contents(w->dst), w->snapshot ? w->snapshot : contents(w->src), w->bytes);
        return true;
    case SET:
        memset(contents(w->dst), w->value, w->bytes);
        return true;
    case LAUNCH:
        run_kernel(w->kernel, &w->job, gpu);
        return true;
    case WAIT:
        return advance(w->awaited);
    default:
        if (!w->started && (pthread_create(&thread, NULL, call, w) || pthread_detach(thread)))
            fault("no thread");
        w->started = true;
        return w->returned;
    }
}

/* Whether all of it is done, or a host function is in the way. */
static bool advance(mark to)
{
    bool done = true;
    for (queue *q = queues; q; q = q->next) {
        if (to.only ? q != to.only : q->gpu != to.gpu)
            continue;
        while (q->first && q->first->serial <= to.serial && attempt(q->first, q->gpu)) {
            work *w = q->first;
            q->first = w->next;
            free(w->snapshot);
            free(w);
        }
        done &= !q->first || q->first->serial > to.serial;
    }
    return done;
}

static int finish(mark to)
{
    while (!advance(to))
        pause_unlocked();
    return 0;
}

static mark end_of(const queue *q)
{
    return (mark){q->gpu, q, serial};
}

void wait_for_host_functions(void)
{
    for (int gpu = 0; gpu < GPUS; gpu++)
        finish((mark){gpu, NULL, last_call[gpu]});
}

bool is_in_use(const region *r)
{
    for (const queue *q = queues; q; q = q->next)
        for (const work *w = q->first; w; w = w->next) {
            const void *used[] = {w->dst, w->src, w->job.data[0], w->job.data[1], w->job.pairs};
            for (size_t i = 0; i < sizeof used / sizeof *used; i++)
                if (region_holds(r, used[i], 1))
                    return true;
        }
    return false;
}

int cuMemcpyAsync(void *dst, const void *src, size_t bytes, void *stream)
{
    ENTER_QUEUE(q, stream);
    if (!bytes)
        return 0;
    const region *to = region_at(dst, bytes), *from = region_at(src, bytes);
    if ((to && (!region_holds(to, dst, bytes) || to->flags & TDI_CU_HOST_READ_ONLY)) ||
        (from && !region_holds(from, src, bytes)))
        return TDI_CU_INVALID_VALUE;
    if ((uintptr_t)dst - (uintptr_t)src < bytes || (uintptr_t)src - (uintptr_t)dst < bytes)
        fault("a copy from %p to %p overlaps itself", src, dst);
    /* As CUDA documents: pageable memory is read or written by the time that the call returns. */
    bool blocks = !to || (to->gpu == HOST && (!from || from->gpu == HOST));
    append(q, &(work){.kind = COPY,
                      .dst = dst,
                      .src = from ? src : NULL,
                      .bytes = bytes,
                      .snapshot = from ? NULL : copy_of(src, bytes)});
    return blocks ? finish(end_of(q)) : 0;
}

int cuMemsetD8Async(void *dst, unsigned char value, size_t bytes, void *stream)
{
    ENTER_QUEUE(q, stream);
    if (!bytes)
        return 0;
    const region *to = region_at(dst, bytes);
    if (!to || to->gpu != q->gpu || !region_holds(to, dst, bytes))
        return TDI_CU_INVALID_VALUE;
    return append(q, &(work){.kind = SET, .dst = dst, .value = value, .bytes = bytes});
}

int queue_kernel(const kernel *which, const tdi_gpu_job *job, void *stream)
{
    queue *q = queue_of(stream);
    if (q->gpu != current_gpu())
        return INVALID_HANDLE;
    return append(q, &(work){.kind = LAUNCH, .kernel = which, .job = *job});
}

int cuLaunchHostFunc(void *stream, void (*run)(void *), void *argument)
{
    ENTER_QUEUE(q, stream);
    append(q, &(work){.kind = CALL, .run = run, .argument = argument});
    last_call[q->gpu] = serial;
    return 0;
}

int cuCtxSynchronize(void)
{
    ENTER_CONTEXT();
    return finish((mark){current_gpu(), NULL, serial});
}

int cuStreamCreate(void **stream, unsigned flags)
{
    ENTER_CONTEXT();
    if (flags != TDI_CU_STREAM_NON_BLOCKING)
        fault("streams that wait for the default one are not modelled");
    *stream = queues = copy_of(&(queue){.next = queues, .gpu = current_gpu()}, sizeof(queue));
    return 0;
}

int cuStreamDestroy_v2(void *stream)
{
    ENTER();
    if ((uintptr_t)stream <= 2)
        return INVALID_HANDLE;
    queue_of(stream)->destroyed = true;
    return 0;
}

int cuStreamSynchronize(void *stream)
{
    ENTER();
    const queue *q = queue_of(stream);
    return q ? finish(end_of(q)) : INVALID_CONTEXT;
}

int cuStreamWaitEvent(void *stream, void *event, unsigned flags)
{
    ENTER();
    queue *q = queue_of(stream);
    if (!q || !event || flags)
        return q ? INVALID_HANDLE : INVALID_CONTEXT;
    return append(q, &(work){.kind = WAIT, .awaited = *(mark *)event});
}

int cuEventCreate(void **event, unsigned flags)
{
    (void)flags;
    ENTER_CONTEXT();
    *event = copy_of(&(mark){.gpu = current_gpu()}, sizeof(mark));
    return 0;
}

int cuEventDestroy_v2(void *event)
{
    ENTER();
    free(event);
    return event ? 0 : INVALID_HANDLE;
}

static int record(mark *event, mark now)
{
    if (!event || event->gpu != now.gpu)
        return INVALID_HANDLE;
    *event = now;
    return 0;
}

int cuEventRecord(void *event, void *stream)
{
    ENTER();
    const queue *q = queue_of(stream);
    return q ? record(event, end_of(q)) : INVALID_CONTEXT;
}

#ifndef OLD_DRIVER
int cuCtxRecordEvent(void *context, void *event)
{
    ENTER();
    int gpu = gpu_of_context(context);
    return gpu == HOST ? INVALID_CONTEXT : record(event, (mark){gpu, NULL, serial});
}
#endif

int cuEventQuery(void *event)
{
    ENTER();
    if (!event)
        return INVALID_HANDLE;
    return advance(*(mark *)event) ? 0 : TDI_CU_NOT_READY;
}

int cuEventSynchronize(void *event)
{
    ENTER();
    return event ? finish(*(mark *)event) : INVALID_HANDLE;
}
