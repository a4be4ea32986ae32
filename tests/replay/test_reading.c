/* Reading rows by position, and what is left to read after a kill or a power cut. */
#include "replay/ring.h"
#include "support/files.h"
#include "support/replay.h"

#include <signal.h>
#include <sys/wait.h>

enum { MOST_ROWS = 400, PAGE = 4096, LABEL_LENGTH = 20 };

/* The ids of all the rows that can be read, by position; each is checked against its row. */
static int64_t read_all(const tdict_replay *replay, double timeout, int64_t *ids)
{
    int64_t size = tdict_replay_size(replay), positions[MOST_ROWS], count;
    for (int64_t i = 0; i < size; i++)
        positions[i] = i;
    AUTO tdict *rows = NULL;
    AUTO tdict *whole = NULL;
    OK(tdict_empty_like(tdict_replay_data(replay), TDICT_SHAPE(size), TDICT_IN_HEAP, &rows));
    OK(tdict_replay_read(replay, positions, rows, 0, timeout, ids, &count));
    OK(tdict_index_copy(rows, TDICT_RANGE(0, count), NULL, &whole));
    ck_assert(are_whole(whole));
    ck_assert(!tdict_contains(whole, LABEL) || labels_match_numbers(whole, LABEL_LENGTH));
    ck_assert(!count || memcmp(numbers_in(whole), ids, (size_t)count * sizeof *ids) == 0);
    return count;
}

#define ASSERT_READS(replay, timeout, ...)                                                         \
    do {                                                                                           \
        const int64_t expected_[] = {__VA_ARGS__};                                                 \
        int64_t ids_[MOST_ROWS];                                                                   \
        ck_assert_int_eq(read_all(replay, timeout, ids_), COUNT(expected_));                       \
        ck_assert_mem_eq(ids_, expected_, sizeof expected_);                                       \
    } while (0)

START_TEST(only_filled_positions_can_be_read)
{
    AUTO_REPLAY tdict_replay *replay = new_replay(8, NULL);
    AUTO tdict *rows = new_rows(TDICT_SHAPE(3), 50);
    int64_t count;
    ck_assert_int_eq(read_all(replay, 0, NULL), 0);
    add_rows(replay, 5);
    OK(tdict_replay_read(replay, (int64_t[]){4, 0, 4}, rows, 0, 0, NULL, &count));
    ASSERT_VALUES(rows, NUMBER, 4, 0, 4);
    FAILS(tdict_replay_read(replay, (int64_t[]){1, 1, 5}, rows, 0, 0, NULL, &count), TDICT_E_INDEX,
          "no position 5");
    ASSERT_VALUES(rows, NUMBER, 4, 0, 4);
    add_rows(replay, 5);
    ASSERT_READS(replay, 0, 8, 9, 2, 3, 4, 5, 6, 7);
    ck_assert_int_eq(tdict_replay_first_gap(replay), -1);
}
END_TEST

START_TEST(the_rows_of_a_killed_writer_reach_no_reader_and_no_checkpoint)
{
    AUTO_REPLAY tdict_replay *replay = new_replay(8, NULL);
    add_rows(replay, 9);
    pid_t writer = start_stalled_writer(replay, 2);
    ASSERT_READS(replay, 0.01, 8, 3, 4, 5, 6, 7);
    ck_assert_int_eq(tdict_replay_first_gap(replay), -1);
    kill_and_reap(writer);
    ASSERT_READS(replay, TDICT_FOREVER, 8, 3, 4, 5, 6, 7);
    ck_assert_int_eq(tdict_replay_first_gap(replay), 1);
    OK(tdict_replay_save(replay, scratch_path("saved"), NULL));
    AUTO tdict *saved = open_as(scratch_path("saved"), TDICT_READ_ONLY);
    ASSERT_VALUES(saved, TDICT_KEY("data", "number"), 8, 0, 0, 3, 4, 5, 6, 7);
}
END_TEST

static bool resume_soon(tdict_replay *replay, int64_t writer)
{
    (void)replay;
    usleep(20000);
    return kill((pid_t)writer, SIGCONT) == 0;
}

START_TEST(a_read_waits_for_a_live_writer)
{
    AUTO_REPLAY tdict_replay *replay = new_replay(8, NULL);
    add_rows(replay, 1);
    pid_t writer = start_stalled_writer(replay, 2),
          waker = start_child(resume_soon, replay, writer);
    ASSERT_READS(replay, PATIENCE, 0, 1, 2);
    assert_child_succeeds(waker);
    assert_child_succeeds(writer);
}
END_TEST

static atomic_int *rounds_left;

static bool add_until_told(tdict_replay *replay, int64_t count)
{
    while (*rounds_left)
        add_rows(replay, count);
    return true;
}

START_TEST(reads_under_a_busy_writer_are_whole_and_complete)
{
    AUTO_REPLAY tdict_replay *replay = new_replay(64, NULL);
    int64_t ids[MOST_ROWS];
    add_rows(replay, 64);
    rounds_left = shared_zeros(sizeof *rounds_left);
    *rounds_left = 200;
    pid_t writer = start_child(add_until_told, replay, 5);
    for (; *rounds_left; --*rounds_left)
        ck_assert_int_eq(read_all(replay, PATIENCE, ids), 64);
    assert_child_succeeds(writer);
}
END_TEST

START_TEST(a_checkpoint_does_not_count_rows_that_came_too_late_for_it)
{
    AUTO_REPLAY tdict_replay *replay = new_replay(16, NULL);
    AUTO_REPLAY tdict_replay *loaded = NULL;
    add_rows(replay, 3);
    pid_t writer = start_stalled_writer(replay, 2);
    OK(tdict_replay_save(replay, scratch_path("saved"), NULL));
    kill_and_reap(writer);
    OK(tdict_replay_load(scratch_path("saved"), NULL, &loaded));
    ck_assert_int_eq(tdict_replay_size(loaded), 3);
}
END_TEST

static tdict_replay *read_only_at(const char *path)
{
    AUTO tdict *whole = open_as(path, TDICT_READ_ONLY);
    tdict_replay *replay;
    OK(tdict_replay_from_dict(whole, &replay));
    return replay;
}

START_TEST(a_buffer_in_a_read_only_dict_refuses_changes)
{
    AUTO_REPLAY tdict_replay *replay = read_only_at(data_path("replay-v1.tdict"));
    AUTO tdict *rows = new_rows(TDICT_SHAPE(1), 0);
    FAILS(tdict_replay_extend(replay, rows, 0, NULL), TDICT_E_READ_ONLY, "read-only");
    FAILS(tdict_replay_sample(replay, rows, NULL, 0), TDICT_E_READ_ONLY, "read-only");
    FAILS(tdict_replay_set_priorities(replay, NULL, NULL, 0), TDICT_E_READ_ONLY, "read-only");
    ASSERT_READS(replay, 0, 13, 14, 15, 16, 17, 18, 19, 7, 8, 9, 10, 11, 12);
}
END_TEST

static void add_labelled_rows(tdict_replay *replay, int64_t count)
{
    AUTO tdict *rows = new_rows(TDICT_SHAPE(count), tdict_replay_cursor(replay));
    label_rows(rows, LABEL_LENGTH);
    OK(tdict_replay_extend(replay, rows, 0, NULL));
}

/* The file as a disk may hold it: each page is as it was at one of two moments. */
START_TEST(after_a_power_cut_only_rows_that_reached_the_disk_are_served)
{
    const char *live = scratch_path("live"), *cut = scratch_path("cut");
    AUTO tdict *model = new_rows(TDICT_SHAPE(1), 0);
    AUTO_REPLAY tdict_replay *replay = NULL;
    label_rows(model, LABEL_LENGTH);
    OK(tdict_replay_new(model, MOST_ROWS, TDICT_IN_FILE(live),
                        TDICT_OPTS(tdict_replay_opts, FOR_EVERY_SAMPLER), &replay));
    size_t size;
    add_labelled_rows(replay, _i ? 500 : 50);
    AUTO_FREE char *before = read_file(live, &size);
    add_labelled_rows(replay, 300);
    AUTO_FREE char *after = read_file(live, &size);
    int64_t ids[MOST_ROWS], fewest = MOST_ROWS, pages = (int64_t)(size + PAGE - 1) / PAGE;
    for (int64_t stale = -1; stale < pages; stale++) {
        AUTO_FREE char *mixed = memcpy(malloc(size), after, size);
        size_t at = (size_t)stale * PAGE;
        if (stale >= 0)
            memcpy(mixed + at, before + at, TDI_MIN(PAGE, size - at));
        unlink(cut);
        write_file(cut, mixed, size);
        AUTO_REPLAY tdict_replay *looked_at = read_only_at(cut);
        AUTO_REPLAY tdict_replay *loaded = NULL;
        AUTO_REPLAY tdict_replay *opened = NULL;
        int64_t count = read_all(looked_at, 0, ids);
        ck_assert(stale >= 0 ? count >= 50 : count == tdict_replay_size(replay));
        fewest = TDI_MIN(fewest, count);
        OK(tdict_replay_load(cut, NULL, &loaded));
        ck_assert_int_eq(read_all(loaded, 0, ids), count);
        OK(tdict_replay_open(cut, &opened));
        ck_assert_int_eq(read_all(opened, 0, ids), count);
        ck_assert(tdi_priorities_total(&opened->priorities) == (float)count);
    }
    ck_assert_int_lt(fewest, tdict_replay_size(replay));
}
END_TEST

static bool add_and_exit(tdict_replay *replay, int64_t count)
{
    add_rows(replay, count);
    return true;
}

/* A row that was changed in place fails its checksum, and so shows whether those were read. */
START_TEST(a_file_is_checked_only_if_it_was_in_use_in_another_session)
{
    const char *live = scratch_path("live"), *copy = scratch_path("copy");
    tdict_replay *replay = NEW_REPLAY_AT(TDICT_IN_FILE(live), 8, .seed = 1);
    assert_child_succeeds(start_child(add_and_exit, replay, 3));
    ((int32_t *)tdict_data(tdict_replay_data(replay), ENV, TDICT_INT32))[1] = 9;
    AUTO_REPLAY tdict_replay *after_a_kill = read_only_at(live);
    ck_assert_int_eq(tdict_replay_first_gap(after_a_kill), -1);
    for (int closed = 0; closed < 2; closed++) {
        size_t size;
        if (closed)
            tdict_replay_release(replay);
        AUTO_FREE char *contents = read_file(live, &size);
        write_file(copy, contents, size);
        AUTO_REPLAY tdict_replay *copied = read_only_at(copy);
        ck_assert_int_eq(tdict_replay_first_gap(copied), closed ? -1 : 1);
    }
}
END_TEST

START_TEST(a_file_stays_marked_until_its_last_writer_leaves)
{
    const char *path = scratch_path("live");
    tdict_replay *first = NEW_REPLAY_AT(TDICT_IN_FILE(path), 8, .seed = 1), *second;
    AUTO_REPLAY tdict_replay *watcher = read_only_at(path);
    OK(tdict_replay_open(path, &second));
    add_rows(first, 1);
    add_rows(second, 1);
    tdict_replay_release(first);
    ck_assert(watcher->control->session);
    tdict_replay_release(second);
    ck_assert(!watcher->control->session);
}
END_TEST

/* What tests/data/replay-v2.tdict was saved from. Position 3 has no row. */
static tdict_replay *new_golden(void)
{
    tdict_replay *replay = NEW_REPLAY(13, .seed = 2025, .eps = 1, FOR_EVERY_SAMPLER);
    add_rows(replay, 3);
    kill_and_reap(start_stalled_writer(replay, 1));
    set_priority(replay, 0, 7);
    add_rows(replay, 2);
    set_priority(replay, 0, 3);
    return replay;
}

START_TEST(the_second_format_version_keeps_its_checksums_and_inherited_priorities)
{
    const char *path = scratch_path("golden");
    size_t size;
    AUTO_FREE char *contents = read_file(data_path("replay-v2.tdict"), &size);
    write_file(path, contents, size);
    AUTO_REPLAY tdict_replay *made = new_golden();
    if (_i)
        OK(tdict_replay_save(made, path, NULL));
    AUTO tdict *whole = open_as(path, TDICT_READ_WRITE);
    ((uint64_t *)tdict_data(whole, TDICT_KEY("control"), TDICT_UINT64))[49] = 1;
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(tdict_replay_open(path, &replay));
    add_rows(replay, 1);
    ASSERT_READS(replay, 0, 0, 1, 2, 4, 5, 6);
    ck_assert(tdi_priorities_total(&replay->priorities) == 4 + 2 + 2 + 8 + 8 + 4);
}
END_TEST

START_TEST(a_file_of_the_first_version_is_carried_on_in_place)
{
    const char *path = scratch_path("golden");
    size_t size;
    AUTO_FREE char *contents = read_file(data_path("replay-v1.tdict"), &size);
    write_file(path, contents, size);
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(tdict_replay_open(path, &replay));
    add_rows(replay, 1);
    ASSERT_READS(replay, 0, 13, 14, 15, 16, 17, 18, 19, 20, 8, 9, 10, 11, 12);
    ck_assert(tdi_mass_in(tdi_stamp_at(replay, 7)) == 8);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("replay reading");
    TCase *reading = add_case(suite, "reading"), *recovery = add_case(suite, "recovery");
    tcase_add_test(reading, only_filled_positions_can_be_read);
    tcase_add_test(reading, the_rows_of_a_killed_writer_reach_no_reader_and_no_checkpoint);
    tcase_add_test(reading, a_read_waits_for_a_live_writer);
    tcase_add_test(reading, reads_under_a_busy_writer_are_whole_and_complete);
    tcase_add_test(reading, a_checkpoint_does_not_count_rows_that_came_too_late_for_it);
    tcase_add_test(reading, a_buffer_in_a_read_only_dict_refuses_changes);
    tcase_add_loop_test(recovery, after_a_power_cut_only_rows_that_reached_the_disk_are_served, 0,
                        2);
    tcase_add_test(recovery, a_file_is_checked_only_if_it_was_in_use_in_another_session);
    tcase_add_test(recovery, a_file_stays_marked_until_its_last_writer_leaves);
    tcase_add_loop_test(
        recovery, the_second_format_version_keeps_its_checksums_and_inherited_priorities, 0, 2);
    tcase_add_test(recovery, a_file_of_the_first_version_is_carried_on_in_place);
    return suite;
}
