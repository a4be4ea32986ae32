#include "ipc/liveness.h"

#include "base/random.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>

#define FIRST_WRITER_ID_BYTE ((off_t)1 << 32)

/* If this many random writer ids are all taken, another program has locked the whole file. */
enum { WRITER_ID_TRIES = 16 };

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

/* If the query fails, assume that the byte is locked. That wastes room but tears nothing. */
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
static int open_with_writer_id(int fd, uint32_t *writer_id)
{
    uint64_t random = tdi_entropy();
    int own = reopen(fd, O_RDWR);
    for (int tries = 1; own >= 0; tries++) {
        *writer_id = 1 + (uint32_t)tdi_random_below(&random, UINT32_MAX);
        if (take_lock(own, F_WRLCK, FIRST_WRITER_ID_BYTE + *writer_id))
            break;
        if ((errno != EAGAIN && errno != EACCES) || tries == WRITER_ID_TRIES) {
            close(own);
            return -1;
        }
    }
    return own;
}

tdict_status tdi_liveness_begin(tdi_liveness *self, int fd)
{
    tdi_hold_forks();
    bool present = self->lock.open ||
                   tdi_private_adopt(&self->lock, open_with_writer_id(fd, &self->writer_id));
    tdi_allow_forks();
    return present ? TDICT_OK : lock_failure();
}

bool tdi_writer_is_alive(int fd, uint32_t writer_id)
{
    return is_locked(fd, FIRST_WRITER_ID_BYTE + writer_id);
}

tdict_status tdi_lease(int fd, uint32_t which, int *pin)
{
    TDI_AUTO_CLOSE int own = reopen(fd, O_RDONLY);
    if (own < 0 || !take_lock(own, F_RDLCK, which))
        return lock_failure();
    *pin = tdi_take_fd(&own);
    return TDICT_OK;
}

bool tdi_is_leased(int fd, uint32_t which)
{
    return is_locked(fd, which);
}
