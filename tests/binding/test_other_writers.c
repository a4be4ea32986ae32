/* Saving by a writer that is not the library's, and to the path that a dict is mapped from. */
#include "support/files.h"
#include "support/kinds.h"

#include <limits.h>
#include <stdio.h>

static char given[PATH_MAX];

/* `context` is the status to end with. */
static tdict_status write_sample(const char *directory, void *context)
{
    char meta[PATH_MAX + 16];
    snprintf(given, sizeof given, "%s", directory);
    snprintf(meta, sizeof meta, "%s/meta.json", directory);
    ck_assert_int_eq(count_names(directory), 0);
    write_text(meta, "{\"shape\": [5], \"_type\": \"<class 'tensordict._td.TensorDict'>\"}");
    return *(tdict_status *)context;
}

START_TEST(a_directory_is_replaced_only_if_the_writer_succeeds)
{
    tdict_status outcome = _i ? TDICT_E_INTERRUPTED : TDICT_OK;
    bool found = true;
    OK(save_as(dense_sample(), scratch_path("d"), TDICT_FORMAT_MEMMAP_DIR));
    ck_assert_int_eq(tdict_replace_directory(scratch_path("d"), write_sample, &outcome), outcome);
    OK(tdict_finish_save(scratch_path("d"), &found));
    ck_assert(!found && !exists(given));
    ASSERT_BATCH(MADE(tdict_open, scratch_path("d"), NULL), _i ? "[3, 2]" : "[5]");
}
END_TEST

START_TEST(a_temporary_directory_leaves_nothing_behind)
{
    OK(tdict_with_temp_directory(scratch_path("file"), write_sample, &(tdict_status){TDICT_OK}));
    ck_assert(*given && !count_names(scratch_path(".")));
    FAILS(tdict_with_temp_directory(scratch_path("no/file"), write_sample, NULL), TDICT_E_NOT_FOUND,
          "no/file");
}
END_TEST

START_TEST(a_dict_remakes_its_own_file_only_if_it_will_reopen_that)
{
    tdict *td = dense_sample();
    bool is_saved;
    OK(tdict_memmap_(td, scratch_path("a")));
    OK(tdict_is_saved_at(td, scratch_path("a"), NULL, &is_saved));
    ck_assert(is_saved && tdict_writes_to(td, scratch_path("a")));
    OK(tdict_unlock(td));
    OK(tdict_delete(td, N));
    OK(tdict_is_saved_at(td, scratch_path("a"), NULL, &is_saved));
    ck_assert(!is_saved);
    ck_assert_int_eq(tdict_save(td, scratch_path("a"), NULL), TDICT_E_STATE);
    OK(tdict_save(td, scratch_path("a"), TDICT_OPTS(tdict_save_opts, .flags = TDICT_WILL_REOPEN)));
    ck_assert(!tdict_writes_to(td, scratch_path("a")));
    ASSERT_KEYS(MADE(tdict_open, scratch_path("a"), NULL), "a");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("other writers");
    TCase *tests = add_kinds_case(suite, "other writers");
    tcase_add_loop_test(tests, a_directory_is_replaced_only_if_the_writer_succeeds, 0, 2);
    tcase_add_test(tests, a_temporary_directory_leaves_nothing_behind);
    tcase_add_test(tests, a_dict_remakes_its_own_file_only_if_it_will_reopen_that);
    return suite;
}
