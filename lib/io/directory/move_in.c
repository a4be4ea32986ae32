#include "io/directory/move_in.h"

#include "base/wait.h"
#include "dict/core/handle.h"
#include "io/directory/scan.h"
#include "io/formats/memmap_dir.h"
#include "io/fs.h"

#include <fcntl.h>
#include <sys/stat.h>

/* In the staging directory: what is to be removed before any file is moved in. */
#define OLD_PATHS "old-paths"

/* What meta.json holds during the move, at the root and below it. tensordict quotes it in its
 * error. */
#define UNFINISHED "{\"_type\":\"an unfinished save; opening it with libtdict finishes it\"}"
#define UNFINISHED_PART "{\"_type\":\"a part of an unfinished save\"}"

enum { LONGEST_MOVE = 60 }; /* seconds */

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

static tdict_status mark_unfinished(int staging, int directory)
{
    TDI_TRY(write_new_file(staging, TDI_META_FILE, tdi_name_of(UNFINISHED), true));
    TDI_TRY(tdi_sync_directory(staging));
    return move(staging, TDI_META_FILE, directory);
}

static tdict_status is_unfinished(int directory, bool *out)
{
    TDI_BUFFER(text);
    tdict_status status = tdi_read_file(directory, TDI_META_FILE, sizeof UNFINISHED, &text);
    *out = !status && !strcmp(text.data, UNFINISHED);
    return tdi_unless_foreign(status);
}

typedef struct moving {
    int staging, to, depth;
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
    /* A nested dict can be opened by itself, so it is marked too. Its meta.json moves last, so if
     * that has gone, the level is done. */
    if (TDI_RETRY(faccessat(from, TDI_META_FILE, F_OK, 0)) == 0 || errno != ENOENT) {
        TDI_TRY(write_new_file(outer->staging, TDI_META_FILE, tdi_name_of(UNFINISHED_PART), false));
        TDI_TRY(move(outer->staging, TDI_META_FILE, to));
        TDI_TRY(move_level(from, (moving){outer->staging, to, outer->depth + 1, false}));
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

/* readdir() may skip names while others are removed, so repeat until none is left. */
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

/* Every step is idempotent, so that this can be run again after a kill. */
static tdict_status move_in(int staging, int directory)
{
    TDI_AUTO_CLOSE int temp = tdi_open_directory(staging, TDI_NEW);
    if (temp < 0)
        return tdi_fail_os(errno, "cannot open '%s'", TDI_STAGING_DIR "/" TDI_NEW);
    TDI_TRY(tdi_sync_directory(directory));
    TDI_BUFFER(old_paths);
    tdict_status status = tdi_read_file(staging, OLD_PATHS, TDI_STRUCTURE_BUDGET, &old_paths);
    if (status != TDICT_E_NOT_FOUND) {
        TDI_TRY(status);
        TDI_TRY(tdi_remove_paths(directory, &old_paths));
        TDI_TRY(tdi_remove_tree(staging, OLD_PATHS, false));
        TDI_TRY(tdi_sync_directory(staging));
    }
    return move_level(temp, (moving){.staging = staging, .to = directory});
}

static tdict_status finish_marked(tdi_staging *self)
{
    tdict_status status = move_in(self->fd, self->parent);
    if (status) {
        tdi_error_prefix("the save is unfinished, until the directory is next opened or saved to");
        tdi_staging_unlock(self);
    }
    return status;
}

tdict_status tdi_finish_if_unfinished(tdi_staging *self)
{
    bool unfinished;
    tdict_status status = is_unfinished(self->parent, &unfinished);
    if (status)
        tdi_staging_unlock(self);
    return status || !unfinished ? status : finish_marked(self);
}

tdict_status tdi_move_files_in(tdi_staging *self, const tdi_buffer *old_paths)
{
    TDI_TRY(
        write_new_file(self->fd, OLD_PATHS, (tdi_name){old_paths->data, old_paths->size}, true));
    TDI_TRY(tdi_sync_directory(self->parent));
    tdict_status status = mark_unfinished(self->fd, self->parent);
    if (!status)
        return finish_marked(self);
    /* Over a network, a rename may fail and yet be done. */
    TDI_KEEP_ERROR((void)tdi_finish_if_unfinished(self));
    return status;
}

/* Recovery */

tdict_status tdi_recover_directory(int directory)
{
    TDI_STAGING(staging);
    TDI_TRY(tdi_staging_make(directory, TDI_STAGING_DIR, &staging));
    TDI_TRY(tdi_finish_if_unfinished(&staging));
    tdi_staging_remove(&staging);
    return TDICT_OK;
}

/* Without write access, a process cannot tell a live saver from a dead one, so it waits briefly
 * before it fails. */
static tdict_status finish_or_wait(int directory, bool *found)
{
    tdi_waiter for_saver = {.timeout = LONGEST_MOVE},
               in_doubt = {.timeout = 4 * TDI_LONGEST_UNLOCK};
    for (;;) {
        TDI_STAGING(staging);
        bool unfinished;
        TDI_TRY(is_unfinished(directory, &unfinished));
        if (!unfinished)
            return TDICT_OK;
        *found = true;
        int error = tdi_staging_try_lock(directory, TDI_STAGING_DIR, &staging);
        if (!error) {
            TDI_TRY(tdi_finish_if_unfinished(&staging));
            tdi_staging_remove(&staging);
        } else if (error == EWOULDBLOCK) {
            TDI_TRY(tdi_waiting_for(tdi_waiter_backoff(&for_saver), "another save to finish"));
        } else if (tdi_waiter_backoff(&in_doubt)) {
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

tdict_status tdi_finish_saves_above(const char *path, bool *found)
{
    char at[PATH_MAX], parent[PATH_MAX];
    found = found ? found : &(bool){0};
    for (bool goes_on = !tdi_resolve(path, at); goes_on; memcpy(at, parent, sizeof at)) {
        TDI_AUTO_CLOSE int directory = tdi_open_directory(AT_FDCWD, at);
        if (directory >= 0 && TDI_RETRY(faccessat(directory, TDI_STAGING_DIR, F_OK, 0)) == 0)
            TDI_TRY(finish_or_wait(directory, found));
        goes_on = *tdi_split_path(at, parent) && is_level(parent);
    }
    return TDICT_OK;
}

tdict_status tdict_finish_save(const char *path, bool *found)
{
    TDI_REQUIRE(path);
    if (found)
        *found = false;
    return tdi_in_file(tdi_finish_saves_above(path, found), path);
}
