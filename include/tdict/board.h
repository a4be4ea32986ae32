/** @file
 * A board, on which one writer publishes whole versions of a dict for any number of readers.
 *
 * Nobody waits for anybody: a reader takes the latest version, and the writer fills a copy that no
 * reader holds. The board takes two copies of the dict, and one more for each older version that
 * readers hold; it keeps the most that it has needed. A dead reader holds nothing.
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

/** tdict_board_attach() by a descriptor, such as another's tdict_board_fd(). */
TDICT_API tdict_status tdict_board_attach_fd(int fd, tdict_access access, tdict_board **out);

/** The descriptor of the segment. It belongs to the board. */
TDICT_API int tdict_board_fd(const tdict_board *board);

/** Views of its versions stay valid. NULL is fine. */
TDICT_API void tdict_board_release(tdict_board *board);

/** Make a copy of @p td the next version. It needs exactly the board's keys and shapes. Other
 * dtypes are converted, and TDICT_E_DTYPE if that would do more to a value than round a float. If
 * this fails or the process dies, the last version stands, and any process may carry on.
 * TDICT_E_STATE while another is in the middle of this call. */
TDICT_API tdict_status tdict_board_publish(tdict_board *board, const tdict *td);

/** The number of the latest version. It costs one load, so ask before every use. */
TDICT_API uint64_t tdict_board_version(const tdict_board *board);

/** A read-only view of the latest version. It does not change until it, and every view and tensor
 *  taken from it, has been released, here and in children forked meanwhile. Until then it takes a
 *  descriptor.
 *  @param version  Receives its number; may be NULL. */
TDICT_API tdict_status tdict_board_latest(tdict_board *board, tdict **out, uint64_t *version);

/** Wait until the latest version is @p version or later. */
TDICT_API tdict_status tdict_board_wait(const tdict_board *board, uint64_t version, double timeout);

TDICT_END_DECLS

#endif
