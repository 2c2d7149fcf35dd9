"""The Python client with PyTorch."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantd
from quantd.torch import RemoteLinear, offload


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("spec", ["affine:bits=8", "fp8:scale=channel", "int8:threshold=100"])
def test_tensors_come_back_as_tensors_whatever_their_strides(client, dtype, spec):
    torch.manual_seed(0)
    strided = torch.randn(256, 130, dtype=dtype, requires_grad=True).T[1::2]
    quantized = client.quantize(strided, spec)
    restored = client.dequantize(quantized)
    assert torch.equal(restored, client.dequantize(client.quantize(strided.contiguous(), spec)))
    torch.testing.assert_close(restored, strided.detach(), atol=0.2, rtol=0)
    x = torch.ones(1, dtype=dtype).expand(3, 256)
    assert torch.equal(
        client.matmul(client.put_weights(strided, spec), x), client.matmul(quantized, x)
    )
    assert client.matmul(quantized, x[:0]).shape == (0, 65)


def test_offload_keeps_outputs_and_gradients_and_says_what_stays(client):
    torch.manual_seed(0)
    twice = torch.nn.Linear(64, 64)
    local = torch.nn.Sequential(
        twice, twice, torch.nn.Linear(64, 10, bias=False), torch.nn.Linear(10, 4)
    )
    remote = copy.deepcopy(local)
    with pytest.raises(quantd.InvalidArgumentError, match="unknown scheme"):
        offload(remote, client, "q4")
    assert not any(isinstance(layer, RemoteLinear) for layer in remote)
    with pytest.warns(UserWarning, match="3: affine"):
        assert offload(remote, client, "affine:bits=8", exclude=["^2$"]) is remote
    assert [isinstance(layer, RemoteLinear) for layer in remote] == [True, True, False, False]
    x = torch.randn(5, 64, requires_grad=True)
    results = [(y := net(x), *torch.autograd.grad(y.sum(), x)) for net in (local, remote)]
    torch.testing.assert_close(*results, atol=5e-3, rtol=0)
    torch.testing.assert_close(remote[0].weight, twice.weight, atol=1e-3, rtol=0)


def test_an_offloaded_model_generates_what_the_local_one_does(server, client, model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    prompt = tokenizer("One, two, three, four,", return_tensors="pt")

    def generate():
        return tokenizer.decode(network.generate(**prompt, max_new_tokens=8, do_sample=False)[0])

    expected = generate()
    offload(network, client, "affine:bits=8,group=64")
    layers = sum(isinstance(layer, RemoteLinear) for layer in network.modules())
    assert layers == {"gpt2": 48, "llama": 210}[network.config.model_type]
    assert type(network.lm_head) is torch.nn.Linear
    before = server.total("quantd_weights_lookups_total")
    assert generate() == expected
    assert "five, six" in expected
    # One for the projections, one for attention's output, and one for the feed-forward network.
    calls = 3 * network.config.num_hidden_layers
    assert server.total("quantd_weights_lookups_total") - before == 8 * calls
