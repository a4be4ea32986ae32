/* Handing any dict or view to another process on this machine, so that both use the same memory.
 *
 * A parcel is some bytes and some descriptors, for the caller to carry over. Leaves in a segment, a
 * shared file or a memmap directory go as references, whatever their size. Private ones go by
 * value, in the bytes. The dict that comes out has the same kind, keys, dim names and lock, and is
 * read-only where the first was. A board's version stays held while the descriptors or the dict
 * last.
 */
#ifndef TDI_PARCEL_H
#define TDI_PARCEL_H

#include <tdict/types.h>

typedef struct tdi_parcel tdi_parcel;

/* A sub-dict takes its parent along, with all of that one's private leaves.
 * If nothing leads to a leaf's file any more, it goes by value if it is read-only, and otherwise
 * that is TDICT_E_STATE. */
tdict_status tdi_parcel_new(const tdict *td, tdi_parcel **out);

/* One that is only to be compared with others, and so asks nothing of the file system. */
tdict_status tdi_parcel_to_compare(const tdict *td, tdi_parcel **out);

/* Valid as long as the parcel. They are not for storing: only this release can open them. */
const void *tdi_parcel_bytes(const tdi_parcel *parcel, size_t *size);

/* One for each segment, and each file that does not go by its path. They belong to the parcel. */
const int *tdi_parcel_fds(const tdi_parcel *parcel, size_t *count);

/* NULL is fine. */
void tdi_parcel_release(tdi_parcel *parcel);

/* Make the dict again. What this process has mapped with the same access is not mapped twice.
 * Damage to the bytes is TDICT_E_FORMAT, but their sender is trusted not to forge them.
 * `fds` stay the caller's. For one that was lost, as with a sender that ended too soon,
 * pass -1: that works if this process has the same file mapped, or it has a path.
 * A board's version always needs its descriptor. */
tdict_status tdi_parcel_open(const void *bytes, size_t size, const int *fds, size_t fd_count,
                             tdict **out);

#endif
