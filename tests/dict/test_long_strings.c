/* The room that non-tensor entries take when a few of their values are much longer than the
 * rest. */
#include "support/files.h"
#include "support/ipc_handle.h"

#include "dict/arena/format.h"
#include "dict/non_tensor/text.h"

#define S TDICT_KEY("s")
#define GOLDEN data_path("native-v2.tdict")

enum { VALUES = 2000, LONG = 10000, LONG_ROW = 3, OTHER_ROW = 7, MODEST_BYTES = 100 * VALUES };

static const char *repeated(char letter, size_t length)
{
    return memset(keep_text(calloc(1, length + 1)), letter, length);
}

static tdict *row_of(const tdict *td, int64_t row)
{
    return MADE(tdict_index, td, TDICT_AT(row));
}

static const char *string_at(const tdict *td, int64_t row)
{
    return TEXT(tdict_get_string, row_of(td, row), S);
}

static tdict *skewed(int64_t rows)
{
    tdict *td = ramp_dict(TDICT_SHAPE(rows), A, TDICT_NO_DIMS, 0);
    OK(tdict_set_string(td, S, "short"));
    OK(tdict_set_string_(row_of(td, LONG_ROW), S, repeated('x', LONG)));
    OK(tdict_set_string_(row_of(td, OTHER_ROW), S, repeated('y', 100)));
    OK(tdict_set_json_(row_of(td, 0), S, "null"));
    return td;
}

static const tdi_text *text_of(const tdict *td)
{
    return tdi_text_of(tdi_table_find(td->table, tdi_name_of("s"))->storage);
}

START_TEST(every_format_takes_little_more_than_the_text)
{
    const encoding *way;
    CHOOSE(way, _i);
    if (way->format == TDICT_FORMAT_NPY)
        SKIP("the format holds one leaf");
    const char *path = scratch_path(way->name);
    tdict *td = skewed(VALUES);
    OK(save_in(way, td, path));
    ck_assert_int_lt(stat_of(path).st_size, MODEST_BYTES);
    tdict *opened = keep_dict(open_as(path, TDICT_READ_ONLY));
    ck_assert(dicts_equal(opened, td));
    ck_assert_int_lt(tdi_text_bytes(text_of(opened)), MODEST_BYTES);
}
END_TEST

START_TEST(every_copy_to_a_segment_has_room_and_little_more)
{
    const tdict_place *shm = TDICT_IN_SHM(NULL);
    tdict *td = _i ? MADE(tdict_clone, skewed(VALUES), shm) : skewed(VALUES);
    tdict *wide = MADE(tdict_expand, td, TDICT_SHAPE(2, VALUES));
    tdict *rows = MADE(tdict_lazy_stack, PIECES(tdict_unbind, td, 0)->items, VALUES, 0);
    tdict *moved = MADE(tdict_clone, td, TDICT_IN_HEAP);
    OK(tdict_share_memory_(moved, NULL));
    tdict_idx picks = TDICT_INDEX(LIST(LONG_ROW, 1, LONG_ROW, 1, 1, 1, 1, 1, 1, 1, LONG_ROW));
    const tdict *pairs[][2] = {
        {moved, td},
        {MADE(tdict_contiguous, rows, shm), td},
        {MADE(tdict_clone, wide, shm), wide},
        {MADE(tdict_stack, DICTS(td, td), 0, shm), wide},
        {MADE(tdict_cat, DICTS(td, td), 0, shm),
         MADE(tdict_reshape_copy, wide, TDICT_SHAPE(-1), NULL)},
        {MADE(tdict_index_copy, td, picks, shm), MADE(tdict_sub, td, picks)},
    };
    for (int i = 0; i < COUNT(pairs); i++) {
        ck_assert(dicts_equal(pairs[i][0], pairs[i][1]));
        ck_assert_int_lt(tdi_text_bytes(text_of(pairs[i][0])), 2 * MODEST_BYTES);
    }
    OK(tdict_save(rows, scratch_path("rows.tdict"), NULL));
    ck_assert_int_lt(stat_of(scratch_path("rows.tdict")).st_size, 4 * MODEST_BYTES);
}
END_TEST

START_TEST(each_value_keeps_its_own_room)
{
    tdict *td = MADE(tdict_clone, skewed(VALUES), TDICT_IN_SHM(NULL)), *other = round_trip(td);
    OK(tdict_set_string_(row_of(td, LONG_ROW), S, "brief"));
    ck_assert_str_eq(string_at(other, LONG_ROW), "brief");
    OK(tdict_set_string_(row_of(other, LONG_ROW), S, repeated('z', LONG)));
    ck_assert_str_eq(string_at(td, LONG_ROW), repeated('z', LONG));
    OK(tdict_set_string_(row_of(td, 1), S, repeated('z', 61)));
    FAILS(tdict_set_string_(row_of(td, 1), S, repeated('w', 62)), TDICT_E_NO_SPACE,
          "non_tensor_bytes");
    FAILS(tdict_set_string_(td, S, repeated('w', 100)), TDICT_E_NO_SPACE, "non_tensor_bytes");
    ck_assert_str_eq(string_at(td, 1), repeated('z', 61));
    ck_assert_str_eq(string_at(td, OTHER_ROW), repeated('y', 100));
}
END_TEST

START_TEST(room_that_was_asked_for_is_kept_by_copies)
{
    tdict *roomy = MADE(
        tdict_clone, skewed(VALUES),
        TDICT_OPTS(tdict_place, .backing = _i ? TDICT_SHM : TDICT_HEAP, .non_tensor_bytes = 200));
    tdict *copy = MADE(tdict_clone, MADE(tdict_clone, roomy, TDICT_IN_HEAP), TDICT_IN_SHM(NULL));
    OK(tdict_set_string_(copy, S, repeated('z', 198)));
    ck_assert_int_lt(tdi_text_bytes(text_of(copy)), 3 * MODEST_BYTES);
}
END_TEST

START_TEST(any_element_of_an_empty_dict_or_a_small_one_takes_the_longest)
{
    const tdict_place *shm = TDICT_IN_SHM(NULL);
    tdict *td = MADE(tdict_clone, skewed(VALUES), shm);
    tdict *later = MADE(tdict_empty_like, td, TDICT_SHAPE(50), TDICT_IN_HEAP);
    OK(tdict_share_memory_(later, NULL));
    tdict *takers[] = {later, MADE(tdict_empty_like, row_of(td, 1), TDICT_SHAPE(50), shm),
                       MADE(tdict_index_copy, td, TDICT_RANGE(0, LONG_ROW + 1), shm)};
    for (int i = 0; i < COUNT(takers); i++) {
        OK(tdict_update_at_(takers[i], row_of(td, LONG_ROW), TDICT_AT(1), 0));
        ck_assert_str_eq(string_at(takers[i], 1), repeated('x', LONG));
    }
}
END_TEST

START_TEST(appended_rows_reuse_the_entry)
{
    tdict *td = skewed(VALUES), *row = MADE(tdict_index, td, TDICT_RANGE(LONG_ROW, LONG_ROW + 1));
    OK(tdict_extend_(td, row));
    const tdi_text *grown = text_of(MADE(tdict_shallow_copy, td));
    for (int i = 0; i < 100; i++)
        OK(tdict_extend_(td, row));
    ck_assert_ptr_eq(text_of(td), grown);
    ck_assert_str_eq(string_at(td, VALUES + 100), repeated('x', LONG));
}
END_TEST

START_TEST(version_2_opens_and_is_written_only_for_long_values)
{
    const char *path = scratch_path("dict.tdict");
    ck_assert(dicts_equal(keep_dict(open_as(GOLDEN, TDICT_READ_ONLY)), skewed(20)));
    OK(tdict_save(skewed(20), path, NULL));
    ck_assert_uint_eq(fingerprint(path), fingerprint(GOLDEN));
    MADE(tdict_clone, skewed(20), TDICT_IN_FILE(scratch_path("mapped.tdict")));
    ck_assert_uint_eq(fingerprint(scratch_path("mapped.tdict")), fingerprint(GOLDEN));
    OK(tdict_save(MADE(tdict_index, skewed(20), TDICT_RANGE(OTHER_ROW, 20)), path, NULL));
    AUTO_FREE char *bytes = read_file(path, NULL);
    ck_assert_uint_eq(((tdi_header *)bytes)->version, 1);
}
END_TEST

START_TEST(a_damaged_link_is_refused_when_it_is_read)
{
    static const uint64_t blocks[] = {0, 4, LONG, LONG + 144, UINT64_MAX - 7};
    const char *path = scratch_path("dict.tdict");
    size_t size;
    AUTO_FREE char *bytes = read_file(GOLDEN, &size);
    const tdi_text *text = text_of(keep_dict(open_as(GOLDEN, TDICT_READ_ONLY)));
    char *cells = bytes + ((tdi_header *)bytes)->data_offset + text->offset;
    memcpy(cells + OTHER_ROW * text->cells.width + 8, &blocks[_i], 8);
    write_file(path, bytes, size);
    tdict *td = keep_dict(open_as(path, TDICT_READ_ONLY));
    REFUSED(TDICT_E_FORMAT, "bad JSON", tdict_get_json, row_of(td, OTHER_ROW), S);
    ck_assert_str_eq(string_at(td, LONG_ROW), repeated('x', LONG));
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("long text");
    TCase *tests = add_kinds_case(suite, "long_text");
    add_encoding_test(tests, every_format_takes_little_more_than_the_text, 1);
    tcase_add_loop_test(tests, every_copy_to_a_segment_has_room_and_little_more, 0, 2);
    tcase_add_test(tests, each_value_keeps_its_own_room);
    tcase_add_loop_test(tests, room_that_was_asked_for_is_kept_by_copies, 0, 2);
    tcase_add_test(tests, any_element_of_an_empty_dict_or_a_small_one_takes_the_longest);
    tcase_add_test(tests, appended_rows_reuse_the_entry);
    tcase_add_test(tests, version_2_opens_and_is_written_only_for_long_values);
    tcase_add_loop_test(tests, a_damaged_link_is_refused_when_it_is_read, 0, 5);
    return suite;
}
