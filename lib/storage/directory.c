#include "storage/directory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>

const char *tdi_split_path(const char *path, char parent[PATH_MAX])
{
    const char *slash = strrchr(path, '/');
    if (slash)
        snprintf(parent, PATH_MAX, "%.*s", (int)TDI_MAX(slash - path, 1), path);
    else
        snprintf(parent, PATH_MAX, ".");
    return slash ? slash + 1 : path;
}

static bool join(char path[PATH_MAX], const char *directory, const char *name)
{
    const char *start = *name == '/' || !*directory ? "" : directory;
    bool slash = *start && strcmp(start, "/") != 0;
    int length = snprintf(path, PATH_MAX, "%s%s%s", start, slash ? "/" : "", name);
    while (length > 1 && length < PATH_MAX && path[length - 1] == '/')
        path[--length] = '\0';
    errno = ENAMETOOLONG;
    return length < PATH_MAX;
}

static bool real_path(const char *given, char path[PATH_MAX])
{
    return TDI_RETRY(realpath(given, path) ? 0 : -1) == 0;
}

tdict_status tdi_resolve(const char *given, char path[PATH_MAX])
{
    enum { MOST_LINKS = 40 };
    char next[PATH_MAX], parent[PATH_MAX], real_parent[PATH_MAX];
    /* The kernel follows the links first, since it refuses those that others plant in /tmp. */
    struct stat file;
    bool may_go_on = *given && (TDI_RETRY(stat(given, &file)) == 0 || errno == ENOENT);
    if (!may_go_on || !join(next, "", given))
        return tdi_fail_os(*given ? errno : ENOENT, "cannot use the path");
    for (int links = 0; links < MOST_LINKS && !real_path(next, path); links++) {
        const char *name = tdi_split_path(next, parent);
        if (errno != ENOENT || !real_path(parent, real_parent) || !join(path, real_parent, name))
            return tdi_fail_os(errno, "cannot use the directory '%s'", parent);
        ssize_t length = TDI_RETRY(readlink(path, parent, sizeof parent - 1));
        if (length < 0)
            break;
        parent[length] = '\0';
        if (!join(next, real_parent, parent))
            return tdi_fail_os(errno, "cannot follow the link '%s'", path);
    }
    return TDICT_OK;
}

bool tdi_is_within(const char *path, const char *directory)
{
    size_t length = strcmp(directory, "/") ? strlen(directory) : 0;
    return !strncmp(path, directory, length) && (!path[length] || path[length] == '/');
}

bool tdi_still_named(int fd, int directory, const char *name)
{
    struct stat held, named;
    return TDI_RETRY(fstat(fd, &held)) == 0 &&
           TDI_RETRY(fstatat(directory, name, &named, AT_SYMLINK_NOFOLLOW)) == 0 &&
           held.st_ino == named.st_ino && held.st_dev == named.st_dev;
}

tdict_status tdi_open_parent(const char *path, int *out)
{
    char parent[PATH_MAX];
    tdi_split_path(path, parent);
    *out = TDI_RETRY(open(parent, O_PATH | O_DIRECTORY | O_CLOEXEC));
    return *out < 0 ? tdi_fail_os(errno, "cannot open its directory") : TDICT_OK;
}

int tdi_open_directory(int parent, const char *name)
{
    return TDI_RETRY(openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

/* Looking up a name that is not cached waits for any rename in that directory. */
static void await_renames(int directory, const char *name)
{
    char parent[PATH_MAX], absent[PATH_MAX];
    tdi_split_path(name, parent);
    if (join(absent, parent, ".%tdict-none"))
        (void)faccessat(directory, absent, F_OK, 0);
}

int tdi_open_file(int directory, const char *name, bool writes)
{
    /* FUSE says that a file is not there while another is being renamed over it. */
    enum { TRIES = 3 };
    int flags = (writes ? O_RDWR : O_RDONLY) | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
    for (int tries = 1;; tries++) {
        int fd = TDI_RETRY(openat(directory, name, flags));
        if (fd >= 0 || errno != ENOENT || tries == TRIES)
            return fd;
        await_renames(directory, name);
    }
}

static bool is_directory(int parent, const struct dirent64 *entry)
{
    struct stat file;
    if (entry->d_type != DT_UNKNOWN)
        return entry->d_type == DT_DIR;
    return TDI_RETRY(fstatat(parent, entry->d_name, &file, AT_SYMLINK_NOFOLLOW)) == 0 &&
           S_ISDIR(file.st_mode);
}

/* readdir() would allocate, and a save that ran out of memory must still clear up after itself. */
tdict_status tdi_each_name(int directory, tdi_dirent_fn *visit, void *context)
{
    TDI_AUTO_CLOSE int fd = tdi_open_directory(directory, ".");
    struct dirent64 batch[4];
    int size = -1;
    while (fd >= 0 && (size = TDI_RETRY(syscall(SYS_getdents64, fd, batch, sizeof batch))) > 0) {
        for (int at = 0; at < size;) {
            const struct dirent64 *entry = (const void *)((const char *)batch + at);
            at += entry->d_reclen;
            if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
                TDI_TRY(visit(context, directory, entry->d_name, is_directory(directory, entry)));
        }
    }
    return size ? tdi_fail_os(errno, "cannot list the directory") : TDICT_OK;
}

static tdict_status remove_name(void *unused, int parent, const char *name, bool is_tree)
{
    if (is_tree) {
        TDI_AUTO_CLOSE int fd = tdi_open_directory(parent, name);
        if (fd >= 0)
            TDI_TRY(tdi_each_name(fd, remove_name, unused));
    }
    if (TDI_RETRY(unlinkat(parent, name, is_tree ? AT_REMOVEDIR : 0)) && errno != ENOENT)
        return tdi_fail_os(errno, "cannot remove '%s'", name);
    return TDICT_OK;
}

tdict_status tdi_remove_tree(int parent, const char *name, bool is_directory)
{
    return remove_name(NULL, parent, name, is_directory);
}

int tdi_rename(int from, const char *old_name, int to, const char *new_name)
{
    return TDI_RETRY(renameat(from, old_name, to, new_name)) ? errno : 0;
}

int tdi_rename_unless_taken(int from, const char *old_name, int to, const char *new_name)
{
    if (TDI_RETRY(renameat2(from, old_name, to, new_name, RENAME_NOREPLACE)) == 0)
        return 0;
    if (errno != EINVAL && errno != ENOSYS)
        return errno;
    /* NFS has only links for this, and object stores not even those. */
    if (TDI_RETRY(linkat(from, old_name, to, new_name, 0)) == 0)
        return TDI_RETRY(unlinkat(from, old_name, 0)), 0;
    struct stat taken;
    if (TDI_RETRY(fstatat(to, new_name, &taken, AT_SYMLINK_NOFOLLOW)) == 0)
        return EEXIST;
    return errno == ENOENT ? tdi_rename(from, old_name, to, new_name) : errno;
}

int tdi_exchange(int from, const char *name, int to, const char *other)
{
    return TDI_RETRY(renameat2(from, name, to, other, RENAME_EXCHANGE)) ? errno : 0;
}

/* A rename of "." never succeeds, but the kernel compares the mounts first. */
bool tdi_mounts_differ(int directory, int other)
{
    struct stat a, b;
    bool is_subvolume = !fstat(directory, &a) && !fstat(other, &b) && a.st_dev != b.st_dev;
    return is_subvolume || tdi_rename(directory, ".", other, ".") == EXDEV;
}

tdict_status tdi_sync_file(int fd)
{
    return TDI_RETRY(fsync(fd)) ? tdi_fail_os(errno, "cannot write to disk") : TDICT_OK;
}

/* Some file systems cannot sync a directory, which is no error. */
static bool syncs_directory(int fd)
{
    return !TDI_RETRY(fsync(fd)) || errno == EINVAL || errno == ENOSYS || errno == EOPNOTSUPP;
}

tdict_status tdi_sync_directory(int fd)
{
    return syncs_directory(fd) ? TDICT_OK : tdi_fail_os(errno, "cannot write to disk");
}

tdict_status tdi_sync_parent(const char *path)
{
    char parent[PATH_MAX];
    tdi_split_path(path, parent);
    TDI_AUTO_CLOSE int fd = TDI_RETRY(open(parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (fd < 0 ? errno == EACCES : syncs_directory(fd))
        return TDICT_OK;
    return tdi_fail_os(errno, "cannot sync the directory '%s'", parent);
}

tdict_status tdi_sync_file_system(int fd)
{
    return TDI_RETRY(syncfs(fd)) ? tdi_fail_os(errno, "cannot write to disk") : TDICT_OK;
}

/* The descriptor is gone even after EINTR, so that is not tried again. */
tdict_status tdi_close_written(int fd)
{
    return close(fd) && errno != EINTR ? tdi_fail_os(errno, "cannot write to disk") : TDICT_OK;
}
