"""Items per MiB and miss ratios of keysteerd beside memcached, as Markdown tables."""

import argparse
import json
import math
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

MEGABYTES = 64
# Key bytes, value bytes, and the least multiple of memcached's items per MiB.
DENSITIES = [(20, 32, 1.35), (30, 200, 1.10), (64, 1024, 0.98)]
# Two million keys with their values come to about ten times -m.
ZIPF = "--keys 2e6 --zipf 0.95 --one-hit 0.1 --requests 4e6 --warm-up 1.5e6"
# A name, the replayer's flags, and the greatest multiple of memcached's misses.
WORKLOADS = [
    ("Zipf 0.95, 10% one-hit keys", ZIPF, 0.93),
    ("with 30% overwrites", f"{ZIPF} --writes 0.3", 1.0),
    ("with 30% overwrites of a new size", f"{ZIPF} --writes 0.3 --resize", 1.0),
    # Both servers get the same pace, so that as much expires in each.
    ("with half the keys on a 3 s TTL", f"{ZIPF} --expiring 0.5 --ttl 3 --rate 2e5", 1.0),
]


class BenchError(Exception):
    """A run that gave no figure."""


@dataclass(frozen=True)
class Outcome:
    megabytes: int
    miss_ratio: float
    items: int
    rss_mib: float
    seconds: float


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def read_stats(port: int) -> dict[str, str]:
    with socket.create_connection(("127.0.0.1", port), timeout=10) as connection:
        connection.sendall(b"stats\r\nquit\r\n")
        lines = [line.split() for line in connection.makefile()]
    return {words[1]: words[2] for words in lines if len(words) == 3}


@contextmanager
def serving(program: str, megabytes: int) -> Iterator[tuple[int, int]]:
    """Yields the port and the process id of a fresh server on loopback."""
    port = free_port()
    command = [program, "-l", "127.0.0.1", "-p", str(port), "-m", str(megabytes), "-t", "2"]
    command += ["-u", "nobody"] if os.geteuid() == 0 else []
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 10
            while True:
                try:
                    read_stats(port)
                    break
                except ConnectionError:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise BenchError(f"did not start: {' '.join(command)}") from None
                    time.sleep(0.02)
            yield port, server.pid
        finally:
            server.kill()


def rss_mib(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


@dataclass(frozen=True)
class Bench:
    keysteerd: str
    memcached: str
    replayer: str

    def run(self, program: str, megabytes: int, flags: list[str]) -> Outcome:
        with serving(program, megabytes) as (port, pid):
            command = [self.replayer, f"127.0.0.1:{port}", *flags]
            replay = subprocess.run(command, stdout=subprocess.PIPE, check=False)
            if replay.returncode != 0:
                raise BenchError(f"the replay against {program} failed")
            items = int(read_stats(port)["curr_items"])
            counts = json.loads(replay.stdout)
            return Outcome(megabytes, counts["miss_ratio"], items, rss_mib(pid), counts["seconds"])

    def run_both(self, flags: list[str], megabytes: int = MEGABYTES) -> tuple[Outcome, Outcome]:
        with ThreadPoolExecutor() as pool:
            theirs = pool.submit(self.run, self.memcached, MEGABYTES, flags)
            ours = pool.submit(self.run, self.keysteerd, megabytes, flags)
            return theirs.result(), ours.result()

    def run_at_no_more_rss(self, flags: list[str], megabytes: int) -> tuple[Outcome, Outcome]:
        theirs, ours = self.run_both(flags, megabytes)
        # A cache that never filled has nothing to give back.
        while ours.rss_mib > theirs.rss_mib > MEGABYTES and ours.megabytes > MEGABYTES // 2:
            smaller = ours.megabytes - math.ceil(ours.rss_mib - theirs.rss_mib)
            ours = self.run(self.keysteerd, smaller, flags)
        return theirs, ours


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_heading(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row("---", *["---:"] * (len(cells) - 1))


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def compare_density(bench: Bench) -> int:
    """Returns the -m at which Keysteer should take no more RSS than memcached."""
    excess_mib = 0.0
    print_heading("items per MiB of RSS", "memcached", "Keysteer", "ratio", "target")
    for key_bytes, value_bytes, target in DENSITIES:
        count = 3 * MEGABYTES * 2**20 // (key_bytes + value_bytes + 50)
        flags = f"--one-hit 1 --writes 1 --requests {count}"
        flags += f" --key-bytes {key_bytes} --value-bytes {value_bytes}"
        runs = bench.run_both(flags.split())
        theirs, ours = (run.items / run.rss_mib for run in runs)
        excess_mib = max(excess_mib, runs[1].rss_mib - runs[0].rss_mib)
        print_row(
            f"{key_bytes} B key, {value_bytes:,} B value",
            f"{theirs:,.0f}",
            f"{ours:,.0f}",
            f"{ours / theirs:.2f}x",
            verdict(f"{target:.2f}x", ours / theirs >= target),
        )
    return MEGABYTES - math.ceil(excess_mib)


def compare_misses(
    bench: Bench, workloads: list[tuple[str, list[str], float]], megabytes: int
) -> None:
    print_heading("miss ratio (RSS in MiB)", "memcached", "Keysteer", "-m", "ratio", "target")
    for name, flags, target in workloads:
        theirs, ours = bench.run_at_no_more_rss(flags, megabytes)
        megabytes = ours.megabytes
        ratio = ours.miss_ratio / theirs.miss_ratio if theirs.miss_ratio else math.nan
        met = ratio <= target and ours.rss_mib <= theirs.rss_mib
        fair = "--rate" not in flags or math.isclose(ours.seconds, theirs.seconds, rel_tol=0.05)
        print_row(
            name,
            f"{theirs.miss_ratio:.4f} ({theirs.rss_mib:.1f})",
            f"{ours.miss_ratio:.4f} ({ours.rss_mib:.1f})",
            str(ours.megabytes),
            f"{ratio:.3f}x",
            verdict(f"{target:.2f}x", met) if fair else "void: too busy to keep the same pace",
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--memcached", default="memcached")
    parser.add_argument("--trace", type=Path, help="`key value_size` lines, plain or gzip")
    parser.add_argument("--copies", default="8", help="of the trace, interleaved (8)")
    arguments = parser.parse_args()
    if not shutil.which(arguments.memcached):
        parser.error(f"cannot find {arguments.memcached}: install it, or give its path")
    if arguments.trace and not arguments.trace.is_file():
        parser.error(f"no such file: {arguments.trace}")
    workloads = [(name, flags.split(), target) for name, flags, target in WORKLOADS]
    if arguments.trace:
        flags = ["--copies", arguments.copies, "--", str(arguments.trace)]
        workloads.append((f"{arguments.trace.name} x {arguments.copies}", flags, 1.0))
    build = arguments.build.resolve()
    bench = Bench(str(build / "keysteerd"), arguments.memcached, str(build / "keysteer-replay"))
    try:
        compare_misses(bench, workloads, compare_density(bench))
    except (BenchError, OSError) as error:
        print(f"bench-store: {error}", file=sys.stderr)
        return 1
    if not arguments.trace:
        print("\nNo trace was replayed: give one with TRACE=path.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
