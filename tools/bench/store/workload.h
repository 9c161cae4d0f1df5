/* Streams of look-aside requests: read from a trace, or generated. */
#pragma once
#include <zlib.h>

#include "base/base.h"

#define MAX_KEY_BYTES 250
#define MAX_VALUE_BYTES (UINT32_C(1) << 30)

struct request {
    char key[MAX_KEY_BYTES + 1];
    uint32_t key_bytes, value_bytes, ttl_s;
    bool is_write; /* or a get, which is followed by a set if it misses */
};

struct workload_config {
    const char *trace;    /* or NULL, to generate */
    uint64_t copies;      /* of each trace line, under different keys */
    uint64_t requests;    /* stop after this many; 0 is the whole trace */
    uint64_t keys;        /* under the Zipf curve */
    uint64_t key_bytes;   /* shorter keys are padded */
    uint64_t value_bytes; /* 0 draws each key's size from a generalised Pareto curve */
    uint64_t ttl_s, seed;
    double zipf;
    double one_hit_share; /* of requests, for a key that never comes again */
    double write_share;   /* of requests */
    double ttl_share;     /* of keys */
    bool resize;          /* each write draws a new size */
};

struct workload {
    struct workload_config config;
    uint64_t issued, random;
    gzFile file;
    uint64_t line_number, copy;
    struct request line;
    bool failed;
};

/* Errors are reported on stderr. */
bool workload_open(struct workload *workload, const struct workload_config *config);
/* False at the end, or with `failed` set. */
bool workload_next(struct workload *workload, struct request *request);
void workload_close(struct workload *workload);

static inline uint64_t scramble(uint64_t bits)
{
    bits = (bits + UINT64_C(0x9e3779b97f4a7c15)) * UINT64_C(0xd6e8feb86659fd93);
    bits = (bits ^ bits >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return bits ^ bits >> 32;
}

/* Exactly `length` digits, which must be enough. */
static inline void write_digits(char *to, size_t length, uint64_t number)
{
    for (; length > 0; number /= 10)
        to[--length] = (char)('0' + number % 10);
}
