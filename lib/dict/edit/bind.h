/* Binding keys to values in a dict of any kind. */
#ifndef TDI_DICT_EDIT_BIND_H
#define TDI_DICT_EDIT_BIND_H

#include "dict/core/leaf.h"
#include "dict/edit/edit.h"

/* Exactly one of the first four fields is set, and all are borrowed. For `text` and `zeros`,
 * storage is made to fit the dict that receives them. */
typedef struct tdi_value {
    const tdi_leaf *leaf;
    tdict *dict;
    const tdi_name *text; /* one JSON value for the whole batch */
    tdict_dtype zeros;    /* a new leaf, with `features` */
    tdict_shape features;
    const tdict_place *place; /* of the zeros; may be NULL */
    uint64_t walk;            /* with `zeros`, since a stack may hold one dict twice */
    tdi_field *like;          /* a field that may serve again */
} tdi_value;

/* The value of an entry of a dense dict. `leaf` is room for it to point at. */
tdict_status tdi_value_of_entry(const tdict *td, const tdi_entry *entry, tdi_leaf *leaf,
                                tdi_value *value);

tdict_status tdi_bind(tdi_edit *edit, tdict *td, tdict_key key, const tdi_value *value);

/* For one level of a dense dict. `edit` may be NULL while `td` is new. */
tdict_status tdi_bind_here(tdi_edit *edit, tdict *td, tdi_name name, const tdi_value *value);

/* tdict_update(), as a part of an edit. */
tdict_status tdi_bind_all(tdi_edit *edit, tdict *td, const tdict *src);

/* Call `visit` on each member of `stack`, with the slice of `src` that belongs to it. */
typedef tdict_status tdi_member_fn(void *context, tdict *member, const tdict *slice);
tdict_status tdi_each_member_slice(tdict *stack, const tdict *src, tdi_member_fn *visit,
                                   void *context);

/* Remove `key` from every member that has it, and count them. */
tdict_status tdi_unbind_key(tdi_edit *edit, tdict *td, tdict_key key, size_t *removed);

/* Give `td` a full-size entry of zeros for each key of `src` that it lacks. Nothing is deferred. */
tdict_status tdi_add_missing(tdi_edit *edit, tdict *td, const tdict *src);

/* The same for a write to the rows of `map`, which leaves other members of a stack as they are. */
tdict_status tdi_add_missing_at(tdi_edit *edit, tdict *td, const tdi_map *map, const tdict *src);

/* tdi_edit_end(), after doing the writes that binding in sub-dicts has left for last. */
tdict_status tdi_bind_end(tdi_edit *edit, tdict_status status);

/* For a caller that does those writes in a transaction of its own, and frees them after it. */
struct tdi_txn;
tdict_status tdi_queue_deferred(tdi_edit *edit, struct tdi_txn *txn);
void tdi_free_deferred(tdi_edit *edit);

/* One tdi_bind() as an edit of its own. */
tdict_status tdi_bind_one(tdict *td, tdict_key key, const tdi_value *value);

#endif
