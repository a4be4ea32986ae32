/** @file
 * An optimizer over a dict of parameters, with gradient accumulation, frozen parameters, loss
 * scaling, clipping, and skipping of steps that overflow. Gradients come from the caller. A
 * *window* is the run of iterations whose gradients are added up for one update.
 *
 * It runs on the CPU, in one pass over the gradients for their norm and one for the update. Results
 * are the same, bit for bit, for any number of threads and any kernels. One thread at a time may
 * use an optimizer.
 */
#ifndef TDICT_OPTIMIZER_H
#define TDICT_OPTIMIZER_H

#include <tdict/types.h>

TDICT_BEGIN_DECLS

typedef struct tdict_optimizer tdict_optimizer;

/** As in torch.optim. */
typedef enum tdict_algorithm { TDICT_SGD = 1, TDICT_ADAM = 2, TDICT_ADAMW = 3 } tdict_algorithm;

typedef enum tdict_scaling {
    TDICT_SCALE_NONE = 0,
    TDICT_SCALE_STATIC = 1,
    TDICT_SCALE_DYNAMIC = 2
} tdict_scaling;

/** A window that closes before iteration `until` leaves out every parameter whose key, joined with
 *  dots, contains `pattern`: it gets no decay, momentum or step, and adds nothing to the norm.
 *  INT64_MAX is for ever. A pattern that no key contains is refused, as is `until` under 1. */
typedef struct tdict_freeze {
    const char *pattern;
    int64_t until;
} tdict_freeze;

/** Zero is a valid value for many of these options, so start from tdict_optimizer_defaults(). A
 *  number alone in a comment is the default. An option that the algorithm or the kind of scaling
 *  does not use must keep its default. */
typedef struct tdict_optimizer_opts {
    uint32_t struct_size;
    tdict_algorithm algorithm;
    double lr;           /**< 0.001. */
    double weight_decay; /**< 0.01 for AdamW, and otherwise 0. */
    double momentum, dampening;
    bool nesterov;
    bool from_defaults;       /**< Set by tdict_optimizer_defaults(); required. */
    double beta1, beta2, eps; /**< 0.9, 0.999 and 1e-8. */

    /** Clip the norm of all the gradients together to this. With 0 or infinity, the norm is
     *  reported but nothing is clipped. */
    double max_norm;
    /** Iterations in a window; the default is 1. 0 also means 1, but lets a checkpoint that is
     *  loaded set the interval. */
    int64_t interval;
    /** The length of the run, whose last window may then be short. 0 if unknown. */
    int64_t iterations;
    const tdict_freeze *frozen;
    size_t frozen_count;

    tdict_scaling scaling;
    /** The first loss scale. 0 is 512 for static scaling, and 65536 for dynamic. */
    double scale;
    double growth, backoff;  /**< 2 and 0.5. */
    int64_t growth_interval; /**< Updates in a row without overflow before the scale grows: 2000. */
    double min_scale;        /**< 1. */

    /** A dict for rounded copies of the parameters, with the same keys and shapes; or NULL. It is
     *  written when the optimizer is made, when a checkpoint is loaded, and at every update. It is
     *  never read, so change the parameters instead. Its leaves are float16, bfloat16 or float32,
     *  on the host or a GPU. */
    tdict *rounded;
} tdict_optimizer_opts;

/** Fill in @p opts, whose `struct_size` the caller has set. */
TDICT_API tdict_status tdict_optimizer_defaults(tdict_algorithm algorithm,
                                                tdict_optimizer_opts *opts);

/** An optimizer at iteration 0.
 *  @param parameters  Row-major float32 leaves in host memory of any kind, updated in place. No two
 *                     may overlap. Each step uses the leaves that this dict and `rounded` have at
 *                     that time, so they may be moved or rebound, but keys and shapes must stay. */
TDICT_API tdict_status tdict_optimizer_new(tdict *parameters, const tdict_optimizer_opts *opts,
                                           tdict_optimizer **out);

/** Drop @p optimizer. NULL is fine. */
TDICT_API void tdict_optimizer_release(tdict_optimizer *optimizer);

/** What to multiply the coming iteration's loss by: the scale, divided by the length of its
 *  window. */
TDICT_API double tdict_optimizer_loss_factor(const tdict_optimizer *optimizer);

/** Whether the coming iteration is the last of its window, and so will update the parameters. */
TDICT_API bool tdict_optimizer_closes_window(const tdict_optimizer *optimizer);

typedef enum tdict_step_outcome {
    TDICT_STEP_ACCUMULATED = 1, /**< The window goes on. */
    TDICT_STEP_UPDATED = 2,
    TDICT_STEP_SKIPPED = 3 /**< A gradient was infinite or NaN; parameters and state stay. */
} tdict_step_outcome;

typedef struct tdict_step_info {
    uint32_t struct_size; /**< Set by the caller. */
    tdict_step_outcome outcome;
    /** After an update, the gradients' norm: unscaled, and before clipping. Otherwise -1. */
    double norm;
} tdict_step_info;

/** Run one iteration. A failure changes nothing, with one exception: if the final copy to leaves of
 *  `rounded` that are strided or on a GPU fails, the step has been taken and
 *  tdict_optimizer_iteration() has advanced. A step past `iterations` is TDICT_E_STATE.
 *  @param gradients  The gradients of the loss, after it was multiplied by
 *                    tdict_optimizer_loss_factor(), under the parameters' keys, in float32, float16
 *                    or bfloat16, on the host or a GPU. They are not written. A parameter that has
 *                    none in a whole window is left alone. If the batch size has one more leading
 *                    dim than the parameters', each row is a worker's, and their mean is taken, in
 *                    order.
 *  @param info       May be NULL. */
TDICT_API tdict_status tdict_optimizer_step(tdict_optimizer *optimizer, const tdict *gradients,
                                            tdict_step_info *info);

/** The number of the coming iteration, from 0. */
TDICT_API int64_t tdict_optimizer_iteration(const tdict_optimizer *optimizer);

/** The present loss scale; 1 if there is none. */
TDICT_API double tdict_optimizer_scale(const tdict_optimizer *optimizer);

/** The learning rate. */
TDICT_API double tdict_optimizer_lr(const tdict_optimizer *optimizer);

/** Change the learning rate, from the next update on. */
TDICT_API tdict_status tdict_optimizer_set_lr(tdict_optimizer *optimizer, double lr);

/** Everything that is needed to resume a run, as a dict for tdict_save(). It aliases the parameters
 *  and their state, so it is valid only until the next step. docs/reference/native-format.md has
 *  its keys. */
TDICT_API tdict_status tdict_optimizer_state(const tdict_optimizer *optimizer, tdict **out);

/** Resume from a tdict_optimizer_state() of the same algorithm. The state is copied, and so are the
 *  saved parameters, into this optimizer's parameters. The options are restored too, except an
 *  `interval` or `iterations` that this optimizer was given. To change any other option, write its
 *  entry in @p state first. A state that does not fit is refused, and changes nothing. */
TDICT_API tdict_status tdict_optimizer_load_(tdict_optimizer *optimizer, const tdict *state);

TDICT_END_DECLS

#endif
