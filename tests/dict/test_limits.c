/* The stated limits, at and just past each, and arguments that make no sense. */
#include "base/opts.h"
#include "support/kinds.h"

#include <pthread.h>
#include <stdio.h>

#define HUGE_LENGTH ((int64_t)1 << 40)

static tdict_shape ones(int rank)
{
    static int64_t dims[TDICT_MAX_RANK + 1];
    for (size_t d = 0; d < COUNT(dims); d++)
        dims[d] = 1;
    return (tdict_shape){rank, dims};
}

static tdict_key path_of(size_t depth)
{
    static const char *parts[TDICT_MAX_DEPTH + 1];
    for (size_t i = 0; i < COUNT(parts); i++)
        parts[i] = "k";
    return (tdict_key){depth, parts, NULL};
}

START_TEST(a_batch_size_may_have_the_most_dims)
{
    tdict *td = ramp_dict(ones(TDICT_MAX_RANK), A, TDICT_NO_DIMS, 7);
    ASSERT_VALUES(MADE(tdict_clone, td, TDICT_IN_SHM(NULL)), A, 7);
    REFUSED(TDICT_E_LIMIT, "17 dims are over the limit of 16", tdict_new, ones(TDICT_MAX_RANK + 1));
    REFUSED(TDICT_E_LIMIT, "17 dims", tdict_tensor_new, TDICT_BOOL, ones(TDICT_MAX_RANK + 1), NULL);
    FAILS(tdict_add(td, N, TDICT_BOOL, ones(1)), TDICT_E_LIMIT, "17 dims");
    FAILS(tdict_set_(td, A, FLOATS(ones(TDICT_MAX_RANK + 1), 0)), TDICT_E_LIMIT, "17 dims");
    REFUSED(TDICT_E_LIMIT, "17 dims", tdict_lazy_stack, DICTS(td), 0);
    REFUSED(TDICT_E_LIMIT, "17 dims", tdict_sub, td, TDICT_INDEX(tdict_term_new_axis()));
}
END_TEST

START_TEST(no_view_or_copy_gives_a_leaf_too_many_dims)
{
    tdict *td = ramp_dict(ones(1), N_B, ones(TDICT_MAX_RANK - 1), 7);
    REFUSED(TDICT_E_LIMIT, "17 dims", tdict_unsqueeze, td, 0);
    REFUSED(TDICT_E_LIMIT, "17 dims", tdict_expand, td, ones(2));
    REFUSED(TDICT_E_LIMIT, "17 dims", tdict_view, td, ones(2));
    REFUSED(TDICT_E_LIMIT, "17 dims", tdict_empty_like, td, ones(2), NULL);
    REFUSED(TDICT_E_LIMIT, "17 dims", tdict_stack, DICTS(td), 0, NULL);
    REFUSED(TDICT_E_LIMIT, "17 dims", tdict_get_copy, MADE(tdict_lazy_stack, DICTS(td), 0), N_B);
}
END_TEST

START_TEST(dicts_nest_to_the_greatest_depth)
{
    const tdict_key deepest = path_of(TDICT_MAX_DEPTH);
    tdict *td = ramp_dict(ones(1), deepest, TDICT_NO_DIMS, 7);
    tdict *shared = MADE(tdict_clone, td, TDICT_IN_SHM(NULL));
    ASSERT_VALUES(MADE(tdict_index, shared, TDICT_AT(0)), deepest, 7);
    ck_assert(
        dicts_equal(td, MADE(tdict_unflatten_keys, MADE(tdict_flatten_keys, td, NULL), NULL)));

    tdict *outer = MADE(tdict_new, ones(1)),
          *innermost = MADE(tdict_get_dict, td, path_of(TDICT_MAX_DEPTH - 1));
    FAILS(tdict_add(outer, path_of(TDICT_MAX_DEPTH + 1), TDICT_BOOL, TDICT_NO_DIMS), TDICT_E_LIMIT,
          "limit of 64");
    FAILS(tdict_set_dict(outer, N, td), TDICT_E_LIMIT, "limit of 64");
    FAILS(tdict_set_dict(innermost, N, outer), TDICT_E_LIMIT, "limit of 64");
    REFUSED(TDICT_E_LIMIT, "limit of 64", tdict_lazy_stack, DICTS(td), 0);
}
END_TEST

START_TEST(a_chain_grown_from_its_inner_end_stops_at_the_greatest_depth)
{
    tdict *inner = MADE(tdict_new, TDICT_NO_DIMS);
    for (int level = 1; level < TDICT_MAX_DEPTH; level++) {
        tdict *next = MADE(tdict_new, TDICT_NO_DIMS);
        OK(tdict_set_dict(inner, N, next));
        inner = next;
    }
    FAILS(tdict_set_dict(inner, N, MADE(tdict_new, TDICT_NO_DIMS)), TDICT_E_LIMIT, "limit of 64");
}
END_TEST

START_TEST(keys_and_dim_names_may_have_the_most_bytes)
{
    char too_long[TDICT_MAX_KEY_BYTES + 2] = {0};
    memset(too_long, 'x', TDICT_MAX_KEY_BYTES + 1);
    const char *longest = too_long + 1;
    tdict *td = ramp_dict(ones(1), TDICT_KEY("n", longest), TDICT_NO_DIMS, 7);
    OK(tdict_set_dim_names(td, &longest));
    FAILS(tdict_add(td, TDICT_KEY(too_long), TDICT_BOOL, TDICT_NO_DIMS), TDICT_E_LIMIT,
          "4097 bytes");
    FAILS(tdict_rename_key(td, N, TDICT_KEY(too_long), 0), TDICT_E_LIMIT, "4097 bytes");
    FAILS(tdict_set_dim_names(td, NAMES(too_long)), TDICT_E_LIMIT, "4097 bytes");
    REFUSED(TDICT_E_LIMIT, "4098 bytes", tdict_flatten_keys, td, NULL);
    tdict *shared = MADE(tdict_clone, td, TDICT_IN_SHM(NULL));
    ASSERT_VALUES(shared, TDICT_KEY("n", longest), 7);
    ck_assert(!strcmp(tdict_dim_name(shared, 0), longest));
}
END_TEST

START_TEST(one_level_may_have_the_most_entries)
{
    tdict *td = MADE(tdict_new, TDICT_NO_DIMS);
    tdict_tensor *value = TENSOR(tdict_tensor_new, TDICT_BOOL, TDICT_NO_DIMS, NULL);
    for (int i = 0; i < TDICT_MAX_ENTRIES; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        if (tdict_set(td, TDICT_KEY(name), value))
            ck_abort_msg("entry %d: %s", i, tdict_last_error());
    }
    FAILS(tdict_set(td, A, value), TDICT_E_LIMIT, "1048576 entries");
    OK(tdict_set(td, TDICT_KEY("7"), value));
    OK(tdict_rename_key(td, TDICT_KEY("7"), A, 0));
    ck_assert(tdict_contains(td, A) && tdict_contains(td, TDICT_KEY("1048575")));

    tdict *shared = MADE(tdict_clone, td, TDICT_IN_SHM(NULL));
    int fd;
    OK(tdict_fd(shared, &fd));
    ck_assert(dicts_equal(MADE(tdict_attach_fd, fd, TDICT_READ_ONLY), td));
}
END_TEST

START_TEST(a_stack_may_have_the_most_members)
{
    static tdict *members[TDICT_MAX_ENTRIES + 1];
    tdict *one = MADE(tdict_new, TDICT_NO_DIMS);
    for (size_t i = 0; i < COUNT(members); i++)
        members[i] = one;
    REFUSED(TDICT_E_LIMIT, "1048577 members", tdict_lazy_stack, members, COUNT(members), 0);
    tdict *stack = MADE(tdict_lazy_stack, members, TDICT_MAX_ENTRIES, 0);
    FAILS(tdict_append_member(stack, one), TDICT_E_LIMIT, "1048577 members");
    ASSERT_BATCH(stack, "[1048576]");
}
END_TEST

START_TEST(a_dict_cannot_contain_itself)
{
    tdict *td = dense_sample(), *child = MADE(tdict_get_dict, td, N);
    tdict *stack = MADE(tdict_lazy_stack, DICTS(td), -1),
          *holder = MADE(tdict_new, TDICT_SHAPE(3, 2));
    OK(tdict_set_dict(holder, TDICT_KEY("back"), td));
    tdict *const routes[] = {td, stack, holder, MADE(tdict_sub, td, TDICT_RANGE(0, 3))};
    for (size_t i = 0; i < COUNT(routes); i++) {
        FAILS(tdict_set_dict(td, A, routes[i]), TDICT_E_ARG, "contain itself");
        FAILS(tdict_set_dict(child, A, routes[i]), TDICT_E_ARG, "contain itself");
    }
    FAILS(tdict_update(td, holder), TDICT_E_ARG, "contain itself");
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(shapes_that_cannot_be_addressed_are_refused)
{
    const tdict_shape vast = TDICT_SHAPE(HUGE_LENGTH, HUGE_LENGTH);
    tdict *td = ramp_dict(ones(1), A, TDICT_SHAPE(1 << 16), 0);
    REFUSED(TDICT_E_SHAPE, "negative", tdict_new, TDICT_SHAPE(-1));
    REFUSED(TDICT_E_LIMIT, "too large", tdict_new, vast);
    REFUSED(TDICT_E_LIMIT, "too large", tdict_new, TDICT_SHAPE(0, HUGE_LENGTH, HUGE_LENGTH));
    REFUSED(TDICT_E_LIMIT, "too large", tdict_tensor_new, TDICT_COMPLEX128,
            TDICT_SHAPE(INT64_MAX / 8), NULL);
    REFUSED(TDICT_E_LIMIT, "too large", tdict_expand, td, vast);
    REFUSED(TDICT_E_LIMIT, "too large", tdict_view, td, vast);
    REFUSED(TDICT_E_LIMIT, "too large", tdict_empty_like, td, TDICT_SHAPE(HUGE_LENGTH), NULL);
    REFUSED(TDICT_E_LIMIT, "too large", tdict_clone,
            MADE(tdict_expand, td, TDICT_SHAPE(HUGE_LENGTH)), NULL);
    FAILS(tdict_add(MADE(tdict_new, TDICT_SHAPE(HUGE_LENGTH)), A, TDICT_BOOL,
                    TDICT_SHAPE(HUGE_LENGTH)),
          TDICT_E_LIMIT, "too large");
    tdict_array array = tdict_array_of("ab", TDICT_INT8, TDICT_SHAPE(2));
    array.strides[0] = INT64_MIN;
    REFUSED(TDICT_E_LIMIT, "strides", tdict_tensor_wrap, &array, NULL, NULL);
}
END_TEST

START_TEST(a_stack_cannot_overflow_its_batch_size)
{
    tdict *members[256], *wide = MADE(tdict_new, TDICT_SHAPE((int64_t)1 << 56));
    for (size_t i = 0; i < COUNT(members); i++)
        members[i] = wide;
    REFUSED(TDICT_E_LIMIT, "too large", tdict_stack, members, COUNT(members), 0, NULL);
    REFUSED(TDICT_E_LIMIT, "too large", tdict_cat, members, COUNT(members), 0, NULL);
}
END_TEST

START_TEST(malformed_values_are_refused)
{
    tdict *td = dense_sample();
    REFUSED(TDICT_E_ARG, "negative rank", tdict_new, (tdict_shape){-1, NULL});
    const tdict_shape no_dims = {2, NULL};
    REFUSED(TDICT_E_ARG, "NULL dims", tdict_new, no_dims);
    REFUSED(TDICT_E_ARG, "NULL dims", tdict_view, td, no_dims);
    REFUSED(TDICT_E_ARG, "NULL dims", tdict_empty_like, td, no_dims, NULL);
    FAILS(tdict_set_batch_size(td, no_dims), TDICT_E_ARG, "NULL dims");
    FAILS(tdict_add(td, TDICT_ROOT, TDICT_BOOL, TDICT_NO_DIMS), TDICT_E_ARG, "no parts");
    FAILS(tdict_delete(td, TDICT_KEY("n", NULL)), TDICT_E_ARG, "part 1");
    FAILS(tdict_delete(td, (tdict_key){1, NULL, NULL}), TDICT_E_ARG, "no parts");
    FAILS(tdict_add(td, A, 99, TDICT_NO_DIMS), TDICT_E_DTYPE, "99 is not a dtype");
    FAILS(tdict_fill_(td, A, (tdict_scalar){0}), TDICT_E_ARG, "tdict_int()");
    FAILS(tdict_rename_key(td, A, N, TDICT_NO_WRITE), TDICT_E_ARG, "TDICT_NO_WRITE");
    REFUSED(TDICT_E_ARG, "TDICT_NO_WRITE", tdict_keys, td, TDICT_NO_WRITE);
    REFUSED(TDICT_E_ARG, "TDICT_NO_WRITE", tdict_select, td, KEYS(A), TDICT_NO_WRITE);
    tdict_array elsewhere = *FLOATS(TDICT_NO_DIMS, 0);
    elsewhere.device.type = 9;
    REFUSED(TDICT_E_UNSUPPORTED, "device type 9", tdict_tensor_wrap, &elsewhere, NULL, NULL);
    ASSERT_IS_SAMPLE(td);
}
END_TEST

#define NULL_REFUSED(...) REFUSED(TDICT_E_ARG, "NULL", __VA_ARGS__)

START_TEST(calls_with_a_result_refuse_null)
{
    tdict *td = dense_sample();
    const tdict_array *mask = BOOLS(TDICT_SHAPE(3, 2), 1, 1, 1, 1, 1, 1);
    FAILS(tdict_new(TDICT_NO_DIMS, NULL), TDICT_E_ARG, "'out' is NULL");
    NULL_REFUSED(tdict_get, NULL, A);
    NULL_REFUSED(tdict_get_copy, NULL, A);
    NULL_REFUSED(tdict_get_dict, NULL, A);
    NULL_REFUSED(tdict_get_json, NULL, A);
    NULL_REFUSED(tdict_get_string, NULL, A);
    NULL_REFUSED(tdict_keys, NULL, 0);
    NULL_REFUSED(tdict_to_string, NULL);
    NULL_REFUSED(tdict_index, NULL, TDICT_AT(0));
    NULL_REFUSED(tdict_sub, NULL, TDICT_AT(0));
    NULL_REFUSED(tdict_lazy_stack, NULL, 1, 0);
    NULL_REFUSED(tdict_member, NULL, 0);
    NULL_REFUSED(tdict_view, NULL, ones(1));
    NULL_REFUSED(tdict_permute, NULL, ones(1));
    NULL_REFUSED(tdict_transpose, NULL, 0, 0);
    NULL_REFUSED(tdict_squeeze, NULL, 0);
    NULL_REFUSED(tdict_unsqueeze, NULL, 0);
    NULL_REFUSED(tdict_expand, NULL, ones(1));
    NULL_REFUSED(tdict_split, NULL, 1, 0);
    NULL_REFUSED(tdict_split_sizes, td, NULL, 1, 0);
    NULL_REFUSED(tdict_chunk, NULL, 1, 0);
    NULL_REFUSED(tdict_unbind, NULL, 0);
    NULL_REFUSED(tdict_shallow_copy, NULL);
    NULL_REFUSED(tdict_select, td, NULL, 1, 0);
    NULL_REFUSED(tdict_exclude, NULL, KEYS(A));
    NULL_REFUSED(tdict_flatten_keys, NULL, NULL);
    NULL_REFUSED(tdict_unflatten_keys, NULL, NULL);
    NULL_REFUSED(tdict_clone, NULL, NULL);
    NULL_REFUSED(tdict_contiguous, NULL, NULL);
    NULL_REFUSED(tdict_empty_like, NULL, ones(1), NULL);
    NULL_REFUSED(tdict_index_copy, NULL, TDICT_AT(0), NULL);
    NULL_REFUSED(tdict_reshape_copy, NULL, ones(1), NULL);
    NULL_REFUSED(tdict_cat, DICTS(td, NULL), 0, NULL);
    NULL_REFUSED(tdict_gather, td, 0, NULL, NULL);
    NULL_REFUSED(tdict_where, td, mask, NULL, NULL, NULL);
    NULL_REFUSED(tdict_where_scalar, td, NULL, tdict_int(0), NULL);
    NULL_REFUSED(tdict_plan_new, td, NULL, 0);
    NULL_REFUSED(tdict_tensor_wrap, NULL, NULL, NULL);
    NULL_REFUSED(tdict_tensor_to_dlpack, NULL);
    NULL_REFUSED(tdict_tensor_from_dlpack, NULL);
}
END_TEST

START_TEST(other_calls_refuse_null)
{
    tdict *td = dense_sample();
    const tdict_status statuses[] = {tdict_set_batch_size(NULL, ones(1)),
                                     tdict_set_dim_names(NULL, NULL),
                                     tdict_add(NULL, A, TDICT_BOOL, ones(1)),
                                     tdict_set(td, A, NULL),
                                     tdict_set_dict(td, A, NULL),
                                     tdict_update(td, NULL),
                                     tdict_delete(NULL, A),
                                     tdict_rename_key(NULL, A, N, 0),
                                     tdict_read(td, A, NULL),
                                     tdict_peek(td, A, NULL),
                                     tdict_lock(NULL),
                                     tdict_unlock(NULL),
                                     tdict_append_member(NULL, td),
                                     tdict_set_(td, A, NULL),
                                     tdict_set_at_(td, A, NULL, TDICT_AT(0)),
                                     tdict_update_(td, NULL, 0),
                                     tdict_update_at_(NULL, td, TDICT_AT(0), 0),
                                     tdict_copy_(NULL, td),
                                     tdict_fill_(NULL, A, tdict_int(0)),
                                     tdict_zero_(NULL),
                                     tdict_masked_fill_(td, NULL, tdict_int(0)),
                                     tdict_plan_run(NULL, NULL, NULL, 1),
                                     tdict_describe(td, A, NULL),
                                     tdict_equal(td, NULL, &(bool){0}),
                                     tdict_allclose(td, td, NULL, NULL),
                                     tdict_set_json(td, A, NULL),
                                     tdict_set_json_(td, A, NULL),
                                     tdict_set_json_per_element(td, A, NULL),
                                     tdict_set_string(td, A, NULL),
                                     tdict_set_string_(NULL, A, ""),
                                     tdict_dtype_from_name(NULL, &(tdict_dtype){0})};
    for (size_t i = 0; i < COUNT(statuses); i++)
        ck_assert_msg(statuses[i] == TDICT_E_ARG, "call %zu gave %s", i,
                      tdict_status_name(statuses[i]));
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(calls_that_cannot_fail_accept_null)
{
    tdict_release(NULL);
    tdict_tensor_release(NULL);
    tdict_list_release(NULL);
    tdict_key_list_release(NULL);
    tdict_plan_release(NULL);
    tdict_string_free(NULL);
    ck_assert(!tdict_retain(NULL) && !tdict_tensor_retain(NULL) && !tdict_tensor_array(NULL));
    ck_assert(!tdict_contains(NULL, A) && !tdict_is_locked(NULL) && !tdict_dim_name(NULL, 0));
    ck_assert(!tdict_list_size(NULL) && !tdict_list_items(NULL) && !tdict_key_list_size(NULL));
    ck_assert_int_eq(tdict_batch_size(NULL).rank, 0);
    ck_assert_int_eq(tdict_stack_dim(NULL), -1);
}
END_TEST

START_TEST(options_may_come_from_older_and_newer_programs)
{
    tdict *td = dense_sample();
    const tdict_place older = {
        .struct_size = offsetof(tdict_place, name), .backing = TDICT_SHM, .flags = ~0u};
    tdict_place read;
    OK(TDI_OPTS_READ(&read, &older, backing)); /* as if a release had ended there */
    ck_assert(read.backing == TDICT_SHM && !read.flags);
    REFUSED(TDICT_E_ARG, "no release has had struct_size 8", tdict_clone, td, &older);
    struct {
        tdict_place known;
        uint64_t added;
    } newer = {.known = {.struct_size = sizeof newer, .backing = TDICT_SHM}};
    ck_assert(tdict_is_shared(MADE(tdict_clone, td, &newer.known)));
    OK(TDI_OPTS_READ(&read, &newer.known, device));
    ck_assert_uint_eq(read.struct_size, sizeof read);
    newer.added = 1;
    REFUSED(TDICT_E_UNSUPPORTED, "does not know", tdict_clone, td, &newer.known);
    REFUSED(TDICT_E_ARG, "struct_size 0", tdict_clone, td, &(tdict_place){.backing = TDICT_SHM});
    REFUSED(TDICT_E_ARG, "no mode", tdict_clone, td, TDICT_OPTS(tdict_place, .mode = 0400));
    REFUSED(TDICT_E_ARG, "not a backing", tdict_clone, td,
            TDICT_OPTS(tdict_place, .backing = TDICT_MIXED));

    struct {
        tdict_memory_info known;
        uint64_t added;
    } info = {{.struct_size = sizeof info}, 7};
    OK(tdict_memory_info_of(TDICT_RAM_DEVICE, &info.known));
    ck_assert(info.known.struct_size == sizeof info && !info.added);

    char *metadata = &(char){0};
    REFUSED(TDICT_E_ARG, "'path'", tdict_open, NULL,
            TDICT_OPTS(tdict_open_opts, .metadata = &metadata));
    ck_assert_ptr_null(metadata);
}
END_TEST

static void *fail_on_another_key(void *td)
{
    bool starts_empty = !*tdict_last_error();
    bool fails = tdict_delete(td, TDICT_KEY("theirs")) == TDICT_E_KEY;
    return starts_empty && fails ? strdup(tdict_last_error()) : NULL;
}

START_TEST(each_thread_has_its_own_error_message)
{
    tdict *mine = dense_sample(), *theirs = dense_sample();
    ck_assert_int_eq(tdict_delete(mine, TDICT_KEY("mine")), TDICT_E_KEY);
    pthread_t thread;
    void *message = NULL;
    ck_assert_int_eq(pthread_create(&thread, NULL, fail_on_another_key, theirs), 0);
    ck_assert_int_eq(pthread_join(thread, &message), 0);
    ck_assert_pstr_eq(keep_text(message), "key ['theirs']: no such key");
    ck_assert_str_eq(tdict_last_error(), "key ['mine']: no such key");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("limits");
    TCase *tests = add_kinds_case(suite, "limits");
    tcase_add_test(tests, a_batch_size_may_have_the_most_dims);
    tcase_add_test(tests, no_view_or_copy_gives_a_leaf_too_many_dims);
    tcase_add_test(tests, dicts_nest_to_the_greatest_depth);
    tcase_add_test(tests, a_chain_grown_from_its_inner_end_stops_at_the_greatest_depth);
    tcase_add_test(tests, keys_and_dim_names_may_have_the_most_bytes);
    tcase_add_test(tests, one_level_may_have_the_most_entries);
    tcase_add_test(tests, a_stack_may_have_the_most_members);
    tcase_add_test(tests, a_dict_cannot_contain_itself);
    tcase_add_test(tests, shapes_that_cannot_be_addressed_are_refused);
    tcase_add_test(tests, a_stack_cannot_overflow_its_batch_size);
    tcase_add_test(tests, malformed_values_are_refused);
    tcase_add_test(tests, calls_with_a_result_refuse_null);
    tcase_add_test(tests, other_calls_refuse_null);
    tcase_add_test(tests, calls_that_cannot_fail_accept_null);
    tcase_add_test(tests, options_may_come_from_older_and_newer_programs);
    tcase_add_test(tests, each_thread_has_its_own_error_message);
    return suite;
}
