/* Learns who will click on what. The items' vectors lie in a file, behind a cache of a fiftieth of
 * them on the GPU, or without one in RAM. Forked workers each take a share of every batch through
 * the dense layers, and the optimizer averages their gradients.
 *
 * Every item has a genre and every visitor a favourite, and the model is told neither: it sees what
 * a visitor has viewed, and the item on offer. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <tdict/tdict.h>

enum { ITEMS = 200000, SLOTS = ITEMS / 50, GENRES = 8, DIM = 16, HIDDEN = 16, VIEWED = 8 };
enum { WORKERS = 4, SHARE = 64, VISITS = WORKERS * SHARE, STEPS = 1000, STEPS_PER_LINE = 100 };
enum { DRAW, LEARN }; /* the workers' commands */

#define MUST(call) ((call) ? (fprintf(stderr, "%s\n", tdict_last_error()), exit(1)) : (void)0)

#define IDS TDICT_KEY("ids") /* those viewed, and then the one on offer */
#define CLICKED TDICT_KEY("clicked")
#define POOLED TDICT_KEY("pooled")
#define POOLED_GRADIENT TDICT_KEY("pooled_gradient")
#define LOSS TDICT_KEY("loss")
#define HIDDEN_WEIGHT TDICT_KEY("hidden", "weight")
#define HIDDEN_BIAS TDICT_KEY("hidden", "bias")
#define OUTPUT_WEIGHT TDICT_KEY("output", "weight")

/* The two bags of a visit. */
typedef struct pair {
    float taste[DIM], offer[DIM];
} pair;

typedef struct layers {
    float (*weight)[DIM], *bias, *output;
} layers;

static float *floats(const tdict *td, tdict_key key)
{
    return tdict_data(td, key, TDICT_FLOAT32);
}

static layers layers_in(const tdict *td)
{
    return (layers){tdict_data(td, HIDDEN_WEIGHT, TDICT_FLOAT32), floats(td, HIDDEN_BIAS),
                    floats(td, OUTPUT_WEIGHT)};
}

static void randomise(float *values, int count, double bound)
{
    for (int i = 0; i < count; i++)
        values[i] = (float)(bound * (2 * drand48() - 1));
}

/* An item's genre is its id modulo GENRES. A few are popular, and most are hardly ever seen. */
static int64_t draw_item(long genre)
{
    double place = pow((double)ITEMS / GENRES, drand48());
    return ((int64_t)place - 1) * GENRES + genre;
}

static void draw_visits(tdict *share)
{
    int64_t(*ids)[VIEWED + 1] = tdict_data(share, IDS, TDICT_INT64);
    float *clicked = floats(share, CLICKED);
    for (int v = 0; v < SHARE; v++) {
        long favourite = lrand48() % GENRES,
             offered = lrand48() % 2 ? favourite : lrand48() % GENRES;
        for (int i = 0; i < VIEWED; i++)
            ids[v][i] = draw_item(drand48() < 0.8 ? favourite : lrand48() % GENRES);
        ids[v][VIEWED] = draw_item(offered);
        clicked[v] = drand48() < (offered == favourite ? 0.95 : 0.05) ? 1.0f : 0.0f;
    }
}

/* The logit is `output . relu(weight (taste * offer) + bias)`. Returns the visit's loss, and adds
 * its part of the mean loss's gradient to `gradient`. */
static float learn_visit(layers model, layers gradient, const pair *in, float clicked, pair *back)
{
    float match[DIM], hidden[HIDDEN], logit = 0;
    for (int d = 0; d < DIM; d++)
        match[d] = in->taste[d] * in->offer[d];
    for (int h = 0; h < HIDDEN; h++) {
        float sum = model.bias[h];
        for (int d = 0; d < DIM; d++)
            sum += model.weight[h][d] * match[d];
        hidden[h] = fmaxf(sum, 0);
        logit += model.output[h] * hidden[h];
    }
    float error = (1 / (1 + expf(-logit)) - clicked) / SHARE;
    *back = (pair){0};
    for (int h = 0; h < HIDDEN; h++) {
        float delta = hidden[h] > 0 ? error * model.output[h] : 0;
        gradient.output[h] += error * hidden[h];
        gradient.bias[h] += delta;
        for (int d = 0; d < DIM; d++) {
            gradient.weight[h][d] += delta * match[d];
            back->taste[d] += delta * model.weight[h][d] * in->offer[d] / WORKERS;
            back->offer[d] += delta * model.weight[h][d] * in->taste[d] / WORKERS;
        }
    }
    return fmaxf(logit, 0) - logit * clicked + log1pf(expf(-fabsf(logit)));
}

static tdict_status seed_worker(tdict_task *task)
{
    srand48((long)task->seed);
    return TDICT_OK;
}

/* In a worker, on its own row of the batch and of the gradients. The context is the parameters. */
static tdict_status work(tdict_task *task)
{
    tdict *share = task->dicts[0], *gradients = task->dicts[1];
    if (task->command == LEARN) {
        MUST(tdict_zero_(gradients));
        layers model = layers_in(task->context), gradient = layers_in(gradients);
        const pair *pooled = tdict_data(share, POOLED, TDICT_FLOAT32);
        pair *back = tdict_data(share, POOLED_GRADIENT, TDICT_FLOAT32);
        float *clicked = floats(share, CLICKED), *loss = floats(share, LOSS);
        for (int v = 0; v < SHARE; v++)
            loss[v] = learn_visit(model, gradient, &pooled[v], clicked[v], &back[v]);
    }
    draw_visits(share);
    return TDICT_OK;
}

/* The file has no name, so it goes when the program does. Adagrad's sums travel with the rows. */
static tdict *new_table(void)
{
    tdict *row, *table;
    MUST(tdict_new(TDICT_SHAPE(1), &row));
    MUST(tdict_add(row, TDICT_KEY("weight"), TDICT_FLOAT32, TDICT_SHAPE(DIM)));
    MUST(tdict_add(row, TDICT_KEY("sum"), TDICT_FLOAT32, TDICT_NO_DIMS));
    MUST(tdict_empty_like(row, TDICT_SHAPE(ITEMS), TDICT_IN_FILE(NULL), &table));
    randomise(floats(table, TDICT_KEY("weight")), ITEMS * DIM, 0.2);
    tdict_release(row);
    return table;
}

static tdict *new_parameters(void)
{
    tdict *parameters;
    MUST(tdict_new(TDICT_NO_DIMS, &parameters));
    MUST(tdict_add(parameters, HIDDEN_WEIGHT, TDICT_FLOAT32, TDICT_SHAPE(HIDDEN, DIM)));
    MUST(tdict_add(parameters, HIDDEN_BIAS, TDICT_FLOAT32, TDICT_SHAPE(HIDDEN)));
    MUST(tdict_add(parameters, OUTPUT_WEIGHT, TDICT_FLOAT32, TDICT_SHAPE(HIDDEN)));
    MUST(tdict_share_memory_(parameters, NULL));
    randomise(floats(parameters, HIDDEN_WEIGHT), HIDDEN * DIM, 0.5);
    randomise(floats(parameters, OUTPUT_WEIGHT), HIDDEN, 0.5);
    return parameters;
}

static tdict *new_batch(void)
{
    tdict *batch;
    MUST(tdict_new(TDICT_SHAPE(WORKERS, SHARE), &batch));
    MUST(tdict_add(batch, IDS, TDICT_INT64, TDICT_SHAPE(VIEWED + 1)));
    MUST(tdict_add(batch, CLICKED, TDICT_FLOAT32, TDICT_NO_DIMS));
    MUST(tdict_add(batch, POOLED, TDICT_FLOAT32, TDICT_SHAPE(2, DIM)));
    MUST(tdict_add(batch, POOLED_GRADIENT, TDICT_FLOAT32, TDICT_SHAPE(2, DIM)));
    MUST(tdict_add(batch, LOSS, TDICT_FLOAT32, TDICT_NO_DIMS));
    MUST(tdict_share_memory_(batch, NULL));
    return batch;
}

/* Returns the mean loss. The workers also draw the next batch. */
static double step(tdict_bag *bag, tdict_pool *pool, tdict *batch)
{
    int64_t starts[2 * VISITS];
    for (int b = 0; b < 2 * VISITS; b++)
        starts[b] = b / 2 * (VIEWED + 1) + b % 2 * VIEWED;
    tdict_shape bags = TDICT_SHAPE(2 * (int64_t)VISITS, DIM);
    tdict_array ids = tdict_array_of(tdict_data(batch, IDS, TDICT_INT64), TDICT_INT64,
                                     TDICT_SHAPE((int64_t)VISITS * (VIEWED + 1)));

    tdict_lookup *lookup;
    MUST(tdict_bag_forward(bag, &ids, TDICT_ARRAY(starts, TDICT_INT64, TDICT_SHAPE(bags.dims[0])),
                           NULL, TDICT_ARRAY(floats(batch, POOLED), TDICT_FLOAT32, bags), &lookup));
    MUST(tdict_pool_run(pool, LEARN, 10));
    MUST(tdict_bag_backward(
        lookup, TDICT_ARRAY(floats(batch, POOLED_GRADIENT), TDICT_FLOAT32, bags),
        TDICT_OPTS(tdict_backward_opts, .rule = TDICT_ROW_ADAGRAD, .lr = 0.1), NULL));
    tdict_lookup_release(lookup);

    double mean = 0;
    for (const float *loss = floats(batch, LOSS), *end = loss + VISITS; loss < end; loss++)
        mean += (double)*loss / VISITS;
    return mean;
}

static void report(const tdict_cache *cache)
{
    tdict_cache_info info = {.struct_size = sizeof info};
    MUST(tdict_cache_info_of(cache, &info));
    printf("%d rows behind %d slots: %.1f%% of %lld lookups missed\n", ITEMS, SLOTS,
           100 * (double)info.missed_lookups / (double)info.lookups, (long long)info.lookups);
    printf("%lld evictions, %.1f MB in and %.1f MB out\n", (long long)info.evictions,
           (double)info.bytes_in / 1e6, (double)info.bytes_out / 1e6);
}

int main(void)
{
    srand48(1);
    tdict *table = new_table(), *parameters = new_parameters(), *batch = new_batch(), *gradients;
    MUST(tdict_empty_like(parameters, TDICT_SHAPE(WORKERS), TDICT_IN_SHM(NULL), &gradients));

    tdict_pool *pool;
    MUST(tdict_pool_new(TDICT_OPTS(tdict_pool_opts, .workers = WORKERS,
                                   .dicts = (tdict *[]){batch, gradients}, .dict_count = 2,
                                   .init = seed_worker, .run = work, .context = parameters),
                        10, &pool));

    tdict_cache *cache;
    tdict_bag *bag;
    MUST(tdict_cache_new(
        table, TDICT_OPTS(tdict_cache_opts, .slots = SLOTS, .device = tdict_fast_device()),
        &cache));
    MUST(tdict_bag_new_cached(cache, TDICT_OPTS(tdict_bag_opts, .mode = TDICT_BAG_MEAN), &bag));

    tdict_optimizer *optimizer;
    tdict_optimizer_opts settings = {.struct_size = sizeof settings};
    MUST(tdict_optimizer_defaults(TDICT_ADAMW, &settings));
    settings.lr = 0.01;
    settings.max_norm = 1;
    MUST(tdict_optimizer_new(parameters, &settings, &optimizer));

    double first = 0, latest = 0;
    MUST(tdict_pool_run(pool, DRAW, 10));
    for (int done = STEPS_PER_LINE; done <= STEPS; done += STEPS_PER_LINE) {
        latest = 0;
        for (int i = 0; i < STEPS_PER_LINE; i++) {
            latest += step(bag, pool, batch) / STEPS_PER_LINE;
            MUST(tdict_optimizer_step(optimizer, gradients, NULL));
        }
        first = done == STEPS_PER_LINE ? latest : first;
        printf("step %4d  loss %.4f\n", done, latest);
    }
    MUST(tdict_cache_flush(cache));
    report(cache);
    /* Knowing only how often people click gives 0.69, and knowing every genre 0.20. */
    bool fell = latest < 0.8 * first && latest < 0.45;
    puts(fell ? "the loss fell" : "the loss stayed up");

    tdict_optimizer_release(optimizer);
    tdict_bag_release(bag);
    tdict_cache_release(cache);
    tdict_pool_release(pool);
    for (tdict **td = (tdict *[]){table, parameters, batch, gradients, NULL}; *td; td++)
        tdict_release(*td);
    return !fell;
}
