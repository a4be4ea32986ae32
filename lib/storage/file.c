/* Storage in a mapped file. */
#include "storage/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>

static bool has_no_descriptor(const tdi_storage *mapping, const void *id)
{
    return mapping->shares_writes && mapping->fd < 0 && tdi_has_path(mapping) &&
           tdi_same_file(&mapping->origin->id, id);
}

/* Without its path, a file can go to other processes only by a descriptor. */
static void hold_open(const tdi_file_id *id)
{
    for (bool may_be_more = true; may_be_more;) {
        TDI_AUTO_STORAGE tdi_storage *mapping = tdi_find_mapping(id, has_no_descriptor, id);
        may_be_more = mapping && tdi_storage_fd(mapping, &(int){0}) == TDICT_OK;
    }
}

tdict_status tdi_temp_file_publish(tdi_temp_file *temp, const char *path, bool replace,
                                   bool durable)
{
    tdi_file_id old;
    bool exists = tdi_identify(AT_FDCWD, path, &old) == TDICT_OK;
    /* A power cut must not trade the old contents for new ones that never reached the disk. */
    if ((durable |= exists)) {
        TDI_TRY(tdi_sync_file(temp->fd));
        /* The temporary file's own descriptor holds its lock, and may be all that leads to it. */
        int copy = fcntl(temp->fd, F_DUPFD_CLOEXEC, 0);
        TDI_TRY(copy < 0 ? tdi_fail_os(errno, "cannot write to disk") : tdi_close_written(copy));
    }
    if (exists && replace)
        hold_open(&old);
    TDI_TRY(tdi_temp_file_link(temp, path, replace));
    TDI_RETRY(flock(temp->fd, LOCK_UN));
    return durable ? tdi_sync_parent(path) : TDICT_OK;
}

static void take_path(tdi_mapping *self, const tdi_file_id *id)
{
    self->origin = (tdi_origin){.fd = -1, .path = self->path, .id = *id};
    self->storage.origin = &self->origin;
}

/* The kernel reports a file that was made without a name as deleted even once it is linked, and so
 * would not show a later rename. One page mapped through the path does. */
static void map_by_name(tdi_mapping *self)
{
    TDI_AUTO_CLOSE int fd = tdi_open_file(AT_FDCWD, self->path, false);
    void *page = fd < 0 ? MAP_FAILED : mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, fd, 0);
    self->origin.named_page = page == MAP_FAILED ? NULL : page;
}

static tdict_status publish_file(tdi_storage *storage, bool durable)
{
    tdi_mapping *self = (tdi_mapping *)storage;
    if (!self->path)
        return TDICT_OK;
    tdi_file_id id;
    TDI_TRY(tdi_identify(storage->fd, "", &id));
    take_path(self, &id);
    TDI_TRY(tdi_temp_file_publish(&self->temp, self->path, self->may_replace, durable));
    map_by_name(self);
    if (!self->keeps_fd)
        close(atomic_exchange(&storage->fd, -1));
    tdi_mapping_register(storage);
    return TDICT_OK;
}

/* /tmp is often in RAM, which would defeat the purpose. */
static const char *scratch_directory(void)
{
    const char *chosen = secure_getenv("TMPDIR");
    if (chosen && *chosen)
        return chosen;
    return access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

tdict_status tdi_temp_file_for_place(const tdict_place *place, char resolved[PATH_MAX],
                                     tdi_temp_file *temp)
{
    struct stat old;
    bool exists = TDI_RETRY(stat(place->name, &old)) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return tdi_fail(TDICT_E_EXISTS, "it exists, and is not a regular file to replace%s",
                        S_ISDIR(old.st_mode) ? "; TDICT_FORMAT_MEMMAP_DIR saves a directory" : "");
    if (exists && !(place->flags & TDICT_REPLACE))
        return tdi_fail(TDICT_E_EXISTS, "it exists already; open it, or remove it first");
    if (!*tdi_split_path(place->name, resolved))
        return tdi_fail(TDICT_E_ARG, "the path has no file name");
    TDI_TRY(tdi_resolve(place->name, resolved));
    mode_t usual = exists ? old.st_mode & 0777 : 0666;
    TDI_TRY(tdi_temp_file_open(resolved, place->mode ? place->mode : usual, temp));
    /* A file keeps its permissions when it is replaced, whatever the umask. */
    if (exists && !place->mode)
        TDI_RETRY(fchmod(temp->fd, usual));
    return TDICT_OK;
}

tdict_status tdi_file_new(const tdict_place *place, int64_t size, int64_t hole, tdi_storage **out)
{
    static const tdi_storage_ops ops = {
        .destroy = tdi_mapping_destroy, .publish = publish_file, .flush = tdi_mapping_flush};
    const char *where = place->name ? place->name : scratch_directory();
    char path[PATH_MAX];
    TDI_TEMP_FILE(temp);
    tdict_status status = place->name ? tdi_temp_file_for_place(place, path, &temp)
                                      : tdi_nameless_open(where, 0600, &temp);
    if (!status)
        status = tdi_reserve_new(temp.fd, size, place->flags & TDICT_SPARSE ? size : hole);
    if (!status)
        status = tdi_map_temp_file(&temp, place->name ? path : NULL, TDICT_FILE, &ops, out);
    if (!status)
        ((tdi_mapping *)*out)->may_replace = place->flags & TDICT_REPLACE;
    return tdi_in_file(status, where);
}

tdict_status tdi_scratch_file_new(int64_t size, tdi_storage **out)
{
    TDI_TRY(tdi_file_new(&(tdict_place){0}, size, 0, out));
    close(atomic_exchange(&(*out)->fd, -1));
    return TDICT_OK;
}

tdict_status tdi_file_make_private(tdi_storage *file)
{
    if (mmap(file->base, (size_t)file->size, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file->fd, 0) == MAP_FAILED)
        return tdi_fail_os(errno, "cannot map the file again");
    file->shares_writes = false;
    close(atomic_exchange(&file->fd, -1));
    return TDICT_OK;
}

tdict_status tdi_file_attach(int fd, tdict_access access, tdict_backing backing, tdi_storage **out)
{
    struct stat file;
    TDI_TRY(tdi_stat_regular(fd, &file));
    if (!file.st_size)
        return tdi_fail(TDICT_E_FORMAT, "the file is empty");
    TDI_AUTO_CLOSE int own = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (own < 0)
        return tdi_fail_os(errno, "cannot duplicate descriptor %d", fd);
    TDI_TRY(tdi_map_file(own, &file, access, backing, out));
    (*out)->fd = tdi_take_fd(&own);
    tdi_mapping_register(*out);
    return TDICT_OK;
}

tdict_status tdi_file_map(int fd, const char *path, const tdi_file_id *id, int64_t size,
                          tdict_access access, tdi_storage **out)
{
    const struct stat file = {.st_dev = id->device, .st_ino = id->inode, .st_size = size};
    TDI_AUTO_FREE char *own_path = strdup(path);
    if (!own_path)
        return tdi_no_memory();
    TDI_TRY(tdi_map_file(fd, &file, access, TDICT_FILE, out));
    tdi_mapping *self = (tdi_mapping *)*out;
    self->path = TDI_TAKE(own_path);
    take_path(self, id);
    tdi_mapping_register(*out);
    return TDICT_OK;
}

tdict_status tdi_file_open(int fd, tdict_access access, tdi_storage **out)
{
    char path[PATH_MAX];
    tdi_file_id id;
    TDI_TRY(tdi_identify(fd, "", &id));
    if (id.size && tdi_path_of_fd(fd, path) && tdi_is_same_file_at(AT_FDCWD, path, &id))
        return tdi_file_map(fd, path, &id, id.size, access, out);
    return tdi_file_attach(fd, access, TDICT_FILE, out);
}

static bool is_like(const tdi_storage *mapping, const void *context)
{
    const tdi_storage *wanted = context;
    return tdi_has_path(mapping) && tdi_same_file(&mapping->origin->id, &wanted->origin->id) &&
           mapping->origin->id.born == wanted->origin->id.born &&
           !strcmp(mapping->origin->path, wanted->origin->path) && mapping->size == wanted->size &&
           mapping->shares_writes && mapping->read_only == wanted->read_only;
}

tdi_storage *tdi_find_file(const char *path, const tdi_file_id *id, int64_t size, bool read_only)
{
    const tdi_origin origin = {.path = path, .id = *id};
    return tdi_find_mapping(
        id, is_like, &(tdi_storage){.read_only = read_only, .origin = &origin, .size = size});
}

static bool lacks_link(const tdi_storage *mapping, const void *context)
{
    const tdi_origin *wanted = context;
    if (!tdi_has_path(mapping) || !tdi_same_file(&mapping->origin->id, &wanted->id))
        return false;
    const tdi_later_path *latest = mapping->origin->links;
    return !latest || strcmp(latest->path, wanted->path) != 0;
}

tdict_status tdi_file_add_link(const tdi_file_id *id, const char *path)
{
    const tdi_origin wanted = {.path = path, .id = *id};
    for (;;) {
        TDI_AUTO_STORAGE tdi_storage *mapping = tdi_find_mapping(id, lacks_link, &wanted);
        tdi_later_path *link = mapping ? malloc(sizeof *link + strlen(path) + 1) : NULL;
        if (!link)
            return mapping ? tdi_no_memory() : TDICT_OK;
        tdi_origin *origin = &((tdi_mapping *)mapping)->origin;
        memcpy(link->path, path, strlen(path) + 1);
        link->earlier = origin->links;
        while (!atomic_compare_exchange_weak(&origin->links, &link->earlier, link))
            continue;
    }
}

tdict_status tdi_storage_fd(tdi_storage *storage, int *out)
{
    if (storage->fd >= 0 && !storage->origin) /* it may have yet to be published */
        ((tdi_mapping *)storage)->keeps_fd = true;
    if (storage->fd < 0) {
        int opened, none = -1;
        TDI_TRY(tdi_storage_open(storage, &opened));
        if (!atomic_compare_exchange_strong(&storage->fd, &none, opened))
            close(opened);
    }
    *out = storage->fd;
    return TDICT_OK;
}
