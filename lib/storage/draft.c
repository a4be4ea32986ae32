#include "storage/draft.h"

#include "base/random.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

const char *tdi_split_path(const char *path, char parent[PATH_MAX])
{
    const char *slash = strrchr(path, '/');
    if (slash)
        snprintf(parent, PATH_MAX, "%.*s", (int)TDI_MAX(slash - path, 1), path);
    else
        snprintf(parent, PATH_MAX, ".");
    return slash ? slash + 1 : path;
}

bool tdi_still_named(int fd, const char *path)
{
    struct stat held, named;
    return fstat(fd, &held) == 0 && lstat(path, &named) == 0 && held.st_ino == named.st_ino &&
           held.st_dev == named.st_dev;
}

tdict_status tdi_sync_parent(const char *path)
{
    char parent[PATH_MAX];
    tdi_split_path(path, parent);
    TDI_AUTO_CLOSE int fd = open(parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* Some directories cannot be read, and some file systems do not sync them. */
    if (fd < 0 ? errno != EACCES : fsync(fd) && errno != EINVAL)
        return tdi_fail_os(errno, "cannot sync the directory '%s'", parent);
    return TDICT_OK;
}

static void make_temp_path(const char *directory, char path[TDI_TEMP_PATH_BYTES])
{
    snprintf(path, TDI_TEMP_PATH_BYTES, "%s/.tdict-%016" PRIx64, directory, tdi_entropy());
}

static tdict_status open_with_temp_name(const char *directory, mode_t mode, bool to_be_named,
                                        tdi_draft *draft)
{
    char path[TDI_TEMP_PATH_BYTES];
    make_temp_path(directory, path);
    TDI_AUTO_FREE char *kept = to_be_named ? strdup(path) : NULL;
    if (to_be_named && !kept)
        return tdi_no_memory();
    draft->fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (draft->fd < 0)
        return tdi_fail_os(errno, "cannot create a file in '%s'", directory);
    if (!to_be_named)
        unlink(path);
    draft->temp_path = TDI_TAKE(kept);
    return TDICT_OK;
}

tdict_status tdi_draft_open(const char *directory, mode_t mode, bool to_be_named, tdi_draft *draft)
{
    *draft = TDI_NO_DRAFT;
    /* Naming an O_TMPFILE file goes through /proc. */
    if (!to_be_named || access("/proc/self/fd", X_OK) == 0)
        draft->fd = open(directory, O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
    return draft->fd >= 0 ? TDICT_OK : open_with_temp_name(directory, mode, to_be_named, draft);
}

static int link_nameless(int fd, const char *path)
{
    char source[32];
    snprintf(source, sizeof source, "/proc/self/fd/%d", fd);
    return linkat(AT_FDCWD, source, AT_FDCWD, path, AT_SYMLINK_FOLLOW) ? errno : 0;
}

void tdi_save_path(const char *path, char temp[TDI_TEMP_PATH_BYTES])
{
    char parent[PATH_MAX];
    const char *name = tdi_split_path(path, parent);
    snprintf(temp, TDI_TEMP_PATH_BYTES, "%s/.%.200s.tdict-save", parent, name);
}

static void remove_if_abandoned(const char *path)
{
    TDI_AUTO_CLOSE int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0 && tdi_still_named(fd, path))
        unlink(path);
}

/* link() cannot replace, so the file has a temporary name for the length of one rename(). The lock
 * tells a live saver's from one that a kill left. */
static int replace_with_nameless(int fd, const char *path)
{
    char parent[PATH_MAX], temp[TDI_TEMP_PATH_BYTES];
    tdi_save_path(path, temp);
    remove_if_abandoned(temp);
    int error = flock(fd, LOCK_SH | LOCK_NB) ? EEXIST : link_nameless(fd, temp);
    if (error == EEXIST) {
        tdi_split_path(path, parent);
        make_temp_path(parent, temp);
        error = link_nameless(fd, temp);
    }
    if (!error && rename(temp, path)) {
        error = errno;
        unlink(temp);
    }
    return error;
}

static int rename_temp(const char *temp, const char *path, bool replace)
{
    if (renameat2(AT_FDCWD, temp, AT_FDCWD, path, replace ? 0 : RENAME_NOREPLACE) == 0)
        return 0;
    if (replace || (errno != EINVAL && errno != ENOSYS) || link(temp, path))
        return errno;
    unlink(temp);
    return 0;
}

tdict_status tdi_draft_link(tdi_draft *draft, const char *path, bool replace)
{
    int error;
    if (draft->temp_path) {
        error = rename_temp(draft->temp_path, path, replace);
        if (!error)
            free(TDI_TAKE(draft->temp_path));
    } else {
        error = link_nameless(draft->fd, path);
        if (error == EEXIST && replace)
            error = replace_with_nameless(draft->fd, path);
    }
    return error ? tdi_fail_os(error, "cannot create '%s'", path) : TDICT_OK;
}

void tdi_draft_close(tdi_draft *draft)
{
    int error = errno;
    if (draft->temp_path)
        unlink(draft->temp_path);
    free(draft->temp_path);
    tdi_close_at(&draft->fd);
    *draft = TDI_NO_DRAFT;
    errno = error;
}
