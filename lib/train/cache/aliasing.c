#include "train/cache/aliasing.h"

#include "dict/core/lookup.h"

#include <tdict/inspect.h>

/* The bytes that a leaf covers. Addresses in a shared file are normalised, since the file may be
 * mapped twice. */
typedef struct footprint {
    int64_t low, high;
    int64_t row_bytes, row_step;
} footprint;

static int64_t reach_of(const tdict_array *leaf, int dim)
{
    return (leaf->shape[dim] - 1) * llabs(leaf->strides[dim]);
}

/* Elements are distinct if each dim's stride exceeds the total reach of the dims with smaller
 * strides. */
static bool overlaps_itself(const tdict_array *leaf)
{
    for (int dim = 0; dim < leaf->rank; dim++) {
        int64_t step = llabs(leaf->strides[dim]), finer = 0;
        for (int d = 0; d < leaf->rank; d++)
            finer += d != dim && llabs(leaf->strides[d]) <= step ? reach_of(leaf, d) : 0;
        if (leaf->shape[dim] > 1 && finer >= step)
            return true;
    }
    return false;
}

static footprint footprint_of(const tdi_leaf *leaf)
{
    int64_t offset, bytes = tdi_leaf_extent(leaf, &offset), step = llabs(leaf->stride[0]);
    uintptr_t alias = leaf->storage->shares_writes ? leaf->storage->alias : 0;
    int64_t low = (int64_t)((uintptr_t)leaf->base + (uintptr_t)offset + alias);
    return (footprint){low, low + bytes, bytes - (leaf->size[0] - 1) * step, step};
}

static int by_low_end(const void *a, const void *b)
{
    return TDI_COMPARE(((const footprint *)a)->low, ((const footprint *)b)->low);
}

/* Whether the rows of two leaves alternate without touching, as the columns of one matrix do. */
static bool interleave(const footprint *first, const footprint *second)
{
    if (!first->row_step || first->row_step != second->row_step)
        return false;
    int64_t shift = (second->low - first->low) % first->row_step;
    return first->row_bytes <= shift && shift + second->row_bytes <= first->row_step;
}

static bool any_overlap(footprint *leaves, size_t count)
{
    qsort(leaves, count, sizeof *leaves, by_low_end);
    for (size_t i = 0; i < count; i++)
        for (size_t later = i + 1; later < count && leaves[later].low < leaves[i].high; later++)
            if (!interleave(&leaves[i], &leaves[later]))
                return true;
    return false;
}

static tdict_status find_aliasing(const tdict *table, const tdict_key_list *keys, bool *out)
{
    TDI_AUTO_FREE footprint *leaves = calloc(tdict_key_list_size(keys) + 1, sizeof *leaves);
    if (!leaves)
        return tdi_no_memory();
    size_t count = 0;
    bool self_overlap = false;
    for (size_t i = 0; i < tdict_key_list_size(keys); i++) {
        tdi_leaf found;
        tdict_array leaf;
        TDI_TRY(tdi_find_leaf(table, tdict_key_list_at(keys, i), TDICT_LEAF, &found));
        tdi_leaf_to_array(&found, &leaf);
        if (!tdi_numel(tdi_array_shape(&leaf)))
            continue;
        self_overlap |= overlaps_itself(&leaf);
        leaves[count++] = footprint_of(&found);
    }
    *out = self_overlap || any_overlap(leaves, count);
    return TDICT_OK;
}

tdict_status tdi_may_alias(const tdict *table, bool *out)
{
    tdict_key_list *keys;
    TDI_TRY(tdict_keys(table, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, &keys));
    tdict_status status = find_aliasing(table, keys, out);
    tdict_key_list_release(keys);
    return status;
}
