"""Throwaway network namespaces, joined by a multi-queue veth pair.

client namespace                      server namespace
ks-client 10.77.0.2 fd77::2  <=====>  ks-server 10.77.0.1 fd77::1
"""

import contextlib
import ctypes
import os
import re
import secrets
import subprocess
from pathlib import Path

from .environment import scaled, wait_until

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _run(*command, check=True, stdin=None):
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=scaled(60))
    assert not check or done.returncode == 0, f"{' '.join(words)}: {done.stderr}"
    return done.stdout


def _setns(file):
    if _libc.setns(file.fileno(), _CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "setns")


class Namespace:
    def __init__(self, role):
        self.name = f"ks-{role}-{os.getpid()}-{secrets.token_hex(3)}"
        self.prefix = ["ip", "netns", "exec", self.name]
        _run("ip", "netns", "add", self.name)
        self.ip("link set lo up")

    def close(self):
        _run("ip", "netns", "delete", self.name)

    def run(self, *command, check=True, stdin=None):
        """Runs a command inside, and returns its output."""
        return _run(*self.prefix, *command, check=check, stdin=stdin)

    def ip(self, *lines):
        """Runs each line as an `ip` command."""
        return _run("ip", "-n", self.name, "-batch", "-", stdin="\n".join(lines) + "\n")

    @contextlib.contextmanager
    def entered(self):
        """Moves the calling thread inside. Sockets made meanwhile stay there."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as inside:
            _setns(inside)
            try:
                yield
            finally:
                _setns(home)

    def udp_counters(self):
        """The kernel's own UDP counters, IPv4 and IPv6 together."""
        with self.entered():
            ipv4 = Path("/proc/thread-self/net/snmp").read_text()
            ipv6 = Path("/proc/thread-self/net/snmp6").read_text()
        names, values = (line.split() for line in re.findall(r"^Udp: (.*)", ipv4, re.M))
        counters = dict(zip(names, map(int, values), strict=True))
        for name, value in re.findall(r"^Udp6(\w+)\s+(\d+)", ipv6, re.M):
            counters[name] = counters.get(name, 0) + int(value)
        return counters


class Network:
    interface, client_interface = "ks-server", "ks-client"
    server_ipv4, client_ipv4 = "10.77.0.1", "10.77.0.2"
    server_ipv6, client_ipv6 = "fd77::1", "fd77::2"
    server_mac, client_mac = "02:77:00:00:00:01", "02:77:00:00:00:02"

    def __init__(self, queues=2):
        self.queues = queues
        with contextlib.ExitStack() as stack:
            self.server = stack.enter_context(contextlib.closing(Namespace("server")))
            self.client = stack.enter_context(contextlib.closing(Namespace("client")))
            self.create_link()
            self._cleanup = stack.pop_all()

    def close(self):
        self._cleanup.close()

    def create_link(self):
        """Makes the veth pair; again, if a test has deleted it."""
        queues = f"numtxqueues {self.queues} numrxqueues {self.queues}"
        self.server.ip(
            f"link add {self.interface} address {self.server_mac} {queues} type veth peer "
            f"name {self.client_interface} address {self.client_mac} {queues} "
            f"netns {self.client.name}"
        )
        ends = (
            (self.server, self.interface, self.server_ipv4, self.server_ipv6),
            (self.client, self.client_interface, self.client_ipv4, self.client_ipv6),
        )
        for namespace, device, ipv4, ipv6 in ends:
            with namespace.entered():
                Path(f"/proc/sys/net/ipv6/conf/{device}/accept_dad").write_text("0")
            namespace.ip(
                f"address add {ipv4}/24 dev {device}",
                f"address add {ipv6}/64 dev {device} nodad",
                f"link set {device} up",
            )
        wait_until(
            lambda: all("state UP" in end[0].ip(f"link show {end[1]}") for end in ends), "carrier"
        )

    def has_xdp_program(self):
        return "prog/xdp" in self.server.ip(f"link show {self.interface}")

    def xdp_packets_by_queue(self):
        """How many packets native XDP has seen on each of the server's queues."""
        report = self.server.run("ethtool", "-S", self.interface)
        return [int(count) for count in re.findall(r"rx_queue_\d+_xdp_packets: (\d+)", report)]

    def lose_packets(self, percent):
        """Drops TCP segments at each end's input: on the server, after XDP has seen them."""
        for namespace, device in (
            (self.server, self.interface),
            (self.client, self.client_interface),
        ):
            # Retransmit soon, or a test would spend its time waiting.
            namespace.ip(
                f"route add 10.77.0.0/25 dev {device} rto_min 5ms quickack 1",
                f"route add fd77::/65 dev {device} rto_min 5ms quickack 1",
            )
            rules = f"""table inet loss {{
                chain input {{
                    type filter hook input priority 0
                    tcp flags & syn == 0 numgen random mod 100 < {percent} counter drop
                }}
            }}
            """
            namespace.run("nft", "-f", "-", stdin=rules)

    def packets_lost(self):
        listings = (end.run("nft", "list", "ruleset") for end in (self.server, self.client))
        return sum(int(count) for count in re.findall(r"packets (\d+)", "".join(listings)))
