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

/** A row-major copy in new memory, at a place as in tdict_tensor_new(). A NULL place is the device
 *  that @p tensor is on. */
TDICT_API tdict_status tdict_tensor_clone(const tdict_tensor *tensor, const tdict_place *place,
                                          tdict_tensor **out);

/** Move the values to @p device, unless they are there already. The CPU means the heap. The handle
 *  then describes the new memory, and other views of the leaf become stale, as in tdict_move_(). A
 *  tensor in shm or a shared file is TDICT_E_STATE. No other thread may be using the handle. */
TDICT_API tdict_status tdict_tensor_move_(tdict_tensor *tensor, tdict_device device);

/** Copy the values into the memory of @p target, which has the same shape, and then empty
 *  @p source: it lets its memory go, keeps its dtype and device, and has shape [0]. */
TDICT_API tdict_status tdict_tensor_move_into_(tdict_tensor *source, const tdict_tensor *target);

/** A tensor over the caller's memory, which is not copied. If the memory is inside one of this
 *  library's own segments or files, the tensor retains that segment or file instead, and @p release
 *  is called at once. Any other host memory counts as the CPU's, whatever device @p array names.
 *  @param release  Called with @p context, on any thread, once no tensor, dict or view uses the
 *                  memory; not called if this call fails. NULL if the memory outlives them all. */
TDICT_API tdict_status tdict_tensor_wrap(const tdict_array *array, void (*release)(void *context),
                                         void *context, tdict_tensor **out);

/** A tensor over a part of the memory of @p base, which it keeps alive just as @p base does. Use it
 *  when another library returns a tensor that you exported, or a slice of one: wrapping that again
 *  would keep a growing chain of wrappers alive. TDICT_E_ARG unless @p array lies between the first
 *  and last byte of @p base. */
TDICT_API tdict_status tdict_tensor_view(const tdict_tensor *base, const tdict_array *array,
                                         tdict_tensor **out);

/** The tensor's address, dtype, device, shape and strides. Valid as long as the tensor. If its leaf
 *  has moved and the tensor follows, this call updates the address. If the tensor is stale, this
 *  call sets TDICT_NO_WRITE. */
TDICT_API const tdict_array *tdict_tensor_array(const tdict_tensor *tensor);

/** Take another reference. Returns @p tensor. */
TDICT_API tdict_tensor *tdict_tensor_retain(tdict_tensor *tensor);

/** Drop a reference. NULL is fine. */
TDICT_API void tdict_tensor_release(tdict_tensor *tensor);

/** Defined by DLPack 1.x, in its own dlpack.h. */
struct DLManagedTensorVersioned;

/** Export the tensor, without a copy, to another library, which calls the result's deleter when it
 *  is done. For a tensor on a GPU, see tdict_tensor_ready_on(). */
TDICT_API tdict_status tdict_tensor_to_dlpack(const tdict_tensor *tensor,
                                              struct DLManagedTensorVersioned **out);

/** Wrap another library's tensor. On success the library owns @p managed and calls its deleter. */
TDICT_API tdict_status tdict_tensor_from_dlpack(struct DLManagedTensorVersioned *managed,
                                                tdict_tensor **out);

TDICT_END_DECLS

#endif
