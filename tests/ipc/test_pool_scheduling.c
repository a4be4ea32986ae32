/* When a pool spins, and where its workers run. Nothing here depends on how long anything takes. */
#include "base/quota.h"
#include "ipc/pool/pool.h"
#include "support/pool.h"

#include <signal.h>
#include <unistd.h>

static int cpus[2];

static bool keep_to_cpus(int count)
{
    if (usable_cpu(count - 1) < 0 || tdi_cgroup_cpus("") < count)
        return false;
    cpu_set_t set = {0};
    for (int i = 0; i < count; i++) {
        cpus[i] = usable_cpu(i);
        CPU_SET(cpus[i], &set);
    }
    return sched_setaffinity(0, sizeof set, &set) == 0;
}

#define NEED_CPUS(count)                                                                           \
    if (!keep_to_cpus(count))                                                                      \
    SKIP("there are fewer than " #count " CPUs")

static int cpus_of(pid_t pid)
{
    cpu_set_t set;
    ck_assert_int_eq(sched_getaffinity(pid, sizeof set, &set), 0);
    return CPU_COUNT(&set);
}

static void contend_for(tdi_schedule *schedule, int cpu)
{
    schedule->contended[cpu / 64] |= 1ull << cpu % 64;
}

static bool may_spin(const tdict_pool_opts *opts)
{
    AUTO_POOL tdict_pool *pool = new_pool(opts);
    OK(tdict_pool_run(pool, 0, PATIENCE));
    return pool->control->schedule.spin_limit;
}

START_TEST(a_pool_spins_only_if_each_worker_has_a_cpu)
{
    NEED_CPUS(2);
    ck_assert(may_spin(SCRIPTED(.workers = 1)));
    ck_assert(may_spin(SCRIPTED(.workers = 2)));
    ck_assert(!may_spin(SCRIPTED(.workers = 3)));
    ck_assert(may_spin(SCRIPTED(.workers = 2, .cpus = cpus)));
    ck_assert(!may_spin(SCRIPTED(.workers = 2, .cpus = (int[]){cpus[1], cpus[1]})));
}
END_TEST

static tdict_status count_own_cpus(tdict_task *task)
{
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof set, &set) || CPU_COUNT(&set) != task->command)
        return tdict_task_fail(task, "it has %d CPUs", CPU_COUNT(&set));
    return TDICT_OK;
}

static bool sleeps_pinned_apart(tdict_pool *pool)
{
    const tdi_schedule *schedule = &pool->control->schedule;
    OK(tdict_pool_run(pool, 2, PATIENCE));
    for (int worker = 0; worker < 2; worker++)
        AWAIT(pool->control->boxes[worker].asleep);
    return cpus_of(tdict_pool_pid(pool, 0)) == 1 && cpus_of(tdict_pool_pid(pool, 1)) == 1 &&
           schedule->cpus[0] != schedule->cpus[1];
}

START_TEST(a_full_pool_sleeps_pinned_and_runs_tasks_unpinned)
{
    NEED_CPUS(2);
    AUTO_POOL tdict_pool *pool = new_pool(POOL_OPTS(.run = count_own_cpus));
    AWAIT(sleeps_pinned_apart(pool));
    OK(tdict_pool_run(pool, 2, PATIENCE));
}
END_TEST

START_TEST(an_affinity_that_is_set_while_a_worker_sleeps_stands)
{
    NEED_CPUS(2);
    AUTO_POOL tdict_pool *pool = new_pool(POOL_OPTS(.run = count_own_cpus));
    AWAIT(sleeps_pinned_apart(pool));
    cpu_set_t own, other = {0};
    ck_assert_int_eq(sched_getaffinity(tdict_pool_pid(pool, 0), sizeof own, &own), 0);
    CPU_SET(CPU_ISSET(cpus[0], &own) ? cpus[1] : cpus[0], &other);
    ck_assert_int_eq(sched_setaffinity(tdict_pool_pid(pool, 0), sizeof other, &other), 0);
    OK(tdict_pool_send(pool, 0, 1));
    OK(tdict_pool_wait(pool, PATIENCE));
}
END_TEST

START_TEST(workers_that_the_caller_has_placed_are_left_alone)
{
    NEED_CPUS(2);
    AUTO_POOL tdict_pool *pool =
        new_pool(POOL_OPTS(.workers = 2, .cpus = (int[]){-1, -1}, .run = count_own_cpus));
    for (int round = 0; round < 10; round++)
        ck_assert(!sleeps_pinned_apart(pool));
}
END_TEST

static tdict_status keep_to_one_cpu(tdict_task *task)
{
    cpu_set_t set = {0};
    CPU_SET(cpus[0], &set);
    return sched_setaffinity(0, sizeof set, &set) ? tdict_task_fail(task, "refused") : TDICT_OK;
}

START_TEST(an_affinity_that_a_worker_sets_itself_stands)
{
    NEED_CPUS(2);
    AUTO_POOL tdict_pool *pool =
        new_pool(POOL_OPTS(.init = keep_to_one_cpu, .run = count_own_cpus));
    tdi_schedule *schedule = &pool->control->schedule;
    for (int round = 0; round < 20; round++) {
        /* Half the time, as if to follow an owner that may be on the other CPU. */
        schedule->contended_until = round % 2 ? TDI_NEVER : 0;
        contend_for(schedule, cpus[0]);
        OK(tdict_pool_run(pool, 1, PATIENCE));
        AWAIT(pool->control->boxes[0].asleep && pool->control->boxes[1].asleep);
        ck_assert(schedule->cpus[0] == cpus[0] && schedule->cpus[1] == cpus[0]);
    }
}
END_TEST

static bool is_contended_after_a_round(tdict_pool *pool)
{
    OK(tdict_pool_run(pool, 2, PATIENCE));
    OK(tdict_pool_run(pool, 2, PATIENCE));
    return pool->control->schedule.contended_until > tdi_now();
}

static pid_t start_busy_process(void)
{
    pid_t parent = getpid(), child = fork();
    ck_assert_int_ge(child, 0);
    if (child)
        return child;
    while (getppid() == parent)
        continue;
    _exit(0);
}

START_TEST(a_pool_notices_when_others_want_its_cpus)
{
    NEED_CPUS(2);
    AUTO_POOL tdict_pool *pool = new_pool(POOL_OPTS(.workers = _i, .run = count_own_cpus));
    pid_t busy[2];
    for (int i = 0; i < COUNT(busy); i++)
        busy[i] = start_busy_process();
    AWAIT(is_contended_after_a_round(pool));
    for (int round = 0; round < 200; round++)
        OK(tdict_pool_run(pool, 2, PATIENCE));
    for (int i = 0; i < COUNT(busy); i++)
        ck_assert_int_eq(kill(busy[i], SIGKILL), 0);
}
END_TEST

static int looks;

static tdi_wait_status never_over(void *status)
{
    looks++;
    return *(tdi_wait_status *)status;
}

static bool spins(tdi_scheduler *self, tdi_wait_status status)
{
    looks = 0;
    ck_assert(!tdi_scheduler_spin(self, never_over, &status));
    return looks;
}

START_TEST(a_process_spins_only_while_that_has_been_paying)
{
    const int64_t second = 1000000000;
    static tdi_schedule schedule = {.spin_limit = 1000, .workers = 1, .owner_cpu = -1};
    tdi_scheduler self = {.schedule = &schedule, .lasted = {second, 0}};
    ck_assert(spins(&self, TDI_WAIT_ON));
    self.lasted[1] = second;
    ck_assert(!spins(&self, TDI_WAIT_ON));
    tdi_scheduler_woke(&self); /* from a wait too short to have read the clock */
    ck_assert(spins(&self, TDI_WAIT_ON));
    schedule.contended_until = TDI_NEVER;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        contend_for(&schedule, cpu);
    ck_assert(!spins(&self, TDI_WAIT_ON));
}
END_TEST

START_TEST(a_process_that_is_on_the_cpu_it_waits_for_gives_up_at_once)
{
    static tdi_schedule schedule = {.spin_limit = TDI_NEVER, .workers = 1, .owner_cpu = -1};
    schedule.hands_over = _i;
    ck_assert(spins(&(tdi_scheduler){.schedule = &schedule}, TDI_WAIT_NEEDS_CPU));
    ck_assert_int_le(looks, _i ? 3 : 1);
}
END_TEST

static void assert_fallbacks(tdi_schedule *schedule, const char *digits)
{
    for (int worker = 0; worker < schedule->workers; worker++)
        ck_assert_int_eq(
            tdi_fallback_cpu(&(tdi_scheduler){.schedule = schedule, .worker = worker}, 0),
            digits[worker] == '-'   ? TDI_STAY
            : digits[worker] == 'o' ? TDI_FOLLOW_OWNER
                                    : digits[worker] - '0');
}

START_TEST(short_tasks_fall_back_to_the_free_cpus_or_else_to_the_owners)
{
    static tdi_schedule schedule = {
        .workers = 4, .movable = 4, .is_full = true, .usable = {1, 3, 5, 7, 9}};
    contend_for(&schedule, 3);
    schedule.tasks_are_short = true;
    assert_fallbacks(&schedule, "----");
    schedule.contended_until = 1;
    assert_fallbacks(&schedule, "1571");
    contend_for(&schedule, 1);
    contend_for(&schedule, 5);
    assert_fallbacks(&schedule, "oooo");
    schedule.tasks_are_short = false;
    assert_fallbacks(&schedule, "----");
    schedule.tasks_are_short = true;
    schedule.workers = schedule.movable = 5;
    assert_fallbacks(&schedule, "79797");
    contend_for(&schedule, 9);
    assert_fallbacks(&schedule, "-----");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("pool scheduling");
    TCase *tests = add_pool_case(suite, "pool scheduling");
    tcase_add_test(tests, a_pool_spins_only_if_each_worker_has_a_cpu);
    tcase_add_test(tests, a_full_pool_sleeps_pinned_and_runs_tasks_unpinned);
    tcase_add_test(tests, an_affinity_that_is_set_while_a_worker_sleeps_stands);
    tcase_add_test(tests, workers_that_the_caller_has_placed_are_left_alone);
    tcase_add_test(tests, an_affinity_that_a_worker_sets_itself_stands);
    tcase_add_loop_test(tests, a_pool_notices_when_others_want_its_cpus, 1, 3);
    tcase_add_test(tests, a_process_spins_only_while_that_has_been_paying);
    tcase_add_loop_test(tests, a_process_that_is_on_the_cpu_it_waits_for_gives_up_at_once, 0, 2);
    tcase_add_test(tests, short_tasks_fall_back_to_the_free_cpus_or_else_to_the_owners);
    return suite;
}
