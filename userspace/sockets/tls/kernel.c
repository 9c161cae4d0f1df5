#include "sockets/tls/kernel.h"

#include <limits.h>
#include <linux/tls.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/ssl3.h>
#include <sys/socket.h>

#include "sockets/net/limits.h"

static void set_send_buffer(int fd, int bytes)
{
    int half = bytes / 2; /* the kernel doubles it */

    setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &half, sizeof(half));
}

/* Under the default limit a third is 139 KiB. That holds the packet by which TCP can overrun its
 * buffer, and a record in small segments. */
void kernel_tls_reserve_room(int fd)
{
    int allowed_bytes;

    set_send_buffer(fd, TLS_KERNEL_BUFFER_BYTES);
    if (getsockopt(fd, SOL_SOCKET, SO_SNDBUF, &allowed_bytes, &(socklen_t){sizeof(int)}) == 0)
        set_send_buffer(fd, allowed_bytes / 3 * 2);
}

/* When TCP is short of memory, the kernel shrinks a sender's buffer so that it waits. A buffer of a
 * fixed size stays writable instead, and the worker would spin. So it is let go, and for good: each
 * time that it was fixed again, the kernel would take one more record that it cannot send. */
void kernel_tls_note_send(int fd, unsigned *empty_sends, bool took_bytes)
{
    *empty_sends = took_bytes ? 0 : *empty_sends + 1;
    if (*empty_sends == TLS_MOST_EMPTY_SENDS)
        setsockopt(fd, SOL_SOCKET, SO_BUF_LOCK, &(int){0}, sizeof(int));
}

void kernel_tls_release_room(int fd)
{
    set_send_buffer(fd, TLS_KERNEL_BUFFER_BYTES);
    /* A host's net.ipv4.tcp_notsent_lowat makes a socket full too. */
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){INT_MAX}, sizeof(int));
}

/* The kernel is told a record's type in a control message. */
void kernel_tls_send_alert(int fd, struct iovec *alert)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(1)] = {0};
    struct msghdr message = {.msg_iov = alert,
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof(control)};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);

    header->cmsg_len = CMSG_LEN(1);
    header->cmsg_level = SOL_TLS;
    header->cmsg_type = TLS_SET_RECORD_TYPE;
    *CMSG_DATA(header) = SSL3_RT_ALERT;
    sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}
