#include "dict/arena/arena.h"

#include "dict/arena/format.h"
#include "dict/edit/lock.h"
#include "dict/non_tensor/cells.h"
#include "dict/non_tensor/slots.h"

typedef struct allocator {
    const tdict_place *place;
    int64_t size;
    bool overflows;
    tdi_buffer *with_slots; /* texts; NULL if the arena can have no holes */
} allocator;

/* In private memory, values stay outside the arena so that they can grow. */
static int64_t lay_out_text(allocator *self, tdi_text *text)
{
    uint64_t asked = self->place->non_tensor_bytes;
    text->offset = self->size;
    if (self->with_slots && (asked || text->per_element) &&
        tdi_slots_choose(text, tdi_width_for(asked))) {
        text->per_element = true;
        tdi_buffer_append(self->with_slots, &text, sizeof(tdi_text *));
        return tdi_cells_bytes(text);
    }
    if (asked) {
        text->per_element = true;
        text->cells.width = TDI_MAX(text->cells.width, tdi_width_for(asked));
    }
    if (!tdi_is_mapped(self->place->backing))
        return 0;
    tdi_cells_choose(text, asked ? 0 : TDI_SMALLEST_CELL);
    self->overflows |= text->cells.overflow != 0;
    return tdi_cells_bytes(text);
}

/* Offsets count from the start of the data, in the order in which the tree is written. */
static tdict_status lay_out(allocator *self, tdict *td)
{
    if (td->kind == TDICT_LAZY_STACK) {
        TDI_EACH_CHILD (member, td)
            TDI_TRY(lay_out(self, member));
        return TDICT_OK;
    }
    TDI_EACH_ENTRY (entry, td->table) {
        int64_t bytes = tdi_stored_rows(td->table, entry) * entry->field->row_bytes;
        if (entry->field->kind == TDICT_NESTED) {
            TDI_TRY(lay_out(self, tdi_child_at(td, entry->child)));
            continue;
        }
        if (entry->field->kind == TDICT_LEAF)
            entry->offset = self->size;
        else
            bytes = lay_out_text(self, tdi_text_of(entry->storage));
        if (bytes > TDI_MAX_BYTES - self->size)
            return tdi_fail(TDICT_E_LIMIT, "the dict is too large to address");
        self->size = TDI_ROUND_UP(self->size + bytes, TDI_ALIGNMENT);
    }
    return TDICT_OK;
}

static tdict_status lay_out_slots(allocator *self)
{
    TDI_TRY(tdi_buffer_status(self->with_slots));
    for (size_t i = 0; i < TDI_ITEMS(self->with_slots, tdi_text *); i++) {
        tdi_text *text = ((tdi_text **)self->with_slots->data)[i];
        int64_t stride = tdi_slot_stride(text->cells.longest);
        self->size = TDI_ROUND_UP(self->size, TDI_SLOT_ALIGNMENT);
        if (text->count > (TDI_MAX_BYTES - self->size) / stride)
            return tdi_fail(TDICT_E_LIMIT, "the dict is too large to address");
        text->cells.slots = self->size - text->offset;
        self->size += text->count * stride;
    }
    return TDICT_OK;
}

/* Returns the number of references to the arena that the leaves now need. */
static size_t attach_arena(tdict *td, tdi_storage *arena, int64_t data_offset)
{
    size_t below = 0, leaves = 0;
    TDI_EACH_CHILD (child, td)
        below += attach_arena(child, arena, data_offset);
    if (!td->table)
        return below;
    TDI_EACH_ENTRY (entry, td->table) {
        if (entry->field->kind == TDICT_LEAF) {
            entry->storage = arena;
            entry->offset += data_offset;
            leaves++;
        } else if (entry->field->kind == TDICT_NON_TENSOR && data_offset) {
            tdi_text *text = tdi_text_of(entry->storage);
            tdi_cells_attach(text, arena, data_offset + text->offset);
        }
    }
    td->table->latest = arena;
    td->table->in_latest = leaves;
    return below + leaves;
}

/* A dict without leaves is still on the device, and so are keys that are added to it. An empty
 * block records the device, since a reference to the arena would keep that from being freed. */
static tdict_status place_bare_dicts(tdict *td, const tdict_place *device)
{
    TDI_EACH_CHILD (child, td)
        TDI_TRY(place_bare_dicts(child, device));
    return tdi_is_bare(td) ? tdi_storage_new(device, 0, false, &td->table->home) : TDICT_OK;
}

/* Count the leaves that are followed by padding, and list their ends if `starts` is set. */
static size_t find_padding(const tdict *td, int64_t *starts, size_t count)
{
    if (!td->table) {
        TDI_EACH_CHILD (member, td)
            count = find_padding(member, starts, count);
        return count;
    }
    TDI_EACH_ENTRY (entry, td->table) {
        const tdi_field *field = entry->field;
        int64_t bytes =
            field->kind == TDICT_LEAF ? tdi_stored_rows(td->table, entry) * field->row_bytes : 0;
        if (field->kind == TDICT_NESTED)
            count = find_padding(tdi_child_at(td, entry->child), starts, count);
        else if (bytes % TDI_ALIGNMENT && starts)
            starts[count++] = entry->offset + bytes;
        else if (bytes % TDI_ALIGNMENT)
            count++;
    }
    return count;
}

void tdi_arena_record_padding(const tdict *td, tdi_storage *arena)
{
    size_t count = find_padding(td, NULL, 0);
    tdi_padding *none = NULL,
                *found = count ? malloc(sizeof *found + count * sizeof(int64_t)) : NULL;
    if (!found)
        return;
    found->count = find_padding(td, found->starts, 0);
    if (!atomic_compare_exchange_strong(&arena->padding, &none, found))
        free(found);
}

static tdict_status lay_out_all(tdict *skeleton, const tdict_place *where, bool may_have_holes,
                                int64_t tail, tdi_buffer *head, int64_t *size)
{
    TDI_BUFFER(with_slots);
    allocator data = {.place = where, .with_slots = may_have_holes ? &with_slots : NULL};
    TDI_TRY(lay_out(&data, skeleton));
    int64_t before_slots = data.size;
    if (may_have_holes)
        TDI_TRY(lay_out_slots(&data));
    *size = data.size = tail ? TDI_ROUND_UP(data.size, TDI_ALIGNMENT) + tail : data.size;
    /* Nobody can attach to private memory, so it needs no header. */
    if (!tdi_is_mapped(where->backing))
        return TDICT_OK;
    tdi_header header = {.version = data.overflows ? TDI_VERSION_OF_OVERFLOW : 1,
                         .slot_bytes = (uint64_t)(data.size - before_slots)};
    if (header.slot_bytes)
        header.version = TDI_VERSION_OF_SLOTS;
    memcpy(header.magic, TDI_MAGIC, sizeof header.magic);
    tdi_buffer_extend(head, sizeof header);
    TDI_TRY(tdi_tree_encode(skeleton, head, &header.version));
    header.tree_bytes = head->size - sizeof header;
    tdi_buffer_extend(head, -head->size % (header.slot_bytes ? TDI_SLOT_ALIGNMENT : TDI_ALIGNMENT));
    TDI_TRY(tdi_buffer_status(head));
    header.data_offset = head->size;
    header.total_bytes = (uint64_t)(*size += (int64_t)head->size);
    header.checksum = tdi_header_checksum(header, head->data + sizeof header);
    memcpy(head->data, &header, sizeof header);
    return TDICT_OK;
}

tdict_status tdi_arena_lay_out(tdict *skeleton, const tdict_place *where, tdi_buffer *head,
                               int64_t *size)
{
    return lay_out_all(skeleton, where, false, 0, head, size);
}

static tdict_status new_storage(const tdict_place *where, const tdi_buffer *head, int64_t size,
                                bool zeroed, tdi_storage **out)
{
    int64_t hole = head->size ? (int64_t)((const tdi_header *)head->data)->slot_bytes : 0;
    if (!hole)
        return tdi_storage_new(where, size, zeroed, out);
    return where->backing == TDICT_SHM ? tdi_shm_new(where, size, hole, true, out)
                                       : tdi_file_new(where, size, hole, out);
}

static void install(tdict *skeleton, const tdi_buffer *head, tdi_storage *arena)
{
    tdi_ref_add(&arena->refs, attach_arena(skeleton, arena, (int64_t)head->size));
    if (head->size) {
        memcpy(arena->base, head->data, head->size);
        tdi_arena_hold(skeleton, arena);
    }
    tdi_arena_record_padding(skeleton, arena);
}

tdict_status tdi_arena_new_by(tdict *skeleton, const tdict_place *where, tdi_provide_fn *provide,
                              void *context, tdi_storage **out)
{
    TDI_BUFFER(head);
    int64_t size;
    TDI_TRY(tdi_arena_lay_out(skeleton, where, &head, &size));
    TDI_TRY(provide(context, where, size, out));
    install(skeleton, &head, *out);
    return TDICT_OK;
}

tdict_status tdi_arena_new_with_tail(tdict *skeleton, const tdict_place *place, bool zeroed,
                                     int64_t tail, tdi_storage **out)
{
    tdict_place where;
    TDI_BUFFER(head);
    int64_t size;
    TDI_TRY(tdi_place_read(place, &where));
    TDI_TRY(lay_out_all(skeleton, &where, tdi_is_mapped(where.backing), tail, &head, &size));
    if (where.backing == TDICT_DEVICE)
        TDI_TRY(place_bare_dicts(skeleton, &where));
    TDI_TRY(new_storage(&where, &head, size, zeroed, out));
    install(skeleton, &head, *out);
    return TDICT_OK;
}

void tdi_arena_hold(tdict *td, tdi_storage *arena)
{
    if (!tdi_ref_is_sole(&arena->refs))
        return;
    while (!td->table)
        td = td->parent ? td->parent : tdi_child_at(td, 0);
    td->table->home = tdi_storage_retain(arena);
}

tdict_status tdi_arena_publish(tdict *td, tdi_storage *arena)
{
    TDI_TRY(tdi_storage_publish(arena, false));
    if (tdi_is_mapped(arena->backing))
        tdi_mark_locked(td);
    return TDICT_OK;
}
