/* The names in the JSON of tensordict's consolidated file. */
#ifndef TDI_IO_FORMATS_CONSOLIDATED_H
#define TDI_IO_FORMATS_CONSOLIDATED_H

#include "dict/core/field.h"

#define TDI_STACK_CLASS "LazyStackedTensorDict"
#define TDI_VALUES_CLASS "NonTensorStack"
#define TDI_JAGGED "<NJT_"

/* tensordict interprets every member of the JSON, but ignores data that belongs to no leaf. So
 * metadata goes at the end of the data: its text, the text's length, and this tag. */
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
