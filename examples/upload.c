/* Workers fill one pinned shared batch while the other goes to the GPU, or without one to the fast
 * tier in RAM. Every batch that arrives is checked. */
#include <stdio.h>
#include <stdlib.h>
#include <tdict/tdict.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        if (call)                                                                                  \
            return fprintf(stderr, "upload: %s\n", tdict_last_error()), EXIT_FAILURE;              \
    } while (0)

enum { ROWS = 64, STEPS = 20 };
#define FRAMES TDICT_KEY("frames")

static tdict_status fill_rows(tdict_task *task)
{
    return tdict_fill_(task->dicts[task->command % 2], TDICT_ROOT, tdict_int(task->command));
}

/* Stands in for a training step. */
static bool holds_only(const tdict *batch, int step)
{
    static uint8_t frames[ROWS][4][84][84];
    if (tdict_read(batch, FRAMES, TDICT_ARRAY(frames, TDICT_UINT8, TDICT_SHAPE(ROWS, 4, 84, 84))))
        return false;
    for (size_t i = 0; i < sizeof frames; i++)
        if (((const uint8_t *)frames)[i] != step)
            return false;
    return true;
}

int main(void)
{
    tdict *model, *shared[2], *batch;
    TRY(tdict_new(TDICT_SHAPE(ROWS), &model));
    TRY(tdict_add(model, FRAMES, TDICT_UINT8, TDICT_SHAPE(4, 84, 84)));
    TRY(tdict_add(model, TDICT_KEY("reward"), TDICT_FLOAT32, TDICT_NO_DIMS));
    for (int i = 0; i < 2; i++)
        TRY(tdict_clone(model, TDICT_IN_SHM(NULL), &shared[i]));

    tdict_pool *pool;
    TRY(tdict_pool_new(TDICT_OPTS(tdict_pool_opts, .workers = 4, .dicts = shared, .dict_count = 2,
                                  .run = fill_rows),
                       TDICT_FOREVER, &pool));

    tdict_device device = tdict_fast_device();
    void *stream;
    TRY(tdict_stream_new(device, &stream));
    TRY(tdict_clone(model, TDICT_ON(device), &batch));
    for (int i = 0; i < 2; i++)
        TRY(tdict_pin_memory_(shared[i]));

    TRY(tdict_pool_run(pool, 1, TDICT_FOREVER));
    for (int step = 1; step <= STEPS; step++) {
        tdict_transfer *upload;
        TRY(tdict_pool_send(pool, TDICT_ALL_WORKERS, step + 1));
        TRY(tdict_copy_async_(batch, shared[step % 2], stream, &upload));
        /* The workers get this half back in the next step, so its copy must have ended by then. */
        TRY(tdict_transfer_wait(upload, TDICT_FOREVER));
        tdict_transfer_release(upload);
        if (!holds_only(batch, step))
            return fprintf(stderr, "upload: batch %d is wrong\n", step), EXIT_FAILURE;
        TRY(tdict_pool_wait(pool, TDICT_FOREVER));
    }
    printf("%d batches reached %s from %s shared memory\n", STEPS, tdict_device_name(device),
           tdict_is_pinned(shared[0]) ? "pinned" : "pageable");

    tdict_pool_release(pool);
    tdict_stream_release(stream);
    for (tdict **td = (tdict *[]){model, shared[0], shared[1], batch, NULL}; *td; td++)
        tdict_release(*td);
    return EXIT_SUCCESS;
}
