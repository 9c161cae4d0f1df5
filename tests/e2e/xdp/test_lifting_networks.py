"""On networks that a route lookup does not explain, a client does as well as with --xdp-tcp off,
and is lifted wherever that is safe."""

import contextlib
import random
import socket
import struct
import time

import pytest

from harness import scaled, wait_until
from harness.lifting import SOON_IDLE, Crowd, alarms, lift, tcp_counters
from harness.obstacles import add_other_link, add_rules, set_sysctl

pytestmark = pytest.mark.parametrize("lifting", ["on", "off"])


@pytest.fixture
def start(start_server, lifting):
    return lambda *flags, **options: start_server(
        "--xdp-tcp", lifting, *flags, steering="xdp", **options
    )


def add_rule(namespace, hook, rule, kind="filter", priority="mangle"):
    chain = f"chain {hook} {{ type {kind} hook {hook} priority {priority}; {rule}; }}"
    add_rules(namespace, f"table inet {kind}_{priority} {{ {chain}; }}")


def both_families(server, network):
    return [server.connect(), server.connect(network.server_ipv6)]


def assert_untroubled(server):
    """None of these rises merely because the machine is slow."""
    stats = server.stats()
    troubles = ("tcp_hand_backs_loss", "tcp_refused_unanswered", "tcp_aborts", "tcp_timeouts")
    assert not {name for name in troubles if stats[name]}
    assert not alarms(server.network.server, server.network.client)


def check_lifted(server, clients, lifting):
    """They are lifted, renew their permits, are unlifted, and work throughout."""
    crowd = Crowd(clients)
    crowd.warm_up(server)
    if lifting == "on":
        crowd.run_until_answered(clients, time.monotonic() + 1.8, pause=0.002)
        assert server.stats()["tcp_hand_backs_path"] == 0
        wait_until(lambda: not server.stats()["tcp_lifted"], "the unlifts")
    crowd.run_until_answered(clients, time.monotonic())
    assert_untroubled(server)


def check_refused(server, client, lifting, refusal, cause):
    crowd = Crowd([client])
    if lifting == "on":
        crowd.run_until(lambda: server.stats()[f"tcp_refused_{refusal}"] >= 2, "refusals", 0.002)
        assert server.log.count("stays in the kernel") == server.log.count(cause) == 1
    else:
        crowd.warm_up(server)
    crowd.run_until_answered([client], time.monotonic())


def test_replies_routed_by_a_mark(start, network, lifting):
    network.client.ip("address add 10.79.0.2 dev lo", "address add fd79::2 dev lo")
    for far, wrong, right, v in (
        ("10.79.0.2", "10.77.0.99", network.client_ipv4, 4),
        ("fd79::2", "fd77::99", network.client_ipv6, 6),
    ):
        network.server.ip(
            f"neighbour add {wrong} lladdr 02:00:00:00:00:99 dev {network.interface}",
            f"route add {far} via {wrong}",
            f"route add {far} via {right} table 7",
        )
        network.server.run("ip", f"-{v}", "rule", "add", "fwmark", 7, "table", 7)
    add_rule(network.server, "output", "meta l4proto tcp meta mark set 7", kind="route")
    server = start(*SOON_IDLE)
    clients = [
        server.connect(source="10.79.0.2"),
        server.connect(network.server_ipv6, source="fd79::2"),
    ]
    check_lifted(server, clients, lifting)


def test_direct_server_return(start, network, lifting):
    """The client's own namespace plays the load balancer."""
    virtual, client, real = "10.79.0.1", "10.77.0.3", network.server_ipv4
    network.client.ip(
        f"address add {client}/24 dev {network.client_interface}", f"route add {virtual} via {real}"
    )
    add_rule(network.client, "postrouting", f"ip daddr {virtual} ip daddr set {real}")
    add_rule(network.server, "postrouting", f"ip daddr {client} ip saddr set {virtual}")
    server = start()
    check_refused(server, server.connect(virtual, source=client), lifting, "route", "do not leave")
    assert server.stats()["tcp_lifts"] == 0
    assert_untroubled(server)


def test_a_hop_that_drops_large_packets_silently(start, network, lifting):
    set_sysctl(network.server, "ipv4/tcp_mtu_probing", 1)
    set_sysctl(network.server, "ipv4/tcp_base_mss", 900)
    network.server.ip(
        f"link set {network.interface} gso_max_segs 1",
        f"route add {network.client_ipv4} dev {network.interface} rto_min 20ms",
    )
    server, value = start(), random.randbytes(5000)
    knowing, unknowing = server.connect(), server.connect()
    ports = ", ".join(str(client.socket.getsockname()[1]) for client in (knowing, unknowing))
    # A wide packet crosses a veth uncut, so its length says nothing of its segments'.
    sized = f"tcp dport {{ {ports} }} meta length"
    add_rule(network.client, "input", f"{sized} 1201-1500 counter drop; {sized} > 1500 drop")
    assert knowing.set(b"k", value) == b"STORED\r\n" and knowing.get(b"k") == value
    if lifting == "on":
        lift(server, knowing)
        rule_and_its_count = network.client.run("nft", "list", "ruleset")
        assert knowing.get(b"k") == value
        assert network.client.run("nft", "list", "ruleset") == rule_and_its_count

    # The small TCP finds it out for itself too, and tells the kernel.
    if lifting == "on":
        lift(server, knowing, unknowing)
        unknowing.exchange(b"mn\r\n", b"MN\r\n")
    assert unknowing.get(b"k") == value
    network.server.ip(f"link set {network.interface} mtu 1600")  # which unlifts all
    wait_until(lambda: not server.stats()["tcp_lifted"], "the unlifts")
    assert unknowing.get(b"k") == value
    assert server.stats()["tcp_hand_backs_loss"] == 0


@pytest.mark.parametrize("age", [0, 1.3], ids=["just lifted", "long lifted"])
def test_the_gateway_announces_a_new_mac_address(start, network, lifting, age):
    for name in ("ipv4/conf/all/arp_notify", "ipv6/conf/all/ndisc_notify"):
        set_sysctl(network.client, name, 1)
    set_sysctl(network.client, f"ipv6/conf/{network.client_interface}/ndisc_notify", 1)
    server = start()
    crowd = Crowd(both_families(server, network))
    crowd.warm_up(server)
    crowd.run_until_answered(crowd.clients, time.monotonic() + age, pause=0.002)
    network.client.ip(f"link set {network.client_interface} address 02:77:00:00:00:03")
    crowd.run_until_answered(crowd.clients, time.monotonic())
    crowd.warm_up(server)
    stats = server.stats()
    assert stats["tcp_hand_backs_loss"] == stats["tcp_refused_unanswered"] == 0
    # At most the one that any TCP has for a reply that was on its way.
    assert stats["tcp_timeouts"] + tcp_counters(network.server)["TCPTimeouts"] <= 2


def test_a_conntrack_zone_that_drops_invalid_packets(start, network, lifting):
    for hook in ("prerouting", "output"):
        add_rule(network.server, hook, "ct zone set 5", priority="raw")
    for hook in ("input", "output"):
        add_rule(network.server, hook, "meta l4proto tcp ct state invalid counter drop")
    set_sysctl(network.server, "netfilter/nf_conntrack_tcp_loose", 0)
    server, value = start(*SOON_IDLE), random.randbytes(1000)
    clients = both_families(server, network)
    if lifting == "on":
        lift(server, *clients)
    # Far beyond any window that conntrack has seen.
    for _ in range(500):
        for client in clients:
            assert client.set(b"k", value) == b"STORED\r\n" and client.get(b"k") == value
    check_lifted(server, clients, lifting)
    assert network.packets_lost() == 0


def test_a_device_that_vouches_for_checksums(start, network, lifting):
    """veth marks what it is given as checked, whatever the field holds."""
    server = start()
    add_rule(network.client, "postrouting", "meta l4proto tcp @th,128,16 set 0x1234")
    check_refused(server, server.connect(), lifting, "checksum", "its checksums")
    assert server.stats()["tcp_lifts"] == 0


def test_an_ipv6_address_from_a_local_route(start, network, lifting):
    network.server.ip("route add local fd79::/64 dev lo")
    network.client.ip(f"route add fd79::/64 via {network.server_ipv6}")
    server = start(*SOON_IDLE, listen="0.0.0.0,::", udp=False)
    check_lifted(server, [server.connect("fd79::5")], lifting)


def test_requests_that_move_to_another_interface(start, network, lifting):
    add_other_link(network)
    # Finding a neighbour on a new link can take a second, for which any TCP would time out.
    for family, gateway in ((socket.AF_INET, "10.78.0.1"), (socket.AF_INET6, "fd78::1")):
        with network.server.entered():
            listener = socket.create_server((gateway, 0), family=family)
        with listener, network.client.entered():
            socket.create_connection(listener.getsockname()[:2], scaled(20)).close()
            listener.accept()[0].close()
    server = start()
    crowd = Crowd(both_families(server, network))
    crowd.warm_up(server)
    network.client.ip(
        f"route add {network.server_ipv4} via 10.78.0.1",
        f"route add {network.server_ipv6} via fd78::1",
    )
    crowd.run_until_answered(crowd.clients, time.monotonic())
    if lifting == "on":
        crowd.run_until(lambda: server.stats()["tcp_refused_unseen"], "a refusal", 0.002)
        assert server.stats()["tcp_hand_backs"] >= 2
    assert tcp_counters(network.client)["TCPTimeouts"] <= len(crowd.clients)
    assert server.stats()["tcp_drops_stray"] == 0
    assert_untroubled(server)


def test_a_peer_that_does_not_get_our_frames_stalls_once(start, network, lifting):
    """Only frames from AF_XDP have no identifier."""
    server = start()
    add_rule(network.client, "input", "ip id 0 tcp flags & psh == psh drop")
    check_refused(server, server.connect(), lifting, "unanswered", "did not acknowledge")
    assert server.stats()["tcp_lifts"] == (lifting == "on")


def segments_with_bytes(capture, port):
    """Of the client with that port: whether it sent it, its IP headers, TSval and TSecr."""
    with contextlib.suppress(BlockingIOError):
        while frame := capture.recv(2048)[14:]:
            if frame[0] == 0x45 and frame[9] == socket.IPPROTO_TCP:
                headers, tcp = (frame[8], frame[1] >> 2, 0), frame[20:]
            elif frame[0] >> 4 == 6 and frame[6] == socket.IPPROTO_TCP:
                (word,) = struct.unpack_from("!I", frame)
                headers, tcp = (frame[7], word >> 22 & 63, word & 0xFFFFF), frame[40:]
            else:
                continue
            ports = struct.unpack_from("!HH", tcp)
            if port in ports and len(tcp) > (tcp[12] >> 4) * 4:
                yield ports[0] == port, headers, *struct.unpack_from("!II", tcp, 24)


def test_replies_have_the_headers_that_the_kernel_gives_them(start, network, cleanup, lifting):
    add_rule(network.server, "output", "ip ttl set 33 ip dscp set 10")
    add_rule(network.server, "postrouting", "meta l4proto tcp ip6 hoplimit set 33 ip6 dscp set 10")
    server = start()
    with network.client.entered():
        capture = cleanup.enter_context(
            socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        )
    capture.setblocking(False)
    for client in both_families(server, network):
        port, seen, before = client.socket.getsockname()[1], [], server.stats()["tcp_segments_in"]

        def has_gone_far_enough(client=client, port=port, seen=seen, before=before):
            for _ in range(40):
                time.sleep(0.002)  # so that each request has a timestamp of its own
                client.exchange(b"mn\r\n", b"MN\r\n")
                seen.extend(segments_with_bytes(capture, port))
            return lifting == "off" or server.stats()["tcp_segments_in"] > before + 10

        wait_until(has_gone_far_enough, "a lift")
        (headers,) = {headers for is_request, headers, _, _ in seen if not is_request}
        assert headers[:2] == (33, 10)
        assert bool(headers[2]) == (client.socket.family == socket.AF_INET6)
        for (is_request, _, stamp, _), (is_next, _, _, echo) in zip(seen, seen[1:], strict=False):
            assert not is_request or is_next or echo == stamp
