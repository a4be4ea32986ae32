/* Reading the key tree of an arena, which may be damaged or hostile. */
#include "dict/arena/arena.h"
#include "dict/arena/format.h"
#include "dict/core/attributes.h"
#include "dict/core/unbatched.h"
#include "dict/edit/edit.h"
#include "dict/edit/lock.h"
#include "dict/non_tensor/cells.h"
#include "dict/non_tensor/slots.h"

#include <inttypes.h>

#define damaged(...) tdi_fail(TDICT_E_FORMAT, "damaged: " __VA_ARGS__)

typedef struct decoder {
    const char *at, *end; /* in a private copy of the tree */
    tdi_storage *arena;
    tdi_get_bytes_fn *get_cells;
    int64_t data_offset, data_bytes;
    int64_t data_used;
    uint64_t slots_start, slots_end; /* what is left of the slots, which follow the data */
    unsigned known_flags;
    tdi_field_block *fields;
} decoder;

/* A record with what follows it. */
typedef struct item {
    tdi_record record;
    tdict_shape dims;
    tdi_name key;
} item;

static tdict_status take(decoder *self, uint64_t bytes, const char **out)
{
    uint64_t left = (uint64_t)(self->end - self->at);
    if (bytes > left || TDI_ROUND_UP(bytes, TDI_RECORD_ALIGNMENT) > left)
        return damaged("the key tree ends early");
    *out = self->at;
    self->at += TDI_ROUND_UP(bytes, TDI_RECORD_ALIGNMENT);
    return TDICT_OK;
}

static tdict_status take_item(decoder *self, item *out)
{
    const char *record, *dims;
    TDI_TRY(take(self, sizeof out->record, &record));
    memcpy(&out->record, record, sizeof out->record);
    TDI_TRY(take(self, out->record.rank * sizeof(int64_t), &dims));
    out->dims = tdi_shape_of(out->record.rank, (const int64_t *)dims);
    out->key.length = out->record.key_bytes;
    TDI_TRY(take(self, out->key.length, &out->key.text));
    if (out->record.flags & ~self->known_flags)
        return damaged("unknown flags 0x%x", out->record.flags);
    return tdi_shape_check(out->dims, 1);
}

static tdict_status take_dim_name(decoder *self, tdi_field **out)
{
    const char *at;
    uint64_t length;
    TDI_TRY(take(self, sizeof length, &at));
    memcpy(&length, at, sizeof length);
    if (length == TDI_UNNAMED)
        return TDICT_OK;
    TDI_TRY(take(self, length, &at));
    return tdi_field_new((tdi_name){at, length}, 0, 0, TDICT_NO_DIMS, out);
}

static tdict_status take_attribute(decoder *self, bool is_there, tdi_name *out)
{
    const char *at;
    *out = (tdi_name){"", 0};
    if (!is_there)
        return TDICT_OK;
    TDI_TRY(take(self, sizeof(uint64_t), &at));
    memcpy(&out->length, at, sizeof(uint64_t));
    return take(self, out->length, &out->text);
}

/* Data lies in the order of the records, so one running end rules out any overlap. */
static tdict_status claim(decoder *self, uint64_t offset, int64_t count, uint64_t item_bytes)
{
    uint64_t bytes, room = (uint64_t)self->data_bytes;
    if (offset % TDI_ALIGNMENT || offset < (uint64_t)self->data_used || offset > room ||
        __builtin_mul_overflow((uint64_t)count, item_bytes, &bytes) || bytes > room - offset)
        return damaged("its data at offset %" PRIu64 " overlaps other data or runs past the end",
                       offset);
    self->data_used = (int64_t)(offset + bytes);
    return TDICT_OK;
}

static tdict_status claim_slots(decoder *self, const tdi_record *record, int64_t count,
                                tdi_overflow_record given, tdi_cells *out)
{
    uint64_t bytes;
    if (record->flags & TDI_RECORD_OVERFLOWS || given.longest <= record->cell_bytes ||
        given.longest > TDI_MAX_BYTES || given.slots < self->slots_start ||
        given.slots > self->slots_end ||
        __builtin_mul_overflow(count, tdi_slot_stride((int64_t)given.longest), &bytes) || !bytes ||
        bytes > self->slots_end - given.slots)
        return damaged("slots at offset %" PRIu64 " for values of up to %" PRIu64, given.slots,
                       given.longest);
    self->slots_start = given.slots + bytes;
    out->longest = (int64_t)given.longest;
    out->slots = (int64_t)(given.slots - record->offset);
    return TDICT_OK;
}

static tdict_status take_cells(decoder *self, const tdi_record *record, int64_t count,
                               tdi_cells *out)
{
    uint64_t width = record->cell_bytes;
    if (!width || width % TDI_RECORD_ALIGNMENT || width > INT64_MAX)
        return damaged("a cell of %" PRIu64 " bytes", width);
    *out = (tdi_cells){.width = (int64_t)width, .longest = (int64_t)width};
    if (!(record->flags & (TDI_RECORD_OVERFLOWS | TDI_RECORD_SLOTS)))
        return TDICT_OK;
    const char *at;
    tdi_overflow_record overflow;
    TDI_TRY(take(self, sizeof overflow, &at));
    memcpy(&overflow, at, sizeof overflow);
    bool has_links = record->flags & TDI_RECORD_PER_ELEMENT && width >= TDI_SMALLEST_CELL;
    if (has_links && record->flags & TDI_RECORD_SLOTS)
        return claim_slots(self, record, count, overflow, out);
    if (!has_links || (overflow.bytes | overflow.longest) % TDI_RECORD_ALIGNMENT ||
        !overflow.longest || overflow.longest > overflow.bytes || overflow.bytes > INT64_MAX)
        return damaged("an overflow area of %" PRIu64 " bytes for values of up to %" PRIu64,
                       overflow.bytes, overflow.longest);
    out->longest = TDI_MAX(out->width, (int64_t)overflow.longest);
    out->overflow = (int64_t)overflow.bytes;
    return TDICT_OK;
}

static tdict_status decode_text(decoder *self, const tdi_record *record, int64_t count,
                                tdi_storage **out)
{
    TDI_TRY(tdi_text_new(TDI_NO_JSON, count, out));
    tdi_text *text = tdi_text_of(*out);
    text->per_element = record->flags & TDI_RECORD_PER_ELEMENT;
    TDI_TRY(take_cells(self, record, count, &text->cells));
    TDI_TRY(claim(self, record->offset, tdi_cells_bytes(text), 1));
    text->offset = (int64_t)record->offset;
    if (!self->get_cells) {
        tdi_cells_attach(text, self->arena, self->data_offset + text->offset);
        return TDICT_OK;
    }
    TDI_AUTO_STORAGE tdi_storage *cells = NULL;
    TDI_TRY(self->get_cells(self->arena, self->data_offset + text->offset, tdi_cells_bytes(text),
                            &cells));
    tdi_cells_attach(text, cells, 0);
    return TDICT_OK;
}

static tdict_status decode_data(decoder *self, const item *it, tdict *td)
{
    bool is_text = it->record.kind == TDI_RECORD_TEXT;
    tdict_dtype dtype = is_text ? 0 : it->record.dtype;
    if (!is_text)
        TDI_TRY(tdi_dtype_check(dtype));
    tdi_dims shape;
    TDI_TRY(tdi_dims_join(&shape, tdi_batch(td), it->dims));
    TDI_TRY(tdi_shape_check(tdi_dims_shape(&shape), tdi_item_size(dtype)));
    int64_t count = tdi_numel(tdi_dims_shape(&shape));
    TDI_ENTRY(entry);
    TDI_TRY(tdi_field_new_in(&self->fields, it->key, is_text ? TDICT_NON_TENSOR : TDICT_LEAF, dtype,
                             it->dims, &entry.field));
    if (is_text) {
        TDI_TRY(decode_text(self, &it->record, count, &entry.storage));
    } else {
        TDI_TRY(claim(self, it->record.offset, count, (uint64_t)tdi_item_size(dtype)));
        entry.storage = tdi_storage_retain(self->arena);
        entry.offset = self->data_offset + (int64_t)it->record.offset;
    }
    return tdi_edit_put(NULL, td, &entry);
}

static tdict_status decode_unbatched(decoder *self, const item *it, tdict *td)
{
    tdict_dtype dtype = it->record.dtype;
    TDI_TRY(tdi_dtype_check(dtype));
    TDI_TRY(tdi_shape_check(it->dims, tdi_item_size(dtype)));
    TDI_TRY(claim(self, it->record.offset, tdi_numel(it->dims), (uint64_t)tdi_item_size(dtype)));
    tdi_leaf leaf;
    tdi_leaf_row_major(self->arena, dtype, it->dims, &leaf);
    leaf.offset = self->data_offset + (int64_t)it->record.offset;
    TDI_ENTRY(entry);
    TDI_TRY(tdi_unbatched_to_entry(&leaf, it->key, NULL, tdi_batch(td), &entry));
    return tdi_edit_put(NULL, td, &entry);
}

static tdict_status decode_dict(decoder *self, const item *it, int level, tdict **out);

static tdict_status decode_entry(decoder *self, const item *it, int level, tdict *td)
{
    if (it->record.kind == TDI_RECORD_LEAF && it->record.flags & TDI_RECORD_UNBATCHED)
        return decode_unbatched(self, it, td);
    if (it->record.kind == TDI_RECORD_LEAF || it->record.kind == TDI_RECORD_TEXT)
        return decode_data(self, it, td);
    TDI_AUTO_DICT tdict *child = NULL;
    TDI_TRY(decode_dict(self, it, level + 1, &child));
    if (!tdi_starts_with(tdi_batch(child), tdi_batch(td)))
        return damaged("batch size %s does not start with the parent's, %s",
                       TDI_SHOW(tdi_batch(child)), TDI_SHOW(tdi_batch(td)));
    return tdi_edit_put_child(NULL, td, it->key, child);
}

/* The next record is most likely of this table too. If it is damaged, that shows in its turn. */
static void prefetch_next(decoder ahead, const tdi_table *table)
{
    item next;
    if (ahead.at < ahead.end && take_item(&ahead, &next) == TDICT_OK)
        tdi_table_prefetch(table, next.key);
}

static tdict_status decode_dense(decoder *self, const item *it, int level, tdict **out)
{
    tdi_table *table;
    TDI_AUTO_DICT tdict *td = NULL;
    TDI_TRY(tdi_table_new(it->dims, it->record.count, &table));
    TDI_TRY(tdi_dense_new(table, &td));
    table->named = it->record.flags & TDI_RECORD_NAMED;
    for (int d = 0; table->named && d < it->dims.rank; d++)
        TDI_TRY(take_dim_name(self, &table->names[d]));
    for (size_t i = 0; i < it->record.count; i++) {
        item entry;
        TDI_TRY(take_item(self, &entry));
        if (it->record.count >= TDI_UNCACHED_ENTRIES)
            prefetch_next(*self, table);
        tdict_status status = decode_entry(self, &entry, level, td);
        if (!status && table->live != i + 1)
            status = damaged("the key occurs twice");
        TDI_TRY(tdi_in_name(status, entry.key));
    }
    *out = TDI_TAKE(td);
    return TDICT_OK;
}

static tdict_status decode_stack(decoder *self, const item *it, int level, tdict **out)
{
    if (!it->record.count || it->record.stack_dim >= TDICT_MAX_RANK)
        return damaged("a stack of %" PRIu64 " along dim %" PRIu64, it->record.count,
                       it->record.stack_dim);
    TDI_ENTRY(name);
    if (it->record.flags & TDI_RECORD_NAMED)
        TDI_TRY(take_dim_name(self, &name.field));
    TDI_AUTO_LIST tdict_list *members = NULL;
    TDI_TRY(tdi_list_new(it->record.count, &members));
    for (size_t i = 0; i < members->count; i++) {
        item member;
        TDI_TRY(take_item(self, &member));
        TDI_TRY(
            tdi_in_member(decode_dict(self, &member, level + 1, &members->items[i]), (int64_t)i));
    }
    return tdi_stack_new(TDI_TAKE(members), (int)it->record.stack_dim, name.field, out);
}

static tdict_status decode_dict(decoder *self, const item *it, int level, tdict **out)
{
    TDI_TRY(tdi_level_check(level));
    if (it->record.kind != TDI_RECORD_DICT && it->record.kind != TDI_RECORD_STACK)
        return damaged("a record of kind %d where a dict belongs", it->record.kind);
    if (it->record.count > TDICT_MAX_ENTRIES ||
        it->record.count > (size_t)(self->end - self->at) / sizeof(tdi_record))
        return damaged("%" PRIu64 " entries are more than the limit or the key tree allows",
                       it->record.count);
    tdi_name class_name, metadata;
    TDI_TRY(take_attribute(self, it->record.flags & TDI_RECORD_CLASS, &class_name));
    TDI_TRY(take_attribute(self, it->record.flags & TDI_RECORD_METADATA, &metadata));
    TDI_TRY(
        (it->record.kind == TDI_RECORD_DICT ? decode_dense : decode_stack)(self, it, level, out));
    TDI_TRY(class_name.length ? tdi_attach_class(*out, class_name) : TDICT_OK);
    return metadata.length ? tdi_attach_metadata(*out, metadata) : TDICT_OK;
}

tdict_status tdi_header_check(const tdi_header *header, int64_t arena_bytes)
{
    uint64_t size = (uint64_t)arena_bytes;
    if (memcmp(header->magic, TDI_MAGIC, TDI_MIN(size, TDI_MAGIC_BYTES)) != 0)
        return tdi_fail(TDICT_E_FORMAT,
                        "not a tdict file: it does not start with the magic number");
    if (size < sizeof *header)
        return damaged("%" PRIu64 " bytes are too short for the header", size);
    if (!tdi_is_known_version(header->version))
        return tdi_fail(TDICT_E_FORMAT, "format version %u, where this release reads 1 to %d",
                        header->version, TDI_FORMAT_VERSION);
    if (header->role == TDI_ROLE_BOARD)
        return tdi_fail(TDICT_E_FORMAT, "it holds a board; use tdict_board_attach()");
    if (header->role == TDI_ROLE_QUEUE)
        return tdi_fail(TDICT_E_FORMAT, "it holds a queue; use tdict_queue_attach()");
    if (header->role)
        return tdi_fail(TDICT_E_FORMAT, "it has role %" PRIu64 ", which this release does not know",
                        header->role);
    if (header->total_bytes != size)
        return damaged("it has %" PRIu64 " bytes where its header says %" PRIu64, size,
                       header->total_bytes);
    if (header->tree_bytes > TDI_MAX_TREE_BYTES || header->data_offset > size ||
        header->data_offset < sizeof *header + header->tree_bytes ||
        header->data_offset % TDI_ALIGNMENT || tdi_slot_bytes(header) > size - header->data_offset)
        return damaged("the sizes in the header do not add up");
    return TDICT_OK;
}

const tdi_header *tdi_header_in(const tdi_storage *file)
{
    const tdi_header *header = (const tdi_header *)file->base;
    bool is_native = file->size >= (int64_t)sizeof *header && !tdi_header_check(header, file->size);
    return is_native ? header : NULL;
}

static tdict_status decode_root(decoder *self, tdict **out)
{
    item root;
    TDI_AUTO_DICT tdict *td = NULL;
    TDI_TRY(take_item(self, &root));
    TDI_TRY(decode_dict(self, &root, 0, &td));
    if (self->at != self->end)
        return damaged("the key tree goes on after its last entry");
    tdi_arena_hold(td, self->arena);
    tdi_mark_locked(td);
    *out = TDI_TAKE(td);
    return TDICT_OK;
}

tdict_status tdi_tree_decode(const tdi_header *header, const char *tree, tdi_storage *arena,
                             tdi_get_bytes_fn *get_cells, tdict **out)
{
    if (tdi_header_checksum(*header, tree) != header->checksum)
        return damaged("the checksum of the header and key tree is wrong");
    decoder self = {.at = tree,
                    .end = tree + header->tree_bytes,
                    .arena = arena,
                    .get_cells = get_cells,
                    .known_flags = TDI_RECORD_NAMED | TDI_RECORD_PER_ELEMENT,
                    .data_offset = (int64_t)header->data_offset,
                    .data_bytes = (int64_t)(header->total_bytes - header->data_offset)};
    if (header->version >= TDI_VERSION_OF_OVERFLOW)
        self.known_flags |= TDI_RECORD_OVERFLOWS;
    /* Slots are only ever in a file that is mapped as it is. */
    if (header->version >= TDI_VERSION_OF_SLOTS && !get_cells)
        self.known_flags |= TDI_RECORD_SLOTS;
    if (header->version >= TDI_VERSION_OF_ATTRIBUTES)
        self.known_flags |= TDI_ATTRIBUTE_FLAGS;
    self.slots_end = (uint64_t)self.data_bytes;
    self.slots_start = self.slots_end - TDI_MIN(tdi_slot_bytes(header), self.slots_end);
    self.data_bytes = (int64_t)self.slots_start;
    tdict_status status = decode_root(&self, out);
    tdi_field_block_close(self.fields);
    return status && status != TDICT_E_NO_MEMORY ? TDICT_E_FORMAT : status;
}

tdict_status tdi_arena_open(tdi_storage *arena, tdict **out)
{
    tdi_header header = {0};
    memcpy(&header, arena->base, TDI_MIN(sizeof header, (size_t)arena->size));
    TDI_TRY(tdi_header_check(&header, arena->size));
    /* A copy, so that another process cannot change it between the check and the use. */
    TDI_AUTO_FREE char *tree = malloc(header.tree_bytes + 1);
    if (!tree)
        return tdi_no_memory();
    memcpy(tree, arena->base + sizeof header, header.tree_bytes);
    TDI_TRY(tdi_tree_decode(&header, tree, arena, NULL, out));
    tdi_arena_record_padding(*out, arena);
    return TDICT_OK;
}
