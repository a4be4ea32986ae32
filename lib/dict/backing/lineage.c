#include "dict/backing/lineage.h"

enum { SHORT = 8, SEARCHED = 32 };

tdict_status tdi_ancestor_new(tdi_ancestor **out)
{
    *out = malloc(sizeof **out);
    if (!*out)
        return tdi_no_memory();
    **out = (tdi_ancestor){.refs = 1};
    return TDICT_OK;
}

void tdi_ancestor_release(tdi_ancestor *ancestor)
{
    for (tdi_ancestor *next; ancestor && tdi_ref_drop(&ancestor->refs, 1); ancestor = next) {
        next = ancestor->next;
        tdi_forward_free(ancestor->forwards);
        free(ancestor);
    }
}

void tdi_lineage_release(tdi_lineage *lineage)
{
    for (tdi_lineage *rest; lineage && tdi_ref_drop(&lineage->refs, 1); lineage = rest) {
        rest = lineage->rest;
        tdi_ancestor_release(lineage->first);
        tdi_lineage_release(lineage->spliced);
        free(lineage);
    }
}

/* The first ancestor, from this one on, that can still move a leaf; NULL if there is none. */
static tdi_ancestor *first_live(tdi_ancestor *ancestor, bool has_followed)
{
    while (ancestor && ancestor->is_closed && (has_followed || !ancestor->forwards))
        ancestor = ancestor->next;
    return ancestor;
}

/* The same for a link. The result holds no references, and is empty if nothing is live. */
static tdi_lineage live_part_of(const tdi_lineage *link, bool has_followed)
{
    tdi_lineage *spliced = link->spliced;
    while (spliced && !first_live(spliced->first, has_followed))
        spliced = spliced->rest;
    return (tdi_lineage){.first = first_live(link->first, has_followed), .spliced = spliced};
}

/* A leaf that is read and bound again, as by `td[key] += 1`, meets the same ancestors each time. */
static bool is_near_start(const tdi_lineage *link, const tdi_lineage *lineage)
{
    for (int left = SEARCHED; lineage && left; left--, lineage = lineage->rest)
        if (lineage->first == link->first && lineage->spliced == link->spliced)
            return true;
    return false;
}

static bool starts_with_forwards(const tdi_lineage *lineage)
{
    for (int left = SEARCHED; lineage && left; left--, lineage = lineage->rest)
        if (lineage->first && lineage->first->forwards)
            return true;
    return false;
}

static size_t length_of(const tdi_lineage *lineage)
{
    return lineage ? lineage->length : 0;
}

/* Copy the live links of `near` in front of `far`, whose reference is taken over. */
static tdict_status copy_onto(const tdi_lineage *near, tdi_lineage *far, bool has_followed,
                              tdi_lineage **out)
{
    size_t length = length_of(far);
    tdi_lineage **end = out;
    for (; near; near = near->rest) {
        tdi_lineage left = live_part_of(near, has_followed);
        if ((!left.first && !left.spliced) || is_near_start(&left, far))
            continue;
        if (!(*end = malloc(sizeof **end))) {
            *end = far;
            return tdi_lineage_release(TDI_TAKE(*out)), tdi_no_memory();
        }
        **end = (tdi_lineage){.refs = 1, left.first, tdi_lineage_retain(left.spliced)};
        if (left.first)
            tdi_ref_add(&left.first->refs, 1);
        end = &(*end)->rest;
        length++;
    }
    *end = far;
    size_t prune_at = far ? far->prune_at : 2 * length + SHORT;
    for (tdi_lineage *link = *out; link != far; link = link->rest) {
        link->length = length--;
        atomic_init(&link->prune_at, prune_at);
    }
    return TDICT_OK;
}

/* Drop dead ancestors, or a loop of `td = td[1:]` would remember every dict that it has
 * released. */
static tdict_status prune(tdi_lineage *lineage, bool has_followed, tdi_lineage **out)
{
    if (has_followed && starts_with_forwards(lineage))
        return copy_onto(lineage, NULL, true, out);
    if (lineage && lineage->length >= lineage->prune_at) {
        size_t kept = 0;
        for (const tdi_lineage *link = lineage; link; link = link->rest) {
            tdi_lineage left = live_part_of(link, has_followed);
            kept += left.first || left.spliced;
        }
        if (kept <= lineage->length / 2)
            return copy_onto(lineage, NULL, has_followed, out);
        lineage->prune_at = 2 * lineage->length;
    }
    *out = tdi_lineage_retain(lineage);
    return TDICT_OK;
}

tdict_status tdi_lineage_prepend(tdi_ancestor *first, tdi_lineage *rest, tdi_lineage **out)
{
    TDI_TRY(prune(rest, false, &rest));
    if (!(*out = malloc(sizeof **out)))
        return tdi_lineage_release(rest), tdi_no_memory();
    **out = (tdi_lineage){.refs = 1,
                          .first = first,
                          .rest = rest,
                          .length = length_of(rest) + 1,
                          .prune_at = rest ? rest->prune_at : SHORT};
    tdi_ref_add(&first->refs, 1);
    return TDICT_OK;
}

tdict_status tdi_lineage_join(tdi_lineage *const lineage[2], bool has_followed, tdi_lineage **out)
{
    tdi_lineage *near = lineage[0], *far;
    if (!near || !lineage[1])
        return prune(near ? near : lineage[1], has_followed, out);
    TDI_TRY(prune(lineage[1], has_followed, &far));
    bool is_long = near->length > SEARCHED;
    return copy_onto(is_long ? &(tdi_lineage){.spliced = near} : near, far, has_followed, out);
}

/* Finds only forwards older than `*before`, which it lowers for the ancestors further away. */
static const tdi_forward *find_in(tdi_ancestor *ancestor, tdi_storage *storage, int64_t start,
                                  uint64_t *before)
{
    uint64_t limit = *before;
    for (; ancestor; ancestor = ancestor->next) {
        const tdi_forward *found = tdi_forward_find_in(&ancestor->forwards, storage, start);
        if (found && found->number < limit)
            return found;
        uint64_t grew_at = storage->filled ? ancestor->grew_at : 0;
        if (grew_at)
            *before = TDI_MIN(*before, grew_at);
    }
    return NULL;
}

static const tdi_forward *find_along(const tdi_lineage *link, tdi_storage *storage, int64_t start,
                                     uint64_t *before)
{
    const tdi_forward *found = NULL;
    for (; link && !found; link = link->rest)
        found = link->first ? find_in(link->first, storage, start, before)
                            : find_along(link->spliced, storage, start, before);
    return found;
}

const tdi_forward *tdi_lineage_find(tdi_lineage *const lineage[2], tdi_storage *storage,
                                    int64_t start)
{
    uint64_t before = UINT64_MAX;
    const tdi_forward *found = find_along(lineage[0], storage, start, &before);
    return found ? found : find_along(lineage[1], storage, start, &before);
}
