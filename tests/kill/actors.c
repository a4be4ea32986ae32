#include "actors.h"

#include "base/compiler.h"
#include "base/random.h"
#include "support/files.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MAX_ACTORS = 16, SPARE_BYTES = 64 << 10, TEXT_BYTES = 1024, SECOND = 1000000000 };

/* In microseconds. */
enum { STEP_DELAY = 400, START_DELAY = 1500, NAP = 50, LONGEST_PAUSE = 500 };

static struct shared {
    tally totals;
    atomic_bool complaining, complained;
    char complaint[TEXT_BYTES];
    struct {
        actor actors[MAX_ACTORS];
        int actor_count, starts;
        size_t spare_used;
        _Alignas(max_align_t) char spare[SPARE_BYTES];
    } round;
} * shared;

tally *totals;

static pid_t director;
static uint64_t test_seed, random_state;
static int round_number;
static int64_t signal_due;

void fail_round(const char *format, ...)
{
    char text[TEXT_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (getpid() == director)
        ck_abort_msg("seed %" PRIu64 ", round %d: %s", test_seed, round_number,
                     shared->complained ? shared->complaint : text);
    if (!atomic_exchange(&shared->complaining, true)) {
        memcpy(shared->complaint, text, sizeof text);
        shared->complained = true;
    }
    _exit(EXIT_FAILURE);
}

int64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

int64_t random_below(int64_t bound)
{
    return tdi_random_below(&random_state, bound);
}

void pause_at_random(void)
{
    usleep((useconds_t)random_below(LONGEST_PAUSE));
}

void *round_zeros(size_t bytes)
{
    void *start = shared->round.spare + shared->round.spare_used;
    shared->round.spare_used += TDI_ROUND_UP(bytes, sizeof(max_align_t));
    EXPECT(shared->round.spare_used <= SPARE_BYTES, "no room for %zu shared bytes", bytes);
    return start;
}

/* Short delays are the likelier, so that a fast machine has its early moments hit too. */
void set_signal_timer(int signal, int microseconds)
{
    int64_t delay = 1 + random_below((int64_t)microseconds * 1000 >> random_below(3));
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal};
    timer_t timer;
    signal_due = nanoseconds() + delay;
    EXPECT(!timer_create(CLOCK_MONOTONIC, &event, &timer) &&
               !timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = delay}, NULL),
           "cannot set a timer: %s", strerror(errno));
}

/* Naps let all actors take turns on a few CPUs. There are none while a signal is due. */
bool carry_on(actor *self, bool succeeded)
{
    self->steps += succeeded;
    if (nanoseconds() > signal_due && (!succeeded || !random_below(2)))
        usleep(NAP);
    int signal = atomic_exchange(&self->next_signal, 0);
    if (signal)
        set_signal_timer(signal, STEP_DELAY);
    return !self->should_exit;
}

void begin_test(uint64_t seed)
{
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert(shared != MAP_FAILED);
    ck_assert_int_eq(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
    totals = &shared->totals;
    director = getpid();
    test_seed = seed;
}

void begin_round(int round)
{
    memset(&shared->round, 0, sizeof shared->round);
    round_number = round;
    random_state = tdi_seed_for(test_seed, (uint64_t)round);
}

static void note_status(actor *it, int status)
{
    it->stopped = WIFSTOPPED(status);
    if (it->stopped)
        return;
    bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    EXPECT(it->to_be_killed ? killed : it->should_exit && !status,
           "an actor ended with status 0x%x", (unsigned)status);
    totals->kills += killed;
    totals->kills_mid_write += it->writing;
    it->pid = 0;
}

/* Returns whether any child is left. Orphans come here too, as this process is a subreaper. */
static bool reap(void)
{
    int status;
    pid_t pid;
    while ((pid = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0)
        for (int i = 0; i < shared->round.actor_count; i++)
            if (shared->round.actors[i].pid == pid)
                note_status(&shared->round.actors[i], status);
    EXPECT(!shared->complained, "a child complained");
    return pid == 0;
}

void keep_waiting(int64_t since, const char *what)
{
    EXPECT(nanoseconds() - since < (int64_t)PATIENCE * SECOND, "waited in vain for %s", what);
    usleep(NAP);
    reap();
}

void await_no_descendants(void)
{
    AWAIT(!reap(), "every worker and fork server to go");
}

static void launch(actor *it, bool to_be_killed)
{
    *it = (actor){.play = it->play, .serial = ++shared->round.starts, .to_be_killed = to_be_killed};
    uint64_t seed = (uint64_t)random_below(INT64_MAX);
    pid_t pid = fork();
    EXPECT(pid >= 0, "cannot fork: %s", strerror(errno));
    if (pid) {
        it->pid = pid;
        return;
    }
    random_state = seed;
    if (to_be_killed)
        set_signal_timer(SIGKILL, START_DELAY);
    it->play(it);
    _exit(EXIT_SUCCESS);
}

static actor *new_actor(role *play, bool to_be_killed)
{
    EXPECT(shared->round.actor_count < MAX_ACTORS, "too many actors");
    actor *it = &shared->round.actors[shared->round.actor_count++];
    it->play = play;
    launch(it, to_be_killed);
    return it;
}

actor *start_actor(role *play)
{
    return new_actor(play, false);
}

static void await_end(const actor *it)
{
    AWAIT(!it->pid, "an actor to end");
}

void start_and_kill(role *play)
{
    await_end(new_actor(play, true));
}

void kill_actor(actor *victim)
{
    victim->to_be_killed = true;
    victim->next_signal = SIGKILL;
    await_end(victim);
}

void kill_actor_now(actor *victim)
{
    victim->to_be_killed = true;
    kill(victim->pid, SIGKILL);
    await_end(victim);
}

void stop_actor(actor *victim)
{
    victim->next_signal = SIGSTOP;
    AWAIT(victim->stopped, "an actor to stop");
    totals->stops++;
}

void resume_actor(actor *stopped)
{
    stopped->stopped = false;
    kill(stopped->pid, SIGCONT);
}

static void restart_actor(actor *dead)
{
    launch(dead, false);
}

void end_actor(actor *living)
{
    living->should_exit = true;
    await_end(living);
}

void await_steps(actor *const *actors, int count, int steps)
{
    int64_t goals[MAX_ACTORS];
    for (int i = 0; i < count; i++)
        goals[i] = actors[i]->steps + steps;
    for (int i = 0; i < count; i++)
        AWAIT(!actors[i]->pid || actors[i]->stopped || actors[i]->steps >= goals[i],
              "a survivor to make progress");
}

void strike_one(actor *const *actors, int count, void (*meanwhile)(void))
{
    actor *victim = actors[random_below(count)];
    if (random_below(2))
        stop_actor(victim);
    else
        kill_actor(victim);
    meanwhile();
    if (victim->stopped && !random_below(4))
        kill_actor_now(victim);
    if (!victim->stopped && !random_below(4))
        start_and_kill(victim->play);
    if (victim->stopped)
        resume_actor(victim);
    else
        restart_actor(victim);
    await_steps(&victim, 1, 2);
}

void end_actors(actor *const *actors, int count)
{
    for (int i = 0; i < count; i++)
        if (random_below(3))
            kill_actor(actors[i]);
        else
            end_actor(actors[i]);
}

const char *segment_name(void)
{
    static char name[32];
    snprintf(name, sizeof name, "tdict-kill-%d", director);
    return name;
}

void expect_segment_swept(void)
{
    char path[64];
    snprintf(path, sizeof path, "/dev/shm/%s", segment_name());
    EXPECT_OK(tdict_shm_sweep(NULL));
    EXPECT(!exists(path), "%s is left after a sweep", path);
}
