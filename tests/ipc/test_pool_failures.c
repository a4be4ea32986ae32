/* Workers that fail, die or hang, and waits that end early. */
#include "support/pool.h"

#include <pthread.h>
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

/* In a pool of three over eight rows, which gives worker 1 rows 2 to 4. */
#define IN_WORKER_1 .worker = 1, .first_row = 2, .rows = 3
#define ALIVE .alive = true, .exit_code = -1
#define KILLED_BY(number) .exit_code = -1, .signal = (number)

static const struct outcome {
    mishap mishap;
    tdict_failure_info failure;
} outcomes[] = {
    {EXPLAINS, {IN_WORKER_1, ALIVE, .status = TDICT_E_WORKER, .text = "no level 41"}},
    {MISSES_A_KEY, {IN_WORKER_1, ALIVE, .status = TDICT_E_KEY, .text = "absent"}},
    {RETURNS_A_BARE_STATUS,
     {IN_WORKER_1, ALIVE, .status = TDICT_E_NO_SPACE, .text = "returned TDICT_E_NO_SPACE"}},
    {EXITS_WITH_0, {IN_WORKER_1, .exit_code = 0, .text = "exited with code 0"}},
    {EXITS_WITH_7, {IN_WORKER_1, .exit_code = 7, .text = "exited with code 7"}},
    {ABORTS, {IN_WORKER_1, KILLED_BY(SIGABRT), .text = "signal 6"}},
    {IS_KILLED, {IN_WORKER_1, KILLED_BY(SIGKILL), .text = "signal 9"}},
};

START_TEST(a_failure_is_reported_once_while_the_others_go_on)
{
    const tdict_failure_info *expected = &outcomes[_i].failure;
    AUTO tdict *td = new_shared_rows(8);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 3, ONE_DICT(td)));
    scripts[0].hold = STUCK;
    scripts[1].mishap = outcomes[_i].mishap;
    OK(tdict_pool_send(pool, TDICT_ALL_WORKERS, 10));
    if (!expected->alive)
        await_death(pool, 1);
    FAILS(tdict_pool_wait(pool, PATIENCE), TDICT_E_WORKER, expected->text);
    ck_assert(strstr(tdict_last_error(), "worker 1") && strstr(tdict_last_error(), "rows 2 to 4"));
    assert_failure(pool, *expected);

    scripts[0].hold = NOT_HELD;
    OK(tdict_pool_wait(pool, PATIENCE));
    ASSERT_VALUES(td, VALUE, 10, 11, 2, 3, 4, 15, 16, 17);
    scripts[1].mishap = NO_MISHAP;
    if (!expected->alive) {
        FAILS(tdict_pool_send(pool, 1, 100), TDICT_E_WORKER, expected->text);
        FAILS(tdict_pool_run(pool, 100, PATIENCE), TDICT_E_WORKER, expected->text);
        OK(tdict_pool_restart(pool, 1, PATIENCE));
    }
    OK(tdict_pool_send(pool, 1, 10));
    ck_assert_int_eq(receive_one(pool), 1);
    assert_counts_from(td, 10);
}
END_TEST

static void *kill_worker_1_when_the_owner_sleeps(void *unused)
{
    while (!scripts[1].begun || state_of(getpid()) != 'S')
        nap();
    kill(scripts[1].pid, SIGKILL);
    return unused;
}

START_TEST(a_death_ends_a_wait_that_has_no_timeout)
{
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, .grace = MOMENT));
    scripts[0].hold = scripts[1].hold = STUCK;
    pthread_t killer;
    ck_assert_int_eq(pthread_create(&killer, NULL, kill_worker_1_when_the_owner_sleeps, NULL), 0);
    FAILS(tdict_pool_run(pool, 0, TDICT_FOREVER), TDICT_E_WORKER, "worker 1 is dead");
    pthread_join(killer, NULL);
}
END_TEST

START_TEST(long_error_text_is_cut_at_8_kib_and_does_not_linger)
{
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 1));
    scripts[0].mishap = EXPLAINS_AT_LENGTH;
    FAILS(tdict_pool_run(pool, 0, PATIENCE), TDICT_E_WORKER, "worker 0 failed: 000");
    ck_assert_uint_eq(strlen(tdict_pool_failure(pool)->text), 8191);
    scripts[0].mishap = RETURNS_A_BARE_STATUS;
    FAILS(tdict_pool_run(pool, 0, PATIENCE), TDICT_E_WORKER, "worker 0 failed");
    ck_assert_str_eq(tdict_pool_failure(pool)->text, "the callback returned TDICT_E_NO_SPACE");
}
END_TEST

START_TEST(each_of_several_failures_gets_its_own_report)
{
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 4));
    scripts[0].mishap = scripts[3].mishap = EXPLAINS;
    scripts[2].mishap = IS_KILLED;
    OK(tdict_pool_send(pool, TDICT_ALL_WORKERS, 0));
    int reports[4] = {0};
    for (int i = 0; i < 3; i++) {
        FAILS(tdict_pool_wait(pool, PATIENCE), TDICT_E_WORKER, "worker");
        reports[tdict_pool_failure(pool)->worker]++;
    }
    ck_assert(reports[0] == 1 && reports[2] == 1 && reports[3] == 1);
    ck_assert_int_eq(receive_one(pool), 1);
}
END_TEST

START_TEST(a_death_between_tasks_spoils_no_rows_and_loses_no_answer)
{
    AUTO tdict *td = new_shared_rows(2);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, ONE_DICT(td)));
    OK(tdict_pool_send(pool, 1, 10));
    AWAIT(scripts[1].finished && state_of(scripts[1].pid) == 'S');
    kill_worker(pool, 1);
    FAILS(tdict_pool_receive(pool, 1, PATIENCE, &(int){0}), TDICT_E_WORKER, "worker 1 is dead:");
    ASSERT_FAILURE(pool, .worker = 1, KILLED_BY(SIGKILL), .text = "signal 9");
    ck_assert_int_eq(receive_one(pool), 1);
    ASSERT_VALUES(td, VALUE, 0, 11);
}
END_TEST

/* The owner could know, and so has no reason to call any rows undefined or to start the others. */
START_TEST(a_step_starts_nothing_if_a_worker_died_beforehand)
{
    AUTO tdict *td = new_shared_rows(2);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, ONE_DICT(td)));
    kill_worker(pool, 1);
    FAILS(tdict_pool_run(pool, 100, PATIENCE), TDICT_E_WORKER, "worker 1 is dead");
    ASSERT_FAILURE(pool, .worker = 1, KILLED_BY(SIGKILL), .text = "signal 9");
    ck_assert(tdict_pool_failure(pool)->nothing_started);
    OK(tdict_pool_restart(pool, 1, PATIENCE));
    OK(tdict_pool_run(pool, 10, PATIENCE));
    assert_counts_from(td, 10);
}
END_TEST

START_TEST(restart_kills_a_stuck_or_stopped_worker_and_drops_its_task)
{
    AUTO tdict *td = new_shared_rows(2);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, ONE_DICT(td)));
    pid_t old = tdict_pool_pid(pool, 0);
    scripts[0].hold = STUCK;
    OK(tdict_pool_send(pool, TDICT_ALL_WORKERS, 10));
    AWAIT(scripts[0].begun);
    if (_i)
        stop_process(old);
    OK(tdict_pool_restart(pool, 0, PATIENCE));
    ck_assert_int_eq(state_of(old), 0);
    ck_assert_int_eq(tdict_pool_pid(pool, 0), scripts[0].pid);
    ck_assert(scripts[0].inits == 2 && scripts[1].inits == 1);
    scripts[0].hold = NOT_HELD;
    ck_assert_int_eq(receive_one(pool), 1);
    OK(tdict_pool_run(pool, 100, PATIENCE));
    ASSERT_VALUES(td, VALUE, 100, 111);
    ck_assert_ptr_null(tdict_pool_failure(pool));
}
END_TEST

START_TEST(a_failed_init_fails_the_start_and_ends_the_other_workers)
{
    tdict_pool *pool;
    scripts[1].init_mishap = EXPLAINS;
    FAILS(tdict_pool_new(SCRIPTED(.workers = 3, .grace = PATIENCE), PATIENCE, &pool),
          TDICT_E_WORKER, "worker 1 could not start: no level 41");
    ck_assert_ptr_null(pool);
    for (int worker = 0; worker < 3; worker++) {
        ck_assert_int_eq(state_of(scripts[worker].pid), 0);
        ck_assert_int_eq(scripts[worker].exits, worker != 1);
    }
    assert_no_children();
}
END_TEST

START_TEST(an_init_that_dies_or_hangs_fails_the_start)
{
    tdict_pool *pool;
    scripts[1].init_mishap = IS_KILLED;
    FAILS(tdict_pool_new(SCRIPTED(.workers = 2), PATIENCE, &pool), TDICT_E_WORKER,
          "worker 1 is dead");
    scripts[0].hold = STUCK_IN_INIT;
    FAILS(tdict_pool_new(SCRIPTED(.workers = 1, .grace = MOMENT), MOMENT, &pool), TDICT_E_TIMEOUT,
          "worker 0");
    assert_no_children();
}
END_TEST

START_TEST(a_restart_whose_init_fails_can_be_repeated)
{
    AUTO tdict *td = new_shared_rows(2);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, ONE_DICT(td)));
    scripts[1].init_mishap = MISSES_A_KEY;
    FAILS(tdict_pool_restart(pool, 1, PATIENCE), TDICT_E_WORKER, "worker 1 could not start");
    const tdict_failure_info *failure = tdict_pool_failure(pool);
    ck_assert(!failure->alive && failure->status == TDICT_E_KEY && failure->rows == 0);
    ck_assert_int_eq(tdict_pool_pid(pool, 1), 0);
    scripts[1].init_mishap = NO_MISHAP;
    OK(tdict_pool_restart(pool, 1, PATIENCE));
    OK(tdict_pool_run(pool, 10, PATIENCE));
    assert_counts_from(td, 10);
}
END_TEST

START_TEST(a_restart_that_timed_out_in_init_is_finished_by_a_wait)
{
    AUTO tdict *td = new_shared_rows(2);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 1, ONE_DICT(td)));
    scripts[0].hold = STUCK_IN_INIT;
    do
        FAILS(tdict_pool_restart(pool, 0, MOMENT), TDICT_E_TIMEOUT, "worker 0");
    while (!tdict_pool_pid(pool, 0));
    scripts[0].hold = NOT_HELD;
    OK(tdict_pool_wait(pool, PATIENCE));
    OK(tdict_pool_run(pool, 10, PATIENCE));
    assert_counts_from(td, 10);
}
END_TEST

static const double short_timeouts[] = {0, -1, MOMENT};

START_TEST(a_timeout_names_the_late_worker_and_loses_nothing)
{
    double timeout = short_timeouts[_i];
    AUTO tdict *td = new_shared_rows(3);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 3, ONE_DICT(td)));
    stop_process(tdict_pool_pid(pool, 2));
    OK(tdict_pool_send(pool, 2, 10));
    FAILS(tdict_pool_wait(pool, timeout), TDICT_E_TIMEOUT, "waiting for worker 2");
    FAILS(tdict_pool_receive(pool, 1, timeout, &(int){0}), TDICT_E_TIMEOUT, "waiting for worker 2");
    ck_assert_int_eq(kill(scripts[2].pid, SIGCONT), 0);
    AWAIT(tdict_pool_wait(pool, timeout) == TDICT_OK);
    ASSERT_VALUES(td, VALUE, 0, 1, 12);
    ck_assert_ptr_null(tdict_pool_failure(pool));
}
END_TEST

static atomic_int alarms;

static void count_alarm(int number)
{
    (void)number;
    alarms++;
}

static void set_alarms_every(int microseconds)
{
    struct timeval period = {0, microseconds};
    ck_assert_int_eq(sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_alarm}, NULL), 0);
    ck_assert_int_eq(setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL), 0);
}

static bool is_nonzero(void *counter)
{
    return *(atomic_int *)counter;
}

static void *count_when_the_owner_sleeps(void *counter)
{
    while (!scripts[0].begun || state_of(getpid()) != 'S')
        nap();
    ++*(atomic_int *)counter;
    return NULL;
}

START_TEST(a_handler_or_another_thread_interrupts_a_wait)
{
    AUTO tdict *td = new_shared_rows(2);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, ONE_DICT(td)));
    scripts[0].hold = STUCK;
    tdict_set_interrupt_check(is_nonzero, &alarms);
    pthread_t other;
    if (_i)
        ck_assert_int_eq(pthread_create(&other, NULL, count_when_the_owner_sleeps, &alarms), 0);
    else
        set_alarms_every(5000);
    tdict_status status = tdict_pool_run(pool, 10, TDICT_FOREVER);
    set_alarms_every(0);
    FAILS(status, TDICT_E_INTERRUPTED, "waiting for worker 0");
    if (_i)
        pthread_join(other, NULL);
    tdict_set_interrupt_check(NULL, NULL);
    scripts[0].hold = NOT_HELD;
    OK(tdict_pool_wait(pool, PATIENCE));
    assert_counts_from(td, 10);
}
END_TEST

START_TEST(an_interruption_ends_a_start_but_not_a_close)
{
    tdict_pool *pool = new_pool(SCRIPTED(.workers = 1, .grace = PATIENCE));
    alarms = 1;
    tdict_set_interrupt_check(is_nonzero, &alarms);
    tdict_pool_release(pool);
    ck_assert_int_eq(scripts[0].exits, 1);
    scripts[0].hold = STUCK_IN_INIT;
    FAILS(tdict_pool_new(SCRIPTED(.workers = 1, .grace = MOMENT), TDICT_FOREVER, &pool),
          TDICT_E_INTERRUPTED, "worker 0");
    assert_no_children();
}
END_TEST

START_TEST(a_signal_every_millisecond_disturbs_nothing)
{
    AUTO tdict *td = new_shared_rows(6);
    AUTO tdict *out = new_counted_rows(6);
    int rounds = 0;
    set_alarms_every(1000);
    while (rounds < 3 || alarms < 100) {
        tdict_pool *pool;
        MUST(tdict_pool_new(SCRIPTED(.workers = 3, ONE_DICT(td)), PATIENCE, &pool));
        scripts[0].hold = STUCK;
        REQUIRE(tdict_pool_run(pool, 1, MOMENT) == TDICT_E_TIMEOUT, "%s", tdict_last_error());
        scripts[0].hold = NOT_HELD;
        MUST(tdict_pool_run(pool, 1, PATIENCE));
        MUST(tdict_pool_restart(pool, 1, PATIENCE));
        MUST(tdict_pool_map(pool, td, out, NULL, PATIENCE));
        tdict_pool_release(pool);
        assert_no_children();
        rounds++;
    }
    set_alarms_every(0);
    assert_counts_from(out, 2 * rounds);
}
END_TEST

START_TEST(closing_cancels_tasks_and_lets_workers_end_by_themselves)
{
    tdict_pool *pool = new_pool(SCRIPTED(.workers = 1, .grace = TDICT_FOREVER));
    scripts[0].hold = HELD_UNTIL_CANCELLED;
    OK(tdict_pool_send(pool, 0, 0));
    AWAIT(scripts[0].begun);
    tdict_pool_release(pool);
    ck_assert(scripts[0].cancelled == 1 && scripts[0].exits == 1);
}
END_TEST

START_TEST(closing_kills_workers_that_outstay_their_grace)
{
    tdict_pool *pool = new_pool(SCRIPTED(.workers = 4, .grace = MOMENT));
    scripts[0].hold = STUCK;
    scripts[1].hold = STUCK_IN_EXIT;
    OK(tdict_pool_send(pool, 0, 0));
    AWAIT(scripts[0].begun);
    stop_process(scripts[2].pid);
    kill_worker(pool, 3);
    if (_i)
        stop_process(scripts[0].parent);
    tdict_pool_release(pool);
    for (int worker = 0; worker < 4; worker++) {
        ck_assert(has_ended(scripts[worker].pid));
        ck_assert_int_eq(scripts[worker].exits, 0);
    }
    assert_no_children();
}
END_TEST

START_TEST(workers_die_with_their_fork_server_and_can_be_restarted)
{
    AUTO tdict *td = new_shared_rows(8);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 3, ONE_DICT(td)));
    scripts[1].hold = STUCK;
    OK(tdict_pool_send(pool, 1, 100));
    AWAIT(scripts[1].begun);
    ck_assert_int_eq(kill(scripts[0].parent, SIGKILL), 0);
    int reports[3] = {0};
    for (int i = 0; i < 3; i++) {
        AWAIT(tdict_pool_wait(pool, PATIENCE) == TDICT_E_WORKER);
        int worker = tdict_pool_failure(pool)->worker;
        reports[worker]++;
        ASSERT_FAILURE(pool, .worker = worker, .exit_code = -1, .first_row = worker == 1 ? 2 : 0,
                       .rows = worker == 1 ? 3 : 0, .text = "fork server is gone");
    }
    ck_assert(reports[0] == 1 && reports[1] == 1 && reports[2] == 1);
    scripts[1].hold = NOT_HELD;
    for (int worker = 0; worker < 3; worker++)
        OK(tdict_pool_restart(pool, worker, PATIENCE));
    OK(tdict_pool_run(pool, 10, PATIENCE));
    assert_counts_from(td, 10);
    close_pool(&pool);
    assert_no_children();
}
END_TEST

START_TEST(a_stopped_fork_server_delays_only_restarts)
{
    AUTO tdict *td = new_shared_rows(8);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 3, ONE_DICT(td)));
    pid_t fork_server = scripts[0].parent;
    stop_process(fork_server);
    OK(tdict_pool_run(pool, 10, PATIENCE));
    scripts[1].mishap = IS_KILLED;
    FAILS(tdict_pool_run(pool, 0, PATIENCE), TDICT_E_WORKER, "worker 1 is dead");
    ASSERT_FAILURE(pool, IN_WORKER_1, .exit_code = -1, .text = "not answering");
    ck_assert(!tdict_pool_failure(pool)->nothing_started);
    FAILS(tdict_pool_restart(pool, 1, MOMENT), TDICT_E_TIMEOUT, "worker 1 to end");
    ck_assert_int_eq(kill(fork_server, SIGCONT), 0);
    scripts[1].mishap = NO_MISHAP;
    OK(tdict_pool_restart(pool, 1, PATIENCE));
    OK(tdict_pool_run(pool, 10, PATIENCE));
    assert_counts_from(td, 20);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("pool failures");
    TCase *tests = add_pool_case(suite, "pool failures");
    tcase_add_loop_test(tests, a_failure_is_reported_once_while_the_others_go_on, 0,
                        COUNT(outcomes));
    tcase_add_test(tests, a_death_ends_a_wait_that_has_no_timeout);
    tcase_add_test(tests, long_error_text_is_cut_at_8_kib_and_does_not_linger);
    tcase_add_test(tests, each_of_several_failures_gets_its_own_report);
    tcase_add_test(tests, a_death_between_tasks_spoils_no_rows_and_loses_no_answer);
    tcase_add_test(tests, a_step_starts_nothing_if_a_worker_died_beforehand);
    tcase_add_loop_test(tests, restart_kills_a_stuck_or_stopped_worker_and_drops_its_task, 0, 2);
    tcase_add_test(tests, a_failed_init_fails_the_start_and_ends_the_other_workers);
    tcase_add_test(tests, an_init_that_dies_or_hangs_fails_the_start);
    tcase_add_test(tests, a_restart_whose_init_fails_can_be_repeated);
    tcase_add_test(tests, a_restart_that_timed_out_in_init_is_finished_by_a_wait);
    tcase_add_loop_test(tests, a_timeout_names_the_late_worker_and_loses_nothing, 0,
                        COUNT(short_timeouts));
    tcase_add_loop_test(tests, a_handler_or_another_thread_interrupts_a_wait, 0, 2);
    tcase_add_test(tests, an_interruption_ends_a_start_but_not_a_close);
    tcase_add_test(tests, a_signal_every_millisecond_disturbs_nothing);
    tcase_add_test(tests, closing_cancels_tasks_and_lets_workers_end_by_themselves);
    tcase_add_loop_test(tests, closing_kills_workers_that_outstay_their_grace, 0, 2);
    tcase_add_test(tests, workers_die_with_their_fork_server_and_can_be_restarted);
    tcase_add_test(tests, a_stopped_fork_server_delays_only_restarts);
    return suite;
}
