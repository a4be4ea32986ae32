/* Simulators in a pool, from C. The Python tests compare them with Gymnasium step for step. */
#include "support/pool.h"

#include <math.h>
#include <signal.h>

enum { ENVS = 5, STAY = 0, FINISH = 1, CRASH = 2, FAIL = 3 };

/* It observes its episode's seed and length. */
static const char *reset(tdict_env_block *block, int64_t begin, int64_t end)
{
    uint64_t(*seen)[2] = block->observation[0];
    for (int64_t row = begin; row < end; row++) {
        seen[row][0] = block->seed[row];
        seen[row][1] = ((uint64_t *)block->state)[row] = 0;
    }
    return NULL;
}

static const char *step(tdict_env_block *block, int64_t begin, int64_t end)
{
    uint64_t(*seen)[2] = block->observation[0];
    const int64_t *action = block->action[0];
    for (int64_t row = begin; row < end; row++) {
        if (action[row] == CRASH)
            raise(SIGKILL);
        if (action[row] == FAIL)
            return block->config;
        seen[row][1] = ++((uint64_t *)block->state)[row];
        block->reward[row] = (double)(block->first + row);
        block->terminated[row] = action[row] == FINISH;
        ((float *)block->info[0])[row] += 7;
    }
    return NULL;
}

static const tdict_env counter = {
    .version = TDICT_ENV_VERSION,
    .observation = {{.dtype = TDICT_UINT64, .shape = {2}}},
    .action = {{.dtype = TDICT_INT64, .discrete = true, .high = FAIL}},
    .info = {{.name = "bonus", .dtype = TDICT_FLOAT32}},
    .max_episode_steps = 3,
    .state_size = sizeof(uint64_t),
    .reset = reset,
    .step = step,
};

#define OPTS(...) TDICT_OPTS(tdict_env_pool_opts, __VA_ARGS__)
#define TERMINATED TDICT_KEY("terminated")

static tdict *data;
static tdict_pool *pool;
static uint64_t (*seen)[2];
static int64_t *action;

static void stop(void)
{
    tdict_pool_release(pool);
    tdict_release(data);
    pool = NULL;
    data = NULL;
}

static void start(const tdict_env_pool_opts *opts)
{
    stop();
    OK(tdict_env_pool_new(&counter, ENVS, opts, PATIENCE, &data, &pool));
    seen = tdict_data(data, TDICT_KEY("observation"), TDICT_UINT64);
    action = tdict_data(data, TDICT_KEY("action"), TDICT_INT64);
    OK(tdict_pool_run(pool, TDICT_ENV_RESET, PATIENCE));
}

static tdict_status step_with(int env, int64_t what)
{
    action[env] = what;
    tdict_status status = tdict_pool_run(pool, TDICT_ENV_STEP, PATIENCE);
    action[env] = STAY;
    return status;
}

static void assert_lengths(const char *digits)
{
    for (int env = 0; env < ENVS; env++)
        ck_assert_uint_eq(seen[env][1], digits[env] - '0');
}

START_TEST(the_next_step_resets_an_episode_that_has_ended)
{
    start(OPTS(.workers = 2));
    OK(step_with(3, FINISH));
    ASSERT_VALUES(data, TERMINATED, 0, 0, 0, 1, 0);
    OK(step_with(3, CRASH));
    assert_lengths("22202");
    ASSERT_VALUES(data, TDICT_KEY("reward"), 0, 1, 2, 0, 4);
    ASSERT_VALUES(data, TDICT_KEY("info", "bonus"), 7, 7, 7, 0, 7);
    ASSERT_VALUES(data, TERMINATED, 0, 0, 0, 0, 0);
    OK(step_with(0, STAY));
    ASSERT_VALUES(data, TDICT_KEY("truncated"), 1, 1, 1, 0, 1);
}
END_TEST

START_TEST(the_same_step_keeps_the_final_observation)
{
    start(OPTS(.workers = 2, .autoreset = TDICT_AUTORESET_SAME_STEP));
    uint64_t first_seed = seen[3][0];
    OK(step_with(3, FINISH));
    assert_lengths("11101");
    const uint64_t(*final)[2] = tdict_data(data, TDICT_KEY("final_observation"), TDICT_UINT64);
    ck_assert(final[3][0] == first_seed && final[3][1] == 1 && seen[3][0] != first_seed);
    ASSERT_VALUES(data, TERMINATED, 0, 0, 0, 1, 0);
    ASSERT_VALUES(data, TDICT_KEY("reward"), 0, 1, 2, 3, 4);
    ASSERT_VALUES(data, TDICT_KEY("final_info", "bonus"), 0, 0, 0, 7, 0);
    ASSERT_VALUES(data, TDICT_KEY("info", "bonus"), 7, 7, 7, 0, 7);
}
END_TEST

START_TEST(without_autoreset_the_caller_resets_what_it_selects)
{
    start(OPTS(.workers = 1, .autoreset = TDICT_AUTORESET_DISABLED));
    OK(step_with(3, FINISH));
    FAILS(step_with(0, STAY), TDICT_E_WORKER, "environment 3 has ended and needs a reset");
    bool *selected = tdict_data(data, TDICT_KEY("selected"), TDICT_BOOL);
    selected[1] = true;
    OK(tdict_pool_run(pool, TDICT_ENV_STEP | TDICT_ENV_SELECTED, PATIENCE));
    assert_lengths("12111");
    selected[3] = true;
    OK(tdict_pool_run(pool, TDICT_ENV_RESET | TDICT_ENV_SELECTED, PATIENCE));
    OK(step_with(0, STAY));
    assert_lengths("21212");
}
END_TEST

START_TEST(seeds_do_not_depend_on_the_workers)
{
    uint64_t seeds[2][ENVS];
    for (int run = 0; run < 2; run++) {
        start(OPTS(.workers = run ? 99 : 1, .seed = 10 + run));
        ck_assert_int_eq(tdict_pool_size(pool), run ? ENVS : 1);
        OK(tdict_pool_run(pool, TDICT_ENV_RESET, PATIENCE));
        for (int env = 0; env < ENVS; env++)
            seeds[run][env] = seen[env][0];
    }
    for (int env = 1; env < ENVS; env++)
        ck_assert(seeds[0][env] == seeds[1][env - 1] && seeds[0][env] != seeds[0][env - 1]);
}
END_TEST

START_TEST(after_a_crash_or_a_failure_that_workers_environments_need_a_reset)
{
    start(OPTS(.workers = 2, .config = "100% wrong"));
    FAILS(step_with(3, _i), TDICT_E_WORKER, _i == CRASH ? "killed by signal 9" : "100% wrong");
    OK(tdict_pool_wait(pool, PATIENCE));
    if (_i == CRASH)
        OK(tdict_pool_restart(pool, 1, PATIENCE));
    OK(tdict_pool_send(pool, 1, TDICT_ENV_STEP));
    FAILS(tdict_pool_wait(pool, PATIENCE), TDICT_E_WORKER, "environment 2 needs a reset");
    OK(tdict_pool_send(pool, 1, TDICT_ENV_RESET));
    OK(step_with(0, STAY));
    assert_lengths("22111");
}
END_TEST

START_TEST(the_simulator_never_sees_a_bad_action_or_command)
{
    start(OPTS(.workers = 1));
    FAILS(step_with(4, 4), TDICT_E_WORKER,
          "environment 4 got the action 4, which is not from 0 to 3");
    FAILS(step_with(4, INT64_MIN), TDICT_E_WORKER, "environment 4 got the action -9");
    FAILS(tdict_pool_run(pool, 5, PATIENCE), TDICT_E_WORKER, "5 is not a command");
    FAILS(tdict_pool_map(pool, data, NULL, NULL, PATIENCE), TDICT_E_WORKER, "cannot map");
    OK(step_with(0, STAY));
    assert_lengths("11111");
    OK(tdict_pool_run(pool, TDICT_ENV_CLOSE, PATIENCE));
    FAILS(step_with(0, STAY), TDICT_E_WORKER, "has been closed");
}
END_TEST

#define REFUSED(change, status, words)                                                             \
    do {                                                                                           \
        tdict_env env = counter;                                                                   \
        change;                                                                                    \
        FAILS(tdict_env_pool_new(&env, ENVS, NULL, PATIENCE, &data, &pool), status, words);        \
        ck_assert(!data && !pool);                                                                 \
    } while (0)

START_TEST(a_bad_definition_is_refused)
{
    REFUSED(env.version = 0, TDICT_E_ARG, "its 'version' is 0");
    REFUSED(env.version++, TDICT_E_UNSUPPORTED, "its 'version' is 2");
    REFUSED(env.step = NULL, TDICT_E_ARG, "both 'reset' and 'step'");
    REFUSED(env.max_episode_steps = -1, TDICT_E_ARG, "negative");
    REFUSED(env.action[0].dtype = 0, TDICT_E_ARG, "'action' needs a space");
    REFUSED(env.action[0].dtype = TDICT_INT32, TDICT_E_DTYPE, "action[0]: a discrete space must");
    REFUSED(env.action[0].high = 0, TDICT_E_ARG, "needs its last choice");
    REFUSED(env.action[0].high = 1.5, TDICT_E_ARG, "cannot range from 0 to 1.5");
    REFUSED(env.observation[0].lows = ((double[]){0, NAN}), TDICT_E_ARG, "element 1 cannot");
    REFUSED(env.observation[0].dtype = TDICT_BFLOAT16, TDICT_E_DTYPE, "cannot be bfloat16");
    REFUSED(env.observation[0].shape[1] = -1, TDICT_E_SHAPE, "negative or too large");
    REFUSED(env.observation[1] = env.info[0], TDICT_E_ARG, "observation[0]: it needs a name");
    REFUSED(env.info[1] = env.info[0], TDICT_E_ARG, "info[1]: the name 'bonus' is taken");
    REFUSED(env.info[1].name = "lost", TDICT_E_ARG, "info[1]: it needs a dtype");
    REFUSED(env.state_size = SIZE_MAX, TDICT_E_WORKER, "out of memory");
    FAILS(tdict_env_pool_new(&counter, 0, NULL, 1, &data, &pool), TDICT_E_ARG, "0 environments");
    FAILS(tdict_env_pool_new(&counter, 1, OPTS(.autoreset = 3), 1, &data, &pool), TDICT_E_ARG,
          "not a tdict_autoreset");
    FAILS(tdict_env_pool_new(&counter, 1, OPTS(.workers = -1), 1, &data, &pool), TDICT_E_ARG,
          "-1 workers");
    tdict_env *loaded;
    FAILS(tdict_env_load("nowhere.so", &loaded), TDICT_E_NOT_FOUND, "nowhere.so: cannot open");
    FAILS(tdict_env_load(FAKE_CUDA_PATH, &loaded), TDICT_E_FORMAT, "does not define");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("env");
    TCase *tests = add_case(suite, "env");
    tcase_add_checked_fixture(tests, NULL, stop);
    tcase_add_test(tests, the_next_step_resets_an_episode_that_has_ended);
    tcase_add_test(tests, the_same_step_keeps_the_final_observation);
    tcase_add_test(tests, without_autoreset_the_caller_resets_what_it_selects);
    tcase_add_test(tests, seeds_do_not_depend_on_the_workers);
    tcase_add_loop_test(tests, after_a_crash_or_a_failure_that_workers_environments_need_a_reset,
                        CRASH, FAIL + 1);
    tcase_add_test(tests, the_simulator_never_sees_a_bad_action_or_command);
    tcase_add_test(tests, a_bad_definition_is_refused);
    return suite;
}
