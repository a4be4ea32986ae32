/* What the tests of pools share: workers that follow a script in shared memory and note there what
 * they did, and ways to watch processes. */
#ifndef TESTS_SUPPORT_POOL_H
#define TESTS_SUPPORT_POOL_H

#include "files.h"

#include <stdatomic.h>

/* Seconds. It only turns a hang into a failure. */
#define PATIENCE 40.0

/* Seconds, as a timeout or a grace that is meant to run out. */
#define MOMENT 0.03

#define AWAIT(condition)                                                                           \
    for (double give_up_ = seconds_now() + PATIENCE; !(condition); nap())                          \
    REQUIRE(seconds_now() < give_up_, "it never came true that %s", #condition)
void nap(void);

#define VALUE TDICT_KEY("value")

/* One int64 leaf, VALUE, that counts up from 0. The first is on the heap. */
tdict *new_counted_rows(int64_t rows);
tdict *new_shared_rows(int64_t rows);

/* VALUE counts up from `first`. */
void assert_counts_from(const tdict *td, int64_t first);

typedef enum mishap {
    NO_MISHAP,
    EXPLAINS,
    EXPLAINS_AT_LENGTH,
    MISSES_A_KEY,
    RETURNS_A_BARE_STATUS,
    EXITS_WITH_0,
    EXITS_WITH_7,
    ABORTS,
    IS_KILLED
} mishap;

/* Where a worker waits until this is set back to NOT_HELD. */
typedef enum hold { NOT_HELD, HELD_UNTIL_CANCELLED, STUCK, STUCK_IN_INIT, STUCK_IN_EXIT } hold;

typedef struct script {
    _Atomic hold hold;
    _Atomic mishap mishap, init_mishap;
    /* From the worker. */
    atomic_int inits, begun, finished, cancelled, exits;
    atomic_int pid, parent;
    tdict_task seen; /* by the latest callback */
} script;

enum { MAX_SCRIPTS = 80 };

/* One for each worker, blank at the start of each test of an add_pool_case(). */
extern script *scripts;
TCase *add_pool_case(Suite *suite, const char *name);

/* They are in a file, so that a program that is started by exec can map them too. */
#define SCRIPTS_FILE "scripts"
bool map_scripts(const char *path);

tdict_status scripted_init(tdict_task *task);
tdict_status scripted_run(tdict_task *task);
void scripted_exit(tdict_task *task);

/* What scripted_run() does in the end: the first dict's VALUE plus the command goes to each of the
 * others, or back to the first if it is alone. */
tdict_status add_command(tdict_task *task);
tdict_status suffer(tdict_task *task, mishap what);

#define SCRIPTED_HOOKS .run = scripted_run, .init = scripted_init, .exit = scripted_exit
#define POOL_OPTS(...) TDICT_OPTS(tdict_pool_opts, __VA_ARGS__)
#define SCRIPTED(...) POOL_OPTS(SCRIPTED_HOOKS, __VA_ARGS__)
#define ONE_DICT(td) .dicts = &(td), .dict_count = 1

#define AUTO_POOL __attribute__((cleanup(close_pool)))
tdict_pool *new_pool(const tdict_pool_opts *opts);
void close_pool(tdict_pool **pool);

int receive_one(tdict_pool *pool);

/* Every field is as expected, and the text contains the expected one. */
#define ASSERT_FAILURE(pool, ...) assert_failure(pool, (tdict_failure_info){__VA_ARGS__})
void assert_failure(const tdict_pool *pool, tdict_failure_info expected);

/* Until the fork server has the exit status, which a wait gives only a short time to arrive. */
void await_death(const tdict_pool *pool, int worker);
void kill_worker(const tdict_pool *pool, int worker);

/* The letter that ps would show, or 0 if there is no such process. */
char state_of(pid_t pid);
bool has_ended(pid_t pid);
void stop_process(pid_t pid);
void assert_no_children(void);

/* The lowest (0), next (1) ... CPU that this process may use, or -1. */
int usable_cpu(int position);

#endif
