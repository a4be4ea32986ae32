/** @file
 * Tensors: an array together with a reference to the memory that it describes.
 */
#ifndef TDICT_TENSOR_H
#define TDICT_TENSOR_H

#include <tdict/types.h>

TDICT_BEGIN_DECLS

typedef struct tdict_tensor tdict_tensor;

/** A new row-major tensor of zeros on the heap. */
TDICT_API tdict_status tdict_tensor_new(tdict_dtype dtype, tdict_shape shape, tdict_tensor **out);

/** A tensor over the caller's memory, which is not copied. Memory inside one of this library's
 *  own segments or files is recognised as such: the tensor holds on to that, and the caller's
 *  claim is released at once.
 *  @param release  Called with @p context, on any thread, once no tensor, dict or view uses the
 *                  memory; not called if this call fails. NULL if the memory outlives them all. */
TDICT_API tdict_status tdict_tensor_wrap(const tdict_array *array, void (*release)(void *context),
                                         void *context, tdict_tensor **out);

/** A tensor over a part of the memory of @p base, which it keeps alive in the same way. For memory
 *  that was lent out and comes back, where wrapping it again would build a chain of loans.
 *  TDICT_E_ARG unless @p array lies between the first and last byte of @p base. */
TDICT_API tdict_status tdict_tensor_view(const tdict_tensor *base, const tdict_array *array,
                                         tdict_tensor **out);

/** The address to give a library that has no read-only tensors, such as PyTorch. The same elements
 *  show there, with no copy, and a write by mistake neither crashes nor reaches a segment or file.
 *  A page that is written shows the mistake from then on, and no longer others' writes. Private
 *  memory, and any that the caller wrapped, is not mapped again: a write does change that.
 *  A leaf of a memmap directory whose file has gone is copied, once, if it fits in memory.
 *  It is valid as long as the tensor; for a writable one it is the tensor's own.
 *  @return TDICT_E_NO_VIEW for a caller's memory that is protected against writes. */
TDICT_API tdict_status tdict_tensor_shield(const tdict_tensor *tensor, void **data);

/** The tensor's address, dtype, device, shape and strides. Valid as long as the tensor. */
TDICT_API const tdict_array *tdict_tensor_array(const tdict_tensor *tensor);

/** Take another reference. Returns @p tensor. */
TDICT_API tdict_tensor *tdict_tensor_retain(tdict_tensor *tensor);

/** Drop a reference. NULL is fine. */
TDICT_API void tdict_tensor_release(tdict_tensor *tensor);

/** Defined by DLPack 1.x, in its own dlpack.h. */
struct DLManagedTensorVersioned;

/** Lend the memory to another library, which calls the result's deleter when it is done. */
TDICT_API tdict_status tdict_tensor_to_dlpack(tdict_tensor *tensor,
                                              struct DLManagedTensorVersioned **out);

/** Wrap another library's tensor. On success the library owns @p managed and calls its deleter. */
TDICT_API tdict_status tdict_tensor_from_dlpack(struct DLManagedTensorVersioned *managed,
                                                tdict_tensor **out);

TDICT_END_DECLS

#endif
