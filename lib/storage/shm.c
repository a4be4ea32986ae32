/* Storage in POSIX shared memory.
 *
 * A segment is made as an unnamed file in /dev/shm and linked in when it is whole. shm_open() sees
 * the result, and there is no moment at which a kill leaks a nameless segment or shows half of one.
 *
 * Every user of a named segment holds a shared flock(), which the kernel drops when the last
 * descriptor and mapping go. So whoever wins the exclusive lock knows that the segment is dead. The
 * shared lock is never released by hand: a forked child would drop it for its parent too. */
#include "base/wait.h"
#include "storage/mapping.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <tdict/binding.h>

#define SHM_DIRECTORY "/dev/shm"

/* Tells a segment from a native file that someone saved in /dev/shm, which must not be swept. */
#define SEGMENT_MARK S_ISVTX

enum { SHM_PATH_BYTES = sizeof SHM_DIRECTORY + NAME_MAX + 1 };

static tdict_status path_of(const char *name, char path[SHM_PATH_BYTES])
{
    const char *bare = name + (name[0] == '/');
    if (!*bare || strchr(bare, '/') || !strcmp(bare, ".") || !strcmp(bare, "..") ||
        strlen(bare) > NAME_MAX)
        return tdi_fail(TDICT_E_ARG, "'%s' is not a segment name: one to %d bytes, with no slash",
                        name, NAME_MAX);
    snprintf(path, SHM_PATH_BYTES, SHM_DIRECTORY "/%s", bare);
    return TDICT_OK;
}

static bool is_our_segment(const struct stat *file)
{
    return S_ISREG(file->st_mode) && (file->st_mode & SEGMENT_MARK) && file->st_uid == geteuid();
}

/* -1 unless `path` is a segment of this user's. */
static int open_our_segment(const char *path, struct stat *file)
{
    if (lstat(path, file) || !is_our_segment(file))
        return -1;
    TDI_AUTO_CLOSE int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    char magic[TDI_MAGIC_BYTES];
    bool ours = fd >= 0 && pread(fd, magic, sizeof magic, 0) == sizeof magic &&
                memcmp(magic, TDI_MAGIC, sizeof magic) == 0;
    return ours ? tdi_take_fd(&fd) : -1;
}

/* A listing holds a dead segment's exclusive lock for a moment, and must make no other call fail.
 */
static bool lock_shared(int fd)
{
    tdi_waiter waiter = {.timeout = 1, .quiet = true};
    while (flock(fd, LOCK_SH | LOCK_NB))
        if (errno != EWOULDBLOCK || tdi_waiter_backoff(&waiter))
            return false;
    return true;
}

/* Once this has the shared lock, only a user of the segment can refuse it the exclusive one. */
static bool remove_if_dead(const char *path)
{
    TDI_AUTO_CLOSE int fd = open_our_segment(path, &(struct stat){0});
    return fd >= 0 && lock_shared(fd) && flock(fd, LOCK_EX | LOCK_NB) == 0 &&
           tdi_still_named(fd, AT_FDCWD, path) && unlink(path) == 0;
}

static tdict_status name_in_use(const char *path)
{
    return tdi_fail(TDICT_E_EXISTS, "'%s' is in use; attach to it, or choose another name", path);
}

static tdict_status publish_segment(tdi_storage *storage, bool durable)
{
    (void)durable;
    tdi_mapping *self = (tdi_mapping *)storage;
    if (!self->path)
        return TDICT_OK;
    tdict_status status = tdi_temp_file_link(&self->temp, self->path, false);
    if (!status)
        self->publisher = getpid();
    return status == TDICT_E_EXISTS ? name_in_use(self->path) : status;
}

static void remove_own_name(tdi_mapping *self)
{
    if (self->publisher && self->publisher == getpid() &&
        tdi_still_named(self->storage.fd, AT_FDCWD, self->path))
        unlink(self->path);
}

void tdict_shm_remove_own_names(void)
{
    tdi_each_mapping(remove_own_name);
}

static void destroy_segment(tdi_storage *storage)
{
    remove_own_name((tdi_mapping *)storage);
    tdi_mapping_destroy(storage);
}

tdict_status tdi_shm_explain(tdict_status reserved)
{
    if (reserved == TDICT_E_NO_SPACE)
        tdi_error_prefix(SHM_DIRECTORY " is too small (in Docker, raise --shm-size; a segment "
                                       "without a name is not bound by it)");
    return reserved;
}

static tdict_status reserve_named(const char *path, mode_t mode, int64_t size, int64_t hole,
                                  tdi_temp_file *temp)
{
    /* A dead holder of the name goes first, as it may also hold the space. */
    struct stat existing;
    if (!remove_if_dead(path) && lstat(path, &existing) == 0)
        return name_in_use(path);
    TDI_TRY(tdi_temp_file_open(path, mode | SEGMENT_MARK, temp));
    if (flock(temp->fd, LOCK_SH | LOCK_NB))
        return tdi_fail_os(errno, "cannot lock '%s'", path);
    return tdi_in_file(tdi_shm_explain(tdi_reserve_new(temp->fd, size, hole)), path);
}

static tdict_status reserve_nameless(mode_t mode, int64_t size, int64_t hole, bool grows,
                                     tdi_temp_file *temp)
{
    if (!grows && tdi_nameless_open(SHM_DIRECTORY, mode, temp) == TDICT_OK) {
        tdict_status status = tdi_reserve_new(temp->fd, size, hole);
        if (status != TDICT_E_NO_SPACE)
            return status;
        tdi_temp_file_close(temp);
    }
    temp->fd = memfd_create("tdict", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (temp->fd < 0)
        return tdi_fail_os(errno, "cannot create shared memory in " SHM_DIRECTORY " or as a memfd");
    TDI_TRY(tdi_reserve_new(temp->fd, size, hole));
    fcntl(temp->fd, F_ADD_SEALS, F_SEAL_SHRINK);
    return TDICT_OK;
}

tdict_status tdi_shm_new(const tdict_place *place, int64_t size, int64_t hole, bool grows,
                         tdi_storage **out)
{
    static const tdi_storage_ops ops = {.destroy = destroy_segment, .publish = publish_segment};
    mode_t mode = place->mode ? place->mode : 0600;
    char path[SHM_PATH_BYTES];
    TDI_TEMP_FILE(temp);
    if (place->name) {
        TDI_TRY(path_of(place->name, path));
        TDI_TRY(reserve_named(path, mode, size, hole, &temp));
    } else if (place->flags & TDICT_SPARSE) {
        /* A memfd, since a write that found /dev/shm full would be SIGBUS. */
        TDI_TRY(reserve_nameless(mode, size, size, true, &temp));
    } else {
        TDI_TRY(reserve_nameless(mode, size, hole, grows, &temp));
    }
    return tdi_map_temp_file(&temp, place->name ? path : NULL, TDICT_SHM, &ops, out);
}

/* Anyone can plant a name in /dev/shm. */
static bool has_trusted_owner(const struct stat *file)
{
    return file->st_uid == geteuid() || file->st_uid == 0 || file->st_gid == getegid() ||
           group_member(file->st_gid);
}

static tdict_status open_trusted(const char *path, tdict_access access, int *out)
{
    int flags = (access == TDICT_READ_WRITE ? O_RDWR : O_RDONLY) | O_NONBLOCK;
    TDI_AUTO_CLOSE int fd = shm_open(path + strlen(SHM_DIRECTORY), flags, 0);
    if (fd < 0)
        return tdi_fail_os(errno, "cannot open the segment");
    struct stat file;
    TDI_TRY(tdi_stat_regular(fd, &file));
    if (!has_trusted_owner(&file))
        return tdi_fail(TDICT_E_STATE, "the segment belongs to another user (uid %ju)",
                        (uintmax_t)file.st_uid);
    *out = tdi_take_fd(&fd);
    return TDICT_OK;
}

static tdict_status attach_path(const char *path, tdict_access access, tdi_storage **out)
{
    TDI_AUTO_CLOSE int fd = -1;
    TDI_TRY(open_trusted(path, access, &fd));
    if (!lock_shared(fd) || !tdi_still_named(fd, AT_FDCWD, path))
        return tdi_fail(TDICT_E_NOT_FOUND, "the segment is being removed");
    return tdi_file_attach(fd, access, TDICT_SHM, out);
}

tdict_status tdi_shm_attach(const char *name, tdict_access access, tdi_storage **out)
{
    char path[SHM_PATH_BYTES];
    TDI_TRY(path_of(name, path));
    return tdi_in_file(attach_path(path, access, out), path);
}

tdict_status tdict_shm_observe(const char *name, int *fd)
{
    TDI_REQUIRE(fd);
    *fd = -1;
    TDI_REQUIRE(name);
    char path[SHM_PATH_BYTES];
    TDI_TRY(path_of(name, path));
    return tdi_in_file(open_trusted(path, TDICT_READ_ONLY, fd), path);
}

tdict_status tdict_shm_list(void (*visit)(const tdict_segment_info *segment, void *context),
                            void *context)
{
    TDI_REQUIRE(visit);
    DIR *directory = opendir(SHM_DIRECTORY);
    if (!directory)
        return tdi_fail_os(errno, "cannot list " SHM_DIRECTORY);
    for (const struct dirent *entry; (entry = readdir(directory));) {
        char path[SHM_PATH_BYTES];
        struct stat file;
        snprintf(path, sizeof path, SHM_DIRECTORY "/%s", entry->d_name);
        int fd = open_our_segment(path, &file);
        if (fd < 0)
            continue;
        tdict_segment_info segment = {entry->d_name, file.st_blocks * S_BLKSIZE,
                                      flock(fd, LOCK_EX | LOCK_NB) != 0};
        close(fd);
        visit(&segment, context);
    }
    closedir(directory);
    return TDICT_OK;
}

static void sweep_one(const tdict_segment_info *segment, void *count)
{
    char path[SHM_PATH_BYTES];
    *(size_t *)count += !segment->in_use && !path_of(segment->name, path) && remove_if_dead(path);
}

tdict_status tdict_shm_sweep(size_t *removed)
{
    size_t count = 0;
    TDI_TRY(tdict_shm_list(sweep_one, &count));
    if (removed)
        *removed = count;
    return TDICT_OK;
}
