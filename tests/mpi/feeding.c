/* Boards and replay buffers, fed by their rank. */
#include "ranks.h"

#include <signal.h>
#include <stdio.h>

enum { READERS = 2, WEIGHTS = 1001, PATIENCE = 60 };
enum { READ_LATEST, HOLD_LATEST, READ_HELD };

/* These are older than MPI. Each reader copies what it sees to its row of `seen`. */
static tdict_board *weights_board;
static tdict *seen;
static tdict_pool *readers;

static tdict_status read_board(tdict_task *task)
{
    static tdict *held;
    if (task->command == HOLD_LATEST)
        return tdict_board_latest(weights_board, &held, NULL);
    AUTO tdict *weights = task->command == READ_HELD ? held : NULL;
    tdict_status status = weights ? TDICT_OK : tdict_board_latest(weights_board, &weights, NULL);
    return status ? status : tdict_update_at_(task->dicts[0], weights, TDICT_AT(0), 0);
}

/* check's assertions work only within a test. */
void start_readers(void)
{
    AUTO tdict *row = NULL;
    const tdict_pool_opts *opts = TDICT_OPTS(tdict_pool_opts, .workers = READERS, .dicts = &seen,
                                             .dict_count = 1, .run = read_board);
    if (tdict_new(TDICT_SHAPE(READERS), &seen) ||
        tdict_add(seen, A, TDICT_FLOAT32, TDICT_SHAPE(WEIGHTS)) ||
        tdict_share_memory_(seen, NULL) || tdict_index(seen, TDICT_AT(0), &row) ||
        tdict_board_new(row, NULL, &weights_board) || tdict_pool_new(opts, PATIENCE, &readers)) {
        fprintf(stderr, "%s\n", tdict_last_error());
        exit(EXIT_FAILURE);
    }
}

void stop_readers(void)
{
    tdict_pool_release(readers);
    tdict_board_release(weights_board);
    tdict_release(seen);
}

static tdict *weights_of(int seed)
{
    return ramp_dict(TDICT_NO_DIMS, A, TDICT_SHAPE(WEIGHTS), seed);
}

static void publish_weights(int seed, int root)
{
    uint64_t version = tdict_board_version(weights_board);
    OK(tdict_mpi_publish(mpi, weights_board, me == root ? weights_of(seed) : NULL, root));
    ck_assert_uint_eq(tdict_board_version(weights_board), version + 1);
}

static void assert_readers_see(int64_t command, int seed)
{
    OK(tdict_zero_(seen));
    OK(tdict_pool_run(readers, command, PATIENCE));
    for (int reader = 0; reader < READERS; reader++)
        ASSERT_EQUAL(MADE(tdict_index, seen, TDICT_AT(reader)), weights_of(seed));
}

START_TEST(workers_read_what_any_root_publishes)
{
    for (int root = 0; root < ranks; root++) {
        publish_weights(10 + root, root);
        assert_readers_see(READ_LATEST, 10 + root);
    }
}

START_TEST(a_version_that_workers_hold_stays)
{
    publish_weights(20, 0);
    OK(tdict_pool_run(readers, HOLD_LATEST, PATIENCE));
    for (int seed = 21; seed <= 24; seed++)
        publish_weights(seed, 1);
    assert_readers_see(READ_LATEST, 24);
    assert_readers_see(READ_HELD, 20);
}

START_TEST(a_killed_worker_is_restarted_while_mpi_runs)
{
    ck_assert_int_eq(kill(tdict_pool_pid(readers, 1), SIGKILL), 0);
    FAILS(tdict_pool_run(readers, READ_LATEST, PATIENCE), TDICT_E_WORKER, "worker 1");
    publish_weights(30, 0);
    OK(tdict_pool_restart(readers, 1, PATIENCE));
    assert_readers_see(READ_LATEST, 30);
    publish_weights(31, 2);
    assert_readers_see(READ_LATEST, 31);
}

static void release_board_at(tdict_board **board)
{
    tdict_board_release(*board);
}

#define BOARD __attribute__((cleanup(release_board_at))) tdict_board

static tdict_board *new_board(const tdict *first)
{
    tdict_board *board;
    OK(tdict_board_new(first, NULL, &board));
    return board;
}

static void assert_latest(tdict_board *board, uint64_t version, const tdict *expected)
{
    AUTO tdict *td = NULL;
    uint64_t latest;
    OK(tdict_board_latest(board, &td, &latest));
    ck_assert_uint_eq(latest, version);
    ASSERT_EQUAL(td, expected);
}

static tdict *named_part(int seed)
{
    tdict *td = part_of(seed);
    OK(tdict_set_string(td, TDICT_KEY("name"), words("version %d", seed)));
    return td;
}

START_TEST(a_version_is_converted_and_laid_out_for_each_board)
{
    tdict *first = named_part(0), *source = named_part(5);
    add_ramp(source, OBS, TDICT_FLOAT64, TDICT_SHAPE(3), 500.5);
    BOARD *board = new_board(me == 2 ? lazy_rows(first, 1) : first);
    OK(tdict_mpi_publish(mpi, board, source, 1));
    assert_latest(board, 2, named_part(5));
}

START_TEST(a_refused_version_is_published_nowhere)
{
    BOARD *board = new_board(part_of(0));
    BOARD *odd = new_board(MADE(tdict_exclude, part_of(0), KEYS(ID)));
    BOARD *read_only = NULL;
    OK(tdict_board_attach_fd(tdict_board_fd(board), TDICT_READ_ONLY, &read_only));
    tdict *td = part_of(1);
    ALL_FAIL(tdict_mpi_publish(mpi, me == 3 ? odd : board, td, 0), TDICT_E_KEY,
             "rank 3: key ['id']");
    ALL_FAIL(tdict_mpi_publish(mpi, board, MADE(tdict_exclude, td, KEYS(OBS)), 1), TDICT_E_KEY,
             "rank 1: key ['obs']");
    ALL_FAIL(tdict_mpi_publish(mpi, me == 2 ? read_only : board, td, 0), TDICT_E_READ_ONLY,
             "rank 2: ");
    ALL_FAIL(tdict_mpi_publish(mpi, me == 2 ? NULL : board, td, 0), TDICT_E_ARG, "rank 2: 'board'");
    ALL_FAIL(tdict_mpi_publish(mpi, board, NULL, 1), TDICT_E_ARG, "rank 1: 'td'");
    ALL_FAIL(me ? tdict_mpi_publish(mpi, board, td, 0) : tdict_mpi_broadcast_(mpi, td, 0),
             TDICT_E_ARG, "rank 1 called publish");
    assert_latest(board, 1, part_of(0));
    ck_assert_uint_eq(tdict_board_version(odd), 1);
    OK(tdict_mpi_publish(mpi, board, td, 0));
    assert_latest(board, 2, td);
}

static void release_replay_at(tdict_replay **replay)
{
    tdict_replay_release(*replay);
}

#define REPLAY __attribute__((cleanup(release_replay_at))) tdict_replay

START_TEST(rows_are_added_in_order_of_rank)
{
    for (int root = 0; root < ranks; root++) {
        REPLAY *replay = NULL;
        if (me == root)
            OK(tdict_replay_new(part_of(0), 100, NULL, NULL, &replay));
        OK(tdict_mpi_extend(mpi, replay, part_of(me), root, 0));
        OK(tdict_mpi_extend(mpi, replay, me == root ? NULL : lazy_rows(part_of(10 + me), me % 2),
                            root, 0));
        if (me != root)
            continue;
        tdict_list *added = PIECES(tdict_split, tdict_replay_data(replay), 3, 0);
        tdict *const *next = tdict_list_items(added);
        for (int rank = 0; rank < ranks; rank++)
            ASSERT_EQUAL(*next++, part_of(rank));
        for (int rank = 0; rank < ranks; rank++)
            if (rank != root)
                ASSERT_EQUAL(*next++, part_of(10 + rank));
        ck_assert_int_eq(tdict_replay_cursor(replay), 3 * (2 * ranks - 1));
    }
}

#define EPISODE TDICT_KEY("episode")
enum { STEPS_AT_ONCE = 3, ROUNDS = 4, RANK_STRIDE = 1000 };

/* Every rank calls its episode 0, and A counts its steps from a start of its own. */
static tdict *steps_of(tdict_shape batch, int round)
{
    tdict *td = ramp_dict(batch, A, TDICT_NO_DIMS, RANK_STRIDE * me + STEPS_AT_ONCE * round);
    put_zeros(td, EPISODE, TDICT_INT64, TDICT_NO_DIMS);
    return td;
}

/* Give the steps to world rank 1: all together, one by one, or in a communicator for each pair. */
static void hand_over(tdict_replay *replay, const tdict *steps, int way)
{
    enum { TOGETHER, ONE_BY_ONE, IN_PAIRS };
    if (way == TOGETHER) {
        OK(tdict_mpi_extend(mpi, replay, steps, 1, 0));
        return;
    }
    if (me == 1)
        OK(tdict_replay_extend(replay, steps, 0, NULL));
    for (int actor = 0; actor < ranks; actor++) {
        MPI_Comm pair;
        MPI_Comm_split(MPI_COMM_WORLD, actor != 1 && (me == 1 || me == actor) ? 0 : MPI_UNDEFINED,
                       me != 1, &pair);
        if (pair == MPI_COMM_NULL)
            continue;
        tdict_mpi *both;
        OK(tdict_mpi_new(pair, &both));
        if (way == IN_PAIRS) {
            OK(tdict_mpi_extend(both, replay, me == 1 ? NULL : steps, 0, 0));
        } else if (me == 1) {
            tdict *theirs = copy_of(steps);
            OK(tdict_mpi_receive_(both, theirs, 1, 0, NULL));
            OK(tdict_replay_extend_from(replay, theirs, actor, 0, NULL));
        } else {
            OK(tdict_mpi_send(both, steps, 0, 0));
        }
        tdict_mpi_release(both);
        MPI_Comm_free(&pair);
    }
}

/* A slice is longer than what two rounds bring, so each has come in all three ways. */
START_TEST(an_episode_is_continued_only_by_its_own_rank)
{
    enum { SLICES = 300, LENGTH = 2 * STEPS_AT_ONCE + 1 };
    REPLAY *replay = NULL;
    OK(tdict_replay_new(steps_of(TDICT_SHAPE(1), 0), 200, NULL,
                        TDICT_OPTS(tdict_replay_opts, .episode_key = EPISODE), &replay));
    for (int round = 0; round < ROUNDS; round++)
        hand_over(replay, steps_of(TDICT_SHAPE(STEPS_AT_ONCE), round), round % 3);
    if (me != 1)
        return;
    tdict *slices = steps_of(TDICT_SHAPE(SLICES, LENGTH), 0);
    OK(tdict_replay_sample(replay, slices,
                           TDICT_OPTS(tdict_sample_opts, .sampler = TDICT_SAMPLE_SLICES), 0));
    const float *steps = address_of(slices, A);
    unsigned drawn = 0;
    for (int slice = 0; slice < SLICES; slice++, steps += LENGTH) {
        drawn |= 1u << (int)steps[0] / RANK_STRIDE;
        for (int i = 1; i < LENGTH; i++)
            if (steps[i] != steps[i - 1] + 1)
                ck_abort_msg("step %g follows step %g", steps[i], steps[i - 1]);
    }
    ck_assert_uint_eq(drawn, (1u << ranks) - 1);
}

START_TEST(refused_rows_are_added_from_no_rank)
{
    REPLAY *replay = NULL;
    tdict *rows = part_of(me), *fewer = MADE(tdict_exclude, rows, KEYS(ID));
    OK(tdict_replay_new(rows, 100, NULL, NULL, &replay));
    ALL_FAIL(tdict_mpi_extend(mpi, replay, me == 3 ? fewer : rows, 0, 0), TDICT_E_KEY,
             "rank 3: key ['id']");
    ALL_FAIL(tdict_mpi_extend(mpi, replay, fewer, 1, 0), TDICT_E_KEY, "rank 1: key ['id']");
    ALL_FAIL(tdict_mpi_extend(mpi, replay, me ? fewer : NULL, 0, 0), TDICT_E_KEY,
             "rank 0: key ['id']");
    ALL_FAIL(tdict_mpi_extend(mpi, replay, me == 2 ? NULL : rows, 0, 0), TDICT_E_ARG,
             "rank 2: 'rows'");
    ALL_FAIL(tdict_mpi_extend(mpi, NULL, rows, 2, 0), TDICT_E_ARG, "rank 2: 'replay'");
    ck_assert_int_eq(tdict_replay_cursor(replay), 0);
    OK(tdict_mpi_extend(mpi, replay, rows, 0, 0));
    ck_assert_int_eq(tdict_replay_cursor(replay), me ? 0 : 3 * ranks);
}

void add_feeding_cases(Suite *suite)
{
    TCase *tests = add_mpi_case(suite, "feeding");
    tcase_add_test(tests, workers_read_what_any_root_publishes);
    tcase_add_test(tests, a_version_that_workers_hold_stays);
    tcase_add_test(tests, a_killed_worker_is_restarted_while_mpi_runs);
    tcase_add_test(tests, a_version_is_converted_and_laid_out_for_each_board);
    tcase_add_test(tests, a_refused_version_is_published_nowhere);
    tcase_add_test(tests, rows_are_added_in_order_of_rank);
    tcase_add_test(tests, an_episode_is_continued_only_by_its_own_rank);
    tcase_add_test(tests, refused_rows_are_added_from_no_rank);
}
