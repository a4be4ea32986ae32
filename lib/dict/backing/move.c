/* Moving a dict's leaves to another backing while its handles stay the same. */
#include "dict/backing/backing.h"
#include "dict/backing/forwards.h"
#include "dict/backing/ties.h"
#include "dict/copy/skeleton.h"
#include "dict/core/attributes.h"
#include "dict/edit/edit.h"
#include "dict/edit/lock.h"
#include "dict/non_tensor/text.h"
#include "dict/write/write.h"
#include "storage/device/pinning.h"

#include <tdict/copy.h>

typedef struct move {
    const tdict_place *place;
    bool skips_shared; /* instead of refusing it */
    bool alone;
    bool some_stay, some_move;
} move;

static bool stays(const tdi_storage *storage, const void *context)
{
    const move *how = context;
    const tdict_place *place = how->place;
    if (tdi_is_mapped(place->backing))
        return storage->backing == place->backing && storage->shares_writes;
    if (storage->shares_writes)
        return how->skips_shared;
    return (storage->backing == place->backing &&
            tdi_same_device(storage->device, place->device)) ||
           (storage->backing == TDICT_HEAP && tdi_is_private_text(storage));
}

static tdict_status classify_storage(void *context, tdi_storage *storage)
{
    move *seen = context;
    bool staying = stays(storage, seen);
    if (!staying)
        TDI_TRY(tdi_check_private(storage, "move"));
    *(staying ? &seen->some_stay : &seen->some_move) = true;
    return TDICT_OK;
}

static tdict_status check_parts(tdict *td, const move *how, uint64_t walk)
{
    if (td->parent) {
        move seen = {.place = how->place, .skips_shared = how->skips_shared};
        TDI_TRY(tdi_each_storage(td, classify_storage, &seen));
        if (seen.some_move)
            return tdi_fail(TDICT_E_STATE, "the dict contains a sub-dict; move its parent first");
    } else if (tdi_seen_before(td, walk)) {
        return tdi_fail(TDICT_E_STATE,
                        "the dict contains one dict in two places; clone it instead");
    }
    TDI_EACH_CHILD (child, td)
        TDI_TRY(check_parts(child, how, walk));
    return TDICT_OK;
}

/* Fill the positions that the skeleton left vacant with the entries that stay. */
static tdict_status keep_the_rest(tdict *moved, const tdict *td)
{
    TDI_EACH_CHILD (child, td)
        TDI_TRY(keep_the_rest(tdi_child_at(moved, child_at), child));
    if (!td->table)
        return TDICT_OK;
    TDI_EACH_ENTRY (entry, td->table) {
        size_t position = (size_t)(entry - td->table->entries);
        tdi_entry kept;
        if (moved->table->entries[position].field)
            continue;
        TDI_TRY(tdi_entry_rebase(td, entry, &kept));
        tdi_table_exchange(moved->table, position, kept);
    }
    return TDICT_OK;
}

static tdict_status await_writes(void *how, tdi_storage *storage)
{
    return stays(storage, how) ? TDICT_OK : tdi_await_gpu_writes(storage);
}

static tdict_status move_leaves(tdict *td, const move *how)
{
    TDI_TRY(tdi_check_swappable(td));
    TDI_TRY(check_parts(td, how, tdi_new_walk()));
    TDI_TRY(tdi_each_storage(td, await_writes, (void *)how));
    /* If the leaves have followed an earlier move, a copy with its own tables says where they are
     * now. */
    TDI_AUTO_DICT tdict *source = NULL;
    TDI_TRY(tdict_shallow_copy(td, &source));
    TDI_TRY(tdi_own_tables(source));
    TDI_BUFFER(ties);
    if (how->place->backing != TDICT_FILE)
        TDI_TRY(tdi_ties_take_out(source, stays, how, &ties));
    if (ties.size && how->place->name)
        return tdi_fail(TDICT_E_STATE,
                        "two keys have the same leaf, which those who attach by name "
                        "could not see; clone the dict to give each its own");
    TDI_AUTO_DICT tdict *moved = NULL;
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    TDI_TRY(tdi_skeleton_new(
        source, NULL,
        &(tdi_skeleton_opts){.keeps_attributes = true, .omits = stays, .context = how}, &moved));
    TDI_TRY(tdi_arena_new(moved, how->place, false, &arena));
    TDI_TRY(tdi_write_dict(moved, NULL, source, NULL, true));
    TDI_TRY(keep_the_rest(moved, td));
    TDI_TRY(tdi_ties_restore(moved, &ties));
    TDI_FORWARDS(forwards);
    if (!how->alone)
        TDI_TRY(tdi_forwards_add_all(&forwards, td, moved));
    TDI_TRY(tdi_storage_publish(arena, false));
    tdi_swap_contents(td, moved);
    tdict_release(TDI_TAKE(moved));
    tdict_release(TDI_TAKE(source));
    tdi_forwards_commit(&forwards);
    if (forwards.parts.size)
        tdi_refreeze(td);
    return TDICT_OK;
}

tdict_status tdi_move_private_leaves(tdict *td, const tdict_place *place, bool alone)
{
    return move_leaves(td->parent ? td->parent : td,
                       &(move){.place = place, .skips_shared = true, .alone = alone});
}

static tdict_status move_dict(tdict *td, const tdict_place *place, bool alone)
{
    tdict_place where;
    TDI_TRY(tdi_place_read(place, &where));
    if (td->parent)
        td = td->parent;
    move seen = {.place = &where, .alone = alone};
    TDI_TRY(tdi_each_storage(td, classify_storage, &seen));
    if (seen.some_stay && where.name)
        return tdi_fail(TDICT_E_STATE,
                        "the dict is already %s, so it cannot move to '%s'; clone it",
                        where.backing == TDICT_SHM ? "shared" : "in a file", where.name);
    if (seen.some_stay && where.non_tensor_bytes && tdi_is_mapped(where.backing))
        return tdi_fail(TDICT_E_STATE, "entries that have this backing already keep the room that "
                                       "they have; for non_tensor_bytes, clone the dict");
    if (seen.some_stay && where.mode && tdi_is_mapped(where.backing))
        return tdi_fail(TDICT_E_STATE, "entries that have this backing already keep the "
                                       "permissions that they have; for a mode, clone the dict");
    if (seen.some_move || !seen.some_stay)
        TDI_TRY(move_leaves(td, &seen));
    if (tdi_is_mapped(where.backing))
        tdi_mark_locked(td);
    return TDICT_OK;
}

tdict_status tdict_move_(tdict *td, const tdict_place *place)
{
    TDI_REQUIRE(td);
    return move_dict(td, place, false);
}

tdict_status tdict_share_memory_(tdict *td, const char *name)
{
    return tdict_move_(td, TDICT_IN_SHM(name));
}

tdict_status tdict_memmap_(tdict *td, const char *path)
{
    return tdict_move_(td, TDICT_IN_FILE(path));
}

tdict_status tdict_move_alone_(tdict *td, const tdict_place *place)
{
    TDI_REQUIRE(td);
    return move_dict(td, place, true);
}

tdict_status tdict_take_leaves_(tdict *td, const tdict *moved, bool alone)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(moved);
    TDI_FORWARDS(forwards);
    if (!alone)
        TDI_TRY(tdi_forwards_add_all(&forwards, td, moved));
    bool was_locked = tdict_is_locked(td);
    tdict_status status = tdict_unlock(td);
    if (!status)
        status = tdict_update(td, moved);
    if (!status)
        status = tdi_copy_attributes(td, moved);
    if (!status)
        tdi_forwards_commit(&forwards);
    if (was_locked)
        (void)tdict_lock(td); /* only a sub-dict refuses, and it was not unlocked */
    return status;
}

tdict_status tdi_view_to_device(tdict **view, const tdict_place *device)
{
    if (!tdi_has_kind(*view, TDICT_SUB_DICT))
        return move_leaves(*view, &(move){.place = device, .alone = true});
    TDI_AUTO_DICT tdict *original = TDI_TAKE(*view);
    return tdict_clone(original, device, view);
}
