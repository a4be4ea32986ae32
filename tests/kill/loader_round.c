/* A loader whose workers die gives the same batches, in the same order, as one left in peace. */
#include "processes.h"
#include "rounds.h"
#include "support/support.h"
#include "support/tagged_rows.h"

#include <inttypes.h>

enum { BATCH_ROWS = 6, BATCHES = 5, ROWS = BATCHES * BATCH_ROWS, WIDTH = 512, EPOCHS = 2 };

static tdict *data;
static uint64_t seed;
static int64_t order[EPOCHS][BATCHES][BATCH_ROWS];

static tdict_status greet(tdict_task *task)
{
    register_worker(task, false);
    return TDICT_OK;
}

static void learn_order(void)
{
    tdict_loader *loader;
    EXPECT_OK(tdict_loader_new(data, BATCH_ROWS, TDICT_OPTS(tdict_loader_opts, .seed = seed),
                               PATIENCE, &loader));
    for (int epoch = 0; epoch < EPOCHS; epoch++) {
        EXPECT_OK(tdict_loader_seek(loader, epoch, 0));
        for (int number = 0; number < BATCHES; number++) {
            AUTO tdict *batch = NULL;
            EXPECT_OK(tdict_loader_next(loader, PATIENCE, &batch));
            for (int row = 0; row < BATCH_ROWS; row++) {
                order[epoch][number][row] = proven_tag(batch, row);
                EXPECT(order[epoch][number][row] != TORN, "a torn row, though nobody was killed");
            }
        }
    }
    tdict_loader_release(loader);
}

/* A failure leaves the position alone, so the same batch must come of trying again. */
static void expect_batch(tdict_loader *loader, int64_t epoch, int64_t number)
{
    AUTO tdict *batch = NULL;
    tdict_status status;
    for (int tries = 0; (status = tdict_loader_next(loader, PATIENCE, &batch)) == TDICT_E_WORKER;
         tries++) {
        expect_some_loss();
        EXPECT(tries < 4 * WORKERS, "the loader does not recover: %s", tdict_last_error());
    }
    EXPECT_OK(status);
    EXPECT(batch, "epoch %" PRId64 " ended at batch %" PRId64, epoch, number);
    for (int row = 0; row < BATCH_ROWS; row++)
        EXPECT(proven_tag(batch, row) == order[epoch][number][row],
               "row %d of batch %" PRId64 " of epoch %" PRId64 " is wrong", row, number, epoch);
    totals->rows += BATCH_ROWS;
}

static void be_loader_owner(actor *self)
{
    tdict_loader *loader;
    const tdict_loader_opts *opts =
        TDICT_OPTS(tdict_loader_opts, .workers = WORKERS, .seed = seed, .transform = greet);
    EXPECT_OK_AT_SECOND_TRY(tdict_loader_new(data, BATCH_ROWS, opts, PATIENCE, &loader));
    int64_t epoch = 0, number = 0;
    do {
        expect_batch(loader, epoch, number);
        if (++number < BATCHES)
            continue;
        epoch = random_below(EPOCHS);
        number = random_below(BATCHES);
        EXPECT_OK(tdict_loader_seek(loader, epoch, number));
    } while (carry_on(self, true));
    tdict_loader_release(loader);
}

void loader_round(void)
{
    data = new_proof(TDICT_SHAPE(ROWS), WIDTH, 0);
    seed = (uint64_t)random_below(INT64_MAX);
    learn_order();
    owner_round((owner_kind){be_loader_owner, .needs_every_worker = true});
    tdict_release(data);
}
