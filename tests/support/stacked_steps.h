/* Steps of episodes, with frame stacks, in which every value follows from the step's tag; and a way
 * to sample them with windows and n-step returns that checks what it gets. Nothing here asserts, so
 * any process or thread may use it. tests/data/replay-v3.tdict holds such steps. */
#ifndef TESTS_SUPPORT_STACKED_STEPS_H
#define TESTS_SUPPORT_STACKED_STEPS_H

#include <tdict/tdict.h>

#define STEP_TAG TDICT_KEY("tag")
#define STEP_OBS TDICT_KEY("obs")
#define STEP_NEXT_OBS TDICT_KEY("next", "obs")
#define STEP_DONE TDICT_KEY("next", "done")
#define STEP_MEMO TDICT_KEY("memo")

/* Tags that agree when divided by STEPS_IN_EPISODE are the steps of one episode. */
enum { STEPS_IN_EPISODE = 8, STACKED_FRAMES = 3, FRAME_WIDTH = 64, MOST_DRAWN = 24 };

/* A buffer with priorities and episodes, which stores each frame once if it has `stacks`. */
tdict_status new_step_buffer(int64_t capacity, bool stacks, const tdict_place *place,
                             tdict_replay **out);

/* `count` steps, with tags from `first_tag` up. */
tdict *new_steps(int64_t count, int64_t first_tag);
void write_steps(tdict *steps, int64_t first_tag);

/* Whether rows that were read as they are stored are whole. */
bool steps_are_whole(const tdict *steps);

/* Overwrite the memo of the row with this id, whose values are then all equal again. */
tdict_status rewrite_memo(tdict_replay *replay, int64_t id, int64_t value, double timeout);

/* The windows and the n-step returns with which steps are drawn. */
extern const tdict_window_opts step_windows;

/* Whether the first rows of a batch with those windows are right. `ids` may be NULL. */
bool transitions_are_right(const tdict *batch, const int64_t *ids, int64_t rows);

/* Draw up to MOST_DRAWN rows with those windows. `ids` gets their ids, and `*count` their number.
 * A wrong result is TDICT_E_STATE. */
tdict_status draw_transitions(tdict_replay *replay, tdict_sampler sampler, double timeout,
                              int64_t ids[MOST_DRAWN], int64_t *count);

#endif
