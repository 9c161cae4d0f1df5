/* Each kind of memory has an *allowance*: -m for the cache's pages, and a separate amount for
 * long requests in buffers. How long a client may stall is the server's *patience*, and depends on
 * how much of an allowance all transfers hold together:
 * - Up to half, a client may stall for ever.
 * - Beyond half, the patience shrinks as they hold more.
 * - At seven eighths, no upload may take more pages. Healthy clients are then kept waiting, so
 *   freeing memory is *urgent*. */
#include "sockets/clients/housekeeping.h"

#include <linux/tcp.h>
#include <poll.h>
#include <stdlib.h>

#include "base/log.h"

/* The workers keep buffers of up to this size within bounds by themselves, so nobody is closed for
 * holding them. Only a long request makes a connection hold more. */
#define ORDINARY_BUFFER_BYTES (4 * MOST_OUTPUT_BYTES)
/* A census comes several times a second, so a longer gap means that the process did not run. */
#define PROCESS_STOPPED_NS (500 * NS_PER_MS)

enum memory_kind {
    MEMORY_PAGES,   /* the cache's own: uploads, and values that have left it but are being sent */
    MEMORY_BUFFERS, /* outside -m: long requests that wait behind unsent replies */
    MEMORY_KINDS,
};

struct transfer {
    struct client *client;
    /* A value that several connections are sending is shared out equally among them. */
    uint64_t bytes[MEMORY_KINDS];
    uint64_t upload_bytes; /* the part of its pages that is an upload */
    uint64_t upload_began_ns;
    uint64_t progress_ns;
    bool given_up; /* its memory is already on its way back */
};

/* A snapshot of the memory that each transfer holds. The workers go on meanwhile, so every figure
 * is approximate. Its clients are kept open, by clients_borrow(), until census_free(). */
struct census {
    struct transfer *transfers;
    size_t count;
    uint64_t orphaned_bytes, buffer_bytes; /* in all */
};

/* One transfer is sending one value. */
struct reference {
    uintptr_t chain;
    size_t transfer;
};

static int by_chain(const void *left, const void *right)
{
    const struct reference *a = left, *b = right;

    return (a->chain > b->chain) - (a->chain < b->chain);
}

/* Returns false if the client has no transfer. */
static bool look_at(struct client *client, struct buffer *transfers, struct buffer *references)
{
    const struct connection *connection = &client->connection;
    const struct holdings *holdings = &connection->session.holdings;
    struct transfer transfer = {
        .client = client,
        .bytes[MEMORY_BUFFERS] = LOAD_RELAXED(&connection->held_bytes),
        .upload_bytes = LOAD_RELAXED(&holdings->upload_bytes),
    };

    if (transfer.bytes[MEMORY_BUFFERS] == 0 && transfer.upload_bytes == 0)
        return false;
    transfer.bytes[MEMORY_PAGES] = transfer.upload_bytes;
    transfer.upload_began_ns = LOAD_RELAXED(&holdings->upload_began_ns);
    transfer.progress_ns = LOAD_RELAXED(&connection->progress_ns);
    transfer.given_up = LOAD_RELAXED(&connection->condemned) ||
                        (transfer.upload_bytes > 0 && LOAD_RELAXED(&holdings->drop_upload));

    const struct held_values *values = atomic_load(&holdings->values);

    for (unsigned i = 0; values && i < HELD_VALUES; i++) {
        struct reference reference = {(uintptr_t)LOAD_RELAXED(&values->at[i]),
                                      buffer_length(transfers) / sizeof(transfer)};

        if (reference.chain)
            buffer_append(references, &reference, sizeof(reference));
    }
    buffer_append(transfers, &transfer, sizeof(transfer));
    return true;
}

static void share_out_orphans(struct census *census, struct reference *references, size_t count)
{
    qsort(references, count, sizeof(*references), by_chain);
    for (size_t first = 0, end = 0; first < count; first = end) {
        uint64_t bytes = chain_orphaned_bytes((const struct chain *)references[first].chain);

        while (end < count && references[end].chain == references[first].chain)
            end++;
        for (size_t i = first; i < end; i++)
            census->transfers[references[i].transfer].bytes[MEMORY_PAGES] +=
                (bytes + end - first - 1) / (end - first);
        census->orphaned_bytes += bytes;
    }
}

static struct census census_take(struct clients *clients)
{
    struct buffer transfers = {0}, references = {0};

    for (unsigned slot = 0; slot < atomic_load(&clients->slots_touched); slot++) {
        struct client *client = clients_borrow(clients, slot);

        if (client && !look_at(client, &transfers, &references))
            clients_give_back(clients, client);
    }

    struct census census = {.transfers = (struct transfer *)transfers.memory,
                            .count = buffer_length(&transfers) / sizeof(struct transfer)};

    for (size_t i = 0; i < census.count; i++) {
        uint64_t *bytes = &census.transfers[i].bytes[MEMORY_BUFFERS];

        census.buffer_bytes += *bytes;
        *bytes -= min_u64(*bytes, ORDINARY_BUFFER_BYTES);
    }
    if (census.transfers && references.memory)
        share_out_orphans(&census, (struct reference *)references.memory,
                          buffer_length(&references) / sizeof(struct reference));
    buffer_free(&references);
    return census;
}

static void census_free(struct census *census, struct clients *clients)
{
    for (size_t i = 0; i < census->count; i++)
        clients_give_back(clients, census->transfers[i].client);
    free(census->transfers);
}

/* One pass over the transfers, for one kind of memory. */
struct relief {
    struct clients *clients;
    enum memory_kind kind;
    uint64_t allowance_bytes, held_bytes, upload_bytes;
    uint64_t wanted_bytes; /* by a write that is waiting */
    uint64_t now_ns, resumed_ns;
    bool urgent;
    bool jammed; /* uploads wait for memory, and for a while none of them has finished */
};

/* How long ago the kernel last sent the client anything. A socket becomes writable again only when
 * a third of its buffer is free. So the worker may have sent nothing for a long time to a slow
 * reader that is in fact still reading. */
static uint64_t kernel_quiet_ns(const struct client *client)
{
    struct tcp_info info;
    socklen_t length = sizeof(info);

    if (getsockopt(client->connection.stream.fd, IPPROTO_TCP, TCP_INFO, &info, &length) != 0)
        return UINT64_MAX;
    return info.tcpi_last_data_sent * NS_PER_MS;
}

/* True if the socket is ready, so that the delay is the worker's and not the client's. Such a
 * client must not be punished. */
static bool server_is_behind(const struct client *client)
{
    const struct connection *connection = &client->connection;
    bool awaits_reader =
        LOAD_RELAXED(&connection->held_bytes) > 0 && LOAD_RELAXED(&connection->awaits_reader);
    struct pollfd event = {connection->stream.fd, awaits_reader ? POLLOUT : POLLIN, 0};

    /* A lifted connection's socket is always writable, and says nothing about the client. */
    return !client_is_in_repair(client) && poll(&event, 1, 0) > 0;
}

static uint64_t stall_ns(const struct relief *relief, const struct transfer *transfer)
{
    uint64_t since_ns = max_u64(transfer->progress_ns, relief->resumed_ns);

    return relief->now_ns - min_u64(since_ns, relief->now_ns);
}

/* Sorts first the transfers that hold the most memory for the longest: bytes times stall. */
static int by_falling_harm(const void *left, const void *right, void *context)
{
    const struct relief *relief = context;
    const struct transfer *a = left, *b = right;
    double a_harm = (double)a->bytes[relief->kind] * (double)(stall_ns(relief, a) + NS_PER_MS);
    double b_harm = (double)b->bytes[relief->kind] * (double)(stall_ns(relief, b) + NS_PER_MS);

    return (a_harm < b_harm) - (a_harm > b_harm);
}

static uint64_t patience_ns(const struct relief *relief)
{
    uint64_t limit_bytes = transit_limit_of(relief->allowance_bytes);
    uint64_t span_bytes = limit_bytes - relief->allowance_bytes / 2;
    double room =
        (double)(limit_bytes - min_u64(relief->held_bytes, limit_bytes)) / (double)span_bytes;

    return SHORTEST_PATIENCE_NS + (uint64_t)(room * (LONGEST_PATIENCE_NS - SHORTEST_PATIENCE_NS));
}

static bool has_stalled(const struct relief *relief, const struct transfer *transfer)
{
    uint64_t long_ns = relief->urgent ? URGENT_PATIENCE_NS : patience_ns(relief);

    return stall_ns(relief, transfer) >= long_ns && kernel_quiet_ns(transfer->client) >= long_ns &&
           !server_is_behind(transfer->client);
}

static bool must_give_up(const struct relief *relief, const struct transfer *transfer)
{
    struct transit *transit = &relief->clients->config.engine->transit;

    if (has_stalled(relief, transfer)) {
        transit->upload_has_stalled |= transfer->upload_bytes > 0;
        return true;
    }
    /* Buffers are taken even from clients that are moving. A long get line must be read to its end,
     * so nothing else would stop many of them from using up the host's memory. */
    return relief->urgent && relief->kind == MEMORY_BUFFERS;
}

static void give_up(struct relief *relief, struct transfer *transfer)
{
    struct clients *clients = relief->clients;
    struct connection *connection = &transfer->client->connection;
    /* A refused upload gets an error, and its connection lives on. Half a reply cannot be taken
     * back, so a reader must be closed. */
    bool drops_upload =
        relief->kind == MEMORY_PAGES && transfer->upload_bytes == transfer->bytes[MEMORY_PAGES];

    log_client(LOG_LEVEL_ALWAYS, &connection->session.sender,
               "%s: it holds %ju KiB and has not moved for %ju ms, while transfers "
               "hold %ju of the %ju MiB of %s",
               drops_upload ? "refusing its upload" : "closing",
               (uintmax_t)(transfer->bytes[relief->kind] >> 10),
               (uintmax_t)(stall_ns(relief, transfer) / NS_PER_MS),
               (uintmax_t)(relief->held_bytes >> 20), (uintmax_t)(relief->allowance_bytes >> 20),
               relief->kind == MEMORY_PAGES ? "-m" : "buffers");
    transfer->given_up = true;
    relief->held_bytes -= transfer->bytes[relief->kind];
    /* Relief stays urgent until only three quarters are held. If it stopped just under the limit,
     * the next upload would reach the limit again at once. */
    relief->urgent &= relief->held_bytes + relief->wanted_bytes > relief->allowance_bytes / 4 * 3;
    if (drops_upload) {
        engine_drop_upload(clients->config.engine, &connection->session.holdings);
        return;
    }

    /* A reset frees the kernel's buffers too, and cannot be taken for the end of a reply. */
    struct linger at_once = {.l_onoff = 1};

    setsockopt(connection->stream.fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
    counter_add(&clients->stalled_closes, 1);
    clients_condemn(clients, transfer->client);
}

static int by_age(const void *left, const void *right)
{
    const struct transfer *a = left, *b = right;

    return (a->upload_began_ns > b->upload_began_ns) - (a->upload_began_ns < b->upload_began_ns);
}

/* If many clients each send part of a value and stop, most of them are still waiting for memory,
 * and so look healthy. Each would show that it stalls only after it got some, and finding them one
 * at a time would keep a good client waiting for minutes. So uploads are dropped without having
 * stalled, oldest first, which spares a client that came after the crowd. */
static void clear_jam(struct relief *relief, struct census *census)
{
    qsort(census->transfers, census->count, sizeof(struct transfer), by_age);
    for (size_t i = 0; i < census->count && relief->urgent; i++) {
        if (!census->transfers[i].given_up && census->transfers[i].upload_bytes > 0)
            give_up(relief, &census->transfers[i]);
    }
}

/* Returns whether memory was short. */
static bool relieve(struct relief relief, struct census *census)
{
    for (size_t i = 0; i < census->count; i++) {
        const struct transfer *transfer = &census->transfers[i];

        relief.held_bytes += transfer->given_up ? 0 : transfer->bytes[relief.kind];
        relief.upload_bytes += transfer->given_up ? 0 : transfer->upload_bytes;
    }
    relief.urgent =
        relief.held_bytes + relief.wanted_bytes > transit_limit_of(relief.allowance_bytes);
    /* However many pages are held, there is no hurry unless a write is waiting for them. */
    relief.urgent &= relief.kind == MEMORY_BUFFERS || relief.wanted_bytes > 0;
    if (!relief.urgent && relief.held_bytes <= relief.allowance_bytes / 2)
        return false;
    if (census->count == 0)
        return true;
    qsort_r(census->transfers, census->count, sizeof(struct transfer), by_falling_harm, &relief);
    for (size_t i = 0; i < census->count; i++) {
        struct transfer *transfer = &census->transfers[i];

        if (!relief.urgent && relief.held_bytes <= relief.allowance_bytes / 2)
            break;
        if (!transfer->given_up && transfer->bytes[relief.kind] > 0 &&
            must_give_up(&relief, transfer))
            give_up(&relief, transfer);
    }
    if (relief.jammed && relief.clients->config.engine->transit.upload_has_stalled &&
        relief.upload_bytes > relief.allowance_bytes / 2)
        clear_jam(&relief, census);
    return true;
}

static void note_flowing(struct transit *transit, uint64_t now_ns)
{
    transit->flowing_ns = now_ns;
    transit->upload_has_stalled = false;
}

bool stalls_relieve(struct clients *clients, uint64_t now_ns)
{
    struct transit *transit = &clients->config.engine->transit;

    atomic_store(&transit->relief_wanted, false);
    if (now_ns - transit->census_ns > PROCESS_STOPPED_NS)
        transit->resumed_ns = now_ns;
    transit->census_ns = now_ns;
    if (atomic_exchange(&transit->waiter_has_finished, false))
        note_flowing(transit, now_ns);

    struct census census = census_take(clients);
    struct relief pages = {
        .clients = clients,
        .kind = MEMORY_PAGES,
        .allowance_bytes = LOAD_RELAXED(&transit->cache_bytes),
        .now_ns = now_ns,
        .resumed_ns = transit->resumed_ns,
    };
    struct relief buffers = pages;

    buffers.kind = MEMORY_BUFFERS;
    buffers.allowance_bytes = max_u64(pages.allowance_bytes / 4, LEAST_BUFFER_ALLOWANCE_BYTES);
    pages.wanted_bytes = atomic_exchange(&transit->wanted_bytes, 0);
    pages.jammed = now_ns - max_u64(transit->flowing_ns, transit->resumed_ns) > URGENT_PATIENCE_NS;
    STORE_RELAXED(&transit->orphaned_bytes, census.orphaned_bytes);
    STORE_RELAXED(&transit->buffer_bytes, census.buffer_bytes);

    bool short_of_pages = relieve(pages, &census);
    bool short_of_buffers = relieve(buffers, &census);

    if (!short_of_pages)
        note_flowing(transit, now_ns);
    census_free(&census, clients);
    return short_of_pages || short_of_buffers;
}

static bool is_idle(const struct client *client, uint64_t now_ns, uint64_t timeout_ns)
{
    const struct connection *connection = &client->connection;

    return !LOAD_RELAXED(&connection->condemned) && !session_is_watcher(&connection->session) &&
           LOAD_RELAXED(&connection->active_ns) + timeout_ns < now_ns &&
           kernel_quiet_ns(client) >= SHORTEST_PATIENCE_NS && !server_is_behind(client);
}

void stalls_kick_idle(struct clients *clients, uint64_t now_ns, uint64_t timeout_ns)
{
    for (unsigned slot = 0; slot < atomic_load(&clients->slots_touched); slot++) {
        struct client *client = clients_borrow(clients, slot);

        if (!client)
            continue;
        if (is_idle(client, now_ns, timeout_ns)) {
            counter_add(&clients->idle_kicks, 1);
            session_set_ending(&client->connection.session, ENDING_IDLE);
            log_client(LOG_LEVEL_EVENTS, &client->connection.session.sender, "closing: idle");
            clients_dismiss(clients, client);
        }
        clients_give_back(clients, client);
    }
}

bool stalls_any_in_progress(struct clients *clients)
{
    bool found = false;

    for (unsigned slot = 0; !found && slot < atomic_load(&clients->slots_touched); slot++) {
        struct client *client = clients_borrow(clients, slot);

        if (!client)
            continue;
        found = LOAD_RELAXED(&client->connection.in_request) &&
                !session_is_watcher(&client->connection.session);
        clients_give_back(clients, client);
    }
    return found || clients->lingering.count > 0;
}
