/* SplitMix64: a couple of nanoseconds a number, and any seed is a good one. */
#pragma once
#include <stdint.h>

static inline uint64_t random_mix(uint64_t x)
{
    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return x ^ x >> 31;
}

static inline uint64_t random_next(uint64_t *state)
{
    *state += UINT64_C(0x9e3779b97f4a7c15);
    return random_mix(*state);
}

static inline uint32_t random_below(uint64_t *state, uint32_t limit)
{
    return (unsigned __int128)random_next(state) * limit >> 64;
}

/* In [0, 1). */
static inline double random_unit(uint64_t *state)
{
    return (double)(int64_t)(random_next(state) >> 11) * 0x1p-53;
}
