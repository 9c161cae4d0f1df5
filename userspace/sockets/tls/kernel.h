/* A socket that the kernel encrypts for.
 *
 * The kernel takes a whole record even if TCP has room for only a part, and a close drops the rest.
 * Sending close_notify pushes that rest out first, provided that it fits. So part of the send
 * buffer is kept back for the close, which then never has to wait for the client. */
#pragma once
#include <stdbool.h>
#include <sys/uio.h>

/* Call it before the first reply. */
void kernel_tls_reserve_room(int fd);
/* Call it after each send. `empty_sends` is the socket's count, and starts at 0. */
void kernel_tls_note_send(int fd, unsigned *empty_sends, bool took_bytes);
/* Call it before close_notify. */
void kernel_tls_release_room(int fd);
/* The alert is lost if the socket is full. */
void kernel_tls_send_alert(int fd, struct iovec *alert);
