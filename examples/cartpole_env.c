/* Gymnasium's CartPole-v1 as a simulator, for VectorEnv.from_library() and tdict_env_load(). */
#include "cartpole_env.h"

#include <string.h>
#include <tdict/env.h>

static const double lows[] = {-4.8, -INFINITY, -2 * MAX_ANGLE, -INFINITY};
static const double highs[] = {4.8, INFINITY, 2 * MAX_ANGLE, INFINITY};

static const char *reset(tdict_env_block *block, int64_t begin, int64_t end)
{
    cart *state = block->state, *observation = block->observation[0];
    for (int64_t i = begin; i < end; i++) {
        cartpole_reset(state[i], block->seed[i]);
        memcpy(observation[i], state[i], sizeof(cart));
    }
    return NULL;
}

static const char *step(tdict_env_block *block, int64_t begin, int64_t end)
{
    cart *state = block->state, *observation = block->observation[0];
    const int64_t *action = block->action[0];
    for (int64_t i = begin; i < end; i++) {
        block->terminated[i] = cartpole_step(state[i], action[i], observation[i]);
        block->reward[i] = 1;
    }
    memcpy(state + begin, observation + begin, (size_t)(end - begin) * sizeof(cart));
    return NULL;
}

const tdict_env tdict_environment = {
    .version = TDICT_ENV_VERSION,
    .observation = {{.dtype = TDICT_FLOAT32, .shape = {STATE_SIZE}, .lows = lows, .highs = highs}},
    .action = {{.dtype = TDICT_INT64, .discrete = true, .high = ACTIONS - 1}},
    .max_episode_steps = MAX_EPISODE_STEPS,
    .state_size = sizeof(cart),
    .reset = reset,
    .step = step,
};
