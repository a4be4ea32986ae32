/* A prioritized replay buffer of Atari transitions that stores each frame once.
 *
 * The data set is a recording of episodes, frame after frame. Each begins with its first frame four
 * times, so the step at row i has the four frames from i as its `obs`, and those from i + 1 as its
 * `next_obs`. Its action is i, which says what a sampled transition must hold. */
#include "tdbench.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { SIDE = 84, FRAME = SIDE * SIDE, STACK = 4, STACK_BYTES = STACK * FRAME };
enum { BATCH = 512, N_STEP = 3, WRITERS = 4, CHECKED_BATCHES = 8, MAX_THREADS = 256 };
enum { ROWS = 125000, QUICK_ROWS = 2500, LEAST_ROWS = 1000, SHORTEST = 200, LONGEST = 1800 };

static const double timeout = 600, alpha = 0.6, beta = 0.4, discount = 0.99;

/* The recording */

static char *frames_at(const work *w, int64_t row)
{
    return w->raw.leaves[0].data + row * FRAME;
}

/* For each row, how many steps its episode has from there on. It is 0 if no step begins there. */
static int32_t *steps_left(const work *w)
{
    return (void *)w->raw.leaves[1].data;
}

static bool will_terminate(const work *w, int64_t row)
{
    return (row + steps_left(w)[row]) % 2;
}

static float reward_at(int64_t row)
{
    return (float)(row % 3 - 1);
}

static float priority_at(int64_t row)
{
    return (float)(row * 7919 % 1000 + 1) / 1000;
}

static void record_episodes(work *w, int64_t row, int64_t end)
{
    for (; end - row > STACK; row += STACK) {
        int64_t length = SHORTEST + (int64_t)(next_random(&w->random) % (LONGEST - SHORTEST));
        for (int i = 1; i < STACK; i++)
            memcpy(frames_at(w, row + i), frames_at(w, row), FRAME);
        for (int64_t left = MIN(length, end - row - STACK); left; left--)
            steps_left(w)[row++] = (int32_t)left;
    }
}

/* With --input, only the saved dict's number of rows is used, within limits. */
static void make_recording(work *w)
{
    int64_t rows = (int64_t)(w->with->quick ? QUICK_ROWS : ROWS) * w->with->scale;
    if (w->with->input)
        rows = w->raw.rows < LEAST_ROWS ? LEAST_ROWS : MIN(w->raw.rows, ROWS);
    tdict *row;
    tdict_release(w->td);
    free(w->raw.leaves);
    MUST(tdict_new(TDICT_NO_DIMS, &row));
    MUST(tdict_add(row, TDICT_KEY("frame"), TDICT_UINT8, TDICT_SHAPE(SIDE, SIDE)));
    MUST(tdict_add(row, TDICT_KEY("steps_left"), TDICT_INT32, TDICT_NO_DIMS));
    MUST(tdict_empty_like(row, TDICT_SHAPE(rows), TDICT_OPTS(tdict_place, .backing = w->backing),
                          &w->td));
    tdict_release(row);
    fill_with_noise(w->td, 1);
    w->raw = raw_of(w->td);
    memset(steps_left(w), 0, (size_t)rows * sizeof(int32_t));
    for (int i = 0; i < WRITERS; i++)
        record_episodes(w, first_row_of(w, i, WRITERS), first_row_of(w, i + 1, WRITERS));
}

/* The buffer */

typedef struct transitions {
    char *obs, *next_obs;
    int64_t *action;
    float *reward;
    bool *terminated, *truncated;
} transitions;

static transitions leaves_of(const tdict *td)
{
    return (transitions){tdict_data(td, TDICT_KEY("obs"), TDICT_UINT8),
                         tdict_data(td, TDICT_KEY("next_obs"), TDICT_UINT8),
                         tdict_data(td, TDICT_KEY("action"), TDICT_INT64),
                         tdict_data(td, TDICT_KEY("reward"), TDICT_FLOAT32),
                         tdict_data(td, TDICT_KEY("terminated"), TDICT_BOOL),
                         tdict_data(td, TDICT_KEY("truncated"), TDICT_BOOL)};
}

#define THREE_STEPS TDICT_OPTS(tdict_window_opts, .n_step = N_STEP, .gamma = discount)

/* It holds four fifths of the recording, so its ring wraps. `part` is the step to add. */
static void make_buffer(work *w)
{
    make_recording(w);
    MUST(tdict_new(TDICT_SHAPE(1), &w->part));
    MUST(tdict_add(w->part, TDICT_KEY("obs"), TDICT_UINT8, TDICT_SHAPE(STACK, SIDE, SIDE)));
    MUST(tdict_add(w->part, TDICT_KEY("next_obs"), TDICT_UINT8, TDICT_SHAPE(STACK, SIDE, SIDE)));
    MUST(tdict_add(w->part, TDICT_KEY("action"), TDICT_INT64, TDICT_NO_DIMS));
    MUST(tdict_add(w->part, TDICT_KEY("reward"), TDICT_FLOAT32, TDICT_NO_DIMS));
    MUST(tdict_add(w->part, TDICT_KEY("terminated"), TDICT_BOOL, TDICT_NO_DIMS));
    MUST(tdict_add(w->part, TDICT_KEY("truncated"), TDICT_BOOL, TDICT_NO_DIMS));
    const tdict_frame_stack stack = {.key = TDICT_KEY("obs"), .next_key = TDICT_KEY("next_obs")};
    MUST(tdict_replay_new(
        w->part, w->raw.rows * 4 / 5, TDICT_OPTS(tdict_place, .backing = w->backing),
        TDICT_OPTS(tdict_replay_opts, .alpha = alpha, .terminated_key = TDICT_KEY("terminated"),
                   .stacks = &stack, .stack_count = 1),
        &w->replay));
    MUST(tdict_replay_new_batch(w->replay, TDICT_SHAPE(BATCH), NULL,
                                TDICT_OPTS(tdict_sample_opts, .windows = THREE_STEPS), &w->other));
}

static tdict_status add_step(const work *w, int64_t row)
{
    transitions step = leaves_of(w->part);
    bool is_last = steps_left(w)[row] == 1;
    float priority = priority_at(row);
    memcpy(step.obs, frames_at(w, row), STACK_BYTES);
    memcpy(step.next_obs, frames_at(w, row + 1), STACK_BYTES);
    *step.action = row;
    *step.reward = reward_at(row);
    *step.terminated = is_last && will_terminate(w, row);
    *step.truncated = is_last && !will_terminate(w, row);
    return tdict_replay_extend_with(
        w->replay, w->part, TDICT_OPTS(tdict_extend_opts, .priorities = &priority), timeout, NULL);
}

static tdict_status add_own_steps(tdict_task *task)
{
    const work *w = task->context;
    int64_t row = first_row_of(w, task->worker, WRITERS);
    tdict_status status = TDICT_OK;
    for (; !status && row < first_row_of(w, task->worker + 1, WRITERS); row++)
        if (steps_left(w)[row])
            status = add_step(w, row);
    return status;
}

static void fill_by_writers(work *w)
{
    make_buffer(w);
    w->workers = WRITERS;
    MUST(tdict_pool_new(
        TDICT_OPTS(tdict_pool_opts, .workers = WRITERS, .run = add_own_steps, .context = w),
        timeout, &w->pool));
    MUST(tdict_pool_run(w->pool, 0, timeout));
    struct stat file;
    if (fstat(tdict_replay_fd(w->replay), &file))
        die("cannot find the buffer's size: %m");
    w->bytes_per_step = (double)file.st_blocks * 512 / (double)tdict_replay_capacity(w->replay);
}

/* `count` is the next row. When a frame comes round again, it has long left the buffer. */
static void add_next_step(work *w)
{
    while (!steps_left(w)[w->count])
        w->count = (w->count + 1) % w->raw.rows;
    MUST(add_step(w, w->count++));
}

static void fill_alone(work *w)
{
    make_buffer(w);
    for (int64_t i = 0; i < w->raw.rows && !interrupted; i++)
        add_next_step(w);
}

static void sample_with_weights(work *w, float *weights)
{
    int64_t ids[BATCH];
    MUST(tdict_replay_sample(w->replay, w->other,
                             TDICT_OPTS(tdict_sample_opts, .beta = beta, .ids = ids,
                                        .weights = weights, .windows = THREE_STEPS),
                             timeout));
}

static void sample(work *w)
{
    float weights[BATCH];
    sample_with_weights(w, weights);
}

/* The floors copy the frames of random steps from the recording, where each stack is one run. */

typedef struct share {
    const work *w;
    transitions batch;
    const int64_t *rows;
    int first, end;
    stores how;
    pthread_t thread;
} share;

static int steps_taken(const work *w, int64_t row)
{
    return MIN(steps_left(w)[row], N_STEP);
}

static void *gather_share(void *argument)
{
    const share *mine = argument;
    for (int64_t i = mine->first; i < mine->end; i++) {
        int64_t row = mine->rows[i], next = row + steps_taken(mine->w, row);
        write_bytes(mine->batch.obs + i * STACK_BYTES, frames_at(mine->w, row), STACK_BYTES,
                    mine->how);
        write_bytes(mine->batch.next_obs + i * STACK_BYTES, frames_at(mine->w, next), STACK_BYTES,
                    mine->how);
    }
    return NULL;
}

static void gather(work *w, stores how)
{
    int64_t rows[BATCH];
    for (int i = 0; i<BATCH; i += steps_left(w)[rows[i]]> 0)
        rows[i] = (int64_t)(next_random(&w->random) % (uint64_t)w->raw.rows);
    share shares[MAX_THREADS];
    transitions batch = leaves_of(w->other);
    int threads = tdict_threads();
    for (int i = threads; i--;) {
        shares[i] = (share){w, batch, rows, BATCH * i / threads, BATCH * (i + 1) / threads, how, 0};
        if (!i)
            gather_share(shares);
        else if (pthread_create(&shares[i].thread, NULL, gather_share, &shares[i]))
            die("cannot start a thread");
    }
    for (int i = 1; i < threads; i++)
        pthread_join(shares[i].thread, NULL);
}

static void floor_plain(work *w)
{
    gather(w, PLAIN);
}

static void floor_streaming(work *w)
{
    gather(w, STREAMING);
}

static void floor_prefetching(work *w)
{
    gather(w, PREFETCHING);
}

/* Checking */

static bool is_near(double a, double b)
{
    return fabs(a - b) < 1e-4;
}

static bool transition_is_right(const work *w, int64_t i, const float *weights)
{
    transitions batch = leaves_of(w->other);
    const float *discounts = tdict_data(w->other, TDICT_KEY("discount"), TDICT_FLOAT32);
    int64_t row = batch.action[i];
    if (row < 0 || row >= w->raw.rows || !steps_left(w)[row])
        return false;
    int steps = steps_taken(w, row);
    bool ends = steps == steps_left(w)[row], terminates = ends && will_terminate(w, row);
    double reward = 0;
    for (int step = 0; step < steps; step++)
        reward += pow(discount, step) * reward_at(row + step);
    double weight = weights[0] * pow(priority_at(batch.action[0]) / priority_at(row), alpha * beta);
    return memcmp(batch.obs + i * STACK_BYTES, frames_at(w, row), STACK_BYTES) == 0 &&
           memcmp(batch.next_obs + i * STACK_BYTES, frames_at(w, row + steps), STACK_BYTES) == 0 &&
           batch.terminated[i] == terminates && batch.truncated[i] == (ends && !terminates) &&
           is_near(batch.reward[i], reward) &&
           is_near(discounts[i], terminates ? 0 : pow(discount, steps)) && weight > 0 &&
           is_near(weights[i], weight);
}

/* Several, because few transitions are at the edge of an episode. */
static bool batches_are_right(work *w)
{
    bool right = tdict_replay_cursor(w->replay) > tdict_replay_capacity(w->replay);
    for (int batch = 0; right && batch < CHECKED_BATCHES; batch++) {
        float weights[BATCH];
        sample_with_weights(w, weights);
        for (int i = 0; right && i < BATCH; i++)
            right = transition_is_right(w, i, weights);
    }
    return right;
}

static bool added_steps_are_right(work *w)
{
    while (steps_left(w)[w->count])
        add_next_step(w);
    return batches_are_right(w);
}

const bench_case frame_cases[] = {
    {"replay_frames", "sample 512 prioritized 3-step transitions of atari, stored once", NARROW,
     .needs_name = true, .set_up = fill_by_writers, .run = sample,
     .floors = {floor_plain, floor_streaming, floor_prefetching}, .verify = batches_are_right},
    {"replay_add_frames", "add one step of atari to that buffer", NARROW, .needs_name = true,
     .set_up = fill_alone, .run = add_next_step, .verify = added_steps_are_right},
    {0},
};
