/* What a worker has done, kept in the control block for anyone to read. Only one process at a time
 * writes an account, and each figure is one word, so a reader never waits for a stopped writer. */
#ifndef TDI_IPC_POOL_ACCOUNT_H
#define TDI_IPC_POOL_ACCOUNT_H

#include "base/wait.h"

#include <tdict/pool.h>

typedef struct tdi_account {
    _Atomic tdict_worker_state state;
    _Atomic int64_t tasks, restarts;
    _Atomic int64_t busy;   /* nanoseconds, in the tasks that have ended */
    _Atomic int64_t origin; /* during a timed task, its start less `busy`; otherwise 0 */
} tdi_account;

/* A fence on the path of every task would cost more than all the rest. */
#define TDI_NOTE(word, value) atomic_store_explicit(&(word), value, memory_order_release)

static inline void tdi_account_begin_task(tdi_account *self, bool timed)
{
    if (timed)
        TDI_NOTE(self->origin, tdi_now() - self->busy);
    TDI_NOTE(self->state, TDICT_WORKER_BUSY);
}

static inline void tdi_account_stop_clock(tdi_account *self)
{
    if (self->origin) {
        TDI_NOTE(self->busy, tdi_now() - self->origin);
        TDI_NOTE(self->origin, 0);
    }
}

static inline void tdi_account_end_task(tdi_account *self)
{
    tdi_account_stop_clock(self);
    TDI_NOTE(self->tasks, self->tasks + 1);
    TDI_NOTE(self->state, TDICT_WORKER_IDLE);
}

#endif
