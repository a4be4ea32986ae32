/* Writers lap a small buffer, which as a rule stores each frame once. Samplers draw windows and
 * n-step returns from it in every way, and an editor rewrites rows, clears it and restores it. */
#include "actors.h"
#include "replay/ring.h"
#include "rounds.h"
#include "support/files.h"
#include "support/stacked_steps.h"

#include <inttypes.h>
#include <unistd.h>

enum { CAPACITY = 96, LONGEST_WRITE = 12, STRIKES = 4, STEPS_PER_LAP = 8 };
enum { SAMPLERS = 2, WRITERS = 2, ACTORS = SAMPLERS + WRITERS + 1 };

static tdict_replay *replay;
static actor *actors[ACTORS];

static void be_writer(actor *self)
{
    int64_t tag = self->serial << 24;
    do {
        int64_t count = 1 + random_below(LONGEST_WRITE);
        AUTO tdict *steps = new_steps(count, tag);
        self->writing = true;
        EXPECT_OK(tdict_replay_extend(replay, steps, PATIENCE, NULL));
        self->writing = false;
        tag += count;
    } while (carry_on(self, true));
}

static void be_sampler(actor *self)
{
    do {
        int64_t ids[MOST_DRAWN], count = 0;
        tdict_sampler sampler = (tdict_sampler)random_below(TDI_SAMPLER_COUNT);
        EXPECT_OK(draw_transitions(replay, sampler, PATIENCE, ids, &count));
        totals->rows += count;
    } while (carry_on(self, true));
}

static tdict_status edit(void)
{
    int64_t cursor = tdict_replay_cursor(replay), back = 1 + random_below(CAPACITY);
    int64_t choice = random_below(64);
    if (choice == 0)
        return tdict_replay_clear(replay);
    if (choice == 1)
        return tdict_replay_restore(replay, scratch_path("checkpoint"));
    /* The row's writer may be stopped. */
    tdict_status status = rewrite_memo(replay, TDI_MAX(cursor - back, TDICT_NO_ROW), choice, 0);
    return status == TDICT_E_TIMEOUT ? TDICT_OK : status;
}

static void be_editor(actor *self)
{
    do {
        self->writing = true;
        EXPECT_OK(edit());
        self->writing = false;
    } while (carry_on(self, true));
}

static void await_survivors(void)
{
    await_steps(actors, ACTORS, STEPS_PER_LAP);
}

static void expect_every_position_back(void)
{
    AUTO tdict *steps = new_steps(CAPACITY, 0);
    AUTO tdict *read = new_steps(CAPACITY, CAPACITY);
    int64_t ids[CAPACITY], count;
    EXPECT_OK(tdict_replay_extend(replay, steps, 0, ids));
    EXPECT_OK(tdict_replay_read(replay, ids, read, TDICT_BY_ID, 0, NULL, &count));
    EXPECT(count == CAPACITY && dicts_equal(read, steps), "%" PRId64 " rows came back", count);
}

void windows_round(void)
{
    AUTO tdict *first = new_steps(CAPACITY / 2, 0);
    EXPECT_OK(new_step_buffer(CAPACITY, random_below(4), NULL, &replay));
    EXPECT_OK(tdict_replay_extend(replay, first, 0, NULL));
    EXPECT_OK(tdict_replay_save(replay, scratch_path("checkpoint"), NULL));
    for (int i = 0; i < ACTORS; i++)
        actors[i] = start_actor(i < SAMPLERS ? be_sampler : i < ACTORS - 1 ? be_writer : be_editor);
    for (int done = 0; done < STRIKES; done++)
        strike_one(actors, ACTORS, await_survivors);
    end_actors(actors, ACTORS);
    expect_every_position_back();
    tdict_replay_release(replay);
    unlink(scratch_path("checkpoint"));
}
