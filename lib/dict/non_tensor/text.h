/* The storage of a non-tensor entry: a JSON text for each element. To the rest of the library it is
 * a leaf whose strides count elements, so views and stacks need nothing of their own for it.
 *
 * On the heap, elements point to immutable strings, which copies share. In an arena they are cells
 * of one width, and the few values that are too long for that lie in an overflow area or in
 * slots. */
#ifndef TDI_DICT_NON_TENSOR_TEXT_H
#define TDI_DICT_NON_TENSOR_TEXT_H

#include "base/buffer.h"
#include "dict/core/leaf.h"

enum { TDI_SMALLEST_CELL = 64, TDI_EVERY_ELEMENT = -1 };

typedef struct tdi_string {
    tdi_refs refs;
    size_t length;
    char text[];
} tdi_string;

/* The room in an arena, in bytes. On the heap and in a skeleton, it is what a copy there would
 *
 * need. */
typedef struct tdi_cells {
    int64_t width;    /* of a cell: a value, then NULs. On the heap, 0 unless room was asked for. */
    int64_t longest;  /* the width that would hold any of the values */
    int64_t overflow; /* for the values that their cells do not hold */
    int64_t slots;    /* or else how far after the cells those are; see slots.h */
    int64_t inherited; /* the width of the slots that it was copied from */
} tdi_cells;

typedef struct tdi_text {
    tdi_storage storage;     /* in an arena, `base` is the cells */
    int64_t count;           /* elements */
    atomic_bool per_element; /* or else they are one value */
    tdi_cells cells;
    int64_t measured; /* the elements that `cells.overflow` accounts for */
    bool may_have_slots;
    bool keeps_slots; /* however few its elements: it may be copied to a buffer with more */
    int64_t sampled_values, sampled_bytes;
    int64_t offset;     /* of the cells in the arena's data */
    tdi_storage *arena; /* NULL on the heap, where the rest applies */
    atomic_uint lock;   /* over what follows, and `cells.longest` */
    uint64_t version;   /* 0 if it has been written to since tdi_text_version() */
    tdi_string *common; /* the value of the elements that have none of their own; NULL is null */
    tdi_string **own;   /* NULL until an element needs it */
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

/* Such values stay on the heap when the leaves beside them are pinned, or on a device. */
bool tdi_is_private_text(const tdi_storage *storage);

/* NULL if there is no memory. */
tdi_string *tdi_string_new(tdi_name json);
void tdi_string_release(tdi_string *string);

/* A value, which stays valid in its scope though another thread replaces it. */
typedef struct tdi_text_value {
    tdi_name json;
    tdi_string *held; /* NULL for one that lies in an arena, or was never written */
} tdi_text_value;

static inline void tdi_text_value_release(tdi_text_value *value)
{
    tdi_string_release(value->held);
}

#define TDI_AUTO_VALUE TDI_CLEANUP(tdi_text_value_release)

#define TDI_NO_JSON ((tdi_name){"", 0})

/* One value for `count` elements, on the heap. TDI_NO_JSON is null. */
tdict_status tdi_text_new(tdi_name json, int64_t count, tdi_storage **out);

tdi_text_value tdi_text_at(const tdi_text *text, int64_t element);

/* Setting a value on the heap: a step that changes nothing and may fail, and one that cannot. The
 * second takes the reference over. Setting one element makes the entry per element. */
tdict_status tdi_text_reserve(tdi_text *text);
void tdi_text_set(tdi_text *text, int64_t element, tdi_string *value);

/* Both steps, with a copy of `json`. */
tdict_status tdi_text_put(tdi_text *text, int64_t element, tdi_name json);

/* The room for any value that `text` has had: the width that was fixed or asked for, which copies
 * keep, and the longest. */
tdi_cells tdi_text_room_of(const tdi_text *text);

/* For a text on the heap: a number that no other text has, and that changes after a write. */
uint64_t tdi_text_version(const tdi_text *text);

/* A per-element entry that is yet to get its first value, as after tdict_empty_like(). */
bool tdi_text_is_blank(const tdi_text *text);

/* The memory that it takes, or would if its values were not shared. */
int64_t tdi_text_bytes(const tdi_text *text);

bool tdi_texts_agree(const tdi_leaf *a, const tdi_leaf *b);

/* The non-tensor part of a transaction. It holds on to the values as they are added. */
typedef struct tdi_text_writes {
    tdi_buffer writes;
    tdi_buffer to_single; /* those to entries that are one value and must stay so */
    uint64_t touched;     /* a Bloom filter of the texts in `to_single` */
} tdi_text_writes;

/* `dst` and `src` have the same shape. */
tdict_status tdi_text_writes_add(tdi_text_writes *self, const tdi_leaf *dst, const tdi_leaf *src);
/* Check that every write can be done, and make room. No value changes. */
tdict_status tdi_text_writes_prepare(tdi_text_writes *self);
/* The same check for values that will go to other elements of the same cells, and so take no room.
 * Adds to `slot_bytes` the most that they will need in slots. */
tdict_status tdi_text_writes_dry_run(const tdi_text_writes *self, int64_t *slot_bytes);
void tdi_text_writes_apply(tdi_text_writes *self);
void tdi_text_writes_free(tdi_text_writes *self);

#endif
