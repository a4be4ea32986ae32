/* Following a key through a dict of any kind. */
#ifndef TDI_DICT_CORE_LOOKUP_H
#define TDI_DICT_CORE_LOOKUP_H

#include "dict/core/leaf.h"
#include "dict/view/derive.h"
#include "dict/write/txn.h"

typedef tdict_status tdi_visit_fn(void *context, const tdi_cursor *at, const tdi_entry *entry,
                                  const tdi_stack_position *stacks);

/* Call `visit` on the entry at `key`: once, or once for each member of the stacks on the way. */
tdict_status tdi_visit(const tdict *td, const tdi_map *map, tdict_key key, tdi_visit_fn *visit,
                       void *context);

/* The leaf of a visited entry, which must be of `kind`. */
tdict_status tdi_visited_leaf(const tdi_cursor *at, const tdi_entry *entry, tdict_entry_kind kind,
                              tdi_leaf *leaf);

/* The leaf or non-tensor entry at `key`, if it has one address. `kind` is 0 to accept either. */
tdict_status tdi_find_leaf(const tdict *td, tdict_key key, tdict_entry_kind kind, tdi_leaf *leaf);

/* The same, with the lineage that an entry or tensor which is made of it needs. */
typedef struct tdi_kept_leaf {
    tdict_entry_kind kind;
    tdi_lineage *held[2];
    tdi_leaf leaf;
} tdi_kept_leaf;

static inline void tdi_kept_leaf_clear(tdi_kept_leaf *kept)
{
    tdi_lineage_release_at(&kept->held[0]);
    tdi_lineage_release_at(&kept->held[1]);
}

#define TDI_KEPT_LEAF(name)                                                                        \
    TDI_CLEANUP(tdi_kept_leaf_clear) tdi_kept_leaf name;                                           \
    (name).held[0] = (name).held[1] = NULL

tdict_status tdi_find_leaf_to_keep(const tdict *td, tdict_key key, tdict_entry_kind kind,
                                   tdi_kept_leaf *out);

/* Copy the entry at `key` into a leaf of its shape: as part of a transaction, or at once. */
tdict_status tdi_txn_read_entry(tdi_txn *txn, const tdict *td, tdict_key key, const tdi_leaf *into);
tdict_status tdi_read_entry(const tdict *td, tdict_key key, const tdi_leaf *into);

/* A row-major copy of a non-tensor entry. `shape` has rank 0 if one value serves the whole
 * batch. */
tdict_status tdi_read_text(const tdict *td, tdict_key key, tdi_dims *shape, tdi_storage **out);

/* The kind of the entry at `key`; 0 unless every member on the way has one of the same kind. */
tdict_entry_kind tdi_kind_at(const tdict *td, tdict_key key);

#endif
