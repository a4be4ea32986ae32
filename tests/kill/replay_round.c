/* Writers lap a small replay buffer, while samplers draw from it in every way and set priorities.
 */
#include "actors.h"
#include "replay/ring.h"
#include "rounds.h"
#include "support/files.h"
#include "support/tagged_rows.h"

#include <inttypes.h>
#include <unistd.h>

enum {
    CAPACITY = 72,
    WIDTH = 128,
    WRITERS = 2,
    SAMPLERS = 2,
    ACTORS = WRITERS + SAMPLERS,
    STRIKES = 4
};
enum { LONGEST_WRITE = 24, SLICES = 4, SLICE_STEPS = 3, BATCH = SLICES * SLICE_STEPS };
enum { LEDGER_IDS = 4096, STEPS_PER_LAP = 6 };

static const char *path; /* NULL for shm */
static tdict_replay *inherited;
static actor *actors[ACTORS];

/* What writers were told about recent ids: the id's low half, and then the tag's. */
static _Atomic uint64_t *ledger;

static uint64_t ledger_entry(int64_t id, int64_t tag)
{
    return (uint64_t)(id + 1) << 32 | (uint32_t)tag;
}

static void be_founder(actor *self)
{
    tdict_replay *replay;
    const tdict_place *place = path ? TDICT_IN_FILE(path) : TDICT_IN_SHM(segment_name());
    EXPECT_OK(tdict_replay_new(new_proof(TDICT_SHAPE(1), WIDTH, 0), CAPACITY, place,
                               TDICT_OPTS(tdict_replay_opts, .alpha = 0.7,
                                          .seed = random_below(INT64_MAX),
                                          .episode_key = PROOF_EPISODE, .done_key = PROOF_DONE),
                               &replay));
    while (carry_on(self, true))
        continue;
}

static tdict_status open_buffer(tdict_replay **out)
{
    return path ? tdict_replay_open(path, out) : tdict_replay_attach(segment_name(), out);
}

static tdict_replay *reach_buffer(void)
{
    tdict_replay *replay = inherited;
    if (random_below(2))
        EXPECT_OK(open_buffer(&replay));
    return replay;
}

static void be_writer(actor *self)
{
    tdict_replay *replay = reach_buffer();
    tdict *room = new_proof(TDICT_SHAPE(LONGEST_WRITE), WIDTH, 0);
    int64_t tag = self->serial << 24, ids[LONGEST_WRITE];
    do {
        int64_t count = 1 + random_below(LONGEST_WRITE);
        AUTO tdict *rows = NULL;
        EXPECT_OK(tdict_index(room, count == 1 ? TDICT_AT(0) : TDICT_RANGE(0, count), &rows));
        write_proof(rows, tag);
        self->writing = true;
        EXPECT_OK(tdict_replay_extend(replay, rows, PATIENCE, ids));
        self->writing = false;
        for (int64_t i = 0; i < count; i++)
            ledger[ids[i] % LEDGER_IDS] = ledger_entry(ids[i], tag++);
    } while (carry_on(self, true));
}

static void check_row(const tdict *batch, int64_t row, int64_t id, tdict_sampler sampler)
{
    int64_t tag = proven_tag(batch, row);
    EXPECT(tag != TORN, "sampler %d gave a torn row, with id %" PRId64, (int)sampler, id);
    uint64_t noted = ledger[id % LEDGER_IDS], found = ledger_entry(id, tag);
    EXPECT(noted >> 32 != found >> 32 || noted == found,
           "sampler %d gave another row for id %" PRId64, (int)sampler, id);
    totals->rows++;
}

static void sample_and_check(actor *self, tdict_replay *replay, tdict *batch, tdict_sampler sampler)
{
    int64_t ids[BATCH], count;
    float weights[BATCH], priorities[BATCH];
    EXPECT_OK(tdict_replay_sample(replay, batch,
                                  TDICT_OPTS(tdict_sample_opts, .sampler = sampler,
                                             .beta = sampler == TDICT_SAMPLE_PRIORITIZED ? 0.5 : 0,
                                             .ids = ids, .weights = weights, .count = &count),
                                  PATIENCE));
    EXPECT(count == BATCH ||
               (sampler == TDICT_SAMPLE_WITHOUT_REPLACEMENT && count > 0 && count < BATCH),
           "sampler %d gave %" PRId64 " rows", (int)sampler, count);
    for (int64_t row = 0; row < count; row++) {
        check_row(batch, row, ids[row], sampler);
        EXPECT(weights[row] > 0 && weights[row] <= 1, "a weight of %g", weights[row]);
        priorities[row] = (float)random_below(100);
        for (int64_t other = 0; sampler == TDICT_SAMPLE_WITHOUT_REPLACEMENT && other < row; other++)
            EXPECT(ids[other] != ids[row], "id %" PRId64 " came twice in an epoch", ids[row]);
    }
    for (int64_t row = 0; sampler == TDICT_SAMPLE_SLICES && row < count; row += SLICE_STEPS)
        EXPECT(is_proven_slice(batch, row, SLICE_STEPS),
               "the slice from id %" PRId64 " is not steps of one episode", ids[row]);
    self->writing = true;
    EXPECT_OK(tdict_replay_set_priorities(replay, ids, priorities, count));
    self->writing = false;
}

static void be_sampler(actor *self)
{
    tdict_replay *replay = reach_buffer();
    tdict *rows = new_proof(TDICT_SHAPE(BATCH), WIDTH, 0);
    tdict *slices = new_proof(TDICT_SHAPE(SLICES, SLICE_STEPS), WIDTH, 0);
    do {
        tdict_sampler sampler = (tdict_sampler)random_below(TDICT_SAMPLE_UNIFORM + 1);
        sample_and_check(self, replay, sampler == TDICT_SAMPLE_SLICES ? slices : rows, sampler);
    } while (carry_on(self, true));
}

/* Long enough for a stopped sampler to find, as a rule, that its rows have been replaced. */
static void await_survivors(void)
{
    await_steps(actors, ACTORS, STEPS_PER_LAP);
}

static void found_buffer(void)
{
    start_and_kill(be_founder);
    tdict_status status = open_buffer(&inherited);
    EXPECT(status ? status == TDICT_E_NOT_FOUND : tdict_replay_capacity(inherited) == CAPACITY,
           "a half-made buffer: %s", tdict_last_error());
    tdict_replay_release(inherited);
    if (path)
        unlink(path);

    actor *founder = start_actor(be_founder);
    await_steps(&founder, 1, 1);
    EXPECT_OK(open_buffer(&inherited));
    kill_actor_now(founder);
}

/* As many prioritized draws as there are rows mend whatever the dead left undone. */
static void expect_priorities_to_heal(tdict *all)
{
    EXPECT_OK(tdict_replay_sample(
        inherited, all, TDICT_OPTS(tdict_sample_opts, .sampler = TDICT_SAMPLE_PRIORITIZED), 0));
    for (int64_t row = 0; row < CAPACITY; row++)
        EXPECT(proven_tag(all, row) != TORN, "a dead writer's row was drawn");
    EXPECT(priorities_are_exact(inherited), "the tree of priorities has not healed");
}

static void expect_every_position_back(tdict *all)
{
    int64_t ids[CAPACITY], cursor = tdict_replay_cursor(inherited);
    write_proof(all, 0);
    EXPECT_OK(tdict_replay_extend(inherited, all, 0, ids));
    for (int64_t row = 0; row < CAPACITY; row++)
        EXPECT(ids[row] == cursor + row &&
                   proven_tag(tdict_replay_data(inherited), ids[row] % CAPACITY) == row,
               "position %" PRId64 " is still a dead writer's", (cursor + row) % CAPACITY);
}

void replay_round(void)
{
    path = random_below(3) ? NULL : scratch_path("replay");
    ledger = round_zeros(LEDGER_IDS * sizeof *ledger);
    found_buffer();
    for (int i = 0; i < ACTORS; i++)
        actors[i] = start_actor(i < SAMPLERS ? be_sampler : be_writer);
    /* So that samplers have something to draw, whatever becomes of the writers. */
    await_steps(actors + SAMPLERS, WRITERS, STEPS_PER_LAP);
    for (int done = 0; done < STRIKES; done++)
        strike_one(actors, ACTORS, await_survivors);
    end_actors(actors, ACTORS);

    AUTO tdict *all = new_proof(TDICT_SHAPE(CAPACITY), WIDTH, 0);
    expect_priorities_to_heal(all);
    expect_every_position_back(all);
    tdict_replay_release(inherited);
    if (path)
        EXPECT(!unlink(path) && !count_names(scratch_path("")), "files were left behind");
    else
        expect_segment_swept();
}
