/* Checkpoints that TorchRL wrote, whole and damaged. tests/data/README.md says what they hold. */
#include "support/files.h"
#include "support/replay.h"

#include <dirent.h>
#include <limits.h>
#include <math.h>

#define STORAGE "storage/storage_metadata.json"
#define WRITER "writer/metadata.json"
#define SAMPLER "sampler/sampler_metadata.json"
#define MASSES "sampler/sumtree.memmap"
#define PRIORITIZED "torchrl/prioritized"
#define PYTREE "torchrl/pytree"
#define TREE_OF(tensors) "{\"len\": 3, \"is_pytree\": true, \"metadata\": {" tensors "}}"
#define INT64S(key, shape) "\"" key "\": {\"dtype\": \"torch.int64\", \"shape\": " shape "}"

enum { CAPACITY = 6, ADDED = 8, DRAWS = 600 };

static void copy_tree(const char *from, const char *to)
{
    DIR *directory = opendir(from);
    if (!directory) {
        size_t size;
        AUTO_FREE char *contents = read_file(from, &size);
        write_file(to, contents, size);
        return;
    }
    ck_assert_int_eq(mkdir(to, 0700), 0);
    for (const struct dirent *it; (it = readdir(directory));) {
        char inner_from[PATH_MAX], inner_to[PATH_MAX];
        snprintf(inner_from, sizeof inner_from, "%s/%s", from, it->d_name);
        snprintf(inner_to, sizeof inner_to, "%s/%s", to, it->d_name);
        if (it->d_name[0] != '.')
            copy_tree(inner_from, inner_to);
    }
    closedir(directory);
}

/* Copy a checkpoint to "copy", with other text in one file, or for NULL without that. Returns the
 * file's path. */
static const char *copy_changed(const char *original, const char *file, const char *text)
{
    char name[PATH_MAX];
    copy_tree(data_path(original), scratch_path("copy"));
    snprintf(name, sizeof name, "copy/%s", file);
    remove_tree(scratch_path(name));
    if (text)
        write_text(scratch_path(name), text);
    return scratch_path(name);
}

static tdict_replay *load(const char *path)
{
    tdict_replay *replay;
    OK(tdict_replay_load(path, NULL, &replay));
    return replay;
}

static void assert_counts(const tdict_replay *replay, int capacity, int size, int cursor)
{
    ck_assert_int_eq(tdict_replay_capacity(replay), capacity);
    ck_assert_int_eq(tdict_replay_size(replay), size);
    ck_assert_int_eq(tdict_replay_cursor(replay), cursor);
}

static tdict *sample(tdict_replay *replay, tdict_shape batch, const tdict_sample_opts *opts)
{
    tdict *rows;
    OK(tdict_new(batch, &rows));
    put_zeros(rows, NUMBER, TDICT_INT64, TDICT_NO_DIMS);
    OK(tdict_replay_sample(replay, rows, opts, 0));
    return rows;
}

#define NUMBERS_BY(...) SAMPLING(.flags = TDICT_SKIP_MISSING, .seed = 1, .sampler = __VA_ARGS__)

/* Each position's (priority + eps) ^ alpha, the least of which is 1. */
static void assert_masses(tdict_replay *replay, const double masses[CAPACITY])
{
    int64_t ids[DRAWS];
    float weights[DRAWS];
    unsigned seen = 0;
    AUTO tdict *rows =
        sample(replay, TDICT_SHAPE(DRAWS),
               NUMBERS_BY(TDICT_SAMPLE_PRIORITIZED, .beta = 1, .ids = ids, .weights = weights));
    for (int i = 0; i < DRAWS; i++) {
        ck_assert_double_eq_tol(weights[i], 1 / masses[ids[i] % CAPACITY], 1e-6);
        seen |= 1u << ids[i] % CAPACITY;
    }
    ck_assert_uint_eq(seen, (1u << CAPACITY) - 1);
}

static void add_a_row(tdict_replay *replay)
{
    AUTO tdict *row = NULL;
    OK(tdict_index_copy(tdict_replay_data(replay), TDICT_RANGE(1, 2), NULL, &row));
    numbers_in(row)[0] = 99;
    OK(tdict_replay_extend(replay, row, 0, NULL));
}

START_TEST(a_wrapped_buffer_goes_on_where_it_was_and_leaves_the_checkpoint_alone)
{
    copy_tree(data_path(PRIORITIZED), scratch_path("copy"));
    uint32_t before = fingerprint(scratch_path("copy"));
    AUTO_REPLAY tdict_replay *replay = load(scratch_path("copy"));
    assert_counts(replay, CAPACITY, CAPACITY, ADDED);
    ASSERT_VALUES(tdict_replay_data(replay), TDICT_KEY("collector", "traj_ids"), 1, 2, 0, 0, 1, 1);
    add_a_row(replay);
    ASSERT_VALUES(tdict_replay_data(replay), NUMBER, 6, 7, 99, 3, 4, 5);
    ck_assert_uint_eq(fingerprint(scratch_path("copy")), before);
}
END_TEST

START_TEST(priorities_are_kept_and_a_new_row_gets_the_highest)
{
    AUTO_REPLAY tdict_replay *replay = load(data_path(PRIORITIZED));
    assert_masses(replay, (double[]){1, 2, 3, 4, 5, 6});
    add_a_row(replay);
    set_priority(replay, 7, 16);
    assert_masses(replay, (double[]){1, 4, 6, 4, 5, 6});
}
END_TEST

START_TEST(an_episode_runs_over_the_end_of_the_ring)
{
    AUTO_REPLAY tdict_replay *replay = load(data_path(PRIORITIZED));
    AUTO tdict *rows = sample(replay, TDICT_SHAPE(4, 3), NUMBERS_BY(TDICT_SAMPLE_SLICES));
    ASSERT_VALUES(rows, NUMBER, 4, 5, 6, 4, 5, 6, 4, 5, 6, 4, 5, 6);
}
END_TEST

START_TEST(a_partly_filled_pytree_loads_into_a_file_as_nested_dicts)
{
    AUTO_REPLAY tdict_replay *replay = NULL;
    AUTO_REPLAY tdict_replay *opened = NULL;
    OK(tdict_replay_load(data_path(PYTREE), TDICT_IN_FILE(scratch_path("ring")), &replay));
    OK(tdict_replay_open(scratch_path("ring"), &opened));
    assert_counts(opened, 5, 3, 3);
    ASSERT_VALUES(tdict_replay_data(opened), NUMBER, 0, 1, 2, 0, 0);
    ASSERT_VALUES(tdict_replay_data(opened), TDICT_KEY("next", "obs"), 0, 1, 2, 3, 4, 5, 0, 0, 0,
                  0);
}
END_TEST

START_TEST(opening_a_checkpoint_as_a_dict_says_what_to_do)
{
    assert_refused(data_path(PRIORITIZED), TDICT_E_FORMAT, "tdict_replay_load()");
}
END_TEST

/* As from older releases, and writers that are not round-robin. */
static const struct {
    const char *text;
    int cursor;
} writers[] = {
    {"{\"cursor\": 2}", ADDED},
    {"{\"cursor\": 2, \"write_count\": 602}", 602},
    {"{\"cursor\": 2, \"write_count\": 603}", ADDED},
    {"{\"cursor\": 2, \"write_count\": 9223372036854775802}", ADDED},
    {NULL, CAPACITY},
};

START_TEST(rows_keep_their_positions_whatever_the_writer_recorded)
{
    copy_changed(PRIORITIZED, WRITER, writers[_i].text);
    AUTO_REPLAY tdict_replay *replay = load(scratch_path("copy"));
    assert_counts(replay, CAPACITY, CAPACITY, writers[_i].cursor);
    ASSERT_VALUES(tdict_replay_data(replay), NUMBER, 6, 7, 2, 3, 4, 5);
}
END_TEST

static void assert_copy_is_refused(tdict_status status, const char *words)
{
    tdict_replay *replay;
    int descriptors = count_descriptors();
    FAILS(tdict_replay_load(scratch_path("copy"), TDICT_IN_FILE(scratch_path("ring")), &replay),
          status, words);
    ck_assert_ptr_nonnull(strstr(tdict_last_error(), scratch_path("copy")));
    ck_assert_ptr_null(replay);
    ck_assert(!exists(scratch_path("ring")));
    ck_assert_int_eq(count_descriptors(), descriptors);
}

static const struct {
    const char *checkpoint, *file, *text;
    tdict_status status;
    const char *words;
} damages[] = {
    {PRIORITIZED, STORAGE, NULL, TDICT_E_NOT_FOUND, STORAGE},
    {PRIORITIZED, STORAGE, "{\"len\": 6", TDICT_E_FORMAT, STORAGE},
    {PRIORITIZED, STORAGE, "[]", TDICT_E_FORMAT, "has no \"len\""},
    {PRIORITIZED, STORAGE, "{\"len\": -1}", TDICT_E_FORMAT, "has no \"len\""},
    {PRIORITIZED, STORAGE, "{\"len\": 7}", TDICT_E_FORMAT, "\"len\", 7, is more than"},
    {PRIORITIZED, "storage/meta.json", NULL, TDICT_E_NOT_FOUND, "meta.json"},
    {PRIORITIZED, "storage/number.memmap", "short", TDICT_E_FORMAT, "number.memmap"},
    {PRIORITIZED, WRITER, "", TDICT_E_FORMAT, WRITER},
    {PRIORITIZED, WRITER, "{\"cursor\": 6}", TDICT_E_FORMAT, "6, is not in a storage of 6"},
    {PRIORITIZED, WRITER, "{\"cursor\": -1}", TDICT_E_FORMAT, "-1, is not in a storage of 6"},
    {PRIORITIZED, SAMPLER, "{\"_alpha\": 0.5}", TDICT_E_FORMAT, "\"_eps\" is not a number"},
    {PRIORITIZED, SAMPLER, "{\"_alpha\": -1, \"_eps\": 0}", TDICT_E_FORMAT, "alpha"},
    {PRIORITIZED, MASSES, NULL, TDICT_E_NOT_FOUND, MASSES},
    {PRIORITIZED, MASSES, "12345678", TDICT_E_UNSUPPORTED, "one priority for each of 6 rows"},
    {PYTREE, "storage/next", NULL, TDICT_E_NOT_FOUND, "next.obs"},
    {PYTREE, "storage/next/obs.memmap", "short", TDICT_E_FORMAT, "next.obs"},
    {PYTREE, STORAGE, TREE_OF(""), TDICT_E_FORMAT, "describes no tensors"},
    {PYTREE, STORAGE, TREE_OF(INT64S("number", "[]")), TDICT_E_FORMAT, "no rows"},
    {PYTREE, STORAGE, TREE_OF(INT64S("number", "[4000000000]")), TDICT_E_FORMAT, "number"},
    {PYTREE, STORAGE, TREE_OF(INT64S("../storage/number", "[5]")), TDICT_E_FORMAT, "no file name"},
    {PYTREE, STORAGE, TREE_OF(INT64S("next/obs", "[5]")), TDICT_E_FORMAT, "no file name"},
    {PYTREE, STORAGE, TREE_OF(INT64S("number", "[5]") "," INT64S("next.obs", "[1, 5]")),
     TDICT_E_FORMAT, "next.obs"},
};

START_TEST(a_damaged_checkpoint_is_refused_by_name_and_leaves_nothing_behind)
{
    copy_changed(damages[_i].checkpoint, damages[_i].file, damages[_i].text);
    assert_copy_is_refused(damages[_i].status, damages[_i].words);
}
END_TEST

START_TEST(the_files_tell_a_dot_in_a_key_from_a_level)
{
    AUTO_REPLAY tdict_replay *replay = NULL;
    copy_changed(PYTREE, STORAGE, TREE_OF(INT64S("a.b", "[5]") "," INT64S("next.c.d", "[5]")));
    copy_tree(scratch_path("copy/storage/number.memmap"), scratch_path("copy/storage/a.b.memmap"));
    copy_tree(scratch_path("copy/storage/number.memmap"),
              scratch_path("copy/storage/next/c.d.memmap"));
    OK(tdict_replay_load(scratch_path("copy"), NULL, &replay));
    ASSERT_VALUES(tdict_replay_data(replay), TDICT_KEY("a.b"), 0, 1, 2, 0, 0);
    ASSERT_VALUES(tdict_replay_data(replay), TDICT_KEY("next", "c.d"), 0, 1, 2, 0, 0);
    copy_tree(scratch_path("copy/storage/number.memmap"),
              scratch_path("copy/storage/next.c.d.memmap"));
    assert_copy_is_refused(TDICT_E_FORMAT, "two files could be its own");
}
END_TEST

START_TEST(a_checkpoint_of_whole_trajectories_is_refused)
{
    AUTO tdict *td = NULL;
    copy_changed(PRIORITIZED, WRITER, NULL);
    OK(tdict_new(TDICT_NO_DIMS, &td));
    OK(tdict_set_json(td, TDICT_KEY("_storage_shape"), "[6]"));
    OK(tdict_save(td, scratch_path("flat/"), NULL));
    ck_assert(
        !rename(scratch_path("flat/meta.json"), scratch_path("copy/storage/meta.json")) &&
        !rename(scratch_path("flat/_storage_shape"), scratch_path("copy/storage/_storage_shape")));
    assert_copy_is_refused(TDICT_E_UNSUPPORTED, "flat or nested checkpointer");
}
END_TEST

START_TEST(a_priority_that_is_negative_or_nan_is_refused)
{
    const double masses[CAPACITY] = {1, 2, 3, _i ? NAN : -1, 5, 6};
    write_file(copy_changed(PRIORITIZED, MASSES, NULL), masses, sizeof masses);
    assert_copy_is_refused(TDICT_E_FORMAT, "priority 3 is");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("torchrl");
    TCase *tests = add_case(suite, "torchrl");
    tcase_add_test(tests, a_wrapped_buffer_goes_on_where_it_was_and_leaves_the_checkpoint_alone);
    tcase_add_test(tests, priorities_are_kept_and_a_new_row_gets_the_highest);
    tcase_add_test(tests, an_episode_runs_over_the_end_of_the_ring);
    tcase_add_test(tests, a_partly_filled_pytree_loads_into_a_file_as_nested_dicts);
    tcase_add_test(tests, opening_a_checkpoint_as_a_dict_says_what_to_do);
    tcase_add_loop_test(tests, rows_keep_their_positions_whatever_the_writer_recorded, 0,
                        COUNT(writers));
    tcase_add_loop_test(tests, a_damaged_checkpoint_is_refused_by_name_and_leaves_nothing_behind, 0,
                        COUNT(damages));
    tcase_add_loop_test(tests, a_priority_that_is_negative_or_nan_is_refused, 0, 2);
    tcase_add_test(tests, the_files_tell_a_dot_in_a_key_from_a_level);
    tcase_add_test(tests, a_checkpoint_of_whole_trajectories_is_refused);
    return suite;
}
