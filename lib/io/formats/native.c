/* Writing a native file from start to end, rather than through a mapping. dict/arena/decode.c reads
 * it.
 */
#include "dict/arena/format.h"
#include "dict/copy/skeleton.h"
#include "dict/core/attributes.h"
#include "dict/non_tensor/cells.h"
#include "dict/write/txn.h"
#include "io/formats/formats.h"

/* Non-tensor values on the heap are copied before their cells are sized, as another thread may
 * write longer ones during the save. */
static tdict_status copy_heap_values(const tdi_item *item, const tdi_item *skeleton_item)
{
    if (item->kind != TDI_TEXT_ITEM || tdi_text_of(item->entry->storage)->arena)
        return TDICT_OK;
    tdi_leaf values, held;
    TDI_TRY(tdi_item_leaf(item, &values));
    TDI_TRY(tdi_item_leaf(skeleton_item, &held));
    if (!tdi_text_is_blank(tdi_text_of(values.storage)))
        TDI_TRY(tdi_copy_leaf(&held, &values));
    tdi_text *text = tdi_text_of(held.storage);
    text->measured = text->cells.overflow = 0;
    tdi_cells_measure(text, &held);
    return TDICT_OK;
}

/* A copy of a replay buffer keeps its room for later values. Rows from one need none. */
static void choose_room(const tdi_entry_list *all, const tdi_entry_list *skeleton_entries)
{
    const tdict *root = all->root->td;
    bool is_buffer = !root->map.rank && tdict_contains(root, TDICT_KEY("control")) &&
                     tdict_contains(root, TDICT_KEY("stamps"));
    for (const tdi_item *item = skeleton_entries->root; item != skeleton_entries->end; item++) {
        tdi_cells *cells =
            item->kind == TDI_TEXT_ITEM ? &tdi_text_of(item->entry->storage)->cells : NULL;
        if (!cells || !cells->inherited)
            continue;
        if (is_buffer)
            cells->width = cells->inherited;
        cells->inherited = 0;
    }
}

static tdict_status put_bytes(void *sink, const void *bytes, int64_t size)
{
    return tdi_put(sink, bytes, size);
}

static tdict_status put_text(tdi_sink *sink, const tdi_item *item, const tdi_item *skeleton_item)
{
    tdi_leaf values;
    TDI_TRY(
        tdi_item_leaf(tdi_text_of(item->entry->storage)->arena ? item : skeleton_item, &values));
    return tdi_in_item(
        tdi_cells_stream(tdi_text_of(skeleton_item->entry->storage), &values, put_bytes, sink),
        item);
}

tdict_status tdi_put_native(const tdi_entry_list *all, tdi_sink *sink, bool reserves)
{
    TDI_AUTO_DICT tdict *skeleton = NULL;
    TDI_ENTRY_LIST(skeleton_entries);
    TDI_BUFFER(head);
    int64_t total;
    TDI_TRY(tdi_skeleton_new(all->root->td, NULL, &(tdi_skeleton_opts){.keeps_attributes = true},
                             &skeleton));
    TDI_TRY(tdi_attach_metadata(skeleton, (tdi_name){all->metadata.data, all->metadata.size}));
    TDI_TRY(tdi_list_entries(skeleton, &skeleton_entries));
    for (ptrdiff_t i = 0; i < all->end - all->root; i++)
        TDI_TRY(copy_heap_values(all->root + i, skeleton_entries.root + i));
    TDI_EACH_LEAF(leaf, all)
    {
        ((tdi_entry *)skeleton_entries.root[leaf - all->root].entry)->is_unbatched =
            leaf->entry->is_unbatched;
    }
    choose_room(all, &skeleton_entries);
    TDI_TRY(tdi_arena_lay_out(skeleton, &(tdict_place){.backing = TDICT_FILE}, &head, &total));
    if (reserves)
        TDI_TRY(tdi_file_sink_reserve((tdi_file_sink *)sink, total));
    TDI_TRY(tdi_put_buffer(sink, &head));
    for (const tdi_item *item = all->root, *skeleton_item = skeleton_entries.root; item != all->end;
         item++, skeleton_item++) {
        int64_t bytes = item->bytes;
        if (item->kind == TDI_LEAF_ITEM) {
            TDI_TRY(tdi_put_item(sink, item));
        } else if (item->kind == TDI_TEXT_ITEM) {
            bytes = tdi_cells_bytes(tdi_text_of(skeleton_item->entry->storage));
            TDI_TRY(put_text(sink, item, skeleton_item));
        }
        TDI_TRY(tdi_put_zeros(sink, TDI_ROUND_UP(bytes, TDI_ALIGNMENT) - bytes));
    }
    return TDICT_OK;
}

tdict_status tdi_native_write(const tdi_entry_list *all, tdi_file_sink *file)
{
    return tdi_put_native(all, &file->sink, true);
}
