/* A handle of a replay buffer: finding its parts in an arena, and copying rows out. */
#include "replay/ring.h"

#include "base/quota.h"
#include "dict/backing/backing.h"
#include "dict/core/lookup.h"
#include "dict/core/unbatched.h"
#include "replay/gpu/gpu.h"

#include <inttypes.h>
#include <math.h>
#include <tdict/file.h>

tdict_status tdi_find_words(const tdict *whole, const char *name, int64_t count, tdi_word **out)
{
    tdict_array leaf;
    TDI_TRY(tdict_peek(whole, TDICT_KEY(name), &leaf));
    if (leaf.dtype != TDICT_UINT64 || leaf.rank != 1 || leaf.shape[0] != count)
        return tdi_fail(TDICT_E_FORMAT, "'%s' is not %" PRId64 " words", name, count);
    *out = leaf.data;
    return TDICT_OK;
}

static tdict_status find_marks(const tdict_replay *ring, tdict_key key, tdi_marks *out)
{
    tdict_array leaf;
    TDI_TRY(tdict_peek(ring->gpu ? ring->gpu->marks : ring->stored, key, &leaf));
    if (tdi_family_of(leaf.dtype) > TDI_FLOAT ||
        tdi_numel(tdi_array_shape(&leaf)) != ring->positions)
        return tdi_in_path(tdi_fail(TDICT_E_DTYPE,
                                    "episodes are marked by one number or bool a row, not by %s "
                                    "%s; make each step a row",
                                    tdict_dtype_name(leaf.dtype),
                                    TDI_SHOW(tdi_shape_after(tdi_array_shape(&leaf), 1))),
                           key);
    *out = (tdi_marks){leaf.data, leaf.dtype, tdict_dtype_size(leaf.dtype),
                       tdi_family_of(leaf.dtype) == TDI_FLOAT, key};
    return TDICT_OK;
}

tdict_status tdi_ring_check_settings(const tdi_ring_settings *settings, int64_t capacity)
{
    if (capacity < 1 || capacity > TDI_MAX_CAPACITY)
        return tdi_fail(TDICT_E_ARG, "a capacity of %" PRId64 " rows: expected 1 to %" PRId64,
                        capacity, TDI_MAX_CAPACITY);
    if (!(settings->alpha >= 0 && settings->eps > 0) || !isfinite(settings->alpha + settings->eps))
        return tdi_fail(TDICT_E_ARG, "alpha (%g) and eps (%g) must be finite and not negative",
                        settings->alpha, settings->eps);
    if (settings->min_size < 0 || settings->min_size > capacity)
        return tdi_fail(TDICT_E_ARG,
                        "a min_size of %" PRId64 ": expected 0 to the capacity, %" PRId64,
                        settings->min_size, capacity);
    if (!(settings->samples_per_insert >= 0 && settings->tolerance >= 0) ||
        !isfinite(settings->samples_per_insert + settings->tolerance))
        return tdi_fail(TDICT_E_ARG,
                        "samples_per_insert (%g) and its tolerance (%g) must be finite and not "
                        "negative",
                        settings->samples_per_insert, settings->tolerance);
    return TDICT_OK;
}

static tdict_status find_control(tdict_replay *ring)
{
    tdi_word *words;
    TDI_TRY(
        tdi_find_words(ring->whole, "control", sizeof(tdi_ring_control) / sizeof *words, &words));
    ring->control = (tdi_ring_control *)words;
    ring->arena = tdi_storage_containing(words);
    if (!ring->arena || (ring->arena->fd < 0 && !ring->arena->origin) ||
        memcmp(ring->arena->base, TDI_MAGIC, TDI_MAGIC_BYTES) != 0)
        return tdi_fail(TDICT_E_FORMAT, "it is not one native file");
    TDI_TRY(tdi_storage_fd(ring->arena, &(int){0})); /* for the writers' locks */
    ring->writable = ring->arena->shares_writes && !ring->arena->read_only;
    return TDICT_OK;
}

/* Later versions only add to earlier ones, but for the words that are set here. */
static void read_settings(tdict_replay *ring)
{
    tdi_ring_control *control = ring->control;
    ring->settings = control->settings;
    if (ring->settings.version < 3)
        ring->settings.terminated_leaf = ring->settings.truncated_leaf = TDI_NO_LEAF;
    ring->writable &= !tdi_is_packed(ring);
}

static void upgrade(tdict_replay *ring)
{
    tdi_ring_settings *shared = &ring->control->settings;
    if (ring->settings.version == 1)
        ring->control->highest = TDI_HIGHEST_UNKNOWN;
    shared->terminated_leaf = shared->truncated_leaf = TDI_NO_LEAF;
    atomic_thread_fence(memory_order_release);
    shared->version = ring->settings.version = TDI_RING_VERSION;
}

static bool has_part(const tdict_replay *ring, const char *name)
{
    return tdict_contains(ring->whole, TDICT_KEY(name));
}

static tdict_status find_rows(tdict_replay *ring, const tdi_frames_spec *frames)
{
    const tdi_ring_control *control = ring->control;
    if (ring->gpu)
        ring->stored = tdict_retain(ring->gpu->rows);
    else
        TDI_TRY(tdict_get_dict(ring->whole, TDICT_KEY("data"), &ring->stored));
    ring->positions = ring->stored->map.rank ? ring->stored->map.size[0] : 0;
    ring->capacity = tdi_is_packed(ring) ? ring->settings.packed_capacity : ring->positions;
    TDI_TRY(tdi_ring_check_settings(&ring->settings, ring->capacity));
    if (tdi_has_kind(ring->whole, TDICT_LAZY_STACK) || tdi_has_unbatched(ring->whole) ||
        ring->positions < 1 || ring->positions > ring->capacity || control->cursor < 0 ||
        control->cursor > INT64_MAX / 2 || control->first_lap < 0 ||
        control->first_lap > control->cursor / ring->capacity + 1 || control->sampled < 0 ||
        control->sampled > INT64_MAX / 2 ||
        (ring->positions < ring->capacity && tdict_replay_added(ring) > ring->positions))
        return tdi_fail(TDICT_E_FORMAT, "its rows or its cursor make no sense");
    bool has_frames = has_part(ring, "frame_stacks");
    if (has_frames || tdi_has_episodes(&ring->settings))
        TDI_TRY(tdict_keys(ring->stored, TDI_EVERY_LEAF, &ring->leaves));
    if (has_frames)
        return tdi_frames_open(ring, frames);
    ring->data = tdict_retain(ring->stored);
    ring->model = tdict_retain(ring->stored);
    return TDICT_OK;
}

static tdict_status find_stamps(tdict_replay *ring)
{
    int64_t positions = ring->positions;
    TDI_TRY(
        tdi_find_words(ring->whole, "stamps", TDI_ROUND_UP(positions, TDI_FAN_OUT), &ring->stamps));
    if (has_part(ring, "revisions") && !tdi_is_packed(ring))
        TDI_TRY(tdi_find_words(ring->whole, "revisions", positions, &ring->revisions));
    if (ring->settings.alpha > 0) {
        tdi_word *nodes;
        int64_t count = tdi_priorities_lay_out(&ring->priorities, positions, NULL, NULL);
        TDI_TRY(tdi_find_words(ring->whole, "priorities", count, &nodes));
        tdi_priorities_lay_out(&ring->priorities, positions, ring->stamps, nodes);
    }
    return TDICT_OK;
}

tdict_status tdi_mark_keys(const tdi_ring_settings *settings, const tdict *rows,
                           const tdict_key_list *leaves, tdict_key keys[TDI_MARKS])
{
    const int64_t numbers[TDI_MARKS] = {settings->episode_leaf, settings->done_leaf,
                                        settings->terminated_leaf, settings->truncated_leaf};
    for (int i = 0; i < TDI_MARKS; i++) {
        keys[i] = tdict_key_list_at(leaves, (size_t)numbers[i]);
        if (!keys[i].count && numbers[i] != TDI_NO_LEAF)
            return tdi_fail(TDICT_E_FORMAT, "it has no leaf number %" PRId64, numbers[i]);
    }
    tdi_add_default_flags(rows, leaves, keys); /* which an old file did not record */
    return TDICT_OK;
}

static tdict_status find_episodes(tdict_replay *ring)
{
    tdi_episodes *episodes = &ring->episodes;
    tdi_word *successors = NULL;
    TDI_TRY(tdi_find_words(ring->whole, "links", ring->positions, &episodes->links));
    if (has_part(ring, "successors") && !tdi_is_packed(ring))
        TDI_TRY(tdi_find_words(ring->whole, "successors", ring->positions, &successors));
    episodes->successors = (_Atomic int64_t *)successors;
    episodes->capacity = ring->capacity;
    tdict_key keys[TDI_MARKS];
    TDI_TRY(tdi_mark_keys(&ring->settings, ring->stored, ring->leaves, keys));
    for (int i = 0; i < TDI_MARKS; i++)
        if (keys[i].count)
            TDI_TRY(find_marks(ring, keys[i], &episodes->marks[i]));
    return TDICT_OK;
}

static bool exceeds_memory(const tdict_replay *ring)
{
    int64_t bytes = ring->arena->size;
    for (size_t i = 0; i < ring->frames.count; i++) {
        const tdi_stack *stack = &ring->frames.stacks[i];
        bytes -= (stack->settings.limit - TDI_MIN(ring->capacity, stack->settings.limit)) *
                 stack->settings.frame_bytes;
    }
    return ring->arena->backing == TDICT_FILE && bytes > tdi_memory_room("");
}

tdict_status tdi_ring_find_parts(tdict_replay *ring, const tdi_frames_spec *frames)
{
    const tdi_ring_settings *settings = &ring->settings;
    read_settings(ring);
    if (settings->version < 1 || settings->version > TDI_RING_VERSION)
        return tdi_fail(TDICT_E_FORMAT,
                        "its version is %" PRIu64 ", where this release reads 1 to %d",
                        settings->version, TDI_RING_VERSION);
    TDI_TRY(find_rows(ring, frames));
    TDI_TRY(find_stamps(ring));
    if (tdi_has_episodes(settings))
        TDI_TRY(find_episodes(ring));
    if (has_part(ring, "checksums") && !tdi_is_packed(ring))
        TDI_TRY(
            tdi_find_words(ring->whole, "checksums", ring->capacity, &ring->recovery.checksums));
    ring->default_mass = tdi_mass_of(settings, 1);
    ring->exceeds_memory = exceeds_memory(ring);
    if (settings->version < TDI_RING_VERSION && ring->writable)
        upgrade(ring);
    return tdi_recovery_open(ring);
}

tdict_status tdi_ring_new_handle(tdict *whole, tdict_replay **out)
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
    tdict_status status = tdi_ring_new_handle(whole, &ring);
    if (!status)
        status = tdi_ring_find_parts(ring, NULL);
    if (status && status != TDICT_E_NO_MEMORY && status != TDICT_E_STATE)
        return tdi_error_prefix("not a replay buffer"), TDICT_E_FORMAT;
    *out = status ? NULL : TDI_TAKE(ring);
    return status;
}

tdict_status tdict_replay_attach(const char *name, tdict_replay **out)
{
    TDI_RESULT(out);
    TDI_AUTO_DICT tdict *whole = NULL;
    TDI_TRY(tdict_attach(name, TDICT_READ_WRITE, &whole));
    return tdi_in_file(tdict_replay_from_dict(whole, out), name);
}

enum { OPENING_TRIES = 8 };

/* A buffer opens its file a second time, and a checkpoint may take that one's place in between. */
tdict_status tdi_ring_open(const char *path, tdict_access access, uint32_t flags,
                           tdict_replay **out)
{
    tdict_status status = TDICT_E_STATE;
    for (int tries = 0; status == TDICT_E_STATE && tries < OPENING_TRIES; tries++) {
        TDI_AUTO_DICT tdict *whole = NULL;
        TDI_TRY(tdict_open(path, TDICT_OPTS(tdict_open_opts, .access = access, .flags = flags),
                           &whole));
        status = tdi_in_file(tdict_replay_from_dict(whole, out), path);
    }
    return status;
}

/* Only the file can say whether its holes are meant, or came from copying and must be reserved. */
static tdict_status open_to_write(const char *path, tdict_replay **out)
{
    TDI_TRY(tdi_ring_open(path, TDICT_READ_WRITE, TDICT_SPARSE, out));
    if ((*out)->settings.sparse || tdi_is_packed(*out))
        return TDICT_OK;
    tdict_replay_release(TDI_TAKE(*out));
    return tdi_ring_open(path, TDICT_READ_WRITE, 0, out);
}

tdict_status tdict_replay_open(const char *path, tdict_replay **out)
{
    TDI_RESULT(out);
    TDI_AUTO_RING tdict_replay *ring = NULL;
    tdict_status status = open_to_write(path, &ring);
    if (status && path && tdict_format_for_path(path) == TDICT_FORMAT_LZ4)
        tdi_error_prefix("a compressed checkpoint can be loaded, but not opened");
    TDI_TRY(status);
    for (int tries = 0; tdi_is_packed(ring); tries++) {
        if (tries == OPENING_TRIES)
            return tdi_fail(TDICT_E_STATE, "%s: cannot replace the checkpoint; load it", path);
        TDI_TRY(tdi_in_file(tdi_ring_unpack(ring, path), path));
        tdict_replay_release(TDI_TAKE(ring));
        TDI_TRY(open_to_write(path, &ring));
    }
    for (size_t i = 0; i < ring->frames.count; i++)
        TDI_TRY(tdi_in_file(tdi_frame_pool_reserve(ring, &ring->frames.stacks[i], false), path));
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
    tdi_pending_priorities_free(replay->pending_priorities);
    tdi_episodes_forget(&replay->episodes);
    tdi_private_close(&replay->liveness.lock);
    tdi_recovery_close(replay);
    tdi_frames_close(&replay->frames);
    tdict_key_list_release(replay->leaves);
    tdict_release(replay->model);
    tdict_release(replay->data);
    tdict_release(replay->stored);
    tdict_release(replay->whole);
    tdi_gpu_replay_free(replay->gpu);
    free(replay);
}

int tdict_replay_fd(const tdict_replay *replay)
{
    return replay && !replay->gpu ? replay->arena->fd : -1;
}

tdict_device tdict_replay_device(const tdict_replay *replay)
{
    return replay && replay->gpu ? replay->gpu->arena->device : TDICT_CPU_DEVICE;
}

int64_t tdict_replay_capacity(const tdict_replay *replay)
{
    return replay ? replay->capacity : 0;
}

int64_t tdict_replay_cursor(const tdict_replay *replay)
{
    return replay ? replay->control->cursor : 0;
}

int64_t tdict_replay_added(const tdict_replay *replay)
{
    int64_t first = replay ? tdi_first_id(replay) : 0, cursor = tdict_replay_cursor(replay);
    return TDI_MAX(cursor - first, 0);
}

int64_t tdict_replay_sampled(const tdict_replay *replay)
{
    if (replay && replay->gpu)
        return tdi_gpu_sampled(replay->gpu);
    return replay ? replay->control->sampled : 0;
}

int64_t tdict_replay_size(const tdict_replay *replay)
{
    int64_t added = tdict_replay_added(replay);
    return replay ? TDI_MIN(added, replay->positions) : 0;
}

const tdict *tdict_replay_data(const tdict_replay *replay)
{
    return replay ? replay->model : NULL;
}

const tdict *tdict_replay_data_without_stacks(const tdict_replay *replay)
{
    return replay ? replay->data : NULL;
}

bool tdi_ring_overlaps(const tdict_replay *ring, const tdict *td)
{
    return tdi_lies_in(td, ring->gpu ? ring->gpu->arena : ring->arena);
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
    if (!ring->frames.count)
        return tdi_txn_copy(txn, dst, dst_map, ring->data, slots);
    TDI_AUTO_DICT tdict *rest = NULL;
    TDI_TRY(tdict_exclude(dst, ring->frames.keys, ring->frames.key_count, &rest));
    TDI_TRY(tdi_txn_copy(txn, rest, dst_map, ring->data, slots));
    return tdi_frames_queue_read(ring, txn, slots, dst, dst_map, skip_missing);
}

tdict_status tdi_ring_peek(const tdict_replay *ring, const tdi_map *slots, const tdict *dst,
                           const tdi_map *dst_map, bool skip_missing)
{
    TDI_TXN(txn);
    txn.same_values = true;
    TDI_RACE_ON_PURPOSE(Begin);
    tdict_status status = tdi_ring_queue_read(ring, &txn, slots, dst, dst_map, skip_missing);
    if (!status)
        status = tdi_txn_commit(&txn);
    TDI_RACE_ON_PURPOSE(End);
    atomic_thread_fence(memory_order_acquire);
    return status;
}
