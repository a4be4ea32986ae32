#include "io/own_path.h"

#include "dict/backing/backing.h"
#include "dict/core/attributes.h"
#include "io/directory/scan.h"
#include "storage/mapping.h"

#include <fcntl.h>

/* False for an item that is not a leaf in a file with a path. */
static bool find_leaf(const tdi_item *item, tdi_leaf *leaf)
{
    return item->kind == TDI_LEAF_ITEM && item->bytes &&
           tdi_leaf_of_entry(item->td, item->entry, &item->td->map, leaf) == TDICT_OK &&
           leaf->storage && tdi_has_path(leaf->storage);
}

bool tdi_has_values_of_file(const tdi_storage *mapped)
{
    TDI_AUTO_CLOSE int fd = -1;
    TDI_AUTO_STORAGE tdi_storage *file = NULL;
    return mapped->shares_writes || (!tdi_storage_open(mapped, &fd) &&
                                     !tdi_file_map(fd, mapped->origin->path, &mapped->origin->id,
                                                   mapped->size, TDICT_READ_ONLY, &file) &&
                                     !memcmp(mapped->base, file->base, (size_t)mapped->size));
}

const tdi_storage *tdi_file_of_leaf(const tdi_item *item)
{
    tdi_leaf leaf;
    bool is_whole = find_leaf(item, &leaf) && !leaf.offset && item->bytes == leaf.storage->size &&
                    tdi_leaf_is_row_major(&leaf);
    return is_whole ? leaf.storage : NULL;
}

typedef struct old_file {
    uint64_t inode;
    int64_t leaves;
} old_file;

static int by_inode(const void *a, const void *b)
{
    return TDI_COMPARE(((const old_file *)a)->inode, ((const old_file *)b)->inode);
}

static old_file *find_old(const tdi_buffer *files, const tdi_storage *mapped)
{
    const old_file key = {.inode = mapped->origin->id.inode};
    return bsearch(&key, files->data, TDI_ITEMS(files, old_file), sizeof key, by_inode);
}

tdict_status tdi_find_movable(const tdi_item *root, int directory, tdi_buffer *out)
{
    TDI_CLEANUP(tdi_dir_scan_free) tdi_dir_scan scan = {0};
    TDI_TRY(tdi_scan_directory(directory, -1, &scan));
    tdi_buffer_extend(out, sizeof(old_file)); /* so that it is known to have been filled */
    TDI_EACH_PATH (path, &scan.old_paths) {
        tdi_file_id id;
        if (tdi_identify(directory, path, &id) == TDICT_OK)
            tdi_buffer_append(out, &(old_file){.inode = id.inode}, sizeof(old_file));
    }
    TDI_TRY(tdi_buffer_status(out));
    qsort(out->data, TDI_ITEMS(out, old_file), sizeof(old_file), by_inode);
    for (const tdi_item *item = root; item != root + root->extent; item++) {
        tdi_leaf leaf;
        old_file *file = find_leaf(item, &leaf) ? find_old(out, leaf.storage) : NULL;
        if (file)
            file->leaves++;
    }
    return TDICT_OK;
}

bool tdi_is_movable(const tdi_buffer *movable, const tdi_storage *file)
{
    const old_file *found = find_old(movable, file);
    return found && found->leaves == 1;
}

static bool same_text(const tdi_item *a, const tdi_item *b)
{
    TDI_BUFFER(one);
    TDI_BUFFER(other);
    bool each_of_one, each_of_other;
    return !tdi_item_print_text(a, &one, &each_of_one) &&
           !tdi_item_print_text(b, &other, &each_of_other) && each_of_one == each_of_other &&
           !strcmp(one.data, other.data);
}

static bool same_or_none(const char *a, const char *b)
{
    return a && b ? !strcmp(a, b) : a == b;
}

static bool same_level(const tdict *a, const tdict *b)
{
    TDI_BUFFER(one);
    TDI_BUFFER(other);
    tdi_print_dim_names(a, &one);
    tdi_print_dim_names(b, &other);
    return tdi_same_shape(tdi_batch(a), tdi_batch(b)) && tdict_stack_dim(a) == tdict_stack_dim(b) &&
           same_or_none(tdict_class_name(a), tdict_class_name(b)) && !one.failed && !other.failed &&
           !strcmp(one.data, other.data);
}

/* `*checked` is the last storage that was found to have its file's values. */
static bool same_leaf(const tdi_item *own, const tdi_item *saved, const tdi_storage **checked)
{
    tdi_leaf a, b;
    tdi_dims one = tdi_item_shape(own), other = tdi_item_shape(saved);
    if (tdi_item_dtype(own) != tdi_item_dtype(saved) ||
        !tdi_same_shape(tdi_dims_shape(&one), tdi_dims_shape(&other)))
        return false;
    if (!own->bytes)
        return true;
    if (!find_leaf(own, &a) || !find_leaf(saved, &b) || a.picks || a.offset != b.offset ||
        !tdi_same_file(&a.storage->origin->id, &b.storage->origin->id))
        return false;
    for (int d = 0; d < a.rank; d++)
        if (a.size[d] > 1 && a.stride[d] != b.stride[d])
            return false;
    return a.storage == *checked || tdi_has_values_of_file(*checked = a.storage);
}

static bool same_items(const tdi_entry_list *own, const tdi_entry_list *saved)
{
    const tdi_storage *checked = NULL;
    for (const tdi_item *a = own->root, *b = saved->root; a != own->end; a++, b++) {
        if (a->kind != b->kind || a->extent != b->extent || !a->entry != !b->entry ||
            (a->entry && !tdi_same_name(tdi_item_key(a), tdi_item_key(b))))
            return false;
        bool is_level = !a->entry || a->entry->field->kind == TDICT_NESTED;
        if (!(is_level                   ? same_level(a->td, b->td)
              : a->kind == TDI_LEAF_ITEM ? same_leaf(a, b, &checked)
                                         : same_text(a, b)))
            return false;
    }
    return true;
}

static tdict_status stop_at_first(void *out, tdi_storage *storage)
{
    *(tdi_storage **)out = storage;
    return tdi_has_path(storage) ? TDICT_E_EXISTS : TDICT_OK;
}

bool tdi_entries_are_saved_at(const tdi_entry_list *all, const char *path,
                              const tdict_save_opts *opts)
{
    tdi_storage *first;
    if (opts->flags || !tdi_each_storage(all->root->td, stop_at_first, &first) ||
        !tdi_storage_is_at(first, path))
        return false;
    TDI_AUTO_DICT tdict *td = NULL;
    TDI_AUTO_FREE char *metadata = NULL;
    TDI_ENTRY_LIST(saved);
    tdict_format format;
    const tdict_open_opts *how = TDICT_OPTS(tdict_open_opts, .flags = TDICT_STRUCTURE_ONLY,
                                            .format = &format, .metadata = &metadata);
    return !tdict_open(path, how, &td) && format == opts->format &&
           same_or_none(metadata, opts->metadata) && !tdi_list_entries(td, &saved) &&
           same_items(all, &saved);
}

tdict_status tdi_sync_mapped(const tdi_storage *file)
{
    TDI_AUTO_CLOSE int fd = -1;
    TDI_TRY(tdi_storage_open(file, &fd));
    return tdi_sync_file(fd);
}

static tdict_status sync_if_mapped(void *unused, tdi_storage *storage)
{
    (void)unused;
    return tdi_has_path(storage) ? tdi_sync_mapped(storage) : TDICT_OK;
}

tdict_status tdi_sync_leaves(const tdi_entry_list *all)
{
    return tdi_each_storage(all->root->td, sync_if_mapped, NULL);
}

typedef struct search {
    const char *path;
    tdi_file_id id;
    const tdict *exempt; /* may be NULL */
} search;

static tdict_status stop_at_file(void *context, tdi_storage *storage)
{
    bool found = tdi_has_path(storage) && tdi_same_file(&storage->origin->id, context);
    return found ? TDICT_E_EXISTS : TDICT_OK;
}

static tdict_status stop_at_storage(void *wanted, tdi_storage *storage)
{
    return storage == wanted ? TDICT_E_EXISTS : TDICT_OK;
}

static bool is_writer(const tdi_storage *mapping, const void *context)
{
    const search *it = context;
    return mapping->shares_writes && !mapping->read_only && tdi_storage_is_at(mapping, it->path) &&
           !(it->exempt && tdi_each_storage(it->exempt, stop_at_storage, (void *)mapping));
}

tdict_status tdi_check_no_writers(const tdi_entry_list *all, const char *path, bool will_reopen)
{
    search it = {.path = path, .exempt = will_reopen ? all->root->td : NULL};
    if (tdi_identify(AT_FDCWD, path, &it.id) ||
        !tdi_each_storage(all->root->td, stop_at_file, &it.id))
        return TDICT_OK;
    TDI_AUTO_STORAGE tdi_storage *writer = tdi_find_mapping(&it.id, is_writer, &it);
    if (!writer)
        return TDICT_OK;
    return tdi_fail(TDICT_E_STATE,
                    "these keys or options need a new file, which would cut off a dict that has "
                    "this one open to write; release that, or save to another path");
}
