/* Making and growing lazy stacks. */
#include "dict/edit/lock.h"

#include <inttypes.h>

static void widen_batch(tdict *stack, const tdict *member)
{
    for (int d = 0; d < member->map.rank; d++) {
        int64_t *size = &stack->map.size[d + (d >= stack->stack_dim)];
        if (*size != member->map.size[d])
            *size = TDI_RAGGED;
    }
}

static tdict_status check_member_rank(const tdict *first, const tdict *member)
{
    if (member->map.rank != first->map.rank)
        return tdi_fail(TDICT_E_SHAPE, "cannot stack batch sizes %s and %s, which differ in rank",
                        TDI_SHOW(tdi_batch(first)), TDI_SHOW(tdi_batch(member)));
    return TDICT_OK;
}

tdict_status tdi_stack_new(tdict_list *members, int dim, tdi_field *dim_name, tdict **out)
{
    TDI_AUTO_LIST tdict_list *owned = members;
    const tdict *first = members->items[0];
    TDI_TRY(tdi_rank_check(first->map.rank + 1));
    TDI_TRY(tdi_dim_resolve(dim, first->map.rank + 1, &dim));
    for (size_t i = 1; i < members->count; i++)
        TDI_TRY(check_member_rank(first, members->items[i]));
    tdict *stack;
    TDI_TRY(tdi_handle_new(TDICT_LAZY_STACK, &stack));
    stack->stack_dim = dim;
    stack->dim_name = tdi_field_retain(dim_name);
    tdi_map_begin(&stack->map, first->map.rank + 1);
    for (int d = 0; d <= first->map.rank; d++)
        tdi_map_push(&stack->map,
                     d == dim ? (int64_t)members->count : first->map.size[d - (d > dim)], d, 1);
    for (size_t i = 1; i < members->count; i++)
        widen_batch(stack, members->items[i]);
    tdi_set_children(stack, TDI_TAKE(owned));
    *out = stack;
    return TDICT_OK;
}

static tdict_status check_member_count(size_t count)
{
    if (!count)
        return tdi_fail(TDICT_E_ARG, "there are no dicts to stack");
    if (count > TDICT_MAX_ENTRIES)
        return tdi_fail(TDICT_E_LIMIT, "%zu members are over the limit of %d", count,
                        TDICT_MAX_ENTRIES);
    return TDICT_OK;
}

tdict_status tdict_lazy_stack(tdict *const *members, size_t count, int dim, tdict **out)
{
    TDI_RESULT(out);
    TDI_TRY(check_member_count(count));
    TDI_REQUIRE(members);
    TDI_AUTO_LIST tdict_list *list = NULL;
    TDI_TRY(tdi_list_new(count, &list));
    for (size_t i = 0; i < count; i++) {
        if (!members[i])
            return tdi_fail(TDICT_E_ARG, "dict %zu of those to stack is NULL", i);
        bool parent_is_checked =
            i && members[i]->parent && members[i]->parent == members[i - 1]->parent;
        if (!parent_is_checked)
            TDI_TRY(tdi_check_nesting(NULL, members[i]));
        list->items[i] = tdict_retain(members[i]);
    }
    return tdi_stack_new(TDI_TAKE(list), dim, NULL, out);
}

static tdict_status check_is_stack(const tdict *td)
{
    return td->kind == TDICT_LAZY_STACK ? TDICT_OK
                                        : tdi_fail(TDICT_E_ARG, "the dict is not a lazy stack");
}

/* A dim in which the members differ already takes any length. */
static tdict_status check_member_fits(const tdict *stack, const tdict *member)
{
    TDI_TRY(check_member_rank(tdi_child_at(stack, 0), member));
    for (int d = 0; d < member->map.rank; d++) {
        int64_t size = stack->map.size[d + (d >= stack->stack_dim)];
        if (size != member->map.size[d] && size != TDI_RAGGED)
            return tdi_fail(TDICT_E_SHAPE, "cannot add batch size %s to a stack of batch sizes %s",
                            TDI_SHOW(tdi_batch(member)),
                            TDI_SHOW(tdi_batch(tdi_child_at(stack, 0))));
    }
    return TDICT_OK;
}

tdict_status tdict_append_member(tdict *stack, tdict *member)
{
    TDI_REQUIRE(stack);
    TDI_REQUIRE(member);
    TDI_TRY(check_is_stack(stack));
    if (tdict_is_locked(stack))
        return tdi_locked();
    if (stack->users || (stack->nestings && stack->owner_rank))
        return tdi_fail(TDICT_E_STATE, "another dict depends on the batch size of this stack");
    TDI_TRY(check_member_count(tdi_child_count(stack) + 1));
    TDI_TRY(check_member_fits(stack, member));
    TDI_TRY(tdi_check_nesting(stack, member));
    tdict_list *members = stack->children;
    TDI_TRY(tdi_list_reserve(&members));
    members->items[members->count++] = tdict_retain(member);
    stack->children = members;
    stack->changed = tdi_new_walk();
    tdi_link(stack, member);
    stack->map.size[stack->stack_dim]++;
    return TDICT_OK;
}

int tdict_stack_dim(const tdict *td)
{
    return td && td->kind == TDICT_LAZY_STACK ? td->stack_dim : -1;
}

tdict_status tdict_member(const tdict *stack, int64_t position, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(stack);
    TDI_TRY(check_is_stack(stack));
    int64_t count = (int64_t)tdi_child_count(stack);
    if (position < -count || position >= count)
        return tdi_fail(TDICT_E_INDEX, "no member %" PRId64 " in a stack of %" PRId64, position,
                        count);
    *out = tdict_retain(
        tdi_member_to_change(stack, (size_t)(position < 0 ? position + count : position)));
    return TDICT_OK;
}
