/* The optimizer on all ranks, against one process that is given every rank's gradients as rows. */
#include "ranks.h"
#include "train/optimizer_support.h"

#include <math.h>
#include <stdio.h>

/* BODY is then two chunks. */
enum { NARROW = 11, WIDE = 22000 };

typedef struct run {
    int64_t width;
    tdict *parameters, *reference_parameters;
    tdict_optimizer *optimizer, *reference;
    tdict *gradients[MOST_RANKS]; /* everyone's, for the coming step */
} run;

static void end_run(run *self)
{
    tdict_optimizer_release(self->optimizer);
    tdict_optimizer_release(self->reference);
}

#define RUN __attribute__((cleanup(end_run))) run

static tdict *model_of(int64_t width, tdict_dtype dtype, uint64_t seed)
{
    return keep_dict(new_model(TDICT_NO_DIMS, width, dtype, seed));
}

static run start_run(tdict_optimizer_opts opts, int64_t width)
{
    run self = {.width = width,
                .parameters = model_of(width, TDICT_FLOAT32, 1),
                .reference_parameters = model_of(width, TDICT_FLOAT32, 1)};
    self.optimizer = new_optimizer(self.parameters, &opts);
    opts.rounded = NULL;
    self.reference = new_optimizer(self.reference_parameters, &opts);
    return self;
}

static void draw_gradients(run *self)
{
    int64_t iteration = tdict_optimizer_iteration(self->optimizer);
    for (int rank = 0; rank < ranks; rank++)
        self->gradients[rank] =
            model_of(self->width, TDICT_FLOAT32, (uint64_t)(100 * iteration + rank + 2));
}

static void assert_near(const tdict *td, const tdict *expected)
{
    bool is_near;
    OK(tdict_allclose(td, expected, &(tdict_tolerance){.rtol = 1e-5, .atol = 1e-6}, &is_near));
    ck_assert(is_near);
}

/* `own` stands for this rank's row of `gradients`. */
static tdict_step_info step_with(run *self, const tdict *own)
{
    tdict_step_info info = {.struct_size = sizeof info};
    OK(tdict_mpi_optimizer_step(mpi, self->optimizer, own, &info));
    tdict_step_info expected =
        take_step(self->reference, MADE(tdict_stack, self->gradients, (size_t)ranks, 0, NULL));
    ck_assert_int_eq(info.outcome, expected.outcome);
    ck_assert_double_eq_tol(info.norm, expected.norm, 1e-5 * fabs(expected.norm));
    ck_assert_double_eq(tdict_optimizer_scale(self->optimizer),
                        tdict_optimizer_scale(self->reference));
    assert_near(self->parameters, self->reference_parameters);
    assert_same_on_all(&info.norm, sizeof info.norm);
    assert_leaves_same_on_all(self->parameters);
    return info;
}

static tdict_step_info step(run *self)
{
    draw_gradients(self);
    return step_with(self, self->gradients[me]);
}

static tdict_optimizer_opts with_momentum(void)
{
    tdict_optimizer_opts opts = defaults_of(TDICT_SGD);
    opts.lr = 0.1;
    opts.momentum = 0.9;
    opts.weight_decay = 0.01;
    return opts;
}

static bool has_moved(const run *self, tdict_key key)
{
    return !dicts_equal(MADE(tdict_select, self->parameters, &key, 1, 0),
                        MADE(tdict_select, model_of(self->width, TDICT_FLOAT32, 1), &key, 1, 0));
}

START_TEST(ranks_step_on_their_mean)
{
    RUN it = start_run(_i == TDICT_SGD ? with_momentum() : defaults_of((tdict_algorithm)_i),
                       _i == TDICT_SGD ? WIDE : NARROW);
    for (int i = 0; i < 3; i++)
        ck_assert_int_eq(step(&it).outcome, TDICT_STEP_UPDATED);
    ck_assert(has_moved(&it, BODY));
    assert_leaves_same_on_all(keep_dict(state_of(it.optimizer)));
}

/* One rank's gradient alone is over the limit. */
START_TEST(the_mean_is_clipped)
{
    tdict_optimizer_opts opts = with_momentum();
    opts.max_norm = 10;
    RUN it = start_run(opts, NARROW);
    ck_assert_double_lt(step(&it).norm, opts.max_norm);
    draw_gradients(&it);
    OK(tdict_fill_(it.gradients[2], HEAD, tdict_real(1000)));
    ck_assert_double_gt(step_with(&it, it.gradients[me]).norm, 10 * opts.max_norm);
}

START_TEST(an_overflow_on_one_rank_is_skipped_on_all)
{
    tdict_optimizer_opts opts = with_momentum();
    opts.scaling = TDICT_SCALE_DYNAMIC;
    opts.scale = 64;
    opts.growth_interval = 2;
    RUN it = start_run(opts, NARROW);
    for (int culprit = 0; culprit < ranks; culprit++) {
        draw_gradients(&it);
        ((float *)address_of(it.gradients[culprit], HEAD))[36] = culprit % 2 ? NAN : INFINITY;
        ck_assert_int_eq(step_with(&it, it.gradients[me]).outcome, TDICT_STEP_SKIPPED);
        ck_assert_double_eq(tdict_optimizer_scale(it.optimizer), 32);
        ck_assert(culprit || !has_moved(&it, BODY));
        ck_assert_int_eq(step(&it).outcome, TDICT_STEP_UPDATED);
        step(&it);
        ck_assert_double_eq(tdict_optimizer_scale(it.optimizer), 64);
    }
}

START_TEST(large_gradients_do_not_overflow_on_the_way)
{
    tdict *parameters = ramp_dict(TDICT_NO_DIMS, A, TDICT_NO_DIMS, 0);
    tdict_optimizer_opts opts = defaults_of(TDICT_SGD);
    OPTIMIZER *optimizer = new_optimizer(parameters, &opts);
    tdict_step_info info = {.struct_size = sizeof info};
    OK(tdict_mpi_optimizer_step(mpi, optimizer, ramp_dict(TDICT_NO_DIMS, A, TDICT_NO_DIMS, 2e38),
                                &info));
    ck_assert_double_eq_tol(info.norm, 2e38, 1e33);
}

/* Windows of 3, 3 and 2 iterations. The second overflows at its start. */
START_TEST(gradients_accumulate_over_a_window)
{
    tdict_optimizer_opts opts = with_momentum();
    opts.interval = 3;
    opts.iterations = 8;
    RUN it = start_run(opts, NARROW);
    for (int i = 0; i < 8; i++) {
        draw_gradients(&it);
        if (i == 3)
            OK(tdict_fill_(it.gradients[1], BIAS, tdict_real(INFINITY)));
        ck_assert_int_eq(step_with(&it, it.gradients[me]).outcome, i == 5 ? TDICT_STEP_SKIPPED
                                                                   : i == 2 || i == 7
                                                                       ? TDICT_STEP_UPDATED
                                                                       : TDICT_STEP_ACCUMULATED);
    }
    ALL_FAIL(tdict_mpi_optimizer_step(mpi, it.optimizer, it.gradients[me], NULL), TDICT_E_STATE,
             "all 8 iterations");
}

/* Odd ranks have two workers, in bfloat16, whose mean is the rank's row. */
START_TEST(each_rank_has_workers_of_its_own)
{
    tdict_optimizer_opts opts = with_momentum();
    opts.interval = _i;
    RUN it = start_run(opts, NARROW);
    for (int i = 0; i < 4; i++) {
        draw_gradients(&it);
        tdict *own = it.gradients[me];
        for (int rank = 1; rank < ranks; rank += 2) {
            tdict *pair[] = {model_of(NARROW, TDICT_BFLOAT16, 0),
                             model_of(NARROW, TDICT_BFLOAT16, 0)};
            for (int worker = 0; worker < 2; worker++) {
                OK(tdict_copy_(pair[worker], it.gradients[rank]));
                OK(tdict_fill_(pair[worker], HEAD, tdict_int(worker ? rank + i : rank - i)));
            }
            OK(tdict_fill_(it.gradients[rank], HEAD, tdict_int(rank)));
            own = rank == me ? MADE(tdict_stack, pair, 2, 0, NULL) : own;
        }
        step_with(&it, own);
    }
}

START_TEST(frozen_layers_wait)
{
    tdict_optimizer_opts opts = with_momentum();
    opts.frozen = &(tdict_freeze){"body", 2};
    opts.frozen_count = 1;
    RUN it = start_run(opts, NARROW);
    for (int i = 0; i < 4; i++) {
        step(&it);
        ck_assert(has_moved(&it, HEAD));
        ck_assert_int_eq(has_moved(&it, BODY), i >= 2);
    }
}

/* Nobody has BIAS. Only the last rank has HEAD, and only at the start of a window. */
START_TEST(a_missing_gradient_is_zero_unless_nobody_has_it)
{
    tdict_optimizer_opts opts = with_momentum();
    opts.interval = _i;
    RUN it = start_run(opts, NARROW);
    for (int i = 0; i < 4; i++) {
        draw_gradients(&it);
        int giver = i % _i ? -1 : ranks - 1;
        for (int rank = 0; rank < ranks; rank++) {
            OK(tdict_delete(it.gradients[rank], BIAS));
            if (rank != giver)
                OK(tdict_fill_(it.gradients[rank], HEAD, tdict_int(0)));
        }
        tdict *own = it.gradients[me];
        step_with(&it, me == giver ? own : MADE(tdict_exclude, own, KEYS(HEAD)));
    }
    ck_assert(has_moved(&it, HEAD));
    ck_assert(!has_moved(&it, BIAS));
}

START_TEST(each_rank_rounds_its_own_copy)
{
    tdict_optimizer_opts opts = with_momentum();
    opts.rounded = me ? model_of(NARROW, me % 2 ? TDICT_BFLOAT16 : TDICT_FLOAT16, 0) : NULL;
    RUN it = start_run(opts, NARROW);
    for (int i = 0; i < 2; i++) {
        step(&it);
        if (me)
            assert_same_bits(opts.rounded, it.parameters);
    }
}

static void assert_refused(tdict_optimizer *optimizer, const tdict *gradients, tdict_status status,
                           const char *reason)
{
    tdict *before = keep_dict(state_of(optimizer));
    ALL_FAIL(tdict_mpi_optimizer_step(mpi, optimizer, gradients, NULL), status, reason);
    assert_state_is(optimizer, before);
}

START_TEST(optimizers_must_agree)
{
    const tdict_optimizer_opts usual = with_momentum();
    tdict_optimizer_opts clipping = usual, freezing = usual;
    clipping.max_norm = 2;
    freezing.frozen = &(tdict_freeze){"head", 5};
    freezing.frozen_count = 1;
    tdict *model = model_of(NARROW, TDICT_FLOAT32, 1), *none = MADE(tdict_new, TDICT_NO_DIMS);
    tdict *reordered = copy_of(model), *longer = copy_of(model);
    OK(tdict_rename_key(reordered, HEAD, A, 0));
    OK(tdict_rename_key(reordered, A, HEAD, 0));
    put_zeros(longer, A, TDICT_FLOAT32, TDICT_NO_DIMS);
    const struct {
        tdict *parameters;
        const tdict_optimizer_opts *opts;
        const char *reason;
    } odd[] = {
        {model, &clipping, "max_norm 2"},
        {model, &freezing, "frozen until 5"},
        {model_of(NARROW + 1, TDICT_FLOAT32, 1), &usual, "['weight'] of shape [3, 12]"},
        {reordered, &usual, "['head']"},
        {longer, &usual, "['a']"},
    };
    for (int i = 0; i < (int)COUNT(odd); i++) {
        bool is_odd = me == i % ranks;
        OPTIMIZER *optimizer =
            new_optimizer(is_odd ? odd[i].parameters : model, is_odd ? odd[i].opts : &usual);
        assert_refused(optimizer, none, TDICT_E_STATE, odd[i].reason);
    }
}

START_TEST(long_keys_are_compared_to_their_ends)
{
    char name[400];
    tdict *parameters;
    snprintf(name, sizeof name, "%0300d", me == 1);
    OK(tdict_new(TDICT_NO_DIMS, &parameters));
    OK(tdict_add(keep_dict(parameters), TDICT_KEY(name), TDICT_FLOAT32, TDICT_SHAPE(2)));
    tdict_optimizer_opts opts = {.struct_size = sizeof opts};
    OK(tdict_optimizer_defaults(TDICT_SGD, &opts));
    RUN self = {.optimizer = new_optimizer(parameters, &opts)};
    FAILS(tdict_mpi_optimizer_step(mpi, self.optimizer, copy_of(parameters), NULL), TDICT_E_STATE,
          "rank 1: the optimizer has key ['000");
}
END_TEST

START_TEST(optimizers_must_keep_in_step)
{
    RUN it = start_run(with_momentum(), NARROW);
    step(&it);
    OK(tdict_optimizer_set_lr(it.optimizer, me == 3 ? 0.5 : 0.25));
    assert_refused(it.optimizer, it.gradients[me], TDICT_E_STATE,
                   "rank 3: the optimizer has lr 0.5, where rank 0's has lr 0.25");
    OK(tdict_optimizer_set_lr(it.optimizer, 0.1));
    step(&it);
    if (me == 1)
        take_step(it.optimizer, it.gradients[me]);
    assert_refused(it.optimizer, it.gradients[me], TDICT_E_STATE,
                   "rank 1: the optimizer has iteration 3, where rank 0's has iteration 2");
}

/* In the middle of a window and at its end. */
START_TEST(bad_gradients_on_one_rank_change_nothing)
{
    tdict_optimizer_opts opts = with_momentum();
    opts.interval = 2;
    RUN it = start_run(opts, NARROW);
    tdict *good = model_of(NARROW, TDICT_FLOAT32, 7), *extra = copy_of(good);
    put_zeros(extra, A, TDICT_FLOAT32, TDICT_NO_DIMS);
    for (int i = 0; i < 2; i++) {
        assert_refused(it.optimizer, me == 1 ? model_of(NARROW + 1, TDICT_FLOAT32, 7) : good,
                       TDICT_E_SHAPE, "'weight']");
        assert_refused(it.optimizer, me == 2 ? extra : good, TDICT_E_KEY, "rank 2: gradients");
        assert_refused(it.optimizer, me == 3 ? NULL : good, TDICT_E_ARG, "rank 3: 'gradients'");
        ALL_FAIL(tdict_mpi_optimizer_step(mpi, me ? it.optimizer : NULL, good, NULL), TDICT_E_ARG,
                 "rank 0: 'optimizer'");
        step(&it);
    }
}

/* After a window, from the checkpoint of rank 0; within one, from each rank's own. */
START_TEST(a_run_resumes_from_a_checkpoint)
{
    tdict_optimizer_opts opts = defaults_of(TDICT_ADAMW);
    opts.interval = 2;
    opts.scaling = TDICT_SCALE_DYNAMIC;
    opts.growth_interval = 2;
    RUN it = start_run(opts, NARROW);
    for (int i = 0; i < _i; i++)
        step(&it);
    tdict *state = NULL;
    if (_i % 2 || !me) {
        OK(tdict_save(keep_dict(state_of(it.optimizer)), scratch_path("checkpoint"), NULL));
        state = MADE(tdict_open, scratch_path("checkpoint"), NULL);
    }
    OPTIMIZER *resumed = new_optimizer(model_of(NARROW, TDICT_FLOAT32, 9), &opts);
    OK(tdict_optimizer_load_(resumed,
                             _i % 2 ? state : MADE(tdict_mpi_broadcast, mpi, state, 0, NULL)));
    for (int i = _i; i < 6; i++) {
        step(&it);
        OK(tdict_mpi_optimizer_step(mpi, resumed, it.gradients[me], NULL));
    }
    assert_same_state(resumed, it.optimizer);
}

void add_process_group_cases(Suite *suite)
{
    TCase *tests = add_mpi_case(suite, "optimizer");
    tcase_add_loop_test(tests, ranks_step_on_their_mean, TDICT_SGD, TDICT_ADAMW + 1);
    tcase_add_test(tests, the_mean_is_clipped);
    tcase_add_test(tests, an_overflow_on_one_rank_is_skipped_on_all);
    tcase_add_test(tests, large_gradients_do_not_overflow_on_the_way);
    tcase_add_test(tests, gradients_accumulate_over_a_window);
    tcase_add_loop_test(tests, each_rank_has_workers_of_its_own, 1, 3);
    tcase_add_test(tests, frozen_layers_wait);
    tcase_add_loop_test(tests, a_missing_gradient_is_zero_unless_nobody_has_it, 1, 3);
    tcase_add_test(tests, each_rank_rounds_its_own_copy);
    tcase_add_test(tests, optimizers_must_agree);
    tcase_add_test(tests, long_keys_are_compared_to_their_ends);
    tcase_add_test(tests, optimizers_must_keep_in_step);
    tcase_add_test(tests, bad_gradients_on_one_rank_change_nothing);
    tcase_add_loop_test(tests, a_run_resumes_from_a_checkpoint, 2, 4);
}
