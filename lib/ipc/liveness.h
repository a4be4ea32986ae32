/* Telling whether another process is alive, by byte-range locks on a segment or file. The offsets
 * are only names, and guard no data. The kernel drops the locks when their holder dies, and they
 * mean the same in every container and after a reboot, which process ids do not. A stopped process
 * still holds its own. */
#ifndef TDI_IPC_LIVENESS_H
#define TDI_IPC_LIVENESS_H

#include "ipc/private_fd.h"

/* A process marks its unfinished writes with its writer id, which is never 0. A zeroed struct has
 * no id yet. */
typedef struct tdi_liveness {
    tdi_private_fd lock;
    uint32_t writer_id;
} tdi_liveness;

tdict_status tdi_liveness_begin(tdi_liveness *self, int fd);

/* A forked child gets a writer id of its own. */
static inline tdict_status tdi_writer_id(tdi_liveness *self, int fd, uint32_t *writer_id)
{
    if (TDI_UNLIKELY(!self->lock.open))
        TDI_TRY(tdi_liveness_begin(self, fd));
    *writer_id = self->writer_id;
    return TDICT_OK;
}

bool tdi_writer_is_alive(int fd, uint32_t writer_id);

/* Mark thing number `which` as in use, for as long as `*pin` is open here or in a child. */
tdict_status tdi_lease(int fd, uint32_t which, int *pin);
bool tdi_is_leased(int fd, uint32_t which);

#endif
