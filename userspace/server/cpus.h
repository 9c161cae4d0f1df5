/* Fits the workers to the CPUs that the process is allowed. The control thread's. */
#pragma once
#include "server/server.h"

/* Decides how many workers there are, and how many start active. */
void cpus_plan(struct server *server);
/* Pins the started workers, and applies --realtime. Returns 0 or an exit status. */
int cpus_pin(struct server *server);
/* Pins them again if the allowed CPUs have changed. */
void cpus_follow(struct server *server);

/* Any thread: how many workers may be active now. A bare -t is honoured whatever the CPUs. */
unsigned cpus_worker_limit(const struct server *server);
