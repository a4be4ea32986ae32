/* The memory through which a pool's owner and its workers talk. Each worker has a mailbox with room
 * for one order and its answer. Nobody holds anything that another waits for, so a death at any
 * point leaves only an order unanswered. */
#ifndef TDI_DESK_H
#define TDI_DESK_H

#include "base/wait.h"

/* An attached worker may be of another release. Raise this with any change to what follows. */
enum { TDI_DESK_VERSION = 1, TDI_ERROR_TEXT_BYTES = 8192 };

typedef enum tdi_order_kind { TDI_PING_ORDER, TDI_RUN_ORDER, TDI_MAP_ORDER } tdi_order_kind;

typedef struct tdi_mailbox {
    /* From the owner. */
    _Alignas(TDI_APART) _Atomic uint64_t ordered; /* the number of the latest order */
    _Atomic uint64_t cancelled;                   /* likewise */
    atomic_bool dismissed;
    bool timed; /* `finished_at` is wanted */
    tdi_order_kind kind;
    int64_t command;
    uint64_t seed;

    /* From the worker. */
    _Alignas(TDI_APART) _Atomic uint64_t answered;
    atomic_bool asleep;
    tdict_status status; /* of that answer */
    tdict_status init_status;
    int64_t finished_at;
    _Atomic int64_t chunk; /* of a map: the first row of the one in hand, or -1 */

    /* From the keeper. */
    atomic_int pid;
    atomic_bool reaped;
    int wait_status;

    _Alignas(TDI_APART) char error[TDI_ERROR_TEXT_BYTES];
} tdi_mailbox;

/* Where a map finds a dict: one of these, or a position among the pool's own. */
enum { TDI_NO_DICT = -1, TDI_DICT_BY_SOCKET = -2 };

typedef struct tdi_map_order {
    _Alignas(TDI_APART) _Atomic int64_t next_row;
    _Atomic int64_t done_rows;
    int64_t rows, chunk_rows;
    int dicts[2]; /* input, output */
} tdi_map_order;

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): it keeps the futexes apart */
typedef struct tdi_desk {
    uint32_t version;
    int workers;
    bool may_spin;
    size_t dict_count;
    int64_t rows;
    uint64_t seed;
    tdi_map_order map;
    /* All workers sleep on one futex, so that one system call wakes any set of them. */
    _Alignas(TDI_APART) atomic_int bell;
    /* Above 0 only while the owner sleeps on it: the answers that it still needs. */
    _Alignas(TDI_APART) atomic_int awaited;
    tdi_mailbox boxes[];
} tdi_desk;

_Static_assert(offsetof(tdi_mailbox, answered) == TDI_APART &&
                   offsetof(tdi_mailbox, error) == 2 * (size_t)TDI_APART,
               "each direction of a mailbox has its own pair of cache lines");

static inline int tdi_bell_bit(int worker)
{
    return (int)(1u << worker % 32);
}

static inline int64_t tdi_first_row(const tdi_desk *desk, int worker)
{
    return desk->rows / desk->workers * worker +
           desk->rows % desk->workers * worker / desk->workers;
}

/* Wake those of workers [first, end) that sleep, after a sequentially consistent store for each. */
static inline void tdi_ring(tdi_desk *desk, int first, int end)
{
    int bits = 0;
    for (int worker = first; worker < end; worker++)
        bits |= desk->boxes[worker].asleep ? tdi_bell_bit(worker) : 0;
    if (bits) {
        desk->bell++;
        tdi_futex_wake(&desk->bell, bits);
    }
}

static inline void tdi_dismiss(tdi_desk *desk, int first, int end)
{
    for (int worker = first; worker < end; worker++)
        desk->boxes[worker].dismissed = true;
    tdi_ring(desk, first, end);
}

/* After storing an answer or a death. The owner is woken once, and not for each answer. */
static inline void tdi_tell_owner(tdi_desk *desk, bool urgent)
{
    if (desk->awaited > 0 && (desk->awaited-- == 1 || urgent))
        tdi_futex_wake(&desk->awaited, TDI_ALL_BITS);
}

#endif
