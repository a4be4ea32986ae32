#include "model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

const tdict_dtype dtypes[DTYPE_COUNT] = {TDICT_BOOL,    TDICT_UINT8,   TDICT_INT16,
                                         TDICT_INT32,   TDICT_INT64,   TDICT_FLOAT16,
                                         TDICT_FLOAT32, TDICT_FLOAT64, TDICT_COMPLEX128};

static tdict_dtype promote(tdict_dtype a, tdict_dtype b)
{
    for (int i = DTYPE_COUNT - 1; i >= 0; i--)
        if (dtypes[i] == a || dtypes[i] == b)
            return dtypes[i];
    return a;
}

double convert(double value, tdict_dtype dtype)
{
    if (dtype == TDICT_BOOL)
        return value != 0;
    return promote(dtype, TDICT_FLOAT16) == dtype ? value : trunc(value);
}

entry new_entry(const char *path, tdict_entry_kind kind, tdict_dtype dtype, shape of)
{
    entry made = {path, kind, dtype, of, NEW(cell *, numel(of)), .had_backings = 1 << TDICT_HEAP};
    cell *cells = NEW(cell, numel(of));
    for (int64_t i = 0; i < numel(of); i++) {
        cells[i] = (cell){.dtype = dtype, .leaf_size = numel(of)};
        made.cells[i] = &cells[i];
    }
    return made;
}

entry copy_entry(const entry *from, tdict_backing backing, bool promoted)
{
    entry copy = new_entry(from->path, from->kind, from->dtype, from->shape);
    copy.had_holes = has_holes(from);
    copy.had_backings = 1U << backing;
    for (int64_t i = 0; i < numel(from->shape); i++) {
        const cell *old = from->cells[i];
        if (old)
            *copy.cells[i] = (cell){old->value, promoted ? from->dtype : old->dtype,
                                    .backing = backing, .leaf_size = numel(from->shape)};
        else
            copy.cells[i] = NULL;
    }
    return copy;
}

bool has_holes(const entry *of)
{
    for (int64_t i = 0, count = numel(of->shape); i < count; i++)
        if (!of->cells[i])
            return true;
    return false;
}

static bool is_uniform(const entry *of)
{
    for (int64_t i = 0, count = numel(of->shape); i < count; i++)
        if (!of->cells[i] || of->cells[i]->dtype != of->dtype)
            return false;
    return !of->had_holes && !of->had_other_dtypes;
}

bool has_repeats(const dict *of)
{
    static int64_t search;
    search--; /* negative, to differ from the marks that writes leave */
    for (const entry *e = of->entries; e < of->entries + of->count; e++) {
        for (int64_t i = 0; e->kind != TDICT_NESTED && i < numel(e->shape); i++) {
            if (e->cells[i] && e->cells[i]->mark == search)
                return true;
            if (e->cells[i])
                e->cells[i]->mark = search;
        }
    }
    return false;
}

bool is_regular(const dict *of)
{
    for (int i = 0; i < of->count; i++)
        if (of->entries[i].had_holes)
            return false;
    return true;
}

bool is_under(const char *path, const char *ancestor)
{
    size_t length = strlen(ancestor);
    return strncmp(path, ancestor, length) == 0 && (!path[length] || path[length] == '/');
}

const char *parent_path(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? format("%.*s", (int)(slash - path), path) : NULL;
}

dict *new_dict(shape batch)
{
    dict *made = NEW(dict, 1);
    made->batch = batch;
    return made;
}

dict *same_cells(const dict *of)
{
    return memcpy(NEW(dict, 1), of, sizeof *of);
}

entry *find(const dict *in, const char *path)
{
    for (int i = 0; i < in->count; i++)
        if (strcmp(in->entries[i].path, path) == 0)
            return (entry *)&in->entries[i];
    return NULL;
}

void erase(dict *in, const char *path)
{
    int kept = 0;
    for (int i = 0; i < in->count; i++)
        if (!is_under(in->entries[i].path, path))
            in->entries[kept++] = in->entries[i];
    in->count = kept;
}

shape holder_batch(const dict *in, const char *path)
{
    while ((path = parent_path(path)))
        if (find(in, path))
            return find(in, path)->shape;
    return in->batch;
}

void put(dict *in, entry added)
{
    const char *parent = parent_path(added.path);
    if (parent && !find(in, parent))
        put(in, new_entry(parent, TDICT_NESTED, 0, holder_batch(in, parent)));
    erase(in, added.path);
    if (in->count == MAX_ENTRIES)
        abort();
    in->entries[in->count++] = added;
}

void put_dict(dict *in, const char *path, const dict *nested)
{
    put(in, new_entry(path, TDICT_NESTED, 0, nested->batch));
    for (int i = 0; i < nested->count; i++) {
        entry moved = nested->entries[i];
        moved.path = format("%s/%s", path, moved.path);
        put(in, moved);
    }
    in->vague |= nested->vague;
}

dict *nested_dict(const dict *in, const char *path)
{
    dict *nested = new_dict(find(in, path)->shape);
    for (int i = 0; i < in->count; i++) {
        entry moved = in->entries[i];
        if (is_under(moved.path, path) && strcmp(moved.path, path) != 0) {
            moved.path += strlen(path) + 1;
            put(nested, moved);
        }
    }
    return nested;
}

selection new_selection(shape batch)
{
    return (selection){batch, NEW(int64_t, numel(batch))};
}

selection in_order(shape batch)
{
    selection all = new_selection(batch);
    for (int64_t i = 0; i < numel(batch); i++)
        all.from[i] = i;
    return all;
}

selection narrowed(shape batch, int dim, int64_t start, int64_t length)
{
    selection piece = new_selection(with_dim(without_dim(batch, dim), dim, length));
    for (int64_t i = 0; i < numel(piece.batch); i++) {
        shape at = coordinates(piece.batch, i);
        at.dims[dim] += start;
        piece.from[i] = position_at(batch, at);
    }
    return piece;
}

dict *select_from(const dict *of, selection chosen)
{
    dict *view = new_dict(chosen.batch);
    view->vague = of->vague;
    for (const entry *from = of->entries; from < of->entries + of->count; from++) {
        shape inner = tail(from->shape, of->batch.rank);
        entry to = *from;
        to.shape = concat(chosen.batch, inner);
        int64_t count = numel(to.shape), width = numel(inner), present = 0;
        to.cells = NEW(cell *, count);
        for (int64_t i = 0; i < count; i++) {
            cell *one = to.cells[i] = from->cells[chosen.from[i / width] * width + i % width];
            if (one)
                to.dtype = present++ ? promote(to.dtype, one->dtype) : one->dtype;
        }
        to.had_other_dtypes |= !is_uniform(from);
        view->vague |= !count && !is_uniform(from);
        if (present || !count)
            view->entries[view->count++] = to;
    }
    return view;
}

/* Put the cells of `part` in place, from `start` along `dim`. */
static void lay_part(entry *whole, const entry *part, int dim, int64_t start)
{
    selection place = narrowed(whole->shape, dim, start, part->shape.dims[dim]);
    for (int64_t i = 0; i < numel(part->shape); i++)
        whole->cells[place.from[i]] = part->cells[i];
    whole->had_other_dtypes |= part->had_other_dtypes || part->dtype != whole->dtype;
    whole->dtype = promote(whole->dtype, part->dtype);
    whole->had_holes |= part->had_holes;
    whole->had_read_only |= part->had_read_only;
    whole->had_backings |= part->had_backings;
}

static bool cat_entry(dict *joined, entry whole, dict *const *parts, int count, int dim)
{
    bool alike = true;
    whole.shape.dims[dim] = joined->batch.dims[dim];
    whole.cells = NEW(cell *, numel(whole.shape));
    int64_t start = 0;
    for (int p = 0; p < count; start += parts[p++]->batch.dims[dim]) {
        const entry *part = find(parts[p], whole.path);
        alike &= part && part->dtype == whole.dtype;
        if (!part)
            whole.had_holes = true;
        else if (part->kind == whole.kind &&
                 same_shape(without_dim(part->shape, dim), without_dim(whole.shape, dim)))
            lay_part(&whole, part, dim, start);
        else
            return false;
    }
    joined->vague |= !alike && !numel(whole.shape);
    put(joined, whole);
    return true;
}

dict *cat_dicts(dict *const *parts, int count, int dim)
{
    dict *joined = new_dict(parts[0]->batch);
    for (int p = 0; p < count; p++) {
        if (!same_shape(without_dim(parts[p]->batch, dim), without_dim(joined->batch, dim)))
            return NULL;
        joined->batch.dims[dim] += p ? parts[p]->batch.dims[dim] : 0;
        joined->vague |= parts[p]->vague;
    }
    for (int p = 0; p < count; p++)
        for (const entry *e = parts[p]->entries; e < parts[p]->entries + parts[p]->count; e++)
            if (!find(joined, e->path) && !cat_entry(joined, *e, parts, count, dim))
                return NULL;
    return joined;
}

dict *stack_dicts(dict *const *parts, int count, int dim)
{
    dict **slices = NEW(dict *, count);
    for (int p = 0; p < count; p++)
        slices[p] = select_from(parts[p], in_order(with_dim(parts[p]->batch, dim, 1)));
    return cat_dicts(slices, count, dim);
}
