#include "stacked_steps.h"

#include "base/error.h"
#include "support.h"

#include <stdio.h>

#define STEP_REWARD TDICT_KEY("reward")

enum { N_STEP = 3, BEFORE = 2, AROUND = 5, STACK_WIDTH = STACKED_FRAMES * FRAME_WIDTH };

static const char *const tag_name = "tag", *const around_name = "around", *const real_name = "real";
static const char *const obs_name = "obs", *const later_name = "later";

static const tdict_window windows[] = {
    {.key = {1, &around_name, NULL},
     .source = {1, &tag_name, NULL},
     .start = -BEFORE,
     .length = AROUND,
     .padding = TDICT_PAD_ZEROS,
     .mask_key = {1, &real_name, NULL}},
    {.key = {1, &later_name, NULL}, .source = {1, &obs_name, NULL}, .length = 1, .next = true}};

const tdict_window_opts step_windows = {.struct_size = sizeof step_windows,
                                        .windows = windows,
                                        .window_count = COUNT(windows),
                                        .n_step = N_STEP,
                                        .gamma = 0.5};

static void insist(tdict_status status)
{
    if (!status)
        return;
    fprintf(stderr, "cannot make or read steps: %s\n", tdict_last_error());
    abort();
}

static void *data_of(const tdict *td, tdict_key key)
{
    tdict_array leaf;
    insist(tdict_peek(td, key, &leaf));
    return leaf.data;
}

/* The stack that is seen `later` steps after `tag`. It begins with its first frame repeated. */
static int64_t stack_value(int64_t tag, int64_t later, int at)
{
    int64_t step = tag % STEPS_IN_EPISODE + later - (STACKED_FRAMES - 1) + at / FRAME_WIDTH;
    return 2 * (tag - tag % STEPS_IN_EPISODE) + (step < 0 ? 0 : step) + at % FRAME_WIDTH;
}

static bool is_stack(const tdict *td, tdict_key key, int64_t row, int64_t tag, int64_t later)
{
    const int64_t *stack = (int64_t *)data_of(td, key) + row * STACK_WIDTH;
    for (int at = 0; at < STACK_WIDTH; at++)
        if (stack[at] != stack_value(tag, later, at))
            return false;
    return true;
}

static bool ends_episode(int64_t tag)
{
    return tag % STEPS_IN_EPISODE == STEPS_IN_EPISODE - 1;
}

static double reward_of(int64_t tag)
{
    return (double)(tag % 101);
}

void write_steps(tdict *steps, int64_t first_tag)
{
    int64_t *tags = data_of(steps, STEP_TAG), *obs = data_of(steps, STEP_OBS),
            *next = data_of(steps, STEP_NEXT_OBS);
    double *rewards = data_of(steps, STEP_REWARD);
    bool *done = data_of(steps, STEP_DONE);
    for (int64_t row = 0; row < tdict_batch_size(steps).dims[0]; row++) {
        int64_t tag = tags[row] = first_tag + row;
        rewards[row] = reward_of(tag);
        done[row] = ends_episode(tag);
        for (int at = 0; at < STACK_WIDTH; at++) {
            *obs++ = stack_value(tag, 0, at);
            *next++ = stack_value(tag, 1, at);
        }
    }
}

tdict *new_steps(int64_t count, int64_t first_tag)
{
    tdict *td;
    insist(tdict_new(TDICT_SHAPE(count), &td));
    insist(tdict_add(td, STEP_TAG, TDICT_INT64, TDICT_NO_DIMS));
    insist(tdict_add(td, STEP_OBS, TDICT_INT64, TDICT_SHAPE(STACKED_FRAMES, FRAME_WIDTH)));
    insist(tdict_add(td, STEP_NEXT_OBS, TDICT_INT64, TDICT_SHAPE(STACKED_FRAMES, FRAME_WIDTH)));
    insist(tdict_add(td, STEP_DONE, TDICT_BOOL, TDICT_NO_DIMS));
    insist(tdict_add(td, STEP_REWARD, TDICT_FLOAT64, TDICT_NO_DIMS));
    insist(tdict_add(td, STEP_MEMO, TDICT_INT64, TDICT_SHAPE(FRAME_WIDTH)));
    write_steps(td, first_tag);
    return td;
}

tdict_status new_step_buffer(int64_t capacity, bool stacks, const tdict_place *place,
                             tdict_replay **out)
{
    AUTO tdict *model = new_steps(1, 0);
    const tdict_frame_stack stack = {.key = STEP_OBS, .next_key = STEP_NEXT_OBS};
    return tdict_replay_new(model, capacity, place,
                            TDICT_OPTS(tdict_replay_opts, .seed = 3, .alpha = 0.7,
                                       .done_key = STEP_DONE, .stacks = stacks ? &stack : NULL,
                                       .stack_count = stacks),
                            out);
}

tdict_status rewrite_memo(tdict_replay *replay, int64_t id, int64_t value, double timeout)
{
    AUTO tdict *row = NULL;
    insist(tdict_new(TDICT_SHAPE(1), &row));
    insist(tdict_add(row, STEP_MEMO, TDICT_INT64, TDICT_SHAPE(FRAME_WIDTH)));
    insist(tdict_fill_(row, STEP_MEMO, tdict_int(value)));
    return tdict_replay_write(replay, &id, row, TDICT_BY_ID | TDICT_SKIP_MISSING, timeout, NULL);
}

/* The row, as a transition of so many steps. */
static bool is_transition(const tdict *td, int64_t row, int64_t steps)
{
    const int64_t *memo = (int64_t *)data_of(td, STEP_MEMO) + row * FRAME_WIDTH;
    int64_t tag = ((int64_t *)data_of(td, STEP_TAG))[row];
    double reward = 0;
    for (int64_t step = steps; step--;)
        reward = reward_of(tag + step) + step_windows.gamma * reward;
    return is_stack(td, STEP_OBS, row, tag, 0) && is_stack(td, STEP_NEXT_OBS, row, tag, steps) &&
           ((bool *)data_of(td, STEP_DONE))[row] == ends_episode(tag + steps - 1) &&
           ((double *)data_of(td, STEP_REWARD))[row] == reward &&
           memcmp(memo, memo + 1, (FRAME_WIDTH - 1) * sizeof *memo) == 0;
}

bool steps_are_whole(const tdict *steps)
{
    for (int64_t row = 0; row < tdict_batch_size(steps).dims[0]; row++)
        if (!is_transition(steps, row, 1))
            return false;
    return true;
}

/* An episode may have been cut anywhere, so the mask says how much of it there was. */
static bool is_right(const tdict *batch, int64_t row)
{
    int64_t tag = ((int64_t *)data_of(batch, STEP_TAG))[row], steps = 0;
    const int64_t *around = (int64_t *)data_of(batch, windows[0].key) + row * AROUND + BEFORE;
    const bool *real = (bool *)data_of(batch, windows[0].mask_key) + row * AROUND + BEFORE;
    bool right = real[0];
    for (int at = -BEFORE; at < AROUND - BEFORE; at++) {
        int64_t step = tag % STEPS_IN_EPISODE + at;
        right &= real[at] ? around[at] == tag + at && step >= 0 && step < STEPS_IN_EPISODE &&
                                real[at - (at > 0) + (at < 0)]
                          : around[at] == 0;
        steps += at >= 0 && real[at];
    }
    double discount = ((double *)data_of(batch, TDICT_KEY("discount")))[row];
    return right && is_transition(batch, row, steps) &&
           is_stack(batch, windows[1].key, row, tag, steps) &&
           discount == (ends_episode(tag + steps - 1) ? 0 : 1.0 / (double)(1 << steps));
}

bool transitions_are_right(const tdict *batch, const int64_t *ids, int64_t rows)
{
    for (int64_t row = 0; row < rows; row++)
        if (!(ids && ids[row] == TDICT_NO_ROW) && !is_right(batch, row))
            return false;
    return true;
}

static bool slices_are_right(const tdict *batch, const int64_t *ids, int64_t length, bool pads)
{
    const int64_t *tags = data_of(batch, STEP_TAG);
    const bool *mask = pads ? data_of(batch, TDICT_KEY("mask")) : NULL;
    bool right = true;
    for (int64_t row = 0; row < MOST_DRAWN; row++) {
        bool is_real = ids[row] != TDICT_NO_ROW;
        right &= is_real == (!mask || mask[row]);
        if (row % length == 0)
            right &= is_real;
        else
            right &= is_real ? tags[row] == tags[row - 1] + 1 && !ends_episode(tags[row - 1])
                             : !tags[row];
    }
    return right;
}

tdict_status draw_transitions(tdict_replay *replay, tdict_sampler sampler, double timeout,
                              int64_t ids[MOST_DRAWN], int64_t *count)
{
    bool pads = sampler == TDICT_SAMPLE_PRIORITIZED_SLICES || sampler == TDICT_SAMPLE_EPISODES;
    int64_t length = pads ? STEPS_IN_EPISODE : sampler == TDICT_SAMPLE_SLICES ? 2 : 1;
    const tdict_key mask = TDICT_KEY("mask");
    const tdict_sample_opts *opts =
        TDICT_OPTS(tdict_sample_opts, .sampler = sampler, .ids = ids, .count = count,
                   .mask_key = pads ? mask : TDICT_ROOT, .windows = &step_windows);
    const int64_t shape[] = {MOST_DRAWN / length, length};
    AUTO tdict *batch = NULL;
    TDI_TRY(tdict_replay_new_batch(replay, (tdict_shape){length > 1 ? 2 : 1, shape}, NULL, opts,
                                   &batch));
    TDI_TRY(tdict_replay_sample(replay, batch, opts, timeout));
    if (transitions_are_right(batch, ids, *count) &&
        (length == 1 || slices_are_right(batch, ids, length, pads)))
        return TDICT_OK;
    return tdi_fail(TDICT_E_STATE, "sampler %d gave a wrong transition", (int)sampler);
}
