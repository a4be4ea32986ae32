#include "processes.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

enum { BLOWS = 4, MOST_DOOMED = 2 * BLOWS + 2 };

/* In microseconds. */
enum { FORK_FUSE = 600, TASK_FUSE = 60 };

typedef struct hand {
    atomic_int pid, fork_server;
    atomic_bool writing;
    atomic_bool condemned; /* it is to light a fuse in its next task */
    _Atomic int64_t killed_at;
} hand;

static struct crew {
    hand hands[WORKERS];
    atomic_int doomed[MOST_DOOMED], doomed_count;
    atomic_int forks_until_kill; /* the fork server is the first fork, and the workers follow */
} * crew;

static owner_kind owning;
static pid_t own_fork_server;

static void doom(pid_t pid)
{
    crew->doomed[crew->doomed_count] = pid;
    crew->doomed_count++;
    totals->kills++;
}

static bool is_doomed(pid_t pid)
{
    for (int i = 0; i < crew->doomed_count; i++)
        if (crew->doomed[i] == pid)
            return true;
    return false;
}

static bool is_lost(const hand *it)
{
    return is_doomed(it->fork_server) || is_doomed(it->pid);
}

/* This runs before any of the library's code in a fork server or worker. */
static void after_fork(void)
{
    if (!own_fork_server)
        own_fork_server = getpid();
    if (--crew->forks_until_kill)
        return;
    doom(getpid());
    light_fuse(SIGKILL, FORK_FUSE);
}

static void be_owner(actor *self)
{
    pthread_atfork(NULL, NULL, after_fork);
    owning.play(self);
}

void report_for_duty(const tdict_task *task, bool writing)
{
    hand *self = &crew->hands[task->worker];
    self->writing = writing;
    /* In this order, a replacement counts as lost until both are right. */
    self->pid = getpid();
    self->fork_server = own_fork_server;
    if (self->condemned) {
        doom(getpid());
        self->condemned = false;
        light_fuse(SIGKILL, TASK_FUSE);
    }
}

void expect_some_loss(void)
{
    EXPECT(crew->doomed_count, "nobody was killed, and yet: %s", tdict_last_error());
}

void expect_loss_of(int worker)
{
    hand *it = &crew->hands[worker];
    EXPECT(is_lost(it), "the wrong worker is blamed: %s", tdict_last_error());
    int64_t killed_at = atomic_exchange(&it->killed_at, 0), delay = nanoseconds() - killed_at;
    if (killed_at && delay > totals->slowest_report)
        totals->slowest_report = delay;
    totals->kills_mid_write += is_doomed(it->pid) && it->writing;
}

/* After this the pids are those of living processes, and stay so until the next blow. */
static void await_full_crew(actor *owner)
{
    await_steps(&owner, 1, 2);
    for (const hand *it = crew->hands; it < crew->hands + WORKERS; it++)
        AWAIT(it->fork_server && !is_lost(it), "a dead worker to be replaced");
    await_steps(&owner, 1, 2);
}

static void kill_hand(pid_t pid)
{
    doom(pid);
    kill(pid, SIGKILL);
}

static void stop_hand(pid_t pid)
{
    totals->stops++;
    kill(pid, SIGSTOP);
}

static void stop_for_a_while(pid_t pid, actor *owner, bool owner_goes_on)
{
    stop_hand(pid);
    if (owner_goes_on)
        await_steps(&owner, 1, 2 * WORKERS);
    else
        pause_at_random();
    kill(pid, SIGCONT);
}

/* The second kill comes while the owner is dealing with the first. */
static void kill_two(const hand *first)
{
    const hand *next = &crew->hands[(first - crew->hands + 1) % WORKERS];
    pid_t second = random_below(2) ? next->pid : next->fork_server;
    kill_hand(first->pid);
    pause_at_random();
    kill_hand(second);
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
    hand *it = &crew->hands[random_below(WORKERS)];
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
        kill_hand(it->pid);
        pause_at_random();
        resume_actor(owner);
        break;
    case KILL_FORK_SERVER:
        kill_hand(it->fork_server);
        break;
    case KILL_TWO:
        kill_two(it);
        break;
    case KILL_WORKER:
        it->killed_at = nanoseconds();
        kill_hand(it->pid);
        break;
    default:
        it->condemned = true;
        AWAIT(!it->condemned, "a worker to get a task");
    }
    await_full_crew(owner);
}

/* A stopped worker stands for one that is stuck in a callback: it will not leave by itself. */
static void end_owner(actor *owner)
{
    enum { IN_GOOD_ORDER, WITH_A_STUCK_WORKER, WITH_THE_FORK_SERVER, CHOICES = 5 };
    const hand *it = &crew->hands[random_below(WORKERS)];
    switch (random_below(CHOICES)) {
    case IN_GOOD_ORDER:
        dismiss_actor(owner);
        break;
    case WITH_A_STUCK_WORKER:
        if (owning.has_short_grace)
            stop_hand(it->pid);
        kill_actor_now(owner);
        break;
    case WITH_THE_FORK_SERVER:
        stop_actor(owner);
        stop_hand(it->pid);
        kill_hand(it->fork_server);
        kill_actor_now(owner);
        break;
    default:
        kill_actor(owner);
    }
}

void crew_round(owner_kind kind)
{
    crew = round_zeros(sizeof *crew);
    owning = kind;
    if (!random_below(3)) {
        start_and_kill(be_owner);
        await_no_descendants();
        *crew = (struct crew){0};
    }
    bool kills_at_start = random_below(2);
    crew->forks_until_kill = kills_at_start ? 1 + (int)random_below(1 + WORKERS) : 0;
    actor *owner = start_actor(be_owner);
    if (kills_at_start)
        AWAIT(crew->doomed_count && kill(crew->doomed[0], 0), "a starting process to be killed");
    await_full_crew(owner);
    for (int blow = 0; blow < BLOWS; blow++)
        strike(owner);
    end_owner(owner);
}
