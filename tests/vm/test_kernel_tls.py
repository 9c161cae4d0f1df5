"""The kernel's TLS can hold the end of a record back from TCP. An orderly close must send it."""

import contextlib
import random
import signal
import socket
from pathlib import Path

import pytest

from handover.conftest import Service
from harness import BACKENDS, wait_until

VALUE = random.Random(1).randbytes(16_000)
RECORD_OVERHEAD_BYTES = 22  # in TLS 1.3


def tcp_queues(server, client):
    """The bytes in the send queue and the receive queue of each end, by its port."""
    ports = {server.port, client.socket.getsockname()[1]}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return {
        int(row[1][-4:], 16): [int(queue, 16) for queue in row[4].split(":")]
        for row in rows
        if {int(address[-4:], 16) for address in row[1:3]} == ports
    }


def bytes_given_to_tcp(server, client):
    """One that awaits its ACK counts twice."""
    return sum(map(sum, tcp_queues(server, client).values()))


class FullSocket:
    """A client that has asked for replies until the kernel held part of the last one back."""

    def __init__(self, service, certificates):
        self.service, server = service, service.start()
        self.other = certificates.connect(server)
        for size in range(len(VALUE), 10_000, -700):
            self.client = certificates.connect(server, receive_buffer=4096, segment_size=1400)
            if self._fill(VALUE[:size]):
                assert self.other.stats()["ssl_kernel_senders"] >= 2
                return
            self.client.close()
        pytest.fail("the socket always filled between two records")

    def _fill(self, value):
        self.client.set(b"k", value)
        reply = b"VALUE k 0 %d\r\n%s\r\nEND\r\n" % (len(value), value)
        record_bytes, gets = len(reply) + RECORD_OVERHEAD_BYTES, self.other.stats()["cmd_get"]
        count = missing_bytes = 0
        while missing_bytes <= 0:
            self.client.send(b"get k\r\n")
            count += 1
            wait_until(lambda wanted=gets + count: self.other.stats()["cmd_get"] == wanted)
            self.other.exchange(b"mn\r\n", b"MN\r\n")  # so the only worker has sent the reply
            given_bytes = bytes_given_to_tcp(self.service.server, self.client)
            missing_bytes = count * record_bytes - given_bytes
        self.replies = reply * count
        return missing_bytes < record_bytes

    def read_after_the_close(self):
        wait_until(lambda: self.other.stats()["curr_connections"] == 1, "the close")
        return self.client.read_to_end()


@pytest.fixture(params=BACKENDS)
def fill(request, start_server, public_dir, certificates):
    def make(*settings):
        flags = certificates.flags("ssl_kernel_tls", *settings)
        options = {"io": request.param, "udp": False, "workers": 1}
        service = Service(start_server, public_dir / "handover", flags, options)
        return FullSocket(service, certificates)

    return make


@pytest.fixture(autouse=True)
def sysctl():
    """Newer kernels allow a buffer that takes long to fill, so it sets the older default."""
    before = {}

    def change(name, value):
        path = Path("/proc/sys/net", name)
        old = path.read_text()
        before.setdefault(path, old)
        path.write_text(str(value))
        return old

    change("core/wmem_max", 212_992)
    yield change
    for path, value in before.items():
        path.write_text(value)


@pytest.mark.parametrize("condition", ["plain", "hand-over", "notsent_lowat"])
def test_quit(fill, sysctl, condition):
    if condition == "notsent_lowat":
        sysctl("ipv4/tcp_notsent_lowat", 16384)
    full = fill()
    if condition == "hand-over":
        full.service.hand_over()
    full.client.send(b"quit\r\n")
    assert full.read_after_the_close() == full.replies


def test_half_close(fill):
    full = fill()
    full.client.socket.shutdown(socket.SHUT_WR)
    assert full.read_after_the_close() == full.replies


def test_idle_timeout(fill):
    full = fill("idle_timeout=8")
    assert full.read_after_the_close() == full.replies
    assert full.other.stats()["idle_kicks"] == 1


@pytest.mark.parametrize("stop", [signal.SIGUSR1, signal.SIGTERM])
def test_stop(fill, stop):
    full = fill()
    full.service.server.process.send_signal(stop)
    assert full.service.server.wait_exit() == 0
    assert full.client.read_to_end() == full.replies


@contextlib.contextmanager
def megabytes_in_tcp():
    """The kernel's count of TCP's memory lags by up to a megabyte for each CPU."""
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as senders:
        for _ in range(8):
            sender = senders.enter_context(socket.create_connection(listener.getsockname()))
            sender.send(bytes(2 << 20), socket.MSG_DONTWAIT)
        yield


@pytest.mark.parametrize("io", BACKENDS)
@pytest.mark.parametrize("settings", [[], ["ssl_kernel_tls"]], ids=str)
def test_a_worker_sleeps_while_tcp_has_no_memory(start_server, certificates, sysctl, io, settings):
    server = start_server(*certificates.flags(*settings), io=io, udp=False, workers=1)
    client = certificates.connect(server, receive_buffer=4096, segment_size=1400)
    client.set(b"k", VALUE)
    client.send(b"get k\r\n")
    wait_until(lambda: bytes_given_to_tcp(server, client) > len(VALUE))
    with megabytes_in_tcp():
        server.process.send_signal(signal.SIGSTOP)  # the requests too need memory, to arrive
        client.send(b"get k\r\n" * 30 + b"quit\r\n")
        limits = sysctl("ipv4/tcp_mem", "1 1 1")
        server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: tcp_queues(server, client)[server.port][1] == 0, "the server to read")
        server.wait_until_it_rests()
        assert bytes_given_to_tcp(server, client) < 6 * len(VALUE), "memory was not short"
        sysctl("ipv4/tcp_mem", limits)
    assert client.read_to_end() == b"VALUE k 0 %d\r\n%s\r\nEND\r\n" % (len(VALUE), VALUE) * 31
