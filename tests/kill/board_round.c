/* One or two writers publish on a board, while readers hold its versions and look at them again. */
#include "actors.h"
#include "rounds.h"
#include "support/tagged_rows.h"

#include <inttypes.h>

enum { ROWS = 4, WIDTH = 512, READERS = 2, MAX_WRITERS = 2, MOST_HELD = 3, STRIKES = 4 };

static tdict_board *inherited;
static actor *actors[READERS + MAX_WRITERS];
static int writers;

static void be_founder(actor *self)
{
    tdict_board *board;
    tdict *first = new_proof(TDICT_SHAPE(ROWS), WIDTH, 1);
    EXPECT_OK(tdict_board_new(first, TDICT_IN_SHM(segment_name()), &board));
    while (carry_on(self, true))
        continue;
}

static tdict_board *reach_board(tdict_access access)
{
    tdict_board *board = inherited;
    if (random_below(2))
        EXPECT_OK(tdict_board_attach(segment_name(), access, &board));
    return board;
}

static void be_writer(actor *self)
{
    tdict_board *board = reach_board(TDICT_READ_WRITE);
    tdict *weights = new_proof(TDICT_SHAPE(ROWS), WIDTH, 0);
    tdict_status status;
    do {
        write_proof(weights, (int64_t)tdict_board_version(board) + 1);
        self->writing = true;
        status = tdict_board_publish(board, weights);
        self->writing = false;
        EXPECT(!status || (status == TDICT_E_STATE && writers > 1), "publishing: %s",
               tdict_last_error());
    } while (carry_on(self, !status));
}

typedef struct holding {
    tdict *view;
    uint64_t version;
    int64_t tag;
} holding;

/* A tag is the version that its writer expected, which only a rival can have taken first. */
static holding take_latest(tdict_board *board)
{
    holding it;
    uint64_t known = tdict_board_version(board);
    EXPECT_OK(tdict_board_latest(board, &it.view, &it.version));
    EXPECT(it.version >= known, "version %" PRIu64 " came after %" PRIu64, it.version, known);
    it.tag = proven_run(it.view, 0, ROWS);
    EXPECT(it.tag != TORN, "version %" PRIu64 " is torn", it.version);
    EXPECT(writers > 1 ? it.tag <= (int64_t)it.version : it.tag == (int64_t)it.version,
           "version %" PRIu64 " has the values of %" PRId64, it.version, it.tag);
    totals->versions++;
    return it;
}

static void be_reader(actor *self)
{
    tdict_board *board = reach_board(TDICT_READ_ONLY);
    holding held[MOST_HELD] = {0};
    int64_t places = 1 + random_below(MOST_HELD);
    uint64_t newest = 0;
    do {
        holding *it = &held[random_below(places)];
        EXPECT(!it->view || proven_run(it->view, 0, ROWS) == it->tag,
               "version %" PRIu64 " changed while it was held", it->version);
        tdict_release(it->view);
        *it = take_latest(board);
        EXPECT(it->version >= newest, "the version went back from %" PRIu64, newest);
        newest = it->version;
    } while (carry_on(self, true));
}

/* A writer that is stopped in the middle of publishing keeps its rival out, but no reader. */
static void await_survivors(void)
{
    bool writer_stopped = false;
    for (int i = 0; i < writers; i++)
        writer_stopped |= actors[READERS + i]->stopped;
    await_steps(actors, writer_stopped ? READERS : READERS + writers, 3);
}

static void found_board(void)
{
    start_and_kill(be_founder);
    tdict_status status = tdict_board_attach(segment_name(), TDICT_READ_ONLY, &inherited);
    EXPECT(!status || status == TDICT_E_NOT_FOUND, "a half-made board: %s", tdict_last_error());
    if (!status)
        tdict_release(take_latest(inherited).view);
    tdict_board_release(inherited);

    actor *founder = start_actor(be_founder);
    await_steps(&founder, 1, 1);
    EXPECT_OK(tdict_board_attach(segment_name(), TDICT_READ_WRITE, &inherited));
    kill_actor_now(founder);
}

static void take_over(void)
{
    holding last = take_latest(inherited);
    tdict *weights = new_proof(TDICT_SHAPE(ROWS), WIDTH, (int64_t)last.version + 1);
    EXPECT_OK(tdict_board_publish(inherited, weights));
    holding next = take_latest(inherited);
    EXPECT(next.version == last.version + 1 && next.tag == (int64_t)next.version,
           "the new writer's version is not the next one");
    tdict_release(weights);
    tdict_release(last.view);
    tdict_release(next.view);
}

void board_round(void)
{
    writers = 1 + (int)random_below(MAX_WRITERS);
    found_board();
    for (int i = 0; i < READERS + writers; i++)
        actors[i] = start_actor(i < READERS ? be_reader : be_writer);
    for (int done = 0; done < STRIKES; done++)
        strike_one(actors, READERS + writers, await_survivors);
    end_actors(actors, READERS + writers);
    take_over();
    tdict_board_release(inherited);
    expect_segment_swept();
}
