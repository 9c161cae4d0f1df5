/* A meta connection, to a server with a stale item, a placeholder and a counter. */
#include "stream.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_stream(PROTOCOL_TEXT,
                SLICE("ms a 1 T9\r\nx\r\nmd a I E5\r\nmg b N9 E6\r\nma n N0 J9 E7\r\n"), data,
                size);
    return 0;
}
