/* A lock-free FIFO of slot numbers, which a process may leave at any instruction.
 *
 * A queue has two: the free slots, and the slots whose items are ready. A slot is in one of them or
 * else is held, and its *tag* says which, and by whom.
 *
 * - To push, the holder writes in the tag the position that it is trying for. One compare-and-swap
 *   then puts the slot in that position's cell.
 * - To pop is one compare-and-swap of the tag, for the slot in the first cell whose tag still has
 *   that cell's position.
 *
 * So neither has a middle, and the tag and the cell always tell whether a dead process's push took
 * place. The cells never run out, as there are no more slots than cells. `head` and `tail` only say
 * where to start looking, so it does no harm if they are stored late or never. */
#ifndef TDI_IPC_QUEUE_FIFO_H
#define TDI_IPC_QUEUE_FIFO_H

#include "base/wait.h"

typedef enum tdi_slot_state {
    TDI_SLOT_FREE,     /* pushed to the free slots, or about to be */
    TDI_SLOT_READY,    /* the same for the ready ones */
    TDI_SLOT_RESERVED, /* held by a producer */
    TDI_SLOT_ACQUIRED, /* held by a consumer, or by nobody if it has been requeued */
    TDI_SLOT_UNREAD    /* held by nobody, since the consumer that popped it could not copy it */
} tdi_slot_state;

/* A tag has a writer id, a state, and the low bits of the slot's latest position. */
enum { TDI_TAG_POSITION_BITS = 29, TDI_TAG_POSITIONS = 1 << TDI_TAG_POSITION_BITS };

static inline uint64_t tdi_tag(uint32_t holder, tdi_slot_state state, uint64_t position)
{
    return (uint64_t)holder << 32 | (uint64_t)state << TDI_TAG_POSITION_BITS |
           position % TDI_TAG_POSITIONS;
}

static inline uint32_t tdi_holder_in(uint64_t tag)
{
    return (uint32_t)(tag >> 32);
}

static inline tdi_slot_state tdi_state_in(uint64_t tag)
{
    return (uint32_t)tag >> TDI_TAG_POSITION_BITS;
}

/* A slot, and the tag that its holder gave it. */
typedef struct tdi_hold {
    uint64_t slot, tag;
} tdi_hold;

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): each end has its own writers */
typedef struct tdi_fifo_control {
    _Alignas(TDI_FALSE_SHARING) _Atomic uint64_t head;
    _Alignas(TDI_FALSE_SHARING) _Atomic uint64_t tail;
    _Alignas(TDI_FALSE_SHARING) atomic_int sleepers; /* a futex, odd while any may be asleep */
} tdi_fifo_control;

/* A cell is its position, with the slot in place of the low bits that are the cell's index.
 * Positions start at `size`, so that a cell of zeros is one from the lap before. */
typedef struct tdi_fifo {
    tdi_fifo_control *control;
    _Atomic uint64_t *cells, *tags;
    uint64_t size; /* of both those, and a power of two */
    tdi_slot_state pushed, popped;
} tdi_fifo;

/* In the cell at the tail, this refuses every later push. */
#define TDI_SEALED ((uint64_t)1 << 63)

static inline _Atomic uint64_t *tdi_fifo_cell(const tdi_fifo *self, uint64_t position)
{
    return &self->cells[position & (self->size - 1)];
}

static inline uint64_t tdi_fifo_slot_in(const tdi_fifo *self, uint64_t cell)
{
    return cell & (self->size - 1);
}

/* The position that `cell` was last filled for, given any position that has this cell. */
static inline uint64_t tdi_fifo_position_in(const tdi_fifo *self, uint64_t cell, uint64_t position)
{
    return (cell & ~TDI_SEALED & -self->size) | (position & (self->size - 1));
}

/* The first position that has not been filled, and what its cell has now. */
static inline uint64_t tdi_fifo_tail(const tdi_fifo *self, uint64_t *cell)
{
    for (uint64_t tail = self->control->tail;;) {
        *cell = *tdi_fifo_cell(self, tail);
        uint64_t filled = tdi_fifo_position_in(self, *cell, tail);
        if (filled < tail)
            return tail;
        tail = filled + 1;
    }
}

/* Move `*head` to the first position that has not been popped. False if that is the tail. */
static inline bool tdi_fifo_peek(const tdi_fifo *self, uint64_t *head, tdi_hold *first)
{
    for (;;) {
        uint64_t cell = *tdi_fifo_cell(self, *head);
        uint64_t filled = tdi_fifo_position_in(self, cell, *head);
        if (filled < *head)
            return false;
        if (filled > *head) {
            *head = filled - self->size + 1;
            continue;
        }
        first->slot = tdi_fifo_slot_in(self, cell);
        first->tag = self->tags[first->slot];
        if ((uint32_t)first->tag == tdi_tag(0, self->pushed, *head))
            return true;
        ++*head;
    }
}

static inline bool tdi_fifo_is_empty(const tdi_fifo *self)
{
    uint64_t head = self->control->head;
    return !tdi_fifo_peek(self, &head, &(tdi_hold){0});
}

/* False if it is empty. */
static inline bool tdi_fifo_pop(const tdi_fifo *self, uint32_t holder, tdi_hold *out)
{
    uint64_t start = self->control->head, head = start;
    bool popped = false;
    for (tdi_hold first; !popped && tdi_fifo_peek(self, &head, &first); head++) {
        *out = (tdi_hold){first.slot, tdi_tag(holder, self->popped, head)};
        popped = atomic_compare_exchange_strong(&self->tags[first.slot], &first.tag, out->tag);
    }
    if (head != start)
        atomic_store_explicit(&self->control->head, head, memory_order_release);
    return popped;
}

/* All the sleepers wake, since any one might be killed or stopped before it acts. Each has to mark
 * the futex again, so a dead one costs a single system call. */
static inline void tdi_fifo_wake(const tdi_fifo *self)
{
    atomic_int *sleepers = &self->control->sleepers;
    int seen = *sleepers;
    if (TDI_UNLIKELY(seen & 1) &&
        atomic_compare_exchange_strong(sleepers, &seen, (int)((unsigned)seen + 1)))
        tdi_futex_wake(sleepers, TDI_ALL_BITS);
}

/* Sleep unless `done` is true, which must not become so without a tdi_fifo_wake(). */
static inline void tdi_fifo_sleep(const tdi_fifo *self, bool (*done)(void *context), void *context,
                                  int64_t until)
{
    int marked = atomic_fetch_or(&self->control->sleepers, 1) | 1;
    if (!done(context))
        tdi_futex_sleep(&self->control->sleepers, marked, TDI_ALL_BITS, until);
}

/* False if it is sealed, and then the slot is still held. */
static inline bool tdi_fifo_push(const tdi_fifo *self, tdi_hold held)
{
    uint64_t tail, cell;
    do {
        tail = tdi_fifo_tail(self, &cell);
        if (cell & TDI_SEALED)
            return false;
        atomic_store_explicit(&self->tags[held.slot],
                              tdi_tag(tdi_holder_in(held.tag), self->pushed, tail),
                              memory_order_release);
    } while (!atomic_compare_exchange_strong(tdi_fifo_cell(self, tail), &cell,
                                             (tail & -self->size) | held.slot));
    atomic_store_explicit(&self->control->tail, tail + 1, memory_order_release);
    tdi_fifo_wake(self);
    return true;
}

/* Whether the push that wrote this tag has taken place. The answer may be a wrong no if the slot
 * has been popped since, but then the tag has changed too. */
static inline bool tdi_fifo_contains(const tdi_fifo *self, tdi_hold it)
{
    uint64_t cell = *tdi_fifo_cell(self, it.tag);
    return tdi_fifo_slot_in(self, cell) == it.slot &&
           tdi_tag(0, self->pushed, tdi_fifo_position_in(self, cell, it.tag)) == (uint32_t)it.tag;
}

static inline void tdi_fifo_seal(const tdi_fifo *self)
{
    uint64_t tail, cell;
    do
        tail = tdi_fifo_tail(self, &cell);
    while (!atomic_compare_exchange_strong(tdi_fifo_cell(self, tail), &cell, cell | TDI_SEALED));
}

#endif
