/* For those who check rows before they add them, or put rows at positions of their own. */
#ifndef TDI_REPLAY_WRITE_H
#define TDI_REPLAY_WRITE_H

#include "base/compiler.h"

#include <tdict/replay.h>

/* Whether tdict_replay_extend() would take the rows. The first checks only their structure, for
 * rows whose values have yet to arrive. */
TDI_SHARED tdict_status tdi_replay_check_rows(tdict_replay *ring, const tdict *rows);
TDI_SHARED tdict_status tdi_replay_check_values(tdict_replay *ring, const tdict *rows);

/* Add a flat list of steps, each of which has a row for each of `envs` environments. */
tdict_status tdi_replay_extend_steps(tdict_replay *ring, const tdict *rows, int64_t envs);

typedef struct tdi_claimer {
    const tdict_replay *ring;
    uint32_t writer_id;
    uint32_t alive, dead; /* the last writer id found in each state */
} tdi_claimer;

static inline tdi_claimer tdi_claimer_of(const tdict_replay *ring, uint32_t writer_id)
{
    return (tdi_claimer){ring, writer_id, writer_id, 0};
}

/* Claim a position for a row of that lap, unless a live writer or a later row has it. */
bool tdi_claim(tdi_claimer *self, int64_t slot, int64_t lap);

#endif
