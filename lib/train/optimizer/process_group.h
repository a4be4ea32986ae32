/* A process group: optimizers in several processes that step together, as libtdict-mpi's do. */
#ifndef TDI_TRAIN_OPTIMIZER_PROCESS_GROUP_H
#define TDI_TRAIN_OPTIMIZER_PROCESS_GROUP_H

#include "base/buffer.h"

#include <tdict/optimizer.h>

typedef struct tdi_process_group {
    int size;
    /* Called once in every step, before anything changes. It fails unless every member is ready and
     * has the same `config`. That is lines of text, or NULL if this member is not ready. The part
     * of a line after a tab is compared, but not shown in errors. */
    tdict_status (*agree)(const struct tdi_process_group *group, tdict_status ready,
                          const tdi_buffer *config);
    /* An all-reduce: leave every member with the same sums of their values. */
    tdict_status (*all_reduce)(const struct tdi_process_group *group, float *values, int64_t count);
    void *context;
} tdi_process_group;

/* tdict_optimizer_step(). `group` may be NULL. */
TDI_SHARED tdict_status tdi_step_in_group(tdict_optimizer *optimizer, const tdict *gradients,
                                          const tdi_process_group *group, tdict_step_info *info);

#endif
