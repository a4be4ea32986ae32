/* An optimizer that steps together with others, elsewhere. */
#ifndef TDI_TEAM_H
#define TDI_TEAM_H

#include "base/buffer.h"

#include <tdict/optimizer.h>

typedef struct tdi_team {
    int size;
    /* Called once in every step, before anything changes. It fails unless every member is ready,
     * and on the same terms: lines of text, which are NULL if this one is not ready. What follows a
     * tab is not for people. */
    tdict_status (*agree)(const struct tdi_team *team, tdict_status ready, const tdi_buffer *terms);
    /* Leave every member with the same sums of their values. */
    tdict_status (*add_up)(const struct tdi_team *team, float *values, int64_t count);
    void *context;
} tdi_team;

/* tdict_optimizer_step(). `team` may be NULL. */
TDI_SHARED tdict_status tdi_optimizer_step(tdict_optimizer *optimizer, const tdict *gradients,
                                           const tdi_team *team, tdict_step_info *info);

#endif
