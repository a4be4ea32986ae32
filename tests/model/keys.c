/* Operations that change a dict's keys, or give its cells under other keys. */
#include "operations.h"
#include "support/support.h"

#include <string.h>

static const char *replace_all(const char *path, char from, char to)
{
    char *text = format("%s", path);
    for (char *at = text; (at = strchr(at, from));)
        *at = to;
    return text;
}

static bool leads_through_leaf(const dict *in, const char *path)
{
    while ((path = parent_path(path)))
        if (find(in, path) && find(in, path)->kind != TDICT_NESTED)
            return true;
    return false;
}

static bool admit_rekeyed(tdict *td, dict *model, const handle *of)
{
    handle *view = new_view(td, model, of);
    view->lock = UNLOCKED;
    return admit(view);
}

static bool shallow_copy(handle *h)
{
    tdict *td;
    return SUCCEEDS(tdict_shallow_copy(h->td, &td)) && admit_rekeyed(td, same_cells(h->model), h);
}

static bool select_keys(handle *h)
{
    if (!is_regular(h->model))
        return false;
    const char *paths[] = {random_path(h->model), random_path(h->model)};
    unsigned flags = one_in(2) ? TDICT_SKIP_MISSING : 0;
    LOG("    %s and %s with flags %u", paths[0], paths[1], flags);
    dict *model = new_dict(h->model->batch);
    for (int i = 0; i < 2 && !flags; i++)
        needed_entry(h->model, paths[i]);
    for (const entry *e = h->model->entries; e < h->model->entries + h->model->count; e++) {
        bool wanted = false;
        for (int i = 0; i < 2; i++)
            wanted |= find(h->model, paths[i]) &&
                      (is_under(e->path, paths[i]) || is_under(paths[i], e->path));
        if (wanted)
            put(model, *e);
    }
    tdict *td;
    const tdict_key keys[] = {key_of(paths[0]), key_of(paths[1])};
    return SUCCEEDS(tdict_select(h->td, keys, 2, flags, &td)) && admit_rekeyed(td, model, h);
}

static bool exclude_key(handle *h)
{
    const char *path = random_path(h->model);
    LOG("    %s", path);
    dict *model = same_cells(h->model);
    erase(model, path);
    tdict *td;
    tdict_key key = key_of(path);
    return SUCCEEDS(tdict_exclude(h->td, &key, 1, &td)) && admit_rekeyed(td, model, h);
}

/* Non-tensor entries have no feature dims, so the model moves them only between like batches. */
static bool suits(const entry *moved, shape batch)
{
    return moved->kind != TDICT_NON_TENSOR || moved->shape.rank == batch.rank;
}

static bool flatten(handle *h)
{
    dict *flat = new_dict(h->model->batch);
    for (int i = 0; i < h->model->count; i++) {
        entry moved = h->model->entries[i];
        moved.path = replace_all(moved.path, '/', '.');
        if (moved.had_holes || !suits(&moved, flat->batch))
            return false;
        if (moved.kind == TDICT_NESTED)
            continue;
        if (find(flat, moved.path))
            must_fail(TDICT_E_EXISTS);
        put(flat, moved);
    }
    if (!h->plain)
        may_fail(TDICT_E_NO_VIEW);
    tdict *td;
    return SUCCEEDS(tdict_flatten_keys(h->td, NULL, &td)) && admit_rekeyed(td, flat, h);
}

static bool unflatten(handle *h)
{
    if (!is_regular(h->model))
        return false;
    dict *nested = new_dict(h->model->batch);
    bool changes = false;
    for (int i = 0; i < h->model->count; i++) {
        entry moved = h->model->entries[i];
        size_t first = strcspn(moved.path, "./"), top = strcspn(moved.path, "/");
        if (first < top) {
            changes = true;
            moved.path = format("%s%s", replace_all(format("%.*s", (int)top, moved.path), '.', '/'),
                                moved.path + top);
            if (find(h->model, format("%.*s", (int)first, moved.path)))
                must_fail(TDICT_E_EXISTS);
            else if (find(nested, moved.path) || leads_through_leaf(nested, moved.path))
                return false;
        }
        put(nested, moved);
    }
    tdict *td;
    return changes && SUCCEEDS(tdict_unflatten_keys(h->td, NULL, &td)) &&
           admit_rekeyed(td, nested, h);
}

/* A change of keys passes through sub-dicts and stacks to the dense dicts behind them. */
typedef struct reach {
    int count;
    handle *owners[64];
    bool through_sub, repeats, unknown;
} reach;

static void find_owners(reach *found, handle *h, const char *path)
{
    if (h->lock != UNLOCKED)
        may_fail(TDICT_E_LOCKED);
    if (h->tie == SUB_OF || h->tie == STACK_OF) {
        found->through_sub |= h->tie == SUB_OF;
        for (int i = 0; i < h->source_count; i++)
            find_owners(found, h->sources[i], path);
        return;
    }
    found->unknown |=
        h->stale || found->count == 64 ||
        !(h->plain || (h->td && tdict_kind_of(h->td) == TDICT_DENSE && !strchr(path, '/')));
    for (int i = 0; i < found->count; i++) {
        if (found->owners[i] == h) {
            found->repeats = true;
            return;
        }
        found->unknown |=
            (found->owners[i]->kin & h->kin) && !(h->plain && found->owners[i]->plain);
    }
    if (!found->unknown)
        found->owners[found->count++] = h;
}

static reach begin_change(handle *h, const char *path)
{
    reach found = {0};
    find_owners(&found, h, path);
    if (h->lock == LOCKED && h->plain)
        must_fail(TDICT_E_LOCKED);
    return found;
}

static bool end_change(const reach *found)
{
    handle changed = {.plain = true};
    for (int i = 0; i < found->count; i++) {
        handle *owner = found->owners[i];
        owner->reshaped = true;
        owner->tie = UNTIED;
        owner->source_count = 0;
        changed.kin |= owner->kin;
        changed.plain &= owner->plain;
    }
    spread_change(&changed);
    return true;
}

static bool delete_key(handle *h)
{
    const char *path = random_path(h->model);
    LOG("    %s", path);
    reach found = begin_change(h, path);
    bool exists = false;
    for (int i = 0; i < found.count; i++)
        exists |= find(found.owners[i]->model, path) != NULL;
    if (!exists)
        must_fail(TDICT_E_KEY);
    if (found.unknown || !SUCCEEDS(tdict_delete(h->td, key_of(path))))
        return false;
    for (int i = 0; i < found.count; i++)
        erase(found.owners[i]->model, path);
    return end_change(&found);
}

static const char *target_path(const dict *in)
{
    static const char *const paths[] = {"p", "q", "n/p", "long/p", "n.p", "m.q", "m/m/q"};
    return one_in(4) ? random_path(in) : paths[below(sizeof paths / sizeof *paths)];
}

static bool add(handle *h)
{
    const char *path = target_path(h->model);
    shape features = {below(2), {2}};
    tdict_dtype dtype = random_dtype();
    LOG("    %s: %s %s", path, tdict_dtype_name(dtype), show(features));
    reach found = begin_change(h, path);
    for (int i = 0; i < found.count; i++) {
        const dict *owner = found.owners[i]->model;
        bool blocked = leads_through_leaf(owner, path), taken = find(owner, path) != NULL;
        found.unknown |=
            found.through_sub && (blocked || taken) && (h->tie != SUB_OF || found.count > 1);
        if (blocked)
            must_fail(TDICT_E_KEY);
        if (taken)
            must_fail(TDICT_E_EXISTS);
    }
    if (found.through_sub && (found.repeats || !is_regular(h->model)))
        return false;
    if (found.unknown || !SUCCEEDS(tdict_add(h->td, key_of(path), dtype, dims_of(features))))
        return false;
    for (int i = 0; i < found.count; i++) {
        dict *owner = found.owners[i]->model;
        put(owner, new_entry(path, TDICT_LEAF, dtype, concat(holder_batch(owner, path), features)));
    }
    return end_change(&found);
}

/* NULL if the model has no answer. */
static dict *renamed(const dict *of, const char *from, const char *to, unsigned flags)
{
    dict *result = same_cells(of);
    const entry *moved = find(of, from);
    if (flags && find(of, to))
        must_fail(TDICT_E_EXISTS);
    erase(result, from);
    erase(result, to);
    if (!moved || leads_through_leaf(result, to)) {
        must_fail(TDICT_E_KEY);
        return result;
    }
    shape batch = holder_batch(result, to);
    if (!suits(moved, batch) || (moved->kind == TDICT_NESTED && moved->shape.rank < batch.rank))
        return NULL;
    if (moved->shape.rank < batch.rank || !same_shape(head(moved->shape, batch.rank), batch)) {
        must_fail(TDICT_E_SHAPE);
    } else if (moved->kind == TDICT_NESTED) {
        put_dict(result, to, nested_dict(of, from));
    } else {
        entry leaf = *moved;
        leaf.path = to;
        put(result, leaf);
    }
    return result;
}

static bool rename_key(handle *h)
{
    const char *from = random_path(h->model), *to = target_path(h->model);
    unsigned flags = one_in(4) ? TDICT_NO_REPLACE : 0;
    LOG("    %s to %s with flags %u", from, to, flags);
    reach found = begin_change(h, strchr(from, '/') ? from : to);
    dict **results = NEW(dict *, found.count);
    for (int i = 0; i < found.count; i++) {
        results[i] = renamed(found.owners[i]->model, from, to, flags);
        found.unknown |= !results[i];
    }
    if (found.unknown || !SUCCEEDS(tdict_rename_key(h->td, key_of(from), key_of(to), flags)))
        return false;
    for (int i = 0; i < found.count; i++)
        found.owners[i]->model = results[i];
    return end_change(&found);
}

/* The destination takes on the source's cells, and any nested dicts that it lacks. */
static bool update(handle *h)
{
    if (!h->plain)
        return false;
    handle *src = one_in(2) ? partner(h, h->model->batch) : build(random_layout(), h->model->batch);
    if (!src->plain || !src->model->count)
        return false;
    LOG("    from h%d: %s", src->id, outline(src));
    dict *result = same_cells(h->model);
    bool adopts_dict = false, binds = false;
    for (const entry *e = src->model->entries; e < src->model->entries + src->model->count; e++) {
        const entry *old = find(result, e->path);
        bool merges = old && old->kind == TDICT_NESTED && e->kind == TDICT_NESTED;
        if (merges && !same_shape(old->shape, e->shape))
            return false;
        if (!merges)
            put(result, *e);
        binds |= !merges;
        adopts_dict |= !merges && e->kind == TDICT_NESTED;
    }
    reach found = begin_change(h, "");
    if (!binds || !SUCCEEDS(tdict_update(h->td, src->td)))
        return false;
    h->model = result;
    end_change(&found);
    if (adopts_dict) {
        h->plain = src->plain = false;
        if (src->lock != UNLOCKED)
            spread_lock(h, MAYBE_LOCKED);
    }
    return true;
}

/* `td[index] = src`, where the source has a key that the destination lacks. */
static bool add_missing(handle *h)
{
    if (!h->plain || find(h->model, "p"))
        return false;
    any_index index = random_index(h->model->batch);
    if (!index.valid || index.chosen.batch.rank > 5)
        return false;
    expect_success();
    dict *layout = new_dict((shape){0});
    put(layout, new_entry("p", TDICT_LEAF, random_dtype(), (shape){1, {2}}));
    const handle *src = build(layout, index.chosen.batch);
    LOG("    at [%s] from h%d: %s", index.text, src->id, outline(src));
    reach found = begin_change(h, "p");
    if (!SUCCEEDS(tdict_update_at_(h->td, src->td, index.terms, TDICT_ADD_MISSING)))
        return false;
    const entry *from = find(src->model, "p");
    put(h->model,
        new_entry("p", TDICT_LEAF, from->dtype, concat(h->model->batch, (shape){1, {2}})));
    const entry *to = find(select_from(h->model, index.chosen), "p");
    for (int64_t i = 0; i < numel(to->shape); i++)
        to->cells[i]->value = from->cells[i]->value;
    return end_change(&found);
}

/* Whether no two rows of `h` are one row of a dense dict. */
static bool rows_are_distinct(const handle *h, const char *holder)
{
    dict *marks = new_dict(h->model->batch);
    for (const entry *e = h->model->entries; e < h->model->entries + h->model->count; e++) {
        const char *parent = parent_path(e->path);
        bool is_beside = holder ? parent && strcmp(parent, holder) == 0 : !parent;
        if (is_beside && e->kind == TDICT_LEAF && numel(e->shape) && !has_holes(e)) {
            marks->entries[marks->count++] = *e;
            return !has_repeats(marks);
        }
    }
    return false;
}

/* The same rows, as stacks with a sub-dict for each: more than any handle has. Takes `td` over. */
static tdict *as_many_sub_dicts(tdict *td)
{
    tdict_shape batch = tdict_batch_size(td);
    if (!batch.rank)
        return td;
    tdict **rows = NEW(tdict *, batch.dims[0]), *stack;
    for (int64_t i = 0; i < batch.dims[0]; i++) {
        REQUIRE(tdict_sub(td, TDICT_AT(i), &rows[i]));
        rows[i] = as_many_sub_dicts(rows[i]);
    }
    REQUIRE(tdict_lazy_stack(rows, (size_t)batch.dims[0], 0, &stack));
    for (int64_t i = 0; i < batch.dims[0]; i++)
        tdict_release(rows[i]);
    tdict_release(td);
    return stack;
}

static tdict *maybe_through_sub_dicts(const handle *h)
{
    if (h->lock != UNLOCKED || !one_in(3))
        return tdict_retain(h->td);
    AUTO tdict *stack = as_many_sub_dicts(tdict_retain(h->td));
    tdict *sub;
    REQUIRE(tdict_sub(stack, TDICT_INDEX(tdict_term_ellipsis()), &sub));
    return sub;
}

static tdict_status add_by_any_call(const handle *h, const char *path, const handle *src)
{
    AUTO tdict *td = maybe_through_sub_dicts(h);
    tdict *values = NULL;
    int how = below(4);
    LOG("    %s from h%d: %s, in way %d", path, src->id, outline(src), how);
    if (how == 0)
        return tdict_set_dict(td, key_of(path), src->td);
    REQUIRE(tdict_new(dims_of(h->model->batch), &values));
    REQUIRE(tdict_set_dict(values, key_of(path), src->td));
    tdict_status status =
        how == 1 ? tdict_update(td, values)
        : how == 2
            ? tdict_update_(td, values, TDICT_ADD_MISSING)
            : tdict_update_at_(td, values, TDICT_INDEX(tdict_term_ellipsis()), TDICT_ADD_MISSING);
    tdict_release(values);
    return status;
}

/* The model cannot say who else sees a key that is added through any nesting of kinds. So it is
 * read back and deleted, after which every handle must be as it was. */
static bool add_and_delete(handle *h)
{
    const entry *nested = find(h->model, random_path(h->model));
    bool goes_inside = nested && nested->kind == TDICT_NESTED && !nested->had_holes &&
                       same_shape(nested->shape, h->model->batch);
    const char *holder = goes_inside ? nested->path : NULL;
    const char *path = holder ? format("%s/new", holder) : "new";
    if (!numel(h->model->batch))
        return false;
    dict *layout = new_dict((shape){0});
    put(layout, new_entry("a", TDICT_LEAF, random_dtype(), (shape){below(2), {2}}));
    handle *src = build(layout, h->model->batch);
    bool is_distinct = rows_are_distinct(h, holder);
    may_fail(TDICT_E_LOCKED);
    if (!is_distinct) { /* a dict that is reached twice has the key by the second time */
        may_fail(TDICT_E_SHAPE);
        may_fail(TDICT_E_EXISTS);
    }
    entry *values = find(src->model, "a");
    if (values->had_other_dtypes)
        may_fail(TDICT_E_DTYPE);
    bool added = SUCCEEDS(add_by_any_call(h, path, src));
    if (added && is_distinct && !values->had_other_dtypes) {
        tdict *found;
        REQUIRE(tdict_get_dict(h->td, key_of(path), &found));
        double *read = NEW(double, numel(values->shape));
        REQUIRE(tdict_read(found, key_of("a"),
                           TDICT_ARRAY(read, TDICT_FLOAT64, dims_of(values->shape))));
        tdict_release(found);
        for (int64_t i = 0; i < numel(values->shape); i++)
            if (read[i] != values->cells[i]->value)
                MISMATCH("element %d is %g, not %g", (int)i, read[i], values->cells[i]->value);
    }
    if (added)
        REQUIRE(tdict_delete(h->td, key_of(path)));
    return added;
}

const operation key_operations[] = {
    {"shallow_copy", 1, shallow_copy},
    {"select", 2, select_keys},
    {"exclude", 1, exclude_key},
    {"flatten_keys", 2, flatten},
    {"unflatten_keys", 4, unflatten},
    {"delete", 2, delete_key},
    {"add", 4, add},
    {"rename_key", 4, rename_key},
    {"update", 4, update},
    {"update_at_ with a new key", 3, add_missing},
    {"add through any kind, and delete", 6, add_and_delete},
    {0},
};
