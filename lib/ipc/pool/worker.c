#include "ipc/pool/worker.h"

#include "base/noexcept.h"
#include "base/random.h"
#include "dict/core/handle.h"

#include <stdarg.h>
#include <stdio.h>

tdict_status tdict_task_fail(tdict_task *task, const char *format, ...)
{
    TDI_REQUIRE(task);
    TDI_REQUIRE(format);
    tdi_worker *self = (tdi_worker *)task;
    va_list args;
    va_start(args, format);
    vsnprintf(self->box->error, sizeof self->box->error, format, args);
    va_end(args);
    self->explained = true;
    return tdi_fail(TDICT_E_WORKER, "%s", self->box->error);
}

void tdi_record_error(tdi_mailbox *box)
{
    snprintf(box->error, sizeof box->error, "%s", tdict_last_error());
}

static bool is_orphaned(tdi_worker *self)
{
    if (self->attached && !self->orphaned && tdi_now() >= self->next_poll) {
        self->orphaned = tdi_hung_up(self->socket);
        self->next_poll = tdi_now() + TDI_MAX_SLEEP / 2;
    }
    return self->orphaned;
}

bool tdict_task_cancelled(tdict_task *task)
{
    tdi_worker *self = (tdi_worker *)task;
    return self && (self->box->should_exit || self->box->cancelled == self->last_answered + 1 ||
                    is_orphaned(self));
}

static void select_own_rows(tdi_worker *self)
{
    tdict_task *task = &self->task;
    task->dicts = self->own_rows;
    task->dict_count = self->control->dict_count;
    task->first_row = tdi_first_row(self->control, self->index);
    task->rows = tdi_first_row(self->control, self->index + 1) - task->first_row;
    task->seed = self->box->seed;
}

static tdict_status view_rows(const tdict_task *task, tdict *const *whole, tdict **views)
{
    for (size_t i = 0; i < task->dict_count; i++)
        TDI_TRY(tdict_index(whole[i], TDICT_RANGE(task->first_row, task->first_row + task->rows),
                            &views[i]));
    return TDICT_OK;
}

static void release_all(tdict **dicts, size_t count)
{
    for (size_t i = 0; i < count; i++)
        tdict_release(TDI_TAKE(dicts[i]));
}

static tdict_status call(tdi_worker *self, tdict_task_fn *callback)
{
    self->explained = false;
    tdi_error_clear();
    tdict_status status = callback(&self->task);
    self->explained &= status != TDICT_OK;
    return status;
}

static tdict_status run_task(tdi_worker *self)
{
    tdi_account_begin_task(&self->box->account, *self->control->name);
    tdict_status status = call(self, self->hooks.run);
    tdi_account_end_task(&self->box->account);
    return status;
}

static tdict_status explain(tdi_worker *self, tdict_status status)
{
    if (status && !self->explained) {
        if (!*tdict_last_error())
            tdi_error_set("the callback returned %s", tdict_status_name(status));
        tdi_record_error(self->box);
    }
    self->explained = false;
    return status;
}

static tdict_status do_chunks(tdi_worker *self, tdict *const whole[2])
{
    tdi_map_request *map = &self->control->map;
    tdict_task *task = &self->task;
    tdict *chunk[2] = {NULL, NULL};
    task->dicts = chunk;
    task->dict_count = whole[1] ? 2 : 1;
    while (!tdict_task_cancelled(task) &&
           (task->first_row = atomic_fetch_add(&map->next_row, map->chunk_rows)) < map->rows) {
        task->rows = TDI_MIN(map->chunk_rows, map->rows - task->first_row);
        task->seed = tdi_seed_for(~self->control->seed, (uint64_t)task->first_row);
        self->box->chunk = task->first_row;
        tdict_status status = view_rows(task, whole, chunk);
        if (!status)
            status = run_task(self);
        release_all(chunk, 2);
        TDI_TRY(status);
        self->box->chunk = -1;
        map->done_rows += task->rows;
    }
    return TDICT_OK;
}

static tdict_status find_map_dict(const tdi_worker *self, int side, tdict **out)
{
    int where = self->control->map.dicts[side];
    if (where == TDI_DICT_BY_SOCKET)
        return tdict_receive_fd(self->socket, side ? TDICT_READ_WRITE : TDICT_READ_ONLY, out);
    *out = where == TDI_NO_DICT ? NULL : tdict_retain(self->whole_dicts[where]);
    return TDICT_OK;
}

static tdict_status do_map(tdi_worker *self)
{
    /* Both, even if the first fails, so that no descriptor is left for the next map to find. */
    tdict *whole[2];
    tdict_status input = find_map_dict(self, 0, &whole[0]);
    tdict_status status = find_map_dict(self, 1, &whole[1]);
    if (!status)
        status = input ? input : do_chunks(self, whole);
    release_all(whole, 2);
    select_own_rows(self);
    return status;
}

static void do_request(tdi_worker *self)
{
    tdi_mailbox *box = self->box;
    tdict_status status = TDICT_OK;
    self->task.command = box->command;
    if (box->kind != TDI_PING_REQUEST)
        status = explain(self, box->kind == TDI_RUN_REQUEST ? run_task(self) : do_map(self));
    /* The owner is reading this cache line, and each store to it costs a round trip. */
    int64_t finished_at = box->timed ? tdi_now() : 0;
    box->status = status;
    box->finished_at = finished_at;
    box->answered = ++self->last_answered;
    tdi_notify_owner(self->control, status != TDICT_OK);
}

static bool has_mail(const tdi_worker *self)
{
    return self->box->requested != self->last_answered || self->box->should_exit;
}

static tdi_wait_status look_for_mail(void *context)
{
    const tdi_worker *self = context;
    if (has_mail(self))
        return TDI_WAIT_OVER;
    bool owner_is_here =
        self->scheduler.cpu == self->control->schedule.owner_cpu && self->control->awaited <= 0;
    return owner_is_here ? TDI_WAIT_NEEDS_CPU : TDI_WAIT_ON;
}

/* A forked worker is woken by its fork server, and so sleeps with no timeout. */
static tdict_status sleep_until_mail(tdi_worker *self)
{
    tdi_waiter waiter = {.timeout = TDICT_FOREVER};
    self->box->asleep = true;
    for (int64_t until = TDI_NEVER;;) {
        int wakeups = self->control->wakeups;
        if (has_mail(self))
            break;
        /* An owner that closes the pool says so before it hangs up. */
        if (is_orphaned(self) && !self->box->should_exit)
            return tdi_fail(TDICT_E_STATE, "the process that owned the pool has died");
        if (self->attached)
            TDI_TRY(tdi_waiter_check(&waiter, &until));
        tdi_futex_sleep(&self->control->wakeups, wakeups, tdi_wake_bit(self->index), until);
    }
    atomic_store_explicit(&self->box->asleep, false, memory_order_relaxed);
    return TDICT_OK;
}

static tdict_status await_mail(tdi_worker *self)
{
    if (tdi_scheduler_spin(&self->scheduler, look_for_mail, self))
        return TDICT_OK;
    tdi_scheduler_will_sleep(&self->scheduler);
    tdict_status status = sleep_until_mail(self);
    tdi_scheduler_woke(&self->scheduler);
    return status;
}

static tdict_status set_up(tdi_worker *self)
{
    select_own_rows(self);
    TDI_TRY(view_rows(&self->task, self->whole_dicts, self->own_rows));
    for (size_t i = 0; i < self->task.dict_count; i++)
        TDI_TRY(tdict_populate(self->own_rows[i]));
    return self->hooks.init ? call(self, self->hooks.init) : TDICT_OK;
}

static tdict_status serve_requests(tdi_worker *self)
{
    tdict_status status;
    self->box->account.state = TDICT_WORKER_IDLE;
    while (!(status = await_mail(self)) && !self->box->should_exit)
        do_request(self);
    if (self->hooks.exit)
        self->hooks.exit(&self->task);
    return status;
}

static void work(void *context)
{
    tdi_worker *self = context;
    self->box->account.state = TDICT_WORKER_STARTING;
    self->ending = explain(self, set_up(self));
    if (self->ending)
        self->box->init_status = self->ending;
    else
        self->ending = serve_requests(self);
    release_all(self->own_rows, self->control->dict_count);
    self->box->account.state = TDICT_WORKER_DEAD;
}

tdict_status tdi_worker_main(tdi_worker *self)
{
    self->box = &self->control->boxes[self->index];
    self->last_answered = self->box->answered;
    self->scheduler = (tdi_scheduler){.schedule = &self->control->schedule, .worker = self->index};
    self->task = (tdict_task){
        .worker = self->index, .workers = self->control->workers, .context = self->hooks.context};
    /* Above a forked worker's frames lies a copy of the owner's, with their handlers. */
    tdi_call_noexcept(work, self);
    return self->ending;
}
