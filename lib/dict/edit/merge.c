/* Binding all the entries of one dict in another. */
#include "dict/backing/backing.h"
#include "dict/copy/skeleton.h"
#include "dict/core/lookup.h"
#include "dict/edit/batch.h"
#include "dict/edit/bind.h"
#include "dict/edit/lock.h"

/* Bind the entries of `src`. With `only_new`, those that `td` has already are left as they are, and
 * the others are zeros, which a sub-dict need not copy. */
static tdict_status merge(tdi_edit *edit, tdict *td, const tdict *src, bool only_new);

tdict_status tdi_each_member_slice(tdict *stack, const tdict *src, tdi_member_fn *visit,
                                   void *context)
{
    TDI_AUTO_DICT tdict *fitted = NULL;
    TDI_TRY(tdi_fit_under(stack, src, &fitted));
    for (int64_t i = 0; i < stack->map.size[stack->stack_dim]; i++) {
        TDI_AUTO_DICT tdict *slice = NULL;
        TDI_TRY(tdi_derive_slice(fitted, stack->stack_dim, i, &slice));
        TDI_TRY(tdi_in_member(visit(context, tdi_member_to_change(stack, (size_t)i), slice), i));
    }
    return TDICT_OK;
}

typedef struct merging {
    tdi_edit *edit;
    bool only_new;
} merging;

static tdict_status merge_member(void *context, tdict *member, const tdict *slice)
{
    const merging *how = context;
    return merge(how->edit, member, slice, how->only_new);
}

/* `src` as a dense dict whose leaves have addresses: a view of it, or failing that a copy. */
static tdict_status with_addresses(const tdict *src, tdict **out)
{
    TDI_CURSOR(at);
    TDI_TRY(tdi_cursor_open(&at, src, NULL));
    if (tdi_cursor_is_stack(&at) || at.map->picks)
        return tdi_copy_as(src, NULL,
                           &(tdi_skeleton_opts){.dense = tdi_cursor_is_stack(&at),
                                                .uncommon_keys = TDI_REFUSE_KEY},
                           NULL, out);
    if (at.pending)
        return tdi_derive(at.td, at.pending, TDI_AS_VIEW, out);
    *out = tdi_retain_const(at.td);
    return TDICT_OK;
}

static tdict_status merge_entry(tdi_edit *edit, tdict *td, const tdict *src, const tdi_entry *entry,
                                bool only_new)
{
    tdi_name name = entry->field->name;
    tdict_key key = tdi_key_of(&name);
    tdict_entry_kind existing = tdi_kind_at(td, key);
    tdi_leaf leaf;
    tdi_value value;
    TDI_TRY(tdi_value_of_entry(src, entry, &leaf, &value));
    if (existing != TDICT_NESTED || !value.dict)
        return existing && only_new ? TDICT_OK : tdi_bind(edit, td, key, &value);
    TDI_AUTO_DICT tdict *child = NULL;
    TDI_TRY(tdict_get_dict(td, key, &child));
    return tdi_in_name(merge(edit, child, value.dict, only_new), name);
}

static tdict_status merge(tdi_edit *edit, tdict *td, const tdict *src, bool only_new)
{
    TDI_TRY(tdi_check_batches_agree(tdi_batch(src), tdi_batch(td)));
    if (td->kind == TDICT_LAZY_STACK)
        return tdi_each_member_slice(td, src, merge_member, &(merging){edit, only_new});
    if (td->parent && only_new)
        return tdi_add_missing(edit, td, src);
    TDI_AUTO_DICT tdict *dense = NULL;
    TDI_TRY(with_addresses(src, &dense));
    /* The source may be part of the destination, so its table is looked up afresh each time. */
    for (size_t i = 0, count = dense->table->used; i < count; i++)
        if (dense->table->entries[i].field)
            TDI_TRY(merge_entry(edit, td, dense, &dense->table->entries[i], only_new));
    return TDICT_OK;
}

tdict_status tdi_bind_all(tdi_edit *edit, tdict *td, const tdict *src)
{
    return merge(edit, td, src, false);
}

tdict_status tdict_update(tdict *td, const tdict *src)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(src);
    tdi_edit edit = {0};
    return tdi_bind_end(&edit, tdi_bind_all(&edit, td, src));
}

/* Take what `td` has out of a shallow copy, and say whether anything is left. */
static tdict_status prune(tdict *copy, const tdict *td, bool *any_left)
{
    if (copy->parent)
        return prune(copy->parent, td, any_left);
    if (!copy->table) {
        TDI_EACH_CHILD (member, copy)
            TDI_TRY(prune(member, td, any_left));
        return TDICT_OK;
    }
    TDI_TRY(tdi_own_table(copy));
    TDI_EACH_ENTRY (entry, copy->table) {
        tdict_key key = tdi_key_of(&entry->field->name);
        tdict_entry_kind existing = tdi_kind_at(td, key);
        bool needed = !existing;
        if (existing == TDICT_NESTED && entry->field->kind == TDICT_NESTED) {
            TDI_AUTO_DICT tdict *present = NULL;
            TDI_TRY(tdict_get_dict(td, key, &present));
            TDI_TRY(prune(tdi_child_at(copy, entry->child), present, &needed));
        }
        if (!needed)
            TDI_TRY(tdi_edit_remove(NULL, copy, entry));
        *any_left |= needed;
    }
    return TDICT_OK;
}

/* Stacks of one shape go member by member, so that their leaves may be ragged or private. */
static tdict_status add_to_members(tdi_edit *edit, tdict *stack, const tdict *src)
{
    for (size_t i = 0; i < tdi_child_count(stack); i++)
        TDI_TRY(tdi_in_member(
            tdi_add_missing(edit, tdi_member_to_change(stack, i), tdi_child_at(src, i)),
            (int64_t)i));
    return TDICT_OK;
}

tdict_status tdi_add_missing(tdi_edit *edit, tdict *td, const tdict *src)
{
    if (td->kind == TDICT_LAZY_STACK && tdict_stack_dim(src) == td->stack_dim &&
        tdi_same_shape(tdi_batch(src), tdi_batch(td)))
        return add_to_members(edit, td, src);
    tdict *whole = td->parent ? td->parent : td;
    TDI_AUTO_DICT tdict *missing = NULL;
    bool any = false;
    TDI_TRY(tdict_shallow_copy(src, &missing));
    TDI_TRY(prune(missing, whole, &any));
    if (!any)
        return TDICT_OK;
    if (td->locked && td->parent)
        return tdi_locked();
    tdi_skeleton_opts how = {.replaced = TDI_MIN(src->map.rank, td->map.rank),
                             .dense = src->kind != TDICT_DENSE,
                             .uncommon_keys = TDI_KEEP_KEY,
                             .text = TDI_NULL_TEXT};
    TDI_TRY(tdi_dims_join(&how.head, tdi_batch(whole), TDICT_NO_DIMS));
    for (int d = 0; d < whole->map.rank; d++)
        how.names[d] = tdi_dim_field(whole, d);
    TDI_AUTO_DICT tdict *zeros = NULL;
    TDI_TRY(tdi_skeleton_new(missing, NULL, &how, &zeros));
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    TDI_TRY(tdi_arena_new(zeros, tdi_place_beside(whole, &(tdict_place){0}), true, &arena));
    return merge(edit, whole, zeros, true);
}

/* If a nested dict holds stacks, add its missing keys separately and remove its key from `rest`. */
static tdict_status add_to_nested_at(tdi_edit *edit, tdict *td, const tdi_map *map,
                                     const tdict *src, const tdi_entry *from, tdict *rest)
{
    const tdi_entry *to = tdi_table_find_field(td->table, from->field);
    if (!to || to->field->kind != TDICT_NESTED || from->field->kind != TDICT_NESTED)
        return TDICT_OK;
    tdict *nested, *source;
    TDI_TRY(tdi_child(td, to, &nested));
    TDI_TRY(tdi_child(src, from, &source));
    if (!tdi_has_kind(nested, TDICT_LAZY_STACK) ||
        nested->map.rank - td->map.rank != source->map.rank - src->map.rank)
        return TDICT_OK;
    TDI_TRY(tdi_add_missing_at(edit, nested, map, source));
    return tdi_edit_remove(NULL, rest, from);
}

tdict_status tdi_add_missing_at(tdi_edit *edit, tdict *td, const tdi_map *map, const tdict *src)
{
    TDI_AUTO_DICT tdict *part = NULL;
    if (td->kind == TDICT_LAZY_STACK) {
        if (!tdi_numel(tdi_map_shape(map)))
            return TDICT_OK;
        TDI_TRY(tdi_derive(td, map, TDI_AS_SUB, &part));
        return tdi_add_missing(edit, part, src);
    }
    TDI_AUTO_DICT tdict *rest = NULL;
    TDI_TRY(tdict_shallow_copy(src, &rest));
    if (td->table && src->table)
        TDI_EACH_ENTRY (from, src->table)
            TDI_TRY(
                tdi_in_name(add_to_nested_at(edit, td, map, src, from, rest), from->field->name));
    TDI_TRY(tdi_sub_new(td, map, &part));
    part->locked = td->locked;
    return tdi_add_missing(edit, part, rest);
}
