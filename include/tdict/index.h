/** @file
 * Indices over the batch dims.
 *
 *     td[3]              TDICT_AT(3)
 *     td[2:5]            TDICT_RANGE(2, 5)
 *     td[rows]           TDICT_ROWS(rows, n)
 *     td[mask]           TDICT_MASK(mask, n)
 *     td[..., 1::2]      TDICT_INDEX(tdict_term_ellipsis(), tdict_term_slice(1, TDICT_END, 2))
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

typedef enum tdict_term_kind {
    TDICT_TERM_INT = 1,
    TDICT_TERM_SLICE = 2,
    TDICT_TERM_ELLIPSIS = 3,
    TDICT_TERM_NEW_AXIS = 4,
    TDICT_TERM_LIST = 5,
    TDICT_TERM_MASK = 6,
    TDICT_TERM_ARRAY = 7
} tdict_term_kind;

/** One term of an index. Make it with tdict_term_int(), tdict_term_slice() and so on. */
typedef struct tdict_term {
    tdict_term_kind kind;
    int64_t start;
    int64_t stop; /**< For a list or mask, its length. */
    int64_t step;
    const void *data;
} tdict_term;

typedef struct tdict_idx {
    size_t count;
    const tdict_term *terms;
} tdict_idx;

/** One position; the dim goes away. */
TDICT_INLINE_ tdict_term tdict_term_int(int64_t position)
{
    return TDICT_VALUE_(tdict_term, TDICT_TERM_INT, position, 0, 0, NULL);
}

/** `start:stop:step`, with a positive step. */
TDICT_INLINE_ tdict_term tdict_term_slice(int64_t start, int64_t stop, int64_t step)
{
    return TDICT_VALUE_(tdict_term, TDICT_TERM_SLICE, start, stop, step, NULL);
}

/** `:` */
TDICT_INLINE_ tdict_term tdict_term_all(void)
{
    return tdict_term_slice(0, TDICT_END, 1);
}

/** `...` */
TDICT_INLINE_ tdict_term tdict_term_ellipsis(void)
{
    return TDICT_VALUE_(tdict_term, TDICT_TERM_ELLIPSIS, 0, 0, 0, NULL);
}

/** `None`: a new dim of length 1. */
TDICT_INLINE_ tdict_term tdict_term_new_axis(void)
{
    return TDICT_VALUE_(tdict_term, TDICT_TERM_NEW_AXIS, 0, 0, 0, NULL);
}

/** A list of positions, in any order. When a write repeats one, the last value wins. */
TDICT_INLINE_ tdict_term tdict_term_list(const int64_t *positions, int64_t count)
{
    return TDICT_VALUE_(tdict_term, TDICT_TERM_LIST, 0, count, 0, positions);
}

/** A mask over one dim. */
TDICT_INLINE_ tdict_term tdict_term_mask(const bool *mask, int64_t length)
{
    return TDICT_VALUE_(tdict_term, TDICT_TERM_MASK, 0, length, 0, mask);
}

/** Positions of any integer dtype and shape, or a TDICT_BOOL mask over as many dims as it has. */
TDICT_INLINE_ tdict_term tdict_term_array(const tdict_array *array)
{
    return TDICT_VALUE_(tdict_term, TDICT_TERM_ARRAY, 0, 0, 0, array);
}

#define TDICT_INDEX(...)                                                                           \
    TDICT_VALUE_(tdict_idx, TDICT_COUNT_(tdict_term, __VA_ARGS__),                                 \
                 TDICT_LIST_(tdict_term, __VA_ARGS__))
#define TDICT_AT(position) TDICT_INDEX(tdict_term_int(position))
#define TDICT_RANGE(start, stop) TDICT_INDEX(tdict_term_slice(start, stop, 1))
#define TDICT_ROWS(positions, count) TDICT_INDEX(tdict_term_list(positions, count))
#define TDICT_MASK(mask, length) TDICT_INDEX(tdict_term_mask(mask, length))

TDICT_END_DECLS

#endif
