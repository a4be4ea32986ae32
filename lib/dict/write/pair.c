/* Walking two dicts of any kinds side by side, down to pairs of leaves. */
#include "dict/write/txn.h"

typedef struct pairing {
    tdi_txn *txn;
    /* The source's dims line up with the destination's from the left, so that a leaf with fewer of
     * them would have batch dims broadcast along the wrong ones. */
    bool lined_up;
    /* The destination's stacks whose member is yet to be selected in a source with fewer batch
     * dims. Only the rank of each source leaf tells in which of its dims. */
    const tdi_stack_position *stacks;
} pairing;

static tdict_status pair(const pairing *how, const tdict *dst, const tdi_map *dst_map,
                         const tdict *src, const tdi_map *src_map);

static tdict_status check_leaf_ranks(const pairing *how, tdict_shape dst, int dst_batch_rank,
                                     tdict_shape src, int src_batch_rank)
{
    int added = dst.rank - src.rank;
    if (how->txn->tolerance && !tdi_same_shape(dst, src))
        return tdi_fail(TDICT_E_SHAPE, "the shapes differ");
    if (added &&
        (how->lined_up || (added > 0 && src_batch_rank && added + src_batch_rank > dst_batch_rank)))
        return tdi_not_lined_up(dst, src);
    if (how->txn->same_shapes && tdi_numel(dst) != tdi_numel(src))
        return tdi_fail(TDICT_E_SHAPE, "cannot write shape %s into shape %s", TDI_SHOW(src),
                        TDI_SHOW(dst));
    return TDICT_OK;
}

static TDI_NOINLINE tdict_status pair_entries(const pairing *how, const tdi_cursor *dst,
                                              const tdi_entry *to, const tdi_cursor *src,
                                              const tdi_entry *from)
{
    tdict_entry_kind kind = from->field->kind;
    if (to->field->kind != kind)
        return tdi_fail(TDICT_E_KEY, "cannot copy %s into %s", tdi_kind_phrase(kind),
                        tdi_kind_phrase(to->field->kind));
    if (kind == TDICT_NESTED) {
        TDI_TRY(tdi_load_children(dst->td));
        TDI_TRY(tdi_load_children(src->td));
        return pair(how, tdi_child_at(dst->td, to->child), dst->pending,
                    tdi_child_at(src->td, from->child), src->pending);
    }
    tdi_leaf target, source;
    tdi_dims whole;
    TDI_TRY(tdi_leaf_with_data(dst->td, to, dst->map, &target));
    TDI_TRY(tdi_leaf_with_data(src->td, from, src->map, &source));
    TDI_TRY(tdi_stacked_shape(tdi_leaf_shape(&target), how->stacks, &whole));
    if (kind == TDICT_NON_TENSOR && !tdi_text_of(source.storage)->per_element)
        tdi_leaf_row_major(source.storage, 0, TDICT_NO_DIMS, &source);
    else
        TDI_TRY(check_leaf_ranks(how, tdi_dims_shape(&whole), whole.rank - to->field->rank,
                                 tdi_leaf_shape(&source), src->map->rank));
    TDI_TRY(tdi_leaf_fit(&source, tdi_dims_shape(&whole), how->stacks));
    return tdi_txn_copy_leaf(how->txn, &target, &source);
}

static tdict_status missing_key(const tdi_field *field)
{
    return tdi_in_name(tdi_fail(TDICT_E_KEY,
                                "the destination has no such key; tdict_update_() allows that with "
                                "TDICT_SKIP_MISSING or TDICT_ADD_MISSING"),
                       field->name);
}

static tdict_status check_keys_are_in(const tdi_table *table, const tdi_table *other,
                                      const char *message)
{
    TDI_EACH_ENTRY (entry, table)
        if (!tdi_table_match(other, entry->field, (size_t)(entry - table->entries)))
            return tdi_in_name(tdi_fail(TDICT_E_KEY, "%s", message), entry->field->name);
    return TDICT_OK;
}

static TDI_NOINLINE tdict_status check_same_keys(const tdi_table *into, const tdi_table *out_of,
                                                 bool skip_missing)
{
    TDI_TRY(check_keys_are_in(into, out_of, "the source lacks this key, and must have them all"));
    if (skip_missing || into->live == out_of->live)
        return TDICT_OK;
    return check_keys_are_in(out_of, into, "there is no room for this key; tdict_exclude() it");
}

/* Taking the padding along lets runs merge, so that an arena reaches a GPU in one copy. A file's
 * padding stays zero. */
static TDI_NOINLINE int64_t common_padding(const tdi_storage *target, int64_t target_end,
                                           const tdi_storage *source, int64_t source_end)
{
    int64_t bytes = target->backing == TDICT_FILE ? 0 : tdi_padding_at(target, target_end);
    return bytes && bytes == tdi_padding_at(source, source_end) ? bytes : 0;
}

TDI_INLINE tdict_status pair_dense(const pairing *how, const tdi_cursor *dst, const tdi_cursor *src)
{
    tdi_txn *txn = how->txn;
    const tdi_table *into = dst->td->table, *out_of = src->td->table;
    int64_t dst_row = 0, src_row = 0, rows = 0;
    bool in_runs = !how->stacks && !txn->tolerance &&
                   tdi_same_shape(tdi_cursor_batch(dst), tdi_cursor_batch(src)) &&
                   tdi_row_span(into, dst->map, &dst_row, &rows) &&
                   tdi_row_span(out_of, src->map, &src_row, &rows);
    if (txn->tolerance && into->live != out_of->live)
        return tdi_fail(TDICT_E_KEY, "the keys differ");
    if (TDI_UNLIKELY(txn->same_keys))
        TDI_TRY(check_same_keys(into, out_of, txn->skip_missing));
    TDI_EACH_ENTRY (from, out_of) {
        const tdi_field *field = from->field;
        const tdi_entry *to = tdi_table_match(into, field, (size_t)(from - out_of->entries));
        if (TDI_UNLIKELY(!to)) {
            if (!txn->skip_missing)
                return missing_key(field);
            continue;
        }
        const tdi_storage *target = tdi_plain_storage(to), *source = tdi_plain_storage(from);
        if (TDI_UNLIKELY(!in_runs || !target || !source || target->read_only ||
                         !tdi_rows_are_alike(to->field, field))) {
            TDI_TRY(tdi_in_name(pair_entries(how, dst, to, src, from), field->name));
            continue;
        }
        int64_t bytes = rows * field->row_bytes, write_at = to->offset + dst_row * field->row_bytes,
                read_at = from->offset + src_row * field->row_bytes;
        if (TDI_UNLIKELY((target->alias | source->alias) & TDI_GPU_BITS) && bytes &&
            (write_at + bytes) % TDI_ALIGNMENT)
            bytes += common_padding(target, write_at + bytes, source, read_at + bytes);
        TDI_TRY(tdi_copy_queue_add_run(&txn->queue, target->base + write_at, target->alias,
                                       source->base + read_at, source->alias, bytes));
    }
    return TDICT_OK;
}

static tdict_status pair_members_with_whole(const pairing *how, const tdi_cursor *dst,
                                            const tdi_cursor *src)
{
    tdi_stack_position here = {how->stacks, dst->td->stack_dim, 0,
                               (int64_t)tdi_child_count(dst->td)};
    const pairing within = {how->txn, how->lined_up, &here};
    for (; here.position < here.count; here.position++)
        TDI_TRY(tdi_in_member(pair(&within, tdi_child_at(dst->td, (size_t)here.position), NULL,
                                   src->td, src->pending),
                              here.position));
    return TDICT_OK;
}

/* The map from a cursor's coordinates to those of its handle, in full. */
static tdict_status pending_in_full(const tdi_cursor *at, tdi_map *map)
{
    return tdi_map_widen(map, at->pending ? at->pending : &tdi_identity_map, tdi_batch(at->td));
}

/* Pair each member of the stack on one side with the matching slice of the other side. */
static tdict_status pair_by_slices(const pairing *how, const tdi_cursor *dst, const tdi_cursor *src)
{
    bool stacked_source = !tdi_cursor_is_stack(dst);
    const tdi_cursor *stack = stacked_source ? src : dst, *other = stacked_source ? dst : src;
    int dim = stack->td->stack_dim;
    int64_t count = stack->map->size[dim],
            length = dim < other->map->rank ? other->map->size[dim] : -1;
    int64_t slices = stacked_source ? length : count, sources = stacked_source ? count : length;
    if (length < 0 || (sources != slices && (sources != 1 || how->txn->same_shapes)))
        return tdi_fail(TDICT_E_SHAPE, "cannot write batch size %s into batch size %s",
                        TDI_SHOW(tdi_cursor_batch(src)), TDI_SHOW(tdi_cursor_batch(dst)));
    if (!slices) { /* nothing to write, but keys and shapes are still checked */
        tdi_map none;
        tdi_map_narrow(&none, tdi_cursor_batch(src), dim, 0, 0);
        return pair(how, dst->td, dst->pending, src->td, &none);
    }
    if (stacked_source && tdi_txn_gather_members(how->txn, dst, stack->td))
        return TDICT_OK;
    TDI_MAP(whole);
    TDI_TRY(pending_in_full(other, &whole));
    const pairing within = {how->txn, true, NULL};
    for (int64_t i = 0; i < slices; i++) {
        int64_t source = sources == 1 ? 0 : i;
        TDI_MAP(slice);
        tdi_map_fix(&slice, &whole, dim, stacked_source ? i : source);
        const tdict *member = tdi_child_at(stack->td, (size_t)(stacked_source ? source : i));
        TDI_TRY(tdi_in_member(stacked_source ? pair(&within, dst->td, &slice, member, NULL)
                                             : pair(&within, member, NULL, src->td, &slice),
                              i));
    }
    return TDICT_OK;
}

/* Where an index of several dims repeats, the last value in row-major order must win, so its outer
 * dims have to be walked before a stack along an inner one. Returns such a dim, or -1. */
static int dim_to_walk_first(const tdi_cursor *dst, const tdi_cursor *src)
{
    const tdi_map *map = dst->map;
    int stack_dim = src->td->stack_dim;
    if (!map->picks || map->picks->distinct || stack_dim >= map->rank ||
        map->axis[stack_dim] != TDI_PICK_AXIS)
        return -1;
    for (int d = 0; d < stack_dim; d++)
        if (map->axis[d] == TDI_PICK_AXIS && map->size[d] > 1 &&
            (src->map->size[d] == map->size[d] || src->map->size[d] == 1))
            return d;
    return -1;
}

static tdict_status pair_along(const pairing *how, const tdi_cursor *dst, const tdi_cursor *src,
                               int dim)
{
    TDI_MAP(whole);
    TDI_TRY(pending_in_full(dst, &whole));
    for (int64_t i = 0; i < whole.size[dim]; i++) {
        TDI_MAP(to);
        tdi_map from;
        tdi_map_fix(&to, &whole, dim, i);
        tdi_map_select(&from, tdi_cursor_batch(src), dim, src->map->size[dim] == 1 ? 0 : i);
        TDI_TRY(pair(&(pairing){how->txn, true, NULL}, dst->td, &to, src->td, &from));
    }
    return TDICT_OK;
}

/* For a source with stacks, the choice cannot be left to each leaf, so its batch size must say how
 * it lines up: as the trailing dims of the destination's if it can, or else as the leading ones. */
static tdict_status pair_expanded(const pairing *how, const tdi_cursor *dst, const tdi_cursor *src)
{
    tdict_shape to = tdi_cursor_batch(dst), from = tdi_cursor_batch(src);
    TDI_MAP(stretch);
    TDI_MAP(whole);
    TDI_MAP(expanded);
    tdict_status status = tdi_map_expand(&stretch, from, to);
    if (status)
        return tdi_starts_with(to, from) ? pair_by_slices(how, dst, src) : status;
    TDI_TRY(pending_in_full(src, &whole));
    TDI_TRY(tdi_map_compose(&expanded, &stretch, &whole));
    return pair(&(pairing){how->txn, true, NULL}, dst->td, dst->pending, src->td, &expanded);
}

static TDI_NOINLINE tdict_status pair_with_stack(const pairing *how, const tdi_cursor *dst,
                                                 const tdi_cursor *src)
{
    bool fewer_dims = src->map->rank < dst->map->rank;
    if (how->stacks || (fewer_dims && !tdi_has_kind(src->td, TDICT_LAZY_STACK)))
        return pair_members_with_whole(how, dst, src);
    if (fewer_dims && !how->lined_up)
        return pair_expanded(how, dst, src);
    int first = dim_to_walk_first(dst, src);
    return first < 0 ? pair_by_slices(how, dst, src) : pair_along(how, dst, src, first);
}

TDI_INLINE tdict_status pair_cursors(const pairing *how, const tdi_cursor *dst,
                                     const tdi_cursor *src)
{
    if (TDI_UNLIKELY(how->txn->tolerance) &&
        !tdi_same_shape(tdi_cursor_batch(dst), tdi_cursor_batch(src)))
        return tdi_fail(TDICT_E_SHAPE, "the batch sizes differ");
    if (tdi_cursor_is_stack(dst) || tdi_cursor_is_stack(src))
        return pair_with_stack(how, dst, src);
    return pair_dense(how, dst, src);
}

static tdict_status pair(const pairing *how, const tdict *dst, const tdi_map *dst_map,
                         const tdict *src, const tdi_map *src_map)
{
    TDI_CURSOR(to);
    TDI_CURSOR(from);
    TDI_TRY(tdi_cursor_open(&to, dst, dst_map));
    TDI_TRY(tdi_cursor_open(&from, src, src_map));
    return pair_cursors(how, &to, &from);
}

tdict_status tdi_txn_copy(tdi_txn *txn, const tdict *dst, const tdi_map *dst_map, const tdict *src,
                          const tdi_map *src_map)
{
    int rank = tdi_rank_through(dst, dst_map);
    const pairing how = {txn, rank && tdi_rank_through(src, src_map) >= rank, NULL};
    return pair(&how, dst, dst_map, src, src_map);
}
