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
typedef struct dict_route {
    int where;
    int fd;
    tdict *shared_copy;
} dict_route;

static void close_route(dict_route *route)
{
    tdict_release(route->shared_copy);
}

#define DICT_ROUTE(name) TDI_CLEANUP(close_route) dict_route name = {.where = TDI_NO_DICT}

static tdict_status open_route(const tdict_pool *pool, const tdict *td, dict_route *route)
{
    route->where = tdi_pool_find_dict(pool, td);
    if (route->where != TDI_NO_DICT)
        return TDICT_OK;
    route->where = TDI_DICT_BY_SOCKET;
    if (!tdict_fd(td, &route->fd))
        return TDICT_OK;
    tdict_status status = tdict_clone(td, TDICT_IN_SHM(NULL), &route->shared_copy);
    if (status)
        return tdi_error_prefix("copying a dict that is not one of the pool's own"), status;
    return tdict_fd(route->shared_copy, &route->fd);
}

typedef struct launch {
    tdict_pool *pool;
    int64_t command;
    int posted; /* workers so far */
} launch;

static void post_up_to(launch *self, int end)
{
    tdi_pool_post(self->pool, self->posted, end, TDI_MAP_REQUEST, self->command, false);
    self->posted = end;
}

/* The kernel limits a user's descriptors in flight. At that limit, earlier workers are started so
 * that they take theirs. A worker that misses a descriptor is out of step, so it is told to exit,
 * and reported as dead. */
static tdict_status send_dict(launch *self, int worker, const dict_route *route, tdi_waiter *waiter)
{
    tdict_status waited = TDICT_OK;
    while (route->where == TDI_DICT_BY_SOCKET &&
           tdi_socket_send_fd(self->pool->members[worker].socket.fd, route->fd)) {
        bool congested = errno == ETOOMANYREFS;
        post_up_to(self, worker);
        if (!congested || (waited = tdi_waiter_backoff(waiter))) {
            tdi_stop_workers(self->pool->control, worker, worker + 1);
            break;
        }
    }
    return tdi_waiting_for(waited, "room to send worker %d a descriptor", worker);
}

static tdict_status start_map(launch *self, const dict_route *input, const dict_route *output,
                              tdi_waiter *waiter)
{
    for (int worker = 0; worker < self->pool->size; worker++) {
        TDI_TRY(send_dict(self, worker, input, waiter));
        TDI_TRY(send_dict(self, worker, output, waiter));
    }
    post_up_to(self, self->pool->size);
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

/* Descriptors can be sent only to workers that have attached, so wait for them all. */
static tdict_status await_all_workers(tdict_pool *pool, tdi_waiter *waiter)
{
    TDI_TRY(tdi_pool_drain(pool, waiter));
    for (int worker = pool->forked; worker < pool->size; worker++)
        if (pool->members[worker].state == TDI_VACANT)
            tdi_pool_post(pool, worker, worker + 1, TDI_PING_REQUEST, 0, false);
    return tdi_pool_drain(pool, waiter);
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
    TDI_TRY(await_all_workers(pool, &waiter));
    DICT_ROUTE(input);
    DICT_ROUTE(output);
    TDI_TRY(open_route(pool, in, &input));
    if (out)
        TDI_TRY(open_route(pool, out, &output));

    tdi_map_request *map = &pool->control->map;
    int64_t rows = in->map.size[0];
    int64_t chunk_rows = known.chunk_rows ? known.chunk_rows : (rows - 1) / DEFAULT_CHUNKS + 1;
    *map = (tdi_map_request){.dicts = {input.where, output.where},
                             .rows = rows,
                             .chunk_rows = TDI_MIN(chunk_rows, rows)};
    for (int worker = 0; worker < pool->size; worker++)
        pool->control->boxes[worker].chunk = -1;
    tdict_status status = start_map(&(launch){pool, known.command, 0}, &input, &output, &waiter);
    reporter progress = {&known, map, rows ? 0 : -1};
    const tdi_pool_wait all = {
        .pool = pool, .end = pool->size, .on_slice = report_progress, .context = &progress};
    if (!status)
        status = tdi_pool_finish(&all, &waiter);
    if (status)
        return (void)tdict_pool_cancel(pool), status;
    if (pool->control->boxes[0].cancelled == pool->members[0].last_request)
        return tdi_fail(TDICT_E_INTERRUPTED, "the map was cancelled");
    if (map->done_rows < rows)
        return tdi_fail(TDICT_E_STATE,
                        "a worker was restarted during the map, and left rows undone");
    report_progress(&progress);
    return output.shared_copy ? tdict_copy_(out, output.shared_copy) : TDICT_OK;
}
