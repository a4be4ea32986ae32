/* One stateful tensor: its states, and the ways in which its payload comes, goes and moves. */
#include "base/device.h"
#include "dict/write/txn.h"
#include "train/stateful/ledger.h"

static tdict_status check_has_payload(const tdict_stateful *tensor, const char *verb)
{
    if (!tensor->payload)
        return tdi_fail(TDICT_E_STATE,
                        "cannot %s a FREE tensor, which has no payload; give it one with "
                        "tdict_stateful_reset_payload()",
                        verb);
    return TDICT_OK;
}

/* Takes over the reference. `payload` may be NULL. */
static void replace_payload(tdict_stateful *tensor, tdict_tensor *payload)
{
    tdi_untie(tensor);
    TDI_SWAP(tensor->payload, payload);
    tdict_tensor_release(payload);
    if (!tensor->payload) {
        tensor->state = TDICT_STATE_FREE;
        return;
    }
    tdi_tie(tensor);
    if (tensor->state == TDICT_STATE_FREE)
        tensor->state = TDICT_STATE_HOLD;
}

tdict_status tdict_stateful_new(tdict_ledger *ledger, const tdict_tensor *payload,
                                tdict_stateful **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(ledger);
    TDI_AUTO_FREE tdict_stateful *tensor = calloc(1, sizeof *tensor);
    if (!tensor)
        return tdi_no_memory();
    tdict_tensor *own = NULL;
    if (payload)
        TDI_TRY(tdi_tensor_share(payload, &own));
    tdi_ledger_add(ledger, tensor);
    replace_payload(tensor, own);
    *out = TDI_TAKE(tensor);
    return TDICT_OK;
}

void tdict_stateful_release(tdict_stateful *tensor)
{
    if (!tensor)
        return;
    replace_payload(tensor, NULL);
    tdi_ledger_remove(tensor);
    tdi_buffer_free(&tensor->uses);
    free(tensor);
}

tdict_state tdict_stateful_state(const tdict_stateful *tensor)
{
    return tensor ? tensor->state : TDICT_STATE_FREE;
}

tdict_status tdict_stateful_set_state(tdict_stateful *tensor, tdict_state state)
{
    TDI_REQUIRE(tensor);
    if (state < TDICT_STATE_FREE || state > TDICT_STATE_COMPUTE)
        return tdi_fail(TDICT_E_ARG, "%d is not a state that a tensor can be in", (int)state);
    if (state == TDICT_STATE_FREE) {
        replace_payload(tensor, NULL);
        return TDICT_OK;
    }
    TDI_TRY(check_has_payload(tensor, "change the state of"));
    tensor->state = state;
    return TDICT_OK;
}

const tdict_tensor *tdict_stateful_payload(const tdict_stateful *tensor)
{
    return tensor ? tensor->payload : NULL;
}

tdict_status tdict_stateful_reset_payload(tdict_stateful *tensor, const tdict_tensor *payload)
{
    TDI_REQUIRE(tensor);
    TDI_REQUIRE(payload);
    tdict_tensor *own;
    TDI_TRY(tdi_tensor_share(payload, &own));
    replace_payload(tensor, own);
    return TDICT_OK;
}

/* A row-major leaf, seen with another shape of as many elements. */
static void reshape(tdi_leaf *leaf, tdict_shape shape)
{
    leaf->rank = shape.rank;
    for (int d = 0; d < shape.rank; d++) {
        leaf->size[d] = shape.dims[d];
        leaf->pick_step[d] = 0;
    }
    tdi_row_major_strides(shape, tdi_item_size(leaf->dtype), leaf->stride);
}

/* Only a row-major side can take the other's shape. If neither is, a temporary goes between. */
static tdict_status copy_in_order(tdi_leaf dst, tdi_leaf src)
{
    TDI_AUTO_STORAGE tdi_storage *temporary = NULL;
    if (tdi_same_shape(tdi_leaf_shape(&dst), tdi_leaf_shape(&src)))
        return tdi_copy_leaf(&dst, &src);
    if (tdi_leaf_is_row_major(&dst)) {
        reshape(&dst, tdi_leaf_shape(&src));
        return tdi_copy_leaf(&dst, &src);
    }
    if (!tdi_leaf_is_row_major(&src)) {
        tdi_leaf packed;
        TDI_TRY(tdi_heap_new(tdi_numel(tdi_leaf_shape(&src)) * tdi_item_size(dst.dtype), false,
                             &temporary));
        tdi_leaf_row_major(temporary, dst.dtype, tdi_leaf_shape(&src), &packed);
        TDI_TRY(tdi_copy_leaf(&packed, &src));
        src = packed;
    }
    reshape(&src, tdi_leaf_shape(&dst));
    return tdi_copy_leaf(&dst, &src);
}

tdict_status tdict_stateful_copy_payload_(tdict_stateful *tensor, const tdict_array *values)
{
    TDI_REQUIRE(tensor);
    tdi_leaf dst, src;
    TDI_TRY(tdi_leaf_of_array(values, &src));
    TDI_TRY(check_has_payload(tensor, "copy into"));
    tdi_leaf_of_tensor(tensor->payload, &dst);
    if (tdi_numel(tdi_leaf_shape(&dst)) != tdi_numel(tdi_leaf_shape(&src)))
        return tdi_fail(TDICT_E_SHAPE,
                        "cannot copy shape %s into a payload of shape %s: the counts of elements "
                        "differ",
                        TDI_SHOW(tdi_leaf_shape(&src)), TDI_SHOW(tdi_leaf_shape(&dst)));
    return copy_in_order(dst, src);
}

tdict_status tdict_stateful_relay(tdict_stateful *giver, tdict_stateful *taker)
{
    TDI_REQUIRE(giver);
    TDI_REQUIRE(taker);
    TDI_TRY(check_has_payload(giver, "relay from"));
    if (taker->payload)
        return tdi_fail(TDICT_E_STATE, "the taker has a payload; set it to TDICT_STATE_FREE first");
    tdict_tensor *payload = tdict_tensor_retain(giver->payload);
    replace_payload(giver, NULL);
    replace_payload(taker, payload);
    return TDICT_OK;
}

static tdict_status copy_to_file(const tdict_tensor *payload, tdict_tensor **out)
{
    int64_t bytes = tdi_element_bytes(payload);
    if (!bytes)
        return tdict_tensor_clone(payload, TDICT_IN_HEAP, out);
    TDI_AUTO_STORAGE tdi_storage *file = NULL;
    TDI_TRY(tdi_file_new(&(tdict_place){0}, bytes, 0, &file));
    TDI_TRY(tdi_tensor_copy_to(payload, file, out));
    tdict_status status = tdi_file_make_private(file);
    if (status)
        tdict_tensor_release(*out);
    return status;
}

static tdict_status copy_to(const tdict_ledger *ledger, const tdict_tensor *payload,
                            tdict_device device, tdict_tensor **out)
{
    if (device.type != TDICT_CPU)
        return tdict_tensor_clone(payload, TDICT_ON(device), out);
    return ledger->slow_tier == TDICT_PINNED ? tdict_tensor_clone(payload, TDICT_IN_PINNED, out)
                                             : copy_to_file(payload, out);
}

/* Copy all the bytes that the tied payloads span. Each keeps its offset and strides within the
 * copy. */
static tdict_status move_tied(tdict_stateful *first, tdict_device device)
{
    int64_t span[2];
    tdi_tie_span(first, span);
    tdi_leaf bytes;
    tdi_leaf_row_major(tdi_storage_of_tensor(first->payload), TDICT_UINT8,
                       TDICT_SHAPE(span[1] - span[0]), &bytes);
    bytes.offset = span[0] - (intptr_t)bytes.base;
    tdict_tensor *whole, *moved;
    TDI_TRY(tdi_tensor_of_leaf(&bytes, &whole));
    tdict_status status = copy_to(first->ledger, whole, device, &moved);
    tdict_tensor_release(whole);
    TDI_TRY(status);
    TDI_EACH_TIED (member, first) {
        tdict_tensor *payload = member->payload;
        tdict_array *array = &payload->array;
        array->data = (char *)moved->array.data + ((intptr_t)array->data - span[0]);
        array->device = moved->array.device;
        array->flags = moved->array.flags;
        payload->whole = (tdi_whole){(char *)array->data - moved->storage->base, -1};
        tdi_storage_drop(atomic_exchange(&payload->storage, tdi_storage_retain(moved->storage)), 1);
    }
    tdict_tensor_release(moved);
    return TDICT_OK;
}

tdict_status tdict_stateful_move_(tdict_stateful *tensor, tdict_device device)
{
    TDI_REQUIRE(tensor);
    TDI_TRY(tdi_device_check(device));
    TDI_TRY(check_has_payload(tensor, "move"));
    if (tdi_stateful_is_on(tensor, device))
        return TDICT_OK;
    if (tensor->payload->first)
        tdi_ledger_drop_old_storage(tensor->ledger);
    tdi_retie(tensor);
    TDI_TRY(tdi_tie_check_movable(tensor->first_tied));
    if (tensor->first_tied->next_tied)
        return move_tied(tensor->first_tied, device);
    tdict_tensor *moved;
    TDI_TRY(copy_to(tensor->ledger, tensor->payload, device, &moved));
    TDI_SWAP(tensor->payload, moved);
    tdict_tensor_release(moved);
    return TDICT_OK;
}

tdict_status tdict_stateful_move_into_(tdict_stateful *source, const tdict_tensor *target)
{
    TDI_REQUIRE(source);
    TDI_REQUIRE(target);
    TDI_TRY(check_has_payload(source, "move"));
    if (target == source->payload)
        return tdi_fail(TDICT_E_ARG, "a tensor cannot be moved into itself");
    TDI_TRY(tdi_tie_check_current(source));
    TDI_TRY(tdict_tensor_move_into_(source->payload, target));
    replace_payload(source, NULL);
    return TDICT_OK;
}
