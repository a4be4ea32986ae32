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

#include <tdict/file.h>
#include <tdict/wait.h>

TDICT_BEGIN_DECLS

typedef struct tdict_replay tdict_replay;

typedef struct tdict_replay_opts {
    uint32_t struct_size;
    uint64_t seed;
    /** Above 0, rows have priorities, and TDICT_SAMPLE_PRIORITIZED draws them in proportion to
     *  `(priority + eps) ^ alpha`. That is kept between 1e-30 and 1e25. A new row has the
     *  highest priority that was set on a row still in the buffer, or 1 if that is more. */
    double alpha;
    double eps; /**< 0 is 1e-8. It needs an alpha. */
    /** Either or both make TDICT_SAMPLE_SLICES possible. Each names a leaf with one number or bool
     *  a row. A row continues the last one that its thread added, through the same handle and for
     *  the same environment, with the same value at `episode_key`, unless that one was not zero at
     *  `done_key`. So processes need not agree on episode numbers, and with both keys an
     *  environment's number will do. An episode begins anew if another thread has used its number
     *  meanwhile. Given only `done_key`, TorchRL's `collector/traj_ids` serves as `episode_key`. */
    tdict_key episode_key, done_key;
} tdict_replay_opts;

/** An empty buffer for @p capacity rows like those of @p model, whose values are not added.
 *  @param place  NULL for a segment without a name. A file may be larger than RAM. Each row has
 *                room for its own non-tensor values: 63 bytes, or as in the model, unless this asks
 *                for more. Values far longer than the model's usual ones get their memory only
 *                when they are added, which may then be TDICT_E_NO_SPACE. */
TDICT_API tdict_status tdict_replay_new(const tdict *model, int64_t capacity,
                                        const tdict_place *place, const tdict_replay_opts *opts,
                                        tdict_replay **out);

/** Share the buffer in the segment called @p name. That needs write access, as sampling writes. */
TDICT_API tdict_status tdict_replay_attach(const char *name, tdict_replay **out);

/** Share the buffer in the file at @p path. If the file was in use when the machine went down, or
 *  when it was copied, this reads it all and drops the rows that fail their checksums. */
TDICT_API tdict_status tdict_replay_open(const char *path, tdict_replay **out);

/** Share the buffer behind @p fd, such as another's tdict_replay_fd(). */
TDICT_API tdict_status tdict_replay_attach_fd(int fd, tdict_replay **out);

/** The buffer that is stored in @p whole, a dict just as tdict_open() or tdict_attach() gave it;
 *  TDICT_E_FORMAT if that is no buffer. If the dict is read-only so is the buffer: it can be read
 *  and saved, and anything else is TDICT_E_READ_ONLY. */
TDICT_API tdict_status tdict_replay_from_dict(tdict *whole, tdict_replay **out);

/** The descriptor of the segment or file. It belongs to the buffer. */
TDICT_API int tdict_replay_fd(const tdict_replay *replay);

/** Drop @p replay. NULL is fine. If that leaves a file with no writer, it waits until the rows are
 *  on the disk. */
TDICT_API void tdict_replay_release(tdict_replay *replay);

/** How many rows it can hold. */
TDICT_API int64_t tdict_replay_capacity(const tdict_replay *replay);

/** Whether it links its rows into episodes, and so can be sampled in slices. */
TDICT_API bool tdict_replay_has_episodes(const tdict_replay *replay);

/** How many ids have been given out. */
TDICT_API int64_t tdict_replay_cursor(const tdict_replay *replay);

/** The lesser of the capacity and the cursor.
 *  It counts rows that are being written, or whose writer died. */
TDICT_API int64_t tdict_replay_size(const tdict_replay *replay);

/** The ring itself, which belongs to the buffer: a model for tdict_empty_like(). It is bare
 *  memory, with its unfilled positions; tdict_replay_read() gives whole rows. */
TDICT_API const tdict *tdict_replay_data(const tdict_replay *replay);

/** @name Adding
 *  Rows need exactly the buffer's keys and shapes. Other dtypes are converted, and TDICT_E_DTYPE if
 *  that would do more to a value than round a float. Rows replace the
 *  oldest ones. A writer passes over positions that another is still writing, and waits only if all
 *  are such. If it times out then, or runs out of memory, its first rows may have been added.
 *  @{ */

/** Add every row of @p rows. With one more batch dim they are [envs, time], or [time, envs] if the
 *  first is named "time", and each environment has episodes of its own. In their tdict_view() as
 *  one dim, each environment's rows begin and end an episode, if the buffer has no `episode_key`.
 *  @param ids  Receives an id for each row; may be NULL. */
TDICT_API tdict_status tdict_replay_extend(tdict_replay *replay, const tdict *rows, double timeout,
                                           int64_t *ids);

/** tdict_replay_extend() on behalf of another writer, such as an actor whose rows came over a
 *  network. They continue the episodes of the same @p source, whichever thread adds them.
 *  @param source  Any number from 0, such as a rank. */
TDICT_API tdict_status tdict_replay_extend_from(tdict_replay *replay, const tdict *rows,
                                                int64_t source, double timeout, int64_t *ids);

/** Add one row, which lacks the buffer's batch dim 0. */
TDICT_API tdict_status tdict_replay_add(tdict_replay *replay, const tdict *row, double timeout,
                                        int64_t *id);

/** @}
 *  @name Reading
 *  @{ */

/** Copy the rows at @p positions, which are below tdict_replay_size(), to the first rows of @p out.
 *  A position with no whole row is left out: its writer died, or has not finished by @p timeout.
 *  @param positions  One for each row of @p out.
 *  @param flags      TDICT_SKIP_MISSING: @p out wants only some of the keys.
 *  @param ids        Receives an id for each row copied; may be NULL.
 *  @param count      Receives the number of those. The rest of @p out is undefined. */
TDICT_API tdict_status tdict_replay_read(const tdict_replay *replay, const int64_t *positions,
                                         tdict *out, uint32_t flags, double timeout, int64_t *ids,
                                         int64_t *count);

/** The first position below tdict_replay_size() that has neither a whole row nor a live writer's
 *  claim; or -1. It looks at each position. */
TDICT_API int64_t tdict_replay_first_gap(const tdict_replay *replay);

/** @}
 *  @name Sampling
 *  @{ */

typedef enum tdict_sampler {
    /** TDICT_SAMPLE_PRIORITIZED if the buffer has priorities, or else TDICT_SAMPLE_UNIFORM. */
    TDICT_SAMPLE_DEFAULT = 0,
    /** In epochs that all processes share. A row that stays in the buffer through an epoch is drawn
     *  once in it, unless its batch is dropped. No batch spans two: see `count`. */
    TDICT_SAMPLE_WITHOUT_REPLACEMENT = 1,
    TDICT_SAMPLE_PRIORITIZED = 2,
    /** Into batch size [slices, length]: consecutive steps of one episode. Every such slice that is
     *  wholly in the buffer is equally likely. */
    TDICT_SAMPLE_SLICES = 3,
    TDICT_SAMPLE_UNIFORM = 4
} tdict_sampler;

typedef struct tdict_sample_opts {
    uint32_t struct_size;
    tdict_sampler sampler;
    uint32_t flags;   /**< TDICT_SKIP_MISSING: the destination wants only some of the keys. */
    int64_t min_size; /**< First wait until tdict_replay_size() is this. */
    /** If not 0, draw from this and leave the buffer's random state alone; so each of several
     *  samplers can repeat its own draws. Not for TDICT_SAMPLE_WITHOUT_REPLACEMENT. */
    uint64_t seed;
    double beta; /**< For the `weights` of rows drawn by priority; otherwise it must be 0. */

    /* Where to put further results. Each may be NULL. */
    int64_t *ids; /**< One for each row drawn. */
    /** Importance weights, one for each row: `(least probability / its probability) ^ beta`. They
     *  are 1 unless the sampler is TDICT_SAMPLE_PRIORITIZED. */
    float *weights;
    /** The number of rows drawn, which is short in the last batch of an epoch; the rest of the
     *  destination is then undefined. If this is NULL, such a batch is dropped instead. */
    int64_t *count;
    int64_t *epoch; /**< From 0. Only TDICT_SAMPLE_WITHOUT_REPLACEMENT has others. */
} tdict_sample_opts;

/** Fill the rows of @p out, waiting if there is nothing to draw yet. It has the buffer's shapes and
 *  no other keys, and values are converted as when they are added. If writers overtake the call
 *  until it times out, @p out is undefined. */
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
 *  Others may carry on meanwhile; rows that they are writing are left out.
 *  @param opts  For TDICT_NO_REPLACE and `progress`. Another format, whether by these or by the
 *               path's ending, is TDICT_E_UNSUPPORTED. */
TDICT_API tdict_status tdict_replay_save(const tdict_replay *replay, const char *path,
                                         const tdict_save_opts *opts);

/** A new buffer at @p place (NULL for a segment without a name) that goes on where the saved one
 *  was. Steps added to it begin new episodes. @p path is only read; tdict_replay_open() would carry
 *  on in it. A directory goes to tdict_replay_import(). */
TDICT_API tdict_status tdict_replay_load(const char *path, const tdict_place *place,
                                         tdict_replay **out);

/** A new buffer at @p place from the directory that TorchRL's ReplayBuffer.dumps() wrote.
 *  @param opts  What a dump does not record: the seed, and the `traj_key` and `end_key` of its
 *               sampler as `episode_key` and `done_key`. NULL looks for TorchRL's default keys. */
TDICT_API tdict_status tdict_replay_import(const char *path, const tdict_place *place,
                                           const tdict_replay_opts *opts, tdict_replay **out);

/** @} */

TDICT_END_DECLS

#endif
