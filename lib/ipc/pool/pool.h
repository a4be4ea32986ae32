/* The owner's side of a pool. */
#ifndef TDI_IPC_POOL_POOL_H
#define TDI_IPC_POOL_POOL_H

#include "ipc/pool/fork_server.h"
#include "storage/storage.h"

#include <poll.h>

typedef enum tdi_worker_state {
    TDI_VACANT, /* a place for a program that has yet to attach */
    TDI_ALIVE,
    TDI_DIED, /* and the caller has not been told */
    TDI_DEAD
} tdi_worker_state;

typedef enum tdi_task_state { TDI_IDLE, TDI_BUSY, TDI_READY, TDI_FAILED } tdi_task_state;

typedef struct tdi_pool_member {
    tdi_worker_state state;
    tdi_task_state task;
    uint64_t last_request; /* its number */
    uint64_t restarts;
    bool has_fork_server; /* a fork server will report its end */
    tdi_private_fd socket, listener;
} tdi_pool_member;

struct tdict_pool {
    tdi_storage *segment;
    tdi_pool_control *control;
    int size, forked;
    tdi_private_fd ownership; /* closed in a forked child */
    tdi_private_fd name;      /* a socket that only keeps other pools from taking it */
    tdi_private_fd advert;    /* one whose address tells observers where the control block is */
    tdi_fork_server fork_server;
    tdi_worker_template worker_template;
    tdi_scheduler scheduler;
    int64_t next_poll;
    struct pollfd *watched; /* for each member, and then the fork server */
    int *cpus;
    void *own_context; /* freed with the pool */
    tdict *given_dicts[TDICT_MAX_POOL_DICTS];
    uint64_t given_at[TDICT_MAX_POOL_DICTS];   /* their tdi_last_change() */
    tdict *dicts[TDICT_MAX_POOL_DICTS];        /* as they were then */
    uint64_t checked_at[TDICT_MAX_POOL_DICTS]; /* the last change that moved no leaf */
    tdict_failure_info failure;
    char failure_text[TDI_ERROR_TEXT_BYTES];
    tdi_pool_member members[];
};

/* pool.c */

tdict_status tdi_pool_check(const tdict_pool *pool);
tdict_status tdi_pool_check_number(const tdict_pool *pool, int worker);
tdict_status tdi_pool_check_worker(const tdict_pool *pool, int worker);

/* tdict_pool_restart(), without waiting for the new worker's `init`. */
tdict_status tdi_pool_replace(tdict_pool *pool, int worker, tdi_waiter *waiter);

/* dicts.c */

/* Refuse if a leaf of the caller's dicts is no longer the one that the workers write to. */
tdict_status tdi_pool_check_dicts(tdict_pool *pool);

/* The position in `dicts` of one that is the same as `td`, or TDI_NO_DICT. */
int tdi_pool_find_dict(const tdict_pool *pool, const tdict *td);

/* tasks.c */

/* A wait for `count` of workers [first, end) to be ready; with 0, for all of them that have tasks.
 */
typedef struct tdi_pool_wait {
    tdict_pool *pool;
    int first, end, count;
    void (*on_slice)(void *context); /* may be NULL */
    void *context;
} tdi_pool_wait;

/* Post a request to idle workers [first, end). */
void tdi_pool_post(tdict_pool *pool, int first, int end, tdi_request_kind kind, int64_t command,
                   bool timed);

/* Wait for all the tasks of the workers in `wait`, and receive them. */
tdict_status tdi_pool_finish(const tdi_pool_wait *wait, tdi_waiter *waiter);

/* The same for the whole pool, and then check that all its workers can take requests. */
tdict_status tdi_pool_drain(tdict_pool *pool, tdi_waiter *waiter);

/* Whether a task is ready or a failure unreported, so that receiving one would not wait. */
bool tdi_pool_can_receive(tdict_pool *pool);

tdict_status tdi_pool_await(tdict_pool *pool, int count, int *workers, tdi_waiter *waiter);

/* monitor.c */

/* Look at the sockets: note deaths, and accept programs that attach. */
void tdi_pool_poll_workers(tdict_pool *pool);

/* Make the failed task or the death of a worker the pool's failure. */
tdict_status tdi_pool_report(tdict_pool *pool, int worker);

/* observe.c */

/* Let tdict_pool_list() find the pool. The name has been checked. */
tdict_status tdi_pool_advertise(tdict_pool *pool, const char *name);

/* attach.c */

/* Take the name, and open the places of the attached workers. */
tdict_status tdi_pool_listen(tdict_pool *pool, const char *name);
void tdi_pool_admit(tdict_pool *pool, int worker);

/* tdict_pool_serve(), with `serve` in place of tdi_worker_main(). A test that has workers on
 * threads gives them the owner's addresses there, since a race detector goes by address. */
typedef tdict_status tdi_worker_fn(tdi_worker *worker);
tdict_status tdi_pool_serve_by(const char *name, int worker, const tdict_serve_opts *opts,
                               double timeout, tdi_worker_fn *serve);

#endif
