/* All-reduce, against a loop over what each rank gave. */
#include "ranks.h"

#include "base/random.h"

#include <math.h>

/* Enough for MPI's vector code, with a tail. */
enum { ELEMENTS = 203 };

static bool is_integer(tdict_dtype dtype)
{
    return dtype <= TDICT_INT64;
}

static bool is_complex(tdict_dtype dtype)
{
    return dtype >= TDICT_COMPLEX32;
}

static bool allows(tdict_dtype dtype, tdict_reduction reduction)
{
    return reduction == TDICT_REDUCE_MEAN ? !is_integer(dtype)
                                          : reduction == TDICT_REDUCE_SUM || !is_complex(dtype);
}

static uint64_t draw(int rank, int element)
{
    return tdi_seed_for((uint64_t)rank, (uint64_t)element);
}

/* Over the whole range of the dtype, extended to 64 bits. */
static uint64_t integer_of(tdict_dtype dtype, int rank, int element)
{
    int unused = 64 - 8 * (int)tdict_dtype_size(dtype);
    uint64_t bits = draw(rank, element);
    if (dtype == TDICT_BOOL)
        return (int)(bits % 4) < element % 5;
    return dtype >= TDICT_INT8 ? (uint64_t)((int64_t)bits >> unused) : bits >> unused;
}

/* bfloat16 holds each of these, and float32 any sum of them; but no 16-bit float holds the sums. */
static double real_of(int rank, int element)
{
    uint64_t bits = draw(rank, element);
    return ldexp((double)(bits % 255) - 127, (int)(bits >> 32) % 4 - 3);
}

static uint64_t naive_integer(tdict_dtype dtype, tdict_reduction reduction, int element)
{
    uint64_t result = integer_of(dtype, 0, element);
    for (int rank = 1; rank < ranks; rank++) {
        uint64_t value = integer_of(dtype, rank, element);
        bool is_less = dtype >= TDICT_INT8 ? (int64_t)value < (int64_t)result : value < result;
        if (reduction == TDICT_REDUCE_SUM)
            result += value;
        else if (is_less == (reduction == TDICT_REDUCE_MIN))
            result = value;
    }
    return result;
}

static double naive_real(tdict_reduction reduction, int element)
{
    double result = real_of(0, element);
    for (int rank = 1; rank < ranks; rank++) {
        double value = real_of(rank, element);
        result = reduction == TDICT_REDUCE_MIN   ? fmin(result, value)
                 : reduction == TDICT_REDUCE_MAX ? fmax(result, value)
                                                 : result + value;
    }
    return reduction == TDICT_REDUCE_MEAN ? result / ranks : result;
}

enum { OWN_VALUES = -1 };

/* A leaf with this rank's values, or with what `reduction` should make of everyone's. */
static void add_leaf(tdict *td, const char *name, tdict_dtype dtype, int reduction)
{
    uint64_t integers[ELEMENTS];
    double reals[2 * ELEMENTS];
    for (int i = 0; is_integer(dtype) && i < ELEMENTS; i++)
        integers[i] = reduction == OWN_VALUES ? integer_of(dtype, me, i)
                                              : naive_integer(dtype, (tdict_reduction)reduction, i);
    for (int i = 0; i < 2 * ELEMENTS; i++)
        reals[i] =
            reduction == OWN_VALUES ? real_of(me, i) : naive_real((tdict_reduction)reduction, i);
    put_zeros(td, TDICT_KEY(name), dtype, TDICT_NO_DIMS);
    OK(tdict_set_(td, TDICT_KEY(name),
                  is_integer(dtype)
                      ? TDICT_ARRAY(integers, TDICT_UINT64, TDICT_SHAPE(ELEMENTS))
                      : TDICT_ARRAY(reals, is_complex(dtype) ? TDICT_COMPLEX128 : TDICT_FLOAT64,
                                    TDICT_SHAPE(ELEMENTS))));
}

static tdict *leaf_of(tdict_dtype dtype, int reduction)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(ELEMENTS));
    add_leaf(td, "leaf", dtype, reduction);
    return copy_of(td);
}

START_TEST(each_dtype_is_reduced_or_refused)
{
    tdict_reduction reduction = (tdict_reduction)_i;
    for (tdict_dtype dtype = TDICT_BOOL; dtype <= TDICT_COMPLEX128; dtype++) {
        now_trying("reduction %d of %s", _i, tdict_dtype_name(dtype));
        tdict *td = leaf_of(dtype, OWN_VALUES);
        if (allows(dtype, reduction)) {
            OK(tdict_mpi_all_reduce_(mpi, td, reduction));
            ASSERT_EQUAL(td, leaf_of(dtype, _i));
            assert_leaves_same_on_all(td);
        } else {
            ALL_FAIL(tdict_mpi_all_reduce_(mpi, td, reduction), TDICT_E_DTYPE,
                     words("key ['leaf']: %s has no", tdict_dtype_name(dtype)));
            ASSERT_EQUAL(td, leaf_of(dtype, OWN_VALUES));
        }
    }
}

/* Two leaves of each dtype, which are not neighbours. */
static tdict *mixture_for(tdict_reduction reduction, int values)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(ELEMENTS));
    for (int copy = 0; copy < 2; copy++)
        for (tdict_dtype dtype = TDICT_BOOL; dtype <= TDICT_COMPLEX128; dtype++)
            if (allows(dtype, reduction))
                add_leaf(td, words("%s %d", tdict_dtype_name(dtype), copy), dtype, values);
    return td;
}

START_TEST(dtypes_may_be_mixed)
{
    tdict_reduction reduction = (tdict_reduction)_i;
    tdict *td = mixture_for(reduction, OWN_VALUES);
    if (me % 2)
        td = copy_of(td);
    OK(tdict_mpi_all_reduce_(mpi, td, reduction));
    ASSERT_EQUAL(td, mixture_for(reduction, _i));
}

START_TEST(one_leaf_without_arithmetic_refuses_all)
{
    tdict *td = part_of(me);
    put_zeros(td, TDICT_KEY("next", "tiny"), TDICT_FLOAT8_E5M2, TDICT_NO_DIMS);
    ALL_FAIL(tdict_mpi_all_reduce_(mpi, td, TDICT_REDUCE_SUM), TDICT_E_DTYPE,
             "'tiny']: float8_e5m2 has no arithmetic");
    OK(tdict_delete(td, TDICT_KEY("next", "tiny")));
    ASSERT_EQUAL(td, part_of(me));
}

/* Sums that round, at sizes for which MPI chooses different algorithms. */
START_TEST(all_ranks_round_alike)
{
    for (int count = 5; count < 1000000; count *= 50) {
        tdict *td = MADE(tdict_new, TDICT_SHAPE(count));
        put_zeros(td, A, TDICT_FLOAT32, TDICT_NO_DIMS);
        float *values = address_of(td, A);
        for (int i = 0; i < count; i++)
            values[i] = (float)(draw(me, i) >> 32) / 7;
        OK(tdict_mpi_all_reduce_(mpi, td, TDICT_REDUCE_MEAN));
        assert_leaves_same_on_all(td);
        for (int i = 0; i < count; i++) {
            double mean = 0;
            for (int rank = 0; rank < ranks; rank++)
                mean += (double)(draw(rank, i) >> 32) / 7 / ranks;
            if (!(fabs(values[i] - mean) <= 1e-6 * mean))
                ck_abort_msg("element %d of %d is %g, not %g", i, count, values[i], mean);
        }
    }
}

/* They compare equal, so which one an order picks may depend on the rank that asks. */
START_TEST(all_ranks_pick_the_same_zero)
{
    for (tdict_reduction reduction = TDICT_REDUCE_MIN; reduction <= TDICT_REDUCE_MAX; reduction++) {
        tdict *td = MADE(tdict_new, TDICT_SHAPE(_i * _i * _i * _i * 3));
        put_zeros(td, A, TDICT_FLOAT32, TDICT_NO_DIMS);
        float *values = address_of(td, A);
        for (int i = 0; i < tdict_batch_size(td).dims[0]; i++)
            values[i] = draw(me, i) % 2 ? 0.0F : -0.0F;
        OK(tdict_mpi_all_reduce_(mpi, td, reduction));
        assert_leaves_same_on_all(td);
    }
}

START_TEST(a_leaf_need_not_be_aligned)
{
    enum { DOUBLES = 16 };
    static char room[1 + DOUBLES * sizeof(double)];
    tdict *td = MADE(tdict_new, TDICT_SHAPE(DOUBLES));
    const tdict_array *array = TDICT_ARRAY(room + 1, TDICT_FLOAT64, TDICT_SHAPE(DOUBLES));
    OK(tdict_set(td, A, TENSOR(tdict_tensor_wrap, array, NULL, NULL)));
    OK(tdict_copy_(td, ramp_dict(TDICT_SHAPE(DOUBLES), A, TDICT_NO_DIMS, 2 * me)));
    OK(tdict_mpi_all_reduce_(mpi, td, TDICT_REDUCE_MEAN));
    ASSERT_EQUAL(td, ramp_dict(TDICT_SHAPE(DOUBLES), A, TDICT_NO_DIMS, ranks - 1));
}

START_TEST(a_leaf_under_two_keys_is_added_once)
{
    tdict *td = ramp_dict(TDICT_SHAPE(1), A, TDICT_SHAPE(16), 0);
    OK(tdict_fill_(td, A, tdict_int(1)));
    OK(tdict_set(td, N_B, TENSOR(tdict_get, td, A)));
    OK(tdict_mpi_all_reduce_(mpi, td, TDICT_REDUCE_SUM));
    ck_assert_float_eq(((float *)address_of(td, N_B))[15], (float)ranks);
}

void add_reduce_cases(Suite *suite)
{
    TCase *tests = add_mpi_case(suite, "reduce");
    tcase_add_loop_test(tests, each_dtype_is_reduced_or_refused, 0, TDICT_REDUCE_MAX + 1);
    tcase_add_loop_test(tests, dtypes_may_be_mixed, 0, TDICT_REDUCE_MAX + 1);
    tcase_add_test(tests, one_leaf_without_arithmetic_refuses_all);
    tcase_add_test(tests, all_ranks_round_alike);
    tcase_add_loop_test(tests, all_ranks_pick_the_same_zero, 1, 9);
    tcase_add_test(tests, a_leaf_need_not_be_aligned);
    tcase_add_test(tests, a_leaf_under_two_keys_is_added_once);
}
