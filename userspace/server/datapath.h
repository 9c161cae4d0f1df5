/* Opens the sockets, and climbs the steering ladder as far as it is allowed. The control thread's.
 * Each step returns 0, or an exit status after saying what failed. */
#pragma once
#include "server/server.h"

/* Descriptors that the server needs besides its clients'. */
unsigned datapath_descriptors(const struct server *server);

/* The listeners and UDP sockets, the `socket` rung, and the choice of I/O back end. */
int datapath_open(struct server *server);
/* With the workers started. */
int datapath_attach_xdp(struct server *server);
/* Says what is in use, and that the server is ready. */
void datapath_announce(const struct server *server);
/* With the workers still running. False if a frame went missing. */
bool datapath_detach_xdp(struct server *server);
void datapath_close(struct server *server);

/* Any thread: "xdp", "socket" or "off". */
const char *datapath_rung(const struct server *server);
