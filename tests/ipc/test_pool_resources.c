/* What a pool takes: memory, page faults, CPU time, descriptors and processes. */
#include "base/quota.h"
#include "ipc/pool/pool.h"
#include "support/faults.h"
#include "support/pool.h"

#include <errno.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

enum { WORKERS = 2, MANY_PAGES = 1024, ROWS_IN_A_PAGE = 512 };

static long count_page_faults(void)
{
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt + usage.ru_majflt;
}

/* A sanitizer's check would fault on its own memory. */
static __attribute__((no_sanitize_address)) long faults_in_touching(const tdict *td)
{
    volatile int64_t *values = tdict_data(td, VALUE, TDICT_INT64);
    int64_t rows = tdict_batch_size(td).dims[0];
    long before = count_page_faults();
    for (int64_t row = 0; row < rows; row += ROWS_IN_A_PAGE)
        values[row] = row;
    return count_page_faults() - before;
}

/* The kernel may move a page at any time, which costs a fault. */
enum { STRAY_FAULTS = 8 };

/* With huge ones there would be next to no faults in any case. Children inherit this. */
static void use_small_pages(void)
{
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
}

START_TEST(populate_takes_the_faults_of_a_view_in_advance)
{
    enum { HALF = MANY_PAGES * ROWS_IN_A_PAGE };
    use_small_pages();
    AUTO tdict *owner = new_shared_rows(2 * HALF);
    AUTO tdict *td = NULL;
    AUTO tdict *front = NULL;
    AUTO tdict *back = NULL;
    int fd;
    OK(tdict_fd(owner, &fd));
    OK(tdict_attach_fd(fd, TDICT_READ_WRITE, &td));
    OK(tdict_index(td, TDICT_RANGE(0, HALF), &front));
    OK(tdict_index(td, TDICT_RANGE(HALF, 2 * HALF), &back));
    OK(tdict_populate(back));
    if (faults_in_touching(front) <= STRAY_FAULTS)
        SKIP("pages are so large here that there are few faults to save");
    ck_assert_int_le(faults_in_touching(back), STRAY_FAULTS);
}
END_TEST

START_TEST(populate_accepts_any_dict_and_changes_nothing)
{
    AUTO tdict *expected = new_menagerie();
    AUTO tdict *td = new_menagerie();
    OK(tdict_populate(td));
    OK(tdict_share_memory_(td, NULL));
    OK(tdict_populate(td));
    assert_same_contents(td, expected);
    OK(save_as(td, scratch_path("file"), TDICT_FORMAT_NATIVE));
    AUTO tdict *file = open_as(scratch_path("file"), TDICT_READ_ONLY);
    AUTO tdict *empty = new_shared_rows(0);
    OK(tdict_populate(file));
    OK(tdict_populate(empty));
    FAILS(tdict_populate(NULL), TDICT_E_ARG, "NULL");
}
END_TEST

static tdict_status touch_rows(tdict_task *task)
{
    long faults = faults_in_touching(task->dicts[0]);
    return faults > STRAY_FAULTS ? tdict_task_fail(task, "%ld page faults", faults) : TDICT_OK;
}

START_TEST(workers_have_touched_their_rows_before_the_first_task)
{
    use_small_pages();
    AUTO tdict *td = new_shared_rows(MANY_PAGES * ROWS_IN_A_PAGE);
    AUTO_POOL tdict_pool *pool =
        new_pool(POOL_OPTS(.workers = WORKERS, ONE_DICT(td), .run = touch_rows));
    OK(tdict_pool_run(pool, 0, PATIENCE));
    OK(tdict_pool_restart(pool, 1, PATIENCE));
    OK(tdict_pool_run(pool, 0, PATIENCE));
}
END_TEST

typedef struct usage {
    long faults;
    bool allocated;
} usage;

enum { STEP, START_MEASURING, STOP_MEASURING };

static void measure(usage *used, int64_t command)
{
    if (command == START_MEASURING) {
        fault_arm((fault){.error = ENOMEM});
        used->faults = count_page_faults();
    } else if (command == STOP_MEASURING) {
        used->faults = count_page_faults() - used->faults;
        used->allocated = fault_disarm();
    }
}

static tdict_status step_or_measure(tdict_task *task)
{
    measure((usage *)task->context + task->worker, task->command);
    *(int64_t *)tdict_data(task->dicts[0], VALUE, TDICT_INT64) += task->command == STEP;
    return TDICT_OK;
}

enum { STEPS = 300 };

static void take_steps(tdict_pool *pool)
{
    int ready[WORKERS];
    for (int step = 0; step < STEPS; step += 2) {
        MUST(tdict_pool_run(pool, STEP, PATIENCE));
        MUST(tdict_pool_send(pool, TDICT_ALL_WORKERS, STEP));
        MUST(tdict_pool_receive(pool, tdict_pool_size(pool), PATIENCE, ready));
    }
}

/* With two CPUs, a pool of one spins, a pool of two hands over, and a pool of three sleeps. */
START_TEST(the_steady_state_allocates_nothing_and_takes_no_page_faults)
{
    int workers = _i, rounds = 0;
    usage *used = shared_zeros((WORKERS + 1) * sizeof *used);
    AUTO tdict *td = new_shared_rows(workers);
    AUTO_POOL tdict_pool *pool = new_pool(
        POOL_OPTS(.workers = workers, ONE_DICT(td), .run = step_or_measure, .context = used));
    for (long faults = 1; faults; rounds++) {
        REQUIRE(rounds < 50, "still %ld page faults in %d steps", faults, STEPS);
        MUST(tdict_pool_run(pool, START_MEASURING, PATIENCE));
        measure(&used[workers], START_MEASURING);
        take_steps(pool);
        measure(&used[workers], STOP_MEASURING);
        MUST(tdict_pool_run(pool, STOP_MEASURING, PATIENCE));
        faults = 0;
        for (int process = 0; process <= workers; process++) {
            REQUIRE(!used[process].allocated, "process %d allocated memory", process);
            faults += used[process].faults;
        }
    }
    assert_counts_from(td, rounds * STEPS);
}
END_TEST

static long count_context_switches(pid_t pid)
{
    char path[64], line[256];
    snprintf(path, sizeof path, "/proc/%d/status", pid);
    FILE *status = fopen(path, "r");
    ck_assert_ptr_nonnull(status);
    long switches = 0;
    while (fgets(line, sizeof line, status))
        if (strstr(line, "ctxt_switches:"))
            switches += strtol(strchr(line, ':') + 1, NULL, 10);
    fclose(status);
    return switches;
}

/* For five times as long as one would that woke to look around. */
static bool stays_asleep(pid_t pid)
{
    long before = count_context_switches(pid);
    bool asleep = state_of(pid) == 'S';
    usleep(5 * TDI_MAX_SLEEP / 1000);
    return asleep && state_of(pid) == 'S' && count_context_switches(pid) == before;
}

START_TEST(an_idle_pool_never_wakes)
{
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 1));
    OK(tdict_pool_restart(pool, 0, PATIENCE));
    OK(tdict_pool_run(pool, 0, PATIENCE));
    AWAIT(stays_asleep(scripts[0].pid));
    AWAIT(stays_asleep(scripts[0].parent));
}
END_TEST

typedef struct holdings {
    int descriptors, mappings;
} holdings;

static holdings count_holdings(void)
{
    return (holdings){count_descriptors(), count_mappings()};
}

static void assert_nothing_is_left(holdings before)
{
    ck_assert_int_eq(count_descriptors(), before.descriptors);
    ck_assert_int_eq(count_mappings(), before.mappings);
    assert_no_children();
}

static int count_descriptors_of(pid_t pid)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    AWAIT(state_of(pid) == 'S');
    return count_names(path);
}

START_TEST(deaths_restarts_and_maps_leave_nothing_behind)
{
    AUTO tdict *td = new_counted_rows(4);
    holdings before = count_holdings();
    tdict_pool *pool = new_pool(SCRIPTED(.workers = WORKERS));
    pid_t fork_server = scripts[0].parent;
    int server_descriptors = count_descriptors_of(fork_server),
        workers = count_descriptors_of(scripts[0].pid);
    for (int round = 0; round < 10; round++) {
        pid_t old = scripts[1].pid;
        if (round % 2)
            kill_worker(pool, 1);
        OK(tdict_pool_restart(pool, 1, PATIENCE));
        ck_assert_int_eq(state_of(old), 0);
        OK(tdict_pool_map(pool, td, td, NULL, PATIENCE));
    }
    ck_assert_int_eq(count_descriptors_of(fork_server), server_descriptors);
    for (int worker = 0; worker < WORKERS; worker++)
        ck_assert_int_eq(count_descriptors_of(scripts[worker].pid), workers);
    tdict_pool_release(pool);
    assert_nothing_is_left(before);
}
END_TEST

START_TEST(running_out_of_descriptors_at_any_point_of_the_start_leaves_nothing_behind)
{
    AUTO tdict *td = new_shared_rows(4);
    holdings before = count_holdings();
    int refusals = 0;
    for (tdict_status status = TDICT_E_LIMIT; status; refusals += status != TDICT_OK) {
        REQUIRE(refusals < DESCRIPTOR_LIMIT, "no limit is high enough");
        tdict_pool *pool;
        uint64_t usual = set_soft_limit(RLIMIT_NOFILE, (uint64_t)before.descriptors + refusals);
        status = tdict_pool_new(SCRIPTED(.workers = 4, ONE_DICT(td)), PATIENCE, &pool);
        set_soft_limit(RLIMIT_NOFILE, usual);
        if (status)
            FAILS(status, TDICT_E_LIMIT, "Too many open files");
        else
            OK(tdict_pool_run(pool, 10, PATIENCE));
        tdict_pool_release(pool);
        assert_nothing_is_left(before);
    }
    ck_assert_int_ge(refusals, 4);
    assert_counts_from(td, 10);
}
END_TEST

START_TEST(a_restart_that_ran_out_of_descriptors_can_be_repeated)
{
    AUTO tdict *td = new_shared_rows(4);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = WORKERS, ONE_DICT(td)));
    uint64_t usual = set_soft_limit(RLIMIT_NOFILE, WORKERS + 1);
    tdict_status status = tdict_pool_restart(pool, 1, PATIENCE);
    set_soft_limit(RLIMIT_NOFILE, usual);
    FAILS(status, TDICT_E_LIMIT, "Too many open files");
    FAILS(tdict_pool_run(pool, 100, PATIENCE), TDICT_E_WORKER, "worker 1 is dead");
    OK(tdict_pool_restart(pool, 1, PATIENCE));
    OK(tdict_pool_run(pool, 10, PATIENCE));
    assert_counts_from(td, 10);
}
END_TEST

enum { NOBODY = 65534 };

/* For all but root, descriptors that have been sent and not received count against the limit. */
static bool be_an_ordinary_user(void)
{
    return geteuid() || seteuid(NOBODY) == 0;
}

/* As an interrupt check, this runs only once the library waits. */
static bool clear_the_way(void *socket)
{
    while (recv(*(int *)socket, &(char){0}, 1, MSG_DONTWAIT) > 0)
        continue;
    return false;
}

START_TEST(a_start_waits_while_too_many_descriptors_are_on_their_way)
{
    if (!be_an_ordinary_user())
        SKIP("there is no user but root");
    AUTO tdict *td = new_shared_rows(2);
    int ends[2], limit = count_descriptors() + 20;
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    for (int sent = 0; sent <= limit; sent++)
        MUST(tdict_send_fd(td, ends[0]));
    set_soft_limit(RLIMIT_NOFILE, (uint64_t)limit);
    tdict_set_interrupt_check(clear_the_way, &ends[1]);
    tdict_pool *pool = new_pool(POOL_OPTS(.workers = 2, ONE_DICT(td), .run = add_command));
    OK(tdict_pool_run(pool, 10, PATIENCE));
    assert_counts_from(td, 10);
    tdict_pool_release(pool);
    ck_assert_int_eq(seteuid(getuid()), 0);
}
END_TEST

START_TEST(a_map_can_send_more_descriptors_than_may_be_on_their_way)
{
    if (!be_an_ordinary_user())
        SKIP("there is no user but root");
    AUTO tdict *td = new_shared_rows(100);
    set_soft_limit(RLIMIT_NOFILE, (uint64_t)count_descriptors() + 60);
    tdict_pool *pool = new_pool(POOL_OPTS(.workers = 50, .run = add_command));
    OK(tdict_pool_map(pool, td, td, TDICT_OPTS(tdict_map_opts, .command = 10), PATIENCE));
    assert_counts_from(td, 10);
    tdict_pool_release(pool);
    ck_assert_int_eq(seteuid(getuid()), 0);
}
END_TEST

static tdict_status new_simulator_pool(tdict_env **env, tdict_pool **pool)
{
    AUTO tdict *data = NULL;
    tdict_status status = tdict_env_load(CARTPOLE_PATH, env);
    return status ? status : tdict_env_pool_new(*env, 4, NULL, PATIENCE, &data, pool);
}

START_TEST(running_out_of_memory_at_any_point_of_the_start_leaves_nothing_behind)
{
    AUTO tdict *td = new_shared_rows(4);
    holdings before = count_holdings();
    const tdict_pool_opts *opts = SCRIPTED(.workers = 2, ONE_DICT(td), .cpus = (int[]){-1, -1});
    int position = 0;
    for (tdict_status status = TDICT_E_NO_MEMORY; status; position++) {
        tdict_pool *pool = NULL;
        tdict_env *env = NULL;
        fault_arm((fault){.error = ENOMEM, .position = position, .persistent = true});
        status = _i ? new_simulator_pool(&env, &pool) : tdict_pool_new(opts, PATIENCE, &pool);
        bool in_the_owner = fault_disarm();
        if (in_the_owner)
            ck_assert_int_eq(status, TDICT_E_NO_MEMORY);
        else if (status)
            FAILS(status, TDICT_E_WORKER, "could not start: out of memory");
        tdict_pool_release(pool);
        tdict_env_release(env);
        assert_nothing_is_left(before);
    }
    ck_assert_int_gt(position, 3);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("pool resources");
    TCase *tests = add_pool_case(suite, "pool resources");
    tcase_add_test(tests, populate_takes_the_faults_of_a_view_in_advance);
    tcase_add_test(tests, populate_accepts_any_dict_and_changes_nothing);
    tcase_add_test(tests, workers_have_touched_their_rows_before_the_first_task);
    tcase_add_loop_test(tests, the_steady_state_allocates_nothing_and_takes_no_page_faults, 1,
                        WORKERS + 1);
    tcase_add_test(tests, an_idle_pool_never_wakes);
    tcase_add_test(tests, deaths_restarts_and_maps_leave_nothing_behind);
    tcase_add_test(tests,
                   running_out_of_descriptors_at_any_point_of_the_start_leaves_nothing_behind);
    tcase_add_test(tests, a_restart_that_ran_out_of_descriptors_can_be_repeated);
    tcase_add_test(tests, a_start_waits_while_too_many_descriptors_are_on_their_way);
    tcase_add_test(tests, a_map_can_send_more_descriptors_than_may_be_on_their_way);
    tcase_add_loop_test(
        tests, running_out_of_memory_at_any_point_of_the_start_leaves_nothing_behind, 0, 2);
    return suite;
}
