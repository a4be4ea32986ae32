#include "dict/lineage.h"

enum { SHORT = 8 };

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
        if (!matters(near->first))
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
    return copy_onto(&(tdi_lineage){.first = first}, rest, out);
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

const tdi_forward *tdi_lineage_find(const tdi_lineage *lineage, tdi_storage *storage, int64_t start)
{
    const tdi_forward *found = NULL;
    for (; lineage && !found; lineage = lineage->rest)
        for (tdi_ancestor *at = lineage->first; at && !found; at = at->next)
            found = tdi_forward_find_in(&at->forwards, storage, start);
    return found;
}
