/* Handing any dict or view to another process on this machine, so that both use the same memory.
 *
 * An IPC handle is some bytes and some descriptors, for the caller to carry over. Leaves in a
 * segment, a shared file or a memmap directory go as references, whatever their size. Private ones
 * go by value, in the bytes. The dict that comes out has the same kind, keys, dim names and lock,
 * and is read-only where the first was. A board's version stays held while the descriptors or the
 * dict last.
 */
#ifndef TDI_IPC_IPC_HANDLE_H
#define TDI_IPC_IPC_HANDLE_H

#include <tdict/types.h>

typedef struct tdi_ipc_handle tdi_ipc_handle;

/* A sub-dict takes its parent along, with all of that one's private leaves.
 * If nothing leads to a leaf's file any more, it goes by value if it is read-only, and otherwise
 * that is TDICT_E_STATE. */
tdict_status tdi_ipc_handle_new(const tdict *td, tdi_ipc_handle **out);

/* One that is only to be compared with others, and so asks nothing of the file system. */
tdict_status tdi_ipc_handle_to_compare(const tdict *td, tdi_ipc_handle **out);

/* Valid as long as the IPC handle. They are not for storing: only this release can open them. */
const void *tdi_ipc_handle_bytes(const tdi_ipc_handle *ipc_handle, size_t *size);

/* One for each segment, and each file that does not go by its path. They belong to the IPC handle.
 */
const int *tdi_ipc_handle_fds(const tdi_ipc_handle *ipc_handle, size_t *count);

/* NULL is fine. */
void tdi_ipc_handle_release(tdi_ipc_handle *ipc_handle);

/* Make the dict again. What this process has mapped with the same access is not mapped twice.
 * Damage to the bytes is TDICT_E_FORMAT, but their sender is trusted not to forge them.
 * `fds` stay the caller's. For one that was lost, as with a sender that ended too soon,
 * pass -1: that works if this process has the same file mapped, or it has a path.
 * A board's version always needs its descriptor. */
tdict_status tdi_ipc_handle_open(const void *bytes, size_t size, const int *fds, size_t fd_count,
                                 tdict **out);

#endif
