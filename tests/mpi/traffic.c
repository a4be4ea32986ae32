/* The structure crosses once, and after that an arena is one message. */
#include "wiretap.h"

#define FIRST TDICT_KEY(TELLTALE)

/* Three leaves of 4004 bytes, each padded to 4032. */
enum { ARENA_BYTES = 3 * 4032 };

static tdict *weights_at(int seed, const tdict_place *place)
{
    tdict *td = ramp_dict(TDICT_SHAPE(7), FIRST, TDICT_SHAPE(143), seed);
    add_ramp(td, A, TDICT_FLOAT32, TDICT_SHAPE(143), 2 * seed);
    add_ramp(td, N_B, TDICT_FLOAT32, TDICT_SHAPE(143), 3 * seed);
    return MADE(tdict_clone, td, place);
}

static tdict *weights_of(int seed)
{
    return weights_at(seed, NULL);
}

#define LISTENING(...) (start_listening(), __extension__({ __VA_ARGS__; }), stop_listening())

#define ASSERT_IS_ARENA(payload, td)                                                               \
    do {                                                                                           \
        ck_assert_ptr_eq((payload).buffer, address_of(td, FIRST));                                 \
        ck_assert_int_eq((payload).bytes, ARENA_BYTES);                                            \
    } while (0)

/* One exchange of a few words, and then the arena. */
#define ASSERT_ONLY_ARENA(heard, td)                                                               \
    do {                                                                                           \
        ck_assert_int_eq((heard).calls, 2);                                                        \
        ck_assert_int_eq((heard).payload_count, 1);                                                \
        ASSERT_IS_ARENA((heard).payloads[0], td);                                                  \
    } while (0)

static const tdict_place *place_of(int backing)
{
    static tdict_place place = {.struct_size = sizeof place};
    place.backing = (tdict_backing)backing;
    return &place;
}

/* Each rank has a batch size of its own, so the next one cannot know its structure. */
START_TEST(a_structure_is_sent_once)
{
    for (int round = 0; round < 3; round++) {
        tdict *source = MADE(tdict_index, weights_of(round), TDICT_RANGE(0, me));
        ck_assert_int_eq(LISTENING(pass_on_anew(source, NULL)).structures, round == 0);
    }
}

START_TEST(a_structure_is_broadcast_once)
{
    for (int round = 0; round < 3; round++) {
        tdict *source = me == 1 ? weights_of(round) : NULL;
        ck_assert_int_eq(LISTENING(MADE(tdict_mpi_broadcast, mpi, source, 1, NULL)).structures,
                         round == 0);
    }
}

START_TEST(a_structure_in_another_order_crosses_once)
{
    tdict *td = weights_of(me);
    if (me == 1)
        td = MADE(tdict_select, td, KEYS(N_B, A, FIRST), 0);
    for (int round = 0; round < 3; round++) {
        traffic heard = LISTENING(OK(tdict_mpi_all_reduce_(mpi, td, TDICT_REDUCE_MIN)));
        ck_assert_int_eq(heard.structures, round == 0);
        ck_assert_int_eq(heard.payload_count, 1);
    }
    ASSERT_EQUAL(td, weights_of(0));
}

/* Transfers that start together each bring the structure, and must not fill the handle with it. */
START_TEST(a_burst_of_one_structure_pushes_out_no_other)
{
    enum { BURST = 40 };
    tdict *known = MADE(tdict_index, weights_of(0), TDICT_RANGE(0, me));
    pass_on_anew(known, NULL);
    tdict *source = part_of(me), *td = part_of(-1);
    OK(tdict_set_dim_names(source, NAMES(words("of rank %d", me), NULL)));
    tdict_mpi_request *requests[2 * BURST];
    for (int i = 0; i < BURST; i++) {
        OK(tdict_mpi_send_async(mpi, source, next_rank(), i, &requests[i]));
        OK(tdict_mpi_receive_async_(mpi, td, previous_rank(), i, &requests[BURST + i]));
    }
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0; i < 2 * BURST; i++) {
        REQUEST *request = requests[i];
        OK(tdict_mpi_wait(request, TDICT_FOREVER, NULL));
    }
    ck_assert_int_eq(LISTENING(pass_on_anew(known, NULL)).structures, 0);
}

START_TEST(an_arena_is_sent_from_and_to_where_it_lies)
{
    tdict *source = weights_at(me, place_of(_i)), *td = weights_at(-1, place_of(_i));
    traffic heard = LISTENING(pass_on(source, td));
    ck_assert_int_eq(heard.structures, 0);
    ck_assert_int_eq(heard.calls, 6); /* a notice, an image and a reply, each way */
    ck_assert_int_eq(heard.payload_count, 2);
    ASSERT_IS_ARENA(heard.payloads[0], source);
    ASSERT_IS_ARENA(heard.payloads[1], td);
    ASSERT_EQUAL(td, weights_of(previous_rank()));
}

START_TEST(an_arena_is_broadcast_and_reduced_where_it_lies)
{
    tdict *td = weights_at(me, place_of(_i));
    traffic heard = LISTENING(OK(tdict_mpi_all_reduce_(mpi, td, TDICT_REDUCE_MAX)));
    ASSERT_ONLY_ARENA(heard, td);
    ASSERT_EQUAL(td, weights_of(ranks - 1));
    OK(tdict_copy_(td, weights_of(me)));
    heard = LISTENING(OK(tdict_mpi_broadcast_(mpi, td, 2)));
    ASSERT_ONLY_ARENA(heard, td);
    ASSERT_EQUAL(td, weights_of(2));
}

START_TEST(other_dicts_are_one_message_too)
{
    tdict *td = weights_of(me);
    OK(tdict_set(td, A, TENSOR(tdict_get_copy, td, A)));
    traffic heard = LISTENING(OK(tdict_mpi_broadcast_(mpi, td, 2)));
    ck_assert_int_eq(heard.calls, 2);
    ck_assert_int_eq(heard.payloads[0].bytes, ARENA_BYTES);
    ck_assert_ptr_ne(heard.payloads[0].buffer, address_of(td, FIRST));
    ck_assert_ptr_eq(LISTENING(OK(tdict_mpi_broadcast_(mpi, td, 2))).payloads[0].buffer,
                     heard.payloads[0].buffer);
    ASSERT_EQUAL(td, weights_of(2));
}

START_TEST(a_cloned_lazy_stack_is_gathered_and_scattered_where_it_lies)
{
    tdict *rows[MOST_RANKS], *part = weights_of(me);
    for (int rank = 0; rank < ranks; rank++)
        rows[rank] = weights_of(-1);
    tdict *whole = MADE(tdict_clone, MADE(tdict_lazy_stack, rows, (size_t)ranks, 0), place_of(_i));
    tdict *first = MADE(tdict_member, whole, 0);
    traffic heard = LISTENING(OK(tdict_mpi_gather_(mpi, whole, part, 1)));
    ASSERT_ONLY_ARENA(heard, me == 1 ? first : part);
    OK(tdict_zero_(part));
    heard = LISTENING(OK(tdict_mpi_scatter_(mpi, part, whole, 1)));
    ASSERT_ONLY_ARENA(heard, me == 1 ? first : part);
    heard = LISTENING(OK(tdict_mpi_all_gather_(mpi, whole, part)));
    ASSERT_ONLY_ARENA(heard, first);
    for (int rank = 0; rank < ranks; rank++)
        ASSERT_EQUAL(MADE(tdict_member, whole, rank), weights_of(rank));
}

START_TEST(a_version_lands_where_readers_map_it)
{
    tdict_board *board;
    OK(tdict_board_new(weights_of(-1), NULL, &board));
    for (int round = 0; round < 3; round++) {
        tdict *source = weights_of(round);
        traffic heard = LISTENING(OK(tdict_mpi_publish(mpi, board, source, 1)));
        AUTO tdict *latest = NULL;
        OK(tdict_board_latest(board, &latest, NULL));
        ASSERT_ONLY_ARENA(heard, latest);
        ASSERT_EQUAL(latest, source);
    }
    tdict_board_release(board);
}

START_TEST(gradients_cross_only_when_a_window_closes)
{
    tdict_optimizer_opts opts = {.struct_size = sizeof opts};
    tdict_optimizer *optimizer;
    OK(tdict_optimizer_defaults(TDICT_SGD, &opts));
    opts.interval = 3;
    OK(tdict_optimizer_new(weights_of(0), &opts, &optimizer));
    tdict *gradients = weights_of(me);
    for (int step = 0; step < 6; step++) {
        traffic heard = LISTENING(OK(tdict_mpi_optimizer_step(mpi, optimizer, gradients, NULL)));
        ck_assert_int_eq(heard.payload_count, step % 3 == 2);
        ck_assert_int_eq(heard.calls, 1 + heard.payload_count);
    }
    tdict_optimizer_release(optimizer);
}

void add_traffic_cases(Suite *suite)
{
    TCase *tests = add_mpi_case(suite, "traffic");
    tcase_add_test(tests, a_structure_is_sent_once);
    tcase_add_test(tests, a_structure_is_broadcast_once);
    tcase_add_test(tests, a_structure_in_another_order_crosses_once);
    tcase_add_test(tests, a_burst_of_one_structure_pushes_out_no_other);
    tcase_add_loop_test(tests, an_arena_is_sent_from_and_to_where_it_lies, 0, 3);
    tcase_add_loop_test(tests, an_arena_is_broadcast_and_reduced_where_it_lies, 0, 3);
    tcase_add_test(tests, other_dicts_are_one_message_too);
    tcase_add_loop_test(tests, a_cloned_lazy_stack_is_gathered_and_scattered_where_it_lies, 0, 3);
    tcase_add_test(tests, a_version_lands_where_readers_map_it);
    tcase_add_test(tests, gradients_cross_only_when_a_window_closes);
}
