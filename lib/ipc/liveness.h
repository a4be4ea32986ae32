/* Telling the living from the dead, by locks on made-up bytes of a segment or file. The kernel
 * drops those when their holder dies, and they mean the same in every container and after a reboot,
 * which process ids do not. A stopped process still holds its own. */
#ifndef TDI_PRESENCE_H
#define TDI_PRESENCE_H

#include "ipc/private_fd.h"

/* A process signs what it has begun with its ticket, which is never 0. All zeros has none yet. */
typedef struct tdi_presence {
    tdi_private_fd lock;
    uint32_t ticket;
} tdi_presence;

tdict_status tdi_presence_begin(tdi_presence *self, int fd);

/* A forked child gets a ticket of its own. */
static inline tdict_status tdi_presence_ticket(tdi_presence *self, int fd, uint32_t *ticket)
{
    if (TDI_UNLIKELY(!self->lock.open))
        TDI_TRY(tdi_presence_begin(self, fd));
    *ticket = self->ticket;
    return TDICT_OK;
}

bool tdi_ticket_is_alive(int fd, uint32_t ticket);

/* Mark thing number `which` as in use, for as long as `*pin` is open here or in a child. */
tdict_status tdi_pin(int fd, uint32_t which, int *pin);
bool tdi_is_pinned(int fd, uint32_t which);

#endif
