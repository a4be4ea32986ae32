/* Dicts in shared memory. Other programs use /dev/shm meanwhile, so names carry the pid, and a test
 * that lists, fills or sweeps it mounts one of its own. */
#include "support/files.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define SHM "/dev/shm"

enum { MIB = 1 << 20 };

static char path[64];
static const char *const name = path + sizeof SHM;

static void choose_name(void)
{
    snprintf(path, sizeof path, SHM "/tdict-test-%d", getpid());
}

static tdict *new_shared(const char *segment)
{
    tdict *td = new_sample(1);
    OK(tdict_share_memory_(td, segment));
    return td;
}

static struct stat stat_of_segment(const tdict *td)
{
    int fd;
    struct stat file;
    OK(tdict_fd(td, &fd));
    ck_assert_int_eq(fstat(fd, &file), 0);
    return file;
}

static void leave_dead_segment(const char *segment)
{
    pid_t child = fork();
    if (!child) {
        new_shared(segment);
        raise(SIGKILL);
    }
    assert_child_killed(child);
}

static void assert_private_shm_is_empty(void)
{
    struct statvfs system;
    ck_assert_int_eq(statvfs(SHM, &system), 0);
    ck_assert_uint_eq(system.f_bfree, system.f_blocks);
    ck_assert_int_eq(count_names(SHM), 0);
}

START_TEST(a_dict_takes_one_descriptor_and_one_mapping)
{
    AUTO tdict *expected = new_menagerie();
    int descriptors = count_descriptors(), mappings = count_mappings(), fd;
    tdict *td = new_menagerie();
    OK(tdict_share_memory_(td, _i ? name : NULL));
    ck_assert(tdict_is_shared(td) && tdict_is_locked(td) && !tdict_is_memmap(td));
    assert_same_contents(td, expected);
    ck_assert_int_eq(count_descriptors(), descriptors + 1);
    ck_assert_int_eq(count_mappings(), mappings + 1);
    OK(tdict_fd(td, &fd));
    ck_assert_int_eq(fcntl(fd, F_GETFD), FD_CLOEXEC);
    struct stat segment = stat_of_segment(td);
    ck_assert_uint_eq(segment.st_nlink, _i);
    ck_assert_int_ge(segment.st_blocks * 512, segment.st_size);
    tdict_release(td);
    ck_assert_int_eq(count_descriptors(), descriptors);
    ck_assert_int_eq(count_mappings(), mappings);
}

START_TEST(a_name_lasts_until_its_maker_drops_the_last_view)
{
    umask(0);
    tdict *td = new_shared(name), *row;
    ck_assert_uint_eq(stat_of(path).st_mode & 0777, 0600);
    int fd = shm_open(name, O_RDONLY, 0);
    ck_assert_int_ge(fd, 0);
    close(fd);
    OK(tdict_index(td, TDICT_AT(0), &row));
    tdict_release(td);
    OK(tdict_attach(name, TDICT_READ_WRITE, &td));
    tdict_release(td);
    pid_t child = fork();
    if (!child) {
        tdict_release(row);
        _exit(0);
    }
    assert_child_succeeds(child);

    AUTO tdict *attached = NULL;
    OK(tdict_attach(name - 1, TDICT_READ_ONLY, &attached)); /* with the slash */
    tdict_release(row);
    FAILS(tdict_attach(name, TDICT_READ_ONLY, &td), TDICT_E_NOT_FOUND, name);
    ck_assert(is_sample(attached, 1));
}

START_TEST(attaching_by_name_gives_the_access_asked_for)
{
    AUTO tdict *owner = new_shared(name), *td = NULL;
    OK(tdict_attach(name, _i, &td));
    ck_assert_int_eq(tdict_is_shared(td), _i != TDICT_COPY_ON_WRITE);
    assert_access(td, owner, _i);
}

START_TEST(attaching_by_descriptor_gives_the_access_asked_for)
{
    AUTO tdict *owner = new_shared(NULL), *td = NULL;
    int ends[2];
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    int descriptors = count_descriptors();
    OK(tdict_send_fd(owner, ends[0]));
    OK(tdict_receive_fd(ends[1], _i, &td));
    ck_assert_int_eq(count_descriptors(), descriptors + 1);
    assert_access(td, owner, _i);
}

START_TEST(a_process_forked_earlier_receives_the_dict)
{
    int ends[2];
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    pid_t child = fork();
    if (!child) {
        tdict *received;
        _exit(tdict_receive_fd(ends[1], TDICT_READ_WRITE, &received) ||
              tdict_fill_(received, REWARD, tdict_int(-5)));
    }
    AUTO tdict *td = new_shared(NULL);
    OK(tdict_send_fd(td, ends[0]));
    assert_child_succeeds(child);
    ASSERT_VALUES(td, REWARD, -5, -5, -5, -5);
}

START_TEST(a_wrong_or_closed_socket_is_an_error)
{
    AUTO tdict *td = new_shared(NULL);
    tdict *received;
    int ends[2], pipe_ends[2];
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) | pipe(pipe_ends), 0);
    FAILS(tdict_send_fd(td, pipe_ends[1]), TDICT_E_ARG, "not a Unix socket");
    FAILS(tdict_attach_fd(pipe_ends[0], TDICT_READ_ONLY, &received), TDICT_E_FORMAT, "regular");
    ck_assert_int_eq(write(ends[1], "x", 1), 1);
    FAILS(tdict_receive_fd(ends[0], TDICT_READ_ONLY, &received), TDICT_E_FORMAT, "no descriptor");
    close(ends[1]);
    FAILS(tdict_receive_fd(ends[0], TDICT_READ_ONLY, &received), TDICT_E_OS, "cannot receive");
    signal(SIGPIPE, SIG_DFL);
    tdict_status status = tdict_send_fd(td, ends[0]);
    int error = errno;
    ck_assert_int_eq(status, TDICT_E_OS);
    ck_assert_int_eq(error, EPIPE);
}

START_TEST(only_the_whole_unchanged_dict_has_a_descriptor)
{
    int fd;
    AUTO tdict *td = new_sample(1), *rows = NULL, *sub = NULL, *nested = NULL, *part = NULL;
    FAILS(tdict_fd(td, &fd), TDICT_E_STATE, "tdict_share_memory_");
    OK(tdict_share_memory_(td, NULL));
    OK(tdict_index(td, TDICT_RANGE(0, 2), &rows));
    OK(tdict_sub(td, TDICT_ROWS(((int64_t[]){3, 2, 1, 0}), 4), &sub));
    OK(tdict_get_dict(td, TDICT_KEY("next"), &nested));
    OK(tdict_select(td, &OBS, 1, 0, &part));
    const tdict *const views[] = {rows, sub, nested, part};
    for (int i = 0; i < 4; i++)
        FAILS(tdict_fd(views[i], &fd), TDICT_E_STATE, "view");
    OK(tdict_unlock(td));
    OK(tdict_fd(td, &fd));
    OK(tdict_rename_key(td, TASK, TDICT_KEY("goal"), 0));
    FAILS(tdict_fd(td, &fd), TDICT_E_STATE, "has changed");
}

START_TEST(an_empty_dict_can_be_shared_and_attached)
{
    AUTO tdict *td = NULL, *attached = NULL;
    OK(tdict_new(TDICT_SHAPE(3, 0), &td));
    OK(tdict_share_memory_(td, name));
    OK(tdict_attach(name, TDICT_READ_ONLY, &attached));
    ck_assert(tdict_is_shared(td) && tdict_is_shared(attached));
    assert_same_contents(attached, td);
}

START_TEST(a_name_in_use_is_refused)
{
    AUTO tdict *owner = new_shared(name), *rival = new_sample(50), *attached = NULL;
    FAILS(tdict_share_memory_(rival, name), TDICT_E_EXISTS, name);
    ck_assert(tdict_backing_of(rival) == TDICT_HEAP && !tdict_is_locked(rival));
    OK(tdict_attach(name, TDICT_READ_ONLY, &attached));
    ck_assert(is_sample(attached, 1) && is_sample(owner, 1));
}

START_TEST(a_malformed_name_is_refused)
{
    char too_long[NAME_MAX + 2] = {0};
    memset(too_long, 'n', NAME_MAX + 1);
    const char *const names[] = {"", "/", ".", "..", "a/b", too_long};
    AUTO tdict *td = new_sample(1), *attached = NULL;
    for (int i = 0; i < COUNT(names); i++) {
        FAILS(tdict_share_memory_(td, names[i]), TDICT_E_ARG, "not a segment name");
        FAILS(tdict_attach(names[i], TDICT_READ_ONLY, &attached), TDICT_E_ARG, "not a segment");
    }
}

START_TEST(a_name_is_taken_over_once_all_its_users_are_dead)
{
    mount_private_tmpfs(SHM, MIB); /* if permitted: safe from other programs' sweeps */
    leave_dead_segment(name);
    AUTO tdict *heir = new_sample(50), *attached = NULL;
    tdict *survivor;
    OK(tdict_attach(name, TDICT_READ_ONLY, &survivor));
    FAILS(tdict_share_memory_(heir, name), TDICT_E_EXISTS, "in use");
    tdict_release(survivor);
    OK(tdict_share_memory_(heir, name));
    OK(tdict_attach(name, TDICT_READ_ONLY, &attached));
    ck_assert(is_sample(attached, 50));
}

START_TEST(a_maker_leaves_alone_a_name_that_has_passed_to_another)
{
    tdict *first = new_shared(name);
    ck_assert_int_eq(shm_unlink(name), 0);
    AUTO tdict *second = new_shared(name);
    tdict_release(first);
    ck_assert_uint_eq(stat_of(path).st_ino, stat_of_segment(second).st_ino);
}

START_TEST(something_else_at_the_name_is_neither_used_nor_replaced)
{
    enum { SYMLINK, FIFO, PLAIN_FILE };
    AUTO tdict *td = new_sample(1), *attached = NULL;
    const char *target = scratch_path("target");
    OK(tdict_save(td, target, NULL));
    if (_i == PLAIN_FILE)
        write_text(path, "another program's");
    else
        ck_assert_int_eq(_i == FIFO ? mkfifo(path, 0600) : symlink(target, path), 0);
    uint32_t before = fingerprint(path);
    FAILS(tdict_share_memory_(td, name), TDICT_E_EXISTS, name);
    FAILS(tdict_attach(name, TDICT_READ_ONLY, &attached),
          _i == SYMLINK ? TDICT_E_OS : TDICT_E_FORMAT, name);
    ck_assert_uint_eq(fingerprint(path), before);
    ck_assert(holds_sample(target, 1));
    unlink(path);
}

START_TEST(a_sweep_removes_dead_segments_and_nothing_else)
{
    if (!mount_private_tmpfs(SHM, MIB))
        SKIP(NO_MOUNTS);
    leave_dead_segment("dead");
    leave_dead_segment("also dead");
    leave_dead_segment("attached");
    AUTO tdict *live = new_shared("live"), *attached = NULL;
    OK(tdict_attach("attached", TDICT_READ_ONLY, &attached));
    OK(tdict_save(live, SHM "/saved.tdict", NULL));
    write_text(SHM "/foreign", "another program's");
    ck_assert_int_eq(chmod(SHM "/foreign", S_ISVTX | 0600) | mkfifo(SHM "/fifo", 0600) |
                         symlink("dead", SHM "/link"),
                     0);
    size_t removed;
    OK(tdict_shm_sweep(&removed));
    ck_assert_uint_eq(removed, 2);
    ck_assert(!exists(SHM "/dead") && !exists(SHM "/also dead"));
    OK(tdict_shm_sweep(NULL));
    ck_assert_int_eq(count_names(SHM), 6);
}

START_TEST(a_sweep_never_takes_a_segment_that_is_being_made)
{
    if (!mount_private_tmpfs(SHM, MIB))
        SKIP(NO_MOUNTS);
    AUTO tdict *source = new_sample(1);
    pid_t parent = getpid(), sweeper = fork();
    if (!sweeper) {
        for (size_t removed = 0; !removed && getppid() == parent;)
            MUST(tdict_shm_sweep(&removed));
        _exit(1);
    }
    for (int i = 0; i < 2000; i++) {
        AUTO tdict *td = NULL, *attached = NULL;
        MUST(tdict_clone(source, TDICT_IN_SHM(name), &td));
        MUST(tdict_attach(name, TDICT_READ_ONLY, &attached));
    }
    kill(sweeper, SIGKILL);
    assert_child_killed(sweeper);
}

static tdict *pattern;
static const char *pattern_name;

static void share_pattern(void)
{
    AUTO tdict *td = NULL;
    MUST(tdict_clone(pattern, TDICT_IN_SHM(pattern_name), &td));
}

START_TEST(sigkill_leaves_no_nameless_segment)
{
    if (!mount_private_tmpfs(SHM, 8 * MIB))
        SKIP(NO_MOUNTS);
    AUTO tdict *td = pattern = new_bulk(MIB);
    for (int i = 0; i < 100; i++) {
        kill_at_random(share_pattern, 2000);
        assert_private_shm_is_empty();
    }
}

START_TEST(sigkill_leaves_a_name_whole_or_absent_and_free_to_take)
{
    bool is_private = mount_private_tmpfs(SHM, 8 * MIB);
    AUTO tdict *td = pattern = new_bulk(MIB / 16);
    OK(tdict_fill_(td, OBS, tdict_int(3)));
    pattern_name = name;
    for (int i = 0; i < 100; i++) {
        kill_at_random(share_pattern, 2000);
        AUTO tdict *left = NULL;
        if (tdict_attach(name, TDICT_READ_ONLY, &left) != TDICT_E_NOT_FOUND)
            ck_assert(dicts_equal(left, td));
    }
    share_pattern();
    ck_assert(!exists(path));
    if (is_private)
        assert_private_shm_is_empty();
}

START_TEST(a_small_dev_shm_refuses_a_name_and_sends_the_nameless_elsewhere)
{
    if (!mount_private_tmpfs(SHM, MIB))
        SKIP(NO_MOUNTS);
    AUTO tdict *td = new_bulk(2 * MIB), *attached = NULL;
    FAILS(tdict_share_memory_(td, name), TDICT_E_NO_SPACE, "2097344 bytes: 1048576 are free");
    ck_assert_ptr_nonnull(strstr(tdict_last_error(), "--shm-size"));
    ck_assert_int_eq(tdict_backing_of(td), TDICT_HEAP);

    int fd;
    OK(tdict_share_memory_(td, NULL));
    assert_private_shm_is_empty();
    OK(tdict_fd(td, &fd));
    ck_assert_int_eq(ftruncate(fd, 0), -1);
    OK(tdict_attach_fd(fd, TDICT_READ_WRITE, &attached));
    ck_assert(tdict_is_shared(td) && tdict_is_shared(attached));
    OK(tdict_fill_(attached, OBS, tdict_int(3)));
    ck_assert(dicts_equal(td, attached));
}

START_TEST(the_file_size_limit_is_an_error_and_not_a_signal)
{
    AUTO tdict *td = new_bulk(2 * MIB);
    set_soft_limit(RLIMIT_FSIZE, MIB);
    FAILS(tdict_share_memory_(td, _i ? name : NULL), TDICT_E_LIMIT, "1048576 (ulimit -f)");
    ck_assert(!exists(path));
}

START_TEST(sharing_a_partly_shared_dict_moves_only_the_rest)
{
    AUTO tdict *parent = new_shared(NULL), *td = NULL;
    OK(tdict_shallow_copy(parent, &td));
    add_ramp(td, TDICT_KEY("next", "own"), TDICT_INT8, TDICT_NO_DIMS, 5);
    ck_assert_int_eq(tdict_backing_of(td), TDICT_MIXED);
    FAILS(tdict_share_memory_(td, name), TDICT_E_STATE, "clone");
    FAILS(tdict_memmap_(td, NULL), TDICT_E_STATE, "clone");
    OK(tdict_share_memory_(td, NULL));
    ck_assert(tdict_is_shared(td));
    ASSERT_VALUES(td, TDICT_KEY("next", "own"), 5, 6, 7, 8);
    pid_t child = fork();
    if (!child)
        _exit(tdict_fill_(td, TDICT_KEY("next"), tdict_int(9)));
    assert_child_succeeds(child);
    ASSERT_VALUES(parent, REWARD, 9, 9, 9, 9);
    ASSERT_VALUES(td, TDICT_KEY("next", "own"), 9, 9, 9, 9);
    int fd;
    FAILS(tdict_fd(td, &fd), TDICT_E_STATE, "clone");
}

static void count_release(void *count)
{
    ++*(int *)count;
}

START_TEST(a_wrapped_pointer_into_a_segment_is_shared_and_keeps_it_mapped)
{
    tdict *parent = new_shared(NULL);
    tdict_array leaf, after;
    tdict_tensor *tensor;
    int releases = 0;
    OK(tdict_peek(parent, OBS, &leaf));
    float *row = (float *)leaf.data + 2;
    OK(tdict_tensor_wrap(TDICT_ARRAY(row, TDICT_FLOAT32, TDICT_SHAPE(2)), count_release, &releases,
                         &tensor));
    ck_assert_int_eq(releases, 1);
    AUTO tdict *td = NULL;
    OK(tdict_new(TDICT_NO_DIMS, &td));
    OK(tdict_set(td, OBS, tensor));
    tdict_tensor_release(tensor);
    tdict_release(parent);
    ck_assert(tdict_is_shared(td));
    OK(tdict_share_memory_(td, NULL));
    OK(tdict_peek(td, OBS, &after));
    ck_assert_ptr_eq(after.data, row);
    ASSERT_VALUES(td, OBS, 3, 4);
}

START_TEST(non_tensor_writes_cross_a_fork_within_their_room)
{
    AUTO tdict *td = new_sample(1), *row = NULL;
    OK(tdict_move_(td, TDICT_OPTS(tdict_place, .backing = TDICT_SHM, .non_tensor_bytes = 16)));
    OK(tdict_index(td, TDICT_AT(2), &row));
    pid_t child = fork();
    if (!child)
        _exit(tdict_set_string_(row, TASK, "fourteen bytes"));
    assert_child_succeeds(child);
    FAILS(tdict_set_string_(td, TASK, "a good deal more than sixteen bytes"), TDICT_E_NO_SPACE,
          "non_tensor_bytes");
    char *json;
    OK(tdict_get_json(td, TASK, &json));
    ck_assert_str_eq(json, "[\"reach\",\"reach\",\"fourteen bytes\",\"reach\"]");
    tdict_string_free(json);
}

START_TEST(overlap_between_two_mappings_of_a_segment_does_not_smear)
{
    enum { ROWS = 5000 };
    AUTO tdict *td = NULL, *twin = NULL, *head = NULL;
    OK(tdict_new(TDICT_SHAPE(ROWS), &td));
    add_ramp(td, OBS, TDICT_FLOAT32, TDICT_NO_DIMS, 0);
    OK(tdict_share_memory_(td, name));
    OK(tdict_attach(name, _i, &twin));
    OK(tdict_index(twin, TDICT_RANGE(0, ROWS / 2), &head));
    OK(tdict_update_at_(td, head, TDICT_INDEX(tdict_term_slice(1, TDICT_END, 2)), 0));
    double *values = read_values(td, OBS, NULL);
    for (int i = 0; i < ROWS; i++) {
        int expected = i % 2 ? i / 2 : i;
        REQUIRE(values[i] == expected, "row %d is %g", i, values[i]);
    }
    free(values);
}

START_TEST(many_leaves_need_no_more_descriptors_or_mappings)
{
    set_soft_limit(RLIMIT_NOFILE, DESCRIPTOR_LIMIT);
    AUTO tdict *td = new_many_leaves(MANY_LEAVES), *attached = NULL;
    int descriptors = count_descriptors(), mappings = count_mappings();
    OK(tdict_share_memory_(td, name));
    OK(tdict_attach(name, TDICT_READ_WRITE, &attached));
    assert_many_leaves(attached, MANY_LEAVES);
    ck_assert_int_eq(count_descriptors(), descriptors + 2);
    ck_assert_int_eq(count_mappings(), mappings + 2);
}

START_TEST(an_array_in_another_mapping_of_the_segment_counts_as_overlap)
{
    AUTO tdict *td = new_sample(1), *twin = NULL;
    int fd;
    tdict_array reversed;
    OK(tdict_share_memory_(td, NULL));
    OK(tdict_fd(td, &fd));
    OK(tdict_attach_fd(fd, TDICT_READ_ONLY, &twin));
    OK(tdict_peek(twin, REWARD, &reversed));
    reversed.data = (int64_t *)reversed.data + 3;
    reversed.strides[0] = -1;
    OK(tdict_set_(td, REWARD, &reversed));
    ASSERT_VALUES(td, REWARD, 4, 3, 2, 1);
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("shm");
    TCase *tests = add_case(suite, "segments");
    tcase_add_checked_fixture(tests, choose_name, NULL);
    tcase_add_loop_test(tests, a_dict_takes_one_descriptor_and_one_mapping, 0, 2);
    tcase_add_test(tests, a_name_lasts_until_its_maker_drops_the_last_view);
    tcase_add_loop_test(tests, attaching_by_name_gives_the_access_asked_for, 0, ACCESS_MODES);
    tcase_add_loop_test(tests, attaching_by_descriptor_gives_the_access_asked_for, 0, ACCESS_MODES);
    tcase_add_test(tests, a_process_forked_earlier_receives_the_dict);
    tcase_add_test(tests, a_wrong_or_closed_socket_is_an_error);
    tcase_add_test(tests, only_the_whole_unchanged_dict_has_a_descriptor);
    tcase_add_test(tests, an_empty_dict_can_be_shared_and_attached);
    tcase_add_test(tests, a_name_in_use_is_refused);
    tcase_add_test(tests, a_malformed_name_is_refused);
    tcase_add_test(tests, a_name_is_taken_over_once_all_its_users_are_dead);
    tcase_add_test(tests, a_maker_leaves_alone_a_name_that_has_passed_to_another);
    tcase_add_loop_test(tests, something_else_at_the_name_is_neither_used_nor_replaced, 0, 3);
    tcase_add_test(tests, a_sweep_removes_dead_segments_and_nothing_else);
    tcase_add_test(tests, a_sweep_never_takes_a_segment_that_is_being_made);
    tcase_add_test(tests, sigkill_leaves_no_nameless_segment);
    tcase_add_test(tests, sigkill_leaves_a_name_whole_or_absent_and_free_to_take);
    tcase_add_test(tests, a_small_dev_shm_refuses_a_name_and_sends_the_nameless_elsewhere);
    tcase_add_loop_test(tests, the_file_size_limit_is_an_error_and_not_a_signal, 0, 2);
    tcase_add_test(tests, sharing_a_partly_shared_dict_moves_only_the_rest);
    tcase_add_test(tests, a_wrapped_pointer_into_a_segment_is_shared_and_keeps_it_mapped);
    tcase_add_test(tests, non_tensor_writes_cross_a_fork_within_their_room);
    tcase_add_loop_test(tests, overlap_between_two_mappings_of_a_segment_does_not_smear, 0,
                        ACCESS_MODES);
    tcase_add_test(tests, many_leaves_need_no_more_descriptors_or_mappings);
    tcase_add_test(tests, an_array_in_another_mapping_of_the_segment_counts_as_overlap);
    return suite;
}
