/* The budget for large values on their way in or out, shared by all workers.
 *
 * A transfer is admitted whole or not at all, so none waits for memory while holding some. */
#pragma once
#include "base/base.h"

/* Each is the eighths of the budget that such a transfer may fill. */
enum transit_claim {
    /* A reply that must wait for earlier ones would hold memory that they may need. */
    TRANSIT_AHEAD = 0,
    /* A repeated attempt leaves room, so that a crowd of stalled clients cannot keep a new one
     * waiting behind it. */
    TRANSIT_WAITED = 6,
    /* So do uploads, so that slow ones cannot keep replies waiting. */
    TRANSIT_UPLOAD = 7,
    TRANSIT_FRESH = 8,
};

struct transit {
    _Atomic uint64_t budget_bytes;
    _Atomic uint64_t used_bytes;
    /* Set on a refusal; cleared by whoever closes stalled connections. */
    _Atomic bool refused;
};

bool transit_admit(struct transit *transit, uint64_t bytes, enum transit_claim claim);

static inline void transit_release(struct transit *transit, uint64_t bytes)
{
    atomic_fetch_sub_explicit(&transit->used_bytes, bytes, memory_order_relaxed);
}
