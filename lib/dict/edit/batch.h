/* Batch sizes and dim names, and keeping a nested dict's in step with its parent's. */
#ifndef TDI_DICT_EDIT_BATCH_H
#define TDI_DICT_EDIT_BATCH_H

#include "dict/core/handle.h"

/* In these two, a ragged length in the last argument matches anything. */
tdict_status tdi_check_starts_with(tdict_shape shape, tdict_shape batch);
tdict_status tdi_check_batches_agree(tdict_shape batch, tdict_shape parent_batch);

/* Dim 0 exists and is not ragged. `verb` is what was to be done with the rows, for the message. */
tdict_status tdi_check_has_rows(const tdict *td, const char *verb);

/* Before a change of the batch size. */
tdict_status tdi_check_no_dependents(const tdict *td);

/* `value` itself if it has the batch dims and names of `parent`, or else a shallow copy that
 * has. */
tdict_status tdi_fit_under(const tdict *parent, const tdict *value, tdict **out);

#endif
