/* TDICT_BIND_MISSING: one call binds the keys that are new and writes the others, or does
 * neither. */
#include "support/gpu.h"
#include "support/kinds.h"

#define C TDICT_KEY("c")
#define N_D TDICT_KEY("n", "d")

/* Other values for A, and two keys that the sample lacks. */
static tdict *wider_source(void)
{
    tdict *src = ramp_dict(TDICT_SHAPE(3, 2), A, TDICT_NO_DIMS, 100);
    add_ramp(src, C, TDICT_INT32, TDICT_NO_DIMS, 30);
    add_ramp(src, N_D, TDICT_INT32, TDICT_NO_DIMS, 40);
    return src;
}

START_TEST(old_keys_are_written_and_new_ones_added)
{
    tdict *td = sample(_i / VARIANTS), *src = as_variant(wider_source(), _i % VARIANTS, NULL);
    OK(tdict_update_(td, src, TDICT_BIND_MISSING));
    ASSERT_VALUES(td, A, 100, 101, 102, 103, 104, 105);
    ASSERT_VALUES(td, C, 30, 31, 32, 33, 34, 35);
    ASSERT_VALUES(td, N_D, 40, 41, 42, 43, 44, 45);
    ASSERT_VALUES(td, N_B, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21);
}
END_TEST

START_TEST(only_the_new_keys_share_memory_with_the_source)
{
    tdict *td = dense_sample(), *src = wider_source();
    void *before = address_of(td, A);
    OK(tdict_update_(td, src, TDICT_BIND_MISSING));
    ck_assert_ptr_eq(address_of(td, A), before);
    ck_assert_ptr_eq(address_of(td, C), address_of(src, C));
    ck_assert_ptr_eq(address_of(td, N_D), address_of(src, N_D));
}
END_TEST

START_TEST(a_read_only_source_is_bound_and_not_written)
{
    tdict *td = dense_sample();
    OK(tdict_save(wider_source(), scratch_path("src"), NULL));
    OK(tdict_update_(td, MADE(tdict_open, scratch_path("src"), NULL), TDICT_BIND_MISSING));
    FAILS(tdict_fill_(td, C, tdict_int(1)), TDICT_E_READ_ONLY, "read-only");
    OK(tdict_fill_(td, A, tdict_int(1)));
}
END_TEST

START_TEST(a_value_that_is_refused_adds_no_key)
{
    tdict *td = sample(_i), *src = wider_source();
    add_ramp(src, N_B, TDICT_INT64, TDICT_SHAPE(5), 0);
    FAILS(tdict_update_(td, src, TDICT_BIND_MISSING), TDICT_E_SHAPE, "'b'");
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(a_key_that_is_refused_writes_no_value_and_adds_no_other)
{
    tdict *td = dense_sample();
    OK(tdict_lock(MADE(tdict_get_dict, td, N)));
    FAILS(tdict_update_(td, wider_source(), TDICT_BIND_MISSING), TDICT_E_LOCKED, "locked");
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(a_locked_dict_that_lacks_nothing_is_written)
{
    tdict *td = dense_sample();
    OK(tdict_lock(td));
    OK(tdict_update_(td, ramp_dict(TDICT_SHAPE(3, 2), A, TDICT_NO_DIMS, 7), TDICT_BIND_MISSING));
    ASSERT_VALUES(td, A, 7, 8, 9, 10, 11, 12);
}
END_TEST

START_TEST(each_member_of_a_stack_is_written_or_bound_by_itself)
{
    tdict *has = ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, 0);
    tdict *lacks = ramp_dict(TDICT_SHAPE(2), C, TDICT_NO_DIMS, 0);
    void *before = address_of(has, A);
    OK(tdict_update_(MADE(tdict_lazy_stack, DICTS(has, lacks), 0),
                     ramp_dict(TDICT_SHAPE(2, 2), A, TDICT_NO_DIMS, 5), TDICT_BIND_MISSING));
    ck_assert_ptr_eq(address_of(has, A), before);
    ASSERT_CONTENTS(has, "a: 5 6");
    ASSERT_CONTENTS(lacks, "c: 0 1; a: 7 8");
}
END_TEST

START_TEST(a_key_that_one_member_of_a_shorter_source_has_is_bound_there)
{
    tdict *first = MADE(tdict_new, TDICT_SHAPE(2)), *second = MADE(tdict_new, TDICT_SHAPE(2));
    tdict *src = MADE(
        tdict_lazy_stack,
        DICTS(ramp_dict(TDICT_NO_DIMS, A, TDICT_SHAPE(2), 3), MADE(tdict_new, TDICT_NO_DIMS)), 0);
    OK(tdict_update_(MADE(tdict_lazy_stack, DICTS(first, second), 0), src, TDICT_BIND_MISSING));
    ASSERT_CONTENTS(first, "a: 3 4");
    ASSERT_KEYS(second, "");
}
END_TEST

START_TEST(sub_dicts_of_one_parent_each_fill_their_rows_of_a_new_key)
{
    tdict *parent = ramp_dict(TDICT_SHAPE(3), A, TDICT_NO_DIMS, 0);
    tdict *rows =
        MADE(tdict_lazy_stack,
             DICTS(MADE(tdict_sub, parent, TDICT_AT(2)), MADE(tdict_sub, parent, TDICT_AT(0))), 0);
    OK(tdict_update_(rows, ramp_dict(TDICT_SHAPE(2), C, TDICT_NO_DIMS, 8), TDICT_BIND_MISSING));
    ASSERT_CONTENTS(parent, "a: 0 1 2; c: 9 0 8");
}
END_TEST

START_TEST(a_member_that_comes_twice_gets_the_keys_of_both_sources)
{
    tdict *twice = MADE(tdict_new, TDICT_SHAPE(2)), *sources[2];
    for (int i = 0; i < 2; i++) {
        tdict *parent = ramp_dict(TDICT_SHAPE(2), i ? C : A, TDICT_NO_DIMS, 5 * i);
        sources[i] = MADE(tdict_new, TDICT_SHAPE(2));
        OK(tdict_set_dict(sources[i], N, MADE(tdict_sub, parent, TDICT_RANGE(0, 2))));
    }
    OK(tdict_update_(MADE(tdict_lazy_stack, DICTS(twice, twice), 0),
                     MADE(tdict_lazy_stack, sources, 2, 0), TDICT_BIND_MISSING));
    ASSERT_CONTENTS(twice, "n/a: 0 1; n/c: 5 6");
}
END_TEST

START_TEST(only_the_keys_that_exist_are_broadcast)
{
    tdict *td = sample(_i), *src = ramp_dict(TDICT_NO_DIMS, A, TDICT_NO_DIMS, 7);
    add_ramp(src, C, TDICT_INT32, TDICT_NO_DIMS, 0);
    ck_assert_int_eq(tdict_update_(td, src, TDICT_BIND_MISSING), TDICT_E_SHAPE);
    ASSERT_IS_SAMPLE(td);
    if (kind_of_variant(_i) == TDICT_SUB_DICT)
        return; /* it would take the source's dims for feature dims */
    add_ramp(src, C, TDICT_INT32, TDICT_SHAPE(3, 2), 30);
    OK(tdict_update_(td, src, TDICT_BIND_MISSING));
    ASSERT_VALUES(td, A, 7, 7, 7, 7, 7, 7);
    ASSERT_VALUES(td, C, 30, 31, 32, 33, 34, 35);
}
END_TEST

START_TEST(a_dict_on_a_device_gets_copies_there)
{
    use_no_gpu();
    tdict *td = MADE(tdict_clone, dense_sample(), TDICT_ON(TDICT_RAM_DEVICE));
    tdict *src = as_variant(wider_source(), _i, NULL);
    OK(tdict_update_(td, src, TDICT_BIND_MISSING));
    ck_assert(tdict_has(td, TDICT_HAS_DEVICE));
    ck_assert_int_eq(tdict_backing_of(src), backing_of_variant(_i));
    OK(tdict_zero_(src));
    ASSERT_VALUES(td, N_D, 40, 41, 42, 43, 44, 45);
}
END_TEST

START_TEST(it_goes_with_no_index_and_no_other_flag)
{
    tdict *td = dense_sample();
    FAILS(tdict_update_at_(td, wider_source(), TDICT_RANGE(0, 3), TDICT_BIND_MISSING), TDICT_E_ARG,
          "TDICT_BIND_MISSING is not among");
    FAILS(tdict_update_(td, wider_source(), TDICT_BIND_MISSING | TDICT_ADD_MISSING), TDICT_E_ARG,
          "exclude each other");
    ASSERT_IS_SAMPLE(td);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("missing keys");
    TCase *tests = add_kinds_case(suite, "missing keys");
    tcase_add_loop_test(tests, old_keys_are_written_and_new_ones_added, 0, VARIANTS * VARIANTS);
    tcase_add_test(tests, only_the_new_keys_share_memory_with_the_source);
    tcase_add_test(tests, a_read_only_source_is_bound_and_not_written);
    add_variant_test(tests, a_value_that_is_refused_adds_no_key);
    tcase_add_test(tests, a_key_that_is_refused_writes_no_value_and_adds_no_other);
    tcase_add_test(tests, a_locked_dict_that_lacks_nothing_is_written);
    tcase_add_test(tests, each_member_of_a_stack_is_written_or_bound_by_itself);
    tcase_add_test(tests, a_key_that_one_member_of_a_shorter_source_has_is_bound_there);
    tcase_add_test(tests, sub_dicts_of_one_parent_each_fill_their_rows_of_a_new_key);
    tcase_add_test(tests, a_member_that_comes_twice_gets_the_keys_of_both_sources);
    add_variant_test(tests, only_the_keys_that_exist_are_broadcast);
    add_variant_test(tests, a_dict_on_a_device_gets_copies_there);
    tcase_add_test(tests, it_goes_with_no_index_and_no_other_flag);
    return suite;
}
