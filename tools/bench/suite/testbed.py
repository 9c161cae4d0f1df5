"""Where the servers and the client run: namespaces on this machine, or two machines."""

import contextlib
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from .hosts import Host


@dataclass(frozen=True)
class Lane:
    """The path from the client to one server."""

    server: Host
    client: Host
    address: str
    server_interface: str
    client_interface: str | None  # None keeps the client off AF_XDP


@dataclass
class Testbed(ABC):
    server_host: Host
    server_cpus: list[int]
    client_cpus: list[int]

    @abstractmethod
    def lane(self, queues: int) -> contextlib.AbstractContextManager[Lane]: ...

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def is_one_machine(self) -> bool:
        return not self.server_host.is_remote

    @property
    def every_server_cpu(self) -> list[int]:
        """On one machine, this takes in the client's."""
        return self.server_cpus + (self.client_cpus if self.is_one_machine else [])


@contextlib.contextmanager
def _namespace(role: str) -> Iterator[Host]:
    name = f"ks-bench-{role}-{os.getpid()}-{secrets.token_hex(3)}"
    Host().run("ip", "netns", "add", name)
    try:
        yield Host(("ip", "netns", "exec", name))
    finally:
        Host().run("ip", "netns", "delete", name)


class Veth(Testbed):
    """Each server has a pair of its own, so that one's XDP program costs the others nothing."""

    @contextlib.contextmanager
    def lane(self, queues: int) -> Iterator[Lane]:
        with _namespace("server") as server, _namespace("client") as client:
            sizes = ["numtxqueues", queues, "numrxqueues", queues]
            peer = ["peer", "name", "ks-client", *sizes, "netns", client.prefix[-1]]
            server.run("ip", "link", "add", "ks-server", *sizes, "type", "veth", *peer)
            for host, device, end in ((server, "ks-server", 1), (client, "ks-client", 2)):
                host.run("ip", "address", "add", f"10.78.0.{end}/24", "dev", device)
                host.run("ip", "link", "set", device, "up")
            yield Lane(server, client, "10.78.0.1", "ks-server", "ks-client")

    def describe(self) -> str:
        return (
            f"These figures come from veth on {len(self.every_server_cpu)} cores of one machine "
            f"({Host().describe()}), not from a real network. On veth a sender's core also pays "
            "for the receiver's softirq, and AF_XDP copies every frame. The three host set-ups "
            "(irqbalance on, irqbalance off, dedicated interrupt cores) need a real NIC, and were "
            "not measured."
        )


@dataclass
class TwoHosts(Testbed):
    """This machine is the client."""

    only_lane: Lane

    def lane(self, queues: int) -> contextlib.AbstractContextManager[Lane]:
        return contextlib.nullcontext(self.only_lane)

    def describe(self) -> str:
        return (
            f"These figures come from two hosts. Server: {self.server_host.describe()}, on "
            f"{self.only_lane.server_interface}. Client: {Host().describe()}."
        )
