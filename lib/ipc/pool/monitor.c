/* Noticing what has become of a pool's workers, and telling the caller. */
#include "ipc/pool/pool.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

/* How long a worker's exit status may trail the hang-up of its socket. */
static const double status_seconds = 0.05;

static struct pollfd watch(const tdi_private_fd *socket, short events)
{
    return (struct pollfd){.fd = socket->open ? socket->fd : -1, .events = events};
}

void tdi_pool_poll_workers(tdict_pool *pool)
{
    struct pollfd *fork_server = &pool->watched[pool->size];
    for (int worker = 0; worker < pool->size; worker++) {
        const tdi_pool_member *member = &pool->members[worker];
        pool->watched[worker] = member->state == TDI_VACANT  ? watch(&member->listener, POLLIN)
                                : member->state == TDI_ALIVE ? watch(&member->socket, 0)
                                                             : (struct pollfd){.fd = -1};
    }
    *fork_server = watch(&pool->fork_server.socket, 0);
    if (TEMP_FAILURE_RETRY(poll(pool->watched, (nfds_t)pool->size + 1, 0)) <= 0)
        return;
    if (fork_server->revents)
        tdi_fork_server_stop(&pool->fork_server, 0);
    for (int worker = 0; worker < pool->size; worker++) {
        tdi_pool_member *member = &pool->members[worker];
        member->has_fork_server &= !fork_server->revents;
        if (pool->watched[worker].revents && member->state == TDI_VACANT) {
            tdi_pool_admit(pool, worker);
        } else if (pool->watched[worker].revents) {
            member->state = TDI_DIED;
            pool->control->boxes[worker].account.state = TDICT_WORKER_DEAD;
        }
    }
}

/* A worker that only lost its socket must not go on writing, so it is killed in any case. */
static void await_status(tdict_pool *pool, int worker)
{
    tdi_waiter waiter = {.timeout = status_seconds, .quiet = true};
    const tdi_mailbox *box = &pool->control->boxes[worker];
    if (pool->members[worker].has_fork_server && !box->reaped)
        tdi_fork_server_kill(&pool->fork_server, worker);
    while (pool->members[worker].has_fork_server && !box->reaped && !tdi_waiter_backoff(&waiter))
        tdi_pool_poll_workers(pool);
}

static void describe_end(tdict_pool *pool, int worker)
{
    const tdi_mailbox *box = &pool->control->boxes[worker];
    tdict_failure_info *failure = &pool->failure;
    char *text = pool->failure_text;
    size_t room = sizeof pool->failure_text;
    int status = box->reaped ? box->wait_status : -1;
    if (status != -1 && WIFEXITED(status)) {
        failure->exit_code = WEXITSTATUS(status);
        snprintf(text, room, "exited with code %d", failure->exit_code);
    } else if (status != -1) {
        failure->signal = WTERMSIG(status);
        snprintf(text, room, "killed by signal %d (%s)", failure->signal,
                 strsignal(failure->signal));
    } else if (worker >= pool->forked) {
        snprintf(text, room, "the attached program has died or left");
    } else {
        snprintf(text, room, "died, and its fork server is %s",
                 pool->members[worker].has_fork_server ? "not answering" : "gone too");
    }
}

static void find_undefined_rows(tdict_pool *pool, int worker)
{
    const tdi_mailbox *box = &pool->control->boxes[worker];
    const tdi_map_request *map = &pool->control->map;
    int64_t chunk = box->chunk;
    if (box->kind == TDI_RUN_REQUEST) {
        (void)tdict_pool_rows(pool, worker, &pool->failure.first_row, &pool->failure.rows);
    } else if (box->kind == TDI_MAP_REQUEST && chunk >= 0) {
        pool->failure.first_row = chunk;
        pool->failure.rows = TDI_MIN(map->chunk_rows, map->rows - chunk);
    }
}

tdict_status tdi_pool_report(tdict_pool *pool, int worker)
{
    tdi_pool_member *member = &pool->members[worker];
    const tdi_mailbox *box = &pool->control->boxes[worker];
    tdict_failure_info *failure = &pool->failure;
    bool ended = member->state == TDI_DIED || member->state == TDI_DEAD;
    if (member->state == TDI_DIED)
        await_status(pool, worker);
    *failure = (tdict_failure_info){
        .worker = worker, .alive = !ended, .exit_code = -1, .text = pool->failure_text};
    if (ended) {
        describe_end(pool, worker);
        member->state = TDI_DEAD;
        failure->status = box->init_status;
    }
    if (member->task == TDI_FAILED)
        failure->status = box->status;
    if (failure->status)
        snprintf(pool->failure_text, sizeof pool->failure_text, "%.*s", TDI_ERROR_TEXT_BYTES - 1,
                 box->error);
    if (member->task == TDI_BUSY || member->task == TDI_FAILED) {
        find_undefined_rows(pool, worker);
        member->task = TDI_IDLE;
    }
    char rows[96] = "";
    if (failure->rows)
        snprintf(rows, sizeof rows, ", leaving rows %" PRId64 " to %" PRId64 " undefined",
                 failure->first_row, failure->first_row + failure->rows - 1);
    return tdi_fail(TDICT_E_WORKER, "worker %d %s%s: %s", worker,
                    ended && box->init_status ? "could not start"
                    : ended                   ? "is dead"
                                              : "failed",
                    rows, failure->text);
}

const tdict_failure_info *tdict_pool_failure(const tdict_pool *pool)
{
    return pool && pool->failure.text ? &pool->failure : NULL;
}
