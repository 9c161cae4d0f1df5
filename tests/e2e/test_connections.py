"""Limits on connections, and the choice of I/O back end."""

import select
import sys
import time

import pytest

from harness import BACKENDS, RUNGS, storage_request, wait_until
from harness.load import play_datagrams, play_streams

# What a container runtime's default profile does.
WITHOUT_IO_URING = (
    sys.executable,
    "-c",
    """
import errno, os, sys, seccomp
rules = seccomp.SyscallFilter(seccomp.ALLOW)
for call in ("io_uring_setup", "io_uring_enter", "io_uring_register"):
    rules.add_rule(seccomp.ERRNO(errno.EPERM), call)
rules.load()
os.execv(sys.argv[1], sys.argv[1:])
""",
)
PING = b"mn\r\n", b"MN\r\n"


def test_io_uring_is_the_default(start_server):
    assert start_server().stats()["io_backend"] == "uring"


@pytest.mark.parametrize("rung", RUNGS)
def test_epoll_takes_over_when_seccomp_refuses_io_uring(start_server, rung):
    server = start_server("-m", 256, rung=rung, wrapper=WITHOUT_IO_URING)
    assert server.stats()["io_backend"] == "epoll"
    assert "io_uring" in server.log
    play_streams(server, connections=6, scripts=10)
    play_datagrams(server, rounds=10)


def test_demanding_io_uring_fails_when_it_is_refused(start_server):
    server = start_server(io="uring", wrapper=WITHOUT_IO_URING, wait=False)
    assert server.wait_exit() != 0
    assert "io_uring" in server.log


@pytest.mark.sanitize
@pytest.mark.parametrize("io", BACKENDS)
@pytest.mark.parametrize("rung", ["socket", "off"])
def test_the_connection_limit_is_global(start_server, rung, io):
    server = start_server("-c", 40, rung=rung, io=io)
    admitted = []
    for _ in range(40):
        admitted.append(server.connect())
        admitted[-1].exchange(*PING)
    assert server.connect().read_to_end() == b"ERROR Too many open connections\r\n"
    assert admitted[0].stats()["rejected_connections"] == 1

    admitted.pop().close()
    wait_until(lambda: admitted[0].stats()["curr_connections"] == 39, "the close")
    server.connect().exchange(*PING)


@pytest.mark.parametrize("io", BACKENDS)
def test_a_long_pipeline_yields_and_is_finished(start_server, io):
    server = start_server("-R", 2, io=io)
    client = server.connect()
    client.set(b"n", b"0")
    client.exchange(b"incr n 1\r\n" * 500, b"".join(b"%d\r\n" % n for n in range(1, 501)))
    assert client.stats()["conn_yields"] >= 100


@pytest.mark.sanitize
@pytest.mark.parametrize(("rung", "io"), [("socket", "uring"), ("off", "epoll")])
def test_idle_connections_are_closed_and_busy_ones_kept(start_server, rung, io):
    server = start_server("-o", "idle_timeout=2", rung=rung, io=io)
    started = time.monotonic()
    busy, silent, finished, halfway = (server.connect() for _ in range(4))
    finished.exchange(*PING)
    halfway.send(storage_request(b"k", b"value")[:-4])
    idle = [silent.socket, finished.socket, halfway.socket]

    def closed_count():
        busy.exchange(*PING)
        return len(select.select(idle, [], [], 0)[0])

    wait_until(closed_count, "the first close")
    assert time.monotonic() - started >= 1
    wait_until(lambda: closed_count() == 3, "the other closes")
    assert [client.read_to_end() for client in (silent, finished, halfway)] == [b""] * 3
    assert busy.stats()["idle_kicks"] == 3


@pytest.mark.parametrize(("rung", "io"), [("xdp", "uring"), ("socket", "epoll"), ("off", "uring")])
def test_ten_thousand_connections(start_server, rung, io):
    server = start_server("-c", 10_100, rung=rung, io=io)
    descriptors = server.descriptor_count()
    clients = []
    while len(clients) < 10_000:
        # In groups that fit the listen queue.
        group = {len(clients) + offset: server.connect() for offset in range(500)}
        for number, client in group.items():
            client.send(storage_request(b"k%d" % number, b"%d" % number))
        assert {client.read_line() for client in group.values()} == {b"STORED\r\n"}
        clients += group.values()
    assert server.stats()["curr_connections"] == 10_001

    for number, client in enumerate(reversed(clients)):
        client.send(b"get k%d\r\n" % number)
    for number, client in enumerate(reversed(clients)):
        assert client.read_values() == {b"k%d" % number: b"%d" % number}
        client.reset()
    wait_until(lambda: server.descriptor_count() <= descriptors, "descriptors to be closed")
