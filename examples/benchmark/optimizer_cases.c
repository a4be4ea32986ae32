/* One step of clipping and AdamW, beside two passes over as much memory. */
#include "tdbench.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { VALUES, GRADIENT, MEAN, SQUARE, ARRAYS };
enum { MAX_THREADS = 256, PIECE_LINES = 4096, THREADED_LINES = 4 * PIECE_LINES, LINES_AHEAD = 32 };

typedef float quad __attribute__((vector_size(16)));
typedef struct line {
    quad part[4];
} line;

struct training {
    tdict_optimizer_opts opts;
    tdict_optimizer *optimizer;
    tdict_key_list *keys;
    tdict *for_floor; /* holds `arrays` */
    line *arrays[ARRAYS];
    int64_t lines;
    _Atomic int64_t next_line;
    _Atomic float sink;
};

static size_t floats_in(const tdict *td, tdict_key key)
{
    tdict_entry_info info;
    size_t count = 1;
    MUST(tdict_describe(td, key, &info));
    for (int d = 0; d < info.rank; d++)
        count *= (size_t)info.shape[d];
    return count;
}

/* The data set's keys and shapes, whatever its dtypes, with float32 values from -1 to 1. */
static tdict *random_floats(work *w)
{
    const tdict_key_list *keys = w->training->keys;
    tdict *row, *td;
    MUST(tdict_new(TDICT_NO_DIMS, &row));
    for (size_t i = 0; i < tdict_key_list_size(keys); i++) {
        tdict_entry_info info;
        MUST(tdict_describe(w->td, tdict_key_list_at(keys, i), &info));
        MUST(tdict_add(row, tdict_key_list_at(keys, i), TDICT_FLOAT32,
                       (tdict_shape){info.rank - 1, info.shape + 1}));
    }
    MUST(tdict_empty_like(row, tdict_batch_size(w->td),
                          TDICT_OPTS(tdict_place, .backing = w->backing), &td));
    tdict_release(row);
    for (size_t i = 0; i < tdict_key_list_size(keys); i++) {
        float *values = tdict_data(td, tdict_key_list_at(keys, i), TDICT_FLOAT32);
        for (size_t left = floats_in(td, tdict_key_list_at(keys, i)); left; left--)
            *values++ = (float)(int32_t)next_random(&w->random) * 0x1p-31f;
    }
    return td;
}

static void set_up_floor(struct training *t, int64_t bytes)
{
    static const char *const names[ARRAYS] = {"values", "gradient", "mean", "square"};
    t->lines = bytes / (int64_t)sizeof(line);
    MUST(tdict_new(TDICT_SHAPE(t->lines + LINES_AHEAD), &t->for_floor));
    for (int i = 0; i < ARRAYS; i++) {
        MUST(tdict_add(t->for_floor, TDICT_KEY(names[i]), TDICT_FLOAT32, TDICT_SHAPE(16)));
        t->arrays[i] = tdict_data(t->for_floor, TDICT_KEY(names[i]), TDICT_FLOAT32);
    }
    MUST(tdict_fill_(t->for_floor, TDICT_ROOT, tdict_real(1)));
}

static void start_training(work *w)
{
    struct training *t = w->training = allocate(1, sizeof *t);
    MUST(tdict_keys(w->td, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, &t->keys));
    w->part = random_floats(w);
    w->other = random_floats(w);
    t->opts.struct_size = sizeof t->opts;
    MUST(tdict_optimizer_defaults(TDICT_ADAMW, &t->opts));
    t->opts.max_norm = 1;
    MUST(tdict_optimizer_new(w->part, &t->opts, &t->optimizer));
    set_up_floor(t, tdict_bytes(w->part));
}

void end_training(work *w)
{
    if (!w->training)
        return;
    tdict_optimizer_release(w->training->optimizer);
    tdict_key_list_release(w->training->keys);
    tdict_release(w->training->for_floor);
    free(w->training);
}

static void step(work *w)
{
    MUST(tdict_optimizer_step(w->training->optimizer, w->other, NULL));
}

/* The floor: read one array; then read four and write three, with next to no arithmetic. */

static void *read_gradient(void *training)
{
    struct training *t = training;
    const line *gradient = t->arrays[GRADIENT];
    quad sum = {0};
    for (int64_t at; (at = atomic_fetch_add(&t->next_line, PIECE_LINES)) < t->lines;)
        for (int64_t end = MIN(at + PIECE_LINES, t->lines); at < end; at++) {
            const quad *g = gradient[at].part;
            __builtin_prefetch(&gradient[at + LINES_AHEAD]);
            sum += (g[0] + g[1]) + (g[2] + g[3]);
        }
    t->sink = sum[0] + sum[1] + sum[2] + sum[3];
    return NULL;
}

static void add_line(line *to, const line *from)
{
    __builtin_prefetch(to + LINES_AHEAD);
    *to = (line){{to->part[0] + from->part[0], to->part[1] + from->part[1],
                  to->part[2] + from->part[2], to->part[3] + from->part[3]}};
}

static void *write_the_rest(void *training)
{
    struct training *t = training;
    line *values = t->arrays[VALUES], *mean = t->arrays[MEAN], *square = t->arrays[SQUARE];
    const line *gradient = t->arrays[GRADIENT];
    for (int64_t at; (at = atomic_fetch_add(&t->next_line, PIECE_LINES)) < t->lines;)
        for (int64_t end = MIN(at + PIECE_LINES, t->lines); at < end; at++) {
            const line g = gradient[at];
            __builtin_prefetch(&gradient[at + LINES_AHEAD]);
            add_line(&values[at], &g);
            add_line(&mean[at], &g);
            add_line(&square[at], &g);
        }
    return NULL;
}

static void on_all_threads(struct training *t, void *(*pass)(void *))
{
    pthread_t helpers[MAX_THREADS];
    int started = 0, wanted = t->lines < THREADED_LINES ? 0 : tdict_threads() - 1;
    t->next_line = 0;
    while (started < wanted && pthread_create(&helpers[started], NULL, pass, t) == 0)
        started++;
    pass(t);
    while (started)
        pthread_join(helpers[--started], NULL);
}

static void two_passes(work *w)
{
    on_all_threads(w->training, read_gradient);
    on_all_threads(w->training, write_the_rest);
}

/* Checking one more step against the textbook, in double */

static const void *saved(const tdict *state, const char *section, tdict_key key, tdict_dtype dtype)
{
    tdict *part;
    MUST(tdict_get_dict(state, TDICT_KEY(section), &part));
    const void *data = tdict_data(part, key, dtype);
    tdict_release(part);
    return data;
}

static double gradient_norm(const work *w)
{
    double squares = 0;
    for (size_t i = 0; i < tdict_key_list_size(w->training->keys); i++) {
        tdict_key key = tdict_key_list_at(w->training->keys, i);
        const float *g = tdict_data(w->other, key, TDICT_FLOAT32);
        for (size_t at = 0, count = floats_in(w->other, key); at < count; at++)
            squares += (double)g[at] * g[at];
    }
    return sqrt(squares);
}

static bool leaf_moved_right(const work *w, const tdict *before, tdict_key key, double clip)
{
    const tdict_optimizer_opts *o = &w->training->opts;
    const float *now = tdict_data(w->part, key, TDICT_FLOAT32),
                *gradient = tdict_data(w->other, key, TDICT_FLOAT32),
                *values = saved(before, "parameters", key, TDICT_FLOAT32),
                *mean = saved(before, "exp_avg", key, TDICT_FLOAT32),
                *square = saved(before, "exp_avg_sq", key, TDICT_FLOAT32);
    double steps = (double)tdict_optimizer_iteration(w->training->optimizer);
    double rate = o->lr / (1 - pow(o->beta1, steps)), bias = 1 - pow(o->beta2, steps);
    for (size_t at = 0, count = floats_in(w->part, key); at < count; at++) {
        double g = gradient[at] * clip;
        double m = o->beta1 * mean[at] + (1 - o->beta1) * g;
        double v = o->beta2 * square[at] + (1 - o->beta2) * g * g;
        double p =
            values[at] * (1 - o->lr * o->weight_decay) - rate * m / (sqrt(v / bias) + o->eps);
        if (!(fabs(now[at] - p) <= 1e-7 + 1e-6 * fabs(p)))
            return false;
    }
    return true;
}

static bool steps_right(work *w)
{
    const struct training *t = w->training;
    tdict *state, *before;
    MUST(tdict_optimizer_state(t->optimizer, &state));
    MUST(tdict_clone(state, NULL, &before));
    tdict_release(state);
    tdict_step_info info = {.struct_size = sizeof info};
    MUST(tdict_optimizer_step(t->optimizer, w->other, &info));
    double norm = gradient_norm(w), clip = MIN(1, t->opts.max_norm / (norm + 1e-6));
    bool right = info.outcome == TDICT_STEP_UPDATED && fabs(info.norm - norm) <= 1e-6 * norm;
    for (size_t i = 0; right && i < tdict_key_list_size(t->keys); i++)
        right = leaf_moved_right(w, before, tdict_key_list_at(t->keys, i), clip);
    tdict_release(before);
    return right;
}

const bench_case optimizer_cases[] = {
    {"optimizer_step", "clip the gradients of weights by their norm, and step with AdamW", WEIGHTS,
     .set_up = start_training, .run = step, .floors = {two_passes}, .verify = steps_right},
    {0},
};
