#include "io/directory/staging.h"

#include "base/wait.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

#define LOCK "lock" /* a file, since NFS shows other machines no lock on a directory */

void tdi_staging_unlock(tdi_staging *self)
{
    tdi_close_at(&self->lock);
    tdi_close_at(&self->fd);
    tdi_close_at(&self->parent);
    *self = TDI_NO_STAGING;
}

int tdi_staging_try_lock(int parent, const char *name, tdi_staging *self)
{
    tdi_staging_unlock(self);
    snprintf(self->name, sizeof self->name, "%s", name);
    if ((self->parent = fcntl(parent, F_DUPFD_CLOEXEC, 0)) < 0 ||
        (self->fd = tdi_open_directory(parent, name)) < 0)
        return errno;
    TDI_AUTO_CLOSE int lock =
        TDI_RETRY(openat(self->fd, LOCK, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
    if (lock < 0 || (TDI_RETRY(flock(lock, LOCK_EX | LOCK_NB)) && errno == EWOULDBLOCK))
        return errno;
    if (!tdi_still_named(lock, self->fd, LOCK))
        return ENOENT;
    self->lock = tdi_take_fd(&lock);
    return 0;
}

tdict_status tdi_staging_make(int parent, const char *name, tdi_staging *self)
{
    tdi_waiter waiter = {.timeout = TDI_LONGEST_UNLOCK, .quiet = true};
    int error;
    do {
        if (TDI_RETRY(mkdirat(parent, name, 0777)) && errno != EEXIST)
            return tdi_fail_os(errno, "cannot create '%s'", name);
        error = tdi_staging_try_lock(parent, name, self);
    } while ((error == EWOULDBLOCK || error == ENOENT) && !tdi_waiter_backoff(&waiter));
    if (error == EWOULDBLOCK)
        return tdi_fail(TDICT_E_STATE, "another save to this path is under way");
    return error ? tdi_fail_os(error, "cannot lock '%s'", name) : TDICT_OK;
}

static tdict_status remove_unless_needed(void *unused, int directory, const char *name,
                                         bool is_directory)
{
    (void)unused;
    bool is_needed = !strcmp(name, LOCK) || !strcmp(name, TDI_OLD);
    return is_needed ? TDICT_OK : tdi_remove_tree(directory, name, is_directory);
}

tdict_status tdi_staging_clear(const tdi_staging *self)
{
    return tdi_each_name(self->fd, remove_unless_needed, NULL);
}

static void remove_all(tdi_staging *self)
{
    if (self->lock >= 0) {
        (void)tdi_staging_clear(self);
        TDI_RETRY(unlinkat(self->fd, LOCK, 0));
        close(tdi_take_fd(&self->lock));
    }
    /* Without the lock, this succeeds only if the directory is empty, and so not in use. */
    if (self->parent >= 0)
        TDI_RETRY(unlinkat(self->parent, self->name, AT_REMOVEDIR));
    tdi_staging_unlock(self);
}

void tdi_staging_remove(tdi_staging *self)
{
    TDI_KEEP_ERROR(remove_all(self));
}
