#include "dict/edit/lock.h"

#include "dict/edit/edit.h"
#include "dict/view/derive.h"

/* A sub-dict follows a parent that this lock does not reach, so it cannot be frozen. */
static bool can_be_frozen(const tdict *td)
{
    if (td->kind == TDICT_DENSE)
        return td->frozen || !td->children;
    TDI_EACH_CHILD (member, td)
        if (!can_be_frozen(member))
            return false;
    return !td->parent;
}

/* Only an optimization: without it, views copy the handles of the children as they are made. */
static void try_to_freeze(tdict *td)
{
    if (td->kind != TDICT_DENSE || !td->children)
        return;
    TDI_EACH_CHILD (child, td)
        if (!can_be_frozen(child))
            return;
    TDI_AUTO_LIST tdict_list *frozen = NULL;
    if ((!td->identity && tdi_own_table(td)) || tdi_list_new(tdi_child_count(td), &frozen))
        return;
    TDI_EACH_CHILD (child, td)
        if (tdi_derive(child, &tdi_identity_map, TDI_AS_VIEW, &frozen->items[child_at]))
            return;
    td->frozen = TDI_TAKE(frozen);
    td->borrows_frozen = false;
}

static bool has_only_shared_memory(const tdict *td)
{
    TDI_EACH_CHILD (child, td)
        if (!child->immovable)
            return false;
    if (!td->table)
        return !td->parent;
    const tdi_storage *sole = tdi_table_sole_storage(td->table);
    if (sole)
        return sole->shares_writes;
    TDI_EACH_ENTRY (entry, td->table)
        if (entry->storage && !entry->storage->shares_writes)
            return false;
    return true;
}

void tdi_mark_locked(tdict *td)
{
    if (td->locked)
        return;
    TDI_EACH_CHILD (child, td) {
        tdi_mark_locked(child);
        child->locks++;
    }
    try_to_freeze(td);
    td->locked = true;
    td->immovable = has_only_shared_memory(td);
}

static void refreeze_level(tdict *td)
{
    tdict_list_release(TDI_TAKE(td->frozen));
    if (td->locked)
        try_to_freeze(td);
}

void tdi_refreeze(tdict *td)
{
    TDI_EACH_CHILD (child, td)
        tdi_refreeze(child);
    refreeze_level(td);
}

static tdict_status load_all_children(const tdict *td)
{
    TDI_TRY(tdi_load_children(td));
    TDI_EACH_CHILD (child, td)
        TDI_TRY(load_all_children(child));
    return TDICT_OK;
}

/* A child that another locked dict holds stays locked. */
static void unlock(tdict *td)
{
    bool was_locked = td->locked;
    td->locked = td->immovable = false;
    tdict_list_release(TDI_TAKE(td->frozen));
    TDI_EACH_CHILD (child, td)
        if ((was_locked ? --child->locks : child->locks) == 0)
            unlock(child);
}

static tdict_status check_has_own_lock(const tdict *td)
{
    if (td->parent)
        return tdi_fail(TDICT_E_STATE, "a sub-dict has its parent's lock; change it there");
    return TDICT_OK;
}

static tdict_status held_by_another(void)
{
    return tdi_fail(
        TDICT_E_LOCKED,
        "the dict is part of a locked dict, which must be unlocked first, or belongs to a cache");
}

tdict_status tdict_lock(tdict *td)
{
    TDI_REQUIRE(td);
    TDI_TRY(check_has_own_lock(td));
    tdi_mark_locked(td);
    return TDICT_OK;
}

tdict_status tdict_unlock(tdict *td)
{
    TDI_REQUIRE(td);
    TDI_TRY(check_has_own_lock(td));
    if (td->locks)
        return held_by_another();
    if (td->kind == TDICT_LAZY_STACK && !td->locked)
        TDI_EACH_CHILD (member, td)
            if (member->locks)
                return held_by_another();
    TDI_TRY(load_all_children(td));
    unlock(td);
    return TDICT_OK;
}

bool tdict_is_locked(const tdict *td)
{
    if (!td || td->locked || td->kind == TDICT_DENSE)
        return td && td->locked;
    TDI_EACH_CHILD (member, td)
        if (!tdict_is_locked(member))
            return false;
    return !td->parent || tdict_is_locked(td->parent);
}

static tdict_status check_swappable(const tdict *td, bool owner_is_locked)
{
    if (td->locks > owner_is_locked)
        return held_by_another();
    TDI_TRY(tdi_load_children(td));
    TDI_EACH_CHILD (child, td)
        TDI_TRY(check_swappable(child, td->locked));
    return TDICT_OK;
}

tdict_status tdi_check_swappable(const tdict *td)
{
    return check_swappable(td, false);
}

void tdi_swap_contents(tdict *td, tdict *fresh)
{
    if (td->parent)
        return;
    TDI_EACH_CHILD (child, td)
        tdi_swap_contents(child, tdi_child_at(fresh, child_at));
    if (td->kind == TDICT_LAZY_STACK) {
        TDI_SWAP(td->dim_name, fresh->dim_name);
        td->immovable = td->locked && has_only_shared_memory(td);
        return;
    }
    td->changed = tdi_new_walk();
    TDI_SWAP(td->table, fresh->table);
    TDI_SWAP(td->map, fresh->map);
    TDI_SWAP(td->identity, fresh->identity);
    tdi_set_lineage(td, TDI_TAKE(fresh->lineage));
    td->immovable = td->locked && has_only_shared_memory(td);
    refreeze_level(td);
}
