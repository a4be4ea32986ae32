/* Adding rows to a replay buffer, what it refuses, and how its calls wait. */
#include "replay/ring.h"
#include "support/files.h"
#include "support/replay.h"

#include <math.h>
#include <signal.h>

START_TEST(a_new_buffer_is_empty_and_shaped_like_a_row_of_its_model)
{
    AUTO tdict *model = new_rows(_i ? TDICT_SHAPE(_i - 1) : TDICT_NO_DIMS, 5);
    AUTO tdict *zeros = new_rows(TDICT_SHAPE(9), 0);
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(tdict_replay_new(model, 9, NULL, NULL, &replay));
    ck_assert_int_eq(tdict_replay_capacity(replay), 9);
    assert_holds_last_of(replay, 0);
    OK(tdict_zero_(zeros));
    assert_same_contents(tdict_replay_data(replay), zeros);
    ck_assert(tdict_is_shared(tdict_replay_data(replay)));
}
END_TEST

static const int64_t capacities[] = {1, 2, 3, 7, 8, 9, 64, 100};

START_TEST(rows_get_consecutive_ids_and_replace_the_oldest)
{
    int64_t capacity = capacities[_i], added = 0, ids[320];
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(capacity, FOR_EVERY_SAMPLER);
    const int64_t counts[] = {0, 1, capacity - 1, 2, capacity, 0, capacity + 1, 3 * capacity + 2,
                              5};
    for (int call = 0; call < COUNT(counts); call++) {
        AUTO tdict *rows = new_rows(TDICT_SHAPE(counts[call]), added);
        ids[counts[call]] = -1;
        OK(tdict_replay_extend(replay, rows, 0, ids));
        for (int64_t i = 0; i < counts[call]; i++)
            ck_assert_int_eq(ids[i], added++);
        ck_assert_int_eq(ids[counts[call]], -1);
        assert_holds_last_of(replay, added);
    }
}
END_TEST

START_TEST(rows_may_come_from_the_ring_itself)
{
    AUTO_REPLAY tdict_replay *replay = new_replay(8, NULL);
    AUTO_REPLAY tdict_replay *second_mapping = NULL;
    AUTO tdict *rows = NULL;
    OK(tdict_replay_attach_fd(tdict_replay_fd(replay), &second_mapping));
    add_rows(replay, 10);
    OK(tdict_index(tdict_replay_data(_i ? second_mapping : replay), TDICT_RANGE(0, 6), &rows));
    OK(tdict_replay_extend(replay, rows, 0, NULL));
    ASSERT_VALUES(tdict_replay_data(replay), NUMBER, 8, 9, 8, 9, 2, 3, 4, 5);
    ck_assert(are_whole(tdict_replay_data(replay)));
}
END_TEST

START_TEST(a_dict_without_batch_dims_is_one_row_to_add_and_to_extend)
{
    AUTO_REPLAY tdict_replay *replay = new_replay(capacities[_i], NULL);
    for (int64_t number = 0, id; number < 20; number++) {
        AUTO tdict *row = new_rows(TDICT_NO_DIMS, number);
        OK((number % 2 ? tdict_replay_add : tdict_replay_extend)(replay, row, 0, &id));
        ck_assert_int_eq(id, number);
        assert_holds_last_of(replay, number + 1);
    }
}
END_TEST

START_TEST(a_buffer_of_one_row_gives_its_latest)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(1, FOR_EVERY_SAMPLER);
    for (int64_t latest = 1, id; latest < 8; latest += 2) {
        float weight;
        add_rows(replay, 2);
        draw(replay, 1,
             SAMPLING(.sampler = _i, .ids = &id, .beta = BETA_FOR(_i), .weights = &weight));
        ck_assert_int_eq(id, latest);
        ck_assert(weight == 1);
    }
}
END_TEST

START_TEST(rows_may_have_batch_dims_of_their_own)
{
    AUTO tdict *rows = new_rows(TDICT_SHAPE(5, 3), 0);
    AUTO tdict *row = new_rows(TDICT_SHAPE(3), 15);
    AUTO tdict *batch = new_rows(TDICT_SHAPE(4, 3), -99);
    AUTO_REPLAY tdict_replay *replay = NULL;
    int64_t ids[4];
    OK(tdict_replay_new(rows, 4, NULL, TDICT_OPTS(tdict_replay_opts, .alpha = 1), &replay));
    OK(tdict_replay_extend(replay, rows, 0, NULL));
    OK(tdict_replay_add(replay, row, 0, NULL));
    FAILS(tdict_replay_extend(replay, row, 0, NULL), TDICT_E_SHAPE, "a list of rows");
    ASSERT_VALUES(tdict_replay_data(replay), NUMBER, 12, 13, 14, 15, 16, 17, 6, 7, 8, 9, 10, 11);
    OK(tdict_replay_sample(replay, batch, SAMPLING(.sampler = _i, .ids = ids), 0));
    for (int i = 0; i < 4 * 3; i++)
        ck_assert_int_eq(numbers_in(batch)[i], 3 * ids[i / 3] + i % 3);
    ck_assert(are_whole(batch));
}
END_TEST

START_TEST(bad_settings_are_refused_and_leave_no_file)
{
    const tdict_place *file = TDICT_IN_FILE(scratch_path("ring"));
    const struct {
        int64_t capacity;
        tdict_replay_opts opts;
        tdict_status status;
        const char *words;
    } cases[] = {
        {0, {0}, TDICT_E_ARG, "capacity"},
        {-1, {0}, TDICT_E_ARG, "capacity"},
        {INT64_MAX, {0}, TDICT_E_ARG, "capacity"},
        {4, {.alpha = -1}, TDICT_E_ARG, "alpha"},
        {4, {.alpha = NAN}, TDICT_E_ARG, "alpha"},
        {4, {.eps = -1}, TDICT_E_ARG, "eps"},
        {4, {.eps = INFINITY}, TDICT_E_ARG, "eps"},
        {4, {.episode_key = TDICT_KEY("absent")}, TDICT_E_KEY, "absent"},
        {4, {.done_key = TDICT_KEY("next")}, TDICT_E_KEY, "next"},
        {4, {.done_key = ECHO}, TDICT_E_DTYPE, "echo"},
    };
    AUTO tdict *model = new_rows(TDICT_NO_DIMS, 0);
    for (int i = 0; i < COUNT(cases); i++) {
        tdict_replay_opts opts = cases[i].opts;
        tdict_replay *replay = (tdict_replay *)&opts;
        opts.struct_size = sizeof opts;
        FAILS(tdict_replay_new(model, cases[i].capacity, file, &opts, &replay), cases[i].status,
              cases[i].words);
        ck_assert_ptr_null(replay);
        ck_assert(!exists(file->name));
    }
    tdict_replay *replay;
    FAILS(tdict_replay_new(model, 4, TDICT_IN_HEAP, NULL, &replay), TDICT_E_ARG, "TDICT_SHM");
}
END_TEST

/* The buffer is in a file, so that its fingerprint covers every counter and stamp. */
static tdict_replay *new_full_file(void)
{
    tdict_replay *replay = NEW_REPLAY_AT(TDICT_IN_FILE(scratch_path("ring")), 8, FOR_EVERY_SAMPLER);
    add_rows(replay, 11);
    return replay;
}

#define CHANGES_NOTHING(call, status, words)                                                       \
    do {                                                                                           \
        uint32_t before_ = fingerprint(scratch_path("ring"));                                      \
        FAILS(call, status, words);                                                                \
        ck_assert_uint_eq(fingerprint(scratch_path("ring")), before_);                             \
    } while (0)

static const struct {
    const char *key;
    tdict_dtype dtype; /* 0 to delete the entry */
    int rank;
    tdict_status status;
} misfits[] = {{"env", 0, 0, TDICT_E_KEY},
               {"next", 0, 0, TDICT_E_KEY},
               {"next", TDICT_INT32, 0, TDICT_E_KEY},
               {"env", TDICT_INT32, 1, TDICT_E_SHAPE},
               {"env", TDICT_FLOAT8_E5M2, 0, TDICT_E_DTYPE}};

START_TEST(a_dict_that_does_not_fit_is_refused_as_source_and_as_destination)
{
    AUTO_REPLAY tdict_replay *replay = new_full_file();
    AUTO tdict *rows = new_rows(TDICT_SHAPE(6), 100);
    const char *name = misfits[_i].key;
    OK(tdict_delete(rows, TDICT_KEY(name)));
    if (misfits[_i].dtype)
        OK(tdict_add(rows, TDICT_KEY(name), misfits[_i].dtype,
                     misfits[_i].rank ? TDICT_SHAPE(5) : TDICT_NO_DIMS));
    CHANGES_NOTHING(tdict_replay_extend(replay, rows, 0, NULL), misfits[_i].status, name);
    for (int sampler = 0; sampler < TDICT_SAMPLE_SLICES; sampler++)
        CHANGES_NOTHING(tdict_replay_sample(replay, rows, SAMPLING(.sampler = sampler), 0),
                        misfits[_i].status, name);
    ASSERT_VALUES(rows, NUMBER, 100, 101, 102, 103, 104, 105);
}
END_TEST

START_TEST(rows_with_another_key_or_batch_size_are_refused)
{
    AUTO_REPLAY tdict_replay *replay = new_full_file();
    AUTO tdict *rows = new_rows(TDICT_SHAPE(2), 0);
    AUTO tdict *grid = new_rows(TDICT_SHAPE(2, 1, 1), 0);
    CHANGES_NOTHING(tdict_replay_add(replay, rows, 0, NULL), TDICT_E_SHAPE, "a row");
    CHANGES_NOTHING(tdict_replay_extend(replay, grid, 0, NULL), TDICT_E_SHAPE, "[2, 1, 1]");
    CHANGES_NOTHING(tdict_replay_extend(replay, NULL, 0, NULL), TDICT_E_ARG, "rows");
    put_zeros(rows, TDICT_KEY("next", "extra"), TDICT_BOOL, TDICT_NO_DIMS);
    CHANGES_NOTHING(tdict_replay_extend(replay, rows, 0, NULL), TDICT_E_KEY, "extra");
}
END_TEST

START_TEST(bad_requests_for_a_sample_are_refused)
{
    const struct {
        tdict_shape batch;
        const tdict_sample_opts *opts;
        tdict_status status;
        const char *words;
    } cases[] = {
        {TDICT_SHAPE(2), SAMPLING(.sampler = 7), TDICT_E_ARG, "tdict_sampler"},
        {TDICT_SHAPE(2), SAMPLING(.flags = TDICT_REPLACE), TDICT_E_ARG, "flag"},
        {TDICT_SHAPE(2), SAMPLING(.min_size = 9), TDICT_E_ARG, "min_size"},
        {TDICT_SHAPE(2), SAMPLING(.beta = -1), TDICT_E_ARG, "beta"},
        {TDICT_SHAPE(2),
         SAMPLING(.sampler = TDICT_SAMPLE_UNIFORM, .beta = 1, .weights = (float[2]){0}),
         TDICT_E_ARG, "by priority"},
        {TDICT_SHAPE(2), SAMPLING(.sampler = TDICT_SAMPLE_PRIORITIZED, .beta = 1), TDICT_E_ARG,
         "weights"},
        {TDICT_SHAPE(2), SAMPLING(.beta = NAN), TDICT_E_ARG, "beta"},
        {TDICT_SHAPE(2), SAMPLING(.sampler = TDICT_SAMPLE_WITHOUT_REPLACEMENT, .seed = 1),
         TDICT_E_ARG, "seed"},
        {TDICT_SHAPE(9), SAMPLING(.sampler = TDICT_SAMPLE_WITHOUT_REPLACEMENT), TDICT_E_SHAPE,
         "capacity"},
        {TDICT_NO_DIMS, NULL, TDICT_E_SHAPE, "[rows]"},
        {TDICT_SHAPE(2, 2), NULL, TDICT_E_SHAPE, "[rows]"},
        {TDICT_SHAPE(2), SAMPLING(.sampler = TDICT_SAMPLE_SLICES), TDICT_E_SHAPE,
         "[slices, length]"},
        {TDICT_SHAPE(2, 0), SAMPLING(.sampler = TDICT_SAMPLE_SLICES), TDICT_E_SHAPE,
         "[slices, length]"},
        {TDICT_SHAPE(2, 9), SAMPLING(.sampler = TDICT_SAMPLE_SLICES), TDICT_E_SHAPE, "capacity"},
    };
    AUTO_REPLAY tdict_replay *replay = new_full_file();
    for (int i = 0; i < COUNT(cases); i++) {
        AUTO tdict *batch = new_rows(cases[i].batch, 0);
        CHANGES_NOTHING(tdict_replay_sample(replay, batch, cases[i].opts, PATIENCE),
                        cases[i].status, cases[i].words);
    }
}
END_TEST

START_TEST(a_destination_that_cannot_be_written_uses_up_no_draws)
{
    AUTO_REPLAY tdict_replay *replay = new_full_file();
    AUTO tdict *rows = new_rows(TDICT_SHAPE(1), 0);
    AUTO tdict *stretched = NULL;
    OK(tdict_save(rows, scratch_path("rows"), NULL));
    AUTO tdict *read_only = open_as(scratch_path("rows"), TDICT_READ_ONLY);
    CHANGES_NOTHING(tdict_replay_sample(replay, read_only, SAMPLING(.sampler = _i), 0),
                    TDICT_E_READ_ONLY, "read-only");
    OK(tdict_expand(rows, TDICT_SHAPE(4), &stretched));
    CHANGES_NOTHING(tdict_replay_sample(replay, stretched, SAMPLING(.sampler = _i), 0),
                    tdict_copy_(stretched, rows), "number");
}
END_TEST

START_TEST(one_bad_priority_or_id_refuses_the_whole_call)
{
    static const struct {
        int64_t ids[2];
        float priorities[2];
        tdict_status status;
        const char *words;
    } cases[] = {{{5, -2}, {9, 9}, TDICT_E_INDEX, "id -2"},
                 {{5, 11}, {9, 9}, TDICT_E_INDEX, "id 11"},
                 {{5, 6}, {9, -1}, TDICT_E_ARG, "priority 1"},
                 {{5, 6}, {9, NAN}, TDICT_E_ARG, "priority 1"},
                 {{5, 6}, {9, INFINITY}, TDICT_E_ARG, "priority 1"}};
    AUTO_REPLAY tdict_replay *replay = new_full_file();
    for (int i = 0; i < COUNT(cases); i++)
        CHANGES_NOTHING(tdict_replay_set_priorities(replay, cases[i].ids, cases[i].priorities, 2),
                        cases[i].status, cases[i].words);
    CHANGES_NOTHING(tdict_replay_set_priorities(replay, NULL, NULL, 1), TDICT_E_ARG, "NULL");
    OK(tdict_replay_set_priorities(replay, NULL, NULL, 0));
}
END_TEST

START_TEST(a_plain_buffer_says_which_option_a_sampler_needs)
{
    AUTO_REPLAY tdict_replay *replay = new_replay(4, NULL);
    AUTO tdict *batch = new_rows(TDICT_SHAPE(2), 0);
    add_rows(replay, 4);
    FAILS(tdict_replay_sample(replay, batch, SAMPLING(.sampler = TDICT_SAMPLE_PRIORITIZED), 0),
          TDICT_E_STATE, "alpha");
    FAILS(tdict_replay_set_priorities(replay, &(int64_t){0}, &(float){1}, 1), TDICT_E_STATE,
          "alpha");
    FAILS(tdict_replay_sample(replay, batch, SAMPLING(.sampler = TDICT_SAMPLE_SLICES), 0),
          TDICT_E_STATE, "episode_key");
}
END_TEST

START_TEST(a_sample_of_no_rows_does_not_wait)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(4, FOR_EVERY_SAMPLER);
    int64_t count = -1;
    draw(replay, 0, SAMPLING(.sampler = _i, .count = &count));
    ck_assert_int_eq(count, 0);
}
END_TEST

static bool on_third_look(void *looks)
{
    return ++*(int *)looks == 3;
}

/* The request to be woken stays, in case another sampler shares it. */
static tdict_status sample_and_leave(tdict_replay *replay, tdict *batch,
                                     const tdict_sample_opts *opts, double timeout)
{
    tdict_status status = tdict_replay_sample(replay, batch, opts, timeout);
    replay->control->samplers.wake_at = 0;
    return status;
}

START_TEST(waiting_for_rows_times_out_or_is_interrupted_and_changes_nothing)
{
    AUTO_REPLAY tdict_replay *replay =
        NEW_REPLAY_AT(TDICT_IN_FILE(scratch_path("ring")), 8, FOR_EVERY_SAMPLER);
    AUTO tdict *batch = new_batch_for(_i, 2);
    CHANGES_NOTHING(tdict_replay_sample(replay, batch, SAMPLING(.sampler = _i), 0), TDICT_E_TIMEOUT,
                    "a buffer of 0 rows");
    add_rows(replay, 5);
    const tdict_sample_opts *six = SAMPLING(.sampler = _i, .min_size = 6);
    CHANGES_NOTHING(sample_and_leave(replay, batch, six, 0.01), TDICT_E_TIMEOUT, "of 5 rows");
    CHANGES_NOTHING(sample_and_leave(replay, batch, six, -1), TDICT_E_TIMEOUT, "does not wait");
    int looks = 0;
    tdict_set_interrupt_check(on_third_look, &looks);
    CHANGES_NOTHING(sample_and_leave(replay, batch, six, TDICT_FOREVER), TDICT_E_INTERRUPTED,
                    "of 5 rows");
    tdict_set_interrupt_check(NULL, NULL);
    ck_assert_int_eq(looks, 3);
    ASSERT_VALUES(batch, NUMBER, -2, -1);
}
END_TEST

/* An interrupt check runs before each sleep, so this one puts a row into every wait. */
static bool add_a_row(void *replay)
{
    add_rows(replay, 1);
    return false;
}

START_TEST(a_wait_ends_at_min_size_with_the_draws_of_a_call_that_did_not_wait)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(20, FOR_EVERY_SAMPLER);
    AUTO_REPLAY tdict_replay *filled = NEW_REPLAY(20, FOR_EVERY_SAMPLER);
    AUTO tdict *batch = new_batch_for(_i, 6);
    int64_t expected[6];
    tdict_set_interrupt_check(add_a_row, replay);
    OK(tdict_replay_sample(replay, batch, SAMPLING(.sampler = _i, .min_size = 9), PATIENCE));
    tdict_set_interrupt_check(NULL, NULL);
    assert_holds_last_of(replay, 9);
    add_rows(filled, 9);
    draw(filled, 6, SAMPLING(.sampler = _i, .ids = expected));
    ck_assert_mem_eq(numbers_in(batch), expected, sizeof expected);
}
END_TEST

START_TEST(a_writer_waits_while_every_position_is_being_written)
{
    AUTO_REPLAY tdict_replay *replay = new_replay(1, NULL);
    AUTO tdict *row = new_rows(TDICT_SHAPE(1), 77);
    pid_t writer = start_stalled_writer(replay, 1);
    FAILS(tdict_replay_extend(replay, row, 0.01, NULL), TDICT_E_TIMEOUT, "other writers");
    FAILS(tdict_replay_sample(replay, row, NULL, 0), TDICT_E_TIMEOUT, "enough to draw");
    int looks = 0;
    tdict_set_interrupt_check(on_third_look, &looks);
    FAILS(tdict_replay_extend(replay, row, TDICT_FOREVER, NULL), TDICT_E_INTERRUPTED, "writers");
    tdict_set_interrupt_check(NULL, NULL);
    kill(writer, _i ? SIGKILL : SIGCONT);
    int64_t added, drawn;
    OK(tdict_replay_extend(replay, row, PATIENCE, &added));
    (_i ? assert_child_killed : assert_child_succeeds)(writer);
    number_rows(row, 0);
    OK(tdict_replay_sample(replay, row, SAMPLING(.ids = &drawn), 0));
    ck_assert_int_eq(drawn, added);
    ASSERT_VALUES(row, NUMBER, 77);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("replay");
    TCase *tests = add_case(suite, "adding");
    tcase_add_loop_test(tests, a_new_buffer_is_empty_and_shaped_like_a_row_of_its_model, 0, 4);
    tcase_add_loop_test(tests, rows_get_consecutive_ids_and_replace_the_oldest, 0,
                        COUNT(capacities));
    tcase_add_loop_test(tests, rows_may_come_from_the_ring_itself, 0, 2);
    tcase_add_loop_test(tests, a_dict_without_batch_dims_is_one_row_to_add_and_to_extend, 0, 4);
    tcase_add_loop_test(tests, a_buffer_of_one_row_gives_its_latest, 0, TDICT_SAMPLE_SLICES);
    tcase_add_loop_test(tests, rows_may_have_batch_dims_of_their_own, 0, TDICT_SAMPLE_SLICES);
    tests = add_case(suite, "refusals");
    tcase_add_test(tests, bad_settings_are_refused_and_leave_no_file);
    tcase_add_loop_test(tests, a_dict_that_does_not_fit_is_refused_as_source_and_as_destination, 0,
                        COUNT(misfits));
    tcase_add_test(tests, rows_with_another_key_or_batch_size_are_refused);
    tcase_add_test(tests, bad_requests_for_a_sample_are_refused);
    tcase_add_loop_test(tests, a_destination_that_cannot_be_written_uses_up_no_draws, 0,
                        TDICT_SAMPLE_SLICES);
    tcase_add_test(tests, one_bad_priority_or_id_refuses_the_whole_call);
    tcase_add_test(tests, a_plain_buffer_says_which_option_a_sampler_needs);
    tests = add_case(suite, "waiting");
    tcase_add_loop_test(tests, a_sample_of_no_rows_does_not_wait, 0, SAMPLERS);
    tcase_add_loop_test(tests, waiting_for_rows_times_out_or_is_interrupted_and_changes_nothing, 0,
                        SAMPLERS);
    tcase_add_loop_test(tests, a_wait_ends_at_min_size_with_the_draws_of_a_call_that_did_not_wait,
                        0, SAMPLERS);
    tcase_add_loop_test(tests, a_writer_waits_while_every_position_is_being_written, 0, 2);
    return suite;
}
