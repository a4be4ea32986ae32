/* A worker's side of a pool. */
#ifndef TDI_IPC_POOL_WORKER_H
#define TDI_IPC_POOL_WORKER_H

#include "ipc/pool/control.h"

#include <tdict/pool.h>

/* Everything is borrowed. */
typedef struct tdi_worker {
    tdict_task task; /* first, so that a callback's argument leads here */
    tdi_pool_control *control;
    int index;
    tdict *const *whole_dicts;
    tdict_serve_opts hooks;
    int socket;    /* to the owner */
    bool attached; /* and so has no fork server to tell it of the owner's death */

    tdi_mailbox *box;
    uint64_t last_answered; /* a request number */
    bool explained;         /* by tdict_task_fail() */
    bool orphaned;
    tdict_status ending;
    int64_t next_poll; /* at the socket */
    tdi_scheduler scheduler;
    tdict *own_rows[TDICT_MAX_POOL_DICTS];
} tdi_worker;

/* Serve requests until told to exit. The fields up to `attached` are the caller's to set. */
tdict_status tdi_worker_main(tdi_worker *self);

/* Pass this thread's last error on to the owner. */
void tdi_record_error(tdi_mailbox *box);

#endif
