/* A buffer on a GPU: streams, threads, graphs, faults, memory, and what it refuses. */
#include "support/gpu.h"
#include "support/replay.h"
#include "support/stacked_steps.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#define DEVICE TDICT_CUDA_DEVICE(0)
#define GPU TDICT_ON(DEVICE)
#define IDS TDICT_KEY("ids")
#define WEIGHTS TDICT_KEY("weights")

enum { CAPACITY = 128, ROWS = 48 };

/* A stream, and a batch on the GPU with its ids and weights. */
typedef struct learner {
    tdict_replay *replay;
    void *stream;
    tdict *batch, *info;
    tdict_array ids, weights;
    tdict_sample_opts opts;
    int64_t seen[ROWS]; /* the ids, after fetch() */
} learner;

static void release_learner(learner *self)
{
    tdict_release(self->batch);
    tdict_release(self->info);
    tdict_stream_release(self->stream);
}

static void begin_learner(learner *self, tdict_replay *replay, tdict_shape shape,
                          tdict_sample_opts opts)
{
    *self = (learner){replay, .opts = opts};
    self->opts.struct_size = sizeof opts;
    OK(tdict_stream_new(DEVICE, &self->stream));
    OK(tdict_replay_new_batch(replay, shape, NULL, &self->opts, &self->batch));
    AUTO tdict *info = NULL;
    OK(tdict_new(TDICT_SHAPE(ROWS), &info));
    put_zeros(info, IDS, TDICT_INT64, TDICT_NO_DIMS);
    put_zeros(info, WEIGHTS, TDICT_FLOAT32, TDICT_NO_DIMS);
    OK(tdict_clone(info, GPU, &self->info));
    OK(tdict_peek(self->info, IDS, &self->ids));
    OK(tdict_peek(self->info, WEIGHTS, &self->weights));
    self->opts.ids = self->ids.data;
    self->opts.weights = self->weights.data;
}

#define LEARNER(name, replay, shape, ...)                                                          \
    __attribute__((cleanup(release_learner))) learner name;                                        \
    begin_learner(&(name), replay, shape, (tdict_sample_opts){__VA_ARGS__})

static tdict_status queue_sample(learner *self)
{
    return tdict_replay_sample_async(self->replay, self->batch, &self->opts, 0, self->stream);
}

static tdict_status await(const learner *self)
{
    return tdict_stream_wait(DEVICE, self->stream, PATIENCE);
}

/* Check a batch that has step_windows, in which each tag is its row's id. */
static void fetch(learner *self)
{
    AUTO tdict *batch = NULL;
    int64_t tags[ROWS] = {0};
    OK(await(self));
    OK(tdict_reshape_copy(self->batch, TDICT_SHAPE(ROWS), TDICT_IN_HEAP, &batch));
    OK(tdict_read(self->info, IDS, TDICT_ARRAY(self->seen, TDICT_INT64, TDICT_SHAPE(ROWS))));
    OK(tdict_read(batch, STEP_TAG, TDICT_ARRAY(tags, TDICT_INT64, TDICT_SHAPE(ROWS))));
    ck_assert_mem_eq(tags, self->seen, sizeof tags);
    ck_assert(transitions_are_right(batch, self->seen, ROWS));
}

static void assert_seen_within(const learner *self, int64_t first, int64_t end)
{
    for (int i = 0; i < ROWS; i++)
        ck_assert_msg(self->seen[i] >= first && self->seen[i] < end, "id %ld", (long)self->seen[i]);
}

static void add_steps(tdict_replay *replay, int64_t count, void *stream)
{
    AUTO tdict *steps = new_steps(count, tdict_replay_cursor(replay));
    OK(tdict_replay_extend_async(replay, steps, NULL, NULL, stream));
}

static tdict_replay *new_filled(bool stacks, int64_t count)
{
    tdict_replay *replay;
    use_gpu();
    OK(new_step_buffer(CAPACITY, stacks, GPU, &replay));
    add_steps(replay, count, NULL);
    return replay;
}

START_TEST(queued_calls_return_while_the_stream_is_held_up)
{
    use_gpu();
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY_AT(GPU, CAPACITY, .alpha = 1);
    AUTO tdict *rows = new_rows(TDICT_SHAPE(CAPACITY), 0);
    AUTO tdict *on_gpu = NULL;
    OK(tdict_clone(rows, GPU, &on_gpu));
    LEARNER(it, replay, TDICT_SHAPE(ROWS), .beta = 1);
    int64_t count = 0, epoch = -1;
    for (int is_held = 0; is_held < 2; is_held++) {
        gate *shut = is_held ? shut_gate(it.stream) : NULL;
        OK(tdict_replay_extend_async(replay, on_gpu, NULL, NULL, it.stream));
        OK(queue_sample(&it));
        OK(tdict_replay_set_priorities_async(replay, &it.ids, &it.weights, it.stream));
        OK(tdict_replay_sample_async(
            replay, it.batch,
            SAMPLING(.sampler = TDICT_SAMPLE_WITHOUT_REPLACEMENT, .count = &count, .epoch = &epoch),
            0, it.stream));
        if (shut)
            open_gate(shut);
        OK(await(&it));
    }
    AUTO tdict *batch = NULL;
    OK(tdict_clone(it.batch, TDICT_IN_HEAP, &batch));
    ck_assert(are_whole(batch) && count == ROWS && epoch == 0);
}
END_TEST

/* Without the library's order, the stream that is held up would come too late. */
START_TEST(calls_take_effect_in_order_whatever_their_streams)
{
    AUTO_REPLAY tdict_replay *replay = new_filled(_i, CAPACITY);
    LEARNER(early, replay, TDICT_SHAPE(ROWS), .windows = &step_windows);
    LEARNER(late, replay, TDICT_SHAPE(ROWS), .windows = &step_windows);
    LEARNER(actor, replay, TDICT_SHAPE(ROWS), .windows = &step_windows);
    OK(queue_sample(&early));
    add_steps(replay, CAPACITY, actor.stream);
    OK(queue_sample(&late));
    fetch(&late);
    fetch(&early);
    assert_seen_within(&early, 0, CAPACITY);
    assert_seen_within(&late, CAPACITY, 2 * CAPACITY);
}
END_TEST

static void *keep_adding(void *replay)
{
    void *stream;
    OK(tdict_stream_new(DEVICE, &stream));
    for (int i = 0; i < 150; i++)
        add_steps(replay, 19, stream);
    tdict_stream_release(stream);
    return NULL;
}

START_TEST(no_row_is_torn_while_another_thread_adds)
{
    AUTO_REPLAY tdict_replay *replay = new_filled(_i, 0);
    LEARNER(it, replay, TDICT_SHAPE(ROWS), .windows = &step_windows);
    pthread_t actor;
    ck_assert_int_eq(pthread_create(&actor, NULL, keep_adding, replay), 0);
    for (int i = 0; i < 60; i++) {
        OK(tdict_replay_sample_async(replay, it.batch, &it.opts, PATIENCE, it.stream));
        fetch(&it);
    }
    pthread_join(actor, NULL);
}
END_TEST

static void *capture_sample(learner *self)
{
    begin_capture(self->stream);
    OK(queue_sample(self));
    return end_capture(self->stream);
}

/* The pool of frames grows after the capture, and so does the scratch memory. */
START_TEST(each_launch_of_a_graph_draws_afresh_from_the_latest_rows)
{
    static const tdict_sampler samplers[] = {TDICT_SAMPLE_UNIFORM, TDICT_SAMPLE_PRIORITIZED,
                                             TDICT_SAMPLE_WITHOUT_REPLACEMENT,
                                             TDICT_SAMPLE_EPISODES};
    AUTO_REPLAY tdict_replay *replay = new_filled(true, 0);
    const bool pads = samplers[_i] == TDICT_SAMPLE_EPISODES;
    const tdict_key mask = TDICT_KEY("mask");
    const int64_t shape[] = {pads ? ROWS / STEPS_IN_EPISODE : ROWS, STEPS_IN_EPISODE};
    LEARNER(it, replay, ((tdict_shape){1 + pads, shape}), .sampler = samplers[_i],
            .mask_key = pads ? mask : TDICT_ROOT, .windows = &step_windows);
    void *graph = capture_sample(&it);
    int64_t earlier[ROWS] = {0}, live = memory_of(DEVICE).live;
    AUTO tdict *large = NULL;
    OK(tdict_replay_new_batch(replay, TDICT_SHAPE(20000), NULL, NULL, &large));
    for (int round = 0; round < 8; round++) {
        if (round % 2 == 0)
            add_steps(replay, CAPACITY, it.stream);
        launch_graph(graph, it.stream);
        fetch(&it);
        assert_seen_within(&it, tdict_replay_cursor(replay) - CAPACITY,
                           tdict_replay_cursor(replay));
        ck_assert_mem_ne(it.seen, earlier, sizeof earlier);
        memcpy(earlier, it.seen, sizeof earlier);
        if (round == 3)
            OK(tdict_replay_sample_async(replay, large, NULL, 0, it.stream));
        finish_gpu();
        OK(tdict_memory_trim(DEVICE));
    }
    ck_assert_int_gt(memory_of(DEVICE).live, live);
    ck_assert_int_eq(tdict_replay_sampled(replay), 8 * ROWS + 20000);
    release_graph(graph);
}
END_TEST

START_TEST(a_graph_and_the_host_share_an_epoch)
{
    AUTO_REPLAY tdict_replay *replay = new_filled(false, 2 * ROWS);
    LEARNER(it, replay, TDICT_SHAPE(ROWS), .sampler = TDICT_SAMPLE_WITHOUT_REPLACEMENT,
            .windows = &step_windows);
    void *graph = capture_sample(&it);
    int64_t epoch;
    it.opts.epoch = &epoch;
    for (int64_t round = 0; round < 3; round++) {
        int times[2 * ROWS] = {0};
        for (int half = 0; half < 2; half++) {
            if (half == round % 2)
                launch_graph(graph, it.stream);
            else
                OK(queue_sample(&it));
            fetch(&it);
            for (int i = 0; i < ROWS; i++)
                ck_assert_int_eq(times[it.seen[i]]++, 0);
        }
        ck_assert_int_eq(epoch, round);
    }
    release_graph(graph);
}
END_TEST

/* The graph takes away the priority of what it draws, so it never draws a row twice. */
START_TEST(a_graph_sets_priorities)
{
    AUTO_REPLAY tdict_replay *replay = new_filled(false, CAPACITY);
    LEARNER(it, replay, TDICT_SHAPE(ROWS), .windows = &step_windows);
    it.opts.weights = NULL;
    tdict_array zero = it.weights;
    zero.shape[0] = 1;
    begin_capture(it.stream);
    OK(queue_sample(&it));
    OK(tdict_replay_set_priorities_async(replay, &it.ids, &zero, it.stream));
    void *graph = end_capture(it.stream);
    bool is_spent[CAPACITY] = {0};
    for (int round = 0; round < 3; round++) {
        launch_graph(graph, it.stream);
        fetch(&it);
        for (int i = 0; i < ROWS; i++)
            ck_assert(!is_spent[it.seen[i]]);
        for (int i = 0; i < ROWS; i++)
            is_spent[it.seen[i]] = true;
    }
    release_graph(graph);
}
END_TEST

START_TEST(what_needs_the_host_is_refused_and_leaves_a_capture_whole)
{
    AUTO_REPLAY tdict_replay *replay = new_filled(false, CAPACITY);
    LEARNER(it, replay, TDICT_SHAPE(ROWS), .sampler = TDICT_SAMPLE_WITHOUT_REPLACEMENT,
            .count = &(int64_t){0});
    AUTO tdict *steps = new_steps(1, CAPACITY);
    begin_capture(it.stream);
    FAILS(queue_sample(&it), TDICT_E_STATE, "short batch");
    FAILS(tdict_replay_extend_async(replay, steps, NULL, NULL, it.stream), TDICT_E_STATE,
          "capture adding");
    FAILS(tdict_replay_set_priorities_async(
              replay, &it.ids, TDICT_ARRAY(&(float){1}, TDICT_FLOAT32, TDICT_NO_DIMS), it.stream),
          TDICT_E_STATE, "on the buffer's GPU");
    release_graph(end_capture(it.stream));
    ck_assert_int_eq(tdict_replay_cursor(replay), CAPACITY);
}
END_TEST

static void assert_is_all_padding(const learner *self)
{
    AUTO tdict *zeros = NULL;
    int64_t ids[ROWS] = {0};
    OK(tdict_clone(self->batch, TDICT_IN_HEAP, &zeros));
    OK(tdict_zero_(zeros));
    ck_assert(dicts_equal(self->batch, zeros));
    OK(tdict_read(self->info, IDS, TDICT_ARRAY(ids, TDICT_INT64, TDICT_SHAPE(ROWS))));
    for (int i = 0; i < ROWS; i++)
        ck_assert_int_eq(ids[i], TDICT_NO_ROW);
}

START_TEST(nothing_to_draw_is_waited_for_or_reported)
{
    static const tdict_sample_opts ways[] = {{.sampler = TDICT_SAMPLE_SLICES},
                                             {.min_size = ROWS},
                                             {.sampler = TDICT_SAMPLE_WITHOUT_REPLACEMENT}};
    AUTO_REPLAY tdict_replay *replay = new_filled(true, ROWS - 1);
    const int64_t shape[] = {_i ? ROWS : 4, ROWS / 4};
    __attribute__((cleanup(release_learner))) learner it;
    begin_learner(&it, replay, (tdict_shape){_i ? 1 : 2, shape}, ways[_i]);
    FAILS(queue_sample(&it), TDICT_E_TIMEOUT, _i ? "enough to draw" : "a slice that long");
    void *graph = capture_sample(&it);
    launch_graph(graph, it.stream);
    FAILS(await(&it), TDICT_E_STATE, "nothing to draw in a buffer of 47 rows");
    assert_is_all_padding(&it);
    launch_graph(graph, it.stream);
    finish_gpu();
    FAILS(tdict_replay_clear(replay), TDICT_E_STATE, "nothing to draw");
    ck_assert_int_eq(tdict_replay_size(replay), ROWS - 1);
    release_graph(graph);
}
END_TEST

START_TEST(an_episode_that_is_too_long_is_never_cut)
{
    AUTO_REPLAY tdict_replay *replay = new_filled(false, CAPACITY);
    LEARNER(it, replay, TDICT_SHAPE(ROWS / 6, 6), .sampler = TDICT_SAMPLE_EPISODES,
            .mask_key = TDICT_KEY("mask"));
    OK(queue_sample(&it));
    FAILS(await(&it), TDICT_E_SHAPE, "an episode has 8 steps, and the batch has room for 6");
    assert_is_all_padding(&it);
    it.opts.ids = NULL, it.opts.weights = NULL;
    FAILS(tdict_replay_sample(replay, it.batch, &it.opts, 0), TDICT_E_SHAPE, "has 8 steps");
}
END_TEST

START_TEST(one_bad_id_or_priority_sets_none)
{
    static const struct {
        int64_t id;
        double priority;
        tdict_status status;
        const char *words;
    } bad[] = {{CAPACITY, 1, TDICT_E_INDEX, "id 128"},
               {-2, 1, TDICT_E_INDEX, "id -2"},
               {0, -1, TDICT_E_ARG, "priority 1 "},
               {0, NAN, TDICT_E_ARG, "priority 1 "},
               {0, 1e300, TDICT_E_ARG, "priority 1 "}};
    AUTO_REPLAY tdict_replay *replay = new_filled(false, CAPACITY);
    LEARNER(it, replay, TDICT_SHAPE(ROWS), .beta = 1);
    for (int i = 0; i < COUNT(bad); i++) {
        const int64_t ids[] = {5, bad[i].id};
        const double priorities[] = {0.01, bad[i].priority};
        OK(tdict_replay_set_priorities_async(replay, TDICT_ARRAY(ids, TDICT_INT64, TDICT_SHAPE(2)),
                                             TDICT_ARRAY(priorities, TDICT_FLOAT64, TDICT_SHAPE(2)),
                                             it.stream));
        FAILS(await(&it), bad[i].status, bad[i].words);
    }
    float weights[ROWS] = {0};
    OK(queue_sample(&it));
    OK(tdict_read(it.info, WEIGHTS, TDICT_ARRAY(weights, TDICT_FLOAT32, TDICT_SHAPE(ROWS))));
    for (int i = 0; i < ROWS; i++)
        ck_assert_float_eq(weights[i], 1);
}
END_TEST

/* They are more than one chunk of records can serve. */
START_TEST(a_fault_comes_from_its_own_buffer)
{
    tdict_replay *buffers[15];
    AUTO tdict *steps = new_steps(1, CAPACITY);
    for (int i = 0; i < COUNT(buffers); i++) {
        buffers[i] = new_filled(false, 9);
        OK(tdict_replay_set_priorities_async(
            buffers[i], TDICT_ARRAY(&(int64_t){1000 + i}, TDICT_INT64, TDICT_SHAPE(1)),
            TDICT_ARRAY(&(float){1}, TDICT_FLOAT32, TDICT_SHAPE(1)), NULL));
    }
    tdict_replay_release(buffers[0]);
    tdict_replay_release(new_filled(false, 9));
    for (int i = COUNT(buffers) - 1; i > 0; i--) {
        char words[32];
        (void)snprintf(words, sizeof words, "id %d", 1000 + i);
        FAILS(tdict_replay_extend(buffers[i], steps, 0, NULL), TDICT_E_INDEX, words);
        OK(tdict_replay_extend(buffers[i], steps, 0, NULL));
        tdict_replay_release(buffers[i]);
    }
    OK(tdict_stream_wait(TDICT_CUDA_DEVICE(0), NULL, TDICT_FOREVER));
}
END_TEST

/* Reading the rows' flags runs the first half of the call, and leaves the rest queued. */
START_TEST(a_graph_that_overlaps_a_call_is_reported)
{
    AUTO_REPLAY tdict_replay *replay = new_filled(false, CAPACITY);
    if (gpu_is_real())
        SKIP("only the fake driver stops halfway through a call");
    LEARNER(it, replay, TDICT_SHAPE(ROWS), .windows = &step_windows);
    AUTO tdict *steps = new_steps(4, CAPACITY);
    AUTO tdict *on_gpu = NULL;
    OK(tdict_clone(steps, GPU, &on_gpu));
    void *graph = capture_sample(&it);
    OK(tdict_replay_extend_async(replay, on_gpu, NULL, NULL, NULL));
    launch_graph(graph, it.stream);
    FAILS(await(&it), TDICT_E_STATE, "while another stream did");
    finish_gpu();
    launch_graph(graph, it.stream);
    fetch(&it);
    release_graph(graph);
}
END_TEST

START_TEST(a_plan_fills_memory_of_any_alignment_in_two_launches)
{
    enum { LEAVES = 6, OBS_BYTES = STACKED_FRAMES * FRAME_WIDTH * sizeof(int64_t), GUARD = 16 };
    AUTO_REPLAY tdict_replay *replay = new_filled(true, CAPACITY);
    tdict_sample_plan *plan;
    OK(tdict_sample_plan_new(replay, TDICT_SHAPE(ROWS), NULL, &plan));
    AUTO tdict *expected = new_steps(ROWS, 0);
    tdict_array obs;
    OK(tdict_replay_sample(replay, expected, SAMPLING(.seed = 9), 0));
    OK(tdict_peek(expected, STEP_OBS, &obs));
    static char bytes[ROWS * OBS_BYTES + 2 * GUARD], guard[2 * GUARD];
    char *memory = foreign_alloc(sizeof bytes);
    for (size_t offset = 1; offset <= GUARD; offset *= 2) {
        foreign_copy(memory, memset(bytes, 0, sizeof bytes), sizeof bytes, NULL);
        int64_t launches = memory_of(DEVICE).kernels;
        OK(tdict_sample_plan_run(plan, (void *[LEAVES]){NULL, memory + offset}, LEAVES,
                                 SAMPLING(.seed = 9), 0, NULL));
        ck_assert_int_eq(memory_of(DEVICE).kernels - launches, 2);
        foreign_copy(bytes, memory, sizeof bytes, NULL);
        finish_gpu();
        ck_assert_mem_eq(bytes, guard, offset);
        ck_assert(memcmp(bytes + offset, obs.data, (size_t)ROWS * OBS_BYTES) == 0);
        ck_assert_mem_eq(bytes + offset + (size_t)ROWS * OBS_BYTES, guard, GUARD);
    }
    FAILS(tdict_sample_plan_run(plan, (void *[1]){0}, 1, NULL, 0, NULL), TDICT_E_ARG, "6 leaves");
    FAILS(tdict_sample_plan_run(plan, (void *[LEAVES]){bytes}, LEAVES, NULL, 0, NULL), TDICT_E_ARG,
          "on the GPU");
    FAILS(tdict_sample_plan_run(plan, (void *[LEAVES]){0}, LEAVES, SAMPLING(.ids = obs.data), 0,
                                NULL),
          TDICT_E_ARG, "the ids");
    tdict_sample_plan_release(plan);
    foreign_free(memory);
}
END_TEST

START_TEST(frames_are_stored_once_and_a_full_gpu_loses_only_new_rows)
{
    enum { MANY = 4096, FRAME = FRAME_WIDTH * sizeof(int64_t) };
    use_gpu();
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(new_step_buffer(MANY, true, GPU, &replay));
    int64_t at_first = memory_of(DEVICE).requested;
    add_steps(replay, MANY / 2, NULL);
    ck_assert_int_eq(memory_of(DEVICE).requested, at_first);
    ck_assert_int_lt(at_first, MANY * (2 * FRAME + 200)); /* of which one is the memo */

    OK(tdict_memory_set_total(DEVICE, at_first, 1));
    AUTO tdict *steps = new_steps(MANY / 2, MANY / 2);
    FAILS(tdict_replay_extend(replay, steps, 0, NULL), TDICT_E_NO_MEMORY, "making room");
    OK(tdict_memory_set_total(DEVICE, 1 << 28, 1));
    int64_t gap = tdict_replay_first_gap(replay);
    ck_assert_int_ge(gap, MANY / 2);
    LEARNER(it, replay, TDICT_SHAPE(ROWS), .windows = &step_windows);
    for (int round = 0; round < 10; round++) {
        OK(queue_sample(&it));
        fetch(&it);
        assert_seen_within(&it, 0, gap);
    }
    add_steps(replay, MANY, NULL);
    OK(queue_sample(&it));
    fetch(&it);
    tdict_replay_release(replay), replay = NULL;
    release_learner(&it), it = (learner){0};
    ck_assert_int_eq(memory_of(DEVICE).requested, 0);
}
END_TEST

static bool is_refused_in_child(tdict_replay *replay, int64_t size)
{
    AUTO tdict *steps = new_steps(1, 0);
    return tdict_replay_extend(replay, steps, 0, NULL) == TDICT_E_STATE &&
           tdict_replay_sample(replay, steps, NULL, 0) == TDICT_E_STATE &&
           tdict_replay_clear(replay) == TDICT_E_STATE && tdict_replay_size(replay) == size;
}

START_TEST(what_a_gpu_cannot_do_is_refused)
{
    AUTO_REPLAY tdict_replay *replay = new_filled(false, 9);
    AUTO_REPLAY tdict_replay *on_host = NEW_REPLAY(8, .seed = 1);
    tdict_replay *none;
    tdict_sample_plan *plan;
    AUTO tdict *rows = new_rows(TDICT_SHAPE(2), 0);
    AUTO tdict *steps = new_steps(2, 0);
    ck_assert_int_eq(tdict_replay_fd(replay), -1);
    ck_assert_int_eq(tdict_replay_device(on_host).type, TDICT_CPU);
    assert_child_succeeds(start_child(is_refused_in_child, replay, 9));
    FAILS(tdict_replay_sample_async(replay, steps, NULL, 0, NULL), TDICT_E_UNSUPPORTED,
          "on the buffer's GPU");
    tdict_feed *feed;
    FAILS(tdict_replay_feed(replay, TDICT_SHAPE(2), NULL, NULL, &feed), TDICT_E_STATE, "no feed");
    FAILS(tdict_replay_sample_async(on_host, rows, NULL, 0, NULL), TDICT_E_STATE, "not on a GPU");
    FAILS(tdict_replay_extend_async(on_host, rows, NULL, NULL, NULL), TDICT_E_STATE,
          "not on a GPU");
    FAILS(tdict_sample_plan_new(on_host, TDICT_SHAPE(2), NULL, &plan), TDICT_E_STATE,
          "not on a GPU");
    const tdict_window window = {TDICT_KEY("w"), STEP_TAG, .length = 2,
                                 .next_source = TDICT_KEY("reward")};
    FAILS(
        tdict_sample_plan_new(replay, TDICT_SHAPE(2),
                              SAMPLING(.windows = TDICT_OPTS(tdict_window_opts, .windows = &window,
                                                             .window_count = 1)),
                              &plan),
        TDICT_E_UNSUPPORTED, "dtype and shape of its source");
    FAILS(tdict_replay_new(rows, 8, GPU, TDICT_OPTS(tdict_replay_opts, .samples_per_insert = 1),
                           &none),
          TDICT_E_UNSUPPORTED, "samples_per_insert");
    label_rows(rows, 8);
    FAILS(tdict_replay_new(rows, 8, GPU, NULL, &none), TDICT_E_UNSUPPORTED, "non-tensor");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("replay buffer on a GPU");
    TCase *tests = add_case(suite, "gated");
    tcase_add_test(tests, queued_calls_return_while_the_stream_is_held_up);
    tests = add_case(suite, "streams");
    tcase_add_loop_test(tests, calls_take_effect_in_order_whatever_their_streams, 0, 2);
    tcase_add_loop_test(tests, no_row_is_torn_while_another_thread_adds, 0, 2);
    tcase_add_loop_test(tests, each_launch_of_a_graph_draws_afresh_from_the_latest_rows, 0, 4);
    tcase_add_test(tests, a_graph_and_the_host_share_an_epoch);
    tcase_add_test(tests, a_graph_sets_priorities);
    tcase_add_test(tests, what_needs_the_host_is_refused_and_leaves_a_capture_whole);
    tcase_add_loop_test(tests, nothing_to_draw_is_waited_for_or_reported, 0, 3);
    tcase_add_test(tests, an_episode_that_is_too_long_is_never_cut);
    tcase_add_test(tests, one_bad_id_or_priority_sets_none);
    tcase_add_test(tests, a_fault_comes_from_its_own_buffer);
    tcase_add_test(tests, a_graph_that_overlaps_a_call_is_reported);
    tests = add_case(suite, "limits");
    tcase_add_test(tests, a_plan_fills_memory_of_any_alignment_in_two_launches);
    tcase_add_test(tests, frames_are_stored_once_and_a_full_gpu_loses_only_new_rows);
    tcase_add_test(tests, what_a_gpu_cannot_do_is_refused);
    return suite;
}
