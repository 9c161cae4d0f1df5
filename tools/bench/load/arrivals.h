/* When each request of an open loop is due. Nothing that the server does can change it. */
#pragma once
#include "base/base.h"

#define ARRIVALS_MAX_STEPS 64
#define ARRIVALS_NEVER UINT64_MAX

enum arrival_kind {
    ARRIVALS_POISSON,
    ARRIVALS_UNIFORM,
    ARRIVALS_BURSTS, /* `burst` requests at once, the bursts being Poisson */
};

struct arrivals_config {
    enum arrival_kind kind;
    unsigned burst;
    double rates[ARRIVALS_MAX_STEPS]; /* a second; the steps share the measured time equally */
    unsigned steps;                   /* 0 for a closed loop */
};

struct arrivals {
    uint64_t due_ns; /* of the next request, from the start of the warm-up; or ARRIVALS_NEVER */

    const struct arrivals_config *config;
    double share, clock_ns, warmup_ns, step_ns;
    unsigned step, left_in_burst;
    uint64_t random;
};

/* For one of `threads` that together offer the rate. The warm-up runs at the first step's. */
void arrivals_init(struct arrivals *arrivals, const struct arrivals_config *config,
                   uint64_t warmup_ns, uint64_t duration_ns, unsigned thread, unsigned threads,
                   uint64_t seed);
void arrivals_advance(struct arrivals *arrivals);
