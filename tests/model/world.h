/* One round: its random numbers, its log, and the live handles, each beside its model. */
#ifndef TESTS_MODEL_WORLD_H
#define TESTS_MODEL_WORLD_H

#include "model.h"

enum { MAX_SOURCES = 5 };

void begin_round(uint64_t seed);
void end_round(void);

int below(int64_t limit);
bool one_in(int odds);

#define LOG(...) add_to_log(format(__VA_ARGS__))
void add_to_log(const char *line);

/* Print the seed and the steps so far, and end the test. */
#define MISMATCH(...) fail_round(format(__VA_ARGS__))
_Noreturn void fail_round(const char *why);

/* What the next call is to do. With no must_fail() it succeeds, unless may_fail() excuses it. */
void must_fail(tdict_status status);
void may_fail(tdict_status status);
bool expects_failure(void);
void expect_success(void);

/* Check a call's status against those expectations, and reset them. */
#define SUCCEEDS(call) check_call(call, #call)
bool check_call(tdict_status status, const char *call);
int64_t refusals(void);

/* For a call that only prepares another. */
#define REQUIRE(call) require(call, #call)
void require(tdict_status status, const char *call);

typedef enum lock_state { UNLOCKED, LOCKED, MAYBE_LOCKED } lock_state;

/* How a handle's structure follows from that of its sources. */
typedef enum tie { UNTIED, SUB_OF, STACK_OF, NESTING } tie;

typedef struct handle {
    int id;
    tdict *td;
    dict *model;
    lock_state lock;
    bool plain;                  /* dense at every depth, with no nested dict in two places */
    uint64_t kin;                /* handles with a bit in common may share structure */
    bool stale;                  /* the model no longer knows its structure */
    bool reshaped;               /* by the change of structure under way */
    int changed_at;              /* how many handles there were when it was last reshaped; or 0 */
    const struct handle *viewed; /* what it was made as a view of */

    tie tie;
    int source_count;
    struct handle *sources[MAX_SOURCES];
    selection chosen; /* SUB_OF */
    int dim;          /* STACK_OF */
    const char *path; /* NESTING: where source 1 is within source 0 */
} handle;

/* These take over `td` until the round ends or the handle leaves the pool. */
handle *new_handle(tdict *td, dict *model, bool plain);
handle *new_view(tdict *td, dict *model, const handle *of);
handle *new_tied(tdict *td, handle recipe);

/* Compare a handle with its model, and keep it in the pool unless it is unwieldy. */
bool admit(handle *fresh);

handle *any_handle(void);
int pool_size(void);
handle *pool_at(int position);

/* After the models marked `reshaped` changed: update the handles tied to them, and drop those for
 * which the headers leave open whether they see the change. */
void spread_change(const handle *changed);

/* Visit every handle that is not stale, and then drop those that have become so. */
void for_each_handle(void (*visit)(handle *h));

/* The lock of `changed` reaches some of its kin. */
void spread_lock(handle *changed, lock_state lock);

#endif
