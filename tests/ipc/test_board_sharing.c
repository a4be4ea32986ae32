/* A board among processes that attach, stop and die, one event at a time, and at the system's
 * limits. */
#include "support/board.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PATIENCE = 60 };

/* Run `body` in a child, until that stops itself. */
static pid_t run_until_stopped(bool (*body)(void *context), void *context)
{
    pid_t child = fork();
    if (!child)
        _exit(!body(context));
    int status;
    ck_assert_int_eq(waitpid(child, &status, WUNTRACED), child);
    ck_assert_msg(WIFSTOPPED(status), "the child ended with status 0x%x", (unsigned)status);
    return child;
}

static void end_stopped_child(pid_t child, bool by_force)
{
    kill(child, by_force ? SIGKILL : SIGCONT);
    (by_force ? assert_child_killed : assert_child_succeeds)(child);
}

static bool keep_inherited_view(void *view)
{
    raise(SIGSTOP);
    return version_in(view) == 1;
}

static bool keep_own_view(void *board)
{
    tdict *view;
    return !tdict_board_latest(board, &view, NULL) && keep_inherited_view(view);
}

START_TEST(a_stopped_reader_keeps_its_version_and_a_dead_one_does_not)
{
    bool inherits = _i & 1, dies = _i & 2;
    AUTO_BOARD tdict_board *board = new_board(NULL);
    tdict *view = inherits ? latest(board) : NULL;
    pid_t reader = inherits ? run_until_stopped(keep_inherited_view, view)
                            : run_until_stopped(keep_own_view, board);
    tdict_release(view);
    publish(board, 5);
    ck_assert_int_eq(copies_in(board), 3);
    end_stopped_child(reader, dies);
    AUTO tdict *another = latest(board);
    publish(board, 5);
    ck_assert_int_eq(copies_in(board), 3);
}
END_TEST

START_TEST(a_child_that_releases_a_view_leaves_the_parents_alone)
{
    AUTO_BOARD tdict_board *board = new_board(TDICT_IN_SHM(board_name));
    AUTO tdict *view = latest(board);
    pid_t child = fork();
    if (!child) {
        tdict_release(view);
        tdict_board_release(board);
        _exit(0);
    }
    assert_child_succeeds(child);
    publish(board, 4);
    ck_assert_int_eq(version_in(view), 1);
    ck_assert(exists(board_path));
}
END_TEST

static void *trap;
static size_t page_bytes;

static void stop_at_trap(int signal)
{
    (void)signal;
    raise(SIGSTOP);
    mprotect(trap, page_bytes, PROT_READ | PROT_WRITE);
}

/* The source has an unreadable page, so the copy gets exactly that far. */
static bool publish_with_a_stop(void *board)
{
    tdict *weights = new_weights((int64_t)tdict_board_version(board) + 1);
    char *middle = (char *)tdict_data(weights, PROOF_BODY, TDICT_INT64) + COPY_BYTES / 3;
    page_bytes = (size_t)getpagesize();
    trap = middle - (uintptr_t)middle % page_bytes;
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = stop_at_trap}, NULL);
    return !mprotect(trap, page_bytes, PROT_NONE) && !tdict_board_publish(board, weights);
}

START_TEST(a_writer_halted_mid_publish_leaves_the_last_version)
{
    bool dies = _i & 1, needs_new_copy = _i & 2;
    AUTO_BOARD tdict_board *board = new_board(NULL);
    AUTO tdict *first = needs_new_copy ? latest(board) : NULL;
    publish(board, 1);
    pid_t writer = run_until_stopped(publish_with_a_stop, board);
    assert_latest(board, 2);
    FAILS(publish_next(board), TDICT_E_STATE, "another writer");
    FAILS(tdict_board_wait(board, 3, 0), TDICT_E_TIMEOUT, "version 3");
    end_stopped_child(writer, dies);
    assert_latest(board, dies ? 2 : 3);
    publish(board, 1);
    assert_latest(board, dies ? 3 : 4);
    ck_assert_int_eq(copies_in(board), 2 + needs_new_copy);
    ck_assert(!first || version_in(first) == 1);
}
END_TEST

START_TEST(an_attached_handle_follows_the_board_as_it_grows)
{
    bool by_name = _i & 1;
    tdict_access access = _i & 2 ? TDICT_READ_WRITE : TDICT_READ_ONLY;
    AUTO_BOARD tdict_board *board = new_board(by_name ? TDICT_IN_SHM(board_name) : NULL),
                           *other = NULL;
    OK(by_name ? tdict_board_attach(board_name, access, &other)
               : tdict_board_attach_fd(tdict_board_fd(board), access, &other));
    ck_assert_int_eq(copies_in(other), 2);
    enum { HELD = 4 };
    tdict *views[HELD];
    for (int i = 0; i < HELD; i++) {
        views[i] = latest(other);
        publish(access == TDICT_READ_WRITE && i % 2 ? other : board, 1);
    }
    if (access == TDICT_READ_ONLY)
        FAILS(publish_next(other), TDICT_E_READ_ONLY, "read-only");
    assert_latest(board, 5);
    assert_latest(other, 5);
    for (int i = 0; i < HELD; i++) {
        ck_assert_int_eq(version_in(views[i]), i + 1);
        tdict_release(views[i]);
    }
}
END_TEST

START_TEST(a_read_only_descriptor_serves_only_to_read)
{
    AUTO_BOARD tdict_board *board = new_board(TDICT_IN_SHM(board_name)), *reader = NULL,
                           *writer = NULL;
    int fd = open(board_path, O_RDONLY);
    ck_assert_int_ne(tdict_board_attach_fd(fd, TDICT_READ_WRITE, &writer), TDICT_OK);
    OK(tdict_board_attach_fd(fd, TDICT_READ_ONLY, &reader));
    ck_assert_int_eq(close(fd), 0);
    AUTO tdict *first = latest(reader);
    publish(board, 3);
    assert_latest(reader, 4);
    ck_assert_int_eq(version_in(first), 1);
}
END_TEST

START_TEST(boards_and_dicts_are_not_taken_for_each_other)
{
    AUTO tdict *td = new_sample(1), *attached = NULL;
    tdict_board *board = new_board(TDICT_IN_SHM(board_name));
    FAILS(tdict_attach(board_name, TDICT_READ_ONLY, &attached), TDICT_E_FORMAT,
          "tdict_board_attach");
    FAILS(tdict_attach_fd(tdict_board_fd(board), TDICT_READ_WRITE, &attached), TDICT_E_FORMAT,
          "tdict_board_attach");
    FAILS(tdict_share_memory_(td, board_name), TDICT_E_EXISTS, "in use");
    tdict_board_release(board);
    FAILS(tdict_board_attach(board_name, TDICT_READ_ONLY, &board), TDICT_E_NOT_FOUND, board_name);
    OK(tdict_share_memory_(td, board_name));
    FAILS(tdict_board_attach(board_name, TDICT_READ_ONLY, &board), TDICT_E_FORMAT,
          "not hold a board");
    FAILS(tdict_board_new(td, TDICT_IN_SHM(board_name), &board), TDICT_E_EXISTS, "in use");
    ck_assert_ptr_null(board);
}
END_TEST

static bool make_named_board(void *unused)
{
    (void)unused;
    publish(new_board(TDICT_IN_SHM(board_name)), 2);
    return !raise(SIGSTOP);
}

START_TEST(a_sweep_takes_a_board_only_when_its_last_view_has_gone)
{
    mount_private_tmpfs(SHM, 0); /* if permitted: leaves other programs' segments alone */
    pid_t maker = run_until_stopped(make_named_board, NULL);
    OK(tdict_shm_sweep(NULL));
    tdict_board *board;
    OK(tdict_board_attach(board_name, TDICT_READ_ONLY, &board));
    end_stopped_child(maker, true);
    tdict *view = latest(board);
    tdict_board_release(board);
    OK(tdict_shm_sweep(NULL));
    ck_assert(exists(board_path));
    ck_assert_int_eq(version_in(view), 3);
    tdict_release(view);
    OK(tdict_shm_sweep(NULL));
    ck_assert(!exists(board_path));
}
END_TEST

START_TEST(a_full_dev_shm_fails_a_publish_and_the_last_version_stands)
{
    if (!mount_private_tmpfs(SHM, COPY_BYTES * 5 / 2))
        SKIP(NO_MOUNTS);
    AUTO_BOARD tdict_board *board = new_board(TDICT_IN_SHM(board_name));
    tdict *first = latest(board);
    publish(board, 1);
    FAILS(publish_next(board), TDICT_E_NO_SPACE, "--shm-size");
    assert_latest(board, 2);
    ck_assert_int_eq(version_in(first), 1);
    tdict_release(first);
    publish(board, 3);
    assert_latest(board, 5);
}
END_TEST

START_TEST(a_small_dev_shm_refuses_a_name_and_sends_the_nameless_elsewhere)
{
    if (!mount_private_tmpfs(SHM, _i ? COPY_BYTES * 3 / 2 : COPY_BYTES / 2))
        SKIP(NO_MOUNTS);
    AUTO tdict *first = new_weights(1);
    AUTO_BOARD tdict_board *board = NULL;
    FAILS(tdict_board_new(first, TDICT_IN_SHM(board_name), &board), TDICT_E_NO_SPACE, "--shm-size");
    ck_assert_int_eq(count_names(SHM), 0);
    OK(tdict_board_new(first, NULL, &board));
    AUTO tdict *held = latest(board);
    publish(board, 3);
    assert_latest(board, 4);
}
END_TEST

START_TEST(running_out_of_descriptors_fails_a_reader_and_not_the_writer)
{
    AUTO_BOARD tdict_board *board = new_board(NULL);
    publish(board, 1);
    tdict *views[DESCRIPTOR_LIMIT];
    uint64_t previous = set_soft_limit(RLIMIT_NOFILE, DESCRIPTOR_LIMIT);
    int held = 0;
    tdict_status status;
    while (!(status = tdict_board_latest(board, &views[held], NULL)))
        held++;
    tdict_status published = publish_next(board);
    set_soft_limit(RLIMIT_NOFILE, previous);
    ck_assert_int_eq(status, TDICT_E_LIMIT);
    ck_assert_int_eq(published, TDICT_OK);
    while (held--)
        tdict_release(views[held]);
    assert_latest(board, 3);
}
END_TEST

/* Called each time that the wait is about to sleep. */
static bool publish_from_a_child(void *board)
{
    pid_t child = fork();
    if (!child)
        _exit(publish_next(board));
    assert_child_succeeds(child);
    return false;
}

static bool is_third_call(void *calls)
{
    return ++*(int *)calls == 3;
}

START_TEST(a_wait_ends_with_the_version_a_timeout_or_an_interruption)
{
    AUTO_BOARD tdict_board *board = new_board(NULL), *reader = NULL;
    OK(tdict_board_attach_fd(tdict_board_fd(board), TDICT_READ_ONLY, &reader));
    OK(tdict_board_wait(reader, 0, 0));
    OK(tdict_board_wait(reader, 1, 0));
    FAILS(tdict_board_wait(reader, 2, 0), TDICT_E_TIMEOUT, "version 2");
    FAILS(tdict_board_wait(reader, 2, 0.03), TDICT_E_TIMEOUT, "0.03 s");

    int calls = 0;
    tdict_set_interrupt_check(is_third_call, &calls);
    FAILS(tdict_board_wait(reader, 2, TDICT_FOREVER), TDICT_E_INTERRUPTED, "version 2");
    ck_assert_int_eq(calls, 3);

    tdict_set_interrupt_check(publish_from_a_child, board);
    OK(tdict_board_wait(reader, 4, PATIENCE));
    tdict_set_interrupt_check(NULL, NULL);
    assert_latest(reader, 4);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("board sharing");
    TCase *tests = add_board_case(suite);
    tcase_add_loop_test(tests, a_stopped_reader_keeps_its_version_and_a_dead_one_does_not, 0, 4);
    tcase_add_test(tests, a_child_that_releases_a_view_leaves_the_parents_alone);
    tcase_add_loop_test(tests, a_writer_halted_mid_publish_leaves_the_last_version, 0, 4);
    tcase_add_loop_test(tests, an_attached_handle_follows_the_board_as_it_grows, 0, 4);
    tcase_add_test(tests, a_read_only_descriptor_serves_only_to_read);
    tcase_add_test(tests, boards_and_dicts_are_not_taken_for_each_other);
    tcase_add_test(tests, a_sweep_takes_a_board_only_when_its_last_view_has_gone);
    tcase_add_test(tests, a_full_dev_shm_fails_a_publish_and_the_last_version_stands);
    tcase_add_loop_test(tests, a_small_dev_shm_refuses_a_name_and_sends_the_nameless_elsewhere, 0,
                        2);
    tcase_add_test(tests, running_out_of_descriptors_fails_a_reader_and_not_the_writer);
    tcase_add_test(tests, a_wait_ends_with_the_version_a_timeout_or_an_interruption);
    return suite;
}
