/* Calls that release a binding's GIL, and what another thread may do meanwhile. */
#include "support/kinds.h"

#define C TDICT_KEY("c")

enum { LARGE = TDICT_LARGE_COPY / sizeof(float) };

static int releases, acquisitions;

/* What another thread deletes the keys of, during which release. */
static tdict *emptied[2];
static int emptied_at;

static void *release(void)
{
    releases++;
    for (int i = 0; releases == emptied_at && i < COUNT(emptied); i++)
        while (tdict_key_count(emptied[i]) > 0)
            OK(tdict_delete(emptied[i], TDICT_KEY(tdict_last_key(emptied[i], NULL))));
    return &releases;
}

static void acquire(void *released)
{
    ck_assert_ptr_eq(released, &releases);
    acquisitions++;
}

static const tdict_gil gil = {release, acquire};

static float last_of(const tdict *td, tdict_key key)
{
    return ((float *)address_of(td, key))[LARGE - 1];
}

START_TEST(only_the_part_that_is_written_counts_as_large)
{
    tdict *td = ramp_dict(TDICT_SHAPE(LARGE), A, TDICT_NO_DIMS, 0);
    put_zeros(td, N_B, TDICT_INT8, TDICT_NO_DIMS);
    ck_assert_int_eq(tdict_copy_cost(td, N), LARGE);
    ck_assert_int_eq(tdict_copy_cost(td, TDICT_ROOT), 5 * LARGE);
    ck_assert_int_eq(tdict_copy_cost(td, C), 0);
    const tdict_array *nine = FLOATS(TDICT_NO_DIMS, 9);
    OK(tdict_set_nogil_(td, A, nine, &TDICT_AT(-1), 0, &gil));
    OK(tdict_update_nogil_(td, MADE(tdict_select, td, &N, 1, 0), NULL, 0, &gil));
    ck_assert(!releases && last_of(td, A) == 9);
    OK(tdict_set_nogil_(td, A, FLOATS(TDICT_NO_DIMS, 4), &TDICT_RANGE(0, LARGE), 0, &gil));
    ck_assert(releases == 1 && acquisitions == 1 && last_of(td, A) == 4);
}
END_TEST

/* The sanitizers notice if the copy's memory goes with the keys. */
START_TEST(a_large_write_outlives_the_keys_of_both_dicts)
{
    const uint32_t flags = (uint32_t[]){0, TDICT_ADD_MISSING, TDICT_BIND_MISSING}[_i];
    tdict *td = ramp_dict(TDICT_SHAPE(LARGE), A, TDICT_NO_DIMS, 0);
    tdict *src = ramp_dict(TDICT_SHAPE(LARGE), A, TDICT_NO_DIMS, 1);
    tdict *witness = MADE(tdict_shallow_copy, td);
    if (flags)
        add_ramp(src, C, TDICT_FLOAT32, TDICT_NO_DIMS, 2);
    emptied[0] = td;
    emptied[1] = src;
    emptied_at = flags ? 2 : 1; /* the first try finds that a key is missing */
    OK(tdict_update_nogil_(td, src, NULL, flags, &gil));
    ck_assert(releases == emptied_at && acquisitions == releases);
    ck_assert(!tdict_key_count(td) && last_of(witness, A) == LARGE);
}
END_TEST

START_TEST(an_entry_that_is_added_and_then_replaced_lasts_until_it_is_written)
{
    const int64_t rows = 16 * (int64_t)LARGE; /* so that freeing it unmaps it */
    tdict *td = MADE(tdict_new, TDICT_SHAPE(rows)), *src = MADE(tdict_new, TDICT_SHAPE(2, rows));
    tdict *both = MADE(tdict_lazy_stack, DICTS(MADE(tdict_sub, td, TDICT_RANGE(0, rows)), td), 0);
    put_zeros(src, A, TDICT_COMPLEX64, TDICT_NO_DIMS);
    OK(tdict_update_nogil_(both, src, NULL, TDICT_BIND_MISSING, &gil));
    ck_assert_ptr_eq(address_of(td, A), address_of(MADE(tdict_index, src, TDICT_AT(1)), A));
    FAILS(tdict_update_nogil_(td, td, NULL, 0, &(tdict_gil){0}), TDICT_E_ARG, "callbacks");
}
END_TEST

START_TEST(a_large_write_that_is_refused_adds_no_key)
{
    tdict *td = ramp_dict(TDICT_SHAPE(LARGE), A, TDICT_NO_DIMS, 0);
    tdict *src = ramp_dict(TDICT_SHAPE(LARGE), C, TDICT_NO_DIMS, 1);
    put_zeros(src, A, TDICT_FLOAT32, TDICT_SHAPE(2));
    FAILS(tdict_update_nogil_(td, src, NULL, _i ? TDICT_ADD_MISSING : TDICT_BIND_MISSING, &gil),
          TDICT_E_SHAPE, "'a'");
    ASSERT_KEYS(td, "a");
}
END_TEST

START_TEST(a_safe_cast_is_asked_of_index_arrays_only)
{
    tdict *td = dense_sample();
    const tdict_array *halves = FLOATS(TDICT_SHAPE(2), 0.5f, 1.5f);
    FAILS(tdict_set_nogil_(td, N_B, halves, &TDICT_INDEX(LIST(0, 2)), TDICT_SAFE_CAST, &gil),
          TDICT_E_DTYPE, "int64");
    ASSERT_IS_SAMPLE(td);
    OK(tdict_set_nogil_(td, N_B, halves, &TDICT_AT(0), TDICT_SAFE_CAST, &gil));
    ASSERT_VALUES(td, N_B, 0, 1, 0, 1, 14, 15, 16, 17, 18, 19, 20, 21);
}
END_TEST

static tdict_status write_command(tdict_task *task)
{
    return tdict_fill_(task->dicts[0], A, tdict_int(task->command));
}

START_TEST(a_pool_checks_its_dicts_before_it_releases_the_gil)
{
    tdict *td = MADE(tdict_clone, dense_sample(), TDICT_IN_SHM(NULL));
    tdict_pool *pool;
    OK(tdict_pool_new(TDICT_OPTS(tdict_pool_opts, .workers = 1, .dicts = &td, .dict_count = 1,
                                 .run = write_command),
                      TDICT_FOREVER, &pool));
    const tdict *own = tdict_pool_own_copy(pool, td);
    ck_assert(own && own != td && !tdict_pool_own_copy(pool, dense_sample()));
    OK(tdict_pool_run_nogil(pool, 6, TDICT_FOREVER, &gil));
    ASSERT_VALUES(own, A, 6, 6, 6, 6, 6, 6);
    OK(tdict_unlock(td));
    put_zeros(td, A, TDICT_FLOAT32, TDICT_NO_DIMS);
    FAILS(tdict_pool_run_nogil(pool, 7, TDICT_FOREVER, &gil), TDICT_E_STATE, "replaced");
    ck_assert(releases == 1 && !tdict_pool_own_copy(pool, td));
    tdict_pool_release(pool);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("releasing a GIL");
    TCase *tests = add_kinds_case(suite, "releasing a GIL");
    tcase_add_test(tests, only_the_part_that_is_written_counts_as_large);
    tcase_add_loop_test(tests, a_large_write_outlives_the_keys_of_both_dicts, 0, 3);
    tcase_add_test(tests, an_entry_that_is_added_and_then_replaced_lasts_until_it_is_written);
    tcase_add_loop_test(tests, a_large_write_that_is_refused_adds_no_key, 0, 2);
    tcase_add_test(tests, a_safe_cast_is_asked_of_index_arrays_only);
    tcase_add_test(tests, a_pool_checks_its_dicts_before_it_releases_the_gil);
    return suite;
}
