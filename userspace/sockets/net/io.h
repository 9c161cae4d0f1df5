/* One worker's socket I/O, on io_uring or on epoll. Each provides the transport of a socket, which
 * reports only from within io_poll(). */
#pragma once
#include "base/list.h"
#include "sockets/net/transport.h"

/* The most that one receive delivers. */
#define IO_RECEIVE_BYTES 16320
#define IO_LITTLE_RECEIVE_BYTES 3840
#define IO_SEND_PARTS 128

/* A connected socket. It may move to another worker's `io` when it has no operation under way. */
struct io_stream {
    struct transport transport;
    int fd;
    /* Its last send took nothing. Only then does a send wait for room, so that whoever is above
     * hears that the client is behind. */
    bool is_full;
    struct list_node node; /* among those that the back end has yet to report on */
    uint32_t interest;     /* the events for which it is in the back end's epoll set */
    /* Only the epoll back end uses these. */
    uint8_t wants, due;
    uint8_t mode; /* enum receive_mode */
    int send_result;
};

/* A descriptor whose readiness ends a wait. */
struct io_notifier {
    int fd;
    bool lasting; /* reports each new event; otherwise only the first readiness after arming */
    /* Of the workers that watch the descriptor, an event wakes only one. Not with `lasting`. */
    bool exclusive;
    bool armed;
};

/* --io. */
enum io_choice {
    IO_CHOICE_AUTO,
    IO_CHOICE_URING,
    IO_CHOICE_EPOLL,
};

struct io_uring;

struct io_ops {
    const char *name;
    /* It takes bytes from a socket only as it reports them, so the socket may also be read directly
     * while a receive is under way. */
    bool reads_as_it_reports;
    void (*destroy)(struct io *io);
    struct transport_ops socket;
    void (*arm)(struct io *io, struct io_notifier *watch);
    /* Lets go of the descriptor. The watch must stay allocated until `armed` is false. */
    void (*disarm)(struct io *io, struct io_notifier *watch);
    /* Starts what was asked for, and waits up to `timeout_ns` for something to report. Returns how
     * many things it reported. */
    unsigned (*poll)(struct io *io, uint64_t timeout_ns);
};

struct io {
    const struct io_ops *ops;
    /* Memory is short, so requests are left in the kernel: a receive delivers only once, and only a
     * little unless it is RECEIVE_REST. On io_uring this holds only for receives that start later.
     */
    bool frugal;
};

/* Call these on the worker's own thread. Both return 0 or a negative errno. `tiny` shrinks every
 * ring. */
int io_create_uring(struct io **out, bool tiny);
int io_create_epoll(struct io **out, bool tiny);
/* Seccomp does not see what is asked of an io_uring, which can also open files and make sockets. So
 * this restricts a disabled ring to the operations that the back end uses, and enables it. */
int uring_restrict(struct io_uring *ring);

static inline struct io_stream *io_stream_of(struct transport *transport)
{
    return CONTAINER_OF(transport, struct io_stream, transport);
}

static inline size_t io_receive_bytes(const struct io *io, enum receive_mode mode)
{
    bool little = mode == RECEIVE_HEAD || (io->frugal && mode != RECEIVE_REST);

    return UNLIKELY(little) ? IO_LITTLE_RECEIVE_BYTES : IO_RECEIVE_BYTES;
}

static inline void io_arm(struct io *io, struct io_notifier *watch)
{
    if (!watch->armed)
        io->ops->arm(io, watch);
}

static inline unsigned io_poll(struct io *io, uint64_t timeout_ns)
{
    return io->ops->poll(io, timeout_ns);
}
