import importlib.util
import signal

import pytest
from programs import Server, issue

import quantd


def pytest_addoption(parser):
    parser.addoption("--backend", default="cpu", help="of the server that most tests share")


def pytest_configure():
    # A shell's background jobs ignore SIGINT. Children inherit that, but not a handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def server(pytestconfig):
    with Server(f"--backend={pytestconfig.getoption('backend')}") as running:
        yield running


@pytest.fixture(params=["native", "plain"])
def form(request, monkeypatch):
    """The form that Python clients take, here and in child processes."""
    if request.param == "native" and not importlib.util.find_spec("_quantd"):
        pytest.skip("the native client is not built (QUANTD_PYTHON)")
    monkeypatch.setenv("QUANTD_PLAIN", str(int(request.param == "plain")))
    return request.param


@pytest.fixture
def client(server, form):
    with quantd.Client(server.address) as connected:
        assert connected.native == (form == "native")
        yield connected


@pytest.fixture
def certificates(tmp_path):
    """ca.crt, and server and client certificates from it with their keys."""
    for name in ("server", "client"):
        issue(tmp_path, name, "ca")
    return tmp_path
