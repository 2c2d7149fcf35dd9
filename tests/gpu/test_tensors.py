"""PyTorch's tensors on the server's own GPU."""

import asyncio
import gc
import os
import sys

import pytest
import torch
from programs import ROOT, Server, eventually, python, run, sharing_server

import quantd

MAPPED = "quantd_shared_allocations"
SPECS = ["nf4:nested=true", "affine:bits=3", "fp8:scale=block", "int4", "int8:threshold=4"]


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def same(a, b):
    return a.shape == b.shape and torch.equal(
        *(x.cpu().flatten().view(torch.uint8) for x in (a, b))
    )


def same_parts(a, b):
    return a.parts.keys() == b.parts.keys() and all(same(a.parts[n], b.parts[n]) for n in a.parts)


@pytest.mark.parametrize("spec", SPECS)
def test_every_way_gives_the_same_bytes_on_the_gpu(sharing, server, form, spec):
    views = [normal(4500, 2048), normal(256, 130).T, normal(1 + 128 * 256)[1:].view(128, 256)]
    for address in (sharing[1], sharing[0].address, server.address):
        with quantd.Client(address) as client:
            for values in views:
                expected = client.quantize(values.cpu(), spec)
                quantized = client.quantize(values, spec)
                assert same_parts(quantized, expected)
                assert all(part.is_cuda for part in quantized.parts.values())
                out = torch.empty(values.shape, dtype=values.dtype, device="cuda")
                assert client.dequantize(quantized, out=out) is out
                assert same(out, client.dequantize(expected))
                x, bias = normal(3, values.shape[1]), normal(values.shape[0])
                y = client.matmul(expected, x.cpu(), bias=bias.cpu())
                assert same(client.matmul(quantized, x, bias=bias), y)
                y = client.matmul(client.put_weights(values.cpu(), spec, bias=bias), x.cpu())
                assert same(client.matmul(client.put_weights(values, spec, bias=bias), x), y)


def test_parameters_are_read_and_tensors_without_memory_are_refused(local):
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    values = normal(64, 64)
    expected = local.quantize(values.cpu(), "nf4")
    assert same_parts(local.quantize(torch.nn.Parameter(values), "nf4"), expected)
    hollow = torch.Tensor._make_wrapper_subclass(Hollow, (64, 64), device=values.device)
    with pytest.raises(quantd.InvalidArgumentError, match="Hollow has no memory"):
        local.quantize(hollow, "nf4")


def test_freed_memory_goes_back_to_the_gpu(sharing, local):
    gc.collect()
    torch.cuda.empty_cache()
    eventually(lambda: sharing[0].total(MAPPED) == 0)
    before = torch.cuda.mem_get_info()[0]
    quantized = local.quantize(normal(1 << 16, 1 << 15), "nf4")
    assert sharing[0].total(MAPPED) == 3
    assert same_parts(local.quantize(local.dequantize(quantized), "nf4"), quantized)
    del quantized
    torch.cuda.empty_cache()
    eventually(lambda: sharing[0].total(MAPPED) == 0)
    eventually(lambda: torch.cuda.mem_get_info()[0] > before - (256 << 20))


def test_share_says_why_not(sharing, local):
    values = normal(64, 64)
    local.share(values)
    with pytest.raises(quantd.QuantdError, match="unix:"):
        quantd.Client(sharing[0].address).share(values)
    with sharing_server() as (_, socket), quantd.Client(socket) as other:
        with pytest.raises(quantd.QuantdError, match="--share_device_memory"):
            other.share(values)
        assert same_parts(other.quantize(values, "nf4"), local.quantize(values, "nf4"))


def test_calls_follow_the_current_stream_from_coroutines_too(sharing, local):
    values, late = normal(512, 512), normal(512, 512)
    expected = local.quantize(values, "nf4")
    remote = quantd.AsyncClient(sharing[1])
    for call in (local.quantize, lambda *given: asyncio.run(remote.quantize(*given))):
        with torch.cuda.stream(torch.cuda.Stream()):
            late.zero_()
            torch.cuda._sleep(500_000_000)
            late.copy_(values)
            assert same_parts(call(late, "nf4"), expected)


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_memory_that_cannot_be_shared_travels(sharing, monkeypatch, allocator):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    program = f"""
import torch
client, values = quantd.Client('{sharing[1]}'), torch.randn(8192, 4096, device='cuda')
restored = [client.dequantize(client.quantize(one, 'nf4')) for one in (values, values.cpu())]
assert torch.equal(restored[0].cpu(), restored[1])
client.share(values)
"""
    with python(program) as job:
        assert job.process.wait(120) == 1
        assert "only memory from cudaMalloc" in job.log(), job.log()


def test_the_server_outlives_clients_that_die_in_their_calls(sharing, local):
    server, socket = sharing
    program = f"""
import torch
client, values = quantd.Client('{socket}'), torch.ones(1 << 16, 1 << 15, device='cuda')
quantized = client.quantize(values, 'nf4')
print('calling', flush=True)
while True:
    client.dequantize(client.quantize(values, 'nf4', out=quantized), out=values)
"""
    values = normal(512, 512)
    expected = local.quantize(values.cpu(), "nf4")
    for _ in range(3):
        with python(program) as job:
            job.wait_for(lambda job=job: "calling" in job.log())
        eventually(lambda: server.total(MAPPED) == 0)
    assert same_parts(local.quantize(values, "nf4"), expected)
    assert server.total("quantd_device_up") == 1


def test_a_client_outlives_its_server(tmp_path):
    flags = ["--backend=cuda", f"--unix_socket={tmp_path}/s", "--share_device_memory"]
    client, values = quantd.Client(f"unix:{tmp_path}/s", retry_timeout=1), normal(4096, 4096)
    with Server(*flags):
        expected = client.quantize(values, "nf4")
    with pytest.raises(quantd.QuantdError, match="server unix:"):
        client.quantize(values, "nf4")
    with Server(*flags) as server:
        client.close()
        assert same_parts(client.quantize(values, "nf4"), expected)
        assert server.total(MAPPED) > 0


@pytest.mark.parametrize("scheme", ["fp8:scale=block", "int4"])
def test_the_trainer_example(sharing, scheme):
    example = [ROOT / "examples/requantize.py", sharing[1], f"--scheme={scheme}", "--layers=2"]
    said = run(sys.executable, *example, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    assert said.count("14 tensors") == 5
    assert 0.01 < float(said.split()[-1]) < (0.03 if "fp8" in scheme else 0.12)
