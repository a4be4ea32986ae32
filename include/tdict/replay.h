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
 *
 * A buffer may instead be on a GPU, for the threads of one process. Its calls then take effect in
 * the order in which they were made, whatever their streams. Those without a stream wait for all of
 * the GPU's. Any of them may report bad input that earlier work has found there; see transfer.h.
 */
#ifndef TDICT_REPLAY_H
#define TDICT_REPLAY_H

#include <tdict/file.h>
#include <tdict/wait.h>
#include <tdict/window.h>

#define TDICT_MAX_FRAME_STACKS 16 /**< In one buffer. */
#define TDICT_MAX_FRAMES 256      /**< In one stack. */

/** The id of a step that is only padding. */
#define TDICT_NO_ROW (-1)

TDICT_BEGIN_DECLS

typedef struct tdict_replay tdict_replay;

/** A leaf whose frames come up again in other rows, as in a stack of the last four observations.
 *  The buffer stores each frame once. It finds repeats by their bytes, so rows come back exactly as
 *  they were added, whatever their order and however their episodes begin. */
typedef struct tdict_frame_stack {
    tdict_key key;
    tdict_key next_key; /**< The same stack at a later step, if the rows have that. */
    int dim;            /**< Of one row's leaf, along which the frames lie. -1 is the last. */
    /** How many frames share that dim. 0 is its length, and 1 is an observation that is not
     *  stacked. */
    int frames;
} tdict_frame_stack;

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
    /** Flags that end an episode as `done_key` does, and say why. By default they are the leaves
     *  named `terminated` and `truncated` beside a flag that is set, and likewise for `done`.
     *  Without a `terminated_key`, an episode has terminated if it is done and not truncated. */
    tdict_key terminated_key, truncated_key;

    /** Leaves whose frames are stored once. Room for about one frame a row is reserved at first.
     *  If the rows need more, the buffer grows, so adding them may be TDICT_E_NO_SPACE. */
    const tdict_frame_stack *stacks;
    size_t stack_count;

    int64_t min_size; /**< Samplers wait until tdict_replay_size() is at least this. */
    /** Above 0, how many rows are to be drawn for each that is added after the first `min_size`.
     *  Samplers wait while they are more than `tolerance` rows ahead of that, and writers wait
     *  while samplers are more than `tolerance` behind. A call that has begun is finished whole. */
    double samples_per_insert;
    double tolerance; /**< 0 is a tenth of `min_size * samples_per_insert`. */
} tdict_replay_opts;

/** An empty buffer for @p capacity rows like those of @p model, whose values are not added.
 *  @param place  NULL for a segment without a name. A file may be larger than RAM. Each row has
 *                room for its own non-tensor values: 63 bytes, or as much as in the model, unless
 *                `non_tensor_bytes` asks for more. The memory for a value that is far longer than
 *                is usual in the model is reserved only when it is added, so adding it may be
 *                TDICT_E_NO_SPACE. On a GPU, non-tensor entries and `samples_per_insert` are
 *                TDICT_E_UNSUPPORTED. */
TDICT_API tdict_status tdict_replay_new(const tdict *model, int64_t capacity,
                                        const tdict_place *place, const tdict_replay_opts *opts,
                                        tdict_replay **out);

/** Share the buffer in the segment called @p name. That needs write access, as sampling writes. */
TDICT_API tdict_status tdict_replay_attach(const char *name, tdict_replay **out);

/** Share the buffer in the file at @p path. If the file was in use when the machine went down, or
 *  when it was copied, this reads it all and drops the rows that fail their checksums. A checkpoint
 *  without room for the whole capacity is first replaced by a file that has it. */
TDICT_API tdict_status tdict_replay_open(const char *path, tdict_replay **out);

/** Share the buffer behind @p fd, such as one from tdict_replay_fd(). */
TDICT_API tdict_status tdict_replay_attach_fd(int fd, tdict_replay **out);

/** Use the buffer that is stored in @p whole, an unchanged result of tdict_open() or
 *  tdict_attach(); TDICT_E_FORMAT if it does not hold a buffer, and TDICT_E_STATE if its file has
 *  been replaced since. If the dict is read-only so is the buffer: it can be read and saved, and
 *  anything else is TDICT_E_READ_ONLY. */
TDICT_API tdict_status tdict_replay_from_dict(tdict *whole, tdict_replay **out);

/** The descriptor of the segment or file. It belongs to the buffer. On a GPU it is -1. */
TDICT_API int tdict_replay_fd(const tdict_replay *replay);

/** The GPU that it is on, or else the CPU. */
TDICT_API tdict_device tdict_replay_device(const tdict_replay *replay);

/** Drop @p replay. NULL is fine. If that leaves a file with no writer, it waits until the rows are
 *  on the disk. */
TDICT_API void tdict_replay_release(tdict_replay *replay);

/** How many rows it can hold. */
TDICT_API int64_t tdict_replay_capacity(const tdict_replay *replay);

/** Whether it links its rows into episodes, and so can be sampled in slices. */
TDICT_API bool tdict_replay_has_episodes(const tdict_replay *replay);

/** The id that the next row will get. */
TDICT_API int64_t tdict_replay_cursor(const tdict_replay *replay);

/** How many rows have been added since it was made or cleared.
 *  It counts rows that are being written, or whose writer died. */
TDICT_API int64_t tdict_replay_added(const tdict_replay *replay);

/** How many rows have been drawn since it was made or cleared. On a GPU, it waits for that. */
TDICT_API int64_t tdict_replay_sampled(const tdict_replay *replay);

/** The lesser of the capacity and tdict_replay_added(). */
TDICT_API int64_t tdict_replay_size(const tdict_replay *replay);

/** The steps in the longest episode that TDICT_SAMPLE_EPISODES could draw now. It scans the rows.
 */
TDICT_API int64_t tdict_replay_longest_episode(const tdict_replay *replay);

/** The dict that stores the rows. It belongs to the buffer, and can be a model for
 *  tdict_empty_like(). It includes positions that are unfilled or being written, so use
 *  tdict_replay_read() to get complete rows. In a buffer with frame stacks it is only a model, and
 *  has no rows. */
TDICT_API const tdict *tdict_replay_data(const tdict_replay *replay);

/** tdict_replay_data() less the frame stacks, and so with rows in any buffer. */
TDICT_API const tdict *tdict_replay_data_without_stacks(const tdict_replay *replay);

/** @name Adding
 *  Rows need exactly the buffer's keys and shapes. Other dtypes are converted, but a conversion
 *  that would change a value, other than by rounding a float, is TDICT_E_DTYPE. New rows replace
 *  the oldest. A writer skips positions that another is still writing. It waits only if every
 *  position is being written, or for `samples_per_insert`. If it times out, or runs out of memory,
 *  its first rows may have been added.
 *  @{ */

/** Add every row of @p rows. If it has one more batch dim than the buffer, its first two are [envs,
 *  time], or [time, envs] if the first is named "time", and each environment has episodes of its
 *  own. Unless their values at `episode_key` tell them apart, their positions do, and a change in
 *  their number is TDICT_E_SHAPE while episodes are unfinished. If @p rows is a tdict_view() that
 *  flattens [envs, time] to one dim, or a range of one, and the buffer has no `episode_key`, no
 *  episode goes on from one environment's rows to the next's.
 *  @param ids  Receives an id for each row; may be NULL. */
TDICT_API tdict_status tdict_replay_extend(tdict_replay *replay, const tdict *rows, double timeout,
                                           int64_t *ids);

/** tdict_replay_extend() on behalf of another writer, such as an actor whose rows came over a
 *  network. They continue the episodes of the same @p source, whichever thread adds them.
 *  @param source  Any number from 0, such as a rank. */
TDICT_API tdict_status tdict_replay_extend_from(tdict_replay *replay, const tdict *rows,
                                                int64_t source, double timeout, int64_t *ids);

typedef struct tdict_extend_opts {
    uint32_t struct_size;
    const int64_t *source;   /**< As in tdict_replay_extend_from(); NULL for the calling thread. */
    const float *priorities; /**< One for each row, in the order of their ids; may be NULL. */
} tdict_extend_opts;

/** tdict_replay_extend() with options. No sampler sees a row before it has its priority. */
TDICT_API tdict_status tdict_replay_extend_with(tdict_replay *replay, const tdict *rows,
                                                const tdict_extend_opts *opts, double timeout,
                                                int64_t *ids);

/** tdict_replay_extend_with() for a buffer on a GPU, queued on @p stream. Rows on that GPU are read
 *  when the stream gets here. Rows on the host have been read on return, and @p ids set. It waits
 *  for the GPU only to read frames, values that mark episodes, or values whose conversion needs a
 *  check; or if the rows are pinned. A graph cannot capture it. */
TDICT_API tdict_status tdict_replay_extend_async(tdict_replay *replay, const tdict *rows,
                                                 const tdict_extend_opts *opts, int64_t *ids,
                                                 void *stream);

/** Add one row, which lacks the buffer's batch dim 0. */
TDICT_API tdict_status tdict_replay_add(tdict_replay *replay, const tdict *row, double timeout,
                                        int64_t *id);

/** @}
 *  @name Reading and writing
 *  @{ */

/** Copy the rows at @p positions, which are below tdict_replay_size(), to the first rows of @p out.
 *  A position is left out if its row is incomplete, because the writer died or has not finished
 *  within @p timeout.
 *  @param positions  One for each row of @p out.
 *  @param flags      TDICT_SKIP_MISSING if @p out has only some of the keys. With TDICT_BY_ID,
 *                    @p positions are ids, and those of rows that are gone are left out.
 *  @param ids        Receives an id for each row copied; may be NULL.
 *  @param count      Receives the number of rows copied. The rest of @p out is undefined. */
TDICT_API tdict_status tdict_replay_read(const tdict_replay *replay, const int64_t *positions,
                                         tdict *out, uint32_t flags, double timeout, int64_t *ids,
                                         int64_t *count);

/** Overwrite the rows at @p positions with @p rows. They keep their ids, priorities and episodes,
 *  and a sampler sees each as it was or as it becomes. Where a row is named twice, the last value
 *  wins. Rows that are gone or lost are left out. Changing a frame stack, or a value that marks
 *  episodes, is TDICT_E_UNSUPPORTED.
 *
 *  It waits for a row that another is writing. If that times out, earlier rows have been written.
 *  If the process dies, the rows that it was writing are lost. If it is stopped, a reader of those
 *  rows waits once, for a second, and then passes over them.
 *  @param flags  TDICT_SKIP_MISSING if @p rows has only some of the keys; TDICT_BY_ID.
 *  @param count  Receives the number of rows that were not left out; may be NULL. */
TDICT_API tdict_status tdict_replay_write(tdict_replay *replay, const int64_t *positions,
                                          const tdict *rows, uint32_t flags, double timeout,
                                          int64_t *count);

/** Drop every row, at once for all processes. The next row is at position 0.
 *  Ids are not used again, so the cursor moves on to a multiple of the capacity. */
TDICT_API tdict_status tdict_replay_clear(tdict_replay *replay);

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
     *  episode. Every such slice that is wholly in the buffer is equally likely. With a `mask_key`,
     *  a slice may begin at any row instead, and is padded if its episode ends first. */
    TDICT_SAMPLE_SLICES = 3,
    TDICT_SAMPLE_UNIFORM = 4,
    /** Padded slices, each of which begins at a row that is drawn by priority. All its steps get
     *  that row's weight. It needs a `mask_key`. */
    TDICT_SAMPLE_PRIORITIZED_SLICES = 5,
    /** Fill a destination of batch size [episodes, length] with episodes that have ended and are
     *  wholly in the buffer, each equally likely. It needs a `mask_key`. Drawing an episode that is
     *  longer than `length` is TDICT_E_SHAPE; see tdict_replay_longest_episode(). */
    TDICT_SAMPLE_EPISODES = 6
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
    int64_t *ids; /**< One for each row drawn, and TDICT_NO_ROW for padding. */
    /** Importance weights, one for each row: `(least probability / its probability) ^ beta`. They
     *  are 1 unless rows are drawn by priority. */
    float *weights;
    /** The number of rows drawn, which is short in the last batch of an epoch; the rest of the
     *  destination is then undefined. If this is NULL, such a batch is dropped instead. */
    int64_t *count;
    /** The batch's epoch, from 0. It is always 0 unless the sampler is
     *  TDICT_SAMPLE_WITHOUT_REPLACEMENT. */
    int64_t *epoch;

    /** For slices and episodes: the destination's leaf of bools that says which steps are real. The
     *  others are padding, whose leaves are zero. */
    tdict_key mask_key;
    /** What to take from the steps around each row; may be NULL. A row is not drawn if one of its
     *  windows reaches back to a step that has been overwritten or lost. */
    const tdict_window_opts *windows;
} tdict_sample_opts;

/** A destination for tdict_replay_sample() with @p opts: the rows' keys, and those that windows,
 *  n-step returns and padding add. Its values are undefined until it is filled.
 *  @param shape  [rows], or [slices, length].
 *  @param place  NULL for the buffer's GPU, or else the heap. */
TDICT_API tdict_status tdict_replay_new_batch(const tdict_replay *replay, tdict_shape shape,
                                              const tdict_place *place,
                                              const tdict_sample_opts *opts, tdict **out);

/** Fill the rows of @p out, waiting if there is nothing to draw yet. @p out must have the buffer's
 *  shapes, and no key that the buffer lacks. Values are converted as when they are added. If
 *  writers keep overwriting the drawn rows until the call times out, the contents of @p out are
 *  undefined. */
TDICT_API tdict_status tdict_replay_sample(tdict_replay *replay, tdict *out,
                                           const tdict_sample_opts *opts, double timeout);

/** tdict_replay_sample() for a buffer on a GPU, queued on @p stream as a kernel of your own would
 *  be. It waits only if there is nothing to draw yet. The `ids` and `weights` of @p opts are memory
 *  on that GPU, whereas its `count` and `epoch` are set on return. Drawing an episode that is too
 *  long gives zeros, and is reported later.
 *
 *  A graph can capture it. Each launch then draws afresh, from the rows that the buffer has by
 *  then; with nothing to draw it gives zeros, and that is reported later. It cannot give the
 * `count` or `epoch` of TDICT_SAMPLE_WITHOUT_REPLACEMENT. You must order its launches with the
 * buffer's calls on other streams: if two overlap, that is reported too. Keep the buffer for as
 * long as you launch the graph.
 *  @param out  Leaves as tdict_replay_new_batch() makes them: on the buffer's GPU, row-major, and
 * of the same dtypes. Others are TDICT_E_UNSUPPORTED. */
TDICT_API tdict_status tdict_replay_sample_async(tdict_replay *replay, tdict *out,
                                                 const tdict_sample_opts *opts, double timeout,
                                                 void *stream);

/** tdict_replay_sample_async(), worked out once for batches of one layout that lie in any memory on
 *  the GPU, such as another library's tensors. Any thread may run it. */
typedef struct tdict_sample_plan tdict_sample_plan;

/** A plan for the batches that tdict_replay_new_batch() would make of the same arguments. It may be
 *  run for as long as @p replay lasts. */
TDICT_API tdict_status tdict_sample_plan_new(tdict_replay *replay, tdict_shape shape,
                                             const tdict_sample_opts *opts,
                                             tdict_sample_plan **out);

/** Queue a sample.
 *  @param leaves  The address of each leaf of the batch, in the order in which tdict_keys() lists
 *                 them with the nested ones. Each has room for its leaf, or is NULL to leave it
 * out.
 *  @param opts    Its `sampler`, `flags`, `mask_key` and `windows` are not read. */
TDICT_API tdict_status tdict_sample_plan_run(tdict_sample_plan *plan, void *const *leaves,
                                             size_t count, const tdict_sample_opts *opts,
                                             double timeout, void *stream);

/** Drop @p plan. Work that it has queued, or that a graph has captured, goes on. NULL is fine. */
TDICT_API void tdict_sample_plan_release(tdict_sample_plan *plan);

/** Set priorities, which are finite and not negative. The id of a row that has since been
 *  overwritten is ignored, and so is TDICT_NO_ROW. Where an id repeats, the last value wins. */
TDICT_API tdict_status tdict_replay_set_priorities(tdict_replay *replay, const int64_t *ids,
                                                   const float *priorities, int64_t count);

/** The priorities of the rows with these ids, worked back from the floats that the buffer keeps of
 *  `(priority + eps) ^ alpha`. A row that is gone or incomplete gives NaN. On a GPU it is
 *  TDICT_E_UNSUPPORTED. */
TDICT_API tdict_status tdict_replay_get_priorities(tdict_replay *replay, const int64_t *ids,
                                                   float *priorities, int64_t count);

/** tdict_replay_set_priorities() with the values that the arrays have when @p stream gets here; see
 *  transfer.h. Neither the host nor the stream waits. They are set as soon as they arrive, and this
 *  handle's tdict_replay_sample(), tdict_replay_set_priorities() and tdict_replay_save() first wait
 *  for that. If one is bad, none is set, and the next call that samples or sets priorities fails.
 *  If the buffer is on a GPU, a kernel sets them, and a graph can capture that.
 *  @param ids         Integers, on any device.
 *  @param priorities  As many real numbers, in row-major order, or one for all; on any device. */
TDICT_API tdict_status tdict_replay_set_priorities_async(tdict_replay *replay,
                                                         const tdict_array *ids,
                                                         const tdict_array *priorities,
                                                         void *stream);

/** @}
 *  @name Checkpoints
 *  @{ */

/** Write the rows, cursor, priorities and random state to a native file, as safely as tdict_save().
 *  Others may carry on meanwhile; rows that they are writing are left out. The file has room only
 *  for the rows that the buffer holds.
 *  @param opts  For TDICT_NO_REPLACE and `progress`. A format other than native or LZ4, whether
 *               chosen here or by the path's ending, is TDICT_E_UNSUPPORTED. */
TDICT_API tdict_status tdict_replay_save(const tdict_replay *replay, const char *path,
                                         const tdict_save_opts *opts);

/** A new buffer at @p place (NULL for a segment without a name) that resumes from the checkpoint at
 *  @p path. Steps added to it begin new episodes. The file is only read; to keep adding to the file
 *  itself, use tdict_replay_open(). If @p path is a directory, this calls tdict_replay_import(). */
TDICT_API tdict_status tdict_replay_load(const char *path, const tdict_place *place,
                                         tdict_replay **out);

/** Load a checkpoint in place, so that every process that uses @p replay has its rows instead. It
 *  must be of a buffer with the same capacity, rows, priorities, episode keys and frame stacks. The
 *  limits on sampling stay as they are. The rows keep their positions, but get new ids unless the
 *  buffer has never used the old ones. If the process dies meanwhile, or there is no room for
 *  the frames, rows are lost. */
TDICT_API tdict_status tdict_replay_restore(tdict_replay *replay, const char *path);

/** A new buffer at @p place from the directory that TorchRL's ReplayBuffer.dumps() wrote.
 *  @param opts  What a dump does not record: the seed, and the `traj_key` and `end_key` of its
 *               sampler as `episode_key` and `done_key`. NULL looks for TorchRL's default keys. */
TDICT_API tdict_status tdict_replay_import(const char *path, const tdict_place *place,
                                           const tdict_replay_opts *opts, tdict_replay **out);

/** @} */

TDICT_END_DECLS

#endif
