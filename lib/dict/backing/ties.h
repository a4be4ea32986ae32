/* Keys that have the very same leaf, which a move copies once. */
#ifndef TDI_DICT_BACKING_TIES_H
#define TDI_DICT_BACKING_TIES_H

#include "base/buffer.h"
#include "dict/core/handle.h"

/* Leave only the first key of each tie in `copy`, whose tables are its own, and note the others in
 * `ties`. Leaves that `stay` are passed over. */
tdict_status tdi_ties_take_out(tdict *copy, bool (*stays)(const tdi_storage *, const void *),
                               const void *context, tdi_buffer *ties);

/* `moved` has all the keys again, in their places. Give the others the leaf of the first. */
tdict_status tdi_ties_restore(tdict *moved, const tdi_buffer *ties);

#endif
