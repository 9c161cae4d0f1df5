"""The interface misbehaves under a server that runs as nobody. It serves on, and recovers."""

import contextlib
import subprocess

import pytest

from harness import BACKENDS, Network, need_program, need_root, storage_request, wait_until

KEYS = [b"key%d" % number for number in range(24)]
BOUND_BY_MEMLOCK = ["setpriv", "--bounding-set=-ipc_lock,-sys_resource"]


def udp_path(server, host=None):
    """Stores a few keys over UDP, and says which way they went: "xsk", "udp" or a mixture."""
    before = server.stats()
    for key in KEYS:
        with server.udp(host) as client:
            client.exchange(storage_request(key, key), b"STORED\r\n")
    after = server.stats()
    paths = ("xsk", "udp")
    return "+".join(
        path for path in paths if after[f"{path}_requests"] > before[f"{path}_requests"]
    )


def assert_served(server, rung):
    wait_until(lambda: server.stats()["steering"] == rung, f"the {rung} rung")
    assert udp_path(server) == ("xsk" if rung == "xdp" else "udp")
    assert server.connect().get_many(KEYS) == dict(zip(KEYS, KEYS, strict=True))


def start_auto(start_server, network, *flags, **options):
    """Unlike --steering xdp, this may fall back."""
    return start_server("--xdp", network.interface, *flags, rung="auto", network=network, **options)


def refusal(start_server, network, *flags, **options):
    server = start_auto(start_server, network, *flags, wait=False, **options)
    assert server.wait_exit() != 0
    return server.log


def stir(network):
    """Link events that change nothing."""
    for number in range(3):
        network.server.ip(f"link set {network.interface} alias stirred{number}")


def is_veth(network):
    return "driver: veth" in network.server.run("ethtool", "-i", network.interface)


def use_queues(network, count):
    ends = ((network.server, network.interface), (network.client, network.client_interface))
    for namespace, device in ends:
        counts = ("rx", count, "tx", count) if is_veth(network) else ("combined", count)
        namespace.run("ethtool", "-L", device, *counts)


def set_soft_memlock(server, size):
    """As the server's own user, who needs no capability for it."""
    as_nobody = ("setpriv", "--reuid=nobody", "--regid=65534", "--clear-groups")
    subprocess.run([*as_nobody, "prlimit", f"--pid={server.pid}", f"--memlock={size}:"], check=True)


@pytest.fixture
def other_program(public_dir):
    """The arguments with which `ip` loads an XDP program that passes everything."""
    source = '__attribute__((section("xdp"))) int other(void *context) { return 2; }'
    command = [need_program("clang"), "-target", "bpf", "-O2", "-x", "c", "-c", "-"]
    subprocess.run([*command, "-o", public_dir / "other.o"], input=source.encode(), check=True)
    return f"object {public_dir / 'other.o'} section xdp"


@pytest.mark.sanitize
@pytest.mark.parametrize("io", BACKENDS)
def test_link_down_and_up(start_server, network, io):
    server = start_server(rung="xdp", io=io, listen=network.server_ipv4)
    connection = server.connect()
    assert_served(server, "xdp")
    network.server.ip(f"link set {network.interface} down")
    wait_until(lambda: "it is down" in server.log, "the reason")
    stir(network)
    network.server.ip(f"link set {network.interface} up")

    assert_served(server, "xdp")
    assert connection.get(KEYS[0]) == KEYS[0]
    assert server.log.count("it is down") == 1
    assert server.stats()["xsk_requests"] == 2 * len(KEYS)


@pytest.mark.sanitize
@pytest.mark.parametrize("io", BACKENDS)
def test_interface_removed_and_made_again(start_server, network, io):
    server = start_server(rung="xdp", io=io)
    assert_served(server, "xdp")
    network.server.ip(f"link delete {network.interface}")
    wait_until(lambda: "no such interface" in server.log, "the reason")
    network.create_link()
    assert_served(server, "xdp")


def test_interface_that_appears_late(start_server, network):
    network.server.ip(f"link delete {network.interface}")
    server = start_auto(start_server, network, listen=None)
    assert "no such interface" in server.log
    network.create_link()
    assert_served(server, "xdp")


def test_addresses_come_and_go(start_server, network):
    server = start_server(rung="xdp", listen=None)
    network.server.ip(
        f"address add 10.77.0.9/24 dev {network.interface}",
        f"address add fd77::9/64 dev {network.interface} nodad",
    )
    wait_until(lambda: udp_path(server, "10.77.0.9") == "xsk", "XDP to take it")
    wait_until(lambda: udp_path(server, "fd77::9") == "xsk", "XDP to take it")
    # Still the host's, and still reached through the interface, but no longer XDP's to answer.
    network.server.ip(
        "address add 10.77.0.9/32 dev lo", f"address delete 10.77.0.9/24 dev {network.interface}"
    )
    wait_until(lambda: udp_path(server, "10.77.0.9") == "udp", "XDP to let it go")
    assert udp_path(server) == "xsk"
    assert server.stats()["xdp_attaches"] == 1


@pytest.mark.parametrize("mtu", [1280, 3000])
def test_mtu_changes(start_server, network, mtu):
    server = start_server(rung="xdp")
    network.client.ip(f"link set {network.client_interface} mtu {mtu}")
    network.server.ip(f"link set {network.interface} mtu {mtu}")
    wait_until(lambda: server.stats()["xdp_attaches"] == 2, "a new attach")

    request_size, value = mtu - 100, bytes(range(256)) * 40
    assert server.connect().set(b"large", value) == b"STORED\r\n"
    for host in (network.server_ipv4, network.server_ipv6):
        client = server.udp(host)
        client.exchange(storage_request(b"full", b"v" * request_size), b"STORED\r\n")
        client.exchange(b"mg large v\r\n", b"VA %d\r\n%s\r\n" % (len(value), value))
    stats = server.stats()
    # Other drivers may hold a long frame in pieces, which only the kernel can take.
    passed_on = 0 if is_veth(network) else stats["bpf_xdp_udp_oversize"]
    assert stats["xsk_requests"] + passed_on == 4


def test_a_jumbo_request_goes_through_the_kernel(start_server, network):
    network.client.ip(f"link set {network.client_interface} mtu 9000")
    network.server.ip(f"link set {network.interface} mtu 9000")
    server = start_server(rung="xdp")
    server.udp().exchange(storage_request(b"jumbo", b"v" * 8000), b"STORED\r\n")
    assert server.stats()["bpf_xdp_udp_oversize"] == 1
    assert server.connect().get(b"jumbo") == b"v" * 8000
    assert_served(server, "xdp")


def test_queue_count_grows(start_server, cleanup):
    need_root()
    network = cleanup.enter_context(contextlib.closing(Network(queues=4)))
    use_queues(network, 2)
    server = start_server(rung="xdp", network=network)
    assert server.stats()["xsk_sockets"] == 2 * server.workers
    use_queues(network, 4)
    wait_until(lambda: server.stats()["xsk_sockets"] == 4 * server.workers, "more sockets")
    assert_served(server, "xdp")


def test_too_many_sockets_means_a_lower_rung(start_server, cleanup):
    need_root()
    network = cleanup.enter_context(contextlib.closing(Network(queues=260)))
    server = start_auto(start_server, network)
    assert "260 queues x 4 workers" in server.log
    assert_served(server, "socket")
    use_queues(network, 2)
    assert_served(server, "xdp")


@pytest.mark.parametrize("hook", ["xdpdrv", "xdpgeneric"])
def test_another_program_is_never_replaced(start_server, network, other_program, hook):
    network.server.ip(f"link set {network.interface} {hook} {other_program}")
    assert "another XDP program" in refusal(start_server, network, "--steering", "xdp")
    server = start_auto(start_server, network)
    stir(network)
    assert_served(server, "socket")
    assert "name other" in network.server.ip(f"link show {network.interface}")

    network.server.ip(f"link set {network.interface} {hook} off")
    assert_served(server, "xdp")
    assert server.log.count("another XDP program") == 1


def test_memlock_too_low_from_the_start(start_server, network):
    # io_uring counts against the same limit.
    options = {"io": "epoll", "wrapper": [*BOUND_BY_MEMLOCK, "prlimit", "--memlock=65536"]}
    assert "memlock" in refusal(start_server, network, "--steering", "xdp", **options)
    assert_served(start_auto(start_server, network, **options), "socket")


def test_memlock_lowered_and_raised(start_server, network):
    wrapper = [*BOUND_BY_MEMLOCK, "prlimit", f"--memlock={8 << 20}"]
    server = start_server("--fault", "tiny-rings", rung="xdp", io="epoll", wrapper=wrapper)
    set_soft_memlock(server, 4096)
    network.server.ip(f"link set {network.interface} mtu 1496")
    wait_until(lambda: "memlock" in server.log, "the reason")
    assert_served(server, "socket")
    set_soft_memlock(server, 8 << 20)
    assert_served(server, "xdp")
    assert server.log.count("memlock") == 1


@pytest.mark.parametrize("mode", ["auto", "native", "generic"])
def test_each_mode_serves_both_transports(start_server, network, mode):
    server = start_server("--xdp-mode", mode, rung="xdp")
    assert_served(server, "xdp")
    stats = server.stats()
    assert stats["xdp_mode"] == ("native" if mode == "auto" else mode)
    assert ("xdpgeneric" in network.server.ip("link show")) == (mode == "generic")
    assert stats["bells_xdp"] > 0


def test_a_mode_that_the_driver_lacks_is_refused(start_server, network):
    assert "refuses zero-copy" in refusal(start_server, network, "--xdp-mode", "zero-copy")
    assert not network.has_xdp_program()


def test_a_driver_without_native_xdp(start_server, network):
    network.server.ip(
        "link add bridge0 type bridge",
        f"link set {network.interface} master bridge0",
        f"address flush dev {network.interface}",
        f"address add {network.server_ipv4}/24 dev bridge0",
        "link set bridge0 up",
    )
    network.interface = "bridge0"
    options = {"listen": network.server_ipv4, "workers": 1}
    assert "refuses native" in refusal(start_server, network, "--xdp-mode", "native", **options)
    server = start_auto(start_server, network, **options)
    assert_served(server, "xdp")
    assert server.stats()["xdp_mode"] == "generic"


def test_without_udp_there_are_bells_and_no_sockets(start_server):
    server = start_server(rung="xdp", udp=False)
    connection = server.connect()
    for key in KEYS:
        assert connection.set(key, key) == b"STORED\r\n"
    stats = server.stats()
    assert (stats["steering"], stats["xsk_sockets"]) == ("xdp", 0)
    assert stats["bells_xdp"] >= len(KEYS) - 1
