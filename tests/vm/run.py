"""Boots Debian's kernels under QEMU, and runs the stages below in each.

The guest has two multi-queue virtio-net devices. Their taps meet on a bridge in a throwaway
namespace, so that its tests can put a real driver between their client and their server.
"""

import argparse
import contextlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from image import build_initramfs, fetch_kernel

from harness import BUILD, IS_ROOT, REPOSITORY, Namespace, Network

SERIES = ("6.1", "6.12")
PROGRAMS = {
    "qemu-system-x86_64": "qemu-system-x86",
    "busybox": "busybox-static",
    "cpio": "cpio",
    "depmod": "kmod",
}
QUEUES = 4
GUEST_TIMEOUT_S = 3600

ENVIRONMENT = (
    f"export KEYSTEER_BUILD={BUILD.relative_to(REPOSITORY)} KEYSTEER_TIME_SCALE=10 CI=true "
    "PYTHONDONTWRITEBYTECODE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=tests/e2e:tests/vm"
)
PYTEST = "/usr/bin/python3 -m pytest -v --tb=short --color=no"
UNITS = ("bpf_xdp", "bpf_sockets", "xsk_set")
END_TO_END = (
    "tests/vm/test_datapath.py tests/e2e/test_xdp_*.py "
    "tests/e2e/test_steering.py::test_sigkill_leaves_nothing_behind"
)
STAGES = {
    "bpf": " && ".join(f"$KEYSTEER_BUILD/tests/test_{name}" for name in UNITS),
    # Making the other program takes a compiler, which takes minutes here.
    "veth": f"{PYTEST} {END_TO_END} -k 'not (another_program or too_many_sockets)'",
    "virtio-net": f"{PYTEST} -p virtio_network {END_TO_END} -k "
    "'datapath or packets or sigkill or down_and_up or mtu_changes'",
    "host": f"{PYTEST} -p virtio_network tests/vm/test_host.py",
}


def job_for(stages):
    lines = [
        f'if {command}; then echo "stage {name}: passed"; else echo "stage {name}: FAILED"; fi'
        for name, command in stages.items()
    ]
    return "\n".join([ENVIRONMENT, *lines, ""])


def create_wire(namespace):
    """Returns QEMU's options for the two devices."""
    namespace.ip("link add wire type bridge mcast_snooping 0", "link set wire up")
    # A device that filters VLANs would drop the tags that tests make up.
    features = f"mq=on,vectors={2 * QUEUES + 2},ctrl_vlan=off"
    options = []
    for number, mac in enumerate((Network.server_mac, Network.client_mac)):
        tap = f"tap{number}"
        namespace.ip(
            f"tuntap add {tap} mode tap multi_queue", f"link set {tap} mtu 9000 master wire up"
        )
        options += [
            *("-netdev", f"tap,id={tap},ifname={tap},queues={QUEUES},script=no,downscript=no"),
            *("-device", f"virtio-net-pci,netdev={tap},mac={mac},{features}"),
        ]
    return options


def share(path, tag):
    return "-virtfs", f"local,path={path},mount_tag={tag},security_model=none,readonly=on"


def boot(series, stages, directory):
    """Returns the kernel's release, and what its console said."""
    tree, release = fetch_kernel(series, directory)
    initramfs = build_initramfs(tree, release, job_for(stages))
    log = directory / f"{release}.log"
    print(f"booting {release}; its console is {log}", flush=True)
    with contextlib.closing(Namespace("vm")) as namespace, log.open("w") as console:
        command = [
            *("timeout", str(GUEST_TIMEOUT_S), *namespace.prefix, "qemu-system-x86_64"),
            *("-accel", "tcg", "-cpu", "Nehalem", "-smp", "4", "-m", "2048", "-no-reboot"),
            *("-machine", "q35", "-nodefaults", "-display", "none", "-serial", "stdio"),
            *("-kernel", tree / "boot" / f"vmlinuz-{release}", "-initrd", initramfs),
            *(
                "-append",
                "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off keysteer.test-vm",
            ),
            *share("/usr", "usr"),
            *share(REPOSITORY, "repository"),
            *create_wire(namespace),
        ]
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=console, stderr=console)
    return release, log.read_text(errors="replace")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", action="append", choices=SERIES, help="default: all")
    parser.add_argument("--stage", action="append", choices=STAGES, help="default: all")
    parser.add_argument("--command", help="a shell command to run in the guest instead")
    options = parser.parse_args()
    if missing := [package for name, package in PROGRAMS.items() if not shutil.which(name)]:
        sys.exit(f"first: apt-get install {' '.join(missing)}")
    if not IS_ROOT:
        sys.exit("this needs root, for a network namespace")

    stages = {name: STAGES[name] for name in options.stage or STAGES}
    if options.command:
        stages = {"command": options.command}
    directory = BUILD / "vm"
    directory.mkdir(parents=True, exist_ok=True)
    failures = 0
    for series in options.kernel or SERIES:
        release, console = boot(series, stages, directory)
        verdicts = dict(re.findall(r"^stage (\S+): (\w+)", console, re.M))
        for name in (*stages, "kernel-log"):
            print(f"{release} {name}: {verdicts.get(name, 'DID NOT FINISH')}", flush=True)
            failures += verdicts.get(name) != "passed"
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
