#include "dict/core/map.h"

#include <inttypes.h>
#include <string.h>

const tdi_map tdi_identity_map;

tdict_status tdi_picks_new(int64_t count, int width, tdi_picks **out)
{
    tdi_picks *picks = NULL;
    if (count <= TDI_MAX_BYTES / (TDICT_MAX_RANK * (int64_t)sizeof(int64_t)))
        picks = malloc(sizeof *picks + (size_t)(count * width) * sizeof(int64_t));
    if (!picks)
        return tdi_fail(TDICT_E_NO_MEMORY, "no memory for an index of %" PRId64 " rows", count);
    *picks = (tdi_picks){.refs = 1, .count = count, .width = width};
    *out = picks;
    return TDICT_OK;
}

void tdi_picks_release(tdi_picks *picks)
{
    if (picks && tdi_ref_drop(&picks->refs, 1))
        free(picks);
}

void tdi_picks_find_bounds(tdi_picks *picks)
{
    if (picks->width != 1 || !picks->count)
        return;
    int64_t min = picks->coords[0], max = min;
    bool rising = true;
    for (int64_t i = 1; i < picks->count; i++) {
        int64_t coordinate = picks->coords[i];
        rising &= coordinate > max;
        min = TDI_MIN(min, coordinate);
        max = TDI_MAX(max, coordinate);
    }
    picks->min = min;
    picks->max = max;
    picks->distinct |= rising;
}

void tdi_map_push_picks(tdi_map *map, tdict_shape shape, tdi_picks *picks)
{
    int64_t steps[TDICT_MAX_RANK];
    tdi_row_major_strides(shape, 1, steps);
    for (int d = 0; d < shape.rank; d++)
        tdi_map_push(map, shape.dims[d], TDI_PICK_AXIS, steps[d]);
    if (!shape.rank) { /* a single pick is just a place to start */
        for (int k = 0; k < picks->width; k++)
            map->start[map->pick_axis[k]] += picks->coords[k];
        return;
    }
    tdi_ref_add(&picks->refs, 1);
    map->picks = picks;
}

void tdi_map_through_picks(tdi_map *map, tdict_shape shape, tdi_picks *picks)
{
    tdi_map_begin(map, picks->width);
    for (int k = 0; k < picks->width; k++)
        map->pick_axis[k] = (int16_t)k;
    tdi_map_push_picks(map, shape, picks);
}

bool tdi_map_is_identity(const tdi_map *map, tdict_shape base)
{
    if (map->rank != map->base_rank)
        return false;
    for (int d = 0; d < map->rank; d++)
        if (map->axis[d] != d || map->step[d] != 1 || map->start[d] ||
            (map->size[d] != base.dims[d] && map->size[d] != TDI_RAGGED))
            return false;
    return true;
}

static int count_pick_dims(const tdi_map *map)
{
    int count = 0;
    for (int d = 0; d < map->rank; d++)
        count += map->axis[d] == TDI_PICK_AXIS;
    return count;
}

int tdi_map_source_dim(const tdi_map *map, int dim)
{
    if (dim >= map->rank)
        return dim - map->rank + map->base_rank;
    if (map->axis[dim] != TDI_PICK_AXIS)
        return map->axis[dim];
    return map->picks->width == 1 && count_pick_dims(map) == 1 ? map->pick_axis[0] : TDI_NO_AXIS;
}

/* Start `out` at the origin of `map`, with no dims and no reference to the picks yet. */
static inline void copy_origin(tdi_map *out, const tdi_map *map)
{
    out->rank = 0;
    out->base_rank = map->base_rank;
    out->picks = NULL;
    out->first_pick = map->first_pick;
    for (int axis = 0; axis < map->base_rank; axis++)
        out->start[axis] = map->start[axis];
}

/* Let `out` use the picks of `map`. If no dim runs through them any more, the pick at its origin,
 * if there is one, is added to its start instead. */
static void inherit_picks(tdi_map *out, const tdi_map *map)
{
    tdi_picks *picks = map->picks;
    if (count_pick_dims(out)) {
        memcpy(out->pick_axis, map->pick_axis, (size_t)picks->width * sizeof *out->pick_axis);
        tdi_ref_add(&picks->refs, 1);
        out->picks = picks;
        return;
    }
    for (int k = 0; out->first_pick < picks->count && k < picks->width; k++)
        out->start[map->pick_axis[k]] += picks->coords[out->first_pick * picks->width + k];
    out->first_pick = 0;
}

/* Whether `inner` only renumbers the axes that the picks of `outer` name. */
static bool passes_picks_through(const tdi_map *outer, const tdi_map *inner)
{
    for (int k = 0; k < outer->picks->width; k++)
        if (inner->axis[outer->pick_axis[k]] < 0 || inner->step[outer->pick_axis[k]] != 1)
            return false;
    return !inner->picks;
}

/* Add to `coords` the base coordinates of pick `pick` of `outer`, seen through `inner`. */
static void resolve_pick(const tdi_map *outer, int64_t pick, const tdi_map *inner,
                         int64_t inner_pick, int64_t *coords)
{
    for (int k = 0; k < outer->picks->width; k++) {
        int middle = outer->pick_axis[k], axis = inner->axis[middle];
        int64_t move = outer->picks->coords[pick * outer->picks->width + k] * inner->step[middle];
        if (axis >= 0)
            coords[axis] += move;
        else if (axis == TDI_PICK_AXIS)
            inner_pick += move;
    }
    for (int k = 0; inner->picks && k < inner->picks->width; k++)
        coords[inner->pick_axis[k]] += inner->picks->coords[inner_pick * inner->picks->width + k];
}

/* Make one table of picks for every dim of `out` that runs through either map's. */
static tdict_status merge_picks(tdi_map *out, const tdi_map *outer, const tdi_map *inner)
{
    int width = 0, dims[TDICT_MAX_RANK] = {0};
    for (int k = 0; inner->picks && k < inner->picks->width; k++)
        out->pick_axis[width++] = inner->pick_axis[k];
    for (int k = 0; k < outer->picks->width; k++)
        if (inner->axis[outer->pick_axis[k]] >= 0)
            out->pick_axis[width++] = inner->axis[outer->pick_axis[k]];
    tdi_dims grid = {0};
    for (int d = 0; d < out->rank; d++) {
        if (out->axis[d] == TDI_PICK_AXIS) {
            dims[grid.rank] = d;
            grid.size[grid.rank++] = out->size[d];
        }
    }
    tdict_shape shape = tdi_dims_shape(&grid);
    TDI_TRY(tdi_shape_check(shape, 1));
    TDI_TRY(tdi_picks_new(tdi_numel(shape), width, &out->picks));

    int64_t at[TDICT_MAX_RANK] = {0}, steps[TDICT_MAX_RANK];
    for (int64_t i = 0; i < out->picks->count; i++, tdi_next_coords(at, shape)) {
        int64_t pick = outer->first_pick, inner_pick = out->first_pick;
        for (int g = 0; g < grid.rank; g++) {
            bool of_outer = dims[g] < outer->rank && outer->axis[dims[g]] == TDI_PICK_AXIS;
            *(of_outer ? &pick : &inner_pick) += at[g] * out->step[dims[g]];
        }
        int64_t coords[TDICT_MAX_RANK] = {0};
        resolve_pick(outer, pick, inner, inner_pick, coords);
        for (int k = 0; k < width; k++)
            out->picks->coords[i * width + k] = coords[out->pick_axis[k]];
    }
    tdi_picks_find_bounds(out->picks);
    tdi_row_major_strides(shape, 1, steps);
    for (int g = 0; g < grid.rank; g++)
        out->step[dims[g]] = steps[g];
    out->first_pick = 0;
    return TDICT_OK;
}

static tdict_status compose_picks(tdi_map *out, const tdi_map *outer, const tdi_map *inner)
{
    if (!outer->picks) {
        inherit_picks(out, inner);
        return TDICT_OK;
    }
    if (!passes_picks_through(outer, inner))
        return merge_picks(out, outer, inner);
    out->first_pick = outer->first_pick;
    inherit_picks(out, outer);
    for (int k = 0; k < outer->picks->width; k++)
        out->pick_axis[k] = inner->axis[outer->pick_axis[k]];
    return TDICT_OK;
}

tdict_status tdi_map_compose(tdi_map *out, const tdi_map *outer, const tdi_map *inner)
{
    copy_origin(out, inner);
    int rank = outer->rank + inner->rank - outer->base_rank;
    if (TDI_UNLIKELY(rank > TDICT_MAX_RANK))
        return tdi_rank_check(rank);
    for (int middle = 0; middle < outer->base_rank; middle++)
        tdi_map_advance(out, inner->axis[middle], outer->start[middle] * inner->step[middle]);
    for (int d = 0; d < outer->rank; d++) {
        int middle = outer->axis[d];
        if (middle < 0)
            tdi_map_push(out, outer->size[d], middle, outer->step[d]);
        else
            tdi_map_push(out, outer->size[d] == TDI_RAGGED ? inner->size[middle] : outer->size[d],
                         inner->axis[middle], outer->step[d] * inner->step[middle]);
    }
    for (int middle = outer->base_rank; middle < inner->rank; middle++)
        tdi_map_push(out, inner->size[middle], inner->axis[middle], inner->step[middle]);
    return outer->picks || inner->picks ? compose_picks(out, outer, inner) : TDICT_OK;
}

tdict_status tdi_map_widen(tdi_map *out, const tdi_map *map, tdict_shape base)
{
    tdi_map whole;
    tdi_map_identity(&whole, base);
    return tdi_map_compose(out, map, &whole);
}

void tdi_map_fix(tdi_map *out, const tdi_map *map, int dim, int64_t position)
{
    copy_origin(out, map);
    tdi_map_advance(out, map->axis[dim], position * map->step[dim]);
    for (int d = 0; d < map->rank; d++)
        if (d != dim)
            tdi_map_push(out, map->size[d], map->axis[d], map->step[d]);
    if (map->picks)
        inherit_picks(out, map);
}

void tdi_map_select(tdi_map *out, tdict_shape base, int dim, int64_t position)
{
    tdi_map_begin(out, dim + 1);
    tdi_map_push_whole(out, base, 0, dim);
    out->start[dim] = position;
}

void tdi_map_narrow(tdi_map *out, tdict_shape base, int dim, int64_t start, int64_t length)
{
    tdi_map_select(out, base, dim, length ? start : 0);
    tdi_map_push(out, length, dim, 1);
}

tdict_status tdi_map_expand(tdi_map *out, tdict_shape base, tdict_shape shape)
{
    tdi_map_begin(out, base.rank);
    int added = shape.rank - base.rank;
    bool fits = added >= 0;
    for (int d = 0; fits && d < shape.rank; d++) {
        int axis = d < added ? TDI_NO_AXIS : d - added;
        bool kept = axis >= 0 && base.dims[axis] == shape.dims[d];
        fits = kept || (shape.dims[d] >= 0 && (axis < 0 || base.dims[axis] == 1));
        tdi_map_push(out, shape.dims[d], axis, kept);
    }
    if (!fits)
        return tdi_fail(TDICT_E_SHAPE, "batch size %s does not broadcast to %s", TDI_SHOW(base),
                        TDI_SHOW(shape));
    return TDICT_OK;
}
