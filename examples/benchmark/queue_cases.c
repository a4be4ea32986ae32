/* The queue. An item is the first rows of the data set, and the time is that of one item. */
#include "tdbench.h"

#include <string.h>

enum { SMALL_CAPACITY = 1024, LARGE_CAPACITY = 8, SMALL_ROW_BYTES = 4096, FRAMES_PER_BATCH = 32 };

static const double timeout = 60;

static void make_queue(work *w, int64_t rows)
{
    take_rows(w, rows);
    make_other(w, w->count);
    bool is_small = w->raw.row_bytes * (size_t)w->count <= SMALL_ROW_BYTES;
    MUST(tdict_queue_new(w->part, is_small ? SMALL_CAPACITY : LARGE_CAPACITY, NULL, &w->queue));
}

static void get(work *w)
{
    if (w->keep_result)
        fill_with_noise(w->other, 2);
    MUST(tdict_queue_get(w->queue, w->other, timeout, NULL));
}

static bool got_the_rows(work *w)
{
    bool right = true;
    for (int64_t row = 0; row < w->count; row++)
        right &= rows_match(&w->raw_other, row, &w->raw, row);
    return right;
}

/* In one process */

static void queue_of_rows(work *w)
{
    make_queue(w, 1);
}

static void put_and_get(work *w)
{
    MUST(tdict_queue_put(w->queue, w->part, 0));
    get(w);
}

/* From workers, which produce until the queue is closed */

static tdict_status unless_closed(tdict_status status)
{
    return status == TDICT_E_CLOSED ? TDICT_OK : status;
}

static tdict_status keep_putting(tdict_task *task)
{
    const work *w = task->context;
    tdict_status status = TDICT_OK;
    while (!status)
        status = tdict_queue_put(w->queue, w->part, TDICT_FOREVER);
    return unless_closed(status);
}

/* Every slot has been filled already, so this is the cost of handing one over. */
static tdict_status keep_committing(tdict_task *task)
{
    const work *w = task->context;
    tdict_queue_item item;
    tdict_status status = TDICT_OK;
    while (!status && !(status = tdict_queue_reserve(w->queue, TDICT_FOREVER, &item)))
        status = tdict_queue_commit(w->queue, &item);
    return unless_closed(status);
}

static void start_producers(work *w, tdict_task_fn *produce)
{
    while (tdict_queue_put(w->queue, w->part, 0) == TDICT_OK)
        continue;
    w->workers = w->with->workers;
    MUST(tdict_pool_new(
        TDICT_OPTS(tdict_pool_opts, .workers = w->workers, .run = produce, .context = w), timeout,
        &w->pool));
    MUST(tdict_pool_send(w->pool, TDICT_ALL_WORKERS, 0));
}

static void rows_from_workers(work *w)
{
    make_queue(w, 1);
    start_producers(w, keep_putting);
}

static void batches_from_workers(work *w)
{
    make_queue(w, FRAMES_PER_BATCH);
    start_producers(w, keep_putting);
}

static void batches_in_place(work *w)
{
    make_queue(w, FRAMES_PER_BATCH);
    start_producers(w, keep_committing);
}

static void acquire_and_release(work *w)
{
    tdict_queue_item item;
    MUST(tdict_queue_acquire(w->queue, timeout, &item));
    if (w->keep_result)
        MUST(tdict_copy_(w->other, item.td));
    MUST(tdict_queue_release_item(w->queue, &item));
}

static void copy_rows(work *w)
{
    for (size_t i = 0; i < w->raw.count; i++)
        memcpy(w->raw_other.leaves[i].data, w->raw.leaves[i].data,
               w->raw.leaves[i].row_bytes * (size_t)w->count);
}

void end_queue(work *w)
{
    if (!w->queue)
        return;
    MUST(tdict_queue_close(w->queue));
    if (w->pool)
        MUST(tdict_pool_wait(w->pool, timeout));
    tdict_queue_release(w->queue);
}

/* Samples are long beside the items that a producer can get ahead by. */
#define QUEUE(data, how, by)                                                                       \
    (data), .needs_name = true, .set_up = (how), .run = (by), .verify = got_the_rows,              \
            .sample_ns = 5e6

const bench_case queue_cases[] = {
    {"queue_put_get", "put a row of control in a queue and get it, in one process",
     QUEUE(CONTROL, queue_of_rows, put_and_get)},
    {"queue_rows", "get a row of control from a queue, while workers put as fast as they can",
     QUEUE(CONTROL, rows_from_workers, get)},
    {"queue_batches", "the same for 32 rows of frames, 0.9 MB; the floor is one copy",
     QUEUE(FRAMES, batches_from_workers, get), .floors = {copy_rows}},
    {"queue_in_place", "acquire and release such a batch, while workers reserve and commit",
     QUEUE(FRAMES, batches_in_place, acquire_and_release)},
    {0},
};
