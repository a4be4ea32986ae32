/* Casts of edge values, and random calls, on a GPU against the heap. TDICT_DEVICE_SEED and
 * TDICT_DEVICE_ROUNDS choose other and more calls. */
#include "support/gpu.h"
#include "support/kinds.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

/* clang-format off */
#define PLACE(kind, type) {.struct_size = sizeof(tdict_place), .backing = (kind), .device = {type, 0}}
/* clang-format on */
#define GPU PLACE(TDICT_DEVICE, TDICT_CUDA)
#define RAM PLACE(TDICT_DEVICE, TDICT_RAM)
#define HEAP PLACE(TDICT_HEAP, TDICT_CPU)
#define PINNED PLACE(TDICT_PINNED, TDICT_CPU)

/* To, and from. */
static const tdict_place ways[][2] = {
    {GPU, GPU}, {GPU, HEAP}, {HEAP, GPU}, {GPU, PINNED}, {PINNED, GPU}};

static uint64_t state = 1;

static int below(int64_t limit)
{
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int)((state >> 33) % (uint64_t)limit);
}

static void scramble(tdict *td, tdict_key key)
{
    tdict_array leaf;
    OK(tdict_peek(td, key, &leaf));
    size_t bytes = tdict_dtype_size(leaf.dtype);
    for (int d = 0; d < leaf.rank; d++)
        bytes *= (size_t)leaf.shape[d];
    for (size_t i = 0; i < bytes; i++)
        ((uint8_t *)leaf.data)[i] = (uint8_t)below(leaf.dtype == TDICT_BOOL ? 2 : 256);
}

/* Bit for bit, but that any NaN is as good as another: processors pass on different payloads. */
static bool same_leaf(const tdict *a, const tdict *b, tdict_key key)
{
    tdict_entry_info info;
    OK(tdict_describe(a, key, &info));
    bool is_float = info.dtype >= TDICT_FLOAT16;
    size_t words = 2;
    for (int d = 0; d < info.rank; d++)
        words *= (size_t)info.shape[d];
    union {
        uint64_t bits;
        double real;
    } *values = calloc(2 * words + 1, sizeof *values);
    for (int side = 0; side < 2; side++) {
        AUTO tdict *one = NULL, *on_heap = NULL;
        OK(tdict_select(side ? b : a, &key, 1, 0, &one));
        OK(tdict_clone(one, TDICT_IN_HEAP, &on_heap));
        OK(tdict_read(on_heap, key,
                      TDICT_ARRAY(values + side * words, is_float ? TDICT_COMPLEX128 : info.dtype,
                                  ((tdict_shape){info.rank, info.shape}))));
    }
    bool same = true;
    for (size_t i = 0; i < words; i++)
        same &= values[i].bits == values[words + i].bits ||
                (is_float && isnan(values[i].real) && isnan(values[words + i].real));
    free(values);
    return same;
}

static tdict *edge_values(tdict_dtype dtype)
{
    static const double reals[] = {
        0,           0.5,          0.999,         1,        1.5,     2.5,
        127,         128,          255.9,         256,      2049,    2051,
        32767.5,     32768,        65504,         65519.99, 65520,   65536,
        0x1p31 - 1,  0x1p31,       0x1p32,        0x1p63,   0x1p64,  0x1p-14,
        0x1p-24,     0x1p-25,      0x3p-25,       0x1p-149, FLT_MIN, FLT_MAX,
        0x1.01p0,    0x1.03p0,     0x1.0020001p0, DBL_MAX,  DBL_MIN, 1e-310,
        0x1.ffp+127, 0x1.000001p0, 0x1p63 - 1024, INFINITY, NAN};
    static const int64_t integers[] = {INT64_MIN,          INT64_MAX, INT32_MIN, INT32_MAX,
                                       UINT32_MAX,         -1,        0x1000001, 0x20000000000001,
                                       0x1000001000000001, 0x1010001};
    tdict *td = MADE(tdict_new, TDICT_SHAPE(256));
    OK(tdict_add(td, A, dtype, TDICT_NO_DIMS));
    scramble(td, A);
    int64_t at = 0;
    for (size_t i = 0; i < 2 * COUNT(reals); i++) {
        double real = i % 2 ? -reals[i / 2] : reals[i / 2];
        OK(tdict_set_at_(td, A, TDICT_ARRAY(&real, TDICT_FLOAT64, TDICT_NO_DIMS), TDICT_AT(at++)));
    }
    OK(tdict_set_at_(td, A, TDICT_ARRAY(integers, TDICT_INT64, TDICT_SHAPE(COUNT(integers))),
                     TDICT_RANGE(at, at + (int64_t)COUNT(integers))));
    const double imaginary[] = {0, 1};
    OK(tdict_set_at_(td, A, TDICT_ARRAY(imaginary, TDICT_COMPLEX128, TDICT_NO_DIMS), TDICT_AT(-1)));
    return td;
}

START_TEST(casts_agree_with_the_host)
{
    use_gpu();
    tdict *values[TDICT_COMPLEX128 + 1];
    for (tdict_dtype dtype = TDICT_BOOL; dtype <= TDICT_COMPLEX128; dtype++)
        values[dtype] = edge_values(dtype);
    for (tdict_dtype to = TDICT_BOOL; to <= TDICT_COMPLEX128; to++)
        for (tdict_dtype from = TDICT_BOOL; from <= TDICT_COMPLEX128; from++) {
            tdict *expected = MADE(tdict_clone, values[to], NULL);
            OK(tdict_copy_(expected, values[from]));
            for (size_t way = 0; way < COUNT(ways); way++) {
                AUTO tdict *td = NULL, *src = NULL;
                OK(tdict_clone(values[to], &ways[way][0], &td));
                OK(tdict_clone(values[from], &ways[way][1], &src));
                OK(tdict_copy_(td, src));
                ck_assert_msg(same_leaf(td, expected, A), "%s to %s differs, way %zu",
                              tdict_dtype_name(from), tdict_dtype_name(to), way);
            }
        }
    ck_assert_int_ge(memory_of(TDICT_CUDA_DEVICE(0)).kernels, 16 * 15);
}
END_TEST

enum { RANK = 3, MAX_LENGTH = 6, DICT_COUNT = 3, STEPS = 8 };

/* A part of a dict, of given lengths, seen in a random way. */
typedef struct part {
    tdict_term terms[RANK];
    int64_t positions[MAX_LENGTH];
    int stack_dim; /* none if it is RANK or more */
    bool transposed;
} part;

static void choose_part(part *p, const int64_t lengths[RANK], int64_t size)
{
    int listed = below(2 * RANK);
    p->stack_dim = below(4 * RANK);
    p->transposed = !below(4);
    for (int i = 0; i < MAX_LENGTH; i++)
        p->positions[i] = below(2 * size) - size;
    for (int d = 0; d < RANK; d++) {
        int64_t step = 2 * lengths[d] - 1 <= size ? 1 + below(2) : 1;
        int64_t span = (lengths[d] - 1) * step + 1, start = below(size - span + 1);
        p->terms[d] = d == listed ? tdict_term_list(p->positions, lengths[d])
                                  : tdict_term_slice(start, start + span, step);
    }
}

static tdict *take_part(tdict *td, const part *p)
{
    AUTO tdict *turned = NULL, *stack = NULL;
    OK(tdict_transpose(td, 0, p->transposed ? 2 : 0, &turned));
    if (p->stack_dim < RANK) {
        tdict_list *pieces;
        OK(tdict_unbind(turned, p->stack_dim, &pieces));
        OK(tdict_lazy_stack(tdict_list_items(pieces), tdict_list_size(pieces), p->stack_dim,
                            &stack));
        tdict_list_release(pieces);
    }
    tdict *sub;
    OK(tdict_sub(stack ? stack : turned, (tdict_idx){RANK, p->terms}, &sub));
    return sub;
}

static const tdict_place *any_place(void)
{
    static const tdict_place places[] = {GPU, GPU, GPU, HEAP, PINNED, RAM};
    return &places[below(COUNT(places))];
}

static void copy_on_stream(tdict *dst, const tdict *src, void *stream)
{
    tdict_transfer *transfer;
    OK(tdict_copy_async_(dst, src, stream, &transfer));
    /* The library orders what uses a GPU's memory. Host memory is for the caller to order. */
    tdict_device to, from;
    OK(tdict_device_of(dst, &to));
    OK(tdict_device_of(src, &from));
    if (to.type != TDICT_CUDA || from.type != TDICT_CUDA)
        OK(tdict_transfer_wait(transfer, TDICT_FOREVER));
    tdict_transfer_release(transfer);
}

/* The same step in both worlds, of which the first is on the heap. */
static void take_step(tdict *worlds[2][DICT_COUNT], int64_t size, void *stream)
{
    int64_t lengths[RANK];
    for (int d = 0; d < RANK; d++)
        lengths[d] = below(2) ? size : 1 + below(size);
    part parts[2];
    choose_part(&parts[0], lengths, size);
    choose_part(&parts[1], lengths, size);
    bool mask[MAX_LENGTH * MAX_LENGTH];
    for (size_t i = 0; i < COUNT(mask); i++)
        mask[i] = below(2);
    int to = below(DICT_COUNT), from = below(DICT_COUNT), action = below(10), value = below(3);
    const tdict_place *between = any_place();
    for (int world = 0; world < 2; world++) {
        AUTO tdict *dst = take_part(worlds[world][to], &parts[0]);
        AUTO tdict *src = take_part(worlds[world][from], &parts[1]), *copy = NULL;
        if (action == 0) {
            OK(tdict_fill_(dst, TDICT_ROOT, tdict_int(value)));
        } else if (action == 1) {
            OK(tdict_masked_fill_(dst, TDICT_ARRAY(mask, TDICT_BOOL, ((tdict_shape){2, lengths})),
                                  tdict_int(value)));
        } else if (action == 2) {
            OK(tdict_contiguous(src, world ? between : NULL, &copy));
            OK(tdict_copy_(dst, copy));
        } else if (action < 6) {
            OK(tdict_copy_(dst, src));
        } else {
            copy_on_stream(dst, src, stream);
        }
    }
}

START_TEST(random_calls_agree_with_the_host)
{
    use_gpu();
    int seed = (int)number_from_environment("TDICT_DEVICE_SEED", 1),
        rounds = (int)number_from_environment("TDICT_DEVICE_ROUNDS", 120);
    state = (uint64_t)seed;
    void *streams[3] = {NULL};
    OK(tdict_stream_new(TDICT_CUDA_DEVICE(0), &streams[1]));
    OK(tdict_stream_new(TDICT_CUDA_DEVICE(0), &streams[2]));
    const tdict_key keys[] = {A, N_B};
    for (int round = 0; round < rounds; round++) {
        int64_t size = 1 + below(MAX_LENGTH), widths[] = {1 + below(9), 1 << below(4)};
        int dtypes[] = {below(TDICT_COMPLEX128), below(TDICT_COMPLEX128)};
        tdict *worlds[2][DICT_COUNT];
        for (int i = 0; i < DICT_COUNT; i++) {
            OK(tdict_new(TDICT_SHAPE(size, size, size), &worlds[0][i]));
            for (int k = 0; k < 2; k++) {
                tdict_dtype dtype = TDICT_BOOL + (below(4) ? dtypes[k] : below(TDICT_COMPLEX128));
                OK(tdict_add(worlds[0][i], keys[k], dtype, TDICT_SHAPE(widths[k])));
                scramble(worlds[0][i], keys[k]);
            }
            OK(tdict_clone(worlds[0][i], any_place(), &worlds[1][i]));
        }
        for (int step = 0; step < STEPS; step++)
            take_step(worlds, size, streams[below(COUNT(streams))]);
        for (int i = 0; i < DICT_COUNT; i++) {
            AUTO tdict *expected = worlds[0][i], *td = worlds[1][i];
            ck_assert_msg(same_leaf(td, expected, A) && same_leaf(td, expected, N_B),
                          "seed %d, round %d: dict %d differs", seed, round, i);
        }
    }
    tdict_stream_release(streams[1]);
    tdict_stream_release(streams[2]);
}
END_TEST

/* Enough rows, and enough leaves, that indices and staged values take several buffers. */
static tdict *bulky(int64_t rows, int leaves, tdict_dtype dtype)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(rows, 2));
    for (int i = 0; i < leaves; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        OK(tdict_add(td, TDICT_KEY(name), dtype, TDICT_SHAPE(3)));
        scramble(td, TDICT_KEY(name));
    }
    return td;
}

static void compare_bulky(int64_t rows, int leaves, tdict_dtype source_dtype)
{
    enum { MAX_ROWS = 20000 };
    static int64_t picks[2][MAX_ROWS];
    for (int64_t i = 0; i < rows; i++)
        for (int side = 0; side < 2; side++)
            picks[side][i] = below(rows);
    const tdict_idx indices[][2] = {{TDICT_ROWS(picks[0], rows), TDICT_ROWS(picks[1], rows)},
                                    {TDICT_INDEX(tdict_term_all(), tdict_term_int(0)),
                                     TDICT_INDEX(tdict_term_all(), tdict_term_int(1))},
                                    {TDICT_RANGE(0, rows / 2), TDICT_RANGE(1, rows / 2 + 1)}};
    tdict *td = bulky(rows, leaves, TDICT_INT32), *src = bulky(rows, leaves, source_dtype);
    tdict *expected = NULL;
    for (int way = -1; way < (int)COUNT(ways); way++) {
        tdict *to = MADE(tdict_clone, td, way < 0 ? NULL : &ways[way][0]);
        tdict *from = MADE(tdict_clone, src, way < 0 ? NULL : &ways[way][1]);
        for (size_t i = 0; i < COUNT(indices); i++)
            OK(tdict_update_at_(to, MADE(tdict_sub, from, indices[i][1]), indices[i][0], 0));
        if (way < 0)
            expected = to;
        else
            ck_assert_msg(dicts_equal(to, expected), "%d leaves differ, way %d", leaves, way);
    }
}

START_TEST(large_calls_agree_with_the_host)
{
    use_gpu();
    compare_bulky(20000, 1, TDICT_INT32);
    compare_bulky(20000, 1, TDICT_INT64);
    compare_bulky(30, 300, TDICT_INT32);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("device against host");
    tcase_add_test(add_kinds_case(suite, "casts"), casts_agree_with_the_host);
    tcase_add_test(add_kinds_case(suite, "random"), random_calls_agree_with_the_host);
    tcase_add_test(add_kinds_case(suite, "large"), large_calls_agree_with_the_host);
    return suite;
}
