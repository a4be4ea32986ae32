/* A hidden directory for a save's files. Its lock says that the saver is alive. */
#ifndef TDI_IO_DIRECTORY_STAGING_H
#define TDI_IO_DIRECTORY_STAGING_H

#include "storage/directory.h"

/* Its subdirectories. The temporary directory is filled as TDI_NEW. For an exchange it is renamed
 * to TDI_OLD, which afterwards holds the directory that it replaced. */
#define TDI_NEW "new"
#define TDI_OLD "old"

/* Seconds for the holder of a lock to let go of it. */
#define TDI_LONGEST_UNLOCK 0.25

typedef struct tdi_staging {
    int parent, fd, lock;
    char name[NAME_MAX + 1];
} tdi_staging;

#define TDI_NO_STAGING ((tdi_staging){.parent = -1, .fd = -1, .lock = -1})
#define TDI_STAGING(name) TDI_CLEANUP(tdi_staging_unlock) tdi_staging name = TDI_NO_STAGING

/* Returns an errno: EWOULDBLOCK if another has it, and ENOENT if it has just been removed. A file
 * system that has no locks grants every one. */
int tdi_staging_try_lock(int parent, const char *name, tdi_staging *self);

/* Make it unless it is there, and lock it. */
tdict_status tdi_staging_make(int parent, const char *name, tdi_staging *self);
void tdi_staging_unlock(tdi_staging *self);

/* These spare TDI_OLD, which may hold a user's files. What cannot be removed is left for the next
 * save. */
tdict_status tdi_staging_clear(const tdi_staging *self);
void tdi_staging_remove(tdi_staging *self);

#endif
