/* Sampling: draw, copy, and then draw again whatever a writer reached in between. */
#include "base/opts.h"
#include "base/random.h"
#include "dict/backing/extents.h"
#include "dict/write/txn.h"
#include "replay/draw.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

/* Losing a race is not waiting, so even a timeout of 0 allows this many. */
enum { FREE_RETRIES = 16 };

typedef struct sampling {
    tdi_draw draw;
    const tdict *out;
    bool skip_missing;
    tdi_picks *picks; /* its coordinates are draw.slots */
    int64_t count;    /* units drawn */
    tdi_waiter waiter;
} sampling;

static void end_sampling(sampling *self)
{
    tdi_picks_release(self->picks);
    tdi_buffer_free(&self->draw.ends);
}

static void map_units(const sampling *self, int64_t first, int64_t count, tdi_map *from,
                      tdi_map *to)
{
    const int64_t shape[] = {count, self->draw.length};
    tdi_map_through_picks(
        from, tdi_shape_of(self->draw.sampler == TDICT_SAMPLE_SLICES ? 2 : 1, shape), self->picks);
    from->first_pick = first * self->draw.length;
    tdi_map_narrow(to, tdi_batch(self->out), 0, first, count);
}

static tdict_status copy_units(const sampling *self, int64_t first, int64_t count)
{
    const tdict_replay *ring = self->draw.ring;
    TDI_MAP(from);
    tdi_map to;
    map_units(self, first, count, &from, &to);
    if (ring->exceeds_memory)
        TDI_TRY(tdi_each_extent(ring->data, &from, tdi_prefetch_range));
    return tdi_ring_peek(ring, &from, self->out, count == self->draw.units ? NULL : &to,
                         self->skip_missing);
}

/* Refuse an unsuitable destination at once, before any draws are used up. Two units are needed to
 * show that it is expanded along dim 0. */
static tdict_status dry_run(const sampling *self)
{
    TDI_MAP(from);
    TDI_TXN(txn);
    tdi_map to;
    memset(self->draw.slots, 0, (size_t)self->picks->count * sizeof(int64_t));
    map_units(self, 0, TDI_MIN(self->draw.units, 2), &from, &to);
    return tdi_ring_queue_read(self->draw.ring, &txn, &from, self->out, &to, self->skip_missing);
}

static bool is_intact(const tdi_draw *draw, int64_t unit)
{
    for (int64_t i = unit * draw->length; i < (unit + 1) * draw->length; i++)
        if (TDI_UNLIKELY(!tdi_still_holds(draw->ring, draw->slots[i], draw->stamps[i])))
            return false;
    return true;
}

/* Returns with `count` 0 if the sample has to be drawn afresh. */
static tdict_status redraw_unit(sampling *self, int64_t unit)
{
    tdi_draw *draw = &self->draw;
    for (int64_t tries = 0, until; !tries || !is_intact(draw, unit); tries++) {
        if (tries >= FREE_RETRIES)
            TDI_TRY(tdi_waiting_for(tdi_waiter_check(&self->waiter, &until),
                                    "rows that last long enough to be copied"));
        if (!tdi_draw_again(draw, unit)) {
            bool shrinks = draw->may_be_short && draw->sampler == TDICT_SAMPLE_WITHOUT_REPLACEMENT;
            self->count = shrinks ? self->count - 1 : 0;
            if (unit >= self->count)
                break;
            draw->slots[unit] = draw->slots[self->count];
            draw->stamps[unit] = draw->stamps[self->count];
        }
        TDI_TRY(copy_units(self, unit, 1));
    }
    return TDICT_OK;
}

static tdict_status try_without_waiting(sampling *self)
{
    for (int tries = 0; !self->count && tries < FREE_RETRIES; tries++) {
        self->count = tdi_draw_all(&self->draw);
        if (!self->count)
            break;
        TDI_TRY(copy_units(self, 0, self->count));
        for (int64_t unit = 0; unit < self->count; unit++)
            if (TDI_UNLIKELY(!is_intact(&self->draw, unit)))
                TDI_TRY(redraw_unit(self, unit));
    }
    return TDICT_OK;
}

static void give_ids(const sampling *self, int64_t *ids)
{
    const tdi_draw *draw = &self->draw;
    int64_t cursor = tdict_replay_cursor(draw->ring);
    for (int64_t i = 0; i < self->count * draw->length; i++)
        ids[i] = tdi_id_of(draw->ring, cursor, draw->slots[i], draw->stamps[i]);
}

static void give_weights(const sampling *self, double beta, float *weights)
{
    const tdi_draw *draw = &self->draw;
    int64_t rows = self->count * draw->length;
    if (draw->sampler != TDICT_SAMPLE_PRIORITIZED) {
        for (int64_t i = 0; i < rows; i++)
            weights[i] = 1;
        return;
    }
    /* The tree may lag behind the rows, and yet no weight is to be over 1. */
    float least = tdi_priorities_least(&draw->ring->priorities);
    for (int64_t i = 0; i < rows; i++)
        if (!least || tdi_mass_in(draw->stamps[i]) < least)
            least = tdi_mass_in(draw->stamps[i]);
    for (int64_t i = 0; i < rows; i++) {
        double ratio = (double)least / tdi_mass_in(draw->stamps[i]);
        weights[i] = ratio < FLT_MIN ? (float)pow(ratio, beta) : powf((float)ratio, (float)beta);
    }
}

static tdict_status check_opts(const tdict_replay *ring, const tdict_sample_opts *opts)
{
    TDI_TRY(tdi_ring_check_writable(ring));
    if ((unsigned)opts->sampler >= TDI_SAMPLER_COUNT)
        return tdi_fail(TDICT_E_ARG, "%d is not a tdict_sampler", (int)opts->sampler);
    if (opts->sampler == TDICT_SAMPLE_PRIORITIZED && !ring->priorities.levels)
        return tdi_no_priorities();
    if (opts->sampler == TDICT_SAMPLE_SLICES && !ring->episodes.links)
        return tdi_fail(TDICT_E_STATE, "the buffer knows no episodes; give an episode_key or a "
                                       "done_key when it is made, or loaded from TorchRL");
    if (opts->sampler == TDICT_SAMPLE_WITHOUT_REPLACEMENT && opts->seed)
        return tdi_fail(TDICT_E_ARG, "epochs are shared, and follow the buffer's own seed");
    if (!(opts->beta >= 0) || isinf(opts->beta))
        return tdi_fail(TDICT_E_ARG, "beta is %g; it must be finite and not negative", opts->beta);
    if (opts->beta > 0 && opts->sampler != TDICT_SAMPLE_PRIORITIZED)
        return tdi_fail(TDICT_E_ARG, "beta has no effect unless rows are drawn by priority");
    if (opts->beta > 0 && !opts->weights)
        return tdi_fail(TDICT_E_ARG, "beta has no effect unless the weights are asked for");
    if (opts->min_size > ring->capacity)
        return tdi_fail(TDICT_E_ARG, "a min_size of %" PRId64 " is over the capacity, %" PRId64,
                        opts->min_size, ring->capacity);
    return tdi_flags_check(opts->flags, TDICT_SKIP_MISSING);
}

static tdict_status measure(sampling *self)
{
    tdi_draw *draw = &self->draw;
    tdict_shape batch = tdi_batch(self->out);
    int leading = draw->sampler == TDICT_SAMPLE_SLICES ? 2 : 1;
    TDI_TRY(tdi_ring_check_batch(draw->ring, self->out, leading));
    draw->units = batch.dims[0];
    draw->length = leading == 2 ? batch.dims[1] : 1;
    bool needs_all = draw->sampler == TDICT_SAMPLE_WITHOUT_REPLACEMENT && !draw->may_be_short;
    int64_t distinct = needs_all ? draw->units : draw->length;
    if (distinct > draw->ring->capacity)
        return tdi_fail(TDICT_E_SHAPE, "%" PRId64 " different rows are over the capacity, %" PRId64,
                        distinct, draw->ring->capacity);
    return TDICT_OK;
}

/* The stamps lie behind the picks, in the same allocation. */
static tdict_status allocate(sampling *self)
{
    int64_t rows = self->draw.units * self->draw.length;
    TDI_TRY(tdi_picks_new(2 * rows, 1, &self->picks));
    self->picks->count = rows;
    self->picks->max = self->draw.ring->capacity - 1;
    self->draw.slots = self->picks->coords;
    self->draw.stamps = (uint64_t *)self->picks->coords + rows;
    return TDICT_OK;
}

/* The random state moves on only with a sample, however long or often one was waited for. */
static tdict_status draw_and_copy(sampling *self, const tdict_sample_opts *opts)
{
    tdict_replay *ring = self->draw.ring;
    bool shared = !opts->seed && opts->sampler != TDICT_SAMPLE_WITHOUT_REPLACEMENT;
    uint64_t call = shared ? atomic_fetch_add(&ring->control->draws, 1) : 0;
    tdict_status status = TDICT_OK;
    while (!status) {
        self->draw.random = tdi_seed_for(shared ? ring->settings.seed : opts->seed, call);
        if (tdict_replay_size(ring) >= opts->min_size)
            status = try_without_waiting(self);
        if (status || self->count)
            break;
        status = tdi_waiting_for(
            tdi_waiter_backoff(&self->waiter), "%s in a buffer of %" PRId64 " rows",
            opts->sampler == TDICT_SAMPLE_SLICES ? "a slice that long" : "enough to draw",
            tdict_replay_size(ring));
    }
    if (status && shared)
        atomic_compare_exchange_strong(&ring->control->draws, &(uint64_t){call + 1}, call);
    return status;
}

tdict_status tdict_replay_sample(tdict_replay *replay, tdict *out, const tdict_sample_opts *opts,
                                 double timeout)
{
    TDI_REQUIRE(replay);
    TDI_REQUIRE(out);
    tdict_sample_opts known;
    TDI_TRY(TDI_OPTS_READ(&known, opts, epoch));
    if (known.sampler == TDICT_SAMPLE_DEFAULT)
        known.sampler = replay->priorities.levels ? TDICT_SAMPLE_PRIORITIZED : TDICT_SAMPLE_UNIFORM;
    TDI_TRY(check_opts(replay, &known));
    TDI_CLEANUP(end_sampling)
    sampling self = {
        .draw = {.ring = replay, .sampler = known.sampler, .may_be_short = known.count},
        .out = out,
        .skip_missing = known.flags,
        .waiter.timeout = timeout};
    TDI_TRY(measure(&self));
    TDI_TRY(allocate(&self));
    TDI_TRY(dry_run(&self));
    if (self.draw.units)
        TDI_TRY(draw_and_copy(&self, &known));
    if (known.ids)
        give_ids(&self, known.ids);
    if (known.weights)
        give_weights(&self, known.beta, known.weights);
    if (known.count)
        *known.count = self.count * self.draw.length;
    if (known.epoch)
        *known.epoch = self.draw.epoch;
    return TDICT_OK;
}
