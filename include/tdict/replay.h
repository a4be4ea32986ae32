/** @file
 * A replay buffer: a ring of rows that many processes add to and sample from at once.
 *
 * It has no lock. A sample never has a partly written row. If a process dies or is stopped, the
 * others lose only the rows that it was writing. Any thread may use a handle, and so may a forked
 * child.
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
     *  `(priority + eps) ^ alpha`. That value is clamped between 1e-30 and 1e25. A new row gets the
     *  highest priority that was set on a row still in the buffer, or 1 if that is more. */
    double alpha;
    double eps; /**< 0 is 1e-8. Only with an `alpha` above 0. */
    /** Setting either or both links the rows into episodes, for TDICT_SAMPLE_SLICES. Each names a
     *  leaf with one number or bool per row.
     *
     *  A new row's previous step is the latest row that has the same value at `episode_key`, and
     *  that the same thread added through the same handle for the same environment. If that row was
     *  not zero at `done_key`, a new episode begins instead. So processes need not agree on episode
     *  numbers, and with both keys the value can simply be the environment's number. A new episode
     *  also begins if another thread has used the same value meanwhile.
     *
     *  If only `done_key` is set and the rows have TorchRL's `collector/traj_ids`, that is used as
     *  the `episode_key`. */
    tdict_key episode_key, done_key;
} tdict_replay_opts;

/** An empty buffer for @p capacity rows like those of @p model, whose values are not added.
 *  @param place  NULL for a segment without a name. A file may be larger than RAM. Each row has
 *                room for its own non-tensor values: 63 bytes, or as much as in the model, unless
 *                `non_tensor_bytes` asks for more. The memory for a value that is far longer than
 *                is usual in the model is reserved only when it is added, so adding it may be
 *                TDICT_E_NO_SPACE. */
TDICT_API tdict_status tdict_replay_new(const tdict *model, int64_t capacity,
                                        const tdict_place *place, const tdict_replay_opts *opts,
                                        tdict_replay **out);

/** Share the buffer in the segment called @p name. That needs write access, as sampling writes. */
TDICT_API tdict_status tdict_replay_attach(const char *name, tdict_replay **out);

/** Share the buffer in the file at @p path. If the file was in use when the machine went down, or
 *  when it was copied, this reads it all and drops the rows that fail their checksums. */
TDICT_API tdict_status tdict_replay_open(const char *path, tdict_replay **out);

/** Share the buffer behind @p fd, such as one from tdict_replay_fd(). */
TDICT_API tdict_status tdict_replay_attach_fd(int fd, tdict_replay **out);

/** Use the buffer that is stored in @p whole, an unchanged result of tdict_open() or
 *  tdict_attach(); TDICT_E_FORMAT if it does not hold a buffer. If the dict is read-only so is the
 *  buffer: it can be read and saved, and anything else is TDICT_E_READ_ONLY. */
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

/** The dict that stores the rows. It belongs to the buffer, and can be a model for
 *  tdict_empty_like(). It includes positions that are unfilled or being written, so use
 *  tdict_replay_read() to get complete rows. */
TDICT_API const tdict *tdict_replay_data(const tdict_replay *replay);

/** @name Adding
 *  Rows need exactly the buffer's keys and shapes. Other dtypes are converted, but a conversion
 *  that would change a value, other than by rounding a float, is TDICT_E_DTYPE. New rows replace
 *  the oldest. A writer skips positions that another is still writing, and waits only if every
 *  position is being written. If it times out then, or runs out of memory, its first rows may have
 *  been added.
 *  @{ */

/** Add every row of @p rows. If it has one more batch dim than the buffer, its first two are [envs,
 *  time], or [time, envs] if the first is named "time", and each environment has episodes of its
 *  own. If @p rows is a tdict_view() that flattens [envs, time] to one dim, and the buffer has no
 *  `episode_key`, episodes are cut before and after each environment's rows.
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
 *  A position is left out if its row is incomplete, because the writer died or has not finished
 *  within @p timeout.
 *  @param positions  One for each row of @p out.
 *  @param flags      TDICT_SKIP_MISSING if @p out has only some of the keys.
 *  @param ids        Receives an id for each row copied; may be NULL.
 *  @param count      Receives the number of rows copied. The rest of @p out is undefined. */
TDICT_API tdict_status tdict_replay_read(const tdict_replay *replay, const int64_t *positions,
                                         tdict *out, uint32_t flags, double timeout, int64_t *ids,
                                         int64_t *count);

/** The first position below tdict_replay_size() whose row is incomplete and is not being written by
 *  a live process; or -1 if there is none. It scans the positions one by one. */
TDICT_API int64_t tdict_replay_first_gap(const tdict_replay *replay);

/** @}
 *  @name Sampling
 *  @{ */

typedef enum tdict_sampler {
    /** TDICT_SAMPLE_PRIORITIZED if the buffer has priorities, or else TDICT_SAMPLE_UNIFORM. */
    TDICT_SAMPLE_DEFAULT = 0,
    /** Draw in epochs, which all processes share. A row that stays in the buffer through an epoch
     *  is drawn once in it, unless its batch is dropped. No batch spans two epochs; see
     *  tdict_sample_opts.count. */
    TDICT_SAMPLE_WITHOUT_REPLACEMENT = 1,
    TDICT_SAMPLE_PRIORITIZED = 2,
    /** Fill a destination of batch size [slices, length]. Each slice is consecutive steps of one
     *  episode. Every such slice that is wholly in the buffer is equally likely. */
    TDICT_SAMPLE_SLICES = 3,
    TDICT_SAMPLE_UNIFORM = 4
} tdict_sampler;

typedef struct tdict_sample_opts {
    uint32_t struct_size;
    tdict_sampler sampler;
    uint32_t flags;   /**< TDICT_SKIP_MISSING if the destination has only some of the keys. */
    int64_t min_size; /**< First wait until tdict_replay_size() is at least this. */
    /** If not 0, draw with this seed and leave the buffer's random state alone, so that each of
     *  several samplers can repeat its own draws. Not for TDICT_SAMPLE_WITHOUT_REPLACEMENT. */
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
    /** The batch's epoch, from 0. It is always 0 unless the sampler is
     *  TDICT_SAMPLE_WITHOUT_REPLACEMENT. */
    int64_t *epoch;
} tdict_sample_opts;

/** Fill the rows of @p out, waiting if there is nothing to draw yet. @p out must have the buffer's
 *  shapes, and no key that the buffer lacks. Values are converted as when they are added. If
 *  writers keep overwriting the drawn rows until the call times out, the contents of @p out are
 *  undefined. */
TDICT_API tdict_status tdict_replay_sample(tdict_replay *replay, tdict *out,
                                           const tdict_sample_opts *opts, double timeout);

/** Set priorities, which are finite and not negative. The id of a row that has since been
 *  overwritten is ignored. Where an id repeats, the last value wins. */
TDICT_API tdict_status tdict_replay_set_priorities(tdict_replay *replay, const int64_t *ids,
                                                   const float *priorities, int64_t count);

/** @}
 *  @name Checkpoints
 *  @{ */

/** Write the rows, cursor, priorities and random state to a native file, as safely as tdict_save().
 *  Others may carry on meanwhile; rows that they are writing are left out.
 *  @param opts  For TDICT_NO_REPLACE and `progress`. A format other than native, whether chosen
 *               here or by the path's ending, is TDICT_E_UNSUPPORTED. */
TDICT_API tdict_status tdict_replay_save(const tdict_replay *replay, const char *path,
                                         const tdict_save_opts *opts);

/** A new buffer at @p place (NULL for a segment without a name) that resumes from the checkpoint at
 *  @p path. Steps added to it begin new episodes. The file is only read; to keep adding to the file
 *  itself, use tdict_replay_open(). If @p path is a directory, this calls tdict_replay_import(). */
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
