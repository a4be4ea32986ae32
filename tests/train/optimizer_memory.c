/* The optimizer gives the same bits whatever runs it, and wherever its memory is. */
#include "optimizer_support.h"

#include <unistd.h>

/* WIDE gives several chunks, which are enough for threads, and a ragged end. */
enum { NARROW = 21, WIDE = 90001, WORKERS = 3, STEPS = 4 };

static tdict_optimizer_opts clipped(tdict_algorithm algorithm)
{
    tdict_optimizer_opts opts = defaults_of(algorithm);
    opts.lr = 0.1;
    opts.max_norm = 1;
    opts.weight_decay = 0.1;
    return opts;
}

typedef struct run {
    tdict *parameters;
    tdict_optimizer *optimizer;
} run;

static void end_run(run *r)
{
    tdict_optimizer_release(r->optimizer);
    tdict_release(r->parameters);
}

#define RUN __attribute__((cleanup(end_run))) run

static run start_run(int64_t width, tdict_optimizer_opts opts)
{
    tdict *parameters = new_model(TDICT_NO_DIMS, width, TDICT_FLOAT32, 1);
    return (run){parameters, new_optimizer(parameters, &opts)};
}

static void step_both(run a, const tdict *for_a, run b, const tdict *for_b)
{
    ck_assert_double_eq(take_step(a.optimizer, for_a).norm, take_step(b.optimizer, for_b).norm);
    assert_same_state(a.optimizer, b.optimizer);
}

START_TEST(every_instruction_set_and_thread_count_gives_the_same_bits)
{
    static const char *const isas[] = {"portable", "avx2", "avx512", "neon"};
    static const tdict_dtype dtypes[] = {TDICT_FLOAT32, TDICT_FLOAT16, TDICT_BFLOAT16};
    tdict_optimizer_opts opts = clipped(_i < 3 ? TDICT_SGD : _i == 3 ? TDICT_ADAM : TDICT_ADAMW);
    opts.momentum = _i == 1 || _i == 2 ? 0.9 : 0;
    opts.nesterov = _i == 2;
    opts.interval = 1 + _i % 2;
    opts.scaling = TDICT_SCALE_STATIC;
    opts.scale = 3;
    AUTO tdict *gradients =
        new_model(_i % 4 ? TDICT_SHAPE(WORKERS) : TDICT_NO_DIMS, WIDE, dtypes[_i % 3], 2);
    AUTO tdict *rounded = opts.rounded = new_model(TDICT_NO_DIMS, WIDE, dtypes[(_i + 1) % 3], 3);
    AUTO tdict *wanted = NULL;
    double wanted_norm = 0;
    for (int i = 0; i < 4; i++) {
        if (tdict_set_isa(isas[i]))
            continue;
        OK(tdict_set_threads(i ? 0 : 1));
        RUN r = start_run(WIDE, opts);
        double norm = 0;
        for (int step = 0; step < STEPS; step++)
            norm = take_step(r.optimizer, gradients).norm;
        if (!wanted) {
            wanted = state_of(r.optimizer);
            wanted_norm = norm;
        }
        ck_assert(norm > 1 && norm == wanted_norm);
        assert_state_is(r.optimizer, wanted);
        assert_same_bits(rounded, r.parameters);
    }
}
END_TEST

static tdict *mean_of_rows(const tdict *rows, int64_t width)
{
    tdict *mean = new_model(TDICT_NO_DIMS, width, TDICT_FLOAT32, 0);
    KEY_LIST *keys = leaf_keys(rows);
    for (size_t i = 0, count; i < tdict_key_list_size(keys); i++) {
        double *all = read_values(rows, tdict_key_list_at(keys, i), &count);
        float *out = tdict_data(mean, tdict_key_list_at(keys, i), TDICT_FLOAT32);
        for (size_t at = 0, row = count / WORKERS; at < row; at++)
            out[at] = ((float)all[at] + (float)all[row + at] + (float)all[2 * row + at]) / WORKERS;
        free(all);
    }
    return mean;
}

static void transpose_in_memory(tdict *td, tdict_key key)
{
    tdict_array array;
    tdict_tensor *memory, *strided;
    OK(tdict_peek(td, key, &array));
    OK(tdict_get_copy(td, key, &memory));
    tdict_array backwards = *tdict_tensor_array(memory);
    for (int d = 0; d < array.rank; d++)
        backwards.strides[d] = d ? backwards.strides[d - 1] * array.shape[d - 1] : 1;
    OK(tdict_tensor_view(memory, &backwards, &strided));
    OK(tdict_read(td, key, &backwards));
    OK(tdict_set(td, key, strided));
    tdict_tensor_release(strided);
    tdict_tensor_release(memory);
}

enum { DENSE, STRIDED, PICKED, STACKED, MIXED_STACK, LAYOUTS };

/* The rows of new_model() with seed 2, held in another way. */
static tdict *laid_out(int layout, int64_t width)
{
    AUTO tdict *rows = new_model(TDICT_SHAPE(WORKERS), width, TDICT_FLOAT16, 2);
    tdict *result;
    if (layout == STRIDED)
        transpose_in_memory(rows, BODY);
    if (layout <= STRIDED)
        return tdict_retain(rows);
    if (layout == PICKED) {
        AUTO tdict *more = new_model(TDICT_SHAPE(7), width, TDICT_FLOAT32, 9);
        OK(tdict_sub(more, TDICT_ROWS(((const int64_t[]){5, 0, 3}), WORKERS), &result));
    } else {
        tdict *members[WORKERS];
        for (int i = 0; i < WORKERS; i++)
            members[i] = new_model(TDICT_NO_DIMS, width, i ? TDICT_BFLOAT16 : TDICT_FLOAT16, 9);
        if (layout == MIXED_STACK)
            transpose_in_memory(members[1], BODY);
        OK(tdict_lazy_stack(members, WORKERS, 0, &result));
        for (int i = 0; i < WORKERS; i++)
            tdict_release(members[i]);
    }
    OK(tdict_copy_(result, rows));
    return result;
}

START_TEST(rows_of_workers_in_any_layout_give_their_mean)
{
    int64_t width = _i == DENSE ? WIDE : NARROW;
    tdict_optimizer_opts opts = clipped(TDICT_ADAMW);
    opts.interval = 1 + _i % 2;
    RUN ours = start_run(width, opts);
    RUN plain = start_run(width, opts);
    AUTO tdict *rows = laid_out(_i, width);
    AUTO tdict *before = laid_out(DENSE, width);
    AUTO tdict *mean = mean_of_rows(before, width);
    for (int step = 0; step < 2; step++)
        step_both(ours, rows, plain, mean);
    assert_same_bits(rows, before);
}
END_TEST

START_TEST(a_gradient_may_be_memory_that_the_update_writes)
{
    RUN ours = start_run(37, clipped(TDICT_SGD));
    RUN plain = start_run(37, clipped(TDICT_SGD));
    tdict_tensor *body, *row;
    AUTO tdict *gradients = NULL;
    OK(tdict_shallow_copy(ours.parameters, &gradients));
    OK(tdict_get(ours.parameters, BODY, &body));
    float *second = (float *)tdict_tensor_array(body)->data + 1;
    OK(tdict_tensor_view(body, TDICT_ARRAY(second, TDICT_FLOAT32, TDICT_SHAPE(37)), &row));
    OK(tdict_set(gradients, HEAD, row));
    tdict_tensor_release(row);
    tdict_tensor_release(body);
    AUTO tdict *copy = clone_of(gradients, NULL);
    step_both(ours, gradients, plain, copy);
}
END_TEST

START_TEST(leaves_that_move_or_are_rebound_are_followed)
{
    use_no_gpu();
    tdict_optimizer_opts opts = clipped(TDICT_ADAMW);
    RUN plain = start_run(NARROW, opts);
    AUTO tdict *rounded = opts.rounded = new_model(TDICT_NO_DIMS, NARROW, TDICT_BFLOAT16, 3);
    RUN ours = start_run(NARROW, opts);
    AUTO tdict *gradients = new_model(TDICT_NO_DIMS, NARROW, TDICT_FLOAT32, 2);
    for (int step = 0; step < STEPS; step++) {
        step_both(ours, gradients, plain, gradients);
        assert_same_bits(ours.parameters, plain.parameters);
        assert_same_bits(rounded, plain.parameters);
        AUTO tdict *copy = clone_of(ours.parameters, NULL);
        if (step == 0) {
            OK(tdict_update(ours.parameters, copy));
            transpose_in_memory(rounded, BODY);
        } else if (step == 1) {
            OK(tdict_pin_memory_(ours.parameters));
        } else {
            OK(tdict_share_memory_(ours.parameters, NULL));
            OK(tdict_share_memory_(rounded, NULL));
        }
    }
}
END_TEST

/* Each worker pulls the weights toward a target of its own, with a strength that makes the order
 * of the sum matter. Who finishes first depends on the pool's seed. */
static tdict_status write_gradient(tdict_task *task)
{
    const float *weights = tdict_data(task->context, HEAD, TDICT_FLOAT32);
    float *gradient = tdict_data(task->dicts[0], HEAD, TDICT_FLOAT32);
    usleep((useconds_t)(task->seed >> task->command) % 1500);
    for (int i = 0; i < 37; i++)
        gradient[i] = (weights[i] - (float)task->worker / 7) / (float)(1 + 10 * task->worker);
    return TDICT_OK;
}

static tdict *train_with_workers(uint64_t timing)
{
    RUN ours = start_run(NARROW, clipped(TDICT_ADAMW));
    RUN plain = start_run(NARROW, clipped(TDICT_ADAMW));
    AUTO tdict *rows = new_model(TDICT_SHAPE(WORKERS), NARROW, TDICT_FLOAT32, 2);
    OK(tdict_share_memory_(ours.parameters, NULL));
    OK(tdict_share_memory_(rows, NULL));
    tdict_pool *pool;
    OK(tdict_pool_new(TDICT_OPTS(tdict_pool_opts, .workers = WORKERS, .dicts = &rows,
                                 .dict_count = 1, .run = write_gradient, .context = ours.parameters,
                                 .seed = timing),
                      TDICT_FOREVER, &pool));
    for (int step = 0; step < 8; step++) {
        OK(tdict_pool_run(pool, step, TDICT_FOREVER));
        AUTO tdict *mean = mean_of_rows(rows, NARROW);
        step_both(ours, rows, plain, mean);
    }
    tdict_pool_release(pool);
    return state_of(ours.optimizer);
}

START_TEST(a_run_with_forked_workers_repeats_bit_for_bit)
{
    AUTO tdict *first = train_with_workers(1);
    AUTO tdict *second = train_with_workers(2);
    assert_same_bits(first, second);
}
END_TEST

START_TEST(pinned_masters_train_a_model_on_a_gpu)
{
    use_gpu();
    static const tdict_dtype dtypes[] = {TDICT_FLOAT32, TDICT_FLOAT16, TDICT_BFLOAT16};
    const tdict_place *gpu = TDICT_ON(TDICT_CUDA_DEVICE(0));
    int64_t width = gpu_is_real() ? WIDE : NARROW;
    tdict_optimizer_opts opts = clipped(TDICT_ADAMW);
    opts.interval = 1 + _i % 2;
    RUN plain = start_run(width, opts);
    AUTO tdict *model = opts.rounded = new_model(TDICT_NO_DIMS, width, dtypes[_i], 3);
    OK(tdict_move_(model, gpu));
    RUN ours = start_run(width, opts);
    assert_same_bits(model, plain.parameters);
    OK(tdict_pin_memory_(ours.parameters));
    ck_assert(tdict_is_pinned(ours.parameters));
    AUTO tdict *start = state_of(ours.optimizer);

    int64_t staged = memory_of(TDICT_CUDA_DEVICE(0)).staged;
    AUTO tdict *host = new_model(_i ? TDICT_NO_DIMS : TDICT_SHAPE(WORKERS), width, dtypes[_i], 2);
    OK(tdict_pin_memory_(host));
    AUTO tdict *gradients = clone_of(host, gpu);
    for (int step = 0; step < STEPS; step++)
        step_both(ours, gradients, plain, host);
    ck_assert_int_eq(memory_of(TDICT_CUDA_DEVICE(0)).staged, staged);
    assert_same_bits(model, plain.parameters);

    OK(tdict_optimizer_load_(ours.optimizer, start));
    AUTO tdict *first = new_model(TDICT_NO_DIMS, width, TDICT_FLOAT32, 1);
    assert_same_bits(model, first);
    OK(tdict_move_(ours.parameters, gpu));
    FAILS(tdict_optimizer_step(ours.optimizer, gradients, NULL), TDICT_E_STATE, "on cuda:0");
}
END_TEST

void add_optimizer_memory_cases(Suite *suite)
{
    TCase *memory = add_case(suite, "optimizer memory");
    tcase_add_loop_test(memory, every_instruction_set_and_thread_count_gives_the_same_bits, 0, 5);
    tcase_add_loop_test(memory, rows_of_workers_in_any_layout_give_their_mean, 0, LAYOUTS);
    tcase_add_test(memory, a_gradient_may_be_memory_that_the_update_writes);
    tcase_add_test(memory, leaves_that_move_or_are_rebound_are_followed);
    tcase_add_test(memory, a_run_with_forked_workers_repeats_bit_for_bit);
    tcase_add_loop_test(add_case(suite, "gpu"), pinned_masters_train_a_model_on_a_gpu, 0, 3);
}
