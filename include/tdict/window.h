/** @file
 * Windows and n-step returns: what a replay buffer or a loader takes from the steps around a row.
 *
 * Both follow the row's episode, so they need an `episode_key` or a flag that ends episodes. An
 * episode has two edges: its first step, and its last. While it goes on, the last is the latest
 * step that has been added.
 */
#ifndef TDICT_WINDOW_H
#define TDICT_WINDOW_H

#include <tdict/types.h>

/** The furthest that a window, or an n-step return, reaches from its row. */
#define TDICT_MAX_WINDOW 65536

TDICT_BEGIN_DECLS

/** What a window holds beyond an edge of the episode. */
typedef enum tdict_padding {
    TDICT_PAD_REPEAT = 0, /**< The value at that edge. */
    TDICT_PAD_ZEROS = 1
} tdict_padding;

/** One entry at consecutive steps. In the batch it has one more dim than in the rows, of size
 *  `length`, after the batch dims. The last four frames are `{.key = ..., .start = -3, .length =
 *  4}`. */
typedef struct tdict_window {
    tdict_key key;    /**< In the batch. It replaces an entry of the rows that has this key. */
    tdict_key source; /**< A leaf or nested dict of the rows. None is the same as `key`. */
    int64_t start;    /**< Its first step, where the row is step 0. */
    int64_t length;
    /** Count from the step that the transition leads to instead: `n_step` after the row, or 1
     *  without that option, or fewer at the end of the episode. It needs a `next_source`. */
    bool next;
    tdict_padding padding;
    /** If set, the batch gets bools under this key, which are false at the padded steps. */
    tdict_key mask_key;
    /** The entry that has what `source` is one step later, as `next_obs` does for `obs`. Its value
     *  in an episode's last row is the window's one step past the edge, which is then no padding.
     *  For a frame stack the default is its `next_key`. With `next`, other defaults are `key`,
     *  `next/SOURCE` and `next_SOURCE`. */
    tdict_key next_source;
} tdict_window;

typedef struct tdict_window_opts {
    uint32_t struct_size;
    const tdict_window *windows;
    size_t window_count;

    /** Above 0, each row becomes a transition of m steps, where m is this, or less if the episode
     *  has no more. Its reward is the sum of `gamma ^ i` times that of step i. Its next keys, and
     *  the flags that end an episode, are those of step m - 1. Its discount is `gamma ^ m`, or 0 if
     *  step m - 1 terminated the episode. */
    int64_t n_step;
    double gamma;           /**< Above 0, and at most 1. */
    tdict_key reward_key;   /**< By default `next/reward`, or else `reward`. */
    tdict_key discount_key; /**< In the batch; by default `discount`. It has the flags' shape. */
    /** By default `next`, and every key whose last part begins with `next_`. The `next_key` of a
     *  frame stack always counts. */
    const tdict_key *next_keys;
    size_t next_key_count;
} tdict_window_opts;

TDICT_END_DECLS

#endif
