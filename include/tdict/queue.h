/** @file
 * A bounded FIFO of dicts in shared memory, for any number of producers and consumers.
 *
 * Each item goes to one consumer, and items leave in the order in which they were put or committed.
 * A queue has `capacity` slots. An item occupies one from when it is reserved until it is released.
 *
 * There is no lock, so a process that dies or stops holds up no other. If a producer dies, the item
 * that it had not committed is never seen, and its slot is reused. If a consumer dies, the item
 * that it had not released is delivered again, marked as redelivered. A stopped process keeps the
 * slots that it holds.
 *
 * Any thread may use a handle, and so may a forked child. An item that is held during a fork stays
 * the parent's.
 */
#ifndef TDICT_QUEUE_H
#define TDICT_QUEUE_H

#include <tdict/backing.h>
#include <tdict/wait.h>

TDICT_BEGIN_DECLS

typedef struct tdict_queue tdict_queue;

/** An empty queue whose items have the batch size, keys, shapes and dtypes of @p model.
 *  @param capacity  From 1 to 2^24 items.
 *  @param place     In TDICT_SHM; NULL for a segment without a name. A non-tensor value has room
 *                   for its `non_tensor_bytes`, by default 63, or for the model's if longer. */
TDICT_API tdict_status tdict_queue_new(const tdict *model, int64_t capacity,
                                       const tdict_place *place, tdict_queue **out);

/** Reach a queue from an unrelated process, as with a dict.
 *  @param access  TDICT_READ_WRITE, or TDICT_READ_ONLY for a handle that can only describe it. */
TDICT_API tdict_status tdict_queue_attach(const char *name, tdict_access access, tdict_queue **out);

/** tdict_queue_attach() by a descriptor, such as one from tdict_queue_fd(). */
TDICT_API tdict_status tdict_queue_attach_fd(int fd, tdict_access access, tdict_queue **out);

/** The descriptor of the segment. It belongs to the queue. To wait, see tdict_queue_poll_fd(). */
TDICT_API int tdict_queue_fd(const tdict_queue *queue);

/** Drop @p queue, which does not close it. Items that are still held through this handle are
 *  treated as those of a dead process, and their `td` is then the caller's to release, as it is in
 *  a forked child. NULL is fine. */
TDICT_API void tdict_queue_release(tdict_queue *queue);

/** A read-only dict with the structure of an item, such as for tdict_empty_like(). Its values mean
 *  nothing. */
TDICT_API const tdict *tdict_queue_model(const tdict_queue *queue);

typedef struct tdict_queue_info {
    uint32_t struct_size; /**< Set by the caller. */
    int64_t capacity;
    int64_t ready;       /**< Items that wait for a consumer, those to be redelivered included. */
    int64_t reserved;    /**< Slots that live producers hold. */
    int64_t acquired;    /**< Items that live consumers hold. */
    int64_t put;         /**< Items ever put or committed. */
    int64_t got;         /**< Items ever got or acquired, each counted once. */
    int64_t redelivered; /**< Deliveries that were marked as redelivered. */
    bool closed;
} tdict_queue_info;

/** Count the items, without changing the queue. The counts are exact if no other call is under
 *  way. While any slot is held, this reads a word for every slot. */
TDICT_API tdict_status tdict_queue_describe(const tdict_queue *queue, tdict_queue_info *out);

/** Close the queue, for every process and for good. Putting, reserving and committing then give
 *  TDICT_E_CLOSED. So do getting and acquiring, once no item is ready; they do not wait for items
 *  that other consumers hold. Waiting calls wake. Closing again does nothing. */
TDICT_API tdict_status tdict_queue_close(tdict_queue *queue);

/** @name Copying items in and out
 *  @{ */

/** Wait for a free slot, and add a copy of @p td. It needs exactly the model's keys and shapes.
 *  Other dtypes are converted, but a conversion that would change a value, other than by rounding a
 *  float, is TDICT_E_DTYPE. */
TDICT_API tdict_status tdict_queue_put(tdict_queue *queue, const tdict *td, double timeout);

/** Wait for an item, and move it into @p out, under the same rules. If @p out does not fit, the
 *  item stays first in the queue. Once this returns, the item is never delivered again.
 *  @param redelivered  Receives whether another consumer had the item before; may be NULL. */
TDICT_API tdict_status tdict_queue_get(tdict_queue *queue, tdict *out, double timeout,
                                       bool *redelivered);

/** @}
 *  @name Using items in place
 *  Each of the four calls that end a hold releases the item's `td` and zeroes the struct. For an
 *  item that this handle does not hold in this process, they give TDICT_E_STATE. A view or pointer
 *  that was taken from `td` must not be used afterwards, as the slot goes on to hold other items.
 *  @{ */

typedef struct tdict_queue_item {
    tdict *td;        /**< A view of the slot. It belongs to the item. */
    bool redelivered; /**< Another consumer had it before, and died or requeued it. */
    uint64_t opaque[2];
} tdict_queue_item;

/** Wait for a free slot, to fill in place. Its leaves hold whatever was last written there, and its
 *  non-tensor values are null. */
TDICT_API tdict_status tdict_queue_reserve(tdict_queue *queue, double timeout,
                                           tdict_queue_item *out);

/** Add a reserved item to the end of the queue. If that has been closed meanwhile, the item is
 *  aborted instead, and the result is TDICT_E_CLOSED. */
TDICT_API tdict_status tdict_queue_commit(tdict_queue *queue, tdict_queue_item *item);

/** Free the slot of a reserved item, which no consumer will see. */
TDICT_API tdict_status tdict_queue_abort(tdict_queue *queue, tdict_queue_item *item);

/** Wait for an item, to read in place. Its `td` is read-only. */
TDICT_API tdict_status tdict_queue_acquire(tdict_queue *queue, double timeout,
                                           tdict_queue_item *out);

/** tdict_queue_get(), but the item is held until it is released or requeued. Its `td` is NULL. */
TDICT_API tdict_status tdict_queue_acquire_copy(tdict_queue *queue, tdict *copy, double timeout,
                                                tdict_queue_item *out);

/** Finish with an acquired item, and free its slot. */
TDICT_API tdict_status tdict_queue_release_item(tdict_queue *queue, tdict_queue_item *item);

/** Return an acquired item to the front of the queue, to be delivered again and marked so. */
TDICT_API tdict_status tdict_queue_requeue(tdict_queue *queue, tdict_queue_item *item);

/** @}
 *  @name Waiting in an event loop
 *  @{ */

typedef enum tdict_queue_event {
    TDICT_QUEUE_ITEM = 0, /**< An item is ready. */
    TDICT_QUEUE_ROOM = 1  /**< A slot is free. */
} tdict_queue_event;

/** A descriptor for poll(), select() or epoll, which is readable while @p event holds or the queue
 *  is closed. When it is, get or put with a timeout of 0, which times out if another process was
 *  quicker. Do not read or close the descriptor: it belongs to the handle, which starts a thread to
 *  keep it up to date. It is closed in a forked child, which can ask for its own. */
TDICT_API tdict_status tdict_queue_poll_fd(tdict_queue *queue, tdict_queue_event event, int *out);

/** @} */

TDICT_END_DECLS

#endif
