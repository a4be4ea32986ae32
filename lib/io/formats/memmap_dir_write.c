/* Writing a memmap directory, on disk or as a .tdz archive. */
#include "dict/core/attributes.h"
#include "dict/core/lookup.h"
#include "io/formats/formats.h"
#include "io/formats/memmap_dir.h"
#include "io/formats/memmap_tree_writer.h"
#include "io/non_tensor.h"

#include <inttypes.h>
#include <stdio.h>

static tdict_status put_text(tdi_sink *sink, const void *buffer)
{
    return tdi_put_buffer(sink, buffer);
}

/* The file has been reserved, so what is not written reads as zeros. */
static tdict_status put_leaf(tdi_sink *sink, const void *item)
{
    bool as_zeros = sink->progress && (sink->progress->opts->flags & TDICT_STRUCTURE_ONLY);
    return as_zeros ? TDICT_OK : tdi_put_item(sink, item);
}

/* The last thing written in each directory. */
static tdict_status write_meta(const tdi_tree_dir *dir, const tdi_buffer *meta)
{
    TDI_TRY(tdi_json_check_readable(meta));
    TDI_TRY(tdi_tree_dir_add_file(dir, TDI_META_FILE, (int64_t)meta->size, put_text, meta));
    return tdi_tree_dir_finish(dir);
}

static tdict_status file_name(const tdi_item *item, const char *suffix, tdi_file_name *out)
{
    if (tdi_escaped_name(tdi_item_key(item), suffix, out))
        return TDICT_OK;
    return tdi_in_item(
        tdi_fail(TDICT_E_LIMIT, "the key makes a file name of over %d bytes", NAME_MAX), item);
}

static tdict_status write_file(const tdi_tree_dir *dir, const tdi_item *item, const char *suffix,
                               int64_t size, tdi_fill_fn *fill, const void *context)
{
    tdi_file_name name;
    if (!size)
        return TDICT_OK;
    TDI_TRY(file_name(item, suffix, &name));
    return tdi_tree_dir_add_file(dir, name.text, size, fill, context);
}

static tdict_status save_leaf(const tdi_tree_dir *dir, const tdi_item *item)
{
    tdi_file_name name;
    bool kept = false;
    if (tdi_escaped_name(tdi_item_key(item), TDI_LEAF_SUFFIX, &name))
        TDI_TRY(tdi_tree_dir_keep_file(dir, name.text, item, &kept));
    return kept ? TDICT_OK : write_file(dir, item, TDI_LEAF_SUFFIX, item->bytes, put_leaf, item);
}

static bool has_sibling_without(const tdi_item *item, const char *suffix)
{
    tdi_name key = tdi_item_key(item);
    if (!tdi_name_ends_with(key, suffix))
        return false;
    key.length -= strlen(suffix);
    return tdi_kind_at((item - item->up)->td, tdi_key_of(&key)) == TDICT_LEAF;
}

static tdict_status open_subdirectory(const tdi_tree_dir *parent, const tdi_item *item,
                                      tdi_tree_dir *out)
{
    tdi_file_name name;
    TDI_TRY(file_name(item, "", &name));
    if (strcmp(name.text, TDI_META_FILE) == 0 || has_sibling_without(item, TDI_LEAF_SUFFIX) ||
        has_sibling_without(item, TDI_SHAPES_SUFFIX))
        return tdi_cannot_hold(item, "two things with the file name '%s'", name.text);
    return tdi_tree_dir_new(parent, name.text, out);
}

static void describe_leaf(tdi_buffer *meta, tdict_dtype dtype, tdict_shape shape, bool ragged)
{
    tdi_buffer_printf(meta,
                      ":{\"device\":\"cpu\",\"shape\":%s,\"dtype\":\"" TDI_DTYPE_PREFIX
                      "%s\",\"is_nested\":%s},",
                      TDI_SHOW(shape), tdict_dtype_name(dtype), ragged ? "true" : "false");
}

/* `holder` is the item's dict, or the stack whose first member is that dict. */
static tdict_status save_non_tensor(const tdi_tree_dir *parent, const tdi_item *item,
                                    const tdict *holder, tdi_buffer *outer_meta)
{
    TDI_TREE_DIR(own);
    TDI_BUFFER(meta);
    bool per_element;
    tdi_name key = tdi_item_key(item);
    TDI_TRY(open_subdirectory(parent, item, &own));
    tdi_buffer_printf(&meta, "{\"data\":");
    TDI_TRY(tdi_in_item(
        tdi_error_drop_key(tdi_print_non_tensor(holder, tdi_key_of(&key), &meta, &per_element)),
        item));
    if (per_element && holder == item->td && item->entry->field->rank)
        tdi_buffer_printf(&meta, ",\"" TDI_SHAPE_KEY "\":%s", tdi_item_shape_text(item).text);
    if (per_element)
        tdi_buffer_printf(&meta, ",\"_type\":\"%s\",\"stack_dim\":0,\"device\":null}",
                          TDI_CLASS_VALUES);
    else
        tdi_buffer_printf(&meta, ",\"_type\":\"%s\",\"_is_non_tensor\":true,\"_metadata\":null}",
                          TDI_CLASS_ONE_VALUE);
    tdi_buffer_printf(outer_meta, ":{\"type\":\"%s\"},",
                      per_element ? "NonTensorStack" : "NonTensorData");
    return tdi_in_item(write_meta(&own, &meta), item);
}

/* Entries and the dict's own description share one JSON object. */
static tdict_status begin_entry(const tdi_item *item, const tdict *holder, tdi_buffer *meta)
{
    tdi_name key = tdi_item_key(item);
    if (tdi_name_is(key, "shape") || tdi_name_is(key, "device") || tdi_name_is(key, "_type") ||
        tdi_name_is(key, TDI_METADATA_KEY) ||
        (tdi_name_is(key, "_names") && tdi_has_dim_names(holder)))
        return tdi_cannot_hold(item, "an entry of that name");
    tdi_json_print_string(key, meta);
    return TDICT_OK;
}

static tdict_status end_dense(const tdi_tree_dir *dir, const tdict *td, tdi_buffer *meta)
{
    if (tdi_has_dim_names(td)) {
        tdi_buffer_printf(meta, "\"_names\":");
        tdi_print_dim_names(td, meta);
        tdi_buffer_printf(meta, ",");
    }
    tdi_buffer_printf(meta, "\"shape\":%s,\"device\":\"cpu\",\"_type\":\"%s\"}",
                      TDI_SHOW(tdi_batch(td)), TDI_CLASS_DENSE);
    return write_meta(dir, meta);
}

/* A tensorclass is a directory that names it, around that of its dict. */
static tdict_status save_wrapped(const tdi_tree_dir *dir, const char *class_name,
                                 tdi_write_dir_fn *save, const void *context)
{
    if (!class_name)
        return save(dir, context);
    {
        TDI_TREE_DIR(own);
        TDI_TRY(tdi_tree_dir_new(dir, TDI_WRAPPED, &own));
        TDI_TRY(save(&own, context));
    }
    TDI_BUFFER(meta);
    tdi_buffer_printf(&meta, "{\"_type\":");
    tdi_json_print_string(tdi_name_of(class_name), &meta);
    tdi_buffer_printf(&meta, "}");
    return write_meta(dir, &meta);
}

static void begin_meta(const tdi_tree_dir *dir, bool is_root, tdi_buffer *meta)
{
    const char *metadata = dir->writer->progress->opts->metadata;
    tdi_buffer_printf(meta, "{");
    if (!is_root || !metadata)
        return;
    tdi_buffer_printf(meta, "\"" TDI_METADATA_KEY "\":");
    tdi_json_print_string(tdi_name_of(metadata), meta);
    tdi_buffer_printf(meta, ",");
}

/* With TDICT_AS_RAGGED, a lazy stack along dim 0 whose members differ only in their leaves' lengths
 * is one dict. An entry is then a column: the same item of each member, `stride` items apart. */
typedef struct column {
    const tdi_item *first;
    size_t stride;
    int64_t count;
} column;

static const tdi_item *item_in(const column *self, int64_t member)
{
    return self->first + (size_t)member * self->stride;
}

static bool are_alike(const tdi_item *a, const tdi_item *b)
{
    return a->kind == b->kind && a->kind != TDI_STACK_ITEM && a->extent == b->extent &&
           tdi_same_shape(tdi_batch(a->td), tdi_batch(b->td)) &&
           (!a->entry || (tdi_same_name(tdi_item_key(a), tdi_item_key(b)) &&
                          tdi_item_dtype(a) == tdi_item_dtype(b) &&
                          a->entry->field->rank == b->entry->field->rank));
}

static bool merges(const tdi_tree_dir *dir, const tdi_item *stack)
{
    if (stack->kind != TDI_STACK_ITEM || stack->td->stack_dim ||
        !(dir->writer->progress->opts->flags & TDICT_AS_RAGGED))
        return false;
    TDI_EACH_INSIDE(member, stack)
    for (size_t i = 0; i < member->extent; i++)
        if (!are_alike(stack + 1 + i, member + i))
            return false;
    return true;
}

static tdict_status put_column(tdi_sink *sink, const void *context)
{
    for (int64_t i = 0; i < ((const column *)context)->count; i++)
        TDI_TRY(put_leaf(sink, item_in(context, i)));
    return TDICT_OK;
}

static tdict_status put_shapes(tdi_sink *sink, const void *context)
{
    for (int64_t i = 0; i < ((const column *)context)->count; i++) {
        tdi_dims shape = tdi_item_shape(item_in(context, i));
        TDI_TRY(tdi_put(sink, shape.size, shape.rank * (int64_t)sizeof *shape.size));
    }
    return TDICT_OK;
}

static tdict_status save_column(const tdi_tree_dir *dir, const column *leaves, tdi_buffer *meta)
{
    const tdi_item *first = leaves->first;
    tdi_dims piece = tdi_item_shape(first), whole;
    int64_t bytes = 0;
    bool ragged = false;
    for (int64_t i = 0; i < leaves->count; i++) {
        bytes += item_in(leaves, i)->bytes;
        ragged |= !tdi_rows_are_alike(first->entry->field, item_in(leaves, i)->entry->field);
    }
    TDI_TRY(tdi_dims_join(&whole, TDICT_SHAPE(leaves->count),
                          ragged ? TDICT_SHAPE(piece.rank) : tdi_dims_shape(&piece)));
    describe_leaf(meta, tdi_item_dtype(first), tdi_dims_shape(&whole), ragged);
    if (has_sibling_without(first, ".shape"))
        return tdi_cannot_hold(first, "that key beside a leaf that may be ragged");
    if (ragged)
        TDI_TRY(write_file(dir, first, TDI_SHAPES_SUFFIX,
                           leaves->count * piece.rank * (int64_t)sizeof(int64_t), put_shapes,
                           leaves));
    return write_file(dir, first, TDI_LEAF_SUFFIX, bytes, put_column, leaves);
}

typedef struct merger {
    const tdict *stack;
    column dicts;
    bool is_root;
} merger;

static tdict_status save_merged(const tdi_tree_dir *dir, const void *context)
{
    const merger *self = context;
    const tdict *stack = self->stack;
    const column dicts = self->dicts;
    TDI_BUFFER(meta);
    begin_meta(dir, self->is_root, &meta);
    TDI_EACH_INSIDE(item, dicts.first)
    {
        const column entries = {item, dicts.stride, dicts.count};
        tdi_name key = tdi_item_key(item);
        TDI_TRY(begin_entry(item, stack, &meta));
        if (item->kind == TDI_LEAF_ITEM) {
            TDI_TRY(save_column(dir, &entries, &meta));
        } else if (item->kind == TDI_TEXT_ITEM) {
            TDI_TRY(save_non_tensor(dir, item, stack, &meta));
        } else {
            TDI_TREE_DIR(own);
            TDI_AUTO_DICT tdict *nested = NULL;
            TDI_TRY(open_subdirectory(dir, item, &own));
            TDI_TRY(tdict_get_dict(stack, tdi_key_of(&key), &nested));
            TDI_TRY(save_wrapped(&own, tdict_class_name(nested), save_merged,
                                 &(merger){nested, entries, false}));
            tdi_buffer_printf(&meta, ":{\"type\":\"TensorDict\"},");
        }
    }
    return end_dense(dir, stack, &meta);
}

static tdi_write_dir_fn save_dict, save_level;

static tdict_status save_entry(const tdi_tree_dir *dir, const tdi_item *item, const tdict *holder,
                               tdi_buffer *meta)
{
    TDI_TRY(begin_entry(item, holder, meta));
    if (item->kind == TDI_TEXT_ITEM)
        return save_non_tensor(dir, item, holder, meta);
    if (item->kind == TDI_LEAF_ITEM) {
        tdi_dims shape = tdi_item_shape(item);
        describe_leaf(meta, tdi_item_dtype(item), tdi_dims_shape(&shape), false);
        return save_leaf(dir, item);
    }
    TDI_TREE_DIR(own);
    bool lazy = item->kind == TDI_STACK_ITEM && !merges(dir, item);
    tdi_buffer_printf(meta, ":{\"type\":\"%s\"},", lazy ? "LazyStackedTensorDict" : "TensorDict");
    TDI_TRY(open_subdirectory(dir, item, &own));
    return save_dict(&own, item);
}

/* A class that all members have is around the whole stack. */
static tdict_status save_stack(const tdi_tree_dir *dir, const tdi_item *stack)
{
    tdi_write_dir_fn *save_member = tdict_class_name(stack->td) ? save_level : save_dict;
    TDI_EACH_INSIDE(member, stack)
    {
        char name[24];
        TDI_TREE_DIR(own);
        snprintf(name, sizeof name, "%" PRId64, member->position);
        TDI_TRY(tdi_tree_dir_new(dir, name, &own));
        TDI_TRY(save_member(&own, member));
    }
    TDI_BUFFER(meta);
    begin_meta(dir, !stack->up, &meta);
    if (stack->td->dim_name) {
        tdi_buffer_printf(&meta, "\"stack_dim_name\":");
        tdi_print_dim_name(stack->td->dim_name, &meta);
        tdi_buffer_printf(&meta, ",");
    }
    tdi_buffer_printf(&meta, "\"stack_dim\":%d,\"len\":%zu,\"_type\":\"%s\"}", stack->td->stack_dim,
                      tdi_child_count(stack->td), TDI_CLASS_STACK);
    return write_meta(dir, &meta);
}

static tdict_status save_level(const tdi_tree_dir *dir, const void *context)
{
    const tdi_item *dict = context;
    if (merges(dir, dict))
        return save_merged(
            dir, &(merger){dict->td, {dict + 1, dict[1].extent, dict->td->map.size[0]}, !dict->up});
    if (dict->kind == TDI_STACK_ITEM)
        return save_stack(dir, dict);
    TDI_BUFFER(meta);
    begin_meta(dir, !dict->up, &meta);
    TDI_EACH_INSIDE(item, dict)
    TDI_TRY(save_entry(dir, item, dict->td, &meta));
    return end_dense(dir, dict->td, &meta);
}

static tdict_status save_dict(const tdi_tree_dir *dir, const void *context)
{
    return save_wrapped(dir, tdict_class_name(((const tdi_item *)context)->td), save_level,
                        context);
}

tdict_status tdi_memmap_dir_save(const tdi_entry_list *all, const char *path,
                                 tdi_progress *progress)
{
    TDI_TRY(tdi_refuse_unbatched(all));
    return tdi_write_tree_to_disk(path, all->root->extent, progress, save_dict, all->root);
}

tdict_status tdi_tdz_write(const tdi_entry_list *all, tdi_file_sink *file)
{
    TDI_TRY(tdi_refuse_unbatched(all));
    return tdi_write_tree_to_zip(file, save_dict, all->root);
}
