/* Every kind of dict and view as an IPC handle, and IPC handles that are damaged. */
#include "support/ipc_handle.h"

#define LABELS TDICT_KEY("labels")

static const tdict_place *place_of(int backing)
{
    static const tdict_place places[] = {{.struct_size = sizeof *places, .backing = TDICT_HEAP},
                                         {.struct_size = sizeof *places, .backing = TDICT_SHM},
                                         {.struct_size = sizeof *places, .backing = TDICT_FILE}};
    return &places[backing];
}
enum { BACKINGS = 3 };

static tdict *shared(const tdict *td)
{
    return MADE(tdict_clone, td, TDICT_IN_SHM(NULL));
}

#define EVERY_OTHER tdict_term_slice(0, TDICT_END, 2)

/* Of batch size [3, 2]. Those before EMPTY_VIEWS have elements; the last is stretched. */
enum { EMPTY_VIEWS = 13, VIEWS = 17 };
static tdict *view_of(tdict *td, int which)
{
    const tdict_array *mask = BOOLS(TDICT_SHAPE(3, 2), 0, 1, 1, 0, 1, 1);
    /* clang-format off */
    switch (which) {
    case 0: return td;
    case 1: return MADE(tdict_index, td, TDICT_AT(1));
    case 2: return MADE(tdict_index, td, TDICT_RANGE(1, 3));
    case 3: return MADE(tdict_index, td, TDICT_INDEX(EVERY_OTHER, tdict_term_int(1)));
    case 4: return MADE(tdict_transpose, td, 0, 1);
    case 5: return MADE(tdict_view, td, TDICT_SHAPE(6, 1));
    case 6: return MADE(tdict_get_dict, td, N);
    case 7: return MADE(tdict_flatten_keys, td, NULL);
    case 8: return MADE(tdict_sub, td, TDICT_INDEX(LIST(2, 0)));
    case 9: return MADE(tdict_sub, td, TDICT_INDEX(tdict_term_array(mask)));
    case 10: return MADE(tdict_index, view_of(td, 9), TDICT_INDEX(tdict_term_slice(1, 4, 2)));
    case 11: return MADE(tdict_sub, td, TDICT_INDEX(LIST(2, 0, 2), LIST(1, 0, 0)));
    case 12: return MADE(tdict_lazy_stack, DICTS(view_of(td, 2), view_of(td, 8)), 1);
    case 13: return MADE(tdict_index, td, TDICT_RANGE(3, 3));
    case 14: return MADE(tdict_sub, td, TDICT_INDEX(MASK(0, 0, 0)));
    case 15: return MADE(tdict_index, view_of(td, 8), TDICT_RANGE(2, 2));
    default: return MADE(tdict_expand, td, TDICT_SHAPE(2, 3, 2));
    }
    /* clang-format on */
}

START_TEST(every_view_arrives_and_aliases_what_is_not_private)
{
    tdict *content = dense_sample(), *owner, *expected_owner;
    OK(tdict_set_dim_names(content, NAMES("time", NULL)));
    for (int which = 0; which < VIEWS; which++) {
        tdict *td = as_variant(content, _i, &owner);
        if (which % 2)
            OK(tdict_lock(owner));
        tdict *view = view_of(td, which);
        bool is_private = backing_of_variant(_i) == TDICT_HEAP;
        ck_assert_uint_eq(descriptors_for(view), !is_private);
        if (is_private || which >= EMPTY_VIEWS) {
            assert_arrives(view);
            if (is_private)
                OK(tdict_zero_(round_trip(view)));
            ASSERT_IS_SAMPLE(td);
            continue;
        }
        assert_aliases(view);
        /* And nothing outside the view was written. */
        tdict *expected = view_of(as_variant(content, _i, &expected_owner), which);
        OK(tdict_fill_(expected, TDICT_ROOT, tdict_int(1)));
        assert_same_contents(owner, expected_owner);
    }
}
END_TEST

START_TEST(odd_dtypes_keys_and_stacks_arrive)
{
    tdict *td = MADE(tdict_clone, keep_dict(new_menagerie()), place_of(_i));
    assert_arrives(td);
    assert_arrives(MADE(tdict_index, td, TDICT_INDEX(tdict_term_all(), EVERY_OTHER)));
    assert_arrives(MADE(tdict_index, td, TDICT_RANGE(1, 1)));
    tdict *dense = MADE(tdict_exclude, td, KEYS(TDICT_KEY("agents")));
    assert_arrives(MADE(tdict_sub, dense, TDICT_INDEX(LIST(1, 1, 0))));
    assert_arrives(round_trip(MADE(tdict_index, td, TDICT_AT(1))));
}
END_TEST

START_TEST(a_ragged_stack_arrives_with_its_name_and_each_members_lock)
{
    tdict *narrow = ramp_dict(TDICT_SHAPE(2), A, TDICT_SHAPE(1), 0),
          *wide = ramp_dict(TDICT_SHAPE(3), A, TDICT_SHAPE(4), 9);
    add_ramp(wide, N_B, TDICT_INT8, TDICT_NO_DIMS, 1);
    tdict *stack = MADE(tdict_lazy_stack, DICTS(narrow, wide), 0);
    OK(tdict_set_dim_names(stack, NAMES("agent", "time")));
    OK(tdict_move_(stack, place_of(_i)));
    assert_arrives(stack);
    OK(tdict_unlock(stack));
    OK(tdict_lock(wide));
    tdict *got = round_trip(stack);
    ASSERT_NAMES(got, "agent time");
    ASSERT_BATCH(got, "[2, -1]");
    ck_assert(!tdict_is_locked(MADE(tdict_member, got, 0)));
    ck_assert(tdict_is_locked(MADE(tdict_member, got, 1)));
    got = round_trip(MADE(tdict_sub, stack, TDICT_INDEX(LIST(1, 0))));
    ASSERT_BATCH(got, "[2, -1]");
    ASSERT_VALUES(MADE(tdict_index, got, TDICT_AT(1)), A, 0, 1);
    if (_i != TDICT_HEAP)
        assert_aliases(stack);
}
END_TEST

START_TEST(a_dict_without_leaves_or_elements_keeps_its_backing)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(2));
    assert_arrives(MADE(tdict_clone, td, place_of(_i)));
    OK(tdict_add(td, A, TDICT_INT8, TDICT_SHAPE(0)));
    assert_arrives(MADE(tdict_clone, td, place_of(_i)));
    assert_arrives(MADE(tdict_empty_like, dense_sample(), TDICT_SHAPE(0, 2), place_of(_i)));
    assert_arrives(MADE(tdict_clone, MADE(tdict_new, TDICT_NO_DIMS), place_of(_i)));
}
END_TEST

START_TEST(the_lock_is_the_receivers_own)
{
    tdict *td = shared(dense_sample()), *got = round_trip(td);
    FAILS(tdict_delete(got, A), TDICT_E_LOCKED, "locked");
    FAILS(tdict_unlock(MADE(tdict_get_dict, got, N)), TDICT_E_LOCKED, "part of a locked");
    int fd;
    OK(tdict_fd(got, &fd));
    OK(tdict_unlock(got));
    OK(tdict_delete(got, N_B));
    ck_assert(tdict_is_locked(td));
    ASSERT_IS_SAMPLE(td);
}
END_TEST

static tdict_status relabel(tdict **held)
{
    tdict_status status = tdict_set_string_(*held, LABELS, "new");
    return status ? status : tdict_set_string_(*held, TASK, "push");
}

START_TEST(non_tensor_entries_are_shared_or_private_as_they_were)
{
    tdict *content = keep_dict(new_sample(1));
    OK(tdict_set_json_per_element(content, LABELS, "[0,\"one\",[2],null]"));
    const tdict_place *roomy = TDICT_OPTS(tdict_place, .backing = _i, .non_tensor_bytes = 16);
    tdict *td = MADE(tdict_clone, content, roomy);
    assert_arrives(MADE(tdict_index, td, TDICT_INDEX(tdict_term_slice(1, 4, 2))));
    ASSERT_SAYS(in_receiver(relabel), "labels=each:[\"new\",\"new\"]");
    ck_assert_str_eq(TEXT(tdict_get_json, td, LABELS),
                     _i == TDICT_HEAP ? "[0,\"one\",[2],null]" : "[0,\"new\",[2],\"new\"]");
    OK(tdict_set_string_(td, LABELS, "reply"));
    ck_assert_int_eq(strstr(in_receiver(look), "reply") != NULL, _i != TDICT_HEAP);

    /* One value for the whole batch. */
    td = MADE(tdict_clone, content, place_of(_i));
    assert_arrives(td);
    ASSERT_SAYS(in_receiver(relabel), "task=all:\"push\"");
    ck_assert_str_eq(TEXT(tdict_get_string, td, TASK), _i == TDICT_HEAP ? "reach" : "push");
}
END_TEST

START_TEST(each_leaf_of_a_mixed_dict_goes_its_own_way)
{
    tdict *td = ramp_dict(TDICT_SHAPE(3, 2), A, TDICT_NO_DIMS, 0), *in_shm = shared(td),
          *in_file = MADE(tdict_clone, td, TDICT_IN_FILE(NULL));
    OK(tdict_set_dict(td, N, in_shm));
    OK(tdict_set(td, TDICT_KEY("f"), TENSOR(tdict_get, in_file, A)));
    OK(tdict_set(td, TDICT_KEY("again"), TENSOR(tdict_get, in_shm, A)));
    ck_assert_uint_eq(descriptors_for(td), 2);
    assert_arrives(td);
    in_receiver(fill_with_7);
    ASSERT_VALUES(td, A, 0, 1, 2, 3, 4, 5);
    ASSERT_VALUES(in_shm, A, 7, 7, 7, 7, 7, 7);
    ASSERT_VALUES(in_file, A, 7, 7, 7, 7, 7, 7);
}
END_TEST

START_TEST(the_callers_read_only_memory_goes_by_value_and_stays_read_only)
{
    static const float values[] = {1, 2, 3};
    tdict_array array = *TDICT_ARRAY(values + 2, TDICT_FLOAT32, TDICT_SHAPE(3));
    array.strides[0] = -1;
    array.flags = TDICT_NO_WRITE;
    tdict *td = MADE(tdict_new, TDICT_SHAPE(3));
    OK(tdict_set(td, A, TENSOR(tdict_tensor_wrap, &array, NULL, NULL)));
    assert_arrives(td);
    ASSERT_VALUES(round_trip(td), A, 3, 2, 1);
    ASSERT_SAYS(in_receiver(fill_with_7), "read-only");
}
END_TEST

START_TEST(a_shared_leaf_may_run_backwards)
{
    tdict *owner = shared(dense_sample()), *td = MADE(tdict_new, TDICT_SHAPE(3));
    tdict_array array =
        *TDICT_ARRAY((float *)address_of(owner, A) + 5, TDICT_FLOAT32, TDICT_SHAPE(3));
    array.strides[0] = -2;
    OK(tdict_set(td, A, TENSOR(tdict_tensor_wrap, &array, NULL, NULL)));
    assert_aliases(MADE(tdict_index, td, TDICT_RANGE(0, 2)));
    ASSERT_VALUES(owner, A, 0, 1, 2, 1, 4, 1);
}
END_TEST

START_TEST(a_ipc_handle_of_shared_rows_is_small)
{
    enum { MANY = 20000, SMALL = 512 };
    static int64_t order[MANY];
    for (int64_t i = 0; i < MANY; i++)
        order[i] = i * 7 % MANY;
    tdict *td = shared(ramp_dict(TDICT_SHAPE(MANY), A, TDICT_NO_DIMS, 0));
    tdict *shuffled = MADE(tdict_sub, td, TDICT_ROWS(order, MANY));
    tdict *few = MADE(tdict_index, shuffled, TDICT_RANGE(1000, 1003));
    ck_assert_uint_lt(size_of_ipc_handle(td), SMALL);
    ck_assert_uint_lt(size_of_ipc_handle(few), SMALL);
    ASSERT_VALUES(round_trip(few), A, 7000, 7007, 7014);
}
END_TEST

START_TEST(a_stack_of_sub_dicts_takes_their_parent_once)
{
    tdict *parent = ramp_dict(TDICT_SHAPE(3), A, TDICT_SHAPE(1000), 0), *rows[3];
    for (int i = 0; i < 3; i++)
        rows[i] = MADE(tdict_sub, parent, TDICT_AT(i % 2));
    tdict *stack = MADE(tdict_lazy_stack, rows, 3, 0);
    ck_assert_uint_lt(size_of_ipc_handle(stack), 2 * size_of_ipc_handle(parent));
    assert_arrives(stack);
    tdict *got = round_trip(stack);
    OK(tdict_zero_(MADE(tdict_member, got, 0)));
    ck_assert(dicts_equal(MADE(tdict_member, got, 0), MADE(tdict_member, got, 2)));
}
END_TEST

START_TEST(a_ipc_handle_outlives_its_dict_and_can_be_opened_again)
{
    int descriptors = count_descriptors(), mappings = count_mappings();
    tdict *td, *first, *second;
    OK(tdict_clone(dense_sample(), place_of(_i), &td));
    tdict_ipc_handle *handle = ipc_handle_of(td);
    tdict_release(td);
    OK(open_ipc_handle(handle, &first));
    OK(open_ipc_handle(handle, &second));
    tdict_ipc_handle_release(handle);
    ck_assert_int_eq(count_descriptors(), descriptors + (_i != TDICT_HEAP));
    ck_assert_int_eq(count_mappings(), mappings + (_i != TDICT_HEAP));
    tdict_release(first);
    ASSERT_IS_SAMPLE(second);
    tdict_release(second);
    ck_assert_int_eq(count_descriptors(), descriptors);
    ck_assert_int_eq(count_mappings(), mappings);
}
END_TEST

START_TEST(damaged_or_cut_bytes_are_refused_and_unaligned_ones_are_not)
{
    AUTO_IPC_HANDLE tdict_ipc_handle *handle = ipc_handle_of(sample(4));
    size_t size, count;
    const char *whole = tdict_ipc_handle_bytes(handle, &size);
    const int *fds = tdict_ipc_handle_fds(handle, &count);
    AUTO_FREE char *room = calloc(size + 2, 1);
    char *bytes = memcpy(room + 1, whole, size);
    tdict *td;
    for (size_t at = 0; at < size; at++) {
        REQUIRE(tdict_ipc_handle_open(bytes, at, fds, count, &td) == TDICT_E_FORMAT, "cut at %zu",
                at);
        bytes[at] ^= 0x10;
        REQUIRE(tdict_ipc_handle_open(bytes, size, fds, count, &td) == TDICT_E_FORMAT, "byte %zu",
                at);
        bytes[at] ^= 0x10;
    }
    REFUSED(TDICT_E_FORMAT, "damaged", tdict_ipc_handle_open, bytes, size + 1, fds, count);
    ASSERT_IS_SAMPLE(MADE(tdict_ipc_handle_open, bytes, size, fds, count));
    bytes[0]++;
    REFUSED(TDICT_E_FORMAT, "not from libtdict", tdict_ipc_handle_open, bytes, size, fds, count);
}
END_TEST

START_TEST(bad_arguments_are_refused)
{
    AUTO_IPC_HANDLE tdict_ipc_handle *handle = ipc_handle_of(shared(dense_sample()));
    size_t size, count = 1;
    const void *bytes = tdict_ipc_handle_bytes(handle, &size);
    REFUSED(TDICT_E_ARG, "NULL", tdict_ipc_handle_new, NULL);
    REFUSED(TDICT_E_ARG, "NULL", tdict_ipc_handle_open, NULL, size, NULL, 0);
    REFUSED(TDICT_E_ARG, "NULL", tdict_ipc_handle_open, bytes, size, NULL, 1);
    REFUSED(TDICT_E_ARG, "needs 1 descriptors, and has 0", tdict_ipc_handle_open, bytes, size, NULL,
            0);
    REFUSED(TDICT_E_ARG, "and has 2", tdict_ipc_handle_open, bytes, size, COUNTED(int, -1, -1));
    ck_assert(!tdict_ipc_handle_bytes(NULL, &size) && !size);
    ck_assert(!tdict_ipc_handle_fds(NULL, &count) && !count);
    tdict_ipc_handle_release(NULL);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("IPC handles");
    TCase *tests = add_ipc_handle_case(suite, "IPC handles");
    add_variant_test(tests, every_view_arrives_and_aliases_what_is_not_private);
    tcase_add_loop_test(tests, odd_dtypes_keys_and_stacks_arrive, 0, BACKINGS);
    tcase_add_loop_test(tests, a_ragged_stack_arrives_with_its_name_and_each_members_lock, 0,
                        BACKINGS);
    tcase_add_loop_test(tests, a_dict_without_leaves_or_elements_keeps_its_backing, 0, BACKINGS);
    tcase_add_test(tests, the_lock_is_the_receivers_own);
    tcase_add_loop_test(tests, non_tensor_entries_are_shared_or_private_as_they_were, 0, BACKINGS);
    tcase_add_test(tests, each_leaf_of_a_mixed_dict_goes_its_own_way);
    tcase_add_test(tests, the_callers_read_only_memory_goes_by_value_and_stays_read_only);
    tcase_add_test(tests, a_shared_leaf_may_run_backwards);
    tcase_add_test(tests, a_ipc_handle_of_shared_rows_is_small);
    tcase_add_test(tests, a_stack_of_sub_dicts_takes_their_parent_once);
    tcase_add_loop_test(tests, a_ipc_handle_outlives_its_dict_and_can_be_opened_again, 0, BACKINGS);
    tcase_add_test(tests, damaged_or_cut_bytes_are_refused_and_unaligned_ones_are_not);
    tcase_add_test(tests, bad_arguments_are_refused);
    return suite;
}
