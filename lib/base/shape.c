#include "base/shape.h"

#include "base/device.h"
#include "base/opts.h"

#include <inttypes.h>
#include <stdio.h>

tdict_status tdi_rank_check(int rank)
{
    if (rank < 0)
        return tdi_fail(TDICT_E_ARG, "negative rank %d", rank);
    if (rank > TDICT_MAX_RANK)
        return tdi_fail(TDICT_E_LIMIT, "%d dims are over the limit of %d", rank, TDICT_MAX_RANK);
    return TDICT_OK;
}

tdict_status tdi_shape_check(tdict_shape shape, int64_t item_size)
{
    TDI_TRY(tdi_rank_check(shape.rank));
    if (shape.rank && !shape.dims)
        return tdi_fail(TDICT_E_ARG, "a shape of rank %d has NULL dims", shape.rank);
    int64_t bytes = item_size;
    for (int d = 0; d < shape.rank; d++) {
        if (shape.dims[d] < 0)
            return tdi_fail(TDICT_E_SHAPE, "shape %s has a negative or ragged length",
                            TDI_SHOW(shape));
        if (__builtin_mul_overflow(bytes, TDI_MAX(shape.dims[d], 1), &bytes) ||
            bytes > TDI_MAX_BYTES)
            return tdi_fail(TDICT_E_LIMIT, "shape %s is too large to address", TDI_SHOW(shape));
    }
    return TDICT_OK;
}

tdict_status tdi_dims_join(tdi_dims *out, tdict_shape head, tdict_shape tail)
{
    TDI_TRY(tdi_rank_check(head.rank + tail.rank));
    out->rank = head.rank + tail.rank;
    for (int d = 0; d < head.rank; d++)
        out->size[d] = head.dims[d];
    for (int d = 0; d < tail.rank; d++)
        out->size[head.rank + d] = tail.dims[d];
    return TDICT_OK;
}

tdict_status tdi_dim_resolve(int64_t dim, int rank, int *out)
{
    if (dim < -rank || dim >= rank)
        return tdi_fail(TDICT_E_INDEX, "dim %" PRId64 " is out of range for %d batch dims", dim,
                        rank);
    *out = (int)(dim < 0 ? dim + rank : dim);
    return TDICT_OK;
}

void tdi_row_major_strides(tdict_shape shape, int64_t item_size, int64_t *strides)
{
    /* Unsigned, because tdict_array_of() comes here before anything has checked the shape. */
    uint64_t stride = (uint64_t)item_size;
    for (int d = shape.rank - 1; d >= 0; d--) {
        strides[d] = (int64_t)stride;
        stride *= (uint64_t)TDI_MAX(shape.dims[d], 1);
    }
}

tdict_array tdict_array_of(const void *data, tdict_dtype dtype, tdict_shape shape)
{
    tdict_array array = {.data = (void *)data, .dtype = dtype, .rank = shape.rank};
    if (shape.rank > 0 && !shape.dims)
        array.rank = -1;
    if (array.rank < 0 || array.rank > TDICT_MAX_RANK)
        return array;
    for (int d = 0; d < shape.rank; d++)
        array.shape[d] = shape.dims[d];
    tdi_row_major_strides(shape, 1, array.strides);
    return array;
}

tdict_status tdi_array_check(const tdict_array *array)
{
    if (!array)
        return tdi_fail(TDICT_E_ARG, "an array argument is NULL");
    TDI_TRY(tdi_dtype_check(array->dtype));
    int64_t item_size = tdi_item_size(array->dtype);
    tdict_shape shape = tdi_array_shape(array);
    TDI_TRY(tdi_shape_check(shape, item_size));
    TDI_TRY(tdi_flags_check(array->flags, TDICT_NO_WRITE));
    if (array->device.type != TDICT_CPU)
        TDI_TRY(tdi_device_check(array->device));
    if (!array->data && tdi_numel(shape))
        return tdi_fail(TDICT_E_ARG, "an array of shape %s has NULL data", TDI_SHOW(shape));
    for (int d = 0; d < array->rank; d++) {
        int64_t reach;
        if (__builtin_mul_overflow(array->strides[d], TDI_MAX(shape.dims[d], 1) * item_size,
                                   &reach) ||
            reach > TDI_MAX_BYTES || reach < -TDI_MAX_BYTES)
            return tdi_fail(TDICT_E_LIMIT, "strides %s are too large to address",
                            TDI_SHOW(tdi_shape_of(array->rank, array->strides)));
    }
    return TDICT_OK;
}

void tdi_array_span(const tdict_array *array, int64_t span[2])
{
    int64_t item_size = tdi_item_size(array->dtype);
    span[0] = span[1] = (intptr_t)array->data;
    if (!tdi_numel(tdi_array_shape(array)))
        return;
    span[1] += item_size;
    for (int d = 0; d < array->rank; d++)
        span[array->strides[d] > 0] += (array->shape[d] - 1) * array->strides[d] * item_size;
}

tdi_shape_text tdi_shape_to_text(tdict_shape shape)
{
    tdi_shape_text shown = {"["};
    size_t used = 1;
    for (int d = 0; d < shape.rank; d++)
        used += (size_t)snprintf(shown.text + used, sizeof shown.text - used, "%s%" PRId64,
                                 d ? ", " : "", shape.dims[d]);
    shown.text[used] = ']';
    return shown;
}
