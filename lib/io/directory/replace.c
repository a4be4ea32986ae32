#include "io/directory/replace.h"

#include "io/directory/move_in.h"
#include "io/directory/scan.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define SURVEY(name) TDI_CLEANUP(tdi_survey_free) tdi_survey name = {.tidy = tdi_tidy}

/* Exchanging the directories */

static tdict_status give_back(void *to, int from, const char *name, bool is_directory)
{
    if (tdi_rename_unless_taken(from, name, *(int *)to, name) != EEXIST || !is_directory)
        return TDICT_OK;
    TDI_AUTO_CLOSE int inner = tdi_open_directory(from, name);
    TDI_AUTO_CLOSE int inner_to = tdi_open_directory(*(int *)to, name);
    if (inner >= 0 && inner_to >= 0 && tdi_each_name(inner, give_back, &inner_to) == TDICT_OK)
        TDI_RETRY(unlinkat(from, name, AT_REMOVEDIR));
    return TDICT_OK;
}

/* Files may have arrived in it up to the exchange. They go to `path`, or failing that stay. */
static void remove_replaced(int workspace, const tdi_survey *survey, const char *path)
{
    TDI_AUTO_CLOSE int old = tdi_open_directory(workspace, TDI_OLD);
    TDI_AUTO_CLOSE int to = tdi_open_directory(AT_FDCWD, path);
    if (old >= 0 && !tdi_remove_tree(old, TDI_WORKSPACE, true) &&
        !tdi_remove_paths(old, &survey->old_paths) && !tdi_remove_paths(old, &survey->old_levels) &&
        !tdi_each_name(old, give_back, &to))
        TDI_RETRY(unlinkat(workspace, TDI_OLD, AT_REMOVEDIR));
}

static void remove_if_abandoned(const char *path, int directory, const char *name,
                                bool is_directory, bool is_for_path)
{
    TDI_LOCKED(work);
    if (!is_directory || tdi_workspace_try_lock(directory, name, &work))
        return;
    SURVEY(survey);
    TDI_AUTO_CLOSE int old = is_for_path ? tdi_open_directory(work.fd, TDI_OLD) : -1;
    if (old >= 0 && !tdi_take_survey(old, -1, &survey))
        remove_replaced(work.fd, &survey, path);
    tdi_workspace_remove(&work);
}

static tdict_status make_workspace_beside(const char *path, tdi_workspace *self)
{
    char temp[TDI_TEMP_PATH_BYTES];
    TDI_AUTO_CLOSE int parent = -1;
    TDI_TRY(tdi_open_parent(path, &parent));
    tdi_temp_path(path, temp);
    return tdi_workspace_make(parent, strrchr(temp, '/') + 1, self);
}

/* Not if that would change its owner, or leave this process in a removed directory. */
static bool may_exchange(const tdi_dir_draft *draft)
{
    char working[PATH_MAX];
    struct stat old, fresh;
    if (getcwd(working, sizeof working) && tdi_is_within(working, draft->path))
        return false;
    return !TDI_RETRY(fstat(draft->old_fd, &old)) && !TDI_RETRY(fstat(draft->fd, &fresh)) &&
           old.st_uid == fresh.st_uid && old.st_gid == fresh.st_gid &&
           !TDI_RETRY(fchmod(draft->fd, old.st_mode & 07777));
}

/* It takes a writable parent on the same mount, and a file system that can. If not `*done`, the
 * draft is where it was. */
static tdict_status try_to_exchange(tdi_dir_draft *draft, const tdi_survey *survey, bool *done)
{
    TDI_CLEANUP(tdi_workspace_remove) tdi_workspace beside = TDI_NO_WORKSPACE;
    if (!may_exchange(draft) || make_workspace_beside(draft->path, &beside) ||
        tdi_rename(draft->work.fd, TDI_NEW, beside.fd, TDI_OLD))
        return TDICT_OK;
    if (!(*done = !tdi_exchange(beside.fd, TDI_OLD, AT_FDCWD, draft->path))) {
        int error = tdi_rename(beside.fd, TDI_OLD, draft->work.fd, TDI_NEW);
        return error ? tdi_fail_os(error, "cannot move the new directory") : TDICT_OK;
    }
    tdi_workspace_remove(&draft->work);
    tdict_status status = tdi_sync_parent(draft->path);
    TDI_KEEP_ERROR(remove_replaced(beside.fd, survey, draft->path));
    return status;
}

/* Drafts */

static tdict_status lock_old(tdi_dir_draft *draft)
{
    tdict_status status = tdi_workspace_make(draft->old_fd, TDI_WORKSPACE, &draft->work);
    if (!tdi_still_named(draft->old_fd, AT_FDCWD, draft->path))
        return tdi_fail(TDICT_E_STATE, "another save to this path is under way");
    TDI_TRY(status);
    TDI_TRY(tdi_finish_if_due(&draft->work));
    return tdi_workspace_clear(&draft->work);
}

static tdict_status make_draft(tdi_dir_draft *draft)
{
    char parent[PATH_MAX];
    tdi_each_leftover(draft->path, remove_if_abandoned);
    TDI_TRY(draft->old_fd < 0 ? make_workspace_beside(draft->path, &draft->work) : lock_old(draft));
    if (TDI_RETRY(mkdirat(draft->work.fd, TDI_NEW, 0777)) ||
        (draft->fd = tdi_open_directory(draft->work.fd, TDI_NEW)) < 0)
        return tdi_fail_os(errno, "cannot create a directory in '%s'", draft->work.name);
    tdi_split_path(draft->path, parent);
    snprintf(draft->temp_path, sizeof draft->temp_path, "%s/%s/" TDI_NEW,
             draft->old_fd < 0 ? parent : draft->path, draft->work.name);
    return TDICT_OK;
}

tdict_status tdi_dir_draft_open_beside(const char *path, tdi_dir_draft *draft)
{
    TDI_TRY(tdi_resolve(path, draft->path));
    return make_draft(draft);
}

tdict_status tdi_dir_draft_open(const char *path, bool may_replace, tdi_dir_draft *draft)
{
    TDI_TRY(tdi_resolve(path, draft->path));
    TDI_TRY(tdi_finish_save(draft->path, NULL));
    draft->old_fd = tdi_open_directory(AT_FDCWD, draft->path);
    if (draft->old_fd < 0 && errno == ENOTDIR)
        return tdi_fail(TDICT_E_EXISTS, "it exists, and is not a directory to replace");
    if (draft->old_fd < 0 && errno != ENOENT)
        return tdi_fail_os(errno, "cannot open it");
    if (draft->old_fd >= 0 && !may_replace)
        return tdi_fail(TDICT_E_EXISTS, "it exists already");
    return make_draft(draft);
}

tdict_status tdi_dir_draft_publish(tdi_dir_draft *draft)
{
    /* Where machines do not see each other's locks, one may have taken this save for dead. */
    if (!tdi_still_named(draft->fd, draft->work.fd, TDI_NEW))
        return tdi_fail(TDICT_E_STATE, "another save to this path has cleared this one away");
    if (draft->old_fd < 0) {
        /* A plain rename replaces nothing but an empty directory. */
        int error = tdi_rename(draft->work.fd, TDI_NEW, AT_FDCWD, draft->path);
        return error ? tdi_fail_os(error, "cannot put the new directory in place")
                     : tdi_sync_parent(draft->path);
    }
    SURVEY(survey);
    bool exchanged = false;
    TDI_TRY(tdi_take_survey(draft->old_fd, draft->fd, &survey));
    TDI_TRY(survey.has_others ? TDICT_OK : try_to_exchange(draft, &survey, &exchanged));
    if (exchanged)
        return TDICT_OK;
    TDI_TRY(tdi_set_strays_aside(draft->old_fd, &survey));
    return tdi_move_files_in(&draft->work, &survey.old_paths);
}

void tdi_dir_draft_close(tdi_dir_draft *draft)
{
    tdi_close_at(&draft->fd);
    tdi_close_at(&draft->old_fd);
    tdi_workspace_remove(&draft->work);
}
