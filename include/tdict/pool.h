/** @file
 * Persistent worker processes, each running a callback on its own rows of shared dicts.
 *
 * One thread at a time may use a pool, and only in the process that made it.
 *
 * Any wait gives TDICT_E_WORKER as soon as a callback has failed or a worker has died, once for
 * each such event; tdict_pool_failure() has the details. After that, or after a timeout or an
 * interruption, the other tasks go on, and tdict_pool_wait() finishes them. Giving a task to a dead
 * worker is TDICT_E_WORKER every time, until it is restarted.
 */
#ifndef TDICT_POOL_H
#define TDICT_POOL_H

#include <tdict/types.h>
#include <tdict/wait.h>

#define TDICT_MAX_WORKERS 1024
#define TDICT_MAX_POOL_DICTS 64

TDICT_BEGIN_DECLS

/** @name In a worker
 *  @{ */

/** What a callback is given. It and the dicts belong to the library, which may add fields. */
typedef struct tdict_task {
    int worker;      /**< From 0. */
    int workers;     /**< In the pool. */
    int64_t command; /**< As the caller gave it. */
    /** Rows [first_row, first_row + rows) of each of the pool's dicts. In a map: that chunk of the
     *  input, and of the output if there is one. */
    tdict *const *dicts;
    size_t dict_count;
    int64_t first_row, rows;
    /** Derived from the pool's seed, and different for each worker and each restart. In a map it
     *  depends on the chunk instead, so that the result does not depend on which worker takes which
     *  chunk. */
    uint64_t seed;
    void *context; /**< From the options. A callback may change it for later callbacks. */
} tdict_task;

/** Any status but TDICT_OK fails the task, with the text given to tdict_task_fail() or else with
 *  tdict_last_error(). A C++ exception that leaves this or any other hook calls std::terminate(),
 *  as in a thread, and the owner is told of that worker's death. */
typedef tdict_status tdict_task_fn(tdict_task *task);

/** Give the reason for failing, of which 8 KiB are kept:
 *  `return tdict_task_fail(task, "no level %d", level);` */
TDICT_API tdict_status tdict_task_fail(tdict_task *task, const char *format, ...) TDICT_PRINTF_(2);

/** Whether a long task should return now: it was cancelled, or the pool is closing or gone. */
TDICT_API bool tdict_task_cancelled(tdict_task *task);

/** @}
 *  @name Starting and stopping
 *  @{ */

typedef struct tdict_pool tdict_pool;

typedef enum tdict_fork_stage {
    TDICT_FORK_BEFORE = 1,   /**< In the owner, on the thread that called the library. */
    TDICT_FORK_IN_OWNER = 2, /**< Right afterwards, whether or not the fork worked. */
    TDICT_FORK_IN_WORKER = 3 /**< First thing in each worker that descends from that fork. */
} tdict_fork_stage;

/** For a runtime, such as an interpreter, that must be told of forks. One fork in the owner leads
 *  to any number of workers, which all start from the state that TDICT_FORK_BEFORE left. */
typedef void tdict_fork_fn(tdict_fork_stage stage, void *context);

typedef struct tdict_pool_opts {
    uint32_t struct_size;
    int workers; /**< 0 is one for each CPU that this process may use. */
    /** Dicts in shm or files, of one length along batch dim 0. Worker i of n has the rows from
     *  `length * i / n` up to the next one's, and prefaults those that are in shm before it
     *  starts. */
    tdict *const *dicts;
    size_t dict_count;
    tdict_task_fn *run;
    tdict_task_fn *init;            /**< Once in each worker; may be NULL. A failure ends it. */
    void (*exit)(tdict_task *task); /**< When a worker is told to end; may be NULL. */
    void *context;
    uint64_t seed;
    /** A CPU for each forked worker, or -1 for any. With NULL the pool keeps them apart itself. */
    const int *cpus;
    double grace; /**< Seconds that workers get to end before they are killed. 0 is 1. */
    /** The last this many workers are not forked, but are programs that call tdict_pool_serve()
     *  with `name`. Every dict must then be one that tdict_fd() accepts. */
    int attached;
    /** The name for tdict_pool_serve() and tdict_pool_list(), of up to 64 bytes; may be NULL. It is
     *  for this user only, and lasts as long as the pool. */
    const char *name;
    tdict_fork_fn *at_fork; /**< May be NULL. It is given `context`. */
} tdict_pool_opts;

/** Fork the workers, and wait until their `init` hooks have run. Workers see this process's memory
 *  as it is now. So do restarted workers, unless the pool's fork server has been killed too.
 *  Workers ignore SIGINT, and end when this process does.
 *
 *  Starting a pool flushes all stdio streams, so that workers do not write buffered output again.
 *  It therefore waits for any thread that holds the lock of a stream other than stdin. */
TDICT_API tdict_status tdict_pool_new(const tdict_pool_opts *opts, double timeout,
                                      tdict_pool **out);

/** Cancel all tasks and end the workers, killing forked ones that have not ended after `grace`
 *  seconds. It takes at most two seconds longer than that. In a forked child it only frees the
 *  handle. NULL is fine. */
TDICT_API void tdict_pool_release(tdict_pool *pool);

/** Replace a worker, killing it if it lives. Its task is dropped. An attached worker is told to
 *  leave instead, and once it has, its place is open to the next program. If the call times out or
 *  is interrupted while the new worker's `init` is running, that `init` counts as a task, and must
 *  be received. */
TDICT_API tdict_status tdict_pool_restart(tdict_pool *pool, int worker, double timeout);

/** The number of workers. */
TDICT_API int tdict_pool_size(const tdict_pool *pool);

/** A worker's process id; 0 if it is known to be dead, or has not attached. */
TDICT_API int tdict_pool_pid(const tdict_pool *pool, int worker);

/** Whether a worker has a task that has not been received, or reported as failed. */
TDICT_API bool tdict_pool_is_busy(const tdict_pool *pool, int worker);

/** The rows that belong to a worker. */
TDICT_API tdict_status tdict_pool_rows(const tdict_pool *pool, int worker, int64_t *first_row,
                                       int64_t *rows);

typedef struct tdict_serve_opts {
    uint32_t struct_size;
    tdict_task_fn *run, *init; /**< These are as in tdict_pool_opts. */
    void (*exit)(tdict_task *task);
    void *context;
} tdict_serve_opts;

/** Be worker number @p worker of the pool called @p name, on this thread, until it is closed or
 *  this worker is restarted. If the pool's owner dies instead, that is TDICT_E_STATE.
 *  @param timeout  How long to wait to be accepted. The pool's owner accepts workers only while it
 *                  is in a call that waits. */
TDICT_API tdict_status tdict_pool_serve(const char *name, int worker, const tdict_serve_opts *opts,
                                        double timeout);

/** @}
 *  @name Giving work
 *  The callback sees what the caller wrote before giving the task, and the caller sees what the
 *  callback wrote once the task has been waited for. A task for a worker that has not attached yet
 *  is kept until it does. Giving a task reads the structure of the pool's dicts, and is
 *  TDICT_E_STATE if one of their leaves has been moved or replaced since the pool started.
 *  @{ */

/** One task on every worker, in lock-step: tdict_pool_wait(), send to all, and wait again. */
TDICT_API tdict_status tdict_pool_run(tdict_pool *pool, int64_t command, double timeout);

/** Pass this as the worker to tdict_pool_send(), to give every worker the task. */
#define TDICT_ALL_WORKERS (-1)

/** Start a task, and do not wait. TDICT_E_STATE if the worker's last one has not been received, and
 *  TDICT_E_WORKER if it has been reported dead. */
TDICT_API tdict_status tdict_pool_send(tdict_pool *pool, int worker, int64_t command);

/** Wait until @p count tasks are done, and take the first @p count to have finished.
 *  @param workers  Receives their workers' numbers, in that order. */
TDICT_API tdict_status tdict_pool_receive(tdict_pool *pool, int count, double timeout,
                                          int *workers);

/** Receive every task that has been sent. */
TDICT_API tdict_status tdict_pool_wait(tdict_pool *pool, double timeout);

/** Make tdict_task_cancelled() true for the tasks sent so far. They must still be received. */
TDICT_API tdict_status tdict_pool_cancel(tdict_pool *pool);

typedef struct tdict_map_opts {
    uint32_t struct_size;
    int64_t command;
    int64_t chunk_rows; /**< 0 cuts the rows into 256 chunks, or fewer. */
    /** Called on this thread, every 20 ms or so while rows are being done and at the end.
     *  It may call tdict_pool_cancel(), which makes the map TDICT_E_INTERRUPTED. */
    void (*progress)(int64_t done, int64_t total, void *context);
    void *context;
} tdict_map_opts;

/** Run the callback on every chunk of rows of @p in, together with the same rows of @p out, which
 *  may be NULL. A worker takes the next chunk when it is free. Like tdict_pool_run(), this first
 *  waits for earlier tasks. A map that fails or times out starts no more chunks, so any of the
 *  output's rows may be unwritten.
 *
 *  The pool's own dicts are used in place, and so are those that tdict_fd() accepts. Others go
 *  through a copy in shm, and such an output changes only on success. Unless it is one of the
 *  pool's own, @p in is read-only in the workers. */
TDICT_API tdict_status tdict_pool_map(tdict_pool *pool, const tdict *in, tdict *out,
                                      const tdict_map_opts *opts, double timeout);

/** The library may add fields. */
typedef struct tdict_failure_info {
    int worker;
    bool alive;          /**< If not, it needs tdict_pool_restart(). */
    tdict_status status; /**< What the callback or `init` returned, or TDICT_OK. */
    int exit_code;       /**< -1 unless it is known to have exited. */
    int signal;          /**< 0 unless it is known to have been killed. */
    /** The rows whose values are now undefined, in the pool's dicts or the map's output. */
    int64_t first_row, rows;
    /** The call found the failure before it gave any task, so it can be repeated. */
    bool nothing_started;
    const char *text; /**< The callback's error text, or how the worker ended. */
} tdict_failure_info;

/** The cause of the latest TDICT_E_WORKER, valid until the next; NULL if there has been none. */
TDICT_API const tdict_failure_info *tdict_pool_failure(const tdict_pool *pool);

/** @}
 *  @name Watching
 *  These calls write nothing to a pool, and wait for none of its processes.
 *  @{ */

typedef enum tdict_worker_state {
    TDICT_WORKER_VACANT = 0,   /**< No program has attached as this worker. */
    TDICT_WORKER_STARTING = 1, /**< Its `init` has yet to return. */
    TDICT_WORKER_IDLE = 2,
    TDICT_WORKER_BUSY = 3,    /**< It is in the `run` callback. */
    TDICT_WORKER_STOPPED = 4, /**< By SIGSTOP or a debugger. */
    TDICT_WORKER_DEAD = 5     /**< It has died or left, and needs tdict_pool_restart(). */
} tdict_worker_state;

/** The counts and the time are since the pool was made, across restarts. */
typedef struct tdict_worker_info {
    uint32_t struct_size;
    tdict_worker_state state;
    int pid;       /**< 0 if it is dead, or has not attached. */
    int64_t tasks; /**< Calls of `run` that have returned. A map makes one for each chunk. */
    int64_t restarts;
    /** The time in `run`, including the call now running. It is -1 in a pool without a name, which
     *  saves reading the clock twice for each task. */
    double busy_seconds;
} tdict_worker_info;

/** What a worker is doing, and has done. It also works in a forked child. */
TDICT_API tdict_status tdict_pool_describe(const tdict_pool *pool, int worker,
                                           tdict_worker_info *out);

/** "vacant", "starting", "idle", "busy", "stopped" or "dead"; "unknown" for any other number. */
TDICT_API const char *tdict_worker_state_name(tdict_worker_state state);

/** The library may add fields. */
typedef struct tdict_pool_info {
    const char *name;
    uint64_t id;   /**< Tells it from an earlier pool of that name. */
    int64_t bytes; /**< Its own shared memory, without the dicts. */
    int owner;     /**< A process id. */
    bool owner_is_stopped;
    int worker_count;
    const tdict_worker_info *const *workers;
} tdict_pool_info;

/** Call @p visit on each of this user's named pools. It finds those whose owners are in this
 *  process's network and PID namespaces, and let it read their /proc/PID/fd. */
TDICT_API tdict_status tdict_pool_list(void (*visit)(const tdict_pool_info *pool, void *context),
                                       void *context);

/** @} */

TDICT_END_DECLS

#endif
