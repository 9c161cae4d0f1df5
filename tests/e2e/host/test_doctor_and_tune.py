"""keysteerctl doctor and tune, on fixture trees. Nothing here changes the real host."""

import re

import pytest

from harness import BUILD
from host.support import CPUS, Machine, ctl

STATE = "run/keysteerctl/eth0.tune"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def problems(report):
    """The fix for each subject that is not ok. Every problem must have one."""
    found = re.findall(r"^(?:warn|FAIL) +(.{13}).*\n(?: +fix: (.*))?", report, re.M)
    assert all(fix for _, fix in found), report
    return {subject.strip(): fix for subject, fix in found}


def test_the_plan_takes_one_core_in_five_near_the_nic_and_changes_nothing(machine):
    before = machine.snapshot()
    plan = machine.ctl("tune", "eth0")
    assert "interrupts  CPUs 5-6\n" in plan
    assert "keysteerd --xdp eth0 --cpus 0-4,7-14,17-19\n" in plan
    assert "ethtool -L eth0 combined 2\n" in plan
    assert "systemctl stop irqbalance\n" in plan
    assert machine.snapshot() == before


@pytest.mark.sanitize
def test_apply_cures_what_doctor_finds_and_revert_undoes_it(machine):
    before = machine.snapshot()
    found = problems(machine.ctl("doctor", "eth0"))
    assert set(found) == {"irqbalance", "governor", "queues", "IRQ affinity"}

    machine.ctl("tune", "eth0", "--apply")
    assert machine.get("channels") == "2"
    assert [machine.affinity(irq) for irq in (100, 101, 102)] == ["5", "6", "5"]
    assert [machine.affinity(irq) for irq in (90, 91, 92)] == ["0-19"] * 3
    assert problems(machine.ctl("doctor", "eth0")) == {}
    assert "already matches" in machine.ctl("tune", "eth0")

    # A second run must not take a later value for the original.
    machine.put(f"{CPUS}/cpu3/cpufreq/scaling_governor", "ondemand")
    machine.ctl("tune", "eth0", "--apply")
    machine.ctl("tune", "eth0", "--revert")
    assert machine.snapshot() == before
    assert "nothing to revert" in machine.ctl("tune", "eth0", "--revert")


def test_a_step_that_fails_is_named_and_the_old_values_are_kept(machine):
    before = machine.snapshot()
    busy = machine.put("busy", "")
    assert "resource busy" in machine.ctl("tune", "eth0", "--apply", status=1)
    assert "resource busy" in machine.ctl("tune", "eth0", "--revert", status=1)
    busy.unlink()
    machine.ctl("tune", "eth0", "--revert")
    assert machine.snapshot() == before


def test_nothing_changes_if_the_old_values_cannot_be_saved(machine):
    machine.put("run/keysteerctl/eth0.tune.new/obstacle", "")
    before = machine.snapshot()
    assert "cannot save" in machine.ctl("tune", "eth0", "--apply", status=1)
    assert machine.snapshot() == before


@pytest.mark.parametrize(
    "state",
    ["keysteerctl-tune 2", "keysteerctl-tune 1\nirq 100 1\nirq ../x 1", "", "x" * 9000],
    ids=["newer", "bad line", "empty", "long"],
)
def test_unreadable_saved_values_are_refused(machine, state):
    machine.put(STATE, state)
    before = machine.snapshot()
    for flag in ("--apply", "--revert"):
        assert "nothing was changed" in machine.ctl("tune", "eth0", flag, status=65)
    assert machine.snapshot() == before


@pytest.mark.parametrize(
    ("driver", "labels"),
    [
        ("mlx5_core", ["mlx5_async0@pci:0000:3b:00.0", "mlx5_comp0@pci:0", "mlx5_comp1@pci:0"]),
        ("virtio_net", ["virtio3-config", "virtio3-input.0", "virtio3-output.1"]),
    ],
)
def test_interrupts_are_found_through_the_device(tmp_path, driver, labels):
    machine = Machine(tmp_path, driver)
    machine.put_interrupts(dict(enumerate(labels, 40)))
    for irq in (40, 41, 42):
        holder = "" if driver == "virtio_net" else "device/"
        machine.put(f"sys/class/net/eth0/{holder}msi_irqs/{irq}", "msix")
    machine.ctl("tune", "eth0", "--apply")
    assert [machine.affinity(irq) for irq in (40, 41, 42)] == ["0-19", "5", "6"]


def test_without_ethtool_the_queues_stay(machine):
    (machine.root / "usr/sbin/ethtool").unlink()
    assert "ethtool" in problems(machine.ctl("doctor", "eth0"))
    assert "queues      16 (ethtool is missing" in machine.ctl("tune", "eth0", "--apply")
    assert machine.affinity(115) == "6"


def test_one_core_cannot_be_divided(machine):
    machine.put(f"{CPUS}/online", "0,10")
    assert "one core" in machine.ctl("tune", "eth0", status=1)


@pytest.mark.parametrize(
    ("name", "text", "subject", "fix", "status"),
    [
        ("proc/sys/kernel/osrelease", "5.15.0", "kernel", "linux-image", 1),
        ("proc/self/status", "CapEff:\t0", "capabilities", "sudo keysteerd", 0),
        ("proc/self/status", "CapEff:\t0", "locked memory", "--memlock=unlimited", 0),
        ("proc/sys/kernel/io_uring_disabled", 2, "io_uring", "io_uring_disabled=0", 0),
        ("sys/kernel/mm/transparent_hugepage/enabled", "[never]", "huge pages", "madvise", 0),
        (f"{CPUS}/cpu7/cpuidle/state0/latency", 170, "C-states", "--cpu-latency-us", 0),
        ("sys/class/net/eth0/mtu", 9001, "MTU", "ip link set dev eth0 mtu 3046", 1),
        ("sys/class/net/eth0/bonding/slaves", "a b", "driver", "--steering socket", 1),
        ("rxvlan", "on", "VLAN offload", "ethtool -K eth0 rxvlan off", 0),
    ],
)
def test_doctor_gives_the_fix(machine, name, text, subject, fix, status):
    assert subject not in problems(machine.ctl("doctor", "eth0"))
    machine.put(name, text)
    assert fix in problems(machine.ctl("doctor", "eth0", status=status))[subject]


def test_doctor_knows_drivers(tmp_path):
    report = Machine(tmp_path / "aws", "ena").ctl("doctor", "eth0", status=1)
    assert problems(report)["queues"] == "sudo ethtool -L eth0 combined 8"
    assert "only generic XDP" in Machine(tmp_path / "old", "e1000e").ctl("doctor", "eth0")


def test_doctor_reads_a_real_interface(network):
    report = network.server.run(BUILD / "keysteerctl", "doctor", network.interface)
    assert re.search(r"ok +driver +veth: native XDP, AF_XDP in copy mode", report), report
    assert re.search(r"ok +queues +2\n", report), report


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["doctor", "eth9"], "no interface named eth9"),
        (["tune", "../eth0", "--revert"], "not an interface's name"),
        (["tune"], "tune IFACE"),
        (["tune", "eth0", "--apply", "--revert"], "together"),
        (["doctor", "--apply"], "does not take --apply"),
        (["mend"], "unknown command"),
    ],
)
def test_misuse_is_named(machine, words, complaint):
    assert complaint in machine.ctl(*words, status=64)


def test_an_empty_root_does_not_mean_this_host():
    assert "--root needs" in ctl("doctor", "--root", "", status=64)
