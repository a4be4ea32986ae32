/* How a pool's processes wait for each other, and where they run.
 *
 * Waking a process costs more than a short task does, so a wait spins for as long as a policy's
 * forward pass may take. That must use only CPU time that nobody else wants, so a spinner keeps
 * yielding. If it loses its CPU that way, that CPU and the pool are *contended* for a while. Nobody
 * then spins there or for long, and short tasks keep to the other CPUs. */
#ifndef TDI_IPC_POOL_SCHEDULING_H
#define TDI_IPC_POOL_SCHEDULING_H

#include "base/wait.h"

#include <sched.h>
#include <tdict/pool.h>

/* In the control block. Every wait reads it, so it is written only when something changes. */
typedef struct tdi_schedule {
    int64_t spin_limit; /* nanoseconds; 0 for never */
    int workers, online_cpus;
    int movable;  /* the workers below this number choose their own CPUs */
    bool is_full; /* each CPU has a worker, so one of them shares the owner's */
    /* From the owner. */
    atomic_bool hands_over; /* those two yield to each other, and do not sleep */
    atomic_bool tasks_are_short;
    atomic_int owner_cpu;
    /* From anyone who has lost a CPU. */
    _Atomic int64_t contended_until, backoff;
    _Atomic int16_t cpus[TDICT_MAX_WORKERS]; /* where each worker last waited, or -1 */
    _Atomic uint64_t contended[CPU_SETSIZE / 64];
    int16_t usable[CPU_SETSIZE]; /* a list of CPUs */
} tdi_schedule;

enum { TDI_OWNER = -1 };

/* One process's side of it. */
typedef struct tdi_scheduler {
    tdi_schedule *schedule;
    int worker; /* or TDI_OWNER */
    int cpu;
    int64_t began;     /* this wait; 0 until it has lasted long enough to read the clock */
    int64_t lasted[2]; /* the latest two waits */
    int64_t waking;    /* the time that the owner took to give the tasks */
    int64_t next_move;
    bool is_pinned, has_short_slice;
    cpu_set_t pinned_to, affinity; /* the second is what to go back to */
} tdi_scheduler;

typedef enum tdi_wait_status {
    TDI_WAIT_OVER,
    TDI_WAIT_ON,
    TDI_WAIT_NEEDS_CPU /* what it waits for can only happen on the waiter's own CPU */
} tdi_wait_status;

/* placement.c */

/* The CPUs that this thread may use, within the cgroup's quota. */
int tdi_usable_cpus(void);

/* Returns the pool's number of CPUs: those, and any that its workers are pinned to. */
int tdi_schedule_init(tdi_schedule *schedule, const tdict_pool_opts *opts);

/* Tell the others where this process is. A worker that is in another's way moves. */
void tdi_scheduler_locate(tdi_scheduler *self);
bool tdi_is_in_the_way(const tdi_scheduler *self);

/* Where contention sends this process: to a CPU, or one of these. */
enum { TDI_STAY = -1, TDI_FOLLOW_OWNER = -2 };
int tdi_fallback_cpu(const tdi_scheduler *self, int64_t now);

/* Before a wait in a contended pool. Returns whether this process may still spin. */
bool tdi_avoid_contention(tdi_scheduler *self, int64_t now);

/* Have the kernel wake a worker on the right CPU, and at once. */
void tdi_place_for_sleep(tdi_scheduler *self, int64_t now);

/* Undo any pinning. */
void tdi_place_for_work(tdi_scheduler *self);

/* spinning.c */

/* Spin if that should pay, and return whether the wait is over. If it is not, sleep between the
 * next two calls. */
bool tdi_scheduler_spin(tdi_scheduler *self, tdi_wait_status (*look)(void *context), void *context);
void tdi_scheduler_will_sleep(tdi_scheduler *self);
void tdi_scheduler_woke(tdi_scheduler *self);

/* Nanoseconds. */
enum {
    TDI_LONG_SPIN = 3000000, /* past this, a wake-up adds only a per cent or so */
    TDI_SHORT_SPIN = 250000
};

#endif
