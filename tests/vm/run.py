"""Boots Debian's kernels under QEMU, and runs the stages of stages.py in each."""

import argparse
import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from guest import ARM64, boot
from stages import GUESTS, STAGES, Stage

from harness import BUILD, IS_ROOT, REPOSITORY

PROGRAMS = ("busybox", "cpio", "depmod")
# An emulated CPU now and then runs a breakpoint that the booting kernel has already patched out.
# init.sh begins by loading modules, so with none loaded nothing of ours can be the cause.
EMULATION_CRASH = ("int3: 0000", "Modules linked in:\n")
BOOT_TRIES = 3
PREAMBLE = """\
export KEYSTEER_BUILD={build} KEYSTEER_TIME_SCALE=10 CI=true PYTHONPATH=tests/e2e:tests/vm
export PYTHONDONTWRITEBYTECODE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
PYTEST='/usr/bin/python3 -m pytest -v --tb=short --color=no --durations=5 -p no:cacheprovider'
"""
STAGE = """\
began=$(date +%s)
if ( {command} ); then verdict=passed; else verdict=FAILED; fi
echo "stage {name}: $verdict in $(($(date +%s) - began)) s"
"""


def job_for(stages, build):
    steps = [STAGE.format(name=name, command=stage.command) for name, stage in stages.items()]
    return "".join([PREAMBLE.format(build=build.relative_to(REPOSITORY)), *steps])


def read_verdicts(console):
    """cmocka exits with 0 after skipping a test, so its output is searched for skips."""
    verdicts, skipped = {}, set()
    for line in console.splitlines():
        if skip := re.match(r"\[  SKIPPED \] (\w+)$", line):
            skipped.add(skip[1])
        elif end := re.search(r"stage (\S+): ((passed|FAILED).*)", line):
            verdicts[end[1]] = f"SKIPPED {', '.join(sorted(skipped))}" if skipped else end[2]
            skipped = set()
    return verdicts


def run_stages(guest_name, hardware, stages, timeout_s):
    """Boots the guest once, prints a verdict for each stage, and returns how many failed."""
    log = BUILD / "guests" / f"{guest_name}-{hardware.cpus}-cpus.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    guest = GUESTS[guest_name]
    build = BUILD / "arm64" if guest.processor == ARM64 else BUILD
    for _ in range(BOOT_TRIES):
        boot(guest, hardware, job_for(stages, build), log, timeout_s)
        console = log.read_text(errors="replace")
        if not all(sign in console for sign in EMULATION_CRASH):
            break
        print(f"{guest_name} crashed in the emulator before its first process", flush=True)
    found = read_verdicts(console)
    verdicts = {name: found.get(name, "DID NOT FINISH") for name in (*stages, "kernel-log")}
    for name, verdict in verdicts.items():
        print(f"{guest_name} {name}: {verdict}", flush=True)
    return sum(not verdict.startswith("passed") for verdict in verdicts.values())


def plan_boots(options):
    """Stages that want the same guest and hardware share a boot."""
    stages = {name: STAGES[name] for name in options.stage or STAGES}
    if options.command:
        stages = {"command": Stage(options.command, guests=tuple(GUESTS))}
    changes = {name: value for name in ("cpus", "queues") if (value := getattr(options, name))}
    boots = {}
    for guest_name in options.kernel or GUESTS:
        for name, stage in stages.items():
            if guest_name in stage.guests:
                hardware = dataclasses.replace(stage.hardware, **changes)
                boots.setdefault((guest_name, hardware), {})[name] = stage
    return boots


def prepare(boots):
    """Downloads the kernels, and has make build what the stages run."""
    targets = {}
    for (guest_name, _), stages in boots.items():
        guest = GUESTS[guest_name]
        guest.kernel()
        if guest.processor == ARM64:
            targets["arm64-programs"] = None
        else:
            build = BUILD.relative_to(REPOSITORY)
            programs = (program for stage in stages.values() for program in stage.programs)
            targets |= dict.fromkeys(["all", *(f"{build}/{program}" for program in programs)])
    command = [*shlex.split(os.environ.get("MAKE", "make")), *targets]
    # The descriptors stay open because a parallel make shares its job slots through them.
    return subprocess.run(command, cwd=REPOSITORY, close_fds=False).returncode


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--kernel", action="append", choices=GUESTS, help="default: all")
    add("--stage", action="append", choices=STAGES, help="default: all")
    add("--command", help="a shell command to run in the guest instead; $PYTEST runs pytest")
    add("--cpus", type=int, help="the guest's processors; default: the stage's own, usually 4")
    add("--queues", type=int, help="each NIC's queues; default: 4")
    add("--timeout", type=int, default=3600, help="seconds for one boot; default: %(default)s")
    add("--prepare", action="store_true", help="only download and build what is needed")
    return parser.parse_args()


def main():
    options = parse_options()
    if not (boots := plan_boots(options)):
        sys.exit("none of those stages runs on those kernels")
    emulators = [GUESTS[guest_name].processor.qemu for guest_name, _ in boots]
    if missing := [name for name in (*PROGRAMS, *emulators) if not shutil.which(name)]:
        sys.exit(f"there is no {missing[0]}; run tools/install-deps vm")
    if options.prepare:
        return prepare(boots)
    if not IS_ROOT:
        sys.exit("this needs root, for a network namespace")
    failures = [run_stages(*key, stages, options.timeout) for key, stages in boots.items()]
    return 1 if any(failures) else 0


if __name__ == "__main__":
    sys.exit(main())
