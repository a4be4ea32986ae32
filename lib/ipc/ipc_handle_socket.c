/* An IPC handle over a Unix socket: a head, the bytes, and then the descriptors one at a time. */
#include "base/buffer.h"
#include "storage/storage.h"

#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <tdict/ipc.h>

#define MAGIC "tdictipc"

/* Small enough to be one message on a socket that keeps boundaries. */
enum { PIECE_BYTES = 32 << 10 };

typedef struct head {
    char magic[sizeof MAGIC - 1];
    uint64_t size, fd_count;
} head;

/* A non-blocking socket could stop in the middle, with no way to go on. */
static tdict_status check_socket(int socket)
{
    TDI_TRY(tdi_socket_check(socket));
    if (fcntl(socket, F_GETFL) & O_NONBLOCK)
        return tdi_fail(TDICT_E_ARG,
                        "socket %d is non-blocking; carry an IPC handle over it yourself", socket);
    return TDICT_OK;
}

static tdict_status send_bytes(int socket, const char *bytes, size_t size)
{
    for (int sent; size; bytes += sent, size -= (size_t)sent)
        if ((sent = TDI_RETRY(send(socket, bytes, TDI_MIN(size, PIECE_BYTES), MSG_NOSIGNAL))) < 0)
            return tdi_fail_os(errno, "cannot send a dict over socket %d", socket);
    return TDICT_OK;
}

static tdict_status receive_bytes(int socket, char *bytes, size_t size)
{
    for (int got; size; bytes += got, size -= (size_t)got)
        if ((got = TDI_RETRY(recv(socket, bytes, TDI_MIN(size, PIECE_BYTES), 0))) <= 0)
            return tdi_fail_os(got ? errno : ECONNRESET, "cannot receive a dict from socket %d",
                               socket);
    return TDICT_OK;
}

static void release_handle(tdict_ipc_handle **handle)
{
    tdict_ipc_handle_release(*handle);
}

tdict_status tdict_ipc_send(const tdict *td, int socket)
{
    TDI_REQUIRE(td);
    TDI_TRY(check_socket(socket));
    TDI_CLEANUP(release_handle) tdict_ipc_handle *handle = NULL;
    TDI_TRY(tdict_ipc_handle_new(td, &handle));
    size_t size, fd_count;
    const char *bytes = tdict_ipc_handle_bytes(handle, &size);
    const int *fds = tdict_ipc_handle_fds(handle, &fd_count);
    head first = {.size = size, .fd_count = fd_count};
    memcpy(first.magic, MAGIC, sizeof first.magic);
    TDI_TRY(send_bytes(socket, (const char *)&first, sizeof first));
    TDI_TRY(send_bytes(socket, bytes, size));
    for (size_t i = 0; i < fd_count; i++)
        TDI_TRY(tdi_socket_send_fd(socket, fds[i]));
    return TDICT_OK;
}

static void close_all(tdi_buffer *fds)
{
    for (size_t i = 0; i < TDI_ITEMS(fds, int); i++)
        tdi_close_at((const int *)fds->data + i);
    tdi_buffer_free(fds);
}

tdict_status tdict_ipc_receive(int socket, tdict **out)
{
    TDI_RESULT(out);
    TDI_TRY(check_socket(socket));
    head first;
    TDI_TRY(receive_bytes(socket, (char *)&first, sizeof first));
    if (memcmp(first.magic, MAGIC, sizeof first.magic) != 0)
        return tdi_fail(TDICT_E_FORMAT, "the message on socket %d is not from tdict_ipc_send()",
                        socket);
    TDI_AUTO_FREE char *bytes = malloc(TDI_MAX(first.size, 1));
    if (!bytes)
        return tdi_no_memory();
    TDI_TRY(receive_bytes(socket, bytes, first.size));
    TDI_CLEANUP(close_all) tdi_buffer fds = {0};
    for (uint64_t i = 0; i < first.fd_count; i++) {
        int *fd = tdi_buffer_extend(&fds, sizeof *fd);
        if (!fd)
            return tdi_no_memory();
        *fd = -1;
        TDI_TRY(tdi_socket_receive_fd(socket, fd));
    }
    return tdict_ipc_handle_open(bytes, first.size, (const int *)fds.data, first.fd_count, out);
}
