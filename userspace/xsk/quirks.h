/* Kernel faults that AF_XDP must keep clear of. */
#pragma once
#include <stdbool.h>

/* Whether generic XDP can feed several sockets from one fill ring. Unless it locks the ring rather
 * than the socket, two CPUs can take the same frame, and one request overwrites another. */
bool xsk_generic_mode_can_share(void);
