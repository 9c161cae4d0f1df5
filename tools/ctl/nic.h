/* A network interface, as /sys, /proc/interrupts and ethtool describe it. */
#pragma once
#include "base/base.h"

#define NIC_MAX_INTERRUPTS 1024

/* What is known of a driver's XDP support without asking it. */
struct driver {
    const char *name;
    bool zero_copy;
    unsigned max_mtu;    /* for a single-buffer program; 0 if not known */
    unsigned max_queues; /* with AF_XDP; 0 if there is no such limit */
    bool half_queues;    /* XDP takes half the channels for its own transmit rings */
};

struct interrupt {
    unsigned number, queue;
};

struct nic {
    const char *root, *name;
    char driver_name[32];
    const struct driver *driver; /* NULL if it is not known to have native XDP */
    bool is_bond;
    unsigned index, mtu;

    unsigned queues;
    unsigned max_queues;      /* 0 if ethtool cannot change them */
    const char *channel_kind; /* ethtool's word for them: "combined" or "rx" */

    bool has_ethtool;
    bool strips_vlan_tags, vlan_stripping_is_fixed, has_vlans;

    struct interrupt interrupts[NIC_MAX_INTERRUPTS]; /* those of its queues */
    unsigned interrupt_count;
};

/* False, after saying so, for a name that no interface could have. */
bool nic_name_is_valid(const char *name);
/* False, after saying so, if there is no such interface. */
bool nic_read(struct nic *nic, const char *root, const char *name);
/* The most queues with which XDP and AF_XDP can work; UINT_MAX if no limit is known. */
unsigned nic_queue_limit(const struct nic *nic);

/* Asks the running kernel, which can tell from 6.3 on. False if it cannot. */
bool nic_ask_xdp_features(const struct nic *nic, bool *native, bool *zero_copy);
