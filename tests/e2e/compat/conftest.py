"""Most of these tests need only an empty cache, so those of one module share a server."""

import pytest

from harness import Server


@pytest.fixture(scope="module")
def shared_server():
    with Server() as server:
        yield server


@pytest.fixture
def server(shared_server):
    with shared_server.connect() as connection:
        connection.exchange(b"flush_all\r\nstats reset\r\n", b"OK\r\nRESET\r\n")
    return shared_server


@pytest.fixture
def client(server):
    with server.connect() as connection:
        yield connection


@pytest.fixture
def password_file(public_dir):
    path = public_dir / "passwords"
    path.write_text("ann:secret\nbob:with:colon")
    path.chmod(0o644)
    return path
