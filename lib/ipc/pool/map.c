/* Mapping a pool over the chunks of a dict. */
#include "base/opts.h"
#include "dict/backing/backing.h"
#include "dict/edit/batch.h"
#include "ipc/pool/pool.h"

#include <errno.h>
#include <inttypes.h>
#include <tdict/copy.h>
#include <tdict/write.h>

/* Not tied to the number of workers, since each chunk has its own seed. */
enum { DEFAULT_CHUNKS = 256 };

/* How workers reach one of the two dicts. */
typedef struct passage {
    int where;
    int fd;
    tdict *stand_in;
} passage;

static void close_passage(passage *way)
{
    tdict_release(way->stand_in);
}

#define PASSAGE(name) TDI_CLEANUP(close_passage) passage name = {.where = TDI_NO_DICT}

static tdict_status open_passage(const tdict_pool *pool, const tdict *td, passage *way)
{
    way->where = tdi_pool_find_dict(pool, td);
    if (way->where != TDI_NO_DICT)
        return TDICT_OK;
    way->where = TDI_DICT_BY_SOCKET;
    if (!tdict_fd(td, &way->fd))
        return TDICT_OK;
    tdict_status status = tdict_clone(td, TDICT_IN_SHM(NULL), &way->stand_in);
    if (status)
        return tdi_error_prefix("copying a dict that is not one of the pool's own"), status;
    return tdict_fd(way->stand_in, &way->fd);
}

typedef struct launch {
    tdict_pool *pool;
    int64_t command;
    int ordered; /* workers so far */
} launch;

static void order_up_to(launch *self, int end)
{
    tdi_pool_post(self->pool, self->ordered, end, TDI_MAP_REQUEST, self->command, false);
    self->ordered = end;
}

/* A user may have only so many descriptors on their way, and then earlier workers must take theirs
 * first. A worker that misses one is out of step, so it is sent away, and reported as dead. */
static tdict_status hand_to(launch *self, int worker, const passage *way, tdi_waiter *waiter)
{
    tdict_status waited = TDICT_OK;
    while (way->where == TDI_DICT_BY_SOCKET &&
           tdi_socket_send_fd(self->pool->members[worker].socket.fd, way->fd)) {
        bool congested = errno == ETOOMANYREFS;
        order_up_to(self, worker);
        if (!congested || (waited = tdi_waiter_nap(waiter))) {
            tdi_stop_workers(self->pool->control, worker, worker + 1);
            break;
        }
    }
    return tdi_waiting_for(waited, "room to send worker %d a descriptor", worker);
}

static tdict_status hand_out(launch *self, const passage *input, const passage *output,
                             tdi_waiter *waiter)
{
    for (int worker = 0; worker < self->pool->size; worker++) {
        TDI_TRY(hand_to(self, worker, input, waiter));
        TDI_TRY(hand_to(self, worker, output, waiter));
    }
    order_up_to(self, self->pool->size);
    return TDICT_OK;
}

static tdict_status refuse_read_only(void *unused, tdi_storage *storage)
{
    (void)unused;
    return storage->read_only ? tdi_fail(TDICT_E_READ_ONLY, "the output is read-only") : TDICT_OK;
}

static tdict_status check_dicts(const tdict *in, const tdict *out)
{
    TDI_TRY(tdi_check_has_rows(in, "map"));
    tdict_shape batch = tdi_batch(in);
    if (out && (!out->map.rank || out->map.size[0] != batch.dims[0]))
        return tdi_fail(TDICT_E_SHAPE,
                        "the output's batch size %s lacks the input's %" PRId64 " rows",
                        TDI_SHOW(tdi_batch(out)), batch.dims[0]);
    return out ? tdi_each_storage(out, refuse_read_only, NULL) : TDICT_OK;
}

/* Descriptors can go only to workers that are there. */
static tdict_status await_attendance(tdict_pool *pool, tdi_waiter *waiter)
{
    TDI_TRY(tdi_pool_settle(pool, waiter));
    for (int worker = pool->forked; worker < pool->size; worker++)
        if (pool->members[worker].life == TDI_VACANT)
            tdi_pool_post(pool, worker, worker + 1, TDI_PING_REQUEST, 0, false);
    return tdi_pool_settle(pool, waiter);
}

typedef struct reporter {
    const tdict_map_opts *opts;
    const tdi_map_request *map;
    int64_t reported;
} reporter;

static void report_progress(void *context)
{
    reporter *self = context;
    int64_t done = self->map->done_rows;
    if (self->opts->progress && (done < self->map->rows || done != self->reported))
        self->opts->progress(done, self->map->rows, self->opts->context);
    self->reported = done;
}

tdict_status tdict_pool_map(tdict_pool *pool, const tdict *in, tdict *out,
                            const tdict_map_opts *opts, double timeout)
{
    TDI_TRY(tdi_pool_check(pool));
    TDI_REQUIRE(in);
    tdict_map_opts known;
    TDI_TRY(TDI_OPTS_READ(&known, opts, context));
    if (known.chunk_rows < 0)
        return tdi_fail(TDICT_E_ARG, "chunks of %" PRId64 " rows", known.chunk_rows);
    TDI_TRY(check_dicts(in, out));
    tdi_waiter waiter = {.timeout = timeout};
    TDI_TRY(await_attendance(pool, &waiter));
    PASSAGE(input);
    PASSAGE(output);
    TDI_TRY(open_passage(pool, in, &input));
    if (out)
        TDI_TRY(open_passage(pool, out, &output));

    tdi_map_request *map = &pool->control->map;
    int64_t rows = in->map.size[0];
    int64_t chunk_rows = known.chunk_rows ? known.chunk_rows : (rows - 1) / DEFAULT_CHUNKS + 1;
    *map = (tdi_map_request){.dicts = {input.where, output.where},
                             .rows = rows,
                             .chunk_rows = TDI_MIN(chunk_rows, rows)};
    for (int worker = 0; worker < pool->size; worker++)
        pool->control->boxes[worker].chunk = -1;
    tdict_status status = hand_out(&(launch){pool, known.command, 0}, &input, &output, &waiter);
    reporter progress = {&known, map, rows ? 0 : -1};
    const tdi_pool_wait all = {
        .pool = pool, .end = pool->size, .on_slice = report_progress, .context = &progress};
    if (!status)
        status = tdi_pool_finish(&all, &waiter);
    if (status)
        return tdict_pool_cancel(pool), status;
    if (pool->control->boxes[0].cancelled == pool->members[0].order)
        return tdi_fail(TDICT_E_INTERRUPTED, "the map was cancelled");
    if (map->done_rows < rows)
        return tdi_fail(TDICT_E_STATE,
                        "a worker was restarted during the map, and left rows undone");
    report_progress(&progress);
    return output.stand_in ? tdict_copy_(out, output.stand_in) : TDICT_OK;
}
