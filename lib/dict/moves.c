#include "dict/moves.h"

#include "storage/forward.h"

typedef struct pending {
    tdi_storage *from; /* a reference, or NULL if it is that of the one before */
    tdi_forward *forward;
} pending;

void tdi_moves_free(tdi_moves *moves)
{
    const pending *all = (const pending *)moves->forwards.data;
    for (size_t i = 0; i < TDI_ITEMS(&moves->forwards, pending); i++) {
        tdi_forward_free(all[i].forward);
        tdi_storage_drop(all[i].from, 1);
    }
    tdi_buffer_free(&moves->forwards);
}

void tdi_moves_post(tdi_moves *moves)
{
    pending *all = (pending *)moves->forwards.data;
    tdi_storage *from = NULL;
    for (size_t i = 0; i < TDI_ITEMS(&moves->forwards, pending); i++) {
        if (all[i].from)
            from =
                !tdi_ref_is_sole(&all[i].from->refs) || all[i].from->watcher ? all[i].from : NULL;
        if (from) /* or else nothing is left to follow */
            tdi_forward_add(from, TDI_TAKE(all[i].forward));
    }
}

static bool can_follow(const tdi_moves *moves, const tdi_leaf *old, const tdi_leaf *fresh)
{
    const tdi_storage *to = fresh->storage;
    bool ends_chain =
        to->shares_writes || (to->backing == TDICT_PINNED && old->storage->backing != TDICT_PINNED);
    return (moves->grows || ends_chain) && !tdi_leaf_is_text(old) && old->dtype == fresh->dtype &&
           tdi_same_device(old->device, fresh->device) && old->offset == old->whole.start &&
           tdi_leaf_is_row_major(old) && tdi_leaf_is_row_major(fresh) &&
           tdi_leaf_bytes(old) <= tdi_leaf_bytes(fresh);
}

tdict_status tdi_moves_add(tdi_moves *moves, const tdi_leaf *old, const tdi_leaf *fresh)
{
    tdi_storage *from = tdi_storage_if_loaded(old->storage);
    int64_t bytes = tdi_leaf_bytes(old);
    if (!from || from == tdi_storage_if_loaded(fresh->storage) || from->shares_writes || !bytes ||
        !tdi_leaf_is_whole(old))
        return TDICT_OK;
    bool another_has_grown = from->filled > bytes;
    if (another_has_grown)
        return TDICT_OK;
    TDI_AUTO_FREE tdi_forward *forward = malloc(sizeof *forward);
    pending *added = forward ? tdi_buffer_extend(&moves->forwards, sizeof *added) : NULL;
    if (!added)
        return tdi_no_memory();
    bool follows = can_follow(moves, old, fresh);
    *forward = (tdi_forward){.start = old->whole.start,
                             .bytes = bytes,
                             .to = follows ? tdi_storage_retain(fresh->storage) : NULL,
                             .offset = fresh->offset,
                             .dead_end = !follows};
    *added = (pending){from == moves->last ? NULL : tdi_storage_retain(from), TDI_TAKE(forward)};
    moves->last = from;
    return TDICT_OK;
}

static tdict_status add_entry(tdi_moves *moves, const tdict *old, const tdi_entry *from,
                              const tdict *fresh, const tdi_entry *to)
{
    if (from->field->kind == TDICT_NESTED)
        return tdi_moves_add_all(moves, tdi_child_at(old, from->child),
                                 tdi_child_at(fresh, to->child));
    tdi_leaf was, is;
    TDI_TRY(tdi_leaf_of_entry(old->table, from, &old->map, &was));
    TDI_TRY(tdi_leaf_of_entry(fresh->table, to, &fresh->map, &is));
    return tdi_moves_add(moves, &was, &is);
}

tdict_status tdi_moves_add_all(tdi_moves *moves, const tdict *old, const tdict *fresh)
{
    if (old->kind != fresh->kind || old->parent)
        return TDICT_OK;
    TDI_TRY(tdi_open(old));
    TDI_TRY(tdi_open(fresh));
    if (!old->table) {
        for (size_t i = 0; i < TDI_MIN(tdi_child_count(old), tdi_child_count(fresh)); i++)
            TDI_TRY(tdi_moves_add_all(moves, tdi_child_at(old, i), tdi_child_at(fresh, i)));
        return TDICT_OK;
    }
    TDI_EACH_ENTRY (from, old->table) {
        const tdi_entry *to =
            tdi_table_match(fresh->table, from->field, (size_t)(from - old->table->entries));
        if (to && to->field->kind == from->field->kind)
            TDI_TRY(add_entry(moves, old, from, fresh, to));
    }
    return TDICT_OK;
}

bool tdi_has_moved(const tdict *td)
{
    if (td->parent)
        return tdi_has_moved(td->parent);
    if (td->table)
        TDI_EACH_ENTRY (entry, td->table)
            if (entry->storage && tdi_forward_find(entry->storage, tdi_entry_start(entry)))
                return true;
    const tdict_list *children = tdi_children_to_read(td);
    for (size_t i = 0; children && i < children->count; i++)
        if (children->items[i] && tdi_has_moved(children->items[i]))
            return true;
    return false;
}
