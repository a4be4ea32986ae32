#include "io/directory/scan.h"

#include "base/utf8.h"
#include "dict/core/handle.h"
#include "io/formats/memmap_dir.h"
#include "io/fs.h"
#include "storage/directory.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

typedef struct level {
    tdi_dir_scan *scan;
    tdi_buffer *path; /* from the root, with a last slash */
    int depth, temp;
    int64_t budget;
    tdi_json *meta;    /* NULL unless the old dict has this level */
    long members;      /* if that is a lazy stack: the numbers that follow on from 0 */
    bool was_saved_to; /* this directory or one around it has a meta.json, if only a damaged one */
    bool has_others;
} level;

tdict_status tdi_unless_foreign(tdict_status status)
{
    bool is_foreign =
        status == TDICT_E_NOT_FOUND || status == TDICT_E_FORMAT || status == TDICT_E_LIMIT;
    return is_foreign ? TDICT_OK : tdi_in_file(status, TDI_META_FILE);
}

/* tensordict writes in place, so a kill leaves text that is not JSON: that counts as damaged. Valid
 * JSON of another form is some other program's. */
static tdict_status read_meta_if_any(int directory, int64_t *budget, tdi_json **out,
                                     bool *is_damaged)
{
    TDI_BUFFER(text);
    tdict_status status = tdi_read_file(directory, TDI_META_FILE, TDI_MAX_JSON_BYTES, &text);
    if (!status) {
        status = tdi_json_parse_repetitive(text.data, text.size, budget, out);
        *is_damaged = status == TDICT_E_FORMAT;
    }
    return tdi_unless_foreign(status);
}

static bool is_stack(const tdi_json *meta)
{
    return tdi_json_integer(tdi_json_get(meta, "stack_dim"), &(int64_t){0}) &&
           tdi_meta_describes(meta, "0", true);
}

static long count_members(int directory)
{
    char name[24];
    for (long count = 0;; count++) {
        snprintf(name, sizeof name, "%ld", count);
        if (TDI_RETRY(faccessat(directory, name, F_OK, 0)))
            return count;
    }
}

/* -1 unless the name is a number as a stack member's is: digits, with no leading zero. */
static long number_in(const char *name)
{
    bool is_number = !name[strspn(name, "0123456789")] && (*name != '0' || !name[1]);
    return is_number ? strtol(name, NULL, 10) : -1;
}

static const char *path_so_far(const level *self)
{
    return self->path->size ? self->path->data : "";
}

static void note(const level *self, tdi_buffer *paths, const char *name)
{
    tdi_buffer_printf(paths, "%s%s%c", path_so_far(self), name, '\0');
}

static void note_old(const level *self, const char *name, bool is_level_of_temp)
{
    note(self, is_level_of_temp ? &self->scan->old_levels : &self->scan->old_paths, name);
}

static tdict_status in_the_way(const level *self, const char *name)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s%s", path_so_far(self), name);
    return tdi_fail(TDICT_E_EXISTS,
                    "the directory holds %s, which is no part of the dict saved there, and would "
                    "be overwritten or taken for a part of this one; move it away",
                    TDI_QUOTE(path, strlen(path)));
}

/* tensordict would read a name that is the number after a lazy stack's last member as one more
 * member. */
static tdict_status leave_alone(level *self, const char *name)
{
    TDI_AUTO_JSON tdi_json *meta = NULL;
    self->has_others = true;
    if (self->temp >= 0 && number_in(name) >= 0)
        TDI_TRY(read_meta_if_any(self->temp, &(int64_t){self->budget}, &meta, &(bool){0}));
    bool is_next = is_stack(meta) && number_in(name) == count_members(self->temp);
    return is_next ? in_the_way(self, name) : TDICT_OK;
}

/* tensordict keeps the files of keys that have gone, and nothing tells those from the user's. */
static tdict_status note_conflict(level *self, const char *name)
{
    self->has_others = true;
    if (!self->was_saved_to)
        return in_the_way(self, name);
    note(self, &self->scan->conflicts, name);
    return TDICT_OK;
}

static tdict_status scan_level(int directory, bool is_old, level *self);

/* Once a save has begun to move files, nothing must stop it. */
static tdict_status check_can_change(int parent, int fd, const char *name)
{
    if (tdi_mounts_differ(parent, fd))
        return tdi_fail(TDICT_E_UNSUPPORTED, "'%s' in it is a mount point", name);
    if (TDI_RETRY(faccessat(fd, ".", W_OK, AT_EACCESS)))
        return tdi_fail_os(errno, "cannot change '%s' in it", name);
    return TDICT_OK;
}

static tdict_status scan_subdirectory(level *self, int parent, const char *name, bool is_old,
                                      mode_t in_temp)
{
    /* A tensorclass takes two directories for one level. */
    if (self->depth > 2 * TDICT_MAX_DEPTH)
        return in_the_way(self, name);
    TDI_AUTO_CLOSE int fd = tdi_open_directory(parent, name);
    TDI_AUTO_CLOSE int temp =
        fd >= 0 && S_ISDIR(in_temp) ? tdi_open_directory(self->temp, name) : -1;
    if (fd < 0 || (S_ISDIR(in_temp) && temp < 0))
        return tdi_fail_os(errno, "cannot look inside '%s'", name);
    TDI_TRY(check_can_change(parent, fd, name));
    if (self->scan->recover && TDI_RETRY(faccessat(fd, TDI_STAGING_DIR, F_OK, 0)) == 0)
        TDI_TRY(tdi_in_file(self->scan->recover(fd), name));
    level inner = {self->scan,
                   self->path,
                   self->depth + 1,
                   temp,
                   .budget = self->budget,
                   .was_saved_to = self->was_saved_to};
    size_t before = self->path->size;
    tdi_buffer_printf(self->path, "%s/", name);
    TDI_TRY(scan_level(fd, is_old, &inner));
    note_old(self, "", temp >= 0);
    tdi_buffer_truncate(self->path, before);
    self->has_others |= inner.has_others || !is_old;
    if (!inner.has_others || temp >= 0)
        return TDICT_OK;
    return in_temp ? in_the_way(self, name) : leave_alone(self, name);
}

static tdict_status scan_name(void *context, int directory, const char *name, bool is_directory)
{
    level *self = context;
    if (!strcmp(name, TDI_STAGING_DIR) && !self->depth)
        return TDICT_OK;
    struct stat new = {0};
    if (self->temp >= 0 && TDI_RETRY(fstatat(self->temp, name, &new, AT_SYMLINK_NOFOLLOW)) &&
        errno != ENOENT)
        return tdi_fail_os(errno, "cannot examine '%s'", name);
    if (!is_directory && S_ISDIR(new.st_mode)) {
        if (TDI_RETRY(unlinkat(self->temp, name, AT_REMOVEDIR)) == 0)
            return self->has_others = true, TDICT_OK;
        if (errno != ENOTEMPTY && errno != EEXIST)
            return tdi_fail_os(errno, "cannot keep '%s'", name);
    }
    bool is_old = tdi_meta_describes(self->meta, name, is_directory);
    if (is_directory && is_stack(self->meta))
        is_old = number_in(name) >= 0 && number_in(name) < self->members;
    if (is_directory && (is_old || S_ISDIR(new.st_mode)))
        return scan_subdirectory(self, directory, name, is_old, new.st_mode);
    if (!is_old && new.st_mode && TDI_RETRY(readlinkat(directory, name, &(char){0}, 1)) >= 0)
        return tdi_fail(TDICT_E_STATE, "cannot save a TensorDict through symlink '%s%s'; remove it",
                        path_so_far(self), name);
    if (!is_old)
        return new.st_mode ? note_conflict(self, name) : leave_alone(self, name);
    if (strcmp(name, TDI_META_FILE) != 0)
        note_old(self, name, false);
    return TDICT_OK;
}

/* The meta.json goes last, since it says which of the others are the dict's. */
static tdict_status scan_level(int directory, bool is_old, level *self)
{
    TDI_AUTO_JSON tdi_json *meta = NULL;
    bool is_damaged = false;
    TDI_TRY(read_meta_if_any(directory, &self->budget, &meta, &is_damaged));
    self->was_saved_to |= is_damaged || tdi_meta_describes(meta, TDI_META_FILE, false);
    self->meta = is_old ? meta : NULL;
    self->members = is_stack(self->meta) ? count_members(directory) : 0;
    int64_t stated;
    if (tdi_json_integer(tdi_json_get(self->meta, "len"), &stated))
        self->members = TDI_MIN(self->members, stated);
    TDI_TRY(tdi_each_name(directory, scan_name, self));
    if (tdi_meta_describes(self->meta, TDI_META_FILE, false))
        note_old(self, TDI_META_FILE, self->temp >= 0);
    return tdi_buffer_status(self->path);
}

tdict_status tdi_scan_directory(int old, int temp, tdi_dir_scan *self)
{
    TDI_BUFFER(path);
    level root = {self, &path, 0, temp, .budget = TDI_STRUCTURE_BUDGET};
    TDI_TRY(scan_level(old, true, &root));
    self->has_others = root.has_others;
    TDI_TRY(tdi_buffer_status(&self->conflicts));
    TDI_TRY(tdi_buffer_status(&self->old_levels));
    return tdi_buffer_status(&self->old_paths);
}

void tdi_dir_scan_free(tdi_dir_scan *self)
{
    tdi_buffer_free(&self->old_paths);
    tdi_buffer_free(&self->old_levels);
    tdi_buffer_free(&self->conflicts);
}

tdict_status tdi_back_up_conflicts(int directory, const tdi_dir_scan *self)
{
    TDI_EACH_PATH (path, &self->conflicts) {
        char backup[2 * PATH_MAX];
        int error = EEXIST;
        for (int number = 1; error == EEXIST; number++) {
            snprintf(backup, sizeof backup, "%s.~%d~", path, number);
            error = tdi_rename_unless_taken(directory, path, directory, backup);
        }
        if (error)
            return tdi_fail_os(error, "cannot set %s aside", TDI_QUOTE(path, strlen(path)));
    }
    return TDICT_OK;
}

/* The paths may come from a file, so they are followed a part at a time, and through no link.
 *
 * NFS and FUSE give a removed file that is still mapped a hidden name in its directory, which
 * could then not be removed in turn. So the file goes to the root first. */
static int remove_path(int root, int directory, const char *path)
{
    char name[NAME_MAX + 1];
    size_t length = strcspn(path, "/");
    snprintf(name, sizeof name, "%.*s", (int)TDI_MIN(length, NAME_MAX), path);
    if (!strcmp(name, ".."))
        return EINVAL;
    if (path[length] && path[length + 1]) {
        TDI_AUTO_CLOSE int inner = tdi_open_directory(directory, name);
        return inner < 0 ? errno : remove_path(root, inner, path + length + 1);
    }
    if (path[length])
        return TDI_RETRY(unlinkat(directory, name, AT_REMOVEDIR)) ? errno : 0;
    int error = directory == root ? 0 : tdi_rename(directory, name, root, TDI_REPLACED_DIR);
    if (!error && TDI_RETRY(unlinkat(root, directory == root ? name : TDI_REPLACED_DIR, 0)))
        return errno;
    return error;
}

tdict_status tdi_remove_paths(int directory, const tdi_buffer *paths)
{
    TDI_TRY(tdi_remove_tree(directory, TDI_REPLACED_DIR, false));
    TDI_EACH_PATH (path, paths) {
        int error = remove_path(directory, directory, path);
        if (error && error != ENOENT && error != ENOTEMPTY && error != EEXIST)
            return tdi_fail_os(error, "cannot remove %s", TDI_QUOTE(path, strlen(path)));
    }
    return TDICT_OK;
}
