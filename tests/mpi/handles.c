/* Communicators, and the life of a handle. */
#include "wiretap.h"

#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#define NEVER_FREED(...) (__lsan_disable(), __extension__({ __VA_ARGS__; }), __lsan_enable())
#else
#define NEVER_FREED(...) __extension__({ __VA_ARGS__; })
#endif

static tdict_status status_before_init;

void try_before_init(void)
{
    tdict_mpi *early;
    status_before_init = tdict_mpi_new(MPI_COMM_WORLD, &early);
}

/* The communicator is freed at once, and its ranks are in the opposite order. */
START_TEST(the_halves_of_a_split_work_apart)
{
    MPI_Comm comm;
    tdict_mpi *half;
    MPI_Comm_split(MPI_COMM_WORLD, me % 2, -me, &comm);
    OK(tdict_mpi_new(comm, &half));
    PMPI_Comm_free(&comm);
    int size = (ranks + 1 - me % 2) / 2, first = me % 2 + 2 * (size - 1);
    ck_assert_int_eq(tdict_mpi_size(half), size);
    ck_assert_int_eq(tdict_mpi_rank(half), (first - me) / 2);
    tdict_shape batch = TDICT_SHAPE(1 + me % 2);
    tdict *td = rows_of(batch, me);
    ASSERT_EQUAL(MADE(tdict_mpi_broadcast, half, td, 0, NULL), rows_of(batch, first));
    OK(tdict_mpi_all_reduce_(half, td, TDICT_REDUCE_MIN));
    ASSERT_EQUAL(td, rows_of(batch, me % 2));
    tdict_mpi_release(half);
}

START_TEST(a_rank_may_be_alone)
{
    tdict_mpi *self;
    OK(tdict_mpi_new(MPI_COMM_SELF, &self));
    ck_assert(tdict_mpi_rank(self) == 0 && tdict_mpi_size(self) == 1);
    tdict *td = part_of(me), *whole = rows_of(TDICT_SHAPE(1, 3, 2), -1);
    OK(tdict_mpi_broadcast_(self, td, 0));
    OK(tdict_mpi_all_reduce_(self, td, TDICT_REDUCE_SUM));
    OK(tdict_mpi_gather_(self, whole, td, 0));
    ASSERT_EQUAL(MADE(tdict_mpi_scatter, self, whole, 0, NULL), part_of(me));
    OK(tdict_mpi_all_gather_(self, whole, part_of(9)));
    ASSERT_EQUAL(MADE(tdict_index, whole, TDICT_AT(0)), part_of(9));
    tdict_replay *replay;
    OK(tdict_replay_new(td, 3, NULL, NULL, &replay));
    OK(tdict_mpi_extend(self, replay, td, 0, 0));
    OK(tdict_mpi_extend(self, replay, NULL, 0, 0));
    ASSERT_EQUAL(tdict_replay_data(replay), part_of(me));
    tdict_replay_release(replay);
    tdict_mpi_release(self);
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): a failed assertion does not wait */
START_TEST(the_messages_of_the_caller_are_left_alone)
{
    int sent = 100 + me, received = -1, is_done;
    MPI_Request request;
    MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
    ASSERT_EQUAL(pass_on_anew(part_of(me), NULL), part_of(previous_rank()));
    MPI_Request_get_status(request, &is_done, MPI_STATUS_IGNORE);
    ck_assert(!is_done);

    tdict *td = part_of(-1);
    REQUEST *receive = NULL;
    OK(tdict_mpi_receive_async_(mpi, td, MPI_ANY_SOURCE, MPI_ANY_TAG, &receive));
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Send(&sent, 1, MPI_INT, next_rank(), 0, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    ck_assert_int_eq(received, 100 + previous_rank());
    OK(tdict_mpi_send(mpi, part_of(me), me, 0));
    OK(tdict_mpi_wait(receive, TDICT_FOREVER, NULL));
    ASSERT_EQUAL(td, part_of(me));

    MPI_Errhandler handler;
    MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
    ck_assert(handler == MPI_ERRORS_ARE_FATAL);
    MPI_Errhandler_free(&handler);
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

START_TEST(a_handle_needs_a_running_intra_communicator)
{
    MPI_Comm half, between;
    tdict_mpi *made;
    int objects = mpi_objects;
    ck_assert_int_eq(status_before_init, TDICT_E_STATE);
    REFUSED(TDICT_E_ARG, "MPI_COMM_NULL", tdict_mpi_new, MPI_COMM_NULL);
    MPI_Comm_split(MPI_COMM_WORLD, me % 2, me, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - me % 2, 0, &between);
    REFUSED(TDICT_E_UNSUPPORTED, "inter-communicator", tdict_mpi_new, between);
    PMPI_Comm_free(&between);
    PMPI_Comm_free(&half);
    FAILS(tdict_mpi_new(MPI_COMM_WORLD, me == 1 ? NULL : &made), TDICT_E_ARG, "rank 1: 'out'");
    ck_assert_int_eq(mpi_objects, objects);
    ck_assert(tdict_mpi_rank(NULL) == -1 && tdict_mpi_size(NULL) == 0);
    tdict_mpi_release(NULL);
    tdict_mpi_request_release(NULL);
}

START_TEST(a_handle_lasts_as_long_as_its_requests)
{
    int objects = mpi_objects;
    tdict *td = part_of(-1);
    tdict_mpi *brief;
    tdict_mpi_request *send, *receive, *unmet;
    OK(tdict_mpi_new(MPI_COMM_WORLD, &brief));
    OK(tdict_mpi_send_async(brief, part_of(me), next_rank(), 0, &send));
    OK(tdict_mpi_receive_async_(brief, td, previous_rank(), 0, &receive));
    OK(tdict_mpi_receive_async_(brief, part_of(-1), previous_rank(), 1, &unmet));
    tdict_mpi_release(brief);
    OK(tdict_mpi_wait(send, TDICT_FOREVER, NULL));
    OK(tdict_mpi_wait(receive, TDICT_FOREVER, NULL));
    ASSERT_EQUAL(td, part_of(previous_rank()));
    tdict_mpi_request_release(send);
    tdict_mpi_request_release(receive);
    ck_assert_int_gt(mpi_objects, objects);
    tdict_mpi_request_release(unmet);
    ck_assert_int_eq(mpi_objects, objects);
}

/* MPI still reads the image, though nothing of the caller's holds it any more. */
START_TEST(a_send_that_is_under_way_keeps_its_memory)
{
    tdict_shape batch = TDICT_SHAPE(2001);
    tdict_mpi *brief;
    OK(tdict_mpi_new(MPI_COMM_WORLD, &brief));
    if (me == 0) {
        AUTO tdict *source = NULL;
        REQUEST *send = NULL;
        tdict *content = rows_of(batch, 7);
        NEVER_FREED(OK(tdict_clone(content, NULL, &source));
                    OK(tdict_mpi_send_async(brief, source, 1, 0, &send)));
    }
    if (me != 1)
        tdict_mpi_release(brief);
    MPI_Barrier(MPI_COMM_WORLD);
    if (me == 1) {
        tdict *td = rows_of(batch, -1);
        OK(tdict_mpi_receive_(brief, td, 0, 0, NULL));
        ASSERT_EQUAL(td, rows_of(batch, 7));
        tdict_mpi_release(brief);
    }
    MPI_Barrier(MPI_COMM_WORLD);
}

static bool is_refused_in_child(tdict_status status)
{
    return status == TDICT_E_STATE && strstr(tdict_last_error(), "a forked child");
}

START_TEST(a_forked_child_is_refused)
{
    tdict *td = part_of(-1);
    tdict_mpi *other;
    REQUEST *receive = NULL;
    OK(tdict_mpi_receive_async_(mpi, td, previous_rank(), 0, &receive));
    pid_t child = fork();
    if (!child) {
        bool refused = is_refused_in_child(tdict_mpi_broadcast_(mpi, td, 0)) &&
                       is_refused_in_child(tdict_mpi_send(mpi, td, 0, 0)) &&
                       is_refused_in_child(tdict_mpi_wait(receive, 0, NULL)) &&
                       is_refused_in_child(tdict_mpi_new(MPI_COMM_WORLD, &other));
        tdict_mpi_request_release(receive);
        tdict_mpi_release(mpi);
        _exit(!refused);
    }
    assert_child_succeeds(child);
    OK(tdict_mpi_send(mpi, part_of(me), next_rank(), 0));
    OK(tdict_mpi_wait(receive, TDICT_FOREVER, NULL));
    ASSERT_EQUAL(td, part_of(previous_rank()));
}

START_TEST(a_handle_may_be_released_after_mpi_has_ended)
{
    tdict *td = pass_on_anew(part_of(me), NULL);
    REQUEST *unmet = NULL;
    OK(tdict_mpi_receive_async_(mpi, td, MPI_ANY_SOURCE, 1, &unmet));
    MPI_Finalize();
    FAILS(tdict_mpi_broadcast_(mpi, td, 0), TDICT_E_STATE, "MPI has been finalised");
    FAILS(tdict_mpi_wait(unmet, 0, NULL), TDICT_E_STATE, "MPI has been finalised");
    REFUSED(TDICT_E_STATE, "MPI is not running", tdict_mpi_new, MPI_COMM_WORLD);
    ASSERT_EQUAL(td, part_of(previous_rank()));
}

void add_handle_cases(Suite *suite)
{
    TCase *tests = add_mpi_case(suite, "handles");
    tcase_add_test(tests, the_halves_of_a_split_work_apart);
    tcase_add_test(tests, a_rank_may_be_alone);
    tcase_add_test(tests, the_messages_of_the_caller_are_left_alone);
    tcase_add_test(tests, a_handle_needs_a_running_intra_communicator);
    tcase_add_test(tests, a_handle_lasts_as_long_as_its_requests);
    tcase_add_test(tests, a_send_that_is_under_way_keeps_its_memory);
    tcase_add_test(tests, a_forked_child_is_refused);
    tcase_add_test(tests, a_handle_may_be_released_after_mpi_has_ended);
}
