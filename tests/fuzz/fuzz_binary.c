/* A binary connection, to a server that holds a string and a counter. */
#include "stream.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_stream(PROTOCOL_BINARY, SLICE("ms a 1 E1\r\nx\r\nms n 2 T9 E2\r\n10\r\n"), data, size);
    return 0;
}
