#include "ipc/liveness.h"

#include "base/random.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>

#define FIRST_TICKET_BYTE ((off_t)1 << 32)

/* So many random tickets are all taken only under a lock that is not one of ours. */
enum { TICKET_TRIES = 16 };

static struct flock one_byte(short type, off_t at)
{
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = at, .l_len = 1};
}

/* A lock belongs to an open file description, which dup() would share. */
static int reopen(int fd, int mode)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return open(path, mode | O_CLOEXEC);
}

static bool take_lock(int fd, short type, off_t at)
{
    struct flock range = one_byte(type, at);
    return TEMP_FAILURE_RETRY(fcntl(fd, F_OFD_SETLK, &range)) == 0;
}

/* When in doubt it is held, which costs room but tears nothing. */
static bool is_locked(int fd, off_t at)
{
    struct flock range = one_byte(F_WRLCK, at);
    return fcntl(fd, F_OFD_GETLK, &range) || range.l_type != F_UNLCK;
}

static tdict_status lock_failure(void)
{
    if (errno == EAGAIN)
        return tdi_fail(TDICT_E_STATE, "something else holds a lock on the whole file or segment");
    return tdi_fail_os(errno, "cannot reopen and lock the storage, which needs /proc");
}

/* At random rather than from a counter, which a file could lose in a power cut. */
static int open_with_ticket(int fd, uint32_t *ticket)
{
    uint64_t random = tdi_entropy();
    int own = reopen(fd, O_RDWR);
    for (int tries = 1; own >= 0; tries++) {
        *ticket = 1 + (uint32_t)tdi_random_below(&random, UINT32_MAX);
        if (take_lock(own, F_WRLCK, FIRST_TICKET_BYTE + *ticket))
            break;
        if ((errno != EAGAIN && errno != EACCES) || tries == TICKET_TRIES) {
            close(own);
            return -1;
        }
    }
    return own;
}

tdict_status tdi_presence_begin(tdi_presence *self, int fd)
{
    tdi_hold_forks();
    bool present =
        self->lock.open || tdi_private_adopt(&self->lock, open_with_ticket(fd, &self->ticket));
    tdi_allow_forks();
    return present ? TDICT_OK : lock_failure();
}

bool tdi_ticket_is_alive(int fd, uint32_t ticket)
{
    return is_locked(fd, FIRST_TICKET_BYTE + ticket);
}

tdict_status tdi_pin(int fd, uint32_t which, int *pin)
{
    TDI_AUTO_CLOSE int own = reopen(fd, O_RDONLY);
    if (own < 0 || !take_lock(own, F_RDLCK, which))
        return lock_failure();
    *pin = tdi_take_fd(&own);
    return TDICT_OK;
}

bool tdi_is_pinned(int fd, uint32_t which)
{
    return is_locked(fd, which);
}
