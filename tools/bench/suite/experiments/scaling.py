"""Whether the figures hold with more keys, more connections and other workloads."""

from dataclasses import replace

from ..cases import PIPELINED, TCP, Case, Load
from ..findings import COSTS, Section, Table, Target, p99, ratio, tabulate, throughput
from ..plots import Bars, draw
from ..runner import Runner
from .targets import OURS, TCP_SERVERS, THEIRS, race

ROUNDS = 3


def flatness(runner: Runner) -> Section:
    million = "--keys 1000000"
    changes = {
        "10x keys": (TCP, TCP.of(million)),
        "10x connections": (TCP, replace(TCP, connections=10 * TCP.connections)),
        "10x keys, pipelined": (PIPELINED, PIPELINED.of(million)),
    }
    loads = {"base": TCP, "base, pipelined": PIPELINED}
    loads.update({change: after for change, (_, after) in changes.items()})
    # The cache cannot be made smaller again, so the larger key space gets servers of its own.
    cases = {
        (name, load): Case(replace(server, instance=1) if load.items else server, load)
        for load in loads.values()
        for name, server in TCP_SERVERS.items()
    }
    runs = runner.compare(cases, ROUNDS)
    growth = Table(["server CPU per request at", *TCP_SERVERS], [])
    targets = []
    for change, (before, after) in changes.items():
        costs = {
            name: ratio(COSTS["server CPU, µs/request"], runs[name, after], runs[name, before])
            for name in TCP_SERVERS
        }
        growth.rows.append([change, *(cost.text("x") for cost in costs.values())])
        targets.append(Target(f"CPU per request at {change}", costs[OURS], "x"))
    rows = {f"{name}, {at}": runs[name, load] for at, load in loads.items() for name in TCP_SERVERS}
    return Section(
        "Ten times the keys, ten times the connections",
        "Closed loops over TCP, going from 100,000 keys to a million and from 64 connections to "
        "640. Pipelining takes most of the kernel's cost away, so cache misses show there first.",
        tables=[growth, tabulate("closed loop", rows, COSTS)],
        targets=targets,
    )


def workloads(runner: Runner) -> Section:
    base = Load("tcp", 64)
    loads = {
        "64 B/1 KB, 90% reads": base.of("--workload mixed"),
        "Facebook ETC": base.of("--workload etc"),
        **{f"YCSB {mix.upper()}": base.of(f"--workload ycsb-{mix}") for mix in "abc"},
        "Zipf 0.99, 10% sets": base.plus("--workload zipf"),
        "slowest of 16 gets": base.plus("--fanout 16"),
    }
    rows, faster, tails = {}, {}, {}
    for title, load in loads.items():
        runs = race(runner, TCP_SERVERS, load, ROUNDS)
        rows.update({f"{title}: {name}": series for name, series in runs.items()})
        faster[title] = ratio(throughput, runs[OURS], runs[THEIRS])
        tails[title] = ratio(p99, runs[OURS], runs[THEIRS])
    panels = [
        Bars("Throughput (higher is better)", "times memcached's", faster, marks=[1]),
        Bars("p99 (lower is better)", "times memcached's", tails, marks=[1]),
    ]
    return Section(
        "Other workloads",
        "Closed loops on 64 TCP connections.",
        plots={"workloads": draw(panels)},
        tables=[tabulate("closed loop", rows, COSTS)],
    )
