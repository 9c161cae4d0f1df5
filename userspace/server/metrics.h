/* --metrics: Prometheus text at /metrics and a check at /health, on a thread of their own. */
#pragma once
#include "base/address.h"
#include "engine/execute.h"

struct metrics;

struct metrics_config {
    /* The same statistics as the `stats` command, but never reset; docs/stats.md lists them. */
    bool (*stats)(void *context, struct slice arguments, struct stats_sink *sink);
    /* NULL when healthy, else what is wrong. */
    const char *(*health)(void *context);
    bool (*allows)(void *context, const struct in6_addr *source);
    void *context;
};

/* Serves on a listening socket, which it takes over. Call it with privileges already dropped: its
 * thread sheds whatever capabilities the caller kept. Returns NULL after logging a failure. */
struct metrics *metrics_start(int listen_fd, const struct metrics_config *config);
void metrics_stop(struct metrics *metrics);
