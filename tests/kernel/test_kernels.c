/* Conversions against known values, and each set of vector kernels against the portable one. */
#include "kernel/copy/cast.h"
#include "kernel/copy/run.h"
#include "support/support.h"

#include <math.h>

#ifdef __aarch64__
static const char *const isa_names[] = {"portable", "neon"};
#else
static const char *const isa_names[] = {"portable", "avx2", "avx512"};
#endif

#define USE_ISA_OR_SKIP(index)                                                                     \
    if (tdict_set_isa(isa_names[index]))                                                           \
    SKIP(tdict_last_error())

static uint64_t next_random(uint64_t *state)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state ^ *state >> 29;
}

static void fill_randomly(char *bytes, size_t size, uint64_t seed)
{
    for (size_t i = 0; i < size; i++)
        bytes[i] = (char)(next_random(&seed) >> 32);
}

/* `value` after a trip through `dtype`. */
static double through(tdict_dtype dtype, double value)
{
    char item[TDI_MAX_ITEM_BYTES];
    tdi_cast(dtype, item, 0, TDICT_FLOAT64, (const char *)&value, 0, 1);
    tdi_cast(TDICT_FLOAT64, (char *)&value, 0, dtype, item, 0, 1);
    return value;
}

START_TEST(floats_convert_as_in_pytorch)
{
    static const struct {
        tdict_dtype dtype;
        double given, expected;
    } conversions[] = {
        {TDICT_INT32, 2.9, 2},
        {TDICT_INT32, -2.9, -2},
        {TDICT_INT32, NAN, INT32_MIN},
        {TDICT_INT32, 3e9, INT32_MIN},
        {TDICT_INT64, NAN, -0x1p63},
        {TDICT_INT64, -0x1p62, -0x1p62},
        {TDICT_UINT8, 300, 44},
        {TDICT_UINT8, -1, 255},
        {TDICT_INT8, 200, -56},
        {TDICT_INT16, 40000, -25536},
        {TDICT_UINT16, 65537, 1},
        {TDICT_UINT32, 3e9, 3e9},
        {TDICT_UINT64, 0x1.8p63, 0x1.8p63},
        {TDICT_BOOL, 0.25, 1},
        {TDICT_BOOL, NAN, 1},
        {TDICT_BOOL, -0.0, 0},
        {TDICT_FLOAT16, 2049, 2048}, /* ties go to even */
        {TDICT_FLOAT16, 2051, 2052},
        {TDICT_FLOAT16, 65519, 65504},
        {TDICT_FLOAT16, 65520, INFINITY},
        {TDICT_FLOAT16, 0x1p-25, 0},
        {TDICT_FLOAT16, 0x1.1p-25, 0x1p-24},
        {TDICT_FLOAT16, -0x1.8p-24, -0x1p-23},
        {TDICT_BFLOAT16, 257, 256},
        {TDICT_BFLOAT16, 259, 260},
        {TDICT_FLOAT32, 16777217, 16777216},
        {TDICT_COMPLEX32, 0.5, 0.5},
        {TDICT_COMPLEX64, -1.5, -1.5},
    };
    for (size_t i = 0; i < TDI_COUNT(conversions); i++) {
        double got = through(conversions[i].dtype, conversions[i].given);
        ck_assert_msg(got == conversions[i].expected, "%g as %s is %g", conversions[i].given,
                      tdict_dtype_name(conversions[i].dtype), got);
    }
    ck_assert(isnan(through(TDICT_FLOAT16, NAN)) && isnan(through(TDICT_BFLOAT16, NAN)));
}
END_TEST

START_TEST(integers_and_complex_numbers_convert_exactly)
{
    int64_t large = (1LL << 53) + (1LL << 29) + 1; /* rounds wrongly by way of a double */
    uint64_t wide;
    float narrow, pair[2] = {0, 3}, converted[2] = {9, 9};
    bool truth;
    tdi_cast(TDICT_UINT64, (char *)&wide, 0, TDICT_INT64, (char *)&large, 0, 1);
    ck_assert_uint_eq(wide, (uint64_t)large);
    tdi_cast(TDICT_FLOAT32, (char *)&narrow, 0, TDICT_INT64, (char *)&large, 0, 1);
    ck_assert(narrow == 0x1p53f + 0x1p30f);
    tdi_cast(TDICT_BOOL, (char *)&truth, 0, TDICT_COMPLEX64, (char *)pair, 0, 1);
    ck_assert(truth);
    tdi_cast(TDICT_FLOAT32, (char *)&narrow, 0, TDICT_COMPLEX64, (char *)pair, 0, 1);
    ck_assert(narrow == 0);
    tdi_cast(TDICT_COMPLEX64, (char *)converted, 0, TDICT_INT8, "\xFE", 0, 1);
    ck_assert(converted[0] == -2 && converted[1] == 0);
    double doubled[2];
    tdi_cast(TDICT_COMPLEX128, (char *)doubled, 0, TDICT_COMPLEX64, (char *)pair, 0, 1);
    ck_assert(doubled[0] == 0 && doubled[1] == 3);
}
END_TEST

START_TEST(every_pair_of_dtypes_carries_small_numbers_at_any_stride)
{
    enum { COUNT = TDI_WIDE_COUNT + 7, STRIDE = 19 };
    static char first[COUNT * STRIDE], second[COUNT * STRIDE];
    int32_t values[COUNT], back[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = i % 100;
    for (tdict_dtype from = TDICT_BOOL; from <= TDICT_COMPLEX128; from++) {
        for (tdict_dtype to = TDICT_BOOL; to <= TDICT_COMPLEX128; to++) {
            tdi_cast(from, first, STRIDE, TDICT_INT32, (char *)values, 4, COUNT);
            tdi_cast(to, second, STRIDE, from, first, STRIDE, COUNT);
            tdi_cast(TDICT_INT32, (char *)back, 4, to, second, STRIDE, COUNT);
            for (int i = 0; i < COUNT; i++)
                if (back[i] != (from == TDICT_BOOL || to == TDICT_BOOL ? !!values[i] : values[i]))
                    ck_abort_msg("%s to %s", tdict_dtype_name(from), tdict_dtype_name(to));
        }
    }
}
END_TEST

START_TEST(dtypes_promote_as_in_pytorch)
{
    static const tdict_dtype rows[][3] = {
        {TDICT_BOOL, TDICT_INT8, TDICT_INT8},
        {TDICT_UINT8, TDICT_INT8, TDICT_INT16},
        {TDICT_UINT8, TDICT_INT32, TDICT_INT32},
        {TDICT_INT64, TDICT_FLOAT16, TDICT_FLOAT16},
        {TDICT_INT64, TDICT_BFLOAT16, TDICT_BFLOAT16},
        {TDICT_FLOAT16, TDICT_BFLOAT16, TDICT_FLOAT32},
        {TDICT_BFLOAT16, TDICT_BFLOAT16, TDICT_BFLOAT16},
        {TDICT_BFLOAT16, TDICT_FLOAT64, TDICT_FLOAT64},
        {TDICT_BFLOAT16, TDICT_COMPLEX32, TDICT_COMPLEX64},
        {TDICT_FLOAT64, TDICT_COMPLEX64, TDICT_COMPLEX128},
        {TDICT_INT64, TDICT_COMPLEX64, TDICT_COMPLEX64},
        {TDICT_FLOAT8_E5M2, TDICT_FLOAT8_E5M2, TDICT_FLOAT8_E5M2},
    };
    tdict_dtype result;
    for (size_t i = 0; i < 2 * TDI_COUNT(rows); i++) {
        OK(tdi_dtype_promote(rows[i / 2][i % 2], rows[i / 2][!(i % 2)], &result));
        ck_assert_str_eq(tdict_dtype_name(result), tdict_dtype_name(rows[i / 2][2]));
    }
    FAILS(tdi_dtype_promote(TDICT_UINT64, TDICT_INT8, &result), TDICT_E_DTYPE, "uint64");
    FAILS(tdi_dtype_promote(TDICT_FLOAT8_E5M2, TDICT_FLOAT32, &result), TDICT_E_DTYPE, "storage");
}
END_TEST

enum { PATTERNS = 1 << 16, SAMPLES = 6 * PATTERNS + 13 };

/* Every 16-bit pattern; for floats, as the top half with each kind of tie below it. */
static char *hard_inputs(tdict_dtype dtype)
{
    static const uint32_t low_halves[] = {0, 0x8000, 0x1000, 0x3000, 0x7FFF};
    size_t size = (size_t)tdi_item_size(dtype);
    char *inputs = malloc(SAMPLES * size + 1);
    ck_assert_ptr_nonnull(inputs);
    fill_randomly(inputs, SAMPLES * size + 1, dtype);
    for (uint32_t i = 0; size <= 4 && i < PATTERNS * TDI_COUNT(low_halves); i++) {
        uint32_t bits = size == 4 ? i << 16 | low_halves[i >> 16] : i;
        memcpy(inputs + 1 + i * size, &bits, size);
    }
    return inputs;
}

static void check_fast_cast(tdict_dtype from, tdict_dtype to)
{
    size_t size = (size_t)tdi_item_size(to), bytes = SAMPLES * size + TDI_CACHE_LINE;
    char *inputs = hard_inputs(from), *fast = calloc(3, bytes);
    ck_assert_ptr_nonnull(fast);
    char *portable = fast + bytes, *general = portable + bytes;
    /* One byte in, so that nothing is aligned. */
    tdi_fast_cast(tdi_isa_current(), to, from)(fast + 1, inputs + 1, SAMPLES);
    tdi_fast_cast(&tdi_isa_portable, to, from)(portable + 1, inputs + 1, SAMPLES);
    ck_assert_msg(memcmp(fast, portable, bytes) == 0, "%s to %s", tdict_dtype_name(from),
                  tdict_dtype_name(to));
    tdi_cast(to, general + 1, (int64_t)size, from, inputs + 1, tdi_item_size(from), SAMPLES);
    for (size_t at = 1; at < SAMPLES * size; at += size) {
        double a, b; /* NaNs may differ in their payload */
        tdi_cast(TDICT_FLOAT64, (char *)&a, 0, to, fast + at, 0, 1);
        tdi_cast(TDICT_FLOAT64, (char *)&b, 0, to, general + at, 0, 1);
        if (memcmp(fast + at, general + at, size) != 0 && !(isnan(a) && isnan(b)))
            ck_abort_msg("%s to %s: %a and %a", tdict_dtype_name(from), tdict_dtype_name(to), a, b);
    }
    free(inputs);
    free(fast);
}

START_TEST(fast_casts_give_the_portable_bits)
{
    USE_ISA_OR_SKIP(_i);
    ck_assert_str_eq(tdict_isa(), isa_names[_i]);
#define CHECK_CAST(name, from, to) check_fast_cast(from, to);
    TDI_FAST_CASTS(CHECK_CAST)
}
END_TEST

enum { ROOM = 2048 };

static void check_run(size_t offset, size_t length, const tdi_simd *stream)
{
    _Alignas(TDI_CACHE_LINE) static char got[ROOM], expected[ROOM], source[ROOM];
    if (!source[0])
        fill_randomly(source, ROOM, 3);
    memset(got, 0x55, ROOM);
    memset(expected, 0x55, ROOM);
    tdi_copy_long_run(got + offset, source + 3, (int64_t)length, stream);
    memcpy(expected + offset, source + 3, length);
    if (memcmp(got, expected, ROOM) != 0)
        ck_abort_msg("a copy of %zu bytes at %zu", length, offset);
    for (size_t item = 1; item <= TDI_MAX_ITEM_BYTES && length % item == 0; item *= 2) {
        tdi_fill_run(got + offset, (int64_t)length, source, (int64_t)item, stream);
        for (size_t i = 0; i < length; i++)
            expected[offset + i] = source[i % item];
        if (memcmp(got, expected, ROOM) != 0)
            ck_abort_msg("a fill of %zu bytes at %zu with items of %zu", length, offset, item);
    }
}

START_TEST(runs_of_any_length_and_alignment_touch_only_their_bytes)
{
    USE_ISA_OR_SKIP(_i);
    for (size_t offset = 0; offset <= TDI_CACHE_LINE; offset++) {
        for (size_t length = 0; length < 2 * (size_t)TDI_MIN_STREAMED_RUN; length++) {
            check_run(offset, length, NULL);
            check_run(offset, length, tdi_isa_current());
        }
    }
}
END_TEST

START_TEST(kernels_are_chosen_by_name_or_by_the_environment)
{
    FAILS(tdict_set_isa("mmx"), TDICT_E_UNSUPPORTED, "'mmx'");
    setenv("TDICT_ISA", "portable", 1);
    OK(tdict_set_isa(NULL));
    ck_assert_str_eq(tdict_isa(), "portable");
    size_t best = TDI_COUNT(isa_names) - 1;
    while (best && tdict_set_isa(isa_names[best]))
        best--;
    unsetenv("TDICT_ISA");
    OK(tdict_set_isa(NULL));
    ck_assert_str_eq(tdict_isa(), isa_names[best]);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("kernels");
    TCase *tests = add_case(suite, "kernels");
    tcase_add_test(tests, floats_convert_as_in_pytorch);
    tcase_add_test(tests, integers_and_complex_numbers_convert_exactly);
    tcase_add_test(tests, every_pair_of_dtypes_carries_small_numbers_at_any_stride);
    tcase_add_test(tests, dtypes_promote_as_in_pytorch);
    tcase_add_loop_test(tests, fast_casts_give_the_portable_bits, 0, TDI_COUNT(isa_names));
    tcase_add_loop_test(tests, runs_of_any_length_and_alignment_touch_only_their_bytes, 0,
                        TDI_COUNT(isa_names));
    tcase_add_test(tests, kernels_are_chosen_by_name_or_by_the_environment);
    return suite;
}
