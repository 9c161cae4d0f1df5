"""Real applications' connections are served lifted, and the server says why others are not."""

import contextlib
import fcntl
import http.client
import random
import re
import resource
import socket
import subprocess
import termios
import time
from pathlib import Path

import pytest
from pymemcache.client.base import Client

from harness import BUILD, free_port, need_program, scaled, wait_until
from harness.lifting import SOON_IDLE, alarms, lift
from harness.load import forwarded_share, stats_growth
from harness.obstacles import add_rules
from harness.tls import VERSIONS

NGINX = """daemon off; master_process off; pid {folder}/pid; error_log stderr;
events {{}}
http {{
    access_log off; keepalive_requests 1000000;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    upstream cache {{ server {host}:{port}; keepalive 8; }}
    server {{
        listen {folder_socket};
        location / {{ set $memcached_key $uri; memcached_pass cache; }}
    }}
}}"""


def check_is_served_lifted(server, connections, step, steps):
    """Warms the pool up, and returns how the statistics grow after that."""

    def is_warm():
        step()
        return server.stats()["tcp_lifted"] >= 0.95 * connections

    wait_until(is_warm, "the pool to be lifted", interval=0)
    with stats_growth(server) as growth:
        for _ in range(steps):
            step()
    assert growth["tcp_requests_lifted"] >= 0.9 * growth["tcp_requests"] > 0
    assert growth["tcp_segments_in"] >= growth["tcp_requests_lifted"]
    return growth


def pymemcaches(server, cleanup, count, **options):
    clients = [Client(server.address, default_noreply=False, **options) for _ in range(count)]
    with server.client_side():
        for client in clients:
            cleanup.callback(client.close)
            client.version()
    return clients


def at_intervals(seconds, step):
    def paced():
        until = time.monotonic() + seconds
        step()
        time.sleep(max(0, until - time.monotonic()))

    return paced


def test_a_pool_with_five_requests_a_second_on_each_connection(start_server, network, cleanup):
    server = start_server("--rebalance", "off", steering="xdp", workers=3)
    clients = pymemcaches(server, cleanup, 100)
    values = {f"key{number}": random.randbytes(200) for number in range(100)}
    for client, (key, value) in zip(clients, values.items(), strict=True):
        assert client.set(key, value)

    def get_one_each():
        for client, key in zip(clients, random.sample(list(values), 100), strict=True):
            assert client.get(key) == values[key]

    for _ in range(3):  # until they are steered
        get_one_each()
    with stats_growth(server) as growth:
        check_is_served_lifted(server, 100, at_intervals(0.2, get_one_each), 10)
    assert growth["tcp_requests_waiting"] > 0 and forwarded_share(growth) <= 0.02
    assert growth["tcp_hand_backs"] == 0
    assert not alarms(network.server, network.client)


@pytest.mark.parametrize(("value_bytes", "most_wake_ups"), [(200, 1), (8_000, 2)])
def test_a_lone_request_wakes_only_its_worker(start_server, value_bytes, most_wake_ups):
    """The ACK wakes nobody. A reply of several segments has a loss timer, which wakes the worker
    once more if the client is too slow to acknowledge before the worker sleeps."""
    server, value, count = start_server(steering="xdp", workers=1), bytes(value_bytes), 20
    client = server.connect()
    client.set(b"k", value)
    lift(server, client)
    time.sleep(0.2)
    threads = {(t / "comm").read_text(): t for t in Path(f"/proc/{server.pid}/task").iterdir()}

    def sleeps(name):
        status = (threads[name + "\n"] / "status").read_text()
        return int(re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", status)[1])

    with stats_growth(server) as growth:
        worker, lifter = sleeps("ks-worker-0"), sleeps("ks-lifter")
        for _ in range(count):
            assert client.get(b"k") == value
            time.sleep(0.07)
        assert sleeps("ks-worker-0") - worker < (most_wake_ups + 0.6) * count
        assert sleeps("ks-lifter") - lifter < count / 2
    assert growth["tcp_requests_lifted"] == count
    assert growth["bpf_xdp_lifted_noted"] > count / 2


def test_workers_that_each_make_a_page_a_second(start_server, cleanup):
    """As MediaWiki's do: a burst of gets, multi-gets and a set, and then nothing."""
    server = start_server(steering="xdp", workers=2)
    clients = pymemcaches(server, cleanup, 8)
    values = {f"key{number}": random.randbytes(100 * 2**number) for number in range(8)}
    assert clients[0].set_many(values) == []

    def make_pages():
        for client in clients:
            assert all(client.get(key) == value for key, value in values.items())
            assert client.get_many(values) == values
            assert client.set("page", values["key7"])

    check_is_served_lifted(server, 8, at_intervals(1, make_pages), 2)


@pytest.mark.parametrize(
    ("keys", "sizes"), [(1, (2_000, 50_000)), (10, (200, 200))], ids=["large", "multi-get"]
)
def test_four_busy_connections(start_server, cleanup, keys, sizes):
    server = start_server("--rebalance", "off", steering="xdp", workers=2)
    clients = pymemcaches(server, cleanup, 4)
    values = {f"key{number}": random.randbytes(random.randint(*sizes)) for number in range(40)}
    assert clients[0].set_many(values) == []

    def get_some():
        for client in clients * 10:
            wanted = random.sample(list(values), keys)
            assert client.get_many(wanted) == {key: values[key] for key in wanted}

    growth = check_is_served_lifted(server, 4, get_some, 10)
    assert keys > 1 or forwarded_share(growth) <= 0.02


def test_pipelines_of_sets_that_span_segments(start_server, cleanup):
    server = start_server(steering="xdp", workers=2)
    clients = pymemcaches(server, cleanup, 4)

    def set_and_get():
        for client in clients * 5:
            values = {f"key{number}": random.randbytes(4_000) for number in range(4)}
            assert client.set_many(values) == [] and client.get_many(values) == values

    assert check_is_served_lifted(server, 4, set_and_get, 10)["tcp_hand_backs"] == 0


def test_nginx(start_server, cleanup, tmp_path):
    server = start_server("--rebalance", "off", steering="xdp", workers=2)
    pages = {f"/page{number}": random.randbytes(8192) for number in range(20)}
    with server.connect() as client:
        for name, page in pages.items():
            client.set(name.encode(), page)
    path, (host, port) = tmp_path / "socket", server.address
    (tmp_path / "conf").write_text(
        NGINX.format(folder=tmp_path, folder_socket=f"unix:{path}", host=host, port=port)
    )
    with server.client_side():
        nginx = subprocess.Popen([need_program("nginx"), "-e", "stderr", "-c", tmp_path / "conf"])
    cleanup.callback(nginx.wait)
    cleanup.callback(nginx.kill)
    browser = cleanup.enter_context(contextlib.closing(http.client.HTTPConnection("nginx")))
    browser.sock = socket.socket(socket.AF_UNIX)
    wait_until(lambda: browser.sock.connect_ex(str(path)) == 0, "nginx to listen")

    def fetch():
        for name, page in pages.items():
            browser.request("GET", name)
            assert browser.getresponse().read() == page

    assert forwarded_share(check_is_served_lifted(server, 1, fetch, 10)) <= 0.02


@pytest.mark.sanitize
def test_tls(start_server, network, cleanup, certificates):
    plain = free_port()
    listen = f"{network.server_ipv4},notls:{network.server_ipv4}:{plain}"
    server = start_server(
        *certificates.flags(), *SOON_IDLE, steering="xdp", udp=False, listen=listen, workers=2
    )
    contexts = [certificates.context(version=version) for version in VERSIONS]
    for context in contexts:
        context.check_hostname = False
    idle, quitting = (certificates.connect(server, context) for context in contexts)
    clients = [c for x in contexts for c in pymemcaches(server, cleanup, 1, tls_context=x)]
    server.port = plain

    def set_and_get():
        for client in clients * 5:
            value = random.randbytes(random.choice([10, 200, 3_000, 40_000]))
            assert client.set("key", value) and client.get("key") == value
        for client in [idle, quitting] * 10:
            client.exchange(b"mn\r\n", b"MN\r\n")

    check_is_served_lifted(server, 4, set_and_get, 10)
    value = random.randbytes(900_000)
    assert clients[0].set("key", value) and clients[1].get("key") == value
    quitting.send(b"mn\r\nquit\r\n")
    assert quitting.read_to_end() == b"MN\r\n"
    assert idle.read_to_end() == b""
    assert server.stats()["tcp_aborts"] == server.stats()["ssl_proto_errors"] == 0


def test_a_long_pause_ends_no_lift_and_lets_no_reply_past_a_rule(start_server, network):
    server = start_server(steering="xdp", workers=2)
    spared, banned, observer = (server.connect() for _ in range(3))
    lift(server, spared, banned)
    add_rules(
        network.server,
        "table inet wall { chain out { type filter hook output priority 0; "
        f"tcp dport {banned.socket.getsockname()[1]} drop; }}; }}",
    )
    time.sleep(1)
    before = observer.stats()
    time.sleep(29)
    after = observer.stats()
    assert after["tcp_lifted"] == 2 and after["tcp_segments_out"] == before["tcp_segments_out"]
    spared.exchange(b"mn\r\n", b"MN\r\n")
    banned.send(b"mn\r\n")
    wait_until(lambda: server.stats()["tcp_hand_backs_path"], "an unlift")
    banned.socket.setblocking(False)
    with pytest.raises(BlockingIOError):
        banned.socket.recv(1)
    assert server.stats()["tcp_lifted"] == 1
    assert not alarms(network.server, network.client)


def test_thousands_of_connections_are_lifted_and_handed_over(start_server, network, public_dir):
    count, most = 4_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    flags = ("-c", count + 100, "--handover", public_dir / "handover")
    options = {"steering": "xdp", "workers": 2, "port": free_port()}
    server = start_server(*flags, **options)
    clients = [server.connect() for _ in range(count)]

    def ask(some):
        for client in some:
            client.send(b"mn\r\n")
        for client in some:
            client.expect(b"MN\r\n")

    # A slow machine cannot keep all of them busy at once.
    for first in range(0, count, 1000):

        def are_lifted(first=first):
            ask(clients[first : first + 1000])
            return server.stats()["tcp_lifted"] >= 0.97 * (first + 1000)

        wait_until(are_lifted, "a thousand more to be lifted", interval=0)
        ask(clients[:first])
    # The rings cannot hold this burst.
    with stats_growth(server) as growth:
        ask(clients)
        with server.stopped():
            for client in clients:
                client.send(b"mn\r\n")
        for client in clients:
            client.expect(b"MN\r\n")
    assert growth["tcp_requests_lifted"] >= 0.9 * 2 * count
    assert growth["xsk_rx_ring_full"] == growth["bpf_filter_lifted_lost"] == 0
    assert growth["bpf_xdp_lifted_missed"] > 0
    start_server(*flags, **options)
    assert server.wait_exit() == 0
    ask(clients)
    assert not alarms(network.server, network.client)


def test_the_largest_table_works(start_server):
    server = start_server("-c", 262_144, steering="xdp", workers=2)
    clients = [server.connect() for _ in range(16)]
    lift(server, *clients)
    check_is_served_lifted(server, 16, lambda: [c.get(b"k") for c in clients], 10)


def paths(observer):
    """Of the connections, by the client's port."""
    conns = observer.stats("conns")
    return {
        int(str(conns[key.replace("path", "addr")]).rpartition(":")[2]): path
        for key, path in conns.items()
        if key.endswith(":path")
    }


def test_a_candidate_that_falls_silent_stops_being_one(start_server):
    """Whether it is steered, and so has no worker, or is settled."""
    server = start_server(steering="xdp", workers=2)
    observer, steered, settled = (server.connect() for _ in range(3))
    requests = {steered: b"get a\r\n", settled: b"get a b c d e\r\n"}

    def path_of(client):
        return paths(observer)[client.socket.getsockname()[1]]

    for client, request in requests.items():

        def is_candidate(client=client, request=request):
            client.exchange(request, b"END\r\n")
            return path_of(client) == "waiting"

        wait_until(is_candidate, "a candidate", interval=0)
    wait_until(lambda: all(path_of(client) == "quiet" for client in requests), "both to be dropped")
    for client, request in requests.items():

        def is_lifted(client=client, request=request):
            client.exchange(request, b"END\r\n")
            return path_of(client) == "lifted"

        wait_until(is_lifted, "a lift", interval=0)


def test_the_server_says_why_requests_stay_in_the_kernel(start_server, network):
    server = start_server(steering="xdp", workers=2)
    clients = {name: server.connect() for name in ("lifted", "large", "quiet", "new")}
    value = bytes(500_000)
    lift(server, clients["lifted"])
    clients["quiet"].set(b"k", value)
    assert all(clients["large"].get(b"k") == value for _ in range(70))
    time.sleep(2)
    for name in ("lifted", "quiet", "quiet", "new"):
        clients[name].exchange(b"mn\r\n", b"MN\r\n")
    path_by_port, stats = paths(server), server.stats()
    for name, client in clients.items():
        assert path_by_port[client.socket.getsockname()[1]] == name
        assert stats[f"tcp_requests_{name}"] > 0
    shares = [value for name, value in stats.items() if name.startswith("tcp_requests_")]
    assert sum(shares) == stats["tcp_requests"]
    assert stats["tcp_lifted_percent"] == 100 * stats["tcp_requests_lifted"] // sum(shares)

    def ctl(*command):
        where = "{}:{}".format(*server.address)
        with server.client_side():
            return subprocess.run(
                [BUILD / "keysteerctl", *command, "-s", where],
                capture_output=True,
                text=True,
                timeout=scaled(30),
                check=False,
            ).stdout

    report = ctl("doctor")
    assert "% lifted; kernel: " in report and "keep their connections open" in report
    assert "Paths     0.0% lifted; kernel: 100.0% new" in ctl(
        "top", "--count", "1", "--interval", "0.1"
    )


def test_a_reply_outlasts_a_stall_of_the_server_during_a_probe(start_server, network):
    """The probe waits in a slow queue, and is too old to vouch for anything when it is noticed."""
    server = start_server(steering="xdp")
    client = server.connect()
    lift(server, client)
    client.exchange(b"mn\r\n", b"MN\r\n")
    time.sleep(2)
    queue = f"tc qdisc add dev {network.interface} root tbf rate 8kbit burst 1600 limit 9k"
    network.server.run(*queue.split())
    with network.server.entered(), socket.socket(type=socket.SOCK_DGRAM) as filler:
        for _ in range(2):
            filler.sendto(bytes(1000), (network.client_ipv4, 9))
    client.send(b"mn\r\n")
    wait_until(
        lambda: fcntl.ioctl(client.socket, termios.TIOCOUTQ, bytes(4)) == bytes(4), "the ACK"
    )
    with server.stopped():
        time.sleep(2)
        network.server.run("tc", "qdisc", "delete", "dev", network.interface, "root")
    assert client.socket.recv(99) == b"MN\r\n"
    assert server.stats()["tcp_hand_backs_idle"] == 0
