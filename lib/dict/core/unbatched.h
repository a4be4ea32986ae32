/* tensordict's UnbatchedTensor: one tensor for the whole batch. Here it is a leaf that is expanded
 * over the batch dims, so every row has all of it and no other code need know. Its entry has a mark
 * for the writers of files, which views keep. A copy has an ordinary leaf. */
#ifndef TDI_DICT_CORE_UNBATCHED_H
#define TDI_DICT_CORE_UNBATCHED_H

#include "dict/core/leaf.h"

/* Make `leaf`, which has only its own dims, one that any dict takes as unbatched. */
static inline void tdi_mark_unbatched(tdi_leaf *leaf)
{
    leaf->is_unbatched = true;
    leaf->field = NULL;
}

/* Take the batch dims off an unbatched leaf. */
void tdi_leaf_unbatch(tdi_leaf *leaf);

/* tdi_leaf_to_entry() for an unbatched leaf, whatever batch dims it has had. */
tdict_status tdi_unbatched_to_entry(const tdi_leaf *leaf, tdi_name name, tdi_field *like,
                                    tdict_shape batch, tdi_entry *entry);

/* At any depth. */
bool tdi_has_unbatched(const tdict *td);

#endif
