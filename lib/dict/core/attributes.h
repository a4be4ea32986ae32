/* What a file says of a dict beyond its entries: its metadata, and the name of its tensorclass.
 * Attributes are immutable and hang on tables, so views have them at no cost. A stack or a sub-dict
 * has those that all its parts have. */
#ifndef TDI_DICT_CORE_ATTRIBUTES_H
#define TDI_DICT_CORE_ATTRIBUTES_H

#include "dict/core/handle.h"

#include <tdict/file.h>

/* For a dict that is still being built. Empty text takes the attribute away. */
tdict_status tdi_attach_metadata(tdict *td, tdi_name json);
tdict_status tdi_attach_class(tdict *td, tdi_name name);

/* For a dict that is in use, call this before those two: it unshares the tables that they
 * change. */
tdict_status tdi_own_attributes(tdict *td);

/* For a dict that has just been given the entries of another. */
tdict_status tdi_copy_attributes(tdict *td, const tdict *from);

void tdi_attribute_release(tdi_attribute *attribute);
void tdi_share_each_attribute(tdi_table *to, const tdi_table *from);

/* For a table that is new. */
static inline void tdi_share_attributes(tdi_table *to, const tdi_table *from)
{
    if (TDI_UNLIKELY(tdi_has_attributes(from)))
        tdi_share_each_attribute(to, from);
}

#endif
