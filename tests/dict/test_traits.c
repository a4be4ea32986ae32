/* Questions about structure that list no keys, and the entries and attributes that files bring. */
#include "support/gpu.h"
#include "support/kinds.h"

START_TEST(the_traits_of_each_kind_and_backing)
{
    tdict *owner, *td = as_variant(dense_sample(), _i, &owner);
    tdict_kind kind = kind_of_variant(_i);
    ck_assert_int_eq(tdict_has(td, TDICT_HAS_LAZY_STACK), kind == TDICT_LAZY_STACK);
    ck_assert_int_eq(tdict_has(td, TDICT_HAS_SUB_DICT), kind == TDICT_SUB_DICT);
    ck_assert_int_eq(tdict_has(td, TDICT_HAS_DENSE_VALUE), kind != TDICT_LAZY_STACK);
    ck_assert_int_eq(tdict_has(td, TDICT_HAS_PRIVATE_MEMORY), backing_of_variant(_i) == TDICT_HEAP);
    ck_assert(!tdict_has(td, TDICT_HAS_UNBATCHED) && !tdict_has(td, TDICT_HAS_DEVICE));
    ck_assert(!tdict_has(td, 0) && !tdict_has(NULL, TDICT_HAS_DENSE_VALUE));
    ck_assert_ptr_eq(tdict_parent(td), kind == TDICT_SUB_DICT ? owner : NULL);
}
END_TEST

START_TEST(a_move_gives_an_empty_dict_a_device)
{
    use_no_gpu();
    tdict *td = dense_sample();
    ck_assert(!tdict_has(td, TDICT_HAS_UNPLACED_DICT));
    OK(tdict_set_dict(td, TDICT_KEY("empty"), MADE(tdict_new, TDICT_SHAPE(3, 2))));
    ck_assert(tdict_has(td, TDICT_HAS_UNPLACED_DICT));
    OK(tdict_move_(td, TDICT_ON(TDICT_RAM_DEVICE)));
    ck_assert(tdict_has(td, TDICT_HAS_DEVICE) && !tdict_has(td, TDICT_HAS_UNPLACED_DICT));
}
END_TEST

START_TEST(the_count_and_the_last_key_follow_deletions)
{
    tdict *td = sample(_i);
    size_t length = 0;
    if (kind_of_variant(_i) == TDICT_LAZY_STACK) {
        ck_assert(tdict_key_count(td) == -1 && !tdict_last_key(td, &length));
        return;
    }
    ck_assert_int_eq(tdict_key_count(td), 2);
    ck_assert_str_eq(tdict_last_key(td, &length), "n");
    ck_assert_uint_eq(length, 1);
    OK(tdict_delete(td, N));
    ck_assert_str_eq(tdict_last_key(td, NULL), "a");
    OK(tdict_delete(td, A));
    ck_assert(!tdict_key_count(td) && !tdict_last_key(td, NULL));
}
END_TEST

START_TEST(a_member_is_replaced_by_one_of_its_batch_size)
{
    tdict *row = ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, 0);
    tdict *stack = MADE(tdict_lazy_stack, DICTS(row, row), 0);
    FAILS(tdict_replace_member(stack, 1, dense_sample()), TDICT_E_SHAPE, "cannot replace");
    FAILS(tdict_replace_member(stack, 2, row), TDICT_E_INDEX, "no member 2");
    OK(tdict_replace_member(stack, 1, ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, 7)));
    ASSERT_CONTENTS(stack, "a: 0 1 7 8");
}
END_TEST

START_TEST(an_unbatched_tensor_is_whole_in_every_row_and_in_a_file)
{
    tdict *td = dense_sample();
    const tdict_key key = TDICT_KEY("n", "u");
    OK(tdict_set_unbatched(td, key,
                           TENSOR(tdict_get, ramp_dict(TDICT_NO_DIMS, A, TDICT_SHAPE(4), 1), A)));
    OK(tdict_save(td, scratch_path("a.tdict"), NULL));
    tdict *row = MADE(tdict_index, MADE(tdict_open, scratch_path("a.tdict"), NULL), TDICT_AT(1));
    ck_assert(tdict_has(row, TDICT_HAS_UNBATCHED));
    ASSERT_VALUES(row, key, 1, 2, 3, 4, 1, 2, 3, 4);
    const tdict_array *own = tdict_tensor_array(TENSOR(tdict_get_unbatched, row, key));
    ck_assert(own->rank == 1 && own->shape[0] == 4);
    ASSERT_ITEMS(own->data, float, 1, 2, 3, 4);
    ck_assert_ptr_null(TENSOR(tdict_get_unbatched, row, A));
    REFUSED(TDICT_E_KEY, "nothing", tdict_get_unbatched, row, TDICT_KEY("nothing"));
}
END_TEST

START_TEST(metadata_and_a_class_are_saved_and_leave_earlier_views_alone)
{
    tdict *td = sample(_i), *earlier = MADE(tdict_shallow_copy, td);
    OK(tdict_set_metadata(td, "{ \"by\": \"me\" }"));
    OK(tdict_set_class_name(td, "Step"));
    ck_assert(!tdict_metadata(earlier) && !tdict_class_name(earlier));
    FAILS(tdict_set_metadata(td, "{\"n\": 1}"), TDICT_E_ARG, "not a string");
    OK(tdict_save(td, scratch_path("a.tdict"), NULL));
    tdict *opened = MADE(tdict_open, scratch_path("a.tdict"), NULL);
    ck_assert_str_eq(tdict_metadata(opened), "{\"by\":\"me\"}");
    ck_assert_str_eq(tdict_class_name(opened), "Step");
    FAILS(tdict_set_class_name(opened, NULL), TDICT_E_LOCKED, "locked");
    OK(tdict_set_metadata(td, NULL));
    OK(tdict_set_class_name(td, NULL));
    ck_assert(!tdict_metadata(td) && !tdict_class_name(td));
}
END_TEST

START_TEST(a_sub_dict_refuses_an_unbatched_tensor)
{
    tdict *td = dense_sample();
    FAILS(tdict_set_unbatched(MADE(tdict_sub, td, TDICT_AT(0)), TDICT_KEY("u"),
                              TENSOR(tdict_get, td, A)),
          TDICT_E_UNSUPPORTED, "parent");
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(json_may_have_more_dims_than_its_dict)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(2));
    FAILS(tdict_set_json_in_shape(td, A, "[[1],[2],[3]]", TDICT_SHAPE(3, 1)), TDICT_E_SHAPE, "[2]");
    OK(tdict_set_json_in_shape(td, A, "[[1,2],[3,4]]", TDICT_SHAPE(2, 2)));
    ASSERT_ENTRY(td, A, "non-tensor [2, 2]");
    ck_assert_str_eq(TEXT(tdict_get_json, MADE(tdict_index, td, TDICT_AT(1)), A), "[3,4]");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("traits");
    TCase *tests = add_kinds_case(suite, "traits");
    add_variant_test(tests, the_traits_of_each_kind_and_backing);
    tcase_add_test(tests, a_move_gives_an_empty_dict_a_device);
    add_variant_test(tests, the_count_and_the_last_key_follow_deletions);
    tcase_add_test(tests, a_member_is_replaced_by_one_of_its_batch_size);
    tcase_add_test(tests, an_unbatched_tensor_is_whole_in_every_row_and_in_a_file);
    add_variant_test(tests, metadata_and_a_class_are_saved_and_leave_earlier_views_alone);
    tcase_add_test(tests, a_sub_dict_refuses_an_unbatched_tensor);
    tcase_add_test(tests, json_may_have_more_dims_than_its_dict);
    return suite;
}
