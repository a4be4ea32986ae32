/** @file
 * Appending along dim 0, starting from any length, in amortised time that is linear in the rows
 * added.
 *
 * A leaf grows into the spare capacity after it. If there is too little, the leaf moves to new
 * storage with the same backing and device, whose size is 1.5 times the old size or the size
 * needed, whichever is more. Near the limit of a device's budget, it gets only the size needed.
 *
 * Views taken earlier keep their length, and follow as in tdict_move_(). The exception is a move
 * that got only the size needed because of a budget, which leaves them stale. New values are
 * converted as in write.h, but not broadcast.
 *
 * A leaf in shared memory or a shared file cannot grow, as other processes would not follow. That
 * is TDICT_E_STATE. A locked dict is TDICT_E_LOCKED.
 */
#ifndef TDICT_GROW_H
#define TDICT_GROW_H

#include <tdict/types.h>

TDICT_BEGIN_DECLS

/** Append @p rows to one leaf. Their other dims must be the leaf's. The dict that holds the leaf
 *  must be dense and have no batch dims, as in a tree of parameters. */
TDICT_API tdict_status tdict_extend_leaf_(tdict *td, tdict_key key, const tdict_array *rows);

/** Append @p rows, which has the same keys, along batch dim 0. @p td and the dicts in it must be
 *  dense, and no other dict may depend on their batch size. Non-tensor entries become per
 *  element. */
TDICT_API tdict_status tdict_extend_(tdict *td, const tdict *rows);

TDICT_END_DECLS

#endif
