/* Workers that are programs of their own. Each test runs with this program started anew in that
 * role, and with a child that is only forked. */
#include "support/pool.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BY_EXEC, BY_FORK, WAYS_TO_START };

#define SERVE_OPTS TDICT_OPTS(tdict_serve_opts, SCRIPTED_HOOKS)

/* Of the greatest length, and unlike that of any other test that is running. */
static char name[65];

static void choose_name(void)
{
    snprintf(name, sizeof name, "test-%08d-%050lld", getpid(), (long long)(seconds_now() * 1e6));
}

/* Programs exit with what tdict_pool_serve() gave them. */
static pid_t start_program(int way, int worker)
{
    char number[16];
    snprintf(number, sizeof number, "%d", worker);
    pid_t child = fork();
    REQUIRE(child >= 0, "cannot fork");
    if (child)
        return child;
    if (way == BY_FORK)
        _exit(tdict_pool_serve(name, worker, SERVE_OPTS, PATIENCE));
    setenv("TDICT_TEST_POOL", name, 1);
    setenv("TDICT_TEST_WORKER", number, 1);
    setenv("TDICT_TEST_SCRIPTS", scratch_path(SCRIPTS_FILE), 1);
    setenv("TMPDIR", scratch_path(""), 1); /* for the directory that its main() makes */
    execl("/proc/self/exe", "test_pool_attach", NULL);
    _exit(127);
}

static void serve_if_started_for_that(void)
{
    const char *pool = getenv("TDICT_TEST_POOL"), *worker = getenv("TDICT_TEST_WORKER");
    const char *path = getenv("TDICT_TEST_SCRIPTS");
    if (!pool || !worker || !path)
        return;
    if (!map_scripts(path))
        exit(126);
    exit(tdict_pool_serve(pool, (int)strtol(worker, NULL, 10), SERVE_OPTS, PATIENCE));
}

static void assert_program_gives(pid_t program, tdict_status expected)
{
    int status = 0;
    ck_assert_int_eq(waitpid(program, &status, 0), program);
    ck_assert_msg(WIFEXITED(status) && WEXITSTATUS(status) == (int)expected,
                  "the program ended with status 0x%x", (unsigned)status);
}

/* Worker 0 is forked, and the place of worker 1 is open. */
static tdict_pool *new_mixed_pool(tdict *td, double grace)
{
    return new_pool(
        SCRIPTED(.workers = 2, .attached = 1, .name = name, ONE_DICT(td), .grace = grace));
}

static pid_t attach_program(tdict_pool *pool, int way)
{
    pid_t program = start_program(way, 1);
    OK(tdict_pool_run(pool, 0, PATIENCE));
    ck_assert_int_eq(tdict_pool_pid(pool, 1), program);
    return program;
}

START_TEST(programs_that_start_before_or_after_the_pool_work_like_forked_workers)
{
    AUTO tdict *td = new_shared_rows(8);
    pid_t early = start_program(_i, 2);
    AWAIT(state_of(early) == 'S');
    tdict_pool *pool = new_pool(SCRIPTED(.workers = 3, .attached = 2, .name = name, ONE_DICT(td),
                                         .seed = 5, .grace = PATIENCE));
    pid_t late = start_program(_i, 1);
    for (int step = 0; step < 100; step++)
        MUST(tdict_pool_run(pool, 1, PATIENCE));
    assert_counts_from(td, 100);
    ck_assert(tdict_pool_pid(pool, 1) == late && tdict_pool_pid(pool, 2) == early);
    tdict_pool_release(pool);
    ck_assert(scripts[1].inits == 1 && scripts[1].exits == 1 && scripts[2].exits == 1);
    assert_program_gives(early, TDICT_OK);
    assert_program_gives(late, TDICT_OK);

    tdict_task attached = scripts[2].seen;
    AUTO_POOL tdict_pool *all_forked = new_pool(SCRIPTED(.workers = 3, .seed = 5));
    ck_assert_uint_eq(attached.seed, scripts[2].seen.seed);
    ck_assert(attached.workers == 3 && attached.first_row == 5 && attached.rows == 3);
}
END_TEST

START_TEST(a_task_is_kept_until_its_worker_attaches)
{
    AUTO tdict *td = new_shared_rows(2);
    AUTO_POOL tdict_pool *pool =
        new_pool(POOL_OPTS(.workers = 1, .attached = 1, .name = name, ONE_DICT(td)));
    assert_no_children();
    FAILS(tdict_pool_run(pool, 10, MOMENT), TDICT_E_TIMEOUT, "worker 0 to attach");
    ck_assert_int_eq(tdict_pool_pid(pool, 0), 0);
    pid_t program = start_program(_i, 0);
    ck_assert_int_eq(receive_one(pool), 0);
    assert_counts_from(td, 10);
    close_pool(&pool);
    assert_program_gives(program, TDICT_OK);
}
END_TEST

START_TEST(a_program_gets_every_dict_even_a_read_only_file)
{
    tdict *dicts[TDICT_MAX_POOL_DICTS];
    for (int i = 1; i < TDICT_MAX_POOL_DICTS; i++)
        dicts[i] = new_shared_rows(4);
    OK(save_as(dicts[1], scratch_path("rows"), TDICT_FORMAT_NATIVE));
    dicts[0] = open_as(scratch_path("rows"), TDICT_READ_ONLY);
    tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, .attached = 1, .name = name, .dicts = dicts,
                                         .dict_count = TDICT_MAX_POOL_DICTS));
    pid_t program = start_program(_i, 1);
    OK(tdict_pool_run(pool, 10, PATIENCE));
    tdict_pool_release(pool);
    assert_program_gives(program, TDICT_OK);
    for (int i = 0; i < TDICT_MAX_POOL_DICTS; i++) {
        assert_counts_from(dicts[i], i ? 10 : 0);
        tdict_release(dicts[i]);
    }
}
END_TEST

START_TEST(a_map_waits_for_a_program_and_passes_it_any_dict)
{
    AUTO tdict *own = new_shared_rows(9);
    AUTO tdict *shared = new_shared_rows(9);
    AUTO tdict *heap = new_counted_rows(9);
    const tdict_map_opts *opts = TDICT_OPTS(tdict_map_opts, .command = 10, .chunk_rows = 2);
    tdict_pool *pool =
        new_pool(POOL_OPTS(.workers = 1, .attached = 1, .name = name, ONE_DICT(own)));
    FAILS(tdict_pool_map(pool, own, shared, opts, MOMENT), TDICT_E_TIMEOUT, "worker 0 to attach");
    pid_t program = start_program(_i, 0);
    OK(tdict_pool_map(pool, own, shared, opts, PATIENCE));
    OK(tdict_pool_map(pool, shared, heap, opts, PATIENCE));
    OK(tdict_pool_map(pool, heap, own, opts, PATIENCE));
    assert_counts_from(own, 30);
    ck_assert_int_eq(scripts[0].finished, 3 * 5);
    tdict_pool_release(pool);
    assert_program_gives(program, TDICT_OK);
}
END_TEST

START_TEST(restart_sends_a_program_away_and_lets_the_next_one_in)
{
    AUTO tdict *td = new_shared_rows(2);
    tdict_pool *pool = new_mixed_pool(td, PATIENCE);
    pid_t first = attach_program(pool, _i), second = start_program(_i, 1);
    uint64_t seed = scripts[1].seen.seed;
    scripts[1].hold = STUCK;
    OK(tdict_pool_send(pool, 1, 100));
    AWAIT(scripts[1].begun == 2);
    /* While it could still write, its place is not given away. */
    FAILS(tdict_pool_restart(pool, 1, MOMENT), TDICT_E_TIMEOUT, "worker 1 to end");
    ck_assert_int_eq(scripts[1].inits, 1);
    scripts[1].hold = NOT_HELD;
    OK(tdict_pool_restart(pool, 1, PATIENCE));
    assert_program_gives(first, TDICT_OK);
    ck_assert(scripts[1].cancelled == 1 && scripts[1].exits == 1);

    OK(tdict_pool_run(pool, 10, PATIENCE));
    assert_counts_from(td, 10);
    ck_assert(tdict_pool_pid(pool, 1) == second && scripts[1].seen.seed != seed);
    tdict_pool_release(pool);
    assert_program_gives(second, TDICT_OK);
}
END_TEST

static void assert_next_program_works(tdict_pool **pool, const tdict *td, int way)
{
    scripts[1].mishap = scripts[1].init_mishap = NO_MISHAP;
    OK(tdict_pool_restart(*pool, 1, PATIENCE));
    pid_t program = attach_program(*pool, way);
    OK(tdict_pool_run(*pool, 10, PATIENCE));
    assert_counts_from(td, 10);
    close_pool(pool);
    assert_program_gives(program, TDICT_OK);
}

START_TEST(a_programs_error_and_its_death_reach_the_owner)
{
    AUTO tdict *td = new_shared_rows(5);
    tdict_pool *pool = new_mixed_pool(td, PATIENCE);
    pid_t program = attach_program(pool, _i);
    scripts[1].mishap = EXPLAINS;
    FAILS(tdict_pool_run(pool, 0, PATIENCE), TDICT_E_WORKER, "rows 2 to 4 undefined: no level 41");
    scripts[1].mishap = IS_KILLED;
    FAILS(tdict_pool_run(pool, 0, PATIENCE), TDICT_E_WORKER, "worker 1 is dead");
    ASSERT_FAILURE(pool, .worker = 1, .exit_code = -1, .first_row = 2, .rows = 3,
                   .text = "attached program has died");
    ck_assert_int_eq(tdict_pool_pid(pool, 1), 0);
    assert_child_killed(program);
    assert_next_program_works(&pool, td, _i);
}
END_TEST

START_TEST(a_failed_init_reaches_both_sides)
{
    AUTO tdict *td = new_shared_rows(5);
    tdict_pool *pool = new_mixed_pool(td, PATIENCE);
    scripts[1].init_mishap = MISSES_A_KEY;
    pid_t program = start_program(_i, 1);
    FAILS(tdict_pool_run(pool, 0, PATIENCE), TDICT_E_WORKER, "worker 1 could not start");
    ck_assert_int_eq(tdict_pool_failure(pool)->status, TDICT_E_KEY);
    assert_program_gives(program, TDICT_E_KEY);
    assert_next_program_works(&pool, td, _i);
}
END_TEST

START_TEST(one_that_gave_up_in_the_queue_is_passed_over)
{
    AUTO tdict *td = new_shared_rows(2);
    tdict_pool *pool = new_mixed_pool(td, PATIENCE);
    FAILS(tdict_pool_serve(name, 1, SERVE_OPTS, MOMENT), TDICT_E_TIMEOUT, "its owner to wait");
    pid_t program = attach_program(pool, _i);
    tdict_pool_release(pool);
    assert_program_gives(program, TDICT_OK);
}
END_TEST

START_TEST(closing_does_not_wait_for_a_stopped_program_or_kill_it)
{
    AUTO tdict *td = new_shared_rows(2);
    tdict_pool *pool = new_mixed_pool(td, MOMENT);
    pid_t program = attach_program(pool, _i);
    stop_process(program);
    tdict_pool_release(pool);
    ck_assert_int_eq(kill(program, SIGCONT), 0);
    assert_program_gives(program, TDICT_OK);
}
END_TEST

static __attribute__((noreturn)) void own_a_pool_until_killed(void)
{
    tdict_pool *pool;
    if (tdict_pool_new(SCRIPTED(.workers = 2, .attached = 1, .name = name), PATIENCE, &pool) ||
        tdict_pool_run(pool, 0, TDICT_FOREVER))
        _exit(1);
    for (;;)
        pause();
}

START_TEST(an_idle_or_busy_program_learns_that_the_owner_has_died)
{
    bool busy = _i / WAYS_TO_START;
    scripts[1].hold = busy ? HELD_UNTIL_CANCELLED : NOT_HELD;
    pid_t owner = fork();
    ck_assert_int_ge(owner, 0);
    if (!owner)
        own_a_pool_until_killed();
    pid_t program = start_program(_i % WAYS_TO_START, 1);
    AWAIT(busy ? scripts[1].begun : scripts[1].finished);
    ck_assert_int_eq(kill(owner, SIGKILL), 0);
    assert_child_killed(owner);
    assert_program_gives(program, TDICT_E_STATE);
    ck_assert(scripts[1].cancelled == busy && scripts[1].exits == 1);
    AUTO_POOL tdict_pool *same_name = new_pool(SCRIPTED(.workers = 2, .attached = 1, .name = name));
}
END_TEST

START_TEST(a_name_is_taken_while_its_pool_lasts)
{
    const tdict_pool_opts *opts = SCRIPTED(.workers = 2, .attached = 1, .name = name);
    tdict_pool *pool = new_pool(opts), *second;
    FAILS(tdict_pool_new(opts, PATIENCE, &second), TDICT_E_EXISTS, name);
    /* Even if the two have no place in common. */
    FAILS(tdict_pool_new(SCRIPTED(.workers = 3, .attached = 1, .name = name), PATIENCE, &second),
          TDICT_E_EXISTS, name);
    tdict_pool_release(pool);
    tdict_pool_release(new_pool(opts));
}
END_TEST

static bool always(void *unused)
{
    (void)unused;
    return true;
}

START_TEST(serving_fails_without_a_place_or_with_bad_arguments)
{
    AUTO tdict *td = new_shared_rows(2);
    int descriptors = count_descriptors();
    FAILS(tdict_pool_serve(name, 1, SERVE_OPTS, MOMENT), TDICT_E_TIMEOUT, name);
    ck_assert_int_eq(count_descriptors(), descriptors);
    AUTO_POOL tdict_pool *pool = new_mixed_pool(td, PATIENCE);
    FAILS(tdict_pool_serve(name, 0, SERVE_OPTS, 0), TDICT_E_TIMEOUT, "such a place");
    FAILS(tdict_pool_serve(name, 2, SERVE_OPTS, 0), TDICT_E_TIMEOUT, "such a place");
    FAILS(tdict_pool_serve(name, -1, SERVE_OPTS, 0), TDICT_E_INDEX, "worker -1");
    FAILS(tdict_pool_serve(name, TDICT_MAX_WORKERS, SERVE_OPTS, 0), TDICT_E_INDEX, "worker 1024");
    FAILS(tdict_pool_serve(name, 1, NULL, 0), TDICT_E_ARG, "'run'");
    FAILS(tdict_pool_serve(NULL, 1, SERVE_OPTS, 0), TDICT_E_ARG, "NULL");
    FAILS(tdict_pool_serve("", 1, SERVE_OPTS, 0), TDICT_E_ARG, "1 to 64 bytes");
    tdict_set_interrupt_check(always, NULL);
    FAILS(tdict_pool_serve(name, 1, SERVE_OPTS, TDICT_FOREVER), TDICT_E_INTERRUPTED, name);
}
END_TEST

Suite *test_suite(void)
{
    serve_if_started_for_that();
    Suite *suite = suite_create("pool attach");
    TCase *tests = add_pool_case(suite, "pool attach");
    tcase_add_checked_fixture(tests, choose_name, NULL);
    tcase_add_loop_test(tests,
                        programs_that_start_before_or_after_the_pool_work_like_forked_workers, 0,
                        WAYS_TO_START);
    tcase_add_loop_test(tests, a_task_is_kept_until_its_worker_attaches, 0, WAYS_TO_START);
    tcase_add_loop_test(tests, a_program_gets_every_dict_even_a_read_only_file, 0, WAYS_TO_START);
    tcase_add_loop_test(tests, a_map_waits_for_a_program_and_passes_it_any_dict, 0, WAYS_TO_START);
    tcase_add_loop_test(tests, restart_sends_a_program_away_and_lets_the_next_one_in, 0,
                        WAYS_TO_START);
    tcase_add_loop_test(tests, a_programs_error_and_its_death_reach_the_owner, 0, WAYS_TO_START);
    tcase_add_loop_test(tests, a_failed_init_reaches_both_sides, 0, WAYS_TO_START);
    tcase_add_loop_test(tests, one_that_gave_up_in_the_queue_is_passed_over, 0, WAYS_TO_START);
    tcase_add_loop_test(tests, closing_does_not_wait_for_a_stopped_program_or_kill_it, 0,
                        WAYS_TO_START);
    tcase_add_loop_test(tests, an_idle_or_busy_program_learns_that_the_owner_has_died, 0,
                        2 * WAYS_TO_START);
    tcase_add_test(tests, a_name_is_taken_while_its_pool_lasts);
    tcase_add_test(tests, serving_fails_without_a_place_or_with_bad_arguments);
    return suite;
}
