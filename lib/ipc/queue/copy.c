/* Copying an item into a slot, or out of one. */
#include "dict/core/leaf.h"
#include "dict/write/txn.h"
#include "ipc/queue/queue.h"

/* For a small item that is laid out like the model, a transaction would cost more than all the rest
 * of the call. Such an item is just a few runs of bytes. */
enum { MOST_RUNS = 32, LONGEST_RUN = 16 << 10 };

typedef struct runs {
    int64_t slot;
    bool inward;
    int count;
    struct run {
        char *in_slot, *in_dict;
        size_t bytes;
    } each[MOST_RUNS];
} runs;

static bool find_runs(runs *self, const tdict *slots, const tdict *td)
{
    int64_t first, rows;
    if (td->kind != TDICT_DENSE || slots->kind != TDICT_DENSE ||
        td->table->live != slots->table->live ||
        !tdi_same_shape(tdi_batch(td), tdi_shape_after(tdi_batch(slots), 1)) ||
        !tdi_row_span(td->table, &td->map, &first, &rows) || tdi_load_children(td))
        return false;
    TDI_EACH_ENTRY (own, td->table) {
        const tdi_field *field = own->field;
        const tdi_entry *ours =
            tdi_table_match(slots->table, field, (size_t)(own - td->table->entries));
        if (!ours || ours->field->kind != field->kind)
            return false;
        if (field->kind == TDICT_NESTED) {
            if (!find_runs(self, tdi_child_at(slots, ours->child), tdi_child_at(td, own->child)))
                return false;
            continue;
        }
        const tdi_storage *storage = tdi_plain_storage(own);
        int64_t bytes = rows * field->row_bytes;
        if (!storage || ours->strides || storage->alias & TDI_GPU_BITS ||
            (storage->read_only && !self->inward) || !tdi_rows_are_alike(ours->field, field) ||
            bytes > LONGEST_RUN || self->count == MOST_RUNS)
            return false;
        if (bytes)
            self->each[self->count++] =
                (struct run){ours->storage->base + ours->offset + self->slot * bytes,
                             storage->base + own->offset + first * field->row_bytes, (size_t)bytes};
    }
    return true;
}

static tdict_status plan(tdi_txn *txn, const tdict *slots, int64_t slot, const tdict *td,
                         bool inward)
{
    tdi_map row;
    tdi_map_select(&row, tdi_batch(slots), 0, slot);
    txn->same_keys = txn->same_shapes = txn->same_values = true;
    return inward ? tdi_txn_copy(txn, slots, &row, td, NULL)
                  : tdi_txn_copy(txn, td, NULL, slots, &row);
}

static TDI_NOINLINE tdict_status copy_anything(const tdict *slots, int64_t slot, const tdict *td,
                                               bool inward)
{
    TDI_TXN(txn);
    TDI_TRY(plan(&txn, slots, slot, td, inward));
    return tdi_txn_commit(&txn);
}

static bool is_small_and_alike(runs *self, const tdict_queue *queue, uint64_t slot, const tdict *td,
                               bool inward)
{
    self->slot = (int64_t)slot;
    self->inward = inward;
    self->count = 0;
    return find_runs(self, queue->slots, td);
}

tdict_status tdi_queue_copy(const tdict_queue *queue, uint64_t slot, const tdict *td, bool inward)
{
    runs found;
    if (!is_small_and_alike(&found, queue, slot, td, inward))
        return copy_anything(queue->slots, (int64_t)slot, td, inward);
    for (const struct run *it = found.each; it < found.each + found.count; it++)
        memmove(inward ? it->in_slot : it->in_dict, inward ? it->in_dict : it->in_slot, it->bytes);
    return TDICT_OK;
}

tdict_status tdi_queue_check_fits(const tdict_queue *queue, const tdict *td)
{
    runs found;
    if (is_small_and_alike(&found, queue, 0, td, true))
        return TDICT_OK;
    TDI_TXN(txn);
    TDI_TRY(plan(&txn, queue->slots, 0, td, true));
    return tdi_txn_check_text(&txn);
}
