/* One screen of `top`, from two readings. */
#pragma once
#include "ctl/client.h"

struct reading {
    uint64_t at_ns;
    struct stats general, partitions, hot_keys, latency;
};

/* Writes plain lines. The list of workers gives way to `rows`, and long keys to `columns`. */
void top_frame_write(FILE *out, const char *server, const struct reading *before,
                     const struct reading *now, unsigned rows, unsigned columns);
