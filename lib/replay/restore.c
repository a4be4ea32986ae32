/* Clearing a buffer that is in use, and loading a checkpoint into it. Both move on to a new lap, so
 * that every older row expires in one store and no id is used twice. */
#include "replay/draw.h"
#include "replay/gpu/gpu.h"
#include "replay/write.h"
#include "storage/origin.h"

#include <inttypes.h>

enum { LARGEST_CLAIM = 1024 };

void tdi_ring_drop_expired(const tdict_replay *ring)
{
    for (int64_t slot = 0; slot < ring->capacity; slot++) {
        uint64_t stamp = tdi_stamp_at(ring, slot);
        while (tdi_has_expired(ring, slot, stamp) &&
               !atomic_compare_exchange_weak(&ring->stamps[slot], &stamp, 0))
            continue;
    }
    tdi_priorities_refresh(&ring->priorities, 0, ring->capacity);
}

static int64_t first_unused_lap(const tdict_replay *ring, int64_t cursor)
{
    return (cursor + ring->capacity - 1) / ring->capacity;
}

static void begin_at(tdict_replay *ring, int64_t lap)
{
    tdi_ring_control *control = ring->control;
    tdi_raise(&control->first_lap, lap);
    tdi_raise(&control->cursor, lap * ring->capacity);
    control->sampled = 0;
    control->highest = TDI_HIGHEST_UNKNOWN;
    tdi_ring_drop_expired(ring);
}

static tdict_status clear(tdict_replay *ring)
{
    begin_at(ring, first_unused_lap(ring, tdict_replay_cursor(ring)));
    tdi_draw_end_epoch(ring);
    tdi_limiter_wake_all(ring);
    return ring->gpu ? tdi_gpu_send_words(ring) : TDICT_OK;
}

tdict_status tdict_replay_clear(tdict_replay *replay)
{
    TDI_REQUIRE(replay);
    TDI_TRY(tdi_ring_check_writable(replay));
    TDI_TURN(turn);
    TDI_TRY(tdi_turn_begin(&turn, replay, NULL));
    TDI_TRY(tdi_ring_begin_writing(replay, &(uint32_t){0}));
    if (replay->gpu)
        TDI_TRY(tdi_gpu_fetch_counters(replay));
    return clear(replay);
}

static bool same_stacks(const tdi_frames *a, const tdi_frames *b)
{
    bool same = a->count == b->count;
    for (size_t i = 0; same && i < a->count; i++) {
        const tdi_stack *x = &a->stacks[i], *y = &b->stacks[i];
        same = tdi_same_key(x->key[0], y->key[0]) && tdi_same_key(x->key[1], y->key[1]) &&
               x->dtype == y->dtype && x->settings.dim == y->settings.dim &&
               x->settings.frames == y->settings.frames &&
               tdi_same_shape(tdi_dims_shape(&x->shape), tdi_dims_shape(&y->shape));
    }
    return same;
}

static tdict_status check_settings(const tdict_replay *from, const tdict_replay *to)
{
    const tdi_ring_settings *saved = &from->settings, *own = &to->settings;
    if (from->capacity != to->capacity)
        return tdi_fail(TDICT_E_SHAPE, "its capacity is %" PRId64 ", and the buffer's %" PRId64,
                        from->capacity, to->capacity);
    if (saved->alpha != own->alpha || (own->alpha > 0 && saved->eps != own->eps))
        return tdi_fail(TDICT_E_STATE,
                        "its alpha and eps are %g and %g, and the buffer's %g and %g", saved->alpha,
                        saved->eps, own->alpha, own->eps);
    for (int i = 0; to->episodes.links && i < TDI_MARKS; i++)
        if (!tdi_same_key(from->episodes.marks[i].key, to->episodes.marks[i].key))
            return tdi_fail(TDICT_E_STATE, "other keys mark its episodes than the buffer's");
    if (!same_stacks(&from->frames, &to->frames))
        return tdi_fail(TDICT_E_STATE, "its frame stacks are not the buffer's");
    return TDICT_OK;
}

static tdict_status check_rows(const tdict_replay *from, const tdict_replay *to)
{
    TDI_TXN(txn);
    tdi_map rows;
    tdi_map_narrow(&rows, tdi_batch(from->data), 0, 0, tdict_replay_size(from));
    txn.same_keys = txn.same_shapes = txn.same_values = true;
    TDI_TRY(tdi_ring_check_batch(to, from->data, 1));
    TDI_TRY(tdi_txn_copy(&txn, to->data, &rows, from->data, &rows));
    return tdi_txn_check_text(&txn);
}

typedef struct restoring {
    const tdict_replay *from, *to;
    tdi_frame_copier frames;
    tdi_claimer claimer;
    int64_t cursor; /* of the checkpoint */
    int64_t laps;   /* that are added to its ids */
    uint64_t stamps[LARGEST_CLAIM];
} restoring;

static void end_restoring(restoring *self)
{
    tdi_frame_copier_free(&self->frames);
}

static int64_t new_id(const restoring *self, int64_t slot, uint64_t stamp)
{
    return tdi_id_of(self->from, self->cursor, slot, stamp) + self->laps * self->to->capacity;
}

static bool claim(restoring *self, int64_t slot, uint64_t *stamp)
{
    *stamp = tdi_verified_stamp_at(self->from, slot);
    int64_t id = tdi_id_of(self->from, self->cursor, slot, *stamp);
    return tdi_is_whole(*stamp) && id >= 0 && id < self->cursor &&
           tdi_claim(&self->claimer, slot, new_id(self, slot, *stamp) / self->to->capacity);
}

static tdict_status fill_claim(const restoring *self, int64_t first, int64_t count,
                               uint64_t rewrites)
{
    const tdict_replay *to = self->to;
    atomic_thread_fence(memory_order_release);
    tdict_status status = tdi_ring_copy_run(self->from, to, first, first + count);
    for (int64_t slot = first; slot < first + count; slot++) {
        uint64_t saved = self->stamps[slot - first], stamp = 0;
        const tdi_frame_user user = {to, self->claimer.writer_id, new_id(self, slot, saved)};
        if (!status && to->frames.count)
            status = tdi_frames_copy_row(&self->frames, &user, slot);
        if (!status && tdi_still_holds(self->from, slot, saved, rewrites)) {
            stamp = tdi_stamp((uint32_t)(user.id / to->capacity), (uint32_t)saved);
            tdi_ring_note_row(to, slot, user.id);
            tdi_recovery_checksum_rows(to, slot, tdi_tag_in(stamp), 1);
        }
        atomic_store_explicit(&to->stamps[slot], stamp, memory_order_release);
    }
    tdi_priorities_refresh(&to->priorities, first, count);
    return status;
}

static tdict_status copy_rows(restoring *self, int64_t size)
{
    for (int64_t slot = 0, count; slot < size; slot += TDI_MAX(count, 1)) {
        uint64_t rewrites = self->from->control->rewrites;
        int64_t most = TDI_MIN(size - slot, LARGEST_CLAIM);
        for (count = 0; count < most && claim(self, slot + count, &self->stamps[count]);)
            count++;
        TDI_TRY(fill_claim(self, slot, count, rewrites));
    }
    return TDICT_OK;
}

/* The ids are taken first, so that no other writer's row can pass for one of the checkpoint's. */
static int64_t take_ids(tdict_replay *ring, int64_t least_lap, int64_t count)
{
    for (int64_t cursor = tdict_replay_cursor(ring);;) {
        int64_t lap = TDI_MAX(first_unused_lap(ring, cursor), least_lap);
        if (atomic_compare_exchange_weak(&ring->control->cursor, &cursor,
                                         lap * ring->capacity + count))
            return lap;
    }
}

static void copy_state(const tdict_replay *from, tdict_replay *to)
{
    __atomic_store_n(&to->control->settings.seed, tdi_seed_of(from), __ATOMIC_RELAXED);
    to->control->draws = from->control->draws;
    to->control->epoch = from->control->epoch;
    to->control->highest =
        from->settings.version == 1 ? TDI_HIGHEST_UNKNOWN : from->control->highest;
    to->control->sampled = from->control->sampled;
    if (to->settings.samples_per_insert != from->settings.samples_per_insert ||
        to->settings.min_size != from->settings.min_size)
        tdi_limiter_settle(to);
    tdi_limiter_wake_all(to);
}

static tdict_status restore(const tdict_replay *from, tdict_replay *to)
{
    TDI_TRY(check_settings(from, to));
    TDI_TRY(check_rows(from, to));
    TDI_CLEANUP(end_restoring) restoring self = {from, to, .cursor = tdict_replay_cursor(from)};
    int64_t first_lap = from->control->first_lap;
    int64_t added = TDI_MAX(self.cursor - first_lap * from->capacity, 0);
    if (added > INT64_MAX / 2 - tdict_replay_cursor(to) - to->capacity)
        return tdi_fail(TDICT_E_LIMIT, "the buffer has no ids left for its rows");
    uint32_t writer_id;
    TDI_TRY(tdi_frame_copier_init(&self.frames, from));
    TDI_TRY(tdi_ring_begin_writing(to, &writer_id));
    self.claimer = tdi_claimer_of(to, writer_id);
    self.laps = take_ids(to, first_lap, added) - first_lap;
    begin_at(to, first_lap + self.laps);
    tdi_limiter_settle(to); /* in case this process does not get to the end */
    tdict_status status = copy_rows(&self, TDI_MIN(added, from->positions));
    copy_state(from, to);
    if (to->gpu) {
        tdict_status sent = tdi_gpu_frames_send(to);
        if (status || (status = sent)) /* rows that were stamped may lack their frames */
            (void)clear(to);
        else
            status = tdi_gpu_send_words(to);
    }
    return status;
}

tdict_status tdict_replay_restore(tdict_replay *replay, const char *path)
{
    TDI_REQUIRE(replay);
    TDI_REQUIRE(path);
    TDI_TRY(tdi_ring_check_writable(replay));
    if (tdi_storage_is_at(replay->arena, path))
        return tdi_fail(TDICT_E_STATE, "'%s' is the buffer's own file", path);
    TDI_AUTO_RING tdict_replay *saved = NULL;
    TDI_TRY(tdi_open_checkpoint(path, &saved));
    TDI_TURN(turn);
    TDI_TRY(tdi_turn_begin(&turn, replay, NULL));
    return tdi_in_file(restore(saved, replay), path);
}
