#include "ipc/env/worker.h"

#include "base/dtype.h"
#include "base/random.h"
#include "ipc/env/library.h"

#include <inttypes.h>
#include <stdlib.h>
#include <tdict/dict.h>

enum { IN_EPISODE, ENDED, NEEDS_RESET };

/* An output of the simulator, and where an ended episode's is kept. */
typedef struct output {
    char *rows, *final;
    size_t row_bytes;
} output;

/* A process is one worker at most. */
static struct {
    const tdi_env_setup *setup;
    const tdict_env *env; /* NULL once it is closed */
    tdict_task *task;
    const tdict *data;
    int64_t rows;
    tdict_env_block block;
    output outputs[2 * TDICT_MAX_SPACES]; /* the observation's, and then the info's */
    int observations, output_count;
    uint64_t *next_seed, *seed;
    const bool *selected;
    uint8_t *phase;
    int64_t *steps; /* in each episode so far */
    void *state;
} self;

/* Opening */

static void *leaf(tdict_key key, tdict_dtype dtype)
{
    return tdict_data(self.data, key, dtype);
}

static void find_outputs(const tdict_space *list, const char *group, const char *final, void **rows)
{
    bool keeps_final = self.setup->autoreset == TDICT_AUTORESET_SAME_STEP;
    TDI_EACH_SPACE (space, list) {
        *rows = leaf(TDI_SPACE_KEY(group, space), space->dtype);
        self.outputs[self.output_count++] = (output){
            .rows = *rows++,
            .final = keeps_final ? leaf(TDI_SPACE_KEY(final, space), space->dtype) : NULL,
            .row_bytes = (size_t)(tdi_space_elements(space) * tdi_item_size(space->dtype))};
    }
}

static void find_leaves(const tdict_env *env, tdict_env_block *block)
{
    find_outputs(env->observation, "observation", "final_observation", block->observation);
    self.observations = self.output_count;
    find_outputs(env->info, "info", "final_info", block->info);
    TDI_EACH_SPACE (space, env->action)
        block->action[space - env->action] = leaf(TDI_SPACE_KEY("action", space), space->dtype);
    block->reward = leaf(TDICT_KEY("reward"), TDICT_FLOAT64);
    block->terminated = leaf(TDICT_KEY("terminated"), TDICT_BOOL);
    block->truncated = leaf(TDICT_KEY("truncated"), TDICT_BOOL);
    self.next_seed = leaf(TDICT_KEY("seed"), TDICT_UINT64);
    self.selected = leaf(TDICT_KEY("selected"), TDICT_BOOL);
}

/* Aligned for any vector type that a simulator's state may hold. */
static void *new_rows(size_t row_bytes)
{
    size_t bytes;
    void *rows;
    if (__builtin_mul_overflow((size_t)self.rows, row_bytes, &bytes) ||
        posix_memalign(&rows, 64, bytes))
        return NULL;
    return memset(rows, 0, bytes);
}

tdict_status tdi_env_open(tdict_task *task)
{
    memset(&self, 0, sizeof self);
    self.setup = task->context;
    self.task = task;
    self.data = task->dicts[0];
    self.rows = task->rows;
    TDI_TRY(tdi_env_resolve(self.setup->env, &self.env));
    const tdict_env *env = self.env;
    self.seed = new_rows(sizeof *self.seed);
    self.steps = new_rows(sizeof *self.steps);
    self.phase = new_rows(sizeof *self.phase);
    self.state = env->state_size ? new_rows(env->state_size) : NULL;
    if (!self.seed || !self.steps || !self.phase || (env->state_size && !self.state))
        return tdi_no_memory();
    memset(self.phase, NEEDS_RESET, (size_t)self.rows);
    self.block = (tdict_env_block){.state = self.state,
                                   .config = self.setup->config,
                                   .count = task->rows,
                                   .first = task->first_row,
                                   .seed = self.seed};
    find_leaves(env, &self.block);
    const char *why = env->open ? env->open(&self.block) : NULL;
    return why ? tdict_task_fail(task, "%s", why) : TDICT_OK;
}

void tdi_env_close(tdict_task *task)
{
    (void)task;
    const tdict_env *env = TDI_TAKE(self.env);
    if (env && env->close)
        env->close(&self.block);
}

/* Each of these works on rows [begin, end). */

typedef tdict_status rows_fn(int64_t begin, int64_t end);

static void clear_info(int64_t begin, int64_t end)
{
    for (const output *it = self.outputs + self.observations; it < self.outputs + self.output_count;
         it++)
        memset(it->rows + (size_t)begin * it->row_bytes, 0, (size_t)(end - begin) * it->row_bytes);
}

static void clear_results(int64_t begin, int64_t end)
{
    size_t count = (size_t)(end - begin);
    memset(self.block.reward + begin, 0, count * sizeof(double));
    memset(self.block.terminated + begin, 0, count);
    memset(self.block.truncated + begin, 0, count);
    clear_info(begin, end);
}

static tdict_status simulator_failed(const char *why)
{
    memset(self.phase, NEEDS_RESET, (size_t)self.rows);
    return tdict_task_fail(self.task, "%s", why);
}

static tdict_status start_episodes(int64_t begin, int64_t end)
{
    for (int64_t row = begin; row < end; row++) {
        self.seed[row] = tdi_seed_for(self.next_seed[row], 0);
        self.next_seed[row] = tdi_seed_for(self.next_seed[row], 1);
        self.phase[row] = IN_EPISODE;
        self.steps[row] = 0;
    }
    const char *why = self.env->reset(&self.block, begin, end);
    return why ? simulator_failed(why) : TDICT_OK;
}

static tdict_status reset(int64_t begin, int64_t end)
{
    clear_results(begin, end);
    return start_episodes(begin, end);
}

static tdict_status advance(int64_t begin, int64_t end)
{
    const tdict_env *env = self.env;
    const char *why = env->step(&self.block, begin, end);
    if (why)
        return simulator_failed(why);
    int64_t limit = env->max_episode_steps ? env->max_episode_steps : INT64_MAX;
    const bool *terminated = self.block.terminated;
    bool *truncated = self.block.truncated;
    int64_t *steps = self.steps;
    uint8_t *phase = self.phase;
    for (int64_t row = begin; row < end; row++) {
        if (TDI_UNLIKELY(++steps[row] >= limit))
            truncated[row] = true;
        phase[row] = (terminated[row] | truncated[row]) ? ENDED : IN_EPISODE;
    }
    return TDICT_OK;
}

static tdict_status keep_final_and_reset(int64_t begin, int64_t end)
{
    for (const output *it = self.outputs; it < self.outputs + self.output_count; it++) {
        size_t offset = (size_t)begin * it->row_bytes;
        memcpy(it->final + offset, it->rows + offset, (size_t)(end - begin) * it->row_bytes);
    }
    clear_info(begin, end);
    return start_episodes(begin, end);
}

/* Call `if_zero` or `if_one`, which may be NULL, on each run of such `flags`. The simulator thus
 * gets whole ranges of rows, and needs no mask. */
static tdict_status each_run(const void *flags, int64_t begin, int64_t end, rows_fn *if_zero,
                             rows_fn *if_one)
{
    const uint8_t *bytes = flags;
    for (int64_t next; begin < end; begin = next) {
        const uint8_t *other = memchr(bytes + begin, !bytes[begin], (size_t)(end - begin));
        next = other ? other - bytes : end;
        rows_fn *act = bytes[begin] ? if_one : if_zero;
        if (act)
            TDI_TRY(act(begin, next));
    }
    return TDICT_OK;
}

static tdict_status step(int64_t begin, int64_t end)
{
    clear_results(begin, end);
    TDI_TRY(each_run(self.phase, begin, end, advance, start_episodes));
    if (self.setup->autoreset != TDICT_AUTORESET_SAME_STEP)
        return TDICT_OK;
    return each_run(self.phase, begin, end, NULL, keep_final_and_reset);
}

static tdict_status check_choices(const tdict_space *space, const int64_t *actions, int64_t begin,
                                  int64_t end)
{
    int64_t elements = tdi_space_elements(space);
    for (int64_t element = 0; element < elements; element++) {
        int64_t low = (int64_t)tdi_space_low(space, element);
        int64_t high = (int64_t)tdi_space_high(space, element);
        for (int64_t row = begin; row < end; row++) {
            int64_t action = actions[row * elements + element];
            if (TDI_UNLIKELY((uint64_t)action - (uint64_t)low > (uint64_t)(high - low)))
                return tdict_task_fail(self.task,
                                       "environment %" PRId64 " got the action %" PRId64
                                       ", which is not from %" PRId64 " to %" PRId64,
                                       self.task->first_row + row, action, low, high);
        }
    }
    return TDICT_OK;
}

static tdict_status check_can_step(int64_t begin, int64_t end)
{
    const uint8_t *stuck = memchr(self.phase + begin, NEEDS_RESET, (size_t)(end - begin));
    if (!stuck && self.setup->autoreset == TDICT_AUTORESET_DISABLED)
        stuck = memchr(self.phase + begin, ENDED, (size_t)(end - begin));
    if (stuck)
        return tdict_task_fail(self.task, "environment %" PRId64 " %sneeds a reset",
                               self.task->first_row + (stuck - self.phase),
                               *stuck == ENDED ? "has ended and " : "");
    const tdict_space *actions = self.env->action;
    TDI_EACH_SPACE (space, actions)
        if (space->discrete)
            TDI_TRY(check_choices(space, self.block.action[space - actions], begin, end));
    return TDICT_OK;
}

static tdict_status on_chosen_rows(const tdict_task *task, rows_fn *act)
{
    if (task->command & TDICT_ENV_SELECTED)
        return each_run(self.selected, 0, task->rows, NULL, act);
    return act(0, task->rows);
}

tdict_status tdi_env_run(tdict_task *task)
{
    if (task->dicts[0] != self.data)
        return tdict_task_fail(task, "a pool of environments cannot map");
    if (!self.env)
        return tdict_task_fail(task, "the simulator has been closed");
    if (task->command == TDICT_ENV_CLOSE)
        return tdi_env_close(task), TDICT_OK;
    if (task->command & ~(int64_t)(TDICT_ENV_RESET | TDICT_ENV_SELECTED))
        return tdict_task_fail(task, "%" PRId64 " is not a command of tdict/env_pool.h",
                               task->command);
    if (task->command & TDICT_ENV_RESET)
        return on_chosen_rows(task, reset);
    TDI_TRY(on_chosen_rows(task, check_can_step));
    return on_chosen_rows(task, step);
}
