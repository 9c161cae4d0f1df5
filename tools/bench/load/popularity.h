/* Which item a request asks for. Read-only once made, so threads share it. */
#pragma once
#include "base/base.h"

struct popularity_config {
    double zipf;          /* the exponent; 0 is uniform */
    uint32_t hot_keys;    /* 0 for no hot set */
    double hot_share;     /* of requests */
    uint64_t hot_move_ns; /* 0 if it stays */
    bool hot_on_one_worker;
};

struct alias {
    uint32_t keep_below, other;
};

struct popularity {
    struct popularity_config config;
    uint32_t count;
    struct alias *aliases; /* NULL when uniform */
    uint32_t hot_sets;
    uint32_t *hot; /* `hot_sets` rows of `hot_keys` item numbers; the caller may rewrite them */
};

void popularity_init(struct popularity *popularity, const struct popularity_config *config,
                     uint32_t count, uint64_t duration_ns);
void popularity_free(struct popularity *popularity);
/* `elapsed_ns` is negative in the warm-up, which has no hot set: its onset is measured too. */
uint32_t popularity_draw(const struct popularity *popularity, uint64_t *random, int64_t elapsed_ns);
