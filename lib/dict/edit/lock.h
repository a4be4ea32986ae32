#ifndef TDI_DICT_EDIT_LOCK_H
#define TDI_DICT_EDIT_LOCK_H

#include "dict/core/handle.h"

#define tdi_locked()                                                                               \
    tdi_fail(TDICT_E_LOCKED,                                                                       \
             "the dict is locked: write in place (tdict_set_(), tdict_set_string_(), ...), or "    \
             "call tdict_unlock(); other processes never see a change of keys")

void tdi_mark_locked(tdict *td);

/* For an open dict whose levels have new ancestors. */
void tdi_refreeze(tdict *td);

/* Check that no lock from outside `td` rests on any part of it, which tdi_swap_contents() needs. */
tdict_status tdi_check_swappable(const tdict *td);

/* Give each dense dict and stack in `td` the entries and names of its counterpart in `fresh`, which
 * has the same tree of handles. Locks stay as they are. Cannot fail. */
void tdi_swap_contents(tdict *td, tdict *fresh);

#endif
