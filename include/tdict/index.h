/** @file
 * Indices over the batch dims.
 *
 *     td[3]              TDICT_AT(3)
 *     td[2:5]            TDICT_RANGE(2, 5)
 *     td[rows]           TDICT_ROWS(rows, n)
 *     td[mask]           TDICT_MASK(mask, n)
 *     td[..., 1::2]      TDICT_INDEX(tdict_ix_ellipsis(), tdict_ix_slice(1, TDICT_END, 2))
 *
 * The rules are PyTorch's. Negative positions count from the end, and slices clamp. Arrays
 * broadcast together; their dims take the place of the first, or go in front if a slice or new axis
 * separates them. An index never reaches into feature dims, and an ellipsis spans batch dims only.
 */
#ifndef TDICT_INDEX_H
#define TDICT_INDEX_H

#include <tdict/types.h>

TDICT_BEGIN_DECLS

/** As the stop of a slice: to the end of the dim. */
#define TDICT_END INT64_MAX

typedef enum tdict_ix_kind {
    TDICT_IX_INT = 1,
    TDICT_IX_SLICE = 2,
    TDICT_IX_ELLIPSIS = 3,
    TDICT_IX_NEW_AXIS = 4,
    TDICT_IX_LIST = 5,
    TDICT_IX_MASK = 6,
    TDICT_IX_ARRAY = 7
} tdict_ix_kind;

/** One term of an index. Make it with the tdict_ix_ functions. */
typedef struct tdict_ix {
    tdict_ix_kind kind;
    int64_t start;
    int64_t stop; /**< For a list or mask, its length. */
    int64_t step;
    const void *data;
} tdict_ix;

typedef struct tdict_idx {
    size_t count;
    const tdict_ix *terms;
} tdict_idx;

/** One position; the dim goes away. */
static inline tdict_ix tdict_ix_int(int64_t position)
{
    return TDICT_VALUE_(tdict_ix, TDICT_IX_INT, position, 0, 0, NULL);
}

/** `start:stop:step`, with a positive step. */
static inline tdict_ix tdict_ix_slice(int64_t start, int64_t stop, int64_t step)
{
    return TDICT_VALUE_(tdict_ix, TDICT_IX_SLICE, start, stop, step, NULL);
}

/** `:` */
static inline tdict_ix tdict_ix_all(void)
{
    return tdict_ix_slice(0, TDICT_END, 1);
}

/** `...` */
static inline tdict_ix tdict_ix_ellipsis(void)
{
    return TDICT_VALUE_(tdict_ix, TDICT_IX_ELLIPSIS, 0, 0, 0, NULL);
}

/** `None`: a new dim of length 1. */
static inline tdict_ix tdict_ix_new_axis(void)
{
    return TDICT_VALUE_(tdict_ix, TDICT_IX_NEW_AXIS, 0, 0, 0, NULL);
}

/** A list of positions, in any order. When a write repeats one, the last value wins. */
static inline tdict_ix tdict_ix_list(const int64_t *positions, int64_t count)
{
    return TDICT_VALUE_(tdict_ix, TDICT_IX_LIST, 0, count, 0, positions);
}

/** A mask over one dim. */
static inline tdict_ix tdict_ix_mask(const bool *mask, int64_t length)
{
    return TDICT_VALUE_(tdict_ix, TDICT_IX_MASK, 0, length, 0, mask);
}

/** Positions of any integer dtype and shape, or a TDICT_BOOL mask over as many dims as it has. */
static inline tdict_ix tdict_ix_array(const tdict_array *array)
{
    return TDICT_VALUE_(tdict_ix, TDICT_IX_ARRAY, 0, 0, 0, array);
}

#define TDICT_INDEX(...)                                                                           \
    TDICT_VALUE_(tdict_idx, TDICT_COUNT_(tdict_ix, __VA_ARGS__), TDICT_LIST_(tdict_ix, __VA_ARGS__))
#define TDICT_AT(position) TDICT_INDEX(tdict_ix_int(position))
#define TDICT_RANGE(start, stop) TDICT_INDEX(tdict_ix_slice(start, stop, 1))
#define TDICT_ROWS(positions, count) TDICT_INDEX(tdict_ix_list(positions, count))
#define TDICT_MASK(mask, length) TDICT_INDEX(tdict_ix_mask(mask, length))

TDICT_END_DECLS

#endif
