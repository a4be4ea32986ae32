/* Non-tensor entries, whose room differs from rank to rank and from call to call. */
#include "ranks.h"

#define NOTE TDICT_KEY("note")

/* Each seed has another length, and those from 2 on outgrow the smallest cell. Every third has a
 * value for each element. */
static tdict *noted(int seed)
{
    tdict *td = part_of(seed);
    const char *value = words("\"%0*d\"", 1 + 37 * seed, seed);
    if (seed % 3 == 1)
        OK(tdict_set_json_per_element(td, NOTE, words("[[1, 2], [3, %s], [5, 6]]", value)));
    else
        OK(tdict_set_json(td, NOTE, value));
    return td;
}

static tdict *noted_whole(int seed)
{
    tdict *parts[MOST_RANKS];
    for (int rank = 0; rank < ranks; rank++)
        parts[rank] = noted(seed + rank);
    return MADE(tdict_lazy_stack, parts, (size_t)ranks, 0);
}

static tdict *blank_whole(void)
{
    tdict *td = whole_of(-10);
    OK(tdict_set_string(td, NOTE, "blank"));
    return td;
}

START_TEST(values_of_any_length_are_sent)
{
    tdict *td = noted(0);
    for (int round = 0; round < ranks; round++) {
        int sent = (me + round) % ranks, received = (previous_rank() + round) % ranks;
        pass_on(noted(sent), td);
        ASSERT_EQUAL(td, noted(received));
        ck_assert_str_eq(TEXT(tdict_get_json, pass_on_anew(noted(sent), NULL), NOTE),
                         TEXT(tdict_get_json, noted(received), NOTE));
        tdict *shared = noted(me);
        OK(tdict_mpi_broadcast_(mpi, shared, round));
        ASSERT_EQUAL(shared, noted(round));
    }
}

START_TEST(rows_of_different_lengths_are_gathered_and_scattered)
{
    for (int root = 0; root < ranks; root++) {
        tdict *whole = root % 2 ? blank_whole() : copy_of(lazy_rows(blank_whole(), 0));
        OK(tdict_mpi_gather_(mpi, whole, noted(root + me), root));
        if (me == root)
            ASSERT_EQUAL(whole, noted_whole(root));
        OK(tdict_mpi_all_gather_(mpi, whole, noted(ranks - 1 - me)));
        ASSERT_EQUAL(MADE(tdict_index, whole, TDICT_AT(root)), noted(ranks - 1 - root));
        tdict *part = noted(0);
        OK(tdict_mpi_scatter_(mpi, part, noted_whole(root), root));
        ASSERT_EQUAL(part, noted(root + me));
    }
}

START_TEST(a_single_value_stays_single_beside_one_per_element)
{
    const tdict_key task = TDICT_KEY("task");
    tdict *lazy[MOST_RANKS];
    for (int rank = 0; rank < ranks; rank++) {
        lazy[rank] = noted(1 + 3 * rank);
        OK(tdict_set_string(lazy[rank], task, "reach"));
    }
    tdict *stack = MADE(tdict_lazy_stack, lazy, (size_t)ranks, 0);
    tdict *wholes[] = {stack, MADE(tdict_contiguous, stack, NULL)};
    OK(tdict_set_string(wholes[1], task, "reach"));
    for (int i = 0; i < COUNT(wholes); i++) {
        tdict *part = MADE(tdict_mpi_scatter, mpi, wholes[i], i, NULL);
        ASSERT_EQUAL(part, lazy[me]);
        ck_assert_str_eq(TEXT(tdict_get_json, part, task), "\"reach\"");
    }
}

/* One value is far longer than the rest, by another length on each rank; on the last there is none.
 */
static tdict *skewed(int rank)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(1000));
    OK(tdict_set_string(td, NOTE, "short"));
    int length = rank == ranks - 1 ? 100 : 200 + 10 * rank;
    OK(tdict_set_string_(MADE(tdict_index, td, TDICT_AT(rank)), NOTE, words("%0*d", length, rank)));
    return td;
}

START_TEST(a_few_long_values_are_sent_and_gathered)
{
    ASSERT_EQUAL(pass_on_anew(skewed(me), NULL), skewed(previous_rank()));
    tdict *shared = MADE(tdict_clone, skewed(0), TDICT_IN_SHM(NULL));
    OK(tdict_set_string_(shared, NOTE, "blank"));
    OK(tdict_mpi_broadcast_(mpi, me ? shared : skewed(0), 0));
    if (me)
        ASSERT_EQUAL(shared, skewed(0));
    tdict *whole = MADE(tdict_empty_like, skewed(me), TDICT_SHAPE(ranks, 1000), NULL);
    OK(tdict_mpi_all_gather_(mpi, whole, skewed(me)));
    for (int rank = 0; rank < ranks; rank++)
        ASSERT_EQUAL(MADE(tdict_index, whole, TDICT_AT(rank)), skewed(rank));
}

START_TEST(all_reduce_leaves_them_alone)
{
    tdict *td = me % 2 ? noted(me) : MADE(tdict_clone, noted(me), TDICT_IN_SHM(NULL));
    OK(tdict_mpi_all_reduce_(mpi, td, TDICT_REDUCE_MIN));
    ASSERT_EQUAL(MADE(tdict_exclude, td, KEYS(NOTE)), part_of(0));
    ck_assert_str_eq(TEXT(tdict_get_json, td, NOTE), TEXT(tdict_get_json, noted(me), NOTE));
}

START_TEST(a_value_that_does_not_fit_fails_on_all)
{
    tdict *cramped = MADE(tdict_clone, noted(0), TDICT_IN_SHM(NULL));
    ALL_FAIL(tdict_mpi_broadcast_(mpi, me == 1 ? cramped : noted(3), 0), TDICT_E_NO_SPACE,
             "rank 1: key ['note']");
    if (me == 0)
        FAILS(tdict_mpi_send(mpi, noted(3), 1, 0), TDICT_E_NO_SPACE, "rank 1: key ['note']");
    if (me == 1)
        FAILS(tdict_mpi_receive_(mpi, cramped, 0, 0, NULL), TDICT_E_NO_SPACE, "['note']");
    ASSERT_EQUAL(cramped, noted(0));
}

START_TEST(a_whole_gets_all_of_its_rows_or_none)
{
    const tdict_place *place = TDICT_OPTS(tdict_place, TDICT_SHM, .non_tensor_bytes = 63);
    tdict *whole = MADE(tdict_clone, blank_whole(), place);
    ALL_FAIL(tdict_mpi_all_gather_(mpi, whole, noted(me == ranks - 1 ? 3 : 0)), TDICT_E_NO_SPACE,
             "key ['note']");
    ASSERT_EQUAL(whole, blank_whole());
}

/* No one row could change it. */
START_TEST(a_shared_value_for_the_whole_batch_takes_what_all_ranks_agree_on)
{
    tdict *whole = MADE(tdict_clone, blank_whole(), TDICT_IN_SHM(NULL)), *part = part_of(me);
    OK(tdict_set_string(part, NOTE, "agreed"));
    OK(tdict_mpi_all_gather_(mpi, whole, part));
    ck_assert_str_eq(TEXT(tdict_get_string, whole, NOTE), "agreed");
}

START_TEST(a_replay_buffer_takes_them_or_refuses_all_rows)
{
    tdict_replay *replay;
    const tdict_place *place = TDICT_OPTS(tdict_place, TDICT_SHM, .non_tensor_bytes = 400);
    OK(tdict_replay_new(noted(0), 100, place, NULL, &replay));
    ALL_FAIL(tdict_mpi_extend(mpi, replay, noted(me == ranks - 1 ? 20 : me), 1, 0),
             TDICT_E_NO_SPACE, "key ['note']");
    ck_assert_int_eq(tdict_replay_cursor(replay), 0);
    OK(tdict_mpi_extend(mpi, replay, me ? noted(me) : NULL, 0, 0));
    for (int64_t rank = 1; !me && rank < ranks; rank++)
        ASSERT_EQUAL(
            MADE(tdict_index, tdict_replay_data(replay), TDICT_RANGE(3 * rank - 3, 3 * rank)),
            noted((int)rank));
    tdict_replay_release(replay);
}

void add_non_tensor_cases(Suite *suite)
{
    TCase *tests = add_mpi_case(suite, "non_tensors");
    tcase_add_test(tests, values_of_any_length_are_sent);
    tcase_add_test(tests, rows_of_different_lengths_are_gathered_and_scattered);
    tcase_add_test(tests, a_single_value_stays_single_beside_one_per_element);
    tcase_add_test(tests, a_few_long_values_are_sent_and_gathered);
    tcase_add_test(tests, all_reduce_leaves_them_alone);
    tcase_add_test(tests, a_value_that_does_not_fit_fails_on_all);
    tcase_add_test(tests, a_whole_gets_all_of_its_rows_or_none);
    tcase_add_test(tests, a_shared_value_for_the_whole_batch_takes_what_all_ranks_agree_on);
    tcase_add_test(tests, a_replay_buffer_takes_them_or_refuses_all_rows);
}
