/* Making a dict from an IPC handle. Once its checksum is right, the bytes are as they were packed.
 */
#include "dict/core/attributes.h"
#include "dict/core/unbatched.h"
#include "dict/edit/edit.h"
#include "dict/edit/lock.h"
#include "dict/non_tensor/cells.h"
#include "ipc/ipc_handle_format.h"
#include "storage/directory.h"
#include "storage/mapping.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/file.h>
#include <tdict/runtime.h>

typedef struct unpacking {
    const char *at;
    const int *fds;
    tdi_storage **sources; /* for each descriptor */
    tdi_storage *last_by_path;
    tdict *last_parent; /* of a sub-dict */
} unpacking;

static const void *take(unpacking *self, size_t size)
{
    const char *taken = self->at;
    self->at += TDI_ROUND_UP(size, TDI_IPC_HANDLE_ALIGNMENT);
    return taken;
}

static int64_t take_number(unpacking *self)
{
    return *(const int64_t *)take(self, sizeof(int64_t));
}

static void take_numbers(unpacking *self, int64_t *numbers, int64_t count)
{
    size_t size = (size_t)count * sizeof *numbers;
    memcpy(numbers, take(self, size), size);
}

static tdict_shape take_shape(unpacking *self)
{
    int rank = (int)take_number(self);
    return tdi_shape_of(rank, take(self, (size_t)rank * sizeof(int64_t)));
}

static tdi_name take_text(unpacking *self)
{
    int64_t length = take_number(self);
    return (tdi_name){take(self, (size_t)length + 1), (size_t)length};
}

static tdict_status take_dim_name(unpacking *self, tdi_field **out)
{
    if (*(const int64_t *)self->at != TDI_NO_NAME)
        return tdi_field_new(take_text(self), 0, 0, TDICT_NO_DIMS, out);
    take_number(self);
    return TDICT_OK;
}

static tdict_access access_for(const tdi_ipc_handle_file *file)
{
    return file->traits.read_only ? TDICT_READ_ONLY : TDICT_READ_WRITE;
}

static tdict_status not_the_source(const tdi_ipc_handle_file *file, int fd)
{
    if (fd >= 0)
        return tdi_fail(TDICT_E_ARG, "descriptor %d is not the one that was packed", fd);
    return tdi_fail(TDICT_E_NOT_FOUND,
                    "the descriptor of a %s did not arrive, and nothing else leads to it; the "
                    "sender must live until the dict has been received",
                    file->traits.backing == TDICT_SHM ? "segment" : "file");
}

/* The sender may have gone, and in another container a device has another number. */
static bool is_what_was_sent(const tdi_file_id *now, const tdi_ipc_handle_file *file)
{
    bool may_grow = file->traits.leased; /* a board does */
    return now->inode == file->id.inode && now->born == file->id.born &&
           (may_grow || now->size == file->id.size);
}

static bool is_the_source(int fd, const tdi_ipc_handle_file *file)
{
    tdi_file_id now;
    return tdi_identify(fd, "", &now) == TDICT_OK && is_what_was_sent(&now, file);
}

static int open_path(const tdi_ipc_handle_file *file, const char *path)
{
    return tdi_open_file(AT_FDCWD, path, !file->traits.read_only);
}

/* Holes are as the sender chose to leave them. */
static tdict_status map_by_path(const tdi_ipc_handle_file *file, const char *path,
                                tdi_storage **out)
{
    if ((*out = tdi_find_file(path, &file->id, file->mapped_bytes, file->traits.read_only)))
        return TDICT_OK;
    TDI_AUTO_CLOSE int fd = open_path(file, path);
    if (fd < 0)
        return tdi_fail_os(errno, "cannot open");
    tdi_file_id id;
    if (tdi_identify(fd, "", &id) || !is_what_was_sent(&id, file))
        return tdi_fail(TDICT_E_NOT_FOUND, "it has been replaced since the dict was sent");
    return tdi_file_map(fd, path, &id, file->mapped_bytes, access_for(file), out);
}

static bool maps_the_source(const tdi_storage *mapping, const void *context)
{
    const tdi_ipc_handle_file *file = context;
    return mapping->shares_writes && mapping->fd >= 0 && mapping->size == file->id.size &&
           mapping->backing == file->traits.backing &&
           mapping->read_only == file->traits.read_only && is_the_source(mapping->fd, file);
}

static tdict_status attach_file(const tdi_ipc_handle_file *file, int fd, const char *path,
                                tdi_storage **out)
{
    const tdi_ipc_handle_traits *traits = &file->traits;
    if (!traits->leased && (*out = tdi_find_mapping(&file->id, maps_the_source, file)))
        return TDICT_OK;
    TDI_AUTO_CLOSE int by_path = fd < 0 && !traits->leased ? open_path(file, path) : -1;
    if (!is_the_source(fd < 0 ? by_path : fd, file))
        return not_the_source(file, fd);
    /* As every user of a named segment does, so that it is not taken for dead. */
    if (fd < 0 && traits->backing == TDICT_SHM)
        flock(by_path, LOCK_SH | LOCK_NB);
    TDI_TRY(tdi_file_attach(fd < 0 ? by_path : fd, access_for(file), traits->backing, out));
    if (traits->leased)
        (*out)->leased = true;
    return TDICT_OK;
}

/* Borrowed. */
static tdict_status take_source(unpacking *self, int64_t position, tdi_storage **out)
{
    tdi_storage **source = position < 0 ? &self->last_by_path : &self->sources[position];
    if (position == TDI_BY_PATH || !*source) {
        const tdi_ipc_handle_file *file = take(self, sizeof *file);
        const char *path = take_text(self).text;
        TDI_AUTO_STORAGE tdi_storage *before = TDI_TAKE(*source);
        TDI_TRY(position < 0 ? tdi_in_file(map_by_path(file, path, source), path)
                             : attach_file(file, self->fds[position], path, source));
    }
    *out = *source;
    return TDICT_OK;
}

static tdict_status take_text_values(unpacking *self, int64_t count, tdi_storage **out)
{
    TDI_TRY(tdi_text_new(TDI_NO_JSON, count, out));
    tdi_text *text = tdi_text_of(*out);
    text->per_element = take_number(self);
    text->cells.width = take_number(self);
    text->cells.inherited = take_number(self);
    if (!text->per_element)
        return tdi_text_put(text, TDI_EVERY_ELEMENT, take_text(self));
    for (int64_t i = 0; i < count; i++)
        TDI_TRY(tdi_text_put(text, i, take_text(self)));
    return TDICT_OK;
}

static void give_traits(tdi_storage *copy, const tdi_ipc_handle_traits *traits)
{
    copy->backing = traits->backing;
    copy->read_only = traits->read_only;
    copy->shares_writes = traits->shares_writes;
}

static tdict_status take_by_value(unpacking *self, const tdi_leaf *leaf, tdi_storage **out)
{
    const tdi_ipc_handle_traits *traits = take(self, sizeof *traits);
    int64_t count = tdi_numel(tdi_leaf_shape(leaf)), bytes = count * tdi_item_size(leaf->dtype);
    if (tdi_leaf_is_text(leaf)) {
        TDI_TRY(take_text_values(self, count, out));
    } else {
        TDI_TRY(tdi_heap_new(bytes, false, out));
        memcpy((*out)->base, take(self, (size_t)bytes), (size_t)bytes);
    }
    give_traits(*out, traits);
    return TDICT_OK;
}

static tdict_status take_cells(unpacking *self, tdi_storage *arena, tdi_storage **out)
{
    const tdi_ipc_handle_cells *cells = take(self, sizeof *cells);
    TDI_TRY(tdi_text_new(TDI_NO_JSON, cells->count, out));
    tdi_text *text = tdi_text_of(*out);
    text->per_element = cells->per_element;
    text->cells = cells->cells;
    tdi_cells_attach(text, arena, cells->offset);
    return TDICT_OK;
}

static tdict_status take_by_reference(unpacking *self, int64_t position, tdi_leaf *leaf,
                                      tdi_storage **out)
{
    tdi_storage *file;
    TDI_TRY(take_source(self, position, &file));
    if (tdi_leaf_is_text(leaf))
        TDI_TRY(take_cells(self, file, out));
    else
        *out = tdi_storage_retain(file);
    leaf->offset = take_number(self);
    take_numbers(self, leaf->stride, leaf->rank);
    return TDICT_OK;
}

static tdict_status take_data(unpacking *self, tdict *td, tdi_name key, bool is_unbatched)
{
    tdi_leaf leaf;
    tdict_dtype dtype = (tdict_dtype)take_number(self);
    tdi_leaf_row_major(NULL, dtype, take_shape(self), &leaf);
    TDI_AUTO_STORAGE tdi_storage *storage = NULL;
    int64_t position = take_number(self);
    TDI_TRY(position == TDI_BY_VALUE ? take_by_value(self, &leaf, &storage)
                                     : take_by_reference(self, position, &leaf, &storage));
    leaf.storage = storage;
    if (is_unbatched)
        tdi_mark_unbatched(&leaf);
    TDI_ENTRY(entry);
    TDI_TRY(tdi_leaf_to_entry(&leaf, key, NULL, tdi_batch(td), &entry));
    return tdi_edit_put(NULL, td, &entry);
}

static tdict_status take_dict(unpacking *self, tdict **out);

static tdict_status take_entry(unpacking *self, tdict *td, tdi_name key)
{
    int64_t kind = take_number(self);
    if (kind != TDICT_NESTED)
        return take_data(self, td, key, kind == TDI_UNBATCHED_LEAF);
    TDI_AUTO_DICT tdict *child = NULL;
    TDI_TRY(take_dict(self, &child));
    return tdi_edit_put_child(NULL, td, key, child);
}

static tdict_status take_home(unpacking *self, tdi_storage **out)
{
    int64_t position = take_number(self);
    if (position == TDI_BY_VALUE) {
        TDI_TRY(tdi_heap_new(0, false, out));
        give_traits(*out, take(self, sizeof(tdi_ipc_handle_traits)));
        return TDICT_OK;
    }
    tdi_storage *file;
    TDI_TRY(take_source(self, position, &file));
    *out = tdi_storage_retain(file);
    return TDICT_OK;
}

static tdict_status take_dense(unpacking *self, tdict **out)
{
    TDI_TRY(tdict_new(take_shape(self), out));
    tdi_table *table = (*out)->table;
    for (int d = 0; d < table->batch.rank; d++) {
        TDI_TRY(take_dim_name(self, &table->names[d]));
        table->named |= table->names[d] != NULL;
    }
    for (int64_t left = take_number(self); left; left--) {
        tdi_name key = take_text(self);
        TDI_TRY(tdi_in_name(take_entry(self, *out, key), key));
    }
    if (take_number(self)) {
        TDI_TRY(tdi_attach_metadata(*out, take_text(self)));
        TDI_TRY(tdi_attach_class(*out, take_text(self)));
    }
    return take_number(self) ? take_home(self, &table->home) : TDICT_OK;
}

static tdict_status take_stack(unpacking *self, tdict **out)
{
    int dim = (int)take_number(self);
    TDI_ENTRY(name);
    TDI_TRY(take_dim_name(self, &name.field));
    TDI_AUTO_LIST tdict_list *members = NULL;
    TDI_TRY(tdi_list_new((size_t)take_number(self), &members));
    for (size_t i = 0; i < members->count; i++)
        TDI_TRY(tdi_in_member(take_dict(self, &members->items[i]), (int64_t)i));
    return tdi_stack_new(TDI_TAKE(members), dim, name.field, out);
}

static tdict_status take_map(unpacking *self, tdi_map *map)
{
    tdi_map_begin(map, (int)take_number(self));
    take_numbers(self, map->start, map->base_rank);
    map->rank = (int)take_number(self);
    take_numbers(self, map->size, map->rank);
    take_numbers(self, map->step, map->rank);
    for (int d = 0; d < map->rank; d++)
        map->axis[d] = (int16_t)take_number(self);
    if (!take_number(self))
        return TDICT_OK;
    int64_t count = take_number(self), width = take_number(self);
    map->first_pick = take_number(self);
    TDI_TRY(tdi_picks_new(count, (int)width, &map->picks));
    map->picks->distinct = take_number(self);
    for (int k = 0; k < width; k++)
        map->pick_axis[k] = (int16_t)take_number(self);
    take_numbers(self, map->picks->coords, count * width);
    tdi_picks_find_bounds(map->picks);
    return TDICT_OK;
}

static tdict_status take_sub_dict(unpacking *self, tdict **out)
{
    TDI_MAP(map);
    TDI_AUTO_DICT tdict *parent = NULL;
    TDI_TRY(take_map(self, &map));
    if (!take_number(self)) {
        TDI_TRY(take_dict(self, &parent));
        TDI_SWAP(parent, self->last_parent);
    }
    return tdi_sub_new(self->last_parent, &map, out);
}

/* `*out` is the caller's to release, even after a failure. */
static tdict_status take_dict(unpacking *self, tdict **out)
{
    tdict_kind kind = (tdict_kind)take_number(self);
    bool locked = take_number(self);
    TDI_TRY((kind == TDICT_DENSE      ? take_dense
             : kind == TDICT_SUB_DICT ? take_sub_dict
                                      : take_stack)(self, out));
    if (locked)
        tdi_mark_locked(*out);
    return TDICT_OK;
}

static tdict_status check_head(const char *bytes, size_t size, size_t fd_count)
{
    const tdi_ipc_handle_head *head = (const tdi_ipc_handle_head *)bytes;
    if (size < sizeof *head || head->checksum != tdi_ipc_handle_checksum(bytes, size))
        return tdi_fail(TDICT_E_FORMAT, "the IPC handle is damaged or cut short");
    if (head->release != TDICT_VERSION_NUMBER)
        return tdi_fail(TDICT_E_FORMAT, "the IPC handle is not from libtdict " TDICT_VERSION);
    if (head->fd_count != fd_count)
        return tdi_fail(TDICT_E_ARG, "the IPC handle needs %" PRIu64 " descriptors, and has %zu",
                        head->fd_count, fd_count);
    return TDICT_OK;
}

tdict_status tdict_ipc_handle_open(const void *bytes, size_t size, const int *fds, size_t fd_count,
                                   tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(bytes);
    if (fd_count)
        TDI_REQUIRE(fds);
    TDI_BUFFER(aligned);
    if ((uintptr_t)bytes % TDI_IPC_HANDLE_ALIGNMENT && size) {
        tdi_buffer_append(&aligned, bytes, size);
        TDI_TRY(tdi_buffer_status(&aligned));
        bytes = aligned.data;
    }
    TDI_TRY(check_head(bytes, size, fd_count));
    TDI_AUTO_FREE tdi_storage **sources = calloc(fd_count + 1, sizeof(tdi_storage *));
    if (!sources)
        return tdi_no_memory();
    unpacking self = {(const char *)bytes + sizeof(tdi_ipc_handle_head), fds, sources, NULL, NULL};
    tdict_status status = take_dict(&self, out);
    tdict_release(self.last_parent);
    tdi_storage_drop(self.last_by_path, 1);
    for (size_t i = 0; i < fd_count; i++)
        tdi_storage_drop(sources[i], 1);
    if (status)
        tdict_release(TDI_TAKE(*out));
    return status;
}
