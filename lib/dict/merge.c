/* Binding all the entries of one dict in another. */
#include "dict/batch.h"
#include "dict/bind.h"
#include "dict/lock.h"
#include "dict/lookup.h"
#include "dict/sketch.h"

static tdict_status merge_into_members(tdi_edit *edit, tdict *stack, const tdict *src,
                                       bool only_new)
{
    TDI_AUTO_DICT tdict *fitted = NULL;
    TDI_TRY(tdi_fit_under(stack, src, &fitted));
    for (int64_t i = 0; i < stack->map.size[stack->stack_dim]; i++) {
        TDI_AUTO_DICT tdict *slice = NULL;
        TDI_TRY(tdi_derive_slice(fitted, stack->stack_dim, i, &slice));
        TDI_TRY(tdi_in_member(tdi_merge(edit, tdi_member(stack, (size_t)i), slice, only_new), i));
    }
    return TDICT_OK;
}

/* `src` as a dense dict whose leaves have addresses: a view of it, or failing that a copy. */
static tdict_status with_addresses(const tdict *src, tdict **out)
{
    TDI_CURSOR(at);
    TDI_TRY(tdi_cursor_open(&at, src, NULL));
    if (tdi_cursor_is_stack(&at) || at.map->picks)
        return tdi_copy_as(
            src, NULL,
            &(tdi_sketching){.dense = tdi_cursor_is_stack(&at), .uncommon_keys = TDI_REFUSE_KEY},
            NULL, out);
    if (at.pending)
        return tdi_derive(at.td, at.pending, TDI_AS_VIEW, out);
    *out = tdi_retain(at.td);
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
    return tdi_in_name(tdi_merge(edit, child, value.dict, only_new), name);
}

tdict_status tdi_merge(tdi_edit *edit, tdict *td, const tdict *src, bool only_new)
{
    TDI_TRY(tdi_check_batches_agree(tdi_batch(src), tdi_batch(td)));
    if (td->kind == TDICT_LAZY_STACK)
        return merge_into_members(edit, td, src, only_new);
    TDI_AUTO_DICT tdict *dense = NULL;
    TDI_TRY(with_addresses(src, &dense));
    /* The source may be part of the destination, so its table is looked up afresh each time. */
    for (size_t i = 0, count = dense->table->used; i < count; i++)
        if (dense->table->entries[i].field)
            TDI_TRY(merge_entry(edit, td, dense, &dense->table->entries[i], only_new));
    return TDICT_OK;
}

tdict_status tdict_update(tdict *td, const tdict *src)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(src);
    tdi_edit edit = {0};
    return tdi_bind_end(&edit, tdi_merge(&edit, td, src, false));
}

/* Take out of a dense sketch what `td` has, so that no memory is spent on it. */
static tdict_status prune(tdict *sketch, const tdict *td)
{
    TDI_EACH_ENTRY (entry, sketch->table) {
        tdict_key key = tdi_key_of(&entry->field->name);
        tdict_entry_kind existing = tdi_kind_at(td, key);
        tdict *child =
            entry->field->kind == TDICT_NESTED ? tdi_child_at(sketch, entry->child) : NULL;
        bool needed = !existing;
        if (existing == TDICT_NESTED && child && child->kind == TDICT_DENSE) {
            TDI_AUTO_DICT tdict *present = NULL;
            TDI_TRY(tdict_get_dict(td, key, &present));
            TDI_TRY(prune(child, present));
            needed = child->table->live;
        }
        if (!needed)
            TDI_TRY(tdi_edit_remove(NULL, sketch, entry));
    }
    return TDICT_OK;
}

tdict_status tdi_add_missing(tdi_edit *edit, tdict *td, const tdict *src)
{
    tdict *whole = td->parent ? td->parent : td;
    tdi_sketching how = {.replaced = TDI_MIN(src->map.rank, td->map.rank),
                         .dense = src->kind != TDICT_DENSE,
                         .uncommon_keys = TDI_KEEP_KEY,
                         .text = TDI_NULL_TEXT};
    TDI_TRY(tdi_dims_join(&how.head, tdi_batch(whole), TDICT_NO_DIMS));
    for (int d = 0; d < whole->map.rank; d++)
        how.names[d] = tdi_dim_name(whole, d);
    TDI_AUTO_DICT tdict *zeros = NULL;
    TDI_TRY(tdi_sketch(src, NULL, &how, &zeros));
    if (zeros->kind == TDICT_DENSE) {
        TDI_TRY(prune(zeros, whole));
        if (!zeros->table->live)
            return TDICT_OK;
    }
    if (td->locked)
        return tdi_locked();
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    TDI_TRY(tdi_arena_new(zeros, NULL, true, &arena));
    return tdi_merge(edit, whole, zeros, true);
}
