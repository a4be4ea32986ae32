/* However a save ends, in any format, the path holds the whole old dict or the whole new one. */
#include "support/faults.h"
#include "support/files.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { OLD = 1, NEW = 50, MIB = 1 << 20, LATE_LEAVES = 70, OVER_ONE_PIECE = 17 * MIB };

static char directory[PATH_MAX], path[PATH_MAX];
static const encoding *way;

/* In memory if that is permitted, since thousands of files are made. */
static void choose_path(void)
{
    mount_private_tmpfs(scratch_path(""), 0);
    ck_assert_ptr_nonnull(realpath(scratch_path(""), directory));
    ck_assert_int_lt(snprintf(path, sizeof path, "%s/saved", directory), sizeof path);
}

static void limit_file_system(void)
{
    fault_limit_file_system(true);
}

static void free_file_system(void)
{
    fault_limit_file_system(false);
}

static bool is_folder(void)
{
    return way->format == TDICT_FORMAT_MEMMAP_DIR;
}

static bool holds(double first)
{
    return holds_sample_in(way, path, first);
}

static bool has_leftovers(void)
{
    return count_names(directory) != 1 || exists(scratch_path("saved/.%tdict-save")) ||
           exists(scratch_path("saved/.%tdict-old"));
}

static void assert_only_the_old(void)
{
    ck_assert(!has_leftovers() && holds(OLD));
}

static tdict_status save_with_fault(fault planned, bool *occurred)
{
    AUTO tdict *td = new_sample_for(way, NEW);
    fault_arm(planned);
    tdict_status status = save_in(way, td, path);
    *occurred = fault_disarm();
    return status;
}

/* The calls of the last save that are among `wanted`, with runs of one call shortened to one. */
static const char *calls_among(const char *wanted)
{
    static char kept[1024];
    char name[32], word[36], last[32] = "";
    size_t used = 0;
    kept[0] = '\0';
    for (const char *at = fault_trace(); sscanf(at, "%31s", name) == 1; at += strlen(name) + 1) {
        snprintf(word, sizeof word, " %s ", name);
        if (!strstr(wanted, word) || !strcmp(name, last) || used >= sizeof kept)
            continue;
        used += (size_t)snprintf(kept + used, sizeof kept - used, "%s ", name);
        memcpy(last, name, sizeof last);
    }
    return kept;
}

/* Some calls can be done without, as when there is another way to the same end. */
START_TEST(a_failure_of_any_system_call_leaves_the_old_or_the_new)
{
    CHOOSE(way, _i);
    bool full = _i / ENCODINGS % 2, replaces = _i / ENCODINGS / 2;
    int descriptors = count_descriptors(), failures = 0;
    fault planned = {ANY_SYSTEM_CALL, .error = full ? ENOSPC : EIO};
    for (bool occurred = true; occurred; planned.position++) {
        save_sample_in(way, OLD, path);
        REQUIRE(!has_leftovers(), "a later save does not clear up");
        if (!replaces)
            remove_tree(path);
        tdict_status status = save_with_fault(planned, &occurred);
        int error = errno;
        if (status) {
            FAILS(status, full ? TDICT_E_NO_SPACE : TDICT_E_OS, path);
            ck_assert(occurred && (full || error == EIO));
            failures++;
        }
        if (!status || strstr(tdict_last_error(), "cannot sync the directory") ||
            strstr(tdict_last_error(), "the save is unfinished"))
            REQUIRE(holds(NEW), "the new is not in place after %s", fault_trace());
        else
            REQUIRE(replaces ? holds(OLD) : !exists(path), "the path changed in %s", fault_trace());
        ck_assert_int_eq(count_descriptors(), descriptors);
    }
    ck_assert_int_ge(failures, 5);
}

START_TEST(no_failure_to_write_or_sync_goes_unreported)
{
    static const char *const vital[] = {"pwrite", "fsync"};
    CHOOSE(way, _i);
    fault planned = {vital[_i / ENCODINGS], .error = EIO};
    for (bool occurred = true; occurred; planned.position++) {
        save_sample_in(way, OLD, path);
        tdict_status status = save_with_fault(planned, &occurred);
        ck_assert_int_eq(status, occurred ? TDICT_E_OS : TDICT_OK);
        ck_assert_int_eq(count_names(directory), 1);
    }
    ck_assert_int_gt(planned.position, 1);
}

/* Most descriptors are of directories, or only read. A directory has five files. */
START_TEST(a_failure_to_close_a_written_file_fails_the_save)
{
    CHOOSE(way, _i);
    int failures = 0;
    fault planned = {"close", .error = EDQUOT};
    for (bool occurred = true; occurred; planned.position++) {
        save_sample_in(way, OLD, path);
        tdict_status status = save_with_fault(planned, &occurred);
        failures += status != TDICT_OK;
        ck_assert(holds(status ? OLD : NEW));
    }
    ck_assert_int_eq(failures, is_folder() ? 5 : 1);
}

START_TEST(no_interruption_fails_a_save)
{
    CHOOSE(way, _i);
    fault planned = {_i / ENCODINGS ? "close" : ANY_SYSTEM_CALL, .error = EINTR};
    for (bool occurred = true; occurred; planned.position++) {
        save_sample_in(way, OLD, path);
        MUST(save_with_fault(planned, &occurred));
        REQUIRE(!has_leftovers() && holds(NEW), "after %s", fault_trace());
    }
    ck_assert_int_gt(planned.position, 1);
}

static void kill_midway(int64_t done, int64_t total, void *unused)
{
    (void)done, (void)total, (void)unused;
    raise(SIGKILL);
}

START_TEST(a_save_clears_what_killed_saves_of_other_names_left)
{
    CHOOSE(way, _i);
    AUTO tdict *large = new_bulk(OVER_ONE_PIECE);
    for (int step = 0; step < 3; step++) {
        pid_t child = fork();
        if (!child)
            _exit(tdict_save(
                large, scratch_path((char[]){(char)('a' + step), '\0'}),
                TDICT_OPTS(tdict_save_opts, .format = way->format, .progress = kill_midway)));
        assert_child_killed(child);
        ck_assert_int_eq(count_names(directory), 1);
    }
    save_sample_in(way, OLD, path);
    assert_only_the_old();
}

static int saves_meanwhile;

static void save_meanwhile(int64_t done, int64_t total, void *name)
{
    if (done < total)
        save_sample_in(way, NEW, scratch_path(name));
    saves_meanwhile += done < total;
}

START_TEST(a_save_leaves_one_that_is_under_way_alone)
{
    CHOOSE(way, _i);
    AUTO tdict *large = new_bulk(OVER_ONE_PIECE);
    OK(tdict_save(large, path,
                  TDICT_OPTS(tdict_save_opts, .format = way->format, .progress = save_meanwhile,
                             .context = is_folder() ? "other" : "saved")));
    AUTO tdict *saved = open_as(path, TDICT_READ_ONLY);
    ck_assert(saves_meanwhile && dicts_equal(saved, large));
}

START_TEST(a_save_killed_at_any_system_call_leaves_the_old_or_the_new)
{
    CHOOSE(way, _i);
    fault planned = {ANY_SYSTEM_CALL, .error = FAULT_KILL};
    for (int status = 1; status; planned.position++) {
        save_sample_in(way, OLD, path);
        REQUIRE(!has_leftovers(), "a later save does not clear up");
        pid_t child = fork();
        if (!child)
            _exit(save_with_fault(planned, &(bool){0}));
        ck_assert_int_eq(waitpid(child, &status, 0), child);
        ck_assert(!status || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
        ck_assert(holds(NEW) || (status && holds(OLD)));
    }
    ck_assert_int_gt(planned.position, 5);
}

static tdict *versions[2];

static void save_both(void)
{
    for (int i = 0; i < 2; i++)
        if (save_in(way, versions[i], path))
            _exit(1);
}

START_TEST(sigkill_at_a_random_moment_leaves_the_old_or_the_new)
{
    CHOOSE(way, _i);
    AUTO tdict *one = versions[0] = new_noise(4, 100000), *other = versions[1] = new_noise(3, 7);
    save_both();
    for (int round = 0; round < 12; round++) {
        kill_at_random(save_both, 10000);
        AUTO tdict *td = open_as(path, TDICT_READ_ONLY);
        ck_assert(dicts_equal(td, tdict_batch_size(td).dims[0] == 4 ? one : other));
    }
    OK(save_in(way, one, path));
    ck_assert_int_eq(count_names(directory), 1);
}

static const fault harmless[] = {{"fallocate", .error = EINTR},
                                 {"fallocate", .error = EOPNOTSUPP, .persistent = true},
                                 {"pwrite", .error = EINTR},
                                 {"pwrite", .error = FAULT_SHORT_WRITE, .persistent = true}};

START_TEST(a_save_carries_on_after_interruptions_and_short_writes)
{
    CHOOSE(way, _i);
    for (int i = 0; i < COUNT(harmless); i++) {
        bool occurred;
        save_sample_in(way, OLD, path);
        OK(save_with_fault(harmless[i], &occurred));
        ck_assert(holds(NEW));
        /* Archives and snapshots do not know their size, and so reserve nothing. */
        ck_assert_int_eq(occurred, way->writes_through || !strcmp(harmless[i].function, "pwrite"));
    }
}

#define DURABILITY " pwrite fsync syncfs linkat renameat renameat2 "

START_TEST(data_is_synced_before_it_gets_its_name_and_the_name_after)
{
    static const char *const expected[2][2] = {
        {"pwrite fsync linkat fsync ", "pwrite fsync linkat renameat fsync "},
        {"pwrite fsync pwrite fsync pwrite fsync pwrite fsync pwrite fsync renameat fsync ",
         "pwrite fsync pwrite fsync pwrite fsync pwrite fsync pwrite fsync renameat renameat2 "
         "fsync renameat "}};
    CHOOSE(way, _i);
    for (int replaces = 0; replaces < 2; replaces++) {
        OK(save_with_fault((fault){.function = "none"}, &(bool){0}));
        ck_assert_str_eq(calls_among(DURABILITY), expected[is_folder()][replaces]);
    }
}

START_TEST(a_directory_of_many_files_is_synced_as_a_whole)
{
    AUTO tdict *td = new_many_leaves(LATE_LEAVES);
    fault_arm((fault){"syncfs", .error = EIO});
    FAILS(save_as(td, path, TDICT_FORMAT_MEMMAP_DIR), TDICT_E_OS, "cannot write to disk");
    ck_assert_int_eq(count_names(directory), 0);
    fault_arm((fault){.function = "none"});
    OK(save_as(td, path, TDICT_FORMAT_MEMMAP_DIR));
    ck_assert_str_eq(calls_among(" pwrite syncfs renameat "), "pwrite syncfs renameat ");
}

START_TEST(a_full_disk_keeps_the_old)
{
    CHOOSE(way, _i);
    if (!mount_private_tmpfs(directory, MIB))
        SKIP(NO_MOUNTS);
    AUTO tdict *large = new_noise(2, MIB);
    save_sample_in(way, OLD, path);
    FAILS(save_in(way, large, path), TDICT_E_NO_SPACE, path);
    assert_only_the_old();
}

/* SIGXFSZ keeps its default action, which would end the test. */
START_TEST(a_limit_on_file_size_is_an_error_and_not_a_signal)
{
    CHOOSE(way, _i);
    AUTO tdict *large = new_noise(2, MIB);
    save_sample_in(way, OLD, path);
    uint64_t before = set_soft_limit(RLIMIT_FSIZE, MIB);
    tdict_status status = save_in(way, large, path);
    set_soft_limit(RLIMIT_FSIZE, before);
    FAILS(status, TDICT_E_LIMIT, "ulimit -f");
    assert_only_the_old();
}

START_TEST(a_dict_can_be_saved_over_what_it_is_mapped_from)
{
    CHOOSE(way, _i);
    save_sample_in(way, OLD, path);
    AUTO tdict *mapped = open_as(path, TDICT_READ_ONLY), *expected = new_sample_for(way, OLD);
    OK(save_in(way, mapped, path));
    assert_only_the_old();
    save_sample_in(way, NEW, path);
    ck_assert(dicts_equal(mapped, expected) && holds(NEW));
    OK(save_in(way, mapped, path));
    assert_only_the_old();
}

START_TEST(what_exists_is_kept_if_the_flags_say_so)
{
    CHOOSE(way, _i);
    AUTO tdict *old = new_sample_for(way, OLD), *td = new_sample_for(way, NEW);
    const tdict_save_opts *opts =
        TDICT_OPTS(tdict_save_opts, .format = way->format, .flags = way->flags | TDICT_NO_REPLACE);
    OK(tdict_save(old, path, opts));
    FAILS(tdict_save(td, path, opts), TDICT_E_EXISTS, path);
    assert_only_the_old();
}

START_TEST(a_save_keeps_the_permissions)
{
    CHOOSE(way, _i);
    save_sample_in(way, OLD, path);
    ck_assert_int_eq(chmod(path, 0710), 0);
    save_sample_in(way, NEW, path);
    ck_assert_int_eq(stat_of(path).st_mode & 0777, 0710);
}

START_TEST(a_save_through_links_reaches_their_target)
{
    CHOOSE(way, _i);
    ck_assert_int_eq(symlink("saved", scratch_path("link")) | symlink("link", scratch_path("to")),
                     0);
    for (int first = OLD; first <= NEW; first += NEW - OLD) {
        save_sample_in(way, first, scratch_path("to"));
        ck_assert(holds(first) && holds_sample_in(way, scratch_path("to"), first));
    }
    ck_assert_int_eq(count_names(directory), 3);
}

START_TEST(writes_reach_the_path_after_any_handle_is_saved_to_it)
{
    CHOOSE(way, _i);
    if (!way->writes_through)
        SKIP("the format cannot be opened to write");
    save_sample_in(way, OLD, path);
    AUTO tdict *writer = open_as(path, TDICT_READ_WRITE);
    AUTO tdict *saver = open_as(path, (tdict_access)(_i / ENCODINGS));
    OK(save_in(way, saver, path));
    OK(save_in(way, writer, path));
    OK(tdict_fill_(writer, OBS, tdict_int(7)));
    OK(tdict_flush(writer));
    AUTO tdict *saved = open_as(path, TDICT_READ_ONLY);
    ASSERT_VALUES(saved, OBS, 7, 7, 7, 7, 7, 7, 7, 7);
}

START_TEST(a_file_is_not_made_anew_under_its_writer)
{
    CHOOSE(way, _i);
    if (!way->writes_through || is_folder())
        SKIP("the format is not one file that can be opened to write");
    save_sample_in(way, OLD, path);
    tdict *writer = open_as(path, TDICT_READ_WRITE);
    AUTO tdict *changed = open_as(path, TDICT_COPY_ON_WRITE), *rows = NULL;
    OK(tdict_fill_(changed, OBS, tdict_int(7)));
    OK(tdict_index(writer, TDICT_RANGE(0, 2), &rows));
    FAILS(save_in(way, changed, path), TDICT_E_STATE, "open to write");
    FAILS(save_in(way, rows, path), TDICT_E_STATE, "open to write");
    assert_only_the_old();
    tdict_release(writer);
    tdict_release(rows);
    rows = NULL;
    OK(save_in(way, changed, path));
    AUTO tdict *saved = open_as(path, TDICT_READ_ONLY);
    ck_assert(dicts_equal(saved, changed));
}

START_TEST(an_open_file_takes_no_descriptor)
{
    CHOOSE(way, _i);
    save_sample_in(way, OLD, path);
    int descriptors = count_descriptors();
    AUTO tdict *reader = open_as(path, TDICT_READ_ONLY), *copy = open_as(path, TDICT_COPY_ON_WRITE);
    AUTO tdict *writer = way->writes_through ? open_as(path, TDICT_READ_WRITE) : NULL;
    ck_assert_int_eq(count_descriptors(), descriptors);
    ck_assert(dicts_equal(reader, copy) && (!writer || dicts_equal(reader, writer)));
}

START_TEST(a_fifo_is_not_replaced_and_a_missing_directory_is_not_made)
{
    CHOOSE(way, _i);
    AUTO tdict *td = new_sample_for(way, NEW);
    ck_assert_int_eq(mkfifo(path, 0600), 0);
    FAILS(save_in(way, td, path), TDICT_E_EXISTS, path);
    FAILS(save_in(way, td, scratch_path("missing/saved")), TDICT_E_NOT_FOUND, "missing/saved");
    ck_assert(S_ISFIFO(stat_of(path).st_mode) && count_names(directory) == 1);
}

static void add_tests_for_any_file_system(TCase *tests)
{
    add_encoding_test(tests, a_failure_of_any_system_call_leaves_the_old_or_the_new, 4);
    add_encoding_test(tests, no_failure_to_write_or_sync_goes_unreported, 2);
    add_encoding_test(tests, no_interruption_fails_a_save, 2);
    add_encoding_test(tests, a_save_killed_at_any_system_call_leaves_the_old_or_the_new, 1);
    add_encoding_test(tests, sigkill_at_a_random_moment_leaves_the_old_or_the_new, 1);
    add_encoding_test(tests, a_save_leaves_one_that_is_under_way_alone, 1);
    add_encoding_test(tests, what_exists_is_kept_if_the_flags_say_so, 1);
    add_encoding_test(tests, writes_reach_the_path_after_any_handle_is_saved_to_it, ACCESS_MODES);
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("saving");
    TCase *tests = add_case(suite, "saving");
    tcase_add_checked_fixture(tests, choose_path, NULL);
    TCase *limited = add_case(suite, "on a file system that can do little");
    tcase_add_checked_fixture(limited, choose_path, NULL);
    tcase_add_checked_fixture(limited, limit_file_system, free_file_system);
    add_tests_for_any_file_system(tests);
    add_tests_for_any_file_system(limited);
    add_encoding_test(limited, a_save_clears_what_killed_saves_of_other_names_left, 1);
    add_encoding_test(tests, a_save_carries_on_after_interruptions_and_short_writes, 1);
    add_encoding_test(tests, data_is_synced_before_it_gets_its_name_and_the_name_after, 1);
    tcase_add_test(tests, a_directory_of_many_files_is_synced_as_a_whole);
    add_encoding_test(tests, a_full_disk_keeps_the_old, 1);
    add_encoding_test(tests, a_limit_on_file_size_is_an_error_and_not_a_signal, 1);
    add_encoding_test(tests, a_dict_can_be_saved_over_what_it_is_mapped_from, 1);
    add_encoding_test(tests, a_save_keeps_the_permissions, 1);
    add_encoding_test(tests, a_failure_to_close_a_written_file_fails_the_save, 1);
    add_encoding_test(tests, a_save_through_links_reaches_their_target, 1);
    add_encoding_test(tests, a_file_is_not_made_anew_under_its_writer, 1);
    add_encoding_test(tests, an_open_file_takes_no_descriptor, 1);
    add_encoding_test(tests, a_fifo_is_not_replaced_and_a_missing_directory_is_not_made, 1);
    return suite;
}
