/* Ties: keys that have the very same leaf, like tied weights. A move copies such a leaf once. */
#ifndef TDI_DICT_BACKING_TIES_H
#define TDI_DICT_BACKING_TIES_H

#include "base/buffer.h"
#include "dict/core/handle.h"

/* Remove all but the first key of each tie from `copy`, which owns its tables, and list the removed
 * ones in `ties`. Leaves for which `stays` is true are skipped. */
tdict_status tdi_ties_take_out(tdict *copy, bool (*stays)(const tdi_storage *, const void *),
                               const void *context, tdi_buffer *ties);

/* `moved` has all the keys again, in their places. Give the others the leaf of the first. */
tdict_status tdi_ties_restore(tdict *moved, const tdi_buffer *ties);

#endif
