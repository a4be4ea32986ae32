/* A board's versions, and the views that hold them, in one process. */
#include "support/board.h"
#include "support/dlpack_abi.h"

START_TEST(versions_are_copies_and_count_from_1)
{
    AUTO tdict *weights = new_weights(1);
    AUTO_BOARD tdict_board *board = NULL;
    OK(tdict_board_new(weights, NULL, &board));
    for (int version = 2; version < 8; version++) {
        write_proof(weights, version);
        assert_latest(board, version - 1);
        OK(tdict_board_publish(board, weights));
        assert_latest(board, version);
    }
    ck_assert(!tdict_is_locked(weights) && !tdict_is_shared(weights));
    ck_assert_int_eq(copies_in(board), 2);
}
END_TEST

START_TEST(a_view_is_shared_read_only_and_no_copy)
{
    AUTO tdict *first = new_sample(1);
    AUTO_BOARD tdict_board *board = NULL;
    OK(tdict_board_new(first, NULL, &board));
    AUTO tdict *view = latest(board), *again = latest(board);
    tdict_array leaf, same;
    OK(tdict_peek(view, OBS, &leaf));
    OK(tdict_peek(again, OBS, &same));
    ck_assert_ptr_eq(leaf.data, same.data);
    ck_assert(leaf.flags & TDICT_NO_WRITE);
    ck_assert(tdict_is_shared(view) && tdict_is_locked(view));
    FAILS(tdict_zero_(view), TDICT_E_READ_ONLY, "read-only");
    FAILS(tdict_set_string_(view, TASK, "push"), TDICT_E_READ_ONLY, "task");
    FAILS(tdict_fd(view, &(int){0}), TDICT_E_STATE, "");
    ck_assert(is_sample(view, 1));
}
END_TEST

enum { THE_VIEW, A_ROW, A_NESTED_DICT, A_STACK, A_TENSOR, A_DLPACK_TENSOR, WAYS_TO_HOLD };

typedef struct holder {
    tdict *td;
    tdict_tensor *tensor;
    struct DLManagedTensorVersioned *exported;
} holder;

static holder hold_by(tdict *view, int way)
{
    holder it = {0};
    if (way == THE_VIEW)
        it.td = tdict_retain(view);
    else if (way == A_ROW)
        OK(tdict_index(view, TDICT_AT(1), &it.td));
    else if (way == A_NESTED_DICT)
        OK(tdict_get_dict(view, TDICT_KEY("next"), &it.td));
    else if (way == A_STACK)
        OK(tdict_lazy_stack(&view, 1, 0, &it.td));
    else
        OK(tdict_get(view, PROOF_ECHO, &it.tensor));
    if (way == A_DLPACK_TENSOR) {
        OK(tdict_tensor_to_dlpack(it.tensor, &it.exported));
        tdict_tensor_release(it.tensor);
        it.tensor = NULL;
    }
    return it;
}

static void let_go(holder it)
{
    tdict_release(it.td);
    tdict_tensor_release(it.tensor);
    if (it.exported)
        it.exported->deleter(it.exported);
}

START_TEST(a_version_stays_until_all_that_came_from_it_is_released)
{
    AUTO_BOARD tdict_board *board = new_board(NULL);
    tdict *view = latest(board);
    tdict_array echo;
    OK(tdict_peek(view, PROOF_ECHO, &echo));
    uint32_t checksum = array_crc32(&echo);
    holder it = hold_by(view, _i);
    tdict_release(view);
    publish(board, 5);
    ck_assert_uint_eq(array_crc32(&echo), checksum);
    ck_assert_int_eq(copies_in(board), 3);

    let_go(it);
    AUTO tdict *another = latest(board);
    publish(board, 5);
    ck_assert_int_eq(version_in(another), 6);
    ck_assert_int_eq(copies_in(board), 3);
}
END_TEST

START_TEST(views_outlive_the_board)
{
    tdict_board *board = new_board(_i ? TDICT_IN_SHM(board_name) : NULL);
    AUTO tdict *first = latest(board);
    publish(board, 3);
    AUTO tdict *last = latest(board);
    tdict_board_release(board);
    ck_assert_int_eq(version_in(first), 1);
    ck_assert_int_eq(version_in(last), 4);
}
END_TEST

START_TEST(a_board_takes_two_copies_and_one_for_each_older_version_held)
{
    enum { HELD = 4 };
    AUTO_BOARD tdict_board *board = new_board(NULL);
    ck_assert_int_eq(copies_in(board), 2);
    int descriptors = count_descriptors() + 1; /* the first publish takes one */
    for (int lap = 0; lap < 2; lap++) {
        tdict *views[HELD], *twins[HELD];
        for (int i = 0; i < HELD; i++) {
            views[i] = latest(board);
            twins[i] = latest(board);
            publish(board, 3);
            ck_assert_int_eq(copies_in(board), 2 + (lap ? HELD : i + 1));
        }
        ck_assert_int_eq(count_descriptors(), descriptors + 2 * HELD);
        for (int i = 0; i < HELD; i++) {
            tdict_release(views[i]);
            publish(board, 3);
            ck_assert_int_eq(version_in(twins[i]), 1 + 6 * HELD * lap + 3 * i);
            tdict_release(twins[i]);
        }
    }
}
END_TEST

enum { LACKS_KEY, EXTRA_KEY, OTHER_FEATURES, OTHER_BATCH, NO_CONVERSION, LONG_TEXT, MISFITS };

static tdict *new_misfit(int how)
{
    AUTO tdict *td = new_sample(50);
    tdict *part;
    char text[100] = "";
    if (how == LACKS_KEY)
        OK(tdict_delete(td, REWARD));
    else if (how == EXTRA_KEY)
        put_zeros(td, TDICT_KEY("next", "extra"), TDICT_INT8, TDICT_NO_DIMS);
    else if (how == OTHER_FEATURES)
        put_zeros(td, REWARD, TDICT_INT64, TDICT_SHAPE(3));
    else if (how == NO_CONVERSION)
        put_zeros(td, REWARD, TDICT_FLOAT8_E8M0FNU, TDICT_NO_DIMS);
    else if (how == LONG_TEXT)
        OK(tdict_set_string(td, TASK, memset(text, 'x', sizeof text - 1)));
    OK(tdict_index(td, TDICT_RANGE(0, how == OTHER_BATCH ? 1 : 4), &part));
    return part;
}

START_TEST(a_dict_that_does_not_fit_is_refused_and_changes_nothing)
{
    static const struct {
        tdict_status status;
        const char *words;
    } refusals[MISFITS] = {[LACKS_KEY] = {TDICT_E_KEY, "reward"},
                           [EXTRA_KEY] = {TDICT_E_KEY, "extra"},
                           [OTHER_FEATURES] = {TDICT_E_SHAPE, "reward"},
                           [OTHER_BATCH] = {TDICT_E_SHAPE, "is not the board's"},
                           [NO_CONVERSION] = {TDICT_E_DTYPE, "reward"},
                           [LONG_TEXT] = {TDICT_E_NO_SPACE, "task"}};
    AUTO tdict *first = new_sample(1), *misfit = new_misfit(_i), *second = new_sample(9);
    AUTO_BOARD tdict_board *board = NULL;
    OK(tdict_board_new(first, NULL, &board));
    FAILS(tdict_board_publish(board, misfit), refusals[_i].status, refusals[_i].words);
    AUTO tdict *before = latest(board);
    ck_assert_uint_eq(tdict_board_version(board), 1);
    OK(tdict_board_publish(board, second));
    AUTO tdict *after = latest(board);
    ck_assert_uint_eq(tdict_board_version(board), 2);
    ck_assert(is_sample(before, 1) && is_sample(after, 9));
}
END_TEST

START_TEST(a_version_is_converted_to_the_boards_dtypes)
{
    AUTO tdict *first = new_sample(1), *second = new_sample(0);
    add_ramp(second, OBS, TDICT_FLOAT64, TDICT_SHAPE(2), 20);
    add_ramp(second, REWARD, TDICT_UINT8, TDICT_NO_DIMS, 20);
    AUTO_BOARD tdict_board *board = NULL;
    OK(tdict_board_new(first, NULL, &board));
    OK(tdict_board_publish(board, second));
    AUTO tdict *view = latest(board), *expected = new_sample(20);
    assert_same_contents(view, expected);
}
END_TEST

START_TEST(stacks_and_the_boards_own_views_can_be_published)
{
    AUTO tdict *weights = new_weights(2), *stack = NULL;
    tdict_list *rows;
    OK(tdict_unbind(weights, 0, &rows));
    OK(tdict_lazy_stack(tdict_list_items(rows), ROWS, 0, &stack));
    tdict_list_release(rows);
    AUTO_BOARD tdict_board *board = new_board(NULL), *of_stack = NULL;
    AUTO tdict *first = latest(board);
    OK(tdict_board_publish(board, stack));
    assert_latest(board, 2);
    OK(tdict_board_new(stack, NULL, &of_stack));
    OK(tdict_board_publish(of_stack, first));
    OK(tdict_board_publish(board, first));
    AUTO tdict *restacked = latest(of_stack), *rolled_back = latest(board);
    ck_assert(dicts_equal(restacked, first) && dicts_equal(rolled_back, first));
}
END_TEST

START_TEST(every_kind_of_entry_reaches_every_copy)
{
    AUTO tdict *td = new_menagerie();
    AUTO_BOARD tdict_board *board = NULL;
    OK(tdict_board_new(td, NULL, &board));
    enum { HELD = 4 };
    tdict *views[HELD];
    for (int i = 0; i < HELD; i++) {
        views[i] = latest(board);
        OK(tdict_board_publish(board, td));
    }
    for (int i = 0; i < HELD; i++) {
        assert_same_contents(views[i], td);
        tdict_release(views[i]);
    }
}
END_TEST

START_TEST(each_version_has_its_own_non_tensor_values)
{
    static const char *const tasks[] = {"\"reach\"", "[\"a\",\"b\",3,null]", "\"push\"",
                                        "[1,2,3,4]"};
    const tdict_place *roomy = TDICT_OPTS(tdict_place, TDICT_SHM, .non_tensor_bytes = 16);
    AUTO_BOARD tdict_board *board = NULL;
    tdict *sources[COUNT(tasks)], *views[COUNT(tasks)];
    for (int i = 0; i < COUNT(tasks); i++) {
        sources[i] = new_sample(i);
        OK((i % 2 ? tdict_set_json_per_element : tdict_set_json)(sources[i], TASK, tasks[i]));
        OK(i ? tdict_board_publish(board, sources[i]) : tdict_board_new(sources[i], roomy, &board));
        views[i] = latest(board);
    }
    for (int i = 0; i < COUNT(tasks); i++) {
        ck_assert_msg(dicts_equal(views[i], sources[i]), "version %d differs", i + 1);
        tdict_release(views[i]);
        tdict_release(sources[i]);
    }
}
END_TEST

START_TEST(bad_arguments_are_refused)
{
    AUTO tdict *td = new_sample(1), *view = NULL;
    AUTO_BOARD tdict_board *board = new_board(NULL), *none = NULL;
    FAILS(tdict_board_new(NULL, NULL, &none), TDICT_E_ARG, "first");
    FAILS(tdict_board_new(td, NULL, NULL), TDICT_E_ARG, "out");
    FAILS(tdict_board_new(td, TDICT_IN_FILE(scratch_path("f")), &none), TDICT_E_ARG, "TDICT_SHM");
    FAILS(tdict_board_attach(NULL, TDICT_READ_ONLY, &none), TDICT_E_ARG, "name");
    FAILS(tdict_board_attach(board_name, TDICT_COPY_ON_WRITE, &none), TDICT_E_ARG,
          "TDICT_READ_ONLY");
    FAILS(tdict_board_attach_fd(tdict_board_fd(board), TDICT_COPY_ON_WRITE, &none), TDICT_E_ARG,
          "TDICT_READ_ONLY");
    FAILS(tdict_board_publish(NULL, td), TDICT_E_ARG, "board");
    FAILS(tdict_board_publish(board, NULL), TDICT_E_ARG, "td");
    FAILS(tdict_board_latest(NULL, &view, NULL), TDICT_E_ARG, "board");
    FAILS(tdict_board_latest(board, NULL, NULL), TDICT_E_ARG, "out");
    FAILS(tdict_board_wait(NULL, 1, 0), TDICT_E_ARG, "board");
    ck_assert_uint_eq(tdict_board_version(NULL), 0);
    ck_assert_int_eq(tdict_board_fd(NULL), -1);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("board");
    TCase *tests = add_board_case(suite);
    tcase_add_test(tests, versions_are_copies_and_count_from_1);
    tcase_add_test(tests, a_view_is_shared_read_only_and_no_copy);
    tcase_add_loop_test(tests, a_version_stays_until_all_that_came_from_it_is_released, 0,
                        WAYS_TO_HOLD);
    tcase_add_loop_test(tests, views_outlive_the_board, 0, 2);
    tcase_add_test(tests, a_board_takes_two_copies_and_one_for_each_older_version_held);
    tcase_add_loop_test(tests, a_dict_that_does_not_fit_is_refused_and_changes_nothing, 0, MISFITS);
    tcase_add_test(tests, a_version_is_converted_to_the_boards_dtypes);
    tcase_add_test(tests, stacks_and_the_boards_own_views_can_be_published);
    tcase_add_test(tests, every_kind_of_entry_reaches_every_copy);
    tcase_add_test(tests, each_version_has_its_own_non_tensor_values);
    tcase_add_test(tests, bad_arguments_are_refused);
    return suite;
}
