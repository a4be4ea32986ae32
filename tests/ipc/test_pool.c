/* Starting a pool and giving it tasks, when nothing goes wrong in a worker. */
#include "base/quota.h"
#include "support/pool.h"

#include <math.h>
#include <sched.h>
#include <unistd.h>

static const struct division {
    int workers;
    int64_t rows, firsts[6];
} divisions[] = {
    {1, 5, {0, 5}},
    {4, 8, {0, 2, 4, 6, 8}},
    {4, 10, {0, 2, 5, 7, 10}},
    {3, 100, {0, 33, 66, 100}},
    {5, 2, {0, 0, 0, 1, 1, 2}},
    {2, 0, {0, 0, 0}},
};

START_TEST(each_worker_runs_once_a_step_on_its_own_rows)
{
    const struct division *division = &divisions[_i];
    AUTO tdict *td = new_shared_rows(division->rows);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = division->workers, ONE_DICT(td)));
    ck_assert_int_eq(tdict_pool_size(pool), division->workers);
    for (int step = 1; step <= 50; step++) {
        MUST(tdict_pool_run(pool, step, PATIENCE));
        assert_counts_from(td, step * (step + 1) / 2);
    }
    for (int worker = 0; worker < division->workers; worker++) {
        const tdict_task *seen = &scripts[worker].seen;
        int64_t first_row, rows;
        OK(tdict_pool_rows(pool, worker, &first_row, &rows));
        ck_assert_int_eq(first_row, division->firsts[worker]);
        ck_assert_int_eq(first_row + rows, division->firsts[worker + 1]);
        ck_assert(seen->first_row == first_row && seen->rows == rows);
        ck_assert(seen->workers == division->workers && seen->dict_count == 1);
        ck_assert_int_eq(scripts[worker].finished, 50);
        ck_assert_int_eq(scripts[worker].pid, tdict_pool_pid(pool, worker));
    }
    ck_assert_ptr_null(tdict_pool_failure(pool));
}
END_TEST

START_TEST(a_step_sees_what_the_owner_wrote_and_reaches_every_dict)
{
    tdict *dicts[TDICT_MAX_POOL_DICTS];
    for (int i = 0; i < TDICT_MAX_POOL_DICTS; i++)
        dicts[i] = new_shared_rows(3);
    AUTO_POOL tdict_pool *pool =
        new_pool(SCRIPTED(.workers = 2, .dicts = dicts, .dict_count = TDICT_MAX_POOL_DICTS));
    OK(tdict_set_(dicts[0], VALUE,
                  TDICT_ARRAY(((int64_t[]){70, 71, 72}), TDICT_INT64, TDICT_SHAPE(3))));
    OK(tdict_pool_run(pool, 5, PATIENCE));
    for (int i = 0; i < TDICT_MAX_POOL_DICTS; i++) {
        assert_counts_from(dicts[i], i ? 75 : 70);
        tdict_release(dicts[i]);
    }
}
END_TEST

enum { SLICE, EVERY_OTHER_ROW, LISTED_ROWS, SUB_DICT, STACK_OF_ROWS, KINDS_OF_VIEW };

/* Rows 1, 2 and 3 of `td`, or 1, 3 and 5. */
static tdict *view_of(tdict *td, int kind)
{
    static const int64_t listed[] = {5, 1, 3};
    tdict *view = NULL, *rows[3];
    if (kind == SLICE)
        OK(tdict_index(td, TDICT_RANGE(1, 4), &view));
    if (kind == EVERY_OTHER_ROW)
        OK(tdict_index(td, TDICT_INDEX(tdict_term_slice(1, 6, 2)), &view));
    if (kind == LISTED_ROWS)
        OK(tdict_sub(td, TDICT_ROWS(listed, 3), &view));
    if (kind == SUB_DICT)
        OK(tdict_sub(td, TDICT_RANGE(1, 4), &view));
    if (kind == STACK_OF_ROWS) {
        for (int i = 0; i < 3; i++)
            OK(tdict_index(td, TDICT_AT(listed[i]), &rows[i]));
        OK(tdict_lazy_stack(rows, 3, 0, &view));
        for (int i = 0; i < 3; i++)
            tdict_release(rows[i]);
    }
    return view;
}

START_TEST(workers_write_through_a_view_or_a_stack)
{
    int kind = _i / 2, workers = _i % 2 ? 5 : 2; /* of five, two have no rows */
    AUTO tdict *td = new_shared_rows(6);
    AUTO tdict *view = view_of(td, kind);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = workers, ONE_DICT(view)));
    OK(tdict_pool_run(pool, 10, PATIENCE));
    if (kind == SLICE || kind == SUB_DICT)
        ASSERT_VALUES(td, VALUE, 0, 11, 12, 13, 4, 5);
    else
        ASSERT_VALUES(td, VALUE, 0, 11, 2, 13, 4, 15);
}
END_TEST

START_TEST(the_callers_dict_stays_unlocked_and_the_pools_stays_as_it_was)
{
    AUTO tdict *td = new_shared_rows(6);
    AUTO tdict *before = NULL;
    OK(tdict_shallow_copy(td, &before));
    OK(tdict_unlock(td));
    AUTO tdict *given = _i ? view_of(td, SUB_DICT) : tdict_retain(td);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 1, ONE_DICT(given)));
    OK(tdict_delete(td, VALUE));
    OK(tdict_pool_restart(pool, 0, PATIENCE));
    OK(tdict_pool_run(pool, 10, PATIENCE));
    ASSERT_VALUES(before, VALUE, _i ? 0 : 10, 11, 12, 13, _i ? 4 : 14, _i ? 5 : 15);
}
END_TEST

START_TEST(workers_read_one_file_and_write_another)
{
    tdict_format format = _i ? TDICT_FORMAT_MEMMAP_DIR : TDICT_FORMAT_NATIVE;
    AUTO tdict *rows = new_counted_rows(5);
    OK(save_as(rows, scratch_path("in"), format));
    OK(save_as(rows, scratch_path("out"), format));
    AUTO tdict *in = open_as(scratch_path("in"), TDICT_READ_ONLY);
    AUTO tdict *out = open_as(scratch_path("out"), TDICT_READ_WRITE);
    AUTO_POOL tdict_pool *pool =
        new_pool(SCRIPTED(.workers = 2, .dicts = (tdict *[]){in, out}, .dict_count = 2));
    OK(tdict_pool_run(pool, 10, PATIENCE));
    AUTO tdict *reopened = open_as(scratch_path("out"), TDICT_READ_ONLY);
    assert_counts_from(reopened, 10);
}
END_TEST

START_TEST(a_pool_needs_no_dicts_and_no_hooks)
{
    AUTO_POOL tdict_pool *pool = new_pool(POOL_OPTS(.run = scripted_run));
    int cpus = 0;
    while (cpus < tdi_cgroup_cpus("") && usable_cpu(cpus) >= 0)
        cpus++;
    ck_assert_int_eq(tdict_pool_size(pool), cpus);
    OK(tdict_pool_run(pool, INT64_MIN, PATIENCE));
    ck_assert_int_eq(scripts[0].seen.command, INT64_MIN);
    ck_assert(scripts[0].seen.dict_count == 0 && scripts[0].seen.rows == 0);
}
END_TEST

/* Workers that are 32 apart share a bit of the futex that wakes them. */
START_TEST(each_of_seventy_workers_can_be_woken_alone)
{
    enum { WORKERS = 70 };
    AUTO tdict *td = new_shared_rows(WORKERS);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = WORKERS, ONE_DICT(td)));
    OK(tdict_pool_run(pool, 1, PATIENCE));
    for (int worker = 0; worker < WORKERS; worker++) {
        MUST(tdict_pool_send(pool, worker, 10));
        ck_assert_int_eq(receive_one(pool), worker);
    }
    assert_counts_from(td, 11);
}
END_TEST

static void send_to_held_workers(tdict_pool *pool, int64_t command)
{
    for (int worker = 0; worker < tdict_pool_size(pool); worker++)
        scripts[worker].hold = HELD_UNTIL_CANCELLED;
    OK(tdict_pool_send(pool, TDICT_ALL_WORKERS, command));
}

/* It sleeps again only after it has answered. */
static void let_finish(int worker)
{
    scripts[worker].hold = NOT_HELD;
    AWAIT(scripts[worker].finished && state_of(scripts[worker].pid) == 'S');
}

START_TEST(receive_takes_the_first_to_finish_in_that_order)
{
    AUTO tdict *td = new_shared_rows(5);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 5, ONE_DICT(td)));
    int ready[3];
    send_to_held_workers(pool, 10);
    FAILS(tdict_pool_receive(pool, 1, 0, ready), TDICT_E_TIMEOUT, "worker 0");
    let_finish(3);
    let_finish(0);
    let_finish(4);
    OK(tdict_pool_receive(pool, 2, PATIENCE, ready));
    ck_assert(ready[0] == 3 && ready[1] == 0);
    ASSERT_VALUES(td, VALUE, 10, 1, 2, 13, 14);

    FAILS(tdict_pool_receive(pool, 2, MOMENT, ready), TDICT_E_TIMEOUT, "worker 1");
    let_finish(2);
    let_finish(1);
    OK(tdict_pool_receive(pool, 3, PATIENCE, ready));
    ck_assert(ready[0] == 4 && ready[1] == 2 && ready[2] == 1);
    assert_counts_from(td, 10);
}
END_TEST

START_TEST(quick_workers_go_on_while_one_is_busy)
{
    AUTO tdict *td = new_shared_rows(3);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 3, ONE_DICT(td)));
    scripts[1].hold = STUCK;
    OK(tdict_pool_send(pool, TDICT_ALL_WORKERS, 1));
    int sent[] = {1, 1, 1};
    for (int turn = 0; turn < 500; turn++) {
        int worker = receive_one(pool);
        MUST(tdict_pool_send(pool, worker, 1));
        sent[worker]++;
    }
    scripts[1].hold = NOT_HELD;
    OK(tdict_pool_wait(pool, PATIENCE));
    ASSERT_VALUES(td, VALUE, sent[0], 2, 2 + sent[2]);
}
END_TEST

START_TEST(a_step_first_waits_for_earlier_tasks)
{
    AUTO tdict *td = new_shared_rows(2);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, ONE_DICT(td)));
    scripts[1].hold = STUCK;
    OK(tdict_pool_send(pool, 1, 100));
    FAILS(tdict_pool_run(pool, 1000, MOMENT), TDICT_E_TIMEOUT, "nothing was started");
    scripts[1].hold = NOT_HELD;
    OK(tdict_pool_run(pool, 10, PATIENCE));
    ASSERT_VALUES(td, VALUE, 10, 111);
    FAILS(tdict_pool_receive(pool, 1, 0, &(int){0}), TDICT_E_STATE, "0 are outstanding");
}
END_TEST

START_TEST(a_worker_takes_one_task_at_a_time)
{
    AUTO tdict *td = new_shared_rows(2);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, ONE_DICT(td)));
    OK(tdict_pool_wait(pool, 0));
    OK(tdict_pool_send(pool, 1, 10));
    FAILS(tdict_pool_send(pool, 1, 100), TDICT_E_STATE, "worker 1");
    FAILS(tdict_pool_send(pool, TDICT_ALL_WORKERS, 100), TDICT_E_STATE, "worker 1");
    FAILS(tdict_pool_receive(pool, 2, PATIENCE, (int[2]){0}), TDICT_E_STATE, "1 are outstanding");
    OK(tdict_pool_wait(pool, PATIENCE));
    ASSERT_VALUES(td, VALUE, 0, 11);
}
END_TEST

START_TEST(cancel_reaches_only_the_tasks_sent_so_far)
{
    AUTO tdict *td = new_shared_rows(2);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, ONE_DICT(td)));
    scripts[0].hold = HELD_UNTIL_CANCELLED;
    OK(tdict_pool_send(pool, 0, 100));
    OK(tdict_pool_cancel(pool));
    ck_assert_int_eq(receive_one(pool), 0);
    scripts[0].hold = NOT_HELD;
    OK(tdict_pool_run(pool, 10, PATIENCE));
    assert_counts_from(td, 10);
    ck_assert(scripts[0].cancelled == 1 && scripts[1].cancelled == 0);
}
END_TEST

static tdict_status step_context(tdict_task *task)
{
    task->context = (char *)task->context + 1;
    return scripted_init(task);
}

START_TEST(hooks_run_once_and_hand_the_context_on)
{
    static char context[2];
    AUTO tdict *td = new_shared_rows(6);
    tdict_pool *pool =
        new_pool(POOL_OPTS(.workers = 3, ONE_DICT(td), .run = scripted_run, .init = step_context,
                           .exit = scripted_exit, .context = context, .grace = PATIENCE));
    for (int worker = 0; worker < 3; worker++) {
        ck_assert(scripts[worker].inits == 1 && scripts[worker].begun == 0);
        ck_assert_int_eq(scripts[worker].seen.first_row, 2 * worker);
    }
    OK(tdict_pool_run(pool, 0, PATIENCE));
    ck_assert(scripts[2].seen.context == &context[1] && scripts[2].exits == 0);
    tdict_pool_release(pool);
    for (int worker = 0; worker < 3; worker++) {
        ck_assert(scripts[worker].inits == 1 && scripts[worker].exits == 1);
        ck_assert_ptr_eq(scripts[worker].seen.context, &context[1]);
    }
}
END_TEST

enum { SEEDED_WORKERS = 3, LIVES = 3, SEEDS = SEEDED_WORKERS * LIVES };

static void collect_seeds(uint64_t pool_seed, uint64_t *seeds)
{
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = SEEDED_WORKERS, .seed = pool_seed));
    for (int i = 0; i < SEEDS; i++) {
        int worker = i % SEEDED_WORKERS;
        if (i >= SEEDED_WORKERS)
            OK(tdict_pool_restart(pool, worker, PATIENCE));
        seeds[i] = scripts[worker].seen.seed;
        OK(tdict_pool_run(pool, 0, PATIENCE));
        ck_assert_uint_eq(scripts[worker].seen.seed, seeds[i]);
    }
}

START_TEST(seeds_differ_by_pool_worker_and_restart_and_repeat_between_runs)
{
    uint64_t seeds[2 * SEEDS], again[SEEDS];
    collect_seeds(0, seeds);
    collect_seeds(1, seeds + SEEDS);
    collect_seeds(0, again);
    ck_assert_mem_eq(seeds, again, sizeof again);
    for (int i = 0; i < COUNT(seeds); i++)
        for (int j = 0; j < i; j++)
            REQUIRE(seeds[i] != seeds[j], "seeds %d and %d are the same", j, i);
}
END_TEST

static cpu_set_t affinity_of(pid_t pid)
{
    cpu_set_t cpus;
    ck_assert_int_eq(sched_getaffinity(pid, sizeof cpus, &cpus), 0);
    return cpus;
}

START_TEST(workers_keep_to_their_cpus_across_a_restart)
{
    const int cpus[] = {usable_cpu(1), -1, usable_cpu(0)};
    if (cpus[0] < 0)
        SKIP("there is only one CPU");
    cpu_set_t any = affinity_of(0);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 3, .cpus = cpus));
    OK(tdict_pool_restart(pool, 0, PATIENCE));
    for (int worker = 0; worker < 3; worker++) {
        cpu_set_t found = affinity_of(tdict_pool_pid(pool, worker));
        ck_assert(cpus[worker] < 0 ? CPU_EQUAL(&found, &any)
                                   : CPU_COUNT(&found) == 1 && CPU_ISSET(cpus[worker], &found));
    }
    cpu_set_t owners = affinity_of(0);
    ck_assert(CPU_EQUAL(&owners, &any));
}
END_TEST

START_TEST(a_cpu_that_is_not_there_fails_the_start)
{
    if (sysconf(_SC_NPROCESSORS_CONF) >= CPU_SETSIZE)
        SKIP("every CPU is there");
    tdict_pool *pool;
    FAILS(tdict_pool_new(SCRIPTED(.workers = 2, .cpus = (int[]){-1, CPU_SETSIZE - 1}), PATIENCE,
                         &pool),
          TDICT_E_WORKER, "worker 1 could not start: cannot run on CPU");
}
END_TEST

START_TEST(bad_options_start_nothing)
{
    AUTO tdict *shared = new_shared_rows(4);
    AUTO tdict *longer = new_shared_rows(5);
    AUTO tdict *heap = new_counted_rows(4);
    AUTO tdict *slice = view_of(shared, SLICE);
    AUTO tdict *row = NULL;
    OK(tdict_index(shared, TDICT_AT(0), &row));
    OK(save_as(heap, scratch_path("file"), TDICT_FORMAT_NATIVE));
    AUTO tdict *private_copy = open_as(scratch_path("file"), TDICT_COPY_ON_WRITE);
    char long_name[66] = "";
    memset(long_name, 'n', sizeof long_name - 1);
    const struct {
        const tdict_pool_opts *opts;
        tdict_status status;
        const char *words;
    } cases[] = {
        {NULL, TDICT_E_ARG, "'run'"},
        {&(tdict_pool_opts){.run = scripted_run}, TDICT_E_ARG, "struct_size"},
        {POOL_OPTS(.workers = 2, .attached = 1, .name = "n"), TDICT_E_ARG, "'run'"},
        {SCRIPTED(.workers = -1), TDICT_E_ARG, "-1 workers"},
        {SCRIPTED(.workers = TDICT_MAX_WORKERS + 1), TDICT_E_ARG, "1025 workers"},
        {SCRIPTED(.grace = -1), TDICT_E_ARG, "grace"},
        {SCRIPTED(.grace = NAN), TDICT_E_ARG, "grace"},
        {SCRIPTED(.cpus = (int[]){0}), TDICT_E_ARG, "'cpus'"},
        {SCRIPTED(.workers = 1, .cpus = (int[]){-2}), TDICT_E_ARG, "no CPU -2"},
        {SCRIPTED(.workers = 1, .cpus = (int[]){CPU_SETSIZE}), TDICT_E_ARG, "no CPU"},
        {SCRIPTED(.dict_count = 1), TDICT_E_ARG, "'dicts' is NULL"},
        {SCRIPTED(.dicts = &shared), TDICT_E_ARG, "'dict_count' is 0"},
        {SCRIPTED(.dicts = &shared, .dict_count = TDICT_MAX_POOL_DICTS + 1), TDICT_E_LIMIT, "65"},
        {SCRIPTED(.dicts = (tdict *[]){shared, NULL}, .dict_count = 2), TDICT_E_ARG, "dict 1"},
        {SCRIPTED(.dicts = (tdict *[]){shared, longer}, .dict_count = 2), TDICT_E_SHAPE, "[5]"},
        {SCRIPTED(ONE_DICT(row)), TDICT_E_SHAPE, "no rows"},
        {SCRIPTED(ONE_DICT(heap)), TDICT_E_STATE, "not shared"},
        {SCRIPTED(ONE_DICT(private_copy)), TDICT_E_STATE, "not shared"},
        {SCRIPTED(.attached = 1), TDICT_E_ARG, "need a 'name'"},
        {SCRIPTED(.name = ""), TDICT_E_ARG, "1 to 64 bytes"},
        {SCRIPTED(.attached = -1, .name = "n"), TDICT_E_ARG, "attached"},
        {SCRIPTED(.workers = 1, .attached = 2, .name = "n"), TDICT_E_ARG, "2 of 1"},
        {SCRIPTED(.attached = 1, .name = ""), TDICT_E_ARG, "1 to 64 bytes"},
        {SCRIPTED(.attached = 1, .name = long_name), TDICT_E_ARG, "1 to 64 bytes"},
        {SCRIPTED(.attached = 1, .name = "n", ONE_DICT(slice)), TDICT_E_STATE, "is a view"},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        tdict_pool *pool = (tdict_pool *)long_name;
        FAILS(tdict_pool_new(cases[i].opts, PATIENCE, &pool), cases[i].status, cases[i].words);
        ck_assert_ptr_null(pool);
    }
    FAILS(tdict_pool_new(SCRIPTED(.workers = 1), PATIENCE, NULL), TDICT_E_ARG, "NULL");
    ck_assert_int_eq(scripts[0].inits, 0);
    assert_no_children();
}
END_TEST

START_TEST(bad_arguments_are_refused)
{
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2));
    int64_t rows;
    int worker;
    FAILS(tdict_pool_send(pool, 2, 0), TDICT_E_INDEX, "no worker 2");
    FAILS(tdict_pool_send(pool, -2, 0), TDICT_E_INDEX, "no worker -2");
    FAILS(tdict_pool_restart(pool, TDICT_ALL_WORKERS, 0), TDICT_E_INDEX, "no worker -1");
    FAILS(tdict_pool_rows(pool, 2, &rows, &rows), TDICT_E_INDEX, "no worker 2");
    FAILS(tdict_pool_rows(pool, 0, NULL, &rows), TDICT_E_ARG, "NULL");
    FAILS(tdict_pool_receive(pool, 0, 0, &worker), TDICT_E_ARG, "0 tasks");
    FAILS(tdict_pool_receive(pool, 1, 0, NULL), TDICT_E_ARG, "NULL");
    ck_assert(tdict_pool_pid(pool, 2) == 0 && tdict_pool_pid(pool, -1) == 0);

    FAILS(tdict_pool_run(NULL, 0, 0), TDICT_E_ARG, "NULL");
    FAILS(tdict_pool_send(NULL, 0, 0), TDICT_E_ARG, "NULL");
    FAILS(tdict_pool_receive(NULL, 1, 0, &worker), TDICT_E_ARG, "NULL");
    FAILS(tdict_pool_wait(NULL, 0), TDICT_E_ARG, "NULL");
    FAILS(tdict_pool_cancel(NULL), TDICT_E_ARG, "NULL");
    FAILS(tdict_pool_restart(NULL, 0, 0), TDICT_E_ARG, "NULL");
    FAILS(tdict_task_fail(NULL, "text"), TDICT_E_ARG, "NULL");
    ck_assert(!tdict_pool_size(NULL) && !tdict_pool_pid(NULL, 0) && !tdict_pool_failure(NULL));
    ck_assert(!tdict_task_cancelled(NULL));
    tdict_pool_release(NULL);
}
END_TEST

START_TEST(data_is_the_address_of_a_row_major_leaf_of_that_dtype)
{
    AUTO tdict *td = new_shared_rows(6);
    AUTO tdict *slice = view_of(td, SLICE);
    int64_t *values = tdict_data(slice, VALUE, TDICT_INT64);
    ck_assert_ptr_eq(values, (int64_t *)tdict_data(td, VALUE, TDICT_INT64) + 1);
    values[2] = 30;
    ASSERT_VALUES(td, VALUE, 0, 1, 2, 30, 4, 5);
}
END_TEST

static void assert_no_data(const tdict *td, tdict_key key, tdict_dtype dtype, const char *words)
{
    ck_assert_ptr_null(tdict_data(td, key, dtype));
    ck_assert_msg(strstr(tdict_last_error(), words), "no \"%s\" in: %s", words, tdict_last_error());
}

START_TEST(data_says_why_there_is_no_address)
{
    AUTO tdict *td = new_counted_rows(6);
    AUTO tdict *strided = view_of(td, EVERY_OTHER_ROW);
    AUTO tdict *listed = view_of(td, LISTED_ROWS);
    AUTO tdict *stack = view_of(td, STACK_OF_ROWS);
    AUTO tdict *sample = new_sample(0);
    assert_no_data(NULL, VALUE, TDICT_INT64, "NULL");
    assert_no_data(td, OBS, TDICT_INT64, "obs");
    assert_no_data(td, VALUE, TDICT_FLOAT64, "is int64, not float64");
    assert_no_data(strided, VALUE, TDICT_INT64, "not row-major");
    assert_no_data(listed, VALUE, TDICT_INT64, "value");
    assert_no_data(stack, VALUE, TDICT_INT64, "value");
    assert_no_data(sample, TDICT_KEY("next"), TDICT_INT64, "next");
    assert_no_data(sample, TASK, TDICT_UINT8, "task");
}
END_TEST

START_TEST(a_worker_is_busy_until_its_task_is_received_or_reported)
{
    AUTO tdict *td = new_shared_rows(4);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, ONE_DICT(td)));
    ck_assert(!tdict_pool_is_busy(pool, 1));
    OK(tdict_pool_send(pool, 1, 0));
    AWAIT(scripts[1].finished);
    ck_assert(tdict_pool_is_busy(pool, 1) && !tdict_pool_is_busy(pool, 0));
    ck_assert(!tdict_pool_is_busy(pool, -1) && !tdict_pool_is_busy(pool, 2) &&
              !tdict_pool_is_busy(NULL, 1));
    ck_assert_int_eq(receive_one(pool), 1);
    for (int dies = 0; dies < 2; dies++) {
        ck_assert(!tdict_pool_is_busy(pool, 1));
        scripts[1].mishap = dies ? IS_KILLED : EXPLAINS;
        OK(tdict_pool_send(pool, 1, 0));
        ck_assert(tdict_pool_is_busy(pool, 1));
        FAILS(tdict_pool_wait(pool, PATIENCE), TDICT_E_WORKER, "worker 1");
    }
    ck_assert(!tdict_pool_is_busy(pool, 1));
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("pool");
    TCase *tests = add_pool_case(suite, "pool");
    tcase_add_loop_test(tests, each_worker_runs_once_a_step_on_its_own_rows, 0, COUNT(divisions));
    tcase_add_test(tests, a_step_sees_what_the_owner_wrote_and_reaches_every_dict);
    tcase_add_loop_test(tests, workers_write_through_a_view_or_a_stack, 0, 2 * KINDS_OF_VIEW);
    tcase_add_loop_test(tests, the_callers_dict_stays_unlocked_and_the_pools_stays_as_it_was, 0, 2);
    tcase_add_loop_test(tests, workers_read_one_file_and_write_another, 0, 2);
    tcase_add_test(tests, a_pool_needs_no_dicts_and_no_hooks);
    tcase_add_test(tests, each_of_seventy_workers_can_be_woken_alone);
    tcase_add_test(tests, receive_takes_the_first_to_finish_in_that_order);
    tcase_add_test(tests, quick_workers_go_on_while_one_is_busy);
    tcase_add_test(tests, a_step_first_waits_for_earlier_tasks);
    tcase_add_test(tests, a_worker_takes_one_task_at_a_time);
    tcase_add_test(tests, a_worker_is_busy_until_its_task_is_received_or_reported);
    tcase_add_test(tests, cancel_reaches_only_the_tasks_sent_so_far);
    tcase_add_test(tests, hooks_run_once_and_hand_the_context_on);
    tcase_add_test(tests, seeds_differ_by_pool_worker_and_restart_and_repeat_between_runs);
    tcase_add_test(tests, workers_keep_to_their_cpus_across_a_restart);
    tcase_add_test(tests, a_cpu_that_is_not_there_fails_the_start);
    tcase_add_test(tests, bad_options_start_nothing);
    tcase_add_test(tests, bad_arguments_are_refused);
    tcase_add_test(tests, data_is_the_address_of_a_row_major_leaf_of_that_dtype);
    tcase_add_test(tests, data_says_why_there_is_no_address);
    return suite;
}
