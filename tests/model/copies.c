/* Operations that give dicts with cells of their own, and equality. */
#include "operations.h"

dict *copy_dict(const dict *of, tdict_backing backing, bool dense)
{
    dict *copy = new_dict(of->batch);
    copy->vague = of->vague;
    for (const entry *e = of->entries; e < of->entries + of->count; e++)
        if (!dense || !has_holes(e))
            put(copy, copy_entry(e, backing, dense));
    return copy;
}

void verify_backing(const handle *live, tdict_backing backing)
{
    for (int i = 0; i < live->model->count; i++)
        if (live->model->entries[i].kind == TDICT_LEAF && tdict_backing_of(live->td) != backing)
            MISMATCH("h%d has backing %d, not %d", live->id, tdict_backing_of(live->td), backing);
}

static tdict_place random_place(void)
{
    tdict_place place = {.struct_size = sizeof place};
    if (one_in(3))
        place.backing = one_in(3) ? TDICT_FILE : TDICT_SHM;
    place.non_tensor_bytes = one_in(2) ? 8 : 0;
    return place;
}

typedef enum result_kind { STAYS_LAZY, BECOMES_DENSE } result_kind;

static bool admit_copy(tdict *td, const dict *values, const handle *of, const tdict_place *place,
                       result_kind kind)
{
    handle *copy = new_handle(td, copy_dict(values, place->backing, kind == BECOMES_DENSE),
                              kind == BECOMES_DENSE || of->plain);
    copy->lock = place->backing == TDICT_HEAP ? UNLOCKED : LOCKED;
    LOG("    into backing %d", place->backing);
    if (!values->vague)
        verify_backing(copy, place->backing);
    return admit(copy);
}

static bool clone_it(handle *h)
{
    tdict_place place = random_place();
    tdict *copy;
    return SUCCEEDS(tdict_clone(h->td, &place, &copy)) &&
           admit_copy(copy, h->model, h, &place, STAYS_LAZY);
}

static bool contiguous(handle *h)
{
    tdict_place place = random_place();
    tdict *copy;
    return SUCCEEDS(tdict_contiguous(h->td, &place, &copy)) &&
           admit_copy(copy, h->model, h, &place, BECOMES_DENSE);
}

static bool index_copy(handle *h)
{
    tdict_place place = random_place();
    any_index index = random_index(h->model->batch);
    LOG("    [%s]", index.text);
    tdict *copy;
    return SUCCEEDS(tdict_index_copy(h->td, index.terms, &place, &copy)) &&
           admit_copy(copy, select_from(h->model, index.chosen), h, &place, STAYS_LAZY);
}

static bool reshape_copy(handle *h)
{
    tdict_place place = random_place();
    shape written, batch = random_reshaping(h->model->batch, &written);
    LOG("    as %s", show(written));
    tdict *copy;
    return SUCCEEDS(tdict_reshape_copy(h->td, dims_of(written), &place, &copy)) &&
           admit_copy(copy, select_from(h->model, in_order(batch)), h, &place, BECOMES_DENSE);
}

static bool empty_like(handle *h)
{
    const dict *model = h->model;
    shape batch = one_in(3) ? model->batch : random_batch();
    bool same = same_shape(batch, model->batch);
    /* Stacks along feature dims would stay lazy, and the model does not know where those are. */
    if (!same && !h->plain &&
        (model->vague || !is_regular(model) ||
         select_from(model, in_order((shape){1, {0}}))->vague))
        return false;
    LOG("    with batch size %s", show(batch));
    tdict_place place = random_place();
    dict *zeros = same ? copy_dict(model, TDICT_HEAP, false) : new_dict(batch);
    for (const entry *e = model->entries; !same && e < model->entries + model->count; e++)
        put(zeros, new_entry(e->path, e->kind, e->dtype,
                             concat(batch, tail(e->shape, model->batch.rank))));
    tdict *made;
    REQUIRE(tdict_empty_like(h->td, dims_of(batch), &place, &made));
    for (const entry *e = zeros->entries; e < zeros->entries + zeros->count; e++) {
        for (int64_t i = 0; i < numel(e->shape); i++)
            if (e->cells[i])
                e->cells[i]->value = 0;
        /* What a non-tensor entry starts with depends on how its values were stored. */
        if (e->kind == TDICT_NON_TENSOR && has_holes(e))
            zeros->vague = true;
        else if (e->kind == TDICT_NON_TENSOR)
            REQUIRE(tdict_set_json_(made, key_of(e->path), "0"));
    }
    return admit_copy(made, zeros, h, &place, STAYS_LAZY);
}

static void expect_joinable(const dict *joined)
{
    if (!joined) {
        must_fail(TDICT_E_SHAPE);
        may_fail(TDICT_E_KEY);
    } else if (!is_regular(joined)) {
        must_fail(TDICT_E_KEY);
    }
}

static bool join(handle *h, bool along_new_dim)
{
    int count = 1 + below(3), own = below(count), rank = h->model->batch.rank + along_new_dim;
    if (!rank)
        return false;
    int dim = below(rank);
    tdict *tds[MAX_SOURCES], *copy;
    dict *models[MAX_SOURCES];
    for (int i = 0; i < count; i++) {
        shape batch = h->model->batch;
        if (!along_new_dim || (batch.rank && one_in(30)))
            batch.dims[one_in(30) || along_new_dim ? 0 : dim] = below(4);
        const handle *part = i == own ? h : partner(h, batch);
        if (!is_regular(part->model))
            return false;
        tds[i] = part->td;
        models[i] = part->model;
    }
    LOG("    along dim %d, as part %d", dim, own);
    dict *joined = (along_new_dim ? stack_dicts : cat_dicts)(models, count, dim);
    expect_joinable(joined);
    tdict_place place = random_place();
    return SUCCEEDS(
               (along_new_dim ? tdict_stack : tdict_cat)(tds, (size_t)count, dim, &place, &copy)) &&
           admit_copy(copy, joined, h, &place, BECOMES_DENSE);
}

static bool stack(handle *h)
{
    return join(h, true);
}

static bool cat(handle *h)
{
    return join(h, false);
}

static bool gather(handle *h)
{
    shape batch = h->model->batch;
    if (!batch.rank)
        return false;
    int dim = below(batch.rank);
    selection chosen =
        new_selection(with_dim(without_dim(batch, dim), dim, batch.dims[dim] ? below(5) : 0));
    double *positions = NEW(double, numel(chosen.batch));
    for (int64_t i = 0; i < numel(chosen.batch); i++) {
        shape at = coordinates(chosen.batch, i);
        at.dims[dim] = below(batch.dims[dim]);
        positions[i] = (double)at.dims[dim];
        chosen.from[i] = position_at(batch, at);
    }
    if (numel(chosen.batch) && one_in(20)) {
        positions[below(numel(chosen.batch))] = one_in(2) ? -1 : (double)batch.dims[dim];
        must_fail(TDICT_E_INDEX);
    }
    LOG("    %s along dim %d", show(chosen.batch), dim);
    tdict_array index = scattered_array(positions, TDICT_INT32, chosen.batch);
    tdict_place place = random_place();
    tdict *copy;
    return SUCCEEDS(tdict_gather(h->td, dim, &index, &place, &copy)) &&
           admit_copy(copy, select_from(h->model, chosen), h, &place, BECOMES_DENSE);
}

static bool where(handle *h)
{
    shape batch = h->model->batch;
    const handle *other = partner(h, batch);
    if (!is_regular(h->model) || !is_regular(other->model))
        return false;
    dict *both = stack_dicts((dict *[]){other->model, h->model}, 2, 0);
    bool padded = both && one_in(2);
    for (int i = 0; padded && i < both->count; i++)
        padded = both->entries[i].kind != TDICT_NON_TENSOR || !both->entries[i].had_holes;
    if (!padded)
        expect_joinable(both);
    const double *flags;
    tdict_array condition = random_mask(batch, &flags);
    tdict_scalar pad = tdict_int(1);
    tdict_place place = random_place();
    tdict *copy;
    if (!SUCCEEDS(tdict_where(h->td, &condition, other->td, padded ? &pad : NULL, &place, &copy)) ||
        !both)
        return false;
    for (entry *e = both->entries; e < both->entries + both->count; e++) {
        entry whole = new_entry(e->path, e->kind, e->dtype, e->shape);
        for (int64_t i = 0; i < numel(e->shape); i++)
            whole.cells[i]->value = e->cells[i] ? e->cells[i]->value : 1;
        *e = whole;
    }
    selection chosen = in_order(batch);
    for (int64_t i = 0; i < numel(batch); i++)
        chosen.from[i] += flags[i] != 0 ? numel(batch) : 0;
    return admit_copy(copy, select_from(both, chosen), h, &place, BECOMES_DENSE);
}

static bool where_scalar(handle *h)
{
    shape batch = h->model->batch;
    const double *flags;
    tdict_array condition = random_mask(batch, &flags);
    double value = random_value();
    dict *result = copy_dict(h->model, TDICT_HEAP, false);
    for (const entry *e = result->entries; e < result->entries + result->count; e++)
        for (int64_t i = 0; e->kind == TDICT_LEAF && i < numel(e->shape); i++)
            if (e->cells[i] && flags[i / numel(tail(e->shape, batch.rank))] == 0)
                e->cells[i]->value = convert(value, e->cells[i]->dtype);
    tdict_place place = random_place();
    tdict *copy;
    return SUCCEEDS(tdict_where_scalar(h->td, &condition, tdict_real(value), &place, &copy)) &&
           admit_copy(copy, result, h, &place, STAYS_LAZY);
}

static bool same_values(const dict *a, const dict *b)
{
    if (!same_shape(a->batch, b->batch) || a->count != b->count)
        return false;
    for (const entry *e = a->entries; e < a->entries + a->count; e++) {
        const entry *twin = find(b, e->path);
        if (!twin || twin->kind != e->kind || !same_shape(twin->shape, e->shape))
            return false;
        for (int64_t i = 0; i < numel(e->shape); i++)
            if (!e->cells[i] != !twin->cells[i] ||
                (e->cells[i] && e->cells[i]->value != twin->cells[i]->value))
                return false;
    }
    return true;
}

/* Against every live handle, among which are copies that have since changed a little. */
static bool equal(handle *h)
{
    bool some_equal = false;
    for (int i = 0; i < pool_size(); i++) {
        const handle *other = pool_at(i);
        bool found;
        REQUIRE(tdict_equal(h->td, other->td, &found));
        if (found != same_values(h->model, other->model))
            MISMATCH("h%d and h%d are %s", h->id, other->id, found ? "not equal" : "equal");
        some_equal |= found && other != h;
    }
    return some_equal;
}

const operation copy_operations[] = {
    {"clone", 3, clone_it},
    {"contiguous", 2, contiguous},
    {"index_copy", 4, index_copy},
    {"reshape_copy", 2, reshape_copy},
    {"empty_like", 1, empty_like},
    {"stack", 2, stack},
    {"cat", 2, cat},
    {"gather", 2, gather},
    {"where", 2, where},
    {"where_scalar", 1, where_scalar},
    {"equal", 4, equal},
    {0},
};
