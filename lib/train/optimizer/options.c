/* An optimizer's options, and the windows that follow from them. */
#include "train/optimizer/optimizer.h"

#include "base/opts.h"

#include <float.h>

static tdict_status check_algorithm(tdict_algorithm algorithm)
{
    if (algorithm < TDICT_SGD || algorithm > TDICT_ADAMW)
        return tdi_fail(TDICT_E_ARG, "%d is not an algorithm", (int)algorithm);
    return TDICT_OK;
}

static const tdict_optimizer_opts default_opts = {
    .lr = 0.001,
    .from_defaults = true,
    .beta1 = 0.9,
    .beta2 = 0.999,
    .eps = 1e-8,
    .interval = 1,
    .growth = 2,
    .backoff = 0.5,
    .growth_interval = 2000,
    .min_scale = 1,
};

tdict_status tdict_optimizer_defaults(tdict_algorithm algorithm, tdict_optimizer_opts *opts)
{
    TDI_REQUIRE(opts);
    TDI_TRY(check_algorithm(algorithm));
    TDI_TRY(TDI_SIZE_CHECK(opts, rounded));
    tdict_optimizer_opts defaults = default_opts;
    defaults.algorithm = algorithm;
    defaults.weight_decay = algorithm == TDICT_ADAMW ? 0.01 : 0;
    tdi_opts_write(opts, &defaults, sizeof defaults);
    return TDICT_OK;
}

/* The conditions are such that NaN fails them. */
#define CHECK(name, condition, expected)                                                           \
    do {                                                                                           \
        double x = (double)opts->name;                                                             \
        if (!((condition) && x <= FLT_MAX))                                                        \
            return tdi_fail(TDICT_E_ARG, "%s is %g; it must be %s", #name, x, expected);           \
    } while (0)

/* An option that would have no effect is refused, as the caller meant something else. */
#define CHANGED(name) (opts->name != default_opts.name)

static tdict_status check_rule(const tdict_optimizer_opts *opts)
{
    CHECK(lr, x >= 0, "finite, and 0 or more");
    CHECK(weight_decay, x >= 0, "finite, and 0 or more");
    if (opts->algorithm == TDICT_SGD) {
        CHECK(momentum, x >= 0, "finite, and 0 or more");
        CHECK(dampening, x >= 0 && x <= 1, "from 0 to 1");
        if (opts->nesterov && (opts->momentum == 0 || opts->dampening != 0))
            return tdi_fail(TDICT_E_ARG, "nesterov needs a momentum, and no dampening");
        if (CHANGED(beta1) || CHANGED(beta2) || CHANGED(eps))
            return tdi_fail(TDICT_E_ARG, "the betas and eps are for Adam and AdamW");
        return TDICT_OK;
    }
    if (CHANGED(momentum) || CHANGED(dampening) || CHANGED(nesterov))
        return tdi_fail(TDICT_E_ARG, "momentum, dampening and nesterov are for SGD");
    CHECK(beta1, x >= 0 && x < 1, "0 or more, and under 1");
    CHECK(beta2, x >= 0 && x < 1, "0 or more, and under 1");
    CHECK(eps, x >= 0, "finite, and 0 or more");
    return TDICT_OK;
}

static tdict_status resolve_scale(tdict_optimizer_opts *opts)
{
    if ((unsigned)opts->scaling > TDICT_SCALE_DYNAMIC)
        return tdi_fail(TDICT_E_ARG, "%d is not a kind of scaling", (int)opts->scaling);
    if (opts->scale == 0)
        opts->scale = (const double[]){1, 512, 65536}[opts->scaling];
    CHECK(scale, x >= FLT_MIN, "positive, and finite in float32");
    if (opts->scaling == TDICT_SCALE_NONE)
        CHECK(scale, x == 1, "1 unless the scaling is static or dynamic");
    if (opts->scaling == TDICT_SCALE_DYNAMIC) {
        CHECK(growth, x > 1, "finite, and over 1");
        CHECK(backoff, x > 0 && x < 1, "between 0 and 1");
        CHECK(growth_interval, x >= 1, "1 or more");
        CHECK(min_scale, x >= FLT_MIN && (float)x <= (float)opts->scale,
              "positive, and no more than the scale");
    } else if (CHANGED(growth) || CHANGED(backoff) || CHANGED(growth_interval) ||
               CHANGED(min_scale)) {
        return tdi_fail(TDICT_E_ARG,
                        "growth, backoff, growth_interval and min_scale are for dynamic scaling");
    }
    opts->scale = (float)opts->scale;
    return TDICT_OK;
}

tdict_status tdi_optimizer_opts_check(tdict_optimizer_opts *opts)
{
    if (!opts->from_defaults) /* or Adam would run with betas and eps of 0 */
        return tdi_fail(TDICT_E_ARG, "the options must start from tdict_optimizer_defaults()");
    TDI_TRY(check_algorithm(opts->algorithm));
    TDI_TRY(check_rule(opts));
    if (!(opts->max_norm >= 0))
        return tdi_fail(TDICT_E_ARG, "max_norm is %g; it must be 0 or more", opts->max_norm);
    CHECK(interval, x >= 1, "1 or more");
    CHECK(iterations, x >= 0, "0 or more");
    for (size_t i = 0; i < opts->frozen_count; i++) {
        if (!opts->frozen || !opts->frozen[i].pattern)
            return tdi_fail(TDICT_E_ARG, "frozen[%zu] has no pattern", i);
        if (opts->frozen[i].until < 1)
            return tdi_fail(TDICT_E_ARG,
                            "'%s' would never be frozen; it must thaw at iteration 1 or later",
                            opts->frozen[i].pattern);
    }
    return resolve_scale(opts);
}

tdi_window tdi_window_at(const tdict_optimizer_opts *opts, int64_t earliest, int64_t iteration)
{
    int64_t first = iteration - iteration % opts->interval;
    int64_t left = (opts->iterations > first ? opts->iterations : INT64_MAX) - first;
    int64_t missed = TDI_MAX(earliest - first, 0);
    return (tdi_window){first + missed, TDI_MAX(TDI_MIN(opts->interval, left) - missed, 1)};
}
