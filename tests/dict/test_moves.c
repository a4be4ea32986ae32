/* What was made of a dict before it moved follows it, or refuses to write. */
#include "support/kinds.h"

#include <pthread.h>

#define B TDICT_KEY("b")
#define STALE "could not follow"

enum { SHARED, MAPPED, PINNED, GROWN, WAYS };

static void move(tdict *td, int way)
{
    if (way == GROWN)
        OK(tdict_extend_(td, dense_sample()));
    else if (way == PINNED)
        OK(tdict_pin_memory_(td));
    else
        OK(tdict_move_(td, way == SHARED ? TDICT_IN_SHM(NULL) : TDICT_IN_FILE(NULL)));
}

static tdict *first_rows(const tdict *td)
{
    return MADE(tdict_index, td, TDICT_RANGE(0, 3));
}

START_TEST(views_of_every_kind_follow)
{
    tdict *td = MADE(tdict_clone, dense_sample(), NULL);
    tdict *row = MADE(tdict_index, td, TDICT_AT(0));
    tdict *column = MADE(tdict_select, MADE(tdict_transpose, td, 0, 1), KEYS(A), 0);
    tdict *flat = MADE(tdict_flatten_keys, MADE(tdict_view, td, TDICT_SHAPE(6)), NULL);
    tdict *nested = MADE(tdict_get_dict, MADE(tdict_index, td, TDICT_AT(1)), N);
    tdict *stack = MADE(tdict_lazy_stack, DICTS(MADE(tdict_sub, first_rows(td), TDICT_AT(2))), 0);
    move(td, _i);
    OK(tdict_zero_(row));
    OK(tdict_set_at_(column, A, FLOATS(TDICT_NO_DIMS, 7), TDICT_AT(1)));
    OK(tdict_set_at_(flat, TDICT_KEY("n.b"), INTS(TDICT_NO_DIMS, 8), TDICT_AT(0)));
    OK(tdict_fill_(nested, B, tdict_int(9)));
    OK(tdict_fill_(stack, N, tdict_int(1)));
    ASSERT_CONTENTS(first_rows(td), "a: 0 7 2 7 4 7; n/b: 8 8 0 0 9 9 9 9 1 1 1 1");
    OK(tdict_fill_(td, A, tdict_int(3)));
    ASSERT_VALUES(MADE(tdict_clone, row, NULL), A, 3, 3);
    ck_assert_int_eq(tdict_backing_of(row), tdict_backing_of(td));
}
END_TEST

START_TEST(tensors_and_plans_follow)
{
    tdict *td = dense_sample(), *other = MADE(tdict_new, TDICT_SHAPE(2));
    tdict_tensor *row = TENSOR(tdict_get, MADE(tdict_index, td, TDICT_AT(2)), A);
    const float *before = tdict_tensor_array(row)->data;
    tdict_plan *plan =
        PLAN(tdict_plan_new, first_rows(td), ramp_dict(TDICT_SHAPE(1, 2), A, TDICT_NO_DIMS, 8), 0);
    OK(tdict_plan_run(plan, NULL, NULL, 1));
    move(td, _i);
    OK(tdict_plan_run(plan, (int64_t[]){1}, NULL, 1));
    *(float *)tdict_tensor_array(row)->data = 6;
    OK(tdict_set(other, A, row));
    OK(tdict_set_at_(other, A, FLOATS(TDICT_NO_DIMS, 7), TDICT_AT(1)));
    ASSERT_VALUES(first_rows(td), A, 8, 9, 8, 9, 6, 7);
    ASSERT_ITEMS(before, float, 4, 5);
}
END_TEST

START_TEST(a_view_follows_many_moves_and_outlives_its_dict)
{
    tdict *td, *row;
    OK(tdict_clone(dense_sample(), NULL, &td));
    row = MADE(tdict_index, td, TDICT_AT(1));
    for (int i = 0; i < 20; i++)
        move(td, GROWN);
    move(td, PINNED);
    move(td, SHARED);
    OK(tdict_fill_(td, A, tdict_int(7)));
    tdict_release(td);
    ASSERT_VALUES(row, A, 7, 7);
    ck_assert(tdict_is_shared(row));
}
END_TEST

START_TEST(what_cannot_follow_refuses_to_write)
{
    tdict *td = dense_sample(), *row = MADE(tdict_index, td, TDICT_AT(1));
    tdict_tensor *leaf = TENSOR(tdict_get, td, A);
    tdict_plan *plan = PLAN(tdict_plan_new, first_rows(td), dense_sample(), 0);
    OK(tdict_move_(td, TDICT_ON(TDICT_RAM_DEVICE)));
    FAILS(tdict_zero_(row), TDICT_E_STATE, STALE);
    FAILS(tdict_masked_fill_(row, BOOLS(TDICT_SHAPE(2), 1, 0), tdict_int(1)), TDICT_E_STATE, STALE);
    FAILS(tdict_copy_(row, MADE(tdict_clone, row, NULL)), TDICT_E_STATE, STALE);
    FAILS(tdict_plan_run(plan, NULL, NULL, 1), TDICT_E_STATE, STALE);
    ck_assert_int_eq(tdict_tensor_array(leaf)->flags, TDICT_NO_WRITE);
    ASSERT_VALUES(row, A, 2, 3);
    OK(tdict_zero_(td));
}
END_TEST

START_TEST(a_view_refuses_to_change_a_non_tensor_entry_that_has_moved)
{
    tdict *td = dense_sample();
    OK(tdict_set_json(td, B, "1"));
    tdict *row = MADE(tdict_index, td, TDICT_AT(1)), *same = MADE(tdict_clone, row, NULL);
    move(td, SHARED);
    OK(tdict_copy_(row, same));
    OK(tdict_set_json(same, B, "2"));
    FAILS(tdict_copy_(row, same), TDICT_E_STATE, STALE);
}
END_TEST

START_TEST(a_part_that_moves_leaves_the_whole_alone)
{
    tdict *td = dense_sample(), *part = MADE(tdict_index, td, TDICT_RANGE(0, 2));
    tdict *row = MADE(tdict_select, MADE(tdict_index, td, TDICT_AT(0)), KEYS(A), 0);
    move(MADE(tdict_view, part, TDICT_SHAPE(4)), SHARED);
    move(part, SHARED);
    OK(tdict_fill_(row, A, tdict_int(7)));
    ASSERT_VALUES(td, A, 7, 7, 2, 3, 4, 5);
    ASSERT_VALUES(part, A, 0, 1, 2, 3);
}
END_TEST

static tdict *last_rows(const tdict *td)
{
    return MADE(tdict_index, td, TDICT_RANGE(1, 3));
}

static void move_part(tdict *part, int way)
{
    if (way == GROWN)
        OK(tdict_extend_(part, MADE(tdict_clone, part, NULL)));
    else
        move(part, way);
}

START_TEST(the_views_of_a_part_follow_it_and_no_others_do)
{
    tdict *whole = MADE(tdict_clone, dense_sample(), NULL);
    int way = _i % WAYS;
    if (_i >= WAYS)
        OK(tdict_lock(whole));
    tdict *part = last_rows(whole), *twin = last_rows(whole);
    tdict *row = MADE(tdict_index, part, TDICT_AT(0));
    tdict *flat = MADE(tdict_flatten_keys, MADE(tdict_view, part, TDICT_SHAPE(4)), NULL);
    tdict_tensor *leaf = TENSOR(tdict_get, MADE(tdict_index, part, TDICT_AT(1)), A);
    tdict *sibling = MADE(tdict_index, whole, TDICT_AT(1));
    if (way == GROWN)
        OK(tdict_unlock(part));
    move_part(part, way);
    OK(tdict_zero_(row));
    OK(tdict_set_at_(flat, TDICT_KEY("n.b"), INTS(TDICT_NO_DIMS, 8), TDICT_AT(3)));
    *(float *)tdict_tensor_array(leaf)->data = 7;
    OK(tdict_fill_(sibling, A, tdict_int(6)));
    ASSERT_CONTENTS(MADE(tdict_index, part, TDICT_RANGE(0, 2)),
                    "a: 0 0 7 5; n/b: 0 0 0 0 18 19 8 8");
    ASSERT_CONTENTS(twin, "a: 6 6 4 5; n/b: 14 15 16 17 18 19 20 21");
    ASSERT_VALUES(last_rows(whole), A, 6, 6, 4, 5);
}
END_TEST

START_TEST(a_view_follows_the_nearest_part_that_it_came_from)
{
    tdict *whole = dense_sample(), *outer = last_rows(whole);
    tdict *inner = MADE(tdict_select, MADE(tdict_index, outer, TDICT_AT(1)), KEYS(A), 0);
    tdict *element = MADE(tdict_index, inner, TDICT_AT(0));
    move(_i ? inner : outer, PINNED);
    move(_i ? outer : inner, SHARED);
    move(whole, SHARED);
    OK(tdict_fill_(element, A, tdict_int(7)));
    ASSERT_VALUES(inner, A, 7, 5);
    ASSERT_VALUES(outer, A, 2, 3, 4, 5);
    ASSERT_VALUES(whole, A, 0, 1, 2, 3, 4, 5);
}
END_TEST

START_TEST(a_plan_follows_the_part_that_its_view_came_from)
{
    tdict *whole = dense_sample(), *part = last_rows(whole);
    tdict_plan *plan = PLAN(tdict_plan_new, MADE(tdict_select, part, KEYS(A), 0),
                            ramp_dict(TDICT_SHAPE(1, 2), A, TDICT_NO_DIMS, 8), 0);
    move_part(part, _i);
    OK(tdict_plan_run(plan, (int64_t[]){1}, NULL, 1));
    ASSERT_VALUES(MADE(tdict_index, part, TDICT_AT(1)), A, 8, 9);
    ASSERT_VALUES(whole, A, 0, 1, 2, 3, 4, 5);
}
END_TEST

START_TEST(the_views_of_a_strided_or_expanded_part_refuse_to_write)
{
    tdict *whole = dense_sample();
    tdict *part = _i ? MADE(tdict_expand, whole, TDICT_SHAPE(2, 3, 2))
                     : MADE(tdict_transpose, last_rows(whole), 0, 1);
    tdict *row = MADE(tdict_index, part, TDICT_AT(0));
    move(part, SHARED);
    FAILS(tdict_zero_(row), TDICT_E_STATE, STALE);
    OK(tdict_zero_(whole));
}
END_TEST

START_TEST(only_the_entries_that_came_from_a_part_follow_it)
{
    tdict *whole = dense_sample(), *part = last_rows(whole);
    tdict *mixed = MADE(tdict_shallow_copy, part);
    OK(tdict_set(mixed, B, TENSOR(tdict_get, last_rows(whole), A)));
    tdict *row = MADE(tdict_index, mixed, TDICT_AT(0));
    move(part, PINNED);
    OK(tdict_fill_(row, A, tdict_int(7)));
    OK(tdict_fill_(row, B, tdict_int(8)));
    ASSERT_VALUES(part, A, 7, 7, 4, 5);
    OK(tdict_update(part, last_rows(whole)));
    OK(tdict_fill_(MADE(tdict_index, part, TDICT_AT(1)), A, tdict_int(9)));
    ASSERT_VALUES(whole, A, 0, 1, 8, 8, 9, 9);
}
END_TEST

START_TEST(a_view_sees_a_part_move_one_entry_after_another)
{
    tdict *whole = dense_sample();
    OK(tdict_set_json(whole, B, "1"));
    tdict *part = last_rows(whole), *row = MADE(tdict_index, part, TDICT_AT(0));
    tdict *other = MADE(tdict_clone, row, NULL);
    OK(tdict_set_json(other, B, "2"));
    move(part, PINNED);
    move(part, SHARED);
    FAILS(tdict_copy_(row, other), TDICT_E_STATE, STALE);
}
END_TEST

START_TEST(a_view_follows_a_dict_that_another_has_grown_past)
{
    tdict *td = dense_sample();
    move(td, GROWN);
    move(td, GROWN);
    move(td, GROWN);
    tdict *shorter = MADE(tdict_shallow_copy, td), *row = MADE(tdict_index, shorter, TDICT_AT(0));
    const void *before = address_of(td, A);
    OK(tdict_extend_(td, MADE(tdict_index, dense_sample(), TDICT_RANGE(0, 1))));
    ck_assert_ptr_eq(address_of(td, A), before);
    move(shorter, SHARED);
    OK(tdict_fill_(row, A, tdict_int(7)));
    ASSERT_VALUES(first_rows(shorter), A, 7, 7, 2, 3, 4, 5);
    ASSERT_VALUES(first_rows(td), A, 0, 1, 2, 3, 4, 5);
}
END_TEST

START_TEST(a_dict_and_its_grown_copy_each_keep_their_own_views)
{
    tdict *td = dense_sample(), *copy = MADE(tdict_shallow_copy, td);
    if (_i)
        OK(tdict_lock(td));
    tdict *row = MADE(tdict_index, td, TDICT_AT(0));
    tdict *of_copy = MADE(tdict_index, copy, TDICT_AT(1));
    move(copy, GROWN);
    move(td, PINNED);
    tdict *later = MADE(tdict_index, td, TDICT_AT(2));
    move(td, SHARED);
    OK(tdict_zero_(row));
    OK(tdict_zero_(later));
    OK(tdict_zero_(of_copy));
    ASSERT_CONTENTS(td, "a: 0 0 2 3 0 0; n/b: 0 0 0 0 14 15 16 17 0 0 0 0");
    ASSERT_CONTENTS(first_rows(copy), "a: 0 1 0 0 4 5; n/b: 10 11 12 13 0 0 0 0 18 19 20 21");
}
END_TEST

START_TEST(the_whole_does_not_keep_the_memory_of_its_parts)
{
    tdict *whole = dense_sample();
    tdict_memory_info before = {.struct_size = sizeof before}, after = before;
    OK(tdict_memory_info_of(TDICT_CPU_DEVICE, &before));
    for (int i = 0; i < 3; i++) {
        tdict *part, *row;
        OK(tdict_index(whole, TDICT_RANGE(0, 2), &part));
        OK(tdict_index(part, TDICT_AT(0), &row));
        move(part, PINNED);
        tdict_release(part);
        OK(tdict_memory_info_of(TDICT_CPU_DEVICE, &after));
        ck_assert_int_gt(after.requested, before.requested);
        tdict_release(row);
    }
    OK(tdict_memory_info_of(TDICT_CPU_DEVICE, &after));
    ck_assert_int_eq(after.requested, before.requested);
}
END_TEST

START_TEST(tied_leaves_stay_tied_but_in_a_file)
{
    tdict *td = dense_sample();
    OK(tdict_set(td, TDICT_KEY("n", "a"), TENSOR(tdict_get, td, A)));
    FAILS(tdict_share_memory_(td, "tdict-test-tied"), TDICT_E_STATE, "same leaf");
    tdict *row = MADE(tdict_index, td, TDICT_AT(1));
    move(td, _i);
    OK(tdict_fill_(td, A, tdict_int(7)));
    if (_i == MAPPED) {
        ASSERT_VALUES(td, TDICT_KEY("n", "a"), 0, 1, 2, 3, 4, 5);
        FAILS(tdict_fill_(row, A, tdict_int(1)), TDICT_E_STATE, STALE);
    } else {
        ASSERT_VALUES(td, TDICT_KEY("n", "a"), 7, 7, 7, 7, 7, 7);
        ASSERT_VALUES(row, TDICT_KEY("n", "a"), 7, 7);
    }
}
END_TEST

START_TEST(a_dict_follows_a_tensor_that_is_pinned)
{
    tdict *td = dense_sample();
    tdict_tensor *leaf = TENSOR(tdict_get, td, A);
    OK(tdict_tensor_pin_memory_(leaf));
    ck_assert_ptr_eq(address_of(td, A), tdict_tensor_array(leaf)->data);
    OK(tdict_tensor_move_(leaf, TDICT_RAM_DEVICE));
    FAILS(tdict_fill_(td, A, tdict_int(1)), TDICT_E_STATE, STALE);
}
END_TEST

START_TEST(the_neighbours_of_a_leaf_do_not_keep_what_it_grew_out_of)
{
    tdict *model = ramp_dict(TDICT_NO_DIMS, A, TDICT_SHAPE(1), 0);
    add_ramp(model, B, TDICT_FLOAT32, TDICT_SHAPE(1), 0);
    tdict *tree = MADE(tdict_clone, model, TDICT_ON(TDICT_RAM_DEVICE));
    tdict_memory_info before = {.struct_size = sizeof before}, after = before;
    OK(tdict_memory_info_of(TDICT_RAM_DEVICE, &before));
    for (int i = 0; i < 1000; i++)
        OK(tdict_extend_leaf_(tree, A, FLOATS(TDICT_SHAPE(1), 1)));
    OK(tdict_memory_info_of(TDICT_RAM_DEVICE, &after));
    ck_assert_int_le(after.requested - before.requested, 6006);
}
END_TEST

static void *find_address(void *tensor)
{
    return tdict_tensor_array(tensor)->data;
}

START_TEST(threads_may_ask_at_once_where_a_tensor_went)
{
    tdict *td = dense_sample();
    tdict_tensor *leaf = TENSOR(tdict_get, td, A);
    move(td, SHARED);
    pthread_t threads[4];
    for (int i = 0; i < COUNT(threads); i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, find_address, leaf), 0);
    for (int i = 0; i < COUNT(threads); i++) {
        void *found;
        ck_assert_int_eq(pthread_join(threads[i], &found), 0);
        ck_assert_ptr_eq(found, address_of(td, A));
    }
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("moves");
    TCase *tests = add_kinds_case(suite, "moves");
    tcase_add_loop_test(tests, views_of_every_kind_follow, 0, WAYS);
    tcase_add_loop_test(tests, tensors_and_plans_follow, 0, WAYS);
    tcase_add_test(tests, a_view_follows_many_moves_and_outlives_its_dict);
    tcase_add_test(tests, what_cannot_follow_refuses_to_write);
    tcase_add_test(tests, a_view_refuses_to_change_a_non_tensor_entry_that_has_moved);
    tcase_add_test(tests, a_part_that_moves_leaves_the_whole_alone);
    tcase_add_loop_test(tests, the_views_of_a_part_follow_it_and_no_others_do, 0, 2 * WAYS);
    tcase_add_loop_test(tests, a_view_follows_the_nearest_part_that_it_came_from, 0, 2);
    tcase_add_loop_test(tests, a_plan_follows_the_part_that_its_view_came_from, 0, WAYS);
    tcase_add_loop_test(tests, the_views_of_a_strided_or_expanded_part_refuse_to_write, 0, 2);
    tcase_add_test(tests, only_the_entries_that_came_from_a_part_follow_it);
    tcase_add_test(tests, a_view_sees_a_part_move_one_entry_after_another);
    tcase_add_test(tests, a_view_follows_a_dict_that_another_has_grown_past);
    tcase_add_loop_test(tests, a_dict_and_its_grown_copy_each_keep_their_own_views, 0, 2);
    tcase_add_test(tests, the_whole_does_not_keep_the_memory_of_its_parts);
    tcase_add_loop_test(tests, tied_leaves_stay_tied_but_in_a_file, 0, GROWN);
    tcase_add_test(tests, a_dict_follows_a_tensor_that_is_pinned);
    tcase_add_test(tests, the_neighbours_of_a_leaf_do_not_keep_what_it_grew_out_of);
    tcase_add_test(tests, threads_may_ask_at_once_where_a_tensor_went);
    return suite;
}
