/** @file
 * Growing along dim 0, from any length, in time that is linear in the rows added over many calls.
 *
 * A leaf grows into spare room behind it. If there is none it moves to storage of its own, of the
 * same backing and device, which is half as large again as it was or just large enough, whichever
 * is more; near a budget's limit, just large enough. Views taken earlier keep their length, and
 * follow as in tdict_move_(); but a move to just large enough, near a limit, leaves them stale. New
 * values are converted as in write.h, but not broadcast.
 *
 * What is in shared memory or a shared file cannot grow, as other processes would not follow. That
 * is TDICT_E_STATE. A locked dict is TDICT_E_LOCKED.
 */
#ifndef TDICT_GROW_H
#define TDICT_GROW_H

#include <tdict/types.h>

TDICT_BEGIN_DECLS

/** Append @p rows to one leaf, whose other dims they have. The dict that holds the leaf is dense
 *  and has no batch dims, as in a tree of parameters. */
TDICT_API tdict_status tdict_extend_leaf_(tdict *td, tdict_key key, const tdict_array *rows);

/** Append @p rows, which has the same keys, along batch dim 0. @p td and the dicts in it are dense,
 *  and no other dict depends on their batch size. Non-tensor entries become per element. */
TDICT_API tdict_status tdict_extend_(tdict *td, const tdict *rows);

TDICT_END_DECLS

#endif
