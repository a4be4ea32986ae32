#include "storage/origin.h"

#include "base/quota.h"
#include "storage/huge_pages.h"
#include "storage/paging.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

static tdict_status identify(int directory, const char *name, mode_t type, tdi_file_id *out)
{
    struct statx file;
    if (statx(directory, name, AT_EMPTY_PATH, STATX_TYPE | STATX_INO | STATX_SIZE | STATX_BTIME,
              &file))
        return tdi_fail_os(errno, "cannot open");
    if ((file.stx_mode & S_IFMT) != type)
        return tdi_fail(TDICT_E_FORMAT, "not a %s", type == S_IFREG ? "regular file" : "directory");
    *out = (tdi_file_id){.device = makedev(file.stx_dev_major, file.stx_dev_minor),
                         .inode = file.stx_ino,
                         .size = type == S_IFREG ? (int64_t)file.stx_size : 0};
    if (file.stx_mask & STATX_BTIME)
        out->born = (uint64_t)file.stx_btime.tv_sec * 1000000000 + file.stx_btime.tv_nsec;
    return TDICT_OK;
}

tdict_status tdi_identify(int directory, const char *name, tdi_file_id *out)
{
    return identify(directory, name, S_IFREG, out);
}

tdict_status tdi_identify_directory(int directory, tdi_file_id *out)
{
    return identify(directory, "", S_IFDIR, out);
}

bool tdi_same_file(const tdi_file_id *a, const tdi_file_id *b)
{
    return a->inode == b->inode && a->born == b->born && a->size == b->size;
}

bool tdi_is_still(int directory, const char *name, const tdi_file_id *was)
{
    tdi_file_id now;
    return tdi_identify(directory, name, &now) == TDICT_OK && tdi_same_file(&now, was);
}

bool tdi_origin_of(const tdi_storage *storage, tdi_origin *out)
{
    *out = storage->origin ? *storage->origin : (tdi_origin){.fd = storage->fd};
    return storage->shares_writes && out->fd >= 0;
}

size_t tdi_path_of_fd(int fd, char *path, size_t room)
{
    char link[sizeof "/proc/self/fd/" + 12];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, room);
    return (size_t)TDI_MAX(length, 0);
}

bool tdi_origin_is_at(const tdi_origin *origin, const char *path)
{
    struct stat own, target;
    if (fstat(origin->fd, &own) || stat(path, &target))
        return false;
    if (own.st_dev == target.st_dev && own.st_ino == target.st_ino)
        return true;
    /* One saved directory may be part of another. */
    char file[2 * PATH_MAX], directory[PATH_MAX];
    if (!origin->name || !S_ISDIR(target.st_mode) || !realpath(path, directory))
        return false;
    size_t length = tdi_path_of_fd(origin->fd, file, PATH_MAX), prefix = strlen(directory);
    snprintf(file + length, sizeof file - length, "/%s", origin->name);
    return !strncmp(file, directory, prefix) && file[prefix] == '/';
}

tdict_status tdi_origin_open(const tdi_origin *origin, int mode, int *fd)
{
    TDI_AUTO_CLOSE int opened = openat(origin->fd, origin->name, mode | O_NONBLOCK | O_CLOEXEC);
    if (opened < 0)
        return tdi_fail_os(errno, "cannot open");
    if (!tdi_is_still(opened, "", &origin->id))
        return tdi_fail(TDICT_E_STATE, "it has been replaced or resized since the dict was opened");
    *fd = tdi_take_fd(&opened);
    return TDICT_OK;
}

/* For a file that its name no longer leads to. */
static tdict_status copy_privately(const tdi_storage *storage, char **out)
{
    if (storage->size > TDI_SURELY_FITS && storage->size > tdi_memory_room("") / 2)
        return tdi_fail(TDICT_E_NO_MEMORY, "the file has gone, and is too large to copy");
    *out =
        tdi_map_aligned(storage->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*out == MAP_FAILED)
        return tdi_no_memory();
    memcpy(*out, storage->base, (size_t)storage->size);
    return TDICT_OK;
}

/* Pages of a private mapping are the file's own until they are written. */
static tdict_status map_privately(const tdi_storage *storage, const tdi_origin *origin, char **out)
{
    TDI_AUTO_CLOSE int reopened = -1;
    tdict_status status = origin->name ? tdi_origin_open(origin, O_RDONLY, &reopened) : TDICT_OK;
    if (status == TDICT_E_NOT_FOUND || status == TDICT_E_STATE)
        return copy_privately(storage, out);
    TDI_TRY(tdi_in_file(status, origin->name));
    *out = tdi_map_aligned(storage->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                           origin->name ? reopened : origin->fd, origin->offset);
    return *out == MAP_FAILED ? tdi_fail_os(errno, "cannot map the file again") : TDICT_OK;
}

tdict_status tdi_storage_shield(tdi_storage *storage, char **out)
{
    if ((*out = storage->shield))
        return TDICT_OK;
    tdi_origin origin;
    char *made = storage->base;
    /* A private copy of our own is always writable, and a GPU's memory has no protection. */
    bool is_the_callers = storage->borrowed && storage->device.type != TDICT_CUDA;
    if (tdi_origin_of(storage, &origin))
        TDI_TRY(map_privately(storage, &origin, &made));
    else if (is_the_callers && !tdi_is_writable(made))
        return tdi_fail(TDICT_E_NO_VIEW, "the memory is protected, and is not ours to map again");
    if (atomic_compare_exchange_strong(&storage->shield, out, made))
        *out = made;
    else if (made != storage->base)
        munmap(made, (size_t)storage->size);
    return TDICT_OK;
}
