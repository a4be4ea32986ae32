/* A pool's owner gives work in lock-step, one by one or as maps, and checks every row after it. */
#include "processes.h"
#include "rounds.h"
#include "support/files.h"
#include "support/tagged_rows.h"

#include <inttypes.h>
#include <signal.h>

enum { ROWS = 20, WIDTH = 2048, CHUNK_ROWS = 3 };

typedef struct owner {
    tdict_pool *pool;
    tdict *rows;
    int64_t command; /* the latest; row r is to get the tag command + r */
    bool spoiled[ROWS], dead[WORKERS];
    int64_t sent[WORKERS]; /* the command that each has outstanding, or 0 */
} owner;

/* The latest command that any worker has begun. */
static _Atomic int64_t *begun;

static tdict_status greet(tdict_task *task)
{
    register_worker(task, false);
    return TDICT_OK;
}

static tdict_status write_rows(tdict_task *task)
{
    *begun = task->command;
    register_worker(task, true);
    write_proof(task->dicts[task->dict_count - 1], task->command + task->first_row);
    register_worker(task, false);
    return TDICT_OK;
}

static const tdict_failure_info *note_failure(owner *self, tdict_status status)
{
    EXPECT(status == TDICT_E_WORKER, "%s: %s", tdict_status_name(status), tdict_last_error());
    const tdict_failure_info *failure = tdict_pool_failure(self->pool);
    expect_loss_of(failure->worker);
    EXPECT(!self->dead[failure->worker], "reported twice: %s", tdict_last_error());
    /* The signal is unknown if the fork server is dead, or slow. */
    EXPECT(!failure->alive && !failure->status && failure->exit_code == -1 &&
               (failure->signal == SIGKILL || strstr(failure->text, "fork server")),
           "not the report of a kill: %s", tdict_last_error());
    self->dead[failure->worker] = true;
    for (int64_t i = 0; i < failure->rows; i++)
        self->spoiled[failure->first_row + i] = true;
    return failure;
}

static void expect_own_rows(const owner *self, const tdict_failure_info *failure)
{
    int64_t first, count;
    EXPECT_OK(tdict_pool_rows(self->pool, failure->worker, &first, &count));
    EXPECT(!failure->rows || (failure->first_row == first && failure->rows == count),
           "not that worker's rows: %s", tdict_last_error());
}

static void expect_row(const tdict *rows, int64_t row, int64_t command)
{
    EXPECT(proven_tag(rows, row) == command + row,
           "row %" PRId64 " is wrong, and was not reported as undefined", row);
    totals->rows++;
}

static void restart_the_dead(owner *self)
{
    for (int worker = 0; worker < WORKERS; worker++)
        if (self->dead[worker])
            EXPECT_OK_AT_SECOND_TRY(tdict_pool_restart(self->pool, worker, PATIENCE));
    memset(self->dead, 0, sizeof self->dead);
    memset(self->spoiled, 0, sizeof self->spoiled);
}

static void step_in_lock_step(owner *self)
{
    tdict_status status = tdict_pool_run(self->pool, self->command += ROWS, PATIENCE);
    bool started = !status;
    for (; status; status = tdict_pool_wait(self->pool, PATIENCE))
        expect_own_rows(self, note_failure(self, status));
    /* A death that is found beforehand starts nothing. */
    started |= *begun == self->command;
    for (int64_t row = 0; started && row < ROWS; row++)
        if (!self->spoiled[row])
            expect_row(self->rows, row, self->command);
}

static void step_one_by_one(owner *self)
{
    tdict_status status = TDICT_OK;
    int worker;
    for (worker = 0; !status && worker < WORKERS; worker++) {
        if (self->sent[worker])
            continue;
        status = tdict_pool_send(self->pool, worker, self->command += ROWS);
        self->sent[worker] = status ? 0 : self->command;
    }
    if (!status)
        status = tdict_pool_receive(self->pool, 1, PATIENCE, &worker);
    if (status) {
        const tdict_failure_info *failure = note_failure(self, status);
        expect_own_rows(self, failure);
        self->sent[failure->worker] = 0;
        return;
    }
    int64_t first, count;
    EXPECT_OK(tdict_pool_rows(self->pool, worker, &first, &count));
    for (int64_t row = first; row < first + count; row++)
        expect_row(self->rows, row, self->sent[worker]);
    self->sent[worker] = 0;
}

/* A failed map leaves some chunks as they were, but spoils none that it does not report. */
static void step_by_map(owner *self)
{
    AUTO tdict *passed = NULL;
    if (random_below(2))
        EXPECT_OK(tdict_clone(self->rows, TDICT_IN_SHM(NULL), &passed));
    tdict *out = passed ? passed : self->rows;
    write_proof(out, 0);
    tdict_status outcome = tdict_pool_map(
        self->pool, self->rows, out,
        TDICT_OPTS(tdict_map_opts, .command = self->command += ROWS, .chunk_rows = CHUNK_ROWS),
        PATIENCE);
    for (tdict_status status = outcome; status; status = tdict_pool_wait(self->pool, PATIENCE)) {
        const tdict_failure_info *failure = note_failure(self, status);
        EXPECT(failure->first_row % CHUNK_ROWS == 0 && failure->rows <= CHUNK_ROWS,
               "not a chunk: %s", tdict_last_error());
    }
    for (int64_t row = 0; row < ROWS; row++)
        if (!self->spoiled[row] && !(outcome && proven_tag(out, row) == row))
            expect_row(out, row, self->command);
}

static void (*step)(owner *self);

static void be_pool_owner(actor *playing)
{
    owner self = {.rows = new_proof(TDICT_SHAPE(ROWS), WIDTH, 0)};
    EXPECT_OK(tdict_share_memory_(self.rows, NULL));
    const tdict_pool_opts *opts =
        TDICT_OPTS(tdict_pool_opts, .workers = WORKERS, .dicts = &self.rows, .dict_count = 1,
                   .run = write_rows, .init = greet, .grace = 0.005);
    EXPECT_OK_AT_SECOND_TRY(tdict_pool_new(opts, PATIENCE, &self.pool));
    do {
        step(&self);
        restart_the_dead(&self);
    } while (carry_on(playing, true));
    tdict_pool_release(self.pool);
}

void pool_round(void)
{
    static void (*const steps[])(owner *) = {step_in_lock_step, step_one_by_one, step_by_map};
    step = steps[random_below(COUNT(steps))];
    begun = round_zeros(sizeof *begun);
    owner_round((owner_kind){be_pool_owner, .needs_every_worker = step != step_one_by_one,
                             .has_short_grace = true});
}
