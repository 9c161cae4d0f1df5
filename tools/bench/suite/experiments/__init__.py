"""Every experiment, in the order of the report."""

from collections.abc import Callable
from dataclasses import dataclass

from ..findings import Section
from ..runner import Runner
from . import adapting, curves, ladder, scaling, tails, targets


@dataclass(frozen=True)
class Experiment:
    run: Callable[[Runner], Section]
    weight: float  # about how many seconds it takes


EXPERIMENTS = {
    "udp": Experiment(targets.udp, 45),
    "tcp": Experiment(targets.tcp, 32),
    "pipelined": Experiment(targets.pipelined, 14),
    "one-connection": Experiment(ladder.one_connection, 20),
    "multiget": Experiment(targets.multiget, 10),
    "idle": Experiment(targets.idle, 12),
    "load": Experiment(curves.load, 48),
    "connections": Experiment(curves.connections, 32),
    "ccdf": Experiment(curves.ccdf, 12),
    "rungs": Experiment(ladder.rungs, 30),
    "limit": Experiment(ladder.limit, 20),
    "flatness": Experiment(scaling.flatness, 20),
    "workloads": Experiment(scaling.workloads, 30),
    "rebalance": Experiment(adapting.rebalance, 18),
    "ramp": Experiment(adapting.ramp, 38),
    "large": Experiment(tails.large, 14),
    "hog": Experiment(tails.hog, 14),
    "sampling": Experiment(tails.sampling, 24),
}
