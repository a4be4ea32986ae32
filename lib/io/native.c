/* Writing a native file from start to end, rather than through a mapping. dict/decode.c reads it.
 */
#include "dict/format.h"
#include "dict/sketch.h"
#include "dict/text.h"
#include "io/formats.h"

static tdict_status put_cells(tdi_outlet *outlet, const tdi_item *item, const tdi_text *planned)
{
    tdi_leaf leaf;
    TDI_TRY(tdi_item_leaf(item, &leaf));
    int64_t at[TDICT_MAX_RANK] = {0};
    for (int64_t i = 0; i < tdi_text_cells(planned->count, planned->planned_per_element); i++) {
        const tdi_text *text = tdi_text_of(leaf.storage);
        tdi_name value = {"", 0};
        if (planned->count || !text->per_element)
            value = tdi_text_at(text, planned->count ? tdi_leaf_offset(&leaf, at) : 0);
        if (tdi_name_is(value, "null")) /* an empty cell, as in an arena */
            value.length = 0;
        TDI_TRY(tdi_put(outlet, value.text, (int64_t)value.length));
        TDI_TRY(tdi_put_zeros(outlet, planned->planned_width - (int64_t)value.length));
        tdi_next_coords(at, tdi_leaf_shape(&leaf));
    }
    return TDICT_OK;
}

tdict_status tdi_put_native(const tdi_inventory *all, tdi_outlet *outlet, bool reserves)
{
    TDI_AUTO_DICT tdict *sketch = NULL;
    TDI_INVENTORY(layout);
    TDI_BUFFER(head);
    int64_t total;
    TDI_TRY(tdi_sketch(all->root->td, NULL, &(tdi_sketching){0}, &sketch));
    TDI_TRY(tdi_arena_lay_out(sketch, &(tdict_place){.backing = TDICT_FILE}, &head, &total));
    TDI_TRY(tdi_take_inventory(sketch, &layout));
    if (reserves)
        TDI_TRY(tdi_file_outlet_reserve((tdi_file_outlet *)outlet, total));
    TDI_TRY(tdi_put_buffer(outlet, &head));
    for (const tdi_item *item = all->root, *planned = layout.root; item != all->end;
         item++, planned++) {
        int64_t bytes = item->bytes;
        if (item->kind == TDI_LEAF_ITEM) {
            TDI_TRY(tdi_put_item(outlet, item));
        } else if (item->kind == TDI_TEXT_ITEM) {
            const tdi_text *text = tdi_text_of(planned->entry->storage);
            bytes = tdi_text_cells(text->count, text->planned_per_element) * text->planned_width;
            TDI_TRY(put_cells(outlet, item, text));
        }
        TDI_TRY(tdi_put_zeros(outlet, TDI_ROUND_UP(bytes, TDI_ALIGNMENT) - bytes));
    }
    return TDICT_OK;
}

tdict_status tdi_native_write(const tdi_inventory *all, tdi_file_outlet *file)
{
    return tdi_put_native(all, &file->outlet, true);
}
