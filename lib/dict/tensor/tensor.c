#include "dict/tensor/tensor.h"

#include "storage/device/budget.h"
#include "storage/device/cuda.h"
#include "storage/origin.h"

#include <sched.h>

tdict_status tdi_tensor_of_leaf(const tdi_leaf *leaf, tdict_tensor **out)
{
    tdict_tensor *tensor = malloc(sizeof *tensor);
    if (!tensor)
        return tdi_no_memory();
    atomic_init(&tensor->refs, 1);
    atomic_init(&tensor->storage, tdi_storage_retain(leaf->storage));
    tensor->first = NULL;
    tensor->whole =
        leaf->whole.bytes ? leaf->whole : (tdi_whole){leaf->offset, tdi_leaf_bytes(leaf)};
    for (int i = 0; i < 2; i++)
        tensor->lineage[i] = tdi_lineage_retain(leaf->lineage[i]);
    atomic_init(&tensor->is_stale, leaf->is_stale);
    atomic_flag_clear_explicit(&tensor->following, memory_order_relaxed);
    tdi_leaf_to_array(leaf, &tensor->array);
    *out = tensor;
    return TDICT_OK;
}

/* `array` is that of `tensor`, or a view of it. */
static void leaf_of_array_in(const tdict_tensor *tensor, const tdict_array *array, tdi_leaf *leaf)
{
    tdi_leaf_row_major(tensor->storage, array->dtype, tdi_array_shape(array), leaf);
    leaf->offset = (char *)array->data - leaf->base;
    leaf->whole = tensor->whole;
    memcpy(leaf->lineage, tensor->lineage, sizeof leaf->lineage);
    leaf->is_stale = tensor->is_stale;
    leaf->read_only |= leaf->is_stale;
    for (int d = 0; d < array->rank; d++)
        leaf->stride[d] = array->strides[d] * tdi_item_size(array->dtype);
}

void tdi_leaf_of_tensor(const tdict_tensor *tensor, tdi_leaf *leaf)
{
    leaf_of_array_in(tdi_tensor_follow(tensor), &tensor->array, leaf);
}

/* Readers on several threads may get here at once. They stop coming once the last store is done. */
void tdi_tensor_catch_up(tdict_tensor *tensor)
{
    while (atomic_flag_test_and_set(&tensor->following))
        sched_yield();
    tdi_storage *old = tensor->storage;
    tdi_leaf leaf;
    leaf_of_array_in(tensor, &tensor->array, &leaf);
    tdi_leaf_follow(&leaf);
    bool is_lost = tdi_storage_load(leaf.storage);
    if (!is_lost && leaf.storage != old) {
        tdi_storage *now = tdi_storage_if_loaded(leaf.storage);
        tensor->array.data = now->base + leaf.offset;
        tensor->array.flags = now->read_only || leaf.is_stale ? TDICT_NO_WRITE : 0;
        tensor->whole = leaf.whole;
        tensor->storage = tdi_storage_retain(now);
        if (tensor->first)
            tdi_storage_drop(old, 1); /* the forwards of the first keep it */
        else
            tensor->first = old;
    }
    if ((is_lost || leaf.is_stale) && !tensor->is_stale) {
        tensor->array.flags = TDICT_NO_WRITE;
        tensor->is_stale = true;
    }
    atomic_flag_clear(&tensor->following);
}

tdict_status tdi_tensor_share(const tdict_tensor *tensor, tdict_tensor **out)
{
    tdi_leaf leaf;
    tdi_leaf_of_tensor(tensor, &leaf);
    return tdi_tensor_of_leaf(&leaf, out);
}

tdict_status tdi_tensor_storage_new(const tdict_place *place, int64_t size, bool zeroed,
                                    tdi_storage **out)
{
    tdict_place where;
    TDI_TRY(tdi_place_read(place, &where));
    if (tdi_is_mapped(where.backing))
        return tdi_fail(TDICT_E_ARG, "a segment or file holds a dict; put the tensor in one");
    return tdi_storage_new(&where, size, zeroed, out);
}

tdict_status tdict_tensor_new(tdict_dtype dtype, tdict_shape shape, const tdict_place *place,
                              tdict_tensor **out)
{
    TDI_RESULT(out);
    TDI_TRY(tdi_dtype_check(dtype));
    TDI_TRY(tdi_shape_check(shape, tdi_item_size(dtype)));
    TDI_AUTO_STORAGE tdi_storage *storage = NULL;
    TDI_TRY(tdi_tensor_storage_new(place, tdi_numel(shape) * tdi_item_size(dtype), true, &storage));
    tdi_leaf leaf;
    tdi_leaf_row_major(storage, dtype, shape, &leaf);
    return tdi_tensor_of_leaf(&leaf, out);
}

static void lies_on_gpu(tdi_storage *storage, tdict_device device)
{
    storage->backing = TDICT_DEVICE;
    storage->device = device;
    storage->alias = tdi_gpu_alias(device.index);
    tdi_devices_in_use = true;
}

tdict_status tdict_tensor_wrap(const tdict_array *array, void (*release)(void *context),
                               void *context, tdict_tensor **out)
{
    TDI_RESULT(out);
    TDI_TRY(tdi_array_check(array));
    bool on_gpu = array->device.type == TDICT_CUDA;
    if (on_gpu)
        TDI_TRY(tdi_gpu_check_array(array));
    TDI_AUTO_FREE tdict_tensor *tensor = malloc(sizeof *tensor);
    if (!tensor)
        return tdi_no_memory();
    *tensor = (tdict_tensor){.refs = 1, .array = *array};
    /* Shared memory that came back through another library must still count as shared. */
    bool read_only = array->flags & TDICT_NO_WRITE;
    tdi_storage *ours = on_gpu ? NULL : tdi_storage_containing(array->data);
    if (ours && (ours->read_only || !read_only)) {
        tensor->storage = tdi_storage_retain(ours);
        tensor->whole = (tdi_whole){(char *)array->data - ours->base, -1};
        if (release)
            release(context);
    } else {
        tdi_storage *wrapped;
        TDI_TRY(tdi_heap_wrap(array->data, read_only, release, context, &wrapped));
        atomic_init(&tensor->storage, wrapped);
        tensor->whole.bytes = tdi_element_bytes(tensor);
        tensor->array.data = tensor->storage->base;
        tensor->storage->alias = ours ? ours->alias : 0;
        if (on_gpu)
            lies_on_gpu(tensor->storage, array->device);
    }
    tensor->array.device = tensor->storage->device;
    tensor->array.flags = tensor->storage->read_only ? TDICT_NO_WRITE : 0;
    *out = TDI_TAKE(tensor);
    return TDICT_OK;
}

tdict_status tdict_tensor_view(const tdict_tensor *base, const tdict_array *array,
                               tdict_tensor **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(base);
    TDI_TRY(tdi_array_check(array));
    int64_t whole[2], part[2];
    tdi_array_span(tdict_tensor_array(base), whole);
    tdi_array_span(array, part);
    if (part[0] < whole[0] || part[1] > whole[1])
        return tdi_fail(TDICT_E_ARG, "the array reaches outside the tensor");
    if (array->flags & ~base->array.flags)
        return tdi_fail(TDICT_E_ARG, "a view of a writable tensor cannot be read-only");
    tdi_leaf leaf;
    leaf_of_array_in(base, array, &leaf);
    return tdi_tensor_of_leaf(&leaf, out);
}

tdict_status tdict_tensor_cow_alias(const tdict_tensor *tensor, void **data)
{
    TDI_RESULT(data);
    TDI_REQUIRE(tensor);
    char *base = tdi_storage_of_tensor(tensor)->base;
    if (tensor->storage->read_only && tdi_numel(tdi_array_shape(&tensor->array)))
        TDI_TRY(tdi_storage_cow_alias(tensor->storage, &base));
    *data = base + ((char *)tensor->array.data - tensor->storage->base);
    return TDICT_OK;
}

const tdict_array *tdict_tensor_array(const tdict_tensor *tensor)
{
    return tensor ? &tdi_tensor_follow(tensor)->array : NULL;
}

tdict_tensor *tdict_tensor_retain(tdict_tensor *tensor)
{
    if (tensor)
        tdi_ref_add(&tensor->refs, 1);
    return tensor;
}

void tdict_tensor_release(tdict_tensor *tensor)
{
    if (!tensor || !tdi_ref_drop(&tensor->refs, 1))
        return;
    tdi_storage_drop(tensor->storage, 1);
    tdi_storage_drop(tensor->first, 1);
    for (int i = 0; i < 2; i++)
        tdi_lineage_release_at(&tensor->lineage[i]);
    free(tensor);
}

tdict_storage_info tdict_tensor_storage(const tdict_tensor *tensor)
{
    if (!tensor)
        return (tdict_storage_info){0};
    const tdi_storage *storage = tdi_storage_of_tensor(tensor);
    /* A shared file is made anew when a save to its own path must change it. */
    bool is_fixed = storage->read_only || (storage->shares_writes && !tdi_has_path(storage));
    return (tdict_storage_info){.id = storage,
                                .data = storage->base,
                                .backing = storage->backing,
                                .shared = storage->shares_writes,
                                .can_move = !is_fixed,
                                .borrowed = storage->borrowed};
}
