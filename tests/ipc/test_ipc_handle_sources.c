/* IPC handles of files, directories and boards, and descriptors that are lost or wrong. */
#include "support/ipc_handle.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

enum { WIDE = 70, TIMES = 20 };

static tdict *opened(const char *name, tdict_access access)
{
    return keep_dict(open_as(scratch_path(name), access));
}

static void save(tdict *new_dict, const char *name)
{
    OK(tdict_save(keep_dict(new_dict), scratch_path(name), NULL));
}

START_TEST(every_format_arrives_with_the_access_that_it_was_opened_with)
{
    const encoding *way;
    CHOOSE(way, _i);
    save_sample_in(way, 1, scratch_path(way->name));
    tdict *reader = opened(way->name, TDICT_READ_ONLY);
    ck_assert_uint_eq(descriptors_for(reader), 0);
    assert_arrives(MADE(tdict_index, reader, TDICT_RANGE(1, 3)));
    assert_arrives(round_trip(reader));
    ASSERT_SAYS(in_receiver(fill_with_7), "read-only");

    tdict *copy = opened(way->name, TDICT_COPY_ON_WRITE);
    OK(tdict_fill_(copy, OBS, tdict_int(5)));
    ck_assert_uint_eq(descriptors_for(copy), 0);
    assert_arrives(copy);
    ck_assert_str_ne(in_receiver(fill_with_7), all_about(copy));
    ck_assert(holds_sample_in(way, scratch_path(way->name), 1));
    if (!way->writes_through)
        return;

    tdict *writer = opened(way->name, TDICT_READ_WRITE);
    assert_aliases(MADE(tdict_sub, writer, TDICT_INDEX(LIST(3, 1))));
    OK(tdict_flush(round_trip(writer)));
    ASSERT_VALUES(opened(way->name, TDICT_READ_ONLY), OBS, 1, 2, 1, 1, 5, 6, 1, 1);
    deliver(reader);
    OK(tdict_zero_(writer));
    ck_assert_str_eq(in_receiver(look), all_about(reader));
}
END_TEST

START_TEST(leaves_that_were_expanded_into_a_scratch_file_go_by_value)
{
    const encoding *way;
    CHOOSE(way, ENCODINGS - 1 - _i);
    const char *path = scratch_path(way->name);
    OK(save_in(way, keep_dict(new_noise(4, 1 << 19)), path));
    assert_arrives(MADE(tdict_open, path, TDICT_OPTS(tdict_open_opts, .max_memory = 1)));
}
END_TEST

START_TEST(a_directory_without_leaves_or_elements_is_still_one_of_files)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(2));
    for (int leaves = 0; leaves < 2; leaves++) {
        save(tdict_retain(td), "a/");
        assert_arrives(opened("a", _i));
        put_zeros(td, A, TDICT_INT8, TDICT_SHAPE(0));
    }
}
END_TEST

START_TEST(a_wide_directory_takes_no_descriptor)
{
    save(new_many_leaves(WIDE), "a/");
    tdict *reader = opened("a", TDICT_READ_ONLY), *writer = opened("a", TDICT_READ_WRITE);
    ck_assert_uint_eq(descriptors_for(reader), 0);
    assert_many_leaves(round_trip(round_trip(reader)), WIDE);
    assert_aliases(writer);
    assert_arrives(reader);
    ASSERT_SAYS(in_receiver(fill_with_7), "read-only");
    OK(tdict_fill_(writer, TDICT_KEY("k69"), tdict_int(9)));
    ck_assert_str_eq(in_receiver(look), all_about(reader));
}
END_TEST

static tdict_status pass_on_to_self(tdict **held)
{
    int descriptors = count_descriptors(), mappings = count_mappings();
    AUTO_IPC_HANDLE tdict_ipc_handle *handle = ipc_handle_of(*held);
    tdict *copies[TIMES];
    for (int i = 0; i < TIMES; i++) {
        MUST(open_ipc_handle(handle, &copies[i]));
        REQUIRE(dicts_equal(copies[i], *held), "copy %d differs", i);
    }
    REQUIRE(count_descriptors() == descriptors && count_mappings() == mappings,
            "%d more descriptors, %d more mappings", count_descriptors() - descriptors,
            count_mappings() - mappings);
    for (int i = 0; i < TIMES; i++)
        tdict_release(copies[i]);
    return TDICT_OK;
}

START_TEST(what_is_mapped_is_not_mapped_again)
{
    const char *name = _i % 2 ? "a/" : "a.tdict";
    save(new_many_leaves(WIDE), name);
    tdict *td = opened(name, _i / 2 ? TDICT_READ_WRITE : TDICT_READ_ONLY);
    tdict *rows = MADE(tdict_lazy_stack, DICTS(td, td, td), 0);
    assert_arrives(rows);
    ck_assert_str_eq(in_receiver(pass_on_to_self), all_about(rows));
    OK(pass_on_to_self(&rows));
    ck_assert_ptr_eq(address_of(round_trip(td), TDICT_KEY("k69")),
                     address_of(td, TDICT_KEY("k69")));
}
END_TEST

START_TEST(a_file_that_has_changed_size_is_not_read_past_its_mapping)
{
    save(new_bulk(8), "a.npy");
    save(new_bulk(1 << 20), "b.npy");
    size_t size;
    AUTO_FREE char *larger = read_file(scratch_path("b.npy"), &size);
    tdict *before = opened("a.npy", TDICT_READ_ONLY);
    int fd = open(scratch_path("a.npy"), O_WRONLY);
    ck_assert_int_eq(write(fd, larger, size), size);
    tdict *after = open_as(scratch_path("a.npy"), TDICT_READ_ONLY);
    tdict_ipc_handle *handle = ipc_handle_of(after);
    const void *bytes = tdict_ipc_handle_bytes(handle, &size);
    memcpy(larger, bytes, size);
    tdict_ipc_handle_release(handle);
    tdict_release(after);
    after = MADE(tdict_ipc_handle_open, larger, size, NULL, 0);
    ck_assert_ptr_ne(address_of(after, OBS), address_of(before, OBS));
    ck_assert(dicts_equal(after, opened("b.npy", TDICT_READ_ONLY)));
    ck_assert_int_eq(ftruncate(fd, 200), 0);
    REFUSED(TDICT_E_STATE, "cut short", tdict_ipc_handle_new, after);
    close(fd);
}
END_TEST

START_TEST(a_replaced_file_goes_by_descriptor_or_by_value_or_is_refused)
{
    save(new_sample(1), "a.tdict");
    save(new_sample(1), "a/");
    tdict *file = opened("a.tdict", TDICT_READ_WRITE), *directory = opened("a", TDICT_READ_WRITE);
    tdict *reader = opened("a", TDICT_READ_ONLY);
    AUTO_IPC_HANDLE tdict_ipc_handle *earlier = ipc_handle_of(directory);
    save(new_sample(50), "a.tdict");
    save(new_sample(50), "a/");
    AUTO_IPC_HANDLE tdict_ipc_handle *of_file = ipc_handle_of(file);
    assert_aliases(file);
    ck_assert(holds_sample(scratch_path("a.tdict"), 50));
    in_receiver(let_go);
    ASSERT_SAYS(deliver_with(of_file, -1), "descriptor of a file did not arrive");

    assert_arrives(reader);
    REFUSED(TDICT_E_STATE, "removed or replaced", tdict_ipc_handle_new, directory);
    ASSERT_SAYS(deliver_by_path(earlier), "obs.memmap: it has been replaced");
    ck_assert(is_sample(MADE(open_ipc_handle, earlier), 1));
}
END_TEST

START_TEST(a_directory_may_be_renamed_but_a_replaced_leaf_is_refused_by_name)
{
    save(new_sample(1), "a/");
    save(new_sample(50), "other/");
    tdict *td = opened("a", TDICT_READ_WRITE);
    ck_assert_int_eq(rename(scratch_path("a"), scratch_path("b")), 0);
    assert_aliases(td);
    OK(tdict_flush(td));
    ck_assert_int_eq(rename(scratch_path("other/obs.memmap"), scratch_path("b/obs.memmap")), 0);
    REFUSED(TDICT_E_STATE, "obs.memmap has been removed or replaced", tdict_ipc_handle_new, td);
}
END_TEST

enum { NAMELESS_SEGMENT, NAMELESS_FILE, NAMED_SEGMENT, NEW_FILE, OPENED_FILE, SOURCES };

static const char *segment_name(const char *name)
{
    static char text[64];
    snprintf(text, sizeof text, "tdict-ipc-%d-%s", getpid(), name);
    return text;
}

static tdict *sample_in(int source, const char *name)
{
    tdict *td = keep_dict(new_sample(1));
    const char *path = scratch_path(name);
    if (source >= OPENED_FILE) {
        OK(save_as(td, path, TDICT_FORMAT_NATIVE));
        td = opened(name, TDICT_READ_WRITE);
    } else if (source == NAMELESS_SEGMENT || source == NAMED_SEGMENT)
        OK(tdict_share_memory_(td, source == NAMED_SEGMENT ? segment_name(name) : NULL));
    else
        OK(tdict_memmap_(td, source == NEW_FILE ? path : NULL));
    OK(tdict_fd(td, &(int){0})); /* or a file would go by its path */
    return td;
}

START_TEST(a_lost_descriptor_is_made_up_for_by_a_mapping_or_a_path)
{
    tdict *td = sample_in(_i, "a");
    AUTO_IPC_HANDLE tdict_ipc_handle *handle = ipc_handle_of(td);
    size_t size;
    const void *bytes = tdict_ipc_handle_bytes(handle, &size);
    tdict *here = MADE(tdict_ipc_handle_open, bytes, size, COUNTED(int, -1));
    ck_assert_ptr_eq(address_of(here, OBS), address_of(td, OBS));
    if (_i < NAMED_SEGMENT) {
        ASSERT_SAYS(deliver_with(handle, -1), "the sender must live until");
        return;
    }
    ck_assert_str_eq(deliver_with(handle, -1), all_about(td));
    in_receiver(fill_with_7);
    ASSERT_VALUES(td, REWARD, 7, 7, 7, 7);
}
END_TEST

START_TEST(a_wrong_descriptor_is_refused)
{
    AUTO_IPC_HANDLE tdict_ipc_handle *handle = ipc_handle_of(sample_in(_i, "a")),
                                     *twin = ipc_handle_of(sample_in(_i, "b"));
    int ends[2], directory = open(scratch_path(""), O_RDONLY | O_DIRECTORY);
    ck_assert_int_eq(pipe(ends), 0);
    const int wrong[] = {*tdict_ipc_handle_fds(twin, NULL), ends[0], directory};
    for (int i = 0; i < COUNT(wrong); i++)
        ASSERT_SAYS(deliver_with(handle, wrong[i]), "is not the one that was packed");
}
END_TEST

static tdict_status keep_only_a_forwarded_copy(tdict **held)
{
    AUTO_IPC_HANDLE tdict_ipc_handle *handle = ipc_handle_of(*held);
    (void)let_go(held);
    return open_ipc_handle(handle, held);
}

START_TEST(a_version_is_held_by_a_ipc_handle_then_by_the_receiver_and_by_whom_that_sends_it_to)
{
    AUTO_BOARD tdict_board *board = new_board(NULL);
    publish(board, 1);
    tdict *version = latest(board), *rows;
    OK(tdict_index(version, TDICT_RANGE(1, 3), &rows));
    const char *expected = all_about(rows);
    tdict_ipc_handle *handle = ipc_handle_of(rows);
    tdict_release(rows);
    tdict_release(version);
    publish(board, 3);
    ASSERT_SAYS(deliver_with(handle, -1), "did not arrive");
    ck_assert_str_eq(deliver_with(handle, *tdict_ipc_handle_fds(handle, NULL)), expected);
    tdict_ipc_handle_release(handle);
    publish(board, 3);
    ASSERT_SAYS(in_receiver(fill_with_7), "read-only");
    ck_assert_str_eq(in_receiver(keep_only_a_forwarded_copy), expected);
    publish(board, 3);
    ck_assert_str_eq(in_receiver(look), expected);
    ck_assert_int_eq(copies_in(board), 3);

    /* Its copy serves again: another version is held, and the board does not grow. */
    in_receiver(let_go);
    keep_dict(latest(board));
    publish(board, 3);
    ck_assert_int_eq(copies_in(board), 3);
}
END_TEST

START_TEST(two_versions_with_strings_go_in_one_ipc_handle)
{
    tdict *td = keep_dict(new_sample(1)), *versions[2], *both;
    AUTO_BOARD tdict_board *board = NULL;
    OK(tdict_board_new(td, NULL, &board));
    versions[0] = latest(board);
    OK(tdict_set_string_(td, TASK, "push"));
    OK(tdict_board_publish(board, td));
    versions[1] = latest(board);
    OK(tdict_lazy_stack(versions, 2, 0, &both));
    const char *expected = all_about(both);
    tdict *here = round_trip(both);
    deliver(here);
    tdict_release(both);
    tdict_release(versions[0]);
    tdict_release(versions[1]);
    for (int i = 0; i < 3; i++)
        OK(tdict_board_publish(board, keep_dict(new_sample(50))));
    ck_assert_str_eq(all_about(here), expected);
    ck_assert_str_eq(in_receiver(look), expected);
}
END_TEST

START_TEST(the_rows_of_a_shared_replay_buffer_go_by_reference)
{
    tdict *td = dense_sample();
    tdict_replay *replay;
    OK(tdict_replay_new(td, 3, TDICT_IN_SHM(NULL), NULL, &replay));
    assert_arrives(tdict_replay_data(replay));
    OK(tdict_replay_extend(replay, td, 0, NULL));
    ck_assert_str_eq(in_receiver(look), all_about(tdict_replay_data(replay)));
    tdict_replay_release(replay);
}
END_TEST

/* Bytes that outlast their IPC handle, which would keep the source mapped. */
static struct {
    char bytes[8192];
    size_t size;
} kept;

static void *open_over_and_over(void *unused)
{
    for (int i = 0; i < 200; i++) {
        AUTO tdict *td = NULL;
        MUST(tdict_ipc_handle_open(kept.bytes, kept.size, NULL, 0, &td));
        REQUIRE(*(float *)tdict_data(td, OBS, TDICT_FLOAT32) == 1, "a wrong value");
    }
    return unused;
}

START_TEST(threads_may_open_and_release_the_same_source)
{
    const char *name = _i ? "a/" : "a.tdict";
    save(new_sample(1), name);
    int descriptors = count_descriptors(), mappings = count_mappings();
    tdict *td = open_as(scratch_path(name), TDICT_READ_WRITE);
    tdict_ipc_handle *handle = ipc_handle_of(td);
    const void *bytes = tdict_ipc_handle_bytes(handle, &kept.size);
    ck_assert_uint_le(kept.size, sizeof kept.bytes);
    memcpy(kept.bytes, bytes, kept.size);
    tdict_ipc_handle_release(handle);
    tdict_release(td);
    pthread_t other;
    ck_assert_int_eq(pthread_create(&other, NULL, open_over_and_over, NULL), 0);
    open_over_and_over(NULL);
    pthread_join(other, NULL);
    ck_assert_int_eq(count_descriptors(), descriptors);
    ck_assert_int_eq(count_mappings(), mappings);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("IPC handle sources");
    TCase *tests = add_ipc_handle_case(suite, "IPC handle sources");
    add_encoding_test(tests, every_format_arrives_with_the_access_that_it_was_opened_with, 1);
    tcase_add_loop_test(tests, leaves_that_were_expanded_into_a_scratch_file_go_by_value, 0, 3);
    tcase_add_loop_test(tests, a_directory_without_leaves_or_elements_is_still_one_of_files, 0,
                        ACCESS_MODES);
    tcase_add_test(tests, a_wide_directory_takes_no_descriptor);
    tcase_add_loop_test(tests, what_is_mapped_is_not_mapped_again, 0, 4);
    tcase_add_test(tests, a_file_that_has_changed_size_is_not_read_past_its_mapping);
    tcase_add_test(tests, a_replaced_file_goes_by_descriptor_or_by_value_or_is_refused);
    tcase_add_test(tests, a_directory_may_be_renamed_but_a_replaced_leaf_is_refused_by_name);
    tcase_add_loop_test(tests, a_lost_descriptor_is_made_up_for_by_a_mapping_or_a_path, 0, SOURCES);
    tcase_add_loop_test(tests, a_wrong_descriptor_is_refused, 0, SOURCES);
    tcase_add_test(
        tests, a_version_is_held_by_a_ipc_handle_then_by_the_receiver_and_by_whom_that_sends_it_to);
    tcase_add_test(tests, two_versions_with_strings_go_in_one_ipc_handle);
    tcase_add_test(tests, the_rows_of_a_shared_replay_buffer_go_by_reference);
    tcase_add_loop_test(tests, threads_may_open_and_release_the_same_source, 0, 2);
    return suite;
}
