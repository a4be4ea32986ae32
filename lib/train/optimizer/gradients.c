/* Finding each worker's gradient of each parameter. Those that are not plain host memory, or that
 * the update would overwrite, are first copied to a staging block, all in one transaction. */
#include "train/optimizer/optimizer.h"

#include <tdict/inspect.h>

typedef struct search {
    tdict_optimizer *optimizer;
    bool by_worker; /* the gradients have a dim for the workers */
    bool from_gpu;
    int64_t bytes; /* of all that was found */
    /* For the current parameter. */
    tdi_dims shape; /* that its entry must have */
    tdi_host_array *rows;
    tdict_dtype dtype; /* that holds all the rows */
    bool in_place;
} search;

static tdict_status entry_shape(const search *s, const tdi_parameter *p, tdi_dims *out)
{
    return tdi_dims_join(out, tdi_shape_of(s->by_worker, &s->optimizer->workers),
                         tdi_parameter_shape(p));
}

static void take_row(search *s, int64_t worker, const tdi_leaf *row)
{
    if (tdi_is_plain_on_host(row) && !tdi_update_writes(s->optimizer, row))
        s->rows[worker] = (tdi_host_array){row->base + row->offset, row->dtype};
    else
        s->in_place = false;
}

static tdict_status take_rows(void *context, const tdi_cursor *at, const tdi_entry *entry,
                              const tdi_stack_position *stacks)
{
    search *s = context;
    tdi_leaf leaf;
    tdi_dims whole;
    TDI_TRY(tdi_visited_leaf(at, entry, TDICT_LEAF, &leaf));
    TDI_TRY(tdi_check_real_dtype(leaf.dtype));
    TDI_TRY(tdi_stacked_shape(tdi_leaf_shape(&leaf), stacks, &whole));
    TDI_TRY(tdi_check_shape_is(tdi_dims_shape(&whole), tdi_dims_shape(&s->shape)));
    s->bytes += tdi_numel(tdi_leaf_shape(&leaf)) * tdi_item_size(leaf.dtype);
    s->dtype = !s->dtype || s->dtype == leaf.dtype ? leaf.dtype : TDICT_FLOAT32;
    s->from_gpu |= leaf.device.type == TDICT_CUDA;
    if (stacks && s->by_worker && !stacks->outer && !stacks->dim) {
        take_row(s, stacks->position, &leaf);
    } else if (stacks) {
        s->in_place = false;
    } else if (!s->by_worker) {
        take_row(s, 0, &leaf);
    } else {
        for (int64_t worker = 0; worker < s->optimizer->workers && s->in_place; worker++) {
            tdi_leaf row = leaf;
            tdi_leaf_select(&row, 0, worker);
            take_row(s, worker, &row);
        }
    }
    return TDICT_OK;
}

static tdict_status count_workers(search *s, const tdict *gradients)
{
    tdict_optimizer *self = s->optimizer;
    tdict_shape batch = tdi_batch(gradients);
    s->by_worker = batch.rank == tdi_batch(self->td).rank + 1;
    if (s->by_worker && batch.dims[0] < 1)
        return tdi_fail(TDICT_E_SHAPE, "batch size %s has no rows for workers", TDI_SHOW(batch));
    self->workers = s->by_worker ? batch.dims[0] : 1;
    if (self->workers <= self->row_capacity)
        return TDICT_OK;
    tdi_host_array *rows = calloc((size_t)self->workers, self->count * sizeof *rows);
    if (!rows)
        return tdi_no_memory();
    free(self->rows);
    self->rows = rows;
    self->row_capacity = self->workers;
    return TDICT_OK;
}

static int64_t staged_row_bytes(const tdi_parameter *p)
{
    return p->count * tdi_item_size(p->staged_as);
}

static int64_t staged_bytes(const tdict_optimizer *self, const tdi_parameter *p)
{
    return p->staged_as ? TDI_ROUND_UP(self->workers * staged_row_bytes(p), TDI_ALIGNMENT) : 0;
}

static tdict_status reserve_staging(tdict_optimizer *self, int64_t size, bool pinned)
{
    const tdi_storage *old = self->staging;
    if (old && old->size >= size && (!pinned || old->backing == TDICT_PINNED))
        return TDICT_OK;
    tdi_storage_drop(TDI_TAKE(self->staging), 1);
    return tdi_storage_new(pinned ? TDICT_IN_PINNED : TDICT_IN_HEAP, size, false, &self->staging);
}

static tdict_status copy_to_staging(const search *s, const tdict *gradients)
{
    tdict_optimizer *self = s->optimizer;
    int64_t size = 0, used = 0;
    TDI_EACH_PARAMETER (p, self)
        if ((size += staged_bytes(self, p)) > TDI_MAX_BYTES)
            return tdi_fail(TDICT_E_LIMIT, "the dict is too large to address");
    if (!size)
        return TDICT_OK;
    TDI_TRY(reserve_staging(self, size, s->from_gpu));
    TDI_TXN(txn);
    TDI_EACH_PARAMETER (p, self) {
        if (!p->staged_as)
            continue;
        tdi_dims shape;
        tdi_leaf into;
        TDI_TRY(entry_shape(s, p, &shape));
        tdi_leaf_row_major(self->staging, p->staged_as, tdi_dims_shape(&shape), &into);
        into.offset = used;
        TDI_TRY(tdi_txn_read_entry(&txn, gradients, p->key, &into));
        for (int64_t worker = 0; worker < self->workers; worker++)
            p->rows[worker] =
                (tdi_host_array){into.base + used + worker * staged_row_bytes(p), p->staged_as};
        used += staged_bytes(self, p);
    }
    return tdi_txn_commit(&txn);
}

tdict_status tdi_find_gradients(tdict_optimizer *self, const tdict *gradients, int64_t closing)
{
    search s = {.optimizer = self};
    TDI_TRY(count_workers(&s, gradients));
    TDI_EACH_PARAMETER (p, self) {
        p->rows = NULL;
        p->staged_as = 0;
        if (tdi_kind_at(gradients, p->key) != TDICT_LEAF)
            continue;
        s.rows = self->rows + (p - self->parameters) * self->workers;
        s.dtype = 0;
        s.in_place = true;
        TDI_TRY(tdi_in_path(entry_shape(&s, p, &s.shape), p->key));
        TDI_TRY(tdi_visit(gradients, NULL, p->key, take_rows, &s));
        if (closing >= p->frozen_until) {
            p->rows = s.rows;
            p->staged_as = s.in_place ? 0 : s.dtype;
        }
    }
    TDI_TRY(tdi_check_no_others(self, gradients, s.bytes));
    return copy_to_staging(&s, gradients);
}
