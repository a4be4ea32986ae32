/* Copying tensors to other places, and moving them there. */
#include "dict/backing/forwards.h"
#include "dict/tensor/tensor.h"
#include "dict/write/txn.h"
#include "storage/device/pinning.h"

#include <tdict/memory.h>

tdict_usage tdict_tensor_usage(const tdict_tensor *tensor)
{
    if (!tensor)
        return (tdict_usage){0};
    return tensor->array.device.type == TDICT_CPU
               ? (tdict_usage){.host = tdi_element_bytes(tensor)}
               : (tdict_usage){.device = tdi_element_bytes(tensor)};
}

static tdict_status copy_values(const tdi_leaf *target, const tdict_tensor *tensor)
{
    tdi_leaf source;
    tdi_leaf_of_tensor(tensor, &source);
    return tdi_copy_leaf(target, &source);
}

tdict_status tdi_tensor_copy_to(const tdict_tensor *tensor, tdi_storage *storage,
                                tdict_tensor **out)
{
    tdi_leaf copy;
    tdi_leaf_row_major(storage, tensor->array.dtype, tdi_array_shape(&tensor->array), &copy);
    TDI_TRY(copy_values(&copy, tensor));
    return tdi_tensor_of_leaf(&copy, out);
}

tdict_status tdict_tensor_clone(const tdict_tensor *tensor, const tdict_place *place,
                                tdict_tensor **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(tensor);
    TDI_AUTO_STORAGE tdi_storage *storage = NULL;
    TDI_TRY(tdi_tensor_storage_new(place ? place : TDICT_ON(tensor->array.device),
                                   tdi_element_bytes(tensor), false, &storage));
    return tdi_tensor_copy_to(tensor, storage, out);
}

/* Takes `contents` over. */
static void replace_contents(tdict_tensor *tensor, tdict_tensor *contents)
{
    contents->storage = atomic_exchange(&tensor->storage, contents->storage);
    contents->first = TDI_TAKE(tensor->first);
    tensor->whole = contents->whole;
    for (int i = 0; i < 2; i++)
        TDI_SWAP(tensor->lineage[i], contents->lineage[i]);
    tensor->is_stale = false;
    tensor->array = contents->array;
    tdict_tensor_release(contents);
}

static tdict_status relocate(tdict_tensor *tensor, const tdict_place *place)
{
    tdict_tensor *moved;
    TDI_TRY(tdi_check_private(tdi_storage_of_tensor(tensor), "move"));
    TDI_TRY(tdict_tensor_clone(tensor, place, &moved));
    tdi_leaf old, fresh;
    tdi_leaf_of_tensor(tensor, &old);
    tdi_leaf_of_tensor(moved, &fresh);
    TDI_FORWARDS(forwards);
    tdict_status status = tdi_forwards_add(&forwards, NULL, &old, &fresh);
    if (status)
        return tdict_tensor_release(moved), status;
    replace_contents(tensor, moved);
    tdi_forwards_commit(&forwards);
    return TDICT_OK;
}

tdict_status tdict_tensor_move_(tdict_tensor *tensor, tdict_device device)
{
    TDI_REQUIRE(tensor);
    return tdi_same_device(tensor->array.device, device) ? TDICT_OK
                                                         : relocate(tensor, TDICT_ON(device));
}

tdict_status tdict_tensor_move_into_(tdict_tensor *source, const tdict_tensor *target)
{
    TDI_REQUIRE(source);
    TDI_REQUIRE(target);
    tdict_shape from = tdi_array_shape(&source->array), to = tdi_array_shape(&target->array);
    if (source == target)
        return tdi_fail(TDICT_E_ARG, "a tensor cannot be moved into itself");
    if (!tdi_same_shape(from, to))
        return tdi_fail(TDICT_E_SHAPE, "cannot move shape %s into shape %s", TDI_SHOW(from),
                        TDI_SHOW(to));
    tdict_tensor *empty;
    TDI_TRY(tdict_tensor_new(source->array.dtype, TDICT_SHAPE(0), TDICT_ON(source->array.device),
                             &empty));
    tdi_leaf leaf;
    tdi_leaf_of_tensor(target, &leaf);
    tdict_status status = copy_values(&leaf, source);
    if (status)
        tdict_tensor_release(empty);
    else
        replace_contents(source, empty);
    return status;
}

tdict_status tdict_tensor_pin_memory_(tdict_tensor *tensor)
{
    TDI_REQUIRE(tensor);
    TDI_TRY(tdi_check_pinnable(tdi_storage_of_tensor(tensor)));
    return tdi_pins_in_place(tensor->storage) ? tdi_pin_in_place(tensor->storage)
                                              : relocate(tensor, TDICT_IN_PINNED);
}

bool tdict_tensor_is_pinned(const tdict_tensor *tensor)
{
    return tensor && tdi_pages_are_locked(tdi_storage_of_tensor(tensor));
}
