/* The fork server: a process between a pool's owner and its forked workers, which forks, kills and
 * reaps them. It has one thread and runs none of the application's code, so:
 *
 * - a restarted worker is forked from the owner as it was, before any threads, CUDA or MPI;
 * - exit statuses are known whatever the owner does with SIGCHLD, and no reused pid is signalled;
 * - it outlives the owner, and then ends even workers that are stuck or stopped. If it is killed
 *   itself, the kernel kills them. */
#ifndef TDI_IPC_POOL_FORK_SERVER_H
#define TDI_IPC_POOL_FORK_SERVER_H

#include "ipc/pool/worker.h"
#include "ipc/private_fd.h"

/* What the workers are to be. Borrowed. */
typedef struct tdi_worker_template {
    tdi_worker model;
    tdict_fork_fn *at_fork;
    const int *cpus;
    int threads; /* for each one's large copies */
    double grace;
} tdi_worker_template;

/* The owner's view of its fork server. */
typedef struct tdi_fork_server {
    tdi_private_fd socket; /* closed if there is none */
    pid_t pid;
} tdi_fork_server;

tdict_status tdi_fork_server_start(tdi_fork_server *server,
                                   const tdi_worker_template *worker_template);

/* These two send a request and do not wait for it to be done. `socket` becomes the worker's end,
 * and hangs up if the worker cannot be forked. */
tdict_status tdi_fork_server_spawn(tdi_fork_server *server, int worker, int socket,
                                   tdi_waiter *waiter);
void tdi_fork_server_kill(tdi_fork_server *server, int worker);

/* Have it end the workers and itself, and kill it if that is not done in `timeout`. */
void tdi_fork_server_stop(tdi_fork_server *server, double timeout);

#endif
