#include "base/utf8.h"
#include "dict/derive.h"
#include "dict/lookup.h"
#include "io/fs.h"
#include "io/memmap_dir.h"
#include "io/non_tensor.h"
#include "storage/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>

/* Past this many files, one sync of the whole file system beats a sync of each. */
enum { FILES_SYNCED_SINGLY = 64 };

typedef struct saver {
    int64_t files;
} saver;

static tdict_status sync_file(saver *self, int fd)
{
    if (++self->files <= FILES_SYNCED_SINGLY && fsync(fd))
        return tdi_fail_os(errno, "cannot write to disk");
    return TDICT_OK;
}

/* The directory began empty, so a name that is taken is that of a nested dict such as "meta.json".
 */
static tdict_status creation_failure(const char *name)
{
    if (errno == EEXIST)
        return tdi_fail(TDICT_E_UNSUPPORTED,
                        "this format needs the file name '%s' for two things; rename the entry, or "
                        "save a native file",
                        name);
    return tdi_fail_os(errno, "cannot create '%s'", name);
}

static tdict_status create_file(int directory, const char *name, int64_t size, int *fd)
{
    *fd = openat(directory, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (*fd < 0)
        return creation_failure(name);
    return tdi_reserve_new(*fd, size, false);
}

static tdict_status create_directory(int parent, const char *name, int *fd)
{
    if (mkdirat(parent, name, 0777) ||
        (*fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return creation_failure(name);
    return TDICT_OK;
}

/* The last thing written in each directory. */
static tdict_status write_meta(saver *self, int directory, const tdi_buffer *meta)
{
    TDI_AUTO_CLOSE int fd = -1;
    TDI_TRY(tdi_buffer_status(meta));
    if (meta->size > TDI_MAX_META_BYTES)
        return tdi_fail(TDICT_E_LIMIT,
                        "a " TDI_META_FILE
                        " of %zu bytes is over the limit of %d; save a native file",
                        meta->size, TDI_MAX_META_BYTES);
    TDI_TRY(create_file(directory, TDI_META_FILE, (int64_t)meta->size, &fd));
    TDI_TRY(tdi_write_exactly(fd, meta->data, (int64_t)meta->size));
    TDI_TRY(sync_file(self, fd));
    return sync_file(self, directory);
}

static tdict_status file_name(tdi_name key, const char *suffix, tdi_file_name *out)
{
    if (!tdi_escaped_name(key, suffix, out))
        return tdi_fail(TDICT_E_LIMIT, "the key makes a file name of over %d bytes", NAME_MAX);
    return TDICT_OK;
}

static tdict_status write_leaf_file(saver *self, int directory, const tdict *td, tdi_name key,
                                    const tdi_leaf *leaf)
{
    int64_t bytes = tdi_numel(tdi_leaf_shape(leaf)) * tdi_item_size(leaf->dtype);
    tdi_file_name name;
    TDI_AUTO_CLOSE int fd = -1;
    if (!bytes)
        return TDICT_OK;
    TDI_TRY(file_name(key, TDI_LEAF_SUFFIX, &name));
    TDI_TRY(create_file(directory, name.text, bytes, &fd));
    if (tdi_leaf_is_row_major(leaf)) {
        TDI_TRY(tdi_write_exactly(fd, leaf->base + leaf->offset, bytes));
    } else {
        struct stat file;
        TDI_AUTO_STORAGE tdi_storage *mapped = NULL;
        TDI_TRY(tdi_stat_regular(fd, &file));
        TDI_TRY(tdi_map_file(fd, &file, TDICT_READ_WRITE, TDICT_FILE, &mapped));
        tdi_leaf target;
        tdi_leaf_row_major(mapped, leaf->dtype, tdi_leaf_shape(leaf), &target);
        TDI_TRY(tdi_outside_key(tdi_read_entry(td, tdi_key_of(&key), &target)));
    }
    return sync_file(self, fd);
}

static tdict_status save_non_tensor(saver *self, int directory, const tdict *td, tdi_name key,
                                    const char **type)
{
    TDI_BUFFER(meta);
    bool per_element;
    tdi_buffer_printf(&meta, "{\"data\":");
    TDI_TRY(tdi_outside_key(tdi_print_non_tensor(td, tdi_key_of(&key), &meta, &per_element)));
    if (per_element)
        tdi_buffer_printf(&meta, ",\"_type\":\"%s\",\"stack_dim\":0,\"device\":null}",
                          TDI_CLASS_VALUES);
    else
        tdi_buffer_printf(&meta, ",\"_type\":\"%s\",\"_is_non_tensor\":true,\"_metadata\":null}",
                          TDI_CLASS_ONE_VALUE);
    *type = per_element ? "NonTensorStack" : "NonTensorData";
    return write_meta(self, directory, &meta);
}

static tdict_status save_dict(saver *self, int directory, const tdict *td, int level,
                              const char **type);

/* `td` is dense, and may have picks. */
static tdict_status save_entry(saver *self, int directory, const tdict *td, const tdi_entry *entry,
                               int level, tdi_buffer *meta)
{
    tdi_name key = entry->field->name;
    tdi_json_print_string(key, meta);
    if (entry->field->kind == TDICT_LEAF) {
        tdi_leaf leaf;
        TDI_TRY(tdi_leaf_with_data(td->table, entry, &td->map, &leaf));
        tdi_buffer_printf(meta,
                          ":{\"device\":\"cpu\",\"shape\":%s,\"dtype\":\"" TDI_DTYPE_PREFIX
                          "%s\",\"is_nested\":false},",
                          TDI_SHOW(tdi_leaf_shape(&leaf)), tdict_dtype_name(leaf.dtype));
        return write_leaf_file(self, directory, td, key, &leaf);
    }
    tdi_file_name name;
    TDI_AUTO_CLOSE int own = -1;
    const char *type = NULL;
    TDI_TRY(file_name(key, "", &name));
    TDI_TRY(create_directory(directory, name.text, &own));
    TDI_TRY(entry->field->kind == TDICT_NESTED
                ? save_dict(self, own, tdi_child_at(td, entry->child), level + 1, &type)
                : save_non_tensor(self, own, td, key, &type));
    tdi_buffer_printf(meta, ":{\"type\":\"%s\"},", type);
    return TDICT_OK;
}

static void print_dim_name(const tdi_field *name, tdi_buffer *meta)
{
    if (name)
        tdi_json_print_string(name->name, meta);
    else
        tdi_buffer_printf(meta, "null");
}

/* Entries and the dict's own description share one JSON object. */
static tdict_status check_not_reserved(const tdict *td, bool named)
{
    static const char *const reserved[] = {"shape", "device", "_type", "_names"};
    for (size_t i = 0; i < TDI_COUNT(reserved) - !named; i++) {
        tdi_name key = {reserved[i], strlen(reserved[i])};
        if (tdi_table_find(td->table, key))
            return tdi_in_name(tdi_fail(TDICT_E_UNSUPPORTED,
                                        "this format cannot hold an entry of that name; rename it, "
                                        "or save a native file"),
                               key);
    }
    return TDICT_OK;
}

static tdict_status save_dense(saver *self, int directory, const tdict *td, int level,
                               tdi_buffer *meta)
{
    bool named = false;
    for (int d = 0; d < td->map.rank; d++)
        named |= tdi_dim_name(td, d) != NULL;
    TDI_TRY(check_not_reserved(td, named));
    TDI_TRY(tdi_open(td));
    TDI_EACH_ENTRY (entry, td->table)
        TDI_TRY(
            tdi_in_name(save_entry(self, directory, td, entry, level, meta), entry->field->name));
    for (int d = 0; named && d < td->map.rank; d++) {
        tdi_buffer_printf(meta, "%s", d ? "" : "\"_names\":[");
        print_dim_name(tdi_dim_name(td, d), meta);
        tdi_buffer_printf(meta, "%s", d + 1 < td->map.rank ? "," : "],");
    }
    tdi_buffer_printf(meta, "\"shape\":%s,\"device\":\"cpu\",\"_type\":\"%s\"}",
                      TDI_SHOW(tdi_batch(td)), TDI_CLASS_DENSE);
    return TDICT_OK;
}

static tdict_status save_stack(saver *self, int directory, const tdict *stack, int level,
                               tdi_buffer *meta)
{
    TDI_EACH_CHILD (member, stack) {
        char name[24];
        TDI_AUTO_CLOSE int own = -1;
        const char *type;
        snprintf(name, sizeof name, "%zu", member_at);
        TDI_TRY(create_directory(directory, name, &own));
        TDI_TRY(tdi_in_member(save_dict(self, own, member, level + 1, &type), (int64_t)member_at));
    }
    if (stack->dim_name) {
        tdi_buffer_printf(meta, "\"stack_dim_name\":");
        print_dim_name(stack->dim_name, meta);
        tdi_buffer_printf(meta, ",");
    }
    tdi_buffer_printf(meta, "\"stack_dim\":%d,\"_type\":\"%s\"}", stack->stack_dim,
                      TDI_CLASS_STACK);
    return TDICT_OK;
}

static tdict_status save_dict(saver *self, int directory, const tdict *td, int level,
                              const char **type)
{
    TDI_TRY(tdi_level_check(level));
    if (td->parent) {
        TDI_AUTO_DICT tdict *resolved = NULL;
        TDI_TRY(tdi_derive(td->parent, &td->map, TDI_AS_VIEW, &resolved));
        return save_dict(self, directory, resolved, level, type);
    }
    TDI_BUFFER(meta);
    tdi_buffer_printf(&meta, "{");
    TDI_TRY((td->table ? save_dense : save_stack)(self, directory, td, level, &meta));
    *type = td->table ? "TensorDict" : "LazyStackedTensorDict";
    return write_meta(self, directory, &meta);
}

static bool has_suffix(const char *name, const char *suffix)
{
    size_t length = strlen(name);
    return length >= strlen(suffix) && strcmp(name + length - strlen(suffix), suffix) == 0;
}

typedef struct inspection {
    int level;
    bool has_meta;
} inspection;

static tdict_status check_ours(void *context, int directory, const char *name, bool is_directory)
{
    inspection *seen = context;
    if (!seen->has_meta) {
        TDI_AUTO_JSON tdi_json *meta = NULL;
        tdict_status status = tdi_read_meta(directory, &meta);
        if (status == TDICT_E_NO_MEMORY)
            return status;
        seen->has_meta = !status;
    }
    bool known = is_directory
                     ? seen->level <= TDICT_MAX_DEPTH
                     : strcmp(name, TDI_META_FILE) == 0 || has_suffix(name, TDI_LEAF_SUFFIX) ||
                           strcmp(name, "other.pickle") == 0 || strcmp(name, "pickle.pkl") == 0;
    if (!seen->has_meta || !known)
        return tdi_fail(
            TDICT_E_EXISTS,
            "the directory holds %s, which is no part of a saved dict; not replacing it",
            TDI_QUOTE(name, strlen(name)));
    if (!is_directory)
        return TDICT_OK;
    TDI_AUTO_CLOSE int fd = openat(directory, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return tdi_fail_os(errno, "cannot look inside '%s'", name);
    return tdi_each_name(fd, check_ours, &(inspection){.level = seen->level + 1});
}

tdict_status tdi_memmap_dir_save(const tdict *td, const char *path, bool exclusive)
{
    TDI_DIR_DRAFT(draft);
    TDI_TRY(tdi_dir_draft_open(path, &draft));
    if (draft.old_fd >= 0 && exclusive)
        return tdi_fail(TDICT_E_EXISTS, "it exists already");
    if (draft.old_fd >= 0)
        TDI_TRY(tdi_each_name(draft.old_fd, check_ours, &(inspection){0}));
    saver self = {0};
    const char *type;
    TDI_TRY(save_dict(&self, draft.fd, td, 0, &type));
    if (self.files > FILES_SYNCED_SINGLY && syncfs(draft.fd))
        return tdi_fail_os(errno, "cannot write to disk");
    return tdi_dir_draft_publish(&draft);
}
