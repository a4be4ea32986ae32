/* Operations on locks, backings and files. */
#include "dict/backing/backing.h"
#include "operations.h"
#include "storage/origin.h"
#include "support/support.h"

#include <string.h>

static bool has_no_lock_of_its_own(const handle *h)
{
    bool is_sub = tdict_kind_of(h->td) == TDICT_SUB_DICT;
    if (is_sub)
        must_fail(TDICT_E_STATE);
    return is_sub;
}

/* A locked stack that may hold `h` still does, and would refuse to let it be unlocked. */
static void record_lock(handle *h)
{
    spread_lock(h, h->plain && h->lock != MAYBE_LOCKED ? LOCKED : MAYBE_LOCKED);
}

static bool lock(handle *h)
{
    has_no_lock_of_its_own(h);
    if (!SUCCEEDS(tdict_lock(h->td)))
        return false;
    record_lock(h);
    if (!tdict_is_locked(h->td))
        MISMATCH("h%d is not locked", h->id);
    return true;
}

static bool unlock(handle *h)
{
    if (!has_no_lock_of_its_own(h) && (h->lock == MAYBE_LOCKED || !h->plain))
        may_fail(TDICT_E_LOCKED);
    if (!SUCCEEDS(tdict_unlock(h->td)))
        return false;
    if (h->lock != UNLOCKED)
        spread_lock(h, h->plain ? UNLOCKED : MAYBE_LOCKED);
    return true;
}

/* Whether the model knows every dense dict behind `h`. */
static bool can_move(const handle *h)
{
    for (int i = 0; i < h->source_count; i++)
        if (!can_move(h->sources[i]))
            return false;
    return !h->stale && (h->tie != UNTIED || h->plain);
}

static bool has_values(const dict *model)
{
    for (int i = 0; i < model->count; i++)
        if (model->entries[i].kind != TDICT_NESTED)
            return true;
    return false;
}

static void expect_move(const handle *h, tdict_backing backing)
{
    /* One dict in two places, a sub-dict inside, or a backing that no cell shows. */
    if (h->tie != UNTIED || !has_values(h->model))
        may_fail(TDICT_E_STATE);
    if (h->lock == MAYBE_LOCKED || (h->lock == LOCKED && !h->plain))
        may_fail(TDICT_E_LOCKED);
    for (int i = 0; i < h->source_count; i++)
        expect_move(h->sources[i], backing);
    unsigned foreign = ~(1U << TDICT_HEAP | 1U << backing);
    for (int i = 0; h->tie == UNTIED && i < h->model->count; i++)
        if (h->model->entries[i].kind != TDICT_NESTED &&
            h->model->entries[i].had_backings & foreign)
            must_fail(TDICT_E_STATE);
}

static bool is_expanded(const entry *e)
{
    dict *alone = new_dict(e->shape);
    alone->entries[alone->count++] = *e;
    return has_repeats(alone);
}

static bool is_whole(const entry *e)
{
    return numel(e->shape) && e->cells[0]->leaf_size == numel(e->shape) && !is_expanded(e);
}

/* What has moved in this step, to find keys that are tied. */
typedef struct moved {
    const struct moved *next;
    entry from, to;
} moved;

static const entry *tied_copy(const moved *all, const entry *e)
{
    for (; all && e->kind == TDICT_LEAF; all = all->next)
        if (same_shape(all->from.shape, e->shape) &&
            !memcmp(all->from.cells, e->cells, (size_t)numel(e->shape) * sizeof(cell *)))
            return &all->to;
    return NULL;
}

static void move_cells(handle *h, tdict_backing backing, const moved **all)
{
    for (int i = 0; i < h->source_count; i++)
        move_cells(h->sources[i], backing, all);
    if (h->tie != UNTIED)
        return;
    h->reshaped = true;
    for (entry *e = h->model->entries; e < h->model->entries + h->model->count; e++) {
        if (e->had_backings == 1U << backing)
            continue;
        moved *one = NEW(moved, 1);
        *one = (moved){*all, *e, copy_entry(e, backing, false)};
        const entry *tied = backing == TDICT_SHM && !is_expanded(e) ? tied_copy(*all, e) : NULL;
        if (tied)
            one->to.cells = tied->cells;
        bool whole = e->kind != TDICT_NESTED && is_whole(e);
        for (int64_t i = 0; e->kind != TDICT_NESTED && i < numel(e->shape); i++)
            if (e->cells[i])
                *(whole ? &e->cells[i]->moved_to : &e->cells[i]->part_moved_to) = one->to.cells[i];
        *e = one->to;
        *all = one;
    }
}

static cell *new_home(const cell *old, bool with_part)
{
    return !old ? NULL : with_part ? old->part_moved_to : old->moved_to;
}

static bool is_left_behind(const entry *e, bool by_part)
{
    for (int64_t i = 0; e->kind != TDICT_NESTED && i < numel(e->shape); i++)
        if (new_home(e->cells[i], by_part))
            return true;
    return false;
}

/* The model knows no strides, and so not whether a view follows. But no write may be lost. */
static void write_through(handle *view, const entry *e, bool with_part)
{
    if (e->kind != TDICT_LEAF || has_holes(e))
        return;
    LOG("    fill %s of h%d, which was left behind", e->path, view->id);
    may_fail(TDICT_E_STATE);
    if (e->had_read_only)
        may_fail(TDICT_E_READ_ONLY);
    double value = below(2);
    if (!SUCCEEDS(tdict_fill_(view->td, key_of(e->path), tdict_int((int64_t)value))))
        return;
    for (int64_t i = 0; i < numel(e->shape); i++)
        (new_home(e->cells[i], with_part) ? new_home(e->cells[i], with_part) : e->cells[i])->value =
            value;
}

static bool is_pooled(const handle *h)
{
    for (int i = 0; i < pool_size(); i++)
        if (pool_at(i) == h)
            return true;
    return false;
}

/* The handle that is moving, as it was before. */
static handle mover;

/* A change of keys on the way may have brought leaves from anywhere, which leaves both in doubt. */
static bool surely_descends(const handle *view)
{
    const handle *of = view->viewed;
    if (!of || !view->plain || view->changed_at)
        return false;
    return of->id == mover.id ? mover.changed_at <= view->id : surely_descends(of);
}

static bool surely_does_not_descend(const handle *view)
{
    if (!mover.plain || !view->plain || view->id == mover.id || view->changed_at)
        return false;
    return view->id < mover.id || (view->viewed && surely_does_not_descend(view->viewed));
}

static void leave_behind(handle *view)
{
    const dict *model = view->model;
    view->stale = !numel(model->batch); /* no cell shows what it is a view of */
    for (const entry *e = model->entries; e < model->entries + model->count; e++) {
        bool by_part = is_left_behind(e, true) && !surely_does_not_descend(view);
        if (!by_part && !is_left_behind(e, false))
            continue;
        if (is_pooled(view) && (!by_part || surely_descends(view)))
            write_through(view, e, by_part);
        view->stale = true;
    }
}

static bool move_to(handle *h, tdict_backing backing)
{
    if (!can_move(h))
        return false;
    expect_move(h, backing);
    if (!SUCCEEDS((backing == TDICT_SHM ? tdict_share_memory_ : tdict_memmap_)(h->td, NULL)))
        return false;
    const moved *all = NULL;
    mover = *h;
    move_cells(h, backing, &all);
    verify_backing(h, backing);
    record_lock(h);
    spread_change(&(handle){.kin = h->kin, .plain = true});
    for_each_handle(leave_behind);
    for (; all; all = all->next)
        for (int64_t i = 0; i < numel(all->from.shape); i++)
            if (all->from.cells[i])
                all->from.cells[i]->part_moved_to = NULL;
    return true;
}

static bool share_memory(handle *h)
{
    return move_to(h, TDICT_SHM);
}

static bool memmap(handle *h)
{
    return move_to(h, TDICT_FILE);
}

static tdict_status stop_at_path(void *path, tdi_storage *storage)
{
    return tdi_storage_is_at(storage, path) ? TDICT_E_EXISTS : TDICT_OK;
}

/* Saving over a file must not disturb the handles that still map its old contents. A dict that is
 * saved to its own path keeps its files, which the model leaves to other tests. */
static bool save_and_open(handle *h, tdict_format kind, const char *name)
{
    static const tdict_access accesses[] = {TDICT_READ_ONLY, TDICT_READ_WRITE, TDICT_COPY_ON_WRITE};
    if (tdi_each_storage(h->td, stop_at_path, (void *)scratch_path(name)))
        return false;
    tdict_access access = accesses[below(3)];
    LOG("    with access %d", access);
    tdict *td;
    REQUIRE(tdict_save(h->td, scratch_path(name), TDICT_OPTS(tdict_save_opts, .format = kind)));
    REQUIRE(tdict_open(scratch_path(name), TDICT_OPTS(tdict_open_opts, .access = access), &td));
    dict *model = copy_dict(h->model, TDICT_FILE, false);
    bool is_directory = kind == TDICT_FORMAT_MEMMAP_DIR;
    for (entry *e = model->entries; e < model->entries + model->count; e++) {
        e->had_read_only =
            access == TDICT_READ_ONLY || (is_directory && e->kind == TDICT_NON_TENSOR);
        /* Like heap memory, a private mapping may be moved. */
        if (access == TDICT_COPY_ON_WRITE)
            e->had_backings = 1U << TDICT_HEAP;
        for (int64_t i = 0; i < numel(e->shape); i++)
            if (e->cells[i])
                e->cells[i]->read_only = e->had_read_only;
    }
    handle *opened = new_handle(td, model, h->plain);
    opened->lock = LOCKED;
    return admit(opened);
}

static bool save_native(handle *h)
{
    return save_and_open(h, TDICT_FORMAT_NATIVE, "saved.tdict");
}

static bool save_directory(handle *h)
{
    /* Seldom, and never a large stack, since each file of the directory has to reach the disk. */
    return one_in(3) && (h->plain || numel(h->model->batch) <= 4) &&
           save_and_open(h, TDICT_FORMAT_MEMMAP_DIR, "saved");
}

const operation storage_operations[] = {
    {"lock", 1, lock},
    {"unlock", 3, unlock},
    {"share_memory_", 3, share_memory},
    {"memmap_", 2, memmap},
    {"save a native file", 1, save_native},
    {"save a directory", 1, save_directory},
    {0},
};
