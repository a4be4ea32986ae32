/* Windows, frame stacks, rewriting and limits, from C and under other threads. The Python tests
 * compare the same with a naive model. ThreadSanitizer runs this program too. */
#include "replay/ring.h"
#include "support/files.h"
#include "support/replay.h"
#include "support/stacked_steps.h"

#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

enum { CAPACITY = 120 };

static tdict_replay *new_filled(int64_t capacity, bool stacks, int64_t count)
{
    tdict_replay *replay;
    AUTO tdict *steps = new_steps(count, 0);
    OK(new_step_buffer(capacity, stacks, NULL, &replay));
    OK(tdict_replay_extend(replay, steps, 0, NULL));
    return replay;
}

static void draw_in_every_way(tdict_replay *replay)
{
    for (int sampler = 0; sampler < TDI_SAMPLER_COUNT; sampler++) {
        int64_t ids[MOST_DRAWN], count;
        OK(draw_transitions(replay, (tdict_sampler)sampler, 0, ids, &count));
    }
}

/* The number of rows that can be read, which must be whole. */
static int64_t count_whole_rows(const tdict_replay *replay)
{
    int64_t size = tdict_replay_size(replay), positions[CAPACITY], count;
    for (int64_t i = 0; i < size; i++)
        positions[i] = i;
    AUTO tdict *rows = new_steps(size, 0);
    AUTO tdict *found = NULL;
    REQUIRE(!tdict_replay_read(replay, positions, rows, 0, 0, NULL, &count) &&
                !tdict_index(rows, TDICT_RANGE(0, count), &found),
            "%s", tdict_last_error());
    REQUIRE(steps_are_whole(found), "a row is torn");
    return count;
}

START_TEST(every_sampler_gives_right_transitions_from_a_wrapped_ring)
{
    AUTO_REPLAY tdict_replay *replay = new_filled(CAPACITY, _i, 1003);
    draw_in_every_way(replay);
    ck_assert_int_eq(count_whole_rows(replay), CAPACITY);
    ck_assert_int_eq(tdict_replay_longest_episode(replay), STEPS_IN_EPISODE);
    ck_assert_int_eq(tdict_batch_size(tdict_replay_data(replay)).dims[0], _i ? 0 : CAPACITY);
    ck_assert_int_eq(tdict_batch_size(tdict_replay_data_without_stacks(replay)).dims[0], CAPACITY);
}
END_TEST

START_TEST(a_loader_gives_the_same_transitions_to_each_rank)
{
    enum { ROWS = 50, RANKS = 2 };
    AUTO tdict *steps = new_steps(ROWS, 0);
    tdict_loader *loader;
    tdict *batch;
    OK(tdict_loader_new(steps, 16,
                        TDICT_OPTS(tdict_loader_opts, .flags = TDICT_NO_SHUFFLE, .rank = _i,
                                   .world_size = RANKS, .windows = &step_windows,
                                   .done_key = STEP_DONE),
                        PATIENCE, &loader));
    int64_t tag = _i;
    for (; !tdict_loader_next(loader, PATIENCE, &batch) && batch; tdict_release(batch)) {
        int64_t rows = tdict_batch_size(batch).dims[0];
        ck_assert(transitions_are_right(batch, NULL, rows));
        for (int64_t row = 0; row < rows; row++, tag += RANKS)
            ck_assert_int_eq(((int64_t *)tdict_data(batch, STEP_TAG, TDICT_INT64))[row], tag);
    }
    ck_assert_int_eq(tag, ROWS + _i);
    tdict_loader_release(loader);
}
END_TEST

/* As when a writer dies between taking its ids and claiming their positions. */
START_TEST(a_row_that_outlasts_its_lap_is_not_read_once_its_frames_may_be_reused)
{
    AUTO_REPLAY tdict_replay *replay = new_filled(CAPACITY, true, CAPACITY);
    AUTO tdict *steps = new_steps(CAPACITY - 16, 1000);
    replay->control->cursor += 16;
    OK(tdict_replay_extend(replay, steps, 0, NULL));
    ck_assert_int_eq(count_whole_rows(replay), CAPACITY - 16);
    ck_assert_int_eq(tdict_replay_first_gap(replay), 0);
    draw_in_every_way(replay);
}
END_TEST

static void add_laps(int64_t done, int64_t total, void *replay)
{
    if (done && done < total) {
        AUTO tdict *steps = new_steps(3 * tdict_replay_capacity(replay) / 2, 1 << 20);
        OK(tdict_replay_extend(replay, steps, 0, NULL));
    }
}

START_TEST(a_checkpoint_keeps_the_rows_that_writers_lapped_while_it_was_saved)
{
    enum { ROWS = 4200 };
    AUTO_REPLAY tdict_replay *replay = new_filled(ROWS, true, ROWS);
    AUTO_REPLAY tdict_replay *loaded = NULL;
    OK(tdict_replay_save(replay, scratch_path("saved"),
                         TDICT_OPTS(tdict_save_opts, .progress = add_laps, .context = replay)));
    OK(tdict_replay_load(scratch_path("saved"), NULL, &loaded));
    ck_assert_int_eq(tdict_replay_first_gap(loaded), -1);
    ck_assert_int_eq(tdict_replay_cursor(loaded), tdict_replay_cursor(replay) + ROWS);
    for (int64_t drawn = 0, ids[MOST_DRAWN], count; drawn < ROWS; drawn += count)
        OK(draw_transitions(loaded, TDICT_SAMPLE_WITHOUT_REPLACEMENT, 0, ids, &count));
}
END_TEST

START_TEST(a_row_that_is_finished_after_a_clear_is_never_seen)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(8, .alpha = 1);
    add_rows(replay, 3);
    pid_t writer = start_stalled_writer(replay, 2);
    OK(tdict_replay_clear(replay));
    kill(writer, SIGCONT);
    assert_child_succeeds(writer);
    add_rows(replay, 1);
    set_priority(replay, 8, 1e-6f);
    int64_t counts[8] = {0};
    tally(replay, TDICT_SAMPLE_PRIORITIZED, 1, 1000, counts);
    ck_assert_int_eq(counts[0], 1000);
}
END_TEST

static bool rewrite_and_stall(tdict_replay *replay, int64_t count)
{
    AUTO tdict *rows = new_rows(TDICT_SHAPE(count), 0);
    stall_at_echo(rows);
    return !tdict_replay_write(replay, (int64_t[]){0, 1}, rows, 0, 0, NULL);
}

START_TEST(samplers_pass_over_the_rows_of_a_rewriter_that_is_stopped_or_dead)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(4, .seed = 1);
    add_rows(replay, 4);
    pid_t writer = start_child(rewrite_and_stall, replay, 2);
    await_stall(writer);
    if (_i)
        kill_and_reap(writer);
    int64_t counts[4] = {0};
    tally(replay, TDICT_SAMPLE_UNIFORM, 1, 4000, counts);
    assert_in_proportion(counts, (double[]){0, 0, 1, 1}, 4);
    if (!_i) {
        kill(writer, SIGCONT);
        assert_child_succeeds(writer);
        assert_holds_last_of(replay, 4);
    }
    add_rows(replay, 4);
    assert_holds_last_of(replay, 8);
}
END_TEST

static bool rewrite_and_stall_twice(tdict_replay *replay, int64_t count)
{
    bool first = rewrite_and_stall(replay, count);
    return first && rewrite_and_stall(replay, count);
}

/* The second claim has the same stamp and positions as the one that was given up on. */
START_TEST(a_rewriter_that_has_continued_is_waited_for_again)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(4, .seed = 1);
    add_rows(replay, 4);
    pid_t writer = start_child(rewrite_and_stall_twice, replay, 2);
    await_stall(writer);
    ck_assert(!tdi_is_whole(tdi_row_at(replay, 0)));
    uint64_t given_up_at = replay->stalled_revision;
    kill(writer, SIGCONT);
    await_stall(writer);
    ck_assert(!tdi_is_whole(tdi_row_at(replay, 0)));
    ck_assert_uint_gt(replay->stalled_revision, given_up_at);
    kill(writer, SIGCONT);
    assert_child_succeeds(writer);
}
END_TEST

START_TEST(a_rewrite_makes_readers_copy_no_other_row_again)
{
    enum { ROWS = 10000, REWRITTEN = 7 };
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(ROWS, .seed = 1);
    add_rows(replay, ROWS);
    AUTO tdict *row = new_rows(TDICT_SHAPE(1), REWRITTEN);
    uint64_t before = replay->control->rewrites;
    OK(tdict_replay_write(replay, (int64_t[]){REWRITTEN}, row, 0, 0, NULL));
    for (int64_t slot = 0; slot < ROWS; slot++)
        REQUIRE(tdi_still_holds(replay, slot, tdi_row_at(replay, slot), before) ==
                    (slot != REWRITTEN),
                "position %" PRId64, slot);
}
END_TEST

START_TEST(a_sampler_that_was_starved_of_rows_that_have_come_lets_no_writer_through)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(8, .samples_per_insert = 2);
    AUTO tdict *rows = new_rows(TDICT_SHAPE(2), 0);
    OK(tdict_replay_extend(replay, rows, 0, NULL));
    tdi_limiter_starved(replay, 0);
    FAILS(tdict_replay_extend(replay, rows, 0, NULL), TDICT_E_TIMEOUT, "samples_per_insert");
    tdi_limiter_starved(replay, 2);
    OK(tdict_replay_extend(replay, rows, 0, NULL));
}
END_TEST

START_TEST(a_packed_checkpoint_that_claims_more_rows_than_it_has_is_refused)
{
    AUTO_REPLAY tdict_replay *replay = new_filled(40, false, 30);
    AUTO_REPLAY tdict_replay *loaded = NULL;
    OK(tdict_replay_save(replay, scratch_path("saved"), NULL));
    AUTO tdict *whole = open_as(scratch_path("saved"), TDICT_READ_WRITE);
    ((tdi_ring_control *)tdict_data(whole, TDICT_KEY("control"), TDICT_UINT64))->cursor = 45;
    FAILS(tdict_replay_load(scratch_path("saved"), NULL, &loaded), TDICT_E_FORMAT, "cursor");
}
END_TEST

START_TEST(the_third_format_version_keeps_its_frames)
{
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(tdict_replay_load(data_path("replay-v3.tdict"), NULL, &replay));
    ck_assert_int_eq(tdict_replay_capacity(replay), 1000);
    ck_assert_int_eq(tdict_replay_cursor(replay), 1011);
    ck_assert_int_eq(count_whole_rows(replay), 11);
    draw_in_every_way(replay);
}
END_TEST

START_TEST(an_old_file_leads_to_later_steps_once_it_is_loaded)
{
    size_t size;
    AUTO_FREE char *contents = read_file(data_path("replay-v1.tdict"), &size);
    write_file(scratch_path("old"), contents, size);
    AUTO_REPLAY tdict_replay *replay = NULL;
    AUTO tdict *batch = NULL;
    const tdict_window next = {.key = NUMBER, .length = 2};
    const tdict_sample_opts *opts =
        SAMPLING(.windows = TDICT_OPTS(tdict_window_opts, .windows = &next, .window_count = 1));
    OK(tdict_replay_open(scratch_path("old"), &replay));
    FAILS(tdict_replay_new_batch(replay, TDICT_SHAPE(64), NULL, opts, &batch), TDICT_E_STATE,
          "load it");
    tdict_replay_release(replay);
    OK(tdict_replay_load(scratch_path("old"), NULL, &replay));
    OK(tdict_replay_new_batch(replay, TDICT_SHAPE(64), NULL, opts, &batch));
    OK(tdict_replay_sample(replay, batch, opts, 0));
    const int64_t *numbers = numbers_in(batch), cursor = tdict_replay_cursor(replay);
    int later = 0;
    for (const int64_t *pair = numbers; pair < numbers + 128; pair += 2) {
        ck_assert(pair[1] == pair[0] || (pair[1] == pair[0] + ENVS && pair[1] < cursor));
        later += pair[1] > pair[0];
    }
    ck_assert_int_gt(later, 32);
}
END_TEST

START_TEST(a_truncation_that_an_old_file_did_not_know_of_ends_its_episode)
{
    AUTO tdict *rows = new_rows(TDICT_SHAPE(4), 0);
    AUTO tdict *slices = NULL;
    AUTO_REPLAY tdict_replay *old = NULL;
    AUTO_REPLAY tdict_replay *loaded = NULL;
    const tdict_key truncated = TDICT_KEY("next", "truncated");
    OK(tdict_zero_(rows));
    OK(tdict_add(rows, truncated, TDICT_BOOL, TDICT_NO_DIMS));
    OK(tdict_replay_new(rows, 4, TDICT_IN_FILE(scratch_path("old")),
                        TDICT_OPTS(tdict_replay_opts, .done_key = DONE), &old));
    OK(tdict_replay_extend(old, rows, 0, NULL));
    ((bool *)tdict_data(old->data, truncated, TDICT_BOOL))[1] = true;
    old->control->settings.version = 2;
    OK(tdict_replay_load(scratch_path("old"), NULL, &loaded));
    OK(tdict_empty_like(rows, TDICT_SHAPE(1, 3), NULL, &slices));
    const tdict_sample_opts *opts = SAMPLING(.sampler = TDICT_SAMPLE_SLICES);
    OK(tdict_replay_sample(old, slices, opts, 0));
    FAILS(tdict_replay_sample(loaded, slices, opts, 0), TDICT_E_TIMEOUT, "a slice that long");
}
END_TEST

START_TEST(a_destination_needs_every_key_unless_it_says_otherwise)
{
    AUTO_REPLAY tdict_replay *replay = new_filled(CAPACITY, true, 9);
    AUTO tdict *batch = NULL;
    const tdict_sample_opts *opts = SAMPLING(.windows = _i ? &step_windows : NULL);
    OK(tdict_replay_new_batch(replay, TDICT_SHAPE(4), NULL, opts, &batch));
    OK(tdict_delete(batch, STEP_OBS));
    FAILS(tdict_replay_sample(replay, batch, opts, 0), TDICT_E_KEY, "'obs'");
    OK(tdict_replay_sample(replay, batch,
                           SAMPLING(.flags = TDICT_SKIP_MISSING, .windows = opts->windows), 0));
    FAILS(tdict_replay_sample(replay, batch, SAMPLING(.sampler = TDICT_SAMPLE_EPISODES), 0),
          TDICT_E_ARG, "needs a mask_key");
    ck_assert_int_eq(tdict_replay_sampled(replay), 4);
}
END_TEST

/* Threads */

enum { ROUNDS = 60, WRITERS = 2 };

static tdict_replay *shared;
static atomic_int busy;

static void *write_steps_while_busy(void *number)
{
    AUTO tdict *steps = new_steps(5, 0);
    for (int64_t tag = (int64_t) * (int *)number << 32; busy; tag += 5) {
        write_steps(steps, tag);
        MUST(tdict_replay_extend(shared, steps, PATIENCE, NULL));
    }
    return NULL;
}

static void *rewrite_while_busy(void *unused)
{
    for (int64_t round = 0; busy; round++) {
        int64_t id = tdict_replay_cursor(shared) - 1 - round % CAPACITY;
        MUST(rewrite_memo(shared, TDI_MAX(id, TDICT_NO_ROW), round, PATIENCE));
    }
    return unused;
}

static void *sample_for_a_while(void *sampler)
{
    for (int64_t round = 0, ids[MOST_DRAWN], count; round < ROUNDS; round++)
        MUST(draw_transitions(shared, *(int *)sampler, PATIENCE, ids, &count));
    busy--;
    return NULL;
}

static void *save_and_restore(void *unused)
{
    for (int round = 0; round < 5; round++) {
        AUTO_REPLAY tdict_replay *copy = NULL;
        MUST(tdict_replay_save(shared, scratch_path("saved"), NULL));
        MUST(tdict_replay_load(scratch_path("saved"), NULL, &copy));
        count_whole_rows(copy);
        MUST(round % 2 ? tdict_replay_clear(shared)
                       : tdict_replay_restore(shared, scratch_path("saved")));
    }
    busy--;
    return unused;
}

static void start(pthread_t *thread, void *(*body)(void *), int *argument)
{
    ck_assert_int_eq(pthread_create(thread, NULL, body, argument), 0);
}

START_TEST(writers_rewriters_samplers_and_checkpoints_share_a_buffer)
{
    pthread_t threads[TDI_SAMPLER_COUNT + WRITERS + 2];
    int count = 0, numbers[TDI_SAMPLER_COUNT] = {0, 1, 2, 3, 4, 5, 6};
    shared = new_filled(CAPACITY, _i, CAPACITY);
    busy = TDI_SAMPLER_COUNT + 1;
    for (int sampler = 0; sampler < TDI_SAMPLER_COUNT; sampler++)
        start(&threads[count++], sample_for_a_while, &numbers[sampler]);
    for (int writer = 1; writer <= WRITERS; writer++)
        start(&threads[count++], write_steps_while_busy, &numbers[writer]);
    start(&threads[count++], rewrite_while_busy, NULL);
    start(&threads[count++], save_and_restore, NULL);
    while (count)
        pthread_join(threads[--count], NULL);
    count_whole_rows(shared);
    tdict_replay_release(shared);
}
END_TEST

static void *rewrite_all_while_busy(void *unused)
{
    int64_t positions[CAPACITY];
    for (int64_t i = 0; i < CAPACITY; i++)
        positions[i] = i;
    AUTO tdict *steps = new_steps(CAPACITY, 0);
    for (int64_t round = 0; busy; round++) {
        MUST(tdict_fill_(steps, STEP_MEMO, tdict_int(round)));
        MUST(tdict_replay_write(shared, positions, steps, 0, PATIENCE, NULL));
        usleep(200);
    }
    return unused;
}

/* With no writers, only the revisions can show that a row changed while it was copied. */
START_TEST(rows_that_are_being_rewritten_stay_in_epochs_episodes_and_checkpoints)
{
    pthread_t rewriter;
    shared = new_filled(CAPACITY, false, CAPACITY);
    busy = 1;
    start(&rewriter, rewrite_all_while_busy, NULL);
    int64_t ids[CAPACITY], count;
    const tdict_sample_opts *opts = SAMPLING(.sampler = TDICT_SAMPLE_WITHOUT_REPLACEMENT,
                                             .ids = ids, .count = &count, .windows = &step_windows);
    AUTO tdict *batch = NULL;
    MUST(tdict_replay_new_batch(shared, TDICT_SHAPE(CAPACITY), NULL, opts, &batch));
    const double *discounts = tdict_data(batch, TDICT_KEY("discount"), TDICT_FLOAT64);
    for (int round = 0; round < ROUNDS; round++) {
        bool seen[CAPACITY] = {0};
        MUST(tdict_replay_sample(shared, batch, opts, PATIENCE));
        REQUIRE(count == CAPACITY && transitions_are_right(batch, NULL, count),
                "a row is missing or torn");
        for (int64_t i = 0; i < count; seen[ids[i++]] = true)
            REQUIRE(!seen[ids[i]] && (discounts[i] == 0 || discounts[i] == 0.125),
                    "id %" PRId64 " came twice, or without its later steps", ids[i]);
        if (round % 8)
            continue;
        AUTO_REPLAY tdict_replay *copy = NULL;
        MUST(tdict_replay_save(shared, scratch_path("saved"), NULL));
        MUST(tdict_replay_load(scratch_path("saved"), NULL, &copy));
        REQUIRE(count_whole_rows(copy) == CAPACITY, "a checkpoint lacks rows");
    }
    busy = 0;
    pthread_join(rewriter, NULL);
    tdict_replay_release(shared);
}
END_TEST

enum { LIMITED_ROWS = 600, RATIO = 3, MIN_SIZE = 10 };

static void *add_limited_rows(void *unused)
{
    AUTO tdict *row = new_rows(TDICT_SHAPE(1), 0);
    for (int i = 0; i < LIMITED_ROWS; i++)
        MUST(tdict_replay_extend(shared, row, PATIENCE, NULL));
    return unused;
}

START_TEST(a_writer_and_a_sampler_keep_to_the_ratio)
{
    pthread_t writer;
    shared = NEW_REPLAY(50, .min_size = MIN_SIZE, .samples_per_insert = RATIO, .tolerance = 6);
    AUTO tdict *batch = new_rows(TDICT_SHAPE(1), 0);
    start(&writer, add_limited_rows, NULL);
    for (int64_t drawn = 1; drawn <= (int64_t)RATIO * (LIMITED_ROWS - MIN_SIZE); drawn++) {
        MUST(tdict_replay_sample(shared, batch, NULL, PATIENCE));
        int64_t credit = RATIO * (tdict_replay_added(shared) - MIN_SIZE) - drawn;
        REQUIRE(credit >= -6 - 1 && credit <= 6 + RATIO, "a credit of %" PRId64, credit);
    }
    pthread_join(writer, NULL);
    tdict_replay_release(shared);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("windows");
    TCase *tests = add_case(suite, "alone");
    tcase_add_loop_test(tests, every_sampler_gives_right_transitions_from_a_wrapped_ring, 0, 2);
    tcase_add_loop_test(tests, a_loader_gives_the_same_transitions_to_each_rank, 0, 2);
    tcase_add_test(tests, a_row_that_outlasts_its_lap_is_not_read_once_its_frames_may_be_reused);
    tcase_add_test(tests, a_checkpoint_keeps_the_rows_that_writers_lapped_while_it_was_saved);
    tcase_add_test(tests, a_row_that_is_finished_after_a_clear_is_never_seen);
    tcase_add_test(tests, a_rewriter_that_has_continued_is_waited_for_again);
    tcase_add_test(tests, a_rewrite_makes_readers_copy_no_other_row_again);
    tcase_add_test(tests, a_sampler_that_was_starved_of_rows_that_have_come_lets_no_writer_through);
    tcase_add_loop_test(tests, samplers_pass_over_the_rows_of_a_rewriter_that_is_stopped_or_dead, 0,
                        2);
    tcase_add_test(tests, a_packed_checkpoint_that_claims_more_rows_than_it_has_is_refused);
    tcase_add_test(tests, the_third_format_version_keeps_its_frames);
    tcase_add_test(tests, an_old_file_leads_to_later_steps_once_it_is_loaded);
    tcase_add_test(tests, a_truncation_that_an_old_file_did_not_know_of_ends_its_episode);
    tcase_add_loop_test(tests, a_destination_needs_every_key_unless_it_says_otherwise, 0, 2);
    tcase_set_tags(tests, "large"); /* and so left out of the quick run under ThreadSanitizer */
    tests = add_case(suite, "threads");
    tcase_add_loop_test(tests, writers_rewriters_samplers_and_checkpoints_share_a_buffer, 0, 2);
    tcase_add_test(tests, rows_that_are_being_rewritten_stay_in_epochs_episodes_and_checkpoints);
    tcase_add_test(tests, a_writer_and_a_sampler_keep_to_the_ratio);
    return suite;
}
