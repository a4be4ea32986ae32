/* Whether a wait spins, and noticing that others want the CPU. */
#include "ipc/pool/scheduling.h"

#include "base/quota.h"

#include <sys/resource.h>

/* Nanoseconds. */
enum {
    YIELD_EVERY = 5000,
    CHECK_LOAD_EVERY = 100000,
    LOST = 500000, /* longer than an interrupt or a kernel thread keeps a CPU */
    LONGEST_BACKOFF = 1000000000
};

/* A contended pool tries again so rarely that it loses one part in this many of its time. */
enum { TOLERATED_LOSS = 64 };

static long count_preemptions(void)
{
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_nivcsw;
}

/* Whether a long yield was another program's doing. The hypervisor may have stopped the CPU
 * instead, or the pool's own processes may have had it. */
static bool was_displaced(const tdi_scheduler *self, long preemptions)
{
    const tdi_schedule *schedule = self->schedule;
    bool by_the_pool =
        self->worker != TDI_OWNER && (self->cpu == schedule->owner_cpu ||
                                      (!schedule->tasks_are_short && tdi_is_in_the_way(self)));
    return !by_the_pool && count_preemptions() != preemptions;
}

/* A single loss is soon forgiven. All processes try again at the end of one period, so that they
 * hold the pool up only once. */
static void note_contention(tdi_schedule *schedule, int64_t from, int64_t to)
{
    int64_t until = schedule->contended_until, lost = to - from;
    if (from >= until) {
        int64_t most = TDI_MIN(TOLERATED_LOSS * lost, LONGEST_BACKOFF), last = schedule->backoff;
        bool is_repeated = from - until < most / 4;
        schedule->backoff = TDI_MIN(is_repeated ? 4 * TDI_MAX(last, lost) : lost, most);
        for (size_t i = 0; i < TDI_COUNT(schedule->contended); i++)
            schedule->contended[i] = 0;
        schedule->contended_until = to + schedule->backoff;
    }
}

static void note_lost_cpu(const tdi_scheduler *self, int64_t from, int64_t now)
{
    unsigned cpu = (unsigned)self->cpu % CPU_SETSIZE;
    note_contention(self->schedule, from, now);
    self->schedule->contended[cpu / 64] |= 1ull << cpu % 64;
}

typedef struct load_check {
    int64_t due;
    bool was_high;
} load_check;

/* If some CPUs have no spinner, threads may queue for those, and no yield would show it. One worker
 * looks for that. A kernel thread is gone by the second look. */
static void check_load(const tdi_scheduler *self, load_check *check, int64_t now)
{
    tdi_schedule *schedule = self->schedule;
    if (self->worker != 0 || schedule->is_full || now - self->began < check->due)
        return;
    bool is_high = tdi_runnable_threads("") > schedule->online_cpus;
    if (is_high && check->was_high)
        note_contention(schedule, now, now + LOST);
    *check = (load_check){now - self->began + CHECK_LOAD_EVERY, is_high};
}

static bool spin(tdi_scheduler *self, tdi_wait_status (*look)(void *), void *context, int64_t limit)
{
    /* Some kernels do not hand over for a yield, and then one must sleep. */
    enum { SPINS_PER_CLOCK = 32, HANDOVERS = 2 };
    const tdi_schedule *schedule = self->schedule;
    bool yields_when_idle = self->worker != TDI_OWNER || !schedule->is_full;
    int64_t before = 0, yielded = 0, contended_until = schedule->contended_until;
    long preemptions = -1;
    load_check load = {.due = CHECK_LOAD_EVERY};
    for (int spins = 1, handovers = 0;; spins++) {
        tdi_wait_status status = look(context);
        if (status == TDI_WAIT_OVER)
            return true;
        bool hands_over = status == TDI_WAIT_NEEDS_CPU;
        if (!hands_over && spins % SPINS_PER_CLOCK) {
            tdi_cpu_relax();
            continue;
        }
        if (hands_over && (!schedule->hands_over || ++handovers > HANDOVERS))
            return false;
        if (!before)
            self->began = yielded = before = tdi_now();
        bool yields = hands_over || (yields_when_idle && before - yielded >= YIELD_EVERY);
        if (yields && !hands_over && preemptions < 0)
            preemptions = count_preemptions();
        if (yields) {
            sched_yield();
            yielded = before;
        }
        int64_t now = tdi_now();
        if (yields && now - before > LOST && was_displaced(self, preemptions))
            note_lost_cpu(self, before, now);
        check_load(self, &load, now);
        if (now - self->began > limit || schedule->contended_until != contended_until)
            return false;
        before = now;
        tdi_scheduler_locate(self);
    }
}

/* Returns how long it may spin. */
static int64_t begin_wait(tdi_scheduler *self)
{
    const tdi_schedule *schedule = self->schedule;
    int64_t until = schedule->contended_until, now = until ? tdi_now() : 0;
    bool is_contended = now < until, shares_cpu = self->worker == TDI_OWNER && schedule->is_full;
    bool may_spin = !is_contended || tdi_avoid_contention(self, now);
    self->began = 0;
    tdi_scheduler_locate(self);
    if (!may_spin)
        return 0;
    return is_contended || shares_cpu ? TDI_MIN(schedule->spin_limit, TDI_SHORT_SPIN)
                                      : schedule->spin_limit;
}

static void update(atomic_bool *flag, bool value)
{
    if (*flag != value)
        *flag = value;
}

static void record_wait(tdi_scheduler *self)
{
    self->lasted[1] = self->lasted[0];
    self->lasted[0] = self->waking + (self->began ? tdi_now() - self->began : 0);
    self->began = 0;
}

bool tdi_scheduler_spin(tdi_scheduler *self, tdi_wait_status (*look)(void *context), void *context)
{
    tdi_schedule *schedule = self->schedule;
    /* One long wait among short ones is forgiven. */
    int64_t expected = TDI_MIN(self->lasted[0], self->lasted[1]), limit = begin_wait(self);
    if (self->worker == TDI_OWNER) {
        update(&schedule->hands_over, schedule->is_full && expected < limit);
        update(&schedule->tasks_are_short, expected < LOST);
    }
    if (expected >= limit || !spin(self, look, context, limit))
        return false;
    if (self->is_pinned)
        tdi_place_for_work(self);
    record_wait(self);
    return true;
}

void tdi_scheduler_will_sleep(tdi_scheduler *self)
{
    if (!self->schedule->spin_limit)
        return;
    int64_t now = tdi_now();
    self->began = self->began ? self->began : now;
    tdi_place_for_sleep(self, now);
}

void tdi_scheduler_woke(tdi_scheduler *self)
{
    tdi_place_for_work(self);
    record_wait(self);
}
