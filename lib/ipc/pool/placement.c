/* Where a pool's workers run. */
#include "base/quota.h"
#include "ipc/pool/scheduling.h"

#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Nanoseconds. */
enum { MOVE_EVERY = 1000000, SHORT_SLICE = 100000 };

/* With more, switching between them costs as much as short tasks do. */
enum { MOST_WORKERS_ON_A_CPU = 4 };

static cpu_set_t every_cpu(void)
{
    cpu_set_t cpus;
    memset(&cpus, 0xFF, sizeof cpus);
    return cpus;
}

static cpu_set_t own_affinity(void)
{
    cpu_set_t cpus;
    /* It fails if there are more CPUs than a set holds. */
    return sched_getaffinity(0, sizeof cpus, &cpus) ? every_cpu() : cpus;
}

int tdi_usable_cpus(void)
{
    cpu_set_t cpus = own_affinity();
    int count = CPU_COUNT(&cpus), quota = tdi_cgroup_cpus("");
    return TDI_MIN(count, quota);
}

int tdi_schedule_init(tdi_schedule *schedule, const tdict_pool_opts *opts)
{
    int workers = opts->workers, forked = workers - opts->attached;
    cpu_set_t usable = own_affinity(), taken = {0};
    bool two_share_one = false;
    for (int worker = 0; opts->cpus && worker < forked; worker++) {
        if (opts->cpus[worker] < 0)
            continue;
        two_share_one |= CPU_ISSET(opts->cpus[worker], &taken);
        CPU_SET(opts->cpus[worker], &taken);
    }
    int cpus = 0, quota = tdi_cgroup_cpus("");
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &usable) || CPU_ISSET(cpu, &taken))
            schedule->usable[cpus++] = (int16_t)cpu;
    /* A spinner cannot yield its share of a quota. */
    if (workers <= cpus && !two_share_one)
        schedule->spin_limit = quota >= cpus ? TDI_LONG_SPIN : workers < quota ? TDI_SHORT_SPIN : 0;
    schedule->workers = workers;
    schedule->online_cpus = (int)sysconf(_SC_NPROCESSORS_ONLN);
    schedule->is_full = workers == cpus;
    schedule->movable = opts->cpus || !schedule->spin_limit ? 0 : forked;
    schedule->owner_cpu = -1;
    for (int worker = 0; worker < workers; worker++)
        schedule->cpus[worker] = -1;
    return TDI_MIN(cpus, quota);
}

static bool is_movable(const tdi_scheduler *self)
{
    return self->worker != TDI_OWNER && self->worker < self->schedule->movable;
}

/* To those of `cpus` that it may use. Callbacks do not run like that, since the threads and
 * processes that they start would inherit it. */
static void pin(tdi_scheduler *self, cpu_set_t cpus)
{
    self->affinity = own_affinity();
    CPU_AND(&self->pinned_to, &cpus, &self->affinity);
    self->is_pinned = !sched_setaffinity(0, sizeof cpus, &self->pinned_to);
}

static void pin_to(tdi_scheduler *self, int cpu)
{
    cpu_set_t only = {0};
    CPU_SET(cpu, &only);
    pin(self, only);
}

static void publish_cpu(tdi_scheduler *self)
{
    tdi_schedule *schedule = self->schedule;
    self->cpu = sched_getcpu();
    if (self->worker == TDI_OWNER && schedule->owner_cpu != self->cpu)
        schedule->owner_cpu = self->cpu;
    else if (self->worker != TDI_OWNER && schedule->cpus[self->worker] != self->cpu)
        schedule->cpus[self->worker] = (int16_t)self->cpu;
}

void tdi_place_for_work(tdi_scheduler *self)
{
    publish_cpu(self);
    if (!self->is_pinned)
        return;
    self->is_pinned = false;
    cpu_set_t now = own_affinity();
    if (CPU_EQUAL(&now, &self->pinned_to)) /* or someone else has set it meanwhile */
        sched_setaffinity(0, sizeof self->affinity, &self->affinity);
}

bool tdi_is_in_the_way(const tdi_scheduler *self)
{
    const tdi_schedule *schedule = self->schedule;
    bool shares = self->cpu == schedule->owner_cpu && !schedule->is_full;
    for (int other = 0; other < schedule->workers; other++)
        shares |= other != self->worker && schedule->cpus[other] == self->cpu;
    return shares;
}

/* The kernel sees no gain in this if every CPU looks busy, as one with a spinner does. */
static void move_to_a_vacant_cpu(tdi_scheduler *self)
{
    const tdi_schedule *schedule = self->schedule;
    cpu_set_t vacant = every_cpu();
    if (!schedule->is_full)
        CPU_CLR(schedule->owner_cpu, &vacant);
    for (int other = 0; other < schedule->workers; other++)
        CPU_CLR(schedule->cpus[other], &vacant);
    pin(self, vacant);
    tdi_place_for_work(self);
}

void tdi_scheduler_locate(tdi_scheduler *self)
{
    publish_cpu(self);
    if (!is_movable(self) || TDI_LIKELY(!tdi_is_in_the_way(self)))
        return;
    int64_t now = tdi_now();
    if (self->is_pinned || now < self->next_move || tdi_fallback_cpu(self, now) != TDI_STAY)
        return;
    self->next_move = now + MOVE_EVERY;
    move_to_a_vacant_cpu(self);
}

static bool is_contended(const tdi_schedule *schedule, int cpu)
{
    return schedule->contended[(unsigned)cpu % CPU_SETSIZE / 64] >> (unsigned)cpu % 64 & 1;
}

/* A process on a contended CPU waits out a whole time slice now and then, and a round waits for the
 * last of them. So short tasks are quicker in turn on the free CPUs. If there is one at most, they
 * follow the owner, whom the kernel places well. */
int tdi_fallback_cpu(const tdi_scheduler *self, int64_t now)
{
    const tdi_schedule *schedule = self->schedule;
    if (now >= schedule->contended_until || !schedule->is_full || !schedule->tasks_are_short)
        return TDI_STAY;
    int16_t free_cpus[TDICT_MAX_WORKERS];
    int count = 0;
    for (int i = 0; i < schedule->workers; i++)
        if (!is_contended(schedule, schedule->usable[i]))
            free_cpus[count++] = schedule->usable[i];
    if (schedule->workers > MOST_WORKERS_ON_A_CPU * TDI_MAX(count, 1))
        return TDI_STAY;
    if (count <= 1)
        return TDI_FOLLOW_OWNER;
    return is_movable(self) ? free_cpus[self->worker % count] : TDI_STAY;
}

bool tdi_avoid_contention(tdi_scheduler *self, int64_t now)
{
    int cpu = tdi_fallback_cpu(self, now);
    if (cpu >= 0) /* or the kernel would even the load out again */
        pin_to(self, cpu);
    publish_cpu(self);
    return cpu != TDI_FOLLOW_OWNER && !is_contended(self->schedule, self->cpu);
}

/* Since Linux 6.12, a process that wakes takes the CPU from one with a longer time slice. It gets
 * no larger share. Older kernels ignore the slice. */
static void use_short_slice(tdi_scheduler *self, bool is_short)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attr;
    if (self->has_short_slice == is_short)
        return;
    self->has_short_slice = is_short;
    if (syscall(SYS_sched_getattr, 0, &attr, sizeof attr, 0) || attr.policy != SCHED_OTHER)
        return;
    attr.runtime = is_short ? SHORT_SLICE : 0;
    syscall(SYS_sched_setattr, 0, &attr, 0);
}

void tdi_place_for_sleep(tdi_scheduler *self, int64_t now)
{
    const tdi_schedule *schedule = self->schedule;
    if (!is_movable(self))
        return;
    use_short_slice(self, now < schedule->contended_until);
    if (self->is_pinned)
        return;
    if (tdi_fallback_cpu(self, now) == TDI_FOLLOW_OWNER) {
        if (self->cpu != schedule->owner_cpu)
            pin_to(self, schedule->owner_cpu);
    } else if (schedule->is_full && !tdi_is_in_the_way(self)) {
        /* The CPU that wakes the workers is busy then, so the kernel would put two on another. */
        pin_to(self, self->cpu);
    }
}
