/* An entry worked out for one view: where each of its elements is. */
#ifndef TDI_DICT_CORE_LEAF_H
#define TDI_DICT_CORE_LEAF_H

#include "dict/core/handle.h"

/* A leaf as it was bound or laid out, before any view was taken of it. It moves as one. */
typedef struct tdi_whole {
    int64_t start;
    int64_t bytes; /* 0 if the view is the whole leaf; -1 if larger, but of unknown size */
} tdi_whole;

/* Borrows everything. For a non-tensor entry, the dtype is 0 and "bytes" are cells. */
typedef struct tdi_leaf {
    tdi_storage *storage;   /* NULL for the caller's memory */
    const tdi_field *field; /* for messages; NULL unless it came from an entry */
    char *base;
    int64_t offset;
    tdict_dtype dtype;
    tdict_device device;
    tdi_whole whole;
    tdi_lineage *lineage[2]; /* nearest first, for an entry or tensor that is made of it */
    bool read_only;
    bool is_stale;     /* and so read-only: it has moved, and this view could not follow */
    bool is_literal;   /* see tdi_side */
    bool is_unbatched; /* its last dims are its own: as many as `field` has, or else all */
    tdi_picks *picks;
    int64_t first_pick;
    int64_t pick_stride[TDICT_MAX_RANK]; /* for each coordinate of a pick */
    int rank;
    int64_t size[TDICT_MAX_RANK];
    int64_t stride[TDICT_MAX_RANK];
    int64_t pick_step[TDICT_MAX_RANK];
} tdi_leaf;

/* The stacks passed on the way to a member's entry, innermost first. */
typedef struct tdi_stack_position {
    const struct tdi_stack_position *outer;
    int dim;
    int64_t position, count;
} tdi_stack_position;

static inline tdict_shape tdi_leaf_shape(const tdi_leaf *leaf)
{
    return tdi_shape_of(leaf->rank, leaf->size);
}

static inline bool tdi_leaf_is_text(const tdi_leaf *leaf)
{
    return !leaf->dtype;
}

static inline int64_t tdi_leaf_bytes(const tdi_leaf *leaf)
{
    return tdi_numel(tdi_leaf_shape(leaf)) * tdi_item_size(leaf->dtype);
}

/* Whether the elements along a dim share memory. */
static inline bool tdi_leaf_is_expanded(const tdi_leaf *leaf, int dim)
{
    return leaf->size[dim] > 1 && !leaf->stride[dim] && !leaf->pick_step[dim];
}

/* Where the entry is now, if it has moved since it was put in the table of `td`. */
tdict_status tdi_leaf_of_entry(const tdict *td, const tdi_entry *entry, const tdi_map *map,
                               tdi_leaf *leaf);
/* The same, for a caller that will touch the data: storage that is made on first use is made. */
tdict_status tdi_leaf_with_data(const tdict *td, const tdi_entry *entry, const tdi_map *map,
                                tdi_leaf *leaf);
/* For a leaf that will outlive the call: give it the lineage to follow later moves of `td`. */
tdict_status tdi_leaf_inherit_lineage(const tdict *td, const tdi_entry *entry, tdi_leaf *leaf);
tdict_status tdi_leaf_of_array(const tdict_array *array, tdi_leaf *leaf);
void tdi_leaf_row_major(tdi_storage *storage, tdict_dtype dtype, tdict_shape shape, tdi_leaf *leaf);

/* These two are for a leaf that has storage and no picks. The entry reuses `like` if it can. */
void tdi_leaf_to_array(const tdi_leaf *leaf, tdict_array *array);
tdict_status tdi_leaf_to_entry(const tdi_leaf *leaf, tdi_name name, tdi_field *like,
                               tdict_shape batch, tdi_entry *entry);

/* Where the leaf that began at `start` has gone, for a view with this lineage; or NULL. */
const tdi_forward *tdi_forward_for(tdi_lineage *const lineage[2], tdi_storage *storage,
                                   int64_t start);

/* Follow forwards to where the leaf is now. A leaf without elements stays where it is. */
void tdi_leaf_follow(tdi_leaf *leaf);

/* The storage that tdi_leaf_of_entry() would give. */
tdi_storage *tdi_entry_storage(const tdict *td, const tdi_entry *entry);

/* Whether it has every element of its whole leaf, once. */
bool tdi_leaf_is_whole(const tdi_leaf *leaf);

bool tdi_leaf_is_row_major(const tdi_leaf *leaf);

/* The bytes that one pick spans, gaps included, from `base + *low` on. It must have elements. */
int64_t tdi_leaf_extent(const tdi_leaf *leaf, int64_t *low);

/* Where pick number `pick` and the element at `coords` are, from `base`. */
int64_t tdi_leaf_pick_offset(const tdi_leaf *leaf, int64_t pick);
int64_t tdi_leaf_offset(const tdi_leaf *leaf, const int64_t *coords);

/* Keep `length` positions of a dim, from `start` on. */
void tdi_leaf_narrow(tdi_leaf *leaf, int dim, int64_t start, int64_t length);

/* Hold a dim at `position`, and drop it. */
void tdi_leaf_select(tdi_leaf *leaf, int dim, int64_t position);

/* The shape that a member's entry has in the stacks around it. */
tdict_status tdi_stacked_shape(tdict_shape shape, const tdi_stack_position *stacks, tdi_dims *out);

/* Broadcast `leaf` to `whole` as NumPy does, then select the member that `stacks` leads to. */
tdict_status tdi_leaf_fit(tdi_leaf *leaf, tdict_shape whole, const tdi_stack_position *stacks);

/* Whether a map takes a run of adjacent rows of its table, in order; and if so which. */
static inline bool tdi_row_span(const tdi_table *table, const tdi_map *map, int64_t *first,
                                int64_t *count)
{
    int64_t start = 0, rows = 1;
    for (int axis = 0; axis < map->base_rank; axis++)
        start += map->start[axis] * table->row_stride[axis];
    for (int d = map->rank - 1; d >= 0; d--) {
        int axis = map->axis[d];
        if (map->size[d] != 1 && (axis < 0 || map->step[d] * table->row_stride[axis] != rows))
            return false;
        rows *= map->size[d];
    }
    *first = rows ? start : 0;
    *count = rows;
    return !map->picks;
}

#endif
