#include "replay/episodes.h"

#include "base/random.h"
#include "dict/core/handle.h"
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

uint64_t tdi_mark_at(const tdi_marks *marks, int64_t slot)
{
    if (!marks->data)
        return 0;
    uint64_t value = 0;
    memcpy(&value, marks->data + (size_t)slot * marks->item_size, marks->item_size);
    bool is_minus_zero = marks->is_float && value == 1ull << (8 * marks->item_size - 1);
    return is_minus_zero ? 0 : value;
}

bool tdi_has_ended(const tdi_episodes *self, int64_t slot)
{
    bool ended = false;
    for (int flag = TDI_DONE; flag < TDI_MARKS; flag++)
        ended |= tdi_mark_at(&self->marks[flag], slot) != 0;
    return ended;
}

bool tdi_has_terminated(const tdi_episodes *self, int64_t slot)
{
    const tdi_marks *marks = self->marks;
    if (marks[TDI_TERMINATED].data)
        return tdi_mark_at(&marks[TDI_TERMINATED], slot);
    return tdi_mark_at(&marks[TDI_DONE], slot) && !tdi_mark_at(&marks[TDI_TRUNCATED], slot);
}

static bool could_be_flag(const tdict *model, tdict_key key)
{
    tdict_entry_info leaf;
    return !tdict_describe(model, key, &leaf) && tdi_family_of(leaf.dtype) <= TDI_FLOAT &&
           tdi_numel(tdi_shape_after(tdi_shape_of(leaf.rank, leaf.shape), model->map.rank > 0)) ==
               1;
}

void tdi_add_default_flags(const tdict *model, const tdict_key_list *leaves,
                           tdict_key keys[TDI_MARKS])
{
    static const char *const names[] = {NULL, "done", "terminated", "truncated"};
    int given = TDI_DONE;
    while (given < TDI_MARKS && !keys[given].count)
        given++;
    for (size_t i = 0; given < TDI_MARKS && i < tdict_key_list_size(leaves); i++) {
        tdict_key key = tdict_key_list_at(leaves, i);
        for (int flag = TDI_DONE; flag < TDI_MARKS; flag++)
            if (!keys[flag].count && tdi_same_name(tdi_key_last(key), tdi_name_of(names[flag])) &&
                tdi_same_key(tdi_key_parent(key), tdi_key_parent(keys[given])) &&
                could_be_flag(model, key))
                keys[flag] = key;
    }
}

tdict_status tdi_episodes_check_successors(const tdi_episodes *self)
{
    if (self->successors)
        return TDICT_OK;
    return tdi_fail(TDICT_E_STATE, "the buffer's file is from an earlier release, and cannot lead "
                                   "to later steps; load it instead of opening it");
}

/* A later row at a position has a later successor, so a slow writer never undoes a quick one. */
void tdi_episodes_note_row(const tdi_episodes *self, int64_t id, int64_t slot)
{
    uint64_t link = atomic_load_explicit(&self->links[slot], memory_order_relaxed);
    int64_t back = tdi_distance_back(link);
    if (self->successors && link && back < self->capacity)
        tdi_raise(&self->successors[slot - back + (back > slot ? self->capacity : 0)], id);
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
 * is right to cut the episode when the thread changes. */
static tdict_status link_row(tdi_episodes *self, const tdi_writer *writer, uint64_t thread,
                             int64_t row, int64_t id, int64_t slot)
{
    if (2 * self->used >= self->size)
        TDI_TRY(make_room(self, id));
    episode_key key = {.source = writer->source,
                       .thread = self->marks[TDI_EPISODE].data ? 0 : thread,
                       .number = tdi_mark_at(&self->marks[TDI_EPISODE], slot),
                       .envs = writer->envs,
                       .env = writer->envs > 1 ? row / writer->stride % writer->envs : 0};
    episode *it = find(self->open, self->size, &key);
    int64_t back = id - it->last_id;
    bool follows =
        self->adjacent_only ? back == writer->envs : back > 0 && it->last_thread == thread;
    follows &= it->last_id >= writer->first_id && !begins_run(writer, row);
    int64_t steps = follows && goes_on(self, it, id) ? it->steps : 0;
    bool is_cut = !steps && (begins_run(writer, row) || (it->steps && !self->adjacent_only));
    steps += is_cut;
    uint64_t link =
        (uint64_t)steps << TDI_LINK_DISTANCE_BITS | (is_cut ? TDI_BROKEN_LINK : (uint64_t)back);
    atomic_store_explicit(&self->links[slot], steps ? link : 0, memory_order_relaxed);
    tdi_episodes_note_row(self, id, slot);
    if (!it->used) {
        *it = (episode){.used = true, .key = key};
        self->used++;
    }
    it->last_thread = thread;
    it->last_id = id;
    bool ends = tdi_has_ended(self, slot) || begins_run(writer, row + 1);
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
