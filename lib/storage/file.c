/* Storage in a mapped file. */
#include "storage/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

tdict_status tdi_file_draft_publish(tdi_draft *draft, const char *path, bool replace, bool durable)
{
    /* A power cut must not trade the old contents for new ones that never reached the disk. */
    durable |= access(path, F_OK) == 0;
    if (durable && fsync(draft->fd))
        return tdi_fail_os(errno, "cannot write '%s' to disk", path);
    TDI_TRY(tdi_draft_link(draft, path, replace));
    return durable ? tdi_sync_parent(path) : TDICT_OK;
}

static tdict_status publish_file(tdi_storage *storage, bool durable)
{
    tdi_mapping *self = (tdi_mapping *)storage;
    self->linked = self->path;
    return self->path ? tdi_file_draft_publish(&self->draft, self->path, self->may_replace, durable)
                      : TDICT_OK;
}

/* /tmp is often in RAM, which would defeat the purpose. */
static const char *scratch_directory(void)
{
    const char *chosen = secure_getenv("TMPDIR");
    if (chosen && *chosen)
        return chosen;
    return access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

tdict_status tdi_file_draft_open(const tdict_place *place, char absolute[TDI_ABSOLUTE_PATH_BYTES],
                                 tdi_draft *draft)
{
    char parent[PATH_MAX], real_parent[PATH_MAX];
    const char *name = tdi_split_path(place->name, parent);
    struct stat old;
    bool exists = stat(place->name, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return tdi_fail(TDICT_E_EXISTS, "it exists, and is not a regular file to replace%s",
                        S_ISDIR(old.st_mode) ? "; TDICT_FORMAT_MEMMAP_DIR saves a directory" : "");
    if (exists && !(place->flags & TDICT_REPLACE))
        return tdi_fail(TDICT_E_EXISTS, "it exists already; open it, or remove it first");
    if (!*name)
        return tdi_fail(TDICT_E_ARG, "the path has no file name");
    if (!realpath(parent, real_parent))
        return tdi_fail_os(errno, "cannot use the directory '%s'", parent);
    snprintf(absolute, TDI_ABSOLUTE_PATH_BYTES, "%s/%s", real_parent, name);
    TDI_TRY(tdi_draft_open(real_parent, place->mode ? place->mode : 0666, true, draft));
    /* A private file stays private when it is replaced. */
    if (exists && !place->mode)
        fchmod(draft->fd, old.st_mode & 0777);
    return TDICT_OK;
}

tdict_status tdi_file_new(const tdict_place *place, int64_t size, int64_t hole, tdi_storage **out)
{
    static const tdi_storage_ops ops = {
        .destroy = tdi_mapping_destroy, .publish = publish_file, .flush = tdi_mapping_flush};
    const char *where = place->name ? place->name : scratch_directory();
    char path[TDI_ABSOLUTE_PATH_BYTES];
    TDI_DRAFT(draft);
    tdict_status status = place->name ? tdi_file_draft_open(place, path, &draft)
                                      : tdi_draft_open(where, 0600, false, &draft);
    if (!status)
        status = tdi_reserve_new(draft.fd, size, place->flags & TDICT_SPARSE ? size : hole);
    if (!status)
        status = tdi_map_draft(&draft, place->name ? path : NULL, TDICT_FILE, &ops, out);
    if (!status)
        ((tdi_mapping *)*out)->may_replace = place->flags & TDICT_REPLACE;
    return tdi_in_file(status, where);
}

tdict_status tdi_scratch_file_new(int64_t size, tdi_storage **out)
{
    TDI_TRY(tdi_file_new(&(tdict_place){0}, size, 0, out));
    close(tdi_take_fd(&(*out)->fd));
    return TDICT_OK;
}

tdict_status tdi_file_make_private(tdi_storage *file)
{
    if (mmap(file->base, (size_t)file->size, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file->fd, 0) == MAP_FAILED)
        return tdi_fail_os(errno, "cannot map the file again");
    file->shares_writes = false;
    close(tdi_take_fd(&file->fd));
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
    tdi_mapping_offer(*out);
    return TDICT_OK;
}
