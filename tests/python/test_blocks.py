"""Blocks and resident layers, against NumPy on the dequantized weights."""

import asyncio
import math

import grpc
import numpy as np
import pytest
from arrays import normal
from programs import Server, eventually

import quantd
from quantd._schema import message_class

ERF = np.vectorize(math.erf)
FUNCTIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + ERF(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x / (1 + np.exp(-1.702 * x)),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}
SENT = 'quantd_bytes_total{device="cpu",direction="in"'


def random(*shape, seed=0):
    return normal(*shape, dtype=np.float32, seed=seed)


def network(client, gated=True, seed=0, inner=128):
    """Its layers and their biases. They take 64 values and give 32."""
    shapes = [(inner, 64)] * (1 + gated) + [(32, inner)]
    values = [random(*shape, seed=seed * 3 + i) / 2 for i, shape in enumerate(shapes)]
    return [client.quantize(one, "nf4") for one in values], [one[:, 0] for one in values]


def through(client, layers, biases, activation, x):
    def linear(i, rows):
        return rows @ client.dequantize(layers[i]).astype(np.float64).T + biases[i]

    if activation == "clamped_swiglu":
        gate, up = np.minimum(linear(0, x), 7), np.clip(linear(1, x), -7, 7)
        return linear(-1, FUNCTIONS["quick_gelu"](gate) * (up + 1))
    return linear(-1, FUNCTIONS[activation](linear(0, x)) * (linear(1, x) if layers[2:] else 1))


def error(got, expected):
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def put_experts(client, networks, numbers, total):
    layers, biases = ([one for n in numbers for one in networks[n][i]] for i in (0, 1))
    return client.put_block(
        layers, biases=biases, activation="silu", experts=numbers, total_experts=total
    )


@pytest.mark.parametrize(
    ("activation", "gated"),
    [*((name, gated) for name in FUNCTIONS for gated in (False, True)), ("clamped_swiglu", True)],
)
def test_a_network_computes_its_formula(client, activation, gated):
    layers, biases = network(client, gated)
    block, x = client.put_block(layers, biases=biases, activation=activation), random(2, 3, 64)
    expected = through(client, layers, biases, activation, x)
    assert error(client.run_block(block, x), expected) < 2e-6
    halves = client.run_block(block, x.astype(np.float16))
    assert halves.dtype == np.float16
    assert error(halves, expected) < 2e-3
    assert client.run_block(block, x[:0], output="f16").shape == (0, 3, 32)
    x[0, 0, 5] = np.nan
    assert np.isnan(client.run_block(block, x)).all(-1).tolist() == [[1, 0, 0], [0, 0, 0]]


def test_projections_come_in_their_order(client):
    layers = [client.quantize(random(rows, 64, seed=rows), "affine") for rows in (24, 8, 16)]
    block, x = client.put_block(layers, biases=[None, np.ones(8, "f"), None]), random(5, 64)
    for i, y in enumerate(client.run_block(block, x)):
        assert error(y, x @ client.dequantize(layers[i]).T + (i == 1)) < 1e-6
        np.testing.assert_array_equal(y, client.matmul(block.layer(i), x))


@pytest.mark.parametrize("rows", [1, 37, 12000])
def test_experts_are_summed_by_their_weights_whole_or_in_shards(client, rows):
    networks = [network(client, seed=seed) for seed in range(6)]
    x, shares = random(rows, 64), random(rows, 3, seed=1)
    # A row may name an expert twice, and no row names the last.
    numbers = np.random.default_rng(0).integers(0, 5, (rows, 3))
    each = np.stack([through(client, *one, "silu", x) for one in networks])
    expected = (each[numbers, np.arange(rows)[:, None]] * shares[..., None]).sum(1)
    whole = put_experts(client, networks, range(6), 6)
    shards = [put_experts(client, networks, range(*ends), 6) for ends in ((0, 1), (1, 5), (5, 6))]
    for blocks in (whole, shards):
        y = client.run_block(blocks, x, experts=numbers, expert_weights=shares)
        assert error(y, expected) < 2e-6
    assert not client.run_block(shards[2], x, experts=numbers, expert_weights=shares).any()


def test_a_block_may_have_256_experts(client):
    networks = [network(client, inner=64)] * 255 + [network(client, seed=1, inner=64)]
    block, x = put_experts(client, networks, range(256), 256), random(1, 64)
    y = client.run_block(block, x, experts=[[255]], expert_weights=[[1.0]])
    assert error(y, through(client, *networks[255], "silu", x)) < 2e-6
    with pytest.raises(ValueError, match="from 1 to 256"):
        put_experts(client, [*networks, networks[0]], range(257), 257)


@pytest.mark.parametrize("number", [-1, 4, 2**32, 2**32 + 1, -(2**63)])
def test_a_number_that_is_no_experts_is_refused(client, number):
    networks = [network(client)] * 4
    shards = [put_experts(client, networks, range(i, i + 2), 4) for i in (0, 2)]
    for blocks, others in ((shards[0], 0), (shards, 3), (shards, number)):
        numbers = np.array([[others, others], [others, number]])
        with pytest.raises(ValueError, match=r"experts\[[01], [01]\] .* total of experts"):
            client.run_block(blocks, random(2, 64), experts=numbers, expert_weights=random(2, 2))


def test_what_makes_no_block_is_named(client):
    (gate, up, down), _ = network(client)
    silu = {"activation": "silu"}
    for layers, options, reason in [
        ([], {}, "0 projections"),
        ([up] * 9, {}, "there are 9"),
        ([up, down], {}, "layer 1 has shape"),
        ([up], silu, "up and down"),
        ([down, up], silu, "down is .outputs, inner."),
        ([up, down], {"activation": "tanh"}, "unknown activation"),
        ([up, down], {"activation": "clamped_swiglu"}, "needs a gate"),
        ([up, down], {"experts": 1}, "experts need one"),
        ([up, down], silu | {"experts": range(3, 4)}, "total_experts is needed"),
        ([up, down], silu | {"experts": range(3, 4), "total_experts": 3}, "total of 3"),
        ([gate, up, down], silu | {"experts": 2}, "evenly"),
        ([up, down, down, up], silu | {"experts": 2}, "layer 2 differs"),
        ([up, down], silu | {"biases": [None]}, "1 biases"),
        ([up, down], silu | {"biases": [None, random(2, 16)]}, "bias 1 has shape"),
        ([random(8, 64)], {}, "quantize it first"),
        ([client.quantize(random(64), "nf4")], {}, "layer 0: weights"),
        ([client.quantize(random(0, 64), "nf4")], {}, "empty"),
    ]:
        with pytest.raises(quantd.InvalidArgumentError, match=reason):
            client.put_block(layers, **options)


def test_what_a_block_cannot_run_is_named(client):
    layers, _ = network(client)
    plain, x = client.put_block(layers, activation="silu"), random(2, 64)
    experts = client.put_block(layers, activation="silu", experts=1)
    zeros = np.zeros((2, 1), int)
    for block, rows, numbers, shares, reason in [
        (plain, random(2, 32), None, None, "must be 64"),
        (plain, x.astype(np.int8), None, None, "i8"),
        (plain, x, zeros, zeros, "has none"),
        (experts, x, None, None, "needs experts"),
        (experts, x, zeros / 2, zeros, "integers"),
        (experts, x, zeros[:1], zeros[:1], "top_k"),
        (experts, x, zeros[:, :0], zeros[:, :0], "from 1 to 256"),
        ([client.put_block(layers[:2])], x, None, None, "shards are"),
    ]:
        with pytest.raises(quantd.InvalidArgumentError, match=reason):
            client.run_block(block, rows, experts=numbers, expert_weights=shares)


def test_a_stock_client_cannot_mix_the_kinds_of_handle(server, client):
    layers, _ = network(client)
    block, weights = client.put_block(layers[:2]).handle, client.put_weights(layers[0]).handle
    x = {"dtype": 1, "shape": [1, 64]}
    later = message_class("BlockInfo").FromString(b"\xf8\x01\x01")
    with grpc.insecure_channel(server.address) as channel:
        for rpc, fields, reason in [
            ("QuantizedMatmul", {"header": {"handle": block, "x": x}}, "names a block"),
            ("Apply", {"header": {"handle": weights, "action": 1, "x": x}}, "names weights"),
            ("Apply", {"header": {"handle": block, "action": 4, "layer": 2}}, "from 0 to 1"),
            ("Apply", {"header": {"handle": block, "action": 9}}, "action"),
            ("Apply", {"put_block": later}, "does not know"),
        ]:
            request = message_class(f"{rpc.removeprefix('Quantized')}Request")(**fields)
            call = channel.stream_stream(f"/quantd.v1.Quantizer/{rpc}")
            with pytest.raises(grpc.RpcError, match=reason) as failure:
                list(call(iter([request.SerializeToString()])))
            assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_backward_pass_and_a_dequantize_send_no_weights(form):
    with Server() as server, quantd.Client(server.address) as client:
        tensor, gradient = client.quantize(random(512, 1024), "affine"), random(3, 512)
        dense, bias = client.dequantize(tensor), random(512)
        block = client.put_block([tensor, tensor], biases=[None, bias])
        residents = [client.put_weights(tensor, bias=bias), block.layer(1)]
        server.wait_for(lambda: server.total("quantd_operations_total") == 4)
        before = server.total(SENT)
        for resident in residents:
            assert (
                error(client.matmul(resident, gradient, transpose=False), gradient @ dense) < 1e-6
            )
            out = np.empty_like(dense)
            assert client.dequantize(resident, out=out) is out
            np.testing.assert_array_equal(out, dense)
        server.wait_for(lambda: server.total("quantd_phase_seconds_count") == 8 * 4)
        assert server.total(SENT) - before == 2 * gradient.nbytes


def test_a_block_is_evicted_and_put_again_as_one(form):
    with Server("--weights_mib=1") as server, quantd.Client(server.address) as client:
        assert client.info().blocks == ["projections", "feed_forward", "experts"]
        networks, x = [network(client, seed=seed, inner=8192) for seed in (0, 1)], random(1, 64)
        blocks = [client.put_block(one, biases=its, activation="gelu") for one, its in networks]
        for turn in range(4):
            expected = through(client, *networks[turn % 2], "gelu", x)
            assert error(client.run_block(blocks[turn % 2], x), expected) < 1e-5
        assert server.total("quantd_weights_evictions_total") == 5
        assert server.total("quantd_blocks_resident") == 1
        server.wait_for(lambda: server.total('quantd_block_runs_total{kind="feed_forward"}') == 4)
        flops = 4 * 2 * 8192 * (64 + 64 + 32)
        server.wait_for(lambda: server.total("quantd_matmul_flops_total") == flops)
        assert [client.drop_weights(block) for block in blocks] == [False, True]


def test_a_header_alone_evicts_nothing_to_dequantize(client):
    # A row of the first is larger than a slot, so its values are held whole.
    tensors = [client.quantize(normal(*shape), "w8") for shape in ((1, 7 << 17), (768, 1024))]
    flags = ["--weights_mib=2", "--device_memory_mib=3", "--slot_kib=64"]
    with Server(*flags) as server, quantd.Client(server.address, retry_timeout=0) as full:
        wide, _ = map(full.put_weights, tensors)
        with pytest.raises(quantd.QuantdError) as failure:
            full.dequantize(wide)
        assert failure.value.code == "RESOURCE_EXHAUSTED"
        assert server.total("quantd_weights_resident") == 2


def test_a_mapped_file_is_read_again_and_must_not_change(client, tmp_path):
    tensor, x = client.quantize(random(64, 64, seed=77), "nf4"), random(1, 64)
    np.save(tmp_path / "codes.npy", tensor.parts["codes"])
    tensor.parts["codes"] = np.load(tmp_path / "codes.npy", mmap_mode="r")
    block = client.put_block([tensor])
    expected = client.run_block(block, x)
    assert client.drop_weights(block)
    np.testing.assert_array_equal(client.run_block(block, x), expected)
    assert client.drop_weights(block)
    np.load(tmp_path / "codes.npy", mmap_mode="r+").reshape(-1)[0] ^= 1
    with pytest.raises(quantd.QuantdError, match="have changed"):
        client.run_block(block, x)


def test_coroutines_run_blocks(server, client):
    (layers, biases), x = network(client), random(1, 64)

    async def main():
        async with quantd.AsyncClient(server.address) as remote:
            block = await remote.put_block(layers, biases=biases, activation="relu")
            return await remote.run_block([block, block], x)

    assert error(asyncio.run(main()), 2 * through(client, layers, biases, "relu", x)) < 2e-6


def test_a_matmul_between_runs_shares_their_stream_and_survives_a_miss():
    with Server() as server, quantd.Client(server.address) as client:
        layers, biases = network(client)
        block, weights = client.put_block(layers[:2]), client.put_weights(layers[0])
        x = random(3, 64)
        expected = client.run_block(block, x)[0] + biases[0]
        for _ in range(2):
            assert error(client.matmul(weights, x, bias=biases[0]), expected) < 1e-6
            assert client.drop_weights(weights)
        assert server.total('quantd_open_calls{rpc="QuantizedMatmul"') == (not client.native)
        matmuls = 'quantd_operations_total{device="cpu",rpc="QuantizedMatmul"'
        eventually(lambda: server.total(matmuls) == 2)
