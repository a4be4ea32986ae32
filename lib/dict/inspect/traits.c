/* Questions about a dict's structure that need no list of its keys. */
#include "dict/backing/backing.h"
#include "dict/core/unbatched.h"

#include <tdict/binding.h>

/* The dense dict that has just the keys of `td`; NULL if they depend on the members of a stack. */
static const tdict *holder_of_keys(const tdict *td)
{
    td = td && td->parent ? td->parent : td;
    return td && td->table ? td : NULL;
}

static bool has_dense_value(const tdict *td)
{
    td = holder_of_keys(td);
    return td && (td->table->stored || tdi_any_child(td, has_dense_value));
}

static bool has_unplaced_dict(const tdict *td)
{
    return td->table &&
           (tdi_any_child(td, has_unplaced_dict) || (tdi_is_bare(td) && !td->table->home));
}

static tdict_status stop_at_private(void *unused, tdi_storage *storage)
{
    (void)unused;
    return storage->shares_writes || storage->read_only ? TDICT_OK : TDICT_E_EXISTS;
}

bool tdict_has(const tdict *td, tdict_trait trait)
{
    switch (td ? trait : 0) {
    case TDICT_HAS_LAZY_STACK:
        return tdi_has_kind(td, TDICT_LAZY_STACK);
    case TDICT_HAS_SUB_DICT:
        return tdi_has_kind(td, TDICT_SUB_DICT);
    case TDICT_HAS_UNBATCHED:
        return tdi_has_unbatched(td);
    case TDICT_HAS_DENSE_VALUE:
        return has_dense_value(td);
    case TDICT_HAS_PRIVATE_MEMORY:
        return tdi_each_storage(td, stop_at_private, NULL);
    case TDICT_HAS_DEVICE:
        return tdi_place_beside(td, &(tdict_place){0});
    case TDICT_HAS_UNPLACED_DICT:
        return has_unplaced_dict(td);
    default:
        return false;
    }
}

int64_t tdict_key_count(const tdict *td)
{
    td = holder_of_keys(td);
    return td ? (int64_t)td->table->live : -1;
}

const char *tdict_last_key(const tdict *td, size_t *length)
{
    td = holder_of_keys(td);
    for (size_t i = td ? td->table->used : 0; i--;) {
        const tdi_field *field = td->table->entries[i].field;
        if (field && length)
            *length = field->name.length;
        if (field)
            return field->name.text;
    }
    return NULL;
}

uint64_t tdict_structure_version(const tdict *td)
{
    return td ? tdi_last_change(td) : 0;
}
