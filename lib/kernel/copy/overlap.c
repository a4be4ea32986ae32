#include "kernel/copy/overlap.h"

/* Bytes can meet at one address, or at one place in a file that is mapped twice. */
typedef enum space { BY_ADDRESS, BY_FILE } space;

typedef struct extent {
    uintptr_t low, high;
} extent;

/* Meets nothing, and changes no union. */
static const extent nowhere = {UINTPTR_MAX, 0};

TDI_INLINE uintptr_t alias_of(const tdi_op *op, int side)
{
    return tdi_op_alias(op, side) & ~(uintptr_t)TDI_GPU_BITS;
}

TDI_INLINE extent extent_of(const tdi_op *op, int side, space in)
{
    uintptr_t low, high, shift = in == BY_FILE ? alias_of(op, side) : 0;
    if (in == BY_FILE && !shift)
        return nowhere;
    if (TDI_UNLIKELY(op->job)) {
        uintptr_t ends[2];
        tdi_job_extent(op->job, side, &ends[0], &ends[1]);
        low = ends[0];
        high = ends[1];
    } else {
        low = side == TDI_DST ? (uintptr_t)op->dst : (uintptr_t)op->src;
        high = low + (uintptr_t)op->bytes;
    }
    return low ? (extent){low + shift, high + shift} : nowhere;
}

TDI_INLINE bool meet(extent a, extent b)
{
    return a.low < b.high && b.low < a.high;
}

TDI_INLINE extent bounds_of(const tdi_copy_queue *queue, int side, space in)
{
    extent all = nowhere;
    for (size_t i = 0; i < queue->count; i++) {
        extent one = extent_of(&queue->ops[i], side, in);
        all = (extent){TDI_MIN(all.low, one.low), TDI_MAX(all.high, one.high)};
    }
    return all;
}

TDI_INLINE bool any_meets(const tdi_copy_queue *queue, int side, space in, extent bounds)
{
    for (size_t i = 0; i < queue->count; i++)
        if (meet(extent_of(&queue->ops[i], side, in), bounds))
            return true;
    return false;
}

/* One side is usually a single arena, with the other's leaves scattered around it. */
TDI_INLINE bool apart_in(const tdi_copy_queue *queue, space in)
{
    return !any_meets(queue, TDI_SRC, in, bounds_of(queue, TDI_DST, in)) ||
           !any_meets(queue, TDI_DST, in, bounds_of(queue, TDI_SRC, in));
}

/* Between two rows of one arena the leaves alternate, which only a test of each pair sees past. */
static bool apart_pair_by_pair(const tdi_copy_queue *queue, space in)
{
    enum { FEW_OPS = 12 };
    if (queue->count > FEW_OPS)
        return false;
    for (size_t i = 0; i < queue->count; i++)
        if (any_meets(queue, TDI_SRC, in, extent_of(&queue->ops[i], TDI_DST, in)))
            return false;
    return true;
}

bool tdi_sources_are_apart(const tdi_copy_queue *queue)
{
    if (!apart_in(queue, BY_ADDRESS) && !apart_pair_by_pair(queue, BY_ADDRESS))
        return false;
    uintptr_t mapped = 0;
    for (size_t i = 0; i < queue->count; i++)
        mapped |= alias_of(&queue->ops[i], TDI_SRC);
    return !mapped || apart_in(queue, BY_FILE) || apart_pair_by_pair(queue, BY_FILE);
}

static int by_low_end(const void *left, const void *right)
{
    const extent *a = left, *b = right;
    return (a->low > b->low) - (a->low < b->low);
}

static void sort_destinations(const tdi_copy_queue *queue, space in, extent *sorted)
{
    bool in_order = true;
    for (size_t i = 0; i < queue->count; i++) {
        sorted[i] = extent_of(&queue->ops[i], TDI_DST, in);
        in_order &= !i || sorted[i - 1].low <= sorted[i].low;
    }
    if (!in_order)
        qsort(sorted, queue->count, sizeof *sorted, by_low_end);
}

/* Each `high` in `sorted` has been raised to the highest so far. */
static bool meets_any(extent source, const extent *sorted, size_t count)
{
    size_t begin_before = 0;
    for (size_t end = count; begin_before < end;) {
        size_t middle = begin_before + (end - begin_before) / 2;
        if (sorted[middle].low < source.high)
            begin_before = middle + 1;
        else
            end = middle;
    }
    return begin_before && sorted[begin_before - 1].high > source.low;
}

tdict_status tdi_find_overlaps(const tdi_copy_queue *queue, bool *hit)
{
    TDI_AUTO_FREE extent *sorted = calloc(queue->count, sizeof *sorted);
    if (!sorted)
        return tdi_no_memory();
    for (space in = BY_ADDRESS; in <= BY_FILE; in++) {
        sort_destinations(queue, in, sorted);
        for (size_t i = 1; i < queue->count; i++)
            sorted[i].high = TDI_MAX(sorted[i].high, sorted[i - 1].high);
        for (size_t i = 0; i < queue->count; i++)
            hit[i] |= meets_any(extent_of(&queue->ops[i], TDI_SRC, in), sorted, queue->count);
    }
    return TDICT_OK;
}

bool tdi_destinations_are_apart(const tdi_copy_queue *queue)
{
    extent few[TDI_COUNT(queue->first_ops)];
    TDI_AUTO_FREE extent *many = NULL;
    if (queue->count > TDI_COUNT(few) && !(many = calloc(queue->count, sizeof *many)))
        return false;
    extent *sorted = many ? many : few;
    for (space in = BY_ADDRESS; in <= BY_FILE; in++) {
        sort_destinations(queue, in, sorted);
        for (size_t i = 1; i < queue->count; i++)
            if (meet(sorted[i - 1], sorted[i]))
                return false;
    }
    return true;
}
