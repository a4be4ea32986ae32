#include "io/formats/memmap_tree_writer.h"

#include "io/directory/replace.h"
#include "io/own_path.h"
#include "storage/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

/* Past this many entries, one sync of the whole file system beats a sync of each. */
enum { ENTRIES_SYNCED_SINGLY = 64 };

static tdict_status creation_failure(const char *name)
{
    return tdi_fail_os(errno, "cannot create '%s'", name);
}

tdict_status tdi_tree_dir_new(const tdi_tree_dir *parent, const char *name, tdi_tree_dir *out)
{
    tdi_tree_writer *writer = out->writer = parent->writer;
    out->outer_path_size = writer->path.size;
    tdi_buffer_printf(&writer->path, "%s/", name);
    TDI_TRY(tdi_buffer_status(&writer->path));
    if (!writer->zip && (TDI_RETRY(mkdirat(parent->fd, name, 0777)) ||
                         (out->fd = tdi_open_directory(parent->fd, name)) < 0))
        return creation_failure(name);
    return TDICT_OK;
}

void tdi_tree_dir_close(tdi_tree_dir *self)
{
    tdi_close_at(&self->fd);
    if (self->writer)
        tdi_buffer_truncate(&self->writer->path, self->outer_path_size);
}

static tdict_status add_member(tdi_tree_writer *self, const char *name, int64_t size,
                               tdi_fill_fn *fill, const void *context)
{
    size_t before = self->path.size;
    tdi_buffer_printf(&self->path, "%s", name);
    TDI_TRY(tdi_buffer_status(&self->path));
    TDI_TRY(tdi_zip_begin_member(self->zip, (tdi_name){self->path.data, self->path.size}, size));
    tdi_buffer_truncate(&self->path, before);
    TDI_TRY(fill(&self->zip->sink, context));
    return tdi_zip_end_member(self->zip);
}

tdict_status tdi_tree_dir_add_file(const tdi_tree_dir *self, const char *name, int64_t size,
                                   tdi_fill_fn *fill, const void *context)
{
    tdi_tree_writer *writer = self->writer;
    if (writer->zip)
        return add_member(writer, name, size, fill, context);
    TDI_AUTO_CLOSE int fd =
        TDI_RETRY(openat(self->fd, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (fd < 0)
        return creation_failure(name);
    tdi_file_sink_begin(&writer->file, fd, writer->progress);
    TDI_TRY(tdi_file_sink_reserve(&writer->file, size));
    TDI_TRY(fill(&writer->file.sink, context));
    TDI_TRY(tdi_file_sink_flush(&writer->file));
    if (!writer->file.written)
        TDI_TRY(tdi_reserve_new(fd, size, 0));
    TDI_TRY(writer->syncs_singly ? tdi_sync_file(fd) : TDICT_OK);
    return tdi_close_written(tdi_take_fd(&fd));
}

/* For a leaf whose file is elsewhere in the directory, as its key has changed. */
static tdict_status link_file(const tdi_tree_dir *self, const char *name, const char *new,
                              const tdi_item *leaf, bool *linked)
{
    tdi_tree_writer *writer = self->writer;
    const tdi_storage *file = tdi_file_of_leaf(leaf);
    char old[PATH_MAX];
    if (!tdi_storage_path(file, old) || !tdi_is_within(old, writer->temp->path))
        return TDICT_OK;
    while (leaf->up)
        leaf -= leaf->up;
    if (!writer->movable.size)
        TDI_TRY(tdi_find_movable(leaf, writer->temp->old_fd, &writer->movable));
    if (!(*linked = tdi_is_movable(&writer->movable, file) && tdi_has_values_of_file(file)))
        return TDICT_OK;
    TDI_TRY(tdi_sync_mapped(file));
    if (TDI_RETRY(linkat(AT_FDCWD, old, self->fd, name, AT_SYMLINK_FOLLOW)))
        return tdi_fail_os(errno,
                           "cannot link '%s' to its new name, and a copy would cut off those who "
                           "have it mapped; save a clone",
                           old);
    return tdi_file_add_link(&file->origin->id, new);
}

tdict_status tdi_tree_dir_keep_file(const tdi_tree_dir *self, const char *name,
                                    const tdi_item *leaf, bool *kept)
{
    const tdi_tree_writer *writer = self->writer;
    const tdi_storage *file = writer->temp ? tdi_file_of_leaf(leaf) : NULL;
    char new[2 * PATH_MAX];
    *kept = false;
    if (!file)
        return TDICT_OK;
    snprintf(new, sizeof new, "%s/%s%s", writer->temp->path,
             writer->path.size ? writer->path.data : "", name);
    if (!tdi_is_same_file_at(AT_FDCWD, new, &file->origin->id) || !tdi_storage_is_at(file, new))
        return link_file(self, name, new, leaf, kept);
    if (!(*kept = tdi_has_values_of_file(file)))
        return TDICT_OK;
    TDI_TRY(tdi_sync_mapped(file));
    return TDI_RETRY(mkdirat(self->fd, name, 0777)) ? creation_failure(name) : TDICT_OK;
}

tdict_status tdi_tree_dir_finish(const tdi_tree_dir *self)
{
    return self->writer->syncs_singly ? tdi_sync_directory(self->fd) : TDICT_OK;
}

static void free_writer(tdi_tree_writer *self)
{
    tdi_buffer_free(&self->path);
    tdi_buffer_free(&self->movable);
    tdi_file_sink_free(&self->file);
}

tdict_status tdi_write_tree_to_disk(const char *path, size_t entries, tdi_progress *progress,
                                    tdi_write_dir_fn *write_root, const void *context)
{
    TDI_TEMP_DIR(temp);
    uint32_t flags = progress->opts->flags;
    TDI_TRY(tdi_temp_dir_open(path, !(flags & TDICT_NO_REPLACE), &temp));
    bool keeps_files = temp.old_fd >= 0 && !(flags & TDICT_STRUCTURE_ONLY);
    TDI_CLEANUP(free_writer)
    tdi_tree_writer self = {.progress = progress,
                            .temp = keeps_files ? &temp : NULL,
                            .syncs_singly = entries <= ENTRIES_SYNCED_SINGLY};
    TDI_TRY(write_root(&(tdi_tree_dir){.writer = &self, .fd = temp.fd}, context));
    if (!self.syncs_singly)
        TDI_TRY(tdi_sync_file_system(temp.fd));
    return tdi_temp_dir_publish(&temp);
}

tdict_status tdi_write_tree_to_zip(tdi_file_sink *file, tdi_write_dir_fn *write_root,
                                   const void *context)
{
    TDI_ZIP_WRITER(zip);
    TDI_CLEANUP(free_writer) tdi_tree_writer self = {.progress = file->sink.progress, .zip = &zip};
    TDI_TRY(tdi_zip_begin(&zip, file, self.progress->opts->flags & TDICT_DEFLATE));
    TDI_TRY(write_root(&(tdi_tree_dir){.writer = &self, .fd = -1}, context));
    return tdi_zip_finish(&zip, tdi_name_of(""));
}
