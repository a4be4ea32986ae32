#include "io/replace.h"

#include "base/wait.h"
#include "dict/handle.h"
#include "io/fs.h"
#include "io/memmap_dir.h"
#include "io/survey.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>

/* What a workspace holds. */
#define LOCK "lock"           /* a file, since NFS shows other machines no lock on a directory */
#define NEW "new"             /* the draft */
#define OLD "old"             /* the draft until it is exchanged, and then what it replaced */
#define OLD_PATHS "old-paths" /* those that are to be removed before any file is moved in */

/* What stands for a meta.json meanwhile, at the root and below it. tensordict shows it in its
 * error.
 */
#define UNFINISHED "{\"_type\":\"an unfinished save; opening it with libtdict finishes it\"}"
#define UNFINISHED_PART "{\"_type\":\"a part of an unfinished save\"}"

#define SURVEY(name) TDI_CLEANUP(tdi_survey_free) tdi_survey name = {.tidy = tidy}
#define WORKSPACE(name) TDI_CLEANUP(unlock) tdi_workspace name = TDI_NO_WORKSPACE

/* In seconds: for a saver to move its files in, and for the holder of a lock to let go of it. */
static const double LONGEST_MOVE = 60, LONGEST_UNLOCK = 0.25;

/* Workspaces */

static void unlock(tdi_workspace *self)
{
    tdi_close_at(&self->lock);
    tdi_close_at(&self->fd);
    tdi_close_at(&self->parent);
    *self = TDI_NO_WORKSPACE;
}

/* Returns an errno: EWOULDBLOCK if another has it, and ENOENT if it has just been removed. A file
 * system that has no locks grants every one. */
static int try_lock(int parent, const char *name, tdi_workspace *self)
{
    unlock(self);
    snprintf(self->name, sizeof self->name, "%s", name);
    if ((self->parent = fcntl(parent, F_DUPFD_CLOEXEC, 0)) < 0 ||
        (self->fd = tdi_open_directory(parent, name)) < 0)
        return errno;
    TDI_AUTO_CLOSE int lock =
        TDI_RETRY(openat(self->fd, LOCK, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
    if (lock < 0 || (TDI_RETRY(flock(lock, LOCK_EX | LOCK_NB)) && errno == EWOULDBLOCK))
        return errno;
    if (!tdi_still_named(lock, self->fd, LOCK))
        return ENOENT;
    self->lock = tdi_take_fd(&lock);
    return 0;
}

static tdict_status make_and_lock(int parent, const char *name, tdi_workspace *self)
{
    tdi_waiter waiter = {.timeout = LONGEST_UNLOCK, .quiet = true};
    int error;
    do {
        if (TDI_RETRY(mkdirat(parent, name, 0777)) && errno != EEXIST)
            return tdi_fail_os(errno, "cannot create '%s'", name);
        error = try_lock(parent, name, self);
    } while ((error == EWOULDBLOCK || error == ENOENT) && !tdi_waiter_nap(&waiter));
    if (error == EWOULDBLOCK)
        return tdi_fail(TDICT_E_STATE, "another save to this path is under way");
    return error ? tdi_fail_os(error, "cannot lock '%s'", name) : TDICT_OK;
}

static tdict_status remove_unless_needed(void *unused, int directory, const char *name,
                                         bool is_directory)
{
    (void)unused;
    bool is_needed = !strcmp(name, LOCK) || !strcmp(name, OLD);
    return is_needed ? TDICT_OK : tdi_remove_tree(directory, name, is_directory);
}

/* What this fails to remove is left for the next save. */
static void remove_workspace(tdi_workspace *self)
{
    if (self->lock >= 0) {
        tdi_each_name(self->fd, remove_unless_needed, NULL);
        TDI_RETRY(unlinkat(self->fd, LOCK, 0));
        close(tdi_take_fd(&self->lock));
    }
    /* A workspace that could not be locked is empty if it is nobody's. */
    if (self->parent >= 0)
        TDI_RETRY(unlinkat(self->parent, self->name, AT_REMOVEDIR));
    unlock(self);
}

static void drop_workspace(tdi_workspace *self)
{
    TDI_KEEP_ERROR(remove_workspace(self));
}

/* Moving the files in */

static tdict_status write_new_file(int directory, const char *name, tdi_name text, bool durable)
{
    TDI_TRY(tdi_remove_tree(directory, name, false));
    TDI_AUTO_CLOSE int fd =
        TDI_RETRY(openat(directory, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (fd < 0)
        return tdi_fail_os(errno, "cannot create '%s'", name);
    TDI_TRY(tdi_write_exactly(fd, text.text, (int64_t)text.length, 0));
    TDI_TRY(durable ? tdi_sync_file(fd) : TDICT_OK);
    return tdi_close_written(tdi_take_fd(&fd));
}

static tdict_status move(int from, const char *name, int to)
{
    int error = tdi_rename(from, name, to, name);
    return error ? tdi_fail_os(error, "cannot put '%s' in place", name) : TDICT_OK;
}

static tdict_status mark_unfinished(int workspace, int directory)
{
    TDI_TRY(write_new_file(workspace, TDI_META_FILE, tdi_name_of(UNFINISHED), true));
    TDI_TRY(tdi_sync_directory(workspace));
    return move(workspace, TDI_META_FILE, directory);
}

static tdict_status is_unfinished(int directory, bool *out)
{
    TDI_BUFFER(text);
    tdict_status status = tdi_read_file(directory, TDI_META_FILE, sizeof UNFINISHED, &text);
    *out = !status && !strcmp(text.data, UNFINISHED);
    bool is_other =
        status == TDICT_E_NOT_FOUND || status == TDICT_E_FORMAT || status == TDICT_E_LIMIT;
    return is_other ? TDICT_OK : tdi_in_file(status, TDI_META_FILE);
}

typedef struct moving {
    int workspace, to, depth;
    bool moved_any;
} moving;

static tdict_status move_level(int from, moving self);

static tdict_status move_directory(const moving *outer, int parent, const char *name)
{
    TDI_TRY(tdi_level_check(outer->depth / 2));
    bool exists = TDI_RETRY(mkdirat(outer->to, name, 0777)) == 0 || errno == EEXIST;
    TDI_AUTO_CLOSE int to = exists ? tdi_open_directory(outer->to, name) : -1;
    TDI_AUTO_CLOSE int from = to < 0 ? -1 : tdi_open_directory(parent, name);
    if (from < 0)
        return tdi_fail_os(errno, "cannot put '%s' in place", name);
    /* A level can be opened by itself. Its meta.json moves last, so without that it is done. */
    if (TDI_RETRY(faccessat(from, TDI_META_FILE, F_OK, 0)) == 0 || errno != ENOENT) {
        TDI_TRY(
            write_new_file(outer->workspace, TDI_META_FILE, tdi_name_of(UNFINISHED_PART), false));
        TDI_TRY(move(outer->workspace, TDI_META_FILE, to));
        TDI_TRY(move_level(from, (moving){outer->workspace, to, outer->depth + 1, false}));
    }
    return tdi_remove_tree(parent, name, true);
}

static tdict_status move_name(void *context, int from, const char *name, bool is_directory)
{
    moving *self = context;
    if (!strcmp(name, TDI_META_FILE))
        return TDICT_OK;
    self->moved_any = true;
    return is_directory ? move_directory(self, from, name) : move(from, name, self->to);
}

/* A listing may pass over names while others are taken away. */
static tdict_status move_level(int from, moving self)
{
    do {
        self.moved_any = false;
        TDI_TRY(tdi_each_name(from, move_name, &self));
    } while (self.moved_any);
    TDI_TRY(tdi_sync_directory(self.to));
    TDI_TRY(move(from, TDI_META_FILE, self.to));
    return tdi_sync_directory(self.to);
}

/* Every step can be taken again. */
static tdict_status move_in(int workspace, int directory)
{
    TDI_AUTO_CLOSE int draft = tdi_open_directory(workspace, NEW);
    if (draft < 0)
        return tdi_fail_os(errno, "cannot open '%s'", TDI_WORKSPACE "/" NEW);
    TDI_TRY(tdi_sync_directory(directory));
    TDI_BUFFER(old_paths);
    tdict_status status = tdi_read_file(workspace, OLD_PATHS, TDI_STRUCTURE_BUDGET, &old_paths);
    if (status != TDICT_E_NOT_FOUND) {
        TDI_TRY(status);
        TDI_TRY(tdi_remove_paths(directory, &old_paths));
        TDI_TRY(tdi_remove_tree(workspace, OLD_PATHS, false));
        TDI_TRY(tdi_sync_directory(workspace));
    }
    return move_level(draft, (moving){.workspace = workspace, .to = directory});
}

/* These two have the lock of a directory's own workspace, which they leave if it is still needed.
 */
static tdict_status finish_marked(tdi_workspace *self)
{
    tdict_status status = move_in(self->fd, self->parent);
    if (status) {
        tdi_error_prefix("the save is unfinished, until the directory is next opened or saved to");
        unlock(self);
    }
    return status;
}

static tdict_status finish(tdi_workspace *self)
{
    bool is_due;
    tdict_status status = is_unfinished(self->parent, &is_due);
    if (status)
        unlock(self);
    return status || !is_due ? status : finish_marked(self);
}

/* Recovery */

static tdict_status tidy(int directory)
{
    WORKSPACE(work);
    TDI_TRY(make_and_lock(directory, TDI_WORKSPACE, &work));
    TDI_TRY(finish(&work));
    remove_workspace(&work);
    return TDICT_OK;
}

/* One who may not write cannot tell a live saver from a dead one, and gives that a moment. */
static tdict_status finish_or_wait(int directory, bool *found)
{
    tdi_waiter for_saver = {.timeout = LONGEST_MOVE}, in_doubt = {.timeout = 4 * LONGEST_UNLOCK};
    for (;;) {
        WORKSPACE(work);
        bool is_due;
        TDI_TRY(is_unfinished(directory, &is_due));
        if (!is_due)
            return TDICT_OK;
        *found = true;
        int error = try_lock(directory, TDI_WORKSPACE, &work);
        if (!error) {
            TDI_TRY(finish(&work));
            remove_workspace(&work);
        } else if (error == EWOULDBLOCK) {
            TDI_TRY(tdi_waiting_for(tdi_waiter_nap(&for_saver), "another save to finish"));
        } else if (tdi_waiter_nap(&in_doubt)) {
            return tdi_fail_os(error, "a save to it was cut short, and finishing that takes write "
                                      "access");
        }
    }
}

/* Another user's meta.json in /tmp must not make all that is under /tmp a part of their dict. */
static bool is_level(const char *path)
{
    struct stat own, meta;
    TDI_AUTO_CLOSE int directory = TDI_RETRY(open(path, O_PATH | O_DIRECTORY | O_CLOEXEC));
    return directory >= 0 && !TDI_RETRY(fstatat(directory, TDI_META_FILE, &meta, 0)) &&
           !TDI_RETRY(fstat(directory, &own)) &&
           (meta.st_uid == geteuid() || meta.st_uid == own.st_uid);
}

tdict_status tdi_finish_save(const char *path, bool *found)
{
    char at[PATH_MAX], parent[PATH_MAX];
    found = found ? found : &(bool){0};
    for (bool goes_on = !tdi_resolve(path, at); goes_on; memcpy(at, parent, sizeof at)) {
        TDI_AUTO_CLOSE int directory = tdi_open_directory(AT_FDCWD, at);
        if (directory >= 0 && TDI_RETRY(faccessat(directory, TDI_WORKSPACE, F_OK, 0)) == 0)
            TDI_TRY(finish_or_wait(directory, found));
        goes_on = *tdi_split_path(at, parent) && is_level(parent);
    }
    return TDICT_OK;
}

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
    TDI_AUTO_CLOSE int old = tdi_open_directory(workspace, OLD);
    TDI_AUTO_CLOSE int to = tdi_open_directory(AT_FDCWD, path);
    if (old >= 0 && !tdi_remove_tree(old, TDI_WORKSPACE, true) &&
        !tdi_remove_paths(old, &survey->old_paths) && !tdi_remove_paths(old, &survey->old_levels) &&
        !tdi_each_name(old, give_back, &to))
        TDI_RETRY(unlinkat(workspace, OLD, AT_REMOVEDIR));
}

static void remove_if_abandoned(const char *path, int directory, const char *name,
                                bool is_directory, bool is_for_path)
{
    WORKSPACE(work);
    if (!is_directory || try_lock(directory, name, &work))
        return;
    SURVEY(survey);
    TDI_AUTO_CLOSE int old = is_for_path ? tdi_open_directory(work.fd, OLD) : -1;
    if (old >= 0 && !tdi_take_survey(old, -1, &survey))
        remove_replaced(work.fd, &survey, path);
    remove_workspace(&work);
}

static tdict_status make_workspace_beside(const char *path, tdi_workspace *self)
{
    char temp[TDI_TEMP_PATH_BYTES];
    TDI_AUTO_CLOSE int parent = -1;
    TDI_TRY(tdi_open_parent(path, &parent));
    tdi_temp_path(path, temp);
    return make_and_lock(parent, strrchr(temp, '/') + 1, self);
}

/* Not if that would change its owner, or leave this process in a removed directory. */
static bool may_exchange(const tdi_dir_draft *draft)
{
    char working[PATH_MAX];
    struct stat old, new;
    if (getcwd(working, sizeof working) && tdi_is_within(working, draft->path))
        return false;
    return !TDI_RETRY(fstat(draft->old_fd, &old)) && !TDI_RETRY(fstat(draft->fd, &new)) &&
           old.st_uid == new.st_uid &&old.st_gid == new.st_gid &&
           !TDI_RETRY(fchmod(draft->fd, old.st_mode & 07777));
}

/* It takes a writable parent on the same mount, and a file system that can. If not `*done`, the
 * draft is where it was. */
static tdict_status try_to_exchange(tdi_dir_draft *draft, const tdi_survey *survey, bool *done)
{
    TDI_CLEANUP(drop_workspace) tdi_workspace beside = TDI_NO_WORKSPACE;
    if (!may_exchange(draft) || make_workspace_beside(draft->path, &beside) ||
        tdi_rename(draft->work.fd, NEW, beside.fd, OLD))
        return TDICT_OK;
    if (!(*done = !tdi_exchange(beside.fd, OLD, AT_FDCWD, draft->path))) {
        int error = tdi_rename(beside.fd, OLD, draft->work.fd, NEW);
        return error ? tdi_fail_os(error, "cannot move the new directory") : TDICT_OK;
    }
    remove_workspace(&draft->work);
    tdict_status status = tdi_sync_parent(draft->path);
    TDI_KEEP_ERROR(remove_replaced(beside.fd, survey, draft->path));
    return status;
}

/* Drafts */

static tdict_status lock_old(tdi_dir_draft *draft)
{
    tdict_status status = make_and_lock(draft->old_fd, TDI_WORKSPACE, &draft->work);
    if (!tdi_still_named(draft->old_fd, AT_FDCWD, draft->path))
        return tdi_fail(TDICT_E_STATE, "another save to this path is under way");
    TDI_TRY(status);
    TDI_TRY(finish(&draft->work));
    return tdi_each_name(draft->work.fd, remove_unless_needed, NULL);
}

static tdict_status make_draft(tdi_dir_draft *draft)
{
    char parent[PATH_MAX];
    tdi_each_leftover(draft->path, remove_if_abandoned);
    TDI_TRY(draft->old_fd < 0 ? make_workspace_beside(draft->path, &draft->work) : lock_old(draft));
    if (TDI_RETRY(mkdirat(draft->work.fd, NEW, 0777)) ||
        (draft->fd = tdi_open_directory(draft->work.fd, NEW)) < 0)
        return tdi_fail_os(errno, "cannot create a directory in '%s'", draft->work.name);
    tdi_split_path(draft->path, parent);
    snprintf(draft->temp_path, sizeof draft->temp_path, "%s/%s/" NEW,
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
    if (!tdi_still_named(draft->fd, draft->work.fd, NEW))
        return tdi_fail(TDICT_E_STATE, "another save to this path has cleared this one away");
    if (draft->old_fd < 0) {
        /* A plain rename replaces nothing but an empty directory. */
        int error = tdi_rename(draft->work.fd, NEW, AT_FDCWD, draft->path);
        return error ? tdi_fail_os(error, "cannot put the new directory in place")
                     : tdi_sync_parent(draft->path);
    }
    SURVEY(survey);
    bool exchanged = false;
    TDI_TRY(tdi_take_survey(draft->old_fd, draft->fd, &survey));
    TDI_TRY(survey.has_others ? TDICT_OK : try_to_exchange(draft, &survey, &exchanged));
    if (exchanged)
        return TDICT_OK;
    const tdi_buffer *paths = &survey.old_paths;
    TDI_TRY(tdi_set_strays_aside(draft->old_fd, &survey));
    TDI_TRY(write_new_file(draft->work.fd, OLD_PATHS, (tdi_name){paths->data, paths->size}, true));
    TDI_TRY(tdi_sync_directory(draft->old_fd));
    tdict_status status = mark_unfinished(draft->work.fd, draft->old_fd);
    if (!status)
        return finish_marked(&draft->work);
    TDI_KEEP_ERROR(finish(&draft->work)); /* over a network, a rename may fail and yet be done */
    return status;
}

void tdi_dir_draft_close(tdi_dir_draft *draft)
{
    tdi_close_at(&draft->fd);
    tdi_close_at(&draft->old_fd);
    drop_workspace(&draft->work);
}
