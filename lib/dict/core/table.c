#include "dict/core/table.h"

#include "dict/core/attributes.h"
#include "storage/huge_pages.h"

/* Up to this many entries, a scan is as fast as a hash. */
enum { SCANNED_ENTRIES = 8 };

/* A slot keeps the bits of the hash that did not choose it, so that a search passes over other
 * keys without reading their entries. */
static uint32_t slot_value(uint32_t hash, size_t mask, size_t position)
{
    return (hash & ~(uint32_t)mask) | ((uint32_t)position + 1);
}

static void index_position(tdi_table *table, uint32_t hash, size_t position)
{
    size_t mask = 2 * table->capacity - 1, slot = hash & mask;
    while (table->slots[slot])
        slot = (slot + 1) & mask;
    table->slots[slot] = slot_value(hash, mask, position);
}

/* One block holds the entries and then the slots. */
static tdict_status allocate(tdi_table *table, size_t wanted)
{
    size_t capacity = 4;
    while (capacity < wanted)
        capacity *= 2;
    size_t slots = capacity > SCANNED_ENTRIES ? 2 * capacity : 0;
    size_t bytes = capacity * sizeof(tdi_entry) + slots * sizeof *table->slots;
    tdi_entry *entries = realloc(table->entries, bytes);
    if (!entries)
        return tdi_no_memory();
    if (bytes >= TDI_WORTH_HUGE_PAGES)
        tdict_advise_huge_pages(entries, (int64_t)bytes);
    table->entries = entries;
    table->capacity = capacity;
    table->slots = slots ? (uint32_t *)(entries + capacity) : NULL;
    return TDICT_OK;
}

/* Vacant positions are left out; tdi_table_exchange() indexes one again if it is refilled. */
static void reindex(tdi_table *table)
{
    table->dropped = 0;
    if (!table->slots)
        return;
    memset(table->slots, 0, 2 * table->capacity * sizeof *table->slots);
    TDI_EACH_ENTRY (entry, table)
        index_position(table, entry->field->hash, (size_t)(entry - table->entries));
}

static tdict_status new_unindexed(tdict_shape batch, size_t capacity, tdi_table **out)
{
    TDI_TRY(tdi_shape_check(batch, 1));
    TDI_AUTO_FREE tdi_table *table = malloc(sizeof *table);
    if (!table)
        return tdi_no_memory();
    memset(table, 0, offsetof(tdi_table, batch));
    table->refs = 1;
    table->rows = tdi_numel(batch);
    table->batch.rank = batch.rank;
    for (int d = 0; d < batch.rank; d++) {
        table->batch.size[d] = batch.dims[d];
        table->names[d] = NULL;
    }
    tdi_row_major_strides(batch, 1, table->row_stride);
    TDI_TRY(allocate(table, capacity));
    *out = TDI_TAKE(table);
    return TDICT_OK;
}

tdict_status tdi_table_new(tdict_shape batch, size_t capacity, tdi_table **out)
{
    TDI_TRY(new_unindexed(batch, capacity, out));
    reindex(*out);
    return TDICT_OK;
}

tdict_status tdi_table_new_like(const tdi_table *model, tdict_shape batch, tdi_table **out)
{
    TDI_TRY(new_unindexed(batch, model->capacity, out));
    tdi_table *table = *out;
    table->used = model->used;
    table->dropped = model->dropped;
    memset(table->entries, 0, table->used * sizeof *table->entries);
    if (table->slots)
        memcpy(table->slots, model->slots, 2 * table->capacity * sizeof *table->slots);
    return TDICT_OK;
}

void tdi_entry_clear(tdi_entry *entry)
{
    if (!entry->field && !entry->storage)
        return;
    tdi_field_release(entry->field);
    tdi_storage_drop(entry->storage, 1);
    free(entry->strides);
    tdi_lineage_release(entry->lineage);
    *entry = (tdi_entry){0};
}

void tdi_table_destroy(tdi_table *table)
{
    /* Neighbours mostly share an arena, whose references then go in one step. */
    tdi_storage *storage = table->home;
    size_t references = 1;
    TDI_EACH_ENTRY (entry, table) {
        if (entry->storage != storage) {
            tdi_storage_drop(storage, references);
            storage = entry->storage;
            references = 0;
        }
        references++;
        tdi_field_release(entry->field);
        if (entry->strides)
            free(entry->strides);
        if (entry->lineage)
            tdi_lineage_release(entry->lineage);
    }
    tdi_storage_drop(storage, references);
    for (int d = 0; table->named && d < table->batch.rank; d++)
        tdi_field_release(table->names[d]);
    for (size_t i = 0; TDI_UNLIKELY(tdi_has_attributes(table)) && i < TDI_COUNT(table->attributes);
         i++)
        tdi_attribute_release(table->attributes[i]);
    free(table->entries);
    free(table);
}

static tdi_entry *scan_for(const tdi_table *table, tdi_name name)
{
    TDI_EACH_ENTRY (entry, table)
        if (tdi_same_name(entry->field->name, name))
            return entry;
    return NULL;
}

static tdi_entry *probe_for(const tdi_table *table, tdi_name name, uint32_t hash)
{
    size_t mask = 2 * table->capacity - 1;
    for (size_t slot = hash & mask; table->slots[slot]; slot = (slot + 1) & mask) {
        size_t position = (table->slots[slot] & mask) - 1;
        if ((table->slots[slot] ^ hash) & ~mask || position >= table->used)
            continue;
        tdi_entry *entry = &table->entries[position];
        if (entry->field && tdi_same_name(entry->field->name, name))
            return entry;
    }
    return NULL;
}

tdi_entry *tdi_table_find(const tdi_table *table, tdi_name name)
{
    return table->slots ? probe_for(table, name, tdi_name_hash(name)) : scan_for(table, name);
}

tdi_entry *tdi_table_find_field(const tdi_table *table, const tdi_field *field)
{
    return table->slots ? probe_for(table, field->name, field->hash) : scan_for(table, field->name);
}

void tdi_table_prefetch(const tdi_table *table, tdi_name name)
{
    __builtin_prefetch(&table->slots[tdi_name_hash(name) & (2 * table->capacity - 1)], 1);
}

tdict_status tdi_table_extend(tdi_table *table, const tdi_field *field, size_t *position)
{
    if (table->live >= TDICT_MAX_ENTRIES)
        return tdi_fail(TDICT_E_LIMIT, "the dict is at the limit of %d entries in one level",
                        TDICT_MAX_ENTRIES);
    if (table->used == table->capacity) {
        TDI_TRY(allocate(table, 2 * table->capacity));
        reindex(table);
    }
    *position = table->used++;
    table->entries[*position] = (tdi_entry){0};
    if (table->slots)
        index_position(table, field->hash, *position);
    return TDICT_OK;
}

static bool is_indexed(const tdi_table *table, uint32_t hash, size_t position)
{
    size_t mask = 2 * table->capacity - 1;
    for (size_t slot = hash & mask; table->slots[slot]; slot = (slot + 1) & mask)
        if (table->slots[slot] == slot_value(hash, mask, position))
            return true;
    return false;
}

tdi_entry tdi_table_exchange(tdi_table *table, size_t position, tdi_entry entry)
{
    tdi_entry old = table->entries[position];
    table->entries[position] = entry;
    if (old.field) {
        table->live--;
        table->stored -= old.field->kind != TDICT_NESTED;
        table->in_latest -=
            table->in_latest && old.field->kind == TDICT_LEAF && old.storage == table->latest;
    }
    if (entry.field) {
        tdi_table_fill(table, position, entry);
        if (table->slots && !is_indexed(table, entry.field->hash, position))
            index_position(table, entry.field->hash, position);
    }
    return old;
}

void tdi_table_compact(tdi_table *table)
{
    for (; table->used && !table->entries[table->used - 1].field; table->used--)
        table->dropped++;
    /* Waiting for a share of the capacity keeps the cost of reindexing constant per removal. */
    if (table->used - table->live <= TDI_MAX(table->live, table->capacity / 8) &&
        table->dropped <= table->capacity / 2)
        return;
    size_t kept = 0;
    TDI_EACH_ENTRY (entry, table)
        table->entries[kept++] = *entry;
    table->used = kept;
    reindex(table);
}

void tdi_table_name_dim(tdi_table *table, int dim, tdi_field *name)
{
    tdi_field *old = table->names[dim];
    table->names[dim] = tdi_field_retain(name);
    table->named |= name != NULL;
    tdi_field_release(old);
}
