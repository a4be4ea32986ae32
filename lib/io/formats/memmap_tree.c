#include "io/formats/memmap_tree.h"

#include "io/directory/move_in.h"
#include "io/fs.h"
#include "storage/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>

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
        return TDI_RETRY(faccessat(directory, name, F_OK, 0)) == 0;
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
    *fd = tdi_open_directory(directory, name);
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

typedef struct path_on_disk {
    char text[2 * PATH_MAX];
} path_on_disk;

static const char *locate(const tdi_tree *self, const char *name, path_on_disk *out)
{
    snprintf(out->text, sizeof out->text, "%s/%s", self->resolved, name);
    return out->text;
}

/* Every save writes every meta.json anew. Zeros stand for no file. */
typedef struct version {
    uint64_t inode;
    struct timespec changed;
} version;

static version version_of(int directory, const char *name)
{
    struct stat file;
    return TDI_RETRY(fstatat(directory, name, &file, 0)) ? (version){0}
                                                         : (version){file.st_ino, file.st_ctim};
}

tdict_status tdi_tree_read_text(tdi_tree *self, int directory, const char *name, tdi_buffer *out)
{
    const tdi_zip_member *member;
    TDI_TRY(enter_file(self, name, &member));
    if (member)
        return tdi_zip_read_text(self->zip, member, out);
    version now = version_of(directory, name);
    tdi_buffer_append(&self->texts, &now, sizeof now);
    tdi_buffer_append(&self->texts, within(self).text, within(self).length + 1);
    TDI_TRY(tdi_buffer_status(&self->texts));
    return tdi_read_file(directory, name, TDI_MAX_JSON_BYTES, out);
}

static bool has_changed(const tdi_tree *self)
{
    for (size_t at = 0; !self->texts.failed && at < self->texts.size;) {
        const char *name = self->texts.data + at + sizeof(version);
        path_on_disk path;
        version now = version_of(AT_FDCWD, locate(self, name, &path));
        if (memcmp(&now, self->texts.data + at, sizeof now) != 0 && strlen(path.text) < PATH_MAX)
            return true;
        at += sizeof now + strlen(name) + 1;
    }
    return false;
}

/* After a failure the path names a file in or under the unfinished level. Check after success too:
 * the directory may be a level of a larger dict, whose save has begun to remove its old files. */
static tdict_status finish_save(const tdi_tree *self, bool *found)
{
    char directory[PATH_MAX];
    path_on_disk path;
    tdi_split_path(locate(self, self->path.size > self->root_size ? within(self).text : "", &path),
                   directory);
    return tdi_finish_saves_above(directory, found);
}

static tdict_status read_once(tdi_tree *self, tdi_read_tree_fn *read, tdict **out, bool *again)
{
    TDI_AUTO_CLOSE int directory = tdi_open_directory(AT_FDCWD, self->resolved);
    if (directory < 0)
        return tdi_fail_os(errno, "cannot open");
    tdict_status status = read(self, directory, out);
    bool was_unfinished = false;
    TDI_KEEP_ERROR({
        TDI_TRY(finish_save(self, &was_unfinished));
        *again = was_unfinished || has_changed(self);
    });
    return status;
}

tdict_status tdi_tree_read_from_disk(tdi_tree *self, tdi_read_tree_fn *read, tdict **out)
{
    enum { TRIES = 100 };
    char resolved[PATH_MAX];
    int64_t budget = self->reader->budget;
    TDI_TRY(tdi_buffer_status(&self->path));
    TDI_TRY(tdi_resolve(self->reader->path, resolved));
    self->resolved = resolved;
    for (int tries = 0; tries < TRIES; tries++) {
        bool again = false;
        tdict_status status = read_once(self, read, out, &again);
        tdi_buffer_free(&self->texts);
        if (!again)
            return status;
        tdict_release(TDI_TAKE(*out));
        tdi_tree_leave(self, self->root_size);
        self->reader->budget = budget;
    }
    return tdi_fail(TDICT_E_STATE, "it was saved over %d times while it was being opened", TRIES);
}

static tdict_status copy_file(const tdi_tree *self, int fd, int64_t size, tdi_storage **out)
{
    TDI_TRY(tdi_heap_new(size, false, out));
    tdi_reader_adopt(self->reader, *out);
    return tdi_read_exactly(fd, (*out)->base, size);
}

/* All are mapped now, since the directory may be gone by their first use. */
static tdict_status map_leaf(const tdi_tree *self, int directory, const char *name,
                             const tdi_leaf *leaf, tdi_storage **out)
{
    enum { SMALL_FILE_BYTES = 64 << 10 };
    tdict_access access = self->reader->opts.access;
    bool writes = access == TDICT_READ_WRITE;
    int64_t size = tdi_leaf_bytes(leaf);
    /* Opened first: in an overlay, opening a file to write makes it another file. */
    TDI_AUTO_CLOSE int fd = tdi_open_file(directory, name, writes);
    if (fd < 0)
        return errno == EISDIR ? tdi_damaged("not a regular file")
                               : tdi_fail_os(errno, "cannot open");
    tdi_file_id file;
    path_on_disk path;
    TDI_TRY(tdi_identify(fd, "", &file));
    if (file.size < size)
        return tdi_wrong_size(file.size, leaf);
    if (!writes && size <= SMALL_FILE_BYTES && tdi_share_of_mappings() > 0.5)
        return copy_file(self, fd, size, out);
    if (!self->resolved)
        return tdi_file_open(fd, access, out);
    /* A dict that is opened again after a save to its own directory keeps its addresses. */
    locate(self, within(self).text, &path);
    if (writes && (*out = tdi_find_file(path.text, &file, size, false)))
        return TDICT_OK;
    /* The rest of the program needs mappings too, if only for malloc(). */
    if (tdi_share_of_mappings() > 0.9)
        return tdi_fail(TDICT_E_NO_MEMORY,
                        "too many leaves to map one by one (vm.max_map_count); open some keys, or "
                        "open the directory read-only and save it as a native file");
    return tdi_file_map(fd, path.text, &file, size, access, out);
}

tdict_status tdi_tree_open_leaf(tdi_tree *self, int directory, const char *name, tdi_leaf *leaf,
                                tdi_storage **held)
{
    const tdi_zip_member *member;
    TDI_TRY(enter_file(self, name, &member));
    if (member) {
        tdi_stored stored;
        TDI_TRY(tdi_zip_locate(self->zip, member, &stored));
        stored.tail = TDI_MAX(stored.full_size - tdi_leaf_bytes(leaf), 0);
        return tdi_stored_leaf(self->reader, &stored, leaf, held);
    }
    TDI_TRY(map_leaf(self, directory, name, leaf, held));
    leaf->storage = *held;
    leaf->base = (*held)->base;
    return TDICT_OK;
}

tdict_status tdi_tree_empty_storage(const tdi_tree *self, tdi_storage **out)
{
    if (self->zip) {
        *out = tdi_storage_retain(self->zip->file);
        return TDICT_OK;
    }
    TDI_TRY(tdi_heap_new(0, false, out));
    tdi_reader_adopt(self->reader, *out);
    (*out)->read_only = self->reader->opts.access == TDICT_READ_ONLY;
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
