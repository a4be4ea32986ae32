/* Descriptors that stand for one process. Every forked child closes them, so that a socket hangs
 * up, or a lock goes, exactly when that process dies. */
#ifndef TDI_IPC_PRIVATE_FD_H
#define TDI_IPC_PRIVATE_FD_H

#include "base/error.h"

#include <sys/types.h>

/* A zeroed struct is closed. It must not move while it is open. */
typedef struct tdi_private_fd {
    struct tdi_private_fd *next, **link;
    atomic_bool open;
    int fd;
} tdi_private_fd;

#define TDI_PRIVATE_FD(name) TDI_CLEANUP(tdi_private_close) tdi_private_fd name = {0}

/* A process-wide mutex that fork() also takes, so a child finds what it guards whole. */
void tdi_hold_forks(void);
void tdi_allow_forks(void);

/* Make private a descriptor that was opened while forks were held. False, with errno, for -1. */
bool tdi_private_adopt(tdi_private_fd *self, int fd);

#define tdi_private_open(self, opening)                                                            \
    __extension__({                                                                                \
        tdi_hold_forks();                                                                          \
        bool opened_ = tdi_private_adopt(self, opening);                                           \
        tdi_allow_forks();                                                                         \
        opened_;                                                                                   \
    })

/* Neither end blocks. */
tdict_status tdi_private_socket_pair(tdi_private_fd *ours, tdi_private_fd *theirs);

void tdi_private_close(tdi_private_fd *self);

/* fork(), leaving one private descriptor open in the child. */
pid_t tdi_fork_keeping(tdi_private_fd *kept);

#endif
