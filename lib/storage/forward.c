#include "storage/forward.h"

static _Atomic uint64_t move_count;

/* The link that leads to the forward for `start`, or would. */
static tdi_forward *_Atomic *link_for(tdi_storage *storage, int64_t start)
{
    tdi_forward *_Atomic *link = &storage->forwards;
    uint64_t path = (uint64_t)start * 0x9E3779B97F4A7C15u;
    for (tdi_forward *at; (at = *link) && at->start != start; path <<= 1)
        link = &at->below[path >> 63];
    return link;
}

const tdi_forward *tdi_forward_find(tdi_storage *storage, int64_t start)
{
    if (!tdi_has_forwards(storage))
        return NULL;
    const tdi_forward *found = *link_for(tdi_storage_if_loaded(storage), start);
    return found && found->start == start ? found : NULL; /* another may have just come */
}

void tdi_forward_add(tdi_storage *loaded, tdi_forward *forward)
{
    tdi_forward *there = NULL;
    while (!atomic_compare_exchange_strong(link_for(loaded, forward->start), &there, forward) &&
           there->start != forward->start)
        there = NULL;
    if (there) {
        if (there->to != forward->to || there->offset != forward->offset)
            there->dead_end = true;
        tdi_forward_free(forward);
    }
    move_count++;
    if (loaded->watcher)
        loaded->watcher->moved(loaded->watcher);
}

void tdi_storage_seal(tdi_storage *loaded)
{
    loaded->read_only = true;
    if (loaded->watcher)
        loaded->watcher->moved(loaded->watcher);
}

void tdi_forward_free(tdi_forward *forward)
{
    if (!forward)
        return;
    tdi_forward_free(forward->below[0]);
    tdi_forward_free(forward->below[1]);
    tdi_storage_drop(forward->to, 1);
    free(forward);
}

uint64_t tdi_move_count(void)
{
    return move_count;
}
