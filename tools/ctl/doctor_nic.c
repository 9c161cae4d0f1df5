/* doctor's checks of one interface. */
#include <stdio.h>
#include <string.h>

#include "ctl/doctor.h"
#include "ctl/machine.h"
#include "host/cpulist.h"
#include "host/placement.h"
#include "host/sysfs.h"

/* What fits one page beside XDP's headroom, for a driver whose own figure is not known. */
#define PAGE_MTU 3498

static void check_bond(struct report *report, const struct nic *nic)
{
    char members[256];

    sysfs_read(members, sizeof(members), "%s/sys/class/net/%s/bonding/slaves", nic->root,
               nic->name);
    report_finding(report, VERDICT_FAIL, "driver",
                   "%s is a bond of [%s]: AF_XDP gets nothing there", nic->name, members);
    report_fix("sudo keysteerd --steering socket ...");
}

/* Returns whether it has native XDP. */
static bool check_driver(struct report *report, const struct nic *nic)
{
    bool native = nic->driver != NULL, zero_copy = native && nic->driver->zero_copy;
    const char *basis =
        nic_ask_xdp_features(nic, &native, &zero_copy) ? "" : " (going by its name)";

    if (native) {
        report_finding(report, VERDICT_OK, "driver", "%s: native XDP, AF_XDP in %s mode%s",
                       nic->driver_name, zero_copy ? "zero-copy" : "copy", basis);
    } else {
        report_finding(report, VERDICT_WARN, "driver", "%s: only generic XDP, which is slow%s",
                       nic->driver_name, basis);
        report_fix("sudo keysteerd --steering socket ...  # and compare with --xdp %s", nic->name);
    }
    if (!nic->has_ethtool) {
        report_finding(report, VERDICT_WARN, "ethtool",
                       "no answer, so limits and offloads are unknown");
        report_fix("sudo apt-get install ethtool");
    }
    return native;
}

static void check_queues(struct report *report, const struct nic *nic, unsigned cpu_count)
{
    unsigned limit = nic_queue_limit(nic);

    if (nic->queues > limit) {
        report_finding(report, VERDICT_FAIL, "queues", "%u, but XDP on %s works with at most %u",
                       nic->queues, nic->driver_name, limit);
        report_fix("sudo ethtool -L %s %s %u", nic->name, nic->channel_kind, limit);
    } else if (nic->max_queues > 0 && nic->queues > 4 && nic->queues > cpu_count / 2) {
        report_finding(report, VERDICT_WARN, "queues",
                       "%u for %u CPUs, and each needs an AF_XDP socket for every worker",
                       nic->queues, cpu_count);
        report_fix("sudo keysteerctl tune %s --apply", nic->name);
    } else {
        report_finding(report, VERDICT_OK, "queues", "%u", nic->queues);
    }
}

static void check_mtu(struct report *report, const struct nic *nic, bool native)
{
    bool known = nic->driver && nic->driver->max_mtu > 0;
    unsigned limit = known ? nic->driver->max_mtu : PAGE_MTU;

    if (!native || nic->mtu <= limit) {
        report_finding(report, VERDICT_OK, "MTU", "%u", nic->mtu);
        return;
    }
    report_finding(report, known ? VERDICT_FAIL : VERDICT_WARN, "MTU",
                   "%u, but native XDP %s at most %u", nic->mtu, known ? "takes" : "usually takes",
                   limit);
    report_fix("sudo ip link set dev %s mtu %u", nic->name, limit);
}

static void check_vlan_offload(struct report *report, const struct nic *nic)
{
    if (!nic->strips_vlan_tags) {
        if (nic->has_ethtool)
            report_finding(report, VERDICT_OK, "VLAN offload", "off");
        return;
    }
    report_finding(report, VERDICT_WARN, "VLAN offload", "hides tags from XDP, %s",
                   nic->has_vlans ? "so UDP on its VLANs misses AF_XDP"
                                  : "which matters only with tagged traffic");
    if (nic->vlan_stripping_is_fixed)
        report_fix("sudo keysteerd --steering socket ...  # the driver cannot turn it off");
    else
        report_fix("sudo ethtool -K %s rxvlan off", nic->name);
}

static void check_interrupts(struct report *report, const struct nic *nic, unsigned cpu_count)
{
    char text[CPULIST_TEXT_BYTES];
    cpu_set_t used, near, one, used_near;
    unsigned floating = 0;

    CPU_ZERO(&used);
    for (unsigned i = 0; i < nic->interrupt_count; i++) {
        sysfs_read(text, sizeof(text), IRQ_AFFINITY_PATH, nic->root, nic->interrupts[i].number);
        if (nic->interrupts[i].queue < nic->queues && cpulist_parse(&one, text)) {
            floating += CPU_COUNT(&one) > 1;
            CPU_OR(&used, &used, &one);
        }
    }
    if (CPU_COUNT(&used) == 0) {
        report_finding(report, VERDICT_OK, "IRQ affinity", "no queue has an interrupt of its own");
        return;
    }
    if (!placement_cpus_near(&near, nic->name, nic->root))
        near = used;
    CPU_AND(&used_near, &used, &near);

    const char *problem = floating > 0                    ? ", not pinned to one each"
                          : !CPU_EQUAL(&used, &used_near) ? ", some on another NUMA node"
                          : cpu_count > 1 && (unsigned)CPU_COUNT(&used) > cpu_count / 2
                              ? ", so they interrupt workers"
                              : "";

    report_finding(report, *problem ? VERDICT_WARN : VERDICT_OK, "IRQ affinity", "on CPUs %s%s",
                   cpulist_format(&used, text), problem);
    if (*problem)
        report_fix("sudo keysteerctl tune %s --apply", nic->name);
}

void doctor_check_nic(struct report *report, const struct nic *nic, unsigned cpu_count)
{
    if (nic->is_bond) {
        check_bond(report, nic);
        return;
    }

    bool native = check_driver(report, nic);

    check_queues(report, nic, cpu_count);
    check_mtu(report, nic, native);
    check_vlan_offload(report, nic);
    check_interrupts(report, nic, cpu_count);
}
