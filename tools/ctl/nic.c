#include "ctl/nic.h"

#include <ctype.h>
#include <limits.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "ctl/machine.h"
#include "host/sysfs.h"

#define NET "%s/sys/class/net/%s"
#define REPORT_BYTES 8192

static const struct driver drivers[] = {
    {"bnxt_en", .zero_copy = false},
    {"ena", .max_mtu = 3498, .half_queues = true},
    {"gve", .zero_copy = true, .max_mtu = 2032, .half_queues = true},
    {"hv_netvsc", .zero_copy = false},
    {"i40e", .zero_copy = true, .max_mtu = 3046, .max_queues = 64},
    {"ice", .zero_copy = true, .max_mtu = 3046, .max_queues = 127},
    {"igb", .zero_copy = false},
    {"igc", .zero_copy = true},
    {"ixgbe", .zero_copy = true},
    {"mlx4_core", .zero_copy = false},
    {"mlx5_core", .zero_copy = true, .max_mtu = 3498, .max_queues = 127},
    {"sfc", .zero_copy = false},
    {"veth", .zero_copy = false},
    {"virtio_net", .max_mtu = 3506},
};

static bool ask_ethtool(const struct nic *nic, const char *flag, char report[REPORT_BYTES])
{
    const char *words[] = {"ethtool", flag, nic->name, NULL};

    return machine_run(nic->root, words, report, REPORT_BYTES) == 0;
}

/* The rest of the report after `label` and its blanks; "" if the label is not there. */
static const char *after(const char *report, const char *label)
{
    const char *found = strstr(report, label);

    return found ? found + strlen(label) + strspn(found + strlen(label), " \t") : "";
}

static void read_driver(struct nic *nic)
{
    char path[PATH_MAX], text[REPORT_BYTES] = "";
    const char *name = "unknown";

    snprintf(path, sizeof(path), NET "/device/driver", nic->root, nic->name);
    if (readlink(path, text, sizeof(text) - 1) > 0)
        name = basename(text);
    else if (ask_ethtool(nic, "-i", text) && *after(text, "driver:"))
        name = after(text, "driver:");
    snprintf(nic->driver_name, sizeof(nic->driver_name), "%.*s", (int)strcspn(name, "\n"), name);
    for (size_t i = 0; i < ARRAY_LENGTH(drivers); i++) {
        if (strcmp(drivers[i].name, nic->driver_name) == 0)
            nic->driver = &drivers[i];
    }
}

static void read_queues(struct nic *nic)
{
    char report[REPORT_BYTES];

    while (sysfs_exists(NET "/queues/rx-%u", nic->root, nic->name, nic->queues))
        nic->queues++;
    nic->channel_kind = "combined";
    if (!ask_ethtool(nic, "-l", report))
        return;

    const char *current = after(report, "\nCurrent"), *label = "\nCombined:";

    if (strtoul(after(current, label), NULL, 10) == 0) {
        label = "\nRX:";
        nic->channel_kind = "rx";
    }
    nic->max_queues = strtoul(after(report, label), NULL, 10);
    if (nic->max_queues > 0)
        nic->queues = strtoul(after(current, label), NULL, 10);
}

static void read_vlans(struct nic *nic)
{
    char text[REPORT_BYTES], parent[IF_NAMESIZE + 4];
    const char *state = ask_ethtool(nic, "-k", text) ? after(text, "\nrx-vlan-offload:") : "";

    nic->has_ethtool = *state != '\0';
    nic->strips_vlan_tags = strncmp(state, "on", 2) == 0;
    nic->vlan_stripping_is_fixed = strncmp(state, "on [fixed]", 10) == 0;

    /* Its lines are "NAME | ID | PARENT". */
    sysfs_read(text, sizeof(text) - 1, "%s/proc/net/vlan/config", nic->root);
    memcpy(text + strlen(text), "\n", 2);
    snprintf(parent, sizeof(parent), "| %s\n", nic->name);
    nic->has_vlans = strstr(text, parent) != NULL;
}

static bool owns_interrupt(const struct nic *nic, unsigned number, const char *label)
{
    const char *mention = strstr(label, nic->name);

    if (mention && (mention == label || mention[-1] == '-') && mention[strlen(nic->name)] == '-')
        return true;
    /* A virtio device sits one level below the PCI function that has the vectors. */
    return sysfs_exists(NET "/device/msi_irqs/%u", nic->root, nic->name, number) ||
           (strcmp(nic->driver_name, "virtio_net") == 0 &&
            sysfs_exists(NET "/device/../msi_irqs/%u", nic->root, nic->name, number));
}

/* Drivers end a queue's label with its number, as in eth0-TxRx-3, virtio0-input.3 and
 * mlx5_comp3@pci:0000:3b:00.0. Returns -1 for the vectors that serve link events and firmware. */
static int queue_of_label(const struct nic *nic, char *label)
{
    static const char *const others[] = {"async", "config", "ctrl", "fdir", "mgm", "misc"};
    size_t end = strcspn(label, "@"), start = end;

    label[end] = '\0';
    for (size_t i = 0; i < ARRAY_LENGTH(others); i++) {
        if (strstr(label, others[i]))
            return -1;
    }
    while (start > 0 && isdigit((unsigned char)label[start - 1]))
        start--;
    if (start == end || strcmp(label, nic->name) == 0)
        return -1;
    return (int)strtoul(label + start, NULL, 10);
}

static void read_interrupts(struct nic *nic)
{
    char path[PATH_MAX], *line = NULL, *end;
    size_t capacity;

    snprintf(path, sizeof(path), "%s/proc/interrupts", nic->root);

    FILE *file = fopen(path, "re");

    while (file && nic->interrupt_count < NIC_MAX_INTERRUPTS &&
           getline(&line, &capacity, file) > 0) {
        unsigned number = strtoul(line, &end, 10);
        char *label = strrchr(line, ' ');

        if (end == line || *end != ':' || !label)
            continue;
        label++;
        label[strcspn(label, "\n")] = '\0';

        int queue = owns_interrupt(nic, number, label) ? queue_of_label(nic, label) : -1;

        if (queue >= 0)
            nic->interrupts[nic->interrupt_count++] = (struct interrupt){number, queue};
    }
    free(line);
    if (file)
        fclose(file);
}

/* Stricter than the kernel, since the name goes into paths and into commands that people paste. */
bool nic_name_is_valid(const char *name)
{
    bool valid = isalnum((unsigned char)*name) && strlen(name) < IF_NAMESIZE;

    for (const char *byte = name; *byte; byte++)
        valid &= isalnum((unsigned char)*byte) || strchr("_.-+@", *byte);
    if (!valid)
        log_error("'%s' is not an interface's name", name);
    return valid;
}

bool nic_read(struct nic *nic, const char *root, const char *name)
{
    *nic = (struct nic){.root = root, .name = name};
    if (!nic_name_is_valid(name))
        return false;
    if (!sysfs_exists(NET, root, name)) {
        log_error("there is no interface named %s; `ip link` lists them", name);
        return false;
    }
    nic->index = sysfs_number(0, NET "/ifindex", root, name);
    nic->mtu = sysfs_number(0, NET "/mtu", root, name);
    nic->is_bond = sysfs_exists(NET "/bonding", root, name);
    read_driver(nic);
    read_queues(nic);
    read_vlans(nic);
    read_interrupts(nic);
    return true;
}

unsigned nic_queue_limit(const struct nic *nic)
{
    unsigned limit = nic->max_queues > 0 ? nic->max_queues : UINT_MAX;

    if (nic->driver && nic->driver->half_queues && nic->max_queues > 1)
        limit /= 2;
    if (nic->driver && nic->driver->max_queues > 0)
        limit = min_u64(limit, nic->driver->max_queues);
    return limit;
}
