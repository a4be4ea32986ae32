/* The distributions of the samplers of single rows. Every test is seeded, so none fails by chance.
 */
#include "replay/ring.h"
#include "support/files.h"
#include "support/replay.h"

#include <math.h>

/* Many draws are enough to show a sampler that never reaches a thousandth of the total mass. */
enum { MANY_DRAWS = 2000000, SOME_DRAWS = 300000, MOST_ROWS = 5000 };

static void assert_draws_follow(tdict_replay *replay, tdict_sampler sampler, const double *shares,
                                int64_t draws)
{
    int64_t counts[MOST_ROWS] = {0};
    tally(replay, sampler, 1, draws, counts);
    assert_in_proportion(counts, shares, tdict_replay_size(replay));
    for (int64_t slot = tdict_replay_size(replay); slot < tdict_replay_capacity(replay); slot++)
        REQUIRE(!counts[slot], "the empty position %lld was drawn", (long long)slot);
}

static const struct {
    int64_t capacity, added;
} fills[] = {{2, 2}, {3, 7}, {37, 37}, {100, 9}, {65, 200}, {MOST_ROWS, 4097}};

START_TEST(rows_of_equal_priority_are_equally_likely)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(fills[_i / 2].capacity, .alpha = 0.6, .seed = _i);
    add_rows(replay, fills[_i / 2].added);
    assert_draws_follow(replay, _i % 2 ? TDICT_SAMPLE_PRIORITIZED : TDICT_SAMPLE_UNIFORM, NULL,
                        MANY_DRAWS);
}
END_TEST

START_TEST(draws_are_independent_within_a_call_and_between_calls)
{
    enum { ROWS = 5 };
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(ROWS, .alpha = 1);
    int64_t triples[ROWS * ROWS * ROWS] = {0}, first[2], second[2];
    const tdict_sampler sampler = _i ? TDICT_SAMPLE_PRIORITIZED : TDICT_SAMPLE_UNIFORM;
    add_rows(replay, ROWS);
    for (int round = 0; round < 10000; round++) {
        draw(replay, 2, SAMPLING(.sampler = sampler, .ids = first));
        draw(replay, 2, SAMPLING(.sampler = sampler, .ids = second));
        triples[(first[0] * ROWS + first[1]) * ROWS + second[0]]++;
    }
    assert_in_proportion(triples, NULL, COUNT(triples));
}
END_TEST

/* Each weight is as documented for rows with these masses, to a float's precision. */
static void assert_weights(tdict_replay *replay, const double *masses, int64_t size, double beta)
{
    enum { ROWS = 200 };
    int64_t ids[ROWS];
    float weights[ROWS];
    double least = INFINITY;
    ck_assert_int_eq(tdict_replay_size(replay), size);
    for (int64_t slot = 0; slot < size; slot++)
        least = fmin(least, masses[slot]);
    draw(replay, ROWS,
         SAMPLING(.sampler = TDICT_SAMPLE_PRIORITIZED, .beta = beta, .ids = ids,
                  .weights = weights));
    for (int i = 0; i < ROWS; i++) {
        double expected = pow(least / masses[ids[i] % tdict_replay_capacity(replay)], beta);
        REQUIRE(fabs(weights[i] / expected - 1) < 5e-6, "a weight is %g, not %g", weights[i],
                expected);
    }
}

static const struct {
    double alpha, eps;
    float priorities[10];
} spreads[] = {
    {1, 0, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10}},
    {0.5, 0.25, {0, 9, 0, 1, 4, 0.5f, 0, 2, 100, 0}},
    {2, 0, {1, 0.1f, 3, 2, 0.5f, 1, 1, 3, 0.2f, 2}},
    {1, 1e-20, {1e-12f, 3e-12f, 2e-12f, 1e-14f, 1e-12f, 5e-12f, 1e-13f, 1e-12f, 7e-12f, 4e-12f}},
    {1, 0, {1e20f, 1e19f, 1e18f, 1e17f, 1e16f, 0, 1, 1e-3f, 3e19f, 1e17f}},
    {3, 0, {1e8f, 2e7f, 0, 5e7f, 1e7f, 1, 0, 1e-3f, 3e7f, 9e7f}},
};

START_TEST(priorities_set_the_odds_and_the_weights)
{
    enum { ROWS = COUNT(spreads->priorities) };
    double alpha = spreads[_i].alpha, eps = spreads[_i].eps, masses[ROWS];
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(ROWS + 3, .alpha = alpha, .eps = eps);
    add_rows(replay, ROWS);
    for (int id = 0; id < ROWS; id++) {
        set_priority(replay, id, spreads[_i].priorities[id]);
        masses[id] = pow(spreads[_i].priorities[id] + (eps ? eps : 1e-8), alpha);
    }
    assert_weights(replay, masses, ROWS, 0);
    assert_weights(replay, masses, ROWS, 0.4);
    int64_t counts[ROWS + 3] = {0};
    tally(replay, TDICT_SAMPLE_PRIORITIZED, 1, MANY_DRAWS, counts);
    /* What is expected less than once in a million such tests must not happen. */
    for (int id = 0; id < ROWS; id++)
        masses[id] = masses[id] < masses[0] * 1e-12 ? 0 : masses[id];
    assert_in_proportion(counts, masses, ROWS);
}
END_TEST

static const int64_t tree_capacities[] = {7, 9, 64, 65, 600};

START_TEST(the_odds_and_weights_stay_exact_through_many_updates_and_laps)
{
    enum { MOST_UPDATES = 300 };
    int64_t capacity = tree_capacities[_i], ids[MOST_UPDATES];
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(capacity, .alpha = 1, .eps = 0.5);
    double masses[MOST_ROWS] = {0}, set[MOST_ROWS] = {0};
    float priorities[MOST_UPDATES];
    unsigned short seed[3] = {(unsigned short)_i};
    for (int round = 0; round < 300; round++) {
        int64_t before = tdict_replay_cursor(replay), cursor = before + 1 + nrand48(seed) % 9;
        for (int64_t id = before; id < cursor; id++) {
            add_rows(replay, 1);
            set[id % capacity] = 0;
            masses[id % capacity] = 1.5;
            for (int64_t slot = 0; slot < capacity; slot++)
                masses[id % capacity] = fmax(masses[id % capacity], set[slot]);
        }
        /* Some ids repeat, and some have been overwritten. */
        int64_t updates = nrand48(seed) % (round % 2 ? MOST_UPDATES : 4);
        for (int64_t i = 0; i < updates; i++) {
            ids[i] = cursor - 1 - nrand48(seed) % (cursor < 2 * capacity ? cursor : 2 * capacity);
            priorities[i] = (float)(nrand48(seed) % (2 + round / 10));
            if (ids[i] >= cursor - capacity)
                set[ids[i] % capacity] = masses[ids[i] % capacity] = priorities[i] + 0.5;
        }
        MUST(tdict_replay_set_priorities(replay, ids, priorities, updates));
        int64_t size = cursor < capacity ? cursor : capacity;
        double total = 0;
        for (int64_t slot = 0; slot < size; slot++)
            total += masses[slot];
        /* Before a sample, which would mend the tree. These sums are exact in a float. */
        REQUIRE(tdi_priorities_total(&replay->priorities) == total, "round %d's sum is off", round);
        assert_weights(replay, masses, size, 1);
    }
    assert_draws_follow(replay, TDICT_SAMPLE_PRIORITIZED, masses, MANY_DRAWS);
}
END_TEST

START_TEST(priorities_are_read_back_for_the_rows_that_are_there)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(4, .alpha = _i ? 1 : 0.6, .eps = 0.01);
    AUTO_REPLAY tdict_replay *plain = NEW_REPLAY(4);
    const int64_t ids[] = {2, 3, 4, 0, TDICT_NO_ROW};
    float found[COUNT(ids)];
    add_rows(replay, 4);
    OK(tdict_replay_set_priorities(replay, ids, (const float[]){7.5F, 0}, 2));
    add_rows(replay, 1);
    OK(tdict_replay_get_priorities(replay, ids, found, COUNT(ids)));
    ck_assert_float_eq_tol(found[0], 7.5F, 1e-5F);
    ck_assert_float_eq_tol(found[1], 0, 1e-5F);
    ck_assert_float_eq_tol(found[2], 7.5F, 1e-5F);
    ck_assert(isnan(found[3]) && isnan(found[4]));
    FAILS(tdict_replay_get_priorities(replay, &(int64_t){5}, found, 1), TDICT_E_INDEX, "id 5");
    FAILS(tdict_replay_get_priorities(replay, ids, NULL, 1), TDICT_E_ARG, "NULL");
    FAILS(tdict_replay_get_priorities(plain, NULL, NULL, 0), TDICT_E_STATE, "no priorities");
}
END_TEST

START_TEST(a_huge_priority_that_comes_and_goes_leaves_no_trace_in_the_sums)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(70, .alpha = 1);
    add_rows(replay, 70);
    for (int64_t id = 0; id < 70; id++) {
        set_priority(replay, id, 1e20f);
        set_priority(replay, id, 1e-3f);
    }
    assert_draws_follow(replay, TDICT_SAMPLE_PRIORITIZED, NULL, SOME_DRAWS);
}
END_TEST

START_TEST(a_new_row_has_the_highest_priority_that_was_set_on_a_row_still_there)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(4, .alpha = 2, .eps = 1);
    add_rows(replay, 2);
    set_priority(replay, 0, 0);
    add_rows(replay, 1);
    assert_weights(replay, (double[]){1, 4, 4}, 3, 1);
    set_priority(replay, 1, 4);
    add_rows(replay, 1);
    set_priority(replay, 1, 2);
    add_rows(replay, 1);
    assert_weights(replay, (double[]){9, 9, 4, 25}, 4, 1);
    set_priority(replay, 0, 99);
    add_rows(replay, 1);
    assert_weights(replay, (double[]){9, 4, 4, 25}, 4, 1);
}
END_TEST

START_TEST(a_buffer_uses_its_priorities_by_default)
{
    enum { ROWS = 50 };
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(4, .alpha = _i);
    AUTO tdict *batch = new_rows(TDICT_SHAPE(ROWS), 0);
    const tdict_sample_opts *ways[] = {NULL, SAMPLING(.min_size = 1)};
    add_rows(replay, 4);
    if (_i)
        set_priority(replay, 2, 1e20f);
    for (int way = 0; way < COUNT(ways); way++) {
        int hits = 0;
        OK(tdict_replay_sample(replay, batch, ways[way], 0));
        for (int row = 0; row < ROWS; row++)
            hits += numbers_in(batch)[row] == 2;
        ck_assert_int_eq(hits == ROWS, _i);
    }
}
END_TEST

START_TEST(only_prioritized_samples_have_weights_other_than_1)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(6, FOR_EVERY_SAMPLER);
    int64_t ids[4];
    add_rows(replay, 6);
    set_priority(replay, 2, 0);
    for (int sampler = 0; sampler < SAMPLERS; sampler++) {
        float weights[4] = {0};
        draw(replay, 4,
             SAMPLING(.sampler = sampler, .beta = BETA_FOR(sampler), .ids = ids,
                      .weights = weights));
        for (int i = 0; i < 4; i++)
            ck_assert((weights[i] == 1) == (sampler != TDICT_SAMPLE_PRIORITIZED));
    }
    assert_draws_follow(replay, TDICT_SAMPLE_UNIFORM, NULL, SOME_DRAWS);
}
END_TEST

enum { SUMS_TOO_LOW, SUMS_TOO_HIGH, SUMS_ALL_ZERO, KINDS_OF_STALENESS };

/* A process that dies between changing a row and changing its ancestors leaves such a tree. */
START_TEST(sampling_heals_a_stale_tree)
{
    enum { ROWS = 100, NODES = 16 + 8 + 8 };
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(ROWS, .alpha = 1, .eps = 1e-30);
    uint64_t stale[NODES] = {0};
    double masses[ROWS];
    add_rows(replay, ROWS);
    if (_i != SUMS_ALL_ZERO)
        memcpy(stale, replay->priorities.level[1], sizeof stale);
    for (int id = 0; id < ROWS; id++)
        set_priority(replay, id,
                     (float)(masses[id] = (1 + id % 9) * (_i == SUMS_TOO_HIGH ? 0x1p-12 : 4)));
    memcpy(replay->priorities.level[1], stale, sizeof stale);
    for (int64_t drawn = 0, ids[4]; drawn < ROWS; drawn += 4)
        draw(replay, 4, SAMPLING(.sampler = TDICT_SAMPLE_PRIORITIZED, .ids = ids));
    ck_assert(tdi_priorities_total(&replay->priorities) == 496 * masses[0]);
    assert_draws_follow(replay, TDICT_SAMPLE_PRIORITIZED, masses, SOME_DRAWS);
}
END_TEST

enum { CONTESTED_ROWS = 90, PROCESSES = 3 };

static bool update_own_rows(tdict_replay *replay, int64_t first)
{
    for (int priority = 300; priority >= 0; priority--)
        for (int64_t id = first; id < CONTESTED_ROWS; id += PROCESSES)
            set_priority(replay, id, (float)(priority + id));
    return true;
}

START_TEST(concurrent_updates_settle_on_the_exact_sum)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(CONTESTED_ROWS, .alpha = 1, .eps = 1);
    pid_t children[PROCESSES];
    add_rows(replay, CONTESTED_ROWS);
    for (int i = 0; i < PROCESSES; i++)
        children[i] = start_child(update_own_rows, replay, i);
    for (int i = 0; i < PROCESSES; i++)
        assert_child_succeeds(children[i]);
    ck_assert(tdi_priorities_total(&replay->priorities) ==
              CONTESTED_ROWS * (CONTESTED_ROWS + 1) / 2.0);
}
END_TEST

#define IN_EPOCHS(...) SAMPLING(.sampler = TDICT_SAMPLE_WITHOUT_REPLACEMENT, __VA_ARGS__)

static const struct {
    int64_t capacity, added, batch;
} walks[] = {{1, 3, 1},      {10, 10, 5},    {10, 27, 3},     {50, 7, 7},
             {256, 256, 64}, {257, 300, 64}, {1025, 1025, 50}};

START_TEST(an_epoch_has_each_row_once_and_a_last_batch_that_is_short_or_dropped)
{
    bool drops = _i % 2;
    int64_t added = walks[_i / 2].added, batch = walks[_i / 2].batch;
    AUTO_REPLAY tdict_replay *replay = new_replay(walks[_i / 2].capacity, NULL);
    add_rows(replay, added);
    int64_t size = tdict_replay_size(replay);
    for (int64_t expected_epoch = 0; expected_epoch < 4; expected_epoch++) {
        bool seen[MOST_ROWS] = {0};
        for (int64_t left = size; left >= (drops ? batch : 1); left -= batch) {
            int64_t ids[64], count = batch, epoch;
            draw(replay, batch,
                 IN_EPOCHS(.ids = ids, .count = drops ? NULL : &count, .epoch = &epoch));
            ck_assert_int_eq(epoch, expected_epoch);
            ck_assert_int_eq(count, left < batch ? left : batch);
            for (int64_t i = 0; i < count; i++) {
                REQUIRE(ids[i] >= added - size && !seen[ids[i]], "a row is stale or repeated");
                seen[ids[i]] = true;
            }
        }
    }
}
END_TEST

START_TEST(a_full_batch_is_waited_for_unless_a_short_one_will_do)
{
    AUTO_REPLAY tdict_replay *replay = new_replay(10, NULL);
    AUTO tdict *batch = new_rows(TDICT_SHAPE(4), 0);
    int64_t count, epoch;
    add_rows(replay, 3);
    FAILS(tdict_replay_sample(replay, batch, IN_EPOCHS(.epoch = &epoch), 0), TDICT_E_TIMEOUT,
          "3 rows");
    OK(tdict_replay_sample(replay, batch, IN_EPOCHS(.count = &count, .epoch = &epoch), 0));
    ck_assert(count == 3 && epoch == 0);
}
END_TEST

START_TEST(rows_that_stay_through_an_epoch_are_drawn_once_while_the_buffer_grows_and_wraps)
{
    enum { CAPACITY = 700, BATCH = 20, GROWTH = 7, EPOCHS = 8 };
    AUTO_REPLAY tdict_replay *replay = new_replay(CAPACITY, NULL);
    int64_t began[EPOCHS + 1] = {0}, epoch = 0;
    static char times[EPOCHS + 1][MOST_ROWS];
    add_rows(replay, 240);
    while (epoch < EPOCHS) {
        int64_t ids[BATCH], count;
        draw(replay, BATCH, IN_EPOCHS(.ids = ids, .count = &count, .epoch = &epoch));
        if (!began[epoch])
            began[epoch] = tdict_replay_cursor(replay);
        for (int64_t i = 0; i < count; i++)
            REQUIRE(!times[epoch][ids[i]]++, "a row came twice");
        add_rows(replay, GROWTH);
    }
    for (epoch = 0; epoch < EPOCHS; epoch++)
        for (int64_t id = 0; id < began[epoch]; id++)
            REQUIRE(times[epoch][id] || id < began[epoch + 1] - CAPACITY, "a row was left out");
}
END_TEST

enum { SHARED_EPOCHS = 300 };

static struct {
    atomic_int started, times[SHARED_EPOCHS][CONTESTED_ROWS];
} * shared_walk;

static bool walk_shared_epochs(tdict_replay *replay, int64_t batch)
{
    shared_walk->started++;
    await_at_least(&shared_walk->started, PROCESSES);
    for (int64_t ids[8], count, epoch;;) {
        draw(replay, batch, IN_EPOCHS(.ids = ids, .count = &count, .epoch = &epoch));
        if (epoch >= SHARED_EPOCHS)
            return true;
        for (int64_t i = 0; i < count; i++)
            shared_walk->times[epoch][ids[i]]++;
    }
}

START_TEST(processes_share_the_epochs)
{
    AUTO_REPLAY tdict_replay *replay = new_replay(CONTESTED_ROWS, NULL);
    pid_t children[PROCESSES];
    add_rows(replay, CONTESTED_ROWS);
    shared_walk = shared_zeros(sizeof *shared_walk);
    for (int i = 0; i < PROCESSES; i++)
        children[i] = start_child(walk_shared_epochs, replay, 1 + 3 * i);
    for (int i = 0; i < PROCESSES; i++)
        assert_child_succeeds(children[i]);
    for (int epoch = 0; epoch < SHARED_EPOCHS; epoch++)
        for (int id = 0; id < CONTESTED_ROWS; id++)
            REQUIRE(shared_walk->times[epoch][id] == 1, "row %d came %d times in epoch %d", id,
                    shared_walk->times[epoch][id], epoch);
}
END_TEST

/* The place of a permutation in lexicographic order. */
static int64_t rank_of(const int64_t *order, int count)
{
    int64_t rank = 0;
    for (int i = 0; i < count; i++) {
        rank *= count - i;
        for (int later = i + 1; later < count; later++)
            rank += order[later] < order[i];
    }
    return rank;
}

START_TEST(every_order_of_a_tiny_buffer_is_equally_likely)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(_i, .seed = _i);
    int64_t counts[120] = {0}, order[5], orders = (int64_t)tgamma(_i + 1);
    add_rows(replay, _i);
    for (int epoch = 0; epoch < 20000; epoch++) {
        draw(replay, _i, IN_EPOCHS(.ids = order));
        counts[rank_of(order, _i)]++;
    }
    assert_in_proportion(counts, NULL, orders);
}
END_TEST

static const int odd_sizes[] = {11, 255, 257};

START_TEST(an_epoch_favours_no_first_row_and_no_step_between_rows)
{
    int size = odd_sizes[_i];
    AUTO_REPLAY tdict_replay *replay = new_replay(size, NULL);
    int64_t firsts[257] = {0}, steps[257] = {0}, order[257];
    add_rows(replay, size);
    for (int epoch = 0; epoch < 4000; epoch++) {
        draw(replay, size, IN_EPOCHS(.ids = order));
        firsts[order[0]]++;
        for (int i = 1; i < size; i += 2)
            steps[(order[i] - order[i - 1] + size) % size]++;
    }
    assert_in_proportion(firsts, NULL, size);
    assert_in_proportion(steps + 1, NULL, size - 1);
}
END_TEST

typedef int64_t id_list[32];

static tdict_replay *new_seeded(uint64_t seed)
{
    tdict_replay *replay = NEW_REPLAY(500, .seed = seed, FOR_EVERY_SAMPLER);
    add_rows(replay, 500);
    return replay;
}

static bool draws_match(tdict_replay *a, uint64_t seed_a, tdict_replay *b, uint64_t seed_b,
                        tdict_sampler sampler)
{
    id_list from_a, from_b;
    draw(a, COUNT(from_a), SAMPLING(.sampler = sampler, .seed = seed_a, .ids = from_a));
    draw(b, COUNT(from_b), SAMPLING(.sampler = sampler, .seed = seed_b, .ids = from_b));
    return memcmp(from_a, from_b, sizeof from_a) == 0;
}

START_TEST(draws_follow_from_the_seed_of_the_buffer_or_of_the_call)
{
    AUTO_REPLAY tdict_replay *replay = new_seeded(1);
    AUTO_REPLAY tdict_replay *twin = new_seeded(1);
    AUTO_REPLAY tdict_replay *third = new_seeded(1);
    AUTO_REPLAY tdict_replay *other = new_seeded(2);
    ck_assert(!draws_match(third, 0, other, 0, _i));
    ck_assert(!draws_match(third, 0, third, 0, _i));
    ck_assert(draws_match(replay, 0, twin, 0, _i));
    if (_i != TDICT_SAMPLE_WITHOUT_REPLACEMENT) {
        ck_assert(draws_match(replay, 7, other, 7, _i));
        ck_assert(!draws_match(replay, 7, replay, 8, _i));
    }
    ck_assert(draws_match(replay, 0, twin, 0, _i));
}
END_TEST

static int64_t *drawn_by_child;

static bool draw_once(tdict_replay *replay, int64_t sampler)
{
    draw(replay, COUNT((id_list){0}), SAMPLING(.sampler = sampler, .ids = drawn_by_child));
    return true;
}

START_TEST(forked_samplers_carry_on_one_stream_and_do_not_repeat_it)
{
    AUTO_REPLAY tdict_replay *replay = new_seeded(1);
    AUTO_REPLAY tdict_replay *twin = new_seeded(1);
    drawn_by_child = shared_zeros(sizeof(id_list));
    for (int child = 0; child < 3; child++) {
        id_list expected;
        draw(twin, COUNT(expected), SAMPLING(.sampler = _i, .ids = expected));
        ck_assert_mem_ne(drawn_by_child, expected, sizeof expected);
        assert_child_succeeds(start_child(draw_once, replay, _i));
        ck_assert_mem_eq(drawn_by_child, expected, sizeof expected);
    }
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("samplers");
    TCase *tests = add_case(suite, "independent");
    tcase_add_loop_test(tests, rows_of_equal_priority_are_equally_likely, 0, 2 * COUNT(fills));
    tcase_add_loop_test(tests, draws_are_independent_within_a_call_and_between_calls, 0, 2);
    tests = add_case(suite, "priorities");
    tcase_add_loop_test(tests, priorities_set_the_odds_and_the_weights, 0, COUNT(spreads));
    tcase_add_loop_test(tests, the_odds_and_weights_stay_exact_through_many_updates_and_laps, 0,
                        COUNT(tree_capacities));
    tcase_add_loop_test(tests, priorities_are_read_back_for_the_rows_that_are_there, 0, 2);
    tcase_add_test(tests, a_huge_priority_that_comes_and_goes_leaves_no_trace_in_the_sums);
    tcase_add_test(tests, a_new_row_has_the_highest_priority_that_was_set_on_a_row_still_there);
    tcase_add_loop_test(tests, a_buffer_uses_its_priorities_by_default, 0, 2);
    tcase_add_test(tests, only_prioritized_samples_have_weights_other_than_1);
    tcase_add_loop_test(tests, sampling_heals_a_stale_tree, 0, KINDS_OF_STALENESS);
    tcase_add_test(tests, concurrent_updates_settle_on_the_exact_sum);
    tests = add_case(suite, "epochs");
    tcase_add_loop_test(tests, an_epoch_has_each_row_once_and_a_last_batch_that_is_short_or_dropped,
                        0, 2 * COUNT(walks));
    tcase_add_test(tests, a_full_batch_is_waited_for_unless_a_short_one_will_do);
    tcase_add_test(tests,
                   rows_that_stay_through_an_epoch_are_drawn_once_while_the_buffer_grows_and_wraps);
    tcase_add_test(tests, processes_share_the_epochs);
    tcase_add_loop_test(tests, every_order_of_a_tiny_buffer_is_equally_likely, 2, 6);
    tcase_add_loop_test(tests, an_epoch_favours_no_first_row_and_no_step_between_rows, 0,
                        COUNT(odd_sizes));
    tests = add_case(suite, "seeds");
    tcase_add_loop_test(tests, draws_follow_from_the_seed_of_the_buffer_or_of_the_call, 0,
                        SAMPLERS);
    tcase_add_loop_test(tests, forked_samplers_carry_on_one_stream_and_do_not_repeat_it, 0,
                        SAMPLERS);
    return suite;
}
