"""Odd packets on the XDP rung: each is answered, left to the kernel, or dropped and counted."""

import contextlib

import pytest

from harness import storage_request, udp_frame, wait_until
from xdp_frames import RawClient

STORED = udp_frame(b"STORED\r\n", 1)


@pytest.fixture
def server(start_server):
    return start_server(rung="xdp")


@pytest.fixture(params=["ipv4", "ipv6"])
def raw(request, server, cleanup):
    return cleanup.enter_context(contextlib.closing(RawClient(server, request.param == "ipv6")))


def store(raw, key, value=b"value"):
    return raw.datagram(udp_frame(storage_request(key, value), 1))


def test_a_reply_leaves_with_the_tags_that_its_request_came_with(server, raw):
    for vlans in ((), (100,), (100, 200)):
        for number in range(20):
            raw.send(store(raw, b"key%d" % number), vlans=vlans)
            assert raw.receive() == (vlans, STORED, True)
    stats = server.stats()
    assert (stats["xsk_requests"], stats["bpf_xdp_udp_steered"]) == (60, 60)
    assert stats["keys_forwarded"] == 0


@pytest.mark.sanitize
def test_a_damaged_request_is_dropped_and_counted(server, raw):
    raw.send(store(raw, b"damaged").replace(b"value", b"valve"))
    raw.send(store(raw, b"cut")[:-3])
    good_source, raw.source = raw.source, "::1" if raw.ipv6 else "127.0.0.1"
    raw.send(store(raw, b"impostor"))
    raw.source = good_source
    raw.send(store(raw, b"good"))

    assert raw.receive()[1] == STORED
    wait_until(lambda: server.stats()["xsk_bad_frames"] == 2, "the drops to be counted")
    assert server.stats()["bpf_xdp_malformed"] == 1
    assert list(server.connect().get_many([b"damaged", b"cut", b"impostor", b"good"])) == [b"good"]


def test_only_ipv4_may_leave_out_its_checksum(server, raw):
    datagram = store(raw, b"key")
    raw.send(datagram[:6] + bytes(2) + datagram[8:])
    outcome = "xsk_bad_frames" if raw.ipv6 else "total_items"
    stats = wait_until(lambda: (now := server.stats())[outcome] and now, outcome)
    assert stats["xsk_bad_frames"] + stats["total_items"] == 1


def test_options_and_fragments_are_answered_through_the_kernel(server, raw):
    before = server.stats()
    raw.send(store(raw, b"options"), options=True)
    assert raw.receive()[1] == STORED
    datagram = store(raw, b"fragments", b"v" * 1000)
    raw.send(datagram[800:], fragment=(800, False))
    raw.send(datagram[:800], fragment=(0, True))
    assert raw.receive()[1] == STORED

    stats = server.stats()
    assert (stats["udp_requests"], stats["xsk_requests"], stats["keys_forwarded"]) == (2, 0, 0)
    assert (stats["bpf_xdp_fragment"], stats["bpf_reuseport_steered"]) == (2, 2)
    # The kernel's own multicast reports have options too.
    assert stats["bpf_xdp_ip_options"] > before["bpf_xdp_ip_options"]
    assert server.connect().get(b"fragments") == b"v" * 1000
