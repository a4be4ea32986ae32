/* Batch sizes and dim names, and keeping a nested dict's in step with its parent's. */
#ifndef TDI_BATCH_H
#define TDI_BATCH_H

#include "dict/handle.h"

/* In these two, a ragged length in the last argument matches anything. */
tdict_status tdi_check_starts_with(tdict_shape shape, tdict_shape batch);
tdict_status tdi_check_batches_agree(tdict_shape batch, tdict_shape parent_batch);

/* `value` itself if it has the batch dims and names of `parent`, or else a shallow copy that has.
 */
tdict_status tdi_fit_under(const tdict *parent, const tdict *value, tdict **out);

/* Name the first `count` dims of a new, unlocked dict and of all that is nested in it. */
tdict_status tdi_name_dims(tdict *td, tdi_field *const *names, int count);

#endif
