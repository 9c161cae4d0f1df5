/* The limits and timeouts of connections. docs/limits.md and docs/tls.md give them to users. */
#pragma once
#include "base/base.h"

/* A large value goes out in slices, so that other connections' requests get in between. Long ones
 * cost less, and are used once there has been no small request for a while. */
#define SHORT_SLICE_BYTES (160 << 10)
#define LONG_SLICE_BYTES (8 << 20)
#define LONG_SLICES_AFTER_NS (50 * NS_PER_MS)
#define LEAST_SLICE_BYTES (16 << 10)
/* A session that is busy gets no more input than this, plus what was already on its way, unless it
 * needs the rest of a request. */
#define UNREAD_LIMIT_BYTES 32768
/* A client that moves less than this in a second is not making progress. */
#define PROGRESS_BYTES 4096
#define CONNECTIONS_PER_TURN 64
/* Uploads with more than this to come take turns, and receive one slice between them in each. */
#define SHORT_REST_BYTES (64 << 10)
/* An unfinished request this long is not just the end of a read that cut a pipeline. */
#define LONG_REQUEST_BYTES 1024
/* Becoming frugal restarts every receive, which takes long with many connections. So a worker then
 * stays frugal for a while. */
#define FRUGAL_NS (5 * NS_PER_S)

/* Stalled clients: see sockets/clients/stalls.c. */
#define SHORTEST_PATIENCE_NS NS_PER_S
#define LONGEST_PATIENCE_NS (10 * SHORTEST_PATIENCE_NS)
#define URGENT_PATIENCE_NS (SHORTEST_PATIENCE_NS / 2)
/* Buffers may take a quarter of -m, or this if it is more. */
#define LEAST_BUFFER_ALLOWANCE_BYTES (UINT64_C(512) << 20)
/* A closing socket lingers while it makes progress this often, unless this many do already. */
#define LINGER_PATIENCE_NS (LONGEST_PATIENCE_NS / 2)
#define LINGER_MOST_SOCKETS 64
/* How long accepting is suspended for want of descriptors or memory. */
#define ACCEPT_SUSPENSION_NS (10 * NS_PER_MS)

/* For each handshake thread. A begun one holds about 50 KiB, so beyond this the oldest is dropped.
 */
#define MOST_BEGUN_HANDSHAKES 1024
/* A freeze waits for a handshake until it is this old. Its client may already have sent commands
 * that want no reply, and would not learn that they were lost. */
#define HANDSHAKE_FREEZE_PATIENCE_NS NS_PER_S
/* How much is encrypted for one send. It bounds the time for which a large value keeps the worker
 * from other connections, and the memory that a slow reader holds: the records fit 128 KiB. */
#define TLS_SLICE_BYTES (112 << 10)
/* A record without data, such as a key update, costs a worker far more than it costs the client,
 * and may call for an answer. These bound those of one receive, and the answers that wait unsent.
 */
#define TLS_MOST_RECORDS_WITHOUT_DATA 8
#define TLS_MOST_ANSWER_BYTES 1024
/* The send buffer of a socket that the kernel encrypts for, if net.core.wmem_max allows it. */
#define TLS_KERNEL_BUFFER_BYTES (4 << 20)
/* A wait for room takes two or three sends in a row that move nothing. */
#define TLS_MOST_EMPTY_SENDS 16
