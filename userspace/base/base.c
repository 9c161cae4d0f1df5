#include "base/base.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/log.h"

static void *or_die(void *memory, size_t bytes)
{
    if (!memory) {
        log_error("out of memory allocating %zu bytes", bytes);
        abort();
    }
    return memory;
}

void *allocate_zeroed(size_t count, size_t bytes_each)
{
    size_t lines = (max_u64(count * bytes_each, 1) + CACHE_LINE_BYTES - 1) / CACHE_LINE_BYTES;
    size_t bytes = lines * CACHE_LINE_BYTES;

    return memset(or_die(aligned_alloc(CACHE_LINE_BYTES, bytes), bytes), 0, bytes);
}

void *reallocate(void *memory, size_t bytes)
{
    return or_die(realloc(memory, bytes), bytes);
}

uint64_t monotonic_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}
