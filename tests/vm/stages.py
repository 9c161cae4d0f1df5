"""The guests, and what runs in each."""

from dataclasses import dataclass

from downloads import CLANG_VERSIONS, REPOSITORY
from guest import ARM64, Guest, Hardware

GUESTS = {
    "5.10": Guest("5.10", "bullseye"),
    "6.1": Guest("6.1", "bookworm"),
    "6.12": Guest("6.12", "trixie"),
    "6.18": Guest("6.18", "trixie-backports", zero_copy=True),
    "7.3": Guest("7.3", "trixie-backports"),
    "arm64": Guest("6.12", "trixie", ARM64),
}
SUPPORTED_X86 = ("6.1", "6.12", "6.18")


@dataclass(frozen=True)
class Stage:
    command: str
    guests: tuple[str, ...] = SUPPORTED_X86
    hardware: Hardware = Hardware()
    # What make must build for an x86 guest, besides the server and its tools.
    programs: tuple[str, ...] = ()


def run_each(paths):
    """A command that runs all of these programs, and names those that fail."""
    paths = " ".join(f"$KEYSTEER_BUILD/{path}" for path in paths)
    return f'ok=true; for t in {paths}; do $t || {{ echo "FAILED $t"; ok=false; }}; done; $ok'


def unit_tests(programs, **options):
    return Stage(run_each(programs), programs=tuple(programs), **options)


BPF_TESTS = ("test_bpf_xdp", "test_bpf_sockets", "test_bpf_answers")
XSK_TESTS = ("test_xsk_set", "test_xsk_watchdog")
CLANGS = [version for versions in CLANG_VERSIONS.values() for version in versions]
# The build directory may also hold programs whose source has since been removed.
UNIT_TESTS = sorted(path.stem for path in (REPOSITORY / "tests/unit").glob("test_*.c"))


END_TO_END = (
    "tests/vm/test_datapath.py tests/e2e/xdp/test_xdp_*.py "
    "tests/e2e/steering/test_steering.py::test_sigkill_leaves_nothing_behind"
)
ON_VIRTIO = "$PYTEST -p virtio_network"
DRIVERS = f"{ON_VIRTIO} tests/vm/test_drivers.py"
ANSWERS = f"{ON_VIRTIO} tests/vm/test_nic_answers.py"

STAGES = {
    "bpf": unit_tests(
        [f"tests/{name}" for name in (*BPF_TESTS, *XSK_TESTS)], guests=(*SUPPORTED_X86, "7.3")
    ),
    "repair": unit_tests(["tests/test_repair", "tests/test_repair_checks"]),
    "compilers": unit_tests([f"clang/{each}/{name}" for each in CLANGS for name in BPF_TESTS]),
    # Making the other program takes a compiler, which takes minutes here.
    "veth": Stage(f"$PYTEST {END_TO_END} -k 'not (another_program or too_many_sockets)'"),
    "virtio-net": Stage(
        f"{ON_VIRTIO} {END_TO_END} "
        "-k 'datapath or xdp_packets or sigkill or down_and_up or mtu_changes'"
    ),
    "lifted": Stage(f"{ON_VIRTIO} tests/vm/test_lifted.py", (*SUPPORTED_X86, "arm64")),
    "tcp-options": Stage("$PYTEST tests/vm/test_tcp_options.py", ("7.3",)),
    "answers": Stage(f"{ANSWERS} -k 'not zero_copy'", (*SUPPORTED_X86, "arm64")),
    "answers-zero-copy": Stage(f"{ANSWERS} -k zero_copy", ("6.18",)),
    # On 6.1, virtio-net refuses XDP with a jumbo MTU.
    "jumbo": Stage(f"{ON_VIRTIO} tests/e2e/xdp/test_xdp_faults.py -k jumbo", ("6.12", "6.18")),
    "zero-copy": Stage(
        f"{ON_VIRTIO} -p zero_copy tests/e2e/cache/test_model.py -k 'xdp and not answers'",
        ("6.18",),
    ),
    "drivers": Stage(f"{DRIVERS} -k 'not (zero_copy or two_cpus)'"),
    "drivers-zero-copy": Stage(f"{DRIVERS} -k zero_copy", ("6.18",)),
    "two-cpus": Stage(
        f"{DRIVERS} tests/vm/test_host.py -k two_cpus", hardware=Hardware(cpus=2, queues=4)
    ),
    "host": Stage(f"{ON_VIRTIO} tests/vm/test_host.py -k 'not two_cpus'"),
    # Without the module these tests would pass too, by OpenSSL's ciphers.
    "kernel-tls": Stage(
        "grep -qw tls /proc/sys/net/ipv4/tcp_available_ulp && $PYTEST -k kernel_tls "
        "tests/e2e/tls/test_tls_streams.py tests/e2e/handover/test_tls_connections.py "
        "tests/vm/test_kernel_tls.py"
    ),
    "locked-memory": Stage("$PYTEST tests/vm/test_locked_memory.py", ("6.18",)),
    "systemd": Stage(
        "tests/vm/under-systemd.sh $PYTEST -s tests/vm/test_systemd.py",
        ("6.1",),
        Hardware(cpus=2),
        programs=("packages/released", "packages/first", "packages/next"),
    ),
    "old-kernel": Stage("$PYTEST tests/vm/test_old_kernel.py", ("5.10",)),
    "unit": unit_tests([f"tests/{name}" for name in UNIT_TESTS], guests=("arm64",)),
    "model": Stage(
        "$PYTEST tests/e2e/cache/test_model.py -k 'without_faults or moving or every_fault'",
        ("arm64",),
    ),
}
