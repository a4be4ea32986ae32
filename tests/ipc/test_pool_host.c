/* A pool and the process that it is in: that one's death, signals, children, threads and stdio. */
#include "support/pool.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WORKERS = 2 };

static pid_t checked_fork(void)
{
    pid_t child = fork();
    REQUIRE(child >= 0, "cannot fork");
    return child;
}

static __attribute__((noreturn)) void stay_until_killed(void)
{
    for (;;)
        pause();
}

static void kill_child(pid_t child)
{
    ck_assert_int_eq(kill(child, SIGKILL), 0);
    assert_child_killed(child);
}

enum { NOBODY, THE_OWNER, THE_WORKERS, THE_FORK_SERVER };

static const struct bereavement {
    hold hold;
    int stopped;
    bool ends_gracefully;
} bereavements[] = {
    {NOT_HELD, NOBODY, true},        {HELD_UNTIL_CANCELLED, NOBODY, true},
    {STUCK, NOBODY, false},          {STUCK_IN_INIT, NOBODY, false},
    {STUCK_IN_EXIT, NOBODY, false},  {NOT_HELD, THE_OWNER, true},
    {NOT_HELD, THE_WORKERS, false},  {NOT_HELD, THE_FORK_SERVER, true},
    {STUCK, THE_FORK_SERVER, false},
};

/* It also forks a child that outlives it, which must not pass for the owner. */
static __attribute__((noreturn)) void own_a_pool(double grace, atomic_int *heir)
{
    tdict_pool *pool;
    if (tdict_pool_new(SCRIPTED(.workers = WORKERS, .grace = grace), TDICT_FOREVER, &pool) ||
        tdict_pool_send(pool, TDICT_ALL_WORKERS, 0))
        _exit(1);
    pid_t child = fork();
    if (child)
        *heir = child;
    stay_until_killed();
}

START_TEST(workers_and_fork_server_end_when_the_owner_is_killed)
{
    const struct bereavement *loss = &bereavements[_i];
    atomic_int *heir = shared_zeros(sizeof *heir);
    scripts[0].hold = scripts[1].hold = loss->hold;
    pid_t owner = checked_fork();
    if (!owner)
        own_a_pool(loss->ends_gracefully ? TDICT_FOREVER : MOMENT, heir);
    for (int worker = 0; worker < WORKERS; worker++) {
        AWAIT(loss->hold == STUCK_IN_INIT ? scripts[worker].inits : scripts[worker].begun && *heir);
        if (loss->stopped == THE_WORKERS)
            stop_process(scripts[worker].pid);
    }
    pid_t fork_server = scripts[0].parent;
    if (loss->stopped == THE_OWNER || loss->stopped == THE_FORK_SERVER)
        stop_process(loss->stopped == THE_OWNER ? owner : fork_server);
    kill_child(owner);
    for (int worker = 0; worker < WORKERS; worker++) {
        AWAIT(has_ended(scripts[worker].pid));
        ck_assert_int_eq(scripts[worker].exits, loss->ends_gracefully);
    }
    AWAIT(has_ended(fork_server));
    if (*heir > 0)
        ck_assert_int_eq(kill(*heir, SIGKILL), 0);
}
END_TEST

static void *start_pool(void *td)
{
    tdict_pool *pool;
    tdict *dict = td;
    (void)tdict_pool_new(SCRIPTED(.workers = WORKERS, ONE_DICT(dict)), PATIENCE, &pool);
    return pool;
}

/* Nothing has failed so far, a step and a restart work, and the cause of a death is known. */
static void assert_in_working_order(tdict_pool *pool, const tdict *td)
{
    OK(tdict_pool_run(pool, 10, PATIENCE));
    ck_assert_ptr_null(tdict_pool_failure(pool));
    kill_worker(pool, 0);
    FAILS(tdict_pool_wait(pool, PATIENCE), TDICT_E_WORKER, "killed by signal 9");
    OK(tdict_pool_restart(pool, 0, PATIENCE));
    OK(tdict_pool_run(pool, 10, PATIENCE));
    assert_counts_from(td, 20);
}

START_TEST(a_pool_outlives_the_thread_that_made_it)
{
    AUTO tdict *td = new_shared_rows(4);
    pthread_t maker;
    void *made = NULL;
    int threads = count_names("/proc/self/task");
    ck_assert(!pthread_create(&maker, NULL, start_pool, td) && !pthread_join(maker, &made));
    AUTO_POOL tdict_pool *pool = made;
    AWAIT(count_names("/proc/self/task") == threads);
    assert_in_working_order(pool, td);
}
END_TEST

static void reap_everything(int number)
{
    (void)number;
    int error = errno;
    while (waitpid(-1, NULL, WNOHANG) > 0)
        continue;
    errno = error;
}

static sighandler_t handler_of(int number)
{
    struct sigaction action;
    return sigaction(number, NULL, &action) ? SIG_ERR : action.sa_handler;
}

static tdict_status check_sigchld(tdict_task *task)
{
    if (handler_of(SIGCHLD) != *(sighandler_t *)task->context)
        return tdict_task_fail(task, "SIGCHLD is not handled as in the host");
    return scripted_init(task);
}

START_TEST(the_host_may_ignore_sigchld_or_reap_everything)
{
    sighandler_t handler = _i ? reap_everything : SIG_IGN;
    signal(SIGCHLD, handler);
    AUTO tdict *td = new_shared_rows(4);
    tdict_pool *pool = new_pool(POOL_OPTS(.workers = WORKERS, ONE_DICT(td), .run = scripted_run,
                                          .init = check_sigchld, .context = &handler));
    assert_in_working_order(pool, td);
    tdict_pool_release(pool);
    assert_no_children();
    ck_assert(signal(SIGCHLD, SIG_DFL) == handler);
}
END_TEST

START_TEST(the_hosts_children_and_signal_handling_are_left_alone)
{
    sighandler_t handlers[SIGSYS];
    for (int number = 1; number < COUNT(handlers); number++)
        handlers[number] = handler_of(number);
    sigset_t mask = {0}, mask_after = {0};
    sigaddset(&mask, SIGUSR2);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    pid_t child = checked_fork();
    if (!child)
        _exit(0);
    AWAIT(state_of(child) == 'Z');

    AUTO tdict *td = new_shared_rows(4);
    tdict_pool *pool = start_pool(td);
    assert_in_working_order(pool, td);
    for (int number = 1; number < COUNT(handlers); number++)
        ck_assert(handler_of(number) == handlers[number]);
    pthread_sigmask(SIG_SETMASK, NULL, &mask_after);
    ck_assert_mem_eq(&mask, &mask_after, sizeof mask);
    tdict_pool_release(pool);
    assert_child_succeeds(child);
}
END_TEST

/* A map sends descriptors to workers, and a restart sends requests to the fork server. */
START_TEST(writing_to_the_dead_raises_no_sigpipe)
{
    signal(SIGPIPE, SIG_DFL);
    AUTO tdict *td = new_shared_rows(4);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 1));
    ck_assert_int_eq(kill(scripts[0].parent, SIGKILL), 0);
    AWAIT(has_ended(scripts[0].pid) && has_ended(scripts[0].parent));
    if (_i)
        FAILS(tdict_pool_map(pool, td, td, NULL, PATIENCE), TDICT_E_WORKER, "worker 0 is dead");
    OK(tdict_pool_restart(pool, 0, PATIENCE));
    OK(tdict_pool_map(pool, td, td, TDICT_OPTS(tdict_map_opts, .command = 10), PATIENCE));
    assert_counts_from(td, 10);
}
END_TEST

static void exit_with_99(int number)
{
    (void)number;
    _exit(99);
}

START_TEST(ctrl_c_leaves_workers_and_fork_server_running)
{
    signal(SIGINT, _i ? exit_with_99 : SIG_DFL);
    AUTO tdict *td = new_shared_rows(4);
    AUTO_POOL tdict_pool *pool = start_pool(td);
    ck_assert(!kill(scripts[0].pid, SIGINT) && !kill(scripts[1].pid, SIGINT));
    ck_assert_int_eq(kill(scripts[0].parent, SIGINT), 0);
    assert_in_working_order(pool, td);
}
END_TEST

START_TEST(sigterm_ends_a_worker_without_the_hosts_handler)
{
    signal(SIGTERM, exit_with_99);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 1));
    ck_assert_int_eq(kill(scripts[0].pid, SIGTERM), 0);
    await_death(pool, 0);
    FAILS(tdict_pool_wait(pool, PATIENCE), TDICT_E_WORKER, "killed by signal 15");
}
END_TEST

static FILE *log_file;

static void log_exit_handler(void)
{
    if (log_file)
        fputs("handler ", log_file);
}

static tdict_status log_task(tdict_task *task)
{
    fputs("task ", log_file);
    return suffer(task, (mishap)task->command);
}

START_TEST(buffered_output_appears_once_and_exit_handlers_do_not_run)
{
    log_file = fopen(scratch_path("log"), "a");
    ck_assert(log_file && !atexit(log_exit_handler));
    fputs("before ", log_file);
    tdict_pool *pool = new_pool(POOL_OPTS(.workers = 1, .run = log_task, .grace = PATIENCE));
    fputs("after", log_file);
    FAILS(tdict_pool_run(pool, EXITS_WITH_7, PATIENCE), TDICT_E_WORKER, "worker 0 is dead");
    OK(tdict_pool_restart(pool, 0, PATIENCE));
    OK(tdict_pool_run(pool, NO_MISHAP, PATIENCE));
    tdict_pool_release(pool);
    fclose(log_file);
    log_file = NULL;
    AUTO_FREE char *text = read_file(scratch_path("log"), NULL);
    ck_assert_str_eq(text, "before task task after");
}
END_TEST

static void *start_and_run_a_pool(void *unused)
{
    AUTO_POOL tdict_pool *pool =
        new_pool(POOL_OPTS(.workers = 1, .run = log_task, .grace = PATIENCE));
    OK(tdict_pool_run(pool, NO_MISHAP, PATIENCE));
    return unused;
}

/* A thread that is blocked in fgets() holds stdin in the same way. */
START_TEST(a_thread_that_waits_for_input_does_not_hold_up_a_pool)
{
    pthread_t thread;
    log_file = fopen(scratch_path("log"), "a");
    ck_assert_ptr_nonnull(log_file);
    fputs("before ", log_file);
    flockfile(stdin);
    ck_assert_int_eq(pthread_create(&thread, NULL, start_and_run_a_pool, NULL), 0);
    pthread_join(thread, NULL);
    funlockfile(stdin);
    fclose(log_file);
    AUTO_FREE char *text = read_file(scratch_path("log"), NULL);
    ck_assert_str_eq(text, "before task ");
}
END_TEST

static tdict_status add_context(tdict_task *task)
{
    task->command = (*(int *)task->context)++;
    return add_command(task);
}

START_TEST(a_restarted_worker_sees_memory_as_it_was_at_the_start)
{
    int amount = 10;
    AUTO tdict *td = new_shared_rows(2);
    AUTO_POOL tdict_pool *pool =
        new_pool(POOL_OPTS(.workers = 2, ONE_DICT(td), .run = add_context, .context = &amount));
    amount = 500;
    OK(tdict_pool_run(pool, 0, PATIENCE));
    OK(tdict_pool_restart(pool, 0, PATIENCE));
    OK(tdict_pool_run(pool, 0, PATIENCE));
    ASSERT_VALUES(td, VALUE, 0 + 10 + 10, 1 + 10 + 11);
}
END_TEST

START_TEST(a_restart_needs_no_name_that_was_removed)
{
    AUTO tdict *rows = new_counted_rows(4);
    OK(save_as(rows, scratch_path("rows"), TDICT_FORMAT_NATIVE));
    AUTO tdict *td = open_as(scratch_path("rows"), TDICT_READ_WRITE);
    AUTO_POOL tdict_pool *pool = start_pool(td);
    ck_assert_int_eq(unlink(scratch_path("rows")), 0);
    assert_in_working_order(pool, td);
}
END_TEST

static bool refuses_everything(tdict_pool *pool, tdict *td)
{
    const tdict_status results[] = {
        tdict_pool_run(pool, 1, 0),     tdict_pool_send(pool, 0, 1),
        tdict_pool_wait(pool, 0),       tdict_pool_receive(pool, 1, 0, &(int){0}),
        tdict_pool_cancel(pool),        tdict_pool_map(pool, td, td, NULL, 0),
        tdict_pool_restart(pool, 0, 0),
    };
    for (int i = 0; i < COUNT(results); i++)
        if (results[i] != TDICT_E_STATE)
            return false;
    return true;
}

START_TEST(a_forked_child_can_only_release_the_handle)
{
    AUTO tdict *td = new_shared_rows(4);
    AUTO_POOL tdict_pool *pool = start_pool(td);
    pid_t child = checked_fork();
    if (!child) {
        bool refused = refuses_everything(pool, td);
        tdict_pool_release(pool);
        _exit(!refused);
    }
    assert_child_succeeds(child);
    assert_in_working_order(pool, td);
}
END_TEST

static tdict_status run_an_inner_pool(tdict_task *task)
{
    tdict_pool *inner;
    tdict_status status = tdict_pool_new(
        POOL_OPTS(.workers = 2, ONE_DICT(task->dicts[0]), .run = add_command), PATIENCE, &inner);
    if (!status)
        status = tdict_pool_run(inner, task->command, PATIENCE);
    tdict_pool_release(inner);
    return status;
}

START_TEST(a_worker_can_have_a_pool_of_its_own)
{
    AUTO tdict *td = new_shared_rows(7);
    AUTO_POOL tdict_pool *pool =
        new_pool(POOL_OPTS(.workers = 2, ONE_DICT(td), .run = run_an_inner_pool));
    assert_in_working_order(pool, td);
}
END_TEST

START_TEST(a_later_pool_does_not_keep_an_earlier_one_open)
{
    tdict_pool *earlier = new_pool(SCRIPTED(.workers = 1, .grace = TDICT_FOREVER));
    pid_t fork_server = scripts[0].parent;
    AUTO tdict *td = new_shared_rows(4);
    AUTO_POOL tdict_pool *later = start_pool(td);
    tdict_pool_release(earlier);
    ck_assert(scripts[0].exits == 1 && state_of(fork_server) == 0);
    assert_in_working_order(later, td);
}
END_TEST

static int count_sockets(void)
{
    int sockets = 0;
    struct stat file;
    for (int fd = 0; fd < DESCRIPTOR_LIMIT; fd++)
        sockets += !fstat(fd, &file) && S_ISSOCK(file.st_mode);
    return sockets;
}

typedef struct forker {
    int hosts_sockets;
    atomic_int forks, faulty_children;
    atomic_bool stop;
} forker;

static void *fork_over_and_over(void *context)
{
    for (forker *self = context; !self->stop; self->forks++) {
        int status = -1;
        pid_t child = fork();
        if (!child)
            _exit(count_sockets() != self->hosts_sockets);
        self->faulty_children += child < 0 || waitpid(child, &status, 0) != child || status;
    }
    return NULL;
}

/* A socket that stayed open there would hide a death. */
START_TEST(children_that_another_thread_forks_meanwhile_get_none_of_the_sockets)
{
    forker other = {.hosts_sockets = count_sockets()};
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, fork_over_and_over, &other), 0);
    AWAIT(other.forks);
    for (int round = 0; round < 10 || other.forks < 100; round++) {
        AUTO tdict *td = new_shared_rows(4);
        AUTO_POOL tdict_pool *pool = start_pool(td);
        assert_in_working_order(pool, td);
    }
    other.stop = true;
    pthread_join(thread, NULL);
    ck_assert_int_eq(other.faulty_children, 0);
}
END_TEST

/* The context is the stages that this process, and those that it was forked from, were told. */
static void note_stage(tdict_fork_stage stage, void *stages)
{
    *(int *)stages = *(int *)stages * 10 + (int)stage;
}

static tdict_status tell_stages(tdict_task *task)
{
    scripts[task->worker].parent = getppid();
    scripts[task->worker].inits = *(int *)task->context;
    return TDICT_OK;
}

START_TEST(the_fork_hook_is_told_of_each_fork_in_the_owner_and_once_in_each_worker)
{
    int stages = 0;
    AUTO_POOL tdict_pool *pool =
        new_pool(POOL_OPTS(.workers = WORKERS, .init = tell_stages, .run = tell_stages,
                           .at_fork = note_stage, .context = &stages));
    ck_assert(stages == 12 && scripts[0].inits == 13 && scripts[1].inits == 13);
    scripts[1].inits = 0;
    OK(tdict_pool_restart(pool, 1, PATIENCE));
    ck_assert(stages == 12 && scripts[1].inits == 13);

    /* Without its fork server, the owner forks again. */
    ck_assert_int_eq(kill(scripts[0].parent, SIGKILL), 0);
    for (int worker = 0; worker < WORKERS; worker++)
        AWAIT(tdict_pool_wait(pool, PATIENCE) == TDICT_E_WORKER);
    for (int worker = 0; worker < WORKERS; worker++)
        OK(tdict_pool_restart(pool, worker, PATIENCE));
    ck_assert(stages == 1212 && scripts[0].inits == 1213 && scripts[1].inits == 1213);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("pool host");
    TCase *tests = add_pool_case(suite, "pool host");
    tcase_add_loop_test(tests, workers_and_fork_server_end_when_the_owner_is_killed, 0,
                        COUNT(bereavements));
    tcase_add_test(tests, a_pool_outlives_the_thread_that_made_it);
    tcase_add_loop_test(tests, the_host_may_ignore_sigchld_or_reap_everything, 0, 2);
    tcase_add_test(tests, the_hosts_children_and_signal_handling_are_left_alone);
    tcase_add_loop_test(tests, writing_to_the_dead_raises_no_sigpipe, 0, 2);
    tcase_add_loop_test(tests, ctrl_c_leaves_workers_and_fork_server_running, 0, 2);
    tcase_add_test(tests, sigterm_ends_a_worker_without_the_hosts_handler);
    tcase_add_test(tests, buffered_output_appears_once_and_exit_handlers_do_not_run);
    tcase_add_test(tests, a_thread_that_waits_for_input_does_not_hold_up_a_pool);
    tcase_add_test(tests, a_restarted_worker_sees_memory_as_it_was_at_the_start);
    tcase_add_test(tests, the_fork_hook_is_told_of_each_fork_in_the_owner_and_once_in_each_worker);
    tcase_add_test(tests, a_restart_needs_no_name_that_was_removed);
    tcase_add_test(tests, a_forked_child_can_only_release_the_handle);
    tcase_add_test(tests, a_worker_can_have_a_pool_of_its_own);
    tcase_add_test(tests, a_later_pool_does_not_keep_an_earlier_one_open);
    tcase_add_test(tests, children_that_another_thread_forks_meanwhile_get_none_of_the_sockets);
    return suite;
}
