/* The calls of copy.h, which make new dicts: clone, stack, cat, gather and where. */
#include "support/kinds.h"

#define C TDICT_KEY("c")

START_TEST(clone_and_contiguous_never_alias)
{
    tdict *td = sample(_i);
    tdict *clone = MADE(tdict_clone, td, NULL), *dense = MADE(tdict_contiguous, td, NULL);
    OK(tdict_zero_(td));
    ASSERT_IS_SAMPLE(clone);
    ASSERT_IS_SAMPLE(dense);
    bool lazy = kind_of_variant(_i) == TDICT_LAZY_STACK;
    ck_assert_int_eq(tdict_kind_of(clone), lazy ? TDICT_LAZY_STACK : TDICT_DENSE);
    ck_assert_int_eq(tdict_kind_of(dense), TDICT_DENSE);
    ck_assert_uint_eq((uintptr_t)address_of(dense, A) % 64, 0);
    ck_assert_uint_eq((uintptr_t)address_of(dense, N_B) % 64, 0);
}
END_TEST

START_TEST(empty_like_has_the_structure_in_another_place)
{
    tdict *td = sample(_i),
          *shared = MADE(tdict_empty_like, td, TDICT_SHAPE(2), TDICT_IN_SHM(NULL));
    ck_assert(tdict_is_shared(shared) && tdict_is_locked(shared));
    ck_assert_int_eq(tdict_kind_of(shared), TDICT_DENSE);
    ASSERT_ENTRY(shared, N_B, "int64 [2, 2]");
    ASSERT_CONTENTS(shared, "a: 0 0; n/b: 0 0 0 0");
    ASSERT_ENTRY(MADE(tdict_empty_like, td, TDICT_NO_DIMS, NULL), N_B, "int64 [2]");
    ASSERT_ENTRY(MADE(tdict_empty_like, td, TDICT_SHAPE(0, 5), NULL), N, "dict [0, 5]");
    ASSERT_SHAPED(MADE(tdict_empty_like, td, TDICT_SHAPE(3, 2), NULL), "[3, 2]", "0 0 0 0 0 0");
}
END_TEST

START_TEST(stack_and_cat_join_along_any_dim)
{
    tdict *td = sample(_i), *ones = dense_sample();
    OK(tdict_fill_(ones, TDICT_ROOT, tdict_int(1)));
    ASSERT_SHAPED(MADE(tdict_stack, DICTS(td, ones), 0, NULL), "[2, 3, 2]",
                  "0 1 2 3 4 5 1 1 1 1 1 1");
    ASSERT_SHAPED(MADE(tdict_stack, DICTS(td, ones), -1, NULL), "[3, 2, 2]",
                  "0 1 1 1 2 1 3 1 4 1 5 1");
    ASSERT_SHAPED(MADE(tdict_cat, DICTS(ones, td), 1, NULL), "[3, 4]", "1 1 0 1 1 1 2 3 1 1 4 5");
    tdict *none = MADE(tdict_index, td, TDICT_RANGE(0, 0)),
          *last = MADE(tdict_index, td, TDICT_RANGE(2, 3));
    ASSERT_CONTENTS(MADE(tdict_cat, DICTS(last, none, td), 0, NULL),
                    "a: 4 5 0 1 2 3 4 5; n/b: 18 19 20 21 10 11 12 13 14 15 16 17 18 19 20 21");
}
END_TEST

START_TEST(joined_dicts_must_agree)
{
    tdict *td = sample(_i), *fewer = MADE(tdict_exclude, td, KEYS(N_B));
    tdict *wider = dense_sample(), *shorter = MADE(tdict_index, td, TDICT_RANGE(0, 2));
    put_zeros(wider, N_B, TDICT_INT64, TDICT_SHAPE(3));
    __typeof__(tdict_cat) *const joins[] = {tdict_stack, tdict_cat};
    for (size_t i = 0; i < COUNT(joins); i++) {
        REFUSED(TDICT_E_KEY, "['n']['b']", joins[i], DICTS(td, fewer), 0, NULL);
        REFUSED(TDICT_E_KEY, "['n']['b']", joins[i], DICTS(fewer, td), 0, NULL);
        REFUSED(TDICT_E_SHAPE, "[2] and [3]", joins[i], DICTS(td, wider), 0, NULL);
        REFUSED(TDICT_E_SHAPE, "", joins[i], DICTS(td, shorter), 1, NULL);
        REFUSED(TDICT_E_INDEX, "dim 3", joins[i], DICTS(td, td), 3, NULL);
        REFUSED(TDICT_E_ARG, "no dicts", joins[i], NULL, 0, 0, NULL);
    }
}
END_TEST

START_TEST(joining_promotes_dtypes_as_in_pytorch)
{
    static const tdict_dtype cases[][3] = {
        {TDICT_BOOL, TDICT_INT8, TDICT_INT8},
        {TDICT_UINT8, TDICT_INT8, TDICT_INT16},
        {TDICT_UINT8, TDICT_INT32, TDICT_INT32},
        {TDICT_INT64, TDICT_FLOAT16, TDICT_FLOAT16},
        {TDICT_FLOAT16, TDICT_BFLOAT16, TDICT_FLOAT32},
        {TDICT_BFLOAT16, TDICT_FLOAT64, TDICT_FLOAT64},
        {TDICT_FLOAT64, TDICT_COMPLEX64, TDICT_COMPLEX128},
        {TDICT_INT64, TDICT_COMPLEX64, TDICT_COMPLEX64},
    };
    tdict *first = MADE(tdict_new, TDICT_SHAPE(1)), *second = MADE(tdict_new, TDICT_SHAPE(1));
    for (size_t i = 0; i < COUNT(cases); i++) {
        add_ramp(first, A, cases[i][0], TDICT_NO_DIMS, 1);
        add_ramp(second, A, cases[i][1], TDICT_NO_DIMS, -2);
        tdict *joined = MADE(tdict_cat, DICTS(first, second), 0, NULL);
        tdict_entry_info info;
        OK(tdict_describe(joined, A, &info));
        ck_assert_int_eq(info.dtype, cases[i][2]);
        ASSERT_VALUES(joined, A, 1, -2);
    }
}
END_TEST

START_TEST(gather_takes_the_shape_of_its_index)
{
    tdict *td = sample(_i);
    tdict *chosen = MADE(tdict_gather, td, 1, INTS(TDICT_SHAPE(3, 1), 1, 0, 1), NULL);
    ASSERT_BATCH(chosen, "[3, 1]");
    ASSERT_CONTENTS(chosen, "a: 1 2 5; n/b: 12 13 14 15 20 21");
    ASSERT_SHAPED(MADE(tdict_gather, td, -2, INTS(TDICT_SHAPE(2, 2), 2, 0, 1, 1), NULL), "[2, 2]",
                  "4 1 2 3");
    REFUSED(TDICT_E_INDEX, "index -1", tdict_gather, td, 0, INTS(TDICT_SHAPE(1, 2), 0, -1), NULL);
    REFUSED(TDICT_E_INDEX, "index 3", tdict_gather, td, 0, INTS(TDICT_SHAPE(1, 2), 0, 3), NULL);
    REFUSED(TDICT_E_SHAPE, "[1, 1]", tdict_gather, td, 0, INTS(TDICT_SHAPE(1, 1), 0), NULL);
}
END_TEST

START_TEST(where_chooses_by_element_and_pads_one_sided_keys)
{
    tdict *td = sample(_i), *other = ramp_dict(TDICT_SHAPE(3, 2), C, TDICT_NO_DIMS, 40);
    add_ramp(other, A, TDICT_FLOAT64, TDICT_NO_DIMS, 30);
    const tdict_array *condition = BOOLS(TDICT_SHAPE(3, 2), 1, 0, 0, 1, 1, 0);
    REFUSED(TDICT_E_KEY, "only some", tdict_where, td, condition, other, NULL, NULL);
    REFUSED(TDICT_E_SHAPE, "[3]", tdict_where, td, BOOLS(TDICT_SHAPE(3), 1, 1, 1), td, NULL, NULL);
    tdict_scalar pad = tdict_int(-1);
    tdict *mixed = MADE(tdict_where, td, condition, other, &pad, NULL);
    ASSERT_ENTRY(mixed, A, "float64 [3, 2]");
    ASSERT_CONTENTS(
        mixed, "a: 0 31 32 3 4 35; n/b: 10 11 -1 -1 -1 -1 16 17 18 19 -1 -1; c: -1 41 42 -1 -1 45");
    ASSERT_CONTENTS(MADE(tdict_where_scalar, td, condition, tdict_real(7.5), NULL),
                    "a: 0 7.5 7.5 3 4 7.5; n/b: 10 11 7 7 7 7 16 17 18 19 7 7");
    ASSERT_IS_SAMPLE(td);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("copy");
    TCase *tests = add_kinds_case(suite, "copy");
    add_variant_test(tests, clone_and_contiguous_never_alias);
    add_variant_test(tests, empty_like_has_the_structure_in_another_place);
    add_variant_test(tests, stack_and_cat_join_along_any_dim);
    add_variant_test(tests, joined_dicts_must_agree);
    tcase_add_test(tests, joining_promotes_dtypes_as_in_pytorch);
    add_variant_test(tests, gather_takes_the_shape_of_its_index);
    add_variant_test(tests, where_chooses_by_element_and_pads_one_sided_keys);
    return suite;
}
