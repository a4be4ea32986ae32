#include "dict/lineage.h"

enum { SHORT = 8, SEARCHED = 64 };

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
        free(lineage);
    }
}

static bool matters(const tdi_ancestor *ancestor)
{
    return !ancestor->has_gone || ancestor->forwards;
}

/* A leaf that is read and bound again, as by `td[key] += 1`, meets the same ancestors each time. */
static bool is_near_start(const tdi_ancestor *ancestor, const tdi_lineage *lineage)
{
    for (int left = SEARCHED; lineage && left; left--, lineage = lineage->rest)
        if (lineage->first == ancestor)
            return true;
    return false;
}

/* With no `rest` yet. */
static tdi_lineage *new_link(tdi_ancestor *first)
{
    tdi_lineage *link = malloc(sizeof *link);
    if (!link)
        return NULL;
    *link = (tdi_lineage){.refs = 1, .first = first};
    tdi_ref_add(&first->refs, 1);
    return link;
}

static size_t length_of(const tdi_lineage *lineage)
{
    return lineage ? lineage->length : 0;
}

/* The ancestors in `near` that still matter, and then `far`, which it takes over. */
static tdict_status copy_onto(const tdi_lineage *near, tdi_lineage *far, tdi_lineage **out)
{
    size_t length = length_of(far);
    tdi_lineage **end = out;
    for (*end = NULL; near; near = near->rest) {
        if (!matters(near->first) || is_near_start(near->first, far))
            continue;
        if (!(*end = new_link(near->first))) {
            *end = far;
            return tdi_lineage_release(TDI_TAKE(*out)), tdi_no_memory();
        }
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

/* Or else a loop of `td = td[1:]` would remember every dict that it has dropped. */
static tdict_status prune(tdi_lineage *lineage, tdi_lineage **out)
{
    if (lineage && lineage->length >= lineage->prune_at) {
        size_t kept = 0;
        for (const tdi_lineage *link = lineage; link; link = link->rest)
            kept += matters(link->first);
        if (kept <= lineage->length / 2)
            return copy_onto(lineage, NULL, out);
        lineage->prune_at = 2 * lineage->length;
    }
    *out = tdi_lineage_retain(lineage);
    return TDICT_OK;
}

tdict_status tdi_lineage_prepend(tdi_ancestor *first, tdi_lineage *rest, tdi_lineage **out)
{
    TDI_TRY(prune(rest, &rest));
    if (!(*out = new_link(first)))
        return tdi_lineage_release(rest), tdi_no_memory();
    (*out)->rest = rest;
    (*out)->length = length_of(rest) + 1;
    atomic_init(&(*out)->prune_at, rest ? rest->prune_at : SHORT);
    return TDICT_OK;
}

tdict_status tdi_lineage_join(tdi_lineage *near, tdi_lineage *far, tdi_lineage **out)
{
    if (!near || !far) {
        *out = tdi_lineage_retain(near ? near : far);
        return TDICT_OK;
    }
    TDI_TRY(prune(far, &far));
    return copy_onto(near, far, out);
}

/* Lowers `*before` for those that come after. */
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

const tdi_forward *tdi_lineage_find(tdi_lineage *const lineage[2], tdi_storage *storage,
                                    int64_t start)
{
    const tdi_forward *found = NULL;
    uint64_t before = UINT64_MAX;
    for (int i = 0; i < 2; i++)
        for (const tdi_lineage *link = lineage[i]; link && !found; link = link->rest)
            found = find_in(link->first, storage, start, &before);
    return found;
}
