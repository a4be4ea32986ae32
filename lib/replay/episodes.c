#include "replay/episodes.h"

#include "base/random.h"
#include "ipc/private_fd.h"

/* Rows with one key follow each other. */
typedef struct episode_key {
    uint64_t source, thread, number;
    int64_t envs, env;
} episode_key;

typedef struct tdi_open_episode {
    bool used;
    episode_key key;
    uint64_t last_thread;
    int64_t last_id;
    int64_t steps; /* so far; 0 once it is done */
} episode;

static uint64_t mark_at(const tdi_marks *marks, int64_t slot)
{
    if (!marks->data)
        return 0;
    uint64_t value = 0;
    memcpy(&value, marks->data + (size_t)slot * marks->item_size, marks->item_size);
    bool is_minus_zero = marks->is_float && value == 1ull << (8 * marks->item_size - 1);
    return is_minus_zero ? 0 : value;
}

/* Unlike a pthread_t, it is not reused. Called only while forks are held. */
static uint64_t thread_number(void)
{
    static uint64_t threads;
    static TDI_THREAD_LOCAL uint64_t own;
    return own ? own : (own = ++threads);
}

static episode *find(episode *table, size_t size, const episode_key *key)
{
    uint64_t writer = (key->source + key->thread) << 32 ^ (uint64_t)key->env;
    size_t at = tdi_mix(key->number + writer * TDI_GOLDEN_GAMMA) & (size - 1);
    while (table[at].used && memcmp(&table[at].key, key, sizeof *key) != 0)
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
            *find(table, size, &self->open[i].key) = self->open[i];
    free(self->open);
    self->open = table;
    self->size = size;
    self->used = kept;
    return TDICT_OK;
}

static bool begins_run(const tdi_writer *writer, int64_t row)
{
    return writer->run && (writer->phase + row) % writer->run == 0;
}

/* Two threads with one episode number may be two environments, or take turns at one. Either way it
 * is right to begin anew when the thread changes. */
static tdict_status link_row(tdi_episodes *self, const tdi_writer *writer, uint64_t thread,
                             int64_t row, int64_t id, int64_t slot)
{
    if (2 * self->used >= self->size)
        TDI_TRY(make_room(self, id));
    episode_key key = {.source = writer->source,
                       .thread = self->episode.data ? 0 : thread,
                       .number = mark_at(&self->episode, slot),
                       .envs = writer->envs,
                       .env = writer->envs > 1 ? row / writer->stride % writer->envs : 0};
    episode *it = find(self->open, self->size, &key);
    int64_t back = id - it->last_id;
    bool follows =
        self->adjacent_only ? back == writer->envs : back > 0 && it->last_thread == thread;
    int64_t steps = follows && !begins_run(writer, row) && goes_on(self, it, id) ? it->steps : 0;
    uint64_t link = (uint64_t)steps << TDI_LINK_DISTANCE_BITS | (uint64_t)back;
    atomic_store_explicit(&self->links[slot], steps ? link : 0, memory_order_relaxed);
    if (!it->used) {
        *it = (episode){.used = true, .key = key};
        self->used++;
    }
    it->last_thread = thread;
    it->last_id = id;
    bool ends = mark_at(&self->done, slot) || begins_run(writer, row + 1);
    it->steps = ends ? 0 : TDI_MIN(steps + 1, TDI_MOST_STEPS);
    return TDICT_OK;
}

static void clear(tdi_episodes *self)
{
    free(TDI_TAKE(self->open));
    self->size = self->used = 0;
}

tdict_status tdi_episodes_link(tdi_episodes *self, const tdi_writer *writer, int64_t first,
                               int64_t id, int64_t count)
{
    if (!self->links)
        return TDICT_OK;
    tdict_status status = TDICT_OK;
    int64_t slot = id % self->capacity;
    tdi_hold_forks();
    if (self->writer_id != writer->writer_id)
        clear(self);
    self->writer_id = writer->writer_id;
    uint64_t thread = writer->source ? 0 : thread_number();
    for (int64_t i = 0; !status && i < count; i++)
        status = link_row(self, writer, thread, first + i, id + i, slot + i);
    tdi_allow_forks();
    return status;
}

void tdi_episodes_forget(tdi_episodes *self)
{
    tdi_hold_forks();
    clear(self);
    tdi_allow_forks();
}
