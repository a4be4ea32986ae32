/* The handle behind `tdict *`, and how handles own one another. */
#ifndef TDI_DICT_CORE_HANDLE_H
#define TDI_DICT_CORE_HANDLE_H

#include "dict/core/map.h"
#include "dict/core/table.h"

#include <tdict/dict.h>
#include <tdict/view.h>

/* References to handles: a dense dict's children (with NULL gaps), a stack's members, or the pieces
 * of a split. */
struct tdict_list {
    tdi_refs refs;
    size_t count, capacity;
    size_t first_gap; /* no gap comes before it */
    tdict *items[];
};

struct tdict {
    tdict_kind kind;
    bool locked;
    bool identity;       /* dense: `map` changes nothing */
    bool immovable;      /* it is locked, and all that it has is shared, so none of it can move */
    bool borrows_frozen; /* `frozen` is that of the dict which it is a view of */
    int stack_dim;
    tdi_refs refs;

    tdi_table *table;    /* dense */
    tdict *parent;       /* sub-dict; never itself a sub-dict */
    tdi_field *dim_name; /* stack */

    /* A dense dict's nested dicts, or a stack's members. Call tdi_load_children() before reading
     * it. */
    tdict_list *_Atomic children;
    /* A locked dense dict's children as they stand, in the table's coordinates, and never handed
     * out. Its views share these and make children of their own only when asked for one, which is
     * why they cost the same however deep the dict is. */
    tdict_list *frozen;

    /* What other handles assume of this one. */
    atomic_uint nestings;  /* dense dicts that it is nested in */
    atomic_uint users;     /* stacks and sub-dicts made of it */
    atomic_uint locks;     /* those among all these that are locked */
    atomic_int owner_rank; /* the longest batch size of the dense ones */
    atomic_int level;      /* how deep it lies */

    /* Dense: the dicts that it is a view of. It is cleared when the handle gets a table of its
     * own. */
    tdi_lineage *lineage;
    /* Made with its first view: the ancestor that stands for it, and the lineage that its views
     * get, which is that ancestor followed by `lineage`. */
    tdi_ancestor *_Atomic ancestor;
    tdi_lineage *_Atomic views_lineage;

    uint64_t changed;   /* a tdi_new_walk() from the last change of its structure */
    uint64_t last_walk; /* see tdi_seen_before() */

    /* To the table's coordinates, or the parent's. A stack uses only the shape. Dense handles have
     * picks only for the length of one call. */
    tdi_map map;
};

static inline tdict_shape tdi_batch(const tdict *td)
{
    return tdi_map_shape(&td->map);
}

/* A range of a dict's rows has its runs too, but no other view does. */
static inline tdi_runs tdi_runs_of(const tdict *td)
{
    const tdi_map *map = &td->map;
    if (TDI_LIKELY(!td->table || !td->table->runs.length))
        return (tdi_runs){0};
    tdi_runs runs = td->table->runs;
    if (td->identity)
        return runs;
    if (!map->rank || map->base_rank != 1 || map->picks || map->axis[0] || map->step[0] != 1)
        return (tdi_runs){0};
    return (tdi_runs){runs.length, (runs.phase + map->start[0]) % runs.length};
}

static inline void tdi_release_at(tdict **td)
{
    if (*td)
        tdict_release(*td);
}

static inline void tdi_list_release_at(tdict_list **list)
{
    tdict_list_release(*list);
}

static inline void tdi_keys_release_at(tdict_key_list **keys)
{
    tdict_key_list_release(*keys);
}

#define TDI_AUTO_KEYS TDI_CLEANUP(tdi_keys_release_at)
#define TDI_AUTO_DICT TDI_CLEANUP(tdi_release_at)
#define TDI_AUTO_LIST TDI_CLEANUP(tdi_list_release_at)

/* The reference count is not part of a dict's value. */
static inline tdict *tdi_retain_const(const tdict *td)
{
    return tdict_retain((tdict *)td);
}

/* A handle with nothing in it; its map is the caller's to set. */
tdict_status tdi_handle_new(tdict_kind kind, tdict **out);

/* These three take over the reference that they are given, even when they fail. */
tdict_status tdi_dense_new(tdi_table *table, tdict **out);
tdict_status tdi_stack_new(tdict_list *members, int dim, tdi_field *dim_name, tdict **out);
void tdi_set_children(tdict *td, tdict_list *children);

/* A sub-dict through `map`. A sub-dict of a sub-dict gets the same parent. */
tdict_status tdi_sub_new(const tdict *parent, const tdi_map *map, tdict **out);

tdict_status tdi_make_views_lineage(const tdict *td);

/* The lineage of whatever is taken from a dense dict now, borrowed. */
static inline tdict_status tdi_lineage_of_views(const tdict *td, tdi_lineage **out)
{
    bool is_ancestor = !td->immovable;
    if (is_ancestor && !td->views_lineage)
        TDI_TRY(tdi_make_views_lineage(td));
    *out = is_ancestor ? td->views_lineage : td->lineage;
    return TDICT_OK;
}

/* Both take the reference over, which may be NULL. */
void tdi_set_lineage(tdict *td, tdi_lineage *lineage);
void tdi_set_ancestor(tdict *td, tdi_ancestor *ancestor);

/* `count` NULL items. */
tdict_status tdi_list_new(size_t count, tdict_list **out);

/* Make room for one more item in a list that may be NULL and is not shared. */
tdict_status tdi_list_reserve(tdict_list **list);

/* Record, or forget, that `owner` holds `child`. */
void tdi_link(const tdict *owner, tdict *child);
void tdi_unlink(const tdict *owner, tdict *child);

tdict_status tdi_thaw_children(const tdict *td);

/* Make sure that td->children is there to be read; it stays NULL if there are none. */
static inline tdict_status tdi_load_children(const tdict *td)
{
    return td->frozen && !td->children ? tdi_thaw_children(td) : TDICT_OK;
}

/* For a look at keys and storage, which the frozen children have too. May be NULL. */
static inline const tdict_list *tdi_children_to_read(const tdict *td)
{
    return td->frozen ? td->frozen : td->children;
}

/* Whether `test` holds for one of those, or for a member of a stack. */
static inline bool tdi_any_child(const tdict *td, bool (*test)(const tdict *child))
{
    const tdict_list *children = tdi_children_to_read(td);
    for (size_t i = 0; children && i < children->count; i++)
        if (children->items[i] && test(children->items[i]))
            return true;
    return false;
}

static inline size_t tdi_child_count(const tdict *td)
{
    const tdict_list *children = td->children;
    return children ? children->count : 0;
}

static inline tdict *tdi_child_at(const tdict *td, size_t position)
{
    const tdict_list *children = td->children;
    return children->items[position];
}

/* Loop over the children or members of a handle, after tdi_load_children(). */
#define TDI_EACH_CHILD(child, td)                                                                  \
    for (size_t child##_at = 0; child##_at < tdi_child_count(td); child##_at++)                    \
        for (tdict * (child) = tdi_child_at(td, child##_at); (child); (child) = NULL)

/* The nested dict of an entry, borrowed. */
tdict_status tdi_child(const tdict *td, const tdi_entry *entry, tdict **out);

/* A member or child that is about to be changed or handed out, borrowed. */
tdict *tdi_member_to_change(const tdict *stack, size_t position);

/* Whether the walk with this number has reached `td` already. It marks the handle, so it is only
 * for walks that change structure, which no other thread may run beside. */
uint64_t tdi_new_walk(void);
bool tdi_seen_before(tdict *td, uint64_t walk);

/* A number that grows whenever the structure of `td`, or of anything in it, changes. */
uint64_t tdi_last_change(const tdict *td);

int tdi_level(const tdict *td);
tdict_status tdi_level_check(int level);

/* Check that `value` can go inside `owner` (NULL for a new stack) with no cycle and not too
 * deep. */
tdict_status tdi_check_nesting(const tdict *owner, tdict *value);

/* Whether a handle of this kind is anywhere in `td`, itself and the parents of sub-dicts too. */
bool tdi_has_kind(const tdict *td, tdict_kind kind);

/* Whether it is dense, and has no leaf or nested dict to say which device it is on. */
bool tdi_is_bare(const tdict *td);

tdi_field *tdi_dim_field(const tdict *td, int dim);

#endif
