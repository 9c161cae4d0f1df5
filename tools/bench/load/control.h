/* A plain TCP connection beside the load, for preloading and for the server's own figures. */
#pragma once
#include "bench/load/config.h"

struct control;

/* Logs why and returns NULL if the server has not accepted within `wait_ns`. */
struct control *control_open(const union socket_address *server, uint64_t wait_ns);
void control_close(struct control *control);

/* Both log why when they return false. */
bool control_preload(struct control *control, const struct items *items);
/* Makes each hot set start on a single worker, and the next set on the next worker. */
bool control_gather_hot_keys(struct control *control, const struct items *items,
                             struct popularity *popularity);

/* Lines of "NAME VALUE", to be freed: those whose name starts with one of the comma-separated
 * `prefixes`, or with NULL all. Empty if the server has no `stats`, as some proxies have not. */
char *control_stats(struct control *control, const char *prefixes);
