/* Payloads that an int cannot count, between two ranks. TDICT_TEST_FULL_SIZE=1 runs them all. */
#include "ranks.h"

#include "base/quota.h"

#define GIB (INT64_C(1) << 30)
#define BULK TDICT_KEY("bulk")
#define TAIL TDICT_KEY("tail")

/* So that neither the leaf nor the dict ends on a line. */
enum { ODD_BYTES = 4100 };

static const char *why_not(int64_t gib_needed, bool is_always_run)
{
    if (SANITIZED)
        return "it is too slow under AddressSanitizer";
    if (!is_always_run && !is_full_size())
        return "it needs TDICT_TEST_FULL_SIZE=1";
    int is_short = tdi_memory_room("") < (gib_needed + 1) * GIB;
    MPI_Allreduce(MPI_IN_PLACE, &is_short, 1, MPI_INT, MPI_LOR, MPI_COMM_WORLD);
    return is_short ? words("it needs %d GiB of free memory", (int)gib_needed + 1) : NULL;
}

#define NEEDS(gib, is_always_run)                                                                  \
    do {                                                                                           \
        const char *why = why_not(gib, is_always_run);                                             \
        if (why)                                                                                   \
            ALL_SKIP(why);                                                                         \
    } while (0)

/* Zeros in one arena: a part, or a lazy stack of two. */
static tdict *arena_of(int64_t gib, bool is_whole)
{
    tdict *model = MADE(tdict_new, TDICT_NO_DIMS);
    put_zeros(model, BULK, TDICT_UINT32, TDICT_SHAPE((gib * GIB + ODD_BYTES) / 4));
    put_zeros(model, TAIL, TDICT_UINT32, TDICT_SHAPE(3));
    if (is_whole)
        model = MADE(tdict_lazy_stack, DICTS(model, model), 0);
    return MADE(tdict_empty_like, model, tdict_batch_size(model), NULL);
}

static uint32_t *words_of(const tdict *td, tdict_key key, int64_t *count)
{
    tdict_array array;
    OK(tdict_peek(td, key, &array));
    *count = array.shape[0];
    return array.data;
}

/* Word i of each leaf is `factor * (i + 1)`, so a sum over ranks is that of their factors. */
static void write_multiples(tdict *td, uint32_t factor)
{
    for (int leaf = 0; leaf < 2; leaf++) {
        int64_t count;
        uint32_t *values = words_of(td, leaf ? TAIL : BULK, &count);
        for (int64_t i = 0; i < count; i++)
            values[i] = factor * (uint32_t)(i + 1);
    }
}

static void assert_multiples(const tdict *td, uint32_t factor)
{
    for (int leaf = 0; leaf < 2; leaf++) {
        int64_t count, wrong = 0;
        const uint32_t *values = words_of(td, leaf ? TAIL : BULK, &count);
        for (int64_t i = 0; i < count; i++)
            wrong += values[i] != factor * (uint32_t)(i + 1);
        ck_assert_int_eq(wrong, 0);
    }
}

static void send_and_broadcast(int64_t gib)
{
    tdict *td = arena_of(gib, false);
    write_multiples(td, me ? 5 : 3);
    if (me == 0) {
        OK(tdict_mpi_send(mpi, td, 1, 0));
    } else {
        OK(tdict_mpi_receive_(mpi, td, 0, 0, NULL));
        assert_multiples(td, 3);
        write_multiples(td, 7);
    }
    OK(tdict_mpi_broadcast_(mpi, td, 1));
    assert_multiples(td, 7);
}

START_TEST(over_2_gib_are_sent_and_broadcast)
{
    NEEDS(4, true);
    send_and_broadcast(2);
}

START_TEST(over_4_gib_are_sent_and_broadcast)
{
    NEEDS(8, false);
    send_and_broadcast(4);
}

START_TEST(over_2_gib_go_through_buffers)
{
    NEEDS(8, false);
    tdict *td = MADE(tdict_select, arena_of(2, false), KEYS(TAIL, BULK), 0);
    if (me == 0) {
        write_multiples(td, 3);
        OK(tdict_mpi_send(mpi, td, 1, 0));
    } else {
        ck_assert_int_gt(tdict_bytes(td), 2 * GIB);
        AUTO tdict *made = NULL;
        OK(tdict_mpi_receive(mpi, 0, 0, NULL, &made, NULL));
        assert_multiples(made, 3);
    }
}

START_TEST(over_2_gib_each_are_gathered_and_scattered)
{
    NEEDS(12, false);
    tdict *part = arena_of(2, false), *whole = arena_of(2, true);
    write_multiples(part, me ? 5 : 3);
    OK(tdict_mpi_gather_(mpi, whole, part, 0));
    if (me == 0) {
        assert_multiples(MADE(tdict_member, whole, 0), 3);
        assert_multiples(MADE(tdict_member, whole, 1), 5);
    }
    OK(tdict_zero_(part));
    OK(tdict_mpi_scatter_(mpi, part, whole, 0));
    assert_multiples(part, me ? 5 : 3);
    write_multiples(part, me ? 11 : 7);
    OK(tdict_mpi_all_gather_(mpi, whole, part));
    assert_multiples(MADE(tdict_member, whole, 0), 7);
    assert_multiples(MADE(tdict_member, whole, 1), 11);
}

START_TEST(over_4_gib_are_reduced)
{
    NEEDS(10, false);
    tdict *td = arena_of(4, false);
    write_multiples(td, me ? 5 : 3);
    OK(tdict_mpi_all_reduce_(mpi, td, TDICT_REDUCE_SUM));
    assert_multiples(td, 8);
}

void add_large_cases(Suite *suite)
{
    TCase *tests = add_mpi_case(suite, "large");
    tcase_add_test(tests, over_2_gib_are_sent_and_broadcast);
    tcase_add_test(tests, over_4_gib_are_sent_and_broadcast);
    tcase_add_test(tests, over_2_gib_go_through_buffers);
    tcase_add_test(tests, over_2_gib_each_are_gathered_and_scattered);
    tcase_add_test(tests, over_4_gib_are_reduced);
}
