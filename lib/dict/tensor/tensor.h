/* The handle behind `tdict_tensor *`: one leaf, which follows moves. */
#ifndef TDI_DICT_TENSOR_TENSOR_H
#define TDI_DICT_TENSOR_TENSOR_H

#include "dict/core/leaf.h"

#include <tdict/binding.h>

/* Call tdi_tensor_follow() before reading any field but the array's dtype, shape and strides. */
struct tdict_tensor {
    tdi_refs refs;
    tdi_storage *_Atomic storage;
    tdi_storage *first; /* its storage before any move, kept for the addresses that it gave out */
    tdi_whole whole;
    tdi_lineage *lineage[2];
    atomic_bool is_stale;
    atomic_flag following;
    tdict_array array;
};

void tdi_tensor_catch_up(tdict_tensor *tensor);

/* Update a tensor whose leaf has moved. Its address is no part of its value, hence the const. */
static inline const tdict_tensor *tdi_tensor_follow(const tdict_tensor *tensor)
{
    if (TDI_UNLIKELY(tensor->storage->forward_count) && !tensor->is_stale)
        tdi_tensor_catch_up((tdict_tensor *)tensor);
    return tensor;
}

static inline tdi_storage *tdi_storage_of_tensor(const tdict_tensor *tensor)
{
    return tdi_tensor_follow(tensor)->storage;
}

static inline int64_t tdi_element_bytes(const tdict_tensor *tensor)
{
    return tdi_numel(tdi_array_shape(&tensor->array)) * tdi_item_size(tensor->array.dtype);
}

/* Storage at a place that suits a lone tensor. `place` may be NULL. */
tdict_status tdi_tensor_storage_new(const tdict_place *place, int64_t size, bool zeroed,
                                    tdi_storage **out);

/* A new handle on the same memory, which follows by itself. */
tdict_status tdi_tensor_share(const tdict_tensor *tensor, tdict_tensor **out);

/* A row-major copy, in storage that is large enough. */
tdict_status tdi_tensor_copy_to(const tdict_tensor *tensor, tdi_storage *storage,
                                tdict_tensor **out);

/* For a leaf that has storage and no picks. */
tdict_status tdi_tensor_of_leaf(const tdi_leaf *leaf, tdict_tensor **out);
void tdi_leaf_of_tensor(const tdict_tensor *tensor, tdi_leaf *leaf);

static inline void tdi_tensor_release_at(tdict_tensor **tensor)
{
    tdict_tensor_release(*tensor);
}

#define TDI_AUTO_TENSOR TDI_CLEANUP(tdi_tensor_release_at)

#endif
