/* Making samplers wait for writers, and writers for samplers. */
#ifndef TDI_REPLAY_LIMITER_H
#define TDI_REPLAY_LIMITER_H

#include "base/wait.h"

#include <tdict/replay.h>

/* Those who sleep until a counter reaches some value. Each wake-up reaches them all, and clears the
 * record, so a sleeper that died costs one system call. */
typedef struct tdi_sleepers {
    _Atomic int64_t wake_at; /* the least value that one waits for; 0 if none does */
    atomic_int futex;
    int unused;
} tdi_sleepers;

/* Wait until the buffer has `min_size` rows, or its own minimum, and the ratio allows a sample. */
tdict_status tdi_limiter_await_rows(const tdict_replay *ring, int64_t min_size, tdi_waiter *waiter);

/* Wait until the ratio allows rows to be added. */
tdict_status tdi_limiter_await_samples(const tdict_replay *ring, tdi_waiter *waiter);

/* After rows have been stamped; after so many have been drawn; after the counters were set. */
void tdi_limiter_added(const tdict_replay *ring);
void tdi_limiter_sampled(const tdict_replay *ring, int64_t rows);
void tdi_limiter_wake_all(const tdict_replay *ring);

/* Count as many rows as drawn as the ratio calls for, after rows came from elsewhere. */
void tdi_limiter_settle(const tdict_replay *ring);

/* A sampler found nothing to draw at that cursor. Unless rows have been added since, one more call
 * may add some whatever the ratio. */
void tdi_limiter_starved(const tdict_replay *ring, int64_t cursor);

#endif
