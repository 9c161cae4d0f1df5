#include <errno.h>
#include <liburing.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "sockets/net/io.h"

#define SUBMISSION_ENTRIES 256
#define COMPLETION_ENTRIES 1024
/* The kernel uses the receive buffers in rotation. So it is given a few at first, and more when it
 * runs out. That keeps those in use in the CPU's cache, and leaves the rest untouched. Their number
 * also bounds the requests that one poll brings into memory. So it grows in steps, between which
 * the worker can become frugal, and falls when that happens. */
#define RECEIVE_BUFFERS 256
#define FIRST_RECEIVE_BUFFERS 4
#define FRUGAL_RECEIVE_BUFFERS 16
#define RECEIVES_PER_NEW_BUFFER 4
#define TINY_ENTRIES 4
#define BUFFER_GROUP 0
#define GATHERED_SENDS 16
#define COMPLETIONS_PER_POLL 256
#define ROOM_EVENTS_PER_POLL 64

/* The low bits of a request's user_data say what it is. The rest is the address of its stream or
 * watch. */
enum operation {
    OPERATION_IGNORED,
    OPERATION_RECEIVE,
    OPERATION_SEND,
    OPERATION_WATCH,
    OPERATION_MASK = 3,
};

struct uring {
    struct io io;
    struct io_uring ring;
    struct io_uring_buf_ring *buffer_ring;
    char *buffers;
    size_t mapped_bytes;
    unsigned buffer_count, buffers_in_use;
    unsigned recent_receives; /* that have not yet earned a buffer; at most `buffers_in_use` */
    uint16_t unused[RECEIVE_BUFFERS]; /* from index `buffers_in_use` on, those that it lacks */
    struct list starved; /* streams whose receive found no buffer, and have yet to be told */
    /* An epoll set of the streams that wait for room. The ring itself cannot wait for that: it ends
     * any wait on a socket whose peer has half-closed, so the worker would spin. */
    struct io_notifier room;
    unsigned awaiting_room;
    /* The descriptions of sends in several parts. They must last until they are submitted, when the
     * kernel copies them. */
    struct {
        struct msghdr message;
        struct iovec parts[IO_SEND_PARTS];
    } gathered[GATHERED_SENDS];
    unsigned gathered_count;
};

static struct uring *uring_of(struct io *io)
{
    return CONTAINER_OF(io, struct uring, io);
}

static uint64_t tag(void *object, enum operation operation)
{
    return (uintptr_t)object | operation;
}

static void check_enter(int result)
{
    /* None of these errors lasts. EBUSY ends once completions have been collected, and EAGAIN and
     * ENOMEM once the kernel has memory again. */
    if (result >= 0 || result == -EINTR || result == -ETIME || result == -EBUSY ||
        result == -EAGAIN || result == -ENOMEM)
        return;
    log_error("io_uring_enter: %s", strerror(-result));
    abort();
}

static void submit_all(struct uring *uring)
{
    while (io_uring_sq_ready(&uring->ring) > 0)
        check_enter(io_uring_submit(&uring->ring));
    uring->gathered_count = 0;
}

static struct io_uring_sqe *next_entry(struct uring *uring)
{
    if (UNLIKELY(io_uring_sq_space_left(&uring->ring) == 0))
        submit_all(uring);
    return io_uring_get_sqe(&uring->ring);
}

static void uring_receive(struct transport *transport, struct io *io, enum receive_mode mode)
{
    struct io_stream *stream = io_stream_of(transport);
    struct io_uring_sqe *entry = next_entry(uring_of(io));

    if (mode == RECEIVE_MANY && LIKELY(!io->frugal))
        io_uring_prep_recv_multishot(entry, stream->fd, NULL, 0, 0);
    else
        io_uring_prep_recv(entry, stream->fd, NULL, io_receive_bytes(io, mode), 0);
    entry->flags |= IOSQE_BUFFER_SELECT;
    entry->buf_group = BUFFER_GROUP;
    entry->user_data = tag(stream, OPERATION_RECEIVE);
}

static void cancel(struct uring *uring, uint64_t user_data)
{
    struct io_uring_sqe *entry = next_entry(uring);

    io_uring_prep_cancel64(entry, user_data, 0);
    entry->user_data = OPERATION_IGNORED;
}

static void uring_cancel_receive(struct transport *transport, struct io *io)
{
    struct io_stream *stream = io_stream_of(transport);

    cancel(uring_of(io), tag(stream, OPERATION_RECEIVE));
}

static ssize_t await_room(struct uring *uring, struct io_stream *stream)
{
    struct epoll_event event = {.events = EPOLLOUT, .data.ptr = stream};

    if (epoll_ctl(uring->room.fd, EPOLL_CTL_ADD, stream->fd, &event) != 0)
        return -errno;
    stream->interest = EPOLLOUT;
    uring->awaiting_room++;
    io_arm(&uring->io, &uring->room);
    return TRANSPORT_PENDING;
}

static void stop_awaiting_room(struct uring *uring, struct io_stream *stream)
{
    epoll_ctl(uring->room.fd, EPOLL_CTL_DEL, stream->fd, NULL);
    stream->interest = 0;
    uring->awaiting_room--;
}

static ssize_t uring_send(struct transport *transport, struct io *io, const struct iovec *parts,
                          unsigned count)
{
    struct io_stream *stream = io_stream_of(transport);
    struct uring *uring = uring_of(io);
    int flags = MSG_NOSIGNAL | MSG_DONTWAIT;

    if (UNLIKELY(stream->is_full))
        return await_room(uring, stream);
    if (count > 1 && uring->gathered_count == GATHERED_SENDS)
        submit_all(uring);

    struct io_uring_sqe *entry = next_entry(uring);

    if (LIKELY(count == 1)) {
        io_uring_prep_send(entry, stream->fd, parts->iov_base, parts->iov_len, flags);
    } else {
        typeof(&uring->gathered[0]) slot = &uring->gathered[uring->gathered_count++];

        memcpy(slot->parts, parts, count * sizeof(*parts));
        slot->message = (struct msghdr){.msg_iov = slot->parts, .msg_iovlen = count};
        io_uring_prep_sendmsg(entry, stream->fd, &slot->message, flags);
    }
    entry->user_data = tag(stream, OPERATION_SEND);
    return TRANSPORT_PENDING;
}

static void uring_cancel_send(struct transport *transport, struct io *io)
{
    struct io_stream *stream = io_stream_of(transport);

    if (!stream->interest)
        return;
    stop_awaiting_room(uring_of(io), stream);

    struct io_uring_sqe *entry = next_entry(uring_of(io));

    io_uring_prep_nop(entry); /* which ends as a send of no bytes */
    entry->user_data = tag(stream, OPERATION_SEND);
}

static void uring_arm(struct io *io, struct io_notifier *watch)
{
    struct io_uring_sqe *entry = next_entry(uring_of(io));

    if (watch->lasting)
        io_uring_prep_poll_multishot(entry, watch->fd, POLLIN);
    else
        io_uring_prep_poll_add(entry, watch->fd, POLLIN | (watch->exclusive ? EPOLLEXCLUSIVE : 0));
    entry->user_data = tag(watch, OPERATION_WATCH);
    watch->armed = true;
}

static void uring_disarm(struct io *io, struct io_notifier *watch)
{
    if (watch->armed)
        cancel(uring_of(io), tag(watch, OPERATION_WATCH));
}

static char *buffer_at(const struct uring *uring, unsigned id)
{
    return uring->buffers + (size_t)id * IO_RECEIVE_BYTES;
}

static void provide_buffer(struct uring *uring, unsigned id)
{
    io_uring_buf_ring_add(uring->buffer_ring, buffer_at(uring, id), IO_RECEIVE_BYTES, id,
                          io_uring_buf_ring_mask(uring->buffer_count), 0);
    io_uring_buf_ring_advance(uring->buffer_ring, 1);
}

static unsigned most_buffers(const struct uring *uring)
{
    return uring->io.frugal ? min_u64(uring->buffer_count, FRUGAL_RECEIVE_BUFFERS)
                            : uring->buffer_count;
}

static void add_buffer(struct uring *uring)
{
    if (uring->buffers_in_use >= most_buffers(uring) ||
        uring->recent_receives < RECEIVES_PER_NEW_BUFFER)
        return;
    uring->recent_receives -= RECEIVES_PER_NEW_BUFFER;
    provide_buffer(uring, uring->unused[uring->buffers_in_use++]);
}

static void recycle_buffer(struct uring *uring, unsigned id)
{
    if (UNLIKELY(uring->buffers_in_use > most_buffers(uring)))
        uring->unused[--uring->buffers_in_use] = id;
    else
        provide_buffer(uring, id);
    uring->recent_receives = min_u64(uring->recent_receives + 1, uring->buffers_in_use);
}

static void report(struct uring *uring, const struct io_uring_cqe *completion)
{
    void *object = (void *)(uintptr_t)(completion->user_data & ~(uint64_t)OPERATION_MASK);
    bool more = completion->flags & IORING_CQE_F_MORE;
    unsigned buffer_id = completion->flags >> IORING_CQE_BUFFER_SHIFT;
    int result = completion->res;

    switch (completion->user_data & OPERATION_MASK) {
    case OPERATION_RECEIVE:
        if (result == -ENOBUFS && !more) {
            list_push(&uring->starved, &((struct io_stream *)object)->node);
            add_buffer(uring);
            break;
        }
        if (result == -ENOBUFS || result == -ECANCELED || result == -EINTR)
            result = -EAGAIN;
        transport_received(&((struct io_stream *)object)->transport, buffer_at(uring, buffer_id),
                           result, more);
        if (completion->flags & IORING_CQE_F_BUFFER)
            recycle_buffer(uring, buffer_id);
        break;
    case OPERATION_SEND:
        if (result == -EAGAIN || result == -EINTR)
            result = 0;
        ((struct io_stream *)object)->is_full = result == 0;
        transport_sent(&((struct io_stream *)object)->transport, result);
        break;
    case OPERATION_WATCH:
        ((struct io_notifier *)object)->armed = more;
        break;
    default:
        break;
    }
}

/* Each will try again. If all of a crowd did so at once, most would fail again, and the work would
 * grow with the square of their number. */
static unsigned report_starved(struct uring *uring)
{
    struct list some = list_take_first(&uring->starved, uring->buffers_in_use);
    unsigned count = 0;

    for (struct list_node *node; (node = list_pop(&some)); count++)
        transport_received(&CONTAINER_OF(node, struct io_stream, node)->transport, NULL, -EAGAIN,
                           false);
    return count;
}

static unsigned report_room(struct uring *uring)
{
    struct epoll_event events[ROOM_EVENTS_PER_POLL];
    int count = epoll_wait(uring->room.fd, events, ROOM_EVENTS_PER_POLL, 0);

    for (int i = 0; i < count; i++) {
        struct io_stream *stream = events[i].data.ptr;

        stop_awaiting_room(uring, stream);
        stream->is_full = false;
        transport_sent(&stream->transport, 0);
    }
    if (uring->awaiting_room > 0)
        io_arm(&uring->io, &uring->room);
    return count > 0 ? count : 0;
}

static unsigned uring_poll(struct io *io, uint64_t timeout_ns)
{
    struct uring *uring = uring_of(io);
    struct io_uring *ring = &uring->ring;
    struct io_uring_cqe *completions[COMPLETIONS_PER_POLL];

    if (timeout_ns > 0 && list_is_empty(&uring->starved)) {
        struct __kernel_timespec timeout = {timeout_ns / NS_PER_S, timeout_ns % NS_PER_S};

        check_enter(io_uring_submit_and_wait_timeout(ring, completions, 1, &timeout, NULL));
    } else if (io_uring_sq_ready(ring) > 0) {
        check_enter(io_uring_submit_and_get_events(ring));
    }
    if (io_uring_sq_ready(ring) == 0)
        uring->gathered_count = 0;

    /* If no completion is waiting, this enters the kernel only when the ring's flags say that it
     * has work to finish. */
    unsigned count = io_uring_peek_batch_cqe(ring, completions, COMPLETIONS_PER_POLL);

    for (unsigned i = 0; i < count; i++)
        report(uring, completions[i]);
    io_uring_cq_advance(ring, count);
    if (UNLIKELY(uring->awaiting_room > 0) && !uring->room.armed)
        count += report_room(uring);
    return LIKELY(list_is_empty(&uring->starved)) ? count : count + report_starved(uring);
}

static void uring_destroy(struct io *io)
{
    struct uring *uring = uring_of(io);

    /* Pending receives run only when this thread asks for completions, so none can write to the
     * buffers after they are unmapped. */
    io_uring_queue_exit(&uring->ring);
    if (uring->room.fd >= 0)
        close(uring->room.fd);
    if (uring->mapped_bytes > 0)
        munmap(uring->buffer_ring, uring->mapped_bytes);
    free(uring);
}

static int register_buffers(struct uring *uring, unsigned count)
{
    size_t ring_bytes = count * sizeof(struct io_uring_buf);
    size_t bytes = ring_bytes + (size_t)count * IO_RECEIVE_BYTES;
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (memory == MAP_FAILED)
        return -errno;
    uring->buffer_ring = (struct io_uring_buf_ring *)memory;
    uring->buffers = memory + ring_bytes;
    uring->mapped_bytes = bytes;
    uring->buffer_count = count;
    for (unsigned id = 0; id < count; id++)
        uring->unused[id] = id;
    while (uring->buffers_in_use < FIRST_RECEIVE_BUFFERS)
        provide_buffer(uring, uring->buffers_in_use++);

    struct io_uring_buf_reg registration = {
        .ring_addr = (uintptr_t)memory,
        .ring_entries = count,
        .bgid = BUFFER_GROUP,
    };

    return io_uring_register_buf_ring(&uring->ring, &registration, 0);
}

int uring_restrict(struct io_uring *ring)
{
    const struct io_uring_restriction allowed[] = {
        {.opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_NOP},
        {.opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_RECV},
        {.opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_SEND},
        {.opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_SENDMSG},
        {.opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_POLL_ADD},
        {.opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_ASYNC_CANCEL},
        {.opcode = IORING_RESTRICTION_SQE_FLAGS_ALLOWED, .sqe_flags = IOSQE_BUFFER_SELECT},
        {.opcode = IORING_RESTRICTION_REGISTER_OP, .register_op = IORING_REGISTER_RING_FDS},
        {.opcode = IORING_RESTRICTION_REGISTER_OP, .register_op = IORING_UNREGISTER_RING_FDS},
    };

    /* liburing 2.3 declares functions for these two, but does not export them. */
    return io_uring_register(ring->ring_fd, IORING_REGISTER_RESTRICTIONS, allowed,
                             ARRAY_LENGTH(allowed))
               ?: io_uring_register(ring->ring_fd, IORING_REGISTER_ENABLE_RINGS, NULL, 0);
}

int io_create_uring(struct io **out, bool tiny)
{
    static const struct io_ops ops = {
        .name = "uring",
        .destroy = uring_destroy,
        .socket.receive = uring_receive,
        .socket.cancel_receive = uring_cancel_receive,
        .socket.send = uring_send,
        .socket.cancel_send = uring_cancel_send,
        .arm = uring_arm,
        .disarm = uring_disarm,
        .poll = uring_poll,
    };
    struct io_uring_params parameters = {
        /* With DEFER_TASKRUN the kernel finishes operations only when the worker asks, so nothing
           interrupts a batch. With TASKRUN_FLAG a flag in shared memory says when to ask, so
           spinning needs no system call. */
        .flags = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN |
                 IORING_SETUP_TASKRUN_FLAG | IORING_SETUP_SUBMIT_ALL | IORING_SETUP_CQSIZE |
                 IORING_SETUP_R_DISABLED,
        .cq_entries = tiny ? 2 * TINY_ENTRIES : COMPLETION_ENTRIES,
    };
    struct uring *uring = allocate_zeroed(1, sizeof(*uring));
    int error = io_uring_queue_init_params(tiny ? TINY_ENTRIES : SUBMISSION_ENTRIES, &uring->ring,
                                           &parameters);

    if (error) {
        free(uring);
        return error;
    }
    uring->io = (struct io){.ops = &ops};
    uring->room.fd = epoll_create1(EPOLL_CLOEXEC);
    error = uring->room.fd < 0 ? -errno : 0;
    error = error ?: register_buffers(uring, tiny ? TINY_ENTRIES : RECEIVE_BUFFERS);
    error = error ?: uring_restrict(&uring->ring);
    if (error) {
        uring_destroy(&uring->io);
        return error;
    }
    /* This saves a descriptor look-up on each call. The ring works without it, so a failure is
     * ignored. */
    io_uring_register_ring_fd(&uring->ring);
    *out = &uring->io;
    return 0;
}
