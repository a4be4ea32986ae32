/* Working out the batch size of a reshape. */
#ifndef TDI_DICT_VIEW_RESHAPE_H
#define TDI_DICT_VIEW_RESHAPE_H

#include "base/shape.h"

/* `wanted`, with its -1 worked out, if it has as many elements as `batch`. */
tdict_status tdi_infer_batch(tdict_shape batch, tdict_shape wanted, tdi_dims *out);

#endif
