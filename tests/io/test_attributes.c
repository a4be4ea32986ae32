/* What files say beyond keys and values: metadata, classes and unbatched tensors. */
#include "support/files.h"

#include "dict/arena/format.h"
#include "dict/core/attributes.h"
#include "dict/core/unbatched.h"
#include "dict/edit/bind.h"
#include "dict/tensor/tensor.h"

#include <stdio.h>

#define METADATA "{\"by\":\"m\\u0000é\"}"
#define STEP "<class 'env.Step'>"
#define NEXT "<class 'env.Next'>"
#define TABLE TDICT_KEY("next", "table")
#define GOLDEN data_path("native-v4.tdict")

static tdict *new_noted(void)
{
    tdict *td;
    AUTO tdict *next = NULL;
    OK(tdict_new(TDICT_SHAPE(2), &td));
    add_ramp(td, TDICT_KEY("next", "x"), TDICT_INT16, TDICT_NO_DIMS, 1);
    OK(tdict_get_dict(td, TDICT_KEY("next"), &next));
    OK(tdi_attach_class(next, tdi_name_of(NEXT)));
    OK(tdi_attach_class(td, tdi_name_of(STEP)));
    OK(tdi_attach_metadata(td, tdi_name_of(METADATA)));
    return td;
}

/* Its length is the batch size. */
static tdict *new_with_unbatched(void)
{
    tdict *td = new_noted();
    AUTO tdict *holder = NULL, *next = NULL;
    tdict_tensor *tensor;
    tdi_leaf leaf;
    OK(tdict_new(TDICT_NO_DIMS, &holder));
    add_ramp(holder, TDICT_KEY("u"), TDICT_FLOAT32, TDICT_SHAPE(2), 7);
    OK(tdict_get(holder, TDICT_KEY("u"), &tensor));
    tdi_leaf_of_tensor(tensor, &leaf);
    tdi_mark_unbatched(&leaf);
    OK(tdi_bind_one(td, TABLE, &(tdi_value){.leaf = &leaf}));
    tdict_tensor_release(tensor);
    OK(tdict_get_dict(td, TDICT_KEY("next"), &next));
    OK(tdi_attach_class(next, tdi_name_of(NEXT)));
    return td;
}

static void assert_noted(const tdict *td)
{
    AUTO tdict *next = NULL;
    OK(tdict_get_dict(td, TDICT_KEY("next"), &next));
    ck_assert_pstr_eq(tdict_metadata(td), METADATA);
    ck_assert_pstr_eq(tdict_class_name(td), STEP);
    ck_assert_pstr_eq(tdict_class_name(next), NEXT);
}

static void assert_unbatched(const tdict *td)
{
    ck_assert(tdi_has_unbatched(td));
    AUTO tdict *row = NULL;
    OK(tdict_index(td, TDICT_AT(-1), &row));
    ASSERT_VALUES(row, TABLE, 7, 8);
}

static tdict *reopened(const encoding *way, const tdict *td)
{
    OK(save_in(way, td, scratch_path(way->name)));
    return open_as(scratch_path(way->name), TDICT_READ_ONLY);
}

START_TEST(every_format_keeps_metadata_and_classes)
{
    const encoding *way;
    CHOOSE(way, _i);
    AUTO tdict *td = new_noted(), *once = reopened(way, td), *twice = reopened(way, once);
    AUTO tdict *part = NULL;
    char *metadata;
    assert_noted(twice);
    ck_assert(dicts_equal(td, twice));
    OK(tdict_open(scratch_path(way->name),
                  TDICT_OPTS(tdict_open_opts, .keys = &TDICT_KEY("next", "x"), .key_count = 1,
                             .rows = 1, .metadata = &metadata),
                  &part));
    assert_noted(part);
    ck_assert_str_eq(metadata, METADATA);
    tdict_string_free(metadata);
}

START_TEST(every_format_keeps_those_of_a_stack)
{
    const encoding *way;
    CHOOSE(way, _i);
    AUTO tdict *member = new_noted(), *stack = NULL;
    OK(tdict_lazy_stack((tdict *[]){member, member}, way->format == TDICT_FORMAT_NPY ? 1 : 2, 0,
                        &stack));
    AUTO tdict *opened = reopened(way, stack);
    assert_noted(opened);
    ck_assert_int_eq(tdict_kind_of(opened), TDICT_LAZY_STACK);
}

START_TEST(metadata_that_is_given_replaces_the_dicts_own)
{
    const encoding *way;
    CHOOSE(way, _i);
    const char *given = _i < ENCODINGS ? "{\"a\":\"b\"}" : NULL;
    AUTO tdict *td = new_noted();
    OK(tdict_save(
        td, scratch_path("out"),
        TDICT_OPTS(tdict_save_opts, .format = way->format, .metadata = given ? given : "{}")));
    AUTO tdict *opened = open_as(scratch_path("out"), TDICT_READ_ONLY);
    ck_assert_pstr_eq(tdict_metadata(opened), given);
    assert_noted(td);
}

START_TEST(views_clones_and_moves_keep_them)
{
    AUTO tdict *td = new_noted(), *row = NULL, *turned = NULL, *clone = NULL, *shared = NULL;
    int fd;
    OK(tdict_index(td, TDICT_AT(0), &row));
    OK(tdict_view(td, TDICT_SHAPE(1, 2), &turned));
    OK(tdict_clone(td, NULL, &clone));
    OK(tdict_set_batch_size(clone, TDICT_NO_DIMS));
    OK(tdict_share_memory_(td, NULL));
    OK(tdict_fd(td, &fd));
    OK(tdict_attach_fd(fd, TDICT_READ_ONLY, &shared));
    const tdict *all[] = {td, row, turned, clone, shared};
    for (int i = 0; i < COUNT(all); i++)
        assert_noted(all[i]);
}

START_TEST(a_new_key_ends_the_class_but_not_the_metadata)
{
    AUTO tdict *td = new_noted(), *flat = NULL;
    OK(tdict_flatten_keys(td, NULL, &flat));
    OK(tdict_add(td, TDICT_KEY("more"), TDICT_BOOL, TDICT_NO_DIMS));
    ck_assert(!tdict_class_name(td) && !tdict_class_name(flat));
    ck_assert_pstr_eq(tdict_metadata(td), METADATA);
    ck_assert_pstr_eq(tdict_metadata(flat), METADATA);
}

START_TEST(an_unbatched_leaf_is_kept_or_refused)
{
    const encoding *way;
    CHOOSE(way, _i);
    AUTO tdict *td = new_with_unbatched();
    OK(tdict_delete(td, TDICT_KEY("next", "x")));
    if (way->format == TDICT_FORMAT_MEMMAP_DIR || way->format == TDICT_FORMAT_TDZ ||
        way->format == TDICT_FORMAT_CONSOLIDATED) {
        FAILS(save_in(way, td, scratch_path(way->name)), TDICT_E_UNSUPPORTED, "unbatched");
        ck_assert(!exists(scratch_path(way->name)));
        return;
    }
    AUTO tdict *none = NULL, *once = reopened(way, td);
    assert_unbatched(once);
    OK(tdict_index(once, TDICT_RANGE(0, 0), &none));
    AUTO tdict *empty = reopened(way, none), *bare = NULL;
    OK(tdict_shallow_copy(empty, &bare));
    AUTO tdict *next = NULL;
    OK(tdict_set_batch_size(bare, TDICT_NO_DIMS));
    OK(tdict_get_dict(bare, TDICT_KEY("next"), &next));
    OK(tdict_set_batch_size(next, TDICT_NO_DIMS));
    ASSERT_VALUES(bare, TABLE, 7, 8);
}

START_TEST(no_view_cuts_into_an_unbatched_leaf)
{
    AUTO tdict *td = new_with_unbatched(), *turned = NULL, *flat = NULL, *sub = NULL, *row = NULL;
    AUTO tdict *only = NULL, *copy = NULL;
    OK(tdict_view(td, TDICT_SHAPE(2, 1), &turned));
    assert_unbatched(turned);
    OK(tdict_flatten_keys(td, NULL, &flat));
    ck_assert(tdi_has_unbatched(flat));
    OK(tdict_sub(td, TDICT_ROWS(((int64_t[]){1, 1, 0}), 3), &sub));
    AUTO tdict *saved = reopened(&encodings[0], sub);
    assert_unbatched(saved);
    OK(tdict_index(td, TDICT_AT(0), &row));
    OK(tdict_select(row, &TABLE, 1, 0, &only));
    OK(tdict_set_batch_size(only, TDICT_SHAPE(2)));
    assert_unbatched(only);
    OK(tdict_clone(td, NULL, &copy));
    ck_assert(!tdi_has_unbatched(copy));
    ASSERT_VALUES(copy, TABLE, 7, 8, 7, 8);
}

static void read_start(const char *path, char *bytes, size_t size)
{
    FILE *file = fopen(path, "rb");
    ck_assert_ptr_nonnull(file);
    ck_assert_uint_gt(fread(bytes, 1, size, file), sizeof(tdi_header));
    fclose(file);
}

START_TEST(a_file_of_version_4_still_opens_and_is_what_a_save_gives)
{
    AUTO tdict *td = new_with_unbatched(), *golden = NULL;
    char old[1024] = "", new[1024] = "";
    OK(tdict_save(td, scratch_path("new.tdict"), NULL));
    golden = open_as(GOLDEN, TDICT_READ_ONLY);
    assert_noted(golden);
    assert_unbatched(golden);
    ck_assert(dicts_equal(td, golden));
    read_start(GOLDEN, old, sizeof old);
    read_start(scratch_path("new.tdict"), new, sizeof new);
    ck_assert_mem_eq(old, new, sizeof old);
    ck_assert_int_eq(old[offsetof(tdi_header, version)], 4);
}

START_TEST(a_replay_buffer_with_an_unbatched_leaf_is_refused)
{
    AUTO tdict *rows = new_with_unbatched(), *whole = NULL, *changed = NULL;
    tdict_replay *buffer, *loaded;
    OK(tdict_replay_new(rows, 2, NULL, NULL, &buffer));
    OK(tdict_attach_fd(tdict_replay_fd(buffer), TDICT_READ_ONLY, &whole));
    OK(tdict_shallow_copy(whole, &changed));
    OK(tdict_set_dict(changed, TDICT_KEY("data"), rows));
    AUTO tdict *opened = reopened(&encodings[0], changed);
    FAILS(tdict_replay_from_dict(opened, &loaded), TDICT_E_FORMAT, "make no sense");
    tdict_replay_release(buffer);
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("attributes");
    TCase *tests = add_case(suite, "attributes");
    add_encoding_test(tests, every_format_keeps_metadata_and_classes, 1);
    add_encoding_test(tests, every_format_keeps_those_of_a_stack, 1);
    add_encoding_test(tests, metadata_that_is_given_replaces_the_dicts_own, 2);
    tcase_add_test(tests, views_clones_and_moves_keep_them);
    tcase_add_test(tests, a_new_key_ends_the_class_but_not_the_metadata);
    add_encoding_test(tests, an_unbatched_leaf_is_kept_or_refused, 1);
    tcase_add_test(tests, no_view_cuts_into_an_unbatched_leaf);
    tcase_add_test(tests, a_file_of_version_4_still_opens_and_is_what_a_save_gives);
    tcase_add_test(tests, a_replay_buffer_with_an_unbatched_leaf_is_refused);
    return suite;
}
