/* The protocols between processes, run on threads so that ThreadSanitizer can judge them. It goes
 * by address, so all threads use one mapping. The values are checked too, for builds without it. */
#include "ipc/pool/pool.h"
#include "replay/ring.h"
#include "support/files.h"
#include "support/tagged_rows.h"

#include <inttypes.h>
#include <pthread.h>
#include <unistd.h>

enum { WIDTH = 16, PATIENCE = 60, MAX_THREADS = 12 };

typedef struct thread {
    pthread_t id;
    void (*body)(int number);
    int number;
} thread;

static thread threads[MAX_THREADS];
static int thread_count;

static void *run_thread(void *context)
{
    const thread *self = context;
    self->body(self->number);
    return NULL;
}

static void start_threads(void (*body)(int number), int count)
{
    for (int number = 0; number < count; number++) {
        thread *it = &threads[thread_count++];
        *it = (thread){.body = body, .number = number};
        REQUIRE(!pthread_create(&it->id, NULL, run_thread, it), "cannot start a thread");
    }
}

/* The last `count` to have been started. */
static void join_threads(int count)
{
    while (count--)
        pthread_join(threads[--thread_count].id, NULL);
}

/* Threads go on until each has taken its steps, so they overlap however they are scheduled.
 * Relaxed, because any order that the test itself made could hide a race. */
static atomic_int unfinished;

static bool goes_on(int64_t step, int64_t steps)
{
    if (step == steps)
        atomic_fetch_sub_explicit(&unfinished, 1, memory_order_relaxed);
    if (step >= steps)
        usleep(100);
    return atomic_load_explicit(&unfinished, memory_order_relaxed);
}

/* Boards */

enum { BOARD_ROWS = 4, READERS = 3, BOARD_STEPS = 1000 };

static tdict_board *board;
static int board_writers;
static _Atomic uint64_t published;

static void publish_versions(int number)
{
    (void)number;
    AUTO tdict *weights = new_proof(TDICT_SHAPE(BOARD_ROWS), WIDTH, 0);
    for (int64_t step = 0; goes_on(step, 4 * BOARD_STEPS); step++) {
        write_proof(weights, (int64_t)tdict_board_version(board) + 1);
        tdict_status status = tdict_board_publish(board, weights);
        REQUIRE(!status || (status == TDICT_E_STATE && board_writers > 1), "%s",
                tdict_last_error());
        atomic_fetch_add_explicit(&published, !status, memory_order_relaxed);
    }
}

/* Reader 0 waits for each new version, and the others take what there is. */
static void read_versions(int number)
{
    AUTO tdict *held = NULL;
    int64_t held_tag = 0;
    uint64_t newest = 0, version;
    for (int64_t step = 0; goes_on(step, BOARD_STEPS); step++) {
        tdict *view;
        if (!number && step < BOARD_STEPS)
            MUST(tdict_board_wait(board, ++newest, PATIENCE));
        MUST(tdict_board_latest(board, &view, &version));
        int64_t tag = proven_run(view, 0, BOARD_ROWS);
        REQUIRE(version >= newest, "version %" PRIu64 " came after %" PRIu64, version, newest);
        REQUIRE(board_writers > 1 ? tag != TORN : tag == (int64_t)version,
                "version %" PRIu64 " has tag %" PRId64, version, tag);
        REQUIRE(!held || proven_run(held, 0, BOARD_ROWS) == held_tag, "a held version changed");
        tdict_release(held);
        held = view;
        held_tag = tag;
        newest = version;
    }
}

START_TEST(writers_and_readers_share_a_board_handle)
{
    AUTO tdict *first = new_proof(TDICT_SHAPE(BOARD_ROWS), WIDTH, 1);
    OK(tdict_board_new(first, NULL, &board));
    board_writers = _i;
    published = 0;
    unfinished = board_writers + READERS;
    start_threads(publish_versions, board_writers);
    start_threads(read_versions, READERS);
    join_threads(thread_count);
    ck_assert_uint_eq(tdict_board_version(board), 1 + published);
    tdict_board_release(board);
}
END_TEST

/* Replay buffers */

enum { CAPACITY = 200, WRITERS = 2, SAMPLERS = TDICT_SAMPLE_UNIFORM + 1, UPDATERS = 2 };
enum { WRITE_ROWS = 5, SLICES = 4, SLICE_STEPS = 3, BATCH = SLICES * SLICE_STEPS };
enum { REPLAY_STEPS = 2000, CHECKPOINTS = 5 };

static tdict_replay *replay;

/* Writers share the handle's table of episodes, so their episode numbers must differ. */
static void add_rows(int number)
{
    AUTO tdict *rows = new_proof(TDICT_SHAPE(WRITE_ROWS), WIDTH, 0);
    for (int64_t step = 0; goes_on(step, REPLAY_STEPS); step++) {
        write_proof(rows, ((int64_t)number << PROOF_STREAM_BIT) + step * WRITE_ROWS);
        MUST(tdict_replay_extend(replay, rows, PATIENCE, NULL));
    }
}

static void sample_and_check(tdict_sampler sampler)
{
    bool slices = sampler == TDICT_SAMPLE_SLICES;
    AUTO tdict *batch =
        new_proof(slices ? TDICT_SHAPE(SLICES, SLICE_STEPS) : TDICT_SHAPE(BATCH), WIDTH, 0);
    int64_t ids[BATCH], count, length = slices ? SLICE_STEPS : 1;
    float weights[BATCH];
    MUST(tdict_replay_sample(replay, batch,
                             TDICT_OPTS(tdict_sample_opts, .sampler = sampler,
                                        .beta = sampler == TDICT_SAMPLE_PRIORITIZED, .ids = ids,
                                        .weights = weights, .count = &count),
                             PATIENCE));
    for (int64_t row = 0; row < count; row += length)
        REQUIRE(is_proven_slice(batch, row, length) && weights[row] > 0 && weights[row] <= 1,
                "sampler %d went wrong at id %" PRId64, (int)sampler, ids[row]);
}

static void sample_rows(int sampler)
{
    for (int64_t step = 0; goes_on(step, REPLAY_STEPS); step++)
        sample_and_check((tdict_sampler)sampler);
}

/* Of rows that are there, are being written, and have gone. */
static void update_priorities(int number)
{
    unsigned seed = (unsigned)number;
    for (int64_t step = 0; goes_on(step, REPLAY_STEPS); step++) {
        int64_t ids[BATCH], cursor = tdict_replay_cursor(replay);
        float priorities[BATCH];
        for (int i = 0; i < BATCH; i++) {
            ids[i] = cursor - 1 - rand_r(&seed) % (2 * CAPACITY) % (cursor ? cursor : 1);
            priorities[i] = (float)(rand_r(&seed) % 1000) / 7;
        }
        MUST(tdict_replay_set_priorities(replay, ids, priorities, cursor ? BATCH : 0));
    }
}

/* The number of rows that pass for whole, or TORN if one of them is not. */
static int64_t count_proven_rows(const tdict_replay *resting)
{
    int64_t count = 0;
    for (int64_t slot = 0; slot < CAPACITY; slot++) {
        if (!tdi_is_whole(tdi_stamp_at(resting, slot)))
            continue;
        if (proven_tag(tdict_replay_data(resting), slot) == TORN)
            return TORN;
        count++;
    }
    return count;
}

static void save_checkpoints(int number)
{
    (void)number;
    for (int i = 0; i < CHECKPOINTS; i++) {
        tdict_replay *copy;
        sample_and_check(TDICT_SAMPLE_SLICES); /* waits for rows */
        MUST(tdict_replay_save(replay, scratch_path("checkpoint"), NULL));
        MUST(tdict_replay_load(scratch_path("checkpoint"), NULL, &copy));
        REQUIRE(priorities_are_exact(copy), "a checkpoint's priorities are off");
        REQUIRE(count_proven_rows(copy) > 0, "a checkpoint has a torn row, or none");
        tdict_replay_release(copy);
    }
    goes_on(0, 0);
}

START_TEST(writers_samplers_updaters_and_checkpoints_share_a_replay_handle)
{
    AUTO tdict *model = new_proof(TDICT_SHAPE(1), WIDTH, 0);
    OK(tdict_replay_new(model, CAPACITY, NULL,
                        TDICT_OPTS(tdict_replay_opts, .alpha = 0.6, .episode_key = PROOF_EPISODE,
                                   .done_key = PROOF_DONE),
                        &replay));
    unfinished = WRITERS + SAMPLERS + UPDATERS + 1;
    start_threads(sample_rows, SAMPLERS);
    start_threads(update_priorities, UPDATERS);
    start_threads(save_checkpoints, 1);
    start_threads(add_rows, WRITERS);
    join_threads(thread_count);
    ck_assert(priorities_are_exact(replay));
    ck_assert_int_eq(count_proven_rows(replay), CAPACITY);
    tdict_replay_release(replay);
}
END_TEST

static void add_one_row(int number)
{
    (void)number;
    AUTO tdict *row = new_proof(TDICT_NO_DIMS, WIDTH, 7);
    MUST(tdict_replay_add(replay, row, PATIENCE, NULL));
}

/* A sampler's own copying is hidden from ThreadSanitizer, since it may race by design. Here nothing
 * is overwritten, so the ring can be read in the open, with only the row's stamp to order that. */
START_TEST(a_row_is_written_before_it_can_be_drawn)
{
    AUTO tdict *batch = new_proof(TDICT_SHAPE(1), WIDTH, 0);
    OK(tdict_replay_new(batch, 1, NULL, NULL, &replay));
    start_threads(add_one_row, 1);
    MUST(tdict_replay_sample(replay, batch, NULL, PATIENCE));
    int64_t tag = proven_tag(tdict_replay_data(replay), 0);
    join_threads(1);
    ck_assert_int_eq(tag, 7);
    tdict_replay_release(replay);
}
END_TEST

/* Non-tensor entries */

enum { NOTE_ROWS = 8, NOTE_STEPS = 500, LONGEST_NOTE = 300 };
#define NOTE TDICT_KEY("note")

static tdict *noted;

/* Thread 0 writes to the whole batch, and the others to a row. A note is one letter, repeated. */
static void write_and_read_notes(int number)
{
    AUTO tdict *part = NULL;
    AUTO tdict *row = NULL;
    MUST(tdict_index(noted, number ? TDICT_AT(number) : TDICT_RANGE(0, NOTE_ROWS), &part));
    MUST(tdict_index(noted, TDICT_AT(1), &row));
    for (int step = 0; step < NOTE_STEPS; step++) {
        char note[LONGEST_NOTE + 1] = {0}, *seen;
        memset(note, 'a' + number, 1 + (size_t)step % LONGEST_NOTE);
        MUST(tdict_set_string_(part, NOTE, note));
        AUTO tdict *copy = NULL;
        MUST(tdict_clone(row, NULL, &copy));
        MUST(tdict_get_string(copy, NOTE, &seen));
        REQUIRE(strspn(seen, (char[]){*seen, '\0'}) == strlen(seen), "a torn note: %s", seen);
        tdict_string_free(seen);
    }
}

START_TEST(threads_write_and_read_one_non_tensor_entry)
{
    OK(tdict_new(TDICT_SHAPE(NOTE_ROWS), &noted));
    OK(tdict_set_string(noted, NOTE, "a"));
    start_threads(write_and_read_notes, 3);
    join_threads(3);
    tdict_release(noted);
}
END_TEST

/* Pools */

enum { WORKERS = 3, POOL_ROWS = 10, POOL_STEPS = 500 };
enum { UNTIL_CANCELLED = -1, FAIL_IN_WORKER_1 = -2 };

static tdict_pool *pool;
static tdict *inputs, *outputs;
static char pool_name[32];
static tdict *owners_dicts[2];
static tdi_storage *owners_control;
static int cancellations[WORKERS], farewells[WORKERS];

/* Plain reads and writes, which only the mailboxes put in order. */
static tdict_status shift_tags(tdict_task *task)
{
    if (task->command == FAIL_IN_WORKER_1)
        return task->worker == 1 ? tdict_task_fail(task, "as asked") : TDICT_OK;
    if (task->command == UNTIL_CANCELLED) {
        while (!tdict_task_cancelled(task))
            usleep(50);
        cancellations[task->worker]++;
        return TDICT_OK;
    }
    write_proof(task->dicts[1], proven_run(task->dicts[0], 0, task->rows) + task->command);
    return TDICT_OK;
}

static void say_farewell(tdict_task *task)
{
    farewells[task->worker]++;
}

static tdict_status serve_at_the_owners_addresses(tdi_worker *worker)
{
    worker->control = (tdi_pool_control *)owners_control->base;
    worker->whole_dicts = owners_dicts;
    return tdi_worker_main(worker);
}

static void serve(int worker)
{
    MUST(tdi_pool_serve_by(pool_name, worker,
                           TDICT_OPTS(tdict_serve_opts, .run = shift_tags, .exit = say_farewell),
                           PATIENCE, serve_at_the_owners_addresses));
}

static void open_pool(bool spinning)
{
    snprintf(pool_name, sizeof pool_name, "races-%d", getpid());
    owners_dicts[0] = inputs = new_proof(TDICT_SHAPE(POOL_ROWS), WIDTH, 0);
    owners_dicts[1] = outputs = new_proof(TDICT_SHAPE(POOL_ROWS), WIDTH, 0);
    OK(tdict_share_memory_(inputs, NULL));
    OK(tdict_share_memory_(outputs, NULL));
    OK(tdict_pool_new(TDICT_OPTS(tdict_pool_opts, .workers = WORKERS, .attached = WORKERS,
                                 .name = pool_name, .dicts = owners_dicts, .dict_count = 2,
                                 .grace = PATIENCE),
                      PATIENCE, &pool));
    pool->control->schedule.spin_limit = spinning ? 100000 : 0;
    owners_control = tdi_storage_retain(pool->segment);
    memset(cancellations, 0, sizeof cancellations);
    memset(farewells, 0, sizeof farewells);
    start_threads(serve, WORKERS);
    OK(tdict_pool_run(pool, 0, PATIENCE));
}

static void close_pool(void)
{
    tdict_pool_release(pool);
    join_threads(WORKERS);
    for (int worker = 0; worker < WORKERS; worker++)
        ck_assert_int_eq(farewells[worker], 1);
    tdi_storage_drop(owners_control, 1);
    tdict_release(inputs);
    tdict_release(outputs);
}

START_TEST(runs_and_maps_see_the_owners_writes_and_show_their_own)
{
    open_pool(_i);
    for (int64_t step = 1; step <= POOL_STEPS; step++) {
        const tdict_map_opts *chunks =
            TDICT_OPTS(tdict_map_opts, .command = step, .chunk_rows = 1 + step % 4);
        write_proof(inputs, 100 * step);
        MUST(step % 3 ? tdict_pool_run(pool, step, PATIENCE)
                      : tdict_pool_map(pool, inputs, outputs, chunks, PATIENCE));
        REQUIRE(proven_run(outputs, 0, POOL_ROWS) == 101 * step, "step %" PRId64, step);
    }
    close_pool();
}
END_TEST

static void send_with_new_inputs(int worker, int64_t command)
{
    int64_t first, rows;
    AUTO tdict *own = NULL;
    MUST(tdict_pool_rows(pool, worker, &first, &rows));
    MUST(tdict_index(inputs, TDICT_RANGE(first, first + rows), &own));
    write_proof(own, 100 * command);
    MUST(tdict_pool_send(pool, worker, command));
}

START_TEST(a_received_task_shows_its_rows_while_others_run)
{
    open_pool(_i);
    int64_t command = 0, sent[WORKERS];
    for (int worker = 0; worker < WORKERS; worker++)
        send_with_new_inputs(worker, sent[worker] = ++command);
    for (int step = 0; step < POOL_STEPS; step++) {
        int count = 1 + step % WORKERS, done[WORKERS];
        MUST(tdict_pool_receive(pool, count, PATIENCE, done));
        for (int i = 0; i < count; i++) {
            int64_t first, rows;
            MUST(tdict_pool_rows(pool, done[i], &first, &rows));
            REQUIRE(proven_run(outputs, first, rows) == 101 * sent[done[i]], "step %d", step);
            send_with_new_inputs(done[i], sent[done[i]] = ++command);
        }
    }
    close_pool();
}
END_TEST

START_TEST(failures_cancelling_and_closing_reach_the_other_side)
{
    open_pool(_i);
    for (int step = 1; step <= POOL_STEPS / 5; step++) {
        FAILS(tdict_pool_run(pool, FAIL_IN_WORKER_1, PATIENCE), TDICT_E_WORKER, "as asked");
        MUST(tdict_pool_wait(pool, PATIENCE));
        MUST(tdict_pool_send(pool, TDICT_ALL_WORKERS, UNTIL_CANCELLED));
        MUST(tdict_pool_cancel(pool));
        MUST(tdict_pool_wait(pool, PATIENCE));
        for (int worker = 0; worker < WORKERS; worker++)
            REQUIRE(cancellations[worker] == step, "worker %d, step %d", worker, step);
    }
    OK(tdict_pool_send(pool, TDICT_ALL_WORKERS, UNTIL_CANCELLED));
    FAILS(tdict_pool_wait(pool, 0.01), TDICT_E_TIMEOUT, "worker 0");
    close_pool();
}
END_TEST

Suite *test_suite(void)
{
    enum { SLEEPING, SPINNING };
    Suite *suite = suite_create("races");
    TCase *tests = add_case(suite, "threads");
    tcase_add_loop_test(tests, writers_and_readers_share_a_board_handle, 1, 3);
    tcase_add_test(tests, writers_samplers_updaters_and_checkpoints_share_a_replay_handle);
    tcase_add_test(tests, threads_write_and_read_one_non_tensor_entry);
    tcase_add_test(tests, a_row_is_written_before_it_can_be_drawn);
    tcase_add_loop_test(tests, runs_and_maps_see_the_owners_writes_and_show_their_own, SLEEPING,
                        SPINNING + 1);
    tcase_add_loop_test(tests, a_received_task_shows_its_rows_while_others_run, SLEEPING,
                        SPINNING + 1);
    tcase_add_loop_test(tests, failures_cancelling_and_closing_reach_the_other_side, SLEEPING,
                        SPINNING + 1);
    return suite;
}
