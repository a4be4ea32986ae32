/* Strings of very different lengths in a replay buffer. */
#include "dict/arena/format.h"
#include "dict/non_tensor/slots.h"
#include "replay/ring.h"
#include "support/files.h"
#include "support/kinds.h"
#include "support/replay.h"

#include <signal.h>

#define S TDICT_KEY("s")
#define GOLDEN data_path("native-v3.tdict")

enum { CAPACITY = 2000, LONGEST = 10000, MODEST_BYTES = 200 * CAPACITY };

/* The row of this id: its letter, as many times as its length says. Every thousandth is long. */
static size_t length_for(int64_t id)
{
    return id % 997 == 3 ? LONGEST - (size_t)id % 7000 : (size_t)id % 11;
}

static char *text_for(int64_t id, size_t length)
{
    return memset(calloc(1, length + 1), 'a' + (int)(id % 26), length);
}

static tdict_status add_text(tdict_replay *replay, int64_t id, size_t length)
{
    AUTO tdict *row = NULL;
    AUTO_FREE char *text = text_for(id, length);
    MUST(tdict_new(TDICT_NO_DIMS, &row));
    MUST(tdict_set_string(row, S, text));
    return tdict_replay_add(replay, row, 10, NULL);
}

static tdict_replay *new_buffer(int64_t capacity, tdict_backing backing, const char *name)
{
    tdict *model = MADE(tdict_new, TDICT_NO_DIMS);
    tdict_replay *replay;
    OK(tdict_set_string(model, S, "short"));
    OK(tdict_replay_new(
        model, capacity,
        TDICT_OPTS(tdict_place, .backing = backing, .name = name, .non_tensor_bytes = LONGEST + 2),
        NULL, &replay));
    return replay;
}

static void add_texts(tdict_replay *replay, int64_t count)
{
    for (int64_t id = tdict_replay_cursor(replay); count--; id++)
        MUST(add_text(replay, id, length_for(id)));
}

static void assert_text(const tdict *rows, int64_t position, int64_t id)
{
    AUTO tdict *row = NULL;
    AUTO_FREE char *found = NULL;
    AUTO_FREE char *expected = text_for(id, length_for(id));
    OK(tdict_index(rows, TDICT_AT(position), &row));
    OK(tdict_get_string(row, S, &found));
    ck_assert_msg(strcmp(found, expected) == 0, "the text of row %d is wrong", (int)id);
}

static void assert_texts(const tdict_replay *replay)
{
    int64_t cursor = tdict_replay_cursor(replay);
    for (int64_t id = cursor - tdict_replay_size(replay); id < cursor; id++)
        assert_text(tdict_replay_data(replay), id % tdict_replay_capacity(replay), id);
}

static int64_t bytes_in_use(const tdict_replay *replay)
{
    struct stat file;
    ck_assert_int_eq(fstat(tdict_replay_fd(replay), &file), 0);
    return file.st_blocks * 512;
}

START_TEST(memory_follows_the_text_lap_after_lap)
{
    AUTO_REPLAY tdict_replay *replay = new_buffer(CAPACITY, _i ? TDICT_FILE : TDICT_SHM, NULL);
    add_texts(replay, CAPACITY);
    int64_t first = bytes_in_use(replay);
    ck_assert_int_lt(first, MODEST_BYTES);
    add_texts(replay, (int64_t)30 * CAPACITY);
    assert_texts(replay);
    ck_assert_int_lt(bytes_in_use(replay), first + (int64_t)3 * LONGEST);
}
END_TEST

START_TEST(every_row_can_take_the_longest_and_no_more)
{
    AUTO_REPLAY tdict_replay *replay = new_buffer(50, TDICT_SHM, NULL);
    for (int i = 0; i < 50; i++)
        OK(add_text(replay, 0, LONGEST));
    FAILS(add_text(replay, 1, LONGEST + 8), TDICT_E_NO_SPACE, "non_tensor_bytes");
    ck_assert_int_eq(tdict_replay_cursor(replay), 50);
    /* A batch has the room of its buffer, also after it has moved. */
    add_texts(replay, 50);
    tdict *batch = MADE(tdict_clone, tdict_replay_data(replay), TDICT_IN_HEAP);
    OK(tdict_save(batch, scratch_path("batch.tdict"), NULL));
    ck_assert_int_lt(stat_of(scratch_path("batch.tdict")).st_size, LONGEST);
    OK(tdict_share_memory_(batch, NULL));
    OK(tdict_set_string_(batch, S, keep_text(text_for(0, LONGEST))));
}
END_TEST

START_TEST(a_model_with_one_long_value_costs_little)
{
    AUTO_REPLAY tdict_replay *source = new_buffer(CAPACITY, TDICT_SHM, NULL);
    add_texts(source, CAPACITY);
    tdict *rows = MADE(tdict_new, TDICT_SHAPE(CAPACITY));
    OK(tdict_set_string(rows, S, ""));
    OK(tdict_copy_(rows, tdict_replay_data(source)));
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(tdict_replay_new(rows, CAPACITY, NULL, NULL, &replay));
    OK(tdict_replay_extend(replay, rows, 0, NULL));
    assert_texts(replay);
    ck_assert_int_lt(bytes_in_use(replay), MODEST_BYTES);
}
END_TEST

START_TEST(checkpoints_and_reopened_files_stay_small)
{
    const char *path = scratch_path("buffer.tdict");
    AUTO_REPLAY tdict_replay *replay = new_buffer(CAPACITY, TDICT_SHM, NULL);
    add_texts(replay, CAPACITY + 10);
    OK(tdict_replay_save(replay, path, NULL));
    AUTO_REPLAY tdict_replay *again = NULL;
    OK(_i ? tdict_replay_open(path, &again) : tdict_replay_load(path, NULL, &again));
    assert_texts(again);
    add_texts(again, CAPACITY / 2);
    assert_texts(again);
    ck_assert_int_lt(bytes_in_use(again), MODEST_BYTES);
    ck_assert_int_lt(stat_of(path).st_blocks * 512, MODEST_BYTES);
}
END_TEST

START_TEST(a_copy_is_laid_out_like_its_buffer_whatever_rows_that_has)
{
    AUTO_REPLAY tdict_replay *replay = new_buffer(CAPACITY, TDICT_SHM, NULL);
    AUTO_REPLAY tdict_replay *loaded = NULL;
    OK(add_text(replay, 0, LONGEST));
    OK(tdict_replay_save(replay, scratch_path("saved"), NULL));
    OK(tdict_replay_load(scratch_path("saved"), NULL, &loaded));
    ck_assert_int_eq(bytes_in_use(loaded), bytes_in_use(replay));
}
END_TEST

START_TEST(many_rows_take_the_room_of_their_text_but_a_converted_buffer_keeps_all)
{
    AUTO_REPLAY tdict_replay *replay = new_buffer(CAPACITY, TDICT_SHM, NULL);
    AUTO_REPLAY tdict_replay *converted = NULL;
    add_texts(replay, CAPACITY);
    const tdict *rows = tdict_replay_data(replay);
    OK(tdict_save(rows, scratch_path("rows.tdict"), NULL));
    ck_assert_int_lt(stat_of(scratch_path("rows.tdict")).st_size, MODEST_BYTES);
    tdict *mapped = MADE(tdict_clone, MADE(tdict_clone, rows, TDICT_IN_HEAP),
                         TDICT_IN_FILE(scratch_path("mapped")));
    ck_assert_int_lt(stat_of(scratch_path("mapped")).st_blocks * 512, MODEST_BYTES);
    ck_assert(dicts_equal(mapped, rows));
    OK(tdict_set_string_(MADE(tdict_index, mapped, TDICT_AT(0)), S,
                         keep_text(text_for(0, LONGEST))));
    OK(tdict_replay_save(replay, scratch_path("saved"), NULL));
    OK(tdict_save(keep_dict(open_as(scratch_path("saved"), TDICT_READ_ONLY)),
                  scratch_path("converted.tdict"), NULL));
    OK(tdict_replay_open(scratch_path("converted.tdict"), &converted));
    assert_texts(converted);
    OK(add_text(converted, 0, LONGEST));
}
END_TEST

START_TEST(a_full_disk_refuses_a_long_value_and_loses_no_row)
{
    const char *directory = scratch_path("small");
    ck_assert_int_eq(mkdir(directory, 0700), 0);
    if (!mount_private_tmpfs(directory, 256 << 10))
        SKIP(NO_MOUNTS);
    AUTO_REPLAY tdict_replay *replay = new_buffer(100, TDICT_FILE, scratch_path("small/buffer"));
    add_texts(replay, 100);
    int added = 0;
    while (!add_text(replay, 0, LONGEST))
        added++;
    FAILS(add_text(replay, 0, LONGEST), TDICT_E_NO_SPACE, "no space");
    ck_assert_int_gt(added, 10);
    ck_assert_int_eq(tdict_replay_cursor(replay), 100 + added);
    ck_assert_int_eq(tdict_replay_first_gap(replay), -1);
    OK(add_text(replay, 0, 5));
}
END_TEST

static size_t mixed_length(int64_t letter)
{
    return (size_t)(letter * letter * 15 + 1);
}

static bool add_for_ever(tdict_replay *replay, int64_t letter)
{
    while (!add_text(replay, letter, mixed_length(letter)))
        letter = (letter + 7) % 26;
    return false;
}

START_TEST(no_sample_is_torn_by_writers_or_their_deaths)
{
    AUTO_REPLAY tdict_replay *replay = new_buffer(64, TDICT_SHM, NULL);
    for (int i = 0; i < 64; i++)
        OK(add_text(replay, i, mixed_length(i % 26)));
    tdict *batch = MADE(tdict_empty_like, tdict_replay_data(replay), TDICT_SHAPE(1), TDICT_IN_HEAP);
    tdict *row = MADE(tdict_index, batch, TDICT_AT(0));
    for (int round = 0; round < 20; round++) {
        pid_t writers[] = {start_child(add_for_ever, replay, 0),
                           start_child(add_for_ever, replay, 1)};
        for (int i = 0; i < 3000; i++) {
            AUTO_FREE char *text = NULL;
            MUST(tdict_replay_sample(replay, batch, NULL, 10));
            MUST(tdict_get_string(row, S, &text));
            REQUIRE(strspn(text, (char[]){*text, 0}) == mixed_length(*text - 'a'), "a torn text");
        }
        for (int i = 0; i < COUNT(writers); i++) {
            kill(writers[i], SIGKILL);
            assert_child_killed(writers[i]);
        }
    }
}
END_TEST

static const char *copy_of_golden(size_t changed_from_end)
{
    size_t size;
    AUTO_FREE char *bytes = read_file(GOLDEN, &size);
    if (changed_from_end)
        bytes[size - changed_from_end] = 'z';
    write_file(scratch_path("golden"), bytes, size);
    return scratch_path("golden");
}

START_TEST(version_3_opens_and_goes_on)
{
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(tdict_replay_open(copy_of_golden(0), &replay));
    ck_assert_uint_eq(tdi_header_in(replay->arena)->version, 3);
    ck_assert_int_eq(tdict_replay_size(replay), 5);
    assert_texts(replay);
    add_texts(replay, 1000);
    assert_texts(replay);
}
END_TEST

START_TEST(a_long_value_that_missed_the_disk_takes_its_row_along)
{
    const char *path = copy_of_golden(_i ? 4 * (size_t)tdi_slot_stride(LONGEST) - 5000 : 0);
    AUTO tdict *whole = open_as(path, TDICT_READ_WRITE);
    ((uint64_t *)tdict_data(whole, TDICT_KEY("control"), TDICT_UINT64))[49] = 1;
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(tdict_replay_open(path, &replay));
    ck_assert_int_eq(tdict_replay_first_gap(replay), _i ? 3 : -1);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("replay text");
    TCase *tests = add_kinds_case(suite, "replay_text");
    tcase_add_loop_test(tests, memory_follows_the_text_lap_after_lap, 0, 2);
    tcase_add_test(tests, every_row_can_take_the_longest_and_no_more);
    tcase_add_test(tests, a_model_with_one_long_value_costs_little);
    tcase_add_loop_test(tests, checkpoints_and_reopened_files_stay_small, 0, 2);
    tcase_add_test(tests, a_copy_is_laid_out_like_its_buffer_whatever_rows_that_has);
    tcase_add_test(tests, many_rows_take_the_room_of_their_text_but_a_converted_buffer_keeps_all);
    tcase_add_test(tests, a_full_disk_refuses_a_long_value_and_loses_no_row);
    tcase_add_test(tests, no_sample_is_torn_by_writers_or_their_deaths);
    tcase_add_test(tests, version_3_opens_and_goes_on);
    tcase_add_loop_test(tests, a_long_value_that_missed_the_disk_takes_its_row_along, 0, 2);
    return suite;
}
