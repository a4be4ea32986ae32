#include "io/directory/replace.h"

#include "io/directory/move_in.h"
#include "io/directory/scan.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define DIR_SCAN(name)                                                                             \
    TDI_CLEANUP(tdi_dir_scan_free) tdi_dir_scan name = {.recover = tdi_recover_directory}

/* Exchanging the directories */

static tdict_status move_back(void *to, int from, const char *name, bool is_directory)
{
    if (tdi_rename_unless_taken(from, name, *(int *)to, name) != EEXIST || !is_directory)
        return TDICT_OK;
    TDI_AUTO_CLOSE int inner = tdi_open_directory(from, name);
    TDI_AUTO_CLOSE int inner_to = tdi_open_directory(*(int *)to, name);
    if (inner >= 0 && inner_to >= 0 && tdi_each_name(inner, move_back, &inner_to) == TDICT_OK)
        TDI_RETRY(unlinkat(from, name, AT_REMOVEDIR));
    return TDICT_OK;
}

/* Other files may have been added to the old directory just before the exchange. They are moved to
 * `path`, or stay if that fails. */
static void remove_replaced(int staging, const tdi_dir_scan *scan, const char *path)
{
    TDI_AUTO_CLOSE int old = tdi_open_directory(staging, TDI_OLD);
    TDI_AUTO_CLOSE int to = tdi_open_directory(AT_FDCWD, path);
    if (old >= 0 && !tdi_remove_tree(old, TDI_STAGING_DIR, true) &&
        !tdi_remove_paths(old, &scan->old_paths) && !tdi_remove_paths(old, &scan->old_levels) &&
        !tdi_each_name(old, move_back, &to))
        TDI_RETRY(unlinkat(staging, TDI_OLD, AT_REMOVEDIR));
}

static void remove_if_abandoned(const char *path, int directory, const char *name,
                                bool is_directory, bool is_for_path)
{
    TDI_STAGING(staging);
    if (!is_directory || tdi_staging_try_lock(directory, name, &staging))
        return;
    DIR_SCAN(scan);
    TDI_AUTO_CLOSE int old = is_for_path ? tdi_open_directory(staging.fd, TDI_OLD) : -1;
    if (old >= 0 && !tdi_scan_directory(old, -1, &scan))
        remove_replaced(staging.fd, &scan, path);
    tdi_staging_remove(&staging);
}

static tdict_status make_staging_beside(const char *path, tdi_staging *self)
{
    char temp[TDI_TEMP_PATH_BYTES];
    TDI_AUTO_CLOSE int parent = -1;
    TDI_TRY(tdi_open_parent(path, &parent));
    tdi_temp_path(path, temp);
    return tdi_staging_make(parent, strrchr(temp, '/') + 1, self);
}

/* No exchange if it would change the directory's owner, or leave this process in a removed
 * directory. */
static bool may_exchange(const tdi_temp_dir *temp)
{
    char working[PATH_MAX];
    struct stat old, fresh;
    if (getcwd(working, sizeof working) && tdi_is_within(working, temp->path))
        return false;
    return !TDI_RETRY(fstat(temp->old_fd, &old)) && !TDI_RETRY(fstat(temp->fd, &fresh)) &&
           old.st_uid == fresh.st_uid && old.st_gid == fresh.st_gid &&
           !TDI_RETRY(fchmod(temp->fd, old.st_mode & 07777));
}

/* This needs a writable parent on the same mount, and a file system with RENAME_EXCHANGE. If not
 * `*done`, the temporary directory is where it was. */
static tdict_status try_to_exchange(tdi_temp_dir *temp, const tdi_dir_scan *scan, bool *done)
{
    TDI_CLEANUP(tdi_staging_remove) tdi_staging beside = TDI_NO_STAGING;
    if (!may_exchange(temp) || make_staging_beside(temp->path, &beside) ||
        tdi_rename(temp->staging.fd, TDI_NEW, beside.fd, TDI_OLD))
        return TDICT_OK;
    if (!(*done = !tdi_exchange(beside.fd, TDI_OLD, AT_FDCWD, temp->path))) {
        int error = tdi_rename(beside.fd, TDI_OLD, temp->staging.fd, TDI_NEW);
        return error ? tdi_fail_os(error, "cannot move the new directory") : TDICT_OK;
    }
    tdi_staging_remove(&temp->staging);
    tdict_status status = tdi_sync_parent(temp->path);
    TDI_KEEP_ERROR(remove_replaced(beside.fd, scan, temp->path));
    return status;
}

/* Temporary directories */

static tdict_status lock_old(tdi_temp_dir *temp)
{
    tdict_status status = tdi_staging_make(temp->old_fd, TDI_STAGING_DIR, &temp->staging);
    if (!tdi_still_named(temp->old_fd, AT_FDCWD, temp->path))
        return tdi_fail(TDICT_E_STATE, "another save to this path is under way");
    TDI_TRY(status);
    TDI_TRY(tdi_finish_if_unfinished(&temp->staging));
    return tdi_staging_clear(&temp->staging);
}

static tdict_status make_temp(tdi_temp_dir *temp)
{
    char parent[PATH_MAX];
    tdi_each_leftover(temp->path, remove_if_abandoned);
    TDI_TRY(temp->old_fd < 0 ? make_staging_beside(temp->path, &temp->staging) : lock_old(temp));
    if (TDI_RETRY(mkdirat(temp->staging.fd, TDI_NEW, 0777)) ||
        (temp->fd = tdi_open_directory(temp->staging.fd, TDI_NEW)) < 0)
        return tdi_fail_os(errno, "cannot create a directory in '%s'", temp->staging.name);
    tdi_split_path(temp->path, parent);
    snprintf(temp->temp_path, sizeof temp->temp_path, "%s/%s/" TDI_NEW,
             temp->old_fd < 0 ? parent : temp->path, temp->staging.name);
    return TDICT_OK;
}

static tdict_status open_beside(const char *path, tdi_temp_dir *temp)
{
    TDI_TRY(tdi_resolve(path, temp->path));
    return make_temp(temp);
}

tdict_status tdi_temp_dir_open(const char *path, bool may_replace, tdi_temp_dir *temp)
{
    TDI_TRY(tdi_resolve(path, temp->path));
    TDI_TRY(tdi_finish_saves_above(temp->path, NULL));
    temp->old_fd = tdi_open_directory(AT_FDCWD, temp->path);
    if (temp->old_fd < 0 && errno == ENOTDIR)
        return tdi_fail(TDICT_E_EXISTS, "it exists, and is not a directory to replace");
    if (temp->old_fd < 0 && errno != ENOENT)
        return tdi_fail_os(errno, "cannot open it");
    if (temp->old_fd >= 0 && !may_replace)
        return tdi_fail(TDICT_E_EXISTS, "it exists already");
    return make_temp(temp);
}

tdict_status tdi_temp_dir_publish(tdi_temp_dir *temp)
{
    /* Where machines do not see each other's locks, one may have taken this save for dead. */
    if (!tdi_still_named(temp->fd, temp->staging.fd, TDI_NEW))
        return tdi_fail(TDICT_E_STATE, "another save to this path has cleared this one away");
    if (temp->old_fd < 0) {
        /* A plain rename replaces nothing but an empty directory. */
        int error = tdi_rename(temp->staging.fd, TDI_NEW, AT_FDCWD, temp->path);
        return error ? tdi_fail_os(error, "cannot put the new directory in place")
                     : tdi_sync_parent(temp->path);
    }
    DIR_SCAN(scan);
    bool exchanged = false;
    TDI_TRY(tdi_scan_directory(temp->old_fd, temp->fd, &scan));
    TDI_TRY(scan.has_others ? TDICT_OK : try_to_exchange(temp, &scan, &exchanged));
    if (exchanged)
        return TDICT_OK;
    TDI_TRY(tdi_back_up_conflicts(temp->old_fd, &scan));
    return tdi_move_files_in(&temp->staging, &scan.old_paths);
}

void tdi_temp_dir_close(tdi_temp_dir *temp)
{
    tdi_close_at(&temp->fd);
    tdi_close_at(&temp->old_fd);
    tdi_staging_remove(&temp->staging);
}

tdict_status tdict_replace_directory(const char *path, tdict_fill_directory_fn *fill, void *context)
{
    TDI_REQUIRE(path);
    TDI_REQUIRE(fill);
    TDI_TEMP_DIR(temp);
    TDI_TRY(tdi_in_file(tdi_temp_dir_open(path, true, &temp), path));
    TDI_TRY(fill(temp.temp_path, context));
    TDI_TRY(tdi_in_file(tdi_sync_file_system(temp.fd), path));
    return tdi_in_file(tdi_temp_dir_publish(&temp), path);
}

tdict_status tdict_with_temp_directory(const char *path, tdict_fill_directory_fn *fill,
                                       void *context)
{
    TDI_REQUIRE(path);
    TDI_REQUIRE(fill);
    TDI_TEMP_DIR(temp);
    TDI_TRY(tdi_in_file(open_beside(path, &temp), path));
    return fill(temp.temp_path, context);
}
