/* Describing, comparing and printing. */
#include "support/kinds.h"

#include <math.h>

static tdict *holding(const tdict_array *value)
{
    tdict *td = MADE(tdict_new, TDICT_NO_DIMS);
    OK(tdict_set(td, A, TENSOR(tdict_tensor_wrap, value, NULL, NULL)));
    return MADE(tdict_clone, td, NULL);
}

#define NUMBER(type, dtype, ...)                                                                   \
    holding(TDICT_ARRAY(TDICT_LIST_(type, __VA_ARGS__), dtype, TDICT_NO_DIMS))
#define REAL(value) NUMBER(double, TDICT_FLOAT64, value)

static bool are_close(double a, double b, const tdict_tolerance *tolerance)
{
    bool is_close = false;
    OK(tdict_allclose(REAL(a), REAL(b), tolerance, &is_close));
    return is_close;
}

START_TEST(describe_gives_kind_dtype_and_shape)
{
    tdict *td = sample(_i);
    tdict_entry_info info;
    OK(tdict_describe(td, N_B, &info));
    ck_assert(info.kind == TDICT_LEAF && info.dtype == TDICT_INT64 && !info.per_element);
    ck_assert(info.device.type == TDICT_CPU && info.device.index == 0);
    ck_assert_int_eq(info.rank, 3);
    ASSERT_ITEMS(info.shape, int64_t, 3, 2, 2);
    OK(tdict_describe(td, N, &info));
    ck_assert(info.kind == TDICT_NESTED && info.dtype == 0 && info.rank == 2);
    FAILS(tdict_describe(td, TDICT_KEY("c"), &info), TDICT_E_KEY, "['c']");
}
END_TEST

START_TEST(equality_ignores_kind_backing_and_key_order)
{
    tdict *td = sample(_i);
    for (int variant = 0; variant < VARIANTS; variant++) {
        tdict *other = MADE(tdict_select, sample(variant), KEYS(N, A), 0);
        ck_assert(dicts_equal(td, other));
        OK(tdict_set_at_(other, N_B, INTS(TDICT_SHAPE(2, 2), 18, 19, 20, 22), TDICT_AT(2)));
        ck_assert(!dicts_equal(td, other));
    }
}
END_TEST

START_TEST(another_structure_is_unequal_and_no_error)
{
    tdict *td = sample(_i), *shorter_batch = dense_sample(), *longer_leaf = dense_sample();
    tdict *leaf_for_dict = dense_sample();
    OK(tdict_set_batch_size(shorter_batch, TDICT_SHAPE(3)));
    add_ramp(longer_leaf, A, TDICT_FLOAT32, TDICT_SHAPE(1), 0);
    add_ramp(leaf_for_dict, N, TDICT_INT64, TDICT_SHAPE(2), 10);
    const tdict *others[] = {shorter_batch,
                             longer_leaf,
                             leaf_for_dict,
                             MADE(tdict_exclude, td, KEYS(N_B)),
                             MADE(tdict_flatten_keys, td, NULL),
                             MADE(tdict_unsqueeze, td, 0)};
    for (size_t i = 0; i < COUNT(others); i++)
        ck_assert_msg(!dicts_equal(td, others[i]) && !dicts_equal(others[i], td), "case %zu", i);
}
END_TEST

START_TEST(dtypes_are_compared_by_exact_value)
{
    const int64_t odd = ((int64_t)1 << 53) + 1;
    ck_assert(dicts_equal(NUMBER(int8_t, TDICT_INT8, -3), REAL(-3)));
    ck_assert(dicts_equal(NUMBER(float, TDICT_COMPLEX64, 2, 0), REAL(2)));
    ck_assert(dicts_equal(REAL(0.0), REAL(-0.0)));
    ck_assert(dicts_equal(REAL(INFINITY), REAL(INFINITY)));
    ck_assert(!dicts_equal(REAL(NAN), REAL(NAN)));
    ck_assert(!dicts_equal(NUMBER(int8_t, TDICT_INT8, 2), REAL(2.5)));
    ck_assert(!dicts_equal(NUMBER(float, TDICT_COMPLEX64, 2, 1), REAL(2)));
    ck_assert(
        !dicts_equal(NUMBER(int64_t, TDICT_INT64, odd), NUMBER(int64_t, TDICT_INT64, odd - 1)));
    ck_assert(
        !dicts_equal(NUMBER(int64_t, TDICT_INT64, -1), NUMBER(uint64_t, TDICT_UINT64, UINT64_MAX)));
}
END_TEST

START_TEST(float8_is_compared_bit_for_bit)
{
    tdict *nan_bits = NUMBER(uint8_t, TDICT_FLOAT8_E5M2, 0xff);
    ck_assert(dicts_equal(nan_bits, NUMBER(uint8_t, TDICT_FLOAT8_E5M2, 0xff)));
    ck_assert(!dicts_equal(nan_bits, NUMBER(uint8_t, TDICT_FLOAT8_E5M2, 0xfe)));
    ck_assert(!dicts_equal(nan_bits, NUMBER(uint8_t, TDICT_UINT8, 0xff)));
}
END_TEST

START_TEST(allclose_scales_with_its_second_argument)
{
    ck_assert(are_close(1.000009, 1, NULL) && !are_close(1.000011, 1, NULL));
    ck_assert(are_close(9e-9, 0, NULL) && !are_close(11e-9, 0, NULL));
    const tdict_tolerance half = {.rtol = 0.5}, with_nan = {.equal_nan = true};
    ck_assert(are_close(1, 2, &half) && !are_close(2, 1, &half));
    ck_assert(!are_close(1, INFINITY, &half) && are_close(INFINITY, INFINITY, &half));
    ck_assert(!are_close(NAN, NAN, NULL) && are_close(NAN, NAN, &with_nan) &&
              !are_close(NAN, 1, &with_nan));
    bool is_close;
    FAILS(tdict_allclose(REAL(1), REAL(1), &(tdict_tolerance){.atol = -1}, &is_close), TDICT_E_ARG,
          "negative");
}
END_TEST

START_TEST(a_dict_prints_as_a_tree)
{
    tdict *td = dense_sample();
    OK(tdict_set_dim_names(td, NAMES("env", NULL)));
    OK(tdict_set_string(td, TDICT_KEY("line\n"), "hi"));
    OK(tdict_set_json_per_element(td, TDICT_KEY("each"), "[[0, 1], [2, 3], [4, 5]]"));
    OK(tdict_share_memory_(td, NULL));
    ck_assert_str_eq(TEXT(tdict_to_string, td), "dict batch=['env': 3, 2] shm locked\n"
                                                "    'a': float32 [3, 2]\n"
                                                "    'n': dict batch=['env': 3, 2]\n"
                                                "        'b': int64 [3, 2, 2]\n"
                                                "    'line\\x0a': non-tensor '\"hi\"'\n"
                                                "    'each': non-tensor [3, 2]\n");
}
END_TEST

START_TEST(a_sub_dict_prints_its_own_shapes)
{
    tdict *sub = MADE(tdict_sub, dense_sample(), TDICT_INDEX(LIST(1), LIST(0)));
    ck_assert_str_eq(TEXT(tdict_to_string, sub), "sub-dict batch=[1] heap\n"
                                                 "    'a': float32 [1]\n"
                                                 "    'n': dict batch=[1]\n"
                                                 "        'b': int64 [1, 2]\n");
}
END_TEST

START_TEST(a_long_stack_prints_its_first_members)
{
    tdict *one = REAL(1), *none = MADE(tdict_new, TDICT_NO_DIMS);
    tdict *stack = MADE(tdict_lazy_stack, DICTS(one, none, none, one, one), 0);
    ck_assert_str_eq(TEXT(tdict_to_string, stack), "lazy stack batch=[5] stack_dim=0 heap\n"
                                                   "    0: dict batch=[]\n"
                                                   "        'a': float64 []\n"
                                                   "    1: dict batch=[]\n"
                                                   "    2: dict batch=[]\n"
                                                   "    ... and 2 more members\n");
}
END_TEST

START_TEST(dtypes_have_their_pytorch_names_and_sizes)
{
    static const struct {
        const char *name;
        size_t size;
    } in_order[] = {{"bool", 1},           {"uint8", 1},
                    {"uint16", 2},         {"uint32", 4},
                    {"uint64", 8},         {"int8", 1},
                    {"int16", 2},          {"int32", 4},
                    {"int64", 8},          {"float16", 2},
                    {"bfloat16", 2},       {"float32", 4},
                    {"float64", 8},        {"complex32", 4},
                    {"complex64", 8},      {"complex128", 16},
                    {"float8_e4m3fn", 1},  {"float8_e4m3fnuz", 1},
                    {"float8_e5m2", 1},    {"float8_e5m2fnuz", 1},
                    {"float8_e8m0fnu", 1}, {"float4_e2m1fn_x2", 1}};
    tdict_dtype dtype;
    for (size_t i = 0; i < COUNT(in_order); i++) {
        OK(tdict_dtype_from_name(in_order[i].name, &dtype));
        ck_assert_uint_eq(dtype, i + 1);
        ck_assert_str_eq(tdict_dtype_name(dtype), in_order[i].name);
        ck_assert_uint_eq(tdict_dtype_size(dtype), in_order[i].size);
    }
    FAILS(tdict_dtype_from_name("float", &dtype), TDICT_E_DTYPE, "'float'");
    ck_assert_str_eq(tdict_dtype_name(0), "invalid");
    ck_assert_uint_eq(tdict_dtype_size(COUNT(in_order) + 1), 0);
}
END_TEST

START_TEST(status_codes_have_names)
{
    ck_assert_str_eq(tdict_status_name(TDICT_OK), "TDICT_OK");
    ck_assert_str_eq(tdict_status_name(TDICT_E_OS), "TDICT_E_OS");
    ck_assert_str_eq(tdict_status_name(TDICT_E_CLOSED + 1), "unknown status");
}
END_TEST

START_TEST(one_difference_in_a_long_leaf_is_found)
{
    const tdict_dtype dtypes[] = {TDICT_FLOAT32, TDICT_INT16};
    for (int i = 0; i < 2; i++) {
        tdict *td = MADE(tdict_new, TDICT_SHAPE(1000));
        add_ramp(td, A, dtypes[i], TDICT_NO_DIMS, 1);
        tdict *other = MADE(tdict_clone, td, NULL);
        ck_assert(dicts_equal(td, other));
        OK(tdict_zero_(MADE(tdict_index, other, TDICT_AT(511))));
        ck_assert(!dicts_equal(td, other));
    }
}
END_TEST

START_TEST(bytes_are_those_of_the_elements_that_show)
{
    enum { ELEMENT = sizeof(float) + 2 * sizeof(int64_t) };
    tdict *owner, *td = as_variant(dense_sample(), _i, &owner);
    for (int locked = 0; locked < 2; locked++) {
        ck_assert_int_eq(tdict_bytes(td), 6 * ELEMENT);
        ck_assert_int_eq(tdict_bytes(MADE(tdict_index, td, TDICT_AT(1))), 2 * ELEMENT);
        ck_assert_int_eq(tdict_bytes(MADE(tdict_index, td, TDICT_RANGE(1, 1))), 0);
        ck_assert_int_eq(tdict_bytes(MADE(tdict_sub, td, TDICT_INDEX(LIST(0, 0, 2, 1)))),
                         8 * ELEMENT);
        ck_assert_int_eq(tdict_bytes(MADE(tdict_expand, td, TDICT_SHAPE(5, 3, 2))), 30 * ELEMENT);
        ck_assert_int_eq(tdict_bytes(MADE(tdict_get_dict, td, N)), 12 * sizeof(int64_t));
        OK(tdict_lock(owner));
    }
    ck_assert_int_eq(tdict_bytes(NULL), 0);
}
END_TEST

START_TEST(bytes_of_a_ragged_stack_are_those_of_the_members_that_show)
{
    tdict *small = ramp_dict(TDICT_SHAPE(1), A, TDICT_NO_DIMS, 0),
          *large = ramp_dict(TDICT_SHAPE(5), A, TDICT_SHAPE(2), 0),
          *stack = MADE(tdict_lazy_stack, DICTS(small, large), 0),
          *outer = MADE(tdict_new, TDICT_SHAPE(2));
    OK(tdict_set_dict(outer, N, stack));
    for (int locked = 0; locked < 2; locked++) {
        ck_assert_int_eq(tdict_bytes(outer), 44);
        ck_assert_int_eq(tdict_bytes(MADE(tdict_index, outer, TDICT_AT(0))), 4);
        ck_assert_int_eq(tdict_bytes(MADE(tdict_sub, outer, TDICT_INDEX(LIST(1, 0, 1)))), 84);
        ck_assert_int_eq(tdict_bytes(MADE(tdict_sub, stack, TDICT_INDEX(LIST(1, 1)))), 80);
        OK(tdict_lock(outer));
    }
}
END_TEST

START_TEST(a_non_tensor_entry_is_found_at_any_depth_in_any_member_and_has_no_bytes)
{
    tdict *owner, *td = as_variant(dense_sample(), _i, &owner);
    ck_assert(!tdict_has_non_tensors(td) && !tdict_has_non_tensors(NULL));
    int64_t bytes = tdict_bytes(td);
    tdict *holder = tdict_kind_of(td) == TDICT_LAZY_STACK ? MADE(tdict_member, td, 2) : owner;
    OK(tdict_set_dict(holder, TDICT_KEY("gap"), MADE(tdict_new, tdict_batch_size(holder))));
    OK(tdict_set_string(holder, TDICT_KEY("z", "note"), "text"));
    OK(tdict_delete(holder, TDICT_KEY("gap")));
    ck_assert(tdict_has_non_tensors(td) && !tdict_has_non_tensors(MADE(tdict_get_dict, td, N)));
    OK(tdict_lock(owner));
    ck_assert(tdict_has_non_tensors(MADE(tdict_index, td, TDICT_RANGE(1, 3))));
    ck_assert_int_eq(tdict_bytes(td), bytes);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("inspect");
    TCase *tests = add_kinds_case(suite, "inspect");
    add_variant_test(tests, describe_gives_kind_dtype_and_shape);
    add_variant_test(tests, equality_ignores_kind_backing_and_key_order);
    add_variant_test(tests, another_structure_is_unequal_and_no_error);
    tcase_add_test(tests, dtypes_are_compared_by_exact_value);
    tcase_add_test(tests, float8_is_compared_bit_for_bit);
    tcase_add_test(tests, allclose_scales_with_its_second_argument);
    add_variant_test(tests, bytes_are_those_of_the_elements_that_show);
    tcase_add_test(tests, bytes_of_a_ragged_stack_are_those_of_the_members_that_show);
    add_variant_test(tests,
                     a_non_tensor_entry_is_found_at_any_depth_in_any_member_and_has_no_bytes);
    tcase_add_test(tests, a_dict_prints_as_a_tree);
    tcase_add_test(tests, a_sub_dict_prints_its_own_shapes);
    tcase_add_test(tests, a_long_stack_prints_its_first_members);
    tcase_add_test(tests, dtypes_have_their_pytorch_names_and_sizes);
    tcase_add_test(tests, status_codes_have_names);
    tcase_add_test(tests, one_difference_in_a_long_leaf_is_found);
    return suite;
}
