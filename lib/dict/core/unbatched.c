#include "dict/core/unbatched.h"

#include "dict/core/lookup.h"
#include "dict/tensor/tensor.h"

void tdi_leaf_unbatch(tdi_leaf *leaf)
{
    while (leaf->field && leaf->rank > leaf->field->rank)
        tdi_leaf_select(leaf, 0, 0);
    leaf->picks = NULL;
    leaf->is_unbatched = false;
}

tdict_status tdi_unbatched_to_entry(const tdi_leaf *leaf, tdi_name name, tdi_field *like,
                                    tdict_shape batch, tdi_entry *entry)
{
    tdi_leaf expanded = *leaf;
    tdi_dims shape;
    tdi_leaf_unbatch(&expanded);
    TDI_TRY(tdi_dims_join(&shape, batch, tdi_leaf_shape(&expanded)));
    TDI_TRY(tdi_shape_check(tdi_dims_shape(&shape), tdi_item_size(leaf->dtype)));
    /* Even a dict with no rows keeps the tensor's strides, so that it can still be saved. */
    TDI_AUTO_FREE int64_t *strides = calloc((size_t)shape.rank + 1, sizeof *strides);
    if (!strides)
        return tdi_no_memory();
    memcpy(strides + batch.rank, expanded.stride, (size_t)expanded.rank * sizeof *strides);
    TDI_TRY(tdi_leaf_fit(&expanded, tdi_dims_shape(&shape), NULL));
    TDI_TRY(tdi_leaf_to_entry(&expanded, name, like, batch, entry));
    TDI_SWAP(entry->strides, strides);
    entry->is_unbatched = true;
    return TDICT_OK;
}

bool tdi_has_unbatched(const tdict *td)
{
    if (td->table)
        TDI_EACH_ENTRY (entry, td->table)
            if (entry->is_unbatched)
                return true;
    return tdi_any_child(td, tdi_has_unbatched) || (td->parent && tdi_has_unbatched(td->parent));
}

static tdict_status take_if_unbatched(void *out, const tdi_cursor *at, const tdi_entry *entry,
                                      const tdi_stack_position *in_stack)
{
    tdi_leaf leaf;
    if (in_stack || !entry->is_unbatched)
        return TDICT_OK;
    TDI_TRY(tdi_leaf_with_data(at->td, entry, &at->td->map, &leaf));
    tdi_leaf_unbatch(&leaf);
    return tdi_tensor_of_leaf(&leaf, out);
}

tdict_status tdict_get_unbatched(const tdict *td, tdict_key key, tdict_tensor **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_TRY(tdi_key_check(key));
    return tdi_visit(td, NULL, key, take_if_unbatched, out);
}
