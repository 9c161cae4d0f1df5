/* The running server: what its threads share, and its life from start to exit.
 *
 * The control thread starts and stops everything, and alone may keep privileges. The steward
 * accepts and closes connections and watches over the workers. The workers serve requests. */
#pragma once
#include <sched.h>

#include "engine/engine.h"
#include "server/options.h"

struct listener {
    int fd;
    union socket_address address; /* AF_UNIX for -s */
    bool steered;
};

struct server {
    const struct options *options;
    struct engine *engine;
    struct access *access;
    struct credentials *credentials;
    struct steer *steer; /* NULL on the `off` rung */
    struct xdp_path *_Atomic xdp;
    struct metrics *metrics;
    struct clients *clients;
    struct steward *steward;
    struct stats_baseline *stats_baseline;

    struct listener listeners[OPTIONS_MAX_ENDPOINTS + 1];
    unsigned listener_count;
    int *udp_fds; /* for each address, one for each worker */
    unsigned udp_fd_count;
    int metrics_fd;

    struct worker *workers;
    unsigned worker_count;
    bool use_uring;
    cpu_set_t allowed_cpus; /* the control thread's, as last seen */

    uint64_t started_ns;
    uint64_t unix_offset_ns; /* added to the monotonic clock, so that expiry never steps */
    int stop_fd;
    _Atomic bool stop_gracefully;

    /* Read by every worker on every turn, and rarely written. */
    CACHE_ALIGNED _Atomic unsigned active_workers; /* the rest are parked */
    _Atomic unsigned usable_cpus;
    _Atomic bool cpu_quota_binds;
    _Atomic bool steward_dozing;
};

/* Serves until told to stop, and returns the exit status. */
int server_run(const struct options *options);

static inline uint32_t server_unix_time_s(const struct server *server, uint64_t now_ns)
{
    return (now_ns + server->unix_offset_ns) / NS_PER_S;
}
