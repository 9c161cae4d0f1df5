/* The XDP program, which is loaded only if the steer was opened `with_xdp`. One thread's. */
#pragma once
#include "steer/steer.h"
#include "steer_maps.h"

int steer_xdp_program_fd(const struct steer *steer);
/* What netlink calls the program while it is attached. */
uint32_t steer_xdp_program_id(const struct steer *steer);

/* Returns a descriptor whose closing detaches the program, or a negative errno. It never replaces
 * another program, and since nothing is pinned, a crash leaves nothing behind. */
int steer_xdp_attach(struct steer *steer, unsigned ifindex, bool generic);

/* The UDP destinations to redirect, at most STEER_MAX_XDP_ENDPOINTS, and the longest frame. */
void steer_xdp_set_endpoints(struct steer *steer, const struct steer_endpoint *endpoints,
                             unsigned count, unsigned frame_limit_bytes);

/* Redirects a worker's datagrams on one queue to an AF_XDP socket, or with -1 stops doing so. */
int steer_xdp_set_socket(struct steer *steer, unsigned queue, unsigned worker, int fd);
