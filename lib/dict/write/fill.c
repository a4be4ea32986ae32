/* Adding fills to a transaction. */
#include "dict/write/txn.h"
#include "kernel/copy/cast.h"

static tdict_status queue_masked_leaf(tdi_txn *txn, const tdi_leaf *dst, const char *item,
                                      const tdi_leaf *mask)
{
    if (dst->read_only)
        return tdi_not_writable(dst);
    tdi_leaf spread = *mask;
    for (; spread.rank < dst->rank; spread.rank++) {
        spread.size[spread.rank] = dst->size[spread.rank];
        spread.stride[spread.rank] = spread.pick_step[spread.rank] = 0;
    }
    tdi_job *job;
    TDI_TRY(tdi_txn_make_job(txn, dst, &spread, &job));
    job->masked_item = item;
    return tdi_copy_queue_add_job(&txn->queue, job);
}

static tdict_status queue_fill_leaf(tdi_txn *txn, tdi_leaf *dst, const tdict_scalar *value,
                                    const tdi_leaf *mask)
{
    char *item = tdi_copy_queue_scratch(&txn->queue, TDI_MAX_ITEM_BYTES);
    if (!item)
        return tdi_no_memory();
    memset(item, 0, TDI_MAX_ITEM_BYTES);
    if (value)
        TDI_TRY(tdi_scalar_encode(*value, dst->dtype, item));
    if (mask)
        return queue_masked_leaf(txn, dst, item, mask);
    /* Elements that share memory all want the same value, so a fill may have them. */
    for (int d = 0; d < dst->rank; d++)
        if (tdi_leaf_is_expanded(dst, d))
            dst->size[d] = 1;
    tdi_leaf src;
    tdi_leaf_row_major(NULL, dst->dtype, tdi_leaf_shape(dst), &src);
    src.base = item;
    src.is_literal = true;
    memset(src.stride, 0, sizeof src.stride);
    return tdi_txn_copy_leaf(txn, dst, &src);
}

tdict_status tdi_txn_fill_entry(tdi_txn *txn, const tdi_cursor *at, const tdi_entry *entry,
                                const tdict_scalar *value, const tdi_leaf *mask)
{
    if (entry->field->kind == TDICT_NESTED) {
        TDI_TRY(tdi_load_children(at->td));
        return tdi_txn_fill(txn, tdi_child_at(at->td, entry->child), at->pending, value, mask);
    }
    tdi_leaf leaf;
    TDI_TRY(tdi_leaf_with_data(at->td, entry, at->map, &leaf));
    return queue_fill_leaf(txn, &leaf, value, mask);
}

static tdict_status queue_fill_member(tdi_txn *txn, const tdict *stack, size_t position,
                                      const tdict_scalar *value, const tdi_leaf *mask)
{
    tdi_leaf slice;
    if (mask && stack->stack_dim < mask->rank) {
        slice = *mask;
        tdi_leaf_select(&slice, stack->stack_dim, (int64_t)position);
        mask = &slice;
        /* A member that the mask passes over may be read-only, or unable to hold the value. */
        if (!slice.rank && !slice.base[slice.offset])
            return TDICT_OK;
    }
    return tdi_txn_fill(txn, tdi_child_at(stack, position), NULL, value, mask);
}

tdict_status tdi_txn_fill(tdi_txn *txn, const tdict *td, const tdi_map *map,
                          const tdict_scalar *value, const tdi_leaf *mask)
{
    TDI_CURSOR(at);
    TDI_TRY(tdi_cursor_open(&at, td, map));
    if (tdi_cursor_is_stack(&at)) {
        for (size_t i = 0; i < tdi_child_count(at.td); i++)
            TDI_TRY(tdi_in_member(queue_fill_member(txn, at.td, i, value, mask), (int64_t)i));
        return TDICT_OK;
    }
    const tdi_table *table = at.td->table;
    int64_t first = 0, rows = 0;
    bool zero_runs = !value && !mask && tdi_row_span(table, at.map, &first, &rows);
    TDI_EACH_ENTRY (entry, table) {
        const tdi_field *field = entry->field;
        const tdi_storage *storage = tdi_plain_storage(entry);
        if (zero_runs && storage && !storage->read_only)
            TDI_TRY(tdi_copy_queue_add_run(&txn->queue,
                                           storage->base + entry->offset + first * field->row_bytes,
                                           storage->alias, NULL, 0, rows * field->row_bytes));
        else if (field->kind != TDICT_NON_TENSOR)
            TDI_TRY(tdi_in_name(tdi_txn_fill_entry(txn, &at, entry, value, mask), field->name));
    }
    return TDICT_OK;
}
