/* The optimizer beside PyTorch's results, and a layer that is frozen. */
#include "optimizer_support.h"

static const char *const oracle_names[] = {"sgd", "adam", "accumulation", "loss_scale"};

static tdict *nested(const tdict *td, tdict_key key)
{
    tdict *found = NULL;
    if (tdict_contains(td, key))
        OK(tdict_get_dict(td, key, &found));
    return found;
}

/* Row `t` of every leaf, whose first dim counts iterations. */
static tdict *row_at(const tdict *td, int64_t iterations, int64_t t)
{
    AUTO tdict *rows = NULL;
    tdict *row;
    OK(tdict_shallow_copy(td, &rows));
    OK(tdict_set_batch_size(rows, TDICT_SHAPE(iterations)));
    OK(tdict_index(rows, TDICT_AT(t), &row));
    return row;
}

static double value_at(const tdict *td, tdict_key key, int64_t position)
{
    double *values = read_values(td, key, NULL), value = values[position];
    free(values);
    return value;
}

static double setting(const tdict *expected, const char *name, double otherwise)
{
    tdict_key key = TDICT_KEY("config", name);
    return tdict_contains(expected, key) ? value_at(expected, key, 0) : otherwise;
}

static tdict_optimizer_opts options_of(const char *name, const tdict *expected)
{
    tdict_optimizer_opts o = defaults_of(strncmp(name, "sgd", 3) == 0     ? TDICT_SGD
                                         : strncmp(name, "adamw", 5) == 0 ? TDICT_ADAMW
                                                                          : TDICT_ADAM);
#define READ(field, key) o.field = (__typeof__(o.field))setting(expected, key, (double)o.field)
    READ(lr, "lr");
    READ(weight_decay, "weight_decay");
    READ(momentum, "momentum");
    READ(dampening, "dampening");
    READ(nesterov, "nesterov");
    READ(beta1, "beta1");
    READ(beta2, "beta2");
    READ(eps, "eps");
    READ(max_norm, "max_norm");
    READ(interval, "interval");
    READ(scale, "init_scale");
    READ(growth, "growth_factor");
    READ(backoff, "backoff_factor");
    READ(growth_interval, "growth_interval");
    if (o.scale != 0)
        o.scaling = setting(expected, "dynamic", 0) ? TDICT_SCALE_DYNAMIC : TDICT_SCALE_STATIC;
    size_t iterations;
    free(read_values(expected, TDICT_KEY("stepped"), &iterations));
    o.iterations = (int64_t)iterations;
    return o;
}

static void assert_near(const tdict *got, const tdict *wanted, double rtol, const char *name,
                        const char *what, int64_t t)
{
    bool close = !got && !wanted;
    if (got && wanted)
        OK(tdict_allclose(got, wanted, &(tdict_tolerance){.rtol = rtol, .atol = 1e-6}, &close));
    ck_assert_msg(close, "%s: %s differs after iteration %d", name, what, (int)t);
}

static void scale_by(tdict *td, double factor)
{
    KEY_LIST *keys = leaf_keys(td);
    for (size_t i = 0, count; i < tdict_key_list_size(keys); i++) {
        free(read_values(td, tdict_key_list_at(keys, i), &count));
        float *values = tdict_data(td, tdict_key_list_at(keys, i), TDICT_FLOAT32);
        for (size_t at = 0; at < count; at++)
            values[at] *= (float)factor;
    }
}

static tdict *gradients_at(const tdict *oracle, const tdict *expected, int64_t iterations,
                           const tdict_optimizer *optimizer)
{
    int64_t t = tdict_optimizer_iteration(optimizer);
    AUTO tdict *scaled = nested(expected, TDICT_KEY("scaled_grad"));
    if (scaled)
        return row_at(scaled, iterations, t);
    AUTO tdict *all = nested(oracle, TDICT_KEY("input", "grad"));
    AUTO tdict *row = row_at(all, iterations, t);
    tdict *copy = clone_of(row, TDICT_IN_HEAP);
    scale_by(copy, tdict_optimizer_loss_factor(optimizer));
    return copy;
}

static tdict *halves_like(const tdict *td)
{
    tdict *halves;
    KEY_LIST *keys = leaf_keys(td);
    OK(tdict_new(TDICT_NO_DIMS, &halves));
    for (size_t i = 0; i < tdict_key_list_size(keys); i++) {
        tdict_entry_info info;
        OK(tdict_describe(td, tdict_key_list_at(keys, i), &info));
        OK(tdict_add(halves, tdict_key_list_at(keys, i), TDICT_FLOAT16,
                     (tdict_shape){info.rank, info.shape}));
    }
    return halves;
}

static void check_final_state(const char *name, const tdict *expected,
                              const tdict_optimizer *optimizer, const tdict_optimizer_opts *opts)
{
    static const char *const parts[] = {"momentum_buffer", "exp_avg", "exp_avg_sq", "accumulated",
                                        "step"};
    AUTO tdict *state = state_of(optimizer);
    /* PyTorch's SGD counts no steps. */
    for (int i = 0; i < 5 - (opts->algorithm == TDICT_SGD); i++) {
        AUTO tdict *got = nested(state, TDICT_KEY(parts[i]));
        AUTO tdict *wanted = nested(expected, TDICT_KEY("final", parts[i]));
        assert_near(got, wanted, i == 4 ? 0 : 1e-5, name, parts[i], opts->iterations - 1);
    }
}

static void run_case(const tdict *oracle, const char *name)
{
    AUTO tdict *expected = nested(oracle, TDICT_KEY(name));
    AUTO tdict *start = nested(oracle, TDICT_KEY("input", "param"));
    AUTO tdict *all_values = nested(expected, TDICT_KEY("param"));
    AUTO tdict *all_halves = nested(expected, TDICT_KEY("param_half"));
    AUTO tdict *parameters = clone_of(start, TDICT_IN_HEAP);
    AUTO tdict *halves = halves_like(start);
    tdict_optimizer_opts opts = options_of(name, expected);
    opts.frozen = &(tdict_freeze){"prototypes", (int64_t)setting(expected, "frozen_until", 0)};
    opts.frozen_count = opts.frozen->until > 0;
    opts.rounded = halves;
    OPTIMIZER *optimizer = new_optimizer(parameters, &opts);
    assert_same_bits(halves, parameters);

    for (int64_t t = 0; t < opts.iterations; t++) {
        AUTO tdict *gradients = gradients_at(oracle, expected, opts.iterations, optimizer);
        tdict_step_info info = take_step(optimizer, gradients);
        bool closes = (t + 1) % opts.interval == 0 || t + 1 == opts.iterations;
        tdict_step_outcome otherwise = closes ? TDICT_STEP_SKIPPED : TDICT_STEP_ACCUMULATED;
        ck_assert_int_eq(info.outcome, value_at(expected, TDICT_KEY("stepped"), t)
                                           ? TDICT_STEP_UPDATED
                                           : otherwise);
        assert_close(&(float){(float)info.norm},
                     &(float){(float)value_at(expected, TDICT_KEY("grad_norm"), t)}, 1, name);
        AUTO tdict *values = row_at(all_values, opts.iterations, t);
        assert_near(parameters, values, 1e-5, name, "param", t);
        assert_same_bits(halves, parameters);
        if (opts.scaling) {
            AUTO tdict *wanted = row_at(all_halves, opts.iterations, t);
            assert_near(halves, wanted, 0x1p-10, name, "param_half", t);
            ck_assert_double_eq(tdict_optimizer_scale(optimizer),
                                value_at(expected, TDICT_KEY("scale"), t));
        }
    }
    check_final_state(name, expected, optimizer, &opts);
}

START_TEST(every_case_matches_pytorch)
{
    AUTO tdict *oracle = open_oracle(oracle_names[_i]);
    KEY_LIST *cases = NULL;
    OK(tdict_keys(oracle, 0, &cases));
    ck_assert_uint_gt(tdict_key_list_size(cases), 1);
    for (size_t i = 0; i < tdict_key_list_size(cases); i++)
        if (strcmp(tdict_key_list_at(cases, i).parts[0], "input") != 0)
            run_case(oracle, tdict_key_list_at(cases, i).parts[0]);
}
END_TEST

#define W1 TDICT_KEY("linear", "weight")
#define B1 TDICT_KEY("linear", "bias")
#define W2 TDICT_KEY("prototypes_test", "weight")
#define B2 TDICT_KEY("prototypes_test", "bias")

static tdict *two_layers(tdict_dtype dtype, double w1, double b1, double w2, double b2)
{
    tdict *td;
    OK(tdict_new(TDICT_NO_DIMS, &td));
    add_ramp(td, W1, dtype, TDICT_SHAPE(1, 1), w1);
    add_ramp(td, B1, dtype, TDICT_SHAPE(1), b1);
    add_ramp(td, W2, dtype, TDICT_SHAPE(1, 1), w2);
    add_ramp(td, B2, dtype, TDICT_SHAPE(1), b2);
    return td;
}

static const struct {
    double scale;
    float w2, norm, w1, b1;
} scenarios[] = {
    {0, 0.5f, 0.7071068f, 0.4342474f, 0.1842639f},
    {0, 30, 42.42641f, -0.4294501f, -0.6794337f},
    {16, 0.5f, 0.7071068f, 0.4342474f, 0.1842639f},
    {16, 30, 42.42641f, -0.4294501f, -0.6794337f},
    {16, 5000, -1, 0.5f, 0.25f},
};

/* Without a scale, and with one. The loss is w2 * (w1 + b1) + b2. */
START_TEST(a_frozen_layer_stays_while_the_other_trains)
{
    __typeof__(scenarios[0]) s = scenarios[_i];
    bool skips = s.norm < 0;
    AUTO tdict *parameters = two_layers(TDICT_FLOAT32, 0.5, 0.25, s.w2, -1);
    AUTO tdict *before = clone_of(parameters, NULL);
    AUTO tdict *halves = halves_like(parameters);
    tdict_optimizer_opts opts = defaults_of(TDICT_SGD);
    opts.lr = 0.01;
    opts.momentum = 0.9;
    opts.weight_decay = 0.0005;
    opts.max_norm = 10;
    opts.frozen = &(tdict_freeze){"prototypes", 5005};
    opts.frozen_count = 1;
    opts.scaling = s.scale ? TDICT_SCALE_STATIC : TDICT_SCALE_NONE;
    opts.scale = s.scale;
    opts.rounded = s.scale ? halves : NULL;
    OPTIMIZER *optimizer = new_optimizer(parameters, &opts);
    const tdict *model = s.scale ? halves : parameters;
    for (int i = 0; i < 5; i++) {
        double factor = tdict_optimizer_loss_factor(optimizer);
        double first = factor * value_at(model, W2, 0);
        double hidden = value_at(model, W1, 0) + value_at(model, B1, 0);
        AUTO tdict *gradients = two_layers(s.scale ? TDICT_FLOAT16 : TDICT_FLOAT32, first, first,
                                           factor * hidden, factor);
        tdict_step_info info = take_step(optimizer, gradients);
        ck_assert_int_eq(info.outcome, skips ? TDICT_STEP_SKIPPED : TDICT_STEP_UPDATED);
        assert_close(&(float){(float)info.norm}, &s.norm, 1, "norm");
    }
    assert_close(tdict_data(parameters, W1, TDICT_FLOAT32), &s.w1, 1, "w1");
    assert_close(tdict_data(parameters, B1, TDICT_FLOAT32), &s.b1, 1, "b1");
    ASSERT_VALUES(parameters, W2, s.w2);
    ASSERT_VALUES(parameters, B2, -1);
    ck_assert(dicts_equal(parameters, before) == skips);
    AUTO tdict *state = state_of(optimizer);
    ck_assert(!tdict_contains(state, TDICT_KEY("momentum_buffer", "prototypes_test")));
    ck_assert(tdict_contains(state, TDICT_KEY("momentum_buffer", "linear")) == !skips);
    ASSERT_VALUES(state, TDICT_KEY("scale"), s.scale ? s.scale : 1);
}
END_TEST

void add_optimizer_oracle_cases(Suite *suite)
{
    TCase *oracles = add_case(suite, "optimizer oracles");
    tcase_add_loop_test(oracles, every_case_matches_pytorch, 0, 4);
    tcase_add_loop_test(add_case(suite, "frozen"), a_frozen_layer_stays_while_the_other_trains, 0,
                        2);
    tcase_add_loop_test(add_case(suite, "frozen and scaled"),
                        a_frozen_layer_stays_while_the_other_trains, 2, 5);
}
