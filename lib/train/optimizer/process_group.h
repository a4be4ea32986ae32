/* An optimizer that steps together with others, elsewhere. */
#ifndef TDI_TRAIN_OPTIMIZER_PROCESS_GROUP_H
#define TDI_TRAIN_OPTIMIZER_PROCESS_GROUP_H

#include "base/buffer.h"

#include <tdict/optimizer.h>

typedef struct tdi_process_group {
    int size;
    /* Called once in every step, before anything changes. It fails unless every member is ready,
     * and on the same terms: lines of text, which are NULL if this one is not ready. What follows a
     * tab is not for people. */
    tdict_status (*agree)(const struct tdi_process_group *group, tdict_status ready,
                          const tdi_buffer *terms);
    /* Leave every member with the same sums of their values. */
    tdict_status (*add_up)(const struct tdi_process_group *group, float *values, int64_t count);
    void *context;
} tdi_process_group;

/* tdict_optimizer_step(). `group` may be NULL. */
TDI_SHARED tdict_status tdi_step_in_group(tdict_optimizer *optimizer, const tdict *gradients,
                                          const tdi_process_group *group, tdict_step_info *info);

#endif
