#include "storage/origin.h"

#include "base/quota.h"
#include "storage/directory.h"
#include "storage/huge_pages.h"
#include "storage/paging.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

tdict_status tdi_identify(int directory, const char *name, tdi_file_id *out)
{
    struct statx file;
    if (TDI_RETRY(statx(directory, name, AT_EMPTY_PATH,
                        STATX_TYPE | STATX_INO | STATX_SIZE | STATX_BTIME, &file)))
        return tdi_fail_os(errno, "cannot open");
    if (!S_ISREG(file.stx_mode))
        return tdi_fail(TDICT_E_FORMAT, "not a regular file");
    *out = (tdi_file_id){.device = makedev(file.stx_dev_major, file.stx_dev_minor),
                         .inode = file.stx_ino,
                         .size = (int64_t)file.stx_size};
    if (file.stx_mask & STATX_BTIME)
        out->born = (uint64_t)file.stx_btime.tv_sec * 1000000000 + file.stx_btime.tv_nsec;
    return TDICT_OK;
}

bool tdi_same_file(const tdi_file_id *a, const tdi_file_id *b)
{
    return a->device == b->device && a->inode == b->inode && a->size == b->size;
}

bool tdi_is_same_file_at(int directory, const char *name, const tdi_file_id *was)
{
    tdi_file_id now;
    return tdi_identify(directory, name, &now) == TDICT_OK && tdi_same_file(&now, was);
}

bool tdi_origin_of(const tdi_storage *storage, tdi_origin *out)
{
    const tdi_origin *own = storage->origin;
    *out =
        own ? (tdi_origin){own->fd, own->offset, own->path, .id = own->id} : (tdi_origin){.fd = -1};
    if (out->fd < 0)
        out->fd = storage->fd;
    return storage->shares_writes && (out->fd >= 0 || out->path);
}

static bool read_link(const char *link, char path[PATH_MAX])
{
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[TDI_MAX(length, 0)] = '\0';
    return *path == '/';
}

bool tdi_path_of_fd(int fd, char path[PATH_MAX])
{
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return read_link(link, path);
}

/* The kernel knows where a mapped file has been moved to. NFS removes one by renaming it. */
static bool follow_rename(const tdi_storage *storage, char path[PATH_MAX])
{
    char link[64], *page = storage->origin->named_page;
    uintptr_t start = (uintptr_t)(page ? page : storage->base);
    uintptr_t length = TDI_ROUND_UP(page ? 1 : (uintptr_t)storage->size, (uintptr_t)getpagesize());
    snprintf(link, sizeof link, "/proc/self/map_files/%" PRIxPTR "-%" PRIxPTR, start,
             start + length);
    return read_link(link, path) && strncmp(strrchr(path, '/'), "/.nfs", strlen("/.nfs")) != 0;
}

bool tdi_storage_path(const tdi_storage *storage, char path[PATH_MAX])
{
    if (!tdi_has_path(storage))
        return false;
    const tdi_origin *origin = storage->origin;
    for (const tdi_later_path *link = origin->links;; link = link->earlier) {
        snprintf(path, PATH_MAX, "%s", link ? link->path : origin->path);
        if (tdi_is_same_file_at(AT_FDCWD, path, &origin->id))
            return true;
        if (!link)
            break;
    }
    return follow_rename(storage, path) && tdi_is_same_file_at(AT_FDCWD, path, &origin->id);
}

bool tdi_has_lost_path(const tdi_storage *storage)
{
    char path[PATH_MAX];
    return storage->shares_writes && !storage->read_only && tdi_has_path(storage) &&
           !tdi_storage_path(storage, path);
}

bool tdi_storage_is_at(const tdi_storage *storage, const char *path)
{
    char own[PATH_MAX], resolved[PATH_MAX];
    if (!realpath(path, resolved))
        return false;
    if (!tdi_has_path(storage))
        return storage->fd >= 0 && tdi_still_named(storage->fd, AT_FDCWD, resolved);
    /* Another mount may show the same name, but another link is another name. */
    struct stat file;
    if (tdi_is_same_file_at(AT_FDCWD, resolved, &storage->origin->id) &&
        !TDI_RETRY(stat(resolved, &file)) && file.st_nlink == 1)
        return true;
    return tdi_storage_path(storage, own) && tdi_is_within(own, resolved);
}

static tdict_status file_is_gone(void)
{
    return tdi_fail(TDICT_E_STATE, "its file has been removed, replaced or resized");
}

tdict_status tdi_storage_open(const tdi_storage *storage, int *fd)
{
    tdi_origin origin;
    char path[PATH_MAX];
    bool writes = tdi_origin_of(storage, &origin) && !storage->read_only;
    if (origin.fd < 0 && !tdi_storage_path(storage, path))
        return file_is_gone();
    TDI_AUTO_CLOSE int opened = origin.fd >= 0 ? fcntl(origin.fd, F_DUPFD_CLOEXEC, 0)
                                               : tdi_open_file(AT_FDCWD, path, writes);
    if (opened < 0 && errno != ENOENT)
        return tdi_fail_os(errno, "cannot open its file again");
    if (opened < 0 || (origin.fd < 0 && !tdi_is_same_file_at(opened, "", &origin.id)))
        return file_is_gone();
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
    tdict_status status = origin->fd < 0 ? tdi_storage_open(storage, &reopened) : TDICT_OK;
    if (status == TDICT_E_STATE)
        return copy_privately(storage, out);
    TDI_TRY(tdi_in_file(status, origin->path));
    *out = tdi_map_aligned(storage->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                           origin->fd < 0 ? reopened : origin->fd, origin->offset);
    return *out == MAP_FAILED ? tdi_fail_os(errno, "cannot map the file again") : TDICT_OK;
}

tdict_status tdi_storage_cow_alias(tdi_storage *storage, char **out)
{
    if ((*out = storage->cow_alias))
        return TDICT_OK;
    tdi_origin origin;
    char *made = storage->base;
    /* A private copy of our own is always writable, and a GPU's memory has no protection. */
    bool is_the_callers = storage->borrowed && storage->device.type != TDICT_CUDA;
    if (tdi_origin_of(storage, &origin))
        TDI_TRY(map_privately(storage, &origin, &made));
    else if (is_the_callers && !tdi_is_writable(made))
        return tdi_fail(TDICT_E_NO_VIEW, "the memory is protected, and is not ours to map again");
    if (atomic_compare_exchange_strong(&storage->cow_alias, out, made))
        *out = made;
    else if (made != storage->base)
        munmap(made, (size_t)storage->size);
    return TDICT_OK;
}
