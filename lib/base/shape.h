/* Shapes and arrays: checks, arithmetic and their spelling in messages. */
#ifndef TDI_BASE_SHAPE_H
#define TDI_BASE_SHAPE_H

#include "base/dtype.h"

/* The length of a dim on which the members of a lazy stack disagree. */
#define TDI_RAGGED ((int64_t)-1)

/* No shape may describe more bytes, so that sums of a few offsets cannot overflow. */
#define TDI_MAX_BYTES ((int64_t)1 << 56)

/* A shape that holds its own dims. */
typedef struct tdi_dims {
    int rank;
    int64_t size[TDICT_MAX_RANK];
} tdi_dims;

static inline tdict_shape tdi_shape_of(int rank, const int64_t *dims)
{
    return (tdict_shape){rank, dims};
}

static inline tdict_shape tdi_dims_shape(const tdi_dims *dims)
{
    return tdi_shape_of(dims->rank, dims->size);
}

static inline tdict_shape tdi_array_shape(const tdict_array *array)
{
    return tdi_shape_of(array->rank, array->shape);
}

static inline tdict_shape tdi_shape_after(tdict_shape shape, int skipped)
{
    return skipped ? tdi_shape_of(shape.rank - skipped, shape.dims + skipped) : shape;
}

/* For a shape that has passed tdi_shape_check(). */
static inline int64_t tdi_numel(tdict_shape shape)
{
    int64_t count = 1;
    for (int d = 0; d < shape.rank; d++)
        count *= shape.dims[d];
    return count;
}

static inline bool tdi_starts_with(tdict_shape shape, tdict_shape prefix)
{
    if (shape.rank < prefix.rank)
        return false;
    for (int d = 0; d < prefix.rank; d++)
        if (shape.dims[d] != prefix.dims[d])
            return false;
    return true;
}

static inline bool tdi_same_shape(tdict_shape a, tdict_shape b)
{
    return a.rank == b.rank && tdi_starts_with(a, b);
}

/* Step row-major coordinates; false once they wrap around to zero. */
static inline bool tdi_next_coords(int64_t *coords, tdict_shape shape)
{
    for (int d = shape.rank - 1; d >= 0; d--) {
        if (++coords[d] < shape.dims[d])
            return true;
        coords[d] = 0;
    }
    return false;
}

tdict_status tdi_rank_check(int rank);

/* Rank, signs and size. Zero lengths count as 1, since strides are products of the other dims. */
tdict_status tdi_shape_check(tdict_shape shape, int64_t item_size);

/* `head` followed by `tail`. Only the rank is checked. */
tdict_status tdi_dims_join(tdi_dims *out, tdict_shape head, tdict_shape tail);

/* Turn a possibly negative dim into one in [0, rank). */
tdict_status tdi_dim_resolve(int64_t dim, int rank, int *out);

void tdi_row_major_strides(tdict_shape shape, int64_t item_size, int64_t *strides);
tdict_status tdi_array_check(const tdict_array *array);

/* The first byte, and the one after the last. They are equal if there are no elements. Signed, as
 * strides can lead below address 0. */
void tdi_array_span(const tdict_array *array, int64_t span[2]);

typedef struct tdi_shape_text {
    char text[TDICT_MAX_RANK * 22 + 4];
} tdi_shape_text;

tdi_shape_text tdi_shape_to_text(tdict_shape shape);
#define TDI_SHOW(shape) (tdi_shape_to_text(shape).text)

#endif
