/* Making a replay buffer, and finding its parts in an arena. */
#include "replay/ring.h"

#include "base/opts.h"
#include "dict/backing/extents.h"
#include "dict/copy/skeleton.h"
#include "dict/core/lookup.h"
#include "dict/core/unbatched.h"
#include "dict/edit/edit.h"
#include "dict/edit/lock.h"

#include <inttypes.h>
#include <math.h>
#include <tdict/file.h>

enum { CONTROL_WORDS = sizeof(tdi_ring_control) / sizeof(tdi_word), DEFAULT_TEXT_BYTES = 63 };

#ifdef __SANITIZE_THREAD__
void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);
#define RACE_ON_PURPOSE(edge) AnnotateIgnoreReads##edge(__FILE__, __LINE__)
#else
#define RACE_ON_PURPOSE(edge)
#endif

static bool has_episodes(const tdi_ring_settings *settings)
{
    return settings->episode_leaf != TDI_NO_MARK || settings->done_leaf != TDI_NO_MARK;
}

static tdict_status add_words(tdict *root, const char *name, int64_t count)
{
    TDI_ENTRY(entry);
    TDI_TRY(tdi_field_new(tdi_name_of(name), TDICT_LEAF, TDICT_UINT64, TDICT_SHAPE(count),
                          &entry.field));
    return tdi_edit_put(NULL, root, &entry);
}

static tdict_status make_skeleton(const tdict *model, int64_t capacity,
                                  const tdi_ring_settings *settings, bool has_checksums,
                                  tdict **out)
{
    tdi_skeleton_opts how = {.dense = true, .uncommon_keys = TDI_REFUSE_KEY, .text = TDI_RING_TEXT};
    tdi_skeleton_head(&how, model, tdi_shape_of(model->map.rank > 0, &capacity));
    how.head = (tdi_dims){1, {capacity}};
    TDI_AUTO_DICT tdict *data = NULL;
    RACE_ON_PURPOSE(Begin); /* the model may be a ring in use, whose texts only guide a width */
    tdict_status status = tdi_skeleton_new(model, NULL, &how, &data);
    RACE_ON_PURPOSE(End);
    TDI_TRY(status);
    TDI_TRY(tdict_new(TDICT_NO_DIMS, out));
    TDI_TRY(add_words(*out, "control", CONTROL_WORDS));
    TDI_TRY(add_words(*out, "stamps", TDI_ROUND_UP(capacity, TDI_FAN_OUT)));
    if (settings->alpha > 0)
        TDI_TRY(add_words(*out, "priorities",
                          tdi_priorities_lay_out(&(tdi_priorities){0}, capacity, NULL, NULL)));
    if (has_episodes(settings))
        TDI_TRY(add_words(*out, "links", capacity));
    if (has_checksums)
        TDI_TRY(add_words(*out, "checksums", capacity));
    TDI_TRY(tdi_level_check(tdi_level(data) + 1));
    return tdi_edit_put_child(NULL, *out, tdi_name_of("data"), data);
}

static tdict_status find_words(const tdict *whole, const char *name, int64_t count, tdi_word **out)
{
    tdict_array leaf;
    TDI_TRY(tdict_peek(whole, TDICT_KEY(name), &leaf));
    if (leaf.dtype != TDICT_UINT64 || leaf.rank != 1 || leaf.shape[0] != count)
        return tdi_fail(TDICT_E_FORMAT, "'%s' is not %" PRId64 " words", name, count);
    *out = leaf.data;
    return TDICT_OK;
}

enum { EVERY_LEAF = TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY };

static tdict_status find_marks(const tdict_replay *ring, int64_t position, tdi_marks *out)
{
    if (position == TDI_NO_MARK)
        return TDICT_OK;
    TDI_AUTO_KEYS tdict_key_list *keys = NULL;
    TDI_TRY(tdict_keys(ring->data, EVERY_LEAF, &keys));
    tdict_key key = tdict_key_list_at(keys, (size_t)position);
    tdict_array leaf;
    TDI_TRY(tdict_peek(ring->data, key, &leaf));
    if (tdi_family_of(leaf.dtype) > TDI_FLOAT ||
        tdi_numel(tdi_array_shape(&leaf)) != ring->capacity)
        return tdi_in_path(tdi_fail(TDICT_E_DTYPE,
                                    "episodes are marked by one number or bool a row, not by %s %s",
                                    tdict_dtype_name(leaf.dtype),
                                    TDI_SHOW(tdi_shape_after(tdi_array_shape(&leaf), 1))),
                           key);
    *out = (tdi_marks){leaf.data, tdict_dtype_size(leaf.dtype),
                       tdi_family_of(leaf.dtype) == TDI_FLOAT};
    return TDICT_OK;
}

static tdict_status check_settings(const tdi_ring_settings *settings, int64_t capacity)
{
    if (capacity < 1 || capacity > TDI_MAX_CAPACITY)
        return tdi_fail(TDICT_E_ARG, "a capacity of %" PRId64 " rows: expected 1 to %" PRId64,
                        capacity, TDI_MAX_CAPACITY);
    if (!(settings->alpha >= 0 && settings->eps > 0) || !isfinite(settings->alpha + settings->eps))
        return tdi_fail(TDICT_E_ARG, "alpha (%g) and eps (%g) must be finite and not negative",
                        settings->alpha, settings->eps);
    return TDICT_OK;
}

static tdict_status find_control(tdict_replay *ring)
{
    tdi_word *words;
    TDI_TRY(find_words(ring->whole, "control", CONTROL_WORDS, &words));
    ring->control = (tdi_ring_control *)words;
    ring->arena = tdi_storage_containing(words);
    if (!ring->arena || (ring->arena->fd < 0 && !ring->arena->origin) ||
        memcmp(ring->arena->base, TDI_MAGIC, TDI_MAGIC_BYTES) != 0)
        return tdi_fail(TDICT_E_FORMAT, "it is not one native file");
    TDI_TRY(tdi_storage_fd(ring->arena, &(int){0})); /* for the writers' locks */
    ring->writable = ring->arena->shares_writes && !ring->arena->read_only;
    return TDICT_OK;
}

static tdict_status find_parts(tdict_replay *ring)
{
    const tdi_ring_settings *settings = &ring->settings;
    ring->settings = ring->control->settings;
    if (settings->version < 1 || settings->version > TDI_RING_VERSION)
        return tdi_fail(TDICT_E_FORMAT,
                        "its version is %" PRIu64 ", where this release reads 1 to %d",
                        settings->version, TDI_RING_VERSION);
    TDI_TRY(tdict_get_dict(ring->whole, TDICT_KEY("data"), &ring->data));
    int64_t capacity = ring->capacity = ring->data->map.rank ? ring->data->map.size[0] : 0;
    TDI_TRY(check_settings(settings, capacity));
    if (tdi_has_kind(ring->whole, TDICT_LAZY_STACK) || tdi_has_unbatched(ring->whole) ||
        ring->control->cursor < 0 || ring->control->cursor > INT64_MAX / 2)
        return tdi_fail(TDICT_E_FORMAT, "its rows or its cursor make no sense");
    TDI_TRY(find_words(ring->whole, "stamps", TDI_ROUND_UP(capacity, TDI_FAN_OUT), &ring->stamps));
    if (settings->alpha > 0) {
        tdi_word *nodes;
        int64_t count = tdi_priorities_lay_out(&ring->priorities, capacity, NULL, NULL);
        TDI_TRY(find_words(ring->whole, "priorities", count, &nodes));
        tdi_priorities_lay_out(&ring->priorities, capacity, ring->stamps, nodes);
    }
    ring->episodes.capacity = capacity;
    if (has_episodes(settings))
        TDI_TRY(find_words(ring->whole, "links", capacity, &ring->episodes.links));
    TDI_TRY(find_marks(ring, settings->episode_leaf, &ring->episodes.episode));
    TDI_TRY(find_marks(ring, settings->done_leaf, &ring->episodes.done));
    if (tdict_contains(ring->whole, TDICT_KEY("checksums")))
        TDI_TRY(find_words(ring->whole, "checksums", capacity, &ring->recovery.checksums));
    ring->default_mass = tdi_mass_of(settings, 1);
    ring->exceeds_memory = tdi_exceeds_memory(ring->data);
    /* Version 2 only adds to version 1, but for the meaning of this word. */
    if (settings->version == 1 && ring->writable) {
        ring->control->highest = TDI_HIGHEST_UNKNOWN;
        ring->control->settings.version = ring->settings.version = TDI_RING_VERSION;
    }
    return tdi_recovery_open(ring);
}

static tdict_status new_handle(tdict *whole, tdict_replay **out)
{
    *out = calloc(1, sizeof **out);
    if (!*out)
        return tdi_no_memory();
    (*out)->whole = tdict_retain(whole);
    return find_control(*out);
}

/* Nothing in the dict is trusted. */
tdict_status tdict_replay_from_dict(tdict *whole, tdict_replay **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(whole);
    TDI_AUTO_RING tdict_replay *ring = NULL;
    tdict_status status = new_handle(whole, &ring);
    if (!status)
        status = find_parts(ring);
    if (status && status != TDICT_E_NO_MEMORY)
        return tdi_error_prefix("not a replay buffer"), TDICT_E_FORMAT;
    *out = status ? NULL : TDI_TAKE(ring);
    return status;
}

tdict_status tdi_ring_new(const tdict *model, int64_t capacity, const tdi_ring_settings *settings,
                          const tdict_place *place, tdict_replay **out)
{
    tdict_place where;
    TDI_TRY(tdi_place_read(place ? place : TDICT_IN_SHM(NULL), &where));
    if (!tdi_is_mapped(where.backing))
        return tdi_fail(TDICT_E_ARG, "a replay buffer lives in TDICT_SHM or TDICT_FILE");
    if (!where.non_tensor_bytes)
        where.non_tensor_bytes = DEFAULT_TEXT_BYTES;
    TDI_TRY(check_settings(settings, capacity));
    TDI_AUTO_DICT tdict *whole = NULL;
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    TDI_AUTO_RING tdict_replay *ring = NULL;
    TDI_TRY(make_skeleton(model, capacity, settings, where.backing == TDICT_FILE && where.name,
                          &whole));
    TDI_TRY(tdi_arena_new(whole, &where, true, &arena));
    tdi_mark_locked(whole);
    TDI_TRY(new_handle(whole, &ring));
    ring->control->settings = *settings;
    ring->control->settings.version = TDI_RING_VERSION;
    ring->control->settings.sparse = (where.flags & TDICT_SPARSE) != 0;
    TDI_TRY(find_parts(ring));
    *out = TDI_TAKE(ring);
    return TDICT_OK;
}

static bool same_key(tdict_key a, tdict_key b)
{
    if (a.count != b.count || !a.count)
        return a.count == b.count;
    return tdi_same_name(tdi_key_first(a), tdi_key_first(b)) &&
           same_key(tdi_key_rest(a), tdi_key_rest(b));
}

static tdict_status leaf_position(const tdict *model, tdict_key key, int64_t *out)
{
    *out = TDI_NO_MARK;
    if (!key.count)
        return TDICT_OK;
    TDI_AUTO_KEYS tdict_key_list *keys = NULL;
    TDI_TRY(tdi_key_check(key));
    TDI_TRY(tdict_keys(model, EVERY_LEAF, &keys));
    for (size_t i = 0; i < tdict_key_list_size(keys); i++)
        if (same_key(key, tdict_key_list_at(keys, i)))
            return *out = (int64_t)i, TDICT_OK;
    return tdi_in_path(tdi_fail(TDICT_E_KEY, "the model has no such leaf to mark episodes"), key);
}

/* TorchRL's collectors number their trajectories, which tells environments apart in any order. */
static tdict_key default_episode_key(const tdict *model)
{
    static const char *const parts[] = {"collector", "traj_ids"};
    const tdict_key key = {TDI_COUNT(parts), parts, NULL};
    tdict_entry_info leaf;
    bool serves = tdi_kind_at(model, key) == TDICT_LEAF && !tdict_describe(model, key, &leaf) &&
                  tdi_is_integer(leaf.dtype) && leaf.rank == (model->map.rank > 0);
    return serves ? key : TDICT_ROOT;
}

tdict_status tdi_ring_from_opts(const tdict *model, int64_t capacity, const tdict_place *place,
                                const tdict_replay_opts *opts, tdict_replay **out)
{
    tdi_ring_settings settings = {
        .seed = opts->seed, .alpha = opts->alpha, .eps = opts->eps ? opts->eps : 1e-8};
    bool only_done = opts->done_key.count && !opts->episode_key.count;
    TDI_TRY(leaf_position(model, only_done ? default_episode_key(model) : opts->episode_key,
                          &settings.episode_leaf));
    TDI_TRY(leaf_position(model, opts->done_key, &settings.done_leaf));
    return tdi_ring_new(model, capacity, &settings, place, out);
}

tdict_status tdict_replay_new(const tdict *model, int64_t capacity, const tdict_place *place,
                              const tdict_replay_opts *opts, tdict_replay **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(model);
    tdict_replay_opts known;
    TDI_TRY(TDI_OPTS_READ(&known, opts, done_key));
    if (known.eps > 0 && known.alpha == 0)
        return tdi_fail(TDICT_E_ARG, "eps is added to priorities, which need an alpha above 0");
    TDI_AUTO_RING tdict_replay *ring = NULL;
    TDI_TRY(tdi_ring_from_opts(model, capacity, place, &known, &ring));
    TDI_TRY(tdi_storage_publish(ring->arena, false));
    *out = TDI_TAKE(ring);
    return TDICT_OK;
}

tdict_status tdict_replay_attach(const char *name, tdict_replay **out)
{
    TDI_RESULT(out);
    TDI_AUTO_DICT tdict *whole = NULL;
    TDI_TRY(tdict_attach(name, TDICT_READ_WRITE, &whole));
    return tdi_in_file(tdict_replay_from_dict(whole, out), name);
}

/* A buffer opens its file a second time, and a checkpoint may take that one's place in between. */
tdict_status tdi_ring_open(const char *path, tdict_access access, uint32_t flags,
                           tdict_replay **out)
{
    enum { TRIES = 8 };
    tdict_status status = TDICT_E_STATE;
    for (int tries = 0; status == TDICT_E_STATE && tries < TRIES; tries++) {
        TDI_AUTO_DICT tdict *whole = NULL;
        TDI_TRY(tdict_open(path, TDICT_OPTS(tdict_open_opts, .access = access, .flags = flags),
                           &whole));
        status = tdi_in_file(tdict_replay_from_dict(whole, out), path);
    }
    return status;
}

/* Only the file can say whether its holes are meant, or came from copying and must be reserved. */
tdict_status tdict_replay_open(const char *path, tdict_replay **out)
{
    TDI_RESULT(out);
    TDI_AUTO_RING tdict_replay *ring = NULL;
    TDI_TRY(tdi_ring_open(path, TDICT_READ_WRITE, TDICT_SPARSE, &ring));
    if (!ring->settings.sparse)
        return tdi_ring_open(path, TDICT_READ_WRITE, 0, out);
    *out = TDI_TAKE(ring);
    return TDICT_OK;
}

tdict_status tdict_replay_attach_fd(int fd, tdict_replay **out)
{
    TDI_RESULT(out);
    TDI_AUTO_DICT tdict *whole = NULL;
    TDI_TRY(tdict_attach_fd(fd, TDICT_READ_WRITE, &whole));
    return tdict_replay_from_dict(whole, out);
}

void tdict_replay_release(tdict_replay *replay)
{
    if (!replay)
        return;
    tdi_episodes_forget(&replay->episodes);
    tdi_private_close(&replay->liveness.lock);
    tdi_recovery_close(replay);
    tdict_release(replay->data);
    tdict_release(replay->whole);
    free(replay);
}

int tdict_replay_fd(const tdict_replay *replay)
{
    return replay ? replay->arena->fd : -1;
}

int64_t tdict_replay_capacity(const tdict_replay *replay)
{
    return replay ? replay->capacity : 0;
}

int64_t tdict_replay_cursor(const tdict_replay *replay)
{
    return replay ? replay->control->cursor : 0;
}

int64_t tdict_replay_size(const tdict_replay *replay)
{
    int64_t cursor = tdict_replay_cursor(replay);
    return TDI_MIN(cursor, tdict_replay_capacity(replay));
}

const tdict *tdict_replay_data(const tdict_replay *replay)
{
    return replay ? replay->data : NULL;
}

tdict_status tdi_ring_check_batch(const tdict_replay *ring, const tdict *out, int leading)
{
    tdict_shape batch = tdi_batch(out), row = tdi_shape_after(tdi_batch(ring->data), 1);
    if (batch.rank < leading || !tdi_same_shape(tdi_shape_after(batch, leading), row) ||
        batch.dims[0] < 0 || (leading == 2 && batch.dims[1] < 1))
        return tdi_fail(TDICT_E_SHAPE, "batch size %s is not %s and then the rows' %s",
                        TDI_SHOW(batch), leading == 2 ? "[slices, length]" : "[rows]",
                        TDI_SHOW(row));
    return TDICT_OK;
}

tdict_status tdi_ring_queue_read(const tdict_replay *ring, tdi_txn *txn, const tdi_map *slots,
                                 const tdict *dst, const tdi_map *dst_map, bool skip_missing)
{
    txn->skip_missing = skip_missing;
    txn->same_keys = txn->same_shapes = true;
    return tdi_txn_copy(txn, dst, dst_map, ring->data, slots);
}

tdict_status tdi_ring_peek(const tdict_replay *ring, const tdi_map *slots, const tdict *dst,
                           const tdi_map *dst_map, bool skip_missing)
{
    TDI_TXN(txn);
    txn.same_values = true;
    RACE_ON_PURPOSE(Begin);
    tdict_status status = tdi_ring_queue_read(ring, &txn, slots, dst, dst_map, skip_missing);
    if (!status)
        status = tdi_txn_commit(&txn);
    RACE_ON_PURPOSE(End);
    atomic_thread_fence(memory_order_acquire);
    return status;
}
