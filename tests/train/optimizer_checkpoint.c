/* Saving an optimizer, and going on from there. */
#include "optimizer_support.h"

#include <math.h>

enum { ITERATIONS = 14, WIDTH = 5, OVERFLOW_AT = 4, GOLDEN_AT = 10 };

/* Windows of 3 and a last of 2, a thaw inside one, an overflow, and a scale that grows. */
static tdict_optimizer_opts eventful(tdict_algorithm algorithm)
{
    static const tdict_freeze frozen = {"head", 7};
    tdict_optimizer_opts opts = defaults_of(algorithm);
    opts.lr = 0.05;
    opts.momentum = algorithm == TDICT_SGD ? 0.9 : 0;
    opts.dampening = algorithm == TDICT_SGD ? 0.1 : 0;
    opts.max_norm = 1;
    opts.interval = 3;
    opts.iterations = ITERATIONS;
    opts.frozen = &frozen;
    opts.frozen_count = 1;
    opts.scaling = TDICT_SCALE_DYNAMIC;
    opts.scale = 8;
    opts.growth_interval = 2;
    return opts;
}

static tdict_optimizer *start(tdict_optimizer_opts opts, uint64_t seed)
{
    AUTO tdict *parameters = new_model(TDICT_NO_DIMS, WIDTH, TDICT_FLOAT32, seed);
    return new_optimizer(parameters, &opts);
}

static void run_until(tdict_optimizer *optimizer, int64_t end)
{
    for (int64_t t; (t = tdict_optimizer_iteration(optimizer)) < end;) {
        AUTO tdict *gradients = new_model(TDICT_NO_DIMS, WIDTH, TDICT_FLOAT16, 100 + (uint64_t)t);
        if (t == OVERFLOW_AT)
            OK(tdict_fill_(gradients, BIAS, tdict_real(INFINITY)));
        OK(tdict_optimizer_step(optimizer, gradients, NULL));
        OK(tdict_optimizer_set_lr(optimizer, tdict_optimizer_lr(optimizer) * 0.9));
    }
}

static void load_file(tdict_optimizer *optimizer, const char *path)
{
    AUTO tdict *saved = NULL;
    OK(tdict_open(path, NULL, &saved));
    OK(tdict_optimizer_load_(optimizer, saved));
}

START_TEST(resuming_at_any_iteration_equals_the_unbroken_run)
{
    tdict_optimizer_opts opts = eventful(_i ? TDICT_ADAMW : TDICT_SGD);
    OPTIMIZER *unbroken = start(opts, 1);
    OPTIMIZER *saver = start(opts, 1);
    run_until(unbroken, ITERATIONS);

    /* This one has other options, and by its second load it has state to forget. */
    opts = defaults_of(opts.algorithm);
    AUTO tdict *halves = opts.rounded = new_model(TDICT_NO_DIMS, WIDTH, TDICT_FLOAT16, 3);
    opts.interval = 0;
    opts.weight_decay = 0.5;
    opts.frozen = &(tdict_freeze){"bias", INT64_MAX};
    opts.frozen_count = 1;
    if (_i) {
        opts.beta1 = opts.beta2 = opts.eps = 0.5;
    } else {
        opts.momentum = 0.5;
        opts.nesterov = true;
    }
    OPTIMIZER *resumed = start(opts, 2);
    for (int64_t t = 0; t < ITERATIONS; t++) {
        run_until(saver, t);
        AUTO tdict *state = NULL;
        AUTO tdict *values = NULL;
        OK(tdict_optimizer_state(saver, &state));
        OK(tdict_save(state, scratch_path("checkpoint"), NULL));
        load_file(resumed, scratch_path("checkpoint"));
        assert_state_is(resumed, state);
        OK(tdict_get_dict(state, TDICT_KEY("parameters"), &values));
        assert_same_bits(halves, values);
        run_until(resumed, ITERATIONS);
        assert_same_state(resumed, unbroken);
    }
}
END_TEST

/* Version 1 lacks most options, so they are given again. */
START_TEST(a_checkpoint_of_each_version_resumes)
{
    OPTIMIZER *unbroken = start(eventful(TDICT_ADAMW), 1);
    tdict_optimizer_opts bare = defaults_of(TDICT_ADAMW);
    bare.interval = 0;
    OPTIMIZER *resumed = start(_i ? bare : eventful(TDICT_ADAMW), 2);
    run_until(unbroken, GOLDEN_AT);
    load_file(resumed, data_path(_i ? "optimizer-v2.tdict" : "optimizer-v1.tdict"));
    assert_same_state(resumed, unbroken);
    run_until(unbroken, ITERATIONS);
    run_until(resumed, ITERATIONS);
    assert_same_state(resumed, unbroken);
}
END_TEST

START_TEST(loading_brings_a_momentum_and_lets_a_finished_run_go_on)
{
    tdict_optimizer_opts opts = eventful(TDICT_SGD), bare = defaults_of(TDICT_SGD);
    opts.iterations = 9;
    OPTIMIZER *saver = start(opts, 1);
    opts.iterations = bare.interval = 0;
    OPTIMIZER *unbroken = start(opts, 1);
    OPTIMIZER *resumed = start(bare, 2);
    run_until(saver, 9);
    AUTO tdict *state = state_of(saver);
    OK(tdict_optimizer_load_(resumed, state));
    run_until(resumed, ITERATIONS);
    run_until(unbroken, ITERATIONS);
    assert_same_state(resumed, unbroken);
}
END_TEST

START_TEST(a_checkpoint_that_does_not_fit_changes_nothing)
{
    OPTIMIZER *saver = start(eventful(TDICT_ADAMW), 1);
    OPTIMIZER *optimizer = start(eventful(TDICT_ADAMW), 2);
    run_until(saver, GOLDEN_AT);
    run_until(optimizer, 4);
    AUTO tdict *before = state_of(optimizer);
#define REFUSED(change, status, words)                                                             \
    do {                                                                                           \
        AUTO tdict *s = state_of(saver);                                                           \
        change;                                                                                    \
        FAILS(tdict_optimizer_load_(optimizer, s), status, words);                                 \
    } while (0)
#define SET(value, ...) OK(tdict_fill_(s, TDICT_KEY(__VA_ARGS__), tdict_int(value)))
#define DROP(...) OK(tdict_delete(s, TDICT_KEY(__VA_ARGS__)))
#define PUT(dtype, length, ...) put_zeros(s, TDICT_KEY(__VA_ARGS__), dtype, TDICT_SHAPE(length))
    REFUSED(DROP("version"), TDICT_E_KEY, "version");
    REFUSED(SET(3, "version"), TDICT_E_UNSUPPORTED, "version 3");
    REFUSED(SET(TDICT_SGD, "algorithm"), TDICT_E_STATE, "of SGD");
    REFUSED(SET(-7, "algorithm"), TDICT_E_STATE, "unknown");
    REFUSED(SET(3, "scaling"), TDICT_E_FORMAT, "out of range");
    REFUSED(SET(2, "nesterov"), TDICT_E_FORMAT, "out of range");
    REFUSED(SET(1, "beta1"), TDICT_E_ARG, "beta1");
    REFUSED(DROP("eps"), TDICT_E_KEY, "eps");
    REFUSED(SET(0, "frozen_until", "head"), TDICT_E_FORMAT, "out of range");
    REFUSED(SET(-1, "iteration"), TDICT_E_FORMAT, "out of range");
    REFUSED(SET(15, "iteration"), TDICT_E_STATE, "in a run of 14");
    REFUSED(SET(4, "interval"), TDICT_E_STATE, "inside a window");
    REFUSED(SET(11, "iterations"), TDICT_E_STATE, "inside a window");
    REFUSED(SET(0, "interval"), TDICT_E_ARG, "interval");
    REFUSED(SET(-1, "scale"), TDICT_E_ARG, "scale");
    REFUSED(SET(0, "step", "head"), TDICT_E_FORMAT, "out of range");
    REFUSED(DROP("parameters", "head"), TDICT_E_KEY, "head");
    REFUSED(DROP("exp_avg_sq", "head"), TDICT_E_KEY, "exp_avg_sq");
    REFUSED(DROP("step", "head"), TDICT_E_STATE, "no use");
    REFUSED(PUT(TDICT_FLOAT32, 1, "parameters", "spare"), TDICT_E_KEY, "spare");
    REFUSED(PUT(TDICT_FLOAT32, 1, "accumulated", "spare"), TDICT_E_KEY, "spare");
    REFUSED(PUT(TDICT_FLOAT32, 1, "accumulated", "head"), TDICT_E_SHAPE, "[37]");
    REFUSED(PUT(TDICT_FLOAT16, 37, "exp_avg", "head"), TDICT_E_DTYPE, "float16");
    assert_state_is(optimizer, before);

    /* Between windows, the interval may change. */
    run_until(saver, 12);
    AUTO tdict *s = state_of(saver);
    SET(4, "interval");
    OK(tdict_optimizer_load_(optimizer, s));
    assert_same_state(optimizer, saver);
}
END_TEST

/* Saved at 2 with windows of 2, or at 2 as the end of a run of one short window. */
START_TEST(a_window_that_is_joined_late_is_weighed_by_its_real_length)
{
    tdict_optimizer_opts opts = defaults_of(TDICT_SGD);
    opts.interval = _i ? 6 : 2;
    opts.iterations = 2;
    OPTIMIZER *saver = start(opts, 1);
    run_until(saver, 2);
    opts.interval = 6;
    opts.iterations = 0;
    OPTIMIZER *joined = start(opts, 2);
    OPTIMIZER *resumed = start(opts, 3);
    AUTO tdict *between = state_of(saver);
    OK(tdict_optimizer_load_(joined, between));
    ck_assert(tdict_optimizer_loss_factor(joined) == 1.0 / 4);

    run_until(joined, 3);
    AUTO tdict *inside = state_of(joined);
    OK(tdict_optimizer_load_(resumed, inside));
    ck_assert(tdict_optimizer_loss_factor(resumed) == 1.0 / 4);
    run_until(resumed, 6);
    ck_assert(tdict_optimizer_loss_factor(resumed) == 1.0 / 6);
    OK(tdict_fill_(inside, TDICT_KEY("late_start"), tdict_int(4)));
    FAILS(tdict_optimizer_load_(resumed, inside), TDICT_E_FORMAT, "late_start");
}
END_TEST

void add_optimizer_checkpoint_cases(Suite *suite)
{
    TCase *checkpoints = add_case(suite, "optimizer checkpoints");
    tcase_add_loop_test(checkpoints, resuming_at_any_iteration_equals_the_unbroken_run, 0, 2);
    tcase_add_loop_test(checkpoints, a_checkpoint_of_each_version_resumes, 0, 2);
    tcase_add_test(checkpoints, loading_brings_a_momentum_and_lets_a_finished_run_go_on);
    tcase_add_test(checkpoints, a_checkpoint_that_does_not_fit_changes_nothing);
    tcase_add_loop_test(checkpoints, a_window_that_is_joined_late_is_weighed_by_its_real_length, 0,
                        2);
}
