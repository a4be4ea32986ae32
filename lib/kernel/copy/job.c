/* Bringing a job to its simplest form. kernel/copy/lines.c runs it. */
#include "kernel/copy/job.h"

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
    if (tdi_dim_has_picks(dim))
        return false;
    if (job->masked_item || job->side[TDI_DST].dtype != job->side[TDI_SRC].dtype)
        return true;
    return dim->stride[TDI_DST] == item &&
           (src_stride == item || (src_stride == 0 && dim->size >= TDI_MIN_FILLED_ITEMS));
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

void tdi_job_narrow(const tdi_job *job, int dim, int64_t start, int64_t length, tdi_job *out)
{
    *out = *job;
    for (int d = 0; d < job->rank; d++)
        out->dim[d] = job->dim[d];
    out->dim[dim].size = length;
    for (int s = 0; s < 2; s++) {
        out->side[s].data += start * job->dim[dim].stride[s];
        if (out->side[s].rows)
            out->side[s].rows += start * job->dim[dim].pick[s];
    }
}

static bool source_varies(const tdi_dim *dim)
{
    return dim->stride[TDI_SRC] || dim->pick[TDI_SRC];
}

int64_t tdi_job_source_bytes(const tdi_job *job)
{
    int64_t bytes = tdi_item_size(job->side[TDI_SRC].dtype);
    for (int d = 0; d < job->rank; d++)
        bytes *= source_varies(&job->dim[d]) ? job->dim[d].size : 1;
    return bytes;
}

void tdi_job_split(tdi_job *job, char *temporary, uintptr_t alias, tdi_job *pack)
{
    tdi_side packed = {.data = temporary, .alias = alias, .dtype = job->side[TDI_SRC].dtype};
    *pack = (tdi_job){.side = {packed, job->side[TDI_SRC]}, .rank = job->rank};
    job->side[TDI_SRC] = packed;
    int64_t stride = tdi_item_size(packed.dtype);
    for (int d = job->rank - 1; d >= 0; d--) {
        tdi_dim *dim = &job->dim[d];
        pack->dim[d] = (tdi_dim){.size = 1};
        if (!source_varies(dim))
            continue;
        pack->dim[d] =
            (tdi_dim){dim->size, {stride, dim->stride[TDI_SRC]}, {0, dim->pick[TDI_SRC]}};
        dim->stride[TDI_SRC] = stride;
        dim->pick[TDI_SRC] = 0;
        stride *= dim->size;
    }
}
