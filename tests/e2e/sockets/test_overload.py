"""Clients and conditions that do harm only to themselves."""

import contextlib
import ctypes
import os
import select
import socket
from pathlib import Path

import pytest

from harness import BACKENDS, SANITIZED, scaled, storage_request, udp_frame, wait_until
from harness.load import keys_owned_by, play_datagrams, play_streams, repeating

MEBIBYTE = 1 << 20
STORED = b"STORED\r\n"
PING = b"mn\r\n", b"MN\r\n"
SETUPS = [("xdp", "uring"), ("socket", "epoll"), ("off", "uring"), ("off", "epoll")]


def megabyte(number):
    return b"%09d," % number * 100_000


def send_what_fits(client, data):
    """Returns the rest, or nothing if the server has closed the connection."""
    client.socket.setblocking(False)
    try:
        return data[client.socket.send(data) :]
    except BlockingIOError:
        return data
    except ConnectionError:
        return data[:0]


def check_served(client, rounds=50):
    for number in range(rounds):
        key, value = b"good%d" % number, os.urandom(200)
        assert client.set(key, value) == STORED
        assert client.get(key) == value


@pytest.mark.sanitize
@pytest.mark.parametrize(("steering", "io"), SETUPS)
def test_a_client_that_does_not_read_is_pushed_back(start_server, steering, io):
    server = start_server(steering=steering, io=io)
    good, deaf = server.connect(), server.connect()
    deaf.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    value = os.urandom(2000)
    good.set(b"k", value)
    before = server.rss_bytes()

    request, sent = b"get k\r\n", 0
    deaf.socket.settimeout(0.3)
    with contextlib.suppress(TimeoutError):
        while True:
            sent += deaf.socket.send((request * 1000)[sent % len(request) :])
            assert sent < 64 * MEBIBYTE, "the server never stopped reading"
    check_served(good)
    assert SANITIZED or server.rss_bytes() - before < 24 * MEBIBYTE

    # More than the kernel can have buffered, so the server must have resumed.
    deaf.socket.settimeout(scaled(30))
    replies = min(sent // len(request), 10_000)
    deaf.expect(b"VALUE k 0 2000\r\n%s\r\nEND\r\n" % value * replies)


@pytest.mark.sanitize
@pytest.mark.parametrize("io", BACKENDS)
def test_a_slow_reader_keeps_its_value_while_it_is_replaced(start_server, io):
    server = start_server("-m", 128, "-I", "16m", io=io)
    writer, reader = server.connect(), server.connect(receive_buffer=1 << 16)
    value = os.urandom(12_000_000)
    writer.set(b"k", value)
    assert reader.command(b"get k\r\n") == b"VALUE k 0 %d\r\n" % len(value)
    assert writer.set(b"k", bytes(len(value))) == STORED
    writer.exchange(b"delete k\r\nflush_all\r\n", b"DELETED\r\nOK\r\n")
    assert writer.set(b"other", bytes(len(value))) == STORED
    reader.expect(value + b"\r\nEND\r\n")


@pytest.mark.parametrize(("steering", "io"), [("socket", "uring"), ("off", "epoll")])
def test_hundreds_of_stalled_transfers_cost_bounded_memory(start_server, steering, io):
    server = start_server("-m", 64, steering=steering, io=io)
    good, stalled = server.connect(), []
    for number in range(200):
        # Each batch of values evicts the last, which the earlier readers still hold.
        if number % 50 == 0:
            for upcoming in range(number, number + 50):
                assert good.set(b"big%d" % upcoming, megabyte(upcoming)) == STORED
        stalled.append(server.connect(receive_buffer=4096))
        stalled[-1].send(b"get big%d\r\n" % number * 8)

    body, uploads = memoryview(megabyte(0))[:900_000], {}
    for number in range(400):
        stalled.append(server.connect())
        stalled[-1].send(b"set upload%d 0 0 1000000\r\n" % number)
        uploads[stalled[-1]] = body
    for _ in range(20):
        uploads = {client: send_what_fits(client, rest) for client, rest in uploads.items() if rest}
        check_served(good, rounds=5)
    # Large values too must get past the crowd, most of which is still waiting afterwards.
    assert good.set(b"large", megabyte(2)) == STORED and good.get(b"large") == megabyte(2)
    assert good.stats()["stalled_closes"] < 200
    wait_until(lambda: good.stats()["stalled_closes"] > 0, "a stalled connection to be closed")

    check_served(server.connect(), rounds=200)
    assert SANITIZED or server.rss_bytes("VmHWM") < 160 * MEBIBYTE

    assert good.stats()["transit_bytes"] > 0
    for client in stalled:
        client.reset()
    wait_until(lambda: good.stats()["transit_bytes"] == 0, "the memory to be returned")
    assert good.set(b"after", megabyte(1)) == STORED and good.get(b"after") == megabyte(1)


@pytest.mark.sanitize
@pytest.mark.parametrize(("steering", "io"), SETUPS)
def test_resets_in_mid_value_leave_nothing_behind(start_server, steering, io):
    server = start_server(steering=steering, io=io)
    good = server.connect()
    values = {b"k%d" % number: megabyte(number) for number in range(8)}
    for key, value in values.items():
        assert good.set(key, value) == STORED
    descriptors = server.descriptor_count()

    # transit_bytes is sampled, so its final 0 means something only if it has been seen above 0.
    last = server.connect()
    last.send(storage_request(b"last", megabyte(0))[:300_000])
    wait_until(lambda: good.stats()["transit_bytes"] > 0, "an upload to be counted")
    for key in values:
        for size, sent in ((100, 50), (20_000, 15_000), (1_000_000, 300_000)):
            for close in ("reset", "close"):
                uploader, downloader = server.connect(), server.connect(receive_buffer=4096)
                uploader.send(storage_request(key, bytes(size))[:sent])
                downloader.exchange(b"get %s\r\n" % key * 8, b"VALUE")
                getattr(uploader, close)()
                downloader.reset()
    last.reset()

    wait_until(lambda: server.descriptor_count() == descriptors, "descriptors to be closed")
    wait_until(lambda: good.stats()["transit_bytes"] == 0, "the memory to be returned")
    assert good.get_many(list(values)) == values


@pytest.mark.parametrize(("steering", "io"), SETUPS)
def test_running_out_of_descriptors(start_server, steering, io):
    # The limit suits -c, but inherited descriptors take all but 200 of it.
    hoard = 'for fd in {200..4095}; do eval "exec $fd</dev/null"; done; exec "$@"'
    wrapper = ("prlimit", "--nofile=4096", "bash", "-c", hoard, "hoard")
    server = start_server(steering=steering, io=io, wrapper=wrapper)
    good = server.connect()
    good.exchange(*PING)
    crowd = [server.connect() for _ in range(250)]
    wait_until(lambda: server.descriptor_count() >= 4095, "descriptors to run out")

    check_served(good)
    server.udp().exchange(*PING)
    assert good.stats()["curr_connections"] < 200
    wait_until(lambda: "open files" in server.log or "descriptors" in server.log, "a warning")
    server.wait_until_it_rests()
    for client in crowd:
        client.close()
    wait_until(lambda: good.stats()["curr_connections"] == 1, "the crowd to go")
    for _ in range(20):
        server.connect().exchange(*PING)


@contextlib.contextmanager
def frozen(server, worker):
    """Stops one of the server's threads while it sleeps, as a debugger would."""
    seize, interrupt, detach, wait_for_threads = 0x4206, 0x4207, 17, 0x40000000
    libc, thread = ctypes.CDLL(None, use_errno=True), server.threads()[f"ks-worker-{worker}"]

    def ptrace(request):
        assert libc.ptrace(request, thread, None, None) == 0, os.strerror(ctypes.get_errno())

    status = Path(f"/proc/{server.pid}/task/{thread}/status")
    wait_until(lambda: "(sleeping)" in status.read_text(), "the worker to sleep")
    ptrace(seize)
    try:
        ptrace(interrupt)
        os.waitpid(thread, wait_for_threads)
        yield
    finally:
        ptrace(detach)


def answers(udp, key):
    """One attempt, for use while the server may rightly drop datagrams."""
    with udp, contextlib.suppress(TimeoutError):
        return udp.request(b"get %s\r\n" % key) == b"END\r\n"


def wait_for_udp_to_drain(server):
    """Asks with enough keys and source ports to pass through every worker's every socket."""
    for key in (b"absent%d" % number for number in range(128)):
        wait_until(lambda key=key: answers(server.udp(timeout=0.2), key), "UDP to recover")


@pytest.mark.parametrize("io", BACKENDS)
@pytest.mark.parametrize("steering", ["xdp", "socket"])
def test_a_stalled_worker_delays_only_its_own_keys(start_server, steering, io):
    server = start_server("--rebalance", "off", steering=steering, io=io)
    waiting, bystander = server.connect(), server.connect()
    (stuck,) = keys_owned_by(waiting, worker=2, count=1)
    others = [key for worker in (0, 1, 3) for key in keys_owned_by(waiting, worker, count=3)]
    for key in (stuck, *others):
        assert bystander.set(key, b"v") == STORED

    with frozen(server, worker=2):
        waiting.send(b"mg %s v\r\n" % stuck)
        # More than all the frames of a queue, on every queue.
        for flooder in (server.udp() for _ in range(16)):
            for request in [b"mg %s\r\n" % stuck, b"stats cachedump 1 0\r\n"] * 1000:
                flooder.send(request)
        for key in others * 3:
            server.udp().exchange(b"mg %s v\r\n" % key, b"VA 1\r\nv\r\n")
            bystander.exchange(b"mg %s v\r\n" % key, b"VA 1\r\nv\r\n")
        assert not select.select([waiting.socket], [], [], 0)[0]

    waiting.expect(b"VA 1\r\nv\r\n")
    wait_for_udp_to_drain(server)
    play_datagrams(server, rounds=20)


@pytest.mark.sanitize
@pytest.mark.parametrize(("steering", "io"), SETUPS)
def test_a_udp_flood_is_shed_while_tcp_is_served(start_server, steering, io):
    server = start_server("-m", 256, steering=steering, io=io)
    good = server.connect()
    for number in range(8):
        good.set(b"k%d" % number, bytes(20_000))
    # Each costs the server fifteen datagrams, so one sender is well beyond its capacity.
    flooders = {server.udp(receive_buffer=4096): b"get k%d\r\n" % n for n in range(8)}
    sent = 0

    def flood():
        nonlocal sent
        for flooder, request in flooders.items():
            for _ in range(50):
                flooder.socket.send(udp_frame(request))
            sent += 50

    def shed():
        stats = good.stats()
        return sent - stats["udp_requests"] - stats["xsk_requests"] + stats["udp_send_drops"]

    with repeating(flood):
        wait_until(lambda: shed() > 10_000, "the server to fall behind")
        check_served(good, rounds=10)
        play_streams(server, connections=3, scripts=3, largest_value=5000)
    assert SANITIZED or server.rss_bytes("VmHWM") < 160 * MEBIBYTE
    wait_for_udp_to_drain(server)
    play_datagrams(server, rounds=20)


@pytest.mark.sanitize
@pytest.mark.parametrize(("steering", "io"), SETUPS)
def test_slow_readers_that_have_half_closed_leave_the_workers_asleep(start_server, steering, io):
    server, value = start_server(steering=steering, io=io), b"0123456789" * 90_000
    good = server.connect()
    assert good.set(b"k", value) == STORED
    readers = [server.connect(receive_buffer=4096, segment_size=1400) for _ in range(8)]
    for reader in readers:
        reader.send(b"get k\r\n" * 6)
        reader.socket.shutdown(socket.SHUT_WR)
        assert reader.socket.recv(1, socket.MSG_PEEK)
    server.wait_until_it_rests()
    assert good.stats()["curr_connections"] == len(readers) + 1
    assert readers[0].read_to_end() == b"VALUE k 0 900000\r\n%s\r\nEND\r\n" % value * 6
