#include "world.h"

#include "verify.h"

#include <check.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { POOL_SIZE = 8, MAX_HANDLES = 1 << 14, MAX_LOG_LINES = 1 << 14 };

static struct round {
    uint64_t seed, random;
    unsigned required, allowed; /* sets of statuses */
    int log_count, handle_count, pooled;
    const char *log[MAX_LOG_LINES];
    handle *handles[MAX_HANDLES], *pool[POOL_SIZE];
} now;

static int64_t refused;

void begin_round(uint64_t seed)
{
    now.seed = now.random = seed;
    now.log_count = now.handle_count = now.pooled = 0;
    memset(now.pool, 0, sizeof now.pool);
}

static void release(handle *done)
{
    tdict_release(done->td);
    done->td = NULL;
}

void end_round(void)
{
    for (int i = 0; i < now.handle_count; i++)
        release(now.handles[i]);
    forget_everything();
}

/* SplitMix64, so that a seed means the same everywhere. */
int below(int64_t limit)
{
    uint64_t bits = now.random += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (int)((bits ^ bits >> 31) % (uint64_t)limit);
}

bool one_in(int odds)
{
    return below(odds) == 0;
}

void add_to_log(const char *line)
{
    if (now.log_count < MAX_LOG_LINES)
        now.log[now.log_count++] = line;
}

void fail_round(const char *why)
{
    for (int i = 0; i < now.log_count; i++)
        fprintf(stderr, "%s\n", now.log[i]);
    ck_abort_msg("%s; repeat with TDICT_MODEL_SEED=%" PRIu64 " TDICT_MODEL_ROUNDS=1", why,
                 now.seed);
    abort();
}

void must_fail(tdict_status status)
{
    now.required |= 1U << status;
}

void may_fail(tdict_status status)
{
    now.allowed |= 1U << status;
}

bool expects_failure(void)
{
    return now.required;
}

void expect_success(void)
{
    now.required = now.allowed = 0;
}

void require(tdict_status status, const char *call)
{
    if (status)
        MISMATCH("%s gave %s: %s", call, tdict_status_name(status), tdict_last_error());
}

bool check_call(tdict_status status, const char *call)
{
    if (!status && now.required)
        MISMATCH("%s succeeded, but should give %s", call,
                 tdict_status_name(__builtin_ctz(now.required)));
    if (!((now.required | now.allowed) & 1U << status))
        require(status, call);
    if (status) {
        LOG("    refused: %s", tdict_last_error());
        refused++;
    }
    expect_success();
    return !status;
}

int64_t refusals(void)
{
    return refused;
}

handle *new_handle(tdict *td, dict *model, bool plain)
{
    if (now.handle_count == MAX_HANDLES)
        MISMATCH("the round made too many handles");
    handle *made = NEW(handle, 1);
    int id = now.handle_count++;
    *made = (handle){.id = id, .td = td, .model = model, .plain = plain, .kin = 1ULL << id % 64};
    return now.handles[id] = made;
}

handle *new_view(tdict *td, dict *model, const handle *of)
{
    handle *view = new_handle(td, model, of->plain);
    view->lock = of->plain || of->lock == UNLOCKED ? of->lock : MAYBE_LOCKED;
    view->viewed = of;
    view->kin |= of->plain ? 0 : of->kin;
    return view;
}

/* What the ties give now; NULL if the sources clash. */
static dict *follow_ties(const handle *tied)
{
    dict *sources[MAX_SOURCES] = {0};
    for (int i = 0; i < tied->source_count; i++)
        sources[i] = tied->sources[i]->model;
    if (tied->tie == SUB_OF)
        return select_from(sources[0], tied->chosen);
    if (tied->tie == STACK_OF)
        return stack_dicts(sources, tied->source_count, tied->dim);
    dict *outer = same_cells(sources[0]);
    put_dict(outer, tied->path, sources[1]);
    return outer;
}

handle *new_tied(tdict *td, handle recipe)
{
    handle *made = new_handle(td, follow_ties(&recipe), false);
    recipe.id = made->id;
    recipe.td = td;
    recipe.model = made->model;
    recipe.kin = made->kin;
    recipe.lock = recipe.sources[0]->lock;
    for (int i = 0; i < recipe.source_count; i++) {
        recipe.kin |= recipe.sources[i]->kin;
        if (recipe.sources[i]->lock != recipe.lock)
            recipe.lock = MAYBE_LOCKED;
    }
    *made = recipe;
    return made;
}

static bool is_unwieldy(const dict *model)
{
    if (!model || model->vague || model->count > 14 || model->batch.rank > 4 ||
        numel(model->batch) > 48)
        return true;
    for (int i = 0; i < model->count; i++)
        if (model->entries[i].shape.rank > 7 || numel(model->entries[i].shape) > 300)
            return true;
    return false;
}

bool admit(handle *fresh)
{
    if (!fresh->model || fresh->model->vague)
        return false;
    LOG("    h%d is %s", fresh->id, outline(fresh));
    verify(fresh);
    /* Empty batches breed more of their kind, and would take over. */
    if (is_unwieldy(fresh->model) || (!numel(fresh->model->batch) && !one_in(3)))
        return true;
    int position = now.pooled < POOL_SIZE ? now.pooled++ : below(POOL_SIZE);
    if (now.pool[position])
        release(now.pool[position]);
    now.pool[position] = fresh;
    return true;
}

int pool_size(void)
{
    return now.pooled;
}

handle *pool_at(int position)
{
    return now.pool[position];
}

handle *any_handle(void)
{
    return now.pool[below(now.pooled)];
}

static void drop_stale(void)
{
    for (int i = now.pooled - 1; i >= 0; i--) {
        if (now.pool[i]->stale || is_unwieldy(now.pool[i]->model)) {
            release(now.pool[i]);
            now.pool[i] = now.pool[--now.pooled];
            now.pool[now.pooled] = NULL;
        }
    }
}

/* Sources are older than what is tied to them, so one pass in order of age is enough. */
void spread_change(const handle *changed)
{
    for (int i = 0; i < now.handle_count; i++) {
        handle *one = now.handles[i];
        if (one->stale || one->reshaped || !(one->kin & changed->kin))
            continue;
        one->stale = one->tie == UNTIED && (!one->plain || !changed->plain);
        for (int s = 0; s < one->source_count; s++)
            one->stale |= one->sources[s]->stale;
        if (!one->stale && one->tie != UNTIED) {
            one->model = follow_ties(one);
            one->stale = is_unwieldy(one->model);
        }
    }
    for (int i = 0; i < now.handle_count; i++) {
        if (now.handles[i]->reshaped)
            now.handles[i]->changed_at = now.handle_count;
        now.handles[i]->reshaped = false;
    }
    drop_stale();
}

void for_each_handle(void (*visit)(handle *h))
{
    for (int i = 0; i < now.handle_count; i++) {
        handle *one = now.handles[i];
        for (int s = 0; s < one->source_count; s++)
            one->stale |= one->sources[s]->stale;
        if (!one->stale && one->model)
            visit(one);
    }
    drop_stale();
}

void spread_lock(handle *changed, lock_state lock)
{
    for (int i = 0; i < now.handle_count; i++)
        if (now.handles[i]->kin & changed->kin)
            now.handles[i]->lock = MAYBE_LOCKED;
    changed->lock = lock;
}
