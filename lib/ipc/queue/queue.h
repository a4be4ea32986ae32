/* What the processes of a queue share, and what each keeps for itself.
 *
 * The segment has a control block, the slots' tags, the cells of the two FIFOs, and an arena whose
 * rows are the slots. A producer pops a free slot, fills it, and pushes it to the ready ones. A
 * consumer does the reverse. Order is kept apart from the values so that a slot which is held for
 * long stands in nobody's way. */
#ifndef TDI_IPC_QUEUE_QUEUE_H
#define TDI_IPC_QUEUE_QUEUE_H

#include "dict/arena/format.h"
#include "ipc/liveness.h"
#include "ipc/queue/fifo.h"

#include <tdict/queue.h>

enum { TDI_QUEUE_VERSION = 1, TDI_QUEUE_EVENTS = 2, TDI_MAX_QUEUE_CAPACITY = 1 << 24 };

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): see tdi_fifo_control */
typedef struct tdi_queue_control {
    tdi_header header; /* the arena's, but for its role */
    uint32_t version, capacity;
    atomic_uint closed;
    atomic_uint requeues;      /* changes whenever consumers should look for orphans at once */
    _Atomic int64_t consumers; /* the writer ids that have ever asked for an item */
    _Atomic int64_t redelivered;
    tdi_fifo_control fifos[TDI_QUEUE_EVENTS];
} tdi_queue_control;

struct tdict_queue {
    tdi_storage *segment;
    tdi_queue_control *control;
    uint64_t capacity;
    tdi_fifo fifos[TDI_QUEUE_EVENTS]; /* by the event for which one waits on each */
    tdict *slots, *read_only_slots, *model;
    tdict_key_list *non_tensors; /* every key, if any is that of a non-tensor entry */
    tdi_liveness liveness;
    bool may_spin;
    struct tdi_notifier *_Atomic notifiers[TDI_QUEUE_EVENTS];
    _Atomic uint32_t counted_id; /* the writer id that is among the control block's `consumers` */
    /* When this handle's consumers last looked for orphans: see orphans.c. */
    atomic_uint requeues_seen;
    _Atomic int64_t next_search;
};

static inline tdict_status tdi_queue_check_writable(const tdict_queue *queue)
{
    if (TDI_UNLIKELY(queue->segment->read_only))
        return tdi_fail(TDICT_E_READ_ONLY, "the queue was attached read-only");
    return TDICT_OK;
}

/* copy.c */

/* Copy `td` into a slot if `inward`, and otherwise the slot into `td`. */
tdict_status tdi_queue_copy(const tdict_queue *queue, uint64_t slot, const tdict *td, bool inward);
tdict_status tdi_queue_check_fits(const tdict_queue *queue, const tdict *td);

/* orphans.c */

/* Whether a consumer should look for orphans before it takes the next item. */
bool tdi_queue_search_is_due(tdict_queue *queue, uint32_t holder);

/* Take the oldest item that no live consumer holds. */
bool tdi_queue_adopt_item(tdict_queue *queue, uint32_t holder, tdi_hold *out, bool *redelivered);

/* Free the slots of dead producers, and return whether there were any. */
bool tdi_queue_reclaim_slots(tdict_queue *queue, uint32_t holder);

/* Whether one of those two would succeed. */
bool tdi_queue_has_orphans(const tdict_queue *queue, tdict_queue_event event);

/* notifier.c */

/* Bring the descriptor up to date. After a call that `found_nothing`, epoll gets a new edge. */
void tdi_notifier_update(struct tdi_notifier *self, bool found_nothing);
void tdi_notifier_free(struct tdi_notifier *self);

#endif
