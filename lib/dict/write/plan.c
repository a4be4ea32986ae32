/* tdict_plan: a copy of rows that is prepared once and run many times. The jobs are built as a
 * gather and scatter of two placeholder rows; a run only points them at the real rows. */
#include "base/opts.h"
#include "dict/backing/forwards.h"
#include "dict/edit/edit.h"
#include "dict/view/index.h"
#include "dict/write/txn.h"
#include "dict/write/write.h"
#include "kernel/copy/overlap.h"
#include "storage/forward.h"

#include <inttypes.h>

enum { PLACEHOLDER_ROWS = 2, RESERVED_ROWS = 4096 };

struct tdict_plan {
    tdict *given[2];
    uint64_t built_after; /* the last change to those; UINT64_MAX while there are no jobs */
    uint64_t moves_seen;  /* the tdi_move_count() at which the jobs were last found right */
    tdict *td[2];         /* shallow copies of them, with rows */
    tdi_picks *rows[2];
    int64_t capacity; /* of each of `rows` */
    bool reusable;    /* or else each run builds its jobs afresh */
    bool skip_missing;
    tdi_txn jobs;
};

static tdict_status snapshot(const tdict *td, tdict **out)
{
    if (td->map.rank && td->map.size[0] == TDI_RAGGED)
        return tdi_fail(TDICT_E_SHAPE, "batch size %s has no rows to copy",
                        TDI_SHOW(tdi_batch(td)));
    tdi_map rows;
    tdi_map_begin(&rows, 0);
    if (!td->map.rank)
        tdi_map_push(&rows, 1, TDI_NO_AXIS, 0);
    TDI_TRY(tdi_derive(td, &rows, TDI_AS_COPY, out));
    return tdi_own_tables(*out); /* with no maps left, picks reach the leaves unchanged */
}

static tdict_status reserve_rows(tdict_plan *plan, int64_t count)
{
    TDI_AUTO_PICKS tdi_picks *dst = NULL;
    TDI_AUTO_PICKS tdi_picks *src = NULL;
    TDI_TRY(tdi_picks_new(count, 1, &dst));
    TDI_TRY(tdi_picks_new(count, 1, &src));
    TDI_SWAP(plan->rows[TDI_DST], dst);
    TDI_SWAP(plan->rows[TDI_SRC], src);
    plan->capacity = count;
    return TDICT_OK;
}

static void map_rows(tdi_map *map, tdi_picks *rows)
{
    tdi_map_through_picks(map, tdi_shape_of(1, &rows->count), rows);
}

static tdict_status queue_rows(const tdict_plan *plan, tdi_txn *jobs)
{
    TDI_MAP(dst);
    TDI_MAP(src);
    map_rows(&dst, plan->rows[TDI_DST]);
    map_rows(&src, plan->rows[TDI_SRC]);
    return tdi_txn_copy(jobs, plan->td[TDI_DST], &dst, plan->td[TDI_SRC], &src);
}

static bool takes_rows_directly(const tdict_plan *plan, const tdi_job *job)
{
    for (int s = 0; job && s < 2; s++)
        if (job->side[s].rows != plan->rows[s]->coords || job->dim[0].pick[s] != 1)
            return false;
    return job;
}

static tdict_status build_jobs(tdict_plan *plan)
{
    tdict_shape dst = tdi_batch(plan->td[TDI_DST]), src = tdi_batch(plan->td[TDI_SRC]);
    if (dst.rank != src.rank)
        return tdi_fail(TDICT_E_SHAPE, "the rows of batch sizes %s and %s differ in rank",
                        TDI_SHOW(dst), TDI_SHOW(src));
    int64_t shorter = TDI_MIN(plan->td[TDI_DST]->map.size[0], plan->td[TDI_SRC]->map.size[0]);
    TDI_TRY(reserve_rows(plan, TDI_MAX(TDI_MIN(shorter, RESERVED_ROWS), PLACEHOLDER_ROWS)));
    for (int s = 0; s < 2; s++) {
        tdi_picks *rows = plan->rows[s];
        rows->count = shorter ? PLACEHOLDER_ROWS : 0;
        rows->coords[0] = rows->coords[1] = 0;
        rows->max = plan->td[s]->map.size[0] - 1;
    }
    TDI_TRY(queue_rows(plan, &plan->jobs));
    const tdi_copy_queue *queue = &plan->jobs.queue;
    plan->reusable = queue->count && !plan->jobs.text && tdi_sources_are_apart(queue) &&
                     !tdi_has_kind(plan->td[TDI_DST], TDICT_LAZY_STACK) &&
                     !tdi_has_kind(plan->td[TDI_SRC], TDICT_LAZY_STACK);
    for (size_t i = 0; i < queue->count; i++)
        plan->reusable &= takes_rows_directly(plan, queue->ops[i].job);
    return TDICT_OK;
}

static bool is_left_behind(tdict_plan *plan)
{
    uint64_t seen = plan->moves_seen;
    plan->moves_seen = tdi_move_count();
    return seen != plan->moves_seen &&
           (tdi_has_moved(plan->td[TDI_DST]) || tdi_has_moved(plan->td[TDI_SRC]));
}

/* A plan that went on writing to leaves that its dict no longer has would lose those writes. */
static tdict_status keep_up_to_date(tdict_plan *plan)
{
    uint64_t dst = tdi_last_change(plan->given[TDI_DST]),
             src = tdi_last_change(plan->given[TDI_SRC]);
    if (plan->built_after == TDI_MAX(dst, src) && !is_left_behind(plan))
        return TDICT_OK;
    plan->built_after = UINT64_MAX;
    tdi_txn_free(&plan->jobs);
    tdi_txn_init(&plan->jobs);
    plan->jobs.skip_missing = plan->skip_missing;
    for (int s = 0; s < 2; s++) {
        tdict_release(TDI_TAKE(plan->td[s]));
        TDI_TRY(snapshot(plan->given[s], &plan->td[s]));
    }
    TDI_TRY(build_jobs(plan));
    plan->built_after = TDI_MAX(dst, src);
    return TDICT_OK;
}

tdict_status tdict_plan_new(tdict *dst, const tdict *src, uint32_t flags, tdict_plan **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(dst);
    TDI_REQUIRE(src);
    TDI_TRY(tdi_flags_check(flags, TDICT_SKIP_MISSING));
    tdict_plan *plan = malloc(sizeof *plan);
    if (!plan)
        return tdi_no_memory();
    *plan = (tdict_plan){.given = {tdict_retain(dst), tdi_retain_const(src)},
                         .built_after = UINT64_MAX,
                         .skip_missing = flags};
    tdi_txn_init(&plan->jobs);
    tdict_status status = keep_up_to_date(plan);
    if (status)
        tdict_plan_release(plan);
    else
        *out = plan;
    return status;
}

static tdict_status set_rows(tdict_plan *plan, int side, const int64_t *given, int64_t count)
{
    tdi_picks *rows = plan->rows[side];
    rows->count = count;
    rows->distinct = false;
    for (int64_t i = 0; !given && i < count; i++)
        rows->coords[i] = i;
    tdict_status status = tdi_positions_resolve(rows->coords, given ? given : rows->coords, count,
                                                plan->td[side]->map.size[0]);
    if (status)
        tdi_error_prefix(side == TDI_DST ? "dst_rows" : "src_rows");
    else
        tdi_picks_find_bounds(rows);
    return status;
}

/* Rows 0, 1, 2, ... need no table, and the engine is faster without one. */
static void retarget_jobs(tdict_plan *plan, int64_t count, const bool in_order[2])
{
    for (size_t i = 0; i < plan->jobs.queue.count; i++) {
        tdi_op *op = &plan->jobs.queue.ops[i];
        op->bytes = op->bytes / op->job->dim[0].size * count;
        op->job->dim[0].size = count;
        op->job->repeats = !plan->rows[TDI_DST]->distinct;
        for (int s = 0; s < 2; s++) {
            op->job->side[s].rows = plan->rows[s]->coords;
            op->job->dim[0].pick[s] = !in_order[s];
            op->job->dim[0].stride[s] = in_order[s] ? op->job->side[s].row_bytes : 0;
        }
    }
}

tdict_status tdi_plan_run_on(tdict_plan *plan, const int64_t *dst_rows, const int64_t *src_rows,
                             int64_t count, tdi_async *async)
{
    if (count <= 0)
        return count ? tdi_fail(TDICT_E_ARG, "a negative count of rows, %" PRId64, count)
                     : TDICT_OK;
    TDI_TRY(keep_up_to_date(plan));
    if (count > plan->capacity)
        TDI_TRY(reserve_rows(plan, count));
    TDI_TRY(set_rows(plan, TDI_DST, dst_rows, count));
    TDI_TRY(set_rows(plan, TDI_SRC, src_rows, count));
    if (plan->reusable) {
        plan->jobs.queue.async = async;
        retarget_jobs(plan, count, (bool[]){!dst_rows, !src_rows});
        return tdi_copy_queue_run_apart(&plan->jobs.queue);
    }
    TDI_TXN(jobs);
    jobs.skip_missing = plan->skip_missing;
    jobs.queue.async = async;
    TDI_TRY(queue_rows(plan, &jobs));
    return tdi_txn_commit(&jobs);
}

tdict_status tdict_plan_run(tdict_plan *plan, const int64_t *dst_rows, const int64_t *src_rows,
                            int64_t count)
{
    TDI_REQUIRE(plan);
    return tdi_plan_run_on(plan, dst_rows, src_rows, count, NULL);
}

void tdict_plan_release(tdict_plan *plan)
{
    if (!plan)
        return;
    tdi_txn_free(&plan->jobs);
    for (int s = 0; s < 2; s++) {
        tdict_release(plan->given[s]);
        tdict_release(plan->td[s]);
        tdi_picks_release(plan->rows[s]);
    }
    free(plan);
}
