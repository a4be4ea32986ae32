/* Describing a dict by where its leaves can be mapped from. */
#include "base/crc32.h"
#include "dict/core/unbatched.h"
#include "dict/write/txn.h"
#include "ipc/ipc_handle_format.h"
#include "storage/mapping.h"

#include <fcntl.h>
#include <tdict/memory.h>
#include <tdict/runtime.h>

struct tdict_ipc_handle {
    tdi_buffer bytes;
    tdi_buffer fds;
    tdi_buffer owners;        /* for each descriptor, storage that keeps it open */
    const tdict *last_parent; /* of a sub-dict, while packing */
    const tdi_storage *last_by_path;
    bool to_compare;
};

static void put_number(tdict_ipc_handle *self, int64_t number)
{
    tdi_buffer_append(&self->bytes, &number, sizeof number);
}

static void put_numbers(tdict_ipc_handle *self, const int64_t *numbers, int64_t count)
{
    tdi_buffer_append(&self->bytes, numbers, (size_t)count * sizeof *numbers);
}

static void put_shape(tdict_ipc_handle *self, tdict_shape shape)
{
    put_number(self, shape.rank);
    put_numbers(self, shape.dims, shape.rank);
}

static char *make_room(tdict_ipc_handle *self, size_t size)
{
    return tdi_buffer_extend(&self->bytes, TDI_ROUND_UP(size, TDI_IPC_HANDLE_ALIGNMENT));
}

static void put_text(tdict_ipc_handle *self, tdi_name text)
{
    put_number(self, (int64_t)text.length);
    char *room = make_room(self, text.length + 1);
    if (room)
        memcpy(room, text.text, text.length);
}

static void put_dim_name(tdict_ipc_handle *self, const tdi_field *name)
{
    if (name)
        put_text(self, name->name);
    else
        put_number(self, TDI_NO_NAME);
}

static tdi_ipc_handle_traits traits_of(const tdi_storage *storage)
{
    tdict_backing backing = tdi_is_mapped(storage->backing) ? storage->backing : TDICT_HEAP;
    return (tdi_ipc_handle_traits){(int16_t)backing, storage->read_only, storage->shares_writes,
                                   storage->leased};
}

static void put_file(tdict_ipc_handle *self, const tdi_storage *storage, const tdi_file_id *id,
                     const char *path)
{
    tdi_ipc_handle_file file = {traits_of(storage), storage->size, *id};
    tdi_buffer_append(&self->bytes, &file, sizeof file);
    put_text(self, tdi_name_of(path));
}

static tdict_status put_by_descriptor(tdict_ipc_handle *self, tdi_storage *storage, int fd)
{
    size_t count = TDI_ITEMS(&self->fds, int), position = count;
    for (size_t i = count; i-- && position == count;)
        if (((const int *)self->fds.data)[i] == fd)
            position = i;
    put_number(self, (int64_t)position);
    if (position < count)
        return TDICT_OK;
    tdi_file_id id;
    TDI_TRY(tdi_identify(fd, "", &id));
    if (id.size < storage->size)
        return tdi_fail(TDICT_E_STATE, "its file has been cut short since it was opened");
    /* The kernel goes on calling a file that was made without a name deleted. */
    const char *made_as = storage->fd >= 0 ? ((const tdi_mapping *)storage)->path : NULL;
    char path[PATH_MAX];
    put_file(self, storage, &id, made_as ? made_as : tdi_path_of_fd(fd, path) ? path : "");
    tdi_buffer_append(&self->fds, &fd, sizeof fd);
    tdi_storage **owner = tdi_buffer_extend(&self->owners, sizeof(tdi_storage *));
    if (!owner)
        return tdi_no_memory();
    *owner = tdi_storage_retain(storage);
    return tdi_buffer_status(&self->fds);
}

/* `*by_value` comes back true if there is no source to put. */
static tdict_status put_source(tdict_ipc_handle *self, tdi_storage *storage, tdi_origin *origin,
                               bool *by_value)
{
    char path[PATH_MAX] = "";
    if ((*by_value = !storage || !tdi_origin_of(storage, origin)))
        return TDICT_OK;
    if (origin->fd >= 0 && !(self->to_compare && origin->path))
        return put_by_descriptor(self, storage, origin->fd);
    if (storage == self->last_by_path)
        return put_number(self, TDI_BY_LAST_PATH), TDICT_OK;
    tdi_file_id now = origin->id;
    if (self->to_compare ||
        (tdi_storage_path(storage, path) && !tdi_identify(AT_FDCWD, path, &now) &&
         tdi_same_file(&now, &origin->id))) {
        put_number(self, TDI_BY_PATH);
        put_file(self, self->last_by_path = storage, &now, path);
        return TDICT_OK;
    }
    /* Fail here, since a receiver could not report this to the sender. */
    if (tdi_identify(AT_FDCWD, origin->path, &now) == TDICT_OK && now.inode == origin->id.inode &&
        now.size < storage->size)
        return tdi_fail(TDICT_E_STATE, "its file has been cut short since it was opened");
    if ((*by_value = storage->read_only))
        return TDICT_OK;
    return tdi_fail(TDICT_E_STATE,
                    "%s has been removed or replaced since it was opened, so no other process "
                    "can map it; send a clone",
                    origin->path);
}

static void put_text_values(tdict_ipc_handle *self, const tdi_leaf *leaf)
{
    const tdi_text *text = tdi_text_of(leaf->storage);
    int64_t at[TDICT_MAX_RANK] = {0};
    bool per_element = text->per_element;
    int64_t count = per_element ? tdi_numel(tdi_leaf_shape(leaf)) : 1;
    put_number(self, per_element);
    put_number(self, tdi_text_room_of(text).width);
    put_number(self, tdi_text_room_of(text).inherited);
    for (int64_t i = 0; i < count; i++, tdi_next_coords(at, tdi_leaf_shape(leaf))) {
        TDI_AUTO_VALUE tdi_text_value value =
            tdi_text_at(text, per_element ? tdi_leaf_offset(leaf, at) : 0);
        put_text(self, value.json);
    }
}

static void put_traits_for_source(tdict_ipc_handle *self, const tdi_storage *storage)
{
    tdi_ipc_handle_traits traits = traits_of(storage);
    put_number(self, TDI_BY_VALUE);
    tdi_buffer_append(&self->bytes, &traits, sizeof traits);
}

/* A handle that is only compared describes memory, and so leaves out what files say beyond that. */
static bool goes_unbatched(const tdict_ipc_handle *self, const tdi_entry *entry)
{
    return entry->is_unbatched && !self->to_compare;
}

static void put_attributes(tdict_ipc_handle *self, const tdict *td)
{
    bool has_any = tdi_has_attributes(td->table) && !self->to_compare;
    put_number(self, has_any);
    if (!has_any)
        return;
    const char *metadata = tdict_metadata(td), *class_name = tdict_class_name(td);
    put_text(self, tdi_name_of(metadata ? metadata : ""));
    put_text(self, tdi_name_of(class_name ? class_name : ""));
}

static tdict_status put_by_value(tdict_ipc_handle *self, const tdict *td, const tdi_entry *entry)
{
    tdi_leaf leaf, copy;
    TDI_TRY(tdi_leaf_with_data(td, entry, &td->map, &leaf));
    if (goes_unbatched(self, entry))
        tdi_leaf_unbatch(&leaf);
    if (leaf.device.type == TDICT_CUDA)
        return tdi_fail(TDICT_E_STATE,
                        "a leaf on %s cannot go to another process; clone it to the CPU",
                        tdict_device_name(leaf.device));
    put_traits_for_source(self, leaf.storage);
    if (tdi_leaf_is_text(&leaf))
        return put_text_values(self, &leaf), TDICT_OK;
    tdict_shape shape = tdi_leaf_shape(&leaf);
    tdi_leaf_row_major(NULL, leaf.dtype, shape, &copy);
    copy.base = make_room(self, (size_t)(tdi_numel(shape) * tdi_item_size(leaf.dtype)));
    if (!copy.base)
        return tdi_no_memory();
    return tdi_copy_leaf(&copy, &leaf);
}

static tdict_status put_data(tdict_ipc_handle *self, const tdict *td, const tdi_entry *entry)
{
    tdi_leaf leaf;
    TDI_TRY(tdi_leaf_of_entry(td, entry, &td->map, &leaf));
    if (goes_unbatched(self, entry))
        tdi_leaf_unbatch(&leaf);
    put_number(self, leaf.dtype);
    put_shape(self, tdi_leaf_shape(&leaf));
    const tdi_text *text = tdi_leaf_is_text(&leaf) ? tdi_text_of(leaf.storage) : NULL;
    tdi_storage *storage = text ? text->arena : leaf.storage;
    tdi_origin origin;
    bool by_value;
    TDI_TRY(put_source(self, storage, &origin, &by_value));
    if (by_value)
        return put_by_value(self, td, entry);
    if (text) {
        tdi_ipc_handle_cells cells = {origin.offset + (text->storage.base - storage->base),
                                      text->count, text->per_element, text->cells};
        tdi_buffer_append(&self->bytes, &cells, sizeof cells);
    }
    put_number(self, leaf.offset + (text ? 0 : origin.offset));
    put_numbers(self, leaf.stride, leaf.rank);
    return TDICT_OK;
}

/* A table's home storage is all that gives a dict without leaves its backing. */
static tdict_status put_home(tdict_ipc_handle *self, tdi_storage *home)
{
    bool by_value;
    put_number(self, home != NULL);
    TDI_TRY(put_source(self, home, &(tdi_origin){0}, &by_value));
    if (home && by_value)
        put_traits_for_source(self, home);
    return TDICT_OK;
}

static tdict_status put_dict(tdict_ipc_handle *self, const tdict *td);

static tdict_status put_dense(tdict_ipc_handle *self, const tdict *td)
{
    TDI_TRY(tdi_load_children(td));
    put_shape(self, tdi_batch(td));
    for (int d = 0; d < td->map.rank; d++)
        put_dim_name(self, tdi_dim_field(td, d));
    put_number(self, (int64_t)td->table->live);
    TDI_EACH_ENTRY (entry, td->table) {
        put_text(self, entry->field->name);
        put_number(self,
                   goes_unbatched(self, entry) ? TDI_UNBATCHED_LEAF : (int)entry->field->kind);
        TDI_TRY(tdi_in_name(entry->field->kind == TDICT_NESTED
                                ? put_dict(self, tdi_child_at(td, entry->child))
                                : put_data(self, td, entry),
                            entry->field->name));
    }
    put_attributes(self, td);
    return put_home(self, td->table->home);
}

static tdict_status put_stack(tdict_ipc_handle *self, const tdict *stack)
{
    put_number(self, stack->stack_dim);
    put_dim_name(self, stack->dim_name);
    put_number(self, (int64_t)tdi_child_count(stack));
    TDI_EACH_CHILD (member, stack)
        TDI_TRY(tdi_in_member(put_dict(self, member), (int64_t)member_at));
    return TDICT_OK;
}

/* Only the picks in use are sent, so a few rows of a shuffled data set make a small handle. */
static void put_picks(tdict_ipc_handle *self, const tdi_map *map)
{
    const tdi_picks *picks = map->picks;
    int64_t first = map->first_pick, end = first + 1;
    bool is_empty = false;
    for (int d = 0; d < map->rank; d++) {
        is_empty |= !map->size[d];
        if (map->axis[d] == TDI_PICK_AXIS)
            end += (map->size[d] - 1) * map->step[d];
    }
    if (is_empty)
        first = 0, end = picks->count;
    put_numbers(
        self, (int64_t[]){end - first, picks->width, map->first_pick - first, picks->distinct}, 4);
    for (int k = 0; k < picks->width; k++)
        put_number(self, map->pick_axis[k]);
    put_numbers(self, picks->coords + first * picks->width, (end - first) * picks->width);
}

/* Only the parts of a map that are in use have values. */
static void put_map(tdict_ipc_handle *self, const tdi_map *map)
{
    put_shape(self, tdi_shape_of(map->base_rank, map->start));
    put_shape(self, tdi_map_shape(map));
    put_numbers(self, map->step, map->rank);
    for (int d = 0; d < map->rank; d++)
        put_number(self, map->axis[d]);
    put_number(self, map->picks != NULL);
    if (map->picks)
        put_picks(self, map);
}

static tdict_status put_dict(tdict_ipc_handle *self, const tdict *td)
{
    put_number(self, td->kind);
    put_number(self, td->locked);
    if (!td->parent)
        return td->table ? put_dense(self, td) : put_stack(self, td);
    put_map(self, &td->map);
    put_number(self, td->parent == self->last_parent);
    if (td->parent != self->last_parent)
        TDI_TRY(put_dict(self, td->parent));
    self->last_parent = td->parent;
    return TDICT_OK;
}

uint32_t tdi_ipc_handle_checksum(const char *bytes, size_t size)
{
    size_t skipped = offsetof(tdi_ipc_handle_head, fd_count);
    return tdi_crc32(0, bytes + skipped, size - skipped);
}

static tdict_status pack(tdict_ipc_handle *self, const tdict *td)
{
    tdi_buffer_extend(&self->bytes, sizeof(tdi_ipc_handle_head));
    TDI_TRY(put_dict(self, td));
    TDI_TRY(tdi_buffer_status(&self->bytes));
    tdi_ipc_handle_head *head = (tdi_ipc_handle_head *)self->bytes.data;
    head->release = TDICT_VERSION_NUMBER;
    head->fd_count = TDI_ITEMS(&self->fds, int);
    head->checksum = tdi_ipc_handle_checksum(self->bytes.data, self->bytes.size);
    return TDICT_OK;
}

static tdict_status new_ipc_handle(const tdict *td, bool to_compare, tdict_ipc_handle **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    tdict_ipc_handle *self = calloc(1, sizeof *self);
    if (!self)
        return tdi_no_memory();
    self->to_compare = to_compare;
    tdict_status status = pack(self, td);
    if (status)
        tdict_ipc_handle_release(self);
    else
        *out = self;
    return status;
}

tdict_status tdict_ipc_handle_new(const tdict *td, tdict_ipc_handle **out)
{
    return new_ipc_handle(td, false, out);
}

tdict_status tdict_ipc_handle_to_compare(const tdict *td, tdict_ipc_handle **out)
{
    return new_ipc_handle(td, true, out);
}

const void *tdict_ipc_handle_bytes(const tdict_ipc_handle *handle, size_t *size)
{
    if (size)
        *size = handle ? handle->bytes.size : 0;
    return handle ? handle->bytes.data : NULL;
}

const int *tdict_ipc_handle_fds(const tdict_ipc_handle *handle, size_t *count)
{
    if (count)
        *count = handle ? TDI_ITEMS(&handle->fds, int) : 0;
    return handle ? (const int *)handle->fds.data : NULL;
}

void tdict_ipc_handle_release(tdict_ipc_handle *handle)
{
    if (!handle)
        return;
    for (size_t i = 0; i < TDI_ITEMS(&handle->owners, tdi_storage *); i++)
        tdi_storage_drop(((tdi_storage **)handle->owners.data)[i], 1);
    tdi_buffer_free(&handle->bytes);
    tdi_buffer_free(&handle->fds);
    tdi_buffer_free(&handle->owners);
    free(handle);
}
