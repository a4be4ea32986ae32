/** @file
 * Includes every C header but mpi.h.
 *
 * @mainpage libtdict
 * Nested, keyed tensors that share leading batch dims, in memory that processes share.
 *
 * These rules hold for every call, and the other headers do not repeat them.
 *
 * - **Errors.** A call that can fail returns a tdict_status, and tdict_last_error() says why. A
 *   failed call has changed nothing, unless it says otherwise, and its pointer results are NULL.
 * - **Arguments.** The subject or destination comes first. Then come the inputs, a place, options
 *   or flags, a timeout, and last the results.
 * - **Ownership.** Every handle that comes back through an out-parameter is the caller's, to drop
 *   with the matching `_release` call. Arguments, and pointers that a call returns, are only
 *   borrowed, except from `_retain`. A view keeps its storage alive.
 * - **Names.** As in tensordict, tdict_set() and tdict_update() bind keys. A trailing underscore
 *   marks a call that changes values or storage in place, where the same verb without it might bind
 *   or make something new. Verbs such as step, run and sample are not ambiguous, and have none. The
 *   results of the calls in view.h always alias their source; those in copy.h never do.
 * - **Structs.** A tdict_place or one named `_opts` is given to the library, and one named `_info`
 *   is filled in by it. If it has a `struct_size`, the caller sets that, and later releases may add
 *   fields. Structs without one keep their size, unless they say otherwise.
 * - **Threads.** Any number of threads may read a dict, take views of it and write different
 *   elements of it at once. A change of structure (keys, batch size, names, lock, backing) needs
 *   exclusive use of that dict and of those that contain it. Views taken earlier of a dense dict do
 *   not see the change.
 * - **Fork.** Handles work in a forked child, unless their header says otherwise. Data in shm or in
 *   a read-write file is common to both processes; heap data and the structure are each one's own.
 *
 * The library never aborts or exits, and installs no signal handler. It prints only if a cache's
 * automatic write-back fails, since no call could report that.
 *
 * | Topic    | Headers                                                                  |
 * |----------|--------------------------------------------------------------------------|
 * | Basics   | types.h, status.h, index.h, tensor.h, wait.h, runtime.h                  |
 * | Dicts    | dict.h, view.h, copy.h, write.h, grow.h, non_tensor.h, inspect.h         |
 * | Places   | backing.h, ipc.h, file.h, memory.h, transfer.h                           |
 * | Workers  | pool.h, board.h, queue.h, replay.h, loader.h, window.h, feed.h, mpi.h    |
 * | Simulators | env.h, env_pool.h                                                      |
 * | Training | stateful.h, cache.h, bag.h, optimizer.h                                  |
 * | Bindings | binding.h, engine.h                                                      |
 * | C++      | tdict.hpp                                                                |
 */
#ifndef TDICT_TDICT_H
#define TDICT_TDICT_H

#include <tdict/backing.h>
#include <tdict/bag.h>
#include <tdict/binding.h>
#include <tdict/board.h>
#include <tdict/cache.h>
#include <tdict/copy.h>
#include <tdict/dict.h>
#include <tdict/engine.h>
#include <tdict/env.h>
#include <tdict/env_pool.h>
#include <tdict/feed.h>
#include <tdict/file.h>
#include <tdict/grow.h>
#include <tdict/index.h>
#include <tdict/inspect.h>
#include <tdict/ipc.h>
#include <tdict/loader.h>
#include <tdict/memory.h>
#include <tdict/non_tensor.h>
#include <tdict/optimizer.h>
#include <tdict/pool.h>
#include <tdict/queue.h>
#include <tdict/replay.h>
#include <tdict/runtime.h>
#include <tdict/stateful.h>
#include <tdict/status.h>
#include <tdict/tensor.h>
#include <tdict/transfer.h>
#include <tdict/types.h>
#include <tdict/view.h>
#include <tdict/wait.h>
#include <tdict/window.h>
#include <tdict/write.h>

#endif
