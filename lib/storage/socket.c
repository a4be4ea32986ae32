/* Passing one descriptor over a Unix socket. */
#include "storage/storage.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

/* Ancillary data needs at least one ordinary byte to travel with. */
typedef struct fd_packet {
    struct msghdr message;
    struct iovec payload;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
} fd_packet;

static void prepare(fd_packet *packet)
{
    memset(packet, 0, sizeof *packet);
    packet->payload = (struct iovec){&packet->byte, 1};
    packet->message.msg_iov = &packet->payload;
    packet->message.msg_iovlen = 1;
    packet->message.msg_control = packet->control;
    packet->message.msg_controllen = CMSG_LEN(sizeof(int));
}

tdict_status tdi_socket_check(int socket)
{
    /* Other kinds of socket would send the byte and silently drop the descriptor. */
    int domain;
    socklen_t size = sizeof domain;
    if (getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &domain, &size) || domain != AF_UNIX)
        return tdi_fail(TDICT_E_ARG, "descriptor %d is not a Unix socket", socket);
    return TDICT_OK;
}

tdict_status tdi_socket_send_fd(int socket, int fd)
{
    TDI_TRY(tdi_socket_check(socket));
    fd_packet packet;
    prepare(&packet);
    struct cmsghdr *header = (struct cmsghdr *)packet.control;
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof fd);
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    if (TEMP_FAILURE_RETRY(sendmsg(socket, &packet.message, MSG_NOSIGNAL)) < 0)
        return tdi_fail_os(errno, "cannot send a descriptor over socket %d", socket);
    return TDICT_OK;
}

tdict_status tdi_socket_receive_fd(int socket, int *fd)
{
    fd_packet packet;
    prepare(&packet);
    ssize_t received = TEMP_FAILURE_RETRY(recvmsg(socket, &packet.message, MSG_CMSG_CLOEXEC));
    if (received <= 0)
        return tdi_fail_os(received ? errno : ECONNRESET,
                           "cannot receive a descriptor from socket %d", socket);
    const struct cmsghdr *header = CMSG_FIRSTHDR(&packet.message);
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS &&
        header->cmsg_len >= CMSG_LEN(sizeof *fd)) {
        memcpy(fd, CMSG_DATA(header), sizeof *fd);
        return TDICT_OK;
    }
    if (packet.message.msg_flags & MSG_CTRUNC)
        return tdi_fail_os(EMFILE, "cannot take a descriptor from socket %d", socket);
    return tdi_fail(TDICT_E_FORMAT, "the message on socket %d carries no descriptor", socket);
}
