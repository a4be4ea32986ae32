/* A lock freezes the structure at every depth, and leaves the values writable. */
#include "support/kinds.h"

#define C TDICT_KEY("c")

static tdict *locked_sample(int variant, tdict **owner)
{
    tdict *td = as_variant(dense_sample(), variant, owner);
    ck_assert(!tdict_is_locked(td));
    OK(tdict_lock(*owner));
    ck_assert(tdict_is_locked(td));
    return td;
}

START_TEST(a_lock_refuses_every_change_of_structure)
{
    tdict *owner, *td = locked_sample(_i, &owner), *child = MADE(tdict_get_dict, td, N);
    tdict *src = ramp_dict(TDICT_SHAPE(3, 2), C, TDICT_NO_DIMS, 0);
    FAILS(tdict_add(td, C, TDICT_BOOL, TDICT_NO_DIMS), TDICT_E_LOCKED, "tdict_unlock()");
    FAILS(tdict_add(child, C, TDICT_BOOL, TDICT_NO_DIMS), TDICT_E_LOCKED, "locked");
    FAILS(tdict_set(td, TDICT_KEY("n", "c"), TENSOR(tdict_get, src, C)), TDICT_E_LOCKED, "locked");
    FAILS(tdict_set_dict(td, C, src), TDICT_E_LOCKED, "locked");
    FAILS(tdict_set_string(td, C, "x"), TDICT_E_LOCKED, "locked");
    FAILS(tdict_update(td, src), TDICT_E_LOCKED, "locked");
    FAILS(tdict_update_(td, src, TDICT_ADD_MISSING), TDICT_E_LOCKED, "locked");
    FAILS(tdict_delete(td, N_B), TDICT_E_LOCKED, "['n']['b']");
    FAILS(tdict_rename_key(td, A, C, 0), TDICT_E_LOCKED, "['a']");
    ASSERT_IS_SAMPLE(td);

    OK(tdict_unlock(owner));
    OK(tdict_delete(child, TDICT_KEY("b")));
    ASSERT_KEYS(td, "a n");
}
END_TEST

START_TEST(values_stay_writable)
{
    tdict *owner, *td = locked_sample(_i, &owner);
    OK(tdict_zero_(td));
    OK(tdict_set_at_(td, A, FLOATS(TDICT_NO_DIMS, 1), TDICT_AT(1)));
    ASSERT_VALUES(td, A, 0, 0, 1, 1, 0, 0);
    OK(tdict_update_(td, dense_sample(), TDICT_ADD_MISSING));
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(batch_views_inherit_the_lock_and_the_backing)
{
    tdict *owner, *td = locked_sample(_i, &owner);
    tdict *const views[] = {MADE(tdict_index, td, TDICT_AT(0)),
                            MADE(tdict_index, td, TDICT_RANGE(0, 2)),
                            MADE(tdict_view, td, TDICT_SHAPE(6)),
                            MADE(tdict_permute, td, TDICT_SHAPE(1, 0)),
                            MADE(tdict_unsqueeze, td, 0),
                            MADE(tdict_expand, td, TDICT_SHAPE(2, 3, 2)),
                            tdict_list_items(PIECES(tdict_unbind, td, 1))[0],
                            tdict_list_items(PIECES(tdict_split, td, 2, 0))[1]};
    for (size_t i = 0; i < COUNT(views); i++) {
        ck_assert_msg(tdict_is_locked(views[i]), "view %zu is unlocked", i);
        ck_assert(tdict_is_locked(MADE(tdict_get_dict, views[i], N)));
        ck_assert_int_eq(tdict_backing_of(views[i]), backing_of_variant(_i));
    }
}
END_TEST

START_TEST(copies_and_key_views_are_unlocked)
{
    tdict *owner, *td = locked_sample(_i, &owner);
    tdict *const results[] = {
        MADE(tdict_clone, td, NULL),         MADE(tdict_index_copy, td, TDICT_INDEX(LIST(0)), NULL),
        MADE(tdict_shallow_copy, td),        MADE(tdict_select, td, KEYS(N), 0),
        MADE(tdict_exclude, td, KEYS(A)),    MADE(tdict_flatten_keys, td, NULL),
        MADE(tdict_unflatten_keys, td, NULL)};
    for (size_t i = 0; i < COUNT(results); i++) {
        ck_assert_msg(!tdict_is_locked(results[i]), "result %zu is locked", i);
        OK(tdict_add(results[i], TDICT_KEY("n", "c"), TDICT_BOOL, TDICT_NO_DIMS));
    }
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(unlocking_leaves_the_storage_where_it_is)
{
    tdict *owner, *td = locked_sample(_i, &owner);
    OK(tdict_unlock(owner));
    ck_assert(!tdict_is_locked(td));
    ck_assert_int_eq(tdict_backing_of(td), backing_of_variant(_i));
}
END_TEST

START_TEST(a_child_stays_locked_while_any_parent_is)
{
    tdict *first = dense_sample(), *second = dense_sample(), *child = dense_sample();
    tdict *parents[] = {first, second};
    for (size_t i = 0; i < COUNT(parents); i++) {
        OK(tdict_set_dict(parents[i], C, child));
        OK(tdict_lock(parents[i]));
    }
    OK(tdict_lock(first));
    OK(tdict_unlock(first));
    FAILS(tdict_unlock(child), TDICT_E_LOCKED, "part of a locked dict");
    FAILS(tdict_delete(first, TDICT_KEY("c", "a")), TDICT_E_LOCKED, "['c']['a']");
    OK(tdict_unlock(second));
    OK(tdict_delete(child, N_B));
}
END_TEST

START_TEST(a_released_parent_no_longer_holds_its_child)
{
    tdict *parent, *child = dense_sample();
    OK(tdict_new(TDICT_NO_DIMS, &parent));
    OK(tdict_set_dict(parent, C, child));
    OK(tdict_lock(parent));
    tdict_release(parent);
    ck_assert(tdict_is_locked(child));
    OK(tdict_unlock(child));
}
END_TEST

START_TEST(a_view_has_its_own_lock)
{
    tdict *td = dense_sample();
    OK(tdict_lock(td));
    tdict *unlocked = MADE(tdict_index, td, TDICT_AT(0)),
          *locked = MADE(tdict_index, td, TDICT_AT(1));
    OK(tdict_unlock(unlocked));
    OK(tdict_delete(unlocked, N_B));
    ASSERT_IS_SAMPLE(td);
    OK(tdict_unlock(td));
    OK(tdict_delete(td, N_B));
    ck_assert(tdict_is_locked(locked));
    ASSERT_CONTENTS(locked, "a: 2 3; n/b: 14 15 16 17");
}
END_TEST

START_TEST(a_sub_dict_has_no_lock_of_its_own)
{
    tdict *sub = MADE(tdict_sub, dense_sample(), TDICT_AT(0));
    FAILS(tdict_lock(sub), TDICT_E_STATE, "parent's lock");
    FAILS(tdict_unlock(sub), TDICT_E_STATE, "parent's lock");
}
END_TEST

START_TEST(a_stack_is_locked_if_all_its_members_are)
{
    tdict *first = dense_sample(), *second = dense_sample();
    tdict *stack = MADE(tdict_lazy_stack, DICTS(first, second), 0);
    OK(tdict_lock(first));
    ck_assert(!tdict_is_locked(stack));
    OK(tdict_lock(second));
    ck_assert(tdict_is_locked(stack));
    FAILS(tdict_append_member(stack, dense_sample()), TDICT_E_LOCKED, "locked");
    OK(tdict_unlock(stack));
    ck_assert(!tdict_is_locked(first) && !tdict_is_locked(second));
    OK(tdict_lock(stack));
    FAILS(tdict_unlock(first), TDICT_E_LOCKED, "part of a locked dict");
}
END_TEST

START_TEST(a_locked_dict_may_change_its_batch_size_and_names)
{
    tdict *td = dense_sample();
    OK(tdict_lock(td));
    OK(tdict_set_batch_size(td, TDICT_SHAPE(3)));
    OK(tdict_set_dim_names(td, NAMES("env")));
    tdict *child = MADE(tdict_get_dict, MADE(tdict_index, td, TDICT_RANGE(1, 2)), N);
    ck_assert(tdict_is_locked(td) && tdict_is_locked(child));
    ASSERT_NAMES(child, "env -");
    ASSERT_CONTENTS(child, "b: 14 15 16 17");
    FAILS(tdict_set_batch_size(MADE(tdict_get_dict, td, N), TDICT_SHAPE(3)), TDICT_E_LOCKED,
          "locked");

    tdict *member = dense_sample();
    OK(tdict_lock(MADE(tdict_lazy_stack, DICTS(member), 0)));
    tdict *other = MADE(tdict_lazy_stack, DICTS(member), 0);
    OK(tdict_set_dim_names(other, NAMES("worker", NULL, NULL)));
    ASSERT_NAMES(other, "worker - -");
    FAILS(tdict_set_dim_names(other, NAMES("task", "env", NULL)), TDICT_E_LOCKED, "locked");
    ASSERT_NAMES(other, "worker - -");
}
END_TEST

START_TEST(sharing_locks_and_keeps_nested_handles)
{
    tdict *td = dense_sample(), *child = MADE(tdict_get_dict, td, N);
    tdict *earlier = MADE(tdict_index, td, TDICT_INDEX(tdict_term_ellipsis()));
    OK(tdict_share_memory_(td, NULL));
    ck_assert(tdict_is_locked(child) && tdict_is_shared(child));
    FAILS(tdict_memmap_(td, NULL), TDICT_E_STATE, "clone it");
    OK(tdict_zero_(child));
    ASSERT_CONTENTS(td, "a: 0 1 2 3 4 5; n/b: 0 0 0 0 0 0 0 0 0 0 0 0");
    ck_assert(dicts_equal(earlier, td));
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("lock");
    TCase *tests = add_kinds_case(suite, "lock");
    add_variant_test(tests, a_lock_refuses_every_change_of_structure);
    add_variant_test(tests, values_stay_writable);
    add_variant_test(tests, batch_views_inherit_the_lock_and_the_backing);
    add_variant_test(tests, copies_and_key_views_are_unlocked);
    add_variant_test(tests, unlocking_leaves_the_storage_where_it_is);
    tcase_add_test(tests, a_child_stays_locked_while_any_parent_is);
    tcase_add_test(tests, a_released_parent_no_longer_holds_its_child);
    tcase_add_test(tests, a_view_has_its_own_lock);
    tcase_add_test(tests, a_sub_dict_has_no_lock_of_its_own);
    tcase_add_test(tests, a_stack_is_locked_if_all_its_members_are);
    tcase_add_test(tests, a_locked_dict_may_change_its_batch_size_and_names);
    tcase_add_test(tests, sharing_locks_and_keeps_nested_handles);
    return suite;
}
