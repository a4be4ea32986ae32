#include "storage/folder.h"

#include "storage/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

enum {
    MAPPED_AT_ONCE = 64,
    /* Past this many mappings, small files that are only read are copied instead. */
    MAPPING_BUDGET = 16384,
    SMALL_FILE_BYTES = 64 << 10
};

struct tdi_folder {
    tdi_refs refs;
    int fd;
    tdict_access access;
    bool sparse;
    _Atomic int64_t mappings;
    char path[];
};

tdict_status tdi_folder_new(int directory, const char *path, tdict_access access, bool sparse,
                            tdi_folder **out)
{
    TDI_AUTO_CLOSE int fd = fcntl(directory, F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return tdi_fail_os(errno, "cannot hold the directory open");
    tdi_folder *folder = malloc(sizeof *folder + strlen(path) + 1);
    if (!folder)
        return tdi_no_memory();
    *folder = (tdi_folder){.refs = 1, .fd = tdi_take_fd(&fd), .access = access, .sparse = sparse};
    memcpy(folder->path, path, strlen(path) + 1);
    *out = folder;
    return TDICT_OK;
}

void tdi_folder_release(tdi_folder *folder)
{
    if (!folder || !tdi_ref_drop(&folder->refs, 1))
        return;
    close(folder->fd);
    free(folder);
}

static void describe(const tdi_folder *folder, tdi_storage *storage)
{
    storage->backing = TDICT_FILE;
    storage->shares_writes = folder->access != TDICT_COPY_ON_WRITE;
    storage->read_only = folder->access == TDICT_READ_ONLY;
}

/* Writes to a private copy would reach no file, so they are allowed only where that was asked for.
 */
static void adopt(const tdi_folder *folder, tdi_storage *copy)
{
    describe(folder, copy);
    copy->read_only = copy->shares_writes;
}

tdict_status tdi_folder_nothing(const tdi_folder *folder, tdi_storage **out)
{
    TDI_TRY(tdi_heap_new(0, false, out));
    describe(folder, *out);
    return TDICT_OK;
}

tdict_status tdi_identify(int directory, const char *name, tdi_file_id *out)
{
    struct statx file;
    if (statx(directory, name, AT_EMPTY_PATH, STATX_TYPE | STATX_INO | STATX_SIZE | STATX_BTIME,
              &file))
        return tdi_fail_os(errno, "cannot open");
    if (!S_ISREG(file.stx_mode))
        return tdi_fail(TDICT_E_FORMAT, "not a regular file");
    *out = (tdi_file_id){.inode = file.stx_ino, .size = (int64_t)file.stx_size};
    if (file.stx_mask & STATX_BTIME)
        out->born = (uint64_t)file.stx_btime.tv_sec * 1000000000 + file.stx_btime.tv_nsec;
    return TDICT_OK;
}

static bool is_still(int directory, const char *name, const tdi_file_id *was)
{
    tdi_file_id now;
    return tdi_identify(directory, name, &now) == TDICT_OK && now.inode == was->inode &&
           now.born == was->born && now.size == was->size;
}

static tdict_status copy_file(const tdi_folder *folder, int fd, int64_t size, tdi_storage **out)
{
    TDI_AUTO_STORAGE tdi_storage *copy = NULL;
    TDI_TRY(tdi_heap_new(size, false, &copy));
    TDI_TRY(tdi_read_exactly(fd, copy->base, size));
    adopt(folder, copy);
    *out = TDI_TAKE(copy);
    return TDICT_OK;
}

static tdict_status map_file(tdi_folder *folder, const char *name, const tdi_file_id *id,
                             tdi_storage **out)
{
    bool to_write = folder->access == TDICT_READ_WRITE;
    TDI_AUTO_CLOSE int fd =
        openat(folder->fd, name, (to_write ? O_RDWR : O_RDONLY) | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return tdi_fail_os(errno, "cannot open");
    struct stat file;
    TDI_TRY(tdi_stat_regular(fd, &file));
    if (!is_still(fd, "", id))
        return tdi_fail(TDICT_E_STATE, "it has been replaced or resized since the dict was opened");
    bool over_budget = folder->mappings >= MAPPING_BUDGET;
    if (over_budget && !to_write && id->size <= SMALL_FILE_BYTES)
        return copy_file(folder, fd, id->size, out);
    if (to_write && !folder->sparse)
        TDI_TRY(tdi_reserve_holes(fd, &file));
    folder->mappings++;
    tdict_status status = tdi_map_file(fd, &file, folder->access, TDICT_FILE, out);
    if (status && over_budget)
        tdi_error_prefix("too many leaves to map one by one (open the directory read-only, and "
                         "save it as a native file)");
    return status;
}

typedef struct deferred {
    tdi_storage storage;
    tdi_folder *folder;
    tdi_file_id id;
    char name[];
} deferred;

static tdict_status in_leaf_file(const deferred *self, tdict_status status)
{
    if (status)
        tdi_error_prefix("%s/%s", self->folder->path, self->name);
    return status;
}

static tdict_status load_deferred(tdi_storage *storage)
{
    deferred *self = (deferred *)storage;
    tdi_storage *loaded;
    TDI_TRY(in_leaf_file(self, map_file(self->folder, self->name, &self->id, &loaded)));
    tdi_storage_set_loaded(storage, loaded);
    return TDICT_OK;
}

static tdict_status flush_deferred(tdi_storage *storage)
{
    const deferred *self = (deferred *)storage;
    if (!storage->loaded || storage->read_only)
        return TDICT_OK;
    tdict_status status = is_still(self->folder->fd, self->name, &self->id)
                              ? tdi_storage_flush(storage->loaded)
                              : tdi_writes_go_nowhere();
    return in_leaf_file(self, status);
}

static void destroy_deferred(tdi_storage *storage)
{
    tdi_storage_drop(storage->loaded, 1);
    tdi_folder_release(((deferred *)storage)->folder);
    free(storage);
}

tdict_status tdi_folder_file(tdi_folder *folder, const char *name, const tdi_file_id *file,
                             tdi_storage **out)
{
    static const tdi_storage_ops ops = {
        .destroy = destroy_deferred, .flush = flush_deferred, .load = load_deferred};
    TDI_AUTO_STORAGE tdi_storage *mapped = NULL;
    if (folder->mappings < MAPPED_AT_ONCE)
        TDI_TRY(map_file(folder, name, file, &mapped));
    /* A writer keeps the name even so, for a flush to check that it still leads to the file. */
    if (mapped && folder->access != TDICT_READ_WRITE) {
        *out = TDI_TAKE(mapped);
        return TDICT_OK;
    }
    deferred *self = malloc(sizeof *self + strlen(name) + 1);
    if (!self)
        return tdi_no_memory();
    *self = (deferred){.storage = {.loaded = TDI_TAKE(mapped),
                                   .fd = -1,
                                   .size = file->size,
                                   .ops = &ops,
                                   .refs = 1},
                       .folder = folder,
                       .id = *file};
    memcpy(self->name, name, strlen(name) + 1);
    describe(folder, &self->storage);
    tdi_ref_add(&folder->refs, 1);
    *out = &self->storage;
    return TDICT_OK;
}
