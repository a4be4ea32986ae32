/* Which rows of a live file are whole after a power cut.
 *
 * Pages reach the disk in no order, so a stamp may be there and its row not. Each row of a named
 * file therefore has a checksum. A writer first marks the file with its *session*, which stands for
 * this boot and this inode, and the last to leave syncs the file and clears the mark. A file that
 * bears another session was cut off or copied while in use, and only then are checksums read. */
#ifndef TDI_REPLAY_RECOVERY_H
#define TDI_REPLAY_RECOVERY_H

#include "base/buffer.h"
#include "replay/priorities.h"

#include <tdict/replay.h>

typedef struct tdi_recovery {
    tdi_word *checksums; /* NULL if there are none, and then nothing else is set */
    tdi_buffer columns;  /* where each entry's rows lie */
    uint64_t session;
    bool suspect; /* a read-only handle's stamps are not to be believed by themselves */
} tdi_recovery;

/* For a new handle. One that may write drops the rows that fail their checksums. */
tdict_status tdi_recovery_open(tdict_replay *ring);
void tdi_recovery_close(tdict_replay *ring);

/* Before any row is written, and after the writer has its id. */
tdict_status tdi_recovery_begin_writing(tdict_replay *ring);

/* For rows that the caller has written and linked, and has yet to stamp. */
void tdi_recovery_checksum_rows(const tdict_replay *ring, int64_t slot, uint32_t lap,
                                int64_t count);

/* The stamp of a position, or 0 if it claims a row that never reached the disk. */
uint64_t tdi_verified_stamp_at(const tdict_replay *ring, int64_t slot);

#endif
