#include "ipc/private_fd.h"

#include <errno.h>
#include <pthread.h>
#include <sys/socket.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static tdi_private_fd *all;
static TDI_THREAD_LOCAL const tdi_private_fd *spared;

static void lock(void)
{
    pthread_mutex_lock(&mutex);
}

void tdi_allow_forks(void)
{
    pthread_mutex_unlock(&mutex);
}

static void close_now(tdi_private_fd *self)
{
    *self->link = self->next;
    if (self->next)
        self->next->link = self->link;
    self->open = false;
    close(self->fd);
}

static void close_in_child(void)
{
    for (tdi_private_fd *at = all; at; at = at->next)
        if (at != spared)
            close_now(at);
    tdi_allow_forks();
}

static void guard_fork(void)
{
    pthread_atfork(lock, tdi_allow_forks, close_in_child);
}

void tdi_hold_forks(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_fork);
    lock();
}

bool tdi_private_adopt(tdi_private_fd *self, int fd)
{
    if (fd < 0)
        return false;
    self->fd = fd;
    self->link = &all;
    self->next = all;
    if (all)
        all->link = &self->next;
    all = self;
    self->open = true;
    return true;
}

tdict_status tdi_private_socket_pair(tdi_private_fd *ours, tdi_private_fd *theirs)
{
    int ends[2];
    tdi_hold_forks();
    bool made = !socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) &&
                tdi_private_adopt(ours, ends[0]) && tdi_private_adopt(theirs, ends[1]);
    tdi_allow_forks();
    return made ? TDICT_OK : tdi_fail_os(errno, "cannot make a socket pair");
}

void tdi_private_close(tdi_private_fd *self)
{
    if (!self->open)
        return;
    int error = errno;
    lock();
    close_now(self);
    tdi_allow_forks();
    errno = error;
}

pid_t tdi_fork_keeping(tdi_private_fd *kept)
{
    spared = kept;
    pid_t pid = fork();
    spared = NULL;
    return pid;
}
