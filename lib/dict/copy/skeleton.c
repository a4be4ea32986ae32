#include "dict/copy/skeleton.h"

#include "dict/core/attributes.h"
#include "dict/edit/edit.h"
#include "dict/non_tensor/cells.h"
#include "dict/non_tensor/slots.h"
#include "dict/view/derive.h"

void tdi_skeleton_head(tdi_skeleton_opts *how, const tdict *td, tdict_shape batch)
{
    how->head.rank = how->replaced = batch.rank;
    for (int d = 0; d < batch.rank; d++) {
        how->head.size[d] = batch.dims[d];
        how->names[d] = tdi_dim_field(td, d);
    }
}

static tdict_status add_room(tdi_text *text, const tdi_cursor *at, const tdi_entry *from,
                             const tdi_skeleton_opts *how)
{
    if (how->text == TDI_NULL_TEXT)
        return TDICT_OK;
    tdi_cells room = tdi_text_room_of(tdi_text_of(from->storage));
    tdi_leaf leaf;
    TDI_TRY(tdi_leaf_of_entry(at->td, from, at->map, &leaf));
    if (how->text == TDI_SAME_TEXT)
        tdi_cells_measure(text, &leaf);
    else
        tdi_cells_widen(&text->cells, room);
    if (how->text == TDI_RING_TEXT || room.inherited)
        tdi_slots_sample(text, &leaf);
    text->keeps_slots |= how->text == TDI_RING_TEXT && tdi_text_of(from->storage)->cells.slots;
    return TDICT_OK;
}

static tdict_status skeleton_text(const tdi_table *table, const tdi_cursor *at,
                                  const tdi_entry *from, const tdi_skeleton_opts *how,
                                  tdi_storage **out)
{
    const tdi_text *source = tdi_text_of(from->storage);
    bool is_null = how->text == TDI_NULL_TEXT, per_element = how->joins || source->per_element;
    TDI_AUTO_VALUE tdi_text_value value = {.json = TDI_NO_JSON};
    if (!is_null && !per_element)
        value = tdi_text_at(source, 0);
    TDI_AUTO_STORAGE tdi_storage *storage = NULL;
    TDI_TRY(tdi_text_new(value.json, table->rows * from->field->row_bytes, &storage));
    tdi_text_of(storage)->per_element = per_element && !is_null;
    TDI_TRY(add_room(tdi_text_of(storage), at, from, how));
    *out = TDI_TAKE(storage);
    return TDICT_OK;
}

/* A leaf or non-tensor entry like `from`, for `table`. */
TDI_INLINE tdict_status skeleton_entry(const tdi_table *table, const tdi_cursor *at,
                                       const tdi_entry *from, const tdi_skeleton_opts *how,
                                       tdi_entry *entry)
{
    tdi_field *field = from->field;
    int64_t bytes;
    if (TDI_UNLIKELY(table->batch.rank + field->rank > TDICT_MAX_RANK))
        return tdi_rank_check(table->batch.rank + field->rank);
    if (__builtin_mul_overflow(table->rows, field->row_bytes, &bytes) || bytes > TDI_MAX_BYTES)
        return tdi_fail(TDICT_E_LIMIT, "it is too large to address with batch size %s",
                        TDI_SHOW(tdi_dims_shape(&table->batch)));
    *entry = (tdi_entry){0};
    if (field->kind == TDICT_NON_TENSOR)
        TDI_TRY(skeleton_text(table, at, from, how, &entry->storage));
    entry->field = tdi_field_retain(field);
    return TDICT_OK;
}

static tdict_status skeleton_batch(const tdi_cursor *at, const tdi_skeleton_opts *how,
                                   tdi_dims *batch)
{
    return tdi_dims_join(batch, tdi_dims_shape(&how->head),
                         tdi_shape_after(tdi_cursor_batch(at), how->replaced));
}

static tdict_status skeleton_child(const tdi_cursor *at, const tdi_entry *from,
                                   const tdi_skeleton_opts *how, tdict **out)
{
    return tdi_skeleton_new(tdi_child_at(at->td, from->child), at->pending, how, out);
}

/* Entries and children keep their positions, so that writes and swaps match them without a
 * lookup. */
static tdict_status skeleton_dense(const tdi_cursor *at, const tdi_skeleton_opts *how, tdict **out)
{
    const tdi_table *model = at->td->table;
    tdi_dims batch;
    TDI_TRY(skeleton_batch(at, how, &batch));
    TDI_AUTO_TABLE tdi_table *table = NULL;
    TDI_TRY(tdi_table_new_like(model, tdi_dims_shape(&batch), &table));
    if (how->keeps_attributes)
        tdi_share_attributes(table, model);
    for (int d = 0; d < how->head.rank; d++)
        tdi_table_name_dim(table, d, how->names[d]);
    for (int d = how->head.rank; model->named && d < batch.rank; d++)
        tdi_table_name_dim(table, d, tdi_cursor_dim_name(at, d - how->head.rank + how->replaced));

    TDI_AUTO_LIST tdict_list *children = NULL;
    TDI_TRY(tdi_load_children(at->td));
    if (at->td->children)
        TDI_TRY(tdi_list_new(tdi_child_count(at->td), &children));
    TDI_EACH_ENTRY (from, model) {
        tdi_entry entry = {.child = from->child};
        if (from->field->kind == TDICT_NESTED) {
            TDI_TRY(tdi_in_name(skeleton_child(at, from, how, &children->items[from->child]),
                                from->field->name));
            entry.field = tdi_field_retain(from->field);
        } else if (how->omits && how->omits(from->storage, how->context)) {
            continue;
        } else {
            TDI_TRY(tdi_in_name(skeleton_entry(table, at, from, how, &entry), from->field->name));
        }
        tdi_table_fill(table, (size_t)(from - model->entries), entry);
    }
    TDI_TRY(tdi_dense_new(TDI_TAKE(table), out));
    tdi_set_children(*out, TDI_TAKE(children));
    return TDICT_OK;
}

/* The options for the members of a stack that becomes dense: the stack dim joins the head. */
static tdict_status for_members(const tdict *stack, const tdi_skeleton_opts *how,
                                tdi_skeleton_opts *inner)
{
    *inner = *how;
    inner->dense = inner->joins = true;
    for (; inner->replaced <= stack->stack_dim; inner->replaced++) {
        TDI_TRY(tdi_rank_check(inner->head.rank + 1));
        inner->names[inner->head.rank] = tdi_dim_field(stack, inner->replaced);
        inner->head.size[inner->head.rank++] = stack->map.size[inner->replaced];
    }
    inner->replaced--;
    return TDICT_OK;
}

static tdict_status merge(tdict *skeleton, const tdict *td, const tdi_map *map,
                          const tdi_skeleton_opts *how);

static tdict_status merge_members(tdict *skeleton, const tdict *stack, size_t first,
                                  const tdi_skeleton_opts *inner)
{
    for (size_t i = first; i < tdi_child_count(stack); i++)
        TDI_TRY(tdi_in_member(merge(skeleton, tdi_child_at(stack, i), NULL, inner), (int64_t)i));
    return TDICT_OK;
}

static TDI_NOINLINE tdict_status skeleton_stack(const tdict *stack, const tdi_skeleton_opts *how,
                                                tdict **out)
{
    if (how->dense || stack->stack_dim < how->replaced) {
        tdi_skeleton_opts inner;
        TDI_AUTO_DICT tdict *skeleton = NULL;
        TDI_TRY(for_members(stack, how, &inner));
        TDI_TRY(tdi_skeleton_new(tdi_child_at(stack, 0), NULL, &inner, &skeleton));
        TDI_TRY(merge_members(skeleton, stack, 1, &inner));
        *out = TDI_TAKE(skeleton);
        return TDICT_OK;
    }
    TDI_AUTO_LIST tdict_list *members = NULL;
    TDI_TRY(tdi_list_new(tdi_child_count(stack), &members));
    TDI_EACH_CHILD (member, stack)
        TDI_TRY(tdi_in_member(tdi_skeleton_new(member, NULL, how, &members->items[member_at]),
                              (int64_t)member_at));
    return tdi_stack_new(TDI_TAKE(members), stack->stack_dim - how->replaced + how->head.rank,
                         stack->dim_name, out);
}

tdict_status tdi_skeleton_new(const tdict *td, const tdi_map *map, const tdi_skeleton_opts *how,
                              tdict **out)
{
    if (td->parent && how->omits)
        return tdict_new(tdi_batch(td), out);
    TDI_CURSOR(at);
    TDI_TRY(tdi_cursor_open(&at, td, map));
    return tdi_cursor_is_stack(&at) ? skeleton_stack(at.td, how, out)
                                    : skeleton_dense(&at, how, out);
}

static tdict_status merge_leaf(tdi_table *table, tdi_entry *entry, const tdi_field *other)
{
    tdi_field *field = entry->field;
    tdict_dtype dtype;
    TDI_TRY(tdi_dtype_promote(field->dtype, other->dtype, &dtype));
    if (dtype == field->dtype)
        return TDICT_OK;
    tdi_dims shape;
    TDI_TRY(tdi_dims_join(&shape, tdi_dims_shape(&table->batch), tdi_features(field)));
    TDI_TRY(tdi_shape_check(tdi_dims_shape(&shape), tdi_item_size(dtype)));
    TDI_TRY(tdi_field_new(field->name, TDICT_LEAF, dtype, tdi_features(field), &entry->field));
    tdi_field_release(field);
    return TDICT_OK;
}

static tdict_status merge_entry(tdict *skeleton, tdi_entry *entry, const tdi_cursor *at,
                                const tdi_entry *from, const tdi_skeleton_opts *how)
{
    const tdi_field *field = entry->field, *other = from->field;
    if (field->kind != other->kind)
        return tdi_fail(TDICT_E_KEY, "it is %s in one dict and %s in another",
                        tdi_kind_phrase(field->kind), tdi_kind_phrase(other->kind));
    if (field->kind == TDICT_NESTED)
        return merge(tdi_child_at(skeleton, entry->child), tdi_child_at(at->td, from->child),
                     at->pending, how);
    bool fits_any = field->kind == TDICT_NON_TENSOR && !tdi_text_of(from->storage)->per_element;
    if (!fits_any && !tdi_same_shape(tdi_features(field), tdi_features(other)))
        return tdi_fail(TDICT_E_SHAPE, "feature dims %s and %s differ, so they cannot be joined",
                        TDI_SHOW(tdi_features(field)), TDI_SHOW(tdi_features(other)));
    if (field->kind == TDICT_LEAF)
        return field == other ? TDICT_OK : merge_leaf(skeleton->table, entry, other);
    return add_room(tdi_text_of(entry->storage), at, from, how);
}

#define uncommon_key() tdi_fail(TDICT_E_KEY, "only some of the dicts have this key")

static tdict_status add_uncommon(tdict *skeleton, const tdi_cursor *at, const tdi_entry *from,
                                 const tdi_skeleton_opts *how)
{
    if (how->uncommon_keys == TDI_REFUSE_KEY)
        return uncommon_key();
    if (from->field->kind == TDICT_NESTED) {
        TDI_AUTO_DICT tdict *child = NULL;
        TDI_TRY(skeleton_child(at, from, how, &child));
        return tdi_edit_put_child(NULL, skeleton, from->field->name, child);
    }
    TDI_ENTRY(entry);
    TDI_TRY(skeleton_entry(skeleton->table, at, from, how, &entry));
    return tdi_edit_put(NULL, skeleton, &entry);
}

static tdict_status merge_dense(tdict *skeleton, const tdi_cursor *at, const tdi_skeleton_opts *how)
{
    const tdi_table *other = at->td->table;
    size_t matched = 0;
    TDI_TRY(tdi_load_children(at->td));
    TDI_EACH_ENTRY (entry, skeleton->table) {
        const tdi_entry *from =
            tdi_table_match(other, entry->field, (size_t)(entry - skeleton->table->entries));
        matched += from != NULL;
        if (from)
            TDI_TRY(tdi_in_name(merge_entry(skeleton, entry, at, from, how), from->field->name));
        else if (how->uncommon_keys == TDI_REFUSE_KEY)
            return tdi_in_name(uncommon_key(), entry->field->name);
        else if (how->uncommon_keys == TDI_DROP_KEY)
            TDI_TRY(tdi_edit_remove(NULL, skeleton, entry));
    }
    if (matched == other->live || how->uncommon_keys == TDI_DROP_KEY)
        return TDICT_OK;
    TDI_EACH_ENTRY (from, other)
        if (!tdi_table_find(skeleton->table, from->field->name))
            TDI_TRY(tdi_in_name(add_uncommon(skeleton, at, from, how), from->field->name));
    return TDICT_OK;
}

static tdict_status merge(tdict *skeleton, const tdict *td, const tdi_map *map,
                          const tdi_skeleton_opts *how)
{
    TDI_CURSOR(at);
    TDI_TRY(tdi_cursor_open(&at, td, map));
    tdi_dims batch;
    TDI_TRY(skeleton_batch(&at, how, &batch));
    if (!tdi_same_shape(tdi_dims_shape(&batch), tdi_batch(skeleton)))
        return tdi_fail(TDICT_E_SHAPE, "batch size %s cannot be part of batch size %s",
                        TDI_SHOW(tdi_cursor_batch(&at)), TDI_SHOW(tdi_batch(skeleton)));
    if (!tdi_cursor_is_stack(&at))
        return merge_dense(skeleton, &at, how);
    tdi_skeleton_opts inner;
    TDI_TRY(for_members(at.td, how, &inner));
    return merge_members(skeleton, at.td, 0, &inner);
}

tdict_status tdi_skeleton_merge(tdict *skeleton, const tdict *td, const tdi_skeleton_opts *how)
{
    return merge(skeleton, td, NULL, how);
}
