/* Measures the workers' load, and carries out what the balancer and the scaler decide. The
 * steward's. */
#pragma once
#include "server/balancer.h"
#include "server/scaler.h"
#include "server/server.h"

struct load_totals {
    uint64_t at_ns, busy_ns, backlog_ns, keys;
};

struct load {
    struct server *server;
    struct balancer balancer;
    struct scaler scaler;
    uint64_t partition_keys[STORE_MAX_PARTITIONS]; /* as of the last epoch */
    uint64_t epoch_start_ns;
    struct load_totals window_start;
    unsigned shuffle_seed;
    _Atomic int hot_partition; /* for any thread */
};

void load_init(struct load *load, struct server *server, uint64_t now_ns);
struct load_totals load_read_totals(const struct server *server, uint64_t now_ns);
/* Call it at least once an epoch while there is load. `early` ends the epoch now. Returns true
 * while a partition is still on its way. */
bool load_tend(struct load *load, struct load_totals totals, bool early);
