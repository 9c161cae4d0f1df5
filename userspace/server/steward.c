#include "server/steward.h"

#include <errno.h>
#include <poll.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sysexits.h>
#include <unistd.h>

#include "base/log.h"
#include "server/load.h"
#include "server/process.h"
#include "server/stalls.h"
#include "server/sweep.h"
#include "steer/bell.h"

#define SWEEP_MS 5
#define SLOW_TICK_MS 100
#define ACCEPT_PAUSE_MS 10
#define RELIEF_UNDER_PRESSURE_MS 20
#define DOZE_AFTER_NS (50 * NS_PER_MS)
/* A stall shows a second after the last activity; then an idle server has nothing to look for. */
#define RELIEF_AFTER_ACTIVITY_NS (3 * NS_PER_S)
#define IDLE_CHECK_NS (500 * NS_PER_MS)

struct steward {
    struct server *server;
    pthread_t thread;
    bool started;
    sem_t prepared;
    int wake_fd;
    _Atomic bool serving, overloaded;
    _Atomic uint64_t stop_by_ns; /* 0 until it is told to stop */
    _Atomic uint64_t overload_reported_ns;

    struct load load;
    struct sweep sweep;
    uint64_t busy_ns, active_ns;
    uint64_t swept_ns, relieved_ns, idle_checked_ns, accept_after_ns;
    bool short_of_memory, moving;
};

void steward_wake(struct steward *steward)
{
    eventfd_write(steward->wake_fd, 1);
}

void steward_report_overload(struct steward *steward, uint64_t now_ns)
{
    const struct server *server = steward->server;
    uint64_t epoch_ns = server->options->rebalance_epoch_ms * NS_PER_MS;

    if (server->worker_count == 1 || !server->options->rebalance ||
        now_ns < LOAD_RELAXED(&steward->overload_reported_ns) + epoch_ns)
        return;
    STORE_RELAXED(&steward->overload_reported_ns, now_ns);
    atomic_store(&steward->overloaded, true);
    steward_wake(steward);
}

int steward_hot_partition(const struct steward *steward)
{
    return LOAD_RELAXED(&steward->load.hot_partition);
}

static bool is_due(uint64_t *last_ns, uint64_t now_ns, uint64_t period_ns)
{
    if (now_ns - *last_ns < period_ns)
        return false;
    *last_ns = now_ns;
    return true;
}

static void tend(struct steward *steward, uint64_t now_ns)
{
    struct server *server = steward->server;
    struct clients *clients = server->clients;
    struct load_totals totals = load_read_totals(server, now_ns);
    uint64_t relief_ms = steward->short_of_memory ? RELIEF_UNDER_PRESSURE_MS : SLOW_TICK_MS;

    if (totals.busy_ns != steward->busy_ns || steward->short_of_memory)
        steward->active_ns = now_ns;
    steward->busy_ns = totals.busy_ns;

    if (clients->steered_count > 0) {
        bool bells_lost = bell_take_overflow(server->steer);

        if (is_due(&steward->swept_ns, now_ns, SWEEP_MS * NS_PER_MS) || bells_lost)
            sweep_run(&steward->sweep, clients, bells_lost);
    }
    if (server->worker_count > 1)
        steward->moving =
            load_tend(&steward->load, totals, atomic_exchange(&steward->overloaded, false));
    if (now_ns - steward->active_ns < RELIEF_AFTER_ACTIVITY_NS &&
        is_due(&steward->relieved_ns, now_ns, relief_ms * NS_PER_MS))
        steward->short_of_memory = stalls_relieve(clients, now_ns);
    if (server->options->idle_timeout_s && is_due(&steward->idle_checked_ns, now_ns, IDLE_CHECK_NS))
        stalls_kick_idle(clients, now_ns, server->options->idle_timeout_s * NS_PER_S);
}

static int tick_ms(struct steward *steward, uint64_t now_ns)
{
    struct server *server = steward->server;
    const struct clients *clients = server->clients;
    bool idle = now_ns - steward->active_ns > DOZE_AFTER_NS;
    uint64_t tick = steward->short_of_memory ? RELIEF_UNDER_PRESSURE_MS : SLOW_TICK_MS;

    if (server->worker_count > 1) {
        /* While it dozes, the first worker to find a request wakes it. */
        if (LOAD_RELAXED(&server->steward_dozing) != idle)
            STORE_RELAXED(&server->steward_dozing, idle);
        if (!idle || steward->moving)
            tick = min_u64(
                tick, min_u64(server->options->rebalance_epoch_ms, SCALER_WINDOW_NS / NS_PER_MS));
        if (!idle && server->options->faults.move_partitions)
            tick = 1;
    }
    if (clients->steered_count > 0 && (!idle || steward->sweep.suspicious))
        tick = min_u64(tick, SWEEP_MS);
    if (clients->lingering_count > 0 || now_ns < steward->accept_after_ns)
        tick = min_u64(tick, ACCEPT_PAUSE_MS);
    return tick;
}

static void take_turn(struct steward *steward, bool may_accept)
{
    struct server *server = steward->server;
    struct clients *clients = server->clients;
    struct pollfd events[1 + ARRAY_LENGTH(server->listeners)] = {{steward->wake_fd, POLLIN, 0}};
    uint64_t now_ns = monotonic_ns();
    bool accepting = may_accept && now_ns >= steward->accept_after_ns;
    unsigned listeners = accepting ? server->listener_count : 0;
    eventfd_t wakes;

    STORE_RELAXED(&clients->accepting, now_ns >= steward->accept_after_ns);
    for (unsigned i = 0; i < listeners; i++)
        events[1 + i] = (struct pollfd){server->listeners[i].fd, POLLIN, 0};
    /* poll() refuses more entries than the descriptor limit, however low that has been set. */
    if (poll(events, 1 + listeners, tick_ms(steward, now_ns)) < 0 && errno != EINTR)
        usleep(ACCEPT_PAUSE_MS * 1000);
    if (events[0].revents)
        eventfd_read(steward->wake_fd, &wakes);

    now_ns = monotonic_ns();
    clients_collect(clients, now_ns);
    for (unsigned i = 0; i < listeners; i++) {
        if (events[1 + i].revents && !clients_accept(clients, &server->listeners[i], now_ns)) {
            counter_add(&clients->accept_pauses, 1);
            steward->accept_after_ns = now_ns + ACCEPT_PAUSE_MS * NS_PER_MS;
        }
    }
    tend(steward, now_ns);
}

static void *steward_main(void *argument)
{
    struct steward *steward = argument;

    process_drop_thread_capabilities();
    sem_post(&steward->prepared);
    while (!atomic_load(&steward->stop_by_ns))
        take_turn(steward, atomic_load(&steward->serving));
    while (monotonic_ns() < atomic_load(&steward->stop_by_ns)) {
        take_turn(steward, false);
        if (!stalls_any_in_progress(steward->server->clients))
            break;
    }
    return NULL;
}

int steward_start(struct server *server)
{
    struct steward *steward = server->steward = allocate_zeroed(1, sizeof(*steward));

    steward->server = server;
    load_init(&steward->load, server, monotonic_ns());
    sem_init(&steward->prepared, 0, 0);
    steward->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

    int error = steward->wake_fd < 0
                    ? errno
                    : pthread_create(&steward->thread, NULL, steward_main, steward);

    if (error) {
        log_error("cannot start a thread: %s", strerror(error));
        return EX_OSERR;
    }
    steward->started = true;
    pthread_setname_np(steward->thread, "ks-steward");
    while (sem_wait(&steward->prepared) != 0)
        continue;
    return 0;
}

void steward_serve(struct steward *steward)
{
    atomic_store(&steward->serving, true);
    steward_wake(steward);
}

void steward_stop(struct steward *steward, uint64_t patience_ns)
{
    if (!steward->started)
        return;
    atomic_store(&steward->stop_by_ns, monotonic_ns() + patience_ns);
    steward_wake(steward);
    pthread_join(steward->thread, NULL);
}

void steward_destroy(struct steward *steward)
{
    close(steward->wake_fd);
    sem_destroy(&steward->prepared);
    free(steward);
}

pthread_t steward_thread(const struct steward *steward)
{
    return steward->thread;
}
