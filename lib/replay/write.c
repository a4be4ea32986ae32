/* Adding rows to a replay buffer. */
#include "replay/write.h"

#include "base/opts.h"
#include "dict/write/txn.h"
#include "replay/gpu/gpu.h"
#include "storage/huge_pages.h"
#include "storage/mapping.h"

#include <inttypes.h>
#include <tdict/copy.h>
#include <tdict/inspect.h>

/* A writer that dies or stops takes its claim out of use, so no claim is a large part of the ring.
 */
enum { CLAIMS_PER_LAP = 4, LARGEST_CLAIM = 1 << 16 };

typedef struct adding {
    tdict_replay *ring;
    const tdict *rows; /* in the end, without their frame stacks */
    bool lone;         /* `rows` lacks dim 0 */
    int64_t count, done;
    int64_t *ids;
    tdi_writer writer;
    tdi_claimer claimer;
    const float *priorities; /* may be NULL */
    const tdi_frame_input *frames;
    const tdi_stream *stream; /* may be NULL */
} adding;

static tdict_status queue_rows(const adding *self, tdi_txn *txn, const tdict *data, int64_t slot,
                               int64_t first, int64_t count)
{
    tdi_map to, from;
    if (self->lone) {
        tdi_map_select(&to, tdi_batch(data), 0, slot);
        return tdi_txn_copy(txn, data, &to, self->rows, NULL);
    }
    tdi_map_narrow(&to, tdi_batch(data), 0, slot, count);
    tdi_map_narrow(&from, tdi_batch(self->rows), 0, first, count);
    return tdi_txn_copy(txn, data, &to, self->rows, count == self->count ? NULL : &from);
}

/* A claim cannot be undone, so whatever could be wrong with the rows is found first. */
static tdict_status dry_run(adding *self, bool has_values, tdi_frame_input *frames)
{
    tdict_shape row = tdi_shape_after(tdi_batch(self->ring->data), 1),
                given = tdi_batch(self->rows);
    if (!tdi_same_shape(tdi_shape_after(given, !self->lone), row) || self->count < 0)
        return tdi_fail(TDICT_E_SHAPE, "batch size %s is not %s of batch size %s", TDI_SHOW(given),
                        self->lone ? "a row" : "a list of rows", TDI_SHOW(row));
    if (self->priorities)
        TDI_TRY(tdi_check_priorities(self->ring, self->priorities, self->count));
    TDI_TRY(tdi_frames_take_input(self->ring, self->rows, !self->lone, false, has_values, frames));
    self->frames = frames;
    self->rows = frames->rest ? frames->rest : self->rows;
    int64_t first = 0, slot_bytes = 0;
    do {
        TDI_TXN(txn);
        txn.same_keys = txn.same_shapes = true;
        txn.same_values = has_values;
        TDI_TRY(queue_rows(self, &txn, self->ring->data, 0, first,
                           TDI_MIN(self->count - first, self->ring->capacity)));
        if (txn.text)
            TDI_TRY(tdi_text_writes_dry_run(txn.text, &slot_bytes));
    } while ((first += self->ring->capacity) < self->count);
    return slot_bytes ? tdi_check_room(self->ring->arena->fd, slot_bytes) : TDICT_OK;
}

static bool is_abandoned(tdi_claimer *self, uint32_t writer_id)
{
    if (writer_id != self->alive && writer_id != self->dead)
        *(tdi_writer_is_alive(self->ring->arena->fd, writer_id) ? &self->alive : &self->dead) =
            writer_id;
    return writer_id == self->dead;
}

/* False if a live writer has the slot, or if this writer was so slow that the slot holds a later
 * row. */
static bool may_claim(tdi_claimer *self, uint64_t stamp, int64_t lap)
{
    return tdi_is_whole(stamp) ? (int32_t)(tdi_tag_in(stamp) - (uint32_t)lap) < 0
                               : !stamp || is_abandoned(self, tdi_tag_in(stamp));
}

bool tdi_claim(tdi_claimer *self, int64_t slot, int64_t lap)
{
    uint64_t stamp = tdi_stamp_at(self->ring, slot);
    do {
        if (!may_claim(self, stamp, lap))
            return false;
    } while (!atomic_compare_exchange_weak(&self->ring->stamps[slot], &stamp,
                                           tdi_stamp(self->writer_id, 0)));
    return true;
}

static tdict_status copy_rows(const adding *self, int64_t slot, int64_t count)
{
    TDI_TXN(txn);
    const tdi_gpu_replay *gpu = self->ring->gpu;
    TDI_TRY(queue_rows(self, &txn, self->ring->data, slot, self->done, count));
    if (!gpu)
        return tdi_txn_commit(&txn);
    txn.skip_missing = true;
    TDI_TRY(queue_rows(self, &txn, gpu->marks, slot, self->done, count));
    return tdi_txn_commit_queued(&txn, gpu->stream);
}

static tdict_status put_frames(const adding *self, int64_t slot, int64_t id, int64_t count)
{
    const tdi_frames *frames = &self->ring->frames;
    for (int64_t i = 0; frames->count && i < count; i++)
        TDI_TRY(tdi_frames_put_row(&(tdi_frame_user){self->ring, self->writer.writer_id, id + i},
                                   self->frames, self->done + i,
                                   tdi_frame_numbers(frames, slot + i)));
    return self->ring->gpu ? tdi_gpu_frames_send(self->ring) : TDICT_OK;
}

static void stamp_with_priorities(const adding *self, int64_t slot, int64_t lap, int64_t count)
{
    const tdict_replay *ring = self->ring;
    for (int64_t i = 0; i < count; i++) {
        uint32_t mass = tdi_mass_of(&ring->settings, self->priorities[self->done + i]);
        atomic_store_explicit(&ring->stamps[slot + i], tdi_stamp((uint32_t)lap, mass),
                              memory_order_release);
        tdi_note_mass(ring, slot + i, mass);
    }
}

static void stamp_alike(const tdict_replay *ring, int64_t slot, uint64_t stamp, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        atomic_store_explicit(&ring->stamps[slot + i], stamp, memory_order_release);
}

static tdict_status fill_claim(adding *self, int64_t slot, int64_t lap, int64_t count)
{
    tdict_replay *ring = self->ring;
    int64_t id = lap * ring->capacity + slot;
    atomic_thread_fence(memory_order_release);
    tdict_status status = copy_rows(self, slot, count);
    if (!status)
        status = put_frames(self, slot, id, count);
    self->writer.first_id = tdi_first_id(ring);
    if (!status)
        status = tdi_episodes_link(&ring->episodes, &self->writer, self->done, id, count);
    tdi_recovery_checksum_rows(ring, slot, (uint32_t)lap, count);
    if (status)
        stamp_alike(ring, slot, 0, count);
    else if (self->priorities)
        stamp_with_priorities(self, slot, lap, count);
    else
        stamp_alike(ring, slot, tdi_stamp((uint32_t)lap, tdi_mass_of_new_rows(ring)), count);
    if (ring->gpu)
        status = tdi_gpu_publish(ring, id, count, self->priorities, status);
    else
        tdi_priorities_refresh(&ring->priorities, slot, count);
    for (int64_t i = 0; self->ids && i < count; i++)
        self->ids[self->done + i] = id + i;
    self->done += count;
    return status;
}

/* A sparse segment fills by small pages. A large one has large rows, which gain little from huge
 * pages and would take seconds to move. */
static void after_first_lap(const tdict_replay *ring)
{
    enum { LARGEST_COLLAPSE = 1 << 30 };
    const tdi_storage *arena = ring->arena;
    if (ring->settings.sparse && arena->backing == TDICT_SHM && !ring->frames.count &&
        arena->size <= LARGEST_COLLAPSE)
        tdi_collapse_into_huge_pages(arena->base, arena->size);
}

/* Take ids for the next rows, and write to those of their positions that can be claimed. */
static tdict_status add_some(adding *self, int64_t count)
{
    int64_t capacity = self->ring->capacity, left = count;
    if (self->ring->control->first_lap) /* whoever cleared it may have died halfway */
        tdi_raise(&self->ring->control->cursor, tdi_first_id(self->ring));
    for (int64_t id = atomic_fetch_add(&self->ring->control->cursor, left); left;) {
        int64_t slot = id % capacity, lap = id / capacity, claimed = 0;
        while (claimed < TDI_MIN(left, capacity - slot) &&
               tdi_claim(&self->claimer, slot + claimed, lap))
            claimed++;
        if (claimed)
            TDI_TRY(fill_claim(self, slot, lap, claimed));
        if (slot + claimed == capacity && lap == self->ring->control->first_lap)
            after_first_lap(self->ring);
        id += TDI_MAX(claimed, 1);
        left -= TDI_MAX(claimed, 1);
    }
    return TDICT_OK;
}

static bool has_free_position(adding *self)
{
    const tdict_replay *ring = self->ring;
    self->claimer.alive = self->writer.writer_id; /* the other one may have died since */
    for (int64_t slot = 0; slot < ring->capacity; slot++) {
        uint64_t stamp = tdi_stamp_at(ring, slot);
        if (may_claim(&self->claimer, stamp, ring->control->cursor / ring->capacity + 1))
            return true;
    }
    return false;
}

/* After a whole lap of refused claims, poll for a free position instead, so that waiting uses up no
 * ids. */
static tdict_status add_all(adding *self, tdi_waiter *waiter)
{
    int64_t capacity = self->ring->capacity;
    int64_t most = TDI_MIN(TDI_MAX(capacity / CLAIMS_PER_LAP, 1), LARGEST_CLAIM);
    for (int64_t refusals = 0; self->done < self->count;) {
        int64_t before = self->done, count = TDI_MIN(self->count - before, most);
        if (self->ring->gpu) /* so that a failure leaves no id without a claim */
            count = TDI_MIN(count, capacity - self->ring->control->cursor % capacity);
        TDI_TRY(add_some(self, count));
        tdi_limiter_added(self->ring);
        refusals = self->done > before ? 0 : refusals + count;
        if (refusals < capacity)
            continue;
        while (!has_free_position(self))
            TDI_TRY(
                tdi_waiting_for(tdi_waiter_backoff(waiter), "other writers to free a position"));
        refusals = 0;
    }
    return TDICT_OK;
}

static adding to_add(tdict_replay *ring, const tdict *rows, bool lone, int64_t *ids)
{
    lone |= !rows->map.rank;
    return (adding){
        ring, rows, lone, .count = lone ? 1 : rows->map.size[0], .ids = ids, .writer.envs = 1};
}

/* A flattened view may be of [envs, time], or of one environment's [chunks, time]. To cut between
 * its runs is right for both. With episode numbers it may as well be of [time, envs]. */
static void cut_between_runs(adding *self)
{
    if (!self->ring->episodes.marks[TDI_EPISODE].data)
        self->writer.runs = tdi_runs_of(self->rows);
}

/* Rows of batch size [envs, time] become a flat list. */
static tdict_status tell_envs_apart(adding *self, tdict **flat)
{
    const tdict *rows = self->rows;
    tdict_shape given = tdi_batch(rows), row = tdi_shape_after(tdi_batch(self->ring->data), 1);
    if (self->lone || self->count < 1 || self->writer.envs > 1)
        return TDICT_OK;
    if (given.rank != row.rank + 2 || !tdi_same_shape(tdi_shape_after(given, 2), row)) {
        cut_between_runs(self);
        return TDICT_OK;
    }
    tdi_dims batch;
    TDI_TRY(tdi_shape_check(given, 1));
    self->count = given.dims[0] * given.dims[1];
    TDI_TRY(tdi_dims_join(&batch, TDICT_SHAPE(self->count), row));
    tdict_status status = tdict_view(rows, tdi_dims_shape(&batch), flat);
    if (status == TDICT_E_NO_VIEW)
        status = tdict_reshape_copy(rows, tdi_dims_shape(&batch), NULL, flat);
    const char *outer = tdict_dim_name(rows, 0);
    bool time_first = outer && strcmp(outer, "time") == 0;
    self->writer.envs = given.dims[time_first];
    self->writer.stride = time_first ? 1 : given.dims[1];
    self->rows = *flat;
    return status;
}

static tdict_status add(adding self, double timeout)
{
    tdict_replay *ring = self.ring;
    TDI_AUTO_DICT tdict *flat = NULL;
    TDI_TRY(tdi_ring_check_writable(ring));
    TDI_TRY(tell_envs_apart(&self, &flat));
    TDI_CLEANUP(tdi_frame_input_free) tdi_frame_input frames = {0};
    TDI_TRY(dry_run(&self, true, &frames));
    tdi_waiter waiter = {.timeout = timeout};
    if (ring->settings.samples_per_insert > 0 && self.count)
        TDI_TRY(tdi_limiter_await_samples(ring, &waiter));
    TDI_TURN(turn);
    TDI_TRY(tdi_turn_begin(&turn, ring, self.stream));
    /* An early claim could overwrite the rows that a later one is to copy. */
    TDI_AUTO_DICT tdict *copy = NULL;
    if (self.count > 1 && tdi_ring_overlaps(ring, self.rows)) {
        TDI_TRY(tdict_clone(self.rows, TDICT_IN_HEAP, &copy));
        self.rows = copy;
    }
    TDI_TRY(tdi_ring_begin_writing(ring, &self.writer.writer_id));
    self.writer.first_id = tdi_first_id(ring);
    TDI_TRY(
        tdi_episodes_match_envs(&ring->episodes, &self.writer, self.rows, ring->control->cursor));
    self.claimer = tdi_claimer_of(ring, self.writer.writer_id);
    tdict_status status = add_all(&self, &waiter);
    if (status)
        tdi_episodes_forget(&ring->episodes);
    return status;
}

tdict_status tdict_replay_extend(tdict_replay *replay, const tdict *rows, double timeout,
                                 int64_t *ids)
{
    TDI_REQUIRE(replay);
    TDI_REQUIRE(rows);
    return add(to_add(replay, rows, false, ids), timeout);
}

static tdict_status add_with(adding self, const tdict_extend_opts *opts, double timeout)
{
    tdict_extend_opts known;
    TDI_TRY(TDI_OPTS_READ(&known, opts, priorities));
    if (known.source && *known.source < 0)
        return tdi_fail(TDICT_E_ARG, "a source is a number from 0, not %" PRId64, *known.source);
    self.writer.source = known.source ? (uint64_t)*known.source + 1 : 0;
    self.priorities = known.priorities;
    return add(self, timeout);
}

tdict_status tdict_replay_extend_with(tdict_replay *replay, const tdict *rows,
                                      const tdict_extend_opts *opts, double timeout, int64_t *ids)
{
    TDI_REQUIRE(replay);
    TDI_REQUIRE(rows);
    return add_with(to_add(replay, rows, false, ids), opts, timeout);
}

tdict_status tdict_replay_extend_async(tdict_replay *replay, const tdict *rows,
                                       const tdict_extend_opts *opts, int64_t *ids, void *stream)
{
    TDI_REQUIRE(replay);
    TDI_REQUIRE(rows);
    TDI_TRY(tdi_ring_check_on_gpu(replay));
    TDI_TRY(tdi_refuse_capture(replay->gpu->gpu, stream, "adding rows, as the host gives the ids"));
    TDI_TRY(tdi_follow_transfers(rows, stream));
    adding self = to_add(replay, rows, false, ids);
    self.stream = &(tdi_stream){stream};
    return add_with(self, opts, 0);
}

tdict_status tdict_replay_extend_from(tdict_replay *replay, const tdict *rows, int64_t source,
                                      double timeout, int64_t *ids)
{
    return tdict_replay_extend_with(replay, rows, TDICT_OPTS(tdict_extend_opts, .source = &source),
                                    timeout, ids);
}

tdict_status tdi_replay_extend_steps(tdict_replay *ring, const tdict *rows, int64_t envs)
{
    adding self = to_add(ring, rows, false, NULL);
    self.writer.envs = envs;
    self.writer.stride = 1;
    return add(self, 0);
}

tdict_status tdict_replay_add(tdict_replay *replay, const tdict *row, double timeout, int64_t *id)
{
    TDI_REQUIRE(replay);
    TDI_REQUIRE(row);
    return add(to_add(replay, row, true, id), timeout);
}

static tdict_status check(adding self, bool has_values)
{
    TDI_AUTO_DICT tdict *flat = NULL;
    TDI_TRY(tell_envs_apart(&self, &flat));
    TDI_CLEANUP(tdi_frame_input_free) tdi_frame_input frames = {0};
    return dry_run(&self, has_values, &frames);
}

tdict_status tdi_replay_check_rows(tdict_replay *ring, const tdict *rows)
{
    return check(to_add(ring, rows, false, NULL), false);
}

tdict_status tdi_replay_check_values(tdict_replay *ring, const tdict *rows)
{
    return check(to_add(ring, rows, false, NULL), true);
}

bool tdict_replay_has_episodes(const tdict_replay *replay)
{
    return replay && replay->episodes.links;
}
