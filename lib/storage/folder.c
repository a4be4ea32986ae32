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
    tdi_file_id id;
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
    tdi_file_id id;
    TDI_TRY(tdi_identify_directory(fd, &id));
    tdi_folder *folder = malloc(sizeof *folder + strlen(path) + 1);
    if (!folder)
        return tdi_no_memory();
    *folder = (tdi_folder){
        .refs = 1, .fd = tdi_take_fd(&fd), .id = id, .access = access, .sparse = sparse};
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

/* The origin of each storage here. */
typedef struct leaf_file {
    tdi_origin origin;
    tdi_folder *folder;
    char name[];
} leaf_file;

static leaf_file *file_of(const tdi_storage *storage)
{
    return (leaf_file *)storage->origin;
}

static tdict_status give_origin(tdi_storage *storage, tdi_folder *folder, const tdi_origin *origin)
{
    size_t name_bytes = strlen(origin->name) + 1;
    leaf_file *file = malloc(sizeof *file + name_bytes);
    if (!file)
        return tdi_no_memory();
    *file = (leaf_file){*origin, folder};
    file->origin.name = memcpy(file->name, origin->name, name_bytes);
    tdi_ref_add(&folder->refs, 1);
    storage->origin = &file->origin;
    return TDICT_OK;
}

static void release_file(leaf_file *file)
{
    tdi_folder_release(file->folder);
    free(file);
}

/* The origin goes last, as a search may look at it until the mapping is off the list. */
static void destroy_mapped(tdi_storage *storage)
{
    leaf_file *file = file_of(storage);
    file->folder->mappings--;
    tdi_mapping_destroy(storage);
    release_file(file);
}

typedef struct wanted {
    const tdi_file_id *file;
    const tdi_folder *folder; /* or, if that is NULL, any with the following */
    const tdi_file_id *directory;
    tdict_access access;
} wanted;

static bool is_wanted(const tdi_storage *mapping, const void *context)
{
    const wanted *it = context;
    if (!mapping->origin || !tdi_same_file(&mapping->origin->id, it->file))
        return false;
    const tdi_folder *folder = file_of(mapping)->folder;
    return it->folder ? folder == it->folder
                      : folder->access == it->access && tdi_same_file(&folder->id, it->directory);
}

static tdi_storage *find_mapped(const tdi_folder *folder, const tdi_file_id *file)
{
    return tdi_find_mapping(file, is_wanted, &(wanted){.file = file, .folder = folder});
}

tdi_folder *tdi_folder_find(const tdi_file_id *directory, tdict_access access,
                            const tdi_file_id *file)
{
    TDI_AUTO_STORAGE tdi_storage *mapped =
        tdi_find_mapping(file, is_wanted, &(wanted){file, NULL, directory, access});
    if (!mapped)
        return NULL;
    tdi_ref_add(&file_of(mapped)->folder->refs, 1);
    return file_of(mapped)->folder;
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

static tdict_status map_file(tdi_folder *folder, const tdi_origin *origin, tdi_storage **out)
{
    static const tdi_storage_ops ops = {.destroy = destroy_mapped, .flush = tdi_mapping_flush};
    bool to_write = folder->access == TDICT_READ_WRITE;
    TDI_AUTO_CLOSE int fd = -1;
    struct stat file;
    TDI_TRY(tdi_origin_open(origin, to_write ? O_RDWR : O_RDONLY, &fd));
    TDI_TRY(tdi_stat_regular(fd, &file));
    bool over_budget = folder->mappings >= MAPPING_BUDGET;
    if (over_budget && !to_write && origin->id.size <= SMALL_FILE_BYTES)
        return copy_file(folder, fd, origin->id.size, out);
    if (to_write && !folder->sparse)
        TDI_TRY(tdi_reserve_holes(fd, &file));
    TDI_AUTO_STORAGE tdi_storage *mapped = NULL;
    tdict_status status = tdi_map_file(fd, &file, folder->access, TDICT_FILE, &mapped);
    if (status && over_budget)
        tdi_error_prefix("too many leaves to map one by one (open the directory read-only, and "
                         "save it as a native file)");
    TDI_TRY(status);
    TDI_TRY(give_origin(mapped, folder, origin));
    mapped->ops = &ops;
    folder->mappings++;
    tdi_mapping_offer(mapped);
    *out = TDI_TAKE(mapped);
    return TDICT_OK;
}

static tdict_status in_leaf_file(const tdi_storage *storage, tdict_status status)
{
    if (status)
        tdi_error_prefix("%s/%s", file_of(storage)->folder->path, storage->origin->name);
    return status;
}

static tdict_status load_deferred(tdi_storage *storage)
{
    tdi_folder *folder = file_of(storage)->folder;
    tdi_storage *loaded = find_mapped(folder, &storage->origin->id);
    if (!loaded)
        TDI_TRY(in_leaf_file(storage, map_file(folder, storage->origin, &loaded)));
    tdi_storage_set_loaded(storage, loaded);
    return TDICT_OK;
}

static tdict_status flush_deferred(tdi_storage *storage)
{
    const tdi_origin *origin = storage->origin;
    if (!storage->loaded || storage->read_only)
        return TDICT_OK;
    tdict_status status = tdi_is_still(origin->fd, origin->name, &origin->id)
                              ? tdi_storage_flush(storage->loaded)
                              : tdi_writes_go_nowhere();
    return in_leaf_file(storage, status);
}

static void destroy_deferred(tdi_storage *storage)
{
    tdi_storage_drop(storage->loaded, 1);
    release_file(file_of(storage));
    free(storage);
}

tdict_status tdi_folder_file(tdi_folder *folder, const char *name, const tdi_file_id *file,
                             tdi_storage **out)
{
    static const tdi_storage_ops ops = {
        .destroy = destroy_deferred, .flush = flush_deferred, .load = load_deferred};
    const tdi_origin origin = {.fd = folder->fd, .name = name, .id = *file};
    TDI_AUTO_STORAGE tdi_storage *mapped = find_mapped(folder, file);
    if (!mapped && folder->mappings < MAPPED_AT_ONCE)
        TDI_TRY(map_file(folder, &origin, &mapped));
    /* A writer keeps a stand-in even so: its flush checks that the name leads to the file. */
    if (mapped && folder->access != TDICT_READ_WRITE) {
        *out = TDI_TAKE(mapped);
        return TDICT_OK;
    }
    TDI_AUTO_FREE tdi_storage *self = malloc(sizeof *self);
    if (!self)
        return tdi_no_memory();
    *self = (tdi_storage){.fd = -1, .size = file->size, .ops = &ops, .refs = 1};
    TDI_TRY(give_origin(self, folder, &origin));
    self->loaded = TDI_TAKE(mapped);
    describe(folder, self);
    *out = TDI_TAKE(self);
    return TDICT_OK;
}
