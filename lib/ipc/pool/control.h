/* The control block: the shared memory through which a pool's owner and its workers talk. Each
 * worker has a mailbox with room for one request and its answer. Nobody holds anything that another
 * waits for, so a death at any point leaves only a request unanswered. */
#ifndef TDI_IPC_POOL_CONTROL_H
#define TDI_IPC_POOL_CONTROL_H

#include "ipc/pool/account.h"
#include "ipc/pool/scheduling.h"

/* An attached worker or an observer may be of another release. Raise this with any change to what
 * follows, or to an account. */
enum { TDI_POOL_CONTROL_VERSION = 3, TDI_ERROR_TEXT_BYTES = 8192, TDI_POOL_NAME_BYTES = 64 };

typedef enum tdi_request_kind {
    TDI_PING_REQUEST,
    TDI_RUN_REQUEST,
    TDI_MAP_REQUEST
} tdi_request_kind;

typedef struct tdi_mailbox {
    /* From the owner. */
    _Alignas(TDI_FALSE_SHARING) _Atomic uint64_t requested; /* the number of the latest request */
    _Atomic uint64_t cancelled;                             /* likewise */
    atomic_bool should_exit;
    bool timed; /* `finished_at` is wanted */
    tdi_request_kind kind;
    int64_t command;
    uint64_t seed;

    /* From the worker. */
    _Alignas(TDI_FALSE_SHARING) _Atomic uint64_t answered;
    atomic_bool asleep;
    tdict_status status; /* of that answer */
    tdict_status init_status;
    int64_t finished_at;
    _Atomic int64_t chunk; /* of a map: the first row of the current chunk, or -1 */

    /* From the fork server. */
    atomic_int pid;
    atomic_bool reaped;
    int wait_status;

    _Alignas(TDI_FALSE_SHARING) char error[TDI_ERROR_TEXT_BYTES];

    /* Last, since a restart clears all that comes before. */
    _Alignas(TDI_FALSE_SHARING) tdi_account account;
} tdi_mailbox;

/* Where a map finds a dict: one of these, or a position among the pool's own. */
enum { TDI_NO_DICT = -1, TDI_DICT_BY_SOCKET = -2 };

typedef struct tdi_map_request {
    _Alignas(TDI_FALSE_SHARING) _Atomic int64_t next_row;
    _Atomic int64_t done_rows;
    int64_t rows, chunk_rows;
    int dicts[2]; /* input, output */
} tdi_map_request;

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): it keeps the futexes apart */
typedef struct tdi_pool_control {
    uint32_t version;
    int workers;
    size_t dict_count;
    int64_t rows;
    uint64_t seed;
    uint64_t id;                        /* of a named pool: random */
    char name[TDI_POOL_NAME_BYTES + 1]; /* empty for none, and then tasks are not timed */
    tdi_map_request map;
    _Alignas(TDI_FALSE_SHARING) tdi_schedule schedule;
    /* All workers sleep on one futex, so that one system call wakes any set of them. */
    _Alignas(TDI_FALSE_SHARING) atomic_int wakeups;
    /* Above 0 only while the owner sleeps on it: the answers that it still needs. */
    _Alignas(TDI_FALSE_SHARING) atomic_int awaited;
    tdi_mailbox boxes[];
} tdi_pool_control;

_Static_assert(offsetof(tdi_mailbox, answered) == TDI_FALSE_SHARING &&
                   offsetof(tdi_mailbox, error) == 2 * (size_t)TDI_FALSE_SHARING,
               "each direction of a mailbox has its own pair of cache lines");

static inline int64_t tdi_control_bytes(int workers)
{
    return (int64_t)(sizeof(tdi_pool_control) + (size_t)workers * sizeof(tdi_mailbox));
}

static inline int tdi_wake_bit(int worker)
{
    return (int)(1u << worker % 32);
}

static inline int64_t tdi_first_row(const tdi_pool_control *control, int worker)
{
    return control->rows / control->workers * worker +
           control->rows % control->workers * worker / control->workers;
}

/* Wake those of workers [first, end) that sleep, after a sequentially consistent store for each. */
static inline void tdi_wake_workers(tdi_pool_control *control, int first, int end)
{
    int bits = 0;
    for (int worker = first; worker < end; worker++)
        bits |= control->boxes[worker].asleep ? tdi_wake_bit(worker) : 0;
    if (bits) {
        control->wakeups++;
        tdi_futex_wake(&control->wakeups, bits);
    }
}

static inline void tdi_stop_workers(tdi_pool_control *control, int first, int end)
{
    for (int worker = first; worker < end; worker++)
        control->boxes[worker].should_exit = true;
    tdi_wake_workers(control, first, end);
}

/* After storing an answer or a death. The owner is woken once, and not for each answer. */
static inline void tdi_notify_owner(tdi_pool_control *control, bool urgent)
{
    if (control->awaited > 0 && (control->awaited-- == 1 || urgent))
        tdi_futex_wake(&control->awaited, TDI_ALL_BITS);
}

#endif
