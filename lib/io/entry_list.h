/* All that a dict holds, as a flat list in depth-first order, with sub-dicts resolved to views of
 * their parents. */
#ifndef TDI_IO_ENTRY_LIST_H
#define TDI_IO_ENTRY_LIST_H

#include "base/buffer.h"
#include "dict/core/handle.h"
#include "dict/core/leaf.h"

typedef enum tdi_item_kind {
    TDI_DICT_ITEM,
    TDI_STACK_ITEM,
    TDI_LEAF_ITEM,
    TDI_TEXT_ITEM
} tdi_item_kind;

typedef struct tdi_item {
    tdi_item_kind kind;
    /* The dict or stack itself, or else the dense dict that has the entry. It may have picks. */
    tdict *td;
    const tdi_entry *entry; /* NULL for the root and for members */
    int64_t position;       /* of a member */
    size_t up, extent; /* how far back its parent is; how many items it is, contents included */
    int64_t bytes;     /* of a leaf */
    int64_t offset;    /* for a format to use */
} tdi_item;

typedef struct tdi_entry_list {
    tdi_buffer list;
    tdi_item *root, *end;
    int64_t bytes;       /* of all leaves */
    tdi_buffer metadata; /* see tdi_metadata_choose() */
} tdi_entry_list;

#define TDI_ENTRY_LIST(name) TDI_CLEANUP(tdi_entry_list_free) tdi_entry_list name = {0}

tdict_status tdi_list_entries(const tdict *td, tdi_entry_list *out);
void tdi_entry_list_free(tdi_entry_list *all);

/* The body sees `item` at each item directly inside `parent`, or at each leaf of all. */
#define TDI_EACH_INSIDE(item, parent)                                                              \
    for (const tdi_item *(item) = (parent) + 1; (item) != (parent) + (parent)->extent;             \
         (item) += (item)->extent)
#define TDI_EACH_LEAF(item, all)                                                                   \
    for (tdi_item * (item) = (all)->root; (item) != (all)->end; (item)++)                          \
        if ((item)->kind == TDI_LEAF_ITEM)

static inline tdi_name tdi_item_key(const tdi_item *item)
{
    return item->entry->field->name;
}

static inline tdict_dtype tdi_item_dtype(const tdi_item *item)
{
    return item->entry->field->dtype;
}

/* Of a leaf or non-tensor entry. An unbatched leaf has only its own dims. */
tdi_dims tdi_item_shape(const tdi_item *item);
tdi_shape_text tdi_item_shape_text(const tdi_item *item);
tdict_status tdi_item_leaf(const tdi_item *item, tdi_leaf *leaf);

/* Append a non-tensor entry as JSON: nested lists if `*per_element` comes back true. */
tdict_status tdi_item_print_text(const tdi_item *item, tdi_buffer *out, bool *per_element);

/* Append a dim's name, or those of all of a dict's dims as a list; null stands for none. */
void tdi_print_dim_name(const tdi_field *name, tdi_buffer *out);
void tdi_print_dim_names(const tdict *td, tdi_buffer *out);
bool tdi_has_dim_names(const tdict *td);

/* Add the item's whole key to a failure. */
tdict_status tdi_in_item(tdict_status status, const tdi_item *item);

/* For those of tensordict's formats that cannot mark a leaf as unbatched. */
tdict_status tdi_refuse_unbatched(const tdi_entry_list *all);

#define tdi_cannot_hold(item, format, ...)                                                         \
    tdi_in_item(tdi_fail(TDICT_E_UNSUPPORTED,                                                      \
                         "this format cannot hold " format "; a native file can", ##__VA_ARGS__),  \
                item)

#endif
