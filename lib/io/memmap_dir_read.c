#include "base/utf8.h"
#include "dict/arena.h"
#include "dict/batch.h"
#include "dict/bind.h"
#include "dict/lock.h"
#include "io/fs.h"
#include "io/memmap_dir.h"
#include "io/non_tensor.h"
#include "storage/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

enum { NEWEST_VERSION = 1 };

typedef struct loader {
    tdi_folder *folder;
    tdi_buffer path;  /* of what is being read; after a failure, of what failed */
    size_t root_size; /* how much of it is the folder's */
} loader;

/* One directory, with its meta.json read. */
typedef struct node {
    loader *from;
    int directory, level;
    tdi_json *meta;
    tdict *td;
} node;

static void close_node(node *self)
{
    tdi_close_at(&self->directory);
    tdi_json_release_at(&self->meta);
    tdict_release(self->td);
}

#define NODE(name, owner, depth)                                                                   \
    TDI_CLEANUP(close_node) node name = {.from = (owner), .directory = -1, .level = (depth)}

#define inconsistent(...) tdi_fail(TDICT_E_FORMAT, __VA_ARGS__)

static size_t enter(loader *self, const char *name)
{
    size_t before = self->path.size;
    tdi_buffer_append(&self->path, "/", 1);
    tdi_buffer_append(&self->path, name, strlen(name));
    return before;
}

static void leave(loader *self, size_t before)
{
    tdi_buffer_truncate(&self->path, before);
}

/* Blame the meta.json of the current directory for a failure. */
static tdict_status in_meta(loader *self, tdict_status status)
{
    if (status)
        enter(self, TDI_META_FILE);
    return status;
}

static tdict_status read_shape(const tdi_json *object, tdi_dims *out)
{
    const tdi_json *list = tdi_json_get(object, "shape");
    if (tdi_json_length(list) < 0)
        return inconsistent("\"shape\" is missing or is not a list");
    TDI_TRY(tdi_rank_check((int)TDI_MIN(tdi_json_length(list), INT_MAX)));
    out->rank = (int)tdi_json_length(list);
    for (int d = 0; d < out->rank; d++)
        if (!tdi_json_integer(tdi_json_at(list, d), &out->size[d]))
            return inconsistent("\"shape\" holds something that is not a length");
    return tdi_shape_check(tdi_dims_shape(out), 1);
}

static tdict_status read_dim_name(const tdi_json *value, tdi_field **out)
{
    if (!tdi_json_word(value))
        return TDICT_OK;
    TDI_BUFFER(name);
    tdi_json_append_string(value, &name);
    TDI_TRY(tdi_buffer_status(&name));
    return tdi_field_new((tdi_name){name.data, name.size}, 0, 0, TDICT_NO_DIMS, out);
}

/* The name that releases before 0.14 gave, provided that it stays inside the directory. */
static bool raw_name(tdi_name key, const char *suffix, tdi_file_name *out)
{
    int length = snprintf(out->text, sizeof out->text, "%s%s", key.text, suffix);
    return length > 0 && (size_t)length < sizeof out->text && strlen(key.text) == key.length &&
           !strchr(key.text, '/') && strcmp(out->text, ".") != 0 && strcmp(out->text, "..") != 0;
}

/* In an old directory with the keys "a b" and "a%20b", the escaped name of one is the other's. */
static bool is_raw_name_of_another(const node *self, tdi_name key, const char *suffix)
{
    tdi_file_name once, twice;
    return tdi_escaped_name(key, "", &once) && tdi_json_has(self->meta, once.text) &&
           !(tdi_escaped_name((tdi_name){once.text, strlen(once.text)}, suffix, &twice) &&
             faccessat(self->directory, twice.text, F_OK, 0) == 0);
}

/* Find the file or directory of `key`, and add it to the path. */
static tdict_status find_entry(const node *self, tdi_name key, const char *suffix,
                               tdi_file_name *name)
{
    tdi_file_name raw;
    bool has_escaped = tdi_escaped_name(key, suffix, name);
    bool has_raw = (!has_escaped || strchr(name->text, '%')) && raw_name(key, suffix, &raw);
    if (!has_escaped && !has_raw)
        return inconsistent("the key %s makes no file name", TDI_QUOTE(key.text, key.length));
    if (has_raw && (!has_escaped || (faccessat(self->directory, raw.text, F_OK, 0) == 0 &&
                                     (faccessat(self->directory, name->text, F_OK, 0) != 0 ||
                                      is_raw_name_of_another(self, key, suffix)))))
        *name = raw;
    enter(self->from, name->text);
    return tdi_buffer_status(&self->from->path);
}

static tdict_status open_subdirectory(const node *self, tdi_name key, int *fd)
{
    tdi_file_name name;
    TDI_TRY(find_entry(self, key, "", &name));
    /* A few links to directories could spell out billions of entries. */
    *fd = openat(self->directory, name.text, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (*fd < 0 && (errno == ENOTDIR || errno == ELOOP))
        return inconsistent("not a directory (only links to files are followed)");
    return *fd < 0 ? tdi_fail_os(errno, "cannot open") : TDICT_OK;
}

static tdict_status open_leaf_file(const node *self, tdi_name key, const tdi_leaf *leaf,
                                   tdi_storage **out)
{
    loader *from = self->from;
    int64_t bytes = tdi_numel(tdi_leaf_shape(leaf)) * tdi_item_size(leaf->dtype);
    if (!bytes) /* has no file */
        return tdi_folder_nothing(from->folder, out);
    size_t before = from->path.size;
    tdi_file_name name;
    tdi_file_id file;
    TDI_TRY(find_entry(self, key, TDI_LEAF_SUFFIX, &name));
    TDI_TRY(tdi_identify(self->directory, name.text, &file));
    if (file.size != bytes)
        return inconsistent("it has %jd bytes, where %s %s takes %" PRId64, (intmax_t)file.size,
                            tdict_dtype_name(leaf->dtype), TDI_SHOW(tdi_leaf_shape(leaf)), bytes);
    TDI_TRY(tdi_folder_file(from->folder, from->path.data + from->root_size + 1, &file, out));
    leave(from, before);
    return TDICT_OK;
}

static tdict_status describe_leaf(const node *self, const tdi_json *entry, tdi_leaf *leaf)
{
    if (tdi_json_is_true(tdi_json_get(entry, "is_nested")))
        return tdi_fail(TDICT_E_UNSUPPORTED, "ragged (nested) tensors are not supported");
    const char *name = tdi_json_word(tdi_json_get(entry, "dtype"));
    if (!name || strncmp(name, TDI_DTYPE_PREFIX, strlen(TDI_DTYPE_PREFIX)) != 0)
        return inconsistent("\"dtype\" is missing or is not one of PyTorch's");
    tdict_dtype dtype;
    tdi_dims shape;
    TDI_TRY(tdict_dtype_from_name(name + strlen(TDI_DTYPE_PREFIX), &dtype));
    TDI_TRY(read_shape(entry, &shape));
    TDI_TRY(tdi_shape_check(tdi_dims_shape(&shape), tdi_item_size(dtype)));
    tdi_leaf_row_major(NULL, dtype, tdi_dims_shape(&shape), leaf);
    return tdi_check_starts_with(tdi_dims_shape(&shape), tdi_batch(self->td));
}

static tdict_status load_leaf(const node *self, tdi_name key, const tdi_json *entry)
{
    tdi_leaf leaf;
    TDI_AUTO_STORAGE tdi_storage *storage = NULL;
    TDI_TRY(in_meta(self->from, tdi_in_name(describe_leaf(self, entry, &leaf), key)));
    TDI_TRY(open_leaf_file(self, key, &leaf, &storage));
    leaf.storage = storage;
    return tdi_in_name(tdi_bind_here(NULL, self->td, key, &(tdi_value){.leaf = &leaf}), key);
}

static bool has_class(const node *self, const char *name)
{
    return strcmp(tdi_json_word(tdi_json_get(self->meta, "_type")), name) == 0;
}

static tdict_status load_non_tensor(const node *self, tdict *parent, tdi_name key)
{
    bool per_element = has_class(self, TDI_CLASS_VALUES);
    tdi_json *data = tdi_json_get(self->meta, "data");
    if (!tdi_json_has(self->meta, "data") || (per_element && tdi_json_word(data)))
        return tdi_fail(TDICT_E_UNSUPPORTED, "the value is a Python pickle, which is never loaded");
    int64_t length = TDI_MAX(tdi_json_length(data), 0);
    tdict_shape shape =
        per_element && !parent->map.rank ? tdi_shape(1, &length) : tdi_batch(parent);
    TDI_AUTO_STORAGE tdi_storage *storage = NULL;
    TDI_TRY(tdi_text_from_json(data, shape, per_element, &storage));
    tdi_folder_adopt(self->from->folder, storage);
    tdi_leaf leaf;
    tdi_leaf_row_major(storage, 0, shape, &leaf);
    return tdi_bind_here(NULL, parent, key, &(tdi_value){.leaf = &leaf});
}

static tdict_status read_node(node *self)
{
    TDI_TRY(tdi_level_check(self->level - 1)); /* a non-tensor entry is a directory, not a level */
    TDI_TRY(in_meta(self->from, tdi_read_meta(self->directory, &self->meta)));
    int64_t version;
    if (tdi_json_integer(tdi_json_get(self->meta, "_format_version"), &version) &&
        version > NEWEST_VERSION)
        return in_meta(self->from, tdi_fail(TDICT_E_UNSUPPORTED,
                                            "format version %" PRId64 " is newer than version %d",
                                            version, NEWEST_VERSION));
    return TDICT_OK;
}

static tdict_status load_dict(node *self);

static tdict_status load_child(const node *self, tdi_name key)
{
    size_t before = self->from->path.size;
    NODE(child, self->from, self->level + 1);
    TDI_TRY(open_subdirectory(self, key, &child.directory));
    TDI_TRY(read_node(&child));
    if (has_class(&child, TDI_CLASS_ONE_VALUE) || has_class(&child, TDI_CLASS_VALUES)) {
        TDI_TRY(in_meta(self->from, load_non_tensor(&child, self->td, key)));
    } else {
        TDI_TRY(load_dict(&child));
        TDI_TRY(tdi_check_starts_with(tdi_batch(child.td), tdi_batch(self->td)));
        TDI_TRY(tdi_edit_put_child(NULL, self->td, key, child.td));
    }
    leave(self->from, before);
    return TDICT_OK;
}

/* Members that are not objects describe the dict itself, and releases add new ones. But one with a
 * file or directory to its name is a damaged entry, which must not just go missing. */
static tdict_status check_is_no_entry(const node *self, tdi_name key)
{
    tdi_file_name name;
    if (key.text[0] == '_' || strcmp(key.text, "shape") == 0 || strcmp(key.text, "device") == 0)
        return TDICT_OK;
    for (int is_leaf = 0; is_leaf < 2; is_leaf++)
        if (tdi_escaped_name(key, is_leaf ? TDI_LEAF_SUFFIX : "", &name) &&
            faccessat(self->directory, name.text, F_OK, 0) == 0)
            return in_meta(self->from, tdi_in_name(inconsistent("it has no description"), key));
    return TDICT_OK;
}

static tdict_status load_entry(void *context, tdi_name key, tdi_json *entry)
{
    if (!tdi_json_is_object(entry))
        return check_is_no_entry(context, key);
    return tdi_json_has(entry, "type") ? load_child(context, key) : load_leaf(context, key, entry);
}

static tdict_status begin_dense(node *self)
{
    tdi_dims batch;
    TDI_TRY(read_shape(self->meta, &batch));
    TDI_TRY(tdict_new(tdi_dims_shape(&batch), &self->td));
    const tdi_json *names = tdi_json_get(self->meta, "_names");
    self->td->table->named = tdi_json_length(names) == batch.rank;
    for (int d = 0; self->td->table->named && d < batch.rank; d++)
        TDI_TRY(read_dim_name(tdi_json_at(names, d), &self->td->table->names[d]));
    return TDICT_OK;
}

/* The count is not stored. Taking the highest number shows up a member that has gone missing. */
static tdict_status count_member(void *context, int directory, const char *name, bool is_directory)
{
    (void)directory;
    (void)is_directory;
    size_t *count = context, digits = strspn(name, "0123456789");
    if (!name[digits] && digits < 8 && (name[0] != '0' || digits == 1))
        *count = TDI_MAX(*count, strtoul(name, NULL, 10) + 1);
    return TDICT_OK;
}

static tdict_status load_member(const node *stack, size_t position, tdict **out)
{
    char name[24];
    size_t before = stack->from->path.size;
    tdi_name key = {name, (size_t)snprintf(name, sizeof name, "%zu", position)};
    NODE(member, stack->from, stack->level + 1);
    TDI_TRY(open_subdirectory(stack, key, &member.directory));
    TDI_TRY(read_node(&member));
    TDI_TRY(load_dict(&member));
    *out = TDI_TAKE(member.td);
    leave(stack->from, before);
    return TDICT_OK;
}

static tdict_status load_stack(node *self)
{
    int64_t dim;
    if (!tdi_json_integer(tdi_json_get(self->meta, "stack_dim"), &dim) || dim != (int)dim)
        return in_meta(self->from, inconsistent("\"stack_dim\" is missing or is not a dim"));
    size_t count = 1;
    TDI_TRY(tdi_each_name(self->directory, count_member, &count));
    if (count > TDICT_MAX_ENTRIES)
        return tdi_fail(TDICT_E_LIMIT, "a stack may have at most %d members", TDICT_MAX_ENTRIES);
    TDI_ENTRY(name);
    TDI_AUTO_LIST tdict_list *members = NULL;
    TDI_TRY(read_dim_name(tdi_json_get(self->meta, "stack_dim_name"), &name.field));
    TDI_TRY(tdi_list_new(count, &members));
    for (size_t i = 0; i < count; i++)
        TDI_TRY(load_member(self, i, &members->items[i]));
    return tdi_stack_new(TDI_TAKE(members), (int)dim, name.field, &self->td);
}

static tdict_status load_dict(node *self)
{
    TDI_TRY(tdi_level_check(self->level));
    if (has_class(self, TDI_CLASS_STACK))
        return load_stack(self);
    if (!has_class(self, TDI_CLASS_DENSE)) {
        const char *name = tdi_json_word(tdi_json_get(self->meta, "_type"));
        return in_meta(self->from,
                       tdi_fail(TDICT_E_UNSUPPORTED, "\"_type\" is %s, which is not supported here",
                                TDI_QUOTE(name, strlen(name))));
    }
    TDI_TRY(in_meta(self->from, begin_dense(self)));
    return tdi_json_each_member(self->meta, load_entry, self);
}

static tdict_status load_root(loader *from, int directory, const tdict_open_opts *opts, tdict **out)
{
    NODE(root, from, 0);
    root.directory = directory;
    TDI_TRY(tdi_buffer_status(&from->path));
    TDI_TRY(tdi_folder_new(directory, from->path.data, opts->access, opts->flags & TDICT_SPARSE,
                           &from->folder));
    tdict_status status = read_node(&root);
    if (status == TDICT_E_NOT_FOUND)
        return tdi_fail(status, "there is no such file, so this is not a memmap directory");
    TDI_TRY(status);
    TDI_TRY(load_dict(&root));
    TDI_AUTO_STORAGE tdi_storage *home = NULL;
    TDI_TRY(tdi_folder_nothing(from->folder, &home));
    tdi_arena_hold(root.td, home);
    tdi_lock(root.td);
    *out = TDI_TAKE(root.td);
    return TDICT_OK;
}

tdict_status tdi_memmap_dir_open(int directory, const char *path, const tdict_open_opts *opts,
                                 tdict **out)
{
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    loader from = {.root_size = length};
    tdi_buffer_append(&from.path, path, length);
    tdict_status status = load_root(&from, directory, opts, out);
    tdi_folder_release(from.folder);
    tdi_in_file(status, from.path.failed ? path : from.path.data);
    tdi_buffer_free(&from.path);
    bool about_contents = status == TDICT_E_ARG || status == TDICT_E_INDEX ||
                          status == TDICT_E_SHAPE || status == TDICT_E_DTYPE;
    return about_contents ? TDICT_E_FORMAT : status;
}
