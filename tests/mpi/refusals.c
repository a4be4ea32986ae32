/* What is wrong on one rank fails alike on all, writes nothing, and leaves the handle working. */
#include "ranks.h"

#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

typedef enum flaw {
    MISSING_KEY,
    EXTRA_KEY,
    OTHER_DTYPE,
    OTHER_SHAPE,
    OTHER_BATCH,
    NESTED_FOR_LEAF,
    TEXT_FOR_LEAF,
    ODD_MEMBER,
    FLAWS
} flaw;

static const struct {
    tdict_status status;
    const char *words;
} reports[FLAWS] = {
    [MISSING_KEY] = {TDICT_E_KEY, "'reward']"},    [EXTRA_KEY] = {TDICT_E_KEY, "'extra']"},
    [OTHER_DTYPE] = {TDICT_E_DTYPE, "'reward']"},  [OTHER_SHAPE] = {TDICT_E_SHAPE, "'flags']"},
    [OTHER_BATCH] = {TDICT_E_SHAPE, "batch size"}, [NESTED_FOR_LEAF] = {TDICT_E_KEY, "'id']"},
    [TEXT_FOR_LEAF] = {TDICT_E_KEY, "'id']"},      [ODD_MEMBER] = {TDICT_E_DTYPE, "'obs']"},
};

/* Where it can, the flaw keeps the number of bytes, which is all that MPI would notice. */
static tdict *flawed(flaw which, int seed)
{
    tdict *td = which == OTHER_BATCH ? rows_of(TDICT_SHAPE(2, 3), seed) : part_of(seed);
    if (which == MISSING_KEY)
        OK(tdict_delete(td, REWARD));
    if (which == EXTRA_KEY)
        put_zeros(td, TDICT_KEY("next", "extra"), TDICT_INT8, TDICT_SHAPE(0));
    if (which == OTHER_DTYPE)
        OK(tdict_set(td, REWARD, TENSOR(tdict_tensor_new, TDICT_INT64, PART_BATCH, NULL)));
    if (which == OTHER_SHAPE)
        put_zeros(td, FLAGS, TDICT_INT16, TDICT_SHAPE(5, 1));
    if (which == NESTED_FOR_LEAF)
        OK(tdict_set_dict(td, ID, MADE(tdict_new, PART_BATCH)));
    if (which == TEXT_FOR_LEAF)
        OK(tdict_set_string(td, ID, "seven"));
    if (which == ODD_MEMBER) {
        td = copy_of(lazy_rows(td, 0));
        put_zeros(MADE(tdict_member, td, 2), OBS, TDICT_INT32, TDICT_SHAPE(3));
    }
    return copy_of(td);
}

static tdict *whole_like(const tdict *part)
{
    tdict *rows[MOST_RANKS];
    for (int rank = 0; rank < ranks; rank++)
        rows[rank] = (tdict *)part;
    return copy_of(MADE(tdict_lazy_stack, rows, (size_t)ranks, 0));
}

static void assert_handle_works(void)
{
    tdict *whole = whole_of(-10);
    OK(tdict_mpi_all_gather_(mpi, whole, part_of(me)));
    ASSERT_EQUAL(whole, whole_of(0));
}

/* The first culprit meets a new handle, and the others one that knows the right structure. */
START_TEST(a_differing_rank_fails_every_collective)
{
    tdict_status status = reports[_i].status;
    const char *key = reports[_i].words;
    for (int turn = 0; turn < 3; turn++) {
        int culprit = (_i + turn) % ranks, root = (_i + 1) % ranks;
        now_trying("flaw %d on rank %d, with root %d", _i, culprit, root);
        tdict *td = me == culprit ? flawed((flaw)_i, me) : part_of(me), *before = copy_of(td);
        tdict *whole = whole_like(td);
        ALL_FAIL(tdict_mpi_broadcast_(mpi, td, root), status, key);
        ck_assert_ptr_nonnull(strstr(tdict_last_error(), words("rank %d", culprit)));
        ALL_FAIL(tdict_mpi_all_reduce_(mpi, td, TDICT_REDUCE_SUM), status, key);
        ck_assert_ptr_nonnull(strstr(tdict_last_error(), words("rank %d", culprit)));
        ALL_FAIL(tdict_mpi_scatter_(mpi, td, whole, root), status, key);
        ALL_FAIL(tdict_mpi_gather_(mpi, whole, td, root), status, key);
        ALL_FAIL(tdict_mpi_all_gather_(mpi, whole, td), status, key);
        ASSERT_EQUAL(td, before);
        ASSERT_EQUAL(whole, whole_like(before));
        assert_handle_works();
    }
}

START_TEST(a_differing_dict_fails_on_both_ends_and_is_dropped)
{
    for (int i = 0; i < 2 * FLAWS; i++) {
        flaw which = (flaw)(i / 2);
        now_trying("flaw %d in the %s", which, i % 2 ? "target" : "source");
        tdict *td = i % 2 ? flawed(which, -1) : part_of(-1), *before = copy_of(td);
        REQUEST *send = NULL;
        OK(tdict_mpi_send_async(mpi, i % 2 ? part_of(me) : flawed(which, me), next_rank(), 0,
                                &send));
        tdict_mpi_envelope envelope;
        FAILS(tdict_mpi_receive_(mpi, td, MPI_ANY_SOURCE, 0, &envelope), reports[which].status,
              reports[which].words);
        ck_assert_int_eq(envelope.rank, previous_rank());
        FAILS(tdict_mpi_wait(send, TDICT_FOREVER, NULL), reports[which].status,
              reports[which].words);
        FAILS(tdict_mpi_wait(send, 0, NULL), reports[which].status, words("rank %d:", next_rank()));
        ASSERT_EQUAL(td, before);
        td = part_of(-1);
        pass_on(part_of(me), td);
        ASSERT_EQUAL(td, part_of(previous_rank()));
    }
}

START_TEST(a_change_to_a_dict_in_use_is_noticed)
{
    tdict *td = part_of(me);
    for (int round = 0; round < 3; round++)
        OK(tdict_mpi_broadcast_(mpi, td, 0));
    if (me == 2)
        OK(tdict_rename_key(td, ID, TDICT_KEY("di"), 0));
    ALL_FAIL(tdict_mpi_broadcast_(mpi, td, 0), TDICT_E_KEY,
             "rank 2: key ['id']: it is missing, and rank 0 has it");
    if (me != 2)
        OK(tdict_rename_key(td, ID, TDICT_KEY("di"), 0));
    OK(tdict_fill_(td, TDICT_KEY("di"), tdict_int(me)));
    OK(tdict_mpi_broadcast_(mpi, td, 3));
    ck_assert_int_eq(*(int64_t *)address_of(td, TDICT_KEY("di")), 3);
}

START_TEST(a_whole_must_fit_its_parts)
{
    tdict *part = part_of(me), *odd = whole_like(part), *wrong = whole_like(flawed(OTHER_DTYPE, 0));
    OK(tdict_delete(MADE(tdict_member, odd, 2), ID));
    ALL_FAIL(tdict_mpi_scatter_(mpi, part, odd, 1), TDICT_E_KEY,
             "rank 1: row 2 of the whole: key ['id']: it is missing, and row 0 has it");
    ALL_FAIL(tdict_mpi_gather_(mpi, odd, part, 1), TDICT_E_KEY,
             "rank 1: row 2 of the whole: key ['id']: it is missing, and the part has it");
    ALL_FAIL(tdict_mpi_scatter_(mpi, part, wrong, 1), TDICT_E_DTYPE,
             "it is float64, where the source has int64");
    tdict *longer = rows_of(TDICT_SHAPE(ranks + 1, 3, 2), 0);
    ALL_FAIL(tdict_mpi_all_gather_(mpi, me == 3 ? longer : whole_of(0), part), TDICT_E_SHAPE,
             words("rank 3: the whole has %d rows", ranks + 1));
    ALL_FAIL(tdict_mpi_scatter_(mpi, part, rows_of(TDICT_NO_DIMS, 0), 0), TDICT_E_SHAPE,
             "the whole has 0 rows");
    ASSERT_EQUAL(part, part_of(me));
    assert_handle_works();
}

#define BUT_NULL_ON(rank, argument) (me == (rank) ? NULL : (argument))

START_TEST(a_wrong_argument_on_one_rank_fails_on_all)
{
    tdict *td = part_of(me), *whole = whole_of(-10), *made = td;
    ALL_FAIL(tdict_mpi_broadcast_(mpi, BUT_NULL_ON(2, td), 0), TDICT_E_ARG, "rank 2: 'td'");
    ALL_FAIL(tdict_mpi_broadcast(mpi, BUT_NULL_ON(1, td), 1, NULL, &made), TDICT_E_ARG,
             "rank 1: 'td'");
    ck_assert(!made);
    ALL_FAIL(tdict_mpi_broadcast(mpi, td, 1, NULL, BUT_NULL_ON(3, &made)), TDICT_E_ARG,
             "rank 3: 'out'");
    ALL_FAIL(tdict_mpi_broadcast_(mpi, td, me == 1 ? ranks : 0), TDICT_E_INDEX,
             words("rank 1: there is no rank %d", ranks));
    ALL_FAIL(tdict_mpi_scatter_(mpi, BUT_NULL_ON(2, td), whole, 0), TDICT_E_ARG, "rank 2: 'part'");
    ALL_FAIL(tdict_mpi_scatter_(mpi, td, NULL, 1), TDICT_E_ARG, "rank 1: 'whole'");
    ALL_FAIL(tdict_mpi_scatter(mpi, whole, 0, NULL, BUT_NULL_ON(1, &made)), TDICT_E_ARG,
             "rank 1: 'out'");
    ALL_FAIL(tdict_mpi_scatter(mpi, whole, -1, NULL, &made), TDICT_E_INDEX, "no rank -1");
    ALL_FAIL(tdict_mpi_gather_(mpi, whole, BUT_NULL_ON(3, td), 0), TDICT_E_ARG, "rank 3: 'part'");
    ALL_FAIL(tdict_mpi_gather_(mpi, NULL, td, 2), TDICT_E_ARG, "rank 2: 'whole'");
    ALL_FAIL(tdict_mpi_gather_(mpi, whole, td, me ? 0 : -1), TDICT_E_INDEX, "no rank -1");
    ALL_FAIL(tdict_mpi_all_gather_(mpi, BUT_NULL_ON(1, whole), td), TDICT_E_ARG, "rank 1: 'whole'");
    ALL_FAIL(tdict_mpi_all_reduce_(mpi, BUT_NULL_ON(0, td), TDICT_REDUCE_SUM), TDICT_E_ARG,
             "rank 0: 'td'");
    ALL_FAIL(tdict_mpi_all_reduce_(mpi, td, (tdict_reduction)(me == 2 ? 65536 : 0)), TDICT_E_ARG,
             "rank 2: 65536 is not a reduction");
    ASSERT_EQUAL(td, part_of(me));
    ASSERT_EQUAL(whole, whole_of(-10));
    assert_handle_works();
}

START_TEST(a_dict_that_one_rank_cannot_make_is_given_to_none)
{
    const tdict_place *place = TDICT_IN_FILE(scratch_path(me == 2 ? "absent/a" : "a"));
    tdict *made;
    ALL_FAIL(tdict_mpi_broadcast(mpi, part_of(0), 0, place, &made), TDICT_E_NOT_FOUND, "rank 2: ");
    ck_assert(!made);
    assert_handle_works();
}

static tdict *read_only(const tdict *td)
{
    int fd;
    OK(tdict_fd(MADE(tdict_clone, td, TDICT_IN_SHM(NULL)), &fd));
    return MADE(tdict_attach_fd, fd, TDICT_READ_ONLY);
}

START_TEST(a_target_that_cannot_be_written_fails_on_all)
{
    tdict *td = me == 2 ? read_only(part_of(me)) : part_of(me);
    tdict *whole = me == 2 ? read_only(whole_like(td)) : whole_like(td);
    ALL_FAIL(tdict_mpi_broadcast_(mpi, td, 0), TDICT_E_READ_ONLY, "rank 2: key ['obs']");
    ALL_FAIL(tdict_mpi_scatter_(mpi, td, whole, 1), TDICT_E_READ_ONLY, "rank 2: key ['obs']");
    ALL_FAIL(tdict_mpi_all_gather_(mpi, whole, td), TDICT_E_READ_ONLY, "rank 2: key ['obs']");
    ALL_FAIL(tdict_mpi_all_reduce_(mpi, td, TDICT_REDUCE_SUM), TDICT_E_READ_ONLY, "rank 2: key");
    tdict *expanded = MADE(tdict_expand, rows_of(TDICT_SHAPE(2), 0), PART_BATCH);
    ALL_FAIL(tdict_mpi_broadcast_(mpi, me == 1 ? expanded : td, 2), TDICT_E_SHAPE, "is expanded");
    if (me == 0)
        FAILS(tdict_mpi_send(mpi, td, 2, 0), TDICT_E_READ_ONLY, "rank 2: key ['obs']");
    if (me == 2)
        FAILS(tdict_mpi_receive_(mpi, td, 0, 0, NULL), TDICT_E_READ_ONLY, "key ['obs']");
    ASSERT_EQUAL(td, part_of(me));
    ASSERT_EQUAL(whole, whole_like(td));
    OK(tdict_mpi_broadcast_(mpi, td, 2));
    ASSERT_EQUAL(td, part_of(2));
}

START_TEST(ranks_must_make_the_same_call)
{
    tdict *td = part_of(me), *whole = whole_of(-10);
    ALL_FAIL(tdict_mpi_broadcast_(mpi, td, me == 3 ? 3 : 1), TDICT_E_ARG,
             "rank 3 called broadcast with root 3, where rank 0 called broadcast with root 1");
    ALL_FAIL(me == 1 ? tdict_mpi_all_gather_(mpi, whole, td) : tdict_mpi_gather_(mpi, whole, td, 0),
             TDICT_E_ARG, "rank 1 called all_gather, where rank 0 called gather with root 0");
    ALL_FAIL(tdict_mpi_all_reduce_(mpi, td, me ? TDICT_REDUCE_MAX : TDICT_REDUCE_SUM), TDICT_E_ARG,
             "all_reduce for the max, where rank 0 called all_reduce for the sum");
    ASSERT_EQUAL(td, part_of(me));
    ASSERT_EQUAL(whole, whole_of(-10));
    assert_handle_works();
}

START_TEST(a_bad_envelope_is_refused_at_once)
{
    tdict *td = part_of(me);
    REFUSED(TDICT_E_INDEX, "there is no rank", tdict_mpi_send_async, mpi, td, ranks, 0);
    REFUSED(TDICT_E_INDEX, "there is no rank", tdict_mpi_send_async, mpi, td, MPI_ANY_SOURCE, 0);
    REFUSED(TDICT_E_ARG, "is not between 0 and", tdict_mpi_send_async, mpi, td, 0, MPI_ANY_TAG);
    REFUSED(TDICT_E_INDEX, "there is no rank", tdict_mpi_receive_async_, mpi, td, ranks, 0);
    REFUSED(TDICT_E_ARG, "tag -7", tdict_mpi_receive_async_, mpi, td, 0, -7);
    FAILS(tdict_mpi_send_async(mpi, td, 0, 0, NULL), TDICT_E_ARG, "'out'");
    FAILS(tdict_mpi_send(NULL, td, 0, 0), TDICT_E_ARG, "'mpi'");
    FAILS(tdict_mpi_wait(NULL, 0, NULL), TDICT_E_ARG, "'request'");
}

START_TEST(a_missing_dict_fails_on_both_ends)
{
    tdict *td = part_of(me), *made;
    if (me == 0) {
        FAILS(tdict_mpi_send(mpi, NULL, 1, 0), TDICT_E_ARG, "rank 0: 'td'");
        FAILS(tdict_mpi_send(mpi, td, 1, 0), TDICT_E_ARG, "rank 1: 'td'");
        FAILS(tdict_mpi_send(mpi, td, 1, 0), TDICT_E_ARG, "rank 1: 'out'");
        FAILS(tdict_mpi_send(mpi, td, 1, 0), TDICT_E_NOT_FOUND, "rank 1: ");
    } else if (me == 1) {
        FAILS(tdict_mpi_receive_(mpi, td, 0, 0, NULL), TDICT_E_ARG, "rank 0: 'td'");
        FAILS(tdict_mpi_receive_(mpi, NULL, 0, 0, NULL), TDICT_E_ARG, "rank 1: 'td'");
        FAILS(tdict_mpi_receive(mpi, 0, 0, NULL, NULL, NULL), TDICT_E_ARG, "rank 1: 'out'");
        FAILS(tdict_mpi_receive(mpi, 0, 0, TDICT_IN_FILE(scratch_path("absent/a")), &made, NULL),
              TDICT_E_NOT_FOUND, "absent");
    }
    ASSERT_EQUAL(td, part_of(me));
    pass_on(part_of(me), td);
    ASSERT_EQUAL(td, part_of(previous_rank()));
}

/* Returns the limit that there was. */
static struct rlimit allow_only(rlim_t more_bytes)
{
    char sizes[256] = "";
    FILE *file = fopen("/proc/self/statm", "re");
    ck_assert(file && fgets(sizes, sizeof sizes, file));
    fclose(file);
    struct rlimit before;
    ck_assert_int_eq(getrlimit(RLIMIT_AS, &before), 0);
    rlim_t limit = strtoul(sizes, NULL, 10) * (rlim_t)getpagesize() + more_bytes;
    ck_assert_int_eq(setrlimit(RLIMIT_AS, &(struct rlimit){limit, before.rlim_max}), 0);
    return before;
}

START_TEST(a_rank_without_the_memory_fails_on_all)
{
    enum { BYTES = 48 << 20 };
    if (SANITIZED)
        ALL_SKIP("AddressSanitizer cannot run under a limit on addresses");
    tdict *td = MADE(tdict_new, TDICT_NO_DIMS), *made;
    put_zeros(td, A, TDICT_UINT8, TDICT_SHAPE(BYTES));
    struct rlimit before = allow_only(me == 1 ? BYTES / 2 : 8 * BYTES);
    if (me == 0)
        FAILS(tdict_mpi_send(mpi, td, 1, 0), TDICT_E_NO_MEMORY, "rank 1: ");
    if (me == 1)
        FAILS(tdict_mpi_receive(mpi, 0, 0, NULL, &made, NULL), TDICT_E_NO_MEMORY, "rank 1: ");
    ALL_FAIL(tdict_mpi_broadcast(mpi, td, 0, NULL, &made), TDICT_E_NO_MEMORY, "rank 1: ");
    ck_assert_int_eq(setrlimit(RLIMIT_AS, &before), 0);
    ASSERT_EQUAL(pass_on_anew(part_of(me), NULL), part_of(previous_rank()));
}

void add_refusal_cases(Suite *suite)
{
    TCase *tests = add_mpi_case(suite, "refusals");
    tcase_add_loop_test(tests, a_differing_rank_fails_every_collective, 0, FLAWS);
    tcase_add_test(tests, a_differing_dict_fails_on_both_ends_and_is_dropped);
    tcase_add_test(tests, a_change_to_a_dict_in_use_is_noticed);
    tcase_add_test(tests, a_whole_must_fit_its_parts);
    tcase_add_test(tests, a_wrong_argument_on_one_rank_fails_on_all);
    tcase_add_test(tests, a_dict_that_one_rank_cannot_make_is_given_to_none);
    tcase_add_test(tests, a_target_that_cannot_be_written_fails_on_all);
    tcase_add_test(tests, ranks_must_make_the_same_call);
    tcase_add_test(tests, a_bad_envelope_is_refused_at_once);
    tcase_add_test(tests, a_missing_dict_fails_on_both_ends);
    tcase_add_test(tests, a_rank_without_the_memory_fails_on_all);
}
