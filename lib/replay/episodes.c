#include "replay/episodes.h"

#include "base/random.h"
#include "dict/core/handle.h"
#include "ipc/private_fd.h"

#include <inttypes.h>
#include <tdict/copy.h>

/* Rows with one key follow each other. With no `envs`, it is the key of a writer's own entry. */
typedef struct episode_key {
    uint64_t source, thread, number;
    int64_t envs, env;
} episode_key;

typedef struct tdi_open_episode {
    bool used;
    bool by_position; /* in a writer's entry */
    bool ended_run;   /* its last row did */
    bool left_open;   /* a run has ended before its episode did, which any later run may continue */
    episode_key key;
    uint64_t last_thread;
    int64_t last_id;
    int64_t position; /* of the last row + 1; 0 if that came in a plain list, or there are flags */
    union {
        int64_t steps; /* so far; 0 once it is done */
        int64_t envs;  /* in a writer's entry: those of its last call */
    };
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

tdict_status tdi_read_marks(const tdi_marks *marks, const tdict *rows, char **out)
{
    tdict_entry_info given;
    TDI_TRY(tdict_describe(rows, marks->key, &given));
    if (!(*out = calloc((size_t)rows->map.size[0] + 1, marks->item_size)))
        return tdi_no_memory();
    return tdict_read(rows, marks->key,
                      TDICT_ARRAY(*out, marks->dtype, tdi_shape_of(given.rank, given.shape)));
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

static bool is_kept(const tdi_episodes *self, const episode *it, int64_t id)
{
    return (it->steps || it->left_open) && id - it->last_id < self->capacity;
}

/* Episodes that are done, or have left the ring, are dropped here. */
static tdict_status make_room(tdi_episodes *self, int64_t id)
{
    size_t kept = 0, size = 16;
    for (size_t i = 0; i < self->size; i++)
        kept += is_kept(self, &self->open[i], id);
    while (size < 4 * kept)
        size *= 2;
    episode *table = calloc(size, sizeof *table);
    if (!table)
        return tdi_no_memory();
    for (size_t i = 0; i < self->size; i++)
        if (is_kept(self, &self->open[i], id))
            *find(table, size, &self->open[i].key) = self->open[i];
    free(self->open);
    self->open = table;
    self->size = size;
    self->used = kept;
    return TDICT_OK;
}

static tdict_status find_or_add(tdi_episodes *self, const episode_key *key, int64_t id,
                                episode **out)
{
    if (2 * self->used >= self->size)
        TDI_TRY(make_room(self, id));
    *out = find(self->open, self->size, key);
    if (!(*out)->used) {
        **out = (episode){.used = true, .key = *key};
        self->used++;
    }
    return TDICT_OK;
}

static int64_t position_of(const tdi_writer *writer, int64_t row)
{
    return writer->stride ? row / writer->stride % writer->envs : 0;
}

static bool is_first_step(const tdi_writer *writer, int64_t row)
{
    return writer->stride && row % writer->stride == 0 && row / writer->stride < writer->envs;
}

static bool begins_run(const tdi_writer *writer, int64_t row)
{
    return writer->runs.length && (writer->runs.phase + row) % writer->runs.length == 0;
}

/* Two threads with one episode number may be two environments, or take turns at one. Either way it
 * is right to cut the episode when the thread changes. */
static tdict_status link_row(tdi_episodes *self, const tdi_writer *writer, uint64_t thread,
                             int64_t row, int64_t id, int64_t slot)
{
    episode_key key = {.source = writer->source,
                       .thread = self->marks[TDI_EPISODE].data ? 0 : thread,
                       .number = tdi_mark_at(&self->marks[TDI_EPISODE], slot),
                       .envs = writer->by_position ? writer->envs : 1,
                       .env = writer->by_position ? position_of(writer, row) : 0};
    episode *it;
    TDI_TRY(find_or_add(self, &key, id, &it));
    bool is_new_run = it->ended_run || begins_run(writer, row);
    it->left_open |= is_new_run && it->steps;
    /* Without flags, a number that has moved may be another environment's, whose episode is over.
     */
    int64_t position = writer->stride && !tdi_first_flag(self) ? position_of(writer, row) + 1 : 0;
    bool has_moved = position && it->position && position != it->position;
    bool must_cut = has_moved || (is_new_run && it->left_open) ||
                    (writer->cuts_first && is_first_step(writer, row));
    int64_t back = id - it->last_id;
    bool follows =
        self->adjacent_only ? back == writer->envs : back > 0 && it->last_thread == thread;
    follows &= it->last_id >= writer->first_id && !must_cut;
    int64_t steps = follows && goes_on(self, it, id) ? it->steps : 0;
    bool is_cut = !steps && (must_cut || (it->steps && !self->adjacent_only));
    steps += is_cut;
    uint64_t link =
        (uint64_t)steps << TDI_LINK_DISTANCE_BITS | (is_cut ? TDI_BROKEN_LINK : (uint64_t)back);
    atomic_store_explicit(&self->links[slot], steps ? link : 0, memory_order_relaxed);
    tdi_episodes_note_row(self, id, slot);
    it->last_thread = thread;
    it->last_id = id;
    it->position = position;
    it->ended_run = begins_run(writer, row + 1);
    it->steps = tdi_has_ended(self, slot) ? 0 : TDI_MIN(steps + 1, TDI_MOST_STEPS);
    return TDICT_OK;
}

static void clear(tdi_episodes *self)
{
    free(TDI_TAKE(self->open));
    self->size = self->used = 0;
    self->threads_by_position = false;
}

/* Hold forks, and return the number of the thread, or 0 if the writer is a source. A forked child
 * continues none of its parent's episodes. */
static uint64_t begin_change(tdi_episodes *self, const tdi_writer *writer)
{
    tdi_hold_forks();
    if (self->writer_id != writer->writer_id)
        clear(self);
    self->writer_id = writer->writer_id;
    return writer->source ? 0 : thread_number();
}

/* Whether two environments have the same episode number, as they do if each counts its own. */
static tdict_status share_numbers(const tdi_episodes *self, const tdi_writer *writer,
                                  const tdict *rows, bool *out)
{
    tdi_marks numbers = self->marks[TDI_EPISODE];
    TDI_AUTO_FREE char *values = NULL;
    TDI_TRY(tdi_read_marks(&numbers, rows, &values));
    numbers.data = values;
    int64_t count = rows->map.size[0];
    size_t size = 16;
    while (size < 2 * (size_t)count)
        size *= 2;
    TDI_AUTO_FREE int64_t *seen = calloc(size, sizeof *seen); /* a hash table of row + 1 */
    if (!seen)
        return tdi_no_memory();
    for (int64_t row = 0; !*out && row < count; row++) {
        uint64_t number = tdi_mark_at(&numbers, row);
        size_t at = tdi_mix(number) & (size - 1);
        while (seen[at] && tdi_mark_at(&numbers, seen[at] - 1) != number)
            at = (at + 1) & (size - 1);
        *out = seen[at] && position_of(writer, seen[at] - 1) != position_of(writer, row);
        seen[at] = row + 1;
    }
    return TDICT_OK;
}

static bool has_open_episodes(const tdi_episodes *self, const tdi_writer *writer, uint64_t thread,
                              int64_t envs, int64_t id)
{
    for (const episode *it = self->open; it < self->open + self->size; it++)
        if (goes_on(self, it, id) && it->last_id >= writer->first_id && it->key.envs == envs &&
            it->key.source == writer->source && it->last_thread == thread)
            return true;
    return false;
}

/* Numbers that have been shared once may be again, so the writer then stays with positions. */
static tdict_status compare_with_last_call(tdi_episodes *self, tdi_writer *writer, uint64_t thread,
                                           int64_t id, int64_t count)
{
    episode *last;
    TDI_TRY(find_or_add(self, &(episode_key){writer->source, thread, .envs = 0}, id, &last));
    if (last->by_position && last->envs != writer->envs &&
        has_open_episodes(self, writer, thread, last->envs, id))
        return tdi_fail(
            TDICT_E_SHAPE,
            "the rows are of %" PRId64 " environments, and the last were of %" PRId64
            ", so their unfinished episodes cannot be matched; give an episode_key "
            "whose values differ between environments and leave out any padding, or give "
            "each group a source",
            writer->envs, last->envs);
    if (!writer->source) /* threads may take turns at an episode, so they must use one key */
        writer->by_position = self->threads_by_position |= writer->by_position;
    writer->cuts_first = writer->by_position && last->envs && !last->by_position;
    writer->by_position = last->by_position |= writer->by_position;
    last->envs = writer->envs;
    last->last_id = id + count;
    return TDICT_OK;
}

tdict_status tdi_episodes_match_envs(tdi_episodes *self, tdi_writer *writer, const tdict *rows,
                                     int64_t id)
{
    if (!self->links || !writer->stride || !rows->map.size[0])
        return TDICT_OK;
    writer->by_position = !self->marks[TDI_EPISODE].data || self->adjacent_only;
    if (!writer->by_position && writer->envs > 1)
        TDI_TRY(share_numbers(self, writer, rows, &writer->by_position));
    uint64_t thread = begin_change(self, writer);
    tdict_status status = compare_with_last_call(self, writer, thread, id, rows->map.size[0]);
    tdi_allow_forks();
    return status;
}

tdict_status tdi_episodes_link(tdi_episodes *self, const tdi_writer *writer, int64_t first,
                               int64_t id, int64_t count)
{
    if (!self->links)
        return TDICT_OK;
    tdict_status status = TDICT_OK;
    int64_t slot = id % self->capacity;
    uint64_t thread = begin_change(self, writer);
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
