/* Moving a dict's leaves to another backing while its handles stay the same. */
#include "dict/backing.h"
#include "dict/edit.h"
#include "dict/lock.h"
#include "dict/sketch.h"
#include "dict/write.h"

static bool stays(const tdi_storage *storage, tdict_backing backing)
{
    return storage->backing == backing && (storage->shares_writes || backing == TDICT_HEAP);
}

typedef struct survey {
    tdict_backing backing;
    bool some_stay, some_move;
} survey;

static tdict_status survey_storage(void *context, tdi_storage *storage)
{
    survey *seen = context;
    bool staying = stays(storage, seen->backing);
    if (!staying && storage->shares_writes)
        return tdi_fail(TDICT_E_STATE,
                        "the dict is in %s, where others may be using it; clone it instead",
                        storage->backing == TDICT_SHM ? "shared memory" : "a file");
    *(staying ? &seen->some_stay : &seen->some_move) = true;
    return TDICT_OK;
}

static tdict_status check_parts(tdict *td, tdict_backing backing, uint64_t walk)
{
    if (td->parent) {
        survey seen = {.backing = backing};
        TDI_TRY(tdi_each_storage(td, survey_storage, &seen));
        if (seen.some_move)
            return tdi_fail(TDICT_E_STATE, "the dict contains a sub-dict; move its parent first");
    } else if (tdi_seen_before(td, walk)) {
        return tdi_fail(TDICT_E_STATE,
                        "the dict contains one dict in two places; clone it instead");
    }
    TDI_EACH_CHILD (child, td)
        TDI_TRY(check_parts(child, backing, walk));
    return TDICT_OK;
}

/* Fill the positions that the sketch left vacant with the entries that stay. */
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

static tdict_status move_leaves(tdict *td, const tdict_place *place)
{
    TDI_TRY(tdi_check_swappable(td));
    TDI_TRY(check_parts(td, place->backing, tdi_new_walk()));
    TDI_AUTO_DICT tdict *moved = NULL;
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    TDI_TRY(tdi_sketch(td, NULL, &(tdi_sketching){.leaves_out = stays, .backing = place->backing},
                       &moved));
    TDI_TRY(tdi_arena_new(moved, place, false, &arena));
    TDI_TRY(tdi_write_dict(moved, NULL, td, NULL, true));
    TDI_TRY(keep_the_rest(moved, td));
    TDI_TRY(tdi_storage_publish(arena, false));
    tdi_swap_contents(td, moved);
    return TDICT_OK;
}

tdict_status tdict_move_(tdict *td, const tdict_place *place)
{
    TDI_REQUIRE(td);
    tdict_place where;
    TDI_TRY(tdi_place_read(place, &where));
    where.struct_size = sizeof where;
    if (td->parent)
        td = td->parent;
    survey seen = {.backing = where.backing};
    TDI_TRY(tdi_each_storage(td, survey_storage, &seen));
    if (seen.some_stay && where.name)
        return tdi_fail(TDICT_E_STATE,
                        "the dict is already %s, so it cannot move to '%s'; clone it",
                        where.backing == TDICT_SHM ? "shared" : "in a file", where.name);
    if (seen.some_stay && where.non_tensor_bytes && where.backing != TDICT_HEAP)
        return tdi_fail(TDICT_E_STATE, "entries that have this backing already keep the room that "
                                       "they have; for non_tensor_bytes, clone the dict");
    if (seen.some_move || !seen.some_stay)
        TDI_TRY(move_leaves(td, &where));
    tdi_lock(td);
    return TDICT_OK;
}

tdict_status tdict_share_memory_(tdict *td, const char *name)
{
    return tdict_move_(td, TDICT_IN_SHM(name));
}

tdict_status tdict_memmap_(tdict *td, const char *path)
{
    return tdict_move_(td, TDICT_IN_FILE(path));
}
