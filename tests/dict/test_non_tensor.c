/* Entries that hold JSON: one value for the batch, or one per element. */
#include "io/codec/json.h"
#include "support/kinds.h"

#define S TDICT_KEY("s")
#define ASSERT_JSON(td, json) ck_assert_str_eq(TEXT(tdict_get_json, td, S), json)

static tdict *labelled(tdict_shape batch, const char *json)
{
    tdict *td = ramp_dict(batch, A, TDICT_NO_DIMS, 0);
    OK(tdict_set_json(td, S, json));
    return td;
}

static tdict *numbered(int variant)
{
    tdict *content = dense_sample();
    OK(tdict_set_json_per_element(content, S, "[[0, 1], [2, 3], [4, 5]]"));
    return as_variant(content, variant, NULL);
}

static bool is_per_element(const tdict *td)
{
    tdict_entry_info info;
    OK(tdict_describe(td, S, &info));
    ck_assert_int_eq(info.kind, TDICT_NON_TENSOR);
    return info.per_element;
}

START_TEST(json_comes_back_compact)
{
    static const char *const cases[][2] = {
        {" { \"k\" : [1, 2.5, null, true] } ", "{\"k\":[1,2.5,null,true]}"},
        {"null", "null"},
        {"\"\"", "\"\""},
        {"[NaN, Infinity, -Infinity]", "[NaN,Infinity,-Infinity]"},
        {"\"a\\u0000b\"", "\"a\\u0000b\""},
        {"\"h\xC3\xA9\"", "\"h\xC3\xA9\""},
        {"[-0.5e-3, 1E+2, 0, -7, false]", "[-0.5e-3,1E+2,0,-7,false]"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        ASSERT_JSON(labelled(TDICT_SHAPE(2), cases[i][0]), cases[i][1]);

    const char *largest = "18446744073709551615";
    if (tdi_json_largest_integer() == UINT64_MAX)
        ASSERT_JSON(labelled(TDICT_SHAPE(2), largest), largest);
    else
        FAILS(tdict_set_json(labelled(TDICT_SHAPE(2), "7"), S, largest), TDICT_E_FORMAT, "0.14");
}
END_TEST

START_TEST(bad_values_are_refused)
{
    tdict *td = labelled(TDICT_SHAPE(2), "7");
    static const char *const malformed[] = {
        "",      "{",     "[1,]", "1 2",       "'x'",   "nothing", "{\"a\":1, }", "[] []",
        "[]]",   "TRUE",  "nan",  "-infinity", "01",    "1e",      "[1e+]",       "1-2",
        "[1-2]", "1.2.3", "-",    "truefalse", "[1 2]", "[/**/]",  "1 // one"};
    for (size_t i = 0; i < COUNT(malformed); i++)
        FAILS(tdict_set_json(td, S, malformed[i]), TDICT_E_FORMAT, "bad JSON");
    FAILS(tdict_set_string(td, S, "\xff"), TDICT_E_ARG, "UTF-8");
    FAILS(tdict_set_json_per_element(td, S, "[1, 2, 3]"), TDICT_E_SHAPE, "[2]");
    FAILS(tdict_set_json_per_element(td, S, "1"), TDICT_E_SHAPE, "[2]");
    REFUSED(TDICT_E_DTYPE, "tdict_get_json()", tdict_get_string, td, S);
    ASSERT_JSON(td, "7");
}
END_TEST

START_TEST(strings_need_no_escaping)
{
    static const char *const strings[] = {"", "say \"hi\"\\\n\t/", "\xc3\xa9\xf0\x9f\x98\x80",
                                          "null"};
    tdict *td = MADE(tdict_new, TDICT_NO_DIMS);
    for (size_t i = 0; i < COUNT(strings); i++) {
        OK(tdict_set_string(td, S, strings[i]));
        ck_assert_str_eq(TEXT(tdict_get_string, td, S), strings[i]);
    }
}
END_TEST

START_TEST(leaves_and_non_tensor_entries_are_not_confused)
{
    tdict *td = as_variant(labelled(TDICT_SHAPE(2), "7"), _i, NULL);
    REFUSED(TDICT_E_KEY, "non-tensor", tdict_get_copy, td, S);
    REFUSED(TDICT_E_KEY, "a leaf", tdict_get_json, td, A);
    FAILS(tdict_set_json_(td, A, "1"), TDICT_E_KEY, "a leaf");
    FAILS(tdict_set_json_(td, N, "1"), TDICT_E_KEY, "no such key");
    FAILS(tdict_set_(td, S, FLOATS(TDICT_SHAPE(2), 1, 2)), TDICT_E_KEY, "non-tensor");
    FAILS(tdict_fill_(td, S, tdict_int(0)), TDICT_E_KEY, "non-tensor");
    OK(tdict_fill_(td, TDICT_ROOT, tdict_int(1)));
    OK(tdict_zero_(td));
    ASSERT_JSON(MADE(tdict_index, td, TDICT_AT(1)), "7");
}
END_TEST

START_TEST(one_value_for_the_batch_survives_every_view)
{
    tdict *td = as_variant(labelled(TDICT_SHAPE(3, 2), "\"x\""), _i, NULL);
    ASSERT_JSON(MADE(tdict_index, td, TDICT_AT(1)), "\"x\"");
    const tdict *results[] = {td, MADE(tdict_index_copy, td, TDICT_INDEX(LIST(2, 2)), NULL),
                              MADE(tdict_view, td, TDICT_SHAPE(6)),
                              MADE(tdict_expand, td, TDICT_SHAPE(2, 3, 2)),
                              MADE(tdict_empty_like, td, TDICT_SHAPE(9), NULL)};
    bool is_stack = kind_of_variant(_i) == TDICT_LAZY_STACK;
    for (size_t i = 0; i < COUNT(results); i++) {
        ck_assert_int_eq(is_per_element(results[i]), is_stack);
        if (!is_stack)
            ASSERT_JSON(results[i], "\"x\"");
    }
}
END_TEST

START_TEST(values_per_element_move_with_the_leaves)
{
    tdict *td = numbered(_i);
    ck_assert(is_per_element(td));
    ASSERT_JSON(td, "[[0,1],[2,3],[4,5]]");
    ASSERT_JSON(MADE(tdict_index, td, TDICT_INDEX(tdict_term_int(1), tdict_term_int(1))), "3");
    ASSERT_JSON(MADE(tdict_index_copy, td, TDICT_INDEX(LIST(2, 0)), NULL), "[[4,5],[0,1]]");
    ASSERT_JSON(MADE(tdict_transpose, td, 0, 1), "[[0,2,4],[1,3,5]]");
    ASSERT_JSON(MADE(tdict_view, td, TDICT_SHAPE(2, 3)), "[[0,1,2],[3,4,5]]");
    ASSERT_JSON(MADE(tdict_gather, td, 1, INTS(TDICT_SHAPE(3, 1), 1, 0, 1), NULL), "[[1],[2],[5]]");
    ASSERT_JSON(MADE(tdict_empty_like, td, TDICT_SHAPE(2), NULL), "[null,null]");
    ASSERT_JSON(MADE(tdict_index, td, TDICT_RANGE(0, 0)), "[]");
}
END_TEST

START_TEST(every_in_place_call_writes_them)
{
    tdict *td = numbered(_i);
    OK(tdict_set_string_(MADE(tdict_sub, td, TDICT_INDEX(LIST(2), LIST(0))), S, "x"));
    OK(tdict_update_at_(td, labelled(TDICT_SHAPE(2), "true"), TDICT_AT(0), 0));
    ASSERT_JSON(td, "[[true,true],[2,3],[\"x\",5]]");
    OK(tdict_update_at_(td, MADE(tdict_index, td, TDICT_RANGE(0, 2)), TDICT_RANGE(1, 3), 0));
    ASSERT_JSON(td, "[[true,true],[true,true],[2,3]]");
    OK(tdict_plan_run(PLAN(tdict_plan_new, td, numbered(_i), 0), NULL, TDICT_LIST_(int64_t, 2), 1));
    ASSERT_JSON(td, "[[4,5],[true,true],[2,3]]");
    OK(tdict_copy_(td, numbered(_i)));
    ASSERT_JSON(td, "[[0,1],[2,3],[4,5]]");
}
END_TEST

START_TEST(a_write_to_the_whole_batch_keeps_one_value)
{
    tdict *owner;
    as_variant(labelled(TDICT_SHAPE(2), "1"), _i, &owner);
    bool is_stack = kind_of_variant(_i) == TDICT_LAZY_STACK;
    OK(tdict_set_json_(owner, S, "2"));
    ASSERT_JSON(owner, is_stack ? "[2,2]" : "2");
    OK(tdict_copy_(owner, labelled(tdict_batch_size(owner), "3")));
    ASSERT_JSON(owner, is_stack ? "[3,3]" : "3");
}
END_TEST

START_TEST(any_write_to_part_of_the_batch_makes_them_per_element)
{
    tdict *td = labelled(TDICT_SHAPE(3), "1"), *row = MADE(tdict_index, td, TDICT_AT(1));
    OK(tdict_set_json_(row, S, "1"));
    ASSERT_JSON(td, "[1,1,1]");
    OK(tdict_set_json_(row, S, "[2]"));
    ASSERT_JSON(td, "[1,[2],1]");
    ASSERT_JSON(row, "[2]");
    tdict *whole = labelled(TDICT_SHAPE(3), "1");
    OK(tdict_set_json_(td, S, "1"));
    OK(tdict_copy_(whole, td));
    ASSERT_JSON(whole, "[1,1,1]");
}
END_TEST

START_TEST(joining_makes_them_per_element)
{
    tdict *ones = labelled(TDICT_SHAPE(2), "1"), *twos = labelled(TDICT_SHAPE(2), "2");
    ASSERT_JSON(MADE(tdict_lazy_stack, DICTS(ones, twos), 1), "[[1,2],[1,2]]");
    ASSERT_JSON(MADE(tdict_stack, DICTS(ones, twos), 0, TDICT_IN_SHM(NULL)), "[[1,1],[2,2]]");
    ASSERT_JSON(MADE(tdict_cat, DICTS(ones, twos), 0, NULL), "[1,1,2,2]");
    ASSERT_JSON(MADE(tdict_where, ones, BOOLS(TDICT_SHAPE(2), 0, 1), twos, NULL, NULL), "[2,1]");
    ASSERT_JSON(MADE(tdict_stack, DICTS(ones, ones), 0, NULL), "[[1,1],[1,1]]");
    ASSERT_JSON(MADE(tdict_lazy_stack, DICTS(ones, ones), 0), "[[1,1],[1,1]]");
    ASSERT_JSON(MADE(tdict_stack, DICTS(ones), 0, NULL), "[[1,1]]");
    ASSERT_JSON(MADE(tdict_cat, DICTS(ones), 0, NULL), "[1,1]");
    ASSERT_JSON(MADE(tdict_where, ones, BOOLS(TDICT_SHAPE(2), 1, 1), ones, NULL, NULL), "[1,1]");
}
END_TEST

START_TEST(they_can_be_added_to_any_kind_of_dict)
{
    tdict *td = sample(_i);
    OK(tdict_set_json_per_element(td, S, "[[0, 1], [2, 3], [4, 5]]"));
    ck_assert(dicts_equal(td, numbered(_i)));
    OK(tdict_set_json_(MADE(tdict_index, td, TDICT_AT(2)), S, "4"));
    ck_assert(!dicts_equal(td, numbered(_i)));
}
END_TEST

START_TEST(only_the_heap_grows_for_a_longer_value)
{
    char longer[101] = {0};
    memset(longer, 'x', sizeof longer - 1);
    tdict *td = numbered(_i), *src = ramp_dict(TDICT_NO_DIMS, A, TDICT_NO_DIMS, 9);
    tdict_idx corner = TDICT_INDEX(tdict_term_int(0), tdict_term_int(0));
    OK(tdict_set_string(src, S, longer));
    if (backing_of_variant(_i) == TDICT_HEAP) {
        OK(tdict_update_at_(td, src, corner, 0));
        ck_assert_str_eq(TEXT(tdict_get_string, MADE(tdict_index, td, corner), S), longer);
        ASSERT_JSON(MADE(tdict_index, td, TDICT_AT(1)), "[2,3]");
        return;
    }
    FAILS(tdict_update_at_(td, src, corner, 0), TDICT_E_NO_SPACE, "non_tensor_bytes");
    ck_assert(dicts_equal(td, numbered(_i)));
    longer[63 - strlen("\"\"")] = '\0';
    OK(tdict_set_string_(td, S, longer));
}
END_TEST

START_TEST(shared_room_for_values_per_element_is_asked_for)
{
    tdict *content = labelled(TDICT_SHAPE(2), "1");
    tdict *tight = MADE(tdict_clone, content, TDICT_IN_SHM(NULL));
    FAILS(tdict_set_json_(MADE(tdict_index, tight, TDICT_AT(0)), S, "2"), TDICT_E_NO_SPACE,
          "non_tensor_bytes");
    OK(tdict_set_json_(MADE(tdict_index, tight, TDICT_AT(0)), S, "1"));
    ASSERT_JSON(tight, "1");
    tdict *roomy = MADE(tdict_clone, content,
                        TDICT_OPTS(tdict_place, .backing = TDICT_SHM, .non_tensor_bytes = 8));
    OK(tdict_set_json_(MADE(tdict_index, roomy, TDICT_AT(0)), S, "2"));
    ASSERT_JSON(roomy, "[2,1]");
}
END_TEST

START_TEST(one_value_fits_any_batch_size)
{
    tdict *td = labelled(TDICT_SHAPE(3, 2), "1");
    OK(tdict_set_batch_size(td, TDICT_NO_DIMS));
    ASSERT_ENTRY(td, S, "non-tensor []");
    OK(tdict_set_batch_size(td, TDICT_SHAPE(3)));
    OK(tdict_set_json_(MADE(tdict_index, td, TDICT_AT(2)), S, "2"));
    ASSERT_JSON(td, "[1,1,2]");
}
END_TEST

START_TEST(a_flattened_entry_still_writes_to_its_source)
{
    tdict *td = MADE(tdict_new, TDICT_SHAPE(2)), *child = labelled(TDICT_SHAPE(2, 1), "1");
    OK(tdict_set_dict(td, N, child));
    OK(tdict_set_json_(MADE(tdict_flatten_keys, td, NULL), TDICT_KEY("n.s"), "2"));
    ASSERT_JSON(child, "2");
}
END_TEST

START_TEST(a_new_entry_is_null_outside_the_part_that_was_written)
{
    tdict *td = sample(_i), *row = MADE(tdict_sub, td, TDICT_INDEX(LIST(1)));
    OK(tdict_set_string(row, S, "x"));
    ASSERT_JSON(td, "[[null,null],[\"x\",\"x\"],[null,null]]");
}
END_TEST

START_TEST(one_value_spreads_over_a_longer_batch_size)
{
    tdict *td = sample(_i), *settings = MADE(tdict_new, TDICT_NO_DIMS);
    OK(tdict_set_json(settings, S, "7"));
    OK(tdict_update_(td, settings, TDICT_ADD_MISSING));
    ASSERT_JSON(MADE(tdict_index, td, TDICT_INDEX(tdict_term_int(2), tdict_term_int(1))), "7");
    OK(tdict_set_dict(td, TDICT_KEY("settings"), settings));
    ASSERT_ENTRY(td, TDICT_KEY("settings", "s"), "non-tensor [3, 2]");
}
END_TEST

START_TEST(values_per_element_keep_their_shape_under_a_shorter_batch_size)
{
    tdict *td = numbered(0);
    OK(tdict_set_batch_size(td, TDICT_SHAPE(3)));
    ASSERT_JSON(MADE(tdict_clone, MADE(tdict_index, td, TDICT_AT(1)), TDICT_IN_SHM(NULL)), "[2,3]");
}
END_TEST

START_TEST(a_single_element_stacks_and_broadcasts)
{
    tdict *td = numbered(0);
    tdict *cell =
        MADE(tdict_index_copy, td, TDICT_INDEX(tdict_term_int(1), tdict_term_int(1)), NULL);
    ASSERT_JSON(MADE(tdict_stack, DICTS(cell, cell), 0, NULL), "[3,3]");
    OK(tdict_update_at_(td, cell, TDICT_AT(0), 0));
    ASSERT_JSON(td, "[[3,3],[2,3],[4,5]]");
}
END_TEST

START_TEST(a_refused_write_leaves_every_entry_with_its_one_value)
{
    tdict *heap = labelled(TDICT_SHAPE(3), "1"),
          *shared = MADE(tdict_clone, heap, TDICT_IN_SHM(NULL));
    tdict *other = labelled(TDICT_SHAPE(3), "1");
    tdict *stack = MADE(tdict_lazy_stack, DICTS(heap, shared, other), 1);
    FAILS(tdict_update_at_(stack, labelled(TDICT_SHAPE(3), "2"), TDICT_AT(0), 0), TDICT_E_NO_SPACE,
          "['s']");
    ASSERT_JSON(heap, "1");
    ASSERT_JSON(other, "1");
    FAILS(tdict_move_(shared, TDICT_OPTS(tdict_place, .backing = TDICT_SHM, .non_tensor_bytes = 8)),
          TDICT_E_STATE, "clone");
    FAILS(tdict_move_(shared, TDICT_OPTS(tdict_place, .backing = TDICT_SHM, .mode = 0644)),
          TDICT_E_STATE, "for a mode");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("non_tensor");
    TCase *tests = add_kinds_case(suite, "non_tensor");
    tcase_add_test(tests, json_comes_back_compact);
    tcase_add_test(tests, bad_values_are_refused);
    tcase_add_test(tests, strings_need_no_escaping);
    add_variant_test(tests, leaves_and_non_tensor_entries_are_not_confused);
    add_variant_test(tests, one_value_for_the_batch_survives_every_view);
    add_variant_test(tests, values_per_element_move_with_the_leaves);
    add_variant_test(tests, every_in_place_call_writes_them);
    add_variant_test(tests, a_write_to_the_whole_batch_keeps_one_value);
    tcase_add_test(tests, any_write_to_part_of_the_batch_makes_them_per_element);
    tcase_add_test(tests, joining_makes_them_per_element);
    add_variant_test(tests, they_can_be_added_to_any_kind_of_dict);
    add_variant_test(tests, only_the_heap_grows_for_a_longer_value);
    tcase_add_test(tests, shared_room_for_values_per_element_is_asked_for);
    tcase_add_test(tests, one_value_fits_any_batch_size);
    tcase_add_test(tests, a_flattened_entry_still_writes_to_its_source);
    add_variant_test(tests, a_new_entry_is_null_outside_the_part_that_was_written);
    add_variant_test(tests, one_value_spreads_over_a_longer_batch_size);
    tcase_add_test(tests, values_per_element_keep_their_shape_under_a_shorter_batch_size);
    tcase_add_test(tests, a_single_element_stacks_and_broadcasts);
    tcase_add_test(tests, a_refused_write_leaves_every_entry_with_its_one_value);
    return suite;
}
