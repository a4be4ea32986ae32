/* Running a job, line by line. */
#include "kernel/copy/cast.h"
#include "kernel/copy/job.h"
#include "kernel/copy/run.h"

enum {
    PREFETCH_ROWS = 32, /* enough to keep every miss that a core can have in flight */
    TILE = 64
};

/* One side of consecutive lines: those that differ only in the next-to-last dim. */
typedef struct line_walk {
    char *data;
    int64_t stride;
    const int64_t *rows;
    int64_t pick, row_bytes;
} line_walk;

TDI_INLINE char *line_at(const line_walk *at, int64_t i)
{
    return at->data + (i * at->stride + at->rows[i * at->pick] * at->row_bytes);
}

static void seek(const tdi_job *job, int64_t line, line_walk at[2])
{
    static const int64_t no_rows[1];
    const tdi_dim *outer = &job->dim[job->rank - 2];
    for (int s = 0; s < 2; s++) {
        const tdi_side *side = &job->side[s];
        at[s] = (line_walk){side->data, outer->stride[s], side->rows ? side->rows : no_rows,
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
    line_walk at[2];
    seek(job, line, at);
    for (int s = 0; s < 2; s++)
        start[s] = line_at(&at[s], 0);
}

/* After the first lines of a long row, the hardware has caught on. */
TDI_INLINE void prefetch_row(const char *row, int64_t bytes)
{
    __builtin_prefetch(row);
    if (bytes > 2 * (int64_t)TDI_CACHE_LINE)
        __builtin_prefetch(row + TDI_CACHE_LINE);
    if (bytes > 8)
        __builtin_prefetch(row + TDI_MIN(bytes - 1, 2 * (int64_t)TDI_CACHE_LINE));
}

/* One side steps evenly and the other is looked up, row after row: a plain gather or scatter. */
TDI_INLINE void copy_picked_lines(int64_t bytes, line_walk even, line_walk picked, bool gather,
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
TDI_INLINE void copy_lines_of(int64_t bytes, line_walk dst, line_walk src, int64_t count)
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

static void copy_any_lines(int64_t bytes, const line_walk at[2], int64_t count,
                           const tdi_simd *stream)
{
    for (int64_t i = 0; i < count; i++) {
        if (i + PREFETCH_ROWS < count)
            prefetch_row(line_at(&at[TDI_SRC], i + PREFETCH_ROWS), bytes);
        tdi_copy_long_run(line_at(&at[TDI_DST], i), line_at(&at[TDI_SRC], i), bytes, stream);
    }
}

static bool is_simple(const line_walk *at)
{
    return !at->pick || (at->pick == 1 && !at->stride);
}

/* Inlined into its caller, a gather of small rows takes half as long again. */
static TDI_NOINLINE void copy_lines(int64_t bytes, const line_walk at[2], int64_t count,
                                    const tdi_simd *stream)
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

static void cast_lines(const tdi_job *job, int64_t items, const line_walk at[2], int64_t count)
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

/* Other elements may be another process's, so they are not even rewritten. A mask is hard to
 * predict, so their stores go to a decoy instead of being branched around. */
TDI_INLINE void fill_where(int64_t item_size, const tdi_job *job, char *dst, const char *mask,
                           int64_t count)
{
    const tdi_dim line = job->dim[job->rank - 1];
    char item[TDI_MAX_ITEM_BYTES], dummy[TDI_MAX_ITEM_BYTES];
    memcpy(item, job->masked_item, sizeof item);
    for (int64_t i = 0; i < count; i++) {
        char *const targets[] = {dummy, dst + i * line.stride[TDI_DST]};
        memcpy(targets[mask[i * line.stride[TDI_SRC]] != 0], item, (size_t)item_size);
    }
}

static void fill_line_where(int64_t item_size, const tdi_job *job, char *dst, const char *mask,
                            int64_t count)
{
    if (item_size == 1)
        fill_where(1, job, dst, mask, count);
    else if (item_size == 2)
        fill_where(2, job, dst, mask, count);
    else if (item_size == 4)
        fill_where(4, job, dst, mask, count);
    else if (item_size == 8)
        fill_where(8, job, dst, mask, count);
    else
        fill_where(TDI_MAX_ITEM_BYTES, job, dst, mask, count);
}

static void fill_masked_lines(const tdi_job *job, int64_t items, const line_walk at[2],
                              int64_t count)
{
    int64_t item_size = tdi_item_size(job->side[TDI_DST].dtype);
    const int64_t *stride = job->dim[job->rank - 1].stride;
    bool whole_lines =
        !stride[TDI_SRC] && stride[TDI_DST] == item_size && items >= TDI_MIN_FILLED_ITEMS;
    for (int64_t i = 0; i < count; i++) {
        char *dst = line_at(&at[TDI_DST], i);
        const char *mask = line_at(&at[TDI_SRC], i);
        if (whole_lines && *mask)
            tdi_fill_run(dst, items * item_size, job->masked_item, item_size, NULL);
        else if (!whole_lines)
            fill_line_where(item_size, job, dst, mask, items);
    }
}

static void run_lines(const tdi_job *job, int64_t items, const line_walk at[2], int64_t count,
                      const tdi_simd *stream)
{
    int64_t item_size = tdi_item_size(job->side[TDI_DST].dtype);
    if (job->masked_item)
        fill_masked_lines(job, items, at, count);
    else if (job->side[TDI_DST].dtype != job->side[TDI_SRC].dtype)
        cast_lines(job, items, at, count);
    else if (job->dim[job->rank - 1].stride[TDI_SRC])
        copy_lines(items * item_size, at, count, stream);
    else
        for (int64_t i = 0; i < count; i++)
            tdi_fill_run(line_at(&at[TDI_DST], i), items * item_size, line_at(&at[TDI_SRC], i),
                         item_size, stream);
}

/* Whether short lines are written along one dim and lie side by side in the source along the next
 * one out, so that each would take a cache line of its own. */
static bool is_transposition(const tdi_job *job)
{
    if (job->rank < 3 || job->side[TDI_DST].rows || job->side[TDI_SRC].rows)
        return false;
    const tdi_dim *line = &job->dim[job->rank - 1], *across = line - 1, *down = line - 2;
    return line->size * tdi_item_size(job->side[TDI_SRC].dtype) < TDI_CACHE_LINE &&
           across->size > TILE && llabs(down->stride[TDI_SRC]) < TDI_CACHE_LINE &&
           llabs(across->stride[TDI_SRC]) > TDI_CACHE_LINE;
}

/* Whole rows of a transposition, from line `first`, in tiles that stay in the cache. */
static void run_tiles(const tdi_job *job, int64_t first, int64_t rows)
{
    const tdi_dim *line = &job->dim[job->rank - 1], *across = line - 1, *down = line - 2;
    line_walk corner[2];
    seek(job, first, corner);
    for (int64_t column = 0; column < across->size; column += TILE) {
        for (int64_t row = 0; row < rows; row++) {
            line_walk at[2] = {corner[0], corner[1]};
            for (int s = 0; s < 2; s++)
                at[s].data += row * down->stride[s] + column * across->stride[s];
            run_lines(job, line->size, at, TDI_MIN(across->size - column, TILE), NULL);
        }
    }
}

/* How many whole rows to do as tiles, starting at element `begin`. */
static int64_t rows_to_tile(const tdi_job *job, int64_t begin, int64_t end)
{
    const tdi_dim *line = &job->dim[job->rank - 1], *across = line - 1, *down = line - 2;
    int64_t row_items = line->size * across->size;
    int64_t rows = TDI_MIN((end - begin) / row_items, down->size - begin / row_items % down->size);
    return begin % row_items ? 0 : TDI_MIN(rows, TILE);
}

void tdi_job_run(const tdi_job *job, int64_t begin, int64_t end, const tdi_simd *stream)
{
    const tdi_dim *inner = &job->dim[job->rank - 1], *outer = inner - 1;
    bool tiled = is_transposition(job);
    while (begin < end) {
        int64_t line = begin / inner->size, column = begin % inner->size;
        int64_t rows = tiled ? rows_to_tile(job, begin, end) : 0;
        if (rows) {
            run_tiles(job, line, rows);
            begin += rows * outer->size * inner->size;
            continue;
        }
        int64_t items = TDI_MIN(inner->size - column, end - begin), count = 1;
        if (items == inner->size)
            count = TDI_MIN(outer->size - line % outer->size, (end - begin) / items);
        line_walk at[2];
        seek(job, line, at);
        for (int s = 0; s < 2; s++)
            at[s].data += column * inner->stride[s];
        run_lines(job, items, at, count, stream);
        begin += items * count;
    }
}
