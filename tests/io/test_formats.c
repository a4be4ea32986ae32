/* What every format promises alike: dicts come back as they were saved, or are not saved. */
#include "support/files.h"

#include <limits.h>
#include <signal.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

#define NPY TDICT_FORMAT_NPY
#define OPEN(out, ...) tdict_open(path, TDICT_OPTS(tdict_open_opts, __VA_ARGS__), out)

static char path[PATH_MAX];
static const encoding *way;

/* In memory if that is permitted, since every save waits for the disk. */
static void choose_path(void)
{
    mount_private_tmpfs(scratch_path(""), 0);
    snprintf(path, sizeof path, "%s", scratch_path("saved"));
}

/* Sets of formats. */
enum {
    TREES = 1 << TDICT_FORMAT_MEMMAP_DIR | 1 << TDICT_FORMAT_TDZ,
    CONSOLIDATED = 1 << TDICT_FORMAT_CONSOLIDATED,
    NUMPY = 1 << NPY | 1 << TDICT_FORMAT_NPZ,
    FLAT = NUMPY | 1 << TDICT_FORMAT_SAFETENSORS
};

static bool is_among(int formats)
{
    return formats & 1 << way->format;
}

static void assert_round_trip(const tdict *td)
{
    MUST(save_in(way, td, path));
    AUTO tdict *opened = NULL;
    MUST(OPEN(&opened, .flags = TDICT_VERIFY));
    /* A consolidated file lists leaves, values and nested dicts apart. */
    (is_among(CONSOLIDATED) ? assert_same_entries : assert_same_contents)(opened, td);
    ck_assert(tdict_is_locked(opened) && tdict_backing_of(opened) == TDICT_FILE);
}

static void assert_not_saved(const tdict *td, tdict_status status, const char *words)
{
    save_sample_in(way, 1, path);
    uint32_t before = fingerprint(scratch_path(""));
    FAILS(save_in(way, td, path), status, words);
    ck_assert_uint_eq(fingerprint(scratch_path("")), before);
}

static tdict *new_empty(tdict_shape batch)
{
    tdict *td;
    MUST(tdict_new(batch, &td));
    return td;
}

START_TEST(every_kind_of_entry_comes_back)
{
    CHOOSE(way, _i);
    AUTO tdict *td = new_menagerie();
    if (is_among(FLAT))
        OK(tdict_delete(td, TDICT_KEY("dtypes")));
    if (way->format == NPY)
        assert_not_saved(td, TDICT_E_UNSUPPORTED, "holds one leaf, not 13");
    else
        assert_round_trip(td);
}

START_TEST(a_manifest_of_version_1_still_opens)
{
    AUTO tdict *td = NULL, *expected = new_menagerie();
    OK(tdict_delete(expected, TDICT_KEY("dtypes")));
    OK(tdict_open(data_path(_i ? "manifest-v1.npz" : "manifest-v1.safetensors"),
                  TDICT_OPTS(tdict_open_opts, .flags = TDICT_VERIFY), &td));
    assert_same_contents(td, expected);
}

static bool lacks(tdict_dtype dtype)
{
    if (is_among(NUMPY))
        return dtype == TDICT_BFLOAT16 || dtype == TDICT_COMPLEX32 ||
               strstr(tdict_dtype_name(dtype), "float8");
    return is_among(FLAT) && (dtype == TDICT_COMPLEX32 || dtype == TDICT_COMPLEX128);
}

START_TEST(float4_comes_back_or_is_refused_by_key)
{
    CHOOSE(way, _i);
    AUTO tdict *td = NULL;
    OK(tdict_new(TDICT_SHAPE(2), &td));
    OK(tdict_add(td, TDICT_KEY("w"), TDICT_FLOAT4_E2M1FN_X2, TDICT_SHAPE(3)));
    OK(tdict_set_(td, TDICT_KEY("w"),
                  TDICT_ARRAY("abcdef", TDICT_FLOAT4_E2M1FN_X2, TDICT_SHAPE(2, 3))));
    if (is_among(NUMPY))
        assert_not_saved(td, TDICT_E_UNSUPPORTED, "float4_e2m1fn_x2");
    else
        assert_round_trip(td);
}

START_TEST(every_dtype_comes_back_or_is_refused_by_key)
{
    CHOOSE(way, _i);
    AUTO tdict *all = new_menagerie();
    for (tdict_dtype dtype = TDICT_BOOL; dtype <= TDICT_FLOAT8_E8M0FNU; dtype++) {
        AUTO tdict *td = NULL;
        OK(tdict_select(all, &TDICT_KEY("dtypes", tdict_dtype_name(dtype)), 1, 0, &td));
        if (lacks(dtype))
            assert_not_saved(td, TDICT_E_UNSUPPORTED, "dtypes");
        else
            assert_round_trip(td);
    }
}

static tdict *new_grid(void)
{
    tdict *td = new_empty(TDICT_SHAPE(3, 2));
    add_ramp(td, REWARD, TDICT_INT16, TDICT_SHAPE(3), 1);
    if (way->format != NPY)
        add_ramp(td, OBS, TDICT_FLOAT64, TDICT_NO_DIMS, 0.5);
    MUST(tdict_set_string(td, TASK, "reach"));
    MUST(tdict_set_json_per_element(td, TDICT_KEY("labels"), "[[1,\"b\"],[null,[4]],[{},6.5]]"));
    MUST(tdict_set_dim_names(td, (const char *[]){"row", "col\"umn"}));
    return td;
}

#define SHUFFLED TDICT_ROWS(((const int64_t[]){2, 0, 2}), 3)

START_TEST(views_and_sub_dicts_are_saved_as_what_they_show)
{
    CHOOSE(way, _i);
    AUTO tdict *td = new_grid(), *row = NULL;
    enum { VIEWS = 7 };
    tdict *views[VIEWS];
    OK(tdict_index(td, TDICT_AT(1), &row));
    OK(tdict_index(row, TDICT_AT(1), &views[0]));
    OK(tdict_index(td, TDICT_INDEX(tdict_term_slice(0, 3, 2)), &views[1]));
    OK(tdict_transpose(td, 0, 1, &views[2]));
    OK(tdict_expand(row, TDICT_SHAPE(4, 2), &views[3]));
    OK(tdict_sub(td, SHUFFLED, &views[4]));
    OK(tdict_sub(views[4], TDICT_RANGE(1, 3), &views[5]));
    OK(tdict_get_dict(views[4], TDICT_KEY("next"), &views[6]));
    for (int i = 0; i < VIEWS; i++) {
        assert_round_trip(views[i]);
        tdict_release(views[i]);
    }
}

START_TEST(stacks_stay_stacks)
{
    CHOOSE(way, _i);
    AUTO tdict *grid = new_grid(), *stack = NULL, *outer = NULL, *sub = NULL;
    size_t count = way->format == NPY ? 1 : 2;
    OK(tdict_lazy_stack((tdict *[]){grid, grid}, count, 1, &stack));
    OK(tdict_set_dim_names(stack, (const char *[]){"row", "agent", NULL}));
    assert_round_trip(stack);
    OK(tdict_lazy_stack((tdict *[]){stack, stack}, count, 0, &outer));
    assert_round_trip(outer);
    OK(tdict_sub(stack, SHUFFLED, &sub));
    OK(save_in(way, sub, path));
    AUTO tdict *opened = open_as(path, TDICT_READ_ONLY);
    ck_assert(dicts_equal(opened, sub));
}

START_TEST(a_stack_saved_as_ragged_leaves_comes_back_as_a_stack)
{
    CHOOSE(way, _i);
    AUTO tdict *one = new_grid(), *other = new_grid(), *stack = NULL;
    add_ramp(other, REWARD, TDICT_INT16, TDICT_SHAPE(5), 100);
    OK(tdict_lazy_stack((tdict *[]){one, other}, 2, 0, &stack));
    tdict_status status = save_in(
        &(encoding){.format = way->format, .flags = way->flags | TDICT_AS_RAGGED}, stack, path);
    ck_assert_int_eq(status, is_among(TREES) ? TDICT_OK : TDICT_E_ARG);
    for (int i = 0; !status && i < 2; i++) {
        AUTO tdict *opened = open_as(path, TDICT_READ_ONLY), *member = NULL;
        OK(tdict_index(opened, TDICT_AT(i), &member));
        ck_assert(dicts_equal(member, i ? other : one));
    }
}

START_TEST(dicts_and_leaves_without_elements_or_dims_come_back)
{
    CHOOSE(way, _i);
    const tdict_shape shapes[] = {TDICT_NO_DIMS, TDICT_SHAPE(0), TDICT_SHAPE(2, 0), TDICT_SHAPE(1)};
    for (int i = 0; i < COUNT(shapes) * COUNT(shapes); i++) {
        AUTO tdict *td = new_empty(shapes[i / COUNT(shapes)]);
        if (way->format != NPY)
            assert_round_trip(td);
        add_ramp(td, TDICT_KEY(TDICT_NPY_KEY), TDICT_INT32, shapes[i % COUNT(shapes)], 7);
        assert_round_trip(td);
        OK(tdict_set_string(td, TASK, ""));
        assert_round_trip(td);
    }
}

/* A key, and the formats that cannot have it for a leaf, and for a nested dict. */
static const struct {
    const char *name;
    int no_leaf, no_dict;
} odd_keys[] = {
    {"", 0, 0},
    {".", 0, 0},
    {"..", 0, 0},
    {"../../up", 0, 0},
    {"/root", 0, 0},
    {"c:\\x", 0, 0},
    {"a/", 0, 0},
    {"%2F", 0, 0},
    {"0", 0, 0},
    {"\n\x7F'#", 0, 0},
    {"観測🙂", 0, 0},
    {"type", 0, 0},
    {"__metadata__", 0, 0},
    {"__tdict__.json", 0, 0},
    {"data.pkl", 0, 0},
    {"_tensordict", 0, 0},
    {"_format_version", 0, 0},
    {"_names", 0, 0},
    {"model.safetensors", 0, 0},
    {"PK\5\6", 0, 0},
    {"shape", TREES, TREES},
    {"device", TREES, TREES},
    {"_type", TREES, TREES},
    {"meta.json", 0, TREES},
    {"cls", 0, CONSOLIDATED},
    {"leaves", 0, CONSOLIDATED},
    {"size", 0, CONSOLIDATED},
    {"<NJT_VALUES>x", CONSOLIDATED, 0},
};

START_TEST(an_odd_key_comes_back_or_is_refused_by_name)
{
    CHOOSE(way, _i);
    for (int i = 0; i < 2 * COUNT(odd_keys); i++) {
        const char *name = odd_keys[i / 2].name;
        AUTO tdict *td = new_empty(TDICT_NO_DIMS);
        add_ramp(td, i % 2 ? TDICT_KEY(name, "x") : TDICT_KEY(name), TDICT_INT8, TDICT_SHAPE(2), i);
        if (is_among(i % 2 ? odd_keys[i / 2].no_dict : odd_keys[i / 2].no_leaf))
            assert_not_saved(td, TDICT_E_UNSUPPORTED, name);
        else
            assert_round_trip(td);
        ck_assert_int_eq(count_names(scratch_path("")), 1);
    }
}

START_TEST(keys_that_would_get_the_same_name_stay_apart)
{
    CHOOSE(way, _i);
    const tdict_key keys[] = {TDICT_KEY("a.b"),  TDICT_KEY("a", "b"), TDICT_KEY("a%2Eb"),
                              TDICT_KEY("a/b"),  TDICT_KEY("a%2Fb"),  TDICT_KEY("a.b.npy"),
                              TDICT_KEY("", ""), TDICT_KEY("."),      TDICT_KEY("A.B")};
    AUTO tdict *td = new_empty(TDICT_SHAPE(2));
    for (int i = 0; i < (way->format == NPY ? 1 : COUNT(keys)); i++) {
        add_ramp(td, keys[i], TDICT_INT8, TDICT_NO_DIMS, i);
        assert_round_trip(td);
    }
    OK(tdict_set_string(td, TDICT_KEY("a.b.memmap"), "in the way of a leaf's file"));
    if (is_among(TREES))
        assert_not_saved(td, TDICT_E_UNSUPPORTED, "a.b.memmap");
    else
        assert_round_trip(td);
}

START_TEST(the_deepest_dict_and_a_long_value_come_back)
{
    CHOOSE(way, _i);
    const char *parts[TDICT_MAX_DEPTH];
    for (int i = 0; i < TDICT_MAX_DEPTH; i++)
        parts[i] = "d";
    AUTO tdict *td = new_empty(TDICT_SHAPE(2));
    add_ramp(td, (tdict_key){TDICT_MAX_DEPTH, parts, NULL}, TDICT_INT8, TDICT_NO_DIMS, 1);
    assert_round_trip(td);
    /* More than a zip archive's comment or a .npy header takes. */
    static char text[70000];
    OK(tdict_set_string(td, TASK, memset(text, 'x', sizeof text - 1)));
    if (way->format == NPY)
        assert_not_saved(td, TDICT_E_UNSUPPORTED, "bytes of keys and non-tensor values");
    else
        assert_round_trip(td);
}

/* A consolidated file starts with its first leaf, and a flat one ends with its last. */
START_TEST(a_leaf_that_holds_the_bytes_of_another_file_is_not_taken_for_it)
{
    CHOOSE(way, _i);
    for (const encoding *inner = encodings; inner != encodings + ENCODINGS; inner++) {
        if (lack_of(inner) || inner->format == TDICT_FORMAT_MEMMAP_DIR)
            continue;
        size_t size;
        save_sample_in(inner, 1, scratch_path("inner"));
        AUTO_FREE char *bytes = read_file(scratch_path("inner"), &size);
        AUTO tdict *td = new_empty(TDICT_SHAPE((int64_t)size));
        OK(tdict_add(td, OBS, TDICT_UINT8, TDICT_NO_DIMS));
        OK(tdict_set_(td, OBS, TDICT_ARRAY(bytes, TDICT_UINT8, TDICT_SHAPE((int64_t)size))));
        assert_round_trip(td);
    }
}

typedef struct progress {
    int64_t calls, done, total;
} progress;

static void note_progress(int64_t done, int64_t total, void *context)
{
    progress *seen = context;
    REQUIRE(done > seen->done && done <= total, "progress is out of order");
    *seen = (progress){seen->calls + 1, done, total};
}

/* Leaves are written 16 MiB at a time, which is either many rows or a part of one. */
START_TEST(a_large_strided_leaf_is_saved_in_pieces_with_progress)
{
    enum { SOURCE_ROWS = 7, REPEATS = 601, WIDTH = 4099 };
    CHOOSE(way, _i);
    AUTO tdict *noise = new_noise(SOURCE_ROWS, WIDTH), *wide = NULL, *turned = NULL, *td = NULL;
    OK(tdict_expand(noise, TDICT_SHAPE(REPEATS, SOURCE_ROWS), &wide));
    OK(tdict_transpose(wide, 0, 1, &turned));
    OK(_i % 2 ? tdict_unsqueeze(turned, 0, &td) : tdict_shallow_copy(turned, &td));
    progress seen = {0};
    OK(tdict_save(td, path,
                  TDICT_OPTS(tdict_save_opts, .format = way->format, .flags = way->flags,
                             .progress = note_progress, .context = &seen)));
    ck_assert(seen.calls == 2 && seen.done == seen.total);
    ck_assert_int_eq(seen.total, (int64_t)SOURCE_ROWS * REPEATS * WIDTH);
    AUTO tdict *opened = open_as(path, TDICT_READ_ONLY);
    ck_assert(dicts_equal(opened, td));
}

START_TEST(the_format_comes_from_the_ending_on_saving_and_from_the_contents_on_opening)
{
    CHOOSE(way, _i);
    AUTO tdict *td = new_sample_for(way, 1);
    tdict_format format;
    OK(tdict_format_from_name(tdict_format_name(way->format), &format));
    ck_assert(format == way->format && tdict_format_for_path(way->name) == format);
    snprintf(path, sizeof path, "%s", scratch_path(way->name));
    OK(tdict_save(td, path, TDICT_OPTS(tdict_save_opts, .flags = way->flags)));
    for (const encoding *other = encodings; other != encodings + ENCODINGS; other++) {
        if (other->format == TDICT_FORMAT_MEMMAP_DIR)
            continue;
        AUTO tdict *opened = NULL;
        ck_assert_int_eq(rename(path, scratch_path(other->name)), 0);
        snprintf(path, sizeof path, "%s", scratch_path(other->name));
        format = TDICT_FORMAT_DEFAULT;
        OK(OPEN(&opened, .format = &format));
        ck_assert(format == way->format && dicts_equal(opened, td));
    }
}

START_TEST(options_that_make_no_sense_are_refused)
{
    AUTO tdict *td = new_sample(1), *opened = NULL;
    tdict_format format;
    ck_assert_int_eq(tdict_format_for_path("MODEL.NPZ"), TDICT_FORMAT_NPZ);
    ck_assert_int_eq(tdict_format_for_path("npz"), TDICT_FORMAT_DEFAULT);
    ck_assert(!tdict_format_name(TDICT_FORMAT_DEFAULT) && !tdict_format_name((tdict_format)9));
    FAILS(tdict_format_from_name("hdf5", &format), TDICT_E_ARG, "hdf5");
    FAILS(save_as(td, path, (tdict_format)9), TDICT_E_ARG, "not a tdict_format");
    FAILS(tdict_save(td, path, TDICT_OPTS(tdict_save_opts, .flags = TDICT_DEFLATE)), TDICT_E_ARG,
          "native");
    FAILS(tdict_save(td, path, TDICT_OPTS(tdict_save_opts, .metadata = "[]")), TDICT_E_ARG,
          "not a JSON object");
    ck_assert(!exists(path));
    OK(tdict_save(td, path, NULL));
    FAILS(OPEN(&opened, .rows = -1), TDICT_E_ARG, "negative");
    FAILS(OPEN(&opened, .key_count = 1), TDICT_E_ARG, "go together");
    FAILS(OPEN(&opened, .flags = TDICT_DEFLATE), TDICT_E_ARG, "flag");
}

START_TEST(opening_gives_the_access_asked_for)
{
    CHOOSE(way, _i);
    tdict_access access = _i / ENCODINGS;
    save_sample_in(way, 1, path);
    AUTO tdict *td = NULL;
    tdict_status status = OPEN(&td, .access = access);
    if (access == TDICT_READ_WRITE && !way->writes_through) {
        FAILS(status, TDICT_E_UNSUPPORTED, "copy-on-write");
        return;
    }
    OK(status);
    uint32_t before = fingerprint(path);
    status = tdict_fill_(td, OBS, tdict_int(9));
    ck_assert_int_eq(status, access == TDICT_READ_ONLY ? TDICT_E_READ_ONLY : TDICT_OK);
    AUTO tdict *other = open_as(path, TDICT_READ_ONLY), *filled = new_sample_for(way, 1);
    OK(tdict_fill_(filled, OBS, tdict_int(9)));
    ck_assert_int_eq(dicts_equal(td, filled), access != TDICT_READ_ONLY);
    ck_assert_int_eq(dicts_equal(other, filled), access == TDICT_READ_WRITE);
    ck_assert_int_eq(fingerprint(path) != before, access == TDICT_READ_WRITE);
    if (access == TDICT_READ_WRITE)
        OK(tdict_flush(td));
}

/* Whether a leaf lies in the mapping of a file whose path starts with `prefix`. */
static bool is_mapped_from(const tdict *td, tdict_key key, const char *prefix)
{
    tdict_array leaf;
    char line[2 * PATH_MAX], real[PATH_MAX], *end;
    bool found = false;
    OK(tdict_peek(td, key, &leaf));
    ck_assert_ptr_nonnull(realpath(prefix, real));
    FILE *maps = fopen("/proc/self/maps", "r");
    while (!found && fgets(line, sizeof line, maps))
        found = strtoull(line, &end, 16) <= (uintptr_t)leaf.data &&
                (uintptr_t)leaf.data < strtoull(end + 1, NULL, 16) && strstr(line, real);
    fclose(maps);
    return found;
}

START_TEST(leaves_are_mapped_and_not_copied_where_the_format_allows)
{
    CHOOSE(way, _i);
    AUTO tdict *td = new_empty(TDICT_SHAPE(3));
    /* An odd number of bytes, which must not push the next leaf out of line. */
    if (way->format != NPY)
        add_ramp(td, TDICT_KEY("first"), TDICT_INT8, TDICT_NO_DIMS, 1);
    add_ramp(td, OBS, TDICT_FLOAT64, TDICT_NO_DIMS, 1);
    OK(save_in(way, td, path));
    AUTO tdict *opened = open_as(path, TDICT_READ_ONLY);
    ck_assert_int_eq(is_mapped_from(opened, OBS, path), way->maps);
}

START_TEST(what_cannot_be_mapped_and_is_over_the_limit_goes_to_a_file)
{
    CHOOSE(way, _i);
    AUTO tdict *td = new_noise(4, MIB / 8), *spilled = NULL, *kept = NULL;
    OK(save_in(way, td, path));
    ck_assert(!mkdir(scratch_path("temp"), 0777) && !setenv("TMPDIR", scratch_path("temp"), 1));
    OK(OPEN(&spilled, .max_memory = MIB / 4, .access = TDICT_COPY_ON_WRITE));
    OK(OPEN(&kept, .max_memory = MIB));
    ck_assert(dicts_equal(spilled, td) && dicts_equal(kept, td));
    ck_assert_int_eq(is_mapped_from(spilled, OBS, scratch_path("temp")), !way->maps);
    ck_assert(!is_mapped_from(kept, OBS, scratch_path("temp")));
    ck_assert_int_eq(count_names(scratch_path("temp")), 0);
    OK(tdict_zero_(spilled));
}

static tdict_status restack(const tdict *td, int dim, tdict **out)
{
    tdict_list *members;
    MUST(tdict_unbind(td, dim, &members));
    tdict_status status =
        tdict_lazy_stack(tdict_list_items(members), tdict_list_size(members), dim, out);
    tdict_list_release(members);
    return status;
}

START_TEST(only_the_keys_and_rows_asked_for_are_opened)
{
    /* The first row, the number asked for, and where they end. */
    static const int64_t ranges[][3] = {
        {0, 0, 3}, {0, 1, 1}, {1, 0, 3}, {1, 1, 2}, {2, INT64_MAX, 3}};
    CHOOSE(way, _i);
    AUTO tdict *grid = new_grid(), *td = NULL, *missing = NULL;
    int stack_dim = _i / ENCODINGS - 1;
    OK(stack_dim < 0 || way->format == NPY ? tdict_shallow_copy(grid, &td)
                                           : restack(grid, stack_dim, &td));
    OK(save_in(way, td, path));
    const tdict_key keys[] = {REWARD, TDICT_KEY("labels")};
    for (int i = 0; i < COUNT(ranges); i++) {
        AUTO tdict *opened = NULL, *some = NULL, *expected = NULL;
        OK(OPEN(&opened, .keys = keys, .key_count = 2, .first_row = ranges[i][0],
                .rows = ranges[i][1]));
        OK(tdict_select(td, keys, 2, 0, &some));
        OK(tdict_index(some, TDICT_RANGE(ranges[i][0], ranges[i][2]), &expected));
        assert_same_entries(opened, expected);
        ck_assert(tdict_is_locked(opened) && tdict_backing_of(opened) == TDICT_FILE);
    }
    FAILS(OPEN(&missing, .keys = &TDICT_KEY("absent"), .key_count = 1), TDICT_E_KEY, "absent");
    OK(OPEN(&missing, .first_row = 5));
    ck_assert_int_eq(tdict_batch_size(missing).dims[0], 0);
}

static tdict_status save_with_metadata(const char *metadata)
{
    AUTO tdict *td = new_sample(1);
    return tdict_save(
        td, path,
        TDICT_OPTS(tdict_save_opts, .format = TDICT_FORMAT_SAFETENSORS, .metadata = metadata));
}

START_TEST(safetensors_keeps_metadata_apart_from_the_structure)
{
    const char *given = "{\"format\":\"pt\",\"é\\\"\":\"a\\u0000b\"}";
    AUTO tdict *td = NULL, *bare = NULL;
    char *found;
    OK(save_with_metadata(given));
    FAILS(save_with_metadata("{\"epoch\":3}"), TDICT_E_ARG, "not a string");
    FAILS(save_with_metadata("[]"), TDICT_E_ARG, "not a JSON object");
    FAILS(save_with_metadata("{"), TDICT_E_ARG, "JSON");
    FAILS(save_with_metadata("{\"tensordict\":\"\"}"), TDICT_E_ARG, "structure");
    OK(OPEN(&td, .metadata = &found));
    ck_assert(is_sample(td, 1));
    ck_assert_str_eq(found, given);
    tdict_string_free(found);
    OK(save_with_metadata(NULL));
    OK(OPEN(&bare, .metadata = &found));
    ck_assert_ptr_null(found);
}

START_TEST(a_checksum_is_that_of_the_elements_in_row_major_order)
{
    AUTO tdict *td = new_empty(TDICT_SHAPE(3, 3)), *turned = NULL, *stack = NULL;
    uint32_t crc;
    OK(tdict_add(td, OBS, TDICT_UINT8, TDICT_NO_DIMS));
    OK(tdict_set_(td, OBS, TDICT_ARRAY("147258369", TDICT_UINT8, TDICT_SHAPE(3, 3))));
    OK(tdict_transpose(td, 0, 1, &turned));
    OK(tdict_checksum(turned, OBS, &crc));
    ck_assert_uint_eq(crc, 0xCBF43926); /* the standard's check value, for "123456789" */
    AUTO tdict *sub = NULL;
    OK(tdict_sub(td, SHUFFLED, &sub));
    OK(tdict_checksum(sub, OBS, &crc));
    ck_assert_uint_eq(crc, leaf_crc32(sub, OBS));
    OK(tdict_lazy_stack((tdict *[]){td, td}, 2, 0, &stack));
    FAILS(tdict_checksum(stack, OBS, &crc), TDICT_E_NO_VIEW, "lazy stack");
    OK(tdict_set_string(td, TASK, "reach"));
    FAILS(tdict_checksum(td, TASK, &crc), TDICT_E_KEY, "non-tensor");
}

static void find_segment(const tdict_segment_info *segment, void *context)
{
    tdict_segment_info *wanted = context;
    if (strcmp(segment->name, wanted->name) == 0)
        *wanted = (tdict_segment_info){wanted->name, segment->bytes, segment->in_use};
}

static tdict_segment_info listed(const char *name)
{
    tdict_segment_info found = {.name = name, .bytes = -1};
    OK(tdict_shm_list(find_segment, &found));
    return found;
}

START_TEST(named_segments_are_listed_with_their_size_and_whether_they_are_used)
{
    if (!mount_private_tmpfs("/dev/shm", 0))
        SKIP(NO_MOUNTS);
    AUTO tdict *td = new_bulk(MIB);
    pid_t child = fork();
    if (!child)
        _exit(tdict_share_memory_(td, "dead") || raise(SIGKILL));
    assert_child_killed(child);
    OK(tdict_share_memory_(td, "live"));
    write_text("/dev/shm/foreign", "another program's");
    ck_assert(listed("live").in_use && !listed("dead").in_use);
    ck_assert_int_eq(listed("live").bytes, stat_of("/dev/shm/live").st_blocks * 512);
    ck_assert_int_eq(listed("dead").bytes, listed("live").bytes);
    ck_assert_int_eq(listed("foreign").bytes, -1);
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("formats");
    TCase *tests = add_case(suite, "formats");
    tcase_add_checked_fixture(tests, choose_path, NULL);
    add_encoding_test(tests, every_kind_of_entry_comes_back, 1);
    tcase_add_loop_test(tests, a_manifest_of_version_1_still_opens, 0, 2);
    add_encoding_test(tests, every_dtype_comes_back_or_is_refused_by_key, 1);
    add_encoding_test(tests, float4_comes_back_or_is_refused_by_key, 1);
    add_encoding_test(tests, views_and_sub_dicts_are_saved_as_what_they_show, 1);
    add_encoding_test(tests, stacks_stay_stacks, 1);
    add_encoding_test(tests, a_stack_saved_as_ragged_leaves_comes_back_as_a_stack, 1);
    add_encoding_test(tests, dicts_and_leaves_without_elements_or_dims_come_back, 1);
    add_encoding_test(tests, an_odd_key_comes_back_or_is_refused_by_name, 1);
    add_encoding_test(tests, keys_that_would_get_the_same_name_stay_apart, 1);
    add_encoding_test(tests, the_deepest_dict_and_a_long_value_come_back, 1);
    add_encoding_test(tests, a_leaf_that_holds_the_bytes_of_another_file_is_not_taken_for_it, 1);
    add_encoding_test(tests, a_large_strided_leaf_is_saved_in_pieces_with_progress, 1);
    add_encoding_test(
        tests, the_format_comes_from_the_ending_on_saving_and_from_the_contents_on_opening, 1);
    tcase_add_test(tests, options_that_make_no_sense_are_refused);
    tcase_add_loop_test(tests, opening_gives_the_access_asked_for, 0, ACCESS_MODES * ENCODINGS);
    add_encoding_test(tests, leaves_are_mapped_and_not_copied_where_the_format_allows, 1);
    add_encoding_test(tests, what_cannot_be_mapped_and_is_over_the_limit_goes_to_a_file, 1);
    add_encoding_test(tests, only_the_keys_and_rows_asked_for_are_opened, 3);
    tcase_add_test(tests, safetensors_keeps_metadata_apart_from_the_structure);
    tcase_add_test(tests, a_checksum_is_that_of_the_elements_in_row_major_order);
    tcase_add_test(tests, named_segments_are_listed_with_their_size_and_whether_they_are_used);
    return suite;
}
