/* A short cut for the commonest copy out of a lazy stack: many small members, all alike. Each leaf
 * becomes one gather whose rows are the members' addresses, instead of one run for each member. */
#include "dict/plan.h"

enum { FEWEST_MEMBERS = 16, LARGEST_MEMBER_LEAF = 1024 };

/* The same nested dict in each member. */
typedef struct column {
    const tdict *td;
    int64_t first_row;
} column;

typedef struct gathering {
    tdi_pending *plan;
    int dim;
    size_t count;
} gathering;

static bool find_rows(const gathering *how, column *members)
{
    const tdict *first = members->td;
    for (column *one = members; one < members + how->count; one++) {
        const tdict *td = one->td;
        int64_t rows;
        if (!td->table || td->table->used != first->table->used ||
            td->table->live != first->table->live ||
            !tdi_same_shape(tdi_batch(td), tdi_batch(first)) ||
            !tdi_row_span(td->table, &td->map, &one->first_row, &rows))
            return false;
    }
    return true;
}

static const tdi_entry *like_entry(const tdict *td, size_t position, const tdi_field *field)
{
    const tdi_entry *entry = &td->table->entries[position];
    const tdi_field *own = entry->field;
    bool alike =
        own == field || (own && own->kind == field->kind && tdi_rows_are_alike(own, field) &&
                         tdi_same_name(own->name, field->name));
    return alike ? entry : NULL;
}

/* Where the leaf is in each member, in bytes from where it is in the first. */
static bool find_addresses(const gathering *how, const column *members, size_t position,
                           const tdi_leaf *first, int64_t *offsets)
{
    const tdi_field *field = members->td->table->entries[position].field;
    uintptr_t origin = (uintptr_t)(first->base + first->offset);
    for (size_t i = 0; i < how->count; i++) {
        const tdi_entry *entry = like_entry(members[i].td, position, field);
        const tdi_storage *storage = entry ? tdi_plain_storage(entry) : NULL;
        if (!storage || storage->alias != first->storage->alias)
            return false;
        const char *data = storage->base + entry->offset + members[i].first_row * field->row_bytes;
        offsets[i] = (int64_t)((uintptr_t)data - origin);
    }
    return true;
}

static bool gather_leaf(const gathering *how, const tdi_cursor *dst, const tdi_entry *to,
                        const column *members, size_t position)
{
    const tdict *first = members->td;
    tdi_leaf target, source;
    tdi_dims whole;
    TDI_AUTO_PICKS tdi_picks *addresses = NULL;
    if (tdi_leaf_with_data(dst->td->table, to, dst->map, &target) ||
        tdi_leaf_with_data(first->table, &first->table->entries[position], &first->map, &source) ||
        tdi_numel(tdi_leaf_shape(&source)) * tdi_item_size(source.dtype) > LARGEST_MEMBER_LEAF ||
        tdi_uncut_shape(tdi_leaf_shape(&source), &(tdi_cut){NULL, how->dim, 0, (int64_t)how->count},
                        &whole) ||
        !tdi_same_shape(tdi_dims_shape(&whole), tdi_leaf_shape(&target)) ||
        tdi_picks_new((int64_t)how->count, 1, &addresses) ||
        !find_addresses(how, members, position, &source, addresses->coords))
        return false;
    tdi_picks_survey(addresses);
    for (int d = source.rank++; d >= 0; d--) {
        source.size[d] = whole.size[d];
        source.stride[d] = d == how->dim ? 0 : source.stride[d - (d > how->dim)];
        source.pick_step[d] = d == how->dim;
    }
    source.picks = addresses;
    source.first_pick = 0;
    source.pick_stride[0] = 1;
    return tdi_plan_leaf(how->plan, &target, &source) == TDICT_OK;
}

static bool gather_level(const gathering *how, const tdi_cursor *dst, column *members);

static bool gather_nested(const gathering *how, const tdi_cursor *dst, const tdi_entry *to,
                          const column *members, size_t position)
{
    TDI_CURSOR(child);
    column *children = tdi_queue_scratch(&how->plan->queue, how->count * sizeof *children);
    if (!children || tdi_open(dst->td) ||
        tdi_cursor_open(&child, tdi_child_at(dst->td, to->child), dst->pending))
        return false;
    const tdi_field *field = members->td->table->entries[position].field;
    for (size_t i = 0; i < how->count; i++) {
        const tdi_entry *entry = like_entry(members[i].td, position, field);
        if (!entry || tdi_open(members[i].td))
            return false;
        children[i].td = tdi_child_at(members[i].td, entry->child);
    }
    return gather_level(how, &child, children);
}

static bool gather_level(const gathering *how, const tdi_cursor *dst, column *members)
{
    if (tdi_cursor_is_stack(dst) || !find_rows(how, members))
        return false;
    const tdi_table *first = members->td->table;
    TDI_EACH_ENTRY (from, first) {
        size_t position = (size_t)(from - first->entries);
        tdict_entry_kind kind = from->field->kind;
        const tdi_entry *to = tdi_table_match(dst->td->table, from->field, position);
        if (!to || to->field->kind != kind || kind == TDICT_NON_TENSOR ||
            !(kind == TDICT_LEAF ? gather_leaf : gather_nested)(how, dst, to, members, position))
            return false;
    }
    return true;
}

bool tdi_plan_gather_members(tdi_pending *plan, const tdi_cursor *dst, const tdict *stack)
{
    const gathering how = {plan, stack->stack_dim, tdi_child_count(stack)};
    if (how.count < FEWEST_MEMBERS || plan->tolerance)
        return false;
    column *members = tdi_queue_scratch(&plan->queue, how.count * sizeof *members);
    if (!members)
        return false;
    TDI_EACH_CHILD (member, stack)
        members[member_at].td = member;
    size_t planned = plan->queue.count;
    if (gather_level(&how, dst, members))
        return true;
    plan->queue.count = planned; /* jobs never merge into earlier ops, so this undoes them */
    return false;
}
