/* Making and releasing an optimizer, and the sequence of a step. */
#include "train/optimizer/optimizer.h"

#include "base/opts.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

static tdict_status set_up(tdict_optimizer *self)
{
    TDI_TRY(tdi_list_parameters(self));
    self->opts.frozen = NULL;
    self->opts.frozen_count = 0;
    TDI_TXN(copies);
    TDI_EACH_PARAMETER (p, self)
        p->will_update = true;
    TDI_TRY(tdi_add_rounded_copies(self, &copies));
    TDI_TRY(tdi_txn_commit(&copies));
    tdi_rounding_pass(self);
    return TDICT_OK;
}

tdict_status tdict_optimizer_new(tdict *parameters, const tdict_optimizer_opts *opts,
                                 tdict_optimizer **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(parameters);
    TDI_REQUIRE(opts);
    tdict_optimizer_opts known;
    TDI_TRY(TDI_OPTS_READ(&known, opts, rounded));
    int64_t given_interval = known.interval;
    known.interval = given_interval ? given_interval : 1;
    TDI_TRY(tdi_optimizer_opts_check(&known));
    tdict_optimizer *self = malloc(sizeof *self);
    if (!self)
        return tdi_no_memory();
    *self = (tdict_optimizer){.opts = known,
                              .given_interval = given_interval,
                              .given_iterations = known.iterations,
                              .td = tdict_retain(parameters),
                              .workers = 1};
    if (known.rounded)
        tdict_retain(known.rounded);
    tdict_status status = set_up(self);
    if (status)
        tdict_optimizer_release(self);
    else
        *out = self;
    return status;
}

void tdict_optimizer_release(tdict_optimizer *optimizer)
{
    if (!optimizer)
        return;
    for (size_t i = 0; i < optimizer->count; i++)
        for (tdi_part part = 0; part < TDI_PARTS; part++)
            tdi_storage_drop(optimizer->parameters[i].storage[part], 1);
    tdi_storage_drop(optimizer->staging, 1);
    tdi_storage_drop(optimizer->reduce_buffer, 1);
    tdi_buffer_free(&optimizer->config);
    tdict_key_list_release(optimizer->keys);
    tdict_release(optimizer->td);
    tdict_release(optimizer->opts.rounded);
    free(optimizer->parameters);
    free(optimizer->chunks);
    free(optimizer->written);
    free(optimizer->rows);
    free(optimizer);
}

double tdict_optimizer_loss_factor(const tdict_optimizer *optimizer)
{
    if (!optimizer)
        return 0;
    tdi_window window =
        tdi_window_at(&optimizer->opts, optimizer->late_start, optimizer->iteration);
    return optimizer->opts.scale / (double)window.length;
}

int64_t tdict_optimizer_iteration(const tdict_optimizer *optimizer)
{
    return optimizer ? optimizer->iteration : 0;
}

double tdict_optimizer_scale(const tdict_optimizer *optimizer)
{
    return optimizer ? optimizer->opts.scale : 0;
}

double tdict_optimizer_lr(const tdict_optimizer *optimizer)
{
    return optimizer ? optimizer->opts.lr : 0;
}

tdict_status tdict_optimizer_set_lr(tdict_optimizer *optimizer, double lr)
{
    TDI_REQUIRE(optimizer);
    tdict_optimizer_opts changed = optimizer->opts;
    changed.lr = lr;
    TDI_TRY(tdi_optimizer_opts_check(&changed));
    optimizer->opts.lr = lr;
    return TDICT_OK;
}

/* pow() differs in its last bit from one C library to another. */
static double power(double base, int64_t exponent)
{
    double result = 1;
    for (; exponent; exponent /= 2) {
        result *= exponent % 2 ? base : 1;
        base *= base;
    }
    return result;
}

static tdi_descent_rule rule_for(const tdict_optimizer_opts *opts, int64_t step, double norm)
{
    bool decoupled = opts->algorithm == TDICT_ADAMW;
    tdi_descent_rule rule = {
        .unscale = (float)(1 / opts->scale),
        .clip = opts->max_norm > 0 ? (float)TDI_MIN(opts->max_norm / (norm + 1e-6), 1) : 1,
        .l2 = decoupled ? 0 : (float)opts->weight_decay,
    };
    if (opts->algorithm == TDICT_SGD) {
        rule.rate = (float)opts->lr;
        rule.keep[0] = (float)opts->momentum;
        rule.take[0] = step == 1 ? 1 : (float)(1 - opts->dampening);
        rule.nesterov = opts->nesterov;
        return rule;
    }
    rule.rate = (float)(opts->lr / (1 - power(opts->beta1, step)));
    rule.keep[0] = (float)opts->beta1;
    rule.take[0] = (float)(1 - opts->beta1);
    rule.keep[1] = (float)opts->beta2;
    rule.take[1] = (float)(1 - opts->beta2);
    rule.shrink = decoupled ? (float)(1 - opts->lr * opts->weight_decay) : 1;
    rule.correction = (float)(1 / sqrt(1 - power(opts->beta2, step)));
    rule.eps = (float)opts->eps;
    return rule;
}

static void update(tdict_optimizer *self, double norm)
{
    TDI_EACH_PARAMETER (p, self)
        p->rule = rule_for(&self->opts, p->steps + 1, norm);
    tdi_update_pass(self);
    TDI_EACH_PARAMETER (p, self)
        p->steps += p->will_update;
}

static void rescale(tdict_optimizer *self, bool clean)
{
    tdict_optimizer_opts *opts = &self->opts;
    if (opts->scaling != TDICT_SCALE_DYNAMIC)
        return;
    if (!clean) {
        opts->scale = (float)TDI_MAX(opts->scale * opts->backoff, opts->min_scale);
        self->clean_updates = 0;
    } else if (++self->clean_updates >= opts->growth_interval) {
        if (opts->scale * opts->growth <= FLT_MAX)
            opts->scale = (float)(opts->scale * opts->growth);
        self->clean_updates = 0;
    }
}

static tdict_step_info close_window(tdict_optimizer *self, double scaled_norm)
{
    double norm = scaled_norm / self->opts.scale;
    /* Dividing by a scale under 1 is the one way for finite gradients to overflow later. */
    bool clean = self->opts.scale < 1 ? norm <= FLT_MAX : isfinite(norm);
    if (clean)
        update(self, norm);
    rescale(self, clean);
    TDI_EACH_PARAMETER (p, self)
        p->has_sum = false; /* the next window overwrites it, which saves clearing it */
    return (tdict_step_info){.outcome = clean ? TDICT_STEP_UPDATED : TDICT_STEP_SKIPPED,
                             .norm = clean ? norm : -1};
}

int64_t tdi_closing_iteration(const tdict_optimizer *self)
{
    tdi_window window = tdi_window_at(&self->opts, self->late_start, self->iteration);
    return window.first + window.length - 1;
}

static tdict_status check_step(const tdict_optimizer *optimizer, const tdict *gradients,
                               const tdict_step_info *info)
{
    if (!optimizer || !gradients)
        return tdi_fail(TDICT_E_ARG, "'%s' is NULL", optimizer ? "gradients" : "optimizer");
    if (info)
        TDI_TRY(TDI_SIZE_CHECK(info, norm));
    int64_t iterations = optimizer->opts.iterations;
    if (iterations && optimizer->iteration >= iterations)
        return tdi_fail(TDICT_E_STATE, "all %" PRId64 " iterations of the run are done",
                        iterations);
    return TDICT_OK;
}

/* The part of a step that may fail. It changes nothing that the caller can see. */
static tdict_status prepare(tdict_optimizer *self, const tdict *gradients, bool in_group,
                            tdi_txn *copies)
{
    int64_t closing = tdi_closing_iteration(self);
    TDI_TRY(tdi_find_parameters(self));
    tdict_status status = tdi_find_gradients(self, gradients, closing);
    if (status) {
        tdi_error_prefix("gradients");
        return status;
    }
    bool closes = self->iteration == closing, sums = !closes || (self->workers > 1 && !in_group);
    TDI_EACH_PARAMETER (p, self) {
        p->will_update =
            closes && closing >= p->frozen_until && (p->rows || p->has_sum || in_group);
        p->wants[TDI_SUM] = p->has_sum || (p->rows && sums);
        for (int k = TDI_FIRST_MOMENT; k <= TDI_SECOND_MOMENT; k++)
            p->wants[k] = p->will_update && k < tdi_moment_count(&self->opts);
        p->group_mean = NULL;
    }
    TDI_TRY(tdi_reserve_parts(self));
    if (in_group)
        TDI_TRY(tdi_prepare_for_group(self));
    return tdi_add_rounded_copies(self, copies);
}

tdict_status tdi_step_in_group(tdict_optimizer *optimizer, const tdict *gradients,
                               const tdi_process_group *group, tdict_step_info *info)
{
    TDI_TXN(copies);
    tdict_status status = check_step(optimizer, gradients, info);
    if (!status)
        status = prepare(optimizer, gradients, group, &copies);
    if (status)
        return group ? group->agree(group, status, NULL) : status;
    bool closes = optimizer->iteration == tdi_closing_iteration(optimizer);
    if (group)
        TDI_TRY(group->agree(group, TDICT_OK, &optimizer->config));
    if (group && closes)
        TDI_TRY(tdi_all_reduce_gradients(optimizer, group));

    double scaled_norm = tdi_gradient_pass(optimizer);
    tdict_step_info result = {.outcome = TDICT_STEP_ACCUMULATED, .norm = -1};
    optimizer->iteration++;
    if (closes)
        result = close_window(optimizer, scaled_norm);
    if (info)
        tdi_opts_write(info, &result, sizeof result);
    return result.outcome == TDICT_STEP_UPDATED ? tdi_txn_commit(&copies) : TDICT_OK;
}

tdict_status tdict_optimizer_step(tdict_optimizer *optimizer, const tdict *gradients,
                                  tdict_step_info *info)
{
    return tdi_step_in_group(optimizer, gradients, NULL, info);
}

bool tdict_optimizer_closes_window(const tdict_optimizer *optimizer)
{
    return optimizer && optimizer->iteration == tdi_closing_iteration(optimizer);
}
