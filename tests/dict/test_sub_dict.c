/* Sub-dicts write through to a parent of any kind, and follow its keys. */
#include "support/kinds.h"

#define C TDICT_KEY("c")

enum { INDEX_KINDS = 4 };

/* Rows 0 and 2, by each kind of index that can say so. */
static tdict *outer_rows(tdict *td, int how)
{
    const tdict_term terms[INDEX_KINDS] = {tdict_term_slice(0, TDICT_END, 2), LIST(0, -1),
                                           MASK(true, false, true),
                                           tdict_term_array(INTS(TDICT_SHAPE(2), 0, 2))};
    return MADE(tdict_sub, td, TDICT_INDEX(terms[how]));
}

START_TEST(every_write_reaches_the_parent_through_every_index)
{
    for (int how = 0; how < INDEX_KINDS; how++) {
        tdict *td = sample(_i), *sub = outer_rows(td, how);
        ck_assert_int_eq(tdict_kind_of(sub), TDICT_SUB_DICT);
        OK(tdict_zero_(sub));
        ASSERT_CONTENTS(td, "a: 0 0 2 3 0 0; n/b: 0 0 0 0 14 15 16 17 0 0 0 0");
        OK(tdict_set_(sub, A, INTS(TDICT_SHAPE(2, 2), 6, 7, 8, 9)));
        OK(tdict_fill_(sub, N, tdict_int(1)));
        ASSERT_CONTENTS(td, "a: 6 7 2 3 8 9; n/b: 1 1 1 1 14 15 16 17 1 1 1 1");
        OK(tdict_copy_(sub, ramp_dict(TDICT_SHAPE(2, 2), A, TDICT_NO_DIMS, 30)));
        OK(tdict_masked_fill_(sub, BOOLS(TDICT_SHAPE(2, 2), 0, 1, 0, 0), tdict_int(5)));
        OK(tdict_set_at_(sub, N_B, INTS(TDICT_NO_DIMS, 4), TDICT_AT(1)));
        ASSERT_CONTENTS(td, "a: 30 5 2 3 32 33; n/b: 1 1 5 5 14 15 16 17 4 4 4 4");
    }
}
END_TEST

START_TEST(a_new_key_becomes_a_full_size_leaf_in_the_parent)
{
    for (int how = 0; how < INDEX_KINDS; how++) {
        tdict *td = sample(_i), *sub = outer_rows(td, how);
        tdict *values = ramp_dict(TDICT_SHAPE(2, 2), C, TDICT_NO_DIMS, 6);
        OK(tdict_set(sub, TDICT_KEY("n", "c"), TENSOR(tdict_get, values, C)));
        OK(tdict_set_dict(sub, TDICT_KEY("p"), values));
        OK(tdict_zero_(values));
        ASSERT_VALUES(td, TDICT_KEY("n", "c"), 6, 7, 0, 0, 8, 9);
        ASSERT_VALUES(td, TDICT_KEY("p", "c"), 6, 7, 0, 0, 8, 9);
    }
}
END_TEST

START_TEST(an_existing_key_cannot_be_rebound)
{
    tdict *td = sample(_i), *sub = MADE(tdict_sub, td, TDICT_AT(1));
    tdict *src = ramp_dict(TDICT_SHAPE(2), C, TDICT_NO_DIMS, 50);
    FAILS(tdict_copy_(sub, src), TDICT_E_KEY, "['c']");
    add_ramp(src, A, TDICT_FLOAT32, TDICT_NO_DIMS, 60);
    FAILS(tdict_set(sub, A, TENSOR(tdict_get, src, A)), TDICT_E_EXISTS, "tdict_set_()");
    FAILS(tdict_add(sub, N_B, TDICT_BOOL, TDICT_NO_DIMS), TDICT_E_EXISTS, "['n']['b']");
    FAILS(tdict_update(sub, src), TDICT_E_EXISTS, "['a']");
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(keys_are_the_parents_in_both_directions)
{
    tdict *td = sample(_i), *sub = MADE(tdict_sub, td, TDICT_AT(1));
    add_ramp(td, C, TDICT_INT8, TDICT_NO_DIMS, 30);
    OK(tdict_delete(td, A));
    ASSERT_CONTENTS(sub, "n/b: 14 15 16 17; c: 32 33");
    OK(tdict_delete(sub, N));
    OK(tdict_rename_key(sub, C, A, 0));
    ASSERT_CONTENTS(td, "a: 30 31 32 33 34 35");
}
END_TEST

START_TEST(sub_dicts_of_sub_dicts_compose)
{
    tdict *td = sample(_i), *rows = MADE(tdict_sub, td, TDICT_INDEX(LIST(2, 0, 1)));
    tdict *some = MADE(tdict_sub, rows, TDICT_INDEX(MASK(true, true, false), LIST(0, 1)));
    ASSERT_CONTENTS(some, "a: 4 1; n/b: 18 19 12 13");
    OK(tdict_zero_(MADE(tdict_sub, some, TDICT_AT(1))));
    ASSERT_CONTENTS(td, "a: 0 0 2 3 4 5; n/b: 10 11 0 0 14 15 16 17 18 19 20 21");
}
END_TEST

START_TEST(a_leaf_has_an_address_only_through_a_basic_index)
{
    tdict *td = dense_sample();
    ck_assert_ptr_eq(address_of(MADE(tdict_sub, td, TDICT_AT(1)), A),
                     (float *)address_of(td, A) + 2);
    tdict *listed = MADE(tdict_sub, td, TDICT_INDEX(LIST(1, 0)));
    tdict_array array;
    FAILS(tdict_peek(listed, A, &array), TDICT_E_NO_VIEW, "index array");
    ck_assert_ptr_null(array.data);
    REFUSED(TDICT_E_NO_VIEW, "tdict_get_copy()", tdict_get, listed, A);
}
END_TEST

START_TEST(the_index_is_copied_and_the_parent_retained)
{
    tdict *td;
    int64_t rows[] = {2};
    OK(tdict_clone(dense_sample(), NULL, &td));
    tdict *sub = MADE(tdict_sub, td, TDICT_ROWS(rows, 1));
    rows[0] = 0;
    tdict_release(td);
    ASSERT_VALUES(sub, A, 4, 5);
}
END_TEST

START_TEST(moving_a_sub_dict_moves_its_parent)
{
    tdict *td = dense_sample(), *sub = MADE(tdict_sub, td, TDICT_AT(1));
    OK(tdict_share_memory_(sub, NULL));
    ck_assert(tdict_is_shared(td) && tdict_is_shared(sub));
    OK(tdict_zero_(sub));
    ASSERT_VALUES(td, A, 0, 1, 0, 0, 4, 5);
}
END_TEST

START_TEST(a_sub_dict_nests_in_another_dict)
{
    tdict *td = sample(_i), *holder = MADE(tdict_new, TDICT_SHAPE(2));
    OK(tdict_set_dict(holder, C, MADE(tdict_sub, td, TDICT_INDEX(LIST(2, 0)))));
    ASSERT_CONTENTS(MADE(tdict_clone, holder, NULL),
                    "c/a: 4 5 0 1; c/n/b: 18 19 20 21 10 11 12 13");
    OK(tdict_zero_(MADE(tdict_index, holder, TDICT_AT(0))));
    ASSERT_VALUES(td, A, 0, 1, 2, 3, 0, 0);
}
END_TEST

START_TEST(dim_names_are_set_on_the_parent)
{
    tdict *sub = MADE(tdict_sub, dense_sample(), TDICT_AT(0));
    FAILS(tdict_set_dim_names(sub, NAMES("time")), TDICT_E_STATE, "parent's");
}
END_TEST

START_TEST(a_sub_dict_of_a_stack_reaches_the_nested_dicts_of_its_members)
{
    tdict *members[] = {ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, 0),
                        ramp_dict(TDICT_SHAPE(2), N_B, TDICT_NO_DIMS, 5)};
    tdict *stack = MADE(tdict_lazy_stack, members, 2, 0);
    tdict *last = MADE(tdict_sub, stack, TDICT_INDEX(tdict_term_int(1), tdict_term_int(1)));
    OK(tdict_zero_(MADE(tdict_get_dict, last, N)));
    ASSERT_VALUES(members[1], N_B, 5, 0);
    OK(tdict_zero_(MADE(tdict_get_dict, MADE(tdict_sub, stack, TDICT_RANGE(1, 2)), N)));
    ASSERT_VALUES(members[1], N_B, 0, 0);
    REFUSED(TDICT_E_KEY, "no such key", tdict_get_dict, MADE(tdict_sub, stack, TDICT_AT(0)), N);
}
END_TEST

START_TEST(a_key_is_added_through_a_sub_dict_of_sub_dicts)
{
    enum { ROWS = 64 };
    tdict *td = MADE(tdict_new, TDICT_SHAPE(ROWS)), *rows[ROWS];
    for (int i = 0; i < ROWS; i++)
        rows[i] = MADE(tdict_sub, td, TDICT_AT(ROWS - 1 - i));
    tdict *stack = MADE(tdict_lazy_stack, rows, ROWS, 0);
    tdict *values = ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, 7);
    OK(tdict_update(MADE(tdict_sub, stack, TDICT_RANGE(0, 2)), values));
    ASSERT_VALUES(MADE(tdict_index, td, TDICT_RANGE(ROWS - 3, ROWS)), A, 0, 8, 7);
    OK(tdict_update_at_(stack, ramp_dict(TDICT_NO_DIMS, C, TDICT_NO_DIMS, 5), TDICT_AT(1),
                        TDICT_ADD_MISSING));
    ASSERT_VALUES(MADE(tdict_index, td, TDICT_RANGE(ROWS - 3, ROWS)), C, 0, 5, 0);
}
END_TEST

START_TEST(a_row_write_adds_its_keys_only_to_the_members_that_it_reaches)
{
    tdict *stack = sample(6), *outer = MADE(tdict_new, TDICT_SHAPE(3));
    ck_assert_int_eq(tdict_kind_of(stack), TDICT_LAZY_STACK);
    OK(tdict_set_dict(outer, TDICT_KEY("s"), stack));
    OK(tdict_update_at_(stack, ramp_dict(TDICT_NO_DIMS, C, TDICT_NO_DIMS, 5),
                        TDICT_INDEX(tdict_term_int(1), tdict_term_int(1)), TDICT_ADD_MISSING));
    OK(tdict_update_at_(stack, ramp_dict(TDICT_SHAPE(0, 2), TDICT_KEY("e"), TDICT_NO_DIMS, 0),
                        TDICT_RANGE(0, 0), TDICT_ADD_MISSING));
    tdict *row = MADE(tdict_new, TDICT_NO_DIMS);
    OK(tdict_set_dict(row, TDICT_KEY("s"),
                      ramp_dict(TDICT_SHAPE(2), TDICT_KEY("d"), TDICT_NO_DIMS, 8)));
    OK(tdict_update_at_(outer, row, TDICT_AT(2), TDICT_ADD_MISSING));
    ASSERT_KEYS(MADE(tdict_member, stack, 0), "a n/b n");
    ASSERT_KEYS(MADE(tdict_member, stack, 1), "a n/b n c");
    ASSERT_VALUES(MADE(tdict_member, stack, 1), C, 0, 5);
    ASSERT_VALUES(MADE(tdict_member, stack, 2), TDICT_KEY("d"), 8, 9);
}
END_TEST

START_TEST(a_row_write_adds_no_key_to_a_locked_sub_dict)
{
    tdict *td = dense_sample(), *sub = MADE(tdict_sub, td, TDICT_AT(0));
    tdict *stack = MADE(tdict_lazy_stack, DICTS(sub), 0);
    tdict *src = ramp_dict(TDICT_NO_DIMS, C, TDICT_NO_DIMS, 5);
    OK(tdict_lock(stack));
    FAILS(tdict_update_at_(sub, src, TDICT_AT(0), TDICT_ADD_MISSING), TDICT_E_LOCKED, "locked");
    FAILS(tdict_update_at_(stack, src, TDICT_INDEX(tdict_term_int(0), tdict_term_int(1)),
                           TDICT_ADD_MISSING),
          TDICT_E_LOCKED, "locked");
    FAILS(tdict_add(sub, TDICT_KEY("n", "c"), TDICT_INT8, TDICT_NO_DIMS), TDICT_E_LOCKED, "locked");
    FAILS(tdict_add(MADE(tdict_get_dict, sub, N), C, TDICT_INT8, TDICT_NO_DIMS), TDICT_E_LOCKED,
          "locked");
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(binding_through_sub_dicts_of_one_parent_loses_no_value)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(2)), *flag = MADE(tdict_new, TDICT_NO_DIMS);
    tdict *rows[] = {MADE(tdict_sub, td, TDICT_AT(0)), MADE(tdict_sub, td, TDICT_AT(1))};
    add_ramp(flag, C, TDICT_BOOL, TDICT_NO_DIMS, 1);
    tdict *src =
        MADE(tdict_lazy_stack, DICTS(flag, ramp_dict(TDICT_NO_DIMS, C, TDICT_NO_DIMS, 5)), 0);
    FAILS(tdict_update(MADE(tdict_lazy_stack, rows, 2, 0), src), TDICT_E_DTYPE, "cannot hold 5");
    ck_assert(!tdict_contains(td, C));
}
END_TEST

START_TEST(a_stack_of_sub_dicts_without_rows_can_be_flattened)
{
    tdict *none = MADE(tdict_sub, sample(6), TDICT_ROWS((int64_t[]){0}, 0));
    tdict *stack = MADE(tdict_lazy_stack, DICTS(none, none), 0);
    ASSERT_ENTRY(MADE(tdict_view, stack, TDICT_SHAPE(0)), A, "float32 [0]");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("sub_dict");
    TCase *tests = add_kinds_case(suite, "sub_dict");
    add_variant_test(tests, every_write_reaches_the_parent_through_every_index);
    add_variant_test(tests, a_new_key_becomes_a_full_size_leaf_in_the_parent);
    add_variant_test(tests, an_existing_key_cannot_be_rebound);
    add_variant_test(tests, keys_are_the_parents_in_both_directions);
    add_variant_test(tests, sub_dicts_of_sub_dicts_compose);
    tcase_add_test(tests, a_leaf_has_an_address_only_through_a_basic_index);
    tcase_add_test(tests, the_index_is_copied_and_the_parent_retained);
    tcase_add_test(tests, moving_a_sub_dict_moves_its_parent);
    add_variant_test(tests, a_sub_dict_nests_in_another_dict);
    tcase_add_test(tests, dim_names_are_set_on_the_parent);
    tcase_add_test(tests, a_sub_dict_of_a_stack_reaches_the_nested_dicts_of_its_members);
    tcase_add_test(tests, a_key_is_added_through_a_sub_dict_of_sub_dicts);
    tcase_add_test(tests, a_row_write_adds_its_keys_only_to_the_members_that_it_reaches);
    tcase_add_test(tests, a_row_write_adds_no_key_to_a_locked_sub_dict);
    tcase_add_test(tests, binding_through_sub_dicts_of_one_parent_loses_no_value);
    tcase_add_test(tests, a_stack_of_sub_dicts_without_rows_can_be_flattened);
    return suite;
}
