#include "replay/episodes.h"

#include "base/random.h"
#include "ipc/private_fd.h"

typedef struct tdi_open_episode {
    bool used;
    uint64_t source, number;
    int64_t last_id;
    int64_t steps; /* so far; 0 once it is done */
} episode;

static uint64_t mark_at(const tdi_marks *marks, int64_t slot)
{
    uint64_t value = 0;
    if (marks->data)
        memcpy(&value, marks->data + (size_t)slot * marks->item_size, marks->item_size);
    return value;
}

static episode *find(episode *table, size_t size, uint64_t source, uint64_t number)
{
    size_t at = tdi_mix(number + source * TDI_GOLDEN_GAMMA) & (size - 1);
    while (table[at].used && (table[at].number != number || table[at].source != source))
        at = (at + 1) & (size - 1);
    return &table[at];
}

/* Another thread's episode may be ahead of `id`. */
static bool goes_on(const tdi_episodes *self, const episode *it, int64_t id)
{
    return it->steps && id - it->last_id < self->capacity;
}

/* Episodes that are done, or have left the ring, are dropped here. */
static tdict_status make_room(tdi_episodes *self, int64_t id)
{
    size_t kept = 0, size = 16;
    for (size_t i = 0; i < self->size; i++)
        kept += goes_on(self, &self->open[i], id);
    while (size < 4 * kept)
        size *= 2;
    episode *table = calloc(size, sizeof *table);
    if (!table)
        return tdi_no_memory();
    for (size_t i = 0; i < self->size; i++)
        if (goes_on(self, &self->open[i], id))
            *find(table, size, self->open[i].source, self->open[i].number) = self->open[i];
    free(self->open);
    self->open = table;
    self->size = size;
    self->used = kept;
    return TDICT_OK;
}

static tdict_status link_row(tdi_episodes *self, uint64_t source, int64_t id, int64_t slot)
{
    if (2 * self->used >= self->size)
        TDI_TRY(make_room(self, id));
    uint64_t number = mark_at(&self->episode, slot);
    episode *it = find(self->open, self->size, source, number);
    int64_t steps = id > it->last_id && goes_on(self, it, id) ? it->steps : 0;
    uint64_t link = (uint64_t)steps << TDI_LINK_DISTANCE_BITS | (uint64_t)(id - it->last_id);
    atomic_store_explicit(&self->links[slot], steps ? link : 0, memory_order_relaxed);
    self->used += !it->used;
    *it = (episode){true, source, number, id,
                    mark_at(&self->done, slot) ? 0 : TDI_MIN(steps + 1, TDI_MOST_STEPS)};
    return TDICT_OK;
}

static void clear(tdi_episodes *self)
{
    free(TDI_TAKE(self->open));
    self->size = self->used = 0;
}

tdict_status tdi_episodes_link(tdi_episodes *self, uint32_t ticket, uint64_t source, int64_t id,
                               int64_t count)
{
    if (!self->links)
        return TDICT_OK;
    tdict_status status = TDICT_OK;
    int64_t slot = id % self->capacity;
    tdi_hold_forks();
    if (self->ticket != ticket)
        clear(self);
    self->ticket = ticket;
    for (int64_t i = 0; !status && i < count; i++)
        status = link_row(self, source, id + i, slot + i);
    tdi_allow_forks();
    return status;
}

void tdi_episodes_forget(tdi_episodes *self)
{
    tdi_hold_forks();
    clear(self);
    tdi_allow_forks();
}
