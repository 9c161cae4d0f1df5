#include "xsk/interface.h"

#include <errno.h>
#include <libmnl/libmnl.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <linux/ethtool.h>
#include <linux/rtnetlink.h>
#include <linux/sockios.h>

#define REQUEST_BYTES 256
#define REPLY_BYTES 32768
#define MAX_VLANS 256
#define MAX_EVENTS_PER_CALL 1024

static int ask_kernel(struct nlmsghdr *request, mnl_cb_t on_reply, void *context)
{
    _Alignas(struct nlmsghdr) char reply[REPLY_BYTES];
    struct mnl_socket *netlink = mnl_socket_open2(NETLINK_ROUTE, SOCK_CLOEXEC);
    int status = MNL_CB_ERROR;

    if (!netlink)
        return -errno;
    if (mnl_socket_sendto(netlink, request, request->nlmsg_len) >= 0) {
        do {
            ssize_t length = mnl_socket_recvfrom(netlink, reply, sizeof(reply));

            status = length < 0 ? MNL_CB_ERROR : mnl_cb_run(reply, length, 0, 0, on_reply, context);
        } while (status == MNL_CB_OK);
    }
    int error = status == MNL_CB_ERROR ? -errno : 0;

    mnl_socket_close(netlink);
    return error;
}

/* `buffer` is zeroed. A dump ends with "done", and any other reply with an acknowledgement. */
static struct nlmsghdr *begin_request(char *buffer, uint16_t type, bool dump, size_t header_bytes)
{
    struct nlmsghdr *request = mnl_nlmsg_put_header(buffer);

    request->nlmsg_type = type;
    request->nlmsg_flags = NLM_F_REQUEST | (dump ? NLM_F_DUMP : NLM_F_ACK);
    mnl_nlmsg_put_extra_header(request, header_bytes);
    return request;
}

static const struct nlattr *find_between(const void *start, const void *end, uint16_t type)
{
    for (const struct nlattr *attribute = start;
         mnl_attr_ok(attribute, (int)((const char *)end - (const char *)attribute));
         attribute = mnl_attr_next(attribute))
        if (mnl_attr_get_type(attribute) == type)
            return attribute;
    return NULL;
}

static const struct nlattr *find(const struct nlmsghdr *message, size_t header_bytes, uint16_t type)
{
    return find_between(mnl_nlmsg_get_payload_offset(message, header_bytes),
                        mnl_nlmsg_get_payload_tail(message), type);
}

static const struct nlattr *find_in_link(const struct nlmsghdr *message, uint16_t type)
{
    return find(message, sizeof(struct ifinfomsg), type);
}

static const struct nlattr *find_nested(const struct nlattr *nest, uint16_t type)
{
    return nest ? find_between(mnl_attr_get_payload(nest), mnl_attr_next(nest), type) : NULL;
}

static uint32_t number_of(const struct nlattr *attribute)
{
    return attribute ? mnl_attr_get_u32(attribute) : 0;
}

/* "veth", "bond" and so on; hardware has none. */
static const char *kind_of(const struct nlmsghdr *message)
{
    const struct nlattr *kind = find_nested(find_in_link(message, IFLA_LINKINFO), IFLA_INFO_KIND);

    return kind ? mnl_attr_get_str(kind) : "";
}

static int on_link(const struct nlmsghdr *message, void *context)
{
    const struct ifinfomsg *link = mnl_nlmsg_get_payload(message);
    const struct nlattr *xdp = find_in_link(message, IFLA_XDP);
    struct interface *interface = context;

    *interface = (struct interface){
        .index = link->ifi_index,
        .mtu = number_of(find_in_link(message, IFLA_MTU)),
        .xdp_program_id = number_of(find_nested(xdp, IFLA_XDP_DRV_PROG_ID)),
        .is_up = link->ifi_flags & IFF_UP,
        .is_ethernet = link->ifi_type == ARPHRD_ETHER,
        .is_bond = strcmp(kind_of(message), "bond") == 0,
        .is_virtual = kind_of(message)[0] != '\0',
    };
    if (!interface->xdp_program_id)
        interface->xdp_program_id = number_of(find_nested(xdp, IFLA_XDP_SKB_PROG_ID));
    return MNL_CB_OK;
}

static bool ask_ethtool(int fd, const char *name, void *command)
{
    struct ifreq request = {.ifr_data = command};

    memcpy(request.ifr_name, name, strlen(name));
    return ioctl(fd, SIOCETHTOOL, &request) == 0;
}

static int read_driver(struct interface *interface, const char *name)
{
    struct ethtool_channels channels = {.cmd = ETHTOOL_GCHANNELS};
    struct ethtool_drvinfo driver = {.cmd = ETHTOOL_GDRVINFO};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

    if (fd < 0)
        return -errno;
    interface->queues = 1;
    if (ask_ethtool(fd, name, &channels))
        interface->queues =
            max_u64(1, channels.combined_count + min_u64(channels.rx_count, channels.tx_count));
    if (ask_ethtool(fd, name, &driver))
        interface->is_virtual |=
            strcmp(driver.driver, "virtio_net") == 0 || strcmp(driver.driver, "vif") == 0;
    close(fd);
    return 0;
}

int interface_read(struct interface *interface, const char *name)
{
    _Alignas(struct nlmsghdr) char buffer[REQUEST_BYTES] = {0};
    struct nlmsghdr *request = begin_request(buffer, RTM_GETLINK, false, sizeof(struct ifinfomsg));

    if (name[0] == '\0' || strlen(name) >= IFNAMSIZ)
        return -ENODEV;
    mnl_attr_put_strz(request, IFLA_IFNAME, name);
    int error = ask_kernel(request, on_link, interface);

    return error ? error : read_driver(interface, name);
}

struct address_walk {
    unsigned index;
    unsigned vlans[MAX_VLANS], vlan_count;
    void (*visit)(void *context, const struct in6_addr *ip, bool on_vlan);
    void *context;
};

static int on_vlan(const struct nlmsghdr *message, void *context)
{
    const struct ifinfomsg *link = mnl_nlmsg_get_payload(message);
    struct address_walk *walk = context;

    if (strcmp(kind_of(message), "vlan") == 0 && walk->vlan_count < MAX_VLANS &&
        number_of(find_in_link(message, IFLA_LINK)) == walk->index &&
        !find_in_link(message, IFLA_LINK_NETNSID))
        walk->vlans[walk->vlan_count++] = link->ifi_index;
    return MNL_CB_OK;
}

static int on_address(const struct nlmsghdr *message, void *context)
{
    const struct ifaddrmsg *address = mnl_nlmsg_get_payload(message);
    struct address_walk *walk = context;
    bool is_on_vlan = false;
    /* On a point-to-point link IFA_ADDRESS is the other end's. */
    const struct nlattr *value = find(message, sizeof(*address), IFA_LOCAL);

    if (!value)
        value = find(message, sizeof(*address), IFA_ADDRESS);
    for (unsigned i = 0; i < walk->vlan_count; i++)
        is_on_vlan |= walk->vlans[i] == address->ifa_index;
    if (!value || (address->ifa_index != walk->index && !is_on_vlan) ||
        (address->ifa_flags & (IFA_F_TENTATIVE | IFA_F_DADFAILED)))
        return MNL_CB_OK;
    struct in6_addr ip = {.s6_addr32 = {0, 0, htonl(0xffff), 0}};

    if (address->ifa_family == AF_INET)
        ip.s6_addr32[3] = mnl_attr_get_u32(value);
    else if (address->ifa_family == AF_INET6)
        memcpy(&ip, mnl_attr_get_payload(value), sizeof(ip));
    else
        return MNL_CB_OK;
    walk->visit(walk->context, &ip, is_on_vlan);
    return MNL_CB_OK;
}

int interface_visit_addresses(unsigned index,
                              void (*visit)(void *context, const struct in6_addr *ip, bool on_vlan),
                              void *context)
{
    _Alignas(struct nlmsghdr) char links[REQUEST_BYTES] = {0}, addresses[REQUEST_BYTES] = {0};
    struct address_walk walk = {.index = index, .visit = visit, .context = context};
    struct nlmsghdr *request = begin_request(links, RTM_GETLINK, true, sizeof(struct ifinfomsg));
    struct nlattr *filter = mnl_attr_nest_start(request, IFLA_LINKINFO);

    mnl_attr_put_strz(request, IFLA_INFO_KIND, "vlan");
    mnl_attr_nest_end(request, filter);
    int error = ask_kernel(request, on_vlan, &walk);

    request = begin_request(addresses, RTM_GETADDR, true, sizeof(struct ifaddrmsg));
    return error ? error : ask_kernel(request, on_address, &walk);
}

int interface_watch(void)
{
    struct sockaddr_nl groups = {
        .nl_family = AF_NETLINK,
        .nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR,
    };
    int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_ROUTE);

    if (fd < 0)
        return -errno;
    if (bind(fd, (struct sockaddr *)&groups, sizeof(groups)) == 0)
        return fd;
    int error = -errno;

    close(fd);
    return error;
}

/* The events are not read, only counted: asking again is simpler, and also right when some were
 * lost (ENOBUFS). */
bool interface_take_changes(int watch_fd)
{
    unsigned events = 0;
    char first_byte;

    while (events < MAX_EVENTS_PER_CALL &&
           (recv(watch_fd, &first_byte, 1, 0) >= 0 || errno == ENOBUFS))
        events++;
    return events > 0;
}
