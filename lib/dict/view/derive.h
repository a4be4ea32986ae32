/* Applying a map to a handle of any kind: the one way in which batch views are made. */
#ifndef TDI_DICT_VIEW_DERIVE_H
#define TDI_DICT_VIEW_DERIVE_H

#include "dict/core/handle.h"

typedef enum tdi_derivation {
    TDI_AS_VIEW,  /* new handles throughout, locked where the source is */
    TDI_AS_INDEX, /* the same, but a stack's members that the map leaves whole stay themselves */
    TDI_AS_SUB,   /* the same, and the other members become sub-dicts */
    TDI_AS_COPY   /* new, unlocked handles, for the parents of sub-dicts too */
} tdi_derivation;

tdict_status tdi_derive(const tdict *td, const tdi_map *map, tdi_derivation how, tdict **out);

/* `td[:, position]` along `dim`, as tdict_index() gives it. */
tdict_status tdi_derive_slice(const tdict *td, int dim, int64_t position, tdict **out);

/* Whether a derived handle has picks, and so must not leave the library. */
bool tdi_has_picks(const tdict *td);

/* Rebuild a stack or sub-dict around the results of `transform` on its members or parent. */
typedef tdict_status tdi_transform_fn(const tdict *td, const void *context, tdict **out);
tdict_status tdi_transform_parts(const tdict *td, tdi_transform_fn *transform, const void *context,
                                 tdict **out);

/* The batch rank of `td` through a map that may be NULL. */
static inline int tdi_rank_through(const tdict *td, const tdi_map *map)
{
    return td->map.rank + (map ? map->rank - map->base_rank : 0);
}

/* A handle seen through a map that has not been applied, reduced to a dense dict or a stack. For a
 * dense dict this allocates nothing. */
typedef struct tdi_cursor {
    const tdict *td;
    const tdi_map *pending; /* still to be applied to the children; NULL for none, and in a stack */
    const tdi_map *map;     /* as td->map would be */
    tdict *temporary;
    tdi_map composed;
} tdi_cursor;

static inline void tdi_cursor_close(tdi_cursor *at)
{
    tdi_release_at(&at->temporary);
    tdi_map_clear(&at->composed);
}

#define TDI_CURSOR(name)                                                                           \
    TDI_CLEANUP(tdi_cursor_close) tdi_cursor name;                                                 \
    (name).temporary = NULL;                                                                       \
    (name).composed.picks = NULL

tdict_status tdi_cursor_resolve(tdi_cursor *at);

static inline tdict_status tdi_cursor_open(tdi_cursor *at, const tdict *td, const tdi_map *pending)
{
    at->td = td;
    at->pending = pending;
    at->map = pending ? pending : &td->map;
    if (pending ? td->identity && pending->base_rank == td->map.rank : !td->parent)
        return TDICT_OK;
    return tdi_cursor_resolve(at);
}

static inline tdict_shape tdi_cursor_batch(const tdi_cursor *at)
{
    return tdi_map_shape(at->map);
}

static inline bool tdi_cursor_is_stack(const tdi_cursor *at)
{
    return at->td->kind == TDICT_LAZY_STACK;
}

tdi_field *tdi_cursor_dim_name(const tdi_cursor *at, int dim);

#endif
