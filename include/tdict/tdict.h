/** @file
 * libtdict: nested, keyed tensors that share leading batch dims, in memory that processes share.
 *
 * These rules hold for every call, and the other headers do not repeat them.
 *
 * - **Errors.** A call that can fail returns a tdict_status, and tdict_last_error() says why. A
 *   failed call has changed nothing, unless it says otherwise, and its pointer results are NULL.
 * - **Ownership.** Every handle that comes back through an out-parameter is the caller's, to drop
 *   with the matching `_release` call. Arguments are only borrowed. A view keeps its storage alive.
 * - **Names.** As in tensordict, tdict_set() and tdict_update() bind keys, and with a trailing
 *   underscore they write values. What view.h declares always aliases its source; what copy.h
 *   declares never does.
 * - **Threads.** Any number of threads may read a dict, take views of it and write different
 *   elements of it at once. A change of structure (keys, batch size, names, lock, backing) needs
 *   that dict, and those that contain it, to itself. Earlier views of a dense dict do not see it.
 *   Writes to non-tensor entries on the heap have a rule of their own, in non_tensor.h.
 * - **Fork.** Handles work in a forked child. Data in shm or in a read-write file is common to
 *   both processes; heap data and the structure are each one's own.
 *
 * The library never prints, aborts or exits, and installs no signal handler.
 */
#ifndef TDICT_TDICT_H
#define TDICT_TDICT_H

#include <tdict/backing.h>
#include <tdict/board.h>
#include <tdict/copy.h>
#include <tdict/dict.h>
#include <tdict/file.h>
#include <tdict/index.h>
#include <tdict/inspect.h>
#include <tdict/loader.h>
#include <tdict/non_tensor.h>
#include <tdict/parcel.h>
#include <tdict/pool.h>
#include <tdict/replay.h>
#include <tdict/runtime.h>
#include <tdict/status.h>
#include <tdict/tensor.h>
#include <tdict/types.h>
#include <tdict/view.h>
#include <tdict/wait.h>
#include <tdict/write.h>

#endif
