/* Opening the server's sockets. Each returns a descriptor, or 0 for a group, or a negative errno.
 */
#pragma once
#include "base/address.h"

/* A port that is in use is tried for two seconds: its last owner may still be letting go. */
int listen_tcp(const union socket_address *address, unsigned backlog);
/* Replaces a stale socket file, but not a live one and not any other kind of file. */
int listen_unix(const char *path, unsigned mode, unsigned backlog);
/* One socket for each worker, as an SO_REUSEPORT group. */
int listen_udp_group(const union socket_address *address, int *fds, unsigned count);

/* Sets an integer option. Returns 0 or a negative errno. */
int socket_set(int fd, int level, int name, int value);
