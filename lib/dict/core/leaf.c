#include "dict/core/leaf.h"

#include "dict/core/unbatched.h"
#include "storage/device/cuda.h"
#include "storage/forward.h"

static void set_storage(tdi_leaf *leaf, tdi_storage *storage)
{
    leaf->storage = storage;
    leaf->base = storage ? storage->base : NULL;
    leaf->read_only = leaf->is_stale || (storage && storage->read_only);
    leaf->device = storage ? storage->device : TDICT_CPU_DEVICE;
}

static void begin(tdi_leaf *leaf, tdi_storage *storage, tdict_dtype dtype)
{
    leaf->is_stale = false;
    set_storage(leaf, storage);
    leaf->field = NULL;
    leaf->whole = (tdi_whole){0};
    leaf->lineage[0] = leaf->lineage[1] = NULL;
    leaf->is_literal = leaf->is_unbatched = false;
    leaf->dtype = dtype;
    leaf->picks = NULL;
    leaf->offset = leaf->first_pick = 0;
    leaf->rank = 0;
}

static void push(tdi_leaf *leaf, int64_t size, int64_t stride, int64_t pick_step)
{
    leaf->size[leaf->rank] = size;
    leaf->stride[leaf->rank] = stride;
    leaf->pick_step[leaf->rank++] = pick_step;
}

/* These two count the elements along an expanded dim once. */
static int64_t entry_bytes(const tdi_table *table, const tdi_entry *entry)
{
    int64_t bytes = table->rows * entry->field->row_bytes;
    int rank = table->batch.rank;
    for (int d = 0; entry->strides && bytes && d < rank + entry->field->rank; d++)
        if (!entry->strides[d])
            bytes /= d < rank ? table->batch.size[d] : entry->field->features[d - rank];
    return bytes;
}

static int64_t distinct_bytes(const tdi_leaf *leaf)
{
    int64_t bytes = tdi_item_size(leaf->dtype);
    for (int d = 0; d < leaf->rank; d++)
        bytes *= tdi_leaf_is_expanded(leaf, d) ? 1 : leaf->size[d];
    return bytes;
}

TDI_INLINE tdict_status leaf_as_entered(const tdi_table *table, const tdi_entry *entry,
                                        const tdi_map *map, tdi_leaf *leaf)
{
    const tdi_field *field = entry->field;
    TDI_TRY(tdi_rank_check(map->rank + field->rank));
    int batch_rank = table->batch.rank;
    int64_t row_major[TDICT_MAX_RANK];
    const int64_t *strides = entry->strides;
    if (!strides) {
        for (int axis = 0; axis < batch_rank; axis++)
            row_major[axis] = table->row_stride[axis] * field->row_bytes;
        tdi_row_major_strides(tdi_features(field), tdi_item_size(field->dtype),
                              row_major + batch_rank);
        strides = row_major;
    }
    begin(leaf, entry->storage, field->dtype);
    leaf->field = field;
    leaf->is_unbatched = entry->is_unbatched;
    for (int d = 0; d < map->rank; d++) {
        int axis = map->axis[d];
        push(leaf, map->size[d], axis >= 0 ? map->step[d] * strides[axis] : 0,
             axis == TDI_PICK_AXIS ? map->step[d] : 0);
    }
    for (int d = 0; d < field->rank; d++)
        push(leaf, field->features[d], strides[batch_rank + d], 0);
    TDI_TRY(tdi_shape_check(tdi_leaf_shape(leaf), tdi_item_size(field->dtype)));

    leaf->offset = entry->offset;
    leaf->whole =
        (tdi_whole){tdi_entry_start(entry), entry->is_part ? -1 : entry_bytes(table, entry)};
    if (!tdi_numel(tdi_leaf_shape(leaf)))
        return TDICT_OK; /* its origin might lie outside the storage */
    for (int axis = 0; axis < batch_rank; axis++)
        leaf->offset += map->start[axis] * strides[axis];
    leaf->picks = map->picks;
    leaf->first_pick = map->first_pick;
    for (int k = 0; map->picks && k < map->picks->width; k++)
        leaf->pick_stride[k] = strides[map->pick_axis[k]];
    return TDICT_OK;
}

const tdi_forward *tdi_forward_for(tdi_lineage *const lineage[2], tdi_storage *storage,
                                   int64_t start)
{
    if (!tdi_has_forwards(storage))
        return NULL;
    tdi_storage *loaded = tdi_storage_if_loaded(storage);
    size_t of_wholes = loaded->forwards != NULL;
    const tdi_forward *found =
        loaded->forward_count > of_wholes ? tdi_lineage_find(lineage, loaded, start) : NULL;
    return found ? found : tdi_forward_find(storage, start);
}

static bool is_inside(const tdi_leaf *leaf, const tdi_forward *forward)
{
    int64_t low, span = tdi_leaf_extent(leaf, &low);
    for (int64_t pick = 0; pick < (leaf->picks ? leaf->picks->count : 1); pick++) {
        int64_t at = low + (leaf->picks ? tdi_leaf_pick_offset(leaf, pick) : 0) - forward->first;
        if (at < 0 || at + span > forward->bytes)
            return false;
    }
    return true;
}

void tdi_leaf_follow(tdi_leaf *leaf)
{
    const tdi_forward *forward;
    while (tdi_leaf_bytes(leaf) &&
           (forward = tdi_forward_for(leaf->lineage, leaf->storage, leaf->whole.start))) {
        if (forward->dead_end || !is_inside(leaf, forward)) {
            leaf->is_stale = leaf->read_only = true;
            return;
        }
        leaf->offset += forward->offset - forward->first;
        leaf->whole = (tdi_whole){forward->offset, forward->bytes};
        set_storage(leaf, forward->to);
    }
}

/* Whether an entry can follow depends on all of it that the dict has, and not on `view`, so that
 * the dict's views agree. An empty dict follows the whole leaf. */
static TDI_NOINLINE tdict_status follow_entry(const tdict *td, const tdi_entry *entry,
                                              tdi_leaf *view)
{
    bool is_empty = !tdi_numel(tdi_batch(td));
    tdi_lineage *lineage[] = {is_empty ? NULL : td->lineage, entry->lineage};
    if (!tdi_forward_for(lineage, entry->storage, tdi_entry_start(entry)))
        return TDICT_OK;
    tdi_map all;
    tdi_leaf leaf;
    tdi_map_identity(&all, tdi_dims_shape(&td->table->batch));
    TDI_TRY(leaf_as_entered(td->table, entry, is_empty ? &all : &td->map, &leaf));
    memcpy(leaf.lineage, lineage, sizeof lineage);
    int64_t before = leaf.offset;
    tdi_leaf_follow(&leaf);
    view->offset = tdi_leaf_bytes(view) ? view->offset + leaf.offset - before : leaf.whole.start;
    view->whole = leaf.whole;
    view->is_stale = leaf.is_stale;
    set_storage(view, leaf.storage);
    return TDICT_OK;
}

tdict_status tdi_leaf_of_entry(const tdict *td, const tdi_entry *entry, const tdi_map *map,
                               tdi_leaf *leaf)
{
    TDI_TRY(leaf_as_entered(td->table, entry, map, leaf));
    bool may_have_moved = entry->storage && tdi_has_forwards(entry->storage);
    return TDI_UNLIKELY(may_have_moved) ? follow_entry(td, entry, leaf) : TDICT_OK;
}

tdict_status tdi_leaf_with_data(const tdict *td, const tdi_entry *entry, const tdi_map *map,
                                tdi_leaf *leaf)
{
    TDI_TRY(tdi_leaf_of_entry(td, entry, map, leaf));
    if (TDI_LIKELY(leaf->base))
        return TDICT_OK;
    TDI_TRY(tdi_storage_load(leaf->storage));
    set_storage(leaf, tdi_storage_if_loaded(leaf->storage));
    return TDICT_OK;
}

tdict_status tdi_leaf_inherit_lineage(const tdict *td, const tdi_entry *entry, tdi_leaf *leaf)
{
    if (leaf->storage->shares_writes)
        return TDICT_OK;
    leaf->lineage[1] = entry->lineage;
    return tdi_lineage_of_views(td, &leaf->lineage[0]);
}

tdi_storage *tdi_entry_storage(const tdict *td, const tdi_entry *entry)
{
    tdi_leaf leaf;
    bool may_have_moved = entry->storage && tdi_has_forwards(entry->storage);
    return TDI_UNLIKELY(may_have_moved) && !tdi_leaf_of_entry(td, entry, &td->map, &leaf)
               ? leaf.storage
               : entry->storage;
}

bool tdi_leaf_is_whole(const tdi_leaf *leaf)
{
    return !leaf->whole.bytes ||
           (distinct_bytes(leaf) == leaf->whole.bytes && tdi_leaf_bytes(leaf) == leaf->whole.bytes);
}

tdict_status tdi_leaf_of_array(const tdict_array *array, tdi_leaf *leaf)
{
    TDI_TRY(tdi_array_check(array));
    begin(leaf, NULL, array->dtype);
    leaf->base = array->data;
    leaf->device = array->device;
    if (array->device.type == TDICT_CUDA)
        TDI_TRY(tdi_gpu_check_array(array));
    leaf->read_only = array->flags & TDICT_NO_WRITE;
    for (int d = 0; d < array->rank; d++)
        push(leaf, array->shape[d], array->strides[d] * tdi_item_size(array->dtype), 0);
    return TDICT_OK;
}

void tdi_leaf_row_major(tdi_storage *storage, tdict_dtype dtype, tdict_shape shape, tdi_leaf *leaf)
{
    begin(leaf, storage, dtype);
    for (int d = 0; d < shape.rank; d++)
        push(leaf, shape.dims[d], 0, 0);
    tdi_row_major_strides(shape, tdi_item_size(dtype), leaf->stride);
}

void tdi_leaf_to_array(const tdi_leaf *leaf, tdict_array *array)
{
    *array = (tdict_array){
        .data = leaf->base + leaf->offset,
        .dtype = leaf->dtype,
        .device = leaf->storage->device,
        .flags = leaf->read_only ? TDICT_NO_WRITE : 0,
        .rank = leaf->rank,
    };
    for (int d = 0; d < leaf->rank; d++) {
        array->shape[d] = leaf->size[d];
        array->strides[d] = leaf->stride[d] / tdi_item_size(leaf->dtype);
    }
}

bool tdi_leaf_is_row_major(const tdi_leaf *leaf)
{
    if (!tdi_numel(tdi_leaf_shape(leaf)))
        return true;
    int64_t expected = tdi_item_size(leaf->dtype);
    for (int d = leaf->rank - 1; d >= 0; expected *= leaf->size[d--])
        if (leaf->size[d] != 1 && leaf->stride[d] != expected)
            return false;
    return !leaf->picks;
}

tdict_status tdi_leaf_to_entry(const tdi_leaf *leaf, tdi_name name, tdi_field *like,
                               tdict_shape batch, tdi_entry *entry)
{
    if (TDI_UNLIKELY(leaf->is_unbatched))
        return tdi_unbatched_to_entry(leaf, name, like, batch, entry);
    tdict_shape shape = tdi_leaf_shape(leaf);
    if (!tdi_starts_with(shape, batch))
        return tdi_fail(TDICT_E_SHAPE, "shape %s does not start with the batch size %s",
                        TDI_SHOW(shape), TDI_SHOW(batch));
    TDI_AUTO_FREE int64_t *strides = NULL;
    if (!tdi_leaf_is_row_major(leaf)) {
        strides = malloc((size_t)leaf->rank * sizeof *strides);
        if (!strides)
            return tdi_no_memory();
        memcpy(strides, leaf->stride, (size_t)leaf->rank * sizeof *strides);
    }
    TDI_AUTO_LINEAGE tdi_lineage *lineage = NULL;
    if (!leaf->storage->shares_writes)
        TDI_TRY(tdi_lineage_join(leaf->lineage, !leaf->is_stale && tdi_leaf_bytes(leaf), &lineage));
    tdict_shape features = tdi_shape_after(shape, batch.rank);
    if (like && like->kind != TDICT_NESTED && like->dtype == leaf->dtype &&
        tdi_same_shape(tdi_features(like), features) && tdi_same_name(like->name, name))
        entry->field = tdi_field_retain(like);
    else
        TDI_TRY(tdi_field_new(name, tdi_leaf_is_text(leaf) ? TDICT_NON_TENSOR : TDICT_LEAF,
                              leaf->dtype, features, &entry->field));
    entry->storage = tdi_storage_retain(leaf->storage);
    entry->offset = leaf->offset;
    entry->within = leaf->whole.bytes ? leaf->offset - leaf->whole.start : 0;
    entry->is_part = leaf->whole.bytes && distinct_bytes(leaf) != leaf->whole.bytes;
    entry->is_unbatched = false;
    entry->strides = TDI_TAKE(strides);
    entry->lineage = TDI_TAKE(lineage);
    return TDICT_OK;
}

int64_t tdi_leaf_extent(const tdi_leaf *leaf, int64_t *low)
{
    int64_t size = tdi_item_size(leaf->dtype);
    *low = leaf->offset;
    for (int d = 0; d < leaf->rank; d++) {
        int64_t reach = (leaf->size[d] - 1) * leaf->stride[d];
        *low += TDI_MIN(reach, 0);
        size += llabs(reach);
    }
    return size;
}

int64_t tdi_leaf_pick_offset(const tdi_leaf *leaf, int64_t pick)
{
    int64_t offset = 0;
    for (int k = 0; k < leaf->picks->width; k++)
        offset += leaf->picks->coords[pick * leaf->picks->width + k] * leaf->pick_stride[k];
    return offset;
}

int64_t tdi_leaf_offset(const tdi_leaf *leaf, const int64_t *coords)
{
    int64_t offset = leaf->offset, pick = leaf->first_pick;
    for (int d = 0; d < leaf->rank; d++) {
        offset += coords[d] * leaf->stride[d];
        pick += coords[d] * leaf->pick_step[d];
    }
    return leaf->picks ? offset + tdi_leaf_pick_offset(leaf, pick) : offset;
}

void tdi_leaf_narrow(tdi_leaf *leaf, int dim, int64_t start, int64_t length)
{
    if (tdi_numel(tdi_leaf_shape(leaf))) {
        leaf->offset += start * leaf->stride[dim];
        leaf->first_pick += start * leaf->pick_step[dim];
    }
    leaf->size[dim] = length;
}

void tdi_leaf_select(tdi_leaf *leaf, int dim, int64_t position)
{
    tdi_leaf_narrow(leaf, dim, position, 1);
    int rank = leaf->rank;
    leaf->rank = dim;
    for (int d = dim + 1; d < rank; d++)
        push(leaf, leaf->size[d], leaf->stride[d], leaf->pick_step[d]);
}

tdict_status tdi_stacked_shape(tdict_shape shape, const tdi_stack_position *stacks, tdi_dims *out)
{
    TDI_TRY(tdi_dims_join(out, shape, TDICT_NO_DIMS));
    for (; stacks; stacks = stacks->outer) {
        TDI_TRY(tdi_rank_check(out->rank + 1));
        for (int d = out->rank++; d > stacks->dim; d--)
            out->size[d] = out->size[d - 1];
        out->size[stacks->dim] = stacks->count;
    }
    return TDICT_OK;
}

static void select_members(tdi_leaf *leaf, const tdi_stack_position *stacks)
{
    if (!stacks)
        return;
    select_members(leaf, stacks->outer);
    tdi_leaf_select(leaf, stacks->dim, stacks->position);
}

tdict_status tdi_leaf_fit(tdi_leaf *leaf, tdict_shape whole, const tdi_stack_position *stacks)
{
    if (!tdi_same_shape(tdi_leaf_shape(leaf), whole)) {
        const tdi_leaf given = *leaf;
        int added = whole.rank - given.rank;
        for (int d = 0; d < given.rank; d++)
            if (given.size[d] != 1 && (d + added < 0 || given.size[d] != whole.dims[d + added]))
                return tdi_fail(TDICT_E_SHAPE, "cannot write shape %s into shape %s",
                                TDI_SHOW(tdi_leaf_shape(&given)), TDI_SHOW(whole));
        leaf->rank = 0;
        for (int d = 0; d < whole.rank; d++) {
            bool varies = d >= added && given.size[d - added] != 1;
            push(leaf, whole.dims[d], varies ? given.stride[d - added] : 0,
                 varies ? given.pick_step[d - added] : 0);
        }
    }
    select_members(leaf, stacks);
    return TDICT_OK;
}
