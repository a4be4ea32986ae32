/* Mapping a pool over the chunks of a dict. */
#include "support/pool.h"

#include <signal.h>

enum { MAX_ROWS = 1000 };

#define MAP_OPTS(...) TDICT_OPTS(tdict_map_opts, __VA_ARGS__)

/* Like a worker's script, but for whoever takes the chunk. */
typedef struct chunk {
    _Atomic hold hold;
    _Atomic mishap mishap;
    atomic_int visits;
    tdict_task seen;
} chunk;

static chunk *chunks; /* by first row */

static void make_chunks(void)
{
    chunks = shared_zeros(MAX_ROWS * sizeof *chunks);
}

static tdict_status do_chunk(tdict_task *task)
{
    chunk *own = &chunks[task->first_row];
    own->seen = *task;
    own->visits++;
    while (own->hold == STUCK || (own->hold && !tdict_task_cancelled(task)))
        nap();
    return own->mishap ? suffer(task, own->mishap) : add_command(task);
}

static tdict_pool *new_mapper(int workers)
{
    return new_pool(POOL_OPTS(.workers = workers, .run = do_chunk));
}

static tdict_status map_by(tdict_pool *pool, const tdict *in, tdict *out, int64_t chunk_rows)
{
    return tdict_pool_map(pool, in, out, MAP_OPTS(.command = 100, .chunk_rows = chunk_rows),
                          PATIENCE);
}

static int count_visits(void)
{
    int visits = 0;
    for (int row = 0; row < MAX_ROWS; row++)
        visits += chunks[row].visits;
    return visits;
}

static const struct chunking {
    int64_t rows, asked, chunk_rows;
} chunkings[] = {{12, 4, 4}, {13, 4, 4},  {7, 1, 1},   {5, INT64_MAX, 5},
                 {1, 0, 1},  {256, 0, 1}, {257, 0, 2}, {1000, 0, 4}};

START_TEST(every_chunk_is_done_once)
{
    const struct chunking *chunking = &chunkings[_i];
    AUTO_POOL tdict_pool *pool = new_mapper(3);
    AUTO tdict *in = new_shared_rows(chunking->rows);
    AUTO tdict *out = new_shared_rows(chunking->rows);
    OK(map_by(pool, in, out, chunking->asked));
    assert_counts_from(in, 0);
    assert_counts_from(out, 100);
    for (int64_t row = 0; row < chunking->rows; row++) {
        bool first = row % chunking->chunk_rows == 0;
        int64_t left = chunking->rows - row,
                rows = left < chunking->chunk_rows ? left : chunking->chunk_rows;
        REQUIRE(chunks[row].visits == first && chunks[row].seen.rows == (first ? rows : 0),
                "row %d", (int)row);
    }
}
END_TEST

/* The first three are used in place. */
enum { OWN, SEGMENT, NATIVE_FILE, HEAP, DIRECTORY, SHARED_SLICE, HEAP_SUB_DICT, STACK, HOMES };

enum { ROWS = 6 };

static tdict *stack_of_clones(const tdict *td)
{
    tdict *members[ROWS], *stack;
    for (int row = 0; row < ROWS; row++)
        OK(tdict_index_copy(td, TDICT_AT(row), NULL, &members[row]));
    OK(tdict_lazy_stack(members, ROWS, 0, &stack));
    for (int row = 0; row < ROWS; row++)
        tdict_release(members[row]);
    return stack;
}

/* The same values as new_counted_rows(ROWS). */
static tdict *new_rows_in(int home, const char *name)
{
    bool part = home == SHARED_SLICE || home == HEAP_SUB_DICT;
    AUTO tdict *td = new_counted_rows(ROWS + part);
    tdict *view = NULL;
    if (home == OWN || home == SEGMENT || home == SHARED_SLICE)
        OK(tdict_share_memory_(td, NULL));
    if (home == NATIVE_FILE || home == DIRECTORY) {
        OK(save_as(td, scratch_path(name),
                   home == DIRECTORY ? TDICT_FORMAT_MEMMAP_DIR : TDICT_FORMAT_NATIVE));
        return open_as(scratch_path(name), TDICT_READ_WRITE);
    }
    if (home == SHARED_SLICE)
        OK(tdict_index(td, TDICT_RANGE(0, ROWS), &view));
    if (home == HEAP_SUB_DICT)
        OK(tdict_sub(td, TDICT_ROWS(((int64_t[]){0, 1, 2, 3, 4, 5}), ROWS), &view));
    if (home == STACK)
        view = stack_of_clones(td);
    return view ? view : tdict_retain(td);
}

START_TEST(any_kind_of_input_maps_to_any_kind_of_output)
{
    AUTO tdict *own_in = new_rows_in(OWN, NULL);
    AUTO tdict *own_out = new_rows_in(OWN, NULL);
    AUTO_POOL tdict_pool *pool =
        new_pool(POOL_OPTS(.workers = 2, .run = do_chunk, .dicts = (tdict *[]){own_out, own_in},
                           .dict_count = 2));
    AUTO tdict *in = _i == OWN ? tdict_retain(own_in) : new_rows_in(_i, "in");
    for (int home = 0; home < HOMES; home++) {
        AUTO tdict *out = home == OWN ? tdict_retain(own_out)
                                      : new_rows_in(home, home == DIRECTORY ? "directory" : "file");
        OK(map_by(pool, in, out, 4));
        assert_counts_from(out, 100);
    }
    assert_counts_from(in, 0);
}
END_TEST

START_TEST(a_failed_map_leaves_a_copied_output_alone)
{
    AUTO tdict *in = new_counted_rows(ROWS);
    AUTO tdict *out = new_rows_in(_i, "out");
    AUTO_POOL tdict_pool *pool =
        new_pool(POOL_OPTS(.workers = 1, .run = do_chunk, .dicts = _i == OWN ? &out : NULL,
                           .dict_count = _i == OWN));
    chunks[2].mishap = EXPLAINS;
    FAILS(map_by(pool, in, out, 2), TDICT_E_WORKER, "no level 40");
    if (_i <= NATIVE_FILE)
        ASSERT_VALUES(out, VALUE, 100, 101, 2, 3, 4, 5);
    else
        assert_counts_from(out, 0);
    ck_assert_int_eq(count_visits(), 2);
}
END_TEST

static tdict_status copy_chunk(tdict_task *task)
{
    return tdict_copy_(task->dicts[1], task->dicts[0]);
}

START_TEST(nested_and_non_tensor_entries_are_mapped_too)
{
    AUTO_POOL tdict_pool *pool = new_pool(POOL_OPTS(.workers = 2, .run = copy_chunk));
    AUTO tdict *in = new_sample(1);
    AUTO tdict *out = new_sample(50);
    OK(map_by(pool, in, out, 3));
    ck_assert(is_sample(out, 1));
}
END_TEST

START_TEST(an_own_dict_that_was_changed_is_mapped_as_it_is_now)
{
    AUTO tdict *own = new_shared_rows(ROWS);
    AUTO tdict *out = new_counted_rows(ROWS);
    AUTO_POOL tdict_pool *pool = new_pool(POOL_OPTS(.workers = 2, .run = do_chunk, ONE_DICT(own)));
    OK(tdict_unlock(own));
    add_ramp(own, VALUE, TDICT_INT64, (tdict_shape){0}, 20);
    OK(map_by(pool, own, out, 2));
    assert_counts_from(out, 120);
}
END_TEST

START_TEST(a_map_needs_no_output_and_leaves_workers_on_their_own_rows)
{
    AUTO tdict *own = new_shared_rows(ROWS);
    AUTO_POOL tdict_pool *pool = new_pool(POOL_OPTS(.workers = 2, .run = do_chunk, ONE_DICT(own)));
    OK(tdict_pool_run(pool, 1, PATIENCE));
    uint64_t seed = chunks[3].seen.seed;
    OK(tdict_pool_send(pool, TDICT_ALL_WORKERS, 10));
    OK(tdict_pool_map(pool, own, NULL, NULL, PATIENCE));
    ck_assert(chunks[5].seen.dict_count == 1 && chunks[5].seen.command == 0);
    OK(tdict_pool_run(pool, 1000, PATIENCE));
    assert_counts_from(own, 1011);
    ck_assert_uint_eq(chunks[3].seen.seed, seed);
}
END_TEST

static void collect_seeds(int workers, uint64_t pool_seed, uint64_t *seeds)
{
    AUTO_POOL tdict_pool *pool =
        new_pool(POOL_OPTS(.workers = workers, .run = do_chunk, .seed = pool_seed));
    AUTO tdict *td = new_counted_rows(ROWS);
    OK(map_by(pool, td, td, 1));
    assert_counts_from(td, 100);
    for (int row = 0; row < ROWS; row++)
        seeds[row] = chunks[row].seen.seed;
}

START_TEST(seeds_go_by_the_chunk_whatever_the_number_of_workers)
{
    uint64_t seeds[2 * ROWS], again[ROWS];
    collect_seeds(1, 7, seeds);
    collect_seeds(1, 8, seeds + ROWS);
    collect_seeds(4, 7, again);
    ck_assert_mem_eq(seeds, again, sizeof again);
    for (int i = 0; i < COUNT(seeds); i++)
        for (int j = 0; j < i; j++)
            REQUIRE(seeds[i] != seeds[j], "seeds %d and %d are the same", j, i);
}
END_TEST

typedef struct watch {
    tdict_pool *pool;
    int64_t done, total;
    int calls, calls_at_the_end;
    int64_t cancel_at;
} watch;

static void follow(int64_t done, int64_t total, void *context)
{
    watch *self = context;
    REQUIRE(done >= self->done && done <= total, "progress went to %d", (int)done);
    self->done = done;
    self->total = total;
    self->calls++;
    self->calls_at_the_end += done == total;
}

static void free_the_first_chunk_last(int64_t done, int64_t total, void *context)
{
    follow(done, total, context);
    if (done == total - 2)
        chunks[0].hold = NOT_HELD;
}

START_TEST(a_free_worker_does_all_the_chunks_that_a_slow_one_cannot)
{
    AUTO_POOL tdict_pool *pool = new_mapper(2);
    AUTO tdict *td = new_shared_rows(40);
    watch seen = {0};
    chunks[0].hold = STUCK;
    OK(tdict_pool_map(pool, td, td,
                      MAP_OPTS(.command = 100, .chunk_rows = 2,
                               .progress = free_the_first_chunk_last, .context = &seen),
                      PATIENCE));
    assert_counts_from(td, 100);
    for (int row = 2; row < 40; row += 2)
        ck_assert_int_eq(chunks[row].seen.worker, 1 - chunks[0].seen.worker);
    ck_assert(seen.done == 40 && seen.total == 40 && seen.calls_at_the_end == 1);
}
END_TEST

static void cancel_when_due(int64_t done, int64_t total, void *context)
{
    watch *self = context;
    follow(done, total, self);
    if (done == self->cancel_at && chunks[done].visits)
        MUST(tdict_pool_cancel(self->pool));
}

/* Even while the very first chunk is in hand, and so there is nothing new to report. */
START_TEST(progress_can_cancel_a_map)
{
    AUTO_POOL tdict_pool *pool = new_mapper(1);
    AUTO tdict *td = new_counted_rows(ROWS);
    watch seen = {.pool = pool, .cancel_at = _i};
    chunks[_i].hold = HELD_UNTIL_CANCELLED;
    FAILS(tdict_pool_map(pool, td, td,
                         MAP_OPTS(.command = 7, .chunk_rows = 1, .progress = cancel_when_due,
                                  .context = &seen),
                         PATIENCE),
          TDICT_E_INTERRUPTED, "cancelled");
    ck_assert_int_eq(count_visits(), _i + 1);
    assert_counts_from(td, 0);
    chunks[_i].hold = NOT_HELD;
    OK(map_by(pool, td, td, 1));
    assert_counts_from(td, 100);
}
END_TEST

static void restart_the_stuck_worker(int64_t done, int64_t total, void *context)
{
    watch *self = context;
    if (done == total - 1 && !self->calls++)
        MUST(tdict_pool_restart(self->pool, chunks[0].seen.worker, PATIENCE));
}

START_TEST(a_map_fails_if_progress_restarts_a_worker_that_has_a_chunk)
{
    AUTO_POOL tdict_pool *pool = new_mapper(2);
    AUTO tdict *td = new_counted_rows(ROWS);
    watch seen = {.pool = pool};
    chunks[0].hold = STUCK;
    FAILS(tdict_pool_map(pool, td, td,
                         MAP_OPTS(.command = 7, .chunk_rows = 1,
                                  .progress = restart_the_stuck_worker, .context = &seen),
                         PATIENCE),
          TDICT_E_STATE, "restarted");
    assert_counts_from(td, 0);
}
END_TEST

START_TEST(a_map_that_times_out_starts_no_more_chunks)
{
    AUTO_POOL tdict_pool *pool = new_mapper(1);
    AUTO tdict *td = new_shared_rows(ROWS);
    chunks[0].hold = STUCK;
    FAILS(tdict_pool_map(pool, td, td, MAP_OPTS(.chunk_rows = 1), MOMENT), TDICT_E_TIMEOUT,
          "worker 0");
    chunks[0].hold = NOT_HELD;
    OK(tdict_pool_wait(pool, PATIENCE));
    ck_assert_int_eq(count_visits(), chunks[0].visits);
    OK(map_by(pool, td, td, 1));
    assert_counts_from(td, 100);
}
END_TEST

START_TEST(a_failure_names_the_rows_of_its_chunk)
{
    bool dies = _i % 2;
    int64_t first_row = _i / 2 ? 8 : 4, rows = _i / 2 ? 2 : 4;
    AUTO_POOL tdict_pool *pool = new_mapper(3);
    AUTO tdict *in = new_counted_rows(10);
    AUTO tdict *out = new_shared_rows(10);
    chunks[first_row].mishap = dies ? IS_KILLED : EXPLAINS;
    FAILS(map_by(pool, in, out, 4), TDICT_E_WORKER, _i / 2 ? "rows 8 to 9" : "rows 4 to 7");
    const tdict_failure_info *failure = tdict_pool_failure(pool);
    ck_assert_int_eq(failure->worker, chunks[first_row].seen.worker);
    ck_assert(failure->first_row == first_row && failure->rows == rows && failure->alive == !dies);

    chunks[first_row].mishap = NO_MISHAP;
    if (dies)
        OK(tdict_pool_restart(pool, failure->worker, PATIENCE));
    OK(map_by(pool, in, out, 4));
    assert_counts_from(out, 100);
}
END_TEST

START_TEST(a_worker_that_died_beforehand_spoils_no_rows)
{
    AUTO_POOL tdict_pool *pool = new_mapper(2);
    AUTO tdict *td = new_counted_rows(ROWS);
    kill_worker(pool, 1);
    FAILS(map_by(pool, td, td, 1), TDICT_E_WORKER, "worker 1 is dead");
    ASSERT_FAILURE(pool, .worker = 1, .exit_code = -1, .signal = SIGKILL, .text = "signal 9");
    OK(tdict_pool_restart(pool, 1, PATIENCE));
    OK(map_by(pool, td, td, 1));
    assert_counts_from(td, 100);
}
END_TEST

START_TEST(an_empty_input_runs_no_callback_and_reports_its_end)
{
    AUTO_POOL tdict_pool *pool = new_mapper(2);
    AUTO tdict *td = _i ? new_shared_rows(0) : new_counted_rows(0);
    watch seen = {.total = -1};
    OK(tdict_pool_map(pool, td, td, MAP_OPTS(.progress = follow, .context = &seen), PATIENCE));
    ck_assert(seen.calls == 1 && seen.total == 0);
    ck_assert_int_eq(count_visits(), 0);
}
END_TEST

START_TEST(bad_arguments_start_no_chunk)
{
    AUTO_POOL tdict_pool *pool = new_mapper(1);
    AUTO tdict *td = new_counted_rows(ROWS);
    AUTO tdict *shorter = new_counted_rows(ROWS - 1);
    AUTO tdict *row = NULL;
    OK(tdict_index(td, TDICT_AT(0), &row));
    FAILS(map_by(NULL, td, td, 1), TDICT_E_ARG, "NULL");
    FAILS(map_by(pool, NULL, td, 1), TDICT_E_ARG, "NULL");
    FAILS(map_by(pool, td, td, -1), TDICT_E_ARG, "-1 rows");
    FAILS(map_by(pool, row, NULL, 1), TDICT_E_SHAPE, "no rows");
    FAILS(map_by(pool, td, row, 1), TDICT_E_SHAPE, "6 rows");
    FAILS(map_by(pool, td, shorter, 1), TDICT_E_SHAPE, "[5]");
    FAILS(tdict_pool_map(pool, td, td, &(tdict_map_opts){0}, 0), TDICT_E_ARG, "struct_size");
    ck_assert_int_eq(count_visits(), 0);
}
END_TEST

START_TEST(a_read_only_dict_is_an_input_but_no_output)
{
    AUTO_POOL tdict_pool *pool = new_mapper(1);
    AUTO tdict *writable = new_rows_in(_i ? DIRECTORY : NATIVE_FILE, "rows");
    AUTO tdict *read_only = open_as(scratch_path("rows"), TDICT_READ_ONLY);
    AUTO tdict *td = new_counted_rows(ROWS);
    FAILS(map_by(pool, td, read_only, 1), TDICT_E_READ_ONLY, "read-only");
    ck_assert_int_eq(count_visits(), 0);
    assert_counts_from(writable, 0);
    OK(map_by(pool, read_only, td, 1));
    assert_counts_from(td, 100);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("pool map");
    TCase *tests = add_case(suite, "pool map");
    tcase_add_checked_fixture(tests, make_chunks, NULL);
    tcase_add_loop_test(tests, every_chunk_is_done_once, 0, COUNT(chunkings));
    tcase_add_loop_test(tests, any_kind_of_input_maps_to_any_kind_of_output, 0, HOMES);
    tcase_add_loop_test(tests, a_failed_map_leaves_a_copied_output_alone, 0, HOMES);
    tcase_add_test(tests, nested_and_non_tensor_entries_are_mapped_too);
    tcase_add_test(tests, an_own_dict_that_was_changed_is_mapped_as_it_is_now);
    tcase_add_test(tests, a_map_needs_no_output_and_leaves_workers_on_their_own_rows);
    tcase_add_test(tests, seeds_go_by_the_chunk_whatever_the_number_of_workers);
    tcase_add_test(tests, a_free_worker_does_all_the_chunks_that_a_slow_one_cannot);
    tcase_add_loop_test(tests, progress_can_cancel_a_map, 0, 3);
    tcase_add_test(tests, a_map_fails_if_progress_restarts_a_worker_that_has_a_chunk);
    tcase_add_test(tests, a_map_that_times_out_starts_no_more_chunks);
    tcase_add_loop_test(tests, a_failure_names_the_rows_of_its_chunk, 0, 4);
    tcase_add_test(tests, a_worker_that_died_beforehand_spoils_no_rows);
    tcase_add_loop_test(tests, an_empty_input_runs_no_callback_and_reports_its_end, 0, 2);
    tcase_add_test(tests, bad_arguments_start_no_chunk);
    tcase_add_loop_test(tests, a_read_only_dict_is_an_input_but_no_output, 0, 2);
    return suite;
}
