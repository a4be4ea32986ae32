/* The optimizer's rules at their edges, and what it refuses. */
#include "optimizer_support.h"

#include <float.h>
#include <math.h>

static tdict *small_model(uint64_t seed)
{
    return new_model(TDICT_NO_DIMS, 5, TDICT_FLOAT32, seed);
}

START_TEST(a_huge_finite_gradient_is_clipped_and_not_skipped)
{
    AUTO tdict *parameters = small_model(1);
    AUTO tdict *gradients = small_model(2);
    OK(tdict_zero_(parameters));
    OK(tdict_fill_(gradients, HEAD, tdict_real(1e30f)));
    tdict_optimizer_opts opts = defaults_of(TDICT_SGD);
    opts.lr = opts.max_norm = 1;
    OPTIMIZER *optimizer = new_optimizer(parameters, &opts);
    tdict_step_info info = take_step(optimizer, gradients);
    ck_assert_int_eq(info.outcome, TDICT_STEP_UPDATED);
    ck_assert_double_eq_tol(info.norm / 1e30f, sqrt(37), 1e-9);
    assert_close(tdict_data(parameters, HEAD, TDICT_FLOAT32), &(float){-1 / sqrtf(37)}, 1, "head");
}
END_TEST

START_TEST(an_infinite_max_norm_only_measures_and_a_short_info_is_not_overrun)
{
    AUTO tdict *parameters = small_model(1);
    AUTO tdict *gradients = small_model(2);
    OK(tdict_zero_(parameters));
    OK(tdict_zero_(gradients));
    OK(tdict_fill_(gradients, HEAD, tdict_real(8)));
    tdict_optimizer_opts opts = defaults_of(TDICT_SGD);
    opts.lr = 1;
    opts.max_norm = INFINITY;
    OPTIMIZER *optimizer = new_optimizer(parameters, &opts);
    ck_assert_double_eq_tol(take_step(optimizer, gradients).norm, 8 * sqrt(37), 1e-9);
    struct {
        tdict_step_info known;
        double added;
    } newer = {{.struct_size = sizeof newer}, 7};
    OK(tdict_optimizer_step(optimizer, gradients, &newer.known));
    ck_assert(newer.known.outcome == TDICT_STEP_UPDATED && newer.added == 0);
    FAILS(tdict_optimizer_step(optimizer, gradients, &(tdict_step_info){0}), TDICT_E_ARG, "sizeof");
    ck_assert(*(float *)tdict_data(parameters, HEAD, TDICT_FLOAT32) == -16);
}
END_TEST

START_TEST(one_bad_element_anywhere_skips_and_makes_no_state)
{
    AUTO tdict *parameters = small_model(1);
    AUTO tdict *before = clone_of(parameters, NULL);
    AUTO tdict *gradients = small_model(2);
    tdict_optimizer_opts opts = defaults_of(TDICT_ADAMW);
    OPTIMIZER *optimizer = new_optimizer(parameters, &opts);
    float *head = tdict_data(gradients, HEAD, TDICT_FLOAT32);
    for (int i = 0; i < 37; i++) {
        head[i] = (const float[]){NAN, INFINITY, -INFINITY}[i % 3];
        tdict_step_info info = take_step(optimizer, gradients);
        ck_assert(info.outcome == TDICT_STEP_SKIPPED && info.norm == -1);
        head[i] = 0;
    }
    assert_same_bits(parameters, before);
    AUTO tdict *state = state_of(optimizer);
    ck_assert(!tdict_contains(state, TDICT_KEY("exp_avg")));
    ck_assert(!tdict_contains(state, TDICT_KEY("step")));
    ck_assert_int_eq(tdict_optimizer_iteration(optimizer), 37);
}
END_TEST

START_TEST(a_dynamic_scale_keeps_between_its_floor_and_infinity)
{
    AUTO tdict *parameters = small_model(1);
    AUTO tdict *gradients = small_model(2);
    tdict_optimizer_opts opts = defaults_of(TDICT_SGD);
    opts.scaling = TDICT_SCALE_DYNAMIC;
    opts.growth_interval = 1;
    opts.scale = 0x1p126;
    OPTIMIZER *high = new_optimizer(parameters, &opts);
    for (int i = 0; i < 3; i++)
        take_step(high, gradients);
    ck_assert_double_eq(tdict_optimizer_scale(high), 0x1p127);

    /* These are finite, until they are divided by the scale. */
    OK(tdict_fill_(gradients, HEAD, tdict_real(FLT_MAX)));
    opts.scale = 0.5;
    opts.min_scale = 0.1875;
    OPTIMIZER *low = new_optimizer(parameters, &opts);
    for (int i = 0; i < 3; i++)
        ck_assert_int_eq(take_step(low, gradients).outcome, TDICT_STEP_SKIPPED);
    ck_assert_double_eq(tdict_optimizer_scale(low), 0.1875);
}
END_TEST

START_TEST(only_a_parameter_with_no_gradient_in_a_whole_window_is_left_alone)
{
    AUTO tdict *parameters = small_model(1);
    AUTO tdict *first = NULL;
    AUTO tdict *second = NULL;
    OK(tdict_fill_(parameters, TDICT_ROOT, tdict_real(1)));
    AUTO tdict *ones = clone_of(parameters, NULL);
    OK(tdict_select(ones, (tdict_key[]){BIAS, TDICT_KEY("gain")}, 2, 0, &first));
    OK(tdict_select(ones, &BIAS, 1, 0, &second));
    tdict_optimizer_opts opts = defaults_of(TDICT_SGD);
    opts.weight_decay = 1;
    opts.interval = 2;
    OPTIMIZER *optimizer = new_optimizer(parameters, &opts);
    ck_assert_double_eq(tdict_optimizer_loss_factor(optimizer), 0.5);
    take_step(optimizer, first);
    OK(tdict_optimizer_set_lr(optimizer, 0.25));
    take_step(optimizer, second);
    ASSERT_VALUES(parameters, BIAS, 0.25, 0.25, 0.25);
    ASSERT_VALUES(parameters, TDICT_KEY("gain"), 0.5);
    ck_assert(*(float *)tdict_data(parameters, HEAD, TDICT_FLOAT32) == 1);
}
END_TEST

START_TEST(a_pattern_may_span_the_parts_of_a_key_and_the_latest_thaw_counts)
{
    AUTO tdict *parameters = small_model(1);
    AUTO tdict *gradients = small_model(2);
    tdict_optimizer_opts opts = defaults_of(TDICT_ADAM);
    opts.frozen = (tdict_freeze[]){{"dy.bi", 3}, {"body", 1}};
    opts.frozen_count = 2;
    OPTIMIZER *optimizer = new_optimizer(parameters, &opts);
    for (int i = 0; i < 4; i++)
        take_step(optimizer, gradients);
    AUTO tdict *state = state_of(optimizer);
    ASSERT_VALUES(state, TDICT_KEY("step", "body", "bias"), 1);
    ASSERT_VALUES(state, TDICT_KEY("step", "body", "weight"), 3);
    ASSERT_VALUES(state, TDICT_KEY("step", "head"), 4);
}
END_TEST

START_TEST(bad_options_are_refused)
{
    AUTO tdict *parameters = small_model(1);
    tdict_optimizer *none;
#define REFUSED(algorithm, change, words)                                                          \
    do {                                                                                           \
        tdict_optimizer_opts o = defaults_of(algorithm);                                           \
        (change);                                                                                  \
        FAILS(tdict_optimizer_new(parameters, &o, &none), TDICT_E_ARG, words);                     \
    } while (0)
#define DYNAMIC(change) (o.scaling = TDICT_SCALE_DYNAMIC, change)
    REFUSED(TDICT_SGD, o.struct_size = 0, "struct_size");
    REFUSED(TDICT_SGD, o.algorithm = 0, "not an algorithm");
    REFUSED(TDICT_SGD, o.lr = -1, "lr is -1");
    REFUSED(TDICT_SGD, o.lr = NAN, "lr is");
    REFUSED(TDICT_SGD, o.weight_decay = INFINITY, "weight_decay is inf");
    REFUSED(TDICT_SGD, o.momentum = -1, "momentum");
    REFUSED(TDICT_SGD, o.dampening = 2, "dampening");
    REFUSED(TDICT_SGD, o.nesterov = true, "nesterov needs");
    REFUSED(TDICT_ADAM, o.momentum = 0.9, "for SGD");
    REFUSED(TDICT_SGD, o.beta1 = 0.8, "for Adam");
    REFUSED(TDICT_SGD, o.beta2 = 0.99, "for Adam");
    REFUSED(TDICT_SGD, o.eps = 1e-6, "for Adam");
    REFUSED(TDICT_SGD, o.growth = 4, "for dynamic scaling");
    REFUSED(TDICT_SGD, o.backoff = 0.25, "for dynamic scaling");
    REFUSED(TDICT_SGD, o.min_scale = 0.5, "for dynamic scaling");
    REFUSED(TDICT_ADAM, (o.scaling = TDICT_SCALE_STATIC, o.growth_interval = 5), "for dynamic");
    REFUSED(TDICT_ADAM, o.beta1 = 1, "beta1");
    REFUSED(TDICT_ADAM, o.beta2 = -0.1, "beta2");
    REFUSED(TDICT_ADAM, o.eps = -1, "eps");
    REFUSED(TDICT_SGD, o.max_norm = -1, "max_norm");
    REFUSED(TDICT_SGD, o.max_norm = NAN, "max_norm");
    const tdict_freeze rules[] = {{"head", 1}, {"absent", 1}};
    REFUSED(TDICT_SGD, (o.frozen = rules, o.frozen_count = 2), "pattern 'absent'");
    const tdict_freeze thawed = {.pattern = "head"};
    REFUSED(TDICT_SGD, (o.frozen = &thawed, o.frozen_count = 1), "never be frozen");
    REFUSED(TDICT_SGD, o.interval = -1, "interval");
    REFUSED(TDICT_SGD, o.iterations = -1, "iterations");
    REFUSED(TDICT_SGD, o.frozen_count = 1, "frozen[0]");
    REFUSED(TDICT_SGD, o.scaling = 3, "kind of scaling");
    REFUSED(TDICT_SGD, o.scale = 16, "unless the scaling");
    REFUSED(TDICT_SGD, DYNAMIC(o.scale = 1e39), "finite in float32");
    REFUSED(TDICT_SGD, DYNAMIC(o.growth = 1), "growth");
    REFUSED(TDICT_SGD, DYNAMIC(o.backoff = 1), "backoff");
    REFUSED(TDICT_SGD, DYNAMIC(o.growth_interval = 0), "growth_interval");
    REFUSED(TDICT_SGD, DYNAMIC(o.scale = 0.5), "min_scale");
    const tdict_optimizer_opts bare = {sizeof bare, TDICT_ADAM, .lr = 0.1, .interval = 1};
    FAILS(tdict_optimizer_new(parameters, &bare, &none), TDICT_E_ARG, "tdict_optimizer_defaults()");
    FAILS(tdict_optimizer_new(parameters, NULL, &none), TDICT_E_ARG, "'opts' is NULL");
    FAILS(tdict_optimizer_defaults(TDICT_SGD, &(tdict_optimizer_opts){0}), TDICT_E_ARG, "sizeof");

    tdict_optimizer_opts opts = defaults_of(TDICT_SGD);
    OPTIMIZER *optimizer = new_optimizer(parameters, &opts);
    FAILS(tdict_optimizer_set_lr(optimizer, -1), TDICT_E_ARG, "lr is -1");
    ck_assert_double_eq(tdict_optimizer_lr(optimizer), 0.001);
}
END_TEST

static void bind_array(tdict *td, tdict_key key, const tdict_array *array)
{
    tdict_tensor *tensor;
    OK(tdict_tensor_wrap(array, NULL, NULL, &tensor));
    OK(tdict_set(td, key, tensor));
    tdict_tensor_release(tensor);
}

START_TEST(bad_parameters_are_refused)
{
    tdict_optimizer_opts opts = defaults_of(TDICT_SGD);
    tdict_optimizer *none;
    AUTO tdict *td = NULL;
    OK(tdict_new(TDICT_NO_DIMS, &td));
    FAILS(tdict_optimizer_new(td, &opts, &none), TDICT_E_ARG, "no parameters");

    float memory[8] = {0};
    tdict_array array = tdict_array_of(memory, TDICT_FLOAT32, TDICT_SHAPE(4));
    bind_array(td, TDICT_KEY("a", "b"), &array);
    bind_array(td, HEAD, &array);
    FAILS(tdict_optimizer_new(td, &opts, &none), TDICT_E_ARG, "shares memory with");
    array.data = memory + 3;
    bind_array(td, HEAD, &array);
    FAILS(tdict_optimizer_new(td, &opts, &none), TDICT_E_ARG, "shares memory with 'a.b'");
    array.data = memory + 4;
    array.flags = TDICT_NO_WRITE;
    bind_array(td, HEAD, &array);
    FAILS(tdict_optimizer_new(td, &opts, &none), TDICT_E_READ_ONLY, "head");
    array.flags = 0;
    array.strides[0] = 0;
    bind_array(td, HEAD, &array);
    FAILS(tdict_optimizer_new(td, &opts, &none), TDICT_E_NO_VIEW, "not row-major");
    put_zeros(td, HEAD, TDICT_FLOAT64, TDICT_SHAPE(4));
    FAILS(tdict_optimizer_new(td, &opts, &none), TDICT_E_DTYPE, "it is float64");

    AUTO tdict *parameters = small_model(1);
    AUTO tdict *stack = NULL;
    OK(tdict_lazy_stack(&parameters, 1, 0, &stack));
    FAILS(tdict_optimizer_new(stack, &opts, &none), TDICT_E_NO_VIEW, "lazy stack");

    AUTO tdict *rounded = new_model(TDICT_NO_DIMS, 5, TDICT_FLOAT16, 2);
    opts.rounded = parameters;
    FAILS(tdict_optimizer_new(parameters, &opts, &none), TDICT_E_ARG, "with its rounded copy");
    opts.rounded = rounded;
    put_zeros(rounded, TDICT_KEY("spare"), TDICT_FLOAT16, TDICT_SHAPE(1));
    FAILS(tdict_optimizer_new(parameters, &opts, &none), TDICT_E_KEY, "spare");
    put_zeros(rounded, HEAD, TDICT_INT16, TDICT_SHAPE(37));
    FAILS(tdict_optimizer_new(parameters, &opts, &none), TDICT_E_DTYPE, "rounded");
    put_zeros(rounded, HEAD, TDICT_FLOAT16, TDICT_SHAPE(36));
    FAILS(tdict_optimizer_new(parameters, &opts, &none), TDICT_E_SHAPE, "[36]");
    OK(tdict_delete(rounded, HEAD));
    FAILS(tdict_optimizer_new(parameters, &opts, &none), TDICT_E_KEY, "head");
}
END_TEST

START_TEST(a_strided_copy_may_not_lie_over_the_parameters)
{
    float memory[] = {0, 1, 2, 3};
    tdict_array array = tdict_array_of(memory, TDICT_FLOAT32, TDICT_SHAPE(2, 2));
    tdict_optimizer_opts opts = defaults_of(TDICT_SGD);
    tdict_optimizer *none;
    AUTO tdict *parameters = NULL;
    AUTO tdict *transposed = NULL;
    OK(tdict_new(TDICT_NO_DIMS, &parameters));
    OK(tdict_new(TDICT_NO_DIMS, &transposed));
    bind_array(parameters, HEAD, &array);
    array.strides[0] = 1;
    array.strides[1] = 2;
    bind_array(transposed, HEAD, &array);
    opts.rounded = transposed;
    FAILS(tdict_optimizer_new(parameters, &opts, &none), TDICT_E_ARG, "reach across");
    ASSERT_VALUES(parameters, HEAD, 0, 1, 2, 3);
}
END_TEST

START_TEST(two_mappings_of_one_file_are_seen_to_overlap)
{
    AUTO tdict *model = small_model(1);
    AUTO tdict *both = NULL;
    OK(tdict_save(model, scratch_path("model"), NULL));
    OK(tdict_new(TDICT_NO_DIMS, &both));
    for (int i = 0; i < 2; i++) {
        AUTO tdict *mapped = NULL;
        OK(tdict_open(scratch_path("model"),
                      TDICT_OPTS(tdict_open_opts, .access = TDICT_READ_WRITE), &mapped));
        OK(tdict_set_dict(both, TDICT_KEY(i ? "a" : "b"), mapped));
    }
    tdict_optimizer_opts opts = defaults_of(TDICT_SGD);
    tdict_optimizer *none;
    FAILS(tdict_optimizer_new(both, &opts, &none), TDICT_E_ARG, "shares memory");
}
END_TEST

START_TEST(a_refused_step_changes_nothing)
{
    AUTO tdict *parameters = small_model(1);
    AUTO tdict *good = small_model(2);
    AUTO tdict *bad = small_model(2);
    tdict_optimizer_opts opts = defaults_of(TDICT_ADAMW);
    opts.interval = 2;
    opts.iterations = 4;
    OPTIMIZER *optimizer = new_optimizer(parameters, &opts);
    for (int i = 0; i < 3; i++)
        take_step(optimizer, good);
    AUTO tdict *before = state_of(optimizer);
#define STEP_FAILS(gradients, status, words)                                                       \
    FAILS(tdict_optimizer_step(optimizer, gradients, NULL), status, words)

    put_zeros(bad, TDICT_KEY("body", "spare"), TDICT_FLOAT32, TDICT_SHAPE(1));
    STEP_FAILS(bad, TDICT_E_KEY, "spare");
    put_zeros(bad, HEAD, TDICT_FLOAT32, TDICT_SHAPE(1));
    STEP_FAILS(bad, TDICT_E_SHAPE, "shape [1], where [37]");
    put_zeros(bad, HEAD, TDICT_FLOAT64, TDICT_SHAPE(37));
    STEP_FAILS(bad, TDICT_E_DTYPE, "float64");
    STEP_FAILS(NULL, TDICT_E_ARG, "NULL");
    FAILS(tdict_optimizer_step(optimizer, good, &(tdict_step_info){0}), TDICT_E_ARG, "sizeof");

    AUTO tdict *no_workers = new_model(TDICT_SHAPE(0), 5, TDICT_FLOAT32, 2);
    STEP_FAILS(no_workers, TDICT_E_SHAPE, "no rows for workers");
    AUTO tdict *fewer = NULL;
    AUTO tdict *uneven = NULL;
    OK(tdict_exclude(good, &HEAD, 1, &fewer));
    OK(tdict_lazy_stack((tdict *[]){good, fewer}, 2, 0, &uneven));
    STEP_FAILS(uneven, TDICT_E_KEY, "that others lack");

    put_zeros(parameters, TDICT_KEY("late"), TDICT_FLOAT32, TDICT_SHAPE(1));
    STEP_FAILS(good, TDICT_E_KEY, "late");
    OK(tdict_delete(parameters, TDICT_KEY("late")));
    OK(tdict_rename_key(parameters, HEAD, TDICT_KEY("away"), 0));
    STEP_FAILS(good, TDICT_E_KEY, "head");
    OK(tdict_rename_key(parameters, TDICT_KEY("away"), HEAD, 0));

    assert_state_is(optimizer, before);
    ck_assert_int_eq(take_step(optimizer, good).outcome, TDICT_STEP_UPDATED);
    STEP_FAILS(good, TDICT_E_STATE, "all 4 iterations");
}
END_TEST

void add_optimizer_cases(Suite *suite)
{
    TCase *rules = add_case(suite, "optimizer");
    tcase_add_test(rules, a_huge_finite_gradient_is_clipped_and_not_skipped);
    tcase_add_test(rules, an_infinite_max_norm_only_measures_and_a_short_info_is_not_overrun);
    tcase_add_test(rules, one_bad_element_anywhere_skips_and_makes_no_state);
    tcase_add_test(rules, a_dynamic_scale_keeps_between_its_floor_and_infinity);
    tcase_add_test(rules, only_a_parameter_with_no_gradient_in_a_whole_window_is_left_alone);
    tcase_add_test(rules, a_pattern_may_span_the_parts_of_a_key_and_the_latest_thaw_counts);
    tcase_add_test(rules, bad_options_are_refused);
    tcase_add_test(rules, bad_parameters_are_refused);
    tcase_add_test(rules, a_strided_copy_may_not_lie_over_the_parameters);
    tcase_add_test(rules, two_mappings_of_one_file_are_seen_to_overlap);
    tcase_add_test(rules, a_refused_step_changes_nothing);
    add_optimizer_oracle_cases(suite);
    add_optimizer_memory_cases(suite);
    add_optimizer_checkpoint_cases(suite);
}
