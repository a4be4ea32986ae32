/** @file
 * Whole dicts between MPI ranks. This is libtdict-mpi, whose pkg-config name is `tdict-mpi`.
 *
 * Dicts of any kind, on any device, *match* if they have the same batch size, keys, dtypes and
 * shapes. The order of keys does not matter, and nothing is converted. Each call first exchanges a
 * few words to check that. If the dicts differ, or any rank's arguments are wrong, every rank in
 * the call gets the same error, which names the rank and the key, and nothing has been written. Two
 * failures show only after the values have been sent: a non-tensor value that does not fit, and a
 * new dict that cannot be made. Every rank gets those errors too, but the other ranks' dicts or
 * files may have been written.
 *
 * The values then go as one message. A dict that fills one arena on the host is sent from there, or
 * received there; others are copied through a buffer that the handle keeps. The structure is sent
 * only if some rank has not seen it recently.
 *
 * One thread at a time may use a handle and its requests, and only in the process that made it.
 * As in MPI, every rank makes the collective calls, in the same order, and nothing times out.
 */
#ifndef TDICT_MPI_H
#define TDICT_MPI_H

#include <mpi.h>
#include <tdict/tdict.h>

TDICT_BEGIN_DECLS

typedef struct tdict_mpi tdict_mpi;

/** Collective. The handle works on duplicates of @p comm, an intra-communicator, so its messages
 *  never match the caller's, and MPI's failures are TDICT_E_MPI instead of aborts. */
TDICT_API tdict_status tdict_mpi_new(MPI_Comm comm, tdict_mpi **out);

/** Drop @p mpi, which lasts until its requests have been released too. This call never waits. If a
 *  transfer is still under way, its memory is never freed, and the other rank may be left waiting.
 *  It may be called after MPI_Finalize(). NULL is fine. */
TDICT_API void tdict_mpi_release(tdict_mpi *mpi);

/** This process's rank in the communicator. */
TDICT_API int tdict_mpi_rank(const tdict_mpi *mpi);

/** The number of ranks. */
TDICT_API int tdict_mpi_size(const tdict_mpi *mpi);

/** @name From one rank to another
 *  Ranks and tags match as in MPI, and a receiver may ask for MPI_ANY_SOURCE and MPI_ANY_TAG. A
 *  send is complete once it has been received, as with MPI_Ssend(); so two ranks that swap dicts
 *  must start with an asynchronous call. A dict that is refused is dropped, and the next one is not
 *  affected.
 *  @{ */

/** Whom a dict came from, or went to. Where a call takes one to fill in, it may be NULL. */
typedef struct tdict_mpi_envelope {
    int rank, tag;
} tdict_mpi_envelope;

/** Send @p td, and wait until it has been received. */
TDICT_API tdict_status tdict_mpi_send(tdict_mpi *mpi, const tdict *td, int rank, int tag);

/** Receive into a dict that matches. */
TDICT_API tdict_status tdict_mpi_receive_(tdict_mpi *mpi, tdict *td, int rank, int tag,
                                          tdict_mpi_envelope *envelope);

/** Receive whatever was sent, as tdict_clone() would copy it to @p place. */
TDICT_API tdict_status tdict_mpi_receive(tdict_mpi *mpi, int rank, int tag,
                                         const tdict_place *place, tdict **out,
                                         tdict_mpi_envelope *envelope);

/** A transfer that makes progress during any call on the same handle, but not during the caller's
 *  own MPI calls. Until it is complete, do not change the dict, and do not read a dict that is
 *  being received into. */
typedef struct tdict_mpi_request tdict_mpi_request;

/** Start a send. It refuses only a bad rank or tag; other errors come from tdict_mpi_wait(). */
TDICT_API tdict_status tdict_mpi_send_async(tdict_mpi *mpi, const tdict *td, int rank, int tag,
                                            tdict_mpi_request **out);

/** Start a tdict_mpi_receive_(). Errors come as with tdict_mpi_send_async(). */
TDICT_API tdict_status tdict_mpi_receive_async_(tdict_mpi *mpi, tdict *td, int rank, int tag,
                                                tdict_mpi_request **out);

/** Wait until the transfer is complete, and return its status. It may be called again, with the
 *  same result. After a timeout or an interruption, the transfer goes on. */
TDICT_API tdict_status tdict_mpi_wait(tdict_mpi_request *request, double timeout,
                                      tdict_mpi_envelope *envelope);

/** Drop @p request. A receive that no send has matched is cancelled, and any other transfer goes
 *  on. NULL is fine. */
TDICT_API void tdict_mpi_request_release(tdict_mpi_request *request);

/** @}
 *  @name Collectives
 *  In a *whole*, batch dim 0 has a row for each rank, and each row matches a *part*. Arguments that
 *  only the root needs are ignored on the others. A broadcast or scatter without the trailing
 *  underscore makes a new dict at @p place, and each rank may choose which of the two it calls.
 *  @{ */

/** Give every rank the values of the root's @p td. */
TDICT_API tdict_status tdict_mpi_broadcast_(tdict_mpi *mpi, tdict *td, int root);

/** tdict_mpi_broadcast_() into a new dict. */
TDICT_API tdict_status tdict_mpi_broadcast(tdict_mpi *mpi, const tdict *td, int root,
                                           const tdict_place *place, tdict **out);

/** Give each rank its row of the root's @p whole. */
TDICT_API tdict_status tdict_mpi_scatter_(tdict_mpi *mpi, tdict *part, const tdict *whole,
                                          int root);

/** tdict_mpi_scatter_() into a new dict. If @p whole is a lazy stack whose members differ in their
 *  form or order of keys, and any non-tensor entry has a value per element, then every non-tensor
 *  entry of the new dict has a value per element. */
TDICT_API tdict_status tdict_mpi_scatter(tdict_mpi *mpi, const tdict *whole, int root,
                                         const tdict_place *place, tdict **out);

/** Write each rank's @p part to its row of the root's @p whole. A whole is written with no copy if
 *  it is a lazy stack in one arena, such as tdict_clone() makes of one. */
TDICT_API tdict_status tdict_mpi_gather_(tdict_mpi *mpi, tdict *whole, const tdict *part, int root);

/** tdict_mpi_gather_() into every rank's @p whole. */
TDICT_API tdict_status tdict_mpi_all_gather_(tdict_mpi *mpi, tdict *whole, const tdict *part);

typedef enum tdict_reduction {
    TDICT_REDUCE_SUM = 0,  /**< Integers wrap, and bools are or-ed. */
    TDICT_REDUCE_MEAN = 1, /**< Not for integers or bools. */
    TDICT_REDUCE_MIN = 2,  /**< Not for complex numbers. What becomes of a NaN is up to MPI. */
    TDICT_REDUCE_MAX = 3   /**< As TDICT_REDUCE_MIN. */
} tdict_reduction;

/** Combine the leaves over all ranks, which end with the same bits. It takes one MPI_Allreduce()
 *  for each dtype, and 16-bit floats are added as float32. Non-tensor entries stay. */
TDICT_API tdict_status tdict_mpi_all_reduce_(tdict_mpi *mpi, tdict *td, tdict_reduction reduction);

/** @}
 *  @name Feeding each host's workers
 *  These are collective too.
 *  @{ */

/** tdict_board_publish() the root's @p td on every rank's own board. The boards must match, and the
 *  message lands in the memory that their readers will map. */
TDICT_API tdict_status tdict_mpi_publish(tdict_mpi *mpi, tdict_board *board, const tdict *td,
                                         int root);

/** tdict_replay_extend() the root's buffer with every rank's @p rows, in order of rank. The dicts
 *  must match, though the root's may be NULL. Other ranks' rows are added by
 *  tdict_replay_extend_from(), with the rank in MPI_COMM_WORLD as the source, so that hosts need
 *  not agree on episode numbers. A process outside the root's MPI_COMM_WORLD has a random source of
 *  2^62 or more, which is the same in all of its handles.
 *  @param timeout  As in tdict_replay_extend(). After a timeout, earlier ranks' rows may have been
 *                  added. */
TDICT_API tdict_status tdict_mpi_extend(tdict_mpi *mpi, tdict_replay *replay, const tdict *rows,
                                        int root, double timeout);

/** tdict_optimizer_step() on the mean of all ranks' gradients, so that all clip alike, skip the
 *  same steps, and stay equal bit for bit if their parameters started so. Gradients are exchanged
 *  only when a window closes; until then each rank's state holds its own sum. A gradient that only
 *  some ranks have counts as zeros on the others. The optimizers must agree in their parameters'
 *  keys, order and shapes, in their options, and in their iteration, rate and scale. */
TDICT_API tdict_status tdict_mpi_optimizer_step(tdict_mpi *mpi, tdict_optimizer *optimizer,
                                                const tdict *gradients, tdict_step_info *info);

/** @} */

TDICT_END_DECLS

#endif
