"""Results in the caller's own arrays, in shared memory, and in files larger than memory."""

import numpy as np
import pytest
from arrays import normal, same_parts
from programs import eventually, python, sharing_server

import quantd

SHARED = "quantd_shared_memory_used_bytes"


def room_for(client, values, spec, empty=np.empty):
    return {name: empty(*part) for name, part in client.parts_of(values, spec).items()}


@pytest.mark.parametrize("spec", ["affine", "nf4:nested=true", "int8:threshold=4", "fp8"])
@pytest.mark.parametrize("rows", [3, 4500])
def test_codecs_fill_the_callers_arrays_again_and_again(client, spec, rows):
    first, second = normal(rows, 2048), normal(rows, 2048, seed=1)
    parts = room_for(client, first, spec)
    quantized = client.quantize(first, spec, out=parts)
    assert same_parts(quantized, client.quantize(first, spec))
    assert client.quantize(second, spec, out=quantized) is quantized
    assert same_parts(quantized, client.quantize(second, spec))
    assert all(quantized.parts[name] is part for name, part in parts.items())
    assert client.dequantize(quantized, out=first) is first
    np.testing.assert_array_equal(first, client.dequantize(quantized))


def test_a_matmul_fills_an_array_and_takes_its_type(client):
    quantized, x = client.quantize(normal(8, 64), "nf4"), normal(2, 3, 64)
    for weights in (quantized, client.put_weights(quantized)):
        y = np.zeros((4, 3, 8), np.float32)
        client.matmul(weights, x, out=y[1:3])
        np.testing.assert_array_equal(y[1:3], client.matmul(weights, x, output="f32"))
        assert not y[0].any() and not y[3].any()


def test_an_unfit_array_is_named_and_left_alone(client):
    values = normal(64, 64)
    quantized = client.quantize(values, "nf4")
    weights, frozen = client.put_weights(quantized), np.zeros_like(values)
    frozen.flags.writeable = False
    unfit = {
        "not contiguous": np.zeros((64, 128), np.float16)[:, ::2],
        "read-only": frozen,
        "big-endian": np.zeros((64, 64), ">f2"),
        r"should be f16 \[64, 64\]": np.zeros((64, 63), np.float16),
        r"should have \[64, 64\]": np.zeros((32, 128), np.float16),
        "not an array": bytearray(8192),
    }
    for cause, out in unfit.items():
        with pytest.raises(ValueError, match=cause):
            client.dequantize(quantized, out=out)
        for either in (weights, quantized):
            with pytest.raises(ValueError, match=cause):
                client.matmul(either, values, out=out)
        assert not np.any(out)
    with pytest.raises(ValueError, match="overlaps"):
        client.matmul(weights, values, out=values)
    with pytest.raises(ValueError, match="no part 'absmax'"):
        client.quantize(values, "nf4", out={"codes": quantized.parts["codes"]})
    with pytest.raises(ValueError, match="out is nf4 of f16"):
        client.quantize(values, "fp4", out=quantized)
    np.testing.assert_array_equal(values, normal(64, 64))


def test_a_local_socket_brings_shared_memory_by_itself(client, form):
    values = normal(4096, 4096)
    expected = client.quantize(values, "nf4")
    with sharing_server() as (server, socket), quantd.Client(socket) as local:
        assert same_parts(local.quantize(values, "nf4"), expected)
        assert (server.total(SHARED) > 0) == (form == "native")
        np.testing.assert_array_equal(local.dequantize(expected), client.dequantize(expected))
        local.close()
        eventually(lambda: server.total(SHARED) == 0)


def test_empty_arrays_are_shared_while_there_is_room(client, form):
    values = normal(4096, 4096)
    with sharing_server() as (server, socket), quantd.Client(socket) as local:
        shared = local.empty(values.shape, values.dtype)
        shared[:] = values
        quantized = local.quantize(shared, "nf4", out=room_for(local, values, "nf4", local.empty))
        assert same_parts(quantized, client.quantize(values, "nf4"))
        held = values.nbytes + quantized.nbytes if form == "native" else 0
        assert server.total(SHARED) == held
        assert local.empty(1 << 30, np.uint8).shape == (1 << 30,)
        assert local.empty((0, 4), np.float32).shape == client.empty((0, 4), np.float32).shape
        assert client.empty(5, "f").shape == (5,)
        del shared, quantized
        eventually(lambda: server.total(SHARED) == 0)


def test_files_larger_than_memory_go_through_their_mappings(server, form, tmp_path):
    program = f"""
import resource
client = quantd.Client('{server.address}', connections=1)
sample = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
expected = client.dequantize(client.quantize(sample, 'affine:bits=8'))
def file(name, shape, dtype):
    return np.lib.format.open_memmap(name, 'w+', dtype, shape)
values = file('values', (12, 4096, 4096), np.float32)
values[:] = sample
used = int(next(line for line in open('/proc/self/status') if 'VmData' in line).split()[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (384 << 20), -1))
layout = client.parts_of(values, 'affine:bits=8')
parts = {{name: file(name, *part) for name, part in layout.items()}}
quantized = client.quantize(values, 'affine:bits=8', out=parts)
client.dequantize(quantized, out=values)
assert all(np.array_equal(one, expected) for one in values)
try:
    client.dequantize(quantized)
except MemoryError:
    print('it does not fit')
"""
    with python(program, cwd=tmp_path) as job:
        assert job.process.wait(120) == 0, job.log()
        assert "it does not fit" in job.log()
    for path in tmp_path.iterdir():
        path.unlink()
