/* Acting and learning on dicts of steps, for one host or many. */
#ifndef CARTPOLE_AGENT_H
#define CARTPOLE_AGENT_H

#include "cartpole_net.h"

#include <stdlib.h>
#include <tdict/tdict.h>

enum { CARTS_PER_ACTOR = 32, CAPACITY = 200000, SOLVED_AT = 475 };

/* Each program defines this, to print tdict_last_error() and exit. */
static _Noreturn void give_up(void);

#define MUST(call) ((call) ? give_up() : (void)0)

#define OBS TDICT_KEY("obs")
#define ACTION TDICT_KEY("action")
#define NEXT_OBS TDICT_KEY("next", "obs")
#define FELL TDICT_KEY("next", "terminated")
#define WEIGHTS TDICT_KEY("weights")

static inline uint64_t random_bits(void)
{
    uint64_t high = (uint32_t)mrand48();
    return high << 32 | (uint32_t)mrand48();
}

static inline tdict *new_steps(int64_t count)
{
    tdict *td;
    MUST(tdict_new(TDICT_SHAPE(count), &td));
    MUST(tdict_add(td, OBS, TDICT_FLOAT32, TDICT_SHAPE(STATE_SIZE)));
    MUST(tdict_add(td, ACTION, TDICT_INT64, TDICT_NO_DIMS));
    MUST(tdict_add(td, NEXT_OBS, TDICT_FLOAT32, TDICT_SHAPE(STATE_SIZE)));
    MUST(tdict_add(td, FELL, TDICT_BOOL, TDICT_NO_DIMS));
    return td;
}

static inline tdict *new_model(void)
{
    tdict *td;
    MUST(tdict_new(TDICT_NO_DIMS, &td));
    MUST(tdict_add(td, WEIGHTS, TDICT_FLOAT32, TDICT_SHAPE(LAYERS, HIDDEN)));
    return td;
}

static inline net *weights_of(const tdict *model)
{
    return tdict_data(model, WEIGHTS, TDICT_FLOAT32);
}

/* Some rows of a dict of steps. */
typedef struct steps {
    int64_t count;
    cart *obs, *next;
    int64_t *action;
    bool *fell;
} steps;

static inline steps steps_of(const tdict *td, int64_t first, int64_t count)
{
    return (steps){count, (cart *)tdict_data(td, OBS, TDICT_FLOAT32) + first,
                   (cart *)tdict_data(td, NEXT_OBS, TDICT_FLOAT32) + first,
                   (int64_t *)tdict_data(td, ACTION, TDICT_INT64) + first,
                   (bool *)tdict_data(td, FELL, TDICT_BOOL) + first};
}

/* Fill in the steps from their `obs`. One action in ten is random. */
static inline void explore(const net weights, steps now)
{
    for (int64_t i = 0; i < now.count; i++)
        now.action[i] =
            drand48() < 0.1 ? lrand48() % 2 : net_choose(weights, now.obs[i], &(float){0});
    for (int64_t i = 0; i < now.count; i++)
        now.fell[i] = cartpole_step(now.obs[i], now.action[i], now.next[i]);
}

/* Q-learning, in which a fall costs 1. */
static inline void add_gradient(const net weights, const net target, steps batch, net gradient)
{
    for (int64_t i = 0; i < batch.count; i++) {
        float ahead;
        net_choose(target, batch.next[i], &ahead);
        net_backward(weights, batch.obs[i], batch.action[i],
                     batch.fell[i] ? -1 : 0.98f * fminf(ahead, 0), gradient);
    }
}

#endif
