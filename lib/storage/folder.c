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

void tdi_folder_adopt(const tdi_folder *folder, tdi_storage *copy)
{
    describe(folder, copy);
    copy->read_only = copy->shares_writes;
}

static tdict_status copy_file(const tdi_folder *folder, int fd, int64_t size, tdi_storage **out)
{
    TDI_AUTO_STORAGE tdi_storage *copy = NULL;
    TDI_TRY(tdi_heap_new(size, false, &copy));
    TDI_TRY(tdi_read_exactly(fd, copy->base, size));
    tdi_folder_adopt(folder, copy);
    *out = TDI_TAKE(copy);
    return TDICT_OK;
}

static tdict_status map_file(tdi_folder *folder, const char *name, ino_t inode, int64_t size,
                             tdi_storage **out)
{
    bool to_write = folder->access == TDICT_READ_WRITE;
    TDI_AUTO_CLOSE int fd =
        openat(folder->fd, name, (to_write ? O_RDWR : O_RDONLY) | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return tdi_fail_os(errno, "cannot open");
    struct stat file;
    TDI_TRY(tdi_stat_regular(fd, &file));
    if (file.st_ino != inode || file.st_size != size)
        return tdi_fail(TDICT_E_STATE, "it has been replaced or resized since the dict was opened");
    bool over_budget = folder->mappings >= MAPPING_BUDGET;
    if (over_budget && !to_write && size <= SMALL_FILE_BYTES)
        return copy_file(folder, fd, size, out);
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
    ino_t inode;
    char name[];
} deferred;

/* Readers on several threads may get here at once; the first to finish wins. */
static tdict_status load_deferred(tdi_storage *storage)
{
    deferred *self = (deferred *)storage;
    tdi_storage *loaded, *none = NULL;
    tdict_status status = map_file(self->folder, self->name, self->inode, storage->size, &loaded);
    if (status)
        tdi_error_prefix("%s/%s", self->folder->path, self->name);
    else if (!atomic_compare_exchange_strong(&storage->loaded, &none, loaded))
        tdi_storage_drop(loaded, 1);
    return status;
}

static tdict_status flush_deferred(tdi_storage *storage)
{
    return storage->loaded ? tdi_storage_flush(storage->loaded) : TDICT_OK;
}

static void destroy_deferred(tdi_storage *storage)
{
    tdi_storage_drop(storage->loaded, 1);
    tdi_folder_release(((deferred *)storage)->folder);
    free(storage);
}

tdict_status tdi_folder_file(tdi_folder *folder, const char *name, const struct stat *file,
                             tdi_storage **out)
{
    static const tdi_storage_ops ops = {
        .destroy = destroy_deferred, .flush = flush_deferred, .load = load_deferred};
    if (folder->mappings < MAPPED_AT_ONCE)
        return map_file(folder, name, file->st_ino, file->st_size, out);
    deferred *self = malloc(sizeof *self + strlen(name) + 1);
    if (!self)
        return tdi_no_memory();
    *self = (deferred){.storage = {.fd = -1, .size = file->st_size, .ops = &ops, .refs = 1},
                       .folder = folder,
                       .inode = file->st_ino};
    memcpy(self->name, name, strlen(name) + 1);
    describe(folder, &self->storage);
    tdi_ref_add(&folder->refs, 1);
    *out = &self->storage;
    return TDICT_OK;
}

static tdict_status check_still_there(tdi_storage *storage)
{
    const tdi_folder *folder = ((deferred *)storage)->folder;
    struct stat directory;
    if (folder && fstat(folder->fd, &directory) == 0 && !directory.st_nlink)
        return tdi_in_file(tdi_writes_go_nowhere(), folder->path);
    return TDICT_OK;
}

tdict_status tdi_folder_nothing(tdi_folder *folder, tdi_storage **out)
{
    static const tdi_storage_ops ops = {.destroy = destroy_deferred, .flush = check_still_there};
    deferred *self = malloc(sizeof *self);
    if (!self)
        return tdi_no_memory();
    *self = (deferred){.storage = {.base = (char *)self, .fd = -1, .ops = &ops, .refs = 1}};
    describe(folder, &self->storage);
    /* Worth a descriptor only to a writer, whose flush should notice that the folder is gone. */
    if (folder->access == TDICT_READ_WRITE) {
        tdi_ref_add(&folder->refs, 1);
        self->folder = folder;
    }
    *out = &self->storage;
    return TDICT_OK;
}
