/* The passes over memory. A thread takes a chunk at a time, and does all that there is to do to one
 * block of it while that is in the first-level cache. */
#include "base/threads.h"
#include "kernel/copy/cast.h"
#include "train/optimizer/optimizer.h"

#include <math.h>

enum { BLOCK_FLOATS = 1024, THREADED_FLOATS = 1 << 18 };

_Static_assert(BLOCK_FLOATS % TDI_NORM_LANES == 0, "each block starts at lane 0");

typedef struct pass {
    const tdict_optimizer *optimizer;
    const tdi_simd *isa;
    const tdi_descent *kernels;
    int members; /* of the process group, in tdi_group_share_pass() */
} pass;

typedef struct block {
    const tdi_parameter *of;
    int64_t start, count;
} block;

static block block_at(const tdi_parameter_chunk *chunk, int64_t start)
{
    int64_t end = TDI_MIN(chunk->start + TDI_CHUNK_FLOATS, chunk->of->count);
    return (block){chunk->of, start, TDI_MIN(end - start, BLOCK_FLOATS)};
}

#define EACH_BLOCK(b, chunk)                                                                       \
    for (block b = block_at(chunk, (chunk)->start); (b).count;                                     \
         (b) = block_at(chunk, (b).start + (b).count))

static void run_pass(const tdict_optimizer *self, tdi_parallel_fn *run, int members)
{
    const tdi_simd *isa = tdi_isa_current();
    pass work = {self, isa, tdi_descent_for(isa), members};
    if (self->floats >= THREADED_FLOATS / self->workers)
        tdi_parallel_for(self->chunk_count, run, &work);
    else
        for (int64_t task = 0; task < self->chunk_count; task++)
            run(&work, task);
}

/* A block of one worker's gradient: where it lies, or else converted into `room`. */
static const float *row_of(const pass *work, block b, int64_t worker, float *room)
{
    tdi_host_array row = b.of->rows[worker];
    const char *first = row.data + b.start * tdi_item_size(row.dtype);
    if (row.dtype == TDICT_FLOAT32)
        return (const float *)first;
    tdi_fast_cast(work->isa, TDICT_FLOAT32, row.dtype)((char *)room, first, b.count);
    return room;
}

static const float *gradient_of(const pass *work, block b, float *room)
{
    if (b.of->group_mean)
        return b.of->group_mean + b.start;
    bool is_given = b.of->rows && !b.of->wants[TDI_SUM];
    return is_given ? row_of(work, b, 0, room) : b.of->part[TDI_SUM] + b.start;
}

/* The workers' mean, and the window's sum if there is one so far. */
static void reduce(const pass *work, block b, float *room, float *out)
{
    _Alignas(TDI_CACHE_LINE) float total[BLOCK_FLOATS];
    int64_t workers = work->optimizer->workers;
    const float *mean = row_of(work, b, 0, total);
    for (int64_t worker = 1; worker < workers; worker++, mean = total)
        work->kernels->add(total, mean, row_of(work, b, worker, room), b.count);
    if (workers > 1)
        work->kernels->divide(total, total, (float)workers, b.count);
    if (b.of->has_sum)
        work->kernels->add(out, b.of->part[TDI_SUM] + b.start, mean, b.count);
    else
        memmove(out, mean, (size_t)b.count * sizeof *out);
}

static void read_chunk(void *context, int64_t task)
{
    const pass *work = context;
    tdi_parameter_chunk *chunk = &work->optimizer->chunks[task];
    const tdi_parameter *p = chunk->of;
    bool reduces = p->rows && p->wants[TDI_SUM] && !p->group_mean;
    _Alignas(TDI_CACHE_LINE) float room[BLOCK_FLOATS];
    double lanes[TDI_NORM_LANES] = {0}, squares = 0;
    EACH_BLOCK (b, chunk) {
        if (reduces)
            reduce(work, b, room, p->part[TDI_SUM] + b.start);
        if (p->will_update)
            work->kernels->add_squares(lanes, gradient_of(work, b, room), b.count);
    }
    for (int lane = 0; lane < TDI_NORM_LANES; lane++)
        squares += lanes[lane];
    chunk->squares = squares;
}

double tdi_gradient_pass(tdict_optimizer *self)
{
    run_pass(self, read_chunk, 0);
    TDI_EACH_PARAMETER (p, self)
        p->has_sum |= p->wants[TDI_SUM];
    double squares = 0;
    for (int64_t i = 0; i < self->chunk_count; i++)
        squares += self->chunks[i].squares;
    return sqrt(squares);
}

/* Dividing before the ranks add keeps finite gradients from overflowing on the way. */
static void share_chunk(void *context, int64_t task)
{
    const pass *work = context;
    const tdi_parameter_chunk *chunk = &work->optimizer->chunks[task];
    const tdi_parameter *p = chunk->of;
    _Alignas(TDI_CACHE_LINE) float room[BLOCK_FLOATS];
    if (!p->group_mean)
        return;
    EACH_BLOCK (b, chunk) {
        float *share = p->group_mean + b.start;
        if (p->rows)
            reduce(work, b, room, share);
        else if (!p->has_sum)
            memset(share, 0, (size_t)b.count * sizeof *share);
        const float *own = p->rows || !p->has_sum ? share : p->part[TDI_SUM] + b.start;
        work->kernels->divide(share, own, (float)work->members, b.count);
    }
}

void tdi_group_share_pass(tdict_optimizer *self, int members)
{
    run_pass(self, share_chunk, members);
}

static void round_block(const pass *work, block b)
{
    tdi_host_array copy = b.of->rounded;
    if (!copy.data)
        return;
    char *to = copy.data + b.start * tdi_item_size(copy.dtype);
    const char *from = (const char *)(b.of->values + b.start);
    if (copy.dtype == TDICT_FLOAT32)
        memcpy(to, from, (size_t)b.count * sizeof(float));
    else
        tdi_fast_cast(work->isa, copy.dtype, TDICT_FLOAT32)(to, from, b.count);
}

/* Chunks are taken from the last, whose gradients the first pass has left in the cache. */
static void update_chunk(void *context, int64_t task)
{
    const pass *work = context;
    const tdict_optimizer *self = work->optimizer;
    const tdi_parameter_chunk *chunk = &self->chunks[self->chunk_count - 1 - task];
    const tdi_parameter *p = chunk->of;
    if (!p->will_update)
        return;
    _Alignas(TDI_CACHE_LINE) float room[BLOCK_FLOATS];
    EACH_BLOCK (b, chunk) {
        float *values = p->values + b.start, *moments[2] = {0};
        for (int k = 0; k < tdi_moment_count(&self->opts); k++) {
            moments[k] = p->part[k] + b.start;
            if (!p->steps)
                memset(moments[k], 0, (size_t)b.count * sizeof(float));
        }
        const float *gradient = gradient_of(work, b, room);
        if (self->opts.algorithm == TDICT_SGD)
            work->kernels->sgd(&p->rule, values, gradient, moments[0], b.count);
        else
            work->kernels->adam(&p->rule, values, gradient, moments[0], moments[1], b.count);
        round_block(work, b);
    }
}

void tdi_update_pass(tdict_optimizer *self)
{
    run_pass(self, update_chunk, 0);
}

static void round_chunk(void *context, int64_t task)
{
    const pass *work = context;
    EACH_BLOCK (b, &work->optimizer->chunks[task])
        round_block(work, b);
}

void tdi_rounding_pass(tdict_optimizer *self)
{
    if (self->opts.rounded)
        run_pass(self, round_chunk, 0);
}
