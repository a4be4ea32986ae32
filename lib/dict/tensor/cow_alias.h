#ifndef TDI_DICT_TENSOR_COW_ALIAS_H
#define TDI_DICT_TENSOR_COW_ALIAS_H

#include <tdict/tensor.h>

/* The address to give a library that has no read-only tensors, such as PyTorch. The same elements
 * show there, with no copy, and a write by mistake neither crashes nor reaches a segment or file.
 * A page that is written shows the mistake from then on, and no longer others' writes. Private
 * memory, and any that the caller wrapped, is not mapped again: a write does change that.
 * A leaf of a memmap directory whose file has gone is copied, once, if it fits in memory.
 * It is valid as long as the tensor; for a writable one it is the tensor's own.
 * It is TDICT_E_NO_VIEW for a caller's memory that is protected against writes. */
tdict_status tdi_tensor_cow_alias(const tdict_tensor *tensor, void **data);

#endif
