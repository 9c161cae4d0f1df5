/* The budget for large values on their way in or out, shared by all workers.
 *
 * A transfer is admitted whole or not at all, so none waits for memory while holding some. */
#pragma once
#include "base/base.h"

enum transit_claim {
    /* A first attempt may use all of the budget. */
    TRANSIT_FRESH,
    /* A repeated one leaves a quarter, so that a crowd of stalled clients cannot keep a new one
     * waiting behind it. */
    TRANSIT_WAITED,
    /* A reply that must wait for earlier ones gets only a quarter, or it could block them. */
    TRANSIT_AHEAD,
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
