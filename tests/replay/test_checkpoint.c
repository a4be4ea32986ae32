/* Saving a replay buffer, and carrying on from the file. */
#include "support/files.h"
#include "support/replay.h"

#include <signal.h>

enum { BATCH = 6 };

typedef struct outcome {
    int64_t ids[BATCH], count, epoch;
    float weights[BATCH];
} outcome;

static outcome sample_once(tdict_replay *replay, tdict_sampler sampler)
{
    outcome got = {0};
    draw(replay, BATCH,
         SAMPLING(.sampler = sampler, .beta = BETA_FOR(sampler), .ids = got.ids,
                  .weights = got.weights, .count = &got.count, .epoch = &got.epoch));
    return got;
}

/* One round of a learner's. It adds whole episodes, since none goes on through another handle. */
static outcome train(tdict_replay *replay, tdict_sampler sampler)
{
    AUTO tdict *rows = new_rows(TDICT_SHAPE(5), tdict_replay_cursor(replay));
    bool *done = tdict_data(rows, DONE, TDICT_BOOL);
    done[3] = done[4] = true;
    MUST(tdict_replay_extend(replay, rows, 0, NULL));
    outcome got = sample_once(replay, sampler);
    for (int64_t i = 0; i < got.count; i++)
        set_priority(replay, got.ids[i], got.ids[i] == 3 ? 50 : (float)(got.ids[i] % 11));
    return got;
}

enum { LOAD_TO_SHM, LOAD_TO_FILE, OPEN_IN_PLACE, WAYS_TO_RESUME };

START_TEST(a_run_that_is_resumed_again_and_again_equals_the_unbroken_one)
{
    int way = _i / SAMPLERS, sampler = _i % SAMPLERS;
    AUTO_REPLAY tdict_replay *unbroken = NEW_REPLAY(43, .seed = 5, FOR_EVERY_SAMPLER);
    AUTO_REPLAY tdict_replay *resumed = NEW_REPLAY(43, .seed = 5, FOR_EVERY_SAMPLER);
    for (int round = 0; round < 40; round++) {
        if (round % 7 == 0) {
            const char *path = scratch_path(round % 2 ? "odd" : "even");
            OK(tdict_replay_save(resumed, path, NULL));
            tdict_replay_release(resumed);
            OK(way == OPEN_IN_PLACE
                   ? tdict_replay_open(path, &resumed)
                   : tdict_replay_load(path, way == LOAD_TO_FILE ? TDICT_IN_FILE(NULL) : NULL,
                                       &resumed));
            ck_assert(tdict_is_shared(tdict_replay_data(resumed)) == (way == LOAD_TO_SHM));
        }
        outcome expected = train(unbroken, sampler), got = train(resumed, sampler);
        ck_assert_mem_eq(&got, &expected, sizeof got);
    }
    assert_same_contents(tdict_replay_data(resumed), tdict_replay_data(unbroken));
}
END_TEST

START_TEST(a_loaded_buffer_leaves_the_file_alone_and_an_opened_one_carries_on_in_it)
{
    const char *path = scratch_path("saved");
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(9000, FOR_EVERY_SAMPLER);
    AUTO_REPLAY tdict_replay *loaded = NULL;
    AUTO_REPLAY tdict_replay *opened = NULL;
    add_rows(replay, 10000);
    OK(tdict_replay_save(replay, path, NULL));
    uint32_t saved = fingerprint(path);
    OK(tdict_replay_load(path, NULL, &loaded));
    assert_holds_last_of(loaded, 10000);
    train(loaded, TDICT_SAMPLE_PRIORITIZED);
    ck_assert_uint_eq(fingerprint(path), saved);

    OK(tdict_replay_open(path, &opened));
    add_rows(opened, 3);
    FAILS(tdict_replay_save(opened, path, NULL), TDICT_E_STATE, "own file");
    tdict_replay_release(loaded);
    FAILS(tdict_replay_load(path, TDICT_IN_FILE(path), &loaded), TDICT_E_EXISTS, "saved");
    OK(tdict_replay_load(path, NULL, &loaded));
    assert_holds_last_of(loaded, 10003);
    FAILS(tdict_replay_save(replay, scratch_path("absent/saved"), NULL), TDICT_E_NOT_FOUND,
          "absent");
}
END_TEST

typedef struct progress {
    int64_t calls, done, total;
} progress;

static void note_progress(int64_t done, int64_t total, void *context)
{
    progress *seen = context;
    ck_assert(done >= seen->done && done <= total);
    *seen = (progress){seen->calls + 1, done, total};
}

START_TEST(a_save_reports_progress_and_refuses_to_replace_or_to_write_another_format)
{
    const char *path = scratch_path("saved");
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(9000, FOR_EVERY_SAMPLER);
    progress seen = {0};
    const tdict_save_opts *once = TDICT_OPTS(tdict_save_opts, .flags = TDICT_NO_REPLACE,
                                             .progress = note_progress, .context = &seen);
    add_rows(replay, 10000);
    OK(tdict_replay_save(replay, path, once));
    ck_assert(seen.calls > 2 && seen.done == seen.total);
    ck_assert_int_eq(seen.total, tdict_bytes(tdict_replay_data(replay)));

    uint32_t saved = fingerprint(path);
    add_rows(replay, 1);
    seen = (progress){0};
    FAILS(tdict_replay_save(replay, path, once), TDICT_E_EXISTS, "saved");
    FAILS(tdict_replay_save(replay, path, TDICT_OPTS(tdict_save_opts, .format = TDICT_FORMAT_NPZ)),
          TDICT_E_UNSUPPORTED, "native");
    FAILS(tdict_replay_save(replay, scratch_path("a.npz"), NULL), TDICT_E_UNSUPPORTED, "a.npz");
    ck_assert_uint_eq(fingerprint(path), saved);
}
END_TEST

/* Opening and loading try again after this status, and after no other. */
START_TEST(a_file_that_is_replaced_while_it_is_opened_is_not_taken_for_damaged)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(8, .seed = 1), *opened = NULL;
    add_rows(replay, 3);
    OK(tdict_replay_save(replay, scratch_path("saved"), NULL));
    AUTO tdict *whole = open_as(scratch_path("saved"), TDICT_READ_ONLY);
    OK(tdict_replay_save(replay, scratch_path("later"), NULL));
    ck_assert(!rename(scratch_path("later"), scratch_path("saved")));
    FAILS(tdict_replay_from_dict(whole, &opened), TDICT_E_STATE, "replaced");
}
END_TEST

START_TEST(rows_that_are_being_written_are_left_out_and_their_positions_are_free)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(8, .alpha = 1);
    AUTO_REPLAY tdict_replay *loaded = NULL;
    add_rows(replay, 11);
    pid_t writer = start_stalled_writer(replay, 2);
    OK(tdict_replay_save(replay, scratch_path("saved"), NULL));
    kill(writer, SIGCONT);
    assert_child_succeeds(writer);
    OK(tdict_replay_load(scratch_path("saved"), NULL, &loaded));
    int64_t counts[8] = {0};
    tally(loaded, _i ? TDICT_SAMPLE_PRIORITIZED : TDICT_SAMPLE_UNIFORM, 1, 20000, counts);
    assert_in_proportion(counts, (double[]){1, 1, 1, 0, 0, 1, 1, 1}, 8);
    add_rows(loaded, 8);
    assert_holds_last_of(loaded, 21);
}
END_TEST

static atomic_int *rounds_left;

static bool add_until_told(tdict_replay *replay, int64_t count)
{
    AUTO tdict *rows = new_rows(TDICT_SHAPE(count), 0);
    while (*rounds_left) {
        number_rows(rows, tdict_replay_cursor(replay));
        if (tdict_replay_extend(replay, rows, 0, NULL))
            return false;
    }
    return true;
}

START_TEST(a_checkpoint_taken_under_a_live_writer_has_only_whole_rows_under_their_ids)
{
    enum { CAPACITY = 2000, AT_ONCE = 50 };
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(CAPACITY, FOR_EVERY_SAMPLER);
    add_rows(replay, CAPACITY);
    rounds_left = shared_zeros(sizeof *rounds_left);
    *rounds_left = 30;
    pid_t writer = start_child(add_until_told, replay, AT_ONCE);
    for (; *rounds_left; --*rounds_left) {
        AUTO_REPLAY tdict_replay *loaded = NULL;
        int64_t ids[CAPACITY], count;
        OK(tdict_replay_save(replay, scratch_path("saved"), NULL));
        OK(tdict_replay_load(scratch_path("saved"), NULL, &loaded));
        draw(loaded, CAPACITY,
             SAMPLING(.sampler = TDICT_SAMPLE_WITHOUT_REPLACEMENT, .ids = ids, .count = &count));
        draw(loaded, 100, SAMPLING(.sampler = TDICT_SAMPLE_PRIORITIZED, .ids = ids));
        draw(loaded, 100, SAMPLING(.sampler = TDICT_SAMPLE_SLICES, .ids = ids));
        for (int i = 0; i < 100; i += 2)
            REQUIRE(ids[i + 1] == ids[i] + ENVS, "a slice jumps");
    }
    assert_child_succeeds(writer);
}
END_TEST

enum { OLD_ROWS = 3000, NEW_ROWS = 7000 };
static tdict_replay *old_and_new[2];

static void save_new_then_old(void)
{
    for (int i = 1; i >= 0; i--)
        if (tdict_replay_save(old_and_new[i], scratch_path("saved"), NULL))
            abort();
}

START_TEST(a_kill_during_a_save_leaves_the_old_checkpoint_or_the_new)
{
    for (int i = 0; i < 2; i++) {
        old_and_new[i] = NEW_REPLAY(5000, FOR_EVERY_SAMPLER);
        add_rows(old_and_new[i], i ? NEW_ROWS : OLD_ROWS);
    }
    save_new_then_old();
    for (int round = 0; round < 40; round++) {
        AUTO_REPLAY tdict_replay *loaded = NULL;
        kill_at_random(save_new_then_old, 20000);
        OK(tdict_replay_load(scratch_path("saved"), NULL, &loaded));
        assert_holds_last_of(loaded, tdict_replay_cursor(loaded) == OLD_ROWS ? OLD_ROWS : NEW_ROWS);
    }
    for (int i = 0; i < 2; i++)
        tdict_replay_release(old_and_new[i]);
}
END_TEST

/* What tests/data/replay-v1.tdict was saved from. */
static tdict_replay *new_golden(void)
{
    tdict_replay *replay = NEW_REPLAY(13, .seed = 2024, .eps = 1, FOR_EVERY_SAMPLER);
    add_rows(replay, 20);
    for (int64_t id = 7; id < 20; id++)
        set_priority(replay, id, (float)((1 << id % 4) - 1));
    sample_once(replay, TDICT_SAMPLE_UNIFORM);
    for (int sampler = TDICT_SAMPLE_WITHOUT_REPLACEMENT; sampler <= TDICT_SAMPLE_SLICES; sampler++)
        sample_once(replay, sampler);
    return replay;
}

static const struct {
    tdict_sampler sampler;
    outcome expected;
} golden_draws[] = {
    {TDICT_SAMPLE_UNIFORM, {{9, 9, 9, 17, 10, 7}, 6, 0, {1, 1, 1, 1, 1, 1}}},
    {TDICT_SAMPLE_WITHOUT_REPLACEMENT, {{14, 9, 17, 11, 8, 10}, 6, 0, {1, 1, 1, 1, 1, 1}}},
    {TDICT_SAMPLE_WITHOUT_REPLACEMENT, {{18}, 1, 0, {1}}},
    {TDICT_SAMPLE_WITHOUT_REPLACEMENT, {{9, 7, 17, 11, 13, 10}, 6, 1, {1, 1, 1, 1, 1, 1}}},
    {TDICT_SAMPLE_PRIORITIZED,
     {{11, 15, 18, 19, 11, 11}, 6, 0, {0.125f, 0.125f, 0.25f, 0.125f, 0.125f, 0.125f}}},
    {TDICT_SAMPLE_SLICES, {{16, 18, 10, 12, 10, 12}, 6, 0, {1, 1, 1, 1, 1, 1}}},
};

START_TEST(the_first_format_version_keeps_its_rows_and_its_next_draws)
{
    AUTO_REPLAY tdict_replay *replay = _i ? new_golden() : NULL;
    if (!replay)
        OK(tdict_replay_load(data_path("replay-v1.tdict"), NULL, &replay));
    AUTO tdict *rows = new_rows(TDICT_SHAPE(20), 0);
    AUTO tdict *expected = NULL;
    const int64_t by_position[] = {13, 14, 15, 16, 17, 18, 19, 7, 8, 9, 10, 11, 12};
    OK(tdict_index_copy(rows, TDICT_ROWS(by_position, 13), NULL, &expected));
    assert_same_contents(tdict_replay_data(replay), expected);
    ck_assert_int_eq(tdict_replay_cursor(replay), 20);
    for (int i = 0; i < COUNT(golden_draws); i++) {
        outcome got = sample_once(replay, golden_draws[i].sampler);
        ck_assert_mem_eq(&got, &golden_draws[i].expected, sizeof got);
    }
    /* New rows get the highest priority, and the marks are still known. */
    add_rows(replay, 1);
    for (int64_t id = 8; id < 20; id++)
        set_priority(replay, id, 0);
    outcome got = sample_once(replay, TDICT_SAMPLE_PRIORITIZED);
    for (int i = 0; i < BATCH; i++)
        ck_assert(got.weights[i] == (got.ids[i] == 20 ? 0.125 : 1));
    add_rows(replay, 12);
    got = sample_once(replay, TDICT_SAMPLE_SLICES);
    for (int i = 0; i < BATCH; i += 2)
        ck_assert_int_eq(got.ids[i + 1], got.ids[i] + ENVS);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("replay checkpoint");
    TCase *tests = add_case(suite, "replay checkpoint");
    tcase_add_loop_test(tests, a_run_that_is_resumed_again_and_again_equals_the_unbroken_one, 0,
                        WAYS_TO_RESUME * SAMPLERS);
    tcase_add_test(tests, a_loaded_buffer_leaves_the_file_alone_and_an_opened_one_carries_on_in_it);
    tcase_add_test(tests,
                   a_save_reports_progress_and_refuses_to_replace_or_to_write_another_format);
    tcase_add_loop_test(
        tests, rows_that_are_being_written_are_left_out_and_their_positions_are_free, 0, 2);
    tcase_add_test(tests,
                   a_checkpoint_taken_under_a_live_writer_has_only_whole_rows_under_their_ids);
    tcase_add_test(tests, a_file_that_is_replaced_while_it_is_opened_is_not_taken_for_damaged);
    tcase_add_test(tests, a_kill_during_a_save_leaves_the_old_checkpoint_or_the_new);
    tcase_add_loop_test(tests, the_first_format_version_keeps_its_rows_and_its_next_draws, 0, 2);
    return suite;
}
