/** @file
 * Making a dict, reading its entries and changing its structure.
 *
 * Every leaf's shape starts with the batch size of the dict that holds it; the dims after that are
 * its feature dims. A nested dict's batch size starts with its parent's and may be longer. Entries
 * keep their order of insertion. Calls that add an entry create the nested dicts on its path.
 *
 * On a lazy stack a change goes to every member, and on a sub-dict to the parent.
 */
#ifndef TDICT_DICT_H
#define TDICT_DICT_H

#include <tdict/tensor.h>

TDICT_BEGIN_DECLS

/** A new, empty, dense dict. */
TDICT_API tdict_status tdict_new(tdict_shape batch_size, tdict **out);

/** Take another reference. Returns @p td. */
TDICT_API tdict *tdict_retain(tdict *td);

/** Drop a reference. NULL is fine. */
TDICT_API void tdict_release(tdict *td);

/** @name Batch size and dim names
 *  @{ */

/** The batch size, valid until it changes. Where a lazy stack's members disagree, the length is -1.
 */
TDICT_API tdict_shape tdict_batch_size(const tdict *td);

/** Change how many leading dims are batch dims; every entry's shape must still start with the new
 *  batch size. No data moves, and it works on a locked dict. @p td must be dense, and no lazy
 *  stack, sub-dict or locked dict may depend on it. */
TDICT_API tdict_status tdict_set_batch_size(tdict *td, tdict_shape batch_size);

/** The name of a batch dim, or NULL if it has none. Valid until the structure changes. */
TDICT_API const char *tdict_dim_name(const tdict *td, int dim);

/** Name the batch dims, here and in nested dicts.
 *  @param names  One for each batch dim, NULL for an unnamed one; or NULL to clear them all. */
TDICT_API tdict_status tdict_set_dim_names(tdict *td, const char *const *names);

/** @}
 *  @name Adding and replacing entries
 *  These bind a key to storage and copy nothing; write.h has the calls that copy values. A sub-dict
 *  cannot bind: there a new key becomes a full-size entry of zeros in the parent, the value is
 *  copied into it, and an existing key is TDICT_E_EXISTS.
 *  @{ */

/** Add a leaf of zeros whose shape is the batch size followed by @p features. The key must be new.
 *  It is on the heap, or on the device that all of @p td is on. */
TDICT_API tdict_status tdict_add(tdict *td, tdict_key key, tdict_dtype dtype, tdict_shape features);

/** Bind @p key to the memory of @p value. */
TDICT_API tdict_status tdict_set(tdict *td, tdict_key key, const tdict_tensor *value);

/** Bind @p key to one tensor for the whole batch, like tensordict's UnbatchedTensor. Every row has
 *  all of it, so it reads as a leaf that is expanded over the batch dims. It stays unbatched in
 *  views, and a native file stores it once. In a copy of the dict it is an ordinary leaf.
 *  A sub-dict has only some of the rows, and so is TDICT_E_UNSUPPORTED. */
TDICT_API tdict_status tdict_set_unbatched(tdict *td, tdict_key key, const tdict_tensor *value);

/** Nest @p value itself under @p key, so that later changes to it show in @p td. If its batch size
 *  is shorter than the parent's, or its dim names differ, an adjusted shallow copy is nested
 *  instead. */
TDICT_API tdict_status tdict_set_dict(tdict *td, tdict_key key, tdict *value);

/** Bind every entry of @p src in @p td; nested dicts that both have are merged. Leaves that have no
 *  single address (see tdict_get()) are copied first. */
TDICT_API tdict_status tdict_update(tdict *td, const tdict *src);

/** Remove an entry; from a lazy stack, out of every member that has it. */
TDICT_API tdict_status tdict_delete(tdict *td, tdict_key key);

/** Move an entry, across levels if need be, to the end of its new dict.
 *  @param flags  0 or TDICT_NO_REPLACE. */
TDICT_API tdict_status tdict_rename_key(tdict *td, tdict_key from, tdict_key to, uint32_t flags);

/** @}
 *  @name Reading entries
 *  @{ */

/** A view of a leaf. A leaf spread over the members of a lazy stack, or seen through an index array
 *  or mask, has no single address: that is TDICT_E_NO_VIEW; use tdict_get_copy() or tdict_read().
 */
TDICT_API tdict_status tdict_get(const tdict *td, tdict_key key, tdict_tensor **out);

/** A view of an unbatched leaf, without the batch dims. For any other entry, including every entry
 *  in a lazy stack's members, the call succeeds and @p out is NULL. */
TDICT_API tdict_status tdict_get_unbatched(const tdict *td, tdict_key key, tdict_tensor **out);

/** A row-major copy of a leaf, on its device. The dtypes of a lazy stack's members are promoted. */
TDICT_API tdict_status tdict_get_copy(const tdict *td, tdict_key key, tdict_tensor **out);

/** Copy a leaf into the caller's memory, which has the leaf's shape and any dtype. */
TDICT_API tdict_status tdict_read(const tdict *td, tdict_key key, const tdict_array *into);

/** tdict_get() with nothing to release: @p out is valid while @p td holds the leaf. */
TDICT_API tdict_status tdict_peek(const tdict *td, tdict_key key, tdict_array *out);

/** The address of a leaf that is row-major, aligned and of @p dtype, valid while @p td holds the
 *  leaf; otherwise NULL, and tdict_last_error() says why. Write to it only if the storage is
 *  writable. The address is for use on the host, so a leaf on a GPU is refused; tdict_peek() has
 *  that address. */
TDICT_API void *tdict_data(const tdict *td, tdict_key key, tdict_dtype dtype);

/** tdict_data() for a leaf that is only to be read, so that the compiler refuses a write. A write
 *  to a read-only file or segment, such as a board's version or a map's input, would be SIGSEGV. */
TDICT_API const void *tdict_const_data(const tdict *td, tdict_key key, tdict_dtype dtype);

/** A nested dict. Changes to its structure show in @p td. */
TDICT_API tdict_status tdict_get_dict(const tdict *td, tdict_key key, tdict **out);

/** @}
 *  @name Locking
 *  A lock freezes the structure at every depth; values stay writable. It is not a mutex. Sharing or
 *  mapping a dict locks it, and its batch views start out locked. Locking a dict that contains a
 *  sub-dict does not lock that sub-dict's parent.
 *  @{ */

/** Lock @p td and the dicts in it. */
TDICT_API tdict_status tdict_lock(tdict *td);

/** Fails while a locked dict contains @p td. The storage stays where it is. */
TDICT_API tdict_status tdict_unlock(tdict *td);

/** A sub-dict is locked if its parent is, and a lazy stack if all its members are. */
TDICT_API bool tdict_is_locked(const tdict *td);

/** @} */

TDICT_END_DECLS

#endif
