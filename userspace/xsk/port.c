#include "xsk/port.h"

#include <errno.h>

#include "xsk/packet.h"
#include "xsk/rings.h"

/* In copy mode the kernel sends this many frames for each call, and then says EAGAIN. */
#define FRAMES_PER_KICK 32

_Static_assert(XSK_PAYLOAD_OFFSET >= PACKET_MAX_HEADER_BYTES, "headers precede the payload");

static struct xsk_lane *lane_of(const struct xsk_port *port, unsigned queue)
{
    return &port->set->queues[queue].lanes[port->worker];
}

static unsigned receive_from(struct xsk_port *port, unsigned queue, struct xsk_datagram *datagrams,
                             unsigned capacity)
{
    struct xsk_lane *lane = lane_of(port, queue);
    uint32_t room = min_u64(capacity, port->set->sizes.held - lane->held_count);
    uint32_t first, count = xsk_ring_cons__peek(&lane->rx, room, &first);
    unsigned good = 0;

    if (count == 0)
        return 0;
    const uint8_t *area = lane->queue->area;

    /* Another core or the NIC wrote these, so take all the cache misses at once. */
    for (uint32_t i = 0; i < count; i++) {
        const uint8_t *frame = area + xsk_ring_cons__rx_desc(&lane->rx, first + i)->addr;

        prefetch(frame);
        prefetch(frame + CACHE_LINE_BYTES);
    }
    for (uint32_t i = 0; i < count; i++) {
        const struct xdp_desc *frame = xsk_ring_cons__rx_desc(&lane->rx, first + i);

        lane->held[lane->held_count++] = frame->addr;
        if (LIKELY(packet_parse(&datagrams[good], area + frame->addr, frame->len,
                                port->set->config.is_virtual)))
            datagrams[good++].peer.queue = queue;
        else
            counter_add(&port->bad_frames, 1);
    }
    xsk_ring_cons__release(&lane->rx, count);
    port->needs_flush = true;
    return good;
}

unsigned xsk_port_receive(struct xsk_port *port, struct xsk_datagram *datagrams, unsigned capacity)
{
    unsigned queues = port->set->config.queues, count = 0;

    /* A queue that fills the batch goes last next time. */
    for (unsigned i = 0; i < queues && count < capacity; i++) {
        count += receive_from(port, port->next_queue, datagrams + count, capacity - count);
        port->next_queue = port->next_queue + 1 == queues ? 0 : port->next_queue + 1;
    }
    return count;
}

bool xsk_port_has_input(struct xsk_port *port)
{
    for (unsigned queue = 0; queue < port->set->config.queues; queue++)
        if (xsk_cons_nb_avail(&lane_of(port, queue)->rx, 1))
            return true;
    return false;
}

size_t xsk_port_payload_limit(const struct xsk_port *port, const struct xsk_peer *peer)
{
    return packet_payload_limit(peer, port->set->reply_mtu);
}

static bool try_lock(struct xsk_queue *queue)
{
    return !LOAD_RELAXED(&queue->locked) &&
           !atomic_exchange_explicit(&queue->locked, true, memory_order_acquire);
}

static void unlock(struct xsk_queue *queue)
{
    atomic_store_explicit(&queue->locked, false, memory_order_release);
}

static bool free_frame(const struct xsk_set *set, struct xsk_queue *queue, uint64_t address)
{
    uint64_t number = (address >> set->frame_shift) - set->sizes.receive;
    uint64_t worker = number >> __builtin_ctz(set->sizes.transmit);
    uint32_t mask = set->sizes.transmit - 1, frame = number & mask;

    /* Freeing a frame twice would let two replies be written into it. */
    if (UNLIKELY(worker >= set->config.workers ||
                 !LOAD_RELAXED(&queue->lanes[worker].is_out[frame])))
        return false;
    struct xsk_lane *lane = &queue->lanes[worker];
    uint32_t tail = LOAD_RELAXED(&lane->free_tail);

    STORE_RELAXED(&lane->is_out[frame], false);
    STORE_RELAXED(&lane->free[tail & mask], frame);
    atomic_store_explicit(&lane->free_tail, tail + 1, memory_order_release);
    return true;
}

void xsk_queue_collect_sent(const struct xsk_set *set, struct xsk_queue *queue)
{
    uint32_t first, count = xsk_ring_cons__peek(&queue->completion, UINT32_MAX, &first);

    if (count == 0)
        return;
    for (uint32_t i = 0; i < count; i++)
        if (!free_frame(set, queue, *xsk_ring_cons__comp_addr(&queue->completion, first + i)))
            queue->stray_completions++;
    xsk_ring_cons__release(&queue->completion, count);
}

static bool has_free_frame(struct xsk_lane *lane)
{
    return lane->free_head != atomic_load_explicit(&lane->free_tail, memory_order_acquire);
}

static uint32_t next_free_frame(const struct xsk_set *set, struct xsk_lane *lane)
{
    return LOAD_RELAXED(&lane->free[lane->free_head & (set->sizes.transmit - 1)]);
}

static uint8_t *payload_of(const struct xsk_set *set, const struct xsk_lane *lane, uint32_t frame)
{
    return lane->queue->area + lane->first_transmit_address +
           ((uint64_t)frame << set->frame_shift) + XSK_PAYLOAD_OFFSET;
}

char *xsk_port_reserve(struct xsk_port *port, const struct xsk_peer *peer)
{
    struct xsk_lane *lane = lane_of(port, peer->queue);

    port->needs_flush = true;
    if (UNLIKELY(!has_free_frame(lane)) && try_lock(lane->queue)) {
        xsk_queue_collect_sent(port->set, lane->queue);
        unlock(lane->queue);
    }
    if (UNLIKELY(!has_free_frame(lane) || xsk_prod_nb_free(&lane->tx, 1) == 0))
        return NULL;
    return (char *)payload_of(port->set, lane, next_free_frame(port->set, lane));
}

void xsk_port_send(struct xsk_port *port, const struct xsk_peer *peer, size_t length)
{
    struct xsk_lane *lane = lane_of(port, peer->queue);
    uint32_t frame = next_free_frame(port->set, lane), index = 0;
    size_t frame_bytes;
    uint8_t *start =
        packet_wrap_reply(payload_of(port->set, lane, frame), length, peer, &frame_bytes);

    lane->free_head++;
    STORE_RELAXED(&lane->is_out[frame], true);
    xsk_ring_prod__reserve(&lane->tx, 1, &index); /* xsk_port_reserve() saw room */
    *xsk_ring_prod__tx_desc(&lane->tx, index) =
        (struct xdp_desc){.addr = start - lane->queue->area, .len = frame_bytes};
    lane->queued++;
}

static uint32_t unsent_frames(struct xsk_lane *lane)
{
    return lane->tx.cached_prod - __atomic_load_n(lane->tx.consumer, __ATOMIC_ACQUIRE);
}

static void kick(struct xsk_port *port, struct xsk_lane *lane)
{
    /* EAGAIN also means that the device is busy, so count the calls instead of trusting it. */
    for (uint32_t calls = unsent_frames(lane) / FRAMES_PER_KICK + 1; calls > 0;) {
        if (sendto(lane->fd, NULL, 0, MSG_DONTWAIT, NULL, 0) == 0)
            return;
        if (errno == EBUSY)
            counter_add(&port->tx_dropped, 1); /* one frame, which the kernel has completed */
        else if (errno == EAGAIN)
            calls--;
        else
            return;
        if (unsent_frames(lane) == 0)
            return;
    }
}

static void transmit(struct xsk_port *port, struct xsk_lane *lane)
{
    if (lane->queued)
        xsk_ring_prod__submit(&lane->tx, lane->queued);
    lane->queued = 0;
    if (!port->set->config.zero_copy || xsk_ring_prod__needs_wakeup(&lane->tx))
        kick(port, lane);
    lane->sending = unsent_frames(lane) != 0;
}

/* For the lock holder. The fill ring has room for every frame twice over, since the kernel is
 * late in saying what it has taken. */
static void return_held_frames(struct xsk_lane *lane)
{
    struct xsk_ring_prod *fill = &lane->queue->fill;
    uint32_t first;

    if (lane->held_count == 0 || !xsk_ring_prod__reserve(fill, lane->held_count, &first))
        return;
    for (uint32_t i = 0; i < lane->held_count; i++)
        *xsk_ring_prod__fill_addr(fill, first + i) = lane->held[i];
    xsk_ring_prod__submit(fill, lane->held_count);
    lane->held_count = 0;
}

static void run_driver(struct xsk_lane *lane)
{
    recvfrom(lane->fd, NULL, 0, MSG_DONTWAIT, NULL, NULL);
}

static void recycle(const struct xsk_set *set, struct xsk_lane *lane)
{
    struct xsk_queue *queue = lane->queue;

    if (!try_lock(queue))
        return;
    return_held_frames(lane);
    xsk_queue_collect_sent(set, queue);
    bool driver_ran_dry = set->config.zero_copy && xsk_ring_prod__needs_wakeup(&queue->fill);

    unlock(queue);
    if (driver_ran_dry)
        run_driver(lane);
}

static bool flush_lane(struct xsk_port *port, struct xsk_lane *lane)
{
    bool has_output = lane->queued || lane->sending;

    if (has_output)
        transmit(port, lane);
    if (has_output || lane->held_count || !has_free_frame(lane))
        recycle(port->set, lane);
    return lane->sending || lane->held_count || !has_free_frame(lane);
}

bool xsk_port_flush(struct xsk_port *port)
{
    if (!port->needs_flush && !port->busy_polls)
        return false;
    port->needs_flush = false;
    for (unsigned queue = 0; queue < port->set->config.queues; queue++) {
        struct xsk_lane *lane = lane_of(port, queue);

        port->needs_flush |= flush_lane(port, lane);
        if (lane->busy_polls)
            run_driver(lane);
    }
    return port->needs_flush;
}

unsigned xsk_port_fd_count(const struct xsk_port *port)
{
    return port->set->config.queues;
}

int xsk_port_fd(const struct xsk_port *port, unsigned index)
{
    return lane_of(port, index)->fd;
}
