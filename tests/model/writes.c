/* Operations that write values. The model lists every write before it does any. */
#include "operations.h"

#include <string.h>

typedef struct assignment {
    struct assignment *next;
    cell *to;
    double value;
} assignment;

typedef struct writing {
    int64_t id;
    bool any_order; /* the destination repeats cells even without an index */
    bool open;      /* the headers do not say what happens */
    assignment *first, *last;
} writing;

static writing begin_writing(const dict *destination)
{
    static int64_t count;
    writing write = {.id = ++count, .any_order = has_repeats(destination)};
    if (write.any_order)
        may_fail(TDICT_E_SHAPE); /* if they come from expand() */
    return write;
}

static void assign(writing *write, const entry *to, int64_t position, double value)
{
    cell *target = to->cells[position];
    assignment *added = NEW(assignment, 1);
    *added = (assignment){NULL, target, convert(value, target->dtype)};
    if (target->mark == write->id && write->any_order)
        for (const assignment *earlier = write->first; earlier && !write->open;
             earlier = earlier->next)
            write->open = earlier->to == target && earlier->value != added->value;
    target->mark = write->id;
    *(write->last ? &write->last->next : &write->first) = added;
    write->last = added;

    if (to->kind == TDICT_LEAF && target->read_only)
        must_fail(TDICT_E_READ_ONLY);
    if (to->kind == TDICT_NON_TENSOR && target->backing != TDICT_HEAP)
        may_fail(TDICT_E_NO_SPACE);
}

static bool commit(const writing *write)
{
    for (const assignment *one = write->first; one; one = one->next)
        one->to->value = one->value;
    return true;
}

#define WRITES(write, call) (!(write).open && SUCCEEDS(call) && commit(&(write)))

static void plan_entry(writing *write, const entry *to, const entry *from, bool skip_missing)
{
    if (to->had_read_only)
        may_fail(TDICT_E_READ_ONLY);
    if (!broadcasts(from->shape, to->shape)) {
        /* One non-tensor value for the whole batch fits anywhere, as does an empty dict. */
        write->open |= to->kind != TDICT_LEAF || to->had_holes || from->had_holes;
        must_fail(TDICT_E_SHAPE);
        return;
    }
    write->open |= !numel(to->shape) && from->had_holes;
    for (int64_t i = 0; i < numel(to->shape); i++) {
        const cell *source = from->cells[broadcast_position(from->shape, to->shape, i)];
        if (source && !to->cells[i] && !skip_missing)
            must_fail(TDICT_E_KEY);
        else if (source && to->cells[i] && to->kind != TDICT_NESTED)
            assign(write, to, i, source->value);
    }
}

static void plan_update(writing *write, const dict *dst, const dict *src, bool skip_missing)
{
    write->open |= dst->vague || src->vague;
    if (!broadcasts(src->batch, dst->batch))
        may_fail(TDICT_E_SHAPE);
    for (const entry *from = src->entries; from < src->entries + src->count; from++) {
        const entry *to = find(dst, from->path);
        if (!to) {
            write->open |= !numel(dst->batch) && from->had_holes;
            if (!skip_missing)
                must_fail(TDICT_E_KEY);
        } else if (to->kind != from->kind ||
                   to->shape.rank - dst->batch.rank != from->shape.rank - src->batch.rank) {
            write->open |= to->kind == from->kind || to->had_holes || from->had_holes;
            must_fail(TDICT_E_KEY);
        } else {
            plan_entry(write, to, from, skip_missing);
        }
    }
}

/* `of`, or something that broadcasts to it in the dims from `first` on, or rarely a misfit. */
static shape source_shape(shape of, int first, bool may_drop_dims)
{
    for (int d = first; d < of.rank; d++)
        of.dims[d] = one_in(10) ? 1 : of.dims[d] + one_in(60);
    return may_drop_dims && one_in(5) ? tail(of, below(of.rank + 1)) : of;
}

/* New values, or those of a live leaf with the right shape, which may overlap the destination. */
static entry source_leaf(shape of, tdict_array *array)
{
    for (int tries = one_in(2) ? 20 : 0; tries > 0; tries--) {
        const handle *h = any_handle();
        const entry *leaf = find(h->model, random_path(h->model));
        if (leaf && same_shape(leaf->shape, of) &&
            tdict_peek(h->td, key_of(leaf->path), array) == TDICT_OK) {
            LOG("    from %s of h%d", leaf->path, h->id);
            return *leaf;
        }
    }
    return random_leaf("", random_dtype(), of, array);
}

const entry *needed_entry(const dict *in, const char *path)
{
    const entry *found = find(in, path);
    if (found && !has_holes(found))
        return found;
    must_fail(TDICT_E_KEY);
    return NULL;
}

/* The dims of the value before `first_free_dim` are the leaf's own. */
static tdict_array plan_set(writing *write, const dict *dst, const char *path, int first_free_dim,
                            bool may_drop_dims)
{
    const entry *to = needed_entry(dst, path);
    tdict_array value;
    entry from = source_leaf(
        to ? source_shape(to->shape, first_free_dim, may_drop_dims) : dst->batch, &value);
    LOG("    %s = %s %s", path, tdict_dtype_name(from.dtype), show(from.shape));
    write->open |= dst->vague || (!to && find(dst, path));
    if (to && to->kind == TDICT_LEAF)
        plan_entry(write, to, &from, false);
    else
        must_fail(TDICT_E_KEY);
    return value;
}

static bool set(handle *h)
{
    writing write = begin_writing(h->model);
    const char *path = random_path(h->model);
    tdict_array value = plan_set(&write, h->model, path, h->model->batch.rank, false);
    return WRITES(write, tdict_set_(h->td, key_of(path), &value));
}

static const dict *indexed(const handle *h, const any_index *index)
{
    LOG("    at [%s]", index->text);
    return index->valid ? select_from(h->model, index->chosen) : h->model;
}

static bool set_at(handle *h)
{
    any_index index = random_index(h->model->batch);
    writing write = begin_writing(h->model);
    const char *path = random_path(h->model);
    tdict_array value = plan_set(&write, indexed(h, &index), path, 0, true);
    return WRITES(write, tdict_set_at_(h->td, key_of(path), &value, index.terms));
}

static bool update_in_place(handle *h)
{
    const handle *src = partner(h, source_shape(h->model->batch, 0, true));
    unsigned flags = one_in(2) ? TDICT_SKIP_MISSING : 0;
    LOG("    from h%d with flags %u", src->id, flags);
    writing write = begin_writing(h->model);
    plan_update(&write, h->model, src->model, flags);
    return WRITES(write, tdict_update_(h->td, src->td, flags));
}

static bool update_at(handle *h)
{
    any_index index = random_index(h->model->batch);
    const dict *part = indexed(h, &index);
    expect_success();
    if (numel(part->batch) > 100 || part->batch.rank > 5)
        return false;
    const handle *src = partner(h, source_shape(part->batch, 0, true));
    unsigned flags = one_in(2) ? TDICT_SKIP_MISSING : 0;
    LOG("    from h%d with flags %u", src->id, flags);
    if (!index.valid)
        must_fail(TDICT_E_INDEX);
    writing write = begin_writing(h->model);
    plan_update(&write, part, src->model, flags);
    return WRITES(write, tdict_update_at_(h->td, src->td, index.terms, flags));
}

/* Live handles of one batch size are often views of each other. */
static bool copy(handle *h)
{
    const handle *src = any_handle();
    for (int tries = 0; tries < 12 && (src == h || !same_shape(src->model->batch, h->model->batch));
         tries++)
        src = any_handle();
    if (src->model->batch.rank != h->model->batch.rank)
        return false;
    LOG("    from h%d", src->id);
    writing write = begin_writing(h->model);
    plan_update(&write, h->model, src->model, false);
    return WRITES(write, tdict_copy_(h->td, src->td));
}

/* Every leaf under `path`, or all if it is NULL. Repeated cells are no obstacle to a fill. */
static writing plan_fill(const dict *dst, const char *path, double value)
{
    writing write = {.open = dst->vague};
    for (const entry *to = dst->entries; to < dst->entries + dst->count; to++) {
        if (to->kind != TDICT_LEAF || (path && !is_under(to->path, path)))
            continue;
        if (to->had_read_only)
            may_fail(TDICT_E_READ_ONLY);
        for (int64_t i = 0; i < numel(to->shape); i++)
            if (to->cells[i])
                assign(&write, to, i, value);
    }
    return write;
}

static bool fill(handle *h)
{
    const char *path = one_in(6) ? NULL : random_path(h->model);
    double value = random_value();
    LOG("    %s with %g", path ? path : "all", value);
    const entry *to = path ? needed_entry(h->model, path) : NULL;
    if (to && to->kind == TDICT_NON_TENSOR)
        must_fail(TDICT_E_KEY);
    writing write = plan_fill(h->model, path, value);
    return WRITES(write, tdict_fill_(h->td, path ? key_of(path) : TDICT_ROOT, tdict_real(value)));
}

/* The leaves before the one that cannot hold the value must stay as they are. */
static bool overfill(handle *h)
{
    for (const entry *e = h->model->entries; e < h->model->entries + h->model->count; e++)
        if (e->dtype == TDICT_UINT8 && numel(e->shape))
            must_fail(TDICT_E_DTYPE);
    may_fail(TDICT_E_READ_ONLY);
    return expects_failure() && !SUCCEEDS(tdict_fill_(h->td, TDICT_ROOT, tdict_int(300)));
}

static bool zero(handle *h)
{
    writing write = plan_fill(h->model, NULL, 0);
    return WRITES(write, tdict_zero_(h->td));
}

static bool masked_fill(handle *h)
{
    shape batch = h->model->batch;
    shape covered = head(batch, batch.rank ? 1 + below(batch.rank) : 0);
    const double *flags;
    tdict_array mask = random_mask(covered, &flags);
    selection chosen = new_selection(batch);
    chosen.batch = (shape){1, {0}};
    for (int64_t i = 0; i < numel(batch); i++)
        if (flags[i / numel(tail(batch, covered.rank))] != 0)
            chosen.from[chosen.batch.dims[0]++] = i;
    double value = random_value();
    LOG("    over %s with %g", show(covered), value);
    writing write = plan_fill(select_from(h->model, chosen), NULL, value);
    return WRITES(write, tdict_masked_fill_(h->td, &mask, tdict_real(value)));
}

static bool set_json(handle *h)
{
    const char *path = find(h->model, "n/text") ? "n/text" : "text";
    if (!find(h->model, path) || has_holes(find(h->model, path)))
        return false;
    const entry *to = find(h->model, path);
    entry from = new_entry(path, TDICT_NON_TENSOR, 0, (shape){0});
    int value = below(100);
    from.cells[0]->value = value;
    LOG("    %s = %d", path, value);
    writing write = begin_writing(h->model);
    if (to->kind != TDICT_NON_TENSOR)
        must_fail(TDICT_E_KEY);
    plan_entry(&write, to, &from, false);
    return WRITES(write, tdict_set_json_(h->td, key_of(path), format("%d", value)));
}

/* NULL, now and then, for the first `count` rows. */
static const int64_t *random_rows(const dict *of, int count, dict **rows)
{
    int64_t length = of->batch.dims[0], width = numel(tail(of->batch, 1));
    int64_t *list = count <= length && one_in(4) ? NULL : NEW(int64_t, count);
    selection chosen = new_selection(with_dim(tail(of->batch, 1), 0, count));
    for (int i = 0; i < count; i++) {
        int64_t row = list ? below(length) : i;
        for (int64_t k = 0; k < width; k++)
            chosen.from[i * width + k] = row * width + k;
        if (list)
            list[i] = one_in(4) ? row - length : row;
    }
    if (list && one_in(30)) {
        list[count - 1] = length;
        must_fail(TDICT_E_INDEX);
    }
    *rows = select_from(of, chosen);
    return list;
}

static bool run_plan(tdict_plan *plan, const dict *dst, const dict *src)
{
    int count = 1 + below(6);
    dict *to, *from;
    const int64_t *dst_rows = random_rows(dst, count, &to);
    const int64_t *src_rows = random_rows(src, count, &from);
    LOG("    run on %d rows", count);
    writing write = begin_writing(dst);
    plan_update(&write, to, from, true);
    bool done = WRITES(write, tdict_plan_run(plan, dst_rows, src_rows, count));
    expect_success();
    return done;
}

static bool kept_plan(handle *h)
{
    const dict *dst = h->model;
    if (!dst->batch.rank || !dst->batch.dims[0])
        return false;
    const handle *src = partner(h, with_dim(tail(dst->batch, 1), 0, 1 + below(5)));
    /* A plan is refused for what its first row would be refused for, and perhaps for others. */
    writing trial = begin_writing(dst);
    plan_update(&trial, select_from(dst, narrowed(dst->batch, 0, 0, 1)),
                select_from(src->model, narrowed(src->model->batch, 0, 0, 1)), true);
    tdict_plan *plan;
    if (trial.open || !SUCCEEDS(tdict_plan_new(h->td, src->td, TDICT_SKIP_MISSING, &plan)))
        return false;
    bool done = false;
    for (int run = 0; run < 3; run++) {
        done |= run_plan(plan, dst, src->model);
        verify(h);
    }
    tdict_plan_release(plan);
    return done;
}

const operation write_operations[] = {
    {"set_", 4, set},
    {"set_at_", 7, set_at},
    {"update_", 8, update_in_place},
    {"update_at_", 10, update_at},
    {"copy_", 5, copy},
    {"fill_", 2, fill},
    {"fill_ out of range", 2, overfill},
    {"zero_", 1, zero},
    {"masked_fill_", 2, masked_fill},
    {"set_json_", 4, set_json},
    {"plan", 4, kept_plan},
    {0},
};
