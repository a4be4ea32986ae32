/* pytorch/tensordict's memmap directory, read and written. */
#include "base/quota.h"
#include "io/codec/json.h"
#include "support/files.h"

#include <json-c/json.h>
#include <limits.h>
#include <sys/resource.h>
#include <unistd.h>

#define DENSE_TYPE "\"_type\":\"<class 'tensordict._td.TensorDict'>\""
#define ONE_VALUE_TYPE "\"_type\":\"<class 'tensordict.tensorclass.NonTensorData'>\""
#define VALUES_TYPE "\"_type\":\"<class 'tensordict.tensorclass.NonTensorStack'>\""
#define DENSE(shape, entries) "{" entries ",\"shape\":" shape "," DENSE_TYPE "}"
#define LEAF(key, dtype, shape) "\"" key "\":{\"dtype\":\"" dtype "\",\"shape\":" shape "}"
#define OBS_LEAF(key) LEAF(key, "torch.float32", "[4,2]")

enum { FIXTURES = 12, MIB = 1 << 20 };

static char directory[PATH_MAX], path[PATH_MAX];

static void choose_path(void)
{
    snprintf(directory, sizeof directory, "%s", scratch_path(""));
    snprintf(path, sizeof path, "%s", scratch_path("dict"));
}

static const char *inside(const char *name)
{
    char relative[PATH_MAX];
    snprintf(relative, sizeof relative, "dict/%s", name);
    return scratch_path(relative);
}

static tdict_status save(const tdict *td)
{
    return save_as(td, path, TDICT_FORMAT_MEMMAP_DIR);
}

static void save_sample(double first)
{
    AUTO tdict *td = new_sample(first);
    OK(save(td));
}

static json_object *field(const json_object *object, const char *name)
{
    return json_object_object_get(object, name);
}

static size_t length_of(const json_object *object, const char *list)
{
    return field(object, list) ? json_object_array_length(field(object, list)) : 0;
}

/* NULL past the end. */
static json_object *item_at(const json_object *object, const char *list, size_t position)
{
    return field(object, list) ? json_object_array_get_idx(field(object, list), position) : NULL;
}

static const char *key_part(const json_object *item, size_t position)
{
    return json_object_get_string(item_at(item, "key", position));
}

static void assert_shape(tdict_shape shape, const json_object *item, const char *list)
{
    ck_assert_uint_eq(shape.rank, length_of(item, list));
    for (int d = 0; d < shape.rank; d++)
        ck_assert_int_eq(shape.dims[d], json_object_get_int64(item_at(item, list, d)));
}

/* Follow the first `depth` parts of an item's key, through nested dicts and stack members. */
static tdict *descend(tdict *root, const json_object *item, size_t depth)
{
    if (!depth)
        return tdict_retain(root);
    AUTO tdict *parent = descend(root, item, depth - 1);
    const char *part = key_part(item, depth - 1);
    tdict *child;
    OK(tdict_kind_of(parent) == TDICT_LAZY_STACK
           ? tdict_member(parent, strtol(part, NULL, 10), &child)
           : tdict_get_dict(parent, TDICT_KEY(part), &child));
    return child;
}

/* Returns the number of its entries or members. */
static size_t check_node(tdict *root, const json_object *item)
{
    AUTO tdict *td = descend(root, item, length_of(item, "key"));
    assert_shape(tdict_batch_size(td), item, "batch_size");
    if (field(item, "members")) {
        ck_assert_int_eq(tdict_stack_dim(td), json_object_get_int(field(item, "stack_dim")));
        return (size_t)tdict_batch_size(td).dims[tdict_stack_dim(td)];
    }
    ck_assert_int_eq(tdict_kind_of(td), TDICT_DENSE);
    tdict_key_list *keys;
    OK(tdict_keys(td, 0, &keys));
    size_t count = tdict_key_list_size(keys);
    tdict_key_list_release(keys);
    return count;
}

/* The first `depth` parts of the key lead to a dict, in which the rest are looked up. */
static void check_entry(tdict *root, const json_object *item, size_t depth)
{
    AUTO tdict *td = descend(root, item, depth);
    const char *parts[TDICT_MAX_DEPTH];
    tdict_key key = {length_of(item, "key") - depth, parts, NULL};
    for (size_t i = 0; i < key.count; i++)
        parts[i] = key_part(item, depth + i);
    tdict_entry_info info;
    OK(tdict_describe(td, key, &info));
    if (field(item, "dtype")) {
        ck_assert_str_eq(tdict_dtype_name(info.dtype),
                         json_object_get_string(field(item, "dtype")));
        assert_shape((tdict_shape){info.rank, info.shape}, item, "shape");
        ck_assert_uint_eq(leaf_crc32(td, key), json_object_get_int64(field(item, "crc32")));
        return;
    }
    char *json;
    OK(tdict_get_json(td, key, &json));
    ck_assert_int_eq(info.per_element, json_object_get_boolean(field(item, "per_element")));
    ck_assert_str_eq(json, json_object_to_json_string_ext(field(item, "value"), 0));
    tdict_string_free(json);
}

static void check_fixture(tdict *td, const json_object *expected)
{
    const json_object *item;
    size_t entries = 0;
    for (size_t i = 0; (item = item_at(expected, "nodes", i)); i++)
        entries += check_node(td, item);
    for (size_t i = 0; (item = item_at(expected, "leaves", i)); i++)
        check_entry(td, item, length_of(item, "key") - 1);
    for (size_t i = 0; (item = item_at(expected, "non_tensors", i)); i++)
        check_entry(td, item, length_of(item, "key") - 1);
    for (size_t i = 0; (item = item_at(expected, "stacked_leaves", i)); i++)
        check_entry(td, item, 0);
    ck_assert_uint_eq(entries, length_of(expected, "nodes") - 1 + length_of(expected, "leaves") +
                                   length_of(expected, "non_tensors"));
}

START_TEST(what_tensordict_wrote_loads_and_survives_a_save_in_either_format)
{
    json_object *all = json_object_from_file(data_path("tensordict/expected.json"));
    ck_assert_int_eq(json_object_object_length(field(all, "cases")), FIXTURES);
    struct json_object_iterator at = json_object_iter_begin(field(all, "cases"));
    for (int i = 0; i < _i; i++)
        json_object_iter_next(&at);
    const json_object *expected = json_object_iter_peek_value(&at);
    char name[PATH_MAX];
    snprintf(name, sizeof name, "tensordict/%s", json_object_iter_peek_name(&at));

    AUTO tdict *td = open_as(data_path(name), TDICT_READ_ONLY);
    ck_assert(tdict_is_memmap(td) && tdict_is_locked(td));
    check_fixture(td, expected);
    OK(save(td));
    OK(tdict_save(td, scratch_path("native"), NULL));
    for (tdict_access access = 0; access <= TDICT_COPY_ON_WRITE; access++) {
        AUTO tdict *saved = open_as(path, access);
        AUTO tdict *native = open_as(scratch_path("native"), access);
        check_fixture(saved, expected);
        check_fixture(native, expected);
    }
    json_object_put(all);
}

static const char *const rewritten_alike[] = {"tensordict/flat", "tensordict/nested3",
                                              "tensordict/lazy_hetero", "cartpole"};

static void assert_same_json(const char *found_path, const char *expected_path)
{
    json_object *found = json_object_from_file(found_path);
    json_object *expected = json_object_from_file(expected_path);
    json_object_object_del(found, "len"); /* of a stack, which not every release stores */
    ck_assert_msg(expected && json_object_equal(found, expected), "%s is %s", found_path,
                  json_object_to_json_string(found));
    json_object_put(found);
    json_object_put(expected);
}

START_TEST(a_save_has_the_metadata_that_tensordict_writes)
{
    const char *original = data_path(rewritten_alike[_i]);
    char meta[PATH_MAX];
    AUTO tdict *td = open_as(original, TDICT_READ_ONLY);
    OK(save(td));
    ck_assert_int_eq(count_names(path), count_names(original));
    snprintf(meta, sizeof meta, "%s/meta.json", original);
    assert_same_json(inside("meta.json"), meta);
}

START_TEST(every_kind_of_entry_survives_a_round_trip)
{
    AUTO tdict *td = new_menagerie();
    OK(save(td));
    AUTO tdict *saved = open_as(path, TDICT_READ_ONLY);
    assert_same_contents(saved, td);
}

START_TEST(views_and_sub_dicts_are_saved_as_what_they_show)
{
    AUTO tdict *td = new_menagerie(), *view = NULL, *expected = NULL;
    OK(_i ? tdict_sub(td, TDICT_ROWS(((int64_t[]){1, 1, 0}), 3), &view)
          : tdict_transpose(td, 0, 1, &view));
    OK(save(view));
    AUTO tdict *saved = open_as(path, TDICT_READ_ONLY);
    OK(tdict_clone(view, NULL, &expected));
    assert_same_contents(saved, expected);
}

START_TEST(opening_gives_the_access_asked_for)
{
    save_sample(1);
    AUTO tdict *owner = open_as(path, TDICT_READ_WRITE), *td = open_as(path, _i);
    assert_access(td, owner, _i);
    OK(tdict_flush(owner));
    FAILS(tdict_set_string_(owner, TASK, "push"), TDICT_E_READ_ONLY, "task");
    AUTO_FREE char *file = read_file(inside("next/reward.memmap"), NULL);
    const int64_t sevens[] = {7, 7, 7, 7};
    ck_assert_int_eq(memcmp(file, sevens, sizeof sevens), 0);
}

static const struct {
    const char *key, *file;
} escapes[] = {{"", "%/%.memmap"},
               {".", "%2E/%2E.memmap"},
               {"..", "%2E%2E/%2E%2E.memmap"},
               {"../up", "..%2Fup/..%2Fup.memmap"},
               {"é.%41", "é.%2541/é.%2541.memmap"},
               {"\\<>:\"", "%5C%3C%3E%3A%22/%5C%3C%3E%3A%22.memmap"},
               {"|?* \n\x7F", "%7C%3F%2A%20%0A%7F/%7C%3F%2A%20%0A%7F.memmap"},
               {"type", "type/type.memmap"}};

START_TEST(keys_are_escaped_in_file_names)
{
    AUTO tdict *td = NULL;
    OK(tdict_new(TDICT_SHAPE(2), &td));
    add_ramp(td, TDICT_KEY(escapes[_i].key, escapes[_i].key), TDICT_UINT8, TDICT_NO_DIMS, 'a');
    OK(save(td));
    AUTO_FREE char *file = read_file(inside(escapes[_i].file), NULL);
    ck_assert_str_eq(file, "ab");
    AUTO tdict *saved = open_as(path, TDICT_READ_ONLY);
    assert_same_contents(saved, td);
}

#define X50 "xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx"

static const struct {
    const char *key;
    tdict_status status;
} unsavable[] = {{"shape", TDICT_E_UNSUPPORTED},      {"device", TDICT_E_UNSUPPORTED},
                 {"_type", TDICT_E_UNSUPPORTED},      {"meta.json", TDICT_E_UNSUPPORTED},
                 {"obs.memmap", TDICT_E_UNSUPPORTED}, {X50 X50 X50 X50 X50 X50, TDICT_E_LIMIT}};

START_TEST(a_key_that_the_format_cannot_hold_is_refused)
{
    save_sample(1);
    AUTO tdict *td = new_sample(50);
    add_ramp(td, TDICT_KEY(unsavable[_i].key, "x"), TDICT_UINT8, TDICT_NO_DIMS, 0);
    FAILS(save(td), unsavable[_i].status, strlen(unsavable[_i].key) < 50 ? unsavable[_i].key : "");
    ck_assert(holds_sample(path, 1));
    ck_assert_int_eq(count_names(directory), 1);
}

static const struct {
    const char *meta, *file, *key;
    size_t key_bytes;
} odd_metas[] = {
    {"\xEF\xBB\xBF" DENSE("[4]", OBS_LEAF("bom")), "bom.memmap", "bom", 3},
    {DENSE("[4]", OBS_LEAF("a\\u0000b")), "a%00b.memmap", "a\0b", 3},
    {DENSE("[4]", OBS_LEAF("a\\\\u0000")), "a%5Cu0000.memmap", "a\\u0000", 7},
    {DENSE("[4]", OBS_LEAF("\\ud83d\\ude42")), "🙂.memmap", "🙂", 4},
    {DENSE("[4]", OBS_LEAF("\\ud836\\udc00")), "\U0001D800.memmap", "\U0001D800", 4},
    {DENSE(" [ 4 ]\n", "\"later\": NaN, " OBS_LEAF("caf\\u00e9")) "\n", "café.memmap", "café", 5}};

START_TEST(unusual_json_is_read_exactly)
{
    save_sample(1);
    write_text(inside("meta.json"), odd_metas[_i].meta);
    ck_assert_int_eq(rename(inside("obs.memmap"), inside(odd_metas[_i].file)), 0);
    AUTO tdict *td = open_as(path, TDICT_READ_ONLY);
    tdict_key key = {1, &odd_metas[_i].key, &odd_metas[_i].key_bytes};
    ASSERT_VALUES(td, key, 1, 2, 3, 4, 5, 6, 7, 8);
}

static const char *const odd_values[] = {"[NaN,Infinity,-Infinity]", "null", "1e400",
                                         "{\"a\\u0000b\":\"\\u0000\"}",
                                         "[18446744073709551615,-9223372036854775808]"};

START_TEST(unusual_values_survive_a_round_trip)
{
    AUTO tdict *td = new_sample(1);
    if (strstr(odd_values[_i], "18446744073709551615") && tdi_json_largest_integer() < UINT64_MAX) {
        report_skip(odd_values[_i], "it needs json-c 0.14");
        return;
    }
    OK(tdict_set_json(td, TASK, odd_values[_i]));
    OK(save(td));
    AUTO tdict *saved = open_as(path, TDICT_READ_ONLY);
    char *json;
    OK(tdict_get_json(saved, TASK, &json));
    ck_assert_str_eq(json, odd_values[_i]);
    tdict_string_free(json);
}

static const struct {
    const char *file, *contents; /* NULL removes the file */
    tdict_status status;
    const char *words;
} damages[] = {
    {"meta.json", NULL, TDICT_E_NOT_FOUND, "dict/meta.json"},
    {"next/meta.json", NULL, TDICT_E_NOT_FOUND, "next/meta.json"},
    {"next/reward.memmap", NULL, TDICT_E_NOT_FOUND, "next/reward.memmap"},
    {"obs.memmap", "", TDICT_E_FORMAT, "obs.memmap"},
    {"obs.memmap", "short", TDICT_E_FORMAT, "5 bytes"},
    {"meta.json", "", TDICT_E_FORMAT, "meta.json"},
    {"meta.json", "null", TDICT_E_FORMAT, "meta.json"},
    {"meta.json", "{\"shape\":[4", TDICT_E_FORMAT, "meta.json"},
    {"meta.json", DENSE("[4]", OBS_LEAF("obs")) "{}", TDICT_E_FORMAT, "meta.json"},
    {"meta.json", DENSE("[4]", "\"obs\":null"), TDICT_E_FORMAT, "['obs']: it has no description"},
    {"meta.json", DENSE("[3]", OBS_LEAF("obs")), TDICT_E_FORMAT, "obs"},
    {"meta.json", DENSE("[-4]", OBS_LEAF("obs")), TDICT_E_FORMAT, "meta.json"},
    {"meta.json", DENSE("[4.5]", OBS_LEAF("obs")), TDICT_E_FORMAT, "shape"},
    {"meta.json", DENSE("[18446744073709551620]", OBS_LEAF("obs")), TDICT_E_FORMAT, "64 bits"},
    {"meta.json", DENSE("[4]", LEAF("obs", "torch.float32", "[4,4611686018427387906]")),
     TDICT_E_LIMIT, "obs"},
    {"meta.json", DENSE("[4]", LEAF("obs", "torch.float64", "[4,2]")), TDICT_E_FORMAT, "takes 64"},
    {"meta.json", DENSE("[4]", LEAF("obs", "torch.qint8", "[4,8]")), TDICT_E_FORMAT, "qint8"},
    {"meta.json", DENSE("[4]", OBS_LEAF("\\ud83d")), TDICT_E_FORMAT, "surrogate"},
    {"meta.json", DENSE("[4]", OBS_LEAF("\xC0\x80")), TDICT_E_FORMAT, "UTF-8"},
    {"meta.json", DENSE("[4]", OBS_LEAF("../dict/obs")), TDICT_E_NOT_FOUND, "..%2Fdict%2Fobs"},
    {"meta.json", DENSE("[4]", "\".\":{\"type\":\"TensorDict\"}"), TDICT_E_NOT_FOUND, "%2E"},
    {"meta.json", DENSE("[4]", "\"obs\":{\"is_nested\":true}"), TDICT_E_FORMAT, "dtype"},
    {"meta.json", "{\"_type\":\"<class 'mine.Batch'>\"}", TDICT_E_UNSUPPORTED, "mine.Batch"},
    {"next/meta.json", DENSE("[2]", "\"a\":1"), TDICT_E_FORMAT, "dict/next"},
    {"task/meta.json", "{\"data\":[1,2,3]," VALUES_TYPE "}", TDICT_E_FORMAT, "task/meta.json"},
    {"task/meta.json", "{" ONE_VALUE_TYPE "}", TDICT_E_UNSUPPORTED, "pickle"},
    {"task/meta.json", "{\"data\":\"pickle.pkl\"," VALUES_TYPE "}", TDICT_E_UNSUPPORTED, "pickle"}};

START_TEST(a_damaged_directory_is_refused_by_name_and_left_alone)
{
    save_sample(1);
    if (damages[_i].contents)
        write_text(inside(damages[_i].file), damages[_i].contents);
    else
        ck_assert_int_eq(unlink(inside(damages[_i].file)), 0);
    int descriptors = count_descriptors();
    assert_refused(path, damages[_i].status, damages[_i].words);
    ck_assert_int_eq(count_descriptors(), descriptors);
}

START_TEST(a_fifo_or_a_loop_of_links_is_refused)
{
    save_sample(1);
    ck_assert_int_eq(unlink(inside("obs.memmap")) | mkfifo(inside("obs.memmap"), 0600), 0);
    assert_refused(path, TDICT_E_FORMAT, "obs.memmap");
    write_text(inside("meta.json"), DENSE("[4]", "\"loop\":{\"type\":\"TensorDict\"}"));
    ck_assert_int_eq(symlink(".", inside("loop")), 0);
    assert_refused(path, TDICT_E_FORMAT, "loop: not a directory");
}

#define STACK_CLASS "<class 'tensordict._lazy.LazyStackedTensorDict'>"

START_TEST(a_stack_keeps_no_members_of_an_earlier_save_and_misses_none)
{
    AUTO tdict *td = new_sample(1), *four = NULL, *two = NULL;
    OK(tdict_lazy_stack((tdict *[]){td, td, td, td}, 4, 0, &four));
    OK(tdict_lazy_stack((tdict *[]){td, td}, 2, 0, &two));
    OK(save(four));
    AUTO tdict *old = open_as(path, TDICT_READ_ONLY);
    OK(save(two));
    AUTO tdict *saved = open_as(path, TDICT_READ_ONLY);
    assert_same_contents(saved, two);
    assert_same_contents(old, four);
    ck_assert_int_eq(count_names(directory), 1);
    ck_assert_int_eq(rename(inside("1"), inside("2")), 0);
    assert_refused(path, TDICT_E_NOT_FOUND, "dict/1");
    write_text(inside("meta.json"), "{\"stack_dim\":0,\"_type\":\"" STACK_CLASS "\"}");
    assert_refused(path, TDICT_E_NOT_FOUND, "dict/1");
}

START_TEST(a_dict_can_be_saved_over_its_own_directory)
{
    ck_assert_int_eq(mkdir(path, 0700), 0);
    save_sample(1);
    AUTO tdict *td = open_as(path, TDICT_READ_WRITE);
    OK(save_as(td, inside(""), TDICT_FORMAT_MEMMAP_DIR));
    OK(tdict_zero_(td));
    AUTO tdict *saved = open_as(path, TDICT_READ_ONLY);
    ASSERT_VALUES(saved, REWARD, 0, 0, 0, 0);
    ck_assert_uint_eq(stat_of(path).st_mode & 0777, 0700);
    FAILS(tdict_save(td, path,
                     TDICT_OPTS(tdict_save_opts, .format = TDICT_FORMAT_MEMMAP_DIR,
                                .flags = TDICT_NO_REPLACE)),
          TDICT_E_EXISTS, path);
}

START_TEST(a_leaf_is_the_start_of_a_file_that_is_too_long)
{
    save_sample(1);
    ck_assert_int_eq(truncate(inside("obs.memmap"), MIB), 0);
    AUTO tdict *td = open_as(path, _i);
    ck_assert(is_sample(td, 1));
    ck_assert_int_eq(stat_of(inside("obs.memmap")).st_size, MIB);
}

START_TEST(a_full_disk_keeps_the_old_directory)
{
    if (!mount_private_tmpfs(directory, MIB))
        SKIP(NO_MOUNTS);
    save_sample(1);
    AUTO tdict *td = new_bulk(2 * MIB);
    FAILS(save(td), TDICT_E_NO_SPACE, "2097152 bytes");
    ck_assert(holds_sample(path, 1));
    ck_assert_int_eq(count_names(directory), 1);
}

static tdict *versions[2];

/* Even an assertion that holds writes to Check's log, which a kill would tear. */
static void save_one_then_another(void)
{
    if (save(versions[0]) || save(versions[1]))
        _exit(1);
}

START_TEST(sigkill_during_a_save_leaves_the_old_or_the_new)
{
    AUTO tdict *one = new_sample(50);
    AUTO tdict *another = new_sample(1);
    versions[0] = one;
    versions[1] = another;
    save_sample(1);
    for (int i = 0; i < 40; i++) {
        kill_at_random(save_one_then_another, 20000);
        ck_assert(holds_sample(path, 1) || holds_sample(path, 50));
    }
    save_sample(1);
    ck_assert_int_eq(count_names(directory), 1);
}

START_TEST(every_leaf_outlasts_its_directory)
{
    AUTO tdict *td = new_many_leaves(100);
    OK(save(td));
    AUTO tdict *saved = open_as(path, _i);
    save_sample(1);
    remove_tree(path);
    assert_many_leaves(saved, 100);
}

START_TEST(a_flush_notices_that_the_directory_was_replaced)
{
    AUTO tdict *td = new_sample(1);
    OK(save(td));
    AUTO tdict *saved = open_as(path, TDICT_READ_WRITE);
    OK(tdict_flush(saved));
    OK(save(td));
    FAILS(tdict_flush(saved), TDICT_E_STATE, "replaced");
    AUTO tdict *nested = NULL;
    OK(tdict_get_dict(saved, TDICT_KEY("next"), &nested));
    FAILS(tdict_flush(nested), TDICT_E_STATE, "next/reward.memmap");
}

START_TEST(many_leaves_need_no_more_descriptors)
{
    /* On a disk that many files take too long. */
    int count = mount_private_tmpfs(directory, 0) ? MANY_LEAVES : MANY_LEAVES / 5;
    set_soft_limit(RLIMIT_NOFILE, DESCRIPTOR_LIMIT);
    int descriptors = count_descriptors();
    AUTO tdict *td = new_many_leaves(count);
    OK(save(td));
    AUTO tdict *saved = open_as(path, TDICT_READ_ONLY);
    assert_many_leaves(saved, count);
    ck_assert_int_eq(count_descriptors(), descriptors);
    if (count > tdi_max_mappings())
        FAILS(tdict_open(path, TDICT_OPTS(tdict_open_opts, .access = TDICT_READ_WRITE),
                         &(tdict *){0}),
              TDICT_E_NO_MEMORY, "vm.max_map_count");
}

START_TEST(a_key_and_its_escaped_spelling_can_stand_side_by_side)
{
    AUTO tdict *td = new_sample(1);
    add_ramp(td, TDICT_KEY("a b"), TDICT_INT8, TDICT_NO_DIMS, 1);
    add_ramp(td, TDICT_KEY("a%20b", "x"), TDICT_INT8, TDICT_NO_DIMS, 5);
    OK(save(td));
    AUTO tdict *saved = open_as(path, TDICT_READ_ONLY);
    assert_same_contents(saved, td);
}

START_TEST(values_that_could_not_be_read_back_are_not_saved)
{
    AUTO tdict *td = new_sample(1);
    OK(save(td));
    AUTO_FREE char *huge = calloc(101, MIB);
    ck_assert_ptr_nonnull(huge);
    memset(huge, 'x', (size_t)100 * MIB);
    OK(tdict_set_string(td, TASK, huge));
    FAILS(save(td), TDICT_E_LIMIT, "['task']");
    ck_assert(holds_sample(path, 1));
}

START_TEST(structure_only_saves_zeros_in_reserved_files_and_keeps_the_rest)
{
    const tdict_save_opts *opts =
        TDICT_OPTS(tdict_save_opts, .flags = TDICT_STRUCTURE_ONLY | (_i ? TDICT_AS_RAGGED : 0));
    AUTO tdict *first = new_sample(1), *second = new_sample(9), *td = NULL;
    add_ramp(first, OBS, TDICT_FLOAT32, TDICT_SHAPE(4096), 1);
    add_ramp(second, OBS, TDICT_FLOAT32, TDICT_SHAPE(3), 1);
    OK(tdict_lazy_stack((tdict *[]){first, second}, 2, 0, &td));
    FAILS(tdict_save(td, scratch_path("a.tdz"), opts), TDICT_E_ARG, "flags");
    OK(tdict_save(td, scratch_path("a/"), opts));
    ASSERT_VALUES(second, REWARD, 9, 10, 11, 12);
    struct stat file = stat_of(scratch_path(_i ? "a/obs.memmap" : "a/0/obs.memmap"));
    ck_assert_int_ge(file.st_blocks * 512, file.st_size);
    AUTO tdict *saved = open_as(scratch_path("a"), TDICT_READ_ONLY);
    OK(tdict_fill_(td, OBS, tdict_int(0)));
    OK(tdict_fill_(td, REWARD, tdict_int(0)));
    ck_assert(dicts_equal(saved, td));
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("memmap directory");
    TCase *tests = add_case(suite, "directories");
    tcase_add_checked_fixture(tests, choose_path, NULL);
    tcase_add_loop_test(tests, what_tensordict_wrote_loads_and_survives_a_save_in_either_format, 0,
                        FIXTURES);
    tcase_add_loop_test(tests, a_save_has_the_metadata_that_tensordict_writes, 0,
                        COUNT(rewritten_alike));
    tcase_add_test(tests, every_kind_of_entry_survives_a_round_trip);
    tcase_add_loop_test(tests, views_and_sub_dicts_are_saved_as_what_they_show, 0, 2);
    tcase_add_loop_test(tests, opening_gives_the_access_asked_for, 0, ACCESS_MODES);
    tcase_add_loop_test(tests, keys_are_escaped_in_file_names, 0, COUNT(escapes));
    tcase_add_loop_test(tests, a_key_that_the_format_cannot_hold_is_refused, 0, COUNT(unsavable));
    tcase_add_loop_test(tests, unusual_json_is_read_exactly, 0, COUNT(odd_metas));
    tcase_add_loop_test(tests, unusual_values_survive_a_round_trip, 0, COUNT(odd_values));
    tcase_add_loop_test(tests, a_damaged_directory_is_refused_by_name_and_left_alone, 0,
                        COUNT(damages));
    tcase_add_loop_test(tests, structure_only_saves_zeros_in_reserved_files_and_keeps_the_rest, 0,
                        2);
    tcase_add_test(tests, a_fifo_or_a_loop_of_links_is_refused);
    tcase_add_test(tests, a_stack_keeps_no_members_of_an_earlier_save_and_misses_none);
    tcase_add_test(tests, a_dict_can_be_saved_over_its_own_directory);
    tcase_add_loop_test(tests, a_leaf_is_the_start_of_a_file_that_is_too_long, 0, ACCESS_MODES);
    tcase_add_test(tests, a_flush_notices_that_the_directory_was_replaced);
    tcase_add_test(tests, a_full_disk_keeps_the_old_directory);
    tcase_add_test(tests, sigkill_during_a_save_leaves_the_old_or_the_new);
    tcase_add_loop_test(tests, every_leaf_outlasts_its_directory, 0, ACCESS_MODES);
    tcase_add_test(tests, many_leaves_need_no_more_descriptors);
    tcase_add_test(tests, a_key_and_its_escaped_spelling_can_stand_side_by_side);
    tcase_add_test(tests, values_that_could_not_be_read_back_are_not_saved);
    return suite;
}
