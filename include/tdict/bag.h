/** @file
 * Embedding bags: pooled lookups in a table of rows, and their gradients applied in place.
 *
 * The rows are a float32 leaf of shape [rows, dim] with adjacent columns, in a dict of batch size
 * [rows] or behind a cache. The work is done where they, or the cache's slots, are: on several
 * threads, or on a GPU. Other arrays may be anywhere, with any strides and any floating-point
 * dtype, and are copied if need be. Ids, offsets and weights are read on the host, so are best kept
 * there. Any cache, threads, kernels or device give the same bits, a NaN's payload aside.
 *
 * One thread at a time may use a bag and its lookups.
 */
#ifndef TDICT_BAG_H
#define TDICT_BAG_H

#include <tdict/cache.h>

TDICT_BEGIN_DECLS

typedef struct tdict_bag tdict_bag;

/** A forward pass that awaits its gradient. Its rows stay in the cache until then. */
typedef struct tdict_lookup tdict_lookup;

/** An empty bag gives zeros in every mode. */
typedef enum tdict_bag_mode {
    TDICT_BAG_MEAN = 0,
    TDICT_BAG_SUM = 1,
    TDICT_BAG_MAX = 2 /**< The earliest largest entry gets the gradient. NaN wins only if first. */
} tdict_bag_mode;

typedef struct tdict_bag_opts {
    uint32_t struct_size;
    tdict_bag_mode mode;
    bool include_last_offset; /**< The offsets end with the number of ids. */
    bool has_padding;
    int64_t padding_idx; /**< Left out of bags, and of the cache. Negative counts from the end. */
    tdict_key weight;    /**< The rows. The default is "weight". */
    /** For Adagrad: a float32 leaf of shape [rows], which starts as zeros. The default is "sum".
     *  Only an Adagrad update complains if there is none. */
    tdict_key state;
} tdict_bag_opts;

/** It keeps @p table, and follows it when that is shared, mapped, pinned or grown. If the rows go
 * to another GPU, to the host or away from it, or become fewer, its calls are refused. */
TDICT_API tdict_status tdict_bag_new(tdict *table, const tdict_bag_opts *opts, tdict_bag **out);

/** It keeps the cache alive. Several bags may share one. */
TDICT_API tdict_status tdict_bag_new_cached(tdict_cache *cache, const tdict_bag_opts *opts,
                                            tdict_bag **out);

/** It lasts until its lookups have been released too. NULL is fine. */
TDICT_API void tdict_bag_release(tdict_bag *bag);

/** Pool bag b, which is `ids[offsets[b]:offsets[b + 1]]`, into row b of @p out.
 *  @param ids      int32 or int64, of shape [n]; or [bags, length], with NULL for @p offsets.
 *  @param offsets  int32 or int64. They start at 0, and never decrease or pass n.
 *  @param weights  One for each id, with TDICT_BAG_SUM only; may be NULL.
 *  @param out      Of shape [bags, dim].
 *  @param lookup   NULL if there will be no backward pass. It needs none of the arrays to last.
 *  @return TDICT_E_INDEX for a bad id or offset, and TDICT_E_LIMIT for more rows than the cache can
 *          hold; neither changes anything. */
TDICT_API tdict_status tdict_bag_forward(tdict_bag *bag, const tdict_array *ids,
                                         const tdict_array *offsets, const tdict_array *weights,
                                         const tdict_array *out, tdict_lookup **lookup);

/** With g the sum of a row's gradients in one lookup. Rows not looked up do not change. */
typedef enum tdict_row_rule {
    TDICT_ROW_SGD = 0, /**< `row -= lr * g` */
    /** `state += mean(g * g)`, and then `row -= lr * g / (sqrt(state) + eps)` */
    TDICT_ROW_ADAGRAD = 1
} tdict_row_rule;

typedef struct tdict_backward_opts {
    uint32_t struct_size;
    tdict_row_rule rule;
    double lr;
    double eps; /**< 0 is 1e-10. */
    /** A gradient that is not finite ends the lookup with no update, instead of being refused. */
    bool skip_overflow;
} tdict_backward_opts;

/** Apply the gradient of a lookup's output to its rows, once, and let them leave the cache. After a
 *  refusal nothing has changed, and it may be tried again. A gradient that is not finite, or whose
 *  square in float32 is not, is TDICT_E_ARG. Behind a cache the update reaches the table at once,
 *  unless the cache is exclusive.
 *  @param update            NULL leaves the rows as they are.
 *  @param weights_gradient  Receives that of the forward pass's weights, from the rows as they are
 *                           before this update; may be NULL. */
TDICT_API tdict_status tdict_bag_backward(tdict_lookup *lookup, const tdict_array *gradient,
                                          const tdict_backward_opts *update,
                                          const tdict_array *weights_gradient);

/** With or without a backward pass. NULL is fine. */
TDICT_API void tdict_lookup_release(tdict_lookup *lookup);

TDICT_END_DECLS

#endif
