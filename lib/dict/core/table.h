/* One level of a dense dict: its entries in order, and a hash index over them. A table is shared
 * between a dict and its views, and is changed only by a sole owner. */
#ifndef TDI_DICT_CORE_TABLE_H
#define TDI_DICT_CORE_TABLE_H

#include "dict/backing/lineage.h"
#include "dict/core/field.h"

typedef struct tdi_entry {
    tdi_field *field; /* NULL where an entry was removed: the others keep their positions */
    tdi_storage *storage;
    union {
        int64_t offset; /* of the first element, from storage->base */
        size_t child;   /* where a nested dict is among the children of the handle */
    };
    int64_t *strides; /* in bytes, for batch and feature dims; NULL if row-major */
    /* For an entry made from a view: its offset in the whole leaf, and whether it is a part. */
    int64_t within : 62;
    uint64_t is_part : 1;
    uint64_t is_unbatched : 1; /* see unbatched.h */
    tdi_lineage *lineage;
} tdi_entry;

/* The offset of the whole leaf, by which a forward is found. */
static inline int64_t tdi_entry_start(const tdi_entry *entry)
{
    return entry->offset - entry->within;
}

typedef struct tdi_attribute tdi_attribute;

/* After [envs, time] was flattened, each environment's rows are a run of `length`, and the first
 * row is step `phase` of its run. The length is 0 in any other dict. */
typedef struct tdi_runs {
    int64_t length, phase;
} tdi_runs;

typedef struct tdi_table {
    tdi_entry *entries;
    size_t used, live, capacity;
    uint32_t *slots; /* 2 * capacity of them, which lead to positions; NULL for a few entries */
    size_t dropped;  /* slots that lead to positions which were given up at the end */
    int widest;      /* no entry has more feature dims */
    bool named;
    int64_t rows;
    tdi_runs runs;
    tdi_refs refs;
    size_t stored; /* leaves and non-tensor entries */
    /* The storage of the latest leaf put in, and a lower bound on the leaves that have it. */
    tdi_storage *latest;
    size_t in_latest;
    tdi_storage *home; /* keeps the arena, or names the device, of a dict with no leaf to do it */
    tdi_attribute *attributes[2]; /* see attributes.h */
    tdi_dims batch;
    int64_t row_stride[TDICT_MAX_RANK];
    tdi_field *names[TDICT_MAX_RANK];
} tdi_table;

static inline bool tdi_has_attributes(const tdi_table *table)
{
    return (uintptr_t)table->attributes[0] | (uintptr_t)table->attributes[1];
}

/* How many rows of an entry an arena holds. */
static inline int64_t tdi_stored_rows(const tdi_table *table, const tdi_entry *entry)
{
    return TDI_UNLIKELY(entry->is_unbatched) ? 1 : table->rows;
}

/* The body sees `entry` at each entry that has not been removed. */
#define TDI_EACH_ENTRY(entry, table)                                                               \
    for (tdi_entry * (entry) = (table)->entries; (entry) != (table)->entries + (table)->used;      \
         (entry)++)                                                                                \
        if ((entry)->field)

tdict_status tdi_table_new(tdict_shape batch, size_t capacity, tdi_table **out);

/* A table whose positions are all vacant, ready to take the keys that `model` has at them. */
tdict_status tdi_table_new_like(const tdi_table *model, tdict_shape batch, tdi_table **out);

void tdi_table_destroy(tdi_table *table);

static inline void tdi_table_release(tdi_table *table)
{
    if (table && tdi_ref_drop(&table->refs, 1))
        tdi_table_destroy(table);
}

static inline void tdi_table_release_at(tdi_table **table)
{
    tdi_table_release(*table);
}

#define TDI_AUTO_TABLE TDI_CLEANUP(tdi_table_release_at)

tdi_entry *tdi_table_find(const tdi_table *table, tdi_name name);
tdi_entry *tdi_table_find_field(const tdi_table *table, const tdi_field *field);

/* Find the key of `field`, which in a dict of like structure is at the same position. */
static inline tdi_entry *tdi_table_match(const tdi_table *table, const tdi_field *field,
                                         size_t position)
{
    const tdi_field *guess = position < table->used ? table->entries[position].field : NULL;
    if (TDI_LIKELY(guess == field) ||
        (guess && guess->hash == field->hash && tdi_same_name(guess->name, field->name)))
        return &table->entries[position];
    return tdi_table_find_field(table, field);
}

/* Prefetch the slot of a key, in a table too large for the nearest caches. */
enum { TDI_UNCACHED_ENTRIES = 1 << 16 };
void tdi_table_prefetch(const tdi_table *table, tdi_name name);

/* Add a vacant position for the key of `field`. */
tdict_status tdi_table_extend(tdi_table *table, const tdi_field *field, size_t *position);

/* Put `entry`, which may be empty, at a position made for its key, and return what was there. */
tdi_entry tdi_table_exchange(tdi_table *table, size_t position, tdi_entry entry);

/* The same for a vacant position of tdi_table_new_like() at which the model has that key. */
static inline void tdi_table_fill(tdi_table *table, size_t position, tdi_entry entry)
{
    table->entries[position] = entry;
    table->live++;
    table->widest = TDI_MAX(table->widest, entry.field->rank);
    table->stored += entry.field->kind != TDICT_NESTED;
    if (entry.field->kind == TDICT_LEAF) {
        table->in_latest = (entry.storage == table->latest ? table->in_latest : 0) + 1;
        table->latest = entry.storage;
    }
}

/* If it is known to hold only leaves of one storage, and nested dicts: that storage. */
static inline tdi_storage *tdi_table_sole_storage(const tdi_table *table)
{
    return table->stored && table->in_latest == table->stored ? table->latest : NULL;
}

/* Give up the vacant positions at the end, and close up the others if there are many. */
void tdi_table_compact(tdi_table *table);

void tdi_table_name_dim(tdi_table *table, int dim, tdi_field *name);

/* The storage of a leaf whose rows are simply adjacent runs of bytes in it; or else NULL. */
static inline const tdi_storage *tdi_plain_storage(const tdi_entry *entry)
{
    bool plain = entry->field->kind == TDICT_LEAF && !entry->strides;
    const tdi_storage *storage = plain ? tdi_storage_if_loaded(entry->storage) : NULL;
    bool in_place = storage && !atomic_load_explicit(&storage->forward_count, memory_order_relaxed);
    return TDI_LIKELY(in_place) ? storage : NULL;
}

void tdi_entry_clear(tdi_entry *entry);
#define TDI_ENTRY(name) TDI_CLEANUP(tdi_entry_clear) tdi_entry name = {0}

#endif
