#include "dict/tensor.h"

struct tdict_tensor {
    tdi_refs refs;
    tdi_storage *storage;
    tdict_array array;
};

tdict_status tdi_tensor_of_leaf(const tdi_leaf *leaf, tdict_tensor **out)
{
    tdict_tensor *tensor = malloc(sizeof *tensor);
    if (!tensor)
        return tdi_no_memory();
    atomic_init(&tensor->refs, 1);
    tensor->storage = tdi_storage_retain(leaf->storage);
    tdi_leaf_to_array(leaf, &tensor->array);
    *out = tensor;
    return TDICT_OK;
}

void tdi_leaf_of_tensor(const tdict_tensor *tensor, tdi_leaf *leaf)
{
    const tdict_array *array = &tensor->array;
    tdi_leaf_row_major(tensor->storage, array->dtype, tdi_array_shape(array), leaf);
    leaf->offset = (char *)array->data - leaf->base;
    for (int d = 0; d < array->rank; d++)
        leaf->stride[d] = array->strides[d] * tdi_item_size(array->dtype);
}

tdict_status tdict_tensor_new(tdict_dtype dtype, tdict_shape shape, tdict_tensor **out)
{
    TDI_RESULT(out);
    TDI_TRY(tdi_dtype_check(dtype));
    TDI_TRY(tdi_shape_check(shape, tdi_item_size(dtype)));
    TDI_AUTO_STORAGE tdi_storage *storage = NULL;
    TDI_TRY(tdi_heap_new(tdi_numel(shape) * tdi_item_size(dtype), true, &storage));
    tdi_leaf leaf;
    tdi_leaf_row_major(storage, dtype, shape, &leaf);
    return tdi_tensor_of_leaf(&leaf, out);
}

tdict_status tdict_tensor_wrap(const tdict_array *array, void (*release)(void *context),
                               void *context, tdict_tensor **out)
{
    TDI_RESULT(out);
    TDI_TRY(tdi_array_check(array));
    TDI_AUTO_FREE tdict_tensor *tensor = malloc(sizeof *tensor);
    if (!tensor)
        return tdi_no_memory();
    *tensor = (tdict_tensor){.refs = 1, .array = *array};
    /* Shared memory that came back through another library must still count as shared. */
    bool read_only = array->flags & TDICT_ARRAY_READ_ONLY;
    tdi_storage *ours = tdi_storage_around(array->data);
    if (ours && (ours->read_only || !read_only)) {
        tensor->storage = tdi_storage_retain(ours);
        if (release)
            release(context);
    } else {
        TDI_TRY(tdi_heap_wrap(array->data, read_only, release, context, &tensor->storage));
        tensor->array.data = tensor->storage->base;
        tensor->storage->alias = ours ? ours->alias : 0;
    }
    tensor->array.flags = tensor->storage->read_only ? TDICT_ARRAY_READ_ONLY : 0;
    *out = TDI_TAKE(tensor);
    return TDICT_OK;
}

const tdict_array *tdict_tensor_array(const tdict_tensor *tensor)
{
    return tensor ? &tensor->array : NULL;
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
    free(tensor);
}
