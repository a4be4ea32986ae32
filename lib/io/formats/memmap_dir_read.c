/* Reading a memmap directory, on disk or in a .tdz archive. */
#include "base/utf8.h"
#include "dict/core/attributes.h"
#include "dict/core/unbatched.h"
#include "dict/edit/batch.h"
#include "io/formats/formats.h"
#include "io/formats/memmap_dir.h"
#include "io/formats/memmap_tree.h"
#include "io/formats/saved_index.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

enum { NEWEST_VERSION = 1, KEPT_BYTES_PER_ENTRY = 256 };

/* One directory, with its meta.json read. */
typedef struct node {
    tdi_tree *tree;
    int directory, level;
    bool is_wrapped, has_ragged;
    const tdict *wanted;
    tdi_json *meta;
    int64_t meta_cost; /* taken from the budget until the node is closed */
    tdict *td;
} node;

static void close_node(node *self)
{
    tdi_close_at(&self->directory);
    tdi_json_release_at(&self->meta);
    self->tree->reader->budget += self->meta_cost;
    tdict_release(self->td);
}

#define NODE(name, owner, depth)                                                                   \
    TDI_CLEANUP(close_node) node name = {.tree = (owner), .directory = -1, .level = (depth)}

/* Name the current directory's meta.json in a failure's message. */
static tdict_status in_meta(const node *self, tdict_status status)
{
    if (status)
        tdi_tree_enter(self->tree, TDI_META_FILE);
    return status;
}

static bool has(const node *self, const char *name)
{
    return tdi_tree_has(self->tree, self->directory, name);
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
    if (!tdi_escaped_name(key, "", &once))
        return false;
    const tdi_json *other = tdi_json_get(self->meta, once.text);
    return tdi_json_is_object(other) && tdi_json_has(other, "type") == !*suffix &&
           !(tdi_escaped_name(tdi_name_of(once.text), suffix, &twice) && has(self, twice.text));
}

/* No two keys may lead to one directory, or each level of a small tree could double it. */
static tdict_status find_entry(const node *self, tdi_name key, const char *suffix,
                               tdi_file_name *name)
{
    tdi_file_name raw;
    bool has_escaped = tdi_escaped_name(key, suffix, name);
    if (has_escaped && !strchr(name->text, '%'))
        return TDICT_OK;
    bool has_raw = raw_name(key, suffix, &raw), taken = is_raw_name_of_another(self, key, suffix);
    bool only_raw = !has_escaped || (taken && !*suffix);
    if (only_raw && !has_raw)
        return tdi_damaged("the key %s makes no file name", TDI_QUOTE(key.text, key.length));
    if (only_raw || (has_raw && has(self, raw.text) && (taken || !has(self, name->text))))
        *name = raw;
    return TDICT_OK;
}

static tdict_status read_meta(node *self)
{
    tdi_reader *reader = self->tree->reader;
    size_t before = self->tree->path.size;
    int64_t left = reader->budget, version;
    TDI_BUFFER(text);
    TDI_TRY(tdi_tree_read_text(self->tree, self->directory, TDI_META_FILE, &text));
    TDI_TRY(tdi_parse_meta(&text, &left, &self->meta));
    self->meta_cost = reader->budget - left;
    reader->budget = left;
    TDI_TRY(tdi_reader_charge(reader, tdi_json_member_count(self->meta), KEPT_BYTES_PER_ENTRY));
    TDI_TRY(tdi_reader_charge(reader, 1, (int64_t)text.size)); /* it may be all keys, which stay */
    if (tdi_json_integer(tdi_json_get(self->meta, "_format_version"), &version) &&
        version > NEWEST_VERSION)
        return tdi_fail(TDICT_E_UNSUPPORTED, "format version %" PRId64 " is newer than version %d",
                        version, NEWEST_VERSION);
    tdi_tree_leave(self->tree, before);
    return TDICT_OK;
}

static tdict_status open_child(const node *self, tdi_name key, node *child)
{
    tdi_file_name name;
    TDI_TRY(find_entry(self, key, "", &name));
    TDI_TRY(tdi_tree_open_directory(self->tree, self->directory, name.text, &child->directory));
    TDI_TRY(tdi_level_check(child->level - 1)); /* a non-tensor entry is a directory, not a level */
    return read_meta(child);
}

static tdict_status open_leaf_file(const node *self, tdi_name key, const char *suffix,
                                   tdi_leaf *leaf, tdi_storage **held)
{
    if (!tdi_numel(tdi_leaf_shape(leaf))) { /* has no file */
        TDI_TRY(tdi_tree_empty_storage(self->tree, held));
        leaf->storage = *held;
        return TDICT_OK;
    }
    size_t before = self->tree->path.size;
    tdi_file_name name;
    TDI_TRY(find_entry(self, key, suffix, &name));
    TDI_TRY(tdi_tree_open_leaf(self->tree, self->directory, name.text, leaf, held));
    tdi_tree_leave(self->tree, before);
    return TDICT_OK;
}

static tdict_status describe_leaf(const node *self, tdi_name key, const tdi_json *entry,
                                  tdi_leaf *leaf)
{
    return in_meta(self, tdi_in_name(tdi_read_torch_leaf(tdi_json_get(entry, "dtype"),
                                                         tdi_json_get(entry, "shape"), leaf),
                                     key));
}

static tdict_status load_leaf(const node *self, tdi_name key, const tdi_json *entry)
{
    tdi_leaf leaf;
    TDI_AUTO_STORAGE tdi_storage *held = NULL;
    TDI_TRY(describe_leaf(self, key, entry, &leaf));
    /* The releases that write a version refuse to save an unbatched tensor. */
    if (tdi_json_has(self->meta, "_format_version"))
        TDI_TRY(in_meta(
            self,
            tdi_in_name(tdi_check_starts_with(tdi_leaf_shape(&leaf), tdi_batch(self->td)), key)));
    TDI_TRY(open_leaf_file(self, key, TDI_LEAF_SUFFIX, &leaf, &held));
    return tdi_in_name(tdi_add_unmarked(self->tree->reader, self->td, key, &leaf), key);
}

/* A ragged leaf is a table of its pieces' shapes, and the pieces end to end. */
typedef struct ragged {
    tdi_leaf shapes, values;
    int64_t used; /* elements */
} ragged;

static tdict_status next_piece(void *context, int64_t position, tdi_leaf *piece)
{
    ragged *self = context;
    tdi_dims shape = {.rank = (int)self->shapes.size[1]};
    for (int d = 0; d < shape.rank; d++)
        TDI_TRY(tdi_leaf_integer(&self->shapes, position * shape.rank + d, &shape.size[d]));
    int64_t item_size = tdi_item_size(self->values.dtype);
    TDI_TRY(tdi_shape_check(tdi_dims_shape(&shape), item_size));
    tdi_leaf_row_major(self->values.storage, self->values.dtype, tdi_dims_shape(&shape), piece);
    piece->offset = self->values.offset + self->used * item_size;
    self->used += tdi_numel(tdi_dims_shape(&shape));
    /* The table is read twice, and another process could change it in between. */
    if (self->used > self->values.size[0])
        return tdi_damaged("the pieces are larger than their file");
    return TDICT_OK;
}

static tdict_status add_ragged(node *self, tdi_name key, const tdi_leaf *described)
{
    TDI_AUTO_STORAGE tdi_storage *shapes = NULL;
    TDI_AUTO_STORAGE tdi_storage *values = NULL;
    if (described->rank != 2 || described->size[0] > TDICT_MAX_ENTRIES ||
        described->size[1] > TDICT_MAX_RANK)
        return in_meta(self, tdi_damaged("%s is not a ragged leaf's count and rank",
                                         TDI_SHOW(tdi_leaf_shape(described))));
    ragged it = {.values = {.dtype = described->dtype,
                            .size = {TDI_MAX_BYTES / tdi_item_size(described->dtype)}}};
    tdi_leaf_row_major(NULL, TDICT_INT64, tdi_leaf_shape(described), &it.shapes);
    TDI_TRY(open_leaf_file(self, key, TDI_SHAPES_SUFFIX, &it.shapes, &shapes));
    for (int64_t i = 0; i < described->size[0]; i++)
        TDI_TRY(tdi_in_member(next_piece(&it, i, &(tdi_leaf){0}), i));
    tdi_leaf_row_major(NULL, described->dtype, TDICT_SHAPE(it.used), &it.values);
    TDI_TRY(open_leaf_file(self, key, TDI_LEAF_SUFFIX, &it.values, &values));
    it.used = 0;
    return tdi_add_ragged(self->tree->reader, &self->td, key, described->size[0], next_piece, &it);
}

static bool is_ragged(const tdi_json *entry)
{
    return !tdi_json_has(entry, "type") && tdi_json_is_true(tdi_json_get(entry, "is_nested"));
}

static tdict_status load_if_ragged(void *context, tdi_name key, tdi_json *entry)
{
    node *self = context;
    size_t before = self->tree->path.size;
    tdi_leaf described;
    if (!is_ragged(entry))
        return TDICT_OK;
    tdict_status status = describe_leaf(self, key, entry, &described);
    if (!status)
        status = tdi_in_name(add_ragged(self, key, &described), key);
    if (!tdi_may_ignore_failure(status, self->wanted, key))
        return status;
    tdi_tree_leave(self->tree, before);
    return TDICT_OK;
}

static bool has_class(const node *self, const char *name)
{
    return strcmp(tdi_json_word(tdi_json_get(self->meta, "_type")), name) == 0;
}

/* The entry is named by its path from the root. */
static tdict_status skip_pickle(const node *self)
{
    const tdi_tree *tree = self->tree;
    TDI_TRY(tdi_buffer_status(&tree->path));
    return tdi_reader_skip_pickle(tree->reader, tree->path.data + tree->root_size + 1);
}

static tdict_status load_non_tensor(const node *self, tdict *parent, tdi_name key)
{
    bool per_element = has_class(self, TDI_CLASS_VALUES);
    tdi_json *data = tdi_json_get(self->meta, "data");
    if (!tdi_json_has(self->meta, "data") || (per_element && tdi_json_word(data)))
        return skip_pickle(self);
    return in_meta(self, tdi_add_json(self->tree->reader, parent, key, data, per_element,
                                      tdi_json_get(self->meta, TDI_SHAPE_KEY)));
}

static tdict_status load_dict(node *self);

/* While UnbatchedTensor was a tensorclass, it was saved as a dict of one leaf. */
static tdict_status add_unbatched(tdict *td, tdi_name key, const tdict *saved)
{
    const tdi_entry *data = saved->table ? tdi_table_find(saved->table, tdi_name_of("data")) : NULL;
    if (!data || data->field->kind != TDICT_LEAF || data->is_unbatched)
        return tdi_damaged("the unbatched tensor has no data");
    tdi_leaf leaf;
    TDI_TRY(tdi_leaf_of_entry(saved, data, &saved->map, &leaf));
    tdi_mark_unbatched(&leaf);
    return tdi_add_leaf(td, key, &leaf);
}

static tdict_status load_child(const node *self, tdi_name key, const char *type)
{
    size_t before = self->tree->path.size;
    NODE(child, self->tree, self->level + 1);
    tdi_is_wanted(self->wanted, key, &child.wanted);
    TDI_TRY(open_child(self, key, &child));
    if (has_class(&child, TDI_CLASS_ONE_VALUE) || has_class(&child, TDI_CLASS_METADATA) ||
        has_class(&child, TDI_CLASS_VALUES)) {
        TDI_TRY(load_non_tensor(&child, self->td, key));
    } else {
        TDI_TRY(load_dict(&child));
        bool is_unbatched = type && strcmp(type, "UnbatchedTensor") == 0;
        TDI_TRY(is_unbatched ? add_unbatched(self->td, key, child.td)
                             : tdi_add_child(self->td, key, child.td));
    }
    tdi_tree_leave(self->tree, before);
    return TDICT_OK;
}

/* A member of meta.json that is not an object describes the dict itself, and new releases add more.
 * But if a file or directory has its name, it is a damaged entry, which must not just go
 * missing. */
static tdict_status check_is_no_entry(const node *self, tdi_name key)
{
    tdi_file_name name;
    if (key.text[0] == '_' || tdi_name_is(key, "shape") || tdi_name_is(key, "device"))
        return TDICT_OK;
    for (int is_leaf = 0; is_leaf < 2; is_leaf++)
        if (tdi_escaped_name(key, is_leaf ? TDI_LEAF_SUFFIX : "", &name) && has(self, name.text))
            return in_meta(self, tdi_in_name(tdi_damaged("it has no description"), key));
    return TDICT_OK;
}

static tdict_status load_entry(void *context, tdi_name key, tdi_json *entry)
{
    node *self = context;
    if (!tdi_json_is_object(entry))
        return check_is_no_entry(self, key);
    bool comes_later = is_ragged(entry);
    self->has_ragged |= comes_later;
    if (comes_later || !tdi_is_wanted(self->wanted, key, NULL))
        return TDICT_OK;
    return tdi_json_has(entry, "type")
               ? load_child(self, key, tdi_json_word(tdi_json_get(entry, "type")))
               : load_leaf(self, key, entry);
}

static tdict_status load_inner(const node *outer, const char *name, int level, tdict **out)
{
    size_t before = outer->tree->path.size;
    NODE(inner, outer->tree, level);
    TDI_TRY(open_child(outer, tdi_name_of(name), &inner));
    inner.is_wrapped = level == outer->level;
    inner.wanted = outer->wanted;
    TDI_TRY(load_dict(&inner));
    *out = TDI_TAKE(inner.td);
    tdi_tree_leave(outer->tree, before);
    return TDICT_OK;
}

/* If the count is not stored, the highest number gives it, so a missing member is an error. */
static tdict_status load_stack(node *self)
{
    int64_t stated;
    bool is_stated = tdi_json_integer(tdi_json_get(self->meta, "len"), &stated);
    size_t count = is_stated ? (size_t)stated : 0;
    TDI_AUTO_LIST tdict_list *members = NULL;
    if (!is_stated)
        TDI_TRY(tdi_tree_count_members(self->tree, self->directory, &count));
    if (count > TDICT_MAX_ENTRIES)
        return tdi_fail(TDICT_E_LIMIT, "a stack may have at most %d members", TDICT_MAX_ENTRIES);
    TDI_TRY(tdi_list_new(count, &members));
    for (size_t i = 0; i < count; i++) {
        char name[24];
        snprintf(name, sizeof name, "%zu", i);
        TDI_TRY(load_inner(self, name, self->level + 1, &members->items[i]));
    }
    return in_meta(self, tdi_read_stack(TDI_TAKE(members), tdi_json_get(self->meta, "stack_dim"),
                                        tdi_json_get(self->meta, "stack_dim_name"), &self->td));
}

/* Older releases keep some of a tensorclass's fields beside its dict. None is no entry. */
static tdict_status load_field(void *context, tdi_name key, tdi_json *value)
{
    const node *self = context;
    if (!value || tdi_name_is(key, "_type") || tdi_name_is(key, "_class") ||
        tdi_name_is(key, "_format_version") || tdict_contains(self->td, tdi_key_of(&key)) ||
        !tdi_is_wanted(self->wanted, key, NULL))
        return TDICT_OK;
    return in_meta(
        self,
        tdi_in_name(tdi_add_json(self->tree->reader, self->td, key, value, false, NULL), key));
}

/* The pickle may hold any of the fields. A key that is wanted from it shows as missing. */
static tdict_status load_tensorclass(node *self)
{
    TDI_TRY(load_inner(self, TDI_WRAPPED, self->level, &self->td));
    if (!self->wanted && has(self, TDI_PICKLE_FILE)) {
        size_t before = tdi_tree_enter(self->tree, TDI_PICKLE_FILE);
        TDI_TRY(skip_pickle(self));
        tdi_tree_leave(self->tree, before);
    }
    TDI_TRY(tdi_json_each_member(self->meta, load_field, self));
    return in_meta(self, tdi_read_class(self->td, tdi_json_get(self->meta, "_type")));
}

static tdict_status load_sub_dict(node *self)
{
    TDI_AUTO_DICT tdict *source = NULL;
    TDI_TRY(load_inner(self, TDI_SOURCE, self->level + 1, &source));
    return in_meta(self,
                   tdi_apply_saved_index(self->tree->reader, tdi_json_get(self->meta, "index"),
                                         source, &self->td));
}

static tdict_status load_by_class(node *self)
{
    if (has_class(self, TDI_CLASS_SUB_DICT))
        return load_sub_dict(self);
    if (has_class(self, TDI_CLASS_STACK))
        return load_stack(self);
    if (!has_class(self, TDI_CLASS_DENSE) && !self->is_wrapped && has(self, TDI_WRAPPED))
        return load_tensorclass(self);
    if (!has_class(self, TDI_CLASS_DENSE)) {
        const char *name = tdi_json_word(tdi_json_get(self->meta, "_type"));
        return in_meta(self,
                       tdi_fail(TDICT_E_UNSUPPORTED, "\"_type\" is %s, which is not supported here",
                                TDI_QUOTE(name, strlen(name))));
    }
    TDI_TRY(in_meta(self, tdi_read_dict(tdi_json_get(self->meta, "shape"), "shape",
                                        tdi_json_get(self->meta, "_names"), &self->td)));
    TDI_TRY(tdi_json_each_member(self->meta, load_entry, self));
    return self->has_ragged ? tdi_json_each_member(self->meta, load_if_ragged, self) : TDICT_OK;
}

static tdict_status load_dict(node *self)
{
    TDI_TRY(tdi_level_check(self->level));
    TDI_TRY(load_by_class(self));
    const char *metadata = tdi_json_word(tdi_json_get(self->meta, TDI_METADATA_KEY));
    return metadata ? in_meta(self, tdi_attach_metadata(self->td, tdi_name_of(metadata)))
                    : TDICT_OK;
}

static tdict_status load_root(tdi_tree *tree, int directory, tdict **out)
{
    TDI_AUTO_DICT tdict *wanted = NULL;
    TDI_TRY(tdi_wanted_keys(tree->reader, &wanted));
    NODE(root, tree, 0);
    root.wanted = wanted;
    TDI_TRY(tdi_buffer_status(&tree->path));
    if (!tree->zip && (root.directory = fcntl(directory, F_DUPFD_CLOEXEC, 0)) < 0)
        return tdi_fail_os(errno, "cannot hold the directory open");
    if (!has(&root, TDI_META_FILE) && has(&root, "meta.pt"))
        return tdi_fail(TDICT_E_UNSUPPORTED, "meta.pt is a Python pickle, which is never loaded; "
                                             "save the dict with a newer tensordict");
    tdict_status status = read_meta(&root);
    if (status == TDICT_E_NOT_FOUND)
        return tdi_fail(status, "there is no such file, so this is not a memmap directory");
    TDI_TRY(status);
    TDI_TRY(load_dict(&root));
    TDI_TRY(in_meta(&root, tdi_check_any_batched(tree->reader)));
    *out = TDI_TAKE(root.td);
    return TDICT_OK;
}

static tdict_status load_tree(tdi_reader *reader, const tdi_zip *zip, tdi_name folder, tdict **out)
{
    tdi_tree tree = {.reader = reader, .zip = zip, .root_size = strlen(reader->path)};
    while (tree.root_size > 1 && reader->path[tree.root_size - 1] == '/')
        tree.root_size--;
    tdi_buffer_append(&tree.path, reader->path, tree.root_size);
    tdi_buffer_append(&tree.path, "/", folder.length > 0);
    tdi_buffer_append(&tree.path, folder.text, folder.length);
    tdict_status status =
        zip ? load_root(&tree, -1, out) : tdi_tree_read_from_disk(&tree, load_root, out);
    status = tdi_in_file(status, tree.path.failed ? reader->path : tree.path.data);
    reader->named_in_error = status;
    tdi_buffer_free(&tree.path);
    return status;
}

tdict_status tdi_memmap_dir_read(tdi_reader *reader, tdict **out)
{
    return load_tree(reader, NULL, tdi_name_of(""), out);
}

tdict_status tdi_tdz_read(tdi_reader *reader, const tdi_zip *zip, tdi_name folder, tdict **out)
{
    return load_tree(reader, zip, folder, out);
}
