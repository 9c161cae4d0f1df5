#include "engine/transit.h"

#define FAVOURED_TICKETS 4

uint8_t transit_take_ticket(struct transit *transit)
{
    return atomic_fetch_add(&transit->tickets, 1) % UINT8_MAX + 1;
}

enum transit_claim transit_waiter_claim(const struct transit *transit, uint8_t ticket, bool proven)
{
    unsigned later_tickets = (LOAD_RELAXED(&transit->tickets) - ticket) % UINT8_MAX;

    return proven || later_tickets < FAVOURED_TICKETS ? TRANSIT_FAVOURED : TRANSIT_WAITED;
}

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
