import os

import pytest
from programs import sharing_server

import quantd


@pytest.fixture(scope="session", autouse=True)
def gpu():
    import torch

    if not torch.cuda.is_available():
        assert "QUANTD_REQUIRE_GPU" not in os.environ
        pytest.skip("GPU test skipped: PyTorch finds no GPU")


@pytest.fixture(scope="session")
def sharing():
    with sharing_server("--backend=cuda", "--share_device_memory") as server_and_socket:
        yield server_and_socket


@pytest.fixture
def local(sharing):
    with quantd.Client(sharing[1]) as client:
        assert client.native
        yield client
