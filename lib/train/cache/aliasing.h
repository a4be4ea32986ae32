/* Whether the elements of a table share memory, as tied leaves do. A cache would give each a slot
 * of its own, and write the stale one back over the other. */
#ifndef TDI_TRAIN_CACHE_ALIASING_H
#define TDI_TRAIN_CACHE_ALIASING_H

#include <tdict/types.h>

/* For a dense dict with one batch dim. It may report aliasing for leaves that interleave within a
 * row. */
tdict_status tdi_may_alias(const tdict *table, bool *out);

#endif
