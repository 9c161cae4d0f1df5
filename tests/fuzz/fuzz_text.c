/* A text connection, to a server that holds a string and a counter. */
#include "stream.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_stream(PROTOCOL_TEXT, SLICE("set a 1 0 1\r\nx\r\nset n 0 9 2\r\n10\r\n"), data, size);
    return 0;
}
