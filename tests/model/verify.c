#include "verify.h"

#include <stdlib.h>
#include <string.h>

tdict_key key_of(const char *path)
{
    const char **parts = NEW(const char *, (int64_t)strlen(path));
    size_t count = 0;
    for (char *rest = format("%s", path); rest;)
        parts[count++] = strsep(&rest, "/");
    return (tdict_key){count, parts, NULL};
}

tdict_shape dims_of(shape of)
{
    return (tdict_shape){of.rank, memcpy(NEW(int64_t, TDICT_MAX_RANK), of.dims, sizeof of.dims)};
}

static shape shape_of(int rank, const int64_t *dims)
{
    shape made = {.rank = rank};
    for (int d = 0; d < rank; d++)
        made.dims[d] = dims[d];
    return made;
}

const char *outline(const handle *of)
{
    static const char *const kinds[] = {
        [TDICT_DENSE] = "dense", [TDICT_SUB_DICT] = "sub-dict", [TDICT_LAZY_STACK] = "stack"};
    const char *text = format("%s %s", kinds[tdict_kind_of(of->td)], show(of->model->batch));
    for (const entry *e = of->model->entries; e < of->model->entries + of->model->count; e++) {
        const char *other = e->kind == TDICT_NESTED ? "dict" : "json";
        text = format("%s %s%s:%s%s", text, e->path, has_holes(e) ? "?" : "",
                      e->kind == TDICT_LEAF ? tdict_dtype_name(e->dtype) : other,
                      show(tail(e->shape, of->model->batch.rank)));
    }
    return text;
}

static void verify_value(const handle *live, const entry *expected, int64_t position, double found)
{
    if (found != expected->cells[position]->value)
        MISMATCH("h%d: %s%s is %g, not %g", live->id, expected->path,
                 show(coordinates(expected->shape, position)), found,
                 expected->cells[position]->value);
}

static void verify_leaf(const handle *live, tdict_key key, const entry *expected)
{
    int64_t count = numel(expected->shape);
    double *values = malloc((size_t)(count + 1) * sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = -1;
    tdict_shape dims = {expected->shape.rank, expected->shape.dims};
    REQUIRE(tdict_read(live->td, key, TDICT_ARRAY(values, TDICT_FLOAT64, dims)));
    for (int64_t i = 0; i < count; i++)
        verify_value(live, expected, i, values[i]);
    free(values);
}

static void verify_json(const handle *live, tdict_key key, const entry *expected, bool per_element)
{
    char *json;
    REQUIRE(tdict_get_json(live->td, key, &json));
    char *next = json;
    for (int64_t i = 0; i < numel(expected->shape); i++) {
        char *number = per_element ? next + strspn(next, "[],") : json;
        double found = strtod(number, &next);
        if (next == number)
            MISMATCH("h%d: %s is %s", live->id, expected->path, json);
        verify_value(live, expected, i, found);
    }
    tdict_string_free(json);
}

static void verify_entry(const handle *live, tdict_key key, const entry *expected)
{
    tdict_entry_info info;
    REQUIRE(tdict_describe(live->td, key, &info));
    shape found = shape_of(info.rank, info.shape);
    if (info.kind != expected->kind || info.dtype != expected->dtype ||
        !same_shape(found, expected->shape))
        MISMATCH("h%d: %s is of kind %d, %s %s, in %s", live->id, expected->path, info.kind,
                 tdict_dtype_name(info.dtype), show(found), outline(live));
    if (info.kind == TDICT_LEAF)
        verify_leaf(live, key, expected);
    else if (info.kind == TDICT_NON_TENSOR)
        verify_json(live, key, expected, info.per_element);
}

static const char *path_of(tdict_key key)
{
    const char *path = key.parts[0];
    for (size_t i = 1; i < key.count; i++)
        path = format("%s/%s", path, key.parts[i]);
    return path;
}

static void verify_entries(const handle *live)
{
    const dict *model = live->model;
    bool listed[MAX_ENTRIES] = {0};
    tdict_key_list *keys;
    REQUIRE(tdict_keys(live->td, TDICT_INCLUDE_NESTED, &keys));
    for (size_t i = 0; i < tdict_key_list_size(keys); i++) {
        tdict_key key = tdict_key_list_at(keys, i);
        const entry *expected = find(model, path_of(key));
        if (!expected || has_holes(expected) || listed[expected - model->entries])
            MISMATCH("h%d: the key %s is one too many", live->id, path_of(key));
        listed[expected - model->entries] = true;
        verify_entry(live, key, expected);
    }
    tdict_key_list_release(keys);
    /* A sub-dict of a stack has the stack's keys, even if the members in sight have more. */
    for (int i = 0; i < model->count; i++)
        if (!listed[i] && !model->entries[i].had_holes)
            MISMATCH("h%d: the key %s is missing", live->id, model->entries[i].path);
}

void verify(const handle *live)
{
    tdict_shape batch = tdict_batch_size(live->td);
    if (!same_shape(shape_of(batch.rank, batch.dims), live->model->batch))
        MISMATCH("h%d: the batch size is %s, not %s", live->id,
                 show(shape_of(batch.rank, batch.dims)), show(live->model->batch));
    if (live->lock != MAYBE_LOCKED && tdict_is_locked(live->td) != (live->lock == LOCKED))
        MISMATCH("h%d should be %s", live->id, live->lock == LOCKED ? "locked" : "unlocked");
    verify_entries(live);
}
