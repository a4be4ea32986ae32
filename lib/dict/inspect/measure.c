/* What a dict holds, found without touching its data. */
#include "dict/view/derive.h"

#include <tdict/memory.h>

/* `rows` elements stand in for the first `skipped` batch dims. A stack along one of those counts as
 * its average member, so a map that chooses among members is applied first, memory permitting. */
static double bytes_in(const tdict *td, int skipped, double rows, bool devices_only)
{
    double bytes = 0;
    if (td->kind == TDICT_LAZY_STACK) {
        bool in_rows = td->stack_dim < skipped;
        TDI_EACH_CHILD (member, td)
            bytes += bytes_in(member, skipped - in_rows, rows, devices_only);
        return in_rows ? bytes / (double)tdi_child_count(td) : bytes;
    }
    bool chooses =
        (td->parent || (td->frozen && !td->identity)) && tdi_has_kind(td, TDICT_LAZY_STACK);
    TDI_AUTO_DICT tdict *chosen = NULL;
    if (chooses && td->parent && !tdi_derive(td->parent, &td->map, TDI_AS_VIEW, &chosen))
        return bytes_in(chosen, skipped, rows, devices_only);
    for (int d = skipped; d < td->map.rank; d++)
        rows *= td->map.size[d] == TDI_RAGGED ? 1 : (double)td->map.size[d];
    if (td->parent)
        return bytes_in(td->parent, td->parent->map.rank, rows, devices_only);
    bool as_frozen = td->frozen && (!chooses || tdi_load_children(td));
    const tdict_list *children = as_frozen ? td->frozen : td->children;
    int covered = as_frozen ? td->table->batch.rank : td->map.rank;
    TDI_EACH_ENTRY (entry, td->table) {
        if (entry->field->kind == TDICT_LEAF &&
            (!devices_only || entry->storage->device.type != TDICT_CPU))
            bytes += rows * (double)entry->field->row_bytes;
        else if (entry->field->kind == TDICT_NESTED)
            bytes += bytes_in(children->items[entry->child], covered, rows, devices_only);
    }
    return bytes;
}

static int64_t count_bytes(const tdict *td, bool devices_only)
{
    double bytes = td ? bytes_in(td, 0, 1, devices_only) : 0;
    return bytes < (double)INT64_MAX ? (int64_t)bytes : INT64_MAX;
}

int64_t tdict_bytes(const tdict *td)
{
    return count_bytes(td, false);
}

tdict_usage tdict_usage_of(const tdict *td)
{
    int64_t on_devices = count_bytes(td, true);
    return (tdict_usage){.device = on_devices, .host = tdict_bytes(td) - on_devices};
}

bool tdict_has_non_tensors(const tdict *td)
{
    if (!td || td->parent)
        return td && tdict_has_non_tensors(td->parent);
    if (td->table && td->table->stored && !tdi_table_sole_storage(td->table))
        TDI_EACH_ENTRY (entry, td->table)
            if (entry->field->kind == TDICT_NON_TENSOR)
                return true;
    return tdi_any_child(td, tdict_has_non_tensors);
}
