/* Which worker has a connection.
 *
 * A steered connection is let go between requests, and taken up by the worker whose bell rings. Any
 * other stays with a home worker. docs/architecture.md has the protocol. */
#pragma once
#include "server/worker.h"

struct client;

struct connection_hooks lease_hooks(struct worker *worker);

/* Takes up the connections that were rung for or handed over, and says how many there were. */
unsigned lease_poll(struct worker *worker);
bool lease_has_work(struct worker *worker);
/* Starts giving away the connections that no longer belong here. */
void lease_regroup(struct worker *worker);

/* For any thread that holds the lease: has `worker` receive from the connection. */
void lease_hand_over(struct worker *worker, struct client *client);
/* The same, but first forgets the mark, so that it is not let go until a hook has seen it again. */
void lease_restart(struct worker *worker, struct client *client);
