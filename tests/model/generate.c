#include "generate.h"

#include <math.h>
#include <string.h>

/* A key has the same feature dims wherever it is, so that dicts tend to fit together. */
static const struct {
    const char *path;
    tdict_entry_kind kind;
    int odds;
    shape inner;
} usual[] = {
    {"a", TDICT_LEAF, 1, {0}},           {"b", TDICT_LEAF, 2, {1, {2}}},
    {"c", TDICT_LEAF, 4, {2, {2, 3}}},   {"wide", TDICT_LEAF, 8, {1, {19}}},
    {"none", TDICT_LEAF, 10, {1, {0}}},  {"text", TDICT_NON_TENSOR, 4, {0}},
    {"n/a", TDICT_LEAF, 3, {0}},         {"n/text", TDICT_NON_TENSOR, 10, {0}},
    {"n/n/b", TDICT_LEAF, 6, {1, {2}}},  {"long", TDICT_NESTED, 3, {1, {2}}},
    {"long/a", TDICT_LEAF, 3, {1, {2}}}, {"long/b", TDICT_LEAF, 6, {2, {2, 2}}},
};
enum { USUAL_COUNT = sizeof usual / sizeof *usual };

shape random_batch(void)
{
    shape batch = {.rank = one_in(10) ? 0 : 1 + below(3)};
    for (int d = 0; d < batch.rank; d++)
        batch.dims[d] = one_in(25) ? 0 : 1 + below(batch.rank == 3 ? 3 : 5);
    return batch;
}

tdict_dtype random_dtype(void)
{
    return one_in(2) ? TDICT_FLOAT32 : dtypes[below(DTYPE_COUNT)];
}

double random_value(void)
{
    return one_in(8) ? 0 : below(510) / 2.0;
}

bool random_dim(int count, int *dim, int *written)
{
    if (!count || one_in(30)) {
        *dim = *written = one_in(2) ? count : -count - 1;
        must_fail(TDICT_E_INDEX);
        return false;
    }
    *dim = below(count);
    *written = one_in(2) ? *dim : *dim - count;
    return true;
}

shape random_reshaping(shape of, shape *written)
{
    int64_t left = numel(of);
    shape result = {.rank = left == 1 ? below(3) : 1 + below(3)};
    for (int d = 0; d < result.rank; d++) {
        int64_t length = d == result.rank - 1 ? left : 1 + below(left ? left : 3);
        while (length && left % length)
            length--;
        result.dims[d] = length;
        left /= length ? length : 1;
    }
    *written = result;
    if (one_in(25)) {
        *written = (shape){1, {numel(of) + 1}};
        must_fail(TDICT_E_SHAPE);
    } else if (result.rank && numel(of) && one_in(3)) {
        written->dims[below(result.rank)] = -1;
    }
    return result;
}

const char *random_path(const dict *in)
{
    return in->count && !one_in(8) ? in->entries[below(in->count)].path
                                   : usual[below(USUAL_COUNT)].path;
}

static uint16_t half_bits(double value)
{
    int exponent;
    double fraction = frexp(value, &exponent);
    return value == 0 ? 0 : (uint16_t)((exponent + 14) * 1024 + (int)(fraction * 2048) - 1024);
}

static void store(void *at, tdict_dtype dtype, double value)
{
    switch (dtype) {
    case TDICT_BOOL:
    case TDICT_UINT8:
        *(uint8_t *)at = (uint8_t)value;
        break;
    case TDICT_INT16:
        *(int16_t *)at = (int16_t)value;
        break;
    case TDICT_INT32:
        *(int32_t *)at = (int32_t)value;
        break;
    case TDICT_INT64:
        *(int64_t *)at = (int64_t)value;
        break;
    case TDICT_FLOAT16:
        *(uint16_t *)at = half_bits(value);
        break;
    case TDICT_FLOAT32:
        *(float *)at = (float)value;
        break;
    default: /* float64, or the real part of a complex128 */
        *(double *)at = value;
    }
}

tdict_array scattered_array(const double *values, tdict_dtype dtype, shape of)
{
    tdict_array array = {.dtype = dtype, .rank = of.rank};
    bool tidy = one_in(2);
    int64_t span = 1, origin = 0, size = (int64_t)tdict_dtype_size(dtype);
    int turn = tidy ? 0 : below(of.rank + 1);
    for (int i = of.rank - 1; i >= 0; i--) {
        int d = (i + turn) % of.rank;
        array.shape[d] = of.dims[d];
        array.strides[d] = span *= !tidy && one_in(3) ? 2 : 1;
        if (!tidy && of.dims[d] && one_in(4)) {
            origin += (of.dims[d] - 1) * span;
            array.strides[d] = -span;
        }
        span *= of.dims[d] ? of.dims[d] : 1;
    }
    char *data = array.data = NEW(char, span *size) + origin * size;
    for (int64_t i = 0; i < numel(of); i++) {
        shape at = coordinates(of, i);
        int64_t offset = 0;
        for (int d = 0; d < of.rank; d++)
            offset += at.dims[d] * array.strides[d];
        store(data + offset * size, dtype, values[i]);
    }
    return array;
}

entry random_leaf(const char *path, tdict_dtype dtype, shape of, tdict_array *array)
{
    entry leaf = new_entry(path, TDICT_LEAF, dtype, of);
    double *values = NEW(double, numel(of));
    for (int64_t i = 0; i < numel(of); i++)
        values[i] = leaf.cells[i]->value = convert(random_value(), dtype);
    *array = scattered_array(values, dtype, of);
    return leaf;
}

tdict_array random_mask(shape of, const double **flags)
{
    double *values = NEW(double, numel(of));
    for (int64_t i = 0; i < numel(of); i++)
        values[i] = !one_in(3);
    *flags = values;
    return scattered_array(values, TDICT_BOOL, of);
}

static const char *random_lists(cell ***next, shape of)
{
    if (!of.rank)
        return format("%g", (*(*next)++)->value = below(100));
    const char *text = "";
    for (int64_t i = 0; i < of.dims[0]; i++)
        text = format("%s%s%s", text, i ? "," : "", random_lists(next, tail(of, 1)));
    return format("[%s]", text);
}

static bool bind_json(tdict *td, entry *like)
{
    *like = new_entry(like->path, TDICT_NON_TENSOR, 0, like->shape);
    cell **next = like->cells;
    if (one_in(2))
        return SUCCEEDS(
            tdict_set_json_per_element(td, key_of(like->path), random_lists(&next, like->shape)));
    int value = below(3);
    for (int64_t i = 0; i < numel(like->shape); i++)
        like->cells[i]->value = value;
    return SUCCEEDS(tdict_set_json(td, key_of(like->path), format("%d", value)));
}

bool bind_random(tdict *td, entry *like)
{
    if (like->kind == TDICT_NON_TENSOR)
        return bind_json(td, like);
    tdict_array array;
    tdict_tensor *tensor;
    *like = random_leaf(like->path, like->dtype, like->shape, &array);
    REQUIRE(tdict_tensor_wrap(&array, NULL, NULL, &tensor));
    tdict_status status = tdict_set(td, key_of(like->path), tensor);
    tdict_tensor_release(tensor);
    return check_call(status, "tdict_set");
}

dict *random_layout(void)
{
    dict *layout = new_dict((shape){0});
    for (int i = 0; i < USUAL_COUNT; i++)
        if (one_in(usual[i].odds) && (!is_under(usual[i].path, "long") ||
                                      usual[i].kind == TDICT_NESTED || find(layout, "long")))
            put(layout,
                new_entry(usual[i].path, usual[i].kind,
                          usual[i].kind == TDICT_LEAF ? random_dtype() : 0, usual[i].inner));
    return layout;
}

static handle *build_dense(const dict *layout, shape batch)
{
    tdict *td;
    REQUIRE(tdict_new(dims_of(batch), &td));
    handle *made = new_handle(td, new_dict(batch), true);
    for (int i = 0; i < layout->count; i++) {
        entry added = layout->entries[i];
        if (strchr(added.path, '/'))
            continue;
        added.shape = concat(batch, tail(added.shape, layout->batch.rank));
        if (added.kind == TDICT_NESTED) {
            handle *nested = build(nested_dict(layout, added.path), added.shape);
            REQUIRE(tdict_set_dict(td, key_of(added.path), nested->td));
            put_dict(made->model, added.path, nested->model);
            made->plain &= nested->plain;
            continue;
        }
        if (added.kind == TDICT_LEAF && numel(added.shape) && one_in(12))
            added.dtype = random_dtype();
        bind_random(td, &added);
        put(made->model, added);
    }
    return made;
}

handle *lazy_stack_of(handle *const *members, int count, int dim)
{
    handle recipe = {.tie = STACK_OF, .source_count = count, .dim = dim};
    tdict *tds[MAX_SOURCES], *stack;
    const char *names = "";
    for (int i = 0; i < count; i++) {
        recipe.sources[i] = members[i];
        tds[i] = members[i]->td;
        names = format("%s h%d", names, members[i]->id);
    }
    int written = one_in(2) ? dim : dim - members[0]->model->batch.rank - 1;
    REQUIRE(tdict_lazy_stack(tds, (size_t)count, written, &stack));
    handle *made = new_tied(stack, recipe);
    LOG("    h%d stacks%s on dim %d", made->id, names, dim);
    return made;
}

/* `parent[:, position]` along `dim`. */
static handle *sub_at(handle *parent, int dim, int position)
{
    tdict_term terms[TDICT_MAX_RANK];
    for (int d = 0; d < dim; d++)
        terms[d] = tdict_term_all();
    terms[dim] = tdict_term_int(position);
    tdict *sub;
    REQUIRE(tdict_sub(parent->td, (tdict_idx){(size_t)dim + 1, terms}, &sub));
    selection chosen = narrowed(parent->model->batch, dim, position, 1);
    chosen.batch = without_dim(chosen.batch, dim);
    handle *made = new_tied(
        sub, (handle){.tie = SUB_OF, .source_count = 1, .sources = {parent}, .chosen = chosen});
    LOG("    h%d is sub h%d at %d on dim %d", made->id, parent->id, position, dim);
    return made;
}

handle *build(const dict *layout, shape batch)
{
    int dim = below(batch.rank + 1);
    if (numel(batch) && batch.rank < 4 && one_in(12))
        return sub_at(build(layout, with_dim(batch, dim, 2)), dim, below(2));
    if (dim == batch.rank || !one_in(3) || !batch.dims[dim] || batch.dims[dim] > MAX_SOURCES)
        return build_dense(layout, batch);
    handle **members = NEW(handle *, batch.dims[dim]);
    handle *parent = numel(batch) && one_in(5) ? build(layout, batch) : NULL;
    for (int i = 0; i < batch.dims[dim]; i++)
        members[i] = parent ? sub_at(parent, dim, i) : build(layout, without_dim(batch, dim));
    return lazy_stack_of(members, (int)batch.dims[dim], dim);
}

handle *partner(handle *like, shape batch)
{
    const handle *of = one_in(3) ? any_handle() : like;
    any_index index = index_giving(of->model->batch, batch);
    if (index.valid && !one_in(3)) {
        dict *model = select_from(of->model, index.chosen);
        if (!model->vague) {
            tdict *view;
            bool by_sub = index.has_arrays || one_in(4);
            REQUIRE(by_sub ? tdict_sub(of->td, index.terms, &view)
                           : tdict_index(of->td, index.terms, &view));
            handle *made = by_sub ? new_tied(view, (handle){.tie = SUB_OF,
                                                            .source_count = 1,
                                                            .sources = {(handle *)of},
                                                            .chosen = index.chosen})
                                  : new_view(view, model, of);
            LOG("    h%d is %s h%d[%s]", made->id, by_sub ? "sub" : "view", of->id, index.text);
            return made;
        }
    }
    handle *made = build(like->model, batch);
    LOG("    h%d is new: %s", made->id, outline(made));
    return made;
}
