/* SIGKILL and SIGSTOP at random moments, to every kind of process that shares a board, a replay
 * buffer, a queue, a pool or a loader. TDICT_KILL_ROUNDS and TDICT_KILL_SEED ask for more, or for
 * others.
 *
 * The seed fixes who is struck, how, and after what delay. Where that finds the victim is also up
 * to the scheduler, so a failure may take several runs to repeat. */
#include "actors.h"
#include "rounds.h"
#include "support/files.h"

#include <inttypes.h>

enum { DEFAULT_ROUNDS = 300, DEFAULT_SEED = 1 };

static int round_count(void)
{
    return (int)number_from_environment("TDICT_KILL_ROUNDS", DEFAULT_ROUNDS);
}

START_TEST(survivors_see_nothing_torn_and_carry_on)
{
    static void (*const kinds[])(void) = {board_round,  replay_round,  pool_round,
                                          replay_round, pool_round,    board_round,
                                          loader_round, windows_round, queue_round};
    uint64_t seed = number_from_environment("TDICT_KILL_SEED", DEFAULT_SEED);
    int rounds = round_count(), descriptors = count_descriptors();
    /* Where it can be had, this keeps the sweeps away from other programs' segments. */
    bool own_shm = mount_private_tmpfs("/dev/shm", 0);
    begin_test(seed);
    for (int round = 0; round < rounds; round++) {
        begin_round(round);
        kinds[round % COUNT(kinds)]();
        await_no_descendants();
        EXPECT(!own_shm || !count_names("/dev/shm"), "something is left in /dev/shm");
        EXPECT(count_descriptors() == descriptors, "a descriptor has leaked");
    }
    printf("seed %" PRIu64 ": %d rounds, %" PRId64 " kills (%" PRId64 " mid-write), %" PRId64
           " stops, %" PRId64 " rows and %" PRId64 " versions checked, slowest report of a dead "
           "worker %.1f ms\n",
           seed, rounds, totals->kills, totals->kills_mid_write, totals->stops, totals->rows,
           totals->versions, (double)totals->slowest_report / 1e6);
    fflush(stdout);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("kill");
    TCase *tests = add_case(suite, "rounds");
    tcase_set_timeout(tests, 4.0 * PATIENCE + round_count());
    tcase_add_test(tests, survivors_see_nothing_torn_and_carry_on);
    return suite;
}
