/* Tensors over new memory, the caller's memory and another library's. */
#include "support/dlpack_abi.h"
#include "support/kinds.h"

static void count_call(void *calls)
{
    ++*(int *)calls;
}

static void count_deletion(managed_tensor *self)
{
    count_call(self->manager);
}

static tdict *dict_around(const tdict_array *array)
{
    tdict *td = MADE(tdict_new, (tdict_shape){1, array->shape});
    OK(tdict_set(td, A, TENSOR(tdict_tensor_wrap, array, NULL, NULL)));
    return td;
}

START_TEST(a_new_tensor_is_row_major_zeros)
{
    const tdict_array *array =
        tdict_tensor_array(TENSOR(tdict_tensor_new, TDICT_INT16, TDICT_SHAPE(2, 3), NULL));
    ck_assert(array->dtype == TDICT_INT16 && array->rank == 2 && array->flags == 0);
    ck_assert(array->shape[0] == 2 && array->shape[1] == 3);
    ck_assert(array->strides[0] == 3 && array->strides[1] == 1);
    ASSERT_ITEMS(array->data, int16_t, 0, 0, 0, 0, 0, 0);
}
END_TEST

START_TEST(wrapped_memory_is_used_where_it_is)
{
    float values[] = {1, 2, 3};
    tdict *td = dict_around(TDICT_ARRAY(values, TDICT_FLOAT32, TDICT_SHAPE(3)));
    values[0] = 7;
    OK(tdict_zero_(MADE(tdict_index, td, TDICT_AT(1))));
    ASSERT_VALUES(td, A, 7, 0, 3);
    ck_assert_float_eq(values[1], 0);
}
END_TEST

START_TEST(the_release_callback_waits_for_the_last_user)
{
    float values[2] = {0};
    int calls = 0;
    tdict_tensor *tensor;
    tdict *td = MADE(tdict_new, TDICT_SHAPE(2)), *row;
    OK(tdict_tensor_wrap(TDICT_ARRAY(values, TDICT_FLOAT32, TDICT_SHAPE(2)), count_call, &calls,
                         &tensor));
    ck_assert_ptr_eq(tdict_tensor_retain(tensor), tensor);
    tdict_tensor_release(tensor);
    OK(tdict_set(td, A, tensor));
    tdict_tensor_release(tensor);
    OK(tdict_index(td, TDICT_AT(1), &row));
    OK(tdict_delete(td, A));
    ck_assert_ptr_eq(tdict_retain(row), row);
    tdict_release(row);
    ck_assert_int_eq(calls, 0);
    tdict_release(row);
    ck_assert_int_eq(calls, 1);
}
END_TEST

START_TEST(a_refused_wrap_leaves_the_memory_with_the_caller)
{
    int calls = 0;
    REFUSED(TDICT_E_ARG, "NULL data", tdict_tensor_wrap,
            TDICT_ARRAY(NULL, TDICT_BOOL, TDICT_SHAPE(1)), count_call, &calls);
    REFUSED(TDICT_E_DTYPE, "not a dtype", tdict_tensor_wrap, TDICT_ARRAY(&calls, 0, TDICT_SHAPE(1)),
            count_call, &calls);
    ck_assert_int_eq(calls, 0);
}
END_TEST

START_TEST(an_empty_array_needs_no_address)
{
    tdict *td = dict_around(TDICT_ARRAY(NULL, TDICT_INT8, TDICT_SHAPE(2, 0)));
    OK(tdict_zero_(td));
    ASSERT_ENTRY(MADE(tdict_index_copy, td, TDICT_AT(1), NULL), A, "int8 [0]");
}
END_TEST

START_TEST(negative_and_zero_strides_are_followed)
{
    int16_t values[] = {0, 1, 2, 3, 4, 5};
    tdict_array array = tdict_array_of(values + 4, TDICT_INT16, TDICT_SHAPE(3, 2));
    array.strides[0] = -2;
    tdict *backwards = dict_around(&array);
    ASSERT_VALUES(MADE(tdict_clone, backwards, NULL), A, 4, 5, 2, 3, 0, 1);
    ASSERT_VALUES(MADE(tdict_index_copy, backwards, TDICT_INDEX(LIST(2, 0)), NULL), A, 0, 1, 4, 5);
    OK(tdict_set_(backwards, A, TDICT_ARRAY(values, TDICT_INT16, TDICT_SHAPE(3, 2))));
    ASSERT_ITEMS(values, int16_t, 4, 5, 2, 3, 0, 1);

    array.strides[0] = 0;
    tdict *repeated = dict_around(&array);
    ASSERT_VALUES(repeated, A, 0, 1, 0, 1, 0, 1);
    FAILS(tdict_copy_(repeated, backwards), TDICT_E_SHAPE, "share memory");
}
END_TEST

START_TEST(unaligned_memory_is_read_and_written)
{
    _Alignas(double) char bytes[1 + 2 * sizeof(double)] = {0};
    tdict *td = dict_around(TDICT_ARRAY(bytes + 1, TDICT_FLOAT64, TDICT_SHAPE(2)));
    OK(tdict_set_(td, A, INTS(TDICT_SHAPE(2), 3, 4)));
    ck_assert(dicts_equal(td, ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, 3)));
}
END_TEST

START_TEST(read_only_memory_is_never_written)
{
    static const float values[] = {1, 2};
    tdict_array array = tdict_array_of(values, TDICT_FLOAT32, TDICT_SHAPE(2));
    array.flags = TDICT_NO_WRITE;
    tdict *td = ramp_dict(TDICT_SHAPE(2), N, TDICT_NO_DIMS, 8);
    OK(tdict_update(td, dict_around(&array)));
    tdict *clone = MADE(tdict_clone, td, NULL);
    OK(tdict_zero_(clone));
    FAILS(tdict_zero_(td), TDICT_E_READ_ONLY, "['a']");
    ck_assert_ptr_eq(tdict_const_data(td, A, array.dtype), array.data);
    ck_assert_ptr_null(tdict_const_data(td, A, TDICT_COMPLEX64));
    ck_assert_ptr_nonnull(strstr(tdict_last_error(), "not complex64"));
    FAILS(tdict_copy_(td, clone), TDICT_E_READ_ONLY, "['a']");
    FAILS(tdict_read(clone, A, &array), TDICT_E_READ_ONLY, "read-only");
    REFUSED(TDICT_E_READ_ONLY, "['a']", tdict_plan_new, td, clone, 0);
    ASSERT_CONTENTS(td, "n: 8 9; a: 1 2");
    ck_assert_uint_eq(tdict_tensor_array(TENSOR(tdict_get, td, A))->flags, TDICT_NO_WRITE);
}
END_TEST

START_TEST(shared_memory_is_recognised_when_it_is_wrapped)
{
    tdict *shared;
    OK(tdict_clone(dense_sample(), TDICT_IN_SHM(NULL), &shared));
    tdict_array array;
    OK(tdict_peek(shared, A, &array));
    int calls = 0;
    tdict *td = MADE(tdict_new, TDICT_SHAPE(3));
    OK(tdict_set(td, A, TENSOR(tdict_tensor_wrap, &array, count_call, &calls)));
    tdict_release(shared);
    ck_assert_int_eq(calls, 1);
    ck_assert(tdict_is_shared(td));
    ASSERT_VALUES(td, A, 0, 1, 2, 3, 4, 5);
}
END_TEST

START_TEST(an_export_describes_the_view_and_keeps_it_alive)
{
    tdict *turned = MADE(tdict_transpose, dense_sample(), 0, 1);
    tdict_tensor *tensor;
    managed_tensor *managed;
    OK(tdict_get(turned, A, &tensor));
    OK(tdict_tensor_to_dlpack(tensor, &managed));
    tdict_tensor_release(tensor);
    ck_assert(managed->major == 1 && managed->device_type == DL_CPU && managed->flags == 0);
    ck_assert_ptr_eq((char *)managed->data + managed->byte_offset, address_of(turned, A));
    ck_assert(managed->ndim == 2 && managed->shape[0] == 2 && managed->shape[1] == 3);
    ck_assert(managed->strides[0] == 1 && managed->strides[1] == 2);
    managed->deleter(managed);
}
END_TEST

START_TEST(dtypes_cross_dlpack_in_both_directions)
{
    static const int cases[][3] = {{TDICT_BOOL, DL_BOOL, 8},
                                   {TDICT_UINT16, DL_UINT, 16},
                                   {TDICT_INT64, DL_INT, 64},
                                   {TDICT_FLOAT16, DL_FLOAT, 16},
                                   {TDICT_BFLOAT16, DL_BFLOAT, 16},
                                   {TDICT_COMPLEX128, DL_COMPLEX, 128},
                                   {TDICT_FLOAT8_E4M3FN, DL_FLOAT8_E4M3FN, 8},
                                   {TDICT_FLOAT8_E8M0FNU, DL_FLOAT8_E8M0FNU, 8}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        managed_tensor *managed;
        OK(tdict_tensor_to_dlpack(TENSOR(tdict_tensor_new, cases[i][0], TDICT_NO_DIMS, NULL),
                                  &managed));
        ck_assert(managed->code == cases[i][1] && managed->bits == cases[i][2] &&
                  managed->lanes == 1);
        ck_assert_int_eq(tdict_tensor_array(TENSOR(tdict_tensor_from_dlpack, managed))->dtype,
                         cases[i][0]);
    }
}
END_TEST

START_TEST(an_import_is_owned_only_once_it_succeeds)
{
    int32_t values[] = {9, 1, 2, 3, 4};
    int deletions = 0;
    const managed_tensor valid = {.major = 1,
                                  .manager = &deletions,
                                  .deleter = count_deletion,
                                  .flags = DL_READ_ONLY,
                                  .data = values,
                                  .device_type = DL_CPU,
                                  .ndim = 2,
                                  .code = DL_INT,
                                  .bits = 32,
                                  .lanes = 1,
                                  .shape = (int64_t[]){2, 2},
                                  .byte_offset = sizeof *values};
    managed_tensor newer = valid, remote = valid, vector = valid, managed = valid;
    newer.major = 2;
    remote.device_type = DL_OPENCL;
    vector.lanes = 4;
    REFUSED(TDICT_E_UNSUPPORTED, "DLPack 2.0", tdict_tensor_from_dlpack, &newer);
    REFUSED(TDICT_E_UNSUPPORTED, "device type 4", tdict_tensor_from_dlpack, &remote);
    REFUSED(TDICT_E_DTYPE, "4 lanes", tdict_tensor_from_dlpack, &vector);

    tdict_tensor *tensor;
    OK(tdict_tensor_from_dlpack(&managed, &tensor));
    tdict *td = MADE(tdict_new, TDICT_SHAPE(2));
    OK(tdict_set(td, A, tensor));
    tdict_tensor_release(tensor);
    ASSERT_VALUES(td, A, 1, 2, 3, 4);
    FAILS(tdict_zero_(td), TDICT_E_READ_ONLY, "read-only");
    ck_assert_int_eq(deletions, 0);
    OK(tdict_delete(td, A));
    ck_assert_int_eq(deletions, 1);
}
END_TEST

START_TEST(a_view_of_a_wrapped_tensor_shares_its_storage)
{
    float values[] = {0, 1, 2, 3, 4, 5};
    int releases = 0;
    tdict_tensor *base, *view;
    OK(tdict_tensor_wrap(TDICT_ARRAY(values, TDICT_FLOAT32, TDICT_SHAPE(3, 2)), count_call,
                         &releases, &base));
    tdict_array part = *TDICT_ARRAY(values + 5, TDICT_FLOAT32, TDICT_SHAPE(3));
    part.strides[0] = -2;
    OK(tdict_tensor_view(base, &part, &view));
    tdict_tensor_release(base);
    tdict *td = MADE(tdict_new, TDICT_SHAPE(3));
    OK(tdict_set(td, A, view));
    tdict_tensor_release(view);
    ASSERT_VALUES(td, A, 5, 3, 1);
    OK(tdict_zero_(td));
    ASSERT_ITEMS(values, float, 0, 0, 2, 0, 4, 0);
    ck_assert_int_eq(releases, 0);
    OK(tdict_delete(td, A));
    ck_assert_int_eq(releases, 1);
}
END_TEST

START_TEST(a_view_of_a_tensor_stays_within_it_and_has_its_access)
{
    float values[6] = {0};
    tdict_array whole = *TDICT_ARRAY(values + 1, TDICT_FLOAT32, TDICT_SHAPE(4));
    tdict_tensor *base = TENSOR(tdict_tensor_wrap, &whole, NULL, NULL);
    TENSOR(tdict_tensor_view, base, TDICT_ARRAY(values + 1, TDICT_UINT8, TDICT_SHAPE(16)));
    TENSOR(tdict_tensor_view, base, TDICT_ARRAY(values + 5, TDICT_FLOAT32, TDICT_SHAPE(0)));
    const struct {
        int64_t first, stride;
    } outside[] = {
        {0, 1}, {4, 1}, {1, -1}, {1, 4}, {1, (int64_t)1 << 50}, {1, -((int64_t)1 << 50)}};
    for (size_t i = 0; i < COUNT(outside); i++) {
        tdict_array part = *TDICT_ARRAY(values + outside[i].first, TDICT_FLOAT32, TDICT_SHAPE(2));
        part.strides[0] = outside[i].stride;
        REFUSED(TDICT_E_ARG, "outside", tdict_tensor_view, base, &part);
    }
    REFUSED(TDICT_E_ARG, "NULL", tdict_tensor_view, NULL, &whole);
    REFUSED(TDICT_E_ARG, "NULL", tdict_tensor_view, base, NULL);

    tdict_array guarded = whole;
    guarded.flags = TDICT_NO_WRITE;
    REFUSED(TDICT_E_ARG, "read-only", tdict_tensor_view, base, &guarded);
    base = TENSOR(tdict_tensor_wrap, &guarded, NULL, NULL);
    ck_assert(tdict_tensor_array(TENSOR(tdict_tensor_view, base, &whole))->flags == guarded.flags);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("tensor");
    TCase *tests = add_kinds_case(suite, "tensor");
    tcase_add_test(tests, a_new_tensor_is_row_major_zeros);
    tcase_add_test(tests, wrapped_memory_is_used_where_it_is);
    tcase_add_test(tests, the_release_callback_waits_for_the_last_user);
    tcase_add_test(tests, a_refused_wrap_leaves_the_memory_with_the_caller);
    tcase_add_test(tests, an_empty_array_needs_no_address);
    tcase_add_test(tests, negative_and_zero_strides_are_followed);
    tcase_add_test(tests, unaligned_memory_is_read_and_written);
    tcase_add_test(tests, read_only_memory_is_never_written);
    tcase_add_test(tests, shared_memory_is_recognised_when_it_is_wrapped);
    tcase_add_test(tests, a_view_of_a_wrapped_tensor_shares_its_storage);
    tcase_add_test(tests, a_view_of_a_tensor_stays_within_it_and_has_its_access);
    tcase_add_test(tests, an_export_describes_the_view_and_keeps_it_alive);
    tcase_add_test(tests, dtypes_cross_dlpack_in_both_directions);
    tcase_add_test(tests, an_import_is_owned_only_once_it_succeeds);
    return suite;
}
