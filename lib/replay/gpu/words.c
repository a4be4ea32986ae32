/* The words of a buffer on a GPU: laying them out, and keeping the two sides in step. */
#include "dict/copy/skeleton.h"
#include "dict/core/lookup.h"
#include "kernel/gpu/faults.h"
#include "replay/gpu/gpu.h"

#include <inttypes.h>
#include <tdict/view.h>

static tdict_status refuse_texts(const tdict *rows)
{
    TDI_AUTO_KEYS tdict_key_list *keys = NULL;
    TDI_TRY(tdict_keys(rows, TDICT_INCLUDE_NESTED, &keys));
    for (size_t i = 0; i < tdict_key_list_size(keys); i++)
        if (tdi_kind_at(rows, tdict_key_list_at(keys, i)) == TDICT_NON_TENSOR)
            return tdi_in_path(
                tdi_fail(TDICT_E_UNSUPPORTED, "a buffer on a GPU cannot hold non-tensor entries"),
                tdict_key_list_at(keys, i));
    return TDICT_OK;
}

static tdict_status skeleton_of_marks(const tdict *rows, const tdi_ring_settings *settings,
                                      tdict **out)
{
    TDI_AUTO_KEYS tdict_key_list *leaves = NULL;
    TDI_AUTO_DICT tdict *marks = NULL;
    tdict_key keys[TDI_MARKS];
    size_t count = 0;
    TDI_TRY(tdict_keys(rows, TDI_EVERY_LEAF, &leaves));
    TDI_TRY(tdi_mark_keys(settings, rows, leaves, keys));
    for (int i = 0; i < TDI_MARKS; i++)
        if (keys[i].count)
            keys[count++] = keys[i];
    TDI_TRY(tdict_select(rows, keys, count, 0, &marks));
    return tdi_skeleton_new(marks, NULL, &(tdi_skeleton_opts){0}, out);
}

tdict_status tdi_gpu_replay_new(const tdict_place *place, const tdi_ring_settings *settings,
                                tdict **rows, tdi_gpu_replay **out)
{
    if (settings->samples_per_insert > 0)
        return tdi_fail(TDICT_E_UNSUPPORTED, "a buffer on a GPU has no samples_per_insert, as the "
                                             "host does not learn how many rows kernels draw");
    tdi_gpu_replay *self = *out = calloc(1, sizeof *self);
    if (!self)
        return tdi_no_memory();
    pthread_mutex_init(&self->mutex, NULL);
    self->gpu = place->device.index;
    self->rows = TDI_TAKE(*rows);
    TDI_TRY(tdi_arena_new(self->rows, place, true, &self->arena));
    TDI_TRY(refuse_texts(self->rows));
    TDI_TRY(skeleton_of_marks(self->rows, settings, rows));
    self->marks = tdict_retain(*rows);
    return tdict_lock(self->rows);
}

void tdi_gpu_replay_free(tdi_gpu_replay *self)
{
    if (!self)
        return;
    if (self->turn_ended && tdi_gpus_started()) {
        tdi_cuda.cuEventDestroy(self->turn_ended);
        tdi_gpu_forget_faults(self);
    }
    for (size_t i = 0; i < TDI_ITEMS(&self->scratch, tdi_storage *); i++)
        tdi_storage_drop(((tdi_storage **)self->scratch.data)[i], 1);
    tdi_buffer_free(&self->scratch);
    tdi_gpu_frames_free(&self->frames);
    tdi_storage_drop(self->words, 1);
    tdict_release(self->marks);
    tdict_release(self->rows);
    tdi_storage_drop(self->arena, 1);
    free(self);
}

static tdi_gpu_flag flag_of(const tdi_marks *marks)
{
    if (!marks->data)
        return (tdi_gpu_flag){0};
    uint64_t sign = (uint64_t)marks->is_float << (8 * marks->item_size - 1);
    return (tdi_gpu_flag){marks->data, (int64_t)marks->item_size, ~sign};
}

static tdi_gpu_counters counters_of(const tdict_replay *ring)
{
    const tdi_ring_control *control = ring->control;
    return (tdi_gpu_counters){control->cursor,   tdi_first_id(ring), control->sampled,
                              tdi_seed_of(ring), control->draws,     control->epoch};
}

tdi_gpu_ring tdi_ring_on_host(const tdict_replay *ring, tdi_gpu_counters *counters)
{
    const tdi_episodes *episodes = &ring->episodes;
    *counters = counters_of(ring);
    return (tdi_gpu_ring){.counters = counters,
                          .capacity = ring->capacity,
                          .stamps = (uint64_t *)ring->stamps,
                          .links = (uint64_t *)episodes->links,
                          .successors = (int64_t *)episodes->successors,
                          .done = flag_of(&episodes->marks[TDI_DONE]),
                          .terminated = flag_of(&episodes->marks[TDI_TERMINATED]),
                          .truncated = flag_of(&episodes->marks[TDI_TRUNCATED])};
}

static int64_t lay_out(const tdict_replay *ring, char *base)
{
    const int64_t word = sizeof(uint64_t), half = sizeof(uint32_t);
    const tdi_priorities *tree = &ring->priorities;
    tdi_gpu_replay *self = ring->gpu;
    tdi_gpu_ring *words = &self->ring;
    int64_t used = 0, nodes = 0, linked = ring->episodes.links ? ring->capacity : 0;
    words->capacity = ring->capacity;
    words->levels = tree->levels;
    for (int level = 1; level < tree->levels; level++) {
        words->level_at[level] = nodes;
        nodes += TDI_ROUND_UP(tree->width[level], TDI_FAN_OUT);
    }
    words->counters = tdi_carve(base, &used, sizeof *words->counters);
    words->stamps = tdi_carve(base, &used, TDI_ROUND_UP(ring->capacity, TDI_FAN_OUT) * word);
    words->nodes = tdi_carve(base, &used, nodes * word);
    words->highest = tdi_carve(base, &used, nodes * half);
    words->links = tdi_carve(base, &used, linked * word);
    words->successors = tdi_carve(base, &used, linked * word);
    self->last_update = tdi_carve(base, &used, nodes ? ring->capacity * half : 0);
    self->users = tdi_carve(base, &used, word);
    tdi_gpu_frames_lay_out(ring, base, &used);
    return used;
}

static tdict_status find_flag(const tdict_replay *ring, int which, tdi_gpu_flag *out)
{
    const tdi_marks *marks = &ring->episodes.marks[which];
    tdict_array leaf;
    *out = flag_of(marks);
    if (!marks->data)
        return TDICT_OK;
    TDI_TRY(tdict_peek(ring->stored, marks->key, &leaf));
    out->data = leaf.data;
    return TDICT_OK;
}

static tdict_status find_faults(tdi_gpu_replay *self)
{
    TDI_TRY(tdi_gpu_fault_for(self->gpu, self, TDICT_E_STATE,
                              "there was nothing to draw in a buffer of %" PRId64
                              " rows, so the batch is zeros",
                              &self->nothing_to_draw));
    TDI_TRY(tdi_gpu_fault_for(self->gpu, self, TDICT_E_SHAPE, TDI_TOO_LONG, &self->too_long));
    TDI_TRY(tdi_gpu_fault_for(self->gpu, self, TDICT_E_INDEX,
                              "no row has had id %" PRId64 ", so no priority was set",
                              &self->bad_id));
    TDI_TRY(tdi_gpu_fault_for(self->gpu, self, TDICT_E_ARG,
                              "priority %" PRId64 " is negative or not finite, so none was set",
                              &self->bad_priority));
    return tdi_gpu_fault_for(self->gpu, self, TDICT_E_STATE,
                             "a graph used a replay buffer while another stream did, so its batch "
                             "may be wrong; make each of those streams wait for the other",
                             &self->overlap);
}

tdict_status tdi_gpu_replay_open(tdict_replay *ring)
{
    tdi_gpu_replay *self = ring->gpu;
    TDI_TRY(TDI_CUDA(cuEventCreate, &self->turn_ended, TDI_CU_EVENT_UNTIMED));
    TDI_TRY(tdi_load_replay_kernels(self->gpu));
    TDI_TRY(find_faults(self));
    TDI_TRY(tdi_storage_new(TDICT_ON(TDICT_CUDA_DEVICE(self->gpu)), lay_out(ring, NULL), true,
                            &self->words));
    lay_out(ring, self->words->base);
    TDI_TRY(find_flag(ring, TDI_DONE, &self->ring.done));
    TDI_TRY(find_flag(ring, TDI_TERMINATED, &self->ring.terminated));
    TDI_TRY(find_flag(ring, TDI_TRUNCATED, &self->ring.truncated));
    TDI_TRY(tdi_gpu_frames_open(ring));
    const tdi_gpu_counters counters = counters_of(ring);
    return tdi_turn_copy(self, self->ring.counters, &counters, sizeof counters);
}

int64_t tdi_gpu_sampled(const tdi_gpu_replay *self)
{
    TDI_GPU_SCOPE(scope);
    int64_t sampled = 0;
    if (!tdi_gpu_enter(&scope, self->gpu) && !tdi_gpu_wait(self->gpu) &&
        !tdi_cuda.cuMemcpyAsync(&sampled, &self->ring.counters->sampled, sizeof sampled, NULL))
        tdi_cuda.cuStreamSynchronize(NULL);
    return sampled;
}

tdict_status tdi_gpu_fetch_counters(const tdict_replay *ring)
{
    tdi_gpu_counters counters;
    TDI_TRY(tdi_turn_copy(ring->gpu, &counters, ring->gpu->ring.counters, sizeof counters));
    ring->control->draws = counters.draws;
    ring->control->epoch = counters.epoch;
    ring->control->sampled = counters.sampled;
    return TDICT_OK;
}

tdict_status tdi_gpu_fetch_words(const tdict_replay *ring)
{
    ring->control->highest = TDI_HIGHEST_UNKNOWN;
    TDI_TRY(tdi_gpu_fetch_counters(ring));
    return tdi_turn_copy(ring->gpu, (void *)ring->stamps, ring->gpu->ring.stamps,
                         tdict_replay_size(ring) * (int64_t)sizeof *ring->stamps);
}

static tdict_status launch_publish(const tdict_replay *ring, int64_t id, int64_t count,
                                   tdi_arrival arrival)
{
    int64_t slot = id % ring->capacity;
    const tdi_publish_job job = {.steps = 1,
                                 .ring = ring->gpu->ring,
                                 .first = slot,
                                 .end = slot + count,
                                 .lap = id / ring->capacity,
                                 .cursor = tdict_replay_cursor(ring),
                                 .default_mass = ring->default_mass,
                                 .arrival = arrival};
    ring->gpu->changes++;
    return TDI_TURN_LAUNCH(ring->gpu, publish, &job);
}

tdict_status tdi_gpu_send_words(const tdict_replay *ring)
{
    const tdi_gpu_replay *self = ring->gpu;
    const tdi_gpu_counters counters = counters_of(ring);
    const int64_t word = sizeof(tdi_word), size = tdict_replay_size(ring);
    tdi_ring_drop_expired(ring);
    TDI_TRY(tdi_turn_copy(self, self->ring.counters, &counters, sizeof counters));
    TDI_TRY(tdi_turn_copy(self, self->ring.stamps, (void *)ring->stamps, ring->capacity * word));
    TDI_TRY(tdi_turn_copy(self, self->ring.links, (void *)ring->episodes.links, size * word));
    TDI_TRY(
        tdi_turn_copy(self, self->ring.successors, (void *)ring->episodes.successors, size * word));
    TDI_TRY(tdi_turn_copy(self, self->frames.numbers, ring->frames.numbers,
                          size * ring->frames.width * (int64_t)sizeof *ring->frames.numbers));
    TDI_TRY(launch_publish(ring, 0, ring->capacity, TDI_UPLOADED));
    return tdi_turn_wait(self);
}

static tdict_status send_new_words(const tdict_replay *ring, int64_t slot, int64_t count,
                                   bool with_stamps)
{
    const tdi_gpu_replay *self = ring->gpu;
    const int64_t bytes = count * (int64_t)sizeof(tdi_word), width = ring->frames.width;
    TDI_TXN(txn);
    if (with_stamps)
        TDI_TRY(tdi_turn_upload(self, &txn, self->ring.stamps + slot, (void *)(ring->stamps + slot),
                                bytes));
    if (ring->episodes.links)
        TDI_TRY(tdi_turn_upload(self, &txn, self->ring.links + slot,
                                (void *)(ring->episodes.links + slot), bytes));
    if (width)
        TDI_TRY(tdi_turn_upload(self, &txn, self->frames.numbers + slot * width,
                                tdi_frame_numbers(&ring->frames, slot),
                                count * width * (int64_t)sizeof *self->frames.numbers));
    return tdi_txn_commit_queued(&txn, self->stream);
}

tdict_status tdi_gpu_publish(const tdict_replay *ring, int64_t id, int64_t count,
                             bool have_priorities, tdict_status status)
{
    int64_t slot = id % ring->capacity;
    if (!status)
        status = send_new_words(ring, slot, count, have_priorities);
    if (!status)
        return launch_publish(ring, id, count,
                              have_priorities ? TDI_NEW_WITH_STAMPS : TDI_NEW_WITHOUT_STAMPS);
    for (int64_t i = 0; i < count; i++)
        ring->stamps[slot + i] = 0;
    (void)launch_publish(ring, id, count, TDI_LOST);
    return status;
}

/* Where a kernel can read the array as `dtype`: in place, or else at `offset` in `scratch`. */
static tdict_status bring(const tdi_turn *turn, tdi_txn *txn, const tdict_array *array,
                          tdict_dtype dtype, tdi_storage *scratch, int64_t offset, const void **out)
{
    tdi_leaf given, copy;
    TDI_TRY(tdi_leaf_of_array(array, &given));
    if (tdi_same_device(given.device, scratch->device) && given.dtype == dtype &&
        tdi_leaf_is_row_major(&given) && (uintptr_t)array->data % tdict_dtype_size(dtype) == 0)
        return *out = array->data, TDICT_OK;
    if (turn->is_captured && !tdi_same_device(given.device, scratch->device))
        return tdi_fail(TDICT_E_STATE, "a CUDA graph can capture only ids and priorities that are "
                                       "on the buffer's GPU");
    tdi_leaf_row_major(scratch, dtype, tdi_leaf_shape(&given), &copy);
    copy.offset = offset;
    *out = scratch->base + offset;
    return tdi_txn_copy_leaf(txn, &copy, &given);
}

tdict_status tdi_gpu_set_priorities(const tdict_replay *ring, const tdict_array *ids,
                                    const tdict_array *priorities, const tdi_stream *stream)
{
    tdi_gpu_replay *self = ring->gpu;
    int64_t count = tdi_numel(tdi_array_shape(ids)), id_bytes = count * (int64_t)sizeof(int64_t);
    if (count >= UINT32_MAX)
        return tdi_fail(TDICT_E_LIMIT, "%" PRId64 " priorities are too many for one call", count);
    if (!count)
        return TDICT_OK;
    TDI_TURN(turn);
    TDI_TXN(txn);
    tdi_storage *scratch;
    const void *its_ids, *its_priorities;
    TDI_TRY(tdi_turn_begin(&turn, ring, stream));
    TDI_TRY(tdi_turn_scratch(self, id_bytes + count * (int64_t)sizeof(float), &scratch));
    TDI_TRY(bring(&turn, &txn, ids, TDICT_INT64, scratch, 0, &its_ids));
    TDI_TRY(bring(&turn, &txn, priorities, TDICT_FLOAT32, scratch, id_bytes, &its_priorities));
    TDI_TRY(tdi_txn_commit_queued(&txn, self->stream));
    const tdi_priorities_job job = {.steps = 1,
                                    .ring = self->ring,
                                    .ids = its_ids,
                                    .priorities = its_priorities,
                                    .count = count,
                                    .last_update = self->last_update,
                                    .alpha = ring->settings.alpha,
                                    .eps = ring->settings.eps,
                                    .bad_id = self->bad_id,
                                    .bad_priority = self->bad_priority};
    TDI_TRY(TDI_TURN_LAUNCH(self, prioritize, &job));
    return stream ? TDICT_OK : tdi_turn_wait(self);
}
