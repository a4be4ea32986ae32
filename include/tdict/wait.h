/** @file
 * How calls wait.
 *
 * A call that waits for another process takes a `double timeout` in seconds, and gives
 * TDICT_E_TIMEOUT when that has passed. 0 looks once and does not wait. A signal by itself ends no
 * wait. tdict_receive_fd() and the blocking calls of mpi.h wait as their socket or MPI does.
 */
#ifndef TDICT_WAIT_H
#define TDICT_WAIT_H

#include <stdbool.h>
#include <tdict/status.h>

TDICT_BEGIN_DECLS

/** As a timeout: none, and so is infinity. Unlike in poll(), a negative timeout is 0, so that
 *  `deadline - now` is always right. So is NaN. */
#define TDICT_FOREVER 1e100

/** Let this thread's waits be interrupted. They call @p interrupted before they sleep, after any
 *  signal handler has run on the thread, and at least every 20 ms; if it returns true they give
 *  TDICT_E_INTERRUPTED. It typically reads a flag that a handler or another thread sets.
 *  @param interrupted  NULL for none, which is how threads and pool workers start. */
TDICT_API void tdict_set_interrupt_check(bool (*interrupted)(void *context), void *context);

TDICT_END_DECLS

#endif
