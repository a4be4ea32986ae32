/* Deleting and renaming entries. */
#include "base/opts.h"
#include "dict/core/lookup.h"
#include "dict/edit/bind.h"
#include "dict/edit/lock.h"

static tdict_status unbind_in_dense(tdi_edit *edit, tdict *td, tdict_key key, size_t *removed)
{
    const tdi_entry *entry = tdi_table_find(td->table, tdi_key_first(key));
    if (!entry || (key.count > 1 && entry->field->kind != TDICT_NESTED))
        return TDICT_OK;
    if (key.count == 1) {
        ++*removed;
        return tdi_edit_remove(edit, td, entry);
    }
    tdict *child;
    TDI_TRY(tdi_child(td, entry, &child));
    return tdi_unbind_key(edit, child, tdi_key_rest(key), removed);
}

tdict_status tdi_unbind_key(tdi_edit *edit, tdict *td, tdict_key key, size_t *removed)
{
    if (td->locked)
        return tdi_in_path(tdi_locked(), key);
    if (td->parent)
        return tdi_unbind_key(edit, td->parent, key, removed);
    if (td->kind == TDICT_DENSE)
        return tdi_in_name(unbind_in_dense(edit, td, key, removed), tdi_key_first(key));
    TDI_EACH_CHILD (member, td)
        TDI_TRY(tdi_in_member(tdi_unbind_key(edit, member, key, removed), (int64_t)member_at));
    return TDICT_OK;
}

tdict_status tdict_delete(tdict *td, tdict_key key)
{
    TDI_REQUIRE(td);
    TDI_TRY(tdi_key_check(key));
    tdi_edit edit = {0};
    size_t removed = 0;
    tdict_status status = tdi_unbind_key(&edit, td, key, &removed);
    if (!status && !removed)
        status = tdi_in_path(tdi_no_such_key(), key);
    return tdi_edit_end(&edit, status);
}

/* The log keeps the removed entry, and so its storage, until the edit ends. */
static tdict_status move_entry(tdi_edit *edit, tdict *td, tdict_key from, tdict_key to)
{
    TDI_AUTO_DICT tdict *nested = NULL;
    TDI_KEPT_LEAF(found);
    bool is_nested = tdi_kind_at(td, from) == TDICT_NESTED;
    TDI_TRY(is_nested ? tdict_get_dict(td, from, &nested)
                      : tdi_find_leaf_to_keep(td, from, 0, &found));
    size_t removed = 0;
    TDI_TRY(tdi_unbind_key(edit, td, from, &removed));
    TDI_TRY(tdi_unbind_key(edit, td, to, &removed));
    return tdi_bind(edit, td, to,
                    &(tdi_value){.dict = nested, .leaf = nested ? NULL : &found.leaf});
}

/* The move happens in the deepest dense dict that holds both keys. */
static tdict_status rename_key(tdi_edit *edit, tdict *td, tdict_key from, tdict_key to,
                               uint32_t flags, uint64_t walk)
{
    if (td->locked)
        return tdi_in_path(tdi_locked(), from);
    if (td->parent)
        return rename_key(edit, td->parent, from, to, flags, walk);
    if (td->kind == TDICT_LAZY_STACK) {
        TDI_EACH_CHILD (member, td)
            TDI_TRY(
                tdi_in_member(rename_key(edit, member, from, to, flags, walk), (int64_t)member_at));
        return TDICT_OK;
    }
    /* A stack may hold one dict twice, or two sub-dicts of one parent. */
    if (tdi_seen_before(td, walk))
        return TDICT_OK;
    tdi_name name = tdi_key_first(from);
    const tdi_entry *entry = tdi_table_find(td->table, name);
    if (entry && from.count > 1 && to.count > 1 && tdi_same_name(name, tdi_key_first(to))) {
        tdict *child;
        TDI_TRY(tdi_in_name(tdi_child(td, entry, &child), name));
        return tdi_in_name(
            rename_key(edit, child, tdi_key_rest(from), tdi_key_rest(to), flags, walk), name);
    }
    if ((flags & TDICT_NO_REPLACE) && tdi_kind_at(td, to))
        return tdi_in_path(tdi_fail(TDICT_E_EXISTS, "the key exists already"), to);
    return move_entry(edit, td, from, to);
}

tdict_status tdict_rename_key(tdict *td, tdict_key from, tdict_key to, uint32_t flags)
{
    TDI_REQUIRE(td);
    TDI_TRY(tdi_key_check(from));
    TDI_TRY(tdi_key_check(to));
    TDI_TRY(tdi_flags_check(flags, TDICT_NO_REPLACE));
    tdi_edit edit = {0};
    return tdi_bind_end(&edit, rename_key(&edit, td, from, to, flags, tdi_new_walk()));
}
