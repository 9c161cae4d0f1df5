/* The thread that does what would stall a worker: accepting and closing, the sweep, closing stalled
 * connections, and balancing. It has no privileges. */
#pragma once
#include <pthread.h>

#include "server/server.h"

/* Returns 0 or an exit status. It accepts nothing until steward_serve(). */
int steward_start(struct server *server);
void steward_serve(struct steward *steward);
/* Stops accepting, and waits up to `patience_ns` for requests in progress. */
void steward_stop(struct steward *steward, uint64_t patience_ns);
/* After the workers have stopped, as they may still wake it. */
void steward_destroy(struct steward *steward);
pthread_t steward_thread(const struct steward *steward);

/* Any thread. */
void steward_wake(struct steward *steward);
/* Ends the balancer's epoch early, at most once an epoch. */
void steward_report_overload(struct steward *steward, uint64_t now_ns);
int steward_hot_partition(const struct steward *steward);
