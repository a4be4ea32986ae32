/* The public face of the copy queue, for memory that is in no dict. */
#include "base/dtype.h"
#include "base/opts.h"
#include "base/shape.h"
#include "kernel/copy/queue.h"

#include <tdict/engine.h>

_Static_assert(sizeof(tdi_copy_queue) <= sizeof(tdict_copies), "callers make the room for a queue");
_Static_assert(_Alignof(tdict_copies) % _Alignof(tdi_copy_queue) == 0, "and align it");

static tdi_copy_queue *queue_in(tdict_copies *copies)
{
    return (tdi_copy_queue *)copies;
}

void tdict_copies_init(tdict_copies *copies)
{
    if (copies)
        tdi_copy_queue_init(queue_in(copies));
}

void tdict_copies_destroy(tdict_copies *copies)
{
    if (copies)
        tdi_copy_queue_free(queue_in(copies));
}

void *tdict_copies_alloc(tdict_copies *copies, size_t bytes)
{
    return copies && bytes <= PTRDIFF_MAX ? tdi_copy_queue_scratch(queue_in(copies), bytes) : NULL;
}

static tdict_status check_side(const tdict_strided *side, int rank)
{
    if (!side || (rank && (!side->strides || (side->rows && !side->row_steps))))
        return tdi_fail(TDICT_E_ARG, "a side of the copy is NULL, or its strides or row steps are");
    return tdi_dtype_check(side->dtype);
}

static tdi_side side_of(const tdict_strided *side)
{
    return (tdi_side){.data = side->data,
                      .dtype = side->dtype,
                      .rows = side->rows,
                      .row_bytes = side->row_bytes,
                      .row_min = side->min_row,
                      .row_max = side->max_row};
}

static tdict_status add_job(tdi_copy_queue *queue, const tdict_strided *dst,
                            const tdict_strided *src, tdict_shape shape)
{
    tdi_job *job = tdi_copy_queue_scratch(queue, tdi_job_size(shape.rank));
    if (!job)
        return tdi_no_memory();
    *job = (tdi_job){.side = {side_of(dst), side_of(src)},
                     .repeats = dst->rows && !dst->distinct_rows,
                     .rank = shape.rank};
    for (int d = 0; d < shape.rank; d++)
        job->dim[d] =
            (tdi_dim){shape.dims[d],
                      {dst->strides[d], src->strides[d]},
                      {dst->rows ? dst->row_steps[d] : 0, src->rows ? src->row_steps[d] : 0}};
    return tdi_copy_queue_add_job(queue, job);
}

tdict_status tdict_copies_add(tdict_copies *copies, const tdict_strided *dst,
                              const tdict_strided *src, tdict_shape shape)
{
    TDI_REQUIRE(copies);
    TDI_TRY(check_side(dst, shape.rank));
    TDI_TRY(check_side(src, shape.rank));
    int64_t bytes = tdi_item_size(dst->dtype);
    TDI_TRY(tdi_shape_check(shape, bytes));
    if (dst->dtype != src->dtype)
        TDI_TRY(tdi_dtype_check_cast(dst->dtype, src->dtype));
    bool is_run = dst->dtype == src->dtype && !dst->rows && !src->rows;
    for (int d = shape.rank; d--; bytes *= shape.dims[d])
        is_run &= shape.dims[d] == 1 || (dst->strides[d] == bytes && src->strides[d] == bytes);
    if (bytes && (!dst->data || !src->data))
        return tdi_fail(TDICT_E_ARG, "a side of the copy has NULL data");
    if (is_run || !bytes)
        return tdi_copy_queue_add_run(queue_in(copies), dst->data, 0, src->data, 0, bytes);
    return add_job(queue_in(copies), dst, src, shape);
}

tdict_status tdict_copies_add_zeros(tdict_copies *copies, void *dst, int64_t bytes)
{
    TDI_REQUIRE(copies);
    if (bytes < 0 || (bytes && !dst))
        return tdi_fail(TDICT_E_ARG, "cannot zero NULL, or a negative number of bytes");
    return tdi_copy_queue_add_run(queue_in(copies), dst, 0, NULL, 0, bytes);
}

tdict_status tdict_copies_run(tdict_copies *copies, uint32_t flags)
{
    TDI_REQUIRE(copies);
    TDI_TRY(tdi_flags_check(flags, TDICT_NO_OVERLAP));
    return flags ? tdi_copy_queue_run_apart(queue_in(copies))
                 : tdi_copy_queue_run(queue_in(copies));
}
