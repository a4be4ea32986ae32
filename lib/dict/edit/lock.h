/* Locking a dict's structure, and replacing its contents under a lock. */
#ifndef TDI_DICT_EDIT_LOCK_H
#define TDI_DICT_EDIT_LOCK_H

#include "dict/core/handle.h"

#define tdi_locked()                                                                               \
    tdi_fail(TDICT_E_LOCKED,                                                                       \
             "the dict is locked: write in place (tdict_set_(), tdict_set_string_(), ...), or "    \
             "call tdict_unlock(); other processes never see a change of keys")

void tdi_mark_locked(tdict *td);

/* Freeze the children again after a move has given them new ancestors. They must be loaded. */
void tdi_refreeze(tdict *td);

/* Check that no locked dict outside `td` holds any part of it, as tdi_swap_contents() requires. */
tdict_status tdi_check_swappable(const tdict *td);

/* Give each dense dict and stack in `td` the entries and names of its counterpart in `fresh`, which
 * has the same tree of handles. Locks stay as they are. Cannot fail. */
void tdi_swap_contents(tdict *td, tdict *fresh);

#endif
