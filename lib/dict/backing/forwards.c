#include "dict/backing/forwards.h"

#include "dict/non_tensor/text.h"
#include "storage/origin.h"

typedef struct queued_forward {
    tdi_storage *from; /* a reference, or NULL if it is the same as in the item before */
    tdi_forward *forward;
    const tdict *part; /* if the forward is only for the views of this dict */
    bool carries_over; /* and for those from before its last move too */
} queued_forward;

typedef struct moved_part {
    tdict *td;
    tdi_ancestor *successor, *next_carryover;
} moved_part;

void tdi_forwards_free(tdi_forwards *forwards)
{
    const queued_forward *all = (const queued_forward *)forwards->queued.data;
    for (size_t i = 0; i < TDI_ITEMS(&forwards->queued, queued_forward); i++) {
        tdi_forward_free(all[i].forward);
        tdi_storage_drop(all[i].from, 1);
    }
    tdi_buffer_free(&forwards->queued);
    const moved_part *parts = (const moved_part *)forwards->parts.data;
    for (size_t i = 0; i < TDI_ITEMS(&forwards->parts, moved_part); i++) {
        tdict_release(parts[i].td);
        tdi_ancestor_release(parts[i].successor);
        tdi_ancestor_release(parts[i].next_carryover);
    }
    tdi_buffer_free(&forwards->parts);
}

static bool has_views(const tdict *td)
{
    const tdi_ancestor *own = td->ancestor;
    const tdi_lineage *theirs = td->views_lineage;
    return own && (own->refs > 1u + !!theirs || (theirs && theirs->refs > 1) ||
                   (own->next && own->next->refs > 1));
}

/* A move takes or leaves all the entries of one backing, and all the non-tensor ones. */
static unsigned kind_of(const tdi_storage *storage, bool is_text)
{
    return is_text ? 1 : 2u << storage->backing;
}

static unsigned kinds_of_parts(const tdict *td)
{
    unsigned kinds = 0;
    TDI_EACH_ENTRY (entry, td->table)
        if (entry->is_part || entry->strides)
            kinds |= kind_of(tdi_entry_storage(td, entry), entry->field->kind == TDICT_NON_TENSOR);
    return kinds;
}

/* Later views must not see these forwards, as the dict may be given the same leaves again. */
static void retire_ancestor(moved_part *part)
{
    tdict *td = part->td;
    tdi_ancestor *carryover = td->ancestor->next, *successor = TDI_TAKE(part->successor);
    if (carryover->forwards) {
        carryover->next = TDI_TAKE(part->next_carryover);
        carryover->is_closed = true;
        carryover = carryover->next;
    }
    tdi_ref_add(&carryover->refs, 1);
    successor->next = carryover;
    successor->grew_at = carryover->grew_at = td->ancestor->grew_at;
    successor->stayed = kinds_of_parts(td);
    tdi_set_ancestor(td, successor);
}

static tdi_forward *_Atomic *tree_for(const queued_forward *one)
{
    tdi_ancestor *own = one->part ? one->part->ancestor : NULL;
    return !own ? NULL : one->carries_over ? &own->next->forwards : &own->forwards;
}

void tdi_forwards_commit(tdi_forwards *forwards)
{
    queued_forward *all = (queued_forward *)forwards->queued.data;
    tdi_storage *from = NULL;
    for (size_t i = 0; i < TDI_ITEMS(&forwards->queued, queued_forward); i++) {
        if (all[i].from)
            from =
                !tdi_ref_is_sole(&all[i].from->refs) || all[i].from->observer ? all[i].from : NULL;
        const tdict *part = all[i].part;
        if (from && (!part || has_views(part))) /* or else nothing is left to follow */
            tdi_forward_add(tree_for(&all[i]), from, TDI_TAKE(all[i].forward));
    }
    for (size_t i = 0; i < TDI_ITEMS(&forwards->parts, moved_part); i++)
        retire_ancestor((moved_part *)forwards->parts.data + i);
}

static bool can_follow(const tdi_forwards *forwards, const tdi_leaf *old, const tdi_leaf *fresh)
{
    const tdi_storage *to = fresh->storage;
    bool ends_chain =
        to->shares_writes || (to->backing == TDICT_PINNED && old->storage->backing != TDICT_PINNED);
    return (forwards->grows || ends_chain) && !tdi_leaf_is_text(old) &&
           old->dtype == fresh->dtype && tdi_same_device(old->device, fresh->device) &&
           tdi_leaf_is_row_major(old) && tdi_leaf_is_row_major(fresh) &&
           tdi_leaf_bytes(old) <= tdi_leaf_bytes(fresh);
}

static tdict_status add_part(tdi_forwards *forwards, const tdict *td)
{
    if (!forwards->walk)
        forwards->walk = tdi_new_walk();
    if (tdi_seen_before((tdict *)td, forwards->walk))
        return TDICT_OK;
    if (!td->ancestor->next) {
        tdi_ancestor *carryover;
        TDI_TRY(tdi_ancestor_new(&carryover));
        td->ancestor->next = carryover;
    }
    moved_part *added = tdi_buffer_extend(&forwards->parts, sizeof *added);
    if (!added)
        return tdi_no_memory();
    *added = (moved_part){.td = tdi_retain_const(td)};
    TDI_TRY(tdi_ancestor_new(&added->successor));
    return tdi_ancestor_new(&added->next_carryover);
}

/* Views stay with memory that others may be using, unless that has lost its path. */
static bool views_stay(const tdi_leaf *old, tdi_storage *from)
{
    const tdi_storage *arena = tdi_leaf_is_text(old) ? tdi_text_of(from)->arena : from;
    return from->shares_writes && !(arena && tdi_has_lost_path(arena));
}

tdict_status tdi_forwards_add(tdi_forwards *forwards, const tdict *td, const tdi_leaf *old,
                              const tdi_leaf *fresh)
{
    tdi_storage *from = tdi_storage_if_loaded(old->storage);
    int64_t bytes = tdi_leaf_bytes(old);
    if (!from || from == tdi_storage_if_loaded(fresh->storage) || !bytes || views_stay(old, from))
        return TDICT_OK;
    bool another_has_grown = from->filled > bytes;
    bool is_part = another_has_grown || !tdi_leaf_is_whole(old);
    if (is_part && !(td && has_views(td)))
        return TDICT_OK;
    if (is_part)
        TDI_TRY(add_part(forwards, td));
    TDI_AUTO_FREE tdi_forward *forward = malloc(sizeof *forward);
    queued_forward *added = forward ? tdi_buffer_extend(&forwards->queued, sizeof *added) : NULL;
    if (!added)
        return tdi_no_memory();
    bool carries_over = is_part && (tdi_leaf_is_whole(old) ||
                                    td->ancestor->stayed & kind_of(from, tdi_leaf_is_text(old)));
    bool follows = can_follow(forwards, old, fresh);
    *forward = (tdi_forward){.start = old->whole.start,
                             .first = old->offset,
                             .bytes = bytes,
                             .to = follows ? tdi_storage_retain(fresh->storage) : NULL,
                             .offset = fresh->offset,
                             .dead_end = !follows};
    *added = (queued_forward){from == forwards->last ? NULL : tdi_storage_retain(from),
                              TDI_TAKE(forward), is_part ? td : NULL, carries_over};
    forwards->last = from;
    return TDICT_OK;
}

static tdict_status add_entry(tdi_forwards *forwards, const tdict *old, const tdi_entry *from,
                              const tdict *fresh, const tdi_entry *to)
{
    if (from->field->kind == TDICT_NESTED)
        return tdi_forwards_add_all(forwards, tdi_child_at(old, from->child),
                                    tdi_child_at(fresh, to->child));
    tdi_leaf was, is;
    TDI_TRY(tdi_leaf_of_entry(old, from, &old->map, &was));
    TDI_TRY(tdi_leaf_of_entry(fresh, to, &fresh->map, &is));
    return tdi_forwards_add(forwards, old, &was, &is);
}

tdict_status tdi_forwards_add_all(tdi_forwards *forwards, const tdict *old, const tdict *fresh)
{
    if (old->kind != fresh->kind || old->parent)
        return TDICT_OK;
    TDI_TRY(tdi_load_children(old));
    TDI_TRY(tdi_load_children(fresh));
    if (!old->table) {
        for (size_t i = 0; i < TDI_MIN(tdi_child_count(old), tdi_child_count(fresh)); i++)
            TDI_TRY(tdi_forwards_add_all(forwards, tdi_child_at(old, i), tdi_child_at(fresh, i)));
        return TDICT_OK;
    }
    TDI_EACH_ENTRY (from, old->table) {
        const tdi_entry *to =
            tdi_table_match(fresh->table, from->field, (size_t)(from - old->table->entries));
        if (to && to->field->kind == from->field->kind)
            TDI_TRY(add_entry(forwards, old, from, fresh, to));
    }
    return TDICT_OK;
}

bool tdi_has_moved(const tdict *td)
{
    if (td->parent)
        return tdi_has_moved(td->parent);
    if (td->table)
        TDI_EACH_ENTRY (entry, td->table)
            if (entry->storage && tdi_forward_for((tdi_lineage *[]){td->lineage, entry->lineage},
                                                  entry->storage, tdi_entry_start(entry)))
                return true;
    const tdict_list *children = tdi_children_to_read(td);
    for (size_t i = 0; children && i < children->count; i++)
        if (children->items[i] && tdi_has_moved(children->items[i]))
            return true;
    return false;
}
