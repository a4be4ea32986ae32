/* What only LZ4 snapshots promise: parts that can be read alone, little growth, and checksums. */
#include "support/files.h"

#include <limits.h>

#ifdef HAVE_LZ4

enum { MIB = 1 << 20, ROWS = 600, ROW_BYTES = 10000 };

#define OPEN(out, ...) tdict_open(path, TDICT_OPTS(tdict_open_opts, __VA_ARGS__), out)
#define OTHER TDICT_KEY("other")

static char path[PATH_MAX];

static void choose_path(void)
{
    snprintf(path, sizeof path, "%s", scratch_path("a.tdict.lz4"));
}

static void add_noise(tdict *td, tdict_key key, int64_t row_bytes)
{
    AUTO tdict *noise = new_noise(tdict_batch_size(td).dims[0], row_bytes);
    tdict_tensor *leaf;
    MUST(tdict_get(noise, OBS, &leaf));
    MUST(tdict_set(td, key, leaf));
    tdict_tensor_release(leaf);
}

/* Two leaves of six chunks each. */
static tdict *save_two_leaves(void)
{
    tdict *td = new_noise(ROWS, ROW_BYTES);
    add_noise(td, OTHER, ROW_BYTES);
    MUST(tdict_save(td, path, NULL));
    return td;
}

/* Noise does not compress, so a row is found in the file as it is. */
static void damage_row(const tdict *td, tdict_key key, int64_t row)
{
    size_t size;
    tdict_array leaf;
    AUTO_FREE char *bytes = read_file(path, &size);
    OK(tdict_peek(td, key, &leaf));
    char *found = memmem(bytes, size, (char *)leaf.data + row * ROW_BYTES, 16);
    ck_assert_ptr_nonnull(found);
    *found ^= 1;
    write_file(path, bytes, size);
}

#define ASSERT_DAMAGED(...)                                                                        \
    FAILS(OPEN(&(tdict *){0}, __VA_ARGS__), TDICT_E_FORMAT, "chunk is damaged")

START_TEST(some_keys_are_read_without_expanding_the_others)
{
    AUTO tdict *td = save_two_leaves(), *opened = NULL;
    for (int64_t row = 0; row < ROWS; row += 100)
        damage_row(td, OBS, row);
    OK(OPEN(&opened, .keys = &OTHER, .key_count = 1));
    OK(tdict_delete(td, OBS));
    ck_assert(dicts_equal(opened, td));
    ASSERT_DAMAGED(.keys = &OBS, .key_count = 1);
    ASSERT_DAMAGED(.keys = &OTHER, .key_count = 1, .flags = TDICT_VERIFY);
}

START_TEST(some_rows_are_read_without_expanding_the_others)
{
    /* Chunks hold whole rows, so the rows on either side of these are in other chunks. */
    enum { FIRST = 2 * (MIB / ROW_BYTES), END = 4 * (MIB / ROW_BYTES) };
    AUTO tdict *td = save_two_leaves();
    for (int i = 0; i < 2; i++) {
        damage_row(td, i ? OBS : OTHER, FIRST - 1);
        damage_row(td, i ? OBS : OTHER, END);
    }
    static const int64_t ranges[][2] = {
        {FIRST, END}, {FIRST + 1, END - 1}, {0, 1}, {ROWS - 1, ROWS}};
    for (int i = 0; i < COUNT(ranges); i++) {
        AUTO tdict *opened = NULL, *expected = NULL;
        OK(OPEN(&opened, .first_row = ranges[i][0], .rows = ranges[i][1] - ranges[i][0]));
        OK(tdict_index(td, TDICT_RANGE(ranges[i][0], ranges[i][1]), &expected));
        ck_assert(dicts_equal(opened, expected));
    }
    ASSERT_DAMAGED(.first_row = FIRST - 1, .rows = 2);
    ASSERT_DAMAGED(.first_row = END - 1, .rows = 2);
}

START_TEST(the_structure_is_read_without_expanding_any_leaf)
{
    AUTO tdict *td = save_two_leaves(), *opened = NULL;
    tdict_entry_info info;
    damage_row(td, OBS, 0);
    OK(OPEN(&opened, .flags = TDICT_STRUCTURE_ONLY));
    OK(tdict_describe(opened, OBS, &info));
    ck_assert(info.dtype == TDICT_UINT8 && info.shape[0] == ROWS && info.shape[1] == ROW_BYTES);
    FAILS(tdict_peek(opened, OBS, &(tdict_array){0}), TDICT_E_STATE, "TDICT_STRUCTURE_ONLY");
    FAILS(tdict_save(opened, path, NULL), TDICT_E_STATE, "TDICT_STRUCTURE_ONLY");
}

static const struct {
    int leaves;
    int64_t rows, row_bytes;
} noisy[] = {{1, 1, 5 * MIB + 1}, {1, 5, MIB / 2 + 1}, {1, MIB, 1},
             {40, 1, 65536},      {1000, 2, 2047},     {3000, 1, 63}};

/* Keys, shapes and alignment take room in any file, so small leaves are measured with those. */
START_TEST(incompressible_data_grows_by_under_one_percent)
{
    AUTO tdict *td = NULL;
    OK(tdict_new(TDICT_SHAPE(noisy[_i].rows), &td));
    for (int i = 0; i < noisy[_i].leaves; i++) {
        char name[16];
        snprintf(name, sizeof name, "k%d", i);
        add_noise(td, TDICT_KEY(name), noisy[_i].row_bytes);
    }
    OK(tdict_save(td, path, NULL));
    OK(tdict_save(td, scratch_path("plain"), NULL));
    int64_t leaf_bytes = noisy[_i].rows * noisy[_i].row_bytes;
    int64_t plain =
        leaf_bytes < 4000 ? stat_of(scratch_path("plain")).st_size : noisy[_i].leaves * leaf_bytes;
    ck_assert_int_lt(stat_of(path).st_size, plain + plain / 100);
    AUTO tdict *opened = open_as(path, TDICT_READ_ONLY);
    ck_assert(dicts_equal(opened, td));
}

START_TEST(the_bytes_are_the_same_on_any_number_of_threads)
{
    /* More chunks than are compressed at once, of which most shrink. */
    AUTO tdict *td = new_bulk(36L * MIB);
    add_noise(td, OTHER, MIB);
    OK(tdict_set_threads(1));
    OK(tdict_save(td, path, NULL));
    ck_assert_int_lt(stat_of(path).st_size, 3L * MIB);
    uint32_t alone = fingerprint(path);
    OK(tdict_set_threads(8));
    if (tdict_threads() == 1)
        SKIP("there is only one CPU");
    OK(tdict_save(td, path, NULL));
    ck_assert_uint_eq(fingerprint(path), alone);
    AUTO tdict *opened = open_as(path, TDICT_READ_ONLY);
    ck_assert(dicts_equal(opened, td));
}

START_TEST(any_flipped_bit_is_noticed)
{
    size_t size;
    AUTO tdict *td = new_sample(1);
    OK(tdict_save(td, path, NULL));
    AUTO_FREE char *bytes = read_file(path, &size);
    for (size_t bit = 0; bit < 8 * size; bit++) {
        AUTO tdict *opened = NULL;
        ((unsigned char *)bytes)[bit / 8] ^= 1u << bit % 8;
        write_file(path, bytes, size);
        REQUIRE(tdict_open(path, NULL, &opened) == TDICT_E_FORMAT &&
                    strstr(tdict_last_error(), path),
                "bit %zu of byte %zu of %zu: %s", bit % 8, bit / 8, size,
                opened ? "it opens" : tdict_last_error());
        ((unsigned char *)bytes)[bit / 8] ^= 1u << bit % 8;
    }
}

START_TEST(a_snapshot_of_the_first_version_still_opens)
{
    AUTO tdict *expected = new_menagerie(), *td = NULL;
    OK(tdict_open(data_path("snapshot-v1.tdict.lz4"),
                  TDICT_OPTS(tdict_open_opts, .flags = TDICT_VERIFY), &td));
    assert_same_contents(td, expected);
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("snapshot");
    TCase *tests = add_case(suite, "snapshot");
    tcase_add_checked_fixture(tests, choose_path, NULL);
    tcase_add_test(tests, some_keys_are_read_without_expanding_the_others);
    tcase_add_test(tests, some_rows_are_read_without_expanding_the_others);
    tcase_add_test(tests, the_structure_is_read_without_expanding_any_leaf);
    tcase_add_loop_test(tests, incompressible_data_grows_by_under_one_percent, 0, COUNT(noisy));
    tcase_add_test(tests, the_bytes_are_the_same_on_any_number_of_threads);
    tcase_add_test(tests, any_flipped_bit_is_noticed);
    tcase_add_test(tests, a_snapshot_of_the_first_version_still_opens);
    return suite;
}

#else

START_TEST(without_liblz4_snapshots_are_refused_by_saying_so)
{
    AUTO tdict *td = new_sample(1), *opened = NULL;
    FAILS(tdict_save(td, scratch_path("a.lz4"), NULL), TDICT_E_UNSUPPORTED, "liblz4");
    FAILS(tdict_open(data_path("snapshot-v1.tdict.lz4"), NULL, &opened), TDICT_E_UNSUPPORTED,
          "liblz4");
    report_skip("the other tests of snapshots", "this build has no liblz4");
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("snapshot");
    tcase_add_test(add_case(suite, "snapshot"), without_liblz4_snapshots_are_refused_by_saying_so);
    return suite;
}

#endif
