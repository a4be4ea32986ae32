/** @file
 * Iterating over a data set in shuffled batches, which forked workers fetch ahead.
 *
 * Each call for a batch gives every idle worker one more to fetch. The order depends on the seed,
 * the epoch, the number of rows and the rank, and on nothing else. One thread at a time may use a
 * loader, and only in the process that made it.
 */
#ifndef TDICT_LOADER_H
#define TDICT_LOADER_H

#include <tdict/pool.h>
#include <tdict/window.h>

TDICT_BEGIN_DECLS

typedef struct tdict_loader tdict_loader;

typedef struct tdict_loader_opts {
    uint32_t struct_size;
    int workers;    /**< 0 is 1. */
    int prefetch;   /**< The most batches that are ready ahead. 0 is two for each worker. */
    uint32_t flags; /**< TDICT_NO_SHUFFLE, TDICT_DROP_LAST. */
    uint64_t seed;
    /** Changes a batch's values in place, in the worker; may be NULL. If it changes the batch's
     *  structure, that batch fails. The task's one dict is the batch, and its seed is derived from
     *  the loader's seed, the epoch and the batch. */
    tdict_task_fn *transform;
    void *context;
    tdict_fork_fn *at_fork; /**< As in tdict_pool_opts. */

    /** Take every `world_size`-th row of each epoch's order, from number `rank` on. All ranks need
     *  the same seed. They get equally many rows, for which the order's first rows come again at
     *  its end; or, with TDICT_DROP_LAST, its last are left out. A `world_size` of 0 is 1. */
    int rank, world_size;

    /** What to take from the steps around each row; may be NULL. The rows are linked into episodes
     *  as if one writer had added them in order to a replay buffer with the keys below. That reads
     *  those leaves at the start and at each tdict_loader_seek(), and takes a copy of them and 24
     * bytes a row. */
    const tdict_window_opts *windows;
    tdict_key episode_key, done_key, terminated_key, truncated_key;
} tdict_loader_opts;

/** Start iterating over the rows of @p data, which may be of any kind and larger than RAM. The
 *  workers are forked now, so they do not see later writes to a private dict. */
TDICT_API tdict_status tdict_loader_new(const tdict *data, int64_t batch_rows,
                                        const tdict_loader_opts *opts, double timeout,
                                        tdict_loader **out);

/** The next batch, as a view whose values last until the next call. After the last batch of an
 *  epoch, one call gives NULL, and then the next epoch begins.
 *
 *  If a batch's transform failed or its worker died, the call that would return that batch gives
 *  TDICT_E_WORKER. Dead workers are replaced. Any failure leaves the position as it was, so calling
 *  again fetches the same batch again. */
TDICT_API tdict_status tdict_loader_next(tdict_loader *loader, double timeout, tdict **out);

/** The number of batches in an epoch. */
TDICT_API int64_t tdict_loader_size(const tdict_loader *loader);

/** The position of the batch that tdict_loader_next() will give; @p batch is tdict_loader_size() at
 *  an epoch's end. */
TDICT_API tdict_status tdict_loader_tell(const tdict_loader *loader, int64_t *epoch,
                                         int64_t *batch);

/** Go to a position from tdict_loader_tell(), as when resuming. Batches that were fetched ahead
 *  are fetched again, so they show what has been written to shared data since. */
TDICT_API tdict_status tdict_loader_seek(tdict_loader *loader, int64_t epoch, int64_t batch);

/** Drop @p loader. NULL is fine. */
TDICT_API void tdict_loader_release(tdict_loader *loader);

TDICT_END_DECLS

#endif
