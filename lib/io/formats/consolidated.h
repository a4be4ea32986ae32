/* The names in the JSON of tensordict's consolidated file. */
#ifndef TDI_IO_FORMATS_CONSOLIDATED_H
#define TDI_IO_FORMATS_CONSOLIDATED_H

#include "dict/core/field.h"

#define TDI_STACK_CLASS "LazyStackedTensorDict"
#define TDI_VALUES_CLASS "NonTensorStack"
#define TDI_JAGGED "<NJT_"

/* tensordict takes every member of the JSON for its own, but never looks at data that no leaf has.
 * So metadata ends the data: its text, the length of that, and this. */
#define TDI_METADATA_TAG "#tdict\0\1"
enum { TDI_METADATA_TAG_BYTES = sizeof TDI_METADATA_TAG - 1 };

/* Every node has these, and some have "size". Its other members are its children. */
enum { TDI_FIELDS = 4 };

static inline bool tdi_is_consolidated_field(tdi_name key)
{
    return tdi_name_is(key, "cls") || tdi_name_is(key, "cls_metadata") ||
           tdi_name_is(key, "leaves") || tdi_name_is(key, "non_tensors") ||
           tdi_name_is(key, "size");
}

#endif
