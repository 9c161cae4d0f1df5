"""A server process: started, reached, inspected, and judged when it stops."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from .environment import BUILD, IS_ROOT, free_port, need_memcached, scaled, wait_until
from .wire import Connection, UdpClient

_SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|FATAL): \w+Sanitizer|runtime error:")


class Server:
    """keysteerd. `flags` follow those that the options imply, and None leaves an option out.

    steering  --steering; "xdp" also passes --xdp, and needs `network`
    io        --io
    workers   -t
    network   serve in its server namespace, not on loopback
    listen    -l; by default the network's IPv4 and IPv6 addresses, or 127.0.0.1
    port      -p, and -U if `udp`; by default a free one
    user      -u, when root
    bare      pass `flags` and nothing else; `port` and `host` then say where to connect
    wrapper   a command that execs the server, such as ["prlimit", "--nofile=64"]
    program   another binary to run
    env       more environment variables
    """

    def __init__(
        self,
        *flags,
        steering="off",
        io=None,
        workers=4,
        network=None,
        listen="default",
        host=None,
        port=None,
        udp=True,
        user="nobody",
        bare=False,
        wrapper=(),
        program=None,
        env=None,
    ):
        self.steering, self.workers, self.network = steering, workers, network
        self.host = host or (network.server_ipv4 if network else "127.0.0.1")
        self.port = port or free_port()
        if listen == "default":
            listen = f"{self.host},{network.server_ipv6}" if network else self.host
        implied = {
            "-l": listen,
            "-p": self.port,
            "-U": self.port if udp else None,
            "-t": workers,
            "-u": user if IS_ROOT else None,
            "--steering": steering,
            "--xdp": network.interface if steering == "xdp" else None,
            "--io": io,
        }
        words = [word for pair in implied.items() if pair[1] is not None for word in pair]
        prefix = network.server.prefix if network else []
        program = program or self._program()
        command = [*prefix, *wrapper, program, *([] if bare else words), *flags]
        self.command = [str(word) for word in command]
        self._clients = set()
        self._judged = False
        self._log = tempfile.TemporaryFile()
        self.process = subprocess.Popen(
            self.command,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env={**os.environ, **(env or {})},
        )
        self.pid = self.process.pid

    def _program(self):
        return BUILD / "keysteerd"

    def _is_ready(self):
        return re.search(r"\bready\b", self.log)

    @property
    def address(self):
        return self.host, self.port

    @property
    def log(self):
        """All that it has printed so far."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait_ready(self):
        wait_until(lambda: self.process.poll() is not None or self._is_ready(), "the server", 60)
        assert self._is_ready(), f"exited with {self.process.returncode}:\n{self.log}"
        return self

    def client_side(self):
        """A context in which new sockets and child processes can reach the server."""
        return self.network.client.entered() if self.network else contextlib.nullcontext()

    def connect(self, host=None, port=None, **options):
        return self._open(Connection, host, options, port)

    def udp(self, host=None, **options):
        return self._open(UdpClient, host, options)

    def _open(self, kind, host, options, port=None):
        with self.client_side():
            client = kind((host or self.host, port or self.port), **options)
        self._clients.add(client)
        return client

    def stats(self, group=""):
        """`stats`, on a connection of its own."""
        with self.client_side(), Connection(self.address) as connection:
            return connection.stats(group)

    def rss_bytes(self, field="VmRSS"):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024

    def descriptor_count(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def cpu_seconds(self):
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def wait_until_it_rests(self):
        def rests():
            before = self.cpu_seconds()
            time.sleep(0.2)
            return self.cpu_seconds() - before < 0.03

        wait_until(rests, "the server to stop retrying in a loop")

    def threads(self):
        """Thread ids by name."""
        tasks = Path(f"/proc/{self.pid}/task").iterdir()
        return {(task / "comm").read_text().strip(): int(task.name) for task in tasks}

    def helper_pid(self):
        """The privileged helper of --xdp, which is the only child."""
        (child,) = subprocess.check_output(["pgrep", "--parent", str(self.pid)]).split()
        return int(child)

    @contextlib.contextmanager
    def stopped(self):
        """Keeps the whole process from running during the block, as a paused VM would."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def wait_exit(self):
        """Waits for it to end by itself, and returns the status for the test to judge."""
        self._judged = True
        try:
            status = self.process.wait(scaled(30))
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"the server did not exit:\n{self.log}") from None
        assert not _SANITIZER_REPORT.search(self.log), f"sanitizer report:\n{self.log}"
        return status

    def __enter__(self):
        try:
            return self.wait_ready()
        except AssertionError:
            self.kill()
            raise

    def __exit__(self, *_):
        self.stop()

    def kill(self):
        self._judged = True
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Sends SIGTERM, and requires a clean exit. Clients stay open meanwhile, as in life."""
        try:
            if not self._judged:
                self.process.send_signal(signal.SIGTERM)
                status = self.wait_exit()
                assert status == 0, f"the server exited with {status}:\n{self.log}"
        finally:
            while self._clients:
                self._clients.pop().close()


class Memcached(Server):
    """The memcached that `make reference` unpacks, or the one that MEMCACHED names."""

    def __init__(self, *flags, **options):
        super().__init__(*flags, **{**options, "steering": None, "io": None})

    def _program(self):
        return need_memcached()

    def _is_ready(self):
        with contextlib.suppress(OSError), self.client_side():
            socket.create_connection(self.address, scaled(5)).close()
            return True
        return False

    def stop(self):
        """memcached takes a second to obey SIGTERM, and its exit is not what is being tested."""
        self.kill()
        super().stop()
