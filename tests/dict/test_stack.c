/* Lazy stacks: alike, heterogeneous and ragged, inside dicts and inside each other. */
#include "support/kinds.h"

#define C TDICT_KEY("c")

static tdict *pair_from(double first)
{
    return ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, first);
}

/* Members hold 0 1, 10 11 and 20 21. */
static tdict *three_pairs(int dim)
{
    return MADE(tdict_lazy_stack, DICTS(pair_from(0), pair_from(10), pair_from(20)), dim);
}

/* The leaf is [2, 1] in member 0 and [2, 2] in member 1, which alone has a key "c". */
static tdict *unlike_members(double first)
{
    tdict *narrow = ramp_dict(TDICT_SHAPE(2), A, TDICT_SHAPE(1), first);
    tdict *wide = ramp_dict(TDICT_SHAPE(2), A, TDICT_SHAPE(2), first + 2);
    add_ramp(wide, C, TDICT_INT8, TDICT_NO_DIMS, first + 6);
    return MADE(tdict_lazy_stack, DICTS(narrow, wide), 0);
}

static tdict *member(const tdict *stack, int64_t position)
{
    return MADE(tdict_member, stack, position);
}

START_TEST(the_member_count_goes_in_at_the_stack_dim)
{
    tdict *rows = three_pairs(0), *columns = three_pairs(-1);
    ASSERT_BATCH(rows, "[3, 2]");
    ASSERT_VALUES(rows, A, 0, 1, 10, 11, 20, 21);
    ASSERT_BATCH(columns, "[2, 3]");
    ASSERT_VALUES(columns, A, 0, 10, 20, 1, 11, 21);
    ck_assert_int_eq(tdict_stack_dim(columns), 1);
    ck_assert_int_eq(tdict_stack_dim(member(rows, 0)), -1);
    ASSERT_VALUES(member(columns, -1), A, 20, 21);
}
END_TEST

START_TEST(a_stack_needs_members_of_one_rank_and_a_dim_in_range)
{
    tdict *one = pair_from(0);
    REFUSED(TDICT_E_INDEX, "dim 2", tdict_lazy_stack, DICTS(one), 2);
    REFUSED(TDICT_E_INDEX, "dim -3", tdict_lazy_stack, DICTS(one), -3);
    REFUSED(TDICT_E_SHAPE, "[2] and [3, 2]", tdict_lazy_stack, DICTS(one, dense_sample()), 0);
    REFUSED(TDICT_E_ARG, "NULL", tdict_lazy_stack, DICTS(one, NULL), 0);
    REFUSED(TDICT_E_ARG, "no dicts", tdict_lazy_stack, &one, 0, 0);
    REFUSED(TDICT_E_INDEX, "no member 3", tdict_member, three_pairs(0), 3);
    REFUSED(TDICT_E_ARG, "not a lazy stack", tdict_member, one, 0);
}
END_TEST

START_TEST(append_grows_a_stack_that_nothing_depends_on)
{
    tdict *stack = three_pairs(1);
    OK(tdict_append_member(stack, pair_from(30)));
    ASSERT_VALUES(stack, A, 0, 10, 20, 30, 1, 11, 21, 31);
    FAILS(tdict_append_member(stack, dense_sample()), TDICT_E_SHAPE, "rank");
    FAILS(tdict_append_member(stack, ramp_dict(TDICT_SHAPE(3), A, TDICT_NO_DIMS, 0)), TDICT_E_SHAPE,
          "batch size [3]");
    FAILS(tdict_append_member(pair_from(0), pair_from(0)), TDICT_E_ARG, "not a lazy stack");
    MADE(tdict_sub, stack, TDICT_AT(0));
    FAILS(tdict_append_member(stack, pair_from(40)), TDICT_E_STATE, "depends on");
    ASSERT_BATCH(stack, "[2, 4]");
}
END_TEST

START_TEST(a_stacked_leaf_is_read_as_a_promoted_copy)
{
    tdict *stack = three_pairs(0);
    add_ramp(member(stack, 1), A, TDICT_FLOAT64, TDICT_NO_DIMS, 0.5);
    REFUSED(TDICT_E_NO_VIEW, "tdict_get_copy()", tdict_get, stack, A);
    const tdict_array *copy = tdict_tensor_array(TENSOR(tdict_get_copy, stack, A));
    ck_assert_int_eq(copy->dtype, TDICT_FLOAT64);
    ASSERT_ITEMS(copy->data, double, 0, 1, 0.5, 1.5, 20, 21);
    ASSERT_ENTRY(MADE(tdict_contiguous, stack, NULL), A, "float64 [3, 2]");
}
END_TEST

START_TEST(set_gives_each_member_a_view_of_its_slice)
{
    tdict *stack = three_pairs(1), *dense = ramp_dict(TDICT_SHAPE(2, 3), A, TDICT_NO_DIMS, 0);
    OK(tdict_set(stack, C, TENSOR(tdict_get, dense, A)));
    ASSERT_VALUES(member(stack, 1), C, 1, 4);
    ck_assert_ptr_eq(address_of(member(stack, 2), C), (float *)address_of(dense, A) + 2);
}
END_TEST

START_TEST(private_keys_are_reached_through_their_member)
{
    tdict *stack = three_pairs(0);
    add_ramp(member(stack, 0), C, TDICT_INT8, TDICT_NO_DIMS, 7);
    ASSERT_KEYS(stack, "a");
    ck_assert(!tdict_contains(stack, C));
    REFUSED(TDICT_E_KEY, "[1]['c']", tdict_get_copy, stack, C);
    FAILS(tdict_fill_(stack, C, tdict_int(0)), TDICT_E_KEY, "[1]['c']");
    FAILS(tdict_rename_key(stack, C, N, 0), TDICT_E_KEY, "[1]['c']");
    ASSERT_KEYS(MADE(tdict_contiguous, stack, NULL), "a");
    ASSERT_CONTENTS(member(MADE(tdict_clone, stack, NULL), 0), "a: 0 1; c: 7 8");
    OK(tdict_delete(stack, C));
    ASSERT_KEYS(member(stack, 0), "a");
}
END_TEST

START_TEST(ragged_leaves_stay_lazy)
{
    tdict *stack = unlike_members(0);
    ASSERT_ENTRY(stack, A, "float32 [2, 2, -1]");
    REFUSED(TDICT_E_SHAPE, "ragged", tdict_get_copy, stack, A);
    REFUSED(TDICT_E_SHAPE, "['a']", tdict_contiguous, stack, NULL);
    tdict *shared = MADE(tdict_clone, stack, TDICT_IN_SHM(NULL));
    ck_assert(tdict_is_shared(shared) && dicts_equal(shared, stack));
    ASSERT_CONTENTS(
        member(MADE(tdict_index, shared, TDICT_INDEX(tdict_term_all(), tdict_term_int(1))), 1),
        "a: 4 5; c: 7");
}
END_TEST

START_TEST(like_stacks_copy_private_and_ragged_keys_too)
{
    tdict *stack = unlike_members(0);
    OK(tdict_copy_(stack, unlike_members(10)));
    ASSERT_CONTENTS(member(stack, 0), "a: 10 11");
    ASSERT_CONTENTS(member(stack, 1), "a: 12 13 14 15; c: 16 17");
    OK(tdict_zero_(stack));
    ASSERT_CONTENTS(member(stack, 1), "a: 0 0 0 0; c: 0 0");
}
END_TEST

START_TEST(unequal_batch_lengths_show_as_minus_one)
{
    tdict *longer = ramp_dict(TDICT_SHAPE(3), A, TDICT_NO_DIMS, 5);
    tdict *stack = MADE(tdict_lazy_stack, DICTS(pair_from(0), longer), 0);
    ASSERT_BATCH(stack, "[2, -1]");
    ASSERT_BATCH(MADE(tdict_index, stack, TDICT_RANGE(1, 2)), "[1, 3]");
    ASSERT_BATCH(MADE(tdict_transpose, stack, 0, 1), "[-1, 2]");
    ASSERT_BATCH(MADE(tdict_expand, stack, TDICT_SHAPE(4, -1, -1)), "[4, 2, -1]");
    tdict *growing = MADE(tdict_lazy_stack, DICTS(pair_from(0), longer), 0);
    OK(tdict_append_member(growing, ramp_dict(TDICT_SHAPE(4), A, TDICT_NO_DIMS, 0)));
    ASSERT_BATCH(growing, "[3, -1]");
    REFUSED(TDICT_E_INDEX, "differ", tdict_index, stack,
            TDICT_INDEX(tdict_term_all(), tdict_term_int(0)));
    REFUSED(TDICT_E_SHAPE, "differ", tdict_unbind, stack, 1);
    REFUSED(TDICT_E_SHAPE, "", tdict_contiguous, stack, NULL);
    tdict *copy = MADE(tdict_clone, stack, NULL);
    OK(tdict_fill_(copy, A, tdict_int(9)));
    OK(tdict_update_at_(stack, member(copy, 1), TDICT_AT(1), 0));
    ASSERT_VALUES(longer, A, 9, 9, 9);
    OK(tdict_add(stack, C, TDICT_BOOL, TDICT_SHAPE(4)));
    ASSERT_ENTRY(stack, C, "bool [2, -1, 4]");
}
END_TEST

START_TEST(indices_on_the_stack_dim_give_the_members_themselves)
{
    tdict *stack = three_pairs(0), *last = member(stack, 2);
    ck_assert_ptr_eq(MADE(tdict_index, stack, TDICT_AT(2)), last);
    ck_assert_ptr_eq(member(MADE(tdict_index, stack, TDICT_RANGE(1, 3)), 1), last);
    ck_assert_ptr_eq(member(MADE(tdict_index, stack, TDICT_INDEX(LIST(2, 0))), 0), last);
    ck_assert_ptr_eq(member(MADE(tdict_index, stack, TDICT_INDEX(MASK(1, 0, 1))), 1), last);
    REFUSED(TDICT_E_NO_VIEW, "tdict_sub()", tdict_index, stack,
            TDICT_INDEX(tdict_term_all(), LIST(1)));
}
END_TEST

START_TEST(indices_on_other_dims_shift_the_stack_dim)
{
    tdict *stack = three_pairs(1), *row = MADE(tdict_index, stack, TDICT_AT(1));
    ck_assert_int_eq(tdict_stack_dim(row), 0);
    ASSERT_VALUES(row, A, 1, 11, 21);
    ck_assert_int_eq(tdict_stack_dim(MADE(tdict_unsqueeze, stack, 0)), 2);
    ck_assert_int_eq(tdict_kind_of(MADE(tdict_view, stack, TDICT_SHAPE(6))), TDICT_SUB_DICT);
}
END_TEST

START_TEST(writes_at_an_array_or_mask_go_into_the_members)
{
    tdict *stack = three_pairs(0), *last = member(stack, 2);
    OK(tdict_share_memory_(stack, NULL));
    tdict *src = MADE(tdict_lazy_stack, DICTS(pair_from(50), pair_from(60)), 0);
    OK(tdict_update_at_(stack, src, TDICT_INDEX(LIST(2, 0)), 0));
    ASSERT_VALUES(last, A, 50, 51);
    OK(tdict_update_at_(stack, src, TDICT_INDEX(MASK(0, 1, 1)), 0));
    ASSERT_VALUES(stack, A, 60, 61, 50, 51, 60, 61);
    ck_assert_ptr_eq(member(stack, 2), last);
    ck_assert(tdict_is_shared(last));
}
END_TEST

START_TEST(copies_cross_between_stack_dims)
{
    tdict *columns = MADE(tdict_lazy_stack, DICTS(pair_from(0), pair_from(0)), 1);
    OK(tdict_copy_(columns, MADE(tdict_lazy_stack, DICTS(pair_from(1), pair_from(3)), 0)));
    ASSERT_VALUES(member(columns, 0), A, 1, 3);
    FAILS(tdict_copy_(columns, three_pairs(1)), TDICT_E_SHAPE, "[2, 3] into batch size [2, 2]");
    ASSERT_VALUES(columns, A, 1, 2, 3, 4);
}
END_TEST

START_TEST(a_dense_dict_takes_private_keys_into_their_slice)
{
    tdict *stack = three_pairs(0), *dense = dense_sample();
    add_ramp(member(stack, 1), C, TDICT_INT8, TDICT_NO_DIMS, 7);
    FAILS(tdict_copy_(dense, stack), TDICT_E_KEY, "[1]['c']");
    ASSERT_IS_SAMPLE(dense);
    OK(tdict_add(dense, C, TDICT_INT8, TDICT_NO_DIMS));
    OK(tdict_copy_(dense, stack));
    ASSERT_VALUES(dense, A, 0, 1, 10, 11, 20, 21);
    ASSERT_VALUES(dense, C, 0, 0, 7, 8, 0, 0);
}
END_TEST

START_TEST(a_change_that_one_member_refuses_reaches_none)
{
    tdict *stack = three_pairs(0);
    OK(tdict_lock(member(stack, 2)));
    FAILS(tdict_add(stack, C, TDICT_BOOL, TDICT_NO_DIMS), TDICT_E_LOCKED, "[2]['c']");
    FAILS(tdict_delete(stack, A), TDICT_E_LOCKED, "[2]['a']");
    FAILS(tdict_rename_key(stack, A, C, 0), TDICT_E_LOCKED, "[2]['a']");
    ASSERT_CONTENTS(member(stack, 0), "a: 0 1");
}
END_TEST

START_TEST(a_stack_may_hold_one_dict_twice)
{
    tdict *one = pair_from(1), *stack = MADE(tdict_lazy_stack, DICTS(one, one), 0);
    OK(tdict_rename_key(stack, A, C, 0));
    ASSERT_CONTENTS(stack, "c: 1 2 1 2");
    OK(tdict_set_(stack, C, FLOATS(TDICT_SHAPE(2, 2), 5, 6, 7, 8)));
    ASSERT_VALUES(one, C, 7, 8);
    OK(tdict_delete(stack, C));
    ASSERT_KEYS(one, "");
}
END_TEST

START_TEST(a_stack_nests_in_a_dict)
{
    tdict *content = ramp_dict(TDICT_SHAPE(2), C, TDICT_NO_DIMS, 7);
    OK(tdict_set_dict(content, N, three_pairs(1)));
    tdict *td = as_variant(content, _i, NULL);
    ASSERT_ENTRY(td, N, "dict [2, 3]");
    ASSERT_CONTENTS(MADE(tdict_index, td, TDICT_AT(1)), "c: 8; n/a: 1 11 21");
    OK(tdict_update_at_(td, MADE(tdict_index, td, TDICT_AT(1)), TDICT_AT(0), 0));
    ASSERT_CONTENTS(MADE(tdict_contiguous, td, NULL), "c: 8 8; n/a: 1 11 21 1 11 21");
    REFUSED(TDICT_E_NO_VIEW, "tdict_contiguous()", tdict_flatten_keys, td, NULL);
}
END_TEST

START_TEST(flattening_a_stack_nested_along_a_batch_dim_gives_a_stack)
{
    tdict *td = ramp_dict(TDICT_SHAPE(3), C, TDICT_NO_DIMS, 7), *stack = three_pairs(0);
    OK(tdict_set_dict(td, N, stack));
    ck_assert_ptr_eq(MADE(tdict_get_dict, td, N), stack);
    FAILS(tdict_append_member(stack, pair_from(0)), TDICT_E_STATE, "depends on");
    tdict *flat = MADE(tdict_flatten_keys, td, NULL);
    ck_assert_int_eq(tdict_stack_dim(flat), 0);
    OK(tdict_zero_(member(flat, 1)));
    ASSERT_CONTENTS(td, "c: 7 0 9; n/a: 0 1 0 0 20 21");
}
END_TEST

START_TEST(stacks_take_members_of_any_kind)
{
    tdict *other = dense_sample();
    OK(tdict_fill_(other, A, tdict_int(9)));
    tdict *inner = sample(_i), *outer = MADE(tdict_lazy_stack, DICTS(inner, other), 1);
    ASSERT_BATCH(outer, "[3, 2, 2]");
    ASSERT_VALUES(outer, A, 0, 1, 9, 9, 2, 3, 9, 9, 4, 5, 9, 9);
    ASSERT_VALUES(MADE(tdict_sub, outer, TDICT_INDEX(LIST(2, 1), LIST(0, 1))), A, 4, 5, 9, 9);
    OK(tdict_copy_(outer, ramp_dict(TDICT_SHAPE(3, 2, 2), A, TDICT_NO_DIMS, 0)));
    ASSERT_VALUES(inner, A, 0, 1, 4, 5, 8, 9);
    ck_assert(dicts_equal(outer, MADE(tdict_contiguous, outer, NULL)));
    ck_assert_int_eq(tdict_backing_of(outer),
                     backing_of_variant(_i) == TDICT_HEAP ? TDICT_HEAP : TDICT_MIXED);
}
END_TEST

START_TEST(empty_like_keeps_unlike_members_apart_under_the_same_batch_size)
{
    tdict *stack = unlike_members(1),
          *zeros = MADE(tdict_empty_like, stack, TDICT_SHAPE(2, 2), NULL);
    ASSERT_CONTENTS(member(zeros, 1), "a: 0 0 0 0; c: 0 0");
    REFUSED(TDICT_E_SHAPE, "['a']", tdict_empty_like, stack, TDICT_SHAPE(5), NULL);
}
END_TEST

START_TEST(update_keeps_the_private_and_ragged_keys_of_a_like_stack)
{
    tdict *stack = three_pairs(0), *src = unlike_members(1);
    tdict *two = MADE(tdict_index, stack, TDICT_RANGE(0, 2));
    OK(tdict_update(two, src));
    ck_assert(dicts_equal(two, src));
    ck_assert_ptr_eq(address_of(member(stack, 1), C), address_of(member(src, 1), C));
}
END_TEST

START_TEST(a_key_added_to_a_stack_goes_only_where_the_source_has_it)
{
    tdict *stack = unlike_members(0), *src = unlike_members(10);
    OK(tdict_delete(stack, C));
    OK(tdict_update_(stack, src, TDICT_ADD_MISSING));
    ck_assert(dicts_equal(stack, src));
}
END_TEST

START_TEST(ragged_leaves_that_exist_are_no_obstacle_to_adding_others)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(2)), *src = MADE(tdict_new, TDICT_SHAPE(2));
    OK(tdict_set_dict(td, TDICT_KEY("agents"), unlike_members(0)));
    OK(tdict_set_dict(src, TDICT_KEY("agents"), unlike_members(10)));
    OK(tdict_delete(td, TDICT_KEY("agents", "c")));
    OK(tdict_delete(src, TDICT_KEY("agents", "c")));
    add_ramp(src, C, TDICT_INT8, TDICT_NO_DIMS, 5);
    OK(tdict_update_at_(td, src, TDICT_RANGE(0, 2), TDICT_ADD_MISSING));
    ck_assert(dicts_equal(td, src));
}
END_TEST

START_TEST(an_empty_slice_of_a_stack_keeps_the_common_keys)
{
    tdict *stack = three_pairs(0);
    add_ramp(member(stack, 0), C, TDICT_INT8, TDICT_NO_DIMS, 7);
    tdict *none = MADE(tdict_index, stack, TDICT_RANGE(0, 0));
    ASSERT_ENTRY(none, A, "float32 [0, 2]");
}
END_TEST

START_TEST(a_sub_dict_answers_for_the_members_that_it_selects)
{
    tdict *stack = unlike_members(0), *second = MADE(tdict_sub, stack, TDICT_AT(1));
    ck_assert(tdict_contains(second, C));
    ck_assert_str_eq(keys_text(second, 0), "a c");
    FAILS(tdict_add(second, C, TDICT_INT8, TDICT_NO_DIMS), TDICT_E_EXISTS, "['c']");
    FAILS(tdict_add(MADE(tdict_sub, stack, TDICT_RANGE(0, 2)), C, TDICT_INT8, TDICT_NO_DIMS),
          TDICT_E_EXISTS, "['c']");
    ASSERT_VALUES(second, C, 6, 7);
    tdict *ragged = MADE(tdict_lazy_stack,
                         DICTS(pair_from(0), ramp_dict(TDICT_SHAPE(5), A, TDICT_NO_DIMS, 0)), 0);
    ck_assert_str_eq(batch_text(MADE(tdict_sub, ragged, TDICT_AT(1))), "[5]");
    FAILS(tdict_set_dim_names(MADE(tdict_lazy_stack, DICTS(second), 0), (const char *[]){"p", "q"}),
          TDICT_E_STATE, "sub-dict");
}
END_TEST

START_TEST(a_stack_of_many_members_copies_as_each_would_by_itself)
{
    enum { FEW = 20, PREFETCHED = 1030 };
    /* Like members take a short cut, which the last one then spoils in one way after another. */
    enum { ALIKE, OTHER_DTYPE, OTHER_ORDER, STRIDED, EXTRA_KEY, ODDITIES };
    for (int round = 0; round <= 2 * ODDITIES; round++) {
        int dim = round % 2, oddity = round / 2, count = oddity == ODDITIES ? PREFETCHED : FEW;
        tdict *members[PREFETCHED];
        for (int i = 0; i < count; i++) {
            bool odd = i == count - 1;
            members[i] = pair_from(10 * i);
            add_ramp(members[i], N_B, odd && oddity == OTHER_DTYPE ? TDICT_INT16 : TDICT_INT32,
                     TDICT_SHAPE(3), i);
            if (odd && oddity == OTHER_ORDER)
                add_ramp(members[i], A, TDICT_FLOAT32, TDICT_NO_DIMS, 7);
            if (odd && oddity == STRIDED)
                members[i] =
                    MADE(tdict_expand, MADE(tdict_index, members[i], TDICT_AT(1)), TDICT_SHAPE(2));
            if (odd && oddity == EXTRA_KEY)
                add_ramp(members[i], C, TDICT_INT8, TDICT_NO_DIMS, 1);
        }
        tdict *stack = MADE(tdict_lazy_stack, members, count, dim);
        tdict *at_once = MADE(tdict_new, tdict_batch_size(stack));
        put_zeros(at_once, A, TDICT_FLOAT64, TDICT_NO_DIMS);
        put_zeros(at_once, N_B, TDICT_INT32, TDICT_SHAPE(3));
        put_zeros(at_once, C, TDICT_INT8, TDICT_NO_DIMS);
        tdict *one_by_one = MADE(tdict_clone, at_once, NULL);
        OK(tdict_copy_(at_once, stack));
        tdict *by_member = MADE(tdict_transpose, one_by_one, 0, dim);
        for (int i = 0; i < count; i++)
            OK(tdict_update_at_(by_member, members[i], TDICT_AT(i), 0));
        ck_assert_msg(dicts_equal(at_once, one_by_one), "round %d", round);
    }
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("stack");
    TCase *tests = add_kinds_case(suite, "stack");
    tcase_add_test(tests, the_member_count_goes_in_at_the_stack_dim);
    tcase_add_test(tests, a_stack_needs_members_of_one_rank_and_a_dim_in_range);
    tcase_add_test(tests, append_grows_a_stack_that_nothing_depends_on);
    tcase_add_test(tests, a_stacked_leaf_is_read_as_a_promoted_copy);
    tcase_add_test(tests, set_gives_each_member_a_view_of_its_slice);
    tcase_add_test(tests, private_keys_are_reached_through_their_member);
    tcase_add_test(tests, ragged_leaves_stay_lazy);
    tcase_add_test(tests, like_stacks_copy_private_and_ragged_keys_too);
    tcase_add_test(tests, unequal_batch_lengths_show_as_minus_one);
    tcase_add_test(tests, indices_on_the_stack_dim_give_the_members_themselves);
    tcase_add_test(tests, indices_on_other_dims_shift_the_stack_dim);
    tcase_add_test(tests, writes_at_an_array_or_mask_go_into_the_members);
    tcase_add_test(tests, copies_cross_between_stack_dims);
    tcase_add_test(tests, a_dense_dict_takes_private_keys_into_their_slice);
    tcase_add_test(tests, a_change_that_one_member_refuses_reaches_none);
    tcase_add_test(tests, a_stack_may_hold_one_dict_twice);
    add_variant_test(tests, a_stack_nests_in_a_dict);
    tcase_add_test(tests, flattening_a_stack_nested_along_a_batch_dim_gives_a_stack);
    add_variant_test(tests, stacks_take_members_of_any_kind);
    tcase_add_test(tests, empty_like_keeps_unlike_members_apart_under_the_same_batch_size);
    tcase_add_test(tests, update_keeps_the_private_and_ragged_keys_of_a_like_stack);
    tcase_add_test(tests, a_key_added_to_a_stack_goes_only_where_the_source_has_it);
    tcase_add_test(tests, ragged_leaves_that_exist_are_no_obstacle_to_adding_others);
    tcase_add_test(tests, an_empty_slice_of_a_stack_keeps_the_common_keys);
    tcase_add_test(tests, a_sub_dict_answers_for_the_members_that_it_selects);
    tcase_add_test(tests, a_stack_of_many_members_copies_as_each_would_by_itself);
    return suite;
}
