/* From a sample's options to the jobs of its kernels. */
#include "replay/gpu/plan.h"

#include "dict/core/lookup.h"
#include "replay/draw.h"

enum { WARP = 32 };

typedef struct planning {
    const tdict_replay *ring;
    const tdict *model; /* of the batch */
    tdi_windows windows;
    tdict_key mask_key;
    tdict_key_list *sources; /* the leaves of the rows */
} planning;

static void end_planning(planning *self)
{
    tdi_windows_free(&self->windows);
    tdict_key_list_release(self->sources);
}

static tdict_key key_after(tdict_key key, size_t parts)
{
    while (parts--)
        key = tdi_key_rest(key);
    return key;
}

static uint64_t bytes_after(const tdict_entry_info *leaf, int dims)
{
    return (uint64_t)tdi_numel(tdi_shape_of(leaf->rank - dims, leaf->shape + dims)) *
           tdict_dtype_size(leaf->dtype);
}

/* The leaf of the rows whose key is `entry` and then `rest`. */
static tdict_status find_source(const planning *self, tdict_key entry, tdict_key rest,
                                tdict_entry_info *leaf, tdi_column_source *out)
{
    const tdict_replay *ring = self->ring;
    tdict_key key;
    for (size_t i = 0; (key = tdict_key_list_at(self->sources, i)).count; i++)
        if (tdi_key_starts_with(key, entry) && tdi_same_key(key_after(key, entry.count), rest))
            break;
    if (!key.count)
        return tdi_in_path(
            tdi_fail(TDICT_E_KEY, "a next_source needs all the leaves of its source"), entry);
    int side;
    const tdi_stack *stack = tdi_stack_at(&ring->frames, key, &side);
    TDI_TRY(tdict_describe(ring->model, key, leaf));
    if (!stack) {
        tdict_array stored;
        TDI_TRY(tdict_peek(ring->stored, key, &stored));
        *out = (tdi_column_source){.data = stored.data, .bytes = bytes_after(leaf, 1)};
        return TDICT_OK;
    }
    const tdi_stack_settings *frames = &stack->settings;
    const tdi_gpu_pool *pool = &ring->gpu->frames.pools[stack - ring->frames.stacks];
    int64_t runs = tdi_numel(tdi_shape_of((int)frames->dim, stack->shape.size));
    *out = (tdi_column_source){
        .data = (const char *)pool->list,
        .bytes = (uint64_t)frames->frame_bytes,
        .run = (uint64_t)(frames->frames > 1 ? frames->frame_bytes / runs : frames->frame_bytes),
        .first_number = (uint32_t)(stack->first_number + side * frames->frames),
        .frames = (uint16_t)frames->frames,
        .chunk_bits = (uint16_t)pool->chunk_bits};
    return TDICT_OK;
}

static uint64_t gcd(uint64_t a, uint64_t b)
{
    return b ? gcd(b, a % b) : a;
}

static void take_steps_of(tdi_column *column, const tdict_window *window)
{
    column->start = (int32_t)window->start;
    column->length = (int32_t)window->length;
    column->next = window->next;
    column->has_next_source = window->next_source.count;
    column->pads_with_zeros = window->padding == TDICT_PAD_ZEROS;
}

static tdict_status plan_next_source(const planning *self, const tdict_window *window,
                                     tdict_key rest, const tdict_entry_info *source,
                                     tdi_column *column)
{
    tdict_entry_info next = {0};
    TDI_TRY(find_source(self, window->next_source, rest, &next, &column->source[1]));
    tdict_shape shape = {source->rank, source->shape}, next_shape = {next.rank, next.shape};
    if (next.dtype == source->dtype && tdi_same_shape(shape, next_shape))
        return TDICT_OK;
    return tdi_in_path(tdi_fail(TDICT_E_UNSUPPORTED,
                                "on a GPU, a next_source needs the dtype and shape of its source"),
                       window->next_source);
}

/* `leaf` is the batch's at `key`, which begins with the window's key. */
static tdict_status plan_values(const planning *self, const tdict_window *window, tdict_key key,
                                const tdict_entry_info *leaf, tdi_column *column)
{
    tdict_key rest = key_after(key, window->key.count);
    tdict_entry_info source = {0}, parent = {.rank = self->model->map.rank};
    TDI_TRY(find_source(self, window->source, rest, &source, column->source));
    if (window->next_source.count)
        TDI_TRY(plan_next_source(self, window, rest, &source, column));
    if (window->key.count > 1)
        TDI_TRY(tdict_describe(self->model, tdi_key_parent(window->key), &parent));
    take_steps_of(column, window);
    column->step_bytes = window->length > 1 ? bytes_after(leaf, parent.rank + 1) : 0;
    column->piece_bytes = gcd(gcd(column->row_bytes, column->step_bytes),
                              gcd(column->source[0].run, column->source[1].run));
    column->word = (uint8_t)(1 << __builtin_ctzll(column->piece_bytes | TDI_WIDEST_WORD));
    return TDICT_OK;
}

static tdict_status plan_returns(const planning *self, tdict_key key, tdi_column *column)
{
    tdict_entry_info reward = {0};
    TDI_TRY(find_source(self, key, TDICT_ROOT, &reward, column->source));
    column->kind = TDI_RETURNS;
    column->dtype = (uint8_t)reward.dtype;
    column->item_size = (uint8_t)tdict_dtype_size(reward.dtype);
    return TDICT_OK;
}

static bool is_next_key(const tdi_windows *windows, tdict_key key)
{
    for (size_t i = 0; i < TDI_ITEMS(&windows->next_keys, tdict_key); i++)
        if (tdi_key_starts_with(key, ((const tdict_key *)windows->next_keys.data)[i]))
            return true;
    return false;
}

static tdict_status plan_column(const planning *self, tdict_key key, tdi_column *column)
{
    const tdi_windows *windows = &self->windows;
    tdict_entry_info leaf;
    TDI_TRY(tdict_describe(self->model, key, &leaf));
    column->row_bytes = bytes_after(&leaf, 1);
    column->piece_bytes = column->word = (uint8_t)tdict_dtype_size(leaf.dtype);
    column->step_bytes = 1;
    if (tdi_same_key(key, self->mask_key))
        return column->kind = TDI_MASK, TDICT_OK;
    if (tdi_same_key(key, windows->discount_key))
        return column->kind = TDI_DISCOUNTS, TDICT_OK;
    if (tdi_same_key(key, windows->reward_key))
        return plan_returns(self, key, column);
    for (size_t i = 0; i < windows->count; i++) {
        const tdict_window *window = &windows->windows[i].spec;
        if (tdi_key_starts_with(key, window->key))
            return plan_values(self, window, key, &leaf, column);
        if (tdi_same_key(key, window->mask_key))
            return take_steps_of(column, window), column->kind = TDI_MASK, TDICT_OK;
    }
    bool next = is_next_key(windows, key);
    const tdict_window one_step = {key, key, .start = -(int)next, .length = 1, .next = next};
    return plan_values(self, &one_step, key, &leaf, column);
}

/* Any row will do as a rule, whereas few rows end an episode. */
static int64_t team_for(const tdi_draw_job *job)
{
    if (job->kind == TDI_EPISODE_UNTIL || job->length > WARP)
        return TDI_BLOCK_THREADS;
    return job->length > 1 || (job->drawn.wanted.back && !job->in_epoch) ? WARP : 1;
}

static void plan_draw(tdict_sample_plan *plan, tdict_shape shape, const planning *from)
{
    const tdi_gpu_replay *gpu = plan->ring->gpu;
    tdi_draw_job *job = &plan->draw;
    job->ring = gpu->ring;
    job->nothing_to_draw = gpu->nothing_to_draw;
    job->too_long = gpu->too_long;
    job->drawn.wanted = from->windows.wanted;
    job->units = shape.dims[0];
    job->length = shape.rank == 2 ? shape.dims[1] : 1;
    job->kind = plan->sampler == TDICT_SAMPLE_EPISODES ? TDI_EPISODE_UNTIL
                : from->mask_key.count                 ? TDI_SLICE_FROM
                                                       : TDI_SLICE_UNTIL;
    job->by_priority = tdi_draws_by_priority(plan->sampler);
    job->in_epoch = plan->sampler == TDICT_SAMPLE_WITHOUT_REPLACEMENT;
    job->team = team_for(job);
    plan->rows = job->units * job->length;
    plan->n_step = from->windows.n_step;
    plan->gamma = from->windows.gamma;
}

tdict_status tdi_plan_sample(const tdict_replay *ring, tdict_shape shape,
                             const tdict_sample_opts *opts, tdict_sample_plan **out)
{
    TDI_CLEANUP(end_planning)
    planning self = {ring, .windows.ring = ring, .mask_key = opts->mask_key};
    TDI_AUTO_PLAN tdict_sample_plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return tdi_no_memory();
    plan->ring = ring;
    plan->sampler = opts->sampler;
    TDI_TRY(tdi_windows_resolve(&self.windows, opts->windows, opts->mask_key));
    int64_t span = self.windows.wanted.back + 1 + self.windows.wanted.ahead;
    TDI_TRY(tdi_shape_check(shape, (span + 2) * (int64_t)sizeof(int64_t)));
    TDI_TRY(tdi_windows_batch_model(&self.windows, opts->mask_key, &plan->model));
    TDI_TRY(tdict_keys(self.model = plan->model, TDI_EVERY_LEAF, &plan->leaves));
    TDI_TRY(tdict_keys(ring->model, TDI_EVERY_LEAF, &self.sources));
    size_t count = tdict_key_list_size(plan->leaves);
    if (!(plan->columns = calloc(count + 1, sizeof *plan->columns)))
        return tdi_no_memory();
    for (size_t i = 0; i < count; i++)
        TDI_TRY(plan_column(&self, tdict_key_list_at(plan->leaves, i), &plan->columns[i]));
    plan_draw(plan, shape, &self);
    *out = TDI_TAKE(plan);
    return TDICT_OK;
}

tdict_status tdict_sample_plan_new(tdict_replay *replay, tdict_shape shape,
                                   const tdict_sample_opts *opts, tdict_sample_plan **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(replay);
    tdict_sample_opts known;
    TDI_TRY(tdi_ring_check_on_gpu(replay));
    TDI_TRY(tdi_sample_opts_read(replay, opts, &known));
    TDI_TRY(tdi_sample_check_shape(known.sampler, shape));
    if (shape.rank == 2 && !shape.dims[1])
        return tdi_fail(TDICT_E_SHAPE, "slices and episodes have a length of at least 1");
    return tdi_plan_sample(replay, shape, &known, out);
}

void tdict_sample_plan_release(tdict_sample_plan *plan)
{
    if (!plan)
        return;
    free(plan->columns);
    tdict_key_list_release(plan->leaves);
    tdict_release(plan->model);
    free(plan);
}
