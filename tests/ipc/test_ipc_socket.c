/* Sending a dict or view over a Unix socket in one call. */
#include "support/kinds.h"
#include "support/system.h"

#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

/* It is forked first, so that it has only what arrives. Returns the sender's end. */
static int start_receiver(int type, pid_t *child)
{
    int ends[2];
    ck_assert_int_eq(socketpair(AF_UNIX, type, 0, ends), 0);
    ck_assert_int_ge(*child = fork(), 0);
    if (*child) {
        close(ends[1]);
        return ends[0];
    }
    int before = count_descriptors();
    tdict *td;
    bool failed = tdict_ipc_receive(ends[1], &td) || tdict_fill_(td, A, tdict_int(7)) ||
                  tdict_ipc_send(td, ends[1]);
    tdict_release(td);
    _exit(failed || count_descriptors() != before);
}

START_TEST(a_view_goes_there_and_back_and_shares_what_is_shared)
{
    pid_t child;
    int socket = start_receiver(SOCK_STREAM, &child);
    tdict *td = sample(_i), *rows = MADE(tdict_index, td, TDICT_RANGE(1, 3));
    OK(tdict_ipc_send(rows, socket));
    tdict *back = MADE(tdict_ipc_receive, socket);
    assert_child_succeeds(child);
    ck_assert_int_eq(tdict_kind_of(back), tdict_kind_of(rows));
    ASSERT_CONTENTS(back, "a: 7 7 7 7; n/b: 14 15 16 17 18 19 20 21");
    ck_assert_str_eq(leaf_text(td, A),
                     backing_of_variant(_i) == TDICT_HEAP ? "0 1 2 3 4 5" : "0 1 7 7 7 7");
}
END_TEST

START_TEST(more_than_a_socket_buffers_and_many_descriptors_arrive)
{
    pid_t child;
    int socket = start_receiver((int[]){SOCK_STREAM, SOCK_SEQPACKET, SOCK_DGRAM}[_i], &child);
    tdict *td = ramp_dict(TDICT_NO_DIMS, N_B, TDICT_SHAPE(1 << 20), 0);
    add_ramp(td, A, TDICT_INT8, TDICT_NO_DIMS, 7);
    for (int i = 0; i < 300; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        AUTO tdict *own = NULL;
        OK(tdict_clone(MADE(tdict_select, td, &A, 1, 0), TDICT_IN_SHM(NULL), &own));
        OK(tdict_set_dict(td, TDICT_KEY(name), own));
    }
    OK(tdict_ipc_send(td, socket));
    ck_assert(dicts_equal(MADE(tdict_ipc_receive, socket), td));
    assert_child_succeeds(child);
}
END_TEST

/* By value, and then by reference to a file. */
START_TEST(attributes_and_unbatched_leaves_arrive)
{
    int ends[2];
    const tdict_key key = TDICT_KEY("n", "u");
    tdict *td = dense_sample();
    OK(tdict_set_unbatched(td, key,
                           TENSOR(tdict_get, ramp_dict(TDICT_NO_DIMS, A, TDICT_SHAPE(3), 1), A)));
    OK(tdict_set_metadata(td, "{\"by\":\"me\"}"));
    OK(tdict_set_class_name(MADE(tdict_get_dict, td, N), "Step"));
    if (_i) {
        OK(tdict_save(td, scratch_path("a.tdict"), NULL));
        td = MADE(tdict_open, scratch_path("a.tdict"), NULL);
    }
    tdict *row = MADE(tdict_index, td, TDICT_AT(1));
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    OK(tdict_ipc_send(row, ends[0]));
    tdict *arrived = MADE(tdict_ipc_receive, ends[1]);
    ck_assert(dicts_equal(arrived, row));
    ck_assert_str_eq(tdict_metadata(arrived), "{\"by\":\"me\"}");
    ck_assert_ptr_null(tdict_class_name(arrived));
    ck_assert_str_eq(tdict_class_name(MADE(tdict_get_dict, arrived, N)), "Step");
    const tdict_array *own = tdict_tensor_array(TENSOR(tdict_get_unbatched, arrived, key));
    ck_assert(own && own->rank == 1);
    ASSERT_ITEMS(own->data, float, 1, 2, 3);
}
END_TEST

START_TEST(a_wrong_socket_or_message_is_refused)
{
    int ends[2];
    tdict *td = dense_sample();
    ck_assert_int_eq(pipe(ends), 0);
    FAILS(tdict_ipc_send(td, ends[1]), TDICT_E_ARG, "not a Unix socket");
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    REFUSED(TDICT_E_ARG, "non-blocking", tdict_ipc_receive, ends[0]);
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    ck_assert_int_eq(write(ends[0], "twenty-four other bytes.", 24), 24);
    REFUSED(TDICT_E_FORMAT, "not from tdict_ipc_send", tdict_ipc_receive, ends[1]);
    close(ends[0]);
    REFUSED(TDICT_E_OS, "cannot receive", tdict_ipc_receive, ends[1]);
    FAILS(tdict_ipc_send(td, ends[1]), TDICT_E_OS, "cannot send"); /* and no SIGPIPE */
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("IPC over a socket");
    TCase *tests = add_kinds_case(suite, "IPC over a socket");
    add_variant_test(tests, a_view_goes_there_and_back_and_shares_what_is_shared);
    tcase_add_loop_test(tests, more_than_a_socket_buffers_and_many_descriptors_arrive, 0, 3);
    tcase_add_loop_test(tests, attributes_and_unbatched_leaves_arrive, 0, 2);
    tcase_add_test(tests, a_wrong_socket_or_message_is_refused);
    return suite;
}
