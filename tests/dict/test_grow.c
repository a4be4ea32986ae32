/* Growing one leaf, or a whole dict, along dim 0. */
#include "support/gpu.h"
#include "support/kinds.h"

#include <pthread.h>
#include <stdio.h>

#define W TDICT_KEY("w")
#define NOTE TDICT_KEY("note")
#define RAM TDICT_ON(TDICT_RAM_DEVICE)

static tdict *empty_tree(void)
{
    return MADE(tdict_new, TDICT_NO_DIMS);
}

/* W, of shape [0, 2]. */
static tdict *parameter_at(const tdict_place *place)
{
    tdict *td = empty_tree();
    OK(tdict_set(td, W, TENSOR(tdict_tensor_new, TDICT_FLOAT32, TDICT_SHAPE(0, 2), place)));
    return td;
}

static tdict_status append_pair(tdict *td, float value)
{
    return tdict_extend_leaf_(td, W, FLOATS(TDICT_SHAPE(1, 2), value, value));
}

/* Rows 0 to 4 of those pairs, with room for just one more. */
static tdict *parameter_with_room(const tdict_place *place)
{
    tdict *td = parameter_at(place);
    OK(tdict_extend_leaf_(td, W, FLOATS(TDICT_SHAPE(4, 2), 0, 0, 1, 1, 2, 2, 3, 3)));
    OK(append_pair(td, 4));
    return td;
}

/* Batch size [count], with A counting up from `first` and N_B from twice that. */
static tdict *rows_from(int64_t first, int64_t count)
{
    tdict *td = ramp_dict(TDICT_SHAPE(count), A, TDICT_NO_DIMS, (double)first);
    add_ramp(td, N_B, TDICT_INT64, TDICT_SHAPE(2), 2 * (double)first);
    return td;
}

/* Rows 0 to 4 of those, with room for just one more. */
static tdict *batch_with_room(const tdict_place *place)
{
    tdict *td = MADE(tdict_clone, rows_from(0, 4), place);
    OK(tdict_extend_(td, rows_from(4, 1)));
    return td;
}

static void assert_is_at(const tdict *td, const tdict_place *place)
{
    tdict_device device;
    OK(tdict_device_of(td, &device));
    ck_assert_int_eq(tdict_backing_of(td), place->backing);
    ck_assert_str_eq(tdict_device_name(device), tdict_device_name(place->device));
}

static void rows_are_converted_from_any_layout(const tdict_place *place)
{
    tdict *td = parameter_at(place);
    OK(tdict_extend_leaf_(td, W, TDICT_ARRAY(NULL, TDICT_INT8, TDICT_SHAPE(0, 2))));
    ASSERT_ENTRY(td, W, "float32 [0, 2]");
    OK(tdict_extend_leaf_(td, W, INTS(TDICT_SHAPE(1, 2), 1, 2)));
    float values[] = {3, 5, 4, 6};
    tdict_array turned = tdict_array_of(values, TDICT_FLOAT32, TDICT_SHAPE(2, 2));
    turned.strides[0] = 1;
    turned.strides[1] = 2;
    OK(tdict_extend_leaf_(td, W, &turned));
    turned.strides[0] = turned.strides[1] = 0;
    OK(tdict_extend_leaf_(td, W, &turned));
    ASSERT_ENTRY(td, W, "float32 [5, 2]");
    ASSERT_CONTENTS(td, "w: 1 2 3 4 5 6 3 3 3 3");
    assert_is_at(td, place);
}

/* Growing by half reaches 200 rows in 14 moves, which copy less than three times that. */
static void the_cost_is_amortised(const tdict_place *place)
{
    enum { ROWS = 200 };
    tdict *one = parameter_at(place), *all = MADE(tdict_clone, rows_from(0, 0), place);
    int moves[2] = {0}, copied[2] = {0};
    for (int row = 0; row < ROWS; row++) {
        void *before[] = {address_of(one, W), address_of(all, N_B)};
        OK(append_pair(one, (float)row));
        OK(tdict_extend_(all, rows_from(row, 1)));
        void *after[] = {address_of(one, W), address_of(all, N_B)};
        for (int i = 0; i < 2; i++) {
            moves[i] += before[i] != after[i];
            copied[i] += before[i] != after[i] ? row : 0;
        }
    }
    for (int i = 0; i < 2; i++) {
        ck_assert_int_le(moves[i], 15);
        ck_assert_int_lt(copied[i], 3 * ROWS);
    }
    double *values = read_values(one, W, NULL);
    for (int row = 0; row < ROWS; row++)
        ck_assert(values[2 * row] == row && values[2 * row + 1] == row);
    free(values);
    ck_assert(dicts_equal(all, rows_from(0, ROWS)));
    assert_is_at(all, place);
}

static void earlier_views_keep_their_length(const tdict_place *place)
{
    tdict *td = batch_with_room(place), *view = MADE(tdict_shallow_copy, td);
    OK(tdict_extend_(td, rows_from(5, 1)));
    OK(tdict_fill_(td, A, tdict_int(7)));
    ASSERT_VALUES(view, A, 7, 7, 7, 7, 7);
    OK(tdict_extend_(td, rows_from(6, 1)));
    OK(tdict_fill_(view, A, tdict_int(8)));
    ASSERT_VALUES(view, A, 8, 8, 8, 8, 8);
    ASSERT_VALUES(td, A, 8, 8, 8, 8, 8, 7, 6);
}

static void shallow_copies_never_share_new_rows(const tdict_place *place)
{
    tdict *td = parameter_with_room(place), *copy = MADE(tdict_shallow_copy, td);
    void *address = address_of(td, W);
    OK(append_pair(copy, 8));
    OK(append_pair(td, 9));
    ck_assert_ptr_eq(address_of(copy, W), address);
    ASSERT_CONTENTS(copy, "w: 0 0 1 1 2 2 3 3 4 4 8 8");
    ASSERT_CONTENTS(td, "w: 0 0 1 1 2 2 3 3 4 4 9 9");
}

static void the_rows_may_be_its_own(const tdict_place *place)
{
    tdict *td = parameter_with_room(place);
    for (int64_t count = 1; count <= 2; count++) { /* in place, and then moving */
        tdict_array own;
        OK(tdict_peek(td, W, &own));
        own.shape[0] = count;
        OK(tdict_extend_leaf_(td, W, &own));
    }
    ASSERT_CONTENTS(td, "w: 0 0 1 1 2 2 3 3 4 4 0 0 0 0 1 1");
    td = MADE(tdict_clone, rows_from(1, 2), place);
    OK(tdict_extend_(td, td));
    ASSERT_CONTENTS(td, "a: 1 2 1 2; n/b: 2 3 4 5 2 3 4 5");
}

static void views_grow_without_harm_to_their_base(const tdict_place *place)
{
    tdict *td = batch_with_room(place);
    tdict *head = MADE(tdict_index, td, TDICT_INDEX(tdict_term_slice(0, 2, 1)));
    tdict *even = MADE(tdict_index, td, TDICT_INDEX(tdict_term_slice(0, TDICT_END, 2)));
    tdict *stretched = MADE(tdict_expand, MADE(tdict_index, td, TDICT_AT(3)), TDICT_SHAPE(2));
    OK(tdict_extend_(head, rows_from(9, 1)));
    OK(tdict_extend_(even, rows_from(9, 0)));
    OK(tdict_extend_(even, rows_from(9, 1)));
    OK(tdict_extend_(stretched, rows_from(9, 1)));
    ASSERT_CONTENTS(head, "a: 0 1 9; n/b: 0 1 2 3 18 19");
    ASSERT_CONTENTS(even, "a: 0 2 4 9; n/b: 0 1 4 5 8 9 18 19");
    ASSERT_CONTENTS(stretched, "a: 3 3 9; n/b: 6 7 6 7 18 19");
    ck_assert(dicts_equal(td, rows_from(0, 5)));
}

static void nine_hundred_parameters_grow(const tdict_place *place)
{
    enum { NODES = 100, EACH = 9, ALL = NODES * EACH, WIDTH = 3, ROUNDS = 2 };
    static float source[ROUNDS][WIDTH][ALL];
    for (int i = 0; i < ROUNDS * WIDTH * ALL; i++)
        source[i / ALL / WIDTH][i / ALL % WIDTH][i % ALL] = (float)i;
    char names[NODES][12];
    for (int i = 0; i < NODES; i++)
        snprintf(names[i], sizeof names[i], "%d", i);
#define PARAMETER(i) TDICT_KEY("level", names[(i) / EACH], names[(i) % EACH])
    tdict *tree = empty_tree();
    tdict_tensor *none = TENSOR(tdict_tensor_new, TDICT_FLOAT32, TDICT_SHAPE(0, WIDTH), place);
    for (int i = 0; i < ALL; i++)
        OK(tdict_set(tree, PARAMETER(i), none));
    for (int i = 0; i < ROUNDS * ALL; i++) {
        tdict_array slice =
            tdict_array_of(&source[i / ALL][0][i % ALL], TDICT_FLOAT32, TDICT_SHAPE(1, WIDTH));
        slice.strides[1] = ALL;
        OK(tdict_extend_leaf_(tree, PARAMETER(i % ALL), &slice));
    }
    assert_is_at(tree, place);
    ck_assert_int_eq(tdict_bytes(tree), sizeof source);
    tdict *on_host = MADE(tdict_clone, tree, TDICT_IN_HEAP);
    for (int i = 0; i < ALL; i++) {
        const float *values = tdict_data(on_host, PARAMETER(i), TDICT_FLOAT32);
        int wrong = 0;
        for (int k = 0; k < ROUNDS * WIDTH; k++)
            wrong += values[k] != source[k / WIDTH][k % WIDTH][i];
        ck_assert_int_eq(wrong, 0);
    }
}

static void leave_room_for(tdict_device device, int64_t bytes)
{
    OK(tdict_memory_set_total(device, memory_of(device).requested + bytes, 1));
}

static void a_budget_takes_the_spare_room_first(const tdict_place *place)
{
    tdict_device device = place->device;
    tdict *one = parameter_with_room(place), *all = MADE(tdict_clone, rows_from(0, 8), place);
    OK(append_pair(one, 5));
    leave_room_for(device, 7 * 8 - 1);
    FAILS(append_pair(one, 6), TDICT_E_NO_MEMORY, "['w']");
    ASSERT_CONTENTS(one, "w: 0 0 1 1 2 2 3 3 4 4 5 5");
    leave_room_for(device, 7 * 8);
    OK(append_pair(one, 6));
    ASSERT_CONTENTS(one, "w: 0 0 1 1 2 2 3 3 4 4 5 5 6 6");

    int64_t requested = memory_of(device).requested;
    void *address = address_of(all, A);
    leave_room_for(device, 9 * (4 + 16) - 1);
    FAILS(tdict_extend_(all, rows_from(8, 1)), TDICT_E_NO_MEMORY, "capacity");
    ck_assert_int_eq(memory_of(device).requested, requested);
    ck_assert_ptr_eq(address_of(all, A), address);
    leave_room_for(device, 9 * (4 + 16));
    OK(tdict_extend_(all, rows_from(8, 1)));
    OK(tdict_memory_set_total(device, 0, 1));
    ck_assert(dicts_equal(all, rows_from(0, 9)));
}

static void (*const scenarios[])(const tdict_place *) = {
    rows_are_converted_from_any_layout,
    the_cost_is_amortised,
    earlier_views_keep_their_length,
    shallow_copies_never_share_new_rows,
    the_rows_may_be_its_own,
    views_grow_without_harm_to_their_base,
    nine_hundred_parameters_grow,
};

START_TEST(growth_is_the_same_on_the_heap_pinned_and_in_ram)
{
    use_no_gpu();
    scenarios[_i](TDICT_IN_HEAP);
    scenarios[_i](TDICT_IN_PINNED);
    scenarios[_i](RAM);
}
END_TEST

START_TEST(growth_keeps_within_a_budget)
{
    use_no_gpu();
    a_budget_takes_the_spare_room_first(_i ? RAM : TDICT_IN_PINNED);
}
END_TEST

/* All in one process, as a real driver is slow to start. */
START_TEST(growth_is_the_same_on_a_gpu)
{
    use_gpu();
    const tdict_place *gpu = TDICT_ON(TDICT_CUDA_DEVICE(0));
    for (size_t i = 0; i < COUNT(scenarios); i++)
        scenarios[i](gpu);
    a_budget_takes_the_spare_room_first(gpu);

    tdict *pinned = batch_with_room(TDICT_IN_PINNED);
    OK(tdict_extend_(pinned, MADE(tdict_clone, rows_from(5, 3), gpu)));
    ck_assert(dicts_equal(pinned, rows_from(0, 8)));
    ck_assert(tdict_is_pinned(pinned));
}
END_TEST

START_TEST(nested_dicts_keep_their_handles_and_dims_their_names)
{
    tdict *td = dense_sample();
    OK(tdict_set_dim_names(td, NAMES("time", "env")));
    tdict *nested = MADE(tdict_get_dict, td, N);
    OK(tdict_set_batch_size(nested, TDICT_SHAPE(3, 2, 2)));
    OK(tdict_extend_(td, MADE(tdict_index, sample(_i), TDICT_INDEX(tdict_term_slice(1, 3, 1)))));
    ck_assert_ptr_eq(MADE(tdict_get_dict, td, N), nested);
    ASSERT_BATCH(td, "[5, 2]");
    ASSERT_BATCH(nested, "[5, 2, 2]");
    ASSERT_NAMES(nested, "time env -");
    ASSERT_CONTENTS(td, "a: 0 1 2 3 4 5 2 3 4 5; "
                        "n/b: 10 11 12 13 14 15 16 17 18 19 20 21 14 15 16 17 18 19 20 21");
}
END_TEST

START_TEST(leaves_keep_their_dtypes_and_order)
{
    tdict *td = rows_from(0, 1), *rows = ramp_dict(TDICT_SHAPE(1), N_B, TDICT_SHAPE(2), 2.5);
    add_ramp(rows, A, TDICT_FLOAT64, TDICT_NO_DIMS, 1.5);
    OK(tdict_extend_(td, rows));
    ASSERT_ENTRY(td, A, "float32 [2]");
    ASSERT_CONTENTS(td, "a: 0 1.5; n/b: 0 1 2 3");
}
END_TEST

START_TEST(a_batch_in_a_tree_grows_by_itself)
{
    tdict *tree = empty_tree(), *batch = rows_from(0, 1);
    OK(tdict_set_dict(tree, W, batch));
    OK(tdict_extend_(batch, rows_from(1, 1)));
    ASSERT_VALUES(tree, TDICT_KEY("w", "a"), 0, 1);
}
END_TEST

START_TEST(leaves_without_elements_grow_too)
{
    tdict *td = ramp_dict(TDICT_SHAPE(2), A, TDICT_SHAPE(0), 0);
    OK(tdict_extend_(td, td));
    ASSERT_ENTRY(td, A, "float32 [4, 0]");
    td = MADE(tdict_new, TDICT_SHAPE(2));
    OK(tdict_extend_(td, td));
    ASSERT_BATCH(td, "[4]");
}
END_TEST

START_TEST(two_keys_of_one_leaf_get_rows_of_their_own)
{
    tdict *td = batch_with_room(TDICT_IN_HEAP), *rows = rows_from(5, 1);
    OK(tdict_set(td, W, TENSOR(tdict_get, td, A)));
    add_ramp(rows, W, TDICT_FLOAT32, TDICT_NO_DIMS, 9);
    OK(tdict_extend_(td, rows));
    ASSERT_VALUES(td, A, 0, 1, 2, 3, 4, 5);
    ASSERT_VALUES(td, W, 0, 1, 2, 3, 4, 9);
}
END_TEST

static void *append_nines(void *td)
{
    return append_pair(td, 9) ? NULL : td;
}

START_TEST(threads_grow_shallow_copies_at_once)
{
    tdict *td = parameter_with_room(TDICT_IN_HEAP), *copy = MADE(tdict_shallow_copy, td);
    pthread_t thread;
    void *result;
    ck_assert_int_eq(pthread_create(&thread, NULL, append_nines, copy), 0);
    OK(append_pair(td, 8));
    ck_assert_int_eq(pthread_join(thread, &result), 0);
    ASSERT_CONTENTS(td, "w: 0 0 1 1 2 2 3 3 4 4 8 8");
    ASSERT_CONTENTS(result, "w: 0 0 1 1 2 2 3 3 4 4 9 9");
}
END_TEST

static tdict *noted(int64_t count, const char *json)
{
    tdict *td = rows_from(0, count);
    OK(*json == '[' ? tdict_set_json_per_element(td, NOTE, json) : tdict_set_json(td, NOTE, json));
    return td;
}

#define ASSERT_NOTE(td, json) ck_assert_str_eq(TEXT(tdict_get_json, td, NOTE), json)

START_TEST(non_tensor_entries_grow)
{
    use_no_gpu();
    const tdict_place *place = _i ? RAM : TDICT_IN_HEAP;
    tdict *td = MADE(tdict_clone, noted(0, "0"), place);
    OK(tdict_extend_(td, noted(1, "1")));
    OK(tdict_extend_(td, noted(1, "1")));
    ASSERT_NOTE(td, "[1,1]");
    OK(tdict_extend_(td, noted(1, "2")));
    tdict *earlier = MADE(tdict_shallow_copy, td);
    OK(tdict_extend_(td, noted(2, "[3,\"longer than a cell\"]")));
    OK(tdict_extend_(td, noted(1, "4")));
    ASSERT_NOTE(td, "[1,1,2,3,\"longer than a cell\",4]");
    ASSERT_NOTE(earlier, "[1,1,2]");
    assert_is_at(td, place);
}
END_TEST

START_TEST(a_kept_plan_follows_the_growth)
{
    tdict *td = rows_from(0, 1), *tree = parameter_with_room(TDICT_IN_HEAP);
    tdict_plan *plan = PLAN(tdict_plan_new, td, rows_from(7, 1), 0);
    OK(tdict_extend_(td, rows_from(1, 1)));
    OK(tdict_plan_run(plan, (int64_t[]){1}, NULL, 1));
    ASSERT_CONTENTS(td, "a: 0 7; n/b: 0 1 14 15");

    plan = PLAN(tdict_plan_new, tree, ramp_dict(TDICT_NO_DIMS, W, TDICT_SHAPE(1, 2), 8), 0);
    OK(append_pair(tree, 5));
    OK(tdict_plan_run(plan, NULL, NULL, 1));
    ASSERT_CONTENTS(tree, "w: 8 9 8 9 8 9 8 9 8 9 8 9");
}
END_TEST

START_TEST(memory_that_is_not_ours_is_left_as_it_is)
{
    float memory[] = {1, 2, 3, 4};
    tdict_array array = tdict_array_of(memory, TDICT_FLOAT32, TDICT_SHAPE(1, 2));
    array.flags = _i ? TDICT_NO_WRITE : 0;
    tdict *td = empty_tree();
    OK(tdict_set(td, W, TENSOR(tdict_tensor_wrap, &array, NULL, NULL)));
    OK(tdict_extend_leaf_(td, W, TDICT_ARRAY(NULL, TDICT_FLOAT32, TDICT_SHAPE(0, 2))));
    OK(append_pair(td, 9));
    ASSERT_CONTENTS(td, "w: 1 2 9 9");
    ASSERT_ITEMS(memory, float, 1, 2, 3, 4);
}
END_TEST

START_TEST(a_private_mapping_grows_onto_the_heap)
{
    tdict *file = MADE(tdict_clone, rows_from(0, 2), TDICT_IN_FILE(scratch_path("rows")));
    int fd;
    OK(tdict_fd(file, &fd));
    tdict *td = MADE(tdict_attach_fd, fd, TDICT_COPY_ON_WRITE);
    OK(tdict_unlock(td));
    OK(tdict_extend_(td, rows_from(2, 1)));
    ck_assert(dicts_equal(td, rows_from(0, 3)));
    assert_is_at(td, TDICT_IN_HEAP);
}
END_TEST

START_TEST(a_shared_dict_refuses_and_says_why)
{
    const tdict_place *place = _i ? TDICT_IN_FILE(NULL) : TDICT_IN_SHM(NULL);
    tdict *all = MADE(tdict_clone, rows_from(0, 2), place);
    tdict *one = MADE(tdict_clone, parameter_with_room(TDICT_IN_HEAP), place);
    for (int round = 0; round < 2; round++) {
        FAILS(tdict_extend_(all, rows_from(2, 1)), TDICT_E_STATE, _i ? "a file" : "shared memory");
        FAILS(append_pair(one, 9), TDICT_E_STATE, "would not follow, so it cannot grow");
        OK(tdict_unlock(all));
        OK(tdict_unlock(one));
    }
    ck_assert(dicts_equal(all, rows_from(0, 2)));
    ASSERT_ENTRY(one, W, "float32 [5, 2]");
}
END_TEST

START_TEST(a_refused_append_changes_nothing)
{
    tdict *td = parameter_with_room(TDICT_IN_HEAP);
    void *address = address_of(td, W);
    const tdict_array *row = FLOATS(TDICT_SHAPE(1, 2), 9, 9);
    add_ramp(td, N_B, TDICT_INT8, TDICT_NO_DIMS, 1);
    OK(tdict_set_string(td, NOTE, "text"));
    FAILS(tdict_extend_leaf_(NULL, W, row), TDICT_E_ARG, "NULL");
    FAILS(tdict_extend_leaf_(td, W, NULL), TDICT_E_ARG, "NULL");
    FAILS(tdict_extend_leaf_(td, TDICT_ROOT, row), TDICT_E_ARG, "key");
    FAILS(tdict_extend_leaf_(td, TDICT_KEY("n", "x"), row), TDICT_E_KEY, "['n']['x']");
    FAILS(tdict_extend_leaf_(td, TDICT_KEY("w", "x"), row), TDICT_E_KEY, "a leaf");
    FAILS(tdict_extend_leaf_(td, N, row), TDICT_E_KEY, "where a leaf is needed");
    FAILS(tdict_extend_leaf_(td, NOTE, row), TDICT_E_KEY, "where a leaf is needed");
    FAILS(tdict_extend_leaf_(td, N_B, row), TDICT_E_SHAPE, "no dim 0");
    FAILS(tdict_extend_leaf_(td, W, FLOATS(TDICT_SHAPE(1, 1), 9)), TDICT_E_SHAPE, "only dim 0");
    FAILS(tdict_extend_leaf_(td, W, FLOATS(TDICT_SHAPE(2), 9, 9)), TDICT_E_SHAPE, "only dim 0");
    FAILS(tdict_extend_leaf_(td, W, FLOATS(TDICT_NO_DIMS, 9)), TDICT_E_SHAPE, "only dim 0");
    FAILS(tdict_extend_leaf_(td, W, TDICT_ARRAY("ab", TDICT_FLOAT8_E5M2, TDICT_SHAPE(1, 2))),
          TDICT_E_DTYPE, "float8");
    tdict_array endless = {row->data, TDICT_INT8, .rank = 2, .shape = {1ll << 54, 2}};
    FAILS(tdict_extend_leaf_(td, W, &endless), TDICT_E_LIMIT, "too large");
    FAILS(tdict_extend_leaf_(dense_sample(), A, row), TDICT_E_SHAPE, "tdict_extend_()");
    FAILS(append_pair(MADE(tdict_lazy_stack, DICTS(td), 0), 9), TDICT_E_STATE, "a lazy stack");
    FAILS(tdict_extend_leaf_(MADE(tdict_sub, dense_sample(), TDICT_AT(0)), N_B, row), TDICT_E_STATE,
          "a sub-dict");
    OK(tdict_lock(td));
    FAILS(append_pair(td, 9), TDICT_E_LOCKED, "locked");
    OK(tdict_unlock(td));

    OK(append_pair(td, 5));
    ASSERT_VALUES(td, W, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5);
    ck_assert_ptr_eq(address_of(td, W), address);
}
END_TEST

START_TEST(rows_that_do_not_match_change_nothing)
{
    tdict *td = batch_with_room(TDICT_IN_HEAP), *rows = rows_from(9, 1);
    void *address = address_of(td, A);
    FAILS(tdict_extend_(NULL, rows), TDICT_E_ARG, "NULL");
    FAILS(tdict_extend_(td, NULL), TDICT_E_ARG, "NULL");
    FAILS(tdict_extend_(td, dense_sample()), TDICT_E_SHAPE, "batch size [3, 2]");
    FAILS(tdict_extend_(td, MADE(tdict_index, rows, TDICT_AT(0))), TDICT_E_SHAPE, "batch size []");
    FAILS(tdict_extend_(empty_tree(), empty_tree()), TDICT_E_SHAPE, "no dim 0");
    put_zeros(rows, W, TDICT_BOOL, TDICT_NO_DIMS);
    FAILS(tdict_extend_(td, rows), TDICT_E_KEY, "['w']");
    OK(tdict_delete(rows, W));
    put_zeros(rows, N_B, TDICT_INT64, TDICT_SHAPE(1));
    FAILS(tdict_extend_(td, rows), TDICT_E_SHAPE, "['n']['b']");
    put_zeros(rows, N_B, TDICT_FLOAT8_E5M2, TDICT_SHAPE(2));
    FAILS(tdict_extend_(td, rows), TDICT_E_DTYPE, "['n']['b']");
    OK(tdict_set_string(rows, N_B, "text"));
    FAILS(tdict_extend_(td, rows), TDICT_E_KEY, "into a leaf");
    OK(tdict_delete(rows, N_B));
    FAILS(tdict_extend_(td, rows), TDICT_E_KEY, "lacks this key");

    OK(tdict_extend_(td, rows_from(5, 1)));
    ck_assert(dicts_equal(td, rows_from(0, 6)));
    ck_assert_ptr_eq(address_of(td, A), address);
}
END_TEST

START_TEST(a_batch_size_that_others_rely_on_stays)
{
    tdict *td = rows_from(0, 2), *rows = rows_from(2, 1), *nested = MADE(tdict_get_dict, td, N);
    FAILS(tdict_extend_(nested, MADE(tdict_get_dict, rows, N)), TDICT_E_STATE, "extend the parent");
    OK(tdict_lock(nested));
    FAILS(tdict_extend_(td, rows), TDICT_E_LOCKED, "['n']");
    OK(tdict_unlock(nested));
    tdict *other;
    OK(tdict_sub(td, TDICT_INDEX(LIST(0)), &other));
    FAILS(tdict_extend_(td, rows), TDICT_E_STATE, "depends on this batch size");
    FAILS(tdict_extend_(other, rows), TDICT_E_STATE, "a sub-dict has no leaves");
    tdict_release(other);
    OK(tdict_lazy_stack(DICTS(nested), 0, &other));
    FAILS(tdict_extend_(td, rows), TDICT_E_STATE, "depends on this batch size");
    FAILS(tdict_extend_(other, other), TDICT_E_STATE, "a lazy stack has no leaves");
    tdict_release(other);
    OK(tdict_new(TDICT_SHAPE(2), &other));
    OK(tdict_set_dict(other, N, nested));
    FAILS(tdict_extend_(td, rows), TDICT_E_STATE, "two places");
    tdict_release(other);

    OK(tdict_extend_(td, rows));
    ck_assert(dicts_equal(td, rows_from(0, 3)));
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("grow");
    TCase *tests = add_kinds_case(suite, "growth");
    tcase_add_loop_test(tests, growth_is_the_same_on_the_heap_pinned_and_in_ram, 0,
                        COUNT(scenarios));
    tcase_add_loop_test(tests, growth_keeps_within_a_budget, 0, 2);
    add_variant_test(tests, nested_dicts_keep_their_handles_and_dims_their_names);
    tcase_add_test(tests, leaves_keep_their_dtypes_and_order);
    tcase_add_test(tests, a_batch_in_a_tree_grows_by_itself);
    tcase_add_test(tests, leaves_without_elements_grow_too);
    tcase_add_test(tests, two_keys_of_one_leaf_get_rows_of_their_own);
    tcase_add_test(tests, threads_grow_shallow_copies_at_once);
    tcase_add_loop_test(tests, non_tensor_entries_grow, 0, 2);
    tcase_add_test(tests, a_kept_plan_follows_the_growth);
    tcase_add_loop_test(tests, memory_that_is_not_ours_is_left_as_it_is, 0, 2);
    tcase_add_test(tests, a_private_mapping_grows_onto_the_heap);

    tests = add_kinds_case(suite, "refusals");
    tcase_add_loop_test(tests, a_shared_dict_refuses_and_says_why, 0, 2);
    tcase_add_test(tests, a_refused_append_changes_nothing);
    tcase_add_test(tests, rows_that_do_not_match_change_nothing);
    tcase_add_test(tests, a_batch_size_that_others_rely_on_stays);

    tcase_add_test(add_kinds_case(suite, "gpu"), growth_is_the_same_on_a_gpu);
    return suite;
}
