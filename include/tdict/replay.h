/** @file
 * A replay buffer: a ring of rows that many processes add to and sample from at once.
 *
 * It has no lock. A sample holds only whole rows, and a process that dies or stops costs the others
 * just the rows that it was writing. Any thread may use a handle, and so may a forked child.
 *
 * A dict's rows are its positions along batch dim 0, and a dict with no batch dims is one row. Each
 * row added gets an id: a number that no other row of the buffer has had. It lives at position
 * `id % capacity`. The ids of a sole writer are 0, 1, 2, ...
 */
#ifndef TDICT_REPLAY_H
#define TDICT_REPLAY_H

#include <tdict/backing.h>
#include <tdict/wait.h>

TDICT_BEGIN_DECLS

typedef struct tdict_replay tdict_replay;

typedef struct tdict_replay_opts {
    uint32_t struct_size;
    /** NULL for a segment without a name. A file may be larger than RAM. Each row has room for
     *  its own non-tensor values: 63 bytes, or as in the model, unless the place asks for more. */
    const tdict_place *place;
    uint64_t seed;
    /** Above 0, rows have priorities, and TDICT_PRIORITIZED draws them in proportion to
     *  `(priority + epsilon) ^ alpha`. That is kept between 1e-30 and 1e25. A new row has the
     * highest priority so far, at first 1. */
    double alpha;
    double epsilon; /**< 0 is 1e-8. */
    /** Either or both make TDICT_SLICES possible. Each names a leaf with one integer or bool a row.
     *  A row continues the last one that its process added, through the same handle, with the same
     *  value at `episode_key`, unless that one was not zero at `done_key`. So writers need not
     *  agree on episode numbers, and with both keys an environment's number will do. */
    tdict_key episode_key, done_key;
} tdict_replay_opts;

/** An empty buffer for @p capacity rows like those of @p model, whose values do not matter. */
TDICT_API tdict_status tdict_replay_new(const tdict *model, int64_t capacity,
                                        const tdict_replay_opts *opts, tdict_replay **out);

/** Share the buffer in the segment called @p name, in the file at @p path, or behind @p fd. */
TDICT_API tdict_status tdict_replay_attach(const char *name, tdict_replay **out);
TDICT_API tdict_status tdict_replay_open(const char *path, tdict_replay **out);
TDICT_API tdict_status tdict_replay_attach_fd(int fd, tdict_replay **out);

/** The descriptor of the segment or file. It belongs to the buffer. */
TDICT_API int tdict_replay_fd(const tdict_replay *replay);

/** NULL is fine. */
TDICT_API void tdict_replay_release(tdict_replay *replay);

TDICT_API int64_t tdict_replay_capacity(const tdict_replay *replay);

/** How many ids have been given out. */
TDICT_API int64_t tdict_replay_cursor(const tdict_replay *replay);

/** The lesser of those two. It counts rows that are being written, or whose writer died. */
TDICT_API int64_t tdict_replay_size(const tdict_replay *replay);

/** The ring itself, which belongs to the buffer: a model for tdict_empty_like(). Its rows may be
 *  torn while there are writers. */
TDICT_API const tdict *tdict_replay_data(const tdict_replay *replay);

/** @name Adding
 *  Rows need exactly the buffer's keys, and are converted as by tdict_copy_(). They replace the
 *  oldest ones. A writer passes over positions that another is still writing, and waits only if all
 *  are such. If it times out then, or runs out of memory, its first rows may have been added.
 *  @{ */

/** @param ids  Receives an id for each row; may be NULL. */
TDICT_API tdict_status tdict_replay_extend(tdict_replay *replay, const tdict *rows, int64_t *ids,
                                           double timeout);

/** Add one row, which lacks the buffer's batch dim 0. */
TDICT_API tdict_status tdict_replay_add(tdict_replay *replay, const tdict *row, int64_t *id,
                                        double timeout);

/** @}
 *  @name Sampling
 *  @{ */

typedef enum tdict_sampler {
    TDICT_UNIFORM = 0,
    /** In epochs that all processes share. A row that stays in the buffer through an epoch is drawn
     *  once in it, unless its batch is dropped. No batch spans two: see `count`. */
    TDICT_WITHOUT_REPLACEMENT = 1,
    TDICT_PRIORITIZED = 2,
    /** Into batch size [slices, length]: consecutive steps of one episode. Every such slice that is
     *  wholly in the buffer is equally likely. */
    TDICT_SLICES = 3
} tdict_sampler;

typedef struct tdict_sample_opts {
    uint32_t struct_size;
    tdict_sampler sampler;
    uint32_t flags;   /**< TDICT_SKIP_MISSING: the destination wants only some of the keys. */
    int64_t min_size; /**< First wait until tdict_replay_size() is this. */
    /** If not 0, draw from this and leave the buffer's random state alone; so each of several
     *  samplers can repeat its own draws. Not for TDICT_WITHOUT_REPLACEMENT. */
    uint64_t seed;
    double beta; /**< For `weights`. */

    /* Where to put further results. Each may be NULL. */
    int64_t *ids; /**< One for each row drawn. */
    /** Importance weights, one for each row: `(least probability / its probability) ^ beta`. They
     *  are 1 unless the sampler is TDICT_PRIORITIZED. */
    float *weights;
    /** The number of rows drawn, which is short in the last batch of an epoch; the rest of the
     *  destination is then undefined. If this is NULL, such a batch is dropped instead. */
    int64_t *count;
    int64_t *epoch; /**< From 0. Only TDICT_WITHOUT_REPLACEMENT has others. */
} tdict_sample_opts;

/** Fill the rows of @p out, waiting if there is nothing to draw yet. Keys that the buffer lacks are
 *  left alone. If writers overtake the call until it times out, @p out is undefined. */
TDICT_API tdict_status tdict_replay_sample(tdict_replay *replay, tdict *out,
                                           const tdict_sample_opts *opts, double timeout);

/** Set priorities, which are finite and not negative. Rows that have been overwritten since are
 *  passed over. Where an id repeats, the last value wins. */
TDICT_API tdict_status tdict_replay_set_priorities(tdict_replay *replay, const int64_t *ids,
                                                   const float *priorities, int64_t count);

/** @}
 *  @name Checkpoints
 *  @{ */

/** Write the rows, cursor, priorities and random state to a native file, as safely as tdict_save().
 *  Others may carry on meanwhile; rows that they are writing are left out. */
TDICT_API tdict_status tdict_replay_save(const tdict_replay *replay, const char *path);

/** A new buffer at @p place (NULL for a segment without a name) that goes on where the saved one
 *  was. Steps added to it begin new episodes. @p path may also be the directory that TorchRL's
 * ReplayBuffer.dumps() writes. It is only read; tdict_replay_open() would carry on in it. */
TDICT_API tdict_status tdict_replay_load(const char *path, const tdict_place *place,
                                         tdict_replay **out);

/** @} */

TDICT_END_DECLS

#endif
