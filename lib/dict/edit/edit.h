/* Changing the entries of dense dicts, all or nothing. Each step is logged with what it displaced,
 * and undoing a step needs no memory. */
#ifndef TDI_DICT_EDIT_EDIT_H
#define TDI_DICT_EDIT_EDIT_H

#include "base/buffer.h"
#include "dict/core/handle.h"

typedef struct tdi_edit {
    tdi_buffer log;
    tdi_buffer deferred; /* for dict/edit/bind.c */
} tdi_edit;

/* Give `td` a table that nothing else shares, in its own coordinates. Positions do not change. */
tdict_status tdi_own_table(tdict *td);

/* The same at every depth of a shallow copy, less the parents of sub-dicts. */
tdict_status tdi_own_tables(tdict *copy);

/* A copy of `entry` of `td` for such a table. */
tdict_status tdi_entry_rebase(const tdict *td, const tdi_entry *entry, tdi_entry *out);

/* Add or replace an entry, which is moved out of `*entry`. `edit` may be NULL while `td` is new. */
tdict_status tdi_edit_put(tdi_edit *edit, tdict *td, tdi_entry *entry);
tdict_status tdi_edit_put_child(tdi_edit *edit, tdict *td, tdi_name name, tdict *child);
tdict_status tdi_edit_remove(tdi_edit *edit, tdict *td, const tdi_entry *entry);

/* Keep the steps if `status` is success, or else undo them. Returns `status`. */
tdict_status tdi_edit_end(tdi_edit *edit, tdict_status status);

#endif
