#include "bench/link/frame.h"

#include <arpa/inet.h>
#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/udp.h>
#include <string.h>

#define UDP_BYTES sizeof(struct udphdr)
#define V4_HEADER_BYTES (ETH_HLEN + sizeof(struct iphdr) + UDP_BYTES)
#define V6_HEADER_BYTES (ETH_HLEN + sizeof(struct ip6_hdr) + UDP_BYTES)
#define AT_IP(type, field) (ETH_HLEN + offsetof(struct type, field))
#define AT_UDP(header_bytes, field) ((header_bytes)-UDP_BYTES + offsetof(struct udphdr, field))

static uint16_t load16(const char *at)
{
    uint16_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static void store16(char *at, uint16_t value)
{
    memcpy(at, &value, sizeof value);
}

/* In both IP versions the two addresses come last, right before the UDP header. */
static size_t address_bytes(size_t header_bytes)
{
    return header_bytes == V4_HEADER_BYTES ? sizeof(struct in_addr) : sizeof(struct in6_addr);
}

static uint16_t checksum(const char *data, size_t length, uint64_t sum)
{
    uint32_t word;
    for (; length >= sizeof word; data += sizeof word, length -= sizeof word) {
        memcpy(&word, data, sizeof word);
        sum += word;
    }
    if (length & 2)
        sum += load16(data);
    if (length & 1)
        sum += htons((uint8_t)data[length - 1] << 8);
    while (sum >> 16)
        sum = (sum & 0xffff) + (sum >> 16);
    return ~sum;
}

bool frame_parse(const char *frame, size_t length, struct frame_view *view)
{
    if (length < V4_HEADER_BYTES)
        return false;
    bool is_v4 = load16(frame + offsetof(struct ethhdr, h_proto)) == htons(ETH_P_IP);
    size_t header_bytes = is_v4 ? V4_HEADER_BYTES : V6_HEADER_BYTES;
    if (length < header_bytes)
        return false;
    size_t udp_bytes = ntohs(load16(frame + AT_UDP(header_bytes, len)));
    if (udp_bytes < UDP_BYTES || udp_bytes - UDP_BYTES > length - header_bytes)
        return false;
    *view = (struct frame_view){frame + header_bytes, udp_bytes - UDP_BYTES, header_bytes,
                                load16(frame + AT_UDP(header_bytes, dest))};
    return true;
}

static inline void copy_swapped(char *out, const char *pair, size_t at, size_t bytes_each)
{
    memcpy(out + at, pair + at + bytes_each, bytes_each);
    memcpy(out + at + bytes_each, pair + at, bytes_each);
}

void frame_reverse(char *out, const char *frame, size_t header_bytes)
{
    if (header_bytes == V4_HEADER_BYTES) {
        memcpy(out, frame, V4_HEADER_BYTES);
        copy_swapped(out, frame, AT_IP(iphdr, saddr), sizeof(struct in_addr));
        out[AT_IP(iphdr, ttl)] = IPDEFTTL;
    } else {
        memcpy(out, frame, V6_HEADER_BYTES);
        copy_swapped(out, frame, AT_IP(ip6_hdr, ip6_src), sizeof(struct in6_addr));
        out[AT_IP(ip6_hdr, ip6_hlim)] = IPDEFTTL;
    }
    copy_swapped(out, frame, 0, ETH_ALEN);
    copy_swapped(out, frame, AT_UDP(header_bytes, source), sizeof(uint16_t));
}

void frame_set_source_port(char *frame, size_t header_bytes, uint16_t port_be)
{
    store16(frame + AT_UDP(header_bytes, source), port_be);
}

void frame_finish(char *frame, size_t header_bytes, size_t payload_bytes)
{
    size_t udp_bytes = UDP_BYTES + payload_bytes;
    if (header_bytes == V4_HEADER_BYTES) {
        store16(frame + AT_IP(iphdr, tot_len), htons(sizeof(struct iphdr) + udp_bytes));
        store16(frame + AT_IP(iphdr, check), 0);
        store16(frame + AT_IP(iphdr, check), checksum(frame + ETH_HLEN, sizeof(struct iphdr), 0));
    } else {
        store16(frame + AT_IP(ip6_hdr, ip6_plen), htons(udp_bytes));
    }
    store16(frame + AT_UDP(header_bytes, len), htons(udp_bytes));
    store16(frame + AT_UDP(header_bytes, check), 0);
    size_t addresses = 2 * address_bytes(header_bytes);
    uint16_t sum = checksum(frame + header_bytes - UDP_BYTES - addresses, addresses + udp_bytes,
                            htons(IPPROTO_UDP) + htons(udp_bytes));
    store16(frame + AT_UDP(header_bytes, check), sum ? sum : 0xffff);
}
