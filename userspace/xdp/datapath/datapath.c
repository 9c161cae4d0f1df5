#include "xdp/datapath/datapath.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sysexits.h>
#include <unistd.h>

#include "base/log.h"
#include "steering/steer/bell.h"
#include "steering/steer/xdp.h"

/* Its ring, its epoll set, its wake-up, its bells, a sweep set and its CPU times. */
#define DESCRIPTORS_PER_WORKER 6
#define FIXED_DESCRIPTORS 96

_Static_assert(LISTEN_MAX_ENDPOINTS <= STEER_MAX_UDP_PORTS, "XDP must know every port");

unsigned datapath_descriptors(const struct sockets_config *sockets, const char *xdp_interface)
{
    unsigned packet_sockets = sockets->workers;

    return FIXED_DESCRIPTORS + sockets->tcp->count +
           sockets->workers * (DESCRIPTORS_PER_WORKER + sockets->udp->count) +
           (xdp_interface ? xdp_path_descriptors(xdp_interface, sockets->workers) + packet_sockets
                          : 0);
}

int datapath_steer_udp(struct datapath *datapath)
{
    const struct sockets *sockets = datapath->config.sockets;
    unsigned workers = datapath->config.steer.workers;
    int error = 0;

    if (!datapath->steer || workers == 1)
        return 0;
    for (unsigned i = 0; i < sockets->grouped_udp_fd_count && !error; i += workers)
        error = steer_attach_udp_group(datapath->steer, sockets->udp_fds + i);
    if (error)
        steer_release_udp_groups(datapath->steer);
    return error;
}

static int attach_socket_programs(struct datapath *datapath)
{
    struct sockets *sockets = datapath->config.sockets;
    int error = sockets->shared ? 0 : datapath_steer_udp(datapath);

    for (unsigned i = 0; i < sockets->listeners.count && !error; i++) {
        struct listener *listener = &sockets->listeners.at[i];

        /* Workers attach the filter to each connection that they steer. This only tries it out. */
        error = bell_attach_filter(datapath->steer, listener->fd);
        bell_detach_filter(listener->fd);
        listener->steered = !error && listener->security == SECURITY_NONE;
    }
    return error;
}

static bool xdp_is_required(const struct datapath_config *config)
{
    return config->steering == STEERING_XDP ||
           (config->xdp.interface && config->xdp.mode != XDP_MODE_CHOICE_AUTO);
}

/* If the kernel refuses only the XDP program, the `socket` mode can still be had. */
static int open_steer(struct datapath *datapath)
{
    struct datapath_config *config = &datapath->config;

    config->steer.with_udp_permits = config->steer.with_xdp && config->xdp.udp->count > 0;

    int error = steer_open(&datapath->steer, &config->steer, datapath->why_not_loaded,
                           STEERING_REASON_BYTES);
    char why[STEERING_REASON_BYTES];

    if (!error || !config->steer.with_xdp || xdp_is_required(config))
        return error;
    config->steer.with_xdp = config->steer.with_udp_permits = false;
    config->steer.answer_buckets = 0;
    error = steer_open(&datapath->steer, &config->steer, why, sizeof(why));
    if (!error) {
        log_warning("no XDP: %s", datapath->why_not_loaded);
        config->xdp.interface = NULL;
    }
    return error;
}

static int load_steering(struct datapath *datapath)
{
    const struct datapath_config *config = &datapath->config;
    const char *why = datapath->why_not_loaded;

    if (config->steering == STEERING_OFF || config->sockets->config.unix_path)
        return 0;
    if (open_steer(datapath) != 0) {
        datapath->steer = NULL;
        if (config->steer.policy != STEER_BY_KEY) {
            log_error("that --policy cannot be had: %s", why);
            return EX_UNAVAILABLE;
        }
        if (config->steering == STEERING_AUTO && !xdp_is_required(config)) {
            log_notice("no kernel steering: %s", why);
            return 0;
        }
        log_error("%s cannot be had: %s",
                  config->steering == STEERING_AUTO ? "that --xdp-mode" : "that --steering", why);
        return EX_UNAVAILABLE;
    }

    for (unsigned i = 0; i < config->xdp.udp->count; i++)
        steer_xdp_add_udp_port(datapath->steer, address_port(&config->xdp.udp->at[i].address));

    /* One worker owns every key, so the socket programs would only cost time. */
    int error = datapath->config.steer.workers > 1 ? attach_socket_programs(datapath) : 0;

    if (error)
        log_error("cannot attach the socket programs: %s. --steering off does without them",
                  strerror(-error));
    return error ? EX_UNAVAILABLE : 0;
}

int datapath_give_up_uring(struct datapath *datapath, int error)
{
    const char *remedy =
        error == -ENOMEM
            ? "Its rings count as locked memory: raise the limit with ulimit -l or LimitMEMLOCK="
            : "It needs Linux 6.1, and seccomp or kernel.io_uring_disabled may block it";

    if (datapath->config.io == IO_CHOICE_URING) {
        log_error("--io uring: io_uring is not available: %s. %s", strerror(-error), remedy);
        return EX_UNAVAILABLE;
    }
    log_notice("using epoll, as io_uring is not available: %s. %s", strerror(-error), remedy);
    datapath->use_uring = false;
    return 0;
}

int datapath_start_helper(struct datapath *datapath)
{
    int error = helper_start(&datapath->helper);

    if (error)
        log_error("--xdp: cannot start the privileged helper: %s", strerror(-error));
    return error ? EX_OSERR : 0;
}

/* Tells the helper all that it may ever act on, or stops it if there is to be no XDP. */
static int confine_helper(struct datapath *datapath)
{
    const struct datapath_config *config = &datapath->config;
    const struct listeners *listeners = &config->sockets->listeners;
    struct helper_scope scope = {
        .generic = config->xdp.mode == XDP_MODE_CHOICE_GENERIC,
        .busy_poll_us = config->xdp.busy_poll_us,
        .max_lifted = config->steer.connection_slots,
    };

    if (!datapath->steer || !config->xdp.interface) {
        helper_stop(datapath->helper);
        datapath->helper = NULL;
        return 0;
    }
    if (strlen(config->xdp.interface) < sizeof(scope.interface))
        memcpy(scope.interface, config->xdp.interface, strlen(config->xdp.interface));
    for (unsigned i = 0; i < listeners->count && i < ARRAY_LENGTH(scope.ports); i++)
        scope.ports[scope.port_count++] = address_port(&listeners->at[i].address);

    int error = helper_confine(datapath->helper, &scope, steer_xdp_program_fd(datapath->steer));

    datapath->config.xdp.program_id = steer_xdp_program_id(datapath->steer);
    steer_xdp_close_program(datapath->steer);
    if (error)
        log_error("--xdp: cannot set up the privileged helper: %s", strerror(-error));
    return error ? EX_OSERR : 0;
}

static int open_tap(struct datapath *datapath)
{
    int fd = tap_open(steer_tap_program_fd(datapath->steer), &datapath->tap);

    if (fd < 0)
        return fd;
    datapath->tap_switch = tap_switch_create(fd);
    return helper_keep_tap(datapath->helper, fd);
}

int datapath_open(struct datapath *datapath, const struct datapath_config *config)
{
    datapath->config = *config;

    int status = load_steering(datapath) ?: confine_helper(datapath);

    if (!status && datapath->helper)
        datapath->config.xdp.tap_error = open_tap(datapath);
    datapath->config.xdp.helper = datapath->helper;
    datapath->config.xdp.steer = datapath->steer;
    datapath->config.xdp.is_required = xdp_is_required(config);
    datapath->use_uring = config->io != IO_CHOICE_EPOLL;
    return status;
}

int datapath_attach_xdp(struct datapath *datapath)
{
    struct xdp_path *path;

    if (!datapath->steer || !datapath->config.xdp.interface) {
        xdp_link_close(&datapath->link);
        return 0;
    }

    int error = xdp_path_open(&path, &datapath->config.xdp, &datapath->link);

    datapath->xdp = path;
    if (error && xdp_is_required(&datapath->config)) {
        log_error("%s allows no lower mode",
                  datapath->config.steering == STEERING_XDP ? "--steering xdp" : "--xdp-mode");
        return EX_UNAVAILABLE;
    }
    return 0;
}

int datapath_try_xdp(struct datapath *datapath, struct xdp_occupant occupant, bool must_lift)
{
    const struct datapath_config *config = &datapath->config;
    char reason[STEERING_REASON_BYTES];

    if (!config->xdp.interface || !(must_lift || xdp_is_required(config)))
        return 0;
    if (must_lift && !config->xdp.set_lifting)
        snprintf(reason, sizeof(reason), "the workers have no AF_XDP sockets that could carry it");
    else if (!datapath->steer ||
             xdp_path_try(&config->xdp, occupant, must_lift, &datapath->link, reason) == 0)
        return 0;
    log_error("%s cannot be had on %s: %s",
              must_lift                                  ? "--xdp-tcp on"
              : config->xdp.mode != XDP_MODE_CHOICE_AUTO ? "that --xdp-mode"
                                                         : "--steering xdp",
              config->xdp.interface, reason);
    return EX_UNAVAILABLE;
}

void datapath_keep_link(struct datapath *datapath)
{
    if (datapath->xdp)
        datapath->link = xdp_path_share_link(datapath->xdp);
}

void datapath_inherit_link(struct datapath *datapath, struct xdp_link link)
{
    if (datapath->link.program_id)
        xdp_link_close(&link);
    else
        datapath->link = link;
}

const char *datapath_steering_mode(const struct datapath *datapath)
{
    const struct xdp_path *xdp = datapath->xdp;

    if (xdp && xdp_path_is_attached(xdp))
        return "xdp";
    return datapath->steer ? "socket" : "off";
}

void datapath_announce(const struct datapath *datapath)
{
    const struct datapath_config *config = &datapath->config;
    const char *why_not_higher = "";

    if (config->sockets->config.unix_path)
        why_not_higher = " (a Unix socket has no packets to steer)";
    else if (config->steering != STEERING_AUTO)
        why_not_higher = " (as --steering asks)";
    else if (!config->xdp.interface && datapath->steer && !datapath->why_not_loaded[0])
        why_not_higher = " (xdp needs --xdp IFACE)";
    log_notice("steering: %s%s", datapath_steering_mode(datapath), why_not_higher);
}

void datapath_close(struct datapath *datapath)
{
    xdp_link_close(&datapath->link);
    xsk_unmap(datapath->tap);
    tap_switch_destroy(datapath->tap_switch);
    helper_stop(datapath->helper);
    if (datapath->steer)
        steer_close(datapath->steer);
}
