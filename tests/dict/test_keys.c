/* Adding, reading, removing and rearranging entries. */
#include "support/kinds.h"

#define C TDICT_KEY("c")

START_TEST(each_variant_is_of_its_kind_and_backing)
{
    tdict *td = sample(_i);
    ck_assert_int_eq(tdict_kind_of(td), kind_of_variant(_i));
    ck_assert_int_eq(tdict_backing_of(td), backing_of_variant(_i));
    ASSERT_BATCH(td, "[3, 2]");
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(add_makes_zeros_and_the_dicts_on_the_path)
{
    tdict *td = sample(_i);
    OK(tdict_add(td, TDICT_KEY("p", "q", "r"), TDICT_UINT8, TDICT_SHAPE(1)));
    ASSERT_KEYS(td, "a n/b n p/q/r p/q p");
    ASSERT_ENTRY(td, TDICT_KEY("p", "q"), "dict [3, 2]");
    ASSERT_ENTRY(td, TDICT_KEY("p", "q", "r"), "uint8 [3, 2, 1]");
    ASSERT_VALUES(td, TDICT_KEY("p", "q", "r"), 0, 0, 0, 0, 0, 0);
}
END_TEST

START_TEST(set_rebinds_without_copying_and_keeps_the_position)
{
    tdict *td = dense_sample();
    tdict_tensor *old = TENSOR(tdict_get, td, A);
    tdict_tensor *fresh = TENSOR(tdict_tensor_new, TDICT_INT8, TDICT_SHAPE(3, 2, 4), NULL);
    OK(tdict_set(td, A, fresh));
    ASSERT_KEYS(td, "a n/b n");
    ASSERT_ENTRY(td, A, "int8 [3, 2, 4]");
    ck_assert_ptr_eq(address_of(td, A), tdict_tensor_array(fresh)->data);
    ck_assert_float_eq(((float *)tdict_tensor_array(old)->data)[5], 5);
}
END_TEST

START_TEST(a_refused_set_leaves_no_empty_dicts_behind)
{
    tdict *td = sample(_i);
    const tdict_shape misfits[] = {TDICT_SHAPE(3, 1), TDICT_SHAPE(1, 2), TDICT_SHAPE(3),
                                   TDICT_NO_DIMS};
    for (size_t i = 0; i < COUNT(misfits); i++) {
        tdict_tensor *value = TENSOR(tdict_tensor_new, TDICT_BOOL, misfits[i], NULL);
        FAILS(tdict_set(td, TDICT_KEY("p", "q", "r"), value), TDICT_E_SHAPE, "batch size [3, 2]");
    }
    ASSERT_KEYS(td, "a n/b n");
}
END_TEST

START_TEST(missing_keys_and_paths_through_leaves_are_refused)
{
    tdict *td = sample(_i);
    REFUSED(TDICT_E_KEY, "['n']['c']", tdict_get_copy, td, TDICT_KEY("n", "c"));
    REFUSED(TDICT_E_KEY, "no such key", tdict_get, td, C);
    REFUSED(TDICT_E_KEY, "a leaf", tdict_get_copy, td, TDICT_KEY("a", "x"));
    REFUSED(TDICT_E_KEY, "a leaf", tdict_get_copy, td, N);
    REFUSED(TDICT_E_KEY, "a leaf", tdict_get_dict, td, A);
    FAILS(tdict_add(td, TDICT_KEY("a", "x"), TDICT_BOOL, TDICT_NO_DIMS), TDICT_E_KEY, "a leaf");
    FAILS(tdict_delete(td, C), TDICT_E_KEY, "['c']");
    FAILS(tdict_delete(td, TDICT_KEY("a", "x")), TDICT_E_KEY, "['a']['x']");
    ck_assert(tdict_contains(td, N) && tdict_contains(td, N_B));
    ck_assert(!tdict_contains(td, C) && !tdict_contains(td, TDICT_KEY("a", "x")));
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(get_copy_and_read_give_row_major_copies)
{
    tdict *td = sample(_i);
    const tdict_array *copy = tdict_tensor_array(TENSOR(tdict_get_copy, td, A));
    ASSERT_ITEMS(copy->data, float, 0, 1, 2, 3, 4, 5);
    *(float *)copy->data = 99;

    int8_t bytes[6];
    OK(tdict_read(td, A, TDICT_ARRAY(bytes, TDICT_INT8, TDICT_SHAPE(3, 2))));
    ASSERT_ITEMS(bytes, int8_t, 0, 1, 2, 3, 4, 5);
    FAILS(tdict_read(td, A, TDICT_ARRAY(bytes, TDICT_INT8, TDICT_SHAPE(6))), TDICT_E_SHAPE,
          "[3, 2] into shape [6]");
}
END_TEST

START_TEST(rank_0_and_zero_length_leaves_are_ordinary)
{
    tdict *scalar = ramp_dict(TDICT_NO_DIMS, A, TDICT_NO_DIMS, 7);
    OK(tdict_add(scalar, C, TDICT_INT32, TDICT_SHAPE(2, 0)));
    tdict *copy = MADE(tdict_clone, scalar, NULL);
    ASSERT_BATCH(copy, "[]");
    ASSERT_ENTRY(copy, A, "float32 []");
    ASSERT_ENTRY(copy, C, "int32 [2, 0]");
    ASSERT_CONTENTS(copy, "a: 7; c: ");

    tdict *no_rows = ramp_dict(TDICT_SHAPE(0), A, TDICT_SHAPE(4), 0);
    OK(tdict_fill_(no_rows, A, tdict_int(1)));
    ASSERT_ENTRY(MADE(tdict_clone, no_rows, NULL), A, "float32 [0, 4]");
    ck_assert_uint_eq(tdict_list_size(PIECES(tdict_unbind, no_rows, 0)), 0);
}
END_TEST

START_TEST(a_nested_dict_keeps_its_identity)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(2)), *child = MADE(tdict_new, TDICT_SHAPE(2, 1));
    OK(tdict_set_dict(td, N, child));
    ck_assert_ptr_eq(MADE(tdict_get_dict, td, N), child);
    add_ramp(child, A, TDICT_INT8, TDICT_NO_DIMS, 4);
    ASSERT_ENTRY(td, N, "dict [2, 1]");
    ASSERT_CONTENTS(td, "n/a: 4 5");
    OK(tdict_rename_key(td, N, C, 0));
    ck_assert_ptr_eq(MADE(tdict_get_dict, td, C), child);
    FAILS(tdict_set_dict(td, N, MADE(tdict_new, TDICT_SHAPE(3))), TDICT_E_SHAPE, "[3]");
}
END_TEST

START_TEST(changes_to_a_nested_dict_show_in_its_parent)
{
    tdict *td = sample(_i), *child = MADE(tdict_get_dict, td, N);
    add_ramp(child, C, TDICT_INT8, TDICT_NO_DIMS, 1);
    OK(tdict_delete(child, TDICT_KEY("b")));
    ASSERT_CONTENTS(td, "a: 0 1 2 3 4 5; n/c: 1 2 3 4 5 6");
}
END_TEST

START_TEST(a_child_with_a_shorter_batch_size_goes_in_as_a_shallow_copy)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(3, 2));
    tdict *child = ramp_dict(TDICT_SHAPE(3), A, TDICT_SHAPE(2), 0);
    OK(tdict_set_dict(td, N, child));
    ASSERT_ENTRY(td, N, "dict [3, 2]");
    ASSERT_BATCH(child, "[3]");
    ck_assert_ptr_eq(address_of(td, TDICT_KEY("n", "a")), address_of(child, A));
    FAILS(tdict_set_dict(td, C, ramp_dict(TDICT_SHAPE(3), A, TDICT_SHAPE(5), 0)), TDICT_E_SHAPE,
          "[3, 5]");
}
END_TEST

START_TEST(update_merges_nested_dicts)
{
    tdict *td = sample(_i);
    OK(tdict_update(td, ramp_dict(TDICT_SHAPE(3, 2), TDICT_KEY("n", "c"), TDICT_NO_DIMS, 30)));
    ASSERT_KEYS(td, "a n/b n/c n");
    ASSERT_VALUES(td, TDICT_KEY("n", "c"), 30, 31, 32, 33, 34, 35);
    FAILS(tdict_update(td, MADE(tdict_new, TDICT_SHAPE(4))), TDICT_E_SHAPE, "conflicts");
}
END_TEST

START_TEST(update_takes_a_source_of_any_kind)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(3, 2));
    OK(tdict_update(td, sample(_i)));
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(update_rebinds_and_lets_leaves_and_dicts_replace_each_other)
{
    tdict *td = dense_sample(), *src = ramp_dict(TDICT_SHAPE(3, 2), N, TDICT_NO_DIMS, 1);
    OK(tdict_add(src, TDICT_KEY("a", "x"), TDICT_BOOL, TDICT_NO_DIMS));
    OK(tdict_update(td, src));
    ASSERT_KEYS(td, "a/x a n");
    ck_assert_ptr_eq(address_of(td, N), address_of(src, N));
}
END_TEST

START_TEST(a_refused_update_binds_nothing)
{
    tdict *td = dense_sample(), *src = ramp_dict(TDICT_SHAPE(3), A, TDICT_SHAPE(2), 50);
    add_ramp(src, TDICT_KEY("new"), TDICT_INT8, TDICT_SHAPE(2), 0);
    add_ramp(src, TDICT_KEY("misfit"), TDICT_INT8, TDICT_SHAPE(7), 0);
    FAILS(tdict_update(td, src), TDICT_E_SHAPE, "misfit");
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(deleting_the_last_entry_leaves_the_empty_dict)
{
    tdict *td = sample(_i);
    OK(tdict_delete(td, N_B));
    ASSERT_KEYS(td, "a n");
    OK(tdict_delete(td, A));
    OK(tdict_add(td, A, TDICT_BOOL, TDICT_NO_DIMS));
    ASSERT_KEYS(td, "n a");
}
END_TEST

START_TEST(rename_moves_to_the_end_and_across_levels)
{
    tdict *td = sample(_i);
    OK(tdict_rename_key(td, A, C, 0));
    ASSERT_KEYS(td, "n/b n c");
    OK(tdict_rename_key(td, N_B, TDICT_KEY("p", "q"), TDICT_NO_REPLACE));
    ASSERT_KEYS(td, "n c p/q p");
    ASSERT_ENTRY(td, TDICT_KEY("p", "q"), "int64 [3, 2, 2]");
    FAILS(tdict_rename_key(td, C, TDICT_KEY("p"), TDICT_NO_REPLACE), TDICT_E_EXISTS, "['p']");
    FAILS(tdict_rename_key(td, A, C, 0), TDICT_E_KEY, "['a']");
    OK(tdict_rename_key(td, C, TDICT_KEY("p"), 0));
    ASSERT_CONTENTS(td, "p: 0 1 2 3 4 5");
}
END_TEST

START_TEST(renaming_into_or_onto_itself_loses_nothing)
{
    tdict *td = sample(_i);
    OK(tdict_rename_key(td, N, TDICT_KEY("n", "x"), 0));
    ASSERT_KEYS(td, "a n/x/b n/x n");
    OK(tdict_rename_key(td, TDICT_KEY("n", "x"), N, 0));
    OK(tdict_rename_key(td, N, N, 0));
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(a_refused_rename_keeps_the_entry_in_its_place)
{
    tdict *td = sample(_i);
    FAILS(tdict_rename_key(td, A, TDICT_KEY("n", "b", "x"), 0), TDICT_E_KEY, "a leaf");
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(select_follows_the_order_of_its_arguments)
{
    tdict *td = sample(_i);
    ASSERT_KEYS(MADE(tdict_select, td, KEYS(N_B, A), 0), "n/b n a");
    ASSERT_KEYS(MADE(tdict_select, td, NULL, 0, 0), "");
    REFUSED(TDICT_E_KEY, "['c']", tdict_select, td, KEYS(A, C), 0);
    tdict *chosen = MADE(tdict_select, td, KEYS(C, TDICT_KEY("n", "c"), A), TDICT_SKIP_MISSING);
    ASSERT_KEYS(chosen, "a");
    OK(tdict_zero_(chosen));
    ASSERT_CONTENTS(td, "a: 0 0 0 0 0 0; n/b: 10 11 12 13 14 15 16 17 18 19 20 21");
}
END_TEST

START_TEST(exclude_ignores_missing_keys_and_keeps_emptied_dicts)
{
    tdict *td = sample(_i), *rest = MADE(tdict_exclude, td, KEYS(N_B, C));
    ASSERT_KEYS(rest, "a n");
    OK(tdict_fill_(rest, TDICT_ROOT, tdict_int(1)));
    ASSERT_CONTENTS(td, "a: 1 1 1 1 1 1; n/b: 10 11 12 13 14 15 16 17 18 19 20 21");
}
END_TEST

START_TEST(a_shallow_copy_shares_values_and_not_keys)
{
    tdict *td = sample(_i), *copy = MADE(tdict_shallow_copy, td);
    OK(tdict_delete(copy, N_B));
    OK(tdict_fill_(copy, A, tdict_int(1)));
    ASSERT_CONTENTS(td, "a: 1 1 1 1 1 1; n/b: 10 11 12 13 14 15 16 17 18 19 20 21");
}
END_TEST

START_TEST(flattening_and_unflattening_share_the_leaves)
{
    tdict *td = sample(_i), *flat = MADE(tdict_flatten_keys, td, NULL);
    ck_assert_str_eq(keys_text(flat, 0), "a n.b");
    ASSERT_KEYS(MADE(tdict_flatten_keys, td, "::"), "a n::b");
    ASSERT_KEYS(MADE(tdict_unflatten_keys, flat, "::"), "a n.b");
    tdict *nested = MADE(tdict_unflatten_keys, flat, NULL);
    ASSERT_IS_SAMPLE(nested);
    OK(tdict_zero_(nested));
    ASSERT_CONTENTS(td, "a: 0 0 0 0 0 0; n/b: 0 0 0 0 0 0 0 0 0 0 0 0");
}
END_TEST

START_TEST(keys_that_would_collide_are_refused)
{
    tdict *td = sample(_i);
    OK(tdict_add(td, TDICT_KEY("n.b"), TDICT_BOOL, TDICT_NO_DIMS));
    REFUSED(TDICT_E_EXISTS, "n.b", tdict_flatten_keys, td, NULL);
    REFUSED(TDICT_E_EXISTS, "['n']['b']", tdict_unflatten_keys, td, NULL);
    REFUSED(TDICT_E_ARG, "separator", tdict_flatten_keys, td, "");
}
END_TEST

START_TEST(a_flat_round_trip_loses_empty_dicts_and_extra_batch_dims)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(3));
    OK(tdict_set_dict(td, N, ramp_dict(TDICT_SHAPE(3, 2), A, TDICT_NO_DIMS, 0)));
    OK(tdict_set_dict(td, C, MADE(tdict_new, TDICT_SHAPE(3))));
    tdict *again = MADE(tdict_unflatten_keys, MADE(tdict_flatten_keys, td, NULL), NULL);
    ASSERT_KEYS(again, "n/a n");
    ASSERT_ENTRY(again, N, "dict [3]");
}
END_TEST

START_TEST(key_listings_obey_their_flags)
{
    tdict *td = sample(_i);
    OK(tdict_set_string(td, TDICT_KEY("s"), "text"));
    ck_assert_str_eq(keys_text(td, 0), "a n s");
    ck_assert_str_eq(keys_text(td, TDICT_LEAVES_ONLY), "a");
    ck_assert_str_eq(keys_text(td, TDICT_INCLUDE_NESTED), "a n/b n s");
    ck_assert_str_eq(keys_text(td, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY), "a n/b");
}
END_TEST

START_TEST(a_key_list_outlives_its_dict)
{
    tdict *td;
    tdict_key_list *keys;
    OK(tdict_new(TDICT_NO_DIMS, &td));
    OK(tdict_add(td, TDICT_KEY("next", "obs"), TDICT_BOOL, TDICT_NO_DIMS));
    OK(tdict_keys(td, TDICT_INCLUDE_NESTED, &keys));
    tdict_release(td);
    ck_assert_uint_eq(tdict_key_list_size(keys), 2);
    ck_assert_str_eq(tdict_key_list_at(keys, 0).parts[1], "obs");
    ck_assert_uint_eq(tdict_key_list_at(keys, 1).lengths[0], 4);
    ck_assert_uint_eq(tdict_key_list_at(keys, 2).count, 0);
    tdict_key_list_release(keys);
}
END_TEST

START_TEST(a_view_and_its_source_have_their_own_keys)
{
    tdict *td = dense_sample(), *row = MADE(tdict_index, td, TDICT_AT(1));
    OK(tdict_delete(td, N_B));
    add_ramp(td, A, TDICT_INT8, TDICT_NO_DIMS, 50);
    add_ramp(row, TDICT_KEY("n", "c"), TDICT_INT8, TDICT_NO_DIMS, 7);
    ASSERT_CONTENTS(td, "a: 50 51 52 53 54 55");
    ASSERT_CONTENTS(row, "a: 2 3; n/b: 14 15 16 17; n/c: 7 8");
}
END_TEST

START_TEST(any_utf8_string_is_a_key)
{
    const tdict_key keys[] = {TDICT_KEY(""),       TDICT_KEY("p", "", ""),
                              TDICT_KEY("p.q"),    TDICT_KEY("p/q"),
                              TDICT_KEY(".."),     TDICT_KEY("shape"),
                              TDICT_KEY("\n\"\\"), TDICT_KEY("\xc3\xa9\xf0\x9f\x98\x80"),
                              TDICT_KEY("x"),      {1, NAMES("x\0y"), TDICT_LIST_(size_t, 3)}};
    tdict *content = MADE(tdict_new, TDICT_SHAPE(1));
    for (size_t i = 0; i < COUNT(keys); i++)
        add_ramp(content, keys[i], TDICT_INT8, TDICT_NO_DIMS, (double)i);
    tdict *td = as_variant(content, _i, NULL);
    for (size_t i = 0; i < COUNT(keys); i++)
        ASSERT_VALUES(td, keys[i], (double)i);
    FAILS(tdict_add(td, TDICT_KEY("\xff"), TDICT_BOOL, TDICT_NO_DIMS), TDICT_E_ARG, "UTF-8");
}
END_TEST

START_TEST(order_survives_many_deletions)
{
    enum { LETTERS = 26 };
    tdict *td = MADE(tdict_new, TDICT_NO_DIMS);
    for (int i = 0; i < LETTERS; i++)
        add_ramp(td, TDICT_KEY((char[]){(char)('z' - i), 0}), TDICT_INT8, TDICT_NO_DIMS, i);
    for (int i = 0; i < LETTERS; i++)
        if (i % 8)
            OK(tdict_delete(td, TDICT_KEY((char[]){(char)('z' - i), 0})));
    add_ramp(td, TDICT_KEY("y"), TDICT_INT8, TDICT_NO_DIMS, 99);
    ASSERT_CONTENTS(td, "z: 0; r: 8; j: 16; b: 24; y: 99");
}
END_TEST

START_TEST(update_takes_the_dict_itself_or_a_part_of_it)
{
    tdict *td = dense_sample();
    OK(tdict_update(td, td));
    ASSERT_IS_SAMPLE(td);
    OK(tdict_add(td, TDICT_KEY("n", "n", "c"), TDICT_BOOL, TDICT_NO_DIMS));
    OK(tdict_update(td, MADE(tdict_get_dict, td, N)));
    ASSERT_KEYS(td, "a n/b n/n/c n/n n/c n b");
}
END_TEST

START_TEST(adding_refuses_a_key_that_exists)
{
    tdict *td = dense_sample();
    FAILS(tdict_add(td, TDICT_KEY("n"), TDICT_INT8, TDICT_NO_DIMS), TDICT_E_EXISTS, "['n']");
    ck_assert(dicts_equal(td, dense_sample()));
    OK(tdict_add(MADE(tdict_lazy_stack, DICTS(td, td), 0), TDICT_KEY("new"), TDICT_INT8,
                 TDICT_NO_DIMS));
    ASSERT_ENTRY(td, TDICT_KEY("new"), "int8 [3, 2]");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("keys");
    TCase *tests = add_kinds_case(suite, "keys");
    add_variant_test(tests, each_variant_is_of_its_kind_and_backing);
    add_variant_test(tests, add_makes_zeros_and_the_dicts_on_the_path);
    tcase_add_test(tests, set_rebinds_without_copying_and_keeps_the_position);
    add_variant_test(tests, a_refused_set_leaves_no_empty_dicts_behind);
    add_variant_test(tests, missing_keys_and_paths_through_leaves_are_refused);
    add_variant_test(tests, get_copy_and_read_give_row_major_copies);
    tcase_add_test(tests, rank_0_and_zero_length_leaves_are_ordinary);
    tcase_add_test(tests, a_nested_dict_keeps_its_identity);
    add_variant_test(tests, changes_to_a_nested_dict_show_in_its_parent);
    tcase_add_test(tests, a_child_with_a_shorter_batch_size_goes_in_as_a_shallow_copy);
    add_variant_test(tests, update_merges_nested_dicts);
    add_variant_test(tests, update_takes_a_source_of_any_kind);
    tcase_add_test(tests, update_rebinds_and_lets_leaves_and_dicts_replace_each_other);
    tcase_add_test(tests, a_refused_update_binds_nothing);
    add_variant_test(tests, deleting_the_last_entry_leaves_the_empty_dict);
    add_variant_test(tests, rename_moves_to_the_end_and_across_levels);
    add_variant_test(tests, renaming_into_or_onto_itself_loses_nothing);
    add_variant_test(tests, a_refused_rename_keeps_the_entry_in_its_place);
    add_variant_test(tests, select_follows_the_order_of_its_arguments);
    add_variant_test(tests, exclude_ignores_missing_keys_and_keeps_emptied_dicts);
    add_variant_test(tests, a_shallow_copy_shares_values_and_not_keys);
    add_variant_test(tests, flattening_and_unflattening_share_the_leaves);
    add_variant_test(tests, keys_that_would_collide_are_refused);
    tcase_add_test(tests, a_flat_round_trip_loses_empty_dicts_and_extra_batch_dims);
    add_variant_test(tests, key_listings_obey_their_flags);
    tcase_add_test(tests, a_key_list_outlives_its_dict);
    tcase_add_test(tests, a_view_and_its_source_have_their_own_keys);
    add_variant_test(tests, any_utf8_string_is_a_key);
    tcase_add_test(tests, order_survives_many_deletions);
    tcase_add_test(tests, update_takes_the_dict_itself_or_a_part_of_it);
    tcase_add_test(tests, adding_refuses_a_key_that_exists);
    return suite;
}
