/* Every write and copy, between every two tiers, against the same call on the heap. */
#include "support/gpu.h"
#include "support/kinds.h"

#define ALL tdict_term_all()
#define RANGE(start, stop, step) tdict_term_slice(start, stop, step)
#define NAME TDICT_KEY("name")

/* The dicts that an operation is given, and where `src` is. */
typedef struct operands {
    tdict *td, *src;
    const tdict_place *src_place;
} operands;

/* Batch size [6, 4]. A source that is `converted` has other dtypes. */
static tdict *content(double first, bool converted)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(6, 4));
    add_ramp(td, A, converted ? TDICT_INT16 : TDICT_FLOAT32, TDICT_SHAPE(4), first);
    add_ramp(td, TDICT_KEY("odd"), TDICT_UINT8, TDICT_SHAPE(5), first);
    add_ramp(td, TDICT_KEY("half"), converted ? TDICT_FLOAT64 : TDICT_FLOAT16, TDICT_SHAPE(2, 3),
             first);
    add_ramp(td, N_B, converted ? TDICT_FLOAT32 : TDICT_INT64, TDICT_NO_DIMS, first);
    add_ramp(td, TDICT_KEY("n", "complex"), TDICT_COMPLEX128, TDICT_SHAPE(3), first);
    add_ramp(td, TDICT_KEY("n", "flag"), TDICT_BOOL, TDICT_NO_DIMS, first - 9);
    add_ramp(td, TDICT_KEY("n", "empty"), TDICT_INT32, TDICT_SHAPE(0), first);
    OK(tdict_set_string(td, NAME, converted ? "converted" : "plain"));
    OK(tdict_set_string_(MADE(tdict_index, td, TDICT_AT((int)first % 6)), NAME, "marked"));
    return td;
}

static const tdict_array *beside_src(operands o, const tdict_array *array)
{
    tdict_tensor *wrapped = TENSOR(tdict_tensor_wrap, array, NULL, NULL);
    return tdict_tensor_array(TENSOR(tdict_tensor_clone, wrapped, o.src_place));
}

static const tdict_array *leaf(const tdict *td, tdict_key key)
{
    return tdict_tensor_array(TENSOR(tdict_get, td, key));
}

static const tdict_array *checkers(operands o)
{
    return beside_src(o, BOOLS(TDICT_SHAPE(6, 4), 1, 0, 1, 0, 0, 1, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0, 1,
                               0, 0, 1, 0, 1, 1, 0));
}

#define VIEW(td, ...) MADE(tdict_index, td, TDICT_INDEX(__VA_ARGS__))
#define SUB(td, ...) MADE(tdict_sub, td, TDICT_INDEX(__VA_ARGS__))

static tdict *restacked(const tdict *td, int dim)
{
    tdict_list *pieces = PIECES(tdict_unbind, td, dim);
    return MADE(tdict_lazy_stack, tdict_list_items(pieces), tdict_list_size(pieces), dim);
}

static tdict *run_plan(operands o)
{
    tdict *dst = MADE(tdict_exclude, o.td, KEYS(NAME));
    tdict_plan *plan = PLAN(tdict_plan_new, dst, o.src, TDICT_SKIP_MISSING);
    OK(tdict_plan_run(plan, TDICT_LIST_(int64_t, 4, 0, 4), TDICT_LIST_(int64_t, 1, 1, 5), 3));
    OK(tdict_plan_run(plan, NULL, TDICT_LIST_(int64_t, 3, 2), 2));
    OK(tdict_plan_run(plan, TDICT_LIST_(int64_t, 5), NULL, 1));
    return o.td;
}

static tdict *save_and_open(const tdict *td, const char *name)
{
    OK(tdict_save(td, scratch_path(name), NULL));
    return MADE(tdict_open, scratch_path(name), NULL);
}

static tdict *measure(operands o)
{
    uint32_t whole, part;
    OK(tdict_checksum(o.td, A, &whole));
    OK(tdict_checksum(SUB(o.src, LIST(4, 1), RANGE(0, 4, 3)), TDICT_KEY("odd"), &part));
    tdict *twin = MADE(tdict_clone, o.td, o.src_place);
    bool same = dicts_equal(o.td, twin), close;
    OK(tdict_fill_(VIEW(twin, tdict_term_int(5), tdict_term_int(3)), A, tdict_real(0.5)));
    OK(tdict_allclose(twin, o.td, &(tdict_tolerance){.atol = 1000}, &close));
    tdict *results = MADE(tdict_new, TDICT_SHAPE(5));
    OK(tdict_add(results, A, TDICT_INT64, TDICT_NO_DIMS));
    OK(tdict_set_(results, A,
                  INTS(TDICT_SHAPE(5), whole, part, same, close, dicts_equal(o.td, twin))));
    return results;
}

static tdict *holding(const tdict_tensor *tensor)
{
    tdict *td = MADE(tdict_new, TDICT_NO_DIMS);
    OK(tdict_set(td, A, tensor));
    return td;
}

static tdict *reversed(operands o)
{
    tdict_array backwards = *leaf(o.src, TDICT_KEY("odd"));
    backwards.data = (char *)backwards.data + 5 * backwards.strides[0];
    backwards.strides[0] *= -1;
    OK(tdict_set_(o.td, TDICT_KEY("odd"), &backwards));
    return o.td;
}

#define WRITE(call)                                                                                \
    __extension__({                                                                                \
        OK(call);                                                                                  \
        o.td;                                                                                      \
    })

/* X(name, an expression that gives a dict) */
#define OPERATIONS(X)                                                                              \
    X(copy, WRITE(tdict_copy_(o.td, o.src)))                                                       \
    X(copy_rows, WRITE(tdict_copy_(VIEW(o.td, RANGE(1, 3, 1)), VIEW(o.src, RANGE(3, 5, 1)))))      \
    X(copy_strided, WRITE(tdict_copy_(VIEW(o.td, RANGE(0, 6, 2), RANGE(1, 3, 1)),                  \
                                      VIEW(o.src, RANGE(3, 6, 1), RANGE(0, 4, 3)))))               \
    X(copy_transposed,                                                                             \
      WRITE(tdict_copy_(VIEW(o.td, RANGE(1, 5, 1)),                                                \
                        MADE(tdict_transpose, VIEW(o.src, RANGE(0, 4, 1)), 0, 1))))                \
    X(copy_nothing, WRITE(tdict_copy_(VIEW(o.td, RANGE(2, 2, 1)), VIEW(o.src, RANGE(0, 0, 1)))))   \
    X(copy_backwards, reversed(o))                                                                 \
    X(copy_stacks, WRITE(tdict_copy_(restacked(o.td, 1), restacked(o.src, 0))))                    \
    X(copy_subs, WRITE(tdict_copy_(SUB(o.td, LIST(5, 0, 2)), SUB(o.src, LIST(1, 1, 4)))))          \
    X(broadcast, WRITE(tdict_update_(o.td, VIEW(o.src, tdict_term_int(2)), 0)))                    \
    X(update_some, WRITE(tdict_update_(o.td, MADE(tdict_select, o.src, KEYS(A, N_B), 0), 0)))      \
    X(add_missing,                                                                                 \
      WRITE(tdict_update_at_(o.td, MADE(tdict_flatten_keys, VIEW(o.src, tdict_term_int(0)), NULL), \
                             TDICT_AT(3), TDICT_ADD_MISSING)))                                     \
    X(scatter_repeats,                                                                             \
      WRITE(tdict_update_at_(o.td, o.src, TDICT_INDEX(LIST(3, 1, 3, 3, -1, 1)), 0)))               \
    X(scatter_columns,                                                                             \
      WRITE(tdict_update_at_(o.td, o.src, TDICT_INDEX(ALL, LIST(2, 0, 2, 3)), 0)))                 \
    X(scatter_by_array,                                                                            \
      WRITE(tdict_update_at_(                                                                      \
          o.td, VIEW(o.src, RANGE(0, 3, 1)),                                                       \
          TDICT_INDEX(tdict_term_array(beside_src(o, INTS(TDICT_SHAPE(3), 4, 0, 4)))), 0)))        \
    X(scatter_by_mask,                                                                             \
      WRITE(tdict_update_at_(o.td, VIEW(o.src, tdict_term_int(1), tdict_term_int(1)),              \
                             TDICT_INDEX(tdict_term_array(checkers(o))), 0)))                      \
    X(shift_down, WRITE(tdict_copy_(VIEW(o.td, RANGE(1, 6, 1)), VIEW(o.td, RANGE(0, 5, 1)))))      \
    X(shift_left,                                                                                  \
      WRITE(tdict_copy_(VIEW(o.td, ALL, RANGE(0, 3, 1)), VIEW(o.td, ALL, RANGE(1, 4, 1)))))        \
    X(shuffle, WRITE(tdict_copy_(o.td, SUB(o.td, LIST(5, 3, 0, 1, 2, 4)))))                        \
    X(copy_itself, WRITE(tdict_copy_(o.td, o.td)))                                                 \
    X(set, WRITE(tdict_set_(o.td, A, leaf(o.src, A))))                                             \
    X(set_at, WRITE(tdict_set_at_(o.td, A, beside_src(o, FLOATS(TDICT_SHAPE(4), 1, 2, 3, 4)),      \
                                  TDICT_INDEX(MASK(1, 0, 0, 1, 1, 0)))))                           \
    X(read, WRITE(tdict_read(restacked(o.src, 1), A, leaf(o.td, A))))                              \
    X(plan, run_plan(o))                                                                           \
    X(masked_fill, WRITE(tdict_masked_fill_(o.td, checkers(o), tdict_int(3))))                     \
    X(masked_fill_rows,                                                                            \
      WRITE(tdict_masked_fill_(restacked(o.td, 1),                                                 \
                               beside_src(o, BOOLS(TDICT_SHAPE(6), 0, 1, 1, 0, 0, 1)),             \
                               tdict_int(0))))                                                     \
    X(clone_across, MADE(tdict_clone, o.td, o.src_place))                                          \
    X(contiguous, MADE(tdict_contiguous, restacked(o.td, 1), o.src_place))                         \
    X(reshape,                                                                                     \
      MADE(tdict_reshape_copy, MADE(tdict_transpose, o.td, 0, 1), TDICT_SHAPE(-1), o.src_place))   \
    X(gather_rows, MADE(tdict_index_copy, o.td, TDICT_INDEX(LIST(5, 5, 0, 2)), o.src_place))       \
    X(gather_by_mask,                                                                              \
      MADE(tdict_index_copy, o.td, TDICT_INDEX(tdict_term_array(checkers(o))), NULL))              \
    X(gather, MADE(tdict_gather, o.td, 0,                                                          \
                   beside_src(o, INTS(TDICT_SHAPE(2, 4), 5, 0, 0, 3, 1, 1, 4, 2)), NULL))          \
    X(stack, MADE(tdict_stack, DICTS(o.td, o.src, o.td), 1, NULL))                                 \
    X(cat, MADE(tdict_cat, DICTS(o.td, VIEW(o.src, RANGE(0, 6, 4))), 0, o.src_place))              \
    X(where, MADE(tdict_where, o.td, checkers(o), o.src, NULL, NULL))                              \
    X(where_padded, MADE(tdict_where, o.td, checkers(o), MADE(tdict_exclude, o.src, KEYS(A)),      \
                         TDICT_LIST_(tdict_scalar, tdict_int(9)), NULL))                           \
    X(where_scalar, MADE(tdict_where_scalar, o.td, checkers(o), tdict_int(2), o.src_place))        \
    X(get_copy, holding(TENSOR(tdict_get_copy, MADE(tdict_lazy_stack, DICTS(o.td, o.src), 2), A))) \
    X(compare, measure(o))

/* These have no source. */
#define LONE_OPERATIONS(X)                                                                         \
    X(zero, WRITE(tdict_zero_(o.td)))                                                              \
    X(zero_row, WRITE(tdict_zero_(VIEW(o.td, tdict_term_int(1)))))                                 \
    X(zero_columns, WRITE(tdict_zero_(VIEW(o.td, ALL, RANGE(1, 4, 2)))))                           \
    X(zero_sub, WRITE(tdict_zero_(SUB(o.td, LIST(4, 1, 4), LIST(0, 3, 0)))))                       \
    X(fill, WRITE(tdict_fill_(o.td, TDICT_ROOT, tdict_int(7))))                                    \
    X(fill_stack, WRITE(tdict_fill_(restacked(o.td, 1), A, tdict_real(-1.5))))                     \
    X(fill_complex,                                                                                \
      WRITE(tdict_fill_(SUB(o.td, LIST(2, 0)), TDICT_KEY("n", "complex"), tdict_complex(1, -2))))  \
    X(set_string,                                                                                  \
      WRITE(tdict_set_string_(VIEW(o.td, tdict_term_int(4)), NAME, "a longer string")))            \
    X(add, WRITE(tdict_add(o.td, TDICT_KEY("n", "new"), TDICT_INT16, TDICT_SHAPE(3))))             \
    X(empty_like, MADE(tdict_empty_like, o.td, TDICT_SHAPE(7), NULL))                              \
    X(clone_expanded, MADE(tdict_clone, MADE(tdict_expand, o.td, TDICT_SHAPE(2, 6, 4)), NULL))     \
    X(clone_to_shm, MADE(tdict_clone, o.td, TDICT_IN_SHM(NULL)))                                   \
    X(save, save_and_open(o.td, "whole.tdict"))                                                    \
    X(save_view, save_and_open(VIEW(o.td, ALL, RANGE(1, 4, 2)), "part.tdz"))

typedef struct operation {
    const char *name;
    tdict *(*run)(operands o);
} operation;

#define DEFINE(name, expression)                                                                   \
    static tdict *do_##name(operands o)                                                            \
    {                                                                                              \
        return expression;                                                                         \
    }
OPERATIONS(DEFINE)
LONE_OPERATIONS(DEFINE)

#define ROW(name, expression) {#name, do_##name},
static const operation operations[] = {OPERATIONS(ROW)}, lone_operations[] = {LONE_OPERATIONS(ROW)};

static const struct tier {
    const char *name;
    tdict_backing backing;
    tdict_device device;
} tiers[] = {{"the heap", TDICT_HEAP, {TDICT_CPU, 0}},
             {"pinned memory", TDICT_PINNED, {TDICT_CPU, 0}},
             {"RAM", TDICT_DEVICE, {TDICT_RAM, 0}},
             {"GPU 0", TDICT_DEVICE, {TDICT_CUDA, 0}},
             {"GPU 1", TDICT_DEVICE, {TDICT_CUDA, 1}}};
enum { HEAP, FIRST_GPU = 3, SECOND_GPU };

#define PLACE(tier)                                                                                \
    TDICT_OPTS(tdict_place, .backing = tiers[tier].backing, .device = tiers[tier].device)

static bool holds(const tdict *td, const tdict *expected)
{
    AUTO tdict *on_heap = NULL, *likewise = NULL;
    OK(tdict_clone(td, TDICT_IN_HEAP, &on_heap));
    OK(tdict_clone(expected, TDICT_IN_HEAP, &likewise));
    return dicts_equal(on_heap, likewise) &&
           !strcmp(TEXT(tdict_to_string, on_heap), TEXT(tdict_to_string, likewise));
}

static void compare_tiers(const operation *op, const tdict *td, const tdict *src, int to, int from)
{
    operands plain = {MADE(tdict_clone, td, NULL), MADE(tdict_clone, src, NULL), TDICT_IN_HEAP};
    AUTO tdict *placed = NULL, *placed_src = NULL;
    OK(tdict_clone(td, PLACE(to), &placed));
    OK(tdict_clone(src, PLACE(from), &placed_src));
    tdict *expected = op->run(plain);
    tdict *result = op->run((operands){placed, placed_src, PLACE(from)});
    ck_assert_msg(holds(result, expected) && (result == placed || holds(placed, td)) &&
                      holds(placed_src, src),
                  "%s differs in %s, from %s", op->name, tiers[to].name, tiers[from].name);
}

static void compare_operations(int to, int from)
{
    tdict *td = content(1, false), *sources[] = {content(2, false), content(3, true)};
    /* Without a GPU in the mix the host's own code runs, whose casts are tested elsewhere. */
    size_t kinds = to < FIRST_GPU && from < FIRST_GPU ? 1 : 2;
    for (size_t i = 0; i < kinds * COUNT(operations); i++)
        compare_tiers(&operations[i / kinds], td, sources[i % kinds], to, from);
    for (size_t i = 0; to == from && i < COUNT(lone_operations); i++)
        compare_tiers(&lone_operations[i], td, td, to, from);
}

START_TEST(a_tier_gives_what_the_heap_gives)
{
    use_gpu();
    for (int from = _i == HEAP; from <= FIRST_GPU; from++)
        compare_operations(_i, from);
}
END_TEST

START_TEST(so_do_two_gpus)
{
    use_gpu();
    if (tdict_cuda_count() < 2)
        SKIP("there is no second GPU");
    compare_operations(FIRST_GPU, SECOND_GPU);
    compare_operations(SECOND_GPU, SECOND_GPU);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("device operations");
    TCase *tests = add_kinds_case(suite, "operations");
    tcase_add_loop_test(tests, a_tier_gives_what_the_heap_gives, HEAP, FIRST_GPU + 1);
    tcase_add_test(tests, so_do_two_gpus);
    return suite;
}
