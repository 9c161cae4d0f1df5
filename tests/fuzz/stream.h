/* What the protocol fuzzers share. */
#pragma once
#include "../unit/proto_rig.h"

/* In an input, this byte stands for FILLER_BYTES of filler, so that short inputs reach uploads,
 * chains and long lines. */
#define FILLER_MARK 0xfe
#define FILLER_BYTES 10000

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The first byte of an input chooses the server's flags and how the rest is cut. */
struct rig *fuzz_rig_create(uint8_t choices);
/* The rest of the input, with filler. Good until the next call. */
struct slice fuzz_expand(const uint8_t *data, size_t size);

/* Sends `prelude` and then the input to two servers, whole and in pieces. Their replies must agree.
 */
void fuzz_stream(enum protocol protocol, struct slice prelude, const uint8_t *data, size_t size);
