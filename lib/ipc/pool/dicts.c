/* Workers have the pool's dicts as they were at its start. The caller's may have changed since. */
#include "dict/core/handle.h"
#include "ipc/pool/pool.h"

#include <tdict/binding.h>

static tdict_status check_unmoved(const tdict *now, const tdict *then);

static tdict_status moved(void)
{
    return tdi_fail(TDICT_E_STATE, "it was moved or replaced after the pool started, so the "
                                   "workers' writes would be lost; make a new pool");
}

static tdict_status check_entry(const tdict *now, const tdict *then, const tdi_entry *was)
{
    const tdi_entry *is = tdi_table_find_field(now->table, was->field);
    if (!is || was->field->kind == TDICT_NON_TENSOR)
        return TDICT_OK;
    if (is->field->kind != was->field->kind)
        return moved();
    if (is->field->kind == TDICT_LEAF)
        return is->storage == was->storage && is->offset == was->offset ? TDICT_OK : moved();
    tdict *child_now, *child_then;
    TDI_TRY(tdi_child(now, is, &child_now));
    TDI_TRY(tdi_child(then, was, &child_then));
    return check_unmoved(child_now, child_then);
}

/* Keys may come and go: a worker that asks for a new one is told that there is none. */
static tdict_status check_unmoved(const tdict *now, const tdict *then)
{
    if (now->kind != then->kind)
        return moved();
    if (now->kind == TDICT_SUB_DICT)
        return check_unmoved(now->parent, then->parent);
    if (now->kind == TDICT_DENSE) {
        TDI_EACH_ENTRY (was, then->table)
            TDI_TRY(tdi_in_key(check_entry(now, then, was), was->field->name.text,
                               was->field->name.length));
        return TDICT_OK;
    }
    if (tdi_child_count(now) != tdi_child_count(then))
        return moved();
    for (size_t i = 0; i < tdi_child_count(now); i++)
        TDI_TRY(
            tdi_in_member(check_unmoved(tdi_child_at(now, i), tdi_child_at(then, i)), (int64_t)i));
    return TDICT_OK;
}

tdict_status tdi_pool_check_dicts(tdict_pool *pool)
{
    for (size_t i = 0; i < pool->control->dict_count; i++) {
        uint64_t change = tdi_last_change(pool->given_dicts[i]);
        if (TDI_LIKELY(change == pool->checked_at[i]))
            continue;
        tdict_status status = check_unmoved(pool->given_dicts[i], pool->dicts[i]);
        if (status)
            return tdi_error_prefix("dict %zu", i), status;
        pool->checked_at[i] = change;
    }
    return TDICT_OK;
}

int tdi_pool_find_dict(const tdict_pool *pool, const tdict *td)
{
    for (size_t i = 0; i < pool->control->dict_count; i++)
        if (td == pool->dicts[i] ||
            (td == pool->given_dicts[i] && tdi_last_change(td) == pool->given_at[i]))
            return (int)i;
    return TDI_NO_DICT;
}

tdict *tdict_pool_own_copy(const tdict_pool *pool, const tdict *td)
{
    int position = pool ? tdi_pool_find_dict(pool, td) : TDI_NO_DICT;
    return position == TDI_NO_DICT ? NULL : pool->dicts[position];
}
