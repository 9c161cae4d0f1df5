#include "frames.h"

#include <arpa/inet.h>

struct in6_addr ip_from_text(const char *text)
{
    struct in6_addr ip = {.s6_addr = {[10] = 0xff, [11] = 0xff}};

    if (inet_pton(AF_INET, text, &ip.s6_addr[12]) != 1)
        inet_pton(AF_INET6, text, &ip);
    return ip;
}

uint16_t reference_sum(uint32_t sum, const uint8_t *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        sum += i % 2 ? bytes[i] : bytes[i] << 8;
    while (sum > 0xffff)
        sum = (sum & 0xffff) + (sum >> 16);
    return sum;
}

void frame_put_u16(struct frame *frame, size_t at, uint16_t value)
{
    frame->bytes[at] = value >> 8;
    frame->bytes[at + 1] = value;
}

static void append(struct frame *frame, const void *bytes, size_t length)
{
    if (length)
        memcpy(frame->bytes + frame->length, bytes, length);
    frame->length += length;
}

static void append_u16(struct frame *frame, uint16_t value)
{
    frame_put_u16(frame, frame->length, value);
    frame->length += 2;
}

static void append_ethernet(struct frame *frame, const struct frame_spec *spec)
{
    append(frame, (uint8_t[]){2, 0x77, 0, 0, 0, spec->reply ? 2 : 1}, 6);
    append(frame, (uint8_t[]){2, 0x77, 0, 0, 0, spec->reply ? 1 : 2}, 6);
    for (unsigned left = spec->vlan_tags; left > 0; left--) {
        append_u16(frame, left > 1 ? 0x88a8 : 0x8100);
        append_u16(frame, 100 + left);
    }
    append_u16(frame, spec->ipv6 ? 0x86dd : 0x0800);
}

static void append_addresses(struct frame *frame, const struct frame_spec *spec)
{
    const char *client = spec->ipv6 ? FRAME_CLIENT_IPV6 : FRAME_CLIENT_IPV4;
    const char *server = spec->ipv6 ? FRAME_SERVER_IPV6 : FRAME_SERVER_IPV4;
    struct in6_addr ends[2] = {ip_from_text(spec->client_ip ? spec->client_ip : client),
                               ip_from_text(spec->server_ip ? spec->server_ip : server)};
    size_t skipped = spec->ipv6 ? 0 : 12;

    append(frame, &ends[spec->reply].s6_addr[skipped], 16 - skipped);
    append(frame, &ends[!spec->reply].s6_addr[skipped], 16 - skipped);
}

static void append_ip(struct frame *frame, const struct frame_spec *spec, size_t transport_bytes)
{
    uint8_t protocol = spec->tcp ? IPPROTO_TCP : IPPROTO_UDP;

    if (spec->ipv6) {
        uint8_t extension = spec->ip_options ? IPPROTO_DSTOPTS : IPPROTO_FRAGMENT;
        bool extended = spec->ip_options || spec->fragment_field;

        append(frame, "\x60\0\0\0", 4);
        append_u16(frame, transport_bytes + 8 * extended);
        append(frame, (uint8_t[]){extended ? extension : protocol, 64}, 2);
        append_addresses(frame, spec);
        append(frame, (uint8_t[8]){protocol}, 8 * extended);
        return;
    }
    append_u16(frame, spec->ip_options ? 0x4600 : 0x4500);
    append_u16(frame, 20 + 4 * spec->ip_options + transport_bytes);
    append_u16(frame, 0);
    append_u16(frame, spec->reply ? 0x4000 : spec->fragment_field);
    append(frame, (uint8_t[]){64, protocol, 0, 0}, 4);
    append_addresses(frame, spec);
    append(frame, "\1\1\1\1", 4 * spec->ip_options);
}

static void append_transport(struct frame *frame, const struct frame_spec *spec,
                             size_t header_bytes)
{
    uint16_t ports[2] = {spec->client_port ? spec->client_port : FRAME_CLIENT_PORT,
                         spec->server_port ? spec->server_port : FRAME_SERVER_PORT};

    append_u16(frame, ports[spec->reply]);
    append_u16(frame, ports[!spec->reply]);
    if (spec->tcp) {
        append_u16(frame, spec->sequence >> 16);
        append_u16(frame, spec->sequence);
        frame_put_u16(frame, frame->transport_at + 12, header_bytes / 4 << 12 | spec->tcp_flags);
    } else {
        append_u16(frame, header_bytes + spec->payload.length);
    }
    frame->length = frame->transport_at + header_bytes;
}

struct frame frame_build(struct frame_spec spec)
{
    size_t header_bytes = spec.tcp ? 20 + spec.tcp_option_bytes : 8;
    struct frame frame = {0};

    append_ethernet(&frame, &spec);
    frame.ip_at = frame.length;
    append_ip(&frame, &spec, header_bytes + spec.payload.length);
    frame.transport_at = frame.length;
    append_transport(&frame, &spec, header_bytes);
    frame.payload_at = frame.length;
    append(&frame, spec.payload.bytes, spec.payload.length);
    frame_fix_checksums(&frame);
    return frame;
}

static bool is_ipv6(const struct frame *frame)
{
    return frame->bytes[frame->ip_at - 2] == 0x86;
}

static bool is_udp(const struct frame *frame)
{
    return frame->payload_at - frame->transport_at == 8;
}

uint16_t frame_pseudo_header_sum(const struct frame *frame)
{
    const uint8_t *ip = frame->bytes + frame->ip_at;
    uint32_t sum =
        frame->length - frame->transport_at + (is_udp(frame) ? IPPROTO_UDP : IPPROTO_TCP);

    return is_ipv6(frame) ? reference_sum(sum, ip + 8, 32) : reference_sum(sum, ip + 12, 8);
}

void frame_fix_checksums(struct frame *frame)
{
    size_t ip_at = frame->ip_at, at = frame->transport_at;
    size_t checksum_at = at + (is_udp(frame) ? 6 : 16);

    if (!is_ipv6(frame)) {
        frame_put_u16(frame, ip_at + 10, 0);
        frame_put_u16(frame, ip_at + 10, ~reference_sum(0, frame->bytes + ip_at, at - ip_at));
    }
    frame_put_u16(frame, checksum_at, 0);
    uint16_t checksum =
        ~reference_sum(frame_pseudo_header_sum(frame), frame->bytes + at, frame->length - at);

    frame_put_u16(frame, checksum_at, checksum ? checksum : 0xffff);
}
