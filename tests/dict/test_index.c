/* Every kind of index, for reading and for writing. The expected values are PyTorch's. */
#include "support/kinds.h"

#define ALL tdict_term_all()
#define DOTS tdict_term_ellipsis()
#define NEW_AXIS tdict_term_new_axis()

typedef struct indexing {
    tdict_idx index;
    const char *batch, *values;
} indexing;

static void assert_gives(const tdict *result, const indexing *expected)
{
    ASSERT_BATCH(result, expected->batch);
    ck_assert_str_eq(leaf_text(result, A), expected->values);
}

/* The sub-dict and the copy, which every index allows. */
static void assert_reads(tdict *td, const indexing *expected)
{
    tdict *sub = MADE(tdict_sub, td, expected->index);
    tdict *copy = MADE(tdict_index_copy, td, expected->index, NULL);
    assert_gives(sub, expected);
    assert_gives(copy, expected);
    ck_assert(dicts_equal(sub, copy));
}

START_TEST(basic_indices_give_views)
{
    const indexing cases[] = {
        {TDICT_AT(1), "[2]", "2 3"},
        {TDICT_AT(-1), "[2]", "4 5"},
        {TDICT_INDEX(tdict_term_array(INTS(TDICT_NO_DIMS, 1))), "[2]", "2 3"},
        {TDICT_INDEX(tdict_term_int(2), tdict_term_int(-2)), "[]", "4"},
        {TDICT_INDEX(tdict_term_slice(0, TDICT_END, 2)), "[2, 2]", "0 1 4 5"},
        {TDICT_INDEX(tdict_term_slice(INT64_MIN, TDICT_END, INT64_MAX)), "[1, 2]", "0 1"},
        {TDICT_RANGE(1, 99), "[2, 2]", "2 3 4 5"},
        {TDICT_RANGE(-2, -1), "[1, 2]", "2 3"},
        {TDICT_RANGE(2, 1), "[0, 2]", ""},
        {{0, NULL}, "[3, 2]", "0 1 2 3 4 5"},
        {TDICT_INDEX(DOTS), "[3, 2]", "0 1 2 3 4 5"},
        {TDICT_INDEX(DOTS, tdict_term_int(0)), "[3]", "0 2 4"},
        {TDICT_INDEX(tdict_term_int(1), DOTS, tdict_term_int(1)), "[]", "3"},
        {TDICT_INDEX(NEW_AXIS), "[1, 3, 2]", "0 1 2 3 4 5"},
        {TDICT_INDEX(tdict_term_int(0), NEW_AXIS), "[1, 2]", "0 1"},
        {TDICT_INDEX(DOTS, NEW_AXIS), "[3, 2, 1]", "0 1 2 3 4 5"},
    };
    tdict *td = sample(_i);
    for (size_t i = 0; i < COUNT(cases); i++) {
        assert_gives(MADE(tdict_index, td, cases[i].index), &cases[i]);
        assert_reads(td, &cases[i]);
    }
}
END_TEST

START_TEST(arrays_and_masks_choose_elements)
{
    const uint8_t narrow[] = {2, 1};
    const indexing cases[] = {
        {TDICT_INDEX(LIST(2, -3, 2)), "[3, 2]", "4 5 0 1 4 5"},
        {TDICT_ROWS(NULL, 0), "[0, 2]", ""},
        {TDICT_INDEX(tdict_term_array(TDICT_ARRAY(narrow, TDICT_UINT8, TDICT_SHAPE(2)))), "[2, 2]",
         "4 5 2 3"},
        {TDICT_INDEX(tdict_term_array(INTS(TDICT_SHAPE(2, 2), 2, 0, 1, 1))), "[2, 2, 2]",
         "4 5 0 1 2 3 2 3"},
        {TDICT_INDEX(ALL, LIST(1, 0)), "[3, 2]", "1 0 3 2 5 4"},
        {TDICT_INDEX(LIST(2, 0), LIST(0, 1)), "[2]", "4 1"},
        {TDICT_INDEX(LIST(2, 0), tdict_term_int(1)), "[2]", "5 1"},
        {TDICT_INDEX(tdict_term_array(INTS(TDICT_SHAPE(2, 1), 2, 0)), LIST(1, 0)), "[2, 2]",
         "5 4 1 0"},
        {TDICT_INDEX(MASK(true, false, true)), "[2, 2]", "0 1 4 5"},
        {TDICT_INDEX(MASK(false, false, false)), "[0, 2]", ""},
        {TDICT_INDEX(DOTS, MASK(false, true)), "[3, 1]", "1 3 5"},
        {TDICT_INDEX(MASK(true, false, true), LIST(1, 0)), "[2]", "1 4"},
        {TDICT_INDEX(tdict_term_array(BOOLS(TDICT_SHAPE(3, 2), 0, 1, 1, 0, 0, 1))), "[3]", "1 2 5"},
        {TDICT_INDEX(tdict_term_array(BOOLS(TDICT_NO_DIMS, true))), "[1, 3, 2]", "0 1 2 3 4 5"},
        {TDICT_INDEX(tdict_term_array(BOOLS(TDICT_NO_DIMS, false))), "[0, 3, 2]", ""},
    };
    tdict *td = sample(_i);
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_reads(td, &cases[i]);
}
END_TEST

START_TEST(separated_arrays_put_their_dim_first)
{
    const indexing cases[] = {
        {TDICT_INDEX(ALL, LIST(2, 0, 1), LIST(0, 1, 1)), "[2, 3]", "4 1 3 10 7 9"},
        {TDICT_INDEX(LIST(1, 0), ALL, LIST(0, 1)), "[2, 3]", "6 8 10 1 3 5"},
        {TDICT_INDEX(ALL, LIST(2, 0, 1), NEW_AXIS, LIST(1)), "[3, 2, 1]", "5 11 1 7 3 9"},
        {TDICT_INDEX(tdict_term_int(1), ALL, LIST(1, 0)), "[3, 2]", "7 6 9 8 11 10"},
    };
    tdict *td = as_variant(ramp_dict(TDICT_SHAPE(2, 3, 2), A, TDICT_NO_DIMS, 0), _i, NULL);
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_reads(td, &cases[i]);
}
END_TEST

START_TEST(bad_indices_are_refused_with_or_without_leaves)
{
    const struct {
        tdict_idx index;
        tdict_status status;
        const char *words;
    } cases[] = {
        {TDICT_AT(3), TDICT_E_INDEX, "index 3 is out of range for a dim of length 3"},
        {TDICT_AT(-4), TDICT_E_INDEX, "index -4"},
        {TDICT_AT(INT64_MIN), TDICT_E_INDEX, "out of range"},
        {TDICT_INDEX(LIST(0, 1, 3)), TDICT_E_INDEX, "index 3"},
        {TDICT_INDEX(
             tdict_term_array(TDICT_ARRAY(&(uint64_t){UINT64_MAX}, TDICT_UINT64, TDICT_SHAPE(1)))),
         TDICT_E_INDEX, "18446744073709551615"},
        {TDICT_INDEX(tdict_term_slice(2, 0, -1)), TDICT_E_INDEX, "positive step"},
        {TDICT_INDEX(tdict_term_slice(0, 2, 0)), TDICT_E_INDEX, "positive step"},
        {TDICT_INDEX(DOTS, DOTS), TDICT_E_INDEX, "one ellipsis"},
        {TDICT_INDEX(MASK(true, false)), TDICT_E_INDEX, "mask of shape [2]"},
        {TDICT_INDEX(ALL, ALL, tdict_term_int(0)), TDICT_E_INDEX, "too long"},
        {TDICT_INDEX(LIST(0, 1, 2), LIST(0, 1)), TDICT_E_INDEX, "do not broadcast"},
        {TDICT_INDEX(tdict_term_array(FLOATS(TDICT_SHAPE(1), 0))), TDICT_E_DTYPE, "float32"},
        {TDICT_ROWS(NULL, 1), TDICT_E_ARG, "NULL"},
        {TDICT_INDEX(tdict_term_array(NULL)), TDICT_E_ARG, "NULL"},
        {TDICT_INDEX((tdict_term){0}), TDICT_E_ARG, "no known kind"},
        {{1, NULL}, TDICT_E_ARG, "NULL"},
    };
    tdict *td = sample(_i), *empty = MADE(tdict_select, td, NULL, 0, 0);
    for (size_t i = 0; i < COUNT(cases); i++) {
        tdict_idx index = cases[i].index;
        REFUSED(cases[i].status, cases[i].words, tdict_index, empty, index);
        REFUSED(cases[i].status, cases[i].words, tdict_sub, td, index);
        REFUSED(cases[i].status, cases[i].words, tdict_index_copy, td, index, NULL);
        FAILS(tdict_set_at_(td, N_B, INTS(TDICT_NO_DIMS, 0), index), cases[i].status,
              cases[i].words);
    }
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(a_dict_without_batch_dims_has_no_rows)
{
    tdict *td = ramp_dict(TDICT_NO_DIMS, A, TDICT_SHAPE(2), 0);
    REFUSED(TDICT_E_INDEX, "batch size []", tdict_index, td, TDICT_AT(0));
    ASSERT_ENTRY(MADE(tdict_index, td, TDICT_INDEX(NEW_AXIS)), A, "float32 [1, 2]");
}
END_TEST

START_TEST(arrays_and_masks_give_no_view_of_a_dense_dict)
{
    tdict *td = dense_sample();
    REFUSED(TDICT_E_NO_VIEW, "tdict_sub()", tdict_index, td, TDICT_INDEX(LIST(0)));
    REFUSED(TDICT_E_NO_VIEW, "tdict_index_copy()", tdict_index, td,
            TDICT_MASK(TDICT_LIST_(bool, 1, 1, 1), 3));
}
END_TEST

START_TEST(writes_to_a_view_reach_the_source_and_those_to_a_copy_do_not)
{
    tdict *td = sample(_i);
    OK(tdict_zero_(MADE(tdict_index_copy, td, TDICT_AT(1), NULL)));
    ASSERT_IS_SAMPLE(td);
    tdict *rows = MADE(tdict_index, td, TDICT_RANGE(1, 3));
    OK(tdict_zero_(MADE(tdict_index, rows, TDICT_INDEX(DOTS, tdict_term_int(1)))));
    ASSERT_CONTENTS(td, "a: 0 1 2 0 4 0; n/b: 10 11 12 13 14 15 0 0 18 19 0 0");
}
END_TEST

START_TEST(an_ellipsis_spans_batch_dims_only_in_writes_too)
{
    tdict *td = sample(_i);
    OK(tdict_set_at_(td, N_B, INTS(TDICT_NO_DIMS, 0), TDICT_INDEX(DOTS, tdict_term_int(0))));
    ASSERT_VALUES(td, N_B, 0, 0, 12, 13, 0, 0, 16, 17, 0, 0, 20, 21);
}
END_TEST

START_TEST(a_nested_dict_keeps_its_extra_batch_dims)
{
    tdict *content = MADE(tdict_new, TDICT_SHAPE(3));
    OK(tdict_set_dict(content, N, ramp_dict(TDICT_SHAPE(3, 2), A, TDICT_NO_DIMS, 0)));
    tdict *td = as_variant(content, _i, NULL);
    tdict *last = MADE(tdict_index, td, TDICT_INDEX(DOTS, tdict_term_int(2)));
    ASSERT_ENTRY(last, N, "dict [2]");
    ASSERT_CONTENTS(last, "n/a: 4 5");
    tdict *chosen = MADE(tdict_index_copy, td, TDICT_INDEX(LIST(1), NEW_AXIS), NULL);
    ASSERT_ENTRY(chosen, N, "dict [1, 1, 2]");
    ASSERT_CONTENTS(chosen, "n/a: 2 3");
}
END_TEST

START_TEST(a_view_has_the_address_and_strides_of_its_part)
{
    tdict *td = dense_sample();
    tdict_idx index = TDICT_INDEX(tdict_term_slice(0, TDICT_END, 2), tdict_term_int(1));
    tdict_array leaf;
    OK(tdict_peek(MADE(tdict_index, td, index), N_B, &leaf));
    ck_assert_ptr_eq(leaf.data, (int64_t *)address_of(td, N_B) + 2);
    ck_assert_int_eq(leaf.rank, 2);
    ck_assert_int_eq(leaf.strides[0], 8);
    ck_assert_int_eq(leaf.strides[1], 1);
}
END_TEST

START_TEST(a_view_keeps_its_storage_alive)
{
    tdict *td;
    OK(tdict_clone(sample(_i), TDICT_OPTS(tdict_place, .backing = backing_of_variant(_i)), &td));
    tdict *row = MADE(tdict_index, td, TDICT_AT(2));
    tdict_release(td);
    ASSERT_CONTENTS(row, "a: 4 5; n/b: 18 19 20 21");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("index");
    TCase *tests = add_kinds_case(suite, "index");
    add_variant_test(tests, basic_indices_give_views);
    add_variant_test(tests, arrays_and_masks_choose_elements);
    add_variant_test(tests, separated_arrays_put_their_dim_first);
    add_variant_test(tests, bad_indices_are_refused_with_or_without_leaves);
    tcase_add_test(tests, a_dict_without_batch_dims_has_no_rows);
    tcase_add_test(tests, arrays_and_masks_give_no_view_of_a_dense_dict);
    add_variant_test(tests, writes_to_a_view_reach_the_source_and_those_to_a_copy_do_not);
    add_variant_test(tests, an_ellipsis_spans_batch_dims_only_in_writes_too);
    add_variant_test(tests, a_nested_dict_keeps_its_extra_batch_dims);
    tcase_add_test(tests, a_view_has_the_address_and_strides_of_its_part);
    add_variant_test(tests, a_view_keeps_its_storage_alive);
    return suite;
}
