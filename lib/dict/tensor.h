#ifndef TDI_TENSOR_H
#define TDI_TENSOR_H

#include "dict/leaf.h"

#include <tdict/tensor.h>

/* For a leaf that has storage and no picks. */
tdict_status tdi_tensor_of_leaf(const tdi_leaf *leaf, tdict_tensor **out);
void tdi_leaf_of_tensor(const tdict_tensor *tensor, tdi_leaf *leaf);

#endif
