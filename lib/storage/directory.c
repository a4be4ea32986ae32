#include "storage/directory.h"

#include "storage/mapping.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>

tdict_status tdi_open_parent(const char *path, int *out)
{
    char parent[PATH_MAX];
    tdi_split_path(path, parent);
    *out = open(parent, O_PATH | O_DIRECTORY | O_CLOEXEC);
    return *out < 0 ? tdi_fail_os(errno, "cannot open its directory") : TDICT_OK;
}

static bool is_directory(int parent, const struct dirent64 *entry)
{
    struct stat file;
    if (entry->d_type != DT_UNKNOWN)
        return entry->d_type == DT_DIR;
    return fstatat(parent, entry->d_name, &file, AT_SYMLINK_NOFOLLOW) == 0 && S_ISDIR(file.st_mode);
}

/* readdir() would allocate, and a save that ran out of memory must still clear up after itself. */
tdict_status tdi_each_name(int directory, tdi_dirent_fn *visit, void *context)
{
    TDI_AUTO_CLOSE int fd = openat(directory, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct dirent64 batch[4];
    ssize_t size = -1;
    while (fd >= 0 && (size = getdents64(fd, batch, sizeof batch)) > 0) {
        for (ssize_t at = 0; at < size;) {
            const struct dirent64 *entry = (const void *)((const char *)batch + at);
            at += entry->d_reclen;
            if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
                TDI_TRY(visit(context, directory, entry->d_name, is_directory(directory, entry)));
        }
    }
    return size ? tdi_fail_os(errno, "cannot list the directory") : TDICT_OK;
}

static tdict_status remove_tree(void *unused, int parent, const char *name, bool is_tree)
{
    if (is_tree) {
        TDI_AUTO_CLOSE int fd =
            openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
        if (fd >= 0)
            TDI_TRY(tdi_each_name(fd, remove_tree, unused));
    }
    if (unlinkat(parent, name, is_tree ? AT_REMOVEDIR : 0))
        return tdi_fail_os(errno, "cannot remove '%s'", name);
    return TDICT_OK;
}

/* The lock says that a save is under way, and goes if the saver dies. */
static tdict_status open_and_lock(const char *path, int *out)
{
    TDI_AUTO_CLOSE int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0 && errno == ENOTDIR)
        return tdi_fail(TDICT_E_EXISTS, "'%s' exists, and is not a directory to replace", path);
    if (fd < 0)
        return tdi_fail_os(errno, "cannot open '%s'", path);
    if ((flock(fd, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK) || !tdi_still_named(fd, path))
        return tdi_fail(TDICT_E_STATE, "another save to this path is under way");
    *out = tdi_take_fd(&fd);
    return TDICT_OK;
}

static tdict_status choose_paths(const char *given, tdi_dir_draft *draft, char **temp_path)
{
    char path[PATH_MAX], temp[TDI_TEMP_PATH_BYTES];
    if (!realpath(given, path)) {
        if (errno != ENOENT || !*given)
            return tdi_fail_os(errno, "cannot use the path");
        snprintf(path, sizeof path, "%s", given);
        for (size_t end = strlen(path); end > 1 && path[end - 1] == '/';)
            path[--end] = '\0';
    }
    tdi_save_path(path, temp);
    draft->path = strdup(path);
    *temp_path = strdup(temp);
    return draft->path && *temp_path ? TDICT_OK : tdi_no_memory();
}

tdict_status tdi_dir_draft_open(const char *path, tdi_dir_draft *draft)
{
    TDI_AUTO_FREE char *temp_path = NULL;
    TDI_TRY(choose_paths(path, draft, &temp_path));
    struct stat old;
    if (lstat(draft->path, &old) == 0)
        TDI_TRY(open_and_lock(draft->path, &draft->old_fd));
    if (mkdir(temp_path, 0777) && errno != EEXIST)
        return tdi_fail_os(errno, "cannot create '%s'", temp_path);
    TDI_TRY(open_and_lock(temp_path, &draft->fd));
    draft->temp_path = TDI_TAKE(temp_path);
    if (draft->old_fd >= 0)
        fchmod(draft->fd, (old.st_mode & 07777) | S_IRWXU);
    return tdi_each_name(draft->fd, remove_tree, NULL);
}

tdict_status tdi_dir_draft_sync(const tdi_dir_draft *draft)
{
    return syncfs(draft->fd) ? tdi_fail_os(errno, "cannot write to disk") : TDICT_OK;
}

tdict_status tdi_dir_draft_publish(tdi_dir_draft *draft)
{
    /* A plain rename replaces nothing but an empty directory. */
    if (rename(draft->temp_path, draft->path) == 0) {
        free(TDI_TAKE(draft->temp_path));
    } else if (draft->old_fd < 0 || (errno != ENOTEMPTY && errno != EEXIST)) {
        return tdi_fail_os(errno, "cannot put the new directory in place");
    } else if (renameat2(AT_FDCWD, draft->temp_path, AT_FDCWD, draft->path, RENAME_EXCHANGE)) {
        if (errno == EINVAL || errno == ENOSYS)
            return tdi_fail(TDICT_E_UNSUPPORTED, "this file system cannot replace a directory in "
                                                 "one step; save to a new path");
        return tdi_fail_os(errno, "cannot replace the directory");
    }
    return tdi_sync_parent(draft->path);
}

void tdi_dir_draft_close(tdi_dir_draft *draft)
{
    int error = errno;
    if (draft->temp_path)
        remove_tree(NULL, AT_FDCWD, draft->temp_path, true);
    tdi_close_at(&draft->fd);
    tdi_close_at(&draft->old_fd);
    free(draft->path);
    free(draft->temp_path);
    errno = error;
}
