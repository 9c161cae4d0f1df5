/* Every way of naming a key in a request, for tests of steering. */
#pragma once
#include "base/base.h"
#include "base/slice.h"

#define KEYED_REQUEST_MAX_BYTES 1024

struct keyed_request {
    char key[256];
    size_t length;
    char bytes[KEYED_REQUEST_MAX_BYTES];
};

unsigned keyed_request_forms(void);
/* Makes up a key from `*seed`, of any bytes that the form can carry. */
struct keyed_request keyed_request_build(unsigned form, size_t key_length, unsigned *seed);
