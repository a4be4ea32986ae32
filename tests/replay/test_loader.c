/* The loader: its order, the data that it takes, and its workers. */
#include "support/kinds.h"
#include "support/replay.h"

#include <signal.h>
#include <unistd.h>

enum { ROWS = 16, BATCH = 3, BATCHES = 6, MOST_ROWS = 300 };

#define AUTO_LOADER __attribute__((cleanup(release_loader_at)))
static void release_loader_at(tdict_loader **loader)
{
    tdict_loader_release(*loader);
}

#define NEW_LOADER(data, batch, ...)                                                               \
    new_loader(data, batch, TDICT_OPTS(tdict_loader_opts, __VA_ARGS__))
static tdict_loader *new_loader(const tdict *data, int64_t batch, const tdict_loader_opts *opts)
{
    tdict_loader *loader;
    OK(tdict_loader_new(data, batch, opts, PATIENCE, &loader));
    return loader;
}

static tdict *data_set(int64_t rows)
{
    return keep_dict(new_rows(TDICT_SHAPE(rows), 0));
}

static tdict *next_batch(tdict_loader *loader)
{
    return MADE(tdict_loader_next, loader, PATIENCE);
}

/* The numbers of the rows, in the order in which they came. */
typedef struct order {
    int64_t count, batches, numbers[MOST_ROWS];
} order;

static order rest_of_epoch(tdict_loader *loader)
{
    order walked = {0};
    for (tdict *batch; (batch = next_batch(loader)); walked.batches++) {
        ck_assert(are_whole(batch));
        for (int64_t row = 0; row < tdict_batch_size(batch).dims[0]; row++)
            walked.numbers[walked.count++] = numbers_in(batch)[row];
    }
    return walked;
}

/* What a loader with the default options gives. */
static order usual_order(int64_t epoch)
{
    AUTO_LOADER tdict_loader *loader = new_loader(data_set(ROWS), BATCH, NULL);
    while (epoch--)
        rest_of_epoch(loader);
    return rest_of_epoch(loader);
}

/* The rest of the loader's epoch is `expected` from batch number `first` on. */
static void assert_goes_on_as(tdict_loader *loader, order expected, int64_t first)
{
    order got = rest_of_epoch(loader);
    ck_assert_int_eq(got.count, first == BATCHES ? 0 : ROWS - first * BATCH);
    ck_assert_mem_eq(got.numbers, expected.numbers + first * BATCH,
                     (size_t)got.count * sizeof *got.numbers);
}

static void assert_at(const tdict_loader *loader, int64_t epoch, int64_t batch)
{
    int64_t told_epoch, told_batch;
    OK(tdict_loader_tell(loader, &told_epoch, &told_batch));
    ck_assert_int_eq(told_epoch, epoch);
    ck_assert_int_eq(told_batch, batch);
}

static const struct {
    int workers, prefetch;
    int64_t batch;
} setups[] = {{1, 1, BATCH}, {1, 5, BATCH}, {2, 0, 1}, {4, 1, 7}, {3, 30, BATCH}, {8, 0, 100}};

START_TEST(the_order_is_the_same_for_any_workers_prefetch_and_batch_size)
{
    AUTO_LOADER tdict_loader *loader =
        NEW_LOADER(data_set(ROWS), setups[_i].batch, .workers = setups[_i].workers,
                   .prefetch = setups[_i].prefetch);
    for (int epoch = 0; epoch < 3; epoch++)
        assert_goes_on_as(loader, usual_order(epoch), 0);
}
END_TEST

START_TEST(the_order_is_the_same_in_every_release_and_differs_by_epoch_and_by_seed)
{
    static const int64_t expected[2][2][10] = {
        {{2, 5, 4, 8, 9, 7, 6, 3, 1, 0}, {4, 7, 3, 8, 0, 1, 5, 2, 6, 9}},
        {{2, 3, 8, 0, 7, 9, 5, 6, 4, 1}, {6, 5, 7, 3, 1, 9, 0, 8, 2, 4}}};
    AUTO_LOADER tdict_loader *loader = NEW_LOADER(data_set(10), 4, .seed = _i);
    for (int epoch = 0; epoch < 2; epoch++) {
        order got = rest_of_epoch(loader);
        ck_assert_mem_eq(got.numbers, expected[_i][epoch], sizeof **expected);
    }
}
END_TEST

static const struct {
    int64_t rows, batch;
} sizes[] = {{0, 4}, {1, 1}, {3, 4}, {12, 4}, {13, 4}, {256, 100}, {257, 16}, {5, INT64_MAX}};

START_TEST(each_row_comes_once_an_epoch_unless_its_batch_is_dropped)
{
    int64_t rows = sizes[_i / 4].rows, batch = sizes[_i / 4].batch;
    bool drops = _i & 1, in_order = _i & 2;
    AUTO_LOADER tdict_loader *loader =
        NEW_LOADER(data_set(rows), batch, .workers = 2,
                   .flags = (drops ? TDICT_DROP_LAST : 0) | (in_order ? TDICT_NO_SHUFFLE : 0));
    ck_assert_int_eq(tdict_loader_size(loader), rows / batch + (!drops && rows % batch));
    for (int epoch = 0; epoch < 2; epoch++) {
        order got = rest_of_epoch(loader);
        bool seen[MOST_ROWS] = {0};
        ck_assert_int_eq(got.batches, tdict_loader_size(loader));
        ck_assert_int_eq(got.count, drops ? rows - rows % batch : rows);
        for (int64_t i = 0; i < got.count; i++) {
            ck_assert(!seen[got.numbers[i]] && (!in_order || got.numbers[i] == i));
            seen[got.numbers[i]] = true;
        }
    }
}
END_TEST

START_TEST(every_row_is_equally_likely_in_every_place)
{
    enum { FEW = 5 };
    AUTO_LOADER tdict_loader *loader = new_loader(data_set(FEW), FEW, NULL);
    int64_t counts[FEW][FEW] = {0};
    for (int epoch = 0; epoch < 1500; epoch++) {
        order got = rest_of_epoch(loader);
        for (int place = 0; place < FEW; place++)
            counts[place][got.numbers[place]]++;
    }
    for (int place = 0; place < FEW; place++)
        assert_in_proportion(counts[place], NULL, FEW);
}
END_TEST

START_TEST(any_kind_of_dict_is_a_data_set_and_keeps_its_non_tensor_entries)
{
    enum { LABEL_LENGTH = 100 };
    tdict *content = data_set(ROWS), *data;
    label_rows(content, LABEL_LENGTH);
    OK(tdict_set_string(content, TDICT_KEY("task"), "reach"));
    if (_i < VARIANTS) {
        data = as_variant(content, _i, NULL);
    } else {
        tdict_format format = _i == VARIANTS ? TDICT_FORMAT_NATIVE : TDICT_FORMAT_MEMMAP_DIR;
        OK(tdict_save(content, scratch_path("data"),
                      TDICT_OPTS(tdict_save_opts, .format = format)));
        data = MADE(tdict_open, scratch_path("data"), NULL);
    }
    order expected = usual_order(0);
    AUTO_LOADER tdict_loader *loader = NEW_LOADER(data, BATCH, .workers = 2);
    for (int64_t first = 0; first < ROWS; first += BATCH) {
        int64_t count = ROWS - first < BATCH ? ROWS - first : BATCH;
        tdict *rows = MADE(tdict_sub, content, TDICT_ROWS(expected.numbers + first, count));
        ck_assert(dicts_equal(next_batch(loader), rows));
    }
}
END_TEST

/* With 2 batches of prefetch, the loader's own rows are as many as the stack's. */
START_TEST(a_lazy_stack_gives_dense_batches_of_the_keys_that_all_members_have)
{
    tdict *members[6];
    for (int i = 0; i < 6; i++)
        members[i] = keep_dict(new_rows(TDICT_NO_DIMS, i));
    put_zeros(members[1], A, TDICT_INT8, TDICT_NO_DIMS);
    AUTO_LOADER tdict_loader *loader = NEW_LOADER(MADE(tdict_lazy_stack, members, 6, 0), 2,
                                                  .prefetch = _i, .flags = TDICT_NO_SHUFFLE);
    for (int first = 0; first < 6; first += 2) {
        tdict *batch = next_batch(loader);
        ck_assert_int_eq(tdict_kind_of(batch), TDICT_DENSE);
        ck_assert(dicts_equal(batch, keep_dict(new_rows(TDICT_SHAPE(2), first))));
    }
}
END_TEST

START_TEST(rows_may_have_batch_dims_of_their_own)
{
    AUTO_LOADER tdict_loader *loader =
        new_loader(keep_dict(new_rows(TDICT_SHAPE(ROWS, 2), 0)), 3, NULL);
    tdict *batch = next_batch(loader);
    order expected = usual_order(0);
    ASSERT_BATCH(batch, "[3, 2]");
    for (int i = 0; i < 6; i++)
        ck_assert_int_eq(numbers_in(batch)[i], 2 * expected.numbers[i / 2] + i % 2);
}
END_TEST

START_TEST(bad_arguments_are_refused)
{
    tdict *data = data_set(4);
    REFUSED(TDICT_E_SHAPE, "no rows", tdict_loader_new, MADE(tdict_new, TDICT_NO_DIMS), 1, NULL, 1);
    REFUSED(TDICT_E_ARG, "0 rows", tdict_loader_new, data, 0, NULL, 1);
    REFUSED(TDICT_E_ARG, "-1 workers", tdict_loader_new, data, 1,
            TDICT_OPTS(tdict_loader_opts, .workers = -1), 1);
    REFUSED(TDICT_E_ARG, "prefetch of -1", tdict_loader_new, data, 1,
            TDICT_OPTS(tdict_loader_opts, .prefetch = -1), 1);
    REFUSED(TDICT_E_ARG, "flag", tdict_loader_new, data, 1,
            TDICT_OPTS(tdict_loader_opts, .flags = TDICT_SPARSE), 1);
    AUTO_LOADER tdict_loader *loader = new_loader(data, 2, NULL);
    static const int64_t nowhere[][2] = {{-1, 0}, {0, -1}, {0, 3}, {INT64_MAX, 0}};
    for (size_t i = 0; i < COUNT(nowhere); i++)
        FAILS(tdict_loader_seek(loader, nowhere[i][0], nowhere[i][1]), TDICT_E_INDEX, "no batch");
    assert_at(loader, 0, 0);
}
END_TEST

START_TEST(tell_follows_the_walk_and_seek_goes_to_any_position)
{
    order orders[] = {usual_order(0), usual_order(1), usual_order(2), usual_order(3)};
    AUTO_LOADER tdict_loader *loader = NEW_LOADER(data_set(ROWS), BATCH, .workers = _i);
    for (int step = 0; step < 2 * (BATCHES + 1); step++) {
        assert_at(loader, step / (BATCHES + 1), step % (BATCHES + 1));
        ck_assert(!next_batch(loader) == (step % (BATCHES + 1) == BATCHES));
    }
    for (int64_t batch = BATCHES; batch >= 0; batch--) {
        int64_t epoch = batch % 3;
        OK(tdict_loader_seek(loader, epoch, batch));
        assert_at(loader, epoch, batch);
        assert_goes_on_as(loader, orders[epoch], batch);
        assert_goes_on_as(loader, orders[epoch + 1], 0);
    }
}
END_TEST

static tdict_status write_seed(tdict_task *task)
{
    if (task->dict_count != 1 || task->rows != tdict_batch_size(task->dicts[0]).dims[0])
        return tdict_task_fail(task, "the task is not the batch");
    return tdict_fill_(task->dicts[0], *(tdict_key *)task->context, tdict_int((int32_t)task->seed));
}

START_TEST(a_seek_drops_what_was_fetched_before_a_write)
{
    tdict *data = data_set(BATCH);
    OK(tdict_share_memory_(data, NULL));
    AUTO_LOADER tdict_loader *loader = NEW_LOADER(data, BATCH, .prefetch = 4);
    for (int epoch = 0; epoch < 4; epoch++) {
        OK(tdict_fill_(data, ENV, tdict_int(epoch)));
        OK(tdict_loader_seek(loader, epoch, 0));
        ck_assert_int_eq(*(int32_t *)tdict_data(next_batch(loader), ENV, TDICT_INT32), epoch);
        usleep(2000); /* for the next epoch's batch to be fetched */
    }
}
END_TEST

static tdict_status add_a_key(tdict_task *task)
{
    tdict_status status = tdict_unlock(task->dicts[0]);
    return status ? status : tdict_add(task->dicts[0], TDICT_KEY("new"), TDICT_BOOL, TDICT_NO_DIMS);
}

START_TEST(a_transform_that_changes_the_entries_fails_its_batch)
{
    AUTO_LOADER tdict_loader *loader = NEW_LOADER(data_set(ROWS), BATCH, .transform = add_a_key);
    tdict *batch;
    ck_assert_int_eq(tdict_loader_next(loader, PATIENCE, &batch), TDICT_E_WORKER);
    ck_assert_ptr_nonnull(strstr(tdict_last_error(), "changed the batch's entries"));
}
END_TEST

START_TEST(a_transform_changes_the_batch_with_a_seed_for_each_loader_seed_epoch_and_batch)
{
    enum { SEEDS = 2 * 2 * BATCHES };
    tdict *data = data_set(ROWS);
    int32_t seeds[2][SEEDS];
    for (int run = 0; run < 4; run++) {
        AUTO_LOADER tdict_loader *loader =
            NEW_LOADER(data, BATCH, .workers = 1 + run, .seed = run % 2, .transform = write_seed,
                       .context = &ENV);
        for (int i = 0; i < 2 * BATCHES; i++) {
            OK(tdict_loader_seek(loader, i / BATCHES, i % BATCHES));
            seeds[run / 2][2 * i + run % 2] =
                *(int32_t *)tdict_data(next_batch(loader), ENV, TDICT_INT32);
        }
    }
    ck_assert_mem_eq(seeds[0], seeds[1], sizeof *seeds);
    for (int i = 0; i < SEEDS; i++)
        for (int earlier = 0; earlier < i; earlier++)
            ck_assert_int_ne(seeds[0][i], seeds[0][earlier]);
    ck_assert(dicts_equal(data, data_set(ROWS)));
}
END_TEST

typedef enum mishap { NO_MISHAP, FAIL, DIE, EXIT, HANG } mishap;

/* What befalls the batch that starts with the row `victim`. */
typedef struct script {
    atomic_int mishap, fetched, worker_pid;
    int64_t victim;
} script;

static tdict_status follow_script(tdict_task *task)
{
    script *plot = task->context;
    plot->worker_pid = getpid();
    plot->fetched++;
    if (numbers_in(task->dicts[0])[0] != plot->victim)
        return TDICT_OK;
    while (plot->mishap == HANG)
        usleep(200);
    if (plot->mishap == DIE)
        raise(SIGKILL);
    if (plot->mishap == EXIT)
        _exit(3);
    return plot->mishap == FAIL ? tdict_task_fail(task, "a bad row") : TDICT_OK;
}

static script *new_script(mishap what, int64_t batch)
{
    script *plot = shared_zeros(sizeof *plot);
    plot->mishap = what;
    plot->victim = usual_order(0).numbers[batch * BATCH];
    return plot;
}

static tdict_loader *new_scripted(script *plot, int workers, int prefetch)
{
    return NEW_LOADER(data_set(ROWS), BATCH, .workers = workers, .prefetch = prefetch,
                      .transform = follow_script, .context = plot);
}

static bool within_patience(const atomic_int *counter, int value)
{
    for (int naps = 0; *counter < value && naps < PATIENCE * 1000; naps++)
        usleep(1000);
    return *counter >= value;
}

START_TEST(batches_are_fetched_ahead_and_never_into_the_one_that_is_held)
{
    order expected = usual_order(0);
    script *plot = new_script(NO_MISHAP, 0);
    AUTO_LOADER tdict_loader *loader = new_scripted(plot, _i + 1, _i);
    for (int number = 0; number < BATCHES - 1; number++) {
        tdict *held = next_batch(loader);
        ck_assert_msg(within_patience(&plot->fetched, number + 2), "nothing was fetched ahead");
        ck_assert_int_le(plot->fetched, number + 1 + _i);
        ck_assert_mem_eq(numbers_in(held), expected.numbers + number * BATCH,
                         BATCH * sizeof(int64_t));
    }
}
END_TEST

static const struct {
    mishap what;
    int workers;
    const char *words;
} mishaps[] = {{FAIL, 1, "a bad row"},
               {FAIL, 3, "batch 2 of epoch 0"},
               {DIE, 1, "signal 9"},
               {DIE, 3, "signal 9"},
               {EXIT, 2, "code 3"}};

START_TEST(a_batch_that_fails_does_so_in_its_turn_and_can_be_asked_for_again)
{
    order expected = usual_order(0), next_epoch = usual_order(1);
    script *plot = new_script(mishaps[_i].what, 2);
    AUTO_LOADER tdict_loader *loader = new_scripted(plot, mishaps[_i].workers, 0);
    for (int number = 0; number < 2; number++)
        ck_assert_int_eq(numbers_in(next_batch(loader))[0], expected.numbers[number * BATCH]);
    for (int attempt = 0; attempt < 4; attempt++) {
        REFUSED(TDICT_E_WORKER, mishaps[_i].words, tdict_loader_next, loader, PATIENCE);
        assert_at(loader, 0, 2);
    }
    plot->mishap = NO_MISHAP;
    assert_goes_on_as(loader, expected, 2);
    assert_goes_on_as(loader, next_epoch, 0);
}
END_TEST

/* Polling with a timeout of 0 must get a worker replaced as well. */
START_TEST(workers_killed_from_outside_cost_no_rows)
{
    order expected = usual_order(0);
    script *plot = new_script(NO_MISHAP, 0);
    AUTO_LOADER tdict_loader *loader = new_scripted(plot, 1 + _i / 2, 0);
    pid_t killed = 0;
    for (int number = 0; number < BATCHES; number++) {
        AUTO tdict *batch = NULL;
        for (tdict_status status;
             (status = tdict_loader_next(loader, _i % 2 * PATIENCE, &batch));) {
            ck_assert_msg(status == TDICT_E_WORKER || (status == TDICT_E_TIMEOUT && _i % 2 == 0),
                          "%s", tdict_last_error());
            usleep(1000);
        }
        ck_assert_int_eq(numbers_in(batch)[0], expected.numbers[number * BATCH]);
        pid_t worker = atomic_exchange(&plot->worker_pid, 0);
        if (worker && worker != killed)
            kill(killed = worker, SIGKILL);
    }
}
END_TEST

static bool always(void *context)
{
    (void)context;
    return true;
}

START_TEST(a_slow_batch_times_out_or_is_interrupted_and_then_comes)
{
    order expected = usual_order(0);
    script *plot = new_script(HANG, 1);
    AUTO_LOADER tdict_loader *loader = new_scripted(plot, _i, 0);
    next_batch(loader);
    REFUSED(TDICT_E_TIMEOUT, "timed out", tdict_loader_next, loader, 0);
    REFUSED(TDICT_E_TIMEOUT, "timed out", tdict_loader_next, loader, 0.03);
    tdict_set_interrupt_check(always, NULL);
    REFUSED(TDICT_E_INTERRUPTED, "interrupted", tdict_loader_next, loader, TDICT_FOREVER);
    tdict_set_interrupt_check(NULL, NULL);
    assert_at(loader, 0, 1);
    plot->mishap = NO_MISHAP;
    assert_goes_on_as(loader, expected, 1);
}
END_TEST

START_TEST(release_ends_a_stuck_worker_and_leaves_the_last_batch_readable)
{
    int64_t first_row = usual_order(0).numbers[0];
    script *plot = new_script(HANG, 1);
    tdict_loader *loader = new_scripted(plot, 1, 0);
    tdict *batch = next_batch(loader);
    ck_assert(within_patience(&plot->fetched, 2));
    tdict_loader_release(loader);
    ck_assert_int_eq(kill(plot->worker_pid, 0), -1);
    ck_assert_int_eq(numbers_in(batch)[0], first_row);
}
END_TEST

static void note_stage(tdict_fork_stage stage, void *stages)
{
    *(int *)stages = *(int *)stages * 10 + (int)stage;
}

static tdict_status write_stages(tdict_task *task)
{
    return tdict_fill_(task->dicts[0], ENV, tdict_int(*(int *)task->context));
}

START_TEST(the_fork_hook_is_given_the_callers_context)
{
    int stages = 0;
    AUTO_LOADER tdict_loader *loader =
        NEW_LOADER(data_set(ROWS), BATCH, .workers = 2, .transform = write_stages,
                   .at_fork = note_stage, .context = &stages);
    for (tdict *batch; (batch = next_batch(loader));)
        ck_assert_int_eq(*(int32_t *)tdict_data(batch, ENV, TDICT_INT32), 13);
    ck_assert_int_eq(stages, 12);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("loader");
    TCase *tests = add_kinds_case(suite, "order");
    tcase_add_loop_test(tests, the_order_is_the_same_for_any_workers_prefetch_and_batch_size, 0,
                        COUNT(setups));
    tcase_add_loop_test(
        tests, the_order_is_the_same_in_every_release_and_differs_by_epoch_and_by_seed, 0, 2);
    tcase_add_loop_test(tests, each_row_comes_once_an_epoch_unless_its_batch_is_dropped, 0,
                        4 * COUNT(sizes));
    tcase_add_test(tests, every_row_is_equally_likely_in_every_place);
    tcase_add_loop_test(tests, tell_follows_the_walk_and_seek_goes_to_any_position, 1, 4);
    tests = add_kinds_case(suite, "data");
    tcase_add_loop_test(tests, any_kind_of_dict_is_a_data_set_and_keeps_its_non_tensor_entries, 0,
                        VARIANTS + 2);
    tcase_add_loop_test(tests, a_lazy_stack_gives_dense_batches_of_the_keys_that_all_members_have,
                        1, 4);
    tcase_add_test(tests, rows_may_have_batch_dims_of_their_own);
    tcase_add_test(tests, bad_arguments_are_refused);
    tests = add_kinds_case(suite, "workers");
    tcase_add_test(tests,
                   a_transform_changes_the_batch_with_a_seed_for_each_loader_seed_epoch_and_batch);
    tcase_add_test(tests, a_transform_that_changes_the_entries_fails_its_batch);
    tcase_add_test(tests, a_seek_drops_what_was_fetched_before_a_write);
    tcase_add_test(tests, the_fork_hook_is_given_the_callers_context);
    tcase_add_loop_test(tests, batches_are_fetched_ahead_and_never_into_the_one_that_is_held, 1, 4);
    tcase_add_loop_test(tests, a_batch_that_fails_does_so_in_its_turn_and_can_be_asked_for_again, 0,
                        COUNT(mishaps));
    tcase_add_loop_test(tests, workers_killed_from_outside_cost_no_rows, 0, 4);
    tcase_add_loop_test(tests, a_slow_batch_times_out_or_is_interrupted_and_then_comes, 1, 3);
    tcase_add_test(tests, release_ends_a_stuck_worker_and_leaves_the_last_batch_readable);
    return suite;
}
