/* What the kernel says of a network interface. Nothing here needs privileges. */
#pragma once
#include "base/address.h"
#include "base/base.h"

struct interface {
    unsigned index, mtu;
    unsigned queues;         /* that can both receive and transmit */
    uint32_t xdp_program_id; /* 0 if none is attached */
    bool is_up;              /* as set by the operator: attaching XDP can itself drop the carrier */
    bool is_ethernet, is_bond;
    bool is_virtual; /* a sender on this host can reach it without crossing a wire */
};

/* Returns 0, -ENODEV if there is no such interface, or another negative errno. */
int interface_read(struct interface *interface, const char *name);

/* Calls `visit` for each address of the interface, and of the VLANs on it. IPv4 is mapped. */
int interface_visit_addresses(unsigned index,
                              void (*visit)(void *context, const struct in6_addr *ip, bool on_vlan),
                              void *context);

/* A descriptor that is readable after any link or address has changed, or a negative errno. */
int interface_watch(void);
/* Empties it, and says whether anything had changed. */
bool interface_take_changes(int watch_fd);
