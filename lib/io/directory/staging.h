/* A hidden directory for a save's files. Its lock says that the saver is alive. */
#ifndef TDI_WORKSPACE_H
#define TDI_WORKSPACE_H

#include "storage/directory.h"

/* Directories in it: the draft; and the draft until it is exchanged, and then what it replaced. */
#define TDI_NEW "new"
#define TDI_OLD "old"

/* Seconds for the holder of a lock to let go of it. */
#define TDI_LONGEST_UNLOCK 0.25

typedef struct tdi_workspace {
    int parent, fd, lock;
    char name[NAME_MAX + 1];
} tdi_workspace;

#define TDI_NO_WORKSPACE ((tdi_workspace){.parent = -1, .fd = -1, .lock = -1})
#define TDI_LOCKED(name) TDI_CLEANUP(tdi_workspace_unlock) tdi_workspace name = TDI_NO_WORKSPACE

/* Returns an errno: EWOULDBLOCK if another has it, and ENOENT if it has just been removed. A file
 * system that has no locks grants every one. */
int tdi_workspace_try_lock(int parent, const char *name, tdi_workspace *self);

/* Make it unless it is there, and lock it. */
tdict_status tdi_workspace_make(int parent, const char *name, tdi_workspace *self);
void tdi_workspace_unlock(tdi_workspace *self);

/* These spare TDI_OLD, which may hold a user's files. What cannot be removed is left for the next
 * save. */
tdict_status tdi_workspace_clear(const tdi_workspace *self);
void tdi_workspace_remove(tdi_workspace *self);

#endif
