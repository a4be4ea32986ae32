/* The kill test's machinery. The test's own process directs: it starts actors, which are child
 * processes that repeat a step, and it kills and stops them and watches the others go on. */
#ifndef TESTS_KILL_ACTORS_H
#define TESTS_KILL_ACTORS_H

#include <stdatomic.h>
#include <sys/types.h>
#include <tdict/tdict.h>

/* Seconds after which a wait counts as a hang. */
enum { PATIENCE = 30 };

/* These work in any process of a round, and fail the test with its seed and round. */
#define EXPECT(condition, ...) ((condition) ? (void)0 : fail_round(__VA_ARGS__))
#define EXPECT_OK(call) EXPECT((call) == TDICT_OK, "%s: %s", #call, tdict_last_error())
__attribute__((noreturn, format(printf, 1, 2))) void fail_round(const char *format, ...);

/* Over all rounds, and shared by all processes. */
typedef struct tally {
    _Atomic int64_t kills, kills_mid_write, stops, rows, versions;
    _Atomic int64_t slowest_report; /* nanoseconds from a worker's SIGKILL to TDICT_E_WORKER */
} tally;

extern tally *totals;

/* From this process's own stream, which follows from the seed and the round. */
int64_t random_below(int64_t bound);

/* Zeros that later children share, until the round ends. */
void *round_zeros(size_t bytes);

/* Have the kernel send this process a signal within `microseconds`. Unlike a signal from another
 * process, it finds this one running, at any instruction, however few CPUs there are. */
void set_signal_timer(int signal, int microseconds);

typedef struct actor actor;
typedef void role(actor *self);

struct actor {
    role *play;
    int64_t serial;         /* differs for each start in a round */
    _Atomic int64_t steps;  /* that it has finished */
    atomic_bool writing;    /* it is in a call that changes what others read */
    atomic_int next_signal; /* a signal for it to send itself */
    atomic_bool should_exit;
    pid_t pid; /* 0 once it has been reaped */
    bool stopped, to_be_killed;
};

/* In an actor: count a step if it `succeeded`, and say whether to take another. */
bool carry_on(actor *self, bool succeeded);

/* The rest is the director's. */

void begin_test(uint64_t seed);
void begin_round(int round);

/* Orphans included. */
void await_no_descendants(void);

actor *start_actor(role *play);

/* Start an actor that is killed at a random moment of its start-up, or soon after. */
void start_and_kill(role *play);

/* At a random moment of a step. These return once the signal has taken effect. */
void kill_actor(actor *victim);
void stop_actor(actor *victim);

/* Wherever it is, even if that is in a wait or stopped. */
void kill_actor_now(actor *victim);

void resume_actor(actor *stopped);

/* Have it clean up and exit. */
void end_actor(actor *living);

/* Wait until each of these that is neither dead nor stopped has taken `steps` more. */
void await_steps(actor *const *actors, int count, int steps);

/* Kill or stop one of `actors`, call `meanwhile`, and then replace or resume the victim. */
void strike_one(actor *const *actors, int count, void (*meanwhile)(void));

/* End them all, some by a clean exit and some by SIGKILL. */
void end_actors(actor *const *actors, int count);

#define AWAIT(condition, what)                                                                     \
    for (int64_t since_ = nanoseconds(); !(condition);)                                            \
    keep_waiting(since_, what)
void keep_waiting(int64_t since, const char *what);
int64_t nanoseconds(void);
void pause_at_random(void);

/* A segment name that only this test uses, and the check that a sweep leaves nothing of it. */
const char *segment_name(void);
void expect_segment_swept(void);

#endif
