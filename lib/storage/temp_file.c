#include "storage/temp_file.h"

#include "base/crc32.h"
#include "base/random.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

/* A temporary name is ".NAME.tdict-save-MOUNT-RANDOM". */
#define OWN_PREFIX ".%.200s.tdict-save"
#define MOUNT_TAG ".tdict-save-%08" PRIx32 "-"

/* Differs between machines, and between mounts whose locks may know nothing of each other. */
static uint32_t mount_of(const char *directory)
{
    char boot[40] = {0};
    struct stat file = {0};
    TDI_AUTO_CLOSE int fd =
        TDI_RETRY(open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
    if (fd < 0 || read(fd, boot, sizeof boot) <= 0 || TDI_RETRY(stat(directory, &file)))
        return (uint32_t)tdi_entropy();
    return tdi_crc32((uint32_t)file.st_dev, boot, sizeof boot);
}

void tdi_temp_path(const char *path, char temp[TDI_TEMP_PATH_BYTES])
{
    char parent[PATH_MAX];
    const char *name = tdi_split_path(path, parent);
    snprintf(temp, TDI_TEMP_PATH_BYTES, "%s/.%.200s" MOUNT_TAG "%016" PRIx64, parent, name,
             mount_of(parent), tdi_entropy());
}

typedef struct search {
    const char *path;
    tdi_leftover_fn *visit;
    char own[NAME_MAX + 1], tag[32];
    int64_t names;
} search;

static tdict_status visit_if_temporary(void *context, int directory, const char *name,
                                       bool is_directory)
{
    enum { RANDOM_DIGITS = 16 };
    search *self = context;
    self->names++;
    size_t length = strlen(name), own = strlen(self->own), tag = strlen(self->tag);
    size_t tail = tag - strlen(".tdict-save") + RANDOM_DIGITS;
    bool is_for_path = !strncmp(name, self->own, own) && (length == own || length == own + tail);
    bool is_local = *name == '.' && length > tag + RANDOM_DIGITS &&
                    !strncmp(name + length - RANDOM_DIGITS - tag, self->tag, tag);
    if (is_for_path || is_local)
        self->visit(self->path, directory, name, is_directory, is_for_path);
    return TDICT_OK;
}

void tdi_each_leftover(const char *path, tdi_leftover_fn *visit)
{
    /* A large directory is listed less often, or saving many files to one would be quadratic. */
    enum { NAMES_PER_SAVE = 1024 };
    static _Atomic int64_t saves_to_skip;
    if (saves_to_skip > 0) {
        saves_to_skip--;
        return;
    }
    char parent[PATH_MAX];
    search self = {.path = path, .visit = visit};
    snprintf(self.own, sizeof self.own, OWN_PREFIX, tdi_split_path(path, parent));
    snprintf(self.tag, sizeof self.tag, MOUNT_TAG, mount_of(parent));
    TDI_AUTO_CLOSE int directory = -1;
    if (tdi_open_parent(path, &directory) == TDICT_OK)
        (void)tdi_each_name(directory, visit_if_temporary, &self);
    saves_to_skip = self.names / NAMES_PER_SAVE;
}

/* NFS gives an exclusive lock only on a file that is open to write. */
static void remove_if_abandoned(const char *path, int directory, const char *name,
                                bool is_directory, bool is_for_path)
{
    (void)path;
    if (is_directory)
        return;
    int flags = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
    TDI_AUTO_CLOSE int fd = TDI_RETRY(openat(directory, name, O_RDWR | flags));
    if (fd < 0)
        fd = TDI_RETRY(openat(directory, name, O_RDONLY | flags));
    if (fd < 0 ||
        (TDI_RETRY(flock(fd, LOCK_EX | LOCK_NB)) && (errno == EWOULDBLOCK || !is_for_path)))
        return;
    TDI_RETRY(unlinkat(directory, name, 0));
}

/* Another save may take a new file for abandoned in the moment before it is locked. */
static tdict_status open_with_temp_name(const char *path, mode_t mode, tdi_temp_file *temp)
{
    enum { TRIES = 16 };
    char name[TDI_TEMP_PATH_BYTES];
    tdi_each_leftover(path, remove_if_abandoned);
    for (int tries = 1;; tries++) {
        tdi_temp_path(path, name);
        if (!(temp->temp_path = strdup(name)))
            return tdi_no_memory();
        temp->fd = TDI_RETRY(open(name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode));
        if (temp->fd < 0)
            return tdi_fail_os(errno, "cannot create a file beside it");
        bool is_taken = TDI_RETRY(flock(temp->fd, LOCK_SH | LOCK_NB)) && errno == EWOULDBLOCK;
        if (tries == TRIES || (!is_taken && tdi_still_named(temp->fd, AT_FDCWD, name)))
            return TDICT_OK;
        tdi_temp_file_close(temp);
    }
}

static bool open_without_name(const char *directory, mode_t mode, tdi_temp_file *temp)
{
    temp->fd = TDI_RETRY(open(directory, O_TMPFILE | O_RDWR | O_CLOEXEC, mode));
    return temp->fd >= 0;
}

tdict_status tdi_temp_file_open(const char *path, mode_t mode, tdi_temp_file *temp)
{
    char parent[PATH_MAX];
    tdi_split_path(path, parent);
    /* Naming an O_TMPFILE file goes through /proc. */
    if (access("/proc/self/fd", X_OK) == 0 && open_without_name(parent, mode, temp))
        return TDICT_OK;
    return open_with_temp_name(path, mode, temp);
}

tdict_status tdi_nameless_open(const char *directory, mode_t mode, tdi_temp_file *temp)
{
    if (open_without_name(directory, mode, temp))
        return TDICT_OK;
    char path[PATH_MAX + 1], name[TDI_TEMP_PATH_BYTES];
    snprintf(path, sizeof path, "%s/", directory);
    tdi_temp_path(path, name);
    temp->fd = TDI_RETRY(open(name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode));
    if (temp->fd < 0)
        return tdi_fail_os(errno, "cannot create a file in '%s'", directory);
    TDI_RETRY(unlink(name));
    return TDICT_OK;
}

static int link_nameless(int fd, const char *path)
{
    char source[32];
    snprintf(source, sizeof source, "/proc/self/fd/%d", fd);
    return TDI_RETRY(linkat(AT_FDCWD, source, AT_FDCWD, path, AT_SYMLINK_FOLLOW)) ? errno : 0;
}

/* link() cannot replace, so the file has a temporary name for the length of one rename(). */
static int replace_with_nameless(int fd, const char *path)
{
    char name[TDI_TEMP_PATH_BYTES];
    tdi_each_leftover(path, remove_if_abandoned);
    tdi_temp_path(path, name);
    TDI_RETRY(flock(fd, LOCK_SH | LOCK_NB));
    int error = link_nameless(fd, name);
    if (!error && (error = tdi_rename(AT_FDCWD, name, AT_FDCWD, path)))
        TDI_RETRY(unlink(name));
    return error;
}

tdict_status tdi_temp_file_link(tdi_temp_file *temp, const char *path, bool replace)
{
    int error;
    if (temp->temp_path) {
        error = (replace ? tdi_rename : tdi_rename_unless_taken)(AT_FDCWD, temp->temp_path,
                                                                 AT_FDCWD, path);
        if (!error)
            free(TDI_TAKE(temp->temp_path));
    } else {
        error = link_nameless(temp->fd, path);
        if (error == EEXIST && replace)
            error = replace_with_nameless(temp->fd, path);
    }
    if (error == EBUSY)
        return tdi_fail_os(error, "a mount point cannot be replaced; mount the file's directory");
    return error ? tdi_fail_os(error, "cannot create '%s'", path) : TDICT_OK;
}

void tdi_temp_file_close(tdi_temp_file *temp)
{
    int error = errno;
    tdi_close_at(&temp->fd);
    if (temp->temp_path)
        TDI_RETRY(unlink(temp->temp_path));
    free(temp->temp_path);
    *temp = TDI_NO_TEMP_FILE;
    errno = error;
}
