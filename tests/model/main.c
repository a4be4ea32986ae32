/* Seeded random sequences of operations, checked against the naive model in model.h.
 *
 * TDICT_MODEL_SEED is the seed of the first round, and TDICT_MODEL_ROUNDS the number of rounds. */
#include "operations.h"
#include "support/support.h"

enum { DEFAULT_SEED = 1, DEFAULT_ROUNDS = 400, STEPS = 80, MAX_OPERATIONS = 64 };

/* In a run of the default length or more. */
enum { FEWEST_SUCCESSES = 30, FEWEST_REFUSALS = 1000 };

typedef struct menu {
    int count, total_weight;
    const operation *operations[MAX_OPERATIONS];
    int successes[MAX_OPERATIONS];
} menu;

static menu all_operations(void)
{
    const operation *const groups[] = {view_operations, copy_operations, write_operations,
                                       key_operations, storage_operations};
    menu all = {0};
    for (size_t g = 0; g < sizeof groups / sizeof groups[0]; g++) {
        for (const operation *one = groups[g]; one->name; one++) {
            ck_assert_int_lt(all.count, MAX_OPERATIONS);
            all.operations[all.count++] = one;
            all.total_weight += one->weight;
        }
    }
    return all;
}

static void take_step(menu *all)
{
    while (!pool_size())
        admit(build(random_layout(), random_batch()));
    int chosen = 0;
    for (int draw = below(all->total_weight); draw >= all->operations[chosen]->weight; chosen++)
        draw -= all->operations[chosen]->weight;
    handle *h = any_handle();
    LOG("%s on h%d", all->operations[chosen]->name, h->id);
    all->successes[chosen] += all->operations[chosen]->run(h);
    expect_success();
    for (int i = 0; i < pool_size(); i++)
        verify(pool_at(i));
}

START_TEST(random_operations_agree_with_the_model)
{
    uint64_t seed = number_from_environment("TDICT_MODEL_SEED", DEFAULT_SEED);
    uint64_t rounds = number_from_environment("TDICT_MODEL_ROUNDS", DEFAULT_ROUNDS);
    menu all = all_operations();
    for (uint64_t round = 0; round < rounds; round++) {
        begin_round(seed + round);
        for (int step = 0; step < STEPS; step++)
            take_step(&all);
        end_round();
    }
    if (rounds < DEFAULT_ROUNDS)
        return;
    for (int i = 0; i < all.count; i++)
        ck_assert_msg(all.successes[i] >= FEWEST_SUCCESSES, "%s succeeded only %d times",
                      all.operations[i]->name, all.successes[i]);
    ck_assert_int_ge(refusals(), FEWEST_REFUSALS);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("model");
    tcase_add_test(add_case(suite, "random"), random_operations_agree_with_the_model);
    return suite;
}
