/* Killing and stopping an actor that owns a pool, its workers, and their fork server. */
#ifndef TESTS_KILL_PROCESSES_H
#define TESTS_KILL_PROCESSES_H

#include "actors.h"

enum { WORKERS = 3 };

typedef struct owner_kind {
    role *play;              /* which must replace workers that die */
    bool needs_every_worker; /* it takes no steps while one is stopped */
    bool has_short_grace;    /* so a round can afford to wait that out */
} owner_kind;

void owner_round(owner_kind kind);

/* In a worker's callbacks: make its process known, and say whether it is writing rows. */
void register_worker(const tdict_task *task, bool writing);

/* In the owner, on TDICT_E_WORKER: the round fails unless a kill explains that. */
void expect_some_loss(void);
void expect_loss_of(int worker);

/* For a call that starts workers, which one kill may spoil. */
#define EXPECT_OK_AT_SECOND_TRY(call)                                                              \
    do {                                                                                           \
        tdict_status first_try_ = (call);                                                          \
        if (first_try_ == TDICT_E_WORKER)                                                          \
            expect_some_loss();                                                                    \
        EXPECT_OK(first_try_ == TDICT_E_WORKER ? (call) : first_try_);                             \
    } while (0)

#endif
