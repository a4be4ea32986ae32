/* Making layouts, and copying to and from their images. */
#include "ipc/layout.h"

#include "base/random.h"
#include "dict/arena/format.h"
#include "dict/copy/skeleton.h"
#include "dict/write/txn.h"

typedef void entry_fn(void *context, const tdi_table *table, const tdi_entry *entry);

/* In the order of the image. Only for skeletons and layouts' own dicts, which have no maps. */
static void each_stored(const tdict *td, entry_fn *visit, void *context)
{
    const tdict_list *children = tdi_children_to_read(td);
    if (!td->table) {
        for (size_t i = 0; i < children->count; i++)
            each_stored(children->items[i], visit, context);
        return;
    }
    TDI_EACH_ENTRY (entry, td->table) {
        if (entry->field->kind == TDICT_NESTED)
            each_stored(children->items[entry->child], visit, context);
        else
            visit(context, td->table, entry);
    }
}

static void give_room(void *context, const tdi_table *table, const tdi_entry *entry)
{
    (void)table;
    if (entry->field->kind == TDICT_NON_TENSOR)
        tdi_give_room(tdi_text_of(entry->storage), *(const tdi_text_room *)context);
}

static void measure_entry(void *context, const tdi_table *table, const tdi_entry *entry)
{
    tdi_layout *self = context;
    if (entry->field->kind == TDICT_NON_TENSOR) {
        const tdi_text *text = tdi_text_of(entry->storage);
        tdi_text_room_widen(&self->room, (tdi_text_room){text->cells, text->per_element});
        return;
    }
    tdi_stretch leaf = {entry->offset,
                        TDI_ROUND_UP(table->rows * entry->field->row_bytes, TDI_ALIGNMENT),
                        entry->field->dtype};
    size_t count = TDI_ITEMS(&self->stretches, tdi_stretch);
    tdi_stretch *last = count ? (tdi_stretch *)self->stretches.data + count - 1 : NULL;
    if (last && last->dtype == leaf.dtype && last->offset + last->bytes == leaf.offset)
        last->bytes += leaf.bytes;
    else
        tdi_buffer_append(&self->stretches, &leaf, sizeof leaf);
}

tdict_status tdi_layout_decode(const void *structure, size_t size, tdi_layout **out)
{
    tdi_header header = {0};
    memcpy(&header, structure, TDI_MIN(size, sizeof header));
    if (!tdi_is_known_version(header.version) || header.tree_bytes != size - sizeof header)
        return tdi_fail(TDICT_E_FORMAT, "the structure is damaged, or of another release");
    TDI_AUTO_LAYOUT tdi_layout *self = calloc(1, sizeof *self);
    if (!self)
        return tdi_no_memory();
    self->refs = 1;
    self->bytes = (int64_t)header.total_bytes;
    tdi_buffer_append(&self->structure, structure, size);
    TDI_TRY(tdi_buffer_status(&self->structure));
    self->fingerprint = tdi_fingerprint(structure, size);
    TDI_TRY(tdi_heap_wrap(NULL, false, NULL, NULL, &self->window));
    TDI_TRY(tdi_tree_decode(&header, self->structure.data + sizeof header, self->window, NULL,
                            &self->td));
    each_stored(self->td, measure_entry, self);
    TDI_TRY(tdi_buffer_status(&self->stretches));
    *out = TDI_TAKE(self);
    return TDICT_OK;
}

/* The structure is a native file's header and key tree, with offsets from the start of the data. */
tdict_status tdi_layout_new(const tdict *td, tdi_text_room room, tdi_layout **out)
{
    TDI_AUTO_DICT tdict *skeleton = NULL;
    TDI_BUFFER(head);
    tdi_header header;
    int64_t size;
    TDI_TRY(tdi_skeleton_new(td, NULL, &(tdi_skeleton_opts){0}, &skeleton));
    each_stored(skeleton, give_room, &room);
    TDI_TRY(tdi_arena_lay_out(skeleton, TDICT_IN_SHM(NULL), &head, &size));
    memcpy(&header, head.data, sizeof header);
    header.total_bytes -= header.data_offset;
    header.data_offset = 0;
    header.checksum = tdi_header_checksum(header, head.data + sizeof header);
    memcpy(head.data, &header, sizeof header);
    return tdi_layout_decode(head.data, sizeof header + header.tree_bytes, out);
}

void tdi_layout_release(tdi_layout *layout)
{
    if (!layout || --layout->refs)
        return;
    tdict_release(layout->td);
    tdi_storage_drop(layout->window, 1);
    tdi_buffer_free(&layout->structure);
    tdi_buffer_free(&layout->stretches);
    free(layout);
}

static void move_cells(void *image, const tdi_table *table, const tdi_entry *entry)
{
    (void)table;
    if (entry->field->kind == TDICT_NON_TENSOR)
        entry->storage->base = (char *)image + tdi_text_of(entry->storage)->offset;
}

const tdict *tdi_layout_over(tdi_layout *layout, char *image)
{
    layout->window->base = image;
    if (layout->room.cells.width)
        each_stored(layout->td, move_cells, image);
    return layout->td;
}

/* The buffer may hold an earlier image, whose bytes must not reach the receiver's cells. */
static void clear_cells(void *context, const tdi_table *table, const tdi_entry *entry)
{
    (void)context, (void)table;
    if (entry->field->kind != TDICT_NON_TENSOR)
        return;
    const tdi_text *text = tdi_text_of(entry->storage);
    int64_t bytes = tdi_cells_bytes(text);
    memset(text->storage.base, 0, (size_t)TDI_ROUND_UP(bytes, TDI_ALIGNMENT));
}

tdict_status tdi_layout_pack(tdi_layout *layout, char *image, const tdict *td, unsigned how)
{
    const tdict *packed = tdi_layout_over(layout, image);
    TDI_TXN(txn);
    txn.without_text = how & TDI_WITHOUT_TEXT;
    if (layout->room.cells.width && !txn.without_text)
        each_stored(packed, clear_cells, NULL);
    TDI_TRY(tdi_txn_copy(&txn, packed, NULL, td, NULL));
    return tdi_txn_commit(&txn);
}

/* A transaction keeps addresses and copies of non-tensor values, so the window may move on. */
tdict_status tdi_layout_unpack(tdi_layout *layout, char *images, tdict *const *dicts, size_t count,
                               unsigned how)
{
    TDI_TXN(txn);
    txn.without_text = how & (TDI_WITHOUT_TEXT | TDI_DRY_RUN);
    for (size_t i = 0; i < count; i++, images += layout->bytes)
        TDI_TRY(tdi_txn_copy(&txn, dicts[i], NULL, tdi_layout_over(layout, images), NULL));
    return how & TDI_DRY_RUN ? TDICT_OK : tdi_txn_commit(&txn);
}

/* A file's padding stays zero, whatever the sender had there. */
void tdi_span_written(const tdi_span *span, int64_t bytes)
{
    const tdi_padding *padding = span->storage->padding;
    int64_t first = span->image - span->storage->base;
    for (size_t i = 0; span->storage->backing == TDICT_FILE && padding && i < padding->count; i++) {
        int64_t start = padding->starts[i];
        if (start >= first && start < first + bytes)
            memset(span->storage->base + start, 0, (size_t)(-start & (TDI_ALIGNMENT - 1)));
    }
}
