#include "engine/transit.h"

bool transit_admit(struct transit *transit, uint64_t bytes, enum transit_claim claim)
{
    if (claim == TRANSIT_AHEAD)
        return false;

    uint64_t limit = LOAD_RELAXED(&transit->budget_bytes) / TRANSIT_FRESH * claim;
    /* A value near the whole budget would starve if it had to find all of it free. */
    uint64_t needed = min_u64(bytes, limit / 2);
    uint64_t used = LOAD_RELAXED(&transit->used_bytes);

    while (used + needed <= limit) {
        if (atomic_compare_exchange_weak(&transit->used_bytes, &used, used + bytes))
            return true;
    }
    STORE_RELAXED(&transit->refused, true);
    return false;
}
