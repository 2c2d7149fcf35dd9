"""The method `gptq` on the GPU, at sizes that take several panels and turns."""

import threading
import warnings

import pytest
import torch
from programs import Server, eventually

import quantd

pytestmark = pytest.mark.filterwarnings("error::quantd.QuantdWarning")


@pytest.fixture(scope="module")
def cpu_server():
    with Server() as running:
        yield running


def layer(rows, cols, tokens, massive=0):
    """A few columns are `massive` on the same few tokens, as in real models."""
    torch.manual_seed(cols)
    with torch.device("cuda"):
        x = torch.randn(tokens, cols) + torch.randn(tokens, 32) @ torch.randn(32, cols) / 4
        x *= torch.randn(cols).div(2).exp()
        x[::500, 5::300] += massive
        return (torch.randn(rows, cols) / 50).bfloat16(), x.bfloat16()


def loss(client, w, x, scheme, **options):
    restored = client.dequantize(client.quantize(w, scheme, **options))
    return float((x.float() @ (restored.float() - w).T).norm())


@pytest.mark.parametrize("massive", [0, 3000])
@pytest.mark.parametrize("scheme", ["int4", "affine:bits=8", "affine:bits=2", "q4_k", "nvfp4"])
def test_the_error_is_that_of_the_cpu_backend(local, cpu_server, scheme, massive):
    w, x = layer(200, 2304, 9000, massive)
    if massive:
        # What is left of such a column beside the others is below the noise of its sums.
        warnings.filterwarnings("ignore", ".*singular")
    with quantd.Client(cpu_server.address) as cpu:
        for given in ({"activations": x}, {"hessian": x.float().T @ x.float()}):
            ours, expected = (
                loss(one, w, x, scheme, method="gptq", **given) for one in (local, cpu)
            )
            assert ours == pytest.approx(expected, rel=0.03)


def test_activations_in_place_give_the_bytes_of_those_that_are_sent(local, sharing):
    w, x = layer(70, 1001, 20000)
    x[17000, 3] = 0
    with quantd.Client(sharing[0].address) as remote:
        a, b = (
            one.quantize(w, "int4:group=-1", method="gptq", activations=x)
            for one in (local, remote)
        )
    assert all(torch.equal(a.parts[name].cpu(), b.parts[name].cpu()) for name in a.parts)
    x[17000, 3] = torch.nan
    with pytest.raises(quantd.InvalidArgumentError, match=r"activations\[17000, 3\]"):
        local.quantize(w, "int4:group=-1", method="gptq", activations=x)


def test_a_column_that_follows_from_distant_ones_is_found(local):
    w, x = layer(8, 4096, 9000)
    x = x.float()
    x[:, 77] = 3 * x[:, 1000] + x[:, 3000]
    with pytest.warns(quantd.QuantdWarning, match="singular"):
        local.quantize(w, "int4", method="gptq", hessian=x.T @ x)


def test_the_widest_layer_fits_and_small_calls_go_on(local, sharing):
    w, x = layer(8192, 28672, 60000)
    weights, done, served = local.put_weights(w[:256, :256], "int4"), threading.Event(), []

    def multiply():
        with quantd.Client(sharing[0].address) as other:
            row = torch.ones(1, 256, dtype=torch.bfloat16)
            while not done.is_set():
                served.append(other.matmul(weights, row))

    beside = threading.Thread(target=multiply)
    beside.start()
    eventually(lambda: served)
    try:
        before = len(served)
        solved = local.quantize(w, "int4", method="gptq", activations=x)
        assert len(served) > before + 10
    finally:
        done.set()
        beside.join()
    assert all(torch.equal(y, served[0]) for y in served)
    miss = x[:2000].float() @ (local.dequantize(solved).float() - w).T
    assert miss.norm() < 0.7 * loss(local, w, x[:2000], "int4", method="search")


def test_a_deadline_stops_a_solve_and_frees_its_memory(local, sharing):
    w, x = layer(64, 28672, 60000)
    used = local.info().devices[0]["memory_used_bytes"]
    with pytest.raises(quantd.QuantdError, match=r"(?i)deadline"):
        local.quantize(w, "int4", method="gptq", activations=x, timeout=0.03)
    eventually(lambda: local.info().devices[0]["memory_used_bytes"] <= used)
