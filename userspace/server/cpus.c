#include "server/cpus.h"

#include <sysexits.h>

#include "base/log.h"
#include "host/placement.h"
#include "server/steward.h"
#include "server/worker.h"

static struct placement placement;

static void place(struct server *server, const cpu_set_t *cpus)
{
    placement_plan(&placement, cpus, server->options->xdp_interface, server->options->host_root);
    STORE_RELAXED(&server->usable_cpus, placement.usable_count);
    STORE_RELAXED(&server->cpu_quota_binds, placement.usable_count < placement.cpu_count);
}

void cpus_plan(struct server *server)
{
    const struct options *options = server->options;

    if (sched_getaffinity(0, sizeof(server->allowed_cpus), &server->allowed_cpus) != 0)
        CPU_SET(0, &server->allowed_cpus);
    /* --cpus may name isolated CPUs, which the inherited mask leaves out. */
    place(server, options->has_cpus ? &options->cpus : &server->allowed_cpus);
    server->worker_count = options->workers ?: min_u64(placement.usable_count, OPTIONS_MAX_WORKERS);
    STORE_RELAXED(&server->active_workers,
                  min_u64(options->min_workers ?: server->worker_count, server->worker_count));
}

unsigned cpus_worker_limit(const struct server *server)
{
    const struct options *options = server->options;

    if (options->workers > 0 && options->min_workers == 0)
        return server->worker_count;
    return min_u64(server->worker_count,
                   max_u64(LOAD_RELAXED(&server->usable_cpus), options->min_workers));
}

/* Returns whether all of them could be pinned. */
static bool pin_workers(struct server *server)
{
    bool all = true;

    for (unsigned i = 0; i < server->worker_count; i++) {
        struct worker *worker = &server->workers[i];
        int cpu = placement.cpus[i % placement.cpu_count];
        cpu_set_t only;

        CPU_ZERO(&only);
        CPU_SET(cpu, &only);

        int error = pthread_setaffinity_np(worker->thread, sizeof(only), &only);

        if (error && all)
            log_warning("cannot pin worker %u to CPU %d: %s", i, cpu, strerror(error));
        all &= !error;
        STORE_RELAXED(&worker->cpu, error ? -1 : cpu);
    }
    return all;
}

int cpus_pin(struct server *server)
{
    if (!pin_workers(server) && server->options->has_cpus) {
        log_error("--cpus names a CPU that is offline, or outside this process's cpuset");
        return EX_USAGE;
    }
    if (!server->options->realtime)
        return 0;

    /* The steward goes above the workers, or a busy worker would keep new clients waiting. */
    int error = placement_make_realtime(steward_thread(server->steward), 1);

    for (unsigned i = 0; i < server->worker_count && !error; i++)
        error = placement_make_realtime(server->workers[i].thread, 0);
    if (error)
        log_error("--realtime: %s. It needs CAP_SYS_NICE, or an RLIMIT_RTPRIO of 2 or more",
                  strerror(-error));
    return error ? EX_NOPERM : 0;
}

/* Setting the mask of every thread undoes the pinning, even if the set is the same as before. */
static bool workers_are_pinned(const struct server *server)
{
    for (unsigned i = 0; i < server->worker_count; i++) {
        int cpu = LOAD_RELAXED(&server->workers[i].cpu);
        cpu_set_t mask;

        if (cpu >= 0 &&
            pthread_getaffinity_np(server->workers[i].thread, sizeof(mask), &mask) == 0 &&
            (CPU_COUNT(&mask) != 1 || !CPU_ISSET(cpu, &mask)))
            return false;
    }
    return true;
}

void cpus_follow(struct server *server)
{
    cpu_set_t allowed, chosen;

    if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0)
        return;
    if (CPU_EQUAL(&allowed, &server->allowed_cpus)) {
        if (!workers_are_pinned(server))
            pin_workers(server);
        return;
    }
    server->allowed_cpus = allowed;
    CPU_AND(&chosen, &allowed, &server->options->cpus);
    place(server, server->options->has_cpus && CPU_COUNT(&chosen) > 0 ? &chosen : &allowed);
    pin_workers(server);
    pthread_setaffinity_np(steward_thread(server->steward), sizeof(allowed), &allowed);
    log_notice("the allowed CPUs changed: workers now run on %u", placement.cpu_count);
    steward_wake(server->steward);
}
