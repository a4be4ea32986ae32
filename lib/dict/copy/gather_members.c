/* A fast path for the commonest copy out of a lazy stack: many small members, all alike. Each leaf
 * becomes one gather whose rows are the members' addresses, instead of one run for each member. */
#include "dict/write/txn.h"

enum { FEWEST_MEMBERS = 16, LARGEST_MEMBER_LEAF = 1024, UNCACHED_MEMBERS = 1024, AHEAD = 4 };

typedef struct gathering {
    tdi_txn *txn;
    int dim;
    size_t count;
} gathering;

/* One entry of the first member, and its counterpart in each of the others. */
typedef struct column {
    const tdi_entry *to;
    tdi_leaf *first;        /* of a leaf */
    tdi_picks *addresses;   /* of a leaf: in bytes from the first member's */
    const tdict **children; /* of a nested dict */
} column;

static bool are_alike(const tdi_field *a, const tdi_field *b)
{
    return a == b || (a && b && a->kind == b->kind && tdi_rows_are_alike(a, b) &&
                      tdi_same_name(a->name, b->name));
}

/* A member's leaves are four pointers away. Each of the four loads is prefetched for a different
 * coming member, for which the load before it has had time to arrive. */
TDI_INLINE void prefetch_members(const tdict *const *coming)
{
    __builtin_prefetch(coming[4 * (size_t)AHEAD]);
    __builtin_prefetch(&coming[4 * (size_t)AHEAD]->map);
    const tdi_table *table = coming[3 * (size_t)AHEAD]->table;
    if (table) {
        __builtin_prefetch(table);
        __builtin_prefetch(&table->batch);
    }
    if ((table = coming[2 * (size_t)AHEAD]->table)) {
        __builtin_prefetch(table->entries);
        __builtin_prefetch(table->entries + 2);
    }
    if ((table = coming[AHEAD]->table) && table->used)
        __builtin_prefetch(table->entries[0].storage);
}

/* Fill in one member's part of every column, so that each member is visited once. */
static bool scan_member(const tdict *first, const tdict *td, size_t member, const column *columns)
{
    int64_t row, rows;
    if (!td->table || td->table->used != first->table->used || tdi_load_children(td) ||
        !tdi_same_shape(tdi_batch(td), tdi_batch(first)) ||
        !tdi_row_span(td->table, &td->map, &row, &rows))
        return false;
    for (size_t i = 0; i < td->table->used; i++) {
        const tdi_entry *entry = &td->table->entries[i];
        const column *at = &columns[i];
        if (!are_alike(entry->field, first->table->entries[i].field))
            return false;
        if (at->children)
            at->children[member] = tdi_child_at(td, entry->child);
        if (!at->addresses)
            continue;
        const tdi_storage *storage = tdi_plain_storage(entry);
        if (!storage || storage->alias != at->first->storage->alias)
            return false;
        const char *data = storage->base + entry->offset + row * entry->field->row_bytes;
        at->addresses->coords[member] =
            (int64_t)((uintptr_t)data - (uintptr_t)(at->first->base + at->first->offset));
    }
    return true;
}

static bool begin_column(const gathering *how, const tdi_cursor *dst, const tdict *first,
                         size_t position, column *at)
{
    const tdi_entry *from = &first->table->entries[position];
    tdict_entry_kind kind = from->field->kind;
    at->to = tdi_table_match(dst->td->table, from->field, position);
    if (!at->to || at->to->field->kind != kind || kind == TDICT_NON_TENSOR)
        return false;
    if (kind == TDICT_NESTED) {
        at->children = tdi_copy_queue_scratch(&how->txn->queue, how->count * sizeof(tdict *));
        return at->children;
    }
    at->first = tdi_copy_queue_scratch(&how->txn->queue, sizeof *at->first);
    return at->first && !tdi_leaf_with_data(first, from, &first->map, at->first) &&
           tdi_numel(tdi_leaf_shape(at->first)) * tdi_item_size(at->first->dtype) <=
               LARGEST_MEMBER_LEAF &&
           !tdi_picks_new((int64_t)how->count, 1, &at->addresses);
}

static bool gather_leaf(const gathering *how, const tdi_cursor *dst, const column *at)
{
    tdi_leaf target, *source = at->first;
    tdi_dims whole;
    if (tdi_leaf_with_data(dst->td, at->to, dst->map, &target) ||
        tdi_stacked_shape(tdi_leaf_shape(source),
                          &(tdi_stack_position){NULL, how->dim, 0, (int64_t)how->count}, &whole) ||
        !tdi_same_shape(tdi_dims_shape(&whole), tdi_leaf_shape(&target)))
        return false;
    tdi_picks_find_bounds(at->addresses);
    for (int d = source->rank++; d >= 0; d--) {
        source->size[d] = whole.size[d];
        source->stride[d] = d == how->dim ? 0 : source->stride[d - (d > how->dim)];
        source->pick_step[d] = d == how->dim;
    }
    source->picks = at->addresses;
    source->first_pick = 0;
    source->pick_stride[0] = 1;
    return tdi_txn_copy_leaf(how->txn, &target, source) == TDICT_OK;
}

static bool gather_level(const gathering *how, const tdi_cursor *dst, const tdict *const *members);

static bool gather_nested(const gathering *how, const tdi_cursor *dst, const column *at)
{
    TDI_CURSOR(child);
    return !tdi_load_children(dst->td) &&
           !tdi_cursor_open(&child, tdi_child_at(dst->td, at->to->child), dst->pending) &&
           gather_level(how, &child, at->children);
}

static bool gather_level(const gathering *how, const tdi_cursor *dst, const tdict *const *members)
{
    const tdict *first = members[0];
    if (tdi_cursor_is_stack(dst) || !first->table ||
        (how->txn->same_keys && first->table->live != dst->td->table->live))
        return false;
    size_t width = first->table->used;
    TDI_AUTO_FREE column *columns = calloc(width + 1, sizeof *columns);
    bool ok = columns;
    for (size_t i = 0; ok && i < width; i++)
        ok = !first->table->entries[i].field || begin_column(how, dst, first, i, &columns[i]);
    for (size_t member = 0; ok && member < how->count; member++) {
        if (how->count >= UNCACHED_MEMBERS && member + 4 * (size_t)AHEAD < how->count)
            prefetch_members(&members[member]);
        ok = scan_member(first, members[member], member, columns);
    }
    for (size_t i = 0; columns && i < width; i++) {
        if (ok && columns[i].to)
            ok = (columns[i].children ? gather_nested : gather_leaf)(how, dst, &columns[i]);
        tdi_picks_release(columns[i].addresses);
    }
    return ok;
}

bool tdi_txn_gather_members(tdi_txn *txn, const tdi_cursor *dst, const tdict *stack)
{
    const gathering how = {txn, stack->stack_dim, tdi_child_count(stack)};
    if (how.count < FEWEST_MEMBERS || txn->tolerance)
        return false;
    const tdict_list *members = stack->children;
    size_t ops_before = txn->queue.count;
    if (gather_level(&how, dst, (const tdict *const *)members->items))
        return true;
    txn->queue.count = ops_before; /* jobs never merge into earlier ops, so this undoes them */
    return false;
}
