/* Writing in place: casts, broadcasting, refusals, overlap and kept plans. */
#include "support/kinds.h"

#include <math.h>

#define C TDICT_KEY("c")
#define ROWS(...) TDICT_LIST_(int64_t, __VA_ARGS__)

START_TEST(set_copies_converts_and_stretches_feature_dims)
{
    tdict *td = sample(_i);
    OK(tdict_set_(td, A, INTS(TDICT_SHAPE(3, 2), 5, 4, 3, 2, 1, 0)));
    OK(tdict_set_(td, N_B, FLOATS(TDICT_SHAPE(3, 2, 1), 1.9f, -1.9f, 2, 3, 4, 5)));
    ASSERT_CONTENTS(td, "a: 5 4 3 2 1 0; n/b: 1 1 -1 -1 2 2 3 3 4 4 5 5");
    ASSERT_ENTRY(td, N_B, "int64 [3, 2, 2]");
    ck_assert_int_eq(tdict_backing_of(td), backing_of_variant(_i));
}
END_TEST

START_TEST(set_needs_the_batch_size_and_an_existing_leaf)
{
    tdict *td = sample(_i);
    const tdict_array *whole = FLOATS(TDICT_SHAPE(3, 2), 9, 9, 9, 9, 9, 9);
    FAILS(tdict_set_(td, A, FLOATS(TDICT_NO_DIMS, 9)), TDICT_E_SHAPE, "batch size [3, 2]");
    FAILS(tdict_set_(td, N_B, FLOATS(TDICT_SHAPE(2), 9, 9)), TDICT_E_SHAPE, "batch size [3, 2]");
    FAILS(tdict_set_(td, N_B, whole), TDICT_E_SHAPE, "[3, 2] into shape [3, 2, 2]");
    FAILS(tdict_set_(td, TDICT_KEY("p", "q"), whole), TDICT_E_KEY, "['p']");
    FAILS(tdict_set_(td, N, whole), TDICT_E_KEY, "['n']");
    ASSERT_KEYS(td, "a n/b n");
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(set_at_broadcasts_and_converts_through_every_index)
{
    tdict *td = sample(_i);
    OK(tdict_set_at_(td, A, INTS(TDICT_NO_DIMS, 7), TDICT_AT(0)));
    OK(tdict_set_at_(td, A, INTS(TDICT_SHAPE(2), 8, 9), TDICT_INDEX(MASK(false, true, true))));
    OK(tdict_set_at_(td, N_B, FLOATS(TDICT_SHAPE(2, 1), 1.5f, 2.5f), TDICT_INDEX(LIST(2, 0))));
    ASSERT_CONTENTS(td, "a: 7 7 8 9 8 9; n/b: 1 1 2 2 14 15 16 17 1 1 2 2");
    FAILS(tdict_set_at_(td, A, INTS(TDICT_SHAPE(3), 1, 2, 3), TDICT_AT(0)), TDICT_E_SHAPE,
          "[3] into shape [2]");
}
END_TEST

START_TEST(the_last_of_repeated_positions_wins)
{
    tdict *td = sample(_i);
    OK(tdict_set_at_(td, A, FLOATS(TDICT_SHAPE(3, 1), 7, 8, 9), TDICT_INDEX(LIST(1, 0, 1))));
    ASSERT_VALUES(td, A, 8, 8, 9, 9, 4, 5);
}
END_TEST

START_TEST(values_convert_as_in_pytorch)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(3));
    OK(tdict_add(td, A, TDICT_UINT8, TDICT_NO_DIMS));
    OK(tdict_set_(td, A, INTS(TDICT_SHAPE(3), 300, -1, 256)));
    ASSERT_VALUES(td, A, 44, 255, 0);
    put_zeros(td, A, TDICT_BOOL, TDICT_NO_DIMS);
    OK(tdict_set_(td, A, FLOATS(TDICT_SHAPE(3), NAN, 0.25f, -0.0f)));
    ASSERT_VALUES(td, A, 1, 1, 0);
    put_zeros(td, A, TDICT_INT32, TDICT_NO_DIMS);
    const float pairs[] = {NAN, 1, -2.5f, 2, 3.5f, 3};
    OK(tdict_set_(td, A, TDICT_ARRAY(pairs, TDICT_COMPLEX64, TDICT_SHAPE(3))));
    ASSERT_VALUES(td, A, INT32_MIN, -2, 3);
}
END_TEST

START_TEST(float8_is_copied_and_zeroed_but_never_converted)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(2));
    OK(tdict_add(td, A, TDICT_FLOAT8_E5M2, TDICT_NO_DIMS));
    OK(tdict_set_(td, A, TDICT_ARRAY("\x3c\xff", TDICT_FLOAT8_E5M2, TDICT_SHAPE(2))));
    FAILS(tdict_set_(td, A, FLOATS(TDICT_SHAPE(2), 1, 2)), TDICT_E_DTYPE, "storage only");
    FAILS(tdict_fill_(td, A, tdict_int(1)), TDICT_E_DTYPE, "storage only");
    ck_assert_mem_eq(address_of(MADE(tdict_clone, td, NULL), A), "\x3c\xff", 2);
    OK(tdict_zero_(td));
    ck_assert_mem_eq(address_of(td, A), "\0\0", 2);
}
END_TEST

START_TEST(copy_works_between_all_kinds_and_backings)
{
    tdict *td = sample(_i);
    for (int variant = 0; variant < VARIANTS; variant++) {
        OK(tdict_zero_(td));
        ASSERT_CONTENTS(td, "a: 0 0 0 0 0 0; n/b: 0 0 0 0 0 0 0 0 0 0 0 0");
        OK(tdict_copy_(td, sample(variant)));
        ASSERT_IS_SAMPLE(td);
    }
}
END_TEST

START_TEST(an_unknown_key_is_refused_skipped_or_added)
{
    tdict *td = sample(_i), *src = ramp_dict(TDICT_SHAPE(3, 2), A, TDICT_NO_DIMS, 30);
    add_ramp(src, TDICT_KEY("n", "c"), TDICT_INT8, TDICT_NO_DIMS, 40);
    FAILS(tdict_copy_(td, src), TDICT_E_KEY, "['n']['c']");
    FAILS(tdict_update_(td, src, TDICT_SKIP_MISSING | TDICT_ADD_MISSING), TDICT_E_ARG, "flags");
    FAILS(tdict_update_(td, src, 1u << 30), TDICT_E_UNSUPPORTED, "does not know");
    ASSERT_IS_SAMPLE(td);
    OK(tdict_update_(td, src, TDICT_SKIP_MISSING));
    ASSERT_CONTENTS(td, "a: 30 31 32 33 34 35; n/b: 10 11 12 13 14 15 16 17 18 19 20 21");
    OK(tdict_update_(td, src, TDICT_ADD_MISSING));
    ASSERT_ENTRY(td, TDICT_KEY("n", "c"), "int8 [3, 2]");
    ASSERT_VALUES(td, TDICT_KEY("n", "c"), 40, 41, 42, 43, 44, 45);
}
END_TEST

START_TEST(update_at_adds_a_full_size_leaf_of_zeros)
{
    tdict *td = sample(_i), *row = ramp_dict(TDICT_SHAPE(2), C, TDICT_NO_DIMS, 8);
    FAILS(tdict_update_at_(td, row, TDICT_AT(1), 0), TDICT_E_KEY, "['c']");
    OK(tdict_update_at_(td, row, TDICT_AT(1), TDICT_ADD_MISSING));
    ASSERT_VALUES(MADE(tdict_index, td, TDICT_AT(1)), C, 8, 9);
    if (kind_of_variant(_i) == TDICT_LAZY_STACK)
        ck_assert(!tdict_contains(td, C));
    else
        ASSERT_VALUES(td, C, 0, 0, 8, 9, 0, 0);
}
END_TEST

START_TEST(update_at_writes_through_every_index)
{
    tdict *src = ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, 8);
    const struct {
        tdict_idx index;
        const char *values;
    } cases[] = {
        {TDICT_AT(-1), "0 1 2 3 8 9"},
        {TDICT_RANGE(0, 2), "8 9 8 9 4 5"},
        {TDICT_RANGE(0, 0), "0 1 2 3 4 5"},
        {TDICT_INDEX(tdict_term_slice(0, 3, 2), tdict_term_int(1)), "0 8 2 3 4 9"},
        {TDICT_INDEX(LIST(2, 0)), "8 9 2 3 8 9"},
        {TDICT_INDEX(LIST(2, 0), LIST(0, 1)), "0 9 2 3 8 5"},
        {TDICT_INDEX(MASK(false, true, false)), "0 1 8 9 4 5"},
        {TDICT_INDEX(tdict_term_array(BOOLS(TDICT_SHAPE(3, 2), 0, 1, 1, 0, 0, 0))), "0 8 9 3 4 5"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        tdict *td = sample(_i);
        OK(tdict_update_at_(td, src, cases[i].index, 0));
        ck_assert_str_eq(leaf_text(td, A), cases[i].values);
    }
}
END_TEST

START_TEST(a_source_with_fewer_batch_dims_broadcasts)
{
    tdict *td = sample(_i), *scalars = ramp_dict(TDICT_NO_DIMS, A, TDICT_NO_DIMS, 7);
    add_ramp(scalars, N_B, TDICT_INT8, TDICT_SHAPE(2), 1);
    OK(tdict_copy_(td, scalars));
    ASSERT_CONTENTS(td, "a: 7 7 7 7 7 7; n/b: 1 2 1 2 1 2 1 2 1 2 1 2");
    OK(tdict_copy_(td, MADE(tdict_index, sample(_i), TDICT_AT(1))));
    ASSERT_CONTENTS(td, "a: 2 3 2 3 2 3; n/b: 14 15 16 17 14 15 16 17 14 15 16 17");
}
END_TEST

START_TEST(batch_values_are_never_laid_along_feature_dims)
{
    tdict *td = as_variant(ramp_dict(TDICT_SHAPE(2), A, TDICT_SHAPE(2), 0), _i, NULL);
    tdict *src = as_variant(ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, 8), _i, NULL);
    FAILS(tdict_copy_(td, src), TDICT_E_SHAPE, "line up");
    ASSERT_VALUES(td, A, 0, 1, 2, 3);
}
END_TEST

START_TEST(a_refused_update_writes_nothing)
{
    tdict *td = sample(_i), *src = ramp_dict(TDICT_SHAPE(3, 2), A, TDICT_NO_DIMS, 30);
    FAILS(tdict_update_at_(td, src, TDICT_INDEX(LIST(0, 1, 3)), 0), TDICT_E_INDEX, "index 3");
    add_ramp(src, N_B, TDICT_INT64, TDICT_SHAPE(3), 0);
    FAILS(tdict_copy_(td, src), TDICT_E_SHAPE, "['n']['b']");
    put_zeros(src, N_B, TDICT_FLOAT8_E4M3FN, TDICT_SHAPE(2));
    FAILS(tdict_copy_(td, src), TDICT_E_DTYPE, "float8_e4m3fn to int64");
    put_zeros(src, N, TDICT_INT64, TDICT_NO_DIMS);
    FAILS(tdict_copy_(td, src), TDICT_E_KEY, "['n']");
    put_zeros(src, C, TDICT_INT64, TDICT_NO_DIMS);
    FAILS(tdict_update_(td, src, TDICT_ADD_MISSING), TDICT_E_KEY, "['n']");
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(fill_takes_a_leaf_a_nested_dict_or_the_root)
{
    tdict *td = sample(_i);
    OK(tdict_fill_(td, TDICT_ROOT, tdict_real(2.5)));
    ASSERT_CONTENTS(td, "a: 2.5 2.5 2.5 2.5 2.5 2.5; n/b: 2 2 2 2 2 2 2 2 2 2 2 2");
    OK(tdict_fill_(td, N, tdict_uint(3)));
    OK(tdict_fill_(td, A, tdict_int(-1)));
    FAILS(tdict_fill_(td, C, tdict_int(0)), TDICT_E_KEY, "['c']");
    FAILS(tdict_fill_(td, TDICT_ROOT, tdict_real(1e30)), TDICT_E_DTYPE, "['n']['b']");
    ASSERT_CONTENTS(td, "a: -1 -1 -1 -1 -1 -1; n/b: 3 3 3 3 3 3 3 3 3 3 3 3");
}
END_TEST

START_TEST(fill_holds_its_value_exactly_or_refuses_it)
{
    tdict *td = MADE(tdict_new, TDICT_NO_DIMS);
    OK(tdict_add(td, A, TDICT_UINT8, TDICT_NO_DIMS));
    FAILS(tdict_fill_(td, A, tdict_int(300)), TDICT_E_DTYPE, "300");
    FAILS(tdict_fill_(td, A, tdict_complex(1, 2)), TDICT_E_DTYPE, "imaginary");
    OK(tdict_fill_(td, A, tdict_int(-1)));
    ASSERT_VALUES(td, A, 255);
    put_zeros(td, A, TDICT_UINT64, TDICT_NO_DIMS);
    OK(tdict_fill_(td, A, tdict_uint(UINT64_MAX - 1)));
    ck_assert_uint_eq(*(uint64_t *)address_of(td, A), UINT64_MAX - 1);
    put_zeros(td, A, TDICT_COMPLEX64, TDICT_NO_DIMS);
    OK(tdict_fill_(td, A, tdict_complex(1, 2)));
    ASSERT_ITEMS(address_of(td, A), float, 1, 2);
}
END_TEST

START_TEST(masked_fill_spreads_over_the_later_dims)
{
    tdict *td = sample(_i);
    OK(tdict_masked_fill_(td, BOOLS(TDICT_SHAPE(3), 0, 1, 0), tdict_int(-1)));
    OK(tdict_masked_fill_(td, BOOLS(TDICT_SHAPE(3, 2), 0, 1, 0, 0, 1, 0), tdict_int(9)));
    FAILS(tdict_masked_fill_(td, BOOLS(TDICT_SHAPE(2), 1, 1), tdict_int(0)), TDICT_E_INDEX, "[2]");
    FAILS(tdict_masked_fill_(td, INTS(TDICT_SHAPE(3), 1, 1, 1), tdict_int(0)), TDICT_E_DTYPE,
          "bool");
    ASSERT_CONTENTS(td, "a: 0 9 -1 -1 9 5; n/b: 10 11 9 9 -1 -1 -1 -1 9 9 20 21");
}
END_TEST

START_TEST(overlapping_copies_act_as_through_a_temporary)
{
    const tdict_term all = tdict_term_all(), head = tdict_term_slice(0, -1, 1),
                     tail = tdict_term_slice(1, TDICT_END, 1);
    const struct {
        tdict_idx to, from;
        const char *values;
    } cases[] = {
        {TDICT_INDEX(all), TDICT_INDEX(all), "0 1 2 3 4 5 6 7 8"},
        {TDICT_INDEX(tail), TDICT_INDEX(head), "0 1 2 0 1 2 3 4 5"},
        {TDICT_INDEX(head), TDICT_INDEX(tail), "3 4 5 6 7 8 6 7 8"},
        {TDICT_INDEX(all, tail), TDICT_INDEX(all, head), "0 0 1 3 3 4 6 6 7"},
        {TDICT_INDEX(all), TDICT_INDEX(LIST(2, 0, 1)), "6 7 8 0 1 2 3 4 5"},
        {TDICT_INDEX(LIST(2, 0, 1)), TDICT_INDEX(all), "3 4 5 6 7 8 0 1 2"},
        {TDICT_INDEX(all), TDICT_INDEX(all, tdict_term_int(0)), "0 3 6 0 3 6 0 3 6"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        tdict *td = as_variant(ramp_dict(TDICT_SHAPE(3, 3), A, TDICT_NO_DIMS, 0), _i, NULL);
        OK(tdict_update_at_(td, MADE(tdict_sub, td, cases[i].from), cases[i].to, 0));
        ck_assert_str_eq(leaf_text(td, A), cases[i].values);
    }
}
END_TEST

START_TEST(a_dict_takes_its_own_transpose)
{
    tdict *td = as_variant(ramp_dict(TDICT_SHAPE(3, 3), A, TDICT_NO_DIMS, 0), _i, NULL);
    OK(tdict_copy_(td, MADE(tdict_transpose, td, 0, 1)));
    ASSERT_VALUES(td, A, 0, 3, 6, 1, 4, 7, 2, 5, 8);
}
END_TEST

START_TEST(swapping_two_keys_loses_neither)
{
    tdict *content = ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, 1);
    add_ramp(content, C, TDICT_FLOAT32, TDICT_NO_DIMS, 8);
    tdict *td = as_variant(content, _i, NULL), *swapped = MADE(tdict_shallow_copy, td);
    OK(tdict_rename_key(swapped, A, N, 0));
    OK(tdict_rename_key(swapped, C, A, 0));
    OK(tdict_rename_key(swapped, N, C, 0));
    OK(tdict_copy_(td, swapped));
    ASSERT_CONTENTS(td, "a: 8 9; c: 1 2");
}
END_TEST

START_TEST(an_expanded_dict_can_be_filled_but_not_copied_into)
{
    tdict *td = sample(_i), *twice = MADE(tdict_expand, td, TDICT_SHAPE(2, 3, 2));
    tdict *src = ramp_dict(TDICT_SHAPE(2, 3, 2), A, TDICT_NO_DIMS, 50);
    FAILS(tdict_copy_(twice, src), TDICT_E_SHAPE, "expanded");
    ASSERT_IS_SAMPLE(td);
    OK(tdict_fill_(twice, A, tdict_int(1)));
    ASSERT_VALUES(td, A, 1, 1, 1, 1, 1, 1);
}
END_TEST

START_TEST(a_plan_runs_again_with_new_rows)
{
    for (int variant = 0; variant < VARIANTS; variant++) {
        tdict *dst = sample(_i);
        OK(tdict_zero_(dst));
        tdict_plan *plan = PLAN(tdict_plan_new, dst, sample(variant), 0);
        OK(tdict_plan_run(plan, ROWS(-1), ROWS(1), 1));
        ASSERT_CONTENTS(dst, "a: 0 0 0 0 2 3; n/b: 0 0 0 0 0 0 0 0 14 15 16 17");
        OK(tdict_plan_run(plan, NULL, ROWS(2, 0), 2));
        ASSERT_VALUES(dst, A, 4, 5, 0, 1, 2, 3);
        OK(tdict_plan_run(plan, ROWS(0, 1, 2, 0, 1), ROWS(0, 0, 0, 1, 2), 5));
        ASSERT_VALUES(dst, A, 2, 3, 4, 5, 0, 1);
        OK(tdict_plan_run(plan, NULL, NULL, 3));
        ASSERT_IS_SAMPLE(dst);
    }
}
END_TEST

START_TEST(a_plan_with_a_bad_row_writes_nothing)
{
    tdict *dst = sample(_i);
    tdict_plan *plan = PLAN(tdict_plan_new, dst, sample(_i), 0);
    FAILS(tdict_plan_run(plan, ROWS(0, 3), ROWS(1, 1), 2), TDICT_E_INDEX, "index 3");
    FAILS(tdict_plan_run(plan, ROWS(0, 1), ROWS(1, -4), 2), TDICT_E_INDEX, "index -4");
    FAILS(tdict_plan_run(plan, NULL, NULL, 4), TDICT_E_INDEX, "index 3");
    FAILS(tdict_plan_run(plan, NULL, NULL, -1), TDICT_E_ARG, "negative");
    OK(tdict_plan_run(plan, NULL, NULL, 0));
    ASSERT_IS_SAMPLE(dst);
}
END_TEST

START_TEST(a_plan_within_one_dict_swaps_rows)
{
    tdict *td = sample(_i);
    OK(tdict_plan_run(PLAN(tdict_plan_new, td, td, 0), ROWS(0, 2), ROWS(2, 0), 2));
    ASSERT_CONTENTS(td, "a: 4 5 2 3 0 1; n/b: 18 19 20 21 14 15 16 17 10 11 12 13");
}
END_TEST

START_TEST(a_plan_is_checked_when_it_is_made)
{
    tdict *dst = sample(_i), *src = ramp_dict(TDICT_SHAPE(1, 2), C, TDICT_NO_DIMS, 0);
    add_ramp(src, A, TDICT_INT16, TDICT_NO_DIMS, 8);
    REFUSED(TDICT_E_KEY, "['c']", tdict_plan_new, dst, src, 0);
    REFUSED(TDICT_E_ARG, "TDICT_ADD_MISSING is not", tdict_plan_new, dst, src, TDICT_ADD_MISSING);
    REFUSED(TDICT_E_ARG, "TDICT_ALIGN is not", tdict_plan_new, dst, src, TDICT_ALIGN);
    REFUSED(TDICT_E_UNSUPPORTED, "does not know", tdict_plan_new, dst, src, 1u << 31);
    REFUSED(TDICT_E_SHAPE, "differ in rank", tdict_plan_new, dst, MADE(tdict_new, TDICT_NO_DIMS),
            0);
    REFUSED(TDICT_E_SHAPE, "['a']", tdict_plan_new, dst,
            ramp_dict(TDICT_SHAPE(3, 5), A, TDICT_NO_DIMS, 0), 0);
    OK(tdict_plan_run(PLAN(tdict_plan_new, dst, src, TDICT_SKIP_MISSING), ROWS(1), NULL, 1));
    ASSERT_VALUES(dst, A, 0, 1, 8, 9, 4, 5);
}
END_TEST

START_TEST(a_plan_follows_changes_of_structure)
{
    tdict *dst = dense_sample(), *src = ramp_dict(TDICT_SHAPE(1, 2), A, TDICT_NO_DIMS, 8);
    tdict *before = MADE(tdict_shallow_copy, dst);
    tdict_plan *plan = PLAN(tdict_plan_new, dst, src, 0);
    OK(tdict_share_memory_(dst, NULL));
    OK(tdict_plan_run(plan, NULL, NULL, 1));
    ASSERT_VALUES(dst, A, 8, 9, 2, 3, 4, 5);
    ASSERT_VALUES(before, A, 8, 9, 2, 3, 4, 5);
    add_ramp(src, C, TDICT_INT8, TDICT_NO_DIMS, 0);
    FAILS(tdict_plan_run(plan, NULL, NULL, 1), TDICT_E_KEY, "['c']");
    OK(tdict_delete(src, C));
    add_ramp(src, A, TDICT_INT8, TDICT_NO_DIMS, 20);
    OK(tdict_plan_run(plan, ROWS(2), NULL, 1));
    ASSERT_VALUES(dst, A, 8, 9, 2, 3, 20, 21);
}
END_TEST

START_TEST(a_plan_takes_a_dict_without_batch_dims_as_one_row)
{
    tdict *buffer = ramp_dict(TDICT_SHAPE(3), A, TDICT_SHAPE(2), 0);
    tdict *row = ramp_dict(TDICT_NO_DIMS, A, TDICT_SHAPE(2), 8);
    OK(tdict_plan_run(PLAN(tdict_plan_new, buffer, row, 0), ROWS(1), NULL, 1));
    ASSERT_VALUES(buffer, A, 0, 1, 8, 9, 4, 5);
}
END_TEST

START_TEST(batch_dims_do_not_land_on_the_features_of_a_single_row)
{
    tdict *dst = ramp_dict(TDICT_SHAPE(4), A, TDICT_SHAPE(5, 3), 0);
    FAILS(tdict_update_at_(dst, ramp_dict(TDICT_SHAPE(3), A, TDICT_NO_DIMS, 0), TDICT_AT(0), 0),
          TDICT_E_SHAPE, "would not line up");
}
END_TEST

START_TEST(a_stack_is_accepted_wherever_its_dense_copy_is)
{
    tdict *dst = ramp_dict(TDICT_SHAPE(3), A, TDICT_SHAPE(2), 0);
    tdict *left = ramp_dict(TDICT_SHAPE(3), A, TDICT_NO_DIMS, 10);
    tdict *right = ramp_dict(TDICT_SHAPE(3), A, TDICT_NO_DIMS, 20);
    OK(tdict_copy_(dst, MADE(tdict_lazy_stack, DICTS(left, right), 1)));
    ASSERT_VALUES(dst, A, 10, 20, 11, 21, 12, 22);
}
END_TEST

START_TEST(an_added_leaf_takes_the_batch_size_of_the_destination)
{
    tdict *td = sample(_i), *src = ramp_dict(TDICT_NO_DIMS, C, TDICT_SHAPE(2), 8);
    OK(tdict_update_at_(td, src, TDICT_RANGE(2, 3), TDICT_ADD_MISSING));
    tdict *last = MADE(tdict_index, td, TDICT_RANGE(2, 3));
    ASSERT_ENTRY(last, C, "float32 [1, 2, 2]");
    ASSERT_VALUES(last, C, 8, 9, 8, 9);
}
END_TEST

START_TEST(a_plan_may_take_repeated_rows_from_an_expanded_source)
{
    tdict *dst = sample(_i), *row = ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, 8);
    tdict_plan *plan = PLAN(tdict_plan_new, dst, MADE(tdict_expand, row, TDICT_SHAPE(5, 2)), 0);
    OK(tdict_plan_run(plan, ROWS(2, 0), ROWS(4, 4), 2));
    ASSERT_VALUES(dst, A, 8, 9, 2, 3, 8, 9);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("write");
    TCase *tests = add_kinds_case(suite, "write");
    add_variant_test(tests, set_copies_converts_and_stretches_feature_dims);
    add_variant_test(tests, set_needs_the_batch_size_and_an_existing_leaf);
    add_variant_test(tests, set_at_broadcasts_and_converts_through_every_index);
    add_variant_test(tests, the_last_of_repeated_positions_wins);
    tcase_add_test(tests, values_convert_as_in_pytorch);
    tcase_add_test(tests, float8_is_copied_and_zeroed_but_never_converted);
    add_variant_test(tests, copy_works_between_all_kinds_and_backings);
    add_variant_test(tests, an_unknown_key_is_refused_skipped_or_added);
    add_variant_test(tests, update_at_adds_a_full_size_leaf_of_zeros);
    add_variant_test(tests, update_at_writes_through_every_index);
    add_variant_test(tests, a_source_with_fewer_batch_dims_broadcasts);
    add_variant_test(tests, batch_values_are_never_laid_along_feature_dims);
    add_variant_test(tests, a_refused_update_writes_nothing);
    add_variant_test(tests, fill_takes_a_leaf_a_nested_dict_or_the_root);
    tcase_add_test(tests, fill_holds_its_value_exactly_or_refuses_it);
    add_variant_test(tests, masked_fill_spreads_over_the_later_dims);
    add_variant_test(tests, overlapping_copies_act_as_through_a_temporary);
    add_variant_test(tests, a_dict_takes_its_own_transpose);
    add_variant_test(tests, swapping_two_keys_loses_neither);
    add_variant_test(tests, an_expanded_dict_can_be_filled_but_not_copied_into);
    add_variant_test(tests, a_plan_runs_again_with_new_rows);
    add_variant_test(tests, a_plan_with_a_bad_row_writes_nothing);
    add_variant_test(tests, a_plan_within_one_dict_swaps_rows);
    add_variant_test(tests, a_plan_is_checked_when_it_is_made);
    tcase_add_test(tests, a_plan_follows_changes_of_structure);
    tcase_add_test(tests, a_plan_takes_a_dict_without_batch_dims_as_one_row);
    tcase_add_test(tests, batch_dims_do_not_land_on_the_features_of_a_single_row);
    tcase_add_test(tests, a_stack_is_accepted_wherever_its_dense_copy_is);
    add_variant_test(tests, an_added_leaf_takes_the_batch_size_of_the_destination);
    add_variant_test(tests, a_plan_may_take_repeated_rows_from_an_expanded_source);
    return suite;
}
