/* An embedding bag's forward pass, and a whole training step. */
#include "tdbench.h"

#include <pthread.h>
#include <stdlib.h>

enum { DIM = 128, BAGS = 2048, LENGTH = 20, IDS = BAGS * LENGTH, BATCHES = 32 };
enum { LINE_FLOATS = 16, AHEAD = 16, MAX_THREADS = 256 };

/* Each call takes the next batch, whose rows have long left the CPU's caches. */
typedef struct embedding {
    _Alignas(64) float out[BAGS][DIM], gradient[BAGS][DIM];
    int64_t batches[BATCHES][IDS];
    tdict_bag *bag;
    float (*table)[DIM];
    unsigned calls;
} embedding;

/* With --input, only the saved dict's number of rows is used. */
static void set_up(work *w)
{
    int64_t rows =
        w->with->input ? w->raw.rows : (w->with->quick ? 20000L : 1000000L) * w->with->scale;
    tdict *row;
    tdict_release(w->td);
    free(w->raw.leaves);
    MUST(tdict_new(TDICT_NO_DIMS, &row));
    MUST(tdict_add(row, TDICT_KEY("weight"), TDICT_FLOAT32, TDICT_SHAPE(DIM)));
    MUST(tdict_empty_like(row, TDICT_SHAPE(rows), TDICT_OPTS(tdict_place, .backing = w->backing),
                          &w->td));
    tdict_release(row);
    fill_with_noise(w->td, 1);
    w->raw = raw_of(w->td);

    embedding *e = w->embedding = aligned_alloc(_Alignof(embedding), sizeof *e);
    if (!e)
        die("out of memory");
    e->calls = 0;
    e->table = tdict_data(w->td, TDICT_KEY("weight"), TDICT_FLOAT32);
    MUST(tdict_bag_new(w->td, TDICT_OPTS(tdict_bag_opts, .mode = TDICT_BAG_SUM), &e->bag));
    for (int i = 0; i < BATCHES * IDS; i++)
        e->batches[i / IDS][i % IDS] = (int64_t)(next_random(&w->random) % (uint64_t)rows);
    for (int i = 0; i < BAGS * DIM; i++)
        e->gradient[i / DIM][i % DIM] = (float)(next_random(&w->random) % 7) - 3;
}

void end_embedding(work *w)
{
    if (w->embedding)
        tdict_bag_release(w->embedding->bag);
    free(w->embedding);
}

static const int64_t *next_batch(embedding *e)
{
    return e->batches[e->calls++ % BATCHES];
}

static void look_up(embedding *e, tdict_lookup **lookup)
{
    MUST(tdict_bag_forward(
        e->bag, TDICT_ARRAY(next_batch(e), TDICT_INT64, TDICT_SHAPE(BAGS, LENGTH)), NULL, NULL,
        TDICT_ARRAY(e->out, TDICT_FLOAT32, TDICT_SHAPE(BAGS, DIM)), lookup));
}

static void forward(work *w)
{
    look_up(w->embedding, NULL);
}

static void step(work *w)
{
    tdict_lookup *lookup;
    look_up(w->embedding, &lookup);
    MUST(tdict_bag_backward(
        lookup, TDICT_ARRAY(w->embedding->gradient, TDICT_FLOAT32, TDICT_SHAPE(BAGS, DIM)),
        TDICT_OPTS(tdict_backward_opts, .lr = 1), NULL));
    tdict_lookup_release(lookup);
}

/* The floors read one word of each cache line of each row. For a step, they then write one. */

typedef struct share {
    float (*table)[DIM];
    const int64_t *ids;
    int count;
    bool writes;
} share;

static void *touch_rows(void *argument)
{
    const share part = *(const share *)argument;
    for (int pass = 0; pass <= part.writes; pass++)
        for (int i = 0; i < part.count; i++) {
            const float *coming = part.table[part.ids[MIN(i + AHEAD, part.count - 1)]];
            volatile float *row = part.table[part.ids[i]];
#pragma GCC unroll 8
            for (int c = 0; c < DIM; c += LINE_FLOATS)
                __builtin_prefetch(coming + c);
#pragma GCC unroll 8
            for (int c = 0; c < DIM; c += LINE_FLOATS) {
                float value = row[c];
                if (pass)
                    row[c] = value;
            }
        }
    return NULL;
}

static void touch_batch(embedding *e, bool writes, int threads)
{
    const int64_t *ids = next_batch(e);
    pthread_t helpers[MAX_THREADS];
    share parts[MAX_THREADS];
    for (int t = threads - 1; t >= 0; t--) {
        int first = IDS * t / threads;
        parts[t] = (share){e->table, ids + first, IDS * (t + 1) / threads - first, writes};
        if (!t)
            touch_rows(&parts[t]);
        else if (pthread_create(&helpers[t], NULL, touch_rows, &parts[t]))
            die("cannot start a thread");
    }
    for (int t = 1; t < threads; t++)
        pthread_join(helpers[t], NULL);
}

static void floor_read_alone(work *w)
{
    touch_batch(w->embedding, false, 1);
}

static void floor_read(work *w)
{
    touch_batch(w->embedding, false, tdict_threads());
}

static void floor_write_alone(work *w)
{
    touch_batch(w->embedding, true, 1);
}

static void floor_write(work *w)
{
    touch_batch(w->embedding, true, tdict_threads());
}

/* The checks run one more batch, on rows of small integers, whose sums are exact in any order. */

static float known_value(int64_t id, int column)
{
    return (float)((id * 31 + column) % 1009);
}

static bool sums_are_right(work *w, step_fn *run, float lr)
{
    embedding *e = w->embedding;
    const int64_t *ids = e->batches[e->calls % BATCHES];
    for (int i = 0; i < IDS; i++)
        for (int c = 0; c < DIM; c++)
            e->table[ids[i]][c] = known_value(ids[i], c);
    run(w);
    /* Undo the update, and take each entry out of its bag. */
    for (int i = 0; i < IDS; i++)
        for (int c = 0; c < DIM; c++) {
            e->table[ids[i]][c] += lr * e->gradient[i / LENGTH][c];
            e->out[i / LENGTH][c] -= known_value(ids[i], c);
        }
    bool right = true;
    for (int i = 0; i < IDS; i++)
        for (int c = 0; c < DIM; c++)
            right &= e->table[ids[i]][c] == known_value(ids[i], c) && e->out[i / LENGTH][c] == 0;
    return right;
}

static bool forward_is_right(work *w)
{
    return sums_are_right(w, forward, 0);
}

static bool step_is_right(work *w)
{
    return sums_are_right(w, step, 1);
}

const bench_case bag_cases[] = {
    {"embedding_bag", "sum 2048 bags of 20 rows of a table of 1M x 128", NARROW, .set_up = set_up,
     .run = forward, .floors = {floor_read_alone, floor_read}, .verify = forward_is_right},
    {"embedding_bag_step", "the same, then its backward pass with SGD", NARROW, .set_up = set_up,
     .run = step, .floors = {floor_write_alone, floor_write}, .verify = step_is_right},
    {0},
};
