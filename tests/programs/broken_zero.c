/* Linked into a copy of tdbench in place of tdict_zero_(), to show that a wrong result is caught.
 */
#include <tdict/tdict.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses the name
tdict_status __wrap_tdict_zero_(tdict *td);

tdict_status __wrap_tdict_zero_(tdict *td)
{
    return tdict_fill_(td, TDICT_ROOT, tdict_int(1));
}
// NOLINTEND(bugprone-reserved-identifier)
