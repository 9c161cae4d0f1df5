/* The kernel's own word on a driver's XDP support, from the "netdev" netlink family. */
#include <libmnl/libmnl.h>
#include <linux/genetlink.h>
#include <string.h>

#include "ctl/nic.h"

/* From linux/netdev.h, which the oldest supported headers lack. */
#define NETDEV_GET 1
#define NETDEV_INDEX 1
#define NETDEV_XDP_FEATURES 3
#define FEATURE_REDIRECT 2u
#define FEATURE_ZERO_COPY 8u

struct question {
    uint16_t family;
    uint8_t command;
    uint16_t argument_type, answer_type;
    const void *argument;
    size_t argument_bytes;
};

static bool ask(struct mnl_socket *netlink, struct question question, void *answer,
                size_t answer_bytes)
{
    _Alignas(struct nlmsghdr) char buffer[8192] = {0};
    struct nlmsghdr *message = mnl_nlmsg_put_header(buffer);
    struct genlmsghdr *generic = mnl_nlmsg_put_extra_header(message, sizeof(*generic));
    const struct nlattr *attribute;

    message->nlmsg_type = question.family;
    message->nlmsg_flags = NLM_F_REQUEST;
    *generic = (struct genlmsghdr){.cmd = question.command, .version = 1};
    mnl_attr_put(message, question.argument_type, question.argument_bytes, question.argument);
    if (mnl_socket_sendto(netlink, message, message->nlmsg_len) < 0 ||
        mnl_socket_recvfrom(netlink, buffer, sizeof(buffer)) < 0 ||
        message->nlmsg_type != question.family)
        return false;
    mnl_attr_for_each(attribute, message, sizeof(*generic))
    {
        if (mnl_attr_get_type(attribute) == question.answer_type &&
            mnl_attr_get_payload_len(attribute) == answer_bytes) {
            memcpy(answer, mnl_attr_get_payload(attribute), answer_bytes);
            return true;
        }
    }
    return false;
}

bool nic_ask_xdp_features(const struct nic *nic, bool *native, bool *zero_copy)
{
    struct question find_family = {GENL_ID_CTRL,        CTRL_CMD_GETFAMILY, CTRL_ATTR_FAMILY_NAME,
                                   CTRL_ATTR_FAMILY_ID, "netdev",           sizeof("netdev")};
    struct question get_features = {
        0, NETDEV_GET, NETDEV_INDEX, NETDEV_XDP_FEATURES, &nic->index, sizeof(nic->index)};
    struct mnl_socket *netlink = *nic->root ? NULL : mnl_socket_open(NETLINK_GENERIC);
    uint64_t features;

    if (!netlink)
        return false;

    bool known = ask(netlink, find_family, &get_features.family, sizeof(get_features.family)) &&
                 ask(netlink, get_features, &features, sizeof(features));

    mnl_socket_close(netlink);
    if (known) {
        *native = features & FEATURE_REDIRECT;
        *zero_copy = features & FEATURE_ZERO_COPY;
    }
    return known;
}
