/* Writing a native file from start to end, rather than through a mapping. dict/decode.c reads it.
 */
#include "dict/arena/format.h"
#include "dict/copy/skeleton.h"
#include "dict/core/attributes.h"
#include "dict/non_tensor/cells.h"
#include "dict/write/txn.h"
#include "io/formats/formats.h"

/* Values on the heap are taken before their room is chosen, as another thread may write longer
 * ones during the save. */
static tdict_status hold_values(const tdi_item *item, const tdi_item *planned)
{
    if (item->kind != TDI_TEXT_ITEM || tdi_text_of(item->entry->storage)->arena)
        return TDICT_OK;
    tdi_leaf values, held;
    TDI_TRY(tdi_item_leaf(item, &values));
    TDI_TRY(tdi_item_leaf(planned, &held));
    if (!tdi_text_is_blank(tdi_text_of(values.storage)))
        TDI_TRY(tdi_copy_leaf(&held, &values));
    tdi_text *text = tdi_text_of(held.storage);
    text->surveyed = text->cells.overflow = 0;
    tdi_cells_survey(text, &held);
    return TDICT_OK;
}

/* A copy of a replay buffer keeps its room for later values. Rows from one need none. */
static void settle_room(const tdi_inventory *all, const tdi_inventory *layout)
{
    const tdict *root = all->root->td;
    bool is_buffer = !root->map.rank && tdict_contains(root, TDICT_KEY("control")) &&
                     tdict_contains(root, TDICT_KEY("stamps"));
    for (const tdi_item *item = layout->root; item != layout->end; item++) {
        tdi_cells *cells =
            item->kind == TDI_TEXT_ITEM ? &tdi_text_of(item->entry->storage)->cells : NULL;
        if (!cells || !cells->inherited)
            continue;
        if (is_buffer)
            cells->width = cells->inherited;
        cells->inherited = 0;
    }
}

static tdict_status put_bytes(void *outlet, const void *bytes, int64_t size)
{
    return tdi_put(outlet, bytes, size);
}

static tdict_status put_text(tdi_outlet *outlet, const tdi_item *item, const tdi_item *planned)
{
    tdi_leaf values;
    TDI_TRY(tdi_item_leaf(tdi_text_of(item->entry->storage)->arena ? item : planned, &values));
    return tdi_in_item(
        tdi_cells_stream(tdi_text_of(planned->entry->storage), &values, put_bytes, outlet), item);
}

tdict_status tdi_put_native(const tdi_inventory *all, tdi_outlet *outlet, bool reserves)
{
    TDI_AUTO_DICT tdict *sketch = NULL;
    TDI_INVENTORY(layout);
    TDI_BUFFER(head);
    int64_t total;
    TDI_TRY(tdi_sketch(all->root->td, NULL, &(tdi_sketching){.keeps_notes = true}, &sketch));
    TDI_TRY(tdi_set_metadata(sketch, (tdi_name){all->metadata.data, all->metadata.size}));
    TDI_TRY(tdi_take_inventory(sketch, &layout));
    for (ptrdiff_t i = 0; i < all->end - all->root; i++)
        TDI_TRY(hold_values(all->root + i, layout.root + i));
    TDI_EACH_LEAF(leaf, all)
    {
        ((tdi_entry *)layout.root[leaf - all->root].entry)->is_unbatched =
            leaf->entry->is_unbatched;
    }
    settle_room(all, &layout);
    TDI_TRY(tdi_arena_lay_out(sketch, &(tdict_place){.backing = TDICT_FILE}, &head, &total));
    if (reserves)
        TDI_TRY(tdi_file_outlet_reserve((tdi_file_outlet *)outlet, total));
    TDI_TRY(tdi_put_buffer(outlet, &head));
    for (const tdi_item *item = all->root, *planned = layout.root; item != all->end;
         item++, planned++) {
        int64_t bytes = item->bytes;
        if (item->kind == TDI_LEAF_ITEM) {
            TDI_TRY(tdi_put_item(outlet, item));
        } else if (item->kind == TDI_TEXT_ITEM) {
            bytes = tdi_cells_bytes(tdi_text_of(planned->entry->storage));
            TDI_TRY(put_text(outlet, item, planned));
        }
        TDI_TRY(tdi_put_zeros(outlet, TDI_ROUND_UP(bytes, TDI_ALIGNMENT) - bytes));
    }
    return TDICT_OK;
}

tdict_status tdi_native_write(const tdi_inventory *all, tdi_file_outlet *file)
{
    return tdi_put_native(all, &file->outlet, true);
}
