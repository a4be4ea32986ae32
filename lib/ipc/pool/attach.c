/* Workers that are programs of their own. Each place in the pool listens on an abstract Unix
 * socket, which no kill can leave behind. The owner answers with the descriptors of the control
 * block and of the dicts, and from then on the connection only shows that both are alive. */
#include "base/opts.h"
#include "dict/core/handle.h"
#include "ipc/pool/pool.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { BACKLOG = 8, FLAGS = SOCK_CLOEXEC | SOCK_NONBLOCK };

typedef struct address {
    struct sockaddr_un un;
    socklen_t length;
} address;

static tdict_status address_of(const char *name, int worker, address *out)
{
    if (!*name || strlen(name) > TDI_POOL_NAME_BYTES)
        return tdi_fail(TDICT_E_ARG, "a pool's name has 1 to %d bytes", TDI_POOL_NAME_BYTES);
    out->un = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(out->un.sun_path + 1, sizeof out->un.sun_path - 1, "tdict/%u/%d/%s",
                          geteuid(), worker, name);
    out->length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    return TDICT_OK;
}

/* Abstract sockets have no permissions, so both sides check who the other is. */
static bool peer_is_this_user(int socket, pid_t *pid)
{
    struct ucred peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}))
        return false;
    *pid = peer.pid;
    return peer.uid == geteuid();
}

static tdict_status listen_for(const char *name, int worker, tdi_private_fd *listener)
{
    address at;
    TDI_TRY(address_of(name, worker, &at));
    if (tdi_private_open(listener, socket(AF_UNIX, SOCK_SEQPACKET | FLAGS, 0)) &&
        !bind(listener->fd, (struct sockaddr *)&at.un, at.length) && !listen(listener->fd, BACKLOG))
        return TDICT_OK;
    if (errno == EADDRINUSE)
        return tdi_fail(TDICT_E_EXISTS, "another pool is called '%s'", name);
    return tdi_fail_os(errno, "cannot listen for the workers of pool '%s'", name);
}

tdict_status tdi_pool_listen(tdict_pool *pool, const char *name)
{
    TDI_TRY(listen_for(name, TDICT_ALL_WORKERS, &pool->name));
    for (int worker = pool->forked; worker < pool->size; worker++)
        TDI_TRY(listen_for(name, worker, &pool->members[worker].listener));
    return TDICT_OK;
}

static bool send_descriptors(const tdict_pool *pool, int socket)
{
    bool sent = !tdi_socket_send_fd(socket, pool->segment->fd);
    for (size_t i = 0; sent && i < pool->control->dict_count; i++)
        sent = !tdict_send_fd(pool->dicts[i], socket);
    return sent;
}

/* Accept a program as this worker, skipping any that gave up or died in the backlog. */
void tdi_pool_admit(tdict_pool *pool, int worker)
{
    tdi_pool_member *member = &pool->members[worker];
    while (tdi_private_open(&member->socket, accept4(member->listener.fd, NULL, NULL, FLAGS))) {
        pid_t pid;
        if (peer_is_this_user(member->socket.fd, &pid) &&
            send_descriptors(pool, member->socket.fd)) {
            pool->control->boxes[worker].pid = pid;
            member->state = TDI_ALIVE;
            return;
        }
        tdi_private_close(&member->socket);
    }
}

/* What an attached worker holds. */
typedef struct attachment {
    tdi_storage *segment;
    tdict *dicts[TDICT_MAX_POOL_DICTS];
    tdi_private_fd socket;
} attachment;

static void free_attachment(attachment *self)
{
    for (size_t i = 0; i < TDICT_MAX_POOL_DICTS; i++)
        tdict_release(self->dicts[i]);
    tdi_storage_drop(self->segment, 1);
    tdi_private_close(&self->socket);
}

static tdict_status connect_to_pool(attachment *self, const address *at, tdi_waiter *waiter)
{
    if (!tdi_private_open(&self->socket, socket(AF_UNIX, SOCK_SEQPACKET | FLAGS, 0)))
        return tdi_fail_os(errno, "cannot make a socket");
    while (connect(self->socket.fd, (const struct sockaddr *)&at->un, at->length)) {
        if (errno != ECONNREFUSED && errno != EAGAIN && errno != EINTR)
            return tdi_fail_os(errno, "cannot connect");
        TDI_TRY(tdi_waiting_for(tdi_waiter_backoff(waiter), "such a pool with such a place"));
    }
    if (!peer_is_this_user(self->socket.fd, &(pid_t){0}))
        return tdi_fail(TDICT_E_STATE, "the pool belongs to another user");
    return TDICT_OK;
}

static tdict_status receive(const attachment *self, tdi_waiter *waiter, int *fd)
{
    TDI_TRY(tdi_waiting_for(tdi_waiter_poll(waiter, self->socket.fd, POLLIN),
                            "the place to be free and its owner to wait"));
    tdict_status status = tdi_socket_receive_fd(self->socket.fd, fd);
    if (status && errno == ECONNRESET)
        return tdi_fail(TDICT_E_STATE, "the pool ended before it let this worker in");
    return status;
}

static tdict_status receive_descriptors(attachment *self, tdi_waiter *waiter)
{
    TDI_AUTO_CLOSE int control_fd = -1;
    TDI_TRY(receive(self, waiter, &control_fd));
    TDI_TRY(tdi_file_attach(control_fd, TDICT_READ_WRITE, TDICT_SHM, &self->segment));
    const tdi_pool_control *control = (tdi_pool_control *)self->segment->base;
    if (control->version != TDI_POOL_CONTROL_VERSION)
        return tdi_fail(TDICT_E_FORMAT, "the pool is of a release that this one cannot work with");
    for (size_t i = 0; i < control->dict_count; i++) {
        TDI_AUTO_CLOSE int fd = -1;
        TDI_TRY(receive(self, waiter, &fd));
        bool writable = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR;
        TDI_TRY(
            tdict_attach_fd(fd, writable ? TDICT_READ_WRITE : TDICT_READ_ONLY, &self->dicts[i]));
    }
    return TDICT_OK;
}

tdict_status tdi_pool_serve_by(const char *name, int worker, const tdict_serve_opts *opts,
                               double timeout, tdi_worker_fn *serve)
{
    tdi_worker self = {.index = worker, .attached = true};
    TDI_TRY(TDI_OPTS_READ(&self.hooks, opts, context));
    if (!self.hooks.run)
        return tdi_fail(TDICT_E_ARG, "a worker needs a 'run' callback");
    if (worker < 0 || worker >= TDICT_MAX_WORKERS)
        return tdi_fail(TDICT_E_INDEX, "no pool has a worker %d", worker);
    address at;
    TDI_TRY(address_of(name, worker, &at));
    TDI_CLEANUP(free_attachment) attachment held = {0};
    tdi_waiter waiter = {.timeout = timeout};
    tdict_status status = connect_to_pool(&held, &at, &waiter);
    if (!status)
        status = receive_descriptors(&held, &waiter);
    if (status)
        return tdi_error_prefix("worker %d of pool '%s'", worker, name), status;
    self.control = (tdi_pool_control *)held.segment->base;
    self.whole_dicts = held.dicts;
    self.socket = held.socket.fd;
    return serve(&self);
}

tdict_status tdict_pool_serve(const char *name, int worker, const tdict_serve_opts *opts,
                              double timeout)
{
    TDI_REQUIRE(name);
    return tdi_pool_serve_by(name, worker, opts, timeout, tdi_worker_main);
}
