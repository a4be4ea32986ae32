/** @file
 * How calls wait.
 *
 * A call that waits for another process takes a `double timeout` in seconds, and gives
 * TDICT_E_TIMEOUT when that has passed. A timeout of 0 checks once and does not wait. A signal
 * alone does not end a wait. tdict_receive_fd() and the blocking calls of mpi.h wait as their
 * socket or MPI does.
 */
#ifndef TDICT_WAIT_H
#define TDICT_WAIT_H

#include <stdbool.h>
#include <tdict/status.h>

TDICT_BEGIN_DECLS

/** A timeout that never expires; infinity works too. Unlike in poll(), a negative timeout counts as
 *  0, so that `deadline - now` is always right. NaN also counts as 0. */
#define TDICT_FOREVER 1e100

/** Let this thread's waits be interrupted. They call @p interrupted before they sleep, after any
 *  signal handler has run on the thread, and at least every 20 ms; if it returns true they give
 *  TDICT_E_INTERRUPTED. It typically reads a flag that a handler or another thread sets.
 *  @param interrupted  NULL for none, which is how threads and pool workers start. */
TDICT_API void tdict_set_interrupt_check(bool (*interrupted)(void *context), void *context);

TDICT_END_DECLS

#endif
