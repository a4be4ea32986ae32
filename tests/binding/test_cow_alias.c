/* The address of read-only memory at which a write does no harm. */
#include "support/ipc_handle.h"

#include <sys/mman.h>

static float *cow_alias_of(const tdict_tensor *tensor)
{
    void *data;
    OK(tdict_tensor_cow_alias(tensor, &data));
    return data;
}

/* Of rows 1 and 2, so that the leaf does not start where its storage does. */
static tdict_tensor *middle_of(const tdict *td)
{
    return TENSOR(tdict_get, MADE(tdict_index, td, TDICT_RANGE(1, 3)), OBS);
}

/* `reader` is a read-only new_sample(1) that `writer` can change. */
static void assert_copy_on_write(const tdict *reader, tdict *writer)
{
    float *alias = cow_alias_of(middle_of(reader));
    ck_assert_ptr_eq(alias, cow_alias_of(TENSOR(tdict_get, reader, OBS)) + 2);
    ASSERT_ITEMS(alias, float, 3, 4, 5, 6);
    OK(tdict_fill_(writer, OBS, tdict_int(7)));
    ASSERT_ITEMS(alias, float, 7, 7, 7, 7);
    alias[0] = 99;
    ASSERT_VALUES(reader, OBS, 7, 7, 7, 7, 7, 7, 7, 7);
    ASSERT_VALUES(writer, OBS, 7, 7, 7, 7, 7, 7, 7, 7);
    ck_assert_ptr_eq(cow_alias_of(middle_of(writer)), tdict_tensor_array(middle_of(writer))->data);
}

START_TEST(a_write_does_not_reach_a_file_of_any_format)
{
    const encoding *way;
    CHOOSE(way, _i);
    save_sample_in(way, 1, scratch_path(way->name));
    uint32_t before = fingerprint(scratch_path(way->name));
    float *alias =
        cow_alias_of(middle_of(keep_dict(open_as(scratch_path(way->name), TDICT_READ_ONLY))));
    ASSERT_ITEMS(alias, float, 3, 4, 5, 6);
    alias[0] = 99;
    ck_assert_uint_eq(fingerprint(scratch_path(way->name)), before);
    if (way->writes_through)
        assert_copy_on_write(keep_dict(open_as(scratch_path(way->name), TDICT_READ_ONLY)),
                             keep_dict(open_as(scratch_path(way->name), TDICT_READ_WRITE)));
}
END_TEST

START_TEST(a_write_does_not_reach_a_segment)
{
    tdict *writer = keep_dict(new_sample(1));
    int fd;
    OK(tdict_share_memory_(writer, NULL));
    OK(tdict_fd(writer, &fd));
    assert_copy_on_write(MADE(tdict_attach_fd, fd, TDICT_READ_ONLY), writer);
}
END_TEST

START_TEST(a_write_does_not_reach_a_board_and_the_alias_goes_with_the_version)
{
    AUTO_BOARD tdict_board *board = NULL;
    OK(tdict_board_new(keep_dict(new_sample(1)), NULL, &board));
    OK(tdict_board_publish(board, keep_dict(new_sample(50))));
    int descriptors = count_descriptors(), mappings = count_mappings();
    for (int was_sent = 0; was_sent < 2; was_sent++) {
        AUTO tdict *version = latest(board), *received = NULL;
        AUTO_IPC_HANDLE tdict_ipc_handle *handle = ipc_handle_of(version);
        tdict_tensor *tensor;
        OK(open_ipc_handle(handle, &received));
        OK(tdict_get(was_sent ? received : version, OBS, &tensor));
        ASSERT_ITEMS(cow_alias_of(tensor), float, 50, 51, 52);
        cow_alias_of(tensor)[0] = 99;
        ck_assert(is_sample(version, 50) && is_sample(received, 50));
        tdict_tensor_release(tensor);
    }
    ck_assert_int_eq(count_descriptors(), descriptors);
    ck_assert_int_eq(count_mappings(), mappings);
}
END_TEST

START_TEST(a_leaf_that_is_mapped_late_or_whose_file_has_gone_has_one)
{
    OK(tdict_save(keep_dict(new_many_leaves(70)), scratch_path("a/"), NULL));
    tdict *td = keep_dict(open_as(scratch_path("a"), TDICT_READ_ONLY));
    tdict_tensor *late = TENSOR(tdict_get, td, TDICT_KEY("k69"));
    cow_alias_of(late)[0] = 99;
    ASSERT_VALUES(td, TDICT_KEY("k69"), 69, -69);
    remove_tree(scratch_path("a"));
    ck_assert(cow_alias_of(late)[0] == 99);
    tdict_tensor *orphan = TENSOR(tdict_get, td, TDICT_KEY("k1"));
    ck_assert_int_eq(((const int32_t *)(void *)cow_alias_of(orphan))[1], -1);
    cow_alias_of(orphan)[0] = 99;
    ASSERT_VALUES(td, TDICT_KEY("k1"), 1, -1);
}
END_TEST

START_TEST(the_callers_memory_has_one_only_if_it_can_be_written)
{
    float *page = mmap(NULL, 16, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ck_assert_ptr_ne(page, MAP_FAILED);
    tdict_array array = *TDICT_ARRAY(page + 1, TDICT_FLOAT32, TDICT_SHAPE(2));
    array.flags = TDICT_NO_WRITE;
    tdict_tensor *tensor = TENSOR(tdict_tensor_wrap, &array, NULL, NULL);
    REFUSED(TDICT_E_NO_VIEW, "protected", tdict_tensor_cow_alias, tensor);
    REFUSED(TDICT_E_ARG, "NULL", tdict_tensor_cow_alias, NULL);
    array.shape[0] = 0;
    ck_assert_ptr_eq(cow_alias_of(TENSOR(tdict_tensor_wrap, &array, NULL, NULL)), page + 1);
    ck_assert_int_eq(mprotect(page, 16, PROT_READ | PROT_WRITE), 0);
    if (madvise(page, 16, 23 /* MADV_POPULATE_WRITE */))
        SKIP("this kernel cannot say whether memory is writable");
    ck_assert_ptr_eq(cow_alias_of(tensor), page + 1);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("copy-on-write aliases");
    TCase *tests = add_kinds_case(suite, "copy-on-write aliases");
    add_encoding_test(tests, a_write_does_not_reach_a_file_of_any_format, 1);
    tcase_add_test(tests, a_write_does_not_reach_a_segment);
    tcase_add_test(tests, a_write_does_not_reach_a_board_and_the_alias_goes_with_the_version);
    tcase_add_test(tests, a_leaf_that_is_mapped_late_or_whose_file_has_gone_has_one);
    tcase_add_test(tests, the_callers_memory_has_one_only_if_it_can_be_written);
    return suite;
}
