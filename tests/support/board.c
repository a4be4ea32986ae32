#include "board.h"

#include <unistd.h>

void release_board_at(tdict_board **board)
{
    tdict_board_release(*board);
}

char board_path[64], *const board_name = board_path + sizeof SHM;
static int descriptors, mappings;

static void take_stock(void)
{
    snprintf(board_path, sizeof board_path, SHM "/tdict-board-%d", getpid());
    descriptors = count_descriptors();
    mappings = count_mappings();
}

static void assert_nothing_is_left(void)
{
    ck_assert_int_eq(count_descriptors(), descriptors);
    ck_assert_int_eq(count_mappings(), mappings);
    ck_assert(!exists(board_path));
}

TCase *add_board_case(Suite *suite)
{
    TCase *tests = add_case(suite, "board");
    tcase_add_checked_fixture(tests, take_stock, assert_nothing_is_left);
    return tests;
}

tdict *new_weights(int64_t version)
{
    return new_proof(TDICT_SHAPE(ROWS), WIDTH, version);
}

tdict_board *new_board(const tdict_place *place)
{
    AUTO tdict *first = new_weights(1);
    tdict_board *board;
    MUST(tdict_board_new(first, place, &board));
    return board;
}

tdict_status publish_next(tdict_board *board)
{
    AUTO tdict *weights = new_weights((int64_t)tdict_board_version(board) + 1);
    return tdict_board_publish(board, weights);
}

void publish(tdict_board *board, int times)
{
    while (times--)
        MUST(publish_next(board));
}

tdict *latest(tdict_board *board)
{
    tdict *view;
    MUST(tdict_board_latest(board, &view, NULL));
    return view;
}

int64_t version_in(const tdict *view)
{
    return proven_run(view, 0, ROWS);
}

void assert_latest(tdict_board *board, int64_t expected)
{
    AUTO tdict *view = NULL;
    uint64_t version;
    OK(tdict_board_latest(board, &view, &version));
    ck_assert_int_eq(version, expected);
    ck_assert_int_eq(tdict_board_version(board), expected);
    ck_assert_int_eq(version_in(view), expected);
}

int64_t copies_in(const tdict_board *board)
{
    struct stat segment;
    ck_assert_int_eq(fstat(tdict_board_fd(board), &segment), 0);
    return segment.st_blocks * 512 / COPY_BYTES;
}
