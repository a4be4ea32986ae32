/** @file
 * Dicts that alias their source: no call here copies a leaf, and writing to the values of a result
 * writes to the source. Dim arguments count batch dims only; -1 is the last of them.
 *
 * A view of a dense dict has its own keys: adding one to either does not change the other. A view
 * of a sub-dict writes through to the sub-dict's parent, and a view of a lazy stack is made of the
 * stack's members or of views of them.
 */
#ifndef TDICT_VIEW_H
#define TDICT_VIEW_H

#include <tdict/index.h>

TDICT_BEGIN_DECLS

/** `td[index]`, at a cost that does not depend on the number of leaves. An integer on the stack dim
 *  of a lazy stack gives the member itself. Index arrays and masks are TDICT_E_NO_VIEW where they
 *  would leave a leaf without an address: use tdict_sub() or tdict_index_copy(). */
TDICT_API tdict_status tdict_index(const tdict *td, tdict_idx index, tdict **out);

/** A sub-dict: @p td seen through an index of any kind, which is copied. Writes go through to the
 *  parent, and the sub-dict follows the parent's changes of keys. */
TDICT_API tdict_status tdict_sub(tdict *td, tdict_idx index, tdict **out);

/** The dict that a sub-dict writes through to, borrowed; NULL for other dicts. */
TDICT_API tdict *tdict_parent(const tdict *td);

/** @name Lazy stacks
 *  @{ */

/** Stack dicts without copying them. The members need the same batch rank, and may differ in keys,
 *  dtypes and shapes. A batch dim in which they differ has length -1. */
TDICT_API tdict_status tdict_lazy_stack(tdict *const *members, size_t count, int dim, tdict **out);

/** Add a member to an unlocked lazy stack that no other dict contains or depends on. Its batch size
 *  must be that of the others, except in dims where they differ already. */
TDICT_API tdict_status tdict_append_member(tdict *stack, tdict *member);

/** Put @p member, which has the same batch size, in the place of one in an unlocked lazy stack. */
TDICT_API tdict_status tdict_replace_member(tdict *stack, size_t position, tdict *member);

/** The dim along which a lazy stack is stacked; -1 for other dicts. */
TDICT_API int tdict_stack_dim(const tdict *td);

/** One member of a lazy stack. Their number is the batch length along tdict_stack_dim(). */
TDICT_API tdict_status tdict_member(const tdict *stack, int64_t position, tdict **out);

/** @}
 *  @name Another batch shape
 *  @{ */

/** The same elements in row-major order under @p batch_size, in which one length may be -1.
 *  TDICT_E_NO_VIEW if a leaf's strides forbid it. Merging or splitting a stack dim, or the dim of
 *  an index array, gives a sub-dict. Otherwise, if @p td is a sub-dict, the result is a view of its
 *  parent, with keys of its own. */
TDICT_API tdict_status tdict_view(const tdict *td, tdict_shape batch_size, tdict **out);

/** Reorder the leading `dims.rank` batch dims: `tdict_permute(td, TDICT_SHAPE(1, 0), &out)`. */
TDICT_API tdict_status tdict_permute(const tdict *td, tdict_shape dims, tdict **out);

/** Swap two batch dims. */
TDICT_API tdict_status tdict_transpose(const tdict *td, int dim0, int dim1, tdict **out);

/** Pass this as the dim to tdict_squeeze(), to drop every dim of length 1. */
#define TDICT_ALL_DIMS INT32_MIN

/** Drop @p dim if its length is 1. */
TDICT_API tdict_status tdict_squeeze(const tdict *td, int dim, tdict **out);

/** Insert a batch dim of length 1, which becomes @p dim. */
TDICT_API tdict_status tdict_unsqueeze(const tdict *td, int dim, tdict **out);

/** Add leading dims and stretch dims of length 1; a length of -1 keeps a dim as it is. Copying into
 *  a stretched leaf is an error. */
TDICT_API tdict_status tdict_expand(const tdict *td, tdict_shape batch_size, tdict **out);

/** @}
 *  @name Several views at once
 *  @{ */

typedef struct tdict_list tdict_list;

/** Pieces of @p length along @p dim; the last may be shorter. */
TDICT_API tdict_status tdict_split(const tdict *td, int64_t length, int dim, tdict_list **out);

/** Pieces of the given lengths, which add up to that of @p dim. */
TDICT_API tdict_status tdict_split_sizes(const tdict *td, const int64_t *lengths, size_t count,
                                         int dim, tdict_list **out);

/** At most @p chunks pieces of length ceil(n / chunks). */
TDICT_API tdict_status tdict_chunk(const tdict *td, int64_t chunks, int dim, tdict_list **out);

/** One view for each position along @p dim, without that dim. */
TDICT_API tdict_status tdict_unbind(const tdict *td, int dim, tdict_list **out);

/** The number of pieces. */
TDICT_API size_t tdict_list_size(const tdict_list *list);

/** The pieces, which belong to the list: retain one to keep it longer. */
TDICT_API tdict *const *tdict_list_items(const tdict_list *list);

/** Drop @p list. NULL is fine. */
TDICT_API void tdict_list_release(tdict_list *list);

/** @}
 *  @name Other keys over the same leaves
 *  The results are unlocked.
 *  @{ */

/** New dicts, at every depth, with the same keys over the same leaves. */
TDICT_API tdict_status tdict_shallow_copy(const tdict *td, tdict **out);

/** Only @p keys, in that order.
 *  @param flags  0, or TDICT_SKIP_MISSING to pass over keys that @p td lacks. */
TDICT_API tdict_status tdict_select(const tdict *td, const tdict_key *keys, size_t count,
                                    uint32_t flags, tdict **out);

/** All but @p keys. Missing ones are ignored, and emptied nested dicts stay. */
TDICT_API tdict_status tdict_exclude(const tdict *td, const tdict_key *keys, size_t count,
                                     tdict **out);

/** One level, with each path joined by @p separator (NULL for "."). Collisions are TDICT_E_EXISTS.
 *  A lazy stack nested along one of the batch dims of @p td makes the result a lazy stack. */
TDICT_API tdict_status tdict_flatten_keys(const tdict *td, const char *separator, tdict **out);

/** Nest the top-level keys by cutting them at @p separator (NULL for "."). */
TDICT_API tdict_status tdict_unflatten_keys(const tdict *td, const char *separator, tdict **out);

/** @} */

TDICT_END_DECLS

#endif
