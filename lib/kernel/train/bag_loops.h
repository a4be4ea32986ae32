/* A bag's jobs on the host. It is compiled for each instruction set, by a file that defines LANES,
 * TARGET and LOOP. A group is done a *tile* of columns at a time, which stays in registers. */
#include "kernel/simd/isa.h"
#include "kernel/train/bag_run.h"

#include <string.h>

typedef float floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

/* A tile's size is a constant: a number of vectors, or a single column in the first lane. */
enum { ONE_COLUMN = 0, MOST_VECTORS = 16 };

/* A row's first line is prefetched well before the rest, so that its page has been looked up. */
enum { ROWS_AHEAD = 12, PAGES_AHEAD = 32 };

#define TILE TDI_INLINE TARGET
#define UNROLLED _Pragma("GCC unroll 16")
#define EACH_VECTOR(v, size) UNROLLED for (int(v) = 0; (v) < TDI_MAX(size, 1); (v)++)

TILE floats load(const void *tile, int v, int size)
{
    if (size != ONE_COLUMN)
        return ((const floats *)tile)[v];
    float one;
    memcpy(&one, tile, sizeof one);
    return (floats){one};
}

TILE void store(void *tile, int v, int size, floats values)
{
    float one = values[0];
    if (size != ONE_COLUMN)
        ((floats *)tile)[v] = values;
    else
        memcpy(tile, &one, sizeof one);
}

TILE void prefetch_line(const char *line, bool to_write)
{
    if (to_write)
        __builtin_prefetch(line, 1);
    else
        __builtin_prefetch(line);
}

/* Prefetch the tiles of the rows that come after `list[at]`, in whichever group. */
TILE void prefetch(tdi_rows rows, const int64_t *list, int64_t at, int64_t count, int64_t column,
                   int size, bool to_write)
{
    int bytes = size == ONE_COLUMN ? (int)sizeof(float) : size * (int)sizeof(floats);
    if (at + ROWS_AHEAD >= count || list[at + ROWS_AHEAD] == list[at + ROWS_AHEAD - 1])
        return;
    if (at + PAGES_AHEAD < count)
        __builtin_prefetch(tdi_row_at(rows, list[at + PAGES_AHEAD], column), 0, 2);
    const char *tile = tdi_row_at(rows, list[at + ROWS_AHEAD], column);
    UNROLLED
    for (int line = 0; line < bytes - (int)sizeof(float); line += TDI_CACHE_LINE)
        prefetch_line(tile + line, to_write);
    prefetch_line(tile + bytes - 1, to_write); /* a row need not start a line */
}

TILE const char *source_tile(const tdi_bag_job *job, int64_t entry, int64_t column, int size)
{
    prefetch(job->source, job->sources, entry, job->entries, column, size, false);
    return tdi_row_at(job->source, job->sources[entry], column);
}

TILE void sum_tile(const tdi_bag_job *job, int64_t group, int64_t column, int size,
                   tdi_bag_term term)
{
    floats sum[MOST_VECTORS];
    EACH_VECTOR (v, size)
        sum[v] = (floats){0};
    int32_t first = job->starts[group], end = job->starts[group + 1];
    for (int64_t entry = first; entry < end; entry++) {
        const char *tile = source_tile(job, entry, column, size);
        EACH_VECTOR (v, size) {
            floats values = load(tile, v, size);
            if (term == TDI_TERM_SCALED)
                values *= job->scales[entry];
            if (term == TDI_TERM_WON) {
                const int32_t *winners = job->winners + job->sources[entry] * job->dim + column;
                values =
                    (floats)((ints)values & ((ints)load(winners, v, size) == job->numbers[entry]));
            }
            sum[v] += values;
        }
    }
    if (job->targets)
        prefetch(job->target, job->targets, group, job->groups, column, size, true);
    void *target = tdi_row_at(job->target, tdi_bag_target(job, group), column);
    if (job->op == TDI_BAG_SGD) {
        float lr = job->lr;
        EACH_VECTOR (v, size)
            store(target, v, size, load(target, v, size) - sum[v] * lr);
    } else if (job->op == TDI_BAG_MEAN && first < end) {
        EACH_VECTOR (v, size)
            store(target, v, size, sum[v] / (float)(end - first));
    } else {
        target = job->op == TDI_BAG_ADAGRAD ? job->sums + column : target;
        EACH_VECTOR (v, size)
            store(target, v, size, sum[v]);
    }
}

TILE void max_tile(const tdi_bag_job *job, int64_t group, int64_t column, int size)
{
    floats best[MOST_VECTORS];
    ints winners[MOST_VECTORS];
    int32_t entry = job->starts[group], end = job->starts[group + 1];
    const char *tile = entry < end ? source_tile(job, entry, column, size) : NULL;
    EACH_VECTOR (v, size) {
        best[v] = tile ? load(tile, v, size) : (floats){0};
        winners[v] = (ints){0} + entry;
    }
    while (entry < end - 1) {
        tile = source_tile(job, ++entry, column, size);
        EACH_VECTOR (v, size) {
            floats values = load(tile, v, size);
            ints wins = values > best[v];
            best[v] = (floats)((wins & (ints)values) | (~wins & (ints)best[v]));
            winners[v] = (wins & entry) | (~wins & winners[v]);
        }
    }
    EACH_VECTOR (v, size) {
        store(tdi_row_at(job->target, group, column), v, size, best[v]);
        if (job->winners)
            store(job->winners + group * job->dim + column, v, size, (floats)winners[v]);
    }
}

/* Do as many tiles of this size as fit from `column` on, and return the next column. */
TILE int64_t tiles(const tdi_bag_job *job, int64_t group, int64_t column, int size, bool is_max,
                   tdi_bag_term term)
{
    for (int width = size == ONE_COLUMN ? 1 : size * LANES; job->dim - column >= width;
         column += width)
        if (is_max)
            max_tile(job, group, column, size);
        else
            sum_tile(job, group, column, size, term);
    return column;
}

TILE float dot(const char *a, const char *b, int64_t dim)
{
    enum { VECTORS = TDI_DOT_LANES / LANES, FLOAT = sizeof(float) };
    floats sums[VECTORS] = {{0}};
    int64_t column = 0;
    for (; dim - column >= TDI_DOT_LANES; column += TDI_DOT_LANES)
        EACH_VECTOR (v, VECTORS)
            sums[v] += load(a + column * FLOAT, v, VECTORS) * load(b + column * FLOAT, v, VECTORS);
    float __attribute__((vector_size(16))) quads[TDI_DOT_LANES / 4], four;
    memcpy(quads, sums, sizeof quads);
    four = (quads[0] + quads[2]) + (quads[1] + quads[3]);
    float sum = (four[0] + four[2]) + (four[1] + four[3]);
    for (; column < dim; column++)
        sum +=
            (load(a + column * FLOAT, 0, ONE_COLUMN) * load(b + column * FLOAT, 0, ONE_COLUMN))[0];
    return sum;
}

TILE void descend(const tdi_bag_job *job, int64_t group, int64_t column, int size, float rate)
{
    char *tile = tdi_row_at(job->target, job->targets[group], column);
    store(tile, 0, size, load(tile, 0, size) - load(job->sums + column, 0, size) * rate);
}

TILE void finish_adagrad(const tdi_bag_job *job, int64_t group)
{
    if (group + ROWS_AHEAD < job->groups)
        __builtin_prefetch(tdi_row_at(job->state, job->targets[group + ROWS_AHEAD], 0));
    char *state_at = tdi_row_at(job->state, job->targets[group], 0);
    float state, squares = dot((const char *)job->sums, (const char *)job->sums, job->dim);
    memcpy(&state, state_at, sizeof state);
    float rate = tdi_adagrad_rate(job, &state, squares);
    memcpy(state_at, &state, sizeof state);
    int64_t column = 0;
    for (; job->dim - column >= LANES; column += LANES)
        descend(job, group, column, 1, rate);
    for (; column < job->dim; column++)
        descend(job, group, column, ONE_COLUMN, rate);
}

TILE void reduce(const tdi_bag_job *job, int32_t first, int32_t end, bool is_max, tdi_bag_term term)
{
    for (int64_t group = first; group < end; group++) {
        int64_t column = tiles(job, group, 0, MOST_VECTORS, is_max, term);
        column = tiles(job, group, column, 8, is_max, term);
        column = tiles(job, group, column, 4, is_max, term);
        column = tiles(job, group, column, 2, is_max, term);
        column = tiles(job, group, column, 1, is_max, term);
        tiles(job, group, column, ONE_COLUMN, is_max, term);
        if (!is_max && job->op == TDI_BAG_ADAGRAD)
            finish_adagrad(job, group);
    }
}

TILE void multiply(const tdi_bag_job *job, int32_t first, int32_t end)
{
    int64_t bytes = TDI_MIN(job->dim * (int64_t)sizeof(float), MOST_VECTORS * TDI_CACHE_LINE);
    for (int64_t entry = first; entry < end; entry++) {
        int64_t row = job->sources[entry],
                later = job->sources[TDI_MIN(entry + ROWS_AHEAD, end - 1)];
        for (int64_t at = 0; later >= 0 && at < bytes; at += TDI_CACHE_LINE)
            __builtin_prefetch(tdi_row_at(job->source, later, 0) + at);
        job->products[entry] = row < 0
                                   ? 0
                                   : dot(tdi_row_at(job->source, row, 0),
                                         tdi_row_at(job->target, job->targets[entry], 0), job->dim);
    }
}

TARGET void LOOP(const tdi_bag_job *given, int32_t first, int32_t end)
{
    const tdi_bag_job job = *given; /* a copy, which the compiler knows that no store changes */
    if (job.op == TDI_BAG_DOT)
        multiply(&job, first, end);
    else if (job.op == TDI_BAG_MAX)
        reduce(&job, first, end, true, TDI_TERM_PLAIN);
    else if (job.numbers)
        reduce(&job, first, end, false, TDI_TERM_WON);
    else if (job.scales)
        reduce(&job, first, end, false, TDI_TERM_SCALED);
    else
        reduce(&job, first, end, false, TDI_TERM_PLAIN);
}
