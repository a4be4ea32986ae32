/** @file
 * A board: a shared store of versioned weights, on which one writer at a time publishes whole
 * versions of a dict for any number of readers.
 *
 * Readers and the writer never wait for each other: a reader takes the latest version, and the
 * writer fills a copy that no reader holds. Writers do exclude each other. If a writer is stopped
 * while it is publishing, as by SIGSTOP or a debugger, other writers get TDICT_E_STATE until it
 * continues or dies; readers still get the previous version.
 *
 * The board needs memory for two copies of the dict, and one more for each older version that
 * readers hold. It keeps that memory for reuse. A reader that dies no longer holds its version.
 *
 * Any thread may use a handle, and so may a forked child.
 */
#ifndef TDICT_BOARD_H
#define TDICT_BOARD_H

#include <tdict/backing.h>
#include <tdict/wait.h>

TDICT_BEGIN_DECLS

typedef struct tdict_board tdict_board;

/** A board whose version 1 is a copy of @p first.
 *  @param place  In TDICT_SHM; NULL for a segment without a name. */
TDICT_API tdict_status tdict_board_new(const tdict *first, const tdict_place *place,
                                       tdict_board **out);

/** Reach a board from an unrelated process, as with a dict.
 *  @param access  TDICT_READ_ONLY, or TDICT_READ_WRITE to publish as well. */
TDICT_API tdict_status tdict_board_attach(const char *name, tdict_access access, tdict_board **out);

/** tdict_board_attach() by a descriptor, such as one from tdict_board_fd(). */
TDICT_API tdict_status tdict_board_attach_fd(int fd, tdict_access access, tdict_board **out);

/** The descriptor of the segment. It belongs to the board. */
TDICT_API int tdict_board_fd(const tdict_board *board);

/** Drop @p board. Views of its versions stay valid. NULL is fine. */
TDICT_API void tdict_board_release(tdict_board *board);

/** Make a copy of @p td the next version. It needs exactly the board's keys and shapes. Other
 *  dtypes are converted, but a conversion that would change a value, other than by rounding a
 *  float, is TDICT_E_DTYPE. If the call fails or the process dies, the previous version remains the
 *  latest, and any process may publish the next. TDICT_E_STATE while another writer is in the
 *  middle of this call. */
TDICT_API tdict_status tdict_board_publish(tdict_board *board, const tdict *td);

/** The number of the latest version. It is one atomic load, cheap enough to call before every
 *  use. */
TDICT_API uint64_t tdict_board_version(const tdict_board *board);

/** A read-only view of the latest version. Its values do not change for as long as it, or any view
 *  or tensor taken from it, is held by this process or by a child forked meanwhile. During that
 *  time it uses one file descriptor.
 *  @param version  Receives its number; may be NULL. */
TDICT_API tdict_status tdict_board_latest(tdict_board *board, tdict **out, uint64_t *version);

/** Wait until the latest version is @p version or later. */
TDICT_API tdict_status tdict_board_wait(const tdict_board *board, uint64_t version, double timeout);

TDICT_END_DECLS

#endif
