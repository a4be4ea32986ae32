/* Starting, restarting and ending a pool's workers. */
#include "ipc/pool/pool.h"

#include "base/opts.h"
#include "base/random.h"
#include "dict/backing/backing.h"
#include "dict/edit/batch.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <tdict/runtime.h>

tdict_status tdi_pool_check(const tdict_pool *pool)
{
    if (TDI_UNLIKELY(!pool))
        return tdi_fail(TDICT_E_ARG, "the pool is NULL");
    if (TDI_UNLIKELY(!pool->ownership.open))
        return tdi_fail(TDICT_E_STATE, "a pool works only in the process that made it");
    return TDICT_OK;
}

tdict_status tdi_pool_check_number(const tdict_pool *pool, int worker)
{
    if (TDI_UNLIKELY(worker < 0 || worker >= pool->size))
        return tdi_fail(TDICT_E_INDEX, "no worker %d in a pool of %d", worker, pool->size);
    return TDICT_OK;
}

tdict_status tdi_pool_check_worker(const tdict_pool *pool, int worker)
{
    TDI_TRY(tdi_pool_check(pool));
    return tdi_pool_check_number(pool, worker);
}

static tdict_status refuse_private(void *unused, tdi_storage *storage)
{
    (void)unused;
    if (storage->shares_writes || storage->read_only)
        return TDICT_OK;
    return tdi_fail(TDICT_E_STATE, "it is not shared, so workers' writes would be lost; call "
                                   "tdict_share_memory_() first");
}

static tdict_status check_dict(const tdict_pool_opts *opts, const tdict *td)
{
    if (!td)
        return tdi_fail(TDICT_E_ARG, "it is NULL");
    TDI_TRY(tdi_check_has_rows(td, "divide"));
    tdict_shape batch = tdi_batch(td), first = tdi_batch(opts->dicts[0]);
    if (batch.dims[0] != first.dims[0])
        return tdi_fail(TDICT_E_SHAPE, "batch size %s differs from the first one's, %s, in dim 0",
                        TDI_SHOW(batch), TDI_SHOW(first));
    int fd;
    return opts->attached ? tdict_fd(td, &fd) : tdi_each_storage(td, refuse_private, NULL);
}

static tdict_status check_opts(const tdict_pool_opts *opts)
{
    if (opts->workers < 1 || opts->workers > TDICT_MAX_WORKERS)
        return tdi_fail(TDICT_E_ARG, "%d workers: expected 0 to %d", opts->workers,
                        TDICT_MAX_WORKERS);
    if (opts->attached < 0 || opts->attached > opts->workers)
        return tdi_fail(TDICT_E_ARG, "%d of %d workers cannot be attached ones", opts->attached,
                        opts->workers);
    if (opts->attached && !opts->name)
        return tdi_fail(TDICT_E_ARG, "attached workers need a 'name' to find the pool by");
    if (!opts->run && opts->attached < opts->workers)
        return tdi_fail(TDICT_E_ARG, "forked workers need a 'run' callback");
    if (!(opts->grace >= 0))
        return tdi_fail(TDICT_E_ARG, "a grace of %g seconds", opts->grace);
    for (int i = 0; opts->cpus && i < opts->workers; i++)
        if (opts->cpus[i] < -1 || opts->cpus[i] >= CPU_SETSIZE)
            return tdi_fail(TDICT_E_ARG, "worker %d: there is no CPU %d", i, opts->cpus[i]);
    if (opts->dict_count > TDICT_MAX_POOL_DICTS)
        return tdi_fail(TDICT_E_LIMIT, "%zu dicts are over the limit of %d; nest them in one",
                        opts->dict_count, TDICT_MAX_POOL_DICTS);
    if (opts->dict_count && !opts->dicts)
        return tdi_fail(TDICT_E_ARG, "'dicts' is NULL, but 'dict_count' is not 0");
    if (opts->dicts && !opts->dict_count)
        return tdi_fail(TDICT_E_ARG, "'dicts' is given, but 'dict_count' is 0");
    for (size_t i = 0; i < opts->dict_count; i++) {
        tdict_status status = check_dict(opts, opts->dicts[i]);
        if (status)
            return tdi_error_prefix("dict %zu", i), status;
    }
    return TDICT_OK;
}

/* No process is using the mailbox. */
static void reset_member(tdict_pool *pool, int worker)
{
    tdi_pool_member *member = &pool->members[worker];
    tdi_mailbox *box = &pool->control->boxes[worker];
    memset(box, 0, offsetof(tdi_mailbox, account));
    box->account.origin = 0;
    box->account.restarts = (int64_t)member->restarts;
    box->account.state = worker < pool->forked ? TDICT_WORKER_STARTING : TDICT_WORKER_VACANT;
    box->seed = tdi_seed_for(pool->control->seed, member->restarts * TDICT_MAX_WORKERS + worker);
    box->chunk = -1;
    member->last_request = 0;
    member->task = TDI_IDLE;
    member->state = worker < pool->forked ? TDI_DEAD : TDI_VACANT;
}

static tdict_status fork_worker(tdict_pool *pool, int worker, tdi_waiter *waiter)
{
    tdi_pool_member *member = &pool->members[worker];
    TDI_PRIVATE_FD(theirs);
    if (!pool->fork_server.socket.open)
        TDI_TRY(tdi_fork_server_start(&pool->fork_server, &pool->worker_template));
    TDI_TRY(tdi_private_socket_pair(&member->socket, &theirs));
    TDI_TRY(tdi_fork_server_spawn(&pool->fork_server, worker, theirs.fd, waiter));
    member->state = TDI_ALIVE;
    member->has_fork_server = true;
    return TDICT_OK;
}

static tdict_status await_init(tdict_pool *pool, int first, int end, tdi_waiter *waiter)
{
    tdi_pool_post(pool, first, end, TDI_PING_REQUEST, 0, false);
    return tdi_pool_finish(&(tdi_pool_wait){.pool = pool, .first = first, .end = end}, waiter);
}

static tdict_status make_control(tdict_pool *pool, const tdict_pool_opts *opts)
{
    TDI_TRY(
        tdi_storage_new(TDICT_IN_SHM(NULL), tdi_control_bytes(pool->size), true, &pool->segment));
    pool->control = (tdi_pool_control *)pool->segment->base;
    pool->control->version = TDI_POOL_CONTROL_VERSION;
    pool->control->workers = pool->size;
    pool->control->seed = opts->seed;
    pool->control->dict_count = opts->dict_count;
    pool->control->rows = opts->dict_count ? opts->dicts[0]->map.size[0] : 0;
    for (size_t i = 0; i < opts->dict_count; i++) {
        pool->given_dicts[i] = tdict_retain(opts->dicts[i]);
        pool->given_at[i] = pool->checked_at[i] = tdi_last_change(opts->dicts[i]);
        TDI_TRY(tdict_shallow_copy(opts->dicts[i], &pool->dicts[i]));
        /* A sub-dict has the lock of its parent, which was copied with it. */
        tdict *root = pool->dicts[i];
        while (root->parent)
            root = root->parent;
        TDI_TRY(tdict_lock(root));
    }
    return TDICT_OK;
}

static tdict_status start(tdict_pool *pool, const tdict_pool_opts *opts, tdi_waiter *waiter)
{
    pool->watched = calloc((size_t)pool->size + 1, sizeof *pool->watched);
    pool->cpus = opts->cpus ? calloc((size_t)pool->size, sizeof *pool->cpus) : NULL;
    if (!pool->watched || (opts->cpus && !pool->cpus))
        return tdi_no_memory();
    if (opts->cpus)
        memcpy(pool->cpus, opts->cpus, (size_t)pool->size * sizeof *pool->cpus);
    TDI_TRY(make_control(pool, opts));
    if (!tdi_private_open(&pool->ownership, fcntl(pool->segment->fd, F_DUPFD_CLOEXEC, 0)))
        return tdi_fail_os(errno, "cannot duplicate a descriptor");

    int cpus = tdi_schedule_init(&pool->control->schedule, opts), threads = tdict_threads();
    pool->scheduler = (tdi_scheduler){.schedule = &pool->control->schedule, .worker = TDI_OWNER};
    pool->worker_template = (tdi_worker_template){
        .model = {.control = pool->control,
                  .whole_dicts = pool->dicts,
                  .hooks = {0, opts->run, opts->init, opts->exit, opts->context}},
        .at_fork = opts->at_fork,
        .cpus = pool->cpus,
        .threads = TDI_MAX(TDI_MIN(threads, cpus / pool->size), 1),
        .grace = opts->grace ? opts->grace : 1,
    };
    for (int worker = 0; worker < pool->size; worker++)
        reset_member(pool, worker);
    if (opts->name) {
        TDI_TRY(tdi_pool_listen(pool, opts->name));
        TDI_TRY(tdi_pool_advertise(pool, opts->name));
    }
    for (int worker = 0; worker < pool->forked; worker++)
        TDI_TRY(fork_worker(pool, worker, waiter));
    return await_init(pool, 0, pool->forked, waiter);
}

tdict_status tdict_pool_new(const tdict_pool_opts *opts, double timeout, tdict_pool **out)
{
    TDI_RESULT(out);
    tdict_pool_opts known;
    TDI_TRY(TDI_OPTS_READ(&known, opts, at_fork));
    if (!known.workers && known.cpus)
        return tdi_fail(TDICT_E_ARG, "'cpus' needs the number of 'workers'");
    if (!known.workers)
        known.workers = tdi_usable_cpus();
    TDI_TRY(check_opts(&known));
    tdict_pool *pool = calloc(1, sizeof *pool + (size_t)known.workers * sizeof *pool->members);
    if (!pool)
        return tdi_no_memory();
    pool->size = known.workers;
    pool->forked = known.workers - known.attached;
    tdict_status status = start(pool, &known, TDI_WAITER(timeout));
    if (status)
        tdict_pool_release(pool);
    else
        *out = pool;
    return status;
}

static void end_workers(tdict_pool *pool)
{
    tdi_waiter waiter = {.quiet = true,
                         .deadline = tdi_after(tdi_now(), pool->worker_template.grace)};
    tdi_stop_workers(pool->control, 0, pool->size);
    tdi_fork_server_stop(&pool->fork_server, pool->worker_template.grace);
    for (int worker = 0; worker < pool->size; worker++)
        if (pool->members[worker].socket.open)
            (void)tdi_waiter_poll(&waiter, pool->members[worker].socket.fd, 0);
}

void tdict_pool_release(tdict_pool *pool)
{
    if (!pool)
        return;
    if (pool->ownership.open)
        end_workers(pool);
    tdi_private_close(&pool->advert);
    tdi_private_close(&pool->ownership);
    tdi_private_close(&pool->name);
    for (int worker = 0; worker < pool->size; worker++) {
        tdi_private_close(&pool->members[worker].socket);
        tdi_private_close(&pool->members[worker].listener);
    }
    for (size_t i = 0; i < TDICT_MAX_POOL_DICTS; i++) {
        tdict_release(pool->given_dicts[i]);
        tdict_release(pool->dicts[i]);
    }
    tdi_storage_drop(pool->segment, 1);
    free(pool->watched);
    free(pool->cpus);
    free(pool->own_context);
    free(pool);
}

/* Until the old worker is known to be gone, it could still write to its rows. */
static tdict_status await_end(tdict_pool *pool, int worker, tdi_waiter *waiter)
{
    tdi_pool_member *member = &pool->members[worker];
    const tdi_mailbox *box = &pool->control->boxes[worker];
    for (;;) {
        tdi_pool_poll_workers(pool);
        if (member->has_fork_server ? box->reaped
                                    : !member->socket.open || tdi_hung_up(member->socket.fd))
            return TDICT_OK;
        TDI_TRY(tdi_waiting_for(tdi_waiter_backoff(waiter), "worker %d to end", worker));
    }
}

tdict_status tdi_pool_replace(tdict_pool *pool, int worker, tdi_waiter *waiter)
{
    tdi_pool_member *member = &pool->members[worker];
    member->state = TDI_DEAD;
    member->task = TDI_IDLE;
    if (member->has_fork_server)
        tdi_fork_server_kill(&pool->fork_server, worker);
    else
        tdi_stop_workers(pool->control, worker, worker + 1);
    TDI_TRY(await_end(pool, worker, waiter));
    tdi_private_close(&member->socket);
    member->has_fork_server = false;
    member->restarts++;
    reset_member(pool, worker);
    tdict_status status = worker < pool->forked ? fork_worker(pool, worker, waiter) : TDICT_OK;
    if (status) {
        tdi_private_close(&member->socket);
        pool->control->boxes[worker].account.state = TDICT_WORKER_DEAD;
    }
    return status;
}

tdict_status tdict_pool_restart(tdict_pool *pool, int worker, double timeout)
{
    TDI_TRY(tdi_pool_check_worker(pool, worker));
    tdi_waiter waiter = {.timeout = timeout};
    TDI_TRY(tdi_pool_replace(pool, worker, &waiter));
    return worker < pool->forked ? await_init(pool, worker, worker + 1, &waiter) : TDICT_OK;
}

int tdict_pool_size(const tdict_pool *pool)
{
    return pool ? pool->size : 0;
}

int tdict_pool_pid(const tdict_pool *pool, int worker)
{
    if (!pool || worker < 0 || worker >= pool->size || pool->members[worker].state != TDI_ALIVE)
        return 0;
    return pool->control->boxes[worker].reaped ? 0 : pool->control->boxes[worker].pid;
}

bool tdict_pool_is_busy(const tdict_pool *pool, int worker)
{
    return pool && worker >= 0 && worker < pool->size && pool->members[worker].task != TDI_IDLE;
}

tdict_status tdict_pool_rows(const tdict_pool *pool, int worker, int64_t *first_row, int64_t *rows)
{
    TDI_REQUIRE(pool);
    TDI_REQUIRE(first_row);
    TDI_REQUIRE(rows);
    TDI_TRY(tdi_pool_check_number(pool, worker));
    *first_row = tdi_first_row(pool->control, worker);
    *rows = tdi_first_row(pool->control, worker + 1) - *first_row;
    return TDICT_OK;
}
