#include "io/tree_writer.h"

#include "base/utf8.h"
#include "io/fs.h"
#include "io/memmap_dir.h"
#include "storage/directory.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

/* Past this many entries, one sync of the whole file system beats a sync of each. */
enum { ENTRIES_SYNCED_SINGLY = 64 };

static tdict_status sync_file(tdi_tree_writer *self, int fd)
{
    if (self->syncs_singly && fsync(fd))
        return tdi_fail_os(errno, "cannot write to disk");
    return TDICT_OK;
}

static tdict_status creation_failure(const char *name)
{
    return tdi_fail_os(errno, "cannot create '%s'", name);
}

tdict_status tdi_branch_new(const tdi_branch *parent, const char *name, tdi_branch *out)
{
    tdi_tree_writer *writer = out->writer = parent->writer;
    out->outer_path_size = writer->path.size;
    if (writer->zip) {
        tdi_buffer_printf(&writer->path, "%s/", name);
        return tdi_buffer_status(&writer->path);
    }
    if (mkdirat(parent->fd, name, 0777) ||
        (out->fd = openat(parent->fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return creation_failure(name);
    return TDICT_OK;
}

void tdi_branch_close(tdi_branch *self)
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
    TDI_TRY(fill(&self->zip->outlet, context));
    return tdi_zip_end_member(self->zip);
}

tdict_status tdi_branch_add_file(const tdi_branch *self, const char *name, int64_t size,
                                 tdi_fill_fn *fill, const void *context)
{
    tdi_tree_writer *writer = self->writer;
    if (writer->zip)
        return add_member(writer, name, size, fill, context);
    TDI_AUTO_CLOSE int fd = openat(self->fd, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return creation_failure(name);
    tdi_file_outlet_begin(&writer->file, fd, writer->meter);
    TDI_TRY(tdi_file_outlet_reserve(&writer->file, size));
    TDI_TRY(fill(&writer->file.outlet, context));
    TDI_TRY(tdi_file_outlet_flush(&writer->file));
    return sync_file(writer, fd);
}

tdict_status tdi_branch_finish(const tdi_branch *self)
{
    return self->writer->zip ? TDICT_OK : sync_file(self->writer, self->fd);
}

typedef struct inspection {
    int level;
    tdi_json *meta; /* NULL if the directory has none of tensordict's */
    int64_t budget;
} inspection;

static tdict_status read_meta_if_any(int directory, inspection *seen)
{
    TDI_BUFFER(text);
    tdict_status status = tdi_read_file(directory, TDI_META_FILE, TDI_MAX_JSON_BYTES, &text);
    if (!status)
        status = tdi_parse_meta(&text, &seen->budget, &seen->meta);
    bool is_foreign =
        status == TDICT_E_NOT_FOUND || status == TDICT_E_FORMAT || status == TDICT_E_LIMIT;
    return is_foreign ? TDICT_OK : tdi_in_file(status, TDI_META_FILE);
}

static tdict_status check_all_ours(int directory, int level, int64_t budget);

static tdict_status check_ours(void *context, int directory, const char *name, bool is_directory)
{
    const inspection *seen = context;
    /* A tensorclass takes two directories for one level. */
    if (!tdi_meta_describes(seen->meta, name, is_directory) ||
        (is_directory && seen->level > 2 * TDICT_MAX_DEPTH))
        return tdi_fail(
            TDICT_E_EXISTS,
            "the directory holds %s, which is no part of a saved dict; not replacing it",
            TDI_QUOTE(name, strlen(name)));
    if (!is_directory)
        return TDICT_OK;
    TDI_AUTO_CLOSE int fd = openat(directory, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return tdi_fail_os(errno, "cannot look inside '%s'", name);
    return check_all_ours(fd, seen->level + 1, seen->budget);
}

static tdict_status check_all_ours(int directory, int level, int64_t budget)
{
    inspection seen = {.level = level, .budget = budget};
    tdict_status status = read_meta_if_any(directory, &seen);
    if (!status)
        status = tdi_each_name(directory, check_ours, &seen);
    tdi_json_release_at(&seen.meta);
    return status;
}

static void free_writer(tdi_tree_writer *self)
{
    tdi_buffer_free(&self->path);
    tdi_file_outlet_free(&self->file);
}

tdict_status tdi_write_tree_to_disk(const char *path, size_t entries, tdi_meter *meter,
                                    tdi_grow_fn *grow, const void *context)
{
    TDI_DIR_DRAFT(draft);
    TDI_TRY(tdi_dir_draft_open(path, &draft));
    if (draft.old_fd >= 0 && (meter->opts->flags & TDICT_NO_REPLACE))
        return tdi_fail(TDICT_E_EXISTS, "it exists already");
    if (draft.old_fd >= 0)
        TDI_TRY(check_all_ours(draft.old_fd, 0, TDI_STRUCTURE_BUDGET));
    TDI_CLEANUP(free_writer)
    tdi_tree_writer self = {.meter = meter, .syncs_singly = entries <= ENTRIES_SYNCED_SINGLY};
    TDI_TRY(grow(&(tdi_branch){.writer = &self, .fd = draft.fd}, context));
    if (!self.syncs_singly)
        TDI_TRY(tdi_dir_draft_sync(&draft));
    return tdi_dir_draft_publish(&draft);
}

tdict_status tdi_write_tree_to_zip(tdi_file_outlet *file, tdi_grow_fn *grow, const void *context)
{
    TDI_ZIP_WRITER(zip);
    TDI_CLEANUP(free_writer) tdi_tree_writer self = {.meter = file->outlet.meter, .zip = &zip};
    TDI_TRY(tdi_zip_begin(&zip, file, self.meter->opts->flags & TDICT_DEFLATE));
    TDI_TRY(grow(&(tdi_branch){.writer = &self, .fd = -1}, context));
    return tdi_zip_finish(&zip, tdi_name_of(""));
}
