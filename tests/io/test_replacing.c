/* Replacing the dict in a directory that holds other things too, or that others are using. */
#include "support/faults.h"
#include "support/files.h"
#include "support/kinds.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOTE "years of work"
#define AGENTS TDICT_KEY("agents")

static char path[PATH_MAX];
static tdict *old, *new;

static const char *inside(const char *name)
{
    static char joined[2 * PATH_MAX];
    snprintf(joined, sizeof joined, "%s/%s", path, name);
    return joined;
}

static tdict_status save(const tdict *td)
{
    return save_as(td, path, TDICT_FORMAT_MEMMAP_DIR);
}

/* The sample, with a stack of that many samples and a leaf of its own. */
static tdict *new_version(double first, int members, const char *own_key)
{
    tdict *td = keep_dict(new_sample(first)), *all[3];
    for (int i = 0; i < members; i++)
        all[i] = keep_dict(new_sample(first + i));
    OK(tdict_set_dict(td, AGENTS, MADE(tdict_lazy_stack, all, (size_t)members, 1)));
    put_zeros(td, TDICT_KEY(own_key), TDICT_INT8, TDICT_NO_DIMS);
    return td;
}

static void set_up(void)
{
    mount_private_tmpfs(scratch_path(""), 0);
    ck_assert_ptr_nonnull(realpath(scratch_path(""), path));
    memcpy(path, inside("saved"), sizeof path);
    old = new_version(1, 3, "gone");
    new = new_version(50, 2, "added");
}

static void save_old_beside_notes(void)
{
    MUST(save(old));
    write_text(inside("notes"), NOTE);
    write_text(inside("next/notes"), NOTE);
}

static bool has_note(const char *name)
{
    AUTO_FREE char *text = exists(inside(name)) ? read_file(inside(name), NULL) : NULL;
    return text && !strcmp(text, NOTE);
}

static bool holds(const tdict *expected)
{
    AUTO tdict *td = NULL;
    MUST(tdict_open(path, NULL, &td));
    return tdict_contains(td, TDICT_KEY("gone")) == (expected == old) && dicts_equal(td, expected);
}

static bool is_tidy(void)
{
    /* meta.json, obs, next, task, agents, its own leaf, and the notes */
    return count_names(path) == 7 && count_names(inside("..")) == 1 && has_note("notes") &&
           has_note("next/notes");
}

/* Whether `act` ran to its end. */
static bool survives(int position, tdict_status (*act)(void))
{
    pid_t child = fork();
    if (!child) {
        fault_arm((fault){ANY_SYSTEM_CALL, FAULT_KILL, .position = position});
        _exit(act());
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && (!status || WTERMSIG(status) == SIGKILL),
            "the child ended with status 0x%x", (unsigned)status);
    return !status;
}

static tdict_status save_new(void)
{
    return save(new);
}

static tdict_status open_root(void)
{
    AUTO tdict *td = NULL;
    return tdict_open(path, NULL, &td);
}

static bool is_unfinished(void)
{
    AUTO_FREE char *text = read_file(inside("meta.json"), NULL);
    return strstr(text, "unfinished");
}

START_TEST(other_files_stay_and_the_old_ones_go)
{
    save_old_beside_notes();
    ino_t directory = stat_of(path).st_ino;
    AUTO tdict *mapped = open_as(path, TDICT_READ_ONLY);
    OK(save(new));
    ck_assert(holds(new) && is_tidy() && !exists(inside("agents/2")) && dicts_equal(mapped, old));
    ck_assert_uint_eq(stat_of(path).st_ino, directory);
}

START_TEST(the_working_directory_can_be_saved_to)
{
    ck_assert_int_eq(mkdir(path, 0777) | chdir(path), 0);
    OK(save_as(old, ".", TDICT_FORMAT_MEMMAP_DIR));
    OK(save_as(new, ".", TDICT_FORMAT_MEMMAP_DIR));
    ck_assert(holds(new) && exists("added.memmap"));
}

static const struct {
    const char *directory, *file, *kept_as;
} in_the_way[] = {{NULL, "added.memmap", "added.memmap.~1~"},
                  {"added.memmap", "added.memmap/notes", "added.memmap.~1~/notes"},
                  {NULL, "next/meta.json", "next/meta.json.~1~"},
                  {NULL, "meta.json", "meta.json.~1~"},
                  {"agents/2024", "agents/2024/notes", "agents/2024/notes"}};

START_TEST(a_file_whose_name_is_needed_is_set_aside)
{
    OK(save(old));
    if (in_the_way[_i].directory)
        ck_assert_int_eq(mkdir(inside(in_the_way[_i].directory), 0777), 0);
    write_text(inside(in_the_way[_i].file), NOTE);
    tdict *td = _i == 3 ? old : new;
    OK(save(td));
    ck_assert(holds(td) && has_note(in_the_way[_i].kept_as));
}

START_TEST(a_file_that_would_be_taken_for_a_member_stops_the_save)
{
    OK(save(old));
    write_text(inside("agents/2/notes"), NOTE);
    uint32_t before = fingerprint(scratch_path(""));
    FAILS(save(new), TDICT_E_EXISTS, "'agents/2', which is no part of the dict");
    ck_assert_uint_eq(fingerprint(scratch_path("")), before);
}

START_TEST(a_mount_point_inside_stops_the_save)
{
    OK(save(old));
    if (!mount_private_tmpfs(inside("next"), 0))
        SKIP(NO_MOUNTS);
    uint32_t before = fingerprint(path);
    FAILS(save(new), TDICT_E_UNSUPPORTED, "mount point");
    ck_assert_uint_eq(fingerprint(path), before);
}

START_TEST(a_kill_at_any_system_call_leaves_the_old_or_the_new)
{
    int unfinished = 0;
    for (int position = 0, ended = false; !ended; position++) {
        save_old_beside_notes();
        REQUIRE(is_tidy(), "the save after a kill at call %d does not clear up", position - 1);
        ended = survives(position, save_new);
        bool is_due = is_unfinished();
        unfinished += is_due;
        if (_i == 0)
            REQUIRE(holds(new) || (!ended && !is_due && holds(old)), "at call %d", position);
        for (int k = 0; _i == 1 && k < 2; k++) {
            AUTO tdict *level = NULL, *was = NULL, *is = NULL;
            tdict_key key = k ? TDICT_KEY("next") : AGENTS;
            MUST(tdict_open(inside(key.parts[0]), NULL, &level));
            MUST(tdict_get_dict(old, key, &was) | tdict_get_dict(new, key, &is));
            REQUIRE(dicts_equal(level, was) || dicts_equal(level, is),
                    "a level is mixed at call %d", position);
        }
    }
    ck_assert_int_gt(unfinished, 20);
}

START_TEST(recovery_may_be_killed_too)
{
    int begun = 0;
    for (save_old_beside_notes(); !survives(begun, save_new) && !is_unfinished(); begun++)
        save_old_beside_notes();
    int position = 0;
    for (bool ended = false; !ended; position++) {
        save_old_beside_notes();
        survives(begun, save_new);
        REQUIRE(is_unfinished(), "the save was not killed where it was before");
        ended = survives(position, open_root);
        REQUIRE(holds(new), "at call %d", position);
    }
    ck_assert_int_gt(position, 20);
}

START_TEST(a_failure_of_any_system_call_leaves_the_old_or_the_new)
{
    fault planned = {ANY_SYSTEM_CALL, .error = _i ? EINTR : EIO};
    for (bool occurred = true; occurred; planned.position++) {
        save_old_beside_notes();
        REQUIRE(is_tidy(), "the save after a fault at %d does not clear up", planned.position - 1);
        fault_arm(planned);
        tdict_status status = save(new);
        occurred = fault_disarm();
        bool is_new = !status || strstr(tdict_last_error(), "the save is unfinished");
        REQUIRE(!(status && _i), "%s", tdict_last_error());
        REQUIRE(holds(is_new ? new : old), "after %s", fault_trace());
    }
}

static int held_directory;

/* As from a program whose working directory it is. */
static void write_note(void)
{
    int fd = openat(held_directory, "late", O_WRONLY | O_CREAT, 0666);
    if (fd < 0)
        write_text(inside("late"), NOTE);
    else
        REQUIRE(write(fd, NOTE, strlen(NOTE)) > 0 && !close(fd), "cannot write the note");
}

START_TEST(a_file_that_arrives_at_any_moment_stays)
{
    fault planned = {ANY_SYSTEM_CALL, .act = write_note};
    for (;; planned.position++) {
        MUST(save(old));
        held_directory = open(path, O_RDONLY | O_DIRECTORY);
        fault_arm(planned);
        MUST(save(new));
        close(held_directory);
        if (!fault_disarm())
            break;
        REQUIRE(holds(new), "at call %d", planned.position);
        if (!has_note("late"))
            MUST(save(new));
        REQUIRE(has_note("late") && !unlink(inside("late")), "lost at call %d", planned.position);
    }
    ck_assert_int_gt(planned.position, 20);
}

static void save_new_now(void)
{
    MUST(save(new));
}

START_TEST(a_save_at_any_moment_of_an_opening_is_seen_whole_or_not_at_all)
{
    fault planned = {ANY_SYSTEM_CALL, .act = save_new_now};
    for (bool occurred = true; occurred; planned.position++) {
        _i ? save_old_beside_notes() : MUST(save(old));
        AUTO tdict *td = NULL;
        fault_arm(planned);
        MUST(tdict_open(path, NULL, &td));
        occurred = fault_disarm();
        REQUIRE(dicts_equal(td, tdict_contains(td, TDICT_KEY("gone")) ? old : new), "mixed at %d",
                planned.position);
    }
    ck_assert_int_gt(planned.position, 20);
}

static void try_another_save(int64_t done, int64_t total, void *status)
{
    if (done < total)
        *(tdict_status *)status = save(new);
}

START_TEST(a_second_saver_is_refused)
{
    tdict_status second = TDICT_OK;
    OK(save(old));
    OK(tdict_save(keep_dict(new_bulk(17 << 20)), inside(""),
                  TDICT_OPTS(tdict_save_opts, .progress = try_another_save, .context = &second)));
    ck_assert_int_eq(second, TDICT_E_STATE);
    ck_assert_int_eq(count_names(path), 2);
}

START_TEST(the_paths_of_an_unfinished_save_lead_nowhere_outside)
{
    static const char *const paths[] = {"../notes", "link/notes"};
    save_old_beside_notes();
    write_text(inside("../notes"), NOTE);
    ck_assert_int_eq(symlink("..", inside("link")), 0);
    for (int position = 0; !is_unfinished(); position++) {
        save_old_beside_notes();
        survives(position, save_new);
    }
    write_file(inside(".%tdict-save/old-paths"), paths[_i], strlen(paths[_i]) + 1);
    FAILS(open_root(), TDICT_E_OS, paths[_i]);
    ck_assert(has_note("../notes"));
}

START_TEST(files_that_are_there_already_stay_under_any_key)
{
    OK(save(old));
    AUTO tdict *writer = open_as(path, TDICT_READ_WRITE), *other = open_as(path, TDICT_READ_ONLY);
    OK(tdict_unlock(other));
    OK(tdict_rename_key(other, OBS, TDICT_KEY("moved", "obs"), 0));
    OK(tdict_delete(other, TDICT_KEY("gone")));
    put_zeros(other, TDICT_KEY("added"), TDICT_INT8, TDICT_NO_DIMS);
    OK(save(other));
    OK(tdict_fill_(writer, OBS, tdict_int(7)));
    OK(tdict_fill_(writer, REWARD, tdict_int(8)));
    tdict *saved = keep_dict(open_as(path, TDICT_READ_ONLY));
    ASSERT_VALUES(saved, TDICT_KEY("moved", "obs"), 7, 7, 7, 7, 7, 7, 7, 7);
    ASSERT_VALUES(saved, REWARD, 8, 8, 8, 8);
    ck_assert(dicts_equal(saved, other) && !exists(inside("obs.memmap")));
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("replacing");
    TCase *tests = add_case(suite, "replacing");
    tcase_add_checked_fixture(tests, set_up, NULL);
    tcase_add_test(tests, other_files_stay_and_the_old_ones_go);
    tcase_add_test(tests, the_working_directory_can_be_saved_to);
    tcase_add_loop_test(tests, a_file_whose_name_is_needed_is_set_aside, 0, COUNT(in_the_way));
    tcase_add_test(tests, a_file_that_would_be_taken_for_a_member_stops_the_save);
    tcase_add_test(tests, a_mount_point_inside_stops_the_save);
    /* Then the root is opened, or levels inside it, or nothing before the next save. */
    tcase_add_loop_test(tests, a_kill_at_any_system_call_leaves_the_old_or_the_new, 0, 3);
    tcase_add_test(tests, recovery_may_be_killed_too);
    tcase_add_loop_test(tests, a_failure_of_any_system_call_leaves_the_old_or_the_new, 0, 2);
    tcase_add_test(tests, a_file_that_arrives_at_any_moment_stays);
    tcase_add_loop_test(tests, a_save_at_any_moment_of_an_opening_is_seen_whole_or_not_at_all, 0,
                        2);
    tcase_add_test(tests, a_second_saver_is_refused);
    tcase_add_loop_test(tests, the_paths_of_an_unfinished_save_lead_nowhere_outside, 0, 2);
    tcase_add_test(tests, files_that_are_there_already_stay_under_any_key);
    return suite;
}
