/* A simulator with every kind of space. Walk, in test_library.py, is the same in Python. */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <tdict/env.h>

#ifndef MAX_STEPS
#define MAX_STEPS 7
#endif

enum { CRASH = 99, FAIL = 98 }; /* as gains */

typedef struct walker {
    int64_t place;
    uint64_t luck;
} walker;

static const char *open_block(tdict_env_block *block)
{
    return strcmp(block->config, "refuse") == 0 ? "there is no licence" : NULL;
}

static void close_block(tdict_env_block *block)
{
    FILE *log = *block->config ? fopen(block->config, "a") : NULL;
    if (log) {
        fprintf(log, "%d %d\n", (int)block->first, (int)block->count);
        fclose(log);
    }
}

static void observe(tdict_env_block *block, int64_t row)
{
    const walker *it = (walker *)block->state + row;
    ((int64_t *)block->observation[0])[row] = it->place;
    memset((uint8_t(*)[2][3])block->observation[1] + row, (uint8_t)it->luck, sizeof(uint8_t[2][3]));
    ((int32_t *)block->info[0])[row] += (int32_t)(block->first + row);
}

static const char *reset(tdict_env_block *block, int64_t begin, int64_t end)
{
    for (int64_t row = begin; row < end; row++) {
        ((walker *)block->state)[row] = (walker){.luck = block->seed[row]};
        observe(block, row);
    }
    return NULL;
}

static const char *step(tdict_env_block *block, int64_t begin, int64_t end)
{
    const int64_t *move = block->action[0], (*pair)[2] = block->action[2];
    const float *gain = block->action[1];
    for (int64_t row = begin; row < end; row++) {
        walker *it = (walker *)block->state + row;
        if (gain[row] == CRASH)
            raise(SIGSEGV);
        if (gain[row] == FAIL)
            return "the walker tripped";
        it->place += move[row];
        it->luck >>= 4;
        block->reward[row] += (double)gain[row] + (double)(10 * pair[row][0] + pair[row][1]);
        block->terminated[row] |= it->place == 2 || it->place == -2;
        block->truncated[row] |= it->luck % 16 == 0;
        observe(block, row);
    }
    return NULL;
}

const tdict_env tdict_environment = {
    .version = TDICT_ENV_VERSION,
    .observation = {{.name = "place", .dtype = TDICT_INT64, .discrete = true, .low = -2, .high = 2},
                    {.name = "image", .dtype = TDICT_UINT8, .shape = {2, 3}}},
    .action = {{.name = "move", .dtype = TDICT_INT64, .discrete = true, .low = -1, .high = 1},
               {.name = "gain", .dtype = TDICT_FLOAT32, .high = INFINITY},
               {.name = "pair",
                .dtype = TDICT_INT64,
                .shape = {2},
                .discrete = true,
                .highs = (const double[]){1, 4}}},
    .info = {{.name = "number", .dtype = TDICT_INT32}},
    .max_episode_steps = MAX_STEPS,
    .state_size = sizeof(walker),
    .open = open_block,
    .reset = reset,
    .step = step,
    .close = close_block,
};
