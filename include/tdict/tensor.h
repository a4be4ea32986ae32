/** @file
 * Tensors: an array together with a reference to the memory that it describes.
 */
#ifndef TDICT_TENSOR_H
#define TDICT_TENSOR_H

#include <tdict/backing.h>

TDICT_BEGIN_DECLS

typedef struct tdict_tensor tdict_tensor;

/** A new row-major tensor of zeros: on the heap (NULL), in pinned memory or on a device. */
TDICT_API tdict_status tdict_tensor_new(tdict_dtype dtype, tdict_shape shape,
                                        const tdict_place *place, tdict_tensor **out);

/** A row-major copy in new memory, at a place as in tdict_tensor_new(). NULL is its own device. */
TDICT_API tdict_status tdict_tensor_clone(const tdict_tensor *tensor, const tdict_place *place,
                                          tdict_tensor **out);

/** Take the values to @p device, unless they are there; on the CPU they go to the heap. The handle
 *  then describes the new memory, and other views of the leaf become stale, as in tdict_move_().
 *  What is in shm or a shared file is TDICT_E_STATE. No other thread may be using the handle. */
TDICT_API tdict_status tdict_tensor_move_(tdict_tensor *tensor, tdict_device device);

/** Copy the values into the memory of @p target, which has the same shape, and then empty
 *  @p source: it lets its memory go, keeps its dtype and device, and has shape [0]. */
TDICT_API tdict_status tdict_tensor_move_into_(tdict_tensor *source, const tdict_tensor *target);

/** A tensor over the caller's memory, which is not copied. Memory inside one of this library's
 *  own segments or files is recognised as such: the tensor holds on to that, and the caller's
 *  claim is released at once. Other host memory is on the CPU, whatever @p array says.
 *  @param release  Called with @p context, on any thread, once no tensor, dict or view uses the
 *                  memory; not called if this call fails. NULL if the memory outlives them all. */
TDICT_API tdict_status tdict_tensor_wrap(const tdict_array *array, void (*release)(void *context),
                                         void *context, tdict_tensor **out);

/** A tensor over a part of the memory of @p base, which it keeps alive in the same way. For memory
 *  that was lent out and comes back, where wrapping it again would build a chain of loans.
 *  TDICT_E_ARG unless @p array lies between the first and last byte of @p base. */
TDICT_API tdict_status tdict_tensor_view(const tdict_tensor *base, const tdict_array *array,
                                         tdict_tensor **out);

/** The tensor's address, dtype, device, shape and strides. Valid as long as the tensor. If its leaf
 *  has moved, this call brings the address up to date, or if it is stale sets TDICT_NO_WRITE. */
TDICT_API const tdict_array *tdict_tensor_array(const tdict_tensor *tensor);

/** Take another reference. Returns @p tensor. */
TDICT_API tdict_tensor *tdict_tensor_retain(tdict_tensor *tensor);

/** Drop a reference. NULL is fine. */
TDICT_API void tdict_tensor_release(tdict_tensor *tensor);

/** Defined by DLPack 1.x, in its own dlpack.h. */
struct DLManagedTensorVersioned;

/** Lend the memory to another library, which calls the result's deleter when it is done. For
 *  a tensor on a GPU, see tdict_tensor_ready_on(). */
TDICT_API tdict_status tdict_tensor_to_dlpack(const tdict_tensor *tensor,
                                              struct DLManagedTensorVersioned **out);

/** Wrap another library's tensor. On success the library owns @p managed and calls its deleter. */
TDICT_API tdict_status tdict_tensor_from_dlpack(struct DLManagedTensorVersioned *managed,
                                                tdict_tensor **out);

TDICT_END_DECLS

#endif
