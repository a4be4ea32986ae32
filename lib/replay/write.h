/* For callers that check rows before they add them. */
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

#endif
