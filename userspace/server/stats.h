/* The server's statistics, for the `stats` command and for metrics. Any thread; `server` is the
 * struct server. docs/stats.md lists them. */
#pragma once
#include "server/server.h"

/* What the counters read at the last `stats reset`. */
struct stats_baseline *stats_baseline_create(void);
void stats_baseline_destroy(struct stats_baseline *baseline);
/* Returns once no report that began earlier is still being made. */
void stats_wait_for_readers(struct stats_baseline *baseline);

bool stats_report(void *server, struct slice arguments, struct stats_sink *sink);
bool stats_report_since_start(void *server, struct slice arguments, struct stats_sink *sink);
void stats_reset(void *server);

/* NULL when healthy, else what is wrong. */
const char *stats_health(void *server);
