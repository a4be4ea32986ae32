/* The dicts that a replay buffer takes rows from and puts samples into. */
#include "support/kinds.h"
#include "support/replay.h"

#include <math.h>

START_TEST(any_kind_of_dict_is_a_model_and_a_source)
{
    AUTO tdict *content = new_rows(TDICT_SHAPE(16), 0);
    tdict *rows = as_variant(content, _i, NULL);
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(tdict_replay_new(rows, 9, NULL, TDICT_OPTS(tdict_replay_opts, FOR_EVERY_SAMPLER), &replay));
    OK(tdict_replay_add(replay, MADE(tdict_index, rows, TDICT_AT(0)), 0, NULL));
    OK(tdict_replay_extend(replay, MADE(tdict_index, rows, TDICT_RANGE(1, 16)), 0, NULL));
    assert_holds_last_of(replay, 16);
}
END_TEST

START_TEST(any_kind_of_dict_is_a_destination)
{
    AUTO_REPLAY tdict_replay *replay = NEW_REPLAY(16, FOR_EVERY_SAMPLER);
    add_rows(replay, 21);
    for (int sampler = 0; sampler < SAMPLERS; sampler++) {
        tdict *batch = as_variant(keep_dict(new_batch_for(sampler, 10)), _i, NULL);
        /* The second batch of an epoch is short. */
        for (int call = 0; call < 2; call++) {
            int64_t ids[10], count;
            OK(tdict_replay_sample(replay, batch,
                                   SAMPLING(.sampler = sampler, .ids = ids, .count = &count), 0));
            ck_assert_int_eq(count, call && sampler == TDICT_SAMPLE_WITHOUT_REPLACEMENT ? 6 : 10);
            tdict *dense = MADE(tdict_contiguous, batch, NULL);
            ck_assert_mem_eq(numbers_in(dense), ids, (size_t)count * sizeof *ids);
            ck_assert(are_whole(dense));
        }
    }
}
END_TEST

START_TEST(strided_and_stretched_views_are_sources)
{
    tdict *rows = keep_dict(new_rows(TDICT_SHAPE(6), 10));
    AUTO_REPLAY tdict_replay *replay = new_replay(6, NULL);
    tdict *odd = MADE(tdict_index, rows, TDICT_INDEX(tdict_term_slice(1, 6, 2)));
    tdict *same = MADE(tdict_expand, MADE(tdict_index, rows, TDICT_AT(2)), TDICT_SHAPE(4));
    OK(tdict_replay_extend(replay, odd, 0, NULL));
    OK(tdict_replay_extend(replay, same, 0, NULL));
    ASSERT_VALUES(tdict_replay_data(replay), NUMBER, 12, 13, 15, 12, 12, 12);
    ck_assert(are_whole(tdict_replay_data(replay)));
}
END_TEST

START_TEST(values_are_converted_on_the_way_in_and_on_the_way_out)
{
    tdict *bytes = MADE(tdict_new, TDICT_SHAPE(1)), *halves = MADE(tdict_new, TDICT_SHAPE(2));
    put_zeros(bytes, A, TDICT_INT8, TDICT_SHAPE(3));
    put_zeros(halves, A, TDICT_FLOAT16, TDICT_SHAPE(3));
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(tdict_replay_new(bytes, 2, NULL, NULL, &replay));
    OK(tdict_replay_add(replay, ramp_dict(TDICT_NO_DIMS, A, TDICT_SHAPE(3), -2), 0, NULL));
    ASSERT_ENTRY(tdict_replay_data(replay), A, "int8 [2, 3]");
    OK(tdict_replay_sample(replay, halves, NULL, 0));
    ASSERT_CONTENTS(halves, "a: -2 -1 0 -2 -1 0");
}
END_TEST

START_TEST(a_destination_may_have_fewer_keys_on_request_but_no_others)
{
    AUTO_REPLAY tdict_replay *replay = new_replay(1, NULL);
    tdict *batch = ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, 40);
    put_zeros(batch, NUMBER, TDICT_INT64, TDICT_NO_DIMS);
    add_rows(replay, 8);
    const tdict_sample_opts *some_keys = SAMPLING(.flags = TDICT_SKIP_MISSING);
    FAILS(tdict_replay_sample(replay, batch, some_keys, 0), TDICT_E_KEY, "['a']");
    OK(tdict_delete(batch, A));
    OK(tdict_replay_sample(replay, batch, some_keys, 0));
    ASSERT_CONTENTS(batch, "number: 7 7");
}
END_TEST

static const struct {
    tdict_dtype from, to;
    double kept, lost;
} casts[] = {
    {TDICT_FLOAT32, TDICT_INT64, -3, 0.5},
    {TDICT_FLOAT32, TDICT_INT32, 0, NAN},
    {TDICT_FLOAT64, TDICT_INT64, -0x1p63, 0x1p63},
    {TDICT_FLOAT64, TDICT_UINT64, 0x1p63, 0x1p64},
    {TDICT_FLOAT16, TDICT_BOOL, 1, 0.5},
    {TDICT_INT64, TDICT_BOOL, 1, 2},
    {TDICT_INT64, TDICT_UINT8, 255, 256},
    {TDICT_INT8, TDICT_UINT64, 127, -1},
    {TDICT_INT32, TDICT_INT8, -128, -129},
    {TDICT_UINT8, TDICT_INT8, 127, 128},
    {TDICT_INT64, TDICT_FLOAT32, 0x1p40, 0x1p24 + 1},
    {TDICT_INT32, TDICT_FLOAT16, 2048, 65536},
    {TDICT_FLOAT64, TDICT_FLOAT32, 0.1, -1e39},
    {TDICT_FLOAT32, TDICT_FLOAT16, 65519, 65520},
    {TDICT_BFLOAT16, TDICT_FLOAT16, INFINITY, 0x1p16},
    {TDICT_COMPLEX128, TDICT_COMPLEX64, 0.1, 1e39},
};

/* Rows of zeros, but for one value. */
static tdict *rows_with(tdict_dtype dtype, double value)
{
    enum { ROWS = 64, WIDTH = 5 };
    tdict *rows = MADE(tdict_new, TDICT_SHAPE(ROWS));
    put_zeros(rows, A, dtype, TDICT_SHAPE(WIDTH));
    const double row[WIDTH] = {0, 0, value};
    OK(tdict_set_at_(rows, A, TDICT_ARRAY(row, TDICT_FLOAT64, TDICT_SHAPE(WIDTH)), TDICT_AT(40)));
    return rows;
}

START_TEST(a_cast_that_loses_a_value_is_refused_by_buffers_and_boards)
{
    tdict *model = rows_with(casts[_i].to, 0), *kept = rows_with(casts[_i].from, casts[_i].kept),
          *lost = rows_with(casts[_i].from, casts[_i].lost);
    tdict *members[64];
    for (int i = 0; i < COUNT(members); i++)
        members[i] = MADE(tdict_index_copy, lost, TDICT_AT(i), NULL);
    tdict *stacked = MADE(tdict_lazy_stack, members, COUNT(members), 0);
    AUTO_REPLAY tdict_replay *replay = NULL;
    AUTO_REPLAY tdict_replay *wide = NULL;
    OK(tdict_replay_new(model, 64, NULL, NULL, &replay));
    FAILS(tdict_replay_extend(replay, lost, 0, NULL), TDICT_E_DTYPE, "cannot hold");
    FAILS(tdict_replay_extend(replay, stacked, 0, NULL), TDICT_E_DTYPE, "['a']");
    ck_assert_int_eq(tdict_replay_cursor(replay), 0);
    OK(tdict_replay_extend(replay, kept, 0, NULL));
    ck_assert(dicts_equal(tdict_replay_data(replay), rows_with(casts[_i].to, casts[_i].kept)));

    OK(tdict_replay_new(lost, 64, NULL, NULL, &wide));
    OK(tdict_replay_extend(wide, lost, 0, NULL));
    FAILS(
        tdict_replay_sample(wide, model, SAMPLING(.sampler = TDICT_SAMPLE_WITHOUT_REPLACEMENT), 0),
        TDICT_E_DTYPE, "cannot hold");

    tdict_board *board;
    OK(tdict_board_new(model, NULL, &board));
    FAILS(tdict_board_publish(board, lost), TDICT_E_DTYPE, "cannot hold");
    OK(tdict_board_publish(board, kept));
    ck_assert_uint_eq(tdict_board_version(board), 2);
    tdict_board_release(board);
}
END_TEST

START_TEST(nothing_is_broadcast_along_features)
{
    tdict *wide = ramp_dict(TDICT_SHAPE(4), A, TDICT_SHAPE(3), 0);
    tdict *narrow = as_variant(ramp_dict(TDICT_SHAPE(4), A, TDICT_SHAPE(1), 0), _i, NULL);
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(tdict_replay_new(wide, 4, NULL, NULL, &replay));
    FAILS(tdict_replay_extend(replay, narrow, 0, NULL), TDICT_E_SHAPE, "cannot write shape");
    FAILS(tdict_replay_add(replay, ramp_dict(TDICT_NO_DIMS, A, TDICT_NO_DIMS, 0), 0, NULL),
          TDICT_E_SHAPE, "cannot write shape");
    tdict_board *board;
    OK(tdict_board_new(wide, NULL, &board));
    FAILS(tdict_board_publish(board, narrow), TDICT_E_SHAPE, "cannot write shape");
    tdict_board_release(board);
}
END_TEST

static tdict *labelled_rows(int64_t count, int64_t first, int length)
{
    tdict *rows = keep_dict(new_rows(TDICT_SHAPE(count), first));
    label_rows(rows, length);
    return rows;
}

START_TEST(each_row_keeps_its_own_non_tensor_value)
{
    enum { LENGTH = 20 };
    tdict *rows = as_variant(labelled_rows(13, 0, LENGTH), _i, NULL);
    tdict *batch = as_variant(labelled_rows(8, 50, LENGTH), _i, NULL);
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(tdict_replay_new(rows, 8, NULL, NULL, &replay));
    OK(tdict_replay_extend(replay, rows, 0, NULL));
    assert_holds_last_of(replay, 13);
    ck_assert(labels_match_numbers(tdict_replay_data(replay), LENGTH));
    int64_t ids[8];
    OK(tdict_replay_sample(replay, batch, SAMPLING(.ids = ids), 0));
    tdict *dense = MADE(tdict_contiguous, batch, NULL);
    ck_assert_mem_eq(numbers_in(dense), ids, sizeof ids);
    ck_assert(labels_match_numbers(dense, LENGTH));
}
END_TEST

START_TEST(a_value_for_a_whole_batch_goes_to_each_of_its_rows)
{
    tdict *rows = ramp_dict(TDICT_SHAPE(2), A, TDICT_NO_DIMS, 0);
    OK(tdict_set_string(rows, LABEL, "reach"));
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(tdict_replay_new(rows, 3, NULL, NULL, &replay));
    OK(tdict_replay_extend(replay, rows, 0, NULL));
    OK(tdict_set_string(rows, LABEL, "push"));
    OK(tdict_replay_extend(replay, rows, 0, NULL));
    ck_assert_str_eq(TEXT(tdict_get_json, tdict_replay_data(replay), LABEL),
                     "[\"push\",\"reach\",\"push\"]");
}
END_TEST

static const struct {
    int in_model;
    uint64_t asked;
    int longest; /* without its quotes */
} rooms[] = {{8, 0, 61}, {125, 0, 125}, {8, 255, 253}};

START_TEST(the_room_for_a_value_is_as_documented_also_after_a_checkpoint)
{
    const tdict_place *place =
        TDICT_OPTS(tdict_place, .backing = TDICT_SHM, .non_tensor_bytes = rooms[_i].asked);
    AUTO_REPLAY tdict_replay *made = NULL;
    AUTO_REPLAY tdict_replay *loaded = NULL;
    OK(tdict_replay_new(labelled_rows(2, 0, rooms[_i].in_model), 4, place, NULL, &made));
    OK(tdict_replay_save(made, scratch_path("saved"), NULL));
    OK(tdict_replay_load(scratch_path("saved"), NULL, &loaded));
    for (int i = 0; i < 2; i++) {
        tdict_replay *replay = i ? loaded : made;
        OK(tdict_replay_extend(replay, labelled_rows(4, 0, rooms[_i].longest), 0, NULL));
        tdict *late_misfit = labelled_rows(10, 4, 8);
        tdict *last = MADE(tdict_index, late_misfit, TDICT_RANGE(9, 10));
        OK(tdict_copy_(last, labelled_rows(1, 0, 1000)));
        FAILS(tdict_replay_extend(replay, late_misfit, 0, NULL), TDICT_E_NO_SPACE, "label");
        assert_holds_last_of(replay, 4);

        const tdict *ring = tdict_replay_data(replay);
        tdict *batch = MADE(tdict_empty_like, ring, TDICT_SHAPE(4), i ? TDICT_IN_SHM(NULL) : NULL);
        OK(tdict_replay_sample(replay, batch, SAMPLING(.sampler = TDICT_SAMPLE_WITHOUT_REPLACEMENT),
                               0));
        ck_assert(labels_match_numbers(batch, rooms[_i].longest));
    }
}
END_TEST

START_TEST(a_model_whose_members_differ_in_keys_is_refused)
{
    tdict *one = ramp_dict(TDICT_NO_DIMS, A, TDICT_NO_DIMS, 0);
    tdict *other = ramp_dict(TDICT_NO_DIMS, A, TDICT_NO_DIMS, 0);
    put_zeros(other, ENV, TDICT_INT32, TDICT_NO_DIMS);
    tdict *stack = MADE(tdict_lazy_stack, DICTS(one, other), 0);
    REFUSED(TDICT_E_KEY, "env", tdict_replay_new, stack, 4, NULL, NULL);
    AUTO_REPLAY tdict_replay *replay = NULL;
    OK(tdict_replay_new(one, 1, NULL, NULL, &replay));
    FAILS(tdict_replay_extend(replay, stack, 0, NULL), TDICT_E_KEY, "env");
    ck_assert_int_eq(tdict_replay_cursor(replay), 0);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("replay dicts");
    TCase *tests = add_kinds_case(suite, "replay dicts");
    add_variant_test(tests, any_kind_of_dict_is_a_model_and_a_source);
    add_variant_test(tests, any_kind_of_dict_is_a_destination);
    tcase_add_test(tests, strided_and_stretched_views_are_sources);
    tcase_add_test(tests, values_are_converted_on_the_way_in_and_on_the_way_out);
    tcase_add_test(tests, a_destination_may_have_fewer_keys_on_request_but_no_others);
    tcase_add_loop_test(tests, a_cast_that_loses_a_value_is_refused_by_buffers_and_boards, 0,
                        COUNT(casts));
    add_variant_test(tests, nothing_is_broadcast_along_features);
    add_variant_test(tests, each_row_keeps_its_own_non_tensor_value);
    tcase_add_test(tests, a_value_for_a_whole_batch_goes_to_each_of_its_rows);
    tcase_add_loop_test(tests, the_room_for_a_value_is_as_documented_also_after_a_checkpoint, 0,
                        COUNT(rooms));
    tcase_add_test(tests, a_model_whose_members_differ_in_keys_is_refused);
    return suite;
}
