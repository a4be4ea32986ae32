#include "storage/forward.h"

static _Atomic uint64_t move_count;

static bool is_for(const tdi_forward *forward, const tdi_storage *from, int64_t start)
{
    return forward->from == from && forward->start == start;
}

/* The link that leads to the forward, or would. */
static tdi_forward *_Atomic *link_for(tdi_forward *_Atomic *link, const tdi_storage *from,
                                      int64_t start)
{
    uint64_t path = ((uintptr_t)from + (uint64_t)start) * 0x9E3779B97F4A7C15u;
    for (tdi_forward *at; (at = *link) && !is_for(at, from, start); path <<= 1)
        link = &at->below[path >> 63];
    return link;
}

const tdi_forward *tdi_forward_find_in(tdi_forward *_Atomic *tree, tdi_storage *storage,
                                       int64_t start)
{
    const tdi_forward *found = *link_for(tree, storage, start);
    return found && is_for(found, storage, start) ? found : NULL; /* another may have just come */
}

const tdi_forward *tdi_forward_find(tdi_storage *storage, int64_t start)
{
    if (!tdi_has_forwards(storage))
        return NULL;
    return tdi_forward_find_in(&tdi_storage_if_loaded(storage)->forwards, NULL, start);
}

void tdi_forward_add(tdi_forward *_Atomic *tree, tdi_storage *loaded, tdi_forward *forward)
{
    tdi_storage *from = forward->from = tree ? tdi_storage_retain(loaded) : NULL;
    tdi_forward *there = NULL;
    forward->number = ++move_count;
    if (tree || !loaded->forwards)
        loaded->forward_count++;
    while (!atomic_compare_exchange_strong(
               link_for(tree ? tree : &loaded->forwards, from, forward->start), &there, forward) &&
           !is_for(there, from, forward->start))
        there = NULL;
    if (there) {
        if (there->to != forward->to || there->offset != forward->offset)
            there->dead_end = true;
        tdi_forward_free(forward);
    }
    move_count++; /* again, for whoever looked before it was there */
    if (loaded->observer)
        loaded->observer->moved(loaded->observer);
}

void tdi_storage_seal(tdi_storage *loaded)
{
    loaded->read_only = true;
    if (loaded->observer)
        loaded->observer->moved(loaded->observer);
}

void tdi_forward_free(tdi_forward *forward)
{
    if (!forward)
        return;
    tdi_forward_free(forward->below[0]);
    tdi_forward_free(forward->below[1]);
    if (forward->from)
        forward->from->forward_count--;
    tdi_storage_drop(forward->from, 1);
    tdi_storage_drop(forward->to, 1);
    free(forward);
}

uint64_t tdi_move_count(void)
{
    return move_count;
}
