#include "processes.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

enum { STRIKES = 4, MOST_VICTIMS = 2 * STRIKES + 2 };

/* In microseconds. */
enum { FORK_DELAY = 600, TASK_DELAY = 60 };

typedef struct worker_record {
    atomic_int pid, fork_server;
    atomic_bool writing;
    atomic_bool should_die; /* it is to set a kill timer in its next task */
    _Atomic int64_t killed_at;
} worker_record;

static struct processes {
    worker_record workers[WORKERS];
    atomic_int victims[MOST_VICTIMS], victim_count;
    atomic_int forks_until_kill; /* the fork server is the first fork, and the workers follow */
} * processes;

static owner_kind owning;
static pid_t own_fork_server;

static void note_victim(pid_t pid)
{
    processes->victims[processes->victim_count] = pid;
    processes->victim_count++;
    totals->kills++;
}

static bool is_victim(pid_t pid)
{
    for (int i = 0; i < processes->victim_count; i++)
        if (processes->victims[i] == pid)
            return true;
    return false;
}

static bool is_lost(const worker_record *it)
{
    return is_victim(it->fork_server) || is_victim(it->pid);
}

/* This runs before any of the library's code in a fork server or worker. */
static void after_fork(void)
{
    if (!own_fork_server)
        own_fork_server = getpid();
    if (--processes->forks_until_kill)
        return;
    note_victim(getpid());
    set_signal_timer(SIGKILL, FORK_DELAY);
}

static void be_owner(actor *self)
{
    pthread_atfork(NULL, NULL, after_fork);
    owning.play(self);
}

void register_worker(const tdict_task *task, bool writing)
{
    worker_record *self = &processes->workers[task->worker];
    self->writing = writing;
    /* In this order, a replacement counts as lost until both are right. */
    self->pid = getpid();
    self->fork_server = own_fork_server;
    if (self->should_die) {
        note_victim(getpid());
        self->should_die = false;
        set_signal_timer(SIGKILL, TASK_DELAY);
    }
}

void expect_some_loss(void)
{
    EXPECT(processes->victim_count, "nobody was killed, and yet: %s", tdict_last_error());
}

void expect_loss_of(int worker)
{
    worker_record *it = &processes->workers[worker];
    EXPECT(is_lost(it), "the wrong worker is blamed: %s", tdict_last_error());
    int64_t killed_at = atomic_exchange(&it->killed_at, 0), delay = nanoseconds() - killed_at;
    if (killed_at && delay > totals->slowest_report)
        totals->slowest_report = delay;
    totals->kills_mid_write += is_victim(it->pid) && it->writing;
}

/* After this the pids are those of living processes, and stay so until the next strike. */
static void await_all_workers(actor *owner)
{
    await_steps(&owner, 1, 2);
    for (const worker_record *it = processes->workers; it < processes->workers + WORKERS; it++)
        AWAIT(it->fork_server && !is_lost(it), "a dead worker to be replaced");
    await_steps(&owner, 1, 2);
}

static void kill_process(pid_t pid)
{
    note_victim(pid);
    kill(pid, SIGKILL);
}

static void stop_process(pid_t pid)
{
    totals->stops++;
    kill(pid, SIGSTOP);
}

static void stop_for_a_while(pid_t pid, actor *owner, bool owner_goes_on)
{
    stop_process(pid);
    if (owner_goes_on)
        await_steps(&owner, 1, 2 * WORKERS);
    else
        pause_at_random();
    kill(pid, SIGCONT);
}

/* The second kill comes while the owner is dealing with the first. */
static void kill_two(const worker_record *first)
{
    const worker_record *next = &processes->workers[(first - processes->workers + 1) % WORKERS];
    pid_t second = random_below(2) ? next->pid : next->fork_server;
    kill_process(first->pid);
    pause_at_random();
    kill_process(second);
}

static void strike(actor *owner)
{
    enum {
        STOP_WORKER,
        STOP_FORK_SERVER,
        STOP_OWNER,
        KILL_FORK_SERVER,
        KILL_TWO,
        KILL_WORKER,
        CHOICES = 9
    };
    worker_record *it = &processes->workers[random_below(WORKERS)];
    pause_at_random();
    switch (random_below(CHOICES)) {
    case STOP_WORKER:
        stop_for_a_while(it->pid, owner, !owning.needs_every_worker);
        break;
    case STOP_FORK_SERVER:
        stop_for_a_while(it->fork_server, owner, true);
        break;
    case STOP_OWNER:
        stop_actor(owner);
        kill_process(it->pid);
        pause_at_random();
        resume_actor(owner);
        break;
    case KILL_FORK_SERVER:
        kill_process(it->fork_server);
        break;
    case KILL_TWO:
        kill_two(it);
        break;
    case KILL_WORKER:
        it->killed_at = nanoseconds();
        kill_process(it->pid);
        break;
    default:
        it->should_die = true;
        AWAIT(!it->should_die, "a worker to get a task");
    }
    await_all_workers(owner);
}

/* A stopped worker stands for one that is stuck in a callback: it will not leave by itself. */
static void end_owner(actor *owner)
{
    enum { CLEANLY, WITH_A_STUCK_WORKER, WITH_THE_FORK_SERVER, CHOICES = 5 };
    const worker_record *it = &processes->workers[random_below(WORKERS)];
    switch (random_below(CHOICES)) {
    case CLEANLY:
        end_actor(owner);
        break;
    case WITH_A_STUCK_WORKER:
        if (owning.has_short_grace)
            stop_process(it->pid);
        kill_actor_now(owner);
        break;
    case WITH_THE_FORK_SERVER:
        stop_actor(owner);
        stop_process(it->pid);
        kill_process(it->fork_server);
        kill_actor_now(owner);
        break;
    default:
        kill_actor(owner);
    }
}

void owner_round(owner_kind kind)
{
    processes = round_zeros(sizeof *processes);
    owning = kind;
    if (!random_below(3)) {
        start_and_kill(be_owner);
        await_no_descendants();
        *processes = (struct processes){0};
    }
    bool kills_at_start = random_below(2);
    processes->forks_until_kill = kills_at_start ? 1 + (int)random_below(1 + WORKERS) : 0;
    actor *owner = start_actor(be_owner);
    if (kills_at_start)
        AWAIT(processes->victim_count && kill(processes->victims[0], 0),
              "a starting process to be killed");
    await_all_workers(owner);
    for (int done = 0; done < STRIKES; done++)
        strike(owner);
    end_owner(owner);
}
