/* From one rank to another. */
#include "ranks.h"

#define ASSERT_ENVELOPE(envelope, its_rank, its_tag)                                               \
    ck_assert_msg((envelope).rank == (its_rank) && (envelope).tag == (its_tag), "rank %d, tag %d", \
                  (envelope).rank, (envelope).tag)

/* Too large for MPI to send before it has been asked for. */
static tdict *long_part_of(int seed)
{
    return rows_of(TDICT_SHAPE(2001), seed);
}

START_TEST(every_rank_sends_to_every_other)
{
    for (int from = 0; from < ranks; from++) {
        for (int to = 0; from == me && to < ranks; to++)
            if (to != me)
                OK(tdict_mpi_send(mpi, part_of(10 * from + to), to, to));
        if (from == me)
            continue;
        tdict *td = part_of(-1);
        tdict_mpi_envelope envelope;
        OK(tdict_mpi_receive_(mpi, td, from, me, &envelope));
        ASSERT_EQUAL(td, part_of(10 * from + me));
        ASSERT_ENVELOPE(envelope, from, me);
    }
}

START_TEST(a_dict_goes_round_a_ring)
{
    tdict *held = long_part_of(me), *spare = long_part_of(-1);
    for (int step = 1; step <= ranks; step++) {
        pass_on(held, spare);
        OK(tdict_copy_(held, spare));
        ASSERT_EQUAL(held, long_part_of((me + ranks - step) % ranks));
    }
}

START_TEST(a_new_dict_is_made_where_it_is_wanted)
{
    for (tdict_backing backing = TDICT_HEAP; backing <= TDICT_FILE; backing++) {
        tdict *td = pass_on_anew(part_of(me), TDICT_OPTS(tdict_place, .backing = backing));
        ck_assert_int_eq(tdict_backing_of(td), backing);
        pass_on(part_of(50), part_of(51)); /* it does not lie in the handle's buffer */
        pass_on_anew(part_of(52), NULL);
        ASSERT_EQUAL(td, part_of(previous_rank()));
        ASSERT_KEYS(td, "obs next/reward next/flags next id");
        ASSERT_ENTRY(td, FLAGS, "int16 [3, 2, 5]");
    }
}

START_TEST(wildcards_take_whatever_comes)
{
    if (me) {
        OK(tdict_mpi_send(mpi, rows_of(TDICT_SHAPE(me), me), 0, 100 + me));
        return;
    }
    unsigned heard = 0;
    for (int i = 1; i < ranks; i++) {
        AUTO tdict *td = NULL;
        tdict_mpi_envelope from;
        OK(tdict_mpi_receive(mpi, MPI_ANY_SOURCE, MPI_ANY_TAG, NULL, &td, &from));
        ASSERT_EQUAL(td, rows_of(TDICT_SHAPE(from.rank), from.rank));
        ck_assert_int_eq(from.tag, 100 + from.rank);
        heard |= 1u << from.rank;
    }
    ck_assert_uint_eq(heard, (1u << ranks) - 2);
}

/* Of several structures, so that some need an extra round trip and others overtake them. */
START_TEST(dicts_arrive_in_the_order_of_sending)
{
    enum { DICTS = 12 };
    tdict_mpi_request *sends[DICTS];
    for (int i = 0; i < DICTS; i++)
        OK(tdict_mpi_send_async(mpi, rows_of(TDICT_SHAPE(1 + i % 3 * 900), i), next_rank(), i % 2,
                                &sends[i]));
    for (int i = 0; i < DICTS; i++) {
        AUTO tdict *td = NULL;
        tdict_mpi_envelope envelope;
        OK(tdict_mpi_receive(mpi, previous_rank(), MPI_ANY_TAG, NULL, &td, &envelope));
        ASSERT_EQUAL(td, rows_of(TDICT_SHAPE(1 + i % 3 * 900), i));
        ASSERT_ENVELOPE(envelope, previous_rank(), i % 2);
    }
    for (int i = 0; i < DICTS; i++) {
        REQUEST *send = sends[i];
        tdict_mpi_envelope envelope;
        OK(tdict_mpi_wait(send, TDICT_FOREVER, &envelope));
        ASSERT_ENVELOPE(envelope, next_rank(), i % 2);
    }
}

/* With each rank and oneself, matched by tag in the opposite order, and all through buffers. */
START_TEST(many_requests_go_on_at_once)
{
    enum { TAGS = 40 };
    tdict_mpi_request *sends[MOST_RANKS][TAGS], *receives[MOST_RANKS][TAGS];
    tdict *targets[MOST_RANKS][TAGS];
    for (int rank = 0; rank < ranks; rank++) {
        for (int tag = 0, last = TAGS - 1; tag < TAGS; tag++, last--) {
            AUTO tdict *source = NULL;
            OK(tdict_transpose(rows_of(TDICT_SHAPE(2, tag + 1), 10 * me + rank), 0, 1, &source));
            OK(tdict_mpi_send_async(mpi, source, rank, tag, &sends[rank][tag]));
            tdict *target = targets[rank][last] = rows_of(TDICT_SHAPE(2, last + 1), -1);
            OK(tdict_mpi_receive_async_(mpi, lazy_rows(MADE(tdict_transpose, target, 0, 1), 1),
                                        rank, last, &receives[rank][last]));
        }
    }
    for (int rank = 0; rank < ranks; rank++) {
        for (int tag = 0; tag < TAGS; tag++) {
            REQUEST *send = sends[rank][tag];
            REQUEST *receive = receives[rank][tag];
            OK(tdict_mpi_wait(send, TDICT_FOREVER, NULL));
            OK(tdict_mpi_wait(receive, TDICT_FOREVER, NULL));
            ASSERT_EQUAL(targets[rank][tag], rows_of(TDICT_SHAPE(2, tag + 1), 10 * rank + me));
        }
    }
}

START_TEST(a_rank_sends_to_itself)
{
    tdict *td = long_part_of(-1);
    REQUEST *receive = NULL;
    OK(tdict_mpi_receive_async_(mpi, td, MPI_ANY_SOURCE, 3, &receive));
    OK(tdict_mpi_send(mpi, long_part_of(me), me, 3));
    for (int again = 0; again < 2; again++) {
        tdict_mpi_envelope envelope = {-1, -1};
        OK(tdict_mpi_wait(receive, TDICT_FOREVER, &envelope));
        ASSERT_ENVELOPE(envelope, me, 3);
    }
    ASSERT_EQUAL(td, long_part_of(me));
}

static bool on_third_call(void *calls)
{
    return ++*(int *)calls == 3;
}

START_TEST(a_transfer_outlasts_timeouts_and_interruptions)
{
    tdict *td = part_of(-1);
    REQUEST *unsent = NULL;
    REQUEST *unreceived = NULL;
    OK(tdict_mpi_receive_async_(mpi, td, previous_rank(), 1, &unsent));
    OK(tdict_mpi_send_async(mpi, part_of(me), next_rank(), 2, &unreceived));
    FAILS(tdict_mpi_wait(unsent, 0, NULL), TDICT_E_TIMEOUT, "waiting for another rank");
    FAILS(tdict_mpi_wait(unreceived, 0.01, NULL), TDICT_E_TIMEOUT, "after 0.01 s");
    int calls = 0;
    tdict_set_interrupt_check(on_third_call, &calls);
    FAILS(tdict_mpi_wait(unsent, TDICT_FOREVER, NULL), TDICT_E_INTERRUPTED, "another rank");
    tdict_set_interrupt_check(NULL, NULL);
    ASSERT_EQUAL(td, part_of(-1));
    MPI_Barrier(MPI_COMM_WORLD);

    tdict *late = part_of(-1);
    OK(tdict_mpi_send(mpi, part_of(20 + me), next_rank(), 1));
    OK(tdict_mpi_receive_(mpi, late, previous_rank(), 2, NULL));
    OK(tdict_mpi_wait(unsent, TDICT_FOREVER, NULL));
    OK(tdict_mpi_wait(unreceived, TDICT_FOREVER, NULL));
    ASSERT_EQUAL(td, part_of(20 + previous_rank()));
    ASSERT_EQUAL(late, part_of(previous_rank()));
}

START_TEST(a_cancelled_receive_takes_nothing)
{
    tdict *cancelled = part_of(-1), *td = part_of(-1);
    tdict_mpi_request *request;
    OK(tdict_mpi_receive_async_(mpi, cancelled, MPI_ANY_SOURCE, MPI_ANY_TAG, &request));
    tdict_mpi_request_release(request);
    MPI_Barrier(MPI_COMM_WORLD);
    pass_on(part_of(me), td);
    ASSERT_EQUAL(td, part_of(previous_rank()));
    ASSERT_EQUAL(cancelled, part_of(-1));
}

START_TEST(a_released_send_goes_on)
{
    tdict *source;
    tdict_mpi_request *request;
    OK(tdict_clone(long_part_of(me), NULL, &source));
    OK(tdict_mpi_send_async(mpi, source, next_rank(), 0, &request));
    tdict_mpi_request_release(request);
    tdict_release(source);
    AUTO tdict *td = NULL;
    OK(tdict_mpi_receive(mpi, previous_rank(), 0, NULL, &td, NULL));
    ASSERT_EQUAL(td, long_part_of(previous_rank()));
    pass_on(part_of(0), part_of(0)); /* the next rank has answered by the end of this */
}

/* The receive has had its notice, and is waiting for a structure that is new to it. */
START_TEST(a_released_receive_that_was_met_goes_on)
{
    tdict *td = long_part_of(-1), *source = copy_of(long_part_of(me));
    OK(tdict_set_dim_names(source, NAMES("time")));
    REQUEST *send = NULL;
    tdict_mpi_request *receive;
    OK(tdict_mpi_send_async(mpi, source, me, 0, &send));
    OK(tdict_mpi_receive_async_(mpi, td, me, 0, &receive));
    tdict_mpi_request_release(receive);
    OK(tdict_mpi_wait(send, TDICT_FOREVER, NULL));
    ASSERT_EQUAL(td, long_part_of(me));
}

/* Rank 0 is in the collective, which rank 1 joins only once its blocking calls are answered. */
START_TEST(requests_go_on_during_a_collective)
{
    tdict *td = long_part_of(-1), *shared = part_of(me);
    REQUEST *send = NULL;
    REQUEST *receive = NULL;
    if (me == 0) {
        OK(tdict_mpi_receive_async_(mpi, td, 1, 0, &receive));
        OK(tdict_mpi_send_async(mpi, rows_of(TDICT_SHAPE(999), 7), 1, 0, &send));
    } else if (me == 1) {
        AUTO tdict *made = NULL;
        OK(tdict_mpi_send(mpi, long_part_of(8), 0, 0));
        OK(tdict_mpi_receive(mpi, 0, 0, NULL, &made, NULL));
        ASSERT_EQUAL(made, rows_of(TDICT_SHAPE(999), 7));
    }
    OK(tdict_mpi_broadcast_(mpi, shared, 2));
    ASSERT_EQUAL(shared, part_of(2));
    if (me == 0) {
        OK(tdict_mpi_wait(send, TDICT_FOREVER, NULL));
        OK(tdict_mpi_wait(receive, TDICT_FOREVER, NULL));
        ASSERT_EQUAL(td, long_part_of(8));
    }
}

START_TEST(more_structures_than_a_handle_keeps)
{
    enum { STRUCTURES = 40 };
    for (int i = 0; i < 2 * STRUCTURES; i++) {
        tdict_shape batch = TDICT_SHAPE(1 + i % STRUCTURES);
        now_trying("dict %d", i);
        ASSERT_EQUAL(pass_on_anew(rows_of(batch, me), NULL), rows_of(batch, previous_rank()));
        if (i % 4)
            continue;
        batch = TDICT_SHAPE(1, 1 + i % STRUCTURES);
        ASSERT_EQUAL(MADE(tdict_mpi_broadcast, mpi, rows_of(batch, me), 1, NULL),
                     rows_of(batch, 1));
    }
}

void add_transfer_cases(Suite *suite)
{
    TCase *tests = add_mpi_case(suite, "transfers");
    tcase_add_test(tests, every_rank_sends_to_every_other);
    tcase_add_test(tests, a_dict_goes_round_a_ring);
    tcase_add_test(tests, a_new_dict_is_made_where_it_is_wanted);
    tcase_add_test(tests, wildcards_take_whatever_comes);
    tcase_add_test(tests, dicts_arrive_in_the_order_of_sending);
    tcase_add_test(tests, many_requests_go_on_at_once);
    tcase_add_test(tests, a_rank_sends_to_itself);
    tcase_add_test(tests, a_transfer_outlasts_timeouts_and_interruptions);
    tcase_add_test(tests, a_cancelled_receive_takes_nothing);
    tcase_add_test(tests, a_released_send_goes_on);
    tcase_add_test(tests, a_released_receive_that_was_met_goes_on);
    tcase_add_test(tests, requests_go_on_during_a_collective);
    tcase_add_test(tests, more_structures_than_a_handle_keeps);
}
