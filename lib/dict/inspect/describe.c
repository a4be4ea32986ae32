/* What an entry is, taken over all the members of any stacks on its path. */
#include "dict/core/lookup.h"
#include "dict/non_tensor/text.h"
#include "dict/tensor/tensor.h"

static tdict_status merge_shape(tdict_entry_info *info, tdict_shape shape)
{
    if (shape.rank != info->rank)
        return tdi_fail(TDICT_E_SHAPE, "the stack's members give it shapes %s and %s",
                        TDI_SHOW(tdi_shape_of(info->rank, info->shape)), TDI_SHOW(shape));
    for (int d = 0; d < shape.rank; d++)
        if (info->shape[d] != shape.dims[d])
            info->shape[d] = TDI_RAGGED;
    return TDICT_OK;
}

static tdict_status entry_shape(const tdi_cursor *at, const tdi_entry *entry, tdi_dims *shape)
{
    tdict_shape rest = tdi_features(entry->field);
    if (entry->field->kind == TDICT_NESTED) {
        tdict *child;
        TDI_TRY(tdi_child(at->td, entry, &child));
        rest = tdi_shape_after(tdi_batch(child), at->td->map.rank);
    }
    return tdi_dims_join(shape, tdi_cursor_batch(at), rest);
}

static tdict_status describe_entry(void *context, const tdi_cursor *at, const tdi_entry *entry,
                                   const tdi_stack_position *stacks)
{
    tdict_entry_info *info = context;
    const tdi_field *field = entry->field;
    tdi_dims own, whole;
    TDI_TRY(entry_shape(at, entry, &own));
    TDI_TRY(tdi_stacked_shape(tdi_dims_shape(&own), stacks, &whole));
    if (!info->kind) {
        *info = (tdict_entry_info){.kind = field->kind, .dtype = field->dtype, .rank = whole.rank};
        memcpy(info->shape, whole.size, (size_t)whole.rank * sizeof *whole.size);
        if (field->kind == TDICT_LEAF)
            info->device = entry->storage->device;
    }
    if (field->kind != info->kind)
        return tdi_fail(TDICT_E_KEY, "it is %s here and %s in another member",
                        tdi_kind_phrase(field->kind), tdi_kind_phrase(info->kind));
    if (field->kind == TDICT_NON_TENSOR)
        info->per_element |= whole.rank && (stacks || tdi_text_of(entry->storage)->per_element);
    if (field->kind == TDICT_LEAF)
        TDI_TRY(tdi_dtype_promote(info->dtype, field->dtype, &info->dtype));
    return merge_shape(info, tdi_dims_shape(&whole));
}

tdict_status tdict_describe(const tdict *td, tdict_key key, tdict_entry_info *out)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(out);
    tdict_entry_info seen = {0};
    TDI_TRY(tdi_visit(td, NULL, key, describe_entry, &seen));
    *out = seen;
    return TDICT_OK;
}

/* An entry of `kind` whose shape is not ragged. */
static tdict_status describe_whole(const tdict *td, tdict_key key, tdict_entry_kind kind,
                                   tdict_entry_info *info)
{
    TDI_TRY(tdict_describe(td, key, info));
    tdict_status status = info->kind == kind
                              ? tdi_shape_check(tdi_shape_of(info->rank, info->shape), 1)
                              : tdi_wrong_kind(info->kind, kind);
    return tdi_in_path(status, key);
}

tdict_status tdict_get_copy(const tdict *td, tdict_key key, tdict_tensor **out)
{
    TDI_RESULT(out);
    tdict_entry_info info;
    TDI_TRY(describe_whole(td, key, TDICT_LEAF, &info));
    tdict_shape shape = tdi_shape_of(info.rank, info.shape);
    TDI_TRY(tdi_shape_check(shape, tdi_item_size(info.dtype)));
    TDI_AUTO_STORAGE tdi_storage *storage = NULL;
    TDI_TRY(tdi_tensor_storage_new(TDICT_ON(info.device),
                                   tdi_numel(shape) * tdi_item_size(info.dtype), false, &storage));
    tdi_leaf copy;
    tdi_leaf_row_major(storage, info.dtype, shape, &copy);
    TDI_TRY(tdi_read_entry(td, key, &copy));
    return tdi_tensor_of_leaf(&copy, out);
}

static tdict_status copy_only_value(void *context, const tdi_cursor *at, const tdi_entry *entry,
                                    const tdi_stack_position *stacks)
{
    (void)stacks;
    tdi_storage **copy = context;
    tdi_leaf leaf;
    TDI_TRY(tdi_visited_leaf(at, entry, TDICT_NON_TENSOR, &leaf));
    int64_t origin[TDICT_MAX_RANK] = {0};
    TDI_AUTO_VALUE tdi_text_value value =
        tdi_text_at(tdi_text_of(leaf.storage), tdi_leaf_offset(&leaf, origin));
    return *copy ? TDICT_OK : tdi_text_new(value.json, 1, copy);
}

tdict_status tdi_read_text(const tdict *td, tdict_key key, tdi_dims *shape, tdi_storage **out)
{
    tdict_entry_info info;
    TDI_TRY(tdict_describe(td, key, &info));
    TDI_AUTO_STORAGE tdi_storage *copy = NULL;
    shape->rank = 0;
    if (info.per_element) {
        TDI_TRY(describe_whole(td, key, TDICT_NON_TENSOR, &info));
        TDI_TRY(tdi_dims_join(shape, tdi_shape_of(info.rank, info.shape), TDICT_NO_DIMS));
        TDI_TRY(tdi_text_new(TDI_NO_JSON, tdi_numel(tdi_dims_shape(shape)), &copy));
        tdi_leaf leaf;
        tdi_leaf_row_major(copy, 0, tdi_dims_shape(shape), &leaf);
        TDI_TRY(tdi_read_entry(td, key, &leaf));
    } else {
        TDI_TRY(tdi_visit(td, NULL, key, copy_only_value, &copy));
    }
    *out = TDI_TAKE(copy);
    return TDICT_OK;
}
