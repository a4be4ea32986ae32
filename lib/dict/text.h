/* The storage of a non-tensor entry: JSON texts in cells of one width. To the rest of the library
 * it is a leaf whose strides count cells, so views and stacks need nothing of their own for it. */
#ifndef TDI_TEXT_H
#define TDI_TEXT_H

#include "base/buffer.h"
#include "dict/leaf.h"

enum { TDI_SMALLEST_FIXED_CELL = 64 };

typedef struct tdi_text {
    tdi_storage storage; /* `base` is the cells */
    int64_t count;       /* elements */
    int64_t width;       /* of a cell: a value, then NULs. An empty cell is null. */
    bool per_element;    /* or else one cell serves them all */
    tdi_storage *arena;  /* holds the cells, which then cannot grow; NULL if they are malloc's */
    /* The room that a sketch asks for, and where in the arena's data it is. */
    int64_t planned_width, planned_offset;
    bool planned_per_element;
} tdi_text;

static inline tdi_text *tdi_text_of(tdi_storage *storage)
{
    return (tdi_text *)storage;
}

static inline bool tdi_is_one_private_value(const tdi_leaf *leaf)
{
    return tdi_leaf_is_text(leaf) && !tdi_text_of(leaf->storage)->per_element &&
           !leaf->storage->shares_writes;
}

/* Such cells stay on the heap when the leaves beside them are pinned, or on a device. */
bool tdi_is_private_text(const tdi_storage *storage);

/* There is always a cell 0 to read, even in an empty batch. */
static inline int64_t tdi_text_cells(int64_t count, bool per_element)
{
    return per_element && count ? count : 1;
}

/* One value for `count` elements. */
tdict_status tdi_text_new(tdi_name value, int64_t count, tdi_storage **out);

tdi_name tdi_text_at(const tdi_text *text, int64_t element);

/* The cell width for a value of `length` bytes. */
int64_t tdi_text_width_for(size_t length);

/* Make room on the heap, which nothing can observe; give each element the one value, in that room;
 * or do both. */
tdict_status tdi_text_reserve(tdi_text *text, int64_t width, bool per_element);
void tdi_text_spread(tdi_text *text);
tdict_status tdi_text_grow(tdi_text *text, int64_t width, bool per_element);

/* Set a cell that is wide enough. */
void tdi_text_store(tdi_text *text, int64_t cell, tdi_name value);

/* Use the planned cells in an arena instead. */
void tdi_text_settle(tdi_text *text, tdi_storage *arena, int64_t data_offset);

/* The non-tensor part of a plan. Values are copied as they are added. */
typedef struct tdi_text_writes {
    tdi_buffer writes, values;
    uint64_t touched; /* a Bloom filter of the texts in `writes` */
} tdi_text_writes;

/* `dst` and `src` have the same shape. */
tdict_status tdi_text_writes_add(tdi_text_writes *pending, const tdi_leaf *dst,
                                 const tdi_leaf *src);
/* Check that every write can be done, and make room. No value changes. */
tdict_status tdi_text_writes_prepare(tdi_text_writes *pending);
void tdi_text_writes_apply(const tdi_text_writes *pending);
void tdi_text_writes_free(tdi_text_writes *pending);

bool tdi_texts_agree(const tdi_leaf *a, const tdi_leaf *b);

#endif
