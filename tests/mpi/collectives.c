/* Broadcast, scatter and gather, from every root. */
#include "ranks.h"

START_TEST(broadcast_gives_all_the_values_of_the_root)
{
    for (int root = 0; root < ranks; root++) {
        tdict *td = part_of(me);
        OK(tdict_mpi_broadcast_(mpi, td, root));
        ASSERT_EQUAL(td, part_of(root));

        tdict *own = rows_of(TDICT_SHAPE(root + 1), root);
        tdict *made =
            MADE(tdict_mpi_broadcast, mpi, me == root ? own : NULL, root, TDICT_IN_SHM(NULL));
        ASSERT_EQUAL(made, own);
        ck_assert(tdict_is_shared(made));
    }
}

START_TEST(scatter_gives_each_its_row)
{
    for (int root = 0; root < ranks; root++) {
        tdict *whole = me == root ? whole_of(10 * root) : NULL, *part = part_of(-1);
        ASSERT_EQUAL(MADE(tdict_mpi_scatter, mpi, whole, root, NULL), part_of(10 * root + me));
        OK(tdict_mpi_scatter_(mpi, part, whole, root));
        ASSERT_EQUAL(part, part_of(10 * root + me));
    }
}

START_TEST(gather_fills_the_rows_in_order)
{
    for (int root = 0; root < ranks; root++) {
        tdict *whole = whole_of(-10);
        OK(tdict_mpi_gather_(mpi, me == root || me % 2 ? whole : NULL, part_of(root + me), root));
        ASSERT_EQUAL(whole, whole_of(me == root ? root : -10));
    }
    tdict *whole = whole_of(-10);
    OK(tdict_mpi_all_gather_(mpi, whole, part_of(3 + me)));
    ASSERT_EQUAL(whole, whole_of(3));
}

START_TEST(each_rank_chooses_whether_to_make_a_dict)
{
    for (int root = 0; root < 2; root++) {
        tdict *td = part_of(me), *part = part_of(-1);
        if (me % 2) {
            td = MADE(tdict_mpi_broadcast, mpi, td, root, NULL);
            part = MADE(tdict_mpi_scatter, mpi, whole_of(10 * me), root, NULL);
        } else {
            OK(tdict_mpi_broadcast_(mpi, td, root));
            OK(tdict_mpi_scatter_(mpi, part, whole_of(10 * me), root));
        }
        ASSERT_EQUAL(td, part_of(root));
        ASSERT_EQUAL(part, part_of(10 * root + me));
    }
}

/* The rank's own row or another, of a dense whole or of one that MPI writes directly. */
START_TEST(a_part_may_be_a_row_of_the_whole)
{
    int row = _i % 2 ? next_rank() : me;
    tdict *whole = _i / 2 ? copy_of(lazy_rows(whole_of(-10), 0)) : whole_of(-10);
    tdict *part = MADE(tdict_index, whole, TDICT_AT(row));
    OK(tdict_copy_(part, part_of(me)));
    OK(tdict_mpi_all_gather_(mpi, whole, part));
    ASSERT_EQUAL(whole, whole_of(0));

    OK(tdict_copy_(part, part_of(10 + me)));
    OK(tdict_mpi_gather_(mpi, whole, part, 1));
    if (me == 1)
        ASSERT_EQUAL(whole, whole_of(10));

    OK(tdict_copy_(whole, whole_of(20)));
    OK(tdict_mpi_scatter_(mpi, part, whole, 2));
    ASSERT_EQUAL(part, part_of(20 + me));
}

START_TEST(a_part_may_have_no_batch_dims)
{
    tdict *whole = ramp_dict(TDICT_SHAPE(ranks), A, TDICT_NO_DIMS, -10);
    OK(tdict_mpi_all_gather_(mpi, whole, ramp_dict(TDICT_NO_DIMS, A, TDICT_NO_DIMS, 5 + me)));
    ASSERT_EQUAL(whole, ramp_dict(TDICT_SHAPE(ranks), A, TDICT_NO_DIMS, 5));
    ASSERT_VALUES(MADE(tdict_mpi_scatter, mpi, whole, 0, NULL), A, 5 + me);
}

void add_collective_cases(Suite *suite)
{
    TCase *tests = add_mpi_case(suite, "collectives");
    tcase_add_test(tests, broadcast_gives_all_the_values_of_the_root);
    tcase_add_test(tests, scatter_gives_each_its_row);
    tcase_add_test(tests, gather_fills_the_rows_in_order);
    tcase_add_test(tests, each_rank_chooses_whether_to_make_a_dict);
    tcase_add_loop_test(tests, a_part_may_be_a_row_of_the_whole, 0, 4);
    tcase_add_test(tests, a_part_may_have_no_batch_dims);
}
