/* How a binding keeps up with changes of structure, of values and of place. */
#include "support/gpu.h"
#include "support/kinds.h"

typedef struct array {
    bool is_dropped, has_ended, has_moved;
} array;

static bool is_alive(void *watched)
{
    return !((array *)watched)->is_dropped;
}

static void end(void *watched, bool moved)
{
    ck_assert(!((array *)watched)->has_ended);
    *(array *)watched = (array){.has_ended = true, .has_moved = moved};
}

static const tdict_watcher watcher = {is_alive, end};

START_TEST(a_poll_tells_of_the_living_arrays_that_a_move_left_behind)
{
    static array kept, dropped, elsewhere;
    tdict *td = dense_sample();
    OK(tdict_watch_array(&watcher, &kept, TENSOR(tdict_get, td, A), true));
    OK(tdict_watch_array(&watcher, &dropped, TENSOR(tdict_get, td, A), false));
    OK(tdict_watch_array(&watcher, &elsewhere, TENSOR(tdict_get, dense_sample(), A), true));
    dropped.is_dropped = true;
    OK(tdict_share_memory_(td, NULL));
    ck_assert(!kept.has_ended);
    tdict_poll_watched_arrays();
    ck_assert(kept.has_moved && dropped.has_ended && !dropped.has_moved && !elsewhere.has_ended);
    FAILS(tdict_watch_array(&(tdict_watcher){is_alive, end}, &kept, TENSOR(tdict_get, td, A), true),
          TDICT_E_STATE, "another watcher");
}
END_TEST

START_TEST(a_watch_ends_with_its_memory)
{
    array one = {0};
    tdict_tensor *tensor;
    OK(tdict_tensor_new(TDICT_INT8, TDICT_SHAPE(4), NULL, &tensor));
    OK(tdict_watch_array(&watcher, &one, tensor, false));
    tdict_tensor_release(tensor);
    tdict_poll_watched_arrays();
    ck_assert(one.has_ended && !one.has_moved);
}
END_TEST

START_TEST(storage_says_where_it_is_and_whose)
{
    float own[2] = {0};
    tdict *shared = MADE(tdict_clone, dense_sample(), TDICT_IN_SHM(NULL));
    tdict_storage_info in_shm = tdict_tensor_storage(TENSOR(tdict_get, shared, A));
    tdict_storage_info wrapped = tdict_tensor_storage(
        TENSOR(tdict_tensor_wrap, TDICT_ARRAY(own, TDICT_FLOAT32, TDICT_SHAPE(2)), NULL, NULL));
    ck_assert(in_shm.backing == TDICT_SHM && in_shm.shared && !in_shm.can_move && !in_shm.borrowed);
    ck_assert_ptr_eq(in_shm.id, tdict_tensor_storage(TENSOR(tdict_get, shared, N_B)).id);
    ck_assert(wrapped.borrowed && wrapped.can_move && !wrapped.shared && wrapped.data == own);
}
END_TEST

START_TEST(a_copy_moves_alone_and_then_the_dict_takes_its_leaves)
{
    tdict *td = dense_sample(), *row = MADE(tdict_index, td, TDICT_AT(0));
    tdict *copy = MADE(tdict_shallow_copy, td);
    OK(tdict_lock(td));
    OK(tdict_move_alone_(copy, TDICT_IN_SHM(NULL)));
    ck_assert(!tdict_is_shared(row));
    OK(tdict_take_leaves_(td, copy, _i));
    ck_assert(tdict_is_shared(td) && tdict_is_locked(td));
    OK(tdict_fill_(row, A, tdict_int(9)));
    ck_assert_str_eq(leaf_text(td, A), _i ? "0 1 2 3 4 5" : "9 9 2 3 4 5");
}
END_TEST

START_TEST(a_dict_that_is_pinned_alone_parts_from_its_views)
{
    use_no_gpu();
    tdict *td = dense_sample(), *row = MADE(tdict_index, td, TDICT_AT(0));
    OK(tdict_pin_alone_(td));
    ck_assert_int_eq(tdict_backing_of(td), TDICT_PINNED);
    OK(tdict_zero_(row));
    ASSERT_IS_SAMPLE(td);
}
END_TEST

START_TEST(the_structure_version_ignores_values)
{
    tdict *td = dense_sample();
    uint64_t before = tdict_structure_version(td);
    OK(tdict_zero_(td));
    ck_assert_uint_eq(tdict_structure_version(td), before);
    OK(tdict_delete(MADE(tdict_get_dict, td, N), TDICT_KEY("b")));
    ck_assert_uint_gt(tdict_structure_version(td), before);
    before = tdict_structure_version(td);
    OK(tdict_set_class_name(td, "Step"));
    ck_assert_uint_gt(tdict_structure_version(td), before);
}
END_TEST

static bool has_json_version(const tdict *td, const tdict_json_version *earlier)
{
    tdict_json_version now;
    ck_assert(tdict_json_version_of(td, A, &now));
    return memcmp(&now, earlier, sizeof now) == 0;
}

START_TEST(a_json_version_changes_with_a_write_or_a_view)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(2));
    tdict_json_version first;
    OK(tdict_set_json_per_element(td, A, "[1,2]"));
    ck_assert(tdict_json_version_of(td, A, &first));
    ck_assert(has_json_version(td, &first));
    ck_assert(!has_json_version(MADE(tdict_index, td, TDICT_RANGE(0, 1)), &first));
    OK(tdict_set_json_(MADE(tdict_index, td, TDICT_AT(1)), A, "3"));
    ck_assert(!has_json_version(td, &first));
    ck_assert(!tdict_json_version_of(MADE(tdict_clone, td, TDICT_IN_SHM(NULL)), A, &first));
}
END_TEST

static void count_payload(const tdict_tensor *payload, void *count)
{
    ck_assert_ptr_nonnull(payload);
    ++*(int *)count;
}

START_TEST(a_ledger_lists_the_payloads_that_would_move)
{
    use_no_gpu();
    tdict_ledger *ledger;
    tdict_stateful *tensors[3];
    tdict *td = dense_sample();
    int tied = 0, all = 0, incoming = 0;
    OK(tdict_ledger_new(TDICT_RAM_DEVICE, NULL, &ledger));
    for (int i = 0; i < 3; i++)
        OK(tdict_stateful_new(ledger, TENSOR(tdict_get, td, i < 2 ? A : N_B), &tensors[i]));
    OK(tdict_stateful_set_state(tensors[2], TDICT_STATE_COMPUTE));
    tdict_stateful_visit_tied(tensors[1], count_payload, &tied);
    tdict_ledger_visit(ledger, false, count_payload, &all);
    tdict_ledger_visit(ledger, true, count_payload, &incoming);
    ck_assert(tied == 2 && all == 3 && incoming == 1);
    for (int i = 0; i < 3; i++)
        tdict_stateful_release(tensors[i]);
    tdict_ledger_release(ledger);
}
END_TEST

START_TEST(a_cache_writes_back_to_the_table_that_it_was_last_given)
{
    tdict *first = ramp_dict(TDICT_SHAPE(3), TDICT_KEY("weight"), TDICT_SHAPE(1), 0);
    tdict *second = MADE(tdict_clone, first, NULL);
    tdict_cache *cache;
    tdict_bag *bag;
    OK(tdict_cache_new(first, NULL, &cache));
    OK(tdict_bag_new_cached(cache, NULL, &bag));
    FAILS(tdict_bag_set_table(bag, second), TDICT_E_STATE, "has a cache");
    OK(tdict_cache_set_table(cache, second));
    OK(tdict_cache_admit(cache, 1, 0, &(int64_t){0}));
    OK(tdict_fill_(tdict_cache_slots(cache), TDICT_ROOT, tdict_int(7)));
    OK(tdict_cache_close(cache));
    ASSERT_CONTENTS(first, "weight: 0 1 2");
    ASSERT_CONTENTS(second, "weight: 0 7 2");
    FAILS(tdict_zero_(tdict_cache_slots(cache)), TDICT_E_READ_ONLY, "read-only");
    tdict_bag_release(bag);
    tdict_cache_release(cache);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("tracking");
    TCase *tests = add_kinds_case(suite, "tracking");
    tcase_add_test(tests, a_poll_tells_of_the_living_arrays_that_a_move_left_behind);
    tcase_add_test(tests, a_watch_ends_with_its_memory);
    tcase_add_test(tests, storage_says_where_it_is_and_whose);
    tcase_add_loop_test(tests, a_copy_moves_alone_and_then_the_dict_takes_its_leaves, 0, 2);
    tcase_add_test(tests, a_dict_that_is_pinned_alone_parts_from_its_views);
    tcase_add_test(tests, the_structure_version_ignores_values);
    tcase_add_test(tests, a_json_version_changes_with_a_write_or_a_view);
    tcase_add_test(tests, a_ledger_lists_the_payloads_that_would_move);
    tcase_add_test(tests, a_cache_writes_back_to_the_table_that_it_was_last_given);
    return suite;
}
