/* Writing the key tree of an arena. */
#include "base/crc32.h"
#include "dict/arena/format.h"
#include "dict/core/attributes.h"
#include "dict/non_tensor/text.h"

typedef struct encoder {
    tdi_buffer *tree;
    /* If set, the dict is in use and not a skeleton: its entries should lie in this arena. */
    const tdi_storage *arena;
    int64_t data_offset;
    bool foreign;   /* some entry lies elsewhere */
    unsigned flags; /* of all records */
} encoder;

static void put_padded(encoder *self, tdi_name name)
{
    char *room = tdi_buffer_extend(self->tree, TDI_ROUND_UP(name.length, TDI_RECORD_ALIGNMENT));
    if (room && name.length)
        memcpy(room, name.text, name.length);
}

static void put_record(encoder *self, tdi_record record, tdict_shape dims, tdi_name key)
{
    self->flags |= record.flags;
    record.rank = (uint8_t)dims.rank;
    record.key_bytes = (uint32_t)key.length;
    tdi_buffer_append(self->tree, &record, sizeof record);
    tdi_buffer_append(self->tree, dims.dims, (size_t)dims.rank * sizeof *dims.dims);
    put_padded(self, key);
}

static void put_dim_name(encoder *self, const tdi_field *name)
{
    uint64_t length = name ? name->name.length : TDI_UNNAMED;
    tdi_buffer_append(self->tree, &length, sizeof length);
    if (name)
        put_padded(self, name->name);
}

static void put_attribute(encoder *self, const char *text)
{
    if (!text)
        return;
    tdi_buffer_append(self->tree, &(uint64_t){strlen(text)}, sizeof(uint64_t));
    put_padded(self, tdi_name_of(text));
}

/* The record of a dict or stack, and its attributes. Only the root has a place for metadata. */
static void put_level(encoder *self, tdi_record record, const tdict *td, tdi_name key, int level)
{
    const char *class_name = td->table ? tdict_class_name(td) : NULL;
    const char *metadata = level ? NULL : tdict_metadata(td);
    record.flags |= (class_name ? TDI_RECORD_CLASS : 0) | (metadata ? TDI_RECORD_METADATA : 0);
    put_record(self, record, td->table ? tdi_batch(td) : TDICT_NO_DIMS, key);
    put_attribute(self, class_name);
    put_attribute(self, metadata);
}

static void put_data_entry(encoder *self, const tdi_entry *entry, int64_t rows)
{
    const tdi_field *field = entry->field;
    tdi_record record = {.kind = TDI_RECORD_LEAF,
                         .dtype = (uint8_t)field->dtype,
                         .flags = entry->is_unbatched ? TDI_RECORD_UNBATCHED : 0};
    const tdi_storage *storage = entry->storage;
    int64_t offset = entry->offset - self->data_offset;
    const tdi_text *text = field->kind == TDICT_NON_TENSOR ? tdi_text_of(entry->storage) : NULL;
    if (text) {
        record.kind = TDI_RECORD_TEXT;
        record.flags = (text->per_element ? TDI_RECORD_PER_ELEMENT : 0) |
                       (text->cells.overflow ? TDI_RECORD_OVERFLOWS : 0) |
                       (text->cells.slots ? TDI_RECORD_SLOTS : 0);
        record.cell_bytes = (uint64_t)text->cells.width;
        offset = text->offset;
        storage = text->arena;
        self->foreign |= entry->offset || text->count != rows * field->row_bytes;
    }
    self->foreign |= (entry->strides && !entry->is_unbatched) || storage != self->arena;
    record.offset = (uint64_t)offset;
    put_record(self, record, tdi_features(field), field->name);
    if (text && (text->cells.overflow || text->cells.slots)) {
        tdi_overflow_record overflow = {.bytes = (uint64_t)text->cells.overflow,
                                        .longest = (uint64_t)text->cells.longest};
        if (text->cells.slots)
            overflow.slots = (uint64_t)(offset + text->cells.slots);
        tdi_buffer_append(self->tree, &overflow, sizeof overflow);
    }
}

static tdict_status put_dict(encoder *self, const tdict *td, tdi_name key, int level);

static tdict_status put_stack(encoder *self, const tdict *stack, tdi_name key, int level)
{
    if (tdi_child_count(stack) > TDICT_MAX_ENTRIES)
        return tdi_fail(TDICT_E_LIMIT, "a stack of %zu members is over the limit of %d",
                        tdi_child_count(stack), TDICT_MAX_ENTRIES);
    tdi_record record = {.kind = TDI_RECORD_STACK,
                         .flags = stack->dim_name ? TDI_RECORD_NAMED : 0,
                         .count = tdi_child_count(stack),
                         .stack_dim = (uint64_t)stack->stack_dim};
    put_level(self, record, stack, key, level);
    if (stack->dim_name)
        put_dim_name(self, stack->dim_name);
    TDI_EACH_CHILD (member, stack)
        TDI_TRY(put_dict(self, member, (tdi_name){0}, level + 1));
    return TDICT_OK;
}

static tdict_status put_dict(encoder *self, const tdict *td, tdi_name key, int level)
{
    TDI_TRY(tdi_level_check(level));
    if (td->kind == TDICT_LAZY_STACK)
        return put_stack(self, td, key, level);
    if (!td->identity) {
        self->foreign = true;
        return TDICT_OK;
    }
    const tdi_table *table = td->table;
    tdi_record record = {.kind = TDI_RECORD_DICT, .count = table->live};
    for (int d = 0; d < table->batch.rank; d++)
        record.flags |= table->names[d] ? TDI_RECORD_NAMED : 0;
    put_level(self, record, td, key, level);
    for (int d = 0; record.flags && d < table->batch.rank; d++)
        put_dim_name(self, table->names[d]);
    TDI_TRY(tdi_load_children(td));
    TDI_EACH_ENTRY (entry, table) {
        if (entry->field->kind == TDICT_NESTED)
            TDI_TRY(put_dict(self, tdi_child_at(td, entry->child), entry->field->name, level + 1));
        else
            put_data_entry(self, entry, table->rows);
    }
    return tdi_buffer_status(self->tree);
}

tdict_status tdi_tree_encode(const tdict *skeleton, tdi_buffer *tree, uint32_t *version)
{
    encoder self = {.tree = tree};
    TDI_TRY(put_dict(&self, skeleton, (tdi_name){0}, 0));
    if (self.flags & TDI_ATTRIBUTE_FLAGS)
        *version = TDI_VERSION_OF_ATTRIBUTES;
    if (tree->size > TDI_MAX_TREE_BYTES)
        return tdi_fail(TDICT_E_LIMIT, "a key tree of %zu bytes is over the limit of 512 MiB",
                        tree->size);
    return TDICT_OK;
}

tdict_status tdi_tree_matches(const tdict *td, const tdi_storage *arena, bool *matches)
{
    tdi_header header;
    memcpy(&header, arena->base, sizeof header);
    TDI_BUFFER(tree);
    encoder self = {.tree = &tree, .arena = arena, .data_offset = (int64_t)header.data_offset};
    TDI_TRY(put_dict(&self, td, (tdi_name){0}, 0));
    *matches = !self.foreign && tree.size == header.tree_bytes &&
               sizeof header + tree.size <= (size_t)arena->size &&
               memcmp(tree.data, arena->base + sizeof header, tree.size) == 0;
    return TDICT_OK;
}

uint32_t tdi_header_checksum(tdi_header header, const void *tree)
{
    header.checksum = 0;
    return tdi_crc32(tdi_crc32(0, &header, sizeof header), tree, header.tree_bytes);
}
