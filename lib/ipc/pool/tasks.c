/* Giving tasks to a pool's workers, and waiting for them. */
#include "dict/write/write.h"
#include "ipc/pool/pool.h"

void tdi_pool_post(tdict_pool *pool, int first, int end, tdi_request_kind kind, int64_t command,
                   bool timed)
{
    tdi_scheduler_locate(&pool->scheduler);
    for (int worker = first; worker < end; worker++) {
        tdi_mailbox *box = &pool->control->boxes[worker];
        box->kind = kind;
        box->command = command;
        box->timed = timed;
        atomic_store_explicit(&box->requested, ++pool->members[worker].last_request,
                              memory_order_release);
        pool->members[worker].task = TDI_BUSY;
    }
    /* One fence for them all, so that the cache lines travel at the same time. */
    atomic_thread_fence(memory_order_seq_cst);
    /* A worker on this CPU may do its whole task before the wake returns. That is waiting too. */
    int64_t start = pool->control->schedule.is_full ? tdi_now() : 0;
    tdi_wake_workers(pool->control, first, end);
    pool->scheduler.waking = start ? tdi_now() - start : 0;
}

typedef struct wait_state {
    const tdi_pool_wait *wait;
    int missing; /* answers */
    int failed;  /* a worker, or -1 */
} wait_state;

static void note_if_reaped(tdict_pool *pool, int worker)
{
    if (pool->members[worker].state == TDI_ALIVE && pool->control->boxes[worker].reaped)
        pool->members[worker].state = TDI_DIED;
}

static bool is_over(wait_state *found)
{
    const tdi_pool_wait *wait = found->wait;
    int busy = 0, ready = 0;
    found->failed = -1;
    for (int worker = wait->end - 1; worker >= wait->first; worker--) {
        tdi_pool_member *member = &wait->pool->members[worker];
        const tdi_mailbox *box = &wait->pool->control->boxes[worker];
        /* In this order, so that an answer given just before a death counts. */
        note_if_reaped(wait->pool, worker);
        if (member->task == TDI_BUSY && box->answered == member->last_request)
            member->task = box->status ? TDI_FAILED : TDI_READY;
        if (member->state == TDI_DIED || member->task == TDI_FAILED)
            found->failed = worker;
        busy += member->task == TDI_BUSY;
        ready += member->task == TDI_READY;
    }
    found->missing = wait->count ? wait->count - ready : busy;
    return found->failed >= 0 || found->missing <= 0;
}

static tdi_wait_status look_for_answers(void *context)
{
    wait_state *found = context;
    const tdict_pool *pool = found->wait->pool;
    if (is_over(found))
        return TDI_WAIT_OVER;
    for (int worker = 0; worker < pool->size; worker++)
        if (pool->control->schedule.cpus[worker] == pool->scheduler.cpu &&
            pool->members[worker].task == TDI_BUSY)
            return TDI_WAIT_NEEDS_CPU;
    return TDI_WAIT_ON;
}

static int first_busy(const tdi_pool_wait *wait)
{
    int worker = wait->first;
    while (worker + 1 < wait->end && wait->pool->members[worker].task != TDI_BUSY)
        worker++;
    return worker;
}

static void poll_if_due(const tdi_pool_wait *wait)
{
    int64_t now = tdi_now();
    if (TDI_LIKELY(now < wait->pool->next_poll))
        return;
    wait->pool->next_poll = now + TDI_MAX_SLEEP / 2;
    tdi_pool_poll_workers(wait->pool);
    if (wait->on_slice)
        wait->on_slice(wait->context);
}

static tdict_status sleep_until_over(wait_state *found, tdi_waiter *waiter)
{
    const tdi_pool_wait *wait = found->wait;
    atomic_int *awaited = &wait->pool->control->awaited;
    do {
        int64_t until;
        TDI_TRY(tdi_waiting_for(
            tdi_waiter_check(waiter, &until), "worker %d%s", first_busy(wait),
            wait->pool->members[first_busy(wait)].state == TDI_VACANT ? " to attach" : ""));
        /* An answer is either seen by this second look, or counts `awaited` down. */
        int missing = found->missing;
        *awaited = missing;
        if (!is_over(found) && found->missing == missing)
            tdi_futex_sleep(awaited, missing, TDI_ALL_BITS, until);
        *awaited = 0;
        poll_if_due(wait);
    } while (!is_over(found));
    return TDICT_OK;
}

static tdict_status await(const tdi_pool_wait *wait, tdi_waiter *waiter)
{
    wait_state found = {.wait = wait};
    tdi_scheduler *scheduler = &wait->pool->scheduler;
    poll_if_due(wait);
    if (!is_over(&found) &&
        !(waiter->timeout > 0 && tdi_scheduler_spin(scheduler, look_for_answers, &found))) {
        tdi_scheduler_will_sleep(scheduler);
        tdict_status status = sleep_until_over(&found, waiter);
        tdi_scheduler_woke(scheduler);
        TDI_TRY(status);
    }
    return found.failed < 0 ? TDICT_OK : tdi_pool_report(wait->pool, found.failed);
}

tdict_status tdi_pool_finish(const tdi_pool_wait *wait, tdi_waiter *waiter)
{
    TDI_TRY(await(wait, waiter));
    for (int worker = wait->first; worker < wait->end; worker++)
        wait->pool->members[worker].task = TDI_IDLE;
    return TDICT_OK;
}

static tdict_status finish_all(tdict_pool *pool, tdi_waiter *waiter)
{
    return tdi_pool_finish(&(tdi_pool_wait){.pool = pool, .end = pool->size}, waiter);
}

static tdict_status before_starting(tdict_pool *pool, tdict_status status)
{
    pool->failure.nothing_started |= status == TDICT_E_WORKER;
    return tdi_in_file(status, "nothing was started");
}

static tdict_status check_can_take_requests(tdict_pool *pool, int first, int end)
{
    for (int worker = first; worker < end; worker++) {
        const tdi_pool_member *member = &pool->members[worker];
        if (TDI_UNLIKELY(member->state == TDI_DIED || member->state == TDI_DEAD))
            return before_starting(pool, tdi_pool_report(pool, worker));
        if (TDI_UNLIKELY(member->task != TDI_IDLE))
            return tdi_fail(TDICT_E_STATE, "worker %d has a task that has not been received",
                            worker);
    }
    return TDICT_OK;
}

tdict_status tdi_pool_drain(tdict_pool *pool, tdi_waiter *waiter)
{
    bool idle = true;
    for (int worker = 0; worker < pool->size; worker++) {
        note_if_reaped(pool, worker);
        idle &= pool->members[worker].task == TDI_IDLE;
    }
    if (!idle)
        TDI_TRY(before_starting(pool, finish_all(pool, waiter)));
    return check_can_take_requests(pool, 0, pool->size);
}

static tdict_status run_checked(tdict_pool *pool, int64_t command, double timeout)
{
    tdi_waiter waiter = {.timeout = timeout};
    TDI_TRY(tdi_pool_drain(pool, &waiter));
    tdi_pool_post(pool, 0, pool->size, TDI_RUN_REQUEST, command, false);
    return finish_all(pool, &waiter);
}

tdict_status tdict_pool_run(tdict_pool *pool, int64_t command, double timeout)
{
    TDI_TRY(tdi_pool_check(pool));
    TDI_TRY(tdi_pool_check_dicts(pool));
    return run_checked(pool, command, timeout);
}

tdict_status tdict_pool_run_nogil(tdict_pool *pool, int64_t command, double timeout,
                                  const tdict_gil *gil)
{
    TDI_TRY(tdi_gil_check(gil));
    TDI_TRY(tdi_pool_check(pool));
    TDI_TRY(tdi_pool_check_dicts(pool));
    return TDI_WITHOUT_GIL(gil, run_checked(pool, command, timeout));
}

tdict_status tdict_pool_send(tdict_pool *pool, int worker, int64_t command)
{
    bool all = worker == TDICT_ALL_WORKERS;
    TDI_TRY(tdi_pool_check_worker(pool, all ? 0 : worker));
    int first = all ? 0 : worker, end = all ? pool->size : worker + 1;
    TDI_TRY(tdi_pool_check_dicts(pool));
    TDI_TRY(check_can_take_requests(pool, first, end));
    tdi_pool_post(pool, first, end, TDI_RUN_REQUEST, command, true);
    return TDICT_OK;
}

static int take_earliest(tdict_pool *pool)
{
    const tdi_mailbox *boxes = pool->control->boxes;
    int earliest = -1;
    for (int worker = 0; worker < pool->size; worker++)
        if (pool->members[worker].task == TDI_READY &&
            (earliest < 0 || boxes[worker].finished_at < boxes[earliest].finished_at))
            earliest = worker;
    pool->members[earliest].task = TDI_IDLE;
    return earliest;
}

bool tdi_pool_can_receive(tdict_pool *pool)
{
    return is_over(
        &(wait_state){.wait = &(tdi_pool_wait){.pool = pool, .end = pool->size, .count = 1}});
}

tdict_status tdi_pool_await(tdict_pool *pool, int count, int *workers, tdi_waiter *waiter)
{
    int sent = 0;
    for (int worker = 0; worker < pool->size; worker++)
        sent += pool->members[worker].task != TDI_IDLE;
    for (int worker = 0; count > sent && worker < pool->size; worker++)
        if (pool->members[worker].state == TDI_DIED)
            return tdi_pool_report(pool, worker);
    if (count < 1 || count > sent)
        return tdi_fail(count < 1 ? TDICT_E_ARG : TDICT_E_STATE,
                        "cannot receive %d tasks when %d are outstanding", count, sent);
    TDI_TRY(await(&(tdi_pool_wait){.pool = pool, .end = pool->size, .count = count}, waiter));
    for (int i = 0; i < count; i++)
        workers[i] = take_earliest(pool);
    return TDICT_OK;
}

tdict_status tdict_pool_receive(tdict_pool *pool, int count, double timeout, int *workers)
{
    TDI_TRY(tdi_pool_check(pool));
    TDI_REQUIRE(workers);
    return tdi_pool_await(pool, count, workers, TDI_WAITER(timeout));
}

tdict_status tdict_pool_wait(tdict_pool *pool, double timeout)
{
    TDI_TRY(tdi_pool_check(pool));
    return finish_all(pool, TDI_WAITER(timeout));
}

tdict_status tdict_pool_cancel(tdict_pool *pool)
{
    TDI_TRY(tdi_pool_check(pool));
    for (int worker = 0; worker < pool->size; worker++)
        pool->control->boxes[worker].cancelled = pool->members[worker].last_request;
    return TDICT_OK;
}
