#include "kernel/job.h"

#include "kernel/cast.h"
#include "kernel/run.h"

enum {
    PREFETCH_ROWS = 16, /* about as many misses as a core keeps in flight */
    MIN_FILLED_ITEMS = 8
};

static bool has_picks(const tdi_dim *dim)
{
    return dim->pick[TDI_DST] || dim->pick[TDI_SRC];
}

static bool can_merge(const tdi_dim *outer, const tdi_dim *inner)
{
    for (int s = 0; s < 2; s++)
        if (outer->stride[s] != inner->stride[s] * inner->size ||
            outer->pick[s] != inner->pick[s] * inner->size)
            return false;
    return true;
}

/* Writing in address order is what the cache likes, and lets permuted dims merge again. */
static void sort_by_destination(tdi_dim *dim, int rank)
{
    for (int d = 1; d < rank; d++)
        for (int e = d; e && llabs(dim[e - 1].stride[TDI_DST]) < llabs(dim[e].stride[TDI_DST]); e--)
            TDI_SWAP(dim[e - 1], dim[e]);
}

/* A line between equal dtypes must be a copy or a fill of adjacent items. */
static bool makes_a_line(const tdi_job *job, const tdi_dim *dim)
{
    int64_t item = tdi_item_size(job->side[TDI_DST].dtype), src_stride = dim->stride[TDI_SRC];
    if (has_picks(dim))
        return false;
    if (job->side[TDI_DST].dtype != job->side[TDI_SRC].dtype)
        return true;
    return dim->stride[TDI_DST] == item &&
           (src_stride == item || (src_stride == 0 && dim->size >= MIN_FILLED_ITEMS));
}

void tdi_job_simplify(tdi_job *job)
{
    tdi_dim *dim = job->dim;
    int kept = 0, rank = 0;
    for (int d = 0; d < job->rank; d++)
        if (dim[d].size != 1)
            dim[kept++] = dim[d];
    if (!job->side[TDI_DST].rows && !job->side[TDI_SRC].rows)
        sort_by_destination(dim, kept);
    for (int d = 0; d < kept; d++) {
        if (rank && can_merge(&dim[rank - 1], &dim[d]))
            dim[d].size *= dim[--rank].size;
        dim[rank++] = dim[d];
    }
    if (!rank || !makes_a_line(job, &dim[rank - 1]))
        dim[rank++] = (tdi_dim){.size = 1,
                                .stride = {tdi_item_size(job->side[TDI_DST].dtype),
                                           tdi_item_size(job->side[TDI_SRC].dtype)}};
    if (rank == 1) {
        dim[rank++] = dim[0];
        dim[0] = (tdi_dim){.size = 1};
    }
    job->rank = rank;
}

int64_t tdi_job_elements(const tdi_job *job)
{
    int64_t count = 1;
    for (int d = 0; d < job->rank; d++)
        count *= job->dim[d].size;
    return count;
}

void tdi_job_extent(const tdi_job *job, int side, uintptr_t *low, uintptr_t *high)
{
    const tdi_side *at = &job->side[side];
    int64_t below = 0, above = tdi_item_size(at->dtype);
    if (at->rows) {
        int64_t first = at->row_min * at->row_bytes, last = at->row_max * at->row_bytes;
        below += TDI_MIN(first, last);
        above += TDI_MAX(first, last);
    }
    for (int d = 0; d < job->rank; d++) {
        int64_t reach = (job->dim[d].size - 1) * job->dim[d].stride[side];
        *(reach < 0 ? &below : &above) += reach;
    }
    *low = (uintptr_t)at->data + (uintptr_t)below;
    *high = (uintptr_t)at->data + (uintptr_t)above;
}

/* One side of consecutive lines: those that differ only in the next-to-last dim. */
typedef struct cursor {
    char *data;
    int64_t stride;
    const int64_t *rows;
    int64_t pick, row_bytes;
} cursor;

TDI_INLINE char *line_at(const cursor *at, int64_t i)
{
    return at->data + (i * at->stride + at->rows[i * at->pick] * at->row_bytes);
}

static void seek(const tdi_job *job, int64_t line, cursor at[2])
{
    static const int64_t no_rows[1];
    const tdi_dim *outer = &job->dim[job->rank - 2];
    for (int s = 0; s < 2; s++) {
        const tdi_side *side = &job->side[s];
        at[s] = (cursor){side->data, outer->stride[s], side->rows ? side->rows : no_rows,
                         outer->pick[s], side->row_bytes};
    }
    for (int d = job->rank - 2; d >= 0 && line; d--) {
        int64_t coordinate = line % job->dim[d].size;
        line /= job->dim[d].size;
        for (int s = 0; s < 2; s++) {
            at[s].data += coordinate * job->dim[d].stride[s];
            at[s].rows += coordinate * job->dim[d].pick[s];
        }
    }
}

void tdi_job_locate(const tdi_job *job, int64_t line, char *start[2])
{
    cursor at[2];
    seek(job, line, at);
    for (int s = 0; s < 2; s++)
        start[s] = line_at(&at[s], 0);
}

/* After the first lines of a long row, the hardware has caught on. */
TDI_INLINE void prefetch_row(const char *row, int64_t bytes)
{
    __builtin_prefetch(row);
    if (bytes > 2 * (int64_t)TDI_LINE)
        __builtin_prefetch(row + TDI_LINE);
    if (bytes > 8)
        __builtin_prefetch(row + TDI_MIN(bytes - 1, 2 * (int64_t)TDI_LINE));
}

/* One side steps evenly and the other is looked up, row after row: a plain gather or scatter. */
TDI_INLINE void copy_picked_lines(int64_t bytes, cursor even, cursor picked, bool gather,
                                  int64_t count)
{
    char *line = line_at(&even, 0);
    for (int64_t i = -PREFETCH_ROWS; i < count; i++) {
        if (i + PREFETCH_ROWS < count)
            prefetch_row(picked.data + picked.rows[i + PREFETCH_ROWS] * picked.row_bytes, bytes);
        if (i < 0)
            continue;
        char *row = picked.data + picked.rows[i] * picked.row_bytes;
        tdi_copy_run(gather ? line : row, gather ? row : line, bytes);
        line += even.stride;
    }
}

/* Inlined with `bytes` constant for the sizes of single items. */
TDI_INLINE void copy_lines_of(int64_t bytes, cursor dst, cursor src, int64_t count)
{
    if (dst.pick || src.pick) {
        if (src.pick)
            copy_picked_lines(bytes, dst, src, true, count);
        else
            copy_picked_lines(bytes, src, dst, false, count);
        return;
    }
    char *to = line_at(&dst, 0);
    const char *from = line_at(&src, 0);
    for (int64_t i = 0; i < count; i++)
        tdi_copy_run(to + i * dst.stride, from + i * src.stride, bytes);
}

static void copy_any_lines(int64_t bytes, const cursor at[2], int64_t count, const tdi_isa *stream)
{
    for (int64_t i = 0; i < count; i++) {
        if (i + PREFETCH_ROWS < count)
            prefetch_row(line_at(&at[TDI_SRC], i + PREFETCH_ROWS), bytes);
        tdi_copy_long_run(line_at(&at[TDI_DST], i), line_at(&at[TDI_SRC], i), bytes, stream);
    }
}

static bool is_simple(const cursor *at)
{
    return !at->pick || (at->pick == 1 && !at->stride);
}

static void copy_lines(int64_t bytes, const cursor at[2], int64_t count, const tdi_isa *stream)
{
    if ((stream && bytes >= TDI_MIN_STREAMED_RUN) || (at[TDI_DST].pick && at[TDI_SRC].pick) ||
        !is_simple(&at[TDI_DST]) || !is_simple(&at[TDI_SRC])) {
        copy_any_lines(bytes, at, count, stream);
        return;
    }
#define FIXED_SIZE(size)                                                                           \
    case size:                                                                                     \
        copy_lines_of(size, at[TDI_DST], at[TDI_SRC], count);                                      \
        break
    switch (bytes) {
        FIXED_SIZE(1);
        FIXED_SIZE(2);
        FIXED_SIZE(4);
        FIXED_SIZE(8);
        FIXED_SIZE(16);
    default:
        copy_lines_of(bytes, at[TDI_DST], at[TDI_SRC], count);
    }
}

static void cast_lines(const tdi_job *job, int64_t items, const cursor at[2], int64_t count)
{
    tdict_dtype to = job->side[TDI_DST].dtype, from = job->side[TDI_SRC].dtype;
    const int64_t *stride = job->dim[job->rank - 1].stride;
    bool adjacent = stride[TDI_DST] == tdi_item_size(to) && stride[TDI_SRC] == tdi_item_size(from);
    tdi_cast_fn *fast = adjacent ? tdi_fast_cast(tdi_isa_current(), to, from) : NULL;
    for (int64_t i = 0; i < count; i++) {
        char *dst = line_at(&at[TDI_DST], i);
        const char *src = line_at(&at[TDI_SRC], i);
        if (at[TDI_SRC].pick && i + PREFETCH_ROWS < count)
            prefetch_row(line_at(&at[TDI_SRC], i + PREFETCH_ROWS), items * stride[TDI_SRC]);
        if (fast)
            fast(dst, src, items);
        else
            tdi_cast(to, dst, stride[TDI_DST], from, src, stride[TDI_SRC], items);
    }
}

static void run_lines(const tdi_job *job, int64_t items, const cursor at[2], int64_t count,
                      const tdi_isa *stream)
{
    int64_t item_size = tdi_item_size(job->side[TDI_DST].dtype);
    if (job->side[TDI_DST].dtype != job->side[TDI_SRC].dtype)
        cast_lines(job, items, at, count);
    else if (job->dim[job->rank - 1].stride[TDI_SRC])
        copy_lines(items * item_size, at, count, stream);
    else
        for (int64_t i = 0; i < count; i++)
            tdi_fill_run(line_at(&at[TDI_DST], i), items * item_size, line_at(&at[TDI_SRC], i),
                         item_size, stream);
}

void tdi_job_run(const tdi_job *job, int64_t begin, int64_t end, const tdi_isa *stream)
{
    const tdi_dim *inner = &job->dim[job->rank - 1], *outer = inner - 1;
    while (begin < end) {
        int64_t line = begin / inner->size, column = begin % inner->size;
        int64_t items = TDI_MIN(inner->size - column, end - begin), count = 1;
        if (items == inner->size)
            count = TDI_MIN(outer->size - line % outer->size, (end - begin) / items);
        cursor at[2];
        seek(job, line, at);
        for (int s = 0; s < 2; s++)
            at[s].data += column * inner->stride[s];
        run_lines(job, items, at, count, stream);
        begin += items * count;
    }
}
