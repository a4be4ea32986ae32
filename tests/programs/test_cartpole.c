/* The example's simulator, as it is built, against steps recorded from Gymnasium's. */
#include "../../examples/cartpole_env.h"
#include "support/files.h"

#include <dlfcn.h>

enum { STEPS = 2000 };

static const void *recorded(const tdict *steps, tdict_key key, tdict_dtype dtype)
{
    const void *values = tdict_data(steps, key, dtype);
    ck_assert_msg(values, "%s", tdict_last_error());
    return values;
}

START_TEST(every_step_and_termination_is_as_in_gymnasium)
{
    AUTO tdict *steps = open_as(data_path("cartpole"), TDICT_READ_ONLY);
    ck_assert_int_eq(tdict_batch_size(steps).dims[0], STEPS);
    const cart *expected = recorded(steps, TDICT_KEY("next", "observation"), TDICT_FLOAT32);
    const bool *terminated = recorded(steps, TDICT_KEY("next", "terminated"), TDICT_BOOL);
    static cart state[STEPS], next[STEPS];
    static bool fell[STEPS];
    static double reward[STEPS];
    memcpy(state, recorded(steps, TDICT_KEY("observation"), TDICT_FLOAT32), sizeof state);
    tdict_env_block block = {.state = state,
                             .count = STEPS,
                             .action = {recorded(steps, TDICT_KEY("action"), TDICT_INT64)},
                             .observation = {next},
                             .reward = reward,
                             .terminated = fell};
    const tdict_env *env = dlsym(dlopen(CARTPOLE_PATH, RTLD_NOW), "tdict_environment");
    ck_assert_ptr_nonnull(env);
    ck_assert_ptr_null(env->step(&block, 0, STEPS));
    ck_assert_mem_eq(state, next, sizeof state);
    int falls = 0;
    for (int step = 0; step < STEPS; step++) {
        for (int i = 0; i < STATE_SIZE; i++)
            REQUIRE(fabsf(next[step][i] - expected[step][i]) <= 1e-5,
                    "value %d of step %d is %.7f, not %.7f", i, step, next[step][i],
                    expected[step][i]);
        REQUIRE(fell[step] == terminated[step], "step %d ends wrongly", step);
        REQUIRE(reward[step] == 1, "step %d has the wrong reward", step);
        falls += fell[step];
    }
    ck_assert_int_eq(falls, 25);
}
END_TEST

START_TEST(a_reset_spreads_each_value_over_the_range_that_gymnasium_uses)
{
    cart least = {0}, most = {0};
    AUTO tdict *data = NULL;
    tdict_pool *pool;
    tdict_env *loaded;
    OK(tdict_env_load(CARTPOLE_PATH, &loaded));
    ck_assert(loaded->observation[0].highs[X] == 4.8);
    OK(tdict_env_pool_new(loaded, STEPS, NULL, 40, &data, &pool));
    OK(tdict_pool_run(pool, TDICT_ENV_RESET, 40));
    tdict_pool_release(pool);
    tdict_env_release(loaded);
    const cart *start = recorded(data, TDICT_KEY("observation"), TDICT_FLOAT32);
    for (int env = 0; env < STEPS; env++)
        for (int i = 0; i < STATE_SIZE; i++) {
            least[i] = fminf(least[i], start[env][i]);
            most[i] = fmaxf(most[i], start[env][i]);
        }
    for (int i = 0; i < STATE_SIZE; i++) {
        ck_assert_double_eq_tol(least[i], -0.0495, 0.0005);
        ck_assert_double_eq_tol(most[i], 0.0495, 0.0005);
    }
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("cartpole");
    TCase *tests = add_case(suite, "cartpole");
    tcase_add_test(tests, every_step_and_termination_is_as_in_gymnasium);
    tcase_add_test(tests, a_reset_spreads_each_value_over_the_range_that_gymnasium_uses);
    return suite;
}
