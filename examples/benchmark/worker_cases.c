/* The cases that have several processes: the pool, the replay buffer and the board. */
#include "tdbench.h"

#include <stdlib.h>
#include <time.h>

enum { MANY_WORKERS = 8, ADDED_ROWS = 32, CALLS_PER_TASK = 32 };

/* Waking the other side's processes takes a while, and must be a small part of a sample. */
#define LONG_SAMPLES .sample_ns = 5e6

static const double timeout = 60, idle_seconds = 0.05;

int64_t first_row_of(const work *w, int worker, int workers)
{
    return w->raw.rows * worker / workers;
}

static void start_pool(work *w, int workers, tdict_task_fn *init, tdict_task_fn *run)
{
    w->workers = workers;
    MUST(tdict_pool_new(TDICT_OPTS(tdict_pool_opts, .workers = workers, .dicts = &w->td,
                                   .dict_count = 1, .init = init, .run = run, .context = w),
                        timeout, &w->pool));
}

static void run_pool(work *w)
{
    MUST(tdict_pool_run(w->pool, 0, timeout));
}

/* Round trips */

static tdict_status write_first_row(tdict_task *task)
{
    const work *w = task->context;
    return task->rows ? tdict_update_at_(task->dicts[0], w->part, TDICT_AT(0), 0) : TDICT_OK;
}

static void make_row(work *w, int workers)
{
    w->workers = workers;
    make_other(w, 1);
    MUST(tdict_index(w->other, TDICT_AT(0), &w->part));
    remember_rows(w);
}

static void start_pipes(work *w, int workers)
{
    make_row(w, workers);
    w->bare_pool = start_bare_pool(w, workers, false);
}

static void pipes_only(work *w)
{
    start_pipes(w, w->with->workers);
}

static void pool_and_spinners(work *w)
{
    make_row(w, w->with->workers);
    start_pool(w, w->workers, NULL, write_first_row);
    w->bare_pool = start_bare_pool(w, w->workers, true);
}

static void many_on_one_cpu(work *w)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    if (sched_getaffinity(0, sizeof w->affinity, &w->affinity) ||
        sched_setaffinity(0, sizeof one, &one))
        die("cannot set the CPU affinity: %m");
    make_row(w, MANY_WORKERS);
    start_pool(w, MANY_WORKERS, NULL, write_first_row);
    w->bare_pool = start_bare_pool(w, MANY_WORKERS, false);
}

static bool first_rows_are_written(work *w)
{
    bool right = true;
    for (int worker = 0; worker < w->workers; worker++) {
        int64_t first = first_row_of(w, worker, w->workers);
        for (int64_t row = first; row < first_row_of(w, worker + 1, w->workers); row++)
            right &= row == first ? rows_match(&w->raw, row, &w->raw_other, 0)
                                  : hash_row(&w->raw, row) == w->row_hashes[row];
    }
    return right;
}

/* Rounds with a pause between them, in which the owner computes as a policy would */

static int usable_cpus(void)
{
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus))
        die("cannot read the CPU affinity: %m");
    return MIN(CPU_COUNT(&cpus), tdict_cpu_quota());
}

static int workers_by_default(const work *w)
{
    return w->with->chose_workers ? w->with->workers : usable_cpus();
}

static void default_pool(work *w)
{
    make_row(w, workers_by_default(w));
    start_pool(w, w->workers, NULL, write_first_row);
}

static void default_pipes(work *w)
{
    start_pipes(w, workers_by_default(w));
}

static void compute(work *w)
{
    double start = read_clock(CLOCK_MONOTONIC), now = start;
    while (now < start + w->with->pause_us * 1e3)
        now = read_clock(CLOCK_MONOTONIC);
    w->paused_ns += now - start;
}

static void pause_and_run_pool(work *w)
{
    compute(w);
    run_pool(w);
}

static void pause_and_use_pipes(work *w)
{
    compute(w);
    round_over_pipes(w);
}

static double unpaused_ns(const work *w)
{
    return read_clock(CLOCK_MONOTONIC) - w->paused_ns;
}

static void pool_and_learner(work *w)
{
    default_pool(w);
    w->bare_pool = start_bare_pool(w, w->workers, false);
    w->learner = start_learner(usable_cpus());
}

static void run_pool_and_learn(work *w)
{
    run_pool(w);
    learn(w);
}

static void use_pipes_and_learn(work *w)
{
    round_over_pipes(w);
    learn(w);
}

/* An idle pool */

static void idle_pool(work *w)
{
    make_row(w, MANY_WORKERS);
    start_pool(w, MANY_WORKERS, NULL, write_first_row);
}

/* The round shows that the workers were only asleep. */
static void rest(work *w)
{
    if (w->keep_result)
        run_pool(w);
    nanosleep(&(struct timespec){.tv_nsec = (long)(idle_seconds * 1e9)}, NULL);
}

static double cpu_ns(const work *w)
{
    double total = read_clock(CLOCK_PROCESS_CPUTIME_ID);
    for (int worker = 0; worker < w->workers; worker++) {
        clockid_t clock;
        if (clock_getcpuclockid(tdict_pool_pid(w->pool, worker), &clock))
            die("cannot read a worker's CPU time");
        total += read_clock(clock);
    }
    return total;
}

/* The replay buffer. While it has one writer, a row's id says which row of the data it is. */

static void fill_buffer(work *w, int64_t capacity, double alpha)
{
    const tdict_place *place = TDICT_OPTS(tdict_place, .backing = w->backing);
    MUST(tdict_replay_new(w->td, capacity, place, TDICT_OPTS(tdict_replay_opts, .alpha = alpha),
                          &w->replay));
    MUST(tdict_replay_extend(w->replay, w->td, timeout, NULL));
    make_other(w, GATHERED_ROWS);
    for (int64_t id = 0; alpha && id < w->raw.rows; id++) {
        float priority = (float)(next_random(&w->random) % 1000 + 1) / 1000;
        MUST(tdict_replay_set_priorities(w->replay, &id, &priority, 1));
    }
}

static tdict_status touch_buffer(tdict_task *task)
{
    return tdict_populate(tdict_replay_data(((work *)task->context)->replay));
}

static tdict_status keep_writing(tdict_task *task)
{
    const work *w = task->context;
    tdict_status status = TDICT_OK;
    while (!status && !tdict_task_cancelled(task)) {
        int64_t first = tdict_replay_cursor(w->replay) % w->raw.rows;
        tdict *rows;
        status = tdict_index(w->td, TDICT_RANGE(first, first + ADDED_ROWS), &rows);
        if (!status)
            status = tdict_replay_extend(w->replay, rows, timeout, NULL);
        tdict_release(rows);
    }
    return status;
}

static void buffer_and_writer(work *w, double alpha)
{
    fill_buffer(w, w->raw.rows, alpha);
    start_pool(w, 1, touch_buffer, keep_writing);
    MUST(tdict_pool_send(w->pool, 0, 0));
}

static void plain_buffer(work *w)
{
    buffer_and_writer(w, 0);
}

static void prioritized_buffer(work *w)
{
    buffer_and_writer(w, 0.6);
}

static tdict_status sample_uniformly(work *w)
{
    return tdict_replay_sample(w->replay, w->other, TDICT_OPTS(tdict_sample_opts, .ids = w->drawn),
                               timeout);
}

static void sample(work *w)
{
    MUST(sample_uniformly(w));
}

static void sample_by_priority(work *w)
{
    MUST(tdict_replay_sample(w->replay, w->other,
                             TDICT_OPTS(tdict_sample_opts, .sampler = TDICT_SAMPLE_PRIORITIZED,
                                        .beta = 0.4, .ids = w->drawn, .weights = w->weights),
                             timeout));
}

static void sample_and_reprioritize(work *w)
{
    sample_by_priority(w);
    for (int i = 0; i < GATHERED_ROWS; i++)
        w->weights[i] = (float)(next_random(&w->random) % 1000 + 1) / 1000;
    MUST(tdict_replay_set_priorities(w->replay, w->drawn, w->weights, GATHERED_ROWS));
}

static bool batch_has_its_ids(const work *w)
{
    bool right = true;
    for (int i = 0; i < GATHERED_ROWS; i++)
        right &= rows_match(&w->raw_other, i, &w->raw, w->drawn[i] % w->raw.rows);
    return right;
}

static bool sample_is_right(work *w)
{
    MUST(tdict_pool_cancel(w->pool));
    MUST(tdict_pool_wait(w->pool, timeout));
    return batch_has_its_ids(w) && tdict_replay_cursor(w->replay) > w->raw.rows;
}

static tdict_status sample_often(tdict_task *task)
{
    work *w = task->context;
    tdict_status status = TDICT_OK;
    for (int i = 0; !status && i < CALLS_PER_TASK; i++)
        status = sample_uniformly(w);
    bool checks = task->command;
    return !status && checks && !batch_has_its_ids(w) ? tdict_task_fail(task, "wrong rows")
                                                      : status;
}

static void buffer_and_samplers(work *w)
{
    fill_buffer(w, w->raw.rows, 0);
    start_pool(w, w->with->workers, touch_buffer, sample_often);
}

static bool workers_sample_right(work *w)
{
    return tdict_pool_run(w->pool, true, timeout) == TDICT_OK;
}

static tdict_status extend_often(tdict_task *task)
{
    const work *w = task->context;
    tdict_status status = TDICT_OK;
    for (int i = 0; !status && i < CALLS_PER_TASK; i++)
        status = tdict_replay_extend(w->replay, w->part, timeout, NULL);
    return status;
}

static int64_t rows_per_run(const work *w)
{
    return w->with->workers * (int64_t)CALLS_PER_TASK * w->count;
}

static void buffer_and_writers(work *w)
{
    take_rows(w, ADDED_ROWS);
    fill_buffer(w, w->raw.rows + rows_per_run(w), 0);
    start_pool(w, w->with->workers, touch_buffer, extend_often);
}

static bool latest_rows_are_the_added(work *w)
{
    raw_dict ring = raw_of(tdict_replay_data(w->replay));
    uint64_t difference = 0;
    for (int64_t i = 0; i < rows_per_run(w); i++)
        difference += hash_row(&ring, (tdict_replay_cursor(w->replay) - 1 - i) % ring.rows) -
                      hash_row(&w->raw, i % w->count);
    free(ring.leaves);
    return !difference;
}

/* The board */

/* It starts from other values, and a reader goes on holding those. */
static void board_with_reader(work *w)
{
    make_other(w, w->raw.rows);
    MUST(tdict_board_new(w->other, NULL, &w->board));
    MUST(tdict_board_latest(w->board, &w->part, NULL));
    for (int slot = 0; slot < 2; slot++)
        MUST(tdict_board_publish(w->board, w->td));
}

static void publish(work *w)
{
    if (w->keep_result)
        fill_with_noise(w->td, 3);
    MUST(tdict_board_publish(w->board, w->td));
}

static void take_latest(work *w)
{
    tdict *latest;
    MUST(tdict_board_latest(w->board, &latest, NULL));
    finish_with(w, latest);
}

static bool latest_is_the_data(work *w)
{
    if (!w->result)
        take_latest(w);
    fill_with_noise(w->other, 2);
    raw_dict latest = raw_of(w->result), held = raw_of(w->part);
    bool right = true;
    for (int64_t row = 0; row < w->raw.rows; row++)
        right &=
            rows_match(&latest, row, &w->raw, row) && rows_match(&held, row, &w->raw_other, row);
    free(latest.leaves);
    free(held.leaves);
    return right;
}

void end_workers(work *w)
{
    end_bare_pool(w->bare_pool);
    end_learner(w->learner);
    tdict_pool_release(w->pool);
    tdict_replay_release(w->replay);
    tdict_board_release(w->board);
    if (CPU_COUNT(&w->affinity))
        sched_setaffinity(0, sizeof w->affinity, &w->affinity);
}

#define ROUND(how, by)                                                                             \
    WIDE, .needs_name = true, .set_up = (how), .run = (by), .verify = first_rows_are_written
#define PAUSED .clock = unpaused_ns, .sample_ns = 1, .least_repeats = 16
#define SAMPLE(from, by)                                                                           \
    CONTROL, .needs_name = true, .set_up = (from), .run = (by), .verify = sample_is_right
#define BOARD(by)                                                                                  \
    WEIGHTS, .needs_name = true, .set_up = board_with_reader, .run = (by),                         \
             .verify = latest_is_the_data

const bench_case worker_cases[] = {
    {"round_trip", "wake each worker, have it write a row of wide, and wait for it",
     ROUND(pool_and_spinners, run_pool), .floors = {round_by_spinning}, LONG_SAMPLES,
     .spins = true},
    {"pipe_round_trip", "the same over pipes, without the library",
     ROUND(pipes_only, round_over_pipes), LONG_SAMPLES},
    {"paused_round", "round_trip after a pause, with a worker for each CPU",
     ROUND(default_pool, pause_and_run_pool), PAUSED},
    {"paused_pipes", "the same over pipes, without the library",
     ROUND(default_pipes, pause_and_use_pipes), PAUSED},
    {"learner_loop", "that round, then 1 ms of work on every CPU; the floor has pipes",
     ROUND(pool_and_learner, run_pool_and_learn), .floors = {use_pipes_and_learn}, .sample_ns = 1,
     .least_repeats = 40, .spins = true},
    {"oversubscribed", "round_trip with 8 workers on one CPU; the floor is pipes",
     ROUND(many_on_one_cpu, run_pool), .floors = {round_over_pipes}, LONG_SAMPLES},
    {"idle_pool", "the CPU time that 8 idle workers and their owner use in 50 ms",
     ROUND(idle_pool, rest), .clock = cpu_ns, .sample_ns = 1},
    {"replay_sample", "sample 256 rows of control, while a writer adds as fast as it can",
     SAMPLE(plain_buffer, sample), .floors = {floor_gather}},
    {"replay_prioritized", "the same by priority, with weights",
     SAMPLE(prioritized_buffer, sample_by_priority), .floors = {floor_gather}},
    {"replay_reprioritize", "the same, and then set those rows' priorities",
     SAMPLE(prioritized_buffer, sample_and_reprioritize)},
    {"pool_sample", "each worker samples 256 rows of control, 32 times", CONTROL,
     .needs_name = true, .set_up = buffer_and_samplers, .run = run_pool,
     .verify = workers_sample_right},
    {"pool_extend", "each worker adds 32 rows of control to one buffer, 32 times", CONTROL,
     .needs_name = true, .set_up = buffer_and_writers, .run = run_pool,
     .verify = latest_rows_are_the_added},
    {"publish", "publish weights, while a reader holds an older version", BOARD(publish),
     .floors = {FLOORS(copy_out)}},
    {"take_latest", "take and drop a view of the latest weights", BOARD(take_latest)},
    {0},
};
