/* Finding the slots that are in neither FIFO. An orphan is one whose holder has died, or has given
 * it up. Nothing announces a death, so whoever has run out of items or of room comes looking. So do
 * busy consumers from time to time, or an orphan would stay behind in a queue that never runs dry.
 */
#include "base/opts.h"
#include "ipc/queue/queue.h"

/* Consumers spend about a 64th of their time searching. The pauses are in nanoseconds. */
enum { PAUSE_PER_SEARCH = 64, SHORTEST_PAUSE = 100000, LONGEST_PAUSE = 5 * TDI_MAX_SLEEP };

typedef struct search {
    const tdict_queue *queue;
    uint64_t head[TDI_QUEUE_EVENTS], tail[TDI_QUEUE_EVENTS];
    uint64_t next_slot;
    uint32_t alive, dead; /* the last writer id found in each state */
} search;

static int64_t length_of(const search *self, tdict_queue_event event)
{
    return (int64_t)(self->tail[event] - self->head[event]);
}

/* Both tails are read before both heads, so the lengths are never too long. If they add up to the
 * capacity, no slot is held, and there is nothing to search. */
static search search_in(const tdict_queue *queue, uint32_t own_id)
{
    search self = {queue, .alive = own_id};
    for (int event = 0; event < TDI_QUEUE_EVENTS; event++)
        self.tail[event] = tdi_fifo_tail(&queue->fifos[event], &(uint64_t){0});
    for (int event = 0; event < TDI_QUEUE_EVENTS; event++) {
        self.head[event] = queue->fifos[event].control->head;
        tdi_fifo_peek(&queue->fifos[event], &self.head[event], &(tdi_hold){0});
    }
    if (length_of(&self, TDICT_QUEUE_ITEM) + length_of(&self, TDICT_QUEUE_ROOM) ==
        (int64_t)queue->capacity)
        self.next_slot = queue->capacity;
    return self;
}

static bool has_item(tdi_hold it)
{
    return tdi_state_in(it.tag) >= TDI_SLOT_ACQUIRED;
}

static bool is_held(const tdict_queue *queue, tdi_hold it)
{
    tdi_slot_state state = tdi_state_in(it.tag);
    const tdi_fifo *fifo =
        &queue->fifos[state == TDI_SLOT_READY ? TDICT_QUEUE_ITEM : TDICT_QUEUE_ROOM];
    return state != fifo->pushed || !tdi_fifo_contains(fifo, it);
}

static bool next_held(search *self, tdi_hold *out)
{
    const tdict_queue *queue = self->queue;
    for (uint64_t slot = self->next_slot; slot < queue->capacity; slot++) {
        *out = (tdi_hold){slot, queue->fifos->tags[slot]};
        if (is_held(queue, *out)) {
            self->next_slot = slot + 1;
            return true;
        }
    }
    return false;
}

/* The holder may have finished its push just before it died, so that is checked again. */
static bool is_orphan(search *self, tdi_hold it)
{
    uint32_t holder = tdi_holder_in(it.tag);
    if (!holder)
        return true;
    if (holder != self->alive && holder != self->dead)
        *(tdi_writer_is_alive(self->queue->segment->fd, holder) ? &self->alive : &self->dead) =
            holder;
    return holder == self->dead && is_held(self->queue, it);
}

static bool next_orphan(search *self, tdict_queue_event event, tdi_hold *out)
{
    while (next_held(self, out))
        if (has_item(*out) == (event == TDICT_QUEUE_ITEM) && is_orphan(self, *out))
            return true;
    return false;
}

bool tdi_queue_has_orphans(const tdict_queue *queue, tdict_queue_event event)
{
    search self = search_in(queue, 0);
    return next_orphan(&self, event, &(tdi_hold){0});
}

bool tdi_queue_reclaim_slots(tdict_queue *queue, uint32_t holder)
{
    const tdi_fifo *free_slots = &queue->fifos[TDICT_QUEUE_ROOM];
    search self = search_in(queue, holder);
    bool found = false;
    for (tdi_hold it; next_orphan(&self, TDICT_QUEUE_ROOM, &it); found = true) {
        tdi_hold ours = {it.slot, tdi_tag(holder, TDI_SLOT_RESERVED, it.tag)};
        if (atomic_compare_exchange_strong(&free_slots->tags[it.slot], &it.tag, ours.tag))
            tdi_fifo_push(free_slots, ours);
    }
    return found;
}

/* No item that is held can be a lap ahead of where the head was when the search began. */
static uint64_t age_of(const search *self, tdi_hold it)
{
    return (self->head[TDICT_QUEUE_ITEM] + TDI_MAX_QUEUE_CAPACITY - it.tag) % TDI_TAG_POSITIONS;
}

static bool find_oldest_item(const tdict_queue *queue, uint32_t own_id, tdi_hold *out)
{
    search self = search_in(queue, own_id);
    if (!next_orphan(&self, TDICT_QUEUE_ITEM, out))
        return false;
    for (tdi_hold it; next_orphan(&self, TDICT_QUEUE_ITEM, &it);)
        if (age_of(&self, it) > age_of(&self, *out))
            *out = it;
    return true;
}

bool tdi_queue_adopt_item(tdict_queue *queue, uint32_t holder, tdi_hold *out, bool *redelivered)
{
    unsigned requeues = queue->control->requeues;
    int64_t began = tdi_now();
    for (tdi_hold it; find_oldest_item(queue, holder, &it);) {
        *out = (tdi_hold){it.slot, tdi_tag(holder, TDI_SLOT_ACQUIRED, it.tag)};
        if (atomic_compare_exchange_strong(&queue->fifos->tags[it.slot], &it.tag, out->tag)) {
            *redelivered = tdi_state_in(it.tag) == TDI_SLOT_ACQUIRED;
            queue->control->redelivered += *redelivered;
            queue->control->requeues++; /* its holder may have left more */
            return true;
        }
    }
    int64_t pause = TDI_MAX(PAUSE_PER_SEARCH * (tdi_now() - began), SHORTEST_PAUSE);
    atomic_store_explicit(&queue->next_search, began + TDI_MIN(pause, LONGEST_PAUSE),
                          memory_order_relaxed);
    atomic_store_explicit(&queue->requeues_seen, requeues, memory_order_relaxed);
    return false;
}

/* The only consumer that a queue has ever had need not even read the clock. */
bool tdi_queue_search_is_due(tdict_queue *queue, uint32_t holder)
{
    tdi_queue_control *control = queue->control;
    if (TDI_UNLIKELY(queue->counted_id != holder)) {
        control->consumers++;
        queue->counted_id = holder;
    }
    return queue->requeues_seen != control->requeues ||
           (control->consumers > 1 && tdi_now() >= queue->next_search);
}

tdict_status tdict_queue_describe(const tdict_queue *queue, tdict_queue_info *out)
{
    TDI_REQUIRE(queue);
    TDI_REQUIRE(out);
    TDI_TRY(TDI_SIZE_CHECK(out, closed));
    search self = search_in(queue, 0);
    int64_t capacity = (int64_t)queue->capacity, first = (int64_t)queue->fifos->size;
    int64_t put = (int64_t)self.tail[TDICT_QUEUE_ITEM] - first;
    int64_t ready = TDI_MAX(length_of(&self, TDICT_QUEUE_ITEM), 0);
    tdict_queue_info info = {.capacity = capacity,
                             .ready = ready,
                             .put = put,
                             .got = put - ready,
                             .redelivered = queue->control->redelivered,
                             .closed = queue->control->closed};
    for (tdi_hold it; next_held(&self, &it);) {
        if (is_orphan(&self, it))
            info.ready += has_item(it) && info.ready < capacity;
        else if (has_item(it))
            info.acquired++;
        else
            info.reserved++;
    }
    tdi_opts_write(out, &info, sizeof info);
    return TDICT_OK;
}
