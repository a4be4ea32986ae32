#include "io/tree.h"

#include "io/fs.h"
#include "storage/directory.h"

#include <errno.h>
#include <fcntl.h>

size_t tdi_tree_enter(tdi_tree *self, const char *name)
{
    size_t before = self->path.size;
    tdi_buffer_append(&self->path, "/", 1);
    tdi_buffer_append(&self->path, name, strlen(name));
    return before;
}

void tdi_tree_leave(tdi_tree *self, size_t before)
{
    tdi_buffer_truncate(&self->path, before);
}

static tdi_name within(const tdi_tree *self)
{
    if (self->path.failed)
        return (tdi_name){"", 0};
    return (tdi_name){self->path.data + self->root_size + 1, self->path.size - self->root_size - 1};
}

/* An archive need not list its directories. Returns the first member under the path. */
static const tdi_zip_member *const *first_inside(tdi_tree *self, size_t *prefix_bytes)
{
    size_t before = tdi_tree_enter(self, "");
    tdi_name prefix = within(self);
    const tdi_zip_member *const *first = self->zip->by_name + tdi_zip_seek(self->zip, prefix);
    bool found = *first && tdi_name_starts_with((*first)->name, prefix);
    *prefix_bytes = prefix.length;
    tdi_tree_leave(self, before);
    return found ? first : NULL;
}

bool tdi_tree_has(tdi_tree *self, int directory, const char *name)
{
    if (!self->zip)
        return faccessat(directory, name, F_OK, 0) == 0;
    size_t before = tdi_tree_enter(self, name);
    bool found = tdi_zip_find(self->zip, within(self)) || first_inside(self, &(size_t){0});
    tdi_tree_leave(self, before);
    return found;
}

tdict_status tdi_tree_open_directory(tdi_tree *self, int directory, const char *name, int *fd)
{
    tdi_tree_enter(self, name);
    TDI_TRY(tdi_buffer_status(&self->path));
    if (self->zip)
        return TDICT_OK;
    /* A few links to directories could spell out billions of entries. */
    *fd = openat(directory, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (*fd < 0 && (errno == ENOTDIR || errno == ELOOP))
        return tdi_damaged("not a directory (only links to files are followed)");
    return *fd < 0 ? tdi_fail_os(errno, "cannot open") : TDICT_OK;
}

static tdict_status enter_file(tdi_tree *self, const char *name, const tdi_zip_member **member)
{
    tdi_tree_enter(self, name);
    TDI_TRY(tdi_buffer_status(&self->path));
    *member = self->zip ? tdi_zip_find(self->zip, within(self)) : NULL;
    return self->zip && !*member ? tdi_damaged("it is not in the archive") : TDICT_OK;
}

tdict_status tdi_tree_read_text(tdi_tree *self, int directory, const char *name, tdi_buffer *out)
{
    const tdi_zip_member *member;
    TDI_TRY(enter_file(self, name, &member));
    return member ? tdi_zip_read_text(self->zip, member, out)
                  : tdi_read_file(directory, name, TDI_MAX_JSON_BYTES, out);
}

tdict_status tdi_tree_open_leaf(tdi_tree *self, int directory, const char *name, tdi_leaf *leaf,
                                tdi_storage **held)
{
    const tdi_zip_member *member;
    TDI_TRY(enter_file(self, name, &member));
    if (member) {
        tdi_stored stored;
        TDI_TRY(tdi_zip_locate(self->zip, member, &stored));
        return tdi_stored_leaf(self->reader, &stored, leaf, held);
    }
    tdi_file_id file;
    TDI_TRY(tdi_identify(directory, name, &file));
    if (file.size != tdi_numel(tdi_leaf_shape(leaf)) * tdi_item_size(leaf->dtype))
        return tdi_wrong_size(file.size, leaf);
    TDI_TRY(tdi_folder_file(self->folder, within(self).text, &file, held));
    leaf->storage = *held;
    return TDICT_OK;
}

tdict_status tdi_tree_nothing(const tdi_tree *self, tdi_storage **out)
{
    if (self->folder)
        return tdi_folder_nothing(self->folder, out);
    *out = tdi_storage_retain(self->zip->file);
    return TDICT_OK;
}

static void count_if_number(tdi_name name, size_t *count)
{
    enum { MOST_DIGITS = 7 };
    size_t number = 0;
    if (!name.length || name.length > MOST_DIGITS || (name.text[0] == '0' && name.length > 1))
        return;
    for (size_t i = 0; i < name.length; i++) {
        if (name.text[i] < '0' || name.text[i] > '9')
            return;
        number = 10 * number + (size_t)(name.text[i] - '0');
    }
    *count = TDI_MAX(*count, number + 1);
}

static tdict_status count_name(void *count, int directory, const char *name, bool is_directory)
{
    (void)directory;
    (void)is_directory;
    count_if_number(tdi_name_of(name), count);
    return TDICT_OK;
}

tdict_status tdi_tree_count_members(tdi_tree *self, int directory, size_t *count)
{
    *count = 1;
    if (!self->zip)
        return tdi_each_name(directory, count_name, count);
    size_t skipped;
    const tdi_zip_member *const *first = first_inside(self, &skipped);
    for (const tdi_zip_member *const *at = first;
         at && *at && tdi_name_starts_with((*at)->name, (tdi_name){(*first)->name.text, skipped});
         at++) {
        const char *rest = (*at)->name.text + skipped;
        const char *slash = memchr(rest, '/', (*at)->name.length - skipped);
        if (slash)
            count_if_number((tdi_name){rest, (size_t)(slash - rest)}, count);
    }
    return TDICT_OK;
}
