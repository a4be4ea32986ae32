/* Operations that give other handles on the same cells. */
#include "operations.h"

static bool admit_view(tdict *view, const handle *of, selection chosen)
{
    return admit(new_view(view, select_from(of->model, chosen), of));
}

static bool index_it(handle *h)
{
    any_index index = random_index(h->model->batch);
    LOG("    [%s]", index.text);
    if (index.has_arrays)
        (h->plain ? must_fail : may_fail)(TDICT_E_NO_VIEW);
    tdict *view;
    return SUCCEEDS(tdict_index(h->td, index.terms, &view)) && admit_view(view, h, index.chosen);
}

static bool sub(handle *h)
{
    any_index index = random_index(h->model->batch);
    LOG("    [%s]", index.text);
    tdict *view;
    return SUCCEEDS(tdict_sub(h->td, index.terms, &view)) &&
           admit(new_tied(
               view,
               (handle){.tie = SUB_OF, .source_count = 1, .sources = {h}, .chosen = index.chosen}));
}

/* The model knows no strides, but adding or dropping dims of length 1 never needs any. */
static shape squeezed(shape batch)
{
    for (int d = batch.rank - 1; d >= 0; d--)
        if (batch.dims[d] == 1)
            batch = without_dim(batch, d);
    return batch;
}

static bool view_as(handle *h)
{
    shape written, batch = random_reshaping(h->model->batch, &written);
    LOG("    as %s", show(written));
    if (squeezed(h->model->batch).rank > 1 &&
        !same_shape(squeezed(batch), squeezed(h->model->batch)))
        may_fail(TDICT_E_NO_VIEW);
    tdict *view;
    return SUCCEEDS(tdict_view(h->td, dims_of(written), &view)) &&
           admit_view(view, h, in_order(batch));
}

static selection permuted(shape batch, shape order)
{
    shape result = batch;
    for (int d = 0; d < batch.rank; d++)
        result.dims[d] = batch.dims[order.dims[d]];
    selection chosen = new_selection(result);
    for (int64_t i = 0; i < numel(result); i++) {
        shape at = coordinates(result, i), source = at;
        for (int d = 0; d < batch.rank; d++)
            source.dims[order.dims[d]] = at.dims[d];
        chosen.from[i] = position_at(batch, source);
    }
    return chosen;
}

static shape first_integers(int count)
{
    shape order = {.rank = count};
    for (int d = 0; d < count; d++)
        order.dims[d] = d;
    return order;
}

static void swap_dims(shape *order, int a, int b)
{
    int64_t was = order->dims[a];
    order->dims[a] = order->dims[b];
    order->dims[b] = was;
}

static bool permute(handle *h)
{
    shape order = first_integers(h->model->batch.rank);
    int count = one_in(4) ? below(order.rank + 1) : order.rank;
    for (int d = 1; d < count; d++)
        swap_dims(&order, d, below(d + 1));
    LOG("    by %s", show(head(order, count)));
    tdict *view;
    return SUCCEEDS(tdict_permute(h->td, dims_of(head(order, count)), &view)) &&
           admit_view(view, h, permuted(h->model->batch, order));
}

static bool transpose(handle *h)
{
    shape order = first_integers(h->model->batch.rank);
    int dim[2], written[2];
    for (int i = 0; i < 2; i++)
        random_dim(order.rank, &dim[i], &written[i]);
    LOG("    dims %d and %d", written[0], written[1]);
    tdict *view;
    if (!SUCCEEDS(tdict_transpose(h->td, written[0], written[1], &view)))
        return false;
    swap_dims(&order, dim[0], dim[1]);
    return admit_view(view, h, permuted(h->model->batch, order));
}

static bool squeeze(handle *h)
{
    shape batch = h->model->batch;
    int dim, written = TDICT_ALL_DIMS;
    if (one_in(3))
        batch = squeezed(batch);
    else if (random_dim(batch.rank, &dim, &written) && batch.dims[dim] == 1)
        batch = without_dim(batch, dim);
    LOG("    dim %d", written);
    tdict *view;
    return SUCCEEDS(tdict_squeeze(h->td, written, &view)) && admit_view(view, h, in_order(batch));
}

static bool unsqueeze(handle *h)
{
    int dim, written;
    random_dim(h->model->batch.rank + 1, &dim, &written);
    LOG("    dim %d", written);
    tdict *view;
    return SUCCEEDS(tdict_unsqueeze(h->td, written, &view)) &&
           admit_view(view, h, in_order(with_dim(h->model->batch, dim, 1)));
}

static bool expand(handle *h)
{
    shape batch = h->model->batch;
    for (int d = 0; d < batch.rank; d++)
        if (batch.dims[d] == 1 || one_in(30))
            batch.dims[d] = below(4);
    if (one_in(2))
        batch = with_dim(batch, 0, 1 + below(2));
    LOG("    to %s", show(batch));
    if (!broadcasts(h->model->batch, batch))
        must_fail(TDICT_E_SHAPE);
    tdict *view;
    if (!SUCCEEDS(tdict_expand(h->td, dims_of(batch), &view)))
        return false;
    selection chosen = new_selection(batch);
    for (int64_t i = 0; i < numel(batch); i++)
        chosen.from[i] = broadcast_position(h->model->batch, batch, i);
    return admit_view(view, h, chosen);
}

typedef enum cutting { SPLIT, SPLIT_SIZES, CHUNK, UNBIND } cutting;

static tdict_status call_cut(cutting how, const tdict *td, int64_t number, const int64_t *lengths,
                             size_t count, int dim, tdict_list **pieces)
{
    switch (how) {
    case SPLIT:
        return tdict_split(td, number, dim, pieces);
    case SPLIT_SIZES:
        return tdict_split_sizes(td, lengths, count, dim, pieces);
    case CHUNK:
        return tdict_chunk(td, number, dim, pieces);
    default:
        return tdict_unbind(td, dim, pieces);
    }
}

static bool cut(handle *h, cutting how)
{
    shape batch = h->model->batch;
    int dim, written;
    int64_t total = random_dim(batch.rank, &dim, &written) ? batch.dims[dim] : 0;
    int64_t number = how == UNBIND ? 1 : 1 + below(4);
    int64_t longest = how == CHUNK ? (total + number - 1) / number : number;
    int64_t *lengths = NEW(int64_t, 2 * total + 1);
    size_t count = !total && how != UNBIND;
    for (int64_t left = total; left; left -= lengths[count++]) {
        lengths[count] = left < longest ? left : longest;
        if (how == SPLIT_SIZES && count % 2)
            lengths[count] = below(left + 1);
    }
    LOG("    by %d along dim %d", (int)number, written);
    tdict_list *pieces;
    if (!SUCCEEDS(call_cut(how, h->td, number, lengths, count, written, &pieces)))
        return false;
    if (tdict_list_size(pieces) != count)
        MISMATCH("there are %zu pieces, not %zu", tdict_list_size(pieces), count);
    size_t kept = (size_t)below((int64_t)count + 1);
    int64_t start = 0;
    for (size_t i = 0; i < count; start += lengths[i++]) {
        selection chosen = narrowed(batch, dim, start, lengths[i]);
        if (how == UNBIND)
            chosen.batch = without_dim(batch, dim);
        handle *piece =
            new_view(tdict_retain(tdict_list_items(pieces)[i]), select_from(h->model, chosen), h);
        if (i == kept)
            admit(piece);
        else if (!piece->model->vague)
            verify(piece);
    }
    tdict_list_release(pieces);
    return true;
}

static bool split(handle *h)
{
    return cut(h, SPLIT);
}

static bool split_sizes(handle *h)
{
    return cut(h, SPLIT_SIZES);
}

static bool chunk(handle *h)
{
    return cut(h, CHUNK);
}

static bool unbind(handle *h)
{
    return cut(h, UNBIND);
}

static bool lazy_stack(handle *h)
{
    shape batch = h->model->batch;
    handle *members[MAX_SOURCES];
    int count = 1 + below(3), own = below(count);
    for (int i = 0; i < count; i++)
        members[i] = i == own || one_in(12) ? h
                     : one_in(6)            ? build(random_layout(), batch)
                                            : partner(h, batch);
    return admit(lazy_stack_of(members, count, below(batch.rank + 1)));
}

static bool member(handle *h)
{
    int dim = tdict_stack_dim(h->td);
    if (dim < 0)
        return false;
    int position = below(h->model->batch.dims[dim]);
    LOG("    number %d", position);
    selection chosen = narrowed(h->model->batch, dim, position, 1);
    chosen.batch = without_dim(chosen.batch, dim);
    tdict *view;
    return SUCCEEDS(tdict_member(h->td, position, &view)) && admit_view(view, h, chosen);
}

static bool nest(handle *h)
{
    tdict *td;
    shape batch = head(h->model->batch, below(h->model->batch.rank + 1));
    REQUIRE(tdict_new(dims_of(batch), &td));
    handle *rest = new_handle(NULL, new_dict(batch), true);
    entry leaf = {.path = "a", .kind = TDICT_LEAF, .dtype = random_dtype(), .shape = batch};
    bind_random(td, &leaf);
    put(rest->model, leaf);
    const char *path = one_in(4) ? "n/n" : "n";
    REQUIRE(tdict_set_dict(td, key_of(path), h->td));
    return admit(new_tied(
        td, (handle){.tie = NESTING, .source_count = 2, .sources = {rest, h}, .path = path}));
}

static bool get_dict(handle *h)
{
    if (!is_regular(h->model))
        return false;
    const char *path = random_path(h->model);
    LOG("    %s", path);
    const entry *found = needed_entry(h->model, path);
    if (found && found->kind != TDICT_NESTED)
        must_fail(TDICT_E_KEY);
    tdict *td;
    if (!SUCCEEDS(tdict_get_dict(h->td, key_of(path), &td)))
        return false;
    /* It shares structure with `h` in a way that no tie describes. */
    h->plain = false;
    return admit(new_view(td, nested_dict(h->model, path), h));
}

static bool create(handle *h)
{
    return admit(build(random_layout(), one_in(3) ? h->model->batch : random_batch()));
}

const operation view_operations[] = {
    {"new", 6, create},      {"index", 8, index_it},          {"sub", 8, sub},
    {"view", 4, view_as},    {"permute", 2, permute},         {"transpose", 2, transpose},
    {"squeeze", 1, squeeze}, {"unsqueeze", 1, unsqueeze},     {"expand", 2, expand},
    {"split", 1, split},     {"split_sizes", 1, split_sizes}, {"chunk", 1, chunk},
    {"unbind", 1, unbind},   {"lazy_stack", 5, lazy_stack},   {"member", 2, member},
    {"set_dict", 3, nest},   {"get_dict", 4, get_dict},       {0},
};
