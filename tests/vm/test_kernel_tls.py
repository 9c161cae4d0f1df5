"""The kernel's TLS can hold the end of a record back from TCP. No way of closing may lose it."""

import contextlib
import random
import signal
import socket
from pathlib import Path

import pytest

from handover.conftest import Service
from harness import BACKENDS, wait_until

VALUE = random.Random(1).randbytes(16_000)
REPLY = b"VALUE k 0 %d\r\n%s\r\nEND\r\n" % (len(VALUE), VALUE)
RECORD_BYTES = len(REPLY) + 22  # in TLS 1.3

pytestmark = pytest.mark.parametrize("io", BACKENDS)


@pytest.fixture(autouse=True, params=[50_000, 400_000])
def send_buffer(request):
    """The server makes room in the small one by enlarging it, and must wait with the large one."""
    setting = Path("/proc/sys/net/ipv4/tcp_wmem")
    before = setting.read_text()
    setting.write_text(f"4096 {request.param} {request.param}")
    yield
    setting.write_text(before)


def bytes_given_to_tcp(server, client):
    """Those that are queued at either end. One that awaits its ACK counts twice."""
    ports = {server.port, client.socket.getsockname()[1]}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return sum(
        int(queue, 16)
        for row in rows
        if {int(address[-4:], 16) for address in row[1:3]} == ports
        for queue in row[4].split(":")
    )


class FullSocket:
    """A client that has asked for replies until the kernel held part of the last one back."""

    def __init__(self, service, certificates):
        self.service, server = service, service.start()
        self.other = certificates.connect(server)
        self.client = certificates.connect(server, receive_buffer=4096, segment_size=1400)
        self.client.set(b"k", VALUE)
        assert self.other.stats()["ssl_kernel_senders"] == 2
        self.count = 0
        while bytes_given_to_tcp(server, self.client) >= self.count * RECORD_BYTES:
            self.client.send(b"get k\r\n")
            self.count += 1
            wait_until(lambda: self.other.stats()["cmd_get"] == self.count)
            self.other.exchange(b"mn\r\n", b"MN\r\n")  # so the only worker has sent the reply

    def check_the_rest(self):
        assert self.client.read_to_end() == REPLY * self.count


@pytest.fixture
def fill(start_server, public_dir, certificates, io):
    def make(*settings):
        flags = certificates.flags("ssl_kernel_tls", *settings)
        options = {"io": io, "udp": False, "workers": 1}
        service = Service(start_server, public_dir / "handover", flags, options)
        return FullSocket(service, certificates)

    return make


@pytest.mark.parametrize("hands_over", [False, True], ids=["", "hand-over"])
def test_quit(fill, hands_over):
    full = fill()
    full.client.send(b"quit\r\n")
    full.other.exchange(b"mn\r\n", b"MN\r\n")
    if hands_over:
        full.service.hand_over()
    full.check_the_rest()


def test_half_close(fill):
    full = fill()
    full.client.socket.shutdown(socket.SHUT_WR)
    full.other.exchange(b"mn\r\n", b"MN\r\n")
    full.check_the_rest()


def test_graceful_stop(fill):
    full = fill()
    full.service.server.process.send_signal(signal.SIGUSR1)
    full.other.socket.settimeout(1)
    with contextlib.suppress(TimeoutError):  # a server that does not wait has gone by then
        full.other.read_to_end()
    full.check_the_rest()
    assert full.service.server.wait_exit() == 0


def test_a_client_that_never_reads_is_still_closed_when_idle(fill):
    full = fill("idle_timeout=3")
    wait_until(lambda: full.other.stats()["curr_connections"] == 1, "the close")
