/** @file
 * New dicts with storage of their own. Each result has all its leaves in one arena, row-major and
 * 64-byte aligned, at @p place (see backing.h). If @p place is NULL, the result is on the heap; or,
 * if all the leaves of the first source are on one device, on that device. Results in shm or a file
 * are locked, and a name or path appears only once the result is whole.
 */
#ifndef TDICT_COPY_H
#define TDICT_COPY_H

#include <tdict/backing.h>
#include <tdict/index.h>

TDICT_BEGIN_DECLS

/** Copy everything. Lazy stacks stay lazy, so that their members may differ. */
TDICT_API tdict_status tdict_clone(const tdict *td, const tdict_place *place, tdict **out);

/** Copy into a dense dict. From a lazy stack it takes the keys that all members have, and promotes
 *  their dtypes; ragged shapes are TDICT_E_SHAPE. */
TDICT_API tdict_status tdict_contiguous(const tdict *td, const tdict_place *place, tdict **out);

/** The keys, dtypes and feature dims of @p td under another batch size, with leaves of zeros. A
 *  non-tensor value for the whole batch is kept, and values per element become null. A lazy stack
 *  along a batch dim becomes dense unless the batch size stays the same. */
TDICT_API tdict_status tdict_empty_like(const tdict *td, tdict_shape batch_size,
                                        const tdict_place *place, tdict **out);

/** A clone of `td[index]`, for an index of any kind. */
TDICT_API tdict_status tdict_index_copy(const tdict *td, tdict_idx index, const tdict_place *place,
                                        tdict **out);

/** A dense copy under @p batch_size, in which one length may be -1. For a view, use
 *  tdict_view(). */
TDICT_API tdict_status tdict_reshape_copy(const tdict *td, tdict_shape batch_size,
                                          const tdict_place *place, tdict **out);

/** Join dicts along a new dim. Keys and feature dims must agree; dtypes are promoted. To stack into
 *  a dict that exists, tdict_copy_() a lazy stack into it. @p parts are only read, so const dicts
 *  may be cast. (The type has no `const` because C would not convert an ordinary array of dicts to
 *  it.) */
TDICT_API tdict_status tdict_stack(tdict *const *parts, size_t count, int dim,
                                   const tdict_place *place, tdict **out);

/** Join dicts along a dim that they have, by the rules of tdict_stack(). */
TDICT_API tdict_status tdict_cat(tdict *const *parts, size_t count, int dim,
                                 const tdict_place *place, tdict **out);

/** `out[i][j] = td[i][index[i][j]]` for @p dim 1, and likewise for other dims. @p index holds
 *  non-negative integers and has the shape of the batch size, except along @p dim. */
TDICT_API tdict_status tdict_gather(const tdict *td, int dim, const tdict_array *index,
                                    const tdict_place *place, tdict **out);

/** A dense dict with the elements of @p td where @p condition, a TDICT_BOOL array of the batch
 *  size's shape, is true, and those of @p other elsewhere. Dtypes are promoted.
 *  @param pad  The value for leaves that only one side has; NULL makes them TDICT_E_KEY. */
TDICT_API tdict_status tdict_where(const tdict *td, const tdict_array *condition,
                                   const tdict *other, const tdict_scalar *pad,
                                   const tdict_place *place, tdict **out);

/** A clone of @p td with @p other, in each leaf's own dtype, where @p condition is false. */
TDICT_API tdict_status tdict_where_scalar(const tdict *td, const tdict_array *condition,
                                          tdict_scalar other, const tdict_place *place,
                                          tdict **out);

TDICT_END_DECLS

#endif
