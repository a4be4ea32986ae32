/* Putting and getting items, and waiting to. */
#include "dict/core/lookup.h"
#include "dict/view/derive.h"
#include "ipc/queue/queue.h"

#include <tdict/non_tensor.h>

enum { MOST_SPINS_PER_LOOK = 128 };

#define queue_is_closed() tdi_fail(TDICT_E_CLOSED, "the queue is closed")

/* One call's attempt to take a free slot or an item. */
typedef struct taking {
    tdict_queue *queue;
    tdict_queue_event event;
    uint32_t holder;
    unsigned requeues; /* as of the last search */
    unsigned spins;
    tdi_hold held;
    bool redelivered;
} taking;

static void notify(const tdict_queue *queue, tdict_queue_event event, bool found_nothing)
{
    struct tdi_notifier *notifier = queue->notifiers[event];
    if (TDI_UNLIKELY(notifier))
        tdi_notifier_update(notifier, found_nothing);
}

static tdict_status begin_taking(tdict_queue *queue, tdict_queue_event event, taking *out)
{
    *out = (taking){.queue = queue, .event = event};
    TDI_TRY(tdi_queue_check_writable(queue));
    if (event == TDICT_QUEUE_ROOM && queue->control->closed)
        return queue_is_closed();
    return tdi_writer_id(&queue->liveness, queue->segment->fd, &out->holder);
}

static bool pop(taking *self)
{
    return tdi_fifo_pop(&self->queue->fifos[self->event], self->holder, &self->held);
}

static bool adopt_item(taking *self)
{
    return tdi_queue_adopt_item(self->queue, self->holder, &self->held, &self->redelivered);
}

static bool take_at_once(taking *self)
{
    bool search =
        self->event == TDICT_QUEUE_ITEM && tdi_queue_search_is_due(self->queue, self->holder);
    return (search && adopt_item(self)) || pop(self);
}

static bool take_orphan(taking *self)
{
    if (self->event == TDICT_QUEUE_ITEM)
        return adopt_item(self);
    return tdi_queue_reclaim_slots(self->queue, self->holder) && pop(self);
}

static bool is_worth_retrying(void *context)
{
    const taking *self = context;
    const tdi_queue_control *control = self->queue->control;
    return !tdi_fifo_is_empty(&self->queue->fifos[self->event]) || control->closed ||
           control->requeues != self->requeues;
}

/* Each look takes a cache line from the process that is about to write it. Looking seldom lets that
 * one get some slots ahead, after which the two work on different lines. */
static bool is_worth_retrying_by_now(void *context)
{
    taking *self = context;
    uint64_t spins_per_look = TDI_MIN(self->queue->capacity / 4 + 1, MOST_SPINS_PER_LOOK);
    return ++self->spins % spins_per_look == 0 && is_worth_retrying(self);
}

/* The seal is what makes an empty queue stay empty. Whoever closed it may have died first. */
static tdict_status take_from_closed(taking *self)
{
    if (self->event == TDICT_QUEUE_ROOM)
        return queue_is_closed();
    tdi_fifo_seal(&self->queue->fifos[TDICT_QUEUE_ITEM]);
    return pop(self) || adopt_item(self) ? TDICT_OK : queue_is_closed();
}

static TDI_NOINLINE tdict_status wait_to_take(taking *self, double timeout)
{
    static TDI_THREAD_LOCAL tdi_spinner spinner;
    tdict_queue *queue = self->queue;
    tdi_waiter waiter = {.timeout = timeout};
    self->requeues = queue->control->requeues;
    spinner.allowed = queue->may_spin;
    if (timeout > 0)
        tdi_spin(&spinner, is_worth_retrying_by_now, self);
    for (int64_t until;;
         tdi_fifo_sleep(&queue->fifos[self->event], is_worth_retrying, self, until)) {
        self->requeues = queue->control->requeues;
        if (queue->control->closed)
            return take_from_closed(self);
        if (take_at_once(self) || take_orphan(self))
            return TDICT_OK;
        TDI_TRY(tdi_waiting_for(tdi_waiter_check(&waiter, &until), "%s",
                                self->event == TDICT_QUEUE_ITEM ? "an item" : "room in the queue"));
    }
}

static tdict_status end_taking(const taking *self, tdict_status status)
{
    notify(self->queue, self->event, status == TDICT_E_TIMEOUT);
    if (!status && TDI_UNLIKELY(self->held.slot >= self->queue->capacity))
        return tdi_fail(TDICT_E_FORMAT, "the queue's segment has been overwritten");
    return status;
}

static tdict_status take(tdict_queue *queue, tdict_queue_event event, double timeout, taking *out)
{
    TDI_TRY(begin_taking(queue, event, out));
    return end_taking(out, take_at_once(out) ? TDICT_OK : wait_to_take(out, timeout));
}

static void free_slot(const tdict_queue *queue, tdi_hold held)
{
    tdi_fifo_push(&queue->fifos[TDICT_QUEUE_ROOM], held);
    notify(queue, TDICT_QUEUE_ROOM, false);
}

static tdict_status commit(const tdict_queue *queue, tdi_hold held)
{
    if (queue->control->closed || !tdi_fifo_push(&queue->fifos[TDICT_QUEUE_ITEM], held)) {
        free_slot(queue, held);
        return queue_is_closed();
    }
    notify(queue, TDICT_QUEUE_ITEM, false);
    return TDICT_OK;
}

/* The item becomes an orphan, and those go first. */
static void requeue(const tdict_queue *queue, tdi_hold held, bool to_be_marked)
{
    const tdi_fifo *ready = &queue->fifos[TDICT_QUEUE_ITEM];
    ready->tags[held.slot] =
        tdi_tag(0, to_be_marked ? TDI_SLOT_ACQUIRED : TDI_SLOT_UNREAD, held.tag);
    queue->control->requeues++;
    tdi_fifo_wake(ready);
    notify(queue, TDICT_QUEUE_ITEM, false);
}

/* Undo a take whose item the caller never got. */
static void put_back(const taking *self)
{
    if (self->event == TDICT_QUEUE_ROOM) {
        free_slot(self->queue, self->held);
        return;
    }
    self->queue->control->redelivered -= self->redelivered;
    requeue(self->queue, self->held, self->redelivered);
}

tdict_status tdict_queue_close(tdict_queue *queue)
{
    TDI_REQUIRE(queue);
    TDI_TRY(tdi_queue_check_writable(queue));
    queue->control->closed = true;
    tdi_fifo_seal(&queue->fifos[TDICT_QUEUE_ITEM]);
    for (tdict_queue_event event = 0; event <= TDICT_QUEUE_ROOM; event++) {
        tdi_fifo_wake(&queue->fifos[event]);
        notify(queue, event, false);
    }
    return TDICT_OK;
}

static tdict_status check_batch(const tdict_queue *queue, const tdict *td)
{
    if (!tdi_same_shape(tdi_batch(td), tdi_batch(queue->model)))
        return tdi_fail(TDICT_E_SHAPE, "batch size %s is not that of the queue's items, %s",
                        TDI_SHOW(tdi_batch(td)), TDI_SHOW(tdi_batch(queue->model)));
    return TDICT_OK;
}

static tdict_status copy_or_put_back(const taking *self, const tdict *td)
{
    tdict_status status =
        tdi_queue_copy(self->queue, self->held.slot, td, self->event == TDICT_QUEUE_ROOM);
    if (status)
        put_back(self);
    return status;
}

tdict_status tdict_queue_put(tdict_queue *queue, const tdict *td, double timeout)
{
    TDI_REQUIRE(queue);
    TDI_REQUIRE(td);
    taking self;
    TDI_TRY(check_batch(queue, td));
    TDI_TRY(begin_taking(queue, TDICT_QUEUE_ROOM, &self));
    bool has_slot = pop(&self);
    if (!has_slot) /* an item that could never go in is refused as such, and without a wait */
        TDI_TRY(tdi_queue_check_fits(queue, td));
    TDI_TRY(end_taking(&self, has_slot ? TDICT_OK : wait_to_take(&self, timeout)));
    TDI_TRY(copy_or_put_back(&self, td));
    return commit(queue, self.held);
}

static tdict_status take_and_copy(tdict_queue *queue, tdict *out, double timeout, taking *self)
{
    TDI_TRY(check_batch(queue, out));
    TDI_TRY(take(queue, TDICT_QUEUE_ITEM, timeout, self));
    return copy_or_put_back(self, out);
}

tdict_status tdict_queue_get(tdict_queue *queue, tdict *out, double timeout, bool *redelivered)
{
    TDI_REQUIRE(queue);
    TDI_REQUIRE(out);
    taking self;
    TDI_TRY(take_and_copy(queue, out, timeout, &self));
    free_slot(queue, self.held);
    if (redelivered)
        *redelivered = self.redelivered;
    return TDICT_OK;
}

tdict_status tdict_queue_acquire_copy(tdict_queue *queue, tdict *copy, double timeout,
                                      tdict_queue_item *out)
{
    TDI_REQUIRE(out);
    *out = (tdict_queue_item){0};
    TDI_REQUIRE(queue);
    TDI_REQUIRE(copy);
    taking self;
    TDI_TRY(take_and_copy(queue, copy, timeout, &self));
    *out = (tdict_queue_item){NULL, self.redelivered, {self.held.slot, self.held.tag}};
    return TDICT_OK;
}

/* A dead producer may have left half of a value, which would not even be JSON. */
static tdict_status clear_non_tensors(const tdict_key_list *keys, tdict *slot)
{
    for (size_t i = 0; i < tdict_key_list_size(keys); i++) {
        tdict_key key = tdict_key_list_at(keys, i);
        if (tdi_kind_at(slot, key) == TDICT_NON_TENSOR)
            TDI_TRY(tdict_set_json_(slot, key, "null"));
    }
    return TDICT_OK;
}

static tdict_status hold(tdict_queue *queue, tdict_queue_event event, double timeout,
                         tdict_queue_item *out)
{
    bool to_write = event == TDICT_QUEUE_ROOM;
    taking self;
    TDI_TRY(take(queue, event, timeout, &self));
    TDI_AUTO_DICT tdict *view = NULL;
    tdict_status status = tdi_derive_slice(to_write ? queue->slots : queue->read_only_slots, 0,
                                           (int64_t)self.held.slot, &view);
    if (!status && to_write && queue->non_tensors)
        status = clear_non_tensors(queue->non_tensors, view);
    if (status)
        put_back(&self);
    else
        *out =
            (tdict_queue_item){TDI_TAKE(view), self.redelivered, {self.held.slot, self.held.tag}};
    return status;
}

tdict_status tdict_queue_reserve(tdict_queue *queue, double timeout, tdict_queue_item *out)
{
    TDI_REQUIRE(out);
    *out = (tdict_queue_item){0};
    TDI_REQUIRE(queue);
    return hold(queue, TDICT_QUEUE_ROOM, timeout, out);
}

tdict_status tdict_queue_acquire(tdict_queue *queue, double timeout, tdict_queue_item *out)
{
    TDI_REQUIRE(out);
    *out = (tdict_queue_item){0};
    TDI_REQUIRE(queue);
    return hold(queue, TDICT_QUEUE_ITEM, timeout, out);
}

/* Check that this handle holds `item` in that state, and take its slot out of it. */
static tdict_status end_hold(const tdict_queue *queue, tdict_queue_item *item, tdi_slot_state state,
                             tdi_hold *out)
{
    TDI_REQUIRE(queue);
    TDI_REQUIRE(item);
    tdi_hold held = {item->opaque[0], item->opaque[1]};
    if (!held.tag)
        return tdi_fail(TDICT_E_STATE, "the item is no longer held");
    if (tdi_state_in(held.tag) != state)
        return tdi_fail(TDICT_E_STATE, state == TDI_SLOT_RESERVED
                                           ? "the item was acquired: release or requeue it"
                                           : "the item was reserved: commit or abort it");
    if (!queue->liveness.lock.open || queue->liveness.writer_id != tdi_holder_in(held.tag))
        return tdi_fail(TDICT_E_STATE, "the item is held by another process or handle");
    if (held.slot >= queue->capacity || queue->fifos->tags[held.slot] != held.tag)
        return tdi_fail(TDICT_E_STATE, "the item is no longer held");
    tdict_release(item->td);
    *item = (tdict_queue_item){0};
    *out = held;
    return TDICT_OK;
}

tdict_status tdict_queue_commit(tdict_queue *queue, tdict_queue_item *item)
{
    tdi_hold held;
    TDI_TRY(end_hold(queue, item, TDI_SLOT_RESERVED, &held));
    return commit(queue, held);
}

tdict_status tdict_queue_abort(tdict_queue *queue, tdict_queue_item *item)
{
    tdi_hold held;
    TDI_TRY(end_hold(queue, item, TDI_SLOT_RESERVED, &held));
    free_slot(queue, held);
    return TDICT_OK;
}

tdict_status tdict_queue_release_item(tdict_queue *queue, tdict_queue_item *item)
{
    tdi_hold held;
    TDI_TRY(end_hold(queue, item, TDI_SLOT_ACQUIRED, &held));
    free_slot(queue, held);
    return TDICT_OK;
}

tdict_status tdict_queue_requeue(tdict_queue *queue, tdict_queue_item *item)
{
    tdi_hold held;
    TDI_TRY(end_hold(queue, item, TDI_SLOT_ACQUIRED, &held));
    requeue(queue, held, true);
    return TDICT_OK;
}
