/* For cmocka programs whose tests each load the BPF object. Include it after <cmocka.h>. */
#pragma once
#include "steer_rig.h"

/* Skips the test without root. The teardown closes what this opens. */
static inline struct steer *open_or_skip(void **state, struct steer_config config)
{
    if (!rig_isolate())
        skip();
    return *state = rig_open(config);
}

static inline int close_steer(void **state)
{
    steer_close(*state);
    *state = NULL;
    return 0;
}

#define steer_test(test) cmocka_unit_test_teardown(test, close_steer)
