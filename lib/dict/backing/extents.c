#include "dict/backing/extents.h"

#include "base/quota.h"
#include "dict/backing/backing.h"
#include "dict/core/leaf.h"
#include "dict/view/derive.h"

static void visit_leaf(const tdi_leaf *leaf, tdi_extent_fn *visit)
{
    if (!tdi_numel(tdi_leaf_shape(leaf)))
        return;
    int64_t low, size = tdi_leaf_extent(leaf, &low), picks = 1;
    for (int d = 0; d < leaf->rank; d++)
        picks += (leaf->size[d] - 1) * leaf->pick_step[d];
    for (int64_t i = 0; i < picks; i++) {
        int64_t picked = leaf->picks ? tdi_leaf_pick_offset(leaf, leaf->first_pick + i) : 0;
        visit(leaf->storage, leaf->base + low + picked, size);
    }
}

tdict_status tdi_each_extent(const tdict *td, const tdi_map *map, tdi_extent_fn *visit)
{
    TDI_CURSOR(at);
    TDI_TRY(tdi_cursor_open(&at, td, map));
    TDI_TRY(tdi_load_children(at.td));
    TDI_EACH_CHILD (child, at.td)
        TDI_TRY(tdi_each_extent(child, at.pending, visit));
    if (tdi_cursor_is_stack(&at))
        return TDICT_OK;
    TDI_EACH_ENTRY (entry, at.td->table) {
        tdi_leaf leaf;
        if (entry->field->kind != TDICT_LEAF)
            continue;
        TDI_TRY(tdi_in_name(tdi_leaf_with_data(at.td, entry, at.map, &leaf), entry->field->name));
        visit_leaf(&leaf, visit);
    }
    return TDICT_OK;
}

tdict_status tdict_populate(const tdict *td)
{
    TDI_REQUIRE(td);
    return tdict_is_memmap(td) ? TDICT_OK : tdi_each_extent(td, NULL, tdi_populate_range);
}

static tdict_status add_file_bytes(void *total, tdi_storage *storage)
{
    if (storage->backing == TDICT_FILE)
        *(int64_t *)total += storage->size;
    return TDICT_OK;
}

bool tdi_exceeds_memory(const tdict *td)
{
    int64_t bytes = 0;
    (void)tdi_each_storage(td, add_file_bytes, &bytes);
    return bytes && bytes > tdi_memory_room("");
}
