/* A map from the batch coordinates of a view to those of its base. Every index and every shape
 * operation but a reshape is one, and a map of a map is again one map.
 *
 * Each dim of the view steps along one base dim, or along none, or through a table of "picks": the
 * base coordinates that index arrays and masks chose. A base with more dims than the map covers
 * keeps the others, after those of the view; that is how a nested dict keeps its extra dims. */
#ifndef TDI_DICT_CORE_MAP_H
#define TDI_DICT_CORE_MAP_H

#include "base/shape.h"

enum { TDI_NO_AXIS = -1, TDI_PICK_AXIS = -2 };

typedef struct tdi_picks {
    tdi_refs refs;
    int64_t count;
    int width;        /* coordinates in each pick */
    bool distinct;    /* known not to repeat */
    int64_t min, max; /* bounds on the coordinates, if the width is 1 */
    int64_t coords[];
} tdi_picks;

typedef struct tdi_map {
    int rank, base_rank;
    tdi_picks *picks; /* a reference; NULL unless some dim has TDI_PICK_AXIS */
    int64_t first_pick;
    int16_t axis[TDICT_MAX_RANK];      /* for each dim of the view */
    int16_t pick_axis[TDICT_MAX_RANK]; /* the base dim of each coordinate in a pick */
    int64_t size[TDICT_MAX_RANK];      /* TDI_RAGGED: the whole of the base dim */
    int64_t step[TDICT_MAX_RANK];
    int64_t start[TDICT_MAX_RANK]; /* for each dim of the base */
} tdi_map;

/* Covers no dims, and so changes nothing. */
extern const tdi_map tdi_identity_map;

tdict_status tdi_picks_new(int64_t count, int width, tdi_picks **out);
void tdi_picks_release(tdi_picks *picks);

/* Fill in the bounds, and set `distinct` if the coordinates are strictly increasing. */
void tdi_picks_find_bounds(tdi_picks *picks);

static inline void tdi_picks_release_at(tdi_picks **picks)
{
    tdi_picks_release(*picks);
}

#define TDI_AUTO_PICKS TDI_CLEANUP(tdi_picks_release_at)

static inline void tdi_map_clear(tdi_map *map)
{
    if (map->picks)
        tdi_picks_release(TDI_TAKE(map->picks));
}

/* Only the parts in use are ever written: clearing a whole map would double the cost of a view. */
#define TDI_MAP(name)                                                                              \
    TDI_CLEANUP(tdi_map_clear) tdi_map name;                                                       \
    (name).picks = NULL

static inline tdict_shape tdi_map_shape(const tdi_map *map)
{
    return tdi_shape_of(map->rank, map->size);
}

/* Begin a map of rank 0 at the origin of its base. */
static inline void tdi_map_begin(tdi_map *map, int base_rank)
{
    map->rank = 0;
    map->base_rank = base_rank;
    map->picks = NULL;
    map->first_pick = 0;
    map->start[0] = map->start[1] = 0;
    for (int axis = 2; axis < base_rank; axis++)
        map->start[axis] = 0;
}

/* Append a dim, for which the caller knows that there is room. */
static inline void tdi_map_push(tdi_map *map, int64_t size, int axis, int64_t step)
{
    map->size[map->rank] = size;
    map->axis[map->rank] = (int16_t)axis;
    map->step[map->rank++] = step;
}

/* Append base dims [from, to) whole. */
static inline void tdi_map_push_whole(tdi_map *map, tdict_shape base, int from, int to)
{
    for (int axis = from; axis < to; axis++)
        tdi_map_push(map, base.dims[axis], axis, 1);
}

static inline void tdi_map_identity(tdi_map *map, tdict_shape base)
{
    tdi_map_begin(map, base.rank);
    tdi_map_push_whole(map, base, 0, base.rank);
}

/* Move the view's origin `distance` along an axis. */
static inline void tdi_map_advance(tdi_map *map, int axis, int64_t distance)
{
    if (axis >= 0)
        map->start[axis] += distance;
    else if (axis == TDI_PICK_AXIS)
        map->first_pick += distance;
}

/* Append `shape` as dims that run through `picks` in row-major order. Takes a reference. */
void tdi_map_push_picks(tdi_map *map, tdict_shape shape, tdi_picks *picks);

/* The map that is nothing but `picks`, over the leading base dims, arranged in `shape`. */
void tdi_map_through_picks(tdi_map *map, tdict_shape shape, tdi_picks *picks);

bool tdi_map_is_identity(const tdi_map *map, tdict_shape base);

/* The base dim whose name a dim of the view inherits, or TDI_NO_AXIS. */
int tdi_map_source_dim(const tdi_map *map, int dim);

/* In what follows `out` is overwritten, and is not an input. */

/* `outer` applied to the view that `inner` gives. */
tdict_status tdi_map_compose(tdi_map *out, const tdi_map *outer, const tdi_map *inner);

/* `map`, spelled out to cover all of `base`. */
tdict_status tdi_map_widen(tdi_map *out, const tdi_map *map, tdict_shape base);

/* `map` with one of its dims held at `position`, and gone. */
void tdi_map_fix(tdi_map *out, const tdi_map *map, int dim, int64_t position);

/* The maps for `td[:, position]` and `td[:, start : start + length]` along `dim`. */
void tdi_map_select(tdi_map *out, tdict_shape base, int dim, int64_t position);
void tdi_map_narrow(tdi_map *out, tdict_shape base, int dim, int64_t start, int64_t length);

/* The map that stretches `base` to `shape`, aligned on the right. */
tdict_status tdi_map_expand(tdi_map *out, tdict_shape base, tdict_shape shape);

#endif
