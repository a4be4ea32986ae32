/* Views and copies under other shapes, dim names, and changing the batch size. */
#include "support/kinds.h"

#define C TDICT_KEY("c")

static tdict *piece(const tdict_list *pieces, size_t position)
{
    ck_assert_uint_lt(position, tdict_list_size(pieces));
    return tdict_list_items(pieces)[position];
}

START_TEST(view_keeps_row_major_order_and_aliases)
{
    tdict *td = sample(_i);
    ASSERT_SHAPED(MADE(tdict_view, td, TDICT_SHAPE(2, -1)), "[2, 3]", "0 1 2 3 4 5");
    ASSERT_SHAPED(MADE(tdict_view, td, TDICT_SHAPE(1, 3, 2, 1)), "[1, 3, 2, 1]", "0 1 2 3 4 5");
    tdict *flat = MADE(tdict_view, td, TDICT_SHAPE(-1));
    ASSERT_ENTRY(flat, N_B, "int64 [6, 2]");
    OK(tdict_zero_(MADE(tdict_index, flat, TDICT_RANGE(1, 4))));
    ASSERT_CONTENTS(td, "a: 0 0 0 0 4 5; n/b: 10 11 0 0 0 0 0 0 18 19 20 21");
    REFUSED(TDICT_E_SHAPE, "[3, 2] cannot be reshaped to [4, -1]", tdict_view, td,
            TDICT_SHAPE(4, -1));
    REFUSED(TDICT_E_SHAPE, "negative", tdict_view, td, TDICT_SHAPE(-1, -1));
}
END_TEST

START_TEST(view_is_refused_where_the_strides_forbid_it)
{
    tdict *td = dense_sample();
    REFUSED(TDICT_E_NO_VIEW, "tdict_reshape_copy()", tdict_view, MADE(tdict_transpose, td, 0, 1),
            TDICT_SHAPE(6));
    tdict *column = MADE(tdict_index, td, TDICT_INDEX(tdict_term_all(), tdict_term_slice(1, 2, 1)));
    ASSERT_CONTENTS(MADE(tdict_view, column, TDICT_SHAPE(3)), "a: 1 3 5; n/b: 12 13 16 17 20 21");
}
END_TEST

START_TEST(reshape_copy_serves_any_strides)
{
    tdict *td = sample(_i);
    tdict *flat = MADE(tdict_reshape_copy, MADE(tdict_transpose, td, 0, 1), TDICT_SHAPE(-1), NULL);
    ASSERT_BATCH(flat, "[6]");
    ASSERT_CONTENTS(flat, "a: 0 2 4 1 3 5; n/b: 10 11 14 15 18 19 12 13 16 17 20 21");
    OK(tdict_zero_(MADE(tdict_reshape_copy, td, TDICT_SHAPE(3, 2), NULL)));
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(permute_and_transpose_move_batch_dims_only)
{
    tdict *td = sample(_i), *turned = MADE(tdict_transpose, td, -1, 0);
    ASSERT_CONTENTS(turned, "a: 0 2 4 1 3 5; n/b: 10 11 14 15 18 19 12 13 16 17 20 21");
    ck_assert(dicts_equal(turned, MADE(tdict_permute, td, TDICT_SHAPE(-1, 0))));
    OK(tdict_set_(turned, A, FLOATS(TDICT_SHAPE(2, 3), 0, 1, 2, 3, 4, 5)));
    ASSERT_VALUES(td, A, 0, 3, 1, 4, 2, 5);
    REFUSED(TDICT_E_INDEX, "dim 2", tdict_transpose, td, 0, 2);
    REFUSED(TDICT_E_INDEX, "not a permutation", tdict_permute, td, TDICT_SHAPE(0, 0));
    REFUSED(TDICT_E_INDEX, "3 dims", tdict_permute, td, TDICT_SHAPE(2, 1, 0));
}
END_TEST

START_TEST(a_short_permutation_leaves_later_dims_alone)
{
    tdict *td = as_variant(ramp_dict(TDICT_SHAPE(2, 3, 2), A, TDICT_NO_DIMS, 0), _i, NULL);
    ASSERT_SHAPED(MADE(tdict_permute, td, TDICT_SHAPE(1, 0)), "[3, 2, 2]",
                  "0 1 6 7 2 3 8 9 4 5 10 11");
    ASSERT_SHAPED(MADE(tdict_permute, td, TDICT_SHAPE(2, 0, 1)), "[2, 2, 3]",
                  "0 2 4 6 8 10 1 3 5 7 9 11");
}
END_TEST

START_TEST(squeeze_undoes_unsqueeze)
{
    tdict *td = sample(_i), *wide = MADE(tdict_unsqueeze, MADE(tdict_unsqueeze, td, -1), 0);
    ASSERT_ENTRY(wide, N_B, "int64 [1, 3, 2, 1, 2]");
    ASSERT_BATCH(MADE(tdict_squeeze, wide, -1), "[1, 3, 2]");
    ASSERT_BATCH(MADE(tdict_squeeze, wide, 1), "[1, 3, 2, 1]");
    ck_assert(dicts_equal(MADE(tdict_squeeze, wide, TDICT_ALL_DIMS), td));
    REFUSED(TDICT_E_INDEX, "dim 3", tdict_unsqueeze, td, 3);
    REFUSED(TDICT_E_INDEX, "dim -3", tdict_squeeze, td, -3);
}
END_TEST

START_TEST(a_batch_size_of_ones_squeezes_to_nothing)
{
    tdict *td = as_variant(ramp_dict(TDICT_SHAPE(1, 1), A, TDICT_NO_DIMS, 7), _i, NULL);
    ASSERT_SHAPED(MADE(tdict_squeeze, td, TDICT_ALL_DIMS), "[]", "7");
}
END_TEST

START_TEST(expand_adds_leading_dims_and_stretches_ones)
{
    tdict *td = sample(_i), *row = MADE(tdict_index, td, TDICT_RANGE(1, 2));
    tdict *many = MADE(tdict_expand, row, TDICT_SHAPE(2, 2, 2));
    OK(tdict_set_at_(td, A, FLOATS(TDICT_SHAPE(2), 8, 9), TDICT_AT(1)));
    ASSERT_SHAPED(many, "[2, 2, 2]", "8 9 8 9 8 9 8 9");
    REFUSED(TDICT_E_SHAPE, "[3, 2] does not broadcast to [3, 4]", tdict_expand, td,
            TDICT_SHAPE(3, 4));
    REFUSED(TDICT_E_SHAPE, "does not broadcast", tdict_expand, td, TDICT_SHAPE(2));
    REFUSED(TDICT_E_SHAPE, "negative", tdict_expand, td, TDICT_SHAPE(-1, 3, 2));
    REFUSED(TDICT_E_SHAPE, "negative", tdict_expand, td, TDICT_SHAPE(-2, 2));
    ASSERT_BATCH(MADE(tdict_expand, td, TDICT_SHAPE(4, -1, -1)), "[4, 3, 2]");
}
END_TEST

START_TEST(split_and_unbind_give_views)
{
    tdict *td = sample(_i);
    tdict_list *pieces = PIECES(tdict_split, td, 2, 0);
    ck_assert_uint_eq(tdict_list_size(pieces), 2);
    ASSERT_SHAPED(piece(pieces, 0), "[2, 2]", "0 1 2 3");
    ASSERT_SHAPED(piece(pieces, 1), "[1, 2]", "4 5");
    pieces = PIECES(tdict_split_sizes, td, COUNTED(int64_t, 1, 0, 2), 0);
    ASSERT_SHAPED(piece(pieces, 1), "[0, 2]", "");
    ASSERT_SHAPED(piece(pieces, 2), "[2, 2]", "2 3 4 5");
    pieces = PIECES(tdict_unbind, td, -1);
    ck_assert_uint_eq(tdict_list_size(pieces), 2);
    ASSERT_SHAPED(piece(pieces, 1), "[3]", "1 3 5");
    OK(tdict_zero_(piece(pieces, 1)));
    ASSERT_VALUES(td, A, 0, 0, 2, 0, 4, 0);
    REFUSED(TDICT_E_SHAPE, "add up to 3", tdict_split_sizes, td, COUNTED(int64_t, 1, 1), 0);
    REFUSED(TDICT_E_SHAPE, "negative", tdict_split_sizes, td, COUNTED(int64_t, -1, 4), 0);
    REFUSED(TDICT_E_ARG, "length 0", tdict_split, td, 0, 0);
    REFUSED(TDICT_E_INDEX, "dim 2", tdict_unbind, td, 2);
}
END_TEST

START_TEST(five_rows_in_four_chunks_are_three_pieces)
{
    tdict *td = as_variant(ramp_dict(TDICT_SHAPE(5), A, TDICT_NO_DIMS, 0), _i, NULL);
    tdict_list *pieces = PIECES(tdict_chunk, td, 4, 0);
    ck_assert_uint_eq(tdict_list_size(pieces), 3);
    ASSERT_SHAPED(piece(pieces, 1), "[2]", "2 3");
    ASSERT_SHAPED(piece(pieces, 2), "[1]", "4");
    REFUSED(TDICT_E_ARG, "0 chunks", tdict_chunk, td, 0, 0);
}
END_TEST

START_TEST(dim_names_follow_their_dims)
{
    tdict *owner, *td = as_variant(dense_sample(), _i, &owner);
    ASSERT_NAMES(td, "- -");
    OK(tdict_set_dim_names(owner, NAMES("env", "time")));
    const struct {
        const tdict *result;
        const char *names;
    } cases[] = {
        {td, "env time"},
        {MADE(tdict_get_dict, td, N), "env time"},
        {MADE(tdict_index, td, TDICT_RANGE(0, 2)), "env time"},
        {MADE(tdict_index, td, TDICT_AT(0)), "time"},
        {MADE(tdict_index_copy, td, TDICT_INDEX(LIST(2, 0)), NULL), "env time"},
        {MADE(tdict_index_copy, td,
              TDICT_INDEX(tdict_term_array(BOOLS(TDICT_SHAPE(3, 2), 1, 0, 1, 0, 0, 0))), NULL),
         "-"},
        {MADE(tdict_transpose, td, 0, 1), "time env"},
        {MADE(tdict_unsqueeze, td, 1), "env - time"},
        {MADE(tdict_expand, td, TDICT_SHAPE(4, 3, 2)), "- env time"},
        {MADE(tdict_view, td, TDICT_SHAPE(6)), "-"},
        {MADE(tdict_reshape_copy, td, TDICT_SHAPE(6), NULL), "-"},
        {MADE(tdict_clone, td, NULL), "env time"},
        {MADE(tdict_contiguous, td, NULL), "env time"},
        {MADE(tdict_select, td, KEYS(A), 0), "env time"},
        {MADE(tdict_flatten_keys, td, NULL), "env time"},
        {MADE(tdict_cat, DICTS(td, dense_sample()), 0, NULL), "env time"},
        {MADE(tdict_stack, DICTS(td, td), 1, NULL), "env - time"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        ck_assert_msg(!strcmp(names_text(cases[i].result), cases[i].names), "case %zu has names %s",
                      i, names_text(cases[i].result));
    OK(tdict_copy_(td, dense_sample()));
}
END_TEST

START_TEST(dim_names_are_optional_unique_and_passed_down)
{
    tdict *td = dense_sample(), *unnamed = dense_sample();
    OK(tdict_set_dim_names(td, NAMES(NULL, "time")));
    FAILS(tdict_set_dim_names(td, NAMES("x", "x")), TDICT_E_ARG, "two dims are named 'x'");
    ck_assert_str_eq(tdict_dim_name(td, -1), "time");
    ck_assert_ptr_null(tdict_dim_name(td, 2));
    OK(tdict_set_dict(td, C, unnamed));
    ASSERT_NAMES(MADE(tdict_get_dict, td, TDICT_KEY("c", "n")), "- time");
    ASSERT_NAMES(unnamed, "- -");
    OK(tdict_set_dim_names(td, NULL));
    ASSERT_NAMES(MADE(tdict_get_dict, td, N), "- -");
}
END_TEST

START_TEST(a_parent_cannot_repeat_the_name_of_a_nested_dim)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(3)), *child = dense_sample();
    OK(tdict_set_dim_names(child, NAMES(NULL, "time")));
    OK(tdict_set_dict(td, N, child));
    FAILS(tdict_set_dim_names(td, NAMES("time")), TDICT_E_ARG, "two dims are named 'time'");
    ASSERT_NAMES(child, "- time");
}
END_TEST

START_TEST(the_batch_size_changes_without_moving_data)
{
    tdict *td = dense_sample();
    void *address = address_of(td, A);
    OK(tdict_set_batch_size(td, TDICT_SHAPE(3)));
    ASSERT_ENTRY(td, N, "dict [3, 2]");
    REFUSED(TDICT_E_INDEX, "too long", tdict_index, td,
            TDICT_INDEX(tdict_term_int(0), tdict_term_int(0)));
    FAILS(tdict_set_batch_size(td, TDICT_SHAPE(2)), TDICT_E_SHAPE, "['a']");
    FAILS(tdict_set_batch_size(td, TDICT_SHAPE(3, 2, 2)), TDICT_E_SHAPE, "['a']");
    ASSERT_BATCH(td, "[3]");
    ASSERT_IS_SAMPLE(td);
    ck_assert_ptr_eq(address_of(td, A), address);
    OK(tdict_delete(td, A));
    OK(tdict_set_batch_size(td, TDICT_SHAPE(3, 2, 2)));
    ASSERT_ENTRY(td, N, "dict [3, 2, 2]");
}
END_TEST

START_TEST(a_batch_size_that_others_depend_on_stays)
{
    tdict *td = dense_sample(), *child = MADE(tdict_get_dict, td, N);
    FAILS(tdict_set_batch_size(child, TDICT_SHAPE(3)), TDICT_E_SHAPE, "the parent's");
    OK(tdict_set_batch_size(child, TDICT_SHAPE(3, 2, 2)));
    OK(tdict_set_batch_size(child, TDICT_SHAPE(3, 2)));
    tdict *sub = MADE(tdict_sub, td, TDICT_AT(0)), *stack = MADE(tdict_lazy_stack, DICTS(td), 0);
    FAILS(tdict_set_batch_size(td, TDICT_NO_DIMS), TDICT_E_STATE, "depends on");
    FAILS(tdict_set_batch_size(sub, TDICT_NO_DIMS), TDICT_E_STATE, "cannot be set");
    FAILS(tdict_set_batch_size(stack, TDICT_NO_DIMS), TDICT_E_STATE, "cannot be set");
}
END_TEST

START_TEST(a_view_of_a_locked_dict_changes_its_own_batch_size)
{
    tdict *td = dense_sample();
    OK(tdict_lock(td));
    tdict *turned = MADE(tdict_transpose, td, 0, 1);
    OK(tdict_set_batch_size(turned, TDICT_SHAPE(2)));
    ASSERT_CONTENTS(MADE(tdict_index, turned, TDICT_AT(1)), "a: 1 3 5; n/b: 12 13 16 17 20 21");
    ASSERT_BATCH(td, "[3, 2]");
}
END_TEST

START_TEST(reshaping_to_the_same_batch_size_keeps_the_names)
{
    tdict *owner,
        *td = as_variant(ramp_dict(TDICT_SHAPE(2, 3, 2), A, TDICT_NO_DIMS, 0), _i, &owner);
    OK(tdict_set_dim_names(owner, NAMES("env", "time", "agent")));
    ASSERT_NAMES(MADE(tdict_view, td, TDICT_SHAPE(2, 3, 2)), "env time agent");
    ASSERT_NAMES(MADE(tdict_reshape_copy, td, TDICT_SHAPE(2, 3, 2), NULL), "env time agent");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("shapes");
    TCase *tests = add_kinds_case(suite, "shapes");
    add_variant_test(tests, view_keeps_row_major_order_and_aliases);
    tcase_add_test(tests, view_is_refused_where_the_strides_forbid_it);
    add_variant_test(tests, reshape_copy_serves_any_strides);
    add_variant_test(tests, permute_and_transpose_move_batch_dims_only);
    add_variant_test(tests, a_short_permutation_leaves_later_dims_alone);
    add_variant_test(tests, squeeze_undoes_unsqueeze);
    add_variant_test(tests, a_batch_size_of_ones_squeezes_to_nothing);
    add_variant_test(tests, expand_adds_leading_dims_and_stretches_ones);
    add_variant_test(tests, split_and_unbind_give_views);
    add_variant_test(tests, five_rows_in_four_chunks_are_three_pieces);
    add_variant_test(tests, dim_names_follow_their_dims);
    tcase_add_test(tests, dim_names_are_optional_unique_and_passed_down);
    tcase_add_test(tests, a_parent_cannot_repeat_the_name_of_a_nested_dim);
    tcase_add_test(tests, the_batch_size_changes_without_moving_data);
    tcase_add_test(tests, a_batch_size_that_others_depend_on_stays);
    tcase_add_test(tests, a_view_of_a_locked_dict_changes_its_own_batch_size);
    add_variant_test(tests, reshaping_to_the_same_batch_size_keeps_the_names);
    return suite;
}
