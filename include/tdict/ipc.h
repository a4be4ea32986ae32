/** @file
 * Sending any dict or view to another process on this machine, so that both use the same memory.
 *
 * An IPC handle is a string of bytes and a list of file descriptors that together describe a dict.
 * Leaves in a segment, a shared file or a memmap directory go by reference, whatever their size.
 * Private leaves go by value, in the bytes, so the receiver gets a copy of those. The dict that
 * arrives has the same kind, keys, dim names and lock, and is read-only wherever the sender's was.
 * It keeps its metadata and class names, and unbatched leaves stay unbatched.
 * If the dict is a version from a board, that version stays held until the descriptors are closed
 * and the received dict is released.
 *
 * Both processes must run the same release. Damaged bytes are TDICT_E_FORMAT, but the sender is
 * trusted not to forge them.
 */
#ifndef TDICT_IPC_H
#define TDICT_IPC_H

#include <tdict/types.h>

TDICT_BEGIN_DECLS

/** Send @p td over a connected, blocking Unix socket. Raises no SIGPIPE. After TDICT_E_OS, part of
 *  the message may have been sent, so close the socket. */
TDICT_API tdict_status tdict_ipc_send(const tdict *td, int socket);

/** Wait for what tdict_ipc_send() sent, and open it. A peer that has closed is TDICT_E_OS, with
 * ECONNRESET. After a failure, part of the message may be unread, so close the socket. */
TDICT_API tdict_status tdict_ipc_receive(int socket, tdict **out);

/** @name For a transport of your own
 *  @{ */

typedef struct tdict_ipc_handle tdict_ipc_handle;

/** Make a handle for @p td. That of a sub-dict includes its parent, with all the parent's private
 *  leaves. A leaf whose file has been removed goes by value if it is read-only, and is otherwise
 *  TDICT_E_STATE. */
TDICT_API tdict_status tdict_ipc_handle_new(const tdict *td, tdict_ipc_handle **out);

/** The bytes to carry over, valid as long as the handle. They are not a format to store. */
TDICT_API const void *tdict_ipc_handle_bytes(const tdict_ipc_handle *handle, size_t *size);

/** The descriptors to carry over: one for each segment, and for each file that has no path. They
 *  belong to the library, and stay open while the handle lasts or the dict has those leaves. */
TDICT_API const int *tdict_ipc_handle_fds(const tdict_ipc_handle *handle, size_t *count);

/** Drop @p handle. NULL is fine. */
TDICT_API void tdict_ipc_handle_release(tdict_ipc_handle *handle);

/** Make a dict from a handle's bytes and descriptors. A segment or file that this process has
 *  already mapped with the same access is not mapped again.
 *  @param fds  These stay the caller's. For one that was lost, as when the sender ended too soon,
 *              pass -1. That works if the file has a path or is mapped in this process, unless it
 *              holds a board's version. */
TDICT_API tdict_status tdict_ipc_handle_open(const void *bytes, size_t size, const int *fds,
                                             size_t fd_count, tdict **out);

/** @} */

TDICT_END_DECLS

#endif
