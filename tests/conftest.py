import pytest
from programs import Server, issue

import quantd


@pytest.fixture(scope="session")
def server():
    with Server() as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with quantd.Client(server.address) as connected:
        yield connected


@pytest.fixture
def certificates(tmp_path):
    """ca.crt, and server and client certificates from it with their keys."""
    for name in ("server", "client"):
        issue(tmp_path, name, "ca")
    return tmp_path
