/* A queue within one process: order, limits, holding items in place, closing, and bad input. */
#include "base/random.h"
#include "ipc/queue/queue.h"
#include "support/queue.h"

#define NOTE TDICT_KEY("info", "note")

static const int64_t capacities[] = {1, 2, 15, 16, 17, 100};

START_TEST(items_come_in_order_over_many_laps)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(capacities[_i], NULL);
    uint64_t random = 1;
    int64_t put = 0, got = 0;
    for (int step = 0; step < 3000; step++) {
        bool puts = tdi_random_below(&random, 4) < (step / 300 % 2 ? 1 : 3);
        if (puts && put - got < capacities[_i])
            MUST(try_put(queue, put++));
        else if (!puts && got < put)
            assert_next(queue, got++, false);
        else
            REQUIRE((puts ? try_put(queue, 0) : try_get(queue)) == TDICT_E_TIMEOUT, "no timeout");
        tdict_queue_info info = info_of(queue);
        REQUIRE(info.put == put && info.got == got && info.ready == put - got, "wrong counts");
    }
}
END_TEST

/* As if that many items had passed through, where a tag runs out of bits for the position. */
START_TEST(positions_wrap_in_tags)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(4, NULL);
    const tdi_fifo *ready = &queue->fifos[TDICT_QUEUE_ITEM];
    ready->control->head = ready->control->tail = TDI_TAG_POSITIONS - 2;
    tdict_queue_item items[4];
    for (int i = 0; i < 4; i++) {
        OK(try_put(queue, i));
        OK(tdict_queue_acquire(queue, 0, &items[i]));
    }
    for (int i = 4; i--;)
        OK(tdict_queue_requeue(queue, &items[i]));
    for (int i = 0; i < 4; i++)
        assert_next(queue, i, true);
    assert_idle(queue);
}
END_TEST

/* As after a process that was stopped for long has stored them. */
START_TEST(stale_heads_and_tails_do_no_harm)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(capacities[_i], NULL);
    for (int64_t tag = 0, got = 0; tag < 500; tag++) {
        for (const tdi_fifo *fifo = queue->fifos; fifo < queue->fifos + 2; fifo++)
            fifo->control->head = fifo->control->tail = fifo->size;
        if (tag - got == capacities[_i])
            assert_next(queue, got++, false);
        MUST(try_put(queue, tag));
    }
    ck_assert_int_eq(info_of(queue).ready, capacities[_i]);
}
END_TEST

START_TEST(a_reserved_slot_is_the_memory_that_is_acquired)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(2, NULL);
    tdict_queue_item item;
    tdict_array written, read;
    OK(tdict_queue_reserve(queue, 0, &item));
    write_proof(item.td, 7);
    OK(tdict_peek(item.td, PROOF_BODY, &written));
    ck_assert_int_eq(info_of(queue).reserved, 1);
    FAILS(try_get(queue), TDICT_E_TIMEOUT, "an item");
    OK(tdict_queue_commit(queue, &item));
    ck_assert_ptr_null(item.td);

    OK(tdict_queue_acquire(queue, 0, &item));
    OK(tdict_peek(item.td, PROOF_BODY, &read));
    ck_assert_ptr_eq(read.data, written.data);
    ck_assert_int_eq(proven_tag(item.td, 0), 7);
    ck_assert(!item.redelivered);
    FAILS(tdict_zero_(item.td), TDICT_E_READ_ONLY, "read-only");
    tdict_queue_info info = info_of(queue);
    ck_assert(info.acquired == 1 && !info.reserved && !info.ready && info.got == 1);
    OK(tdict_queue_release_item(queue, &item));
    assert_idle(queue);
}
END_TEST

START_TEST(held_slots_hold_up_nothing_and_order_is_that_of_commits)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(3, NULL);
    tdict_queue_item reserved, acquired;
    OK(tdict_queue_reserve(queue, 0, &reserved));
    write_proof(reserved.td, 1000);
    OK(try_put(queue, 2000));
    OK(tdict_queue_acquire(queue, 0, &acquired));
    for (int64_t tag = 0; tag < 100; tag++) {
        MUST(try_put(queue, tag));
        assert_next(queue, tag, false);
    }
    OK(try_put(queue, 100));
    FAILS(try_put(queue, 101), TDICT_E_TIMEOUT, "room");
    OK(tdict_queue_commit(queue, &reserved));
    assert_next(queue, 100, false);
    assert_next(queue, 1000, false);
    ck_assert_int_eq(proven_tag(acquired.td, 0), 2000);
    OK(tdict_queue_release_item(queue, &acquired));
    assert_idle(queue);
}
END_TEST

START_TEST(an_aborted_item_is_never_seen_and_a_requeued_one_goes_first)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(3, NULL);
    tdict_queue_item item;
    OK(tdict_queue_reserve(queue, 0, &item));
    OK(tdict_queue_abort(queue, &item));
    OK(try_put(queue, 1));
    OK(try_put(queue, 2));
    OK(tdict_queue_acquire(queue, 0, &item));
    OK(tdict_queue_requeue(queue, &item));
    ck_assert_int_eq(info_of(queue).ready, 2);
    assert_next(queue, 1, true);
    assert_next(queue, 2, false);
    tdict_queue_info info = info_of(queue);
    ck_assert(info.put == 2 && info.got == 2 && info.redelivered == 1);
    assert_idle(queue);
}
END_TEST

START_TEST(a_hold_ends_once_and_only_in_its_own_way)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(2, NULL);
    AUTO_QUEUE tdict_queue *other = attach_again(queue);
    tdict_queue_item item, copy;
    OK(tdict_queue_reserve(queue, 0, &item));
    copy = item;
    FAILS(tdict_queue_release_item(queue, &item), TDICT_E_STATE, "commit or abort");
    FAILS(tdict_queue_requeue(queue, &item), TDICT_E_STATE, "commit or abort");
    FAILS(tdict_queue_commit(other, &item), TDICT_E_STATE, "another process or handle");
    OK(tdict_queue_commit(queue, &item));
    FAILS(tdict_queue_commit(queue, &item), TDICT_E_STATE, "no longer held");
    FAILS(tdict_queue_abort(queue, &copy), TDICT_E_STATE, "no longer held");
    OK(tdict_queue_acquire(queue, 0, &item));
    FAILS(tdict_queue_commit(queue, &item), TDICT_E_STATE, "release or requeue");
    FAILS(tdict_queue_abort(queue, &item), TDICT_E_STATE, "release or requeue");
    OK(tdict_queue_release_item(queue, &item));
    FAILS(tdict_queue_release_item(queue, &item), TDICT_E_STATE, "no longer held");
    assert_idle(queue);
}
END_TEST

START_TEST(a_closed_queue_drains_and_takes_nothing_more)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(capacities[_i] + 1, NULL);
    tdict_queue_item reserved, item;
    OK(tdict_queue_reserve(queue, 0, &reserved));
    for (int64_t tag = 0; tag < capacities[_i]; tag++)
        OK(try_put(queue, tag));
    ck_assert(!info_of(queue).closed);
    OK(tdict_queue_close(queue));
    OK(tdict_queue_close(queue));
    FAILS(try_put(queue, 0), TDICT_E_CLOSED, "closed");
    FAILS(tdict_queue_reserve(queue, PATIENCE, &item), TDICT_E_CLOSED, "closed");
    FAILS(tdict_queue_commit(queue, &reserved), TDICT_E_CLOSED, "closed");
    ck_assert(info_of(queue).closed && !info_of(queue).reserved && !reserved.td);
    OK(tdict_queue_acquire(queue, 0, &item));
    for (int64_t tag = 1; tag < capacities[_i]; tag++)
        assert_next(queue, tag, false);
    FAILS(tdict_queue_acquire(queue, PATIENCE, &reserved), TDICT_E_CLOSED, "closed");
    OK(tdict_queue_requeue(queue, &item));
    assert_next(queue, 0, true);
    FAILS(try_get(queue), TDICT_E_CLOSED, "closed");
}
END_TEST

static tdict *new_note(tdict_dtype dtype, double number, const char *note)
{
    tdict *td;
    OK(tdict_new(TDICT_NO_DIMS, &td));
    add_ramp(td, TDICT_KEY("x"), dtype, TDICT_SHAPE(2), number);
    OK(tdict_set_string(td, NOTE, note));
    return td;
}

static void assert_note(const tdict *td, const char *expected)
{
    char *json;
    OK(tdict_get_json(td, NOTE, &json));
    ck_assert_str_eq(json, expected);
    tdict_string_free(json);
}

START_TEST(an_item_that_does_not_fit_is_refused_with_or_without_room)
{
    char long_note[100] = "";
    memset(long_note, 'n', sizeof long_note - 1);
    AUTO tdict *good = new_note(TDICT_INT8, 1, "a"), *huge = new_note(TDICT_INT64, 300, "a");
    AUTO tdict *wordy = new_note(TDICT_INT8, 1, long_note), *extra = new_note(TDICT_INT8, 1, "a");
    AUTO tdict *wide = new_note(TDICT_INT8, 1, "a"), *lacking = NULL, *batch = NULL;
    put_zeros(extra, TDICT_KEY("y"), TDICT_INT8, TDICT_NO_DIMS);
    put_zeros(wide, TDICT_KEY("x"), TDICT_INT8, TDICT_SHAPE(1));
    OK(tdict_exclude(good, (tdict_key[]){TDICT_KEY("x")}, 1, &lacking));
    OK(tdict_unsqueeze(good, 0, &batch));
    AUTO_QUEUE tdict_queue *queue = NULL;
    OK(tdict_queue_new(good, 1, NULL, &queue));
    for (int full = 0; full < 2; full++) {
        FAILS(tdict_queue_put(queue, huge, 0), TDICT_E_DTYPE, "300");
        FAILS(tdict_queue_put(queue, wordy, 0), TDICT_E_NO_SPACE, "non_tensor_bytes");
        FAILS(tdict_queue_put(queue, extra, 0), TDICT_E_KEY, "y");
        FAILS(tdict_queue_put(queue, lacking, 0), TDICT_E_KEY, "x");
        FAILS(tdict_queue_put(queue, wide, 0), TDICT_E_SHAPE, "[1]");
        FAILS(tdict_queue_put(queue, batch, 0), TDICT_E_SHAPE, "batch size [1]");
        ck_assert_int_eq(tdict_queue_put(queue, good, 0), full ? TDICT_E_TIMEOUT : TDICT_OK);
    }
    ck_assert_int_eq(info_of(queue).put, 1);
}
END_TEST

START_TEST(a_destination_that_does_not_fit_leaves_the_item_as_it_was)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(2, NULL);
    AUTO tdict *narrow = new_proof(TDICT_SHAPE(1), ITEM_WIDTH - 1, 0);
    OK(try_put(queue, 1));
    OK(try_put(queue, 2));
    tdict_queue_item item;
    if (_i) {
        OK(tdict_queue_acquire(queue, 0, &item));
        OK(tdict_queue_requeue(queue, &item));
    }
    FAILS(tdict_queue_get(queue, narrow, 0, NULL), TDICT_E_SHAPE, "shape");
    assert_next(queue, 1, _i);
    assert_next(queue, 2, false);
    ck_assert_int_eq(info_of(queue).redelivered, _i);
}
END_TEST

START_TEST(strings_travel_and_other_dtypes_are_converted)
{
    AUTO tdict *model = new_note(TDICT_INT8, 0, ""), *sent = new_note(TDICT_INT64, 5, "hello");
    AUTO tdict *out = NULL;
    AUTO_QUEUE tdict_queue *queue = NULL;
    OK(tdict_queue_new(model, 1, NULL, &queue));
    OK(tdict_empty_like(tdict_queue_model(queue), TDICT_NO_DIMS, NULL, &out));
    OK(tdict_queue_put(queue, sent, 0));
    OK(tdict_queue_get(queue, out, 0, NULL));
    ASSERT_VALUES(out, TDICT_KEY("x"), 5, 6);
    assert_note(out, "\"hello\"");

    tdict_queue_item item;
    OK(tdict_queue_reserve(queue, 0, &item));
    assert_note(item.td, "null");
    OK(tdict_set_string_(item.td, NOTE, "in place"));
    OK(tdict_queue_commit(queue, &item));
    OK(tdict_queue_acquire(queue, 0, &item));
    assert_note(item.td, "\"in place\"");
    FAILS(tdict_set_string_(item.td, NOTE, "no"), TDICT_E_READ_ONLY, "read-only");
    OK(tdict_queue_release_item(queue, &item));
}
END_TEST

START_TEST(bad_arguments_are_refused)
{
    AUTO tdict *model = new_item(0);
    AUTO_QUEUE tdict_queue *queue = new_queue(1, NULL);
    tdict_queue *none;
    int fd;
    FAILS(tdict_queue_new(NULL, 1, NULL, &none), TDICT_E_ARG, "model");
    FAILS(tdict_queue_new(model, 0, NULL, &none), TDICT_E_ARG, "capacity of 0");
    FAILS(tdict_queue_new(model, (1 << 24) + 1, NULL, &none), TDICT_E_ARG, "capacity");
    FAILS(tdict_queue_new(model, 1, TDICT_IN_HEAP, &none), TDICT_E_ARG, "TDICT_SHM");
    FAILS(tdict_queue_attach_fd(tdict_queue_fd(queue), TDICT_COPY_ON_WRITE, &none), TDICT_E_ARG,
          "TDICT_READ_ONLY or");
    FAILS(tdict_queue_put(queue, NULL, 0), TDICT_E_ARG, "td");
    FAILS(tdict_queue_get(NULL, model, 0, NULL), TDICT_E_ARG, "queue");
    FAILS(tdict_queue_reserve(queue, 0, NULL), TDICT_E_ARG, "out");
    FAILS(tdict_queue_commit(queue, NULL), TDICT_E_ARG, "item");
    FAILS(tdict_queue_describe(queue, &(tdict_queue_info){0}), TDICT_E_ARG, "struct_size");
    FAILS(tdict_queue_poll_fd(queue, 2, &fd), TDICT_E_ARG, "not 2");
    ck_assert(!none && fd == -1 && tdict_queue_fd(NULL) == -1 && !tdict_queue_model(NULL));
    queue->control->capacity++;
    FAILS(tdict_queue_attach_fd(tdict_queue_fd(queue), TDICT_READ_ONLY, &none), TDICT_E_FORMAT,
          "capacity");
    queue->control->version++;
    FAILS(tdict_queue_attach_fd(tdict_queue_fd(queue), TDICT_READ_ONLY, &none), TDICT_E_FORMAT,
          "later release");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("queue");
    TCase *tests = add_case(suite, "queue");
    tcase_add_loop_test(tests, items_come_in_order_over_many_laps, 0, COUNT(capacities));
    tcase_add_test(tests, positions_wrap_in_tags);
    tcase_add_loop_test(tests, stale_heads_and_tails_do_no_harm, 0, COUNT(capacities));
    tcase_add_test(tests, a_reserved_slot_is_the_memory_that_is_acquired);
    tcase_add_test(tests, held_slots_hold_up_nothing_and_order_is_that_of_commits);
    tcase_add_test(tests, an_aborted_item_is_never_seen_and_a_requeued_one_goes_first);
    tcase_add_test(tests, a_hold_ends_once_and_only_in_its_own_way);
    tcase_add_loop_test(tests, a_closed_queue_drains_and_takes_nothing_more, 0, COUNT(capacities));
    tcase_add_test(tests, an_item_that_does_not_fit_is_refused_with_or_without_room);
    tcase_add_loop_test(tests, a_destination_that_does_not_fit_leaves_the_item_as_it_was, 0, 2);
    tcase_add_test(tests, strings_travel_and_other_dtypes_are_converted);
    tcase_add_test(tests, bad_arguments_are_refused);
    return suite;
}
