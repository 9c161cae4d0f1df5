"""The fixtures of tests/e2e, for tests that run only in the guest."""

from pathlib import Path

import pytest

from conftest import (  # noqa: F401
    certificates,
    cleanup,
    network,
    public_dir,
    pytest_runtest_makereport,
    start_server,
)


@pytest.fixture(autouse=True, scope="session")
def only_in_the_guest():
    """Some of these tests change the machine's interrupts, cgroups and power limits."""
    assert "keysteer.test-vm" in Path("/proc/cmdline").read_text(), "run these with make test-vm"
